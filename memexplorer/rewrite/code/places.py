"""Finds the line that the user wrote, for a line of a text that may have been edited."""

import ast
import difflib
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from ...core.operands import Source
from ...core.stacks import split_lines
from .text import Text

_LONGEST = 70  # characters of code that a sentence quotes


class Place(NamedTuple):
    """A line of a cell or a file, as the user has it."""

    source: Source
    line: int

    @property
    def code(self) -> str:
        return split_lines(self.source.text)[self.line - 1].strip()

    def __str__(self) -> str:
        return line_of(self.source.file, self.line)


def line_of(file: str, line: int) -> str:
    return f"line {line} of {os.path.basename(file)}"


Locator = Callable[[Text, int], Place]


def place_in(text: Text, line: int) -> Place:
    """Returns the line of the text as it ran that is nearest to a line of an edited one."""
    return Place(text.source, matching(split_lines(text.source.text), text.lines)[line - 1] + 1)


@functools.lru_cache(256)
def matching(old: tuple[str, ...], new: tuple[str, ...]) -> list[int]:
    """Returns for each new line the index of the old one that it is, or is most like."""
    found = list[int]()
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for tag, first, last, start, end in matcher.get_opcodes():
        if tag == "equal":
            found += range(first, last)
            continue
        for line in new[start:end]:
            like = difflib.get_close_matches(line, old[first:last], 1, 0)
            found.append(old.index(like[0], first) if like else max(min(first, len(old) - 1), 0))
    return found


def quoted(tree: ast.AST) -> str:
    """Returns the first line of some code, cut to a length that suits a sentence."""
    code = ast.unparse(tree).partition("\n")[0].removesuffix(":")
    return code if len(code) <= _LONGEST else f"{code[: _LONGEST - 1]}…"


def is_magic(tree: ast.AST) -> bool:
    """Whether a node stands for a magic, or for a whole cell that is not Python."""
    return isinstance(tree, ast.Call) and getattr(tree.func, "id", "") == "__magic__"
