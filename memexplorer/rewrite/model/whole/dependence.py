"""Tells which steps depend on a constant, by comparing the graphs for two values of it."""

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from ....core.operands import Object
from ...code.places import is_magic
from ...code.text import walk
from ...graph import Array, Buffer, Closure, Graph, Node, Plain, Unknown, parts
from ...interpret.deeds import Deed, call_at, deed_of
from ...interpret.evidence import origin
from ..unsized import given_to

_REFLECTING = {"eval", "exec", "globals", "locals", "vars", "get_ipython"}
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


def _is_a_store(node: Node) -> bool:
    return isinstance(getattr(node.tree, "ctx", None), ast.Store)


def _may_keep(node: Node) -> bool:
    """Whether an unknown step may put what it is given where we do not see it, as in a file."""
    if not isinstance(node.tree, ast.Call):
        return _is_a_store(node) or isinstance(node.tree, ast.stmt)
    if is_magic(node.tree):  # it is given the variables that it names, and `%load_ext` has none
        return not {Array, Plain, Closure, Object}.isdisjoint(map(type, _operands(node)))
    call = call_at(node.visit, node.tree)
    is_unknown = deed_of(call.path) in (Deed.SAVES, Deed.UNKNOWN) or call.alters
    return is_unknown and not call.path.startswith("matplotlib")


def _reads_unseen(node: Node) -> bool:
    """Whether an unknown step may read variables that the graph does not show, as `eval` does."""
    names = (tree for tree in walk(node.tree) if isinstance(tree, ast.Name))
    return any(
        name.id in _REFLECTING or (name not in node.visit.values and isinstance(name.ctx, ast.Load))
        for name in names
    )


def _operands(node: Node) -> list[Any]:
    """Returns what decides a step: its operands, a loop's items, or all that a test reads."""
    if node.op == "opaque" and not (isinstance(node.tree, ast.stmt) or _is_a_store(node)):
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
        self._old, self._new = old, numbers_of(graph)
        self.nodes: list[Node] = []
        self._buffers, self._unknowns = set[Buffer](), set[int]()
        has_leaked = False  # any unknown step may now come by something that depends on it
        for node in (node for node in graph.nodes if node.op not in ("load", "change")):
            key, operands = key_of(node), _operands(node)
            is_fixed = old.get(key) == self._new[key] and not any(map(self._depends, operands))
            if is_fixed and not (node.op == "opaque" and (has_leaked or _reads_unseen(node))):
                continue
            self.nodes.append(node)
            self._buffers.update(x.buffer for x in node.outputs if x.buffer.born >= node.time)
            if node.writes:
                self._buffers.add(node.writes.buffer)
            if node.op == "opaque":
                has_leaked = has_leaked or _may_keep(node)
                self._unknowns.add(id(node.visit.values.get(node.tree)))

    def _depends(self, x: Any) -> bool:
        """Code of the user's that we do not follow may read the constant for itself."""
        if type(x) is Array:
            return x.buffer in self._buffers
        if type(x) is Plain:
            return bool(x.data) or not x.is_known
        if type(x) is Unknown:
            return id(x) in self._unknowns or not (x.path or x.sources)
        return type(x) in (Closure, Object)

    def lengths(self, key: Hashable) -> defaultdict[int, set[int]]:
        """Returns what each whole number has become, in what an expression is given."""
        found = defaultdict[int, set[int]](set)
        for old, new in zip(self._old.get(key, ()), self._new[key], strict=False):
            for before, after in zip(old, new, strict=True) if len(old) == len(new) else ():
                if type(before) is type(after) is int:
                    found[before].add(after)
        return found
