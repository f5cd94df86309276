"""Finds where double precision enters a computation, and writes the edits that keep it out.

There are two such edits: a result is made narrow, or an operand is converted where it is used.
The cure of a widening makes a few of them, and a notebook's choice makes them on all large arrays.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.operands import Source
from ..code.emit import BlockedError, operand, piece
from ..code.text import Edit, Text, walk
from ..graph import Array, Buffer, Graph, Node, Visit, top_visits
from ..interpret.callers import problems
from ..interpret.evidence import origin
from ..model.memory import Profile
from ..model.prices import Loss
from ..model.whole.model import Model
from ..ops.arranging import DISTRIBUTIONS
from ..ops.table import ELEMENTWISE, MATMULS, ROWS, row_of
from .spelling import with_keyword
from .steps import elements, is_scalar, operands, passed_to, takes_dtype

NARROWER = {"float64": "float32", "complex128": "complex64"}
KIND, PRICE = "precision", Loss.DIGITS_OF_LARGE_ARRAYS.of()
_SMALLEST = 64  # an array of less than the peak divided by this stays as it is
_MOST_ROUNDS = 3


class Widening(NamedTuple):
    """A step at which a float array meets a wider operand, which costs so many bytes."""

    node: Node
    narrow: ast.expr
    wide: ast.expr
    dtypes: tuple[Any, Any]  # the narrow operand's, and the wide one's
    cost: int


def _bits(value: Any) -> int:
    """Returns the precision that an operand forces on a result. Python's numbers force none."""
    dtype = _dtype_of(value)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "iufc":
        return 0
    return int(np.finfo(np.result_type(dtype, "f2")).bits)


def _dtype_of(value: Any) -> Any:
    """Returns the dtype of an array or of a NumPy scalar, and None for other values."""
    return getattr(getattr(value, "value", value), "dtype", None)


def _widens(value: Any) -> bool:
    """Whether a value widens single precision to double."""
    return _bits(value) == 64


def _is_wide(x: Any) -> bool:
    return type(x) is Array and x.dtype.name in NARROWER


def widenings(graph: Graph) -> Iterator[Widening]:
    """Yields the steps at which a float array meets a wider operand, in their order."""
    for node in graph.nodes:
        is_mixing = node.op in ELEMENTWISE or node.op in MATMULS
        if not (is_mixing and node.allocated and isinstance(node.tree, ast.expr)):
            continue
        trees, result = operands(node.visit, node.tree), node.outputs[0]
        values = [node.visit.values.get(tree) for tree in trees]
        bits = list(map(_bits, values))
        if result.dtype.kind not in "fc" or max(bits, default=0) != _bits(result):
            continue
        widest = bits.index(max(bits))
        for tree, x, own in zip(trees, values, bits, strict=True):
            is_float = type(x) is Array and x.dtype.kind in "fc" and x.size * 64 >= result.size
            is_meant = ".astype(" in piece(node.visit.text, trees[widest])
            if is_float and own < max(bits) and not is_meant:
                dtypes = (_dtype_of(x), _dtype_of(values[widest]))
                cost = result.nbytes - result.nbytes * own // max(bits)
                yield Widening(node, tree, trees[widest], dtypes, cost)
                break


def source_of(visit: Visit, tree: ast.expr) -> Array | None:
    """Returns the array from which a wide operand has its width."""
    x = visit.values.get(tree)
    while type(x) is Array and x.node:
        wide = [y for y in x.node.inputs if _bits(y) >= _bits(x)]
        if not wide or x.node.op == "opaque":
            break
        x = max(wide, key=lambda y: y.nbytes)
    return x if type(x) is Array else None


def at_the_use(visit: Visit, tree: ast.expr, narrow: Any = "float32") -> Edit:
    """Returns the edit that converts an operand, so that it does not widen a `narrow` dtype."""
    value, real = visit.values[tree], np.finfo(narrow).dtype
    kind = _dtype_of(value).kind
    if is_scalar(value):  # Python's own numbers widen nothing
        number = {"f": "float", "c": "complex"}.get(kind, "int")
        return visit.text.rename(tree, f"{number}({piece(visit.text, tree)})")
    return _cast(visit.text, tree, f'"{np.result_type(real, "c8") if kind == "c" else real}"')


def _cast(text: Text, tree: ast.expr, arguments: str) -> Edit:
    return text.rename(tree, f"{operand(piece(text, tree))}.astype({arguments})")


def _at_the_source(node: Node) -> Edit | None:
    """Returns the edit that makes a call give single precision in place of double, if any."""
    call, text, name = node.tree, node.visit.text, node.op.rpartition(".")[2]
    if not isinstance(call, ast.Call) or len(node.outputs) != 1 or not node.is_direct:
        return None
    (out,), is_random = node.outputs, row_of(node.op).is_random
    if out.dtype.name not in NARROWER or not (is_random or takes_dtype(node)):
        return None
    dtype = f'"{NARROWER[out.dtype.name]}"'
    given = [tree for tree in passed_to(call) if _is_dtype(node, tree)]
    if given:
        return text.replace(given[0], dtype)
    if takes_dtype(node) and name not in DISTRIBUTIONS and (call.args or call.keywords):
        return with_keyword(text, call, f"dtype={dtype}")
    return Edit(text.end(call), text.end(call), f".astype({dtype})")


def _is_dtype(node: Node, tree: ast.expr) -> bool:
    return isinstance(getattr(node.visit.values.get(tree), "value", None), type | str | np.dtype)


def _at_the_result(node: Node) -> Edit:
    """Returns the edit that narrows any result. Draws and ranges are rounded afterwards."""
    tree: Any = node.tree
    text, dtype = node.visit.text, f'"{NARROWER[node.outputs[0].dtype.name]}"'
    if node.op == "astype" and len(tree.args) == 1:
        return text.replace(tree.args[0], dtype)
    is_converted = node.op in ("asarray", "array") and node.is_direct
    if is_converted and len(tree.args) == 1 and not tree.keywords:
        return with_keyword(text, tree, f"dtype={dtype}")
    is_exact = node.op in ROWS and not ROWS[node.op].is_random and node.op != "arange"
    if is_exact and (edit := _at_the_source(node)):
        return edit
    return _cast(text, tree, f"{dtype}, copy=False" if node.op == "opaque" else dtype)


def edited(edits: dict[Text, set[Edit]]) -> dict[Source, str]:
    """Returns the new text of each cell or file."""
    return {text.source: text.between(0, len(text.text), own) for text, own in edits.items()}


def narrowed(nodes: list[Node]) -> dict[Source, str]:
    """Returns the cells' texts, with these nodes making single precision."""
    edits = defaultdict[Text, set[Edit]](set)
    for node in nodes:
        if node.visit.text.source.cell is not None and (edit := _at_the_source(node)):
            edits[node.visit.text].add(edit)
    return edited(edits)


def may_help(profile: Profile) -> bool:
    """Whether an array of doubles is a large part of the peak."""
    sizes = (x.nbytes for node in profile.graph.nodes for x in node.outputs if _is_wide(x))
    return max(sizes, default=0) * 16 > profile.peak


def narrowed_notebook(model: Model) -> str | None:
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
        graph = model.graph({model.joined.source: new})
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
                    found.add(_at_the_result(node))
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
        visit = node.visit
        given = node.tree.args if isinstance(node.tree, ast.Call) else operands(visit, node.tree)
        values = {tree: visit.values.get(tree) for part in given for tree in elements(part)}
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
        return [_converted(visit, tree) for tree in chosen]


def _converted(visit: Visit, tree: ast.expr) -> Edit:
    """Returns the edit that narrows an operand, by making it narrow if it is made on the spot."""
    x, maker = visit.values[tree], visit.nodes.get(tree)
    if maker and _is_wide(x) and not is_scalar(x):
        return _at_the_result(maker)
    return at_the_use(visit, tree)
