"""How passes work on a joined notebook, whose cells must come apart again."""

from ...code.text import MARK
from ...graph import Array, Visit
from ...model.whole.recorded import cell_times
from ...passes.change import Change
from ...passes.site import Site
from ...passes.steps import is_pure


class CellSite(Site):
    """The user may edit an earlier cell, so its arrays are inputs like any others."""

    def may_own(self, visit: Visit, x: object) -> bool:
        own = (times for times in cell_times(self.profile.graph) if visit.start in times)
        return type(x) is Array and x.buffer.born >= next(own, range(visit.start, 0)).start


def fit_into_cells(site: Site, change: Change) -> bool:
    """Moves code that replaces statements of several cells into the last of them.

    Returns False if the earlier cells' statements cannot wait that long.
    """
    marks, lines = _marks_in(change.old_code), change.code.split("\n")
    if not marks or (_marks_in(change.code) == marks and change.kind != "tile"):
        return True
    last = change.text.lines.index(marks[-1]) + 1
    earlier = [visit for visit in change.visits if visit.statement.lineno < last]
    if not all(node.writes or is_pure(node, earlier[0].start) for node in site.nodes(earlier)):
        return False
    kept = [
        line
        for above, line in zip(["", *lines], lines, strict=False)
        if not MARK.fullmatch(line) and not (MARK.fullmatch(above) and not line.strip())
    ]
    remark = "# What stood here has moved down, to save memory."
    change.heading = "".join(f"{remark}\n{mark}\n\n" for mark in marks)
    change.code = "\n".join(kept)
    return True


def _marks_in(code: str) -> list[str]:
    return [line for line in code.split("\n") if MARK.fullmatch(line)]
