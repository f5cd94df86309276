"""A span's totals for a library whose blocks the record does not get."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core import events as ev
from ..core import spaces as sp
from ..core.history import joined
from ..core.record import Record
from ..core.sizes import format_size
from ..core.spans import Span
from ..core.totals import Level, Tally


class Lifetime(NamedTuple):
    """A library's counters for one space, since it started. One that it does not keep is None."""

    highest: int | None = None  # live bytes
    requests: int | None = None
    allocated: int | None = None  # bytes
    freed: int = 0


class Watch:
    """Works out a span's totals from a library's counters, and from samples of its live bytes."""

    def __init__(
        self,
        record: Record,
        span: Span,
        library: sp.GpuLibrary,
        lifetime: Callable[[int], Lifetime],
    ) -> None:
        self.record, self.span, self.library, self._lifetime = record, span, library, lifetime
        self.events: dict[int, ev.Rows] = {}  # by space, where it knows every change
        self._before = {space: lifetime(space) for space in span.before if self.is_own(space)}
        self._seen: dict[int, int] = {}  # by space, the most that is known to have been live

    def is_own(self, space: int) -> bool:
        return sp.is_guest(space) and sp.library_of(space) == self.library

    def see(self, levels: dict[int, Level]) -> None:
        """Note levels that held at some moment of the span."""
        for space, level in levels.items():
            self._seen[space] = max(self._seen.get(space, 0), level.live)

    def read(self) -> None:
        """Add the library's tallies to the span, whose `after` must be set."""
        for change in self.changes():
            self.span.notes += self.from_counters(*change)

    def stop(self) -> None:
        """Clean up at the span's end, whether or not `read` was called."""

    def changes(self) -> list[tuple[int, int, int]]:
        """Each space, with its live bytes at the start and their change."""
        span = self.span
        starts = {s: span.tally(s).start for s in span.after if self.is_own(s)}
        return [(s, start, span.after[s].live - start) for s, start in starts.items()]

    def turnover(self, space: int, net: int) -> tuple[int | None, int | None]:
        """The span's requests and their bytes; None where they are not counted, or were reset."""
        old, new = self._before.get(space, Lifetime()), self._lifetime(space)
        requests = None if new.requests is None else new.requests - (old.requests or 0)
        if new.allocated is None:
            return requests, None
        allocated, freed = new.allocated - (old.allocated or 0), new.freed - old.freed
        is_whole = allocated - freed == net and min(allocated, freed) >= 0
        return (requests, allocated) if is_whole else (None, None)

    def _bounds(self, space: int, start: int, net: int) -> tuple[int, float]:
        """The least and the most that the span's peak can have been."""
        least = max(self._seen.get(space, 0) - start, net, 0)
        _, allocated = self.turnover(space, net)
        most = math.inf if allocated is None else allocated
        old, new = self._before.get(space, Lifetime()).highest or 0, self._lifetime(space).highest
        if new is not None and new != old:  # it rose, or the user reset it and it rose from there
            least = max(least, new - start)
        if new is not None and new >= old:
            most = min(most, new - start)
        return least, most

    def from_counters(self, space: int, start: int, net: int) -> list[str]:
        """Add a tally with no lines, if anything happened. Returns what its card should say."""
        least, most = self._bounds(space, start, net)
        requests, allocated = self.turnover(space, net)
        has_moved = self._before.get(space, Lifetime())[1:3] != self._lifetime(space)[1:3]
        if not (least or net or has_moved):
            return []
        now = self.record.latest
        tally = self.span.tallies[space] = Tally(start, least, now, is_peak_known=least >= most)
        tally.most = most
        tally.net[ev.NO_STACK] = tally.kept[ev.NO_STACK] = net
        tally.at_peak[ev.NO_STACK] = least
        if requests and allocated:
            tally.count[ev.NO_STACK], tally.allocated[ev.NO_STACK] = requests, allocated
        rows = np.zeros(1, ev.EVENT)
        rows[["time", "level", "space", "kind"]] = (now, start + net, space, ev.UNSEEN)
        self.record.history.add(rows)
        if tally.is_peak_known:
            return []
        sizes = f"at least {format_size(least)}"
        if most < math.inf:
            sizes += f" and at most {format_size(most)}"
        return [f"{self.library.name}'s peak is unavailable: it was {sizes}."]


def join_peaks(record: Record, span: Span, watches: list[Watch]) -> None:
    """Set the span's peaks of all libraries together.

    Where a library's changes are not all known, its own peak is added to that of the others.
    """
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
