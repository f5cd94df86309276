"""A plan for the whole notebook: its peak by cell, its steps, and what is in the way."""

import difflib
from collections import Counter
from collections.abc import Sequence

from ..core import spaces as sp
from ..core.sizes import MIB, counted, format_size, parse_size
from ..core.stacks import split_lines
from ..diagnose.hidden import listing
from ..rewrite.fix import Step
from ..rewrite.whole.fix import Item, WholeFix
from ..rewrite.whole.planner import WholePlanner
from . import fixes, palette, sketch
from .headings import space_title
from .lists import Hidden, Row, Tick
from .parts import Button, Fold, Headline, Note, Part, Snippet, clip

MOST_BYTES, _MOST_STEPS = 200_000, 30


def _made_of(sizes: list[tuple[str, int]]) -> str:
    large = [(name, size) for name, size in sizes[:6] if size * 50 >= sizes[0][1]]
    return ", ".join(f"{name} {format_size(size)}" for name, size in large)


def outlook(fix: WholeFix, budget: int | None) -> list[str]:
    """Sentences on whether it fits, and on what is in the way if it does not."""
    if budget is not None and fix.held <= budget:
        fits = "may fit" if not fix.is_sure else "already fits" if fix.is_empty else "fits"
        tight = "There is little to spare for cells that have not run: if one fails, plan again."
        return [f"It {fits} in {format_size(budget)}.", *[tight] * fix.is_tight]
    words = []
    if budget is not None and fix.floor > budget:
        words.append(
            f"It cannot fit in {format_size(budget)}. The floor is {format_size(fix.floor)}, "
            f"which has to exist at once: {_made_of(fix.lowest)}."
        )
    elif budget is not None and fix.peak_after <= budget:
        more = format_size(fix.held - budget)
        words.append(f"Its arrays would fit, but stuck blocks and buffers need {more} more.")
    elif budget is not None:
        words.append(f"It stays {format_size(fix.peak_after - budget)} over the budget.")
    if fix.at_peak and fix.peak_after > 1.1 * fix.floor:
        words.append(f"At the peak, in {fix.highest}, there are {_made_of(fix.at_peak)}.")
        words += [f"It goes no lower: {why}." for why in fix.obstacles[:1]]
    return words or ["That is at the floor."]


def _diffs(fix: WholeFix, item: Item) -> list[Part]:
    parts: list[Part] = []
    for source, (old, new) in fix.texts_of(item).items():
        lines = list(difflib.unified_diff(split_lines(old), split_lines(new), n=1, lineterm=""))[3:]
        code = "\n".join("…" if line.startswith("@@") else line for line in lines)
        parts += [Note(f"{source.file}:"), Snippet(code, is_diff=True, most=80)]
    return parts


def _row(fix: WholeFix, item: Item, tick: list[Part], change: list[Part]) -> Part:
    joined, step = fix.model.joined, item.step
    line = clip(joined.cells[joined.position(item.title)].source.first_line, 60)
    saved = format_size(step.saved_bytes) * bool(step.saved_bytes)
    return Row(
        tick,
        f"{item.title}: {step.message}",
        saved,
        [Fold(f"the change, in the cell that begins: {line}", change)] * bool(change),
    )


def _curve(planner: WholePlanner, fix: WholeFix) -> Part:
    """The planned peak of each cell that has run, by its execution count."""
    cells = {source.cell: peak for source, _, peak in fix.peaks() if not fix.is_empty}
    return Hidden("plan", {"space": planner.whole.space, "budget": planner.budget, "cells": cells})


def _neighbours(planner: WholePlanner) -> list[Part]:
    """A plan counts one library's arrays, and a budget has to leave room for the others'."""
    needs: Counter[str] = Counter()
    for span in list(planner.record.spans):
        for space, tally in span.tallies.items():
            if sp.is_guest(space) and sp.card_of(space) == planner.whole.space:
                name = sp.library_of(space).name
                needs[name] = max(needs[name], tally.start + tally.peak)
    sizes = ", ".join(f"{name} up to {format_size(n)}" for name, n in needs.items() if n >= MIB)
    return [Note(f"These figures are CuPy's. Leave room for the others: {sizes}.")] * bool(sizes)


def head(planner: WholePlanner, fix: WholeFix, *, is_charted: bool = False) -> list[Part]:
    """The figures, the chart and the verdict."""
    budget, peak = planner.budget, fixes.from_to(fix.peak_before, fix.peak_after)
    figures = [("peak", format_size(fix.peak_before) if fix.is_empty else peak)]
    figures += [("budget", format_size(budget))] * (budget is not None)
    title, peaks = space_title(planner.record, planner.whole.space), fix.peaks()
    parts: list[Part] = [Headline(f"Plan · {title}", figures, counted(len(peaks), "cell"))]
    parts += [_curve(planner, fix)] if is_charted else []
    is_drawn = is_charted and all(source.cell for source, *_ in peaks)
    if fix.peak_before and peaks[1:] and not is_drawn:
        parts.append(sketch.peaks([(s.file, old, new) for s, old, new in peaks], budget))
    words = outlook(fix, budget)
    if fix.is_empty and (budget is None or fix.held > budget):
        words.insert(0, "Nothing lowers its peak.")
    elif fix.outcome and not fix.is_empty:
        checked = fixes.verdict(fix.outcome, fix.peak_before, fix.peak_after)
        words.append(f"Checked: {checked}" if fix.outcome.ok else checked)
    is_good = (budget is None or fix.held <= budget) and (not fix.outcome or fix.outcome.ok)
    parts.append(Note(" ".join([*words, *fix.prices]), palette.GOOD if is_good else palette.PEAK))
    parts += _neighbours(planner)
    if fix.unknown:
        parts.append(
            Note(f"These have not run, and could not be sized: {listing(fix.unknown, 5)}.")
        )
    return parts


def steps(
    fix: WholeFix, command: str = "", refused: Sequence[Item] = (), choices: Sequence[Step] = ()
) -> list[Part]:
    """With a command, each has a box, whose click sends that and the step's place in this list."""

    def tick(number: int, *, is_on: bool) -> list[Part]:
        return [Tick(f"{command} {number}", is_on)] * bool(command)

    parts = [
        _row(fix, item, tick(number, is_on=True), _diffs(fix, item))
        for number, item in enumerate(fix.items[:_MOST_STEPS])
    ]
    if rest := len(fix.items[_MOST_STEPS:]):
        parts.append(Note(f"There are {rest:,} more steps, which are in the whole change."))
    for number, item in enumerate(refused, len(fix.items)):
        parts.append(_row(fix, item, tick(number, is_on=False), []))
    for number, step in enumerate(choices, len(fix.items) + len(refused)):
        saved = format_size(step.saved_bytes)
        parts.append(Row(tick(number, is_on=False), f"A choice: {step.message}", saved))
    if fix.removes:
        parts.append(Note(f"These names will no longer exist: {listing(fix.removes, 24)}."))
    return parts


def whole_change(fix: WholeFix) -> list[Part]:
    return [Fold("the whole change", fixes.diffs(fix), in_text=True)] * bool(fix.edits)


def button(label: str, command: str) -> Part:
    return Row([Button(label, command, "-")], "", "")


def hint(budget: int | None) -> Part:
    """What to type where no button works. A rounded size would give another plan."""
    size = "" if budget is None else format_size(budget).replace(" ", "")
    if size and parse_size(size) != budget:
        size = str(budget)
    word, argument = (f" {size}", f'"{size}"') if size else ("", "")
    return Note(
        f"`%gpumem plan{word} --insert` puts the new text in a new cell, and "
        f'`mx.plan({argument}).save("fitted.ipynb")` writes the edited notebook.'
    )
