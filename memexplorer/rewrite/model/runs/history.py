"""The cells that must run again with some others, so that no change is made twice."""

import bisect
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ....core.operands import Source, parse
from ....core.record import Record
from ....core.spans import Span
from ....sources import session as sessions
from ....sources.variables import words_in
from ...code.liveness import writes
from ...graph import NEVER, Graph
from ...interpret.evidence import Evidence
from ...interpret.flow import MOST_WORK, build
from ..notebook import body_of
from .effects import Effects, effects_of
from .failing import place_of

FULL_WORK = 20 * MOST_WORK
_known: "weakref.WeakKeyDictionary[Span, Effects]" = weakref.WeakKeyDictionary()


def _unfollowed(source: Source) -> Effects:
    """Returns the worst that a cell which we cannot follow may have done."""
    words = set(words_in(source.text))
    binds = set(writes(parse(source.text)))
    doubts = {source.first_line[:60]: False}
    return Effects(reads=words, binds=binds, changes=words, doubts=doubts, is_unique=True)


def effects_in(record: Record, span: Span, graph: Graph) -> Effects:
    """Returns what a span did. If it ran out of memory, that is only what came before."""
    assert span.study.entry
    if not graph.is_whole or not (graph.visits or parse(span.study.entry.source.text).body):
        return _unfollowed(span.study.entry.source)
    has_run_out = span.failures and span.error
    end = place_of(record, span, graph).end if has_run_out else NEVER
    _known[span] = found = effects_of(graph, span.first_serial, end)
    return found


def is_same_cell(one: Source | None, other: Source | None) -> bool:
    if one is None or other is None:
        return False
    return one.id == other.id if one.id and other.id else body_of(one.text) == body_of(other.text)


@dataclass(eq=False)
class Run:
    """One run of a cell, as part of the history."""

    span: Span
    effects: Effects
    writes: set[str]  # what it assigned or may have changed, under every name that shares it
    repeats: dict[str, bool]  # `effects.repeats`, without the draws that no seed decides
    is_repeatable: bool  # from the same inputs it gives the same, and does nothing else
    is_outdated: bool  # its cell has run with another text since


class RunHistory:
    """Every run of a cell on record. With too little work allowed, the oldest are not followed."""

    def __init__(self, record: Record, most_work: int = FULL_WORK) -> None:
        with sessions.reading(record):
            spans = [s for s in record.spans if s.is_cell and (s.source or s.study.entry)]
        self._record, self._work, self.is_whole = record, most_work, True
        effects = [self._effects(span) for span in reversed(spans)][::-1]
        self.runs: list[Run] = []
        # For each name: the runs that wrote it, those that aliased it, and its aliases now.
        self._writers = defaultdict[str, list[int]](list)
        self._linkers = defaultdict[str, list[int]](list)
        self._groups: dict[str, set[str]] = {}
        self._unseeded: set[str] = set()
        self._has_hidden_seed = False
        self._texts = {s.source.id: body_of(s.source.text) for s in spans if s.source}
        for span, each in zip(spans, effects, strict=True):
            self._add(span, each)
        self.index = {span: number for number, span in enumerate(spans)}

    def _effects(self, span: Span) -> Effects:
        entry = span.study.entry
        if span in _known:
            return _known[span]
        if entry is None:
            assert span.source
            return _unfollowed(span.source)
        graph = build(entry, Evidence(), {}, min(self._work, MOST_WORK))
        self.is_whole &= graph.is_whole or self._work >= MOST_WORK
        self._work -= graph.work + 20
        return effects_in(self._record, span, graph)

    def _add(self, span: Span, effects: Effects) -> None:
        shared = [self._groups.get(name, set()) for name in effects.changes]
        for name in effects.binds - effects.reads:  # or it may now be a view of its old value
            self._groups.pop(name, set()).discard(name)
        links = set[str]()
        for names in effects.links:
            if not names.isdisjoint(effects.binds | effects.changes):
                links |= names - effects.binds
            group = names.union(*(self._groups.get(name, ()) for name in names))
            self._groups |= dict.fromkeys(group, group)
        free = {name for name in effects.draws if self._is_unseeded(name)}
        self._unseeded = self._unseeded - effects.binds | effects.unseeded
        repeats = {name: sure for name, sure in effects.repeats.items() if name not in free}
        is_repeatable = not (effects.doubts or effects.is_unique or free or span.error)
        written = effects.binds.union(effects.changes - free, *shared)
        for name in written:
            self._writers[name].append(len(self.runs))
        for name in links:
            self._linkers[name].append(len(self.runs))
        source = span.source
        is_outdated = bool(source and source.id and self._texts[source.id] != body_of(source.text))
        self.runs.append(Run(span, effects, written, repeats, is_repeatable, is_outdated))
        self._has_hidden_seed |= any("seed" in code.lower() for code in effects.doubts)

    def _is_unseeded(self, name: str) -> bool:
        is_untouched = not name.isidentifier() and not self._writers[name]
        return name in self._unseeded or (is_untouched and not self._has_hidden_seed)

    def _writer(self, name: str, before: int, skipped: Iterable[int] = ()) -> int | None:
        writers = self._writers[name]
        earlier = reversed(writers[: bisect.bisect_left(writers, before)])
        return next((number for number in earlier if number not in skipped), None)

    def maker_of(self, name: str) -> Run | None:
        """Returns the last run that assigned a variable, or may have changed it."""
        number = self._writer(name, NEVER)
        return None if number is None else self.runs[number]

    def is_derived(self, name: str) -> bool:
        """Whether one cell would compute a variable again, from inputs that are as they were."""
        if (number := self._writer(name, NEVER)) is None:
            return False
        run = self.runs[number]
        if not run.is_repeatable or name not in run.effects.binds or run.effects.is_random:
            return False
        return all(self._writer(x, number) == self._writer(x, NEVER) for x in run.effects.reads)

    def attempts(self, span: Span) -> set[int]:
        """Returns the numbers of the failed runs of a cell since it last succeeded."""
        found = set[int]()
        for number in reversed(range(self.index[span] + 1)):
            other = self.runs[number].span
            if other is span or is_same_cell(other.source, span.source):
                if not other.error:
                    break
                found.add(number)
        return found

    def spoilt(self, attempts: set[int]) -> dict[str, bool]:
        """Returns the names that these runs left half changed, each with whether that is sure."""
        found: dict[str, bool] = {}
        for number in attempts:
            for name, is_sure in self.runs[number].repeats.items():
                later = (self.runs[n] for n in self._writers[name] if n > number)
                if not any(self._makes(run, name) for run in later if not run.span.error):
                    found[name] = found.get(name) or is_sure
        return found

    def _makes(self, run: Run, name: str) -> bool:
        return name in run.effects.binds and name not in run.effects.reads

    def closure(
        self, again: Iterable[Span], deleted: Mapping[Span, set[str]] | None = None
    ) -> list[Run] | None:
        """Returns the runs to repeat, in order, so that each of `again` counts just once.

        It is None if some input was not made by any run on record. `deleted` has the further
        names that an edit makes a cell read and assign.
        """
        numbers = {self.index[span] for span in again}
        failed = {n for n in numbers if self.runs[n].span.error}
        undone = set[int]().union(*(self.attempts(self.runs[n].span) for n in failed))
        spoilt = self.spoilt(undone)
        wanted = [self._writer(name, NEVER, undone) for name in spoilt]
        pending, chosen = [*wanted, *(numbers - failed)], set[int]()
        for number in pending:
            if number is None:
                return None
            if number not in chosen:
                chosen.add(number)
                extra = (deleted or {}).get(self.runs[number].span, set())
                pending += self._needs(number, extra, undone, spoilt)
        return [self.runs[number] for number in sorted(chosen)]

    def _needs(
        self, number: int, extra: set[str], undone: set[int], spoilt: Mapping[str, bool]
    ) -> list[int | None]:
        """Returns the runs to repeat with one: those that made its inputs or built on it."""
        run, needed = self.runs[number], list[int | None]()
        for name in run.effects.reads | extra:
            writer, last = self._writer(name, number, undone), self._writer(name, NEVER)
            is_its_own = last == number and name not in run.repeats
            has_changed = name in spoilt or (last != writer and not is_its_own)
            if has_changed and (writer is not None or name not in extra):
                needed.append(writer)
        for name in run.writes | extra:
            needed += [n for n in self._writers[name] if n > number and n not in undone][-1:]
        for name in run.effects.binds:
            needed += [n for n in self._linkers[name] if n > number and n not in undone]
        return needed
