"""Where in its graph a run failed, and so how much of it may have been done."""

import ast
from typing import NamedTuple

from ....core import events as ev
from ....core.record import Record
from ....core.spans import Span
from ....core.stacks import Frame
from ...code.text import LOOPS, walk
from ...graph import NEVER, Graph, Node, Plain, Visit
from ...ops.table import ROWS

_REPEATING = (*LOOPS, ast.comprehension)


class FailurePoint(NamedTuple):
    visit: Visit | None  # the first run of the innermost statement that was on the stack
    node: Node | None  # the operation in it that asked for the memory
    end: int  # no node from this time on has run


def _is_at(visit: Visit, frame: Frame) -> bool:
    is_there = visit.statement.lineno <= frame.line <= (visit.statement.end_lineno or 0)
    return is_there and visit.text.source.file == frame.file


def _is_under(visit: Visit, callers: list[Frame]) -> bool:
    return all(any(_is_at(outer, frame) for outer in visit.outwards()) for frame in callers)


def _asks(node: Node, frame: Frame) -> bool:
    end = (getattr(node.tree, "end_lineno", 0), getattr(node.tree, "end_col_offset", 0))
    has_memory = node.allocated or node.workspace or node.op == "opaque"
    return bool(has_memory) and end == (frame.end_line, frame.end_column)


def place_of(record: Record, span: Span, graph: Graph) -> FailurePoint:
    """Where the graph cannot tell two runs of a statement apart, the later one may have failed."""
    failure = span.failures[-1]
    frames = [frame for frame in record.stacks[failure.stack].frames if frame.user]
    while frames and not any(
        _is_at(visit, frames[-1]) for visit in graph.visits if not visit.parent
    ):
        frames.pop()  # it called the code that was measured
    for depth, frame in enumerate(frames):
        there = (visit for visit in graph.visits if _is_at(visit, frame))
        visits = [visit for visit in there if _is_under(visit, frames[depth + 1 :])]
        if visits := [t for t in visits if not any(_is_at(inner, frame) for inner in t.inner)]:
            break
    else:
        return FailurePoint(None, None, NEVER)
    nodes = [n for t in visits for n in graph.nodes[t.start : t.end] if _asks(n, frame)]
    visit, node = (nodes[0].visit, nodes[-1]) if nodes else (visits[0], None)
    same = [n for n in nodes if node and n.tree is node.tree]
    has_ended_it = failure.has_escaped or "MemoryError" in (span.error or "")
    is_handled = not has_ended_it or any(t.is_guarded for t in visits)
    around = [outer for each in visits for outer in each.outwards()]
    loops = [t for t in around if any(isinstance(n, _REPEATING) for n in _heads(t.statement))]
    if is_handled:
        end = max(outer.end for outer in around) if span.error else NEVER
    elif same and _was_first(record, span, graph, same[0]):
        end = same[0].time + _may_have_begun(same[0], failure.size)
    elif loops or not node:
        end = max(each.end for each in (*loops, *visits))
    else:
        end = node.time + _may_have_begun(node, failure.size)
    return FailurePoint(visit, same[0] if same else None, end)


def _heads(statement: ast.stmt) -> tuple[ast.AST, ...]:
    return (statement,) if hasattr(statement, "body") else walk(statement)


def _was_first(record: Record, span: Span, graph: Graph, node: Node) -> bool:
    """Whether the record shows that an operation failed the first time that it was reached."""
    failure = span.failures[-1]
    own = [frame for frame in record.stacks[failure.stack].frames if frame.user]
    for stack, count in span.tally(failure.space).count.items():
        if count and [frame for frame in record.stacks[stack].frames if frame.user] == own:
            return False
    start = list(node.visit.outwards())[-1].start
    tests = (test for each in graph.nodes[start : node.time] for test in _tests(each))
    is_reached = not node.visit.is_aside and all(test.is_known for test in tests)
    return is_reached and node.allocated >= ev.LARGE


def _tests(node: Node) -> list[Plain]:
    return node.settings if node.op == "branch" else []


def _may_have_begun(node: Node, size: int) -> bool:
    """A call of the table asks for its result before it does anything else."""
    if node.op in ROWS and not ROWS[node.op].is_random:
        return False
    return node.op == "opaque" or abs(node.allocated - size) >= 512
