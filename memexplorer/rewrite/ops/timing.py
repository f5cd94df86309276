"""A rough model of how long an operation takes. It ranks rewrites; the check measures them."""

from typing import NamedTuple

from ..graph import Node
from .effect import Effect
from .table import ROWS


class Speed(NamedTuple):
    launch: float  # seconds for the smallest operation
    view: float
    bytes: float  # per second
    flops: float
    costly: float  # elements per second, of `sin` and the like
    run: float  # seconds for each stretch of memory that does not follow the one before


SPEEDS = {
    "cupy": Speed(14e-6, 2e-6, 2.5e12, 4e13, 2e11, 3e-11),
    "numpy": Speed(1.5e-6, 0.3e-6, 1e10, 4e10, 2e8, 3e-8),
}
_LAUNCHES = {"select": 8, "scatter": 8, "einsum": 14, "tensordot": 3, "matmul": 2, "dot": 2}
FUSED_REDUCTION, _NARROW_REDUCTION = 3e11, 3e9  # elements per second
_PAGES = 4e9  # bytes per second that the host's system maps for a large new array


def estimate(node: Node, effect: Effect, library: str) -> None:
    speed, row = SPEEDS[library], ROWS.get(node.op)
    is_view = all(result.base for result in effect.results) and not effect.writes
    if node.is_fused:
        return
    if is_view:
        node.launch = speed.view
        return
    arrays = [*node.inputs, *(out for out in node.outputs if not effect.writes)]
    moved = sum(
        x.nbytes * (1 if _is_dense(x.shape, x.strides, x.dtype.itemsize) else 3) for x in arrays
    )
    node.launch = speed.launch * _LAUNCHES.get(node.op, 1.7 if effect.combine else 1)
    node.work = (moved + 2 * effect.workspace) / speed.bytes + effect.flops / speed.flops + 1e-12
    if library == "cupy" and _is_narrow(node):
        node.work += node.inputs[0].size / _NARROW_REDUCTION
    is_square = node.op == "power" and [number.value for number in node.numbers] == [2]
    if row and row.is_costly and not is_square:
        node.work += sum(out.size for out in node.outputs) / speed.costly
    if library == "numpy" and node.allocated >= 4 << 20:
        node.work += node.allocated / _PAGES


def _is_narrow(node: Node) -> bool:
    """Whether it reduces another axis than the last to few results, which leaves a GPU idle."""
    if len(node.inputs) != 1 or not node.outputs or not 1 < node.outputs[0].size < 4096:
        return False
    return node.inputs[0].size > node.outputs[0].size and node.axes[0][-1] in node.axes[1]


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    steps = [abs(step) for n, step in zip(shape, strides, strict=True) if n > 1 and step]
    return min(steps, default=itemsize) <= itemsize
