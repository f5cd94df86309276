"""The dashboard's tabs. Each is filled when it is shown."""

from collections.abc import Callable
from typing import Any, Protocol

import ipywidgets as w

from ..core.record import Record
from ..core.sizes import format_size
from ..core.spans import Span
from ..diagnose import diffs, findings
from ..diagnose.holders import Held, Holdings
from ..diagnose.segments import largest_request, segments
from ..rewrite.analysis import analysis_of
from ..rewrite.cures import cure
from ..rewrite.findings import offered
from ..sources.session import writing
from . import figures, fixes, holdings
from .chart import Chart
from .parts import Fold, Headline, Note, Part


class Board(Protocol):
    """What a panel needs of its dashboard."""

    record: Record
    holdings: Holdings

    @property
    def space(self) -> int: ...
    def show_card(self, span: Span) -> None: ...
    def handler(self, work: Callable[..., None]) -> Callable[..., None]: ...
    def html(self, parts: list[Part]) -> str: ...


def row(*children: Any) -> Any:
    return w.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def picker(label: str, options: Any = ()) -> Any:
    return w.Dropdown(
        options=options,
        description=label,
        style={"description_width": "initial"},
        layout={"width": "190px", "margin": "2px 14px 2px 0"},
    )


def offer(dropdown: Any, spans: list[Span], default: Span | None) -> None:
    """Give a picker its cells, keeping the user's choice."""
    if [span for _, span in dropdown.options] != spans:
        chosen = (
            dropdown.value
            if dropdown.value in spans and dropdown.value is not getattr(dropdown, "default", None)
            else default
        )
        dropdown.options = [(span.title, span) for span in spans]
        dropdown.value, dropdown.default = chosen, default


class Panel:
    title: str
    box: Any

    def __init__(self, board: Board) -> None:
        self.board, self.text = board, w.HTML()

    def refresh(self) -> None:
        raise NotImplementedError

    def follow(self, *controls: Any) -> None:
        for control in controls:
            control.observe(self.board.handler(lambda _: self.refresh()), "value")

    def cells(self) -> list[Span]:
        return [span for span in figures.cells_of(self.board.record) if span.end is not None]


class Cells(Panel):
    title = "Cells"

    def __init__(self, board: Board) -> None:
        super().__init__(board)
        self.box = Chart(board.handler(self._clicked))
        self._shown: list[Span] = []

    def _clicked(self, message: dict[str, Any]) -> None:
        if message["event"] == "click":
            self.board.show_card(self._shown[message["index"]])

    def refresh(self) -> None:
        self._shown = [span for span in self.cells() if self.board.space in span.tallies]
        self.box.draw(figures.cell_bars(self._shown, self.board.space))


class Arrays(Panel):
    title = "Live arrays"

    def __init__(self, board: Board) -> None:
        super().__init__(board)
        self._filter = w.Text(
            placeholder="Filter by holder, dtype or line", layout={"width": "240px"}
        )
        self._order = picker("Sort by", ["size", "name", "age", "line"])
        self.box = w.VBox([row(self._filter, self._order), self.text])
        self.follow(self._filter, self._order)

    def refresh(self) -> None:
        held, wanted = self.board.holdings, self._filter.value.strip().lower()

        def words(block: Held) -> str:
            frame, paths = held.frame(block), (holder.path for holder in block.holders)
            return " ".join([*paths, str(block.dtype), holdings.place(frame), frame.source]).lower()

        keys: dict[str, Callable[[Held], Any]] = {
            "size": lambda block: -block.size,
            "name": lambda block: (not block.holders, words(block)),
            "age": lambda block: block.born or 0,
            "line": lambda block: held.frame(block)[:2],
        }
        rows = [
            b
            for b in held.rows
            if b.space == self.board.space and (not wanted or wanted in words(b))
        ]
        table = holdings.block_table(
            held, sorted(rows, key=keys[self._order.value]), 40, by_size=self._order.value == "size"
        )
        advice = holdings.advice(findings.for_holdings(held)[:3]) if writing(held.record) else []
        parts: list[Part] = [*advice, table, Fold("Totals by name", [holdings.totals(rows, 20)])]
        self.text.value = self.board.html(parts if rows else [Note("No live array matches.")])


class Stacks(Panel):
    title = "Peak stacks"

    def __init__(self, board: Board) -> None:
        super().__init__(board)
        self._cell, self._chart = picker("Cell"), Chart()
        self.box = w.VBox([self._cell, self._chart])
        self.follow(self._cell)

    def refresh(self) -> None:
        space = self.board.space
        cells = [span for span in self.cells() if span.tally(space).peak]
        offer(self._cell, cells, max(cells, key=lambda span: span.tally(space).peak, default=None))
        if self._cell.value:
            self._chart.draw(figures.icicle(self.board.record, self._cell.value, space))


class Diff(Panel):
    title = "Diff"

    def __init__(self, board: Board) -> None:
        super().__init__(board)
        self._first, self._last = picker("From"), picker("To")
        self.box = w.VBox([row(self._first, self._last), self.text])
        self.follow(self._first, self._last)

    def refresh(self) -> None:
        if cells := self.cells():
            offer(self._first, cells, cells[0])
            offer(self._last, cells, cells[-1])
            found = diffs.between_cells(self.board.record, self._first.value, self._last.value)
            found.name_from(self.board.holdings)
            self.text.value = self.board.html(holdings.diff(found).parts)


class Pool(Panel):
    title = "Pool map"

    def __init__(self, board: Board) -> None:
        super().__init__(board)
        self._chart = Chart()
        self.box = w.VBox([self.text, self._chart])

    def refresh(self) -> None:
        held, space = self.board.holdings, self.board.space
        chunks, level = held.chunks.get(space), held.levels.get(space)
        self._chart.layout.display = "none" if chunks is None else None
        if chunks is None or level is None:
            self.text.value = self.board.html([Note("This space has no pool to map.")])
            return
        found = segments(held.rows, chunks, space)
        releasable = sum(chunk.size for chunk in chunks if chunk.whole)
        sizes = [
            ("releasable", releasable),
            ("stuck", sum(s.stuck for s in found)),
            ("largest request that fits", largest_request(level, chunks)),
        ]
        more = "the 40 largest segments" if found[40:] else ""
        self.text.value = self.board.html(
            [Headline("Pool", [(word, format_size(size)) for word, size in sizes], more)]
        )
        self._chart.draw(figures.pool_map(held, found))


class Fixes(Panel):
    title = "Fixes"

    def __init__(self, board: Board) -> None:
        super().__init__(board)
        self.box = self.text

    def refresh(self) -> None:
        record = self.board.record
        latest = {
            span.source.id or span.source.text: span for span in self.cells()[-40:] if span.source
        }
        found = ((span, offered(analysis_of(record, span))) for span in list(latest.values())[::-1])
        best = sorted(((s, fix) for s, fix in found if fix), key=lambda pair: -pair[1].peak_before)
        parts = [
            fixes.offer(cure.of_cell(analysis_of(record, span)), f"{span.title}:", fix)
            for span, fix in best[:10]
        ]
        self.text.value = self.board.html(parts or [Note("No cell has a rewrite worth making.")])


PANELS: list[type[Panel]] = [Cells, Arrays, Stacks, Diff, Pool, Fixes]
