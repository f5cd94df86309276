"""Looks into the user's classes and their instances, without running any of their code."""

import abc
import builtins
import dataclasses
import enum
import functools
import sys
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any

from ..core.libraries import is_library
from ..core.operands import PLAIN_BASES, Object, Role, Wrapper

_INTERCEPTING = ("__getattr__", "__getattribute__", "__setattr__")
_CALLED_BY_NAME = ("__init__", "__post_init__", "__call__")
_DATA = ("builtins", "numpy", "cupy")  # an instance of their classes is more than its attributes
_UNSET = Wrapper(Role.UNSET, None)
_ROLES: dict[type, tuple[Role, str]] = {
    staticmethod: (Role.STATIC, "__func__"),
    classmethod: (Role.CLASS, "__func__"),
    functools.cached_property: (Role.CACHED, "func"),
}


def _of(kind: type, name: str) -> Any:
    """Returns an attribute that every class has, whatever its metaclass does."""
    return vars(type)[name].__get__(kind)


def _path(kind: type) -> str:
    return f"{_of(kind, '__module__')}.{_of(kind, '__name__')}"


def _is_own(kind: type) -> bool:
    module = str(_of(kind, "__module__"))
    file = vars(sys.modules.get(module, builtins)).get("__file__")
    return module == "__main__" or (type(file) is str and not is_library(file))


def foreign(kind: type) -> Object:
    return Object(is_class=True, name=_path(kind), is_foreign=True)


def unwrapped(value: Any) -> Wrapper | None:
    """Returns the real parts of a method, a property or the like."""
    kind = type(value)
    if kind is Wrapper:
        return value  # type: ignore[no-any-return]
    if kind is property:
        return Wrapper(Role.PROPERTY, value.fget, (value.fset,))
    if kind is functools.partial:
        return Wrapper(Role.PARTIAL, value.func, (value.args, value.keywords))
    if kind is MethodType:
        return Wrapper(Role.PARTIAL, value.__func__, ((value.__self__,), {}))
    if kind is FunctionType and value.__code__.co_qualname.startswith("contextmanager."):
        return Wrapper(Role.MANAGER, vars(value).get("__wrapped__"))
    found = next((pair for each, pair in _ROLES.items() if each is kind), None)
    return Wrapper(found[0], getattr(value, found[1])) if found else None


def variables_of(value: Any) -> Mapping[str, Any]:
    """Returns an instance's own attributes, wherever it keeps them."""
    kind, found = type(value), dict[str, Any]()
    if issubclass(kind, enum.Enum):
        return {key.strip("_"): x for key, x in vars(value).items() if not key.startswith("__")}
    tables = [_of(base, "__dict__") for base in _of(kind, "__mro__")]
    if issubclass(kind, tuple):
        names = next((table["_fields"] for table in tables if "_fields" in table), ())
        return dict(zip(names, tuple.__iter__(value), strict=False))
    for table in (table for table in tables if "__slots__" in table):
        for name, slot in table.items():
            with suppress(AttributeError):
                found |= {name: slot.__get__(value)} if type(slot) is MemberDescriptorType else {}
    getter: Any = next((table["__dict__"] for table in tables if "__dict__" in table), None)
    if type(getter).__name__ != "getset_descriptor" or issubclass(kind, type):
        return found
    own: dict[str, Any] = getter.__get__(value)
    return found | own if found else own


def _is_written(value: Any) -> bool:
    """Whether a member is a function in the user's own text."""
    function = value.__func__ if type(value) in (staticmethod, classmethod) else value
    return type(function) is FunctionType and not is_library(function.__code__.co_filename)


def _generated_init(table: Mapping[str, Any]) -> Wrapper | None:
    if "_fields" in table:
        defaults = table["_field_defaults"]
        return Wrapper(Role.FIELDS, {n: defaults.get(n, _UNSET) for n in table["_fields"]}, ({},))
    if "__dataclass_fields__" not in table or type(table.get("__init__")) is not FunctionType:
        return None
    early, late = dict[str, Any](), dict[str, Any]()
    for name, each in table["__dataclass_fields__"].items():
        default = _UNSET if each.default is dataclasses.MISSING else each.default
        if each.default_factory is not dataclasses.MISSING:
            default = Wrapper(Role.FACTORY, each.default_factory)
        if each._field_type.name == "_FIELD_INITVAR":
            return Wrapper(Role.UNSET, None)
        if each._field_type.name == "_FIELD":
            (early if each.init and not each.kw_only else late)[name] = default
    return Wrapper(Role.FIELDS, early, (late,))


def _members(kind: type) -> dict[str, Any]:
    """Returns what a class's own body gave it. Generated methods are left out, but `__init__`."""
    table = _of(kind, "__dict__")
    maker, is_enum = _generated_init(table), "_member_map_" in table
    found = {
        name: value
        for name, value in table.items()
        if type(value) is not MemberDescriptorType and name not in table.get("_fields", ())
        if not name.startswith("_" if is_enum else "__")
        or _is_written(value)
        or (name in (*_INTERCEPTING, "__new__", "__init__", "__del__") and not (maker or is_enum))
    }
    return {**({"__init__": maker} if maker else {}), **found, **table.get("_member_map_", {})}


def _is_a_hook(name: str, value: Any) -> bool:
    kind = type(value)
    if name.startswith("__"):
        return kind is FunctionType and name not in _CALLED_BY_NAME
    is_a_descriptor = hasattr(kind, "__get__") or hasattr(kind, "__set__")
    return is_a_descriptor and kind not in (FunctionType, staticmethod, classmethod)


def implied(members: Mapping[str, Any]) -> list[str]:
    """Returns the names of the members and the fields that code may use without naming them."""
    maker = members.get("__init__")
    is_filled = type(maker) is Wrapper and maker.role is Role.FIELDS
    fields = [*maker.function] if maker and is_filled else []
    return [*fields, *(name for name in members if name.startswith("__"))]


def read(kind: type) -> tuple[Object, dict[str, Any], list[type]] | None:
    """Returns a class without its attributes and bases, and the real ones; or None."""
    if not any(type(kind) is each for each in (type, abc.ABCMeta, enum.EnumType)):
        return None
    if not _is_own(kind):
        return None
    is_enum, is_tuple = issubclass(kind, enum.Enum), issubclass(kind, tuple)
    bases = [base for base in kind.__mro__[1:] if _path(base) not in PLAIN_BASES]
    if is_enum or (is_tuple and hasattr(kind, "_fields")):
        bases = list(filter(_is_own, bases))
    if any(str(base.__module__).partition(".")[0] in _DATA for base in bases):
        return None
    members: dict[str, Any] = {}
    for base in filter(_is_own, reversed(bases)):
        members |= _members(base)
    inherited = frozenset(members.keys() - (own := _members(kind)).keys())
    members |= own
    if not members.keys().isdisjoint(_INTERCEPTING):
        return None
    made = Object(is_class=True, name=kind.__name__, is_tuple=is_tuple, is_enum=is_enum)
    made.inherited, made.is_abstract = inherited, type(kind) is abc.ABCMeta
    made.has_hooks = not all(map(_is_own, bases)) or any(_is_a_hook(*m) for m in members.items())
    return made, members, bases
