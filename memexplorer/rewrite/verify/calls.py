"""Makes one library call on private data, and meters it.

`sizing` and `extrapolation` both measure calls that have not run, and both do it through this.
"""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ...core.operands import Library
from ...core.recorder import hot
from ...core.sizes import MIB
from ...sources.session import Session
from ..graph import Array, Method, Plain
from ..ops.backends import BACKENDS
from ..ops.pure import library_object, member
from . import data
from .private import Wait, private

_MOST_BYTES = {"cupy": 128 * MIB, "numpy": 16 * MIB}


def most_bytes(session: Session, library: str) -> int:
    """Returns the size of the largest array that a call may be given."""
    with session.books():
        return max(min(_MOST_BYTES[library], data.room(session, library) // 8), 2 * MIB)


def memory_for(session: Session, library: str, most: int) -> AbstractContextManager[Wait]:
    """Returns private memory that has room for a call on arrays of up to `most` bytes."""
    return private(session, library, max(16 * most, 64 * MIB))


def real(value: Any, scaled: Callable[[Any], Any], make: Callable[[Array], Any]) -> Any:
    """Returns a real callee or argument for an abstract one. `scaled` shortens the lengths."""
    kind = type(value)
    if kind in (tuple, list):
        return kind(real(item, scaled, make) for item in value)
    if kind is slice:
        return _widest(value, scaled)
    if kind is Array:
        return make(value)
    if kind is Method:
        owner, name = real(value.owner, scaled, make), str(value.function)
        return owner.__getitem__ if name == "__getitem__" else member(owner, name)
    if kind is Library:
        return _function(value.path)
    if kind is not Plain:
        raise TypeError
    return scaled(value.value)


def _widest(part: slice, scaled: Callable[[Any], Any]) -> slice:
    """An unknown stop becomes the end of the axis, unless the slice is a window, as `k : k + 3`."""
    start, stop, step = (scaled(n.value) for n in (part.start, part.stop, part.step))
    is_window = not part.start.is_known and (stop or 0) > start
    return slice(start, stop if part.stop.is_known or is_window else None, step)


def _function(path: str) -> Any:
    """A draw comes from a generator of our own, so that the user's stream is never touched."""
    top, is_draw, name = path.partition(".random.")
    if not (is_draw and top in BACKENDS):
        return library_object(path)
    kind = "default_rng" if name.startswith("Generator.") else "RandomState"
    generator = getattr(importlib.import_module(f"{top}.random"), kind)(0)
    return getattr(generator, name.removeprefix("Generator."))


def metered(function: Any, args: list[Any], named: dict[Any, Any]) -> tuple[Any, int, int]:
    """Returns a call's result, the most bytes that it took, and the bytes that it kept."""
    hot.read_meter()  # each reading resets the peak
    base = hot.read_meter()[0]
    result = function(*args, **named)
    kept, high = (level - base for level in hot.read_meter())
    return result, high, kept
