"""Models a notebook with another value for one constant, from its run with the present one.

Code that we follow is simply interpreted again. What only the record shows has to be scaled, and
that is done in two ways. In the *cautious* model, an unknown call grows with the square of the
arrays, as work on all pairs would, and a mask selects everything. In the *hopeful* one, such a call
needs what it did, and a mask selects the share that it did.
"""

import ast
import copy
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from ....core import events as ev
from ....core.operands import Constant, Source, Sparse, Tensor
from ....core.stacks import Frame
from ....sources import session as sessions
from ...code.liveness import writes
from ...code.settings import SizeSetting
from ...graph import Graph, Node, Visit, contiguous, parts, top_visits
from ...interpret.callers import problems
from ...interpret.evidence import Cost, maker
from ...interpret.unsteady import has_unsteady_size
from ...ops.backends import CUPY
from ...ops.table import FINDING
from .. import guesses, unsized
from ..memory import Profile
from ..unsized import Gap
from .dependence import Dependence, key_of, numbers_of
from .evidence import Extrapolate
from .model import Model
from .recorded import Lack

_MOST_ROUNDS = 8  # each takes the new lengths through one more unknown call
_BUFFERS = 1 << 17  # bytes that a library takes for itself, whatever the size


class Resized(Model):
    """A copy of a model, whose graphs have another value for a constant."""

    def __init__(self, model: Model, setting: SizeSetting, size: int) -> None:
        vars(self).update(vars(model))
        self.setting, self.size = setting, size
        self.evidence, self.recorded = copy.copy(model.evidence), copy.copy(model.recorded)
        for name in ("resolved", "costs", "shares", "workspaces", "plans"):
            setattr(self.evidence, name, dict(getattr(model.evidence, name)))
        self.recorded.peaks = {}
        self.recorded.lacking = {i: list(own) for i, own in model.recorded.lacking.items()}

    def graph(self, edits: Mapping[Source, str] | None = None) -> Graph:
        return super().graph(self.setting.put(self.size, edits or {}))


class Scaled(NamedTuple):
    """The notebook at one size. The models say nothing if there is any code in `blind`."""

    cautious: Resized
    hopeful: Resized
    graph: Graph  # by the cautious model
    growth: float  # of the array that grows fastest
    blind: list[Gap]  # code whose needs have no bound at this size
    bounded: list[Gap]  # code that the two models differ on, each with the bytes between them


class _StaleError(Exception):
    """A recorded value has a length that cannot be told for another size."""


def _carried(value: Any, lengths: Mapping[int, set[int]]) -> Any:
    """Returns a recorded value, with each length changed as the same length of its operands is."""
    if type(value) in (Tensor, Sparse):
        if any(n > 1 and len(lengths.get(n, ())) != 1 for n in value.shape):
            raise _StaleError
        shape = tuple(max(lengths[n]) if n > 1 else n for n in value.shape)
        if type(value) is Sparse or shape == value.shape:
            return dataclasses.replace(value, shape=shape)
        return dataclasses.replace(value, shape=shape, strides=_strides_for(shape, value), offset=0)
    if type(value) in (tuple, list):
        return type(value)(_carried(item, lengths) for item in value)
    if any(type(x) in (Tensor, Sparse) for x in parts(value)):
        raise _StaleError
    return value


def _strides_for(shape: tuple[int, ...], x: Tensor) -> tuple[int, ...]:
    gap = 1 if x.strides == contiguous(x.shape, x.dtype) else 2  # a reshape then copies
    return tuple(gap * step for step in contiguous(shape, x.dtype))


def _sizes(graph: Graph) -> dict[Hashable, int]:
    """Returns the bytes of the largest new array that each expression gives."""
    found = defaultdict[Hashable, int](int)
    for node in graph.nodes:
        for x in (x for x in node.outputs if x.buffer.born == node.time):
            found[key_of(node)] = max(found[key_of(node)], x.nbytes)
    return found


class Scaling:
    """Makes the models of a notebook for other values of a constant than the `value` that ran."""

    def __init__(self, model: Model, setting: SizeSetting, value: int, small: Graph) -> None:
        self.model, self.setting, self.value, self.small = model, setting, value, small
        self._numbers, self._sizes = numbers_of(small), _sizes(small)
        self._unknown = {key_of(node) for node in small.nodes if node.op == "opaque"}

    def at(self, size: int, extrapolate: Extrapolate) -> Scaled:
        model, tried = Resized(self.model, self.setting, size), dict[Hashable, Cost]()
        for _ in range(_MOST_ROUNDS):
            graph, known = model.graph(), dict(model.evidence.resolved)
            dependence = Dependence(self._numbers, graph)
            calls = [n for n in dependence.nodes if n.op == "opaque" and not n.visit.is_aside]
            stale = [n for n in calls if not self._carry(n, model, dependence, extrapolate, tried)]
            if known == model.evidence.resolved:
                break
        else:
            stale += (
                n for n in calls if known.get(key_of(n)) != model.evidence.resolved.get(key_of(n))
            )
        judge = unsized.Judge(graph, model.evidence, model.joined.locate)
        light = {n for n in graph.nodes if n.op == "opaque" and judge.needs_little(n)}
        growth = max(self._growth(graph), size / self.value, 1)
        if stale and self._are_negligible(stale, model, graph, growth):
            stale = []
        stale += (node for node in calls if key_of(node) not in self._unknown and node not in light)
        stale += self._counting(model, graph, calls)
        blind = [
            *map(self._gap, stale),
            *self._failing(graph),
            *self._loops(graph, dependence),
            *self._branches(graph, dependence, light),
        ]
        models = model, Resized(model, self.setting, size)
        bounded = [
            *self._bound_the_calls(models, calls, tried, light, growth),
            *self._bound_the_masks(model, graph, dependence),
            *self._bound_the_lacks(model, growth),
        ]
        return Scaled(*models, model.graph(), growth, list(dict.fromkeys(blind)), bounded)

    def _gap(self, node: Node, most: int | None = None) -> Gap:
        return unsized.gap_at(node, self.model.joined.locate)._replace(most=most)

    def _line_of(self, visit: Visit) -> Gap:
        place = self.model.joined.locate(visit.text, visit.line)
        return Gap(place.code, str(place))

    def _growth(self, graph: Graph) -> float:
        """Returns the factor by which the array that grows fastest has grown."""
        old = self._sizes
        return max([1, *(size / old[key] for key, size in _sizes(graph).items() if old.get(key))])

    def largest_that_grows(self, graph: Graph) -> int:
        """Returns the bytes, in the run, of the largest array that differs in this graph."""
        new = _sizes(graph)
        return max((size for key, size in self._sizes.items() if new[key] != size), default=0)

    def _carry(
        self,
        node: Node,
        model: Resized,
        dependence: Dependence,
        extrapolate: Extrapolate,
        tried: dict[Hashable, Cost],
    ) -> bool:
        """Gives an unknown call its result at the new size. Returns False if that is not known."""
        key, tree, values = key_of(node), node.tree, node.visit.values
        if isinstance(tree, ast.stmt):  # its outputs are parts of an unknown value
            return not any(x.ndim for x in node.outputs)
        if isinstance(tree, ast.Call) and key in self._unknown:
            named = {k.arg or "": values.get(k.value) for k in tree.keywords}
            result, cost = extrapolate(values.get(tree.func), [*map(values.get, tree.args)], named)
            if cost and None not in parts(result):
                if cost.high >= tried.get(key, cost).high:
                    model.evidence.resolved[key], tried[key] = result, cost
                return True
        if (seen := self.model.evidence.resolved.get(key)) is not None:
            lengths = dependence.lengths(key)
            lengths[self.value].add(model.size)
            try:
                model.evidence.resolved[key] = _carried(seen, lengths)
            except _StaleError:
                return False
        return True

    def _are_negligible(
        self, calls: list[Node], model: Resized, graph: Graph, growth: float
    ) -> bool:
        """Whether these calls' arrays, such as a few timings, could grow at worst to no effect."""
        other = Resized(model, self.setting, model.size)
        for key in map(key_of, calls):
            if type(x := model.evidence.resolved.get(key)) is not Tensor or len(x.shape) != 1:
                return False
            other.evidence.resolved[key] = dataclasses.replace(
                x, shape=(int(x.shape[0] * growth**2),)
            )
            size = other.evidence.resolved[key].nbytes
            other.evidence.costs[key] = Cost(size, size)
        again, old = other.graph(), _sizes(graph)
        more = sum(size - old[key] for key, size in _sizes(again).items())
        return problems(again) <= problems(graph) and more * 100 < Profile(graph).peak

    def _counting(self, model: Resized, graph: Graph, calls: list[Node]) -> list[Node]:
        """Returns the unknown calls whose recorded numbers, if changed, change an array."""
        other, found = Resized(model, self.setting, model.size), list[Node]()

        def changed(x: Any) -> Any:
            if type(x) in (tuple, list):
                return type(x)(map(changed, x))
            if type(x) is not Constant or not isinstance(x.value, int | float):
                return x
            return Constant(not x.value if type(x.value) is bool else 2 * x.value + 1)

        for node in calls:
            if (seen := model.evidence.resolved.get(key_of(node))) != changed(seen):
                other.evidence.resolved[key_of(node)] = changed(seen)
                found.append(node)
        if not found:
            return []
        again = other.graph()
        is_same = _sizes(again) == _sizes(graph) and Profile(again).peak == Profile(graph).peak
        return [] if is_same else found

    def _failing(self, graph: Graph) -> Iterator[Gap]:
        """Yields the code that may fail at this size, or that the record had to correct."""
        old, new = top_visits(self.small), top_visits(graph)
        if len(old) != len(new) or not graph.is_whole:  # it raises, or is too long to follow
            yield self._line_of(graph.visits[-1])
        yield from (Gap(doubt, "it may fail") for doubt in graph.doubts - self.small.doubts)
        for (above, visit), now in zip(itertools.pairwise(old), new[1:], strict=False):
            for name in (n for n, x in visit.before.items() if above.after.get(n) is not x):
                was, became = (getattr(v.get(name), "shape", 0) for v in (above.after, now.before))
                if not was or (became != was and became != visit.before[name].shape):
                    makers = (v for v in old[: old.index(visit)] if name in writes(v.statement))
                    yield self._line_of([above, *makers][-1])

    def _loops(self, graph: Graph, dependence: Dependence) -> Iterator[Gap]:
        """Yields the loops whose count of turns may change, and with it their needs."""
        locate, least = self.model.joined.locate, unsized.least_in(graph)
        loops = [n for n in dependence.nodes if n.op == "loop" or isinstance(n.tree, ast.While)]
        heads = {loop.visit for loop in loops}
        counted = [  # a count that such a loop leaves may be wrong, since we skip its turns
            node
            for node in graph.nodes
            if node.outputs and has_unsteady_size(node)
            if node.allocated or heads.isdisjoint(node.visit.outwards())
        ]
        for visit, head in guesses.heads(graph, loops and [*loops, *counted], least):
            yield Gap(head, str(locate(visit.text, visit.line)))

    def _branches(self, graph: Graph, dependence: Dependence, light: set[Node]) -> Iterator[Gap]:
        """Yields the tests that may come out otherwise, and then lead to large arrays."""
        least = unsized.least_in(graph)
        ran = {node.tree for node in graph.nodes if not node.visit.is_aside}
        for node in (n for n in dependence.nodes if n.op == "branch" and not n.visit.is_aside):
            inside = graph.nodes[node.time : node.visit.end]
            aside = (n for n in inside if n.tree not in ran and n not in light)
            if not isinstance(node.tree, ast.Try) and any(_may_be_large(n, least) for n in aside):
                yield self._gap(node)

    def _bound_the_calls(
        self,
        models: tuple[Resized, Resized],
        calls: list[Node],
        tried: dict[Hashable, Cost],
        light: set[Node],
        growth: float,
    ) -> Iterator[Gap]:
        """Sets each unknown call's cost in both models. Yields the calls where the two differ."""
        old = self.model.evidence
        unlisted = Cost() if old.library == CUPY.name else Cost(ev.LARGE)  # it has no line
        for key, node in {key_of(node): node for node in calls}.items():
            if key in tried:
                for model in models:
                    model.evidence.costs[key] = tried[key]
                continue
            cost = old.costs.get(key, Cost() if node in light else unlisted)
            before, after = (
                sum(x.nbytes for x in parts(e.resolved.get(key)) if type(x) is Tensor)
                for e in (old, models[0].evidence)
            )
            if not before or cost.kept < before // 2:  # its result is no new array
                before = after = 0
            before = old.backend.block_size(before)
            high, kept = (max(size - before, 0) for size in (cost.high, cost.kept))
            for model, times in zip(models, (growth**2, 1), strict=True):
                lasting = 0 if after else int(cost.lasting * times)
                own = Cost(after + int(high * times), after + int(kept * times), lasting)
                model.evidence.costs[key] = own
            yield self._gap(node, int(high * (growth**2 - 1)))

    def _bound_the_masks(
        self, cautious: Resized, graph: Graph, dependence: Dependence
    ) -> Iterator[Gap]:
        for node in dependence.nodes:
            if node.op in ("select", *FINDING):
                keys = key_of(node), maker(graph, node.inputs[-1].buffer)
                cautious.evidence.shares |= dict.fromkeys(keys, 1.0)
            elif node.op == "unique":
                cautious.evidence.distinct = 0
            else:
                continue
            x = node.inputs[0]
            most = 8 * x.ndim * x.size if node.op in FINDING else x.nbytes
            yield self._gap(node, most - sum(found.nbytes for found in node.outputs))

    def _bound_the_lacks(self, cautious: Resized, growth: float) -> Iterator[Gap]:
        """Scales the bytes that the run needed beyond its graph, as in a thread or a rare turn."""
        model, lacking = self.model, cautious.recorded.lacking
        # A write may copy its operand first, which then grows no faster than the arrays.
        writers = (n.visit for n in self.small.nodes if n.writes and not n.visit.is_aside)
        lines = {(visit.text.source.file, visit.line) for visit in writers}
        lines |= unsized.modelled_lines(self.small)

        def is_modelled(frame: Frame) -> bool:
            return model.evidence.line_of(frame.file, frame.line) in lines

        for index, cell in enumerate(model.joined.cells):
            if (span := cell.span) is None:
                continue
            lacks = lacking.get(index, [])
            lacking[index] = [x._replace(size=_grown(x.size, growth)) for x in lacks]
            if more := sum(_grown(x.size, growth) - x.size for x in lacks):
                yield Gap(cell.source.file, "it needed more than its code shows", more)
            with sessions.reading(model.record):
                gaps = unsized.unexplained(model.record, span, model.space, is_modelled, 0)
            for gap in gaps:
                most = _grown(min(gap.most or 0, span.tally(model.space).peak), growth**2)
                lacking[index].append(Lack(most))
                yield gap._replace(most=most)


def _grown(size: int, times: float) -> int:
    return int(size * times) if size > _BUFFERS else size


def _may_be_large(node: Node, least: int) -> bool:
    """Whether a step that has not run makes a large array, or is an unknown call that might."""
    if node.op == "opaque":
        return isinstance(node.tree, ast.Call)
    return any(x.nbytes > least and x.buffer.born == node.time for x in node.outputs)
