"""What is kept of an applied fix or plan: plain data, which outlasts the kernel."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ....core.operands import Source
from .fingerprints import Fingerprint

Kind = Literal["fix", "plan"]
WITH_FILES = "m"  # starts the id of an edit of files, which the page cannot undo by itself


class Rewritten(NamedTuple):
    """One cell's text, before and after the edit."""

    title: str
    old: str
    new: str


class FileEdit(NamedTuple):
    """One file's bytes, before and after the edit. They are decoded as Latin-1, to suit JSON."""

    path: str
    old: str
    new: str

    @property
    def title(self) -> str:
        return Source(self.path, "").title

    def reversed(self) -> "FileEdit":
        return FileEdit(self.path, self.new, self.old)


@dataclass
class Kept:
    """One variable as the old code left it, with the fields of its `Origin`."""

    history: str
    writer: str
    edits: list[int]  # there are none for an input
    prints: dict[str, Fingerprint]


@dataclass
class Receipt:
    """One applied fix or plan: its edits, and fingerprints of the results before them."""

    id: str
    kind: Kind
    cells: list[Rewritten]
    kernel: str
    time: float
    is_inserted: bool = False  # the new text went into a new cell, and the old one is still there
    gone: list[str] = field(default_factory=list)  # the names that are not meant to stay the same
    measured: str = ""  # the code of the cell whose card had the fix
    is_priced: bool = False  # the user took a choice
    kept: dict[str, Kept] = field(default_factory=dict)
    is_partial: bool = False  # the old code failed before it had made all of its results
    passed: list[str] = field(default_factory=list)  # the code of the cells that ran without error
    callees: dict[str, list[str]] = field(default_factory=dict)  # with the code that each may have
    is_settled: bool = False  # there is nothing more to learn from a rerun
    is_undone: bool = False
    origin: str = ""  # the card or plan that made it
    # With these, `cells` also has the cells that call their code, with the same text twice.
    files: list[FileEdit] = field(default_factory=list)
    first_run: int | None = 0  # of those in `kernel` that have the edit; None if none can


def from_json(data: dict[str, Any]) -> Receipt:
    receipt = Receipt(**data)
    receipt.cells = [Rewritten(*cell) for cell in data["cells"]]
    receipt.files = [FileEdit(*file) for file in data.get("files", ())]
    for name, kept in data["kept"].items():
        prints = {path: Fingerprint(**fields) for path, fields in kept["prints"].items()}
        receipt.kept[name] = Kept(**kept | {"prints": prints})
    return receipt
