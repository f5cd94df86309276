"""Fixes: their buttons, diffs and verdicts."""

import math

from ..core import queries
from ..core.record import Applied, Record
from ..core.sizes import MIB, format_size
from ..core.spans import Span
from ..diagnose.hidden import listing
from ..rewrite.fix import Fix, Outcome, Step
from . import palette
from .parts import Button, Fold, Live, Note, Page, Part, Snippet

_DIFF_LINES = 150


def from_to(before: int | None, after: int | None) -> str:
    """`768 → 54 MiB`."""
    first, second = format_size(before), format_size(after)
    return f"{first.removesuffix(second[second.index(' ') :])} → {second}"


def verdict(outcome: Outcome, before: int | None, after: int | None) -> str:
    if not outcome.ok:
        return f"Refused: {outcome.reason}."
    ratio, speed, same = outcome.time_ratio or 1, "about as fast", "identical result"
    if ratio < 0.87:
        speed = f"{1 / ratio:.1f}× faster"
    elif ratio > 1.15:
        speed = f"{ratio:.1f}× slower"
    if outcome.ulps:
        same = f"same result but for rounding ({math.ceil(outcome.ulps):,} ulp)"
    peak = f"{format_size(before)} → {format_size(after)}"
    return f"peak {peak}{' (estimated)' * outcome.estimated}, {speed}, {same}."


def conditions(fix: Fix) -> str:
    removes = f" It no longer defines {listing(fix.removes, 12)}." if fix.removes else ""
    return removes + "".join(f" {price}" for price in fix.prices)


def limit(fix: Fix, budget: int | None = None) -> str:
    """Whether the floor is reached, or else what is in the way."""
    rest, floor = fix.peak_after - fix.floor, format_size(fix.floor)
    over = ""
    if budget is not None and fix.peak_after > budget:
        over = f"That is {format_size(fix.peak_after - budget)} over the budget. "
    elif budget is not None:
        return f"That fits in {format_size(budget)}."
    if rest <= max(fix.peak_before / 12, MIB / 16):
        results = (
            f"the results alone take {floor}" if fix.floor >= MIB / 16 else "nothing large is kept"
        )
        near = "at" if rest * 50 <= fix.peak_before else "close to"
        return f"{over}That is {near} the floor: {results}."
    why = "; ".join(fix.obstacles[:2]) or "its arrays are all needed at once"
    results = f"The results take {floor}, but it" if fix.floor >= MIB / 16 else "It"
    return f"{over}{results} goes no lower: {why}."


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
    return span.is_cell and all(source.cell is not None for source in fix.edits)


def page(*parts: Part) -> Page:
    return Page(list(parts), framed=False, max_bytes=60_000)


def result(fix: Fix) -> str:
    assert fix.outcome
    return verdict(fix.outcome, fix.peak_before, fix.peak_after) + conditions(fix)


def change(fix: Fix) -> Part:
    return Fold("the change", [*diffs(fix), Note(limit(fix) + conditions(fix))])


def _apply(span: Span, fix: Fix, magic: str) -> Button:
    return Button(
        f"Fix: {from_to(fix.peak_before, fix.peak_after)}", f"fix apply {span.start} 1", magic
    )


def undo(span: Span) -> Button:
    return Button("Undo", f"fix undo {span.start}", "-")


def button(span: Span, fix: Fix) -> list[Part]:
    """For a card: the one button, with the change beside it."""
    magic = f"fix {span.cell or ''}".strip()
    if not fix.is_finished:
        return [Button("Find a fix", f"fix find {span.start}", magic)] if span.is_cell else []
    if is_clickable(span, fix):
        return [_apply(span, fix, magic), change(fix)]
    details = [*diffs(fix), Note(limit(fix) + conditions(fix))]
    return [Fold(f"A fix: {from_to(fix.peak_before, fix.peak_after)}", details, in_text=True)]


def listed(span: Span, fix: Fix) -> list[Part]:
    """For `%gpumem fix`: the plan, with its button if it has passed its check."""
    parts = summary(fix, [], None)
    if fix.changes and fix.outcome and fix.outcome.ok and is_clickable(span, fix):
        parts.append(
            Note("", "", [Live(f"fix listed {span.start}", [_apply(span, fix, "apply 1")])])
        )
    return parts


def offered_choices(span: Span, choices: list[Step]) -> list[Part]:
    def buttons(number: int) -> list[Part]:
        return [Button("Apply anyway", f"fix apply {span.start} {number}", f"apply {number}")]

    return [choice(step, *buttons(n) * span.is_cell) for n, step in enumerate(choices, 2)]


def done(applied: Applied) -> Part:
    others = [source.file for source in applied.edits if source != applied.span.source]
    then = f"Run {' and '.join(others)}, and then this cell." if others else "Run it to see."
    return Note(f"{applied.message} {then}", palette.GOOD, [undo(applied.span)])


def offer(span: Span, message: str, fix: Fix) -> Part:
    return Note(message, palette.PEAK, [Live(f"fix state {span.start}", button(span, fix))])


def summary(fix: Fix, choices: list[Step], budget: int | None) -> list[Part]:
    if not fix.changes:
        sentence = (
            f"Nothing lowers the peak of {format_size(fix.peak_before)}. {limit(fix, budget)}"
        )
        return [Note(sentence), *map(choice, choices)]
    if fix.outcome:
        title = verdict(fix.outcome, fix.peak_before, fix.peak_after)
    else:
        title = f"peak {from_to(fix.peak_before, fix.peak_after)}, not checked yet."
    steps = [Note(f"Line {step.line}{_of(step, fix)}: {step.message}") for step in fix.steps]
    colour = palette.GOOD if fix.outcome and fix.outcome.ok else palette.LIVE
    extras = [*steps, *diffs(fix), Note(limit(fix, budget) + conditions(fix))]
    return [Note(f"Fix: {title}", colour, extras), *map(choice, choices)]


def _of(step: Step, fix: Fix) -> str:
    return f" of In[{step.cell}]" if step.cell and len(fix.edits) > 1 else ""


def choice(step: Step, *extras: Part) -> Note:
    sentence = f"A choice, for {format_size(step.saved_bytes)} less: {step.message}"
    return Note(sentence, palette.LIVE, extras)


def since_the_fix(record: Record, span: Span, space: int | None) -> list[Part]:
    """On the card of a rerun: what was promised, and what was measured."""
    applied = record.fixed.get(span.source.text.strip()) if span.source else None
    if applied is None or space is None or applied.span.start >= span.start:
        return []
    buttons = [undo(applied.span)] * bool(applied.cells)
    ran = [
        s.source for s in record.spans if s.source and applied.span.start < s.start <= span.start
    ]
    for source, text in applied.edits.items():
        if not any(s.text.strip() == text.strip() or (s.id and s.id == source.id) for s in ran):
            return [
                Note(
                    f"The fix is not in effect yet: run {source.file} first.", palette.GREY, buttons
                )
            ]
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
    return [Note(f"{sentence}.", palette.GOOD if is_good else palette.GREY, buttons)]
