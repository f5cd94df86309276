"""Picks the turns of a loop that are followed, and evaluates comprehensions."""

import ast
from collections.abc import Iterator
from typing import Any, TypeAlias

from ...core.operands import Object
from ..code.liveness import reads, writes
from ..code.text import LOOPS, walk
from ..graph import (
    NEVER,
    OLDER,
    Array,
    Closure,
    Node,
    NotUnderstoodError,
    Plain,
    Unknown,
    concrete,
    function_of,
    parts,
)
from ..ops.table import PICKING
from . import escape, keys
from .doubts import unsteady
from .evidence import origin
from .expressions import Expressions
from .machine import FAILURES, MOST_LISTED, Body, buffers_in, form_of
from .mutation import RANDOM_STATE, mutated
from .shifts import Birth

MOST_SETTLING = 5  # turns that we follow while variables change their types
CLOSE_TURNS = 32  # turns that we follow while they change their sizes, where no record shows those
MOST_ITEMS = 64  # a loop over a list of up to so many items is followed in full
_FEW_KEYS = 8  # and so is a range this short, if the loop picks from a list or a dict
_MOST_KEYS = 32  # or this short, if the items may differ
_MOST_KEYED_WORK = 12_000  # unless its turns would evaluate more expressions than this
_UNKNOWN_TURNS = 3  # what we assume for a loop of unknown length
_Comprehension: TypeAlias = ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp


def _size_of(x: Any) -> Any:
    is_count = type(x) is Plain and type(x.value) is int and x.is_known and x.is_steady
    return x.value if is_count else (form_of(x), x.shape if type(x) is Array else None)


def _may_differ(table: Any) -> bool:
    """Whether a container's items may have different sizes."""
    return type(table) is dict or Object in map(type, table) or len(set(map(_size_of, table))) > 1


def _is_a_sweep(items: list[Any]) -> bool:
    """Whether these are many floats whose values we do not know, so that turns look alike."""
    is_float = (type(x) is Array and not x.ndim and x.dtype.kind == "f" for x in items)
    return len(items) > _FEW_KEYS and all(is_float) and len(set(map(form_of, items))) == 1


def _is_known_sequence(x: Any) -> bool:
    return type(x) is Plain and x.is_known and type(x.value) in (range, str)


def has_items(tree: ast.expr, iterable: Any) -> bool:
    """Whether a loop is sure to have a turn. A list or an array may be empty for other data."""
    if type(iterable) is Plain:
        return iterable.is_known and bool(iterable.value)
    return (type(iterable) is tuple or isinstance(tree, ast.List)) and bool(iterable)


def _made_of(tree: _Comprehension) -> list[ast.expr]:
    return [tree.key, tree.value] if isinstance(tree, ast.DictComp) else [tree.elt]


class Loops(Expressions):
    """Follows a few turns of each loop, which stand for the rest."""

    def head(self, tree: ast.expr) -> Any:
        """Evaluates an expression whose items are about to be gone through."""
        self.heads.add(tree)
        return self.value(tree)

    def each(self, tree: ast.AST, iterable: Any, body: Body) -> None:
        """Runs the body of a loop for each item that we follow."""
        lists = [(x, len(x)) for x in map(self.visit.values.get, walk(tree)) if type(x) is list]
        for item in self._iterations(tree, iterable):
            body(item)
        if any(len(items) > count for items, count in lists):  # the loop goes on to the new ones
            raise NotUnderstoodError

    def _iterations(self, tree: ast.AST, iterable: Any) -> Iterator[Any]:
        """Yields the items of a loop. Of many it yields a few, and sets `weight` for each."""
        node = self.node("loop", tree, [iterable] if type(iterable) is Array else [])
        node.axes = [(None,) * x.ndim for x in node.inputs]
        self.graph.iterated.add(id(iterable))
        if type(iterable) in (tuple, list, dict):
            items = list(map(Plain, iterable) if type(iterable) is dict else iterable)
            if not items:
                self.skipped(tree)
            is_long = len(items) > MOST_ITEMS or _is_a_sweep(items)
            yield from self._some_items(tree, items) if is_long else items
        elif _is_known_sequence(iterable):
            node.numbers = [iterable]
            yield from self._some_values(tree, iterable)
        elif type(iterable) is Array and iterable.ndim:
            yield from self._some_rows(node, iterable)
        else:
            key = origin(self.frame, tree)
            self.opaque(tree, iterable)
            for _ in self.guessed_turns(node, self.evidence.loop_counts.get(key, _UNKNOWN_TURNS)):
                yield self.item_of(iterable, (key, "item"))

    def _some_values(self, tree: ast.AST, iterable: Plain) -> Iterator[Plain]:
        """Yields a range's values. If they pick items, no turn can stand for another."""
        values, start, done = iterable.value[:NEVER], self.graph.work, 0
        if 2 < len(values) <= _MOST_KEYS and iterable.is_steady and self._picks_items(len(values)):
            for value in values:
                yield Plain(value, iterable.born)
                done += 1
                if done == 1 and (self.graph.work - start) * len(values) > _MOST_KEYED_WORK:
                    break
            else:
                return
        has_short_end = type(values) is range and values.step > 1
        for i in self._turns(tree, len(values) - done, has_short_end=has_short_end):
            yield Plain(values[done + i], iterable.born, is_steady=len(values) <= 2)

    def _picks_items(self, count: int) -> bool:
        """Whether a loop's turns differ: each picks an item, such as a layer, or makes one.

        The latter is as in `u, v, w = (zeros(n) for _ in range(3))`.
        """
        match statement := self.visit.statement:
            case ast.Assign([ast.Tuple()], ast.GeneratorExp() | ast.ListComp()):
                return True
        loops = (node for node in walk(statement) if isinstance(node, ast.For | ast.comprehension))
        own = next((set(writes(loop.target)) for loop in loops), set[str]())
        tables = keys.picked_from(statement, own, self.look_up)
        return any(count <= _FEW_KEYS or _may_differ(table) for table in tables)

    def _some_items(self, tree: ast.AST, items: list[Any]) -> Iterator[Any]:
        if len({(form_of(x), getattr(x, "shape", 0)) for x in parts(items)[1:]}) > 1:
            self.graph.sampled.update(buffers_in(items))
        self.escape([x for x in parts(items) if type(x) in (Closure, Object)])  # we skip most
        items = list(map(unsteady, items))
        self.blur(items)
        for i in self._turns(tree, len(items)):
            yield items[i]

    def _some_rows(self, node: Node, x: Array) -> Iterator[Array]:
        tree, count, born = node.tree, x.shape[0], x.buffer.born
        if 0 <= born < self.now and self.graph.nodes[born].op in PICKING:
            seen = self.evidence.loop_counts.get(origin(self.frame, tree), count)
            turns = self.guessed_turns(node, min(count, seen))
        else:
            turns = self._turns(tree, count)
        for i in turns:
            yield self.row(tree, x, i)

    def guessed_turns(self, node: Node, count: int) -> Iterator[int]:
        self.graph.guessed[node] = (count, NEVER)
        yield from self._turns(node.tree, count)
        self.graph.guessed[node] = (count, self.now)

    def _turns(self, tree: ast.AST, count: int, *, has_short_end: bool = False) -> Iterator[int]:
        """Yields the indexes of the turns to follow, and sets `weight` for each."""
        weight, start = self.weight, self.now
        if not count:
            self.skipped(tree)
        for i, times in self._sampled(count, has_short_end=has_short_end):
            self.weight = weight * times
            if times > 1:
                self.shifts.repeat(start)
            yield i
            self.weight = weight

    def follows_closely(self) -> bool:
        """Whether to follow a loop while its sizes change. An inner one would cost too much."""
        outer = (visit.statement for visit in list(self.visit.outwards())[1:])
        return not any(isinstance(s, LOOPS) for s in outer) and self.evidence.is_unseen(self.visit)

    def _sampled(self, count: int, *, has_short_end: bool) -> Iterator[tuple[int, int]]:
        """Yields the turns to follow, each with how many it stands for.

        They are the first, then more for as long as variables change their kinds, and the last.
        A loop over slices may end with a shorter one, which then stands only for itself.
        """

        def kinds() -> dict[str, Any]:
            form = _size_of if is_close else form_of
            return {name: form(value) for name, value in self.frame.locals.items()}

        done, is_close = 0, self.follows_closely()
        least, end = 2 if is_close else 1, count - 2 if has_short_end else count - 1
        while done < min(end, CLOSE_TURNS if is_close else MOST_SETTLING):
            before = kinds()
            yield done, 1
            done += 1
            is_settled = all(before.get(name, kind) == kind for name, kind in kinds().items())
            if is_settled and done >= least:
                break
        else:
            if is_close and done < end:  # the last turn meets what the one before it left
                yield end - 1, end - done
                done = end
        if end >= 0:
            yield end, end + 1 - done
        if has_short_end and count > 0:
            yield count - 1, 1

    def _elements(self, tree: _Comprehension, body: Body, depth: int = 0) -> None:
        if depth == len(tree.generators):
            is_pair = isinstance(tree, ast.DictComp)
            body(tuple(map(self.value, _made_of(tree))) if is_pair else self.value(*_made_of(tree)))
            return
        loop = tree.generators[depth]

        def turn(item: Any) -> None:
            self.assign(loop.target, item)
            tests = [self.truth(self.value(test)) for test in loop.ifs]
            if tests:
                self.node("branch", tree).settings = tests
            if all(test.value or not test.is_known for test in tests):
                self._elements(tree, body, depth + 1)

        self.each(loop.iter, self.head(loop.iter), turn)

    def comprehension(self, tree: _Comprehension, body: Body) -> None:
        """Gives the body a comprehension's items. Its variables hide the frame's until it ends."""
        names = {
            n.id for loop in tree.generators for n in walk(loop.target) if isinstance(n, ast.Name)
        }
        frame = self.frame
        hidden = {name: (frame.locals.pop(name, None), frame.since.get(name)) for name in names}
        first = tree.generators[0].iter
        frame.locals.update(
            {n: v for n, (v, _) in hidden.items() if v is not None and n in reads(first)}
        )
        self._elements(tree, body)
        if _made_of(tree)[0] not in self.visit.values:
            self.pass_by([tree])
        for name, (value, since) in hidden.items():
            self.let_go(frame.locals.pop(name, None))
            if value is not None:
                frame.locals[name], frame.since[name] = value, OLDER if since is None else since
        frame.touched |= names

    def _listcomp(self, tree: _Comprehension) -> Any:
        made = self.born([])
        self.comprehension(tree, lambda value: self.append(made, tree, value))
        return made

    def _setcomp(self, tree: ast.SetComp) -> Any:
        return self._unlisted(self._listcomp(tree), "builtins.set()")

    def _unlisted(self, items: list[Any], path: str) -> Unknown:
        """Returns a container of these items that we do not keep track of."""
        self.let_go(items, end=NEVER)
        self.escape(items, escape.HOLDS)
        for owner in (x for x in parts(items) if type(x) in (Object, dict)):
            self.touch(owner)
        return Unknown(None, None, tuple(parts(items)), path)

    def _dictcomp(self, tree: ast.DictComp) -> Any:
        pairs = self._listcomp(tree)
        try:
            made = self.born({concrete(key): value for key, value in pairs})
        except FAILURES:
            return self._unlisted(pairs, "builtins.dict()")
        if len(made) < len(pairs) or any(loop.ifs for loop in tree.generators):
            self.incomplete[id(made)] = made
        return made

    def _generatorexp(self, tree: ast.GeneratorExp) -> Any:
        """Evaluates a generator at once, unless it changes things and may run later."""
        if mutated([tree], self.look_up) not in (set(), {RANDOM_STATE}) and self._is_kept(tree):
            return self.skip(tree)
        made = self._listcomp(tree)
        if tree not in self.heads and self._is_kept(tree):  # it calls these with later variables
            values = map(function_of, map(self.visit.values.get, walk(tree)))
            self.escape([x for x in values if type(x) is Closure])
        self.iterators.add(id(made))
        return made

    def _is_kept(self, tree: ast.GeneratorExp) -> bool:
        """Whether a generator may outlive the expression that it is in."""
        for node in walk(self.visit.statement):
            match node:
                case ast.Assign([ast.Tuple()], items) | ast.Call(
                    ast.Name("list" | "tuple" | "sum" | "min" | "max" | "sorted" | "dict"), [items]
                ) if items is tree:
                    return False
        return True

    def append(self, items: list[Any], tree: ast.AST, value: Any) -> None:
        """Appends a value to a list, once for each turn that the current one stands for."""
        count = self.change(items, tree, value)
        items += [value] * min(count, max(MOST_LISTED + 1 - len(items), 1))
        if len(items) > MOST_LISTED:  # it has been cut short
            self.lose_track_of(items)
        if count <= 1:
            return
        since = max(self.births.get(id(items), Birth()).time, 0)
        for buffer in set(buffers_in(value)):
            if buffer.born >= since:
                buffer.copies = count * (buffer.copies if type(value) is list else 1)
