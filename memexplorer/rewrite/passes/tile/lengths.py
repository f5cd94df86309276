"""The conditions under which a loop over tiles is right: above all, that the lengths agree."""

import ast
from typing import Any

from ...code.conditions import Condition, Need
from ...code.emit import BlockedError, piece
from ...code.liveness import reads
from ...code.text import is_path
from ...graph import Array, Node, Visit
from ...ops.table import ELEMENTWISE
from .. import guards
from ..ownership import is_private
from ..spelling import length_of
from ..steps import elements, with_inner
from .order import Order


def plus(number: int) -> str:
    """Returns code that adds a number to what stands before it, such as ` - 2`."""
    return f" {'+' if number > 0 else '-'} {abs(number)}" if number else ""


def lifted(order: Order) -> list[Visit]:
    """Returns our earlier `assert`s among the statements that can join the loop's own."""
    ours = (visit for visit in order.ahead if order.site.asserts.terms_of(visit.statement))
    return [visit for visit in ours if not reads(visit.statement) & order.bound]


def _sizes(order: Order, arrays: dict[str, Array]) -> tuple[list[Condition], dict[str, Array]]:
    """Returns conditions that sliced arrays are equally long, and the arrays whose rank matters."""
    lengths, counts = order.lengths(), _counts(order)
    if not lengths:
        if counts:
            raise BlockedError
        return [], arrays
    ((main, axis), leader), *others = lengths.items()
    if all((x.shape, along) == (leader.shape, axis) for (_, along), x in others):
        alike = [path for (path, _), _ in others]
        found = [Need.SAME_SHAPE.of(path, main) for path in alike]
        is_any_rank = not axis and is_elementwise(order) and arrays.keys() == {main, *alike}
        ranked = {} if is_any_rank else {p: x for p, x in arrays.items() if p not in alike}
    else:
        found, ranked = [], arrays
        for (path, along), x in others:
            more = plus(x.shape[along] - leader.shape[axis])
            found.append(Need.SAME_LENGTH.of(length_of(path, along), length_of(main, axis) + more))
    found += [_need_of(n).of(piece(order.text, n), length_of(main, axis)) for n in counts]
    return found, ranked


def _need_of(count: ast.expr) -> Need:
    match count:
        case ast.Call(ast.Name("len")) | ast.Subscript(ast.Attribute(attr="shape")):
            return Need.SAME_LENGTH
    return Need.LENGTH


def _counts(order: Order) -> list[ast.expr]:
    """Returns the arguments that have to equal the length of the axis."""
    tiling = order.tiling
    eyes = (pair for pair in tiling.diagonals.items() if not pair[1].inputs)
    sides = (call.args[0] for call, node in eyes if not tiling.follows(node.numbers[0]))
    counts = [*tiling.counts, *sides]
    if any(reads(count) & order.bound for count in counts):
        raise BlockedError
    return counts


def is_elementwise(order: Order) -> bool:
    ops = {node.op for node in order.tiling.nodes} - {"load", "kernel", "copyto"}
    return ops <= ELEMENTWISE and not order.tiling.reaching


def _sequences(order: Order) -> list[str]:
    """Returns the variables that each tile loops over. The first would use up an iterator."""
    iterated = order.site.graph.iterated
    values = (pair for t in order.inside for each in with_inner(t) for pair in each.values.items())
    paths = (tree for tree, x in values if id(x) in iterated and type(x) is not Array)
    return [piece(order.text, tree) for tree in paths if is_path(tree)]


def inputs_of(order: Order) -> dict[str, Any]:
    """Returns the arrays and numbers that a loop and its callees take from earlier variables."""
    return guards.of_callees(order.site, order.visits) | _own_inputs(order)


def _own_inputs(order: Order) -> dict[str, Any]:
    within = [visit.statement for visit in order.visits if visit not in order.after]
    return guards.inputs_of(order.visits, [*within, *order.ends])


def conditions(order: Order, *, is_joined: bool) -> list[Condition]:
    """Returns the guards of a loop. `is_joined` says that it joins the tiles of a result."""
    site, tiling, first = order.site, order.tiling, order.first
    inputs = _own_inputs(order)
    arrays, shared = guards.arrays_in(inputs), guards.of_callees(site, order.visits)
    inputs, own = shared | inputs, order.bound - order.carried
    found, ranked = _sizes(order, arrays)
    found = [guard for guard in found if not reads(guard.tree) & own]
    found += _apart(order, arrays, guards.arrays_in(shared))
    if any(node.combine not in ("max", "min", "any", "all") for node in tiling.partial.values()):
        found += guards.dtypes(site, first, arrays)
        found += guards.options(site, first, inputs)
    ranked = ranked | guards.arrays_in(shared)
    if any(node.op == "branch" for node in tiling.region.nodes):
        ranked = guards.arrays_in(inputs)
        found += guards.dtypes(site, first, ranked)
    # In a plain loop, an index of another kind gives a part that fails to fit into the result.
    is_joined &= any(map(_has_an_index, tiling.region.nodes))
    is_plain = not any(
        [is_joined, tiling.partial, tiling.picked, tiling.diagonals, tiling.reaching]
    )
    found += guards.scalars(site, first, inputs, with_indexes=not is_plain)
    found += _masks(order, arrays)
    sequences = (path for path in _sequences(order) if not reads(ast.parse(path)) & own)
    found += [Need.MORE_THAN.of(f"len({path})", 0) for path in sequences]
    found += [guards.equals(name, value) for name, value in tiling.fixed.items()]
    earlier = site.asserts.conditions_in(*(visit.statement for visit in lifted(order)))
    return [*guards.plain_types(site, first, inputs), *earlier, *guards.ranks(ranked), *found]


def _has_an_index(node: Node) -> bool:
    """Whether a subscript has a variable other than as the end of a slice."""
    items = elements(node.tree.slice) if isinstance(node.tree, ast.Subscript) else ()
    return any(reads(item) for item in items if not isinstance(item, ast.Slice))


def _apart(order: Order, arrays: dict[str, Array], shared: dict[str, Array]) -> list[Condition]:
    """Returns conditions that the arrays which the loop writes overlap no other."""
    site, first = order.site, order.first
    written = {node.writes.buffer for node in order.tiling.nodes if node.writes}
    targets = {path: x for path, x in arrays.items() if x.buffer in written}
    found = guards.apart(site, first, targets, shared | arrays)
    is_lent = not all(is_private(site, first, *target) for target in targets.items())
    if is_lent and guards.hidden_inputs(order.tiling.region.nodes, first.frame):
        raise BlockedError("a function there may read the array that is written")
    return found


def _masks(order: Order, arrays: dict[str, Array]) -> list[Condition]:
    """Returns conditions that masks stay masks, and that no operand of a product becomes one."""
    found, tiling = [], order.tiling
    if any(len(node.inputs) > 1 for node in tiling.partial.values()):
        found += guards.dtypes(order.site, order.first, arrays, by_kind=True)
    if any(node.op in ("select", "scatter") for node in tiling.nodes):
        found += [guards.dtype(path, x) for path, x in arrays.items() if x.dtype == bool]
    return found
