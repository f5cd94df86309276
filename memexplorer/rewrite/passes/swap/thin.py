"""The rule of swap for a result that is only ever sliced: thin factors, and half a spectrum."""

import ast
import re
from typing import Any, NamedTuple

from ...code.conditions import Condition, Need
from ...code.emit import BlockedError, code_of, piece
from ...code.liveness import mentions, reads, writes
from ...code.text import Edit, Lines, is_path, walk
from ...graph import Node, Unknown, Visit
from ...model.prices import Loss
from .. import guards
from ..change import Change
from ..site import Site
from ..spelling import deleting_below, with_keyword
from ..steps import elements, keyword_of, names_in, parent_of

_HALVES = {"fft.fft": "rfft", "fft.fft2": "rfft2", "fft.fftn": "rfftn"}


class _Thinner(NamedTuple):
    """An edit that makes a call give shorter results."""

    edit: Edit
    message: str
    axes: dict[int, int]  # for each result that gets shorter, the axis that does
    length: int
    spelt: str  # that length as code
    guard: Condition


def _half_spectrum(visit: Visit, call: ast.Call, node: Node) -> _Thinner | None:
    x = node.inputs[0]
    if x.dtype.kind != "f" or not isinstance(call.func, ast.Attribute) or len(call.args) != 1:
        return None
    is_default = {keyword.arg for keyword in call.keywords} <= {"norm"}
    has_literal_axis = any(not reads(axis) for axis in keyword_of(call, "axis"))
    if not (is_default or (has_literal_axis and len(call.keywords) == 1)):
        return None
    along = [i for i, label in enumerate(node.axes[0]) if label is None]
    axis, end = along[-1] - x.ndim, visit.text.end(call.func)
    edit = Edit(end - len(call.func.attr), end, _HALVES[node.op])
    message = "The input is real, so transform it to half of the spectrum."
    given = piece(visit.text, call.args[0])
    spelt, guard = f"{given}.shape[{axis}] // 2 + 1", Need.DTYPE_KIND.of(given, "f")
    return _Thinner(edit, message, {0: axis}, x.shape[axis] // 2 + 1, spelt, guard)


def _thin_factors(visit: Visit, call: ast.Call, node: Node) -> _Thinner | None:
    if node.op not in ("linalg.svd", "linalg.qr") or not node.outputs[1:]:
        return None
    text, (m, n) = visit.text, node.inputs[0].shape[-2:]
    options = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    is_thin = node.outputs[0].shape[-1] + node.outputs[-1].shape[-2] <= 2 * min(m, n)
    if is_thin or options[1:] or any(map(reads, options)):
        return None
    if node.op == "linalg.qr":
        edit, axes = text.replace(options[0], '"reduced"'), {0: -1, 1: -2}
    else:
        edit, axes = with_keyword(text, call, "full_matrices=False"), {0: -1} if m > n else {2: -2}
        edit = text.replace(options[0], "False") if options else edit
    rows, columns = (f"{piece(text, call.args[0])}.shape[{axis}]" for axis in (-2, -1))
    guard = (Need.AT_LEAST if m > n else Need.AT_MOST).of(rows, columns)
    message = "Compute only the thin factors."
    return _Thinner(edit, message, axes, min(m, n), columns if m > n else rows, guard)


def _bound(use: ast.AST, sliced: Any, axis: int, rank: int) -> ast.expr | None:
    """Returns where a use of a result stops along an axis, if it takes only the start of that."""
    if not isinstance(sliced, ast.Subscript) or sliced.value is not use:
        return None
    items = list(elements(sliced.slice))
    spelt = [ast.unparse(item) for item in items]
    if any(word.endswith(("None", "newaxis")) for word in spelt) or "..." in spelt[1:]:
        return None
    index = axis if spelt[0] == "..." else rank + axis
    item = items[index] if -len(items) < index < len(items) else None
    if isinstance(item, ast.Slice) and item.upper and not item.step:
        is_forward = item.lower is None or isinstance(item.lower, ast.Constant)
        return item.upper if is_forward and isinstance(sliced.ctx, ast.Load) else None
    is_number = isinstance(item, ast.Constant) and type(item.value) is int
    return ast.Constant(item.value + 1) if is_number else None  # type: ignore[union-attr]


def _is_steady(bound: ast.expr, assigned: set[str]) -> bool:
    """Whether a bound has the same value where it is asserted as where it is used."""
    code = re.sub(r"\.shape\[-?\d\]|\.size\b|\blen(?=\()", "", ast.unparse(bound))
    parts = walk(ast.parse(code))
    is_plain = not any(isinstance(n, ast.Subscript | ast.Attribute | ast.Call) for n in parts)
    return is_plain and not reads(bound) & assigned


def _later(visit: Visit) -> list[ast.stmt]:
    return visit.text.home[visit.statement][1][visit.text.position[visit.statement] + 1 :]


def _uses(site: Site, visit: Visit, name: str) -> list[tuple[ast.AST, Any]] | None:
    """Returns each mention of a name with its parent, or None unless all follow in this block."""
    scope, later = visit.text.scope(visit.statement), _later(visit)
    found = [(n, s) for s in later for n in names_in(s, name)]
    everywhere = len(names_in(scope, name))
    last = found[-1][1] if found else visit.statement
    if everywhere > len(found) + 1 or site.liveness(visit).read_after(name, last):
        return None
    return [(use, parent_of(statement, use)) for use, statement in found]


def _targets(visit: Visit, call: ast.Call, node: Node, index: int) -> Any:
    """Returns what stands for one result: the name that it gets, an expression, or None."""
    parent = parent_of(visit.statement, call)
    match parent:
        case ast.Assign([ast.Name() as name]) if len(node.outputs) == 1:
            return name
        case ast.Assign([ast.Tuple(names)]) if all(type(name) is ast.Name for name in names):
            return names[index]
        case ast.Subscript(slice=ast.Constant(int(chosen))) if node.outputs[1:]:
            return parent if chosen == index else None
    if node.outputs[1:]:
        raise BlockedError
    return call


def _bounds(site: Site, visit: Visit, call: ast.Call, new: _Thinner) -> tuple[list[Any], set[str]]:
    """Returns the `_bound` of each use of the results that get shorter, and their variables."""
    node, bounds, names = visit.nodes[call], list[ast.expr | None](), set[str]()
    for index, axis in new.axes.items():
        if (target := _targets(visit, call, node, index)) is None:
            continue
        uses = [(target, parent_of(visit.statement, target))]
        if isinstance(target, ast.Name):
            names.add(target.id)
            found = _uses(site, visit, target.id)
            uses = [(target, None)] if found is None else found
        bounds += [_bound(*use, axis, node.outputs[index].ndim) for use in uses]
    return bounds, names


def change(site: Site, visit: Visit, call: Any, node: Node) -> Change | None:
    """Computes only the part of a result that is read. If more may be read, it is a choice."""
    thinner = _half_spectrum if node.op in _HALVES else _thin_factors
    if not (node.inputs and isinstance(call, ast.Call) and (new := thinner(visit, call, node))):
        return None
    bounds, names = _bounds(site, visit, call, new)
    code = code_of(visit.text, [visit.statement], [new.edit])
    made = Change("swap", new.message, [visit], code, removes=names, prepares=True, reorders=True)
    made.rounds = [node]
    assigned = set().union(*map(writes, (visit.statement, *_later(visit))))
    values = (site.look_up(visit)(name) for bound in bounds if bound for name in reads(bound))
    is_left_alone = all(type(x) not in (list, dict, Unknown) for x in values)
    if is_left_alone and all(bound and _is_steady(bound, assigned) for bound in bounds):
        made.guards = _guards(site, visit, call, new, [ast.unparse(b) for b in bounds if b])
        made.extra = _deleting(site, visit, names - {"_"})
    elif names and node.op not in _HALVES:
        listed = " and ".join(f"`{name}`" for name in sorted(names))
        made.prices = (Loss.VECTORS.of(new.length, listed),)
    else:
        return None
    return made


def _guards(
    site: Site, visit: Visit, call: ast.Call, new: _Thinner, bounds: list[str]
) -> list[Condition]:
    inputs, terms, limit = guards.inputs_of([visit], call.args[:1]), [new.guard], new.spelt
    if not is_path(call.args[0]):
        limit, terms = str(new.length), guards.dtypes(site, visit, inputs, by_kind=True)
        terms += guards.of_respelling(site, visit, call.args[0], "")  # it fixes every number
        terms += guards.shapes(inputs)
    for bound in dict.fromkeys(bounds):
        terms.append((Need.AT_MOST if bound.isdigit() else Need.WITHIN).of(bound, limit))
    return [*guards.plain_types(site, visit, inputs), *guards.ranks(inputs), *terms]


def _deleting(site: Site, visit: Visit, names: set[str]) -> list[Lines]:
    """Returns the edit that deletes top-level results, which must not be left shorter."""
    if not (names and site.is_top_level(visit)):
        return []
    last = [s for s in (visit.statement, *_later(visit)) if names & mentions(s)][-1]
    return [deleting_below(visit.text, last, names)]
