"""Lets go of arrays that nothing will read, where replaying the record shows a lower peak."""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..core import events as ev
from ..core.operands import Probe, Tensor
from ..core.record import Record
from ..core.spans import Span
from .liveness import Liveness, mentions, reads, writes
from .plan import Patch
from .text import Edit, Text, assigned_name, lines_of

_MAX_EVENTS, _MAX_PROBES, _MAX_OPTIONS = 50_000, 100, 400


class _Option(NamedTuple):
    statement: ast.stmt
    edit: Edit
    saved: ev.Ints  # bytes, at each event
    removes: str | None = None


class Replay:
    """A span's events in one space, with the peak that earlier frees would have given."""

    def __init__(self, record: Record, span: Span, space: int) -> None:
        pieces = record.history.pieces(span.start, record.end_of(span))
        usable = not record.is_thinned(span) and sum(map(len, pieces)) <= _MAX_EVENTS
        events = record.history.between(span.start, record.end_of(span) if usable else span.start)
        self.events = events[(events["space"] == space) & (events["kind"] <= ev.FREE)]
        self.levels = np.cumsum(self.events["size"])
        self.peak = int(self.levels.max(initial=0))
        self._through: dict[tuple[str, int], list[int]] = defaultdict(list)  # stacks, by line
        self._stores: dict[tuple[str, int, int, str], list[int]] = defaultdict(list)
        for stack in np.unique(self.events["stack"]).tolist():
            frames = record.stacks[stack].frames
            for frame in frames:
                self._through[frame.file, frame.line].append(stack)
            for frame in frames[:1]:
                self._stores[frame.file, frame.line, frame.column, frame.expression].append(stack)

    def at(self, file: str, lines: range) -> Any:
        """Which events happened while these lines ran."""
        stacks = [stack for line in lines for stack in self._through.get((file, line), ())]
        return np.isin(self.events["stack"], stacks)

    @functools.cached_property
    def _frees(self) -> dict[int, int]:
        """The event that frees each block."""
        frees = np.flatnonzero(self.events["kind"] != ev.ALLOC)
        return dict(zip(self.events["serial"][frees].tolist(), frees.tolist(), strict=True))

    def dead_from(self, serial: int, marks: Any) -> ev.Ints:
        """Bytes saved per event if this block and its like went at the next marked allocation."""
        events, saved = self.events, np.zeros(len(self.events) + 1, np.int64)
        is_birth = events["kind"] == ev.ALLOC
        starts = np.flatnonzero(marks & is_birth)
        own_stack = events["stack"][is_birth & (events["serial"] == serial)]
        for birth in np.flatnonzero(is_birth & np.isin(events["stack"], own_stack)):
            end = self._frees.get(int(events["serial"][birth]), len(events))
            if len(later := starts[np.searchsorted(starts, birth) :][:1]) and later[0] < end:
                saved[later[0]] += events["size"][birth]
                saved[end] -= events["size"][birth]
        return np.cumsum(saved[:-1])

    def settled(self, probe: Probe) -> Probe:
        """An operand's reference count is raised while it is in use. But if rebinding its name
        freed it, it had no other holder."""
        operands = dict(probe.operands)
        for name, value in probe.operands.items():
            stacks = self._stores.get((probe.source.file, probe.line, probe.column, name))
            if stacks and isinstance(value, Tensor):
                freed = self.events["serial"][np.isin(self.events["stack"], stacks)]
                operands[name] = value._replace(alone=value.alone or value.serial in freed)
        return probe._replace(operands=operands)

    def replaced(self, file: str, statement: ast.stmt, name: str) -> ev.Ints | None:
        """Bytes saved per event if the old value of `name` went before the statement, not after."""
        if not (stacks := self._stores.get((file, statement.lineno, statement.col_offset, name))):
            return None
        saved = np.zeros(len(self.events) + 1, np.int64)
        is_store = np.isin(self.events["stack"], stacks)
        inside = self.at(file, lines_of(statement, statement)) & ~is_store
        breaks = np.flatnonzero(np.append(True, ~inside))
        for end in np.flatnonzero(is_store):
            saved[breaks[np.searchsorted(breaks, end, "right") - 1]] -= self.events["size"][end]
            saved[end] += self.events["size"][end]
        return np.cumsum(saved[:-1])


def _last_user(text: Text, busy: ast.stmt, name: str) -> ast.stmt | None:
    """The last statement above `busy` that reads the name, in the block that assigns it."""
    for inner, owner, block in text.around(busy):
        users = [s for s in block[: text.position[inner]] if name in mentions(s)]
        if any(isinstance(s, ast.Assign) and name in writes(s) for s in users):
            deletes = any(isinstance(node, ast.Delete) for s in users for node in ast.walk(s))
            return None if deletes or name in writes(users[-1]) else users[-1]
        if owner is text.scope(busy):
            break
    return None


def _deletions(
    text: Text, liveness: Liveness, probes: list[Probe], replay: Replay
) -> Iterator[_Option]:
    done = set()
    for probe in probes:
        for name, value in sorted(probe.operands.items()):
            if not (isinstance(value, Tensor) and value.alone and value.nbytes * 20 >= replay.peak):
                continue
            last = _last_user(text, text.at[probe.line, probe.column], name)
            if last is None or (name, last) in done:
                continue
            done.add((name, last))
            if text.owns_its_lines(last) and not liveness.read_after(name, last):
                block, at = text.home[last][1], text.line_end(last)
                later = lines_of(block[text.position[last] + 1], block[-1])
                saved = replay.dead_from(value.serial, replay.at(text.source.file, later))
                edit = Edit(at, at, f"\n{text.indent(last)}del {name}")
                yield _Option(last, edit, saved, name if liveness.is_top_level(last) else None)


def _replacements(text: Text, liveness: Liveness, replay: Replay) -> Iterator[_Option]:
    for statement in text.at.values():
        name = assigned_name(statement)
        if not name or name in reads(statement) or not text.owns_its_lines(statement):
            continue
        seen = liveness.is_captured(name, statement) or liveness.is_called_for(name, statement)
        if seen or liveness.tries_around(statement):
            continue
        if (saved := replay.replaced(text.source.file, statement, name)) is not None:
            line = f"{name} = None  # free the old array before making the new one"
            at = text.start(statement)
            yield _Option(statement, Edit(at, at, f"{line}\n{text.indent(statement)}"), saved)


def patches(text: Text, liveness: Liveness, probes: list[Probe], replay: Replay) -> Iterator[Patch]:
    if not replay.peak:
        return
    options = [
        *_deletions(text, liveness, probes[:_MAX_PROBES], replay),
        *islice(_replacements(text, liveness, replay), _MAX_OPTIONS),
    ]
    levels = replay.levels - sum(option.saved for option in options)
    lowest = int(levels.max(initial=0))
    chosen = []
    for option in options:  # leave out what makes no difference
        if (levels + option.saved).max(initial=0) > lowest:
            chosen.append(option)
        else:
            levels += option.saved
    if chosen:
        statements = sorted((option.statement for option in chosen), key=lambda s: s.lineno)
        edits = [option.edit for option in chosen]
        removes = tuple(option.removes for option in chosen if option.removes)
        yield Patch("free_early", None, statements, edits, replay.peak, lowest, removes=removes)
