"""Spells out computed keys, such as `"W%d" % i`, and finds the loops that pick items by them."""

import ast
import re
from collections.abc import Callable, Iterator
from typing import Any

from ...core.operands import Object, Variables
from ..code.liveness import parameters, reads, writes
from ..code.text import walk
from ..graph import Closure, Method, Plain, function_of

_LookUp = Callable[[str], Any]
_LONGEST = 64  # of a text that may be a key
_WIDE = re.compile(r"\d{3}|\*|\{[^}]*\{")  # such a template may pad its text to any length
_MOST_CALLS = 2  # through which a counter is traced


def is_text(value: Any) -> bool:
    return type(value) is Plain and type(value.value) is str


def steady_key(value: Any) -> str | int | None:
    """Returns the string or integer that a value is, also in the turns that we skip; or None."""
    is_sure = type(value) is Plain and value.is_known and value.is_steady and not value.lengths
    return value.value if is_sure and type(value.value) in (str, int) else None


def formatted(
    how: Callable[..., str], template: Any, args: list[Any], named: Variables
) -> str | None:
    """Returns a short text whose template and fields are known names or counts, or else None."""
    given = (template, *args, *named.values())
    if not all(type(x) is Plain and x.is_known and type(x.value) in (int, str) for x in given):
        return None
    if not is_text(template) or _WIDE.search(template.value):
        return None
    text = how(template.value, *(x.value for x in args), **{k: x.value for k, x in named.items()})
    return text if len(text) <= _LONGEST else None


def percent(template: str, *fields: Any) -> str:
    return template % fields


def spelt_out(tree: ast.JoinedStr, shown: list[Any]) -> str | None:
    """Returns the text of an f-string, as `formatted` does. `shown` has its fields' values."""
    template = ""
    for part in tree.values:
        match part:
            case ast.Constant(str(text)) if "{" not in text and "}" not in text:
                template += text
            case ast.FormattedValue(_, -1, None):
                template += "{}"
            case ast.FormattedValue(_, -1, ast.JoinedStr([ast.Constant(str(spec))])):
                template += f"{{:{spec}}}"
            case _:
                return None
    return formatted(str.format, Plain(template), shown, {})


def picked_from(code: ast.AST, counters: set[str], look_up: _LookUp, depth: int = 0) -> list[Any]:
    """Returns the lists and dicts from which some code takes items by these variables.

    It only looks at the text and at what the variables hold now, so it may miss some.
    """
    nodes, found = walk(code), []
    for node in nodes:
        if isinstance(node, ast.Assign) and _is_a_key(node.value, counters):
            counters = counters | writes(node)
    for node in nodes:
        match node:
            case ast.Subscript(owner, key) | ast.Call(
                ast.Attribute(owner, "get" | "pop" | "setdefault"), [key, *_]
            ) if reads(key) & counters:
                found.append(_peek(owner, look_up))
            case ast.Call() if depth < _MOST_CALLS:
                found += _picked_by_a_callee(node, counters, look_up, depth)
    return [x for x in found if type(x) in (list, tuple, dict)]


def _is_a_key(tree: ast.expr, counters: set[str]) -> bool:
    """Whether an expression is made from counters, and takes no item itself."""
    return bool(reads(tree) & counters) and ast.Subscript not in map(type, walk(tree))


def _picked_by_a_callee(
    call: ast.Call, counters: set[str], look_up: _LookUp, depth: int
) -> Iterator[Any]:
    callee = _peek(call.func, look_up)
    if type(function := function_of(callee)) is not Closure:
        return
    names = [arg.arg for arg in function.tree.args.args]
    values = {names.pop(0): callee.owner} if type(callee) is Method and names else {}
    given = dict(zip(names, call.args, strict=False)) | {str(k.arg): k.value for k in call.keywords}
    values |= {name: _peek(tree, look_up) for name, tree in given.items()}

    def look_inside(name: str) -> Any:
        return values.get(name) if name in parameters(function.tree) else function.look_up(name)

    if inner := {name for name, tree in given.items() if _is_a_key(tree, counters)}:
        yield from picked_from(function.tree, inner, look_inside, depth + 1)


def _peek(tree: ast.expr, look_up: _LookUp) -> Any:
    """Returns the value of a name, or of a member of it, without following anything."""
    match tree:
        case ast.Name(name):
            return look_up(name)
        case ast.Attribute(base, name) if type(owner := _peek(base, look_up)) is Object:
            method = owner.kind.attributes.get(name) if owner.kind else None
            return owner.attributes.get(name, Method(owner, method) if method else None)
        case ast.Subscript(base, ast.Constant(key)) if type(table := _peek(base, look_up)) is dict:
            return table.get(key)
    return None
