"""Everything that is worked out about one report: its graph, its fixes and its findings."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable
from typing import Any

from ...core import queries
from ...core import spaces as sp
from ...core.faults import shielded
from ...core.operands import WORD, Source, Variables
from ...core.record import Record
from ...core.recorder import own_work
from ...core.sizes import MIB
from ...core.spans import Span
from ...core.stacks import Frame
from ...diagnose.holders import collector_off
from ...sources import session as sessions
from ..code.places import Place, place_in
from ..code.text import Text
from ..graph import Graph
from ..interpret.callers import problems
from ..interpret.evidence import Evidence
from ..interpret.flow import MOST_WORK as MOST_FOR_A_GRAPH
from ..interpret.flow import build
from ..model import neighbours, unsized
from ..model.memory import Profile
from ..model.notebook import Notebook, other_cells
from ..passes.change import Change
from ..verify.check import Measured
from . import obstacles
from .fix import SLOWEST, Fix, Outcome, Progress, Step, step_of
from .search import MOST_WORK, PASSES, TIME, Options, Search
from .state import State

# The kinds of `Report.rewrites`, and the passes that make each.
VIEWS = {
    "fuse": {"fuse"},
    "inplace": {"reuse"},
    "free_early": {"release"},
    "chunk": {"tile"},
    "all": set(PASSES),
}
_MOST_ROUNDS, _MOST_REMEMBERED, _MOST_CHOICES, _MOST_PROFILES = 4, 6, 3, 80
_SLOWEST_CHOICE = 10
_NEXT_SIZE = 1.1  # tiles must grow by so much to be any quicker
_UNSEEN = "its code was not seen: run it as a cell, or in `with mx.track():`"
_TIMED = "Timing decided this plan, so asking again may give another."
_recent: "deque[Analysis]" = deque()


def analysis_of(record: Record, span: Span) -> "Analysis":
    """Graphs are large, so only the latest few analyses keep theirs."""
    if span.study.analysis is None or span.end is None:
        span.study.analysis = Analysis(record, span)
    found: Analysis = span.study.analysis
    if found not in _recent:
        _recent.append(found)
        if len(_recent) > _MOST_REMEMBERED:
            _recent.popleft().forget()
    return found


def _avoiding(options: Options, outcome: Outcome, culprit: Change) -> Options:
    """Options for another search: with a failed change left out or priced, or larger tiles."""
    if outcome.is_wrong and outcome.is_inexact and culprit.key[:2] not in options.inexact:
        return dataclasses.replace(options, inexact=options.inexact | {culprit.key[:2]})
    if not outcome.ok:
        return dataclasses.replace(options, banned=options.banned | {culprit.key[:2]})
    caution, slow = dict(options.caution), set(options.slow)
    tiles = (c.tile for c in (culprit, *outcome.slow) if c.tile and c.tile[0] * 2 < c.tile[1])
    for rows, length in sorted(tiles, reverse=True):  # of loops over one length, the finest decides
        times = (outcome.time_ratio or 1) / SLOWEST if (rows, length) == culprit.tile else 1
        # The first retry takes the next size that may do; a later one leaves a margin.
        times *= 2 if length in dict(options.caution) else 1
        caution[length] = math.ceil(rows * max(times, _NEXT_SIZE))
    if not culprit.tile or culprit.tile[0] * 2 >= culprit.tile[1]:
        slow.add(culprit.key[:2])
    return dataclasses.replace(
        options, caution=tuple(sorted(caution.items())), slow=frozenset(slow)
    )


class Analysis:
    def __init__(self, record: Record, span: Span) -> None:
        self.record, self.span = record, span
        self.editor: tuple[str, ...] = ()  # the cells that a click found in the notebook
        self.space = max(
            queries.main_spaces(span), key=lambda s: span.tally(s).peak * (not sp.is_guest(s))
        )
        if span.failures:
            self.space = span.failures[-1].space
        self.faults: list[str] = []  # where a pass tripped over the code
        self.forget()

    def forget(self) -> None:
        self.rescue: Any = None  # the planner for a failure
        self.is_sized = False
        self._start: Profile | None = None
        self.evidence = Evidence()
        self._notebook: Notebook | None = None
        self._fixes: dict[tuple[Options, bool], Fix] = {}
        self._profiles: dict[object, Profile | None] = {}  # of edited texts, while a search goes on
        self._work: dict[Options, int] = {}  # what each search was allowed
        self._checked: dict[object, Measured] = {}

    def profile(self, most_work: int = MOST_FOR_A_GRAPH) -> Profile:
        """The model of the code as it ran. The first graph shows what to look up in the record."""
        entry = self.span.study.entry
        if self._start is not None:
            return self._start
        if entry is None or not self.span.is_worth_reading:
            return Profile(Graph())
        self.evidence = evidence = Evidence()
        with sessions.reading(self.record):
            evidence.read(self.record, self.span, self.space)
        for _ in range(3):
            known = evidence.extent
            graph = build(entry, evidence, {}, most_work)
            if not graph.is_whole and most_work < MOST_FOR_A_GRAPH:
                return Profile(Graph(is_whole=False))
            evidence.learn_costs(graph)
            if known == evidence.extent:
                break
        evidence.learn_workspaces(graph)
        if not self.span.error:
            peak = self.span.tally(self.space).peak
            evidence.stay_under(graph, Profile(graph).recorded_levels, peak)
        evidence.is_learning = False
        self._start = Profile(graph)
        return self._start

    def sized(self) -> None:
        """Take in the workspaces measured for calls that have not run."""
        self.is_sized, self._fixes = True, {}
        self._profiles.clear()
        if self._start:
            for node in self._start.graph.nodes:
                if node.work and node.op != "opaque":
                    self.evidence.correct(node)
            self._start = Profile(self._start.graph)

    def supposing(self, edits: dict[Source, str], variables: Variables) -> Profile | None:
        """The model with other texts and top-level variables; None if that code may fail."""
        entry, start = self.span.study.entry, self.profile()
        if entry is None or not start.graph.nodes:
            return None
        # The user's functions refer to this very table.
        real = {name: entry.globals[name] for name in variables}
        entry.globals.update(variables)
        try:
            graph = build(entry, self.evidence, edits)
        finally:
            entry.globals.update(real)
        is_sound = (
            graph.is_whole and graph.visits and len(problems(graph)) <= len(problems(start.graph))
        )
        return Profile(graph) if is_sound else None

    def peaks_with(self, edits: dict[Source, str]) -> tuple[int, int] | None:
        """The peak before and after some edits, if the model can tell."""
        if (profile := self.supposing(edits, {})) is None:
            return None
        before, missing = self.peaks(self.profile())
        return None if missing * 2 > before else (before, profile.peak + missing)

    def maker_of(self, serial: int) -> Frame | None:
        """The user's line that made a block."""
        with sessions.reading(self.record):
            stacks = self.record.blocks.find([serial])["stack"].tolist() if serial > 0 else []
        return next((f for s in stacks if (f := self.record.stacks[s].owner).user), None)

    @property
    def notebook(self) -> Notebook:
        """The other cells as they are now. Fixes that were made for fewer are stale."""
        assert self.span.study.entry
        session = sessions.writing(self.record)
        with sessions.reading(self.record):
            cells = other_cells(
                self.record, session.shell.history() if session else (), self.editor
            )
        if self._notebook is None or self._notebook.cells != cells:
            namespace = session.shell.namespace if session else dict
            self._notebook, self._fixes = (
                Notebook(self.record, self.span.study.entry, cells, namespace),
                {},
            )
        return self._notebook

    def peaks(self, start: Profile) -> tuple[int, int]:
        """The peak of a first run, and the part of it that the model lacks."""
        recorded = self.span.tally(self.space).peak
        if self.span.error:  # the recording ends where the code failed
            for failure in self.span.failures:
                start_bytes = self.span.tally(self.space).start
                recorded = max(recorded, failure.level.live - start_bytes + failure.size)
            missing = max(recorded - start.peak, 0)
            return start.peak + missing, missing
        missing = recorded - start.recorded_peak
        return recorded + start.peak - start.recorded_peak, missing * (missing > recorded / 100)

    def search(self, options: Options, most_work: int = MOST_WORK) -> Fix:
        """A fix that has not been checked. With too little work allowed, it is not finished."""
        start = self.profile(min(most_work // 2, MOST_FOR_A_GRAPH))
        before, missing = self.peaks(start)
        entry, state = self.span.study.entry, State(start)
        if entry is None or not start.graph.nodes:
            why, is_finished = [_UNSEEN] * (entry is None), start.graph.is_whole
            fix = Fix(state, state, options, None, before, missing, why, is_finished=is_finished)
            return self._completed(fix)
        notebook = self.notebook
        if (known := self._fixes.get((options, False))) and (
            known.is_finished or self._work.get(options) == most_work
        ):
            return known
        if not start.graph.is_whole or missing > before / 2:
            why = [self._unfollowed(start.graph)]
            return self._completed(Fix(state, state, options, notebook, before, missing, why))
        beside = missing + neighbours.guests_in(self.span, self.space, is_absolute=False).total()
        own = dataclasses.replace(
            options, budget=options.budget and max(options.budget - beside, 0)
        )
        search = Search(entry, self.evidence, notebook, start, own, self._profiles, most_work)
        with own_work(), collector_off(), shielded("looking for a fix"):
            state = search.run()
        if not options.is_thorough and before - state.peak - missing < before / 100:
            state = search.start
        why = [self._unfollowed(start.graph)] if missing > state.peak else []
        why += obstacles.in_words(search.obstacles(state))
        fix = Fix(state, search.start, options, notebook, before, missing, why, search.priced)
        fix.is_finished = search.is_finished or most_work >= MOST_WORK
        self._fixes[options, False], self._work[options] = self._completed(fix), most_work
        if len(self._profiles) > _MOST_PROFILES:
            self._profiles.clear()
        self.faults += search.faults
        return fix

    def _unfollowed(self, graph: Graph) -> str:
        """Why the model lacks much of the recorded peak."""
        if not graph.is_whole:
            return obstacles.in_words([obstacles.cut_short(graph)])[0]
        with sessions.reading(self.record):
            failures = (f.stack for f in self.span.failures if self.span.error)
            stack = next(failures, obstacles.peak_maker(self.span.tally(self.space)))
            return obstacles.unfollowed(self.record.stacks[stack])

    def _completed(self, fix: Fix) -> Fix:
        """With what its model lacks: other libraries' memory, and the code that was not sized."""
        span, graph, entry = self.span, fix.start.profile.graph, self.span.study.entry
        fix.neighbours = neighbours.of_cell(span, self.space)
        if guests := fix.neighbours.guests.total():
            alone = span.tally(self.space).peak
            fix.peak_before += guests if span.error else span.device_peak(self.space) - alone
        is_on_a_gpu = self.space != sp.HOST or span.gpu_tallies()
        if entry and (session := sessions.writing(self.record)) and not is_on_a_gpu:
            names = (*entry.globals, *WORD.findall(entry.source.text))
            fix.neighbours.unrecorded += neighbours.on_the_host(names, session.shell.namespace())
        if fix.options.budget is None:
            return fix
        with sessions.reading(self.record):
            lines, lacking = unsized.modelled_lines(graph), fix.unexplained
            fix.gaps = unsized.unexplained(
                self.record, span, self.space, lambda f: (f.file, f.line) in lines, lacking
            )
            if span.error:
                fix.gaps += unsized.after_a_failure(self.record, span, graph, self.evidence)
        return fix

    def best(self, options: Options, most_work: int = MOST_WORK) -> Fix:
        """Only where a budget cannot be met otherwise may a fix take longer."""
        fix = self.search(options, most_work)
        if options.budget is not None and fix.peak_after > options.budget and fix.is_finished:
            slower = self.search(
                dataclasses.replace(options, prices=options.prices | {TIME}), most_work
            )
            if slower.peak_after < 0.95 * fix.peak_after or slower.peak_after <= options.budget:
                return slower
            others = [why for why in fix.obstacles if not why.endswith("longer")]
            fix.obstacles = others or [
                why for why in slower.obstacles if not why.endswith("longer")
            ]
        return fix

    def verify(self, fix: Fix, say: Progress = lambda _: None) -> Outcome:
        if not fix.changes:
            return Outcome(False, "there is nothing to change")
        if fix.notebook is not self.notebook and self.best(fix.options).edits != fix.edits:
            return Outcome(
                False, "cells that ran since then read or call what it changes; ask again"
            )
        if fix.outcome is None or not (fix.outcome.ok or fix.outcome.is_wrong):
            with sessions.get().holding() as session, own_work():
                fix.outcome = fix.verify(session, say, self._checked)
        return fix.outcome

    def checked(self, options: Options, say: Progress = lambda _: None) -> Fix:
        """The best fix that passes its check. A change that fails, or is slow, makes way."""
        say("Looking for a fix…")
        first = fix = self.best(options)
        if known := self._fixes.get((options, True)):
            return known
        wanted, refusals, timed = options, list[str](), ""
        while len(refusals) < _MOST_ROUNDS + min(len(options.inexact), _MOST_ROUNDS):
            outcome = self.verify(fix, say)
            may_be_slow = TIME in fix.options.prices or options.budget is not None
            if (culprit := outcome.culprit) is None or (outcome.ok and may_be_slow):
                break
            options = _avoiding(options, outcome, culprit)
            why = "it took much longer" if outcome.ok else outcome.reason
            place = self.locate(culprit.text, culprit.statements[0].lineno)
            refusals.append(f"on {place}, a rewrite that saves more was left out, because {why}")
            timed = f"{_TIMED} A change to {place} was too slow." if outcome.ok else timed
            fix = self.best(options)
        else:
            fix = self.best(dataclasses.replace(options, kinds=options.kinds - {"tile"}))
            if not self.verify(fix, say).ok:
                fix = self.best(dataclasses.replace(options, kinds=frozenset({"release"})))
        if not fix.changes and first.outcome and not (first.outcome.ok or first.outcome.is_wrong):
            return first  # it may well be right, and its verdict says why we cannot tell
        if fix.peak_after > 1.1 * first.peak_after:
            fix.obstacles = [*refusals[-1:], *fix.obstacles]
        fix.timed = timed
        self._fixes[wanted, True] = fix
        self._profiles.clear()
        return fix

    def locate(self, text: Text, line: int) -> Place:
        return place_in(text, line)

    def choices(self, fix: Fix) -> list[Step]:
        """What would go lower still, at a price."""
        found = []
        prices = [
            *list(fix.priced)[:_MOST_CHOICES],
            *[TIME] * any(why.endswith("longer") for why in fix.obstacles),
        ]
        for price in (price for price in prices if price not in fix.options.prices):
            other = self.best(dataclasses.replace(fix.options, prices=fix.options.prices | {price}))
            slow = [c for c in other.changes if c.tile or c.key[:2] in fix.options.slow]
            own = slow if price == TIME else [c for c in other.changes if c.price == price]
            saved = fix.peak_after - other.peak_after
            seconds = fix.start.profile.seconds  # none, where no step is understood
            times = other.state.profile.seconds / seconds if seconds else 1
            if own and saved * 50 >= fix.peak_before > 0 and times < _SLOWEST_CHOICE:
                note = f"It takes about {times:.1f} times as long." if times > 1.25 else TIME
                note = note if price == TIME else price
                step = step_of(own[-1], saved)
                found.append(
                    dataclasses.replace(step, message=f"{step.message} {note}", price=price)
                )
        return sorted(found, key=lambda step: -step.saved_bytes)

    def views(self) -> Iterable[tuple[str, Source, Fix]]:
        """For each kind and each text, what that kind alone can do there."""
        start = self.profile()
        large = (node for node in start.summits if start.levels[node.time] * 20 > start.peak)
        sources = dict.fromkeys(
            visit.text.source for node in large for visit in node.visit.outwards()
        )
        for source in sources:
            seen = set()
            for kind, passes in VIEWS.items():
                options = Options(
                    None, frozenset(passes), frozenset({TIME}), source, is_thorough=True
                )
                fix = self.search(options, MOST_WORK // 4)
                priced = (
                    dataclasses.replace(options, prices=options.prices | {p})
                    for p in fix.priced
                    if kind != "all"
                )
                for each in (fix, *(self.search(other, MOST_WORK // 4) for other in priced)):
                    if each.changes and each.edits[source] not in seen:
                        seen.add(each.edits[source])
                        yield kind, source, each

    @property
    def is_large(self) -> bool:
        """Whether a card should look for a fix at all."""
        return bool(self.span.failures) or self.span.tally(self.space).peak >= 4 * MIB
