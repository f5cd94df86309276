"""Why a request failed, and the changes that would make it fit."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..core import events as ev
from ..core.operands import Constant, Tensor, parse
from ..core.sizes import MIB, format_size
from ..core.spans import Failure, Finding, Span, finding_at
from . import hidden, segments
from .holders import Held, Holdings, any_index, bytes_of, rows_of

_HEADROOM = 0.9
_NARROWER = {"float64": "float32", "complex128": "complex64"}


class Remedy(NamedTuple):
    sentence: str
    command: str = ""
    snippet: str = ""


@dataclass
class PostMortem:
    span: Span
    failure: Failure
    holdings: Holdings  # the blocks live at the failure, with the holders that they had afterwards
    hit: str  # "the limit", "the card" or "host memory"
    capacity: int
    short: int  # the bytes that were missing

    @property
    def was_swallowed(self) -> bool:
        return not any(word in (self.span.error or "") for word in ("Memory", "Runtime", "CuFFT"))

    @property
    def room(self) -> int:
        """The bytes that the span's own blocks could have had in all."""
        first, rows = self.span.first_serial, self.holdings.rows
        made = sum(row.size for row in rows if row.key >= first and row.born)
        return made + self.failure.size - self.short

    def summary(self) -> str:
        failure, level = self.failure, self.failure.level
        frame = self.holdings.record.stacks[failure.stack].owner
        asked = (
            f"`{frame.expression or frame.function}` on {frame.where(self.span.cell)} asked for "
            f"{format_size(failure.size)}"
        )
        if failure.size > self.capacity:
            return f"{asked}: by itself more than {self.hit}, {format_size(self.capacity)}."
        stuck = sum(chunk.size for chunk in failure.chunks if not chunk.whole)
        parts = [f"{format_size(level.live)} live"]
        if stuck >= MIB:
            rows = self.pinning()
            parts.append(
                f"{format_size(stuck)} stuck"
                + (f" behind {segments.pins(self.holdings, rows, self.span.cell)}" if rows else "")
            )
        if self.hit == "the card":
            others = (
                (level.cached - stuck, "cached in other pools"),
                (level.torch * ev.is_gpu(failure.space), "live in PyTorch"),
                (level.outside, "outside the pool"),
                (level.others, "in other processes"),
            )
            parts += [
                f"{format_size(size)} {where}" for size, where in others if size and size >= MIB
            ]
        not_card = ", not the card" * (self.hit == "the limit" and failure.space >= ev.CUDA)
        return (
            f"{asked} and hit {self.hit} of {format_size(self.capacity)}{not_card}: "
            f"{', '.join(parts)}. It was {format_size(self.short)} short."
        )

    def pinning(self) -> list[Held]:
        found = segments.segments(self.holdings.rows, self.failure.chunks, self.failure.space)
        return max(found, key=lambda segment: segment.stuck).live if found else []

    def finding(self, remedy: Remedy) -> Finding:
        frame = self.holdings.record.stacks[self.failure.stack].owner
        if not self.was_swallowed:
            message, size = f"{self.summary()} {remedy.sentence}", self.failure.size
            return finding_at(
                "out_of_memory", size, frame, message, remedy.command, snippet=remedy.snippet
            )
        message = f"An allocation failed, and the error did not leave the cell. {self.summary()}"
        if "sort" in frame.expression:
            message += " Before CuPy 14.1, a sort can go on after that and return wrong values."
        return finding_at("swallowed_oom", self.failure.size, frame, message)


def examine(now: Holdings, span: Span) -> PostMortem:
    failure = span.failures[-1]
    level, later = failure.level, {row.key: row for row in now.rows}
    rows = [later.get(key, row) for key, row in rows_of(failure.blocks).items()]
    rows += [row for row in now.rows if row.space == failure.space and ev.is_torch(row.space)]
    for row in rows:
        if row.key not in later:
            row.note = "a temporary" if row.key >= span.first_serial else "freed since"
    rows.sort(key=lambda row: -row.size)
    then = Holdings(now.record, failure.time, rows, {failure.space: level}, now.complete)
    if level.limit and (short := failure.pool_bytes + failure.size - level.limit) > 0:
        return PostMortem(span, failure, then, "the limit", level.limit, short)
    hit = "the card" if failure.space >= ev.CUDA else "host memory"
    return PostMortem(
        span, failure, then, hit, level.total or 0, max(failure.size - (level.free or 0), 1)
    )


def releases(case: PostMortem) -> Iterator[Remedy]:
    """Changes that cost no result and no edit of the computation, cheapest first."""
    failure, level, rows = case.failure, case.failure.level, case.holdings.rows
    if failure.size > case.capacity:
        return
    older = [row for row in rows if row.key < case.span.first_serial or not row.born]
    loose = [row for row in older if hidden.only_hidden(row) and "fft_thread" not in row.kinds]
    gone = sum(row.size for row in older if row.note == "freed since")
    if loose and (size := bytes_of(loose)) + gone >= case.short:
        who = hidden.listing([holder.path for row in loose for holder in row.holders])
        command = hidden.free_command(
            {"traceback", *(kind for row in loose for kind in row.kinds)}, failure.space
        )
        yield Remedy(
            f"Release the {format_size(size)} held only by {who}, and run it again.", command
        )
    stuck = sum(chunk.size for chunk in failure.chunks if not chunk.whole)
    if case.hit == "the card" and level.cached - stuck >= case.short:
        yield Remedy(
            f"Release the {format_size(level.cached - stuck)} that other pools have cached.", "free"
        )
    found = segments.segments(rows, failure.chunks, failure.space)
    if (
        (worst := max(found, key=lambda segment: segment.stuck, default=None))
        and worst.live
        and worst.stuck >= case.short
    ):
        sentence, code = segments.unpin(case.holdings, worst.live, case.span)
        yield Remedy(sentence, snippet=code)


def sacrifices(case: PostMortem, need: int) -> Iterator[Remedy]:
    """Changes that cost something, the least first. The last always applies.

    `need` is the estimated peak of the whole cell, or 0.
    """
    failure, span = case.failure, case.span
    if (
        case.hit == "the card"
        and (failure.level.others or 0) >= case.short
        and failure.size <= case.capacity
    ):
        yield Remedy(
            f"Other processes hold {format_size(failure.level.others)}: end one, or use "
            "another card. `nvidia-smi` lists them."
        )
    if span.source and failure.size <= case.capacity and (unused := _unused(case)):
        size = sum(unused.values())
        yield Remedy(
            f"This cell does not use {hidden.listing(list(unused))} ({format_size(size)}). If "
            "you are done with that:",
            snippet=f"del {', '.join(unused)}",
        )
    room, own = case.room, max(case.room + case.short, need)
    frame = case.holdings.record.stacks[failure.stack].owner
    probes = [
        probe
        for probe in span.probes or ()
        if probe.source.file == frame.file and probe.line <= frame.line
    ]
    operands = probes[-1].operands if probes else {}
    named = {n: v for n, v in operands.items() if n in frame.source}
    dtypes = {n: _NARROWER.get(v.dtype.name) for n, v in named.items() if isinstance(v, Tensor)}
    narrow = "\n".join(f'{n} = {n}.astype("{dtype}")' for n, dtype in dtypes.items() if dtype)
    if narrow and own // 2 <= room:
        yield Remedy(
            f"In single precision the cell needs {format_size(own // 2)} instead of "
            f"{format_size(own)}:",
            snippet=narrow,
        )
    if room <= 0:
        yield Remedy("What is already live leaves no room; `%gpumem who` shows it.", "who")
        return
    lengths = {
        f"`{n}`": v.value
        for n, v in named.items()
        if isinstance(v, Constant) and type(v.value) is int
    }
    lengths |= {
        f"the length of `{n}`": v.shape[0]
        for n, v in named.items()
        if isinstance(v, Tensor) and v.shape
    }
    name, length = max(
        ((n, v) for n, v in lengths.items() if v > 1 and -(-failure.size // 512) * 512 % v < 512),
        key=lambda pair: pair[1],
        default=("", 0),
    )
    # What the cell has made so far may or may not shrink with the batch.
    shares = (room / own, 1 - case.short / failure.size)
    share = _HEADROOM * min(share for share in shares if share > 0)
    if batch := int(length * share):
        yield Remedy(f"Work in batches of at most {batch:,}, where {name} is now {length:,}.")
    else:
        hint = (
            " Under `%%gpumem` it may find a rewrite or a batch size."
            if span.probes is None
            else ""
        )
        yield Remedy(f"Work in pieces of at most {format_size(failure.size * share)}.{hint}")


def _unused(case: PostMortem) -> dict[str, int]:
    """The fewest variables that the cell does not mention and that would make room."""
    text = case.span.source.text if case.span.source else ""
    used = {node.id for node in ast.walk(parse(text)) if isinstance(node, ast.Name)}
    frames = case.holdings.record.stacks[case.failure.stack].frames
    used |= {
        word
        for frame in frames
        for word in frame.source.replace("(", " ").replace(")", " ").split()
    }
    sizes: dict[str, int] = {}
    for row in case.holdings.rows:
        roots = {holder.root for holder in row.holders}
        if (
            row.kinds == {"variable"}
            and len(roots) == 1
            and not roots & used
            and "(" not in any_index(row.holders[0].path)
        ):
            sizes[min(roots)] = sizes.get(min(roots), 0) + row.size
    chosen: dict[str, int] = {}
    for name in sorted(sizes, key=lambda name: -sizes[name])[:5]:
        chosen[name] = sizes[name]
        if sum(chosen.values()) >= case.short:
            return chosen
    return {}
