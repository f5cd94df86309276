"""Growth without end: across a loop's steps, across reruns, and outside the pool."""

import ast
import linecache
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator

from ..core import events as ev
from ..core.operands import parse
from ..core.record import Record
from ..core.sizes import MIB, counted, format_size
from ..core.spans import Finding, Level, Span
from ..core.stacks import Frame
from ..sources.host import available_memory
from .hidden import listing, only_hidden
from .holders import Held, Holdings, any_index

_FEWEST_STEPS, _FEWEST_RUNS = 8, 3


def _steps_left(space: int, level: Level | None, per_step: int, word: str) -> str:
    if level is None:
        return ""
    room = (
        available_memory()
        if space == ev.HOST
        else None
        if level.free is None
        else level.free + level.cached
    )
    room, full = (
        (level.limit - level.live, "the limit is reached")
        if level.limit
        else (room, "memory is full")
    )
    return (
        ""
        if room is None
        else f" At this rate {full} in {counted(max(room, 0) // per_step, f'more {word}')}."
    )


def _text(span: Span, frame: Frame) -> str:
    sources = (span.source, *(probe.source for probe in span.probes or ()))
    return next(
        (s.text for s in sources if s and s.file == frame.file),
        "".join(linecache.getlines(frame.file)),
    )


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _loop_around(span: Span, frame: Frame) -> tuple[ast.For | ast.While, list[ast.stmt]] | None:
    """The innermost loop statement around a frame, and what follows it in its block."""
    found = None
    for node in ast.walk(parse(_text(span, frame))):
        block = getattr(node, "body", None)
        for i, loop in enumerate(block if isinstance(block, list) else ()):
            if isinstance(loop, ast.For | ast.While) and loop.lineno <= frame.line <= (
                loop.end_lineno or 0
            ):
                found = (loop, block[i + 1 :])  # type: ignore[index]
    return found


def _is_by_product(span: Span, frames: tuple[Frame, ...], root: str) -> bool:
    """Tells a loop that piles things up as it works from one that is there to build a list."""
    found = next(filter(None, (_loop_around(span, frame) for frame in frames if frame.user)), None)
    if found is None:
        return False  # a comprehension, or a library's own loop
    loop, later = found
    if span.error:
        return True
    if any(
        root in _names(statement)
        for statement in later
        if not isinstance(statement, ast.Expr | ast.Assert)
    ):
        return False
    if isinstance(loop, ast.While):
        return True
    # A loop that carries state from step to step is at work; so is one whose steps are all alike.
    carries = any(
        isinstance(s, ast.AugAssign)
        or (
            isinstance(s, ast.Assign)
            and set().union(*map(_names, s.targets)) & _names(s.value) - _names(loop.target)
        )
        for s in loop.body
    )
    return carries or not any(_names(loop.target) & _names(statement) for statement in loop.body)


def _holder(rows: list[Held]) -> str:
    paths = Counter(any_index(holder.path) for row in rows for holder in row.holders[:1])
    roots = Counter(holder.root for row in rows for holder in row.holders[:1])
    if paths and paths.most_common(1)[0][1] * 2 > len(rows):
        return listing([paths.most_common(1)[0][0].replace("[…]", "")])
    return f"`{roots.most_common(1)[0][0]}`" if any(roots) else "Something"


def in_loops(holdings: Holdings, span: Span) -> Iterator[Finding]:
    record, groups = holdings.record, defaultdict[tuple[int, int], list[Held]](list)
    for row in holdings.rows:
        if row.key >= span.first_serial and row.born and not only_hidden(row):
            groups[row.space, row.stack].append(row)
    for (space, stack), rows in groups.items():
        size, tally = sum(row.size for row in rows), span.tally(space)
        if len(rows) < _FEWEST_STEPS or size < MIB or tally.net.total() * 2 < size:
            continue
        # A ring buffer has dropped its first blocks; a warm-up stopped adding long ago.
        made = _serials(record, span, stack)
        first, last = min(row.key for row in rows), max(row.key for row in rows)
        if len(made) and not (first <= made[len(made) // 8] and last >= made[-1 - len(made) // 8]):
            continue
        roots = {holder.root for row in rows for holder in row.holders}
        frames, frame = record.stacks[stack]
        if (
            roots & holdings.bounded
            or _ended_early(record, span, stack, last)
            or not _is_by_product(span, frames, min(roots, default=""))
        ):
            continue
        step, path = (
            size // len(rows),
            any_index(rows[0].holders[0].path) if rows[0].holders else "",
        )
        name = path.removesuffix("[…]") if re.fullmatch(r"[\w.]+\[…\]", path) else "history"
        message = (
            f"{_holder(rows)} grows by {format_size(step)} each step, from "
            f"{frame.where(span.cell)}: {format_size(size)} in "
            f"{len(rows):,} "
            f"steps.{_steps_left(space, holdings.levels.get(space), step, 'step')} Unless you "
            "need them all, "
            "keep a summary, or only the latest:"
        )
        yield Finding(
            "leak",
            size,
            frame.cell,
            frame.line,
            message,
            snippet=f"import collections\n{name} = collections.deque(maxlen=10)",
        )


def _births(record: Record, span: Span) -> Iterator[ev.Rows]:
    for events in record.history.pieces(span.start, record.end_of(span)):
        yield events[["serial", "stack", "kind"]]


def _serials(record: Record, span: Span, stack: int) -> list[int]:
    pieces = (
        b["serial"][(b["stack"] == stack) & (b["kind"] == ev.ALLOC)] for b in _births(record, span)
    )
    return (
        [] if record.is_thinned(span) else [serial for piece in pieces for serial in piece.tolist()]
    )


def _ended_early(record: Record, span: Span, stack: int, last: int) -> bool:
    """Whether lines that ran beside this one went on for much longer without it."""
    before, after = Counter[int](), Counter[int]()
    for events in _births(record, span):
        births = events[events["kind"] == ev.ALLOC]
        before.update(births["stack"][births["serial"] <= last].tolist())
        after.update(births["stack"][births["serial"] > last].tolist())
    beside = [s for s, count in before.items() if s != stack and count >= _FEWEST_STEPS // 2]
    return any(after[s] > before[s] for s in beside)


def _code(span: Span) -> str | None:
    """What makes two spans runs of the same thing, with the magic or without."""
    return re.sub(r"^%%gpumem.*\n", "", span.source.text).strip() if span.source else span.name


def across_reruns(holdings: Holdings, span: Span) -> Iterator[Finding]:
    """Blocks that one line left behind in each of several spans, under one holder."""
    spans = [
        s for s in holdings.record.spans if s.is_cell == span.is_cell and s.start <= span.start
    ]
    spans.sort(key=lambda s: s.first_serial)
    firsts = [s.first_serial for s in spans]
    groups = defaultdict[object, dict[Span, list[Held]]](dict)
    for row in holdings.rows:
        if (
            row.born
            and row.holders
            and not only_hidden(row)
            and (index := bisect_right(firsts, row.key))
        ):
            run, frame = spans[index - 1], holdings.frame(row)
            key = (row.space, frame.source, row.holders[0].root, _code(run))
            groups[key].setdefault(run, []).append(row)
    for runs in groups.values():
        rows = [row for some in runs.values() for row in some]
        size = sum(row.size for row in rows)
        steady = span in runs and span.tally(rows[0].space).net.total() * 2 < sum(
            row.size for row in runs[span]
        )
        if (
            span in runs
            and len(runs) >= _FEWEST_RUNS
            and size >= MIB
            and not steady
            and rows[0].holders[0].root not in holdings.bounded
        ):
            frame, step, space = holdings.frame(runs[span][0]), size // len(runs), rows[0].space
            message = (
                f"{_holder(rows)} grows by {format_size(step)} each time this runs, from "
                f"{frame.where(span.cell)}: "
                f"{format_size(size)} in {len(runs)} "
                f"runs.{_steps_left(space, holdings.levels.get(space), step, 'run')} "
                "Empty it at the top of the cell."
            )
            yield Finding("leak", size, frame.cell, frame.line, message)


def _outside_growth(span: Span) -> int:
    pairs = ((span.before[s].outside, x.outside) for s, x in span.after.items() if s in span.before)
    return sum(after - before for before, after in pairs if before and after is not None)


def outside_the_pool(record: Record, span: Span) -> Iterator[Finding]:
    """The context, library handles and FFT plans also live there, but each is paid for once."""
    if span.native is not None:
        for call in span.native:
            frame, size = record.stacks[call.stack].owner, sum(call.unfreed)
            repeated = len(call.unfreed) >= 3 and max(Counter(call.unfreed).values()) * 2 > len(
                call.unfreed
            )
            if repeated and size >= MIB and not _in_cupy(record, call.stack):
                sizes = ", ".join(
                    f"{n} × {format_size(each)}" for each, n in Counter(call.unfreed).most_common(3)
                )
                message = (
                    f"`{frame.expression}` on {frame.where(span.cell)} took "
                    f"{format_size(size)} of {call.what} memory from the "
                    f"driver and never freed it ({sizes}). Look for a return that skips the free."
                )
                yield Finding("outside_pool_leak", size, frame.cell, frame.line, message)
        return
    growth = _outside_growth(span)
    runs = [
        s
        for s in record.spans
        if s.start <= span.start and span.source and s.source and _code(s) == _code(span)
    ]
    rerun = [_outside_growth(run) for run in runs[-_FEWEST_RUNS:]]
    looped = span.source is None or any(
        isinstance(n, ast.For | ast.While) for n in ast.walk(parse(span.source.text))
    )
    if span.first_uses:
        return
    if len(rerun) == _FEWEST_RUNS and min(rerun) >= 4 * MIB:
        how = f"by about {format_size(growth)} on each of the last {len(rerun)} runs of this cell"
        growth = sum(rerun)
    elif looped and growth >= 192 * MIB:
        how = f"by {format_size(growth)}, though no library was used for the first time"
    else:
        return
    message = (
        f"Memory outside the pool grew {how}. Compiled code may be leaking it; `%%gpumem "
        "--driver` names the line."
    )
    yield Finding("outside_pool_leak", growth, span.cell, None, message)


def _in_cupy(record: Record, stack: int) -> bool:
    """CuPy's handles and plans come from the driver too, and are kept on purpose."""
    return any(
        f"/{name}/" in record.stacks[stack].frames[0].file for name in ("cupy", "cupyx", "torch")
    )
