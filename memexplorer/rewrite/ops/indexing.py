"""Rules for `x[index]` and `x[index] = value`."""

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..graph import Array, NotUnderstoodError, Plain, concrete, contiguous
from .effect import Effect, Result, aligned, apart, broadcast, is_none


def _is(value: Any, constant: object) -> bool:
    return type(value) is Plain and value.value is constant


def is_mask(value: Any) -> bool:
    return type(value) is Array and value.dtype == bool


def _expanded(x: Array, index: Any) -> list[Any]:
    """The index with a slice for each axis that it leaves out."""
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
    """The `n` of `x[arange(n), columns]`, which picks from each row."""
    if len(given) != 2 or any(type(i) is not Array or i.shape != x.shape[:1] for i in given):
        return None
    node = given[0].node
    is_counter = node and node.op == "arange" and len(node.numbers) == 1 and not is_mask(given[1])
    return node.numbers[0] if is_counter else None


def index(x: Array, given: Any, share: Callable[[Array], float]) -> Effect:
    """`share` tells how much of a mask is true."""
    effect, offset, axis = Effect([], []), x.offset, 0
    labels: list[Hashable] = []
    made: list[tuple[int, int, Hashable]] = []  # the length, stride and label of each new axis
    pickers: list[tuple[int, Any]] = []  # arrays and integers, with the place of their axes
    for item in _expanded(x, given):
        if _is(item, None):
            made.append((1, 0, None))
        elif type(item) is slice:
            span = range(x.shape[axis])[concrete(item)]
            label = axis if _follows_the_ends(item) else None
            made.append((len(span), x.strides[axis] * span.step, label))
            offset += span.start * x.strides[axis]
            bounds = [n for n in (item.start, item.stop, item.step) if not is_none(n)]
            if label is None:
                effect.numbers += bounds
            else:
                ends = (item.start, item.stop, item.step)  # a None may be a variable's
                effect.extents += [(n, label) for n in ends if type(n) is Plain]
            labels.append(label)
        elif type(item) is Array and item.dtype.kind in "biu":
            pickers.append((len(made), item))
            labels += ["picked", *apart(item.ndim - 1)] if is_mask(item) else [None]
            if not axis and type(given) is tuple and (count := _counts_rows(x, given)):
                labels, effect.extents = [("picked", 0)], [(count, ("picked", 0))]
        elif type(item) is Plain and isinstance(item.value, int | np.integer):
            if type(item.value) is bool:
                raise NotUnderstoodError
            pickers.append((len(made), item))
            offset += operator.index(item.value) % max(x.shape[axis], 1) * x.strides[axis]
            effect.numbers.append(item)
            labels.append(None)
        else:
            raise NotUnderstoodError
        axis = len(labels)
    shape, strides, axes = zip(*made, strict=True) if made else ((), (), ())
    effect.inputs = [(x, tuple(labels))]
    arrays = [item for _, item in pickers if type(item) is Array]
    if not arrays:
        is_scalar = not shape and x.library == "numpy"
        effect.results = [Result(shape, x.dtype, axes, None if is_scalar else x, strides, offset)]
        return effect
    if any(map(is_mask, arrays)):
        mask, start = arrays[0], labels.index("picked")
        if len(arrays) > 1 or mask.shape != x.shape[start : start + mask.ndim]:
            raise NotUnderstoodError
        picked: tuple[int, ...] = (math.ceil(share(mask) * mask.size),)
        new: tuple[Hashable, ...] = ("picked",)
        effect.inputs.append((mask, ("picked", *apart(mask.ndim - 1))))
        effect.workspace = 4 * mask.size * (x.library == "cupy")
    else:
        picked = broadcast(item.shape for item in arrays)
        new = tuple(("picked", i) for i in range(len(picked)))
        for item in arrays:
            is_counter = item is arrays[0] and labels[0] == ("picked", 0)
            own = apart(1) if is_counter else aligned(item.shape, picked)
            effect.inputs.append((item, tuple(None if i is None else ("picked", i) for i in own)))
    at = pickers[0][0] if len({place for place, _ in pickers}) == 1 else 0
    steps, rank = contiguous(picked + shape, x.dtype), len(picked)  # NumPy lays those out first
    steps = steps[rank:][:at] + steps[:rank] + steps[rank:][at:]
    shape, axes = shape[:at] + picked + shape[at:], axes[:at] + new + axes[at:]
    effect.results = [Result(shape, x.dtype, axes, None, steps if x.library == "numpy" else None)]
    return effect


def scatter(picking: Effect, value: Any) -> Effect:
    """Assigning to what a mask or an array of indices picks."""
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
    if "picked" not in labels:  # indices may repeat, so the order matters
        effect.inputs = [(x, apart(x.ndim)) for x, _ in effect.inputs]
    return effect
