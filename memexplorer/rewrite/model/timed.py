"""Finds the code that the user is timing. A loop of ours there would change what they measure."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..code.liveness import mentions
from ..code.places import Locator, is_magic
from ..code.text import FUNCTIONS, last_name, walk
from ..graph import Graph, Visit
from ..interpret.escape import path_of

_CLOCK = r"(time|perf_counter|monotonic|process_time|thread_time)(_ns)?|default_timer|(utc)?now"
_READING = re.compile(rf"(time|timeit|datetime)\b.*\.({_CLOCK})")
_HELPERS = {"benchmark", "timeit", "timeit.repeat", "Timer", "do_bench"}  # they time a function
_CELL_MAGIC = re.compile(r"\s*(%%gpumem.*\n\s*)?%%time\b")


def is_timed(graph: Graph, visits: list[Visit], trees: list[ast.Module], locate: Locator) -> bool:
    """Whether any of these runs of a statement is timed. `trees` has all the user's code."""
    spans = list(_between_readings(graph))
    if any(start <= visit.start < end for visit in visits for start, end in spans):
        return True
    nodes = [node for tree in trees for node in walk(tree)]
    timers = _timers_in(nodes)
    given = _given_to(timers | _HELPERS, nodes)
    for visit in {outer for each in visits for outer in each.outwards()}:
        if getattr(visit.frame.tree, "name", "") in given or _has_a_timer(visit, timers):
            return True
        if not visit.parent and _CELL_MAGIC.match(locate(visit.text, visit.line).source.text):
            return True
    return False


def _between_readings(graph: Graph) -> Iterator[tuple[int, int]]:
    """Yields the times of each two readings of a clock, or CUDA events, that are compared."""
    readings = defaultdict[int, list[int]](list)  # by the ids of their values
    compared = []
    for visit in graph.visits:
        values = visit.values
        for tree in values:
            match tree:
                case ast.Call(ast.Attribute(event, "record")) if event in values:
                    readings[id(values[event])].append(visit.start)
                case ast.Call(ast.Attribute(event, "elapsed_time" | "get_elapsed_time"), others):
                    compared.append([values.get(each) for each in (event, *others)][-2:])
                case ast.Call(callee) if _READING.fullmatch(path_of(values.get(callee))):
                    readings[id(values[tree])].append(visit.start)
                case ast.BinOp(left, ast.Sub(), right):
                    compared.append([values.get(left), values.get(right)])
    for pair in (pair for pair in compared if len(pair) == 2):
        for times in zip(*(readings[id(value)] for value in pair), strict=False):
            yield min(times), max(times)


def _timers_in(nodes: Iterable[ast.AST]) -> set[str]:
    """Returns the names of the functions and classes that read a clock more than once."""

    def readings(owner: ast.AST) -> int:
        names = (last_name(node.func) for node in walk(owner) if isinstance(node, ast.Call))
        return sum(bool(re.fullmatch(_CLOCK, name)) for name in names)

    owners = (node for node in nodes if isinstance(node, (*FUNCTIONS, ast.ClassDef)))
    return {owner.name for owner in owners if readings(owner) > 1}


def _given_to(helpers: set[str], nodes: Iterable[ast.AST]) -> set[str]:
    """Returns the names that the arguments of some helpers, or of `%timeit`, mention."""
    names = set[str]()
    for call in (node for node in nodes if isinstance(node, ast.Call) and node.args):
        callee = call.args[0] if is_magic(call) else call.func
        if helpers.intersection([last_name(callee), ast.unparse(callee)]):
            names.update(re.findall(r"\w+", " ".join(map(ast.unparse, call.args))))
    return names


def _has_a_timer(visit: Visit, timers: set[str]) -> bool:
    """Whether a statement has `%time` before it, or a timer as its `with` or as a decorator."""
    wrappers = list(getattr(visit.frame.tree, "decorator_list", ()))
    match visit.statement:
        case ast.If(ast.Constant(1)):  # this is how `parse` reads `%time` and `%timeit`
            return True
        case ast.With(items):
            wrappers += (item.context_expr for item in items)
    return any(mentions(wrapper) & timers for wrapper in wrappers)
