"""Puts a call that needs less in place of a hungry one.

Before:
    y = (x[:, None] == v).any(axis=1)

After:
    y = np.isin(x, v)
"""

import ast
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from ....core.operands import Sparse
from ...code.conditions import Need
from ...code.emit import operand, piece
from ...code.liveness import mentions
from ...code.text import is_path
from ...graph import Array, Node, Visit
from ...model.prices import Loss
from .. import guards
from ..change import Change
from ..site import Site
from ..spelling import Spelling, spelt, starts_of, with_keyword
from ..steps import arguments, direct_steps, operands, parent_of
from . import draws, fft, thin

_LARGEST_FACTOR = 127  # above this, cuFFT pads a transform to several times its length


def changes(site: Site) -> Iterator[Change]:
    for visit in site.making_visits():
        steps = direct_steps(visit)
        for tree, node in reversed(steps):
            rules = (thin.change, draws.converted, draws.narrower, draws.in_blocks, fft.in_place)
            yield from site.each_of(rules, visit, tree, node)
            with site.trying():
                if node.op in _RULES and (found := _RULES[node.op](site, visit, tree, node)):
                    change = spelt("swap", site, visit, tree, found)
                    change.computes = not found.prices
                    yield change


def _column(visit: Visit, tree: ast.expr) -> ast.expr | None:
    """Returns the `a` of `a[:, None]`, if it is a vector."""
    match tree:
        case ast.Subscript(value, ast.Tuple([ast.Slice(None, None, None), _])) if (
            getattr(visit.values[value], "ndim", 0) == 1
        ):
            return value if visit.values[tree].shape == (visit.values[value].size, 1) else None
    return None


def _membership(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells `(x[:, None] == v).any(1)`, or its negation, as `isin`."""
    test, wanted = operands(visit, tree)[0], {"any": ast.Eq, "all": ast.NotEq}[node.op]
    if not isinstance(test, ast.Compare) or list(map(type, test.ops)) != [wanted]:
        return None
    for column, row in ((test.left, test.comparators[0]), (test.comparators[0], test.left)):
        x, y, (out,) = visit.values[column], visit.values[row], node.outputs
        if type(x) is not Array or type(y) is not Array or not (vector := _column(visit, column)):
            continue
        is_row = y.ndim and y.shape[-1] == y.size and node.axes[1] == (0,) == tuple(range(out.ndim))
        if is_row and x.dtype == y.dtype and x.dtype.kind in "iuf":
            inputs, xp = guards.inputs_of([visit], [test]), site.alias(visit, x.library)
            given = f"{piece(visit.text, vector)}, {piece(visit.text, row)}"
            code = f"{xp}.isin({given}, invert=True)" if node.op == "all" else f"{xp}.isin({given})"
            message = "Look the values up, without comparing every pair."
            return Spelling(code, message, guards.dtypes(site, visit, inputs))
    return None


def _best_order(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    if len(node.inputs) < 3 or tree.keywords or not node.workspace:
        return None
    code = piece(visit.text, tree, [with_keyword(visit.text, tree, "optimize=True")])
    if any(x.dtype.kind not in "fc" or x.dtype == "f2" for x in node.inputs):
        return None
    terms = guards.dtypes_of(site, visit, tree)
    return Spelling(code, "Let `einsum` pick the order of its products.", terms, rounds=True)


def _convert_first(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    if not isinstance(tree, ast.Call) or [k.arg for k in tree.keywords] != ["dtype"]:
        return None
    text, dtype = visit.text, piece(visit.text, tree.keywords[0].value)
    given = (f"{operand(piece(text, x))}.astype({dtype}, copy=False)" for x in tree.args)
    code = f"{piece(text, tree.func)}({', '.join(given)})"
    return Spelling(code, "Convert the operands before they are broadcast.", [])


def _made_as(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells `zeros(shape).astype(dtype)` as one call."""
    made: Any = operands(visit, tree)[0]
    if visit.nodes[made].op not in ("zeros", "ones", "empty") or not visit.nodes[made].is_direct:
        return None
    if len(made.args) != 1 or len(tree.args) != 1 or made.keywords or tree.keywords:
        return None
    dtype = piece(visit.text, tree.args[0])
    code = piece(visit.text, made, [with_keyword(visit.text, made, f"dtype={dtype}")])
    is_number = node.outputs[0].dtype.kind in "biufc"
    return Spelling(code, "Make the array in its final dtype.", []) if is_number else None


def _in_blocks(
    site: Site, visit: Visit, tree: Any, kept: int, tail: str, message: str
) -> Spelling | None:
    """Respells `f(x)` as `f` of the joined results for blocks of `x`.

    `tail` follows the call for each block, which then gives `kept` items at most.
    """
    node = visit.nodes[tree]
    (given,), (x,) = tree.args, node.inputs
    count = site.aim.blocks(node.workspace + node.allocated + 1, x.library)
    if not is_path(given) or not x.ndim or x.shape[0] < count or kept * count * 4 > x.size:
        return None
    site.need_builtins(visit, "range", "len")
    rows, name = 1 << (x.shape[0] // count).bit_length() - 1, piece(visit.text, given)
    xp, call = site.alias(visit, x.library), piece(visit.text, tree.func)
    i = next(word for word in ("i", "j", "k", "m") if word not in mentions(visit.statement) | {xp})
    each = f"{call}({name}[{i} : {i} + {rows}]){tail}"
    starts = starts_of(f"len({name})", rows, needs_a_turn=site.may_meet_empty([visit]))
    code = f"{call}({xp}.concatenate([{each} for {i} in {starts}]))"
    return Spelling(code, message, [], prepares=True)


def _unique_in_blocks(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    if tree.keywords:
        return None
    return _in_blocks(
        site, visit, tree, node.outputs[0].size, "", "Find the distinct values in blocks."
    )


def _extremes_in_blocks(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells `sort(x)[:10]` or `sort(x)[-10:]` so that it sorts blocks."""
    parent = parent_of(visit.statement, tree)
    is_sliced = isinstance(parent, ast.Subscript) and parent.value is tree
    if not is_sliced or tree.keywords or tree.args[1:] or node.inputs[0].ndim != 1:
        return None
    if not re.fullmatch(r":\w+|-\w+:", ends := piece(visit.text, parent.slice)):
        return None
    kept, message = visit.values[parent].size, "Sort in blocks, and keep only the ends of each."
    found = _in_blocks(site, visit, tree, kept, f"[{ends}].copy()", message)
    if found and not (bound := ends.strip(":-")).isdigit():
        found.guards.append(Need.POSITIVE.of(bound))
    return found


def _factors_of(number: int) -> Iterator[int]:
    for prime in range(2, _LARGEST_FACTOR + 1):
        while not number % prime:
            number //= prime
            yield prime
    yield number


def _fast_length(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Pads a transform whose length has a large prime factor."""
    (x,), given = node.inputs, arguments(visit, tree)
    if x.ndim != 1 or given[1:] or tree.keywords or node.workspace < 2 * node.outputs[0].nbytes:
        return None
    if not is_path(given[0]) or max(_factors_of(x.size)) <= _LARGEST_FACTOR:
        return None
    odd = (3**i * 5**j for i in range(20) for j in range(14))
    length = min(n << max(math.ceil(math.log2(x.size / n)), 0) for n in odd)
    code = piece(visit.text, tree, [with_keyword(visit.text, tree, f"n={length:_}")])
    message = f"Pad the transform from {x.size:,} to {length:,}, as `next_fast_len` would."
    prices = (Loss.FREQUENCIES.of(),)
    guard = Need.LENGTH.of(f"len({piece(visit.text, given[0])})", x.size)
    return Spelling(code, message, [guard], prices=prices)


def _chain(tree: ast.expr) -> list[ast.expr]:
    match tree:
        case ast.BinOp(left, ast.MatMult(), right):
            return [*_chain(left), *_chain(right)]
    return [tree]


def _vector_first(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells `A @ B @ v` as `A @ (B @ v)`, since sparse `A @ B` is far denser than they are."""
    trees = _chain(tree)
    values = [visit.values.get(each) for each in trees]
    is_last = type(values[-1]) is Array
    dense, *others = values[::-1] if is_last else values
    if len(trees) < 3 or type(dense) is not Array or set(map(type, others)) != {Sparse}:
        return None
    if {x.dtype for x in (dense, *others)} != {dense.dtype} or dense.dtype.kind not in "fc":  # type: ignore[union-attr]
        return None
    code, *rest = (operand(piece(visit.text, each)) for each in trees[:: -1 if is_last else 1])
    for each in rest:
        code = f"{each} @ {operand(code)}" if is_last else f"{code} @ {each}"
    terms = guards.dtypes_of(site, visit, tree)
    return Spelling(code, "Multiply by the dense operand first.", terms, rounds=True)


_RULES: dict[str, Callable[[Site, Visit, Any, Node], Spelling | None]] = {
    "any": _membership,
    "all": _membership,
    "astype": _made_as,
    "einsum": _best_order,
    "matmul": _convert_first,
    "sort": _extremes_in_blocks,
    "unique": _unique_in_blocks,
    "fft.fft": _fast_length,
    "fft.rfft": _fast_length,
    "opaque": _vector_first,
}
