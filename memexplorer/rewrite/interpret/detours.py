"""Finds the values that a graph may take for one another, because the run may have gone elsewhere.

A graph follows one path. The real run may have taken another branch, left a loop or a function
early, or met an error half way, and so left another value in the same place.
"""

import ast
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ...core.operands import Object
from ..code.liveness import declared, writes
from ..code.text import LOOPS
from ..graph import Array, Buffer, Graph, Plain, Visit, parts
from .machine import buffers_in

_MOST = 64  # items of a list that are compared with a new one
_LEAVING = (ast.Break, ast.Continue, ast.Return)


@functools.lru_cache(4)
def of_other_kinds(graph: Graph) -> set[Buffer]:
    """Returns the buffers in whose place the run may have had another dtype, rank or library."""
    return set(buffers_in(_unlike(graph, (Array,), lambda x: (x.library, x.dtype, x.ndim))))


def of_other_layouts(graph: Graph) -> set[Buffer]:
    return set(buffers_in(_unlike(graph, (Array,), lambda x: x.is_dense and not x.is_contiguous)))


def of_other_shapes(graph: Graph) -> set[Buffer]:
    return set(buffers_in(_unlike(graph, (Array,), lambda x: x.shape)))


def mistakable(graph: Graph) -> set[int]:
    """Returns the ids of the objects and dicts in whose place the run may have had another."""
    return set(map(id, _unlike(graph, (Object, dict), id)))


def _unlike(graph: Graph, types: tuple[type, ...], key: Callable[[Any], Hashable]) -> list[Any]:
    """Returns the parts of these types in each group whose alternatives differ in their keys."""
    found = list[Any]()
    for values in _alternatives(graph):
        each = [[x for x in parts(value) if type(x) in types] for value in values]
        if len({frozenset(map(key, own)) for own in each if own}) > 1:
            found += itertools.chain(*each)
    return found


@functools.lru_cache(4)
def _alternatives(graph: Graph) -> list[list[Any]]:
    """Returns groups of values, any of which the run may have had where the graph has one."""
    groups: dict[Hashable, list[Any]] = defaultdict(list)
    skippable = set[int]()  # the numbers of the visits that an early exit would leave out
    for visit in graph.visits:
        match visit.statement:
            case ast.Return(value):
                groups[visit.frame].append(visit.values.get(value))
            case ast.Expr(ast.Yield()) if visit.is_aside:
                own = (v for v in graph.visits if v.frame is visit.frame and _is_a_yield(v))
                groups[visit] += (v.values.get(v.statement.value.value) for v in own)  # type: ignore[attr-defined]
        if join := _rejoins_at(graph, visit):
            for name in writes(join.statement) if join.frame is visit.frame else ():
                left = visit.after if visit.is_aside else visit.before
                groups[join, name] += (left.get(name), join.after.get(name))
            if isinstance(visit.statement, _LEAVING):
                later = graph.visits[visit.number :]
                skippable.update(v.number for v in later if v.start < join.end)
    unsure = (v for v in graph.visits if v.is_aside or v.is_guarded or v.number in skippable)
    if places := {place for visit in unsure for place, _ in _stores(visit)}:
        for visit in graph.visits:
            for place, value in (*_stores(visit), *_loads(visit)):
                groups[place] += [value] if place in places else []
    return [values for values in groups.values() if values[1:]]


def _is_a_yield(visit: Visit) -> bool:
    return isinstance(visit.statement, ast.Expr) and isinstance(visit.statement.value, ast.Yield)


def _rejoins_at(graph: Graph, visit: Visit) -> Visit | None:
    """Returns the statement after which the run goes on, if it may leave our path at this one."""
    statement, outer = visit.statement, list(visit.outwards())[1:]
    if visit.is_aside and isinstance(statement, ast.Return):
        return next((each for each in outer if each.frame is not visit.frame), None)
    if visit.is_aside and isinstance(statement, _LEAVING):
        return next((each for each in outer if isinstance(each.statement, LOOPS)), None)
    if outer and visit.is_aside > outer[0].is_aside and visit is visit.block[-1]:
        return None if isinstance(statement, ast.Raise) else outer[0]
    if outer and visit.handled - outer[0].handled - {"finally"}:
        return outer[0]
    return visit if isinstance(statement, LOOPS) and statement not in graph.turning else None


def _place(visit: Visit, tree: ast.AST) -> Hashable:
    """Names the attribute, item or global that an expression stands for, or returns None."""
    owner = visit.values.get(getattr(tree, "value", None))
    match tree:
        case ast.Attribute(_, key) if type(owner) is Object:
            return id(owner), key
        case ast.Subscript(_, key) if type(owner) in (dict, list):
            index = visit.values.get(key)
            return id(owner), repr(index.value) if type(index) is Plain else None
        case ast.Name(name) if name in declared(visit.frame.tree):
            return name
    return None


def _stores(visit: Visit) -> Iterator[tuple[Hashable, Any]]:
    """Yields the places that a statement stores into, with its value and any that they hold."""
    match visit.statement:
        case ast.Assign(targets, value):
            whole = visit.values.get(value)
            pairs = [(target, whole) for target in targets]
            if type(whole) is tuple:
                pairs += zip(getattr(targets[0], "elts", ()), whole, strict=False)
            for target, stored in pairs:
                owner = visit.values.get(getattr(target, "value", None))
                if place := _place(visit, target):
                    yield place, stored
                    yield from ((place, x) for x in (owner[:_MOST] if type(owner) is list else ()))
        case ast.Expr(ast.Call(ast.Attribute(items, "append"), [value])):
            if type(owner := visit.values.get(items)) is list:
                yield from ((id(owner), x) for x in (visit.values.get(value), *owner[:_MOST]))


def _loads(visit: Visit) -> Iterator[tuple[Hashable, Any]]:
    return ((_place(visit, tree), value) for tree, value in visit.values.items())
