"""Picks the turns of a loop that are followed, and evaluates comprehensions."""

import ast
from collections.abc import Iterator
from typing import Any

from ..code.liveness import reads
from ..code.text import LOOPS, walk
from ..graph import NEVER, Array, Plain, parts
from ..ops.effect import Call
from .evidence import origin
from .expressions import Expressions, unsteady
from .machine import MOST_LISTED, buffers_in, form_of
from .mutation import RANDOM_STATE, mutated

CLOSE_TURNS = 32
_MOST_ITEMS, _UNKNOWN_TURNS, MOST_SETTLING = 64, 3, 5


def _size_of(x: Any) -> Any:
    is_count = type(x) is Plain and type(x.value) is int and x.is_known and x.is_steady
    return x.value if is_count else (form_of(x), x.shape if type(x) is Array else None)


class Loops(Expressions):
    def iterations(self, tree: ast.AST, iterable: Any) -> Iterator[Any]:
        """The items of a loop. Of many, we take a few that stand for the rest."""
        node = self.node("loop", tree, [iterable] * (type(iterable) is Array))
        node.axes = [(None,) * x.ndim for x in node.inputs]
        self.graph.iterated.add(id(iterable))
        items: Any
        if type(iterable) in (tuple, list, dict):
            if not iterable:
                self.skipped(tree)
            items = list(map(Plain, iterable) if type(iterable) is dict else iterable)
            if len(items) <= _MOST_ITEMS:
                yield from items
                return
            if len({(form_of(x), getattr(x, "shape", 0)) for x in parts(items)[1:]}) > 1:
                self.graph.sampled.update(buffers_in(items))
            items = [unsteady(item) for item in items]
        elif type(iterable) is Plain and iterable.is_known and type(iterable.value) in (range, str):
            items, node.numbers = iterable.value[:NEVER], [iterable]
        elif type(iterable) is Array and iterable.ndim:
            items, born = range(iterable.shape[0]), iterable.buffer.born
            if 0 <= born < self.now and self.graph.nodes[born].op in ("unique", "select"):
                items = items[: self.evidence.loop_counts.get(origin(self.frame, tree))]
                self.graph.guessed[node] = (len(items), NEVER)
        else:
            items = range(self.evidence.loop_counts.get(origin(self.frame, tree), _UNKNOWN_TURNS))
            self.opaque(tree, iterable)
            self.graph.guessed[node] = (len(items), NEVER)
        count, weight = len(items), self.weight
        if not count:
            self.skipped(tree)
        for i, times in self._sampled(count, has_short_end=getattr(items, "step", 1) > 1):
            self.weight = weight * times
            if type(iterable) is Plain and node.numbers:
                yield Plain(items[i], iterable.born, is_steady=count <= 2)
            elif type(iterable) is Array and iterable.ndim:
                yield self.add(
                    Call("view", iterable.library), tree, self.indexed(tree, iterable, Plain(i))
                )
            else:
                yield (
                    items[i]
                    if type(items) is list
                    else self.item_of(iterable, (origin(self.frame, tree), "item"))
                )
            self.weight = weight
        if node in self.graph.guessed:
            self.graph.guessed[node] = (count, self.now)

    def follows_closely(self) -> bool:
        """Whether to follow a loop while its sizes change. An inner one would cost too much."""
        outer = (visit.statement for visit in list(self.visit.outwards())[1:])
        return not any(isinstance(s, LOOPS) for s in outer) and self.evidence.is_unseen(self.visit)

    def _sampled(self, count: int, *, has_short_end: bool) -> Iterator[tuple[int, int]]:
        """The turns to follow, and how many each stands for.

        They are the first, then more for as long as variables change their kinds, and the last.
        """

        def kinds() -> dict[str, Any]:
            form = _size_of if is_close else form_of
            return {name: form(value) for name, value in self.frame.locals.items()}

        done, end, is_close = 0, count - 1 - has_short_end, self.follows_closely()
        while done < min(end, CLOSE_TURNS if is_close else MOST_SETTLING):
            before = kinds()
            yield done, 1
            done += 1
            is_settled = all(before.get(name, kind) == kind for name, kind in kinds().items())
            if is_settled and done > is_close:
                break
        else:
            if is_close and done < end:  # the last turn meets what the one before it left
                yield end - 1, end - done
                done = end
        yield from [(end, end + 1 - done)] * (end >= 0)
        yield from [(count - 1, 1)] * (has_short_end and count > 0)

    def _elements(self, tree: ast.ListComp | ast.GeneratorExp, depth: int = 0) -> Iterator[Any]:
        if depth == len(tree.generators):
            yield self.value(tree.elt)
            return
        loop = tree.generators[depth]
        for item in self.iterations(loop.iter, self.value(loop.iter)):
            self.assign(loop.target, item)
            tests = [self.truth(self.value(test)) for test in loop.ifs]
            if tests:
                self.node("branch", tree).settings = tests
            if all(test.value or not test.is_known for test in tests):
                yield from self._elements(tree, depth + 1)

    def comprehension(self, tree: ast.ListComp | ast.GeneratorExp) -> Iterator[Any]:
        """Its items one by one. Its variables are its own, and end with it."""
        names = {
            n.id for loop in tree.generators for n in walk(loop.target) if isinstance(n, ast.Name)
        }
        frame = self.frame
        hidden = {name: (frame.locals.pop(name, None), frame.since.get(name)) for name in names}
        first = tree.generators[0].iter
        frame.locals.update(
            {n: v for n, (v, _) in hidden.items() if v is not None and n in reads(first)}
        )
        yield from self._elements(tree)
        if tree.elt not in self.visit.values:
            self.pass_by([tree])
        for name, (value, since) in hidden.items():
            self.let_go(frame.locals.pop(name, None))
            if value is not None:
                frame.locals[name], frame.since[name] = value, -1 if since is None else since
        frame.snapshots.touched |= names

    def _listcomp(self, tree: ast.ListComp | ast.GeneratorExp) -> Any:
        made = self.born([])
        for value in self.comprehension(tree):
            self.append(made, tree, value)
        return made

    def _generatorexp(self, tree: ast.GeneratorExp) -> Any:
        """Its items are worked out here and now, which is right only if that changes nothing."""
        if mutated([tree], self.look_up) not in (set(), {RANDOM_STATE}) and self._is_kept(tree):
            return self.skip(tree)
        made = self._listcomp(tree)
        self.graph.iterators.add(id(made))
        return made

    def _is_kept(self, tree: ast.GeneratorExp) -> bool:
        for node in walk(self.visit.statement):
            match node:
                case ast.Assign([ast.Tuple()], items) | ast.Call(
                    ast.Name("list" | "tuple" | "sum" | "min" | "max"), [items]
                ) if items is tree:
                    return False
        return True

    def append(self, items: list[Any], tree: ast.AST, value: Any) -> None:
        count = self.change(items, tree, value)
        items += [value] * min(count, max(MOST_LISTED + 1 - len(items), 1))
        if len(items) > MOST_LISTED:  # it has been cut short
            self.lose_track_of(items)
        for buffer in set(buffers_in(value)) if count > 1 else ():
            if buffer.born >= self.births.get(id(items), (-1,))[0] and buffer.born >= 0:
                buffer.copies = count * (buffer.copies if type(value) is list else 1)
