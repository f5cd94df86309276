"""Fixes: their buttons, diffs and verdicts."""

from collections.abc import Sequence

from ..core import queries
from ..core.operands import Source
from ..core.record import Applied, Record
from ..core.sizes import MIB, format_size
from ..core.spans import Span
from ..rewrite.plan.fix import Fix
from ..rewrite.plan.planner import Proposal
from ..rewrite.plan.step import Step
from . import palette, spilling
from .applied import in_a_row, undoable
from .claims import conditions, from_to, limit, nothing, verdict
from .holdings import fingerprint
from .parts import Button, Fold, Live, Note, Page, Part, Snippet

_DIFF_LINES = 150
_FOR_NOW = "(until the kernel restarts)"
NO_CHOICE = "-"  # a button names its choice by the fingerprint of the price


def diffs(fix: Fix) -> list[Part]:
    parts: list[Part] = []
    for source in fix.edits:
        lines = ("…" if line.startswith("@@") else line for line in fix.diff_of(source)[3:])
        parts.append(Note(f"Changes to {source.title}:"))
        parts.append(Snippet("\n".join(lines), is_diff=True, most=_DIFF_LINES))
    return parts


def is_clickable(span: Span, fix: Fix) -> bool:
    """Whether a button can apply a fix, which it can if all its edits are to cells or files."""
    return all(span.is_cell and (s.cell is not None or s.is_file) for s in fix.edits)


def page(*parts: Part) -> Page:
    return Page(list(parts), framed=False, max_bytes=60_000)


def result(fix: Fix) -> str:
    """Says what a checked fix achieves, and under which conditions."""
    assert fix.outcome
    return verdict(fix.outcome, fix.peak_before, fix.peak_after) + conditions(fix)


def change(fix: Fix) -> Part:
    """Shows a fix's diffs in a closed fold."""
    where = f" to {in_a_row([s.title for s in fix.edits], 3)}" if fix.files else ""
    return Fold(f"the change{where}", [*diffs(fix), *_closing(fix)])


def _closing(fix: Fix, budget: int | None = None) -> list[Part]:
    """Says how low a rewrite goes, and under which conditions."""
    is_for_the_peak = fix.changes and fix.room is None
    words = (limit(fix, budget) if is_for_the_peak else "") + conditions(fix)
    return [Note(words.strip())] if words else []


def _command(verb: str, plan: Proposal, *rest: object) -> str:
    return " ".join(map(str, ["fix", verb, f"{plan.span.start}:{plan.key}", *rest]))


def _magic(plan: Proposal) -> str:
    return f"fix {plan.span.cell or ''} {plan.key}".strip()


def _apply(plan: Proposal, magic: str) -> Button:
    fix = plan.fix
    label = "Fix" if fix.edits else "Run this"
    if fix.room is not None:
        label = "Make it fit"
    elif fix.saving * 50 > fix.peak_before:
        label = f"Fix: {from_to(fix.peak_before, fix.peak_after)}"
    return Button(label, _command("apply", plan, NO_CHOICE), magic, _FOR_NOW)


def _remedies(plan: Proposal) -> list[Part]:
    """Shows the steps of a post-mortem, and the code that is in no diff."""
    parts: list[Part] = []
    if plan.fix.room is not None:
        for step in plan.fix.steps:
            saved = f" ({format_size(step.saved_bytes)})" if step.saved_bytes >= MIB else ""
            parts.append(Note(step.message + saved))
    return [*parts, Snippet(plan.before)] if plan.before and plan.fix.remedies else parts


def buttons(plan: Proposal) -> list[Part]:
    """Shows a card's one button with the change beside it, or else the choices."""
    fix = plan.fix
    if not fix.is_finished:
        find = Button("Find a fix", _command("find", plan), _magic(plan), _FOR_NOW)
        return [find] if plan.span.is_cell else []
    if fix.is_empty:
        return offered_choices(plan, is_listed=False)
    if not is_clickable(plan.span, fix):
        details = [*diffs(fix), Note(limit(fix) + conditions(fix))]
        title = f"A fix: {from_to(fix.peak_before, fix.peak_after)}"
        return [*_remedies(plan), Fold(title, details, in_text=True)]
    if fix.edits:
        return [*_remedies(plan), _apply(plan, _magic(plan)), change(fix)]
    return [*_remedies(plan), _apply(plan, "-")]


def with_spilling(plan: Proposal, parts: list[Part]) -> list[Part]:
    """Adds a post-mortem's second button, which comes first where no edit fits."""
    fix = plan.fix
    if plan.key or not spilling.is_offered(plan.record, plan.span, fix.short):
        return parts
    may_fit = not fix.is_finished or (not fix.is_empty and fix.fits(None))
    offered = spilling.offer(plan.span)
    return [*parts, offered] if may_fit else [offered, *parts]


def listed(plan: Proposal) -> Page:
    """Shows `%gpumem fix`: the plan, its button if it has passed its check, and its choices."""
    fix, parts = plan.fix, summary(plan.fix, plan.before)
    if not fix.is_empty and fix.outcome and fix.outcome.ok and is_clickable(plan.span, fix):
        parts.append(Note("", "", [Live(_command("listed", plan), [_apply(plan, "apply 1")])]))
    return page(*with_spilling(plan, parts), *offered_choices(plan))


def offered_choices(plan: Proposal, *, is_listed: bool = True) -> list[Part]:
    """Shows each choice with its button. `is_listed` means that `%gpumem apply` knows them."""

    def anyway(number: int, step: Step) -> list[Part]:
        magic = f"apply {number}" if is_listed else _magic(plan)
        command = _command("apply", plan, fingerprint(step.price))
        return [Button("Apply anyway", command, magic, _FOR_NOW)] if plan.span.is_cell else []

    return [choice(step, *anyway(number, step)) for number, step in enumerate(plan.choices, 2)]


def done(applied: Applied) -> Part:
    """Shows that a fix has been applied, what to run next, and the button that undoes it."""
    others = [s.file for s in applied.edits if s != applied.span.source and not s.is_file]
    then = "Run it to see." if applied.span.source in applied.edits else "Run this cell to see."
    then = f"Run {' and '.join(others)}, and then this cell." if others else then
    then = "" if applied.needs_more else then
    return undoable(applied.id, "fix", f"{applied.message} {then}".strip())


def offer(plan: Proposal, message: str) -> Part:
    """Shows a finding's message with the buttons of its plan."""
    parts = with_spilling(plan, buttons(plan))
    return Note(message, palette.PEAK, [Live(_command("state", plan), parts)] if parts else [])


def summary(
    fix: Fix, before: str = "", choices: Sequence[Step] = (), budget: int | None = None
) -> list[Part]:
    """Shows a fix in full: its verdict, its steps, its diffs and its choices."""
    if fix.is_empty:
        return [Note(nothing(fix, budget)), *map(choice, choices)]
    if fix.outcome:
        title = verdict(fix.outcome, fix.peak_before, fix.peak_after)
    else:
        title = f"peak {from_to(fix.peak_before, fix.peak_after)}, not checked yet."
    extras: list[Part] = [Note(_place(step, fix) + step.message) for step in fix.steps]
    if before and fix.remedies:
        extras += [Note("To run once, first:"), Snippet(before)]
    extras += [*diffs(fix), *_closing(fix, budget)]
    colour = palette.GOOD if fix.outcome and fix.outcome.ok else palette.LIVE
    return [Note(f"Fix: {title}", colour, extras), *map(choice, choices)]


def _place(step: Step, fix: Fix) -> str:
    if any(remedy.step is step and not remedy.edits for remedy in fix.remedies):
        return ""
    cell = f" of In[{step.cell}]" if step.cell and len(fix.edits) > 1 else ""
    if not step.cell and len(fix.files) == 1:
        cell = f" of {fix.files[0].title}"
    return f"Line {step.line}{cell}: "


def choice(step: Step, *extras: Part) -> Note:
    saving = f", for {format_size(step.saved_bytes)} less" if step.saved_bytes else ""
    return Note(f"A choice{saving}: {step.message}", palette.LIVE, extras)


def _not_run_yet(record: Record, applied: Applied, span: Span) -> Source | None:
    """Returns the first cell of a fix that has not run between the fix and a span."""
    since = (s for s in record.spans if applied.span.start < s.start <= span.start)
    ran = [s.source for s in since if s.source]
    for source, text in applied.edits.items():
        if source.is_file:
            continue
        if not any(s.text.strip() == text.strip() or (s.id and s.id == source.id) for s in ran):
            return source
    return None


def since_the_fix(record: Record, span: Span, space: int | None) -> list[Part]:
    """Shows on the card of a rerun what a fix promised, and what was measured."""
    applied = record.fixed.get(span.source.text.strip()) if span.source else None
    if applied is None or space is None or applied.span.start >= span.start:
        return []
    if source := _not_run_yet(record, applied, span):
        return [Note(f"The fix is not in effect yet: run {source.file} first.", palette.GREY)]
    if applied.promised >= applied.before:  # it was not about the peak
        return [Note(f"This run has the fix for {applied.span.title}.", palette.GREY)]
    now = span.tally(space).peak
    own = now if (own := queries.own_peak(record, span, space)) is None else own
    is_credited = abs(own - applied.promised) < abs(now - applied.promised) - (1 << 14)
    measured = own if is_credited else now
    sentence = (
        f"Before the fix, in {applied.span.title}, the peak was {format_size(applied.before)}; "
        f"now it is {format_size(measured)}, against {format_size(applied.promised)} promised"
    )
    if is_credited:
        sentence += " (as on a first run, which has no older results to free)"
    is_good = measured < applied.before and not span.error
    return [Note(f"{sentence}.", palette.GOOD if is_good else palette.GREY)]
