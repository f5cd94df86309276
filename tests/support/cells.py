"""Runs cells in this process's IPython, and compares an edited notebook with its original."""

import ast
import contextlib
import io
import re
import types
import warnings

import numpy as np
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from memexplorer.api.plan import Plan
from memexplorer.rewrite.model.prices import TIME
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.kinds import ALL
from memexplorer.rewrite.plan.planner import Rewriting
from memexplorer.rewrite.plan.recent import scope_of

HEADER = "%%gpumem -o report_ --quiet\n"
_INPUT = re.compile(r"_i\d+")


class Shell:
    def __init__(self):
        config = Config(HistoryManager={"enabled": False})
        config.InteractiveShell.colors = "nocolor"  # colouring a traceback takes longer than a plan
        self.ipython = InteractiveShell.instance(config=config)
        self.names = self.ipython.user_ns

    def run(self, cell):
        """Returns the cell's execution count."""
        with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            result = self.ipython.run_cell(cell, store_history=True)
        result.raise_error()
        return result.execution_count

    def clear(self):
        for name in self.names.keys() - self.ipython.user_ns_hidden.keys():
            if not name.startswith("_"):
                del self.names[name]
        for name in list(filter(_INPUT.fullmatch, self.ipython.user_ns_hidden)):
            del self.ipython.user_ns_hidden[name]  # thousands of these would slow every search
            self.names.pop(name, None)
        history = self.ipython.history_manager.input_hist_raw
        history[:] = [""] * len(history)

    def restart(self, cells):
        """Runs cells as if in a fresh kernel, and returns their execution counts."""
        self.clear()
        self.run("%load_ext memexplorer\n%gpumem free all\n%unload_ext memexplorer")
        self.run("%load_ext memexplorer")
        self.clear()
        for name in ("_", "__", "___"):  # once a cell has assigned one, IPython leaves all alone
            self.names.pop(name, None)
        return list(map(self.run, cells))

    def measure(self, setup, cell):
        """The report of `cell`, in a notebook that has run only `setup`."""
        return Notebook(self, [setup, cell], 1).report


class Notebook:
    """Cells that have run in an empty namespace, the one at `measured` under the magic."""

    def __init__(self, shell, cells, measured):
        shell.clear()
        shell.run("%load_ext memexplorer")
        self.cells = [HEADER * (i == measured) + cell for i, cell in enumerate(cells)]
        self.counts = list(map(shell.run, self.cells))
        self.report = shell.names["report_"]

    @property
    def faults(self):
        return scope_of(self.report._record, self.report._span).faults

    def edited(self, edits):
        assert edits.keys() <= set(self.counts)
        return [edits.get(count, cell) for count, cell in zip(self.counts, self.cells, strict=True)]


def unchecked(report, *passes, prices=(), **wishes):
    """Returns the plan that these passes (or all) make, however slow, before it has been checked.

    `wishes` are further fields of its `Goal`.
    """
    scope = scope_of(report._record, report._span)
    goal = Goal(kinds=frozenset(passes or ALL), prices=frozenset([TIME, *prices]), **wishes)
    return Plan(Rewriting(scope, goal), scope.best(goal), goal.budget)


def plans_by_pass(report):
    """Yields the name and the unchecked plan of each main pass that finds an edit, and of "all".

    A pass's choices follow its plan. No edit is yielded twice.
    """
    seen = []
    for name in ("fuse", "reuse", "release", "tile", "all"):
        if name == "all":
            plans = [unchecked(report, is_thorough=True)]
        else:
            plans = [unchecked(report, name, is_thorough=True)]
            choices = plans[0]._fix.priced
            plans += [unchecked(report, name, prices=each, is_thorough=True) for each in choices]
        for plan in plans:
            if plan.edits and plan.edits not in seen:
                seen.append(plan.edits)
                yield name, plan


def numpy_as_cupy():
    """Runs fused code as plain NumPy: this checks the text of a rewrite, not CuPy's fusion."""
    fake = types.ModuleType("cp")
    vars(fake).update(vars(np), fuse=lambda: lambda f: f, get_array_module=lambda _: fake)
    fake.byte_bounds = np.lib.array_utils.byte_bounds
    return fake


def execute(cells, names=None, /, **given):
    """The variables that the cells leave, with what each displayed."""
    names = given if names is None else names
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for index, cell in enumerate(cells):
            lines = cell.replace("\r", "").split("\n")
            body = ast.parse("\n".join(line for line in lines if not line.startswith("%"))).body
            last = body.pop().value if body and isinstance(body[-1], ast.Expr) else None
            exec(compile(ast.Module(body, []), "<cell>", "exec"), names)
            if last:
                names[f"shown {index}"] = eval(
                    compile(ast.Expression(last), "<cell>", "eval"), names
                )
    return names


def _values(name, value):
    if isinstance(value, list | tuple):
        return {
            k: v for i, item in enumerate(value) for k, v in _values(f"{name}[{i}]", item).items()
        }
    if isinstance(value, type | types.ModuleType):
        return {}
    is_data = isinstance(value, int | float | complex) or (
        hasattr(value, "dtype") and hasattr(value, "ndim") and not hasattr(value, "nnz")
    )
    return {name: value} if is_data else {}


def _on_the_host(value):
    return (
        np.ma.filled(value, 7)
        if np.ma.isMA(value)
        else np.asarray(value.get() if type(value).__module__ == "cupy" else value)
    )


def assert_same(old, new, removes=(), *, may_add=False):
    """Every variable but those removed has its type, dtype, shape and values, and its aliases."""
    old, new = (
        {
            k: v
            for name in names
            if name not in removes
            for k, v in _values(name, names[name]).items()
        }
        for names in (old, new)
    )
    # A cell that displays its last line cannot delete what that line needs.
    may_add = may_add or any(name.startswith("shown") for name in old)
    assert old.keys() <= new.keys() if may_add else old.keys() == new.keys()
    arrays = [name for name, value in old.items() if np.ndim(value)]
    # A cancelling sum is as uncertain as the largest numbers around.
    unit = (
        2e-4 if any(getattr(v, "dtype", "") in ("f4", "c8", "f2") for v in old.values()) else 1e-9
    )
    for name, value in old.items():
        before, after = _on_the_host(value), _on_the_host(new[name])
        assert (type(new[name]), after.dtype, after.shape) == (
            type(value),
            before.dtype,
            before.shape,
        ), name
        if name in arrays:
            assert [value is old[k] for k in arrays] == [new[name] is new[k] for k in arrays], name
        if before.dtype.kind not in "fc":
            np.testing.assert_array_equal(after, before, err_msg=name)
        else:
            tolerance = max(unit, 8 * float(np.finfo(before.dtype).eps))
            scale = tolerance * (1 + float(np.abs(before[np.isfinite(before)]).max(initial=0)))
            np.testing.assert_allclose(after, before, rtol=tolerance, atol=scale, err_msg=name)
