"""Whether an array is new, and whether anything but one variable may refer to it.

The answers have to hold for every run of the code, and not only for the one in the graph.
"""

import ast
from dataclasses import replace
from typing import Any

from ...core.operands import Library, Object
from ..code.emit import BlockedError
from ..code.liveness import local_names, mentions, parameters, stores_in, writes
from ..code.names import Meanings
from ..code.text import (
    EXITS,
    FUNCTIONS,
    assigned_name,
    blocks_of,
    is_parted,
    is_simple,
    last_name,
    root_name,
    walk,
)
from ..graph import Array, Buffer, Closure, Hold, Node, Visit, function_of
from ..interpret import mutation
from ..interpret.escape import has_escaped
from ..interpret.machine import buffers_in
from ..model.lifetimes import deaths_of_a_local
from ..model.prices import Loss, Prices
from ..ops.table import row_of
from .site import Site
from .steps import elements, is_straight, keyword_of, passed_to, value_of, visits_above

_DEFINITIONS = (*FUNCTIONS, ast.ClassDef)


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
    return _Paths(site, visit, name).is_alone()


def is_spent(site: Site, visit: Visit, name: str) -> bool:
    """Whether nothing can read a variable's array after a statement."""
    statement, function = visit.statement, visit.frame.tree
    is_last = assigned_name(statement) == name
    is_last = is_last or not site.liveness(visit).read_after(name, statement)
    if not is_last and isinstance(function, ast.FunctionDef) and name in local_names(function):
        deaths = deaths_of_a_local(visit.text, function, name)  # these see through branches
        is_last = any(death.statement is statement for death in deaths)
    return is_last and owns(site, visit, name)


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


class _Paths:
    """Follows a variable along every path to a statement, through branches and loops.

    It is *alone* from where it is given a new array, up to where some code may make an alias.
    """

    def __init__(self, site: Site, visit: Visit, name: str) -> None:
        self._site, self._visit, self._name = site, visit, name
        self._at_the_statement: list[bool] = []
        self._at_jumps = True  # whether it is alone at each jump out of the present loop

    def is_alone(self) -> bool:
        visit, scope = self._visit, self._visit.text.scope(self._visit.statement)
        if self._site.liveness(visit).is_captured(self._name, visit.statement):
            return False
        is_unset = self._name in local_names(scope) and self._name not in parameters(scope)
        self._after_block(scope.body, is_unset)
        return bool(self._at_the_statement) and all(self._at_the_statement)

    def _after_block(self, block: list[ast.stmt], is_alone: bool) -> bool:
        for statement in block:
            if statement is self._visit.statement:
                self._at_the_statement.append(is_alone)
            is_alone = self._after(statement, is_alone)
        return is_alone

    def _after(self, statement: ast.stmt, is_alone: bool) -> bool:
        if isinstance(statement, EXITS):
            self._at_jumps &= is_alone or isinstance(statement, ast.Return | ast.Raise)
            return True  # nothing runs after it
        if isinstance(statement, ast.For | ast.While):
            return self._after_loop(statement, is_alone)
        if isinstance(statement, ast.If):
            is_alone = is_alone and self._only_computes(statement, statement.test)
            arms = [self._after_block(b, is_alone) for b in (statement.body, statement.orelse)]
            return all(arms)
        is_mentioned = self._name in mentions(statement)
        if is_simple(statement):
            return self._after_simple(statement, is_alone) if is_mentioned else is_alone
        # An error may leave any other statement at any point.
        heads = [*getattr(statement, "items", ()), getattr(statement, "subject", ast.Pass())]
        is_kept = is_alone and not any(self._name in mentions(head) for head in heads)
        for block in () if isinstance(statement, _DEFINITIONS) else blocks_of(statement):
            is_first = block is getattr(statement, "body", None)
            self._after_block(block, is_kept and (is_first or not is_mentioned))
        return is_alone and not is_mentioned

    def _after_loop(self, loop: ast.For | ast.While, is_alone: bool) -> bool:
        if self._site.is_top_level(self._visit) and self._visit.statement in walk(loop):
            is_alone = False  # after an interrupt, the user may take what it carries, and go on
        head, outer = getattr(loop, "test", None) or loop.iter, self._at_jumps  # type: ignore[union-attr]
        is_counter = isinstance(loop, ast.For) and self._name in mentions(loop.target)
        is_alone = is_alone and not is_counter and self._only_computes(loop, head)
        self._at_jumps = True
        is_carried = self._after_block(loop.body, is_alone) and self._at_jumps
        if is_alone and not is_carried:
            self._after_block(loop.body, False)
        self._at_jumps = outer
        is_alone &= is_carried
        return self._after_block(loop.orelse, is_alone) and is_alone

    def _after_simple(self, statement: ast.stmt, is_alone: bool) -> bool:
        name, site, visit = self._name, self._site, self._visit
        if name not in stores_in(statement):
            return is_alone and self._only_computes(statement, statement)
        if site.is_top_level(visit) and is_parted(visit.text, statement, visit.statement):
            return False
        match value := _assigned_to(name, statement):
            case None:
                return isinstance(statement, ast.Delete)
            case ast.Constant():
                return True
            case ast.Name(old):
                return self._is_renamed(statement, old)
            case ast.Call() if _written_by(value) == name:
                return is_alone and self._only_computes(statement, statement)
            case ast.Call() if old := _written_by(value):
                is_computed = _Paths(site, visit, old)._only_computes(statement, value)
                steps = (run.nodes.get(value) for run in site.visits_of(statement))
                is_computed &= all(step and row_of(step.op).takes_out for step in steps)
                return is_computed and self._is_renamed(statement, old)
        if runs := site.visits_of(statement):
            return all(gives_new(site, run, value) for run in runs)
        is_plain = self._calls_only_libraries(value) and not site.notebook.defines_operators
        return is_plain and mutation.gives_new(value)

    def _is_renamed(self, statement: ast.stmt, old: str) -> bool:
        """Whether an assignment takes an array from its only owner, which is then deleted."""
        text, runs = self._visit.text, self._site.visits_of(statement)
        match text.home[statement][1][text.position[statement] + 1 :]:
            case [ast.Delete() as following, *_] if old in writes(following) and runs:
                is_earlier = statement.lineno < self._visit.statement.lineno
                return is_earlier and _Paths(self._site, runs[0], old).is_alone()
        return False

    def _only_computes(self, statement: ast.stmt, part: Any) -> bool:
        """Whether a simple statement, or the head of another, makes no alias of the variable."""
        site, name = self._site, self._name
        if name not in mentions(part):
            return True
        runs = site.visits_of(statement)
        if name in stores_in(part) and part is not statement:
            return False
        if not (runs or self._calls_only_libraries(part)):
            return False
        code = statement if part is statement else ast.Expr(part)
        if not all(
            site.is_unshared(replace(t, statement=code), name) for t in runs or [self._visit]
        ):
            return False
        steps = (site.nodes_of(t, part) if part in t.times else site.nodes([t]) for t in runs)
        return not any(
            _may_share(nodes, t.before.get(name)) for nodes, t in zip(steps, runs, strict=True)
        )

    def _calls_only_libraries(self, tree: ast.AST) -> bool:
        """Whether code that has not run calls nothing but a library's functions."""
        look_up = self._site.look_up(self._visit)
        callees = (node.func for node in walk(tree) if isinstance(node, ast.Call))
        return all(type(look_up(root_name(callee))) is Library for callee in callees)


def _written_by(call: ast.Call) -> str:
    """Returns the variable that a call is given as its `out`, or ""."""
    return next((getattr(out, "id", "") for out in keyword_of(call, "out")), "")


def _assigned_to(name: str, statement: ast.stmt) -> ast.expr | None:
    """Returns the expression that a plain assignment gives to a variable, and to nothing else."""
    match statement:
        case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(ast.Name(target), value=value):
            return value if target == name else None
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            is_flat = all(isinstance(t, ast.Name) for t in targets)
            is_flat &= not any(isinstance(v, ast.Starred | ast.Name) for v in values)
            found = dict(zip(map(last_name, targets), values, strict=True))
            return found.get(name) if is_flat else None
    return None


def _may_share(nodes: list[Node], x: Any) -> bool:
    """Whether an array goes into code that the text does not show, which may keep it next time."""
    buffers = buffers_in(x)
    steps = [n for n in nodes if any(i.buffer in buffers for i in n.inputs)]
    if any(node.op == "load" and _is_handed_over(node) for node in steps):
        return True
    return any(not node.is_direct or node.access for node in steps)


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
