"""Finds the largest value of a constant at which a notebook fits, with and without edits."""

import ast
import enum
import math
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from ....core.operands import Source
from ....core.recorder import own_work
from ....sources import session as sessions
from ...code import settings
from ...code.places import Place
from ...code.text import text_of
from ...graph import Graph, Plain, top_visits
from ...interpret.callers import problems
from ...interpret.evidence import Evidence, kind_of
from ...model import pool
from ...model.memory import Profile
from ...model.unsized import Gap
from ...model.whole.joined import is_release
from ...model.whole.resized import Resized, Scaled, Scaling
from ...verify import sizing
from ..goal import Goal
from ..outcome import Progress, silently
from ..step import Step
from .fix import WholeFix
from .scope import NotebookScope

Texts = Mapping[Source, str]
_MARGIN = 0.98  # of a budget is planned for; the rest is for what the model overlooks
_FINE = 1.02  # the search ends when a size fits, and so many times that size does not
_CLOSE = 1.1  # a size is the largest only if so many times it would not fit
_MOST_TRIES = 16
_MOST = 1 << 48  # no array has so many items
TELLING = 1 << 18  # bytes; with smaller arrays, a run does not show what its calls need
_SHOWN = 50  # code is named if it may need more than the budget divided by this


class Doubt(enum.Enum):
    """Why the largest size is not known."""

    UNSCALED = enum.auto()
    NOTHING_GROWS = enum.auto()
    SMALL_RUN = enum.auto()
    STUCK_BLOCKS = enum.auto()
    UNRECORDED = enum.auto()


@dataclass(frozen=True)
class Answer:
    """A size that fits, which is 0 if none was found. With a doubt, a far larger one may too."""

    size: int = 0
    peak: int = 0
    doubt: Doubt | None = None
    gaps: list[Gap] = field(default_factory=list)  # the code that could not be scaled


@dataclass(frozen=True)
class Answers:
    """The answers for one constant, which has the `value` at `place` now."""

    name: str
    place: Place
    value: int
    peak: int  # at that value
    budget: int
    plain: Answer
    edited: Answer  # the same as `plain`, if no edit helps
    may_edit: bool  # edits were looked for
    steps: list[Step]
    removes: list[str]  # the top-level names that those delete
    edits: dict[Source, str]  # these set the constant too


class _Trial(NamedTuple):
    """Whether one size fits, by the cautious model or the hopeful one."""

    fits: bool
    peak: int
    blind: list[Gap]


def _value_of(setting: settings.SizeSetting, graph: Graph, place: Place) -> int:
    """Returns the whole number that a constant was in the run. It raises if it was none."""
    tree = setting.tree_in(text_of(setting.source, None))
    seen = [visit.values[tree] for visit in graph.visits if tree in visit.values]
    values = [x.value if type(x) is Plain and x.is_known else None for x in seen]
    if isinstance(tree, ast.Constant):
        values = [tree.value]
    if not values:
        raise ValueError(f"`{setting.name}` is set by code that was not followed, on {place}")
    if type(values[0]) is not int or values[0] < 1:
        raise ValueError(f"`{setting.name}` is not a whole number above 0, on {place}")
    if any(value != values[0] for value in values):
        raise ValueError(f"`{setting.name}` is not a constant, but changes on {place}")
    return values[0]


def _rounded(size: float, value: int) -> int:
    """Rounds a size down by under 2%, to a multiple of as many factors of `value` as that allows.

    Code may need a size that it can halve, or one more than that, as 513 is.
    """
    offset, step = value % 2, 1
    for factor in (2, 5, 3, 7, 11, 13):
        while (value - offset) % (step * factor) == 0 and step * factor <= size * (_FINE - 1):
            step *= factor
    return int((size - offset) // step * step + offset)


def _highest(trial: Callable[[int], _Trial], start: int, value: int, room: int) -> tuple[int, int]:
    """Returns a size that fits and the next that does not, guessing from the peaks' growth."""
    low, high, size, last, power = 0, _MOST, start, (0, 0), 1.0
    for _ in range(_MOST_TRIES):
        fits, peak, _ = trial(size)
        low, high = (size, high) if fits else (low, size)
        if last[1] and peak:
            power = max(math.log(peak / last[1]) / math.log(size / last[0]), 0.25)
        guess = size * min(math.pow(room / max(peak, 1), 1 / power), 64 if last[1] else 2)
        if not low <= guess < high:  # stuck blocks or unknown code are in the way, not the peak
            guess = max(math.sqrt(low * high), high / _CLOSE) if low else high / 2
        least = int(low * _FINE) + 1
        last, size = (size, peak), _rounded(max(min(guess, high - 1.0), least), value)
        if not low < size < high or high <= least:
            break
    return low, high


class _Sizing:
    """Tries sizes on the models of one notebook."""

    def __init__(self, scope: NotebookScope, scaling: Scaling, budget: int, say: Progress) -> None:
        self._scope, self._scaling, self._budget, self._say = scope, scaling, budget, say
        self._scaled: dict[int, Scaled] = {}
        self._measured = Evidence()
        self._measured.plan_for(scope.space)
        self._gaps = scope.model.unsized(scaling.small)
        small = Profile(scaling.small)
        self.peak = max(scope.model.own_peaks(small, small))
        self._least_share = min(self.peak / max(small.peak, 1), 1)  # the model may be too high

    def scaled(self, size: int) -> Scaled:
        if size not in self._scaled:
            self._say(f"Trying {size:,}…")
            with sessions.get().holding() as session, own_work():
                found = self._scaling.at(size, sizing.Sizer(session, self._measured.library))
                self._scaled[size] = self._with_workspaces(session, found)
        return self._scaled[size]

    def _with_workspaces(self, session: sessions.Session, scaled: Scaled) -> Scaled:
        """Measures the library's calls on larger data. An FFT's needs go by its very length."""
        measured, graph = self._measured, scaled.graph
        least = max((buffer.size for buffer in graph.buffers), default=0) // 20
        if scaled.blind or scaled.cautious.size == self._scaling.value:
            return scaled
        nodes = [n for n in graph.nodes if n.makes_plan or kind_of(n) not in measured.workspaces]
        for kind in (kind_of(node) for node in nodes if node.makes_plan):
            measured.workspaces.pop(kind, None)
            measured.plans.pop(kind, None)
        sizing.measure(session, measured, [n for n in nodes if not n.visit.is_aside], least)
        for model in (scaled.cautious, scaled.hopeful):
            model.evidence.workspaces |= measured.workspaces
            model.evidence.plans |= measured.plans
        return scaled._replace(graph=scaled.cautious.graph()) if measured.workspaces else scaled

    def _needs(self, model: Resized, graph: Graph, room: int) -> tuple[int, list[int]]:
        """Returns the live peak, and what the pool may hold at its peak."""
        profile = Profile(graph)
        releases = [visit.start - 1 for visit in top_visits(graph) if is_release(visit.statement)]
        offset = max(model.recorded.offsets.values(), default=0)
        if profile.peak > room:
            return profile.peak + offset, [profile.peak + offset]
        return profile.peak + offset, [x + offset for x in pool.holdings(profile, room, releases)]

    def _cautiously(self, size: int, texts: Texts, known: Set[object]) -> _Trial:
        scaled = self.scaled(size)
        model, blind = scaled.cautious, scaled.blind
        graph = model.graph(texts) if texts else scaled.graph
        if texts and not (graph.is_whole and problems(graph) <= known):
            blind = [*blind, Gap("the edits", "they were not written for this size")]
        # Other libraries on the card may grow as an unknown call does.
        room = int(self._budget - model.neighbours.reserved * scaled.growth**2)
        peak, held = self._needs(model, graph, room)
        return _Trial(not blind and peak <= room * _MARGIN and max(held) <= room, peak, blind)

    def answer(self, start: int, texts: Texts, known: Set[object] = frozenset()) -> Answer:
        """Searches from a size on, and then asks whether a tenth more might fit after all.

        `known` has what was not understood of the edited texts, where they were planned.
        """
        value, trials = self._scaling.value, dict[int, _Trial]()
        if unrecorded := self._scope.model.neighbours.unrecorded:
            return Answer(doubt=Doubt.UNRECORDED, gaps=[Gap(name, "") for name in unrecorded])
        double = self.scaled(2 * value)
        if self._gaps or double.blind:
            return Answer(doubt=Doubt.UNSCALED, gaps=self._gaps or double.blind)
        if (growing := self._scaling.largest_that_grows(double.graph)) < TELLING:
            return Answer(doubt=Doubt.SMALL_RUN if growing else Doubt.NOTHING_GROWS)

        def trial(size: int) -> _Trial:
            return trials.setdefault(size, self._cautiously(size, texts, known))

        size, high = _highest(trial, start, value, int(self._budget * _MARGIN))
        peak = trials[size].peak if size else 0
        if high == _MOST:
            return Answer(size, peak, Doubt.NOTHING_GROWS)
        if trials[high].blind:
            return Answer(size, peak, Doubt.UNSCALED, trials[high].blind)
        scaled = self.scaled(max(_rounded(size * _CLOSE, value), size + 1))
        _, held = self._needs(scaled.hopeful, scaled.hopeful.graph(texts), self._budget)
        if min(held) * self._least_share > self._budget and not scaled.blind:
            return Answer(size, peak)
        large = (gap for gap in scaled.bounded if (gap.most or 0) * _SHOWN > self._budget)
        ranked = sorted(large, key=lambda gap: -(gap.most or 0))
        gaps = scaled.blind or list(dict.fromkeys(gap._replace(most=None) for gap in ranked))
        return Answer(size, peak, Doubt.UNSCALED if gaps else Doubt.STUCK_BLOCKS, gaps)

    def plan(self, size: int, goal: Goal) -> WholeFix | None:
        """Returns the checked edits that go lowest at this size, if there are any."""
        scope = self._scope.with_model(self.scaled(size).cautious)
        fix = scope.checked(goal, self._say)
        assert isinstance(fix, WholeFix)
        return fix if fix.items and scope.verify(fix, self._say).ok else None


def find(scope: NotebookScope, name: str, goal: Goal, say: Progress = silently) -> Answers:
    """Answers for the goal's budget. It raises ValueError if the name is no constant."""
    model, joined, budget = scope.model, scope.joined, goal.budget
    assert budget
    setting = settings.find([joined.source, *model.files], name, joined.locate)
    text, small = text_of(setting.source, None), model.graph()
    place = joined.locate(text, setting.tree_in(text).lineno)
    value = _value_of(setting, small, place)
    sizes = _Sizing(scope, Scaling(model, setting, value, small), budget, say)
    plain = edited = sizes.answer(2 * value, {})
    texts, steps, removes = dict[Source, str](), list[Step](), list[str]()
    start, may_edit = plain.size or value, bool(goal.kinds and (plain.size or not plain.doubt))
    if may_edit and (fix := sizes.plan(start, Goal(kinds=goal.kinds))):
        better = sizes.answer(start, fix.texts, problems(fix.last.graph))
        if better.size > plain.size * _FINE:
            edited, texts, steps, removes = better, fix.texts, fix.steps, fix.removes
    edits = joined.apart(setting.put(edited.size, texts)) if edited.size else {}
    return Answers(
        name, place, value, sizes.peak, budget, plain, edited, may_edit, steps, removes, edits
    )
