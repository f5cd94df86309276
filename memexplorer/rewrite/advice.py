"""A span's findings, with those that rest on rewrites."""

import ast

from ..core import queries
from ..core.faults import shielded
from ..core.record import Record
from ..core.sizes import MIB, counted, format_size
from ..core.spans import Finding, Span
from ..diagnose import findings
from .find import plans
from .plan import Plan


def worthwhile(record: Record, span: Span) -> list[Plan]:
    """The plans that would make a real difference to the span's peak."""
    peak = max(span.tally(space).peak for space in queries.main_spaces(span))
    if peak < 4 * MIB and not span.error:
        return []
    with shielded("looking for rewrites"):
        return [plan for plan in plans(record, span) if plan.saving >= max(4 * MIB, peak // 5)]
    return []


def for_span(record: Record, span: Span) -> list[Finding]:
    found = findings.for_span(record, span)
    if safe := [
        plan for plan in worthwhile(record, span) if plan.kind != "all" and not plan.assumes
    ]:
        found = findings.ranked([*found, _temporaries(safe[0], span)])
    return found


def _temporaries(plan: Plan, span: Span) -> Finding:
    patch = max(plan.patches, key=lambda patch: patch.saving)
    first, last = patch.statements[0].lineno, patch.statements[-1].end_lineno or 0
    lines = f"line {first}" if first == last or not patch.run else f"lines {first} to {last}"
    lines += (
        ""
        if plan.source.cell == span.cell and span.cell
        else f" of {plan.source.file.rpartition('/')[2]}"
    )
    if patch.run is None:
        message = (
            f"{format_size(patch.saving)} is still live at the peak, though nothing reads it "
            f"after {lines}."
        )
    else:
        facts = patch.run.facts
        tensors = (
            facts.tensor(node) for statement in patch.statements for node in ast.walk(statement)
        )
        sizes = [t.nbytes for t in tensors if t and t.fresh]
        large = [size for size in sizes if size * 8 >= max(sizes)]
        count = len(large) - (large[0] == sizes[0] and not hasattr(patch.statements[-1], "op"))
        each = (
            format_size(max(large)) if len(set(large)) == 1 else f"up to {format_size(max(large))}"
        )
        made = counted(max(count, 1), "temporary", "temporaries")
        message = f"{lines[0].upper()}{lines[1:]} make{'s' * (first == last)} {made} of {each}."
    return Finding(
        "temporaries",
        patch.saving,
        plan.source.cell,
        first,
        message,
        f"fix {span.cell or ''}".strip() * span.is_cell,
    )
