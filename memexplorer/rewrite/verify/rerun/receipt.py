"""What is kept of an applied fix or plan: plain data, which outlasts the kernel."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .fingerprints import Fingerprint

Kind = Literal["fix", "plan"]


class Rewritten(NamedTuple):
    """One cell's text, before and after the edit."""

    title: str
    old: str
    new: str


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


def from_json(data: dict[str, Any]) -> Receipt:
    receipt = Receipt(**data)
    receipt.cells = [Rewritten(*cell) for cell in data["cells"]]
    for name, kept in data["kept"].items():
        prints = {path: Fingerprint(**fields) for path, fields in kept["prints"].items()}
        receipt.kept[name] = Kept(**kept | {"prints": prints})
    return receipt
