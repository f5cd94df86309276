"""Loops and branches in code that has not run, on whose course the peak depends."""

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from .build.growth import growth
from .graph import Array, Graph, Node, Plain, Turn
from .liveness import mentions, reads, taken_by, writes
from .text import walk


def heads(graph: Graph, nodes: list[Node], least: int) -> Iterator[tuple[Turn, str]]:
    """Each with the code of its first line. `least` is the size from which an array matters."""
    nodes, sizes = [node for node in nodes if not node.turn.is_aside], _sizes_made(nodes)
    lengths = [(node.time, names) for node in nodes if (names := _unsteady_lengths(node))]
    for turn in dict.fromkeys(node.turn for node in nodes):
        yield from ((turn, head) for head in _choices(turn, least))
    sizers = [(node.time, tree) for node in nodes for tree in _sizers(node, least)]
    for node in nodes if sizers else ():
        tree = node.tree
        if isinstance(tree, ast.IfExp) and _is_guessed(node):
            is_inside = any(tree in walk(sizer) for _, sizer in sizers)
            if is_inside or _reaches(graph, node, set(writes(node.turn.statement)), sizers):
                yield node.turn, f"if {ast.unparse(tree.test)}"
    for node in nodes:
        turn, tree = node.turn, node.tree
        if node.op == "loop":
            head, is_guess = f"for … in {ast.unparse(tree)}", node in graph.guessed
            end = graph.guessed[node][1] if is_guess else turn.end
        elif isinstance(tree, ast.While | ast.If):
            head, end = f"{type(tree).__name__.lower()} {ast.unparse(tree.test)}", turn.end
            is_guess = turn in graph.unfinished
        elif isinstance(tree, ast.Try) and _needs_more(graph, turn, sizes, least):
            yield turn, "try"
            continue
        else:
            continue
        is_partial = is_guess or any(t.is_aside or t.weight > turn.weight for t in turn.inner)
        if is_guess and (_piles(graph, node, end, least) or _grows(graph.nodes[node.time : end])):
            yield turn, head
        elif is_partial and turn.inner:
            changed = set().union(*(writes(t.statement) for t in turn.inner))
            later = (names for time, names in lengths if time > node.time)
            if isinstance(tree, ast.If):
                differs = _other_branch(graph, turn, least) or _needs_more(
                    graph, turn, sizes, least
                )
            else:
                differs = _swells(turn) or _wavers(graph.nodes[node.time : end], least)
            if is_guess or _is_guessed(node):
                differs = differs or _reaches(graph, node, changed, sizers)
            if differs or any(changed & names for names in later):
                yield turn, head


def _is_guessed(node: Node) -> bool:
    return node.op == "branch" and not all(test.is_known for test in node.settings)


def _made(node: Node) -> int:
    """The bytes of its new arrays, which in a branch that we took not to run are not allocated."""
    return sum(x.nbytes for x in node.outputs if x.buffer.born == node.time)


def _sizes_made(nodes: list[Node]) -> dict[ast.AST, list[int]]:
    """What each expression made, each time that it was followed."""
    found = defaultdict(list)
    for node in (node for node in nodes if node.outputs and not node.turn.is_aside):
        found[node.tree].append(_made(node))
    return found


def _needs_more(graph: Graph, branch: Turn, sizes: dict[ast.AST, list[int]], least: int) -> bool:
    """Whether the side that we took not to run makes more large arrays than the other does."""
    made = {True: 0, False: 0}
    for turn in branch.inner:
        for node in graph.nodes[turn.start : turn.end]:
            is_counted = turn.is_aside and _made(node) <= max(sizes.get(node.tree, [0]))
            made[turn.is_aside] += 0 if is_counted else _made(node)
    return made[True] > made[False] + least


def _wavers(nodes: list[Node], least: int) -> bool:
    """Whether a size went both up and down, so that a skipped turn may have the largest."""
    for sizes in _sizes_by_call(filter(_is_unsteady, nodes)):
        steps = [new - old for old, new in itertools.pairwise(sizes)]
        if max(sizes) > least and min(steps, default=0) < 0 < max(steps, default=0):
            return True
    return False


def _is_unsteady(node: Node) -> bool:
    """Whether a number that differs from turn to turn has a say in its size."""
    values = (node.turn.values.get(tree) for tree in walk(node.tree))
    return any(type(x) is Plain and type(x.value) is int and not x.is_steady for x in values)


def _choices(turn: Turn, least: int) -> Iterator[str]:
    """As in `a if test else b`, where the array that was not taken is far larger."""
    for tree, taken in turn.values.items():
        if isinstance(tree, ast.IfExp):
            values = (turn.values.get(side) for side in (tree.body, tree.orelse))
            sizes = [x.nbytes for x in values if type(x) is Array]
            if max(sizes, default=0) > least + getattr(taken, "nbytes", 0):
                yield f"if {ast.unparse(tree.test)}"


def _unsteady_lengths(node: Node) -> set[str]:
    """The variables that an array is made from nothing with, if their values are in doubt."""
    if node.inputs or not node.outputs or node.op == "opaque":
        return set()
    values = ((tree, node.turn.values.get(tree)) for tree in walk(node.tree))
    return {
        tree.id
        for tree, x in values
        if isinstance(tree, ast.Name) and type(x) is Plain and type(x.value) is int
        if not x.is_steady and x.value in node.outputs[0].shape
    }


def _sizers(node: Node, least: int) -> Iterator[ast.AST]:
    """Its expressions that decide a shape or a slice, and whose values are in doubt."""
    if not node.outputs or node.op == "opaque":
        return
    trees, lengths = list(walk(node.tree)), [*node.settings, *(x for x, _ in node.extents)]
    slices = [x for x in trees if isinstance(x, ast.Slice) and node.op == "view"]
    bounds = {end for x in slices if node.bulk > least for end in ast.iter_child_nodes(x)}
    for tree in trees:
        if type(x := node.turn.values.get(tree)) is Plain and not x.is_steady:
            is_length = type(x.value) is int and x.value in node.outputs[0].shape
            is_making = node.op == "arange" or (is_length and not node.inputs)
            if is_making or tree in bounds or x in lengths:
                yield tree


def _reaches(graph: Graph, guess: Node, names: set[str], sizers: list[tuple[int, ast.AST]]) -> bool:
    """Whether these variables, or numbers that are worked out from them, decide a later size."""
    later, names = [tree for time, tree in sizers if time > guess.time], set(names)
    for turn in graph.turns if later else ():
        if turn.start >= guess.time and not turn.inner and names & reads(turn.statement):
            names |= {x for x in writes(turn.statement) if type(turn.after.get(x)) is not Array}
    return any(names & reads(tree) for tree in later)


def _piles(graph: Graph, loop: Node, end: int, least: int) -> bool:
    inside = graph.nodes[loop.time : end]
    is_keeping = any(node.op == "change" and node.reaches <= loop.time for node in inside)
    return is_keeping and any(node.allocated > least for node in inside)


def _grows(nodes: list[Node]) -> bool:
    """Whether any step made more in the last turn that was followed than in the one before it."""
    return any(sizes[1:] and sizes[-1] > sizes[-2] for sizes in _sizes_by_call(nodes))


def _sizes_by_call(nodes: Iterable[Node]) -> Iterable[list[int]]:
    calls = defaultdict(list)  # a function may be called from several lines, on other arrays
    for node in (node for node in nodes if node.allocated):
        calls[node.tree, *(turn.statement for turn in node.turn.outwards())].append(node.allocated)
    return calls.values()


def _swells(loop: Turn) -> bool:
    """Whether an array that a loop carries on was still growing, other than by equal pieces."""
    carried = taken_by(getattr(loop.statement, "body", []))
    for turn in loop.inner[-1].block:
        grown = growth(turn, getattr(turn.statement, "value", None))
        for name in carried & writes(turn.statement):
            old, new = turn.before.get(name), turn.after.get(name)
            is_even = (
                grown and name not in mentions(grown[1]) and isinstance(loop.statement, ast.For)
            )
            if (
                type(old) is Array
                and type(new) is Array
                and new.nbytes > old.nbytes
                and not is_even
            ):
                return True
    return False


def _other_branch(graph: Graph, branch: Turn, least: int) -> bool:
    """Whether the branch that we took not to run keeps a large array that the other does not."""
    ends = [branch.before, *(turn.after for turn in branch.inner if not turn.is_aside)]
    for turn in (turn for turn in branch.inner if turn.is_aside):
        nodes = graph.nodes[turn.start : turn.end]
        is_large = any(x.nbytes > least for node in nodes for x in node.outputs)
        if is_large and any(node.op == "change" and node.reaches <= turn.start for node in nodes):
            return True
        for name in writes(turn.statement):
            other, taken = turn.after.get(name), ends[-1].get(name)
            if type(other) is Array and other.nbytes > least + getattr(taken, "nbytes", 0):
                return True
    return False
