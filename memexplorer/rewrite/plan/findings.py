"""The findings that rest on a span's graph, and the plans for the buttons of findings."""

import dataclasses
import math
from contextlib import AbstractContextManager
from typing import NamedTuple

from ...core.faults import shielded
from ...core.record import Record
from ...core.sizes import MIB
from ...core.spans import FindingData, Span
from ...core.stacks import Frame
from ...diagnose import findings
from ...diagnose.holders import Holdings, collector_off
from ..code.deadline import within
from ..code.emit import piece
from ..code.places import Place
from ..graph import NEVER, OLDER, Visit
from ..model.memory import Profile
from ..model.prices import TIMED
from ..model.runs.history import FULL_WORK
from ..passes import precision
from .cell import CellScope
from .cures import cure
from .cures.replacing import unless_escaped
from .fix import Fix
from .goal import Goal
from .planner import CARD_WORK, Proposal
from .recent import scope_of


class LostPrecision(NamedTuple):
    """A line on which a wide operand widens a narrow one, and so all that is made from it."""

    cost: int  # the bytes that it adds
    at_stake: int  # as much of that as the peak has
    place: Place
    codes: tuple[str, str]  # of the narrow operand, and of the wide one
    dtypes: tuple[object, object]
    origin: Place | Frame | None  # where the wide one was made, if that is another statement


class Temporaries(NamedTuple):
    """The part of a peak that a rewrite may save."""

    saving: int
    place: Place | None  # of the statement at the peak
    sizes: list[int]  # of that statement's large temporaries, if they are what sets the peak
    total: int  # the bytes in intermediate arrays at the peak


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
    least = max(4 * MIB, (fix.peak_before if fix.is_finished else scope.peak_as_written(fix)) // 5)
    has_choice = any(c.kind == "swap" and not c.overwrites for c in fix.priced.values())
    has_choice |= (TIMED,) in fix.priced
    return fix if saving >= least or (has_choice and fix.peak_before >= 4 * least) else None


def in_time(span: Span) -> AbstractContextManager[None]:
    """Returns a deadline for an extra of a post-mortem, which comes unasked and must be quick."""
    return within(findings.card_seconds() / 8 if span.failures else math.inf)


def for_holdings(holdings: Holdings) -> list[FindingData]:
    """Returns the findings about what is live now, whichever cell made it."""
    return vetted(holdings.record, findings.for_holdings(holdings))


def vetted(record: Record, found: list[FindingData]) -> list[FindingData]:
    """Drops the snippets that would replace an array which has escaped."""
    with shielded("looking for a cure"):
        return [dataclasses.replace(f, snippet=unless_escaped(record, f.snippet)) for f in found]
    return without_snippets(found)


def without_snippets(found: list[FindingData]) -> list[FindingData]:
    return [dataclasses.replace(finding, snippet="") for finding in found]


def lost_precision(scope: CellScope) -> LostPrecision | None:
    """Returns the first place where single precision is lost, with the wide operand's origin."""
    if not scope.is_large:
        return None
    span, widenings = scope.span, precision.widenings(scope.profile(CARD_WORK // 2).graph)
    if not (first := next((each for each in widenings if each.cost >= 2 * MIB), None)):
        return None
    visit = first.node.visit
    x = precision.source_of(visit, first.wide)
    maker = x.node.visit if x and x.node and x.buffer.born != OLDER else None
    origin: Place | Frame | None = None
    if maker and maker.statement is not visit.statement:
        origin = Place(maker.text.source, maker.line)
    elif x:
        origin = scope.maker_of(x.buffer.serial)
    cost = first.cost if span.error else min(first.cost, span.tally(scope.space).peak)
    codes = (piece(visit.text, first.narrow), piece(visit.text, first.wide))
    place = Place(visit.text.source, first.wide.lineno)
    return LostPrecision(first.cost, cost, place, codes, first.dtypes, origin)


def temporaries(scope: CellScope) -> Temporaries | None:
    """Returns what a rewrite may save, if that would make a real difference."""
    if not (fix := _offered(scope)):
        return None
    profile = fix.start.profile
    saving = fix.saving if fix.is_finished and fix.saving else fix.peak_before - fix.floor
    if not profile.summits:
        return Temporaries(saving, None, [], 0)
    visit = next(visit for visit in profile.summits[0].visit.outwards() if visit.block)
    place = Place(visit.text.source, visit.statement.lineno)
    total = max(profile.peak - profile.kept, saving)
    return Temporaries(saving, place, _passing_sizes(profile, visit, saving), total)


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
    is_rewrite = finding.verb == "fix" or finding.kind == "temporaries"
    is_failure = finding.kind == "out_of_memory" and finding.verb != "who"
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
