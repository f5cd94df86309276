"""What may be read by the code that a graph lacks: skipped branches, callbacks and strings."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..code.liveness import reads
from ..code.reflection import QUOTED, quoted, reflected
from ..code.text import FUNCTIONS, blocks_of, last_name, walk
from ..graph import Activation, Graph, Plain, Visit

_DEFINITIONS = (*FUNCTIONS, ast.ClassDef)


class Unseen(NamedTuple):
    """The names that such code mentions."""

    keys: set[str]  # attributes and items
    wholes: set[str]  # variables and members that it uses other than to take one member


def key_of(tree: ast.AST | None, owner: ast.AST) -> str | None:
    """Returns the `k` of `owner.k` or `owner["k"]`."""
    match tree:
        case ast.Attribute(base, key) | ast.Subscript(base, ast.Constant(str(key))):
            return key if base is owner and key and key.isascii() else None
    return None


def unseen(graph: Graph, during: frozenset[Visit] = frozenset()) -> Unseen | None:
    """Returns what may be read at any time, or `during` some visits. None stands for anything."""
    visits = [t for t in graph.visits if not (during and during.isdisjoint(t.outwards()))]
    skipped = _skipped(visits, {visit.frame for visit in during})
    trees = [text.tree for text in {visit.text for visit in graph.visits}]
    found = Unseen(set(), set())
    for tree in trees:
        if (hidden := reflected(tree)) is None:
            return None
        if "eval" not in reads(tree):
            hidden -= {"self", "cls"}  # `super()` reads them, but we follow where it leads
        found.wholes.update(hidden, quoted(tree) if QUOTED in hidden else ())
    nodes = [node for tree in trees for node in walk(tree)]
    functions = [node for node in nodes if isinstance(node, FUNCTIONS)]
    called = (graph.loose - {"__call__"}) | found.wholes | _run_later(nodes, functions)
    generators = (node for node in nodes if isinstance(node, ast.GeneratorExp))
    _follow(found, [*skipped, *generators], functions, called)
    return found


def reached_from(graph: Graph, statements: list[ast.stmt]) -> Unseen | None:
    """Returns what some statements may read on any path, or None if that may be anything."""
    trees = [text.tree for text in {visit.text for visit in graph.visits}]
    functions = [node for tree in trees for node in walk(tree) if isinstance(node, FUNCTIONS)]
    found, called = Unseen(set(), set()), set[str]()
    _follow(found, statements, functions, called)
    for tree in (*statements, *(f for f in functions if f.name in called)):
        if (hidden := reflected(tree)) is None or "eval" in reads(tree):
            return None
        found.wholes.update(hidden, *(map(quoted, trees) if QUOTED in hidden else ()))
    return found


def _follow(found: Unseen, pending: list[Any], functions: list[Any], called: set[str]) -> None:
    """Adds what some syntax reads, and what is read by the functions that may be called."""
    while True:
        called |= _note(found, [node for tree in pending for node in walk(tree)])
        pending = [f for f in functions if f.name in called or ("." in called and _is_a_method(f))]
        if not pending:
            return
        functions = [function for function in functions if function not in pending]


def _note(found: Unseen, nodes: list[Any]) -> set[str]:
    """Adds what some syntax reads, and returns the names that it may call."""
    keys = {node: key_of(node, getattr(node, "value", node)) for node in nodes}
    owners = {node.value for node, key in keys.items() if key and not key.endswith("__")}
    read = [node for node in nodes if not isinstance(getattr(node, "ctx", None), ast.Store)]
    read += (node.target for node in nodes if isinstance(node, ast.AugAssign))
    found.keys.update(filter(None, map(keys.get, read)))
    found.keys.update(str(node.value) for node in read if isinstance(node, ast.Constant))
    found.wholes.update(keys[node] or last_name(node) for node in read if node not in owners)
    return set(map(last_name, read))


def _is_a_method(function: Any) -> bool:
    return [arg.arg for arg in function.args.args[:1]] == ["self"]


def _run_later(nodes: list[ast.AST], functions: list[Any]) -> set[str]:
    """Returns the functions that may run at another time than the graph has: lazy ones."""
    lazy = (ast.Yield, ast.YieldFrom, ast.Await)
    generators = {f.name for f in functions if any(isinstance(n, lazy) for n in walk(f))}
    passed = (x for call in nodes if isinstance(call, ast.Call) for x in call.args)
    return generators | set(map(last_name, passed)) - {""}


def _skipped(visits: list[Visit], around: set[Activation]) -> set[ast.AST]:
    """Returns the statements and expressions that some run of the code around them left out.

    The rest of the frames `around` these visits does not count.
    """
    found: set[ast.AST] = set()
    run: dict[Activation, set[ast.stmt]] = defaultdict(set)
    for visit in visits:
        statement = visit.statement
        run[visit.frame].add(statement)
        if not isinstance(statement, _DEFINITIONS):
            inside = {s for block in blocks_of(statement) for s in block}
            skipped = inside - {inner.statement for inner in visit.inner}
            found.update(s for s in skipped if not _calls_an_unset_hook(visit, s))
            found.update(_unevaluated(statement, visit.values))
    for frame in run.keys() - around:
        found.update(s for s in getattr(frame.tree, "body", ()) if s not in run[frame])
    return found


def _calls_an_unset_hook(branch: Visit, statement: ast.stmt) -> bool:
    """Whether a statement is the `hook(self)` of `if hook: hook(self)`, and the hook is None.

    A hook is then like any other code that is written later.
    """
    match statement:
        case ast.Expr(ast.Call(hook, given, [])) if all(isinstance(x, ast.Name) for x in given):
            values = (x for t, x in branch.values.items() if ast.dump(t) == ast.dump(hook))
            return any(type(x) is Plain and x.value is None and x.is_steady for x in values)
    return False


def _unevaluated(statement: ast.stmt, evaluated: Iterable[ast.AST]) -> Iterator[ast.AST]:
    pending: list[ast.AST] = [statement]
    for parent in pending:
        for node in ast.iter_child_nodes(parent):
            is_a_target = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            if isinstance(node, ast.expr) and node not in evaluated and not is_a_target:
                if isinstance(node, ast.FormattedValue | ast.Starred):
                    pending.append(node)
                elif not isinstance(node, ast.Constant):
                    yield node
            elif not isinstance(node, ast.stmt):
                pending.append(node)
