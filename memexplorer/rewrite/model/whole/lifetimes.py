"""Where each top-level array of a whole notebook could be let go of."""

import ast
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set
from typing import Any

from ...code.deaths import Death, Sweep
from ...code.liveness import (
    declared,
    deferred_reads,
    free_names,
    mentions,
    reads,
    taken_by,
    updates,
    writes,
)
from ...code.names import Meanings
from ...code.reflection import QUOTED, quoted, reflected
from ...code.text import FUNCTIONS, Text, base_of, blocks_of, is_simple, walk
from ...graph import NEVER, Activation, Array, Graph, Visit, top_visits
from ...interpret import escape
from ...interpret.machine import buffers_in
from ..lifetimes import Ending, Keeper, Lifetimes
from ..notebook import Notebook
from .joined import cells_of, is_shown, starts

_LASTING = (ast.Lambda, ast.GeneratorExp, ast.Yield, ast.YieldFrom, ast.ClassDef, *FUNCTIONS)
OUTPUTS = re.compile(r"_{1,3}|_\d+|Out|_oh")
_DISPLAY = re.compile(r"from IPython\.(core\.)?display import (?!.* as display\b)")
_RUNNING = re.compile(r"__magic__\((timeit|prun|debug|memit|lprun)\b")  # these run Python
_MOST_BLOCKS = 40  # a name that the last cell mentions in more is taken for a result
_LENDING = {"exec", "__magic__", "globals", "locals", "vars"}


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
        self._text, self.body = text, (body := text.tree.body)
        self._reads = functools.cache(self._read_by)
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

    def _read_by(self, tree: Any) -> Set[str]:
        """Like `mentions`, but without the names that some code only assigns."""
        if self._is_called_only(tree):
            return self.mentions(tree)
        return reads(tree) | self._through_calls(tree)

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

    def deaths(self, name: str, turning: Container[ast.AST], is_result: bool) -> Iterator[Death]:
        """Yields the statements after which a name is dead. The `turning` loops have a turn."""
        if name in self.captured or not (positions := self.positions[name]):
            return
        lines = {p for here in positions for p in range(here, self._last_on_its_line(here) + 1)}
        block = [self.body[position] for position in sorted(lines)]
        sweep = Sweep(
            self._text, name, self._reads, turning, updating=self._updates, is_interruptible=True
        )
        found = sweep.deaths(block, is_given=False, is_result=is_result)
        yield from (death for death in found if self._is_open(name, death))

    def _is_open(self, name: str, death: Death) -> bool:
        """Whether an edit after a statement would be safe, and of use."""
        top = list(self._text.around(death.statement))[-1][0]
        position = self._text.position[top]
        if top is not death.statement:
            return position > self._reflecting and not death.is_cleared
        following = self.body[position + 1]
        if is_shown(top) and _RUNNING.match(ast.unparse(following)):
            return False  # the `del` would have to wait until that cell has run
        is_deleted_next = isinstance(following, ast.Delete) and name in writes(following)
        return position >= self._reflecting and not is_deleted_next

    def _last_on_its_line(self, position: int) -> int:
        while self.body[position + 1].lineno == self.body[position].end_lineno:
            position += 1
        return position

    def results(self, filled: Container[str]) -> frozenset[str]:
        """Returns the names that the last cell writes, or whose arrays it has `filled`."""
        last = [statement for statement in self.body if statement.lineno > self._last_cell]
        names = set[str]().union(*map(self.mentions, last))
        return frozenset(n for n in names if n in filled or self._ends_written(n, last))

    def _ends_written(self, name: str, block: list[ast.stmt]) -> bool:
        """Whether on some path through a block, the last use of a name writes it."""
        pending = [block]
        for own in itertools.islice(pending, _MOST_BLOCKS):
            for statement in (s for s in reversed(own) if name in self.mentions(s)):
                is_plain = is_simple(statement) or isinstance(statement, _LASTING)
                if is_plain and name in self._updates(statement):
                    return True
                pending += () if is_plain else blocks_of(statement)
                if not isinstance(statement, ast.If):  # whose other arm may leave it alone
                    break
        return len(pending) > _MOST_BLOCKS


def _called_only(body: list[ast.stmt]) -> dict[str, set[str]]:
    """Maps the functions that run only where they are called by name to all that they read."""
    nodes = [node for statement in body for node in walk(statement)]
    callees = {node.func for node in nodes if isinstance(node, ast.Call)}
    loose = {node.id for node in nodes if isinstance(node, ast.Name) and node not in callees}
    free: dict[str, set[str]] = defaultdict(set)
    for function in (s for s in body if isinstance(s, ast.FunctionDef)):
        if _may_outlast_its_call(function):
            loose.add(function.name)
        free[function.name] |= free_names(function)
    found = {name: names for name, names in free.items() if name not in loose}
    return {name: reach(names, found) for name, names in found.items()}


def _may_outlast_its_call(function: ast.FunctionDef) -> bool:
    """Whether a decorator, a `global` or a closure may make a function act at other times."""
    inside = (node for statement in function.body for node in walk(statement))
    is_wrapped = any(not ast.unparse(d).endswith(".fuse()") for d in function.decorator_list)
    return is_wrapped or bool(declared(function)) or any(isinstance(n, _LASTING) for n in inside)


def results_of(graph: Graph) -> frozenset[str]:
    """Returns the names that an unedited notebook's last cell writes and does not then read."""
    if not (visits := top_visits(graph)):
        return frozenset()
    steps = (node for node in graph.nodes if node.op not in ("load", "view"))
    last = {x.buffer: node for node in steps for x in (*node.inputs, node.writes) if x}
    filled = {b for b, node in last.items() if node.writes and node.writes.buffer is b}
    names = {name for name, x in graph.results.items() if not filled.isdisjoint(buffers_in(x))}
    return Uses(visits[0].text).results(names)


class NotebookLifetimes(Lifetimes):
    """Considers the top-level variables and the displayed values too. The `results` must stay."""

    def __init__(
        self,
        graph: Graph,
        notebook: Notebook,
        results: Container[str],
        allows: Callable[[Ending], bool] = lambda _: True,
    ) -> None:
        self._top, self._results = top_visits(graph), results
        super().__init__(graph, notebook, allows)
        if self._top:
            self._note_outputs()
            self._keep_timed_values()

    @functools.cached_property
    def _uses(self) -> Uses:
        return Uses(self._top[0].text)

    def deaths(self, frame: Activation, name: str) -> Iterable[Death]:
        if frame is self._top[0].frame:
            return self._uses.deaths(name, self.graph.turning, name in self._results)
        return super().deaths(frame, name)

    def _note_outputs(self) -> None:
        may_forget = not self._uses.needs_outputs()
        for visit in (visit for visit in self._top if is_shown(visit.statement)):
            is_free = may_forget and self.allows(ending := Ending("", visit))
            for buffer in escape.buffers_behind(shown_values(visit)):
                may_end = is_free and buffer.size * buffer.copies > self.least
                self.holders[buffer].append(
                    Keeper(NEVER, ending if may_end else None, visit.end - 1)
                )

    def _keep_timed_values(self) -> None:
        """Keeps the value of a `%time` at the end of a cell alive, since it is displayed too."""
        for visit in self._top:
            if visit.inner and cells_of(visit.text)[visit.statement][1][-1] is visit.statement:
                match visit.statement:
                    case ast.If(ast.Constant(1), [*_, ast.Expr(value)]):
                        for buffer in escape.buffers_behind(visit.inner[-1].values.get(value)):
                            buffer.held = buffer.last = NEVER


def is_small_view(value: Any) -> bool:
    """Whether an array shows only a small part of the memory that it keeps alive."""
    return type(value) is Array and value.nbytes * 16 <= value.buffer.size
