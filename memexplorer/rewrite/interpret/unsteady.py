"""Finds the arrays that may differ from what a graph shows, in the turns that it skips."""

import ast
from collections import Counter
from collections.abc import Callable

from ..code.text import walk
from ..graph import Access, Buffer, Graph, Node, Plain
from ..ops import arranging
from ..ops.table import row_of
from . import escape


def in_kind(graph: Graph) -> set[Buffer]:
    """Returns the buffers whose type may differ, as an unknown call's may from run to run."""
    runs = Counter[ast.AST]()
    for node in graph.nodes:
        runs[node.tree] += node.weight if node.op == "opaque" else 0
    if not graph.sampled and all(count <= 1 for count in runs.values()):
        return set()
    return made_from(graph, lambda node: runs[node.tree] > 1 and not _follows_its_inputs(node))


def in_length(graph: Graph) -> set[Buffer]:
    """Returns the buffers whose type or length may differ from turn to turn."""
    return in_kind(graph) | made_from(graph, has_unsteady_size)


def has_unsteady_size(node: Node) -> bool:
    """Whether a number that differs from turn to turn decides the size of a node's result."""
    if node.op == "view":
        slices = (tree for tree in walk(node.tree) if isinstance(tree, ast.Slice))
        numbers = [node.visit.values.get(end) for s in slices for end in ast.iter_child_nodes(s)]
    else:
        numbers = [*node.settings, *(number for number, _ in node.extents)]
        numbers += [] if node.inputs else node.numbers
    counts = (x for x in numbers if type(x) is Plain and not isinstance(x.value, str))
    is_a_range = node.op == "arange"
    return any(not x.is_steady and (is_a_range or type(x.value) is not float) for x in counts)


def by_data(graph: Graph) -> set[Buffer]:
    """Returns the buffers whose length the data may decide, as a mask's selection's."""

    def has_its_own_length(node: Node) -> bool:
        return row_of(node.op).rule is arranging.choice or not any(x.ndim for x in node.outputs)

    return made_from(graph, lambda node: row_of(node.op).picks_by_value, has_its_own_length)


def made_from(
    graph: Graph,
    is_source: Callable[[Node], bool],
    is_barrier: Callable[[Node], bool] = lambda _: False,
) -> set[Buffer]:
    """Returns the buffers that come from some nodes, or from items that a loop skips."""
    found = set(graph.sampled)
    for node in graph.nodes:
        if node.outputs and is_source(node):
            found.update(x.buffer for x in node.outputs)
        elif any(x.buffer in found for x in node.inputs) and not is_barrier(node):
            found.update(x.buffer for x in node.outputs if x.buffer.born >= node.time)
    return found


def _follows_its_inputs(node: Node) -> bool:
    """Whether a node's results are alike when its inputs are, as with a library's computation."""
    is_computing = node.access == Access.WRITES and bool(escape.callee_path(node))
    given = (node.visit.values.get(tree) for tree in walk(node.tree))
    is_computing &= all(x.is_steady or type(x.value) is float for x in given if type(x) is Plain)
    return node.op != "opaque" or (is_computing and bool(node.inputs))
