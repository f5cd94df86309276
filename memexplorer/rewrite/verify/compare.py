"""Compares the outputs of two runs: their types, values, sharing and order in memory."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from ...sources.arrays import array_base, owner
from ..ops.pure import OWN
from .data import to_host

# A float may differ by this many units in the last place of its own size plus its array's typical
# size, and by what moving the inputs two such units does to it. A slip to float16 is 4,000 units
# of float32.
ULPS = 64


class MismatchError(Exception):
    """The rewrite gave something else; the message says what."""


class RoundingError(MismatchError):
    """The rewrite rounds differently, where it had to be exact."""


class Output(NamedTuple):
    """What a run left under one name, copied to the host."""

    kind: type
    data: Any
    shares: frozenset[tuple[str, bool]]  # the names on its block, and whether each is this object
    is_spread: bool = False  # it is a broadcast view, which stands for a copy that is only read
    order: tuple[int, ...] = ()  # its axes in memory, the outermost first


Outputs = dict[str, Output]


def gather(things: dict[str, Any], sample: int | None = None) -> Outputs:
    """Copies arrays and numbers to the host; with `sample`, about so many values of each."""
    flat = _flattened(things)
    arrays = {name: thing for name, thing in flat.items() if array_base(type(thing))}
    found = {}
    for name, thing in flat.items():
        if name in arrays:
            shares = frozenset(
                (n, a is thing) for n, a in arrays.items() if owner(a) is owner(thing)
            )
            steps = {i: step for i, step in enumerate(thing.strides) if thing.shape[i] > 1}
            order = tuple(sorted(steps, key=lambda axis: -abs(steps[axis])))
            data = to_host(_sampled(thing, sample))
            found[name] = Output(type(thing), data, shares, 0 in steps.values(), order)
        elif isinstance(thing, int | float | complex | np.generic):
            found[name] = Output(type(thing), np.asarray(thing), frozenset())
    return found


def _flattened(things: dict[str, Any]) -> dict[str, Any]:
    """Names all that is inside containers and the trial's objects. Each gives way to its length."""
    flat, seen = {}, set[int]()
    for name, thing in (pending := list(things.items())):
        items = vars(thing) if type(thing).__module__ == OWN and hasattr(thing, "__dict__") else {}
        if isinstance(thing, tuple | list | dict):
            items = thing if isinstance(thing, dict) else dict(enumerate(thing))
        flat[name] = len(items) if items or isinstance(thing, tuple | list | dict) else thing
        if id(thing) not in seen:
            seen.add(id(thing))
            pending += ((f"{name}[{key!r}]", item) for key, item in items.items())
    return flat


def _sampled(array: Any, count: int | None) -> Any:
    """A sample is a copy, since the timed runs that follow may write into the array."""
    if count is None:
        return array
    if array.size <= count:
        return array.copy()
    step = math.ceil((array.size / count) ** (1 / max(sum(n > 8 for n in array.shape), 1))) | 1
    # Each axis keeps its last item, since a last tile is unlike the others.
    picks = (slice((n - 1) % step, None, step) if n > 8 else slice(None) for n in array.shape)
    return array[tuple(picks)].copy()


def compare_orders(old: Outputs, new: Outputs) -> None:
    """Compares the order of axes in memory, which decides views and how sums round."""
    for name in old.keys() & new.keys():
        before, after = old[name], new[name]
        is_stored = before.data.size and not (before.is_spread or after.is_spread)
        if is_stored and before.order != after.order:
            raise MismatchError(f"the axes of {name} lie in memory in another order")


def differing(old: Outputs, new: Outputs) -> list[str]:
    """Returns the names whose values are not equal to the bit. All NaNs count as one value."""
    return [n for n, x in old.items() if n not in new or not _is_identical(x.data, new[n].data)]


def are_equal(before: Any, after: Any) -> Any:
    """Compares two values, or two arrays item by item. All NaNs count as one value."""
    return (before == after) | ((before != before) & (after != after))


def _is_identical(before: Any, after: Any) -> bool:
    if (before.dtype, before.shape) != (after.dtype, after.shape):
        return False
    if before.dtype.kind == "c":
        return _is_identical(before.real, after.real) and _is_identical(before.imag, after.imag)
    if before.dtype.kind != "f":
        return np.array_equal(before, after)
    has_same_sign = (np.signbit(before) == np.signbit(after)) | np.isnan(before)
    return bool((are_equal(before, after) & has_same_sign).all())


def compare_roughly(old: Outputs, new: Outputs) -> None:
    """Compares at a large size, where rounding errors add up and may flip a few comparisons."""
    for name, (_, before, *_) in old.items():
        after = new[name].data if name in new else None
        if after is None or (before.dtype, before.shape) != (after.dtype, after.shape):
            raise MismatchError(f"{name} is not the same at the real size")
        before, after = before * 1.0, after * 1.0
        finite = np.isfinite(before) & np.isfinite(after)
        size = np.abs(before[finite]) + _typical(before)
        is_narrow = before.dtype.itemsize < 8 or before.dtype == "c8"
        allowed = min(8 * ULPS * float(np.finfo(before.dtype).eps), 0.008) if is_narrow else 1e-9
        wrong = np.abs(before[finite] - after[finite]) > allowed * size
        if wrong.sum() + (np.isfinite(before) != np.isfinite(after)).sum() > before.size // 500:
            raise MismatchError(f"{name} differs by more than rounding at the real size")


def compare(
    old: Outputs, new: Outputs, nearby: list[Outputs], eps: float, *, reorders: bool
) -> float:
    """Returns the largest relative error, or raises MismatchError if it is more than rounding.

    `nearby` are the old code's outputs for nudged inputs, which show how sensitive each value is.
    """
    worst = 0.0
    for name, output in old.items():
        if name not in new:
            raise MismatchError(f"{name} is no longer defined")
        _compare_kinds(name, output, new[name])
        before, after = output.data, new[name].data
        if before.dtype.kind not in "fc":
            if not np.array_equal(before, after):
                raise MismatchError(f"{name} has other values")
        elif not np.array_equal(before, after, equal_nan=True):
            unit = max(eps, float(np.finfo(before.dtype).eps))
            near = [other[name].data for other in nearby if other[name].data.shape == before.shape]
            worst = max(worst, _float_error(name, before, after, [before, *near], unit, reorders))
    return worst


def _compare_kinds(name: str, old: Output, new: Output) -> None:
    for what, was, now in (
        ("type", old.kind.__name__, new.kind.__name__),
        ("dtype", old.data.dtype, new.data.dtype),
        ("shape", old.data.shape, new.data.shape),
    ):
        if was != now:
            raise MismatchError(f"the {what} of {name} changes from {was} to {now}")
    if old.shares != new.shares and not new.is_spread:
        raise MismatchError(f"{name} shares its memory differently")


def _typical(values: Any) -> float:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes)) if sizes.size else 0


def _float_error(
    name: str, before: Any, after: Any, nearby: list[Any], unit: float, reorders: bool
) -> float:
    wide = np.result_type(before.dtype, np.float64)
    before, after = np.atleast_1d(before.astype(wide)), np.atleast_1d(after.astype(wide))
    finite, same = np.isfinite(before), are_equal(before, after)
    if wide.kind == "c" or reorders:  # the order of steps decides between NaN and infinity
        same |= ~finite & ~np.isfinite(after)
    if (~same & ~(finite & np.isfinite(after))).any():
        raise MismatchError(f"{name} has NaN or infinity in other places")
    size = np.abs(before) + _typical(before)
    error = np.where(same, 0, np.abs(after - before))
    sway = np.max([np.nan_to_num(np.abs(other - before), nan=0, posinf=0) for other in nearby], 0)
    relative = np.where(same, 0, error / np.maximum(size, sys.float_info.min))
    allowed = min(ULPS * unit, 0.004) * size + 8 * (sway + _typical(sway))
    if (wrong := ~same & (error > allowed)).any():
        most = relative[wrong].max()
        raise MismatchError(f"{name} differs by a relative {most:.1e}, which is more than rounding")
    return float(relative.max())
