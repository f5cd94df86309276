"""What is claimed of a plan: its figures, its verdict, whether it fits, and what is in the way."""

import math
from collections import Counter

from ..core import spaces as sp
from ..core.sizes import MIB, counted, format_size
from ..diagnose.hidden import listing
from ..rewrite.fix import PRICED, Fix, Outcome
from ..rewrite.whole.fix import WholeFix
from ..rewrite.whole.planner import WholePlanner
from . import palette, sketch
from .headings import space_title
from .lists import Hidden
from .parts import Headline, Note, Part


def from_to(before: int | None, after: int | None) -> str:
    """`768 → 54 MiB`."""
    first, second = format_size(before), format_size(after)
    return f"{first.removesuffix(second[second.index(' ') :])} → {second}"


def verdict(outcome: Outcome, before: int | None, after: int | None) -> str:
    if not outcome.ok:
        return f"Refused: {outcome.reason}."
    if outcome.time_ratio is None:  # nothing is computed in another way
        lower = f"peak {from_to(before, after)}" * (before != after)
        return ", ".join(filter(None, [lower, outcome.reason])) + "."
    ratio, speed, same = outcome.time_ratio, "about as fast", "identical result"
    if ratio < 0.87:
        speed = f"{1 / ratio:.1f}× faster"
    elif ratio > 1.15:
        speed = f"{ratio:.1f}× slower"
    if outcome.ulps:
        same = f"same result but for rounding ({math.ceil(outcome.ulps):,} ulp)"
    # A step that changes the numbers is neither compared nor timed.
    rest = outcome.reason if outcome.reason == PRICED.reason else f"{speed}, {same}"
    peak = f"{format_size(before)} → {format_size(after)}"
    return f"peak {peak}{' (estimated)' * outcome.estimated}, {rest}."


def conditions(fix: Fix) -> str:
    removes = f" It no longer defines {listing(fix.removes, 12)}." if fix.removes else ""
    words = [fix.warning, *(price.removeprefix(fix.warning).strip() for price in fix.prices)]
    return removes + "".join(f" {sentence}" for sentence in words if sentence)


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


def nothing(fix: Fix, budget: int | None = None) -> str:
    """Why a plan has no steps."""
    return " ".join(filter(None, [fix.warning, _why_nothing(fix, budget), fix.advice]))


def _why_nothing(fix: Fix, budget: int | None) -> str:
    if fix.short and fix.unsized:
        return (
            "Nothing makes it fit without a price. How much more it needs is not known, "
            f"since {fix.unsized} could not be sized."
        )
    if fix.short:
        why = f", since {fix.obstacles[0]}" if fix.obstacles else ""
        return (
            f"Nothing makes it fit without a price: it stays {format_size(fix.short)} short{why}."
        )
    if fix.room is not None and fix.unsized:
        return f"What was in the way has gone, but {fix.unsized} could not be sized."
    if fix.room is not None:
        return "What was in the way has gone, so it should fit now."
    if fix.notebook is None and not fix.obstacles:
        return "No change cures it without a price."
    return f"Nothing lowers the peak of {format_size(fix.peak_before)}. {limit(fix, budget)}"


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
    budget, peak = planner.budget, from_to(fix.peak_before, fix.peak_after)
    figures = [("peak", format_size(fix.peak_before) if fix.is_empty else peak)]
    figures += [("budget", format_size(budget))] * (budget is not None)
    title, peaks = space_title(planner.record, planner.whole.space), fix.peaks()
    parts: list[Part] = [Headline(f"Plan · {title}", figures, counted(len(peaks), "cell"))]
    if fix.warning:
        parts.append(Note(fix.warning, palette.PEAK))
    parts += [_curve(planner, fix)] if is_charted else []
    is_drawn = is_charted and all(source.cell for source, *_ in peaks)
    if fix.peak_before and peaks[1:] and not is_drawn:
        parts.append(sketch.peaks([(s.file, old, new) for s, old, new in peaks], budget))
    words = outlook(fix, budget)
    if fix.is_empty and (budget is None or fix.held > budget):
        words.insert(0, "Nothing lowers its peak.")
    elif fix.outcome and not fix.is_empty:
        checked = verdict(fix.outcome, fix.peak_before, fix.peak_after)
        words.append(f"Checked: {checked}" if fix.outcome.ok else checked)
    is_good = (budget is None or fix.held <= budget) and (not fix.outcome or fix.outcome.ok)
    parts.append(Note(" ".join([*words, *fix.prices]), palette.GOOD if is_good else palette.PEAK))
    parts += _neighbours(planner)
    if fix.unknown:
        parts.append(
            Note(f"These have not run, and could not be sized: {listing(fix.unknown, 5)}.")
        )
    return parts
