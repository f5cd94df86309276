"""Rules for calls that join arrays, or split one."""

import itertools
from typing import Any

import numpy as np

from ..graph import Array, NotUnderstoodError, Plain, concrete
from .effect import Call, Effect, Result, apart, array, axes_of, is_none, own, without

_MOST_PIECES = 64  # of an array that is split


def join(call: Call, arrays: Any, axis: Any = 0) -> Effect:
    """Rule for `concatenate` and the kinds of `stack`."""
    if is_none(axis):
        raise NotUnderstoodError
    pieces, name = list(map(array, _listed(arrays))), call.name
    if name == "vstack" and {x.ndim for x in pieces} == {1, 2}:
        return _rows_and_matrices(pieces)
    (rank,) = {x.ndim for x in pieces}
    axis = {"hstack": int(rank > 1), "vstack": 0, "column_stack": 1}.get(name, axis)
    if name == "stack" or (rank == 1 and name in ("vstack", "column_stack")):
        (along,) = axes_of(axis, rank + 1)
        shapes = [(*x.shape[:along], 1, *x.shape[along:]) for x in pieces]
    else:
        (along,) = axes_of(axis, rank)
        shapes = [x.shape for x in pieces]
    if len({each[:along] + each[along + 1 :] for each in shapes}) > 1:
        raise ValueError("the shapes differ")
    shape = list(shapes[0])
    shape[along] = sum(each[along] for each in shapes)
    labels = without(tuple(range(len(shape))), [along])
    given = labels if len(shape) == rank else labels[:along] + labels[along + 1 :]
    dtype = np.result_type(*{x.dtype for x in pieces})
    return Effect(
        [(x, given) for x in dict.fromkeys(pieces)], [Result(tuple(shape), dtype, labels)]
    )


def _rows_and_matrices(pieces: list[Array]) -> Effect:
    (width,) = {x.shape[-1] for x in pieces}
    whole = (sum(1 if x.ndim == 1 else x.shape[0] for x in pieces), width)
    result = Result(whole, np.result_type(*{x.dtype for x in pieces}), (None, 1))
    return Effect([(x, (None, 1)[-x.ndim :]) for x in dict.fromkeys(pieces)], [result])


def append(call: Call, arr: Any, values: Any, axis: Any = None) -> Effect:
    is_flat = is_none(axis) and array(arr).ndim == 1
    return join(call, [arr, values], 0 if is_flat else axis)


def _listed(pieces: Any) -> Any:
    if type(pieces) not in (tuple, list):
        raise NotUnderstoodError
    return pieces


def columns(call: Call, *pieces: Any) -> Effect:
    """Rule for `c_[...]` and `dstack`, which give pieces with fewer axes a last one of length 1."""
    rank = 3 if call.name == "dstack" else 2
    arrays = list(map(array, pieces if rank == 2 else _listed(*pieces)))
    (first,) = {x.shape[: rank - 1] for x in arrays}
    if any(x.ndim not in (rank - 1, rank) for x in arrays):
        raise NotUnderstoodError
    shape = (*first, sum(x.shape[-1] if x.ndim == rank else 1 for x in arrays))
    labels = (*range(rank - 1), None)
    result = Result(shape, np.result_type(*(x.dtype for x in arrays)), labels)
    return Effect([(x, labels[: x.ndim]) for x in dict.fromkeys(arrays)], [result])


def rows(call: Call, *pieces: Any) -> Effect:
    """Rule for `r_[...]` of arrays, or of vectors and numbers."""
    arrays = [array(x) for x in pieces if type(x) is not Plain]
    if not (numbers := [x for x in pieces if type(x) is Plain]):
        return join(call, arrays)
    if {x.ndim for x in arrays} != {1} or not all(type(x.value) in (int, float) for x in numbers):
        raise NotUnderstoodError
    dtype = np.result_type(*(x.dtype for x in arrays), *(x.value for x in numbers))
    result = Result((sum(x.size for x in arrays) + len(numbers),), dtype, apart(1))
    return Effect([(x, apart(1)) for x in arrays], [result], numbers)


def split(call: Call, ary: Any, indices_or_sections: Any, axis: Any = 0) -> Effect:
    """Rule for the kinds of `split`, which give a list of views."""
    axis = {"hsplit": int(array(ary).ndim > 1), "vsplit": 0}.get(call.name, axis)
    (along,), cuts = axes_of(axis, ary.ndim), concrete(indices_or_sections)
    length, labels = ary.shape[along], without(own(ary), [along])
    if type(cuts) is int and 0 < cuts <= _MOST_PIECES:
        size, longer = divmod(length, cuts)
        cuts = [i * size + min(i, longer) for i in range(1, cuts)]
    effect = Effect([(ary, labels)], [], is_list=True)
    for start, end in itertools.pairwise([0, *cuts, length]):
        span = range(length)[start:end]
        shape = (*ary.shape[:along], len(span), *ary.shape[along + 1 :])
        offset = ary.offset + span.start * ary.strides[along]
        effect.results.append(Result(shape, ary.dtype, labels, ary, ary.strides, offset))
    return effect
