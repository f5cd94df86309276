"""What an object refers to, and how a user would spell each step. Runs none of the user's code."""

import collections
import functools
import gc
import json
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, compress, count
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    TracebackType,
)
from typing import Any

import numpy as np

from ..sources.arrays import cupy_array_type, field, is_function, local_variables
from ..sources.session import guests
from ..sources.source import MemorySource

_HAS_GC = 1 << 14
_MACHINERY = ("memexplorer", "IPython", "ipykernel", "ipywidgets", "_pytest", "logging", "zmq")
_POINTERS = ("memory.MemoryPointer", "pinned_memory.PinnedMemoryPointer", "memory.PooledMemory")
_BUILT_IN_DESCRIPTORS = (GetSetDescriptorType, MemberDescriptorType)
_MAX_OBJECT_ARRAY = 100_000
LRU_CACHE = type(functools.lru_cache(len))
CACHED = " (cached results)"


def of_type(kind: type, name: str) -> Any:
    """Returns a class's `__name__`, `__mro__` or the like, bypassing its metaclass."""
    return vars(type)[name].__get__(kind)


def package(kind: type) -> str:
    """Returns the name of the top-level package that defines a class."""
    try:
        return str(of_type(kind, "__module__")).partition(".")[0]
    except AttributeError:
        return ""


def target_types() -> tuple[type, ...]:
    """Returns the classes that the search looks for: arrays, and pointers to their memory."""
    places = (f"cupy.cuda.{name}".rpartition(".") for name in _POINTERS)
    pointers = (getattr(sys.modules.get(module), name, None) for module, _, name in places)
    others = (kind for source in guests() for kind in source.array_types())
    return tuple(filter(None, (np.ndarray, cupy_array_type(), *others, *pointers)))


def opener(kind: type) -> MemorySource | None:
    """Returns the source that must be asked what instances of this class hold, if there is one."""
    return next((source for source in guests() if source.opens(kind)), None)


def is_target(kind: type) -> bool:
    return issubclass(kind, target_types())


def leads_on(kind: type) -> bool:
    """Whether instances can hold arrays for the user. Modules and classes count only as roots."""
    if issubclass(kind, type | ModuleType | CodeType) or package(kind) in _MACHINERY:
        return False
    return bool(of_type(kind, "__flags__") & _HAS_GC)


def is_a_root_class(thing: Any) -> bool:
    """Whether this is a class that can hold arrays for the user. Ours lead only to our caches."""
    return issubclass(type(thing), type) and package(thing) not in _MACHINERY


def is_memo(thing: Any) -> bool:
    """Whether this is a function that caches its results."""
    kind = type(thing)
    if of_type(kind, "__name__") == "cython_function_or_method":  # what cupy.memoize returns
        return "__wrapped__" in thing.__dict__
    return kind is LRU_CACHE


def ending(thing: Any) -> str | None:
    """Returns the suffix that ends a path at an opaque object, or None if the path goes on."""
    if is_memo(thing):
        return CACHED
    return "" if package(type(thing)) in ("pandas", "cudf", "xarray", "matplotlib") else None


def _is_special(kind: type) -> bool:
    return kind in (FunctionType, FrameType) or issubclass(kind, (np.ndarray, type))


def children(thing: Any, source: MemorySource | None) -> list[Any]:
    """Returns the objects that `thing` refers to. `source` is the `opener` of its class."""
    if source or _is_special(type(thing)):
        return [child for _, child in (source.insides if source else _special)(thing)]
    return gc.get_referents(thing)


def _special(thing: Any) -> Iterator[tuple[str, Any]]:
    """Yields the step to each child of a function, a frame, a class or a NumPy array."""
    if type(thing) is FunctionType:
        code = thing.__code__
        for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            yield from ((f" (closure: {name})", value) for value in gc.get_referents(cell))
        names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(names, reversed(thing.__defaults__ or ()), strict=False))
        for name, value in (defaults | (thing.__kwdefaults__ or {})).items():
            yield f" (default: {name})", value
        yield from ((f".{name}", value) for name, value in list(thing.__dict__.items()))
    elif type(thing) is FrameType:
        if is_function(thing):
            for name, value in local_variables(thing).items():
                yield f" (local {name} of {thing.f_code.co_name})", value
    elif issubclass(type(thing), type):
        yield from ((f".{k}", v) for k, v in list(of_type(thing, "__dict__").items()))
    else:
        if field(thing, "dtype").kind == "O" and field(thing, "size") <= _MAX_OBJECT_ARRAY:
            yield from ((f".flat[{i}]", item) for i, item in enumerate(field(thing, "flat")))
        yield from _attributes(thing)


def _attributes(thing: Any) -> Iterator[tuple[str, Any]]:
    for base in of_type(type(thing), "__mro__"):
        for name, slot in list(of_type(base, "__dict__").items()):
            is_dict = name == "__dict__" and type(slot) in _BUILT_IN_DESCRIPTORS
            if is_dict or type(slot) is MemberDescriptorType:
                try:
                    value = slot.__get__(thing)
                except (AttributeError, TypeError):
                    continue
                if is_dict and type(value) is dict:
                    yield ".", value
                    yield from ((f".{k}", v) for k, v in list(value.items()) if type(k) is str)
                else:
                    yield f".{name}", value


def spell_key(key: Any) -> str:
    """Returns a dict's key as it is typed between brackets, without calling a user's `__repr__`."""
    kind = type(key)
    if kind is str:
        return json.dumps(key if len(key) <= 40 else key[:39] + "…", ensure_ascii=False)
    is_flat_tuple = kind is tuple and len(key) <= 4 and tuple not in map(type, key)
    if is_flat_tuple:
        return f"{spell_key(key[0])}," if len(key) == 1 else ", ".join(map(spell_key, key))
    is_short_int = kind is int and key.bit_length() < 100
    if is_short_int or kind in (float, bool, type(None)):
        return repr(key)
    if issubclass(kind, np.integer) and package(kind) == "numpy":
        return str(key)
    return f"<{of_type(kind, '__name__')}>"


def steps(
    thing: Any, wanted: dict[int, Any], source: MemorySource | None, *, attributes: bool
) -> list[tuple[str, int]]:
    """Returns the step, such as `[0]` or `.w`, from `thing` to each `wanted` child, with its id.

    The step "." leads to an object's `__dict__`; `attributes` says that `thing` is one.
    """
    kind = type(thing)
    found: Iterable[tuple[str, Any]] = ()
    if source or _is_special(kind):
        found = (source.insides if source else _special)(thing)
    elif issubclass(kind, dict):
        found = _dict_steps(thing, wanted, attributes=attributes)
    elif base := next((b for b in (list, tuple, collections.deque) if issubclass(kind, b)), None):
        found = _sequence_steps(thing, base, wanted)
    elif kind is not TracebackType and not issubclass(kind, BaseException):
        found = _attributes(thing)
    spelt = [(step, id(child)) for step, child in found if id(child) in wanted]
    unspelt = wanted.keys() - {child for _, child in spelt}
    fallback = " (a local of it)" if kind is GeneratorType else ""
    return spelt + [(fallback, child) for child in unspelt]


def _dict_steps(thing: Any, wanted: dict[int, Any], *, attributes: bool) -> list[tuple[str, Any]]:
    pairs = [pair for pair in list(dict.items(thing)) if id(pair[1]) in wanted]
    if attributes and all(type(key) is str for key, _ in pairs):
        return pairs
    return [(f"[{spell_key(key)}]", value) for key, value in pairs]


def _sequence_steps(thing: Any, base: Any, wanted: dict[int, Any]) -> list[tuple[str, Any]]:
    # The copy is one call into C, or another thread could change a deque under its iterator.
    items = list(chain.from_iterable(map(base.__iter__, [thing])))
    hits = compress(count(), map(wanted.__contains__, map(id, items)))
    names = of_type(type(thing), "__dict__").get("_fields", ())
    return [(f".{names[i]}" if i < len(names) else f"[{i}]", items[i]) for i in hits]


def has_insides(target: Any) -> bool:
    """Whether an array can hold other arrays: one of objects, or a subclass with attributes."""
    if type(target) is np.ndarray:
        return bool(target.dtype.hasobject)
    return issubclass(type(target), np.ndarray)
