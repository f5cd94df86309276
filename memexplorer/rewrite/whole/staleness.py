"""Finds the cells whose last run says nothing of the notebook as it stands.

A size may have been raised since, in the editor or in a cell that ran again. Each variable is
traced to the statements that it depends on, once through the runs as they happened and once through
the notebook from the top. Where the two differ for a cell's inputs, its record is of other data.
"""

import ast
from collections.abc import Iterable
from typing import Any

from ...core.operands import Constant, Tensor, Variables, parse
from ..liveness import free_names, reads, taken_by, writes
from ..notebook import body_of
from ..text import FUNCTIONS, walk
from .cells import Cell

_CHANGING = {"append", "extend", "insert", "pop", "remove", "clear", "update", "add", "setdefault"}
_DEFERRED = (*FUNCTIONS, ast.Lambda)


class _Trace:
    """For each variable, the statements that it depends on, as the bits of an integer."""

    def __init__(self, numbers: dict[str, int]) -> None:
        self.origins: dict[str, int] = {}
        self._numbers = numbers  # of the bits, by a statement's spelling
        self._late: dict[str, set[str]] = {}  # the names that using a variable reads as well

    def bit(self, spelling: str) -> int:
        return 1 << self._numbers.setdefault(spelling, len(self._numbers))

    def reach(self, names: Iterable[str]) -> set[str]:
        """These names, and those that their functions and methods read."""
        found = list(names)
        seen = set(found)
        for name in found:
            found += self._late.get(name, set()) - seen
            seen |= self._late.get(name, set())
        return seen

    def run(self, cell: Cell) -> tuple[dict[str, int], int]:
        """The origins of the cell's inputs, and all the statements that its run depends on."""
        body = parse(body_of(cell.source.text)).body
        assigned, whole, inputs = set[str](), 0, dict[str, int]()
        for statement in body:
            used = self.reach(_read_at_once(statement))
            origins = self.bit(ast.dump(statement))
            for name in used & self.origins.keys():
                origins |= self.origins[name]
                if name not in assigned:
                    inputs[name] = self.origins[name]
            functions = (tree for tree in walk(statement) if isinstance(tree, _DEFERRED))
            late = {name for tree in functions for name in free_names(tree)}
            late |= {name for name in used if self._late.get(name)}
            for name in _changed_by(statement):
                self.origins[name], self._late[name] = origins, late
                assigned.add(name)
            whole |= origins
        return inputs, whole


def _read_at_once(statement: ast.stmt) -> set[str]:
    if isinstance(statement, FUNCTIONS):
        return set().union(*map(reads, (statement.args, *statement.decorator_list)))
    return taken_by([statement])


def _changed_by(statement: ast.stmt) -> set[str]:
    """The names that it assigns, and those whose containers or objects it alters."""
    if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
        return {statement.name}
    found = set(writes(statement))
    for node in walk(statement):
        match node:
            case ast.Subscript(owner, ctx=ast.Store()) | ast.Attribute(owner, ctx=ast.Store()):
                pass
            case ast.Call(ast.Attribute(owner, method)) if method in _CHANGING:
                pass
            case _:
                continue
        while isinstance(owner, ast.Subscript | ast.Attribute):
            owner = owner.value
        found |= {owner.id} if isinstance(owner, ast.Name) else set()
    return found


def _agree(made: Any, read: Any) -> bool | None:
    """Whether two descriptions are of data that needs the same; None if they cannot tell."""
    if type(made) is Tensor and type(read) is Tensor:
        if (made.shape, made.dtype) != (read.shape, read.dtype):
            return False
        return made.block == read.block or made.dtype.kind in "fc" or None
    if type(made) is Constant and type(read) is Constant and type(made.value) is int:
        return bool(made.value == read.value) or None
    return None


def marked(cells: list[Cell], runs: list[Cell]) -> list[Cell]:
    """The cells, with the stale ones as if they had not run. `runs` is all that has, in order."""
    counts = [cell.source.cell for cell in cells]
    if counts[: len(runs)] == [run.source.cell for run in runs]:
        return cells
    numbers: dict[str, int] = {}
    past, present = _Trace(numbers), _Trace(numbers)
    seen = {run.source.cell: past.run(run) for run in runs}
    found, left = [], dict[str, Any]()  # what the cells so far were seen to leave
    for cell in cells:
        inputs, whole = present.run(cell)
        entry = cell.span.study.entry if cell.span else None
        if cell.source.cell in seen:
            then, other = seen[cell.source.cell]
            moved = {n for n in inputs if (inputs[n] ^ then.get(n, 0)) & (whole ^ other)}
            given: Variables = entry.globals if entry else {}
            verdicts = {name: _agree(left.get(name), given.get(name)) for name in inputs}
            if False in verdicts.values() or not all(verdicts[name] for name in moved):
                cell, entry = cell._replace(span=None, is_stale=True), None
        changed = set().union(*map(_changed_by, parse(body_of(cell.source.text)).body))
        for name in changed:
            left.pop(name, None)
            if cell.is_stale:
                present.origins[name] |= present.bit("a stale run")
        left |= entry.final if entry and entry.final and cell.has_ended else {}
        found.append(cell)
    return found
