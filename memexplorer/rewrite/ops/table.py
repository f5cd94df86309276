"""A row for each library call that we understand, by its name in NumPy or SciPy."""

import ast
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..graph import NotUnderstoodError
from . import arranging, computing, linear, maps, signals
from .effect import Call, Effect


class Row(NamedTuple):
    rule: Callable[..., Effect]
    is_method: bool = False  # arrays have a method of this name
    fuses: bool = False  # it works inside `cupy.fuse`
    takes_out: bool = False
    may_alias: bool = False  # for some inputs, the result is or shares an input
    is_random: bool = False
    is_costly: bool = False  # it takes far longer per element than a sum does
    parameters: str = ""  # the positional ones that it knows, where several signatures share a rule


def _rows(
    names: str, rule: Callable[..., Effect], prefix: str = "", **flags: Any
) -> dict[str, Row]:
    return {prefix + name: Row(rule, **flags) for name in names.split()}


def _draws(names: str, rule: Callable[..., Effect], parameters: str = "") -> dict[str, Row]:
    return _rows(names, rule, "random.", is_random=True, is_costly=True, parameters=parameters)


def _filters(names: str, parameters: str) -> dict[str, Row]:
    return _rows(names, signals.filtered, "ndimage.", parameters=parameters)


_DRAWN = " ".join(arranging.DISTRIBUTIONS)
ROWS = {
    **_rows(
        """add subtract multiply divide true_divide floor_divide remainder mod negative abs absolute
        sign sqrt square reciprocal floor ceil rint trunc maximum minimum fmax fmin deg2rad rad2deg
        radians degrees conj conjugate isnan isinf isfinite logical_and logical_or logical_not
        logical_xor bitwise_and bitwise_or bitwise_xor invert left_shift right_shift less less_equal
        greater greater_equal equal not_equal fmod copysign""",
        maps.ufunc,
        fuses=True,
        takes_out=True,
    ),
    **_rows(
        """power cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2
        sinh cosh tanh arcsinh arccosh arctanh hypot logaddexp""",
        maps.ufunc,
        fuses=True,
        takes_out=True,
        is_costly=True,
    ),
    **_rows("fabs positive heaviside signbit nextafter logaddexp2", maps.ufunc, takes_out=True),
    **_rows(
        """erf erfc erfcx erfinv expit log_expit logit gamma gammaln digamma ndtr log_ndtr ndtri
        entr j0 j1 i0 i1 i0e i1e""",
        maps.ufunc,
        "special.",
        is_costly=True,
    ),
    **_rows("xlogy rel_entr gammainc gammaincc betaln", maps.special, "special.", is_costly=True),
    **_rows("where", maps.elementwise, fuses=True),
    **_rows("angle sinc", maps.elementwise, is_costly=True),
    **_rows("isclose", maps.isclose, is_costly=True),
    **_rows("allclose", maps.allclose),
    **_rows("select", maps.select),
    **_rows("polyval", maps.polyval, is_costly=True),
    **_rows("clip", maps.clip, is_method=True, fuses=True, takes_out=True),
    **_rows("round around", maps.same_type, is_method=True, may_alias=True),
    **_rows("nan_to_num", maps.same_type),
    **_rows("copyto", maps.copyto),
    **_rows("astype", maps.convert, is_method=True, fuses=True),
    **_rows("copy get", maps.convert, is_method=True, parameters="a"),
    **_rows("array", maps.convert),
    **_rows("asarray ascontiguousarray", maps.convert, may_alias=True),
    **_rows("asnumpy", maps.convert, may_alias=True, parameters="a"),
    **_rows("real imag .conj", maps.part, may_alias=True),
    **_rows("sum prod max min any all", computing.reduce, is_method=True, fuses=True),
    **_rows("amax amin", computing.reduce, fuses=True),
    **_rows("mean std var argmin argmax", computing.reduce, is_method=True),
    **_rows(
        """count_nonzero ptp median nansum nanmean nanstd nanvar nanmin nanmax nanmedian
        nanprod nanargmin nanargmax special.logsumexp""",
        computing.reduce,
    ),
    **_rows("average", computing.average),
    **_rows("histogram", computing.histogram),
    **_rows("linalg.norm", computing.norm, fuses=True),
    **_rows("quantile percentile nanquantile nanpercentile", computing.quantile),
    **_rows("sort", computing.sort),
    **_rows("argsort", computing.sort, is_method=True),
    **_rows("partition argpartition", computing.partition),
    **_rows("unique", computing.unique),
    **_rows("cumsum cumprod", computing.scan, is_method=True),
    **_rows("nancumsum", computing.scan),
    **_rows("maximum.accumulate minimum.accumulate", computing.accumulate),
    **_rows("softmax log_softmax", computing.softmax, "special.", is_costly=True),
    **_rows("diff", computing.diff, may_alias=True),
    **_rows("gradient", computing.gradient),
    **_rows("trapezoid", computing.trapezoid),
    **_rows("cross", computing.cross),
    **_rows("roll", computing.roll),
    **_rows("fftshift ifftshift", signals.shift, "fft."),
    **_rows("fft ifft rfft irfft", signals.fft, "fft."),
    **_rows("fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn", signals.fftn, "fft."),
    **_filters("laplace", "input"),
    **_filters("sobel prewitt", "input axis"),
    **_filters("gaussian_filter", "input sigma"),
    **_filters("gaussian_filter1d", "input sigma axis"),
    **_filters("uniform_filter median_filter minimum_filter maximum_filter", "input size"),
    **_filters("uniform_filter1d minimum_filter1d maximum_filter1d", "input size axis"),
    **_filters("convolve correlate", "input weights"),
    **_filters("convolve1d correlate1d", "input weights axis"),
    **_rows("hilbert", signals.hilbert, "signal."),
    **_rows("detrend", signals.detrend, "signal."),
    **_rows("lfilter filtfilt sosfilt sosfiltfilt", signals.recursive, "signal."),
    **_rows("savgol_filter", signals.smoothed, "signal."),
    **_rows("unwrap", signals.unwrap),
    **_rows("sliding_window_view", signals.windows, "lib.stride_tricks.", may_alias=True),
    **_rows("isin searchsorted digitize interp", computing.lookup, is_costly=True),
    **_rows("take", computing.take, is_method=True),
    **_rows("take_along_axis", computing.take_along),
    **_rows("triu tril", computing.triangle),
    **_rows("fill_diagonal", computing.fill_diagonal),
    **_rows("inv det cholesky eigvalsh", linear.matrices, "linalg.", parameters="a"),
    **_rows("solve", linear.matrices, "linalg."),
    **_rows("eigh slogdet pinv", linear.factors, "linalg."),
    **_rows("svd", linear.svd, "linalg."),
    **_rows("qr", linear.qr, "linalg."),
    **_rows("cov corrcoef", linear.covariance),
    **_rows("matmul", linear.matmul),
    **_rows("dot", linear.matmul, is_method=True),
    **_rows("outer", linear.outer),
    **_rows("add.outer subtract.outer multiply.outer", linear.pairwise),
    **_rows("tensordot", linear.tensordot),
    **_rows("einsum", linear.einsum),
    **_rows("trace", linear.diagonal, is_method=True),
    **_rows("diagonal", linear.diagonal, is_method=True, may_alias=True),
    **_rows("diag", linear.diagonal, may_alias=True),
    **_rows("zeros ones empty ndarray", arranging.filled),
    **_rows("full", arranging.full),
    **_rows("zeros_like ones_like empty_like", arranging.like),
    **_rows("full_like", arranging.full_like),
    **_rows("arange", arranging.arange),
    **_rows("linspace", arranging.linspace),
    **_rows("eye", arranging.eye),
    **_rows("identity", arranging.eye, parameters="n"),
    **_rows("hanning hamming blackman bartlett", arranging.window),
    **_rows("fftfreq rfftfreq", arranging.frequencies, "fft."),
    **_draws("rand randn", arranging.random),
    **_draws("random random_sample standard_normal", arranging.random, "size dtype"),
    **_draws("Generator.random Generator.standard_normal", arranging.random, "size dtype"),
    **_draws("normal Generator.normal", arranging.random, "loc scale size dtype"),
    **_draws("uniform Generator.uniform", arranging.random, "low high size dtype"),
    **_draws("randint", arranging.random, "low high size dtype"),
    **_draws("Generator.integers", arranging.random, "low high size dtype endpoint"),
    **_rows(_DRAWN, arranging.distribution, "random.", is_random=True, is_costly=True),
    **_rows(_DRAWN, arranging.distribution, "random.Generator.", is_random=True, is_costly=True),
    **_rows("choice Generator.choice", arranging.choice, "random.", is_random=True),
    **_rows("transpose", arranging.transpose, is_method=True, may_alias=True),
    **_rows("swapaxes", arranging.swapaxes, is_method=True, may_alias=True),
    **_rows("moveaxis", arranging.swapaxes, may_alias=True),
    **_rows("expand_dims", arranging.expand_dims, may_alias=True),
    **_rows("squeeze", arranging.squeeze, is_method=True, may_alias=True),
    **_rows("flip flipud fliplr", arranging.flip, may_alias=True),
    **_rows("reshape ravel", arranging.reshape, is_method=True, may_alias=True),
    **_rows("flatten", arranging.reshape, is_method=True),
    **_rows("broadcast_to", arranging.broadcast_to, may_alias=True),
    **_rows("broadcast_arrays", arranging.broadcast_arrays, may_alias=True),
    **_rows("meshgrid", arranging.meshgrid),
    **_rows("mgrid ogrid", arranging.grid),
    **_rows("tile", arranging.tile),
    **_rows("repeat", arranging.repeat, is_method=True),
    **_rows("concatenate stack hstack vstack column_stack", arranging.join),
    **_rows("append", arranging.append),
    **_rows("pad", arranging.pad),
}
_MAPS = (maps.ufunc, maps.special, maps.elementwise, maps.isclose, maps.clip, maps.same_type)
# On a GPU their workspace grows less than their input, so a smaller trial says little about it.
SORTING = {"sort", "quantile", "percentile", "median", "nanmedian"}
ELEMENTWISE = {name for name, row in ROWS.items() if row.rule in _MAPS} | {"astype"}
_SUMS: tuple[object, ...] = (
    computing.reduce,
    computing.average,
    computing.norm,
    computing.scan,
    computing.softmax,
)
_SUMS += (computing.trapezoid, linear.matmul, linear.tensordot, linear.einsum, linear.covariance)
_SUMS += (linear.matrices, linear.factors, linear.svd, linear.qr, signals.fft, signals.fftn)
_SUMS += (signals.hilbert, signals.detrend, signals.smoothed, signals.recursive)
# They add or multiply many floats, in an order that the library may choose by their shapes.
ADDING = {name for name, row in ROWS.items() if row.rule in _SUMS}
ADDING -= {"max", "min", "amax", "amin", "nanmax", "nanmin", "ptp", "median", "nanmedian"}

# Each operator's function, and its sign where it has a form that works in place.
OPERATORS: dict[type, tuple[str, str]] = {
    ast.Add: ("add", "+"),
    ast.Sub: ("subtract", "-"),
    ast.Mult: ("multiply", "*"),
    ast.Div: ("divide", "/"),
    ast.FloorDiv: ("floor_divide", "//"),
    ast.Mod: ("remainder", "%"),
    ast.Pow: ("power", "**"),
    ast.BitAnd: ("bitwise_and", "&"),
    ast.BitOr: ("bitwise_or", "|"),
    ast.BitXor: ("bitwise_xor", "^"),
    ast.LShift: ("left_shift", "<<"),
    ast.RShift: ("right_shift", ">>"),
    ast.MatMult: ("matmul", ""),
    ast.USub: ("negative", ""),
    ast.UAdd: ("positive", ""),
    ast.Invert: ("invert", ""),
    ast.Lt: ("less", ""),
    ast.LtE: ("less_equal", ""),
    ast.Gt: ("greater", ""),
    ast.GtE: ("greater_equal", ""),
    ast.Eq: ("equal", ""),
    ast.NotEq: ("not_equal", ""),
}
COMMUTING = {"add", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor"}


@functools.cache
def _positional(op: str) -> list[str]:
    row = ROWS[op]
    own = list(inspect.signature(row.rule).parameters.values())[1:]
    return row.parameters.split() or [p.name for p in own if p.kind < p.VAR_POSITIONAL]


def by_name(op: str, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call of a row, by the names of the library's parameters.

    They may be values or trees. An array whose method is called comes first among `args`.
    """
    given = dict(zip(_positional(op), args, strict=False))
    if len(given) < len(args) or given.keys() & named.keys():
        raise NotUnderstoodError
    return {**given, **named}


def effect_of(call: Call, args: Sequence[Any], named: Mapping[str, Any]) -> Effect:
    """What a call does. It raises if its row's rule does not know one of the arguments."""
    row = ROWS[call.name]
    if row.parameters:
        return row.rule(call, **by_name(call.name, args, named))
    return row.rule(call, *args, **named)
