"""Rules for calls that compute along axes: reductions, sorts and scans."""

import math
import operator
from typing import Any

import numpy as np

from ..graph import Array, NotUnderstoodError, Plain, concrete
from .backends import CUPY
from .effect import (
    Call,
    Effect,
    Result,
    across,
    apart,
    array,
    axes_of,
    dtype_of,
    is_none,
    items,
    numbers,
    own,
    plain_among,
    without,
)
from .maps import mapped, result_type

# For each reduction that can run on parts of an axis: how the parts' results are combined.
_COMBINED = {"amax": "max", "amin": "min", "count_nonzero": "sum", "nansum": "sum"} | {
    name: name for name in ("sum", "prod", "max", "min", "any", "all", "mean")
}


def _reduced(call: Call, a: Array, axis: Any, keepdims: Any, dtype: np.dtype[Any]) -> Effect:
    gone = axes_of(axis, a.ndim)
    kept = [i for i in own(a) if i not in gone or concrete(keepdims)]
    shape = tuple(1 if i in gone else n for i, n in enumerate(a.shape) if i in kept)
    result = Result(shape, dtype, tuple(None if i in gone else i for i in kept))
    copies = "median" in call.name or call.name.startswith(("nan", "linalg", "special"))
    copies |= not call.backend.is_gpu and call.name in ("std", "var")
    effect = Effect([(a, own(a))], [result], combine=_COMBINED.get(call.name, ""))
    effect.workspace = a.nbytes if copies else 0
    if "median" in call.name and call.backend.is_gpu:
        if "nan" in call.name or gone[-1:] != [a.ndim - 1]:
            effect.workspace += a.nbytes
        _add_sorting(effect, a, is_whole=len(gone) == a.ndim)
    return effect


def _add_sorting(effect: Effect, a: Array, *, is_whole: bool) -> None:
    """Adds a GPU's sort: a second buffer for a whole array, or keys for 2**22 items of rows."""
    effect.workspace += a.nbytes if is_whole else 24 * min(a.size, 1 << 22)
    effect.flops = (2_500 if is_whole else 10_000) * a.size


def reduce(
    call: Call, a: Any, axis: Any = None, *, keepdims: Any = False, dtype: Any = None, ddof: Any = 0
) -> Effect:
    effect = _reduced(call, array(a), axis, keepdims, result_type(call, a, dtype=dtype))
    is_wide = a.dtype.kind == "f" and a.dtype.itemsize > 2  # squares of halves soon overflow
    if call.name in ("std", "var") and type(ddof) is int and is_wide:  # no `ddof` is given
        effect.combine = call.name
    if dtype is not None and effect.results[0].dtype.kind not in "fc":  # a total would widen it
        effect.combine = ""
    return effect


def average(
    call: Call, a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False
) -> Effect:
    if is_none(weights):
        return reduce(call, a, axis, keepdims=keepdims)
    dtype = dtype_of("average", a, None, array(weights))
    effect = _reduced(call, array(a), axis, keepdims, dtype)
    effect.inputs.append((weights, own(a) if weights.shape == a.shape else apart(weights.ndim)))
    effect.workspace = a.size * dtype.itemsize
    return effect


def histogram(
    call: Call, a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None
) -> Effect:
    """Rule for `histogram`. The counts of parts add up, unless the data decides the edges."""
    ends = [] if is_none(range) else items(range)
    dtype: np.dtype[Any] = np.dtype(int)
    effect = Effect([(array(a), own(a))], [], ends, is_tuple=True)
    if a.dtype.kind not in "fiu" or any(type(end) is not Plain for end in ends):
        raise NotUnderstoodError
    if type(bins) is Array:
        edges = Result(bins.shape, bins.dtype, (None,), bins, bins.strides, bins.offset)
        effect.inputs.append((bins, (None,)))
    else:
        kind = a.dtype if a.dtype.kind == "f" else np.dtype(float)
        edges = Result((operator.index(concrete(bins)) + 1,), kind, (None,))
    if not is_none(weights):
        if array(weights).dtype.kind != "f":
            raise NotUnderstoodError
        effect.inputs.append((weights, own(a)))
        dtype = np.dtype(float) if call.backend is CUPY else weights.dtype
    effect.results = [Result((edges.shape[0] - 1,), dtype, (None,)), edges]
    effect.combine = "histogram" if edges.base or ends else ""
    effect.workspace = 0 if a.is_contiguous else a.nbytes
    effect.flops = 100 * a.size
    return effect


def norm(call: Call, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Effect:
    effect = reduce(call, x, axis, keepdims=keepdims)
    if is_none(axis) and not call.backend.is_gpu:  # it takes a dot product, with no copy
        effect.workspace = 0
    effect.combine = "norm" if is_none(ord) else ""
    return effect


def quantile(
    call: Call, a: Any, q: Any, axis: Any = None, *, keepdims: Any = False, method: Any = "linear"
) -> Effect:
    """Rule for quantiles. Older CuPy gives float64, and the check then refuses the change."""
    sample = getattr(np, call.name)(
        np.ones(2, array(a).dtype), concrete(q), method=concrete(method)
    )
    dtype = sample.dtype
    effect = _reduced(Call("quantile", call.library), a, axis, keepdims, dtype)
    effect.results = [
        Result((*sample.shape, *r.shape), dtype, (*apart(sample.ndim), *r.axes))
        for r in effect.results
    ]
    effect.numbers = plain_among(*items(q))
    effect.workspace, effect.flops = a.nbytes, 400 * a.size
    if call.backend.is_gpu:
        _add_sorting(effect, a, is_whole=len(axes_of(axis, a.ndim)) == a.ndim)
    return effect


def unique(call: Call, ar: Any, *, distinct: int) -> Effect:
    """Rule for `unique`. We supply `distinct`, the most values that a recorded call has found."""
    effect = Effect(
        [(array(ar), apart(ar.ndim))], [Result((min(ar.size, distinct),), ar.dtype, apart(1))]
    )
    effect.workspace, effect.flops = ar.size + ar.nbytes, 400 * ar.size
    if call.backend.is_gpu:
        _add_sorting(effect, ar, is_whole=True)
    return effect


def positions(call: Call, a: Any, *, share: float) -> Effect:
    """Rule for `nonzero` and its kin. We supply `share`, the fraction of `a` that is not zero."""
    if not array(a).ndim:
        raise NotUnderstoodError
    count, dtype = math.ceil(share * a.size), np.dtype(int)
    rank = 1 if call.name == "flatnonzero" else a.ndim
    effect = Effect([(a, apart(a.ndim))], [Result((count, rank), dtype, apart(2))])
    if call.name != "argwhere":  # they are the columns of what that gives
        effect.results = [Result((count,), dtype, apart(1), strides=(8 * rank,))] * rank
        effect.block, effect.is_tuple = 8 * count * rank, call.name == "nonzero"
    if call.backend.is_gpu:  # it compares with zero, and numbers the elements with a scan
        effect.workspace = (4 if a.dtype == bool else 5) * a.size
    return effect


def _one_axis(a: Any, axis: Any) -> list[int]:
    if is_none(axis) and array(a).ndim != 1:
        raise NotUnderstoodError
    return axes_of(axis, array(a).ndim)


def sort(call: Call, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Effect:
    along = _one_axis(a, axis)
    effect = across(a, along, dtype_of(call.name.replace("partition", "sort"), a))
    effect.flops = 400 * a.size
    if call.backend.is_gpu:
        effect.workspace = 0 if along == [a.ndim - 1] else a.nbytes
        _add_sorting(effect, a, is_whole=a.ndim == 1)
        if call.name.startswith("arg"):  # it sorts all rows at once
            effect.workspace = a.nbytes + (a.nbytes + 16 * a.size if a.ndim == 1 else 32 * a.size)
    return effect


def partition(call: Call, a: Any, kth: Any, axis: Any = -1) -> Effect:
    effect = sort(call, a, axis)
    effect.numbers = plain_among(*items(kth))
    return effect


def scan(call: Call, a: Any, axis: Any = None, dtype: Any = None) -> Effect:
    return across(a, _one_axis(a, axis), dtype_of(call.name, a, dtype=dtype))


def accumulate(call: Call, a: Any, axis: Any = 0) -> Effect:
    return across(a, axes_of((axis,), array(a).ndim), a.dtype)


def softmax(call: Call, x: Any, axis: Any = None) -> Effect:
    return across(x, axes_of(axis, array(x).ndim), result_type(call, x))


def diff(call: Call, a: Any, n: Any = 1, axis: Any = -1, **ends: Any) -> Effect:
    """Rule for `diff`. `ends` has the numbers to prepend and to append."""
    (along,), added = axes_of(axis, array(a).ndim), numbers(*ends.values())
    if ends and not concrete(n):
        raise NotUnderstoodError
    dtype = np.result_type(a.dtype, *(np.asarray(x.value).dtype for x in added))
    effect = across(a, [along], dtype, max(a.shape[along] + len(ends) - concrete(n), 0))
    effect.numbers, effect.workspace = added, a.size * dtype.itemsize if ends else 0
    return effect


def gradient(call: Call, f: Any, spacing: Any = None, *, axis: Any = None) -> Effect:
    along = axes_of(None if is_none(axis) else axis, array(f).ndim)
    if type(spacing) is Array or f.dtype.kind not in "fc":
        raise NotUnderstoodError
    effect = across(f, along, f.dtype)
    effect.results, effect.is_tuple = effect.results * len(along), len(along) > 1
    effect.numbers, effect.workspace = [] if spacing is None else [spacing], f.nbytes
    return effect


def trapezoid(call: Call, y: Any, x: Any = None, *, dx: Any = None, axis: Any = -1) -> Effect:
    if not (is_none(x) or array(x).ndim == 1) or type(dx) is Array:
        raise NotUnderstoodError
    effect = _reduced(call, array(y), axis, False, dtype_of("trapezoid", y, x, dx or Plain(1.0)))
    effect.inputs += [] if is_none(x) else [(x, apart(1))]
    effect.numbers, effect.workspace = [] if dx is None else [dx], 2 * y.nbytes
    return effect


def cross(call: Call, a: Any, b: Any) -> Effect:
    if {array(a).shape[-1], array(b).shape[-1]} != {3}:
        raise NotUnderstoodError
    effect = mapped([a, b], np.result_type(a.dtype, b.dtype))
    effect.inputs = [(x, (*axes[:-1], None)) for x, axes in effect.inputs]
    effect.results = [each._replace(axes=(*each.axes[:-1], None)) for each in effect.results]
    return effect


def roll(call: Call, a: Any, shift: Any, axis: Any = None) -> Effect:
    effect = across(a, axes_of(axis, array(a).ndim), a.dtype)
    effect.numbers = plain_among(*items(shift))
    return effect


def lookup(call: Call, *operands: Any, **named: Any) -> Effect:
    """Rule for calls that are elementwise in one operand, and read the others whole."""
    if named.keys() - {"side", "invert", "left", "right"}:
        raise NotUnderstoodError
    which = int(call.name == "searchsorted")
    given = [array(operands[which]), *numbers(*named.values())]
    effect = mapped(given, dtype_of(call.name, *operands))
    effect.inputs += [(array(x), apart(x.ndim)) for i, x in enumerate(operands) if i != which]
    return effect


def take(call: Call, a: Any, indices: Any, axis: Any) -> Effect:
    if array(indices).ndim != 1 or indices.dtype.kind not in "iu":
        raise NotUnderstoodError
    effect = across(a, axes_of((axis,), array(a).ndim), a.dtype, indices.size)
    effect.inputs.append((indices, (None,)))
    return effect


def take_along(call: Call, arr: Any, indices: Any, axis: Any = -1) -> Effect:
    (along,) = axes_of(axis, array(arr).ndim)
    lengths = enumerate(zip(arr.shape, array(indices).shape, strict=True))
    if any(m != n for i, (m, n) in lengths if i != along):
        raise NotUnderstoodError
    inputs = [(arr, without(own(arr), [along])), (indices, own(indices))]
    return Effect(inputs, [Result(indices.shape, arr.dtype, own(indices))])


def triangle(call: Call, m: Any, k: Any = 0) -> Effect:
    """Rule for `triu` and `tril`. The last two axes get no label, as a tile moves the diagonal."""
    effect = across(m, axes_of((-2, -1), array(m).ndim), m.dtype)
    effect.numbers, effect.workspace = plain_among(k), math.prod(m.shape[-2:])
    return effect


def fill_diagonal(call: Call, a: Any, val: Any) -> Effect:
    if type(val) is not Plain:
        raise NotUnderstoodError
    return Effect([(array(a), apart(a.ndim))], [], [val], writes=a)
