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
            nearest = np.empty_like(part, shape=(len(a), *part.shape[1:]))
        nearest[rows] = part
    del d, part, rows, start
"""

import ast
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from ..code.emit import BlockedError, TooSlowError
from ..code.text import assigned_name, walk
from ..graph import Array, Visit
from ..ops.backends import backend_of
from . import loop
from .axis import FLATTENING, Tiling
from .change import Change
from .order import Order, bound_by
from .region import Region
from .site import Site, is_pure

_MOST_OFFERED, _MOST_ENDS, _MOST_STATEMENTS, _MOST_TILES = 2, 4, 120, 4096
# Tiles of this size stay in a processor's cache, and malloc does not give them back to the system.
_CACHED, _PRODUCTS = 1 << 20, ("matmul", "dot", "tensordot")
_REPEATABLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Delete, ast.For)
_FEWEST = 2  # one row would broadcast against an operand of any length
_FEW = 8  # more tiles than these save little more
_COUNTS = range(2, 10)  # where time allows only a few tiles, each further one counts
_UNHIDDEN = 0.25  # of the launches, which the GPU's work otherwise hides
_LEFTOVERS = 1.3  # a tile's variables are still there while the next one's are made


class _Candidate(NamedTuple):
    rank: tuple[float, ...]
    order: Order
    rows: int


def changes(site: Site) -> Iterator[Change]:
    if is_tiled(site.node.visit):
        site.refuse(TooSlowError("smaller tiles would take longer"))
        return
    stretches = (
        visits for visit in site.node.visit.outwards() for visits in _stretches(site, visit)
    )
    found = [candidate for visits in stretches for candidate in _candidates(site, visits)]
    by_block: dict[Visit, list[_Candidate]] = {}
    for candidate in sorted(found, key=lambda candidate: candidate.rank):
        by_block.setdefault(candidate.order.first.block[0], []).append(candidate)
    for _, order, rows in (c for best in by_block.values() for c in best[:_MOST_OFFERED]):
        with site.trying():
            yield loop.change(order, rows)


def _candidates(site: Site, visits: list[Visit]) -> Iterator[_Candidate]:
    region, levels, block = Region(site, visits), site.profile.levels, visits[0].block
    site.work += len(region.nodes)
    for seed, axis in _seeds(site, region):
        try:
            order = Order(site, _tiling(site, region, seed, axis))
            height, rows = _size(site, order)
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
    """Statements at either end that have no part in it are left alone."""
    tiling, visits = Tiling(region, seed, axis), region.visits
    used = [index for index, visit in enumerate(visits) if tiling.trees(visit)] or [0]
    deletions = itertools.takewhile(_is_deletion, visits[used[-1] + 1 :])
    if (visits := _with_totals([*visits[used[0] : used[-1] + 1], *deletions])) == region.visits:
        return tiling
    if not visits[0].start <= site.node.time < visits[-1].end:
        raise BlockedError
    return Tiling(Region(site, visits), seed, axis)


def _with_totals(visits: list[Visit]) -> list[Visit]:
    """With the `total = 0` just above them, if a loop among them adds to that."""
    block, bound = (
        visits[0].block,
        set().union(*(bound_by(visit) for visit in visits if visit.inner)),
    )

    def is_start(visit: Visit) -> bool:
        value = getattr(visit.statement, "value", None)
        return assigned_name(visit.statement) in bound and isinstance(value, ast.Constant)

    above = itertools.takewhile(is_start, reversed(block[: block.index(visits[0])]))
    return [*list(above)[::-1], *visits]


def _can_repeat(visit: Visit) -> bool:
    """Whether a statement is of a kind that can stand in a loop over tiles."""
    inside = (node for node in walk(visit.statement) if isinstance(node, ast.stmt))
    return isinstance(visit.statement, ast.FunctionDef) or all(
        isinstance(node, _REPEATABLE) for node in inside
    )


def is_tiled(visit: Visit) -> bool:
    """Whether a statement runs on tiles already: its loop takes strides, as ours do."""
    for tree in (tree for other in visit.outwards() for tree in other.values):
        match tree:
            case ast.Call(ast.Name("range"), [_, ast.BoolOp(), _]):
                return True
    return False


def _stretches(site: Site, visit: Visit) -> Iterator[list[Visit]]:
    """Runs of statements around one: from where large arrays are made to where they are used up."""

    def may_end(other: Visit) -> bool:
        return _can_repeat(other) or isinstance(other.statement, ast.Return)

    def is_plain(other: Visit) -> bool:
        return _can_repeat(other) and all(n.writes or is_pure(n, 0) for n in site.nodes([other]))

    if not (block := visit.block) or not may_end(visit):
        return
    here = low = high = block.index(visit)
    while low and here - low < _MOST_STATEMENTS and is_plain(block[low - 1]):
        low -= 1
    last = min(len(block) - 1, here + _MOST_STATEMENTS)
    while high < last and is_plain(block[high]) and may_end(block[high + 1]):
        high += 1
    least, times = (
        site.profile.levels[site.node.time] // 64,
        range(block[low].start, block[high].end),
    )
    large = {b for b in site.profile.graph.buffers if b.size > least and b.born in times}
    firsts, lasts = {here}, {here}
    for index, other in enumerate(block[low : high + 1], low):
        if index < here and any(other.start <= b.born < other.end for b in large):
            firsts.add(index)
        if index > here and any(x.buffer in large for n in site.nodes([other]) for x in n.inputs):
            lasts.add(index)
    for first, end in itertools.product(_some(sorted(firsts, reverse=True)), _some(sorted(lasts))):
        deletions = itertools.takewhile(_is_deletion, block[end + 1 :])
        yield [*block[first : end + 1], *deletions]


def _is_deletion(visit: Visit) -> bool:
    return isinstance(visit.statement, ast.Delete)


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
        if node.combine == "histogram" and largest.node and largest.node.op in FLATTENING:
            largest = largest.node.inputs[0]
    if largest:
        yield from ((largest, axis) for axis, length in enumerate(largest.shape) if length >= 8)


def _shrinking(order: Order) -> list[int]:
    """At each node, the live bytes that would shrink with the tiles."""
    tiling, region = order.tiling, order.tiling.region
    made = {x.buffer for x in tiling.axis if x.buffer.born >= region.start}
    workspaces = [node.workspace * (node in tiling.nodes) for node in region.nodes]
    if not any(b.size for b in made - {x.buffer for x in order.results}) and not any(workspaces):
        raise BlockedError  # there is nothing but the results
    changes = [0] * (len(region.nodes) + 1)
    for buffer in made - {x.buffer for x in tiling.whole.values()}:
        size = buffer.size * buffer.copies
        changes[buffer.born - region.start] += size
        changes[min(buffer.last + 1 - region.start, len(region.nodes))] -= size
    for node in (node for node in region.nodes if node in tiling.nodes):
        changes[node.time + 1 - region.start] += node.plan
    return list(map(operator.add, itertools.accumulate(changes), workspaces))


def _size(site: Site, order: Order) -> tuple[float, int]:
    """The high point that the statements would have, and the length of a tile."""
    tiling, aim, tiled = order.tiling, site.aim, _shrinking(order)
    levels = site.profile.levels[order.first.start : order.visits[-1].end]
    rest = max(map(operator.sub, levels, tiled)) + order.result_bytes
    most, length = max(tiled) * _LEFTOVERS, tiling.length
    room = aim.tile_bytes if aim.budget is None or aim.budget <= rest else 0.9 * (aim.budget - rest)
    if aim.budget is None:  # it gains nothing by going lower than an earlier loop has
        settled = next((node for node in site.profile.summits if is_tiled(node.visit)), None)
        room = max(room, site.profile.levels[settled.time] - rest) if settled else room
    has_products = any(node.op in _PRODUCTS for node in tiling.nodes)
    if all(x.library == "numpy" for x in tiling.axis) and not has_products:
        room = min(room, _CACHED)
    wanted = max(length * min(room / max(most, 1), 0.5), length / _MOST_TILES, _FEWEST)
    sizes = [1 << power for power in range(int(math.log2(wanted)), length.bit_length() - 2)]
    least = max(min(sizes, default=length / 4), wanted / 2)
    sizes += [_rounded_up(length / count) for count in _COUNTS if length / count >= least]
    for rows in sorted(sizes):
        if rows >= aim.caution.get(length, 1) and _is_quick(site, order, -(-length // rows)):
            if (height := rest + most * rows / length) >= site.profile.levels[site.node.time]:
                raise BlockedError
            return height, rows
    raise TooSlowError("tiles would take much longer")


def _rounded_up(number: float) -> int:
    """To three digits, which read better; unless it is a power of two."""
    if math.log2(number).is_integer():
        return int(number)
    unit = 10 ** max(len(str(int(number))) - 3, 0)
    return int(math.ceil(number / unit) * unit)


def _is_quick(site: Site, order: Order, count: int) -> bool:
    """Whether so many tiles take little enough extra time, by the model."""
    tiling, library = order.tiling, next(iter(order.tiling.axis)).library
    speed = backend_of(library).speed
    weight = min((node.weight for node in tiling.region.nodes), default=1)
    launch = work = again = 0.0  # the last is the work that each tile repeats
    for node in (node for node in order.repeated if node.launch):
        times = node.weight / weight
        launch += node.launch * times
        if node in tiling.nodes or node.tree in tiling.reaching or node.op == "kernel":
            work += node.work * times
            shared = sum(x.nbytes for x in node.inputs if x not in tiling.axis)
            runs = max(
                (_runs(x, tiling.axis[x]) for x in node.inputs if x in tiling.axis), default=0
            )
            again += (
                (shared / speed.bytes + speed.view + runs * speed.run) * times * bool(node.work)
            )
        else:
            again += node.work * times
    if library == "cupy" and tiling.picked:  # each tile waits to learn how much its mask picks
        again += _UNHIDDEN * launch
    before = max(launch, work + again)
    launch += (len(tiling.sliced) + 2) * speed.view + len(order.results) * speed.launch
    work += 2 * order.result_bytes / speed.bytes * (library == "cupy")
    after = max(count * launch, work + count * again)
    visits = (
        visit for visit in site.profile.graph.visits if visit.statement is order.first.statement
    )
    repeats = sum(visit.weight for visit in visits if not visit.is_aside)
    spare = max(site.aim.spare_seconds, site.aim.grace * (count <= _FEW))
    return after - before <= max(0.6 * spare / repeats, 0.08 * before)


def _runs(x: Array, axis: int) -> int:
    """The separate stretches of memory that one tile of an array takes up."""
    steps = zip(x.shape, x.strides, strict=True)
    return math.prod(length for length, step in steps if abs(step) > abs(x.strides[axis]))
