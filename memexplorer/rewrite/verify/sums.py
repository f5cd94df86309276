"""Compares the products, transforms and sums inside a tiled step, to the bit.

A library picks its kernel by the operands' shapes, so a tile may add in another order than the
whole array does. If an `argmin` follows in the same step, its results still agree on random
data, but near-ties in the user's data would not. So the sums themselves are compared.
"""

from collections.abc import Iterable
from typing import Any

from ...sources.arrays import array_base
from ..graph import Node
from ..ops.table import ADDING

Digest = tuple[int, int]  # the count of an array's numbers, and a hash that ignores their order


def adding(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.op in ADDING]


def names_of(nodes: Iterable[Node]) -> set[str]:
    """Returns the functions and methods that the nodes call, without their modules."""
    return {node.op.rpartition(".")[2] for node in nodes}


def inner_lengths(node: Node) -> set[int]:
    """Returns the lengths of the axes along which a node adds."""
    kept = {label for axes in node.axes[len(node.inputs) :] for label in axes} - {None}
    return {
        length
        for x, axes in zip(node.inputs, node.axes, strict=False)
        for length, label in zip(x.shape, axes, strict=True)
        if label not in kept
    }


def digests(result: Any) -> list[Digest]:
    """Digests a result's floats. The digests of an array's tiles add up to that of the whole."""
    if isinstance(result, tuple | list):
        return [digest for part in result for digest in digests(part)]
    if not array_base(type(result)) or not result.ndim or result.dtype.kind not in "fc":
        return []
    found = []
    for part in (result.real, result.imag) if result.dtype.kind == "c" else (result,):
        bits = part.view(f"u{part.itemsize}")
        # In a plain sum, one number that is rounded up would hide one that is rounded down.
        found.append((bits.size, int((bits * bits).sum(dtype="u8"))))
    return found


def agree(whole: list[Digest], tiled: list[Digest]) -> bool:
    """Whether the digests add up alike, apart from those of untiled work, which both have."""
    common = set(whole) & set(tiled)

    def total(found: list[Digest]) -> Digest:
        rest = [digest for digest in found if digest not in common]
        return sum(count for count, _ in rest), sum(value for _, value in rest) % 2**64

    return total(whole) == total(tiled)
