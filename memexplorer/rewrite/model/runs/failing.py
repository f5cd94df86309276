"""Where in its graph a run failed, and so how much of it may have been done."""

import ast
from typing import NamedTuple

from ....core import events as ev
from ....core.record import Record
from ....core.spans import Span
from ....core.stacks import Frame
from ...code.text import LOOPS, walk
from ...graph import NEVER, Graph, Node, Plain, Turn
from ...ops.table import ROWS

_REPEATING = (*LOOPS, ast.comprehension)


class Place(NamedTuple):
    turn: Turn | None  # the first run of the innermost statement that was on the stack
    node: Node | None  # the operation in it that asked for the memory
    end: int  # no node from this time on has run


def _is_at(turn: Turn, frame: Frame) -> bool:
    is_there = turn.statement.lineno <= frame.line <= (turn.statement.end_lineno or 0)
    return is_there and turn.text.source.file == frame.file


def _is_under(turn: Turn, callers: list[Frame]) -> bool:
    return all(any(_is_at(outer, frame) for outer in turn.outwards()) for frame in callers)


def _asks(node: Node, frame: Frame) -> bool:
    end = (getattr(node.tree, "end_lineno", 0), getattr(node.tree, "end_col_offset", 0))
    has_memory = node.allocated or node.workspace or node.op == "opaque"
    return bool(has_memory) and end == (frame.end_line, frame.end_column)


def place_of(record: Record, span: Span, graph: Graph) -> Place:
    """Where the graph cannot tell two runs of a statement apart, the later one may have failed."""
    failure = span.failures[-1]
    frames = [frame for frame in record.stacks[failure.stack].frames if frame.user]
    while frames and not any(_is_at(turn, frames[-1]) for turn in graph.turns if not turn.parent):
        frames.pop()  # it called the code that was measured
    for depth, frame in enumerate(frames):
        there = (turn for turn in graph.turns if _is_at(turn, frame))
        turns = [turn for turn in there if _is_under(turn, frames[depth + 1 :])]
        if turns := [t for t in turns if not any(_is_at(inner, frame) for inner in t.inner)]:
            break
    else:
        return Place(None, None, NEVER)
    nodes = [n for t in turns for n in graph.nodes[t.start : t.end] if _asks(n, frame)]
    turn, node = (nodes[0].turn, nodes[-1]) if nodes else (turns[0], None)
    same = [n for n in nodes if node and n.tree is node.tree]
    has_ended_it = failure.has_escaped or "MemoryError" in (span.error or "")
    is_handled = not has_ended_it or any(t.is_guarded for t in turns)
    around = [outer for each in turns for outer in each.outwards()]
    loops = [t for t in around if any(isinstance(n, _REPEATING) for n in _heads(t.statement))]
    if is_handled:
        end = max(outer.end for outer in around) if span.error else NEVER
    elif same and _was_first(record, span, graph, same[0]):
        end = same[0].time + _may_have_begun(same[0], failure.size)
    elif loops or not node:
        end = max(each.end for each in (*loops, *turns))
    else:
        end = node.time + _may_have_begun(node, failure.size)
    return Place(turn, same[0] if same else None, end)


def _heads(statement: ast.stmt) -> tuple[ast.AST, ...]:
    return (statement,) if hasattr(statement, "body") else walk(statement)


def _was_first(record: Record, span: Span, graph: Graph, node: Node) -> bool:
    """Whether the record shows that an operation failed the first time that it was reached."""
    failure = span.failures[-1]
    own = [frame for frame in record.stacks[failure.stack].frames if frame.user]
    for stack, count in span.tally(failure.space).count.items():
        if count and [frame for frame in record.stacks[stack].frames if frame.user] == own:
            return False
    start = list(node.turn.outwards())[-1].start
    tests = (test for each in graph.nodes[start : node.time] for test in _tests(each))
    is_reached = not node.turn.is_aside and all(test.is_known for test in tests)
    return is_reached and node.allocated >= ev.LARGE


def _tests(node: Node) -> list[Plain]:
    return node.settings if node.op == "branch" else []


def _may_have_begun(node: Node, size: int) -> bool:
    """A call of the table asks for its result before it does anything else."""
    if node.op in ROWS and not ROWS[node.op].is_random:
        return False
    return node.op == "opaque" or abs(node.allocated - size) >= 512
