"""Follows the cells that run after a fix, and compares each result with the one from before it.

A result is compared once the statement that last wrote it has run again. A difference is blamed on
the fix only if the same statements led to the value both times.
"""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from . import differences
from .differences import MISSING, Mismatch
from .effects import Varies
from .keeping import KernelView, read
from .lineage import PRINTED, SHOWN, Lineage, Origin, definitions
from .receipt import Kept, Receipt
from .versions import Versions, code_of


class Kind(enum.Enum):
    """What a rerun has shown. Of several differences, the earliest kind here is reported."""

    SAME = enum.auto()
    SO_FAR = enum.auto()  # some results wait for their cells
    CHANGED = enum.auto()
    RAISED = enum.auto()
    REDEFINED = enum.auto()  # a function that the fix relies on has other code
    # The rest prove nothing. From CLOCKED on, a value differs, and the name is the likely cause.
    NOTHING = enum.auto()
    UNSEEDED = enum.auto()
    CLOCKED = enum.auto()
    OTHER_HISTORY = enum.auto()
    OTHER_INPUT = enum.auto()
    OPAQUE = enum.auto()
    NEAR_ZERO = enum.auto()
    PRINTED = enum.auto()


@dataclass
class RerunVerdict:
    """How the results of a rerun compare with the old ones."""

    kind: Kind
    names: list[str] = field(default_factory=list)  # the variables or functions that it is about
    path: str = ""  # the part of the first that differs, and how
    difference: Mismatch = field(default_factory=Mismatch)
    inputs: list[str] = field(default_factory=list)  # those of the first that differ
    is_altered: bool = False  # the user has changed an edited cell
    count: int = 0  # the values that were compared and found the same
    total: int = 0  # all the values in those variables
    error: float = 0  # the largest relative one
    waiting: list[str] = field(default_factory=list)
    is_sure: bool = False  # those that wait have the same inputs as before, and still their values
    exception: str = ""


class _Look(NamedTuple):
    """The outcome of comparing one variable."""

    origin: Origin
    path: str = ""
    difference: Mismatch | None = None
    compared: int = 0
    total: int = 0
    error: float = 0


class Comparison:
    """Compares the results in a running kernel with those that one receipt has kept."""

    def __init__(self, receipt: Receipt, kernel: KernelView) -> None:
        self.receipt, self._token = receipt, kernel.token
        self._lineage, self._followed = Lineage(kernel.token), 0
        self._ran: dict[int, bool] = {}  # for each edited cell that has run: whether altered
        self._results: dict[str, _Look] = {}
        self._inputs: dict[str, _Look] = {}
        self._defined: dict[str, str] = {}
        self._noticed: set[tuple[str, str]] = set()
        dtypes = {p.dtype for kept in receipt.kept.values() for p in kept.prints.values()}
        self._allowed = differences.allowance(dtypes)

    @property
    def is_restarted(self) -> bool:
        return self._token != self.receipt.kernel

    @property
    def has_begun(self) -> bool:
        return bool(self._ran)

    def follow(self, kernel: KernelView, versions: Versions) -> None:
        """Takes in the cells that have run since the last call."""
        receipt = self.receipt
        olds = [{code_of(v.text) for v in versions.of(cell.old)} for cell in receipt.cells]
        for count, text in enumerate(kernel.history[self._followed :], self._followed):
            has_failed = count in kernel.failed
            if receipt.callees:
                self._defined |= definitions(text)
            for version in versions.of(text):
                edits = frozenset(index for key, index in version.edits if key == receipt.id)
                edits = edits if self._may_have_the_edit(count) else frozenset()
                self._lineage.run(version.text, count, edits, has_failed=has_failed)
                for index in (i for i, codes in enumerate(olds) if code_of(version.text) in codes):
                    self._ran.pop(index, None)
                if not has_failed:
                    self._ran |= dict.fromkeys(edits, version.is_altered)
        self._followed = len(kernel.history)

    def _may_have_the_edit(self, count: int) -> bool:
        """Whether a run can have had the new code. A cell's text does not show a file's."""
        first = self.receipt.first_run
        return self.is_restarted or (first is not None and count >= first)

    def redefinition(self) -> RerunVerdict | None:
        """Reports, once each, the functions that the fix relies on and that now have other code."""
        if self.is_restarted and not self._ran:
            return None
        found = {
            (name, code)
            for name, allowed in self.receipt.callees.items()
            if (code := self._defined.get(name)) and code not in allowed
        }
        new, self._noticed = found - self._noticed, found
        return RerunVerdict(Kind.REDEFINED, sorted(name for name, _ in new)) if new else None

    def failure(self, text: str, exception: str, versions: Versions) -> RerunVerdict | None:
        """Returns a verdict for a cell that has raised, if the fix may be the cause."""
        own = versions.of(text)
        olds = [self.receipt.cells[i].old for v in own for k, i in v.edits if k == self.receipt.id]
        suspects = olds or ([text] if self._ran else [])
        is_ours = self._may_have_the_edit(self._followed - 1)
        if is_ours and suspects and all(code_of(old) in self.receipt.passed for old in suspects):
            return RerunVerdict(Kind.RAISED, exception=exception)
        return None

    def _due(self, name: str) -> Origin | None:
        """Returns a variable's origin, if its last writer is the same as in the old run."""
        kept, origin = self.receipt.kept[name], self._lineage.origins.get(name)
        is_due = origin and origin.writer == kept.writer and origin.edits >= set(kept.edits)
        return origin if is_due else None

    def look_at_inputs(self, kernel: KernelView) -> None:
        """Compares the inputs. Call it before a cell runs, which may delete or overwrite them."""
        for name, kept in self.receipt.kept.items():
            origin = None if kept.edits else self._due(name)
            if origin is None or (name in self._inputs and self._inputs[name].origin == origin):
                continue
            if look := self._look(name, kept, origin, kernel):
                self._inputs[name] = look

    def _look(self, name: str, kept: Kept, origin: Origin, kernel: KernelView) -> _Look | None:
        """Compares a variable with its fingerprints. Returns None if it has no values now."""
        if not (leaves := kernel.leaves(name, origin)):
            return None
        look, may_narrow = _Look(origin), self.receipt.is_priced
        for path, old in kept.prints.items():
            if path not in leaves:
                return _Look(origin, path, MISSING)
            if (new := read(leaves[path], old.stride)) is None:
                continue
            if may_narrow:
                self._allowed = max(self._allowed, differences.allowance({new.dtype}))
            found = differences.between(old, new, self._allowed, may_narrow=may_narrow)
            if isinstance(found, Mismatch):
                return _Look(origin, path, found)
            if not leaves[path].is_length:
                count, total = look.compared + new.count, look.total + leaves[path].size
                look = look._replace(compared=count, total=total, error=max(look.error, found))
        return look

    def verdict(self, kernel: KernelView, versions: Versions) -> RerunVerdict | None:
        """Compares the results after a cell, if all edited cells have run. None means no news."""
        if len(self._ran) < len(self.receipt.cells):
            return None
        kept, has_news, waiting = self.receipt.kept, False, []
        for name in (name for name in kept if kept[name].edits):
            if (origin := self._due(name)) is None:
                if name not in self._results:
                    waiting.append(name)
            elif name not in self._results or self._results[name].origin != origin:
                look = self._look(name, kept[name], origin, kernel)
                if look is None and name[0] != SHOWN:
                    is_meant = versions.lets_go_of(name, self.receipt.time)
                    look = None if is_meant else _Look(origin, name, MISSING)
                self._results[name], has_news = look or _Look(origin), True
        if not has_news and (waiting or self._results):
            return None
        return self._differing(kernel) or self._agreeing(waiting)

    def _differing(self, kernel: KernelView) -> RerunVerdict | None:
        by_kind: dict[Kind, dict[str, _Look]] = {}
        for name, look in (self._results | self._overwritten(kernel)).items():
            if look.difference is not None:
                by_kind.setdefault(self._cause(name, look), {})[name] = look
        if not by_kind:
            return None
        kind = next(kind for kind in Kind if kind in by_kind)
        first = next(iter(by_kind[kind].values()))
        assert first.difference is not None
        inputs, is_altered = self._other_inputs(first.origin), any(self._ran.values())
        return RerunVerdict(
            kind, list(by_kind[kind]), first.path, first.difference, inputs, is_altered
        )

    def _other_inputs(self, origin: Origin) -> list[str]:
        looks = {name: self._inputs[name] for name, _ in origin.inputs if name in self._inputs}
        return sorted(name for name, look in looks.items() if look.difference is not None)

    def _cause(self, name: str, look: _Look) -> Kind:
        """Returns why a value differs. The edit is blamed only if nothing else explains it."""
        origin = look.origin
        if origin.history != self.receipt.kept[name].history:
            return _UNSURE[origin.varies]
        if self._other_inputs(origin):
            return Kind.OTHER_INPUT
        if name.startswith(PRINTED):
            return Kind.PRINTED
        is_unchecked = any(opaque and n not in self._inputs for n, opaque in origin.inputs)
        if origin.edits and (origin.is_opaque or is_unchecked):
            return Kind.OPAQUE
        return Kind.NEAR_ZERO if look.difference and look.difference.is_tiny else Kind.CHANGED

    def _overwritten(self, kernel: KernelView) -> dict[str, _Look]:
        """Returns the inputs that were as before, and that the new code has changed."""
        found = {}
        for name, look in self._inputs.items():
            was_same = look.difference is None and look.compared
            if was_same and name not in self.receipt.gone and self._due(name) == look.origin:
                now = self._look(name, self.receipt.kept[name], look.origin, kernel)
                if now and now.difference is not None:
                    found[name] = now
                else:  # once is enough, since large ones take long to read
                    self._inputs[name] = look._replace(compared=0)
        return found

    def _agreeing(self, waiting: list[str]) -> RerunVerdict | None:
        looks = {name: look for name, look in self._results.items() if look.compared}
        error = max((look.error for look in looks.values()), default=0)
        redrawn = [
            name
            for name, look in looks.items()
            if look.origin.varies is Varies.UNSEEDED
            and look.origin.history != self.receipt.kept[name].history
        ]
        if redrawn:
            return RerunVerdict(Kind.UNSEEDED, redrawn)
        if not looks:
            return None if waiting else RerunVerdict(Kind.NOTHING)
        return RerunVerdict(
            Kind.SO_FAR if waiting else Kind.SAME,
            list(looks),
            count=sum(look.compared for look in looks.values()),
            total=sum(look.total for look in looks.values()),
            error=error,
            waiting=waiting,
            is_sure=bool(waiting) and not (error or self.is_restarted),
        )


_UNSURE = {
    Varies.UNSEEDED: Kind.UNSEEDED,
    Varies.CLOCK: Kind.CLOCKED,
    Varies.TIMING: Kind.CLOCKED,
    Varies.NOT: Kind.OTHER_HISTORY,
}
