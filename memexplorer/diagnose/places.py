"""Code that replaces an array where a holder's path leads. It runs none of the user's code."""

import ast
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..sources import session as sessions
from ..sources.arrays import array_base, cupy_array_type, field, serial_of
from . import edges
from .holders import Held
from .search import Holder

_MOST_LINES = 6


def _follow(tree: ast.expr) -> Any:
    """What a path leads to, if each step on the way can be assigned. Else it raises LookupError."""
    match tree:
        case ast.Name(name) if session := sessions.current():
            return session.shell.namespace()[name]
        case ast.Subscript(base, ast.Constant(key)) if type(owner := _follow(base)) in (list, dict):
            return owner[key]
        case ast.Attribute(base, name) if _is_plain(owner := _follow(base)):
            return vars(owner)[name]
    raise LookupError


def _is_plain(owner: Any) -> bool:
    bases = edges.of_type(type(owner), "__mro__")[:-1]
    members = {name for base in bases for name in edges.of_type(base, "__dict__")}
    is_hooked = not members.isdisjoint(("__setattr__", "__getattribute__"))
    return type(owner) is SimpleNamespace or ("__dict__" in members and not is_hooked)


def value_at(path: str) -> Any:
    """None unless the path is code that can be assigned to."""
    with suppress(LookupError, SyntaxError, TypeError, ValueError):
        return _follow(ast.parse(path, mode="eval").body)
    return None


def is_unshared(path: str) -> bool:
    """Whether nothing but that one place refers to an array, or to the array that it is a view of.

    This also counts what the search for holders cannot see into, such as compiled code.
    """
    array = value_at(path)
    while array_base(type(array)):
        # The place or the view, our variable and getrefcount's argument are three references.
        if sys.getrefcount(array) > 3:
            return False
        array = field(array, "base")
    return array is None


def sole_path(row: Held) -> str:
    """The one place that holds a block, if an array stands there that can be replaced."""
    if len(row.holders) != 1 or row.kinds != {"variable"}:
        return ""
    path = row.holders[0].path
    is_plain = type(value_at(path)) in (np.ndarray, cupy_array_type())
    return path if is_plain and serial_of(value_at(path)) == row.key and is_unshared(path) else ""


def _copy(paths: list[str]) -> str:
    """The call that copies some views, with their axes in the same order in memory."""
    for view in map(value_at, paths):
        steps = [abs(step) for step, n in zip(view.strides, view.shape, strict=True) if n > 1]
        if steps != sorted(steps, reverse=True):
            return 'copy(order="K")'
    return "copy()"


def copying(rows: list[Held]) -> str:
    """Code that puts a copy in place of each view; nothing if one of them cannot be reached."""
    groups: dict[str, list[str]] = {}
    for path in map(sole_path, rows):
        if not path:
            return ""
        groups.setdefault(path.rpartition("[")[0] * path.endswith("]"), []).append(path)
    lines = []
    for container, paths in groups.items():
        items = value_at(container)
        is_whole = type(items) in (list, dict) and len(items) == len(paths) > 1
        if is_whole and type(items) is list:
            lines.append(f"{container}[:] = [view.{_copy(paths)} for view in {container}]")
        elif is_whole:
            pairs = f"{{key: view.{_copy(paths)} for key, view in {container}.items()}}"
            lines.append(f"{container}.update({pairs})")
        else:
            lines += [f"{path} = {path}.{_copy([path])}" for path in paths]
    return "\n".join(lines) if len(lines) <= _MOST_LINES else ""


def deleting(row: Held, rows: list[Held]) -> tuple[str, list[Held]]:
    """Code that takes a block, or its whole list, from its variables; and the rows that then go."""
    targets: dict[str, bool] = {}  # each with whether a cycle may keep it all the same
    for path, _, root in (holder for holder in row.holders if holder.kind == "variable"):
        whole = re.sub(r"(\[\d+\])+$", "", path)
        if not root.isidentifier() or ", in a thread" in path:
            return "", []
        targets |= {whole: False} if value_at(whole) is not None else {root: path != root}
    start = re.compile(rf"(?:{'|'.join(map(re.escape, targets))})(?!\w)")
    targets = {t: cycle for t, cycle in targets.items() if not _is_inside(t, targets)}

    def goes(holder: Holder) -> bool:
        return (
            bool(start.match(holder.path))
            if holder.kind == "variable"
            else holder.kind in row.kinds
        )

    freed = [r for r in rows if "variable" in r.kinds and all(map(goes, r.holders))]
    collecting = "\nimport gc; gc.collect()" * any(targets.values())
    return f"del {', '.join(targets)}{collecting}" * bool(targets), freed


def _is_inside(path: str, others: Iterable[str]) -> bool:
    return any(path.startswith((f"{other}.", f"{other}[")) for other in others)
