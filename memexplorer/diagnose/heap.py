"""For blocks that no root leads to: looks upwards through the whole heap, collecting nothing."""

import gc
import sys
from collections import Counter
from collections.abc import Callable
from itertools import compress
from types import ModuleType
from typing import Any

import numpy as np

from ..core.events import Ints
from ..core.recorder import hot
from . import edges

_MAX_LEVELS, _MAX_OBJECTS, _CHUNK = 8, 20_000, 512


def _scan(
    heap: list[Any], is_lost: Callable[[Any], bool], give_up: Callable[[], bool]
) -> tuple[dict[int, Any], list[tuple[slice, Ints]]]:
    """The lost arrays, and for each piece of the heap the ids of what it refers to.

    `heap` gains tuples, and the dicts that the collector does not track, such as one of NumPy
    arrays; other untracked objects are not safe to look into.
    """
    found: dict[int, Any] = {}
    added: set[int] = set()
    is_target: dict[type, bool] = {}
    pieces, start = [], 0
    while start < len(heap) and not give_up():
        piece = slice(start, start := min(start + _CHUNK, len(heap)))
        things = gc.get_referents(*heap[piece])
        pieces.append((piece, np.fromiter(map(id, things), np.int64, len(things))))
        kinds = list(map(type, things))
        present = set(kinds)
        is_target |= {kind: edges.is_target(kind) for kind in present - is_target.keys()}
        if any(map(is_target.__getitem__, present)):
            arrays = compress(things, map(is_target.__getitem__, kinds))
            found |= {id(array): array for array in arrays if is_lost(array)}
        for thing in compress(things, map({dict, tuple}.__contains__, kinds)):
            if (type(thing) is tuple or not gc.is_tracked(thing)) and id(thing) not in added:
                added.add(id(thing))
                heap.append(thing)
    return found, pieces


def _ancestors(
    heap: list[Any], is_lost: Callable[[Any], bool], give_up: Callable[[], bool], modules: set[int]
) -> dict[int, Any]:
    found, pieces = _scan(heap, is_lost, give_up)
    ids = np.concatenate([np.empty(0, np.int64), *(ids for _, ids in pieces)])
    ends, newest = np.cumsum([len(ids) for _, ids in pieces]), set(found)
    for _ in range(_MAX_LEVELS):
        if not newest or len(found) >= _MAX_OBJECTS or give_up():
            break
        hits = np.flatnonzero(np.isin(ids, list(newest)))
        above = {
            id(thing): thing
            for index in np.unique(np.searchsorted(ends, hits, "right"))
            for thing in heap[pieces[index][0]]
            if id(thing) not in found and not newest.isdisjoint(map(id, gc.get_referents(thing)))
        }
        found |= above
        newest = above.keys() - modules
    return found


def _unreachable(found: dict[int, Any]) -> set[int]:
    """The collector's own test: an object is garbage if every reference to it is from garbage."""
    inside = {key: [id(x) for x in gc.get_referents(found[key]) if id(x) in found] for key in found}
    references = Counter(child for children in inside.values() for child in children)
    found[0] = object()  # shows what our own references add to a count
    ours = sys.getrefcount(found[0])
    del found[0]
    pending = [key for key in found if sys.getrefcount(found[key]) - ours > references[key]]
    garbage = set(found) - set(pending)
    while pending:
        alive = garbage.intersection(inside[pending.pop()])
        garbage -= alive
        pending += alive
    return garbage


def look_up(
    is_lost: Callable[[Any], bool], give_up: Callable[[], bool]
) -> tuple[list[Any], str, list[str]]:
    """The lost arrays that are garbage, a class in their cycle, and modules above the others."""
    modules = {id(vars(m)): name for name, m in list(sys.modules.items()) if type(m) is ModuleType}
    heap = hot.heap()
    found = _ancestors(heap, is_lost, give_up, set(modules))
    heap.clear()  # its references would make everything look reachable
    garbage = [found[key] for key in _unreachable(found)]
    arrays = [thing for thing in garbage if edges.is_target(type(thing))]
    kinds = {type(thing) for thing in garbage if not edges.is_target(type(thing))}
    names = sorted(edges.of_type(k, "__name__") for k in kinds if edges.package(k) != "builtins")
    return arrays, "".join(names[:1]), [modules[key] for key in found if key in modules]
