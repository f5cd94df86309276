"""What a pass is given, and the questions that several passes ask."""

import ast
import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...core.operands import Library, Object
from ..code.assertion import Asserts
from ..code.emit import BlockedError, TooSlowError, unused
from ..code.liveness import (
    Liveness,
    free_names,
    local_names,
    mentions,
    parameters,
    reads,
    stores_in,
)
from ..code.names import Meanings
from ..code.text import FUNCTIONS, LOOPS, WIDTH, is_simple, walk
from ..graph import (
    NEVER,
    OLDER,
    Array,
    Buffer,
    Closure,
    Graph,
    Node,
    Plain,
    Visit,
    function_of,
    has_hooks,
)
from ..interpret import unsteady
from ..interpret.mutation import LookUp, is_unshared, mutated
from ..model import downstream
from ..model.memory import Profile
from ..model.notebook import Notebook
from ..ops.backends import backend_of
from .change import Change
from .steps import is_pure, value_of, visits_below


@dataclass
class Aim:
    """What the search wants of a change."""

    budget: int | None  # the peak to reach
    tile_bytes: int  # without a budget: what the tiles of a loop may take
    spare_seconds: float  # what the changes may still add to the time
    fewest_rows: dict[int, int] = field(
        default_factory=dict
    )  # of a tile, by the length of its axis
    grace: float = 0  # the seconds that a few tiles may add in any case

    def blocks(self, size: int, library: str) -> int:
        """Returns how many blocks to split a call into, if it needs so many bytes at once."""
        count = max(math.ceil(size / self.tile_bytes), 4)
        if backend_of(library).is_gpu and not self.budget:  # the host waits for each block
            return min(count, 16)
        return count


class Refusal(NamedTuple):
    """Why a pass made no change at a high point."""

    words: str
    is_slow: bool = False  # the change is possible, but takes too long
    is_our_fault: bool = False  # the pass crashed


class Inputs(NamedTuple):
    """The earlier arrays that some statements meet in one graph."""

    graph: Graph
    arrays: list[list[Array]]  # for each operand, its value in each run that was followed
    is_repeated: bool  # they run in a loop


@dataclass
class Site:
    """One high point of memory use, with all that a pass may ask about the code around it."""

    profile: Profile
    node: Node  # the high point
    notebook: Notebook
    aim: Aim
    first: Graph  # of the code as it ran
    asserts: Asserts = field(default_factory=Asserts)
    work: int = 0  # a measure of the time that passes have taken
    refusals: list[Refusal] = field(default_factory=list)
    _magnifiers: dict[object, str] = field(default_factory=dict)
    _reads: dict[Visit, frozenset[str]] = field(default_factory=dict)

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Abandons the `with` block if its change cannot be made, and notes why."""
        try:
            yield
        except BlockedError as error:
            self.refuse(error)

    def each_of(
        self, rules: Iterable[Callable[..., Change | None]], *given: Any
    ) -> Iterator[Change]:
        """Yields the changes that some rules make. Each is called with this site and `given`."""
        for rule in rules:
            with self.trying():
                if change := rule(self, *given):
                    yield change

    def refuse(self, error: BlockedError) -> None:
        """Notes why a change could not be made."""
        self.refusals.append(Refusal(str(error), is_slow=isinstance(error, TooSlowError)))

    @property
    def graph(self) -> Graph:
        return self.profile.graph

    def nodes(self, visits: list[Visit]) -> list[Node]:
        """Returns the nodes of some consecutive visits, and of the functions that they call."""
        return self.graph.nodes[visits[0].start : visits[-1].end]

    def nodes_of(self, visit: Visit, tree: ast.AST) -> list[Node]:
        """Returns the nodes of one expression, and of the functions that it calls."""
        return self.graph.nodes[slice(*visit.times[tree])]

    def maker(self, buffer: Buffer) -> Node:
        """Returns the node that allocated a buffer."""
        return self.graph.nodes[buffer.born]

    def visits_of(self, statement: ast.AST) -> list[Visit]:
        return [visit for visit in self.graph.visits if visit.statement is statement]

    def liveness(self, visit: Visit) -> Liveness:
        return self.notebook.liveness(visit.text)

    def is_top_level(self, visit: Visit) -> bool:
        return visit.frame.locals is visit.frame.globals

    def may_own(self, visit: Visit, x: Array) -> bool:
        """Whether a change may rely on how an array was made. A notebook's plan is stricter."""
        return True

    def simple_visits(self) -> Iterator[Visit]:
        """Yields the simple statement at the high point, and those that called its function."""
        return (t for t in self.node.visit.outwards() if t.block and is_simple(t.statement))

    def making_visits(self) -> list[Visit]:
        """Returns `simple_visits`, and the statements that made the largest live arrays."""
        live = self.profile.live_at(self.node)
        makers = (self.maker(b).visit for b in live[:4] if b.size * b.copies * 8 > live[0].size)
        found = dict.fromkeys([*self.simple_visits(), *makers])
        return [visit for visit in found if visit.block and is_simple(visit.statement)]

    def under(self, visit: Visit) -> Iterator[Visit]:
        """Yields the visits that run inside one, and in the functions that it calls."""
        visits = self.profile.graph.visits
        later = map(visits.__getitem__, range(visit.number, len(visits)))
        return itertools.takewhile(lambda other: visit in other.outwards(), later)

    def reads(self, visit: Visit) -> frozenset[str]:
        """Returns the names that a statement reads, itself or in the functions that it calls."""
        if visit not in self._reads:
            visits = [visit, *self.under(visit)]
            names = set(reads(visit.statement))
            names.update(*(free_names(t.frame.tree) for t in visits if t.frame is not visit.frame))
            values, seen = [x for each in visits for x in each.values.values()], set[ast.AST]()
            for x in values:  # a lambda has no visits, and a branch may not have run
                function = function_of(x)
                if type(function) is Closure and function.tree not in seen:
                    seen.add(function.tree)
                    names |= (free := free_names(function.tree))
                    values += map(function.globals.get, free)
            self._reads[visit] = frozenset(names)
        return self._reads[visit]

    def look_up(self, visit: Visit) -> LookUp:
        """Returns a function that tells what a name stands for when a statement begins."""
        frame = visit.frame
        outer = ChainMap(*frame.outer, frame.globals)
        own = local_names(frame.tree)
        return lambda name: visit.before.get(name, None if name in own else outer.get(name))

    def is_unshared(self, visit: Visit, name: str, but: Container[ast.AST] = ()) -> bool:
        """Whether a statement, apart from the expressions `but`, keeps no alias of a variable."""
        since = OLDER if self.is_top_level(visit) else visit.frame.start
        if since != OLDER and name in reads(visit.statement) and self.notebook.defines_operators:
            return False  # in another call, one of them may get the array and keep it
        return is_unshared(name, visit.statement, self.look_up(visit), since, but)

    def mutated(self, visits: list[Visit]) -> set[str] | None:
        """Returns the variables that statements may change in place on any run, or None for any."""
        found, own = set[str](), local_names(visits[0].frame.tree) if visits else ()
        for visit in visits:
            calls = (node.func for node in walk(visit.statement) if isinstance(node, ast.Call))
            is_given = any(getattr(callee, "id", "") in own for callee in calls)
            if is_given or (names := mutated([visit.statement], self.look_up(visit))) is None:
                return None
            found |= names
        return found

    def room(self, visit: Visit) -> int:
        """Returns the number of columns that a new line has beside a statement."""
        return WIDTH - len(visit.text.indent(visit.statement))

    def is_pure(self, visits: list[Visit], *, may_draw: bool = False) -> bool:
        """Whether some statements change nothing that existed before them."""
        return all(is_pure(n, visits[0].start, may_draw=may_draw) for n in self.nodes(visits))

    def alias(self, visit: Visit, library: str, *, is_global: bool = False) -> str:
        """Returns a name for a library there, by preference one that the code around it uses."""
        frame = visit.frame
        local = local_names(frame.tree)
        names = {k: v for k, v in frame.globals.items() if is_global or k not in local}
        if not is_global:
            names |= {k: v for scope in frame.outer for k, v in scope.items() if k not in local}
            names |= visit.before
        found = [name for name, value in names.items() if value == Library(library)]
        used = reads(visit.text.scope(visit.statement))
        if not (found := found or ([] if is_global else self._attributes_for(visit, library))):
            raise BlockedError(f"{library} has no name there; import it")
        return min(found, key=lambda name: (name not in used, name not in local, len(name), name))

    def _attributes_for(self, visit: Visit, library: str) -> list[str]:
        """Returns each `self.xp` that a function reads a library from, and never assigns."""
        function, found = visit.frame.tree, set[str]()
        if not isinstance(function, FUNCTIONS):
            return []
        for name in parameters(function) - stores_in(function):
            if type(owner := visit.before.get(name)) is Object and not has_hooks(owner):
                found |= {
                    f"{name}.{k}" for k, v in owner.attributes.items() if v == Library(library)
                }
        uses = [node for node in walk(function) if isinstance(node, ast.Attribute)]
        assigned = {ast.unparse(use) for use in uses if not isinstance(use.ctx, ast.Load)}
        return sorted(found.intersection(map(ast.unparse, uses)) - assigned)

    def names(self, visit: Visit) -> Meanings:
        """Returns all that may assign the names which a statement sees, in any cell."""
        text = visit.text
        owners = [o for _, o, _ in text.around(visit.statement) if isinstance(o, FUNCTIONS)]
        others = self.notebook.other_trees(text.source) if text.source.cell is not None else []
        return Meanings([*owners, text.tree, *others])

    def hides(self, visit: Visit, name: str) -> bool:
        """Whether a builtin's name may stand for something else there."""
        frame = visit.frame
        scopes = (frame.globals, visit.before, local_names(frame.tree), *frame.outer)
        if any(name in scope for scope in scopes) or self.names(visit).assignments(name):
            return True
        return visit.text.source.cell is not None and self.notebook.replaces(name)

    def need_builtins(self, visit: Visit, *names: str) -> None:
        """Raises unless these builtins are sure to be Python's own there."""
        for name in names:
            if self.hides(visit, name):
                raise BlockedError(f"the new code needs Python's `{name}`, which may be redefined")

    def magnifier(
        self, nodes: list[Node], *, is_slight: bool = False, compared: tuple[ast.stmt, ...] = ()
    ) -> str:
        """Returns the code that can magnify a difference in how these steps round, if any."""
        key = (frozenset(node.tree for node in nodes), is_slight, compared)
        if key not in self._magnifiers:
            self._magnifiers[key] = downstream.magnifier(
                self.notebook, self.profile.graph, nodes, is_slight, compared
            )
            self.work += len(self.profile.graph.nodes) // 4
        return self._magnifiers[key]

    def would_show_through(self, visits: list[Visit], name: str) -> bool:
        """Whether a top-level name would keep another value if these statements did not set it."""
        own = {node for visit in visits for node in walk(visit.statement)}
        others = [node for node in self.names(visits[0]).assignments(name) if node not in own]
        if self.notebook.starts_afresh and visits[0].parent is None:
            return name in visits[0].before
        return self.is_top_level(visits[0]) and bool(others)

    def namer(self, visit: Visit, spare: Iterable[str] = ()) -> Callable[[str], str]:
        """Returns a function that takes some names, and gives the first that is unused there.

        The `spare` names count as unused.
        """
        scope, given = visit.text.scope(visit.statement), set[str]()
        taken = (mentions(scope) | local_names(scope)).difference(spare)
        if not isinstance(scope, FUNCTIONS):
            taken |= self.notebook.taken

        def name(wishes: str) -> str:
            given.add(chosen := unused(wishes, taken, given))
            return chosen

        return name

    def inputs_in_each_run(self, visits: list[Visit]) -> list[Inputs]:
        """Returns the arrays that statements meet here, and then in each cell that calls them.

        For those cells, all the arrays of their function count.
        """
        first, owner = visits[0], visits[0].text.scope(visits[0].statement)
        runs = (
            (node, start.start)
            for start in self.visits_of(first.statement)
            for node in self.nodes([start, *visits_below(start)][: len(visits)])
        )
        found = [_inputs(self.graph, runs)]
        if isinstance(owner, FUNCTIONS):
            for graph in self.notebook.callers.graphs(self.first, owner.name, first.text.source):
                own = (
                    n for n in graph.nodes if getattr(n.visit.frame.tree, "name", "") == owner.name
                )
                found.append(_inputs(graph, ((node, NEVER) for node in own)))
        return found

    def may_meet_empty(self, visits: list[Visit]) -> bool:
        """Whether statements may meet an empty array in the notebook as it stands.

        They may where data decides a length, or where one changes in a loop that we partly skip.
        """
        for graph, arrays, is_repeated in self.inputs_in_each_run(visits):
            unsure = unsteady.by_data(graph) | unsteady.in_length(graph)
            if any(not x.size or x.buffer in unsure for each in arrays for x in each):
                return True
            if is_repeated and _may_shrink(graph, arrays):
                return True
        return False

    def may_scribble(self, visit: Visit, name: str) -> bool:
        """Whether a variable may hold unfinished work while its statement runs.

        After a handled error, or an interrupt of a cell's loop, its last good value is wanted.
        """
        is_in_loop = any(isinstance(outer.statement, LOOPS) for outer in visit.outwards())
        if visit.is_guarded or (is_in_loop and self.is_top_level(visit) and name in visit.before):
            return False
        return not self.liveness(visit).is_captured(name, visit.statement)


def _inputs(graph: Graph, nodes: Iterable[tuple[Node, int]]) -> Inputs:
    """Each node comes with the time before which an array must be made, to count as an input."""
    found, is_repeated = defaultdict[object, list[Array]](list), False
    for node, start in nodes:
        is_repeated |= node.weight > 1 or any(
            isinstance(outer.statement, LOOPS) and outer.start < start
            for outer in node.visit.outwards()
        )
        for slot, x in enumerate(node.inputs):
            found[node.tree, slot] += [x] if x.buffer.born < start else []
    return Inputs(graph, list(filter(None, found.values())), is_repeated)


def _may_shrink(graph: Graph, arrays: list[list[Array]]) -> bool:
    """Whether a loop's turns differ in length, or a branch in one may give a shorter array."""
    if any(len({x.shape for x in each}) > 1 for each in arrays):
        return True
    aside = (visit for visit in graph.visits if visit.is_aside)
    return any(type(v.values.get(value_of(v.statement))) is not Plain for v in aside if _sets(v))


def _sets(visit: Visit) -> bool:
    targets = getattr(visit.statement, "targets", ())
    return not all(isinstance(target, ast.Subscript) for target in targets)
