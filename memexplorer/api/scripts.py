"""The plan for a script that has run, as a patch."""

import os
from contextlib import chdir
from pathlib import Path
from typing import BinaryIO

from ..core.operands import Source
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
        self._budget, self._folder = parse_budget(size), os.getcwd()
        self._name, self._code = patches.name_of(script), Path(script).read_bytes()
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
                self._output.write(self._patch(source, fix.edits))
            parts = [*claims.head(fix), *plan.steps(fix)]
        with chdir(self._folder):
            names = {self._name if s == source else patches.name_of(s.file) for s in fix.edits}
        if is_good and any(name.startswith("../") for name in names or [self._name]):
            advice = "The patch reaches outside this folder, so `git apply` needs `--unsafe-paths`."
            parts.append(Note(advice))
        return Page(parts), is_good

    def _patch(self, script: Source, edits: dict[Source, str]) -> bytes:
        """Returns the patch for the script and its modules, from the folder where it started."""
        with chdir(self._folder):
            modules = patches.of_files({s: new for s, new in edits.items() if s != script})
        if modules and script not in edits:
            return modules
        return patches.patch(self._name, self._code, edits.get(script)) + modules
