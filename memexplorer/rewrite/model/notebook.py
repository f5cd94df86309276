"""The rest of the notebook: what it reads, and which names it uses."""

import ast
import builtins
import functools
import os
import re
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from ...core.operands import Entry, Source, parse
from ...core.record import Record
from ...sources.loaded import imported
from ...sources.variables import names_in
from ..code.copies import maybe_copies
from ..code.emit import BlockedError
from ..code.liveness import (
    Liveness,
    Readers,
    deferred_reads,
    mentions,
    reads,
    taken_by,
    updates,
    writes,
)
from ..code.names import is_replaced
from ..code.reflection import RUNNING, own_modules
from ..code.text import FUNCTIONS, Text, walk
from ..graph import NEVER, OLDER, SHOWN, Access, Array, Graph, Node, Visit
from ..interpret import escape
from ..interpret.callers import Callers
from ..interpret.machine import buffers_in
from ..ops.table import row_of
from .memory import Profile

_FRAMES = re.compile(r"\b(f_locals|getargvalues|capture_locals|_getframe|currentframe|tb_frame)\b")
_ONLY_READING = re.compile(r"\s*(#|%(run|load|pycat|edit)\b|!(cat|python\w*)\b[^>]*$)")
_OPERATOR = re.compile(
    r"\bdef __(r?(add|sub|mul|matmul|truediv|floordiv|mod|pow|and|x?or|[lr]shift)|array_ufunc)__\b"
)


def body_of(cell: str) -> str:
    """Returns a cell's code without `%%gpumem`, by which two cells count as the same."""
    lines = cell.replace("\r\n", "\n").strip().split("\n")
    return "\n".join(lines[lines[0].startswith("%%gpumem") :]).strip()


def is_code(cell: str) -> bool:
    """Whether a cell has anything besides `%gpumem` commands."""
    return any(line.strip() and not line.startswith("%gpumem") for line in cell.split("\n"))


def other_cells(record: Record, history: Iterable[str], editor: Iterable[str]) -> tuple[str, ...]:
    """Returns the cells that have run or are in the editor, less old versions and commands."""
    sources = [span.source for span in record.spans if span.source and span.source.id]
    latest = {source.id: source.text.strip() for source in sources}
    outdated = {source.text.strip() for source in sources} - set(latest.values())
    cells = (*(cell for cell in history if cell.strip() not in outdated), *editor)
    return tuple(dict.fromkeys(cell.strip() for cell in cells if is_code(cell)))


def written_by(cells: Iterable[str]) -> set[str]:
    """Returns the names, without their folders, of the modules that cells may write.

    Code that only imports a module has no need of its file's name, so any mention of that counts.
    """
    lines = (line for cell in cells if ".py" in cell for line in cell.split("\n"))
    codes = (line.partition("  #")[0] for line in lines if not _ONLY_READING.match(line))
    return {name for code in codes for name in re.findall(r"[\w.-]*\.py\b", code)}


def data_names(graph: Graph) -> set[str]:
    """Returns the variables that were drawn or loaded, or made from such data that is gone."""
    found: set[str] = set()
    for visit in (visit for visit in graph.visits if visit.frame.locals is visit.frame.globals):
        if visit.inner:  # of a loop, only the head counts here, and gives its variable
            head = graph.nodes[visit.start : visit.inner[0].start]
            target = getattr(visit.statement, "target", None)
            if target and any(map(_brings_data, head)):
                found |= writes(target)
            continue
        nodes = graph.nodes[visit.start : visit.end]
        gone = (name for name in reads(visit.statement) & found if name not in visit.frame.locals)
        if any(map(_brings_data, nodes)) or any(gone) or _is_an_item(visit, found):
            found |= updates(visit.statement) | _filled_names(visit, nodes)
    return found


def _filled_names(visit: Visit, nodes: list[Node]) -> set[str]:
    """Returns all the names of the arrays that a statement may write into."""
    filled = {node.writes.buffer for node in nodes if node.writes}
    filled |= {x.buffer for node in nodes if _fills(node) for x in node.inputs}
    if not filled:
        return set()
    return {name for name, x in visit.after.items() if not filled.isdisjoint(buffers_in(x))}


def _is_an_item(visit: Visit, data: set[str]) -> bool:
    """Whether it reads a loop's variable that is data, of which only the last value stays."""
    loops = (v.statement for v in visit.outwards() if isinstance(v.statement, ast.For))
    return any(writes(loop.target) & data & reads(visit.statement) for loop in loops)


def _fills(node: Node) -> bool:
    """Whether it is a call such as `shuffle` or `readinto`, which may write what it is given."""
    is_statement = isinstance(node.visit.statement, ast.Expr)
    return node.op == "opaque" and is_statement and Access.WRITES in node.access


def _brings_data(node: Node) -> bool:
    """Whether a node draws or may load data, which cannot be computed again."""
    if node.op != "opaque":
        return row_of(node.op).is_random
    is_computing = bool(node.inputs) and Access.KEEPS not in node.access
    is_computing &= "random" not in escape.callee_path(node)
    return Access.WRITES in node.access and not is_computing


def _deleted_for_good(tree: ast.Module) -> set[str]:
    """Returns the names that a cell makes for itself, and deletes when it has done with them."""
    last = {name: statement for statement in tree.body for name in mentions(statement)}
    return {name for name in last if isinstance(last[name], ast.Delete)} - taken_by(tree.body)


def _is_unread(cell: str) -> bool:
    """Whether a cell may run Python that its tree does not show."""
    tree = parse(cell)
    if not tree.body:
        is_text = cell.lstrip().startswith(("%%writefile", "%%html", "%%markdown", "#"))
        return not is_text and "(" in cell
    return "__magic__" in mentions(tree) and bool(RUNNING & mentions(tree))


class Notebook:
    """Answers what the cells outside a plan may read, and which names are in use.

    `namespace` is a function that returns the user's variables. None of their values is kept.
    """

    def __init__(
        self,
        record: Record,
        entry: Entry,
        cells: tuple[str, ...],
        namespace: Any,
        files: Iterable[Source] = (),
    ) -> None:
        self.texts = (*cells, entry.source.text, *(file.text for file in files))
        self.cells, self._record, self._namespace = cells, record, namespace
        self._source, self._trees = entry.source, dict[Source, list[ast.Module]]()
        self.starts_afresh = entry.source.cell == 0  # it is all the cells, joined
        self.magnifiers: dict[object, str] = {}  # what other cells do with inexact results
        self.liveness = functools.cache(self._liveness)
        self.written = written_by(cells)
        self.has_changed = functools.cache(imported.has_changed)
        self.callers = Callers(record, entry, self._others(entry.source), namespace)

    def is_written(self, source: Source) -> bool:
        """Whether a cell makes this file, so that its next run would take an edit out again."""
        is_any = source.is_file and ".py" in self.written  # as in `name + ".py"`
        return is_any or os.path.basename(source.file) in self.written

    def _others(self, source: Source) -> list[str]:
        own = body_of(source.text)
        return [cell for cell in self.cells if body_of(cell) != own]

    @functools.cached_property
    def _read_by_files(self) -> set[str]:
        """The names read by functions that are in no cell, such as those that `%run -i` leaves."""
        namespace, find_cell = self._namespace(), self._record.stacks.find_cell
        values = list(namespace.values())
        values += [m for value in values if type(value) is type for m in vars(value).values()]
        functions = (f for f in values if type(f) is FunctionType and f.__globals__ is namespace)
        codes = (f.__code__ for f in functions if not find_cell(f.__code__.co_filename))
        return {name for code in codes for name in names_in(code)}

    def _liveness(self, text: Text) -> Liveness:
        reads_frames = any(map(_FRAMES.search, self.texts))
        return Liveness(text, self.readers(text.source), reads_frames=reads_frames)

    def readers(self, source: Source) -> Readers:
        """Returns what all the code besides one cell may read."""
        return Readers(self._others(source), self._read_by_files)

    def sources_that_read(self, name: str, own: Source) -> list[Source]:
        """Returns the other cells that read a name. It raises if one cannot be edited."""
        ran = {body_of(s.source.text): s.source for s in self._record.spans if s.source}
        readers = [cell for cell in self._others(own) if Readers([cell]).cell_that_reads(name)]
        found = [ran.get(body_of(cell)) for cell in readers]
        if not all(source and name in mentions(parse(source.text)) for source in found):
            raise BlockedError(
                f"a cell that has not run, or that looks names up, may read `{name}`"
            )
        return list(dict.fromkeys(filter(None, found)))

    @functools.cached_property
    def later_cells(self) -> list[str]:
        """The other cells, but for those that last ran before this one first did."""
        own = body_of(self._source.text)
        runs = [body_of(s.source.text) for s in self._record.spans if s.source and s.is_cell]
        first = runs.index(own) if own in runs else len(runs)
        earlier = set(runs[:first]) - set(runs[first:])
        return [cell for cell in self._others(self._source) if body_of(cell) not in earlier]

    def is_read_only_before(self, name: str) -> bool:
        """Whether every cell that reads a name last ran before this one first did."""
        return Readers(self.later_cells).cell_that_reads(name) is None

    def has_run_after(self, source: Source) -> bool:
        """Whether another cell is among `later_cells`."""
        return body_of(source.text) in map(body_of, self.later_cells)

    def other_trees(self, source: Source) -> list[ast.Module]:
        if source not in self._trees:
            self._trees[source] = list(map(parse, self._others(source)))
        return self._trees[source]

    @functools.cached_property
    def relies_on_strides(self) -> bool:
        """Whether some code may write what it takes for a copy, as `ravel` of a strided view is."""
        texts = list(self.texts)
        texts += [own for text in texts for node in walk(parse(text)) for own in own_modules(node)]
        found = [maybe_copies(parse(text)) for text in texts]
        if any(map(_is_unread, texts)):
            return True
        return self.reads_bases or all(map(any, zip(*found, strict=True)))

    @functools.cached_property
    def reads_bases(self) -> bool:
        """Whether some code uses `.base`, and so can tell a view from a copy."""
        nodes = (node for cell in self.texts for node in walk(parse(cell)))
        return any(isinstance(node, ast.Attribute) and node.attr == "base" for node in nodes)

    @functools.cached_property
    def defines_operators(self) -> bool:
        """Whether the user defines an operator, which may keep an operand or have effects."""
        return any(map(_OPERATOR.search, self.texts))

    def replaces(self, builtin: str) -> bool:
        """Whether a variable of the user's hides a builtin."""
        return is_replaced(builtin, self._namespace())

    def is_live(self, name: str) -> bool:
        """Whether the plan is for this kernel, and that has a variable of this name."""
        return not self.starts_afresh and name in self._namespace()

    def has_escaped(self, name: str, by: Access = Access.KEEPS) -> bool:
        """Whether unknown code may have a top-level variable's array, or its address.

        A caller that has counted the array's references needs to ask only about `ADDRESSES`.
        """
        readers = Readers(self.cells)
        for cell in self.cells:
            if name in mentions(parse(cell)) or readers.at_any_call(name):
                graph = self.callers.graph_with(cell, {})
                tops = (visit for visit in graph.visits if visit.parent is None)
                values = [scope.get(name) for top in tops for scope in (top.before, top.after)]
                buffers = escape.buffers_behind(values)
                if not graph.is_whole or any(by in buffer.access for buffer in buffers):
                    return True
        return False

    @functools.cached_property
    def taken(self) -> set[str]:
        """The names that a new top-level name must not be."""
        names = {*self._namespace(), *vars(builtins), *self._record.helpers}
        for cell in self.cells:
            tree = parse(cell)
            statements = (s for s in tree.body if not isinstance(s, (*FUNCTIONS, ast.ClassDef)))
            names |= set().union(*map(mentions, statements)) - _deleted_for_good(tree)
            names |= deferred_reads(tree) | {s.name for s in tree.body if hasattr(s, "name")}
        return names

    def floor(self, profile: Profile) -> int:
        """Returns the bytes that a run leaves, less intermediates and the unseen parts of views."""
        graph = profile.graph
        first = graph.visits[0]
        statements = [visit.statement for visit in first.block]
        liveness, data = self.liveness(first.text), data_names(graph)
        holding = {hold.name for buffer in graph.buffers for hold in buffer.holds}
        spare = {
            name
            for name in (graph.results.keys() & holding) - data - {SHOWN}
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
