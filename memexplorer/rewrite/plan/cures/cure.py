"""Picks the planner for a cell or for a finding."""

import dataclasses

from ....core.record import Record
from ....core.spans import FindingData, Span
from ....diagnose.holders import look
from ....diagnose.out_of_memory import examine
from ....sources import session as sessions
from ...model.prices import Prices, of_releasing
from ..cell import CellScope
from ..goal import Goal
from ..planner import CARD_WORK, CellPlanner, Mending, Rewriting
from ..recent import new_rescue, rescue_of, scope_of
from ..rescue.rescue import Rescue
from ..step import Remedy
from .copies import pageable_transfer, small_transfers
from .edits import EDITS, price_of_pooling, step_for
from .piles import held_by_graph, leak

# The findings that the cell's own plan cures.
BY_THE_PLAN = ("temporaries", "workspace", "out_of_memory", "swallowed_oom")
_BY_LISTS = ("leak", "never_reused")
_LOWEST = Goal()
_LISTS = Goal(kinds=frozenset({"lists"}), is_thorough=True)
_EDITS = EDITS | {
    "held_by_graph": held_by_graph,
    "leak": leak,
    "pageable_transfer": pageable_transfer,
    "small_transfers": small_transfers,
}


def of_cell(scope: CellScope, goal: Goal = _LOWEST) -> CellPlanner:
    """Returns a cell's planner, which after a failure is the post-mortem's."""
    span, session = scope.span, sessions.writing(scope.record)
    if goal == _LOWEST and (rescue := rescue_of(span)):
        return rescue
    # A cell that went on after a failure has a whole peak to set against a budget.
    has_failed = span.failures and (span.error or goal.budget is None)
    if not (has_failed and session and span.end is not None):
        return Rewriting(scope, goal)
    case = examine(look(session), span)
    return new_rescue(scope, case) if goal == _LOWEST else Rescue(scope, case, goal)


def key_of(finding: FindingData, findings: list[FindingData]) -> str:
    """Returns what names a finding's plan among a cell's: `leak`, `leak2`, or nothing."""
    if finding.kind in BY_THE_PLAN:
        return ""
    same = [other.message for other in findings if other.kind == finding.kind]
    number = same.index(finding.message) + 1 if finding.message in same else 1
    return f"{finding.kind}{number}" if number > 1 else finding.kind


def _run_once(finding: FindingData, prices: Prices = ()) -> list[Remedy]:
    """Returns the finding's own command and snippet as a remedy, if it has either."""
    words = (finding.arguments or ("cache",)) if finding.verb == "free" else ()
    magic = f"%gpumem {finding.command}" if finding.verb == "limit" else ""
    code = "\n".join(filter(None, [magic, finding.snippet]))
    message = "Run this once." if code else "Release it."
    step = step_for(finding, message, finding.bytes, *(prices or of_releasing(words)))
    return [Remedy(step, releases=words, code=code)] if words or code else []


def of_finding(record: Record, span: Span | None, finding: FindingData) -> CellPlanner | None:
    """Returns the planner of a finding's cure, or None if no code can cure it."""
    if sessions.writing(record) is None:
        return None
    if span is None:
        return Mending(record, None, once, finding.kind) if (once := _run_once(finding)) else None
    scope = scope_of(record, span)
    if finding.kind in BY_THE_PLAN:
        return of_cell(scope)
    prices = price_of_pooling(scope) if finding.kind == "churn" else ()
    key, remedies = key_of(finding, span.findings or []), _run_once(finding, prices)
    if finding.kind in _BY_LISTS and not span.failures:
        planner = Rewriting(scope, _LISTS, key)
        if planner.preview(4 * CARD_WORK).changes:
            return planner
    if (edits := _EDITS.get(finding.kind)) and span.study.entry:
        remedies += edits(scope, finding)
    return Mending(record, scope, remedies, key) if remedies else None


def of_key(record: Record, span: Span, key: str) -> CellPlanner | None:
    """Returns the planner of one of a span's findings, or with no key that of the cell."""
    if not key:
        return of_cell(scope_of(record, span))
    found = span.findings or []
    return next((of_finding(record, span, f) for f in found if key_of(f, found) == key), None)


def with_command(record: Record, span: Span, finding: FindingData, key: str) -> FindingData:
    """Gives a finding the `fix` command, if its cure edits a cell or has a price."""
    planner = None if finding.command else of_finding(record, span, finding)
    remedies = planner.remedies if isinstance(planner, Mending) else []
    is_shown = isinstance(planner, Rewriting) or any(r.edits or r.step.prices for r in remedies)
    if not (is_shown and span.is_cell and span.cell):
        return finding
    return dataclasses.replace(finding, command=f"fix {span.cell} {key}".strip())
