"""Live blocks, their holders, diffs and what a release gave back."""

import functools
import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from ..actions.release import ReleaseResult
from ..core import events as ev
from ..core import spaces as sp
from ..core.record import Record
from ..core.sizes import MIB, counted, format_size
from ..core.spans import FindingData, Span
from ..core.stacks import Frame
from ..diagnose.diffs import Difference
from ..diagnose.hidden import price_of
from ..diagnose.holders import Held, Holdings, any_index, bytes_of
from . import palette, sketch
from .parts import Button, Code, Fold, Headline, Note, Page, Part, Size, Snippet, Table, clip

Marks = Callable[[set[str]], dict[str, str]]  # for variables: `unused`, or since when they are idle


def place(frame: Frame, cell: int | None = None) -> str:
    """Returns a frame's line in the short form for tables, such as `3` or `In[2]:3`."""
    if not frame.line:
        return ""
    is_own = cell is not None and frame.cell == cell
    return str(frame.line) if is_own else f"{os.path.basename(frame.file)}:{frame.line}"


def made_by(frame: Frame) -> Code:
    return Code(frame.expression or frame.source or frame.function)


def fingerprint(code: str) -> str:
    """Returns a hash for a button to send back, so that it runs only code that we still advise."""
    return hashlib.sha256(code.encode(errors="replace")).hexdigest()[:16]


def advice(findings: Sequence[FindingData], *, is_live: bool = True) -> list[Part]:
    """Returns a note for each finding, with its button and its code."""
    parts: list[Part] = []
    for finding in findings:
        extras: list[Part] = []
        if finding.command:
            label = f"Free {format_size(finding.bytes)}"
            if finding.verb == "who":
                label = "Show me"
            elif finding.verb == "limit":
                label = "Set the limit"
            elif finding.kind in ("out_of_memory", "allocator_changed"):
                label = "Release"
            if price_of(finding.arguments):  # the finding's message has given it
                label += " anyway"
            extras.append(Button(label, finding.command))
        if finding.snippet:
            extras.append(Snippet(finding.snippet))
            if is_live and not finding.command:
                extras.append(Button("Run this", f"once {fingerprint(finding.snippet)}", "-"))
        parts.append(Note(finding.message, palette.PEAK, extras))
    return parts


def kind_of(row: Held) -> str:
    """Returns the dtype and shape of a block's array, if they are known."""
    return "" if row.shape is None else f"{row.dtype} {row.shape}"


def age_of(holdings: Holdings, row: Held) -> str:
    return "" if row.born is None else sketch.format_time((holdings.time - row.born) / 1e9)


def held_by(group: list[Held], mark: str) -> Code:
    """Returns the table cell that names the holders of a block, or of a group of like blocks."""
    row = group[0]
    paths = [holder.path for holder in row.holders]
    if len(group) > 1:
        return Code(
            any_index("".join(paths[:1])), after=_listed(counted(len(group), "block"), mark)
        )
    more = f" +{len(paths) - 3}" if paths[3:] else ""
    note = "" if row.stack == ev.OLDER_STACK else row.note
    if not (note or paths):
        note = "unnamed"
    elif not note and row.is_mostly_unseen:
        note = "a view"
    return Code(", ".join(paths[:3]) + more, after=_listed(note, mark))


def _listed(*words: str) -> str:
    return ", ".join(filter(None, words))


def _mark(row: Held, marks: Marks) -> str:
    """Returns a block's mark as idle or unused, if every variable that holds it has one.

    Parameters and their gradients get none, since a backward pass uses them without naming them.
    """
    if row.role == "parameter" or any(holder.path.endswith(".grad") for holder in row.holders):
        return ""
    names = {holder.root for holder in row.holders}
    found = marks(names) if row.kinds == {"variable"} and row.size >= MIB else {}
    return min(found.values()) if found and len(found) == len(names) else ""


def _spilled(rows: Sequence[Held]) -> str:
    if not (size := sum(row.spilled for row in rows)):
        return ""
    return "spilled" if size == bytes_of(rows) else f"{format_size(size)} spilled"


def _alike(rows: Sequence[Held]) -> list[list[Held]]:
    """Groups four or more like items of one holder, and leaves other blocks alone and in order."""
    groups = defaultdict[object, list[Held]](list)
    found = []  # each of a group's first three blocks, with the group
    for row in rows:
        path = any_index(row.holders[0].path) if row.holders else row.note
        group = groups[path, row.space, row.stack, row.shape, row.dtype]
        group.append(row)
        if len(group) < 4:
            found.append((row, group))
    return [g if len(g) >= 4 else [row] for row, g in found if len(g) < 4 or row is g[0]]


def block_table(
    holdings: Holdings,
    rows: Sequence[Held],
    most: int,
    *,
    by_size: bool = True,
    marks: Marks = lambda _: {},
) -> Table:
    groups = sorted(_alike(rows), key=bytes_of, reverse=True) if by_size else _alike(rows)
    scale, spaces = max(map(bytes_of, groups), default=0), len({row.space for row in rows})
    table: list[list[Part | str]] = []
    for group in groups[:most]:
        row, frame = group[0], holdings.frame(group[0])
        where = sp.space_name(row.space) if spaces > 1 else ""
        size, made = Size(bytes_of(group), scale), (place(frame), made_by(frame))
        mark = _listed(_spilled(group), _mark(row, marks))
        table.append(
            [size, where, held_by(group, mark), kind_of(row), *made, age_of(holdings, row)]
        )
    if rest := [row for group in groups[most:] for row in group]:
        table.append([Size(bytes_of(rest)), "", counted(len(rest), "more block"), "", "", "", ""])
    return Table([">size", "", "held by", "array", ">line", "", ">age"], table)


def root_name(row: Held) -> str:
    if row.holders:
        path = row.holders[0].path
        return _root(path if path.startswith("Out") else path.partition("[")[0])
    return "temporaries" if row.is_temporary else "unnamed"


@functools.lru_cache(1024)
def _root(path: str) -> str:
    return re.sub(r"(?<!^Out)[\[.].*| \(.*", "", path)


def totals(rows: Sequence[Held], most: int) -> Table:
    """Returns a table of bytes by variable. Each block counts once, for its first holder."""
    groups = defaultdict[tuple[str, int], list[int]](list)
    for row in rows:
        groups[root_name(row), row.space].append(row.size)
    top = Counter({key: sum(sizes) for key, sizes in groups.items()}).most_common(most)
    table: list[list[Part | str]] = [
        [Size(size, top[0][1]), sp.space_name(space), f"{len(groups[name, space]):,}", Code(name)]
        for (name, space), size in top
    ]
    return Table([">size", "space", ">blocks", "name"], table)


def matching(rows: Sequence[Held], names: Sequence[str]) -> list[Held]:
    """Returns the blocks that one of the names holds, directly or through what it contains."""
    spelt = "|".join(re.escape(name.replace("'", '"')) for name in names)
    start = re.compile(rf"(?:{spelt})(?!\w)")
    return [row for row in rows if any(start.match(holder.path) for holder in row.holders)]


def who(
    holdings: Holdings,
    findings: Sequence[FindingData],
    names: Sequence[str] = (),
    marks: Marks = lambda _: {},
) -> Page:
    """Returns the page of `%gpumem who`: all live blocks, or those that `names` hold."""
    rows, name = matching(holdings.rows, names) if names else holdings.rows, ", ".join(names)
    if name and not rows:
        return Page([Note(f"`{name}` holds no recorded array, or is not defined.")], framed=False)
    sizes: Counter[int] = Counter()
    for row in rows:
        sizes[row.space] += row.size
    figures = [(sp.space_name(space), format_size(size)) for space, size in sizes.most_common()]
    if spilled := sum(row.spilled for row in rows):
        figures.append(("spilled", format_size(spilled)))
    parts: list[Part] = [
        Headline(f"Held by {name}" if name else "Live", figures, counted(len(rows), "block"))
    ]
    if rows:
        parts.append(block_table(holdings, rows, 15, marks=marks))
    if not name:
        parts += advice(findings[:3])
    if not holdings.complete:
        parts.append(Note("The search stopped early, so some holders are missing."))
    if len(rows) > 1:
        parts.append(Fold("Totals by name", [totals(rows, 15)], in_text=len(rows) > 15))
    return Page(parts)


def change_table(difference: Difference, most: int, cell: int | None = None) -> Table:
    changes = difference.changes()
    table: list[list[Part | str]] = []
    for change in changes[:most]:
        row = change.rows[0]
        frame = difference.record.stacks[row.stack].owner
        is_one_array = len(change.rows) <= (2 if change.word == "rebound" else 1)
        what = kind_of(row) if is_one_array else counted(len(change.rows), "block")
        size, name = Size(change.size, signed=True), Code(change.name, after=what)
        table.append(
            [change.word, size, sp.space_name(row.space), name, place(frame, cell), made_by(frame)]
        )
    if rest := changes[most:]:
        table.append(
            ["", Size(sum(c.size for c in rest), signed=True), "", f"{len(rest):,} more", "", ""]
        )
    return Table(["", ">size", "space", "name", ">made at", ""], table)


def waterfall_steps(record: Record, difference: Difference, most: int) -> list[tuple[str, int]]:
    changes = [change for change in difference.changes() if change.size]
    steps = [
        (c.name or place(record.stacks[c.rows[0].stack].owner) or "unnamed", c.size)
        for c in changes[:most]
    ]
    if rest := changes[most:]:
        steps.append(("the rest", sum(change.size for change in rest)))
    return steps


def first_lines(spans: Sequence[Span]) -> list[Part]:
    """Returns a note with each cell's first line, by which a reader can recognise it."""
    lines = [f"{span.title} `{clip(span.first_line, 50)}`" for span in spans if span.first_line]
    return [Note(" … ".join(lines))] if lines else []


def diff(difference: Difference) -> Page:
    counts = f"{len(difference.new):,} new, {len(difference.freed):,} freed"
    parts: list[Part] = [
        Headline(difference.title, [("net", format_size(difference.net, signed=True))], counts)
    ]
    parts += first_lines(difference.cells)
    if steps := waterfall_steps(difference.record, difference, 8):
        parts.append(sketch.waterfall(steps))
    if difference.new or difference.freed:
        parts.append(change_table(difference, 15))
    if not difference.complete:
        why = "old events were dropped, or the search for holders stopped early"
        parts.append(Note(f"Some blocks or names are missing: {why}."))
    return Page(parts)


def released(outcome: ReleaseResult) -> Page:
    freed, returned = (sum(step[i] for step in outcome.steps.values()) for i in (0, 1))
    sizes = (("no longer live", freed), ("back to the driver", returned))
    figures = [(word, format_size(size)) for word, size in sizes if size]
    steps = [
        f"{word} {format_size(max(sizes))}" for word, sizes in outcome.steps.items() if any(sizes)
    ]
    return Page(
        [
            Headline("Released" if figures else "Nothing was released", figures, ", ".join(steps)),
            *map(Note, outcome.reasons),
        ]
    )
