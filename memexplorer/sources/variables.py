"""Describes the variables that some code can reach, without running any of the user's code."""

import argparse
import functools
import linecache
import sys
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from ..core.libraries import is_library
from ..core.operands import (
    WORD,
    Constant,
    Foreign,
    Function,
    Library,
    Object,
    Role,
    Source,
    Sparse,
    Tensor,
    Variables,
    Wrapper,
)
from ..core.stacks import Stacks
from . import arrays, classes

_MOST_VALUES = 1500  # that one reader describes
_MOST_ITEMS, _MOST_DEPTH = 64, 8  # a longer container, or a deeper value, is not described
_MOST_TEXT = 300_000  # characters that are searched for names
PACKAGES = ("numpy", "cupy", "scipy", "cupyx", "math")
_OF_SCIPY = ("fft", "special", "ndimage", "signal")
_HOMES = [
    *(top + part for top in ("numpy", "cupy") for part in ("", ".linalg", ".fft", ".random")),
    *(f"{top}.lib.stride_tricks" for top in ("numpy", "cupy")),
    *(top + part for top in ("scipy.", "cupyx.scipy.") for part in _OF_SCIPY),
    "math",
]
_NUMBERS = (int, float, complex, bool, type(None), type(...))
_NEEDED = ("len", "range", "slice", "type", "int", "all", "any")  # unless they are shadowed
# A rewrite may need a name for the library, though the code has only operators.
_USUAL = ("np", "cp", "xp", "numpy", "cupy", *_NEEDED)


@functools.lru_cache(32)
def words_in(text: str) -> tuple[str, ...]:
    """The names that a text may mention, as Python spells them."""
    text = text[:_MOST_TEXT]
    if text.isascii():
        return tuple(dict.fromkeys(WORD.findall(text)))
    # The pattern would stop at a combining accent, which Python allows in a name.
    text = unicodedata.normalize("NFKC", text)
    return tuple("".join(char if f"a{char}".isidentifier() else " " for char in text).split())


def source_of(stacks: Stacks, file: str) -> tuple[Source, int] | None:
    """The cell or file of the user's that has this name, and what to add to its line numbers."""
    if cell := stacks.find_cell(file):
        return Source(cell.label, cell.text, cell.number, cell.id), cell.offset
    if is_library(file) or not (lines := linecache.getlines(file)):
        return None
    return Source(file, _joined(tuple(lines))), 0


@functools.lru_cache(16)
def _joined(lines: tuple[str, ...]) -> str:
    return "".join(lines)


def _is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is slice:
        return all(map(_is_constant, (value.start, value.stop, value.step)))
    if kind is str:
        return len(value) <= 64
    if kind is type:
        return value in _NUMBERS or value in np.sctypeDict.values()
    if issubclass(kind, np.number | np.bool_ | np.dtype):
        return kind.__module__.startswith("numpy")
    return kind in _NUMBERS or kind is range


def _is_from_rmms_allocator(memory: Any) -> bool:
    """Whether a CuPy memory object wraps an RMM buffer that nothing else refers to."""
    is_buffer = type(getattr(memory, "_owner", None)).__name__ == "DeviceBuffer"
    return is_buffer and sys.getrefcount(memory._owner) <= 2


def tensor(array: Any, *, alone: bool = False) -> Tensor | None:
    if array.dtype.kind not in "biufc" or not array.dtype.isnative:
        return None
    owner, serial = arrays.owner(array), arrays.serial_of(array)
    if type(array) is not np.ndarray:
        library, offset = "cupy", array.data.ptr - owner.ptr
    elif owner is array or type(owner) is not np.ndarray:
        library, offset = "numpy", 0
    else:
        library, offset = "numpy", array.ctypes.data - owner.ctypes.data
    block, alone = serial if serial > 0 else -id(owner), alone and array.base is None
    is_borrowed = serial <= 0 and type(owner).__name__ in ("UnownedMemory", "DLPackMemory")
    is_borrowed = is_borrowed and not _is_from_rmms_allocator(owner)
    layout = (array.shape, array.dtype, array.strides)
    return Tensor(library, *layout, block, offset, alone, is_borrowed)


def names_in(code: CodeType) -> Iterable[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from names_in(constant)


def _quoted_in(code: CodeType) -> list[str]:
    """Returns the strings in a function that `getattr` could take for names."""
    return [each for each in code.co_consts if type(each) is str and each.isidentifier()]


class Reader:
    """Describes the variables and attributes named by `words`, or by the functions among them."""

    def __init__(self, stacks: Stacks, words: Iterable[str], *, follows_functions: bool = True):
        self._stacks, self._follows_functions = stacks, follows_functions
        self._words = dict.fromkeys([*words, *_USUAL])
        self._tables: dict[int, tuple[Mapping[str, Any], Variables]] = {}
        self._seen: dict[int, Any] = {}
        self._kept: list[Any] = []  # what we made ourselves, so that its ids are not used again
        self._left = _MOST_VALUES

    def read(self, *scopes: Mapping[str, Any]) -> list[Variables]:
        found = [self._table(scope) for scope in scopes]
        size = None
        while size != (size := (len(self._words), len(self._tables))):
            for scope, described in list(self._tables.values()):
                for name in [w for w in self._words if w in scope and w not in described]:
                    # The variable and getrefcount's argument are two references.
                    alone = sys.getrefcount(scope.get(name)) <= 2
                    described[name] = self._describe(scope.get(name), 0, alone=alone)
        return found

    def _table(self, scope: Mapping[str, Any]) -> Variables:
        return self._tables.setdefault(id(scope), (scope, {}))[1]

    def _describe(self, value: Any, depth: int, *, alone: bool = False) -> Any:
        kind = type(value)
        self._left -= 1
        if self._left < 0 or depth > _MOST_DEPTH:
            return None
        if kind is np.ndarray or kind is arrays.cupy_array_type():
            return tensor(value, alone=alone)
        if _is_constant(value):
            return Constant(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = None  # in case it contains itself
            found = self._compound(value, depth + 1)
            self._seen[id(value)] = self._foreign(value, depth) if found is None else found
        return self._seen[id(value)]

    def _foreign(self, value: Any, depth: int) -> Foreign | None:
        if (found := _foreign(value)) and found.path == "functools._lru_cache_wrapper()":
            return Foreign(found.path, (self._describe(value.__wrapped__, depth + 1),))
        return found

    def _compound(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in (tuple, list, dict):
            return self._container(value, depth) if len(value) <= _MOST_ITEMS else None
        if kind is ModuleType:
            return self._module(value)
        if kind is FunctionType and (function := self._function(value, depth)):
            return function
        if kind in (SimpleNamespace, argparse.Namespace):
            self._words |= dict.fromkeys(list(vars(value))[:_MOST_ITEMS])
            return Object(self._table(vars(value)))
        if issubclass(kind, type):
            return self._class(value) or _library_name(value)
        if wrapper := classes.unwrapped(value):
            return self._wrapper(wrapper, depth)
        return self._instance(value, depth)

    def _wrapper(self, wrapper: Wrapper, depth: int) -> Wrapper | None:
        self._kept.append(wrapper)
        function = self._describe(wrapper.function, depth)
        is_own = type(function) in (Function, Object, Wrapper)
        if wrapper.role is Role.PARTIAL and not is_own:
            return None
        return Wrapper(wrapper.role, function, self._container(wrapper.given, depth))

    def _container(self, value: Any, depth: int) -> Any:
        if type(value) is not dict:
            return type(value)(self._describe(item, depth) for item in list(value))
        if all(type(key) in (str, int) for key in value):
            return {key: self._describe(item, depth) for key, item in list(value.items())}
        return None

    def _module(self, module: ModuleType) -> Library | Object | None:
        name, file = (vars(module).get(key) for key in ("__name__", "__file__"))
        if str(name).partition(".")[0] in PACKAGES:
            return Library(str(name))
        is_own = type(file) is str and not is_library(file)
        return Object(self._table(vars(module))) if is_own else None

    def _instance(self, value: Any, depth: int) -> Any:
        """Describes an object of a library that we know, or of one of the user's classes."""
        kind = type(value)
        module = str(vars(type)["__module__"].__get__(kind))
        if module.startswith("cupy") and kind.__name__ == "Fusion":
            if type(inner := vars(value).get("func")) is not FunctionType:
                return None
            return self._function(inner, depth, is_fused=True)
        if module.startswith(("numpy.random", "cupy.random")) and kind.__name__ == "Generator":
            return Library(f"{module.partition('.')[0]}.random.Generator")
        if module.startswith(("scipy.sparse._c", "cupyx.scipy.sparse._c")) and value.ndim == 2:
            return Sparse("numpy" if module[0] == "s" else "cupy", value.shape, value.dtype)
        if kind in (FunctionType, BuiltinFunctionType) or module.startswith((*PACKAGES, "_cython")):
            return _library_name(value)
        if not (own := self._class(kind)):
            return None
        table = self._table(classes.variables_of(value))
        return Object(table, own, has_escaped=any(base.is_foreign for base in own.bases))

    def _class(self, kind: type) -> Object | None:
        """Describes a class of the user's, if it finds attributes as usual."""
        if -id(kind) not in self._seen:
            self._seen[-id(kind)] = None
            if read := classes.read(kind):
                described, members, bases = read
                self._words |= dict.fromkeys(classes.implied(members))
                described.attributes, self._seen[-id(kind)] = self._table(members), described
                described.bases = tuple(
                    self._class(base) or classes.foreign(base) for base in bases
                )
        found: Object | None = self._seen[-id(kind)]
        return found

    def _function(self, value: Any, depth: int, *, is_fused: bool = False) -> Function | None:
        code = value.__code__
        if not (self._follows_functions and (home := source_of(self._stacks, code.co_filename))):
            return None
        self._words |= dict.fromkeys([*names_in(code), *_quoted_in(code)])
        line, scope = code.co_firstlineno + home[1], self._table(value.__globals__)
        function = Function(home[0], code.co_name, line, scope, is_fused=is_fused)
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable may not be assigned yet
                function.closure[name] = self._describe(cell.cell_contents, depth)
        names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(names, reversed(value.__defaults__ or ()), strict=False))
        for name, default in (defaults | (value.__kwdefaults__ or {})).items():
            function.defaults[name] = self._describe(default, depth)
        return function


def _library_name(value: Any) -> Library | None:
    """Returns the dotted path of a library's function, as after `from numpy import sin`."""
    name = getattr(value, "__name__", None) if callable(value) else None
    if type(name) is not str:
        return None
    name = name.removeprefix("cupy_")
    for home in (*_HOMES, "builtins"):
        if home in sys.modules and vars(sys.modules[home]).get(name) is value:
            return Library(f"{home}.{name}")
    return None


def _foreign(value: Any) -> Foreign | None:
    """Names a value by its module and its own or its class's name, running none of its code."""
    kind, ending = type(value), ""
    if kind is ModuleType:
        return Foreign(str(vars(value).get("__name__")))
    if kind in (FunctionType, BuiltinFunctionType):
        module, name = value.__module__, value.__name__
    else:
        if not issubclass(kind, type):
            value, ending = kind, "()"
        module, name = (vars(type)[key].__get__(value) for key in ("__module__", "__name__"))
    is_unknown = module in (None, "__main__") or kind is np.ndarray
    return None if is_unknown else Foreign(f"{module}.{name}{ending}")
