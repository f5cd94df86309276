"""Tells which steps depend on a constant, by comparing the graphs for two values of it."""

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from ....core.operands import Object
from ...graph import Array, Buffer, Closure, Graph, Node, Plain, Unknown, parts
from ...interpret.evidence import origin
from ..unsized import given_to

Numbers = tuple[Any, ...]  # the lengths and the numbers in what a step is given


def key_of(node: Node) -> Hashable:
    return origin(node.visit.frame, node.tree)


def _behind(values: Iterable[Any]) -> Iterator[Any]:
    """Yields some values, their parts, and all that the unknown ones were made from."""
    waiting, seen = parts(list(values)), set[int]()
    for x in waiting:
        if type(x) is Unknown and id(x) not in seen:
            seen.add(id(x))
            waiting += x.sources
        yield x


def _operands(node: Node) -> list[Any]:
    """Returns what decides a step: its operands, a loop's items, or all that a test reads."""
    if node.op == "opaque" and not isinstance(node.tree, ast.stmt):
        return list(_behind(given_to(node)))
    if node.op in ("opaque", "branch", "loop"):
        return list(_behind([*node.inputs, *node.visit.values.values()]))
    extents = (length for length, _ in node.extents)
    return [*node.inputs, *node.outputs, *node.numbers, *node.settings, *extents]


def _numbers_in(values: list[Any]) -> Numbers:
    found: list[Any] = []
    for x in values:
        if type(x) is Plain and isinstance(x.value, int | float | range) and x.value == x.value:
            found.append(x.value)
        elif type(x) is not Plain:
            found += getattr(x, "shape", ())
    return tuple(found)


def numbers_of(graph: Graph) -> dict[Hashable, list[Numbers]]:
    """Returns, for each expression, the numbers of each distinct run of it."""
    found = defaultdict[Hashable, dict[Numbers, None]](dict)
    for node in graph.nodes:
        if node.op not in ("load", "change"):
            found[key_of(node)][_numbers_in(_operands(node))] = None
    return {key: list(runs) for key, runs in found.items()}


class Dependence:
    """The steps of a graph that may go otherwise than in the one with the `old` numbers."""

    def __init__(self, old: dict[Hashable, list[Numbers]], graph: Graph) -> None:
        self.old, self.new = old, numbers_of(graph)
        self.nodes: list[Node] = []
        self._buffers, self._unknowns = set[Buffer](), set[int]()
        for node in (node for node in graph.nodes if node.op not in ("load", "change")):
            key, operands = key_of(node), _operands(node)
            if old.get(key) == self.new[key] and not any(map(self._depends, operands)):
                continue
            self.nodes.append(node)
            self._buffers.update(x.buffer for x in node.outputs if x.buffer.born >= node.time)
            if node.writes:
                self._buffers.add(node.writes.buffer)
            if node.op == "opaque":  # it may store what it is given in an object, as `fit` does
                self._unknowns.update(id(x) for x in operands if type(x) is Unknown and x.sources)

    def _depends(self, x: Any) -> bool:
        """Code of the user's that we do not follow may read the constant for itself."""
        if type(x) is Array:
            return x.buffer in self._buffers
        if type(x) is Plain:
            return bool(x.data) or not x.is_known
        if type(x) is Unknown:
            return id(x) in self._unknowns or not (x.path or x.sources)
        return type(x) in (Closure, Object)

    def lengths(self, keys: Iterable[Hashable]) -> dict[int, set[int]]:
        """Returns what each whole number has become, in what these expressions are given."""
        found = defaultdict[int, set[int]](set)
        for key in keys:
            for old, new in zip(self.old.get(key, ()), self.new.get(key, ()), strict=False):
                for before, after in zip(old, new, strict=True) if len(old) == len(new) else ():
                    if type(before) is type(after) is int:
                        found[before].add(after)
        return found
