"""Chooses the length of a tile: short enough for the aim, and long enough to be quick."""

import ast
import itertools
import math
import operator
from collections.abc import Container
from typing import Any

from ...code.emit import BlockedError, TooSlowError
from ...code.liveness import writes
from ...code.text import walk
from ...graph import Array, Visit
from ...ops import timing
from ...ops.backends import Speed, backend_of
from ...ops.table import row_of
from ..site import Site
from .axis import Tiling
from .order import Order

_MOST_TILES = 4096
_FEWEST_ROWS = 2  # one row would broadcast against an operand of any length
_FEWEST = 4
_FEW = 8  # more tiles than these save little more
_COUNTS = range(2, 10)  # where time allows only a few tiles, each further one counts
_CACHED = 1 << 20  # tiles of this size stay in a processor's cache, and in malloc's hands
_UNHIDDEN = 0.25  # of the launches, which the GPU's work otherwise hides
_LEFTOVERS = 1.3  # a tile's variables are still there while the next one's are made


def is_tiled(visit: Visit) -> bool:
    """Whether a statement is in a loop over slices, whoever wrote that."""
    return any(map(_slicing_ranges, visit.outwards()))


def need_no_tiles_yet(site: Site) -> None:
    """Raises if the high point is on tiles already. Only a budget warrants a loop in the user's."""
    ranges = {each for visit in site.node.visit.outwards() for each in _slicing_ranges(visit)}
    if not ranges:
        return
    statements = {visit.statement: visit for visit in site.first.visits}
    if ranges.difference(*map(_slicing_ranges, statements.values())):
        raise TooSlowError("smaller tiles would take longer")
    if site.aim.budget is None:
        raise BlockedError("the loop there already works on slices, and a shorter step needs less")


def _slicing_ranges(visit: Visit) -> set[str]:
    """Returns the ranges with a step by which a statement's own loops take slices."""
    found, statement = set(), visit.statement
    loops: list[tuple[Any, ast.AST]] = [(statement, statement)]
    loops += [(g, tree) for tree in visit.values for g in getattr(tree, "generators", ())]
    for loop, body in loops:
        match getattr(loop, "iter", None):
            case ast.Call(ast.Name("range"), [_, _, step]) if not _is_unit(step):
                if any(_is_slice_from(tree, writes(loop.target)) for tree in walk(body)):
                    found.add(ast.dump(loop.iter))
    return found


def _is_unit(step: ast.expr) -> bool:
    return ast.unparse(step) in ("1", "-1")


def _is_slice_from(tree: ast.AST, starts: Container[str]) -> bool:
    match tree:
        case ast.Slice(ast.Name(start), ast.expr()) | ast.Call(
            ast.Name("slice"), [ast.Name(start), _]
        ):
            return start in starts
    return False


def tile_size(site: Site, order: Order) -> tuple[float, int]:
    """Returns the high point that the statements would have, and the length of a tile."""
    aim, tiled, length = site.aim, _shrinking(order), order.tiling.length
    levels = site.profile.levels[order.first.start : order.visits[-1].end]
    rest = max(map(operator.sub, levels, tiled)) + order.result_bytes
    most = max(tiled) * _LEFTOVERS
    share = min(_room(site, order.tiling, rest) / max(most, 1), 0.5)
    wanted = max(length * share, length / _MOST_TILES, _FEWEST_ROWS)
    sizes = [1 << power for power in range(int(math.log2(wanted)), length.bit_length() - 2)]
    least = max(min(sizes, default=length / 4), wanted / 2)
    few = [_rounded_up(length / count) for count in _COUNTS if length / count >= least]
    even = [size for size in sizes if length % size == 0]  # of 8,192 rows, 1,024 and not 1,000
    sizes += [rows for rows in few if not any(rows < size < 1.1 * rows for size in even)]
    for rows in sorted(sizes):
        if rows >= aim.fewest_rows.get(length, 1) and _is_quick(site, order, rows):
            if (height := rest + most * rows / length) >= site.profile.levels[site.node.time]:
                raise BlockedError
            return height, rows
    raise TooSlowError("tiles would take much longer")


def _shrinking(order: Order) -> list[int]:
    """Returns, for each node, the live bytes that would shrink with the tiles."""
    tiling, region = order.tiling, order.tiling.region
    made = {x.buffer for x in tiling.axis if x.buffer.born >= region.start}
    workspaces = [node.workspace if node in tiling.nodes else 0 for node in region.nodes]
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


def _room(site: Site, tiling: Tiling, rest: int) -> float:
    """Returns the bytes that one tile's arrays may take, beside the `rest` that does not shrink."""
    aim = site.aim
    room = aim.tile_bytes if aim.budget is None or aim.budget <= rest else 0.9 * (aim.budget - rest)
    if aim.budget is None:  # it gains nothing by going lower than an earlier loop has
        settled = next((node for node in site.profile.summits if is_tiled(node.visit)), None)
        room = max(room, site.profile.levels[settled.time] - rest) if settled else room
    is_on_gpu = any(backend_of(x.library).is_gpu for x in tiling.axis)
    if is_on_gpu or any(row_of(node.op).uses_blas for node in tiling.nodes):
        return room
    return min(room, _CACHED)


def _rounded_up(number: float) -> int:
    """Rounds a number up to one digit, or to two if that adds over 10%. A power of two stays."""
    if math.log2(number).is_integer():
        return int(number)
    unit = 10 ** (len(str(int(number))) - 1)
    if math.ceil(number / unit) * unit > 1.1 * number:
        unit = max(unit // 10, 1)
    return int(math.ceil(number / unit) * unit)


def _is_quick(site: Site, order: Order, rows: int) -> bool:
    """Whether tiles of so many rows take little enough extra time, by the model."""
    tiling, backend = order.tiling, backend_of(next(iter(order.tiling.axis)).library)
    speed, (full, rest) = backend.speed, divmod(tiling.length, rows)
    count = full + bool(rest)
    launch, work, again = _seconds(order, speed)
    if backend.is_gpu and tiling.picked:  # each tile waits to learn how much its mask picks
        again += _UNHIDDEN * launch
    before = max(launch, work + again)
    launch += (len(tiling.sliced) + 2) * speed.view + len(order.results) * speed.launch
    if backend.is_gpu:  # each part of a result is copied into the whole
        work += 2 * order.result_bytes / speed.bytes
        for node in (n for n in tiling.nodes if n.combine and tiling.has_tiles(n.outputs)):
            work += full * timing.of_narrowing(node, rows / tiling.length)
            work += timing.of_narrowing(node, rest / tiling.length)
    after = max(count * launch, work + count * again)
    repeats = sum(t.weight for t in site.visits_of(order.first.statement) if not t.is_aside)
    spare = max(site.aim.spare_seconds, site.aim.grace if count <= _FEW else 0)
    share = 1 if count <= _FEWEST else 0.6  # smaller tiles leave time for other loops
    return after - before <= max(share * spare / repeats, 0.08 * before)


def _seconds(order: Order, speed: Speed) -> tuple[float, float, float]:
    """Returns the seconds of launches, of work that tiles share, and of work that each repeats."""
    tiling = order.tiling
    weight = min((node.weight for node in tiling.region.nodes), default=1)
    launch = work = again = 0.0
    for node in (node for node in order.repeated if node.launch):
        times = node.weight / weight
        launch += node.launch * times
        is_split = node in tiling.nodes or node.tree in tiling.reaching or node.op == "kernel"
        if not is_split:
            again += node.work * times
        elif node.work:
            work += node.work * times
            shared = sum(x.nbytes for x in node.inputs if x not in tiling.axis)
            runs = [_runs(x, tiling.axis[x]) for x in node.inputs if x in tiling.axis]
            again += (shared / speed.bytes + speed.view + max(runs, default=0) * speed.run) * times
    return launch, work, again


def _runs(x: Array, axis: int) -> int:
    """Returns how many separate stretches of memory one tile of an array takes up."""
    steps = zip(x.shape, x.strides, strict=True)
    return math.prod(length for length, step in steps if abs(step) > abs(x.strides[axis]))
