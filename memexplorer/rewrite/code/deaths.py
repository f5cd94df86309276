"""Finds the statements after which a variable can be deleted, through branches and loops.

One sweep goes backwards, and notes what the later code needs of the variable. Another goes
forwards, and puts a deletion wherever the variable is surely bound and nothing needs it. Any
subset of those deletions is safe too, since leaving one out only keeps the variable bound.
"""

import ast
import enum
import functools
import re
from collections.abc import Callable, Container, Sequence, Set
from typing import Any, NamedTuple

from .liveness import mentions, reads, stores, updates, writes
from .text import EXITS, LOOPS, Text, is_parted, is_simple, walk

LAZY = (ast.comprehension, ast.Lambda, ast.IfExp, ast.BoolOp, ast.NamedExpr)
# Context managers that let an error through.
_PASSING = re.compile(r"[\w.]*\b(open|File|load|errstate|catch_warnings|Device|Stream|track)\(")


class Demand(enum.IntEnum):
    """What the code from some point on may need of a variable."""

    NOTHING = 0
    BINDING = 1  # it deletes the variable, which must therefore exist
    VALUE = 2


class Death(NamedTuple):
    """A statement after which a variable's value is never read."""

    statement: ast.stmt
    is_cleared: bool  # the code deletes it later, so it has to stay defined
    is_unread: bool  # the statement makes or changes the value, and nothing has read that


class _Jumps(NamedTuple):
    """What is needed where a `break`, a `continue` or an error leads."""

    at_break: Demand = Demand.NOTHING
    at_continue: Demand = Demand.NOTHING
    at_error: Demand = Demand.NOTHING


@functools.lru_cache(4096)
def _jumps(statement: ast.stmt) -> bool:
    """Whether a `break` or a `continue` is somewhere in a statement."""
    return any(isinstance(node, ast.Break | ast.Continue) for node in walk(statement))


class Sweep:
    """Follows one variable through one scope.

    `reading` gives the names that some code reads, and `updating` those that it assigns or writes
    into. `turning` has the loops that had a turn. With `is_interruptible`, what a loop carries
    from turn to turn stays defined throughout.
    """

    def __init__(
        self,
        text: Text,
        name: str,
        reading: Callable[[Any], Set[str]] = reads,
        turning: Container[ast.AST] = (),
        *,
        updating: Callable[[ast.stmt], Set[str]] = updates,
        is_interruptible: bool = False,
    ) -> None:
        self._text, self._name, self._reading, self._turning = text, name, reading, turning
        self._updating, self._is_interruptible = updating, is_interruptible
        self._is_unread = False  # whether the latest mention so far wrote it
        self._after: dict[ast.stmt, Demand] = {}
        self._by_a_turn: dict[
            ast.stmt, Demand
        ] = {}  # what a loop's own code needs as a turn starts
        self._found: list[Death] = []
        self._bound_at_jumps = True  # whether it is bound at each jump out of the present loop

    def deaths(self, block: Sequence[ast.stmt], *, is_given: bool, is_result: bool) -> list[Death]:
        """Returns the deaths in a block, which may leave out statements that do not mention it."""
        try:
            self._need_before(block, Demand.VALUE if is_result else Demand.NOTHING, _Jumps())
            self._bound_after(block, is_given)
        except RecursionError:  # a long chain of `elif`s
            return []
        return self._found

    def _mentions(self, *trees: Any) -> bool:
        return any(self._name in self._reading(t) or self._name in writes(t) for t in trees if t)

    def _is_plain(self, statement: ast.stmt) -> bool:
        """Whether we follow the variable into a statement's blocks."""
        match statement:
            case ast.With(items):
                return not self._mentions(*items)
            case ast.Try(_, handlers, orelse, finalbody):
                others = (*handlers, *orelse, *finalbody)
                return not (self._mentions(*others) or any(map(_jumps, others)))
        return isinstance(statement, ast.If | ast.For | ast.While)

    # Backwards.

    def _need_before(self, block: Sequence[ast.stmt], need: Demand, exits: _Jumps) -> Demand:
        for statement in reversed(block):
            self._after[statement] = need = max(need, exits.at_error)
            if self._mentions(statement) or _jumps(statement):
                need = self._need_of(statement, need, exits)
            elif isinstance(statement, EXITS):
                need = Demand.NOTHING
        return max(need, exits.at_error)

    def _need_of(self, statement: Any, need: Demand, exits: _Jumps) -> Demand:
        if is_simple(statement):
            return self._need_of_simple(statement, need, exits)
        if not self._is_plain(statement):
            return Demand.VALUE if self._mentions(statement) else max(need, *exits)
        if isinstance(statement, ast.For | ast.While):
            return self._need_of_loop(statement, need, exits)
        if isinstance(statement, ast.If):
            arms = [self._need_before(b, need, exits) for b in (statement.body, statement.orelse)]
            return max(self._read(statement.test), *arms)
        # After a caught error, the code goes on below the statement.
        return self._need_before(statement.body, need, exits._replace(at_error=need))

    def _need_of_simple(self, statement: ast.stmt, need: Demand, exits: _Jumps) -> Demand:
        match statement:
            case ast.Break():
                return exits.at_break
            case ast.Continue():
                return exits.at_continue
            case ast.Delete(targets) if all(isinstance(t, ast.Name) for t in targets):
                return Demand.BINDING if self._name in writes(statement) else need
        is_replaced = isinstance(statement, EXITS) or self._name in _assigned(statement)
        return max(self._read(statement), Demand.NOTHING if is_replaced else need)

    def _need_of_loop(self, loop: ast.For | ast.While, need: Demand, exits: _Jumps) -> Demand:
        head = loop.target if isinstance(loop, ast.For) else loop.test
        if loop not in self._by_a_turn:
            alone = self._need_before(loop.body, Demand.NOTHING, _Jumps())
            is_counter = isinstance(loop, ast.For) and self._name in _targets(loop.target)
            self._by_a_turn[loop] = max(self._read(head), Demand.NOTHING if is_counter else alone)
        own = self._by_a_turn[loop]
        at_head = max(own, need, self._need_before(loop.orelse, need, exits))
        at_error = max(exits.at_error, own) if self._is_interruptible else exits.at_error
        self._need_before(loop.body, at_head, _Jumps(need, at_head, at_error))
        return max(at_head, self._read(getattr(loop, "iter", head)))

    def _read(self, tree: ast.AST) -> Demand:
        return Demand.VALUE if self._name in self._reading(tree) else Demand.NOTHING

    # Forwards.

    def _bound_after(self, block: Sequence[ast.stmt], is_bound: bool) -> bool:
        is_used = False  # since the last place for a deletion
        for statement in block:
            if (is_mentioned := self._mentions(statement)) or _jumps(statement):
                is_bound = self._bound_by(statement, is_bound)
            if isinstance(statement, EXITS):
                return True  # nothing runs after it
            is_used |= is_mentioned
            if is_used and self._may_be_followed(statement):
                is_used, need = False, self._after[statement]
                if is_bound and need is not Demand.VALUE:
                    self._found.append(Death(statement, need is Demand.BINDING, self._is_unread))
                    is_bound = need is Demand.BINDING
        return is_bound

    def _may_be_followed(self, statement: ast.stmt) -> bool:
        """Whether a line added below a statement would come next in its block."""
        text, block = self._text, self._text.home[statement][1]
        following = block[text.position[statement] + 1 : text.position[statement] + 2]
        if following and following[0].lineno == statement.end_lineno:
            return False
        is_an_elif = text.text.startswith("elif", text.start(statement))
        return not (text.ahead_of(block[0]).strip() or (is_an_elif and not is_simple(statement)))

    def _bound_by(self, statement: Any, is_bound: bool) -> bool:
        if isinstance(statement, ast.Break | ast.Continue):
            self._bound_at_jumps &= is_bound
            return True
        if not self._is_plain(statement) and self._mentions(statement):
            self._is_unread = self._name in self._updating(statement)
        elif self._mentions(getattr(statement, "test", None), getattr(statement, "iter", None)):
            self._is_unread = False
        if is_simple(statement):
            return self._bound_by_simple(statement, is_bound)
        if not self._is_plain(statement):
            return self._unless_lost(statement, is_bound, len(self._found))
        if isinstance(statement, ast.For | ast.While):
            return self._bound_by_loop(statement, is_bound)
        count, by_the_body = len(self._found), self._bound_after(statement.body, is_bound)
        match statement:
            case ast.If(ast.Constant(1)):  # it stands for `%time`
                return by_the_body
            case ast.If():
                return self._bound_after(statement.orelse, is_bound) and by_the_body
            case ast.With(items) if all(_PASSING.match(ast.unparse(item)) for item in items):
                return by_the_body
        return self._unless_lost(statement, is_bound, count)

    def _bound_by_simple(self, statement: ast.stmt, is_bound: bool) -> bool:
        if isinstance(statement, ast.Delete):
            return is_bound and self._name not in writes(statement)
        if is_bound or self._name in _assigned(statement):
            return True
        is_eager = not any(isinstance(node, LAZY) for node in walk(statement))
        is_run = is_eager and isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr)
        return is_run and self._name in reads(statement)  # or it would have raised

    def _unless_lost(self, statement: ast.stmt, is_bound: bool, count: int) -> bool:
        """Whether it stays bound, wherever a statement is left. `count` deaths came before that."""
        for node in walk(statement):
            match node:
                case ast.Name(name, ast.Del()) | ast.ExceptHandler(name=name) if name == self._name:
                    is_bound = False
        is_bound &= len(self._found) == count
        if _jumps(statement):
            self._bound_at_jumps &= is_bound
        return is_bound

    def _bound_by_loop(self, loop: ast.For | ast.While, is_bound: bool) -> bool:
        count, outer = len(self._found), self._bound_at_jumps
        is_counter = isinstance(loop, ast.For) and self._name in _targets(loop.target)
        self._bound_at_jumps = True
        by_a_turn = self._bound_after(loop.body, is_bound or is_counter) and self._bound_at_jumps
        self._bound_at_jumps = outer
        if is_bound and not by_a_turn:  # the second turn starts without it
            del self._found[count:]
            return self._bound_by_loop(loop, False)
        is_nested = any(isinstance(owner, LOOPS) for _, owner, _ in self._text.around(loop))
        at_the_end = by_a_turn and (is_bound or (loop in self._turning and not is_nested))
        return self._bound_after(loop.orelse, at_the_end) and at_the_end


def last_parallel(text: Text, statement: ast.stmt) -> ast.stmt:
    """Returns the last of the lines in a row that differ from this one only in names and numbers.

    None of them reads what another assigns, as with the lines for x, y and z.
    """
    shape, assigned = list(map(type, walk(statement))), set(writes(statement))
    for lower in text.home[statement][1][text.position[statement] + 1 :]:
        is_plain = (
            is_simple(lower) and text.owns_its_lines(lower) and "__magic__" not in mentions(lower)
        )
        if not is_plain or list(map(type, walk(lower))) != shape or assigned & reads(lower):
            break
        if is_parted(text, statement, lower):
            break
        statement, assigned = lower, assigned | writes(lower)
    return statement


def _targets(target: ast.expr) -> set[str]:
    return {part.id for part in getattr(target, "elts", [target]) if isinstance(part, ast.Name)}


def _assigned(statement: ast.stmt) -> set[str]:
    """Returns the names that a statement assigns for certain, also with an annotation."""
    is_annotated = isinstance(statement, ast.AnnAssign) and statement.value
    return _targets(statement.target) if is_annotated else stores(statement)  # type: ignore[attr-defined]
