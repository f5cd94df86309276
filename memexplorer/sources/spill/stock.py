"""The host's pages. Getting one takes as long as fifteen copies, so they are kept in stock."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from ...core.recorder import is_interrupted
from ..host import available_memory, rooms_in_containers
from .vmm import DriverError, DriverPage, NoRoomError, Vmm

IDLE_SECONDS = 20.0  # after which spare pages go back to the host
THREAD = "memexplorer-pages"


def started(work: Callable[[], None]) -> threading.Thread | None:
    """Runs `work` in a new thread. Returns None if Python can start none, as at its exit."""
    with suppress(RuntimeError):
        (thread := threading.Thread(target=work, name=THREAD, daemon=True)).start()
        return thread
    return None


class Allowance:
    """Bounds all devices' host pages to half the available memory, since they cannot be swapped."""

    def __init__(self) -> None:
        self.held = 0

    def room(self) -> int:
        # A container may not be charged for the driver's pages, so they are not added to its room.
        half = min([available_memory() + self.held, *rooms_in_containers()]) // 2
        return max(half - self.held, 0)


class Spares:
    """Pages that no range has, on one side of the bus."""

    def __init__(self) -> None:
        self._pages: defaultdict[int, list[DriverPage]] = defaultdict(list)

    @property
    def bytes(self) -> int:
        return sum(size * len(pages) for size, pages in list(self._pages.items()))

    def missing(self, sizes: list[int]) -> list[int]:
        """The sizes of the pages that must be added before `take` can give these."""
        spare = Counter({size: len(pages) for size, pages in self._pages.items()})
        return list((Counter(sizes) - spare).elements())

    def put(self, *pages: DriverPage) -> None:
        for page in pages:
            self._pages[page.size].append(page)

    def take(self, sizes: list[int]) -> list[DriverPage]:
        return [self._pages[size].pop() for size in sizes]

    def surplus(self, keeping: Sequence[int]) -> Iterator[DriverPage]:
        """Removes and yields the spare pages, except one for each size in `keeping`."""
        for size, pages in self._pages.items():
            while pages and len(pages) > keeping.count(size):
                yield pages.pop()


class Stock:
    """One device's host pages. A thread fetches them ahead of need, and gives idle ones back.

    Every other caller holds `lock`.
    """

    def __init__(self, vmm: Vmm, allowance: Allowance, lock: AbstractContextManager[Any]) -> None:
        self._vmm, self.allowance, self._lock = vmm, allowance, lock
        self.spare = Spares()
        self._held: Counter[int] = Counter()  # pages of each size, spare or not
        self._wanted: Counter[int] = Counter()
        self._last_use = 0.0
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()

    def take(self, sizes: list[int]) -> list[DriverPage]:
        """Returns a page of each of these sizes. If that fails, none is taken."""
        if missing := self.spare.missing(sizes):
            self._keep()
            self.make_room(sum(missing), keeping=sizes)
            for size in missing:
                if is_interrupted():
                    raise NoRoomError("interrupted")
                self._add(self._vmm.create(size, on_host=True))
        return self.spare.take(sizes)

    def make_room(self, size: int, keeping: list[int]) -> None:
        """Sees that the allowance has so many bytes left, if need be in place of spare pages."""
        if size > self.allowance.room():
            self.give_back(keeping)
        if size > self.allowance.room():
            raise NoRoomError("the host is short of memory")

    def put(self, pages: list[DriverPage]) -> None:
        self.spare.put(*pages)
        if pages:
            self._keep()

    def expect(self, wanted: Counter[int]) -> None:
        """Has the thread fetch pages until there are so many of each size, spare or not."""
        if wanted - self._held:
            self._wanted = wanted
            self._keep()
            self._wake.set()

    def give_back(self, keeping: list[int]) -> None:
        self._wanted = Counter()
        for page in self.spare.surplus(keeping):
            self._vmm.release(page)
            self._held[page.size] -= 1
            self.allowance.held -= page.size
        self._wake.set()

    def _add(self, page: DriverPage) -> None:
        self.spare.put(page)
        self._held[page.size] += 1
        self.allowance.held += page.size

    def _keep(self) -> None:
        self._last_use = time.monotonic()
        if self._thread is None:
            self._thread = started(self._work)

    def _work(self) -> None:
        with self._vmm.driver.beside_a_capture():
            self._serve()

    def _serve(self) -> None:
        while True:
            # The driver makes one page at a time, so the lock also lets a waiting request go first.
            with self._lock:
                self._wake.clear()
                size = max(self._wanted - self._held, default=0)
                left = self._last_use + IDLE_SECONDS - time.monotonic()
                if not (size and self.allowance.room() > self.allowance.held + size):
                    size, self._wanted = 0, Counter()
                    if left <= 0 or not self.spare.bytes:
                        self._thread = None
                        with suppress(DriverError):  # a card in an error state answers nothing
                            self.give_back([])
                        return
            if size:
                self._fetch(size)
            else:
                self._wake.wait(left)

    def _fetch(self, size: int) -> None:
        try:
            page = self._vmm.create(size, on_host=True)
        except DriverError:
            self._wanted = Counter()
            return
        with self._lock:
            self._add(page)
            self._last_use = time.monotonic()
            if not self._wanted or not self.allowance.room():  # things have changed meanwhile
                self.give_back([])
