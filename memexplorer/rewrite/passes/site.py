"""What a pass is given, and the questions that several passes ask."""

import ast
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ...core.operands import Library, Object
from ..code.emit import BlockedError, unused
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
from ..code.names import Names
from ..code.text import FUNCTIONS, LOOPS, WIDTH, assigned_name, is_simple, walk
from ..graph import OLDER, Array, Closure, Graph, Node, Turn, function_of
from ..interpret.escape import has_escaped
from ..interpret.machine import buffers_in
from ..interpret.mutation import LookUp, is_unshared, mutated
from ..model import downstream
from ..model.memory import Profile
from ..model.notebook import Notebook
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


@dataclass
class Site:
    profile: Profile
    node: Node  # the high point
    notebook: Notebook
    aim: Aim
    first: Graph  # of the code as it ran
    work: int = 0  # a measure of the time that passes have taken
    reasons: list[str] = field(default_factory=list)  # why changes could not be made
    _magnifiers: dict[object, str] = field(default_factory=dict)
    _reads: dict[Turn, frozenset[str]] = field(default_factory=dict)

    @contextmanager
    def trying(self) -> Iterator[None]:
        """Give the block up if its change cannot be made, and note why."""
        try:
            yield
        except BlockedError as error:
            self.reasons.append(str(error))

    def nodes(self, turns: list[Turn]) -> list[Node]:
        return self.profile.graph.nodes[turns[0].start : turns[-1].end]

    def liveness(self, turn: Turn) -> Liveness:
        return self.notebook.liveness(turn.text)

    def is_top_level(self, turn: Turn) -> bool:
        return turn.frame.locals is turn.frame.globals

    def simple_turns(self) -> Iterator[Turn]:
        """The statement at the high point, and those that called its function."""
        return (t for t in self.node.turn.outwards() if t.block and is_simple(t.statement))

    def making_turns(self) -> list[Turn]:
        """Those, and the statements that made the largest arrays which are live there."""
        nodes, live = self.profile.graph.nodes, self.profile.live_at(self.node)
        makers = (nodes[b.born].turn for b in live[:4] if b.size * b.copies * 8 > live[0].size)
        found = dict.fromkeys([*self.simple_turns(), *makers])
        return [turn for turn in found if turn.block and is_simple(turn.statement)]

    def under(self, turn: Turn) -> Iterator[Turn]:
        """The statements that run inside one, and in the functions that it calls."""
        turns = self.profile.graph.turns
        later = map(turns.__getitem__, range(turn.number, len(turns)))
        return itertools.takewhile(lambda other: turn in other.outwards(), later)

    def reads(self, turn: Turn) -> frozenset[str]:
        """The names that a statement reads, itself or in the functions that it calls."""
        if turn not in self._reads:
            turns = [turn, *self.under(turn)]
            names = set(reads(turn.statement))
            names.update(*(free_names(t.frame.tree) for t in turns if t.frame is not turn.frame))
            values, seen = [x for each in turns for x in each.values.values()], set[ast.AST]()
            for x in values:  # a lambda has no turns, and a branch may not have run
                function = function_of(x)
                if type(function) is Closure and function.tree not in seen:
                    seen.add(function.tree)
                    names |= (free := free_names(function.tree))
                    values += map(function.globals.get, free)
            self._reads[turn] = frozenset(names)
        return self._reads[turn]

    def look_up(self, turn: Turn) -> LookUp:
        """Gives what a name stands for when a statement begins."""
        frame = turn.frame
        outer = ChainMap(*frame.outer, frame.globals)
        own = local_names(frame.tree)
        return lambda name: turn.before.get(name, None if name in own else outer.get(name))

    def is_unshared(self, turn: Turn, name: str, but: Container[ast.AST] = ()) -> bool:
        since = OLDER if self.is_top_level(turn) else turn.frame.start
        if since != OLDER and name in reads(turn.statement) and self.notebook.defines_operators:
            return False  # in another call, one of them may get the array and keep it
        return is_unshared(name, turn.statement, self.look_up(turn), since, but)

    def mutated(self, turns: list[Turn]) -> set[str] | None:
        """The variables that statements may change in place on any run, or None for any."""
        found, own = set[str](), local_names(turns[0].frame.tree) if turns else ()
        for turn in turns:
            calls = (node.func for node in walk(turn.statement) if isinstance(node, ast.Call))
            is_given = any(getattr(callee, "id", "") in own for callee in calls)
            if is_given or (names := mutated([turn.statement], self.look_up(turn))) is None:
                return None
            found |= names
        return found

    def room(self, turn: Turn) -> int:
        """The columns that a line has there."""
        return WIDTH - len(turn.text.indent(turn.statement))

    def is_pure(self, turns: list[Turn], *, may_draw: bool = False) -> bool:
        return all(is_pure(n, turns[0].start, may_draw=may_draw) for n in self.nodes(turns))

    def alias(self, turn: Turn, library: str, *, is_global: bool = False) -> str:
        """A name for the library: by preference one that the code around it uses."""
        frame = turn.frame
        local = local_names(frame.tree)
        names = {k: v for k, v in frame.globals.items() if is_global or k not in local}
        if not is_global:
            names |= {k: v for scope in frame.outer for k, v in scope.items() if k not in local}
            names |= turn.before
        found = [name for name, value in names.items() if value == Library(library)]
        used = reads(turn.text.scope(turn.statement))
        if not found:
            raise BlockedError(f"{library} has no name there; import it")
        return min(found, key=lambda name: (name not in used, name not in local, len(name), name))

    def names(self, turn: Turn) -> Names:
        """All that may assign the names which a statement reads, here or in another cell."""
        text = turn.text
        owners = [o for _, o, _ in text.around(turn.statement) if isinstance(o, FUNCTIONS)]
        others = self.notebook.other_trees(text.source) if text.source.cell is not None else []
        return Names([*owners, text.tree, *others])

    def hides(self, turn: Turn, name: str) -> bool:
        """Whether a builtin's name may stand for something else there."""
        frame = turn.frame
        scopes = (frame.globals, turn.before, local_names(frame.tree), *frame.outer)
        if any(name in scope for scope in scopes) or self.names(turn).assignments(name):
            return True
        return turn.text.source.cell is not None and self.notebook.replaces(name)

    def need_builtins(self, turn: Turn, *names: str) -> None:
        for name in names:
            if self.hides(turn, name):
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

    def would_show_through(self, turns: list[Turn], name: str) -> bool:
        """Whether a top-level name would have another's value, if these statements gave it none."""
        own = {node for turn in turns for node in walk(turn.statement)}
        others = [node for node in self.names(turns[0]).assignments(name) if node not in own]
        if self.notebook.starts_afresh and turns[0].parent is None:
            return name in turns[0].before
        return self.is_top_level(turns[0]) and bool(others)

    def namer(self, turn: Turn) -> Callable[[str], str]:
        """A function that takes some names, and gives the first that is unused there."""
        scope, given = turn.text.scope(turn.statement), set[str]()
        spare = _leftovers(scope, turn.statement, self.liveness(turn))
        taken = (mentions(scope) | local_names(scope)) - spare
        if not isinstance(scope, FUNCTIONS):
            taken |= self.notebook.taken

        def name(wishes: str) -> str:
            given.add(chosen := unused(wishes, taken, given))
            return chosen

        return name

    def may_scribble(self, turn: Turn, name: str) -> bool:
        """Whether a variable may hold unfinished work while its statement runs.

        After a handled error, or an interrupt of a cell's loop, its last good value is wanted.
        """
        is_in_loop = any(isinstance(outer.statement, LOOPS) for outer in turn.outwards())
        if turn.is_guarded or (is_in_loop and self.is_top_level(turn) and name in turn.before):
            return False
        return not self.liveness(turn).is_captured(name, turn.statement)

    def is_private(self, turn: Turn, path: str, x: Array) -> bool:
        """Whether a variable is always an array that its own function or cell has made."""
        scope = turn.text.scope(turn.statement)
        if not x.buffer.is_new or x.buffer.born < turn.frame.start or not path.isidentifier():
            return False
        arguments = walk(scope.args) if isinstance(scope, FUNCTIONS) else ()
        if path in {node.arg for node in arguments if isinstance(node, ast.arg)}:
            return False
        makers = {
            t.statement
            for t in self.profile.graph.turns
            if t.frame is turn.frame and assigned_name(t.statement) == path and self.gives_new(t)
        }
        binders = (s for s in turn.text.home if is_simple(s) and path in writes(s))
        return all(
            s in makers or isinstance(s, ast.Delete | ast.AugAssign) or _clears(s)
            for s in binders
            if turn.text.scope(s) is scope
        ) and bool(makers)

    def gives_new(self, turn: Turn, tree: ast.AST | None = None) -> bool:
        """Whether an expression, or an assignment's value, is new memory whatever the inputs."""
        x = turn.values.get(tree or getattr(turn.statement, "value", turn.statement))
        if type(x) is not Array or not (x.is_temporary and x.buffer.is_new):
            return False
        steps = self.nodes([turn])
        # A function of the user's may give its argument back, on another path or once redefined.
        if x.node and (_may_be_a_view(x.node) or not (x.node.turn is turn or x.node.is_fused)):
            return False
        return x.buffer.born >= turn.start and is_straight(steps)

    def is_given_new(self, turn: Turn, call: ast.AST) -> bool:
        """Whether a user's function, as it now stands, always gives an array that it made."""
        x = turn.values.get(call)
        if not isinstance(call, ast.Call) or type(x) is not Array or not x.is_temporary:
            return False
        start, end = turn.times[call]
        own = (t for t in self.under(turn) if t.parent is turn and start <= t.start <= t.end <= end)
        last = next((t for t in own if t.values.get(getattr(t.statement, "value", t)) is x), None)
        if last is None or not is_straight(self.profile.graph.nodes[start:end]):
            return False
        name = getattr(last.statement.value, "id", "")  # type: ignore[attr-defined]
        if not name:
            return self.gives_new(last)
        earlier = last.block[: last.block.index(last)]
        is_alone = not self.liveness(last).is_captured(name, last.statement)
        is_alone &= last.parent is turn and all(self.is_unshared(each, name) for each in earlier)
        return is_alone and self.is_private(last, name, x)

    def owns(self, turn: Turn, name: str) -> bool:
        """Whether nothing but this variable can refer to its array, on this run or any other."""
        x = turn.before.get(name)
        if type(x) is not Array or not x.is_dense or has_escaped(x.buffer, turn.end):
            return False
        holders = {
            (h.name, h.frame) for h in x.buffer.holds if h.start < turn.end and h.end >= turn.start
        }
        return holders <= {(name, turn.frame)} and (
            self._was_made_here(turn, name, x) or self._is_carried(turn, name, x)
        )

    def _is_carried(self, turn: Turn, name: str, x: Array) -> bool:
        """Whether a function's loop carries a variable round, and never shares its arrays."""
        loops = [t for t in turn.outwards() if t.frame is turn.frame and t.inner]
        if self.is_top_level(turn) or not loops or not self.is_private(turn, name, x):
            return False
        if self.liveness(turn).is_captured(name, turn.statement):
            return False
        scope, end = turn.text.scope(turn.statement), loops[-1].end
        turns = [t for t in self.profile.graph.turns if t.frame is turn.frame and t.start < end]
        uses = {n for n in walk(scope) if isinstance(n, ast.Name) and n.id == name}
        uses = {n for n in uses if n.lineno <= (loops[-1].statement.end_lineno or 0)}
        for other in (t for t in turns if name in mentions(t.statement)):
            statement: Any = other.statement
            is_plain, test = is_simple(statement), getattr(statement, "test", None)
            if is_plain or test in other.times:
                uses -= {*other.values, *getattr(statement, "targets", ())}
            nodes = self.profile.graph.nodes[slice(*other.times.get(test, (0, 0)))]
            nodes = [n for n in nodes if n.op != "branch" or n.turn is not other]
            others = buffers_in([value for key, value in other.after.items() if key != name])
            for y in filter(None, (other.before.get(name), other.after.get(name))):
                if type(y) is not Array or has_escaped(y.buffer, end) or y.buffer in others:
                    return False
                if _may_share(self.nodes([other]) if is_plain else nodes, y):
                    return False
            if is_plain and not self.is_unshared(other, name):
                return False
        return not uses

    def _was_made_here(self, turn: Turn, name: str, x: Array) -> bool:
        """Whether the block made a variable's array, and since then has at most renamed it."""
        earlier = turn.block[: turn.block.index(turn)]
        maker = next((t for t in reversed(earlier) if assigned_name(t.statement) == name), None)
        if maker is None or self.liveness(turn).is_captured(name, turn.statement):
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
    for call in (tree for tree in load.turn.values if isinstance(tree, ast.Call)):
        callee = load.turn.values.get(call.func)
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
        scope = node.turn.text.scope(node.turn.statement)
        makers = [s for s in node.turn.text.home if assigned_name(s) == index.id]
        is_given = isinstance(scope, FUNCTIONS) and index.id in parameters(scope)
        if is_given or len(Names([scope]).assignments(index.id)) != 1 or len(makers) != 1:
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
    may_raise |= len({node.turn for node in nodes}) > 1  # a function may have other purposes
    return not may_raise and is_straight(nodes) and all(is_pure(node, since) for node in nodes)


def is_straight(nodes: list[Node]) -> bool:
    """Whether these very steps run for any input: nothing branches, or calls what it is given."""
    return all(node.op != "branch" and node.is_direct for node in nodes)


def operands(turn: Turn, tree: Any) -> list[ast.expr]:
    """The arguments of an elementwise step, however it is spelt; of another call, the first."""
    if not isinstance(tree, ast.Call):
        return [part for part in ast.iter_child_nodes(tree) if isinstance(part, ast.expr)]
    given = arguments(turn, tree)
    return given if turn.nodes[tree].op in ELEMENTWISE - {"astype"} else given[:1]


def arguments(turn: Turn, call: ast.Call) -> list[ast.expr]:
    """The positional ones, after the array whose method it is, if it is one."""
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    return [owner, *call.args] if owner and type(turn.values[owner]) is Array else call.args


def with_inner(turn: Turn) -> Iterator[Turn]:
    yield turn
    for inner in turn.inner:
        yield from with_inner(inner)


def price_of_overwriting(site: Site, turn: Turn, name: str) -> str:
    """Nothing, for an array that is ours. It raises if something else has the array even now."""
    if site.owns(turn, name):
        return ""
    runs = (t for t in site.profile.graph.turns if t.statement is turn.statement)
    for run in (run for run in runs if type(run.before.get(name)) is Array):
        buffer = run.before[name].buffer
        holders = {h.name for h in buffer.holds if h.start < run.end and h.end >= run.start}
        if has_escaped(buffer, run.end) or holders - {name} or not site.is_top_level(turn):
            raise BlockedError
    return f"Nothing else refers to the array `{name}`, since it is overwritten."
