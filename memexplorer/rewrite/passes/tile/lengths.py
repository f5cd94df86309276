"""The conditions under which a loop over tiles is right: above all, that the lengths agree."""

import ast
from typing import Any

from ...code.conditions import Condition, Need
from ...code.emit import BlockedError, piece
from ...code.liveness import reads
from ...code.text import is_path, walk
from ...graph import PROPERTIES, Array, Node, Visit
from ...ops import computing
from ...ops.table import ELEMENTWISE, row_of
from .. import guards, proofs
from ..facts import Facts
from ..ownership import is_private
from ..spelling import length_of
from ..steps import arguments, elements, keyword_of, with_inner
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
    twins = _twins(order, list(lengths))
    if twins[0]:  # the code itself makes these as long
        others = [pair for pair, twin in zip(others, twins[1:], strict=True) if twin != twins[0]]
    if all((x.shape, along) == (leader.shape, axis) for (_, along), x in others):
        alike = [path for (path, _), _ in others]
        found = [Need.SAME_SHAPE.of(path, main) for path in alike]
        is_any_rank = not axis and arrays.keys() == {main, *alike}
        is_any_rank &= is_elementwise(order) or (not alike and _suits_more_axes(order, leader))
        ranked = {} if is_any_rank else {p: x for p, x in arrays.items() if p not in alike}
    else:
        found, ranked = [], arrays
        for (path, along), x in others:
            more = plus(x.shape[along] - leader.shape[axis])
            found.append(Need.SAME_LENGTH.of(length_of(path, along), length_of(main, axis) + more))
    found += [_need_of(n).of(piece(order.text, n), length_of(main, axis)) for n in counts]
    return found, ranked


def _twins(order: Order, sliced: list[tuple[str, int]]) -> list[object]:
    """Returns where the code takes each array's length along an axis from, or None if unknown."""
    reads = proofs.reads_of(order.visits)
    facts = Facts(order.site, order.first, reads)
    twins = ((path in reads and facts.twin(reads[path], axis), axis) for path, axis in sliced)
    return [(twin, axis) if twin else None for twin, axis in twins]


def _suits_more_axes(order: Order, only: Array) -> bool:
    """Whether a loop over one array raises if that has fewer axes, and is right if it has more.

    Each value in the loop then has the same further axes at its end.
    """
    tiling, is_indexed = order.tiling, False
    trees = (tree for visit in order.visits for tree in walk(visit.statement))
    if tiling.partial or any(getattr(tree, "attr", "") in PROPERTIES for tree in trees):
        return False
    for node in tiling.region.nodes:
        if node.visit not in order.visits or not _keeps_further_axes(node):
            return False
        if isinstance(node.tree, ast.Subscript) and node.op == "view":
            (x,), items = node.inputs, elements(node.tree.slice)
            is_own = x.buffer is only.buffer and x.node is not None and x.node.op == "load"
            is_indexed |= is_own and sum(isinstance(i, ast.Slice) for i in items) == only.ndim
    return is_indexed


def _keeps_further_axes(node: Node) -> bool:
    tree: Any = node.tree
    if node.op == "view":
        items = elements(tree.slice) if isinstance(tree, ast.Subscript) else [tree]
        spelt = (ast.unparse(i).rpartition(".")[2] for i in items if not isinstance(i, ast.Slice))
        return all(word in ("None", "newaxis") or word.isdigit() for word in spelt)
    if row_of(node.op).rule is computing.reduce and isinstance(tree, ast.Call):
        axis = [*arguments(node.visit, tree)[1:2], *keyword_of(tree, "axis")]
        return [ast.unparse(each) for each in axis] in (["-1"], ["1"], ["2"], ["3"])
    return node.op == "load" or (node.op in ELEMENTWISE and not node.writes)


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
    numbers = guards.scalars(site, first, inputs, with_indexes=not is_plain)
    found += [each for each in numbers if tiling.partial or each.need is not Need.FLOAT]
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
