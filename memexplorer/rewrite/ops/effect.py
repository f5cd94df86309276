"""What a rule says of one call, and the helpers that rules share."""

import functools
import importlib
import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..graph import Array, Axes, NotUnderstoodError, Plain, Shape, concrete


class Call(NamedTuple):
    name: str  # such as `linalg.norm`
    library: str
    path: str = ""  # of the callee, such as `scipy.linalg.norm` or `numpy.ndarray.sum`, if any


class Result(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]
    axes: Axes
    base: Array | None = None  # the input that it is a view of
    strides: Shape | None = None
    offset: int = 0


@dataclass
class Effect:
    """graph.Node explains the fields."""

    inputs: list[tuple[Array, Axes]]
    results: list[Result]
    numbers: list[Plain] = field(default_factory=list)
    extents: list[tuple[Plain, Hashable]] = field(default_factory=list)
    combine: str = ""
    writes: Array | None = None
    is_tuple: bool = False
    may_alias: bool = False  # for this call alone; see `Row`
    workspace: int = 0  # a guess, for where the record has not shown it
    plan: int = 0  # the same, for a transform's plan
    flops: int = 0
    library: str = ""  # of the results, if it is not the inputs'


def array(value: Any) -> Array:
    if type(value) is not Array:
        raise NotUnderstoodError
    return value


def numbers(*values: Any) -> list[Plain]:
    """Those that were given. An array among them is more than the rule knows of."""
    given = [value for value in values if value is not None]
    if any(type(value) is not Plain for value in given):
        raise NotUnderstoodError
    return given


def own(x: Array) -> Axes:
    return tuple(range(x.ndim))


def apart(count: int) -> Axes:
    return (None,) * count


def without(axes: Axes, which: Iterable[int]) -> Axes:
    blocked = set(which)
    return tuple(None if i in blocked else label for i, label in enumerate(axes))


def axes_of(axis: Any, ndim: int) -> list[int]:
    """The axes that an `axis` argument names."""
    if (axis := concrete(axis)) is None:
        return list(range(ndim))
    chosen = list(map(operator.index, axis if isinstance(axis, tuple | list) else [axis]))
    if not all(-ndim <= n < ndim for n in chosen):
        raise ValueError("the axis is out of range")
    return [n % ndim for n in chosen]


def items(value: Any) -> list[Any]:
    return list(value) if type(value) in (tuple, list) else [value]


def shape_of(value: Any) -> Shape:
    return tuple(operator.index(concrete(length)) for length in items(value))


def extents_of(value: Any) -> tuple[Axes, list[tuple[Plain, Hashable]]]:
    """For a shape argument: a label for each length that is another array's, and those lengths."""
    lengths = items(value)
    found = [(n, i) for i, n in enumerate(lengths) if type(n) is Plain and n.length]
    return tuple(i if (n, i) in found else None for i, n in enumerate(lengths)), list(found)


def broadcast(shapes: Iterable[Shape]) -> Shape:
    distinct = set(shapes) - {()}
    return distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)


def aligned(shape: Shape, whole: Shape) -> Axes:
    """The labels of an operand that is broadcast to `whole`, whose own are 0, 1 and so on."""
    skipped = len(whole) - len(shape)
    return tuple(i if n == whole[i] else None for i, n in enumerate(shape, skipped))


def across(a: Array, axes: list[int], dtype: np.dtype[Any], length: int | None = None) -> Effect:
    """Each result depends on the whole of these axes. `length` is the new one of the last."""
    labels, shape = without(own(a), axes), list(a.shape)
    if length is not None:
        shape[axes[-1]] = length
    return Effect([(a, labels)], [Result(tuple(shape), dtype, labels)])


def dtype_of(name: str, *operands: Any, **options: Any) -> np.dtype[Any]:
    """The dtype that NumPy or SciPy gives for such operands, found by calling it on tiny ones."""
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
