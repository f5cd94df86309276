"""Measures the workspace of library calls that have not run yet, on smaller private data."""

import math
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from ...core.operands import Library
from ...core.recorder import hot
from ...core.sizes import MIB
from ...sources.session import Session
from ..graph import Array, Method, Node, Plain, Shape, parts
from ..interpret.evidence import Evidence, kind_of
from ..ops.pure import library_object, member
from ..ops.signals import IN_ONE_PASS
from ..ops.table import ELEMENTWISE, ROWS, SORTING
from . import data
from .private import private

_MOST_BYTES, _MOST_SECONDS = {"cupy": 128 * MIB, "numpy": 16 * MIB}, 3
_LONGEST = 0.5  # seconds for one trial, by the model
_CEILING = 16  # a trial may take so many times the size of its largest array,
_LEAST_CEILING = 64 * MIB  # or this much


def _is_worth_sizing(node: Node, least: int) -> bool:
    row = ROWS.get(node.op)
    is_plain = node.op in ELEMENTWISE or not node.inputs or node.writes or node.is_fused
    is_plain = is_plain or (node.op in SORTING and node.inputs[0].library == "cupy")
    return bool(row and node.work and hasattr(node.tree, "func") and not is_plain) and (
        node.bulk >= least and not (row and row.is_random)
    )


def _real(value: Any, scaled: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_real(item, scaled) for item in value)
    if type(value) is Array:
        return data.large(np.random.default_rng(0), scaled, value)
    if type(value) is Method:
        return member(_real(value.owner, scaled), str(value.function))
    if type(value) is Library:
        return library_object(value.path)
    if type(value) is not Plain:
        raise TypeError
    return scaled(value.value)


def _transformed(node: Node) -> Shape:
    """The lengths along which a call transforms its input, if it is an FFT."""
    if not node.op.startswith("fft.") or "shift" in node.op:
        return ()
    pairs = zip(node.inputs[0].shape, node.axes[0], strict=True)
    return tuple(length for length, label in pairs if label is None)


def _shorter_batch(node: Node, most: int) -> Shape | None:
    """An FFT's workspace hangs on the prime factors of its lengths, so a trial keeps those.

    Where the batch cannot be short enough, the first of several axes is halved while it can be.
    """
    x, labels = node.inputs[0], node.axes[0]
    shape, room = list(x.shape), x.size * most // node.bulk
    for axis in (axis for axis, label in enumerate(labels) if label is not None):
        shape[axis] = min(shape[axis], max(shape[axis] * room // math.prod(shape), 2))
    first = labels.index(None)
    if labels.count(None) > 1 and shape[first] <= IN_ONE_PASS:
        while math.prod(shape) > room and shape[first] % 2 == 0 and shape[first] > 2:
            shape[first] //= 2
    return tuple(shape) if math.prod(shape) <= 2 * room else None


def _trial(node: Node, most: int) -> tuple[Any, list[Any], dict[Any, Any]]:
    """The function and its arguments, on data of about that many bytes."""
    call: Any = node.tree
    x, values, lengths = node.inputs[0], node.visit.values, _transformed(node)
    if shape := lengths and _shorter_batch(node, most):

        def scaled(value: Any) -> Any:
            return shape if type(value) is tuple and value == x.shape else value
    else:
        sizes = data.Sizes([*node.inputs, *node.outputs], node.inputs)
        largest = max(map(math.prod, sizes.shapes))
        scaled = data.Scale(sizes, largest * most / node.bulk, only=x.ndim > 1).of
    function, *args = (_real(values[tree], scaled) for tree in (call.func, *call.args))
    named = {keyword.arg: _real(values[keyword.value], scaled) for keyword in call.keywords}
    if shape and lengths[1:]:
        named |= dict(zip(("s", "axes", "norm"), args[1:], strict=False))
        del args[1:]
        if (s := named.get("s")) and s[0] == lengths[0]:
            named["s"] = (shape[node.axes[0].index(None)], *s[1:])
    return function, args, named


def _share(node: Node, most: int) -> tuple[float, float]:
    """The call's passing workspace, and the plan that it leaves, as shares of the node's bulk."""
    function, args, named = _trial(node, most)
    hot.read_meter()
    base = hot.read_meter()[0]
    result = function(*args, **named)
    kept, peak = (level - base for level in hot.read_meter())
    owner = getattr(function, "__self__", None)
    bulk = max(getattr(x, "nbytes", 0) for x in parts([owner, args, named, result]))
    del result
    lasting = hot.read_meter()[0] - base
    return (peak - kept) / bulk, lasting / bulk


def most_bytes(session: Session, library: str) -> int:
    """The size of the largest array in a trial."""
    with session.books():
        return max(min(_MOST_BYTES[library], data.room(session, library) // 8), 2 * MIB)


def ceiling(most: int) -> int:
    """The bytes that a trial may take in all, if its largest array has `most`."""
    return max(_CEILING * most, _LEAST_CEILING)


def measure(session: Session, evidence: Evidence, nodes: list[Node], least: int) -> None:
    """Add to the evidence."""
    kinds: dict[tuple[Hashable, Shape], Node] = {}
    for node in sorted(nodes, key=lambda node: -node.bulk):
        own = all(x.library == evidence.library for x in parts(node.inputs) if type(x) is Array)
        if own and _is_worth_sizing(node, least):
            kinds.setdefault((kind_of(node), _transformed(node)), node)
    most, deadline = most_bytes(session, evidence.library), time.monotonic() + _MOST_SECONDS
    for (kind, lengths), node in kinds.items():
        # Made-up values need not suit a call. The table's guess then stands.
        with suppress(Exception), private(session, evidence.library, ceiling(most)):
            quick = int(node.bulk * _LONGEST / node.work)
            if time.monotonic() < deadline and quick > MIB / 4:
                share, left = _share(node, min(most, quick))
                share *= share * node.bulk > MIB / 8
                if evidence.library == "cupy" and lengths:  # its copy of the input is certain
                    share = max(share, (node.workspace - node.plan) / node.bulk)
                evidence.workspaces[kind] = max(share, evidence.workspaces.get(kind, 0))
                evidence.plans[kind] = max(left, evidence.plans.get(kind, 0))
