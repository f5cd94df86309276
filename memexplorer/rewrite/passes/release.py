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

from ..code.emit import BlockedError, code_of, indented
from ..code.liveness import mentions, reads, stores, stores_in, writes
from ..code.text import LOOPS, Edit, Lines, assigned_name, is_simple, walk
from ..graph import Array, Buffer, Visit
from ..interpret.escape import may_drop, may_free
from ..interpret.mutation import RANDOM_STATE
from ..model.prices import Loss
from . import guards
from .change import Change
from .site import Site
from .steps import is_idle, is_pure, is_straight, visits_below

_MOST_BUFFERS = 5
_EXITS = (ast.Break, ast.Continue, ast.Return, ast.Raise, ast.Yield, ast.Await)


def changes(site: Site) -> Iterator[Change]:
    time = site.node.time
    for buffer in site.profile.live_at(site.node)[:_MOST_BUFFERS]:
        holds = [hold for hold in buffer.holds if hold.start <= time <= hold.end]
        frames, names = {hold.frame for hold in holds}, sorted({hold.name for hold in holds})
        visits = [
            visit for visit in site.node.visit.outwards() if visit.frame in frames and visit.block
        ]
        if len(frames) != 1:
            continue
        for visit in visits:
            for make in (_drop, _delete, _clear, _put_off):
                with site.trying():
                    if change := make(site, visit, names, buffer):
                        yield change


def _change(visit: Visit, code: str, message: str) -> Change:
    return Change("release", message, [visit], code, computes=False)


def _need_no_escape(buffer: Buffer, values: list[object], names: list[str]) -> None:
    if not (may_free(buffer) and may_drop(values)):
        raise BlockedError(f"code that is not understood may still use `{names[0]}`")


def _uses(visits: list[Visit], names: list[str]) -> list[Visit]:
    return [visit for visit in visits if mentions(visit.statement).intersection(names)]


def _drop(site: Site, visit: Visit, names: list[str], buffer: Buffer) -> Change | None:
    """An array that is made, and replaced before anything reads it."""
    maker = site.maker(buffer).visit
    if (
        site.is_top_level(maker)
        or [assigned_name(maker.statement)] != names
        or maker.frame is not visit.frame
    ):
        return None
    nodes, statement = site.nodes([maker]), maker.statement
    is_plain = is_idle(nodes, maker.start) and all(node.visit is maker for node in nodes)
    if not is_plain or site.liveness(maker).read_after(names[0], statement) or len(maker.block) < 2:
        return None
    if maker.text.comment(statement).strip() or site.notebook.defines_operators:
        return None
    return _change(maker, "", f"Leave out the first `{names[0]}`, which nothing reads.")


def _delete(site: Site, visit: Visit, names: list[str], buffer: Buffer) -> Change | None:
    """After the last statement to mention it: before this one, or else in a loop's turn before."""
    text, liveness, index = visit.text, site.liveness(visit), visit.block.index(visit)
    is_in_loop = isinstance(text.home[visit.statement][0], LOOPS)
    earlier = _uses(visit.block[:index], names)
    if not (uses := earlier or _uses(visit.block, names) * is_in_loop):
        return None
    if (last := uses[-1]).statement is text.tree.body[-1] or isinstance(last.statement, _EXITS):
        return None
    _need_no_escape(buffer, [last.after.get(name) for name in names], names)
    statements = [each.statement for each in last.block[: last.block.index(last) + 1]]
    for name in names:
        if liveness.is_needed(name, statements):
            cell = site.notebook.readers(text.source).cell_that_reads(name)
            raise BlockedError(
                f"another cell reads `{name}`" * bool(cell and site.is_top_level(visit))
            )
        if not liveness.is_bound_after(name, last.statement):
            return None
    following = visits_below(last)[:1]
    message = f"Delete {', '.join(f'`{name}`' for name in names)} after the last use."
    if following and isinstance(following[0].statement, ast.Delete):
        last = following[0]
        end = text.end(last.statement)
        code = code_of(text, [last.statement], [Edit(end, end, f", {', '.join(names)}")])
    else:
        code = f"{code_of(text, [last.statement])}\ndel {', '.join(names)}"
    change = _change(last, code, message)
    if site.is_top_level(visit):
        below = (n for n in walk(text.tree) if getattr(n, "lineno", 0) > last.statement.lineno)
        if last.is_guarded and any(not writes(node).isdisjoint(names) for node in below):
            return None  # after a caught error it would be gone, though the plan says that it stays
        later = (s for s in text.tree.body if s.lineno > last.statement.lineno)
        change.removes = set(names) - set(map(assigned_name, later))
    return change


def _clear(site: Site, visit: Visit, names: list[str], buffer: Buffer) -> Change | None:
    """The old value of a variable, while its new one is being made."""
    statement, liveness = visit.statement, site.liveness(visit)
    if not set(names) <= stores(statement) - site.reads(visit):
        return None
    if buffer.born >= visit.start or any(liveness.is_captured(name, statement) for name in names):
        return None
    _need_no_escape(buffer, [visit.before.get(name) for name in names], names)
    code = f"{' = '.join(names)} = None  # or the old array would outlast the making of the new one"
    code = code if len(code) <= site.room(visit) else code.partition("  #")[0]
    change = _change(
        visit,
        f"{code}\n{code_of(visit.text, [statement])}",
        f"Drop the old `{names[0]}` before the new one is made.",
    )
    if (site.is_top_level(visit) and names[0] in site.graph.results) or visit.is_guarded:
        change.prices = (Loss.LAST_GOOD_VALUE.of(names[0]),)
    return change


def _put_off(site: Site, visit: Visit, names: list[str], buffer: Buffer) -> Change | None:
    """An array that is made early, and first read after this statement."""
    block, index = visit.block, visit.block.index(visit)
    maker, later = site.maker(buffer).visit, _uses(block[index:], names)
    if maker not in block[:index] or [assigned_name(maker.statement)] != names or not later:
        return None
    user, text = later[0], visit.text
    between = block[block.index(maker) + 1 : block.index(user)]
    if user is visit or _uses(between, names) or maker.is_guarded or not is_simple(maker.statement):
        return None
    sources, nodes = site.nodes([maker]), site.nodes(between)
    if not all(is_pure(n, maker.start) and n.visit is maker for n in sources):
        return None
    if any(n.op in ("opaque", "change") for n in nodes) or not is_straight([*sources, *nodes]):
        return None
    if site.liveness(visit).is_captured(names[0], maker.statement):
        return None
    for other in between:
        if writes(other.statement) & reads(maker.statement) or any(
            isinstance(n, (*_EXITS, ast.ImportFrom)) for n in walk(other.statement)
        ):
            return None
    changed = site.mutated(between)
    if changed is None or any(changed & stores_in(other.statement) for other in between):
        return None
    targets: dict[str, Any] = {name: maker.before.get(name) for name in changed - {RANDOM_STATE}}
    if any(type(x) is not Array for x in targets.values()):
        return None
    written = {each for x in targets.values() for each in (x.buffer, *x.buffer.may_be)}
    if any(written & {x.buffer, *x.buffer.may_be} for n in sources for x in n.inputs):
        return None
    if not text.owns_its_lines(user.statement) and is_simple(user.statement):
        return None
    line = text.first_line(user.statement)
    change = _change(maker, "", f"Make `{names[0]}` only where it is first needed.")
    change.extra = [
        Lines(line, line, indented(code_of(text, [maker.statement]), text.indent(user.statement)))
    ]
    change.guards = guards.apart(site, maker, targets, guards.arrays_of(maker))
    return change
