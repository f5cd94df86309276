"""For blocks that no root leads to: looks upwards through the whole heap, collecting nothing."""

import gc
import sys
from collections import Counter
from collections.abc import Callable
from itertools import compress, filterfalse
from types import ModuleType
from typing import Any

from . import edges
from .search import CHUNK

_MAX_LEVELS, _MAX_OBJECTS = 8, 20_000


def _scan(heap: list[Any], is_lost: Callable[[Any], bool]) -> dict[int, Any]:
    """The lost arrays. `heap` gains the containers that the collector does not track, such as a
    dict of NumPy arrays; other untracked objects are not safe to look into."""
    found: dict[int, Any] = {}
    added: set[int] = set()
    is_target: dict[type, bool] = {}
    start = 0
    while start < len(heap):
        chunk = heap[start : start + 4096]
        start += len(chunk)
        things = gc.get_referents(*chunk)
        kinds = list(map(type, things))
        is_target |= {kind: edges.is_target(kind) for kind in set(kinds) - is_target.keys()}
        arrays = compress(things, map(is_target.__getitem__, kinds))
        found |= {id(array): array for array in arrays if is_lost(array)}
        containers = compress(things, map({dict, tuple}.__contains__, kinds))
        new = {id(x): x for x in filterfalse(gc.is_tracked, containers) if id(x) not in added}
        added.update(new)
        heap += new.values()
    return found


def _ancestors(
    heap: list[Any], is_lost: Callable[[Any], bool], give_up: Callable[[], bool], modules: set[int]
) -> dict[int, Any]:
    found = _scan(heap, is_lost)
    newest = set(found)
    for _ in range(_MAX_LEVELS):
        above = {}
        for i in range(0, len(heap) if newest else 0, CHUNK):
            if give_up():
                break
            if not newest.isdisjoint(map(id, gc.get_referents(*heap[i : i + CHUNK]))):
                for thing in heap[i : i + CHUNK]:
                    if id(thing) not in found and not newest.isdisjoint(
                        map(id, gc.get_referents(thing))
                    ):
                        above[id(thing)] = thing
        found |= above
        newest = above.keys() - modules if len(found) < _MAX_OBJECTS else set()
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
    # Modules are left out. Early releases of Python 3.12 report `_asyncio`'s freed objects as its
    # referents, so asking for them corrupts its free list, and the next traversal never ends.
    heap = [thing for thing in gc.get_objects() if not issubclass(type(thing), ModuleType)]
    found = _ancestors(heap, is_lost, give_up, set(modules))
    heap.clear()  # its references would make everything look reachable
    garbage = [found[key] for key in _unreachable(found)]
    arrays = [thing for thing in garbage if edges.is_target(type(thing))]
    kinds = {type(thing) for thing in garbage if not edges.is_target(type(thing))}
    names = sorted(edges.of_type(k, "__name__") for k in kinds if edges.package(k) != "builtins")
    return arrays, "".join(names[:1]), [modules[key] for key in found if key in modules]
