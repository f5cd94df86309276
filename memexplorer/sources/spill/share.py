"""One device's share: which of its ranges lie on the card, within the limit."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Protocol

from ...core.sizes import GIB, MIB
from .company import is_alone
from .heat import MOVE, Heat
from .ranges import Owner, Range, Ranges, bytes_of
from .stock import Stock
from .vmm import GRAIN, DriverError, NoRoomError, Page, Vmm, page_sizes

_MOST_AHEAD = 4 * GIB


class Listener(Protocol):
    def note_spilling(self, device: int, spilled: int, seconds: float) -> None: ...
    def note_company(self) -> None: ...


class Setting(Protocol):
    """What a share asks of the allocator."""

    captured: set[object]  # streams whose freed blocks a graph may still use
    listener: Listener | None

    def is_capturing(self) -> bool: ...
    def tighten(self) -> None: ...
    def unmentioned(self, share: "Share") -> set[Range]: ...


def _count_for(pages: Iterable[Page], size: int) -> int:
    """How many of the pages it takes to reach `size`."""
    count = 0
    for page in pages:
        count, size = count + (size > 0), size - page.size
    return count


class Share:
    """To the recorder it is a pool. `older` is the pool that it stands in for, and has the limit.

    `smaller` is the pool of smaller blocks, whose segments are ranges too. Only the counters may
    be read without the allocator's lock.
    """

    def __init__(self, vmm: Vmm, stock: Stock, older: Any, smaller: Any, setting: Setting) -> None:
        self.vmm, self.stock, self.ranges, self.heat = vmm, stock, Ranges(vmm, stock), Heat()
        self.older, self.smaller, self._setting = older, smaller, setting
        self.live: dict[int, Range] = {}
        self._addresses: list[int] = []  # of the live ranges, in order
        self._cached: dict[tuple[int, int, object], list[Range]] = {}
        # Its `append` is written in C, so a free runs no Python code that could swallow Ctrl-C.
        self._dead: list[Owner] = []
        self.spilled = self._live_on_card = self._most = 0
        self.crossed = 0.0  # the bytes that are known to have gone over the bus
        _, total = self._free_and_total()
        self._for_libraries = min(max(total // 16, 512 * MIB), 2 * GIB)

    def _alive(self) -> list[Range]:
        return [r for r in list(self.live.values()) if r.owner and r.owner() is not None]

    def used_bytes(self) -> int:
        return sum(live.asked for live in self._alive() if not live.is_segment)

    def spilled_bytes(self) -> int:
        return sum(live.spilled for live in self._alive()) if self.spilled else 0

    def total_bytes(self) -> int:
        return self.ranges.on_card + self.spilled_bytes() - int(self.smaller.total_bytes())

    def releasable(self) -> int:
        return self.ranges.on_card - sum(live.on_card for live in self._alive())

    def _report(self, crossing: float = 0) -> None:
        """A kernel is about to read or write `crossing` bytes on the host."""
        seconds, self.ranges.seconds = self.ranges.seconds + crossing / self.ranges.speed / MOVE, 0
        self.crossed += crossing
        if listener := self._setting.listener:
            listener.note_spilling(self.vmm.device, self.spilled, seconds)

    def find(self, address: int) -> Range | None:
        place = bisect.bisect(self._addresses, address)
        for start in self._addresses[max(place - 1, 0) : place]:
            if (live := self.live.get(start)) and start <= address < start + live.size:
                return live
        return None

    def _free_and_total(self) -> tuple[int, int]:
        return self.vmm.driver.free_and_total(self.vmm.device) or (0, 0)

    def _under_the_limit(self) -> float:
        return float((self.older.get_limit() or math.inf) - self.older.total_bytes())

    def _free(self) -> int:
        """The bytes that the card's share may still grow by. It is negative if it must shrink."""
        on_the_card = self._free_and_total()[0] - self._for_libraries
        return int(min(self._under_the_limit() - self.ranges.on_card, on_the_card))

    def capacity(self) -> int:
        return self._free() + self.ranges.on_card

    def _unneeded(self) -> list[Range]:
        """The cached ranges that may be taken apart now, oldest first."""
        if self._setting.is_capturing():  # waiting for the device would spoil the capture
            return []
        cached = (each for same in self._cached.values() for each in same)
        unneeded = [each for each in cached if each.stream not in self._setting.captured]
        return sorted(unneeded, key=lambda each: each.use.last)

    def _room(self) -> int:
        return self._free() + sum(each.on_card for each in self._unneeded())

    def reap(self) -> None:
        while self._dead:
            dead = self._dead.pop().range
            del self.live[dead.address]
            del self._addresses[bisect.bisect_left(self._addresses, dead.address)]
            self.spilled -= dead.spilled
            self._live_on_card -= dead.on_card
            self.heat.end(dead.use)
            dead.asked, dead.owner, dead.is_shared, dead.use.last = 0, None, False, self.heat.now
            self._cached.setdefault((dead.size, dead.on_card, dead.stream), []).append(dead)

    def _from_the_cache(self, *key: Any) -> Range | None:
        if not (same := self._cached.get(key)):
            return None
        if len(same) == 1:
            del self._cached[key]
        return same.pop()

    def _take_apart(self, cached: Iterable[Range], is_enough: Callable[[], bool]) -> None:
        has_waited = False
        for each in cached:
            if is_enough():
                return
            if not has_waited:
                self.ranges.wait()
                has_waited = True
            same = self._cached[key := (each.size, each.on_card, each.stream)]
            same.remove(each)
            if not same:
                del self._cached[key]
            self.ranges.destroy(each)

    def _clear_card(self, size: int, most: float = math.inf) -> None:
        most = min(most, self.capacity() - size)
        if self.ranges.on_card > most:
            on_card = (each for each in self._unneeded() if each.on_card)
            self._take_apart(on_card, lambda: self.ranges.on_card <= most)

    def _clear_host(self, sizes: list[int]) -> None:
        if self.stock.lacks(sizes):
            on_host = (each for each in self._unneeded() if each.on_card < each.size)
            self._take_apart(on_host, lambda: not self.stock.lacks(sizes))

    def take(self, memory: Any, stream: object, site: object, *, is_heavy: bool = False) -> Range:
        """Finds a range for CuPy's memory object. A segment has no stream."""
        self.reap()
        size, use = -(-memory.size // GRAIN) * GRAIN, self.heat.begin(site)
        wanted = size - (use.habit.on_host if use.habit and not is_heavy else 0)
        found = None
        if stream is not None and self._under_the_limit() >= self.ranges.on_card:
            found = self._from_the_cache(size, wanted, stream)
        if not found:
            heat = math.inf if is_heavy else self.heat.of_new(use)
            found = self._placed(size, wanted, stream, heat)
        found.stream, found.is_segment, found.use = stream, stream is None, use
        found.asked, found.owner = memory.size, Owner(memory, self._dead.append)
        found.owner.range, memory.ptr = found, found.address
        self.live[found.address] = found
        bisect.insort(self._addresses, found.address)
        self._live_on_card += found.on_card
        if site:
            self.heat.note_room(self.capacity() - self._live_on_card)
        if found.spilled:
            self.spilled += found.spilled
            self._report(found.spilled)
        return found

    def _placed(self, size: int, wanted: int, stream: object, heat: float) -> Range:
        """Up to `wanted` bytes of it are on the card, in place of colder blocks."""
        if (room := self._room()) < size:
            self._free_the_pools()
            cached = sum(each.size - each.on_card for each in self._unneeded())
            room = self._room()
            if size - room > cached and size - room > cached + self.stock.room():
                raise NoRoomError("the host is short of memory")
        if room < wanted:
            self._setting.tighten()
            room += self._move_out(wanted - room, heat)
        on_card = min(max(room, 0) // GRAIN * GRAIN, wanted)
        self._most = max(self._most, self._live_on_card + self.spilled + size)
        if stream is not None and (found := self._from_the_cache(size, on_card, stream)):
            self._clear_card(0)
            return found
        # A program whose sizes never repeat would otherwise fill the card with its cache.
        self._clear_card(on_card, most=2 * self._most - on_card)
        self._clear_host(list(page_sizes(size - on_card)))
        self._expect(size)
        with suppress(NoRoomError):  # another process may just have taken the card's room
            return self.ranges.make(size, on_card)
        return self.ranges.make(size, 0)

    def _free_the_pools(self) -> None:
        if not (self._setting.captured or self._setting.is_capturing()):
            self.older.free_all_blocks()
            if self.smaller.free_bytes() >= GRAIN:
                self.smaller.free_all_blocks()
                self.reap()

    def _expect(self, size: int) -> None:
        """Once a quarter of the share is live, pages like the live ones are fetched ahead."""
        capacity, live = self.capacity(), self._live_on_card + self.spilled + size
        if self.vmm.has_host_pages and live >= capacity / 4:
            sizes = self.ranges.pages + Counter(page_sizes(size))
            ahead = min(capacity, _MOST_AHEAD)
            scale = max(ahead, self.spilled + ahead / 4) / sum(s * n for s, n in sizes.items())
            self.stock.expect(Counter({page: int(n * scale) for page, n in sizes.items()}))

    def _can_move(self) -> bool:
        if not self.vmm.has_host_pages or self._setting.is_capturing():
            return False
        if not (alone := is_alone()) and self._setting.listener:
            self._setting.listener.note_company()
        return alone

    def _colder(self, heat: float) -> list[Range]:
        """The ranges that may go to the host in favour of a block with this heat, coldest first."""
        movable = [each for each in self.live.values() if each.card and not each.is_shared]
        unmentioned = self._setting.unmentioned(self)
        heats = {
            each: self.heat.of(each.use) * (0.01 if each in unmentioned else 1)
            for each in movable
            if each.size > GRAIN or not each.is_segment
            if not self.heat.is_operand(each.use)
        }
        colder = sorted((each for each in heats if heats[each] < heat), key=heats.__getitem__)
        # We do not see who uses the smallest blocks, so they stay unless there are many.
        smallest = [each for each in movable if each.size == GRAIN and each.is_segment]
        return colder + smallest[: max(len(smallest) - max(self.capacity() // 8 // GRAIN, 1), 0)]

    def _move_out(self, size: int, heat: float, ranges: list[Range] | None = None) -> int:
        """Frees about `size` bytes of the card, or as many as it can, and says how many."""
        # Among thousands of blocks, choosing takes longer than moving one.
        before, size = self._live_on_card, max(size, self.capacity() // 256)
        with suppress(DriverError):
            for each in (ranges or self._colder(heat)) if self._can_move() else ():
                if not (count := _count_for(each.card[::-1], size + self._live_on_card - before)):
                    break
                self._clear_host([page.size for page in each.card[-count:]])
                self._move(each, self.ranges.move_out, count)
                self.heat.moved_out(each.use, each.size - each.on_card)
        return before - self._live_on_card

    def _move(self, live: Range, move: Callable[[Range, int], None], count: int) -> None:
        on_card, spilled = live.on_card, live.spilled
        move(live, count)
        self._live_on_card += live.on_card - on_card
        self.spilled += live.spilled - spilled
        self.crossed += abs(live.on_card - on_card)
        self._report()

    def touch(self, live: Range, passes: float) -> None:
        """A kernel is about to use the range. It comes back if that saves time."""
        self.reap()
        self.heat.touch(live.use, passes)
        if live.on_card == live.size:
            return
        live.use.passes_on_host += passes
        gain = self.heat.passes_left(live.use)
        if gain > MOVE and live.host and not live.is_shared and self._can_move():
            self._bring_back(live, may_displace=gain > 2 * MOVE)
        if live.spilled:
            self._report(live.spilled * min(passes, 1))

    def _bring_back(self, live: Range, *, may_displace: bool) -> None:
        room, size = self._room(), bytes_of(live.host)
        if room < size and may_displace:
            room += self._move_out(size - room, self.heat.of(live.use) / 2)
        count = _count_for(live.host, room + 1)
        count -= bytes_of(live.host[:count]) > room
        if count > 0:
            with suppress(DriverError):
                self._clear_card(bytes_of(live.host[:count]))
                self._move(live, self.ranges.move_in, count)
                self.heat.moved_in(live.use)

    def settle(self) -> None:
        """Between two cells: keep to the limit, and bring everything back if it all fits."""
        self.reap()
        if (room := self._room()) < 0:
            self._free_the_pools()
            self._setting.tighten()
            movable = [each for each in self.live.values() if each.card and not each.is_shared]
            self._move_out(-self._room(), math.inf, movable)
        elif self.spilled and self._can_move():
            spilled = [each for each in self.live.values() if each.host and not each.is_shared]
            for each in spilled if sum(bytes_of(each.host) for each in spilled) <= room else ():
                self._bring_back(each, may_displace=False)
        self._take_apart([r for r in self._unneeded() if r.on_card < r.size], lambda: False)
        self._clear_card(0)

    def free_all_blocks(self) -> None:
        self.reap()
        if not self._setting.is_capturing():
            cached = [each for same in self._cached.values() for each in same]
            self._take_apart(cached, lambda: False)
        self.stock.give_back([])

    @property
    def is_empty(self) -> bool:
        return not (self.live or self._cached)
