"""Knows which cell each piece of compiled code came from, and at which of the editor's lines."""

import linecache
import re
import threading
from collections import OrderedDict
from itertools import zip_longest
from typing import Any

from ..core.stacks import CellCode, split_lines
from . import header

_MAX_CELLS = 5000
_NUMBERED = re.compile(r"<ipython-input-(\d+)-")
_TIMED = re.compile(r"\s*%%time\b")


class CellSources:
    """Maps the file names under which IPython compiles code to the cells that it came from."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._by_file: OrderedDict[str, CellCode] = OrderedDict()
        self._running: dict[int, CellCode] = {}  # by thread, since subshells run cells side by side

    @property
    def running(self) -> CellCode | None:
        """The cell that this thread is running."""
        return self._running.get(threading.get_ident())

    @running.setter
    def running(self, cell: CellCode | None) -> None:
        self._running.pop(threading.get_ident(), None)
        if cell:
            self._running[threading.get_ident()] = cell

    def compiled(self, file: str, code: str, raw: str) -> None:
        """Notes that IPython compiled `raw`: the running cell, or the body of a magic in it."""
        cell = self.running
        if cell is None or (start := cell.text.rfind(raw.rstrip())) < 0:
            return
        above = len(split_lines(cell.text[:start])) - 1
        dropped = header.blank_lines(split_lines(raw)) - header.blank_lines(split_lines(code))
        self._by_file[file] = cell._replace(offset=above + dropped)
        self._by_file.move_to_end(file)
        if len(self._by_file) > _MAX_CELLS:
            self._by_file.popitem(last=False)

    def _number(self, file: str) -> int | None:
        """Returns the execution count of the cell that was compiled under this name."""
        if file not in getattr(linecache, "_ipython_cache", ()):
            return getattr(self._shell.compile, "_filename_map", {}).get(file)
        # IPython 7 has no table of them. A terminal's names have the count, and a kernel's do not.
        if named := _NUMBERED.match(file):
            return int(named[1])
        code = "".join(linecache.getlines(file)).strip().splitlines()
        history = reversed(list(enumerate(self._shell.history_manager.input_hist_parsed)))
        return next((number for number, text in history if text.strip().splitlines() == code), None)

    def find(self, file: str) -> CellCode | None:
        if file in self._by_file:
            return self._by_file[file]
        if file in ("<timed exec>", "<timed eval>"):
            for cell in list(self._running.values()):
                lines = split_lines(cell.text)
                for i, line in enumerate(lines[:8], 1):
                    if _TIMED.match(line):
                        return cell._replace(offset=i + header.blank_lines(lines[i:]))
        if (number := self._number(file)) is None:
            return None
        # It ran before we were loaded. What IPython compiled differs from it in its magics.
        code = "".join(linecache.getlines(file))
        raw = "".join(self._shell.history_manager.input_hist_raw[number : number + 1])
        pairs = zip_longest(split_lines(raw.strip()), split_lines(code.strip()), fillvalue="")
        is_same = all(a == b or "get_ipython()" in b for a, b in pairs)
        offset = header.blank_lines(split_lines(raw))
        self._by_file[file] = CellCode(number, raw, offset) if is_same else CellCode(number, code)
        return self._by_file[file]
