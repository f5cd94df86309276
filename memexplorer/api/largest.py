"""`largest`, which finds the largest value of a constant at which the notebook fits."""

from collections.abc import Iterable

from ..core.recorder import own_work
from ..rewrite.model.whole.cells import of_history
from ..rewrite.plan.goal import Goal
from ..rewrite.plan.kinds import named
from ..rewrite.plan.whole.largest import Answers, find
from ..rewrite.plan.whole.planner import of_cells
from ..sources import session as sessions
from ..views import largest as view
from ..views.parts import Page
from .plan import parse_budget
from .shown import Shown


class Largest(Shown):
    """The largest value of a constant that fits in a budget, without edits and with them."""

    def __init__(self, sizes: Answers) -> None:
        self._sizes = sizes

    @property
    def size(self) -> int | None:
        """It fits, and a tenth more does not. It is 0 if none fits, and None if not known."""
        return None if self._sizes.plain.doubt else self._sizes.plain.size

    @property
    def size_with_edits(self) -> int | None:
        return None if self._sizes.edited.doubt else self._sizes.edited.size

    @property
    def at_least(self) -> int:
        """A size that fits without edits, even where the largest is not known; or else 0."""
        return self._sizes.plain.size

    @property
    def at_least_with_edits(self) -> int:
        return self._sizes.edited.size

    @property
    def edits(self) -> dict[int | str, str]:
        """The new text of each cell and file, as in a `Plan`. It sets the constant too."""
        return {s.file if s.cell is None else s.cell: new for s, new in self._sizes.edits.items()}

    @property
    def diff(self) -> str:
        return "\n".join(line for pair in self._sizes.edits.items() for line in view.diff_of(*pair))

    @property
    def unscaled(self) -> list[str]:
        """The code that keeps a size from being known, each piece with its line."""
        gaps = (*self._sizes.plain.gaps, *self._sizes.edited.gaps)
        return list(dict.fromkeys(str(gap) for gap in gaps if gap.place))

    def _page(self) -> Page:
        return view.page(self._sizes)


def largest(name: str, budget: str | float, kinds: Iterable[str] | None = None) -> Largest:
    """Returns the largest value of the constant `name` at which the notebook fits in `budget`.

    It is worked out from the cells' code and their run at the present value, and nothing is rerun.
    `kinds` names the kinds of step that the edits may use; with `[]`, none are looked for.
    """
    if not isinstance(name, str):
        raise TypeError(f'name must be a string, such as "N", not {type(name).__name__}')
    with sessions.get().holding() as session, own_work(), session.shell.progress() as say:
        if not (size := parse_budget(budget)):
            raise ValueError("largest needs a budget above 0")
        goal, cells = Goal(size, named(kinds)), of_history(session.record, session.shell.history())
        return Largest(find(of_cells(session.record, cells, goal).scope, name, goal, say))
