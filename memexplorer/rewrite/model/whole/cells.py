"""The notebook as it stands: its cells in order, each with its latest run."""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from ....core.operands import Entry, Source, parse
from ....core.record import Record
from ....core.spans import Span
from ...code.liveness import bound, taken_by, writes
from ...code.text import FUNCTIONS, assigned_name, walk
from ...interpret.mutation import gives_new
from ...ops.table import ROWS
from ..notebook import body_of, is_code

Editor = Sequence[tuple[str, str]]  # the id and the text of each code cell


class Cell(NamedTuple):
    """A cell of the notebook, with its latest run.

    Its source has no execution count if it has not run. It has no span if we did not see it run.
    """

    source: Source
    span: Span | None = None
    runs: tuple[Source, ...] = ()  # each time that this code has run, as `In[3]` and the like
    is_stale: bool = False  # it ran on other data than the cells above it now give

    @property
    def entry(self) -> Entry | None:
        """The variables that were recorded at its start and its end."""
        return self.span.study.entry if self.span else None

    @property
    def has_ended(self) -> bool:
        """Whether the recording has all of it."""
        return self.span is not None and not self.span.error


def runs_in(record: Record, history: Sequence[str]) -> list[Cell]:
    """Returns every run that has finished, oldest first."""
    spans = [span for span in record.spans if span.is_cell and span.source]
    running = {span.cell for span in record.open}
    found = {
        count: Cell(Source(f"In[{count}]", text, count))
        for count, text in enumerate(history)
        if count not in running
    }
    found |= {span.cell: Cell(span.source, span) for span in spans if span.source and span.cell}
    return [found[count] for count in sorted(found) if is_code(found[count].source.text)]


def _latest(runs: list[Cell]) -> dict[str, Cell]:
    """Returns the last run of each distinct code."""
    found: dict[str, Cell] = {}
    for run in runs:
        earlier = found.get(body := body_of(run.source.text), run)
        found[body] = run._replace(runs=(*earlier.runs, run.source))
    return found


def of_history(record: Record, history: Sequence[str]) -> list[Cell]:
    """Returns the latest run of each cell, in the order in which the cells first ran."""
    runs = runs_in(record, history)
    latest, named = _latest(runs), {body_of(r.source.text) for r in runs if r.source.id}
    cells: dict[str, Cell] = {}
    places: dict[str, str] = {}  # for each code without an id, the key of its last cell
    previous = None
    for run in runs:
        body = body_of(run.source.text)
        if run.source.id or body not in named:
            key = run.source.id or places.get(body, body)
            if not run.source.id and _may_be_a_twin(cells, key, previous):
                key = places[body] = run.source.file
            cells[key], previous = run._replace(runs=latest[body].runs), key
    return _in_working_order(_without_retried(list(cells.values())))


def _may_be_a_twin(cells: dict[str, Cell], key: str, previous: str | None) -> bool:
    """Whether code without an id that runs again may be another cell with the same text."""
    if key not in cells or previous != next(reversed(cells)) or key == next(iter(cells)):
        return False
    body = parse(cells[key].source.text).body
    assigned = set[str]().union(*map(writes, body))
    is_rerun = all(map(_only_computes, body)) and not taken_by(body) & assigned
    return key != previous or not is_rerun


def _is_pure(callee: str) -> bool:
    """Whether a dotted name is a library call that we know, and that draws no numbers."""
    owner, _, name = callee.partition(".")
    is_known = owner in ("np", "cp", "xp", "numpy", "cupy") and name in ROWS
    return is_known and not ROWS[name].is_random


def _only_computes(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Assign):
        return isinstance(statement, (ast.Import, ast.ImportFrom, *FUNCTIONS))
    callees = (ast.unparse(node.func) for node in walk(statement) if isinstance(node, ast.Call))
    is_pure = all(map(_is_pure, callees))
    return is_pure and bool(assigned_name(statement)) and gives_new(statement.value)


def of_editor(record: Record, history: Sequence[str], editor: Editor) -> list[Cell]:
    """Returns the editor's cells. One counts as run if some run had its present code."""
    runs = runs_in(record, history)
    latest, own = _latest(runs), {(r.source.id, body_of(r.source.text)): r for r in runs}
    cells, counts = [], set[int | None]()
    for position, (key, text) in enumerate(editor, 1):
        run = own.get((key, body := body_of(text))) or latest.get(body)
        if run and run.source.cell not in counts:
            counts.add(run.source.cell)
            cells.append(Cell(run.source._replace(text=text, id=key), run.span, latest[body].runs))
        elif is_code(text):
            cells.append(Cell(Source(f"code cell {position}", text, None, key)))
    return cells


def _assigns(cell: Cell) -> set[str]:
    return set().union(*map(bound, parse(cell.source.text).body))


def _without_retried(cells: list[Cell]) -> list[Cell]:
    """Drops each failed cell that a later one corrects. Without ids, they look like two."""
    names = list(map(_assigns, cells))
    return [
        cell
        for index, cell in enumerate(cells)
        if cell.source.id
        or not (cell.span and cell.span.error)
        or not any(names[index] <= later for later in names[index + 1 :])
    ]


def _in_working_order(cells: list[Cell]) -> list[Cell]:
    """Moves a cell that was added later up above the cells that read its variables."""
    makers = {
        name: index for index in reversed(range(len(cells))) for name in _assigns(cells[index])
    }
    order: dict[int, None] = {}
    seen: set[int] = set()

    def place(index: int) -> None:
        seen.add(index)
        body = [s for s in parse(cells[index].source.text).body if not isinstance(s, FUNCTIONS)]
        for maker in sorted({makers[name] for name in taken_by(body) & makers.keys()}):
            if maker not in seen and _count(cells[maker]) < _count(cells[index]):
                place(maker)
        order[index] = None

    for index in range(len(cells)):
        if index not in seen:
            place(index)
    return [cells[index] for index in order]


def _count(cell: Cell) -> int:
    return cell.source.cell or 0
