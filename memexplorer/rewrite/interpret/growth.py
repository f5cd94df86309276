"""Recognises an array that is made longer by being copied: `a = concatenate([a, piece])`."""

import ast

from ...core.operands import Library
from ..code.text import assigned_name
from ..graph import Array, Visit


def growth(visit: Visit, call: ast.AST | None) -> tuple[ast.expr, ast.expr] | None:
    """Returns the array and the piece, if a call adds rows to the array that it is assigned to."""
    is_value = call is getattr(visit.statement, "value", None)
    if not (is_value and isinstance(call, ast.Call)):
        return None
    callee = visit.values.get(call.func)
    name = callee.path.rpartition(".")[2] if type(callee) is Library else ""
    match name, call.args:
        case ("concatenate" | "vstack" | "hstack", [ast.List([a, b]) | ast.Tuple([a, b]), *rest]):
            pass
        case "append", [a, b, *rest]:
            pass
        case _:
            return None
    x, piece = visit.values.get(a), visit.values.get(b)
    options = [ast.unparse(option) for option in (*rest, *call.keywords)]
    if type(x) is not Array or type(piece) is not Array or not (x.ndim and piece.ndim):
        return None
    is_row = name == "vstack" and (x.ndim, piece.ndim) == (2, 1)
    has_rows = {"vstack": x.ndim > 1, "concatenate": True}.get(name, x.ndim == 1 or bool(options))
    is_own = getattr(a, "id", 0) == assigned_name(visit.statement)
    row = piece.shape if is_row else piece.shape[1:]
    fits = x.shape[1:] == row and options in ([], ["0"], ["axis=0"])
    return (a, b) if is_own and has_rows and fits else None


def rows_in(x: Array, piece: Array) -> int:
    """Returns how many rows a piece adds to an array."""
    return 1 if piece.ndim < x.ndim else piece.shape[0]
