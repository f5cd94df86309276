"""Rules for `x[index]` and `x[index] = value`."""

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..graph import Array, Axes, NotUnderstoodError, Plain, Shape, concrete, contiguous
from .backends import backend_of
from .effect import Effect, Result, aligned, apart, broadcast, is_none

# The label of the axis that a mask makes. Arrays of indices make `(PICKED, 0)`, `(PICKED, 1)`, ….
PICKED = "picked"
PICKED_ROWS = (PICKED, 0)


def _is(value: Any, constant: object) -> bool:
    return type(value) is Plain and value.value is constant


def is_mask(value: Any) -> bool:
    return type(value) is Array and value.dtype == bool


def _expanded(x: Array, index: Any) -> list[Any]:
    """Returns the items of an index, with a full slice for each axis that it leaves out."""
    given = list(index) if type(index) is tuple else [index]
    for i, item in enumerate(given):
        if type(item) is Plain and type(part := item.value) is slice:
            given[i] = slice(*(Plain(n, item.born) for n in (part.start, part.stop, part.step)))
    used = sum(i.ndim if is_mask(i) else not (_is(i, None) or _is(i, ...)) for i in given)
    if used > x.ndim:
        raise IndexError("there are too many indices")
    at = next((i for i, item in enumerate(given) if _is(item, ...)), len(given))
    given[at : at + 1] = [slice(None)] * (x.ndim - used)
    return given


def _follows_the_ends(part: slice) -> bool:
    """Whether a slice drops the same number of items from each end of an axis of any length."""
    if not (is_none(part.step) or concrete(part.step) == 1):
        return False
    starts = is_none(part.start) or (concrete(part.start) >= 0 and not part.start.lengths)
    stops = is_none(part.stop) or bool(part.stop.length) or concrete(part.stop) < 0
    return starts and stops


def _counts_rows(x: Array, given: tuple[Any, ...]) -> Plain | None:
    """Returns the `n` of `x[arange(n), columns]`, which picks from each row, or None."""
    if len(given) != 2 or any(type(i) is not Array or i.shape != x.shape[:1] for i in given):
        return None
    node = given[0].node
    is_counter = node and node.op == "arange" and len(node.numbers) == 1 and not is_mask(given[1])
    return node.numbers[0] if is_counter else None


def listed(item: Any) -> Effect | None:
    """Returns the effect of making an array of a range or of a list of integers, or None."""
    if type(item) is Plain and type(item.value) is range:
        count, numbers = len(concrete(item)), [item]
    elif type(item) is list and all(type(n) is Plain and type(n.value) is int for n in item):
        count, numbers = len(item), list(dict.fromkeys(item))
    else:
        return None
    return Effect([], [Result((count,), np.dtype(int), apart(1))], numbers)


def index(x: Array, given: Any, share: Callable[[Array], float]) -> Effect:
    """Returns the effect of `x[given]`. `share` tells how much of a mask is true."""
    reading = _Index(x, given)
    if arrays := [item for _, item in reading.pickers if type(item) is Array]:
        return reading.picked(arrays, share)
    return reading.view()


class _Index:
    """Reads the items of an index, one axis of the array after another."""

    def __init__(self, x: Array, given: Any) -> None:
        self.x, self.effect, self.offset = x, Effect([], []), x.offset
        self.labels: list[Hashable] = []  # of the axes that have been read
        self.pickers: list[tuple[int, Any]] = []  # arrays and integers, with their axes' places
        self.shape: Shape = ()  # this and the next two are of the axes that slices and None give
        self.strides: Shape = ()
        self.axes: Axes = ()
        for item in _expanded(x, given):
            if _is(item, None):
                self._add_axis(1, 0, None)
            elif type(item) is slice:
                self._slice(item)
            elif type(item) is Array and item.dtype.kind in "biu":
                self._array(item, given)
            else:
                self._integer(item)
        self.effect.inputs = [(x, tuple(self.labels))]

    def _add_axis(self, length: int, stride: int, label: Hashable) -> None:
        self.shape += (length,)
        self.strides += (stride,)
        self.axes += (label,)

    def _slice(self, item: slice) -> None:
        axis = len(self.labels)
        span = range(self.x.shape[axis])[concrete(item)]
        label = axis if _follows_the_ends(item) else None
        self._add_axis(len(span), self.x.strides[axis] * span.step, label)
        self.offset += span.start * self.x.strides[axis]
        bounds = (item.start, item.stop, item.step)
        if label is None:
            self.effect.numbers += [n for n in bounds if not is_none(n)]
        else:  # a None counts too, since it may be a variable's
            self.effect.extents += [(n, label) for n in bounds if type(n) is Plain]
        self.labels.append(label)

    def _array(self, item: Array, given: Any) -> None:
        self.pickers.append((len(self.shape), item))
        if not self.labels and type(given) is tuple and (count := _counts_rows(self.x, given)):
            self.labels, self.effect.extents = [PICKED_ROWS], [(count, PICKED_ROWS)]
        else:
            self.labels += [PICKED, *apart(item.ndim - 1)] if is_mask(item) else [None]

    def _integer(self, item: Any) -> None:
        is_integer = type(item) is Plain and isinstance(item.value, int | np.integer)
        if not is_integer or type(item.value) is bool:
            raise NotUnderstoodError
        x, axis = self.x, len(self.labels)
        self.pickers.append((len(self.shape), item))
        self.offset += operator.index(item.value) % max(x.shape[axis], 1) * x.strides[axis]
        self.effect.numbers.append(item)
        self.labels.append(None)

    def view(self) -> Effect:
        """Returns the effect of an index that has no array in it."""
        x = self.x
        base = None if not self.shape and backend_of(x.library).has_scalars else x
        view = Result(self.shape, x.dtype, self.axes, base, self.strides, self.offset)
        self.effect.results = [view]
        return self.effect

    def picked(self, arrays: list[Array], share: Callable[[Array], float]) -> Effect:
        """Returns the effect of an index with a mask or with arrays of indices, which copies."""
        x, has_mask = self.x, any(map(is_mask, arrays))
        picked, new = self._by_mask(arrays, share) if has_mask else self._by_indices(arrays)
        at = self.pickers[0][0] if len({place for place, _ in self.pickers}) == 1 else 0
        strides = None
        if backend_of(x.library).keeps_layout:  # the picked axes come first in memory
            steps, rank = contiguous(picked + self.shape, x.dtype), len(picked)
            strides = steps[rank:][:at] + steps[:rank] + steps[rank:][at:]
        shape = self.shape[:at] + picked + self.shape[at:]
        axes = self.axes[:at] + new + self.axes[at:]
        self.effect.results = [Result(shape, x.dtype, axes, None, strides)]
        return self.effect

    def _by_mask(self, arrays: list[Array], share: Callable[[Array], float]) -> tuple[Shape, Axes]:
        mask, start = arrays[0], self.labels.index(PICKED)
        if len(arrays) > 1 or mask.shape != self.x.shape[start : start + mask.ndim]:
            raise NotUnderstoodError
        self.effect.inputs.append((mask, (PICKED, *apart(mask.ndim - 1))))
        if backend_of(self.x.library).is_gpu:  # it numbers the picked elements with a scan
            self.effect.workspace = 4 * mask.size
        return (math.ceil(share(mask) * mask.size),), (PICKED,)

    def _by_indices(self, arrays: list[Array]) -> tuple[Shape, Axes]:
        picked = broadcast(item.shape for item in arrays)
        for item in arrays:
            is_counter = item is arrays[0] and self.labels[0] == PICKED_ROWS
            places = apart(1) if is_counter else aligned(item.shape, picked)
            labels = tuple(None if i is None else (PICKED, i) for i in places)
            self.effect.inputs.append((item, labels))
        return picked, tuple((PICKED, i) for i in range(len(picked)))


def scatter(picking: Effect, value: Any) -> Effect:
    """Returns the effect of assigning to what a mask or an array of indices picks."""
    (result,), (target, labels) = picking.results, picking.inputs[0]
    effect = Effect(picking.inputs, [], picking.numbers, picking.extents, writes=target)
    effect.workspace = picking.workspace
    if type(value) is Plain:
        effect.numbers.append(value)
    elif type(value) is Array and value.ndim <= len(result.shape):
        places = aligned(value.shape, result.shape)
        effect.inputs.append((value, tuple(i if i is None else result.axes[i] for i in places)))  # type: ignore[call-overload]
    else:
        raise NotUnderstoodError
    if PICKED not in labels:  # indices may repeat, so the order matters
        effect.inputs = [(x, apart(x.ndim)) for x, _ in effect.inputs]
    return effect
