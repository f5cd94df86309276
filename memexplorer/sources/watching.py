"""A span's totals for a library whose blocks the record does not get."""

from collections.abc import Callable

import numpy as np

from ..core import events as ev
from ..core import spaces as sp
from ..core.history import joined
from ..core.record import Record
from ..core.spans import Span
from ..core.totals import Tally


class Watch:
    """By itself it has only counters. `highest(space)` is the library's peak since its start."""

    def __init__(
        self, record: Record, span: Span, library: sp.Library, highest: Callable[[int], int]
    ) -> None:
        self.record, self.span, self.library, self._highest = record, span, library, highest
        self.events: dict[int, ev.Rows] = {}  # by space, where it knows every change
        self._peaks = {space: highest(space) for space in span.before if self.is_own(space)}

    def is_own(self, space: int) -> bool:
        return sp.is_guest(space) and sp.library_of(space) == self.library

    def read(self) -> None:
        """Add the library's tallies to the span, whose `after` must be set."""
        for change in self.changes():
            if self.from_counters(*change) is False:
                self.span.notes.append(f"{self.library.name}'s peak may have been higher.")

    def stop(self) -> None:
        """The span has ended, whether it was read or not."""

    def changes(self) -> list[tuple[int, int, int]]:
        """Each space, with its live bytes at the start and their change."""
        span = self.span
        starts = {s: span.tally(s).start for s in span.after if self.is_own(s)}
        return [(s, start, span.after[s].live - start) for s, start in starts.items()]

    def from_counters(self, space: int, start: int, net: int, sampled: int = 0) -> bool | None:
        """Add a tally with no lines. Returns whether its peak is exact, or None if it is empty."""
        high, now = self._highest(space), self.record.latest
        rose = high > self._peaks.get(space, 0)
        tally = Tally(start, max((high if rose else sampled) - start, net, 0), now)
        if not (tally.peak or net):
            return None
        tally.net[ev.NO_STACK] = tally.kept[ev.NO_STACK] = net
        tally.at_peak[ev.NO_STACK] = tally.peak
        self.span.tallies[space] = tally
        rows = np.zeros(1, ev.EVENT)
        rows[["time", "level", "space", "kind"]] = (now, start + net, space, ev.UNSEEN)
        self.record.history.add(rows)
        return rose


def join_peaks(record: Record, span: Span, watches: list[Watch]) -> None:
    """The peaks of all libraries together. One whose changes are not all known adds its own."""
    if not (watched := [space for space in span.tallies if not sp.has_blocks(space)]):
        return
    known = {space: rows for watch in watches for space, rows in watch.events.items()}
    known = {} if record.is_thinned(span) else known
    events = joined([])
    if known:
        events = record.history.between(span.start, record.latest)
        moves = (events["kind"] <= ev.UNSEEN) & (events["kind"] != ev.ADOPT)
        events = joined([events[moves & ~np.isin(events["space"], watched)], *known.values()])
        events = events[np.argsort(events["time"], kind="stable")]

    def peak(spaces: list[int], recorded: int) -> int:
        if known.keys() & spaces:
            recorded = int(np.cumsum(events["size"][np.isin(events["space"], spaces)]).max())
        return max(recorded, 0) + sum(
            span.tally(space).peak for space in spaces if space in watched and space not in known
        )

    for card in set(map(sp.card_of, watched)):
        spaces = span.spaces_on(card)
        alone = max((span.tally(s).peak for s in spaces if s not in watched), default=0)
        span.device_peaks[card] = peak(spaces, span.device_peaks.get(card, alone))
    span.gpu_peak = peak([space for space in span.tallies if space >= sp.CUDA], span.gpu_peak)
