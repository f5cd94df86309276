"""Where a rerun has to start, so that it repeats no change, and what to tell the user of that."""

import functools
from collections.abc import Iterable, Mapping
from numbers import Number
from types import ModuleType
from typing import NamedTuple

from ...core.operands import Source
from ...core.spans import Span
from ...diagnose.hidden import listing
from ...sources import session as sessions
from ..interpret.evidence import Evidence
from ..interpret.flow import MOST_WORK, build
from ..model.notebook import body_of, is_code
from ..model.prices import Loss
from ..model.runs.effects import Effects
from ..model.runs.history import FULL_WORK, Run, RunHistory, effects_in
from .cell import CellScope
from .step import RESTART, Step

_MOST_CELLS = 12  # that the user is asked to run again; beyond that, a restart is simpler
_MOVED_ON = "Cells that ran since may have changed the same variables or files"
_BE_SAFE = "To be safe, restart the kernel and run all cells."


class Start(NamedTuple):
    """What has to run again with a cell, and whether the results will then be right."""

    cells: tuple[Source, ...] = ()  # those that must run again too, though they are not edited
    spoilt: tuple[str, ...] = ()  # what the cell's own run has changed
    warning: str = ""
    is_right: bool = True  # a rerun from there is sure to give what one run would have
    loses: bool = False  # it is not right, and replaces data that a later cell has made
    advises_restart: bool = False  # the warning says so

    def step(self, span: Span) -> Step:
        """Returns its step. One that may not be right is a choice, whose price is the warning."""
        message = "Run it again all the same."
        if self.cells:
            message = f"Start again from {self.cells[0].file}."
        prices = () if self.is_right else (Loss.TOLD_ELSEWHERE.of(self.warning),)
        return Step(RESTART, span.cell, 1, message, 0, prices)

    def with_restart(self, why: str) -> "Start":
        """Returns a copy whose warning gives a reason, and then advises a restart."""
        warning = f"{why} {_BE_SAFE}".strip()
        return self._replace(warning=warning, is_right=False, advises_restart=True)

    def without_room(self) -> "Start":
        """Returns a copy for when the other cells would not fit in this kernel."""
        return self.with_restart(f"{self.warning} There may be no room for that.")


def _titles(cells: Iterable[Source]) -> str:
    *others, last = (source.file for source in cells)
    return f"{', '.join(others)} and {last}" if others else last


def _changed(subject: str, names: Mapping[str, bool]) -> str:
    """Says what a run has changed, or may have. `names` tells for each whether it is sure."""
    if sure := sorted(name for name, is_sure in names.items() if is_sure):
        return f"{subject} has already changed {listing(sure, 6)}"
    return f"{subject} may have changed {listing(sorted(names), 6)}"


def _doubted(subject: str, doubts: Mapping[str, bool]) -> str:
    code = max(doubts, key=doubts.__getitem__)
    effect = "may add to a file, or change one" if doubts[code] else "may have changed anything"
    return f"{subject} has run `{code}`, which {effect}: a rerun repeats that."


def can_run_again(runs: list[Run], editor: Iterable[str]) -> bool:
    """Whether each run is of another cell, which is still in the notebook as it ran."""
    sources = [run.span.source for run in runs if run.span.source and run.span.source.cell]
    cells = {source.id or body_of(source.text) for source in sources}
    texts = set(map(body_of, editor))
    is_there = not texts or all(body_of(source.text) in texts for source in sources)
    return is_there and len(cells) == len(runs) and not any(run.is_outdated for run in runs)


class Starts:
    """Finds the `Start` for each plan of one cell. It reads other cells only if it must."""

    def __init__(self, scope: CellScope, most_work: int = FULL_WORK) -> None:
        self._scope, self._span, self._most_work = scope, scope.span, most_work
        self._found: dict[tuple[Source, ...], Start] = {}

    @functools.cached_property
    def history(self) -> RunHistory:
        _ = self._own  # the cell's own graph has learnt from the record
        return RunHistory(self._scope.record, self._most_work)

    @property
    def is_cut_short(self) -> bool:
        """Whether other cells were read, and one was too long to follow."""
        return "history" in vars(self) and not self.history.is_whole

    @functools.cached_property
    def _own(self) -> Effects:
        if (entry := self._span.study.entry) is None:
            return Effects()
        most_work = min(self._most_work, MOST_WORK)
        graph = self._scope.profile(most_work).graph
        if graph.is_whole and not graph.visits:  # it is too small to have been followed
            graph = build(entry, Evidence(), {}, most_work)
        return effects_in(self._scope.record, self._span, graph)

    def warning_so_far(self) -> str:
        """Returns the warning that is known without following any more code."""
        if start := self._found.get(()):
            return start.warning
        repeats = self._own.repeats if "_own" in vars(self) else {}
        return f"{_changed('The failed run', repeats)}: a rerun repeats that." if repeats else ""

    def of(self, edited: Iterable[Source]) -> Start:
        """Returns the start for a plan that edits these texts."""
        others = tuple(source for source in edited if source.cell and source != self._span.source)
        if others not in self._found:
            self._found[others] = self._with(others)
        return self._found[others]

    def _with(self, others: tuple[Source, ...]) -> Start:
        span = self._span
        subject = "The failed run" if span.error else "This cell"
        # Whoever reruns a cell that has succeeded expects its calls to be made again.
        doubts = {code: sure for code, sure in self._own.doubts.items() if sure or span.error}
        start = Start()
        if span.is_cell and (others or self._own.repeats or self._has_a_past()):
            start = self._in_the_history(subject, others)
        elif self._own.repeats:
            warning = f"{_changed(subject, self._own.repeats)}: a rerun repeats that."
            start = Start((), tuple(self._own.repeats), warning, False)
        if doubts and (start.is_right or any(doubts.values())):
            warning = f"{_doubted(subject, doubts)} {start.warning}".strip()
            return start._replace(warning=warning, is_right=False)
        return start

    def _has_a_past(self) -> bool:
        """Whether other cells have run since this one, or it has failed before."""
        others = [s for s in list(self._scope.record.spans) if s is not self._span]
        later = (s.source for s in others if s.start > self._span.start and s.source)
        has_moved_on = any(is_code(source.text) for source in later)
        return has_moved_on or (bool(self._span.error) and any(s.error for s in others))

    def made_later(self, names: Iterable[str]) -> set[str]:
        """Returns those of the names whose present values come from a later cell."""
        if not (self._span.is_cell and self._has_a_past()):
            return set()
        makers = ((name, self.history.maker_of(name)) for name in names)
        return {name for name, run in makers if run and run.span.start > self._span.start}

    def _in_the_history(self, subject: str, others: tuple[Source, ...]) -> Start:
        history, span = self.history, self._span
        if span not in history.index:
            return Start(warning=f"What {span.title} changed is no longer known.", is_right=False)
        edited = [run for run in history.runs if run.span.source in others]
        own = history.runs[history.index[span]]
        spoilt = history.spoilt(history.attempts(span)) if span.error else own.repeats
        runs = history.closure([span, *(run.span for run in edited)])
        later = self._later_runs()
        is_unsure = any(run.effects.doubts or not own.is_repeatable for run in later)
        if not (spoilt or edited or is_unsure) and runs in ([], [own]):
            return Start()
        start = self._from(runs, edited, _changed(subject, spoilt) if spoilt else "")
        if is_unsure and not start.advises_restart:
            start = start.with_restart(start.warning if spoilt else f"{_MOVED_ON}.")
        loses = any(map(self._has_data, self.made_later(own.effects.binds)))
        loses |= own.effects.saves and any(run.effects.saves for run in later)
        return start._replace(spoilt=tuple(spoilt), loses=loses and not start.is_right)

    def _later_runs(self) -> list[Run]:
        """Returns the runs of code since the cell, unless it failed."""
        if self._span.error:
            return []
        later = self.history.runs[self.history.index[self._span] + 1 :]
        return [run for run in later if run.span.source and is_code(run.span.source.text)]

    def _from(self, runs: list[Run] | None, edited: list[Run], changed: str) -> Start:
        """Returns the start that repeats these runs. `changed` tells what harm the cell did."""
        span, why = self._span, changed or _MOVED_ON
        if runs is None or len(runs) > _MOST_CELLS or not self._can_run(runs):
            why += ", and no cell can put that right, so a rerun builds on it" if changed else ""
            return Start().with_restart(f"{why}.")
        rest = [run for run in runs if run.span is not span]
        cells = _sources(run for run in rest if run not in edited)
        risky = _sources(run for run in rest if not run.is_repeatable)
        if not span.error and set(risky) & set(cells):  # these are the user's to choose to run
            why += ", so a rerun builds on that" if changed else ""
            return Start().with_restart(f"{why}.")
        words = [self._instruction(why, cells)] if cells else []
        if risky:
            words.append(
                f"{_titles(risky)} may then give other data than before, or repeat other effects."
            )
        return Start(cells, warning=" ".join(words), is_right=not risky)

    def _has_data(self, name: str) -> bool:
        """Whether a later cell has given a variable more than a number, and cannot do so again."""
        run, session = self.history.maker_of(name), sessions.writing(self._scope.record)
        value = session.shell.namespace().get(name) if session else None
        is_slight = value is None or callable(value) or isinstance(value, Number | str | ModuleType)
        is_assigned = run is not None and name in run.effects.binds
        return is_assigned and not (is_slight or self.history.is_derived(name))

    def _can_run(self, runs: list[Run]) -> bool:
        return can_run_again(runs, self._scope.editor) and not any(r.span.error for r in runs)

    def _instruction(self, changed: str, cells: tuple[Source, ...]) -> str:
        own = self._span.cell or 0
        earlier = [s for s in cells if self._span.error or (s.cell or 0) < own]
        later = [source for source in cells if source not in earlier]
        parts = [f"{_titles(earlier)} again first"] if earlier else []
        parts += [f"{_titles(later)} again afterwards"] if later else []
        return f"{changed}: run {', and '.join(parts)}."


def _sources(runs: Iterable[Run]) -> tuple[Source, ...]:
    return tuple(run.span.source for run in runs if run.span.source)
