"""Checks one change: its values at a small size, then its peak and time at a large one."""

import functools
import math
import statistics
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.recorder import METER, hot, own_work
from ...core.sizes import GIB, MIB
from ...sources.arrays import cupy_array_type, serial_of
from ...sources.session import Session
from ..emit import Change
from ..graph import Array
from ..liveness import Liveness
from ..memory import Profile
from . import data
from .compare import Left, MismatchError, compare, compare_roughly, differing
from .trial import Scope, Trial, inputs_of

_TRIAL_ITEMS, _SAMPLE, _MOST_MEASURED = 1 << 16, 1 << 14, 24 * GIB
_SECONDS = {"cupy": 0.3, "numpy": 0.2}  # by the model, for one run that is measured
_IDLE = 1e-3
_STYLES = (("real", False), ("signed", False), ("edge", False), ("positive", True))
_one_at_a_time = threading.Lock()
_BAD_VALUES = (ArithmeticError, LookupError, TypeError, ValueError)


class UncheckedError(Exception):
    """The check could not tell whether the change is right; the message says why."""


@dataclass
class Measured:
    peak_before: int
    peak_after: int
    seconds_before: float
    seconds_after: float
    share: float  # of the real size, at which they were measured
    error: float = 0
    ulps: float = 0
    is_steady: bool = True  # or something else was using the machine, and the times mean little
    is_exact: bool = False  # every value that was compared was equal to the bit, in all trials


class _Runs:
    """The two versions of a trial at one scale."""

    def __init__(self, trial: Trial, scale: data.Scale, tiles: float = 0) -> None:
        change, self.trial, self.scale = trial.change, trial, scale
        code = change.code
        if change.tile and change.retiled:
            rows, length = change.tile
            fewest = tiles or min(length / rows, 4)
            code = change.retiled(max(min(math.ceil(scale.of(length) / fewest), rows), 1))
        self.codes = (
            trial.code(change.old_code, with_helper=False),
            trial.code(code, with_helper=True),
        )

    def left(
        self, version: int, make: Callable[[Array], Any], *, vary: bool = False
    ) -> dict[str, Left]:
        definitions, statements = self.codes[version]
        scope = self.trial.scope(definitions, make, self.scale, vary=vary)
        try:
            return self.trial.left(scope, _run(scope, statements, is_new=bool(version)))
        finally:
            scope.clear()


def _run(scope: Scope, statements: Any, *, is_new: bool) -> dict[str, Any]:
    try:
        return scope.run(statements)
    except MemoryError:
        raise
    except Exception as error:
        if is_new:
            raise MismatchError(
                f"the new code raises {type(error).__name__}: {str(error)[:150]}"
            ) from None
        raise


def _live_arrays(session: Session) -> dict[object, Any]:
    values = list(session.shell.namespace().values())
    values += [x for value in values if type(value) in (list, tuple) for x in value[:64]]
    arrays = (x for x in values if type(x) is np.ndarray or type(x) is cupy_array_type())
    return {(serial_of(x), x.shape, x.strides): x for x in arrays}


def _compare_values(runs: _Runs, live: dict[object, Any]) -> tuple[float, float, bool]:
    rng, worst, trial = np.random.default_rng(0), (0.0, 0.0), runs.trial
    dtypes = {x.dtype for x in trial.arrays if x.dtype.kind in "fc"}
    eps = max((float(np.finfo(dtype).eps) for dtype in dtypes), default=0)
    has_run, are_exact = False, True
    for style, vary in (*_STYLES, ("tiny", False)):
        if style == "tiny" and has_run:
            break
        hosts: dict[object, Any] = {}

        def make(x: Array, style: str = style, hosts: Any = hosts, nudge: Any = lambda v: v) -> Any:
            key, shape = (x.buffer, x.shape, x.strides, x.offset), runs.scale.of(x.shape)
            if key not in hosts:
                real = live.get((x.buffer.serial, x.shape, x.strides)) if style == "real" else None
                is_real = real is not None and real.dtype == x.dtype
                hosts[key] = (
                    data.corner(real, shape) if is_real else data.values(rng, shape, x.dtype, style)
                )
            return data.place(trial.menders.get(x.buffer, np.asarray)(nudge(hosts[key])), x)

        try:
            before = runs.left(0, make, vary=vary)
        except _BAD_VALUES:
            continue  # the original does not take these values either
        after, has_run = runs.left(1, make, vary=vary), True
        is_exact = not differing(before, after)
        are_exact &= is_exact
        nearby = []
        for _ in range(0 if is_exact else 3):
            with suppress(*_BAD_VALUES):
                nearby.append(
                    runs.left(0, lambda x: make(x, nudge=lambda v: data.nudged(rng, v)), vary=vary)
                )
        worst = max(worst, compare(before, after, nearby, eps, reorders=trial.change.reorders))
    if not has_run:
        raise LookupError
    return *worst, are_exact


def _large(runs: _Runs, rng: np.random.Generator, x: Array) -> Any:
    if (mend := runs.trial.menders.get(x.buffer)) is None:
        return data.large(rng, runs.scale.of, x)
    return data.place(mend(data.values(rng, runs.scale.of(x.shape), x.dtype, "positive")), x)


def _measure(runs: _Runs, wait: Callable[[], None], *, compares: bool) -> Measured:
    """Each version's peak, and its best time. On a GPU, the first run compiles."""
    warm_ups = int(runs.trial.library == "cupy")
    peaks, times, lefts, is_steady = [], [], [], True
    for version, (definitions, statements) in enumerate(runs.codes):
        make = functools.partial(_large, runs, np.random.default_rng(0))
        scope = runs.trial.scope(definitions, make, runs.scale)
        seconds = list[float]()
        while len(seconds) <= warm_ups or (len(seconds) < 8 and sum(seconds[warm_ups:]) < 0.05):
            wait()
            hot.read_meter()
            base, start = hot.read_meter()[0], time.perf_counter()
            after = _run(scope, statements, is_new=bool(version))
            wait()
            seconds.append(time.perf_counter() - start)
            peak = hot.read_meter()[1] - base
            if compares and len(seconds) == 1:
                lefts.append(runs.trial.left(scope, after, _SAMPLE))
            after.clear()
            scope.passed.clear()
        peaks.append(round(peak / runs.scale.share))
        times.append(min(seconds[warm_ups:]))
        is_steady &= statistics.median(seconds[1:] or seconds) < 1.15 * times[-1] and _is_idle(wait)
        scope.clear()
    if compares:
        compare_roughly(*lefts)
    found = Measured(peaks[0], peaks[1], times[0], times[1], runs.scale.share, is_steady=is_steady)
    found.is_exact = not (compares and differing(*lefts))
    return found


def _measure_fairly(runs: _Runs, wait: Callable[[], None], *, compares: bool) -> Measured:
    """The host's times hang on what malloc has kept, so a slow one gets a second chance."""
    found = _measure(runs, wait, compares=compares)
    if runs.trial.library == "numpy" and found.seconds_after > 1.1 * found.seconds_before:
        again = _measure(runs, wait, compares=False)
        found.seconds_before = min(found.seconds_before, again.seconds_before)
        found.seconds_after = min(found.seconds_after, again.seconds_after)
    return found


def _is_idle(wait: Callable[[], None]) -> bool:
    """Another process on the GPU shows as a long wait for the smallest work."""
    start = time.perf_counter()
    for _ in range(10):
        wait()
    return time.perf_counter() - start < _IDLE


@contextmanager
def private(session: Session, library: str) -> Iterator[Callable[[], None]]:
    """A pool of our own, metered and unrecorded. Gives a function that waits for the GPU."""
    with _one_at_a_time, own_work(METER), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if library == "numpy" or session.account.cupy is None:
            yield lambda: None
            return
        cupy = session.account.cupy.cupy
        pool, known = cupy.cuda.MemoryPool(), set(_plans(cupy))
        pool.set_limit(0)
        try:
            with cupy.cuda.using_allocator(
                session.account.cupy.recording(pool.malloc, counted=False)
            ):
                if (cupy.asarray([3.0]) * 7).get()[0] != 21:
                    raise UncheckedError("the GPU gives wrong results for the simplest sum")

                def wait() -> None:
                    cupy.zeros(1)  # without any work, a wait would not show who else has the GPU
                    cupy.cuda.get_current_stream().synchronize()

                yield wait
        finally:
            for key in set(_plans(cupy)) - known:
                del cupy.fft.config.get_plan_cache()[key]
            pool.free_all_blocks()


def _plans(cupy: Any) -> list[Any]:
    has_plans = "cupy.cuda.cufft" in sys.modules
    return [key for key, _ in cupy.fft.config.get_plan_cache()] if has_plans else []


def check(session: Session, change: Change, profile: Profile, liveness: Liveness) -> Measured:
    """It raises MismatchError if the change is wrong. `profile` is that of the code before it."""
    start, end = change.turns[0].start, change.turns[-1].end
    nodes = profile.graph.nodes[start:end]
    trial = Trial(change, nodes, liveness)
    with session.books():
        room = min(data.room(session, trial.library), _MOST_MEASURED)
    inputs = inputs_of(trial)
    lengths = data.Sizes(trial.arrays, inputs, change.old_code)
    rise = max(profile.levels[start:end]) - min(profile.levels[max(start - 1, 0) : end])
    made = sum(node.allocated for node in nodes)
    need = sum(x.nbytes for x in inputs) + 1.5 * max(
        rise, min(made, 3 * max(x.nbytes for x in trial.arrays))
    )
    seconds = sum(node.seconds for node in nodes) / change.turns[0].weight
    largest = max(map(math.prod, lengths.shapes))
    share = min(room / max(need, 1), _SECONDS[trial.library] / max(seconds, 1e-9), 1)
    try:
        with private(session, trial.library) as wait:
            errors = None
            for scale in data.scales(lengths, _TRIAL_ITEMS):
                with suppress(LookupError):  # the code has its sizes written into it
                    errors = _compare_values(_Runs(trial, scale, 3.4), _live_arrays(session))
                    break
            sizes = [
                *list(data.scales(lengths, largest * share))[:: -1 if change.tile else 1],
                *[data.Scale(lengths)] * (need <= room and seconds < 1),
            ]
            for scale in sizes:
                with suppress(*_BAD_VALUES):
                    found = _measure_fairly(
                        _Runs(trial, scale), wait, compares=change.reorders or errors is None
                    )
                    break
            else:
                if errors is None:
                    raise UncheckedError(
                        "the statements are too large to check, and run at no other size"
                    )
                found = Measured(0, 0, 1, 1, 0, is_exact=True)
    except MemoryError:
        raise UncheckedError(
            "there is too little memory to check it; `%gpumem free all` may help"
        ) from None
    found.error, found.ulps, is_exact = errors or (0, 0, True)
    found.is_exact &= is_exact
    if (
        not change.prepares
        and found.peak_after > 1.1 * found.peak_before + 4 * MIB
        and not change.tile
    ):
        raise MismatchError("it needs more memory")
    return found
