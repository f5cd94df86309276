"""Follows the values that make their items only when asked: generators, `zip` and their like.

The loop's body is handed to whatever makes the items, and so runs in between, as it really does.
"""

import ast
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ...core.operands import Library, Object, Variables
from ..code.liveness import is_generator
from ..code.text import walk
from ..graph import (
    OLDER,
    Access,
    Array,
    Closure,
    NotUnderstoodError,
    Plain,
    Unknown,
    function_of,
    parts,
)
from . import escape
from .doubts import unsteady
from .evidence import origin
from .frames import Exit
from .machine import FAILURES, Body
from .members import as_tuple
from .objects import Objects, special


class _Abandon(BaseException):
    """Carries a loop's `break` or `return` out through the generator that feeds the loop."""

    def __init__(self, leaving: Exit, body: object) -> None:
        self.leaving, self.body = leaving, body


def _length(items: Any) -> int | None:
    if type(items) is Plain:
        is_sized = items.is_known and type(items.value) in (range, str)
        return len(items.value) if is_sized else None
    if type(items) is Array:
        return items.shape[0] if items.ndim else None
    return len(items) if type(items) in (tuple, list) else None


class Lazy(Objects):
    """Makes such values, each an `Unknown` with an entry in `lazy`, and goes through them."""

    def deferred(self, tree: ast.Call, path: str, given: Any, feed: Callable[[Body], Any]) -> Any:
        """Returns a value whose items `feed` gives. If it may be kept, `given` escapes."""
        made = Unknown(None, None, tuple(parts(given)), path)
        if tree not in self.heads:
            data = [
                x for x in made.sources if type(x) in (Array, Unknown) and id(x) not in self.lazy
            ]
            self.opaque(tree, data, access=escape.HOLDS)
        self.lazy[id(made)] = (made, given, feed)
        return made

    def each(self, tree: ast.AST, iterable: Any, body: Body) -> None:
        if id(iterable) in self.lazy:
            self.node("loop", tree)
            entry = self.lazy.pop(id(iterable)) if iterable.is_lazy else self.lazy[id(iterable)]
            try:
                entry[2](body)
            except FAILURES:
                self.opaque(tree, entry[1], access=Access.ANYTHING)
                raise
        elif method := special(iterable, "iter"):
            self.each(tree, self.implicitly(tree, method), body)
        elif type(iterable) is Object and iterable.is_enum:
            self.skipped(tree)
            super().each(tree, Unknown(None, None, (iterable,)), body)
        else:
            super().each(tree, as_tuple(iterable), body)

    def leave_the_lazy(self) -> None:
        """Notes that code outside this run may go through the values that still have items."""
        for made, given, _ in self.lazy.values():
            if made.is_lazy:
                self.escape(given, escape.of_call(Library("builtins.map"), given))

    def counted(self, tree: ast.AST, iterable: Any, body: Callable[[int, Any], Any]) -> None:
        """Like `each`, but also gives the body the index of the item."""
        weight, count = self.weight, 0

        def turn(item: Any) -> None:
            nonlocal count
            count += max(self.weight // weight, 1)
            body(count - 1, item)

        self.each(tree, iterable, turn)

    def enumerated(self, tree: ast.Call, items: Any, start: Any) -> Any:
        if type(start) is not Plain:
            raise NotUnderstoodError

        def feed(body: Body) -> None:
            def turn(index: int, item: Any) -> None:
                body((unsteady(self.plain(start.value + index, start)), item))

            self.counted(tree, items, turn)

        return self.deferred(tree, "builtins.enumerate()", [items], feed)

    def zipped(self, tree: ast.Call, given: list[Any], combine: Callable[..., Any]) -> Any:
        """Returns the feed of `zip` or `map`. `combine` makes one item out of one of each."""
        given = list(map(as_tuple, given))
        lengths = list(map(_length, given))
        shortest = min((n for n in lengths if n is not None), default=None)
        lead = lengths.index(None if None in lengths else shortest)

        def feed(body: Body) -> None:
            ended = Exit(ast.Break)

            def turn(index: int, item: Any) -> None:
                index = index if shortest is None else min(index, shortest - 1)
                items = [
                    item if i == lead else self._item_at(tree, x, index, i)
                    for i, x in enumerate(given)
                ]
                body(combine(*items))
                if index + 1 == shortest and lengths[lead] is None:
                    raise ended

            if others := [x for x in given if _length(x) is None][1:]:
                self.opaque(tree, others)
            if shortest == 0:
                self.skipped(tree)
                return
            weight = self.weight
            try:
                self.counted(tree, given[lead], turn)
            except Exit as leaving:
                self.weight = weight
                if leaving is not ended:
                    raise

        return feed

    def _item_at(self, tree: ast.AST, items: Any, index: int, place: int) -> Any:
        if _length(items) is None:
            return self.item_of(items, (origin(self.frame, tree), place))
        self.graph.iterated.add(id(items))
        if type(items) is Array:
            self.node("loop", tree, [items]).axes = [(None,) * items.ndim]
            return self.row(tree, items, index)
        if type(items) is Plain:
            return unsteady(self.plain(items.value[index], items))
        return self.any_item(tree, items, Plain(index, is_steady=False))

    def invoke(self, tree: Any, callee: Any, args: list[Any], named: Variables) -> Any:
        if type(callee) is not Closure or not is_generator(callee.tree):
            return super().invoke(tree, callee, args, named)
        feed = functools.partial(self.generate, tree, callee, args, named)
        return self.deferred(tree, "builtins.generator()", [callee, args, named], feed)

    def generate(
        self, tree: ast.AST, callee: Any, args: list[Any], named: Variables, body: Body
    ) -> None:
        """Runs a generator's function, and the body for each item that it yields."""
        frame, visit = self.frame, self.visit

        def resume(item: Any) -> None:
            inside, self.frame, self.visit = (self.frame, self.visit), frame, visit
            try:
                body(item)
            except Exit as leaving:
                raise _Abandon(leaving, body) from None
            finally:
                self.frame, self.visit = inside

        try:
            self.call_function(function_of(callee), args, named, resume)
        except _Abandon as abandon:
            if abandon.body is not body:
                raise
            raise abandon.leaving from None
        finally:
            self.called_indirectly(tree)

    def _yield(self, tree: ast.Yield) -> Any:
        item = self.value(tree.value) if tree.value else self.plain(None)
        self._hand_over(tree, item)
        return Unknown()

    def _yieldfrom(self, tree: ast.YieldFrom) -> Any:
        def turn(item: Any) -> None:
            self._hand_over(tree, item)
            self.resume()

        self.each(tree.value, self.head(tree.value), turn)
        return Unknown()

    def _hand_over(self, tree: ast.AST, item: Any) -> None:
        """Keeps an item for the loop, whose body runs when the yielding statement has ended."""
        self.let_go(item)
        self.escape(item, Access.READS if not self.is_aside else escape.HOLDS)
        self.node("change", tree).reaches = OLDER
        self.frame.yielded.append(item)

    def resume(self) -> None:
        """Runs the loop's body for the items that the current frame has just yielded."""
        frame = self.frame
        while frame.yielded:
            item = frame.yielded.pop(0)
            if frame.consumer and self.is_aside == frame.is_aside:
                self.called_indirectly(self.visit.statement)  # any loop's body may run here
                self.let_go(item)
                frame.consumer(item)

    def manage(self, tree: ast.AST, manager: Any, body: Body) -> None:
        """Follows `with` on a generator that `contextmanager` wraps. The body runs just once."""
        left: list[Exit | None] = []

        def once(item: Any) -> None:
            if not left:
                left.append(None)
                try:
                    body(item)
                except Exit as leaving:  # the generator still goes on to its end
                    left[0] = leaving

        with contextlib.suppress(Exit):
            self.generate(tree, manager.function, manager.given[0], manager.given[1], once)
        once(Unknown())
        if left[0]:
            raise left[0]


def may_swallow(method: Any) -> bool:
    """Whether an `__exit__` may return something true, which ends an error."""
    values = (n.value for n in walk(method.function.tree) if isinstance(n, ast.Return) and n.value)
    return not all(isinstance(value, ast.Constant) and not value.value for value in values)
