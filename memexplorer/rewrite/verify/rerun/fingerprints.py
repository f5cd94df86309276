"""Small summaries of values, by which a later run can be compared with an earlier one.

Arrays are read on the host, a piece at a time, and their summaries refer to nothing.
"""

import functools
import itertools
import math
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ....sources.arrays import array_base

PIECE = 1 << 16  # values that are read at once
MOST_VALUES = 1 << 26  # that are read for one fix; of larger results, every nth piece is
_MOST_ITEMS = 64  # that are read of one container
_DEEPEST = 3  # containers inside containers
_BLOCKS = 32  # stretches of an array, each with sums of its own
_SAMPLES = 128  # values of an array that are kept as they are
_NUMBERS = (bool, int, float, complex, np.bool_, np.number)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # in the text of an object, it is new each time
_LISTED = 50  # a value of a list costs as much to read as so many of an array


class Leaf(NamedTuple):
    """An array, a column, a number, a string, or a list or set of either."""

    shape: tuple[int, ...]
    read: Callable[[tuple[Any, ...]], Any]  # gives the values at an index, as a NumPy array
    cost: int = 1
    is_length: bool = False  # it is that of a list: compared, but not counted among the values

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def work(self) -> int:
        return self.size * self.cost


@dataclass
class Fingerprint:
    """A summary of one leaf: a checksum, some of its values, and sums that survive rounding."""

    shape: list[int]
    stride: int  # every nth piece was read, and the last
    dtype: str = ""
    count: int = 0  # the values that were read
    digest: int = 0
    total: float = 0
    samples: list[Any] = field(default_factory=list)  # flat indexes and their values, alternating
    # For each stretch of floats: their sum with random weights, in which rounding errors mostly
    # cancel and a wrong value does not; their norm; and such a sum for NaN and infinity.
    blocks: list[list[float]] = field(default_factory=list)


def leaves(path: str, value: Any, depth: int = _DEEPEST) -> Iterator[tuple[str, Leaf]]:
    """Yields the parts of a value, each under the code that gives it. None of the user's runs."""
    kind = type(value)
    library = str(kind.__module__).partition(".")[0]
    if leaf := _as_leaf(value, library):
        yield path, leaf
    elif kind in (list, tuple, set, frozenset) and value and _are_alike(value):
        if kind in (set, frozenset):
            path, value = f"sorted({path})", sorted(value)
        dtype = object if isinstance(value[0], str) else None
        yield path, Leaf((len(value),), lambda index: np.array(value[index[0]], dtype), _LISTED)
    elif depth:
        if kind is list or kind is tuple:
            yield f"len({path})", Leaf((), lambda _: np.asarray(len(value)), is_length=True)
        for suffix, item in _items(value, library):
            yield from leaves(path + suffix, item, depth - 1)


def _as_leaf(value: Any, library: str) -> Leaf | None:
    kind = type(value)
    if base := array_base(kind):
        return _array(value, base)
    if issubclass(kind, _NUMBERS):
        return Leaf((), lambda _: np.asarray(value))
    if library == "torch" and issubclass(kind, sys.modules["torch"].Tensor):
        return Leaf(tuple(value.shape), functools.partial(_from_torch, value))
    if library in ("pandas", "cudf") and kind.__name__ == "Series":
        cost = 1 if getattr(value.dtype, "kind", "O") in "biufc" else _LISTED
        return Leaf(value.shape, lambda index: value.iloc[index[0]].to_numpy(), cost)
    if kind is str:
        return Leaf((), lambda _: np.array(_ADDRESS.sub("", value), object))
    return None


def _are_alike(values: Iterable[Any]) -> bool:
    """Whether all are numbers, or all are strings."""
    kinds = set(map(type, values))
    return kinds == {str} or all(issubclass(kind, _NUMBERS) for kind in kinds)


def _items(value: Any, library: str) -> Iterable[tuple[str, Any]]:
    """Returns some items of a container, each with the index or the attribute that gives it."""
    kind = type(value)
    if issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple
        indexes = _spread(base.__len__(value), _MOST_ITEMS)
        return ((f"[{index}]", base.__getitem__(value, index)) for index in indexes)
    if issubclass(kind, dict):
        items = itertools.islice(dict.items(value), _MOST_ITEMS)
        return ((f"[{key!r}]", x) for key, x in items if type(key) in (str, int, float, bool))
    if library in ("pandas", "cudf") and kind.__name__ == "DataFrame":
        indexes = _spread(value.shape[1], _MOST_ITEMS)
        return ((f"[{value.columns[index]!r}]", value.iloc[:, index]) for index in indexes)
    if library == "xarray" and kind.__name__ == "DataArray":
        return [("", value.variable._data)]  # `.data` would load or compute it
    if library in ("scipy", "cupyx") and kind.__name__.startswith(("csr_", "csc_")):
        return ((f".{name}", getattr(value, name)) for name in ("data", "indices", "indptr"))
    if library in ("__main__", "types") and kind.__name__ != "module" and kind.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__").items()
        return ((f".{name}", x) for name, x in itertools.islice(attributes, _MOST_ITEMS))
    return []


def _spread(length: int, most: int) -> list[int]:
    """Returns up to `most` evenly spread indexes, the first and the last among them."""
    if length <= most:
        return list(range(length))
    return [index * (length - 1) // max(most - 1, 1) for index in range(most)]


def _array(array: Any, base: Any) -> Leaf:
    if base is not np.ndarray:
        return Leaf(array.shape, functools.partial(_from_cupy, array))
    if "numpy.ma" in sys.modules and type(array) is np.ma.MaskedArray:
        return Leaf(array.shape, lambda index: np.ma.filled(array[(*index, ...)], 0))
    plain = np.ndarray.view(array, np.ndarray)
    cost = _LISTED if plain.dtype == "O" else 1
    return Leaf(plain.shape, lambda index: plain[(*index, ...)], cost)


def _from_torch(tensor: Any, index: tuple[Any, ...]) -> Any:
    piece = tensor.detach()[index].cpu()
    return (piece.float() if "bfloat" in str(piece.dtype) else piece).numpy(force=True)


def _from_cupy(array: Any, index: tuple[Any, ...]) -> Any:
    """Copies a piece to the host. One with gaps needs up to 1 MiB, from a pool of our own."""
    cuda = sys.modules["cupy"].cuda
    with array.device:
        pool = cuda.MemoryPool()
        pool.set_limit(0)
        try:
            with cuda.using_allocator(pool.malloc):
                array.device.synchronize()  # another stream may still be writing it
                return array[(*index, ...)].get()
        finally:
            pool.free_all_blocks()


def strides(found: dict[str, Leaf]) -> dict[str, int]:
    """Shares MOST_VALUES out among leaves, and returns the stride at which each is to be read."""
    left, chosen = MOST_VALUES, {}
    for done, (path, leaf) in enumerate(sorted(found.items(), key=lambda pair: pair[1].work)):
        share = max(left // (len(found) - done), 1)
        chosen[path] = max(math.ceil(leaf.work / share), 1)
        left -= leaf.work // chosen[path]
    return chosen


def _pieces(shape: tuple[int, ...], stride: int) -> list[tuple[int, tuple[Any, ...]]]:
    """Returns the flat position and the index of each piece to read, in any memory order."""
    if not shape:
        return [(0, ())]
    if not math.prod(shape):
        return [(0, (slice(0),))]
    axis = next(k for k in range(len(shape)) if math.prod(shape[k + 1 :]) <= PIECE)
    row = math.prod(shape[axis + 1 :])
    rows = PIECE // row
    cuts = math.ceil(shape[axis] / rows)
    last, found = math.prod(shape[:axis]) * cuts - 1, []
    for number in [*range(0, last, stride), last]:
        outer, start = number // cuts, number % cuts * rows
        ahead = map(int, np.unravel_index(outer, shape[:axis])) if axis else ()
        found.append(((outer * shape[axis] + start) * row, (*ahead, slice(start, start + rows))))
    return found


def _weights() -> Any:
    return np.frombuffer(_weights_in_bytes())


@functools.cache  # a cached array would show among the user's live ones
def _weights_in_bytes() -> bytes:
    """Returns random weights that are the same in every process, and use no generator."""
    numbers = np.arange(1, 2 * PIECE + 1, dtype=np.uint64)
    for _ in range(3):
        numbers *= np.uint64(0x9E3779B97F4A7C15)
        numbers ^= numbers >> np.uint64(29)
    size = (numbers >> np.uint64(40)) / 2**24 + 0.5
    return np.where(numbers & np.uint64(1 << 20), size, -size).tobytes()


def _plain(value: Any) -> Any:
    """Returns a value as JSON can hold it, or None for an object that we cannot compare."""
    if isinstance(value, np.number | np.bool_) and value.dtype.kind != "m":
        value = {"f": float, "c": complex, "b": bool}.get(value.dtype.kind, int)(value)
    if isinstance(value, complex):
        return [value.real, value.imag]
    if type(value) is int and value.bit_length() > 256:
        return hex(value)
    if type(value) in (bool, int, float):
        return value
    is_text = type(value) in (str, bytes) or isinstance(value, np.generic)
    return str(value) if is_text else None


def take(leaf: Leaf, stride: int) -> Fingerprint | None:
    """Returns a leaf's fingerprint, or None if it holds only objects that we cannot compare."""
    found, pieces = Fingerprint(list(leaf.shape), stride), _pieces(leaf.shape, stride)
    sampled = set(_spread(len(pieces), _BLOCKS))
    for number, (position, index) in enumerate(pieces):
        values = np.ascontiguousarray(leaf.read(index)).reshape(-1)
        found.dtype, found.count = str(values.dtype), found.count + values.size
        if values.dtype.kind in "OTV" or values.dtype.char in "gG":  # with addresses or padding
            items = list(map(_plain, values))
            if items and all(item is None for item in items):
                return None
            found.digest = zlib.crc32(ascii(items).encode(), found.digest)
        else:
            found.digest = zlib.crc32(values.view(np.uint8).data, found.digest)
        if number in sampled:
            for place in _spread(values.size, _SAMPLES // len(sampled)):
                sample = _plain(values[place])
                found.samples += [position + place, sample[:80] if type(sample) is str else sample]
        with np.errstate(all="ignore"):
            if values.dtype.kind in "biu":
                found.total += int(values.sum())
            elif values.dtype.kind in "fc":
                _add_floats(found, values, number, number * _BLOCKS // len(pieces))
    return found


def _add_floats(found: Fingerprint, values: Any, number: int, block: int) -> None:
    wide = values.astype(complex if values.dtype.kind == "c" else float, copy=False).view(float)
    weights, factor = _weights()[: wide.size], _weights()[number % PIECE]
    special = 0.0
    if not math.isfinite(total := float(wide.sum())):
        kinds = np.where(np.isinf(wide), np.sign(wide) + 3, np.isnan(wide))
        special, wide = float((kinds * weights).sum()), np.where(kinds, 0, wide)
        total = float(wide.sum())
    if not 1e-140 < (norm := math.sqrt(np.einsum("i,i", wide, wide))) < math.inf:
        top = float(np.abs(wide).max(initial=0)) or 1  # their squares are out of range
        norm = top * math.sqrt(np.square(wide / top).sum())
    if block >= len(found.blocks) or not number:
        found.blocks.append([0, 0, 0])
    sums = found.blocks[-1]
    sums[0] += float(factor * np.einsum("i,i", wide, weights))
    sums[1] = math.hypot(sums[1], norm)
    sums[2] += float(factor * special)
    found.total += total
