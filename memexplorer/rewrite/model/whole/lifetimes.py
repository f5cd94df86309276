"""Where each top-level array could be let go of, and the fewest of those places that will do."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from ...code.liveness import (
    declared,
    deferred_reads,
    free_names,
    mentions,
    stores,
    taken_by,
    updates,
    writes,
)
from ...code.names import Meanings
from ...code.reflection import QUOTED, quoted, reflected
from ...code.text import FUNCTIONS, Text, base_of, walk
from ...graph import NEVER, Array, Buffer, Graph, Hold, Visit, top_visits
from ...interpret import escape
from ...interpret.machine import buffers_in
from ..memory import Profile
from .joined import cells_of, is_shown, starts

_LASTING = (ast.Lambda, ast.GeneratorExp, ast.Yield, ast.YieldFrom, ast.ClassDef, *FUNCTIONS)
LAZY = (ast.comprehension, ast.Lambda, ast.IfExp, ast.BoolOp, ast.NamedExpr)
OUTPUTS = re.compile(r"_{1,3}|_\d+|Out|_oh")
# Context managers that let an error through.
_PASSING = re.compile(r"[\w.]*\b(open|File|load|errstate|catch_warnings|Device|Stream|track)\(")
_DISPLAY = re.compile(r"from IPython\.(core\.)?display import (?!.* as display\b)")
_RUNNING = re.compile(r"__magic__\((timeit|prun|debug|memit|lprun)\b")  # these run Python
_LENDING = {"exec", "__magic__", "globals", "locals", "vars"}
_Spans = list[tuple[int, int, int]]  # bytes that are freed after one time, and up to another
_SMALLEST = 256  # an array so many times smaller than the largest is never worth an edit


class Ending(NamedTuple):
    """A statement after which a variable is dead. With no name, it is a displayed value's."""

    name: str
    visit: Visit
    is_cleared: bool = False  # the user deletes it later, so it has to stay defined

    @property
    def time(self) -> int:
        return self.visit.end - 1


def shown_values(visit: Visit) -> list[Any]:
    """Returns the values that a cell displays, for a statement that `is_shown`."""
    return [visit.values.get(tree) for tree in visit.statement.value.args]  # type: ignore[attr-defined]


def reach(names: Iterable[str], reads: Mapping[str, set[str]]) -> set[str]:
    """Returns the names with all that using them reads, given what each function `reads` itself."""
    found = set(names)
    while more := set().union(*(reads[name] for name in found & reads.keys())) - found:
        found |= more
    return found


class Uses:
    """The top-level statements that mention each name, themselves or through what they call."""

    def __init__(self, text: Text) -> None:
        self.body = body = text.tree.body
        self._reach = _called_only(body)
        functions = (s for s in body if isinstance(s, ast.FunctionDef))
        self._kernels = {function.name for function in functions if function.decorator_list}
        others = [s for s in body if not self._is_called_only(s)]
        self.captured = deferred_reads(ast.Module(others, []))
        self.positions: dict[str, list[int]] = defaultdict(list)
        self._reflecting = -1  # the last statement that may read any name
        for position, statement in enumerate(body):
            if (hidden := reflected(statement)) is None:
                is_deferred = any(isinstance(node, _LASTING) for node in walk(statement))
                is_deferred |= not isinstance(statement, ast.Expr)  # it may keep the namespace
                is_deferred |= bool(mentions(statement) & _LENDING)
                self._reflecting = len(body) if is_deferred else max(self._reflecting, position)
            elif hidden:
                self.captured = self.captured | hidden
            for name in self.mentions(statement):
                self.positions[name].append(position)
        if QUOTED in self.captured:
            self.captured = self.captured.union(*map(quoted, body))
        for name in self.captured & self._reach.keys():
            self.captured = self.captured | self._reach[name]
        self._last_cell = starts(text.lines)[-2]

    @property
    def is_reflected(self) -> bool:
        """Whether some statement may read any name."""
        return self._reflecting >= 0

    def _is_called_only(self, statement: ast.stmt) -> bool:
        return isinstance(statement, ast.FunctionDef) and statement.name in self._reach

    def mentions(self, statement: ast.stmt) -> Set[str]:
        """Returns the names that a statement uses when it runs, also through its calls."""
        if isinstance(statement, ast.FunctionDef) and statement.name in self._reach:
            heads = (statement.args, *statement.decorator_list)
            return {statement.name}.union(*map(mentions, heads), *map(self._through_calls, heads))
        return mentions(statement) | self._through_calls(statement)

    def _updates(self, statement: ast.stmt) -> set[str]:
        """Returns the names that a statement assigns or writes into, also by way of a kernel."""
        found = updates(statement)
        for node in walk(statement):
            match node:
                case ast.Expr(ast.Call(ast.Name(callee), [first, *_])) if callee in self._kernels:
                    found |= mentions(base_of(first))
        return found

    def _through_calls(self, statement: ast.AST) -> set[str]:
        return set().union(*(self._reach[f] for f in mentions(statement) & self._reach.keys()))

    def needs_outputs(self) -> bool:
        """Whether some code may use `Out` or `_`, or `display` is not IPython's."""
        makers = Meanings([ast.Module(self.body, [])]).assignments("display")
        if self.is_reflected or not all(_DISPLAY.match(ast.unparse(s)) for s in makers):
            return True
        return any(map(OUTPUTS.fullmatch, taken_by(self.body) | self.captured))

    def last_uses(self, name: str, turning: Container[ast.AST]) -> Iterator[tuple[int, bool]]:
        """Yields the positions after which a name is dead, and whether its next use is a `del`."""
        positions, is_bound = self.positions[name], False
        for here, following in zip(positions, [*positions[1:], None], strict=True):
            statement = self.body[here]
            is_deleted = any(_deletes(node, name) for node in walk(statement))
            is_bound = not is_deleted and (is_bound or name in _binds(statement, turning))
            if not is_bound or name in self.captured or here < self._reflecting:
                continue
            last = self._last_on_its_line(here)
            if is_shown(self.body[last]) and _RUNNING.match(ast.unparse(self.body[last + 1])):
                continue  # the `del` would have to wait until that cell has run
            if following is None:
                if not self._is_result(name, statement):
                    yield last, False
            elif _deletes(self.body[following], name):
                if following > last + 1:
                    yield last, True
            elif following > last and self._replaces(self.body[following], name):
                yield last, False

    def _last_on_its_line(self, position: int) -> int:
        while self.body[position + 1].lineno == self.body[position].end_lineno:
            position += 1
        return position

    def _is_result(self, name: str, last_use: ast.stmt) -> bool:
        return name in self._updates(last_use) and last_use.lineno > self._last_cell

    def _replaces(self, statement: ast.stmt, name: str) -> bool:
        """Whether a statement is sure to assign a name, without reading its old value."""
        if name not in stores(statement):
            return False
        return name not in taken_by([statement]) | self._through_calls(statement)


def _deletes(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Delete) and name in writes(node)


def _binds(statement: ast.stmt, turning: Container[ast.AST]) -> Set[str]:
    """Returns the names that surely exist after a statement. The `turning` loops have a turn."""
    match statement:
        case ast.For() if statement not in turning:
            return set()
        case ast.With(items) if not all(_PASSING.match(ast.unparse(each)) for each in items):
            return set()
        case ast.For() | ast.With() | ast.If(test=ast.Constant(1)):  # the last stands for `%time`
            leaves = any(isinstance(node, ast.Break | ast.Continue) for node in walk(statement))
            return set() if leaves else set().union(*(_binds(s, turning) for s in statement.body))
        case ast.Assign() | ast.Expr() if not any(isinstance(n, LAZY) for n in walk(statement)):
            return mentions(statement)
    return stores(statement)


def _called_only(body: list[ast.stmt]) -> dict[str, set[str]]:
    """Maps the functions that run only where they are called by name to all that they read."""
    nodes = [node for statement in body for node in walk(statement)]
    callees = {node.func for node in nodes if isinstance(node, ast.Call)}
    loose = {node.id for node in nodes if isinstance(node, ast.Name) and node not in callees}
    reads: dict[str, set[str]] = defaultdict(set)
    for function in (s for s in body if isinstance(s, ast.FunctionDef)):
        if _may_outlast_its_call(function):
            loose.add(function.name)
        reads[function.name] |= free_names(function)
    found = {name: names for name, names in reads.items() if name not in loose}
    return {name: reach(names, found) for name, names in found.items()}


def _may_outlast_its_call(function: ast.FunctionDef) -> bool:
    """Whether a decorator, a `global` or a closure may make a function act at other times."""
    inside = (node for statement in function.body for node in walk(statement))
    is_wrapped = any(not ast.unparse(d).endswith(".fuse()") for d in function.decorator_list)
    return is_wrapped or bool(declared(function)) or any(isinstance(n, _LASTING) for n in inside)


class Lifetimes:
    """Knows for each buffer who holds it, and after which statement each of those could let go.

    Only the endings that `allows` accepts are considered.
    """

    def __init__(self, graph: Graph, allows: Callable[[Ending], bool] = lambda _: True) -> None:
        self.graph, self._visits, self._allows = graph, top_visits(graph), allows
        # For each holder of a buffer: when it lets go now, and the ending that would be sooner.
        self._endings: dict[Buffer, list[tuple[int, Ending | None]]] = defaultdict(list)
        if not self._visits:
            return
        self._uses = Uses(self._visits[0].text)
        self._least = max((b.size * b.copies for b in graph.buffers), default=0) // _SMALLEST
        by_name: dict[str, list[tuple[Buffer, Hold]]] = defaultdict(list)
        for buffer, hold in ((b, hold) for b in graph.buffers if b.size for hold in b.holds):
            if hold.frame is self._visits[0].frame:
                by_name[hold.name].append((buffer, hold))
            else:
                self._endings[buffer].append((hold.end, None))
        for name, held in by_name.items():
            self._note_variable(name, held)
        self._note_outputs()
        self._keep_timed_values()

    def _note_variable(self, name: str, held: list[tuple[Buffer, Hold]]) -> None:
        freeing = defaultdict(list)
        if sum(buffer.size * buffer.copies for buffer, _ in held) > self._least:
            for ending in filter(self._allows, self._endings_of(name)):
                for buffer in buffers_in(ending.visit.after.get(name)):
                    freeing[buffer].append(ending)
        for buffer, hold in held:
            own = (e for e in freeing[buffer] if hold.start <= e.visit.end <= hold.end)
            self._endings[buffer].append((hold.end, next(own, None)))

    def _endings_of(self, name: str) -> Iterator[Ending]:
        visits = self._visits
        for position, is_cleared in self._uses.last_uses(name, self.graph.turning):
            if position < len(visits) and escape.may_drop(visits[position].after.get(name)):
                yield Ending(name, visits[position], is_cleared)

    def _note_outputs(self) -> None:
        may_forget = not self._uses.needs_outputs()
        for visit in (visit for visit in self._visits if is_shown(visit.statement)):
            is_free = may_forget and self._allows(Ending("", visit))
            for buffer in escape.buffers_behind(shown_values(visit)):
                may_end = is_free and buffer.size * buffer.copies > self._least
                self._endings[buffer].append((NEVER, Ending("", visit) if may_end else None))

    def _keep_timed_values(self) -> None:
        """Keeps the value of a `%time` at the end of a cell alive, since it is displayed too."""
        for visit in self._visits:
            if visit.inner and cells_of(visit.text)[visit.statement][1][-1] is visit.statement:
                match visit.statement:
                    case ast.If(ast.Constant(1), [*_, ast.Expr(value)]):
                        for buffer in escape.buffers_behind(visit.inner[-1].values.get(value)):
                            buffer.held = buffer.last = NEVER

    def death(self, buffer: Buffer, chosen: Iterable[Ending] | None = None) -> int:
        """Returns the last time at which a buffer is live with the chosen endings, or with all."""
        ends = (
            ending.time if ending and (chosen is None or ending in chosen) else end
            for end, ending in self._endings[buffer]
        )
        return max(buffer.born, buffer.held, *ends)

    def suppose(self, chosen: Iterable[Ending] | None = None) -> None:
        """Lets the graph's buffers die as they would with the chosen endings, or with all."""
        for buffer in self._endings:
            buffer.last = self.death(buffer, chosen)

    def fewest(self, height: int) -> list[Ending]:
        """Returns few endings that keep the live bytes within `height`, or as near as all would.

        It takes what does most at the highest point, and then drops each that is not needed.
        """
        self.suppose()
        height = max(height, Profile(self.graph).peak)
        self.suppose(())
        levels, groups = np.array([*Profile(self.graph).levels, 0]), self._groups()
        taken: dict[frozenset[Ending], _Spans] = {}
        keys, edits = list(groups), np.array(list(map(len, groups)))
        rows = [(index, *span) for index, key in enumerate(keys) for span in groups[key]]
        owners, births, ends, freed = np.array(rows, float).reshape(-1, 4).T
        while (excess := int(levels[time := int(levels.argmax())]) - height) > 0:
            sizes = np.bincount(owners.astype(int), freed * ((births < time) & (time <= ends)))
            if not sizes.any():
                break
            # Of those that do as much for each edit, the largest; and then the earliest.
            gains = np.minimum(sizes, excess) // edits
            best = int(np.where(gains == gains.max(), sizes, 0).argmax())
            taken[keys[best]], freed[owners == best] = groups[keys[best]], 0
            _lower(levels, taken[keys[best]], 1)
        for key, spans in list(taken.items())[::-1]:
            _lower(levels, spans, -1)
            if levels.max() <= height:
                del taken[key]
            else:
                _lower(levels, spans, 1)
        return sorted(set().union(*taken), key=lambda ending: (ending.visit.number, ending.name))

    def _groups(self) -> dict[frozenset[Ending], _Spans]:
        """Groups the endings that work only together, each with the bytes and times it frees."""
        groups = defaultdict(list)
        for buffer, pairs in self._endings.items():
            start, end = self.death(buffer), self.death(buffer, ())
            if start < end:
                key = frozenset(ending for last, ending in pairs if ending and last > start)
                groups[key].append((start, end, buffer.size * buffer.copies))
        return dict(sorted(groups.items(), key=lambda pair: pair[1][0]))

    def freed_by(self, endings: Iterable[Ending]) -> int:
        """Returns the bytes of the buffers that these endings let go of."""
        held = set().union(*(self._buffers[ending] for ending in endings))
        return sum(buffer.size * buffer.copies for buffer in held)

    @functools.cached_property
    def _buffers(self) -> dict[Ending | None, set[Buffer]]:
        found = defaultdict(set)
        for buffer, pairs in self._endings.items():
            for _, ending in pairs:
                found[ending].add(buffer)
        return found


def _lower(levels: Any, spans: _Spans, sign: int) -> None:
    for start, end, size in spans:
        levels[start + 1 : min(end + 1, len(levels) - 1)] -= sign * size


def is_small_view(value: Any) -> bool:
    """Whether an array shows only a small part of the memory that it keeps alive."""
    return type(value) is Array and value.nbytes * 16 <= value.buffer.size
