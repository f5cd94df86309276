"""Takes a plan in the kernel that it was made for: `before`, then its cells, then the rest."""

import contextlib
import io

import numpy as np

import memexplorer as mx

# Arrays of 2 MiB. Beside `a`, `b` and `c`, the last line needs 4 MiB twice over.
SETUP = "rng = np.random.default_rng(5)\na, b, c = (rng.random((256, 1024)) for _ in range(3))"
TOO_MUCH = "w = np.roll(np.concatenate([c, c]).ravel(), 5)\ntop = float(w[-5]); del w"
LIMIT = "15 MiB"  # so one more array of 2 MiB is one too many
WASTEFUL = (
    "head = np.ones((256, 1024))[:1]"  # such an array, of which a copy of the view loses nothing
)


class Session:
    def __init__(self, shell):
        self.shell, self.counts = shell, {}

    def attempt(self, cell):
        """Gives the class of its error, if it has one. The error itself would hold its frames."""
        with contextlib.redirect_stdout(io.StringIO()) as self.output:
            result = self.shell.ipython.run_cell(cell, store_history=True)
        self.counts[result.execution_count] = cell
        error = result.error_before_exec or result.error_in_exec
        return error and type(error)

    def look(self, code):
        return [np.array(part).tolist() for part in eval(f"[{code}]", self.shell.names)]

    def start(self, cells, limit=None):
        """Runs cells afresh, up to the first that runs out of memory. Gives those left to run."""
        self.shell.restart(["import numpy as np"])
        self.counts = {}
        mx.set_limit(limit)
        for index, cell in enumerate(cells):
            error = self.attempt(cell)
            if error and issubclass(error, MemoryError):
                return cells[index + 1 :]
            assert error is None, error
        assert limit is None, "no cell ran out of memory"
        return []

    def wanted(self, cells, code):
        """What one run of every cell gives, with no limit."""
        self.start(cells)
        return self.look(code)

    @property
    def report(self):
        return [report for report in mx.recording().reports if report.cell in self.counts][-1]

    def follow(self, plan, rest=(), *, failed=None):
        assert plan.verify().ok, plan.verify().reason
        cells = plan.edits | (
            {failed: plan.edits.get(failed, self.counts[failed])} if failed else {}
        )
        for cell in (plan.before, *(cells[count] for count in sorted(cells)), *rest):
            assert not cell or self.attempt(cell) is None, (cell, self.output.getvalue())
