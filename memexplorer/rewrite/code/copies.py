"""Finds code whose meaning may depend on whether an array is dense.

`a.ravel()` is a view of a dense array and a copy of any other. Where code keeps such a result and
also writes into arrays, making a strided array dense could change what the write reaches.
"""

import ast
import functools
import re

from .text import last_name, walk

_FLATTENING = {"ravel", "reshape", "ascontiguousarray", "asfortranarray", "require"}
_FLATTENING |= {"torch"}  # its `flatten` and `view` share memory where they can
_WRITING = ("out", "output", "copy")  # keywords that may make a call write into an argument
_RAW = re.compile(r"\b(blas|lapack)\b")  # these overwrite a dense argument, and copy any other
_CONSUMING = (ast.BinOp, ast.Compare, ast.UnaryOp)
_LEAVING_ALONE = re.compile(r"print|display|__shown__|(plt|ax|fig)\..*|.*\.(append|save\w*|seed)")


@functools.lru_cache(1024)
def maybe_copies(tree: ast.AST) -> tuple[bool, bool]:
    """Returns whether code keeps what may be a copy or a view, and whether it may write arrays."""
    nodes = walk(tree)
    options = {node.arg or "" for node in nodes if isinstance(node, ast.keyword)}
    homes = (getattr(node, key, None) or "" for node in nodes for key in ("module", "name", "attr"))
    if any(option.startswith("overwrite_") for option in options) or any(map(_RAW.search, homes)):
        return True, True
    return "order" in options or _keeps_a_flat_array(nodes), any(map(_may_write, nodes))


def _keeps_a_flat_array(nodes: tuple[ast.AST, ...]) -> bool:
    operators = (node for node in nodes if isinstance(node, _CONSUMING))
    operands = (x for node in operators for x in ast.iter_child_nodes(node))
    consumed = {x.func for x in operands if isinstance(x, ast.Call)}
    return any(last_name(node) in _FLATTENING for node in nodes if node not in consumed)


def _may_write(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(ctx=ast.Store()) | ast.AugAssign():
            return True
        case ast.Expr(ast.Call(callee)):  # it is called for its effects
            return not _LEAVING_ALONE.fullmatch(ast.unparse(callee))
        case ast.Expr(value):
            return hasattr(value, "generators")
    return getattr(node, "arg", "") in _WRITING
