"""Spells the same mathematics with smaller intermediates.

Before:
    y = alpha * A @ v

After:
    y = A @ (alpha * v)
"""

import ast
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...code.emit import BlockedError, operand, piece
from ...code.liveness import mentions
from ...graph import Array, Axes, Node, Plain, Visit
from .. import guards
from ..change import Change
from ..site import Site
from ..spelling import Spelling, spelt
from ..steps import arguments, direct_steps, elements, is_pure, operands, passed_to
from . import grids

_OUTER = {"outer": "*", "multiply.outer": "*", "add.outer": "+", "subtract.outer": "-"}
_LONGEST_SUM = 1 << 14  # in single precision, a product drifts where `sum` adds pairwise
_LETTERS = "ijklmnopqrstuvwxyzabcdefgh"


def changes(site: Site) -> Iterator[Change]:
    for visit in site.making_visits():
        if not all(node.writes or is_pure(node, visit.start) for node in site.nodes([visit])):
            continue
        steps = direct_steps(visit)
        for tree, node in steps:
            for rule in _RULES.get(node.op, ()):
                with site.trying():
                    if found := rule(site, visit, tree, node):
                        change = spelt("algebra", site, visit, tree, found)
                        if node.op in ("meshgrid", "mgrid") and site.is_top_level(visit):
                            grids.delete_the_views(site, visit, change)
                        yield change


def _factors(visit: Visit, tree: Any) -> list[ast.expr]:
    """The two operands of a product, however it is spelt."""
    if isinstance(tree, ast.BinOp):
        return [tree.left, tree.right]
    if len(found := arguments(visit, tree)) != 2 or tree.keywords:
        raise BlockedError
    return found


def _op(visit: Visit, tree: ast.AST) -> str:
    node = visit.nodes.get(tree)
    return node.op if node and node.is_direct and not node.writes else ""


def _exactly(site: Site, visit: Visit, tree: ast.AST, *, by_kind: bool = True) -> list[str]:
    return guards.dtypes(site, visit, guards.inputs_of([visit], [tree]), by_kind=by_kind)


def _is_number(value: Any) -> bool:
    return type(value) is not Array or not value.ndim


def _need_range(x: Array, scale: Any, code: str) -> None:
    """An extreme scale is there to keep a product in range, as is any in half precision."""
    is_known = type(scale) is Plain and scale.is_known
    if not (is_known and 1e-12 <= abs(scale.value) <= 1e12 and np.finfo(x.dtype).bits >= 32):
        raise BlockedError(f"without `{code}`, the product might overflow")


def _moderate(visit: Visit, scale: ast.expr) -> list[str]:
    """That a scale leaves any ordinary number within the range of single precision."""
    code = piece(visit.text, scale)
    if not 1e-6 <= abs(visit.values[scale].value) <= 1e6:
        raise BlockedError(f"with `{code}`, the other operand might leave its range")
    return [f"abs({code}) >= 1e-6", f"abs({code}) <= 1e6"] if mentions(scale) else []


def _scale_afterwards(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    text = visit.text
    for scaled in _factors(visit, tree):
        if _op(visit, scaled) not in ("multiply", "divide") or not isinstance(scaled, ast.BinOp):
            continue
        is_leading = _is_number(visit.values[scaled.left])
        number, matrix = (scaled.left, scaled.right)[:: 1 if is_leading else -1]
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
        terms = _exactly(site, visit, scaled, by_kind=False)
        form, target = f"{{}} / {factor}" if is_divided else f"{factor} * {{}}", "the product"
        code = form.replace("{}", product)
        if np.finfo(x.dtype).bits < 64:  # a product that has not been scaled might overflow
            other = next(each for each in _factors(visit, tree) if each is not scaled)
            if visit.values[other].dtype != x.dtype or 2 * visit.values[other].size > x.size:
                continue
            target = f"`{piece(text, other)}`"
            moved = text.rename(other, f"({form.replace('{}', operand(piece(text, other)))})")
            code = piece(text, tree, [unscaled, moved])
            terms = [*_exactly(site, visit, tree, by_kind=False), *_moderate(visit, number)]
        return Spelling(code, f"Scale {target}, not `{piece(text, matrix)}`.", terms, rounds=True)
    return None


def _reassociate(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    left, right = _factors(visit, tree)
    for inner in (left, right):
        if _op(visit, inner) not in ("matmul", "dot"):
            continue
        is_left = inner is left
        trees = [*_factors(visit, inner), right] if is_left else [left, *_factors(visit, inner)]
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
            return Spelling(code, message, _exactly(site, visit, tree, by_kind=False), rounds=True)
    return None


def _scale_by_diagonal(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    factors: Any = _factors(visit, tree)
    for made, other in (factors, factors[::-1]):
        if _op(visit, made) != "diag" or len(given := arguments(visit, made)) != 1:
            continue
        v, x = visit.values[given[0]], visit.values[other]
        if v.ndim == 1 and x.ndim in (1, 2) and x.dtype == v.dtype and x.dtype.kind in "fc":
            vector, matrix = (operand(piece(visit.text, part)) for part in (given[0], other))
            code = f"{matrix} * {vector}"
            if made is factors[0]:
                code = f"{vector}{'[:, None]' * (x.ndim == 2)} * {matrix}"
            message = "Scale by the diagonal, without making its matrix."
            terms = guards.in_c_order(guards.inputs_of([visit], [other]))
            return Spelling(
                code, message, [*_exactly(site, visit, tree), *terms], rounds=x.dtype.kind == "c"
            )
    return None


def _diagonal(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    given = operands(visit, tree)[0]
    if _op(visit, given) not in ("matmul", "dot") or tree.keywords or arguments(visit, tree)[1:]:
        return None
    a, b = (visit.values[part] for part in _factors(visit, given))
    if a.ndim != 2 or a.shape != b.shape[::-1] or a.dtype.kind not in "fc" or a.dtype == "f2":
        return None
    left, right = (piece(visit.text, part) for part in _factors(visit, given))
    xp, is_vector = site.alias(visit, a.library), node.op != "trace"
    code = f'{xp}.einsum("ij,ji->{"i" * is_vector}", {left}, {right})'
    if a.library == "cupy":  # its `einsum` would copy the operands
        code = f"({operand(left)} * {operand(right)}.T).sum({'axis=1' * is_vector})"
    message = "Compute only the diagonal of the product."
    terms = _exactly(site, visit, tree, by_kind=False)
    arrays = guards.arrays_of(visit, [tree])
    terms += [f"1 not in {path}.shape" for path, x in arrays.items() if 1 not in x.shape]
    return Spelling(code, message, terms, a.library == "cupy", rounds=True)


def _without_new_axes(visit: Visit, tree: Any, labels: Axes) -> tuple[str, list[Any]]:
    """The code and labels of an operand, less the axes that only `None` gave it."""
    text = visit.text
    if _op(visit, tree) != "view":
        return piece(text, tree), list(labels)
    items = elements(tree.slice)
    new = [i for i, item in enumerate(items) if text.of(item).endswith(("None", ".newaxis"))]
    kept = [item for i, item in enumerate(items) if i not in new]
    if any(isinstance(item, ast.Slice) != (item in kept) for item in items):
        return piece(text, tree), list(labels)
    index = re.sub(r"(?:^|, ):(?:, :)*$", "", ", ".join(map(text.of, kept)))
    code = operand(piece(text, tree.value)) + f"[{index}]" * bool(index)
    return code, [label for i, label in enumerate(labels) if i not in new]


def _contract(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """The sum or the mean of a broadcast product."""
    product, (out,), result = operands(visit, tree)[0], node.outputs, list(node.axes[1])
    if _op(visit, product) != "multiply" or not isinstance(product, ast.BinOp):
        return None
    step, settings = visit.nodes[product], passed_to(tree)
    if len(step.inputs) != 2 or any(mentions(s) for s in settings if s is not product):
        return None
    if out.dtype != step.outputs[0].dtype or out.dtype.kind not in "fc" or out.dtype == "f2":
        return None
    a, left = _without_new_axes(visit, product.left, step.axes[0])
    b, right = _without_new_axes(visit, product.right, step.axes[1])
    summed = [label for label in left if label in right and label not in result]
    if None in (*left, *right, *result) or not summed or {*left, *right} != {*summed, *result}:
        return None
    xp, is_host = site.alias(visit, out.library), out.library == "numpy"
    if is_host and out.dtype.itemsize < 8 and step.outputs[0].size > _LONGEST_SUM * out.size:
        return None
    is_spread = step.outputs[0].size > 4 * max(x.size for x in step.inputs)
    if result == [label for label in (*left, *right) if label not in summed]:
        is_turned = left[0] in summed and right == summed  # a vector can go first
        code = _tensordot(
            xp, *(((b, a), (right, left)) if is_turned else ((a, b), (left, right))), summed
        )
    # NumPy's `einsum` adds in a row, where `sum` adds pairwise.
    elif out.dtype.itemsize >= 8 if is_host else is_spread:
        x, y, z = ("".join(_LETTERS[i] for i in labels) for labels in (left, right, result))  # type: ignore[index]
        code = f'{xp}.einsum("{x},{y}->{z}", {a}, {b})'
    else:
        return None
    terms = _exactly(site, visit, product, by_kind=False)
    if out.ndim > 1:
        terms += guards.in_c_order(guards.inputs_of([visit], [product]))
    if is_host and not out.ndim and "tensordot" in code:  # which gives an array, not a number
        return None
    if node.op == "mean":
        if summed[1:] or not a.isidentifier():
            return None
        count = f"{a}.shape[{left.index(summed[0])}]"
        code, terms = f"{code} / {count}", [*terms, f"{count} > 1"]  # or it would broadcast
    return Spelling(
        code, "Contract the two arrays without making their product.", terms, rounds=True
    )


def _tensordot(xp: str, codes: tuple[str, str], labels: Any, summed: list[Any]) -> str:
    (a, b), (left, right), count = codes, labels, len(summed)
    if left[-count:] != summed or right[:count] != summed:
        places = (tuple(map(side.index, summed)) for side in labels)
        return f"{xp}.tensordot({a}, {b}, axes={tuple(p if p[1:] else p[0] for p in places)})"
    if count == 1 and len(right) <= 2:
        return f"{operand(a)} @ {operand(b)}"
    return f"{xp}.tensordot({a}, {b}, axes={count})"


def _outer(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    if any(x.ndim != 1 for x in node.inputs):
        return None
    a, b = (operand(piece(visit.text, part)) for part in _factors(visit, tree))
    return Spelling(f"{a}[:, None] {_OUTER[node.op]} {b}", "Broadcast the two vectors.", [], True)


_Rule = Callable[[Site, Visit, Any, Node], Spelling | None]
_RULES: dict[str, tuple[_Rule, ...]] = {
    **dict.fromkeys(("matmul", "dot"), (_scale_by_diagonal, _scale_afterwards, _reassociate)),
    **dict.fromkeys(("trace", "diag", "diagonal"), (_diagonal,)),
    **dict.fromkeys(("tile", "repeat"), (grids.spread,)),
    **dict.fromkeys(("sum", "mean"), (_contract,)),
    **dict.fromkeys(_OUTER, (_outer,)),
    "meshgrid": (grids.meshgrid,),
    "mgrid": (grids.mgrid,),
}
