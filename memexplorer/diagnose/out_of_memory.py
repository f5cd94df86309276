"""Why a request failed: what it hit, and what was live."""

from dataclasses import dataclass, replace
from typing import Literal

from ..core import spaces as sp
from ..core.observations import Failure
from ..core.sizes import MIB, format_size
from ..core.spans import Span
from ..core.stacks import Frame
from . import segments
from .holders import Held, Holdings, bytes_of, rows_of
from .search import Holder

_SLACK = 64 * MIB  # allocators round a request up before they ask the driver
# What a request can run into. "a cap" is an allocator's own limit, whose size we do not know.
Ceiling = Literal["the limit", "the card", "host memory", "a cap"]


@dataclass
class PostMortem:
    """The facts about a span's last failed allocation."""

    span: Span
    failure: Failure
    holdings: Holdings  # the blocks live at the failure, with the holders that they had afterwards
    now: Holdings  # the blocks live after the span
    hit: Ceiling
    capacity: int
    short: int  # the bytes that were missing

    @property
    def was_swallowed(self) -> bool:
        """Whether the error was caught or ignored, so that the span went on."""
        words = ("Memory", "Runtime", "CuFFT")
        return not (
            self.failure.has_escaped or any(word in (self.span.error or "") for word in words)
        )

    @property
    def frame(self) -> Frame:
        return self.now.record.stacks[self.failure.stack].owner

    def summary(self, *, is_whole: bool = False) -> str:
        """Says what was asked for, what it hit, and what took the room.

        The shortfall is given only if `is_whole`, which means that the call needed nothing more
        after this request. Otherwise it would mislead.
        """
        return f"{self._what_happened(is_whole=is_whole)} {self.failure.hint}".rstrip()

    def _what_happened(self, *, is_whole: bool) -> str:
        failure, level, frame = self.failure, self.failure.level, self.frame
        call = f"`{frame.expression or frame.function}` on {frame.where(self.span.cell)}"
        call = call if frame.line else "A library's own thread"
        if failure.status:
            return self._outside(call)
        asked = f"{call} asked for {format_size(failure.size)}"
        if self.hit == "a cap":
            return (
                f"{asked} and was refused, with {format_size(level.live)} live, though "
                f"{format_size(level.free)} of the card was free: its allocator has a cap of its "
                "own, or no piece that large."
            )
        if failure.size > self.capacity:
            return f"{asked}: by itself more than {self.hit}, {format_size(self.capacity)}."
        ceiling = f"{self.hit} of {format_size(self.capacity)}"
        if self.hit == "the limit" and failure.space >= sp.CUDA:
            ceiling += ", not the card"
        short = f" It was {format_size(self.short)} short." if is_whole else ""
        return f"{asked} and hit {ceiling}: {self._what_took_the_room()}.{short}"

    def _what_took_the_room(self) -> str:
        failure, level = self.failure, self.failure.level
        stuck = sum(chunk.size for chunk in failure.chunks if not chunk.whole)
        parts = []
        if stuck >= MIB:
            parts.append(f"{format_size(stuck)} stuck")
            if rows := self.pinning():
                parts[-1] += f" behind {segments.pins(self.holdings, rows, self.span.cell)}"
        if self.hit == "the card" or failure.is_shared:
            others = [(size, f"held by {sp.library_of(s).name}") for s, size in level.beside]
            others.append((level.cached - stuck, "cached in other pools"))
            if self.hit == "the card":
                others.append((level.outside or 0, "outside the pool"))
                others.append((level.others or 0, "in other processes"))
            parts += [f"{format_size(size)} {where}" for size, where in others if size >= MIB]
        if level.live or not parts:
            parts.insert(0, f"{format_size(level.live)} live")
        in_traceback = bytes_of(row for row in self.holdings.rows if row.kinds == {"earlier"})
        if in_traceback >= MIB:
            parts.append(f"with {format_size(in_traceback)} held by the error before this one")
        return ", ".join(parts)

    @property
    def spaces(self) -> tuple[int, ...]:
        """The spaces in which freeing a block would make room for the request."""
        if self.hit == "the card" or self.failure.is_shared:
            return self.failure.space, *self.failure.fellows
        return (self.failure.space,)

    def pinning(self) -> list[Held]:
        """Returns the live blocks of the segment with the most stuck bytes."""
        found = segments.segments(self.holdings.rows, self.failure.chunks, self.failure.space)
        return max(found, key=lambda segment: segment.stuck).live if found else []

    def swallowed(self) -> str:
        """Returns the message for a failure whose error was caught or ignored."""
        message = f"An allocation failed, and the error did not leave the cell. {self.summary()}"
        if "sort" in self.frame.expression:
            message += " Before CuPy 14.1, a sort can go on after that and return wrong values."
        return message

    def _outside(self, call: str) -> str:
        level = self.failure.level
        return (
            f"{call} asked the driver for memory outside the pool and got none "
            f"(`{self.failure.status}`): {format_size(level.free)} of the card was free, with "
            f"{format_size(level.live)} live and {format_size(level.cached)} cached in the pool."
        )


def _what_it_hit(failure: Failure) -> tuple[Ceiling, int, int]:
    """Returns what the request ran into, the size of that, and the bytes that were missing."""
    level, size = failure.level, failure.size
    if size and level.limit and (short := failure.pool_bytes + size - level.limit) > 0:
        return "the limit", level.limit, short
    card_had_room = failure.space >= sp.CUDA and (level.free or 0) > size + _SLACK
    if size and card_had_room:
        return "a cap", level.live, size
    hit: Ceiling = "the card" if failure.space >= sp.CUDA else "host memory"
    return hit, level.total or 0, max(size - (level.free or 0), 1)


def examine(now: Holdings, span: Span) -> PostMortem:
    """Returns the post-mortem of a span's last failure, given what is live after the span."""
    failure = span.failures[-1]
    then = Holdings(now.record, failure.time, [], {failure.space: failure.level}, now.complete)
    case = PostMortem(span, failure, then, now, *_what_it_hit(failure))
    later = {row.key: row for row in now.rows}
    rows = [later.get(key, row) for key, row in rows_of(failure.blocks).items()]
    unlisted = [s for s in case.spaces if s != failure.space or not sp.has_blocks(s)]
    rows += [row for row in now.rows if row.space in unlisted]
    for index, row in enumerate(rows):
        if row.key in failure.in_traceback and not row.kinds - {"garbage"}:
            path = f"the earlier traceback ({failure.in_traceback[row.key]})"
            holder = Holder(path, "earlier", is_phrase=True)
            rows[index] = replace(row, holders=[holder], note="")
        elif row.key not in later:
            row.is_temporary = row.key >= span.first_serial
            row.note = "a temporary" if row.is_temporary else "freed since"
    then.rows = sorted(rows, key=lambda row: -row.size)
    return case
