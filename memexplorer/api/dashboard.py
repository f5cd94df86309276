"""The dashboard: the whole notebook's memory, kept up to date while somebody is looking."""

import dataclasses
import json
import threading
import time
from collections.abc import Callable
from typing import Any

from ..core.faults import shielded
from ..core.record import Record
from ..core.recorder import hot, own_work
from ..sources import session as sessions
from ..views import controls, state
from ..views.dashboard import Widget, html_of, show
from ..views.parts import Note, Page, Part, bridge_key
from ..views.pool_map import pool_map
from .explorer import Explorer, Wish

_UNSEEN_SECONDS = 10  # how long an idle dashboard waits for a browser to show it


def _json(data: object) -> str:
    return json.dumps(data, separators=(",", ":"))


class Dashboard:
    """The live view of a recording. Show it as a cell's last expression; `close()` ends it."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._views: set[str] = set()
        self._watcher: threading.Thread | None = None
        self._answered = 0  # when a control last got its answer
        self._awaited = 0.0  # the time up to which a first view may still come
        with sessions.reading(record):
            self._explorer, self._widget = Explorer(record), Widget(key=bridge_key() or "")
        self._widget.observe(lambda _: self._later(self._grant), "wish")
        self._widget.on_msg(lambda _widget, message, _buffers: self._receive(message))
        with own_work():
            self._refresh(0.2)

    @property
    def _session(self) -> sessions.Session | None:
        """The live session. It is None for a saved recording, or once the extension is unloaded."""
        return sessions.writing(self.record)

    def _later(self, work: Callable[[], None]) -> None:
        """Runs `work` between cells, without recording its allocations."""

        def unrecorded() -> None:
            with own_work():
                work()

        if session := self._session:
            session.shell.when_idle(unrecorded)
        else:
            unrecorded()

    def _draw(self) -> None:
        """Updates the chart and the figures above it, without touching the user's objects."""
        explorer, widget = self._explorer, self._widget
        with sessions.reading(self.record), widget.hold_sync():
            widget.whole, widget.closer = _json(explorer.whole()), _json(explorer.closer())
            widget.head = html_of(explorer.head())

    def _refresh(self, seconds: float = 1) -> None:
        """Searches for holders again, and updates everything."""
        explorer, widget = self._explorer, self._widget
        if self._session:
            explorer.look(self._session, seconds)
        with sessions.reading(self.record), widget.hold_sync():
            if self.record.spans and self.record.spans[-1].start > self._answered:
                widget.answer = ""  # a cell may have made it untrue
            self._draw()
            self._fill()

    def _fill(self, *, with_detail: bool = True) -> None:
        """Updates the panels below the chart."""
        explorer, widget = self._explorer, self._widget
        if with_detail:
            widget.marked, detail = explorer.detail()
            widget.detail = html_of(detail)
        widget.table = html_of(explorer.table())
        widget.pool = html_of(pool_map(explorer.now, explorer.space))
        session = self._session
        widget.controls = _json(session and controls.offered(session, explorer.now, explorer.space))

    def _grant(self) -> None:
        """Shows what the user has just selected in the browser."""
        explorer, widget, wish = self._explorer, self._widget, dict(self._widget.wish)
        known = {field.name for field in dataclasses.fields(Wish)}
        old, explorer.wish = explorer.wish, Wish(**{k: v for k, v in wish.items() if k in known})
        new = explorer.wish
        with sessions.reading(self.record), widget.hold_sync():
            if (old.space, old.search) != (new.space, new.search):
                self._draw()
            widget.closer = _json(explorer.closer())
            self._fill(with_detail=dataclasses.replace(old, order=new.order, page=new.page) != new)
            widget.shown = wish

    def _receive(self, message: dict[str, Any]) -> None:
        if message.get("event") == "hidden":
            self._views.discard(message["view"])
        elif message.get("event") == "shown":
            self._views.add(message["view"])
            self._awaited = 0
            self._watch()
        else:
            self._later(lambda: self._act(message))

    def _act(self, message: dict[str, Any]) -> None:
        session, widget = self._session, self._widget
        ended: list[Part] = [Note("This recording has ended. Open a new dashboard.")]
        if "click" in message and session:
            session.shell.on_click(widget, message)
            return
        if "click" in message:
            widget.send({"click": message["click"], "html": html_of(ended)})
            return
        try:
            if session is None:
                answer = ended
            elif message["event"] == "limit":
                answer = controls.set_limit(session, self._explorer.space, message["size"])
            else:
                answer = controls.free(session, message["word"])
            with widget.hold_sync():
                widget.answer, self._answered = html_of(answer), self.record.latest
                self._refresh()
        finally:
            widget.send({"event": "done"})

    def _watch(self) -> None:
        if self._session and not (self._watcher and self._watcher.is_alive()):
            self._watcher = threading.Thread(
                target=self._follow, name="memexplorer-dashboard", daemon=True
            )
            self._watcher.start()

    def _follow(self) -> None:
        """Redraws while memory changes, using about 1% of the time, and refreshes once it rests."""
        record, pause, stale = self.record, 0.4, False
        seen = self._activity()
        while self._session and (self._views or time.monotonic() < self._awaited):
            time.sleep(pause)
            with shielded("updating the dashboard"):
                if record.open or self._activity() != seen:
                    start, seen, stale = time.thread_time(), self._activity(), True
                    self._draw()
                    pause = (
                        min(max(100 * (time.thread_time() - start), 0.4), 3) if record.open else 0.2
                    )
                    # A browser cannot say that it shows us while cells are queued ahead of that.
                    self._awaited = self._awaited and time.monotonic() + _UNSEEN_SECONDS
                elif stale:
                    stale, pause = False, 0.4
                    self._later(self._refresh)

    def _activity(self) -> object:
        """Returns a value that changes whenever the chart would."""
        record = self.record
        last, session = record.spans[-1] if record.spans else None, self._session
        cupy = session and session.account.cupy
        limit = session and session.account.limit.host, cupy and cupy.limit(self._explorer.space)
        return record.next_serial, record.live.total(), hot.pending(), last, limit

    def close(self) -> None:
        self._views.clear()
        self._awaited = 0
        self._widget.close()

    def _static(self) -> Page:
        with sessions.reading(self.record):
            return state.overview(self._explorer.now, self._explorer.space)

    def _ipython_display_(self) -> None:
        show(self._static(), self._widget)
        self._awaited = time.monotonic() + _UNSEEN_SECONDS
        self._watch()

    def __repr__(self) -> str:
        return self._static().text()
