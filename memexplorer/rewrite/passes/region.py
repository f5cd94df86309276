"""Consecutive statements that may be tiled, and where the options of their calls come from."""

import ast
import functools
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from ..graph import Array, Node, Plain, Visit, parts
from .site import Site

_PACKS = (tuple, list, dict)


class Region:
    """Consecutive statements, with an index of their nodes."""

    def __init__(self, site: Site, visits: list[Visit]) -> None:
        self.visits, self.nodes = visits, site.nodes(visits)
        self.start, self.frame, self.text = visits[0].start, visits[0].frame, visits[0].text
        self.uses: dict[Array, list[tuple[Node, int]]] = defaultdict(list)
        self.measures: dict[tuple[Array, int], list[tuple[Node, Hashable]]] = defaultdict(list)
        self.same_place: dict[ast.AST, list[Array]] = defaultdict(list)
        for node in self.nodes:
            for slot, x in enumerate(node.inputs):
                self.uses[x].append((node, slot))
            for number, label in node.extents:
                if number.length:
                    self.measures[number.length].append((node, label))
            if self.is_own(node):
                self.same_place[node.tree] += node.outputs

    def is_own(self, node: Node) -> bool:
        """Whether it is written in these statements, and not in a function that they call."""
        return node.visit.frame is self.frame

    def is_outside(self, x: Array) -> bool:
        return x.node is None or x.node.time < self.start

    def is_input(self, x: Array) -> bool:
        """Whether it is an earlier variable or a slice of one, as these statements spell it."""
        node = x.node
        if node is None or self.is_outside(x) or not self.is_own(node):
            return False
        if node.op == "view" and isinstance(node.tree, ast.Subscript):
            return self.is_input(node.inputs[0]) and node.inputs[0].tree is node.tree.value
        return node.op == "load" and self.is_outside(node.inputs[0])

    @functools.cached_property
    def pickers(self) -> dict[Plain, set[Plain]]:
        """For the numbers that are taken from tuples, lists and dicts: the indexes that do it."""
        found = defaultdict(set)
        for visit in {node.visit for node in self.nodes}.union(self.visits):
            for tree, value in visit.values.items():
                if (
                    isinstance(tree, ast.Subscript)
                    and type(index := visit.values.get(tree.slice)) is Plain
                ):
                    for x in parts(value) if type(visit.values.get(tree.value)) in _PACKS else ():
                        if type(x) is Plain and x is not index:
                            found[x].add(index)
        return found

    def visit_of(self, node: Node) -> Visit:
        return next(visit for visit in self.visits if node.time < visit.end)


def may_skip_an_axis(node: Node, size: Any) -> bool:
    is_filter = node.op.startswith("ndimage.") and isinstance(size, float)
    return is_filter and size <= ("gaussian" not in node.op)


def has_firm_edges(region: Region, node: Node) -> bool:
    """A variable may be None or a count next time, and each tile would then find its own range."""
    call: Any = node.tree
    given = [*call.args[2:3], *(word.value for word in call.keywords if word.arg == "range")]
    if any(isinstance(x, ast.Tuple | ast.List) for x in given):
        return True
    converted = (x for n in region.nodes if n.op in ("array", "asarray") for x in n.settings)
    are_given = any(x.buffer is node.outputs[1].buffer for x in node.inputs)
    return are_given and all(x.born >= region.visits[0].number for x in converted)


def terms_of(visit: Visit, number: Plain) -> list[Plain]:
    """The two whole numbers that a statement has worked it out from, as in `2 * radius + 1`."""
    for tree, value in visit.values.items():
        if value is number and isinstance(tree, ast.BinOp):
            terms: list[Any] = [visit.values.get(side) for side in (tree.left, tree.right)]
            if all(type(term) is Plain and type(term.value) is int for term in terms):
                return terms
    return []
