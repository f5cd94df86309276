"""Whether two runs left the same things behind."""

import sys
from typing import Any, NamedTuple

import numpy as np

from ..sources.arrays import array_base, owner
from .trials import to_host

# A float may differ by this many units in the last place of its own size plus its array's typical
# size, and by what moving the inputs two such units does to it. A slip to float16 is 4,000 units
# of float32.
ULPS = 64
_NEVER_MORE = 1e-3  # however sensitive the code is to rounding


class MismatchError(Exception):
    """The rewrite gave something else; the message says what."""


class Left(NamedTuple):
    """What a run left under one name, copied to the host."""

    kind: type
    data: Any
    shares: frozenset[tuple[str, bool]]  # the names on its block, and whether each is this object


def gather(things: dict[str, Any]) -> dict[str, Left]:
    flat = dict(things)
    for name, thing in things.items():
        if isinstance(thing, tuple | list):
            flat |= {f"{name}[{i}]": item for i, item in enumerate(thing)}
            flat[name] = len(thing)
    arrays = {name: thing for name, thing in flat.items() if array_base(type(thing))}
    found = {}
    for name, thing in flat.items():
        if name in arrays:
            shares = frozenset(
                (n, a is thing) for n, a in arrays.items() if owner(a) is owner(thing)
            )
            found[name] = Left(type(thing), to_host(thing), shares)
        elif isinstance(thing, int | float | complex | np.generic):
            found[name] = Left(type(thing), np.asarray(thing), frozenset())
    return found


def compare(
    old: dict[str, Left], new: dict[str, Left], nearby: list[dict[str, Left]], eps: float
) -> tuple[float, float]:
    """The largest relative error, also in units in the last place. `nearby` had nudged inputs."""
    worst = ulps = 0.0
    for name, (kind, before, shares) in old.items():
        if name not in new:
            raise MismatchError(f"{name} is no longer defined")
        after = new[name].data
        for what, was, now in (
            ("type", kind.__name__, new[name].kind.__name__),
            ("dtype", before.dtype, after.dtype),
            ("shape", before.shape, after.shape),
        ):
            if was != now:
                raise MismatchError(f"the {what} of {name} changes from {was} to {now}")
        if shares != new[name].shares:
            raise MismatchError(f"{name} shares its memory differently")
        if before.dtype.kind not in "fc":
            if not np.array_equal(before, after):
                raise MismatchError(f"{name} has other values")
        elif not np.array_equal(before, after, equal_nan=True):
            unit = max(eps, float(np.finfo(before.dtype).eps))
            error = _float_error(name, before, after, [other[name].data for other in nearby], unit)
            worst, ulps = max(worst, error), max(ulps, error / unit)
    return worst, ulps


def _float_error(name: str, before: Any, after: Any, nearby: list[Any], unit: float) -> float:
    wide = np.result_type(before.dtype, np.float64)
    before, after = np.atleast_1d(before.astype(wide)), np.atleast_1d(after.astype(wide))
    finite = np.isfinite(before)
    same = (before == after) | (np.isnan(before) & np.isnan(after))
    if wide.kind == "c":  # which part of a complex infinity is NaN depends on the order of steps
        same |= ~finite & ~np.isfinite(after)
    if (~same & ~(finite & np.isfinite(after))).any():
        raise MismatchError(f"{name} has NaN or infinity in other places")
    size = np.abs(before) + (np.median(np.abs(before[finite])) if finite.any() else 0)
    error = np.where(same, 0, np.abs(after - before))
    sway = np.max([np.nan_to_num(np.abs(other - before), nan=np.inf) for other in nearby], axis=0)
    relative = np.where(same, 0, error / np.maximum(size, sys.float_info.min))
    rounding = min(ULPS * unit, 0.004) * size + 8 * sway
    allowed = np.minimum(rounding, max(_NEVER_MORE, 8 * unit) * size)
    if (wrong := ~same & (error > allowed)).any():
        most = relative[wrong].max()
        raise MismatchError(f"{name} differs by a relative {most:.1e}, which is more than rounding")
    return float(relative.max())
