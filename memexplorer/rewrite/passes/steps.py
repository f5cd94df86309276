"""Small questions about nodes, statements and expressions, which several passes ask."""

import ast
from collections.abc import Iterator
from typing import Any

from ..code.emit import BlockedError
from ..code.liveness import mentions
from ..code.text import Text, walk
from ..graph import Array, Node, Visit
from ..ops.backends import CUPY, backend_of
from ..ops.table import ELEMENTWISE, row_of

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def is_pure(node: Node, since: int, *, may_draw: bool = False) -> bool:
    """Whether a node changes nothing that is older than a time, and could be run again."""
    if node.writes and node.writes.buffer.born < since:
        return False
    return node.reaches >= since and (may_draw or not row_of(node.op).is_random)


def is_idle(nodes: list[Node], since: int) -> bool:
    """Whether steps can be left out if nothing reads their result."""
    may_raise = any(row_of(node.op).may_raise or node.op == "gather" for node in nodes)
    may_raise |= len({node.visit for node in nodes}) > 1  # a function may have other purposes
    return not may_raise and is_straight(nodes) and all(is_pure(node, since) for node in nodes)


def is_straight(nodes: list[Node]) -> bool:
    """Whether these very steps run for any input: nothing branches, or calls what it is given."""
    return all(node.op != "branch" and node.is_direct for node in nodes)


def is_plain_map(node: Node) -> bool:
    """Whether a node is an elementwise call that is written out and makes a new array."""
    return node.op in ELEMENTWISE and node.is_direct and not node.writes


def takes_dtype(node: Node) -> bool:
    """Whether a call that makes floats can be given a `dtype`, as all of CuPy's draws can."""
    row = row_of(node.op)
    is_drawn = row.is_random and not row.only_copies
    return row.takes_dtype or (is_drawn and backend_of(node.outputs[0].library) is CUPY)


def is_plainly_spelt(tree: ast.AST) -> bool:
    """Whether a step has no keyword arguments, and is no chain of comparisons."""
    if isinstance(tree, ast.Compare):
        return len(tree.ops) == 1
    return not (isinstance(tree, ast.Call) and tree.keywords)


def is_conditional(statement: ast.stmt, tree: ast.AST) -> bool:
    """Whether an expression in a statement may be evaluated never, or more than once."""
    kinds = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.For, *COMPREHENSIONS)
    return any(isinstance(n, kinds) and tree in walk(n) for n in walk(statement))


def is_displayed(text: Text, statement: ast.stmt) -> bool:
    """Whether a statement is the last expression of a cell, so that no line may follow it."""
    return isinstance(statement, ast.Expr) and statement is text.tree.body[-1]


def is_magic(statement: ast.stmt) -> bool:
    """Whether a statement stands for one of IPython's magics."""
    return "__magic__" in mentions(statement)


def is_scalar(value: Any) -> bool:
    """Whether a value is a Python number or a NumPy scalar, and so no array."""
    return type(value) is not Array or (not value.ndim and backend_of(value.library).has_scalars)


def op_of(visit: Visit, tree: ast.AST) -> str:
    """Returns an expression's operation, or "" if it writes or is called through a variable."""
    node = visit.nodes.get(tree)
    return node.op if node and node.is_direct and not node.writes else ""


def value_of(statement: ast.AST) -> Any:
    """Returns the expression that a statement assigns, returns or evaluates, or None."""
    return getattr(statement, "value", None)


def parent_of(root: ast.AST, tree: ast.AST) -> Any:
    return next(node for node in walk(root) if tree in ast.iter_child_nodes(node))


def method_call(visit: Visit, tree: ast.expr, method: str) -> Any:
    """Returns what stands around `tree.method` in a statement, or None if that is not there."""
    parent = parent_of(visit.statement, tree)
    is_taken = isinstance(parent, ast.Attribute) and parent.attr == method
    return parent_of(visit.statement, parent) if is_taken else None


def names_in(tree: ast.AST, *names: str) -> list[ast.Name]:
    """Returns each place in some code where one of these variables is read, set or deleted."""
    return [node for node in walk(tree) if isinstance(node, ast.Name) and node.id in names]


def elements(tree: ast.expr) -> list[Any]:
    """Returns the items of a tuple or a list that is written out, or else the expression alone."""
    return list(getattr(tree, "elts", [tree]))


def passed_to(call: ast.Call) -> list[ast.expr]:
    """Returns all that stands between a call's parentheses, without the keywords' names."""
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def keyword_of(call: ast.Call, name: str) -> list[ast.expr]:
    """Returns the value of a call's keyword argument as a list, which is empty if it has none."""
    return [keyword.value for keyword in call.keywords if keyword.arg == name]


def arguments(visit: Visit, call: ast.Call) -> list[ast.expr]:
    """Returns a call's positional arguments. For an array's method, the array comes first."""
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    return [owner, *call.args] if owner and type(visit.values[owner]) is Array else call.args


def operands(visit: Visit, tree: Any) -> list[ast.expr]:
    """Returns the operands of an operator or an elementwise call, or another call's first one."""
    if not isinstance(tree, ast.Call):
        return [part for part in ast.iter_child_nodes(tree) if isinstance(part, ast.expr)]
    given, op = arguments(visit, tree), visit.nodes[tree].op
    return given if op in ELEMENTWISE and op != "astype" else given[:1]


def factors(visit: Visit, tree: Any) -> list[ast.expr]:
    """Returns the two operands of a product, however it is spelt."""
    if isinstance(tree, ast.BinOp):
        return [tree.left, tree.right]
    if len(found := arguments(visit, tree)) != 2 or tree.keywords:
        raise BlockedError
    return found


def is_matmul(visit: Visit, tree: ast.AST) -> bool:
    return row_of(op_of(visit, tree)).is_matmul


def direct_steps(visit: Visit) -> list[tuple[ast.expr, Node]]:
    """Returns a statement's expressions with their nodes, except calls through a variable."""
    return [(t, n) for t, n in visit.nodes.items() if n.is_direct and isinstance(t, ast.expr)]


def with_inner(visit: Visit) -> Iterator[Visit]:
    """Yields a visit, and those of all the statements that are nested in its statement."""
    yield visit
    for inner in visit.inner:
        yield from with_inner(inner)


def visits_above(visit: Visit) -> list[Visit]:
    """Returns the earlier visits of the same block."""
    return visit.block[: visit.block.index(visit)]


def visits_below(visit: Visit) -> list[Visit]:
    """Returns the later visits of the same block."""
    return visit.block[visit.block.index(visit) + 1 :]
