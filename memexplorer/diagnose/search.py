"""A bounded walk from named roots to the arrays below them."""

import gc
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from ..sources.source import GRAPH, MemorySource
from . import edges

CHUNK = 256
_MAX_ROOTS_PER_KIND = 8


class Holder(NamedTuple):
    """A path to a block, such as `model.w`, and the variable that it starts from.

    `kind` is variable, output, traceback, memo, fft, fft_thread, module or garbage.
    """

    path: str
    kind: str
    root: str = ""
    # The rest is not saved.
    is_phrase: bool = False  # the path starts with words, such as "the last traceback"
    is_in_thread: bool = False  # its variable is a local of another thread
    is_in_graph: bool = False  # the path ends in a tensor's autograd graph
    local: str = ""  # the first frame's variable on the path, as in "local x of f"


class HolderSearch:
    """A breadth-first search for arrays, with a deadline. It never enters the `barriers`."""

    def __init__(self, seconds: float, barriers: Iterable[Any]) -> None:
        self.deadline, self.complete = time.monotonic() + seconds, True
        modules = [m for m in list(sys.modules.values()) if type(m) is ModuleType]
        self._seen = {id(thing) for thing in (*barriers, *map(vars, modules))}
        self._kinds: dict[type, bool] = {}
        self._targets: set[type] = set()
        self._openers: dict[type, MemorySource] = {}
        self._parents: dict[int, list[int]] = {}
        self._things: dict[int, Any] = {}  # also keeps every id above from being reused
        self._roots: list[tuple[Holder, Any]] = []
        self._within: set[int] | None = None
        self.found: dict[int, Any] = {}
        self.memos: list[Any] = []
        self.bounded: set[str] = set()

    def allow(self, seconds: float) -> None:
        """Sets the deadline to so many seconds from now."""
        self.deadline, self.complete = time.monotonic() + seconds, True

    def out_of_time(self) -> bool:
        self.complete = self.complete and time.monotonic() < self.deadline
        return not self.complete

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Stops the clock during a step that cannot stop halfway, so that its result gets used."""
        start = time.monotonic()
        yield
        self.deadline += time.monotonic() - start

    def _promising(self, things: list[Any]) -> list[Any]:
        """Returns those of the things that are arrays, or may hold some."""
        kinds = list(map(type, things))
        for kind in (present := set(kinds)) - self._kinds.keys():
            if edges.is_target(kind):
                self._targets.add(kind)
            if source := edges.opener(kind):
                self._openers[kind] = source
            self._kinds[kind] = kind in self._targets or bool(source) or edges.leads_on(kind)
        if not any(map(self._kinds.__getitem__, present)):
            return []
        return list(compress(things, map(self._kinds.__getitem__, kinds)))

    def explore(self, roots: Iterable[tuple[Holder, Any]], within: set[int] | None = None) -> None:
        """Walks down from the roots. `within` limits the walk to the objects with these ids."""
        roots = [root for root in roots if within is None or id(root[1]) in within]
        self._within = within
        classes = [thing for _, thing in roots if edges.is_a_root_class(thing)]
        start = self._promising([thing for _, thing in roots]) + classes
        kept = set(map(id, start))
        self._roots += [root for root in roots if id(root[1]) in kept]
        pending = deque([(0, start)])
        while pending and not self.out_of_time():
            parent, things = pending.popleft()
            for i in range(0, len(things), CHUNK):
                chunk = things[i : i + CHUNK]
                # Most of a big heap is containers of numbers and text: pass those over in bulk.
                kinds = set(map(type, chunk))
                plain = kinds.isdisjoint(self._targets) and kinds.isdisjoint(self._openers)
                if plain and not self._promising(gc.get_referents(*chunk)):
                    continue
                if self.out_of_time():
                    return
                pending += self._visit(parent, chunk)

    def _visit(self, parent: int, things: list[Any]) -> Iterator[tuple[int, list[Any]]]:
        for thing in things:
            key = id(thing)
            if key in self._things:
                self._parents[key].append(parent)
            elif key not in self._seen:
                self._things[key], self._parents[key] = thing, [parent]
                source = self._openers.get(type(thing))
                if type(thing) in self._targets:
                    self.found[key] = thing
                    if not (source or edges.has_insides(thing)):
                        continue
                if self._within is not None and key not in self._within:
                    continue
                if below := self._promising(edges.children(thing, source)):
                    yield key, below

    def _children_on_paths(self) -> dict[int, dict[int, Any]]:
        """Maps the id of each object above a found array to its children that lead to one."""
        below: dict[int, dict[int, Any]] = {}
        pending = list(self.found)
        for child in pending:
            for parent in filter(None, self._parents[child]):  # a root's parent is 0
                if parent not in below:
                    pending.append(parent)
                    below[parent] = {}
                below[parent][child] = self._things[child]
        return below

    def holders(self) -> dict[int, list[Holder]]:
        """Returns each found array's shortest path from each root, through each direct parent."""
        below = self._children_on_paths()
        self.memos = [self._things[key] for key in below if edges.is_memo(self._things[key])]
        paths: dict[int, list[Holder]] = {key: [] for key in self.found}
        spelt: dict[int, list[tuple[str, int]]] = {}
        visits: Counter[tuple[int, str]] = Counter()
        for root, start in self._roots:
            queue, seen = deque([(root, id(start), False)]), set()
            while queue:
                holder, key, ended = queue.popleft()  # a path that has ended gets no more steps
                if key in paths:
                    paths[key].append(holder)
                is_new_parent = key in below and key not in seen
                if not is_new_parent or visits[key, holder.kind] >= _MAX_ROOTS_PER_KIND:
                    continue
                seen.add(key)
                visits[key, holder.kind] += 1
                thing = self._things[key]
                holder, ended = self._enter(thing, holder, ended)
                if key not in spelt:
                    source, is_vars = self._openers.get(type(thing)), holder.path.endswith(".")
                    spelt[key] = edges.steps(thing, below[key], source, attributes=is_vars)
                for step, child in spelt[key]:
                    longer = holder if ended or len(holder.path) > 200 else _on(holder, thing, step)
                    if child in below:
                        queue.append((longer, child, ended or step == GRAPH))
                    else:
                        paths[child].append(longer)
        return paths

    def _enter(self, thing: Any, holder: Holder, ended: bool) -> tuple[Holder, bool]:
        """Returns the holder of what is inside an object, and whether its path has ended."""
        if type(thing) is deque and thing.maxlen is not None:
            self.bounded.add(holder.root)
        if ended or type(thing) in self._openers:
            return holder, ended
        if (ending := edges.ending(thing)) is None:
            return holder, False
        kind = "memo" if ending else holder.kind
        return holder._replace(path=holder.path + ending, kind=kind), True


def _on(holder: Holder, thing: Any, step: str) -> Holder:
    """Returns the holder of a child of `thing`. A heap has millions, so it avoids `_replace`."""
    path, kind, root, is_phrase, is_in_thread, _, local = holder
    if type(thing) is FrameType and not local:
        local = step.strip(" ()")
    return Holder(path + step, kind, root, is_phrase, is_in_thread, step == GRAPH, local)
