"""Checks that statements have the same side effects when they run once for each tile."""

import ast
from collections.abc import Hashable, Iterator

from ...code.emit import BlockedError
from ...code.text import base_of
from ...graph import Buffer, Node
from ...ops.table import row_of
from ..steps import is_pure
from .axis import Tiling, blocked

_OVERWRITES = "a tile would overwrite what the next one reads"


def check_effects(tiling: Tiling, after: set[Node], once: set[Node]) -> None:
    """Raises unless each tile can run the nodes, but for those run `once` first or `after` it."""
    region, times = tiling.region, {node.time for node in once}
    written: dict[Buffer, None] = {}
    for node in region.nodes:
        if node in after:
            continue
        if node.writes in tiling.axis:
            written[node.writes.buffer] = None
        elif node.writes and node.writes.buffer.born < region.visit_of(node).start:
            raise blocked(node, "changes an array that is not tiled")
        elif node not in once and node.reaches in times:
            raise blocked(node, "would be changed by each tile")
        elif not is_pure(node, region.start, may_draw=node in once):
            raise blocked(node, _why_not_twice(node))
    for buffer in written:
        if any(x.buffer is buffer and tiling.halo(x) for x in tiling.axis):
            raise BlockedError(_OVERWRITES)
        if buffer.born < region.start:
            _check_writes(tiling, buffer, after)


def _check_writes(tiling: Tiling, buffer: Buffer, after: set[Node]) -> None:
    """Raises unless each tile writes a part of an older buffer that no other reads or writes."""
    if tiling.region.visits[0].is_guarded:
        raise BlockedError("a handled error would leave its target half written")
    nodes = [node for node in tiling.region.nodes if node not in after]
    read = (x for node in nodes if node.op not in ("load", "view") for x in node.inputs)
    if any(x.buffer is buffer and x not in tiling.axis for x in read):
        raise BlockedError(_OVERWRITES)
    last = max(node.time for node in nodes if node.writes and node.writes.buffer is buffer)
    if any(x.buffer is buffer for node in after if node.time < last for x in node.inputs):
        raise BlockedError("a tile would overwrite what is read after the loop")
    if len(set(_rows_of(tiling, buffer))) > 1:
        raise BlockedError(_OVERWRITES)


def _rows_of(tiling: Tiling, buffer: Buffer) -> Iterator[Hashable]:
    """Yields a key for each sliced input in a buffer. Equal keys mean the same rows of it."""
    for tree, x in tiling.sliced.items():
        if x.buffer is buffer:
            base, axis = tiling.base(x)
            if axis is not None and base.shape[axis] == x.shape[tiling.axis[x]]:
                yield ast.unparse(base_of(tree)), axis
            else:
                yield ast.unparse(tree), tiling.axis[x]


def _why_not_twice(node: Node) -> str:
    if node.op == "change":
        return "changes an object or a list, which each tile would do again"
    return "would draw other numbers" if row_of(node.op).is_random else "is not understood"
