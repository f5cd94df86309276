"""The scope of one cell or block, as it ran, with the functions that it called."""

import dataclasses
import functools
from collections.abc import Callable

from ...core import queries
from ...core import spaces as sp
from ...core.operands import WORD, Source, Variables
from ...core.record import Record
from ...core.sizes import MIB
from ...core.spans import Span
from ...core.stacks import Frame
from ...sources import session as sessions
from ...sources.modules import as_loaded
from ..graph import Graph, Visit, outermost
from ..interpret import audit
from ..interpret.callers import problems
from ..interpret.evidence import Evidence
from ..interpret.flow import MOST_WORK as MOST_FOR_A_GRAPH
from ..interpret.flow import build
from ..model import neighbours, unsized
from ..model.lifetimes import Ending, Lifetimes
from ..model.memory import Profile
from ..model.notebook import Notebook, other_cells
from ..passes import endings
from . import obstacles
from .fix import Fix
from .goal import Goal
from .obstacles import Obstacle, Why
from .scope import MOST_WORK, Scope
from .search import Search
from .state import State

_LEARNING_ROUNDS = 3
_UNSEEN = Obstacle(Why.UNSEEN)


def _space_of(span: Span) -> int:
    """Returns the space in which it failed, or else the one in which it peaked highest."""
    if span.failures:
        return span.failures[-1].space
    return max(queries.main_spaces(span), key=lambda s: 0 if sp.is_guest(s) else span.tally(s).peak)


class CellScope(Scope):
    """Its peaks are above the bytes that were live when the cell began."""

    def __init__(self, record: Record, span: Span) -> None:
        super().__init__(record, _space_of(span))
        self.span = span
        self.editor: tuple[str, ...] = ()  # the cells that a click found in the notebook
        self.is_sized = False  # the workspaces of calls that have not run were measured
        self._start: Profile | None = None
        self._notebook: Notebook | None = None
        self._work: dict[Goal, int] = {}  # what each search was allowed

    @property
    def is_large(self) -> bool:
        """Whether a card should look for a fix at all."""
        return bool(self.span.failures) or self.span.tally(self.space).peak >= 4 * MIB

    def profile(self, most_work: int = MOST_FOR_A_GRAPH) -> Profile:
        """Returns the model of the code as it ran."""
        entry = self.span.study.entry
        if self._start is not None:
            return self._start
        if entry is None or not self.span.is_worth_reading:
            return Profile(Graph())
        self.evidence = evidence = Evidence()
        evidence.loaded = functools.cache(functools.partial(as_loaded, self.record.stacks))
        with sessions.reading(self.record):
            evidence.read(self.record, self.span, self.space)
        for _ in range(_LEARNING_ROUNDS):  # each graph shows what to look up in the record
            known = evidence.extent
            graph = build(entry, evidence, {}, most_work)
            if not graph.is_whole and most_work < MOST_FOR_A_GRAPH:
                return Profile(Graph(is_whole=False))
            evidence.learn_costs(graph)
            if known == evidence.extent:
                break
        evidence.learn_workspaces(graph)
        with sessions.reading(self.record):
            evidence.misjudged = audit.misjudged(graph, audit.run_of(self.record, self.span))
        if not self.span.error:
            peak = self.span.tally(self.space).peak
            evidence.stay_under(graph, Profile(graph).recorded_levels, peak)
        evidence.is_learning = False
        self._start = Profile(graph)
        return self._start

    def sized(self) -> None:
        """Takes in the workspaces that were measured for calls which have not run."""
        self.is_sized = True
        self._searched, self._checked = {}, {}
        if self._start:
            for node in self._start.graph.nodes:
                if node.work and node.op != "opaque":
                    self.evidence.correct(node)
            self._start = Profile(self._start.graph)

    def peaks(self, start: Profile) -> tuple[int, int]:
        """Returns the peak of a first run, and the part of it that the model lacks."""
        tally = self.span.tally(self.space)
        if self.span.error:  # the recording ends where the code failed
            wanted = (f.level.live - tally.start + f.size for f in self.span.failures)
            missing = max(max([tally.peak, *wanted]) - start.peak, 0)
            return start.peak + missing, missing
        missing = tally.peak - start.recorded_peak
        return start.peak + missing, missing if missing > tally.peak / 100 else 0

    def peak_as_written(self, fix: Fix) -> int:
        """Returns the peak before any fix of ours, since a second one must be worth as much."""
        source = self.span.source
        applied = self.record.fixed.get(source.text.strip()) if source else None
        if applied and fix.peak_before <= 1.25 * applied.promised + 4 * MIB:
            return max(fix.peak_before, applied.before)
        return fix.peak_before

    def supposing(self, edits: dict[Source, str], variables: Variables) -> Profile | None:
        """Returns the model with other texts and top-level variables; None if that may fail."""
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
        is_followed = graph.is_whole and graph.visits
        is_sound = is_followed and len(problems(graph)) <= len(problems(start.graph))
        return Profile(graph) if is_sound else None

    def peaks_with(self, edits: dict[Source, str]) -> tuple[int, int] | None:
        """Returns the peak before and after some edits, if the model can tell."""
        if (profile := self.supposing(edits, {})) is None:
            return None
        before, missing = self.peaks(self.profile())
        return None if missing * 2 > before else (before, profile.peak + missing)

    def maker_of(self, serial: int) -> Frame | None:
        """Returns the user's line that made a block."""
        with sessions.reading(self.record):
            stacks = self.record.blocks.find([serial])["stack"].tolist() if serial > 0 else []
        return next((f for s in stacks if (f := self.record.stacks[s].owner).user), None)

    @property
    def notebook(self) -> Notebook:
        """The other cells as they are now. When they change, the fixes so far are forgotten."""
        assert self.span.study.entry
        session = sessions.writing(self.record)
        with sessions.reading(self.record):
            history = session.shell.history() if session else ()
            cells = other_cells(self.record, history, self.editor)
        if self._notebook is None or self._notebook.cells != cells:
            namespace = session.shell.namespace if session else dict
            self._notebook = Notebook(self.record, self.span.study.entry, cells, namespace)
            self._searched, self._checked = {}, {}
        return self._notebook

    def graph(self, edits: dict[Source, str], goal: Goal) -> Graph:
        """The search supposes that each dead local is gone; the `del`s come later."""
        return self._lifetimes(self._built(edits), goal).suppose()

    def _built(self, edits: dict[Source, str]) -> Graph:
        assert self.span.study.entry
        return build(self.span.study.entry, self.evidence, edits)

    def _lifetimes(self, graph: Graph, goal: Goal) -> Lifetimes:
        def allows(ending: Ending) -> bool:
            is_open = goal.only in (None, ending.visit.text.source) and self.may_edit(ending.visit)
            return "release" in goal.kinds and is_open

        assert self._notebook
        return Lifetimes(graph, self._notebook, allows)

    def _letting_go(self, state: State, goal: Goal) -> State:
        """Returns a search's state with the fewest deletions that it needs, in one more step."""
        if not self._lifetimes(state.profile.graph, goal).may_help:
            return state
        lifetimes = self._lifetimes(graph := self._built(state.edits), goal)
        height = goal.height_for(state.peak, self.profile().peak)
        chosen = goal.endings(lifetimes, height, state.changes)
        if not (changes := endings.of_locals(graph, chosen)):
            return dataclasses.replace(state, profile=Profile(graph))
        edits = state.edits | endings.applied_to_each(changes)
        step = dataclasses.replace(changes[0], kind="release")
        return State(Profile(self._built(edits)), edits, state, step, is_letting_go=True)

    def soundness(self, start: Profile) -> Callable[[Graph], bool]:
        known = problems(start.graph)
        return lambda graph: problems(graph) <= known

    def search(self, goal: Goal, most_work: int = MOST_WORK) -> Fix:
        start = self.profile(min(most_work // 2, MOST_FOR_A_GRAPH))
        fix = Fix(State(start), goal, None, *self.peaks(start))
        if self.span.study.entry is None:
            fix.obstacles = [_UNSEEN]
        if not start.graph.nodes:
            fix.is_finished = start.graph.is_whole
            return self._completed(fix)
        fix.notebook = self.notebook
        known = self._searched.get(goal)
        if known and (known.is_finished or self._work[goal] == most_work):
            return known
        if not start.graph.is_whole or fix.unexplained > fix.peak_before / 2:
            fix.obstacles = [self._unfollowed(start.graph)]
            return self._completed(fix)
        self._lower(fix, most_work)
        self._searched[goal], self._work[goal] = self._completed(fix), most_work
        return fix

    def _lower(self, fix: Fix, most_work: int) -> None:
        """Gives a fix the changes that a search finds."""
        goal, missing = fix.goal, fix.unexplained
        beside = missing + neighbours.guests_in(self.span, self.space, is_absolute=False).total()
        own = dataclasses.replace(goal, budget=goal.budget and max(goal.budget - beside, 0))
        start = fix.unedited = fix.state
        if self._lifetimes(start.profile.graph, goal).may_help:
            start = State(Profile(self.graph({}, goal)))
        search = Search(self, own, start, most_work, self.peak_as_written(fix))
        state = self._letting_go(found := search.run(), own)
        if goal.is_thorough or fix.peak_before - state.peak - missing >= fix.peak_before / 100:
            fix.state = state
        if missing > fix.state.peak:
            fix.obstacles = [self._unfollowed(fix.start.profile.graph)]
        fix.obstacles += self._changed_files(fix)
        fix.obstacles += search.obstacles(found if fix.changes else start)
        fix.priced, fix.is_finished = search.priced, search.is_finished or most_work >= MOST_WORK
        fix.has_held_back = search.has_held_back

    def may_edit(self, visit: Visit) -> bool:
        source, notebook = visit.text.source, self._notebook or self.notebook
        is_imported = source.is_file and source != outermost(visit).text.source
        return not (notebook.is_written(source) or (is_imported and notebook.has_changed(source)))

    def _changed_files(self, fix: Fix) -> list[Obstacle]:
        visits = {visit.text.source: visit for visit in fix.start.profile.graph.visits}
        changed = (source for source in visits if not self.may_edit(visits[source]))
        whys = {
            s: Why.WRITTEN if self.notebook.is_written(s) else Why.CHANGED_FILE for s in changed
        }
        return [Obstacle(why, facts=(source.title,)) for source, why in whys.items()]

    def _unfollowed(self, graph: Graph) -> Obstacle:
        """Returns why the model lacks much of the recorded peak."""
        if not graph.is_whole:
            return obstacles.cut_short(graph, self.locate)
        with sessions.reading(self.record):
            failures = (f.stack for f in self.span.failures if self.span.error)
            stack = next(failures, unsized.peak_maker(self.span.tally(self.space)))
            return obstacles.unfollowed(self.record.stacks[stack])

    def _completed(self, fix: Fix) -> Fix:
        """Adds what the model lacks: other libraries' memory, and the code that was not sized."""
        span, graph, entry = self.span, fix.start.profile.graph, self.span.study.entry
        fix.neighbours = neighbours.of_cell(span, self.space)
        if guests := fix.neighbours.guests.total():
            alone = span.tally(self.space).peak
            fix.peak_before += guests if span.error else span.device_peak(self.space) - alone
        is_on_a_gpu = self.space != sp.HOST or span.gpu_tallies()
        if entry and (session := sessions.writing(self.record)) and not is_on_a_gpu:
            names = (*entry.globals, *WORD.findall(entry.source.text))
            fix.neighbours.unrecorded += neighbours.on_the_host(names, session.shell.namespace())
        if fix.goal.budget is None:
            return fix
        with sessions.reading(self.record):
            lines, lacking = unsized.modelled_lines(graph), fix.unexplained
            fix.gaps = unsized.unexplained(
                self.record, span, self.space, lambda f: (f.file, f.line) in lines, lacking
            )
            if span.error:
                fix.gaps += unsized.after_a_failure(self.record, span, graph, self.evidence)
        return fix
