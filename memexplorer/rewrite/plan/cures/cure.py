"""Picks the planner for a cell or for a finding."""

import dataclasses

from ....core.record import Record
from ....core.spans import Finding, Span
from ....diagnose.hidden import price_of
from ....diagnose.holders import look
from ....diagnose.out_of_memory import examine
from ....sources import session as sessions
from ..analysis import Analysis, analysis_of
from ..fix import Remedy, Step
from ..planner import CARD_WORK, Mending, Planner, Rewriting
from ..rescue.rescue import Rescue
from ..search import Options
from .copies import pageable_transfer, small_transfers
from .edits import EDITS, price_of_pooling
from .piles import held_by_graph, leak

# The findings that the cell's own plan cures.
BY_THE_PLAN = ("temporaries", "workspace", "out_of_memory", "swallowed_oom")
_BY_LISTS = ("leak", "never_reused")
_LISTS = Options(kinds=frozenset({"lists"}), is_thorough=True)
_EDITS = EDITS | {
    "held_by_graph": held_by_graph,
    "leak": leak,
    "pageable_transfer": pageable_transfer,
    "small_transfers": small_transfers,
}


def of_cell(analysis: Analysis) -> Planner:
    span, session = analysis.span, sessions.writing(analysis.record)
    if span.failures and session and analysis.rescue is None and span.end is not None:
        analysis.rescue = Rescue(analysis, examine(look(session), span))
    rescue: Rescue | None = analysis.rescue
    return rescue or Rewriting(analysis, Options())


def key_of(finding: Finding, findings: list[Finding]) -> str:
    """What names a finding's plan among a cell's: `leak`, `leak2`, or nothing."""
    same = [other.message for other in findings if other.kind == finding.kind]
    number = same.index(finding.message) + 1 if finding.message in same else 1
    return f"{finding.kind}{number if number > 1 else ''}" * (finding.kind not in BY_THE_PLAN)


def _run_once(finding: Finding, price: str = "") -> list[Remedy]:
    """The finding's own command and snippet."""
    verb, _, rest = finding.command.partition(" ")
    words = tuple(rest.split() or ["cache"]) * (verb == "free")
    code = "\n".join(
        filter(None, [f"%gpumem {finding.command}" * (verb == "limit"), finding.snippet])
    )
    message = "Release it." if not code else "Run this once."
    price = price or price_of(words)
    message = f"{message} {price}".strip()
    step = Step(finding.kind, finding.cell, finding.line or 0, message, finding.bytes, price)
    return [Remedy(step, releases=words, code=code)] * bool(words or code)


def of_finding(record: Record, span: Span | None, finding: Finding) -> Planner | None:
    """None where no code can cure it."""
    if sessions.writing(record) is None:
        return None
    if span is None:
        return Mending(record, None, once, finding.kind) if (once := _run_once(finding)) else None
    analysis = analysis_of(record, span)
    if finding.kind in BY_THE_PLAN:
        return of_cell(analysis)
    price = price_of_pooling(analysis) if finding.kind == "churn" else ""
    key, remedies = key_of(finding, span.findings or []), _run_once(finding, price)
    if finding.kind in _BY_LISTS and not span.failures:
        planner = Rewriting(analysis, _LISTS, key)
        if planner.preview(4 * CARD_WORK).changes:
            return planner
    if (edits := _EDITS.get(finding.kind)) and span.study.entry:
        remedies += edits(analysis, finding)
    return Mending(record, analysis, remedies, key) if remedies else None


def of_key(record: Record, span: Span, key: str) -> Planner | None:
    """The planner of one of the span's findings; with no key, that of the cell."""
    if not key:
        return of_cell(analysis_of(record, span))
    found = span.findings or []
    return next((of_finding(record, span, f) for f in found if key_of(f, found) == key), None)


def with_command(record: Record, span: Span, finding: Finding, key: str) -> Finding:
    """Where a cure edits a cell or has a price, its command is the one that shows that."""
    planner = None if finding.command else of_finding(record, span, finding)
    remedies = planner.remedies if isinstance(planner, Mending) else []
    is_shown = isinstance(planner, Rewriting) or any(r.edits or r.step.price for r in remedies)
    if not (is_shown and span.is_cell and span.cell):
        return finding
    return dataclasses.replace(finding, command=f"fix {span.cell} {key}".strip())
