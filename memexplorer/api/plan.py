"""`Plan`, `Rewrite` and `Verdict`."""

from dataclasses import dataclass, field

from ..actions.limits import Target
from ..core.operands import Source
from ..core.recorder import own_work
from ..core.sizes import parse_size
from ..core.targets import PathLike
from ..rewrite.analysis import Analysis
from ..rewrite.cures.planner import Planner
from ..rewrite.fix import Fix, Outcome, Step
from ..rewrite.notebook import body_of
from ..rewrite.whole import saving
from ..rewrite.whole.cells import of_history
from ..rewrite.whole.fix import WholeFix
from ..rewrite.whole.planner import WholePlanner, of_cells
from ..sources import session as sessions
from ..views import claims, fixes, palette
from ..views import plan as whole
from ..views.parts import Note, Page
from .shown import Shown


@dataclass(frozen=True, repr=False)
class Verdict(Shown):
    """Whether a change passed its check. `time_ratio` is after over before."""

    ok: bool
    reason: str
    peak_before: int | None
    peak_after: int | None
    time_ratio: float | None
    max_error: float | None
    estimated: bool
    _outcome: Outcome = field(compare=False)

    def _page(self) -> Page:
        sentence = claims.verdict(self._outcome, self.peak_before, self.peak_after)
        return Page([Note(sentence, palette.GOOD if self.ok else palette.PEAK)], framed=False)


def _verdict(o: Outcome, fix: Fix) -> Verdict:
    before, after = (fix.peak_before, fix.peak_after) if o.ok else (None, None)
    if o.ok and fix.saving * 100 < fix.peak_before and fix.measured:  # other lines set the peak
        before, after = fix.measured[0].peak_before, fix.measured[0].peak_after
    return Verdict(o.ok, o.reason, before, after, o.time_ratio, o.max_error, o.estimated, o)


class Plan(Shown):
    """Everything needed to reach a lower peak: edits, and what to run once before running again."""

    def __init__(self, planner: Planner, fix: Fix, budget: int | None = None) -> None:
        self._planner, self._fix, self._budget = planner, fix, budget

    @property
    def edits(self) -> dict[int | str, str]:
        """The whole new text of each cell by its execution count, and of each file by its path."""
        return {s.file if s.cell is None else s.cell: text for s, text in self._fix.edits.items()}

    @property
    def before(self) -> str:
        """Code to run once in this kernel, before running the edited cells."""
        return self._planner.before(self._fix)

    @property
    def removes(self) -> list[str]:
        """The top-level names that the cell no longer leaves defined."""
        return list(self._fix.removes)

    @property
    def steps(self) -> list[Step]:
        return list(self._fix.steps)

    @property
    def choices(self) -> list[Step]:
        """Steps that have a price, and are left out until `taking` is given them."""
        with own_work():
            return self._planner.choices(self._fix)

    @property
    def peak_before(self) -> int:
        """As on a first run, with no credit for freeing what an earlier run left."""
        return self._fix.peak_before

    @property
    def peak_after(self) -> int:
        return self._fix.peak_after

    @property
    def floor(self) -> int:
        """The bytes of the results, which no rewrite can do without."""
        return self._fix.floor

    @property
    def fits(self) -> bool | None:
        """Whether `peak_after` is within the budget; after a failure, whether a rerun has room."""
        return self._fix.fits(self._budget)

    @property
    def diff(self) -> str:
        return self._fix.diff

    def verify(self) -> Verdict:
        """Run the old and the new statements on private data, and compare them."""
        with own_work():
            return _verdict(self._planner.verify(self._fix), self._fix)

    def taking(self, *choices: Step) -> "Plan":
        """A new plan that includes these choices."""
        if any(not isinstance(choice, Step) or not choice.price for choice in choices):
            raise ValueError("taking needs items of the plan's choices")
        prices = self._fix.options.prices | {choice.price for choice in choices}
        with own_work():
            return Plan(self._planner, self._planner.fix(prices), self._budget)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the edited notebook's code cells, or the edited script, as `.ipynb` or `.py`."""
        planner, edits = self._planner, self._fix.edits
        session = sessions.writing(planner.record)
        if isinstance(planner, WholePlanner):
            cells = planner.whole.joined.cells
        else:
            cells = of_history(planner.record, session.shell.history() if session else ())
        sources = [cell.source for cell in cells] or list(edits)[:1]
        new = {body_of(source.text): text for source, text in edits.items()}
        if not sources or new.keys() - {body_of(source.text) for source in sources}:
            cause = "it edits other files too" if sources else "it has no edits"
            raise ValueError(f"the plan cannot be saved as one file, since {cause}")
        texts = [new.get(body_of(source.text), source.text) for source in sources]
        saving.save(path, texts, is_script=not cells, overwrite=overwrite)

    def _page(self) -> Page:
        planner, fix = self._planner, self._fix
        if isinstance(planner, WholePlanner) and isinstance(fix, WholeFix):
            parts = [*claims.head(planner, fix), *whole.steps(fix, choices=self.choices)]
            return Page([*parts, *whole.whole_change(fix)], max_bytes=whole.MOST_BYTES)
        return Page(fixes.summary(self._fix, self.before, self.choices, self._budget), framed=False)


def plan(budget: str | float | None = None) -> Plan:
    """The checked edits that make the whole notebook fit in `budget`, or go as low as they can.

    Its peaks are absolute, and those of a run from a fresh kernel.
    """
    with sessions.get().holding() as session, own_work():
        size = None if budget is None else parse_size(budget, lambda: Target(session).capacity())
        cells = of_history(session.record, session.shell.history())
        planner = of_cells(session.record, cells, size)
        return Plan(planner, planner.fix(), size)


class Rewrite(Shown):
    """A change that should need less memory. It is a candidate until `verify()` says so."""

    def __init__(self, analysis: Analysis, kind: str, source: Source, fix: Fix) -> None:
        self._analysis, self._kind, self._source, self._fix = analysis, kind, source, fix

    @property
    def kind(self) -> str:
        """`fuse`, `inplace`, `free_early`, `chunk` or `all`."""
        return self._kind

    @property
    def cell(self) -> int | None:
        """The execution count of the cell to change; None for a file."""
        return self._source.cell

    @property
    def source(self) -> str:
        """The whole new text of that cell or file."""
        return self._fix.edits[self._source]

    @property
    def diff(self) -> str:
        return self._fix.diff

    @property
    def assumes(self) -> str | None:
        """What must hold on every run, or None if the change is always safe."""
        return " ".join(self._fix.prices) or None

    @property
    def removes(self) -> list[str]:
        """The top-level names that the cell no longer leaves defined."""
        return list(self._fix.removes)

    def verify(self) -> Verdict:
        """Run the old and the new statements on private data, and compare them."""
        return _verdict(self._analysis.verify(self._fix), self._fix)

    def _page(self) -> Page:
        return Page(fixes.summary(self._fix), framed=False)


def rewrites(analysis: Analysis) -> list[Rewrite]:
    """Those that assume nothing come first; then the lowest, where a few percent count as equal."""

    def rank(view: tuple[str, Source, Fix]) -> tuple[object, ...]:
        fix = view[2]
        return (
            bool(fix.prices),
            round(20 * fix.peak_after / max(fix.peak_before, 1)),
            view[0] == "chunk",
        )

    return [Rewrite(analysis, *view) for view in sorted(analysis.views(), key=rank)]
