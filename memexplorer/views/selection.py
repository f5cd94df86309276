"""What the dashboard says of a band, a moment, a range or a cell."""

from collections.abc import Iterator, Sequence

from ..core.blocks import ALIVE
from ..core.record import Record
from ..core.sizes import counted, format_size
from ..core.spans import Span
from ..diagnose import diffs, hidden
from ..diagnose.holders import Held, Holdings, bytes_of
from ..diagnose.places import copying, deleting
from ..rewrite.model.whole.idleness import line_with
from ..rewrite.plan.cures.replacing import unless_escaped
from ..rewrite.plan.findings import proposal_of
from ..sources.session import writing
from . import fixes, palette
from .card import card
from .holdings import change_table, first_lines, held_by, kind_of, place
from .lists import Hidden
from .parts import Button, Code, Headline, Note, Part, Snippet, Table
from .scene import Scenes

_MOST_FRAMES = 3
_THINNED = "Some events of that time were dropped to save room, so short-lived blocks are missing."
_Fact = tuple[str, Part | str]  # a heading and its value


def _mention(span: Span | None, names: list[str]) -> Code:
    """Returns a cell's title, with its line that mentions one of the names."""
    if span is None:
        return Code("", after="between cells")
    return Code(line_with(span, names) if names else "", after=span.title)


def of_cell(record: Record, span: Span) -> list[Part]:
    return [Headline(span.title, aside=span.first_line), *card(record, span).parts]


def of_moment(lifetimes: Scenes, then: Holdings, live: int) -> list[Part]:
    span = lifetimes.axis.span_at(then.time)
    where, line = (f"in {span.title}", span.first_line) if span else ("between cells", "")
    parts: list[Part] = [
        Hidden("now", True, "Back to now"),
        Headline(f"At that moment, {where}", [("live", format_size(live))], line),
    ]
    if not then.complete:
        parts.append(Note(_THINNED))
    return parts


def of_range(lifetimes: Scenes, start: int, end: int, peak: int) -> list[Part]:
    found = diffs.between_moments(lifetimes.record, start, end, lifetimes.space)
    spans = [s for s, *_ in lifetimes.axis.cells if s.start <= end and (s.end or end) >= start]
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


def of_blocks(lifetimes: Scenes, name: str, rows: Sequence[Held], now: Holdings) -> list[Part]:
    """Describes a band by its largest block. `rows` are its blocks at one moment, largest first."""
    record, axis, row = lifetimes.record, lifetimes.axis, rows[0]
    live = {each.key: each for each in now.rows if each.key}
    present = live.get(row.key)
    times = record.blocks.find([row.key])[["time", "freed"]].tolist()
    birth, freed = times[0] if times else (row.born or 0, 0)
    born, last = axis.span_at(birth), lifetimes.last_use(row.key, birth)
    names = [name for name, _ in lifetimes.labels.readers(row.key) or () if name]
    facts = list(_origin_and_holders(record, row, present, freed))
    if last:
        facts.append(("last use", _mention(last, names)))
    if freed != ALIVE and not present:
        facts.append(("freed", _mention(axis.span_at(freed) if freed else born, names)))
    aside = counted(len(rows), "block") + ", of which this is the largest" if rows[1:] else ""
    parts: list[Part] = [
        Headline(name, [("", format_size(bytes_of(rows)))], aside),
        Table(["", ""], facts, has_headings=False),
    ]
    if writing(record) is None:
        return parts
    if present:
        return [*parts, *_for_the_live([live[r.key] for r in rows if r.key in live], now, last)]
    return [*parts, *_for_the_freed(record, born, last if row.holders else None, freed)]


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


def _for_the_live(rows: list[Held], now: Holdings, last: Span | None) -> list[Part]:
    """Returns advice on freeing live blocks. `last` is the cell since which they are idle."""
    size, kinds = format_size(bytes_of(rows)), set().union(*(row.kinds for row in rows))
    words = [word for kind, word in hidden.RELEASABLE.items() if kind in kinds]
    price, label = hidden.price_of(words), f"Free {' and '.join(words)}"
    freeing = [Button(label, f"free {' '.join(words)}")] if words else []
    if kinds and kinds <= hidden.RELEASABLE.keys():
        sentence = f"No variable holds it, so {size} can be released. {price}".strip()
        return [Note(sentence, palette.PEAK, freeing)]
    if all(row.is_mostly_unseen for row in rows) and (
        code := unless_escaped(now.record, copying(rows))
    ):
        sentence = f"Only a small view of it is left. Copying the view frees the {size}:"
        return [Note(sentence, palette.PEAK, [Snippet(code)])]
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


def _for_the_freed(record: Record, born: Span | None, last: Span | None, freed: int) -> list[Part]:
    """Returns advice on a freed block: a fix for the cell that made it, or an earlier `del`."""
    was_temporary = born and born.end and freed <= born.end
    if born and born.source and was_temporary:
        if proposal := proposal_of(record, born):
            sentence = f"It lived only during {born.title}, which could use less memory."
            return [fixes.offer(proposal, sentence)]
        return [Note(f"It lived only during {born.title}, and no rewrite there saves much.")]
    if last and (last.end or 0) < freed:
        return [Note(f"It was not needed after {last.title}. A plan adds the `del` if it helps.")]
    return []


def of_the_rest(name: str, size: int) -> list[Part]:
    sentence = "These are counted, but not recorded one by one."
    return [Headline(name, [("", format_size(size))]), Note(sentence)]
