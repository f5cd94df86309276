"""Checks one change: its values at a small size, then its peak and time at a large one."""

import functools
import math
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.recorder import hot
from ...core.sizes import MIB
from ...sources.arrays import cupy_array_type, serial_of
from ...sources.session import Session
from ..code.liveness import Liveness
from ..graph import Array
from ..model.memory import Profile
from ..model.rounding import PRICE
from ..ops.pure import OWN
from ..passes.change import Change
from . import compare, data, sums
from .bounds import Bounds, StoppedError, TooManyTurnsError
from .compare import Left, MismatchError, RoundingError
from .private import MOST_MEASURED, UncheckedError, private
from .trial import Scope, Trial, inputs_of, library_of

_TRIAL_ITEMS, _SAMPLE, _EXACT_SAMPLE = 1 << 16, 1 << 14, 1 << 20
_SECONDS = {"cupy": 0.3, "numpy": 0.2}  # by the model, for one run that is measured
_MOST_SECONDS = {"cupy": 120, "numpy": 30}  # by the clock, for one check. A GPU compiles first
# The turns of each loop, and of all the loops in a run. Nested loops get fewer each.
_FEW_TURNS, _ALL_TURNS = ((16, 300), (4, 300), (2, 300)), (256, 1000)
_IDLE, _SECONDS_FOR_SUMS = 1e-3, 1
_STYLES = (("real", False), ("signed", False), ("edge", False), ("positive", True))


class _UnsuitedError(Exception):
    """The old code does not run on these values, or at this size."""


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


@dataclass
class _Values:
    """What the two versions left in their first trial, and how they differed in any."""

    before: dict[str, Left]
    after: dict[str, Left]
    errors: tuple[float, float] = (0, 0)  # relative, and in units in the last place
    inexact: Sequence[str] = ()  # names


class _Runs:
    """The two versions of a trial at one scale."""

    def __init__(self, trial: Trial, scale: data.Scale, tiles: float = 0) -> None:
        change, self.trial, self.scale = trial.change, trial, scale
        code = change.code
        if change.tile and change.retiled:
            rows, length = change.tile
            keeps_its_tiles = change.must_be_exact and not tiles and scale.of(length) > rows
            if not keeps_its_tiles:
                fewest = tiles or min(length / rows, 4)
                code = change.retiled(max(min(math.ceil(scale.of(length) / fewest), rows), 1))
        self.codes = (
            trial.code(change.old_code, with_helper=False),
            trial.code(code, with_helper=True),
        )

    def left(
        self, version: int, make: Callable[[Array], Any], *, vary: bool = False
    ) -> tuple[dict[str, Left], set[str]]:
        """What a version leaves, and what it warns of."""
        with self.scope(version, make, vary=vary) as scope, _warnings() as met:
            left = self.trial.left(scope, scope.run(self.codes[version][1], is_new=bool(version)))
        return left, met

    @contextmanager
    def scope(
        self, version: int, make: Callable[[Array], Any], *, vary: bool = False
    ) -> Iterator[Scope]:
        """An error in the block counts against the new version, but only against the old's data."""
        scope = self.trial.scope(self.codes[version][0], make, self.scale, vary=vary)
        try:
            yield scope
        except (MemoryError, StoppedError):
            raise
        except Exception as error:
            what = f"{type(error).__name__}: {str(error)[:150]}"
            if version:
                raise MismatchError(f"the new code raises {what}") from None
            raise _UnsuitedError(what) from None
        finally:
            scope.clear()


@contextmanager
def _warnings() -> Iterator[set[str]]:
    """The kinds of NumPy's floating-point errors and warnings that this thread meets."""
    met, thread = set[str](), threading.get_ident()

    def show(_: object, category: type[Warning], *__: object) -> None:
        if threading.get_ident() == thread:
            met.add(category.__name__)

    with warnings.catch_warnings(), np.errstate(all="call", call=lambda kind, _: met.add(kind)):
        warnings.filterwarnings("always", category=RuntimeWarning, module=f"numpy|{OWN}")
        warnings.showwarning = show  # type: ignore[assignment]
        yield met


def _live_arrays(session: Session) -> dict[object, Any]:
    values = list(session.shell.namespace().values())
    values += [x for value in values if type(value) in (list, tuple) for x in value[:64]]
    arrays = (x for x in values if type(x) is np.ndarray or type(x) is cupy_array_type())
    return {(serial_of(x), x.shape, x.strides): x for x in arrays}


def _compare_values(runs: _Runs, live: dict[object, Any], ignored: set[str]) -> _Values:
    """`ignored` has the kinds of floating-point error that the new code may add."""
    rng, trial, found = np.random.default_rng(0), runs.trial, None
    dtypes = {x.dtype for x in trial.arrays if x.dtype.kind in "fc"}
    eps = max((float(np.finfo(dtype).eps) for dtype in dtypes), default=0)
    for style, vary in (*_STYLES, ("tiny", False)):
        if style == "tiny" and found:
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
            before, old_warnings = runs.left(0, make, vary=vary)
        except _UnsuitedError:
            if style == "tiny":
                raise
            continue
        after, new_warnings = runs.left(1, make, vary=vary)
        inexact, nearby = compare.differing(before, after), []
        for _ in range(3 if inexact else 0):
            with suppress(_UnsuitedError):
                nudged = functools.partial(make, nudge=functools.partial(data.nudged, rng))
                nearby.append(runs.left(0, nudged, vary=vary)[0])
        errors = compare.compare(before, after, nearby, eps, reorders=trial.change.reorders)
        if added := new_warnings - old_warnings - ignored:
            raise MismatchError(f"the new code warns ({min(added)}), where the old does not")
        found = found or _Values(before, after)
        found.errors, found.inexact = max(found.errors, errors), found.inexact or inexact
    assert found
    return found


def _large(runs: _Runs, rng: np.random.Generator, x: Array) -> Any:
    if (mend := runs.trial.menders.get(x.buffer)) is None:
        return data.large(rng, runs.scale.of, x)
    return data.place(mend(data.values(rng, runs.scale.of(x.shape), x.dtype, "positive")), x)


def _measure(runs: _Runs, wait: Callable[[], None]) -> tuple[Measured, _Values]:
    """Each version's peak, and its best time. On a GPU, the first run compiles."""
    trial, warm_ups = runs.trial, int(runs.trial.library == "cupy")
    sample = _EXACT_SAMPLE if trial.change.must_be_exact else _SAMPLE
    peaks, times, lefts, is_steady = [], [], [], True
    for version, (_, statements) in enumerate(runs.codes):
        seconds = list[float]()
        with runs.scope(
            version, functools.partial(_large, runs, np.random.default_rng(0))
        ) as scope:
            while len(seconds) <= warm_ups or (len(seconds) < 8 and sum(seconds[warm_ups:]) < 0.05):
                wait()
                hot.read_meter()
                base, start = hot.read_meter()[0], time.perf_counter()
                after = scope.run(statements, is_new=bool(version))
                wait()
                seconds.append(time.perf_counter() - start)
                peak = hot.read_meter()[1] - base
                if len(seconds) == 1:
                    lefts.append(trial.left(scope, after, sample))
                after.clear()
                trial.confinement.passed.clear()
        peaks.append(round(peak / runs.scale.share))
        times.append(min(seconds[warm_ups:]))
        is_steady &= statistics.median(seconds[1:] or seconds) < 1.15 * times[-1] and _is_idle(wait)
    found = Measured(peaks[0], peaks[1], times[0], times[1], runs.scale.share, is_steady=is_steady)
    return found, _Values(lefts[0], lefts[1], inexact=compare.differing(*lefts))


def _measure_fairly(runs: _Runs, wait: Callable[[], None]) -> tuple[Measured, _Values]:
    """The host's times hang on what malloc has kept, so a slow one gets a second chance."""
    found, values = _measure(runs, wait)
    if runs.trial.library == "numpy" and found.seconds_after > 1.1 * found.seconds_before:
        again, _ = _measure(runs, wait)
        found.seconds_before = min(found.seconds_before, again.seconds_before)
        found.seconds_after = min(found.seconds_after, again.seconds_after)
    return found, values


def _is_idle(wait: Callable[[], None]) -> bool:
    """Another process on the GPU shows as a long wait for the smallest work."""
    start = time.perf_counter()
    for _ in range(10):
        wait()
    return time.perf_counter() - start < _IDLE


def check(session: Session, change: Change, profile: Profile, liveness: Liveness) -> Measured:
    """It raises MismatchError if the change is wrong. `profile` is that of the code before it."""
    nodes = profile.graph.nodes[change.visits[0].start : change.visits[-1].end]
    deadline = time.monotonic() + _MOST_SECONDS[library_of(nodes)]

    def within(bounds: Bounds) -> Measured:
        return _check(session, Trial(change, nodes, liveness, bounds), profile)

    try:
        for counts in _FEW_TURNS[:-1]:
            with suppress(TooManyTurnsError):
                return _cut_or_whole(within, Bounds(*counts, deadline))
        return _cut_or_whole(within, Bounds(*_FEW_TURNS[-1], deadline))
    except StoppedError as error:
        raise UncheckedError(str(error)) from None
    except MemoryError:
        raise UncheckedError(
            "there is too little memory to check it; `%gpumem free all` may help"
        ) from None


def _cut_or_whole(within: Callable[[Bounds], Measured], bounds: Bounds) -> Measured:
    """Code may need every turn of a loop, as to reshape what it gathers. A short one gets them."""
    try:
        return within(bounds)
    except (MismatchError, UncheckedError):
        if 0 < bounds.longest <= _ALL_TURNS[0]:
            with suppress(StoppedError):
                return within(Bounds(*_ALL_TURNS, bounds.deadline))
        raise


def _cost(trial: Trial, profile: Profile) -> tuple[float, float]:
    """The bytes and the seconds of one run at the real size, by the model."""
    change, graph = trial.change, profile.graph
    start, end = change.visits[0].start, change.visits[-1].end
    nodes = graph.nodes[start:end]
    rise = max(profile.levels[start:end]) - min(profile.levels[max(start - 1, 0) : end])
    made = sum(node.allocated for node in nodes)
    need = sum(x.nbytes for x in inputs_of(trial)) + 1.5 * max(
        rise, min(made, 3 * max(x.nbytes for x in trial.arrays))
    )
    seconds = sum(node.seconds for node in nodes) / change.visits[0].weight
    if any(start <= loop.start < end for loop in graph.unfinished):  # two turns were followed
        seconds *= trial.confinement.bounds.turns / 2
    return max(need, 1), max(seconds, 1e-9)


def _large_scales(
    trial: Trial, lengths: data.Sizes, profile: Profile, room: int
) -> list[data.Scale]:
    """The sizes to measure at, the best first. By the model, each is quick and has room."""
    change, (need, seconds) = trial.change, _cost(trial, profile)
    share = min(room / need, _SECONDS[trial.library] / seconds, 1)
    shrunk = list(data.scales(lengths, max(map(math.prod, lengths.shapes)) * share))
    shrunk = shrunk[::-1] if change.tile else shrunk
    whole = [data.Scale(lengths)] if need <= room and seconds < 1 else []
    return whole + shrunk if change.must_be_exact or change.rounds else shrunk + whole


def _compare_sums(trial: Trial, lengths: data.Sizes, profile: Profile, room: int) -> None:
    """Run the real tiles against the whole. To save time or memory, only their count is cut."""
    change, confinement = trial.change, trial.confinement
    if not (change.tile and (nodes := sums.adding(change.may_round))):
        return
    (rows, length), (need, seconds) = change.tile, _cost(trial, profile)
    share = min(room / need, _SECONDS_FOR_SUMS / seconds)
    shorter = max(int(share * length), 2 * rows, 32) // rows * rows + length % rows
    scale = data.Scale.along(lengths, length, shorter) if shorter < length else data.Scale(lengths)
    unproven = RoundingError("its sums and products cannot be compared at their real size")
    if any(scale.of(n) != n for node in nodes for n in sums.inner_lengths(node)):
        raise unproven
    runs, found = _Runs(trial, scale), []
    confinement.watched = sums.names_of(nodes)
    for version, (_, statements) in enumerate(runs.codes):
        make, confinement.digests = functools.partial(_large, runs, np.random.default_rng(0)), []
        try:
            with runs.scope(version, make) as scope:
                scope.run(statements, is_new=bool(version)).clear()
        except (_UnsuitedError, MemoryError):
            raise unproven from None
        found.append(confinement.digests)
    if not sums.agree(*found):
        raise RoundingError("a sum or a product is rounded differently in tiles")


def _live_floats(session: Session, live: dict[object, Any], x: Array) -> Any:
    """The user's own values for an input, or None. One without a serial is found by its name."""
    kind = np.ndarray if x.library == "numpy" else cupy_array_type()
    found = [session.shell.namespace().get(hold.name) for hold in x.buffer.holds]
    if x.buffer.serial:
        found.insert(0, live.get((x.buffer.serial, x.shape, x.strides)))
    alike = (each for each in found if type(each) is kind and each.shape == x.shape)
    return next((each for each in alike if each.dtype == x.dtype and x.dtype.kind in "fc"), None)


def _compare_on_real_values(session: Session, runs: _Runs) -> None:
    """Terms that cancel leave little but their rounding errors, and made-up terms do not cancel."""
    live = _live_arrays(session)

    def make(rng: np.random.Generator, x: Array) -> Any:
        if (real := _live_floats(session, live, x)) is None:
            return _large(runs, rng, x)
        return data.copied(real, runs.scale.of(x.shape), x)

    if all(_live_floats(session, live, x) is None for x in inputs_of(runs.trial)):
        return
    lefts = []
    try:
        for version, (_, statements) in enumerate(runs.codes):
            with runs.scope(version, functools.partial(make, np.random.default_rng(0))) as scope:
                after = scope.run(statements, is_new=bool(version))
                lefts.append(runs.trial.left(scope, after, _SAMPLE))
                after.clear()
    except _UnsuitedError:
        return
    try:
        compare.compare_roughly(*lefts)
    except MismatchError:
        raise RoundingError("the terms of a sum cancel, so their order matters") from None


def _check(session: Session, trial: Trial, profile: Profile) -> Measured:
    change, confinement = trial.change, trial.confinement
    lengths = data.Sizes(trial.arrays, inputs_of(trial), change.old_code)
    with session.books():
        room = min(data.room(session, trial.library), MOST_MEASURED)
    ignored = {"underflow"} if np.geterr()["under"] == "ignore" else set()
    small = large = None
    found, why = Measured(0, 0, 1, 1, 0), ""
    with private(session, trial.library) as wait:
        for scale in data.scales(lengths, _TRIAL_ITEMS):
            with suppress(_UnsuitedError):  # the code has its sizes written into it
                small = _compare_values(_Runs(trial, scale, 3.4), _live_arrays(session), ignored)
                break
        confinement.fills = small is None or confinement.bounds.longest > 0
        for scale in _large_scales(trial, lengths, profile, room):
            try:
                found, large = _measure_fairly(runs := _Runs(trial, scale), wait)
                break
            except _UnsuitedError as error:
                why = f"its statements fail on made-up data ({error})" if scale.share == 1 else ""
        if not (largest := large or small):
            raise UncheckedError(
                why or "the statements are too large to check, and run at no other size"
            )
        if large and (change.reorders or not small):
            compare.compare_roughly(large.before, large.after)
        if large and change.rounds and PRICE not in change.price:
            _compare_on_real_values(session, runs)
        if change.must_be_exact:
            _compare_sums(trial, lengths, profile, room)
    # NumPy writes into a large temporary, and so keeps its order, but not into a small one.
    compare.compare_orders(largest.before, largest.after)
    inexact = [name for values in (small, large) if values for name in values.inexact]
    if inexact and change.must_be_exact:
        name = inexact[0].removeprefix("the input ")
        raise RoundingError(f"it changes the last digits of {name}")
    is_higher = found.peak_after > 1.1 * found.peak_before + 4 * MIB
    if is_higher and not (change.prepares or change.tile):
        raise MismatchError("it needs more memory")
    found.error, found.ulps = small.errors if small else (0, 0)
    found.is_exact = not inexact
    return found
