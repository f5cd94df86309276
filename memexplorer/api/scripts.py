"""The plan for a script that has run, as a patch."""

import os
from pathlib import Path
from typing import BinaryIO

from ..core.recorder import own_work
from ..core.spans import Span
from ..rewrite.model.whole.cells import Cell
from ..rewrite.plan.goal import Goal
from ..rewrite.plan.whole.planner import of_cells
from ..sources import session as sessions
from ..views import claims, patches, plan
from ..views.parts import Note, Page
from .plan import parse_budget


class Patcher:
    """Writes a script's plan to standard output. What the script prints goes to standard error."""

    def __init__(self, size: str, script: str) -> None:
        if not os.path.isfile(script):
            raise ValueError(f"--plan needs a script's file, and {script!r} is none")
        # Git does not patch through a link, so the file goes by its real name.
        self._budget, self._path = parse_budget(size), Path(script).resolve()
        self._name = Path(os.path.relpath(self._path)).as_posix()
        self._code = self._path.read_bytes()
        self._output: BinaryIO = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)

    def finish(self, span: Span, *, ran_out: bool) -> tuple[Page, bool]:
        """Writes the patch. Returns the plan, and whether there is a patch to apply.

        There is if the plan has passed its check, or if the script fits as it is.
        """
        if span.study.entry is None:
            raise ValueError(f"{self._name!r} cannot be planned, since it is part of a package")
        source = span.study.entry.source
        with self._output, sessions.get().holding() as session, own_work():
            cells = [Cell(source, span, (source,))]
            planner = of_cells(session.record, cells, Goal(self._budget), is_script=True)
            fix = planner.fix()
            if fix.edits:
                is_good = planner.verify(fix).ok
            else:
                is_good = bool(fix.fits(self._budget)) and not ran_out
            # The patch is for the code that ran, so git refuses it where that has been edited.
            if is_good:
                self._output.write(patches.patch(self._name, self._code, fix.edits.get(source)))
            parts = [*claims.head(fix), *plan.steps(fix)]
        if is_good and self._name.startswith("../"):
            advice = "The script is outside this folder, so `git apply` needs `--unsafe-paths`."
            parts.append(Note(advice))
        return Page(parts), is_good
