"""What a pass is given, and the questions that several passes ask."""

import ast
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...core.operands import Library, Object
from ..code.emit import BlockedError, TooSlowError, unused
from ..code.liveness import (
    Liveness,
    free_names,
    local_names,
    mentions,
    parameters,
    reads,
    stores_in,
    writes,
)
from ..code.names import Meanings
from ..code.text import FUNCTIONS, LOOPS, WIDTH, assigned_name, is_simple, walk
from ..graph import OLDER, Array, Closure, Graph, Node, Visit, function_of
from ..interpret.escape import has_escaped
from ..interpret.machine import buffers_in
from ..interpret.mutation import LookUp, is_unshared, mutated
from ..model import downstream
from ..model.memory import Profile
from ..model.notebook import Notebook
from ..model.prices import Loss, Prices
from ..ops.table import ELEMENTWISE, ROWS


@dataclass
class Aim:
    """What the search wants of a change."""

    budget: int | None  # the peak to reach
    tile_bytes: int  # without a budget: what the tiles of a loop may take
    spare_seconds: float  # what the changes may still add to the time
    caution: dict[int, int] = field(default_factory=dict)  # the fewest rows for a tile, by length
    grace: float = 0  # the seconds that a few tiles may add in any case

    def blocks(self, size: int, library: str) -> int:
        """For a call that needs so many bytes. A GPU waits for each, so there they are few."""
        count = max(math.ceil(size / self.tile_bytes), 4)
        return min(count, 16) if library == "cupy" and not self.budget else count


class Refusal(NamedTuple):
    """Why a pass made no change at a high point."""

    words: str
    is_slow: bool = False  # the change is possible, but takes too long
    is_our_fault: bool = False  # the pass crashed


@dataclass
class Site:
    profile: Profile
    node: Node  # the high point
    notebook: Notebook
    aim: Aim
    first: Graph  # of the code as it ran
    work: int = 0  # a measure of the time that passes have taken
    refusals: list[Refusal] = field(default_factory=list)
    _magnifiers: dict[object, str] = field(default_factory=dict)
    _reads: dict[Visit, frozenset[str]] = field(default_factory=dict)

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Give the block up if its change cannot be made, and note why."""
        try:
            yield
        except BlockedError as error:
            self.refuse(error)

    def refuse(self, error: BlockedError) -> None:
        """Notes why a change could not be made."""
        self.refusals.append(Refusal(str(error), is_slow=isinstance(error, TooSlowError)))

    def nodes(self, visits: list[Visit]) -> list[Node]:
        return self.profile.graph.nodes[visits[0].start : visits[-1].end]

    def liveness(self, visit: Visit) -> Liveness:
        return self.notebook.liveness(visit.text)

    def is_top_level(self, visit: Visit) -> bool:
        return visit.frame.locals is visit.frame.globals

    def simple_visits(self) -> Iterator[Visit]:
        """The statement at the high point, and those that called its function."""
        return (t for t in self.node.visit.outwards() if t.block and is_simple(t.statement))

    def making_visits(self) -> list[Visit]:
        """Those, and the statements that made the largest arrays which are live there."""
        nodes, live = self.profile.graph.nodes, self.profile.live_at(self.node)
        makers = (nodes[b.born].visit for b in live[:4] if b.size * b.copies * 8 > live[0].size)
        found = dict.fromkeys([*self.simple_visits(), *makers])
        return [visit for visit in found if visit.block and is_simple(visit.statement)]

    def under(self, visit: Visit) -> Iterator[Visit]:
        """The statements that run inside one, and in the functions that it calls."""
        visits = self.profile.graph.visits
        later = map(visits.__getitem__, range(visit.number, len(visits)))
        return itertools.takewhile(lambda other: visit in other.outwards(), later)

    def reads(self, visit: Visit) -> frozenset[str]:
        """The names that a statement reads, itself or in the functions that it calls."""
        if visit not in self._reads:
            visits = [visit, *self.under(visit)]
            names = set(reads(visit.statement))
            names.update(*(free_names(t.frame.tree) for t in visits if t.frame is not visit.frame))
            values, seen = [x for each in visits for x in each.values.values()], set[ast.AST]()
            for x in values:  # a lambda has no turns, and a branch may not have run
                function = function_of(x)
                if type(function) is Closure and function.tree not in seen:
                    seen.add(function.tree)
                    names |= (free := free_names(function.tree))
                    values += map(function.globals.get, free)
            self._reads[visit] = frozenset(names)
        return self._reads[visit]

    def look_up(self, visit: Visit) -> LookUp:
        """Gives what a name stands for when a statement begins."""
        frame = visit.frame
        outer = ChainMap(*frame.outer, frame.globals)
        own = local_names(frame.tree)
        return lambda name: visit.before.get(name, None if name in own else outer.get(name))

    def is_unshared(self, visit: Visit, name: str, but: Container[ast.AST] = ()) -> bool:
        since = OLDER if self.is_top_level(visit) else visit.frame.start
        if since != OLDER and name in reads(visit.statement) and self.notebook.defines_operators:
            return False  # in another call, one of them may get the array and keep it
        return is_unshared(name, visit.statement, self.look_up(visit), since, but)

    def mutated(self, visits: list[Visit]) -> set[str] | None:
        """The variables that statements may change in place on any run, or None for any."""
        found, own = set[str](), local_names(visits[0].frame.tree) if visits else ()
        for visit in visits:
            calls = (node.func for node in walk(visit.statement) if isinstance(node, ast.Call))
            is_given = any(getattr(callee, "id", "") in own for callee in calls)
            if is_given or (names := mutated([visit.statement], self.look_up(visit))) is None:
                return None
            found |= names
        return found

    def room(self, visit: Visit) -> int:
        """The columns that a line has there."""
        return WIDTH - len(visit.text.indent(visit.statement))

    def is_pure(self, visits: list[Visit], *, may_draw: bool = False) -> bool:
        return all(is_pure(n, visits[0].start, may_draw=may_draw) for n in self.nodes(visits))

    def alias(self, visit: Visit, library: str, *, is_global: bool = False) -> str:
        """A name for the library: by preference one that the code around it uses."""
        frame = visit.frame
        local = local_names(frame.tree)
        names = {k: v for k, v in frame.globals.items() if is_global or k not in local}
        if not is_global:
            names |= {k: v for scope in frame.outer for k, v in scope.items() if k not in local}
            names |= visit.before
        found = [name for name, value in names.items() if value == Library(library)]
        used = reads(visit.text.scope(visit.statement))
        if not found:
            raise BlockedError(f"{library} has no name there; import it")
        return min(found, key=lambda name: (name not in used, name not in local, len(name), name))

    def names(self, visit: Visit) -> Meanings:
        """All that may assign the names which a statement reads, here or in another cell."""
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
        for name in names:
            if self.hides(visit, name):
                raise BlockedError(f"`{name}` is not Python's own there")

    def magnifier(self, nodes: list[Node], *, is_slight: bool = False) -> str:
        """The code that can magnify a difference in how these steps round, if there is any."""
        key = (frozenset(node.tree for node in nodes), is_slight)
        if key not in self._magnifiers:
            self._magnifiers[key] = downstream.magnifier(
                self.notebook, self.profile.graph, nodes, is_slight
            )
            self.work += len(self.profile.graph.nodes) // 4
        return self._magnifiers[key]

    def would_show_through(self, visits: list[Visit], name: str) -> bool:
        """Whether a top-level name would have another's value, if these statements gave it none."""
        own = {node for visit in visits for node in walk(visit.statement)}
        others = [node for node in self.names(visits[0]).assignments(name) if node not in own]
        if self.notebook.starts_afresh and visits[0].parent is None:
            return name in visits[0].before
        return self.is_top_level(visits[0]) and bool(others)

    def namer(self, visit: Visit) -> Callable[[str], str]:
        """A function that takes some names, and gives the first that is unused there."""
        scope, given = visit.text.scope(visit.statement), set[str]()
        spare = _leftovers(scope, visit.statement, self.liveness(visit))
        taken = (mentions(scope) | local_names(scope)) - spare
        if not isinstance(scope, FUNCTIONS):
            taken |= self.notebook.taken

        def name(wishes: str) -> str:
            given.add(chosen := unused(wishes, taken, given))
            return chosen

        return name

    def may_scribble(self, visit: Visit, name: str) -> bool:
        """Whether a variable may hold unfinished work while its statement runs.

        After a handled error, or an interrupt of a cell's loop, its last good value is wanted.
        """
        is_in_loop = any(isinstance(outer.statement, LOOPS) for outer in visit.outwards())
        if visit.is_guarded or (is_in_loop and self.is_top_level(visit) and name in visit.before):
            return False
        return not self.liveness(visit).is_captured(name, visit.statement)

    def is_private(self, visit: Visit, path: str, x: Array) -> bool:
        """Whether a variable is always an array that its own function or cell has made."""
        scope = visit.text.scope(visit.statement)
        if not x.buffer.is_new or x.buffer.born < visit.frame.start or not path.isidentifier():
            return False
        arguments = walk(scope.args) if isinstance(scope, FUNCTIONS) else ()
        if path in {node.arg for node in arguments if isinstance(node, ast.arg)}:
            return False
        makers = {
            t.statement
            for t in self.profile.graph.visits
            if t.frame is visit.frame and assigned_name(t.statement) == path and self.gives_new(t)
        }
        binders = (s for s in visit.text.home if is_simple(s) and path in writes(s))
        return all(
            s in makers or isinstance(s, ast.Delete | ast.AugAssign) or _clears(s)
            for s in binders
            if visit.text.scope(s) is scope
        ) and bool(makers)

    def gives_new(self, visit: Visit, tree: ast.AST | None = None) -> bool:
        """Whether an expression, or an assignment's value, is new memory whatever the inputs."""
        x = visit.values.get(tree or getattr(visit.statement, "value", visit.statement))
        if type(x) is not Array or not (x.is_temporary and x.buffer.is_new):
            return False
        steps = self.nodes([visit])
        # A function of the user's may give its argument back, on another path or once redefined.
        if x.node and (_may_be_a_view(x.node) or not (x.node.visit is visit or x.node.is_fused)):
            return False
        return x.buffer.born >= visit.start and is_straight(steps)

    def is_given_new(self, visit: Visit, call: ast.AST) -> bool:
        """Whether a user's function, as it now stands, always gives an array that it made."""
        x = visit.values.get(call)
        if not isinstance(call, ast.Call) or type(x) is not Array or not x.is_temporary:
            return False
        start, end = visit.times[call]
        own = (
            t for t in self.under(visit) if t.parent is visit and start <= t.start <= t.end <= end
        )
        last = next((t for t in own if t.values.get(getattr(t.statement, "value", t)) is x), None)
        if last is None or not is_straight(self.profile.graph.nodes[start:end]):
            return False
        name = getattr(last.statement.value, "id", "")  # type: ignore[attr-defined]
        if not name:
            return self.gives_new(last)
        earlier = last.block[: last.block.index(last)]
        is_alone = not self.liveness(last).is_captured(name, last.statement)
        is_alone &= last.parent is visit and all(self.is_unshared(each, name) for each in earlier)
        return is_alone and self.is_private(last, name, x)

    def owns(self, visit: Visit, name: str) -> bool:
        """Whether nothing but this variable can refer to its array, on this run or any other."""
        x = visit.before.get(name)
        if type(x) is not Array or not x.is_dense or has_escaped(x.buffer, visit.end):
            return False
        holders = {
            (h.name, h.frame)
            for h in x.buffer.holds
            if h.start < visit.end and h.end >= visit.start
        }
        return holders <= {(name, visit.frame)} and (
            self._was_made_here(visit, name, x) or self._is_carried(visit, name, x)
        )

    def _is_carried(self, visit: Visit, name: str, x: Array) -> bool:
        """Whether a function's loop carries a variable round, and never shares its arrays."""
        loops = [t for t in visit.outwards() if t.frame is visit.frame and t.inner]
        if self.is_top_level(visit) or not loops or not self.is_private(visit, name, x):
            return False
        if self.liveness(visit).is_captured(name, visit.statement):
            return False
        scope, end = visit.text.scope(visit.statement), loops[-1].end
        visits = [t for t in self.profile.graph.visits if t.frame is visit.frame and t.start < end]
        uses = {n for n in walk(scope) if isinstance(n, ast.Name) and n.id == name}
        uses = {n for n in uses if n.lineno <= (loops[-1].statement.end_lineno or 0)}
        for other in (t for t in visits if name in mentions(t.statement)):
            statement: Any = other.statement
            is_plain, test = is_simple(statement), getattr(statement, "test", None)
            if is_plain or test in other.times:
                uses -= {*other.values, *getattr(statement, "targets", ())}
            nodes = self.profile.graph.nodes[slice(*other.times.get(test, (0, 0)))]
            nodes = [n for n in nodes if n.op != "branch" or n.visit is not other]
            others = buffers_in([value for key, value in other.after.items() if key != name])
            for y in filter(None, (other.before.get(name), other.after.get(name))):
                if type(y) is not Array or has_escaped(y.buffer, end) or y.buffer in others:
                    return False
                if _may_share(self.nodes([other]) if is_plain else nodes, y):
                    return False
            if is_plain and not self.is_unshared(other, name):
                return False
        return not uses

    def _was_made_here(self, visit: Visit, name: str, x: Array) -> bool:
        """Whether the block made a variable's array, and since then has at most renamed it."""
        earlier = visit.block[: visit.block.index(visit)]
        maker = next((t for t in reversed(earlier) if assigned_name(t.statement) == name), None)
        if maker is None or self.liveness(visit).is_captured(name, visit.statement):
            return False
        since = earlier[earlier.index(maker) + 1 :]
        if any(name in stores_in(t.statement) for t in since):
            return False
        users = (t for t in since if name in mentions(t.statement))
        if any(not is_simple(t.statement) or _may_share(self.nodes([t]), x) for t in users):
            return False
        if not all(self.is_unshared(t, name) for t in since):
            return False
        match maker.statement, [t.statement for t in since[:1]]:
            case ast.Assign(value=ast.Name(old)), [ast.Delete([ast.Name(gone)])] if old == gone:
                return self._was_made_here(maker, old, x)
        return self.gives_new(maker)


def _may_share(nodes: list[Node], x: Array) -> bool:
    """Whether these steps could, for other inputs, make an alias of an array."""
    steps = [n for n in nodes if any(i.buffer is x.buffer for i in n.inputs)]
    if any(node.op == "load" and _is_handed_over(node) for node in steps):
        return True
    return not is_straight(nodes) or any(
        (n.op in ROWS and ROWS[n.op].may_alias) or _may_be_a_view(n) for n in steps
    )


def _is_handed_over(load: Node) -> bool:
    """Whether a variable is an argument of a user's function, which another definition may keep."""
    for call in (tree for tree in load.visit.values if isinstance(tree, ast.Call)):
        callee = load.visit.values.get(call.func)
        function = function_of(callee)
        is_theirs = type(function) is Object or (
            type(function) is Closure and not function.is_fused
        )
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        if is_theirs and any(load.tree in (tree, *getattr(tree, "elts", ())) for tree in given):
            return True
    return False


def _may_be_a_view(node: Node) -> bool:
    """An element is a row where there are more axes, and an index may be a slice or a number."""
    if node.op == "view":
        return not node.outputs[0].ndim
    return node.op == "gather" or (node.op == "select" and not _is_a_mask(node))


def _is_a_mask(node: Node) -> bool:
    """Whether a selection's index is a comparison there, or a variable that only one assigns."""
    index: Any = getattr(node.tree, "slice", None)
    if isinstance(index, ast.Name):
        scope = node.visit.text.scope(node.visit.statement)
        makers = [s for s in node.visit.text.home if assigned_name(s) == index.id]
        is_given = isinstance(scope, FUNCTIONS) and index.id in parameters(scope)
        if is_given or len(Meanings([scope]).assignments(index.id)) != 1 or len(makers) != 1:
            return False
        index = makers[0].value  # type: ignore[attr-defined]
    return isinstance(index, ast.Compare | ast.BinOp | ast.UnaryOp)


def _clears(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)


def _leftovers(scope: ast.AST, statement: ast.stmt, liveness: Liveness) -> set[str]:
    """The counters of other tile loops here, which a new loop beside them may use again."""
    names: set[str] = set()
    for loop in (n for n in walk(scope) if isinstance(n, ast.For) and statement not in walk(n)):
        match loop.body[0]:
            case ast.Assign([ast.Name(rows)], ast.Call(ast.Name("slice"))):
                names |= {rows, *writes(loop.target)}
    return {
        n for n in names if n not in mentions(statement) and not liveness.read_after(n, statement)
    }


def is_pure(node: Node, since: int, *, may_draw: bool = False) -> bool:
    """Whether it changes nothing that is older than a time, and could be run again."""
    if node.writes and node.writes.buffer.born < since:
        return False
    is_random = node.op in ROWS and ROWS[node.op].is_random
    return node.reaches >= since and (may_draw or not is_random)


def is_idle(nodes: list[Node], since: int) -> bool:
    """Whether steps can be left out if their result is unread. A factorisation may be a test."""
    may_raise = any(node.op.startswith("linalg.") or node.op == "gather" for node in nodes)
    may_raise |= len({node.visit for node in nodes}) > 1  # a function may have other purposes
    return not may_raise and is_straight(nodes) and all(is_pure(node, since) for node in nodes)


def is_straight(nodes: list[Node]) -> bool:
    """Whether these very steps run for any input: nothing branches, or calls what it is given."""
    return all(node.op != "branch" and node.is_direct for node in nodes)


def operands(visit: Visit, tree: Any) -> list[ast.expr]:
    """The arguments of an elementwise step, however it is spelt; of another call, the first."""
    if not isinstance(tree, ast.Call):
        return [part for part in ast.iter_child_nodes(tree) if isinstance(part, ast.expr)]
    given = arguments(visit, tree)
    return given if visit.nodes[tree].op in ELEMENTWISE - {"astype"} else given[:1]


def arguments(visit: Visit, call: ast.Call) -> list[ast.expr]:
    """The positional ones, after the array whose method it is, if it is one."""
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    return [owner, *call.args] if owner and type(visit.values[owner]) is Array else call.args


def with_inner(visit: Visit) -> Iterator[Visit]:
    yield visit
    for inner in visit.inner:
        yield from with_inner(inner)


def price_of_overwriting(site: Site, visit: Visit, name: str) -> Prices:
    """Nothing, for an array that is ours. It raises if something else has the array even now."""
    if site.owns(visit, name):
        return ()
    runs = (t for t in site.profile.graph.visits if t.statement is visit.statement)
    for run in (run for run in runs if type(run.before.get(name)) is Array):
        buffer = run.before[name].buffer
        holders = {h.name for h in buffer.holds if h.start < run.end and h.end >= run.start}
        if has_escaped(buffer, run.end) or holders - {name} or not site.is_top_level(visit):
            raise BlockedError
    return (Loss.OVERWRITTEN.of(name),)
