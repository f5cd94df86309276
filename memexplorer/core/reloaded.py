"""Finds the true place of code that `%autoreload` has patched in.

IPython 9 compiles a changed function from its unparsed tree, so its lines count from 1.
"""

import ast
import functools
import linecache
import textwrap
from types import CodeType

Position = tuple[int, int, int, int]  # first and last line, first and last column


def _position(node: ast.AST) -> Position:
    line, end, column, end_column = (
        getattr(node, name, 0) for name in ("lineno", "end_lineno", "col_offset", "end_col_offset")
    )
    return line, end, column, end_column


@functools.lru_cache(8)
def _functions(text: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):
        return []
    return [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]


def true_position(code: CodeType, position: Position) -> Position:
    """Returns the place in the file that a position in reloaded code stands for."""
    owner, _, name = code.co_qualname.partition(".<locals>")[0].rpartition(".")
    text = "".join(linecache.getlines(code.co_filename))
    functions = [function for function in _functions(text) if function.name == name]
    if any(position in map(_position, ast.walk(function)) for function in functions):
        return position
    for function in functions:
        copy = ast.unparse(function)
        if owner:
            copy = "class _:\n" + textwrap.indent(copy, "    ")
        for twin, node in zip(ast.walk(_functions(copy)[0]), ast.walk(function), strict=False):
            if _position(twin) == position:
                return _position(node)
    return position
