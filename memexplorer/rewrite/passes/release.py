"""Lets go of an array after its last use, and makes one no sooner than it is needed.

Before:
    big = np.cumsum(x)
    step = np.cumsum(big)
    y = np.cumsum(step)

After:
    big = np.cumsum(x)
    step = np.cumsum(big)
    del big
    y = np.cumsum(step)
"""

import ast
from collections.abc import Iterator
from typing import Any

from ..code.deaths import Sweep
from ..code.emit import BlockedError, code_of, indented, with_comments
from ..code.liveness import mentions, reads, stores, stores_in, taken_by, writes
from ..code.text import Lines, assigned_name, is_simple, walk
from ..graph import Array, Buffer, Visit
from ..interpret.escape import may_drop, may_free
from ..interpret.machine import buffers_in
from ..interpret.mutation import RANDOM_STATE
from ..model.prices import Loss
from . import endings, guards
from .change import Change
from .site import Site
from .spelling import deleting
from .steps import is_idle, is_pure, is_straight
from .tile.sizing import is_tiled

_MOST_BUFFERS = 5
_EXITS = (ast.Break, ast.Continue, ast.Return, ast.Raise, ast.Yield, ast.Await)


def changes(site: Site) -> Iterator[Change]:
    time = site.node.time
    for buffer in site.profile.live_at(site.node)[:_MOST_BUFFERS]:
        holds = [hold for hold in buffer.holds if hold.start <= time <= hold.end]
        frames, names = {hold.frame for hold in holds}, sorted({hold.name for hold in holds})
        if len(frames) != 1:
            continue
        for visit in site.node.visit.outwards():
            if visit.frame in frames and visit.block:
                yield from site.each_of((_drop, _delete, _clear, _put_off), visit, names, buffer)


def _change(visit: Visit, code: str, message: str) -> Change:
    return Change("release", message, [visit], code, computes=False)


def _need_no_escape(buffer: Buffer, values: list[object], names: list[str]) -> None:
    if not (may_free(buffer) and may_drop(values)):
        raise BlockedError(f"code that is not understood may still use `{names[0]}`")


def _uses(visits: list[Visit], names: list[str]) -> list[Visit]:
    return [visit for visit in visits if mentions(visit.statement).intersection(names)]


def _drop(site: Site, visit: Visit, names: list[str], buffer: Buffer) -> Change | None:
    """Leaves out the making of an array that is replaced before anything reads it."""
    maker = site.maker(buffer).visit
    is_local = maker.frame is visit.frame and not site.is_top_level(maker)
    if not is_local or [assigned_name(maker.statement)] != names:
        return None
    nodes, statement = site.nodes([maker]), maker.statement
    is_plain = is_idle(nodes, maker.start) and all(node.visit is maker for node in nodes)
    if not is_plain or site.liveness(maker).read_after(names[0], statement) or len(maker.block) < 2:
        return None
    if maker.text.comment(statement).strip() or site.notebook.defines_operators:
        return None
    return _change(maker, "", f"Leave out the first `{names[0]}`, which nothing reads.")


def _delete(site: Site, visit: Visit, names: list[str], buffer: Buffer) -> Change | None:
    """Deletes a cell's own array after its last use, above or in a loop's turn before.

    All other deletions are supposed while the search runs, and are written by `endings`.
    """
    if site.notebook.starts_afresh or not site.is_top_level(visit):
        return None
    if not all(places := [_death(site, visit, name, buffer) for name in names]):
        return None
    last = max(filter(None, places), key=lambda place: place.end)
    text = last.text
    if last.statement is text.tree.body[-1] or not all(place in last.block for place in places):
        return None
    _need_no_escape(buffer, [last.after.get(name) for name in names], names)
    code = f"{code_of(text, [last.statement])}\n{deleting(*names)}"
    change = _change(last, code, endings.message_for(names))
    later = (n for n in walk(text.tree) if getattr(n, "lineno", 0) > last.statement.lineno)
    if last.is_guarded and any(not writes(node).isdisjoint(names) for node in later):
        return None  # after a caught error it would be gone, though the plan says that it stays
    remakers = (s for s in text.tree.body if s.lineno > last.statement.lineno)
    change.removes = set(names) - set(map(assigned_name, remakers))
    return change


def _death(site: Site, visit: Visit, name: str, buffer: Buffer) -> Visit | None:
    """Returns the statement before the high point after which a cell's variable can go."""
    text, liveness, body = visit.text, site.liveness(visit), visit.text.tree.body
    if liveness.is_captured(name, visit.statement):
        return None
    is_result = liveness.read_after(name, body[-1])
    sweep = Sweep(text, name, turning=site.graph.turning, is_interruptible=True)
    deaths = sweep.deaths(body, is_given=False, is_result=is_result)
    statements = {each.statement for each in deaths if not (each.is_cleared or each.is_unread)}
    for each in site.graph.visits if name not in taken_by(body) else ():
        is_earlier = each.statement in statements and each.end <= site.node.time
        if is_earlier and not each.is_aside and buffer in buffers_in(each.after.get(name)):
            return each
    if site.notebook.readers(text.source).cell_that_reads(name):
        raise BlockedError(f"another cell reads `{name}`")
    return None


def _clear(site: Site, visit: Visit, names: list[str], buffer: Buffer) -> Change | None:
    """Drops the old values of a statement's variables before their new ones are made."""
    statement, liveness = visit.statement, site.liveness(visit)
    replaced = stores(statement) - site.reads(visit)
    if not set(names) <= replaced or buffer.born >= visit.start:
        return None
    if is_tiled(visit) and not (site.aim.budget or any(map(is_tiled, site.first.visits))):
        return None  # in one of our loops it would save only a tile
    olds = {name: visit.before.get(name) for name in replaced}
    alike = {n for n, x in olds.items() if type(x) is Array and x.buffer.size == buffer.size}
    names = sorted(alike.union(names))
    if any(liveness.is_captured(name, statement) for name in names):
        return None
    _need_no_escape(buffer, [olds[name] for name in names], names)
    listed = ", ".join(f"`{name}`" for name in names)
    code = with_comments(f"{' = '.join(names)} = None", ["# free the old value first"])
    change = _change(
        visit,
        f"{code}\n{code_of(visit.text, [statement])}",
        f"Drop the old {listed} before the new value is made.",
    )
    kept = [name for name in names if site.is_top_level(visit) and name in site.graph.results]
    if kept or visit.is_guarded:
        change.prices = (Loss.LAST_GOOD_VALUE.of((kept or names)[0]),)
    elif site.aim.budget is None:
        change.prices = (Loss.CLEARED.of(),)
    return change


def _put_off(site: Site, visit: Visit, names: list[str], buffer: Buffer) -> Change | None:
    """Moves the making of an array down to where it is first read, after this statement."""
    block, index = visit.block, visit.block.index(visit)
    maker, later = site.maker(buffer).visit, _uses(block[index:], names)
    if maker not in block[:index] or [assigned_name(maker.statement)] != names or not later:
        return None
    user, text = later[0], visit.text
    between = block[block.index(maker) + 1 : block.index(user)]
    if user is visit or _uses(between, names) or maker.is_guarded or not is_simple(maker.statement):
        return None
    if not _can_pass(site, maker, names[0], between):
        return None
    if (targets := _written_meanwhile(site, maker, between)) is None:
        return None
    if not text.owns_its_lines(user.statement) and is_simple(user.statement):
        return None
    line = text.first_line(user.statement)
    change = _change(maker, "", f"Make `{names[0]}` only where it is first needed.")
    code = indented(code_of(text, [maker.statement]), text.indent(user.statement))
    change.extra = [Lines(line, line, code)]
    change.guards = guards.apart(site, maker, targets, guards.arrays_of(maker))
    return change


def _can_pass(site: Site, maker: Visit, name: str, between: list[Visit]) -> bool:
    """Whether a pure statement can move past others, as far as names and control flow go."""
    sources, nodes = site.nodes([maker]), site.nodes(between)
    if not all(is_pure(n, maker.start) and n.visit is maker for n in sources):
        return False
    if any(n.op in ("opaque", "change") for n in nodes) or not is_straight([*sources, *nodes]):
        return False
    if site.liveness(maker).is_captured(name, maker.statement):
        return False
    if any(isinstance(n, (*_EXITS, ast.ImportFrom)) for t in between for n in walk(t.statement)):
        return False
    return not any(writes(other.statement) & reads(maker.statement) for other in between)


def _written_meanwhile(site: Site, maker: Visit, between: list[Visit]) -> dict[str, Array] | None:
    """Returns the arrays that some statements may write, or None if the maker may read one."""
    changed = site.mutated(between)
    if changed is None or any(changed & stores_in(other.statement) for other in between):
        return None
    targets: dict[str, Any] = {name: maker.before.get(name) for name in changed - {RANDOM_STATE}}
    if any(type(x) is not Array for x in targets.values()):
        return None
    written = {each for x in targets.values() for each in (x.buffer, *x.buffer.may_be)}
    inputs = (x for node in site.nodes([maker]) for x in node.inputs)
    return None if any(written & {x.buffer, *x.buffer.may_be} for x in inputs) else targets
