"""Gives a narrowed draw a statement of its own, so that the wide block can be released after it.

Before:
    y = x + 0.5 * np.random.standard_normal(x.shape).astype("f4")

After:
    drawn = np.random.standard_normal(x.shape).astype("f4")
    y = x + 0.5 * drawn
"""

import ast
from collections.abc import Iterator

from ...code.emit import code_of, piece, unused
from ...code.liveness import mentions
from ...code.text import walk
from ...graph import Graph, Node, Visit, top_visits
from ...model.whole.lifetimes import LAZY
from ...ops.table import ROWS
from ...passes.change import Change
from ...passes.site import is_pure


def changes(graph: Graph, least: int) -> Iterator[Change]:
    """For the draws of at least so many bytes."""
    for visit in top_visits(graph):
        statement, text = visit.statement, visit.text
        if not isinstance(statement, ast.Assign) or not text.owns_its_lines(statement):
            continue
        casts = (n for n in graph.nodes[visit.start : visit.end] if _narrows_a_draw(n, least))
        if (node := next(casts, None)) and _may_go_first(graph, visit, node.tree):
            assert isinstance(node.tree, ast.expr)
            name = unused("drawn", mentions(text.tree))
            rest = code_of(text, [statement], [text.rename(node.tree, name)])
            message = "Draw in a line of its own, so that the wide block can be released."
            code = f"{name} = {piece(text, node.tree)}\n{rest}"
            yield Change("cache", message, [visit], code, computes=False)


def _narrows_a_draw(node: Node, least: int) -> bool:
    maker = node.inputs[0].node if node.op == "astype" else None
    is_drawn = maker and maker.op in ROWS and ROWS[maker.op].is_random
    return bool(is_drawn) and node.inputs[0].nbytes > max(least, node.outputs[0].nbytes)


def _may_go_first(graph: Graph, visit: Visit, tree: ast.AST) -> bool:
    trees = walk(visit.statement)
    if tree not in trees or tree is getattr(visit.statement, "value", None):
        return False
    earlier = graph.nodes[visit.start : visit.times[tree][0]]
    is_eager = not any(isinstance(part, LAZY) for part in trees)
    return is_eager and all(is_pure(node, visit.start) for node in earlier)
