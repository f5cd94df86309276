"""Whether an array is new, and whether anything but one variable may refer to it.

The answers have to hold for every run of the code, and not only for the one in the graph.
"""

import ast
from typing import Any

from ...core.operands import Object
from ..code.emit import BlockedError
from ..code.liveness import mentions, parameters, stores_in, writes
from ..code.names import Meanings
from ..code.text import FUNCTIONS, assigned_name, is_simple, walk
from ..graph import Array, Buffer, Closure, Hold, Node, Visit, function_of
from ..interpret.escape import has_escaped
from ..interpret.machine import buffers_in
from ..model.prices import Loss, Prices
from ..ops.table import row_of
from .site import Site
from .steps import elements, is_straight, names_in, passed_to, value_of, visits_above


def gives_new(site: Site, visit: Visit, tree: ast.AST | None = None) -> bool:
    """Whether an expression, or an assignment's value, is new memory whatever the inputs."""
    x = visit.values.get(tree or value_of(visit.statement))
    if type(x) is not Array or not (x.is_temporary and x.buffer.is_new):
        return False
    # A function of the user's may give its argument back, on another path or once redefined.
    if x.node and (_may_be_a_view(x.node) or not (x.node.visit is visit or x.node.is_fused)):
        return False
    return x.buffer.born >= visit.start and is_straight(site.nodes([visit]))


def is_given_new(site: Site, visit: Visit, call: ast.AST) -> bool:
    """Whether a user's function, as it now stands, always returns an array that it made."""
    x = visit.values.get(call)
    if not isinstance(call, ast.Call) or type(x) is not Array or not x.is_temporary:
        return False
    start, end = visit.times[call]
    own = (t for t in site.under(visit) if t.parent is visit and start <= t.start <= t.end <= end)
    last = next((t for t in own if t.values.get(value_of(t.statement)) is x), None)
    if last is None or not is_straight(site.nodes_of(visit, call)):
        return False
    if not isinstance(returned := value_of(last.statement), ast.Name):
        return gives_new(site, last)
    name = returned.id
    is_alone = not site.liveness(last).is_captured(name, last.statement)
    is_alone &= all(site.is_unshared(each, name) for each in visits_above(last))
    return is_alone and is_private(site, last, name, x)


def is_private(site: Site, visit: Visit, path: str, x: Array) -> bool:
    """Whether a variable is always an array that its own function or cell has made."""
    scope = visit.text.scope(visit.statement)
    is_made_here = x.buffer.is_new and x.buffer.born >= visit.frame.start
    if not (is_made_here and path.isidentifier() and site.may_own(visit, x)):
        return False
    if _is_in_signature(scope, path):
        return False
    own = (t for t in site.graph.visits if t.frame is visit.frame)
    makers = {t.statement for t in own if assigned_name(t.statement) == path and gives_new(site, t)}
    binders = (s for s in visit.text.home if is_simple(s) and path in writes(s))
    others = (s for s in binders if s not in makers and visit.text.scope(s) is scope)
    return bool(makers) and all(map(_binds_no_array, others))


def _is_in_signature(scope: ast.AST, name: str) -> bool:
    given = walk(scope.args) if isinstance(scope, FUNCTIONS) else ()
    return any(isinstance(node, ast.arg) and node.arg == name for node in given)


def _binds_no_array(statement: ast.AST) -> bool:
    match statement:
        case ast.Delete() | ast.AugAssign() | ast.Assign(value=ast.Constant()):
            return True
    return False


def owns(site: Site, visit: Visit, name: str) -> bool:
    """Whether nothing but this variable can refer to its array, on this run or any other."""
    x = visit.before.get(name)
    if type(x) is not Array or not site.may_own(visit, x):
        return False
    if not x.is_dense or has_escaped(x.buffer, visit.end):
        return False
    if any((hold.name, hold.frame) != (name, visit.frame) for hold in _holds(x.buffer, visit)):
        return False
    return _was_made_here(site, visit, name, x) or _is_carried(site, visit, name, x)


def price_of_overwriting(site: Site, visit: Visit, name: str) -> Prices:
    """Returns the price of writing over a variable's array, which is none if the variable owns it.

    It raises if something else refers to the array even in this run.
    """
    if owns(site, visit, name):
        return ()
    for run in site.visits_of(visit.statement):
        if type(x := run.before.get(name)) is Array:
            is_shared = any(hold.name != name for hold in _holds(x.buffer, run))
            if has_escaped(x.buffer, run.end) or is_shared or not site.is_top_level(visit):
                raise BlockedError
    return (Loss.OVERWRITTEN.of(name),)


def _holds(buffer: Buffer, visit: Visit) -> list[Hold]:
    return [hold for hold in buffer.holds if hold.start < visit.end and hold.end >= visit.start]


def _was_made_here(site: Site, visit: Visit, name: str, x: Array) -> bool:
    """Whether the block made a variable's array, and since then has at most renamed it."""
    earlier = visits_above(visit)
    maker = next((t for t in reversed(earlier) if assigned_name(t.statement) == name), None)
    if maker is None or site.liveness(visit).is_captured(name, visit.statement):
        return False
    since = earlier[earlier.index(maker) + 1 :]
    if any(name in stores_in(t.statement) for t in since):
        return False
    users = (t for t in since if name in mentions(t.statement))
    if any(not is_simple(t.statement) or _may_share(site.nodes([t]), x) for t in users):
        return False
    if not all(site.is_unshared(t, name) for t in since):
        return False
    match maker.statement, [t.statement for t in since[:1]]:
        case ast.Assign(value=ast.Name(old)), [ast.Delete([ast.Name(gone)])] if old == gone:
            return _was_made_here(site, maker, old, x)
    return gives_new(site, maker)


def _is_carried(site: Site, visit: Visit, name: str, x: Array) -> bool:
    """Whether a function's loop carries a variable round, and never shares its arrays."""
    loops = [t for t in visit.outwards() if t.frame is visit.frame and t.inner]
    if site.is_top_level(visit) or not loops or not is_private(site, visit, name, x):
        return False
    if site.liveness(visit).is_captured(name, visit.statement):
        return False
    loop = loops[-1]
    visits = (t for t in site.graph.visits if t.frame is visit.frame and t.start < loop.end)
    users = [t for t in visits if name in mentions(t.statement)]
    if not all(_does_not_share(site, user, name, loop.end) for user in users):
        return False
    return _are_all_uses_seen(loop, name, users)


def _are_all_uses_seen(loop: Visit, name: str, users: list[Visit]) -> bool:
    """Whether these visits evaluate every mention of a variable, up to the end of a loop."""
    uses = names_in(loop.text.scope(loop.statement), name)
    unseen = {use for use in uses if use.lineno <= (loop.statement.end_lineno or 0)}
    for user in users:
        if is_simple(user.statement) or getattr(user.statement, "test", None) in user.times:
            unseen -= {*user.values, *getattr(user.statement, "targets", ())}
    return not unseen


def _does_not_share(site: Site, visit: Visit, name: str, end: int) -> bool:
    """Whether a statement, or the test of a compound one, makes no alias of a variable."""
    is_plain, test = is_simple(visit.statement), getattr(visit.statement, "test", None)
    if is_plain:
        nodes = site.nodes([visit])
    else:
        nodes = site.nodes_of(visit, test) if test and test in visit.times else []
        nodes = [n for n in nodes if n.op != "branch" or n.visit is not visit]
    others = buffers_in([value for key, value in visit.after.items() if key != name])
    for x in filter(None, (visit.before.get(name), visit.after.get(name))):
        if type(x) is not Array or has_escaped(x.buffer, end):
            return False
        if x.buffer in others or _may_share(nodes, x):
            return False
    return not is_plain or site.is_unshared(visit, name)


def _may_share(nodes: list[Node], x: Array) -> bool:
    """Whether these steps could, for other inputs, make an alias of an array."""
    steps = [n for n in nodes if any(i.buffer is x.buffer for i in n.inputs)]
    if any(node.op == "load" and _is_handed_over(node) for node in steps):
        return True
    return not is_straight(nodes) or any(row_of(n.op).may_alias or _may_be_a_view(n) for n in steps)


def _is_handed_over(load: Node) -> bool:
    """Whether a variable is an argument of a user's function, which another definition may keep."""
    for call in (tree for tree in load.visit.values if isinstance(tree, ast.Call)):
        function = function_of(load.visit.values.get(call.func))
        is_plain_function = type(function) is Closure and not function.is_fused
        is_given = any(load.tree in (tree, *elements(tree)) for tree in passed_to(call))
        if is_given and (is_plain_function or type(function) is Object):
            return True
    return False


def _may_be_a_view(node: Node) -> bool:
    """Whether indexing that copies in this run might give a view for other inputs.

    What is an element now is a row where there are more axes, and an index may become a slice.
    """
    if node.op == "view":
        return not node.outputs[0].ndim
    return node.op == "gather" or (node.op == "select" and not _is_a_mask(node))


def _is_a_mask(node: Node) -> bool:
    """Whether a selection's index is a comparison there, or a variable that only one assigns."""
    index: Any = getattr(node.tree, "slice", None)
    if isinstance(index, ast.Name):
        scope = node.visit.text.scope(node.visit.statement)
        makers = [s for s in node.visit.text.home if assigned_name(s) == index.id]
        is_given = isinstance(scope, FUNCTIONS) and index.id in parameters(scope)
        if is_given or len(Meanings([scope]).assignments(index.id)) != 1 or len(makers) != 1:
            return False
        index = value_of(makers[0])
    return isinstance(index, ast.Compare | ast.BinOp | ast.UnaryOp)
