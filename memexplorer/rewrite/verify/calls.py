"""Makes one library call on private data, from its abstract callee and arguments."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...core.operands import Library
from ...core.recorder import hot
from ...sources.variables import tensor
from ..graph import Array, Method, Plain, parts
from ..ops.backends import BACKENDS
from ..ops.pure import library_object, member
from .private import metered

_MOST_RESULTS = 64  # in a tuple or a list that a call returns


class Sample(NamedTuple):
    """One run of a call: its described result, and the bytes that it took."""

    result: Any
    high: int  # the most at once
    kept: int  # when it returned
    lasting: int  # once its result had gone, as an FFT's plan does
    bulk: int  # of its largest operand or result


class AbstractCall(NamedTuple):
    """A callee and its arguments, as the interpreter has them."""

    callee: Any
    args: list[Any]
    named: dict[Any, Any]

    @property
    def key(self) -> str:
        """A text that is equal for calls that have the same result and the same needs."""
        kinds = [
            (x.library, x.shape, x.dtype, x.strides) if type(x) is Array else x.value
            for x in parts([*self])
            if type(x) in (Array, Plain)
        ]
        name = self.callee.function if type(self.callee) is Method else self.callee.path
        return repr([name, *self.named, *kinds])

    def run(self, scaled: Callable[[Any], Any], make: Callable[[Array], Any]) -> Sample:
        """Makes the call. `scaled` shortens its lengths, and `make` gives its arrays."""
        function, args = _real([self.callee, self.args], scaled, make)
        named = {name: _real(x, scaled, make) for name, x in self.named.items()}
        base = hot.read_meter()[0]
        result, high, kept = metered(lambda: function(*args, **named))
        owner = getattr(function, "__self__", None)
        bulk = max(getattr(x, "nbytes", 0) for x in parts([owner, args, named, result]))
        result = _described(result)
        return Sample(result, high, kept, hot.read_meter()[0] - base, bulk)


def _real(value: Any, scaled: Callable[[Any], Any], make: Callable[[Array], Any]) -> Any:
    """Returns a real callee or argument for an abstract one."""
    kind = type(value)
    if kind in (tuple, list):
        return kind(_real(item, scaled, make) for item in value)
    if kind is slice:
        return _widest(value, scaled)
    if kind is Array:
        return make(value)
    if kind is Method:
        owner, name = _real(value.owner, scaled, make), str(value.function)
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


def _described(value: Any) -> Any:
    """Describes a result by its shapes and dtypes. A number becomes an array without axes."""
    if isinstance(value, tuple | list) and len(value) <= _MOST_RESULTS:
        return tuple(map(_described, value))
    if isinstance(value, int | float | complex | np.number | np.bool_):
        value = np.asarray(value)
    is_array = type(value).__name__ == "ndarray"
    return tensor(value) if is_array else None
