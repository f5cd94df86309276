"""Finds where double precision enters a computation, and writes the edits that keep it out."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.operands import Source
from ..code.emit import operand, piece
from ..code.text import Edit, Text
from ..graph import Array, Graph, Node, Visit
from ..ops.arranging import DISTRIBUTIONS
from ..ops.table import ELEMENTWISE, MATMULS, row_of
from .spelling import with_keyword
from .steps import is_scalar, operands, passed_to, takes_dtype

NARROWER = {"float64": "float32", "complex128": "complex64"}


class Widening(NamedTuple):
    """A step at which a float array meets a wider operand, which costs so many bytes."""

    node: Node
    narrow: ast.expr
    wide: ast.expr
    dtypes: tuple[Any, Any]  # the narrow operand's, and the wide one's
    cost: int


def edited(edits: dict[Text, set[Edit]]) -> dict[Source, str]:
    """Returns the new text of each cell or file."""
    return {text.source: text.between(0, len(text.text), own) for text, own in edits.items()}


def at_the_source(node: Node) -> Edit | None:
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


def narrowed(nodes: list[Node]) -> dict[Source, str]:
    """Returns the cells' texts, with these nodes making single precision."""
    edits = defaultdict[Text, set[Edit]](set)
    for node in nodes:
        if node.visit.text.source.cell is not None and (edit := at_the_source(node)):
            edits[node.visit.text].add(edit)
    return edited(edits)


def _bits(value: Any) -> int:
    """Returns the precision that an operand forces on a result. Python's numbers force none."""
    dtype = getattr(getattr(value, "value", value), "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype.kind == "b":
        return 0
    return int(np.finfo(dtype if dtype.kind in "fc" else np.result_type(dtype, "f2")).bits)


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
                dtypes = (x.dtype, getattr(values[widest], "value", values[widest]).dtype)  # type: ignore[union-attr]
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


def as_python_number(code: str, dtype: np.dtype[Any]) -> str:
    """Returns code that turns a NumPy scalar into Python's own number, which widens nothing."""
    kind = {"f": "float", "c": "complex"}.get(dtype.kind, "int")
    return f"{kind}({code})"


def at_the_use(found: Widening) -> Edit:
    """Returns the edit that converts the wide operand where it meets the narrow one."""
    text, value = found.node.visit.text, found.node.visit.values[found.wide]
    real, code = np.finfo(found.dtypes[0]).dtype, piece(text, found.wide)
    if is_scalar(value):
        return text.replace(found.wide, as_python_number(code, found.dtypes[1]))
    dtype = np.result_type(real, "c8") if found.dtypes[1].kind == "c" else real
    return text.replace(found.wide, f'{operand(code)}.astype("{dtype}")')
