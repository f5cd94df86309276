"""Every library that the user has imported, and the card: one account of the process's memory."""

import functools
import importlib
import importlib.util
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from ..core import spaces as sp
from ..core.faults import shielded
from ..core.names import NamedArray
from ..core.record import Record
from ..core.recorder import hot
from ..core.sizes import format_size
from ..core.spans import Span
from ..core.totals import Level, with_guests
from .cupy_pools import CupyPools
from .gpu.cupy import CupySource
from .limit import Limit
from .nvml import Cards
from .patches import WhenImported
from .source import FailedRequest, MemorySource

_STEADY = 0.25  # seconds between samples of a busy loop whose pools keep their size


class Account:
    """Attaches a source to each imported library, samples them all, and is their `Desk`."""

    def __init__(
        self,
        record: Record,
        books: Callable[[], AbstractContextManager[Record]],
        on_failure: Callable[[FailedRequest, FrameType], None],
        *,
        has_access: bool,
    ) -> None:
        self.record, self.first_serial = record, record.next_serial
        self.books, self.note_failure, self._has_access = books, on_failure, has_access
        self.cards = Cards()
        self.cards.driver.present &= has_access
        self.sources: list[MemorySource] = []
        self.own: CupySource | None = None  # CuPy's, which the rewriter and the pool map need
        self.limit = Limit(self.sources, self.cards.driver)
        self.on_attach: Callable[[MemorySource], None] = lambda _: None
        self._importing: list[WhenImported] = []
        self._sampled: tuple[float, dict[int, int]] = (0, {})  # when, and the pools' sizes then
        self.has_cupy = "cupy" in sys.modules or importlib.util.find_spec("cupy") is not None
        record.tracks_gpu = self.cards.driver.has_card() and (
            self.has_cupy or importlib.util.find_spec("torch") is not None
        )

    @property
    def cupy(self) -> CupyPools | None:
        return self.own.pools if self.own else None

    @property
    def guests(self) -> list[MemorySource]:
        return [source for source in self.sources if source is not self.own]

    @property
    def is_attached(self) -> bool:
        return bool(self._importing)

    def refuses(self, space: int, size: int) -> bool:
        return self.limit.refuses(space, size)

    def share(self) -> None:
        self.limit.share()

    def is_lent(self, address: int) -> bool:
        return any(source.lends(address) for source in self.sources)

    def has_own_cap(self) -> bool:
        """Whether CuPy's requests pass through a pool that counts them towards the limit."""
        return bool(self.cupy and self.cupy.pool_in_use())

    def attach(self) -> None:
        """Watch each library now, or from its import on."""
        for library in sp.LIBRARIES:
            then = functools.partial(self._attach, library, library.module not in sys.modules)
            self._importing.append(WhenImported(library.module, then))

    def _attach(self, library: sp.GpuLibrary, is_fresh: bool, module: Any) -> None:
        if not self._has_access:
            return
        with self.books():
            if not (source := self.source_of(library.first)):
                module_of_source = importlib.import_module(f".gpu.{library.source}", __package__)
                kind = getattr(module_of_source, f"{library.source.title()}Source")
                self.sources.append(source := kind(library, module, self))
                self.sources.sort(key=lambda each: each.library.first)
                self.own = source if isinstance(source, CupySource) else self.own
            source.attach(is_fresh=is_fresh)
            self.on_attach(source)
            self.share()

    def detach(self) -> None:
        importing, self._importing = self._importing, []
        if not importing:
            return
        for waiting in importing:
            waiting.cancel()
        for source in self.sources:
            with shielded(f"letting go of {source.library.name}"):
                source.detach()

    def close(self) -> None:
        self.cards.close()
        for source in self.sources:
            source.close()

    def source_of(self, space: int) -> MemorySource | None:
        return next((source for source in self.sources if source.owns(space)), None)

    def refresh(self) -> None:
        devices = self.cards.driver.devices_in_use() if self.guests else []
        for source in self.sources:
            source.refresh(devices)
        self.share()

    def first_uses(self) -> int:
        """Returns a count that rises when a library does something for the first time."""
        uses = len(self.record.devices) + ("tensorflow" in sys.modules)
        return uses + sum(source.first_uses() for source in self.sources)

    def problems(self, span: Span | None) -> list[str]:
        reasons = dict.fromkeys(reason for reason in self.cards.problems.values() if reason)
        notes = [f"Memory outside the pool is unavailable: {reason}." for reason in reasons]
        return notes + [note for source in self.sources for note in source.problems(span)]

    def past_the_limit(self, span: Span) -> list[str]:
        """Returns a warning for each card where a library that a limit cannot cover passed it."""
        notes = []
        for card in span.after:
            if not (sp.is_gpu(card) and (limit := self.limit.shared(sp.device_of(card)))):
                continue
            spaces = span.spaces_on(card)
            high = span.start_on(card) + span.device_peak(card)
            uncovered = [s for s in spaces if span.tally(s).peak and not self.limit.covers(s)]
            if uncovered and high > limit:
                names = " and ".join(sp.library_of(space).name for space in uncovered)
                notes.append(
                    f"{names} took the process to {format_size(high)}, past the limit of "
                    f"{format_size(limit)}, which cannot cover it."
                )
        return notes

    def named(self, variables: dict[str, Any], hidden: Mapping[str, Any]) -> dict[str, NamedArray]:
        """The top-level arrays whose blocks the record lacks. Their serials are addresses."""
        found, variables = {}, hot.without_text(variables)
        for source in (source for source in self.sources if not source.library.has_blocks):
            kinds = source.array_types()
            for name, value in variables.items():
                if issubclass(type(value), kinds) and hidden.get(name) is not value:
                    for x in source.look(value)[:1]:
                        found[name] = NamedArray(
                            x.address, x.shape or (), x.dtype or "", x.nbytes, x.space
                        )
        return found

    @property
    def has_only_counted_pools(self) -> bool:
        """Whether counters can say what is live without the events."""
        recorded = [source for source in self.sources if source.library.has_blocks]
        return self.cupy is not None and self.cupy.only_pools and len(recorded) == 1

    def is_as_sampled(self) -> bool:
        """Whether a recent sample still has the pools right, so that a busy loop can be spared."""
        then, totals = self._sampled
        is_recent = time.monotonic() - then < _STEADY and not self.guests
        return is_recent and self.cupy is not None and self.cupy.totals() == totals

    def sample(self, *, drained: bool = True) -> dict[int, Level]:
        """Returns each space's level. Unless events are `drained`, the pools say what is live."""
        record, cupy = self.record, self.cupy
        now = record.latest if drained else time.perf_counter_ns()
        was_steady, totals = hot.pending() >= 0, cupy.totals() if cupy else {}
        self._sampled = (time.monotonic(), totals)
        devices = {*self.cards.driver.devices_in_use(), *map(sp.device_of, record.devices)}
        devices |= {sp.device_of(s) for s in record.live if s >= sp.CUDA}
        devices |= {sp.device_of(s) for s, total in totals.items() if total}
        levels: dict[int, Level] = {}
        for source in self.sources:
            with shielded(f"reading {source.library.name}'s counters"):
                levels |= source.counters(sorted(devices))
        record.tracks_gpu |= any(map(sp.is_guest, levels))
        for card in sorted({*map(sp.card_of, levels), *(sp.CUDA + d for d in devices)}):
            self._complete(card, levels, drained=drained)
        levels = self._on_the_host() | levels
        # While a pool grows, its counter and the card disagree: such a sample would be a phantom.
        if was_steady and hot.pending() >= 0 and totals == (cupy.totals() if cupy else {}):
            for space in levels.keys() - {sp.HOST}:
                level = levels[space]
                record.history.add_sample(now, space, level.live + level.cached, level.outside)
        return levels

    def _on_the_host(self) -> dict[int, Level]:
        record, levels = self.record, {}
        if record.tracks_host:
            levels[sp.HOST] = Level(record.live[sp.HOST], limit=self.limit.host)
        if record.tracks_gpu and (self.own or sp.PINNED in record.live):
            live, reserved = record.live[sp.PINNED], sum(s.pinned_bytes() for s in self.sources)
            levels[sp.PINNED] = Level(live, max(reserved - live, 0))
        return levels

    def _complete(self, card: int, levels: dict[int, Level], *, drained: bool) -> None:
        """Add what the card itself tells, and the limit that its libraries share."""
        device, level = sp.device_of(card), levels.get(card, Level(0))
        if card not in self.record.devices:
            self.record.devices[card] = self.cards.name(device)
        if self.cupy and not drained:
            undrained = self.cupy.used(card) - self.record.pooled[card]
            level = level._replace(live=level.live + undrained)
        if self.cupy and self.cupy.uses_async:
            in_use, reserved, _ = self.cards.driver.async_pool(device)
            level = level._replace(cached=max(level.cached + reserved - in_use, 0))
        levels[card] = level
        if limit := self.limit.shared(device):
            for space in [s for s in levels if sp.card_of(s) == card]:
                if space == card or self.limit.covers(space):
                    levels[space] = levels[space]._replace(limit=limit)
        levels[card] = self.cards.complete(device, with_guests(card, levels))
