"""Finds the loops and branches that have not run, and may need more than their graph shows.

A graph follows one side of a test, and a few turns of a loop. Such code counts as sized only if it
is of a plain kind, whose other sides and turns can need no more: a branch that only shows a value,
or a loop that makes the same arrays in each turn.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...core.operands import Object
from ..code.liveness import reads, writes
from ..code.text import walk
from ..graph import Array, Closure, Graph, Node, Plain, Visit, parts
from ..interpret.deeds import is_shown
from ..interpret.unsteady import has_unsteady_size


def heads(graph: Graph, nodes: list[Node], least: int) -> Iterator[tuple[Visit, str]]:
    """Yields each such statement, with its first line. Arrays over `least` bytes matter."""
    own = [node for node in nodes if not node.visit.is_aside]
    sized_by_guess = max((n.time for n in own if n.outputs and has_unsteady_size(n)), default=-1)
    for node in own:
        visit, tree = node.visit, node.tree
        may_set_a_size = node.time < sized_by_guess
        if node.op == "loop" or isinstance(tree, ast.While):
            if _skipped_turns_matter(graph, node, least, may_set_a_size=may_set_a_size):
                yield visit, _head(tree)
        elif node.op == "branch" and _is_guessed(node):
            if may_set_a_size or not _only_shows(graph, node, least):
                yield visit, _head(tree)
        elif _may_need_more(graph, node, least):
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


def _may_need_more(graph: Graph, node: Node, least: int) -> bool:
    """Whether one step may need more than it shows, with other operands or other values."""
    is_picked = not node.is_direct or any(x.buffer in graph.sampled for x in node.inputs)
    if is_picked and node.weight > 1:  # a skipped turn may take another item out of a list
        return True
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


def _large_in(value: Any, least: int) -> list[Array]:
    return [x for x in parts(value) if type(x) is Array and max(x.buffer.size, x.nbytes) > least]


def _only_shows(graph: Graph, branch: Node, least: int) -> bool:
    """Whether each side only shows a value, or is part of an expression, with no large array."""
    visit, tree = branch.visit, branch.tree
    if not isinstance(tree, ast.If | ast.Try):
        values = [visit.values.get(part) for part in walk(tree)]
        return not (_large_in(values, least) or hasattr(tree, "generators"))
    sides = [each for each in visit.inner if each.is_aside or isinstance(tree, ast.If)]
    nodes = (node for side in sides for node in graph.nodes[side.start : side.end])
    made = [x for node in nodes for x in node.outputs if x.buffer.born == node.time]
    return all(map(is_shown, sides)) and not _large_in(made, least)


def _is_steady(nodes: list[Node], least: int, *, is_endless: bool) -> bool:
    """Whether each turn makes what the last did, and keeps only what the model has counted."""
    if _allocations_grow(nodes):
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


def _allocations_grow(nodes: list[Node]) -> bool:
    """Whether an expression allocated more in the last turn that was followed than before it."""
    sizes = defaultdict(list)  # a function may be called from several lines, on other arrays
    for node in nodes:
        if node.allocated:
            calls = (visit.statement for visit in node.visit.outwards())
            sizes[node.tree, *calls].append(node.allocated)
    return any(len(each) > 1 and each[-1] > each[-2] for each in sizes.values())


def _stores_an_array(node: Node) -> bool:
    """Whether a statement that makes or changes a container has to do with more than numbers."""
    stored = node.visit.values.values()
    is_made = node.tree is node.visit.statement  # a new container, which `_passes_on` judges
    return not is_made and any(type(x) in (Array, Closure) for x in stored)


def _appends_an_array(node: Node) -> bool:
    """Whether what a node adds to a container is one array or one number."""
    tree: Any = node.tree
    item = getattr(tree, "elt", None) or next(iter(getattr(tree, "args", ())), None)
    return type(node.visit.values.get(item)) in (Array, Plain)


def _passes_on(visit: Visit, least: int) -> bool:
    """Whether an assignment moves or packs old arrays, and so may keep more in each turn."""
    statement = visit.statement
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
        return False
    old = {x.buffer for name in writes(statement) for x in _large_in(visit.before.get(name), least)}
    new = [visit.after.get(name) for name in writes(statement)]
    kept = {x.buffer for x in _large_in(new, least) if x.buffer.born < visit.start}
    is_packed = any(type(x) is not Array and _large_in(x, least) for x in new)
    pairs = ((visit.before.get(name), visit.after.get(name)) for name in writes(statement))
    stays = all(type(x) is type(y) is Array and x.buffer is y.buffer for x, y in pairs)
    is_swapped = writes(statement) == reads(statement)
    is_moved = len(new) > 1 and not (stays or is_swapped)
    return bool(old & kept) and (is_packed or is_moved)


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
