"""The rules of algebra that work with the diagonal alone of a diagonal matrix."""

import ast
import cmath
import re
from typing import Any, NamedTuple

from ...code.conditions import Condition, Need
from ...code.emit import BlockedError, TooSlowError, comments_in, operand, piece, with_comments
from ...code.liveness import reads, stores_in
from ...code.text import Edit, assigned_name
from ...graph import OLDER, Array, Plain, Visit
from ...interpret.escape import callee_path, may_be_changed
from ...interpret.machine import buffers_in
from ...model.prices import Loss
from ...ops import arranging
from ...ops.table import row_of
from .. import guards
from ..change import Change
from ..lists.filling import target_of
from ..ownership import gives_new, is_private
from ..site import Site
from ..spelling import Spelling, spelt
from ..steps import arguments, factors, is_matmul, is_pure, is_scalar, op_of, parent_of, value_of
from ..uses import Occurrences

_IDENTITIES = ("eye", "identity")
# The sign of a zero makes no difference to these calls, and at most passes through the next.
_BLIND = re.compile(
    r"(.*linalg\.)(cho\w+|solve\w*|p?inv|det|slogdet|lu_\w+|norm|eigvalsh)"
    r"|matmul|dot|sum|mean|trace|abs|absolute|exp|square|matplotlib\..*|builtins\.print"
)
_PASSING = ("load", "view", "transpose", "copy", "astype", "add", "subtract", "multiply")


class _Diagonal(NamedTuple):
    """What stands on the diagonal of a matrix that is zero elsewhere."""

    code: str
    is_vector: bool  # or it is one number
    factors: tuple[ast.expr, ...] = ()  # the numbers that the whole matrix is multiplied by


def _diagonal(visit: Visit, tree: Any) -> _Diagonal | None:
    """Returns the diagonal of `diag(v)` or `eye(n)`, or of a multiple of either."""
    op, text = op_of(visit, tree), visit.text
    if op == "multiply" and isinstance(tree, ast.BinOp):
        for number, matrix in ((tree.left, tree.right), (tree.right, tree.left)):
            if is_scalar(visit.values[number]) and (found := _diagonal(visit, matrix)):
                factor = piece(text, number)
                scaled = f"{operand(factor)} * {operand(found.code)}"
                code = factor if found.code == "1" else scaled
                return found._replace(code=code, factors=(*found.factors, number))
    if op not in ("diag", *_IDENTITIES) or len(tree.args) != 1:
        return None
    if op in _IDENTITIES:
        return _Diagonal("1", False) if {k.arg for k in tree.keywords} <= {"dtype"} else None
    is_vector = not tree.keywords and visit.values[tree.args[0]].ndim == 1
    return _Diagonal(piece(text, tree.args[0]), True) if is_vector else None


def _finite_factors(site: Site, visit: Visit, found: _Diagonal, x: Array) -> list[Condition]:
    """An infinite factor would turn the zeros beside the diagonal into NaN."""
    terms = []
    for factor in found.factors:
        number, code = visit.values[factor], piece(visit.text, factor)
        is_known = type(number) is Plain and number.is_known
        is_drawn = not all(is_pure(node, visit.start) for node in site.nodes_of(visit, factor))
        if is_drawn or (is_known and not cmath.isfinite(number.value)):
            raise BlockedError(f"`{code}` may not be finite")
        if reads(factor):
            terms.append(Need.FINITE.of(code, xp=site.alias(visit, x.library)))
    return terms


def deferred(site: Site, visit: Visit, call: Any) -> Change | None:
    """Lets a variable hold the vector of `diag(v)`, so that each use can be respelt in turn."""
    name, text = assigned_name(visit.statement), visit.text
    if not name or value_of(visit.statement) is not call or not _diagonal(visit, call):
        return None
    uses, (vector,) = Occurrences(site, visit, [name]), arguments(visit, call)
    for use in uses.found:
        user = uses.parent(use)
        ops = {op_of(each, user) for each in uses.visits_of(use)}
        if not all(op in ("add", "subtract") or row_of(op).is_matmul for op in ops):
            return None
    is_rebound = any(reads(call.func) & stores_in(s) for s in uses.statements)
    if uses.is_a_result or is_rebound:
        return None
    runs = sum(each.weight for use in uses.found for each in uses.visits_of(use))
    if (runs / visit.weight - 1) * visit.nodes[call].seconds > max(site.aim.spare_seconds, 0):
        raise TooSlowError(f"making `{name}` at each use would take much longer")
    code = piece(text, vector)
    code = code if gives_new(site, visit, vector) else f"{operand(code)}.copy()"
    edits = [text.replace(use, f"{piece(text, call.func)}({name})") for use in uses.found]
    end = text.end(visit.statement) + len(text.comment(visit.statement))
    if text.owns_its_lines(visit.statement):  # the user's comments may still speak of a matrix
        edits.append(Edit(end, end, "  # only the diagonal, to save memory"))
    change = Change(
        "algebra",
        f"Keep only the diagonal in `{name}`.",
        uses.visits,
        uses.code([text.replace(call, code), *edits], name),
    )
    change.prepares, change.computes = True, False
    change.removes = {name} if site.is_top_level(visit) else set()
    return change


def scaled(site: Site, visit: Visit, tree: Any) -> Change | None:
    """Respells `diag(v) @ A` as `v[:, None] * A`, and `A @ diag(v)` as `A * v`.

    The zeros of the matrix turn one infinity or NaN of `A` into a whole row or column of NaN, and
    a scale does not. So it is a choice, unless `A` has none or the next product spreads them too.
    """
    left, right = factors(visit, tree)
    if not all(is_pure(n, visit.start, may_draw=True) for n in site.nodes_of(visit, tree)):
        return None
    for made, other in ((left, right), (right, left)):
        x, found = visit.values[other], _diagonal(visit, made)
        if not found or x.ndim not in (1, 2) or not _are_alike(x, visit.values[made]):
            continue
        scale, matrix = operand(found.code), operand(piece(visit.text, other))
        column = "[:, None]" if found.is_vector and x.ndim == 2 else ""
        code = f"{scale}{column} * {matrix}" if made is left else f"{matrix} * {scale}"
        terms = _same_dtype(site, visit, tree, found) + _finite_factors(site, visit, found, x)
        terms += guards.in_c_order(guards.inputs_of([visit], [other]))
        message = "Scale by the diagonal, without making its matrix."
        spelling = Spelling(code, message, terms, prepares=True, rounds=x.dtype.kind == "c")
        change = spelt("algebra", site, visit, tree, spelling)
        if x.ndim == 1 or not _is_spread_anyway(visit, tree, side=0 if made is right else 1):
            change.needs_finite = True
            if not _is_finite(site, visit, other):
                change.prices = (Loss.NOT_SPREAD.of(piece(visit.text, other)),)
        return change
    return None


def _are_alike(x: Any, diagonal: Array) -> bool:
    return type(x) is Array and x.dtype == diagonal.dtype and x.dtype.kind in "fc"


def _same_dtype(site: Site, visit: Visit, tree: ast.expr, found: _Diagonal) -> list[Condition]:
    """An identity has a dtype of its own, which would widen a narrower operand."""
    return [] if found.is_vector else guards.dtypes_of(site, visit, tree)


def _is_spread_anyway(visit: Visit, product: ast.expr, side: int) -> bool:
    """Whether a product is the left (0) or the right (1) factor of another."""
    user = parent_of(visit.statement, product)
    return is_matmul(visit, user) and factors(visit, user)[side] is product


def _is_finite(site: Site, visit: Visit, tree: ast.expr) -> bool:
    """Whether an operand is always drawn by this very code, and never written."""
    x = visit.values[tree]
    if x.buffer.born == OLDER or may_be_changed(x.buffer) or x.buffer.unseen != OLDER:
        return False
    is_own = gives_new(site, visit, tree) or is_private(site, visit, piece(visit.text, tree), x)
    is_written = any(node.writes and node.writes.buffer is x.buffer for node in site.graph.nodes)
    maker = site.maker(x.buffer)
    is_drawn = row_of(maker.op).rule is arranging.random
    binders = site.names(visit).assignments(piece(visit.text, tree))
    is_last = value_of(maker.visit.statement) is maker.tree or maker.tree is tree
    return is_own and is_drawn and is_last and not is_written and not binders[1:]


def _may_show_signed_zeros(site: Site, visit: Visit, tree: ast.expr) -> bool:
    """Whether a result may reach a step that is not known to treat -0.0 like 0.0."""
    runs = (run.values.get(tree) for run in site.visits_of(visit.statement))
    buffers = set(buffers_in(list(runs)))
    for node in site.graph.nodes:
        if node.tree is not tree and any(x.buffer in buffers for x in node.inputs):
            if node.op in _PASSING:
                buffers.update(x.buffer for x in node.outputs)
            elif not _BLIND.fullmatch(callee_path(node) if node.op == "opaque" else node.op):
                return True
    kept = (name for name, x in site.graph.results.items() if buffers & set(buffers_in(x)))
    return not all(map(site.notebook.is_read_only_before, kept))


def shifted(site: Site, visit: Visit, tree: Any) -> Change | None:
    """Respells the sum or difference of a matrix and a diagonal one as a step on its diagonal."""
    if not isinstance(tree, ast.BinOp):
        return None
    for made, other in ((tree.right, tree.left), (tree.left, tree.right)):
        x, found = visit.values[other], _diagonal(visit, made)
        if found and _are_alike(x, visit.values[made]) and x.shape == visit.values[made].shape:
            break
    else:
        return None
    guards.need_named_leaves(visit, [tree])
    if _may_show_signed_zeros(site, visit, tree):
        raise BlockedError("the sum turns -0.0 into 0.0, which later code may tell apart")
    code, sign = piece(visit.text, other), "-" if isinstance(tree.op, ast.Sub) else "+"
    if sign == "-" and made is tree.left:
        code, sign = f"0 - {operand(code)}", "+"  # a bare minus would give negative zeros
    elif not gives_new(site, visit, other):
        code = f"{operand(code)}.copy()"
    if not all(is_pure(node, visit.start) for node in site.nodes_of(visit, tree)):
        return None
    namer, xp = site.namer(visit), site.alias(visit, x.library)
    name, rest = target_of(site, visit, tree, lambda _: namer("shifted matrix"))
    lines = [f"{name} = {code}", f"{name}[{xp}.diag_indices_from({name})] {sign}= {found.code}"]
    comments = [] if rest else comments_in(visit.text, visit.statement)
    code = with_comments("\n".join([*lines, *rest]), comments)
    inputs = guards.inputs_of([visit], [tree])
    terms = [*guards.plain_types(site, visit, inputs), *guards.dtypes(site, visit, inputs)]
    terms += guards.ranks(inputs) + guards.scalars(site, visit, inputs)
    vectors = (path for path, v in guards.arrays_of(visit, [made]).items() if 1 not in v.shape)
    terms += map(Need.NO_UNIT_AXIS.of, vectors)  # a matrix of one number would broadcast
    terms += _finite_factors(site, visit, found, x)
    message = "Change the diagonal alone, without making a matrix of it."
    return Change("algebra", message, [visit], code, terms + guards.options(site, visit, inputs))
