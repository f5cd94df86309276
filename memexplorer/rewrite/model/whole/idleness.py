"""Which of the notebook's arrays nothing has read, or nothing has read for a while."""

import ast
import bisect
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ....core.operands import parse
from ....core.spans import Span
from ...code.liveness import Readers, deferred_reads, free_names, mentions, reads, writes
from ...code.reflection import reflected
from ...code.text import walk
from ..notebook import is_code
from .lifetimes import reach

_IDLE_CELLS = 3  # an array is idle once so many cells have run without it
_ANY = "*"  # stands for every name, where a cell's reads are not known
_LAZY = (ast.Yield, ast.YieldFrom, ast.Lambda)  # they run after the call has returned
_OURS = re.compile(r"(?m)^\s*%gpumem.*")
_start = operator.attrgetter("start")


def marks(history: Sequence[str], names: Iterable[str]) -> dict[str, str]:
    """Returns `unused` or `idle since In[3]` for each of the names that is so."""
    cells = [(count, text) for count, text in enumerate(history) if is_code(text)]
    found = {}
    for name in names:
        own = [index for index, (_, text) in enumerate(cells) if name in text]
        own = [index for index in own if name in mentions(parse(cells[index][1]))]
        if not own or Readers(cells[index][1] for index in own).at_any_call(name):
            continue
        (count, text), since = cells[own[-1]], len(cells) - 1 - own[-1]
        last = [statement for statement in parse(text).body if name in mentions(statement)][-1]
        if since and name in writes(last) - reads(last):
            found[name] = "unused"
        elif since >= _IDLE_CELLS:
            found[name] = f"idle since In[{count}]"
    return found


class Readings:
    """The cells that read each name, themselves or through the functions that they call."""

    def __init__(self) -> None:
        self._cells: dict[str, list[Span]] = defaultdict(list)
        self._reach: dict[str, set[str]] = {}
        self._captured: set[str] = set()  # a class or a lambda may read these at any time
        self._passed: set[str] = set()  # a function among these may be called at any time too
        self._code: list[Span] = []
        self._latest: Span | None = None
        self._has_gap = False  # cells have run unrecorded since the last of `_code`

    def follow(self, spans: Iterable[Span], count: int) -> None:
        """Takes in the cells that have begun since the last call. `count` is the latest cell's."""
        for span in spans:
            if not span.source or (self._latest and span.start <= self._latest.start):
                continue
            self._has_gap |= bool(self._latest and (span.cell or 0) > (self._latest.cell or 0) + 1)
            self._latest = span
            if is_code(span.source.text):
                names = self._read_by(parse(_OURS.sub("pass", span.source.text)))
                for name in {_ANY} if self._has_gap else names:
                    self._cells[name].append(span)
                self._code.append(span)
                self._has_gap = False
        self._has_gap |= bool(self._latest and count > (self._latest.cell or count))

    def _read_by(self, tree: ast.Module) -> set[str]:
        hidden = reflected(tree)
        found = {_ANY} if hidden is None else set(hidden)
        called = {node.func for node in walk(tree) if isinstance(node, ast.Call)}
        named = (n for n in walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load))
        self._passed.update(node.id for node in named if node not in called)
        for statement in tree.body:
            if isinstance(statement, ast.FunctionDef):
                self._reach[statement.name] = set(free_names(statement))
                if statement.decorator_list or any(isinstance(n, _LAZY) for n in walk(statement)):
                    self._passed.add(statement.name)
            elif not isinstance(statement, ast.Delete):
                found |= reads(statement)
                self._captured |= deferred_reads(ast.Module([statement], []))
        self._captured |= self._passed & self._reach.keys()
        self._captured = reach(self._captured, self._reach)
        return reach(found, self._reach)

    def last(self, born: int, names: Iterable[tuple[str, int]]) -> Span | None:
        """Returns the last cell that made or read a block, or None if it may still be in use.

        The block was made at the time `born`, and had each of the `names` up to some time.
        """
        found = self._code[: bisect.bisect(self._code, born, key=_start)][-1:]
        for name, until in names:
            if name in self._captured:
                return None
            for cells in (self._cells.get(name, []), self._cells.get(_ANY, [])):
                index = bisect.bisect(cells, until, key=_start)
                found += cells[max(index - 1, 0) : index]
        last = max(found, key=_start, default=None)
        return last if last and last is not self._code[-1] and not self._has_gap else None
