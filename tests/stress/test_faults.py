"""An error, and then Ctrl-C, planted in each function of ours that some ordinary cells reach."""

import contextlib
import io
import signal
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import IPython
import numpy as np
import pytest
from support import IN_FULL, M

from memexplorer.core import faults
from memexplorer.core.libraries import is_ours

LAYERS = {"core", "sources", "diagnose", "rewrite", "actions", "views", "api", "notebook"}
CELLS = [
    "%%gpumem --limit 1GiB\ny = 2 * (xp.sin(x) + 1)\nkept = [xp.empty(M, 'u1')]\n42",
    "with mx.track():\n    z = xp.asarray(host)\n%gpumem who\nint(z[3])",
    "%%time\n%%gpumem\nw = x + x\n41",
    "xp.empty(2**50, 'u1')",
]
OUTCOMES = [(42, False), (3, False), (41, False), (None, True)]
# The guards themselves; and generator expressions, which also count as called when dropped.
GUARDS, LEFT_OUT = ("faults.py", "recorder.py"), ("run_nested", "remember", "<genexpr>")


def is_inside(frame):
    """Whether we called it. The few functions that others call are where the guards stand."""
    caller = frame.f_back
    while caller.f_code.co_filename.endswith("contextlib.py"):
        caller = caller.f_back
    file = frame.f_code.co_filename
    is_guard = file.endswith(GUARDS) or frame.f_code.co_name in LEFT_OUT
    return is_ours(file) and is_ours(caller.f_code.co_filename) and not is_guard


def run(shell, cell, on_call):
    def profile(frame, event, _):
        if event == "call" and is_inside(frame):
            on_call(frame.f_code)

    faults._reported.clear()
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        sys.setprofile(profile)
        try:
            return shell.ipython.run_cell(cell, store_history=True), warned
        except KeyboardInterrupt as error:  # IPython lets it out while it transforms a cell
            return SimpleNamespace(error_in_exec=error), warned
        finally:
            sys.setprofile(None)


def outcome(result):
    return result.result, isinstance(result.error_in_exec, MemoryError)


@pytest.fixture
def places(shell, xp):
    """Each function, with the first of the cells that reaches it."""
    shell.names.update(xp=xp, M=M)
    shell.run("import memexplorer as mx, numpy as np\n%xmode minimal\n%load_ext memexplorer")
    shell.run("x, host = xp.ones(2 * M, 'f4'), np.arange(8)")
    found = {}
    for _ in range(2):  # the first round fills caches
        found.clear()
        for index, cell in enumerate(CELLS):
            result, _ = run(shell, cell, lambda code, i=index: found.setdefault(code, i))
            assert outcome(result) == OUTCOMES[index]
    layers = {layer: [] for layer in LAYERS}
    for code, index in found.items():
        layers[
            Path(code.co_filename).relative_to(Path(faults.__file__).parents[1]).parts[0]
        ].append((code, index))
    assert all(layers.values())
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's job ignores it
    yield [p for some in layers.values() for p in some[:: 1 if IN_FULL else len(some) // 4 + 1]]
    signal.signal(signal.SIGINT, handler)
    shell.run("%xmode context")
    # The fault may have been in taking this one out.
    sys.meta_path[:] = [f for f in sys.meta_path if getattr(f, "_name", "") != "torch"]


def planted(shell, code, index, action):
    """The cell's result and warnings; None if it did not reach the function this time."""
    hits = []

    def on_call(called):
        if called is code and not hits:
            hits.append(code)
            action()

    answer = run(shell, CELLS[index], on_call)
    return answer if hits else None


def assert_still_recording(shell, xp, where):
    shell.run("fresh = None")
    shell.run("%%gpumem -o r --quiet\nfresh = xp.empty(M, 'u1')")
    report = shell.names["r"]
    assert (report.host if xp is np else report.gpu).net_bytes == M, where
    assert report._record.open == [], where


def test_a_fault_leaves_the_cell_and_its_result(shell, xp, places):
    def fail():
        raise ZeroDivisionError("planted")

    tried = 0
    for code, index in places:
        if answer := planted(shell, code, index, fail):
            result, warned = answer
            assert outcome(result) == OUTCOMES[index], code
            assert result.success == (index != 3), code
            assert {w.category for w in warned} <= {faults.InternalWarning}, code
            shell.run("%reload_ext memexplorer\n%gpumem limit off")
            assert_still_recording(shell, xp, code)
            tried += 1
    assert tried > len(places) * 0.8
    print(f"{tried} faults")


@pytest.mark.long
def test_an_interrupt_stops_the_cell_and_recording_goes_on(shell, xp, places):
    tried = 0
    for code, index in places:
        if answer := planted(shell, code, index, lambda: signal.raise_signal(signal.SIGINT)):
            result, warned = answer
            if not isinstance(result.error_in_exec, KeyboardInterrupt | MemoryError):
                # IPython 7's %%time shows an error and drops it.
                assert (IPython.version_info[0], index, result.result) == (7, 2, None), code
            assert not warned, code
            assert_still_recording(shell, xp, code)
            tried += 1
    assert tried > len(places) * 0.8
    print(f"{tried} interrupts")


@pytest.mark.host
def test_figures_after_lost_events_are_labelled(shell, monkeypatch):
    report = shell.measure("import numpy as np", "pass")
    with monkeypatch.context() as patch, pytest.warns(faults.InternalWarning):
        faults._reported.clear()
        patch.setattr(report._record, "_fold", None)
        shell.run("a = np.empty(2**20)")
    shell.run("%%gpumem -o r --quiet\npass")
    assert "may be wrong" in repr(shell.names["r"])
