"""Says when NumPy writes an operator's result into a temporary operand, in place of new memory."""

import ast
import math

import numpy as np

from ..graph import Array, Node
from ..ops.backends import NUMPY
from ..ops.effect import Result
from ..ops.table import COMMUTING

_ELIDED = 1 << 18  # from this size, NumPy's operators write into a temporary operand
_NOT_ELIDED = ("matmul", "less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


def elided(node: Node, out: Result, library: str) -> Array | None:
    """Returns the temporary operand that NumPy writes an operator's result into, if any."""
    if library != NUMPY.name or math.prod(out.shape) * out.dtype.itemsize < _ELIDED:
        return None
    if not _may_elide(node, out):
        return None
    left = node.visit.values.get(getattr(node.tree, "left", node.tree))
    for x in node.inputs:
        is_first = left is None or x is left or node.op in COMMUTING
        if is_first and x.is_temporary and (x.shape, x.dtype) == (out.shape, out.dtype):
            return x
    return None


def _may_elide(node: Node, out: Result) -> bool:
    is_abs = node.op == "abs" and isinstance(getattr(node.tree, "func", None), ast.Name)
    is_operator = is_abs or isinstance(node.tree, ast.BinOp | ast.UnaryOp)
    if not is_operator or node.op in _NOT_ELIDED:
        return False
    if any(x.shape not in (out.shape, ()) for x in node.inputs):
        return False
    if node.op == "power":
        return [n.value for n in node.numbers] in ([2], [0.5], [-1])
    return all(np.can_cast(np.asarray(n.value).dtype, out.dtype) for n in node.numbers)
