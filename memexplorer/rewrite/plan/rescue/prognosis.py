"""What a card can tell at once of a failure: its cause, and the way to a rerun that fits."""

from dataclasses import replace
from typing import NamedTuple

from ....core.spans import FindingData
from ....diagnose.out_of_memory import PostMortem
from ...model.prices import Prices
from ..fix import Fix
from .rerun import released_by
from .rescue import Rescue
from .solver import Solver

_GROWING = ("threads", "leak", "held_by_view", "never_reused")


class Prognosis(NamedTuple):
    """Whether a failed cell can fit when it runs again, and how."""

    case: PostMortem
    cause: FindingData | None
    fix: Fix  # the plan that has no price
    choice: str  # the kind of the best choice, if there is one,
    prices: Prices  # and those of its prices that the plan's warning does not tell
    command: str  # to be typed where there are no buttons,
    snippet: str  # or else this code
    peak: int  # of the whole cell
    unsized: str  # the code whose needs are unknown
    is_followed: bool  # the model has the cell to its end
    is_inside: bool  # it failed in the middle of a library's call
    is_last_request: bool  # the cell needed nothing more


def of_failure(rescue: Rescue, others: list[FindingData]) -> tuple[Prognosis, list[FindingData]]:
    """Returns a failure's prognosis, and those other findings that its cure does not deal with."""
    case, draft = rescue.case, rescue.draft
    fix, rerun = draft.fix, draft.rerun
    choice = draft.offers[0] if draft.offers else None
    command, snippet = _to_type(rescue, choice.fix if choice else fix)
    is_copied = any(remedy.step.kind == "copy" for remedy in fix.remedies)
    others = [f for f in others if not (is_copied and f.kind == "held_by_view")]
    causes = (f for f in others if f.kind in _GROWING and f.bytes >= case.short)
    cause = next((f for f in causes if f.kind != "held_by_view" or f.cell == case.span.cell), None)
    if cause and cause.kind in ("leak", "threads"):  # its cure is among the choices
        others = [replace(f, is_told=True) if f is cause else f for f in others]
    prognosis = Prognosis(
        case,
        cause,
        fix,
        choice.step.kind if choice else "",
        choice.fix.untold_prices(fix.warning) if choice else (),
        command,
        snippet,
        rerun.peak,
        rerun.unsized,
        rerun.profile.graph.is_whole,
        rerun.is_inside,
        rerun.is_last_request,
    )
    return prognosis, _not_dealt_with(others, draft)


def _not_dealt_with(others: list[FindingData], draft: Solver) -> list[FindingData]:
    """Returns the findings without those whose release is in the plan, or in a choice."""
    fixes = [draft.fix, *(offer.fix for offer in draft.offers)]
    released = released_by(remedy for fix in fixes for remedy in fix.remedies)
    return [f for f in others if f.verb != "free" or set(f.arguments) - released]


def _to_type(rescue: Rescue, fix: Fix) -> tuple[str, str]:
    """Returns the command or the snippet for a plan, to be typed where there are no buttons."""
    span, before = rescue.case.span, rescue.before(fix)
    if fix.edits or fix.warning or not fix.is_finished:
        return f"fix {span.cell or ''}".strip() if span.is_cell else "", ""
    if before.startswith("%gpumem") and "\n" not in before:
        return before.removeprefix("%gpumem "), ""
    if not before and fix.short and fix.short >= fix.peak_before:
        return "who", ""
    return "", before
