"""Code that replaces an array where a holder's path leads. It runs none of the user's code."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from ..sources import session as sessions
from ..sources.arrays import array_base, serial_of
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


def sole_path(row: Held) -> str:
    """The one place that holds a block, if an array stands there that can be replaced."""
    if len(row.holders) != 1 or row.kinds != {"variable"}:
        return ""
    value = value_at(path := row.holders[0].path)
    return path if array_base(type(value)) and serial_of(value) == row.key else ""


def copying(rows: list[Held]) -> str:
    """Code that puts a copy in place of each view; nothing if one of them cannot be reached."""
    groups: dict[str, list[str]] = {}
    for path in map(sole_path, rows):
        groups.setdefault(path.rpartition("[")[0] * path.endswith("]"), []).append(path)
    lines = []
    for container, paths in groups.items():
        items = value_at(container)
        is_whole = type(items) in (list, dict) and len(items) == len(paths) > 1
        if is_whole and type(items) is list:
            lines.append(f"{container}[:] = [view.copy() for view in {container}]")
        elif is_whole:
            pairs = f"{{key: view.copy() for key, view in {container}.items()}}"
            lines.append(f"{container}.update({pairs})")
        else:
            lines += [f"{path} = {path}.copy()" for path in paths]
    return "\n".join(lines) if len(lines) <= _MOST_LINES and "" not in groups.get("", ()) else ""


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
