"""Finds the loops and branches that have not run, and may need more than their graph shows.

A graph follows one side of a test, and a few turns of a loop. Such code counts as sized only if it
is of a plain kind, whose other sides and turns can need no more.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...core.operands import Object
from ..code.liveness import mentions, reads, writes
from ..code.text import walk
from ..graph import Array, Closure, Graph, Node, Plain, Visit, parts
from ..interpret.deeds import is_shown
from ..interpret.growth import growth
from ..interpret.mutation import gives_new
from ..interpret.unsteady import has_unsteady_size

_IDLE = (ast.Break, ast.Pass, ast.Raise, ast.Assert)  # statements that keep nothing


def heads(graph: Graph, nodes: list[Node], least: int) -> Iterator[tuple[Visit, str]]:
    """Yields each such statement, with its first line. Arrays over `least` bytes matter."""
    own = [node for node in nodes if not node.visit.is_aside]
    sized_by_guess = max((node.time for node in own if _has_guessed_size(node)), default=-1)
    for node in own:
        visit, tree = node.visit, node.tree
        may_set_a_size = node.time < sized_by_guess
        if node.op == "loop" or isinstance(tree, ast.While):
            if _skipped_turns_matter(graph, node, least, may_set_a_size=may_set_a_size):
                yield visit, _head(tree)
        elif node.op == "branch" and _is_guessed(node):
            if may_set_a_size or not _is_idle(graph, node, least):
                yield visit, _head(tree)
        elif _varies_by_turn(graph, node) or _may_need_more(node, least):
            yield visit, _head(visit.statement)


def _skipped_turns_matter(graph: Graph, loop: Node, least: int, *, may_set_a_size: bool) -> bool:
    """Whether a loop has turns that were not followed, and that may need more than the others."""
    visit = loop.visit
    end = graph.guessed[loop][1] if loop in graph.guessed else visit.end
    inside = graph.nodes[loop.time : min(end, visit.end)]
    is_endless = loop in graph.guessed or visit in graph.unfinished
    weights = [*(each.weight for each in inside), *(each.weight for each in visit.inner)]
    if not is_endless and max(weights, default=0) <= loop.weight:
        return False
    return may_set_a_size or not _is_steady(inside, least, is_endless=is_endless)


def _may_need_more(node: Node, least: int) -> bool:
    is_by_value = node.op == "isin" and node.bulk > least  # the values decide its method
    return is_by_value or _copies_its_operand(node, least) or _links_objects(node)


def _head(tree: Any) -> str:
    match tree:
        case ast.While(test) | ast.If(test) | ast.IfExp(test):
            return f"{'while' if isinstance(tree, ast.While) else 'if'} {ast.unparse(test)}"
        case ast.stmt() | ast.ListComp() | ast.GeneratorExp() | ast.BoolOp():
            return ast.unparse(tree).partition("\n")[0].removesuffix(":")
    return f"for … in {ast.unparse(tree)}"


def _is_guessed(node: Node) -> bool:
    """Whether other turns, or the real data, may take the other side."""
    is_unsure = not all(test.is_known and test.is_steady for test in node.settings)
    return is_unsure or isinstance(node.tree, ast.Try)


def _varies_by_turn(graph: Graph, node: Node) -> bool:
    """Whether a turn that we skip may take another array or function out of a list."""
    return node.weight > 1 and (
        not node.is_direct or any(x.buffer in graph.sampled for x in node.inputs)
    )


def _has_guessed_size(node: Node) -> bool:
    """Whether the size of a node's result may differ in the turns that were not followed."""
    if not (node.outputs and has_unsteady_size(node)):
        return False
    slices = [tree for tree in walk(node.tree) if isinstance(tree, ast.Slice)]
    return node.op != "view" or not all(_is_a_window(node.visit, tree) for tree in slices)


def _is_a_window(visit: Visit, tree: ast.Slice) -> bool:
    """Whether a slice, like `x[i : i + 64]`, is never longer than in its loop's first turn."""

    def is_steady(end: ast.expr | None) -> bool:
        return type(x := visit.values.get(end)) is not Plain or x.is_steady

    match tree:
        case ast.Slice(ast.expr() as lower, ast.BinOp(start, ast.Add(), width)):
            if ast.dump(lower) == ast.dump(start):
                return is_steady(width) and is_steady(tree.step)
    return all(map(is_steady, (tree.lower, tree.upper, tree.step)))


def _large_in(value: Any, least: int) -> list[Array]:
    return [x for x in parts(value) if type(x) is Array and max(x.buffer.size, x.nbytes) > least]


def _is_idle(graph: Graph, branch: Node, least: int) -> bool:
    """Whether each side only shows a small value, leaves a loop or sets a number."""
    visit, tree = branch.visit, branch.tree
    if not isinstance(tree, ast.If | ast.Try):  # a part of an expression, which may be left out
        values = [visit.values.get(part) for part in walk(tree)]
        return not (_large_in(values, least) or hasattr(tree, "generators"))
    for side in (each for each in visit.inner if each.is_aside or isinstance(tree, ast.If)):
        if isinstance(side.statement, ast.Break | ast.Raise) and _lets_go_later(visit):
            return False
        nodes = graph.nodes[side.start : side.end]
        made = [x for node in nodes for x in node.outputs if x.buffer.born == node.time]
        is_plain = isinstance(side.statement, _IDLE) or is_shown(side) or _sets_numbers(side, nodes)
        if not is_plain or _large_in(made, least):
            return False
    return True


def _sets_numbers(visit: Visit, nodes: list[Node]) -> bool:
    """Whether a statement assigns only numbers, and changes no container or object."""
    names = writes(visit.statement)
    values = [scope.get(name) for name in names for scope in (visit.before, visit.after)]
    if not names or any(node.op == "change" for node in nodes):
        return False
    return all(x is None or _is_a_number(x) for x in values)


def _is_a_number(value: Any) -> bool:
    return type(value) is Plain and isinstance(value.value, int | float)


def _lets_go_later(visit: Visit) -> bool:
    """Whether a statement after this one, which an exit would skip, may free something."""
    later = visit.text.home[visit.statement][1][visit.text.position[visit.statement] + 1 :]
    values = [getattr(statement, "value", statement) for statement in later]
    return not all(gives_new(value) and reads(value) for value in values)


def _is_steady(nodes: list[Node], least: int, *, is_endless: bool) -> bool:
    """Whether each turn makes what the last did, and keeps only what the model has counted."""
    if _allocations_grow(nodes, is_endless=is_endless):
        return False
    if not any(node.allocated * node.weight > least for node in nodes):
        return True
    keepers = [node for node in nodes if node.op == "change" and _stores_an_array(node)]
    loops = (node.visit for node in nodes[1:] if node.op == "loop")
    is_nested = any(nodes[0].visit in loop.outwards() for loop in loops)
    if keepers and (is_endless or is_nested or not all(map(_appends_an_array, keepers))):
        return False
    visits = dict.fromkeys(node.visit for node in nodes if not node.visit.inner)
    return not any(_passes_on(visit, least) for visit in visits)


def _allocations_grow(nodes: list[Node], *, is_endless: bool) -> bool:
    """Whether an expression allocated more in the last turn that was followed than before it."""
    sizes = defaultdict(list)  # a function may be called from several lines, on other arrays
    for node in nodes:
        if node.allocated and (is_endless or not _adds_a_piece(node)):
            calls = (visit.statement for visit in node.visit.outwards())
            sizes[node.tree, *calls].append(node.allocated)
    return any(len(each) > 1 and each[-1] > each[-2] for each in sizes.values())


def _stores_an_array(node: Node) -> bool:
    """Whether a statement that makes or changes a container has to do with more than numbers."""
    stored = node.visit.values.values()
    is_made = node.tree is node.visit.statement  # a new container, which `_passes_on` judges
    return not is_made and any(type(x) in (Array, Closure) for x in stored)


def _appends_an_array(node: Node) -> bool:
    """Whether what a node adds to a container is one array, or has only numbers."""
    tree: Any = node.tree
    item = getattr(tree, "elt", None) or next(iter(getattr(tree, "args", ())), None)
    value = node.visit.values.get(item)
    items = parts(value)[1:]
    return type(value) in (Array, Plain) or (bool(items) and all(type(x) is Plain for x in items))


def _passes_on(visit: Visit, least: int) -> bool:
    """Whether an assignment moves or packs old arrays, and so may keep more in each turn."""
    statement = visit.statement
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
        return False
    old = {x.buffer for name in writes(statement) for x in _large_in(visit.before.get(name), least)}
    new = [visit.after.get(name) for name in writes(statement)]
    kept = [x for x in _large_in(new, least) if x.buffer.born < visit.start]
    if any(type(x) is not Array and _large_in(x, least) for x in new):
        return bool(old & {x.buffer for x in kept})
    is_swap = writes(statement) == reads(statement)
    return len(new) > 1 and bool(old & {x.buffer for x in kept}) and not is_swap


def _adds_a_piece(node: Node) -> bool:
    """Whether an array grows by equal pieces, which the model allows for if it knows how many."""
    grown = growth(node.visit, node.tree)
    return grown is not None and mentions(grown[0]).isdisjoint(mentions(grown[1]))


def _copies_its_operand(node: Node, least: int) -> bool:
    """Whether the library must first copy an operand, since it overlaps the array written."""
    if not (target := node.writes) or target.nbytes <= least:
        return False
    others = [x for x in node.inputs if x.buffer is target.buffer and x.nbytes > least]
    is_shifted = any((x.offset, x.strides) != (target.offset, target.strides) for x in others)
    return is_shifted or (node.op in ("scatter", "matmul") and len(others) > 1)


def _links_objects(node: Node) -> bool:
    """Whether an object is given another object or a function, which may keep arrays unseen."""
    if node.op != "change" or not isinstance(node.tree, ast.Attribute):
        return False
    owner = node.visit.values.get(node.tree.value)
    stored = parts(owner.attributes.get(node.tree.attr)) if type(owner) is Object else []
    return any(type(x) in (Object, Closure) for x in stored)
