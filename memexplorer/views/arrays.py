"""The dashboard's table of every block that is live at one moment."""

import re
from collections.abc import Callable
from typing import Any

from ..core.sizes import counted, format_size
from ..diagnose.holders import Held, Holdings, bytes_of
from .holdings import age_of, held_by, kind_of, made_by, place
from .lists import Hidden
from .parts import Note, Part, Size, Table

PAGE = 12
_HEADINGS = (">size", "held by", "array", ">line", "", ">age")


def _natural(text: str) -> list[Any]:
    """Returns a sort key by which `frames[2]` comes before `frames[10]`."""
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"(\d{1,18})", text.lower()))]


def _keys(held: Holdings) -> list[Callable[[Held], Any]]:
    """Returns the sort key of each column."""

    def line(row: Held) -> Any:
        frame = held.frame(row)
        return not frame.line, _natural(frame.file), frame.line

    return [
        lambda row: -row.size,
        lambda row: (not row.holders, _natural(row.holders[0].path) if row.holders else []),
        lambda row: (row.shape is None, row.dtype or "", row.shape or ()),
        line,
        line,
        lambda row: row.born or 0,
    ]


def _matches(held: Holdings, row: Held, search: str) -> bool:
    """Whether the search text is in a block's holders or, if it has none, in its line."""
    frame, paths = held.frame(row), [holder.path for holder in row.holders]
    return search in " ".join(paths or [place(frame), frame.expression or frame.source]).lower()


def table(held: Holdings, space: int, search: str, order: int, page: int) -> list[Part]:
    """Returns one page. `order` is the column to sort by, from 1, and negative to reverse."""
    search = search.strip().lower().replace("'", '"')
    rows = [r for r in held.rows if r.space == space and (not search or _matches(held, r, search))]
    if not rows:
        return [Note("No live array matches." if search else "No array is live.")]
    rows.sort(key=_keys(held)[abs(order) - 1], reverse=order < 0)
    page, scale = min(page, (len(rows) - 1) // PAGE), max(row.size for row in rows)
    headings, shown = list(_HEADINGS), rows[page * PAGE : (page + 1) * PAGE]
    headings[abs(order) - 1] += " ▴" if (order < 0) == (abs(order) in (1, 6)) else " ▾"
    parts: list[Part] = [Table(headings, [_row(held, row, scale) for row in shown])]
    count = f"{counted(len(rows), 'block')}, {format_size(bytes_of(rows))}"
    if rows[PAGE:]:
        count = f"{page * PAGE + 1:,} to {page * PAGE + len(shown):,} of {count}"
    links = [("first", 0), ("previous", page - 1)] if page else []
    if rows[(page + 1) * PAGE :]:
        links += [("next", page + 1), ("last", len(rows) // PAGE)]
    return [*parts, Note(count, "", [Hidden("page", to, word) for word, to in links])]


def _row(held: Holdings, row: Held, scale: int) -> list[Part | str]:
    frame, age = held.frame(row), age_of(held, row)
    name = Hidden("serial", str(row.key), held_by([row], ""))
    return [Size(row.size, scale), name, kind_of(row), place(frame), made_by(frame), age]
