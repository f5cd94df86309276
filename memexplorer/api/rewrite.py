"""`Rewrite` and `Verdict`."""

from dataclasses import dataclass, field

from ..rewrite.plan import Outcome, Plan
from ..rewrite.verify import verify
from ..views import fixes, palette
from ..views.parts import Note, Page
from .shown import Shown


@dataclass(frozen=True, repr=False)
class Verdict(Shown):
    """The peaks are those of the rewritten statements. `time_ratio` is after over before."""

    ok: bool
    reason: str
    peak_before: int | None
    peak_after: int | None
    time_ratio: float | None
    max_error: float | None
    estimated: bool
    _outcome: Outcome = field(compare=False)

    def _page(self) -> Page:
        return Page(
            [Note(fixes.verdict(self._outcome), palette.GOOD if self.ok else palette.PEAK)],
            framed=False,
        )


class Rewrite(Shown):
    """A change that should need less memory. It is a candidate until `verify()` says so."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def kind(self) -> str:
        """`fuse`, `inplace`, `free_early`, `chunk` or `all`."""
        return self._plan.kind

    @property
    def cell(self) -> int | None:
        """The execution count of the cell to change; None for a file."""
        return self._plan.source.cell

    @property
    def source(self) -> str:
        """The whole new text of that cell or file."""
        return self._plan.new_text

    @property
    def diff(self) -> str:
        return self._plan.diff

    @property
    def assumes(self) -> str | None:
        """What must hold on every run, or None if the change is always safe."""
        return self._plan.assumes

    @property
    def removes(self) -> list[str]:
        """The top-level names that the cell no longer leaves defined."""
        return self._plan.removes

    def verify(self) -> Verdict:
        """Run the old and the new statements on private data, and compare them."""
        o = verify(self._plan)
        return Verdict(
            o.ok, o.reason, o.peak_before, o.peak_after, o.time_ratio, o.max_error, o.estimated, o
        )

    def _page(self) -> Page:
        plan = self._plan
        title = f"{fixes.label(plan)}, {plan.source.file} line {plan.line}.{fixes.conditions(plan)}"
        return Page([Note(title, palette.LIVE, [fixes.diff(plan)])], framed=False)
