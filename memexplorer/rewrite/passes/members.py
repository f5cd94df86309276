"""Deletes an attribute or an item whose array nothing reads again.

The proof is the whole notebook's graph. Code that is written later, and reads the member at such
a time, gets an AttributeError or a KeyError.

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
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..code.deaths import LAZY
from ..code.emit import code_of, indented
from ..code.liveness import local_names, parameters, reads
from ..code.text import LOOPS, Lines, is_simple, walk
from ..graph import Buffer, Plain, Visit
from ..interpret.escape import may_drop
from ..interpret.machine import buffers_in
from ..model.members import Members, MemberUse
from . import endings
from .change import Change
from .layout import split_if_shared
from .site import Site
from .spelling import deleting

_EXITS = (ast.Break, ast.Continue, ast.Return)
_LARGE = 50  # a member is worth a line if it holds the peak divided by this


class _Deletion(NamedTuple):
    """A statement after which a member is dead, and the member's spelling there."""

    visit: Visit
    code: str
    members: set[tuple[int, str]]  # the owners' ids and the key, over all its runs


def changes(site: Site) -> Iterator[Change]:
    if not (site.graph.touches and site.graph.is_whole and (idle := _idle(site))):
        return
    members = Members(site.graph)
    by_text, covered = defaultdict(list), set[tuple[int, str]]()
    for owner in members.owners.values():
        for key in members.keys(owner):
            last = _last_use(members.uses(owner, key), site.node.time, idle)
            places = _places(site, members, owner, key, last) if last else ()
            if place := next((p for p in places if covered.isdisjoint(p.members)), None):
                by_text[place.visit.text].append(place)
                covered |= place.members
            elif last and (opener := split_if_shared(last.visit)):
                yield opener
    for own in by_text.values():
        yield _change(own, prepares=len(by_text) > 1)


def _idle(site: Site) -> set[Buffer]:
    """Returns the large buffers that are live at the high point, and never used from then on."""
    used = {x.buffer for node in site.graph.nodes[site.node.time :] for x in node.inputs}
    live = (b for b in site.profile.live_at(site.node) if b.size * _LARGE >= site.profile.peak)
    return {buffer for buffer in live if buffer not in used and buffer.born < site.node.time}


def _last_use(uses: list[MemberUse], time: int, idle: set[Buffer]) -> MemberUse | None:
    """Returns a member's last use before a time, if it then holds one of the idle buffers."""
    earlier = [use for use in uses if use.time <= time and use.value is not None]
    return earlier[-1] if earlier and not idle.isdisjoint(buffers_in(earlier[-1].value)) else None


def _places(
    site: Site, members: Members, owner: Any, key: str, last: MemberUse
) -> Iterator[_Deletion]:
    """Yields the statements around a last use after which a member can go, the innermost first."""
    for visit in last.visit.outwards():
        statement = visit.statement
        if visit.end > site.node.time or not visit.block or not _may_be_followed(visit):
            continue
        for name in sorted(n for n in reads(statement) if visit.after.get(n) is owner):
            is_shared = members.lasts(owner) or not _is_made_by(visit, name)
            if visit.text.source.is_file and is_shared:
                continue  # other programs import the file, and may read the member
            runs = [(run, run.after.get(name)) for run in site.visits_of(statement)]
            if _is_dead_after(members, runs, key):
                code = f"{name}[{json.dumps(key)}]" if type(owner) is dict else f"{name}.{key}"
                yield _Deletion(visit, code, {(id(each), key) for _, each in runs})


def _is_made_by(visit: Visit, name: str) -> bool:
    """Whether a name is a variable of the statement's function, and no parameter."""
    function = visit.frame.tree
    return name in local_names(function) and name not in parameters(function)


def _may_be_followed(visit: Visit) -> bool:
    statement = visit.statement
    return visit.text.owns_its_lines(statement) and not isinstance(statement, _EXITS)


def _is_dead_after(members: Members, runs: list[tuple[Visit, Any]], key: str) -> bool:
    """Whether each run of a statement leaves the member set, and nothing reads it again."""
    fates = []
    for visit, owner in runs:
        if visit.is_guarded or type(owner) is not type(runs[0][1]):
            return False
        if not members.is_all_seen(owner, key):
            return False
        if (fate := _fate(visit, members.uses(owner, key))) is None:
            return False
        fates.append(fate)
    lasting = {id(owner): owner for _, owner in runs if members.lasts(owner)}
    pairs = list(zip(runs, fates, strict=True))
    return all(
        _may_end_without(owner, [fate for (_, each), fate in pairs if each is owner])
        for owner in lasting.values()
    )


def _may_end_without(owner: Any, fates: list["_Outlook"]) -> bool:
    """Whether the user would not miss what these deletions do to an owner that lasts."""
    if type(owner) is dict:  # its keys would be in another order
        return False
    # The last value may be a result. It is not if each turn of a loop makes one and uses it up.
    in_loops = [fate for fate in fates if fate.is_of_one_turn is not None]
    is_scratch = any(f.is_remade for f in in_loops) and all(f.is_of_one_turn for f in in_loops)
    return all(fate.is_remade or (is_scratch and fate.was_read) for fate in fates)


class _Outlook(NamedTuple):
    """What becomes of the value that a member has after one run of a statement."""

    is_remade: bool  # a later statement surely stores another
    was_read: bool
    is_of_one_turn: bool | None  # this turn of the outermost loop stored it; None outside loops


def _fate(visit: Visit, uses: list[MemberUse]) -> _Outlook | None:
    """Returns None if the member may be read after a statement, or may not exist by then."""
    inside = [i for i, use in enumerate(uses) if visit in use.visit.outwards()]
    proofs = (uses[i] for i in inside if uses[i].value is not None)
    if not any(_surely_runs(use.visit, visit) for use in proofs):
        return None
    earlier, later = uses[: inside[-1] + 1], uses[inside[-1] + 1 :]
    is_deleted = any(isinstance(use.visit.statement, ast.Delete) for use in uses)
    if is_deleted or not may_drop([use.value for use in uses]):
        return None
    open_ = list(itertools.takewhile(lambda use: not _replaces(use, visit), later))
    if not all(use.is_store for use in open_):
        return None
    return _outlook(visit, earlier, is_remade=len(open_) < len(later))


def _outlook(visit: Visit, earlier: list[MemberUse], *, is_remade: bool) -> _Outlook:
    stored = max((use.time for use in earlier if use.is_store), default=-1)
    was_read = any(not use.is_store and use.time >= stored for use in earlier[-1:])
    turns = [v for v in visit.outwards() if v.parent and isinstance(v.parent.statement, LOOPS)]
    born = max((b.born for use in earlier for b in buffers_in(use.value)), default=-1)
    is_of_one_turn = max(stored, born) >= turns[-1].block[0].start if turns else None
    return _Outlook(is_remade, was_read, is_of_one_turn)


def _replaces(use: MemberUse, start: Visit) -> bool:
    return use.is_store and _surely_runs(use.visit, start)


def _surely_runs(visit: Visit, given: Visit) -> bool:
    """Whether all of a statement runs whenever another does, going by the text around it."""
    shared = set(given.outwards())
    for each in visit.outwards():
        statement = each.statement
        if each in shared and each is not given:
            return True
        if is_simple(statement):
            is_sure = not any(isinstance(node, LAZY) for node in walk(statement))
        else:
            is_sure = _has_a_turn(each)
        if not (is_sure and each.block) or each.is_aside > given.is_aside:
            return False
        if each is given:
            return True
        above = (other.statement for other in each.block[: each.block.index(each)])
        if any(isinstance(node, _EXITS) for s in above for node in _without_definitions(s)):
            return False
    return True


def _has_a_turn(visit: Visit) -> bool:
    """Whether a statement is a loop over items that are the same in every run of it."""
    items = visit.values.get(getattr(visit.statement, "iter", None))
    if type(items) is Plain:
        return items.is_known and items.is_steady and bool(items.value)
    return type(items) in (list, tuple) and bool(items)


def _without_definitions(statement: ast.stmt) -> tuple[ast.AST, ...]:
    return () if isinstance(statement, ast.FunctionDef | ast.ClassDef) else walk(statement)


def _change(places: list[_Deletion], *, prepares: bool) -> Change:
    codes = defaultdict(list)
    for visit, code, _ in sorted(
        places, key=lambda place: (place.visit.statement.lineno, place.code)
    ):
        codes[visit.statement].append(code)
    first = next(p.visit for p in places if p.visit.statement is next(iter(codes)))
    text, names = first.text, list(dict.fromkeys(c for own in codes.values() for c in own))
    extra = []
    for statement, own in codes.items():  # of two that end on one line, the inner lands higher
        line = (statement.end_lineno or 0) + 1
        extra.append(Lines(line, line, indented(deleting(*own), text.indent(statement))))
    code, message = (
        code_of(text, [first.statement]),
        endings.message_for(names, "attributes and items"),
    )
    return Change("members", message, [first], code, extra=extra, computes=False, prepares=prepares)
