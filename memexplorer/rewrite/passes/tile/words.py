"""The words and names in a loop over tiles."""

import ast

from ...code.liveness import mentions, reads, taken_by, writes
from ...code.text import Text, base_of, last_name, text_of, walk
from ...ops.table import row_of
from .order import Order

# For each noun, the names that a tile's slice may have.
SLICES = {"rows": "rows block piece", "columns": "columns cols block", "slices": "block piece"}


def noun_of(order: Order) -> str:
    """Returns what a tile is made of."""
    wholes = ((x.ndim, order.tiling.axis[x]) for x in order.tiling.whole.values())
    axes = {(x.ndim, axis) for (_, axis), x in order.lengths().items()} or set(wholes)
    if axes == {(1, 0)} and order.results:  # a vector may run along the results' columns
        axes = {(x.ndim, order.tiling.axis.get(x, 0)) for x in order.results}
    if axes == {(2, 1)}:
        return "columns"
    return "slices" if any(axis for _, axis in axes) else "rows"


def leftovers(order: Order) -> set[str]:
    """Returns the variables that we gave other loops here, and that this one may use again."""
    text, last = order.text, order.visits[-1].statement
    found, passing = set[str](), set[str]()  # the latter are deleted as their loops end
    for loop in (node for node in walk(text.scope(last)) if isinstance(node, ast.For)):
        match loop.body[0]:
            case ast.Assign(value=ast.Call(ast.Name("slice"))) if last not in walk(loop):
                found |= reads(loop) | writes(loop.target)
                passing |= _deleted_after(text, loop) - taken_by([loop])
    owners = (owner for _, owner, _ in text.around(last) if isinstance(owner, ast.For))
    found = found.difference(*(writes(owner.target) for owner in owners))
    found -= mentions(text_of(text.source).tree).union(*map(order.site.reads, order.visits))
    found -= order.bound
    liveness = order.site.liveness(order.first)
    return {name for name in found if name in passing or not liveness.read_after(name, last)}


def _deleted_after(text: Text, loop: ast.For) -> set[str]:
    """Returns the names that a loop assigns, and that the next statement deletes."""
    _, _, block = next(text.around(loop))
    match block[text.position[loop] + 1 :]:
        case [ast.Delete() as deletion, *_]:
            return set(writes(deletion) & writes(loop))
    return set()


def hoisted_name(order: Order, tree: ast.expr) -> str:
    """Returns names for an expression that is worked out once, before the loop."""
    nodes = (visit.nodes[tree] for visit in order.visits if tree in visit.nodes)
    return "draws noise" if any(row_of(node.op).is_random for node in nodes) else name_for(tree)


def name_for(tree: ast.expr, otherwise: str = "common shared") -> str:
    """Returns a name for an expression, such as `x_mean` for `x.mean()` or `np.mean(x)`."""
    if not (isinstance(tree, ast.Call) and isinstance(tree.func, ast.Attribute)):
        return otherwise
    is_method = not tree.args or isinstance(tree.args[0], ast.Constant | ast.UnaryOp)
    subject, call = base_of(tree.func.value if is_method else tree.args[0]), tree.func.attr
    if isinstance(subject, ast.Name):
        return f"{subject.id}_{call}"
    return f"{call}_{last_name(subject) or 'term'}"
