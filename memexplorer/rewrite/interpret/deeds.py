"""What libraries' calls do besides computing. A call that is not listed here may do anything."""

import ast
import enum
import functools
import inspect
import re
from collections.abc import Container
from typing import Any, NamedTuple

from ...core.operands import Library
from ..code.places import is_magic
from ..graph import Array, Closure, Method, Plain, Unknown, Visit, function_of, parts
from ..ops import pure
from .escape import path_of


class Deed(enum.Enum):
    """What a library's call does to the world outside its arguments."""

    COMPUTES = enum.auto()  # or prints, or draws a plot
    STARTS = enum.auto()  # it makes a random generator
    SEEDS = enum.auto()
    DRAWS = enum.auto()
    LOADS = enum.auto()  # from a file or a clock
    SAVES = enum.auto()
    UNKNOWN = enum.auto()


_RANDOM = r"(random|(numpy|cupy)\.random)\b.*\b"
_CONTAINER = r"(builtins\.(list|tuple|dict|set)|collections\.\w+)\(\)"
_PLOTS = """plot imshow hist scatter bar semilog[xy] loglog ax[hv]line colorbar legend grid axis
    (set_|sup)?title (set_)?[xy](label|lim|scale) figure subplots? add_subplot tight_layout show
    close"""
# Besides what a trial may call. The first pattern that matches a callee's whole path decides, and
# `()` stands for a result.
_DEEDS = {
    rf"{_RANDOM}(default_rng|[A-Z]\w*)": Deed.STARTS,
    rf"{_RANDOM}(seed|set_?state)|torch\.manual_seed": Deed.SEEDS,
    rf"{_RANDOM}\w+|torch\.rand\w*|scipy\.stats\..*\.rvs": Deed.DRAWS,
    r"(numpy|cupy)\.(load|loadtxt|fromfile)|pandas\..*read_csv|time\.(?!sleep)\w+": Deed.LOADS,
    r"(numpy|cupy)\.save\w*|matplotlib\..*savefig": Deed.SAVES,
    r"builtins\.(map|filter|super)": Deed.UNKNOWN,  # they call what they are given
    rf"builtins\.(print|str\b.*)|{_CONTAINER}\.\w+|collections\.\w+": Deed.COMPUTES,
    rf"matplotlib\.(pyplot|.*\(\))\.({'|'.join(_PLOTS.split())})": Deed.COMPUTES,
    r"IPython\.(.*\.display|displayhook)|tqdm[\w.]*": Deed.COMPUTES,
    r"(numpy|cupy)\.testing\.(\w+\.)*assert_(allclose|array_\w+|(almost_)?equal)": Deed.COMPUTES,
    r"time\.sleep|gc\.collect|memexplorer\..+": Deed.COMPUTES,
    r"(cupy|torch)\..*(synchronize|memory_pool|_bytes|free_all_blocks|empty_cache)": Deed.COMPUTES,
    r"cupy\..*(\.Device|\.Stream|Kernel|Kernel\(\))|rmm\..*DeviceBuffer": Deed.COMPUTES,
    r"cupy\.cuda\.runtime\.(malloc|free|memGetInfo|deviceSynchronize)": Deed.COMPUTES,
    r"numba\..*\.device_array|%(gpumem|matplotlib|load_ext)": Deed.COMPUTES,
}
# Reading one of these leaves it as it was. Any other object may be an iterator, or have a state.
_DATA = re.compile(
    r"builtins\.(list|tuple|dict|set|str|bytes|int|float)\(\)|(numpy|cupy)\.(\w+\.)*ndarray\(\)"
    r"|torch\.(Tensor|device|dtype)\(\)|pandas\..*(DataFrame|Series)\(\)|pathlib\..*Path\(\)"
    r"|cupy\..*(MemoryPool|Device|Stream|Kernel)\(\)"
)
# Those of the listed calls that write into their owner, or else into their first argument.
_ALTERING = re.compile(
    rf"{_CONTAINER}\.(?!(index|count|copy|get|keys|values|items)$)\w+"
    r"|.*\.(put\w*|place|copyto|fill\w*|at|shuffle)|.*\(\)\.(sort|partition|set)"
)
_WRITING = re.compile(r"out|output|distances|indices|overwrite_\w+|inplace|copy")
_ON_FILES = re.compile(
    r"(os|posix|shutil|pathlib)\b.*\.(mkdir|chdir|rename|replace|remove|unlink|move|rm\w+|write_\w+)"
)
_DISPLAYING = re.compile(r"builtins\.(print|display)|IPython\..*\.display")


@functools.lru_cache(1024)
def deed_of(path: str) -> Deed:
    """Returns what the callee at a path does, such as `numpy.random.seed`."""
    for pattern, deed in _DEEDS.items():
        if re.fullmatch(pattern, path):
            return deed
    maker, _, method = path.rpartition("().")
    if not maker:
        return Deed.COMPUTES if pure.is_listed(re.sub(r"^torch", "numpy", path)) else Deed.UNKNOWN
    is_data = _DATA.fullmatch(f"{maker}()") or deed_of(maker) is not Deed.UNKNOWN
    return Deed.COMPUTES if is_data and method in pure.ATTRIBUTES else Deed.UNKNOWN


class LibraryCall(NamedTuple):
    """One call in the graph. `owner` is the value before its dot, if that has one."""

    path: str
    owner: Any
    args: list[Any]
    named: dict[str | None, Any]

    @property
    def given(self) -> list[Any]:
        return [self.owner, *self.args, *self.named.values()]

    def is_seeded(self, unseeded: Container[int]) -> bool:
        """Whether it may be given a seed. `unseeded` has the ids of unseeded generators."""
        seeds = (x for x in (*self.args, *self.named.values()) if id(x) not in unseeded)
        return any(type(x) is not Plain or x.value is not None for x in seeds)

    @property
    def alters(self) -> bool:
        """Whether it writes into its owner, or else into its first argument."""
        return bool(_ALTERING.fullmatch(self.path))

    @property
    def leaves_the_figure(self) -> bool:
        """Whether pyplot's next calls go to another figure than its last."""
        return self.path.endswith((".close", ".subplots")) or (
            self.path.endswith(".figure") and not self.args and "num" not in self.named
        )

    @property
    def may_append(self) -> bool:
        """Whether it changes files in a way that may build on what was there."""
        if _ON_FILES.fullmatch(self.path):
            return True
        modes = [x for name, x in self.named.items() if name in ("mode", "mmap_mode")]
        if self.path.endswith((".open", ".load")):
            modes += self.args[1:2]
        is_file = self.path.endswith((".open", ".load", ".File", ".to_csv", "memmap"))
        return is_file and any(_constant(mode) not in ("r", "rb", "w", "wb") for mode in modes)

    @property
    def may_write_an_argument(self) -> bool:
        """Whether it has an argument such as `out`, by name or by its place in the signature."""
        names = [*self.named, *self._positional_names()]
        return "Kernel()" in self.path or any(not x or _WRITING.fullmatch(x) for x in names)

    def _positional_names(self) -> list[str]:
        """Returns the parameters that are given by position, apart from the operands."""
        function = pure.loaded(self.path)
        if type(function).__name__ == "ufunc":
            return ["out"] if len(self.args) > function.nin else []
        if not re.match("numpy|cupy|scipy", self.path):
            return []
        try:
            return list(inspect.signature(function).parameters)[1 : len(self.args)]
        except (TypeError, ValueError):
            return ["out"] if {Array, Unknown} & set(map(type, self.args[1:])) else []


def _constant(value: Any) -> Any:
    return value.value if type(value) is Plain and value.is_known else None


def call_at(visit: Visit, tree: ast.Call) -> LibraryCall:
    """Returns a call with the values that it had in a visit."""
    callee = visit.values.get(tree.func)
    owner, path = visit.values.get(getattr(tree.func, "value", None), callee), path_of(callee)
    if is_magic(tree):
        return LibraryCall(visit.text.lines[tree.lineno - 1].split()[0], None, [], {})
    if type(callee) is Method and type(callee.function) is str:
        owner, kind = callee.owner, type(callee.owner)
        kind = str if kind is Plain else kind
        home = "numpy.ndarray" if kind is Array else f"builtins.{kind.__name__}"
        path = f"{home}().{callee.function}"
    args = [visit.values.get(x.value if isinstance(x, ast.Starred) else x) for x in tree.args]
    return LibraryCall(path, owner, args, {k.arg: visit.values.get(k.value) for k in tree.keywords})


def only_reads(visit: Visit, tree: ast.AST, given: Any) -> bool:
    """Whether a call that has no rule is sure not to write, keep or give back what it is given."""
    if not isinstance(tree, ast.Call) or type(callee := visit.values.get(tree.func)) is not Library:
        return False
    if re.sub(r"^(numpy|cupy|scipy|cupyx\.scipy)\.", "", callee.path) not in pure.FRESH:
        return False
    is_spread = any(isinstance(x, ast.Starred) for x in tree.args)
    are_plain = all(type(x) in (Array, Plain, tuple, list) for x in parts(given[1:]))
    return are_plain and not (is_spread or call_at(visit, tree).may_write_an_argument)


def uses_an_open_figure(call: LibraryCall) -> bool:
    """Whether it calls pyplot while a figure is open. Inline figures close after each cell."""
    figures = pure.loaded("matplotlib._pylab_helpers.Gcf.figs")
    return bool(figures and re.fullmatch(r"matplotlib\.pyplot\.(?!show$)\w+", call.path))


def is_used_up(value: Any) -> bool:
    """Whether any use may change a value, as with an iterator, a figure or an open file."""
    path = path_of(value)
    is_instance = type(value) is Unknown and (not path or path.endswith("()"))
    return path.endswith("random.Generator") or (is_instance and not _DATA.fullmatch(path))


def may_run_unseen_code(value: Any) -> bool:
    """Whether giving a value to a library may run some of the user's code."""
    if type(value) is Unknown:
        return not value.origin and (value.is_lazy or not value.path)
    return type(function_of(value)) is Closure


def is_shown(visit: Visit) -> bool:
    """Whether all that a statement does with a value is to print, plot or display it."""
    if not isinstance(visit.statement, ast.Expr):
        return False
    value = visit.statement.value
    if isinstance(value, ast.Call) and call_at(visit, value).path == "IPython.displayhook":
        value = value.args[0]
    if not isinstance(value, ast.Call):
        return not hasattr(value, "generators")
    call = call_at(visit, value)
    if call.path.startswith("matplotlib") or _DISPLAYING.fullmatch(call.path):
        is_captured = any(isinstance(outer.statement, ast.With) for outer in visit.outwards())
        return "file" not in call.named and not (is_captured and "redirect" in visit.text.text)
    return deed_of(call.path) is Deed.COMPUTES and not (call.alters or call.may_write_an_argument)
