"""Finds the arrays that may differ from what a graph shows, in the turns that it skips."""

import ast
from collections import Counter
from collections.abc import Callable

from ..code.text import last_name, walk
from ..graph import Access, Array, Buffer, Graph, Node, Plain
from ..ops import arranging
from ..ops.backends import backend_of
from ..ops.table import row_of
from . import detours, escape

Finder = Callable[[Graph], set[Buffer]]
_RESHAPING = ("shape", "dtype", "strides", "resize")


def in_kind(graph: Graph) -> set[Buffer]:
    """Returns the buffers whose type may differ, as an unknown call's may from run to run."""
    runs = Counter[ast.AST]()
    for node in graph.nodes:
        runs[node.tree] += node.weight if node.op == "opaque" else 0
    squeezes = {node for node in graph.nodes if node.op == "squeeze"}
    if squeezes:  # a length that turns out to be 1 loses its axis
        varying = made_from(
            graph, lambda node: row_of(node.op).picks_by_value or has_unsteady_size(node)
        )
        squeezes = {n for n in squeezes if n.inputs[0].buffer in varying and not n.settings}
    if not (squeezes or _unsure(graph)) and all(count <= 1 for count in runs.values()):
        return set()
    return made_from(
        graph, lambda n: n in squeezes or (runs[n.tree] > 1 and not _follows_its_inputs(n))
    )


def in_length(graph: Graph) -> set[Buffer]:
    """Returns the buffers whose type or length may differ from turn to turn."""
    return in_kind(graph) | made_from(graph, has_unsteady_size)


def in_layout(graph: Graph) -> set[Buffer]:
    """Returns the buffers whose type or order in memory may differ from what the graph shows."""
    found = detours.of_other_layouts(graph)
    made = made_from(graph, lambda node: any(x.buffer in found for x in node.inputs))
    return in_kind(graph) | found | made | transposed(graph)


def transposed(graph: Graph) -> set[Buffer]:
    """Returns the buffers that the graph has in C order, but that follow transposed operands."""
    found = set[Buffer]()
    for node in (node for node in graph.nodes if not row_of(node.op).is_matmul):
        for out in (x for x in node.outputs if x.buffer.born >= node.time):
            leaders = [x for x in node.inputs if x.ndim >= out.ndim > 1 and _steps(x)[1:]]
            are_turned = (x.buffer in found or _steps(x)[0] < _steps(x)[-1] for x in leaders)
            if leaders and backend_of(out.library).keeps_layout and all(are_turned):
                found.add(out.buffer)
    return found


def _steps(x: Array) -> list[int]:
    return [abs(step) for step, n in zip(x.strides, x.shape, strict=True) if n > 1 and step]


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

    found = detours.of_other_shapes(graph)

    def picks(node: Node) -> bool:
        is_unknown = node.op == "opaque" and isinstance(node.tree, ast.Subscript)
        is_guessed = is_unknown or any(x.buffer in found for x in node.inputs)
        return row_of(node.op).picks_by_value or (is_guessed and not has_its_own_length(node))

    return found | made_from(graph, picks, has_its_own_length)


def made_from(
    graph: Graph,
    is_source: Callable[[Node], bool],
    is_barrier: Callable[[Node], bool] = lambda _: False,
) -> set[Buffer]:
    """Returns the buffers that come from some nodes, or from items that a loop skips."""
    found = _unsure(graph)
    for node in graph.nodes:
        if node.outputs and is_source(node):
            found.update(x.buffer for x in node.outputs)
        elif any(x.buffer in found for x in node.inputs) and not is_barrier(node):
            found.update(x.buffer for x in node.outputs if x.buffer.born >= node.time)
    return found


def _unsure(graph: Graph) -> set[Buffer]:
    """Returns the buffers that stand for others, or whose arrays change their kind in place."""
    opaque = (node for node in graph.nodes if node.op == "opaque")
    reshaping = (n for n in opaque if last_name(getattr(n.tree, "func", n.tree)) in _RESHAPING)
    reshaped = {x.buffer for node in reshaping for x in node.inputs[:1]}
    return graph.sampled | detours.of_other_kinds(graph) | reshaped


def _follows_its_inputs(node: Node) -> bool:
    """Whether a node's results are alike when its inputs are, as with a library's computation."""
    is_computing = node.access == Access.WRITES and bool(escape.callee_path(node))
    given = (node.visit.values.get(tree) for tree in walk(node.tree))
    is_computing &= all(x.is_steady or type(x.value) is float for x in given if type(x) is Plain)
    return node.op != "opaque" or (is_computing and bool(node.inputs))
