"""What can be let go of before a failed cell runs again, in the order of what is lost by it."""

import ast
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ....core import spaces as sp
from ....core.operands import Library
from ....core.sizes import MIB
from ....diagnose import hidden, segments
from ....diagnose.holders import Held, bytes_of
from ....diagnose.places import copying
from ....sources import session as sessions
from ....sources.variables import words_in
from ...code.liveness import reads, stores, taken_by, writes
from ...graph import Node
from ...model.prices import Loss, Price, Prices, of_releasing
from ...model.runs.history import is_same_cell
from ...model.whole.lifetimes import OUTPUTS
from ..cures.replacing import unless_escaped
from ..start import Starts
from ..step import Remedy, Step
from .rerun import Rerun, released_by

FREE_CACHE = "%gpumem free cache"
_DROP = "Drop the last traceback, and `%debug` with it."
_MOST_NAMES = 8  # in one sentence
_MOST_REPLACED = 200  # of the largest variables are tested for whether the rerun replaces them


def _remedy(rerun: Rerun, kind: str, message: str, prices: Prices = (), **rest: Any) -> Remedy:
    step = Step(kind, rerun.case.span.cell, rerun.case.frame.line, message, 0, prices)
    return Remedy(step, **rest)


def collecting(rerun: Rerun, names: list[str]) -> tuple[str, ...]:
    """Asks for a garbage collection if a deleted name is an object, which may be in a cycle."""
    holders = (holder for row in rerun.rows for holder in row.holders if holder.root in names)
    return ("garbage",) if any("." in each.path or "(" in each.path for each in holders) else ()


def _deleting(rerun: Rerun, names: list[str], why: str, *prices: Price) -> Remedy:
    words = collecting(rerun, names)
    message = f"Delete {hidden.listing(names, _MOST_NAMES)}, {why}."
    return _remedy(rerun, "delete", message, prices, deletes=tuple(names), releases=words)


def _releasing(rerun: Rerun, kind: str, message: str) -> Iterator[Remedy]:
    if rows := [row for row in rerun.rows if kind in row.kinds]:
        holders = [holder for row in rows for holder in row.holders if holder.kind == kind]
        message = message.format(who=hidden.who(holders))
        returning = tuple(row.key for row in rows if kind == "fft" and _is_made_again(rerun, row))
        words = (hidden.RELEASABLE[kind],)
        prices = of_releasing(words)
        yield _remedy(rerun, "release", message, prices, releases=words, returning=returning)


def _is_made_again(rerun: Rerun, row: Held) -> bool:
    visits, source = rerun.profile.graph.visits, rerun.case.now.frame(row).source
    lines = (visit.text.lines[visit.statement.lineno - 1].strip() for visit in visits)
    return row.key >= rerun.case.span.first_serial or source in lines


def variables(rerun: Rerun) -> Counter[str]:
    """Returns the notebook's names, with the bytes that each has a hold on."""
    session, sizes = sessions.writing(rerun.scope.record), Counter[str]()
    namespace = session.shell.namespace() if session else {}
    for row in rerun.rows:
        for root in {holder.root for holder in row.holders if holder.kind == "variable"}:
            if root in namespace:
                sizes[root] += row.size
    return +sizes


def _is_made_first(rerun: Rerun, name: str) -> bool:
    """Whether the cell assigns a name before anything, a function included, can read it."""
    graph, statements = rerun.profile.graph, rerun.statements
    makers = (v for v in graph.visits if not v.inner and name in writes(v.statement))
    first = next((visit for visit in makers if visit.frame is graph.visits[0].frame), None)
    if first is None or first.is_aside or not statements or name in taken_by(statements):
        return False
    if not rerun.scope.notebook.liveness(first.text).is_captured(name, first.statement):
        return True
    is_reflected = any(word in ("globals", "eval") for word in words_in(first.text.text))
    return not is_reflected and not any(_may_read(node, name) for node in graph.nodes[: first.end])


def _may_read(node: Node, name: str) -> bool:
    """Whether a node may read a name. An unknown call may, through the user's functions."""
    if node.op == "opaque" and isinstance(node.tree, ast.Call):
        return type(node.visit.values.get(node.tree.func)) is not Library
    return getattr(node.tree, "id", None) == name


def _is_replaced(rerun: Rerun, starts: Starts, name: str, failed: set[str]) -> bool:
    """Whether the rerun gives a variable a new value, and nothing can miss the old one till then.

    `failed` has the variables that hold only what the failed run made.
    """
    if not _is_made_first(rerun, name):
        return False
    if name in failed:
        return True
    tops = (visit.statement for visit in rerun.profile.graph.visits if visit.parent is None)
    if not any(name in stores(statement) for statement in tops):
        return False
    maker = starts.history.maker_of(name)
    is_own = maker is not None and is_same_cell(maker.span.source, rerun.case.span.source)
    is_spare = is_own or starts.history.is_derived(name)
    return is_spare and not rerun.has_escaped(name)


def certain(rerun: Rerun, starts: Starts) -> Iterator[Remedy]:
    """Yields remedies for what the failed run and the one before it left, which no rerun needs."""
    least, sizes = min(MIB, rerun.capacity // 256), variables(rerun)
    older = (row for row in rerun.rows if row.key < rerun.case.span.first_serial)
    failed = sizes.keys() - {holder.root for row in older for holder in row.holders}
    large = (name for name, size in sizes.most_common(_MOST_REPLACED) if size >= least)
    own = [name for name in large if _is_replaced(rerun, starts, name, failed)]
    if own:
        yield _deleting(rerun, sorted(own), "which the cell makes again")
    held = (row for row in rerun.rows if "traceback" in row.kinds)
    freed = (r for r in held if {h.root for h in r.holders if h.kind == "variable"} <= {*own})
    if bytes_of(freed) >= least:
        yield from _releasing(rerun, "traceback", _DROP)
    if rerun.space >= sp.CUDA:
        yield _remedy(rerun, "release", "Release the cache.", releases=("cache",))


def spare(rerun: Rerun, sure: list[Remedy]) -> Iterator[Remedy]:
    """Yields further remedies that lose nothing: for hidden holders, views and stuck blocks."""
    if "traceback" not in released_by(sure):
        yield from _releasing(rerun, "traceback", _DROP)
    yield from _releasing(rerun, "garbage", "Collect the garbage.")
    yield from _releasing(rerun, "fft", "Clear the FFT plans that this cell does not use.")
    if not rerun.case.now.complete:
        return  # a holder that was not found would be parted from a copy
    gone = rerun.gone(sure)
    rows = [row for row in rerun.rows if row.key not in gone]
    yield from _copying_views(rerun, rows, sure)
    yield from _moving_out_of_segments(rerun, rows)


def _copying_views(rerun: Rerun, rows: list[Held], sure: list[Remedy]) -> Iterator[Remedy]:
    views = [row for row in rows if row.is_mostly_unseen and row.kinds == {"variable"}]
    for root in list(dict.fromkeys(row.holders[0].root for row in views))[:_MOST_NAMES]:
        own = [row for row in views if row.holders[0].root == root]
        has_room = sum(row.visible for row in own) < rerun.room(sure)
        if has_room and (code := unless_escaped(rerun.scope.record, copying(own))):
            message = f"Copy `{root}`, which as a view keeps more than it shows."
            code, sizes = released_between(rerun, code), {r.key: r.visible for r in own}
            yield _remedy(rerun, "copy", message, code=code, resized=sizes)


def _moving_out_of_segments(rerun: Rerun, rows: list[Held]) -> Iterator[Remedy]:
    chunks = rerun.case.now.chunks.get(rerun.space, [])
    found = sorted(segments.segments(rows, chunks, rerun.space), key=lambda s: -s.stuck)
    for segment in found[:3]:
        code = segments.moving(segment.live) if segment.live and segment.stuck >= MIB else ""
        if unless_escaped(rerun.scope.record, code):
            names = hidden.listing([row.holders[0].path for row in segment.live])
            message = f"Move {names} out of a larger segment, by way of the host."
            sizes = {row.key: row.size for row in segment.live}
            yield _remedy(rerun, "move", message, code=code, resized=sizes)


def released_between(rerun: Rerun, code: str) -> str:
    """Releases a GPU's cache after each line, lest the next cut its array from a freed block."""
    after = f"\n{FREE_CACHE}" if rerun.space >= sp.CUDA else ""
    return "\n".join(line + after for line in code.split("\n"))


def losses(rerun: Rerun, starts: Starts) -> list[Remedy]:
    """Returns the remedies that have a price, with those that lose least first."""
    unread = list(_unread(rerun, starts))
    unseen = list(_releasing(rerun, "memo", "Clear {who}."))
    if not any(OUTPUTS.fullmatch(name) for s in rerun.statements for name in reads(s)):
        unseen[:0] = _releasing(rerun, "output", "Forget the displayed {who}.")
    derived = [remedy for remedy, is_derived in unread if is_derived]
    return [*derived, *unseen, *(remedy for remedy, is_derived in unread if not is_derived)]


def _unread(rerun: Rerun, starts: Starts) -> Iterator[tuple[Remedy, bool]]:
    """Yields deletions of variables that the cell cannot reach, and whether each was computed.

    Even those have a price, since the cells after a failure have not run, and may read them.
    """
    entry, graph = rerun.scope.span.study.entry, rerun.profile.graph
    if entry is None or entry.locals is not None or not graph.visits:
        return
    notebook, first = rerun.scope.notebook, graph.visits[0]
    readers, liveness = notebook.readers(entry.source), notebook.liveness(first.text)
    for name, size in variables(rerun).most_common(4 * _MOST_NAMES):
        is_reached = name in entry.globals or name in words_in(entry.source.text)
        if size * 256 < rerun.capacity or is_reached or liveness.is_captured(name, first.statement):
            continue
        if not notebook.is_read_only_before(name) or rerun.has_escaped(name):
            continue
        maker = starts.history.maker_of(name) if starts.history.is_derived(name) else None
        price = Loss.VARIABLE.of(name)
        if maker:
            price = Loss.VARIABLE_UNTIL_RERUN.of(maker.span.title, name)
        is_read = readers.cell_that_reads(name) is not None
        why = "which only earlier cells read" if is_read else "which no cell has read so far"
        yield _deleting(rerun, [name], why, price), maker is not None


def with_savings(rerun: Rerun, remedies: list[Remedy]) -> list[Remedy]:
    """Returns the remedies, each with the bytes that it frees after those before it."""
    levels = [rerun.start(remedies[:count]) for count in range(len(remedies) + 1)]
    return [
        dataclasses.replace(r, step=dataclasses.replace(r.step, saved_bytes=before - after))
        for r, before, after in zip(remedies, levels, levels[1:], strict=False)
    ]
