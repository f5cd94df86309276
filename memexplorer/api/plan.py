"""`Plan` and `Verdict`."""

import operator
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..actions.limits import Target
from ..core import targets
from ..core.recorder import own_work
from ..core.sizes import parse_size
from ..rewrite.model.whole.cells import of_history
from ..rewrite.plan.fix import Fix
from ..rewrite.plan.goal import Goal
from ..rewrite.plan.kinds import named
from ..rewrite.plan.outcome import Outcome
from ..rewrite.plan.planner import Planner
from ..rewrite.plan.step import Step
from ..rewrite.plan.whole import saving
from ..rewrite.plan.whole.fix import WholeFix
from ..rewrite.plan.whole.planner import of_cells
from ..sources import session as sessions
from ..views import claims, fixes, palette, patches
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


def _verdict(outcome: Outcome, fix: Fix) -> Verdict:
    before, after = (fix.peak_before, fix.peak_after) if outcome.ok else (None, None)
    is_set_elsewhere = fix.saving * 100 < fix.peak_before  # by lines that it does not edit
    if outcome.ok and is_set_elsewhere and outcome.measured:
        before, after = outcome.measured[0].peak_before, outcome.measured[0].peak_after
    figures = (outcome.time_ratio, outcome.max_error, outcome.estimated)
    return Verdict(outcome.ok, outcome.reason, before, after, *figures, outcome)


def parse_budget(budget: str | float | None) -> int | None:
    """Returns a budget in bytes. A percentage is of the card, or else of the host's memory."""

    def capacity() -> int:
        with sessions.get().holding() as session:
            return Target(session).capacity()

    return None if budget is None else parse_size(budget, capacity)


def _write(files: dict[targets.PathLike, bytes], *, overwrite: bool) -> None:
    """Writes these files, once it is clear that all of them may be written."""
    for path in files:
        try:
            targets.checked(path, overwrite=overwrite)
        except targets.NotOursError:  # we may have, but the user may have edited it since
            advice = "choose another name, or pass overwrite=True"
            raise FileExistsError(f"{str(path)!r} exists already; {advice}") from None
    for path, content in files.items():
        targets.write(path, operator.methodcaller("write", content), overwrite=overwrite)


class Plan(Shown):
    """Everything needed to reach a lower peak: edits, and what to run once before running again."""

    def __init__(self, planner: Planner, fix: Fix, budget: int | None = None) -> None:
        self._planner, self._fix, self._budget = planner, fix, budget

    @property
    def edits(self) -> dict[int | str, str]:
        """The whole new text of each cell by its execution count, and of each file by its path.

        A cell that must run again first, since a rerun would repeat a change, has its old text.
        """
        texts = {source: source.text for source in self._fix.reruns} | self._fix.edits
        ordered = sorted(texts, key=lambda source: source.cell or 0)
        return {s.file if s.cell is None else s.cell: texts[s] for s in ordered}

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
        """The peak of a first run, which has no earlier run's results to free."""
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
        """Whether it is within the budget; after a failure, whether a rerun has room.

        It is None where something that matters could not be sized.
        """
        return self._fix.fits(self._budget)

    @property
    def diff(self) -> str:
        return self._fix.diff

    def verify(self) -> Verdict:
        """Runs the old and the new statements on private data, and compares them."""
        with own_work():
            return _verdict(self._planner.verify(self._fix), self._fix)

    def taking(self, *choices: Step) -> "Plan":
        """Returns a new plan that includes these choices."""
        if any(not isinstance(choice, Step) or not choice.price for choice in choices):
            raise ValueError("taking needs items of the plan's choices")
        prices = self._fix.goal.prices.union(*(choice.prices for choice in choices))
        with own_work():
            return Plan(self._planner, self._planner.fix(prices), self._budget)

    def save(self, path: targets.PathLike, overwrite: bool = False) -> None:
        """Writes the edited notebook, or the edited script, as `.ipynb` or `.py`.

        Edits of imported files go into a patch beside it, whose name ends in `.patch`.
        """
        if (ending := targets.expanded(path).suffix.lower()) not in (".ipynb", ".py"):
            raise ValueError(f"a plan is saved as .ipynb or .py, and {str(path)!r} is neither")
        content, patch, raw = self._content(ending)
        beside = Path(path).with_suffix(".patch")
        _write({path: content} | ({beside: patch} if patch else {}), overwrite=overwrite)
        if patch:
            advice = f"The plan edits imported files too. To change those, run: git apply {beside}"
            warnings.warn(advice, stacklevel=2)
        if raw:
            warnings.warn(
                f"Code that has not run uses variables that the plan changes, so it is saved as "
                f"raw text: cell {', '.join(map(str, raw))}. Run it, and plan again.",
                stacklevel=2,
            )

    def _content(self, ending: str) -> tuple[bytes, bytes, list[int]]:
        """Returns the file, the patch for others, and the numbers of its cells of raw text."""
        session = sessions.writing(self._planner.record)
        if isinstance(self._fix, WholeFix):
            cells = self._fix.model.joined.cells
        else:
            cells = of_history(self._planner.record, session.shell.history() if session else ())
        if not (sources := [cell.source for cell in cells] or list(self._fix.edits)[:1]):
            raise ValueError("the plan cannot be saved as one file, since it has no edits")
        others = {s: self._fix.edits[s] for s in self._fix.files if s not in sources}
        own = {source: new for source, new in self._fix.edits.items() if source not in others}
        edited, raw = saving.edited(sources, own), list[int]()
        if ending == ".ipynb":
            namespace = session.shell.namespace() if session else {}
            text, raw = saving.notebook(edited, self._fix.removes, namespace)
            content = text.encode()
        elif cells:
            from ..views.scripts import script

            content = script([source._replace(text=text) for source, text in edited]).encode()
        else:
            content = edited[0].text.encode(patches.encoding_of(edited[0].text.encode()))
        return content, patches.of_files(others), raw

    def _page(self) -> Page:
        if isinstance(fix := self._fix, WholeFix):
            parts = [*claims.head(fix), *whole.steps(fix, choices=self.choices)]
            return Page([*parts, *whole.whole_change(fix)], max_bytes=whole.MOST_BYTES)
        return Page(fixes.summary(self._fix, self.before, self.choices, self._budget), framed=False)


def plan(budget: str | float | None = None, kinds: Iterable[str] | None = None) -> Plan:
    """Returns checked edits that fit the whole notebook in `budget`, or go as low as they can.

    Its peaks are absolute, and those of a run from a fresh kernel. `kinds` names the kinds of step
    that it may use, such as `["fuse", "reuse"]`.
    """
    with sessions.get().holding() as session, own_work():
        size = parse_budget(budget)
        goal, cells = Goal(size, named(kinds)), of_history(session.record, session.shell.history())
        planner = of_cells(session.record, cells, goal)
        return Plan(planner, planner.fix(), size)
