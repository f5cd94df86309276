"""The library calls that we understand: all are pure, but for those that make random numbers."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.operands import Plain, Tensor


class NotUnderstoodError(Exception):
    """The code may do something that we cannot follow, so it is left alone."""


OPERATORS: dict[type, tuple[str, str, Callable[..., Any]]] = {
    ast.Add: ("add", "+", operator.add),
    ast.Sub: ("subtract", "-", operator.sub),
    ast.Mult: ("multiply", "*", operator.mul),
    ast.Div: ("divide", "/", operator.truediv),
    ast.FloorDiv: ("floor_divide", "//", operator.floordiv),
    ast.Mod: ("remainder", "%", operator.mod),
    ast.Pow: ("power", "**", operator.pow),
    ast.BitAnd: ("bitwise_and", "&", operator.and_),
    ast.BitOr: ("bitwise_or", "|", operator.or_),
    ast.BitXor: ("bitwise_xor", "^", operator.xor),
    ast.USub: ("negative", "", operator.neg),
    ast.Invert: ("invert", "", operator.invert),
    ast.Lt: ("less", "", operator.lt),
    ast.LtE: ("less_equal", "", operator.le),
    ast.Gt: ("greater", "", operator.gt),
    ast.GtE: ("greater_equal", "", operator.ge),
    ast.Eq: ("equal", "", operator.eq),
    ast.NotEq: ("not_equal", "", operator.ne),
}


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


UFUNCS = {name for name, _, _ in OPERATORS.values()} | _words(
    "abs absolute fabs sign sqrt cbrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin "
    "cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh hypot floor ceil "
    "rint trunc maximum minimum fmax fmin mod true_divide logaddexp deg2rad rad2deg radians "
    "degrees conj conjugate isnan isinf isfinite logical_and logical_or logical_not logical_xor"
)
ELEMENTWISE = UFUNCS | {"where", "clip"}
SPLITTABLE = _words("sum prod min max amin amax any all mean")
REDUCTIONS = SPLITTABLE | _words("std var argmin argmax linalg.norm")
# Each axis of the result is an axis of an operand, or is short.
_KEEP_AXES = REDUCTIONS | _words(
    "matmul dot outer einsum tensordot roll cumsum cumprod sort copy astype zeros_like ones_like "
    "full_like stack round angle fft.fft fft.ifft fft.fft2 fft.ifft2 fft.fftn fft.ifftn "
    "fft.fftshift fft.ifftshift"
)
VIEWS = _words(
    "reshape transpose swapaxes moveaxis squeeze expand_dims flip broadcast_to real imag"
)
_SHAPED = _words("zeros ones full random.random random.standard_normal")
MAKERS = _SHAPED | _words("arange linspace random.rand random.randn random.normal random.uniform")
_KEYWORDS = _words("axis axes keepdims dtype size shift ord ddof")
_MOST_ARRAYS = {"stack": 99, "einsum": 99, "matmul": 2, "dot": 2, "outer": 2, "tensordot": 2}
_CODES = (5, 7, 11, 13, 17, 19)


def hollow(tensor: Tensor) -> Any:
    """An array of this shape and dtype that takes no memory."""
    return np.broadcast_to(np.ones((), tensor.dtype), tensor.shape)


def library_of(values: list[Any]) -> str:
    libraries = {value.library for value in values if isinstance(value, Tensor)}
    if len(libraries) != 1:
        raise NotUnderstoodError
    return libraries.pop()


def _run(
    function: Callable[..., Any],
    args: list[Any],
    keywords: dict[str, Any],
    stand_in: Callable[[Tensor], Any],
) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(real, value))
        if not isinstance(value, Tensor | Plain):
            raise NotUnderstoodError
        return stand_in(value) if isinstance(value, Tensor) else value.value

    return function(*map(real, args), **{name: real(value) for name, value in keywords.items()})


def elementwise(function: Callable[..., Any], args: list[Any]) -> Tensor:
    dtype = _run(function, args, {}, lambda tensor: np.ones(1, tensor.dtype)).dtype
    shape = np.broadcast_shapes(*(arg.shape for arg in args if isinstance(arg, Tensor)))
    scalars = [arg.value for arg in args if not isinstance(arg, Tensor)]
    if not all(isinstance(scalar, int | float | complex | np.generic) for scalar in scalars):
        raise NotUnderstoodError
    return Tensor(library_of(args), shape, dtype, fresh=True)


def view(function: Callable[..., Any], args: list[Any], keywords: dict[str, Any]) -> Tensor | Plain:
    result = _run(function, args, keywords, hollow)
    if args[0].library == "numpy" and not isinstance(result, np.ndarray):
        return Plain(result)
    return Tensor(args[0].library, result.shape, result.dtype, serial=args[0].serial)


def result(
    library: str, name: str, args: list[Any], keywords: dict[str, Any], *, is_method: bool
) -> Tensor | Plain:
    """What a call that is not elementwise gives."""
    if keywords.keys() - _KEYWORDS:
        raise NotUnderstoodError
    if name in MAKERS and not is_method:
        options = {key: option.value for key, option in keywords.items()}
        return _made(library, name, [arg.value for arg in args], options)
    if name not in VIEWS | _KEEP_AXES or (is_method and name == "sort"):  # that sorts in place
        raise NotUnderstoodError
    function = operator.attrgetter(name)(np.ndarray if is_method else np)
    if name in VIEWS:
        return view(function, args, keywords)
    flat = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
    tensors = [arg for arg in flat if isinstance(arg, Tensor)]
    too_many = len(args) > 2 and name not in ("roll", "einsum")
    if too_many or len(tensors) > _MOST_ARRAYS.get(name, 1):
        raise NotUnderstoodError  # a further argument could be `out`
    # Run it on tiny arrays in which each long axis has a length of its own, and map those back.
    long = sorted({length for tensor in tensors for length in tensor.shape if length > 4})
    codes = dict(zip(long, _CODES[: len(long)], strict=True))
    small = {t: np.ones([codes.get(n, n) for n in t.shape], t.dtype) for t in tensors}
    tiny = _run(function, args, keywords, small.__getitem__)
    lengths = {code: length for length, code in codes.items()} | {n: n for n in range(5)}
    if (library := library_of(tensors)) == "numpy" and not isinstance(tiny, np.ndarray):
        return Plain(tiny)
    shape = tuple(lengths[n] for n in tiny.shape)
    if any(np.may_share_memory(tiny, array) for array in small.values()):  # einsum("ij->ji", x)
        return Tensor(library, shape, tiny.dtype, serial=tensors[0].serial)
    return Tensor(library, shape, tiny.dtype, fresh=True)


def _made(library: str, name: str, args: list[Any], keywords: dict[str, Any]) -> Tensor:
    dtype = keywords.get("dtype")
    if name == "arange":
        start, stop, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
        shape: Any = math.ceil((stop - start) / step)
        dtype = dtype or np.result_type(*args, np.int_)
    elif name == "full":
        shape = args[0]
        dtype = dtype or (args[2] if args[2:] else np.array(args[1]).dtype)
    elif name in _SHAPED:
        shape = keywords.get("size") or args[0]
        dtype = dtype or (args[1] if args[1:] else None)
    elif name in ("random.rand", "random.randn"):
        shape = args
    else:
        shape = keywords.get("size") or args[2]
    return Tensor(library, np.broadcast_shapes(shape), np.dtype(dtype), fresh=True)
