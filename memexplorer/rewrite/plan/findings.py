"""A span's findings, with those that rest on its graph, and each with its cure."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager

from ...core import spaces as sp
from ...core.faults import shielded
from ...core.operands import Source
from ...core.record import Record
from ...core.sizes import MIB, counted, format_size
from ...core.spans import FindingData, Span
from ...diagnose import findings
from ...diagnose.holders import Holdings, collector_off
from ..code.deadline import within
from ..code.emit import piece
from ..graph import NEVER, OLDER, Visit
from ..model.memory import Profile
from ..model.runs.history import FULL_WORK
from ..passes import precision
from .cell import CellScope
from .cures import cure
from .cures.replacing import unless_escaped
from .fix import Fix
from .goal import Goal
from .planner import CARD_WORK, Proposal
from .recent import new_rescue, scope_of
from .rescue import verdict

# Each of these explains a high peak better than those after it.
_CAUSES = ("threads", "never_reused", "leak", "held_by_view", "whole_file", "widening", "workspace")


def _offered(scope: CellScope) -> Fix | None:
    """Returns the rewrite for a card, which may be unfinished, if it makes a real difference."""
    if not scope.is_large or scope.span.failures:
        return None
    with collector_off():
        fix = scope.best(Goal(), CARD_WORK)
    kept = max(scope.span.tally(scope.space).net.total(), 0)
    saving = fix.saving
    if not fix.is_finished:  # it may yet go down to the floor
        saving = fix.peak_before - (fix.floor if fix.start.profile.graph.nodes else kept)
    least = max(4 * MIB, fix.peak_before // 5)
    has_choice = any(c.kind == "swap" and not c.overwrites for c in fix.priced.values())
    return fix if saving >= least or (has_choice and fix.peak_before >= 4 * least) else None


def in_time(span: Span) -> AbstractContextManager[None]:
    """Returns a deadline for an extra of a post-mortem, which comes unasked and must be quick."""
    return within(findings.card_seconds() / 8 if span.failures else math.inf)


def for_span(record: Record, span: Span) -> list[FindingData]:
    """Returns a span's findings, the most important first. They are worked out once."""
    if span.findings is not None:
        return span.findings
    found, case = findings.for_span(record, span)
    scope, vetted = scope_of(record, span), _without_snippets(found)
    with in_time(span):
        vetted = _vetted(record, found)
    found = _quiet(vetted, span)
    with shielded("looking for rewrites"), in_time(span):
        found += _quiet(list(_widening(scope)), span)
        if fix := _offered(scope):
            found = _with_temporaries(found, fix, span)
    with shielded("looking for a cure"):
        found = findings.ranked(_once_each(found))
        with in_time(span):
            found = [cure.with_command(record, span, f, cure.key_of(f, found)) for f in found]
        if case:
            found = verdict.with_failure(new_rescue(scope, case), found)
    span.findings = None if span.end is None else found
    return found


def for_holdings(holdings: Holdings) -> list[FindingData]:
    """Returns the findings about what is live now, whichever cell made it."""
    return _vetted(holdings.record, findings.for_holdings(holdings))


def _vetted(record: Record, found: list[FindingData]) -> list[FindingData]:
    """Drops the snippets that would replace an array which has escaped."""
    with shielded("looking for a cure"):
        return [dataclasses.replace(f, snippet=unless_escaped(record, f.snippet)) for f in found]
    return _without_snippets(found)


def _without_snippets(found: list[FindingData]) -> list[FindingData]:
    return [dataclasses.replace(finding, snippet="") for finding in found]


def _quiet(found: list[FindingData], span: Span) -> list[FindingData]:
    """Drops the findings about bytes that are trifling beside the peak."""
    peak = max((t.peak for space, t in span.tallies.items() if space != sp.PINNED), default=0)
    others = ("allocator_changed", "limit_ignored")
    return [f for f in found if f.seconds or f.kind in others or f.bytes * 20 > peak]


def _once_each(found: list[FindingData]) -> list[FindingData]:
    """Counts a line's bytes under their best cause only, where it has several."""
    order = {kind: rank for rank, kind in enumerate(_CAUSES)}
    result = [finding for finding in found if finding.kind not in order]
    causes: list[FindingData] = []
    for finding in sorted((f for f in found if f.kind in order), key=lambda f: order[f.kind]):
        place = (finding.cell, finding.line)
        same = (f for f in causes if (f.cell, f.line) == place or f.kind == "threads")
        rest = finding.bytes - sum(other.bytes for other in same if other.kind != finding.kind)
        if rest * 2 > finding.bytes:
            causes.append(dataclasses.replace(finding, bytes=rest))
    return result + causes


def _with_temporaries(found: list[FindingData], fix: Fix, span: Span) -> list[FindingData]:
    """Adds the finding for a rewrite. If a workspace is the cause, that gets the button."""
    finding = _temporaries(fix, span)
    for index, other in enumerate(found):
        if other.kind == "workspace" and other.bytes * 2 >= finding.bytes:
            found[index] = dataclasses.replace(other, command=finding.command)
            return found
    explained = sum(other.bytes for other in found if other.kind in _CAUSES)
    is_whole = {"never_reused", "threads"} & {other.kind for other in found}
    rest = dataclasses.replace(finding, bytes=finding.bytes - explained)
    return [*found, rest] if not is_whole and (rest.bytes > 0 or not explained) else found


def _of(source: Source, span: Span) -> str:
    """Returns " of In[3]" to follow a line's number, unless it is in the span's own cell."""
    is_own = span.cell and source.cell == span.cell
    return "" if is_own else f" of {source.file.rpartition('/')[2]}"


def _widening(scope: CellScope) -> Iterator[FindingData]:
    """Yields the first place where single precision is lost, with the wide operand's origin."""
    if not scope.is_large:
        return
    span, widenings = scope.span, precision.widenings(scope.profile(CARD_WORK // 2).graph)
    if not (first := next((each for each in widenings if each.cost >= 2 * MIB), None)):
        return
    visit, (narrow, wide) = first.node.visit, first.dtypes
    cell, line = visit.text.source.cell, first.wide.lineno
    small, large = (piece(visit.text, tree) for tree in (first.narrow, first.wide))
    message = (
        f"On line {line}{_of(visit.text.source, span)}, `{large}` is {wide} and widens "
        f"`{small}` from {narrow}: {format_size(first.cost)} more, here and in every result "
        "made from it."
    )
    x = precision.source_of(visit, first.wide)
    maker = x.node.visit if x and x.node and x.buffer.born != OLDER else None
    if maker and maker.statement is not visit.statement:
        cell, line = maker.text.source.cell, maker.line
        message += f" It has been {wide} since line {line}{_of(maker.text.source, span)}."
    elif x and (frame := scope.maker_of(x.buffer.serial)):
        cell, line = frame.cell, frame.line
        message += f" It has been {wide} since {frame.where(span.cell)}, `{frame.expression}`."
    cost = first.cost if span.error else min(first.cost, span.tally(scope.space).peak)
    yield FindingData("widening", cost, cell, line, message)


def _temporaries(fix: Fix, span: Span) -> FindingData:
    profile, command = fix.start.profile, f"fix {span.cell or ''}".strip() if span.is_cell else ""
    saving = fix.saving if fix.is_finished and fix.saving else fix.peak_before - fix.floor
    if not profile.summits:
        message = "Most of the peak is gone by the end, so the code may be able to do with less."
        return FindingData("temporaries", saving, span.cell, None, message, command)
    visit = next(visit for visit in profile.summits[0].visit.outwards() if visit.block)
    source, line = visit.text.source, visit.statement.lineno
    where = f"{line}{_of(source, span)}"
    if sizes := _passing_sizes(profile, visit, saving):
        each = format_size(max(sizes))
        each = each if min(sizes) > 0.99 * max(sizes) else f"up to {each}"
        count = counted(len(sizes), "temporary", "temporaries")
        message = f"Line {where} makes {count} of {each}."
    else:
        size = format_size(max(profile.peak - profile.kept, saving))
        message = f"At the peak, on line {where}, {size} is in intermediate arrays."
    if any(map(sp.is_guest, span.tallies)):
        message += " These figures are CuPy's alone."
    return FindingData("temporaries", saving, source.cell, line, message, command)


def _passing_sizes(profile: Profile, visit: Visit, saving: int) -> list[int]:
    """Returns the sizes of a statement's large temporaries, if they are what sets the peak."""
    own = (b for b in profile.graph.buffers if visit.start <= b.born < visit.end)
    made = [buffer.size for buffer in own if buffer.size and buffer.last < visit.end]
    sizes = [size for size in made if size * 8 >= max(made)]
    live = profile.live_at(profile.summits[0])
    earlier = sum(b.size for b in live if b.last != NEVER and b.born < visit.start)
    return sizes if max(earlier, saving / 4) <= sum(sizes) else []


def proposal_for(record: Record, span: Span, finding: FindingData) -> Proposal | None:
    """Returns the plan for a finding's button, as far as a card has time to work it out."""
    is_rewrite = finding.command.startswith("fix") or finding.kind == "temporaries"
    is_failure = finding.kind == "out_of_memory" and finding.command != "who"
    has_a_plan = is_rewrite or is_failure or finding.snippet
    if not (planner := cure.of_finding(record, span, finding) if has_a_plan else None):
        return None
    if planner.key or span.failures:
        return planner.proposal(planner.preview(4 * CARD_WORK))
    return proposal_of(record, span, CARD_WORK)


def proposal_of(record: Record, span: Span, most_work: int = FULL_WORK) -> Proposal | None:
    """Returns the plan for a span that has not failed, if it would make a real difference."""
    scope = scope_of(record, span)
    if fix := _offered(scope):
        planner = cure.of_cell(scope)
        return planner.proposal(planner.started(fix, most_work))
    return None
