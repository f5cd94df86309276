"""Edits that turn a loop's many small copies between host and GPU into one."""

import ast
from typing import Any

from ...core.spans import Finding
from ...diagnose.places import value_at
from ...diagnose.segments import in_the_users_words
from ...sources.arrays import cupy_array_type
from ..analysis import Analysis
from ..emit import below, piece
from ..liveness import mentions
from ..text import LOOPS, Edit, Text, walk
from .edits import Remedies, remedy, statement_at

_FRESH = ("sum", "mean", "max", "min", "std", "var", "norm", "prod", "argmax", "argmin", "sqrt")


def small_transfers(analysis: Analysis, finding: Finding) -> Remedies:
    text, statement = statement_at(analysis, finding) or (None, None)
    if text is None or statement is None or text.scope(statement) is not text.tree:
        return
    loops = [owner for _, owner, _ in text.around(statement) if isinstance(owner, LOOPS)]
    if loops and (edits := _one_download(text, statement, loops[-1])):
        yield remedy(finding, text, edits, "Keep the values on the GPU, and download them at once.")
    elif loops and (edits := _one_upload(text, loops[0])):
        yield remedy(finding, text, edits, "Upload all the pieces at once.")


def _scalar(tree: ast.expr) -> ast.expr | None:
    """The `x.sum()` of `float(x.sum())`. It must be a new array, which nothing changes later."""
    match tree:
        case ast.Call(ast.Name("float"), [inner]) | ast.Call(ast.Attribute(inner, "item"), []):
            is_call = isinstance(inner, ast.Call) and ast.unparse(inner.func).endswith(_FRESH)
            is_new = isinstance(inner, ast.BinOp) or (is_call and "out=" not in ast.unparse(inner))
            return inner if is_new else None
    return None


def _one_download(text: Text, statement: ast.stmt, loop: Any) -> list[Edit]:
    """For a list that starts empty above the loop, and that only this statement uses in it."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [value])):
            inner = _scalar(value)
        case _:
            return []
    users = [s for s in text.home[loop][1][: text.position[loop]] if name in mentions(s)]
    starts_empty = bool(users) and ast.unparse(users[-1]) == f"{name} = []"
    is_alone = sum(getattr(node, "id", "") == name for node in walk(loop)) == 1
    if inner is None or not starts_empty or not is_alone or text.home[loop][0] is not text.tree:
        return []
    each = ".astype(float)" * isinstance(value.func, ast.Name)  # type: ignore[attr-defined]
    joined = in_the_users_words(
        f"{name}[:] = cp.stack({name}).get(){each}.tolist() if {name} else []"
    )
    after = below(text, loop, joined)
    return [text.replace(value, piece(text, inner)), after._replace(start=after.end)]


def _one_upload(text: Text, loop: Any) -> list[Edit]:
    """For a loop over like host arrays, each of which is only uploaded."""
    match loop:
        case ast.For(ast.Name(item), ast.Name(name)) if type(pieces := value_at(name)) is list:
            kinds = {(type(p), getattr(p, "shape", 0), getattr(p, "dtype", 0)) for p in pieces}
        case _:
            return []
    calls = [n for n in walk(loop) if isinstance(n, ast.Call) and len(n.args) == 1]
    uploads = [n for n in calls if ast.unparse(n).endswith(f".asarray({item})")]
    uses = sum(getattr(node, "id", "") == item for node in walk(loop)) - 1
    later = any(item in mentions(s) for s in text.tree.body if s.lineno > (loop.end_lineno or 0))
    if len(kinds) != 1 or kinds.pop()[0] is cupy_array_type() or not uses == len(uploads) == 1:
        return []
    library = ast.unparse(uploads[0].func).removesuffix(".asarray")
    if later or getattr(value_at(library), "__name__", "") != "cupy":
        return []
    host = next((k for k in ("np", "numpy") if getattr(value_at(k), "__name__", "") == "numpy"), "")
    whole = f"{library}.asarray({host}.stack({name}))"
    return [text.replace(loop.iter, whole), text.replace(uploads[0], item)] * bool(host)
