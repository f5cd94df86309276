"""The words and names in a loop over tiles."""

import ast

from ...code.text import base_of
from .order import Order

# For each noun, the names that a tile's slice may have.
SLICES = {"rows": "rows block piece", "columns": "columns cols block", "slices": "block piece"}


def noun_of(order: Order) -> str:
    """Returns what a tile is made of."""
    wholes = ((x.ndim, order.tiling.axis[x]) for x in order.tiling.whole.values())
    axes = {(x.ndim, axis) for (_, axis), x in order.lengths().items()} or set(wholes)
    if axes == {(2, 1)}:
        return "columns"
    return "slices" if any(axis for _, axis in axes) else "rows"


def name_for(tree: ast.expr, otherwise: str = "common shared") -> str:
    """Returns a name for an expression, such as `x_mean` for `x.mean()` or `np.mean(x)`."""
    if not (isinstance(tree, ast.Call) and isinstance(tree.func, ast.Attribute)):
        return otherwise
    is_method = not tree.args or isinstance(tree.args[0], ast.Constant | ast.UnaryOp)
    subject = base_of(tree.func.value if is_method else tree.args[0])
    return f"{subject.id}_{tree.func.attr}" if isinstance(subject, ast.Name) else tree.func.attr
