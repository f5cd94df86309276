"""`fit`, which finds the largest size that fits in memory."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..actions import fit as fitting
from ..core.recorder import own_work
from ..sources import session as sessions
from ..views.diagnosis import fitted
from ..views.parts import Page
from .shown import Shown, frame_of

if TYPE_CHECKING:
    import pandas as pd


class Fit(Shown):
    """The largest size that fits, confirmed by a real run, and how the peak grows with size."""

    def __init__(self, search: fitting.SizeSearch) -> None:
        self._search = search
        with own_work():
            self._curve = search.curve()

    @property
    def size(self) -> int:
        return self._search.best

    @property
    def fixed_bytes(self) -> int:
        return max(round(self._curve[0]), 0)

    @property
    def bytes_per_item(self) -> float:
        """The average at `size`; where growth is quadratic, it is less at smaller sizes."""
        return self._curve[1] + self._curve[2] * self.size

    @property
    def efficient_size(self) -> int:
        """The smallest size measured that reaches 90% of the best throughput."""
        return self._search.efficient

    def to_frame(self) -> "pd.DataFrame":
        """Returns a row per run."""
        return frame_of(sorted(self._search.points), "size peak_bytes seconds")

    def _page(self) -> Page:
        return fitted(self._search)


def fit(
    step: Callable[[int], object], budget: str | float | None = None, max_size: int = 1 << 40
) -> Fit:
    """Find the largest n for which the peak of `step(n)` is within `budget`.

    The budget defaults to 90% of the memory now free. `step` is really called, some 15 times.
    """
    if not callable(step):
        raise TypeError(f"step must be a function of a size, not {type(step).__name__}")
    if max_size < 1:
        raise ValueError(f"max_size must be at least 1, not {max_size}")
    with sessions.get().holding() as session, session.shell.progress() as say:
        return Fit(fitting.fit(session, step, budget, int(max_size), say))
