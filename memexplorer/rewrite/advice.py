"""A span's findings, with those that rest on rewrites."""

import ast
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ..core import queries
from ..core.faults import shielded
from ..core.operands import Plain, Source, Tensor
from ..core.record import Record
from ..core.sizes import MIB, counted, format_size
from ..core.spans import Finding, Span
from ..diagnose import findings, out_of_memory
from ..diagnose.out_of_memory import PostMortem, Remedy
from .find import plans, runs
from .plan import Patch, Plan, Run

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
        if case:
            _post_mortems.clear()  # each is shown at once, so only the latest is kept
            _post_mortems[span] = case
        safe = [plan for plan in offered(record, span) if not plan.assumes]
        cure: set[str] = set()
        if case:
            failure = case.finding(next(_remedies(record, case, safe)))
            cure = set(failure.command.split())
            found = [f for f in found if not (f.command and set(f.command.split()) <= cure)]
            found.append(failure)
        if safe and "fix" not in cure:
            found.append(_temporaries(safe[0], span))
        found += islice(_widenings(record, span), 1)
    span.findings = None if span.end is None else findings.ranked(found)
    return findings.ranked(found)


def post_mortem(span: Span) -> PostMortem | None:
    return _post_mortems.get(span)


def _need(plan: Plan) -> int:
    return max(patch.after for patch in plan.patches)


def offered(record: Record, span: Span) -> list[Plan]:
    """The worthwhile plans; after running out of memory, only those that would then fit."""
    found, case = worthwhile(record, span), post_mortem(span)
    if case is None or case.was_swallowed:
        return found
    return [plan for plan in found if plan.saving >= case.short and _need(plan) <= case.room]


def _remedies(record: Record, case: PostMortem, safe: list[Plan]) -> Iterator[Remedy]:
    span = case.span
    yield from out_of_memory.releases(case)
    for plan in safe:
        if plan.kind != "free_early" and span.is_cell:
            line = f"line {plan.line}{_of(plan.source, span)}"
            sentence = f"A rewrite of {line} needs only about {format_size(_need(plan))}."
            yield Remedy(sentence, f"fix {span.cell}")
    frame = record.stacks[case.failure.stack].owner
    around = (
        run.peak(run.statements)
        for run in runs(record, span)
        if run.text.source.file == frame.file
        and run.statements[0].lineno <= frame.line <= (run.statements[-1].end_lineno or 0)
    )
    yield from out_of_memory.sacrifices(case, max(around, default=0))


def _of(source: Source, span: Span) -> str:
    """What to say after a line's number, where it is not in the span's own cell."""
    is_own = span.cell and source.cell == span.cell
    return "" if is_own else f" of {source.file.rpartition('/')[2]}"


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
                    line, source = getattr(node, "lineno", 0), run.text.source
                    dtype, wider = dtypes[narrow[0]], dtypes[bits.index(max(bits))]
                    message = (
                        f"On line {line}{_of(source, span)}, `{wide}` is {wider} and widens "
                        f"`{small}` from {dtype}: {format_size(cost)} more, here and in every "
                        f'result made from it. Convert it with `.astype("{dtype}")`.'
                    )
                    yield Finding("widening", cost, source.cell, line, message)


def _made(run: Run, patch: Patch) -> str:
    """The large arrays that a patch's statements make on the way to their result."""
    made = {
        node: tensor.nbytes
        for statement in patch.statements
        for node in ast.walk(statement)
        if (tensor := run.facts.made(node))
    }
    sizes = [size for size in made.values() if size * 8 >= max(made.values())]
    last = patch.statements[-1]
    count = len(sizes) - (
        isinstance(last, ast.Assign | ast.Return) and made.get(last.value or last, 0) in sizes
    )
    each = format_size(max(sizes)) if len(set(sizes)) == 1 else f"up to {format_size(max(sizes))}"
    return f"{counted(max(count, 1), 'temporary', 'temporaries')} of {each}"


def _temporaries(plan: Plan, span: Span) -> Finding:
    patch = max(plan.patches, key=lambda patch: patch.saving)
    first, last = patch.statements[0].lineno, patch.statements[-1].end_lineno or 0
    lines = f"line {first}" if first == last or not patch.run else f"lines {first} to {last}"
    lines += _of(plan.source, span)
    saving = format_size(patch.saving)
    deleted = re.findall(r"\bdel (\w+)", " ".join(edit.text for edit in patch.edits))
    if patch.run is None and not deleted:
        message = f"The old array stays live while {lines} makes the new one: {saving} more."
    elif patch.run is None:
        message = (
            f"`{deleted[0]}` is still live at the peak, though nothing reads it after {lines}: "
            f"{saving} more."
        )
    else:
        message = (
            f"{lines[0].upper()}{lines[1:]} make{'s' if first == last else ''} "
            f"{_made(patch.run, patch)}."
        )
    return Finding(
        "temporaries",
        patch.saving,
        plan.source.cell,
        first,
        message,
        f"fix {span.cell or ''}".strip() * span.is_cell,
    )
