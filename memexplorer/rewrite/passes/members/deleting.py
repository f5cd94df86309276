"""Finds where a member can be deleted, or need not be stored at all.

The proof is the whole notebook's graph. Code that is written later, and reads the member at such
a time, gets an AttributeError or a KeyError.
"""

import ast
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....core.operands import Object
from ...code.deaths import LAZY
from ...code.emit import piece
from ...code.liveness import local_names, parameters, reads, writes
from ...code.text import FUNCTIONS, LOOPS, assigned_name, is_simple, root_name, walk
from ...graph import Plain, Visit
from ...interpret.escape import may_drop
from ...interpret.keys import steady_key
from ...interpret.machine import buffers_in
from ...model.members import Members, MemberUse
from ..site import Site
from ..steps import is_conditional, names_in, value_of, visits_above, visits_below
from .release import EXITS, Manner, Occasion, Release


def releases(site: Site, members: Members, owner: Any, last: MemberUse) -> Iterator[Release]:
    """Yields the statements around a last use after which a member can go, the innermost first."""
    first = _store_of_the_returned(last.visit) or last.visit
    for visit in first.outwards():
        statement = visit.statement
        if not (visit.block and visit.text.owns_its_lines(statement)):
            continue
        visits = [] if isinstance(statement, EXITS) else site.visits_of(statement)
        for tree, code, runs in _spellings(site, visits, visit, owner, last) if visits else ():
            is_idle = visit is first and _is_idle(site, members, runs)
            is_returned = is_idle and first is not last.visit
            if is_returned:
                runs = [run._replace(visit=run.visit.block[-1]) for run in runs]
            if _is_dead_after(members, runs, is_idle=is_idle):
                manner = Manner.LEAVE_OUT if is_idle else Manner.DELETE
                is_public = visit.text.source.is_file and _is_public(members, runs, tree)
                is_public |= type(owner) is dict and _is_shared(visit, tree)
                blanks = _blanks(members, runs) if is_idle else ()
                manner = Manner.RETURN if is_returned else manner
                yield Release(manner, visit, code, runs, is_public, blanks)


def _store_of_the_returned(visit: Visit) -> Visit | None:
    """Returns the `self.out = …` right above a `return self.out`."""
    above, text = visits_above(visit)[-1:] if visit.block else [], visit.text
    match [t.statement for t in above], visit.statement:
        case [ast.Assign([ast.Attribute(ast.Name()) as target]) as store], ast.Return(
            ast.Attribute() as read
        ):
            is_bare = not text.comment(visit.statement) and text.owns_its_lines(visit.statement)
            is_next = store.end_lineno == read.lineno - 1
            return above[0] if is_bare and is_next and text.of(target) == text.of(read) else None
    return None


def _spellings(
    site: Site, visits: list[Visit], visit: Visit, owner: Any, last: MemberUse
) -> Iterator[tuple[ast.expr, str, list[Occasion]]]:
    """Yields the spellings of a member below a statement, each with its owner and its runs."""
    text, key, statement = visit.text, last.key, visit.statement
    if visit is last.visit and isinstance(last.tree, ast.Subscript) and reads(last.tree.slice):
        if all(_stays(site, run, last.tree.value) and _is_fixed(run, last.tree) for run in visits):
            owners = [run.values[last.tree.value] for run in visits]
            keys: list[Any] = [steady_key(run.values[last.tree.slice]) for run in visits]
            runs = [Occasion(*each) for each in zip(visits, owners, keys, strict=True)]
            yield last.tree.value, piece(text, last.tree), runs
        return
    step = f"[{json.dumps(key)}]" if type(owner) is dict else f".{key}"
    for name in sorted(n for n in reads(statement) if visit.after.get(n) is owner):
        yield (
            ast.Name(name),
            name + step,
            [Occasion(run, run.after.get(name), key) for run in visits],
        )
    paths = (t for t, x in visit.values.items() if x is owner and not isinstance(t, ast.Name))
    for tree in (tree for tree in paths if all(_stays(site, run, tree) for run in visits)):
        yield (
            tree,
            piece(text, tree) + step,
            [Occasion(run, run.values[tree], key) for run in visits],
        )


def _stays(site: Site, visit: Visit, tree: ast.expr) -> bool:
    """Whether a path such as `self.layers[i]` runs no code, and a statement leaves it alone."""
    statement = visit.statement
    if tree not in visit.values or not is_simple(statement) or is_conditional(statement, tree):
        return False
    if isinstance(tree, ast.Name):
        return visit.after.get(tree.id) is visit.values[tree]
    base = visit.values.get(getattr(tree, "value", None))
    match tree:
        case ast.Attribute(attr=name) if type(base) is Object and base.kind:
            is_stored = name in base.attributes and name not in base.kind.attributes
        case ast.Subscript() if type(base) in (list, tuple, dict):
            is_stored, name = _is_fixed(visit, tree), ""
        case _:
            return False
    changes = (node for node in site.nodes([visit]) if node.op == "change")
    is_changed = any(
        node.visit.values.get(getattr(node.tree, "value", None)) is base
        and getattr(node.tree, "attr", "") == name
        for node in changes
    )
    return is_stored and not is_changed and _stays(site, visit, tree.value)


def _is_fixed(visit: Visit, item: ast.Subscript) -> bool:
    """Whether an item's key is spelt from variables that its statement leaves as they are."""
    key = item.slice
    if steady_key(visit.values.get(key)) is None or is_conditional(visit.statement, item):
        return False
    owners = (node.value for node in walk(key) if isinstance(node, ast.Attribute | ast.Subscript))
    names = reads(key) - ({"str", "int"} - visit.frame.globals.keys() - visit.before.keys())
    is_text = all(isinstance(owner, ast.Constant) for owner in owners)  # as in `"W{}".format(i)`
    are_kept = (type(x := visit.before.get(n)) is Plain and x is visit.after.get(n) for n in names)
    return is_text and all(are_kept) and reads(key).isdisjoint(writes(visit.statement))


def _is_public(members: Members, runs: list[Occasion], owner: ast.expr) -> bool:
    """Whether other programs that import a file may count on a member."""
    if all(type(run.owner) is Object and str(run.key).startswith("_") for run in runs):
        return False
    if isinstance(runs[0].visit.frame.tree, ast.FunctionDef) and _until_remade(members, runs):
        return False
    is_scratch = type(runs[0].owner) is dict or _is_made_by(runs[0].visit, root_name(owner))
    return not is_scratch or any(members.lasts(run.owner) for run in runs)


def _is_shared(visit: Visit, table: ast.expr) -> bool:
    """Whether a function's later callers may have a dict, and would go through it unawares."""
    function, name = visit.frame.tree, getattr(table, "id", "")
    if not isinstance(function, FUNCTIONS):
        return False
    subscripted = {node.value for node in walk(function) if isinstance(node, ast.Subscript)}
    makers = (s for s in walk(function) if isinstance(s, ast.Assign) and assigned_name(s) == name)
    made = {s.targets[0] for s in makers if _is_a_new_dict(s.value)}
    return not (_is_made_by(visit, name) and set(names_in(function, name)) <= subscripted | made)


def _is_a_new_dict(tree: ast.expr) -> bool:
    match tree:
        case ast.Dict() | ast.DictComp() | ast.Call(ast.Name("dict")):
            return True
    return False


def _until_remade(members: Members, runs: list[Occasion]) -> frozenset[Visit]:
    """Returns what runs until a member is stored again, if its own block always does that."""
    found = set[Visit]()
    for visit, owner, key in runs:
        below = visits_below(visit)
        later = (u for u in members.uses(owner, key) if visit.end <= u.time <= visit.block[-1].end)
        stores = (use.visit for use in later if _replaces(use, visit))
        last = next((t for store in stores for t in store.outwards() if t in below), None)
        if last is None:
            return frozenset()
        found.update(below[: below.index(last) + 1])
    return frozenset(found)


def _is_idle(site: Site, members: Members, runs: list[Occasion]) -> bool:
    """Whether a method only keeps what it is given or returns, and nothing reads it there."""
    visit = runs[0].visit
    statement, function, last = visit.statement, visit.frame.tree, visit.block[-1]
    match statement:
        case ast.Assign([ast.Attribute() as target], value) if isinstance(function, FUNCTIONS):
            is_given = isinstance(value, ast.Name) and value.id in parameters(function)
        case _:
            return False
    is_returned = _store_of_the_returned(last) is visit
    if not (is_returned or (is_given and visit.block[1:])):
        return False
    own = (target, value_of(last.statement)) if is_returned else (target,)
    for run in runs:
        for use in members.uses(run.owner, run.key):
            if not (use.tree in own or _is_a_spare_blank(site, use, runs)):
                return False
        kept, later = buffers_in(run.visit.values.get(value)), site.graph.nodes[run.visit.end :]
        if not any(x.buffer in kept for node in later if node.op != "load" for x in node.inputs):
            return False
    return True


def is_a_blank(statement: ast.stmt) -> bool:
    """Whether a statement is like `self.x = None`."""
    match statement:
        case ast.Assign([ast.Attribute(ast.Name())], ast.Constant(None)):
            return True
    return False


def _is_a_spare_blank(site: Site, use: MemberUse, runs: list[Occasion]) -> bool:
    """Whether a use is a `self.x = None` that only these owners run, and that can be left out."""
    visit, owners = use.visit, {id(run.owner) for run in runs}
    if not (use.is_store and is_a_blank(visit.statement) and visit.text is runs[0].visit.text):
        return False
    served = {id(t.values.get(use.tree.value)) for t in site.visits_of(visit.statement)}
    return served <= owners and visit.text.owns_its_lines(visit.statement)


def _blanks(members: Members, runs: list[Occasion]) -> tuple[Visit, ...]:
    """Returns a run of each statement that sets a member to None."""
    visits = (use.visit for run in runs for use in members.uses(run.owner, run.key))
    return tuple({t.statement: t for t in visits if is_a_blank(t.statement)}.values())


def _is_made_by(visit: Visit, name: str) -> bool:
    """Whether a name is a variable of the statement's function, and no parameter."""
    function = visit.frame.tree
    return name in local_names(function) and name not in parameters(function)


def _is_dead_after(members: Members, runs: list[Occasion], *, is_idle: bool) -> bool:
    """Whether each run of a statement leaves the member set, and nothing reads it again."""
    fates, meanwhile = defaultdict(list), _until_remade(members, runs)
    kinds = {getattr(run.owner, "kind", None): run for run in runs}.values()
    if not meanwhile and any(members.has_an_idle_reader(run.owner, run.key) for run in kinds):
        return False
    for visit, owner, key in runs:
        if visit.is_guarded or type(owner) is not type(runs[0].owner):
            return False
        if not members.is_all_seen(owner, key, meanwhile):
            return False
        if (fate := _fate(visit, members.uses(owner, key))) is None:
            return False
        fates[id(owner)].append(fate._replace(was_read=fate.was_read or is_idle))
    lasting = (run.owner for run in runs if members.lasts(run.owner))
    return all(_may_end_without(owner, fates[id(owner)]) for owner in lasting)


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
        if any(isinstance(node, EXITS) for s in above for node in _without_definitions(s)):
            return False
    return True


def _has_a_turn(visit: Visit) -> bool:
    """Whether a statement is a loop over items that are the same in every run of it."""
    items = visit.values.get(getattr(visit.statement, "iter", None))
    if type(items) is Plain:
        return items.is_known and items.is_steady and bool(items.value)
    scope = walk(visit.text.scope(visit.statement))  # other data may pass none of a filter's tests
    is_filtered = type(items) is list and any(getattr(node, "ifs", None) for node in scope)
    return type(items) in (list, tuple) and bool(items) and not is_filtered


def _without_definitions(statement: ast.stmt) -> tuple[ast.AST, ...]:
    return () if isinstance(statement, ast.FunctionDef | ast.ClassDef) else walk(statement)
