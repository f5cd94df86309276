"""Whether anything may still read a name. When in doubt, it may."""

import ast
import functools
from collections.abc import Iterable

from ..core.operands import parse
from .text import FUNCTIONS, Text, blocks_of

_REFLECTION = {"locals", "globals", "vars", "eval", "exec", "get_ipython"}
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


def free_names(node: ast.AST) -> set[str]:
    """What a function, class or generator reads from outside itself."""
    shared = {
        n
        for part in ast.walk(node)
        if isinstance(part, ast.Global | ast.Nonlocal)
        for n in part.names
    }
    if not isinstance(node, FUNCTIONS):
        return reads(node) | shared
    own = {arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}
    own |= {
        t.id
        for s in node.body
        if isinstance(s, ast.Assign)
        for t in s.targets
        if isinstance(t, ast.Name)
    }
    return (reads(node) - own) | reads(node.args) | shared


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


def _exposed(statements: Iterable[ast.stmt]) -> tuple[set[str], set[str]]:
    """The names read before they are assigned, and those assigned for certain."""
    read: set[str] = set()
    killed: set[str] = set()
    may_leave = False
    for statement in statements:
        if isinstance(statement, FUNCTIONS):
            read |= free_names(statement) - killed
        elif blocks := list(blocks_of(statement)):
            inner = {id(s) for block in blocks for s in block}
            for part in ast.iter_child_nodes(statement):
                read |= set() if id(part) in inner else reads(part) - killed
            read |= set().union(*(_exposed(block)[0] for block in blocks)) - killed
        else:
            read |= reads(statement) - killed
        may_leave |= any(isinstance(n, ast.Break | ast.Continue) for n in ast.walk(statement))
        if isinstance(statement, ast.Assign) and not may_leave:
            killed |= {target.id for target in statement.targets if isinstance(target, ast.Name)}
    return read, killed


def needed_by_cells(cells: Iterable[str]) -> set[str]:
    """The names that these cells take from the notebook."""
    trees = list(map(parse, cells))
    return set().union(*(_exposed(tree.body)[0] | deferred_reads(tree) for tree in trees))


class Liveness:
    """`elsewhere` are the names that other cells read; None means that any may be read."""

    def __init__(self, text: Text, elsewhere: set[str] | None) -> None:
        self._text, self._elsewhere = text, elsewhere
        self._after: dict[ast.stmt, tuple[set[str], set[str]]] = {}
        self._captured: dict[ast.AST, set[str] | None] = {}

    def is_top_level(self, statement: ast.stmt) -> bool:
        return self._text.scope(statement) is self._text.tree

    def is_captured(self, name: str, statement: ast.stmt) -> bool:
        """Whether code that we cannot follow may read it at any moment."""
        scope = self._text.scope(statement)
        if scope not in self._captured:
            opaque = isinstance(scope, ast.ClassDef) or reads(scope) & _REFLECTION
            self._captured[scope] = None if opaque else deferred_reads(scope)
        captured = self._captured[scope]
        guarded = any(
            isinstance(o, ast.Try | ast.TryStar)
            and name in reads(o) - set().union(*map(reads, o.body))
            for _, o, _ in self._text.around(statement)
        )
        return captured is None or name in captured or guarded

    def is_shared(self, name: str, statement: ast.stmt) -> bool:
        return self.is_top_level(statement) and (self._elsewhere is None or name in self._elsewhere)

    def carried(self, statement: ast.stmt) -> set[str]:
        """The names that pass from one run of the cell, or one turn of a loop, to the next."""
        found: set[str] = set()
        for _, owner, _ in self._text.around(statement):
            if isinstance(owner, FUNCTIONS):
                break
            if isinstance(owner, ast.Module | ast.For | ast.While):
                found |= _exposed(owner.body)[0] & writes(owner)
        return found

    def read_after(self, name: str, statement: ast.stmt) -> bool:
        if self.is_captured(name, statement):
            return True
        if statement not in self._after:
            self._after[statement] = self._flow(statement)
        read, killed = self._after[statement]
        return name in read or (name not in killed and self.is_shared(name, statement))

    def _flow(self, statement: ast.stmt) -> tuple[set[str], set[str]]:
        read: set[str] = set()
        killed: set[str] = set()
        for depth, (inner, owner, block) in enumerate(self._text.around(statement)):
            later = _exposed(block[block.index(inner) + 1 :])  # type: ignore[arg-type]
            read |= later[0] - killed
            killed |= later[1] if not depth else set()
            if isinstance(owner, FUNCTIONS):
                break
            if isinstance(owner, ast.Module):  # a cell can be run again
                read |= _exposed(block)[0] - killed
            elif isinstance(owner, ast.Try | ast.TryStar):
                rest = (*owner.handlers, *owner.orelse, *owner.finalbody)
                read |= set().union(*map(reads, rest))
            elif isinstance(owner, ast.For | ast.AsyncFor | ast.While):
                read |= _exposed([owner])[0] - killed
        return read, killed

    def may_drop(self, name: str, statements: list[ast.stmt]) -> bool:
        """Whether these statements may leave the name unassigned."""
        if self.read_after(name, statements[-1]):
            return False
        if not self.is_top_level(statements[0]):
            return True
        # Another assignment in the cell would show through, with a value that is not the old one.
        inside = {id(node) for statement in statements for node in ast.walk(statement)}
        names = (node for node in ast.walk(self._text.tree) if isinstance(node, ast.Name))
        scoped = {
            id(n)
            for f in ast.walk(self._text.tree)
            if isinstance(f, FUNCTIONS)
            for n in ast.walk(f)
        }
        return not any(
            n.id == name and isinstance(n.ctx, ast.Store) and id(n) not in inside | scoped
            for n in names
        )
