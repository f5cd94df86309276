"""Holds a graph against the record of the run that it stands for.

The interpreter cannot know all of Python, so it may miss a call or mistake an array for another.
The record knows which calls led to each allocation, how large that was, and what some variables
held. Code about which the two disagree is not rewritten, since a guard might fail there.
"""

import ast
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ...core import spaces as sp
from ...core.operands import Constant, Probe, Tensor, Variables
from ...core.record import Record
from ...core.spans import Span
from ...core.stacks import Frame
from ..code.emit import BlockedError
from ..code.liveness import writes
from ..code.text import walk
from ..graph import Array, Buffer, Graph, Node, Visit
from ..ops.backends import CUPY, NUMPY, backend_of
from ..ops.table import ELEMENTWISE, PICKING
from . import unsteady
from .evidence import origin
from .keys import steady_key
from .python import may_overlap

_NUMBER = 32  # bytes that NumPy may allocate for an operand that is one number
_DEFINING = (ast.FunctionDef, ast.ClassDef)
_Place = tuple[str, int, int]  # the file, line and column at which an expression ends
LineOf = Callable[[str, int], tuple[str, int]]  # moves a recorded line into the graph's text


class Sighting(NamedTuple):
    """The allocations of one stack, with their mean size."""

    frames: tuple[Frame, ...]  # innermost first
    library: str
    size: float


class Testimony(NamedTuple):
    """What the record has of some cells' runs."""

    sightings: list[Sighting]
    probes: list[Probe]


def run_of(record: Record, *spans: Span) -> Testimony:
    probes = [probe for span in spans for probe in span.study.probes or span.study.calls or ()]
    return Testimony([each for span in spans for each in _sightings(record, span)], probes)


def _sightings(record: Record, span: Span) -> list[Sighting]:
    found = [Sighting(frames, NUMPY.name, size) for frames, size in span.study.small]
    for space, tally in span.tallies.items():
        if space == sp.HOST or sp.is_gpu(space):
            library = NUMPY.name if space == sp.HOST else CUPY.name
            sizes = ((s, tally.allocated[s] / count) for s, count in tally.count.items() if count)
            found += (Sighting(record.stacks[s].frames, library, size) for s, size in sizes)
    return [each for each in found if each.frames and each.size > _NUMBER]


def code_of(visit: Visit) -> Hashable:
    """Names what an error spoils, in any version of the text: a function, or one statement."""
    frame = visit.frame
    if isinstance(frame.tree, ast.FunctionDef):
        return frame.text.source.file, frame.tree.name
    return origin(frame, visit.statement)


def misjudged(
    graph: Graph, run: Testimony, line_of: LineOf = lambda file, line: (file, line)
) -> set[Hashable]:
    """Returns the `code_of` all that ran otherwise than in the graph."""
    return _by_allocations(graph, run.sightings, line_of) | _by_probes(graph, run.probes, line_of)


def _by_allocations(graph: Graph, seen: list[Sighting], line_of: LineOf) -> set[Hashable]:
    lacking, sized, found = _calls_left_out(graph), _sized(graph), set[Hashable]()
    for frames, library, size in seen:
        ends = [(*line_of(each.file, each.end_line), each.end_column) for each in frames]
        starts = [(line_of(each.file, each.line)[1], each.column) for each in frames]
        for depth, end in enumerate(ends):
            if end in lacking and starts[depth] >= lacking[end]:
                found.update((ends[i][0], frames[i].function) for i in range(depth))
        if nodes := sized.get((ends[0], *starts[0])):
            outputs = (node.outputs[0] for node in nodes if node.outputs[0].library == library)
            sizes = [backend_of(library).block_size(x.nbytes) for x in outputs]
            if not (sizes and min(sizes) <= size <= max(sizes)):
                found.update(code_of(visit) for node in nodes for visit in node.visit.outwards())
    return found


def _by_probes(graph: Graph, probes: list[Probe], line_of: LineOf) -> set[Hashable]:
    runs, found, unsure = defaultdict(list), set[Hashable](), unsteady.in_kind(graph)
    for visit in graph.visits:
        statement = visit.statement
        runs[visit.text.source.file, statement.lineno, statement.col_offset].append(visit)
    for source, line, column, seen in probes:
        visits = runs.get((*line_of(source.file, line), column), [])
        names = seen.keys() - writes(visits[0].statement) if visits else set()
        ours = {name: [visit.before.get(name) for visit in visits] for name in names}
        if not all(_may_be(seen[n], ours[n], unsure) for n in names) or _overlap_unseen(seen, ours):
            found.update(code_of(outer) for visit in visits for outer in visit.outwards())
    return found


def _may_be(real: Any, ours: list[Any], unsure: set[Buffer]) -> bool:
    """Whether a variable's real value is like one of ours, or we claim nothing about that."""
    if all(type(x) is Array and x.ndim and not (x.is_doubtful or x.buffer in unsure) for x in ours):
        kinds = {(x.library, x.dtype, x.ndim) for x in ours}
        return type(real) is Tensor and (real.library, real.dtype, len(real.shape)) in kinds
    if all(steady_key(x) is not None for x in ours):
        return type(real) is not Constant or real.value in {x.value for x in ours}
    return True


def _overlap_unseen(seen: Variables, ours: dict[str, list[Any]]) -> bool:
    """Whether two variables really shared their memory, and do so in no run of the graph."""
    arrays = [n for n in ours if type(seen[n]) is Tensor and {*map(type, ours[n])} == {Array}]
    return any(
        seen[a].block == seen[b].block > 0 and not any(map(may_overlap, ours[a], ours[b]))
        for a, b in itertools.combinations(arrays, 2)
    )


def need_agreement(misjudged: set[Hashable], visits: list[Visit]) -> None:
    """Raises if any of these statements belongs to code that ran otherwise than in the graph."""
    if misjudged and not misjudged.isdisjoint(map(code_of, visits)):
        raise BlockedError("the recording shows runs of this code that could not be followed")


def _end(visit: Visit, tree: Any) -> _Place:
    return visit.text.source.file, tree.end_lineno, tree.end_col_offset


def _calls_left_out(graph: Graph) -> dict[_Place, tuple[int, int]]:
    """Returns where each call starts that is in a graph's statements, but was never followed."""
    visits = {*graph.visits, *(node.visit for node in graph.nodes)}
    evaluated = {tree for visit in visits for tree in visit.values}
    owners = {v.statement: v for v in graph.visits if not isinstance(v.statement, _DEFINING)}
    return {
        _end(visit, tree): (tree.lineno, tree.col_offset)
        for statement, visit in owners.items()
        for tree in walk(statement)
        if isinstance(tree, ast.Call) and tree not in evaluated
    }


def _sized(graph: Graph) -> dict[tuple[_Place, int, int], list[Node]]:
    """Returns the nodes of the expressions whose sizes the graph claims to know, by position."""
    unsure = unsteady.in_length(graph) | unsteady.made_from(graph, lambda n: n.op in PICKING)
    runs: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.tree, ast.BinOp | ast.UnaryOp | ast.Compare | ast.Call):
            runs[node.tree] += [node] if node.op not in ("branch", "change") else []
    return {
        (_end(nodes[0].visit, tree), tree.lineno, tree.col_offset): nodes
        for tree, nodes in runs.items()
        if nodes and all(_makes_only_its_result(node, unsure) for node in nodes)
    }


def _makes_only_its_result(node: Node, unsure: set[Any]) -> bool:
    """Whether a step allocates nothing else, as it might to convert an operand."""
    if node.op not in ELEMENTWISE or node.writes or node.is_fused or len(node.outputs) != 1:
        return False
    out, dtypes = node.outputs[0], {x.dtype for x in node.inputs}
    is_sure = not any(x.buffer in unsure for x in (out, *node.inputs))
    return is_sure and len(dtypes) == 1 and out.dtype in (*dtypes, bool)
