"""Follows the functions of Python's own library that look into objects or call functions."""

import ast
import numbers
import re
from typing import Any

import numpy as np

from ...core.operands import Library, Object, Role, Variables, Wrapper
from ..graph import (
    Array,
    Closure,
    Method,
    NotUnderstoodError,
    Plain,
    Unknown,
    concrete,
    function_of,
)
from ..ops.effect import Call
from . import escape, keys, python
from .doubts import unsteady
from .evidence import origin
from .lazy import Lazy
from .loops import MOST_ITEMS
from .machine import Body, buffers_in
from .members import as_tuple, fields_of, is_open, member, role_of
from .objects import special
from .shifts import if_changed

_WRAPPERS = {
    "builtins.staticmethod": Role.STATIC,
    "builtins.classmethod": Role.CLASS,
    "builtins.property": Role.PROPERTY,
    "functools.cached_property": Role.CACHED,
    "contextlib.contextmanager": Role.MANAGER,
}
_UNCHANGED = ("abc.abstractmethod", "typing.final", "typing.override", "enum.unique")
PROGRESS = re.compile(r"tqdm[\w.]*\.(tqdm(_\w+)?|(trange|tnrange))")
_TIMERS = ("timeit.timeit", "timeit.repeat", "cupyx.profiler.benchmark")
_TYPES: dict[str, Any] = {
    f"builtins.{t.__name__}": t for t in (str, bytes, list, tuple, dict, set, slice, range)
}
_TYPES |= {f"numbers.{name}": getattr(numbers, name) for name in numbers.__all__}
_REPEATS = 3  # what we assume for a function that is timed


def is_own(callee: Any) -> bool:
    """Whether calling a value runs code of the user's, which the interpreter has."""
    if role_of(callee) is Role.PARTIAL:
        return is_own(callee.function)
    return type(function_of(callee)) in (Closure, Object)


def _is_vague(value: Any) -> bool:
    """Whether a value may be of other classes than we know of."""
    if type(value) is Object:
        return not value.kind or value.kind.is_enum or is_open(value.kind)
    return type(value) is Array and (value.is_doubtful or not value.ndim)


def _is_instance(value: Any, kind: Any) -> bool:
    """Answers `isinstance`, or raises."""
    if type(kind) is tuple:
        return any(_is_instance(value, each) for each in kind)
    if type(value) not in (Object, Array, Plain, tuple, list, dict, slice):
        raise NotUnderstoodError
    own = value.kind if type(value) is Object else None
    if type(kind) is Object and own and kind in (own, *own.bases):
        return True
    if _is_vague(value):
        raise NotUnderstoodError
    if type(kind) is Object and kind.is_class and not is_open(kind):
        return False
    if (path := escape.path_of(kind)) in ("numpy.ndarray", "cupy.ndarray"):
        return type(value) is Array and path == f"{value.library}.ndarray"
    real = kind.value if type(kind) is Plain else _TYPES[path]
    return isinstance(value.value if type(value) is Plain else as_tuple(value), real)


class Standard(Lazy):
    """Follows `builtins.NAME` with `_do_NAME`, and `module.NAME` with `_do_module_NAME`."""

    def invoke(self, tree: Any, callee: Any, args: list[Any], named: Variables) -> Any:
        if type(callee) is Method and type(callee.function) is str:
            kind = "text" if type(callee.owner) is Plain else type(callee.owner).__name__
            name, args = f"_{kind}_{callee.function}", [callee.owner, *args]
            if kind == "text":
                return self._plain_method(callee.function, args, named)
            if kind in ("dict", "list") and hasattr(self, name):
                return getattr(self, name)(tree, *args, **named)
            return super().invoke(tree, callee, args[1:], named)
        if role_of(callee) is Role.MANAGER:
            return self._manager(tree, callee, args, named)
        if role_of(callee) is Role.UNCHANGED:
            return args[0]
        found = self._by_path(tree, escape.path_of(callee), args, named)
        return super().invoke(tree, callee, args, named) if found is None else found

    def _by_path(self, tree: ast.Call, path: str, args: list[Any], named: Variables) -> Any:
        if path in _WRAPPERS and is_own(args[0]) and not named:
            return Wrapper(_WRAPPERS[path], args[0], tuple(args[1:]))
        if path in _UNCHANGED:
            return args[0]
        if path in _TIMERS:
            return self._timed(tree, path, *args, **named)
        if progress := PROGRESS.fullmatch(path):
            items = python.evaluate(self, range, *args) if progress[3] else args[0]
            return self._progress(tree, items)
        name = path.removeprefix("builtins.").lstrip("_").replace(".", "_").lower()
        method = getattr(self, f"_do_{name}", None)
        return method and method(tree, *args, **named)

    def _manager(self, tree: ast.Call, maker: Wrapper, args: list[Any], named: Variables) -> Any:
        items = getattr(self.visit.statement, "items", ())
        if not any(item.context_expr is tree for item in items):
            raise NotUnderstoodError
        return Wrapper(Role.MANAGER, maker.function, (args, named))

    def _progress(self, tree: ast.Call, items: Any) -> Any:
        if tree in self.heads:
            self.called_indirectly(tree)  # it draws a bar
            return items

        def feed(body: Body) -> None:
            self.each(tree, items, body)

        return self.deferred(tree, "tqdm.tqdm()", [items], feed)

    def _timed(self, tree: ast.Call, path: str, function: Any, *args: Any, **named: Any) -> Any:
        """Follows a function that is timed. Its result is dropped each time."""
        given, keywords = (), {}
        if not path.startswith("timeit"):
            given, keywords = args[0] if args else named.get("args", ()), named.get("kwargs", {})
        elif args or "setup" in named:
            raise NotUnderstoodError
        if not is_own(function) or (type(given), type(keywords)) != (tuple, dict):
            raise NotUnderstoodError
        for _ in self.guessed_turns(self.node("loop", tree), _REPEATS):
            self.let_go(self.invoke(tree, function, list(given), keywords))
        self.called_indirectly(tree)
        return self.unknown(origin(self.frame, tree), path="builtins.list()")

    def _do_super(self, _: ast.Call, *args: Any) -> Wrapper:
        if not args:
            first = self.frame.tree.args.args[0].arg  # type: ignore[attr-defined]
            args = self.look_up("__class__"), self.look_up(first)
        kind, owner = args
        if type(owner) is not Object or kind not in ((own := owner.kind or owner), *own.bases):
            raise NotUnderstoodError
        return Wrapper(Role.SUPER, kind, (owner,))

    def _do_isinstance(self, _: ast.AST, value: Any, kind: Any) -> Plain:
        if id(value) in self.iterators:
            raise NotUnderstoodError
        found = Plain(_is_instance(value, kind), is_steady=getattr(value, "is_steady", True))
        kinds = kind if type(kind) is tuple else [kind]
        found.is_steady &= found.value or not any(getattr(x, "is_abstract", 0) for x in kinds)
        return found

    def _do_callable(self, _: ast.Call, value: Any) -> Any:
        if type(function_of(value)) is Closure:
            return Plain(True)
        return Plain(callable(value.value), is_steady=value.is_steady)

    def _do_hasattr(self, _: ast.Call, owner: Any, name: Any) -> Plain:
        """What an object lacks now, a turn or a branch that we skip may have given it."""
        key = concrete(name)
        if type(owner) is Array and owner.library == "numpy" and owner.ndim:
            return Plain(hasattr(np.ndarray, key), is_steady=not owner.is_doubtful)
        if type(owner) is Array and key in ("shape", "dtype", "ndim", "get") and owner.ndim:
            return Plain(True, is_steady=not owner.is_doubtful)
        if type(owner) is Plain:
            return Plain(hasattr(owner.value, key), is_steady=owner.is_steady)
        if type(owner) is not Object or key.startswith("__"):
            raise NotUnderstoodError
        found = owner.attributes.get(key)
        if found is None and owner.kind:
            found = member(owner.kind, key)
            if type(found) is Unknown or role_of(found) in (Role.PROPERTY, Role.CACHED):
                raise NotUnderstoodError  # its code runs
        return Plain(found is not None, is_steady=found is not None and name.is_steady)

    def _do_getattr(self, tree: ast.Call, owner: Any, name: Any, default: Any = None) -> Any:
        if not name.is_steady:
            raise NotUnderstoodError
        if type(owner) is Library and default is None:
            return python.library_attribute(self, owner, concrete(name))
        if type(owner) is not Object:
            raise NotUnderstoodError
        self.touch(owner)
        if default is None or self._do_hasattr(tree, owner, name).value:
            found = self.shifts.seen(name.value, self.object_attribute(tree, owner, concrete(name)))
        else:
            found = (
                unsteady(default) if type(default) is Plain else self.with_doubt(default, Unknown())
            )
        if type(found) is not Plain:
            self.skipped(tree)
        return found

    def _do_len(self, tree: ast.Call, value: Any) -> Any:
        if method := special(value, "len"):
            return self.implicitly(tree, method)
        return Plain(len(as_tuple(value))) if as_tuple(value) is not value else None

    def _do_abs(self, tree: ast.Call, value: Any) -> Any:
        return (method := special(value, "abs")) and self.implicitly(tree, method)

    def _do_copy_copy(self, tree: ast.Call, x: Any) -> Any:
        if type(x) is not Array or not x.ndim:
            return None
        made = self.call_row(Call("copy", x.library), tree, [x], {})
        made.node.is_direct = False
        return made

    _do_copy_deepcopy = _do_copy_copy

    def _do_functools_reduce(self, tree: ast.Call, function: Any, items: Any, *first: Any) -> Any:
        if type(items) not in (tuple, list) or len(items) > MOST_ITEMS:
            return None
        start, total, rest = self.now, [*first, *items][0], [*first, *items][1:]
        self.graph.iterated.add(id(items))
        for item in rest:
            total = self.invoke(tree, function, [total, item], {})
        for node in self.graph.nodes[start:]:
            node.is_direct &= node.visit is not self.visit
        self.called_indirectly(tree)
        for buffer in buffers_in(total):  # of a shorter list, it would be the one item
            buffer.is_new = False
            buffer.may_be.update(buffers_in([first, items]))
        self.hold(total)
        return total

    def _do_str(self, _: ast.Call, value: Any) -> Any:
        return python.evaluate(self, str, value) if type(value) is Plain else None

    def _do_str_format(self, tree: Any, /, *args: Any, **named: Any) -> Any:
        template = self.visit.values[tree.func.value]
        text = keys.formatted(str.format, template, list(args), named)
        return self.plain(text, template, args, named) if text else None

    def _do_numpy_random_default_rng(self, _: ast.Call, seed: Any = None) -> Any:
        return python.generator(self, "numpy", seed)

    def _do_cupy_random_default_rng(self, _: ast.Call, seed: Any = None) -> Any:
        return python.generator(self, "cupy", seed)

    def _plain_method(self, name: str, args: list[Any], named: Variables) -> Any:
        if named:
            raise NotUnderstoodError
        return python.evaluate(self, getattr(type(args[0].value), name), *args)

    def _do_enumerate(self, tree: ast.Call, items: Any, start: Any = None) -> Any:
        is_listed = type(items) in (tuple, list) and start is None
        return None if is_listed else self.enumerated(tree, items, start or self.plain(0))

    def _do_zip(self, tree: ast.Call, *given: Any, strict: Any = None) -> Any:
        if all(type(x) in (tuple, list) for x in given):
            return python.call(self, Library("builtins.zip"), list(given))
        feed = self.zipped(tree, list(given), lambda *items: items)
        return self.deferred(tree, "builtins.zip()", given, feed)

    def _do_map(self, tree: ast.Call, function: Any, *given: Any) -> Any:
        if not is_own(function):
            raise NotUnderstoodError

        def apply(*items: Any) -> Any:
            result = self.invoke(tree, function, list(items), {})
            self.called_indirectly(tree)
            return result

        feed = self.zipped(tree, list(given), apply)
        return self.deferred(tree, "builtins.map()", [function, *given], feed)

    def _do_list(self, tree: ast.Call, *given: Any) -> Any:
        if given and id(given[0]) not in self.lazy and as_tuple(given[0]) is given[0]:
            return None
        made = self.born([])
        for items in given:
            self.each(tree, items, lambda item: self.append(made, tree, item))
        return made

    def _do_tuple(self, tree: ast.Call, *given: Any) -> Any:
        made = self._do_list(tree, *given)
        return None if made is None or id(made) in self.untracked else tuple(made)

    def _do_sum(self, tree: ast.Call, items: Any, start: Any = None) -> Any:
        if id(items) not in self.lazy:
            return None
        return self.total(tree, lambda body: self.each(tree, items, body), start)

    def _do_dict(self, _: ast.Call, other: Any = None, /, **named: Any) -> Any:
        if other is not None and type(other) is not dict:
            raise NotUnderstoodError
        return self._table(other or {}, named)

    def _table(self, other: dict[Any, Any], named: Variables) -> Any:
        self.hold(made := self.born(other | named))
        if id(other) in self.incomplete:
            self.incomplete[id(made)] = made
        return made

    def _do_types_simplenamespace(self, _: ast.Call, /, **named: Any) -> Any:
        self.hold(named)
        return self.born(Object(named))

    def _do_functools_partial(self, _: ast.Call, function: Any, /, *args: Any, **named: Any) -> Any:
        if not is_own(function):
            raise NotUnderstoodError
        self.hold([args, named])
        return Wrapper(Role.PARTIAL, function, (args, named))

    def _do_functools_wraps(self, _: ast.Call, function: Any) -> Wrapper:
        return Wrapper(Role.UNCHANGED, None)

    def _do_dataclasses_replace(self, tree: ast.Call, old: Any, /, **named: Any) -> Any:
        kept = {name: old.attributes[name] for name in fields_of(old.kind) if name not in named}
        if not fields_of(old.kind) or old.kind.attributes["__init__"].given[0]:
            raise NotUnderstoodError
        return self.invoke(tree, old.kind, [], kept | named)

    def _dict_copy(self, _: ast.Call, table: dict[Any, Any]) -> Any:
        return self._table(table, {})

    def _dict_get(self, tree: ast.Call, table: Any, key: Any, default: Any = None) -> Any:
        self.touch(table)
        if (has := python.contains(self, table, key)).value and not key.is_steady:
            return self.any_item(tree, table, key)
        found = table.get(concrete(key), self.plain(None) if default is None else default)
        found = self.shifts.seen(concrete(key), found)
        if type(found) is Plain:
            return self.plain(found.value, found, has)
        self.skipped(tree)
        return found if has.is_steady or has.value else self.with_doubt(found, Unknown())

    def _dict_pop(self, tree: ast.Call, table: Any, key: Any, default: Any = None) -> Any:
        found = self._dict_get(tree, table, key, default)
        if self.change(table, tree, None):
            self.let_go(table.pop(concrete(key), None))
        return found

    def _dict_setdefault(self, tree: ast.Call, table: Any, key: Any, default: Any) -> Any:
        found = self._dict_get(tree, table, key, default)
        if self.change(table, tree, default):
            table.setdefault(concrete(key), default)
        return found

    def _dict_update(self, tree: ast.Call, table: Any, other: Any = None, /, **named: Any) -> Any:
        new = self._do_dict(tree, other, **named)
        if self.is_aside:
            self.shifts.keys.update(key for key in new if if_changed(key, table.get(key), new[key]))
        if self.change(table, tree, new):
            self.let_go(old := [table.get(key) for key in new])
            self.blur(old)
            table.update(new)
        if id(new) in self.incomplete:
            self.incomplete[id(table)] = table
        return self.plain(None)

    def _list_index(self, _: ast.Call, items: list[Any], wanted: Any) -> Plain:
        """Finds one of the user's objects, which is equal only to itself."""
        is_known = all(type(x) is Object and not _is_vague(x) for x in (wanted, *items))
        if not is_known or any(special(x, "eq") or fields_of(x.kind) for x in (wanted, *items)):
            raise NotUnderstoodError
        return Plain(items.index(wanted), is_steady=False)

    def _list_extend(self, tree: ast.AST, items: list[Any], more: Any) -> Any:
        if type(more) not in (tuple, list) or len(more) > MOST_ITEMS:
            raise NotUnderstoodError
        for item in list(more):
            self.append(items, tree, item)
        return self.plain(None)
