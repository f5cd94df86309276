"""What one statement does itself, apart from the statements inside it."""

import ast

from ...code.liveness import writes
from ...code.names import exported
from ...code.text import FUNCTIONS, walk
from ...graph import Visit
from ...interpret.escape import path_of


def iterated(tree: ast.AST) -> list[ast.expr]:
    """The operands that a piece of syntax goes through, item by item."""
    match tree:
        case ast.For(iter=items) | ast.comprehension(iter=items) | ast.Starred(items):
            return [items]
        case ast.Assign(targets) if any(isinstance(x, ast.Tuple | ast.List) for x in targets):
            return [tree.value]
        case ast.Compare(ops=ops) if any(isinstance(op, ast.In | ast.NotIn) for op in ops):
            return tree.comparators
    return []


def own_parts(statement: ast.stmt) -> list[ast.AST]:
    """What a statement evaluates itself, apart from the statements inside it."""
    if isinstance(statement, ast.Match | ast.ClassDef) or not hasattr(statement, "body"):
        return [statement]
    inside = ast.stmt | ast.ExceptHandler
    return [part for part in ast.iter_child_nodes(statement) if not isinstance(part, inside)]


def assigned(visit: Visit) -> set[str]:
    """`+=` on an array keeps it, and so does an import of what a name already stands for."""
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
    loops = (g for part in own_parts(statement) for n in walk(part) for g in _loops(n))
    own = set[str]().union(*(writes(loop.target) for loop in loops))
    targets = set[str]().union(*map(writes, getattr(statement, "targets", ())))
    return set[str]().union(*map(writes, own_parts(statement))) - (own - targets)


def _loops(node: ast.AST) -> list[ast.comprehension]:
    return getattr(node, "generators", [])
