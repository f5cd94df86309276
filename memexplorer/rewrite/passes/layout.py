"""Gives statements that share a line one each, since the other passes edit whole lines.

Before:
    t = np.sin(x); y = np.exp(t)

After:
    t = np.sin(x)
    y = np.exp(t)
"""

import ast
from collections.abc import Iterator
from dataclasses import replace

from ..code.emit import indented
from ..code.liveness import mentions
from ..code.text import is_simple
from ..graph import Turn
from .change import Change
from .site import Site


def changes(site: Site) -> Iterator[Change]:
    for turn in site.making_turns():
        if not turn.text.owns_its_lines(turn.statement) and (change := _split(turn)):
            yield _with_neighbours(change)


def _with_neighbours(change: Change) -> Change:
    """Shared lines that follow each other are likely to be edited together."""
    block = change.turns[0].block
    for is_below in (False, True):
        while 0 <= (index := block.index(change.turns[-is_below]) + 2 * is_below - 1) < len(block):
            turn = block[index]
            is_shared = is_simple(turn.statement) and not turn.text.owns_its_lines(turn.statement)
            if not (other := is_shared and _split(turn)):
                break
            upper, lower = (change, other) if is_below else (other, change)
            if upper.statements[-1].end_lineno != lower.statements[0].lineno - 1:
                break
            change = replace(
                change, turns=upper.turns + lower.turns, code=f"{upper.code}\n{lower.code}"
            )
    return change


def _split(turn: Turn) -> Change | None:
    text, statement = turn.text, turn.statement
    owner, block = text.home[statement]
    lines = {statement.lineno, statement.end_lineno}
    same = [s for s in block if s.lineno in lines or s.end_lineno in lines]
    turns = [other for other in turn.block if other.statement in same]
    head, tail = text.ahead_of(same[0]).strip(), text.comment(same[-1])
    is_shown = same[-1] is text.tree.body[-1] and isinstance(same[-1], ast.Expr)
    if len(turns) < len(same) or any("__magic__" in mentions(s) for s in same) or "\\" in tail:
        return None
    if head and (not head.endswith(":") or head.startswith("%") or owner.lineno < same[0].lineno):
        return None
    if tail.strip().startswith(";") and not is_shown:
        tail = tail.replace(";", "", 1)
    code = "\n".join(map(text.of, same)) + tail
    code = f"{head}\n{indented(code)}" if head else code
    return Change(
        "layout", "Give each statement a line.", turns, code, prepares=True, computes=False
    )
