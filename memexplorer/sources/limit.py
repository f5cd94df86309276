"""One limit for each device, shared by the libraries on it; and the host's limit."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core import spaces as sp
from ..core.recorder import hot
from .driver import Driver
from .source import Cap, MemorySource

_UNASKED = 1 << 18  # what CuPy may request before the recorder asks again


class _Put(NamedTuple):
    """A cap that we have put on a pool, and the one that the pool had before."""

    cap: Cap
    library: sp.GpuLibrary
    original: int | None
    wanted: int | None
    size: int | None  # as the pool gives it back


@dataclass
class Setting:
    """The limit that the user has asked for on one device."""

    size: int
    is_passing: bool  # it is to be put back afterwards
    was_shared: bool = False
    # The libraries whose own limit the user has set since.
    theirs: set[sp.GpuLibrary] = field(default_factory=set)


class Earlier(NamedTuple):
    """A device's limit, and each pool's own, at one moment."""

    setting: Setting | None
    caps: dict[object, tuple[Cap, int | None]]


class Limit:
    """Each pool is capped at the limit less what the other libraries hold.

    That is worked out again at the allocations which we see, and at each span's two ends.
    """

    def __init__(self, sources: list[MemorySource], driver: Driver) -> None:
        self._sources, self._driver = sources, driver
        self._settings: dict[int, Setting] = {}
        self._put: dict[int, dict[object, _Put]] = {}  # by device and pool
        # At CuPy's last request: each library's bytes, CuPy's pool, and the rooms that were left.
        self._charges: list[object] = []
        self._last_rooms: dict[int, int] = {}
        self._lock, self._is_busy = threading.RLock(), False
        self.host: int | None = None
        self.pending: dict[int, list[list[Earlier | int | None]]] = {}  # to restore, by space

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Locks the caps. One that is halfway through a change would pass for the user's own."""
        with self._lock, self._driver.beside_a_capture():
            was_busy, self._is_busy = self._is_busy, True
            try:
                yield
            finally:
                self._is_busy = was_busy

    def set_host(self, size: int | None) -> None:
        self.host = size
        hot.limit_host(size or 0)

    @property
    def is_shared(self) -> bool:
        return any(sp.is_guest(source.library.first) for source in self._sources)

    def _counted(self, *, is_passing: bool) -> list[MemorySource]:
        return [source for source in self._sources if not source.left_out(is_passing=is_passing)]

    def _caps(self, device: int, *, is_passing: bool) -> list[tuple[MemorySource, Cap]]:
        return [(s, cap) for s in self._counted(is_passing=is_passing) if (cap := s.cap(device))]

    def shared(self, device: int) -> int | None:
        """The limit in force, where a library beside CuPy has been imported."""
        setting = self._settings.get(device)
        return setting.size if setting and self.is_shared else None

    def covers(self, space: int) -> bool:
        setting, library = self._settings.get(sp.device_of(space)), sp.library_of(space)
        if setting is None or library in setting.theirs:
            return False
        return any(s.library == library for s in self._counted(is_passing=setting.is_passing))

    def charged(self, device: int) -> int:
        is_passing = self._settings[device].is_passing
        return sum(source.charged(device) for source in self._counted(is_passing=is_passing))

    def get(self, device: int) -> int | None:
        with self._changing():
            self._give_way(device)
            own = (cap.get() for _, cap in self._caps(device, is_passing=False))
            return self.shared(device) or next(filter(None, own), None)

    def set(self, device: int, size: int | None, *, is_passing: bool = False) -> None:
        with self._changing():
            self._settings.pop(device, None)
            for source, cap in self._caps(device, is_passing=is_passing):
                self._apply(device, source, cap, size)
            if size:
                self._settings[device] = Setting(size, is_passing)
            self.share()

    def remember(self, device: int) -> Earlier:
        with self._changing():
            self._give_way(device)
            caps = {cap.key: (cap, cap.get()) for _, cap in self._caps(device, is_passing=True)}
            return Earlier(self._settings.get(device), caps)

    def restore(self, device: int, earlier: Earlier) -> None:
        with self._changing():
            self._settings.pop(device, None)
            put = self._put.pop(device, {})
            later = {key: (each.cap, each.original) for key, each in put.items()}
            for key, (cap, size) in (later | earlier.caps).items():
                if cap.get() != size:
                    cap.put(size)
                ours = put.get(key)
                if earlier.setting and ours and ours.library not in earlier.setting.theirs:
                    ours = ours._replace(wanted=size, size=cap.get())
                    self._put.setdefault(device, {})[key] = ours
            if earlier.setting:
                self._settings[device] = earlier.setting
            self.share()

    def _apply(self, device: int, source: MemorySource, cap: Cap, size: int | None) -> None:
        put = self._put.setdefault(device, {})
        original = put[cap.key].original if cap.key in put else cap.get()
        if cap.get() != size:
            cap.put(size)
        put[cap.key] = _Put(cap, source.library, original, size, cap.get())

    def _give_way(self, device: int) -> None:
        """Respects a limit that the user has set on a pool. If that pool was alone, ours ends."""
        put = self._put.get(device, {})
        for key in [key for key, each in put.items() if each.cap.get() != each.size]:
            library = put.pop(key).library
            if (setting := self._settings.get(device)) and setting.was_shared:
                setting.theirs.add(library)
            else:
                self._settings.pop(device, None)

    def share(self) -> None:
        """Cap each pool at what the others leave it."""
        if self._settings and self.is_shared:
            self._rooms()
        hot.watch_requests(self.refuses if self._settings and self.is_shared else None)

    def _rooms(self) -> dict[int, int]:
        """Shares the limits out, and gives what is left of each."""
        rooms = {}
        with self._changing():
            for device in list(self._settings):
                self._give_way(device)
                if setting := self._settings.get(device):
                    rooms[device], setting.was_shared = self._share(device, setting), True
        self._last_rooms, self._charges = rooms, []
        return rooms

    def _share(self, device: int, setting: Setting) -> int:
        charges = {s: s.charged(device) for s in self._counted(is_passing=setting.is_passing)}
        room = setting.size - sum(charges.values())
        for source, cap in self._caps(device, is_passing=setting.is_passing):
            last, size = self._put.get(device, {}).get(cap.key), max(room + charges[source], 1)
            if source.library not in setting.theirs and not (last and last.wanted == size):
                self._apply(device, source, cap, size)
        return room

    def refuses(self, space: int, size: int) -> bool:
        """Whether a request would pass the limit. For CuPy, True only means that room is short."""
        with self._lock:
            if self._is_busy or not (self._settings and self.is_shared):
                return False  # the collector can free a buffer in the middle of our own work
            if not sp.is_gpu(space):
                room = self._rooms().get(sp.device_of(space))
                return room is not None and size > max(room, 0) and self.covers(space)
            devices = list(self._settings)
            charges: list[object] = [s.charged(device) for device in devices for s in self._sources]
            charges += [cap.key for device in devices if (cap := self._sources[0].cap(device))]
            if charges != self._charges:
                self._rooms()
                self._charges = charges
            return any(room < size + _UNASKED for room in self._last_rooms.values())

    def stop_sharing(self) -> None:
        """Gives each pool the whole limit, since nothing will update the shares from now on."""
        hot.watch_requests(None)
        if not self.is_shared:
            return
        for device in list(self._settings):
            with suppress(Exception), self._changing():  # a card in an error state answers nothing
                self._give_way(device)
                setting = self._settings[device]
                for source, cap in self._caps(device, is_passing=setting.is_passing):
                    if cap.key in self._put.get(device, {}):
                        self._apply(device, source, cap, setting.size)
