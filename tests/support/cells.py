"""Runs cells in this process's IPython, and compares a rewritten cell with its original."""

import contextlib
import io
import types
import warnings

import numpy as np
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


class Shell:
    def __init__(self):
        self.ipython = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        self.names = self.ipython.user_ns

    def run(self, cell):
        with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            self.ipython.run_cell(cell, store_history=True).raise_error()

    def clear(self):
        for name in self.names.keys() - self.ipython.user_ns_hidden.keys():
            if not name.startswith("_"):
                del self.names[name]
        history = self.ipython.history_manager.input_hist_raw
        history[:] = [""] * len(history)

    def measure(self, setup, cell):
        """The report of `cell`, in a notebook that has run only `setup`."""
        self.clear()
        self.run("%load_ext memexplorer")
        self.run(setup)
        self.run(f"%%gpumem -o report_ --quiet\n{cell}")
        return self.names["report_"]


def numpy_as_cupy():
    """Runs fused code as plain NumPy: this checks the text of a rewrite, not CuPy's fusion."""
    fake = types.ModuleType("cp")
    vars(fake).update(vars(np), fuse=lambda: lambda f: f, get_array_module=lambda _: fake)
    return fake


def execute(setup, cell, cp, times=1):
    names = {"cp": cp}
    source = "\n".join(line for line in cell.split("\n") if not line.startswith("%%"))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        exec(setup, names)
        for _ in range(times):
            exec(source, names)
    return names


def _arrays(name, value):
    if isinstance(value, list | tuple):
        return {
            k: v for i, item in enumerate(value) for k, v in _arrays(f"{name}[{i}]", item).items()
        }
    return {name: value} if hasattr(value, "dtype") and not isinstance(value, type) else {}


def assert_same(setup, cell, rewrite, cp, times=2):
    """Every variable that survives is as the original leaves it, also on a second run."""
    runs = [execute(setup, text, cp, times) for text in (cell, rewrite.source)]
    old, new = (
        {k: v for n in names if n not in rewrite.removes for k, v in _arrays(n, names[n]).items()}
        for names in runs
    )
    assert old.keys() == new.keys(), rewrite.source
    for name, value in old.items():
        assert (type(new[name]), new[name].dtype, new[name].shape) == (
            type(value),
            value.dtype,
            value.shape,
        ), rewrite.source
        assert [value is v for v in old.values()] == [new[name] is new[k] for k in old], (
            rewrite.source
        )
        before, after = (
            np.asarray(v.get() if hasattr(v, "get") else v) for v in (value, new[name])
        )
        if before.dtype.kind not in "fc":
            np.testing.assert_array_equal(after, before, err_msg=rewrite.source)
            continue
        finite = np.abs(before[np.isfinite(before)])
        scale = 2e-5 * (1 + finite.max(initial=0))
        np.testing.assert_allclose(after, before, rtol=2e-5, atol=scale, err_msg=rewrite.source)
