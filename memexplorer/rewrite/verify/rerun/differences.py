"""Compares two fingerprints: integers exactly, and floats up to rounding."""

import cmath
import statistics
from typing import Any, NamedTuple

import numpy as np

from ..compare import are_equal
from .fingerprints import Fingerprint

# The relative error that rounding can explain, where long sums are added up in another order.
_ROUNDING = {"float16": 8e-3, "float32": 6e-5, "complex64": 6e-5}
_DOUBLE = 1e-9


class Mismatch(NamedTuple):
    """Where two results differ, and both values. An exact checksum may be all that differs."""

    place: str = ""  # an index, such as `[3, 0]`
    aspect: str = ""  # such as "shape", unless the values themselves are given
    before: str = ""
    after: str = ""
    is_tiny: bool = False  # both are as small as what rounding leaves of numbers near 1


MISSING = Mismatch(aspect="presence")


def allowance(dtypes: set[str]) -> float:
    """Returns the relative error to allow. One narrow dtype passes its error on to all results."""
    return _DOUBLE if dtypes.isdisjoint(_ROUNDING) else _ROUNDING["float32"]


def between(
    old: Fingerprint, new: Fingerprint, allowed: float, *, may_narrow: bool
) -> Mismatch | float:
    """Returns a Mismatch, or else the relative error, which is 0 only if all bits are the same."""
    are_floats = old.dtype.startswith(("float", "complex")) and old.dtype[0] == new.dtype[0]
    if old.shape != new.shape:
        return Mismatch("", "shape", str(tuple(old.shape)), str(tuple(new.shape)))
    if (old.dtype, old.digest) == (new.dtype, new.digest):
        return 0
    if are_floats and (may_narrow or old.dtype == new.dtype):
        allowed = max(allowed, *(_ROUNDING.get(each.dtype, 0) for each in (old, new)))
        return _of_floats(old, new, allowed)
    for place, before, after in _samples(old, new):
        if not are_equal(before, after):
            return _at(old, place, before, after)
    if old.dtype != new.dtype:
        return Mismatch("", "dtype", old.dtype, new.dtype)
    return _of_sums(old, new)


def _samples(old: Fingerprint, new: Fingerprint) -> list[tuple[int, Any, Any]]:
    before, after = (
        [complex(*x) if type(x) is list else x for x in each.samples[1::2]] for each in (old, new)
    )
    return list(zip(old.samples[::2], before, after, strict=True))


def _of_floats(old: Fingerprint, new: Fingerprint, allowed: float) -> Mismatch | float:
    samples, worst, noise = _samples(old, new), 1e-17, allowed / 16
    sizes = [abs(before) for _, before, _ in samples if before and cmath.isfinite(before)]
    typical = statistics.median_low(sizes) if sizes else 0
    for place, before, after in samples:
        if are_equal(before, after):
            continue
        size = max(abs(before), abs(after)) + typical
        if not (error := abs(after - before) / size) <= allowed:
            return _at(old, place, before, after)._replace(is_tiny=error <= 2 and size < noise)
        worst = max(worst, error)
    # The samples show how much rounding there is. A sum that is off by far more has a wrong value.
    allowed = min(max(32 * worst, noise), 4 * allowed)
    for (before, norm, special), (after, _, now) in zip(old.blocks, new.blocks, strict=True):
        error = abs(after - before) / norm if norm else abs(after) and 1
        if not (error <= allowed and abs(special - now) < 1e-6):
            return _of_sums(old, new)
        worst = max(worst, error)
    return worst


def _of_sums(old: Fingerprint, new: Fingerprint) -> Mismatch:
    if old.total == new.total:
        return Mismatch()
    aspect = "sum" if old.stride == 1 else "sum, over the part that was read,"
    return Mismatch("", aspect, *_told_apart(old.total, new.total))


def _at(old: Fingerprint, place: int, before: Any, after: Any) -> Mismatch:
    index = ", ".join(map(str, np.unravel_index(place, old.shape))) if old.shape else ""
    return Mismatch(index and f"[{index}]", "", *_told_apart(before, after))


def _told_apart(before: Any, after: Any) -> tuple[str, str]:
    """Spells two values with as many digits as it takes to see that they differ."""
    if not (isinstance(before, float | complex) and isinstance(after, float | complex)):
        return repr(before), repr(after)
    pairs = ((f"{before:.{digits}}", f"{after:.{digits}}") for digits in range(6, 18))
    return next((pair for pair in pairs if pair[0] != pair[1]), (repr(before), repr(after)))
