"""Findings about the memory that a single library call needs while it runs."""

import re
from collections import Counter
from collections.abc import Iterator

from ..core import events as ev
from ..core import spaces as sp
from ..core.history import joined
from ..core.record import Record
from ..core.sizes import MIB, format_size
from ..core.spans import FindingData, Span, finding_at
from ..core.stacks import Frame

_READS_A_FILE = re.compile(r"\b(load|fromfile|loadtxt|genfromtxt|read_csv|read_parquet)\(")


def _result_bytes(record: Record, span: Span, space: int, frame: Frame, high: int) -> int:
    """Returns the bytes that the call at the peak left live, or `high` if it had no workspace."""
    time = span.tally(space).peak_time
    pieces = record.history.pieces
    earlier = joined([piece[-500:] for piece in pieces(span.start, time)[-200:]])[::-1]
    later = joined([piece[:500] for piece in pieces(time, record.end_of(span))[:200]])
    made: dict[int, int] = {}
    freed, by_library = set(), False
    for events in (earlier[:500], later[:500]):
        events = events[(events["space"] == space) & (events["kind"] <= ev.FREE)]
        for stack, kind, serial, size in events[["stack", "kind", "serial", "size"]].tolist():
            if record.stacks[stack].owner != frame:
                break
            if kind == ev.ALLOC:
                made[serial] = size
            else:
                freed.add(serial)
                by_library |= record.stacks[stack].frames[0] != frame
    # A result that the user drops at once is freed at the same place, but is no workspace.
    by_library &= not sp.is_guest(space)  # their arrays are all made by Python code of theirs
    if not made or (max(made.values()) >= high and not by_library):
        return high
    return sum(size for serial, size in made.items() if serial not in freed)


def inside_calls(record: Record, span: Span) -> Iterator[FindingData]:
    """Yields a finding where one call reads a whole file, or needs far more than its result."""
    for space, tally in span.tallies.items():
        held: Counter[Frame] = Counter()
        for stack, size in tally.at_peak.items():
            held[record.stacks[stack].owner] += size
        if not held or space == sp.PINNED or not sp.has_blocks(space):
            continue
        frame, high = held.most_common(1)[0]
        call = f"`{frame.expression}` on {frame.where(span.cell)}"
        if space == sp.HOST and high >= 256 * MIB and _READS_A_FILE.search(frame.expression):
            message = f"{call} reads {format_size(high)} at once."
            yield finding_at("whole_file", high, frame, message)
        elif frame.user and high >= 32 * MIB and not record.is_thinned(span):
            result = _result_bytes(record, span, space, frame, high)
            extra = min(high - result, _freed_by(record, span, space, frame))
            if extra >= max(32 * MIB, 1.5 * result, tally.peak / 4):
                small = "a small result" if result < MIB else f"a result of {format_size(result)}"
                message = f"{call} needs {format_size(high)} while it runs, for {small}."
                yield finding_at("workspace", extra, frame, message)


def _freed_by(record: Record, span: Span, space: int, frame: Frame) -> int:
    tally = span.tally(space)
    own = [
        stack
        for stack in tally.net.keys() | tally.allocated.keys()
        if record.stacks[stack].owner == frame
    ]
    return sum(tally.allocated[stack] - tally.net[stack] for stack in own)
