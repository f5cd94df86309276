"""What a rule says of one call, and the helpers that rules share."""

import functools
import importlib
import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..graph import Array, Axes, NotUnderstoodError, Plain, Shape, concrete
from .backends import Backend, backend_of


class Call(NamedTuple):
    """Which function of which library is called."""

    name: str  # such as `linalg.norm`
    library: str
    path: str = ""  # of the callee, such as `scipy.linalg.norm` or `numpy.ndarray.sum`, if any

    @property
    def backend(self) -> Backend:
        return backend_of(self.library)


class Result(NamedTuple):
    """One array that a call gives."""

    shape: Shape
    dtype: np.dtype[Any]
    axes: Axes
    base: Array | None = None  # the input that it is a view of
    strides: Shape | None = None
    offset: int = 0


@dataclass
class Effect:
    """What one call reads, makes and writes. `graph.Node` explains the fields that it shares."""

    inputs: list[tuple[Array, Axes]]
    results: list[Result]
    numbers: list[Plain] = field(default_factory=list)
    extents: list[tuple[Plain, Hashable]] = field(default_factory=list)
    combine: str = ""
    writes: Array | None = None
    is_tuple: bool = False
    is_list: bool = False
    block: int = 0  # the bytes of one block that all the results share, if they do
    may_alias: bool = False  # for this call alone; see `Row`
    workspace: int = 0  # a guess, for where the record has not shown it
    plan: int = 0  # the same, for a transform's plan
    flops: int = 0
    library: str = ""  # of the results, if it is not the inputs'


def array(value: Any) -> Array:
    """Returns an argument that has to be an array, and raises if it is not."""
    if type(value) is not Array:
        raise NotUnderstoodError
    return value


def numbers(*values: Any) -> list[Plain]:
    """Returns the optional arguments that were given, and raises unless all are plain values."""
    given = [value for value in values if value is not None]
    if any(type(value) is not Plain for value in given):
        raise NotUnderstoodError
    return given


def plain_among(*values: Any) -> list[Plain]:
    """Returns the plain values among some arguments, and passes over the rest."""
    return [value for value in values if type(value) is Plain]


def own(x: Array) -> Axes:
    """Returns a different label for each axis of an array."""
    return tuple(range(x.ndim))


def apart(count: int) -> Axes:
    """Returns the labels for so many axes that run side by side with no other."""
    return (None,) * count


def without(axes: Axes, which: Iterable[int]) -> Axes:
    """Returns the labels, with None for the axes at these places."""
    blocked = set(which)
    return tuple(None if i in blocked else label for i, label in enumerate(axes))


def axes_of(axis: Any, ndim: int) -> list[int]:
    """Returns the axes that an `axis` argument names, counted from 0."""
    if (axis := concrete(axis)) is None:
        return list(range(ndim))
    chosen = list(map(operator.index, axis if isinstance(axis, tuple | list) else [axis]))
    if not all(-ndim <= n < ndim for n in chosen):
        raise ValueError("the axis is out of range")
    return [n % ndim for n in chosen]


def items(value: Any) -> list[Any]:
    """Returns the items of a tuple or a list, and any other value as a list of one."""
    return list(value) if type(value) in (tuple, list) else [value]


def shape_of(value: Any) -> Shape:
    return tuple(operator.index(concrete(length)) for length in items(value))


def extents_of(value: Any) -> tuple[Axes, list[tuple[Plain, Hashable]]]:
    """Returns the labels for a shape argument, and its lengths that come from other arrays.

    Only an axis with such a length gets a label.
    """
    lengths = items(value)
    found = [(n, i) for i, n in enumerate(lengths) if type(n) is Plain and n.length]
    return tuple(i if (n, i) in found else None for i, n in enumerate(lengths)), list(found)


def broadcast(shapes: Iterable[Shape]) -> Shape:
    distinct = set(shapes) - {()}
    return distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)


def aligned(shape: Shape, whole: Shape) -> Axes:
    """Returns the labels of an operand that is broadcast to `whole`, whose own are 0, 1, …."""
    skipped = len(whole) - len(shape)
    return tuple(i if n == whole[i] else None for i, n in enumerate(shape, skipped))


def across(a: Array, axes: list[int], dtype: np.dtype[Any], length: int | None = None) -> Effect:
    """Returns the effect of a call that needs the whole of some axes for each result.

    `length` is the new length of the last of those axes, if it changes.
    """
    labels, shape = without(own(a), axes), list(a.shape)
    if length is not None:
        shape[axes[-1]] = length
    return Effect([(a, labels)], [Result(tuple(shape), dtype, labels)])


def dtype_of(name: str, *operands: Any, **options: Any) -> np.dtype[Any]:
    """Returns the dtype that NumPy or SciPy gives for such operands, by trying tiny ones."""
    kinds: list[tuple[Any, bool]] = []
    for operand in operands:
        if type(operand) is Array:
            kinds.append((operand.dtype, True))
        elif operand is None or type(operand) is Plain:
            kinds.append((type(operand and operand.value), False))
        else:
            raise NotUnderstoodError
    given = {key: value for key, option in options.items() if (value := concrete(option))}
    return _tried(name, tuple(kinds), tuple(given.items()))


@functools.lru_cache(2048)
def _tried(name: str, kinds: tuple[tuple[Any, bool], ...], options: Any) -> np.dtype[Any]:
    samples = [
        np.ones(2, kind) if is_array else None if kind is type(None) else kind(1)
        for kind, is_array in kinds
    ]
    home = importlib.import_module("scipy") if name.startswith("special.") else np
    with np.errstate(all="ignore"):
        return np.asarray(operator.attrgetter(name)(home)(*samples, **dict(options))).dtype


def is_none(value: Any) -> bool:
    return value is None or (type(value) is Plain and value.value is None)
