"""Rules for calls that compute: elementwise, and along axes.

A rule takes the call and its arguments, with the library's own names for them.
"""

import math
from typing import Any

import numpy as np

from ..graph import Array, NotUnderstoodError, Plain, concrete
from .effect import (
    Call,
    Effect,
    Result,
    aligned,
    apart,
    array,
    axes_of,
    broadcast,
    dtype_of,
    is_none,
    items,
    own,
    without,
)

IN_ONE_PASS = 8192  # cuFFT needs no work area up to about this length
# Calls that NumPy lacks, or that need more than two numbers, give the dtype of these.
_LIKE = {"special": "sin", "ndimage": "copy", "linalg.norm": "linalg.norm", "linalg": "sin"}
_COMBINED = {"amax": "max", "amin": "min", "count_nonzero": "sum", "nansum": "sum"} | {
    name: name for name in ("sum", "prod", "max", "min", "any", "all", "mean")
}


def _like(name: str) -> str:
    return _LIKE.get(name) or _LIKE.get(name.partition(".")[0], name)


def mapped(operands: list[Any], dtype: np.dtype[Any], out: Any = None) -> Effect:
    """An elementwise operation."""
    target = None if is_none(out) else array(out)
    arrays = [x for x in (*operands, target) if type(x) is Array]
    shape = broadcast(x.shape for x in arrays)
    if target and target.shape != shape:
        raise ValueError("the result does not fit its target")
    axes = tuple(range(len(shape)))
    result = Result(shape, dtype, axes)
    if target:
        result = Result(shape, target.dtype, axes, target, target.strides, target.offset)
    inputs = [(x, aligned(x.shape, shape)) for x in arrays]
    return Effect(inputs, [result], [x for x in operands if type(x) is Plain], writes=target)


def ufunc(call: Call, *operands: Any, out: Any = None, dtype: Any = None) -> Effect:
    count = 1 if "." in call.name else getattr(np, call.name).nin
    if len(operands) == count + 1:
        *rest, out = operands
        operands = tuple(rest)
    made = dtype_of(_like(call.name), *operands, dtype=dtype)
    if not is_none(out) and not np.can_cast(made, array(out).dtype, "same_kind"):
        raise TypeError("the result cannot be cast to its target")
    return mapped(list(operands), made, out)


def elementwise(call: Call, *operands: Any) -> Effect:
    if call.name == "where" and len(operands) != 3:
        raise NotUnderstoodError
    return mapped(list(operands), dtype_of(call.name, *operands))


def clip(call: Call, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None) -> Effect:
    return mapped([a, a_min, a_max], dtype_of("clip", a, a_min, a_max), out)


def same_type(call: Call, a: Any, *_: Any, decimals: Any = 0, nan: Any = 0) -> Effect:
    return mapped([a], array(a).dtype)


def copyto(call: Call, dst: Any, src: Any, *, where: Any = None) -> Effect:
    if type(src) not in (Array, Plain) or not (where is None or type(where) is Array):
        raise NotUnderstoodError
    effect = mapped([src, where], array(dst).dtype, dst)
    effect.results.clear()
    return effect


def convert(call: Call, a: Any, dtype: Any = None, copy: Any = None) -> Effect:
    """`astype`, `copy`, `asarray` and the like, which may also move data between libraries."""
    if type(a) is not Array:
        sample = np.array(concrete(a), concrete(dtype))
        return Effect([], [Result(sample.shape, sample.dtype, apart(sample.ndim))])
    library = {"get": "numpy", "asnumpy": "numpy", "astype": a.library, "copy": a.library}.get(
        call.name, call.library
    )
    if call.name in ("copy", "get", "asnumpy") and not is_none(dtype):
        raise NotUnderstoodError  # their second argument is an order or a stream
    wanted = a.dtype if is_none(dtype) else np.dtype(concrete(dtype))
    copies = call.name in ("astype", "array", "copy") if is_none(copy) else concrete(copy)
    copies |= call.name == "ascontiguousarray" and not a.is_contiguous
    effect = mapped([a], wanted)
    if not copies and (wanted, library) == (a.dtype, a.library):
        effect.results = [Result(a.shape, wanted, own(a), a, a.strides, a.offset)]
    effect.library, effect.may_alias = library, copy is not None
    return effect


def part(call: Call, a: Any) -> Effect:
    """`real`, `imag` and the method `conj`, which are often views."""
    is_complex = array(a).dtype.kind == "c"
    dtype = a.dtype if call.name == ".conj" else dtype_of("real", a)
    effect = mapped([a], dtype)
    if is_complex != (call.name == ".conj") or call.name == "real":
        offset = a.offset + dtype.itemsize * (call.name == "imag")
        effect.results = [Result(a.shape, dtype, own(a), a, a.strides, offset)]
    return effect


def _reduced(call: Call, a: Array, axis: Any, keepdims: Any, dtype: np.dtype[Any]) -> Effect:
    gone = axes_of(axis, a.ndim)
    kept = [i for i in own(a) if i not in gone or concrete(keepdims)]
    shape = tuple(1 if i in gone else n for i, n in enumerate(a.shape) if i in kept)
    result = Result(shape, dtype, tuple(None if i in gone else i for i in kept))
    copies = "median" in call.name or call.name.startswith(("nan", "linalg", "special"))
    copies |= call.library == "numpy" and call.name in ("std", "var")
    combine = _COMBINED.get(call.name, "")
    effect = Effect([(a, own(a))], [result], combine=combine, workspace=a.nbytes * copies)
    if "median" in call.name and call.library == "cupy":
        effect.workspace += a.nbytes * ("nan" in call.name or gone[-1:] != [a.ndim - 1])
        _add_sorting(effect, a, is_whole=len(gone) == a.ndim)
    return effect


def _add_sorting(effect: Effect, a: Array, *, is_whole: bool) -> None:
    """CuPy sorts all items with a second buffer; or rows, with keys, 2**22 items at a time."""
    effect.workspace += a.nbytes if is_whole else 24 * min(a.size, 1 << 22)
    effect.flops = (2_500 if is_whole else 10_000) * a.size


def reduce(
    call: Call, a: Any, axis: Any = None, *, keepdims: Any = False, dtype: Any = None, ddof: Any = 0
) -> Effect:
    effect = _reduced(call, array(a), axis, keepdims, dtype_of(_like(call.name), a, dtype=dtype))
    is_wide = a.dtype.kind == "f" and a.dtype.itemsize > 2  # squares of halves soon overflow
    if call.name in ("std", "var") and type(ddof) is int and is_wide:  # no `ddof` is given
        effect.combine = call.name
    if dtype is not None and effect.results[0].dtype.kind not in "fc":  # a total would widen it
        effect.combine = ""
    return effect


def norm(call: Call, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Effect:
    effect = reduce(call, x, axis, keepdims=keepdims)
    effect.workspace *= not is_none(axis) or call.library == "cupy"
    effect.combine = "norm" * is_none(ord)
    return effect


def quantile(call: Call, a: Any, q: Any, axis: Any = None, *, keepdims: Any = False) -> Effect:
    """Older CuPy gives float64; a change that rests on the wrong dtype fails its check."""
    sample = getattr(np, call.name)(np.ones(2, array(a).dtype), concrete(q))
    dtype = sample.dtype
    effect = _reduced(Call("quantile", call.library), a, axis, keepdims, dtype)
    effect.results = [
        Result((*sample.shape, *r.shape), dtype, (*apart(sample.ndim), *r.axes))
        for r in effect.results
    ]
    effect.numbers = [x for x in items(q) if type(x) is Plain]
    effect.workspace, effect.flops = a.nbytes, 400 * a.size
    if call.library == "cupy":
        _add_sorting(effect, a, is_whole=len(axes_of(axis, a.ndim)) == a.ndim)
    return effect


def unique(call: Call, ar: Any, *, distinct: int) -> Effect:
    """`distinct` is not the caller's: it is the most values that the record shows one to find."""
    effect = Effect(
        [(array(ar), apart(ar.ndim))], [Result((min(ar.size, distinct),), ar.dtype, apart(1))]
    )
    effect.workspace, effect.flops = ar.size + ar.nbytes, 400 * ar.size
    if call.library == "cupy":
        _add_sorting(effect, ar, is_whole=True)
    return effect


def _along(a: Array, axes: list[int], dtype: np.dtype[Any], length: int | None = None) -> Effect:
    """Each result depends on the whole of these axes. `length` is the new one of the last."""
    labels, shape = without(own(a), axes), list(a.shape)
    if length is not None:
        shape[axes[-1]] = length
    return Effect([(a, labels)], [Result(tuple(shape), dtype, labels)])


def _one_axis(a: Any, axis: Any) -> list[int]:
    if is_none(axis) and array(a).ndim != 1:
        raise NotUnderstoodError
    return axes_of(axis, array(a).ndim)


def sort(call: Call, a: Any, axis: Any = -1, kind: Any = None) -> Effect:
    along = _one_axis(a, axis)
    effect = _along(a, along, dtype_of(call.name.replace("partition", "sort"), a))
    effect.flops = 400 * a.size
    if a.library == "cupy":
        effect.workspace = a.nbytes * (along != [a.ndim - 1])
        _add_sorting(effect, a, is_whole=a.ndim == 1)
        if call.name.startswith("arg"):  # it sorts all rows at once
            effect.workspace = a.nbytes + (a.nbytes + 16 * a.size if a.ndim == 1 else 32 * a.size)
    return effect


def partition(call: Call, a: Any, kth: Any, axis: Any = -1) -> Effect:
    effect = sort(call, a, axis)
    effect.numbers = [k for k in items(kth) if type(k) is Plain]
    return effect


def scan(call: Call, a: Any, axis: Any = None, dtype: Any = None) -> Effect:
    return _along(a, _one_axis(a, axis), dtype_of(call.name, a, dtype=dtype))


def softmax(call: Call, x: Any, axis: Any = None) -> Effect:
    return _along(x, axes_of(axis, array(x).ndim), dtype_of("sin", x))


def diff(call: Call, a: Any, n: Any = 1, axis: Any = -1, **ends: Any) -> Effect:
    """`ends` has the numbers to prepend and to append."""
    (along,), numbers = axes_of(axis, array(a).ndim), list(ends.values())
    if any(type(x) is not Plain for x in numbers) or (ends and not concrete(n)):
        raise NotUnderstoodError
    dtype = np.result_type(a.dtype, *(np.asarray(x.value).dtype for x in numbers))
    effect = _along(a, [along], dtype, max(a.shape[along] + len(ends) - concrete(n), 0))
    effect.numbers, effect.workspace = numbers, a.size * dtype.itemsize * bool(ends)
    return effect


def gradient(call: Call, f: Any, spacing: Any = None, *, axis: Any = None) -> Effect:
    along = axes_of(None if is_none(axis) else axis, array(f).ndim)
    if type(spacing) is Array or f.dtype.kind not in "fc":
        raise NotUnderstoodError
    effect = _along(f, along, f.dtype)
    effect.results, effect.is_tuple = effect.results * len(along), len(along) > 1
    effect.numbers, effect.workspace = [spacing] * (spacing is not None), f.nbytes
    return effect


def trapezoid(call: Call, y: Any, x: Any = None, *, dx: Any = None, axis: Any = -1) -> Effect:
    if not (is_none(x) or array(x).ndim == 1) or type(dx) is Array:
        raise NotUnderstoodError
    effect = _reduced(call, array(y), axis, False, dtype_of("trapezoid", y, x, dx or Plain(1.0)))
    effect.inputs += [] if is_none(x) else [(x, apart(1))]
    effect.numbers, effect.workspace = [dx] * (dx is not None), 2 * y.nbytes
    return effect


def cross(call: Call, a: Any, b: Any) -> Effect:
    if {array(a).shape[-1], array(b).shape[-1]} != {3}:
        raise NotUnderstoodError
    effect = mapped([a, b], np.result_type(a.dtype, b.dtype))
    effect.inputs = [(x, (*axes[:-1], None)) for x, axes in effect.inputs]
    effect.results = [each._replace(axes=(*each.axes[:-1], None)) for each in effect.results]
    return effect


def roll(call: Call, a: Any, shift: Any, axis: Any = None) -> Effect:
    effect = _along(a, axes_of(axis, array(a).ndim), a.dtype)
    effect.numbers = [n for n in items(shift) if type(n) is Plain]
    return effect


def shift(call: Call, x: Any, axes: Any = None) -> Effect:
    return _along(x, axes_of(axes, array(x).ndim), x.dtype)


def fft(call: Call, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Effect:
    effect = _transform(call, a, axes_of(axis, array(a).ndim), concrete(n))
    effect.numbers = [] if is_none(n) else [n]
    return effect


def fftn(call: Call, a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Effect:
    axes = (-2, -1) if is_none(axes) and call.name.endswith("2") else axes
    effect = _transform(call, a, along := axes_of(axes, array(a).ndim), None)
    if not is_none(s):
        if not call.name.startswith("fft.ir") or concrete(s)[:-1] != tuple(
            a.shape[i] for i in along[:-1]
        ):
            raise NotUnderstoodError
        effect = _transform(call, a, along, concrete(s)[-1])
    return effect


def _transform(call: Call, a: Array, axes: list[int], n: int | None) -> Effect:
    name, length = call.name.removeprefix("fft."), n or a.shape[axes[-1]]
    dtype = np.result_type(a.dtype if a.dtype.kind in "fc" else float, np.complex64)
    if name.startswith("irfft"):
        dtype, length = np.finfo(dtype).dtype, n or 2 * (length - 1)
    elif name.startswith("rfft"):
        length = length // 2 + 1
    effect = _along(a, axes, dtype, length)
    effect.flops = 100 * a.size
    if a.library == "cupy":  # it copies what cuFFT cannot read as it is, or would overwrite
        size = math.prod(effect.results[0].shape) * dtype.itemsize
        is_ready = name.startswith("rfft") or (a.dtype == dtype and not name.startswith("irfft"))
        effect.workspace = size * (not (is_ready and a.is_contiguous))
        effect.plan = size * (len(axes) > 1 or length > IN_ONE_PASS)
    return effect


def filtered(
    call: Call, input: Any, *options: Any, axis: Any = -1, axes: Any = None, **named: Any
) -> Effect:
    """A filter of `ndimage`. A size or a sigma per axis can leave some axes alone."""
    if named.keys() - {"size", "sigma", "weights", "mode", "cval", "truncate"}:
        raise NotUnderstoodError
    size = options[0] if options else named.get("sigma", named.get("size", named.get("weights")))
    if call.name.endswith("1d"):
        axes, options = options[1] if options[1:] else axis, options[1:]
    if options[1:]:
        raise NotUnderstoodError
    along = axes_of(axes, array(input).ndim)
    if type(size) in (tuple, list) and is_none(axes):
        least = 0 if "gaussian" in call.name else 1
        along = [i for i, n in enumerate(concrete(size)) if n > least]
    effect = _along(input, along, input.dtype)
    effect.inputs += [(size, apart(size.ndim))] if type(size) is Array else []
    effect.flops = 100 * input.size
    return effect


def lookup(call: Call, *operands: Any, side: Any = None, invert: Any = None) -> Effect:
    """Elementwise in one operand, and reads the others whole."""
    which = int(call.name == "searchsorted")
    effect = mapped([array(operands[which])], dtype_of(call.name, *operands))
    effect.inputs += [(array(x), apart(x.ndim)) for i, x in enumerate(operands) if i != which]
    return effect


def take_along(call: Call, arr: Any, indices: Any, axis: Any = -1) -> Effect:
    (along,) = axes_of(axis, array(arr).ndim)
    if any(
        m != n
        for i, (m, n) in enumerate(zip(arr.shape, array(indices).shape, strict=True))
        if i != along
    ):
        raise NotUnderstoodError
    inputs = [(arr, without(own(arr), [along])), (indices, own(indices))]
    return Effect(inputs, [Result(indices.shape, arr.dtype, own(indices))])


def triangle(call: Call, m: Any, k: Any = 0) -> Effect:
    """Its axes do not run side by side with the result's, since the diagonal moves with a tile."""
    effect = _along(m, axes_of((-2, -1), array(m).ndim), m.dtype)
    effect.numbers, effect.workspace = [k] * (type(k) is Plain), math.prod(m.shape[-2:])
    return effect


def fill_diagonal(call: Call, a: Any, val: Any) -> Effect:
    if type(val) is not Plain:
        raise NotUnderstoodError
    return Effect([(array(a), apart(a.ndim))], [], [val], writes=a)
