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
from ..code.text import is_simple
from ..graph import Visit
from .change import Change
from .site import Site
from .steps import is_magic


def changes(site: Site) -> Iterator[Change]:
    for visit in site.making_visits():
        if not visit.text.owns_its_lines(visit.statement) and (change := _split(visit)):
            yield _with_neighbours(change)


def _with_neighbours(change: Change) -> Change:
    """Shared lines that follow each other are likely to be edited together."""
    block = change.visits[0].block
    for is_below in (False, True):
        while 0 <= (index := block.index(change.visits[-is_below]) + 2 * is_below - 1) < len(block):
            visit = block[index]
            is_shared = is_simple(visit.statement) and not visit.text.owns_its_lines(
                visit.statement
            )
            if not (other := is_shared and _split(visit)):
                break
            upper, lower = (change, other) if is_below else (other, change)
            if upper.statements[-1].end_lineno != lower.statements[0].lineno - 1:
                break
            change = replace(
                change, visits=upper.visits + lower.visits, code=f"{upper.code}\n{lower.code}"
            )
    return change


def _split(visit: Visit) -> Change | None:
    text, statement = visit.text, visit.statement
    owner, block = text.home[statement]
    lines = {statement.lineno, statement.end_lineno}
    same = [s for s in block if s.lineno in lines or s.end_lineno in lines]
    visits = [other for other in visit.block if other.statement in same]
    head, tail = text.ahead_of(same[0]).strip(), text.comment(same[-1])
    is_shown = same[-1] is text.tree.body[-1] and isinstance(same[-1], ast.Expr)
    if len(visits) < len(same) or any(is_magic(s) for s in same) or "\\" in tail:
        return None
    if head and (not head.endswith(":") or head.startswith("%") or owner.lineno < same[0].lineno):
        return None
    if tail.strip().startswith(";") and not is_shown:
        tail = tail.replace(";", "", 1)
    code = "\n".join(map(text.of, same)) + tail
    code = f"{head}\n{indented(code)}" if head else code
    return Change(
        "layout", "Give each statement a line.", visits, code, prepares=True, computes=False
    )
