"""Spells the same mathematics with smaller intermediates.

Before:
    y = alpha * A @ v

After:
    y = A @ (alpha * v)
"""

import ast
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...code.conditions import Condition, Need
from ...code.emit import BlockedError, operand, piece
from ...code.liveness import mentions
from ...graph import Array, Node, Plain, Visit
from ...ops.backends import CUPY, backend_of
from ...ops.table import MATMULS
from .. import guards
from ..change import Change
from ..site import Site
from ..spelling import Spelling, spelt
from ..steps import arguments, direct_steps, factors, is_matmul, is_pure, op_of, operands
from . import diagonals, grids
from .contraction import contract

_OUTER = {"outer": "*", "multiply.outer": "*", "add.outer": "+", "subtract.outer": "-"}


def changes(site: Site) -> Iterator[Change]:
    for visit in site.making_visits():
        steps = direct_steps(visit)
        for tree, node in steps:
            yield from site.each_of(_ON_DIAGONALS.get(node.op, ()), visit, tree)
        if not all(node.writes or is_pure(node, visit.start) for node in site.nodes([visit])):
            continue
        for tree, node in steps:
            for rule in _RULES.get(node.op, ()):
                with site.trying():
                    if found := rule(site, visit, tree, node):
                        change = spelt("algebra", site, visit, tree, found)
                        if rule in (grids.meshgrid, grids.mgrid) and site.is_top_level(visit):
                            grids.delete_the_views(site, visit, change)
                        yield change


def _is_number(value: Any) -> bool:
    return type(value) is not Array or not value.ndim


def _need_range(x: Array, scale: Any, code: str) -> None:
    """Raises for an extreme scale, or any in half precision, as it may keep a product in range."""
    is_known = type(scale) is Plain and scale.is_known
    if not (is_known and 1e-12 <= abs(scale.value) <= 1e12 and np.finfo(x.dtype).bits >= 32):
        raise BlockedError(f"without `{code}`, the product might overflow")


def _moderate(visit: Visit, scale: ast.expr) -> list[Condition]:
    """Returns guards that a scale leaves ordinary numbers within single precision's range."""
    code = piece(visit.text, scale)
    if not 1e-6 <= abs(visit.values[scale].value) <= 1e6:
        raise BlockedError(f"with `{code}`, the other operand might leave its range")
    return [Need.NOT_TINY.of(code), Need.NOT_HUGE.of(code)] if mentions(scale) else []


def _scale_afterwards(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells `(alpha * A) @ v` so that the product, or `v`, is scaled in place of `A`."""
    text = visit.text
    for scaled in factors(visit, tree):
        if op_of(visit, scaled) not in ("multiply", "divide") or not isinstance(scaled, ast.BinOp):
            continue
        is_leading = _is_number(visit.values[scaled.left])
        number, matrix = (scaled.left, scaled.right) if is_leading else (scaled.right, scaled.left)
        x, is_divided = visit.values[matrix], isinstance(scaled.op, ast.Div)
        if type(x) is not Array or not _is_number(visit.values[number]):
            continue
        is_plain = x.dtype == visit.values[scaled].dtype and x.dtype.kind in "fc"
        if not is_plain or (is_divided and is_leading) or x.size < 2 * node.outputs[0].size:
            continue
        _need_range(x, visit.values[number], piece(text, number))
        unscaled = text.rename(scaled, operand(piece(text, matrix)))
        product = operand(piece(text, tree, [unscaled]))
        factor = piece(text, number)
        if is_divided or not isinstance(getattr(number, "op", None), ast.Mult | ast.USub):
            factor = operand(factor)
        terms = guards.dtypes_of(site, visit, scaled)
        form, target = f"{{}} / {factor}" if is_divided else f"{factor} * {{}}", "the product"
        code = form.replace("{}", product)
        if np.finfo(x.dtype).bits < 64:  # a product that has not been scaled might overflow
            other = next(each for each in factors(visit, tree) if each is not scaled)
            if visit.values[other].dtype != x.dtype or 2 * visit.values[other].size > x.size:
                continue
            target = f"`{piece(text, other)}`"
            moved = text.rename(other, f"({form.replace('{}', operand(piece(text, other)))})")
            code = piece(text, tree, [unscaled, moved])
            terms = [*guards.dtypes_of(site, visit, tree), *_moderate(visit, number)]
        return Spelling(code, f"Scale {target}, not `{piece(text, matrix)}`.", terms, rounds=True)
    return None


def _reassociate(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells `(A @ B) @ v` as `A @ (B @ v)`, or the reverse, if that makes less."""
    left, right = factors(visit, tree)
    for inner in (left, right):
        if not is_matmul(visit, inner):
            continue
        is_left = inner is left
        trees = [*factors(visit, inner), right] if is_left else [left, *factors(visit, inner)]
        a, b, c = (visit.values[part] for part in trees)
        is_alike = a.dtype == b.dtype == c.dtype and a.dtype.kind in "fc"
        if not is_alike or b.ndim != 2 or max(a.ndim, c.ndim) > 2:
            continue
        if np.finfo(a.dtype).bits < 64:
            raise BlockedError("in the other order, a product might overflow")
        other = b.shape[0] * c.size // b.shape[1] if is_left else a.size // b.shape[0] * b.shape[1]
        if 2 * other <= visit.values[inner].size:
            x, y, z = (operand(piece(visit.text, part)) for part in trees)
            code = f"{x} @ ({y} @ {z})" if is_left else f"({x} @ {y}) @ {z}"
            message = "Multiply the matrices in the other order."
            return Spelling(code, message, guards.dtypes_of(site, visit, tree), rounds=True)
    return None


def _diagonal(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells the trace or the diagonal of `A @ B` so that the rest is not computed."""
    given = operands(visit, tree)[0]
    if not is_matmul(visit, given) or tree.keywords or arguments(visit, tree)[1:]:
        return None
    a, b = (visit.values[part] for part in factors(visit, given))
    if a.ndim != 2 or a.shape != b.shape[::-1] or a.dtype.kind not in "fc" or a.dtype == "f2":
        return None
    left, right = (piece(visit.text, part) for part in factors(visit, given))
    xp, is_cupy = site.alias(visit, a.library), backend_of(a.library) is CUPY
    kept, axis = ("", "") if node.op == "trace" else ("i", "axis=1")
    code = f'{xp}.einsum("ij,ji->{kept}", {left}, {right})'
    if is_cupy:  # its `einsum` would copy the operands
        code = f"({operand(left)} * {operand(right)}.T).sum({axis})"
    message = "Compute only the diagonal of the product."
    terms = guards.dtypes_of(site, visit, tree)
    arrays = guards.arrays_of(visit, [tree])
    terms += [Need.NO_UNIT_AXIS.of(path) for path, x in arrays.items() if 1 not in x.shape]
    return Spelling(code, message, terms, prepares=is_cupy, rounds=True)


def _outer(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells an outer product by broadcasting, which other passes can then fuse or tile."""
    if any(x.ndim != 1 for x in node.inputs):
        return None
    a, b = (operand(piece(visit.text, part)) for part in factors(visit, tree))
    return Spelling(
        f"{a}[:, None] {_OUTER[node.op]} {b}", "Broadcast the two vectors.", [], prepares=True
    )


_ON_DIAGONALS: dict[str, list[Callable[[Site, Visit, Any], Change | None]]] = {
    "diag": [diagonals.deferred],
    **{op: [diagonals.scaled] for op in MATMULS},
    **{op: [diagonals.shifted] for op in ("add", "subtract")},
}
_Rule = Callable[[Site, Visit, Any, Node], Spelling | None]
_RULES: dict[str, tuple[_Rule, ...]] = {
    **dict.fromkeys(MATMULS, (_scale_afterwards, _reassociate)),
    **dict.fromkeys(("trace", "diag", "diagonal"), (_diagonal,)),
    **dict.fromkeys(("tile", "repeat"), (grids.spread,)),
    **dict.fromkeys(("sum", "mean"), (contract,)),
    **dict.fromkeys(_OUTER, (_outer,)),
    "meshgrid": (grids.meshgrid,),
    "mgrid": (grids.mgrid,),
}
