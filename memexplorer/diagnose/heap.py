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


def _contents(things: list[Any]) -> list[Any]:
    """Referents, and theirs where the collector does not track them (a dict of NumPy arrays)."""
    found = layer = gc.get_referents(*things)
    for _ in range(_MAX_LEVELS):
        found += (layer := gc.get_referents(*filterfalse(gc.is_tracked, layer)))
    return found


def _arrays(
    things: list[Any], is_lost: Callable[[Any], bool], known: dict[type, bool]
) -> list[Any]:
    kinds = list(map(type, things))
    known.update({kind: edges.is_target(kind) for kind in set(kinds) - known.keys()})
    return list(filter(is_lost, compress(things, map(known.__getitem__, kinds))))


def _ancestors(
    heap: list[Any], is_lost: Callable[[Any], bool], give_up: Callable[[], bool], modules: set[int]
) -> dict[int, Any]:
    known: dict[type, bool] = {}
    found = {
        id(array): array
        for i in range(0, len(heap), 4096)
        for array in _arrays(_contents(heap[i : i + 4096]), is_lost, known)
    }
    newest = set(found)
    for _ in range(_MAX_LEVELS):
        above = {}
        for i in range(0, len(heap) if newest and not give_up() else 0, CHUNK):
            if not newest.isdisjoint(map(id, _contents(heap[i : i + CHUNK]))):
                holding = (
                    x for x in heap[i : i + CHUNK] if not newest.isdisjoint(map(id, _contents([x])))
                )
                above.update({id(x): x for x in holding if id(x) not in found})
        found |= above
        newest = above.keys() - modules if len(found) < _MAX_OBJECTS else set()
    return found


def _with_untracked(found: dict[int, Any]) -> None:
    """Add the untracked containers between the found objects, so that their references count."""
    for thing in _contents(list(found.values())):
        if type(thing) in (dict, tuple) and not gc.is_tracked(thing):
            found[id(thing)] = thing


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
    # Listed out here: a list made inside would contain the very closure cell that holds it.
    found = _ancestors(gc.get_objects(), is_lost, give_up, set(modules))
    _with_untracked(found)
    garbage = [found[key] for key in _unreachable(found)]
    arrays = [thing for thing in garbage if edges.is_target(type(thing))]
    kinds = {type(thing) for thing in garbage if not edges.is_target(type(thing))}
    names = sorted(edges.of_type(k, "__name__") for k in kinds if edges.package(k) != "builtins")
    return arrays, "".join(names[:1]), [modules[key] for key in found if key in modules]
