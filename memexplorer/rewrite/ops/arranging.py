"""Rules for calls that make, join or rearrange arrays without computing on them."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..graph import Array, NotUnderstoodError, Plain, Shape, concrete, contiguous
from .backends import CUPY
from .effect import (
    Call,
    Effect,
    Result,
    aligned,
    apart,
    array,
    axes_of,
    broadcast,
    dtype_of,
    extents_of,
    is_none,
    items,
    own,
    plain_among,
    shape_of,
    without,
)


def _dtype(given: Any, default: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(default if is_none(given) else concrete(given))
    if dtype.kind not in "biufc":
        raise NotUnderstoodError
    return dtype


def _made(shape: Shape, dtype: np.dtype[Any], *given: Any) -> Effect:
    """Returns the effect of making an array whose axes follow none of its arguments'."""
    arrays = [(x, apart(x.ndim)) for x in given if type(x) is Array]
    return Effect(arrays, [Result(shape, dtype, apart(len(shape)))], plain_among(*given))


def filled(call: Call, shape: Any, dtype: Any = None) -> Effect:
    axes, extents = extents_of(shape)
    others = [n for n in items(shape) if type(n) is Plain and not n.length]
    return Effect([], [Result(shape_of(shape), _dtype(dtype, float), axes)], others, extents)


def full(call: Call, shape: Any, fill_value: Any, dtype: Any = None) -> Effect:
    if type(fill_value) is not Plain:
        raise NotUnderstoodError
    effect = filled(call, shape, Plain(_dtype(dtype, dtype_of("asarray", fill_value))))
    effect.numbers.append(fill_value)
    return effect


def like(call: Call, a: Any, dtype: Any = None, *, shape: Any = None) -> Effect:
    if shape is not None:
        effect = filled(call, shape, Plain(_dtype(dtype, array(a).dtype)))
        effect.inputs = [(a, (None,) * a.ndim)]
        return effect
    return Effect([(array(a), own(a))], [Result(a.shape, _dtype(dtype, a.dtype), own(a))])


def full_like(call: Call, a: Any, fill_value: Any, dtype: Any = None) -> Effect:
    if type(fill_value) is not Plain:
        raise NotUnderstoodError
    effect = like(call, a, dtype)
    effect.numbers.append(fill_value)
    return effect


def _count(start: float, stop: float, step: float = 1) -> int:
    return max(math.ceil((stop - start) / step), 0)


def arange(call: Call, *bounds: Any, dtype: Any = None) -> Effect:
    values = concrete(bounds) if bounds[1:] else (0, *concrete(bounds))
    return _made((_count(*values),), _dtype(dtype, np.result_type(*values)), *bounds)


def linspace(
    call: Call, start: Any, stop: Any, num: Any = 50, endpoint: Any = True, *, dtype: Any = None
) -> Effect:
    if any(type(end) is not Plain and array(end).ndim for end in (start, stop)):
        raise NotUnderstoodError
    like = dtype_of("linspace", start, stop)
    return _made(shape_of(num), _dtype(dtype, like), start, stop, num)


def eye(call: Call, n: Any, m: Any = None, k: Any = 0, *, dtype: Any = None) -> Effect:
    return _made(shape_of([n, n if is_none(m) else m]), _dtype(dtype, float), n, m, k)


def diagonal_indices(call: Call, n: Any) -> Effect:
    """Rule for the positions on a matrix's diagonal, which are one vector twice."""
    (count,) = set(n.shape) if type(n) is Array and n.ndim == 2 else shape_of(n)
    effect = _made((count,), np.dtype(int), n)
    effect.results, effect.block, effect.is_tuple = effect.results * 2, 8 * count, True
    return effect


def triangle_indices(call: Call, n: Any, k: Any = 0, m: Any = None) -> Effect:
    """Rule for `triu_indices` and `tril_indices`. CuPy picks them from whole grids, by a mask."""
    rows, columns = shape_of([n, n if is_none(m) else m])
    is_upper = call.name == "triu_indices"
    ends = np.arange(rows) + concrete(k) + (0 if is_upper else 1)
    lower = int(ends.clip(0, columns).sum())
    effect = _made((rows * columns - lower if is_upper else lower,), np.dtype(int), n, k, m)
    effect.results, effect.is_tuple = effect.results * 2, True
    effect.workspace = (21 if call.backend is CUPY else 1) * rows * columns
    return effect


def indices(call: Call, dimensions: Any, dtype: Any = None) -> Effect:
    shape = shape_of(dimensions)
    return _made((len(shape), *shape), _dtype(dtype, int), *items(dimensions))


def window(call: Call, n: Any) -> Effect:
    return _made(shape_of(n), np.dtype(float), n)


def frequencies(call: Call, n: Any, d: Any = 1) -> Effect:
    length = concrete(n) // 2 + 1 if "rfft" in call.name else concrete(n)
    return _made((length,), np.dtype(float), n, d)


def random(call: Call, *given: Any, size: Any = None, dtype: Any = None, **options: Any) -> Effect:
    """Rule for draws with plain parameters. Only `rand` and `randn` pass lengths in `given`."""
    name = call.name.rpartition(".")[2]
    size = given if name in ("rand", "randn") else size
    if is_none(size) or any(type(x) is not Plain for x in options.values()):
        raise NotUnderstoodError
    effect = _made(shape_of(size), _dtype(dtype, int if "int" in name else float))
    if call.backend is CUPY and "int" in name:  # it draws 32 bits, and `randint` sifts them
        sifting = 9 - effect.results[0].dtype.itemsize if name == "randint" else 0
        effect.workspace = max(4, sifting) * math.prod(shape_of(size))
    return effect


# For each distribution: how many parameters come before the size, and the type of the numbers.
DISTRIBUTIONS = {
    "standard_exponential": (0, float),
    **dict.fromkeys(["exponential", "chisquare", "standard_gamma"], (1, float)),
    **dict.fromkeys(["gamma", "beta", "lognormal", "laplace"], (2, float)),
    **dict.fromkeys(["poisson", "geometric"], (1, int)),
    "binomial": (2, int),
}
# CuPy takes a `dtype` for these, and converts each number as it draws it.
COUNTS = ("random.poisson", "random.geometric", "random.binomial")


def distribution(call: Call, *given: Any, size: Any = None, **named: Any) -> Effect:
    """Rule for draws whose parameters may be arrays, which give the shape if there is no size."""
    count, kind = DISTRIBUTIONS[call.name.rpartition(".")[2]]
    is_typed = call.backend is CUPY and call.name in COUNTS
    dtype = _dtype(named.pop("dtype", None) if is_typed else None, kind)
    size, *others = given[count:] or [size]
    if others or named.keys() & {"dtype", "out"}:
        raise NotUnderstoodError
    arrays = _array_parameters([*given[:count], *named.values()], count)
    if is_none(size) and not any(x.ndim for x in arrays):
        raise NotUnderstoodError
    shape = broadcast(x.shape for x in arrays) if is_none(size) else shape_of(size)
    effect = _made(shape, dtype, *arrays)
    if not call.backend.is_gpu:  # it converts its parameters to doubles
        effect.workspace = sum(8 * x.size for x in arrays if x.dtype != "f8")
    elif call.name.endswith("exponential"):
        effect.workspace = 8 * math.prod(shape)
    return effect


def _array_parameters(parameters: list[Any], most: int) -> list[Array]:
    """Returns the arrays among a distribution's parameters, and raises for odd parameters."""
    arrays = [array(x) for x in parameters if type(x) is not Plain]
    if len(parameters) > most or any(x.dtype.kind == "c" for x in arrays):
        raise NotUnderstoodError
    return arrays


def choice(call: Call, a: Any, size: Any, replace: Any = True, p: Any = None) -> Effect:
    """Rule for `choice` from a count or a vector. With `p`, it looks uniform numbers up."""
    is_vector = type(a) is Array and a.ndim == 1
    if not (is_vector or type(concrete(a)) is int) or not (is_none(p) or array(p).ndim == 1):
        raise NotUnderstoodError
    effect = _made(shape_of(size), a.dtype if is_vector else np.dtype(int), a, p)
    count, drawn = a.size if is_vector else concrete(a), math.prod(shape_of(size))
    if not concrete(replace):
        effect.workspace = (44 if is_vector and call.backend is CUPY else 16) * count
    elif not is_none(p):
        effect.workspace = 8 * (count + drawn)
    effect.workspace += 8 * drawn if is_vector else 0
    return effect


def permutation(call: Call, x: Any) -> Effect:
    """Rule for `permutation`. CuPy sorts a random key for each row, and gathers the rows."""
    if type(x) is Array and x.ndim:
        effect, count = _made(x.shape, x.dtype, x), x.shape[0]
    elif type(count := concrete(x)) is int:
        effect = _made((count,), np.dtype(int), x)
    else:
        raise NotUnderstoodError
    if call.backend.is_gpu:  # the order takes 8 bytes a row, and sorting it 20 more
        is_gathered = type(x) is Array and x.ndim
        effect.workspace = max(28 * count - x.nbytes, 8 * count) if is_gathered else 20 * count
    return effect


def _view(a: Array, order: list[int | None]) -> Effect:
    """Returns a view with the axes of `a` in another order. None stands for a new axis."""
    shape = tuple(1 if i is None else a.shape[i] for i in order)
    strides = tuple(0 if i is None else a.strides[i] for i in order)
    labels = without(own(a), set(range(a.ndim)) - set(order))
    return Effect([(a, labels)], [Result(shape, a.dtype, tuple(order), a, strides, a.offset)])


def transpose(call: Call, a: Any, *order: Any, axes: Any = None) -> Effect:
    given = order[0] if len(order) == 1 else order or axes
    chosen = axes_of(given, array(a).ndim)
    return _view(a, list(chosen[::-1] if is_none(given) else chosen))


def swapaxes(call: Call, a: Any, first: Any, second: Any) -> Effect:
    i, j = axes_of((first, second), array(a).ndim)
    order: list[int | None] = list(range(a.ndim))
    if call.name == "swapaxes":
        order[i], order[j] = j, i
    else:
        order.insert(j, order.pop(i))
    return _view(a, order)


def expand_dims(call: Call, a: Any, axis: Any) -> Effect:
    order: list[int | None] = list(range(array(a).ndim))
    (place,) = axes_of(axis, a.ndim + 1)
    order.insert(place, None)
    return _view(a, order)


def at_least(call: Call, a: Any) -> Effect:
    """Rule for `atleast_1d` and `atleast_2d`. A NumPy scalar would be copied."""
    if not array(a).ndim:
        raise NotUnderstoodError
    is_raised = call.name == "atleast_2d" and a.ndim == 1
    return _view(a, [None, 0] if is_raised else list(range(a.ndim)))


def squeeze(call: Call, a: Any, axis: Any = None) -> Effect:
    gone = [i for i in axes_of(axis, array(a).ndim) if a.shape[i] == 1]
    effect = _view(a, [i for i in range(a.ndim) if i not in gone])
    if is_none(axis):  # it would drop the axis of a tile of one row, too
        (result,) = effect.results
        effect = Effect([(a, apart(a.ndim))], [result._replace(axes=apart(len(result.shape)))])
    return effect


def flip(call: Call, m: Any, axis: Any = None) -> Effect:
    turned = axes_of({"flipud": 0, "fliplr": 1}.get(call.name, axis), array(m).ndim)
    strides = tuple(-step if i in turned else step for i, step in enumerate(m.strides))
    offset = m.offset + sum((m.shape[i] - 1) * m.strides[i] for i in turned)
    labels = without(own(m), turned)
    return Effect([(m, labels)], [Result(m.shape, m.dtype, labels, m, strides, offset)])


def rot90(call: Call, m: Any, k: Any = 1) -> Effect:
    if type(k) is Plain and not k.is_steady:  # the turns of a loop that we skip have other strides
        raise NotUnderstoodError
    turns = concrete(k) % 4
    (result,) = flip(call, m, [(), 1, (0, 1), 0][turns]).results
    order = [1, 0, *range(2, m.ndim)] if turns % 2 else range(m.ndim)
    shape, strides = (tuple(each[i] for i in order) for each in (m.shape, result.strides or ()))
    labels = without(own(m), (0, 1))
    return Effect([(m, labels)], [result._replace(shape=shape, axes=labels, strides=strides)])


def reshape(call: Call, a: Any, *given: Any) -> Effect:
    spec = items(given[0]) if len(given) == 1 else list(given) or [-1]
    lengths = shape_of(spec)
    rest = array(a).size // max(-math.prod(lengths), 1)
    shape = tuple(rest if n == -1 else n for n in lengths)
    if math.prod(shape) != a.size:
        raise ValueError("the sizes differ")
    keeps_rows = shape[:1] == a.shape[:1] != ()
    extents: list[tuple[Plain, Hashable]] = [(spec[0], 0)] if keeps_rows and lengths[0] > 0 else []
    before, after = ((0 if keeps_rows else None, *apart(n - 1))[:n] for n in (a.ndim, len(shape)))
    result = Result(shape, a.dtype, after)
    if (strides := _strides_of_view(call, a, shape)) is not None:
        result = result._replace(base=a, strides=strides, offset=a.offset)
    return Effect(
        [(a, before)], [result], plain_among(*(spec[1:] if keeps_rows else spec)), extents
    )


def _strides_of_view(call: Call, a: Array, shape: Shape) -> Shape | None:
    """Returns the strides of `a` in a new shape, or None if the call has to copy it."""
    if call.name != "flatten" and a.is_contiguous:
        return contiguous(shape, a.dtype)
    if call.name != "reshape":
        return None
    old = [i for i, n in enumerate(a.shape) if n > 1]
    if len(old) == 1:
        step = a.strides[old[0]]
        return tuple(n // a.dtype.itemsize * step for n in contiguous(shape, a.dtype))
    if [n for n in shape if n > 1] == [a.shape[i] for i in old]:
        return tuple(a.strides[old.pop(0)] if n > 1 else 0 for n in shape)
    return None


def _spread(a: Array, shape: Shape) -> Result:
    steps = [step if n > 1 else 0 for n, step in zip(a.shape, a.strides, strict=True)]
    strides = (*[0] * (len(shape) - a.ndim), *steps)
    return Result(shape, a.dtype, tuple(range(len(shape))), a, strides, a.offset)


def broadcast_to(call: Call, a: Any, shape: Any) -> Effect:
    whole, (labels, extents) = shape_of(shape), extents_of(shape)
    if broadcast([array(a).shape, whole]) != whole:
        raise ValueError("the shapes do not fit")
    given = tuple(label if label in labels else None for label in aligned(a.shape, whole))
    others = [n for n in items(shape) if type(n) is Plain and not n.length]
    return Effect([(a, given)], [_spread(a, whole)._replace(axes=labels)], others, extents)


def broadcast_arrays(call: Call, *arrays: Any) -> Effect:
    shape = broadcast(array(x).shape for x in arrays)
    inputs = [(x, aligned(x.shape, shape)) for x in arrays]
    return Effect(inputs, [_spread(x, shape) for x in arrays], is_tuple=True)


def meshgrid(
    call: Call, *vectors: Any, indexing: Any = "xy", copy: Any = True, sparse: Any = False
) -> Effect:
    places = list(range(len(vectors)))
    if concrete(indexing) == "xy":
        places[:2] = places[:2][::-1]
    if concrete(sparse) or any(array(x).ndim != 1 for x in vectors):
        raise NotUnderstoodError
    shape, axes = tuple(vectors[i].size for i in places), tuple(range(len(places)))
    results = [Result(shape, x.dtype, axes) for x in vectors]
    is_given_back = len(vectors) == 1 and call.backend is CUPY  # whatever `copy` says
    if is_given_back or not concrete(copy):
        for i, x in enumerate(vectors):
            strides = tuple(x.strides[0] if axis == places[i] else 0 for axis in axes)
            results[i] = Result(shape, x.dtype, axes, x, strides, x.offset)
    return Effect([(x, (i,)) for x, i in zip(vectors, places, strict=True)], results, is_tuple=True)


def grid(call: Call, *ranges: Any) -> Effect:
    """Rule for `mgrid[...]` and `ogrid[...]`."""
    bounds = [(r.start or 0, r.stop, r.step or 1) for r in concrete(ranges)]
    shape = tuple(int(abs(b[2])) if type(b[2]) is complex else _count(*b) for b in bounds)
    dtype = np.dtype(int if all(type(n) is int for b in bounds for n in b) else float)
    if len(shape) == 1:
        return _made(shape, dtype)
    if call.name == "mgrid":
        return _made((len(shape), *shape), dtype)
    shapes = [tuple(n if i == j else 1 for j, n in enumerate(shape)) for i in range(len(shape))]
    return Effect([], [Result(s, dtype, apart(len(s))) for s in shapes], is_tuple=True)


def tile(call: Call, a: Any, reps: Any) -> Effect:
    counts = shape_of(reps)
    rank = max(array(a).ndim, len(counts))
    counts, lengths = ((1,) * (rank - len(s)) + s for s in (counts, a.shape))
    labels = without(tuple(range(rank)), (i for i, n in enumerate(counts) if n != 1))
    shape = tuple(m * n for m, n in zip(counts, lengths, strict=True))
    return Effect([(a, labels[rank - a.ndim :])], [Result(shape, a.dtype, labels)])


def repeat(call: Call, a: Any, repeats: Any, axis: Any = None) -> Effect:
    (count,), (along,) = shape_of(repeats), axes_of(axis, array(a).ndim)
    effect = tile(call, a, [count if i == along else 1 for i in range(a.ndim)])
    effect.numbers = plain_among(repeats) if count > 1 else []
    return effect


def pad(call: Call, a: Any, pad_width: Any, mode: Any = None, **options: Any) -> Effect:
    extra = np.broadcast_to(concrete(pad_width), (array(a).ndim, 2)).sum(1).tolist()
    if any(type(value) is not Plain for value in options.values()):
        raise NotUnderstoodError
    labels = without(own(a), (i for i, n in enumerate(extra) if n))
    shape = tuple(m + n for m, n in zip(a.shape, extra, strict=True))
    return Effect([(a, labels)], [Result(shape, a.dtype, labels)])
