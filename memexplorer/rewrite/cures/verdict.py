"""Puts a post-mortem into words: what happened, its cause, and the way to a rerun that fits."""

from ...core import spaces as sp
from ...core.sizes import MIB, format_size
from ...core.spans import Finding, finding_at
from ...diagnose.hidden import listing
from ..fix import Fix, Progress, Step
from .rerun import Rerun
from .rescue import Rescue

_GROWING = ("threads", "leak", "held_by_view", "never_reused")


def with_failure(rescue: Rescue, others: list[Finding], say: Progress) -> list[Finding]:
    """The failure, and after it the findings that its cure does not deal with."""
    case, span = rescue.case, rescue.case.span
    if case.was_swallowed:
        return [
            finding_at("swallowed_oom", case.failure.size, case.frame, case.swallowed()),
            *others,
        ]
    fix = rescue.fix(say=say)
    shown = fix
    if fix.is_empty and (choices := rescue.choices(fix)):
        shown = rescue.fix(frozenset({choices[0].price}), say)
    before = rescue.before(shown)
    is_command = before.startswith("%gpumem") and "\n" not in before and not shown.edits
    command = before.removeprefix("%gpumem ") * is_command
    if shown.edits and span.is_cell:
        command = f"fix {span.cell or ''}".strip()
    elif fix.short and not before and fix.short >= fix.peak_before:
        command = "who"
    is_copied = any(remedy.step.kind == "copy" for remedy in fix.remedies)
    others = [f for f in others if not (is_copied and f.kind == "held_by_view")]
    causes = (f for f in others if f.kind in _GROWING and f.bytes >= case.short)
    cause = next((f for f in causes if f.kind != "held_by_view" or f.cell == span.cell), None)
    words = [case.summary(), *_cause(cause), *way(rescue, fix)]
    message, snippet = " ".join(words), before * (not is_command and not shown.edits)
    failure = finding_at(
        "out_of_memory", case.failure.size, case.frame, message, command, snippet=snippet
    )
    released = {"free", *(word for remedy in fix.remedies for word in remedy.releases)}
    return [failure, *(f for f in others if not f.command or set(f.command.split()) - released)]


def _cause(finding: Finding | None) -> list[str]:
    return [f"The cause: {finding.message.partition('. ')[0].rstrip('.')}."] if finding else []


def way(rescue: Rescue, fix: Fix) -> list[str]:
    """Sentences on the whole cell's needs, and on whether and how it can fit."""
    case = rescue.case
    assert rescue.analysis
    rerun, words = Rerun(rescue.analysis, case), []
    own = case.failure.level.live - case.span.tally(rerun.space).start + case.failure.size
    if (more := rerun.peak - own) * 20 > rerun.peak and not (
        case.failure.status or sp.is_guest(rerun.space)
    ):
        whole = format_size(max(case.short + more, fix.short))
        words.append(f"With the lines after it, the cell is {whole} short.")
    if fix.short and [step.kind for step in rescue.choices(fix)][:1] == ["threads"]:
        words.append("It fits with fewer at a time.")
    elif fix.short:
        words += _hopeless(rerun, fix, rescue.choices(fix))
    elif fix.is_empty:
        words.append("What was in the way has gone, so it should fit now.")
    elif case.failure.status and not fix.edits:
        words.append("Release the cache, and run it again.")
    else:
        is_foreign = case.failure.status or case.failure.hint or case.spaces[1:]
        sure = "may fit" if fix.unsized or is_foreign or not case.now.complete else "fits"
        words.append(f"It {sure} after {'these steps' if fix.steps[1:] else 'this step'}.")
    if not case.now.complete:
        words.append("The search for holders ran out of time, so this may overlook some.")
    if sp.is_guest(rerun.space) and not fix.short:
        words.append("That allows for the request that failed, and not for any after it.")
    elif fix.unsized and not fix.short:
        words.append(f"What {fix.unsized} needs could not be worked out.")
    if rerun.spoilt:
        names = listing(rerun.spoilt)
        words.append(f"The failed run has already changed {names}: make that again first.")
    return words


def _hopeless(rerun: Rerun, fix: Fix, choices: list[Step]) -> list[str]:
    case, words = rerun.case, []
    others = case.failure.level.others or 0
    if case.failure.status:
        words.append("The pool has nothing to give back; `%gpumem who` shows what is live.")
    elif rerun.missing * 2 > rerun.peak:  # the library's needs are known only up to the failure
        words += [
            f"Even with all that can be let go, it is at least {format_size(fix.short)} short."
        ] * (fix.short >= MIB and case.failure.size <= case.capacity)
    elif case.now.complete and (case.failure.size <= case.capacity or fix.short < case.short):
        why = f": {fix.obstacles[0]}" if fix.obstacles else ""
        words.append(f"At best it stays {format_size(fix.short)} short{why}.")
    if case.hit == "the card" and others >= fix.short and case.failure.size <= case.capacity:
        words.append(
            f"Other processes hold {format_size(others)}: end one, or use another card. "
            "`nvidia-smi` lists them."
        )
    if choices:
        words.append("It can fit at a price.")
    elif not case.failure.status and (room := min(fix.peak_before - fix.short, fix.free)) > 0:
        words.append(f"There is room for work that needs {format_size(0.9 * room)} at a time.")
    return words
