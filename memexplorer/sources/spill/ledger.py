"""One device's live and cached ranges, and their bytes."""

import bisect
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from .heat import Heat
from .ranges import Owner, Range

_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


class Ledger:
    """Counts the ranges. Only `find` and `unreaped` may be called without the allocator's lock."""

    def __init__(self, heat: Heat) -> None:
        self._heat = heat
        self.live: dict[int, Range] = {}
        self._addresses: list[int] = []  # of the live ranges, in order
        self.cached: dict[Range, None] = {}  # the oldest first
        self._alike: dict[tuple[int, int, object], list[Range]] = {}
        # Its `append` is written in C, so a free runs no Python code that could swallow Ctrl-C.
        self._dead: list[Owner] = []
        self.used = self.on_card = self.spilled = 0  # of the live ones; `used` is without segments

    def find(self, address: int) -> Range | None:
        place = bisect.bisect(self._addresses, address)
        for start in self._addresses[max(place - 1, 0) : place]:
            if (live := self.live.get(start)) and start <= address < start + live.size:
                return live
        return None

    def unreaped(self) -> Iterator[Range]:
        """Returns the ranges that have died, and still count as live."""
        return (owner.range for owner in self._dead[:])

    def _count(self, live: Range, sign: int) -> None:
        self.used += 0 if live.is_segment else sign * live.asked
        self.on_card += sign * live.on_card
        self.spilled += sign * live.spilled

    def hand_out(self, taken: Range, memory: Any) -> None:
        """Makes a range live until `memory`, CuPy's memory object, dies."""
        # The collector would call back before the finalizers that can still use or keep the array.
        _untrack(memory)
        taken.asked, taken.owner = memory.size, Owner(memory, self._dead.append)
        taken.owner.range, memory.ptr = taken, taken.address
        self.live[taken.address] = taken
        bisect.insort(self._addresses, taken.address)
        self._count(taken, 1)

    def move(self, live: Range, move: Callable[[Range, int], None], count: int) -> None:
        on_card, spilled = live.on_card, live.spilled
        move(live, count)
        self.on_card += live.on_card - on_card
        self.spilled += live.spilled - spilled

    def reap(self) -> Iterator[Range]:
        """Moves the ranges that have died to the cache, and yields each."""
        while self._dead:
            dead = self._dead.pop().range
            self._count(dead, -1)
            del self.live[dead.address]
            del self._addresses[bisect.bisect_left(self._addresses, dead.address)]
            self._heat.end(dead.use)
            dead.asked, dead.owner, dead.is_shared = 0, None, False
            self.cached[dead] = None
            self._alike.setdefault((dead.size, dead.on_card, dead.stream), []).append(dead)
            yield dead

    def reuse(self, size: int, on_card: int, stream: object) -> Range | None:
        """Takes a matching range from the cache. As in CuPy, it must be from the same stream."""
        if stream is None or not (alike := self._alike.get((size, on_card, stream))):
            return None
        self.forget(found := alike[-1])
        return found

    def forget(self, cached: Range) -> None:
        del self.cached[cached]
        alike = self._alike[key := (cached.size, cached.on_card, cached.stream)]
        alike.pop() if alike[-1] is cached else alike.remove(cached)
        if not alike:
            del self._alike[key]
