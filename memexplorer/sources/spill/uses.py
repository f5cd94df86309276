"""Which arrays the program is about to use. A use that is missed here only costs time."""

import functools
import linecache
import re
import sys
import traceback
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from ..arrays import local_variables
from ..patches import Patches
from .vmm import GRAIN

# Passes over the bus, as measured on an H200: a transposed reading takes as long as 10 plain
# ones, and a matrix product 45 for each operand.
_SCATTERED, HEAVY = 10, 45
_HEAVY_MODULES = ("cupyx.", "cupy.linalg", "cupy.fft", "cupy._sorting", "cupy._core._gufuncs")
_HEAVY_METHODS = ("__matmul__", "dot", "argsort", "sort", "argpartition", "partition", "take")
_LIGHT_METHODS = ("sum", "mean", "min", "max", "argmin", "argmax", "any", "all")
_DEPTH = 12


def watch(cupy: Any, patches: Patches, touch: Callable[[Any, float], None]) -> None:
    """Patches CuPy to call `touch` before a kernel gets a large array, with its cost in bytes."""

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


def request(array_type: type) -> tuple[int, list[Any] | None]:
    """The place in the code that asks for memory, and the operands if it is a heavy routine.

    A matrix product or a transform reads its operands many times.
    """
    places: list[int] = []
    operands: dict[int, Any] | None = None
    frame: FrameType | None = sys._getframe(2).f_back  # past the allocator's own frames
    while frame and len(places) < _DEPTH:
        code = frame.f_code
        places.append(id(code) + frame.f_lasti)
        if _is_heavy(frame.f_globals.get("__name__"), code.co_name):
            values = list(local_variables(frame).values())
            values += [x for each in values if type(each) in (tuple, list) for x in each[:8]]
            operands = (operands or {}) | {id(x): x for x in values if type(x) is array_type}
        frame = None if code.co_name == "<module>" else frame.f_back
    return hash(tuple(places)), None if operands is None else list(operands.values())


@functools.lru_cache(1024)
def _is_heavy(module: str | None, function: str) -> bool:
    is_wrapper = module == __name__ and function in _HEAVY_METHODS
    return is_wrapper or str(module).startswith(_HEAVY_MODULES)


def running_statement() -> FrameType | None:
    """The frame of the cell or script."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            return frame
    return None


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
