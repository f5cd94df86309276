"""Where the record contradicts what was inferred of a variable, the record wins."""

import ast
import dataclasses
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from ....core.operands import Constant, Tensor, Variables
from ...code.liveness import mentions
from ...graph import Array, Plain, Shape
from ...ops.backends import backend_of
from .cells import Cell

_NEAR = 50  # a mask's length is inferred from bytes, so it may be off by one part in so many


class _Form(NamedTuple):
    """What an inferred array and a recorded one are compared by."""

    library: str
    dtype: Any
    shape: Shape
    order: tuple[int, ...]  # its axes that are longer than one, from the widest step down


class _Correction(NamedTuple):
    """A variable that the record shows to be other than was inferred."""

    inferred: Any  # a form, or a number
    seen: Tensor | Constant
    is_sure: bool  # or the cell ran in another state than a fresh kernel's


def _form_of(x: Array | Tensor) -> _Form:
    axes = (axis for axis, n in enumerate(x.shape) if n > 1 and x.strides[axis])
    return _Form(x.library, x.dtype, x.shape, tuple(sorted(axes, key=lambda a: -abs(x.strides[a]))))


def _is_of_another_kind(inferred: _Form, seen: _Form) -> bool:
    if inferred[:2] != seen[:2] or len(inferred.shape) != len(seen.shape):
        return True
    shared = set(inferred.order) & set(seen.order)
    first, second = ([axis for axis in form.order if axis in shared] for form in (inferred, seen))
    return first != second


def _contradicts(value: Any, seen: Any) -> bool:
    if type(value) is Plain and type(seen) is Constant:
        are_counts = value.is_known and type(value.value) is type(seen.value) is int
        return are_counts and value.value != seen.value
    if type(value) is not Array or type(seen) is not Tensor or not (value.ndim or seen.shape):
        return False
    lengths = zip(value.shape, seen.shape, strict=False)
    is_far = any(abs(a - b) * _NEAR > b for a, b in lengths)
    return is_far or _is_of_another_kind(_form_of(value), _form_of(seen))


class Corrections:
    """Learns corrections from the text that ran, and makes them in edited texts too.

    They are made at the start of each cell, where the record has the variables.
    """

    def __init__(self, cells: list[Cell], first_runs: Container[int]) -> None:
        self._cells, self._first_runs = cells, first_runs
        self._found: dict[int, dict[str, _Correction]] = {}  # by the cell that they are made before

    def learn(self, index: int, variables: Mapping[str, Any]) -> None:
        """Compares the variables before a cell with what it, and the one above it, recorded."""
        self._found[index] = found = {}
        for other, is_end in ((index, False), (index - 1, True)):
            cell = self._cells[other] if 0 <= other < len(self._cells) else None
            is_sure = other in self._first_runs
            if not (cell and (entry := cell.entry) and (cell.has_ended if is_end else is_sure)):
                continue  # at its start, a rerun may find the results of its earlier run
            for name, seen in ((entry.final or {}) if is_end else entry.globals).items():
                value: Any = variables.get(name)
                if _contradicts(value, seen) and (is_sure or type(value) is Array):
                    inferred = _form_of(value) if type(value) is Array else value.value
                    found[name] = _Correction(inferred, seen, is_sure)

    def made(self, index: int, variables: Mapping[str, Any]) -> Variables:
        """Returns new values for the variables that are still as they were wrongly inferred."""
        found: Variables = {}
        for name, (inferred, seen, is_sure) in self._found.get(index, {}).items():
            x = variables.get(name)
            if type(x) is Plain and type(seen) is Constant and x.value == inferred:
                found[name] = dataclasses.replace(x, value=seen.value, is_steady=False)
            elif type(x) is Array and type(seen) is Tensor and x.shape == inferred.shape:
                found[name] = _corrected(x, inferred, seen, is_sure=is_sure)
        return found

    def misjudged(self, index: int, statement: ast.stmt) -> list[str]:
        """Returns a statement's arrays that turned out to have another dtype or rank."""
        return [
            name
            for name, (inferred, seen, _) in self._found.get(index + 1, {}).items()
            if type(seen) is Tensor and name in mentions(statement)
            if _is_of_another_kind(inferred._replace(order=()), _form_of(seen))
        ]


def _corrected(x: Array, inferred: _Form, seen: Tensor, *, is_sure: bool) -> Array:
    if not is_sure:
        is_doubtful = x.is_doubtful or _is_of_another_kind(inferred, _form_of(seen))
        return dataclasses.replace(x, is_doubtful=is_doubtful)
    if (x.library, x.dtype) != inferred[:2]:  # an edit has converted it
        steps = tuple(step // seen.dtype.itemsize * x.dtype.itemsize for step in seen.strides)
        new = dataclasses.replace(x, shape=seen.shape, strides=steps)
    else:
        new = dataclasses.replace(
            x, library=seen.library, dtype=seen.dtype, shape=seen.shape, strides=seen.strides
        )
    if seen.alone and x.buffer.size and x.buffer.copies == 1 and new.library == x.library:
        x.buffer.size = backend_of(x.library).block_size(new.nbytes)
    return new
