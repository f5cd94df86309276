"""One device's share: which of its ranges lie on the card, within the limit."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Protocol

from ...core.sizes import GIB, MIB
from ..chunks import free_chunks
from .company import is_alone
from .guards import Guards
from .heat import MOVE, Heat, Use
from .ledger import Ledger
from .ranges import Range, Ranges, bytes_of
from .stock import Stock
from .vmm import GRAIN, DriverError, DriverPage, NoRoomError, Vmm, host_sizes, page_sizes

_MOST_AHEAD = 4 * GIB
# Asking the card for its free bytes can take 2 ms, so it is rare where a limit is far below them.
_FRESH_SECONDS, _FRESH_SECONDS_UNDER_A_LIMIT = 0.02, 1.0


class Listener(Protocol):
    """Is told what spilling does, so that it can be reported."""

    def note_spilling(self, device: int, spilled: int, seconds: float) -> None: ...
    def note_company(self) -> None: ...


class Spiller(Protocol):
    """What a share asks of the allocator."""

    cupy: Any
    guards: Guards
    listener: Listener | None

    def tighten(self) -> None: ...
    def unmentioned(self, share: "Share") -> set[Range]: ...


def _count_for(pages: Iterable[DriverPage], size: int) -> int:
    """How many of the pages it takes to reach `size`."""
    count = 0
    for page in pages:
        count, size = count + (size > 0), size - page.size
    return count


class Share:
    """Places one device's ranges on the card or the host. To the recorder it looks like a pool.

    `older` is the pool that it stands in for, and has the limit. `smaller` is the pool of smaller
    blocks, whose segments are ranges too. Only the counters may be read without the allocator's
    lock.
    """

    def __init__(self, vmm: Vmm, stock: Stock, older: Any, smaller: Any, setting: Spiller) -> None:
        self.vmm, self.stock, self.ranges, self.heat = vmm, stock, Ranges(vmm, stock), Heat()
        self.older, self.smaller, self._setting = older, smaller, setting
        self.ledger = Ledger(self.heat)
        self.crossed = 0.0  # the bytes that are known to have gone over the bus
        self.ceiling, self._asked = 0, -math.inf  # what the card allows, and when it said so
        self._most = 0  # the most bytes that have been live
        self._unused_on_host = 0  # in segments

    def used_bytes(self) -> int:
        dead = sum(each.asked for each in self.ledger.unreaped() if not each.is_segment)
        return self.ledger.used - dead

    def spilled_bytes(self) -> int:
        if not self.ledger.spilled:
            return 0
        self._unused_on_host = sum(self.on_host(*chunk[:2]) for chunk in free_chunks(self.smaller))
        dead = sum(each.spilled for each in self.ledger.unreaped())
        return max(self.ledger.spilled - dead - self._unused_on_host, 0)

    def card_bytes(self) -> int:
        """Returns the bytes on the card, less the segments that `smaller` counts itself."""
        return self.ranges.on_card - int(self.smaller.total_bytes())

    def total_bytes(self) -> int:
        return self.card_bytes() + self.spilled_bytes()

    def releasable(self) -> int:
        dead = sum(each.on_card for each in self.ledger.unreaped())
        return self.ranges.on_card - self.ledger.on_card + dead

    def on_host(self, address: int, size: int) -> int:
        """Returns how many of these bytes are on the host."""
        found = self.ledger.find(address)
        return min(max(address + size - found.address - found.on_card, 0), size) if found else 0

    def _report(self, crossing: float = 0) -> None:
        """Tells the listener the costs, with `crossing` bytes that a kernel uses on the host."""
        seconds, self.ranges.seconds = self.ranges.seconds + crossing / self.ranges.speed / MOVE, 0
        self.crossed += crossing
        if listener := self._setting.listener:
            spilled = max(self.ledger.spilled - self._unused_on_host, 0)
            listener.note_spilling(self.vmm.device, spilled, seconds)

    def under_the_limit(self) -> float:
        return float((self.older.get_limit() or math.inf) - self.older.total_bytes())

    def capacity(self) -> int:
        """The most that the ranges may have on the card. Its device must be the current one."""
        allowed = self.under_the_limit()
        fresh = _FRESH_SECONDS_UNDER_A_LIMIT if 2 * allowed < self.ceiling else _FRESH_SECONDS
        if time.monotonic() > self._asked + fresh:
            with self.vmm.driver.beside_a_capture():
                free, total = self._setting.cupy.cuda.runtime.memGetInfo()
            for_libraries = min(max(total // 16, 512 * MIB), 2 * GIB)
            self.ceiling = self.ranges.on_card + self.ranges.spare.bytes + free - for_libraries
            self._asked = time.monotonic()
        return int(min(allowed, self.ceiling))

    def reap(self) -> None:
        """Caches dead ranges. One that died during a capture is kept for the graph, as an input."""
        if (dead := list(self.ledger.reap())) and (graph := self._setting.guards.capture()):
            for each in dead:
                each.graphs.add(graph)

    def _unneeded(self) -> Iterator[Range]:
        """The cached ranges that may be taken apart now, oldest first."""
        if not self._setting.guards.capture():  # waiting for the device would spoil a capture
            yield from (each for each in list(self.ledger.cached) if not each.graphs)

    def _room(self) -> int:
        guards = self._setting.guards
        if not (guards.capture() or guards.graphs):
            return self.capacity() - self.ledger.on_card
        return self.capacity() - self.ranges.on_card + sum(r.on_card for r in self._unneeded())

    def _take_apart(self, cached: Iterable[Range], is_enough: Callable[[], bool]) -> None:
        for count, each in enumerate(cached):
            if is_enough():
                return
            if not count:
                self.ranges.wait()
            self.ledger.forget(each)
            self.ranges.destroy(each)

    def _clear_card(self, size: int, most: float = math.inf) -> None:
        most = min(most, self.capacity() - size)
        if self.ranges.on_card > most:
            on_card = (each for each in self._unneeded() if each.on_card)
            self._take_apart(on_card, lambda: self.ranges.on_card <= most)

    def _clear_host(self, sizes: list[int]) -> None:
        if self.stock.spare.missing(sizes):
            on_host = (each for each in self._unneeded() if each.on_card < each.size)
            self._take_apart(on_host, lambda: not self.stock.spare.missing(sizes))

    def reuse(self, memory: Any, stream: object, use: Use, *, is_heavy: bool) -> bool:
        """Gives CuPy's memory object a cached range, if one suits. It calls no driver."""
        self.reap()
        if self.under_the_limit() < self.ranges.on_card:
            return False
        found = self.ledger.reuse(*self._sizes(memory, use, is_heavy=is_heavy), stream)
        if found:
            self._hand_out(found, memory, stream, use)
        return bool(found)

    def take(self, memory: Any, stream: object, use: Use, *, is_heavy: bool) -> None:
        """Gives CuPy's memory object a range, moving others if need be. A segment has no stream."""
        self.reap()
        heat = math.inf if is_heavy else self.heat.of_new(use)
        found = self._placed(*self._sizes(memory, use, is_heavy=is_heavy), stream, heat)
        self._hand_out(found, memory, stream, use)

    @staticmethod
    def _sizes(memory: Any, use: Use, *, is_heavy: bool) -> tuple[int, int]:
        """Returns the size of a block's range, and of the part that should start on the card."""
        size = -(-memory.size // GRAIN) * GRAIN
        return size, size - (use.habit.on_host if use.habit and not is_heavy else 0)

    def _hand_out(self, found: Range, memory: Any, stream: object, use: Use) -> None:
        found.stream, found.is_segment, found.use = stream, stream is None, use
        self.ledger.hand_out(found, memory)
        if stream != 1 and (graph := self._setting.guards.capture()):
            found.graphs.add(graph)
        if use.habit:
            self.heat.note_room(min(self.under_the_limit(), self.ceiling) - self.ledger.on_card)
        if found.spilled:
            if found.is_segment:  # its block is yet to be cut from it
                self.spilled_bytes()
                self._unused_on_host += found.spilled
            self._report(found.spilled)

    def _placed(self, size: int, wanted: int, stream: object, heat: float) -> Range:
        """Returns a range with up to `wanted` bytes on the card, moving colder blocks out."""
        if (room := self._room()) < size:
            self._free_the_pools()
            cached = sum(each.size - each.on_card for each in self._unneeded())
            lack = size - (room := self._room()) - cached - self.stock.spare.bytes
            if lack > 0 and lack > self.stock.allowance.room():
                raise NoRoomError("the host is short of memory")
        if room < wanted:
            self._setting.tighten()
            room += self._move_out(wanted - room, heat)
        on_card = min(max(room, 0) // GRAIN * GRAIN, wanted)
        self._most = max(self._most, self.ledger.on_card + self.ledger.spilled + size)
        if found := self.ledger.reuse(size, on_card, stream):
            with suppress(DriverError):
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
        """Releases both pools' caches, unless a captured graph may use their blocks."""
        if self._setting.guards.capture() or self._setting.guards.graphs:
            return
        if self.older.free_bytes():
            self.older.free_all_blocks()
            self._asked = -math.inf
        if self.smaller.free_bytes() >= GRAIN:
            self.smaller.free_all_blocks()
            self.reap()

    def _expect(self, size: int) -> None:
        """Has host pages like the live ones fetched ahead, once a quarter of the share is live."""
        capacity, spilled = self.capacity(), self.ledger.spilled
        if self.vmm.has_host_pages and self.ledger.on_card + spilled + size >= capacity / 4:
            sizes = self.ranges.pages + Counter(page_sizes(size))
            ahead = min(capacity, _MOST_AHEAD)
            scale = max(ahead, spilled + ahead / 8) / sum(s * n for s, n in sizes.items())
            self.stock.expect(Counter({page: int(n * scale) for page, n in sizes.items()}))

    def stock_up(self) -> None:
        """Has host pages fetched now: whoever spills under a limit expects to pass it soon."""
        if self.vmm.has_host_pages:
            ahead = min(2 * self.older.get_limit(), _MOST_AHEAD)
            self.stock.expect(Counter(page_sizes(ahead)))

    def _can_move(self) -> bool:
        if not self.vmm.has_host_pages or self._setting.guards.capture():
            return False
        if not (alone := is_alone()) and self._setting.listener:
            self._setting.listener.note_company()
        return alone

    def _movable(self) -> list[Range]:
        return [each for each in self.ledger.live.values() if each.card and not each.is_shared]

    def _colder(self, heat: float) -> list[Range]:
        """The ranges that may go to the host in favour of a block with this heat, coldest first."""
        movable, unmentioned = self._movable(), self._setting.unmentioned(self)
        heats = {
            each: self.heat.of(each.use) * (0.01 if each in unmentioned else 1)
            for each in movable
            if not (each.is_slab or self.heat.is_operand(each.use))
        }
        colder = sorted((each for each in heats if heats[each] < heat), key=heats.__getitem__)
        # We do not see who uses small blocks, so their newest slabs stay.
        slabs, most = [each for each in movable if each.is_slab], self.capacity() // 8
        staying = max(_count_for((page for r in slabs[::-1] for page in r.card), most), 1)
        return colder + slabs[:-staying]

    def _move_out(self, size: int, heat: float, ranges: list[Range] | None = None) -> int:
        """Frees about `size` bytes of the card, or as many as it can, and says how many."""
        # Among thousands of blocks, choosing takes longer than moving one.
        before, size = self.ledger.on_card, max(size, self.capacity() // 256)
        with suppress(DriverError):
            candidates = (ranges or self._colder(heat)) if self._can_move() else []
            for each in candidates:
                if not (count := _count_for(each.card[::-1], size + self.ledger.on_card - before)):
                    break
                self._clear_host(host_sizes(each.card[-count:]))
                self._move(each, self.ranges.move_out, count)
                self.heat.moved_out(each.use, each.size - each.on_card)
        return before - self.ledger.on_card

    def _move(self, live: Range, move: Callable[[Range, int], None], count: int) -> None:
        on_card = live.on_card
        self.ledger.move(live, move, count)
        self.crossed += abs(live.on_card - on_card)
        if live.is_segment:
            self.spilled_bytes()
        self._report()

    def touch(self, live: Range, passes: float) -> bool:
        """Notes that a kernel will use the range. Returns whether to bring it back to the card."""
        self.heat.touch(live.use, passes)
        if live.on_card == live.size:
            return False
        live.use.passes_on_host += passes
        if live.host and not live.is_shared and self.heat.is_worth_bringing_back(live.use):
            return True
        self._report(live.spilled * min(passes, 1))
        return False

    def bring_back(self, live: Range) -> None:
        self.reap()
        if self._can_move():
            if (lack := bytes_of(live.host) - self._room()) > 0:
                self._move_out(lack, self.heat.of(live.use) / 2)
            self._move_in(live)
        self._report(live.spilled)

    def _move_in(self, live: Range) -> None:
        """Moves as many of a range's pages to the card as have room there."""
        count = _count_for(live.host, (room := self._room()) + 1)
        if bytes_of(live.host[:count]) > room:
            count -= 1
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
            if (lack := -self._room()) > 0:
                self._setting.tighten()
                self._move_out(lack, math.inf, self._movable())
        elif self.ledger.spilled and self._can_move():
            spilled = [r for r in self.ledger.live.values() if r.host and not r.is_shared]
            if sum(bytes_of(each.host) for each in spilled) <= room:
                for each in spilled:
                    self._move_in(each)
        self._take_apart((r for r in self._unneeded() if r.on_card < r.size), lambda: False)
        self._clear_card(0)

    def free_cache(self, *, is_asked: bool) -> None:
        """Releases the cache. As in CuPy, what a graph may use goes only if the user has asked."""
        if self._setting.guards.capture():
            return
        if is_asked or not self._setting.guards.graphs:
            self.smaller.free_all_blocks()
        self.reap()
        self._take_apart(list(self.ledger.cached) if is_asked else self._unneeded(), lambda: False)

    @property
    def is_empty(self) -> bool:
        return not (self.ledger.live or self.ledger.cached)
