"""Gives statements that share a line one each, since the other passes edit whole lines.

Before:
    t = np.sin(x); y = np.exp(t)

After:
    t = np.sin(x)
    y = np.exp(t)
"""

from collections.abc import Iterator
from dataclasses import replace

from ..code.emit import indented
from ..code.text import is_simple
from ..graph import Visit
from .change import Change
from .site import Site
from .steps import is_displayed, is_magic, visits_above, visits_below


def changes(site: Site) -> Iterator[Change]:
    for visit in site.making_visits():
        if change := split_if_shared(visit):
            yield _with_neighbours(change)


def _with_neighbours(change: Change) -> Change:
    """Adds the shared lines right above and below, which are likely to be edited together."""
    for visit in reversed(visits_above(change.visits[0])):
        if visit not in change.visits:
            if not (longer := _joined(split_if_shared(visit), change)):
                break
            change = longer
    for visit in visits_below(change.visits[-1]):
        if visit not in change.visits:
            if not (longer := _joined(change, split_if_shared(visit))):
                break
            change = longer
    return change


def split_if_shared(visit: Visit) -> Change | None:
    is_shared = is_simple(visit.statement) and not visit.text.owns_its_lines(visit.statement)
    return _split(visit) if is_shared else None


def _joined(upper: Change | None, lower: Change | None) -> Change | None:
    if not (upper and lower) or upper.statements[-1].end_lineno != lower.statements[0].lineno - 1:
        return None
    return replace(upper, visits=upper.visits + lower.visits, code=f"{upper.code}\n{lower.code}")


def _split(visit: Visit) -> Change | None:
    text, statement = visit.text, visit.statement
    owner, block = text.home[statement]
    lines = {statement.lineno, statement.end_lineno}
    same = [s for s in block if s.lineno in lines or s.end_lineno in lines]
    visits = [other for other in visit.block if other.statement in same]
    head, tail = text.ahead_of(same[0]).strip(), text.comment(same[-1])
    is_shown = is_displayed(text, same[-1])
    if len(visits) < len(same) or any(map(is_magic, same)) or "\\" in tail:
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
