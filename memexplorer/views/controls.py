"""The dashboard's limit slider and release buttons."""

from collections.abc import Callable
from typing import Any

import ipywidgets as w

from ..actions import limits, release
from ..core import events as ev
from ..core.sizes import MIB, format_size
from ..sources.host import physical_memory
from ..sources.session import Session
from .holdings import released
from .panels import Board, row
from .parts import Note, Part

_TIPS = {
    "outputs": "Forget cell results that hold arrays",
    "traceback": "Forget the last error; %debug goes with it",
    "memo": "Clear memoized results",
    "fft": "Clear cached FFT plans",
    "garbage": "Run the garbage collector",
    "pinned": "Return cached pinned memory",
    "cache": "Return the pool's cached blocks to the driver",
    "all": "All of these, with what several of them hold together; %debug goes too",
}


class Controls:
    def __init__(self, board: Board, session: Session, done: Callable[[list[Part]], None]) -> None:
        self._board, self._session, self._done = board, session, done
        self._slider = w.SelectionSlider(
            options=[("off", 0)],
            description="Limit",
            continuous_update=False,
            style={"description_width": "initial"},
        )
        self._slider.observe(self._moved, "value")
        self._showing = False
        self._buttons = {
            word: w.Button(tooltip=_TIPS[word], layout={"width": "auto"}) for word in _TIPS
        }
        for word, button in self._buttons.items():
            button.on_click(board.handler(lambda _, word=word: self._release(word)))
        self.widgets = [self._slider, row(*self._buttons.values())]

    def refresh(self) -> None:
        board = self._board
        sizes = release.preview(self._session, board.holdings)
        for word, button in self._buttons.items():
            button.description = f"Free {word} · {format_size(sizes[word])}"
            button.layout.display = None if sizes[word] else "none"
        level = board.holdings.levels.get(board.space)
        self._slider.disabled = board.space == ev.PINNED or (
            board.space == ev.HOST and board.record.tracks_gpu
        )
        limit, capacity = (level.limit, level.total) if level else (None, None)
        steps = {size for power in range(4, 20) for size in (MIB << power, 3 * MIB << power - 1)}
        steps = {size for size in steps if size < (capacity or physical_memory())}
        options = [
            (format_size(size), size) for size in sorted(steps | ({limit} if limit else set()))
        ]
        self._showing = True
        try:
            self._slider.options = [*options, ("off", 0)]
            self._slider.value = limit or 0
        finally:
            self._showing = False

    def _moved(self, change: Any) -> None:
        if not self._showing:
            self._board.handler(self._limit)(change["new"] or None)

    def _limit(self, size: int | None) -> None:
        space = self._board.space
        warnings = limits.Target(
            self._session,
            ev.device_of(space) if space >= ev.CUDA else None,
        ).set(size)
        self._done(
            [Note(f"The limit is {format_size(size) if size else 'off'}."), *map(Note, warnings)]
        )

    def _release(self, word: str) -> None:
        self._done(released(release.release(self._session, release.chosen((word,)))).parts)
