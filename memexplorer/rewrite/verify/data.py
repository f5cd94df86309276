"""Private data of the recorded dtypes and layouts, at the recorded size or a smaller one."""

import enum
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
from ..ops.backends import backend_of
from ..ops.table import PICKING

SHORT = 24  # axes up to this length keep it: their meaning is likely in the code
_NEAR = 8  # lengths that differ by no more than this keep their difference
_PER_ROW = 8  # values in a sparse matrix
_DERIVING = (*PICKING, "reshape", "ravel", "flatten")
_SEED_ITEMS = 1 << 16  # random values, which a large array repeats


class Style(enum.Enum):
    """A kind of values to try code on."""

    POSITIVE = enum.auto()
    REAL = enum.auto()  # the user's own where they are live, and positive ones elsewhere
    SIGNED = enum.auto()
    EDGE = enum.auto()  # signed, with some zeros, ones, NaNs and infinities
    TINY = enum.auto()  # integers are 0 or 1, which suits any index


def key_of(x: Array) -> object:
    """Returns a key that is equal for all readings of one view of one buffer."""
    return x.buffer, x.shape, x.strides, x.offset


def room(session: Session, library: str) -> int:
    """Returns the bytes that a trial may take: half of what is free under any limit.

    While blocks are spilled the limit is always full, so there the limit itself is the bound.
    """
    levels = session.levels()
    if backend_of(library).is_gpu:
        gpus = [level for space, level in levels.items() if sp.is_gpu(space)]
        free = min((level.free if level.free is not None else GIB for level in gpus), default=GIB)
        limited = [
            level.limit if level.spilled else level.room or 0 for level in gpus if level.limit
        ]
    else:
        free, limit = min(available_memory(), 2 * GIB), session.account.limit.host
        limited = [limit - levels[sp.HOST].live] if limit else []
    return max(min([free, *limited]) // 2, 4 << 20)


class Sizes:
    """The shapes in a trial, and which of their lengths follow from others, as in a reshape."""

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
    """A smaller size for a trial, at which no array has more than about `most_items`.

    Long axes shrink by one factor, but `n` and `n - 2` stay two apart. With `only`, just the
    longest axis shrinks. That factor is a power of `step`. `share` is the size of the largest
    array, over its real size.
    """

    def __init__(
        self, sizes: Sizes, most_items: float = math.inf, *, only: bool = False, step: float = 1.3
    ) -> None:
        self._sizes = sizes
        free = {n for shape in sizes.shapes for n in shape} - sizes.derived.keys()
        free -= {n for n in sizes.written if n * 4 < max(free, default=0)}
        lengths = sorted((n for n in free if n > SHORT), reverse=True)
        self._tops: dict[int, int] = {}
        for length in lengths:
            near = (top for top in self._tops.values() if top - length <= _NEAR)
            if not only or lengths[0] - length <= _NEAR:
                self._tops[length] = next(near, length)
        self._divisor = 1.0
        before = self._largest()
        while self._largest() > most_items and self._divisor < max(lengths, default=0):
            self._divisor *= step
        self.share = self._largest() / max(before, 1)

    @classmethod
    def along(cls, sizes: Sizes, length: int, shorter: int) -> "Scale":
        """Returns a scale that shortens `length` to `shorter`, and the lengths near it alike."""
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
        """Returns a length, or a shape, at this scale. Other values are unchanged."""
        if isinstance(value, tuple):
            return tuple(map(self.of, value))
        if type(value) is not int or self._divisor == 1:
            return value
        for top in self._tops.values():
            if abs(top - value) <= _NEAR and value > 2 * _NEAR:
                return max(int(top / self._divisor), SHORT - 1) + value - top
        return value


def scales(sizes: Sizes, most_items: float) -> Iterator[Scale]:
    """Yields up to two ways to shrink, since code may have some lengths written into it."""
    yield (first := Scale(sizes, most_items))
    second = Scale(sizes, most_items, only=True)
    if first.share < 1 and second.share <= 2 * first.share:
        yield second


def corner(array: Any, shape: Shape) -> Any:
    """Returns a host copy of an array's first items along each axis."""
    return np.array(to_host(array[(*map(slice, shape), ...)]))


def values(
    rng: np.random.Generator, shape: Shape, dtype: np.dtype[Any], style: Style = Style.POSITIVE
) -> Any:
    """Returns a host array of made-up values."""
    is_signed = style in (Style.SIGNED, Style.EDGE)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        bounds = (0, 2) if style is Style.TINY else (1, 16)
        if is_signed:
            bounds = (0 if dtype.kind == "u" else -100, 100)
        return np.asarray(rng.integers(*bounds, shape)).astype(dtype)
    if dtype.kind == "c":
        data = np.empty(shape, dtype)
        data.real, data.imag = (values(rng, shape, np.dtype("f8"), style) for _ in range(2))
        return data
    data = np.array(rng.normal(0, 2, shape) if is_signed else rng.uniform(0.1, 2, shape))
    if style is Style.EDGE and data.size:
        count = max(data.size // 200, min(data.size, 8))
        odd = np.resize([0.0, -0.0, 1.0, -1.0, np.nan, np.inf, -np.inf, 0.0], count)
        data.flat[rng.integers(0, data.size, len(odd))] = odd
    return data.astype(dtype)


def nudged(rng: np.random.Generator, data: Any) -> Any:
    """Moves floats by two units in the last place, to show how much rounding can matter."""
    if data.dtype.kind not in "fc":
        return data
    factor = 1 + np.finfo(data.dtype).eps * rng.choice([-2, 2], data.shape)
    return np.asarray(data * factor).astype(data.dtype)


def _empty(like: Array, shape: Shape) -> tuple[Any, Any, list[int]]:
    """Returns a new block, a view of it with the memory order of `like`, and that order."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(like.strides[axis]))
    if like.is_contiguous or 0 in like.strides:
        order.sort()
    library = importlib.import_module(like.library)
    block = library.empty([shape[axis] for axis in order], like.dtype)
    array = block if order == sorted(order) else block.transpose(np.argsort(order).tolist())
    return block, array, order


def _fill(array: Any, data: Any) -> None:
    if isinstance(array, np.ndarray):
        array[...] = data
    else:
        array.set(data)


def place(data: Any, like: Array) -> Any:
    """Returns a private copy of host data, with the library and the memory order of `like`."""
    block, array, order = _empty(like, data.shape)
    _fill(block, np.array(data.transpose(order), order="C"))
    return array


def large(rng: np.random.Generator, scaled: Callable[[Shape], Shape], like: Array) -> Any:
    """Makes data for measuring: a short random run, repeated by copies that need no kernel."""
    block, array, _ = _empty(like, scaled(like.shape))
    flat = block.reshape(-1)
    seed = values(rng, (min(flat.size, _SEED_ITEMS),), like.dtype)
    _fill(flat[: len(seed)], seed)
    done = len(seed)
    while done < flat.size:
        count = min(done, flat.size - done)
        flat[done : done + count] = flat[:count]
        done += count
    return array


def copied(array: Any, shape: Shape, like: Array) -> Any:
    """Returns a private copy of a live array's corner, without passing through the host."""
    _, copy, _ = _empty(like, shape)
    importlib.import_module(like.library).copyto(copy, array[(*map(slice, shape), ...)])
    return copy


def sparse(matrix: Sparse, scale: Scale) -> Any:
    """Makes a sparse matrix with a few values in each row, the same ones each time."""
    (rows, columns), rng = scale.of(matrix.shape), np.random.default_rng(0)
    width = max(columns // _PER_ROW, 1)
    firsts = np.arange(0, columns - width + 1, width)
    places = (firsts + rng.integers(0, width, (rows, len(firsts)))).astype("i4").ravel()
    starts = np.arange(0, len(places) + 1, len(firsts), dtype="i4")
    parts = (values(rng, places.shape, matrix.dtype), places, starts)
    is_gpu = backend_of(matrix.library).is_gpu
    module = importlib.import_module("cupyx.scipy.sparse" if is_gpu else "scipy.sparse")
    arrays = map(importlib.import_module(matrix.library).asarray, parts)
    return module.csr_matrix(tuple(arrays), shape=(rows, columns))


def to_host(array: Any) -> Any:
    return np.asarray(array if isinstance(array, np.ndarray | np.generic) else array.get())
