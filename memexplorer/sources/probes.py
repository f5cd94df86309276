"""Notes a statement's operands just before its first large allocation."""

import ast
import builtins
import functools
import inspect
import linecache
import math
import sys
from types import FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from ..core.operands import Function, Library, Operand, Plain, Probe, Source, Tensor, parse, path_of
from ..core.record import Record
from ..core.recorder import hot
from ..core.stacks import Frame
from . import arrays

MAX_PROBES = 400
_MAX_FRAMES, _MAX_NEIGHBOURS, _MAX_SOURCE = 4, 48, 300_000
_MODULES = ("numpy", "cupy", "math", "builtins")
_MISSING = object()


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is tuple:
        return len(value) <= 8 and all(map(_is_plain, value))
    if kind is slice:
        return _is_plain((value.start, value.stop, value.step))
    if kind is str:
        return len(value) <= 32
    if kind is type:
        return value in (int, float, complex, bool) or value in np.sctypeDict.values()
    numpy = issubclass(kind, np.number | np.bool_ | np.dtype) and kind.__module__.startswith(
        "numpy"
    )
    return numpy or kind in (int, float, complex, bool, type(None), type(...))


def describe(value: Any, *, alone: bool = False) -> Operand:
    kind = type(value)
    if kind is np.ndarray or kind is arrays.cupy_array_type():
        if value.dtype.kind not in "biufc" or not value.dtype.isnative:
            return None
        order = tuple(sorted(range(value.ndim), key=lambda axis: -abs(value.strides[axis])))
        library, alone = "numpy" if kind is np.ndarray else "cupy", alone and value.base is None
        return Tensor(library, value.shape, value.dtype, order, arrays.serial_of(value), alone)
    if _is_plain(value):
        return Plain(value)
    if kind is ModuleType:
        module, _, name = value.__name__.partition(".")
        return Library(module, name) if module in _MODULES else None
    if kind in (FunctionType, type(len), np.ufunc) or str(kind.__module__).startswith(_MODULES[:2]):
        name = getattr(value, "__name__", "")
        for module in _MODULES:
            if vars(sys.modules.get(module, math)).get(name) is value:
                return Library(module, name)
    return None


def look_up(node: ast.AST, scopes: list[dict[str, Any]]) -> Any:
    """The value of a path, where finding it runs none of the user's code."""
    if isinstance(node, ast.Name):
        return next((scope[node.id] for scope in scopes if node.id in scope), _MISSING)
    base: Any = (
        look_up(node.value, scopes) if isinstance(node, ast.Attribute | ast.Subscript) else _MISSING
    )
    if isinstance(node, ast.Subscript) and type(base) in (dict, list, tuple):
        try:
            return base[ast.literal_eval(node.slice)]
        except (LookupError, TypeError, ValueError):
            return _MISSING
    if not isinstance(node, ast.Attribute) or base is _MISSING or describe(base) is not None:
        return _MISSING
    if isinstance(inspect.getattr_static(type(base), "__getattribute__"), FunctionType):
        return _MISSING
    value = inspect.getattr_static(base, node.attr, _MISSING)
    try:
        return value.__get__(base) if type(value) is MemberDescriptorType else value
    except AttributeError:
        return _MISSING


def operands(
    record: Record, nodes: list[ast.AST], scopes: list[dict[str, Any]]
) -> dict[str, Operand]:
    found: dict[str, Operand] = {}
    for node in nodes:
        if (path := path_of(node)) and path not in found:
            value = look_up(node, scopes)
            if (
                type(value) is FunctionType
                and (place := record.stacks.frame(value.__code__, 0)).user
            ):
                found[path] = Function(place.file, place.line)
            elif value is not _MISSING:
                found[path] = describe(value)
    for scope in map(hot.without_text, reversed(scopes[:-1])):  # a rewrite must name the library
        for module in filter(None, map(sys.modules.get, _MODULES[:2])):
            if id(module) in map(id, scope.values()):
                names = [name for name, value in scope.items() if value is module]
                found |= {
                    name: Library(module.__name__)
                    for name in names
                    if name not in found
                    and name.strip("_0123456789")
                    and look_up(ast.Name(name), scopes) is module
                }
    return found


@functools.lru_cache(16)
def _statements(text: str) -> dict[int, list[ast.stmt]]:
    """The simple statements on each line."""
    by_line: dict[int, list[ast.stmt]] = {}
    for node in ast.walk(parse(text) if len(text) <= _MAX_SOURCE else ast.Module([], [])):
        if isinstance(node, ast.stmt) and not hasattr(node, "body"):
            for line in range(node.lineno, (node.end_lineno or 0) + 1):
                by_line.setdefault(line, []).append(node)
    return by_line


@functools.lru_cache(16)
def _assigned(text: str) -> list[tuple[int, str]]:
    names = (node for node in ast.walk(parse(text)) if isinstance(node, ast.Name))
    return sorted((name.lineno, name.id) for name in names if isinstance(name.ctx, ast.Store))


def _neighbours(frame: FrameType, source: Source, line: int) -> dict[str, Operand]:
    """The arrays under the names most lately assigned above, and whether each is held only so."""
    recent = [name for at, name in _assigned(source.text) if at <= line][-_MAX_NEIGHBOURS:]
    is_function = arrays.is_function(frame)
    scope = arrays.local_variables(frame) if is_function else frame.f_locals
    ours = 3 if is_function else 2  # the variable, our copy of it, and getrefcount's argument
    names = [name for name in set(recent) if arrays.array_base(type(scope.get(name)))]
    alone = [sys.getrefcount(scope[name]) <= ours for name in names]
    return {
        name: describe(scope[name], alone=is_alone)
        for name, is_alone in zip(names, alone, strict=True)
    }


def take(record: Record, frame: FrameType | None, seen: set[object]) -> list[Probe]:
    """A probe for each of the nearest user frames whose statement and caller are new."""
    users: list[tuple[FrameType, Frame]] = []
    while frame is not None and len(users) <= _MAX_FRAMES:
        if (place := record.stacks.frame(frame.f_code, frame.f_lasti)).user:
            users.append((frame, place))
        frame = frame.f_back
    probes = []
    for depth, (frame, place) in enumerate(users[:_MAX_FRAMES]):
        if cell := record.stacks.find_cell(frame.f_code.co_filename):
            source = Source(place.file, cell.text, cell.number, cell.id)
        else:
            source = Source(place.file, _file_text(place.file, id(linecache.getlines(place.file))))
        here = (place.line, place.column)
        around = [
            s
            for s in _statements(source.text).get(place.line, ())
            if (s.lineno, s.col_offset) <= here
        ]
        if not around or frame.f_code.co_name.endswith(("comp>", "genexpr>", "lambda>")):
            continue
        statement = max(around, key=lambda s: (s.lineno, s.col_offset))
        key = (
            place.file,
            statement.lineno,
            statement.col_offset,
            *(p for _, p in users[depth + 1 : depth + 2]),
        )
        if key not in seen:
            seen.add(key)
            near = _neighbours(frame, source, statement.lineno)
            is_global = not arrays.is_function(frame) and frame.f_locals is frame.f_globals
            local = frame.f_globals if is_global else arrays.local_variables(frame)
            found = operands(
                record, list(ast.walk(statement)), [local, frame.f_globals, vars(builtins)]
            )
            probes.append(Probe(source, statement.lineno, statement.col_offset, found | near))
            del local
    return probes


@functools.lru_cache(16)
def _file_text(file: str, version: int) -> str:
    return "".join(linecache.getlines(file))
