"""Lets go of the arrays in attributes and items that nothing reads again.

Before:
    class Stage:
        def run(self, x):
            self.out = np.cumsum(x)
    first, second, third = Stage(), Stage(), Stage()
    for _ in range(3):
        first.run(x)
        second.run(first.out)
        third.run(second.out)
        y = third.out.max()

After:
    class Stage:
        def run(self, x):
            self.out = np.cumsum(x)
    first, second, third = Stage(), Stage(), Stage()
    for _ in range(3):
        first.run(x)
        second.run(first.out)
        del first.out
        third.run(second.out)
        del second.out
        y = third.out.max()
        del third.out
"""

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...code.emit import code_of, dedented, indented
from ...code.text import WIDTH, Edit, Lines, Text
from ...graph import Buffer
from ...interpret.machine import buffers_in
from ...model.members import Key, Members, MemberUse
from ...model.prices import Loss, Prices
from .. import endings
from ..change import Change
from ..layout import split_if_shared
from ..site import Site
from ..spelling import deleting as del_line
from . import clearing, deleting
from .release import Manner, Release, by_line, fewest

_REPLACING = (Manner.LEAVE_OUT, Manner.RETURN)
_LARGE = 50  # a member is worth a line if it holds the peak divided by this


def changes(site: Site) -> Iterator[Change]:
    if not (site.graph.touches and site.graph.is_whole and (idle := _idle(site))):
        return
    members = Members(site.graph)
    last_uses = [
        (owner, last)
        for owner in members.owners.values()
        for key in members.keys(owner)
        if members.is_plain(owner, key)
        if (last := _last_use(site, members.uses(owner, key)))
    ]
    waiting = [last for _, last in last_uses if not idle.isdisjoint(buffers_in(last.value))]
    found = _releases(site, members, last_uses, may_be_public=False) if waiting else []
    yield from _changes(fewest(site, members, found), ())
    yield from filter(None, (split_if_shared(last.visit) for last in waiting))
    in_files = any(last.visit.text.source.is_file for last in waiting)
    if in_files or any(isinstance(last.tree, ast.Subscript) for last in waiting):
        found = fewest(site, members, _releases(site, members, last_uses, may_be_public=True))
        if any(release.is_public for release in found):
            yield from _changes(
                found, ((Loss.MODULE_STATE if in_files else Loss.SHARED_ITEMS).of(),)
            )


def _idle(site: Site) -> set[Buffer]:
    """Returns the large buffers that are live at the high point, and never used from then on."""
    used = {x.buffer for node in site.graph.nodes[site.node.time :] for x in node.inputs}
    live = (b for b in site.profile.live_at(site.node) if b.size * _LARGE >= site.profile.peak)
    return {buffer for buffer in live if buffer not in used and buffer.born < site.node.time}


def _last_use(site: Site, uses: list[MemberUse]) -> MemberUse | None:
    """Returns the last use of one of a member's large values: before the high point, if one is."""
    found = [
        use
        for use, following in itertools.zip_longest(uses, uses[1:])
        if following is None or following.is_store
        if sum(b.size for b in buffers_in(use.value)) * _LARGE >= site.profile.peak
    ]
    earlier = [use for use in found if use.time <= site.node.time]
    return earlier[-1] if earlier else next(iter(found), None)


def _releases(
    site: Site,
    members: Members,
    last_uses: list[tuple[Any, MemberUse]],
    *,
    may_be_public: bool,
) -> list[Release]:
    """Returns one edit at most for each member."""
    found, covered = [], set[tuple[int, Key]]()
    for owner, last in last_uses:
        if (id(owner), last.key) in covered:
            continue
        stores = {u.visit.statement: u for u in members.uses(owner, last.key) if u.is_store}
        clearings = (clearing.releases(site, members, store) for store in stores.values())
        ways = itertools.chain(deleting.releases(site, members, owner, last), *clearings)
        allowed = (each for each in ways if may_be_public or not each.is_public)
        if release := next((each for each in allowed if covered.isdisjoint(each.members)), None):
            found.append(release)
            covered |= release.members
    returning = {each.visit.statement for each in found if each.manner is Manner.RETURN}
    return [r for r in found if r.manner is not Manner.DELETE or r.visit.statement not in returning]


def _changes(releases: list[Release], prices: Prices) -> Iterator[Change]:
    """Yields a change for each cell or file."""
    by_text: dict[Text, list[Release]] = defaultdict(list)
    blanks = [r._replace(manner=Manner.LEAVE_OUT, visit=t) for r in releases for t in r.blanks]
    for release in sorted([*releases, *blanks], key=lambda each: each.visit.statement.lineno):
        by_text[release.visit.text].append(release)
    for text, own in by_text.items():
        extra = list(map(_lines, by_line(sorted(own, key=lambda each: each.manner.value))))
        first = min(own, key=lambda each: each.manner in _REPLACING)
        visits, code = [first.visit], code_of(text, [first.visit.statement])
        if first.manner in _REPLACING:
            extra.remove(lines := _lines([first]))
            last = first.visit.block[-1] if first.manner is Manner.RETURN else first.visit
            visits, code = (
                list(dict.fromkeys([first.visit, last])),
                dedented(lines.code, text.indent(first.visit.statement)),
            )
        names = list(dict.fromkeys(release.code for release in own))
        message = endings.message_for(names, "attributes and items")
        change = Change("members", message, visits, code, extra=extra, computes=False)
        change.prepares, change.prices = len(by_text) > 1, prices
        yield change


def _lines(group: list[Release]) -> Lines:
    """Returns the lines that make some edits in the same way at the same statement."""
    manner, visit = group[0].manner, group[0].visit
    text, statement = visit.text, visit.statement
    first = end = (statement.end_lineno or 0) + 1
    if manner is Manner.RETURN:
        sign = text.text.index("=", text.start(statement))
        head = Edit(
            text.start(statement), sign + 1, "return" if text.text[sign + 1] == " " else "return "
        )
        return Lines(statement.lineno, end + 1, text.span(statement.lineno, end - 1, [head]))
    rows, room = [[group[0].code]], WIDTH - len(text.indent(statement))
    for release in group[1:]:
        if max(map(len, _line(manner, [*rows[-1], release.code]).splitlines())) > room:
            rows.append([])
        rows[-1].append(release.code)
    if manner is Manner.CLEAR:
        first = end = text.first_line(statement)
    elif manner is Manner.LEAVE_OUT:
        first = statement.lineno
    code = "\n".join(_line(manner, row) for row in rows)
    block = text.home[statement][1]
    may_be_emptied = manner is Manner.LEAVE_OUT and all(map(deleting.is_a_blank, block))
    if may_be_emptied and statement is block[0]:
        code = f"pass  {code}"
    return Lines(first, end, indented(code, text.indent(statement)))


def _line(manner: Manner, codes: list[str]) -> str:
    if manner is Manner.LEAVE_OUT:
        return f"# `{codes[0]}` is not kept, since nothing reads it."
    if manner is Manner.CLEAR:  # after an error, None would pass for a value
        return f"{' = '.join(codes)} = None\n{del_line(*codes)}  # remade below"
    return del_line(*codes)
