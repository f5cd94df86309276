"""Finds where an attribute's old array can go, ahead of the statement that replaces it.

Both happen in one block, so the object is the same as before whenever that block has ended. The
proof is the text between them, and holds for any other program that uses the class.
"""

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from ....core.operands import Object
from ...code.liveness import writes
from ...code.text import LOOPS, is_parted, is_simple, walk
from ...graph import Access, Visit
from ...interpret.escape import may_drop
from ...model.members import ANY, Members, MemberUse
from ...model.unseen import reached_from
from ..site import Site
from ..steps import visits_above
from .release import EXITS, Manner, Occasion, Release

_LEAVING = (*EXITS, ast.Raise, ast.Yield, ast.YieldFrom, ast.Await)


def releases(site: Site, members: Members, store: MemberUse) -> Iterator[Release]:
    """Yields the edit that drops the old value as early as can be, if there is one."""
    match store.tree:
        case ast.Attribute(ast.Name(name) as base, key) if store.visit.block:
            stores = [
                Occasion(v, v.values.get(base), key) for v in site.visits_of(store.visit.statement)
            ]
        case _:
            return
    if not all(_is_scratch(members, run) for run in stores):
        return
    count = min(_reach(site, run, name) for run in stores)
    last = store.visit.block.index(store.visit)
    window = store.visit.block[last + 1 - count : last + 1]
    first = next((t for t in window if any(node.allocated for node in site.nodes([t]))), None)
    if first and first.text.owns_its_lines(first.statement):
        place = first.block.index(first)
        runs = [run._replace(visit=run.visit.block[place]) for run in stores]
        # A run of the block that ended sooner would be left without it.
        if len(runs) == len(site.visits_of(first.statement)):
            yield Release(Manner.CLEAR, first, f"{name}.{key}", runs)


def _is_scratch(members: Members, run: Occasion) -> bool:
    """Whether an attribute is made to be worked with. An error must leave any other in place."""
    if type(run.owner) is not Object or not members.is_plain(run.owner, run.key):
        return False
    uses = members.uses(run.owner, run.key)
    if any(use.key == ANY for use in uses) or not may_drop([use.value for use in uses]):
        return False
    block = set(run.visit.block)
    own = [use for use in uses if not block.isdisjoint(use.visit.outwards())]
    is_made_first = bool(own) and own[0].is_store and own[0].visit is run.visit
    turns = [t for t in run.visit.outwards() if t.parent and isinstance(t.parent.statement, LOOPS)]
    end = (turns[-1] if turns else run.visit).block[-1].end
    return is_made_first and any(not u.is_store and run.visit.end <= u.time <= end for u in uses)


def _reach(site: Site, run: Occasion, name: str) -> int:
    """Counts the statements, from a store upwards, that surely do without the old value."""
    upwards = reversed([*visits_above(run.visit), run.visit])
    return len(list(itertools.takewhile(lambda t: _does_without(site, t, run, name), upwards)))


def _does_without(site: Site, visit: Visit, run: Occasion, name: str) -> bool:
    """Whether a statement can neither read an attribute on any path, nor leave its block."""
    statement = visit.statement
    trees: Any = walk(statement)
    if not is_simple(statement) or any(isinstance(tree, _LEAVING) for tree in trees):
        return False
    if visit.is_guarded or name in writes(statement):
        return False
    if is_parted(visit.text, statement, run.visit.statement):
        return False
    of_the_class = run.owner.kind.attributes  # a subclass may have other methods and properties
    if any(isinstance(tree, ast.Attribute) and tree.attr in of_the_class for tree in trees):
        return False
    if any(not node.is_direct or Access.KEEPS in node.access for node in site.nodes([visit])):
        return False
    reached = reached_from(site.graph, [statement])
    return reached is not None and run.key not in reached.keys and name not in reached.wholes
