"""Finds the cells whose last run says nothing of the notebook as it stands.

A size may have been raised since, in the editor or in a cell that ran again. Each variable is
traced to the statements that it depends on, once through the runs as they happened and once through
the notebook from the top. Where the two differ for a cell's inputs, its record is of other data.
"""

import ast
import functools
from collections import Counter
from collections.abc import Hashable
from typing import Any

from ....core.operands import Constant, Tensor, Variables, parse
from ....core.record import Record
from ....core.spans import Span
from ....core.stacks import Frame, split_lines
from ....sources.loaded import imported, text_on_disk
from ...code.liveness import bound, declared, free_names, reads, taken_by, writes
from ...code.text import FUNCTIONS, root_name, walk
from ...graph import PROPERTIES, Unknown
from ...interpret.deeds import Deed, LibraryCall, deed_of
from ...interpret.mutation import gives_new
from ..notebook import body_of
from .cells import Cell
from .lifetimes import reach

_OUTSIDE = "files and settings"  # they are traced as one variable
_LEAVING_NO_TRACE = (Deed.COMPUTES, Deed.STARTS, Deed.LOADS)
_DEFERRED = (*FUNCTIONS, ast.Lambda)


class _Trace:
    """Runs through cells, and keeps the statements that each variable depends on.

    A set of statements is an integer, with one bit for each.
    """

    def __init__(self, numbers: dict[Hashable, int]) -> None:
        self.origins: dict[str, int] = {}
        self._numbers = numbers  # of the bits, by a statement's spelling and inputs
        self._versions: dict[str, int] = {}  # the bit of the statement that last assigned each
        self._memory: dict[str, set[Hashable]] = {}  # names with an item in common may be aliases
        self._late: dict[str, set[str]] = {}  # the names that using a variable reads as well
        self._paths: dict[str, str] = {}  # of the names that were imported
        self._pure: dict[str, bool] = {}  # for the names of the user's functions and methods
        self.changed: set[str] = set()  # by the latest cell

    def bit(self, key: Hashable) -> int:
        return 1 << self._numbers.setdefault(key, len(self._numbers))

    def run(self, cell: Cell) -> tuple[dict[str, int], int]:
        """Takes in a cell. Returns its inputs' origins, and all that its run depends on."""
        body = parse(body_of(cell.source.text)).body
        self.changed, whole, inputs = set(), 0, dict[str, int]()
        repeats = Counter[str]()
        for statement in body:
            self._learn(statement)
            used, altered = reach(_read_at_once(statement), self._late), set[str]()
            if not isinstance(statement, FUNCTIONS):
                known = {*self.origins, _OUTSIDE} - self._paths.keys()
                altered = self._with_aliases(statement, self._altered_by(statement) & known)
                used |= altered
                if any(map(self._loads, _calls(statement))):
                    used.add(_OUTSIDE)
            repeats[spelling := ast.dump(statement)] += 1
            versions = frozenset((name, self._versions.get(name)) for name in used)
            origins = self.bit((spelling, repeats[spelling], versions))
            # Calls and stores give no new version, or any cell that ran twice would be stale.
            updated = {root_name(n.target) for n in walk(statement) if isinstance(n, ast.AugAssign)}
            self._versions |= dict.fromkeys(bound(statement) | (updated & altered), origins)
            for name in used & self.origins.keys():
                origins |= self.origins[name]
                if name not in self.changed:
                    inputs[name] = self.origins[name]
            self._assign(statement, used, altered, origins)
            whole |= origins
        return inputs, whole

    def _assign(self, statement: ast.stmt, used: set[str], altered: set[str], origins: int) -> None:
        """Gives the names that a statement assigns or alters their new origins."""
        functions = (tree for tree in walk(statement) if isinstance(tree, _DEFERRED))
        late = {name for tree in functions for name in free_names(tree)}
        late |= {name for name in used if self._late.get(name)}
        for name in bound(statement) | altered:
            kept = self._late.get(name, set()) if name in altered else set()
            self.origins[name], self._late[name] = origins, late | kept
            self.changed.add(name)

    def _with_aliases(self, statement: ast.stmt, altered: set[str]) -> set[str]:
        """Notes the aliases that a statement makes. Returns the altered names with theirs."""
        memory = self._memory
        for node in walk(statement):
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.For):
                value = node.iter if isinstance(node, ast.For) else node.value
                shared = set[Hashable]().union(*(memory.get(x, ()) for x in _shared_by(value)))
                for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
                    for name in writes(target) or {root_name(target)} & memory.keys():
                        is_replaced = node is statement and writes(target)
                        old = set() if is_replaced else memory.get(name, set())
                        memory[name] = {(name, target), *shared, *old}
        touched = set[Hashable]().union(*(memory.get(name, ()) for name in altered))
        return altered | {name for name in memory if touched and touched & memory[name]}

    def _learn(self, statement: ast.stmt) -> None:
        """Notes the imports and the functions that a statement's names will stand for."""
        for name in bound(statement):
            self._paths.pop(name, None)
            if name in self._pure:
                self._pure[name] = False
        for node in walk(statement):
            if isinstance(node, ast.Import | ast.ImportFrom):
                home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    name = alias.asname or alias.name.partition(".")[0]
                    self._paths[name] = home + (alias.name if alias.asname else name)
            elif isinstance(node, FUNCTIONS):
                has_effects = declared(node) or node.decorator_list or self._altered_by(node)
                is_plain = node is statement and not any(map(self._loads, _calls(node)))
                self._pure[node.name] = is_plain and not has_effects

    def _path(self, callee: ast.expr) -> str:
        """Returns a callee's library path. A method is an array's, unless a cell defines it."""
        if isinstance(callee, ast.Name):
            is_own = callee.id in self.origins
            return self._paths.get(callee.id, "" if is_own else f"builtins.{callee.id}")
        if not isinstance(callee, ast.Attribute):
            return ""
        if root_name(callee) in self._paths:
            return f"{self._path(callee.value)}.{callee.attr}"
        return "" if callee.attr in self._pure else f"numpy.ndarray().{callee.attr}"

    def _loads(self, tree: ast.Call) -> bool:
        return deed_of(self._path(tree.func)) is Deed.LOADS

    def _altered_by(self, statement: ast.stmt) -> set[str]:
        """Returns the names whose values a statement may change in place, or by way of a call."""
        found = set[str]()
        for node in walk(statement):
            if isinstance(node, ast.AugAssign):
                found.add(root_name(node.target))
            elif isinstance(node, ast.Subscript | ast.Attribute):
                if not isinstance(node.ctx, ast.Load):
                    found.add(root_name(node))
            elif isinstance(node, ast.Call) and not self._pure.get(getattr(node.func, "id", "")):
                args = [None if isinstance(x, ast.Constant) else Unknown() for x in node.args]
                named = {keyword.arg: None for keyword in node.keywords}
                call = LibraryCall(self._path(node.func), None, args, named)
                deed = deed_of(call.path)
                if deed is Deed.UNKNOWN or call.alters or call.may_write_an_argument:
                    found |= reach(reads(node), self._late) - self._pure.keys()
                if deed not in _LEAVING_NO_TRACE:
                    found.add(_OUTSIDE)
        return found


def _calls(statement: ast.stmt) -> list[ast.Call]:
    return [node for node in walk(statement) if isinstance(node, ast.Call)]


def _shared_by(tree: ast.AST | None) -> set[str]:
    """Returns the variables whose memory an expression's value may share."""
    match tree:
        case ast.Name(name):
            return {name}
        case ast.Attribute(value, name):
            return set() if name in PROPERTIES else _shared_by(value)
        case ast.Subscript(value) | ast.Starred(value) | ast.keyword(value=value):
            return _shared_by(value)
        case ast.expr() | ast.comprehension() if not gives_new(tree):
            return set().union(*map(_shared_by, ast.iter_child_nodes(tree)))
    return set()


def _read_at_once(statement: ast.stmt) -> set[str]:
    if isinstance(statement, FUNCTIONS):
        return set().union(*map(reads, (statement.args, *statement.decorator_list)))
    return taken_by([statement])


def _agree(made: Any, read: Any) -> bool | None:
    """Whether two descriptions are of data that needs the same; None if they cannot tell."""
    if type(made) is Tensor and type(read) is Tensor:
        # Arrays of one shape may hold other values, and sizes may depend on those.
        return None if (made.shape, made.dtype) == (read.shape, read.dtype) else False
    if type(made) is Constant and type(read) is Constant and type(made.value) is int:
        return bool(made.value == read.value) or None
    return None


def with_old_files(record: Record, cells: list[Cell]) -> list[Cell]:
    """Returns the cells, with those that ran another version of a file as if they had not run."""
    lines = functools.cache(lambda file: split_lines(text_on_disk(file) or ""))

    def has_moved(frame: Frame) -> bool:
        own = lines(frame.file)[frame.line - 1 : frame.line]
        return not (own and own[0].strip().startswith(frame.source))

    def is_stale(span: Span) -> bool:
        stacks = {stack for tally in span.tallies.values() for stack in tally.count}
        frames = {f for stack in stacks for f in record.stacks[stack].frames if f.user}
        moved = {f.file for f in frames if f.cell is None and f.source and has_moved(f)}
        # Where the kernel still has the old version, the run is all that we know of it.
        return any(imported.is_current(file) for file in moved)

    return [
        cell._replace(span=None, is_stale=True) if cell.span and is_stale(cell.span) else cell
        for cell in cells
    ]


def marked(cells: list[Cell], runs: list[Cell]) -> list[Cell]:
    """Returns the cells, with the stale ones as if they had not run. `runs` is the history."""
    counts = [cell.source.cell for cell in cells]
    if counts[: len(runs)] == [run.source.cell for run in runs]:
        return cells
    numbers: dict[Hashable, int] = {}
    past, present = _Trace(numbers), _Trace(numbers)
    seen = {run.source.cell: past.run(run) for run in runs}
    found, left = [], dict[str, Any]()  # what the cells so far were seen to leave
    for cell in cells:
        inputs, whole = present.run(cell)
        entry = cell.entry
        if cell.source.cell in seen:
            then, other = seen[cell.source.cell]
            moved = {n for n in inputs if (inputs[n] ^ then.get(n, 0)) & (whole ^ other)}
            given: Variables = entry.globals if entry else {}
            verdicts = {name: _agree(left.get(name), given.get(name)) for name in inputs}
            if False in verdicts.values() or not all(verdicts[name] for name in moved):
                cell, entry = cell._replace(span=None, is_stale=True), None
        for name in present.changed:
            left.pop(name, None)
            if cell.is_stale:
                present.origins[name] |= present.bit("a stale run")
        if entry and entry.final and cell.has_ended:
            left |= entry.final
        found.append(cell)
    return found
