"""The thread that folds events in when the recorder asks, and samples while a span is open."""

import queue
import threading
import time
from collections.abc import Callable

from ..core.faults import shielded
from ..core.record import Record
from ..core.recorder import MUTE, hot


class Background:
    def __init__(self) -> None:
        self._wake: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        # `put` is written in C, so asking for a drain runs no Python code on the hot path.
        self.ask_for_drain: Callable[..., None] = self._wake.put
        self._thread: threading.Thread | None = None

    def start(self, record: Record, step: Callable[[bool, bool], None]) -> None:
        """Start calling `step`, with whether the recorder has asked and whether a sample is due."""
        self._thread = threading.Thread(
            target=self._work, args=(record, step), name="memexplorer", daemon=True
        )
        self._thread.start()

    def nudge(self) -> None:
        self._wake.put(None)

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        self.nudge()
        if thread:
            thread.join(2)

    def _work(self, record: Record, step: Callable[[bool, bool], None]) -> None:
        """The thread's loop. It samples a span less often as the span ages."""
        hot.set_mode(MUTE)
        due = 0.0
        while self._thread:
            ages = [time.perf_counter_ns() - span.start for span in record.open[-1:]]
            pause = min(max(ages[0] / 200e9, 0.05), 0.5) if ages else None
            try:
                if not (is_asked := self._wake.get(timeout=pause) is not None):
                    continue
            except queue.Empty:
                is_asked = False
            with shielded("recording in the background"), record.lock:
                if is_due := bool(record.open) and time.monotonic() > due:
                    due = time.monotonic() + 0.04
                step(is_asked, is_due)
