"""The rest of the notebook: what it reads, and which names it uses."""

import ast
import builtins
import functools
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from ..core.operands import Entry, Source, parse
from ..core.record import Record
from ..core.spans import Span
from ..sources.variables import names_in
from .callers import Callers
from .emit import BlockedError
from .graph import NEVER, OLDER, SHOWN, Array, Graph
from .liveness import Liveness, Readers, deferred_reads, mentions, writes
from .memory import Profile
from .text import FUNCTIONS, Text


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
        self.cells, self._record, self._namespace = cells, record, namespace
        self.liveness = functools.cache(self._liveness)
        self.callers = Callers(record, entry, self._others(entry.source), namespace)

    def _others(self, source: Source) -> list[str]:
        own = body_of(source.text)
        return [cell for cell in self.cells if body_of(cell) != own]

    @functools.cached_property
    def _read_by_files(self) -> set[str]:
        """`%run -i` leaves functions that read the notebook's names, and are in no cell."""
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

    def sources_that_read(self, name: str, own: Source) -> list[Source]:
        """The other cells that read a name. It raises if one has not run, and so has no number."""
        ran = {body_of(s.source.text): s.source for s in self._record.spans if s.source}
        readers = [cell for cell in self._others(own) if Readers([cell]).cell_that_reads(name)]
        found = [ran.get(body_of(cell)) for cell in readers]
        if not all(source and name in mentions(parse(source.text)) for source in found):
            raise BlockedError(
                f"a cell that has not run, or that looks names up, may read `{name}`"
            )
        return list(dict.fromkeys(filter(None, found)))

    def is_read_only_before(self, name: str, span: Span) -> bool:
        """Whether every cell that reads a name last ran before this one first did."""
        assert span.study.entry
        own = body_of(span.study.entry.source.text)
        runs = [body_of(s.source.text) for s in self._record.spans if s.source and s.is_cell]
        first = runs.index(own) if own in runs else len(runs)
        earlier = set(runs[:first]) - set(runs[first:])
        rest = [
            cell for cell in self._others(span.study.entry.source) if body_of(cell) not in earlier
        ]
        return Readers(rest).cell_that_reads(name) is None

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
        """The bytes that the run leaves, but for named intermediates and what no view shows."""
        graph = profile.graph
        first = graph.turns[0]
        statements = [turn.statement for turn in first.block]
        liveness, data = self.liveness(first.text), data_names(graph)
        spare = {
            name
            for name in graph.results.keys() - data - {SHOWN}
            if not liveness.is_needed(name, statements)
        }
        spared = 0
        for buffer in (buffer for buffer in graph.buffers if buffer.born != OLDER):
            names = {hold.name for hold in buffer.holds if hold.end == NEVER}
            values = [graph.results.get(name) for name in names - spare]
            is_listed = any(type(graph.results.get(name)) is list for name in names)
            if names and (buffer.escapes == NEVER or is_listed):
                sizes = (x.nbytes if type(x) is Array else NEVER for x in values)
                if (shown := sum(sizes)) * 2 <= (size := buffer.size * buffer.copies):
                    spared += size - shown
        return max(profile.kept - spared, 0)
