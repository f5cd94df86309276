"""Measures the workspace of library calls that have not run yet, on smaller private data."""

import math
import time
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from ...core.operands import Library
from ...core.recorder import hot
from ...core.sizes import MIB
from ...sources.session import Session
from ..build.evidence import Evidence, kind_of
from ..graph import Array, Method, Node, Plain, parts
from ..ops.table import ELEMENTWISE, ROWS, SORTING
from . import data
from .check import private
from .trial import library_object

_MOST_BYTES, _MOST_SECONDS = {"cupy": 128 * MIB, "numpy": 16 * MIB}, 3


def _is_worth_sizing(node: Node, least: int) -> bool:
    row = ROWS.get(node.op)
    is_plain = node.op in ELEMENTWISE or not node.inputs or node.writes or node.is_fused
    is_plain = is_plain or (node.op in SORTING and node.inputs[0].library == "cupy")
    return bool(row and node.work and hasattr(node.tree, "func") and not is_plain) and (
        node.bulk >= least and not (row and row.is_random)
    )


def _real(value: Any, scale: data.Scale) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_real(item, scale) for item in value)
    if type(value) is Array:
        return data.large(np.random.default_rng(0), scale.of, value)
    if type(value) is Method:
        return getattr(_real(value.owner, scale), str(value.function))
    if type(value) is Library:
        return library_object(value.path)
    if type(value) is not Plain:
        raise TypeError
    return scale.of(value.value)


def _share(node: Node, most: int) -> tuple[float, float]:
    """The call's passing workspace, and the plan that it leaves, as shares of the node's bulk."""
    call: Any = node.tree
    sizes, values = data.Sizes([*node.inputs, *node.outputs], node.inputs), node.turn.values
    largest = max(map(math.prod, sizes.shapes))
    # The shorter axes keep their lengths where they can, since a transform's workspace hangs on it.
    scale = data.Scale(sizes, largest * most / node.bulk, only=len(node.inputs[0].shape) > 1)
    function, *args = (_real(values[tree], scale) for tree in (call.func, *call.args))
    named = {keyword.arg: _real(values[keyword.value], scale) for keyword in call.keywords}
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


def measure(session: Session, evidence: Evidence, nodes: list[Node], least: int) -> None:
    """Add to the evidence."""
    kinds: dict[Hashable, Node] = {}
    for node in sorted(nodes, key=lambda node: -node.bulk):
        own = all(x.library == evidence.library for x in parts(node.inputs) if type(x) is Array)
        if own and _is_worth_sizing(node, least):
            kinds.setdefault(kind_of(node), node)
    most, deadline = most_bytes(session, evidence.library), time.monotonic() + _MOST_SECONDS
    for kind, node in kinds.items():
        # Made-up values need not suit a call. The table's guess then stands.
        with suppress(Exception), private(session, evidence.library):
            if time.monotonic() < deadline:
                share, left = _share(node, most)
                share *= share * node.bulk > MIB / 8
                evidence.workspaces[kind] = max(share, evidence.workspaces.get(kind, 0))
                evidence.plans[kind] = max(left, evidence.plans.get(kind, 0))
