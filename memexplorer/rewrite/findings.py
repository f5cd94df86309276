"""A span's findings, with those that rest on its graph."""

import ast
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ..core.faults import shielded
from ..core.operands import Source
from ..core.record import Record
from ..core.sizes import MIB, counted, format_size
from ..core.spans import Finding, Span
from ..diagnose import findings, out_of_memory
from ..diagnose.holders import collector_off
from ..diagnose.out_of_memory import PostMortem, Remedy
from .analysis import Analysis, analysis_of
from .emit import piece
from .fix import Fix
from .graph import NEVER, Array
from .ops.table import ELEMENTWISE
from .passes.site import operands
from .search import Options

CARD_WORK, _FAILURE_WORK = 3000, 80_000  # in expressions; a card's take about 50 ms


def options_for(analysis: Analysis) -> Options:
    """After running out of memory, a fix must fit, even if that takes time."""
    case = analysis.post_mortem
    if (
        case is None
        or case.was_swallowed
        or analysis.search(Options(), _FAILURE_WORK).peak_after <= 0.8 * case.room
    ):
        return Options()
    return Options(budget=max(int(0.9 * case.room), 0))


def offered(analysis: Analysis) -> Fix | None:
    """The fix for a card, if it would make a real difference. It may not be finished."""
    if not analysis.is_large:
        return None
    case = analysis.post_mortem
    with collector_off():
        fix = analysis.best(options_for(analysis), _FAILURE_WORK if case else CARD_WORK)
    if case and not case.was_swallowed:
        return fix if fix.changes and fix.peak_after <= case.room else None
    kept = max(analysis.span.tally(analysis.space).net.total(), 0)
    saving = (
        fix.saving
        if fix.is_finished
        else fix.peak_before - (fix.floor if fix.start.profile.graph.nodes else kept)
    )
    return fix if saving >= max(4 * MIB, fix.peak_before // 5) else None


def for_span(record: Record, span: Span) -> list[Finding]:
    """Worked out once, when first asked for."""
    if span.findings is not None:
        return span.findings
    found, case = findings.for_span(record, span)
    analysis, fix = analysis_of(record, span), None
    analysis.post_mortem = case
    with shielded("looking for rewrites"):
        fix = offered(analysis)
        found += islice(_widenings(analysis), 1)
    with shielded("looking for a cure"):
        cure: set[str] = set()
        if case:
            failure = case.finding(next(_remedies(analysis, case, fix)))
            cure = set(failure.command.split())
            found = [f for f in found if not (f.command and set(f.command.split()) <= cure)]
            found.append(failure)
        if fix and "fix" not in cure:
            found.append(_temporaries(fix, span))
    span.findings = None if span.end is None else findings.ranked(found)
    return findings.ranked(found)


def _remedies(analysis: Analysis, case: PostMortem, fix: Fix | None) -> Iterator[Remedy]:
    span = case.span
    yield from out_of_memory.releases(case)
    if fix and fix.changes and span.is_cell:
        yield Remedy(
            f"Rewritten, the cell needs only about {format_size(fix.peak_after)}.",
            f"fix {span.cell}",
        )
    yield from out_of_memory.sacrifices(case, analysis.profile(_FAILURE_WORK).peak)


def _of(source: Source, span: Span) -> str:
    """What to say after a line's number, where it is not in the span's own cell."""
    is_own = span.cell and source.cell == span.cell
    return "" if is_own else f" of {source.file.rpartition('/')[2]}"


def _widenings(analysis: Analysis) -> Iterator[Finding]:
    """Steps at which a single-precision array meets a double-precision operand."""
    for node in analysis.profile(CARD_WORK // 2).graph.nodes if analysis.is_large else ():
        if node.op not in ELEMENTWISE or not node.allocated or not isinstance(node.tree, ast.expr):
            continue
        trees, result = operands(node.turn, node.tree), node.outputs[0]
        values = [node.turn.values.get(tree) for tree in trees]
        dtypes = [getattr(getattr(value, "value", value), "dtype", None) for value in values]
        bits = [np.finfo(d).bits if d is not None and d.kind in "fc" else 0 for d in dtypes]
        narrow = next(
            (
                i
                for i, x in enumerate(values)
                if type(x) is Array and 0 < bits[i] < max(bits) and x.size * 64 >= result.size
            ),
            None,
        )
        if narrow is None:
            continue
        cost, widest = (
            result.nbytes - result.nbytes * bits[narrow] // max(bits),
            bits.index(max(bits)),
        )
        small, wide = (piece(node.turn.text, trees[i]) for i in (narrow, widest))
        if cost >= 2 * MIB and ".astype(" not in wide:
            line, source = node.tree.lineno, node.turn.text.source
            message = (
                f"On line {line}{_of(source, analysis.span)}, `{wide}` is {dtypes[widest]} and "
                f"widens `{small}` from {dtypes[narrow]}: {format_size(cost)} more, here and in "
                f'every result made from it. Convert it with `.astype("{dtypes[narrow]}")`.'
            )
            yield Finding("widening", cost, source.cell, line, message)


def _temporaries(fix: Fix, span: Span) -> Finding:
    profile, command = fix.start.profile, f"fix {span.cell or ''}".strip() * span.is_cell
    saving = fix.saving if fix.is_finished else fix.peak_before - fix.floor
    if not profile.summits:
        message = "Most of the peak is gone by the end, so the code may be able to do with less."
        return Finding("temporaries", saving, span.cell, None, message, command)
    turn = next(t for t in profile.summits[0].turn.outwards() if t.block)
    source, line = turn.text.source, turn.statement.lineno
    live = [b for b in profile.live_at(profile.summits[0]) if b.last != NEVER]
    earlier = [b for b in live if b.born < turn.start]
    made = [
        b
        for b in profile.graph.buffers
        if turn.start <= b.born < turn.end and b.last < turn.end and b.size
    ]
    sizes = [b.size for b in made if b.size * 8 >= max(other.size for other in made)]
    where = f"line {line}{_of(source, span)}"
    if sizes and sum(b.size for b in earlier) <= sum(sizes):
        each = (
            format_size(max(sizes))
            if min(sizes) > 0.99 * max(sizes)
            else f"up to {format_size(max(sizes))}"
        )
        message = f"L{where[1:]} makes {counted(len(sizes), 'temporary', 'temporaries')} of {each}."
    else:
        size = format_size(
            profile.peak - profile.kept if profile.peak - profile.kept > saving else saving
        )
        message = f"At the peak, on {where}, {size} is in arrays that are needed only on the way."
    return Finding("temporaries", saving, source.cell, line, message, command)
