"""The rule that indexes with a mask, in place of the positions that `where` or `nonzero` finds."""

import ast
from typing import Any

from ...code.conditions import Condition
from ...code.emit import BlockedError, code_of, operand, piece
from ...code.liveness import stores_in
from ...code.text import Edit
from ...graph import Array, Plain, Visit, parts
from .. import guards
from ..change import Change
from ..ownership import gives_new, owns
from ..site import Site
from ..steps import arguments, elements, parent_of
from ..uses import Occurrences

_MESSAGE = "Index with the mask itself, and not with the positions where it is true."


def change(site: Site, visit: Visit, call: Any) -> Change:
    """Respells one call that finds positions, and each use of them."""
    (tested,), statement = arguments(visit, call), visit.statement
    x, found = visit.values[tested], call
    is_vector = visit.nodes[call].op == "flatnonzero"
    match parent_of(statement, call):
        case ast.Subscript(whole, ast.Constant(0)) as first if whole is call and not is_vector:
            found, is_vector = first, True
    if is_vector and x.ndim != 1:
        raise BlockedError
    guards.need_named_leaves(visit, [tested])
    match parent_of(statement, found):
        case ast.Subscript(indexed, index) if index is found:
            _need_a_fit(visit.values[indexed], 0, x)
            code = _new_mask(site, visit, tested)
            is_apart = x.dtype == bool and visit.values[indexed].dtype != bool
            if is_apart and _only_computes(site, visit):
                code = piece(visit.text, tested)  # nothing can write it while it is in use
            code = code_of(visit.text, [statement], [visit.text.replace(found, code)])
            made = Change("masks", _MESSAGE, [visit], code)
            made.guards = _guards(site, [visit], tested, [indexed], is_vector=is_vector)
        case ast.Assign([target]) if all(isinstance(t, ast.Name) for t in elements(target)):
            made = _named(site, visit, tested, is_vector=is_vector)
        case _:
            raise BlockedError
    made.prepares = made.needs_lengths = True
    return made


def _only_computes(site: Site, visit: Visit) -> bool:
    return all(node.visit is visit and node.op != "opaque" for node in site.nodes([visit]))


def _named(site: Site, visit: Visit, tested: ast.expr, *, is_vector: bool) -> Change:
    """Respells `i, j = where(m)` or `found = where(m)`, where they are used only as an index."""
    statement: Any = visit.statement
    text, x, (target,) = visit.text, visit.values[tested], statement.targets
    names, is_one = [name.id for name in elements(target)], isinstance(target, ast.Name)
    uses = Occurrences(site, visit, names)
    if uses.is_a_result or len(set(names)) < len(names) or (is_vector and not is_one):
        raise BlockedError
    if _stays(site, uses, tested):
        mask, leftovers = piece(text, tested), []
        first = Edit(text.start(statement), text.start(uses.statements[1]), "")
        gap = text.between(text.end(statement), first.end).strip()
        first = first._replace(text=gap and f"{gap}\n{text.indent(statement)}")  # its comments
    else:
        mask = names[0] if is_one else site.namer(visit)("mask picked")
        first = text.replace(statement, f"{mask} = {_new_mask(site, visit, tested)}")
        leftovers = [mask]
    groups = [_group(uses, use, names) for use in uses.found if use.id == names[0]]
    if len(groups) * len(names) != len(uses.found):
        raise BlockedError
    indexed = [_indexed(uses, group, x, is_whole=is_one and not is_vector) for group in groups]
    edits = [Edit(text.start(group[0]), text.end(group[-1]), mask) for group in groups]
    made = Change("masks", _MESSAGE, uses.visits, uses.code([first, *edits], *leftovers))
    made.guards = _guards(site, uses.visits, tested, indexed, is_vector=is_vector)
    made.removes = set(names) if site.is_top_level(visit) else set()
    return made


def _stays(site: Site, uses: Occurrences, tested: ast.expr) -> bool:
    """Whether the mask is a variable that is sure to be the same at each use of the positions."""
    visit = uses.visits[0]
    if not isinstance(tested, ast.Name) or visit.values[tested].dtype != bool:
        return False
    name, changed = tested.id, site.mutated(uses.visits)
    if changed is None or name in changed.union(*map(stores_in, uses.statements)):
        return False
    is_alone = owns(site, visit, name) and all(site.is_unshared(t, name) for t in uses.visits[1:])
    return is_alone or not changed


def _new_mask(site: Site, visit: Visit, tested: ast.expr) -> str:
    """Returns code for a mask that nothing else refers to."""
    code = piece(visit.text, tested)
    is_a_mask = visit.values[tested].dtype == bool and gives_new(site, visit, tested)
    return code if is_a_mask else f"{operand(code)}.astype(bool)"


def _group(uses: Occurrences, first: ast.Name, names: list[str]) -> list[ast.expr]:
    """Returns the `i, j` of `x[..., i, j]`, and raises unless all stand there in their order."""
    parent = uses.parent(first)
    items: list[ast.expr] = parent.elts if isinstance(parent, ast.Tuple) else [first]
    group = items[items.index(first) :][: len(names)]
    if [getattr(item, "id", "") for item in group] != names:
        raise BlockedError
    return group


def _indexed(uses: Occurrences, group: list[ast.expr], mask: Array, *, is_whole: bool) -> ast.expr:
    """Returns the array that some positions index. A tuple of them has to be the whole index."""
    index = uses.parent(group[0]) if isinstance(uses.parent(group[0]), ast.Tuple) else group[0]
    subscript, items = uses.parent(index), elements(index)
    if getattr(subscript, "slice", None) is not index or (is_whole and index is not group[0]):
        raise BlockedError
    axis = items.index(group[0])
    others = [x for item in items if item not in group for x in parts(uses.values(item))[1:]]
    are_slices = all(isinstance(item, ast.Slice) for item in items[:axis])
    if not are_slices or any(type(x) not in (Plain, slice) for x in others):
        raise BlockedError
    for x in uses.values(subscript.value):
        _need_a_fit(x, axis, mask)
    array: ast.expr = subscript.value
    return array


def _need_a_fit(x: Any, axis: int, mask: Array) -> None:
    """Raises unless a mask covers an array from one axis on. Positions also suit a larger array."""
    is_alike = type(x) is Array and x.library == mask.library
    if not is_alike or x.shape[axis : axis + mask.ndim] != mask.shape:
        raise BlockedError


def _guards(
    site: Site, visits: list[Visit], tested: ast.expr, indexed: list[ast.expr], *, is_vector: bool
) -> list[Condition]:
    """Returns the conditions for a mask to act as its positions do. One of a wrong shape raises."""
    first, own = visits[0], guards.inputs_of(visits[:1], [tested])
    may_be_labels = first.values[tested].ndim == 1  # as they are for a Series
    typed = guards.inputs_of(visits, [tested, *indexed]) if may_be_labels else own
    found = guards.plain_types(site, first, typed)
    if first.values[tested].dtype == bool and not _is_a_test(tested):
        found += guards.dtypes(site, first, own, by_kind=True)
    return found + guards.ranks(own) if is_vector else found


def _is_a_test(tree: ast.expr) -> bool:
    """Whether an expression gives booleans whatever its operands."""
    match tree:
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr() | ast.BitXor(), right):
            return _is_a_test(left) and _is_a_test(right)
        case ast.UnaryOp(ast.Invert(), inner):
            return _is_a_test(inner)
    return isinstance(tree, ast.Compare)
