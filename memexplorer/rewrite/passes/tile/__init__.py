"""Runs statements on a part of one axis at a time.

This file chooses the statements and the axis. `axis.py` follows the axis through them, `order.py`
sorts them around the loop, and `sizing.py` chooses the length of a tile. `loop.py` writes the code
into a `Draft`, with `results.py` for the arrays that come out and `totals.py` for the reductions.

Before:
    d = np.sqrt(((a[:, None] - b[None]) ** 2).sum(-1))
    nearest = np.argsort(d, axis=1)[:, :k]

After:
    nearest = []
    for start in range(0, len(a), 16):  # 16 rows at a time, to save memory
        rows = slice(start, start + 16)
        d = np.sqrt(((a[rows, None] - b[None]) ** 2).sum(-1))
        nearest.append(np.argsort(d, axis=1)[:, :k].copy())
    del d, rows, start
    nearest = np.concatenate(nearest)
"""

import ast
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...code.emit import BlockedError, TooSlowError
from ...code.text import assigned_name, walk
from ...graph import Array, Visit
from ...ops.table import row_of
from ..change import Change
from ..repeats import with_parallels
from ..site import Site
from ..steps import is_pure, value_of, visits_above
from . import loop
from .axis import Tiling
from .order import Order, bound_by
from .region import Region
from .sizing import need_no_tiles_yet, tile_size

_MOST_OFFERED = 2  # changes for each block of statements
_MOST_ENDS = 4  # first statements to try for a loop, and as many last ones
_MOST_STATEMENTS = 120  # on each side of the high point
_REPEATABLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Delete, ast.For)


class _Candidate(NamedTuple):
    """One way to tile some statements. The lowest `rank` is the best."""

    rank: tuple[float, ...]
    order: Order
    rows: int


def changes(site: Site) -> Iterator[Change]:
    need_no_tiles_yet(site)
    stretches = (
        options for visit in site.node.visit.outwards() for options in _stretches(site, visit)
    )
    candidates = functools.cache(lambda visits: list(_candidates(site, list(visits))))
    usable = (next(filter(candidates, map(tuple, options)), None) for options in stretches)
    found = [each for visits in dict.fromkeys(usable) if visits for each in candidates(visits)]
    by_block: dict[Visit, list[_Candidate]] = {}
    for candidate in sorted(found, key=lambda candidate: candidate.rank):
        by_block.setdefault(candidate.order.first.block[0], []).append(candidate)
    for _, order, rows in (c for best in by_block.values() for c in _offered(best)):
        with site.trying():
            yield loop.change(order, rows)


def _offered(ranked: list[_Candidate]) -> list[_Candidate]:
    """Returns the best few, and the best that splits no sum, as the others may be choices."""
    exact = [candidate for candidate in ranked if not candidate.order.tiling.reordered]
    best = ranked[:_MOST_OFFERED]
    return best + [candidate for candidate in exact[:1] if candidate not in best]


def _candidates(site: Site, visits: list[Visit]) -> Iterator[_Candidate]:
    """Yields a way to tile some statements for each axis that allows one."""
    region, levels, block = Region(site, visits), site.profile.levels, visits[0].block
    site.work += len(region.nodes)
    for seed, axis in _seeds(site, region):
        try:
            order = Order(site, _tiling(site, region, seed, axis))
            height, rows = tile_size(site, order)
        except BlockedError as error:
            if axis == 0 or isinstance(error, TooSlowError):
                site.refuse(error)
            continue
        # A longer stretch is better if it takes in the high points around it.
        before = levels[block[0].start : order.first.start]
        after = levels[order.visits[-1].end : block[-1].end]
        heights = (max([height, *before, *after]), height)
        steps = (max(each, site.aim.budget or 0) // site.aim.tile_bytes for each in heights)
        yield _Candidate((*steps, len(order.visits)), order, rows)
        if axis == 0 and rows * 8 <= order.tiling.length:
            return


def _tiling(site: Site, region: Region, seed: Array, axis: int) -> Tiling:
    """Returns the tiling of an axis, without the statements at either end that lack the axis."""
    tiling, visits = Tiling(region, seed, axis), region.visits
    used = [index for index, visit in enumerate(visits) if tiling.trees(visit)] or [0]
    deletions = itertools.takewhile(_is_deletion, visits[used[-1] + 1 :])
    if (visits := _with_totals([*visits[used[0] : used[-1] + 1], *deletions])) == region.visits:
        return tiling
    if not visits[0].start <= site.node.time < visits[-1].end:
        raise BlockedError
    return Tiling(Region(site, visits), seed, axis)


def _with_totals(visits: list[Visit]) -> list[Visit]:
    """Returns the statements, with each `total = 0` just above that a loop among them adds to."""
    bound = set().union(*(bound_by(visit) for visit in visits if visit.inner))

    def is_start(visit: Visit) -> bool:
        value = value_of(visit.statement)
        return assigned_name(visit.statement) in bound and isinstance(value, ast.Constant)

    above = itertools.takewhile(is_start, reversed(visits_above(visits[0])))
    return [*list(above)[::-1], *visits]


def _can_repeat(visit: Visit) -> bool:
    """Whether a statement is of a kind that can stand in a loop over tiles."""
    inside = (node for node in walk(visit.statement) if isinstance(node, ast.stmt))
    return isinstance(visit.statement, ast.FunctionDef) or all(
        isinstance(node, _REPEATABLE) for node in inside
    )


def _stretches(site: Site, visit: Visit) -> Iterator[list[list[Visit]]]:
    """Yields runs of statements around one, from where large arrays are made to their last use.

    Each comes twice: with the lines that are parallel to its first and last, and as it is.
    """
    if not (block := visit.block) or not _may_end(visit):
        return
    here = block.index(visit)
    low, high = _widest(site, block, here)
    least, times = (
        site.profile.levels[site.node.time] // 64,
        range(block[low].start, block[high].end),
    )
    large = {b for b in site.graph.buffers if b.size > least and b.born in times}

    def makes(other: Visit) -> bool:
        return any(other.start <= buffer.born < other.end for buffer in large)

    def uses(other: Visit) -> bool:
        return any(x.buffer in large for node in site.nodes([other]) for x in node.inputs)

    firsts = [here, *(i for i in reversed(range(low, here)) if makes(block[i]))]
    lasts = [here, *(i for i in range(here + 1, high + 1) if uses(block[i]))]
    for first, end in itertools.product(_some(firsts), _some(lasts)):
        even = with_parallels(site, block, first, low), with_parallels(site, block, end, high)
        yield [
            [*block[a : b + 1], *itertools.takewhile(_is_deletion, block[b + 1 :])]
            for a, b in (even, (first, end))
        ]


def _may_end(visit: Visit) -> bool:
    return _can_repeat(visit) or isinstance(visit.statement, ast.Return)


def _widest(site: Site, block: list[Visit], here: int) -> tuple[int, int]:
    """Returns the places of the first and the last statement that a loop around one might hold."""

    def is_plain(visit: Visit) -> bool:
        return _can_repeat(visit) and all(n.writes or is_pure(n, 0) for n in site.nodes([visit]))

    low = high = here
    while low and here - low < _MOST_STATEMENTS and is_plain(block[low - 1]):
        low -= 1
    last = min(len(block) - 1, here + _MOST_STATEMENTS)
    while high < last and is_plain(block[high]) and _may_end(block[high + 1]):
        high += 1
    return low, high


def _is_deletion(visit: Visit) -> bool:
    return isinstance(visit.statement, ast.Delete)


def _some(places: list[int]) -> list[int]:
    """Returns the nearest few of some places, and the farthest."""
    return places if len(places) <= _MOST_ENDS else [*places[: _MOST_ENDS - 2], *places[-2:]]


def _seeds(site: Site, region: Region) -> Iterator[tuple[Array, int]]:
    """Yields the axes of the largest array that the statements have made by the high point."""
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
        if node.combine == "histogram" and largest.node and row_of(largest.node.op).flattens:
            largest = largest.node.inputs[0]
    if largest:
        yield from ((largest, axis) for axis, length in enumerate(largest.shape) if length >= 8)
