"""Consecutive statements that may be tiled, and where the options of their calls come from."""

import ast
import functools
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from ...code.liveness import reads
from ...graph import Array, Node, Plain, Visit, parts
from ..site import Site
from ..steps import keyword_of

_PACKS = (tuple, list, dict)


class Region:
    """Consecutive statements, with an index of their nodes."""

    def __init__(self, site: Site, visits: list[Visit]) -> None:
        self.visits, self.nodes = visits, site.nodes(visits)
        self.start, self.frame, self.text = visits[0].start, visits[0].frame, visits[0].text
        # The nodes that read each array, with its place among their inputs.
        self.uses: dict[Array, list[tuple[Node, int]]] = defaultdict(list)
        # The nodes that take the length of each axis as a number, with the label that it gets.
        self.measures: dict[tuple[Array, int], list[tuple[Node, Hashable]]] = defaultdict(list)
        # The values of each expression, which are several if it stands in a loop.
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
        """Whether a node is written in these statements, and not in a function that they call."""
        return node.visit.frame is self.frame

    def is_outside(self, x: Array) -> bool:
        return x.node is None or x.node.time < self.start

    def is_input(self, x: Array) -> bool:
        """Whether these statements spell an array as an earlier variable or a slice of one."""
        node = x.node
        if node is None or self.is_outside(x) or not self.is_own(node):
            return False
        if node.op == "view" and isinstance(node.tree, ast.Subscript):
            return self.is_input(node.inputs[0]) and node.inputs[0].tree is node.tree.value
        return node.op == "load" and self.is_outside(node.inputs[0])

    @functools.cached_property
    def pickers(self) -> dict[Plain, set[Plain]]:
        """The indexes by which each number is taken from a tuple, a list or a dict."""
        found = defaultdict(set)
        for visit in self._all_visits():
            for tree in (tree for tree in visit.values if isinstance(tree, ast.Subscript)):
                owner, index = visit.values.get(tree.value), visit.values.get(tree.slice)
                if type(owner) in _PACKS and type(index) is Plain:
                    for x in parts(visit.values[tree]):
                        if type(x) is Plain and x is not index:
                            found[x].add(index)
        return found

    def _all_visits(self) -> set[Visit]:
        return {node.visit for node in self.nodes}.union(self.visits)

    def variables_with(self, number: Plain) -> dict[str, Any]:
        """Returns the earlier variables that these statements read, and that hold a number."""
        variables = {**self.frame.globals, **self.visits[0].before}
        read = set().union(*(reads(visit.statement) for visit in self._all_visits()))
        plain = {name: x for name, x in variables.items() if type(x) in (Plain, tuple)}
        return {name: x for name, x in plain.items() if name in read and number in parts(x)}

    def visit_of(self, node: Node) -> Visit:
        return next(visit for visit in self.visits if node.time < visit.end)


def may_skip_an_axis(node: Node, size: Any) -> bool:
    """Whether a filter's size or sigma is a float so small that it leaves an axis alone."""
    is_filter = node.op.startswith("ndimage.") and isinstance(size, float)
    return is_filter and size <= (0 if "gaussian" in node.op else 1)


def has_firm_edges(region: Region, node: Node) -> bool:
    """Whether a histogram's edges are sure to be the same for each tile.

    A variable may be None or a count next time, and each tile would then find its own range.
    """
    call: Any = node.tree
    given = [*call.args[2:3], *keyword_of(call, "range")]
    if any(isinstance(x, ast.Tuple | ast.List) for x in given):
        return True
    converted = (x for n in region.nodes if n.op in ("array", "asarray") for x in n.settings)
    are_given = any(x.buffer is node.outputs[1].buffer for x in node.inputs)
    return are_given and all(x.born >= region.visits[0].number for x in converted)


def terms_of(visit: Visit, number: Plain) -> list[Plain]:
    """Returns the two integers from which a statement computes a number, as in `2 * r + 1`."""
    for tree, value in visit.values.items():
        if value is number and isinstance(tree, ast.BinOp):
            terms: list[Any] = [visit.values.get(side) for side in (tree.left, tree.right)]
            if all(type(term) is Plain and type(term.value) is int for term in terms):
                return terms
    return []
