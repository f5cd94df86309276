"""A span is one cell or one `track` block. Its totals are exact however long it runs."""

from dataclasses import dataclass, field, fields
from typing import Any

from . import events as ev
from .names import NamedArray, Names
from .observations import Failure, Observations
from .operands import Entry, Probe, Source
from .stacks import Frame
from .totals import Totals


@dataclass(frozen=True)
class FindingData:
    """One diagnosed cause, with its bytes, its line and what to do."""

    kind: str
    bytes: int
    cell: int | None
    line: int | None
    message: str
    command: str = ""  # what to run after `%gpumem` to cure it
    snippet: str = ""  # code that cures it
    seconds: float = field(default=0, repr=False)  # a rough guess of the time at stake
    # These are for the planner, and are not saved.
    holder: str = field(default="", repr=False, compare=False)  # the list or dict that grows
    grows_each_run: bool = field(default=False, repr=False, compare=False)  # and not in a loop
    is_told: bool = field(default=False, repr=False, compare=False)  # as a post-mortem's cause
    cause: str = field(default="", repr=False, compare=False)  # how a post-mortem would tell it

    @property
    def verb(self) -> str:
        """The first word of its command: `fix`, `free`, `limit`, `who`, or nothing."""
        return self.command.partition(" ")[0]

    @property
    def arguments(self) -> tuple[str, ...]:
        """The other words of its command."""
        return tuple(self.command.split()[1:])

    def saved(self) -> dict[str, Any]:
        """Returns the fields that a file has."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare}


def finding_at(
    kind: str, size: int, frame: Frame, message: str, command: str = "", **rest: Any
) -> FindingData:
    return FindingData(kind, size, frame.cell, frame.line or None, message, command, **rest)


@dataclass
class Worker:
    """One Dask worker during one span, in the space that it used most."""

    name: str
    space: str = ""
    peak: int = 0
    kept: int = 0
    tasks: dict[str, list[int]] = field(default_factory=dict)  # peak and kept, by prefix
    failure: str = ""
    overlapped: bool = False  # tasks ran at once, so each one's figures include the others'
    lost: bool = False


@dataclass
class Study:
    """What the planner needs to know of a span besides its events."""

    entry: Entry | None = None
    probes: list[Probe] | None = None  # None for a silent cell
    calls: list[Probe] | None = None  # a silent cell's few probes, all of them inside functions
    # Samples of the host blocks that are too small for events: the user's frames, and the size.
    small: list[tuple[tuple[Frame, ...], int]] = field(default_factory=list)


@dataclass(eq=False)
class Span(Totals):
    name: str | None
    cell: int | None  # the execution count of the cell that it is, or that it ran in
    start: int
    first_serial: int
    is_cell: bool = False
    end: int | None = None
    names: Names = field(default_factory=Names)  # top-level arrays at the end
    tensors: dict[str, NamedArray] = field(default_factory=dict)
    workers: dict[str, Worker] = field(default_factory=dict)
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    source: Source | None = None  # of a cell
    failures: list[Failure] = field(default_factory=list)
    observations: Observations = field(default_factory=Observations)
    study: Study = field(default_factory=Study)
    findings: list[FindingData] | None = None  # None until somebody asks

    @property
    def title(self) -> str:
        return self.name or (f"In[{self.cell}]" if self.is_cell and self.cell else "block")

    @property
    def first_line(self) -> str:
        return self.source.first_line if self.source else ""

    @property
    def is_empty(self) -> bool:
        return not (self.tallies or self.workers or self.failures or self.findings)

    @property
    def is_worth_reading(self) -> bool:
        """Whether it needed enough memory, or made enough copies, for an edit to matter."""
        is_large = any(t.peak >= 4 * ev.LARGE for t in self.tallies.values())
        has_many_copies = sum(count for count, *_ in self.observations.transfers.values()) >= 200
        return bool(self.failures) or is_large or has_many_copies

    def stacks(self) -> set[int]:
        """Every stack that it refers to."""
        found = {stack for stack, _, _ in self.observations.transfers}
        found.update(call.stack for call in self.observations.native or ())
        for t in self.tallies.values():
            found.update(t.net, t.held, t.kept, t.at_peak, t.allocated, t.count, [t.peak_stack])
        for failure in self.failures:
            found.update(failure.blocks["stack"].tolist(), [failure.stack])
        return found
