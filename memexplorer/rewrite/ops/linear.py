"""Rules for linear algebra: products, and what is done to each matrix of a batch."""

import math
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph import Array, Axes, NotUnderstoodError, concrete
from .backends import CUPY
from .effect import (
    Call,
    Effect,
    Result,
    apart,
    array,
    axes_of,
    broadcast,
    dtype_of,
    is_none,
    own,
    without,
)


def _precision(*arrays: Array) -> np.dtype[Any]:
    """Returns the dtype of a factorisation. The libraries differ on those under four bytes."""
    if any(x.dtype.itemsize < 4 for x in arrays):
        raise NotUnderstoodError
    return np.result_type(*(x.dtype if x.dtype.kind in "fc" else float for x in arrays))


def matrices(call: Call, a: Any, b: Any = None) -> Effect:
    """Rule for calls that give one result for each matrix of a batch."""
    last = {"linalg.det": 2, "linalg.eigvalsh": 1}.get(call.name, 0)
    labels, like = without(own(array(a)), axes_of((-2, -1), a.ndim)), array(a if b is None else b)
    if like.shape[:-1] != a.shape[:-1]:
        raise NotUnderstoodError
    dtype = _precision(a, like)
    dtype = np.result_type(dtype, float) if call.path == "scipy.linalg.det" else dtype
    dtype = np.finfo(dtype).dtype if last == 1 else dtype
    result = Result(like.shape[: a.ndim - last], dtype, labels[: a.ndim - last])
    inputs = [(x, labels) for x in (a, b) if x is not None]
    return Effect(inputs, [result], workspace=a.nbytes, flops=a.size * a.shape[-1] * 20)


def _per_matrix(call: Call, a: Array, shapes: Sequence[tuple[int, ...]], real: int = -1) -> Effect:
    """Returns an effect with a result of each shape per matrix. Result number `real` is real."""
    labels = without(own(a), axes_of((-2, -1), a.ndim))
    dtype = _precision(a)
    results = [
        Result(
            (*a.shape[:-2], *shape),
            np.finfo(dtype).dtype if index == real else dtype,
            (*labels[:-2], *apart(len(shape))),
        )
        for index, shape in enumerate(shapes)
    ]
    effect = Effect([(a, labels)], results, is_tuple=len(results) > 1)
    effect.workspace = 2 * a.nbytes if call.backend.is_gpu else 0
    effect.flops = (a.size + sum(math.prod(r.shape) for r in results)) * min(a.shape[-2:]) * 20
    return effect


def factors(call: Call, a: Any) -> Effect:
    """Rule for `eigh`, `pinv` and `slogdet`."""
    m, n = array(a).shape[-2:]
    if call.name == "linalg.eigh":
        return _per_matrix(call, a, [(n,), (n, n)], real=0)
    if call.name == "linalg.pinv":
        return _per_matrix(call, a, [(n, m)])
    return _per_matrix(call, a, [(), ()], real=1)


def svd(call: Call, a: Any, full_matrices: Any = True, compute_uv: Any = True) -> Effect:
    m, n = array(a).shape[-2:]
    k = min(m, n)
    if not concrete(compute_uv):
        return _per_matrix(call, a, [(k,)], real=0)
    wide, tall = (m, n) if concrete(full_matrices) else (k, k)
    effect = _per_matrix(call, a, [(m, wide), (k,), (tall, n)], real=1)
    if call.backend.is_gpu and a.ndim == 2:
        effect.workspace = 3 * a.nbytes + 256 * max(m, n) * a.dtype.itemsize
    return effect


def qr(call: Call, a: Any, mode: Any = "reduced") -> Effect:
    m, n = array(a).shape[-2:]
    k = {"reduced": min(m, n), "r": min(m, n), "complete": m}[concrete(mode)]
    effect = _per_matrix(call, a, [(k, n)] if concrete(mode) == "r" else [(m, k), (k, n)])
    effect.workspace = a.nbytes
    if call.backend.is_gpu:
        effect.workspace += a.nbytes // 3 + 786_432 * a.dtype.itemsize
    return effect


def covariance(call: Call, m: Any, y: Any = None, rowvar: Any = True) -> Effect:
    """Rule for `cov` and `corrcoef`, which work on a centred copy in double precision."""
    given = [array(x) for x in (m, y) if not is_none(x)]
    count = sum(1 if x.ndim == 1 else x.shape[0 if concrete(rowvar) else 1] for x in given)
    dtype = np.result_type(float, *(x.dtype for x in given))
    shape = (count, count) if count > 1 else ()
    effect = Effect([(x, apart(x.ndim)) for x in given], [Result(shape, dtype, apart(len(shape)))])
    effect.workspace = sum(x.size for x in given) * dtype.itemsize * len(given)
    effect.flops = 2 * count * sum(x.size for x in given)
    return effect


def contracted(operands: list[Array], labels: list[Axes], result: Axes) -> Effect:
    """Returns the effect of a sum of products, with a label for each axis as in `einsum`."""
    lengths: dict[Any, int] = {}
    for x, axes in zip(operands, labels, strict=True):
        for label, length in zip(axes, x.shape, strict=True):
            lengths[label] = broadcast([(lengths.get(label, 1),), (length,)])[0]
    repeated = {label for axes in labels for label, count in Counter(axes).items() if count > 1}
    inputs = []
    for x, axes in zip(operands, labels, strict=True):
        pairs = zip(axes, x.shape, strict=True)
        own_axes = tuple(a if n == lengths[a] and a not in repeated else None for a, n in pairs)
        inputs.append((x, own_axes))
    dtype = np.result_type(*(x.dtype for x in operands))
    kept = tuple(None if label in repeated else label for label in result)
    effect = Effect(inputs, [Result(tuple(map(lengths.__getitem__, result)), dtype, kept)])
    effect.combine = "" if dtype.kind == "b" else "sum"
    effect.flops = 2 * math.prod(lengths.values())
    effect.workspace = sum(x.size * dtype.itemsize for x in operands if x.dtype != dtype)
    return effect


def matmul(call: Call, a: Any, b: Any, *, dtype: Any = None) -> Effect:
    ranks = (array(a).ndim, array(b).ndim)
    if not min(ranks) or (call.name == "dot" and ranks[1] > 2):
        raise NotUnderstoodError
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError("the inner lengths differ")
    left, right = ("i", "k")[-min(a.ndim, 2) :], ("k", "j")[: min(b.ndim, 2)]
    batches = [tuple(range(2 - rank, 0)) for rank in (*ranks, max(ranks))]
    result = (*batches[2], *left[:-1], *right[1:])
    effect = contracted([a, b], [(*batches[0], *left), (*batches[1], *right)], result)
    if not is_none(dtype):  # CuPy broadcasts an operand first, and then converts it
        (out,), wanted = effect.results, np.dtype(concrete(dtype))
        count = math.prod(out.shape[: len(batches[2])])
        converted = [x for x in (a, b) if x.dtype != wanted]
        is_spread = call.backend is CUPY
        sizes = (count * math.prod(x.shape[-2:]) if is_spread else x.size for x in converted)
        effect.results = [out._replace(dtype=wanted)]
        effect.workspace = sum(sizes) * wanted.itemsize
    return effect


def outer(call: Call, a: Any, b: Any) -> Effect:
    return contracted([array(a), array(b)], [("i",), ("j",)], ("i", "j"))


def vdot(call: Call, a: Any, b: Any) -> Effect:
    """Rule for `vdot`. It flattens both operands, and CuPy conjugates a copy of the first."""
    if array(a).shape != array(b).shape:
        raise NotUnderstoodError
    effect = contracted([a, b], [own(a), own(a)], ())
    effect.workspace += sum(x.nbytes for x in (a, b) if not x.is_contiguous)
    effect.workspace += a.nbytes if call.backend is CUPY and a.dtype.kind == "c" else 0
    return effect


def inner(call: Call, a: Any, b: Any) -> Effect:
    """Rule for `inner`. CuPy moves the last axes to the front, and so copies its matrices."""
    left, right = (*own(array(a))[:-1], "k"), (*range(a.ndim, a.ndim + array(b).ndim - 1), "k")
    effect = contracted([a, b], [left, right], left[:-1] + right[:-1])
    if call.backend is CUPY:
        effect.workspace += sum(x.nbytes for x in (a, b) if x.ndim > 1)
    return effect


def kron(call: Call, a: Any, b: Any) -> Effect:
    shape = tuple(m * n for m, n in zip(array(a).shape, array(b).shape, strict=True))
    result = Result(shape, np.result_type(a.dtype, b.dtype), apart(a.ndim))
    return Effect([(a, apart(a.ndim)), (b, apart(b.ndim))], [result])


def pairwise(call: Call, a: Any, b: Any) -> Effect:
    """Rule for the method `outer` of a ufunc."""
    axes = tuple(range(array(a).ndim + array(b).ndim))
    result = Result(a.shape + b.shape, dtype_of(call.name.removesuffix(".outer"), a, b), axes)
    return Effect([(a, axes[: a.ndim]), (b, axes[a.ndim :])], [result])


def tensordot(call: Call, a: Any, b: Any, axes: Any = 2) -> Effect:
    if type(pairs := concrete(axes)) is int:
        pairs = (list(range(-pairs, 0)), list(range(pairs)))
    left, right = axes_of(pairs[0], array(a).ndim), axes_of(pairs[1], array(b).ndim)
    shared = dict(zip(right, left, strict=True))
    labels = tuple(shared.get(i, a.ndim + i) for i in range(b.ndim))
    result = tuple(label for label in (*own(a), *labels) if label not in left)
    effect = contracted([a, b], [own(a), labels], result)
    is_plain = (left == list(range(a.ndim - len(left), a.ndim)), right == list(range(len(right))))
    effect.workspace += sum(
        x.nbytes for x, fits in zip((a, b), is_plain, strict=True) if not (fits and x.is_contiguous)
    )
    return effect


def einsum(call: Call, subscripts: Any, *operands: Any, optimize: Any = False) -> Effect:
    given, arrow, result = concrete(subscripts).replace(" ", "").partition("->")
    if len(operands) < 2:  # with one operand it may give a view
        raise NotUnderstoodError
    if "." in given:
        given, result = _without_dots(given, result if arrow else None, operands)
    if not arrow:
        result = sorted(label for label in given if given.count(label) == 1 and label != ",")
    arrays = list(map(array, operands))
    effect = contracted(arrays, list(map(tuple, given.split(","))), tuple(result))
    if call.backend is CUPY or concrete(optimize):  # these reorder their operands, for BLAS
        effect.workspace += max(x.nbytes for x in arrays)
        if arrays[2:]:
            items, effect.flops = _in_pairs(given.split(","), arrays, result, concrete(optimize))
            effect.workspace += items * effect.results[0].dtype.itemsize
    return effect


def _without_dots(given: str, result: str | None, operands: Any) -> tuple[str, str]:
    """Returns an `einsum`'s subscripts with a letter for each axis that `...` stands for."""
    terms = given.split(",")
    counts = [
        array(x).ndim - len(t.replace("...", "")) for t, x in zip(terms, operands, strict=True)
    ]
    spare = "".join(sorted(set(string.ascii_letters) - set(given)))[: max(counts)]
    if result is None or "..." not in result:
        raise NotUnderstoodError
    spelt = (t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, counts, strict=True))
    return ",".join(spelt), result.replace("...", spare)


def _in_pairs(
    labels: list[str], arrays: list[Array], result: Any, optimize: Any
) -> tuple[int, int]:
    """Returns the size of an `einsum`'s largest intermediate, and its flops.

    It multiplies two operands at a time. Without `optimize`, CuPy starts from the right.
    """
    pairs = (zip(axes, x.shape, strict=True) for axes, x in zip(labels, arrays, strict=True))
    lengths = dict(sorted((pair for each in pairs for pair in each), key=lambda pair: pair[1]))
    path: Any = [(-2, -1)] * (len(arrays) - 1)
    if optimize:
        stand_ins = (np.broadcast_to(0.0, x.shape) for x in arrays)
        path = np.einsum_path(f"{','.join(labels)}->{''.join(result)}", *stand_ins)[0][1:]
    terms, sizes, flops = list(map(set, labels)), [0], 0
    for step in path:
        taken = [terms[i] for i in step]
        terms = [term for term in terms if not any(term is other for other in taken)]
        joined = set().union(*taken)
        terms.append(joined & set(result).union(*terms))
        sizes.append(math.prod(map(lengths.__getitem__, terms[-1])))
        flops += 2 * math.prod(map(lengths.__getitem__, joined))
    return max(sizes[:-1]), flops


def diagonal(call: Call, a: Any) -> Effect:
    """Rule for `trace`, `diagonal` and `diag`."""
    shapes = {1: array(a).shape * 2, 2: (min(a.shape),)}
    is_trace = call.name == "trace"
    shape = a.shape[2:] if is_trace else shapes[a.ndim]
    result = Result(shape, dtype_of("sum", a) if is_trace else a.dtype, apart(len(shape)))
    copies = is_trace or (call.name == "diag" and call.backend is CUPY)
    if a.ndim == 2 and not copies:
        result = result._replace(base=a, strides=(sum(a.strides),), offset=a.offset)
    return Effect([(a, apart(a.ndim))], [result])
