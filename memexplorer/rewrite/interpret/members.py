"""Finds the members of the user's classes, in the order in which Python looks for them."""

import ast
import re
from typing import Any

from ...core.operands import Object, Role, Wrapper
from ..graph import Closure, Method, NotUnderstoodError, Unknown

# What is left of each operator's special methods without their underscores, `r` or `i`.
OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.Mod: "mod",
    ast.FloorDiv: "floordiv",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
# The special methods that run only where the interpreter follows them, or gives up.
FOLLOWED = re.compile(
    rf"__([ri]?({'|'.join(OPERATORS.values())})|init|post_init|call|len|[gs]etitem|enter|exit)__"
)


def ancestors(bases: list[Object]) -> tuple[Object, ...]:
    """Returns the classes above one with these bases, in their method resolution order."""
    lines, found = [[base, *base.bases] for base in bases] + [list(bases)], []
    while lines := [line for line in lines if line]:
        heads = (line[0] for line in lines if not any(line[0] in other[1:] for other in lines))
        if (head := next(heads, None)) is None:
            raise NotUnderstoodError
        found.append(head)
        lines = [line[1:] if line[0] is head else line for line in lines]
    return tuple(found)


def is_open(kind: Object | None) -> bool:
    """Whether a class has a library's class above it, whose code may do anything to an instance."""
    return kind is not None and any(base.is_foreign for base in kind.bases)


def is_a_descriptor(value: Any) -> bool:
    members = value.kind.attributes if type(value) is Object and value.kind else ()
    return "__get__" in members or "__set__" in members


def is_private(name: str) -> bool:
    """Whether Python puts the name of the class around it before an attribute's name."""
    return name.startswith("__") and not name.endswith("__")


def member(kind: Object, name: str, after: Object | None = None) -> Any:
    """Returns a class's member, or None. Raises if a library's class may have it.

    With `after`, it looks only above that class, as `super()` does.
    """
    classes = [kind, *kind.bases]
    if is_private(name) and sum(name in c.attributes.keys() - c.inherited for c in classes) > 1:
        raise NotUnderstoodError
    for each in classes[classes.index(after) + 1 if after else 0 :]:
        if each.is_foreign:
            raise NotUnderstoodError
        if name in each.attributes and name not in each.inherited:
            found = each.attributes[name]
            return Unknown() if is_a_descriptor(found) else found
    return None


def role_of(value: Any) -> Role | None:
    return value.role if type(value) is Wrapper else None


def bound_to(owner: Object, found: Any) -> Any:
    """Returns what reading a member gives, from a class or an instance. A property stays one."""
    if role_of(found) is Role.STATIC:
        return found.function
    if role_of(found) is Role.CLASS and type(found.function) is Closure:
        return Method(owner.kind or owner, found.function)
    if owner.is_class:
        return found
    if role_of(found) in (Role.FIELDS, Role.MANAGER):
        return Wrapper(Role.PARTIAL, found, ((owner,), {}))
    return Method(owner, found) if type(found) is Closure else found


def fields_of(kind: Object) -> dict[str, Any]:
    """Returns the fields of a dataclass or a named tuple, with their defaults."""
    maker: Any = kind.attributes.get("__init__")
    return maker.function | maker.given[0] if role_of(maker) is Role.FIELDS else {}


def as_tuple(value: Any) -> Any:
    """Returns the items of a named tuple, and any other value as it is."""
    if type(value) is not Object or not (value.kind and value.kind.is_tuple):
        return value
    names = fields_of(value.kind)
    is_whole = names and all(name in value.attributes for name in names)
    return tuple(value.attributes[name] for name in names) if is_whole else value
