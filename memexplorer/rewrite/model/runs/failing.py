"""Where in its graph a run failed, and so how much of it may have been done."""

import ast
from typing import NamedTuple

from ....core import events as ev
from ....core.record import Record
from ....core.spans import Span
from ....core.stacks import Frame
from ...code.text import LOOPS, walk
from ...graph import NEVER, Graph, Node, Visit, outermost
from ...ops.table import ROWS

_REPEATING = (*LOOPS, ast.comprehension)


class FailurePoint(NamedTuple):
    """Where in a graph an allocation failed."""

    visit: Visit | None  # the first run of the innermost statement that was on the stack
    node: Node | None  # the operation in it that asked for the memory
    end: int  # no node from this time on has run


def _is_at(visit: Visit, frame: Frame) -> bool:
    is_there = visit.statement.lineno <= frame.line <= (visit.statement.end_lineno or 0)
    return is_there and visit.text.source.file == frame.file


def _is_under(visit: Visit, callers: list[Frame]) -> bool:
    return all(any(_is_at(outer, frame) for outer in visit.outwards()) for frame in callers)


def _asks(node: Node, frame: Frame) -> bool:
    """Whether a node allocates memory, at the very expression that a frame was evaluating."""
    end = (getattr(node.tree, "end_lineno", 0), getattr(node.tree, "end_col_offset", 0))
    has_memory = node.allocated or node.workspace or node.op == "opaque"
    return bool(has_memory) and end == (frame.end_line, frame.end_column)


def place_of(record: Record, span: Span, graph: Graph) -> FailurePoint:
    """Returns where a span last ran out of memory. In doubt, `end` is the latest that it may be."""
    failure = span.failures[-1]
    if not (found := _innermost(graph, _own_frames(record, failure.stack))):
        return FailurePoint(None, None, NEVER)
    frame, visits = found
    nodes = [n for each in visits for n in graph.nodes[each.start : each.end] if _asks(n, frame)]
    first = next((n for n in nodes if n.tree is nodes[-1].tree), None)
    around = [outer for each in visits for outer in each.outwards()]
    if _was_handled(span, visits):
        end = max(outer.end for outer in around) if span.error else NEVER
    elif first and _was_first(record, span, graph, first):
        end = _end_at(first, failure.size)
    else:
        end = _latest_end(visits, around, nodes, failure.size)
    return FailurePoint(nodes[0].visit if nodes else visits[0], first, end)


def _own_frames(record: Record, stack: int) -> list[Frame]:
    return [frame for frame in record.stacks[stack].frames if frame.user]


def _innermost(graph: Graph, frames: list[Frame]) -> tuple[Frame, list[Visit]] | None:
    """Returns the innermost frame of a stack that the graph shows, and the visits that fit it."""
    tops = [visit for visit in graph.visits if not visit.parent]
    while frames and not any(_is_at(visit, frames[-1]) for visit in tops):
        frames = frames[:-1]  # that frame called the code that was measured
    for depth, frame in enumerate(frames):
        there = (visit for visit in graph.visits if _is_at(visit, frame))
        called = (visit for visit in there if _is_under(visit, frames[depth + 1 :]))
        if visits := [v for v in called if not any(_is_at(inner, frame) for inner in v.inner)]:
            return frame, visits
    return None


def _was_handled(span: Span, visits: list[Visit]) -> bool:
    """Whether the code may have caught the error, and gone on."""
    has_ended_it = span.failures[-1].has_escaped or "MemoryError" in (span.error or "")
    return not has_ended_it or any(visit.is_guarded for visit in visits)


def _latest_end(visits: list[Visit], around: list[Visit], nodes: list[Node], size: int) -> int:
    """Returns how far a run may have got, if we cannot tell which of these visits failed."""
    loops = [visit for visit in around if _repeats(visit.statement)]
    if loops or not nodes:
        return max(visit.end for visit in (*loops, *visits))
    return _end_at(nodes[-1], size)


def _repeats(statement: ast.stmt) -> bool:
    if hasattr(statement, "body"):
        return isinstance(statement, LOOPS)
    return any(isinstance(node, _REPEATING) for node in walk(statement))


def _was_first(record: Record, span: Span, graph: Graph, node: Node) -> bool:
    """Whether the record shows that an operation failed the first time that it was reached."""
    failure = span.failures[-1]
    own = _own_frames(record, failure.stack)
    for stack, count in span.tally(failure.space).count.items():
        if count and _own_frames(record, stack) == own:
            return False
    start = outermost(node.visit).start
    branches = (each for each in graph.nodes[start : node.time] if each.op == "branch")
    tests = (test for branch in branches for test in branch.settings)
    is_reached = not node.visit.is_aside and all(test.is_known for test in tests)
    return is_reached and node.allocated >= ev.LARGE


def _end_at(node: Node, size: int) -> int:
    """Returns the time up to which a run got, if this node failed to get so many bytes."""
    if node.op in ROWS and not ROWS[node.op].is_random:
        return node.time  # such a call asks for its result before it does anything else
    may_have_begun = node.op == "opaque" or abs(node.allocated - size) >= 512
    return node.time + 1 if may_have_begun else node.time
