"""Recognises a cell that we have edited, and finds the user's own text that it stands for.

The lineage of a rerun follows those old texts, so that it can be compared with that of the old run.
"""

import ast
import difflib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...code.liveness import writes
from .lineage import digest, statements
from .receipt import Receipt

HEADING = "# For {}, which begins: {}"  # of each part, where one new cell holds several
_HEADING = re.compile(r"(?m)^(?=# For .*, which begins: )")
_ALIKE = 0.7  # the least likeness of a text to ours, for it to count as an altered version
_LONGEST = 20_000  # characters of a text whose likeness is worked out


@functools.lru_cache(1024)
def code_of(text: str) -> str:
    """Returns a digest of a cell's code, without comments, layout and magics; "" if it has none."""
    body = statements(text)
    return digest(*map(ast.dump, body)) if body else ""


def parts_of(text: str) -> list[str]:
    """Splits a text into the cells that it holds: `--insert` puts several into one new cell."""
    return list(filter(code_of, _HEADING.split(text)))


class Version(NamedTuple):
    """The user's own text of a cell, and the edits of ours that turned it into what ran."""

    text: str  # from before all of our edits
    edits: frozenset[tuple[str, int]] = frozenset()  # each by its receipt's id and its place there
    is_altered: bool = False  # the user has changed our text since


def _groups(receipt: Receipt) -> Iterator[tuple[int, list[int]]]:
    """Yields each new cell with code, and the old ones it stands for: an emptied one is not run."""
    full = [index for index, cell in enumerate(receipt.cells) if code_of(cell.new)]
    for previous, index in zip([-1, *full], full, strict=False):
        end = len(receipt.cells) if index == full[-1] else index + 1
        yield index, list(range(previous + 1, end))


@functools.lru_cache(1024)
def _assigned(text: str) -> frozenset[str]:
    body = (s for s in statements(text) if not isinstance(s, ast.Delete))
    return frozenset[str]().union(*map(writes, body))


def _is_clearing(statement: ast.stmt) -> bool:
    match statement:
        case ast.Delete() | ast.Assign(value=ast.Constant(None)):
            return True
    return False


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|\S", "\n".join(map(ast.unparse, statements(text))))


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, _words(first), _words(second)).ratio()


def _is_altered(text: str, receipt: Receipt, index: int) -> bool:
    """Whether a text is one of ours with a small change: it has to assign the same names."""
    _, old, new = receipt.cells[index]
    if len(text) > _LONGEST or code_of(text) in (code_of(old), *receipt.passed):
        return False
    if not _assigned(text) or _assigned(text) != _assigned(new):
        return False
    return _likeness(text, new) >= max(_ALIKE, _likeness(text, old))


class Versions:
    """Traces the texts of cells back through the edits of some receipts."""

    def __init__(self, receipts: Iterable[Receipt]) -> None:
        self._receipts = sorted(receipts, key=lambda receipt: -receipt.time)

    def of(self, text: str) -> list[Version]:
        """Returns the versions that a text stands for. One that we did not write is its own."""
        parts = parts_of(text)
        return [found for part in parts for found in self._back(Version(part), self._receipts)]

    def _back(self, version: Version, receipts: list[Receipt]) -> list[Version]:
        """Undoes the edits of `receipts`, the latest first: a fix can build on an earlier one."""
        for place, receipt in enumerate(receipts):
            groups = dict(_groups(receipt))
            found = [i for i in groups if code_of(receipt.cells[i].new) == code_of(version.text)]
            is_altered = not (found or version.edits or self._is_known(version.text))
            if is_altered and not (receipt.is_settled or receipt.is_undone):
                found = [index for index in groups if _is_altered(version.text, receipt, index)][:1]
            if found:
                twins = {(receipt.id, index) for index in found[1:]}  # nothing tells them apart
                olds = (
                    Version(
                        receipt.cells[index].old,
                        version.edits | twins | {(receipt.id, index)},
                        version.is_altered or is_altered,
                    )
                    for index in groups[found[0]]
                )
                return [older for old in olds for older in self._back(old, receipts[place + 1 :])]
        return [version]

    def lets_go_of(self, name: str, since: float) -> bool:
        """Whether an edit made at `since` or later is meant to leave this variable undefined."""
        later = [receipt for receipt in self._receipts if receipt.time >= since]
        code = (s for receipt in later for cell in receipt.cells for s in statements(cell.new))
        endings = filter(_is_clearing, code)
        return any(name in r.gone for r in later) or any(name in writes(s) for s in endings)

    def _is_known(self, text: str) -> bool:
        news = (cell.new for receipt in self._receipts for cell in receipt.cells)
        return code_of(text) in map(code_of, news)
