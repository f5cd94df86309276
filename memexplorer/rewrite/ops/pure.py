"""The only parts of the libraries and of Python that a trial may reach.

Each computes from its arguments and does nothing else: it opens no file, prints nothing, changes
no setting and draws from no global generator. A name that is missing here is never run.
"""

import builtins
import importlib
import math
import re
import sys
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from .table import ROWS

OWN = "<check>"  # the module of the functions and classes that a trial defines
_LARGEST = 100_000  # of a count, an exponent or a range


class ImpureError(Exception):
    """The code reaches for something that is not known to be pure."""


# The pure members of each module, besides its ufuncs and the table's rows. CuPy's modules use the
# lists of NumPy's and SciPy's.
_LISTED = {
    "numpy": """linalg fft lib pi e inf nan newaxis euler_gamma dtype finfo iinfo errstate generic
        number integer signedinteger unsignedinteger inexact floating complexfloating bool bool_
        int_ intp uint double single half intc longdouble clongdouble cdouble csingle byte ubyte
        short ushort longlong ulonglong uintc uintp int8 int16 int32 int64 uint8 uint16 uint32
        uint64 float16 float32 float64 complex64 complex128 fuse get_array_module byte_bounds
        argwhere array_equal array_equiv array_split asanyarray asfortranarray atleast_1d atleast_2d
        atleast_3d bincount block broadcast_shapes can_cast choose compress concat convolve
        correlate cumulative_prod cumulative_sum delete diag_indices diagflat dsplit dstack ediff1d
        extract fix flatnonzero geomspace histogram2d histogram_bin_edges histogramdd hsplit i0 in1d
        indices inner insert intersect1d iscomplex iscomplexobj isneginf isposinf isreal isrealobj
        isscalar issubdtype ix_ kaiser kron lexsort logspace matrix_transpose may_share_memory
        nancumprod ndim nonzero packbits permute_dims place poly polyadd polyder polyfit polyint
        polymul polysub promote_types put put_along_axis putmask ravel_multi_index real_if_close
        require resize result_type rollaxis roots rot90 setdiff1d setxor1d shape shares_memory size
        sort_complex split trapz tri tril_indices tril_indices_from trim_zeros triu_indices
        triu_indices_from union1d unique_all unique_counts unique_inverse unique_values unpackbits
        unravel_index unstack vander vdot vsplit c_ r_ s_""",
    "numpy.linalg": """LinAlgError cond cross eig eigvals lstsq matmul matrix_norm matrix_power
        matrix_rank multi_dot outer svdvals tensordot tensorinv tensorsolve vecdot vector_norm""",
    "numpy.fft": "hfft ihfft",
    "numpy.lib": "stride_tricks",
    "numpy.lib.stride_tricks": "",
    "cupyx": "scipy rsqrt empty_like_pinned empty_pinned zeros_like_pinned zeros_pinned",
    "scipy": "fft integrate linalg ndimage signal spatial special stats",
    "scipy.fft": "dct dctn dst dstn hfft idct idctn idst idstn ihfft",
    "scipy.integrate": "cumulative_simpson cumulative_trapezoid simpson trapezoid",
    # `logm` and `fractional_matrix_power` are missing, since they estimate norms by drawing.
    "scipy.linalg": """block_diag cho_factor cho_solve circulant dft eig eig_banded eigh_tridiagonal
        eigvals expm hadamard hankel hessenberg hilbert khatri_rao ldl lstsq lu lu_factor lu_solve
        null_space orth orthogonal_procrustes pinvh polar rq schur solve_banded solve_circulant
        solve_sylvester solve_toeplitz solve_triangular solveh_banded sqrtm svdvals toeplitz""",
    "scipy.ndimage": """affine_transform binary_closing binary_dilation binary_erosion
        binary_fill_holes binary_hit_or_miss binary_opening binary_propagation black_tophat
        center_of_mass distance_transform_cdt distance_transform_edt extrema find_objects
        fourier_ellipsoid fourier_gaussian fourier_shift fourier_uniform gaussian_gradient_magnitude
        gaussian_laplace generate_binary_structure grey_closing grey_dilation grey_erosion
        grey_opening histogram label map_coordinates maximum maximum_position mean median minimum
        minimum_position morphological_gradient morphological_laplace percentile_filter rank_filter
        rotate shift spline_filter spline_filter1d standard_deviation sum sum_labels variance
        white_tophat zoom""",
    "scipy.signal": """argrelmax argrelmin bessel butter cheby1 cheby2 chirp coherence convolve
        convolve2d correlate correlate2d correlation_lags csd decimate deconvolve ellip envelope
        fftconvolve find_peaks firwin freqz gausspulse get_window hilbert2 iirfilter iirnotch istft
        lfilter_zi lombscargle medfilt medfilt2d oaconvolve order_filter peak_prominences
        peak_widths periodogram resample resample_poly savgol_coeffs sawtooth sepfir2d sosfilt_zi
        sosfreqz spectrogram square stft upfirdn welch wiener""",
    "scipy.spatial": "distance distance_matrix",
    "scipy.spatial.distance": "cdist cosine euclidean jensenshannon pdist squareform",
    "scipy.special": "comb factorial polygamma sinc spherical_jn spherical_yn zeta",
    "scipy.stats": """beta binom cauchy chi2 expon f gamma laplace logistic lognorm norm poisson t
        uniform binned_statistic binned_statistic_2d boxcox circmean circstd describe entropy
        f_oneway gmean hmean iqr kendalltau ks_2samp kurtosis linregress mannwhitneyu
        median_abs_deviation mode moment pearsonr rankdata sem siegelslopes skew spearmanr
        theilslopes trim_mean ttest_1samp ttest_rel variation wasserstein_distance zmap zscore""",
    "math": " ".join(name for name in vars(math) if not name.startswith("_")),
}
_MEMBERS = {home: set(names.split()) for home, names in _LISTED.items()}
for _op in (op for op, row in ROWS.items() if not row.is_random):
    _home, _, _name = _op.rpartition(".")
    for _top in ("numpy", "scipy"):
        _MEMBERS.get(f"{_top}.{_home}".rstrip("."), set()).add(_name)

# Whatever their options, these leave their operands as they were, and give no view of them. That is
# unless they have an argument such as `out`.
_FRESH = {
    "": """append argsort bincount choose compress concatenate convolve correlate cov cumsum delete
        diagflat dot gradient interp lexsort outer percentile polyfit repeat sort unique vander""",
    "fft.": "dct idct",
    "linalg.": "cholesky expm lstsq matrix_rank solve solve_triangular",
    "ndimage.": """affine_transform binary_closing binary_dilation binary_erosion binary_opening
        convolve distance_transform_edt gaussian_filter gaussian_gradient_magnitude gaussian_laplace
        grey_dilation grey_erosion label map_coordinates rotate shift zoom""",
    "signal.": "convolve convolve2d correlate correlate2d fftconvolve oaconvolve",
}
FRESH = {home + name for home, names in _FRESH.items() for name in names.split()}

# The pure attributes of arrays, sparse matrices, ufuncs and SciPy's distributions.
_OF_OBJECTS = """T mT base dtype flags flat imag itemsize nbytes ndim real shape size strides choose
    compress conj conjugate fill item nonzero partition ptp put searchsorted set sort tolist view
    nnz toarray reduce accumulate outer reduceat at pdf logpdf pmf logpmf cdf sf ppf"""
ATTRIBUTES = {*_OF_OBJECTS.split(), *(op for op, row in ROWS.items() if row.is_method)}
_DATA = (int, float, complex, str, bytes, list, tuple, dict, set, frozenset, slice, range)
_DESCRIPTIONS = (np.dtype, np.finfo, np.iinfo, type(np.empty(0).flags))
_OF_OWN_OBJECTS = ("__init__", "__call__", "__name__")
_MAKERS = ("numpy.", "cupy.", "scipy.", "cupyx.", "math.", "uarray.", "_cython", "memexplorer.")
_GROWING = (math.factorial, math.comb, math.perm, math.lcm, pow)  # they cannot be interrupted

_OF_PYTHON = """abs all any bool callable complex dict divmod enumerate filter float format
    frozenset hasattr int isinstance issubclass iter len list map max min next object pow property
    range repr reversed round set slice sorted staticmethod classmethod str sum super tuple type zip
    Ellipsis NotImplemented __build_class__"""


def small(value: Any) -> Any:
    """Returns a count, an exponent or a range, and raises if it is too large for a trial."""
    size = len(value) if type(value) is range else value
    if type(size) is int and size > _LARGEST:
        raise OverflowError(f"a trial does not work with as many as {size:,}")
    return value


def _bounded(function: Any) -> Any:
    """Returns the function, wrapped to refuse huge integers if it would take long over them."""
    if not any(function is each for each in _GROWING):
        return function
    return lambda *args: function(*map(small, args))


def _is_error(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Exception)


BUILTINS = {name: _bounded(vars(builtins)[name]) for name in _OF_PYTHON.split()}
BUILTINS |= {name: value for name, value in vars(builtins).items() if _is_error(value)}
# The code of a trial can neither raise nor catch what would end more than the trial.
BUILTINS |= {"BaseException": Exception}
BUILTINS |= dict.fromkeys(("KeyboardInterrupt", "SystemExit"), ImpureError)


def is_own(thing: Any) -> bool:
    """Whether the code of a trial has defined an object, or the object's class."""
    return (thing if isinstance(thing, type | FunctionType) else type(thing)).__module__ == OWN


def member(owner: Any, name: str) -> Any:
    """Returns an attribute of any object, and raises unless it is known to be pure."""
    if type(owner) is ModuleType:
        return _of_module(owner, name)
    if is_own(owner) or (type(owner) is super and is_own(owner.__thisclass__)):  # type: ignore[attr-defined]
        is_allowed = not name.startswith("__") or name in _OF_OWN_OBJECTS
    elif issubclass(owner if isinstance(owner, type) else type(owner), _DATA + _DESCRIPTIONS):
        is_array_like = isinstance(owner, np.generic)  # a double is one of Python's floats too
        is_allowed = name in ATTRIBUTES if is_array_like else not name.startswith("_")
    else:
        is_allowed = name in ATTRIBUTES
    if not is_allowed:
        raise ImpureError(f"`.{name}` is not known to be free of side effects")
    return getattr(owner, name)


def loaded(path: str) -> Any:
    """Returns what a dotted path names among the modules that have been imported, or None."""
    top, *rest = path.split(".")
    found = sys.modules.get(top)
    for name in rest:
        found = getattr(found, "__dict__", {}).get(name)
    return found


def _listed_as(module: str) -> str:
    home = module.replace("cupyx.scipy", "scipy")
    return home if home == "cupyx" else home.replace("cupy", "numpy")


def is_listed(path: str) -> bool:
    """Whether a name such as `cupy.linalg.norm` is that of something pure. It imports nothing."""
    module, _, name = re.sub(r"\._\w+(?=\.)", "", path).rpartition(".")
    if module == "builtins":
        return name in BUILTINS
    if (home := _listed_as(module)) not in _MEMBERS:
        return name in ATTRIBUTES and is_listed(module)
    return name in _MEMBERS[home] or type(loaded(path)).__name__ == "ufunc"


def _of_module(module: ModuleType, name: str) -> Any:
    home = _listed_as(module.__name__)
    if home not in _MEMBERS or not is_listed(f"{module.__name__}.{name}"):
        raise ImpureError(f"`{module.__name__}.{name}` is not known to be free of side effects")
    if f"{home}.{name}" in _MEMBERS or (home, name) == ("cupyx", "scipy"):
        return importlib.import_module(f"{module.__name__}.{name}")
    found = getattr(module, name)
    if callable(found) and not _home_of(found).startswith(_MAKERS):
        raise ImpureError(f"`{module.__name__}.{name}` has been replaced")
    return _bounded(found)


def _home_of(function: Any) -> str:
    """Returns the name of the module that really defines a function, followed by a dot."""
    if type(function) is FunctionType:
        return f"{function.__globals__.get('__name__')}."
    is_named = isinstance(function, type | BuiltinFunctionType)
    return f"{(function if is_named else type(function)).__module__}."


def library_object(path: str) -> Any:
    """Returns what a name such as `cupy.linalg.norm` stands for, and raises unless it is pure."""
    top, *rest = path.split(".")
    if top == "builtins" and rest and rest[0] in BUILTINS:
        found = BUILTINS[rest.pop(0)]
    elif top in _MEMBERS or top == "cupy":
        found = importlib.import_module(top)
    else:
        raise ImpureError(f"`{path}` is not known to be free of side effects")
    for name in rest:
        found = member(found, name)
    return found
