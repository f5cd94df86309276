"""The plan for a script that has run, as a patch."""

import os
from pathlib import Path
from typing import BinaryIO

from ..actions.limits import Target
from ..core.recorder import own_work
from ..core.sizes import parse_size
from ..core.spans import Span
from ..rewrite.whole import saving
from ..rewrite.whole.cells import Cell
from ..rewrite.whole.planner import of_cells
from ..sources import session as sessions
from ..views import claims, plan
from ..views.parts import Page


def _capacity() -> int:
    with sessions.get().holding() as session:
        return Target(session).capacity()


class Patcher:
    """It takes standard output for the patch alone. What the script prints goes to the other."""

    def __init__(self, size: str, script: str) -> None:
        if not os.path.isfile(script):
            raise ValueError(f"--plan needs a script's file, and {script!r} is none")
        self._budget, self._path = parse_size(size, _capacity), Path(os.path.abspath(script))
        self._name = Path(os.path.relpath(script)).as_posix()
        self._output: BinaryIO = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)

    def finish(self, span: Span) -> Page:
        """Write the patch, if the plan has passed its check."""
        if span.study.entry is None:
            raise ValueError(f"{self._name!r} cannot be planned, since it is part of a package")
        source = span.study.entry.source
        with self._output, sessions.get().holding() as session, own_work():
            cells = [Cell(source, span, (source.file,))]
            planner = of_cells(session.record, cells, self._budget, is_script=True)
            fix = planner.fix()
            if fix.edits and planner.verify(fix).ok:
                self._output.write(saving.patch(self._path, self._name, fix.edits[source]))
            return Page([*claims.head(planner, fix), *plan.steps(fix)])
