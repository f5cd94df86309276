"""Searches the heap for what refers to blocks that no root leads to. It collects no garbage."""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..core.events import Ints
from ..core.recorder import hot
from . import edges
from .search import HolderSearch

_MAX_LEVELS, _MAX_OBJECTS = 12, 20_000  # of referrers that are followed upwards
_SLOTS = 1 << 20  # in the hash table of ids


class Found(NamedTuple):
    """What refers to the lost arrays, which are those that the search from roots missed."""

    garbage: list[Any]  # the lost arrays that only unreachable objects hold
    example: str  # the name of a class in their cycle
    modules: list[str]  # the nearest modules above the other arrays
    between: set[int]  # the ids of the objects on the way up


def _closure(start: Iterable[int], links: dict[int, set[int]]) -> set[int]:
    found, pending = set(start), list(start)
    while pending:
        new = links.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def _slots(ids: Ints) -> Ints:
    """Hashes ids for a quick test of membership, since `np.isin` would sort them all."""
    slots = ids >> 4
    slots &= _SLOTS - 1
    return slots


def _ancestors(
    is_lost: Callable[[Any], bool], search: HolderSearch, modules: set[int]
) -> tuple[dict[int, Any], set[int]]:
    """Returns the lost arrays and their referrers by id, and the ids that no module leads to."""
    with search.untimed():
        heap, pairs, targets = hot.references(edges.target_types())
    parents, children = np.frombuffer(pairs, np.int64).reshape(-1, 2).T
    slots = _slots(children)
    found = {id(thing): thing for thing in targets if is_lost(thing)}
    lost, open_ends = set(found), set(found)
    up: dict[int, set[int]] = {}
    down: dict[int, set[int]] = {}
    for _ in range(_MAX_LEVELS):
        newest = open_ends - up.keys()
        if not newest or len(found) >= _MAX_OBJECTS or search.out_of_time():
            break
        up |= {key: set() for key in newest}
        sieve = np.zeros(_SLOTS, bool)
        sieve[_slots(np.fromiter(newest, np.int64))] = True
        hits = np.flatnonzero(sieve.take(slots))
        for index, child in zip(parents[hits].tolist(), children[hits].tolist(), strict=True):
            if child in newest:
                found[key := id(heap[index])] = heap[index]
                up[child].add(key)
                down.setdefault(key, set()).add(child)
        settled = _closure(modules & found.keys(), down)
        open_ends = _closure(lost - settled, up) - settled
    heap.clear()  # its references would make everything look reachable
    return found, open_ends


def _unreachable(found: dict[int, Any], among: set[int]) -> set[int]:
    """Returns the ids of the garbage: objects to which only other garbage refers."""
    inside = {key: [id(x) for x in gc.get_referents(found[key]) if id(x) in among] for key in among}
    references = Counter(child for children in inside.values() for child in children)
    found[0] = object()  # shows what our own references add to a count
    ours = sys.getrefcount(found[0])
    del found[0]
    pending = [key for key in among if sys.getrefcount(found[key]) - ours > references[key]]
    return among - _closure(pending, {key: set(keys) for key, keys in inside.items()})


def look_up(is_lost: Callable[[Any], bool], search: HolderSearch) -> Found:
    """Follows references backwards from the lost arrays, to a module or to a garbage cycle."""
    modules = {id(vars(m)): name for name, m in list(sys.modules.items()) if type(m) is ModuleType}
    found, open_ends = _ancestors(is_lost, search, set(modules))
    garbage = [found[key] for key in _unreachable(found, open_ends)]
    arrays = [thing for thing in garbage if edges.is_target(type(thing))]
    kinds = {type(thing) for thing in garbage if not edges.is_target(type(thing))}
    names = sorted(edges.of_type(k, "__name__") for k in kinds if edges.package(k) != "builtins")
    above = [modules[key] for key in found if key in modules]
    return Found(arrays, "".join(names[:1]), above, set(found))
