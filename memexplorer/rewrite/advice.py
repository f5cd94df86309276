"""A span's findings, with those that rest on rewrites."""

import ast
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from ..core import queries
from ..core.faults import shielded
from ..core.operands import Plain, Tensor
from ..core.record import Record
from ..core.sizes import MIB, counted, format_size
from ..core.spans import Finding, Span
from ..diagnose import findings, out_of_memory
from ..diagnose.out_of_memory import PostMortem, Remedy
from .find import plans, runs
from .plan import Plan

_post_mortems: "dict[Span, PostMortem]" = {}


def _is_large(span: Span) -> bool:
    return bool(span.failures) or any(tally.peak >= 4 * MIB for tally in span.tallies.values())


def worthwhile(record: Record, span: Span) -> list[Plan]:
    """The plans that would make a real difference to the span's peak."""
    tally = max(map(span.tally, queries.main_spaces(span)), key=lambda tally: tally.peak)
    stacks = [*tally.at_peak, *(failure.stack for failure in span.failures)]
    at_peak = {
        (frame.file, frame.line) for stack in stacks for frame in record.stacks[stack].frames
    }

    def helps(plan: Plan) -> bool:
        lines = (
            n
            for p in plan.patches
            for s in p.statements
            for n in range(s.lineno, (s.end_lineno or 0) + 1)
        )
        there = plan.kind == "free_early" or any(
            (plan.source.file, line) in at_peak for line in lines
        )
        return there and plan.saving >= max(4 * MIB, tally.peak // 5)

    with shielded("looking for rewrites"):
        return list(filter(helps, plans(record, span))) if _is_large(span) else []
    return []


def for_span(record: Record, span: Span) -> list[Finding]:
    """Worked out once, when first asked for."""
    if span.findings is not None:
        return span.findings
    found, case = findings.for_span(record, span)
    with shielded("looking for rewrites"):
        safe = [plan for plan in worthwhile(record, span) if not plan.assumes]
        if case:
            _post_mortems.clear()  # each is shown at once, so only the latest is kept
            _post_mortems[span] = case
            remedies = chain(
                out_of_memory.releases(case),
                _rewrites_that_fit(case, safe),
                out_of_memory.sacrifices(case),
            )
            found.append(case.finding(next(remedies)))
        if safe and not (case and found[-1].command.startswith("fix")):
            found.append(_temporaries(safe[0], span))
        found += islice(_widenings(record, span), 1)
    span.findings = None if span.end is None else findings.ranked(found)
    return findings.ranked(found)


def post_mortem(span: Span) -> PostMortem | None:
    return _post_mortems.get(span)


def _rewrites_that_fit(case: PostMortem, safe: list[Plan]) -> Iterator[Remedy]:
    span, failure = case.span, case.failure
    room = (
        failure.size
        - case.short
        + sum(row.size for row in case.holdings.rows if row.key >= span.first_serial and row.born)
    )
    for plan in safe:
        need = max(patch.after for patch in plan.patches)
        if (
            plan.kind != "free_early"
            and plan.saving >= case.short
            and need <= room
            and span.is_cell
        ):
            yield Remedy(
                f"A rewrite of line {plan.line} needs only about {format_size(need)}.",
                f"fix {span.cell}",
            )


def _widenings(record: Record, span: Span) -> Iterator[Finding]:
    """Steps at which a single-precision array meets a double-precision operand."""
    for run in runs(record, span) if _is_large(span) else ():
        for node, step in run.facts.steps.items():
            result, values = run.facts.value.get(node), [run.facts.value[o] for o in step.operands]
            dtypes = [
                getattr(v.value if isinstance(v, Plain) else v, "dtype", None) for v in values
            ]
            bits = [np.finfo(d).bits if d is not None and d.kind in "fc" else 0 for d in dtypes]
            narrow = [
                i for i, v in enumerate(values) if isinstance(v, Tensor) and 0 < bits[i] < max(bits)
            ]
            if isinstance(result, Tensor) and narrow and values[narrow[0]].size * 64 >= result.size:
                cost = result.nbytes - result.nbytes * bits[narrow[0]] // max(bits)
                small, wide = (
                    run.text.of(step.operands[i]) for i in (narrow[0], bits.index(max(bits)))
                )
                if cost >= 2 * MIB and ".astype(" not in wide:
                    line, cell, dtype = (
                        getattr(node, "lineno", 0),
                        run.text.source.cell,
                        dtypes[narrow[0]],
                    )
                    message = (
                        f"On line {line}, `{wide}` is {dtypes[bits.index(max(bits))]} and "
                        f"widens `{small}` from {dtype}: "
                        f"{format_size(cost)} more, here and in every result made from it. "
                        f'Convert it with `.astype("{dtype}")`.'
                    )
                    yield Finding("widening", cost, cell, line, message)


def _temporaries(plan: Plan, span: Span) -> Finding:
    patch = max(plan.patches, key=lambda patch: patch.saving)
    first, last = patch.statements[0].lineno, patch.statements[-1].end_lineno or 0
    lines = f"line {first}" if first == last or not patch.run else f"lines {first} to {last}"
    lines += (
        ""
        if plan.source.cell == span.cell and span.cell
        else f" of {plan.source.file.rpartition('/')[2]}"
    )
    if patch.run is None and not any("del " in edit.text for edit in patch.edits):
        message = (
            f"The old array stays live while {lines} makes the new one: "
            f"{format_size(patch.saving)} more."
        )
    elif patch.run is None:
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
