"""A run of statements that we understand, and the changes planned for it."""

import ast
import difflib
import functools
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.operands import Library, Source
from .infer import Facts, Scope
from .liveness import Liveness, mentions, reads
from .text import Edit, Text


@dataclass(eq=False)
class Run:
    """Consecutive statements that only compute and assign. `before` is each one's scope."""

    text: Text
    facts: Facts
    liveness: Liveness
    statements: list[ast.stmt] = field(default_factory=list)
    before: dict[ast.stmt, Scope] = field(default_factory=dict)
    after: Scope = field(default_factory=dict)

    def alias(self, library: str, statement: ast.stmt, *, is_global: bool = False) -> str | None:
        """A name for the library: by preference one that the statement uses."""
        scope, local = self.before[statement], self.text.local_names(statement)
        names = [
            name
            for name, value in (self.facts.outer | scope).items()
            if isinstance(value, Library) and value == Library(library) and name.isidentifier()
        ]
        names = [name for name in names if name not in local or (not is_global and name in scope)]
        used = reads(statement)

        def rank(name: str) -> tuple[int, ...]:
            return name not in used, name not in local, name == "xp", len(name)

        return min(names, key=rank, default=None)

    @functools.cached_property
    def users(self) -> dict[str, list[ast.stmt]]:
        """The statements that mention each name, once the run is complete."""
        found: dict[str, list[ast.stmt]] = {}
        for statement in self.statements:
            for name in mentions(statement):
                found.setdefault(name, []).append(statement)
        return found

    def between(self, first: ast.stmt, last: ast.stmt) -> list[ast.stmt]:
        return self.text.home[first][1][self.text.position[first] : self.text.position[last] + 1]

    def peak(self, statements: list[ast.stmt]) -> int:
        """An estimate of the bytes that these statements need as they stand."""
        return max(self.highs(statements).values(), default=0)

    def highs(self, statements: list[ast.stmt]) -> dict[ast.stmt, int]:
        """The most that is held during each statement, with the results of those before it."""
        held: dict[str, int] = {}
        highs, total = {}, 0
        for statement in statements:
            if value := getattr(statement, "value", None):
                high, kept = cost(self.facts, value)
                highs[statement] = total + high
                if isinstance(statement, ast.Assign) and statement.targets[0] in self.facts.read:
                    path = self.facts.read[statement.targets[0]]
                    total += kept - held.get(path, 0)
                    held[path] = kept
        return highs


def cost(facts: Facts, node: ast.AST) -> tuple[int, int]:
    """The most that evaluating a node needs, and what its result holds."""
    peak = held = 0
    sizes = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr):
            high, kept = cost(facts, child)
            peak = max(peak, held + high)
            held += kept
            sizes.append(kept)
    if not (result := facts.made(node)):
        passes_on = facts.tensor(node) or isinstance(node, ast.Tuple | ast.Attribute)
        return peak, held if passes_on else 0
    size = result.nbytes
    # NumPy's operators write into a large temporary by themselves.
    if result.library == "numpy" and node in facts.steps and size >= 1 << 18:
        commutes = isinstance(getattr(node, "op", None), ast.Add | ast.Mult)
        if isinstance(node, ast.BinOp | ast.UnaryOp) and size in (sizes if commutes else sizes[:1]):
            return peak, size
    return max(peak, held + size * (3 if node in facts.helpers else 1)), size


def overwriting(name: str) -> str:
    """What a patch that writes into an input assumes."""
    return f"Nothing else refers to the array `{name}`, since it is overwritten."


class Patch(NamedTuple):
    """One change to some statements. Without a run it only deletes, and computes nothing."""

    kind: str
    run: Run | None
    statements: list[ast.stmt]
    edits: list[Edit]
    before: int  # estimates of the peak
    after: int
    definition: Edit | None = None
    removes: tuple[str, ...] = ()  # top-level names that are no longer defined afterwards
    assumes: str | None = None
    overwrites: str | None = None  # the input that it writes into, which the original did not

    @property
    def saving(self) -> int:
        return self.before - self.after


@dataclass(frozen=True)
class Outcome:
    ok: bool
    reason: str
    peak_before: int | None = None
    peak_after: int | None = None
    time_ratio: float | None = None
    max_error: float | None = None
    estimated: bool = False
    ulps: float = 0

    @property
    def is_trade(self) -> bool:
        return (self.time_ratio or 0) > 1.25


@dataclass(eq=False)
class Plan:
    """What one click applies."""

    kind: str
    text: Text
    patches: list[Patch]
    outcome: Outcome | None = None

    @property
    def key(self) -> str:
        """Names the plan in a button, however the list is sorted."""
        return f"{zlib.crc32(self.new_text.encode(errors='replace')):x}"

    @property
    def source(self) -> Source:
        return self.text.source

    @property
    def line(self) -> int:
        return min(patch.statements[0].lineno for patch in self.patches)

    @property
    def saving(self) -> int:
        if self.outcome and self.outcome.ok:
            return (self.outcome.peak_before or 0) - (self.outcome.peak_after or 0)
        return max(patch.saving for patch in self.patches)

    @property
    def assumes(self) -> str | None:
        return " ".join(patch.assumes for patch in self.patches if patch.assumes) or None

    @property
    def removes(self) -> list[str]:
        return sorted({name for patch in self.patches for name in patch.removes})

    @property
    def new_text(self) -> str:
        definitions = [patch.definition for patch in self.patches if patch.definition]
        edits = [edit for patch in self.patches for edit in patch.edits]
        return self.text.with_edits(definitions + edits)

    @property
    def diff(self) -> str:
        new = self.new_text.replace("\r\n", "\n").split("\n")
        file = self.source.file
        return "\n".join(difflib.unified_diff(self.text.lines, new, file, file, n=1, lineterm=""))
