"""The rule of algebra that turns the sum of a broadcast product into one contraction."""

import ast
import re
from typing import Any, NamedTuple

from ...code.conditions import Need
from ...code.emit import operand, piece
from ...code.liveness import mentions
from ...graph import Axes, Node, Visit
from ...ops.backends import CUPY, backend_of
from .. import guards
from ..site import Site
from ..spelling import Spelling
from ..steps import elements, is_scalar, op_of, operands, passed_to

_LONGEST_SUM = 1 << 14  # in single precision, a longer product has more error than `sum` has
_LETTERS = "ijklmnopqrstuvwxyzabcdefgh"


class _Factor(NamedTuple):
    """One operand of the product, with a label for each of its axes."""

    code: str
    labels: list[Any]


def contract(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells the sum or the mean of a broadcast product as `@`, `tensordot` or `einsum`."""
    product: Any = operands(visit, tree)[0]
    if not _is_plain_product(visit, tree, product):
        return None
    step, (out,), result = visit.nodes[product], node.outputs, list(node.axes[1])
    a, b = _factor(visit, product.left, step.axes[0]), _factor(visit, product.right, step.axes[1])
    labels = [*a.labels, *b.labels]
    summed = [label for label in a.labels if label in b.labels and label not in result]
    if None in (*labels, *result) or not summed or set(labels) != {*summed, *result}:
        return None
    if not (code := _contraction(site, node, step, (a, b), summed)):
        return None
    terms = guards.dtypes_of(site, visit, product)
    if out.ndim > 1:
        terms += guards.in_c_order(guards.inputs_of([visit], [product]))
    if node.op == "mean":
        if summed[1:] or not a.code.isidentifier():
            return None
        count = f"{a.code}.shape[{a.labels.index(summed[0])}]"
        code = f"{code} / {count}"
        terms.append(Need.MORE_THAN.of(count, 1))  # or it would broadcast
    return Spelling(
        code, "Contract the two arrays without making their product.", terms, rounds=True
    )


def _is_plain_product(visit: Visit, call: ast.Call, product: ast.expr) -> bool:
    """Whether a reduction with literal options takes `a * b` of floats, and keeps its dtype."""
    if op_of(visit, product) != "multiply" or not isinstance(product, ast.BinOp):
        return False
    step, dtype = visit.nodes[product], visit.nodes[call].outputs[0].dtype
    if len(step.inputs) != 2 or any(mentions(s) for s in passed_to(call) if s is not product):
        return False
    return bool(dtype == step.outputs[0].dtype and dtype.kind in "fc" and dtype != "f2")


def _factor(visit: Visit, tree: Any, labels: Axes) -> _Factor:
    """Returns an operand without the axes that only `None` gave it."""
    text = visit.text
    if op_of(visit, tree) != "view":
        return _Factor(piece(text, tree), list(labels))
    items = elements(tree.slice)
    new = [i for i, item in enumerate(items) if text.of(item).endswith(("None", ".newaxis"))]
    kept = [item for i, item in enumerate(items) if i not in new]
    if any(isinstance(item, ast.Slice) != (item in kept) for item in items):
        return _Factor(piece(text, tree), list(labels))
    code = operand(piece(text, tree.value))
    if index := re.sub(r"(?:^|, ):(?:, :)*$", "", ", ".join(map(text.of, kept))):
        code += f"[{index}]"
    return _Factor(code, [label for i, label in enumerate(labels) if i not in new])


def _contraction(
    site: Site, node: Node, step: Node, factors: tuple[_Factor, _Factor], summed: list[Any]
) -> str | None:
    """Returns code for the sum, or None if every spelling is less exact or no smaller."""
    (a, b), (out,), result, size = factors, node.outputs, list(node.axes[1]), step.outputs[0].size
    xp, backend = site.alias(node.visit, out.library), backend_of(out.library)
    is_inexact = backend.adds_in_order and out.dtype.itemsize < 8  # where `sum` adds pairwise
    if is_inexact and size > _LONGEST_SUM * out.size:
        return None
    if result == [label for label in (*a.labels, *b.labels) if label not in summed]:
        if a.labels[0] in summed and b.labels == summed:  # a vector can go first
            a, b = b, a
        return _tensordot(xp, a, b, summed, is_number=is_scalar(out))
    is_spread = size > 4 * max(x.size for x in step.inputs)
    if is_inexact or (backend is CUPY and not is_spread):  # CuPy's `einsum` copies its operands
        return None
    x, y, z = ("".join(_LETTERS[i] for i in labels) for labels in (a.labels, b.labels, result))  # type: ignore[index]
    return f'{xp}.einsum("{x},{y}->{z}", {a.code}, {b.code})'


def _tensordot(
    xp: str, a: _Factor, b: _Factor, summed: list[Any], *, is_number: bool
) -> str | None:
    count = len(summed)
    is_aligned = a.labels[-count:] == summed == b.labels[:count]
    if is_aligned and count == 1 and len(b.labels) <= 2:
        return f"{operand(a.code)} @ {operand(b.code)}"
    if is_number:  # `tensordot` would give an array without axes
        return None
    places = (tuple(map(side.labels.index, summed)) for side in (a, b))
    axes = count if is_aligned else tuple(p if p[1:] else p[0] for p in places)
    return f"{xp}.tensordot({a.code}, {b.code}, axes={axes})"
