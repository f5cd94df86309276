"""The conditions that new code was written for, which become the terms of its `assert`.

Most functions here take `inputs`, as `inputs_of` gives them, and return a list of conditions.
"""

import ast
import builtins
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...core.operands import Library, Object
from ..code.conditions import Condition, Need
from ..code.emit import BlockedError, piece
from ..code.liveness import local_names, mentions, writes
from ..code.text import is_path, is_simple, walk
from ..graph import Activation, Array, Buffer, Closure, Graph, Node, Plain, Visit, parts
from ..interpret import unsteady
from ..interpret.machine import buffers_in
from ..ops.backends import CUPY, NUMPY, backend_of
from ..ops.table import row_of
from . import origins
from .change import Change
from .ownership import is_private
from .site import Site
from .steps import COMPREHENSIONS, visits_below, with_inner

_NOT_IN_A_KEY = (ast.Call, ast.NamedExpr, ast.Slice)
# The errors that the old code may raise for other arrays, and that a handler may rely on.
_MISFITS = ("ValueError", "TypeError", "IndexError", "LookupError")


def inputs_of(visits: list[Visit], within: Iterable[ast.AST] | None = None) -> dict[str, Any]:
    """Returns the arrays and numbers that statements take from earlier variables, by their code."""
    found: dict[str, Any] = {}
    written: set[str] = set()
    wanted = None if within is None else {node for tree in within for node in walk(tree)}
    for visit in (each for outer in visits for each in with_inner(outer)):
        statement = visit.statement
        inner = {n for t in walk(statement) if isinstance(t, COMPREHENSIONS) for n in writes(t)}
        for tree, value in visit.values.items():
            is_wanted = wanted is None or tree in wanted
            if is_wanted and _is_variable(visit, tree) and not mentions(tree) & (written | inner):
                found.setdefault(piece(visit.text, tree), value)
        if isinstance(statement, ast.For):
            written |= writes(statement.target)
        elif is_simple(statement) and not isinstance(statement, ast.AugAssign):
            written |= writes(statement)
    return found


def _is_variable(visit: Visit, tree: ast.AST) -> bool:
    """Whether an expression reads an array or a number from a variable, an attribute or an item."""
    value, node = visit.values[tree], visit.nodes.get(tree)
    is_loaded = type(value) is Array and node is not None and node.op == "load"
    return (
        (is_loaded or type(value) is Plain) and _is_a_place(tree) and not _is_derived(visit, tree)
    )


def _is_a_place(tree: ast.AST) -> bool:
    """Whether an expression is a path, in which a key may be anything that calls nothing."""
    match tree:
        case ast.Subscript(owner, key):
            return not any(isinstance(n, _NOT_IN_A_KEY) for n in walk(key)) and _is_a_place(owner)
        case ast.Attribute(owner):
            return _is_a_place(owner)
    return isinstance(tree, ast.Name)


def _is_derived(visit: Visit, tree: ast.AST) -> bool:
    """Whether an expression is like `np.pi` or `x.shape[0]`, and so no variable of its own."""
    while isinstance(tree, ast.Attribute | ast.Subscript):
        if type(visit.values.get(tree := tree.value)) in (Array, Library, Plain):
            return True
    return False


def are_leaves_named(visit: Visit, trees: Sequence[ast.AST]) -> bool:
    """Whether an `assert` above some expressions can reach all that they are computed from.

    It cannot reach `weights[i]` in a comprehension, or what one of the user's functions gives.
    """
    inputs = inputs_of([visit], trees)
    found: list[Any] = [node for tree in trees for node in walk(tree)]
    owners = {node.value for node in found if isinstance(node, ast.Subscript | ast.Attribute)}
    for part in found:
        value = visit.values.get(part)
        if isinstance(part, ast.Call) and not _is_a_row(visit, part):
            return False
        is_place = isinstance(part, ast.Name | ast.Subscript | ast.Attribute)
        if not is_place or _is_derived(visit, part):
            continue
        is_counter = isinstance(part, ast.Name) and type(getattr(value, "value", None)) is int
        is_packed = part not in owners and any(type(x) is Array for x in parts(value))
        is_leaf = type(value) is Array or is_packed or (type(value) is Plain and not is_counter)
        if is_leaf and piece(visit.text, part) not in inputs:
            return False
    return True


def need_named_leaves(visit: Visit, trees: Sequence[ast.AST]) -> None:
    if not are_leaves_named(visit, trees):
        raise BlockedError("an operand there comes from a call, and may be of another kind")


def _is_a_row(visit: Visit, call: ast.Call) -> bool:
    """Whether a call is of a library's function that we know, or of a fused kernel."""
    callee, node = visit.values.get(call.func), visit.nodes.get(call)
    is_known = type(callee) in (Library, Plain) or type(getattr(callee, "owner", None)) is Array
    return (is_known or getattr(callee, "is_fused", False)) and not (node and node.op == "opaque")


def arrays_in(inputs: dict[str, Any]) -> dict[str, Array]:
    """Returns the inputs that are arrays with at least one axis."""
    return {path: x for path, x in inputs.items() if type(x) is Array and x.ndim}


def arrays_of(visit: Visit, trees: Iterable[ast.AST] | None = None) -> dict[str, Array]:
    """Returns the arrays among the inputs of a statement, or of some of its expressions."""
    return arrays_in(inputs_of([visit], trees))


def plain_types(site: Site, visit: Visit, inputs: dict[str, Any]) -> list[Condition]:
    """Returns conditions that rule out masked arrays and Series, where a library has those."""
    arrays = arrays_in(inputs)
    if arrays := {path: x for path, x in arrays.items() if backend_of(x.library).has_lookalikes}:
        site.need_builtins(visit, "type")
    return [plain(site.alias(visit, x.library), path) for path, x in arrays.items()]


def plain(xp: str, path: str) -> Condition:
    return Need.TYPE.of(path, f"{xp}.ndarray")


def dtype(path: str, x: Array) -> Condition:
    return Need.DTYPE.of(path, str(x.dtype))


def shapes(inputs: dict[str, Any]) -> list[Condition]:
    """Returns conditions that fix the whole shape of each array."""
    return [Need.SHAPE.of(path, x.shape) for path, x in arrays_in(inputs).items()]


def ranks(inputs: dict[str, Any]) -> list[Condition]:
    """Returns conditions that fix the number of axes of each array."""
    return [Need.RANK.of(path, x.ndim) for path, x in arrays_in(inputs).items()]


def scalars(
    site: Site, visit: Visit, inputs: dict[str, Any], *, with_indexes: bool = True
) -> list[Condition]:
    """Returns conditions that keep each number from becoming an array, which would broadcast."""
    visits, arrays = [visit, *visits_below(visit)], list(arrays_in(inputs).values())
    if not arrays or not (paths := _scalar_paths(site, visits, inputs)):
        return []
    xp, found = site.alias(visit, arrays[0].library), []
    indexes = {x for node in site.nodes(visits) if node.op == "view" for x in node.numbers}
    for path in paths:
        if inputs[path] not in indexes or type(inputs[path].value) is not int:
            found += [] if origins.is_number(site, visit, path) else [Need.SCALAR.of(path, xp=xp)]
        elif with_indexes:
            found.append(Need.TYPE.of(path, "int"))
    if all(x.dtype.kind in "biu" for x in arrays):  # with a whole number they may wrap around
        floats = (p for p in paths if isinstance(getattr(inputs[p], "value", 0), float))
        found += [Need.FLOAT.of(path, xp=xp) for path in floats]
    return found


def _scalar_paths(site: Site, visits: list[Visit], inputs: dict[str, Any]) -> list[str]:
    """Returns the inputs that are single numbers. An integer counts if it is computed with."""
    used = {x for n in site.nodes(visits) for x in (*n.numbers, *n.settings) if _is_a_number(x, n)}
    trees = (tree for visit in visits for tree in visit.values if _may_give(visit, tree, used))
    places: Iterable[Any] = (part for tree in trees for part in walk(tree) if _is_a_place(part))
    terms = {piece(visits[0].text, place) for place in places}

    def is_wanted(path: str, x: Any) -> bool:
        if type(x) is Array:
            return not x.ndim
        if isinstance(x.value, int | np.integer):
            return x in used or path in terms
        return isinstance(x.value, float | complex | np.inexact)

    return [p for p, x in inputs.items() if is_wanted(p, x) and not _is_a_counter(visits[0], p)]


def _may_give(visit: Visit, tree: ast.AST, numbers: set[Plain]) -> bool:
    """Whether an expression gives one of some numbers, or calls a user's function, which may."""
    if type(x := visit.values[tree]) is Plain and x in numbers:
        return True
    return isinstance(tree, ast.Call) and type(visit.values.get(tree.func)) in (Closure, Object)


def _is_a_number(x: Plain, node: Node) -> bool:
    """Whether a node computes with a value, or has it as a level such as a percentile.

    A level may also be a list, which would give the result another axis.
    """
    is_level = row_of(node.op).takes_levels or isinstance(x.value, float)
    return x in node.numbers or (is_level and isinstance(x.value, int | float))


def of_callees(site: Site, visits: list[Visit]) -> dict[str, Any]:
    """Returns the top-level arrays and numbers that are read by the functions which these call."""
    frame, found = visits[0].frame, dict[str, Any]()
    hidden = local_names(frame.tree).union(*frame.outer, *(writes(t.statement) for t in visits))
    for visit in dict.fromkeys(node.visit for node in site.nodes(visits)):
        if visit.frame is not frame and visit.frame.globals is frame.globals:
            own = hidden.union(
                local_names(visit.frame.tree), *visit.frame.outer, visit.frame.locals
            )
            names = (tree for tree in visit.values if isinstance(tree, ast.Name))
            found |= {n.id: visit.values[n] for n in names if n.id in frame.globals.keys() - own}
    return {name: x for name, x in found.items() if type(x) in (Array, Plain)}


def hidden_inputs(nodes: list[Node], frame: Activation) -> list[Array]:
    """Returns the arrays that called functions read from where no `assert` in a frame reaches."""
    loads = (n for n in nodes if n.op == "load" and n.visit.frame is not frame)
    return [
        node.outputs[0]
        for node in loads
        if node.outputs[0].buffer.born < nodes[0].time
        and getattr(node.tree, "id", "") not in {*node.visit.frame.locals, *frame.globals}
    ]


def _is_a_counter(visit: Visit, path: str) -> bool:
    """Whether a variable is that of a loop over a range, and so always an integer."""
    loops = (t for t in visit.outwards() if t.frame is visit.frame)
    return any(
        isinstance(loop := t.statement, ast.For)
        and ast.unparse(loop.target) == path
        and type(getattr(t.values.get(loop.iter), "value", None)) is range
        for t in loops
    )


def of_respelling(site: Site, visit: Visit, tree: ast.AST, code: str) -> list[Condition]:
    """Returns the conditions that any other spelling of an expression may rely on.

    The operands keep their types, their ranks and their axes of length 1. An option such as `axis`
    keeps its value, and so does a variable that the new code leaves out.
    """
    inputs = inputs_of([visit], [tree])
    found = [*plain_types(site, visit, inputs), *ranks(inputs), *scalars(site, visit, inputs)]
    for path, x in arrays_in(inputs).items():
        found += [Need.LENGTH.of(f"{path}.shape[{i}]", 1) for i, n in enumerate(x.shape) if n == 1]
    kept = {ast.unparse(part) for part in walk(ast.parse(code)) if is_path(part)}
    settings = (x for node in site.nodes_of(visit, tree) for x in node.settings)
    options = {x for x in settings if type(x.value) in (int, bool, type(None))}
    for path, x in inputs.items():
        if type(x) is Plain and (x in options or ast.unparse(ast.parse(path)) not in kept):
            if not x.is_known or type(x.value) not in (int, bool, str, type(None)):
                raise BlockedError(f"`{path}` may have another value")
            found.append(equals(path, x.value))
    return found


def equals(path: str, value: object) -> Condition:
    return Need.NONE.of(path) if value is None else Need.VALUE.of(path, repr(value))


def options(site: Site, visit: Visit, inputs: dict[str, Any]) -> list[Condition]:
    """Returns conditions that fix each None, string and dtype, since these may decide a dtype."""
    found, library = [], next((x.library for x in arrays_in(inputs).values()), NUMPY.name)
    for path, x in inputs.items():
        if type(x) is not Plain or path in vars(builtins):
            continue
        if x.value is None or type(x.value) is str:
            found.append(equals(path, x.value))
        elif isinstance(x.value, type | np.dtype):
            xp = site.alias(visit, library)
            found.append(Need.NAMES_DTYPE.of(path, str(np.dtype(x.value)), xp=xp))
    return found


def in_c_order(inputs: dict[str, Any]) -> list[Condition]:
    """Returns conditions for C order, where results follow the order of their operands."""
    arrays = {p: x for p, x in arrays_in(inputs).items() if backend_of(x.library).keeps_layout}
    pairs = [(path, axis) for path, x in arrays.items() for axis in range(x.ndim - 1)]
    if any(arrays[path].strides[axis] < arrays[path].strides[axis + 1] for path, axis in pairs):
        raise BlockedError("its arrays are not in C order")
    return [Need.C_ORDER.of(path, (axis, axis + 1)) for path, axis in pairs]


def dtypes(
    site: Site,
    visit: Visit,
    inputs: dict[str, Any],
    *,
    by_kind: bool = False,
    in_place: bool = False,
) -> list[Condition]:
    """Returns conditions that fix the arrays' dtypes, and that no number changes the result's.

    With `by_kind`, any float may stand for another. `in_place` says that the new code writes over
    an operand, which would hide that a long double has widened the result.
    """
    arrays = arrays_in(inputs)
    found = [
        Need.DTYPE_KIND.of(path, x.dtype.kind)
        if by_kind and x.dtype.kind in "fc"
        else dtype(path, x)
        for path, x in arrays.items()
    ]
    numbers = {
        path: x.value
        for path, x in inputs.items()
        if type(x) is Plain and isinstance(x.value, int | float | np.number)
        if not _is_an_index(visit, path)
    }
    return found + _no_widening(site, visit, arrays, numbers, in_place=in_place)


def dtypes_of(site: Site, visit: Visit, tree: ast.AST, *, by_kind: bool = False) -> list[Condition]:
    """Returns `dtypes` for the inputs of one expression."""
    return dtypes(site, visit, inputs_of([visit], [tree]), by_kind=by_kind)


def _no_widening(
    site: Site, visit: Visit, arrays: dict[str, Array], numbers: dict[str, Any], *, in_place: bool
) -> list[Condition]:
    """Returns conditions that no number of Python's becomes a NumPy scalar, which may widen."""
    found = []
    unproved = {p: n for p, n in numbers.items() if not origins.is_number(site, visit, p)}
    narrow = (x for x in arrays.values() if _may_be_widened(x, in_place=in_place))
    for own in dict.fromkeys(x.dtype for x in narrow):
        first = next(path for path, x in arrays.items() if x.dtype == own)
        if weak := [p for p, n in unproved.items() if np.result_type(own, n) == own]:
            xp = site.alias(visit, arrays[first].library)
            found.append(Need.NOT_WIDENED.of(first, ", ".join(weak), xp=xp))
    if numbers and any(x.dtype == bool for x in arrays.values()):  # beside a mask, a number decides
        xp = site.alias(visit, next(iter(arrays.values())).library)
        floats = {p: n for p, n in numbers.items() if isinstance(n, float | np.floating)}
        found += [Need.NUMBER_DTYPE.of(p, str(np.result_type(n)), xp=xp) for p, n in floats.items()]
    return found


def _is_an_index(visit: Visit, path: str) -> bool:
    """Whether a variable stands only in subscripts there, and so decides no dtype."""
    trees = walk(visit.text.home[visit.statement][0])
    inside = {n for tree in trees if isinstance(tree, ast.Subscript) for n in walk(tree.slice)}
    uses = [tree for tree in trees if isinstance(tree, ast.Name) and tree.id == path]
    return bool(uses) and all(use in inside or isinstance(use.ctx, ast.Store) for use in uses)


def _may_be_widened(x: Array, *, in_place: bool) -> bool:
    is_narrow = x.dtype.name not in ("bool", "int64", "float64", "complex128")
    return is_narrow or (in_place and backend_of(x.library).has_long_doubles)


def apart(
    site: Site, visit: Visit, written: dict[str, Array], read: dict[str, Array]
) -> list[Condition]:
    """Returns conditions that no array which is written shares memory with another."""
    private = functools.cache(lambda path: is_private(site, visit, path, (written | read)[path]))
    pairs = {
        (*sorted([path, other], key=lambda p: (p not in written or len(read) < 3, p)), x.library)
        for path, x in written.items()
        for other, y in read.items()
        if other != path and x.library == y.library and not (private(path) or private(other))
    }
    return [_apart(site, visit, *pair) for pair in sorted(pairs)]


def _apart(site: Site, visit: Visit, first: str, second: str, library: str) -> Condition:
    if backend_of(library) is CUPY:
        return Need.APART_ON_GPU.of(second, first)
    return Need.APART.of(second, first, xp=site.alias(visit, library))


def may_differ(site: Site, visits: list[Visit], find: unsteady.Finder = unsteady.in_kind) -> bool:
    """Whether any run of some statements may meet other arrays than the graph shows."""
    own, unsure = {visit.statement for visit in visits}, find(site.graph)
    for first in site.visits_of(visits[0].statement) if unsure else ():
        run = [visit for visit in first.block if visit.statement in own]
        if not unsure.isdisjoint(buffers_in(list(inputs_of(run).values()))):
            return True
    return may_differ_in_callers(site, visits[0], find)


def may_differ_in_callers(site: Site, visit: Visit, find: unsteady.Finder) -> bool:
    """Whether another cell's call of a statement's function has to do with such arrays."""
    if not isinstance(owner := visit.text.scope(visit.statement), ast.FunctionDef):
        return False
    others = site.notebook.callers.graphs(site.first, owner.name, visit.text.source)
    return any(_meets(graph, owner.name, find(graph)) for graph in others)


def _meets(graph: Graph, function: str, buffers: set[Buffer]) -> bool:
    """Whether a call of the function has to do with any of these buffers."""
    nodes = (n for n in graph.nodes if getattr(n.visit.frame.tree, "name", "") == function)
    return any(x.buffer in buffers for node in nodes for x in (*node.inputs, *node.outputs))


def against_handlers(site: Site, change: Change) -> None:
    """Adds guards so that, where errors are caught, new code can fail only by its `assert`."""
    statements = set(change.statements)
    visits = [visit for visit in site.graph.visits if visit.statement in statements]
    if not (change.computes or change.guards):
        return
    if any(visit.is_hushed for visit in visits):
        raise BlockedError("errors are caught there, so a failed `assert` would go unnoticed")
    if any(not visit.handled.isdisjoint(_MISFITS) for visit in visits):
        first, inputs = change.visits[0], inputs_of(change.visits)
        change.guards = [
            *plain_types(site, first, inputs),
            *dtypes(site, first, inputs),
            *shapes(inputs),
            *change.guards,
        ]
