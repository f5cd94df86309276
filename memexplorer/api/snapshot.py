"""`snapshot`, and the difference between two."""

from typing import TYPE_CHECKING

from ..core import spaces as sp
from ..core.record import Record
from ..core.recorder import own_work
from ..diagnose import diffs
from ..diagnose.holders import Held, Holdings, look
from ..rewrite.plan.findings import for_holdings
from ..sources import session as sessions
from ..views import holdings as views
from ..views.parts import Page
from .finding import Finding, with_plans
from .shown import Shown, frame_of

if TYPE_CHECKING:
    import pandas as pd


def _arrays(record: Record, rows: list[Held], time: int) -> "pd.DataFrame":
    def values(row: Held) -> tuple[object, ...]:
        stack = record.stacks[row.stack]
        frame, holders = stack.owner, [holder.path for holder in row.holders]
        age = None if row.born is None else (time - row.born) / 1e9
        note = row.note or ("" if holders else "unnamed")
        calls = [f"{f.where()}: {f.expression or f.function}" for f in stack.frames[::-1] if f.line]
        block = (sp.space_name(row.space), row.size, holders, row.shape, row.dtype)
        return (*block, frame.file, frame.line, frame.source, age, note, calls)

    columns = "space bytes holders shape dtype file line source age_seconds note stack"
    return frame_of(map(values, rows), columns)


class Diff(Shown):
    """The blocks that were allocated and freed. A name that was rebound is in both tables."""

    def __init__(self, difference: diffs.Difference, time: int) -> None:
        self._difference, self._time = difference, time

    @property
    def new(self) -> "pd.DataFrame":
        return _arrays(self._difference.record, self._difference.new, self._time)

    @property
    def freed(self) -> "pd.DataFrame":
        return _arrays(self._difference.record, self._difference.freed, self._time)

    @property
    def net_bytes(self) -> int:
        """The bytes of `new` less those of `freed`, over all spaces."""
        return self._difference.net

    def _page(self) -> Page:
        return views.diff(self._difference)


class Snapshot(Shown):
    """Every live block at one moment, with its holders. It keeps none of them alive."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        holdings.record.stacks.pinned.update(row.stack for row in holdings.rows)

    @property
    def arrays(self) -> "pd.DataFrame":
        """A row per block, largest first. A space's rows add up to its live bytes."""
        return _arrays(self._holdings.record, self._holdings.rows, self._holdings.time)

    @property
    def findings(self) -> list[Finding]:
        with own_work():
            return with_plans(for_holdings(self._holdings), self._holdings.record, None)

    @property
    def complete(self) -> bool:
        """False if the search for holders stopped early."""
        return self._holdings.complete

    def diff(self, before: "Snapshot") -> Diff:
        """Returns what changed from `before` to this snapshot."""
        if not isinstance(before, Snapshot):
            raise TypeError(f"diff needs an earlier Snapshot, not {type(before).__name__}")
        if before._holdings.record is not self._holdings.record:
            raise ValueError("the snapshots are from different recordings")
        return Diff(diffs.between_snapshots(before._holdings, self._holdings), self._holdings.time)

    def _page(self) -> Page:
        return views.who(self._holdings, self.findings)


def snapshot() -> Snapshot:
    """Look at every live block now. In a script, this also starts recording."""
    session = sessions.for_python()
    with own_work():
        return Snapshot(look(session))
