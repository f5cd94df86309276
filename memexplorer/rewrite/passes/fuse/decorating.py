"""Puts `@cp.fuse()` on the user's own function, where the whole of it is elementwise.

Before:
    def ease(t):
        return t * t * (3 - 2 * t)

After:
    @cp.fuse()
    def ease(t):
        return t * t * (3 - 2 * t)

CuPy traces such a function once for each dtype and rank of its arguments, and calls it as it is
if none is a CuPy array. So it may read no other variable, and its guard may test only dtypes.
"""

import ast
from typing import Any

from ....core.operands import Library
from ...code import emit
from ...code.conditions import Condition, Need
from ...code.emit import BlockedError
from ...code.liveness import mentions, reads
from ...code.text import assigned_name
from ...graph import Array, Plain, Visit
from ...interpret import unsteady
from ...model.rounding import is_float
from ...ops.backends import CUPY, backend_of
from ...ops.table import ELEMENTWISE
from ..change import Change
from ..site import Site
from ..steps import elements, operands, value_of
from .kernel import contractible, hangs_on_dtypes, is_fusable, is_mistyped


def change(site: Site, visit: Visit) -> Change:
    """Returns the change for the function that a statement is in."""
    function: Any = visit.frame.tree
    if not _takes_only_positions(function) or function not in visit.text.tree.body:
        raise BlockedError
    if visit.block[0].statement is not function.body[0]:
        raise BlockedError
    names, body = [arg.arg for arg in function.args.args], _steps(visit.block)
    _need_one_kernel(names, body)
    nodes = [node for node in site.nodes(body) if node.op in ELEMENTWISE]
    inexact = [*contractible(site.nodes(body)), *(node for node in nodes if node.op == "power")]
    if len(nodes) < 2 or (inexact and site.magnifier(inexact, is_slight=True)):
        raise BlockedError
    _need_suitable_calls(site, visit, names)
    xp = site.alias(visit, CUPY.name, is_global=True)
    copy = emit.unused("kernel", site.notebook.taken, mentions(visit.text.tree))
    head, code = f"{copy}({', '.join(names)})", emit.code_of(visit.text, function.body)
    return Change(
        "fuse",
        f"Fuse the {len(nodes)} steps of `{function.name}` into one kernel.",
        body,
        f"return {head}",
        _guards(site, names, body),
        f"@{xp}.fuse()\ndef {head}:\n{emit.indented(code)}",
        decorator=f"@{xp}.fuse()",
        may_round=list(filter(is_float, nodes)),
    )


def _takes_only_positions(function: ast.AST) -> bool:
    """Whether a function is plain, and invites no keywords, which a kernel does not take."""
    match function:
        case ast.FunctionDef(_, ast.arguments([], _, None, [], _, None, []), _, []):
            return True
    return False


def _steps(block: list[Visit]) -> list[Visit]:
    """Returns a function's statements without its docstring."""
    first = block[0].statement
    return block[isinstance(first, ast.Expr) and isinstance(first.value, ast.Constant) :]


def _need_one_kernel(names: list[str], body: list[Visit]) -> None:
    """Raises unless one run of a function gives the same results, in new arrays, as a kernel.

    A kernel broadcasts every result against all of its arguments, so each must depend on all.
    """
    *steps, last = body
    known = {name: {name} for name in names}
    for visit in steps:
        if not (name := assigned_name(visit.statement)):
            raise BlockedError
        known[name] = _depends_on(visit, value_of(visit.statement), known)
        if not is_fusable(visit, value_of(visit.statement)):
            raise BlockedError
    if not isinstance(last.statement, ast.Return) or isinstance(last.statement.value, ast.List):
        raise BlockedError
    results, assigned = (
        elements(value_of(last.statement)),
        {assigned_name(t.statement) for t in steps},
    )
    variables = [result.id for result in results if isinstance(result, ast.Name)]
    if not assigned.issuperset(variables) or len(set(variables)) < len(variables):
        raise BlockedError
    is_single = isinstance(last.statement.value, ast.Tuple) and len(results) < 2
    if is_single or any(_depends_on(last, result, known) != set(names) for result in results):
        raise BlockedError


def _depends_on(visit: Visit, tree: Any, known: dict[str, set[str]]) -> set[str]:
    """Returns the parameters behind an expression. It raises if that cannot stand in a kernel."""
    value = visit.values.get(tree)
    if isinstance(tree, ast.Name) and tree.id in known:
        return known[tree.id]
    if type(value) is Plain and type(value.value) in (int, float) and _is_constant(visit, tree):
        return set()
    if not is_fusable(visit, tree) or is_mistyped(node := visit.nodes[tree]):
        raise BlockedError
    parts = operands(visit, tree)
    if isinstance(tree, ast.Call):
        callee = visit.values.get(tree.func)
        is_own = type(callee) is Library and callee.path.startswith(f"{CUPY.name}.")
        if not is_own or reads(tree.func) & known.keys():
            raise BlockedError
    elif node.op == "power" and type(visit.values[parts[0]]) is Plain:
        raise BlockedError  # a kernel's `**` takes no number there
    return set().union(*(_depends_on(visit, part, known) for part in parts))


def _is_constant(visit: Visit, tree: ast.expr) -> bool:
    """Whether a number is made of literals and of a library's constants, as `2 * cp.pi` is."""
    parts = ast.walk(tree)
    return all(
        type(visit.values.get(part)) is Library and part.id not in visit.frame.locals
        if isinstance(part, ast.Name)
        else not isinstance(part, ast.Call)
        for part in parts
    )


def _need_suitable_calls(site: Site, visit: Visit, names: list[str]) -> None:
    """Raises unless each call in the notebook either suits the kernel, or has no CuPy array."""
    function: Any = visit.frame.tree
    others = site.notebook.callers.graphs(site.first, function.name, visit.text.source)
    for graph in (site.graph, *others):
        runs = (t for t in graph.visits if getattr(t.frame.tree, "name", "") == function.name)
        unsure = unsteady.in_kind(graph)
        for first in (t for t in runs if t.statement is t.frame.tree.body[0]):  # type: ignore[attr-defined]
            given = list(first.before.values())
            arrays = [x for x in given if type(x) is Array]
            if not all(type(x) in (Array, Plain) for x in given):
                raise BlockedError
            if any(x.is_doubtful or x.buffer in unsure for x in arrays):
                raise BlockedError
            if on_the_gpu := _on_the_gpu(names, first):
                if on_the_gpu.keys() != _on_the_gpu(names, visit.block[0]).keys():
                    raise BlockedError
                _need_one_kernel(names, _steps(first.block))


def _on_the_gpu(names: list[str], first: Visit) -> dict[str, Array]:
    """Returns the parameters that are CuPy's arrays, as a function's first statement starts."""
    given = ((name, first.before.get(name)) for name in names)
    return {name: x for name, x in given if type(x) is Array and backend_of(x.library).can_fuse}


def _guards(site: Site, names: list[str], body: list[Visit]) -> list[Condition]:
    """Returns guards on dtypes.

    A NumPy scalar widens a narrow array only outside a kernel, and in the trace it looks like any
    other number. So beside numbers, all arrays must be of double precision.
    """
    arrays = _on_the_gpu(names, body[0])
    if any(x.dtype.kind != "f" for x in arrays.values()):
        raise BlockedError
    if len(arrays) < len(names) and any(x.dtype != float for x in arrays.values()):
        raise BlockedError
    if names[1:]:
        return [Need.DTYPE.of(name, str(x.dtype)) for name, x in arrays.items()]
    return [Need.DTYPE_KIND.of(names[0], "f")] if hangs_on_dtypes(site.nodes(body)) else []
