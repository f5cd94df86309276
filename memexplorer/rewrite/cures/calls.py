"""What a second run of a call that we do not follow would repeat, judged by what it calls."""

import ast
import enum
import inspect
import re
import sys
from typing import Any, NamedTuple

import numpy as np

from ..escape import path_of
from ..graph import Array, Closure, Method, Plain, Turn, Unknown, parts


class Deed(enum.Enum):
    COMPUTES = enum.auto()  # it changes nothing but the iterators and generators that it is given
    DRAWS = enum.auto()
    SHUFFLES = enum.auto()  # it draws, and changes what it is given
    SEEDS = enum.auto()
    STARTS = enum.auto()  # it makes a random generator
    LOADS = enum.auto()
    SAVES = enum.auto()
    CHANGES = enum.auto()  # what it is given
    ALTERS = enum.auto()  # only its owner, or else its first argument
    APPENDS = enum.auto()  # to a file
    UNKNOWN = enum.auto()


_ARRAYS = r"(numpy|scipy|cupy|cupyx|pandas|xarray|jax|jaxlib|torch|skimage|cucim|rmm)\b"
_RANDOM = r"(random|(numpy|cupy)\.random)\b"
_FILES = rf"({_ARRAYS}|(PIL|imageio|tifffile|h5py|cv2|json|_?pickle|pathlib|matplotlib)\b)"
_CONTAINERS = r"(builtins\.(list|tuple|dict|set)|collections\.\w+)\(\)"
_IN_PLACE = r"sort|partition|resize|set|setfield|setflags|byteswap|insert|pop|update"
# The methods of a library's object that leave it as it was, with those that arrays have.
_READING = """abs agg aggregate apply assign corr count cov describe diff drop drop_duplicates
    dropna equals ewm fillna groupby head idxmax idxmin info interp interpolate isel isin isna items
    iterrows itertuples join keys kurt map median melt merge mode nlargest notna nsmallest nunique
    pct_change pivot pivot_table quantile query rank reindex rename replace resample reset_index
    rolling sel set_index shift skew sort_index sort_values stack tail unique unstack value_counts
    where plot hist scatter line bar boxplot to_\\w+ to(array|dense|csr|csc|coo) multiply solve
    (log)?(pdf|pmf|cdf|sf) ppf isf interval evaluate derivative integrate query_\\w+ get is_\\w+ to
    cpu cuda numpy detach clone contiguous float double half long numel dim permute unsqueeze exp
    log sqrt norm softmax clamp matmul block_until_ready synchronize power"""
_READS = "|".join([*_READING.split(), *dir(np.ndarray)])
_QUIET_MAGICS = ("%gpumem", "%matplotlib", "%load_ext", "%config")
# The first pattern that matches a callee's whole path decides. `()` stands for a result.
_DEEDS = {
    rf"{_RANDOM}.*\.(default_rng|RandomState|Random)|random\.Random": Deed.STARTS,
    rf"{_RANDOM}.*\.(seed|set_state|setstate)|torch\..*manual_seed(_all)?": Deed.SEEDS,
    rf"{_RANDOM}.*\.(shuffle|permuted)": Deed.SHUFFLES,
    rf"{_RANDOM}.*": Deed.DRAWS,
    r"scipy\.stats.*\.(resample|bootstrap|\w+_test)|scipy\.cluster.*kmeans2?": Deed.DRAWS,
    rf"{_ARRAYS}.*\.(rvs|sample|rand\w*|normal|bernoulli|multinomial|dropout)": Deed.DRAWS,
    r"numpy\..*memmap": Deed.APPENDS,
    rf"{_FILES}.*\.(save\w*|im(write|save)|dump|tofile|write_\w+)": Deed.SAVES,
    r"(pandas|xarray)\..*\.to_(csv|hdf|json|parquet|pickle|netcdf|zarr|excel|feather)": Deed.SAVES,
    rf"{_FILES}.*\.(load\w*|\w*read\w*|open\w*|File|\w*from(file|txt))": Deed.LOADS,
    r"(builtins|_?io)\.open": Deed.LOADS,
    rf"{_CONTAINERS}\.(index|count|copy|get|keys|values|items)": Deed.COMPUTES,
    rf"{_CONTAINERS}\.\w+|(builtins|_?io)\.open\(\).*|_io\..*": Deed.ALTERS,
    rf"{_ARRAYS}.*\.(put\w*|place|copyto|fill\w*|at|scatter_\w+|__\w+__|\w+_)": Deed.ALTERS,
    rf"{_ARRAYS}.*(\(\)|ndarray)\.({_IN_PLACE})": Deed.ALTERS,
    r"cupy\..*(Kernel|RawModule)\(\).*|torch\.(optim|nn\.(?!functional)|utils).*": Deed.CHANGES,
    r"torch\..*\.backward|(sklearn|cuml|numba)\..*|.*\.(blas|lapack)\..*": Deed.CHANGES,
    r"cupy\.cuda\..*[mM]em(cpy|set).*|.*\.copy_(from|to)\w*|.*\.to_sql": Deed.UNKNOWN,
    r"cupy\.(cuda|get_default)\w*\b.*": Deed.COMPUTES,
    rf"{_ARRAYS}.*\(\).*\.(?!({_READS})$)\w+": Deed.ALTERS,
    rf"{_ARRAYS}.*": Deed.COMPUTES,
    r"(math|time|tqdm|warnings|itertools|copy|posixpath|os\.path|gc)\b.*": Deed.COMPUTES,
    r"(matplotlib|mpl_toolkits|seaborn|plotly|IPython\.(core\.)?display\w*)\b.*": Deed.COMPUTES,
    r"(memexplorer|contextlib|datetime|dataclasses|collections|_?functools)\.[\w.]+": Deed.COMPUTES,
    r"pathlib\.[\w.]*Path|concurrent\.futures\.[\w.]+": Deed.COMPUTES,
    "|".join(_QUIET_MAGICS): Deed.COMPUTES,
    r"builtins\.(setattr|delattr)": Deed.ALTERS,
    r"builtins\.(exec|eval|globals|locals|vars|input|getattr|super|__import__).*": Deed.UNKNOWN,
    r"builtins\.(\w+|str.*)": Deed.COMPUTES,
}
_WRITING = re.compile(r"out|output|overwrite_\w+|inplace|copy")
# Going through one of these, or giving it to a library, leaves it as it was.
_PASSIVE = re.compile(
    r"builtins\.(list|tuple|dict|set|frozenset|str|bytes|range|int|float)\(|collections\.|datetime"
    r"|(numpy|scipy|cupy|cupyx|jax|jaxlib|rmm)\b(?!\.random|\.nditer|\.flatiter|.*qmc)"
    r"|torch\.(Tensor|d)|pandas\b(?!\.io)|xarray|pathlib|matplotlib|mpl_toolkits|PIL"
)
_RUNS_THE_USERS_CODE = re.compile(r"$|builtins\.(generator|map|filter)\(|_?functools\.")


class Call(NamedTuple):
    """One call in the graph. `owner` is the value before its dot, if that has one."""

    path: str
    owner: Any
    args: list[Any]
    named: dict[str | None, Any]

    @property
    def given(self) -> list[Any]:
        return [self.owner, *self.args, *self.named.values()]

    @property
    def is_seeded(self) -> bool:
        """Whether it is given numbers that will be the same next time."""
        seeds = [x for x in parts([self.args, self.named]) if type(x) not in (list, tuple, dict)]
        return bool(seeds) and all(_constant(x) is not None for x in seeds)

    @property
    def may_have_a_state(self) -> bool:
        """Whether it is a method of an object that may keep a generator of its own."""
        return "()" in self.path and not re.match(f"{_RANDOM}|pandas", self.path)


def _constant(value: Any) -> Any:
    return value.value if type(value) is Plain and value.is_known else None


def call_at(turn: Turn, tree: ast.Call) -> Call:
    callee = turn.values.get(tree.func)
    owner, path = turn.values.get(getattr(tree.func, "value", None), callee), path_of(callee)
    is_magic = getattr(tree.func, "id", "") == "__magic__"
    if is_magic and (magic := turn.text.lines[tree.lineno - 1].split()[0]) in _QUIET_MAGICS:
        return Call(magic, None, [], {})
    if type(callee) is Method and type(callee.function) is str:
        owner, kind = callee.owner, type(callee.owner)
        home = "numpy.ndarray" if kind is Array else f"builtins.{kind.__name__}"
        path = f"{home}().{callee.function}"
    args = [turn.values.get(x.value if isinstance(x, ast.Starred) else x) for x in tree.args]
    return Call(path, owner, args, {k.arg: turn.values.get(k.value) for k in tree.keywords})


def deed_of(call: Call) -> Deed:
    found = (deed for pattern, deed in _DEEDS.items() if re.fullmatch(pattern, call.path))
    deed = next(found, Deed.UNKNOWN)
    if deed in (Deed.LOADS, Deed.SAVES) and _may_append(call):
        return Deed.APPENDS
    if deed is Deed.LOADS and "w" in (_mode(call) or ""):
        return Deed.SAVES
    is_method = deed is Deed.ALTERS and "()" in call.path
    if (deed is Deed.COMPUTES or is_method) and _may_write_an_argument(call):
        return Deed.CHANGES
    return deed


def _mode(call: Call) -> str | None:
    """How it opens its file; None if that is not known."""
    modes = [x for name, x in call.named.items() if name in ("mode", "mmap_mode")]
    if call.path.endswith((".open", ".File", "numpy.load")):
        modes += call.args[1:2] if not call.path.startswith("pathlib") else call.args[:1]
    if not all(type(mode) is Plain and mode.is_known for mode in modes):
        return None
    return "".join(str(mode.value or "") for mode in modes)


def _may_append(call: Call) -> bool:
    mode = _mode(call)
    return mode is None or any(letter in mode for letter in "a+x")


def _may_write_an_argument(call: Call) -> bool:
    """Whether it has an argument such as `out`, by name or by its place in the real signature."""
    if not re.match(_ARRAYS, call.path):
        return False
    names, function = list(call.named), _loaded(call.path)
    if isinstance(function, np.ufunc) or type(function).__name__ == "ufunc":
        names += ["out"] if len(call.args) > function.nin else []
    elif any(type(x) is Array for x in call.args[1:]):
        try:
            names += list(inspect.signature(function).parameters)[: len(call.args)]
        except (TypeError, ValueError):
            return call.path.startswith(("numpy", "cupy", "scipy"))
    return any(name is None or _WRITING.fullmatch(name) for name in names)


def _loaded(path: str) -> Any:
    """What a path names among the modules that have been imported."""
    top, *rest = path.split(".")
    found = sys.modules.get(top)
    for name in rest:
        found = getattr(found, "__dict__", {}).get(name)
    return found


def is_used_up(value: Any) -> bool:
    """Whether any use may change a value, as with an iterator, a generator or an open file."""
    path = path_of(value)
    if path.endswith("random.Generator"):
        return True
    is_instance = type(value) is Unknown and (not path or path.endswith("()"))
    return is_instance and not _PASSIVE.match(path)


def may_run_unseen_code(value: Any) -> bool:
    """Whether giving it to a library may run some of the user's code."""
    if type(value) is Unknown:
        return not value.origin and bool(_RUNS_THE_USERS_CODE.match(value.path))
    return type(value.function if type(value) is Method else value) is Closure
