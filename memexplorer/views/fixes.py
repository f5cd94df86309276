"""Fixes: their buttons, diffs and verdicts."""

from collections.abc import Sequence

from ..core import queries
from ..core.record import Applied, Record
from ..core.sizes import MIB, format_size
from ..core.spans import Span
from ..rewrite.plan.fix import Fix, Step
from ..rewrite.plan.planner import Planner
from . import palette, spilling
from .applied import undoable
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
        where = source.file if source.cell is not None else f"{source.file}, which is yours to edit"
        parts += [
            Note(f"Changes to {where}:"),
            Snippet("\n".join(lines), is_diff=True, most=_DIFF_LINES),
        ]
    return parts


def is_clickable(span: Span, fix: Fix) -> bool:
    return all(span.is_cell and source.cell is not None for source in fix.edits)


def page(*parts: Part) -> Page:
    return Page(list(parts), framed=False, max_bytes=60_000)


def result(fix: Fix) -> str:
    assert fix.outcome
    return verdict(fix.outcome, fix.peak_before, fix.peak_after) + conditions(fix)


def change(fix: Fix) -> Part:
    closing = limit(fix) * _is_for_the_peak(fix) + conditions(fix)
    return Fold("the change", [*diffs(fix), *[Note(closing.strip())] * bool(closing)])


def _is_for_the_peak(fix: Fix) -> bool:
    return bool(fix.changes) and fix.room is None


def _command(verb: str, span: Span, key: str, *rest: object) -> str:
    return " ".join(map(str, ["fix", verb, f"{span.start}:{key}", *rest]))


def _apply(planner: Planner, fix: Fix, magic: str, choice: str = NO_CHOICE) -> Button:
    label = "Fix" if fix.edits else "Run this"
    if fix.room is not None:
        label = "Make it fit"
    elif fix.saving * 50 > fix.peak_before:
        label = f"Fix: {from_to(fix.peak_before, fix.peak_after)}"
    command = _command("apply", planner.span, planner.key, choice)
    return Button(label, command, magic, _FOR_NOW)


def _remedies(fix: Fix, before: str) -> list[Part]:
    """The steps that are in no diff, and their code."""
    steps = [
        Note(step.message + f" ({format_size(step.saved_bytes)})" * (step.saved_bytes >= MIB))
        for step in fix.steps
        if fix.room is not None
    ]
    return [*steps, *[Snippet(before)] * bool(before and fix.remedies)]


def button(planner: Planner, fix: Fix, choice: str = NO_CHOICE) -> list[Part]:
    """For a card: the one button, with the change beside it."""
    span = planner.span
    magic = f"fix {span.cell or ''} {planner.key}".strip()
    if not fix.is_finished:
        find = Button("Find a fix", _command("find", span, planner.key), magic, _FOR_NOW)
        return [find] * span.is_cell
    if fix.is_empty:
        return []
    parts = _remedies(fix, planner.before(fix))
    if is_clickable(span, fix):
        magic = magic if fix.edits else "-"
        return [*parts, _apply(planner, fix, magic, choice), *[change(fix)] * bool(fix.edits)]
    details = [*diffs(fix), Note(limit(fix) + conditions(fix))]
    title = f"A fix: {from_to(fix.peak_before, fix.peak_after)}"
    return [*parts, Fold(title, details, in_text=True)]


def buttons(planner: Planner, fix: Fix) -> list[Part]:
    """Where every step has a price, the choices take the button's place."""
    if fix.is_finished and fix.is_empty:
        return offered_choices(planner, planner.choices(fix), is_listed=False)
    return button(planner, fix)


def with_spilling(planner: Planner, fix: Fix, parts: list[Part]) -> list[Part]:
    """A post-mortem's second button, which comes first where no edit fits."""
    if planner.key or not spilling.is_offered(planner.record, planner.span, fix.short):
        return parts
    may_fit = not fix.is_finished or (not fix.is_empty and fix.fits(None))
    offered = spilling.offer(planner.span)
    return [*parts, offered] if may_fit else [offered, *parts]


def listed(planner: Planner, fix: Fix) -> list[Part]:
    """For `%gpumem fix`: the plan, with its button if it has passed its check."""
    parts = summary(fix, planner.before(fix))
    if not fix.is_empty and fix.outcome and fix.outcome.ok and is_clickable(planner.span, fix):
        command = _command("listed", planner.span, planner.key)
        parts.append(Note("", "", [Live(command, [_apply(planner, fix, "apply 1")])]))
    return parts


def offered_choices(planner: Planner, choices: list[Step], *, is_listed: bool = True) -> list[Part]:
    span, key = planner.span, planner.key

    def anyway(number: int, step: Step) -> list[Part]:
        magic = f"apply {number}" if is_listed else f"fix {span.cell or ''} {key}".strip()
        command = _command("apply", span, key, fingerprint(step.price))
        return [Button("Apply anyway", command, magic, _FOR_NOW)] * span.is_cell

    return [choice(step, *anyway(number, step)) for number, step in enumerate(choices, 2)]


def done(applied: Applied) -> Part:
    others = [source.file for source in applied.edits if source != applied.span.source]
    then = f"Run {' and '.join(others)}, and then this cell." if others else "Run it to see."
    then = "" if applied.needs_more else then
    return undoable(applied.id, "fix", f"{applied.message} {then}".strip())


def offer(planner: Planner, message: str, fix: Fix) -> Part:
    parts = with_spilling(planner, fix, buttons(planner, fix))
    live = Live(_command("state", planner.span, planner.key), parts)
    return Note(message, palette.PEAK, [live] * bool(live.parts))


def summary(
    fix: Fix, before: str = "", choices: Sequence[Step] = (), budget: int | None = None
) -> list[Part]:
    if fix.is_empty:
        return [Note(nothing(fix, budget)), *map(choice, choices)]
    if fix.outcome:
        title = verdict(fix.outcome, fix.peak_before, fix.peak_after)
    else:
        title = f"peak {from_to(fix.peak_before, fix.peak_after)}, not checked yet."
    extras: list[Part] = [Note(_place(step, fix) + step.message) for step in fix.steps]
    extras += [Note("To run once, first:"), Snippet(before)] * bool(before and fix.remedies)
    closing = limit(fix, budget) * _is_for_the_peak(fix) + conditions(fix)
    extras += [*diffs(fix), *[Note(closing.strip())] * bool(closing)]
    colour = palette.GOOD if fix.outcome and fix.outcome.ok else palette.LIVE
    return [Note(f"Fix: {title}", colour, extras), *map(choice, choices)]


def _place(step: Step, fix: Fix) -> str:
    if any(remedy.step is step and not remedy.edits for remedy in fix.remedies):
        return ""
    return f"Line {step.line}{f' of In[{step.cell}]' * bool(step.cell and len(fix.edits) > 1)}: "


def choice(step: Step, *extras: Part) -> Note:
    saving = f", for {format_size(step.saved_bytes)} less" * bool(step.saved_bytes)
    return Note(f"A choice{saving}: {step.message}", palette.LIVE, extras)


def since_the_fix(record: Record, span: Span, space: int | None) -> list[Part]:
    """On the card of a rerun: what was promised, and what was measured."""
    applied = record.fixed.get(span.source.text.strip()) if span.source else None
    if applied is None or space is None or applied.span.start >= span.start:
        return []
    ran = [
        s.source for s in record.spans if s.source and applied.span.start < s.start <= span.start
    ]
    for source, text in applied.edits.items():
        if not any(s.text.strip() == text.strip() or (s.id and s.id == source.id) for s in ran):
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
        sentence += " (without credit for freeing an earlier run's results)"
    is_good = measured < applied.before and not span.error
    return [Note(f"{sentence}.", palette.GOOD if is_good else palette.GREY)]
