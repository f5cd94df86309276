"""Findings about leaks: across a loop's steps, across reruns, and outside the pool."""

import ast
import linecache
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..core import events as ev
from ..core import spaces as sp
from ..core.observations import Native
from ..core.operands import parse
from ..core.record import Record
from ..core.sizes import MIB, counted, format_size
from ..core.spans import FindingData, Span, finding_at
from ..core.stacks import Frame
from ..core.totals import Level
from ..sources.host import available_memory
from .hidden import only_hidden
from .holders import Held, Holdings, any_index, bytes_of

_FEWEST_STEPS, _FEWEST_RUNS = 8, 3  # that must each leave a block, for growth to count as a leak
_MOST_PILES = 20  # that are examined; a pile is the live blocks that one call stack made


def _steps_left(space: int, level: Level | None, per_step: int, word: str) -> str:
    """Returns a sentence on how many more steps or runs fit, or "" if that is not known."""
    if level is None:
        return ""
    if level.limit:
        room, full = level.room or 0, "the limit is reached"
    elif space == sp.HOST:
        room, full = available_memory(), "memory is full"
    elif level.free is not None:
        room, full = level.free + level.cached, "memory is full"
    else:
        return ""
    if room < per_step:
        return ""
    return f" At this rate {full} in {counted(room // per_step, f'more {word}')}."


def _text(span: Span, frame: Frame) -> str:
    sources = (span.source, *(probe.source for probe in span.study.probes or ()))
    return next(
        (s.text for s in sources if s and s.file == frame.file),
        "".join(linecache.getlines(frame.file)),
    )


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _loop_around(span: Span, frame: Frame) -> tuple[ast.For | ast.While, list[ast.stmt]] | None:
    """Returns the innermost loop around a frame's line, and the statements that follow it."""
    found = None
    for node in ast.walk(parse(_text(span, frame))):
        block = getattr(node, "body", None)
        statements = block if isinstance(block, list) else []
        for i, loop in enumerate(statements):
            is_loop = isinstance(loop, ast.For | ast.While)
            if is_loop and loop.lineno <= frame.line <= loop.end_lineno:
                found = (loop, statements[i + 1 :])
    return found


def _is_by_product(span: Span, frames: tuple[Frame, ...], root: str) -> bool:
    """Whether a loop fills the variable `root` on the side, and is not there to build it."""
    found = next(filter(None, (_loop_around(span, frame) for frame in frames if frame.user)), None)
    if found is None:
        return False  # a comprehension, or a library's own loop
    loop, later = found
    if span.error:
        return True
    later_work = (s for s in later if not isinstance(s, ast.Expr | ast.Assert))
    if any(root in _names(statement) for statement in later_work):
        return False
    if isinstance(loop, ast.While):
        return True
    # In `log[step] = …` the loop's variable is only an index, so only the right side counts.
    stores = [s for s in loop.body if isinstance(s, ast.Assign) and root in _names(s.targets[0])]
    others = [s.value if isinstance(s, ast.Assign) and s in stores else s for s in loop.body]
    steps_are_alike = not any(_names(loop.target) & _names(part) for part in others)
    return steps_are_alike or any(_carries_state(s, loop) for s in loop.body)


def _carries_state(statement: ast.stmt, loop: ast.For) -> bool:
    """Whether a statement updates a value from the step before, as `x = f(x)` and `x += 1` do."""
    if isinstance(statement, ast.Assign):
        written = set().union(*map(_names, statement.targets))
        return bool(written & _names(statement.value) - _names(loop.target))
    return isinstance(statement, ast.AugAssign)


def _holder(rows: list[Held]) -> str:
    """Returns the path of what holds most of the blocks, or else its variable, if they have one."""
    paths = Counter(any_index(holder.path) for row in rows for holder in row.holders[:1])
    roots = Counter(holder.root for row in rows for holder in row.holders[:1])
    if paths and paths.most_common(1)[0][1] * 2 > len(rows):
        return paths.most_common(1)[0][0].replace("[…]", "")
    return roots.most_common(1)[0][0] if any(roots) else ""


def _named(path: str, rows: list[Held]) -> str:
    """Returns what `_holder` found for some blocks as the subject of a sentence."""
    firsts = (holder for row in rows for holder in row.holders[:1])
    phrases = {any_index(h.path).replace("[…]", "") for h in firsts if h.is_phrase}
    return path if path in phrases else f"`{path}`" if path else "Something"


def _may_pile(row: Held) -> bool:
    """Whether a block can count as a leak. Hidden holders and views have their own findings."""
    return not (only_hidden(row) or row.is_mostly_unseen)


def in_loops(holdings: Holdings, span: Span) -> Iterator[FindingData]:
    """Yields a finding for each line of a loop that leaves another block live at every step."""
    record, groups = holdings.record, defaultdict[tuple[int, int], list[Held]](list)
    for row in holdings.rows:
        is_from_span = row.key >= span.first_serial and row.born
        if is_from_span and _may_pile(row):
            groups[row.space, row.stack].append(row)
    piles = [rows for rows in groups.values() if len(rows) >= _FEWEST_STEPS]
    piles = [
        rows for rows in piles if MIB <= bytes_of(rows) <= 2 * span.tally(rows[0].space).net.total()
    ]
    if not piles:
        return
    births, is_whole = _births(record, span), not record.is_thinned(span)
    for rows in sorted(piles, key=bytes_of, reverse=True)[:_MOST_PILES]:
        space, roots = rows[0].space, {holder.root for row in rows for holder in row.holders}
        frames, frame = record.stacks[rows[0].stack]
        if roots & holdings.bounded or _has_stopped(births, rows, is_whole=is_whole):
            continue
        if not _is_by_product(span, frames, min(roots, default="")):
            continue
        holder = _holder(rows)
        size, step = bytes_of(rows), bytes_of(rows) // len(rows)
        cause = (
            f"{_named(holder, rows)} grows by {format_size(step)} each step, from "
            f"{frame.where(span.cell)}: {format_size(size)} in {len(rows):,} steps."
        )
        message = cause + _steps_left(space, holdings.levels.get(space), step, "step")
        yield finding_at("leak", size, frame, message, holder=holder, cause=cause)


def _births(record: Record, span: Span) -> ev.Rows:
    events = record.history.between(span.start, record.end_of(span))
    births: ev.Rows = events[events["kind"] == ev.ALLOC]
    return births


def _has_stopped(births: ev.Rows, rows: list[Held], *, is_whole: bool) -> bool:
    """Whether these blocks no longer grow in number, as in a ring buffer or after a warm-up."""
    stack, serials, stacks = rows[0].stack, births["serial"], births["stack"]
    first, last = min(row.key for row in rows), max(row.key for row in rows)
    # A ring has dropped its first blocks; a warm-up did not keep its line's last ones.
    made = serials[stacks == stack] if is_whole else serials[:0]
    if len(made) and (first > made[len(made) // 8] or last < made[-1 - len(made) // 8]):
        return True
    # Growth has also stopped if the loop's other lines went on for much longer without this one.
    slots = max(int(stacks.max(initial=0)), stack) + 1
    before = np.bincount(stacks[serials <= last], minlength=slots)
    after = np.bincount(stacks[serials > last], minlength=slots)
    before[stack] = 0
    return bool(((before >= _FEWEST_STEPS // 2) & (after > before)).any())


def _code(span: Span) -> str | None:
    """Returns what identifies runs of the same thing: the text without the magic, or a name."""
    if span.source is None:
        return span.name
    text = span.source.text
    return (text.partition("\n")[2] if text.startswith("%%gpumem") else text).strip()


def _runs_of(record: Record, span: Span) -> list[Span]:
    """Returns the earlier runs of the same cell or block, and the span itself."""
    code = _code(span)
    earlier = (s for s in record.spans if s.is_cell == span.is_cell and s.start <= span.start)
    return [run for run in earlier if _code(run) == code]


def across_reruns(holdings: Holdings, span: Span) -> Iterator[FindingData]:
    """Yields a finding where a line left blocks under one holder in each of several runs."""
    spans = sorted(_runs_of(holdings.record, span), key=lambda run: run.start)
    if len(spans) < _FEWEST_RUNS:
        return
    starts = [run.start for run in spans]
    groups = defaultdict[object, dict[Span, list[Held]]](dict)
    for row in holdings.rows:
        if row.born and row.holders and _may_pile(row):
            run = spans[max(bisect_right(starts, row.born) - 1, 0)]
            if run.start <= row.born <= holdings.record.end_of(run):
                key = (row.space, holdings.frame(row).source, row.holders[0].root)
                groups[key].setdefault(run, []).append(row)
    for runs in groups.values():
        if span not in runs or len(runs) < _FEWEST_RUNS:
            continue
        rows = [row for some in runs.values() for row in some]
        size, space = bytes_of(rows), rows[0].space
        is_steady = span.tally(space).net.total() * 2 < bytes_of(runs[span])
        is_bounded = rows[0].holders[0].root in holdings.bounded
        if size >= MIB and not (is_steady or is_bounded):
            holder = _holder(rows)
            frame, step = holdings.frame(runs[span][0]), size // len(runs)
            cause = (
                f"{_named(holder, rows)} grows by {format_size(step)} each time this runs, from "
                f"{frame.where(span.cell)}: {format_size(size)} in {len(runs)} runs."
            )
            message = cause + _steps_left(space, holdings.levels.get(space), step, "run")
            finding = finding_at("leak", size, frame, message, holder=holder, cause=cause)
            yield replace(finding, grows_each_run=True)


def _outside_growth(span: Span) -> int:
    pairs = ((span.before[s].outside, x.outside) for s, x in span.after.items() if s in span.before)
    return sum(after - before for before, after in pairs if before and after is not None)


def outside_the_pool(record: Record, span: Span) -> Iterator[FindingData]:
    """Yields a finding if memory outside the pool keeps growing.

    The context, library handles and FFT plans are also there, but each is allocated only once.
    """
    if span.observations.native is not None:
        yield from _never_freed(record, span, span.observations.native)
        return
    growth = _outside_growth(span)
    if span.observations.first_uses or growth <= 0:
        return
    runs = _runs_of(record, span) if span.source else []
    rerun = [_outside_growth(run) for run in runs[-_FEWEST_RUNS:]]
    nodes = ast.walk(parse(span.source.text)) if span.source else ()
    looped = span.source is None or any(isinstance(node, ast.For | ast.While) for node in nodes)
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
    yield FindingData("outside_pool_leak", growth, span.cell, None, message)


def _never_freed(record: Record, span: Span, calls: list[Native]) -> Iterator[FindingData]:
    for call in calls:
        frame, size = record.stacks[call.stack].owner, sum(call.unfreed)
        common = Counter(call.unfreed).most_common(3)
        is_repeated = len(call.unfreed) >= 3 and common[0][1] * 2 > len(call.unfreed)
        if is_repeated and size >= MIB and not _in_a_library(record, call.stack):
            sizes = ", ".join(f"{count} × {format_size(each)}" for each, count in common)
            message = (
                f"`{frame.expression}` on {frame.where(span.cell)} took {format_size(size)} of "
                f"{call.what} memory from the driver and never freed it ({sizes}). "
                "Look for a return that skips the free."
            )
            yield finding_at("outside_pool_leak", size, frame, message)


def _in_a_library(record: Record, stack: int) -> bool:
    """Whether a known library made the call. It keeps its handles, plans and pools on purpose."""
    names = ("cupyx", *(library.module.partition(".")[0] for library in sp.LIBRARIES))
    return any(f"/{name}/" in record.stacks[stack].frames[0].file for name in names)
