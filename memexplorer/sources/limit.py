"""One limit for each device, shared by the libraries on it; and the host's limit."""

from contextlib import suppress
from typing import NamedTuple

from ..core import spaces as sp
from ..core.recorder import hot
from .source import Cap, Source

_UNASKED = 1 << 18  # what CuPy may request before the recorder asks again


class Setting(NamedTuple):
    size: int
    is_passing: bool  # it is to be put back afterwards


class Earlier(NamedTuple):
    """A device's limit, and each pool's own, at one moment."""

    setting: Setting | None
    caps: dict[object, tuple[Cap, int | None]]


class _Put(NamedTuple):
    cap: Cap
    original: int | None
    wanted: int | None
    size: int | None  # as the pool gives it back


class Limit:
    """Each pool is capped at the limit less what the other libraries hold.

    That is worked out again at each allocation which we see, and at each span's two ends.
    """

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self._settings: dict[int, Setting] = {}
        self._put: dict[int, dict[object, _Put]] = {}  # by device and pool
        self._totals: list[int] = []  # of CuPy's pools, at its last request
        self.host: int | None = None
        self.pending: dict[int, list[list[Earlier | int | None]]] = {}  # to restore, by space

    def set_host(self, size: int | None) -> None:
        self.host = size
        hot.limit_host(size or 0)

    @property
    def is_shared(self) -> bool:
        return any(sp.is_guest(source.library.first) for source in self._sources)

    def covered(self, *, is_passing: bool) -> list[Source]:
        return [source for source in self._sources if not source.left_out(is_passing=is_passing)]

    def _caps(self, device: int, *, is_passing: bool) -> list[Cap]:
        return [cap for s in self.covered(is_passing=is_passing) if (cap := s.cap(device))]

    def shared(self, device: int) -> int | None:
        """The limit in force, where a library beside CuPy has been imported."""
        setting = self._settings.get(device)
        return setting.size if setting and self.is_shared else None

    def covers(self, space: int) -> bool:
        setting, library = self._settings.get(sp.device_of(space)), sp.library_of(space)
        sources = self.covered(is_passing=setting.is_passing) if setting else []
        return any(source.library == library for source in sources)

    def charged(self, device: int) -> int:
        is_passing = self._settings[device].is_passing
        return sum(source.charged(device) for source in self.covered(is_passing=is_passing))

    def get(self, device: int) -> int | None:
        self._give_way(device)
        own = (cap.get() for cap in self._caps(device, is_passing=False))
        return self.shared(device) or next(filter(None, own), None)

    def set(self, device: int, size: int | None, *, is_passing: bool = False) -> None:
        self._settings.pop(device, None)
        for cap in self._caps(device, is_passing=is_passing):
            self._apply(device, cap, size)
        if size:
            self._settings[device] = Setting(size, is_passing)
        self.share()

    def remember(self, device: int) -> Earlier:
        self._give_way(device)
        caps = self._caps(device, is_passing=True)
        return Earlier(self._settings.get(device), {cap.key: (cap, cap.get()) for cap in caps})

    def restore(self, device: int, earlier: Earlier) -> None:
        self._settings.pop(device, None)
        put = self._put.pop(device, {})
        later = {key: (each.cap, each.original) for key, each in put.items()}
        for key, (cap, size) in (later | earlier.caps).items():
            if cap.get() != size:
                cap.put(size)
            if earlier.setting and key in put:
                self._put.setdefault(device, {})[key] = put[key]._replace(wanted=size, size=size)
        if earlier.setting:
            self._settings[device] = earlier.setting
        self.share()

    def _apply(self, device: int, cap: Cap, size: int | None) -> None:
        put = self._put.setdefault(device, {})
        original = put[cap.key].original if cap.key in put else cap.get()
        if cap.get() != size:
            cap.put(size)
        put[cap.key] = _Put(cap, original, size, cap.get())

    def _give_way(self, device: int) -> None:
        """Once the user sets a pool's own limit, that holds, and the others go back to ours."""
        put = self._put.get(device, {})
        if theirs := {key for key, each in put.items() if each.cap.get() != each.size}:
            setting = self._settings.pop(device, None)
            for key, (cap, *_) in self._put.pop(device).items():
                if setting and key not in theirs:
                    cap.put(setting.size)

    def share(self) -> None:
        """Cap each pool at what the others leave it."""
        for device in list(self._settings) if self.is_shared else ():
            self._share(device)
        hot.watch_requests(self.refuses if self._settings and self.is_shared else None)

    def _share(self, device: int) -> int | None:
        """Returns the room that is left, if there is a limit."""
        self._give_way(device)
        if not (setting := self._settings.get(device)):
            return None
        charges = {s: s.charged(device) for s in self.covered(is_passing=setting.is_passing)}
        room = setting.size - sum(charges.values())
        for source, charge in charges.items():
            if cap := source.cap(device):
                last = self._put.get(device, {}).get(cap.key)
                if not last or last.wanted != max(room + charge, 1):
                    self._apply(device, cap, max(room + charge, 1))
        return room

    def refuses(self, space: int, size: int) -> bool:
        """Whether a request would pass the limit. CuPy's names no device, and its pool decides."""
        if sp.is_gpu(space):
            totals = [self._sources[0].charged(device) for device in list(self._settings)]
            if not size and totals == self._totals:
                return False
            self._totals = totals
        rooms = {device: self._share(device) for device in list(self._settings)}
        if sp.is_gpu(space):
            return any(room < size + _UNASKED for room in rooms.values() if room is not None)
        room = rooms.get(sp.device_of(space))
        return room is not None and size > max(room, 0)

    def stop_sharing(self) -> None:
        """With nobody to work out the shares, each pool gets the whole limit."""
        hot.watch_requests(None)
        for device in list(self._settings) if self.is_shared else ():
            with suppress(Exception):  # a card in an error state answers nothing
                self._give_way(device)
                for cap, *_ in list(self._put.get(device, {}).values()):
                    self._apply(device, cap, self._settings[device].size)
