"""Runs the old and the new code of a trial side by side, and measures their peaks and times."""

import math
import statistics
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..graph import Array
from ..ops.pure import OWN
from ..passes.change import Change
from . import compare, data
from .bounds import StoppedError
from .compare import MismatchError, Outputs
from .private import Wait, metered
from .trial import Maker, Program, Trial, TrialScope

SAMPLE = 1 << 14  # values that are compared in each array of a large trial
_EXACT_SAMPLE = 1 << 20  # the same, for a change that must be exact
_MOST_ROUNDS = 3  # of timing
_CLEARLY_SLOW = 2  # times as long
_IDLE = 1e-3  # seconds within which an idle GPU answers ten waits


class UnsuitedError(Exception):
    """The old code does not run on these values, or at this size."""


@dataclass
class Measured:
    """What the check of a change found. The peaks are scaled up to the real size."""

    peak_before: int
    peak_after: int
    seconds_before: float
    seconds_after: float
    share: float  # of the real size, at which they were measured
    error: float = 0  # the largest relative one
    is_steady: bool = True  # or something else was using the machine, and the times mean little
    is_exact: bool = False  # every value that was compared was equal to the bit, in all trials


@dataclass
class Values:
    """The outputs of both programs in their first trial, and how they differed in any."""

    before: Outputs
    after: Outputs
    inexact: Sequence[str]  # the names that were not equal to the bit
    error: float = 0


def _scaled_code(change: Change, scale: data.Scale, tiles: float) -> str:
    """Returns the new code, with tiles short enough that a shortened axis still has several."""
    if not (change.tile and change.retiled):
        return change.code
    rows, length = change.tile
    keeps_its_tiles = change.must_be_exact and not tiles and scale.of(length) > rows
    if keeps_its_tiles:
        return change.code
    fewest = tiles or min(length / rows, 4)
    return change.retiled(max(min(math.ceil(scale.of(length) / fewest), rows), 1))


class PairedRuns:
    """Runs the old and the new code of a trial at one scale."""

    def __init__(self, trial: Trial, scale: data.Scale, tiles: float = 0) -> None:
        self.trial, self.scale = trial, scale
        code = _scaled_code(trial.change, scale, tiles)
        self.old = trial.program(trial.change.old_code, is_new=False)
        self.new = trial.program(code, is_new=True)

    def outputs(self, program: Program, make: Maker, *, vary: bool) -> tuple[Outputs, set[str]]:
        """Runs a program once. Returns its outputs, and the kinds of warning that it gave."""
        with self.scope(program, make, vary=vary) as scope, _warnings() as met:
            return scope.outputs(scope.run()), met

    @contextmanager
    def scope(self, program: Program, make: Maker, *, vary: bool = False) -> Iterator[TrialScope]:
        """An error in the new code is a mismatch. One in the old code is blamed on our data."""
        scope = TrialScope(self.trial, program, make, self.scale, vary=vary)
        try:
            yield scope
        except (MemoryError, StoppedError):
            raise
        except Exception as error:
            what = f"{type(error).__name__}: {str(error)[:150]}"
            if program.is_new:
                raise MismatchError(f"the new code raises {what}") from None
            raise UnsuitedError(what) from None
        finally:
            scope.clear()

    def large_maker(self) -> Maker:
        """Returns a maker of large inputs. Every such maker gives the same values."""
        rng = np.random.default_rng(0)

        def make(x: Array) -> Any:
            if (mend := self.trial.menders.get(x.buffer)) is None:
                return data.large(rng, self.scale.of, x)
            return data.place(mend(data.values(rng, self.scale.of(x.shape), x.dtype)), x)

        return make


@contextmanager
def _warnings() -> Iterator[set[str]]:
    """Collects the kinds of floating-point error and of warning that this thread meets."""
    met, thread = set[str](), threading.get_ident()

    def show(_: object, category: type[Warning], *__: object) -> None:
        if threading.get_ident() == thread:
            met.add(category.__name__)

    with warnings.catch_warnings(), np.errstate(all="call", call=lambda kind, _: met.add(kind)):
        warnings.filterwarnings("always", category=RuntimeWarning, module=f"numpy|{OWN}")
        warnings.showwarning = show  # type: ignore[assignment]
        yield met


def _measure(runs: PairedRuns, wait: Wait) -> tuple[Measured, Values]:
    """Measures the peak and the best time of both programs. On a GPU, the first run compiles."""
    trial, warm_ups = runs.trial, 1 if runs.trial.backend.is_gpu else 0
    sample = _EXACT_SAMPLE if trial.change.must_be_exact else SAMPLE
    peaks, times, outputs, is_steady = [], [], [], True
    for program in (runs.old, runs.new):
        seconds = list[float]()
        with runs.scope(program, runs.large_maker()) as scope:
            while len(seconds) <= warm_ups or (len(seconds) < 8 and sum(seconds[warm_ups:]) < 0.05):
                wait()
                start = time.perf_counter()
                after, peak, _ = metered(scope.run)
                wait()
                seconds.append(time.perf_counter() - start)
                if len(seconds) == 1:
                    outputs.append(scope.outputs(after, sample))
                after.clear()
                trial.confinement.passed.clear()
        peaks.append(round(peak / runs.scale.share))
        times.append(min(seconds[warm_ups:]))
        is_steady &= statistics.median(seconds[1:] or seconds) < 1.15 * times[-1] and _is_idle(wait)
    found = Measured(peaks[0], peaks[1], times[0], times[1], runs.scale.share, is_steady=is_steady)
    return found, Values(outputs[0], outputs[1], compare.differing(*outputs))


def measure_fairly(runs: PairedRuns, wait: Wait) -> tuple[Measured, Values]:
    """Measures again while the new code seems slow, since noise must not change a plan.

    A slowdown that is clear in each of those rounds counts even on a busy processor. On a GPU that
    another process is using, each wait lasts until our next turn, so the model's times are used.
    """
    found, values = _measure(runs, wait)
    ratios = [found.seconds_after / found.seconds_before]
    while len(ratios) < _MOST_ROUNDS and found.seconds_after > 1.1 * found.seconds_before:
        if not _is_idle(wait):
            found.is_steady = False
            return found, values
        again, _ = _measure(runs, wait)
        ratios.append(again.seconds_after / again.seconds_before)
        found.is_steady |= again.is_steady
        found.seconds_before = min(found.seconds_before, again.seconds_before)
        found.seconds_after = min(found.seconds_after, again.seconds_after)
    found.is_steady |= min(ratios) > _CLEARLY_SLOW and _is_idle(wait)
    return found, values


def _is_idle(wait: Wait) -> bool:
    """Another process on the GPU shows as a long wait for the smallest work."""
    start = time.perf_counter()
    for _ in range(10):
        wait()
    return time.perf_counter() - start < _IDLE
