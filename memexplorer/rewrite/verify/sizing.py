"""Measures the workspaces of library calls that have a row in the table but have not run yet.

The table gives such a call's result, so one run on smaller private data is enough. A call without a
row needs several, which `extrapolation` makes.
"""

import ast
import math
import time
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from numpy.random import default_rng

from ...core.recorder import hot
from ...core.sizes import MIB
from ...sources.session import Session
from ..graph import Node, Shape, parts
from ..interpret.evidence import Evidence, kind_of
from ..ops.backends import CUPY, backend_of
from ..ops.signals import IN_ONE_PASS
from ..ops.table import ELEMENTWISE, ROWS, SORTING
from . import calls, data

_MOST_SECONDS = 3  # for all the calls, by the clock
_LONGEST = 0.5  # seconds for one call, by the model


def _is_worth_sizing(node: Node, least: int) -> bool:
    row = ROWS.get(node.op)
    is_library_call = row and not row.is_random and node.work and isinstance(node.tree, ast.Call)
    is_plain = node.op in ELEMENTWISE or not node.inputs or node.writes or node.is_fused
    if not is_library_call or is_plain:
        return False
    is_gpu_sort = node.op in SORTING and backend_of(node.inputs[0].library) is CUPY
    return node.bulk >= least and not is_gpu_sort


def _transformed(node: Node) -> Shape:
    """Returns the lengths along which an FFT transforms its input. Other calls have none."""
    if not node.op.startswith("fft.") or "shift" in node.op:
        return ()
    pairs = zip(node.inputs[0].shape, node.axes[0], strict=True)
    return tuple(length for length, label in pairs if label is None)


def _shorter_batch(node: Node, most: int) -> Shape | None:
    """Returns a shape of about `most` bytes for an FFT's input, or None if there is none.

    The workspace depends on the prime factors of the transformed lengths, so the batch is
    shortened first. If that is not enough, the first of several transformed axes is halved.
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
    """Returns the node's function and arguments, on private data of about `most` bytes."""
    call: Any = node.tree
    x, values, lengths = node.inputs[0], node.visit.values, _transformed(node)
    if shape := lengths and _shorter_batch(node, most):

        def scaled(value: Any) -> Any:
            return shape if type(value) is tuple and value == x.shape else value
    else:
        sizes = data.Sizes([*node.inputs, *node.outputs], node.inputs)
        largest = max(map(math.prod, sizes.shapes))
        scaled = data.Scale(sizes, largest * most / node.bulk, only=x.ndim > 1).of

    def real(tree: ast.expr) -> Any:
        return calls.real(values[tree], scaled, lambda x: data.large(default_rng(0), scaled, x))

    function, *args = map(real, (call.func, *call.args))
    named = {keyword.arg: real(keyword.value) for keyword in call.keywords}
    if shape and lengths[1:]:
        named |= dict(zip(("s", "axes", "norm"), args[1:], strict=False))
        del args[1:]
        if (s := named.get("s")) and s[0] == lengths[0]:
            named["s"] = (shape[node.axes[0].index(None)], *s[1:])
    return function, args, named


def _shares(node: Node, most: int) -> tuple[float, float]:
    """Returns a call's workspace, and the FFT plan that it leaves, as shares of its bulk."""
    function, args, named = _trial(node, most)
    base = hot.read_meter()[0]
    result, high, kept = calls.metered(function, args, named)
    owner = getattr(function, "__self__", None)
    bulk = max(getattr(x, "nbytes", 0) for x in parts([owner, args, named, result]))
    del result
    lasting = hot.read_meter()[0] - base
    return (high - kept) / bulk, lasting / bulk


def measure(session: Session, evidence: Evidence, nodes: list[Node], least: int) -> None:
    """Adds to the evidence the workspace of each kind of call on `least` bytes or more."""
    library, kinds = evidence.library, dict[tuple[Hashable, Shape], Node]()
    for node in sorted(nodes, key=lambda node: -node.bulk):
        if all(x.library == library for x in node.inputs) and _is_worth_sizing(node, least):
            kinds.setdefault((kind_of(node), _transformed(node)), node)
    most, deadline = calls.most_bytes(session, library), time.monotonic() + _MOST_SECONDS
    for (kind, lengths), node in kinds.items():
        # Made-up values need not suit a call. The table's guess then stands.
        with suppress(Exception), calls.memory_for(session, library, most):
            quick = int(node.bulk * _LONGEST / node.work)
            if time.monotonic() < deadline and quick > MIB / 4:
                share, plan = _shares(node, min(most, quick))
                if share * node.bulk <= MIB / 8:  # so little is noise
                    share = 0.0
                if backend_of(library) is CUPY and lengths:  # its copy of the input is certain
                    share = max(share, (node.workspace - node.plan) / node.bulk)
                evidence.workspaces[kind] = max(share, evidence.workspaces.get(kind, 0))
                evidence.plans[kind] = max(plan, evidence.plans.get(kind, 0))
