"""The blocks that outlived a batch of events: all live ones, and the latest freed ones."""

import numpy as np

from . import events as ev

ALIVE = np.iinfo(np.int64).max
MAX_FREED = 100_000
_FROM_EVENT = ("time", "size", "address", "serial", "stream", "stack", "thread", "space", "flags")
BLOCK = np.dtype([(name, ev.EVENT[name]) for name in _FROM_EVENT] + [("freed", "i8")])


def from_events(births: ev.Rows) -> ev.Rows:
    rows = np.empty(len(births), BLOCK)
    for name in _FROM_EVENT:
        rows[name] = births[name]
    rows["freed"] = ALIVE
    return rows


class Blocks:
    """A table of blocks, sorted by serial. Adding and freeing cost nothing per untouched block."""

    def __init__(self, rows: ev.Rows | None = None, complete_since: int = 0) -> None:
        self.complete_since = complete_since  # blocks freed before this time may be missing
        self._replace(np.empty(0, BLOCK) if rows is None else rows, 0)

    def _replace(self, rows: ev.Rows, spare: int) -> None:
        self._count = len(rows)
        self._freed = int(np.count_nonzero(rows["freed"] != ALIVE))
        self._rows = ev.lasting(rows, spare)
        self._serials = ev.lasting(rows["serial"], spare)  # contiguous, for searchsorted

    @property
    def rows(self) -> ev.Rows:
        return self._rows[: self._count]

    def add(self, births: ev.Rows) -> None:
        if self._count + len(births) > len(self._rows):
            self._replace(self.rows, self._count // 2 + len(births) + 1024)
        end = self._count + len(births)
        self._rows[self._count : end] = from_events(births)
        self._serials[self._count : end] = births["serial"]
        self._count = end

    def free(self, serials: ev.Ints, times: ev.Ints) -> ev.Ints:
        """Mark blocks as freed, and return the stacks that made them."""
        where = np.searchsorted(self._serials[: self._count], serials)
        self._rows["freed"][where] = times
        stacks: ev.Ints = self._rows["stack"][where]
        self._freed += len(serials)
        if self._freed > 2 * MAX_FREED:
            freed = self.rows["freed"]
            self.forget_freed(int(np.sort(freed[freed != ALIVE])[-MAX_FREED]))
        return stacks

    def forget_freed(self, before: int) -> None:
        self.complete_since = max(self.complete_since, before)
        self._replace(self.rows[self.rows["freed"] >= before], 1024)

    def find(self, serials: list[int]) -> ev.Rows:
        """Returns the rows of the blocks with these serials, leaving out forgotten ones."""
        if not serials:
            return self._rows[:0]
        wanted = np.array(serials, np.int64)
        where = np.searchsorted(self._serials[: self._count], wanted)
        inside = where < self._count
        found: ev.Rows = self._rows[where[inside][self._serials[where[inside]] == wanted[inside]]]
        return found

    def live(self, time: int = ALIVE - 1) -> ev.Rows:
        """The blocks live at `time`. An adopted block has been there all along."""
        rows = self.rows
        born = (rows["time"] <= time) | (rows["stack"] == ev.OLDER_STACK)
        live: ev.Rows = rows[born & (rows["freed"] > time)]
        return live

    def live_among(self, serials: list[int]) -> ev.Rows:
        rows = self.find(serials)
        live: ev.Rows = rows[rows["freed"] == ALIVE]
        return live
