"""A rough model of how long an operation takes. It ranks rewrites; the check measures them."""

from ..graph import Array, Node
from .backends import backend_of
from .effect import Effect
from .table import is_square, row_of

# What these calls cost to start, in launches of the smallest operation.
_LAUNCHES = {"select": 8, "scatter": 8, "einsum": 14, "tensordot": 3, "matmul": 2, "dot": 2}
_REDUCTION_LAUNCHES = 1.7
FUSED_REDUCTION = 3e11  # elements per second
_NARROW_REDUCTION = 3e9  # elements per second
_STRIDED = 3  # how many times slower an array with gaps is to read
_MAPPED = 4 << 20  # the host's system maps fresh pages for an array of this size,
_MAPPING = 4e9  # at so many bytes per second
_TRANSFER = 4e9  # bytes per second between a GPU and fresh, pageable memory of the host
_WAIT = 2e-5  # seconds for the smallest transfer


def of_transfer(nbytes: int) -> float:
    """Returns the seconds that it takes to copy so many bytes to or from a GPU."""
    return _WAIT + nbytes / _TRANSFER


def estimate(node: Node, effect: Effect, library: str) -> None:
    """Sets a node's `launch` and `work`, in seconds."""
    backend = backend_of(library)
    speed = backend.speed
    if node.is_fused:
        return
    if all(result.base for result in effect.results) and not effect.writes:
        node.launch = speed.view
        return
    arrays = node.inputs if effect.writes else [*node.inputs, *node.outputs]
    moved = sum(x.nbytes * _STRIDED if _has_gaps(x) else x.nbytes for x in arrays)
    node.launch = speed.launch * _LAUNCHES.get(
        node.op, _REDUCTION_LAUNCHES if effect.combine else 1
    )
    node.work = (moved + 2 * effect.workspace) / speed.bytes + effect.flops / speed.flops + 1e-12
    if any(x.ndim and x.library != library for x in node.inputs):
        node.work = of_transfer(node.inputs[0].nbytes)
        return
    if backend.is_gpu and _is_narrow(node):
        node.work += node.inputs[0].size / _NARROW_REDUCTION
    if row_of(node.op).is_costly and not is_square(node):
        node.work += sum(out.size for out in node.outputs) / speed.costly
    if not backend.is_gpu and node.allocated >= _MAPPED:
        node.work += node.allocated / _MAPPING


def of_narrowing(node: Node, share: float) -> float:
    """Returns the seconds that a GPU's reduction loses on a tile with this share of its results."""
    is_narrowed = _is_narrow(node, share) and not _is_narrow(node)
    return share * node.inputs[0].size / _NARROW_REDUCTION if is_narrowed else 0


def _is_narrow(node: Node, share: float = 1) -> bool:
    """Whether it reduces another axis than the last to few results, which leaves a GPU idle."""
    if len(node.inputs) != 1 or not node.outputs or not 1 < node.outputs[0].size * share < 4096:
        return False
    return node.inputs[0].size > node.outputs[0].size and node.axes[0][-1] in node.axes[1]


def _has_gaps(x: Array) -> bool:
    steps = (abs(step) for n, step in zip(x.shape, x.strides, strict=True) if n > 1 and step)
    return min(steps, default=0) > x.dtype.itemsize
