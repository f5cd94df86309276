"""Lets go of arrays that nothing will read, where replaying the record shows a lower peak."""

import ast
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core import events as ev
from ..core.operands import Probe, Tensor
from ..core.record import Record
from ..core.spans import Span
from .liveness import Liveness, reads, writes
from .plan import Patch
from .text import Edit, Text

_MAX_EVENTS = 50_000


class Replay:
    """A span's events in one space, with the peak that earlier frees would have given."""

    def __init__(self, record: Record, span: Span, space: int) -> None:
        pieces = record.history.pieces(span.start, record.end_of(span))
        usable = not record.is_thinned(span) and sum(map(len, pieces)) <= _MAX_EVENTS
        events = record.history.between(span.start, record.end_of(span) if usable else span.start)
        self.events = events[(events["space"] == space) & (events["kind"] <= ev.FREE)]
        self.levels = np.cumsum(self.events["size"])
        self.peak = int(self.levels.max(initial=0))
        self._stacks = {
            s: record.stacks[s].frames for s in np.unique(self.events["stack"]).tolist()
        }

    def at(self, file: str, first: int, last: int) -> Any:
        """Which events happened while these lines ran."""
        stacks = [
            s
            for s, frames in self._stacks.items()
            if any(f.file == file and first <= f.line <= last for f in frames)
        ]
        return np.isin(self.events["stack"], stacks)

    def dead_from(self, serial: int, marks: Any) -> ev.Ints:
        """Bytes saved per event if this block and its like went at the next marked allocation."""
        events, saved = self.events, np.zeros(len(self.events) + 1, np.int64)
        is_birth = events["kind"] == ev.ALLOC
        (starts,), (own,) = (
            np.nonzero(marks & is_birth),
            np.nonzero(is_birth & (events["serial"] == serial)),
        )
        frees = dict(
            zip(
                events["serial"][~is_birth].tolist(),
                np.flatnonzero(~is_birth).tolist(),
                strict=True,
            )
        )
        for birth in np.flatnonzero(is_birth & np.isin(events["stack"], events["stack"][own])):
            end = frees.get(int(events["serial"][birth]), len(events))
            if len(later := starts[np.searchsorted(starts, birth) :][:1]) and later[0] < end:
                saved[later[0]] += events["size"][birth]
                saved[end] -= events["size"][birth]
        return np.cumsum(saved[:-1])

    def _stores(self, file: str, line: int, column: int, name: str) -> Any:
        """Which events are frees caused by assigning to the name at this place."""
        place = (file, line, column, name)
        stacks = [
            s
            for s, (f, *_) in self._stacks.items()
            if (f.file, f.line, f.column, f.expression) == place
        ]
        return np.isin(self.events["stack"], stacks)

    def settled(self, probe: Probe) -> Probe:
        """An operand's reference count is raised while it is in use. But if rebinding its name
        freed it, it had no other holder."""
        operands = dict(probe.operands)
        for name in {f.expression for f, *_ in self._stacks.values() if f.line == probe.line}:
            if isinstance(tensor := operands.get(name), Tensor):
                freed = self.events["serial"][
                    self._stores(probe.source.file, probe.line, probe.column, name)
                ]
                operands[name] = tensor._replace(alone=tensor.alone or tensor.serial in freed)
        return probe._replace(operands=operands)

    def replaced(self, file: str, statement: ast.stmt, name: str) -> ev.Ints:
        """The same, if the old value of `name` went before the statement instead of after it."""
        saved = np.zeros(len(self.events) + 1, np.int64)
        is_store = self._stores(file, statement.lineno, statement.col_offset, name)
        inside = self.at(file, statement.lineno, statement.end_lineno or 0) & ~is_store
        breaks = np.flatnonzero(np.append(True, ~inside))
        for end in np.flatnonzero(is_store):
            saved[breaks[np.searchsorted(breaks, end, "right") - 1]] -= self.events["size"][end]
            saved[end] += self.events["size"][end]
        return np.cumsum(saved[:-1])


def _deletions(
    text: Text, liveness: Liveness, probes: list[Probe], replay: Replay
) -> Iterator[tuple[ast.stmt, Edit, str, ev.Ints]]:
    places = {(s.lineno, s.col_offset): s for s in text.home if isinstance(s, ast.stmt)}
    done = set()
    for probe in probes:
        busy = places[probe.line, probe.column]
        for name, value in probe.operands.items():
            if not (isinstance(value, Tensor) and value.alone and value.nbytes * 20 >= replay.peak):
                continue
            for inner, owner, block in text.around(busy):
                above = block[: block.index(inner)]  # type: ignore[arg-type]
                made = [s for s in above if isinstance(s, ast.Assign) and name in writes(s)]
                if made or owner is text.scope(busy):
                    break
            users = [s for s in above if name in reads(s) | writes(s)]
            if (
                not made
                or (name, users[-1]) in done
                or name in writes(users[-1])
                or liveness.read_after(name, users[-1])
            ):
                continue
            last, rest = users[-1], block[block.index(users[-1]) + 1 :]
            if text.owns_its_lines(last) and not any(
                isinstance(n, ast.Delete) for s in users for n in ast.walk(s)
            ):
                done.add((name, last))
                marks = replay.at(probe.source.file, rest[0].lineno, rest[-1].end_lineno or 0)
                edit = Edit(
                    text.line_end(last), text.line_end(last), f"\n{text.indent(last)}del {name}"
                )
                yield (
                    last,
                    edit,
                    name * liveness.is_top_level(last),
                    replay.dead_from(value.serial, marks),
                )


def _replacements(
    text: Text, liveness: Liveness, replay: Replay, called: set[str]
) -> Iterator[tuple[ast.stmt, Edit, str, ev.Ints]]:
    freeing = {
        (f.line, f.expression) for f, *_ in replay._stacks.values() if f.file == text.source.file
    }
    for statement in text.home:
        if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
            name = getattr(statement.targets[0], "id", "")
            if (
                (statement.lineno, name) not in freeing
                or name in reads(statement)
                or liveness.is_captured(name, statement)
            ):
                continue
            guarded = any(
                isinstance(owner, ast.Try | ast.TryStar) for _, owner, _ in text.around(statement)
            )
            if (
                text.owns_its_lines(statement)
                and not guarded
                and not (liveness.is_top_level(statement) and name in called)
            ):
                line = (
                    f"{name} = None  # free the old array before making the new one\n"
                    f"{text.indent(statement)}"
                )
                at = text.start(statement)
                yield (
                    statement,
                    Edit(at, at, line),
                    "",
                    replay.replaced(text.source.file, statement, name),
                )


def patches(
    text: Text, liveness: Liveness, probes: list[Probe], replay: Replay, called: set[str]
) -> Iterator[Patch]:
    """`called` are the globals that the notebook's functions read."""
    if not replay.peak:
        return
    options = [
        *_deletions(text, liveness, probes[:100], replay),
        *_replacements(text, liveness, replay, called),
    ]
    total = sum((saved for *_, saved in options), np.zeros(len(replay.levels), np.int64))
    lowest = int((replay.levels - total).max(initial=0))
    chosen = []
    for option in options:  # leave out what makes no difference
        if int((replay.levels - total + option[3]).max(initial=0)) > lowest:
            chosen.append(option)
        else:
            total = total - option[3]
    if chosen:
        statements = sorted((statement for statement, *_ in chosen), key=lambda s: s.lineno)
        removes = tuple(name for _, _, name, _ in chosen if name)
        yield Patch(
            "free_early",
            None,
            statements,
            [edit for _, edit, *_ in chosen],
            replay.peak,
            lowest,
            removes=removes,
        )
