"""What is claimed of a plan: its figures, its verdict, whether it fits, and what is in the way."""

from ..core.sizes import MIB, counted, format_size
from ..core.spaces import HOST
from ..diagnose.hidden import listing
from ..rewrite.model.unsized import Gap
from ..rewrite.plan.fix import Fix
from ..rewrite.plan.outcome import Outcome
from ..rewrite.plan.whole.fix import SPILL, NoSpill, SpillNeed, WholeFix
from . import palette, sketch
from .headings import space_title
from .lists import Hidden
from .obstacles import told
from .parts import Headline, Note, Part

_FITS = {True: "fits", False: "does not fit", None: "may fit"}
_MOST_GAPS = 6
_NO_SPILL = {
    NoSpill.HOST: "the host has room for only {room}",
    NoSpill.ALLOCATOR: "it needs a plain CuPy pool, and another allocator may be set",
    NoSpill.SHARING: "CUDA IPC and NCCL do not take its blocks",
    NoSpill.TURNED_OFF: "the notebook turns it off",
    NoSpill.OTHER_LIBRARIES: "it covers only CuPy's memory on this device",
    NoSpill.NO_PLACE: "no line fits between the notebook's settings and its first array",
}


def from_to(before: int | None, after: int | None) -> str:
    """Returns two sizes as `768 → 54 MiB`."""
    first, second = format_size(before), format_size(after)
    return f"{first.removesuffix(second[second.index(' ') :])} → {second}"


def verdict(outcome: Outcome, before: int | None, after: int | None) -> str:
    """Says what a check found: the peaks, the speed and whether the results are the same."""
    if not outcome.ok:
        return f"Refused: {outcome.reason}."
    if outcome.time_ratio is None:  # nothing is computed in another way
        lower = f"peak {from_to(before, after)}" if before != after else ""
        return ", ".join(filter(None, [lower, outcome.reason])) + "."
    ratio, speed = outcome.time_ratio, "about as fast"
    same = "identical result" if outcome.is_compared else "nothing is computed in another way"
    if ratio < 0.87:
        speed = f"{1 / ratio:.1f}× faster"
    elif ratio > 1.15:
        speed = f"{ratio:.1f}× slower"
    if outcome.is_inexact:
        same = "same result but for rounding"
    # A step that changes the numbers is neither compared nor timed.
    rest = outcome.reason if outcome.is_priced else f"{speed}, {same}"
    peak = f"{format_size(before)} → {format_size(after)}"
    return f"peak {peak}{' (estimated)' if outcome.estimated else ''}, {rest}."


def conditions(fix: Fix) -> str:
    """Says what the user must know before applying a fix. Each sentence follows a space."""
    removes = f" It no longer defines {listing(fix.removes, 12)}." if fix.removes else ""
    words = [fix.warning, *map(str, fix.untold_prices(fix.warning))]
    return removes + "".join(f" {sentence}" for sentence in words if sentence)


def limit(fix: Fix, budget: int | None = None) -> str:
    """Says whether a fix fits or has reached the floor, or else what is in the way."""
    if budget is not None and fix.peak_after <= budget:
        words = [f"That {_FITS[fix.fits(budget)]} in {format_size(budget)}."]
    elif budget is not None:
        excess = format_size(fix.peak_after - budget)
        words = [f"That is {excess} over the budget.", *_in_the_way(fix)]
    else:
        words = _in_the_way(fix)
    return " ".join([*words, *_left_out(fix, budget), *_timed(fix)])


def _in_the_way(fix: Fix) -> list[str]:
    guests = fix.neighbours.guests.total()
    rest, floor = fix.peak_after - fix.floor, format_size(fix.floor - min(guests, fix.floor))
    has_results = fix.floor - guests >= MIB / 16
    if rest > max(fix.peak_before / 12, MIB / 16) and fix.peak_after - guests > fix.peak_after / 12:
        results = f"The results take {floor}, but it" if has_results else "It"
        return [f"{results} goes no lower: {_why(fix)}."]
    if _has_others(fix):
        return []
    results = f"the results alone take {floor}" if has_results else "nothing large is kept"
    near = "at" if rest * 50 <= fix.peak_before else "close to"
    return [f"That is {near} the floor: {results}."]


def _why(fix: Fix) -> str:
    return told(fix.obstacles, 2) or "no rewrite was found"


def _timed(fix: Fix) -> list[str]:
    if fix.too_slow is None:
        return []
    return [
        "Timing decided this plan, so asking again may give another.",
        f"A change to {fix.too_slow} was too slow.",
    ]


def _has_others(fix: Fix) -> bool:
    """Whether another library has a part in the peak, so that its floor is not known."""
    return bool(fix.neighbours.unrecorded) or fix.neighbours.guests.total() * 50 > fix.peak_after


def _left_out(fix: Fix, budget: int | None) -> list[str]:
    """Returns sentences on the memory and the code that a plan could not take in."""
    others, words = fix.neighbours, []
    for name, size in others.guests.most_common():
        if size * 50 > fix.peak_after and name not in others.unrecorded:
            words.append(f"{name} takes up to {format_size(size)}, which cannot be planned yet.")
    for name in others.unrecorded:
        words.append(f"{name}'s peak was not recorded, so it is not in these figures.")
    if others.devices:
        peaks = (f"GPU {n} peaked at {format_size(size)}" for n, size in others.devices.items())
        over = ", which is over the budget" if others.crowded(budget) else ""
        words.append(f"A plan is for one device; {' and '.join(peaks)}{over}.")
    if gaps := fix.open_gaps(budget):
        words.append(f"These could not be sized: {_listed(gaps)}.")
    return words


def _listed(gaps: list[Gap]) -> str:
    more = f" and {len(gaps) - _MOST_GAPS:,} more" if gaps[_MOST_GAPS:] else ""
    return ", ".join(map(str, gaps[:_MOST_GAPS])) + more


def nothing(fix: Fix, budget: int | None = None) -> str:
    """Says why a plan has no steps."""
    return " ".join(filter(None, [fix.warning, _why_nothing(fix, budget), fix.advice]))


def _why_nothing(fix: Fix, budget: int | None) -> str:
    if fix.short and fix.unsized:
        return (
            "No safe change makes it fit. How much more it needs is not known, "
            f"since {fix.unsized} could not be sized."
        )
    if fix.short:
        why = f", since {told(fix.obstacles)}" if fix.obstacles else ""
        return f"No safe change makes it fit: it stays {format_size(fix.short)} short{why}."
    if fix.room is not None and fix.unsized:
        return f"What was in the way has gone, but {fix.unsized} could not be sized."
    if fix.room is not None:
        return "What was in the way has gone, so it should fit now."
    peak = format_size(fix.peak_before)
    if fix.neighbours.unrecorded:
        return " ".join(["Its peak is not known.", *_left_out(fix, budget)])
    if budget is not None and fix.peak_before <= budget:
        return f"The peak is {peak}. {limit(fix, budget)}"
    if fix.notebook is None and not (fix.obstacles or fix.neighbours.guests):
        return "No edit that is sure to keep the results was found."
    return f"Nothing lowers the peak of {peak}. {limit(fix, budget)}"


def _made_of(sizes: list[tuple[str, int]]) -> str:
    large = [(name, size) for name, size in sizes[:6] if size * 50 >= sizes[0][1]]
    return ", ".join(f"{name} {format_size(size)}" for name, size in large)


def outlook(fix: WholeFix, budget: int | None) -> list[str]:
    """Returns sentences on whether a notebook fits, and on what is in the way if it does not."""
    if fix.spill and budget is not None:
        return _with_spilling(fix, fix.spill, budget)
    words = _without_spilling(fix, budget)
    if fix.no_spill:
        why = _NO_SPILL[fix.no_spill].format(room=format_size(fix.host_room))
        words.append(f"Spilling is left out, since {why}.")
    return words


def _with_spilling(fix: WholeFix, spill: SpillNeed, budget: int) -> list[str]:
    """Says whether it fits with spilling, and then how far the edits alone go."""
    has_step = any(step.kind == SPILL for step in fix.steps)
    means = "with spilling" if has_step else "with the spilling that it turns on"
    verb = "may fit" if spill.is_contested else "fits"
    proviso = f", as long as the host's room of {format_size(spill.room)} is enough"
    words = [f"It {verb} in {format_size(budget)} {means}{'' if spill.is_bounded else proviso}."]
    if spill.is_contested:
        words.append("Another library asks for memory while the card is full, and cannot spill.")
    peak = format_size(fix.peak_after)
    reach = f"The edits alone reach {peak}" if fix.has_edits else f"It needs {peak}"
    if not spill.size:
        doubt = "some code could not be sized" if fix.gaps else "the pool's blocks can get stuck"
        return [*words, f"{reach}, but {doubt}."]
    reach += " at most" if fix.masks else ""
    reach += "" if fix.has_edits else " and no edit lowers that"
    price = "" if has_step else f", which adds {spill.cost}"
    words.append(f"{reach}, so {format_size(spill.size)} goes to the host{price}.")
    if fix.floor > budget:
        floor, parts = format_size(fix.floor), _made_of(fix.lowest)
        words.append(f"The floor is {floor}, which has to exist at once: {parts}.")
    return [*words, *_at_the_peak(fix, budget)]


def _at_the_peak(fix: WholeFix, budget: int | None) -> list[str]:
    """Says what is live at the peak and why, unless the peak is at the floor."""
    if not _is_avoidable(fix, budget):
        return []
    words = []
    if fix.at_peak:
        words.append(f"At the peak, in {fix.highest}, there are {_made_of(fix.at_peak)}.")
    if fix.obstacles:
        words.append(f"It goes no lower: {_why(fix)}.")
    return words


def _is_avoidable(fix: WholeFix, budget: int | None) -> bool:
    own = fix.peak_after - fix.neighbours.guests.total()
    is_above = own > 1.1 * fix.floor or (budget is not None and fix.floor <= budget < own)
    return is_above and own * 12 > fix.peak_after


def _without_spilling(fix: WholeFix, budget: int | None) -> list[str]:
    if fix.is_blank and not (fix.neighbours.unrecorded or fix.gaps):
        return ["No array was found in the cells that are known, so its size is not known yet."]
    if budget is not None and fix.is_within(budget):
        return _within(fix, budget)
    words = []
    if budget is not None and fix.masks:
        words.append(
            f"It is {format_size(max(fix.held, fix.peak_after) - budget)} over the budget "
            f"if these keep every item, and may fit if they keep fewer: {_listed(fix.masks)}."
        )
    elif budget is not None and fix.floor > budget:
        words.append(
            f"It cannot fit in {format_size(budget)}. The floor is {format_size(fix.floor)}, "
            f"which has to exist at once: {_made_of(fix.lowest)}."
        )
    elif budget is not None and fix.peak_after <= budget:
        more = format_size(fix.held - budget)
        rest = "NumPy's buffers may" if fix.model.space == HOST else "stuck blocks and buffers"
        words.append(f"Its arrays would fit, but {rest} need {more} more.")
    elif budget is not None:
        words.append(f"It stays {format_size(fix.peak_after - budget)} over the budget.")
    if _is_avoidable(fix, budget):
        words += _at_the_peak(fix, budget)
    elif not (words or fix.gaps or _has_others(fix)):
        words.append("That is at the floor.")
    return words


def _within(fix: WholeFix, budget: int) -> list[str]:
    fits = fix.fits(budget)
    verb = "already fits" if fits and fix.is_empty else _FITS[fits]
    words = [f"It {verb} in {format_size(budget)}."]
    if fix.is_tight:
        words.append(
            "There is little to spare if free blocks get stuck in the pool: "
            "should a cell fail, plan again with a smaller size."
        )
    if fix.held + fix.neighbours.reserved > budget:
        reserved = format_size(fix.neighbours.reserved)
        words.append(f"With their caches, the other libraries held {reserved}.")
    return words


def _curve(fix: WholeFix) -> Part:
    """Gives the dashboard the planned peak of each cell that has run, by its execution count."""
    cells = {source.cell: peak for source, _, peak in fix.peaks() if fix.has_edits}
    return Hidden("plan", {"space": fix.model.space, "budget": fix.goal.budget, "cells": cells})


def _stale(fix: WholeFix) -> list[str]:
    titles = [cell.source.file for cell in fix.model.joined.cells if cell.is_stale]
    words = [
        f"{file.title} has changed since it was imported, so the plan leaves it alone. "
        "To plan for it too, restart the kernel and run all cells."
        for file in fix.model.changed_files[:1]
    ]
    if titles and fix.gaps:
        words.append(f"The cells above have changed since {listing(titles).replace('`', '')} ran.")
    return words


def head(fix: WholeFix, *, is_charted: bool = False) -> list[Part]:
    """Shows the figures, the chart and the verdict of a notebook's plan."""
    budget, peaks = fix.goal.budget, fix.peaks()
    parts: list[Part] = [_headline(fix, len(peaks))]
    if fix.warning:
        parts.append(Note(fix.warning, palette.PEAK))
    if is_charted:
        parts.append(_curve(fix))
    is_drawn = is_charted and all(source.cell for source, *_ in peaks)
    if fix.peak_before and peaks[1:] and not is_drawn:
        parts.append(sketch.peaks([(s.file, old, new) for s, old, new in peaks], budget))
    parts.append(_judgement(fix, budget))
    rest = " ".join([*_left_out(fix, budget), *_stale(fix), *_timed(fix)])
    return [*parts, Note(rest)] if rest else parts


def _headline(fix: WholeFix, cells: int) -> Headline:
    peak = from_to(fix.peak_before, fix.peak_after)
    if not fix.has_edits:
        is_unknown = fix.is_blank or (fix.neighbours.unrecorded and fix.peak_before < MIB)
        peak = format_size(None if is_unknown else fix.peak_before)
    figures = [("peak", peak)]
    if fix.goal.budget is not None:
        figures.append(("budget", format_size(fix.goal.budget)))
    title = space_title(fix.model.record, fix.model.space)
    return Headline(f"Plan · {title}", figures, counted(cells, "cell"))


def _judgement(fix: WholeFix, budget: int | None) -> Note:
    words = outlook(fix, budget)
    is_settled = fix.is_blank or fix.spill or (budget is not None and fix.is_within(budget))
    if fix.is_empty and not is_settled:
        words.insert(0, "Nothing lowers its peak.")
    elif fix.outcome and fix.has_edits:
        checked = verdict(fix.outcome, fix.peak_before, fix.peak_after)
        lead = "Checked, without spilling" if fix.spill else "Checked"
        words.append(f"{lead}: {checked}" if fix.outcome.ok else checked)
    colour = {True: palette.GOOD, False: palette.PEAK, None: palette.LIVE}[fix.fits(budget)]
    colour = palette.PEAK if fix.outcome and not fix.outcome.ok else colour
    return Note(" ".join([*words, *map(str, fix.prices)]), colour)
