"""What one statement does itself, apart from the statements inside it, and whether it must run."""

import ast
from collections.abc import Iterable

from ...code.liveness import writes
from ...code.names import exported
from ...code.text import FUNCTIONS, walk
from ...graph import Graph, Visit
from ...interpret.escape import path_of


def iterated(tree: ast.AST) -> list[ast.expr]:
    """Returns the operands that a piece of syntax goes through, item by item."""
    match tree:
        case ast.For(iter=items) | ast.comprehension(iter=items) | ast.Starred(items):
            return [items]
        case ast.Assign(targets) if any(isinstance(x, ast.Tuple | ast.List) for x in targets):
            return [tree.value]
        case ast.Compare(ops=ops) if any(isinstance(op, ast.In | ast.NotIn) for op in ops):
            return tree.comparators
    return []


def own_parts(statement: ast.stmt) -> list[ast.AST]:
    """Returns what a statement evaluates itself, apart from the statements inside it."""
    if isinstance(statement, ast.Match | ast.ClassDef) or not hasattr(statement, "body"):
        return [statement]
    inside = ast.stmt | ast.ExceptHandler
    return [part for part in ast.iter_child_nodes(statement) if not isinstance(part, inside)]


def assigned(visit: Visit) -> set[str]:
    """Returns the names that get new values. `+=` on an array or a repeated import gives none."""
    statement = visit.statement
    if isinstance(statement, ast.AugAssign) and getattr(visit.nodes.get(statement), "writes", None):
        return set()
    if isinstance(statement, ast.Try):  # a handler's name is deleted at its end
        return {handler.name for handler in statement.handlers if handler.name}
    if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        names = writes(statement)
        if isinstance(statement, ast.ImportFrom) and "*" in names:
            names = frozenset(exported(statement.module or "") or visit.after)
        paths = {name: path_of(visit.before.get(name)) for name in names}
        return {
            name for name, old in paths.items() if not old or old != path_of(visit.after.get(name))
        }
    loops = (
        g for part in own_parts(statement) for n in walk(part) for g in getattr(n, "generators", ())
    )
    own = set[str]().union(*(writes(loop.target) for loop in loops))
    targets = set[str]().union(*map(writes, getattr(statement, "targets", ())))
    return set[str]().union(*map(writes, own_parts(statement))) - (own - targets)


def written_by(tree: ast.AST) -> ast.expr | None:
    """Returns the `a` of `a += …`, or of a target such as `a[i]` or `a.b`."""
    match tree:
        case ast.AugAssign(target):
            return target
        case ast.Subscript(base, ctx=ctx) | ast.Attribute(base, ctx=ctx):
            return None if isinstance(ctx, ast.Load) else base
    return None


def may_change_things(tree: ast.AST) -> bool:
    """Whether a piece of a class's body may change anything outside the class."""
    if isinstance(tree, ast.Call):
        return not ast.unparse(tree.func).endswith(("field", "auto"))
    return written_by(tree) is not None


def stored_into(statement: ast.stmt) -> set[ast.expr]:
    """Returns the `d` of `d[key] = …`, which does not read what was there."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return {target.value for target in targets if isinstance(target, ast.Subscript)}


def is_sure_to_run(graph: Graph, visits: Iterable[Visit]) -> bool:
    """Whether each of these statements runs its body, whatever the data."""

    def is_sure(visit: Visit) -> bool:
        if isinstance(visit.statement, ast.For):
            return visit.statement in graph.turning
        return not (visit.is_aside or isinstance(visit.statement, ast.If | ast.While | ast.Try))

    return all(map(is_sure, visits))


def precedes(graph: Graph, binder: Visit, reader: Visit) -> bool:
    """Whether a statement is sure to have assigned its names when another one runs."""
    around = list(reader.outwards())
    if binder in around:
        return bool(binder.inner)
    return is_sure_to_run(graph, (visit for visit in binder.outwards() if visit not in around))
