"""Puts a post-mortem into words: what happened, its cause, and the way to a rerun that fits."""

from dataclasses import replace

from ....core.sizes import format_size
from ....core.spans import FindingData, finding_at
from ...model.prices import in_words
from ..fix import Fix
from ..step import RESTART
from .rerun import Rerun, released_by
from .rescue import Rescue
from .solver import Solution

_GROWING = ("threads", "leak", "held_by_view", "never_reused")


def with_failure(rescue: Rescue, others: list[FindingData]) -> list[FindingData]:
    """Returns the failure's finding, and then those others that its cure does not deal with."""
    case, span = rescue.case, rescue.case.span
    if case.was_swallowed:
        caught = finding_at("swallowed_oom", case.failure.size, case.frame, case.swallowed())
        return [caught, *others]
    draft = rescue.draft()
    fix, rerun = draft.fix, draft.solver.rerun
    command, snippet = _to_type(rescue, draft.offers[0].fix if draft.offers else fix)
    is_copied = any(remedy.step.kind == "copy" for remedy in fix.remedies)
    others = [f for f in others if not (is_copied and f.kind == "held_by_view")]
    causes = (f for f in others if f.kind in _GROWING and f.bytes >= case.short)
    cause = next((f for f in causes if f.kind != "held_by_view" or f.cell == span.cell), None)
    summary = case.summary(is_whole=rerun.is_last_request or not rerun.is_inside)
    message = " ".join(filter(None, [summary, *_cause(cause), *_way(draft)]))
    failure = finding_at(
        "out_of_memory", case.failure.size, case.frame, message, command, snippet=snippet
    )
    if cause and cause.kind in ("leak", "threads"):  # its cure is among the choices
        others = [replace(f, is_told=True) if f is cause else f for f in others]
    return [failure, *_not_dealt_with(others, draft)]


def _not_dealt_with(others: list[FindingData], draft: Solution) -> list[FindingData]:
    """Returns the findings without those whose release is in the plan, or in a choice."""
    fixes = [draft.fix, *(offer.fix for offer in draft.offers)]
    released = {"free", *released_by(remedy for fix in fixes for remedy in fix.remedies)}
    return [f for f in others if not f.command or set(f.command.split()) - released]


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


def _cause(finding: FindingData | None) -> list[str]:
    return [f"The cause: {finding.message.partition('. ')[0].rstrip('.')}."] if finding else []


def _way(draft: Solution) -> list[str]:
    """Returns sentences on the whole cell's needs, and on whether and how it can fit."""
    rerun, fix = draft.solver.rerun, draft.fix
    words = [*_shortfall(rerun, fix), fix.warning, *_outlook(draft)]
    if price := draft.offers and in_words(draft.offers[0].fix.untold_prices(fix.warning)):
        words.append(f"It {'may' if rerun.unsized else 'can'} fit at a price. {price}")
    if not rerun.case.now.complete:
        words.append("The search for holders ran out of time, so this may overlook some.")
    return [*words, fix.advice]


def _outlook(draft: Solution) -> list[str]:
    """Returns what can be said of the plan that has no price."""
    rerun, fix = draft.solver.rerun, draft.fix
    first_choice = draft.offers[0].step.kind if draft.offers else ""
    if not fix.is_finished:
        return ["Finding a way to make it fit takes a little longer."]
    if first_choice == "threads":
        return ["It fits with fewer at a time."]
    if first_choice == RESTART:
        return []
    if fix.short:
        return _hopeless(rerun, fix, has_choices=bool(draft.offers))
    if fix.is_empty:
        return ["What was in the way has gone, so it may fit now."]
    if rerun.case.failure.status and not fix.edits:
        return ["Release the cache, and run it again."]
    if fix.changes:
        return ["A rewrite should make it fit. It is checked before it is applied."]
    sure = "may fit" if fix.unsized else "fits"
    return [f"It {sure} after {'these steps' if fix.steps[1:] else 'this step'}."]


def _shortfall(rerun: Rerun, fix: Fix) -> list[str]:
    """Says how many bytes the whole cell lacks, or that this is not known."""
    case = rerun.case
    if case.failure.status:
        return []
    if not rerun.profile.graph.is_whole:
        return ["The whole shortfall is not known yet."]
    if rerun.is_inside:
        is_absurd = case.failure.size > case.capacity
        unknown = f"The whole shortfall is unknown, since {rerun.unsized} could not be sized."
        return [] if is_absurd or rerun.is_last_request else [unknown]
    own = case.failure.level.live - case.span.tally(rerun.space).start + case.failure.size
    words = []
    if (more := rerun.peak - own) * 20 > rerun.peak:
        whole = format_size(max(case.short + more, fix.short))
        least = "at least " if rerun.unsized else ""
        words.append(f"With the lines after it, the cell is {least}{whole} short.")
    if rerun.unsized:
        words.append(f"What {rerun.unsized} needs is not known yet.")
    return words


def _hopeless(rerun: Rerun, fix: Fix, *, has_choices: bool) -> list[str]:
    case, words = rerun.case, []
    others, could_fit = case.failure.level.others or 0, case.failure.size <= case.capacity
    if case.failure.status:
        words.append("The pool has nothing to give back; `%gpumem who` shows what is live.")
    elif rerun.is_inside:
        if could_fit:
            words.append("Freeing all that is safe to free is not enough.")
    elif case.now.complete and (could_fit or fix.short < case.short):
        why = f": {fix.obstacles[0]}" if fix.obstacles else ""
        words.append(f"With safe changes, it stays {format_size(fix.short)} short at best{why}.")
    if case.hit == "the card" and others >= fix.short and could_fit:
        words.append(
            f"Other processes hold {format_size(others)}: end one, or use another card. "
            "`nvidia-smi` lists them."
        )
    room = min(fix.peak_before - fix.short, fix.free)
    if room > 0 and not (has_choices or fix.advice or case.failure.status):
        words.append(f"There is room for work that needs {format_size(0.9 * room)} at a time.")
    return words
