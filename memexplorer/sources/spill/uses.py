"""Which arrays the program is about to use. A use that is missed here only costs time."""

import functools
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

from ..arrays import local_variables
from ..patches import Patches
from .vmm import GRAIN

# Passes over the bus, as measured on an H200: a transposed reading takes as long as 10 plain ones.
_SCATTERED, HEAVY = 10, 10
_HEAVY_MODULES = ("cupyx.", "cupy.linalg", "cupy.fft", "cupy._sorting", "cupy._core._gufuncs")
_HEAVY_METHODS = ("__matmul__", "dot", "argsort", "sort", "argpartition", "partition", "take")
_LIGHT_METHODS = ("sum", "mean", "min", "max", "argmin", "argmax", "any", "all")
_DEPTH = 12


def watch(cupy: Any, patches: Patches, touch: Callable[[Any, float], None]) -> None:
    """`touch` is told of each large array before a kernel gets it, and of its bytes' worth."""

    def note(array: Any) -> None:
        if (size := array.nbytes) >= GRAIN // 2:
            step = array.strides[-1]
            is_scattered = abs(step) > 2 * array.itemsize and array.shape[-1] > 1
            touch(array, size * _SCATTERED if is_scattered else size)

    def asked(array: Any) -> None:
        note(array)
        raise AttributeError

    def noting(method: Callable[..., Any], name: str) -> Callable[..., Any]:
        def call(*operands: Any, **options: Any) -> Any:
            for operand in operands:
                if type(operand) is cupy.ndarray:
                    note(operand)
            return method(*operands, **options)

        call.__code__ = call.__code__.replace(co_name=name)
        return functools.wraps(method)(call)

    # Every elementwise kernel asks each of its arguments whether it has this attribute.
    patches.set(cupy.ndarray, "__cupy_override_elementwise_kernel__", property(asked))
    for name in (*_HEAVY_METHODS, *_LIGHT_METHODS):
        patches.set(cupy.ndarray, name, noting(getattr(cupy.ndarray, name), name))


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back


def request(array_type: type) -> tuple[int, list[Any] | None]:
    """The place in the code that asks for memory, and the operands if it is a heavy routine.

    A matrix product or a transform reads its operands many times.
    """
    site, operands = 0, None
    for _, frame in zip(range(_DEPTH), _frames(), strict=False):
        site = hash((site, id(frame.f_code), frame.f_lasti))
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_HEAVY_MODULES) or (
            module == __name__ and frame.f_code.co_name in _HEAVY_METHODS
        ):
            values = list(local_variables(frame).values())
            values += [x for each in values if type(each) in (tuple, list) for x in each[:8]]
            operands = (operands or []) + [x for x in values if type(x) is array_type]
    return site, operands


def running_statement() -> FrameType | None:
    """The frame of the cell or script."""
    is_main = (f for f in _frames() if f.f_globals.get("__name__") == "__main__")
    return next((frame for frame in is_main if frame.f_code.co_name == "<module>"), None)


def unmentioned(frame: FrameType, array_type: type) -> list[Any]:
    """The top-level arrays that neither the rest of the cell nor its functions name."""
    lines, variables = linecache.getlines(frame.f_code.co_filename), dict(frame.f_globals)
    first = min(frame.f_lineno or 1, len(lines)) - 1
    while first > 0 and not lines[first][:1].isidentifier():  # to the top of a loop
        first -= 1
    if not (words := set(re.findall(r"\w+", "".join(lines[max(first, 0) :])))):
        return []
    for value in list(map(variables.get, words)):
        if type(value) is FunctionType:
            words.update(value.__code__.co_names)
    return [x for name, x in variables.items() if type(x) is array_type and name not in words]
