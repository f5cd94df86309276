"""Computes under a mask without picking elements out, which takes copies and indices.

Before:
    z[m] = z[m] * z[m] + c[m]

After:
    z[...] = cp.where(m, z * z + c, z)
"""

import ast
from collections.abc import Iterator
from numbers import Integral
from typing import Any

from ...code import emit
from ...code.conditions import Condition, Need
from ...code.emit import BlockedError, code_of, operand, piece
from ...code.text import Edit, is_path
from ...graph import Array, Plain, Visit
from ...ops.backends import CUPY, NUMPY, backend_of
from ...ops.table import OPERATORS, ROWS, is_square
from .. import guards
from ..change import Change
from ..site import Site
from ..steps import arguments, is_conditional, is_plain_map, is_pure, operands, value_of
from . import positions


def changes(site: Site) -> Iterator[Change]:
    for visit in site.making_visits():
        for tree, node in list(visit.nodes.items()):
            is_masked = node.op == "scatter" or node.combine in ("sum", "mean")
            with site.trying():
                if node.op in ("nonzero", "flatnonzero") and node.is_direct:
                    yield positions.change(site, visit, tree)
                if is_masked and node.is_direct and not is_conditional(visit.statement, tree):
                    yield (_assignment if node.op == "scatter" else _reduction)(site, visit, tree)


def _is_quiet(op: str, x: Array) -> bool:
    """Whether a step gives no warning for the elements that the mask used to leave out."""
    if not backend_of(x.library).warns or ROWS[op].never_warns:
        return True
    return ROWS[op].warns_only_on_floats and x.dtype.kind in "iu"


def _mask_of(visit: Visit, tree: Any) -> ast.expr:
    """Returns the `m` of `x[m]`, and raises unless it is a mask of the same shape."""
    x, mask = (visit.values.get(getattr(tree, part, None)) for part in ("value", "slice"))
    if not isinstance(tree, ast.Subscript) or type(x) is not Array or type(mask) is not Array:
        raise BlockedError
    if mask.dtype != bool or mask.shape != x.shape:
        raise BlockedError
    return tree.slice


def _unmasked(visit: Visit, tree: ast.expr, mask: str) -> list[Edit]:
    """Returns the edits that take the mask off each array in an elementwise expression."""
    value, node = visit.values.get(tree), visit.nodes.get(tree)
    if type(value) is Plain or (type(value) is Array and not value.ndim):
        return []
    if node and is_plain_map(node):
        if not _is_quiet("square" if is_square(node) else node.op, node.outputs[0]):
            raise BlockedError
        return [edit for part in operands(visit, tree) for edit in _unmasked(visit, part, mask)]
    if ast.dump(_mask_of(visit, tree)) != mask:
        raise BlockedError
    return [visit.text.replace(tree, operand(piece(visit.text, tree.value)))]  # type: ignore[attr-defined]


def _guards(site: Site, visit: Visit, trees: list[ast.expr]) -> list[Condition]:
    inputs = guards.inputs_of([visit], trees)
    arrays = guards.arrays_in(inputs)
    if len({x.shape for x in arrays.values()}) != 1 or not guards.are_leaves_named(visit, trees):
        raise BlockedError
    first, *others = arrays
    shapes = [Need.SAME_SHAPE.of(path, first) for path in others]
    return [
        *guards.plain_types(site, visit, inputs),
        *guards.dtypes(site, visit, arrays, by_kind=True),
        *shapes,
        *guards.options(site, visit, inputs),
        *guards.scalars(site, visit, inputs),
    ]


def _assignment(site: Site, visit: Visit, target: Any) -> Change:
    text, mask = visit.text, _mask_of(visit, target)
    statement: Any = visit.statement
    x, value = visit.values[target.value], visit.values[statement.value]
    is_plain = all(n.writes is x or is_pure(n, visit.start) for n in site.nodes([visit]))
    if not is_plain or not is_path(target.value) or getattr(statement, "targets", [])[1:]:
        raise BlockedError
    xp, name, room = site.alias(visit, x.library), piece(text, target.value), site.room(visit)
    new = piece(text, statement.value, _unmasked(visit, statement.value, ast.dump(mask)))
    if isinstance(statement, ast.AugAssign):
        op, sign = OPERATORS[type(statement.op)]
        if not sign or not _is_quiet(op, x):
            raise BlockedError
        new, value = f"{name} {sign} {operand(new)}", visit.nodes[statement].outputs[0]
    if type(value) is Plain and backend_of(x.library) is CUPY:
        code = emit.call(f"{xp}.copyto", [name, new, f"where={piece(text, mask)}"], room)
    elif type(value) is Array and value.dtype == x.dtype:
        code = emit.call(f"{name}[...] = {xp}.where", [piece(text, mask), new, name], room)
    else:
        raise BlockedError
    code = emit.with_comments(code, emit.comments_in(text, statement))
    message = f"Update `{name}` without picking elements out."
    terms, inputs = _guards(site, visit, [statement]), guards.inputs_of([visit], [statement.value])
    if type(value) is Array and x.dtype.kind in "biu":  # as floats, large ones would be rounded
        numbers = [p for p, n in inputs.items() if isinstance(getattr(n, "value", 0), Integral)]
        numbers = [p for p in numbers if not getattr(inputs[p], "ndim", 0)]
        terms += [Need.NOT_WIDENED.of(name, p, xp=xp) for p in numbers]
    return Change("masks", message, [visit], code, terms, prepares=True)


def _reduction(site: Site, visit: Visit, call: Any) -> Change:
    text, node = visit.text, visit.nodes[call]
    if node.op not in ("sum", "mean") or call.keywords or arguments(visit, call)[1:]:
        raise BlockedError
    picked: Any = operands(visit, call)[0]
    mask, x = piece(text, _mask_of(visit, picked)), node.inputs[0]
    xp, data = site.alias(visit, x.library), piece(text, picked.value)
    has_where = backend_of(x.library) is NUMPY  # it then adds in a row, which needs doubles
    if x.dtype.kind != "f" or x.dtype.itemsize < (8 if has_where else 4):
        raise BlockedError
    if has_where:
        code = f"{xp}.{node.op}({data}, where={mask})"
    elif node.op == "sum":
        code = f"{xp}.where({mask}, {data}, 0).sum()"
    else:
        code = f"{xp}.where({mask}, {data}, 0).sum() / int({xp}.count_nonzero({mask}))"
        code = code if call is value_of(visit.statement) else f"({code})"
    terms = _guards(site, visit, [picked])
    terms += guards.dtypes_of(site, visit, picked.value)
    edited = code_of(text, [visit.statement], [text.replace(call, code)])
    message = f"Take the {node.op} of `{data}` without picking elements out."
    return Change(
        "masks", message, [visit], edited, terms, prepares=True, reorders=True, rounds=[node]
    )
