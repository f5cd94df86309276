"""The dashboard: the whole notebook's memory, kept up to date while somebody is looking."""

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import ipywidgets as w
from IPython.display import display

from ..core import events as ev
from ..core.faults import shielded
from ..core.record import Record
from ..core.recorder import hot, own_work
from ..core.sizes import MIB, counted, format_size
from ..core.spans import Span
from ..diagnose import diffs
from ..diagnose.holders import Holdings, look
from ..sources import session as sessions
from . import figures, holdings, state
from .card import card
from .chart import Chart
from .controls import Controls
from .diagnosis import workers
from .panels import PANELS, Pool, picker, row
from .parts import Headline, Note, Page, Part

_HINT = (
    "Drag to zoom, and double-click to go back. Click the chart for what was live then, or a "
    "cell's band for its card."
)


class Dashboard:
    """Show it as a cell's last expression. `close()` ends its updates."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._session = sessions.writing(record)
        self._views: set[str] = set()
        self._watcher: threading.Thread | None = None
        self._zoom: list[float] | None = None
        self._traces: dict[int, figures.Trace] = {}
        self._drawing = threading.RLock()
        with sessions.reading(record):
            self.holdings = self._look(0)
        self._chart = Chart(self._on_chart)
        self._chart.replaces = f"mx-static-{secrets.token_hex(4)}"
        self._header, self._detail = w.HTML(), w.HTML(self.html([Note(_HINT)]))
        self._space = picker("Space")
        self._controls = Controls(self, self._session, self._acted) if self._session else None
        self._panels = [panel(self) for panel in PANELS if panel is not Pool or self._has_pools]
        self._tabs = w.Tab([panel.box for panel in self._panels])
        for index, panel in enumerate(self._panels):
            self._tabs.set_title(index, panel.title)
        with own_work():
            self._show()
        self._tabs.observe(self.handler(lambda _: self._refresh()), "selected_index")
        self._space.observe(self.handler(lambda _: self._show()), "value")
        controls = row(self._space, *(self._controls.widgets if self._controls else ()))
        self._box = w.VBox(
            [self._header, controls, self._chart, self._detail, self._tabs],
            layout={"max_width": "1100px"},
        )

    @property
    def space(self) -> int:
        return int(self._space.value)

    @property
    def _has_pools(self) -> bool:
        return self._session is not None and self.record.tracks_gpu

    def html(self, parts: list[Part]) -> str:
        return Page(parts, framed=False, max_bytes=200_000).html()

    def handler(self, work: Callable[..., None]) -> Callable[..., None]:
        """`work` as a widget callback: it runs between cells, and outside the recording."""

        def run(*args: Any) -> None:
            def unrecorded() -> None:
                with own_work():
                    work(*args)

            self._session.shell.when_idle(unrecorded) if self._session else unrecorded()

        return run

    def _look(self, seconds: float) -> Holdings:
        """With no time to search, or no live process, blocks go by their top-level names."""
        if self._session and seconds:
            return look(self._session, seconds)
        found = diffs.live_at(self.record, self.record.latest)
        last = self.record.spans[-1].after if self.record.spans else {}
        found.levels = self._session.levels() if self._session else last
        return found

    def _refresh(self) -> None:
        self.holdings = self._look(1)
        self._show()

    def _show(self) -> None:
        levels = self.holdings.levels
        spaces = sorted(levels or [ev.HOST], key=lambda space: (space < ev.CUDA, space))
        if [space for _, space in self._space.options] != spaces:
            self._space.options = [(ev.space_name(space), space) for space in spaces]
            self._space.layout.display = None if spaces[1:] else "none"
            peaks = {
                s: max((span.tally(s).peak for span in self.record.spans), default=0)
                for s in spaces
            }
            self._space.value = next((s for s in spaces if peaks[s] >= MIB), spaces[0])
        shown = {space: level for space, level in levels.items() if space == self.space}
        busy = [
            s
            for s in self.record.spans
            if any(w.peak or w.kept or w.lost for w in s.workers.values())
        ]
        self._header.value = self.html(
            [*state.levels(self.record, shown), *(workers(busy[-1]) if busy else ())]
        )
        if self._controls:
            self._controls.refresh()
        self._draw()
        with sessions.reading(self.record):
            self._panels[self._tabs.selected_index or 0].refresh()

    def _draw(self) -> None:
        with self._drawing, sessions.reading(self.record):
            space, axis = self.space, figures.Axis(self.record)
            trace = self._traces.setdefault(space, figures.Trace(self.record, space))
            curve = trace.between(axis, *self._zoom) if self._zoom else trace.whole(axis)
            level = self.holdings.levels.get(space)
            self._chart.draw(
                figures.timeline(self.record, space, curve, axis, level.limit if level else None)
            )

    def _acted(self, answer: list[Part]) -> None:
        self._refresh()
        self._detail.value = self.html(answer)

    def show_card(self, span: Span) -> None:
        self._detail.value = self.html([Headline(span.title), *card(self.record, span).parts])

    def _on_chart(self, message: dict[str, Any]) -> None:
        if message["event"] == "hidden":
            self._views.discard(message["view"])
        elif message["event"] == "shown":
            self._views.add(message["view"])
            if self._session and not (self._watcher and self._watcher.is_alive()):
                self._watcher = threading.Thread(
                    target=self._watch, name="memexplorer-dashboard", daemon=True
                )
                self._watcher.start()
        elif message["event"] == "zoom":
            self._zoom = message["range"]
            self.handler(self._draw)()
        else:
            self.handler(self._clicked)(message)

    def _clicked(self, message: dict[str, Any]) -> None:
        with sessions.reading(self.record):
            axis = figures.Axis(self.record)
            span = axis.span_at(message["x"])
            then = diffs.live_at(self.record, axis.time(message["x"]))
        if message["above"] and span:
            return self.show_card(span)
        rows = [block for block in then.rows if block.space == self.space]
        size = [("live", format_size(sum(block.size for block in rows)))]
        title = Headline(
            f"At that moment in {span.title}" if span else "At that moment",
            size,
            counted(len(rows), "block"),
        )
        thinned = (
            []
            if then.complete
            else [Note("The history is thinned here, so short-lived blocks are missing.")]
        )
        self._detail.value = self.html([title, holdings.block_table(then, rows, 8), *thinned])
        return None

    def _watch(self) -> None:
        """Redraw while memory moves, in a hundredth of the time. The rest waits for a pause."""
        seen, pause, stale = None, 0.5, True
        while self._views and sessions.writing(self.record):
            time.sleep(pause)
            record = self.record
            now = (
                record.next_serial,
                record.live.total(),
                hot.pending(),
                record.spans and record.spans[-1],
            )
            with shielded("updating the dashboard"):
                if self._views and (record.open or now != seen):
                    start = time.thread_time()
                    self._draw()
                    pause = min(max(100 * (time.thread_time() - start), 0.5), 3)
                    seen, stale = now, True
                elif self._views and stale:
                    stale = False
                    self.handler(self._refresh)()

    def close(self) -> None:
        self._views.clear()
        self._chart.close()
        self._box.close()

    def _static(self) -> Page:
        with sessions.reading(self.record):
            return state.overview(self.holdings, self.space)

    def _ipython_display_(self) -> None:
        """A static view first: it paints at once, and is what a saved notebook keeps."""
        page = self._static()
        bundle = {
            "text/html": f'<div class="{self._chart.replaces}">{page.html()}</div>',
            "text/plain": page.text(),
        }
        display(bundle, raw=True)  # type: ignore[no-untyped-call]
        display(self._box)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:
        return self._static().text()
