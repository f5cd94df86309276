"""Runs definitions: of functions with their decorators, and of classes."""

import ast
import dataclasses
from contextlib import suppress
from typing import Any

from ...core.operands import PLAIN_BASES, Library, Object, Role, Variables, Wrapper
from ..code.liveness import bound
from ..code.text import last_name
from ..graph import NEVER, Access, Closure, NotUnderstoodError, Plain, Unknown, concrete
from . import escape
from .frames import RunningFrame
from .machine import FAILURES
from .members import ancestors, fields_of, is_a_descriptor, is_open, role_of
from .statements import Statements

_RUN_IN_A_CLASS = (ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign, ast.Pass)
_INTERCEPTING = (
    "__getattr__",
    "__getattribute__",
    "__setattr__",
    "__delattr__",
    "__init_subclass__",
)
_ENUMS = ("enum.Enum", "enum.IntEnum", "enum.StrEnum")
_CACHES = ("functools.cache", "functools.lru_cache", "functools.lru_cache()")
_UNSET = Wrapper(Role.UNSET, None)


def _is_a_hook(name: str, value: Any) -> bool:
    """Whether a class's member may run without being called by its name."""
    if name.startswith("__"):
        is_named = name in ("__init__", "__post_init__", "__call__", "__delattr__")
        return type(value) in (Closure, Unknown) and not is_named
    is_computed = role_of(value) in (Role.PROPERTY, Role.CACHED) or is_a_descriptor(value)
    return is_computed or type(value) is Unknown


def _seal(kind: Object) -> None:
    """Notes that no attribute of a class's instances can be deleted."""
    kind.attributes["__delattr__"] = Unknown(path="builtins.object.__delattr__")


def _is_set(option: Any) -> bool:
    return option is not None and bool(concrete(option))


def _as_a_tuple(kind: Object, fields: Variables) -> Object:
    kind.attributes["__init__"], kind.is_tuple = Wrapper(Role.FIELDS, fields, ({},)), True
    _seal(kind)
    return kind


class Classes(Statements):
    """Runs `def` and `class`, and follows the library's helpers that make classes."""

    def _run_functiondef(self, statement: ast.FunctionDef) -> None:
        function = self._lambda(statement)
        for decorator in reversed(statement.decorator_list):
            function = self._decorated(decorator, function)
        self._store(statement.name, function)

    def _decorated(self, decorator: ast.expr, function: Any) -> Any:
        match decorator:
            case ast.Attribute(ast.Name(name), "setter") if (
                role_of(old := self.look_up(name)) is Role.PROPERTY
            ):
                self.graph.met.add(decorator.value)
                return old._replace(given=(function,))
        wrapper = self.value(decorator)
        if wrapper == Library("cupy.fuse") and type(function) is Closure:
            return dataclasses.replace(function, is_fused=True)
        if escape.path_of(wrapper) in _CACHES:  # whoever is given the result may call the function
            return Unknown(None, None, (function,), "functools.lru_cache()")
        with suppress(*FAILURES):
            if type(wrapper) is not Library or wrapper.path.startswith("builtins."):
                return self.invoke(decorator, wrapper, [function], {})
        is_known = Access.ADDRESSES not in escape.of_call(wrapper, function)
        path = f"{escape.path_of(wrapper)}()" if is_known else ""
        return self.opaque(decorator, wrapper, function, path=path)

    def _run_classdef(self, statement: ast.ClassDef) -> None:
        # The brackets of `Generic[T]` mean nothing to an instance.
        trees = (
            base.value if isinstance(base, ast.Subscript) else base for base in statement.bases
        )
        bases = list(map(self.value, trees))
        paths = list(map(escape.path_of, bases))
        makers = {escape.path_of(self.value(keyword.value)) for keyword in statement.keywords}
        names = set[str]().union(*map(bound, statement.body))
        if makers - {"abc.ABCMeta"} or not names.isdisjoint(_INTERCEPTING):
            raise NotUnderstoodError
        kind = Object(is_class=True, name=statement.name, is_enum=any(p in _ENUMS for p in paths))
        if not kind.is_enum:
            kind.bases = ancestors([base for each in bases if (base := self._base(each))])
        kind.is_abstract = bool(makers) or "abc.ABC" in paths
        kind.is_abstract |= any(base.is_abstract for base in kind.bases)
        own = self._class_body(statement, kind)
        for base in reversed(kind.bases):
            kind.attributes |= {k: v for k, v in base.attributes.items() if k not in base.inherited}
            kind.is_tuple |= base.is_tuple
            kind.is_enum |= base.is_enum
        kind.inherited = frozenset(kind.attributes.keys() - own.keys())
        kind.attributes |= own
        kind.has_hooks = is_open(kind) or any(_is_a_hook(*m) for m in kind.attributes.items())
        if "typing.NamedTuple" in paths:
            _as_a_tuple(kind, {name: own.get(name, _UNSET) for name in _annotated(statement)})
        if kind.is_enum:
            self._make_members(kind, own)
        made: Any = kind
        for decorator in reversed(statement.decorator_list):
            made = self._decorated_class(statement, decorator, made)
        self._store(statement.name, made)

    def _base(self, value: Any) -> Object | None:
        """Returns a base as a class, or None for one that gives an instance nothing."""
        if type(value) is Object and value.is_class:
            return value
        if (path := escape.path_of(value)) in PLAIN_BASES:
            return None
        if not path or path.startswith(("builtins.", "numpy.", "cupy.", "enum.")):
            raise NotUnderstoodError  # its instances are data of another kind
        return Object(is_class=True, name=path, is_foreign=True)

    def _class_body(self, statement: ast.ClassDef, kind: Object) -> Variables:
        """Runs a class's body as a part of the current visit, and returns what it assigns."""
        frame, own = self.frame, dict[str, Any]()
        outer = [] if frame.locals is frame.globals else [frame.locals, *frame.outer]
        outer = [{"__class__": kind}, *outer]
        self.frame = RunningFrame(frame.text, statement, own, frame.globals, outer, self.now)
        try:
            for each in statement.body:
                if isinstance(each, _RUN_IN_A_CLASS):
                    getattr(self, f"_run_{type(each).__name__.lower()}")(each)
                elif not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)):
                    self._skip(each)
        finally:
            self.frame = frame
        self.hold(own)
        self.let_go(own, end=NEVER)
        return own

    def _make_members(self, kind: Object, own: Variables) -> None:
        if "__init__" in own or "__new__" in own:
            raise NotUnderstoodError
        found: dict[object, Object] = {}  # two names for one value are one member
        for name, value in own.items():
            if not name.startswith("_") and type(value) not in (Closure, Wrapper):
                made = Object({"name": Plain(name), "value": value}, kind)
                is_known = type(value) is Plain and value.is_known
                kind.attributes[name] = found.setdefault(value.value if is_known else made, made)

    def _decorated_class(self, statement: ast.ClassDef, decorator: ast.expr, kind: Any) -> Any:
        call = decorator if isinstance(decorator, ast.Call) else ast.Call(decorator, [], [])
        is_dataclass = escape.path_of(self.value(call.func)) == "dataclasses.dataclass"
        if not is_dataclass or type(kind) is not Object:
            return self._decorated(decorator, kind)
        options = {keyword.arg: self.value(keyword.value) for keyword in call.keywords}
        early, late = dict[str, Any](), dict[str, Any]()
        for base in filter(fields_of, reversed(kind.bases)):
            maker = base.attributes["__init__"]
            early, late = early | maker.function, late | maker.given[0]
        for name in _annotated(statement):
            default, is_late = self._default(kind, name)
            (late if is_late or _is_set(options.get("kw_only")) else early)[name] = default
        has_its_own = "__init__" in kind.attributes.keys() - kind.inherited
        if not has_its_own and _is_set(options.get("init", True)):
            kind.attributes["__init__"] = Wrapper(Role.FIELDS, early, (late,))
            kind.inherited -= {"__init__"}
        if _is_set(options.get("frozen")):
            _seal(kind)
        return kind

    def _default(self, kind: Object, name: str) -> tuple[Any, bool]:
        """Returns the default of a dataclass's field, and whether it has no position."""
        value = kind.attributes.get(name, _UNSET)
        if role_of(value) is not Role.FIELD:
            return value, False
        del kind.attributes[name]
        return value.function, value.given[0].value

    def _do_dataclasses_field(self, _: ast.Call, **named: Any) -> Wrapper:
        factory = named.get("default_factory")
        default = Wrapper(Role.FACTORY, factory) if factory else named.get("default", _UNSET)
        is_late = _is_set(named.get("kw_only")) or not _is_set(named.get("init", True))
        return Wrapper(Role.FIELD, default, (Plain(is_late),))

    def _do_enum_auto(self, _: ast.Call) -> Plain:
        return Plain(1, is_known=False)

    def _do_collections_namedtuple(
        self, _: ast.Call, name: Any, fields: Any, defaults: Any = ()
    ) -> Object:
        names = concrete(fields)
        names = names.replace(",", " ").split() if type(names) is str else names
        table = dict.fromkeys(names, _UNSET) | dict(zip(names[::-1], defaults[::-1], strict=False))
        return _as_a_tuple(Object(is_class=True, name=concrete(name)), table)


def _annotated(statement: ast.ClassDef) -> list[str]:
    """Returns the names of a class's fields. Raises for markers that we do not follow."""
    found = []
    for each in (s for s in statement.body if isinstance(s, ast.AnnAssign)):
        words = ast.unparse(each.annotation)
        if "InitVar" in words or "KW_ONLY" in words:
            raise NotUnderstoodError
        if "ClassVar" not in words:
            found.append(last_name(each.target))
    return found
