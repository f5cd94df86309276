"""Turns raw stacks into plain frames that lead to the user's own line and expression."""

import functools
import linecache
import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import NamedTuple

import numpy as np

from . import events as ev
from .libraries import MACHINERY, is_library, is_ours
from .reloaded import true_position
from .twin import RawStack

MAX_STACKS = 100_000  # past this, a new stack keeps only the user's frame
_MAX_RAW_STACKS, _MAX_CELLS = 8192, 500  # past either, the recorder forgets its stacks
_RELOADER = "IPython.extensions.deduperreload"
_CAUSES = (
    "(no Python code)",
    "(host blocks under 16 KiB)",
    "(older than the recording)",
    "(taken from the pool directly)",
)


class CellCode(NamedTuple):
    """A notebook cell's code. Its first compiled line is line `offset + 1` in the editor."""

    number: int | None
    text: str
    offset: int = 0
    id: str | None = None

    @property
    def label(self) -> str:
        return f"In[{'' if self.number is None else self.number}]"


class Frame(NamedTuple):
    """A place in the code. Columns are UTF-8 offsets, as in `ast`."""

    file: str
    line: int = 0
    function: str = ""
    source: str = ""
    expression: str = ""
    cell: int | None = None
    user: bool = False
    column: int = 0
    end_line: int = 0
    end_column: int = 0

    def where(self, cell: int | None = None) -> str:
        """`line 3`, `In[2] line 3` or `util.py line 3`, as seen from `cell`."""
        if not self.line:
            return self.source
        if self.cell is not None and self.cell == cell:
            return f"line {self.line}"
        return f"{os.path.basename(self.file)} line {self.line}"


class Stack(NamedTuple):
    """A call stack, without our own frames and those outside the user's outermost one."""

    frames: tuple[Frame, ...]  # innermost first
    owner: Frame  # the innermost frame of the user's own code


_FORGOTTEN = Stack((Frame("", source="(long ago)"),), Frame("", source="(long ago)"))


@functools.lru_cache(16)
def split_lines(text: str) -> tuple[str, ...]:
    """Lines as Python and editors count them; `str.splitlines` also breaks at form feeds."""
    return tuple(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"))


def without_machinery(stacks: list[Stack]) -> list[Stack]:
    """Mends a saved recording in which packages outside site-packages passed for the user's code.

    Only such a recording has IPython's frames among the user's. The packages in the same folder
    as IPython are then taken for libraries too.
    """
    files = {frame.file for stack in stacks for frame in stack.frames if frame.user}
    matches = [match for match in map(MACHINERY.search, files) if match]
    if not any("ipy" in match[0].lower() for match in matches):
        return stacks
    folders = {match.string[: match.start()] for match in matches} - {""}
    libraries = {match.string for match in matches} | {
        file
        for file in files
        for folder in folders
        if file.startswith(folder) and os.path.dirname(file[len(folder) :])
    }

    def mended(stack: Stack) -> Stack:
        frames = [Frame(*f[:3]) if f.file in libraries else f for f in stack.frames]
        users = [i for i, frame in enumerate(frames) if frame.user]
        if not users:
            return Stack(tuple(frames), frames[0]) if stack.owner.user else stack
        return Stack(tuple(frames[: users[-1] + 1]), frames[users[0]])

    return list(map(mended, stacks))


class Stacks:
    """Stores each distinct stack once. Events refer to them by index."""

    def __init__(self) -> None:
        causes = (Frame("", source=cause) for cause in _CAUSES)
        self.all = [Stack((frame,), frame) for frame in causes]
        self.thinned = False
        self.pinned: set[int] = set()  # those that a snapshot refers to
        self.find_cell: Callable[[str], CellCode | None] = lambda _: None
        self._index: dict[tuple[Frame, ...], int] = {}
        self._vacant: list[int] = []
        self._forget()
        self.forget_lines()

    def __getitem__(self, index: int) -> Stack:
        return self.all[index]

    def _forget(self) -> None:
        self._numbers = np.arange(ev.FIRST_STACK, dtype="u4")
        self._frames: dict[tuple[int, int], Frame] = {}
        self._cells = 0  # pieces of top-level code, which are seldom run twice
        # Holding the code keeps its address from being reused while the recorder knows it.
        self._codes: dict[int, tuple[CodeType, list[tuple[int | None, ...]]]] = {}

    @property
    def crowded(self) -> bool:
        """Whether the recorder should forget its stacks, so that old code can be freed."""
        return len(self._numbers) > _MAX_RAW_STACKS or self._cells > _MAX_CELLS

    def translate(self, events: ev.Rows, new: list[RawStack], *, forget: bool) -> None:
        """Replace the recorder's stack numbers in `events` by ours."""
        if new:
            numbers = np.array([self.intern(stack) for stack in new], "u4")
            self._numbers = np.concatenate([self._numbers, numbers])
        events["stack"] = self._numbers.take(events["stack"])
        if forget:
            self._forget()

    def keep_only(self, used: set[int]) -> None:
        """Drop unused, unpinned stacks. The recorder must have forgotten its own first."""
        self.forget_lines()
        for frames, index in list(self._index.items()):
            if index not in used and index not in self.pinned:
                self.all[index] = _FORGOTTEN
                self._vacant.append(self._index.pop(frames))

    def intern(self, raw: RawStack) -> int:
        return self._trimmed([self.frame(code, offset) for code, offset in raw])

    def from_lines(self, calls: tuple[tuple[str, int, str], ...]) -> int:
        """Returns the index of another library's stack, given as (file, line, function) calls."""
        if calls not in self._foreign:
            frames = [
                self._describe(file, name, line, line, 0, 10_000) for file, line, name in calls
            ]
            self._foreign[calls] = self._trimmed(frames)
        return self._foreign[calls]

    def forget_lines(self) -> None:
        """Clear the cache of `from_lines`: a rerun cell has the same file name but a new number."""
        self._foreign: dict[tuple[tuple[str, int, str], ...], int] = {}

    def cause(self, words: str) -> int:
        """Returns the index of a stack that has no code, and shows these words in its place."""
        return self.add((frame := Frame("", source=words),), frame)

    def _trimmed(self, frames: list[Frame]) -> int:
        frames = [frame for frame in frames if not is_ours(frame.file)]
        users = [i for i, frame in enumerate(frames) if frame.user]
        if not frames:
            return ev.NO_STACK
        owner = frames[users[0]] if users else self._nearest_script(frames)
        return self.add(tuple(frames[: users[-1] + 1] if users else frames), owner)

    def add(self, frames: tuple[Frame, ...], owner: Frame) -> int:
        if frames not in self._index and len(self._index) >= MAX_STACKS:
            frames, self.thinned = (owner,), True
        if frames not in self._index:
            index = self._index[frames] = self._vacant.pop() if self._vacant else len(self.all)
            self.all[index : index + 1] = [Stack(frames, owner)]
        return self._index[frames]

    @staticmethod
    def _nearest_script(frames: list[Frame]) -> Frame:
        """Returns the first frame from a prompt or `python -c`, if any; otherwise the innermost."""
        return next((f for f in frames if f.file.startswith(("<stdin", "<string"))), frames[0])

    def frame(self, code: CodeType, offset: int) -> Frame:
        key = (id(code), offset)
        if key not in self._frames:
            if id(code) not in self._codes:
                self._codes[id(code)] = (code, list(code.co_positions()))
                self._cells += code.co_name == "<module>"
                if not is_library(code.co_filename):
                    linecache.checkcache(code.co_filename)  # it may have been edited and reloaded
            known = self._codes[id(code)][1][max(offset, 0) // 2]
            line, end, column, end_column = (part or 0 for part in known)
            position = (line or code.co_firstlineno, end, column, end_column)
            file = code.co_filename
            if _RELOADER in sys.modules and not (is_library(file) or self.find_cell(file)):
                position = true_position(code, position)
            self._frames[key] = self._describe(file, code.co_name, *position)
        return self._frames[key]

    def _describe(
        self, file: str, name: str, line: int, end: int, column: int, end_column: int
    ) -> Frame:
        end = max(line, end)
        if cell := self.find_cell(file):
            file, line, end = cell.label, line + cell.offset, end + cell.offset
            lines = list(split_lines(cell.text)[line - 1 : end])
        elif is_library(file):
            return Frame(file, line, name)
        else:
            lines = linecache.getlines(file)[line - 1 : end]
        source = lines[0].strip() if lines else ""
        cut = [text.encode(errors="replace") for text in lines[:8]] or [b""]
        if len(lines) <= 8:
            cut[-1] = cut[-1][:end_column]
        cut[0] = cut[0][column:]
        expression = " ".join(text.decode(errors="replace").strip() for text in cut)
        number = cell.number if cell else None
        place = (column, end, end_column)
        return Frame(file, line, name, source[:400], expression[:400], number, True, *place)
