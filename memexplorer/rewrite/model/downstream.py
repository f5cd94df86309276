"""Follows a difference in rounding out of its cell, into the cells that read the results."""

import ast
from collections.abc import Callable
from typing import Any

from ...core.operands import Constant, Tensor, Variables
from ..code.liveness import Readers, reads
from ..code.text import is_simple, walk
from ..graph import OLDER, SHOWN, Array, Graph, Node, Plain, Unknown, Visit, parts
from .notebook import Notebook
from .rounding import Errors

_MOST_CELLS, _LONGEST = 40, 60


def magnifier(notebook: Notebook, graph: Graph, nodes: list[Node], is_slight: bool) -> str:
    """The code that can magnify a difference in what these nodes give, in any of their runs."""
    trees = {node.tree for node in nodes}
    errors = Errors(graph, lambda node: node.tree in trees, is_slight=is_slight)
    if errors.magnifier:
        return _quoted(errors.magnifier)
    top = graph.visits[0]
    inexact = {name: x for name, x in top.frame.locals.items() if errors.reach(x)}
    older = (
        x for x in parts(list(inexact.values())) if type(x) is Array and x.buffer.born == OLDER
    )
    if any(x.buffer.escapes == OLDER for x in older):
        return "an array that has other names too"
    if after := _read_after_the_block(top, set(inexact)):
        return after
    visits = (visit for node in nodes for visit in node.visit.outwards())
    functions = frozenset(t.frame.tree.name for t in visits if hasattr(t.frame.tree, "name"))
    key = (frozenset(inexact), functions, is_slight)
    if key not in notebook.magnifiers:
        notebook.magnifiers[key] = _in_other_cells(
            notebook, graph.results, inexact, functions, is_slight
        )
    return notebook.magnifiers[key]


def of_variable(notebook: Notebook, graph: Graph, name: str) -> str:
    """The same, for what other cells work out from a top-level variable."""
    return _in_other_cells(notebook, graph.results, {name: graph.results[name]}, frozenset(), False)


def _quoted(visit: Visit) -> str:
    statement: Any = visit.statement
    code = ast.unparse(statement) if is_simple(statement) else ""
    code = code or visit.text.lines[visit.line - 1].strip()
    return f"`{code if len(code) <= _LONGEST else code[:_LONGEST] + '…'}`"


def _read_after_the_block(top: Visit, names: set[str]) -> str:
    """What follows a measured `with` block is not in its graph."""
    if top.text.home[top.statement][0] is top.text.tree:
        return ""
    end = top.block[-1].statement.end_lineno or 0
    later = (s for s in walk(top.frame.tree) if isinstance(s, ast.stmt) and s.lineno > end)
    read = names & set().union(*map(reads, later))
    return f"the later code that reads `{min(read)}`" if read else ""


def _described(value: Any) -> Any:
    """What a cell that has not run would find in a variable."""
    if type(value) is Array:
        return Tensor(value.library, value.shape, value.dtype, value.strides, -id(value.buffer))
    if type(value) in (tuple, list):
        return type(value)(map(_described, value))
    if type(value) is dict:
        return {key: _described(item) for key, item in value.items()}
    return Constant(value.value) if type(value) is Plain else None


def _inside(functions: frozenset[str]) -> Callable[[Node], bool]:
    return lambda node: bool(node.work) and getattr(node.visit.frame.tree, "name", "") in functions


def _in_other_cells(
    notebook: Notebook,
    results: Variables,
    inexact: Variables,
    functions: frozenset[str],
    is_slight: bool,
) -> str:
    made, names, count = results | inexact, set(inexact), 0
    later = set(notebook.later_cells)
    callers = set(notebook.callers.cells_that_call(functions))
    is_read_by_functions = Readers(notebook.cells).at_any_call
    for cell in (cell for cell in notebook.cells if cell in later or cell in callers):
        readers = Readers([cell])
        read = {n for n in names if readers.cell_that_reads(n) or is_read_by_functions(n)}
        if not (read or cell in callers):
            continue
        if (count := count + 1) > _MOST_CELLS:
            return f"one of the many cells that read `{min(names, default='it')}`"
        known = {name: _described(x) for name, x in made.items() if name != SHOWN}
        graph = notebook.callers.graph_with(cell, known)
        given = graph.visits[0].before if graph.visits else {}
        for name in sorted(read):
            is_vague = any(type(x) is Unknown for x in parts(given.get(name, Unknown())))
            if readers.cell_that_reads(name) and (is_vague or not graph.is_whole):
                return f"another cell that reads `{name}`"
        errors = Errors(
            graph, _inside(functions), [given.get(name) for name in read], is_slight=is_slight
        )
        if errors.magnifier:
            return _quoted(errors.magnifier)
        left = graph.visits[0].frame.locals if graph.visits else {}
        names |= {name for name, x in left.items() if errors.reach(x)}
        made |= graph.results
    return ""
