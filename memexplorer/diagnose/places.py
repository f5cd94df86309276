"""Writes code that copies or deletes the array at a holder's path, and runs no user's code."""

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
    """Returns the value at a path. Raises LookupError unless each step can be assigned to."""
    match tree:
        case ast.Name(name) if session := sessions.current():
            return session.shell.namespace()[name]
        case ast.Subscript(base, ast.Constant(key)) if type(owner := _follow(base)) in (list, dict):
            return owner[key]
        case ast.Attribute(base, name) if _is_plain(owner := _follow(base)):
            return vars(owner)[name]
    raise LookupError


def _is_plain(owner: Any) -> bool:
    """Whether an object's attributes can be read and set without running code of its class."""
    bases = edges.of_type(type(owner), "__mro__")[:-1]
    members = {name for base in bases for name in edges.of_type(base, "__dict__")}
    is_hooked = not members.isdisjoint(("__setattr__", "__getattribute__"))
    return type(owner) is SimpleNamespace or ("__dict__" in members and not is_hooked)


def value_at(path: str) -> Any:
    """Returns the value at a path such as `model.w[0]`, or None if it cannot be assigned to."""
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
    """Returns the path of a block's only holder if a copy can be assigned there, or else ""."""
    if len(row.holders) != 1 or row.kinds != {"variable"}:
        return ""
    path = row.holders[0].path
    is_plain = type(value_at(path)) in (np.ndarray, cupy_array_type())
    return path if is_plain and serial_of(value_at(path)) == row.key and is_unshared(path) else ""


def _copy(paths: list[str]) -> str:
    """Returns the call that copies some views and keeps the order of their axes in memory."""
    for view in map(value_at, paths):
        steps = [abs(step) for step, n in zip(view.strides, view.shape, strict=True) if n > 1]
        if steps != sorted(steps, reverse=True):
            return 'copy(order="K")'
    return "copy()"


def copying(rows: list[Held]) -> str:
    """Returns code that replaces each view by a copy, or "" if one cannot be replaced."""
    groups: dict[str, list[str]] = {}
    for path in map(sole_path, rows):
        if not path:
            return ""
        container = path.rpartition("[")[0] if path.endswith("]") else ""
        groups.setdefault(container, []).append(path)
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
    """Returns a `del` that frees a block, or the list that it is in, and the rows that it frees."""
    targets: dict[str, bool] = {}  # each with whether a cycle may keep it all the same
    for holder in (holder for holder in row.holders if holder.kind == "variable"):
        path, root = holder.path, holder.root
        whole = re.sub(r"(\[\d+\])+$", "", path)
        if not root.isidentifier() or holder.is_in_thread:
            return "", []
        targets |= {whole: False} if value_at(whole) is not None else {root: path != root}
    start = re.compile(rf"(?:{'|'.join(map(re.escape, targets))})(?!\w)")
    targets = {t: cycle for t, cycle in targets.items() if not _is_inside(t, targets)}

    def goes(holder: Holder) -> bool:
        if holder.kind == "variable":
            return bool(start.match(holder.path))
        return holder.kind in row.kinds

    freed = [r for r in rows if "variable" in r.kinds and all(map(goes, r.holders))]
    code = f"del {', '.join(targets)}" if targets else ""
    if any(targets.values()):
        code += "\nimport gc; gc.collect()"
    return code, freed


def _is_inside(path: str, others: Iterable[str]) -> bool:
    return any(path.startswith((f"{other}.", f"{other}[")) for other in others)
