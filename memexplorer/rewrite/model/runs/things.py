"""The things that a run can change in place: buffers, containers, objects and generators."""

import ast
from collections.abc import Iterator
from typing import Any

from ....core.operands import Library, Object, Sparse
from ...code.text import walk
from ...graph import Array, Closure, Method, Node, Unknown, parts
from ...interpret.deeds import is_used_up
from ...interpret.escape import path_of


def things_in(value: Any) -> Iterator[Any]:
    """Yields all that can be changed through a value. An unknown one may view its sources."""
    found, seen = parts(value), set[int]()
    for x in found:
        if id(x) in seen:
            continue
        seen.add(id(x))
        if type(x) is Array:
            yield from (x.buffer, *x.buffer.may_be)
        elif type(x) is Unknown:
            found += x.sources
            if x.origin or not x.path or x.path.endswith("()"):  # it is no module or function
                yield x
        elif type(x) in (list, dict, Object, Sparse) or (type(x) is Library and is_used_up(x)):
            yield x
            found += parts(getattr(x, "kind", None) or ())


def with_enclosed(value: Any) -> tuple[Any, ...]:
    """Returns a value, with the defaults and the enclosed variables of the functions in it."""
    functions = (x for x in parts(value) if type(x) is Closure)
    return (value, *(tuple(s.values()) for x in functions for s in (x.defaults, *x.outer)))


def borrowed_by(node: Node) -> list[Array]:
    """Returns the arrays that a node may take out of a library's object, as `csr.data` does."""
    if node.op != "opaque":
        return []
    inside = (node.visit.values.get(part) for part in walk(node.tree) if part is not node.tree)
    holders = (x for x in things_in(list(inside)) if type(x) is Sparse or type(x) is Unknown)
    is_older = any(not getattr(x, "origin", None) and not is_generator(x) for x in holders)
    return node.outputs if is_older else []


def is_generator(value: Any) -> bool:
    return path_of(value).endswith(("Generator", "Generator()", "RandomState()", "Random()"))


def container_of(node: Node) -> Any:
    """Returns the list, dict or object that a `change` node puts something into."""
    if isinstance(node.tree, ast.Call):
        callee = node.visit.values.get(node.tree.func)
        return callee.owner if type(callee) is Method else None
    if isinstance(node.tree, ast.Subscript | ast.Attribute):
        return node.visit.values.get(node.tree.value)
    return None
