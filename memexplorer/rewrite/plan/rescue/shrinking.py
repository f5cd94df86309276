"""For a cell that cannot fit: a shorter list, single precision, or else a smaller input."""

import ast
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ....core.operands import Constant, Source, Tensor
from ....core.sizes import format_size
from ....core.spans import FindingData
from ....diagnose.hidden import RELEASABLE, listing
from ....diagnose.holders import Held
from ....diagnose.places import is_unshared
from ...code.text import assigned_name, text_of
from ...graph import NEVER, OLDER, Plain, contiguous
from ...model.memory import Profile
from ...model.prices import Loss
from ...passes.precision import NARROWER, narrowed
from ..cures.edits import fewer_threads
from ..cures.piles import leak
from ..step import Remedy, Step
from .leftovers import released_between
from .rerun import Rerun, released_by

_HEADROOM = 0.9  # the share of the room that a smaller input may take
_MOST_KNOBS = 6  # that are tried


class _Knob(NamedTuple):
    """A number that the cell's needs may grow with."""

    words: str
    value: int
    variables: Callable[[int], dict[str, Any]]  # gives the cell's inputs for another value
    edits: Callable[[int], dict[Source, str]]  # gives its text for another value


def _reshaped(x: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor:
    return replace(x, shape=shape, dtype=dtype, strides=contiguous(shape, dtype))


def _inputs(rerun: Rerun) -> dict[str, Any]:
    """Returns the top-level variables that the code reads, as they were when it started."""
    entry, graph = rerun.scope.span.study.entry, rerun.profile.graph
    assert entry
    read = {getattr(tree, "id", "") for visit in graph.visits for tree in visit.values}
    names = (read - graph.results.keys()) & entry.globals.keys() if entry.locals is None else set()
    return {name: entry.globals[name] for name in sorted(names)}


def _as_a_choice(rerun: Rerun, remedy: Remedy, profile: Profile) -> Remedy:
    """Puts a remedy at the failed line, with the model of the cell that it leaves."""
    case, saved = rerun.case, max(rerun.profile.peak - profile.peak, 0)
    step = replace(remedy.step, cell=case.span.cell, line=case.frame.line, saved_bytes=saved)
    return replace(remedy, step=step, profile=profile)


def _named_once(rerun: Rerun, remedies: list[Remedy]) -> Iterator[tuple[str, Held]]:
    """Yields the blocks that the remedies leave with one holder, each with that holder's name."""
    if not rerun.case.now.complete:
        return
    words = released_by(remedies)
    for row in rerun.rows:
        paths = [h.path for h in row.holders if RELEASABLE.get(h.kind) not in words]
        if len(paths) == 1:
            yield paths[0], row


def _narrowed_inputs(rerun: Rerun) -> dict[str, Any]:
    return {
        name: _reshaped(x, x.shape, np.dtype(NARROWER[x.dtype.name]))
        for name, x in _inputs(rerun).items()
        if type(x) is Tensor and x.dtype.name in NARROWER
    }


def single_precision(rerun: Rerun, remedies: list[Remedy]) -> Iterator[Remedy]:
    """Yields a choice that converts the cell's inputs, and its new arrays, to 32 bits."""
    rows, wide = dict(_named_once(rerun, remedies)), _narrowed_inputs(rerun)
    # A copy would be parted from the array's other names and views.
    if any(not (name in rows or is_unshared(name)) or rerun.has_escaped(name) for name in wide):
        return
    sizes = {rows[name].key: x.nbytes for name, x in wide.items() if name in rows}
    edits = narrowed(rerun.profile.graph.nodes)
    if not (wide or edits) or max(sizes.values(), default=0) > rerun.room(remedies):
        return
    if (profile := rerun.scope.supposing(edits, wide)) is None:
        return
    code = "\n".join(f'{name} = {name}.astype("{x.dtype}")' for name, x in wide.items())
    new, old = format_size(profile.peak + rerun.missing), format_size(rerun.peak)
    message = f"In single precision the cell needs {new} instead of {old}."
    whose = f"{listing(list(wide))} and the results" if wide else "The results"
    step = Step("precision", None, 0, message, 0, (Loss.DIGITS_OF.of(whose),))
    code = code and released_between(rerun, code)
    yield _as_a_choice(rerun, Remedy(step, code=code, edits=edits, resized=sizes), profile)


def shorter_list(rerun: Rerun, remedies: list[Remedy]) -> Iterator[Remedy]:
    """Yields the cures of a leak, if a list that the cell fills is most of its peak."""
    span = rerun.case.span
    for name, size in results(rerun.profile).most_common(1):
        if type(rerun.profile.graph.results[name]) is list and size * 2 > rerun.profile.peak:
            finding = FindingData("leak", size, span.cell, None, "", holder=name)
            for remedy in leak(rerun.scope, finding):
                if profile := rerun.scope.supposing(remedy.likeness or remedy.edits, {}):
                    yield _as_a_choice(rerun, remedy, profile)


def threads_in_turn(rerun: Rerun) -> Iterator[Remedy]:
    """Yields a choice of fewer threads. The record shows how many fit, so no model is needed."""
    finding = FindingData("threads", 0, rerun.case.span.cell, None, "")
    return (_as_a_choice(rerun, r, rerun.profile) for r in fewer_threads(rerun.scope, finding))


def results(profile: Profile) -> Counter[str]:
    """Returns the bytes that each top-level name is left with. A block counts for one name."""
    sizes = Counter[str]()
    for buffer in (buffer for buffer in profile.graph.buffers if buffer.born != OLDER):
        names = [h.name for h in buffer.holds if h.end == NEVER and h.name in profile.graph.results]
        if names := sorted(names, key=lambda name: type(profile.graph.results[name]) is not list):
            sizes[names[0]] += buffer.size * buffer.copies
    return sizes


def _knobs(rerun: Rerun) -> Iterator[_Knob]:
    """Yields the cell's own constants, the integers that it reads, and its inputs' lengths."""
    for visit in rerun.profile.graph.visits[0].block:
        x = visit.after.get(assigned_name(visit.statement) or "")
        if type(x) is Plain and isinstance(visit.statement, ast.Assign):
            is_a_constant = type(x.value) is int and x.is_known and not x.lengths
            if is_a_constant:
                yield _constant(visit.text.source, visit.statement, x.value)
    lengths: dict[int, dict[str, Tensor]] = {}
    for name, x in _inputs(rerun).items():
        if type(x) is Constant and type(x.value) is int:
            yield _variable(name, x.value)
        elif type(x) is Tensor and x.shape:
            lengths.setdefault(x.shape[0], {})[name] = x
    yield from (_length(arrays, length) for length, arrays in lengths.items())


def _constant(source: Source, statement: ast.Assign, value: int) -> _Knob:
    text = text_of(source)

    def edits(n: int) -> dict[Source, str]:
        edit = text.replace(statement.value, f"{n:_}" if n > 9999 else str(n))
        return {source: text.between(0, len(text.text), [edit])}

    return _Knob(f"`{assigned_name(statement)}`", value, lambda _: {}, edits)


def _variable(name: str, value: int) -> _Knob:
    return _Knob(f"`{name}`", value, lambda n: {name: Constant(n)}, lambda _: {})


def _length(arrays: dict[str, Tensor], value: int) -> _Knob:
    def variables(n: int) -> dict[str, Any]:
        return {name: _reshaped(x, (n, *x.shape[1:]), x.dtype) for name, x in arrays.items()}

    return _Knob(f"the length of {listing(list(arrays))}", value, variables, lambda _: {})


def smaller_input(rerun: Rerun, remedies: list[Remedy], work: int) -> str:
    """Says how far the user would have to lower a size or a count for the cell to fit.

    It is no step of a plan, since a part of the input gives other results.
    """
    most = _HEADROOM * rerun.room(remedies) - rerun.missing
    knobs = sorted((knob for knob in _knobs(rerun) if knob.value > 1), key=lambda k: -k.value)
    for knob in knobs[:_MOST_KNOBS]:
        low, high = 0, knob.value
        while high - low > max(low // 1000, 1) and (work := work - rerun.profile.graph.work) > 0:
            middle = max((low + high) // 2 if low else high // 4, 1)
            profile = rerun.scope.supposing(knob.edits(middle), knob.variables(middle))
            if profile is None or profile.peak >= rerun.profile.peak:
                break
            if profile.peak <= most and rerun.fits(remedies, profile):
                low = middle
            else:
                high = middle
        if low:
            return f"Use a smaller input: {knob.words} is {knob.value:,}, and {low:,} would fit."
    return ""
