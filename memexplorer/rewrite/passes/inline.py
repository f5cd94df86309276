"""Puts a named intermediate's expression where it is used, so that other passes see all of it.

Where it is used twice it is computed twice, which lets two sweeps over tiles stand in for it.

Before:
    t = np.exp(x)
    y = ((t - t.mean()) ** 2).sum()

After:
    y = ((np.exp(x) - np.exp(x).mean()) ** 2).sum()
"""

import ast
from collections.abc import Iterator

from ..code import emit
from ..code.emit import code_of, operand, piece
from ..code.liveness import local_names, mentions, reads, writes
from ..code.text import assigned_name, is_simple
from ..graph import Array, Closure, Visit
from ..interpret.escape import has_escaped
from ..ops.table import ELEMENTWISE, MATMULS
from .change import Change
from .ownership import gives_new
from .site import Site
from .steps import (
    is_conditional,
    is_pure,
    is_straight,
    names_in,
    parent_of,
    value_of,
    visits_above,
    visits_below,
)

_MOST_USES = 3
_LONGEST = 60  # characters of an expression
# For the call that makes an array: the users with which `masks` or `algebra` may respell it.
_PATTERNS: dict[str, set[str]] = {
    "select": {"sum", "mean"},
    "multiply": {"sum", "mean", *MATMULS},
    **dict.fromkeys(MATMULS, MATMULS | {"trace", "diag", "diagonal"}),
    "stack": {"sum", "mean"},
    **dict.fromkeys(("diag", "eye", "identity"), MATMULS | {"add", "subtract", "multiply"}),
    **dict.fromkeys(("tile", "repeat", "outer"), ELEMENTWISE),
}


_Uses = list[tuple[ast.stmt, ast.Name]]


def changes(site: Site) -> Iterator[Change]:
    yield from filter(None, (_handed_over(site, visit) for visit in site.simple_visits()))
    for visit in site.making_visits():
        if (name := assigned_name(visit.statement)) and (change := _inlined(site, visit, name)):
            yield change


def openings(site: Site) -> Iterator[Change]:
    """Yields only the changes that join a maker and its one user into one of `_PATTERNS`."""
    for visit in site.making_visits():
        name, maker = assigned_name(visit.statement), visit.nodes.get(value_of(visit.statement))
        if not (name and maker and maker.allocated and maker.op in _PATTERNS):
            continue
        later, made = site.nodes(visit.block[visit.block.index(visit) :]), maker.outputs[0].buffer
        users = [n.op for n in later if n.op != "load" and made in [x.buffer for x in n.inputs]]
        is_pattern = len(users) == 1 and users[0] in _PATTERNS[maker.op]
        if is_pattern and (change := _inlined(site, visit, name)):
            yield change


def _handed_over(site: Site, visit: Visit) -> Change | None:
    """Makes `y = f(load())` of `x = load()` and `y = f(x)`, so that `f` can let go of the array.

    All that is evaluated keeps its order, so the first statement may do anything.
    """
    statement, text, above = visit.statement, visit.text, visits_above(visit)[-1:]
    match [each.statement for each in above], value_of(statement):
        case [ast.Assign([ast.Name(name)], value)], ast.Call(callee, [ast.Name() as use, *_]):
            uses = [n for n in names_in(statement, name) if isinstance(n.ctx, ast.Load)]
        case _:
            return None
    function, liveness = visit.values.get(callee), site.liveness(visit)
    if uses != [use] or type(function) is not Closure or function.is_fused or visit.is_guarded:
        return None
    if not isinstance(statement, ast.Assign | ast.Return) or name not in local_names(
        visit.frame.tree
    ):
        return None
    is_replaced = assigned_name(statement) == name and not liveness.is_captured(name, statement)
    if not is_replaced and liveness.read_after(name, statement):
        return None
    code = piece(text, value)
    is_fixed = isinstance(callee, ast.Name) and site.names(visit).has_one_meaning(callee.id)
    if not is_fixed or len(code) > _LONGEST or type(visit.values[use]) is not Array:
        return None
    visits, message = [*above, visit], f"Pass `{name}` straight to `{piece(text, callee)}`."
    return Change(
        "inline", message, visits, _substituted(visits, [(statement, use)], code), computes=False
    )


def _inlined(site: Site, visit: Visit, name: str) -> Change | None:
    maker, later = visit.statement, visits_below(visit)
    users = [t for t in later if name in mentions(t.statement)]
    code = piece(visit.text, value_of(maker))
    if not users or name in reads(maker) or not gives_new(site, visit) or len(code) > _LONGEST:
        return None
    is_replaced = assigned_name(users[0].statement) == name  # as in `a = …; a = a.sum()`
    visits = [visit, *later[: later.index(users[0 if is_replaced else -1]) + 1]]
    uses = [(t.statement, use) for t in visits[1:] for use in names_in(t.statement, name)]
    if is_replaced:
        uses = [(statement, use) for statement, use in uses if isinstance(use.ctx, ast.Load)]
    if not 1 <= len(uses) <= _most_uses(site, visit) or not _may_move(site, visits, name, uses):
        return None
    code = _substituted(visits, uses, code)
    change = Change("inline", f"Compute `{name}` where it is used.", visits, code, prepares=True)
    if site.is_top_level(visit) and not is_replaced:
        change.removes = {name}
    return change


def _most_uses(site: Site, visit: Visit) -> int:
    is_cheap = all(n.op in ("load", "view") or n.op in ELEMENTWISE for n in site.nodes([visit]))
    return _MOST_USES if is_cheap else 1


def _substituted(visits: list[Visit], uses: _Uses, code: str) -> str:
    """Returns the statements after the first, with its comments, and `code` for each use."""
    text, (maker, *others) = visits[0].text, [visit.statement for visit in visits]
    edits = []
    for statement, use in uses:
        parent = parent_of(statement, use)
        is_loose = use in getattr(parent, "args", ()) or isinstance(parent, ast.stmt)
        edits.append(text.replace(use, code if is_loose else operand(code)))
    between = (line.strip() for line in text.lines[maker.end_lineno : others[0].lineno - 1])
    lines = [*emit.comments_in(text, maker), *filter(None, between), code_of(text, others, edits)]
    return "\n".join(lines)


def _may_move(site: Site, visits: list[Visit], name: str, uses: _Uses) -> bool:
    """Whether the first statement gives the same at each use, and is wanted nowhere else."""
    first, last, liveness = visits[0], visits[-1], site.liveness(visits[0])
    statements = [visit.statement for visit in visits]
    if not all(map(is_simple, statements)):
        return False
    if assigned_name(last.statement) == name:
        if first.is_guarded or liveness.is_captured(name, first.statement):
            return False
    elif liveness.is_needed(name, statements):
        return False
    for statement, use in uses:
        is_read = isinstance(use.ctx, ast.Load) and not isinstance(statement, ast.Assert)
        if not is_read or is_conditional(statement, use):
            return False
    return _is_the_same_at_each_use(site, visits, uses) and _is_unshared(site, visits, name)


def _is_the_same_at_each_use(site: Site, visits: list[Visit], uses: _Uses) -> bool:
    first, last = visits[0], visits[-1]
    if any(writes(visit.statement) & site.reads(first) for visit in visits[1:-1]):
        return False
    end = max(last.times[use][1] for statement, use in uses if statement is last.statement)
    before = (node for node in site.nodes(visits) if node.time < end)
    if any(node.writes or not is_pure(node, first.start) for node in before):
        return False
    return is_straight(site.nodes([first]))


def _is_unshared(site: Site, visits: list[Visit], name: str) -> bool:
    """Whether the first statement's array has no other name, and is never written."""
    first, last, nodes = visits[0], visits[-1], site.nodes(visits)
    buffer = first.after[name].buffer
    holders = {hold.name for hold in buffer.holds if hold.frame is first.frame}
    is_written = any(node.writes and node.writes.buffer is buffer for node in nodes)
    return not has_escaped(buffer, last.end) and len(holders) <= 1 and not is_written
