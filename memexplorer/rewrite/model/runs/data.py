"""Finds the results that hold loaded or drawn data, which no rerun is sure to give again."""

import ast
from collections.abc import Collection

from ...graph import Array, Graph, Node, parts
from ...interpret.deeds import Deed, call_at, deed_of
from ...ops.table import ROWS
from .effects import MOVING_NO_DATA
from .things import things_in


def irreplaceable(graph: Graph, gone: Collection[str]) -> set[str]:
    """Returns the results in `gone` that hold loaded or drawn data which no other result does."""
    others = parts([value for name, value in graph.results.items() if name not in gone])
    kept = {id(x.buffer if type(x) is Array else x) for x in others}
    data = set[int]()
    for node in (node for node in graph.nodes if node.op not in MOVING_NO_DATA):
        if _brings_data(node) or any(id(x.buffer) in data for x in node.inputs):
            made = [node.visit.values.get(node.tree), *node.outputs, node.writes]
            data |= {id(x.buffer if type(x) is Array else x) for x in parts(made) if x} - kept
    return {name for name in gone if data & set(map(id, things_in(graph.results.get(name))))}


def _brings_data(node: Node) -> bool:
    if node.op != "opaque":
        return node.op in ROWS and ROWS[node.op].is_random
    if not isinstance(node.tree, ast.Call):
        return not node.inputs
    return deed_of(call_at(node.visit, node.tree).path) is not Deed.COMPUTES
