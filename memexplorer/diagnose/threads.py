"""A peak that is the sum of what several threads needed at once."""

from collections.abc import Iterator

import numpy as np

from ..core import events as ev
from ..core import spaces as sp
from ..core.record import Record
from ..core.sizes import MIB, format_size
from ..core.spans import FindingData, Span, finding_at
from ..sources.host import available_memory

_NOTABLE = 64 * MIB
_MOST_EVENTS = 200_000  # a longer history would take too long to read


def _shares(record: Record, span: Span, space: int) -> list[int]:
    """Returns the bytes of each thread's temporaries at the peak, leaving out small shares."""
    tally = span.tally(space)
    pieces = record.history.pieces(span.start, tally.peak_time)
    if record.is_thinned(span) or sum(map(len, pieces)) > _MOST_EVENTS:
        return []
    events = record.history.between(span.start, tally.peak_time)
    events = events[events["space"] == space]
    births = events[events["kind"] == ev.ALLOC]
    if not len(births) or (births["thread"] == births["thread"][0]).all():
        return []
    gone = [events["serial"][events["kind"] == ev.FREE]]
    if not span.failures:  # the frames of failed threads keep what they made
        gone.append(record.blocks.live()["serial"])
    births = births[~np.isin(births["serial"], np.concatenate(gone))]
    sums = np.bincount(np.unique(births["thread"], return_inverse=True)[1], births["size"])
    return [int(size) for size in sums if size * 4 >= sums.max()]


def room_for(record: Record, span: Span, space: int) -> tuple[int, int, int] | None:
    """Returns how many threads set the peak, the most that one needed, and how many would fit."""
    tally, level = span.tally(space), span.after.get(space)
    has_arrays = sp.has_blocks(space) and space != sp.PINNED
    if level is None or not (has_arrays and tally.peak >= _NOTABLE):
        return None
    shares = _shares(record, span, space)
    if len(shares) + bool(span.failures) < 2 or sum(shares) * 2 < tally.peak:
        return None
    each, failures = max(shares), [f for f in span.failures if f.space == space]
    if failures and len(shares) == 1:
        return None
    level = failures[-1].level if failures else level
    free = available_memory() if space == sp.HOST else level.free or 0
    capacity = level.limit or level.live + level.cached + free
    return len(shares), each, max((capacity - tally.start - tally.peak + sum(shares)) // each, 0)


def together(record: Record, span: Span) -> Iterator[FindingData]:
    """Yields a finding for each space whose peak was set by several threads at once."""
    for space, tally in span.tallies.items():
        if found := room_for(record, span, space):
            count, each, most = found
            frame = record.stacks[tally.at_peak.most_common(1)[0][0]].owner
            cause = (
                f"{count} threads each held up to {format_size(each)} at once, from "
                f"{frame.where(span.cell)}, and the peak is their sum."
            )
            message = f"{cause} At most {most:,} would fit."
            size = min((count - 1) * each, tally.peak - each)
            yield finding_at("threads", size, frame, message, cause=cause)
