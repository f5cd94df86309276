"""Other ways in which a library call that has not run may use the pool.

Its workspace is a guess. Even a small one decides which block a later array is cut from.
"""

import random
from collections.abc import Iterable, Iterator

from ...graph import Buffer, Node
from ...model.pool import Event, in_grains
from ...ops.table import ELEMENTWISE

_WAYS = 32


def ways(events: list[Event], not_run: Iterable[Node], room: int) -> Iterator[list[Event]]:
    """The events again, with other workspaces. Live bytes grow by no more than `room`."""
    calls = {node.time: node for node in not_run if _may_take_a_workspace(node)}
    for seed in range(_WAYS if calls else 0):
        rng = random.Random(seed)
        shares = {time: rng.choice([1, rng.random()]) for time in calls}
        way = [
            (time, order, key, in_grains(size * shares[time]))
            if size and time in calls and (type(key) is not Buffer or calls[time].op == "select")
            else (time, order, key, size)
            for time, order, key, size in events
        ]
        for time, node in calls.items():
            # Near the size of the result, or far below that of the input.
            near = rng.choice([0, node.allocated, node.allocated, node.bulk / 256])
            if size := min(near * 2 ** rng.uniform(-3, 3), room):
                key, end = (node, "unforeseen"), rng.choice([0, 2])
                way += [(time, 0, key, in_grains(size)), (time, end, key, 0)]
        yield way


def _may_take_a_workspace(node: Node) -> bool:
    return bool(node.bulk and (node.work or node.op == "opaque")) and node.op not in ELEMENTWISE
