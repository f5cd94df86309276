"""For a cell that cannot fit: a shorter list, single precision, or else a smaller input."""

import ast
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ....core.operands import Constant, Source, Tensor
from ....core.sizes import format_size
from ....core.spans import Finding
from ....diagnose.hidden import RELEASABLE, listing
from ....diagnose.holders import Held
from ....diagnose.places import is_unshared
from ...code.text import Edit, assigned_name, text_of
from ...graph import NEVER, OLDER, Plain, contiguous
from ...model.memory import Profile
from ...passes.precision import NARROWER, narrowed
from ..cures.edits import fewer_threads
from ..cures.piles import leak
from ..fix import Remedy, Step
from .leftovers import released_between
from .rerun import Rerun

_HEADROOM, _MOST_KNOBS = 0.9, 6


class Choice(NamedTuple):
    remedy: Remedy
    profile: Profile  # of the cell with it


class _Knob(NamedTuple):
    """A number that the cell's needs may grow with."""

    words: str
    value: int
    variables: Callable[[int], dict[str, Any]]
    edits: Callable[[int], dict[Source, str]]


def _reshaped(x: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor:
    return dataclasses.replace(x, shape=shape, dtype=dtype, strides=contiguous(shape, dtype))


def _inputs(rerun: Rerun) -> dict[str, Any]:
    """The top-level variables that the code reads, as they were when it started."""
    entry, graph = rerun.analysis.span.study.entry, rerun.profile.graph
    assert entry
    read = {getattr(tree, "id", "") for visit in graph.visits for tree in visit.values}
    names = (read - graph.results.keys()) & entry.globals.keys() if entry.locals is None else set()
    return {name: entry.globals[name] for name in sorted(names)}


def _step(rerun: Rerun, kind: str, message: str, profile: Profile, price: str) -> Step:
    saved = max(rerun.profile.peak - profile.peak, 0)
    return Step(kind, rerun.case.span.cell, rerun.case.frame.line, message, saved, price)


def _named_once(rerun: Rerun, remedies: list[Remedy]) -> Iterator[tuple[str, Held]]:
    """The blocks that the remedies leave with one holder, by its name."""
    words = {word for remedy in remedies for word in remedy.releases}
    for row in rerun.rows if rerun.case.now.complete else ():
        paths = [h.path for h in row.holders if RELEASABLE.get(h.kind) not in words]
        if len(paths) == 1:
            yield paths[0], row


def single_precision(rerun: Rerun, remedies: list[Remedy]) -> Iterator[Choice]:
    rows, inputs = dict(_named_once(rerun, remedies)), _inputs(rerun)
    wide = {
        name: _reshaped(x, x.shape, np.dtype(NARROWER[x.dtype.name]))
        for name, x in inputs.items()
        if type(x) is Tensor and x.dtype.name in NARROWER
    }
    # A copy would be parted from the array's other names and views.
    if any(not (name in rows or is_unshared(name)) or rerun.has_escaped(name) for name in wide):
        return
    sizes = {rows[name].key: x.nbytes for name, x in wide.items() if name in rows}
    edits = narrowed(rerun.profile.graph.nodes)
    if not (wide or edits) or max(sizes.values(), default=0) > rerun.room(remedies):
        return
    if (profile := rerun.analysis.supposing(edits, wide)) is None:
        return
    code = "\n".join(f'{name} = {name}.astype("{x.dtype}")' for name, x in wide.items())
    new, old = format_size(profile.peak + rerun.missing), format_size(rerun.peak)
    message = f"In single precision the cell needs {new} instead of {old}."
    whose = f"{listing(list(wide))} and the results" if wide else "The results"
    step = _step(rerun, "precision", message, profile, f"{whose} keep 7 digits instead of 16.")
    code = code and released_between(rerun, code)
    yield Choice(Remedy(step, code=code, edits=edits, resized=sizes), profile)


def shorter_list(rerun: Rerun, remedies: list[Remedy]) -> Iterator[Choice]:
    """Where a list that the loop fills is most of the peak, the cures of a leak."""
    span = rerun.case.span
    for name, size in results(rerun.profile).most_common(1):
        if type(rerun.profile.graph.results[name]) is list and size * 2 > rerun.profile.peak:
            finding = Finding("leak", size, span.cell, None, f"`{name}` grows each step")
            for remedy in leak(rerun.analysis, finding):
                if profile := rerun.analysis.supposing(remedy.likeness or remedy.edits, {}):
                    yield _as_a_choice(rerun, remedy, profile)


def threads_in_turn(rerun: Rerun) -> Iterator[Choice]:
    """The record shows how many fit, so the model is not asked."""
    finding = Finding("threads", 0, rerun.case.span.cell, None, "")
    return (_as_a_choice(rerun, r, rerun.profile) for r in fewer_threads(rerun.analysis, finding))


def _as_a_choice(rerun: Rerun, remedy: Remedy, profile: Profile) -> Choice:
    kind, message, price = remedy.step.kind, remedy.step.message, remedy.step.price
    step = _step(rerun, kind, message.removesuffix(f" {price}"), profile, price)
    return Choice(dataclasses.replace(remedy, step=step), profile)


def results(profile: Profile) -> Counter[str]:
    """The bytes that each top-level name is left with. A block counts for one name."""
    sizes = Counter[str]()
    for buffer in (buffer for buffer in profile.graph.buffers if buffer.born != OLDER):
        names = [h.name for h in buffer.holds if h.end == NEVER and h.name in profile.graph.results]
        if names := sorted(names, key=lambda name: type(profile.graph.results[name]) is not list):
            sizes[names[0]] += buffer.size * buffer.copies
    return sizes


def _knobs(rerun: Rerun) -> Iterator[_Knob]:
    inputs, graph = _inputs(rerun), rerun.profile.graph

    def of_variable(name: str, value: int) -> _Knob:
        variables = lambda n: {name: Constant(n)}  # noqa: E731
        return _Knob(f"`{name}`", value, variables, lambda _: {})

    def of_statement(source: Source, statement: Any, value: int) -> _Knob:
        text = text_of(source)

        def edits(n: int) -> dict[Source, str]:
            edit: Edit = text.replace(statement.value, f"{n:_}" if n > 9999 else str(n))
            return {source: text.between(0, len(text.text), [edit])}

        return _Knob(f"`{assigned_name(statement)}`", value, lambda _: {}, edits)

    def of_arrays(arrays: dict[str, Tensor], value: int) -> _Knob:
        return _Knob(
            f"the length of {listing(list(arrays))}",
            value,
            lambda n: {k: _reshaped(x, (n, *x.shape[1:]), x.dtype) for k, x in arrays.items()},
            lambda _: {},
        )

    for visit in graph.visits[0].block:
        value = visit.after.get(assigned_name(visit.statement) or "")
        is_number = type(value) is Plain and type(value.value) is int and value.is_known
        if is_number and isinstance(visit.statement, ast.Assign) and not value.lengths:  # type: ignore[union-attr]
            yield of_statement(visit.text.source, visit.statement, value.value)  # type: ignore[union-attr]
    lengths: dict[int, dict[str, Tensor]] = {}
    for name, x in inputs.items():
        if type(x) is Constant and type(x.value) is int:
            yield of_variable(name, x.value)
        elif type(x) is Tensor and x.shape:
            lengths.setdefault(x.shape[0], {})[name] = x
    yield from (of_arrays(arrays, length) for length, arrays in lengths.items())


def smaller_input(rerun: Rerun, remedies: list[Remedy], work: int) -> str:
    """Advice on the largest number that the cell's needs grow with. It leaves a tenth spare.

    It is no step of a plan, since a part of the input gives other results.
    """
    most = _HEADROOM * rerun.room(remedies) - rerun.missing
    knobs = sorted((knob for knob in _knobs(rerun) if knob.value > 1), key=lambda k: -k.value)
    for knob in knobs[:_MOST_KNOBS]:
        low, high = 0, knob.value
        while high - low > max(low // 1000, 1) and (work := work - rerun.profile.graph.work) > 0:
            middle = max((low + high) // 2 if low else high // 4, 1)
            profile = rerun.analysis.supposing(knob.edits(middle), knob.variables(middle))
            if profile is None or profile.peak >= rerun.profile.peak:
                break
            if profile.peak <= most and rerun.fits(remedies, profile):
                low = middle
            else:
                high = middle
        if low:
            return f"Use a smaller input: {knob.words} is {knob.value:,}, and {low:,} would fit."
    return ""
