"""The conditions that new code was written for, as the terms of its `assert`."""

import ast
import builtins
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...core.operands import Library, Object
from ..code.assertion import OVERLAP
from ..code.emit import BlockedError, piece
from ..code.liveness import local_names, mentions, writes
from ..code.text import assigned_name, is_path, is_simple, walk
from ..graph import Activation, Array, Closure, Node, Plain, Visit, parts
from .change import Change
from .site import Site, with_inner

_BUSY = (ast.Call, ast.NamedExpr, ast.Slice)
_MISFITS = ("ValueError", "TypeError", "IndexError", "LookupError")


def inputs_of(visits: list[Visit], within: Iterable[ast.AST] | None = None) -> dict[str, Any]:
    """The arrays and numbers that some statements take from variables that were set before them."""
    found: dict[str, Any] = {}
    written: set[str] = set()
    wanted = None if within is None else {node for tree in within for node in walk(tree)}
    for visit in visits:
        for each in with_inner(visit):
            inner = {n for t in walk(each.statement) if hasattr(t, "generators") for n in writes(t)}
            for tree, value in each.values.items():
                node = each.nodes.get(tree)
                is_loaded = type(value) is Array and node and node.op == "load"
                if not (is_loaded or type(value) is Plain) or not _is_a_place(tree):
                    continue
                is_earlier = not mentions(tree) & (written | inner) and not _is_derived(each, tree)
                if is_earlier and (wanted is None or tree in wanted):
                    found.setdefault(piece(visit.text, tree), value)
            if is_simple(each.statement) and not isinstance(each.statement, ast.AugAssign):
                written |= writes(each.statement)
            elif isinstance(each.statement, ast.For):
                written |= writes(each.statement.target)
    return found


def _is_a_place(tree: ast.AST) -> bool:
    """Whether it is a path, in which a key may be any expression that calls nothing."""
    if isinstance(tree, ast.Subscript) and any(isinstance(n, _BUSY) for n in walk(tree.slice)):
        return False
    is_part = isinstance(tree, ast.Attribute | ast.Subscript)
    return _is_a_place(tree.value) if is_part else isinstance(tree, ast.Name)  # type: ignore[attr-defined]


def _is_derived(visit: Visit, tree: ast.AST) -> bool:
    """Whether it is `np.pi`, `x.shape[0]` or the like, which is no variable of its own."""
    while isinstance(tree, ast.Attribute | ast.Subscript):
        if type(visit.values.get(tree := tree.value)) in (Array, Library, Plain):
            return True
    return False


def are_leaves_named(visit: Visit, trees: Sequence[ast.AST]) -> bool:
    """Whether an `assert` above them can reach all that they are computed from.

    It cannot reach `weights[i]` in a comprehension, or what one of the user's functions gives.
    """
    inputs = inputs_of([visit], trees)
    found = [node for tree in trees for node in walk(tree)]
    owners = {node.value for node in found if isinstance(node, ast.Subscript | ast.Attribute)}
    for part in found:
        value = visit.values.get(part)
        if isinstance(part, ast.Call) and not _is_a_row(visit, part):
            return False
        if not isinstance(part, ast.Name | ast.Subscript | ast.Attribute) or _is_derived(
            visit, part
        ):
            continue
        is_counter = isinstance(part, ast.Name) and type(getattr(value, "value", None)) is int
        is_packed = part not in owners and any(type(x) is Array for x in parts(value))
        is_leaf = type(value) is Array or is_packed or (type(value) is Plain and not is_counter)
        if is_leaf and piece(visit.text, part) not in inputs:
            return False
    return True


def _is_a_row(visit: Visit, call: ast.Call) -> bool:
    """Whether it calls a library's function that we know, or a kernel."""
    callee, node = visit.values.get(call.func), visit.nodes.get(call)
    is_known = type(callee) in (Library, Plain) or type(getattr(callee, "owner", None)) is Array
    return (is_known or getattr(callee, "is_fused", False)) and not (node and node.op == "opaque")


def arrays_in(inputs: dict[str, Any]) -> dict[str, Array]:
    return {path: x for path, x in inputs.items() if type(x) is Array and x.ndim}


def _sources(site: Site, visit: Visit, inputs: dict[str, Any]) -> dict[str, Any]:
    """An array that this code has made has the type and dtype that its own inputs give it."""
    found: dict[str, Any] = {}
    for path, x in inputs.items():
        given = _made_from(site, visit, path, x) if type(x) is Array else None
        found |= {path: x} if given is None else _sources(site, visit, given)
    return found


def _made_from(site: Site, visit: Visit, path: str, x: Array) -> dict[str, Any] | None:
    """The few variables that a variable's array always comes from, if they are still the same."""
    if not site.is_private(visit, path, x):
        return None
    maker = next(
        t
        for t in site.profile.graph.nodes[x.buffer.born].visit.outwards()
        if t.frame is visit.frame
    )
    binders = [s for s in visit.text.home if assigned_name(s) == path]
    scope = visit.text.scope(visit.statement)
    if [s for s in binders if visit.text.scope(s) is scope] != [maker.statement]:
        return None
    steps = (node for node in site.nodes([maker]) if node.op != "kernel" and not node.is_fused)
    if any(node.visit is not maker or node.op == "opaque" for node in steps):
        return None
    given = inputs_of([maker])
    is_computed = any(node.numbers for node in site.nodes([maker]))
    if not are_leaves_named(maker, [maker.statement]) or (
        given and is_computed and not arrays_in(given)
    ):
        return None
    for name, value in given.items():
        now = visit.before.get(name, visit.frame.globals.get(name))
        is_number = type(value) is Plain and isinstance(value.value, int | float) and now is value
        is_same = type(value) is type(now) is Array and now.buffer is value.buffer
        if name == path or not (is_number or is_same):
            return None
    return given if len(arrays_in(given)) <= 2 else None


def plain_types(site: Site, visit: Visit, inputs: dict[str, Any]) -> list[str]:
    """A Series or a masked array passes for one of NumPy's. CuPy refuses both by itself."""
    arrays = arrays_in(_sources(site, visit, inputs))
    if arrays := {path: x for path, x in arrays.items() if x.library == "numpy"}:
        site.need_builtins(visit, "type")
    return [f"type({path}) is {site.alias(visit, 'numpy')}.ndarray" for path in arrays]


def ranks(inputs: dict[str, Any]) -> list[str]:
    return [f"{path}.ndim == {x.ndim}" for path, x in arrays_in(inputs).items()]


def scalars(site: Site, visit: Visit, inputs: dict[str, Any]) -> list[str]:
    """A number that is computed with must not give way to an array, which would broadcast."""
    visits = visit.block[visit.block.index(visit) :]
    used = {x for n in site.nodes(visits) for x in (*n.numbers, *n.settings) if _is_a_number(x, n)}
    trees = (  # the expressions that give such numbers, and the calls that may
        tree
        for each in visits
        for tree, x in each.values.items()
        if (type(x) is Plain and x in used)
        or type(each.values.get(getattr(tree, "func", None))) in (Closure, Object)
    )
    terms = {piece(visit.text, n) for tree in trees for n in walk(tree) if _is_a_place(n)}  # type: ignore[arg-type]
    library = next((x.library for x in arrays_in(inputs).values()), None)
    paths = [
        path
        for path, x in inputs.items()
        if (type(x) is Array and not x.ndim)
        or isinstance(getattr(x, "value", None), float | complex | np.inexact)
        or (
            isinstance(getattr(x, "value", None), int | np.integer) and (x in used or path in terms)
        )
    ]
    paths = [path for path in paths if library and not _is_a_counter(visit, path)]
    xp = site.alias(visit, str(library)) if paths else ""
    indexes = {x for node in site.nodes(visits) if node.op == "view" for x in node.numbers}
    whole = [p for p in paths if inputs[p] in indexes and type(inputs[p].value) is int]
    found = [f"type({p}) is int" if p in whole else f"{xp}.ndim({p}) == 0" for p in paths]
    if all(x.dtype.kind in "biu" for x in arrays_in(inputs).values()):  # a whole number may wrap
        floats = (p for p in paths if isinstance(getattr(inputs[p], "value", 0), float))
        found += [f'{xp}.result_type({path}).kind == "f"' for path in floats]
    return found


def _is_a_number(x: Plain, node: Node) -> bool:
    """A setting such as a percentile may also be a list, which gives the result another axis."""
    is_level = node.op.endswith(("percentile", "quantile")) or isinstance(x.value, float)
    return x in node.numbers or (is_level and isinstance(x.value, int | float))


def of_callees(site: Site, visits: list[Visit]) -> dict[str, Any]:
    """The arrays and numbers that the functions which these call take from the top level."""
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
    """The arrays that called functions take from where no `assert` in a frame reaches."""
    loads = (n for n in nodes if n.op == "load" and n.visit.frame is not frame)
    return [
        node.outputs[0]
        for node in loads
        if node.outputs[0].buffer.born < nodes[0].time
        and getattr(node.tree, "id", "") not in {*node.visit.frame.locals, *frame.globals}
    ]


def _is_a_counter(visit: Visit, path: str) -> bool:
    loops = (t for t in visit.outwards() if t.frame is visit.frame)
    return any(
        isinstance(loop := t.statement, ast.For)
        and ast.unparse(loop.target) == path
        and type(getattr(t.values.get(loop.iter), "value", None)) is range
        for t in loops
    )


def of_respelling(site: Site, visit: Visit, tree: ast.AST, code: str) -> list[str]:
    """What any other spelling of an expression may rely on, whatever its rule states.

    The operands keep their types, their ranks and their axes of length 1. An option such as `axis`
    keeps its value, and so does a variable that the new code leaves out.
    """
    inputs = inputs_of([visit], [tree])
    found = [*plain_types(site, visit, inputs), *ranks(inputs), *scalars(site, visit, inputs)]
    for path, x in arrays_in(inputs).items():
        found += [f"{path}.shape[{axis}] == 1" for axis, n in enumerate(x.shape) if n == 1]
    kept = {ast.unparse(part) for part in walk(ast.parse(code)) if is_path(part)}
    nodes = site.profile.graph.nodes[slice(*visit.times[tree])]
    options = {
        x for node in nodes for x in node.settings if type(x.value) in (int, bool, type(None))
    }
    for path, x in inputs.items():
        if type(x) is Plain and (x in options or ast.unparse(ast.parse(path)) not in kept):
            if not x.is_known or type(x.value) not in (int, bool, str, type(None)):
                raise BlockedError(f"`{path}` may have another value")
            found.append(f"{path} {'is' if x.value is None else '=='} {x.value!r}")
    return found


def options(site: Site, visit: Visit, inputs: dict[str, Any]) -> list[str]:
    """A variable that holds no number must keep its value, since it may decide a dtype."""
    found, library = [], next((x.library for x in arrays_in(inputs).values()), "numpy")
    for path, x in inputs.items():
        if type(x) is not Plain or path in vars(builtins):
            continue
        if x.value is None or type(x.value) is str:
            found.append(f"{path} is None" if x.value is None else f"{path} == {x.value!r}")
        elif isinstance(x.value, type | np.dtype):
            found.append(f'{site.alias(visit, library)}.dtype({path}) == "{np.dtype(x.value)}"')
    return found


def in_c_order(inputs: dict[str, Any]) -> list[str]:
    """NumPy lays a result out as its operands are, where new code gives C order."""
    arrays = {p: x for p, x in arrays_in(inputs).items() if x.library == "numpy" and x.ndim > 1}
    pairs = ((path, axis) for path, x in arrays.items() for axis in range(x.ndim - 1))
    return [f"{path}.strides[{axis}] >= {path}.strides[{axis + 1}]" for path, axis in pairs]


def dtypes(
    site: Site,
    visit: Visit,
    inputs: dict[str, Any],
    *,
    by_kind: bool = False,
    in_place: bool = False,
) -> list[str]:
    """With `by_kind`, any float may stand for another. A NumPy scalar would widen a narrow one.

    A long double widens any of NumPy's arrays, which a step `in_place` would hide.
    """
    inputs = _sources(site, visit, inputs)
    arrays = arrays_in(inputs)
    found = [
        f'{path}.dtype.kind == "{x.dtype.kind}"'
        if by_kind and x.dtype.kind in "fc"
        else f'{path}.dtype == "{x.dtype}"'
        for path, x in arrays.items()
    ]
    numbers = [
        path
        for path, x in inputs.items()
        if type(x) is Plain and isinstance(x.value, int | float | np.number)
        if not _is_an_index(visit, path)
    ]
    narrow = (x for x in arrays.values() if _is_narrow(x) or (in_place and x.library == "numpy"))
    for dtype in dict.fromkeys(x.dtype for x in narrow):
        first = next(path for path, x in arrays.items() if x.dtype == dtype)
        if weak := [p for p in numbers if np.result_type(dtype, inputs[p].value) == dtype]:
            xp = site.alias(visit, arrays[first].library)
            found.append(f"{xp}.result_type({', '.join([first, *weak])}) == {first}.dtype")
    if arrays and numbers and any(x.dtype == bool for x in arrays.values()):  # a number decides
        xp = site.alias(visit, next(iter(arrays.values())).library)
        floats = (path for path in numbers if isinstance(inputs[path].value, float | np.floating))
        found += [f'{xp}.result_type({p}) == "{np.result_type(inputs[p].value)}"' for p in floats]
    return found


def _is_an_index(visit: Visit, path: str) -> bool:
    """Whether a variable stands only in subscripts there, and so decides no dtype."""
    trees = walk(visit.text.home[visit.statement][0])
    inside = {n for tree in trees if isinstance(tree, ast.Subscript) for n in walk(tree.slice)}
    uses = [tree for tree in trees if isinstance(tree, ast.Name) and tree.id == path]
    return bool(uses) and all(use in inside or isinstance(use.ctx, ast.Store) for use in uses)


def _is_narrow(x: Array) -> bool:
    return x.dtype.name not in ("bool", "int64", "float64", "complex128")


def apart(site: Site, visit: Visit, written: dict[str, Array], read: dict[str, Array]) -> list[str]:
    """That no array which is written shares memory with another."""
    private = functools.cache(lambda path: site.is_private(visit, path, (written | read)[path]))
    pairs = {
        (*sorted([path, other], key=lambda p: (p not in written or len(read) < 3, p)), x.library)
        for path, x in written.items()
        for other, y in read.items()
        if other != path and x.library == y.library and not (private(path) or private(other))
    }
    return [f"not {_overlap(site, visit, lib)}({a}, {b})" for a, b, lib in sorted(pairs)]


def _overlap(site: Site, visit: Visit, library: str) -> str:
    return OVERLAP if library == "cupy" else f"{site.alias(visit, library)}.may_share_memory"


def against_handlers(site: Site, change: Change) -> None:
    """Where errors are caught, new code may fail on other arrays only by its `assert`."""
    statements = set(change.statements)
    visits = [visit for visit in site.profile.graph.visits if visit.statement in statements]
    if not (change.computes or change.guards):
        return
    if any(visit.is_hushed for visit in visits):
        raise BlockedError("an error there is caught, so a rewrite could not fail aloud")
    if any(not visit.handled.isdisjoint(_MISFITS) for visit in visits):
        first, inputs = change.visits[0], inputs_of(change.visits)
        shapes = [f"{path}.shape == {x.shape}" for path, x in arrays_in(inputs).items()]
        change.guards = [
            *plain_types(site, first, inputs),
            *dtypes(site, first, inputs),
            *shapes,
            *change.guards,
        ]
