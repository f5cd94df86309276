"""Runs statements on a part of one axis at a time.

Before:
    d = np.sqrt(((a[:, None] - b[None]) ** 2).sum(-1))
    nearest = np.argsort(d, axis=1)[:, :k]

After:
    for start in range(0, len(a) or 1, 16):  # 16 rows at a time, to save memory
        rows = slice(start, start + 16)
        d = np.sqrt(((a[rows, None] - b[None]) ** 2).sum(-1))
        part = np.argsort(d, axis=1)[:, :k]
        if start == 0:
            nearest = np.empty((len(a), *part.shape[1:]), part.dtype)
        nearest[rows] = part
    del d, part, rows, start
"""

import ast
import itertools
import math
from collections.abc import Iterator
from typing import Any

from .. import timing
from ..emit import BlockedError, Change
from ..graph import Array, Turn
from ..text import walk
from .axis import Region, Tiling
from .loop import Loop
from .site import Site, is_pure

_MOST_OFFERED, _MOST_ENDS, _MOST_STATEMENTS, _MOST_TILES = 2, 4, 120, 4096
# Tiles of this size stay in a processor's cache, and malloc does not give them back to the system.
_CACHED, _PRODUCTS = 1 << 20, ("matmul", "dot", "tensordot")
_LEFTOVERS = 1.3  # a tile's variables are still there while the next one's are made


def changes(site: Site) -> Iterator[Change]:
    found: list[tuple[float, float, int, Loop, int]] = []
    levels, step = site.profile.levels, site.aim.tile_bytes
    if _is_tiled(site.node.turn):
        site.reasons.append("smaller tiles would take longer")
        return
    for turn in site.node.turn.outwards():
        for turns in _stretches(site, turn):
            region = Region(site, turns)
            site.work += len(region.nodes)
            for seed, axis in _seeds(site, region):
                try:
                    loop = Loop(site, _tiling(site, region, seed, axis))
                    height, rows = _size(site, loop)
                except BlockedError as error:
                    site.reasons += [str(error)] * (axis == 0 or "longer" in str(error))
                    continue
                # A longer stretch is better if it takes in the high points around it.
                before = levels[turn.block[0].start : loop.first.start]
                after = levels[loop.turns[-1].end : turn.block[-1].end]
                heights = (max([height, *before, *after]), height)
                found.append(
                    (
                        *(max(h, site.aim.budget or 0) // step for h in heights),
                        len(loop.turns),
                        loop,
                        rows,
                    )
                )  # type: ignore[arg-type]
                if axis == 0 and rows * 8 <= loop.tiling.length:
                    break
    by_block: dict[object, list[Any]] = {}
    for entry in sorted(found, key=lambda entry: entry[:3]):
        by_block.setdefault(entry[3].first.block[0], []).append(entry)
    for *_, loop, rows in (
        entry for entries in by_block.values() for entry in entries[:_MOST_OFFERED]
    ):
        try:
            yield loop.change(rows)
        except BlockedError as error:
            site.reasons.append(str(error))


def _tiling(site: Site, region: Region, seed: Array, axis: int) -> Tiling:
    """Statements at either end that have no part in it are left alone."""
    tiling, turns = Tiling(region, seed, axis), region.turns
    used = [index for index, turn in enumerate(turns) if tiling.trees(turn)]
    if used and len(turns := turns[used[0] : used[-1] + 1]) < len(region.turns):
        if not turns[0].start <= site.node.time < turns[-1].end:
            raise BlockedError
        return Tiling(Region(site, turns), seed, axis)
    return tiling


def _can_repeat(site: Site, turn: Turn) -> bool:
    """Whether a statement is of a kind that can stand in a loop over tiles."""
    kinds = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Delete, ast.For)
    inside = (n for n in walk(turn.statement) if isinstance(n, ast.stmt | ast.Lambda))
    return all(
        isinstance(n, (*kinds, ast.FunctionDef, ast.Lambda)) or _is_in_def(turn, n) for n in inside
    )


def _is_tiled(turn: Turn) -> bool:
    """Whether a statement runs on tiles already: its loop takes strides, as ours do."""
    loops = (
        tree for other in turn.outwards() for tree in other.values if isinstance(tree, ast.Call)
    )
    return any(
        getattr(call.func, "id", "") == "range"
        and len(call.args) == 3
        and isinstance(call.args[1], ast.BoolOp)
        for call in loops
    )


def _is_in_def(turn: Turn, tree: ast.AST) -> bool:
    return isinstance(turn.statement, ast.FunctionDef) and tree in walk(turn.statement)


def _stretches(site: Site, turn: Turn) -> Iterator[list[Turn]]:
    """Runs of statements around one: from where large arrays are made, to where they are used up."""
    block, graph = turn.block, site.profile.graph
    if not block or not (_can_repeat(site, turn) or isinstance(turn.statement, ast.Return)):
        return

    def is_plain(other: Turn) -> bool:
        nodes = site.nodes([other])
        return _can_repeat(site, other) and all(
            (n.op != "opaque" and is_pure(n, 0, may_draw=False)) or n.writes for n in nodes
        )

    here = low = high = block.index(turn)
    while low and here - low < _MOST_STATEMENTS and is_plain(block[low - 1]):
        low -= 1
    while high + 1 < len(block) and high - here < _MOST_STATEMENTS and is_plain(block[high]):
        following = block[high + 1]
        if not (_can_repeat(site, following) or isinstance(following.statement, ast.Return)):
            break
        high += 1
    least = site.profile.levels[site.node.time] // 64
    large = [
        b for b in graph.buffers if b.size > least and block[low].start <= b.born < block[high].end
    ]
    firsts, lasts = {here}, {here}
    for index, other in enumerate(block[low : high + 1], low):
        if index < here and any(other.start <= b.born < other.end for b in large):
            firsts.add(index)
        if index > here and any(x.buffer in large for n in site.nodes([other]) for x in n.inputs):
            lasts.add(index)
    ends = (_some(sorted(firsts, reverse=True)), _some(sorted(lasts)))
    for first, last in itertools.product(*ends):
        yield block[first : last + 1]


def _some(places: list[int]) -> list[int]:
    """The nearest few, and the farthest."""
    return places if len(places) <= _MOST_ENDS else [*places[: _MOST_ENDS - 2], *places[-2:]]


def _seeds(site: Site, region: Region) -> Iterator[tuple[Array, int]]:
    """The axes of the largest array that the statements have made by the high point."""
    node, live = site.node, site.profile.live_at(site.node)
    sizes = {buffer: buffer.size for buffer in live if buffer.born >= region.start}
    arrays = [x for n in region.nodes for x in n.outputs if x.buffer in sizes]
    largest = max(
        arrays[::-1],
        key=lambda x: (sizes[x.buffer], x.nbytes, -(x.node.time if x.node else 0)),
        default=None,
    )
    if node.inputs and node.workspace > (sizes[largest.buffer] if largest else 0):
        largest = max(node.inputs, key=lambda x: x.nbytes)
    if largest:
        yield from ((largest, axis) for axis, length in enumerate(largest.shape) if length >= 8)


def _size(site: Site, loop: Loop) -> tuple[float, int]:
    """The length of a tile, and before it the high point that the statements would then have."""
    tiling, region, aim = loop.tiling, loop.tiling.region, site.aim
    changes = [0] * (len(region.nodes) + 1)
    for buffer in {
        x.buffer for x in tiling.axis if x.buffer.born >= region.start
    } - loop.kept_whole:
        changes[buffer.born - region.start] += buffer.size * buffer.copies
        changes[min(buffer.last + 1 - region.start, len(region.nodes))] -= (
            buffer.size * buffer.copies
        )
    tiled = [
        level + node.workspace * (node in tiling.nodes)
        for level, node in zip(itertools.accumulate(changes), region.nodes, strict=False)
    ]
    scraps = {x.buffer for x in tiling.axis if x.buffer.born >= region.start} - {
        x.buffer for x in loop.results
    }
    if not any(buffer.size for buffer in scraps) and not any(
        node.workspace for node in tiling.nodes
    ):
        raise BlockedError
    levels = site.profile.levels[region.start : region.start + len(region.nodes)]
    rest = max(level - part for level, part in zip(levels, tiled, strict=True)) + loop.result_bytes
    most, length = max(tiled) * _LEFTOVERS, tiling.length
    room = aim.tile_bytes if aim.budget is None or aim.budget <= rest else 0.9 * (aim.budget - rest)
    if all(x.library == "numpy" for x in tiling.axis) and not any(
        n.op in _PRODUCTS for n in tiling.nodes
    ):
        room = min(room, _CACHED)
    wanted = max(length * min(room / max(most, 1), 0.5), length / _MOST_TILES, 1)
    sizes = [1 << power for power in range(int(math.log2(wanted)), length.bit_length() - 2)]
    sizes += [-(-length // count) for count in (4, 3, 2) if length / count >= wanted / 2]
    for rows in sorted(sizes):
        if rows >= aim.caution.get(loop.key, 1) and _is_quick(site, loop, math.ceil(length / rows)):
            if (height := rest + most * rows / length) >= site.profile.levels[site.node.time]:
                raise BlockedError
            return height, rows
    raise BlockedError("tiles would take much longer")


def _is_quick(site: Site, loop: Loop, count: int) -> bool:
    tiling, first = loop.tiling, loop.tiling.region.turns[0]
    library = next(iter(tiling.axis)).library
    speed, nodes = timing.SPEEDS[library], [n for n in loop.repeated if n.launch]
    weight = min((node.weight for node in tiling.region.nodes), default=1)
    launch = work = again = 0.0
    for node in nodes:
        times = node.weight / weight
        launch += node.launch * times
        if node in tiling.nodes or node.op == "kernel":
            work += node.work * times
            shared = sum(x.nbytes for x in node.inputs if x not in tiling.axis)
            again += (shared / speed.bytes + speed.view) * times * bool(node.work)
        else:
            again += node.work * times
    before = max(launch, work + again)
    launch += (len(tiling.sliced) + 2) * speed.view + len(loop.results) * speed.launch
    work += 2 * loop.result_bytes / speed.bytes * (library == "cupy")
    after = max(count * launch, work + count * again)
    runs = sum(
        t.weight
        for t in site.profile.graph.turns
        if t.statement is first.statement and not t.is_aside
    )
    return after - before <= max(0.6 * site.aim.spare_seconds / runs, 0.08 * before)
