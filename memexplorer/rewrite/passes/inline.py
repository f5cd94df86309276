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

from .. import emit
from ..emit import Change, code_of, operand, piece
from ..graph import Turn
from ..liveness import mentions, reads, writes
from ..ops.table import ELEMENTWISE
from ..text import assigned_name, is_simple, walk
from . import site as asking
from .axis import is_conditional
from .site import Site

_MOST_USES, _LONGEST = 3, 60
_PRODUCTS = ("matmul", "dot")
_PATTERNS = {
    "select": ("sum", "mean"),
    "multiply": ("sum", *_PRODUCTS),
    **dict.fromkeys(_PRODUCTS, (*_PRODUCTS, "trace", "diag", "diagonal")),
    **dict.fromkeys(("tile", "repeat", "outer"), tuple(ELEMENTWISE)),
}


def changes(site: Site) -> Iterator[Change]:
    for turn in site.making_turns():
        if (name := assigned_name(turn.statement)) and (change := _inlined(site, turn, name)):
            yield change


def openings(site: Site) -> Iterator[Change]:
    """Only where the maker and its user together are a pattern of the masks or the algebra."""
    for turn in site.making_turns():
        name, value = (
            assigned_name(turn.statement),
            getattr(turn.statement, "value", turn.statement),
        )
        if name and (maker := turn.nodes.get(value)) and maker.op in _PATTERNS:
            later = site.nodes(turn.block[turn.block.index(turn) :])
            users = [
                n
                for n in later
                if n.op != "load"
                and maker.allocated
                and any(x.buffer is maker.outputs[0].buffer for x in n.inputs)
            ]
            if (
                len(users) == 1
                and users[0].op in _PATTERNS[maker.op]
                and (change := _inlined(site, turn, name))
            ):
                yield change


def _inlined(site: Site, turn: Turn, name: str) -> Change | None:
    text, later = turn.text, turn.block[turn.block.index(turn) + 1 :]
    value: ast.expr = turn.statement.value  # type: ignore[attr-defined]
    users = [other for other in later if name in mentions(other.statement)]
    if (
        not users
        or name in reads(value)
        or not site.gives_new(turn)
        or len(piece(text, value)) > _LONGEST
    ):
        return None
    turns = [turn, *later[: later.index(users[-1]) + 1]]
    statements, liveness = [each.statement for each in turns], site.liveness(turn)
    uses = [
        (s, n) for s in statements[1:] for n in walk(s) if isinstance(n, ast.Name) and n.id == name
    ]
    if not all(map(is_simple, statements)) or any(
        is_conditional(s, n) or not isinstance(n.ctx, ast.Load) for s, n in uses
    ):
        return None
    if any(isinstance(s, ast.Assert) for s, _ in uses) or any(
        writes(s) & reads(value) for s in statements[1:-1]
    ):
        return None
    is_cheap = all(node.op in ("load", "view", *ELEMENTWISE) for node in site.nodes([turn]))
    if len(uses) > (_MOST_USES if is_cheap else 1) or liveness.is_needed(name, statements):
        return None
    if site.is_top_level(turn) and liveness.is_assigned_elsewhere(name, statements):
        return None
    x, last = turn.after[name], max(users[-1].times[n][1] for s, n in uses if s is statements[-1])
    nodes = site.profile.graph.nodes[turn.start : users[-1].end]
    if not all(
        asking.is_pure(n, users[-1].end)
        or (n.reaches >= turn.start and not n.writes and asking.is_pure(n, turn.start))
        for n in nodes
        if n.time < last
    ):
        return None
    if (
        x.buffer.escapes <= users[-1].end
        or len({h.name for h in x.buffer.holds if h.frame is turn.frame}) > 1
    ):
        return None
    if any(n.writes and n.writes.buffer is x.buffer for n in nodes):
        return None
    edits = []
    for statement, use in uses:
        parent = next(node for node in walk(statement) if use in ast.iter_child_nodes(node))
        is_loose = use in getattr(parent, "args", ()) or isinstance(parent, ast.stmt)
        edits.append(
            text.replace(use, piece(text, value) if is_loose else operand(piece(text, value)))
        )
    between = text.lines[statements[0].end_lineno : statements[1].lineno - 1]
    comments = [
        *emit.comments_in(text, statements[0]),
        *(line.strip() for line in between if line.strip()),
    ]
    code = "\n".join([*comments, code_of(text, statements[1:], edits)])
    removes = {name} if site.is_top_level(turn) else set()
    return Change(
        "inline", f"Compute `{name}` where it is used.", turns, code, removes=removes, prepares=True
    )
