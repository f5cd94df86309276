"""Whether anything may still read a name. When in doubt, it may."""

import ast
import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ...core.operands import WORD, parse
from .deadline import keep_time
from .reflection import QUOTED, RUNNING, quoted, reflected
from .text import FUNCTIONS, LOOPS, Text, base_of, blocks_of, walk

_NAMING = (*FUNCTIONS, ast.ClassDef, ast.MatchAs, ast.MatchStar, ast.ExceptHandler)
DEFINING = frozenset({"def", "class", "lambda"})  # words that define code which may run later
_USING_UP = ("all", "any", "sum", "min", "max", "list", "tuple")  # these run a generator at once
_DEFERRED = (*FUNCTIONS, ast.Lambda, ast.GeneratorExp, ast.ClassDef)


@functools.lru_cache(4096)
def reads(node: ast.AST) -> frozenset[str]:
    """Returns the names that some code reads or deletes, on any branch."""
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
    return frozenset(found)


@functools.lru_cache(4096)
def writes(node: ast.AST) -> frozenset[str]:
    """Returns the names that some code assigns or deletes, in any scope inside it."""
    found = set()
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load):
            found.add(part.id)
        elif isinstance(part, ast.alias):
            found.add(part.asname or part.name.partition(".")[0])
        elif isinstance(part, _NAMING):
            found.update(filter(None, [part.name]))
    return frozenset(found)


@functools.lru_cache(1024)
def declared(scope: ast.AST) -> frozenset[str]:
    """Returns the names that a function declares `global` or `nonlocal`."""
    found = (node for node in walk(scope) if isinstance(node, ast.Global | ast.Nonlocal))
    return frozenset(name for node in found for name in node.names)


def own_nodes(scope: ast.AST) -> list[ast.AST]:
    """Returns the syntax of a scope, without what is inside its functions and classes."""
    found = list(ast.iter_child_nodes(scope))
    for node in found:
        if not isinstance(node, (*FUNCTIONS, ast.Lambda, ast.ClassDef)):
            found += ast.iter_child_nodes(node)
    return found


@functools.lru_cache(1024)
def declarations(scope: ast.AST) -> dict[str, type]:
    """Returns `ast.Global` or `ast.Nonlocal` for each name that a scope itself declares."""
    found = (node for node in own_nodes(scope) if isinstance(node, ast.Global | ast.Nonlocal))
    return {name: type(node) for node in found for name in node.names}


@functools.lru_cache(1024)
def is_generator(function: ast.AST) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(function))


@functools.lru_cache(1024)
def local_names(scope: ast.AST) -> frozenset[str]:
    """Returns the variables of a function. A module has none."""
    if not isinstance(scope, (*FUNCTIONS, ast.Lambda)):
        return frozenset()
    names = parameters(scope)
    pending: list[ast.AST] = list(scope.body) if isinstance(scope.body, list) else []
    for node in pending:
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, ast.Name | ast.alias):
            names |= writes(node)
        elif not isinstance(node, ast.Lambda) and not hasattr(node, "generators"):
            pending += ast.iter_child_nodes(node)
    return frozenset(names - declared(scope))


def mentions(node: ast.AST) -> frozenset[str]:
    return reads(node) | writes(node)


def bound(statement: ast.stmt) -> frozenset[str]:
    """Returns the names that a statement may assign or delete in its own scope."""
    if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
        return frozenset([statement.name])
    return writes(statement)


def stores(statement: ast.stmt) -> set[str]:
    """Returns the names that a statement assigns for certain."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    parts = (part for target in targets for part in getattr(target, "elts", [target]))
    return {part.id for part in parts if isinstance(part, ast.Name)}


@functools.lru_cache(4096)
def stores_in(tree: ast.AST) -> frozenset[str]:
    """Returns the names that some code may give another value. `+=` is not counted."""
    updated = {node.target for node in walk(tree) if isinstance(node, ast.AugAssign)}
    names = (node for node in walk(tree) if isinstance(node, ast.Name) and node not in updated)
    return frozenset(name.id for name in names if not isinstance(name.ctx, ast.Load))


def parameters(function: Any) -> set[str]:
    spec = function.args
    every = (*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg)
    return {arg.arg for arg in every if arg}


def updates(statement: ast.stmt) -> set[str]:
    """Returns the names that a statement assigns, or whose arrays it writes into."""
    found = set(writes(statement))
    for node in walk(statement):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            found |= reads(base_of(node))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            found |= reads(node) if node.attr in ("real", "imag") else set()
        elif getattr(node, "arg", "") == "out" or getattr(node, "attr", "") == "append":
            found |= reads(getattr(node, "value", node))
    return found if not isinstance(statement, ast.Delete) else set()


def free_names(node: ast.AST) -> frozenset[str]:
    """Returns the names that a function, class or generator reads from outside itself."""
    if isinstance(node, ast.ClassDef):
        return frozenset().union(*map(free_names, ast.iter_child_nodes(node)))
    if not isinstance(node, FUNCTIONS):
        return reads(node) | declared(node)
    outside = set().union(reads(node.args), *map(reads, node.decorator_list))
    return (reads(node) - local_names(node)) | outside | declared(node)


@functools.lru_cache(1024)
def deferred_reads(scope: ast.AST) -> frozenset[str]:
    """Returns the names that code inside a scope may read at some later time."""
    found, pending = set[str](), list(ast.iter_child_nodes(scope))
    while pending:
        match node := pending.pop():
            case ast.Call(ast.Name(name), [ast.GeneratorExp() as items], []) if name in _USING_UP:
                pending += ast.iter_child_nodes(items)
            case ast.Global(names) | ast.Nonlocal(names):
                found.update(names)
            case _ if isinstance(node, _DEFERRED):
                found |= free_names(node)
            case _:
                pending += ast.iter_child_nodes(node)
    return frozenset(found)


@functools.lru_cache(4096)
def _takes(statement: ast.stmt) -> frozenset[str]:
    """Returns the names that a statement may read before it assigns them."""
    if isinstance(statement, FUNCTIONS):
        return free_names(statement)
    if not (blocks := list(blocks_of(statement))):
        return reads(statement)
    # A chain of `elif`s nests deeper than Python lets us recurse.
    tests = []
    while isinstance(statement, ast.If) and [type(s) for s in statement.orelse] == [ast.If]:
        tests.append(statement.test)
        statement = statement.orelse[0]
        blocks[-1:] = blocks_of(statement)
    others = [part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt)]
    taken = [_Positions(block).takes() for block in blocks]
    if isinstance(statement, ast.For) and isinstance(statement.target, ast.Name):
        taken[0].discard(statement.target.id)
    return frozenset().union(*map(reads, [*others, *tests]), *taken)


@functools.lru_cache(64)
def _read_by_clauses(statement: ast.Try | ast.TryStar) -> frozenset[str]:
    return frozenset().union(
        *map(reads, (*statement.handlers, *statement.orelse, *statement.finalbody))
    )


class _Positions:
    """The positions in a block at which each name is read, and is assigned for certain."""

    def __init__(self, statements: list[ast.stmt]) -> None:
        self._reads: dict[str, list[int]] = defaultdict(list)
        self._stores: dict[str, list[int]] = defaultdict(list)
        self._exits: list[int] = []
        for position, statement in enumerate(statements):
            for name in _takes(statement):
                self._reads[name].append(position)
            for name in stores(statement):
                self._stores[name].append(position)
            if any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement)):
                self._exits.append(position)

    def fate(self, name: str, start: int = 0) -> tuple[bool, bool]:
        """Returns whether a name's value may be read from `start` on, and is surely replaced."""

        def first(positions: list[int]) -> float:
            index = bisect.bisect_left(positions, start)
            return positions[index] if index < len(positions) else math.inf

        read, store = first(self._reads.get(name, [])), first(self._stores.get(name, []))
        if store < first(self._exits):
            return read <= store, True
        return read < math.inf, False

    def takes(self) -> set[str]:
        return {name for name in self._reads if self.fate(name)[0]}


def reached_by(tree: ast.AST) -> set[str]:
    """Returns the names whose earlier values some code may reach. `append` reaches none."""
    names = _takes(tree) if isinstance(tree, ast.stmt) else reads(tree)
    lists = {n.value for n in walk(tree) if isinstance(n, ast.Attribute) and n.attr == "append"}
    return {n.id for n in walk(tree) if isinstance(n, ast.Name) and n not in lists} & names


def taken_by(statements: list[ast.stmt]) -> set[str]:
    """Returns the names that some statements may read before they assign them."""
    return _Positions(statements).takes()


@functools.lru_cache(1024)
def _readings(cell: str) -> tuple[frozenset[str] | None, frozenset[str]]:
    """Returns the names that a cell may read (None for any), and those its functions may."""
    tree = parse(cell)
    if not tree.body:  # another language, perhaps, which is given variables by name
        words = frozenset(WORD.findall(cell))
        return None if words & RUNNING else words, words if words & DEFINING else frozenset()
    hidden = reflected(tree)
    called = deferred_reads(tree) | (hidden or set())  # a string may be run at any later time
    return None if hidden is None else hidden | _Positions(tree.body).takes(), called


class Readers:
    """The names that the rest of a notebook may read."""

    def __init__(self, cells: Iterable[str], by_functions: Iterable[str] = ()) -> None:
        self._cells = {cell: _readings(cell) for cell in cells}
        self._called = set(by_functions).union(*(called for _, called in self._cells.values()))

    def at_any_call(self, name: str) -> bool:
        """Whether some function may read a name, whenever it is called."""
        return name in self._called or (QUOTED in self._called and self.quotes(name))

    def quotes(self, name: str) -> bool:
        """Whether a string in some cell has this name as a word."""
        return any(name in quoted(parse(cell)) for cell in self._cells if name in cell)

    def cell_that_reads(self, name: str) -> str | None:
        found = (c for c, (names, _) in self._cells.items() if names is None or name in names)
        return next(found, None)


class Liveness:
    """What may read the names of a text, given the notebook's other cells."""

    def __init__(self, text: Text, readers: Readers, *, reads_frames: bool) -> None:
        self._text, self._readers = text, readers
        self._reads_frames = reads_frames  # some function may look at its caller's variables
        self._blocks = {id(block): block for _, block in text.home.values()}
        self._block = functools.cache(lambda key: _Positions(self._blocks[key]))

    def is_top_level(self, statement: ast.AST) -> bool:
        return self._text.scope(statement) is self._text.tree

    def _tries_around(self, statement: ast.stmt) -> list[ast.Try | ast.TryStar]:
        owners = (owner for _, owner, _ in self._text.around(statement))
        return [owner for owner in owners if isinstance(owner, ast.Try | ast.TryStar)]

    def is_captured(self, name: str, statement: ast.stmt) -> bool:
        """Whether code that we cannot follow may read a name at any moment."""
        scope = self._text.scope(statement)
        hidden = reflected(scope)
        if isinstance(scope, ast.ClassDef) or hidden is None or name in hidden:
            return True
        if self._readers.at_any_call(name) if scope is self._text.tree else self._reads_frames:
            return True
        runs_strings = QUOTED in hidden or self._readers.at_any_call(QUOTED)
        if runs_strings and (name in quoted(self._text.tree) or self._readers.quotes(name)):
            return True
        guarded = any(name in _read_by_clauses(owner) for owner in self._tries_around(statement))
        return guarded or name in deferred_reads(scope)

    def read_after(self, name: str, statement: ast.stmt) -> bool:
        """Whether the value that a name has after a statement may be read."""
        keep_time()
        if self.is_captured(name, statement):
            return True
        owners = [owner for _, owner, _ in self._text.around(statement)]
        # Under `try` or `with`, an error may skip an assignment, and the code go on without it.
        may_skip = any(isinstance(owner, ast.Try | ast.TryStar | ast.With) for owner in owners)
        for inner, owner, block in self._text.around(statement):
            read, replaced = self._block(id(block)).fate(name, self._text.position[inner] + 1)
            if read:
                return True
            if replaced and inner is statement and not may_skip:
                return False
            if isinstance(owner, FUNCTIONS):
                return False
            if isinstance(owner, LOOPS) and name in _takes(owner):
                return True
        # A cell can be run again, and other modules may import any top-level name of a file.
        if self._text.source.cell is None or self._block(id(block)).fate(name)[0]:
            return True
        return self._readers.cell_that_reads(name) is not None

    def is_needed(self, name: str, statements: list[ast.stmt]) -> bool:
        """Whether a name that these statements assign must have its value after them.

        A top-level name that the cell does not read again is a result, which the user will want.
        """
        if self.read_after(name, statements[-1]):
            return True
        last = max((i for i, s in enumerate(statements) if name in stores(s)), default=-1)
        uses = (s for s in statements[last + 1 :] if not isinstance(s, ast.Assert))
        is_used = False
        for statement in (s for s in uses if name in reads(s)):
            is_used = name not in updates(statement)
        return self.is_top_level(statements[0]) and not is_used

    def is_bound_after(self, name: str, statement: ast.stmt) -> bool:
        """Whether this text's own code has surely assigned a name by the end of a statement."""
        for inner, owner, block in self._text.around(statement):
            end = self._text.position[inner] + (1 if inner is statement else 0)
            for earlier in reversed(block[:end]):
                if name in stores(earlier):
                    return True
                if any(isinstance(n, ast.Del) for n in walk(earlier)) and name in writes(earlier):
                    return False
            if isinstance(owner, FUNCTIONS):
                return name in parameters(owner)
            if isinstance(owner, LOOPS) and name in writes(owner):
                return False
        return False
