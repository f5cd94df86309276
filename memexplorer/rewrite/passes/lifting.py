"""Which statements a guard may go above, as far as only the graph can tell."""

import ast
import functools
from collections.abc import Iterator

from ...core.operands import Object, parse
from ..code.liveness import stores_in
from ..code.placing import Passable, attributes_in, reshapes
from ..code.text import FUNCTIONS, is_parted, is_simple, last_name, text_of, walk
from ..graph import Array, Closure, Plain, Visit, function_of
from ..interpret.mutation import RANDOM_STATE
from .change import Change
from .site import Site
from .steps import is_magic, visits_above

_COMPUTING = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Delete, ast.For)
_MOST_PASSED = 40  # statements of one block that a new guard goes above


def passable(site: Site, change: Change) -> Passable:
    """Returns what the guards of a change may go above."""
    first, inert = change.visits[0], frozenset[str]()
    if any(map(attributes_in, change.guards)):
        inert = _inert_around(site, first)
        if all(first.text.of(statement) in inert for statement in change.statements):
            new = text_of(first.text.source, change.code)  # it does what the old code did
            inert |= {new.of(statement) for statement in new.home if is_simple(statement)}
    quiet = frozenset(_quiet_above(site, first) if change.guards else ())
    return Passable(quiet, inert, _do_calls_reshape(site))


def may_reshape(site: Site, statement: ast.AST) -> bool:
    """Whether a statement may give an array another shape or dtype in place."""
    return reshapes(statement, calls=_do_calls_reshape(site))


def keeps_attributes(site: Site, visit: Visit, path: ast.Attribute) -> bool:
    """Whether a statement leaves the attributes in a path as they were."""
    names = {node.attr for node in walk(path) if isinstance(node, ast.Attribute)}
    nodes = (node for node in walk(visit.statement) if isinstance(node, ast.Attribute))
    if any(node.attr in names and not isinstance(node.ctx, ast.Load) for node in nodes):
        return False
    is_ours = bool(site.asserts.terms_of(visit.statement))
    return is_ours or (_is_inert(site, visit) and not _intercepts_attributes(site))


def _do_calls_reshape(site: Site) -> bool:
    return any(map(_has_reshaping_function, site.notebook.texts))


@functools.lru_cache(1024)
def _has_reshaping_function(text: str) -> bool:
    functions = (n for n in walk(parse(text)) if isinstance(n, (*FUNCTIONS, ast.Lambda)))
    return any(map(reshapes, functions))


def _quiet_above(site: Site, first: Visit) -> Iterator[str]:
    """Yields the code of the statements that lead up to one, as far as `_is_quiet` holds."""
    for outer in (visit for visit in first.outwards() if visit.frame is first.frame):
        for visit in reversed(visits_above(outer)[-_MOST_PASSED:]):
            if is_parted(visit.text, visit.statement, outer.statement) or not _is_quiet(
                site, visit
            ):
                break
            yield visit.text.of(visit.statement)


def _is_quiet(site: Site, visit: Visit) -> bool:
    """Whether a statement only computes, so that it changes no array's kind by any hidden way."""
    statement, look_up = visit.statement, site.look_up(visit)
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    if not (is_call or isinstance(statement, _COMPUTING)) or is_magic(statement):
        return False
    attributes = (node for node in walk(statement) if isinstance(node, ast.Attribute))
    if any(not isinstance(node.ctx, ast.Load) for node in attributes):  # such as `x.shape = n`
        return False
    if not visit.text.owns_its_lines(statement) or (changed := site.mutated([visit])) is None:
        return False
    older = changed - {RANDOM_STATE} - stores_in(statement)
    return all(type(look_up(name)) in (Array, Plain) for name in older)


def _inert_around(site: Site, first: Visit) -> frozenset[str]:
    """Returns the code of the statements in a function that a guard on an attribute may pass."""
    if _intercepts_attributes(site):
        return frozenset()
    found: dict[str, bool] = {}
    for visit in (visit for visit in site.graph.visits if visit.frame is first.frame):
        code = visit.text.of(visit.statement)
        found[code] = found.get(code, True) and _is_inert(site, visit)
    return frozenset(filter(found.get, found))


def _is_inert(site: Site, visit: Visit) -> bool:
    """Whether a statement reads and sets no attributes but those that it names."""
    statement = visit.statement
    if not isinstance(statement, _COMPUTING) or visit.inner or is_magic(statement):
        return False
    stores = (n for n in walk(statement) if not isinstance(getattr(n, "ctx", ast.Load()), ast.Load))
    for store in (n for n in stores if isinstance(n, ast.Subscript | ast.Attribute)):
        wanted = Array if isinstance(store, ast.Subscript) else Object
        if type(visit.values.get(store.value)) is not wanted:
            return False
    if _calls_own_code(visit):
        return False
    nodes = (node for node in site.nodes([visit]) if not node.is_fused)
    return all(n.op != "opaque" and n.is_direct and n.visit.frame is visit.frame for n in nodes)


def _calls_own_code(visit: Visit) -> bool:
    """Whether a statement calls one of the user's functions, other than a fused kernel."""
    calls = (tree for tree in visit.values if isinstance(tree, ast.Call))
    callees = (function_of(visit.values.get(call.func)) for call in calls)
    return any(type(f) is Object or (type(f) is Closure and not f.is_fused) for f in callees)


def _intercepts_attributes(site: Site) -> bool:
    """Whether reading or setting an attribute may run some of the user's code."""
    return any(map(_has_accessors, site.notebook.texts))


@functools.lru_cache(1024)
def _has_accessors(text: str) -> bool:
    names = (n.name if isinstance(n, FUNCTIONS) else last_name(n) for n in walk(parse(text)))
    return any(n.endswith(("property", "attr__", "attribute__", "get__", "set__")) for n in names)
