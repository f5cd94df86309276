"""Where each variable's array could be let go of, and the fewest of those places that will do."""

import ast
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..code.deaths import Death, Sweep, last_parallel
from ..code.liveness import local_names, mentions, parameters
from ..code.text import WIDTH, Text, is_parted, root_name, walk
from ..graph import NEVER, Access, Activation, Buffer, Graph, Hold, Visit
from ..interpret import escape
from ..interpret.machine import buffers_in
from .memory import Profile
from .notebook import Notebook

_Spans = list[tuple[int, int, int]]  # bytes that are freed after one time, and up to another
_SMALLEST = 256  # an array so many times smaller than the largest is never worth an edit
_TRIFLE = 16  # a minor ending must lower the peak by one part in so many


class Ending(NamedTuple):
    """A statement after which a variable is dead. With no name, it is a displayed value's."""

    name: str
    visit: Visit  # the statement's first
    is_cleared: bool = False  # the user deletes it later, so it has to stay defined
    is_unread: bool = False  # nothing has read its value

    @property
    def is_a_product(self) -> bool:
        """Whether a cell has made it for the user to look at, as far as we can tell."""
        return self.is_unread and not self.is_local and not self.name.startswith("_")

    @property
    def is_local(self) -> bool:
        return isinstance(self.visit.frame.tree, ast.FunctionDef)

    @property
    def edit(self) -> Hashable:
        """What it costs. Locals share a line, but each top-level name is one more that is lost."""
        return self.visit if self.is_local else self


class Keeper(NamedTuple):
    """One of the things that keep a buffer alive: up to `end`, or to `sooner` with `ending`."""

    end: int
    ending: Ending | None = None
    sooner: int = 0


class Lifetimes:
    """Knows for each buffer who holds it, and after which statement each of those could let go.

    It considers the functions' own variables, and only the endings that `allows` accepts.
    """

    def __init__(
        self, graph: Graph, notebook: Notebook, allows: Callable[[Ending], bool] = lambda _: True
    ) -> None:
        self.graph, self._notebook, self.allows = graph, notebook, allows
        self.least = max((b.size * b.copies for b in graph.buffers), default=0) // _SMALLEST
        self.holders: dict[Buffer, list[Keeper]] = defaultdict(list)
        held = defaultdict(list)
        for buffer in (buffer for buffer in graph.buffers if buffer.size):
            for hold in dict.fromkeys(buffer.holds):  # a list may have it many times over
                held[hold.frame.tree, hold.name].append((buffer, hold))
        for (_, name), holds in held.items():
            self._note_variable(name, holds)

    def deaths(self, frame: Activation, name: str) -> Iterable[Death]:
        """Returns the statements after which a variable of a frame can go."""
        function = frame.tree
        if not isinstance(function, ast.FunctionDef) or name not in local_names(function):
            return ()
        if self._notebook.liveness(frame.text).is_captured(name, function.body[0]):
            return ()
        return deaths_of_a_local(frame.text, function, name)

    @functools.cached_property
    def _visits(self) -> dict[ast.stmt, list[Visit]]:
        found = defaultdict(list)
        for visit in self.graph.visits:
            found[visit.statement].append(visit)
        return found

    def _endings(self, frame: Activation, name: str) -> Iterator[tuple[Ending, Visit]]:
        """Yields a variable's endings, each with the visits in which it takes effect."""
        for statement, *facts in self.deaths(frame, name):
            visits = self._visits.get(statement, [])
            is_safe = all(escape.may_drop(visit.after.get(name)) for visit in visits)
            if visits and is_safe and self.allows(ending := Ending(name, visits[0], *facts)):
                yield from ((ending, visit) for visit in visits if not visit.is_aside)

    def _note_variable(self, name: str, holds: list[tuple[Buffer, Hold]]) -> None:
        freeing = defaultdict(list)
        if sum(buffer.size * buffer.copies for buffer, _ in holds) > self.least:
            for ending, visit in self._endings(holds[0][1].frame, name):
                for buffer in dict.fromkeys(buffers_in(visit.after.get(name))):
                    freeing[buffer, visit.frame].append((visit.end, ending))
        for buffer, hold in holds:
            own = (
                pair for pair in freeing[buffer, hold.frame] if hold.start <= pair[0] <= hold.end
            )
            time, first = min(own, key=lambda pair: pair[0], default=(0, None))
            self.holders[buffer].append(Keeper(hold.end, first, time - 1))

    @functools.cached_property
    def _last_uses(self) -> dict[Buffer, int]:
        return {x.buffer: node.time for node in self.graph.nodes for x in node.inputs}

    def death(self, buffer: Buffer, chosen: Container[Ending] | None = None) -> int:
        """Returns the last time at which a buffer is live with the chosen endings, or with all."""
        ends = (
            sooner if ending and (chosen is None or ending in chosen) else end
            for end, ending, sooner in self.holders[buffer]
        )
        return max(buffer.born, buffer.held, self._last_uses.get(buffer, buffer.born), *ends)

    @functools.cached_property
    def _freeable(self) -> list[Buffer]:
        return [b for b, holders in self.holders.items() if any(h.ending for h in holders)]

    @property
    def may_help(self) -> bool:
        """Whether the endings free any buffer sooner."""
        return bool(self._groups)

    def suppose(self, chosen: Container[Ending] | None = None) -> Graph:
        """Lets the graph's buffers die as they would with the chosen endings, or with all."""
        for buffer in self._freeable:
            buffer.last = self.death(buffer, chosen)
        return self.graph

    def fewest(
        self,
        height: int,
        is_minor: Callable[[Visit], bool] = lambda _: False,
        *,
        gathers: bool = False,
    ) -> list[Ending]:
        """Returns few endings that keep the live bytes within `height`, or as near as all would.

        It takes what does most at the highest point, and then drops each that is not needed.
        An ending after a statement that `is_minor` is dropped even if that costs a little.
        With `gathers`, endings wait for later ones wherever the peak allows that.
        """
        height = max(height, Profile(self.suppose()).peak)
        levels = np.array([*Profile(self.suppose(())).levels, 0])
        groups: dict[frozenset[Hashable], _Spans] = defaultdict(list)
        for endings, spans in self._groups.items():
            groups[frozenset(ending.edit for ending in endings)] += spans
        taken: dict[frozenset[Hashable], _Spans] = {}
        keys, counts = list(groups), np.array(list(map(len, groups)))
        rows = [(index, *span) for index, key in enumerate(keys) for span in groups[key]]
        owners, births, ends, freed = np.array(rows, float).reshape(-1, 4).T
        while (excess := int(levels[time := int(levels.argmax())]) - height) > 0:
            sizes = np.bincount(owners.astype(int), freed * ((births < time) & (time <= ends)))
            if not sizes.any():
                break
            # Of those that do as much for each edit, the largest; and then the earliest.
            gains = np.minimum(sizes, excess) // counts
            best = int(np.where(gains == gains.max(), sizes, 0).argmax())
            taken[keys[best]], freed[owners == best] = groups[keys[best]], 0
            _lower(levels, taken[keys[best]], 1)
        minor = [key for key in taken if any(is_minor(_place(edit)) for edit in key)]
        for keys, spare in ((minor, height // _TRIFLE), (list(taken), 0)):
            limit = max(height + spare, levels.max())
            for key in [key for key in reversed(keys) if key in taken]:
                _lower(levels, taken[key], -1)
                if levels.max() <= limit:
                    del taken[key]
                else:
                    _lower(levels, taken[key], 1)
        edits = set[Hashable]().union(*taken)
        made = (group for group in self._groups if all(each.edit in edits for each in group))
        chosen = self._evened(set().union(*made))
        return _in_order(self._gathered(chosen) if gathers else chosen)

    def _evened(self, chosen: set[Ending]) -> set[Ending]:
        """Adds the endings of arrays that are parallel to the chosen ones, as dx is to dz.

        Those of parallel lines then move below the last of them, unless that raises the peak.
        """
        buffers = self._buffers()
        lasts = {e: last_parallel(e.visit.text, e.visit.statement) for e in buffers if e.name}

        def kind(ending: Ending) -> Hashable:
            own = (b for b in buffers[ending] if 0 <= b.born < len(self.graph.nodes))
            return lasts[ending], frozenset((self.graph.nodes[b.born].op, b.size) for b in own)

        kinds = {kind(ending) for ending in chosen if ending.name}
        chosen |= {e for e in lasts if kind(e) in kinds and not e.is_cleared}
        rows = defaultdict(list)
        for ending in _in_order(chosen & lasts.keys()):
            rows[lasts[ending]].append(ending)
        peak = Profile(self.suppose(chosen)).peak
        for last, row in rows.items():
            if len({ending.visit for ending in row}) > 1:
                chosen = self._put_off(chosen, row, last, peak)
        return chosen

    def _gathered(self, chosen: set[Ending]) -> set[Ending]:
        """Moves the endings at each place down to the next in its block, if one line takes both."""
        peak, above = Profile(self.suppose(chosen)).peak, dict[int, Visit]()
        for visit in dict.fromkeys(ending.visit for ending in _in_order(chosen) if ending.name):
            text, statement = visit.text, visit.statement
            upper, above[key] = above.get(key := id(text.home[statement][1])), visit
            row = [e for e in _in_order(chosen) if e.name and e.visit in (upper, visit)]
            line = f"{text.indent(statement)}del {', '.join(ending.name for ending in row)}"
            is_next = upper and upper.statement.lineno < statement.lineno
            if (
                upper
                and is_next
                and len(line) <= WIDTH
                and not is_parted(text, upper.statement, statement)
            ):
                chosen = self._put_off(chosen, row, statement, peak)
        return chosen

    def _put_off(
        self, chosen: set[Ending], row: list[Ending], last: ast.stmt, peak: int
    ) -> set[Ending]:
        """Returns the chosen endings, with a row of them after `last` if the peak then stays."""
        text, times = row[0].visit.text, {}
        for ending in row:
            first, end = (text.position[s] for s in (ending.visit.statement, last))
            if any(ending.name in mentions(s) for s in text.home[last][1][first + 1 : end + 1]):
                return chosen
            for visit in self._visits[ending.visit.statement]:
                later = [each for each in visit.block if each.statement is last]
                times[ending, visit.end - 1] = later[0].end - 1 if later else NEVER
        if not self._visits.get(last):
            return chosen
        moved, before = {e: e._replace(visit=self._visits[last][0]) for e in row}, self.holders
        self.holders = defaultdict(list, before)
        for buffer in (b for b in self._freeable if any(k.ending in moved for k in before[b])):
            self.holders[buffer] = [
                Keeper(end, moved[e], min(times.get((e, time), end), end))
                if e in moved
                else Keeper(end, e, time)
                for end, e, time in before[buffer]
            ]
        if Profile(self.suppose(other := {moved.get(e, e) for e in chosen})).peak <= peak:
            return other
        self.holders = before
        return chosen

    @functools.cached_property
    def _groups(self) -> dict[frozenset[Ending], _Spans]:
        """The endings that work only together, each group with the bytes and times it frees."""
        groups = defaultdict(list)
        for buffer in self._freeable:
            start, end = self.death(buffer), self.death(buffer, ())
            if start < end:
                key = frozenset(
                    h.ending for h in self.holders[buffer] if h.ending and h.end > start
                )
                groups[key].append((start, end, buffer.size * buffer.copies))
        return dict(sorted(groups.items(), key=lambda pair: pair[1][0]))

    def freed_by(self, endings: Iterable[Ending]) -> int:
        """Returns the most bytes that these endings have let go of at any one time."""
        changes: dict[int, int] = defaultdict(int)
        for buffer in set().union(*map(self._buffers().__getitem__, endings)):
            changes[self.death(buffer)] += buffer.size * buffer.copies
            changes[self.death(buffer, ())] -= buffer.size * buffer.copies
        return int(np.cumsum([0, *map(changes.get, sorted(changes))]).max())

    def _buffers(self) -> dict[Ending, set[Buffer]]:
        found = defaultdict(set)
        for buffer in self._freeable:
            for ending in filter(None, (holder.ending for holder in self.holders[buffer])):
                found[ending].add(buffer)
        return found


@functools.lru_cache(1024)
def deaths_of_a_local(text: Text, function: ast.FunctionDef, name: str) -> list[Death]:
    """Returns the statements after which a function's own code never reads a variable."""
    is_a_method = isinstance(text.home[function][0], ast.ClassDef)
    first = [arg.arg for arg in (*function.args.posonlyargs, *function.args.args)][:1]
    if name in _addressed(function) or (is_a_method and [name] == first):  # `super()` reads that
        return []
    is_given = name in parameters(function)
    found = Sweep(text, name).deaths(function.body, is_given=is_given, is_result=False)
    return [death for death in found if not death.is_cleared]


@functools.lru_cache(128)
def _addressed(function: ast.FunctionDef) -> set[str]:
    """Returns the variables whose address a function may take, also where it did not this time."""
    attributes = (node for node in walk(function) if isinstance(node, ast.Attribute))
    return {root_name(a) for a in attributes if escape.of_attribute(a.attr) == Access.ANYTHING}


def _in_order(endings: Iterable[Ending]) -> list[Ending]:
    return sorted(endings, key=lambda ending: (ending.visit.number, ending.name))


def _place(edit: Any) -> Visit:
    return edit.visit if isinstance(edit, Ending) else edit


def _lower(levels: Any, spans: _Spans, sign: int) -> None:
    for start, end, size in spans:
        levels[start + 1 : min(end + 1, len(levels) - 1)] -= sign * size
