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
from typing import Any

from ..code import emit
from ..code.emit import code_of, operand, piece
from ..code.liveness import mentions, reads, writes
from ..code.text import assigned_name, is_simple, walk
from ..graph import Visit
from ..interpret.escape import has_escaped
from ..ops.table import ELEMENTWISE
from .axis import is_conditional
from .change import Change
from .site import Site, is_pure, is_straight

_MOST_USES, _LONGEST = 3, 60
_PRODUCTS = ("matmul", "dot")
_PATTERNS = {
    "select": ("sum", "mean"),
    "multiply": ("sum", "mean", *_PRODUCTS),
    **dict.fromkeys(_PRODUCTS, (*_PRODUCTS, "trace", "diag", "diagonal")),
    "stack": ("sum", "mean"),
    "diag": _PRODUCTS,
    **dict.fromkeys(("tile", "repeat", "outer"), tuple(ELEMENTWISE)),
}


def changes(site: Site) -> Iterator[Change]:
    for visit in site.making_visits():
        if (name := assigned_name(visit.statement)) and (change := _inlined(site, visit, name)):
            yield change


def openings(site: Site) -> Iterator[Change]:
    """Only where the maker and its user together are a pattern of the masks or the algebra."""
    for visit in site.making_visits():
        name, maker = (
            assigned_name(visit.statement),
            visit.nodes.get(getattr(visit.statement, "value", 0)),
        )
        if not (name and maker and maker.allocated and maker.op in _PATTERNS):
            continue
        later, made = site.nodes(visit.block[visit.block.index(visit) :]), maker.outputs[0].buffer
        users = [n.op for n in later if n.op != "load" and made in [x.buffer for x in n.inputs]]
        is_pattern = len(users) == 1 and users[0] in _PATTERNS[maker.op]
        if is_pattern and (change := _inlined(site, visit, name)):
            yield change


def _inlined(site: Site, visit: Visit, name: str) -> Change | None:
    text, later = visit.text, visit.block[visit.block.index(visit) + 1 :]
    maker: Any = visit.statement
    users, code = [t for t in later if name in mentions(t.statement)], piece(text, maker.value)
    if not users or name in reads(maker) or not site.gives_new(visit) or len(code) > _LONGEST:
        return None
    is_replaced = assigned_name(users[0].statement) == name  # as in `a = …; a = a.sum()`
    visits = [visit, *later[: later.index(users[0 if is_replaced else -1]) + 1]]
    others = [each.statement for each in visits[1:]]
    uses = [(s, n) for s in others for n in walk(s) if isinstance(n, ast.Name) and n.id == name]
    uses = [(s, n) for s, n in uses if isinstance(n.ctx, ast.Load) or not is_replaced]
    if not uses:
        return None
    is_cheap = all(node.op in ("load", "view", *ELEMENTWISE) for node in site.nodes([visit]))
    if len(uses) > (_MOST_USES if is_cheap else 1) or not _may_move(site, visits, name, uses):
        return None
    edits = []
    for statement, use in uses:
        parent = next(node for node in walk(statement) if use in ast.iter_child_nodes(node))
        is_loose = use in getattr(parent, "args", ()) or isinstance(parent, ast.stmt)
        edits.append(text.replace(use, code if is_loose else operand(code)))
    between = (line.strip() for line in text.lines[maker.end_lineno : others[0].lineno - 1])
    lines = [*emit.comments_in(text, maker), *filter(None, between), code_of(text, others, edits)]
    change = Change("inline", f"Compute `{name}` where it is used.", visits, "\n".join(lines))
    change.removes, change.prepares = (
        {name} if site.is_top_level(visit) and not is_replaced else set(),
        True,
    )
    return change


def _may_move(
    site: Site, visits: list[Visit], name: str, uses: list[tuple[ast.stmt, ast.Name]]
) -> bool:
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
    if any(writes(statement) & site.reads(first) for statement in statements[1:-1]):
        return False
    buffer, nodes = first.after[name].buffer, site.nodes(visits)
    end = max(last.times[use][1] for statement, use in uses if statement is last.statement)
    if any(node.writes or not is_pure(node, first.start) for node in nodes if node.time < end):
        return False
    if not is_straight(site.nodes([first])):
        return False
    holders = {hold.name for hold in buffer.holds if hold.frame is first.frame}
    is_written = any(node.writes and node.writes.buffer is buffer for node in nodes)
    return not has_escaped(buffer, last.end) and len(holders) <= 1 and not is_written
