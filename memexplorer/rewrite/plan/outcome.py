"""Checks a plan's changes one by one, and sums up what their trials showed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ...sources.session import Session
from ..model.memory import Profile
from ..model.notebook import Notebook
from ..model.prices import ROUNDING
from ..ops.backends import backend_of
from ..passes.change import Change
from ..verify.check import check
from ..verify.compare import MismatchError, RoundingError
from ..verify.private import UncheckedError
from ..verify.runs import Measured
from .state import State

SLOWEST = 1.25  # well above what a search aims at, so that noise seldom changes a plan
_COSTLY = 1.08  # a change that adds so much has a part in a plan's being slow
# Seconds that nobody minds, and that timing cannot resolve.
_UNNOTICED_ON_A_GPU, _UNNOTICED_ON_THE_HOST = 3e-4, 5e-3
# At a smaller share of the real size, a trial times only the launches.
_TIMED_ON_A_GPU, _TIMED_ON_THE_HOST = 0.25, 0.002

Progress = Callable[[str], None]  # is told what is going on


def silently(_: str) -> None:
    """Is the `Progress` for when nobody is watching."""


@dataclass(frozen=True)
class Outcome:
    """Whether a plan has passed its check, and what was measured."""

    ok: bool
    reason: str
    time_ratio: float | None = None  # None if nothing is computed in another way
    max_error: float | None = None
    estimated: bool = False  # its peak was not measured at the real size
    slow: tuple[Change, ...] = ()  # where it is too slow: each change that costs time
    culprit: Change | None = None  # the change that failed, or that cost most time
    is_wrong: bool = False  # it gave other results, as against none
    is_inexact: bool = False  # it rounds differently, and nothing else differs
    is_compared: bool = False  # the old and the new code were run, and their values compared
    is_priced: bool = False  # a choice changes the results, so they were not compared
    measured: list[Measured] = field(default_factory=list)

    @property
    def is_conclusive(self) -> bool:
        """Whether its trials could be run, so that checking again would say the same."""
        return self.ok or self.is_wrong


HARMLESS = Outcome(True, "no result changes")
PRICED = Outcome(True, "at its price", is_priced=True)
NOTHING_TO_CHECK = Outcome(False, "there is nothing to change")


def checked(
    session: Session, last: State, notebook: Notebook, known: dict[object, Measured], say: Progress
) -> Outcome:
    """Checks each change against the code before it. `known` keeps results for other plans."""
    path = [state for state in last.path if state.change and state.change.computes]
    costs, measured = dict[Change, float](), []
    for number, state in enumerate(path, 1):
        change, before = state.change, state.previous
        assert change and before
        say(f"Checking step {number} of {len(path)}…")
        key = (*change.key, change.helper, change.must_be_exact, tuple(before.edits.values()))
        try:
            if key not in known:
                known[key] = check(session, change, before.profile, notebook.liveness(change.text))
        except Exception as error:
            return _failed(change, error)
        measured.append(known[key])
        costs[change] = _time_ratio(state, known[key])
    return _passed(last, costs, measured)


def _failed(change: Change, error: Exception) -> Outcome:
    if isinstance(error, MismatchError):
        is_inexact = isinstance(error, RoundingError)
        return Outcome(False, str(error), culprit=change, is_wrong=True, is_inexact=is_inexact)
    if isinstance(error, UncheckedError):
        return Outcome(False, str(error), culprit=change)
    why = f"the check could not run ({type(error).__name__}: {error})"
    return Outcome(False, why, culprit=change)


def _passed(last: State, costs: dict[Change, float], measured: list[Measured]) -> Outcome:
    ratio = math.prod(costs.values(), start=1.0)
    is_slow = _is_slow(last.first.profile, ratio)
    is_priced = any(change.prices and change.kind == "swap" for change in last.changes)
    # A trial at a small size may be exact where the real size is known not to be.
    is_known_to_round = any(ROUNDING in change.prices for change in last.changes)
    reason = "the results agree" if measured else HARMLESS.reason
    return Outcome(
        True,
        PRICED.reason if is_priced else reason,
        ratio,
        max((each.error for each in measured), default=0),
        estimated=not measured or any(each.share < 1 for each in measured),
        slow=tuple(change for change in costs if is_slow and costs[change] > _COSTLY),
        culprit=max(costs, key=costs.__getitem__) if is_slow else None,
        is_inexact=is_known_to_round or any(each.error for each in measured),
        is_compared=bool(measured) and not is_priced,
        is_priced=is_priced,
        measured=measured,
    )


def _is_slow(start: Profile, ratio: float) -> bool:
    is_on_a_gpu = any(backend_of(buffer.library).is_gpu for buffer in start.graph.buffers)
    unnoticed = _UNNOTICED_ON_A_GPU if is_on_a_gpu else _UNNOTICED_ON_THE_HOST
    return ratio > SLOWEST and (ratio - 1) * start.seconds > max(unnoticed, start.grace)


def _time_ratio(state: State, found: Measured) -> float:
    """Returns what a change does to the whole cell's time, given its statements' share of that."""
    change, before = state.change, state.previous
    assert change and before
    graph, total = before.profile.graph, before.profile.seconds + 1e-12
    is_on_a_gpu = any(
        node.op == "kernel" or any(backend_of(x.library).is_gpu for x in node.outputs)
        for node in graph.nodes
    )
    least = _TIMED_ON_A_GPU if is_on_a_gpu else _TIMED_ON_THE_HOST
    if not (found.is_steady and found.seconds_before) or found.share < least:
        return state.profile.seconds / total
    visits = (v for v in graph.visits if v.statement in change.statements and not v.is_aside)
    seconds = sum(node.seconds for visit in visits for node in graph.nodes[visit.start : visit.end])
    share = min(seconds / total, 1)
    return 1 - share + share * found.seconds_after / found.seconds_before
