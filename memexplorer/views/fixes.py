"""Rewrites: their buttons, previews and verdicts."""

import math

from ..core.sizes import format_size
from ..core.spans import Span
from ..diagnose.hidden import listing
from ..rewrite.plan import Outcome, Plan
from . import palette
from .parts import Button, Fold, Note, Part, Snippet

_LABELS = {
    "fuse": "Fuse",
    "inplace": "In place",
    "free_early": "Free early",
    "chunk": "Chunk",
    "all": "Rewrite all",
}


def label(plan: Plan) -> str:
    return _LABELS[plan.kind] + ", overwriting" * bool(plan.assumes)


def verdict(outcome: Outcome) -> str:
    if not outcome.ok:
        return f"Refused: {outcome.reason}."
    before, after = format_size(outcome.peak_before), format_size(outcome.peak_after)
    ratio, speed, same = outcome.time_ratio or 1, "same speed", "identical result"
    if ratio < 0.92:
        speed = f"{1 / ratio:.1f}× faster"
    elif ratio > 1.08:
        speed = f"{ratio:.1f}× slower"
    if outcome.ulps:
        same = f"same result but for rounding ({math.ceil(outcome.ulps):,} ulp)"
    peak = f"{before} → {after} in these lines"
    if outcome.estimated:
        peak = f"about {peak} (estimated)"
    trade = " A trade of time for memory." if outcome.is_trade else ""
    return f"peak {peak}, {speed}, {same}.{trade}"


def conditions(plan: Plan) -> str:
    removes = f" It no longer defines {listing(plan.removes, 12)}." if plan.removes else ""
    return removes + (f" It assumes: {plan.assumes}" if plan.assumes else "")


def diff(plan: Plan) -> Snippet:
    lines = plan.diff.split("\n")[3:]
    return Snippet(
        "\n".join("…" if line.startswith("@@") else line for line in lines), is_diff=True
    )


def buttons(span: Span, offered: list[Plan]) -> list[Part]:
    """For a card: a button for each of the best plans, and a preview of them."""
    best = [plan for plan in offered if not plan.assumes and plan.source.cell is not None]
    firsts = [plan for i, plan in enumerate(best) if plan.kind not in [p.kind for p in best[:i]]]
    parts: list[Part] = [
        Button(
            label(plan), f"apply {plan.key} {span.start}", "-" if i else f"fix {span.cell or ''}"
        )
        for i, plan in enumerate(firsts * span.is_cell)
    ]
    previews: list[Part] = []
    for plan in (firsts or offered)[:2]:
        previews += [Note(f"{label(plan)}, in {plan.source.file}.{conditions(plan)}"), diff(plan)]
    return [*parts, Fold("Preview", previews)]


def entry(number: int, span: Span, plan: Plan) -> Part:
    """One rewrite in a list, checked or not."""
    outcome = plan.outcome
    result = (
        verdict(outcome) if outcome else f"about {format_size(plan.saving)} less, not checked yet."
    )
    title = (
        f"{number}. {label(plan)}, {plan.source.file.rpartition('/')[2]} line {plan.line}: {result}"
    )
    if outcome and not outcome.ok:
        return Note(title)
    extras: list[Part] = []
    if plan.source.cell is None:
        title += " It is in a file, which is yours to edit."
    else:
        extras.append(
            Button(
                "Apply",
                f"apply {plan.key} {span.start}",
                f"apply {number}" if outcome else f"fix {span.cell}",
            )
        )
    extras.append(
        diff(plan)
        if number == 1 and outcome
        else Fold("Preview", [diff(plan)], in_text=bool(outcome))
    )
    return Note(title + conditions(plan), palette.GOOD if outcome else palette.LIVE, extras)
