"""A range of device addresses, whose first pages are on the card and whose last on the host."""

import time
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...core.sizes import MIB
from .company import still_alone
from .heat import Use
from .stock import Spares, Stock
from .vmm import DriverError, DriverPage, Vmm, card_page_sizes, host_sizes, page_sizes, run

SLAB = 32 * MIB  # the largest segment that is made for several blocks


def bytes_of(pages: list[DriverPage]) -> int:
    return sum(page.size for page in pages)


class CapturedGraph:
    """Stands for a captured graph, for as long as that can be launched."""


@dataclass(eq=False)
class Range:
    """The addresses of one block or segment, and the pages behind them."""

    address: int
    size: int
    card: list[DriverPage]
    host: list[DriverPage]
    on_card: int  # bytes
    stream: object = None  # on which it may be handed out again
    asked: int = 0  # the bytes of its block; 0 while it is cached
    is_segment: bool = False  # it belongs to the pool of smaller blocks
    is_shared: bool = False  # with another library, which may use it at any moment
    use: Use = field(default_factory=Use)
    owner: "Owner | None" = None
    # The captured graphs that may use it.
    graphs: weakref.WeakSet[CapturedGraph] = field(default_factory=weakref.WeakSet)

    @property
    def is_slab(self) -> bool:
        return self.is_segment and self.size <= SLAB // 4

    @property
    def spilled(self) -> int:
        return max(self.asked - self.on_card, 0)

    @property
    def is_paged(self) -> bool:
        return bool(self.card or self.host)


class Owner(weakref.ref[Any]):
    """Refers to CuPy's memory object for a range."""

    range: Range


class Ranges:
    """Makes ranges, moves their pages and takes them apart. A step that fails leaves no trace."""

    def __init__(self, vmm: Vmm, stock: Stock) -> None:
        self._vmm, self._stock = vmm, stock
        self.on_card = 0
        self.spare = Spares()  # of the card
        self.pages: Counter[int] = Counter()  # of each size, were all ranges on the host
        self.seconds = 0.0  # spent on the host's pages since they were last reported
        self._copied, self._copying = 25e6, 1e-3  # bytes and seconds, which begin as a guess

    @property
    def speed(self) -> float:
        """The measured speed of moves, in bytes a second."""
        return self._copied / self._copying

    def _pages(self, sizes: list[int], *, on_host: bool) -> list[DriverPage]:
        if on_host:
            start, pages = time.perf_counter(), self._stock.take(sizes)
            self.seconds += time.perf_counter() - start
            return pages
        if missing := self.spare.missing(sizes):
            self.release_spares(keeping=sizes)
            for size in missing:
                self.spare.put(self._vmm.create(size, on_host=False))
        self.on_card += sum(sizes)
        return self.spare.take(sizes)

    def _drop(self, pages: list[DriverPage], *, on_host: bool) -> None:
        if on_host:
            self._stock.put(pages)
        else:
            self.on_card -= bytes_of(pages)
            self.spare.put(*pages)

    def release_spares(self, keeping: Sequence[int] = ()) -> None:
        """Returns the card's freed pages to the driver. They are kept for one request only."""
        for page in self.spare.surplus(keeping):
            self._vmm.release(page)

    def _shown(self, pages: list[DriverPage]) -> int:
        """Maps the pages at a new address, and returns it."""
        address = self._vmm.reserve(bytes_of(pages))
        try:
            run(self._vmm.mapping(address, pages))
        except DriverError:
            self._hide(address, pages)
            raise
        return address

    def _hide(self, address: int, pages: list[DriverPage]) -> None:
        self._vmm.clear(address, pages)
        self._vmm.unreserve(address, bytes_of(pages))

    def make(self, size: int, on_card: int) -> Range:
        if on_card < size and not self._vmm.has_host_pages:
            return self._pinned(size)
        card, host = self._pages(card_page_sizes(on_card), on_host=False), []
        try:
            host = self._pages(list(page_sizes(size - on_card)), on_host=True)
            made = Range(self._shown(card + host), size, card, host, on_card)
        except DriverError:
            self._drop(card, on_host=False)
            self._drop(host, on_host=True)
            raise
        self.pages.update(host_sizes(card + host))
        return made

    def _pinned(self, size: int) -> Range:
        self._stock.make_room(size, keeping=[])
        made = Range(self._vmm.pin(size), size, [], [], 0)
        self._stock.allowance.held += size
        return made

    def wait(self) -> None:
        """Waits for all streams, without the GIL, since a kernel may wait for a Python callback."""
        run(self._vmm.waiting(keeps_gil=False))

    def destroy(self, unused: Range) -> None:
        """Unmaps a range and frees its pages. Call `wait` first, so that no kernel uses it."""
        if unused.is_paged:
            self._hide(unused.address, unused.card + unused.host)
            self.pages.subtract(host_sizes(unused.card + unused.host))
            self._drop(unused.card, on_host=False)
            self._drop(unused.host, on_host=True)
        else:
            self._vmm.unpin(unused.address)
            self._stock.allowance.held -= unused.size

    def move_out(self, live: Range, count: int) -> None:
        """Moves the last `count` of a range's pages on the card to the host."""
        old = live.card[-count:]
        new = self._exchange(live.address + live.on_card - bytes_of(old), old, to_host=True)
        live.card, live.host = live.card[:-count], new + live.host
        live.on_card -= bytes_of(old)

    def move_in(self, live: Range, count: int) -> None:
        """Moves the first `count` of a range's pages on the host to the card."""
        new = self._exchange(live.address + live.on_card, live.host[:count], to_host=False)
        live.card, live.host = live.card + new, live.host[count:]
        live.on_card += bytes_of(new)

    def _exchange(self, address: int, old: list[DriverPage], *, to_host: bool) -> list[DriverPage]:
        new = self._pages(host_sizes(old), on_host=to_host)
        try:
            self.wait()
            start = time.perf_counter()
            self._replace(address, old, new, to_host=to_host)
        except DriverError:
            self._drop(new, on_host=to_host)
            raise
        self._drop(old, on_host=not to_host)
        self.seconds += (took := time.perf_counter() - start)
        self._copied, self._copying = self._copied + bytes_of(old), self._copying + took
        return new

    def _replace(
        self, address: int, old: list[DriverPage], new: list[DriverPage], *, to_host: bool
    ) -> None:
        """Puts `new` pages in the place of `old` ones, with the same contents.

        The card's pages get a second address for the copy, since they are cheaper to map.
        """
        vmm, size, card = self._vmm, bytes_of(old), old if to_host else new
        spare, begun = self._shown(card), list[bool]()
        if to_host:  # mapping a host page takes nearly as long as the previous page's copy
            steps, at = list(vmm.unmapping(address, old)), 0
            for page in new:
                steps += vmm.mapping(address + at, [page])
                steps.append(vmm.copying(address + at, spare + at, page.size))
                at += page.size
            steps.append(vmm.finishing())
        else:
            steps = [vmm.copying(spare, address, size), vmm.finishing()]
            steps += [*vmm.unmapping(address, old), *vmm.mapping(address, new)]
        waiting = list(vmm.waiting(keeps_gil=True))
        try:
            if not (check := still_alone()):
                raise DriverError("another thread is at work")
            run([check, *waiting, (begun.append, True), *steps])
        except DriverError:
            if begun:  # the old pages still have the contents
                with suppress(DriverError):
                    run([vmm.finishing()])
                vmm.clear(address, new)  # they may be smaller than the old
                vmm.clear(address, old)
                run(vmm.mapping(address, old))
            raise
        finally:
            with suppress(DriverError):  # an error must not be taken for a failed move
                self._hide(spare, card)
