"""What code that we do not follow may do with the arrays that it is given.

An array has escaped once such code may refer to it. It is then not overwritten or replaced by a
copy, and it is deleted only if that code is known to have kept neither it nor its address.
A callee is judged by what it is, never by the name that it has in the notebook.
"""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...core.operands import Library, Object, Role, Sparse, Wrapper
from ..code.liveness import free_names
from ..code.text import walk
from ..graph import (
    Access,
    Array,
    Buffer,
    Closure,
    Method,
    Node,
    Plain,
    Unknown,
    function_of,
    has_hooks,
    parts,
)

_LookUp = Callable[[str], Any]
HOLDS = Access.WRITES | Access.KEEPS  # as a container does with its items
_NUMERIC = r"(numpy|scipy|cupy|cupyx)\b"
_AN_ARRAY = "numpy.ndarray()"  # the path of a number or an array that we cannot describe
_COMPUTED = re.compile(_NUMERIC + r".*\(\)|builtins\.(len|int|float)\(\)$")
# The first pattern that matches the start of a callee's path decides. `()` stands for a result.
_CALLEES = {
    r"numpy\.ctypeslib|cupy\.cuda|cupyx\.distributed|numba\.cuda|.*dlpack": Access.ANYTHING,
    r"builtins\.(print|str|repr|format|isinstance|len|type|hasattr)\b": Access.READS,
    r"(numpy|cupy)\.(save\w*|array2string|array_repr|random\.(seed|default_rng))$": Access.READS,
    r"(numpy|cupy)\.testing\.(\w+\.)*assert_(allclose|array_\w+|(almost_)?equal)$": Access.READS,
    r"(time|posixpath|os\.path)\.|IPython\.(core\.)?display(_functions)?\.display$": Access.READS,
    r"(matplotlib|mpl_toolkits|seaborn|plotly)\b": Access.KEEPS,
    r"IPython\.displayhook": Access.SHOWS,
    r"builtins\.(int|float|complex|bool|abs|round|sum|min|max|any|all)$|math\.": Access.WRITES,
    r"(numpy|cupy)\.random\.|cupy\.[\w.]*(Kernel|RawModule)\(\)": Access.WRITES,
    _NUMERIC + rf".*\(\)(\.T)?\.({'|'.join(['get', *dir(np.ndarray)])})$": Access.WRITES,
    r"copy\.deepcopy$|logging\b": Access.WRITES,
    r"scipy\.(interpolate|sparse|spatial|stats)|cupyx\.scipy\.(interpolate|sparse)": HOLDS,
    _NUMERIC + r"(\.[a-z_]\w*)*$": Access.WRITES,
    _NUMERIC: HOLDS,
    r"builtins\.(list|tuple|dict|set|open|zip|enumerate|map|filter|sorted|reversed)\b": HOLDS,
    r"(pandas|xarray|sklearn|skimage|cucim|PIL|cv2|h5py|imageio|tifffile|astropy|numba)\b": HOLDS,
    r"(tqdm|_?pickle|json|copy|_?functools|itertools|collections|_io)\b": HOLDS,
}
# What these make has no effect when it is dropped, as a temporary file or a connection would.
_DATA = re.compile(_NUMERIC + r"|(pandas|xarray)\b|builtins\.(list|tuple|dict|set)\b")
# Attributes that give away the address of an array.
_ADDRESSES = re.compile(r"ctypes|data|ptr|data_ptr|__\w*(interface|dlpack|struct)\w*__|toDlpack")
_METHODS = {"get", "set", *dir(np.ndarray), *dir(list), *dir(dict), *dir(str)}
# Context managers that leave the current stream as it is.
_PLAIN_BLOCKS = re.compile(
    r"(numpy|cupyx|matplotlib|pandas|h5py|warnings|tempfile|tqdm|memexplorer|PIL|_io)\b"
    r"|builtins\.open|contextlib\.(suppress|nullcontext|redirect_)|cupy\.cuda\.(device\.)?Device"
)


_SETTINGS = re.compile(r"os\.(environ|getenv)\b|sys\.argv|argparse\.")


def is_a_setting(path: str, sources: Any) -> bool:
    """Whether a value comes only from the environment or the command line, which stay the same."""
    found = parts(sources)
    for x in found:
        if type(x) is Unknown and len(found) < 200:
            found += x.sources
        elif type(x) in (Unknown, Array, Closure, Object) or not getattr(x, "is_steady", True):
            return False
    others = [each for each in (path, *(x.path for x in found if type(x) is Unknown)) if each]
    own = [each for each in others if _SETTINGS.match(each)]
    return bool(own) and all(
        re.match(r"os\b|sys$|argparse|builtins", p) for p in {*others} - {*own}
    )


def functions_of(value: Any) -> list[Closure]:
    """Returns the functions that calling a value may run, apart from those with global names."""
    is_wrapper = type(value) is Unknown and value.is_lazy
    found = [x for x in (value.sources if is_wrapper else [value]) if type(x) is Closure]
    for each in found:
        names = free_names(each.tree) if each.outer else ()
        given = [each.defaults, [scope.get(name) for scope in each.outer for name in names]]
        found += {x: x for x in parts(given) if type(x) is Closure and x not in found}
    return found


def behind(given: Any, lazy: dict[int, Any]) -> tuple[Any, ...]:
    """Returns what the lazy values among these are made from, and takes them out of `lazy`."""
    count = len(found := parts(given) if lazy else [])
    for x in found:
        if entry := lazy.get(id(x)):
            found += parts(entry[1])
            if x.is_lazy:
                del lazy[id(x)]
    return tuple(found[count:])


def path_of(value: Any) -> str:
    """Returns where in a library a value is from, such as `pandas.DataFrame().sum`, or ""."""
    if type(value) is Library:
        return value.path
    if type(value) is Plain and type(value.value) is type:
        return f"{value.value.__module__}.{value.value.__name__}"
    return value.path if type(value) is Unknown else ""


def _is_numeric(value: Any) -> bool:
    """Whether a value is a number, an array, or something that an array library has made."""
    if type(value) is Plain:
        return isinstance(value.value, int | float | complex | np.number)
    is_computed = type(value) is Unknown and _COMPUTED.match(value.path) and not value.has_hooks
    return type(value) in (Array, Sparse) or bool(is_computed)


def is_an_array(value: Any) -> bool:
    """Whether an unknown value is an array of numbers, which keeps nothing that is put into it."""
    return _is_numeric(value) and path_of(value).startswith((_AN_ARRAY, "cupy"))


def path_of_result(operands: list[Any]) -> str:
    """Returns the path of what an operator gives. Numbers and arrays give more of the same."""
    return _AN_ARRAY if all(map(_is_numeric, operands)) else ""


def path_of_items(whole: Any) -> str:
    """Returns the path of a library's container's items. Python's own may hold anything."""
    if type(whole) is Array:
        return _AN_ARRAY
    path = path_of(whole)
    return f"{path}()" if path and not path.startswith(("builtins", "collections")) else ""


def as_a_view(part: Any, whole: Any) -> Any:
    """Returns a part of an array, which keeps the whole alive unless it has memory of its own."""
    if type(part) is Unknown and type(whole) in (Array, Unknown) and _is_numeric(whole):
        part.buffer = part.buffer or whole.buffer
    return part


@functools.lru_cache(1024)
def _of_path(path: str) -> Access:
    found = (access for pattern, access in _CALLEES.items() if re.match(pattern, path))
    return next(found, Access.ANYTHING)


def callee_path(node: Node) -> str:
    """Returns the path of what a node calls, or "" if that is not a library's."""
    return path_of(node.visit.values.get(getattr(node.tree, "func", None)))


def of_attribute(name: str) -> Access:
    """Returns what is given away by reading an array's attribute that the table lacks."""
    if _ADDRESSES.fullmatch(name):
        return Access.ANYTHING
    return HOLDS if name in ("base", "flat", "mT") else Access.READS


def of_looking(given: Any) -> Access:
    """Returns what `print`, `len` or a format may do with these values."""
    return Access.WRITES if any(map(has_hooks, parts(given))) else Access.READS


def of_call(callee: Any, given: Any) -> Access:
    """Returns what a call that we do not follow may do, counting its callbacks."""
    access = _of_callee(callee, set()) | of_looking(given)
    if access == Access.READS:
        return access
    for value in parts(given):
        if type(value) is Closure:
            access |= _of_callee(value, set())
    return access


def _of_callee(callee: Any, seen: set[ast.AST]) -> Access:
    if type(callee) is Method and type(callee.owner) is Plain:
        return _of_path("builtins.str")
    if type(callee) is Method and type(callee.function) is str:
        keeps_nothing = type(callee.owner) in (Array, Sparse) or callee.function == "index"
        return (Access.WRITES if keeps_nothing else HOLDS) | of_attribute(callee.function)
    function = function_of(callee)
    if type(function) is Wrapper and function.role is Role.PARTIAL:
        return _of_callee(function.function, seen)
    if type(function) is Closure:
        return of_code(function.tree, function.look_up, seen)
    return _of_path(path_of(callee))


def of_code(tree: ast.AST, look_up: _LookUp, seen: set[ast.AST] | None = None) -> Access:
    """Returns what a function, statement or expression may do, judged by what it mentions."""
    seen, access = set() if seen is None else seen, HOLDS
    if tree in seen:
        return access
    seen.add(tree)
    for node in walk(tree):
        if isinstance(node, ast.With | ast.AsyncWith):
            return Access.ANYTHING
        if isinstance(node, ast.Attribute):
            access |= of_attribute(node.attr)
        elif isinstance(node, ast.Call):
            access |= _of_callee(_callee_of(node.func, look_up), seen)
    return access


def _callee_of(tree: ast.expr, look_up: _LookUp) -> Any:
    if isinstance(tree, ast.Name):
        return look_up(tree.id) or Library(f"builtins.{tree.id}")
    if not isinstance(tree, ast.Attribute):
        return None
    owner = _callee_of(tree.value, look_up)
    if (path := path_of(owner)) and not path.startswith("builtins."):
        return Library(f"{path}.{tree.attr}")
    return Method(owner, tree.attr) if tree.attr in _METHODS else None


def of_operation(given: Any) -> Access:
    """Returns what an operator or an index may do. Another library's object may be lazy."""
    others = (x for x in parts(given) if type(x) in (Unknown, Object))
    is_numeric = all(re.match(_NUMERIC + "|builtins", path_of(x)) for x in others)
    return Access.WRITES if is_numeric else HOLDS


def may_switch_streams(manager: Any) -> bool:
    """Whether `with` on this context manager may send GPU work to another stream."""
    return not _PLAIN_BLOCKS.match(path_of(manager))


def buffers_behind(value: Any) -> Iterator[Buffer]:
    """Yields a value's buffers, and those that an unknown part of it may be a view of."""
    found = parts(value)
    seen = set(map(id, found))
    for x in found:
        if type(x) in (Array, Unknown) and x.buffer:
            yield x.buffer
        if type(x) is Unknown:
            new = {id(source): source for source in x.sources if id(source) not in seen}
            seen.update(new)
            found += new.values()


def has_escaped(buffer: Buffer, time: int) -> bool:
    """Whether anything but the variables that we follow may refer to a buffer by then."""
    return buffer.escapes <= time


def may_be_changed(buffer: Buffer) -> bool:
    """Whether code that we do not follow may write into a buffer at some time."""
    return any(Access.WRITES in each.access for each in (buffer, *buffer.may_be))


def may_free(buffer: Buffer) -> bool:
    """Whether a buffer is sure to go with its last variable, and nothing can miss it."""
    return Access.KEEPS not in buffer.access


def may_drop(value: Any) -> bool:
    """Whether letting go of a value early frees its memory, and does nothing else."""
    for x in parts(value):
        has_a_finalizer = type(x) is Object and "__del__" in (x.kind or x).attributes
        if has_a_finalizer or (type(x) is Object and x.has_escaped):
            return False
        if type(x) is Unknown and not _DATA.match(x.path):
            return False
        if type(x) in (Array, Unknown) and x.buffer and not may_free(x.buffer):
            return False
    return True
