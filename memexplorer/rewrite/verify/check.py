"""Checks one change: its values at a small size, then its peak and time at a large one."""

import functools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ...core.sizes import MIB
from ...sources.arrays import cupy_array_type, serial_of
from ...sources.session import Session
from ..code.liveness import Liveness
from ..graph import Array
from ..model.memory import Profile
from ..model.prices import ROUNDING
from ..ops.backends import backend_of
from ..passes.change import Change
from . import compare, data, sums
from .bounds import Bounds, StoppedError, TooManyTurnsError, branches_in_a_loop
from .compare import MismatchError, RoundingError
from .data import Style
from .private import MOST_MEASURED, UncheckedError, Wait, private
from .runs import SAMPLE, Measured, PairedRuns, UnsuitedError, Values, measure_fairly
from .trial import INPUT, Maker, Trial, backend_for

_TRIAL_ITEMS = 1 << 16  # in the largest array of a small trial
_SMALL_TILES = 3.4  # a small trial has so many tiles, which makes the last one shorter
_SECONDS = {"cupy": 0.3, "numpy": 0.2}  # by the model, for one run that is measured
_MOST_SECONDS = {"cupy": 120, "numpy": 30}  # by the clock, for one check. A GPU compiles first
_SECONDS_FOR_SUMS = 1  # by the model, for one run whose sums are compared
# The turns of each loop, and of all the loops in a run. Nested loops get fewer each.
_FEW_TURNS = ((16, 300), (4, 300), (2, 300))
_ALL_TURNS = (256, 1000)


class _LiveArrays:
    """Finds the user's own array for an input of a trial."""

    def __init__(self, session: Session) -> None:
        self._names = session.shell.namespace()
        values = list(self._names.values())
        values += [x for value in values if type(value) in (list, tuple) for x in value[:64]]
        arrays = (x for x in values if type(x) is np.ndarray or type(x) is cupy_array_type())
        # A small host array has no serial, and is recorded by its address.
        self._arrays = {(serial_of(x) or -id(x), x.shape, x.strides): x for x in arrays}

    def by_serial(self, x: Array) -> Any:
        return self._arrays.get((x.buffer.serial, x.shape, x.strides))

    def floats(self, x: Array) -> Any:
        """Returns the live array for an input of floats, by its serial or its name; or None."""
        kind = cupy_array_type() if backend_of(x.library).is_gpu else np.ndarray
        found = [self._names.get(hold.name) for hold in x.buffer.holds]
        if x.buffer.serial:
            found.insert(0, self.by_serial(x))
        alike = (each for each in found if type(each) is kind and each.shape == x.shape)
        return next((a for a in alike if a.dtype == x.dtype and x.dtype.kind in "fc"), None)


class _SmallTrials:
    """Compares the old and the new code on small data of several styles."""

    def __init__(self, runs: PairedRuns, live: _LiveArrays, ignored: set[str]) -> None:
        self._runs, self._live, self._rng = runs, live, np.random.default_rng(0)
        self._ignored = ignored  # the kinds of floating-point error that the new code may add
        dtypes = {x.dtype for x in runs.trial.arrays if x.dtype.kind in "fc"}
        self._eps = max((float(np.finfo(dtype).eps) for dtype in dtypes), default=0)

    def compare(self) -> Values:
        """Raises UnsuitedError if the old code runs on no style of data."""
        found = None
        for style in (Style.REAL, Style.SIGNED, Style.EDGE, Style.POSITIVE):
            if style is Style.EDGE and self._runs.trial.change.needs_finite:
                continue
            with suppress(UnsuitedError):
                values = self._compare_on(style)
                found = found or values
                found.error = max(found.error, values.error)
                found.inexact = found.inexact or values.inexact
        return found or self._compare_on(Style.TINY)

    def _values(self, x: Array, style: Style) -> Any:
        shape = self._runs.scale.of(x.shape)
        real = self._live.by_serial(x) if style is Style.REAL else None
        if real is not None and real.dtype == x.dtype:
            return data.corner(real, shape)
        return data.values(self._rng, shape, x.dtype, style)

    def _compare_on(self, style: Style) -> Values:
        runs, trial, vary = self._runs, self._runs.trial, style is Style.POSITIVE
        drawn: dict[object, Any] = {}

        def make(x: Array, *, is_nudged: bool = False) -> Any:
            if (key := data.key_of(x)) not in drawn:
                drawn[key] = self._values(x, style)
            values = data.nudged(self._rng, drawn[key]) if is_nudged else drawn[key]
            return data.place(trial.menders.get(x.buffer, np.asarray)(values), x)

        before, old_warnings = runs.outputs(runs.old, make, vary=vary)
        after, new_warnings = runs.outputs(runs.new, make, vary=vary)
        inexact, nearby = compare.differing(before, after), []
        if inexact:
            nudged = functools.partial(make, is_nudged=True)
            for _ in range(3):
                with suppress(UnsuitedError):
                    nearby.append(runs.outputs(runs.old, nudged, vary=vary)[0])
        error = compare.compare(before, after, nearby, self._eps, reorders=trial.change.reorders)
        if added := new_warnings - old_warnings - self._ignored:
            raise MismatchError(f"the new code warns ({min(added)}), where the old does not")
        return Values(before, after, inexact, error)


def check(session: Session, change: Change, profile: Profile, liveness: Liveness) -> Measured:
    """Tries a change on private data. `profile` is that of the code before the change.

    Raises MismatchError if the change is wrong, and UncheckedError if the check cannot tell.
    """
    nodes = profile.graph.nodes[change.visits[0].start : change.visits[-1].end]
    deadline = time.monotonic() + _MOST_SECONDS[backend_for(nodes).name]

    def within(bounds: Bounds) -> Measured:
        return _Check(session, Trial(change, nodes, liveness, bounds), profile).run()

    try:
        if change.tile and branches_in_a_loop(change.statements):
            return within(Bounds(*_ALL_TURNS, deadline, may_cut=False))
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
    """Retries a failed check with short loops run in full: a reshape may need all their turns."""
    try:
        return within(bounds)
    except (MismatchError, UncheckedError):
        if 0 < bounds.longest <= _ALL_TURNS[0]:
            with suppress(StoppedError):
                return within(Bounds(*_ALL_TURNS, bounds.deadline))
        raise


class _Check:
    """One attempt to check a change, with one set of bounds on its loops."""

    def __init__(self, session: Session, trial: Trial, profile: Profile) -> None:
        self._session, self._trial, self._profile = session, trial, profile
        self._are_sums_shown = False  # not to cancel, on the whole of the user's own arrays
        self._sizes = data.Sizes(trial.arrays, trial.inputs, trial.change.old_code)
        with session.books():
            self._room = min(data.room(session, trial.backend.name), MOST_MEASURED)

    def run(self) -> Measured:
        change, confinement = self._trial.change, self._trial.confinement
        ignored = {"underflow"} if np.geterr()["under"] == "ignore" else set()
        with private(self._session, self._trial.backend.name) as wait:
            small = self._try_small(ignored)
            confinement.fills = small is None or confinement.bounds.longest > 0
            found, large = self._try_large(wait, is_only_trial=small is None)
            if change.must_be_exact:
                self._compare_sums()
        if change.needs_real_values and not self._are_sums_shown:
            raise RoundingError("the terms of a sum may cancel, and could not be compared")
        trials = [values for values in (small, large) if values]
        # NumPy writes into a large temporary, and so keeps its order, but not into a small one.
        compare.compare_orders(trials[-1].before, trials[-1].after)
        inexact = [name for values in trials for name in values.inexact]
        if inexact and change.must_be_exact:
            raise RoundingError(f"it changes the last digits of {inexact[0].removeprefix(INPUT)}")
        is_higher = found.peak_after > 1.1 * found.peak_before + 4 * MIB
        if is_higher and not (change.prepares or change.tile):
            raise MismatchError("it needs more memory")
        found.error, found.is_exact = small.error if small else 0, not inexact
        return found

    def _try_small(self, ignored: set[str]) -> Values | None:
        """Returns None if the code runs at no small size, as when it has its lengths written in."""
        for scale in data.scales(self._sizes, _TRIAL_ITEMS):
            with suppress(UnsuitedError):
                runs = PairedRuns(self._trial, scale, _SMALL_TILES)
                return _SmallTrials(runs, _LiveArrays(self._session), ignored).compare()
        return None

    def _try_large(self, wait: Wait, *, is_only_trial: bool) -> tuple[Measured, Values | None]:
        """Measures and compares both programs at the first large size that the old one runs at."""
        change, why = self._trial.change, ""
        for scale in self._large_scales():
            try:
                found, large = measure_fairly(runs := PairedRuns(self._trial, scale), wait)
            except UnsuitedError as error:
                why = f"its statements fail on made-up data ({error})" if scale.share == 1 else ""
                continue
            if change.reorders or is_only_trial:
                compare.compare_roughly(large.before, large.after)
            if change.rounds and ROUNDING not in change.prices:
                self._are_sums_shown = _compare_on_real_values(runs, _LiveArrays(self._session))
            return found, large
        if is_only_trial:
            raise UncheckedError(
                why or "the statements are too large to check, and run at no other size"
            )
        return Measured(0, 0, 1, 1, 0), None

    def _cost(self) -> tuple[float, float]:
        """Returns the bytes and the seconds of one run at the real size, by the model."""
        trial, graph, levels = self._trial, self._profile.graph, self._profile.levels
        first = trial.change.visits[0]
        start, end = first.start, trial.change.visits[-1].end
        nodes = graph.nodes[start:end]
        rise = max(levels[start:end]) - min(levels[max(start - 1, 0) : end])
        made = min(sum(node.allocated for node in nodes), 3 * max(x.nbytes for x in trial.arrays))
        need = sum(x.nbytes for x in trial.inputs) + 1.5 * max(rise, made)
        seconds = sum(node.seconds for node in nodes) / first.weight
        if any(start <= loop.start < end for loop in graph.unfinished):  # two turns were followed
            seconds *= trial.confinement.bounds.turns / 2
        return max(need, 1), max(seconds, 1e-9)

    def _large_scales(self) -> list[data.Scale]:
        """Returns the sizes to measure at, the best first. By the model, each is quick and fits."""
        change, sizes, (need, seconds) = self._trial.change, self._sizes, self._cost()
        share = min(self._room / need, _SECONDS[self._trial.backend.name] / seconds, 1)
        shrunk = list(data.scales(sizes, max(map(math.prod, sizes.shapes)) * share))
        if change.tile:
            shrunk.reverse()
        whole = [data.Scale(sizes)] if need <= self._room and seconds < 1 else []
        return whole + shrunk if change.must_be_exact or change.rounds else shrunk + whole

    def _compare_sums(self) -> None:
        """Compares sums in tiles of the real length with the untiled ones. Tiles may be fewer."""
        change, confinement, sizes = self._trial.change, self._trial.confinement, self._sizes
        nodes = sums.adding(change.may_round)
        if not (change.tile and nodes):
            return
        (rows, length), (need, seconds) = change.tile, self._cost()
        share = min(self._room / need, _SECONDS_FOR_SUMS / seconds)
        shorter = max(int(share * length), 2 * rows, 32) // rows * rows + length % rows
        scale = data.Scale.along(sizes, length, shorter) if shorter < length else data.Scale(sizes)
        unproven = RoundingError("its sums and products cannot be compared at their real size")
        if any(scale.of(n) != n for node in nodes for n in sums.inner_lengths(node)):
            raise unproven
        runs, found = PairedRuns(self._trial, scale), []
        confinement.watched = sums.names_of(nodes)
        for program in (runs.old, runs.new):
            confinement.digests = []
            try:
                with runs.scope(program, runs.large_maker()) as scope:
                    scope.run().clear()
            except (UnsuitedError, MemoryError):
                raise unproven from None
            found.append(confinement.digests)
        if not sums.agree(*found):
            raise RoundingError("a sum or a product is rounded differently in tiles")


def _compare_on_real_values(runs: PairedRuns, live: _LiveArrays) -> bool:
    """Compares on copies of the user's arrays, whose terms may cancel where made-up ones do not.

    Returns whether every input was the very array that the code was given, at its full size.
    """

    def make(made_up: Maker, x: Array) -> Any:
        real = live.floats(x)
        return made_up(x) if real is None else data.copied(real, runs.scale.of(x.shape), x)

    if all(live.floats(x) is None for x in runs.trial.inputs):
        return False
    outputs = []
    try:
        for program in (runs.old, runs.new):
            with runs.scope(program, functools.partial(make, runs.large_maker())) as scope:
                after = scope.run()
                outputs.append(scope.outputs(after, SAMPLE))
                after.clear()
    except UnsuitedError:
        return False
    try:
        compare.compare_roughly(*outputs)
    except MismatchError:
        raise RoundingError("the terms of a sum cancel, so their order matters") from None
    return runs.scale.share == 1 and all(live.by_serial(x) is not None for x in runs.trial.inputs)
