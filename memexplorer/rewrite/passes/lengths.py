"""The conditions under which a loop over tiles is right: above all, that the lengths agree."""

import ast

from ..code.assertion import conditions_of, is_guard
from ..code.emit import BlockedError, operand, piece
from ..code.liveness import reads
from ..code.text import is_path
from ..graph import Array, Visit
from ..ops.table import ELEMENTWISE
from . import guards
from .order import Order, bound_by
from .site import with_inner


def plus(number: int) -> str:
    return f" {'+' if number > 0 else '-'} {abs(number)}" if number else ""


def length_of(code: str, axis: int) -> str:
    return f"{operand(code)}.shape[{axis}]" if axis else f"len({code})"


def lifted(order: Order) -> list[Visit]:
    """Earlier `assert`s among the statements, which can join the loop's own."""
    bound = set().union(*map(bound_by, order.visits))
    return [t for t in order.ahead if is_guard(t.statement) and not reads(t.statement) & bound]


def _sizes(order: Order, arrays: dict[str, Array]) -> tuple[list[str], dict[str, Array]]:
    """That the sliced arrays have one length; and the arrays whose rank must be stated."""
    tiling, lengths = order.tiling, order.lengths()
    eyes = (pair for pair in tiling.diagonals.items() if not pair[1].inputs)
    sides = (call.args[0] for call, node in eyes if not tiling.follows(node.numbers[0]))
    counts = [*tiling.counts, *sides]
    if any(reads(count) & set().union(*map(bound_by, order.visits)) for count in counts):
        raise BlockedError
    if not lengths:
        if counts:
            raise BlockedError
        return [], arrays
    ((main, axis), leader), *others = lengths.items()
    if all((x.shape, along) == (leader.shape, axis) for (_, along), x in others):
        alike = [path for (path, _), _ in others]
        found = [f"{path}.shape == {main}.shape" for path in alike]
        is_mapped = all(n.op in ("load", "kernel", "copyto", *ELEMENTWISE) for n in tiling.nodes)
        is_any_rank = (
            is_mapped and not (axis or tiling.reaching) and arrays.keys() == {main, *alike}
        )
        ranked = {} if is_any_rank else {p: x for p, x in arrays.items() if p not in alike}
    else:
        found, ranked = [], arrays
        for (path, along), x in others:
            more = plus(x.shape[along] - leader.shape[axis])
            found.append(f"{length_of(path, along)} == {length_of(main, axis)}{more}")
    found += [f"{piece(order.text, n)} == {length_of(main, axis)}" for n in counts]
    return found, ranked


def _sequences(order: Order) -> list[str]:
    """The variables that each tile loops over. One tile uses up an iterator, which has no `len`."""
    iterated = order.site.profile.graph.iterated
    values = (pair for t in order.inside for each in with_inner(t) for pair in each.values.items())
    paths = (tree for tree, x in values if id(x) in iterated and type(x) is not Array)
    return [piece(order.text, tree) for tree in paths if is_path(tree)]


def conditions(order: Order, *, is_joined: bool) -> list[str]:
    site, tiling, first = order.site, order.tiling, order.first
    within = [visit.statement for visit in order.visits if visit not in order.after]
    inputs = guards.inputs_of(order.visits, [*within, *order.ends])
    arrays = guards.arrays_in(inputs)
    found, ranked = _sizes(order, arrays)
    own = set().union(*map(bound_by, order.visits)) - order.carried
    found = [guard for guard in found if not reads(ast.parse(guard)) & own]
    written = {n.writes.buffer for n in tiling.nodes if n.writes}
    targets = {path: x for path, x in arrays.items() if x.buffer in written}
    shared = guards.of_callees(site, order.visits)
    found += guards.apart(site, first, targets, guards.arrays_in(shared) | arrays)
    is_lent = not all(site.is_private(first, *target) for target in targets.items())
    if is_lent and guards.hidden_inputs(tiling.region.nodes, first.frame):
        raise BlockedError("a function there may read the array that is written")
    if any(node.combine not in ("max", "min", "any", "all") for node in tiling.partial.values()):
        found += guards.dtypes(site, first, arrays)
        found += guards.options(site, first, shared | inputs)
    inputs, ranked = shared | inputs, ranked | guards.arrays_in(shared)
    if any(node.op == "branch" for node in tiling.region.nodes):
        ranked = guards.arrays_in(inputs)
        found += guards.dtypes(site, first, ranked)
    scalars = guards.scalars(site, first, inputs)
    if is_joined or any([tiling.partial, tiling.picked, tiling.diagonals, tiling.reaching]):
        found += scalars
    else:  # an index of another kind would give a part that fails to fit into the result
        found += [guard for guard in scalars if not guard.startswith("type(")]
    if any(len(node.inputs) > 1 for node in tiling.partial.values()):  # masks' products are masks
        found += guards.dtypes(site, first, arrays, by_kind=True)
    if any(node.op in ("select", "scatter") for node in tiling.nodes):
        found += [f'{path}.dtype == "bool"' for path, x in arrays.items() if x.dtype == bool]
    found += [f"len({path}) > 0" for path in _sequences(order) if not reads(ast.parse(path)) & own]
    found += [f"{name} {'is' if x is None else '=='} {x!r}" for name, x in tiling.fixed.items()]
    earlier = (each for t in lifted(order) for each in conditions_of(order.text, t.statement))
    return [*guards.plain_types(site, first, inputs), *earlier, *guards.ranks(ranked), *found]
