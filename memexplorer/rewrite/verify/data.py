"""Private data of the recorded dtypes and layouts, at the recorded size or a smaller one."""

import importlib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ...core import spaces as sp
from ...core.operands import Sparse
from ...core.sizes import GIB
from ...sources.host import available_memory
from ...sources.session import Session
from ..graph import Array, Shape

_SHORT = 24  # axes up to this length keep it: their meaning is likely in the code
_NEAR = _PER_ROW = 8
_DERIVING = ("select", "unique", "reshape", "ravel", "flatten")
_SEED_ITEMS = 1 << 16


def room(session: Session, library: str) -> int:
    """The bytes that a trial may take: half of what is free under any limit.

    While blocks are spilled the limit is always full, so there the limit itself is the bound.
    """
    levels = session.levels()
    if library == "cupy":
        gpus = [level for space, level in levels.items() if sp.is_gpu(space)]
        free = min((level.free if level.free is not None else GIB for level in gpus), default=GIB)
        limited = [
            level.limit if level.spilled else level.room or 0 for level in gpus if level.limit
        ]
    else:
        free = min(available_memory(), 2 * GIB)
        limited = (
            [session.account.limit.host - levels[sp.HOST].live]
            if session.account.limit.host
            else []
        )
    return max(min([free, *limited]) // 2, 4 << 20)


class Sizes:
    """The shapes in a trial. What a mask picks, or a reshape joins, follows from other lengths."""

    def __init__(self, arrays: Iterable[Array], inputs: Iterable[Array], code: str = "") -> None:
        self.written = set(map(int, re.findall(r":\s*(\d+)\s*[,\]]", code)))  # the ends of slices
        self.shapes: set[Shape] = set()
        self.derived: dict[int, list[int]] = {}
        known = {n for x in inputs for n in x.shape}
        for x in sorted(arrays, key=lambda x: x.node.time if x.node else -1):
            if x.node and x.node.op in _DERIVING:
                sources = [n for n in x.node.inputs[0].shape if n not in x.shape]
                self.derived |= dict.fromkeys(set(x.shape) - known, sources)
                known.update(sources)
            known.update(x.shape)
            self.shapes.add(x.shape)


class Scale:
    """Shortens long axes, so that `n` and `n - 2` stay two apart. With `only`, just the longest."""

    def __init__(self, sizes: Sizes, most_items: float = math.inf, *, only: bool = False) -> None:
        self._sizes = sizes
        free = {n for shape in sizes.shapes for n in shape} - sizes.derived.keys()
        free -= {n for n in sizes.written if n * 4 < max(free, default=0)}
        lengths = sorted((n for n in free if n > _SHORT), reverse=True)
        self._tops: dict[int, int] = {}
        for length in lengths:
            near = (top for top in self._tops.values() if top - length <= _NEAR)
            if not only or lengths[0] - length <= _NEAR:
                self._tops[length] = next(near, length)
        self._divisor = 1.0
        before = self._largest()
        while self._largest() > most_items and self._divisor < max(lengths, default=0):
            self._divisor *= 1.3
        self.share = self._largest() / max(before, 1)

    @classmethod
    def along(cls, sizes: Sizes, length: int, shorter: int) -> "Scale":
        """It shortens one length, and those near it, to a given one."""
        scale = cls(sizes)
        scale._tops, scale._divisor = {length: length}, length / (shorter + 0.5)
        scale.share = shorter / length
        return scale

    def _largest(self) -> float:
        return max((math.prod(map(self._length, shape)) for shape in self._sizes.shapes), default=1)

    def _length(self, length: int) -> float:
        if (sources := self._sizes.derived.get(length)) is None:
            return float(self.of(length))
        return length * math.prod(self._length(n) / max(n, 1) for n in sources)

    def of(self, value: Any) -> Any:
        """A length, or a shape, at this scale. Other values are unchanged."""
        if isinstance(value, tuple):
            return tuple(map(self.of, value))
        if type(value) is not int or self._divisor == 1:
            return value
        for top in self._tops.values():
            if abs(top - value) <= _NEAR and value > 2 * _NEAR:
                return max(int(top / self._divisor), _SHORT - 1) + value - top
        return value


def scales(sizes: Sizes, most_items: float) -> Iterator[Scale]:
    """Ways to shrink, for code that may have some of its lengths written into it."""
    yield (first := Scale(sizes, most_items))
    second = Scale(sizes, most_items, only=True)
    if first.share < 1 and second.share <= 2 * first.share:
        yield second


def corner(array: Any, shape: Shape) -> Any:
    return np.array(to_host(array[(*map(slice, shape), ...)]))


def values(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any], style: str
) -> Any:
    """Positive ones; but `signed` has negatives, `edge` odd values, and `tiny` suits an index."""
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        lowest = 0 if dtype.kind == "u" else -100
        bounds = {"signed": (lowest, 100), "edge": (lowest, 100), "tiny": (0, 2)}.get(
            style, (1, 16)
        )
        return np.asarray(rng.integers(*bounds, shape)).astype(dtype)
    if dtype.kind == "c":
        data = np.empty(shape, dtype)
        data.real, data.imag = (values(rng, shape, np.dtype("f8"), style) for _ in range(2))
        return data
    data = np.array(
        rng.normal(0, 2, shape) if style in ("signed", "edge") else rng.uniform(0.1, 2, shape)
    )
    if style == "edge" and data.size:
        count = max(data.size // 200, min(data.size, 8))
        odd = np.resize([0.0, -0.0, 1.0, -1.0, np.nan, np.inf, -np.inf, 0.0], count)
        data.flat[rng.integers(0, data.size, len(odd))] = odd
    return data.astype(dtype)


def nudged(rng: np.random.Generator, data: Any) -> Any:
    """The data moved by a few units in the last place, to show how much rounding can matter."""
    if data.dtype.kind not in "fc":
        return data
    factor = 1 + np.finfo(data.dtype).eps * rng.choice([-2, 2], data.shape)
    return np.asarray(data * factor).astype(data.dtype)


def _empty(tensor: Array, shape: Shape) -> tuple[Any, Any, list[int]]:
    order = sorted(range(len(shape)), key=lambda axis: -abs(tensor.strides[axis]))
    if tensor.is_contiguous or 0 in tensor.strides:
        order.sort()
    library = importlib.import_module(tensor.library)
    block = library.empty([shape[axis] for axis in order], tensor.dtype)
    array = block if order == sorted(order) else block.transpose(np.argsort(order).tolist())
    return block, array, order


def _fill(array: Any, data: Any) -> None:
    if isinstance(array, np.ndarray):
        array[...] = data
    else:
        array.set(data)


def place(data: Any, tensor: Array) -> Any:
    """A private copy of host data, in the tensor's library and order of axes."""
    block, array, order = _empty(tensor, data.shape)
    _fill(block, np.array(data.transpose(order), order="C"))
    return array


def large(rng: np.random.Generator, scaled: Callable[[Shape], Shape], tensor: Array) -> Any:
    """Data for measuring: a short random run, repeated by copies that need no kernel."""
    block, array, _ = _empty(tensor, scaled(tensor.shape))
    flat = block.reshape(-1)
    seed = values(rng, (min(flat.size, _SEED_ITEMS),), tensor.dtype, "positive")
    _fill(flat[: len(seed)], seed)
    done = len(seed)
    while done < flat.size:
        count = min(done, flat.size - done)
        flat[done : done + count] = flat[:count]
        done += count
    return array


def copied(array: Any, shape: Shape, tensor: Array) -> Any:
    """A private copy of a live array's corner, which does not pass through the host."""
    _, copy, _ = _empty(tensor, shape)
    importlib.import_module(tensor.library).copyto(copy, array[(*map(slice, shape), ...)])
    return copy


def sparse(matrix: Sparse, scale: Scale) -> Any:
    """With a few values in each row, and the same ones each time."""
    (rows, columns), rng = scale.of(matrix.shape), np.random.default_rng(0)
    width = max(columns // _PER_ROW, 1)
    firsts = np.arange(0, columns - width + 1, width)
    places = (firsts + rng.integers(0, width, (rows, len(firsts)))).astype("i4").ravel()
    starts = np.arange(0, len(places) + 1, len(firsts), dtype="i4")
    parts = (values(rng, places.shape, matrix.dtype, "positive"), places, starts)
    is_host = matrix.library == "numpy"
    module = importlib.import_module("scipy.sparse" if is_host else "cupyx.scipy.sparse")
    arrays = map(importlib.import_module(matrix.library).asarray, parts)
    return module.csr_matrix(tuple(arrays), shape=(rows, columns))


def to_host(array: Any) -> Any:
    return np.asarray(array if isinstance(array, np.ndarray | np.generic) else array.get())
