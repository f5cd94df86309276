"""The outcome of a search: edited texts, what they promise, and whether they have been checked."""

import difflib
import functools
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from ...core.operands import Source
from ...core.stacks import split_lines
from ...sources.session import Session
from ..code.places import place_in
from ..graph import Graph
from ..model import rounding
from ..model.memory import Profile
from ..model.neighbours import Neighbours
from ..model.notebook import Notebook
from ..model.unsized import Gap
from ..passes.change import Change
from ..verify.check import Measured, check
from ..verify.compare import MismatchError, RoundingError
from ..verify.private import UncheckedError
from .search import Options
from .state import State

SLOWEST = 1.19  # the promise is 1.25, and timings vary
_COSTLY = 1.08
_UNNOTICED = {"cupy": 3e-4, "numpy": 5e-3}  # seconds that nobody minds, and timing cannot resolve
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Step:
    """One change in a plan. `line` is in the text as it ran. A choice has a `price`."""

    kind: str
    cell: int | None
    line: int
    message: str
    saved_bytes: int
    price: str = ""


@dataclass(frozen=True)
class Remedy:
    """A step that no search finds: something to run once before the rerun, or a small edit."""

    step: Step
    deletes: tuple[str, ...] = ()
    is_remade: bool = False  # another cell makes that again, before the rerun
    releases: tuple[str, ...] = ()  # words for `%gpumem free`
    code: str = ""
    edits: dict[Source, str] = field(default_factory=dict)
    likeness: dict[Source, str] = field(default_factory=dict)  # edits that the model can follow
    resized: dict[int, int] = field(default_factory=dict)  # blocks that it replaces, by serial
    returning: tuple[int, ...] = ()  # blocks that it frees, and that the rerun makes again
    trial: tuple[Change, Profile] | None = (
        None  # its edit, and the model that the check starts from
    )


@dataclass(frozen=True)
class Outcome:
    ok: bool
    reason: str
    time_ratio: float | None = None
    max_error: float | None = None
    estimated: bool = False
    slow: tuple[Change, ...] = ()  # where it is too slow: each change that costs time
    culprit: Change | None = None  # the change that failed, or that cost most time
    is_wrong: bool = False  # it gave other results, as against none
    is_inexact: bool = False  # it rounds differently, and nothing else differs
    is_compared: bool = False  # the old and the new code were run, and their values compared


HARMLESS, PRICED = Outcome(True, "no result changes"), Outcome(True, "at its price")


@dataclass(eq=False)
class Fix:
    state: State
    start: State
    options: Options
    notebook: Notebook | None
    peak_before: int
    unexplained: int  # what the recorded peak had that the model lacks
    obstacles: list[str]  # why it goes no lower
    priced: dict[str, Change] = field(default_factory=dict)
    is_finished: bool = True
    outcome: Outcome | None = None
    measured: list[Measured] = field(default_factory=list)
    remedies: list[Remedy] = field(default_factory=list)
    promised: int | None = None  # the peak after the remedies' edits
    room: int | None = None  # after a failure: the bytes that the rerun may take,
    short: int = 0  # the bytes that it lacks at best, while so many are free,
    free: int = 0
    unsized: str = ""  # and the code whose needs are unknown
    reruns: list[Source] = field(default_factory=list)  # unedited cells that must run again too
    warning: str = ""  # what the user must know before running the cells again
    advice: str = ""  # what the user could do by hand, where no step helps
    gaps: list[Gap] = field(default_factory=list)  # the code that could not be sized
    neighbours: Neighbours = field(default_factory=Neighbours)
    timed: str = ""  # a sentence, where timing took a step out of it

    @property
    def is_empty(self) -> bool:
        return not (self.changes or self.remedies)

    def fits(self, budget: int | None) -> bool | None:
        """None where something that matters was not sized."""
        if self.short or (budget is not None and self.peak_after > budget):
            return False
        if self.room is not None:
            return None if self.unsized else True
        if self.is_empty and self.neighbours.crowded(budget):
            return False
        return None if self.unsized or self.is_in_doubt(budget) else True

    def open_gaps(self, budget: int | None) -> list[Gap]:
        """Those that could take it over a budget. What has run is within its recorded peak."""
        most = self.peak_after + sum(gap.most or 0 for gap in self.gaps)
        is_covered = budget is None or min(most, self.peak_before) <= budget
        return [gap for gap in self.gaps if gap.most is None or not is_covered]

    def is_in_doubt(self, budget: int | None) -> bool:
        """Whether something that is not in `peak_after` could pass a budget."""
        others = self.neighbours
        return bool(self.open_gaps(budget) or others.unrecorded or others.crowded(budget))

    @property
    def callees(self) -> frozenset[str]:
        """The user's functions that the new code relies on, and that must not be redefined."""
        return frozenset().union(*(change.callees for change in self.changes))

    @property
    def losses(self) -> list[str]:
        """The variables that it deletes for good."""
        return [
            name for r in self.remedies if r.step.price and not r.is_remade for name in r.deletes
        ]

    def before(self, namespace: Container[str]) -> str:
        """The code to run once, given the variables that there are now."""
        names = (*(name for remedy in self.remedies for name in remedy.deletes), *self.removes)
        words = dict.fromkeys(word for remedy in self.remedies for word in remedy.releases)
        stale = [name for name in dict.fromkeys(names) if name in namespace]
        lines = [
            f"del {', '.join(stale)}" * bool(stale),
            f"%gpumem free {' '.join(words)}" * bool(words),
        ]
        return "\n".join(filter(None, [*lines, *(remedy.code for remedy in self.remedies)]))

    @functools.cached_property
    def changes(self) -> list[Change]:
        return self.state.changes

    @property
    def peak_after(self) -> int:
        if self.promised is not None:
            return self.promised
        if not self.changes:
            return self.peak_before
        beside = self.unexplained + self.neighbours.guests.total()
        return min(self.state.peak + beside, self.peak_before)

    @functools.cached_property
    def floor(self) -> int:
        if self.notebook is None:
            return 0
        results = self.notebook.floor(self.start.profile)
        guests = self.neighbours.guests.total()
        return min(min(results, self.state.profile.kept) + guests, self.peak_after)

    @property
    def saving(self) -> int:
        return self.peak_before - self.peak_after

    @property
    def prices(self) -> list[str]:
        prices = [c.price for c in self.changes] + [remedy.step.price for remedy in self.remedies]
        found = list(dict.fromkeys(filter(None, prices)))
        return [price for price in found if sum(other.startswith(price) for other in found) == 1]

    @functools.cached_property
    def edits(self) -> dict[Source, str]:
        """Each text's new version, with the line ends that it had; the cells in their order."""
        small = [pair for remedy in self.remedies for pair in remedy.edits.items()]
        found = sorted([*small, *self.state.edits.items()], key=lambda pair: pair[0].cell or 0)
        return {s: new.replace("\n", "\r\n") if "\r\n" in s.text else new for s, new in found}

    @functools.cached_property
    def removes(self) -> list[str]:
        """The user's top-level names that the cell no longer leaves defined."""
        before, after = (state.profile.graph.results for state in (self.start, self.state))
        named = set().union(*(change.removes for change in self.changes))
        return sorted(name for name in named if name in before and name not in after)

    def diff_of(self, source: Source) -> list[str]:
        old, new = split_lines(source.text), split_lines(self.edits[source])
        return list(difflib.unified_diff(old, new, source.file, source.file, n=1, lineterm=""))

    @property
    def diff(self) -> str:
        return "\n".join(line for source in self.edits for line in self.diff_of(source))

    @functools.cached_property
    def steps(self) -> list[Step]:
        """Changes that bring the peak down only together share what they save."""
        found: list[Step] = []
        waiting: list[Change] = []
        height, path = self.start.peak, self.state.path
        for state in path:
            waiting += [state.change] if state.change and state.change.kind != "layout" else []
            if state.peak < height * 0.99 or state is path[-1]:
                saved = (
                    self.saving - sum(s.saved_bytes for s in found)
                    if state is path[-1]
                    else height - state.peak
                )
                shares = [
                    saved * (i + 1) // len(waiting) - saved * i // len(waiting)
                    for i in range(len(waiting))
                ]
                found += map(step_of, waiting, shares)
                waiting, height = [], state.peak
        return [*(remedy.step for remedy in self.remedies), *found]

    def verify(self, session: Session, say: Progress, known: dict[object, Measured]) -> Outcome:
        """Check each change against the code before it. `known` keeps results for other fixes."""
        path = [state for state in self.state.path if state.change and state.change.computes]
        ratio, costs, self.measured = 1.0, dict[Change, float](), []
        for number, state in enumerate(path, 1):
            change, before = state.change, state.previous
            assert change and before and self.notebook
            say(f"Checking step {number} of {len(path)}…")
            key = (*change.key, change.helper, change.must_be_exact, tuple(before.edits.values()))
            try:
                if key not in known:
                    known[key] = check(
                        session, change, before.profile, self.notebook.liveness(change.text)
                    )
            except MismatchError as error:
                inexact = isinstance(error, RoundingError)
                return Outcome(False, str(error), culprit=change, is_wrong=True, is_inexact=inexact)
            except UncheckedError as error:
                return Outcome(False, str(error), culprit=change)
            except Exception as error:
                return Outcome(
                    False,
                    f"the check could not run ({type(error).__name__}: {error})",
                    culprit=change,
                )
            self.measured.append(found := known[key])
            costs[change] = _time_ratio(state, found)
            ratio *= costs[change]
        library = (
            "cupy"
            if any(b.library == "cupy" for b in self.start.profile.graph.buffers)
            else "numpy"
        )
        unnoticed = max(_UNNOTICED[library], self.start.profile.grace)
        is_slow = ratio > SLOWEST and (ratio - 1) * self.start.profile.seconds > unnoticed
        worst = max((m.error for m in self.measured), default=0)
        # A trial at a small size may be exact where the real size is known not to be.
        is_inexact = any(m.error for m in self.measured) or any(
            rounding.PRICE in change.price for change in self.changes
        )
        estimated = bool(self.unexplained) or not path or any(m.share < 1 for m in self.measured)
        culprit = max(costs, key=costs.__getitem__) if is_slow else None
        slow = tuple(change for change, cost in costs.items() if is_slow and cost > _COSTLY)
        is_priced = any(change.price and change.kind == "swap" for change in self.changes)
        is_compared = bool(path) and not is_priced
        reason = "the results agree" if is_compared else (PRICED if is_priced else HARMLESS).reason
        return Outcome(
            True, reason, ratio, worst, estimated, slow, culprit, False, is_inexact, is_compared
        )


def unchanged(peak: int, remedies: list[Remedy], prices: frozenset[str] = frozenset()) -> Fix:
    """A fix in which nothing is rewritten."""
    state = State(Profile(Graph()))
    return Fix(state, state, Options(prices=prices), None, peak, 0, [], remedies=remedies)


def _time_ratio(state: State, found: Measured) -> float:
    """What a change does to the whole cell's time, given its statements' share of that."""
    change, before = state.change, state.previous
    assert change and before
    graph, total = before.profile.graph, before.profile.seconds + 1e-12
    visits = (
        visit
        for visit in graph.visits
        if visit.statement in change.statements and not visit.is_aside
    )
    share = min(
        sum(node.seconds for visit in visits for node in graph.nodes[visit.start : visit.end])
        / total,
        1,
    )
    is_gpu = any(
        node.op == "kernel" or any(x.library == "cupy" for x in node.outputs)
        for node in graph.nodes
    )
    # At a small share of the size, only the launches were timed.
    if not (found.is_steady and found.seconds_before) or found.share < (0.25 if is_gpu else 0.002):
        return state.profile.seconds / total
    return 1 - share + share * found.seconds_after / found.seconds_before


def step_of(change: Change, saved: int) -> Step:
    source, line = place_in(change.text, change.statements[0].lineno)
    return Step(kind_of(change), source.cell, line, change.message, max(saved, 0), change.price)


def kind_of(change: Change) -> str:
    """The name of its kind in the manual."""
    renamed = dict.fromkeys(["release", "inline", "pins", "order"], "reuse") | {"plans": "cache"}
    return renamed.get(change.kind, change.kind)
