"""Works out what a span's card has to say: its findings, and the plans for their buttons."""

from dataclasses import replace

from ..core.faults import shielded
from ..core.record import Record
from ..core.spans import FindingData, Span, finding_at
from ..diagnose import findings
from ..rewrite.plan import findings as planned
from ..rewrite.plan.cures import cure
from ..rewrite.plan.recent import new_rescue, rescue_of, scope_of
from ..rewrite.plan.rescue import prognosis
from ..rewrite.plan.rescue.rescue import Rescue
from ..sources import session as sessions
from ..views import card as cards
from ..views import diagnosis, fixes, holdings
from ..views import findings as worded
from ..views.parts import Page, Part

_MOST_FINDINGS = 3  # on one card
# The findings that may explain a failure. The last two are of one library crowding another.
_RELATED = ("out_of_memory", "leak", "threads", "jax_reservation", "cache_starvation")


def for_span(record: Record, span: Span) -> list[FindingData]:
    """Returns a span's findings, the most important first. They are worked out once."""
    if span.findings is not None:
        return span.findings
    found, case = findings.for_span(record, span)
    scope, vetted = scope_of(record, span), planned.without_snippets(found)
    with planned.in_time(span):
        vetted = planned.vetted(record, found)
    found = findings.notable(vetted, span)
    with shielded("looking for rewrites"), planned.in_time(span):
        if lost := planned.lost_precision(scope):
            found += findings.notable([worded.widening(lost, span)], span)
        if spare := planned.temporaries(scope):
            found = findings.with_temporaries(found, worded.temporaries(spare, span))
    with shielded("looking for a cure"):
        found = findings.ranked(findings.once_each(found))
        with planned.in_time(span):
            found = [cure.with_command(record, span, f, cure.key_of(f, found)) for f in found]
        if case:
            found = _with_failure(new_rescue(scope, case), found)
    span.findings = None if span.end is None else found
    return found


def _with_failure(rescue: Rescue, others: list[FindingData]) -> list[FindingData]:
    """Returns the failure's finding, and then those others that its cure does not deal with."""
    case = rescue.case
    if case.was_swallowed:
        caught = finding_at("swallowed_oom", case.failure.size, case.frame, case.swallowed())
        return [caught, *others]
    outlook, others = prognosis.of_failure(rescue, others)
    return [worded.failure(outlook), *others]


def card(record: Record, span: Span) -> Page:
    """Returns a span's card."""
    found = for_span(record, span)[:_MOST_FINDINGS]
    with sessions.reading(record):
        if found and found[0].kind == "out_of_memory":
            failure = _advice(record, span, found[:1])
            return cards.card(record, span, _advice(record, span, found[1:]), failure)
        return cards.card(record, span, _advice(record, span, found), [])


def failure_card(record: Record, span: Span) -> Page:
    """Returns the card of a cell in which an allocation failed, and that has no `%%gpumem`."""
    found = for_span(record, span)
    with sessions.reading(record):
        if found and found[0].kind == "swallowed_oom":
            return Page(_advice(record, span, found[:1]), framed=False)
        related = [finding for finding in found if finding.kind in _RELATED]
        return cards.failure_card(record, span, _advice(record, span, related[:_MOST_FINDINGS]))


def _advice(record: Record, span: Span, found: list[FindingData]) -> list[Part]:
    """Shows each finding, with the button of its plan if there is time to work that out."""
    parts: list[Part] = []
    for finding in found:
        if sessions.writing(record) is None:  # a command would act on this process, not on that one
            parts += holdings.advice([replace(finding, command="")], is_live=False)
        elif not finding.is_told:
            shown = cards.without_a_plan(record, span, finding)
            with planned.in_time(span):
                shown = _with_its_button(record, span, finding)
            parts += shown
        if finding.kind == "out_of_memory" and (rescue := rescue_of(span)):
            parts += diagnosis.live_at_failure(rescue.case)
    return parts


def _with_its_button(record: Record, span: Span, finding: FindingData) -> list[Part]:
    if proposal := planned.proposal_for(record, span, finding):
        return [fixes.offer(proposal, finding.message)]
    if finding.verb == "fix":  # the search found no rewrite that is worth a button
        finding = replace(finding, command="")
    return cards.without_a_plan(record, span, finding)
