"""Follows the notebook's other calls of a function, to see that an edit suits them too."""

import ast
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from types import NoneType
from typing import Any

from ...core.operands import WORD, Entry, Foreign, Source, Variables, parse
from ...core.record import Record
from ...sources import probes
from ...sources import session as sessions
from ...sources.loaded import imported
from ..code.emit import BlockedError
from ..code.liveness import bound, mentions, updates
from ..code.reflection import quoted, reflected
from ..code.text import FUNCTIONS, last_name, text_of, walk
from ..graph import Graph
from . import audit
from .evidence import Evidence, origin
from .flow import build

_MOST_CALLERS = 40  # other cells that we follow for one function
_CALLER_WORK = 20_000  # expressions that are evaluated for each
_KEEPING_NOTHING = re.compile(r"\.fuse\b|(static|class|abstract)method")  # harmless decorators
_RUNNING_TEXT = {"eval", "exec", "globals", "__magic__"}


def problems(graph: Graph) -> set[object]:
    """Returns what may fail in a run, and what we do not understand of it."""
    unknown = (node for node in graph.nodes if node.op == "opaque")
    steps = (node for node in unknown if isinstance(node.tree, ast.expr | ast.AugAssign))
    return {*graph.doubts, *(origin(node.visit.frame, node.tree) for node in steps)}


class Callers:
    """Finds and follows the other cells that call a function. `own` is this cell's graph."""

    def __init__(
        self, record: Record, entry: Entry, cells: list[str], namespace: Callable[[], Any]
    ) -> None:
        self._record, self._entry, self._cells, self._namespace = record, entry, cells, namespace
        self._found: dict[str, list[Entry] | str] = {}
        self._graphs: dict[tuple[object, ...], Graph] = {}

    def check(self, own: Graph, edits: Mapping[Source, str], function: str, home: Source) -> None:
        """Raises if the rest of the notebook may fail with these edits to a function."""
        for run in self._runs(own, function, home):
            if problems(self._graph(run, edits)) - problems(self._graph(run, {})):
                raise BlockedError(f"another cell calls `{function}` with other arguments")

    def graphs(self, own: Graph, function: str, home: Source) -> list[Graph]:
        """Returns the graphs of the other cells that call a function. Raises if some are missed."""
        return [self._graph(run, {}) for run in self._runs(own, function, home)]

    def _runs(self, own: Graph, function: str, home: Source) -> list[Entry]:
        if function not in self._found:
            try:
                self._found[function] = self._find(own, function, home)
            except BlockedError as error:
                self._found[function] = str(error)
        if isinstance(runs := self._found[function], str):
            raise BlockedError(runs)
        return runs

    def _seen(self, cell: str) -> list[Entry]:
        """Returns the latest run of each cell that has this text, since cells may be twins."""
        entries = (span.study.entry for span in self._record.spans if span.is_cell)
        own = (e for e in entries if e and e.source.text.strip() == cell)
        return list({entry.source.id or entry.source: entry for entry in own}.values())

    def _entries_of(self, cell: str) -> list[Entry]:
        """Returns a cell's runs. If we saw none start, today's variables stand in for its own."""
        stacks, source = self._record.stacks, Source("In[]", cell, 0)
        return self._seen(cell) or [probes.at_cell(stacks, source, self._namespace())]

    def _graph(self, run: Entry, edits: Mapping[Source, str]) -> Graph:
        key = (run.source, *edits.items())
        if key not in self._graphs:
            self._graphs = {other: graph for other, graph in self._graphs.items() if not other[1:]}
            self._graphs[key] = _followed(run, edits)
        return self._graphs[key]

    def graph_with(self, cell: str, lacking: Variables) -> Graph:
        """Returns a cell's graph, with `lacking` in place of variables that were not described."""
        entry = self._entries_of(cell)[-1]
        table, real = entry.globals, dict(entry.globals)  # functions refer to this very table
        vague = {name for name in lacking if type(table.get(name)) in (NoneType, Foreign)}
        if not vague & mentions(parse(cell)):
            return self._graph(entry, {})
        table.update({name: lacking[name] for name in vague})
        try:
            return _followed(entry, {})
        finally:
            table.clear()
            table.update(real)

    def cells_that_call(self, functions: Iterable[str]) -> list[str]:
        """Returns the other cells that may call one of these functions, even indirectly."""
        trees = {cell: parse(cell) for cell in self._cells}
        texts = (*trees.values(), parse(self._entry.source.text))
        definitions = [function for tree in texts for function in _definitions(tree)]
        names = set().union(*(_callers(function, definitions) for function in functions))
        return [cell for cell, tree in trees.items() if _runs_any(tree, names)]

    def _tree_of(self, cell: str, edits: Iterable[Source]) -> ast.Module:
        """Returns the very tree that graphs refer to, though the history strips a cell's text."""
        sources = (*edits, *(span.source for span in reversed(self._record.spans) if span.source))
        return next((text_of(s).tree for s in sources if s.text.strip() == cell), parse(cell))

    def _find(self, own: Graph, function: str, home: Source) -> list[Entry]:
        """Returns the other runs that call a function. Raises if there may be calls besides."""
        source = self._entry.source
        trees = {cell: self._tree_of(cell, [home]) for cell in self._cells}
        files = {s.text: _as_imported(s) for s in _modules_around(home, own) if s != source}
        # A search may start from an edited text, as for single precision or another size.
        tops = {source: text_of(source).tree} | {v.text.source: v.text.tree for v in own.visits[:1]}
        home_tree = tops.get(home) or files.get(home.text, text_of(home).tree)
        own_trees = [tops[source], home_tree, *files.values()]
        texts = list(dict.fromkeys([*trees.values(), *own_trees]))
        definitions = [each for tree in texts for each in _definitions(tree)]
        names = _ways_to(function, texts, definitions)
        classes = _classes_of(names, texts)
        every = {source.text: text_of(source).tree} | trees | files
        if any(_may_look_up(cell, tree, names, bool(classes)) for cell, tree in every.items()):
            raise BlockedError(f"`{function}` may also be called by way of a string or a magic")
        is_special = any(name.startswith("__") for name in names) or _is_handed_on(texts, names)
        runs = self._runs_of(trees, names | _instances(classes, texts), is_special=is_special)
        if len(runs) > _MOST_CALLERS:
            raise BlockedError(f"too many cells call `{function}`")
        graphs = [own, *(self._graph(run, {}) for run in runs)]
        ways = names | _unnamed_ways(names, classes, texts)
        _need_visible_calls(function, (ways | {"."}) if classes else ways, graphs)
        if not _are_followed(_mentions(texts, function, definitions), graphs):
            raise BlockedError(f"`{function}` is also called from code that cannot be followed")
        if not self._agrees_with_the_record((home.file, function), runs):
            raise BlockedError(f"another cell ran `{function}` in ways that could not be followed")
        return runs

    def _agrees_with_the_record(self, function: tuple[str, str], runs: list[Entry]) -> bool:
        """Whether each other cell in which a function allocated is followed as it really ran."""
        spans = {id(span.study.entry): span for span in list(self._record.spans)}
        for entry in (entry for cell in self._cells for entry in self._seen(cell)):
            with sessions.reading(self._record):
                seen = audit.run_of(self._record, spans[id(entry)])
            if any(function == (f.file, f.function) for x in seen.sightings for f in x.frames):
                is_followed = any(entry is run for run in runs)
                if not is_followed or function in audit.misjudged(self._graph(entry, {}), seen):
                    return False
        return True

    def _runs_of(
        self, trees: Mapping[str, ast.Module], names: set[str], *, is_special: bool
    ) -> list[Entry]:
        """Returns the runs of the cells that mention these names, and of this cell's twins.

        For a function that may run without being named, any cell with a call counts too.
        """
        cells = (c for c, t in trees.items() if _runs_any(t, names) or (is_special and _calls(t)))
        runs = [entry for cell in cells for entry in self._entries_of(cell)]
        source = self._entry.source
        for twin in self._seen(source.text.strip()):
            if twin.source != source and not (source.id and twin.source.id == source.id):
                runs.append(twin)
        return runs


def _modules_around(home: Source, graph: Graph) -> list[Source]:
    """Returns the files that a graph runs, and the user's loaded modules that may reach `home`."""
    sources = (home, *(visit.text.source for visit in graph.visits))
    found = [source for source in dict.fromkeys(sources) if source.is_file]
    others = [s for s in imported.sources() if s not in found] if home.is_file else []
    reached = [home]
    for source in reached:
        folder, file = os.path.split(source.file)
        name = os.path.basename(folder) if file == "__init__.py" else file.removesuffix(".py")
        near = (s for s in others if s not in reached and name in s.text)
        reached += [s for s in near if name in _imported_words(s)]
    return list(dict.fromkeys([*found, *reached[1:]]))


def _imported_words(source: Source) -> set[str]:
    imports = (n for n in walk(parse(source.text)) if isinstance(n, ast.Import | ast.ImportFrom))
    return {word for node in imports for word in WORD.findall(ast.unparse(node))}


def _as_imported(source: Source) -> ast.Module:
    """Returns a file's tree, without the code that runs only if it is a script."""
    body = list[ast.stmt]()
    for statement in text_of(source).tree.body:
        match statement:
            case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
                body += statement.orelse
            case _:
                body.append(statement)
    return ast.Module(body, [])


def _need_visible_calls(function: str, names: set[str], graphs: list[Graph]) -> None:
    """Raises if unknown code may call a function, or another cell may hide its failure."""
    if any(names & graph.loose for graph in graphs):
        raise BlockedError(f"`{function}` is passed to code that cannot be followed")
    hushed = (visit.frame.tree for graph in graphs[1:] for visit in graph.visits if visit.is_hushed)
    if any(getattr(tree, "name", "") == function for tree in hushed):
        raise BlockedError(
            f"another cell catches the errors of `{function}`, so a rewrite could fail unseen"
        )


def _are_followed(uses: list[ast.AST], graphs: list[Graph]) -> bool:
    followed = set[ast.AST]().union(*(graph.met for graph in graphs))
    return all(graph.is_whole for graph in graphs) and followed.issuperset(uses)


def _followed(entry: Entry, edits: Mapping[Source, str]) -> Graph:
    evidence = Evidence()
    evidence.is_learning = True
    for _ in range(2):
        graph = build(entry, evidence, _ByText(edits), _CALLER_WORK)
        if not any(evidence.resolved.values()):
            break
    return graph


class _ByText(dict[Source, str]):
    """Edits that also apply to an earlier or later run of the same cell."""

    def get(self, source: Any, default: Any = None) -> Any:
        return next((new for old, new in self.items() if old.text == source.text), default)

    def __contains__(self, source: Any) -> bool:
        return self.get(source) is not None


def _name_of(tree: ast.AST) -> str:
    """Returns the name or the attribute that a node reads, or "" if it reads none."""
    return last_name(tree) if isinstance(getattr(tree, "ctx", None), ast.Load) else ""


@functools.lru_cache(1024)
def _named(tree: ast.AST) -> frozenset[str]:
    return frozenset(filter(None, map(_name_of, walk(tree))))


def _callers(function: str, definitions: list[Any]) -> set[str]:
    """Returns the names of a function and of those that may call it, even indirectly."""
    names = {function}
    while more := {d.name for d in definitions if _named(d) & names} - names:
        names |= more
    return names


def _ways_to(function: str, texts: list[ast.Module], definitions: list[Any]) -> set[str]:
    """Returns the names of a function's callers, and of the variables that may hold one."""
    names = _callers(function, definitions)
    while more := _aliases(texts, names, definitions) - names:
        names = names.union(*(_callers(name, definitions) for name in more))
    return names


def _may_look_up(cell: str, tree: ast.Module, names: set[str], are_methods: bool) -> bool:
    """Whether a cell may call one of these functions without naming it in its Python."""
    if not tree.body:
        return not names.isdisjoint(WORD.findall(cell))
    if (hidden := reflected(tree)) is None:
        return bool(_named(tree) & _RUNNING_TEXT) or not names.isdisjoint(quoted(tree))
    if _named(tree) & {"getattr", "methodcaller"}:
        return (are_methods and _computes_a_name(tree)) or not names.isdisjoint(quoted(tree))
    return not names.isdisjoint(hidden)


def _computes_a_name(tree: ast.Module) -> bool:
    """Whether a cell may look up an attribute whose name is not written out."""
    plain = set()
    for node in walk(tree):
        match node:
            case ast.Call(callee, [_, ast.Constant(), *_]):
                plain.add(callee)
    return any(_name_of(n) in ("getattr", "methodcaller") and n not in plain for n in walk(tree))


def _classes_of(names: set[str], texts: list[ast.Module]) -> set[str]:
    """Returns the classes that have one of these functions as a method."""
    classes = (node for tree in texts for node in walk(tree) if isinstance(node, ast.ClassDef))
    return {c.name for c in classes if any(getattr(s, "name", "") in names for s in c.body)}


def _instances(classes: set[str], texts: list[ast.Module]) -> set[str]:
    """Returns the names of some classes, and of all the variables made with their help."""
    names, statements = set(classes), [statement for tree in texts for statement in tree.body]
    while True:
        makers = (s for s in statements if _named(s) & names)
        if not (more := set[str]().union(*(bound(s) | updates(s) for s in makers)) - names):
            return names
        names |= more


def _unnamed_ways(names: set[str], classes: set[str], texts: list[ast.Module]) -> set[str]:
    """Returns the functions that may run one of these as a special method. A lambda is ""."""
    if not (special := {name for name in names if name.startswith("__")}):
        return set()
    nodes = [node for tree in texts for node in walk(tree)]
    definitions = [node for node in nodes if isinstance(node, (*FUNCTIONS, ast.ClassDef))]
    roots = classes if special <= {"__init__", "__post_init__"} else _instances(classes, texts)
    found = set[str]().union(*(_callers(root, definitions) for root in roots))
    return found | {"" for n in nodes if isinstance(n, ast.Lambda) and _named(n) & found}


def _aliases(texts: list[ast.Module], names: set[str], definitions: list[Any]) -> set[str]:
    """Returns the variables that may hold one of these functions, even inside something."""
    found: set[str] = set()
    factories = {d.name for d in definitions if any(map(_is_deferred, walk(d)[1:]))} & names
    statements = (part for tree in texts for s in _running(tree) for part in _parts_of(s))
    for statement in (s for s in statements if _named(s) & names):
        called = {node.func for node in walk(statement) if isinstance(node, ast.Call)}
        is_wrapped = _named(statement) & factories or any(map(_is_deferred, walk(statement)))
        if is_wrapped or any(_name_of(n) in names and n not in called for n in walk(statement)):
            found |= updates(statement)
    return found


@functools.lru_cache(4096)
def _parts_of(statement: ast.stmt) -> tuple[ast.stmt, ...]:
    """Splits a loop or a branch into its statements, and a loop's head into an assignment."""
    has_walrus = any(isinstance(node, ast.NamedExpr) for node in walk(statement))
    if has_walrus or not isinstance(statement, ast.For | ast.While | ast.If):
        return (statement,)
    inner = [part for each in (*statement.body, *statement.orelse) for part in _parts_of(each)]
    if isinstance(statement, ast.For):
        inner.append(ast.Assign([statement.target], statement.iter, lineno=statement.lineno))
    return tuple(part for part in inner if not isinstance(part, FUNCTIONS) or part.decorator_list)


def _is_handed_on(texts: list[ast.Module], names: set[str]) -> bool:
    """Whether one of these functions is mentioned other than to call it. Any cell may get it."""
    defined = {function.name for tree in texts for function in _definitions(tree)} & names
    return any(defined & _handed_on(tree) for tree in texts)


@functools.lru_cache(1024)
def _handed_on(tree: ast.Module) -> frozenset[str]:
    """Returns the names that a cell mentions other than to call them, or that it decorates."""
    called = {node.func for node in walk(tree) if isinstance(node, ast.Call)}
    names = {node.id for node in walk(tree) if isinstance(node, ast.Name) and node not in called}
    for function in _definitions(tree):
        if not all(_KEEPING_NOTHING.search(ast.unparse(d)) for d in function.decorator_list):
            names.add(function.name)
    return frozenset(names)


@functools.lru_cache(1024)
def _definitions(tree: ast.Module) -> tuple[ast.FunctionDef | ast.AsyncFunctionDef, ...]:
    return tuple(node for node in walk(tree) if isinstance(node, FUNCTIONS))


def _is_deferred(tree: ast.AST) -> bool:
    return isinstance(tree, (*FUNCTIONS, ast.Lambda, ast.GeneratorExp, ast.Yield))


def _running(tree: ast.Module) -> list[ast.stmt]:
    return [s for s in tree.body if not isinstance(s, (*FUNCTIONS, ast.ClassDef))]


@functools.lru_cache(1024)
def _evaluated(tree: ast.Module) -> tuple[ast.AST, ...]:
    """Returns the parts of a cell that run with it: all but the bodies of its functions."""
    pending, found = list(tree.body), list[ast.AST]()
    for statement in pending:
        if isinstance(statement, FUNCTIONS):
            found += [*statement.args.defaults, *filter(None, statement.args.kw_defaults)]
            found += statement.decorator_list
        elif isinstance(statement, ast.ClassDef):
            pending += statement.body
        else:
            found.append(statement)
    return tuple(found)


def _runs_any(tree: ast.Module, names: set[str]) -> bool:
    """Whether a cell's top level mentions one of these names."""
    return any(_named(part) & names for part in _evaluated(tree))


def _calls(tree: ast.Module) -> bool:
    return any(isinstance(node, ast.Call) for s in _running(tree) for node in walk(s))


def _mentioned_at_once(texts: list[ast.Module], definitions: list[Any]) -> set[str]:
    """Returns the names that the top levels use, decorate or import under another."""
    used = {name for tree in texts for part in _evaluated(tree) for name in _named(part)}
    used |= {d.name for d in definitions if d.decorator_list}
    aliases = (node for tree in texts for node in walk(tree) if isinstance(node, ast.alias))
    return used | {alias.name for alias in aliases if alias.asname}


def _run_unnamed(cls: ast.ClassDef, own: set[str]) -> set[ast.AST]:
    """Returns the parts of a class that may run without being named."""
    is_driven = not own.issuperset(map(last_name, cls.bases))  # its base may call any method
    return {d for d in cls.body if is_driven or getattr(d, "name", "__").startswith("__")}


def _used(texts: list[ast.Module], definitions: list[Any]) -> set[ast.AST]:
    """Returns the functions that the top levels may reach."""
    classes = [c for tree in texts for c in walk(tree) if isinstance(c, ast.ClassDef)]
    own = {c.name for c in classes} | {"object", "ABC"}
    special = {d for d in definitions if d.name.startswith("__")}
    plain = {*definitions} - special.intersection(d for c in classes for d in c.body)
    used = _mentioned_at_once(texts, definitions) | {d.name for d in special & plain}
    reached, size = set[ast.AST](), -1
    while size != (size := len(used) + len(reached)):
        for cls in classes:
            if cls.name in used or cls.decorator_list or cls.keywords:
                used.update(*map(_named, cls.bases))
                reached |= _run_unnamed(cls, own)
        reached |= {d for d in plain if d.name in used}
        used.update(*map(_named, reached))
    return reached


def _mentions(texts: list[ast.Module], function: str, definitions: list[Any]) -> list[ast.AST]:
    """Returns the mentions that may lead to a function, but for those that nothing runs."""
    used = _used(texts, definitions)
    names = _ways_to(function, texts, [each for each in definitions if each in used])
    nodes: list[ast.AST] = [statement for tree in texts for statement in tree.body]
    for node in nodes:
        if not isinstance(node, FUNCTIONS) or node in used:
            nodes += ast.iter_child_nodes(node)
        else:
            nodes.append(node.args)  # its defaults are worked out in any case
    return [node for node in nodes if _name_of(node) in names]
