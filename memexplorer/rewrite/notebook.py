"""The rest of the notebook: what it reads, which names it uses, and whom it calls."""

import ast
import builtins
import functools
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from ..core.operands import Entry, Source, parse
from ..core.record import Record
from ..sources import probes
from ..sources.variables import names_in
from .build.evidence import Evidence, origin
from .build.statements import build
from .emit import BlockedError
from .graph import NEVER, OLDER, SHOWN, Graph
from .liveness import Liveness, Readers, deferred_reads, mentions, writes
from .memory import Profile
from .text import FUNCTIONS, Text, text_of, walk

_MOST_CALLERS, _CALLER_WORK = 40, 20_000


def body_of(cell: str) -> str:
    """What makes two cells the same code, with the magic or without."""
    lines = cell.replace("\r\n", "\n").strip().split("\n")
    return "\n".join(lines[lines[0].startswith("%%gpumem") :]).strip()


def other_cells(record: Record, history: Iterable[str], editor: Iterable[str]) -> tuple[str, ...]:
    """The cells that have run or are in the editor, less old versions and our own commands."""
    sources = [span.source for span in record.spans if span.source and span.source.id]
    latest = {source.id: source.text.strip() for source in sources}
    outdated = {source.text.strip() for source in sources} - set(latest.values())
    cells = (*(cell for cell in history if cell.strip() not in outdated), *editor)
    is_code = lambda line: line.strip() and not line.startswith("%gpumem")  # noqa: E731
    return tuple(dict.fromkeys(c.strip() for c in cells if any(map(is_code, c.split("\n")))))


def problems(graph: Graph) -> set[object]:
    """What may fail in a run, and what we do not understand of it."""
    unknown = (node for node in graph.nodes if node.op == "opaque")
    steps = (node for node in unknown if isinstance(node.tree, ast.expr | ast.AugAssign))
    return {*graph.doubts, *(origin(node.turn.frame, node.tree) for node in steps)}


def data_names(graph: Graph) -> set[str]:
    """The variables that were drawn or loaded, and so cannot be computed again from others."""
    found: set[str] = set()
    for turn in (turn for turn in graph.turns if turn.frame.locals is turn.frame.globals):
        if isinstance(turn.statement, ast.Assign):
            nodes = graph.nodes[turn.start : turn.end]
            if not any(n.op == "load" and n.turn is turn for n in nodes):
                is_new = any(n.op == "opaque" or n.op.startswith("random") for n in nodes)
                found |= writes(turn.statement) if is_new else set()
    return found


class Notebook:
    """It reads the namespace only when it is made or asked, and keeps nothing of the user's."""

    def __init__(
        self, record: Record, entry: Entry, cells: tuple[str, ...], namespace: Any
    ) -> None:
        self.cells, self._record, self._entry, self._namespace = cells, record, entry, namespace
        self.liveness = functools.cache(self._liveness)
        self._callers: dict[str, list[str] | str] = {}
        self._graphs: dict[tuple[object, ...], Graph] = {}

    def _others(self, source: Source) -> list[str]:
        own = body_of(source.text)
        return [cell for cell in self.cells if body_of(cell) != own]

    @functools.cached_property
    def _read_by_files(self) -> set[str]:
        """`%run -i` leaves functions whose text is in no cell, and which read the notebook's names."""
        namespace, find_cell = self._namespace(), self._record.stacks.find_cell
        values = list(namespace.values())
        values += [m for value in values if type(value) is type for m in vars(value).values()]
        functions = (f for f in values if type(f) is FunctionType and f.__globals__ is namespace)
        codes = (f.__code__ for f in functions if not find_cell(f.__code__.co_filename))
        return {name for code in codes for name in names_in(code)}

    def _liveness(self, text: Text) -> Liveness:
        return Liveness(text, self.readers(text.source))

    def readers(self, source: Source) -> Readers:
        return Readers(self._others(source), self._read_by_files)

    @functools.cached_property
    def taken(self) -> set[str]:
        """The names that a new top-level name must not be."""
        names = {*self._namespace(), *vars(builtins), *self._record.helpers}
        for tree in map(parse, self.cells):
            statements = (s for s in tree.body if not isinstance(s, (*FUNCTIONS, ast.ClassDef)))
            deleted = (s for s in tree.body if isinstance(s, ast.Delete))
            names |= set().union(*map(mentions, statements)) - set().union(*map(mentions, deleted))
            names |= deferred_reads(tree) | {s.name for s in tree.body if hasattr(s, "name")}
        return names

    def floor(self, profile: Profile) -> int:
        """The bytes that the run leaves, but for those of its named intermediates."""
        graph = profile.graph
        first = graph.turns[0]
        statements = [turn.statement for turn in first.block]
        liveness, data = self.liveness(first.text), data_names(graph)
        spare = {
            name
            for name in graph.results.keys() - data - {SHOWN}
            if not liveness.is_needed(name, statements)
        }
        holders = (
            (buffer, {hold.name for hold in buffer.holds if hold.end == NEVER})
            for buffer in graph.buffers
            if buffer.born != OLDER and buffer.escapes == NEVER
        )
        return max(profile.kept - sum(b.size for b, names in holders if names and names <= spare), 0)

    def is_shadowed(self, name: str) -> bool:
        """Whether the notebook has given one of Python's own names another meaning."""
        return self._namespace().get(name, vars(builtins)[name]) is not vars(builtins)[name]

    def _entry_of(self, cell: str) -> Entry:
        """For a cell that we did not see start, the variables as they are now stand in."""
        for span in reversed(self._record.spans):
            if span.is_cell and span.entry and span.entry.source.text.strip() == cell:
                return span.entry
        return probes.at_cell(self._record.stacks, Source("In[]", cell, 0), self._namespace())

    def _graph(self, cell: str, edits: Mapping[Source, str]) -> Graph:
        key = (cell, *edits.items())
        if key not in self._graphs:
            self._graphs = {other: graph for other, graph in self._graphs.items() if not other[1:]}
            entry = self._entry_of(cell)
            evidence = Evidence()
            evidence.is_learning = True
            for _ in range(2):
                graph = build(entry, evidence, _ByText(edits), _CALLER_WORK)
                if not any(evidence.resolved.values()):
                    break
            self._graphs[key] = graph
        return self._graphs[key]

    def _tree_of(self, cell: str, edits: Iterable[Source]) -> ast.Module:
        """The very tree that graphs refer to, though the history has stripped the cell's text."""
        sources = (*edits, *(span.source for span in reversed(self._record.spans) if span.source))
        return next((text_of(s).tree for s in sources if s.text.strip() == cell), parse(cell))

    def check_callers(
        self, own: Graph, edits: Mapping[Source, str], function: str, home: Source
    ) -> None:
        """Raise if the rest of the notebook may fail with these edits to a function."""
        if function not in self._callers:
            self._callers[function] = self._find_callers(own, function, home)
        if isinstance(cells := self._callers[function], str):
            raise BlockedError(cells)
        for cell in cells:
            if problems(self._graph(cell, edits)) - problems(self._graph(cell, {})):
                raise BlockedError(f"another cell calls `{function}` with other arguments")

    def _find_callers(self, own: Graph, function: str, home: Source) -> list[str] | str:
        """The other cells that call a function; or why we cannot know all of its calls."""
        trees = {cell: self._tree_of(cell, [home]) for cell in self._others(self._entry.source)}
        texts = list(
            dict.fromkeys([*trees.values(), text_of(self._entry.source).tree, text_of(home).tree])
        )
        names = _callers(function, texts)
        is_special = any(name.startswith("__") for name in names)
        cells = [
            cell for cell, tree in trees.items() if _runs_any(tree, None if is_special else names)
        ]
        if len(cells) > _MOST_CALLERS:
            return f"too many cells call `{function}`"
        graphs = [own, *(self._graph(cell, {}) for cell in cells)]
        if any(names & graph.loose for graph in graphs):
            return f"`{function}` is passed to code that cannot be followed"
        turns = (turn for graph in graphs[1:] for turn in graph.turns)
        if any(
            turn.is_hushed and getattr(turn.frame.tree, "name", "") == function for turn in turns
        ):
            return f"another cell catches the errors of `{function}`, so a rewrite could not fail aloud"
        followed = set().union(*(graph.met for graph in graphs))
        file = text_of(home).tree if home.cell is None and home != self._entry.source else None
        mentions = (m for tree in texts for m in _live_mentions(tree, names, texts, tree is file))
        if not all(graph.is_whole for graph in graphs) or not followed.issuperset(mentions):
            return f"`{function}` is also called from code that cannot be followed"
        return cells


class _ByText(dict[Source, str]):
    """Edits that also apply to an earlier or later run of the same cell."""

    def get(self, source: Any, default: Any = None) -> Any:
        return next((new for old, new in self.items() if old.text == source.text), default)

    def __contains__(self, source: Any) -> bool:
        return self.get(source) is not None


def _name_of(tree: ast.AST) -> str | None:
    is_read = isinstance(getattr(tree, "ctx", None), ast.Load)
    return (getattr(tree, "id", None) or getattr(tree, "attr", None)) if is_read else None


@functools.lru_cache(1024)
def _named(tree: ast.AST) -> set[str]:
    return set(filter(None, map(_name_of, walk(tree))))


def _definitions(texts: list[ast.Module]) -> list[Any]:
    return [node for tree in texts for node in walk(tree) if isinstance(node, FUNCTIONS)]


def _callers(function: str, texts: list[ast.Module]) -> set[str]:
    """A function, and those that may call it, directly or through others."""
    names, definitions = {function}, _definitions(texts)
    while more := {d.name for d in definitions if _named(d) & names} - names:
        names |= more
    return names


def _runs_any(tree: ast.Module, names: set[str] | None) -> bool:
    statements = [s for s in tree.body if not isinstance(s, (*FUNCTIONS, ast.ClassDef))]
    if names is None:
        return any(isinstance(node, ast.Call) for s in statements for node in walk(s))
    return any(_named(statement) & names for statement in statements)


def _live_mentions(
    tree: ast.Module, names: set[str], texts: list[ast.Module], is_file: bool
) -> list[ast.AST]:
    """The mentions of these names, but for those in functions that nothing uses."""
    roots = [t for t in texts if not (is_file and t is tree)]
    used = {
        n
        for t in roots
        for s in t.body
        if not isinstance(s, (*FUNCTIONS, ast.ClassDef))
        for n in _named(s)
    }
    definitions = _definitions(texts)
    while (
        more := {
            n
            for d in definitions
            if d.name in used or d.name.startswith("__") or d.decorator_list
            for n in _named(d)
        }
        - used
    ):
        used |= more
    found, pending = [], [s for s in tree.body if not is_file or hasattr(s, "name")]
    for node in pending:
        if (
            not isinstance(node, FUNCTIONS)
            or node.name in used
            or node.name.startswith("__")
            or node.decorator_list
        ):
            pending += ast.iter_child_nodes(node)  # type: ignore[arg-type]
        if _name_of(node) in names:
            found.append(node)
    return found
