"""Makes made-up values fit for the calls that take sorted edges or a filter's coefficients."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..graph import Buffer, Node

Mender = Callable[[Any], Any]


def _sorted(values: Any) -> Any:
    return np.sort(np.where(np.isfinite(values), values, 0).astype(values.dtype))


def _stable(values: Any) -> Any:
    """Returns denominators for a filter whose output stays bounded."""
    found = np.tanh(np.nan_to_num(values)) / (2 * values.shape[-1])
    found[..., 0] = 1
    return found


def _sections(values: Any) -> Any:
    return np.concatenate(
        [np.nan_to_num(values[..., :3], posinf=1, neginf=1), _stable(values[..., 3:])], -1
    )


# The place of the table among a node's inputs, and what it needs.
_TABLES: dict[str, tuple[int, Mender]] = {
    **dict.fromkeys(("histogram", "digitize", "searchsorted", "interp"), (1, _sorted)),
    **dict.fromkeys(("signal.lfilter", "signal.filtfilt"), (2, _stable)),
    **dict.fromkeys(("signal.sosfilt", "signal.sosfiltfilt"), (1, _sections)),
}


def menders(nodes: Iterable[Node]) -> dict[Buffer, Mender]:
    """Returns, for each array that is such a table, a function that makes any values suit it."""
    found = {}
    for node in (node for node in nodes if node.op in _TABLES):
        place, mender = _TABLES[node.op]
        is_given = place < min(len(node.inputs), len(node.axes))
        if is_given and set(node.axes[place]) == {None}:  # a histogram's weights may be there too
            found[node.inputs[place].buffer] = mender
    return found
