"""What the dashboard says of a band, a moment, a range or a cell."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.blocks import ALIVE
from ..core.record import Record
from ..core.sizes import counted, format_size
from ..core.spans import Span
from ..diagnose import hidden
from ..diagnose.diffs import Difference
from ..diagnose.holders import Held, Holdings, bytes_of
from ..diagnose.places import deleting
from ..rewrite.plan.planner import Proposal
from . import fixes, palette
from .axis import Axis
from .holdings import change_table, first_lines, held_by, kind_of, place
from .lists import Hidden
from .parts import Button, Code, Headline, Note, Page, Part, Snippet, Table

_MOST_FRAMES = 3
_THINNED = "Some events of that time were dropped to save room, so short-lived blocks are missing."
_Fact = tuple[str, Part | str]  # a heading and its value


class Life(NamedTuple):
    """What became of one block."""

    present: Held | None  # its row now, if it is still live
    freed: int  # the time, or `ALIVE`; 0 if that is not known
    born: Span | None
    last: Span | None  # the cell since which it is idle
    ended: Span | None  # the cell in which it was freed
    names: list[str]  # of the variables that have held it

    @property
    def was_temporary(self) -> bool:
        """Whether it lived only during the cell that made it."""
        born = self.born
        return bool(born and born.source and born.end and self.freed <= born.end)


def _line_with(span: Span, names: list[str]) -> str:
    """Returns a cell's last line that has one of the names, or else its first line."""
    word = re.compile(rf"\b(?:{'|'.join(map(re.escape, names))})\b")
    lines = span.source.text.split("\n") if span.source else []
    code = (line.strip() for line in reversed(lines) if word.search(line.partition("#")[0]))
    return next(code, span.first_line)


def _mention(span: Span | None, names: list[str]) -> Code:
    """Returns a cell's title, with its line that mentions one of the names."""
    if span is None:
        return Code("", after="between cells")
    return Code(_line_with(span, names) if names else "", after=span.title)


def of_cell(span: Span, card: Page) -> list[Part]:
    return [Headline(span.title, aside=span.first_line), *card.parts]


def of_moment(axis: Axis, then: Holdings, live: int) -> list[Part]:
    span = axis.span_at(then.time)
    where, line = (f"in {span.title}", span.first_line) if span else ("between cells", "")
    parts: list[Part] = [
        Hidden("now", True, "Back to now"),
        Headline(f"At that moment, {where}", [("live", format_size(live))], line),
    ]
    if not then.complete:
        parts.append(Note(_THINNED))
    return parts


def of_range(axis: Axis, found: Difference, start: int, end: int, peak: int) -> list[Part]:
    spans = [s for s, *_ in axis.cells if s.start <= end and (s.end or end) >= start]
    ends = list(dict.fromkeys([*spans[:1], *spans[-1:]]))
    title = "From " + " to ".join(s.title for s in ends) if ends[1:] else "In this range"
    figures = [("net", format_size(found.net, signed=True)), ("peak", format_size(peak))]
    parts: list[Part] = [
        Headline(title, figures, f"{len(found.new):,} new, {len(found.freed):,} freed"),
        *first_lines(ends),
    ]
    if found.new or found.freed:
        parts.append(change_table(found, 15))
    if not found.complete:
        parts.append(Note(_THINNED))
    return parts


def of_blocks(record: Record, name: str, rows: Sequence[Held], life: Life) -> list[Part]:
    """Describes a band by its largest block. `rows` are its blocks at one moment, largest first."""
    facts = list(_origin_and_holders(record, rows[0], life.present, life.freed))
    if life.last:
        facts.append(("last use", _mention(life.last, life.names)))
    if life.freed != ALIVE and not life.present:
        facts.append(("freed", _mention(life.ended, life.names)))
    aside = counted(len(rows), "block") + ", of which this is the largest" if rows[1:] else ""
    return [
        Headline(name, [("", format_size(bytes_of(rows)))], aside),
        Table(["", ""], facts, has_headings=False),
    ]


def _origin_and_holders(
    record: Record, row: Held, present: Held | None, freed: int
) -> Iterator[_Fact]:
    """Yields what a block is, what made it and what holds it. `present` is its row now, if any."""
    if kind := kind_of(present or row):
        yield "array", kind
    stack = record.stacks[row.stack]
    callers = [frame for frame in stack.frames if frame.user][:_MOST_FRAMES] or [stack.owner]
    for number, frame in enumerate(callers):
        code = Code(frame.source or frame.function, frame.expression, place(frame))
        yield "called from" if number else "made by", code
    if present and present.holders:
        yield "held by", held_by([present], "")
    elif row.holders:
        yield "held by" if freed == ALIVE else "was held by", held_by([row], "")


def for_the_live(rows: list[Held], now: Holdings, last: Span | None, copy: str) -> list[Part]:
    """Returns advice on freeing live blocks.

    `last` is the cell since which they are idle, and `copy` the code that copies their views.
    """
    size, kinds = format_size(bytes_of(rows)), set().union(*(row.kinds for row in rows))
    words = [word for kind, word in hidden.RELEASABLE.items() if kind in kinds]
    price, label = hidden.price_of(words), f"Free {' and '.join(words)}"
    freeing = [Button(label, f"free {' '.join(words)}")] if words else []
    if kinds and kinds <= hidden.RELEASABLE.keys():
        sentence = f"No variable holds it, so {size} can be released. {price}".strip()
        return [Note(sentence, palette.PEAK, freeing)]
    if copy:
        sentence = f"Only a small view of it is left. Copying the view frees the {size}:"
        return [Note(sentence, palette.PEAK, [Snippet(copy)])]
    code, gone = deleting(rows[0], now.rows)
    can_delete = code and kinds <= {"variable", *hidden.RELEASABLE}
    if last and can_delete:
        size, more = format_size(bytes_of(gone)), f", in {len(gone):,} blocks" if gone[1:] else ""
        sentence = f"No cell has used it since {last.title}. If none will, this frees {size}{more}:"
        extras: list[Part] = [Snippet(code), *freeing]
        return [Note(f"{price} {sentence}".strip(), palette.PEAK, extras)]
    if not kinds:
        return [Note("Its holder was not found. `%gpumem who` searches for longer.")]
    return [Note("It may still be in use, so there is nothing to do about it yet.")]


def for_the_freed(row: Held, life: Life, proposal: Proposal | None) -> list[Part]:
    """Returns advice on a freed block: a fix for the cell that made it, or an earlier `del`."""
    born, last = life.born, life.last
    if born and life.was_temporary:
        if proposal:
            sentence = f"It lived only during {born.title}, which could use less memory."
            return [fixes.offer(proposal, sentence)]
        return [Note(f"It lived only during {born.title}, and no rewrite there saves much.")]
    if last and row.holders and (last.end or 0) < life.freed:
        return [Note(f"It was not needed after {last.title}. A plan adds the `del` if it helps.")]
    return []


def of_the_rest(name: str, size: int) -> list[Part]:
    sentence = "These are counted, but not recorded one by one."
    return [Headline(name, [("", format_size(size))]), Note(sentence)]
