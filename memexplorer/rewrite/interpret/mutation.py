"""What some code may change or share, judged by its text: on every branch and in every turn.

A graph shows one run, and only some turns of each loop. A step that moves code past other code,
or that parts a view from its base, needs this proof as well. Whatever is not listed fails it.
"""

import ast
from collections.abc import Callable, Container, Iterable
from typing import Any

from ...core.operands import Library
from ..code import assertion
from ..code.conditions import OVERLAP
from ..code.liveness import local_names, reads, stores_in, writes
from ..code.text import assigned_name, last_name, root_name, walk
from ..graph import OLDER, PROPERTIES, Array, Closure, Plain, Unknown, has_hooks, parts
from ..ops.table import ROWS
from . import escape
from .deeds import Deed, LibraryCall, deed_of

LookUp = Callable[[str], Any]
# These stand among the names, for changes that write no array.
RANDOM_STATE, CONTAINERS = "the random state", "lists and dicts"
OTHER_STATE = frozenset({RANDOM_STATE, CONTAINERS})
_PLAIN_SYNTAX = (
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Delete, ast.Assert, ast.Pass),
    *(ast.If, ast.For, ast.While, ast.Break, ast.Continue, ast.Return, ast.Raise),
    *(ast.FunctionDef, ast.arguments, ast.arg, ast.keyword, ast.comprehension, ast.expr),
    *(ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
_SUSPENDING = (ast.Yield, ast.YieldFrom, ast.Await)
_CONSUMING = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.FormattedValue, ast.Delete)
_OF_CONTAINERS = ("append", "extend", "keys", "values", "items", "format", "join")
# Calls whose results share no memory with their arguments, besides those that give new arrays.
_LOOKING = {"len", "type", "may_share_memory", "result_type", "print", "float", "int", "abs"}
_LOOKING |= {"item", "tolist", "fill", "save"}


class _UnprovenError(Exception):
    """The code may change anything."""


def mutated(trees: Iterable[ast.AST], look_up: LookUp) -> set[str] | None:
    """Returns the variables whose values some code may change in place, or None for any."""
    try:
        return set().union(*(_mutated(tree, look_up, ()) for tree in trees))
    except _UnprovenError:
        return None


def _mutated(tree: ast.AST, look_up: LookUp, callers: tuple[ast.AST, ...]) -> set[str]:
    found, own = set[str](), writes(tree)
    callees = {node.func for node in walk(tree) if isinstance(node, ast.Call)}
    updated = {node.target for node in walk(tree) if isinstance(node, ast.AugAssign)}
    for node in walk(tree):
        if not isinstance(node, _PLAIN_SYNTAX) or isinstance(node, _SUSPENDING):
            raise _UnprovenError
        match node:
            case ast.Name(name, ast.Load()) if node not in callees:
                _need_plain_data(look_up(name))
            case ast.AugAssign(target):
                found.add(_root(target))
            case ast.Subscript(ast.Name(name), ctx=ast.Store()) if _is_container(look_up(name)):
                found.add(CONTAINERS if node not in updated else name)
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store()):
                found.add(_root(node))
            case ast.Call(ast.Name(name)) if name in own:
                raise _UnprovenError
            case ast.Call():
                found |= _by_a_call(node, look_up, callers)
    return found


def _is_container(value: Any) -> bool:
    return type(value) in (list, dict)


def _need_plain_data(value: Any) -> None:
    """Raises if a value holds a function or an object with hooks, which any use may run."""
    if any(type(x) is Closure or has_hooks(x) for x in parts(value)):
        raise _UnprovenError


def _root(tree: ast.expr) -> str:
    if not (name := root_name(tree)):
        raise _UnprovenError
    return name


def _path(callee: ast.expr, look_up: LookUp) -> str:
    """Returns a callee's path. A method is taken for an array's, unless its owner is known."""
    if isinstance(callee, ast.Name):
        value = look_up(callee.id)
        return escape.path_of(value) if value is not None else f"builtins.{callee.id}"
    if not isinstance(callee, ast.Attribute):
        return ""
    root = callee.value
    while isinstance(root, ast.Attribute):
        root = root.value
    value = look_up(root.id) if isinstance(root, ast.Name) else None
    if escape.path_of(value):
        return f"{_path(callee.value, look_up)}.{callee.attr}"
    if hasattr(value, "attributes"):
        return ""
    is_listing = callee.attr in _OF_CONTAINERS or (type(value) is list and root is callee.value)
    return f"{'builtins.list' if is_listing else 'numpy.ndarray'}().{callee.attr}"


def _by_a_call(tree: ast.Call, look_up: LookUp, callers: tuple[ast.AST, ...]) -> set[str]:
    function = look_up(tree.func.id) if isinstance(tree.func, ast.Name) else None
    if type(function) is not Closure:
        return _by_a_library(tree, look_up)
    if assertion.is_overlap_test(function.tree):
        return set()
    if function.is_fused and tree.args:
        is_filling = any(isinstance(n, ast.Subscript | ast.AugAssign) for n in walk(function.tree))
        return set().union(*map(reads, tree.args)) if is_filling else set()
    return _by_a_function(tree, function, callers)


def _by_a_library(tree: ast.Call, look_up: LookUp) -> set[str]:
    args = [_stand_in(x, look_up) for x in tree.args]
    named = dict.fromkeys(k.arg for k in tree.keywords if k.arg != "out")
    call = LibraryCall(_path(tree.func, look_up), None, args, named)
    deed = deed_of(call.path)
    if deed is Deed.UNKNOWN or call.path.startswith("time."):  # a clock times the work around it
        raise _UnprovenError
    found = {_root(k.value) for k in tree.keywords if k.arg == "out"}
    if deed not in (Deed.COMPUTES, Deed.LOADS, Deed.SAVES):
        found.add(RANDOM_STATE)
    if call.alters and call.path.startswith("builtins"):
        found.add(CONTAINERS)
    elif call.alters:
        if "()." not in call.path and not tree.args:  # its target is given by a keyword
            raise _UnprovenError
        found.add(_root(tree.func if "()." in call.path else tree.args[0]))
    if call.may_write_an_argument:
        given = (x for x in ast.iter_child_nodes(tree) if not _is_a_new_operand(tree, x))
        names = set[str]().union(*map(reads, given))
        found |= {name for name in names if type(look_up(name)) not in (Library, Plain)}
    return found


def _is_a_new_operand(call: ast.Call, part: ast.AST) -> bool:
    """Whether a call's first argument is an array that nothing else refers to."""
    return call.args[:1] == [part] and isinstance(part, ast.Call) and gives_new(part)


def _stand_in(tree: ast.expr, look_up: LookUp) -> Any:
    """Returns an `Unknown` for an argument that a call could write into, and otherwise None."""
    is_number = isinstance(tree, ast.Name) and type(look_up(tree.id)) is Plain
    is_place = isinstance(tree, ast.Name | ast.Subscript | ast.Attribute | ast.Starred)
    return Unknown() if is_place and not is_number else None


def _by_a_function(call: ast.Call, function: Closure, callers: tuple[ast.AST, ...]) -> set[str]:
    """Returns the caller's variables that a call of the user's function may change."""
    tree, own = function.tree, local_names(function.tree)
    if tree in callers:
        raise _UnprovenError

    def look_up(name: str) -> Any:
        return function.defaults.get(name) if name in own else function.look_up(name)

    calls = (node.func for node in walk(tree) if isinstance(node, ast.Call))
    if any(getattr(callee, "id", "") in own for callee in calls):
        raise _UnprovenError
    body = tree.body if isinstance(tree.body, list) else [tree.body]
    found = set().union(*(_mutated(part, look_up, (*callers, tree)) for part in body))
    given = dict(zip((arg.arg for arg in tree.args.args), call.args, strict=False))
    given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    lent = {name for name in found - OTHER_STATE if not _is_fresh(name, tree)}
    is_spread = tree.args.posonlyargs or any(isinstance(x, ast.Starred) for x in call.args)
    if lent and (is_spread or not lent <= given.keys() - stores_in(tree)):
        raise _UnprovenError
    return (found & OTHER_STATE) | {_root(given[name]) for name in lent}


def _is_fresh(name: str, function: ast.AST) -> bool:
    """Whether a function gives a variable nothing but new arrays and numbers."""
    nodes = walk(function)
    makers = [n for n in nodes if isinstance(n, ast.Assign) and assigned_name(n) == name]
    others = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    names = (n for n in nodes if isinstance(n, ast.Name) and n.id == name and n not in others)
    if not makers or sum(isinstance(n.ctx, ast.Store) for n in names) > len(makers):
        return False
    is_given = any(isinstance(node, ast.arg) and node.arg == name for node in nodes)
    return not is_given and all(gives_new(maker.value) for maker in makers)


def gives_new(tree: ast.AST) -> bool:
    """Whether an expression is new memory or a number, whatever its operands."""
    if not isinstance(tree, ast.Call):
        return isinstance(tree, ast.BinOp | ast.UnaryOp | ast.Compare | ast.Constant)
    rows = [row for op, row in ROWS.items() if op.rpartition(".")[2] == last_name(tree.func)]
    is_plain = not any(word.arg in ("out", "output", "copy", None) for word in tree.keywords)
    if any(str(keyword.arg).startswith("overwrite_") for keyword in tree.keywords):
        is_plain &= len(tree.args) == 1 and gives_new(tree.args[0])
    is_plain &= isinstance(tree.func, ast.Attribute) and last_name(tree.func) != "einsum"
    given = [_stand_in(x, lambda _: None) for x in tree.args]  # one of them may be an `out`
    is_plain &= not LibraryCall(
        f"numpy.{last_name(tree.func)}", None, given, {}
    ).may_write_an_argument
    return bool(rows) and is_plain and not any(row.may_alias for row in rows)


def _takes_only_values(target: ast.expr, look_up: LookUp, since: int) -> bool:
    """Whether a target is sure to be an array or a number. A list would keep what it is given."""
    base = target.value if isinstance(target, ast.Subscript | ast.Attribute) else target
    x = look_up(base.id) if isinstance(base, ast.Name) else None
    if type(x) is not Array or isinstance(target, ast.Attribute):
        return type(x) is Plain and since == OLDER
    match target:
        case ast.Subscript(slice=ast.Tuple(indexes)) if ast.Slice in map(type, indexes):
            return True  # only an array takes such an index
    return x.buffer.born >= since


def _shares_nothing(call: ast.Call, parent: ast.AST, look_up: LookUp) -> bool:
    """Whether a call neither keeps its arguments nor leaves a view of them."""
    if isinstance(call.func, ast.Name):
        is_kernel = getattr(look_up(call.func.id), "is_fused", False)  # it gives new arrays
        if is_kernel or call.func.id == OVERLAP:
            return True
    path = _path(call.func, look_up)
    if deed_of(path) is Deed.UNKNOWN or path.startswith("builtins.list"):
        return False
    is_dropped = isinstance(parent, ast.Expr) and last_name(call.func) in ROWS
    return is_dropped or last_name(call.func) in _LOOKING or gives_new(call)


def is_unshared(
    name: str, statement: ast.stmt, look_up: LookUp, since: int, but: Container[ast.AST] = ()
) -> bool:
    """Whether a statement only computes with a variable's array, and makes no alias of it.

    Its function began at the time `since`. What is older may be of another type in another call.
    The uses in `but` are taken to be harmless.
    """
    parents = {child: node for node in walk(statement) for child in ast.iter_child_nodes(node)}

    def is_consumed(use: Any) -> bool:
        parent = parents[use]
        is_target = isinstance(getattr(use, "ctx", None), ast.Store | ast.Del)
        if is_target or use in but or isinstance(parent, _CONSUMING):
            return True
        match parent:
            case ast.Subscript(value):
                return value is not use or is_consumed(parent)
            case ast.Assign([ast.Subscript() as target]) | ast.AugAssign(target):
                return _takes_only_values(target, look_up, since)
            case ast.Attribute(attr=attribute):
                return attribute in (*PROPERTIES, "strides") or is_consumed(parent)
            case ast.keyword("out"):
                owner = parents[parents[parent]]
                return isinstance(owner, ast.Expr) or assigned_name(owner) == name
            case ast.Call():
                return _shares_nothing(parent, parents[parent], look_up)
        return False

    uses = (node for node in walk(statement) if isinstance(node, ast.Name) and node.id == name)
    return all(map(is_consumed, uses))
