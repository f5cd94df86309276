"""Which blocks were allocated and freed between two moments."""

from collections import Counter
from dataclasses import dataclass

from ..core import events as ev
from ..core import spaces as sp
from ..core.record import Record
from ..core.spans import Span
from .holders import (
    NO_LINE,
    Held,
    Holdings,
    any_index,
    bytes_of,
    named_rows,
    tensor_key,
    with_deep_names,
)
from .search import Holder


@dataclass
class BlockGroup:
    """Blocks that share a name, or else a line. `word` is new, freed or rebound."""

    word: str
    name: str
    rows: list[Held]
    size: int


@dataclass
class Difference:
    """The blocks that are new, and those that were freed, between two moments."""

    record: Record
    title: str
    new: list[Held]
    freed: list[Held]
    complete: bool = True
    cells: tuple[Span, ...] = ()  # those that the title names

    @property
    def net(self) -> int:
        return bytes_of(self.new) - bytes_of(self.freed)

    def name_from(self, now: Holdings) -> None:
        """New blocks without a top-level name take the holders that they have now."""
        live = {row.key: row for row in now.rows}
        self.new = [row if row.holders else live.get(row.key, row) for row in self.new]

    def changes(self) -> list[BlockGroup]:
        """Returns the blocks grouped by name or line, with the largest change first."""
        groups: dict[object, BlockGroup] = {}
        items = Counter(
            any_index(row.holders[0].path) for row in self.new + self.freed if row.holders
        )
        for word, sign, rows in (("new", 1, self.new), ("freed", -1, self.freed)):
            for row in rows:
                name = row.holders[0].path if row.holders else ""
                name = any_index(name) if items[any_index(name)] > 4 else name
                frame = self.record.stacks[row.stack].owner
                key = (row.space, name or (word, frame.file, frame.line))
                change = groups.setdefault(key, BlockGroup(word, name, [], 0))
                change.word = word if change.word == word else "rebound"
                change.rows.append(row)
                change.size += sign * row.size
        return sorted(groups.values(), key=lambda c: (-abs(c.size), -c.rows[0].size))


def between_snapshots(before: Holdings, after: Holdings) -> Difference:
    def only(these: Holdings, those: Holdings) -> list[Held]:
        known = {0, *(row.key for row in those.rows)}
        return [row for row in these.rows if row.key not in known]

    # A block that is older than the recording was there before, even if nobody had found it yet.
    new = [row for row in only(after, before) if row.stack != ev.OLDER_STACK]
    return Difference(
        after.record, "Diff", new, only(before, after), before.complete and after.complete
    )


def between_cells(
    record: Record, first: Span | None, last: Span, most: int | None = None
) -> Difference:
    """Compares the ends of `first` and `last`, or the start and end of `last` if it is alone."""
    start, end = record.end_of(first) if first else last.start, record.end_of(last)
    title = f"From {first.title} to {last.title}" if first else f"Across {last.title}"
    cells = (first, last) if first else (last,)
    first = first or record.previous(last)
    before, after = record.blocks.live(start), record.blocks.live(end)

    def only(blocks: ev.Rows, other: int, span: Span | None) -> list[Held]:
        unborn = (blocks["time"] > other) & (blocks["stack"] != ev.OLDER_STACK)
        blocks = blocks[unborn | (blocks["freed"] <= other)]
        largest = blocks[(-blocks["size"]).argsort(kind="stable")[:most]]
        return with_deep_names(record, named_rows(largest, span))

    complete = min(start, end) >= record.blocks.complete_since
    new, freed = (
        only(after, start, last) + _tensors(record, last, first),
        only(before, end, first) + _tensors(record, first, last),
    )
    return Difference(record, title, new, freed, complete, cells)


def _tensors(record: Record, span: Span | None, other: Span | None) -> list[Held]:
    """Returns the top-level tensors and JAX arrays that `span` ended with, and `other` did not."""
    if span is None:
        return []
    known = {(a.serial, a.nbytes) for a in other.tensors.values()} if other else set()
    rows: dict[int, Held] = {}
    for name, array in span.tensors.items():
        if (array.serial, array.nbytes) not in known:
            row = Held(
                tensor_key(array.serial),
                array.space or 0,
                array.nbytes,
                record.stacks.cause(NO_LINE),
                shape=array.shape,
                dtype=array.dtype,
            )
            rows.setdefault(array.serial, row).holders.append(Holder(name, "variable"))
    return list(rows.values())


def live_at(record: Record, time: int) -> Holdings:
    """Returns the blocks that were live at a moment, as far as the history still has them."""
    around = [span for span in record.spans if record.end_of(span) >= time][:1]
    earlier = [span for span in record.spans if record.end_of(span) < time][-1:]
    rows = named_rows(record.blocks.live(time), *around, *earlier)
    rows = named_rows(record.history.passing(time), *around) | rows
    ranked = sorted(with_deep_names(record, rows), key=lambda row: -row.size)
    return Holdings(record, time, ranked, {}, time >= record.history.whole_since)


def add_the_rest(then: Holdings, space: int, live: int) -> None:
    """Add a row for the host's bytes that are in no known block, so that the rows add up."""
    known = bytes_of(row for row in then.rows if row.space == space)
    if space == sp.HOST and then.complete and live > known:
        then.rows.append(Held(0, space, live - known, ev.SMALL_STACK))


def between_moments(record: Record, start: int, end: int, space: int) -> Difference:
    then, now = (live_at(record, time) for time in (start, end))
    then.rows, now.rows = ([row for row in h.rows if row.space == space] for h in (then, now))
    return between_snapshots(then, now)


def at_the_end(record: Record) -> Holdings:
    """Returns the live blocks from the record alone, without a search for holders."""
    found = live_at(record, record.latest)
    found.levels = dict(record.spans[-1].after) if record.spans else {}
    return found
