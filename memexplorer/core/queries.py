"""Questions about a record, answered in plain data."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from . import events as ev
from . import spaces as sp
from .history import extremes
from .record import Record
from .spans import Span
from .stacks import Frame


@dataclass
class Line:
    """One line of code in one space. `frame` is its expression that held most at the peak."""

    space: int
    frame: Frame
    peak: int = 0
    net: int = 0
    kept: int = 0
    allocated: int = 0
    count: int = 0


class Curve(NamedTuple):
    """One space over time; each value holds until the next. `outside` is -1 where unavailable."""

    time: ev.Ints
    live: ev.Ints
    cached: ev.Ints
    outside: ev.Ints


def lines(record: Record, span: Span) -> list[Line]:
    """Returns a span's lines, sorted by space, file and line, with its own cell first."""
    found: dict[tuple[int, str, int, str], Line] = {}
    for space, tally in span.tallies.items():
        stacks = {*tally.net, *tally.kept, *tally.count, *tally.at_peak}
        for stack in sorted(stacks, key=lambda s, t=tally: (-t.at_peak[s], s != t.peak_stack, s)):  # type: ignore[misc]
            frame = record.stacks[stack].owner
            key = (space, frame.file, frame.line, frame.source)
            line = found.setdefault(key, Line(space, frame))
            line.peak += tally.at_peak[stack]
            line.net += tally.net[stack]
            line.kept += tally.kept[stack]
            line.allocated += tally.allocated[stack]
            line.count += tally.count[stack]

    def order(line: Line) -> tuple[object, ...]:
        frame = line.frame
        elsewhere = (not frame.line, frame.cell != span.cell, frame.cell or 0, frame.file)
        return (line.space < sp.CUDA, line.space, *elsewhere, frame.line)

    return sorted(found.values(), key=order)


def main_spaces(span: Span) -> list[int]:
    """The spaces that a summary leads with: the GPUs in use, or else the host."""
    gpus = sorted(space for space in {*span.tallies, *span.after} if sp.is_gpu(space))
    busy = [space for space in gpus if space in span.tallies]
    if guests := sorted(filter(sp.is_guest, span.tallies)):
        return sorted({*busy, *map(sp.card_of, guests)}) + guests
    host = span.tally(sp.HOST)
    if busy or (gpus and max(host.peak, -host.net.total()) < 1 << 20):
        return busy or gpus
    return [sp.HOST]


def levels(record: Record, space: int, start: int, end: int) -> tuple[ev.Ints, ev.Ints]:
    """Returns the times of `start` and of each later event, and the live bytes from each on."""
    times, sizes = [np.array([start])], [np.array([level_at(record, space, start)])]
    for rows in record.history.pieces(start, end):
        here = rows["space"] == space
        times.append(rows["time"][here])
        sizes.append(rows["level"][here])
    time, live = np.concatenate(times), np.concatenate(sizes)
    # Where the blocks are not recorded, a peak may be known from the counters alone.
    if start < record.history.whole_since or not sp.has_blocks(space):
        return _with_span_levels(record, space, time, live, end)
    return time, live


def curve(record: Record, space: int, start: int, end: int, points: int | None = None) -> Curve:
    """Returns a space's bytes over time. Thinning it to `points` keeps the peaks."""
    time, live = levels(record, space, start, end)
    if points:
        keep = extremes(live, points // 2)
        time, live = time[keep], live[keep]
    return with_samples(record, space, time, live, end, points)


def with_samples(
    record: Record, space: int, time: ev.Ints, live: ev.Ints, end: int, points: int | None
) -> Curve:
    """Makes a curve from live bytes, by adding the sampled cached and outside bytes."""
    start = int(time[0])
    samples = record.history.samples_between(start, end)
    samples = samples[samples["space"] == space]
    if points:
        samples = samples[extremes(samples["reserved"] + samples["outside"], points // 8)]
    moments = np.concatenate([time, samples["time"], [end]])
    live = np.concatenate([live, live[np.searchsorted(time, moments[len(time) :], "right") - 1]])
    order = np.argsort(moments, kind="stable")
    time, live = moments[order], live[order]
    latest = np.searchsorted(samples["time"], time, "right")
    reserved, outside = record.history.sample_before(space, start)
    sampled = np.concatenate([[reserved], samples["reserved"]])[latest]
    if space == sp.HOST:
        sampled = live
    else:
        # Between two samples a pool is at least as large as the most that was live in it.
        lift = latest * (int(live.max()) + 1)
        sampled = np.maximum(sampled, np.maximum.accumulate(live + lift) - lift)
    return Curve(
        time, live, sampled - live, np.concatenate([[outside], samples["outside"]])[latest]
    )


def with_growth(record: Record, space: int, curve: Curve, blocks: ev.Rows) -> Curve:
    """Raises a curve's cached bytes between samples, by the blocks that came from the driver."""
    fresh = blocks[(blocks["flags"] & ev.FRESH) > 0]
    if not (sp.is_gpu(space) and len(fresh)):
        return curve
    samples = record.history.samples_between(0, record.latest)
    samples = samples[samples["space"] == space]
    times = np.concatenate([[0], samples["time"]])
    reserved = np.concatenate([[0], samples["reserved"], [np.iinfo(np.int64).max]])
    latest, sums = np.searchsorted(times, curve.time, "right") - 1, np.cumsum([0, *fresh["size"]])
    now, then = (
        sums[np.searchsorted(fresh["time"], t, "right")] for t in (curve.time, times[latest])
    )
    grown = np.minimum(reserved[latest] + now - then, reserved[latest + 1])
    return curve._replace(cached=np.maximum(curve.cached, grown - curve.live))


def _with_span_levels(
    record: Record, space: int, time: ev.Ints, live: ev.Ints, end: int
) -> tuple[ev.Ints, ev.Ints]:
    """Put back each span's peak and last level, which the events may lack."""
    known = []  # time, whether it follows the events of that time, and level
    for span in (*record.spans, *record.open):
        if (tally := span.tallies.get(space)) and tally.peak:
            known.append((tally.peak_time, False, tally.start + tally.peak))
        if span.end is not None and space in span.after:
            known.append((span.end, True, span.after[space].live))
    if not (known := sorted(point for point in known if time[0] < point[0] <= end)):
        return time, live
    moments, follows, levels = np.array(known).T
    where = np.searchsorted(time, moments + follows)
    return np.insert(time, where, moments), np.insert(live, where, levels)


def level_at(record: Record, space: int, time: int) -> int:
    """Returns a space's live bytes at a moment."""
    for span in (*record.open, *reversed(record.spans)):
        if span.start == time:
            return span.before[space].live if space in span.before else 0
    for rows in reversed(record.history.pieces(0, time)):
        if len(levels := rows["level"][rows["space"] == space]):
            return int(levels[-1])
    return 0


def own_peak(record: Record, span: Span, space: int) -> int | None:
    """The peak as if the span had freed nothing older, so that reruns compare with first runs."""
    if record.is_thinned(span):
        return None
    events = record.history.between(span.start, record.end_of(span))
    events = events[(events["space"] == space) & (events["kind"] <= ev.FREE)]
    own = np.isin(events["serial"], events["serial"][events["kind"] == ev.ALLOC])
    return int(np.cumsum(events["size"][own]).max(initial=0))


def caveats(record: Record, span: Span) -> list[str]:
    """Returns the notes that a reader needs to trust the span's figures."""
    notes = list(span.notes)
    if any(tally.net[ev.UNSEEN_STACK] for tally in span.tallies.values()):
        notes.append(
            "Some bytes went to or from the pool without passing CuPy's allocator (a direct "
            "pool.malloc, say). They count in kept, but have no line and may be missing from "
            "the peak."
        )
    if record.is_thinned(span):
        notes.append("The timeline is thinned; peaks and per-line totals are exact.")
    if record.stacks.thinned:
        notes.append("New call stacks are cut to your own line; per-line totals are exact.")
    return notes


def needs_by_line(record: Record) -> dict[tuple[int, str], tuple[Frame, int]]:
    """The most that each line held at a peak. Lines go by their text, since edits move them."""
    found: dict[tuple[int, str], tuple[Frame, int]] = {}
    for span in record.spans:
        totals: dict[tuple[int, str], tuple[Frame, int]] = {}
        for line in lines(record, span):
            key = (line.space, line.frame.source)
            totals[key] = (line.frame, totals.get(key, (None, 0))[1] + line.peak)
        for key, (frame, size) in totals.items():
            if size > found.get(key, (None, 0))[1]:
                found[key] = (frame, size)
    return found


def growth(before: Record, after: Record) -> list[tuple[int, Frame, int, int]]:
    """The lines that need more than they did, most first: space, place, bytes before and after."""
    old, rows = needs_by_line(before), []
    for key, (frame, size) in needs_by_line(after).items():
        earlier = old.get(key, (None, 0))[1]
        noise = 0 if frame.line else ev.LARGE  # small host blocks have no line, and vary
        if size > earlier + noise:
            rows.append((key[0], frame, earlier, size))
    return sorted(rows, key=lambda row: row[2] - row[3])
