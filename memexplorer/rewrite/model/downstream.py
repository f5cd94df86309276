"""Follows a difference in rounding out of its cell, into the cells that read the results."""

import ast
from collections.abc import Container
from typing import Any

from ...core.operands import Constant, Tensor, Variables
from ..code.liveness import Readers, reads
from ..code.places import quoted
from ..code.text import walk
from ..graph import OLDER, SHOWN, Array, Graph, Node, Plain, Unknown, Visit, parts
from .notebook import Notebook
from .rounding import Errors

_MOST_CELLS = 40  # that are followed; with more readers, one is taken to magnify the difference


def magnifier(
    notebook: Notebook,
    graph: Graph,
    nodes: list[Node],
    is_slight: bool,
    compared: Container[ast.stmt] = (),
) -> str:
    """Names the code that can magnify a rounding error of these nodes, in any of their runs.

    The text is for the user, and is empty if there is no such code.
    """
    trees = {node.tree for node in nodes}
    errors = Errors(graph, lambda node: node.tree in trees, is_slight=is_slight, compared=compared)
    if errors.magnifier:
        return f"`{quoted(errors.magnifier.statement)}`"
    top = graph.visits[0]
    inexact = _inexact_variables(graph, errors)
    buffers = (x.buffer for x in parts(inexact) if type(x) is Array)
    if any(buffer.born == OLDER and buffer.escapes == OLDER for buffer in buffers):
        return "an array that has other names too"
    if after := _read_after_the_block(top, set(inexact)):
        return after
    scopes = (visit.frame.tree for node in nodes for visit in node.visit.outwards())
    functions = frozenset(scope.name for scope in scopes if hasattr(scope, "name"))
    key = (frozenset(inexact), functions, is_slight)
    if key not in notebook.magnifiers:
        notebook.magnifiers[key] = _in_other_cells(
            notebook, graph.results, inexact, functions, is_slight
        )
    return notebook.magnifiers[key]


def of_variable(notebook: Notebook, graph: Graph, name: str) -> str:
    """Names the code in other cells that can magnify a rounding error of a top-level variable."""
    return _in_other_cells(notebook, graph.results, {name: graph.results[name]}, frozenset(), False)


def _inexact_variables(graph: Graph, errors: Errors) -> Variables:
    variables = graph.visits[0].frame.locals if graph.visits else {}
    return {name: x for name, x in variables.items() if errors.reach(x)}


def _read_after_the_block(top: Visit, names: set[str]) -> str:
    """Names a reader of these names after a measured `with` block, which the graph lacks."""
    if top.text.home[top.statement][0] is top.text.tree:
        return ""
    end = top.block[-1].statement.end_lineno or 0
    later = (s for s in walk(top.frame.tree) if isinstance(s, ast.stmt) and s.lineno > end)
    read = names & set().union(*map(reads, later))
    return f"the later code that reads `{min(read)}`" if read else ""


def _described(value: Any) -> Any:
    """Describes a value as the recorder would at the start of a later cell."""
    if type(value) is Array:
        return Tensor(value.library, value.shape, value.dtype, value.strides, -id(value.buffer))
    if type(value) in (tuple, list):
        return type(value)(map(_described, value))
    if type(value) is dict:
        return {key: _described(item) for key, item in value.items()}
    return Constant(value.value) if type(value) is Plain else None


def _is_vague(value: Any) -> bool:
    return any(type(x) is Unknown for x in parts(value))


def _in_other_cells(
    notebook: Notebook,
    results: Variables,
    inexact: Variables,
    functions: frozenset[str],
    is_slight: bool,
) -> str:
    """Follows inexact variables, and the results of edited functions, from cell to cell."""

    def is_source(node: Node) -> bool:
        return bool(node.work) and getattr(node.visit.frame.tree, "name", "") in functions

    made, names, count = results | inexact, set(inexact), 0
    later = set(notebook.later_cells)
    callers = set(notebook.callers.cells_that_call(functions))
    is_read_by_functions = Readers(notebook.cells).at_any_call
    for cell in filter((later | callers).__contains__, notebook.cells):
        readers = Readers([cell])
        read = {n for n in names if readers.cell_that_reads(n) or is_read_by_functions(n)}
        if not (read or cell in callers):
            continue
        if (count := count + 1) > _MOST_CELLS:
            return f"one of the many cells that read `{min(names, default='it')}`"
        known = {name: _described(x) for name, x in made.items() if name != SHOWN}
        graph = notebook.callers.graph_with(cell, known)
        given = graph.visits[0].before if graph.visits else {}
        for name in sorted(filter(readers.cell_that_reads, read)):
            if not graph.is_whole or _is_vague(given.get(name, Unknown())):
                return f"another cell that reads `{name}`"
        errors = Errors(graph, is_source, map(given.get, read), is_slight=is_slight)
        if errors.magnifier:
            return f"`{quoted(errors.magnifier.statement)}`"
        names.update(_inexact_variables(graph, errors))
        made |= graph.results
    return ""
