"""Rules for transforms and filters, whose results depend on the whole of some axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph import Array, NotUnderstoodError, concrete
from .effect import (
    Call,
    Effect,
    Result,
    across,
    apart,
    array,
    axes_of,
    is_none,
    items,
    numbers,
    own,
    plain_among,
    shape_of,
    without,
)

IN_ONE_PASS = 8192  # cuFFT needs no work area up to about this length
_WIDEST = 4096  # items in a filter's window


def shift(call: Call, x: Any, axes: Any = None) -> Effect:
    return across(x, axes_of(axes, array(x).ndim), x.dtype)


def _may_overwrite(rule: Callable[..., Effect]) -> Callable[..., Effect]:
    """Lets a transform take the `overwrite_x` of `cupyx.scipy.fft`."""

    @functools.wraps(rule)
    def extended(call: Call, a: Any, *args: Any, overwrite_x: Any = False, **named: Any) -> Effect:
        effect = rule(call, a, *args, **named)
        if overwrite_x is False:
            return effect
        (made,) = effect.results
        is_alike = made.shape == a.shape and a.is_dense and "rfft" not in call.name
        is_alike &= set(made.axes) == {None}  # a tile of a batch would be copied, not overwritten
        if not (is_alike and call.path.startswith("cupyx.") and concrete(overwrite_x)):
            raise NotUnderstoodError
        effect.writes, effect.workspace = a, 0
        if made.dtype == a.dtype and a.is_contiguous:
            effect.results = [made._replace(base=a, strides=a.strides, offset=a.offset)]
        else:  # it works in a copy, though for another dtype or layout it would not
            effect.may_alias = not (a.is_temporary and a.buffer.is_new)
        return effect

    return extended


@_may_overwrite
def fft(call: Call, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Effect:
    effect = _transform(call, a, axes_of(axis, array(a).ndim), concrete(n))
    effect.numbers = [] if is_none(n) else [n]
    return effect


@_may_overwrite
def fftn(call: Call, a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Effect:
    axes = (-2, -1) if is_none(axes) and call.name.endswith("2") else axes
    along = axes_of(axes, array(a).ndim)
    if is_none(s):
        return _transform(call, a, along, None)
    lengths = dict(zip(along, shape_of(s), strict=True))
    if min(lengths.values()) < 1:
        raise NotUnderstoodError
    effect = _transform(call, a, along, lengths[along[-1]], lengths)
    # Without `axes`, the number of lengths says which are meant.
    effect.numbers = [] if is_none(axes) else items(s)
    return effect


def _transform(
    call: Call, a: Array, axes: list[int], n: int | None, padded: dict[int, int] | None = None
) -> Effect:
    if a.dtype == "f2":  # only some of the transforms widen it
        raise NotUnderstoodError
    name, length = call.name.removeprefix("fft."), n or a.shape[axes[-1]]
    dtype = np.result_type(a.dtype if a.dtype.kind in "fc" else float, np.complex64)
    if name.startswith("irfft"):
        dtype, length = np.finfo(dtype).dtype, n or 2 * (length - 1)
    elif name.startswith("rfft"):
        length = length // 2 + 1
    effect = across(a, axes, dtype)
    lengths = dict(enumerate(a.shape)) | (padded or {}) | {axes[-1]: length}
    effect.results = [effect.results[0]._replace(shape=tuple(lengths.values()))]
    effect.flops = 100 * a.size
    if call.backend.is_gpu:  # it copies what cuFFT cannot read as it is, or would overwrite
        size = math.prod(lengths.values()) * dtype.itemsize
        is_ready = name.startswith("rfft") or (a.dtype == dtype and not name.startswith("irfft"))
        is_part = call.backend.block_size(a.nbytes) < a.buffer.size
        is_ready &= len(axes) > 1 or not is_part  # along one axis, it copies any view
        effect.workspace = 0 if is_ready and a.is_contiguous else size
        effect.plan = size if len(axes) > 1 or length > IN_ONE_PASS else 0
    return effect


def filtered(call: Call, input: Any, *, axis: Any = -1, axes: Any = None, **named: Any) -> Effect:
    """Rule for the filters of `ndimage`. A size or a sigma per axis can leave some axes alone."""
    if named.keys() - {"size", "sigma", "weights", "mode", "cval", "truncate", "order"}:
        raise NotUnderstoodError
    size = named.get("sigma", named.get("size", named.get("weights")))
    axes = axis if call.name.endswith("1d") else axes
    along = axes_of(axes, array(input).ndim)
    if "order" in named and not call.name.endswith("1d"):  # a derivative looks along any axis
        raise NotUnderstoodError
    if type(size) in (tuple, list) and is_none(axes):
        least = 0 if "gaussian" in call.name else 1
        along = [i for i, n in enumerate(concrete(size)) if n > least]
    effect = across(input, along, input.dtype)
    effect.inputs += [(size, apart(size.ndim))] if type(size) is Array else []
    effect.flops = max(100, 2 * _window(call, size, named.get("truncate"), len(along))) * input.size
    return effect


def _window(call: Call, size: Any, truncate: Any, rank: int) -> int:
    """Returns how many items a filter reads for each result, and raises for a huge window."""
    if type(size) is Array:
        return size.size
    lengths = [n.value for n in numbers(*items(size))] or [3]
    if "gaussian" in call.name:
        lengths = [2 * n * (truncate.value if truncate else 4) for n in lengths]
    lengths = lengths if lengths[1:] else lengths * rank
    count = math.prod(lengths) if "median" in call.name else sum(lengths)
    if count > _WIDEST:
        raise NotUnderstoodError
    return int(count)


def _each_series(x: Any, axis: Any, least: str, copies: int) -> Effect:
    """Returns the effect of working along one axis, with so many temporaries like the result.

    `least` is the narrowest dtype that the result can have.
    """
    if array(x).dtype.kind not in "fc" or x.dtype.itemsize < 4:
        raise NotUnderstoodError
    dtype = np.result_type(x.dtype, least)
    effect = across(x, axes_of((axis,), x.ndim), dtype)
    effect.workspace, effect.flops = copies * x.size * dtype.itemsize, 100 * x.size
    return effect


def hilbert(call: Call, x: Any, *, axis: Any = -1) -> Effect:
    effect = _each_series(x, axis, "c8", 2)
    if call.backend.is_gpu and x.shape[concrete(axis)] > IN_ONE_PASS:
        effect.plan = effect.workspace // 2
    return effect


def detrend(call: Call, data: Any, axis: Any = -1, type: Any = None) -> Effect:
    return _each_series(data, axis, "f4", 2)


def smoothed(
    call: Call, x: Any, window_length: Any, polyorder: Any, *, deriv: Any = None, axis: Any = -1
) -> Effect:
    if array(x).dtype.kind != "f":
        raise NotUnderstoodError
    effect = _each_series(x, axis, "f4", 0)
    effect.numbers = numbers(window_length, polyorder, deriv)
    return effect


def unwrap(call: Call, p: Any, *, axis: Any = -1) -> Effect:
    return _each_series(p, axis, "f4", 4)


def recursive(call: Call, *given: Any, axis: Any = -1) -> Effect:
    """Rule for the recursive filters of `signal`, with coefficients in double precision."""
    count = 1 if "sos" in call.name else 2
    coefficients, (x, axis, *_) = given[:count], (*given[count:], axis)
    if given[count + 2 :] or any(array(each).dtype != "f8" for each in coefficients):
        raise NotUnderstoodError
    effect = _each_series(x, axis, "f8", 3 if "filtfilt" in call.name else 1)
    effect.inputs += [(each, apart(each.ndim)) for each in coefficients]
    return effect


def windows(call: Call, x: Any, window_shape: Any, axis: Any = None) -> Effect:
    """Rule for `sliding_window_view`."""
    along, lengths = axes_of(axis, array(x).ndim), shape_of(window_shape)
    shape, labels = list(x.shape), without(own(x), along)
    for i, length in zip(along, lengths, strict=True):
        shape[i] -= length - 1
    strides, axes = (*x.strides, *(x.strides[i] for i in along)), labels + apart(len(along))
    result = Result((*shape, *lengths), x.dtype, axes, x, strides, x.offset)
    return Effect([(x, labels)], [result], plain_among(*items(window_shape)))
