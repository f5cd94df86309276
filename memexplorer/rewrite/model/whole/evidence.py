"""What the runs of the cells showed, moved to the lines of the joined text."""

import ast
import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable
from typing import Any

from ....core import events as ev
from ....core.operands import Library, Tensor, Variables
from ....core.record import Record
from ....core.sizes import MIB
from ....sources.modules import Modules
from ...code.liveness import bound, local_names, writes
from ...code.text import last_name, text_of
from ...graph import NEVER, Activation, Array, Graph, Method, Node, Visit, outermost, parts
from ...interpret.escape import path_of
from ...interpret.evidence import Cost, Evidence, origin, with_operands
from ...ops.backends import NUMPY
from ..unsized import reached
from .corrections import Corrections
from .joined import Joined, cells_of, starts

# Given a callee and its arguments, it finds the call's result and cost by trying smaller ones.
Extrapolate = Callable[[Any, list[Any], Variables], tuple[Any, Cost | None]]
_MOST_TRIALS = 32  # of calls that have run
_LEGACY_DRAW = re.compile(r"(numpy|cupy)\.random\.[\w.]*RandomState\(\)\.(\w+)")
# These give real or complex numbers, as the data has it.
_TYPED_BY_VALUE = ("eig", "eigvals", "poly", "real_if_close", "roots", "sqrtm")


def _as_a_function(callee: Any) -> Any:
    """Returns the module's function for a method of a `RandomState`, and any other as it is."""
    match = _LEGACY_DRAW.fullmatch(path_of(callee))
    return Library(f"{match[1]}.random.{match[2]}") if match else callee


def _is_an_array(x: Any) -> bool:
    """Whether a trial's result is an array. An integer on the host may be one of Python's."""
    return type(x) is Tensor and (x.shape != () or x.dtype.kind in "fc" or x.library != NUMPY.name)


def _gives_numbers(node: Node) -> bool:
    """Whether a node is an array library's call that has no row, and whose result is used."""
    visit, tree = node.visit, node.tree
    if node.op != "opaque" or not isinstance(tree, ast.Call) or visit.is_aside:
        return False
    is_dropped = isinstance(visit.statement, ast.Expr) and visit.statement.value is tree
    if is_dropped or last_name(tree.func) in _TYPED_BY_VALUE:
        return False
    if type(callee := _as_a_function(visit.values.get(tree.func))) is Library:
        return not callee.path.startswith(("builtins", "math"))
    return type(callee) is Method and type(callee.owner) is Array


class CellRuns(Evidence):
    """The evidence of all the cells' runs, for the joined text.

    `now` has the variables as they are, which stand in for cells that we did not see.
    """

    def __init__(
        self,
        record: Record,
        joined: Joined,
        space: int,
        now: Variables,
        first_runs: Container[int],
    ) -> None:
        super().__init__()
        self._joined, self._text, self._now = joined, text_of(joined.source, None), now
        self._starts = starts(self._text.lines)
        self._corrections = Corrections(joined.cells, first_runs)
        self._reached: dict[int, int] = {}  # by cell: the first line that did not run to its end
        self.modules = Modules(record.stacks)
        self.plan_for(space)
        self.is_learning = True
        for index, cell in enumerate(joined.cells):
            if cell.span and cell.span.is_worth_reading:
                self._named = {array.serial for array in cell.span.names.values()}
                self.read(record, cell.span, space)
            if not cell.has_ended:
                self._reached[index] = reached(record, cell.span, cell.source) if cell.span else 0
        self.has_failed = bool(self._reached)
        pairs = zip(joined.cells, joined.places, strict=False)
        self._places = {run.file: own for cell, own in pairs for run in cell.runs}
        self._move()
        self.extrapolator: Extrapolate | None = None  # while calls that have not run may be tried
        self._extrapolated: dict[Hashable, int] = {}  # the bytes of each such call's result
        self.describer: Extrapolate | None = None  # while those that have run may be
        self._trials_left = _MOST_TRIALS
        self._assigned: dict[str, list[ast.stmt]] = {}  # the top-level statements for each name
        for statement in self._text.tree.body:
            for name in bound(statement):
                self._assigned.setdefault(name, []).append(statement)

    def _move(self) -> None:
        """Files what was recorded under the cells' own lines under the joined text's too."""
        file, places = self._joined.source.file, self._places
        self._lines |= {(file, places[f].get(line, 0)) for f, line in self._lines if f in places}
        for (run, line, column), probes in list(self._probes.items()):
            if run in places:
                self._probes.setdefault((file, places[run].get(line, 0), column), []).extend(probes)
        for (run, line, column), costs in list(self._sites.items()):
            if own := places.get(run):
                moved = {(own.get(first, 0), start): cost for (first, start), cost in costs.items()}
                self._sites.setdefault((file, own.get(line, 0), column), {}).update(moved)

    def line_of(self, file: str, line: int) -> tuple[str, int]:
        """Returns where a cell's line is in the joined text. A file's line stays as it is."""
        own = self._places.get(file)
        return (self._joined.source.file, own.get(line, 0)) if own else (file, line)

    def cell_of(self, statement: ast.stmt) -> int:
        """Returns the index of the cell that has a statement of the unedited text."""
        return bisect.bisect(self._starts, statement.lineno) - 1

    def is_unseen(self, visit: Visit) -> bool:
        if not self.has_failed:
            return False
        top = outermost(visit)
        line = self._reached.get(cells_of(top.text)[top.statement][0])
        if not line:
            return line is not None
        return self._joined.locate(top.text, top.statement.lineno).line >= line

    def may_not_have_run(self, visit: Visit) -> bool:
        return self.is_unseen(visit)

    def corrections(self, frame: Activation, statement: ast.stmt) -> Variables:
        cells, position = cells_of(frame.text), frame.text.position[statement]
        index, statements = cells[statement]
        if statement is not statements[0]:
            return {}
        above = cells[frame.text.tree.body[position - 1]][0] if position else -1
        found: Variables = {}
        for each in range(above + 1, index + 1):  # a cell may have nothing but comments
            if self.is_learning and frame.text is self._text:
                self._corrections.learn(each, frame.locals)
            found |= self._corrections.made(each, frame.locals)
        return found

    def objection(self, visit: Visit) -> str:
        top = outermost(visit)
        names = self._corrections.misjudged(cells_of(top.text)[top.statement][0], top.statement)
        return f"`{names[0]}` was recorded as another kind of array than inferred" if names else ""

    def was_alone(self, visit: Visit, name: str) -> bool:
        top = outermost(visit)
        cell, statements = cells_of(top.text)[top.statement]
        later = statements[statements.index(top.statement) :]
        rest = (statement for statement in later if not isinstance(statement, ast.Delete))
        run = self._joined.cell_at(cell)
        entry = run.entry if run.has_ended else None
        if not (entry and entry.final) or any(name in writes(s) for s in rest):
            return False
        x = entry.final.get(name)
        return type(x) is Tensor and x.alone

    def observed(self, visit: Visit, tree: ast.AST) -> list[Any]:
        found = super().observed(visit, tree)
        if any(found) or not (self.is_learning and isinstance(tree, ast.Name)):
            return found
        if visit.text is not self._text or tree.id in local_names(visit.frame.tree):
            return found
        return [self.value_before(tree.id, outermost(visit).statement)]

    def value_before(self, name: str, statement: ast.stmt) -> Any:
        """Returns a name's value before a statement, if a cell's start or end recorded it."""
        makers, index = self._assigned.get(name, []), self.cell_of(statement)
        count = bisect.bisect_left(makers, statement.lineno, key=lambda maker: maker.lineno)
        if not count:
            return None
        made = self.cell_of(makers[count - 1])
        replaced = self.cell_of(makers[count]) if makers[count:] else len(self._joined.cells)
        own, maker = self._joined.cell_at(index), self._joined.cell_at(made)
        found = []
        if made < index and own.entry:
            found.append(own.entry.globals.get(name))
        if made < replaced and maker.entry and maker.entry.final:
            found.append(maker.entry.final.get(name))
        if not makers[count:] and maker.source.cell is not None and not maker.is_stale:
            found.append(self._now.get(name))
        return next(filter(None, found), None)

    def ask(
        self, visit: Visit, tree: ast.expr, callee: Any, args: list[Any], named: Variables
    ) -> None:
        """Extrapolates the result and the cost of an unknown call that has not run.

        What the record shows of a result comes first. Of several calls, the largest counts.
        """
        if self.describer and not (visit.is_aside or self.is_unseen(visit)):
            self._describe(origin(visit.frame, tree), callee, args, named)
        if not self.extrapolator or visit.is_aside or not self.is_unseen(visit):
            return
        key, (result, cost) = origin(visit.frame, tree), self.extrapolator(callee, args, named)
        size = sum(x.nbytes for x in parts(result) if type(x) is Tensor)
        if result and (not self.resolved.get(key) or size > self._extrapolated.get(key, NEVER)):
            self.resolved[key], self._extrapolated[key] = result, size
        if cost and cost.high >= self.costs.get(key, cost).high:
            self.costs[key] = cost
        known = sum(x.nbytes for x in parts(self.resolved.get(key)) if type(x) is Tensor)
        # Where a length hangs on the values, the one on record says nothing of this call.
        is_sized = size == known if None in parts(result) else size <= known
        self.tried[key] = self.tried.get(key, True) and bool(result or cost) and is_sized

    def choose_trials(self, graph: Graph) -> bool:
        """Picks the library calls that ran, but whose results the record does not describe.

        It shows one result for each place at most. Returns whether there are such calls.
        """
        runs = defaultdict(list)
        for node in filter(_gives_numbers, graph.nodes):
            if not self.is_unseen(node.visit):
                runs[origin(node.visit.frame, node.tree)].append(node)
        for key, nodes in runs.items():
            if not nodes[0].outputs or len({tuple(x.shape for x in n.inputs) for n in nodes}) > 1:
                self.undescribed.add(key)
        return bool(self.undescribed)

    def _describe(self, key: Hashable, callee: Any, args: list[Any], named: Variables) -> None:
        """Finds the shapes that a call gave by trying it small, if the recorded bytes agree."""
        if not (self.describer and self._trials_left and key in self.undescribed):
            return
        if (own := with_operands(key, (callee, *args, *named.values()))) in self.resolved:
            return
        self._trials_left -= 1
        callee = _as_a_function(callee)
        result, cost = self.describer(callee, args, named)[0], self.costs.get(key, Cost())
        made = [x for x in parts(result) if type(x) is not tuple]
        if not made or not all(map(_is_an_array, made)):
            return
        size = sum(x.nbytes for x in made if x.library == self.library)
        if size <= cost.kept + ev.LARGE:
            self.resolved[own] = result
            # The record has the needs of the largest call.
            share = min(size / cost.kept, 1) if size > ev.LARGE and cost.kept else 1
            self.costs[own] = Cost(max(int(cost.high * share), size), size, steps=cost.steps)

    def learn_turns(self, graph: Graph) -> None:
        """Counts the turns of loops over unknown values, by what was allocated in them."""
        runs = Counter[ast.AST]()
        if graph.guessed:
            for node in graph.nodes:
                runs[node.tree] += node.weight
        for loop, (count, end) in graph.guessed.items():
            nodes = (node for node in graph.nodes[loop.time : end] if not node.visit.is_aside)
            ratios = (seen / runs[node.tree] for node in nodes if (seen := self._runs_seen(node)))
            if found := round(count * max([0.0, *ratios])):
                self.loop_counts[origin(loop.visit.frame, loop.tree)] = found
        for visit in graph.visits:
            if isinstance(visit.statement, ast.For) and self._had_no_turn(graph, visit):
                self.branches["turns", origin(visit.frame, visit.statement.iter)] = False

    def _runs_seen(self, node: Node) -> int:
        """Returns how often the record shows a node's expression to have run, or 0."""
        computes = node.work or node.op == "opaque"
        if not (computes and (cost := self.cost_at(node.visit.frame, node.tree))):
            return 0
        if cost.runs > 1:
            return cost.runs
        # Runs with no other event between them were recorded as one.
        return cost.kept // node.allocated if node.work and node.allocated else 0

    def _had_no_turn(self, graph: Graph, loop: Visit) -> bool:
        """Whether a loop ran without making the large arrays that a turn of it would."""
        if getattr(loop.statement, "orelse", None) or self.is_unseen(loop):
            return False
        is_large = any(node.allocated >= MIB for node in graph.nodes[loop.start : loop.end])
        return is_large and not self.has_allocated(loop.frame, [loop.statement])

    def size_the_unseen(self, node: Node) -> None:
        """Takes the result of an unknown call, in a cell that we did not see, to be new memory."""
        key = origin(node.visit.frame, node.tree) if node.op == "opaque" else None
        if type(x := self.resolved.get(key)) is Tensor and x.library == self.library:
            self.costs.setdefault(key, Cost(x.nbytes, x.nbytes))
