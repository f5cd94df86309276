"""Caps the process's memory on a GPU, or NumPy's arrays where there is none."""

import contextlib
import importlib
import numbers
from collections.abc import Iterator

from ..core import spaces as sp
from ..core.sizes import format_size, parse_size
from ..sources.cupy_pools import CupyPools
from ..sources.driver import Driver
from ..sources.host import available_memory, physical_memory
from ..sources.limit import Earlier
from ..sources.session import Session
from ..sources.spill import switch

Size = str | float | None


def _card(session: Session) -> CupyPools | Driver | None:
    """Returns the object that answers for the GPU, or None if limits apply to the host."""
    account = session.account
    if session.record.tracks_gpu and account.cupy:
        return account.cupy
    driver = account.cards.driver
    can_cap = any(source.library.has_blocks for source in account.guests) and driver.has_card()
    return driver if can_cap or (account.guests and driver.devices_in_use()) else None


class Target:
    """The space that limits and budgets apply to."""

    def __init__(self, session: Session, device: int | None = None) -> None:
        self.session, self.space, self._limit = session, sp.HOST, session.account.limit
        if session.record.tracks_gpu and session.account.has_cupy:
            importlib.import_module("cupy")
        self._card = _card(session)
        if self._card:
            count = self._card.device_count() or sp.MOST_DEVICES  # unknown until CUDA starts
            exists = isinstance(device, numbers.Integral) and 0 <= device < count
            if device is not None and not exists:
                raise ValueError(f"there is no device {device!r}; the devices are 0 to {count - 1}")
            self.space = sp.CUDA + int(self._card.current_device() if device is None else device)
        elif device:
            raise ValueError(
                f"there is no device {device!r}; without a GPU, limits apply to the host"
            )
        elif not session.record.tracks_host:
            raise ValueError("there is no GPU, and host tracking is off")
        self.device = sp.device_of(self.space)

    def capacity(self) -> int:
        return self._free_and_total()[1]

    def free(self) -> int:
        return self._free_and_total()[0]

    def _free_and_total(self) -> tuple[int, int]:
        if not self._card:
            return available_memory(), physical_memory()
        if answer := self._card.free_and_total(self.device):
            return answer
        with self.session.books():
            level = self.session.levels().get(self.space)
        if not (level and level.total):
            raise ValueError(f"the size of device {self.device} is unknown until it is used")
        return level.free or 0, level.total

    def synchronize(self) -> None:
        if self._card:
            self._card.synchronize(self.device)

    def size(self, text: str | float) -> int:
        return parse_size(text, self.capacity)

    def get(self) -> int | None:
        return self._limit.get(self.device) if self._card else self._limit.host

    def _put(self, size: int | None, *, is_passing: bool) -> None:
        if self._card:
            self._limit.set(self.device, size, is_passing=is_passing)
            switch.settle()
            if not (is_passing or self.session.spilling_for):
                switch.stock_up()
        else:
            self._limit.set_host(size)

    def remember(self) -> Earlier | int | None:
        return self._limit.remember(self.device) if self._card else self._limit.host

    def restore(self, earlier: Earlier | int | None) -> None:
        if isinstance(earlier, Earlier):
            self._limit.restore(self.device, earlier)
        else:
            self._limit.set_host(earlier)

    def set(self, size: Size, *, is_passing: bool = False) -> list[str]:
        """Set or clear the limit, and return what the user should be warned of."""
        if size is None or str(size).strip().lower() in ("off", "none"):
            self._put(None, is_passing=is_passing)
            return []
        if not (limit := self.size(size)):
            raise ValueError("a limit of 0 would allow nothing; to lift the limit, use off or None")
        self._put(limit, is_passing=is_passing)
        with self.session.books() as record:
            live, warnings = record.live[self.space], []
            if self._card and self._limit.is_shared:
                levels = self.session.levels()
                live = sum(x.live for s, x in levels.items() if sp.card_of(s) == self.space)
        if limit < 1024:
            warnings.append(f"A number without a unit is bytes. Did you mean {limit}GiB?")
        elif limit < live and not switch.is_on():
            warnings.append(
                f"The limit of {format_size(limit)} is under the {format_size(live)} already live."
            )
        return warnings + (self._gaps(is_passing=is_passing) if self._card else [])

    def caveats(self) -> list[str]:
        """Returns a sentence on what the limit in force does not cover, if anything."""
        if not (self._card and self._limit.is_shared and self.get()):
            return []
        if not self._limit.shared(self.device):
            return ["That is one pool's own limit. Set it again, and all libraries share it."]
        sources = self.session.account.sources
        names = [s.library.name for s in sources if not self._limit.covers(s.space(self.device))]
        return [f"It does not cover {' or '.join(names)}."] if names else []

    def _gaps(self, *, is_passing: bool) -> list[str]:
        account, cupy = self.session.account, self.session.account.cupy
        reasons = ((s.library.name, s.left_out(is_passing=is_passing)) for s in account.sources)
        gaps = [f"{name} is left out of this limit, since {why}." for name, why in reasons if why]
        if cupy and not (cupy.pool_in_use() or cupy.allocator_package() == "rmm"):
            gaps.append(f"The allocator in use, {cupy.describe_allocator()}, ignores limits.")
        if cupy and tuple(map(int, cupy.cupy.__version__.split(".")[:2])) < (14, 1):
            gaps.append("Before CuPy 14.1, a sort that hits the limit can return wrong values.")
        return gaps


@contextlib.contextmanager
def during(session: Session, size: Size) -> Iterator[list[str]]:
    """Set a limit for a while, and give any warnings.

    Blocks in two threads can end in any order. One that ends first leaves the later one's limit
    in force, and hands on what is to be restored.
    """
    target = Target(session)
    pending = session.account.limit.pending.setdefault(target.space, [])
    pending.append(earlier := [target.remember()])
    try:
        yield target.set(size, is_passing=True)
    finally:
        place = [entry is earlier for entry in pending].index(True)
        del pending[place]
        if pending[place:]:
            pending[place][:] = earlier
        else:
            target.restore(earlier[0])
