"""Says how a result's tiles become one array: joined after the loop, or filled into a new one."""

import ast
import enum
from collections.abc import Mapping
from typing import NamedTuple

from ...code.conditions import Condition, Need
from ...code.emit import piece
from ...code.liveness import mentions, reads, writes
from ...code.text import LOOPS, assigned_name
from ...graph import Array, Plain, Visit
from ...ops.backends import backend_of
from .. import guards, origins
from ..spelling import length_of, tuple_of
from .lengths import inputs_of, is_elementwise
from .order import Order, bound_by


class Allocation(NamedTuple):
    """The code that makes a result before its loop, and what must hold for it to be right."""

    code: str
    guards: list[Condition]


class NoTurn(enum.Enum):
    """What comes of a loop over tiles that has no turn, since its axis is empty."""

    RIGHT = enum.auto()
    RAISES = enum.auto()
    UNNOTICED = enum.auto()  # it may be wrong


def without_turns(order: Order, allocations: Mapping[Array, Allocation | None]) -> NoTurn:
    """`allocations` has the results that are filled, and None for those made in the first turn."""
    site, first = order.site, order.first
    is_joined = any(x not in allocations for x in order.results)
    if is_joined or site.is_top_level(first):  # there, the `del` after the loop raises
        return NoTurn.UNNOTICED if first.is_guarded else NoTurn.RAISES
    statements = [visit.statement for visit in order.visits]
    others = order.assigned - order.scraps - order.named.keys()
    read_later = set[str]().union(*map(site.reads, order.after))
    is_needed = any(
        n in read_later or site.liveness(first).is_needed(n, statements) for n in others
    )
    if is_needed or order.tiling.partial:
        return NoTurn.UNNOTICED
    if all(allocations.values()):
        return NoTurn.RIGHT
    is_in_a_loop = any(isinstance(o, LOOPS) for _, o, _ in first.text.around(first.statement))
    binders = (site.names(first).assignments(name) for name in order.named)
    may_be_bound = is_in_a_loop or any(each[1:] for each in binders) or first.is_guarded
    may_be_bound |= not first.before.keys().isdisjoint(order.named)
    return NoTurn.UNNOTICED if may_be_bound else NoTurn.RAISES


def may_be_masked(order: Order) -> bool:
    """Whether a tile may be a masked array, with no guard above the loop that could tell."""
    hidden = guards.hidden_inputs(order.tiling.region.nodes, order.first.frame)
    return any(backend_of(x.library).has_lookalikes for x in hidden)


def has_loop(order: Order) -> bool:
    """Whether a tile may come out of a loop, which may have no turn and then leave anything.

    It cannot come out of one of these statements that assigns nothing but its counter.
    """
    for node in (node for node in order.tiling.region.nodes if node.op == "loop"):
        loop = node.visit.statement
        if not (
            node.visit in order.visits and isinstance(loop, ast.For) and node.tree is loop.iter
        ):
            return True
        others = (reads(visit.statement) for visit in order.visits if visit is not node.visit)
        counters = writes(loop.target)
        if bound_by(node.visit) - counters or counters & set(order.named).union(*others):
            return True
    return False


def is_small(order: Order, x: Array) -> bool:
    """Whether there is room for a result twice: in its parts, and joined."""
    return x in order.tiling.picked or x.nbytes <= order.site.aim.tile_bytes / 2


def can_be_joined(order: Order, x: Array) -> bool:
    if x in order.tiling.picked:
        return True
    # A kept part may be cut from the block that a named tile has left, which is then stuck.
    if order.site.aim.budget and backend_of(x.library).is_gpu and order.visits[1:]:
        return False
    return (
        is_small(order, x) and _is_in_c_order(x) and not (may_be_masked(order) or has_loop(order))
    )


def is_final(order: Order, visit: Visit, x: Array) -> bool:
    """Whether nothing writes into a tile after this statement, so that it can be stored there."""
    later = (node for node in order.repeated if node.time >= visit.end)
    return not any(node.writes and node.writes.buffer is x.buffer for node in later)


def sole_maker(order: Order, name: str) -> Visit | None:
    """Returns the assignment of a result, if no other statement in the loop has to do with it."""
    users = [visit for visit in order.inside if name in _mentioned_in_the_loop(order, visit)]
    if users[1:] or users[0] in order.after or assigned_name(users[0].statement) != name:
        return None
    return users[0] if is_final(order, users[0], order.named[name]) else None


def _mentioned_in_the_loop(order: Order, visit: Visit) -> set[str]:
    trees = order.ends_in(visit) if visit in order.after else [visit.statement]
    return set().union(*map(mentions, trees))


def _is_in_c_order(x: Array) -> bool:
    steps = [step for step, length in zip(x.strides, x.shape, strict=True) if length > 1]
    return steps == sorted(steps, reverse=True)


def allocation(order: Order, x: Array, length: str) -> Allocation | None:
    """Returns how to make a result before its first tile, if the inputs give its shape and dtype.

    `length` is the code for the length of the tiled axis.
    """
    site, first, inputs = order.site, order.first, inputs_of(order)
    arrays = guards.arrays_in(inputs)
    if not (_is_in_c_order(x) and _do_inputs_fix_the_dtype(order, x)):
        return None
    xp, sources = site.alias(first, x.library), [_sources(order, x, i) for i in range(x.ndim)]
    alike = next((code for code, y in arrays.items() if y.dtype == x.dtype), "")
    dtype, terms = f"{alike}.dtype" if alike else f'"{x.dtype}"', guards.dtypes(site, first, inputs)
    numbers = [path for path, n in inputs.items() if type(n) is Plain and _is_operand(order, n)]
    unproved = [path for path in numbers if not origins.is_number(site, first, path)]
    if (numbers and x.dtype.kind in "iu") or (unproved and not alike):
        return None  # a number of another kind would give tiles that are silently converted
    terms += [Need.NOT_WIDENED.of(alike, ", ".join(unproved), xp=xp)] if unproved else []
    sources[order.tiling.axis[x]] = [length]
    shaped = (
        code
        for code, y in arrays.items()
        if y.ndim == x.ndim and all(length_of(code, i) in own for i, own in enumerate(sources))
    )
    if not all(sources):
        return None
    like = next(shaped, "")
    if backend_of(x.library).keeps_layout:  # so the order of a result's axes is its operands'
        if [*arrays] == [like] == [alike] and is_elementwise(order):
            return Allocation(f"{xp}.empty_like({like})", terms)
        if x.ndim > 1:
            return None
        like = ""
    if like:
        terms += [] if is_elementwise(order) else guards.ranks({like: arrays[like]})
        return Allocation(f"{xp}.empty({like}.shape, {dtype})", terms)
    shape = tuple_of([own[0] for own in sources]) if x.ndim > 1 else length
    return Allocation(f"{xp}.empty({shape}, {dtype})", terms + guards.ranks(arrays))


def _is_operand(order: Order, number: Plain) -> bool:
    """Whether a number may be computed with. One that only gives a length or an axis is not."""
    nodes = order.tiling.region.nodes
    others = (n for node in nodes for n in (*node.settings, *(n for n, _ in node.extents)))
    is_used = any(number in node.numbers for node in nodes)
    return isinstance(number.value, int | float) and (is_used or number not in others)


def _do_inputs_fix_the_dtype(order: Order, x: Array) -> bool:
    """Whether guards on the loop's inputs would fix a result's dtype, and hold in every run."""
    region, first, given = order.tiling.region, order.first, inputs_of(order).values()
    if x.is_doubtful or any(node.op in ("loop", "opaque", "branch") for node in region.nodes):
        return False
    called = (node for node in region.nodes if not region.is_own(node))
    if any(n.born < first.number and n not in given for node in called for n in node.numbers):
        return False
    if guards.hidden_inputs(region.nodes, first.frame):
        return False
    own, *other_cells = order.site.inputs_in_each_run(order.visits)
    return not other_cells and all(len({y.dtype for y in each}) == 1 for each in own.arrays)


def _sources(order: Order, x: Array, axis: int) -> list[str]:
    """Returns code for each input's length that reaches an axis unchanged, but for broadcasting."""
    region, pending, found = order.tiling.region, [(x, axis)], []
    for y, along in pending:
        if (node := y.node) is None or region.is_outside(y) or y not in node.outputs:
            continue
        if node.op == "load" and region.is_input(y):
            found += [] if reads(y.tree) & order.bound - order.carried else [(y.tree, along)]
            continue
        label = node.axes[len(node.inputs) + node.outputs.index(y)][along] if node.axes else None
        if label is None or any(own == label for _, own in node.extents):
            continue
        for z, labels in zip(node.inputs, node.axes, strict=False):
            place = (z, labels.index(label)) if label in labels else None
            if place and place not in pending and z.shape[place[1]] == y.shape[along]:
                pending.append(place)
    return [length_of(piece(order.text, tree), along) for tree, along in found]
