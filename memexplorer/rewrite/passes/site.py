"""What a pass is given, and the questions that several passes ask."""

import ast
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...core.operands import Library
from ..emit import WIDTH, BlockedError, Change, piece, unused
from ..graph import Array, Node, Plain, Turn
from ..liveness import Liveness, local_names, mentions, reads, writes
from ..memory import Profile
from ..notebook import Notebook
from ..ops.table import ROWS
from ..text import FUNCTIONS, assigned_name, is_path, is_simple, walk

_MISFITS = ("ValueError", "TypeError", "IndexError", "LookupError")


@dataclass
class Aim:
    """What the search wants of a change."""

    budget: int | None  # the peak to reach
    tile_bytes: int  # without a budget: what the tiles of a loop may take
    spare_seconds: float  # what the changes may still add to the time
    caution: dict[str, int] = field(default_factory=dict)  # the fewest rows for a tile of some code


@dataclass
class Site:
    profile: Profile
    node: Node  # the high point
    notebook: Notebook
    aim: Aim
    work: int = 0  # a measure of the time that passes have taken
    reasons: list[str] = field(default_factory=list)  # why changes could not be made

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
        makers = (nodes[b.born].turn for b in live[:4] if b.size * 8 > live[0].size)
        found = dict.fromkeys([*self.simple_turns(), *makers])
        return [turn for turn in found if turn.block and is_simple(turn.statement)]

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

    def need_builtins(self, turn: Turn, *names: str) -> None:
        for name in names:
            in_scope = name in turn.frame.globals or name in local_names(turn.frame.tree)
            if in_scope or name in turn.before:
                raise BlockedError(f"`{name}` is not Python's own there")

    def namer(self, turn: Turn) -> Any:
        """A function that gives out unused variable names, by preference those that it is given."""
        scope, given = turn.text.scope(turn.statement), set[str]()
        taken = mentions(scope) - _leftovers(scope, turn.statement, self.liveness(turn))
        if isinstance(scope, FUNCTIONS):
            taken = taken | local_names(scope) - _leftovers(
                scope, turn.statement, self.liveness(turn)
            )
        else:
            taken = taken | self.notebook.taken

        def name(wishes: str) -> str:
            given.add(chosen := unused(wishes, taken, given))
            return chosen

        return name

    def is_private(self, turn: Turn, path: str, x: Array) -> bool:
        """Whether a variable is always an array that its own function or cell has made."""
        scope = turn.text.scope(turn.statement)
        if not x.buffer.is_new or x.buffer.born < turn.frame.start or not path.isidentifier():
            return False
        if path in {n.arg for n in walk(scope) if isinstance(n, ast.arg)} and isinstance(
            scope, FUNCTIONS
        ):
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
        return x.buffer.born >= turn.start and all(n.op != "branch" and n.is_direct for n in steps)

    def owns(self, turn: Turn, name: str) -> bool:
        """Whether nothing but this variable can refer to its array, on this run or any other."""
        x, earlier = turn.before.get(name), turn.block[: turn.block.index(turn)]
        maker = next((t for t in reversed(earlier) if assigned_name(t.statement) == name), None)
        if (
            type(x) is not Array
            or maker is None
            or not x.is_contiguous
            or x.buffer.escapes <= turn.end
        ):
            return False
        if not self.gives_new(maker) or self.liveness(turn).is_captured(name, turn.statement):
            return False
        between = [t for t in earlier[earlier.index(maker) + 1 :] if name in mentions(t.statement)]
        for other in between:
            steps = [n for n in self.nodes([other]) if any(i.buffer is x.buffer for i in n.inputs)]
            if not is_simple(other.statement) or any(n.op == "branch" for n in self.nodes([other])):
                return False
            if any(n.op in ROWS and ROWS[n.op].may_alias for n in steps):
                return False
        holders = {
            (h.name, h.frame) for h in x.buffer.holds if h.start < turn.end and h.end >= turn.start
        }
        return holders <= {(name, turn.frame)}


def _clears(statement: ast.stmt) -> bool:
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


def inputs_of(turns: list[Turn], within: Iterable[ast.AST] | None = None) -> dict[str, Any]:
    """The arrays and numbers that some statements take from variables that were set before them."""
    found: dict[str, Any] = {}
    written: set[str] = set()
    wanted = None if within is None else {node for tree in within for node in walk(tree)}
    for turn in turns:
        for each in _with_inner(turn):
            inner = {n for t in each.values if hasattr(t, "generators") for n in writes(t)}
            for tree, value in each.values.items():
                node = each.nodes.get(tree)
                is_read = type(value) is Plain or (
                    type(value) is Array and node and node.op == "load"
                )
                is_variable = is_read and is_path(tree) and (wanted is None or tree in wanted)
                if (
                    is_variable
                    and not mentions(tree) & (written | inner)
                    and not _is_derived(each, tree)
                ):
                    found.setdefault(piece(turn.text, tree), value)  # type: ignore[arg-type]
            if is_simple(each.statement) and not isinstance(each.statement, ast.AugAssign):
                written |= writes(each.statement)
            elif isinstance(each.statement, ast.For):
                written |= writes(each.statement.target)
    return found


def _is_derived(turn: Turn, tree: ast.AST) -> bool:
    """Whether it is `np.pi`, `x.shape[0]` or the like, which is no variable of its own."""
    while isinstance(tree, ast.Attribute | ast.Subscript):
        if type(turn.values.get(tree := tree.value)) in (Array, Library, Plain):
            return True
    return False


def _with_inner(turn: Turn) -> Iterator[Turn]:
    yield turn
    for inner in turn.inner:
        yield from _with_inner(inner)


def arrays_in(inputs: dict[str, Any]) -> dict[str, Array]:
    return {path: x for path, x in inputs.items() if type(x) is Array and x.ndim}


def plain_types(site: Site, turn: Turn, inputs: dict[str, Any]) -> list[str]:
    """A Series or a masked array passes for one of NumPy's. CuPy refuses both by itself."""
    arrays = {path: x for path, x in arrays_in(inputs).items() if x.library == "numpy"}
    if arrays:
        site.need_builtins(turn, "type")
    return [f"type({path}) is {site.alias(turn, 'numpy')}.ndarray" for path in arrays]


def ranks(inputs: dict[str, Any]) -> list[str]:
    return [f"{path}.ndim == {x.ndim}" for path, x in arrays_in(inputs).items()]


def dtypes(site: Site, turn: Turn, inputs: dict[str, Any], *, by_kind: bool = False) -> list[str]:
    """With `by_kind`, any float may stand for another. A NumPy scalar would widen a narrow one."""
    arrays = arrays_in(inputs)
    found = [
        f'{path}.dtype.kind == "{x.dtype.kind}"'
        if by_kind and x.dtype.kind in "fc"
        else f'{path}.dtype == "{x.dtype}"'
        for path, x in arrays.items()
    ]
    numbers = [
        p for p, x in inputs.items() if type(x) is Plain and isinstance(x.value, int | float)
    ]
    narrow = [path for path, x in arrays.items() if x.dtype.name in ("float32", "complex64")]
    weak = [path for path in numbers if type(inputs[path].value) is float]
    if narrow and weak:
        xp = site.alias(turn, arrays[narrow[0]].library)
        found.append(f"{xp}.result_type({', '.join([narrow[0], *weak])}) == {narrow[0]}.dtype")
    return found


def apart(site: Site, turn: Turn, written: dict[str, Array], read: dict[str, Array]) -> list[str]:
    """That no array which is written shares memory with another."""
    private = functools.cache(lambda path: site.is_private(turn, path, (written | read)[path]))
    pairs = {
        (*sorted([path, other], key=lambda p: (p not in written or len(read) < 3, p)), x.library)
        for path, x in written.items()
        for other, y in read.items()
        if other != path and x.library == y.library and not (private(path) or private(other))
    }
    return [
        f"not {site.alias(turn, lib)}.may_share_memory({a}, {b})" for a, b, lib in sorted(pairs)
    ]


def price_of_overwriting(site: Site, turn: Turn, name: str) -> str:
    """Nothing, for an array that is ours. It raises if something else has the array even now."""
    if site.owns(turn, name):
        return ""
    buffer = turn.before[name].buffer
    holders = {h.name for h in buffer.holds if h.start < turn.end and h.end >= turn.start}
    if buffer.escapes <= turn.end or holders != {name} or not site.is_top_level(turn):
        raise BlockedError
    return f"Nothing else refers to the array `{name}`, since it is overwritten."


def against_handlers(site: Site, change: Change) -> None:
    """Where errors are caught, new code must not fail by itself on other arrays: only by its `assert`."""
    statements = set(change.statements)
    turns = [turn for turn in site.profile.graph.turns if turn.statement in statements]
    if not (change.computes or change.guards):
        return
    if any(turn.is_hushed for turn in turns):
        raise BlockedError("an error there is caught, so a rewrite could not fail aloud")
    if any(not turn.handled.isdisjoint(_MISFITS) for turn in turns):
        first, inputs = change.turns[0], inputs_of(change.turns)
        shapes = [f"{path}.shape == {x.shape}" for path, x in arrays_in(inputs).items()]
        change.guards = [
            *plain_types(site, first, inputs),
            *dtypes(site, first, inputs),
            *shapes,
            *change.guards,
        ]
