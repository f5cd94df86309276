"""Puts a notebook in single precision: large arrays are made so, and nothing widens them."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..code.emit import BlockedError, operand, piece
from ..code.text import Edit, walk
from ..graph import Array, Buffer, Graph, Node, Plain, top_visits
from ..interpret.callers import problems
from ..interpret.evidence import origin
from ..model.memory import Profile
from ..model.prices import Loss
from ..model.whole.model import Model
from ..ops.table import ELEMENTWISE, ROWS, row_of
from .precision import NARROWER, as_python_number, at_the_source
from .spelling import with_keyword
from .steps import is_scalar

KIND, PRICE = "precision", Loss.DIGITS_OF_LARGE_ARRAYS.of()
_SMALLEST = 64  # an array of less than the peak divided by this stays as it is
_MOST_ROUNDS = 3


def _is_wide(x: Any) -> bool:
    return type(x) is Array and x.dtype.name in NARROWER


def may_help(profile: Profile) -> bool:
    """Whether an array of doubles is a large part of the peak."""
    sizes = (x.nbytes for node in profile.graph.nodes for x in node.outputs if _is_wide(x))
    return max(sizes, default=0) * 16 > profile.peak


def narrowed(model: Model) -> str | None:
    """Returns the joined text in single precision, or None if nothing can be narrowed."""
    first = graph = model.graph()
    least, found = Profile(first).peak // _SMALLEST, None
    for _ in range(_MOST_ROUNDS):
        if not (edits := _Round(model, graph, least).edits()):
            break
        text = top_visits(graph)[0].text
        new = text.between(0, len(text.text), edits)
        try:
            model.joined.split(new)
        except BlockedError:
            break
        graph = model.graph(new)
        if not graph.is_whole or len(problems(graph)) > len(problems(first)):
            break
        found = new
    return found


class _Round:
    """One sweep over the nodes, which assumes that each edit it has made so far works."""

    def __init__(self, model: Model, graph: Graph, least: int) -> None:
        self._graph, self._least, self._library = graph, least, model.evidence.library
        self._text, self._narrow = top_visits(graph)[0].text, set[Buffer]()
        self._kinds = defaultdict[ast.AST, set[type]](set)
        for visit in graph.visits:
            for tree, value in visit.values.items():
                self._kinds[tree].add(type(value))
        # The record knows an unknown call by its spelling, so nothing inside it may change.
        known = (
            node
            for node in graph.nodes
            if node.op == "opaque" and origin(node.visit.frame, node.tree) in model.evidence.costs
        )
        self._frozen = {tree for node in known for tree in walk(node.tree)[1:]}
        # Rounding what is converted or compared at once would save nothing.
        ends = (n for n in graph.nodes if n.op in ELEMENTWISE and not any(map(_is_wide, n.outputs)))
        self._rounded = {x.tree for node in ends for x in node.inputs if x.node}

    def edits(self) -> set[Edit]:
        found = set[Edit]()
        for node in self._graph.nodes:
            made = [x for x in node.outputs if _is_wide(x) and x.buffer.born == node.time]
            wide = [x for x in node.inputs if _is_wide(x)]
            is_kept_wide = node.op in ("opaque", "astype") or any(map(_widens, node.numbers))
            if wide and not is_kept_wide and all(x.buffer in self._narrow for x in wide):
                self._narrow.update(x.buffer for x in made)
            elif self._may_edit(node, made):
                found.update(own := self._at_the_operands(node))
                if not own and node.tree not in self._rounded:
                    found.add(self._at_the_result(node))
                self._narrow.add(made[0].buffer)
        return found

    def _may_edit(self, node: Node, made: list[Array]) -> bool:
        if len(made) != 1 or node.visit.text is not self._text or node.tree in self._frozen:
            return False
        is_large = made[0].library == self._library and made[0].nbytes > self._least
        return is_large and self._kinds[node.tree] == {Array}

    def _at_the_operands(self, node: Node) -> list[Edit]:
        if not row_of(node.op).promotes:
            return []
        values = {tree: node.visit.values.get(tree) for tree in _operands(node.tree)}
        arrays = {tree: x for tree, x in values.items() if type(x) is Array}
        chosen = [
            tree
            for tree, x in values.items()
            if _widens(x) and (tree not in arrays or arrays[tree].buffer not in self._narrow)
        ]
        has_floats = any(x.dtype.kind in "fc" for x in arrays.values())
        if not (has_floats or chosen or node.op == "where"):  # as in `0.5 * mask`
            chosen = list(arrays)[:1]
        if any(self._kinds[tree] != {type(values[tree])} for tree in chosen):
            return []
        return [self._converted(node, tree) for tree in chosen]

    def _converted(self, node: Node, tree: ast.expr) -> Edit:
        x, code = node.visit.values[tree], piece(self._text, tree)
        dtype = x.dtype if type(x) is Array else x.value.dtype
        if is_scalar(x):
            return self._text.rename(tree, as_python_number(code, dtype))
        if (maker := node.visit.nodes.get(tree)) and _is_wide(x):
            return self._at_the_result(maker)
        return self._cast(tree, f'"{NARROWER.get(dtype.name, "float32")}"')

    def _at_the_result(self, node: Node) -> Edit:
        """Returns the edit that narrows a result. Draws and ranges are rounded afterwards."""
        tree: Any = node.tree
        dtype = f'"{NARROWER[node.outputs[0].dtype.name]}"'
        if node.op == "astype" and len(tree.args) == 1:
            return self._text.replace(tree.args[0], dtype)
        if node.op in ("asarray", "array") and len(tree.args) == 1 and not tree.keywords:
            return with_keyword(self._text, tree, f"dtype={dtype}")
        is_exact = node.op in ROWS and not ROWS[node.op].is_random and node.op != "arange"
        if is_exact and (edit := at_the_source(node)):
            return edit
        return self._cast(tree, f"{dtype}, copy=False" if node.op == "opaque" else dtype)

    def _cast(self, tree: ast.expr, arguments: str) -> Edit:
        return self._text.rename(tree, f"{operand(piece(self._text, tree))}.astype({arguments})")


def _widens(value: Any) -> bool:
    """Whether a value widens single precision to double, which Python's own numbers do not."""
    dtype = getattr(value.value if type(value) is Plain else value, "dtype", None)
    return isinstance(dtype, np.dtype) and np.result_type(dtype, "f4").name in NARROWER


def _operands(tree: ast.AST) -> Iterator[ast.expr]:
    for part in tree.args if isinstance(tree, ast.Call) else ast.iter_child_nodes(tree):
        if isinstance(part, ast.List | ast.Tuple):
            yield from part.elts
        elif isinstance(part, ast.expr):
            yield part
