"""Loops and branches in code that has not run, on whose course the peak may depend.

The graph follows one side of a test, and a few turns of a loop. Such code counts as sized only
where the rest is shown to need no more.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..core.operands import Object
from .build.growth import growth
from .graph import Array, Graph, Node, Plain, Turn, parts
from .liveness import mentions, writes
from .rounding import is_shown
from .text import LOOPS, walk
from .unsteady import has_unsteady_size

_IDLE = (ast.Break, ast.Pass, ast.Raise, ast.Assert)


def heads(graph: Graph, nodes: list[Node], least: int) -> Iterator[tuple[Turn, str]]:
    """Each with the code of its first line. `least` is the size from which an array matters."""
    own = [node for node in nodes if not node.turn.is_aside]
    sized_by_guess = [node.time for node in own if _has_guessed_size(node)]
    for node in own:
        turn, tree = node.turn, node.tree
        is_sizing = bool(sized_by_guess) and node.time < sized_by_guess[-1]
        if _is_loop(node):
            end = graph.guessed[node][1] if node in graph.guessed else turn.end
            inside = graph.nodes[node.time : min(end, turn.end)]
            is_endless = node in graph.guessed or turn in graph.unfinished
            weights = [*(each.weight for each in inside), *(each.weight for each in turn.inner)]
            is_partial = is_endless or max(weights, default=0) > node.weight
            if is_partial and (is_sizing or not _is_steady(turn, inside, least, is_endless)):
                yield turn, _head(tree)
        elif node.op == "branch" and _is_guessed(node):
            if is_sizing or _may_need_more(graph, node, least):
                yield turn, _head(tree)
        elif _copies_its_operand(node, least) or _links_objects(node):
            yield turn, _head(turn.statement)


def _head(tree: Any) -> str:
    match tree:
        case ast.While(test) | ast.If(test) | ast.IfExp(test):
            return f"{'while' if isinstance(tree, ast.While) else 'if'} {ast.unparse(test)}"
        case ast.stmt() | ast.ListComp() | ast.GeneratorExp() | ast.BoolOp():
            return ast.unparse(tree).partition("\n")[0].removesuffix(":")
    return f"for … in {ast.unparse(tree)}"


def _is_loop(node: Node) -> bool:
    return node.op == "loop" or isinstance(node.tree, ast.While)


def _is_guessed(node: Node) -> bool:
    """Whether other turns, or the real data, may take the other side."""
    is_unsure = not all(test.is_known and test.is_steady for test in node.settings)
    return is_unsure or isinstance(node.tree, ast.Try)


def _has_guessed_size(node: Node) -> bool:
    """A slice such as `x[i : i + 64]` moves with its loop, but is never longer than at first."""
    if not (node.outputs and has_unsteady_size(node)):
        return False
    slices = [tree for tree in walk(node.tree) if isinstance(tree, ast.Slice)]
    return node.op != "view" or not all(_is_a_window(node.turn, tree) for tree in slices)


def _is_a_window(turn: Turn, tree: ast.Slice) -> bool:
    def is_steady(end: ast.expr | None) -> bool:
        return type(x := turn.values.get(end)) is not Plain or x.is_steady

    match tree:
        case ast.Slice(ast.expr() as lower, ast.BinOp(start, ast.Add(), width)):
            if ast.dump(lower) == ast.dump(start):
                return is_steady(width) and is_steady(tree.step)
    return all(map(is_steady, (tree.lower, tree.upper, tree.step)))


def _made(node: Node) -> int:
    """The bytes of its new arrays, which in a branch that we took not to run are not allocated."""
    return sum(x.nbytes for x in node.outputs if x.buffer.born == node.time)


def _may_need_more(graph: Graph, branch: Node, least: int) -> bool:
    """Only a side that makes, keeps and skips nothing large is sure to need no more."""
    turn, tree = branch.turn, branch.tree
    if not isinstance(tree, ast.If | ast.Try):  # a part of an expression, which may be left out
        is_large = any(_made(node) > least for node in graph.nodes[turn.start : turn.end])
        is_large |= any(type(x) is Array and x.nbytes > least for x in turn.values.values())
        return is_large or hasattr(tree, "generators")
    sides = [each for each in turn.inner if each.is_aside or isinstance(tree, ast.If)]
    for side in (each for each in sides if not isinstance(each.statement, _IDLE)):
        if any(
            isinstance(part, ast.Continue | ast.Return | ast.Delete)
            for part in walk(side.statement)
        ):
            return True
        nodes = graph.nodes[side.start : side.end]
        if is_shown(side.statement) and all(_made(node) <= least for node in nodes):
            continue
        if any(
            node.bulk > least and (node.op == "change" or _made(node) > least) for node in nodes
        ):
            return True
        if any(_is_large(side.after.get(name), least) for name in writes(side.statement)):
            return True
        if any(node.op == "change" for node in nodes) and _is_large(
            list(side.values.values()), least
        ):
            return True
    return False


def _is_large(value: Any, least: int) -> bool:
    return any(type(x) is Array and x.buffer.size + x.nbytes > least for x in parts(value))


def _is_steady(loop: Turn, nodes: list[Node], least: int, is_endless: bool) -> bool:
    """Whether each turn makes what the last did, and keeps only what the model has counted."""
    sizes = defaultdict(list)  # a function may be called from several lines, on other arrays
    for node in (node for node in nodes if node.allocated and not _adds_a_piece(node, is_endless)):
        sizes[node.tree, *(turn.statement for turn in node.turn.outwards())].append(node.allocated)
    if any(each[-1] > each[-2] for each in sizes.values() if each[1:] and (is_endless or each[2:])):
        return False
    if not any(node.allocated > least for node in nodes):
        return True
    if is_endless and any(node.op == "change" and node.reaches <= nodes[0].time for node in nodes):
        return False
    turns = (turn for turn in dict.fromkeys(node.turn for node in nodes) if turn is not loop)
    return not any(_nests(turn, name) for turn in turns for name in writes(turn.statement))


def _adds_a_piece(node: Node, is_endless: bool) -> bool:
    """Whether an array grows by equal pieces, which the model allows for if it knows how many."""
    grown = growth(node.turn, node.tree)
    return bool(grown) and not is_endless and mentions(grown[0]).isdisjoint(mentions(grown[1]))  # type: ignore[index]


def _nests(turn: Turn, name: str) -> bool:
    """Whether a variable's new container still has its old arrays, as in `path = [u] + path`."""
    old, new = turn.before.get(name), turn.after.get(name)
    if type(new) is Array or isinstance(turn.statement, LOOPS):
        return False
    arrays = [sum(type(x) is Array for x in parts(value)) for value in (old, new)]
    return old is not None and arrays[1] > arrays[0]


def _copies_its_operand(node: Node, least: int) -> bool:
    """A library first copies an operand that overlaps the array which it writes."""
    if not (target := node.writes) or target.nbytes <= least:
        return False
    others = (x for x in node.inputs if x.buffer is target.buffer and x.nbytes > least)
    return any((x.offset, x.strides) != (target.offset, target.strides) for x in others)


def _links_objects(node: Node) -> bool:
    """One that refers to itself, or to another, may keep its arrays beyond what the model says."""
    values = node.turn.values
    if node.op != "change" or not isinstance(node.tree, ast.Attribute):
        return False
    owner = values.get(node.tree.value)
    stored = parts(owner.attributes.get(node.tree.attr)) if type(owner) is Object else []
    return any(type(x) is Object or hasattr(x, "outer") for x in stored)
