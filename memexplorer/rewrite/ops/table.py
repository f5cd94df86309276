"""A row for each library call that we understand, by its name in NumPy or SciPy.

To add a call, add its name to a row that has its rule and its properties, or write a new row.
tests/rewrite/test_ops.py checks every row against the real libraries.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..graph import Node, NotUnderstoodError
from . import arranging, computing, joining, linear, maps, signals
from .effect import Call, Effect


class Row(NamedTuple):
    """One library call: the rule that gives its effect, and the properties that passes read."""

    rule: Callable[..., Effect]
    parameters: str = ""  # its positional parameters, where several signatures share a rule

    # How it may be spelt.
    is_method: bool = False  # arrays have a method of this name
    fuses: bool = False  # it works inside `cupy.fuse`
    takes_out: bool = False  # it can write its result into `out=`
    takes_dtype: bool = False  # it makes an array from numbers, in whichever `dtype=` is asked for
    commutes: bool = False  # its two operands may change places

    # What it computes.
    is_elementwise: bool = False  # each element of the result depends on one of each operand
    is_random: bool = False  # it draws from a generator
    is_matmul: bool = False  # for vectors and matrices it is `a @ b`
    only_copies: bool = False  # it passes numbers on, and cannot round them
    picks_by_value: bool = False  # the data decides the length of its result
    takes_levels: bool = False  # a list in place of its number gives the result another axis
    flattens: bool = False  # it gives all the elements as one vector
    keeps_lengths: bool = False  # it works along whole axes, and they keep their lengths
    reads_neighbours: bool = False  # each element depends on those at fixed distances from it
    has_diagonal: bool = False  # each element depends on its distance from the diagonal
    promotes: bool = False  # its result has the widest dtype of its operands

    # What can go wrong when it is rewritten.
    may_alias: bool = False  # for some inputs, the result is or shares an input
    may_raise: bool = False  # it raises for some values, so code may call it as a test
    adds: bool = False  # it may add or multiply many floats, in an order that depends on the shapes
    is_sum: bool = False  # of those, it is a plain sum, whose error grows with the length
    never_warns: bool = False  # no value makes it give a floating-point warning
    warns_only_on_floats: bool = False  # integers wrap around silently

    # What it costs.
    is_costly: bool = False  # it takes far longer per element than a sum does
    uses_blas: bool = False  # it is much faster on large tiles than on those that fit a cache
    sorts: bool = False  # on a GPU its workspace grows less than its input


def _rows(
    names: str, rule: Callable[..., Effect], prefix: str = "", **properties: Any
) -> dict[str, Row]:
    return {prefix + name: Row(rule, **properties) for name in names.split()}


# Families of rows that share some properties.
_maps = functools.partial(_rows, is_elementwise=True, promotes=True)
_ufuncs = functools.partial(_maps, rule=maps.ufunc, fuses=True, takes_out=True)
_reductions = functools.partial(_rows, rule=computing.reduce)
_sums = functools.partial(_rows, adds=True, is_sum=True)
_products = functools.partial(_rows, adds=True, uses_blas=True)
_linalg = functools.partial(_rows, prefix="linalg.", adds=True, may_raise=True)
_filters = functools.partial(_rows, rule=signals.filtered, prefix="ndimage.", reads_neighbours=True)
_draws = functools.partial(
    _rows, rule=arranging.random, prefix="random.", is_random=True, is_costly=True
)
_views = functools.partial(_rows, may_alias=True)

_DISTRIBUTIONS = " ".join(arranging.DISTRIBUTIONS)
ROWS = {
    # Element by element.
    **_ufuncs("add multiply", commutes=True, warns_only_on_floats=True),
    **_ufuncs("subtract square", warns_only_on_floats=True),
    **_ufuncs("bitwise_and bitwise_or bitwise_xor", commutes=True),
    **_ufuncs("negative abs maximum minimum", never_warns=True),
    **_ufuncs(
        """divide true_divide floor_divide remainder mod absolute sign sqrt reciprocal floor ceil
        rint trunc fmax fmin deg2rad rad2deg radians degrees conj conjugate isnan isinf isfinite
        logical_and logical_or logical_not logical_xor invert left_shift right_shift less less_equal
        greater greater_equal equal not_equal fmod copysign"""
    ),
    **_ufuncs(
        """power cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2
        sinh cosh tanh arcsinh arccosh arctanh hypot logaddexp""",
        is_costly=True,
    ),
    **_ufuncs("fabs positive heaviside signbit nextafter logaddexp2", fuses=False),
    **_ufuncs("gcd lcm", fuses=False),
    **_ufuncs("float_power", fuses=False, takes_out=False, promotes=False),  # it gives doubles
    **_maps(
        """erf erfc erfcx erfinv expit log_expit logit gamma gammaln digamma ndtr log_ndtr ndtri
        entr j0 j1 i0 i1 i0e i1e""",
        maps.ufunc,
        "special.",
        is_costly=True,
    ),
    **_maps("xlogy rel_entr gammainc gammaincc betaln", maps.special, "special.", is_costly=True),
    **_maps("where", maps.elementwise, fuses=True),
    **_maps("angle sinc", maps.elementwise, is_costly=True),
    **_maps("isclose", maps.isclose, is_costly=True),
    **_maps("clip", maps.clip, is_method=True, fuses=True, takes_out=True),
    **_maps("round around", maps.same_type, is_method=True, may_alias=True),
    **_maps("nan_to_num", maps.same_type),
    **_maps("astype", maps.convert, is_method=True, fuses=True, promotes=False),
    **_rows("allclose", maps.allclose),
    **_rows("array_equal", maps.array_equal),
    # Picking with a mask, as in `x[m]`, has the same name as `np.select`, and shares its row.
    **_rows("select", maps.select, only_copies=True, picks_by_value=True),
    **_rows("polyval", maps.polyval, is_costly=True),
    **_rows("copyto", maps.copyto),
    **_rows("copy", maps.convert, is_method=True, parameters="a", only_copies=True),
    **_rows("get", maps.convert, is_method=True, parameters="a"),
    **_rows("array", maps.convert),
    **_views("asarray ascontiguousarray", maps.convert),
    **_views("asnumpy", maps.convert, parameters="a"),
    **_views("real imag", maps.part),
    **_views(".conj", maps.part, only_copies=True),
    # Along axes.
    **_sums("sum", computing.reduce, is_method=True, fuses=True),
    **_sums("mean std var", computing.reduce, is_method=True),
    **_sums("nansum", computing.reduce),
    **_reductions("prod any all", is_method=True, fuses=True, adds=True),
    **_reductions("max min", is_method=True, fuses=True),
    **_reductions("amax amin", fuses=True),
    **_reductions("argmin argmax", is_method=True, adds=True),
    **_reductions("ptp nanmin nanmax"),
    **_reductions("median nanmedian", sorts=True),
    **_reductions(
        "count_nonzero nanmean nanstd nanvar nanprod nanargmin nanargmax special.logsumexp",
        adds=True,
    ),
    **_rows("average", computing.average, adds=True),
    **_rows("histogram", computing.histogram),
    **_rows("quantile percentile", computing.quantile, takes_levels=True, sorts=True),
    **_rows("nanquantile nanpercentile", computing.quantile, takes_levels=True),
    **_rows("sort", computing.sort, sorts=True, keeps_lengths=True),
    **_rows("argsort", computing.sort, is_method=True, keeps_lengths=True),
    **_rows("partition argpartition", computing.partition),
    **_rows("unique", computing.unique, picks_by_value=True),
    **_rows("nonzero", computing.positions, is_method=True, picks_by_value=True),
    **_rows("flatnonzero argwhere", computing.positions, picks_by_value=True),
    **_rows("cumsum", computing.scan, is_method=True, adds=True, keeps_lengths=True),
    **_rows("cumprod", computing.scan, is_method=True, adds=True),
    **_rows("nancumsum", computing.scan, adds=True),
    **_rows("maximum.accumulate minimum.accumulate", computing.accumulate),
    **_rows("softmax log_softmax", computing.softmax, "special.", is_costly=True, adds=True),
    **_rows("diff", computing.diff, may_alias=True),
    **_rows("gradient", computing.gradient),
    **_rows("trapezoid", computing.trapezoid, adds=True),
    **_rows("cross", computing.cross),
    **_rows("roll", computing.roll, reads_neighbours=True, keeps_lengths=True),
    **_rows("isin searchsorted digitize interp", computing.lookup, is_costly=True),
    **_rows("take", computing.take, is_method=True),
    **_rows("take_along_axis", computing.take_along),
    **_rows("triu tril", computing.triangle, has_diagonal=True),
    **_rows("fill_diagonal", computing.fill_diagonal, has_diagonal=True),
    # Transforms and filters.
    **_rows("fftshift ifftshift", signals.shift, "fft."),
    **_rows("fft ifft rfft irfft", signals.fft, "fft.", adds=True),
    **_rows("fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn", signals.fftn, "fft.", adds=True),
    **_filters("laplace", parameters="input"),
    **_filters("sobel prewitt", parameters="input axis"),
    **_filters("gaussian_filter", parameters="input sigma"),
    **_filters("gaussian_filter1d", parameters="input sigma axis"),
    **_filters("uniform_filter median_filter", parameters="input size"),
    **_filters("minimum_filter maximum_filter", parameters="input size"),
    **_filters("uniform_filter1d minimum_filter1d maximum_filter1d", parameters="input size axis"),
    **_filters("convolve correlate", parameters="input weights"),
    **_filters("convolve1d correlate1d", parameters="input weights axis"),
    **_rows("hilbert", signals.hilbert, "signal.", adds=True),
    **_rows("detrend", signals.detrend, "signal.", adds=True),
    **_rows("lfilter filtfilt sosfilt sosfiltfilt", signals.recursive, "signal.", adds=True),
    **_rows("savgol_filter", signals.smoothed, "signal.", adds=True),
    **_rows("unwrap", signals.unwrap),
    **_views("sliding_window_view", signals.windows, "lib.stride_tricks."),
    # Linear algebra.
    **_linalg("norm", computing.norm, fuses=True, is_sum=True),
    **_linalg("inv det cholesky eigvalsh", linear.matrices, parameters="a"),
    **_linalg("solve", linear.matrices),
    **_linalg("eigh slogdet pinv", linear.factors),
    **_linalg("svd", linear.svd),
    **_linalg("qr", linear.qr),
    **_rows("cov corrcoef", linear.covariance, adds=True),
    **_products("matmul", linear.matmul, is_matmul=True, promotes=True),
    **_products("dot", linear.matmul, is_matmul=True, promotes=True, is_method=True),
    **_products("tensordot", linear.tensordot),
    **_products("inner", linear.inner),
    **_products("vdot", linear.vdot),
    **_rows("kron", linear.kron),
    **_sums("einsum", linear.einsum, promotes=True),
    **_rows("outer", linear.outer, promotes=True),
    **_rows("add.outer subtract.outer multiply.outer", linear.pairwise),
    **_rows("trace", linear.diagonal, is_method=True),
    **_views("diagonal", linear.diagonal, is_method=True),
    **_views("diag", linear.diagonal),
    # New arrays.
    **_rows("zeros ones empty", arranging.filled, takes_dtype=True),
    **_rows("ndarray", arranging.filled),
    **_rows("full", arranging.full, takes_dtype=True),
    **_rows("zeros_like ones_like empty_like", arranging.like),
    **_rows("full_like", arranging.full_like),
    **_rows("arange", arranging.arange, takes_dtype=True),
    **_rows("linspace", arranging.linspace, takes_dtype=True),
    **_rows("eye", arranging.eye, takes_dtype=True, has_diagonal=True),
    **_rows("identity", arranging.eye, parameters="n", takes_dtype=True, has_diagonal=True),
    **_rows("diag_indices diag_indices_from", arranging.diagonal_indices),
    **_rows("indices", arranging.indices),
    **_rows("triu_indices tril_indices", arranging.triangle_indices),
    **_rows("tri", arranging.eye),
    **_rows("logspace", arranging.linspace),
    **_rows("hanning hamming blackman bartlett", arranging.window),
    **_rows("fftfreq rfftfreq", arranging.frequencies, "fft."),
    **_rows("meshgrid", arranging.meshgrid),
    **_rows("mgrid ogrid", arranging.grid),
    **_draws("rand randn"),
    **_draws("random random_sample standard_normal", parameters="size dtype"),
    **_draws(
        "Generator.random Generator.standard_normal", parameters="size dtype", takes_dtype=True
    ),
    **_draws("normal Generator.normal", parameters="loc scale size dtype"),
    **_draws("uniform Generator.uniform randint", parameters="low high size dtype"),
    **_draws("Generator.integers", parameters="low high size dtype endpoint"),
    **_draws(_DISTRIBUTIONS, rule=arranging.distribution),
    **_draws(_DISTRIBUTIONS, rule=arranging.distribution, prefix="random.Generator."),
    **_draws("permutation Generator.permutation", rule=arranging.permutation, only_copies=True),
    **_draws("choice Generator.choice", rule=arranging.choice, is_costly=False, only_copies=True),
    # Rearranging and joining.
    **_views("transpose", arranging.transpose, is_method=True),
    **_views("swapaxes", arranging.swapaxes, is_method=True),
    **_views("moveaxis", arranging.swapaxes),
    **_views("expand_dims", arranging.expand_dims),
    **_views("squeeze", arranging.squeeze, is_method=True),
    **_views("flip flipud fliplr", arranging.flip),
    **_views("rot90", arranging.rot90),
    **_views("atleast_1d atleast_2d", arranging.at_least),
    **_views("reshape", arranging.reshape, is_method=True),
    **_views("ravel", arranging.reshape, is_method=True, flattens=True),
    **_rows("flatten", arranging.reshape, is_method=True, flattens=True),
    **_views("broadcast_to", arranging.broadcast_to),
    **_views("broadcast_arrays", arranging.broadcast_arrays),
    **_rows("tile", arranging.tile),
    **_rows("repeat", arranging.repeat, is_method=True),
    **_rows("concatenate stack hstack", joining.join, promotes=True),
    **_rows("vstack column_stack", joining.join),
    **_rows("append", joining.append),
    **_rows("c_ dstack", joining.columns),
    **_rows("r_", joining.rows),
    **_views("split array_split", joining.split),
    **_views("hsplit vsplit", joining.split, parameters="ary indices_or_sections"),
    **_rows("pad", arranging.pad),
}
ELEMENTWISE = {name for name, row in ROWS.items() if row.is_elementwise}
MATMULS = {name for name, row in ROWS.items() if row.is_matmul}
SORTING = {name for name, row in ROWS.items() if row.sorts}
FINDING = {name for name, row in ROWS.items() if row.rule is computing.positions}
PICKING = {name for name, row in ROWS.items() if row.picks_by_value}
ADDING = {name for name, row in ROWS.items() if row.adds}
COMMUTING = {name for name, row in ROWS.items() if row.commutes}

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


def _no_rule(*args: Any, **named: Any) -> Effect:
    raise NotUnderstoodError


_NO_ROW = Row(_no_rule)


def row_of(op: str) -> Row:
    """Returns an operation's row. One that is no library call, such as `load`, has no property."""
    return ROWS.get(op, _NO_ROW)


def is_square(node: Node) -> bool:
    """Whether a node is `x ** 2`, which the libraries compute as `square`."""
    return node.op == "power" and [number.value for number in node.numbers] == [2]


@functools.cache
def _positional(op: str) -> list[str]:
    row = ROWS[op]
    own = list(inspect.signature(row.rule).parameters.values())[1:]
    return row.parameters.split() or [p.name for p in own if p.kind < p.VAR_POSITIONAL]


def by_name(op: str, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a call by the names of the library's parameters.

    They may be values or trees. An array whose method is called comes first among `args`.
    """
    given = dict(zip(_positional(op), args, strict=False))
    if len(given) < len(args) or given.keys() & named.keys():
        raise NotUnderstoodError
    return {**given, **named}


def effect_of(call: Call, args: Sequence[Any], named: Mapping[str, Any]) -> Effect:
    """Returns what a call does. It raises if the row's rule does not know one of the arguments."""
    row = ROWS[call.name]
    if row.parameters:
        return row.rule(call, **by_name(call.name, args, named))
    return row.rule(call, *args, **named)
