"""Follows what the user's objects do: their making, attributes, properties and operators."""

import ast
from typing import Any

from ...core.operands import Object, Role, Variables, Wrapper
from ..graph import (
    OLDER,
    Access,
    Array,
    Closure,
    Method,
    NotUnderstoodError,
    Plain,
    Touch,
    Unknown,
    function_of,
    has_hooks,
)
from . import escape
from .calls import Calls
from .machine import FAILURES
from .members import (
    OPERATORS,
    as_tuple,
    bound_to,
    is_a_descriptor,
    is_open,
    is_private,
    member,
    role_of,
)
from .shifts import if_changed

_COMPUTED = (Role.PROPERTY, Role.CACHED)


def _is_enum(value: Any) -> bool:
    return type(value) is Object and value.kind is not None and value.kind.is_enum


def _only_returns(callee: Any) -> bool:
    """Whether a function only works out one expression."""
    body = getattr(getattr(function_of(callee), "tree", None), "body", None)
    return isinstance(body, list) and all(isinstance(s, ast.Return) for s in body)


def _handed_out(getter: Any) -> list[Any]:
    """Returns `self`, `self.a` and `self.a["k"]`, if a getter only returns the last of those."""
    match getattr(getter, "tree", None):
        case ast.FunctionDef(args=ast.arguments(args=[own]), body=[*above, ast.Return(place)]):
            steps: list[Any] = [place]
            while isinstance(steps[0], ast.Subscript) and isinstance(steps[0].slice, ast.Constant):
                steps.insert(0, steps[0].value)
            start = steps[0].value if isinstance(steps[0], ast.Attribute) else None
            is_alone = len(above) == (1 if ast.get_docstring(getter.tree) else 0)
            if is_alone and getattr(start, "id", "") == own.arg:
                return [start, *steps]
    return []


def special(owner: Any, name: str) -> Any:
    """Returns an instance's special method, such as that of `add`, if the user wrote one."""
    if type(owner) is not Object or owner.kind is None:
        return None
    try:
        found = member(owner.kind, f"__{name}__")
    except NotUnderstoodError:
        return None
    return Method(owner, found) if type(found) is Closure else None


class Objects(Calls):
    """Gives attributes, operators and calls their meaning for the user's own classes."""

    def implicitly(self, tree: ast.AST, callee: Any, *args: Any) -> Any:
        """Follows a call that the text does not show, such as a property's or an operator's."""
        if self.is_asserting and not _only_returns(callee):
            raise NotUnderstoodError
        start, result = self.now, self.invoke(tree, callee, list(args), {})
        if type(result) is not Plain or self.now > start:
            self.called_indirectly(tree)
            return result
        made = self.plain(result.value, result)
        made.born, made.length = OLDER, result.length  # another class may give another value
        return made

    def object_attribute(self, tree: ast.AST, owner: Object, name: str) -> Any:
        if owner.is_class and name == "__name__":
            return Plain(owner.name)
        if owner.kind and name == "__class__":
            return owner.kind
        kind = owner if owner.is_class else owner.kind
        is_property = owner.kind and role_of(owner.kind.attributes.get(name)) is Role.PROPERTY
        if kind is None or (owner.kind and name in owner.attributes and not is_property):
            return self.read(owner.attributes[name], tree)
        return self.member_of(tree, owner, name, None)

    def member_of(self, tree: ast.AST, owner: Object, name: str, after: Object | None) -> Any:
        """Reads what an object has from its class, or from the classes above `after`."""
        kind = owner.kind or owner
        try:
            found = member(kind, name, after)
        except NotUnderstoodError:
            found = None if name == "__init__" else Unknown()  # with arguments, it is opaque
        if found is None and name == "__init__":
            found = Wrapper(Role.FIELDS, {}, ({},))
        elif found is None:
            raise NotUnderstoodError
        if type(found) is Unknown:  # it may be a property
            return self.opaque(tree, owner, access=escape.HOLDS if is_open(kind) else Access.WRITES)
        if role_of(found) not in _COMPUTED or owner.is_class:
            return self.read(bound_to(owner, found), tree)
        self.graph.met.add(tree)
        if found.role is Role.PROPERTY and (stored := self._stored(owner, found.function)):
            return self.read(stored, tree)
        try:
            value = self.implicitly(tree, found.function, owner)
        except FAILURES:
            return self.opaque(tree, owner, found, access=escape.HOLDS)
        if found.role is Role.CACHED and self.change(owner, tree, value):
            owner.attributes[name] = value
        return value

    def _stored(self, owner: Object, getter: Any) -> Array | None:
        """Returns the array that a property only hands out, so that it counts as an attribute."""
        steps = _handed_out(getter)
        if not steps or steps[1].attr in (owner.kind or owner).attributes:
            return None
        values: list[Any] = [owner, owner.attributes.get(steps[1].attr)]
        for step in steps[2:]:
            is_tracked = type(table := values[-1]) is dict and id(table) not in self.untracked
            values.append(table.get(step.slice.value) if is_tracked else None)
        if type(stored := values.pop()) is not Array:
            return None
        pairs = zip(values, steps, strict=False)
        self.graph.touches += (Touch(value, step, self.visit, self.now) for value, step in pairs)
        return stored

    def set_member(self, tree: ast.Attribute, owner: Object, value: Any) -> None:
        """Follows `owner.name = value`. Raises if unknown code may be given the value."""
        found: Any = owner.kind.attributes.get(tree.attr) if owner.kind else None
        old = owner.attributes.get(tree.attr, found)
        if role_of(found) is Role.PROPERTY:
            self.implicitly(tree, found.given[0], owner, value)
        elif is_a_descriptor(found) or (type(found) is Unknown and has_hooks(owner)):
            raise NotUnderstoodError
        elif self.change(owner, tree, value, if_changed(tree.attr, old, value)):
            self.let_go(replaced := owner.attributes.get(tree.attr))
            self.blur(replaced)  # on another path it stays
            if is_private(tree.attr) and owner.kind and owner.kind.bases:
                value = self.with_doubt(value, old)  # each class has its own of this name
            owner.attributes[tree.attr], owner.inherited = value, owner.inherited - {tree.attr}
        if is_open(owner.kind):
            self.escape(value, escape.HOLDS)

    def operate(self, tree: ast.AST, op: type, operands: list[Any], **named: Any) -> Any:
        if Object not in map(type, operands) or op not in OPERATORS:
            return super().operate(tree, op, operands, **named)
        first, last, name = operands[0], operands[-1], OPERATORS[op]
        method = special(first, f"i{name}") if isinstance(tree, ast.AugAssign) else None
        method, others = method or special(first, name), operands[1:]
        if type(first) is Plain:  # an array would have its own say first
            method, others = special(last, f"r{name}"), [first]
        are_members = _is_enum(first) and _is_enum(last) and first.kind is last.kind
        if are_members and op in (ast.Eq, ast.NotEq) and not special(first, "eq"):
            return Plain((first is last) == (op is ast.Eq))
        return self._by_a_method(tree, method, *others) or super().operate(
            tree, op, operands, **named
        )

    def _by_a_method(self, tree: ast.AST, method: Any, *args: Any) -> Any:
        """Returns what a special method gives, or None if there is none that can be followed."""
        try:
            result = method and self.implicitly(tree, method, *args)
        except FAILURES:
            return None
        return None if escape.path_of(result) == "builtins.NotImplemented" else result

    def item(self, tree: ast.Subscript, base: Any, index: Any) -> Any:
        found = self._by_a_method(tree, special(base, "getitem"), index)
        return super().item(tree, as_tuple(base), index) if found is None else found

    def invoke(self, tree: Any, callee: Any, args: list[Any], named: Variables) -> Any:
        if type(callee) is Object and callee.is_class:
            return self._instance(tree, callee, args, named)
        if type(callee) is Object and callee.kind:
            return self.invoke(tree, bound_to(callee, member(callee.kind, "__call__")), args, named)
        if role_of(callee) is Role.PARTIAL:
            first, keywords = callee.given
            return self.invoke(tree, callee.function, [*first, *args], keywords | named)
        if role_of(callee) is Role.FIELDS:
            return self._fill(tree, callee, args, named)
        return super().invoke(tree, callee, args, named)

    def _instance(self, tree: ast.Call, kind: Object, args: list[Any], named: Variables) -> Any:
        if kind.is_enum:
            return self._enum_member(kind, *args)
        if "__new__" in kind.attributes:
            raise NotUnderstoodError
        instance = self.born(Object(kind=kind, has_escaped=is_open(kind)))
        if args or named or "__init__" in kind.attributes:
            self.invoke(tree, bound_to(instance, member(kind, "__init__")), args, named)
        return instance

    def _enum_member(self, kind: Object, value: Any) -> Any:
        if type(value) is Plain and value.is_known and value.is_steady:
            for each in filter(_is_enum, kind.attributes.values()):
                own = each.attributes.get("value")
                if type(own) is Plain and own.is_known and own.value == value.value:
                    return each
        raise NotUnderstoodError

    def _fill(self, tree: ast.Call, maker: Wrapper, args: list[Any], named: Variables) -> Plain:
        """Follows the `__init__` that a dataclass or a named tuple is given."""
        instance, *values = args
        fields = maker.function | maker.given[0]
        if values[len(maker.function) :] or named.keys() - fields.keys():
            raise NotUnderstoodError
        given = dict(zip(maker.function, values, strict=False)) | named
        for name, default in fields.items():
            value = given.get(name, default)
            if role_of(value) is Role.FACTORY:
                value = self.invoke(tree, value.function, [], {})
            if role_of(value) is not Role.UNSET:
                self.hold(value)
                instance.attributes[name] = value
        if fields and (method := special(instance, "post_init")):
            self.invoke(tree, method, [], {})
        return self.plain(None)
