"""Rules for calls that work element by element."""

import math
from typing import Any

import numpy as np

from ..graph import Array, NotUnderstoodError, Plain, concrete
from .backends import CUPY, NUMPY, backend_of
from .effect import (
    Call,
    Effect,
    Result,
    aligned,
    apart,
    array,
    broadcast,
    dtype_of,
    is_none,
    numbers,
    own,
    plain_among,
)


def result_type(call: Call, *operands: Any, **options: Any) -> np.dtype[Any]:
    """Returns the dtype of a call's result. CuPy's special functions are taken to be like `sin`."""
    if not (call.name.startswith("special.") and call.backend is CUPY):
        return dtype_of(call.name, *operands, **options)
    if any(type(x) is Array and x.dtype.itemsize < 4 for x in operands):
        raise NotUnderstoodError  # some of them give half precision for these, and others do not
    return dtype_of("sin", *operands, **options)


def mapped(operands: list[Any], dtype: np.dtype[Any], out: Any = None) -> Effect:
    """Returns the effect of an elementwise operation, which may write into `out`."""
    target = None if is_none(out) else array(out)
    arrays = [x for x in (*operands, target) if type(x) is Array]
    shape = broadcast(x.shape for x in arrays)
    if target and target.shape != shape:
        raise ValueError("the result does not fit its target")
    if any(type(x) is Plain and isinstance(x.value, str | bytes) for x in operands):
        raise NotUnderstoodError  # a text's length decides the size
    axes = tuple(range(len(shape)))
    result = Result(shape, dtype, axes)
    if target:
        result = Result(shape, target.dtype, axes, target, target.strides, target.offset)
    inputs = [(x, aligned(x.shape, shape)) for x in arrays]
    return Effect(inputs, [result], plain_among(*operands), writes=target)


def ufunc(
    call: Call, *operands: Any, out: Any = None, dtype: Any = None, casting: Any = "same_kind"
) -> Effect:
    if concrete(casting) not in ("same_kind", "safe"):
        raise NotUnderstoodError
    count = 1 if "." in call.name else getattr(np, call.name).nin
    if len(operands) == count + 1:
        *rest, out = operands
        operands = tuple(rest)
    if type(out) is Array and not out.ndim and backend_of(out.library).has_scalars:
        raise NotUnderstoodError  # it may be a scalar, which cannot be written
    made = result_type(call, *operands, dtype=dtype)
    if not is_none(out) and not np.can_cast(made, array(out).dtype, concrete(casting)):
        raise TypeError("the result cannot be cast to its target")
    return mapped(list(operands), made, out)


def special(call: Call, *operands: Any) -> Effect:
    """Rule for special functions of two real operands.

    In SciPy a number beside single precision may widen it, so that is not understood.
    """
    kinds = [x.dtype for x in operands if type(x) is Array]
    if len(operands) != 2 or kinds not in (["f8"], ["f8", "f8"], ["f4", "f4"]):
        raise NotUnderstoodError
    return mapped(list(operands), dtype_of("hypot", *operands))


def elementwise(call: Call, *operands: Any) -> Effect:
    if call.name == "where" and len(operands) != 3:
        raise NotUnderstoodError
    if call.name == "sinc" and array(operands[0]).dtype.kind not in "fc":  # the libraries differ
        raise NotUnderstoodError
    return mapped(list(operands), dtype_of(call.name, *operands))


def isclose(call: Call, a: Any, b: Any, *given: Any, **named: Any) -> Effect:
    """Rule for `isclose`. `given` and `named` are its tolerances."""
    return mapped([a, b, *numbers(*given, *named.values())], dtype_of("isclose", a, b))


def allclose(call: Call, a: Any, b: Any, *given: Any, **named: Any) -> Effect:
    effect = isclose(call, array(a), b, *given, **named)
    effect.workspace, effect.combine = math.prod(effect.results[0].shape), "all"
    effect.results = [Result((), np.dtype(bool), ())]
    return effect


def array_equal(call: Call, a1: Any, a2: Any) -> Effect:
    if array(a1).shape != array(a2).shape:
        raise NotUnderstoodError
    effect = allclose(call, a1, a2)
    effect.combine = ""  # unlike its parts, the whole does not broadcast
    effect.inputs = [(x, apart(x.ndim)) for x in (a1, a2)]
    return effect


def select(call: Call, condlist: Any, choicelist: Any, default: Any = None) -> Effect:
    if {type(condlist), type(choicelist)} != {list} or type(default) not in (Plain, type(None)):
        raise NotUnderstoodError
    dtype = np.result_type(*(array(x).dtype for x in choicelist))
    if dtype.kind not in "fc":  # the libraries differ on what the default does to integers
        raise NotUnderstoodError
    return mapped([*map(array, condlist), *choicelist, default], dtype)


def polyval(call: Call, p: Any, x: Any) -> Effect:
    """Rule for `polyval`. CuPy makes every power of `x` at once."""
    if array(p).ndim != 1:
        raise NotUnderstoodError
    effect = mapped([array(x)], np.result_type(p.dtype, x.dtype))
    effect.inputs.append((p, (None,)))
    copies = 2 * p.size if call.backend is CUPY else 1
    effect.workspace = copies * x.size * effect.results[0].dtype.itemsize
    return effect


def clip(
    call: Call, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **ends: Any
) -> Effect:
    if ends.keys() - {"min", "max"}:
        raise NotUnderstoodError
    numbers(*ends.values())
    a_min, a_max = ends.get("min", a_min), ends.get("max", a_max)
    return mapped([a, a_min, a_max], dtype_of("clip", a, a_min, a_max), out)


def same_type(call: Call, a: Any, *given: Any, **named: Any) -> Effect:
    """Rule for `round`, and for `nan_to_num` without the argument that makes it work in place."""
    if named.keys() - {"decimals", "nan", "posinf", "neginf"} or (given and "nan" in call.name):
        raise NotUnderstoodError
    if array(a).dtype.kind == "b":  # NumPy rounds these to floats
        raise NotUnderstoodError
    numbers(*given, *named.values())
    return mapped([a], a.dtype)


def copyto(call: Call, dst: Any, src: Any, *, where: Any = None) -> Effect:
    if type(src) not in (Array, Plain) or not (where is None or type(where) is Array):
        raise NotUnderstoodError
    effect = mapped([src, where], array(dst).dtype, dst)
    effect.results.clear()
    return effect


def convert(call: Call, a: Any, dtype: Any = None, *, copy: Any = None) -> Effect:
    """Rule for `astype`, `copy`, `asarray` and the like, which may move data between libraries."""
    if type(a) is not Array:
        sample = np.array(concrete(a), concrete(dtype))
        return Effect([], [Result(sample.shape, sample.dtype, apart(sample.ndim))])
    if call.name == "get" and not backend_of(a.library).is_gpu:
        raise NotUnderstoodError
    library = a.library if call.name in ("astype", "copy") else call.library
    if call.name in ("get", "asnumpy"):
        library = NUMPY.name
    wanted = a.dtype if is_none(dtype) else np.dtype(concrete(dtype))
    copies = call.name in ("astype", "array", "copy") if is_none(copy) else concrete(copy)
    copies |= call.name == "ascontiguousarray" and not a.is_contiguous
    effect = mapped([a], wanted)
    if not copies and (wanted, library) == (a.dtype, a.library):
        effect.results = [Result(a.shape, wanted, own(a), a, a.strides, a.offset)]
    effect.library, effect.may_alias = library, copy is not None
    return effect


def part(call: Call, a: Any) -> Effect:
    """Rule for `real`, `imag` and the method `conj`, which often give views."""
    is_complex = array(a).dtype.kind == "c"
    dtype = a.dtype if call.name == ".conj" else dtype_of("real", a)
    effect = mapped([a], dtype)
    if is_complex != (call.name == ".conj") or call.name == "real":
        offset = a.offset + dtype.itemsize if call.name == "imag" else a.offset
        effect.results = [Result(a.shape, dtype, own(a), a, a.strides, offset)]
    return effect
