"""Whether anything may still read a name. When in doubt, it may."""

import ast
import bisect
import functools
import math
import re
from collections import defaultdict

from ..core.operands import parse
from .text import FUNCTIONS, Text, blocks_of, lines_of

_REFLECTION = {"locals", "globals", "vars", "eval", "exec", "get_ipython"}
_EVALUATORS = ("eval", "evaluate", "query")  # pandas and numexpr look up the names in a string
_DEFERRED = (*FUNCTIONS, ast.Lambda, ast.GeneratorExp, ast.ClassDef)


@functools.lru_cache(4096)
def reads(node: ast.AST) -> set[str]:
    found: set[str] = set()
    pending = [node]
    while pending:
        part = pending.pop()
        if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Store):
            found.add(part.id)
        elif isinstance(part, ast.AugAssign) and isinstance(part.target, ast.Name):
            found.add(part.target.id)
        elif isinstance(part, ast.Call) and getattr(part.func, "attr", "") in _EVALUATORS:
            strings = (node.value for node in ast.walk(part) if isinstance(node, ast.Constant))
            found.update(re.findall(r"\w+", " ".join(map(str, strings))))
        if isinstance(part, ast.Lambda):
            found |= reads(part.body) - {arg.arg for arg in part.args.args}
            pending.append(part.args)
        elif loops := getattr(part, "generators", None):
            own = set().union(*(writes(loop.target) for loop in loops))
            found |= set().union(*map(reads, ast.iter_child_nodes(part))) - own
            pending.append(loops[0].iter)
        else:
            pending += ast.iter_child_nodes(part)
    return found


@functools.lru_cache(4096)
def writes(node: ast.AST) -> set[str]:
    found = set()
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load):
            found.add(part.id)
        elif isinstance(part, ast.alias):
            found.add(part.asname or part.name.partition(".")[0])
        elif isinstance(part, (*FUNCTIONS, ast.ClassDef)):
            found.add(part.name)
    return found


def mentions(node: ast.AST) -> set[str]:
    return reads(node) | writes(node)


def _stores(statement: ast.stmt) -> set[str]:
    """The names that a statement assigns for certain."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return {target.id for target in targets if isinstance(target, ast.Name)}


def free_names(node: ast.AST) -> set[str]:
    """What a function, class or generator reads from outside itself."""
    declarations = (part for part in ast.walk(node) if isinstance(part, ast.Global | ast.Nonlocal))
    shared = {name for part in declarations for name in part.names}
    if not isinstance(node, FUNCTIONS):
        return reads(node) | shared
    own = {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
    return (reads(node) - own.union(*map(_stores, node.body))) | reads(node.args) | shared


def deferred_reads(scope: ast.AST) -> set[str]:
    """Names that code inside `scope` may read at some later time."""
    found, pending = set(), list(ast.iter_child_nodes(scope))
    while pending:
        if isinstance(node := pending.pop(), _DEFERRED):
            found |= free_names(node)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            found |= set(node.names)
        else:
            pending += ast.iter_child_nodes(node)
    return found


@functools.lru_cache(4096)
def _takes(statement: ast.stmt) -> set[str]:
    """The names that a statement may read before it assigns them."""
    if isinstance(statement, FUNCTIONS):
        return free_names(statement)
    if not (blocks := list(blocks_of(statement))):
        return reads(statement)
    others = (part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt))
    return set().union(*map(reads, others), *(_Block(block).takes() for block in blocks))


@functools.lru_cache(64)
def _read_by_clauses(statement: ast.Try | ast.TryStar) -> set[str]:
    return set().union(*map(reads, (*statement.handlers, *statement.orelse, *statement.finalbody)))


class _Block:
    """The positions in a block at which each name is read, and is assigned for certain."""

    def __init__(self, statements: list[ast.stmt]) -> None:
        self._reads: dict[str, list[int]] = defaultdict(list)
        self._stores: dict[str, list[int]] = defaultdict(list)
        self._exits: list[int] = []
        for position, statement in enumerate(statements):
            for name in _takes(statement):
                self._reads[name].append(position)
            for name in _stores(statement):
                self._stores[name].append(position)
            if any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement)):
                self._exits.append(position)

    def fate(self, name: str, start: int = 0) -> tuple[bool, bool]:
        """From a position on: whether the name's value may be read, and is sure to be replaced."""

        def first(positions: list[int]) -> float:
            index = bisect.bisect_left(positions, start)
            return positions[index] if index < len(positions) else math.inf

        read, store = first(self._reads.get(name, [])), first(self._stores.get(name, []))
        if store < first(self._exits):
            return read <= store, True
        return read < math.inf, False

    def takes(self) -> set[str]:
        return {name for name in self._reads if self.fate(name)[0]}


class Liveness:
    """What may read the names of a text, given the notebook's other cells."""

    def __init__(self, text: Text, cells: list[str]) -> None:
        self._text = text
        trees = list(map(parse, cells))
        self._called = set().union(*map(deferred_reads, trees))
        self._elsewhere = set().union(*(_Block(tree.body).takes() for tree in trees))
        self._blocks = {id(block): block for _, block in text.home.values()}
        self._block = functools.cache(lambda key: _Block(self._blocks[key]))
        self._deferred = functools.cache(deferred_reads)
        self._carried = functools.cache(lambda owner: _Block(owner.body).takes() & writes(owner))

    def is_top_level(self, statement: ast.stmt) -> bool:
        return self._text.scope(statement) is self._text.tree

    def tries_around(self, statement: ast.stmt) -> list[ast.Try | ast.TryStar]:
        owners = (owner for _, owner, _ in self._text.around(statement))
        return [owner for owner in owners if isinstance(owner, ast.Try | ast.TryStar)]

    def is_captured(self, name: str, statement: ast.stmt) -> bool:
        """Whether code of this text that we cannot follow may read it at any moment."""
        scope = self._text.scope(statement)
        if isinstance(scope, ast.ClassDef) or reads(scope) & _REFLECTION:
            return True
        guarded = any(name in _read_by_clauses(owner) for owner in self.tries_around(statement))
        return guarded or name in self._deferred(scope)

    def is_called_for(self, name: str, statement: ast.stmt) -> bool:
        """Whether another cell's function reads it, so that any call that we cannot follow may."""
        return name in self._called and self.is_top_level(statement)

    def carries(self, names: set[str], statement: ast.stmt) -> bool:
        """Whether one of them passes from a run of the cell, or a turn of a loop, to the next."""
        for _, owner, _ in self._text.around(statement):
            if isinstance(owner, FUNCTIONS):
                break
            if isinstance(owner, ast.Module | ast.For | ast.While) and names & self._carried(owner):
                return True
        return False

    def read_after(self, name: str, statement: ast.stmt) -> bool:
        if self.is_captured(name, statement) or self.is_called_for(name, statement):
            return True
        for inner, owner, block in self._text.around(statement):
            read, replaced = self._block(id(block)).fate(name, self._text.position[inner] + 1)
            if read:
                return True
            # Under `try`, an error may skip the assignment and the code go on with the old value.
            if replaced and inner is statement and not self.tries_around(statement):
                return False
            if isinstance(owner, FUNCTIONS):
                return False
            if isinstance(owner, ast.For | ast.AsyncFor | ast.While) and name in _takes(owner):
                return True
        # A cell can be run again, and other modules may import any top-level name of a file.
        is_file = self._text.source.cell is None
        return is_file or name in self._elsewhere or self._block(id(block)).fate(name)[0]

    @functools.cached_property
    def _assignments(self) -> dict[str, list[int]]:
        """The lines on which each name is assigned outside functions, in order."""
        lines = defaultdict(list)
        pending: list[ast.AST] = [self._text.tree]
        while pending:
            if isinstance(node := pending.pop(), ast.Name) and isinstance(node.ctx, ast.Store):
                lines[node.id].append(node.lineno)
            elif not isinstance(node, FUNCTIONS):
                pending += ast.iter_child_nodes(node)
        return {name: sorted(found) for name, found in lines.items()}

    def may_drop(self, name: str, statements: list[ast.stmt]) -> bool:
        """Whether these statements, which own their lines, may leave the name unassigned."""
        if self.read_after(name, statements[-1]):
            return False
        if not self.is_top_level(statements[0]):
            return True
        # Another assignment in the cell would show through, with a value that is not the old one.
        lines, inside = self._assignments[name], lines_of(statements[0], statements[-1])
        return lines[0] in inside and lines[-1] in inside

    @functools.cached_property
    def last_bound(self) -> dict[str, int]:
        """For each name, the line that ends the last top-level statement to bind it."""
        body = (
            s for s in self._text.tree.body if not isinstance(s, ast.FunctionDef | ast.ClassDef)
        )
        return {name: s.end_lineno or 0 for s in body for name in writes(s)}
