"""The choice of single precision in a notebook's plan."""

import numpy as np
import pytest
from support import HAS_GPU, M
from support.whole import outcome, peak_of, with_limit

import memexplorer as mx

pytestmark = pytest.mark.host
START = ["import numpy as xp\nimport numpy as np", "xp.random.seed(0)\nn = 2**10"]
DRAW = "x = xp.random.rand(n, n)"  # 8 MiB


def choice_in(plan):
    (choice,) = (step for step in plan.choices if step.kind == "precision")
    return choice


@pytest.mark.parametrize(
    ("code", "new"),
    [
        ("y = x * xp.linspace(0, 1, n)", 'y = x * xp.linspace(0, 1, n, dtype="float32")'),
        ("w = xp.ones(n)\ny = x @ x + w", 'w = xp.ones(n)\ny = x @ x + w.astype("float32")'),
        ("y = x / np.sqrt(2)", "y = x / float(np.sqrt(2))"),
        ("y = x + xp.arange(n)", 'y = x + xp.arange(n).astype("float32")'),
        ("y = 0.5 * (x > 0.5)", 'y = 0.5 * (x > 0.5).astype("float32")'),
        ("y = x - x.mean(axis=0)", "y = x - x.mean(axis=0)"),
        ("y = xp.zeros((n, n))\ny += x", 'y = xp.zeros((n, n), dtype="float32")\ny += x'),
        ("y = x * (xp.random.rand(n, n) < 0.5)", "y = x * (xp.random.rand(n, n) < 0.5)"),
        ("y = (x > 0.5).astype(float)", 'y = (x > 0.5).astype("float32")'),
        (
            "def f(a): return a * np.exp(1)\ny = f(x)",
            "def f(a): return a * float(np.exp(1))\ny = f(x)",
        ),
    ],
)
def test_it_is_set_at_the_source_and_never_widened(shell, code, new):
    cells = [*START, DRAW, code, "a, b, c = x.T, y.T, xp.sort(y)"]
    counts = shell.restart(cells)
    plan = mx.plan(14 * M)
    assert not plan.fits
    assert "float32" not in plan.diff
    taken = plan.taking(choice := choice_in(plan))
    edited = [taken.edits.get(count, cell) for count, cell in zip(counts, cells, strict=True)]
    assert edited[2:4] == [f'{DRAW}.astype("float32")', new]
    assert choice.saved_bytes == plan.peak_after - taken.peak_after == pytest.approx(12 * M, 0.1)
    assert (taken.fits, taken.choices) == (True, [])

    before, after = (outcome(each, np)[0]["c"] for each in (cells, edited))
    error = abs(after - before).max() / abs(before).max()
    assert after.dtype == "float32"
    assert error < 1e-5
    assert 1e-8 < taken.verify().max_error < 1e-5
    del before, after
    with_limit(shell, edited, 14 * M)
    assert peak_of(np) == pytest.approx(taken.peak_after, rel=0.1)


def test_on_a_gpu(shell, cp):
    cells = ["import cupy as xp\nimport numpy as np", "n = 2**10", "x = xp.ones((n, n))"]
    cells += ["y = x * np.sqrt(2) + xp.linspace(0, 1, n)", "a, b = x.T, y.T"]
    counts = shell.restart(cells)
    plan = mx.plan()
    taken = plan.taking(choice_in(plan))
    shell.restart([taken.edits.get(count, cell) for count, cell in zip(counts, cells, strict=True)])
    assert (shell.names["a"].dtype, shell.names["b"].dtype) == ("float32", "float32")
    assert peak_of(cp) == pytest.approx(taken.peak_after, rel=0.1)
    assert not HAS_GPU or 1e-8 < taken.verify().max_error < 1e-6


def test_a_cancellation_in_a_later_cell_shows_in_the_error(shell):
    shell.restart([*START, DRAW, "t = x + 1e5", "u = t - 1e5", "a, b, c = x.T, t.T, u.T"])
    plan = mx.plan()
    # Singles near 1e5 are 2**-7 apart, so they round by up to half of that.
    assert plan.taking(choice_in(plan)).verify().max_error == pytest.approx(2**-8, rel=0.01)
    assert "`u` changed most, by 4e-03" in choice_in(plan).message


MAIN = """def main():
    started, n = time.time(), 2**11
    x = xp.random.uniform(0, 1, (n, n))
    for turn in range(TURNS):
        u = (x + 1e5) - 1e5
        if time.time() - started > 1e6:
            break
    END"""


@pytest.mark.parametrize(
    ("turns", "end", "name"),
    [
        (1, "return {'u': [u, x]}", "found['u'][0]"),
        (2, "np.save('never.npy', u[:1])", "u"),
        (2, "print(f'{u.mean()} in {time.time() - started:.1f} s')", "u"),
    ],
)
def test_the_error_is_measured_inside_a_function(shell, tmp_path, monkeypatch, turns, end, name):
    monkeypatch.chdir(tmp_path)
    main = MAIN.replace("TURNS", str(turns)).replace("END", end)
    shell.restart([*START, "import time", main, "found = main()"])
    (tmp_path / "never.npy").unlink(missing_ok=True)
    state = np.random.get_state()[1].copy(), np.random.get_state()[2]
    plan = mx.plan(kinds=["precision"])
    assert f"`{name}` changed most, by 4e-03" in choice_in(plan).message  # 2**-8, as above
    assert np.random.get_state()[2] == state[1]
    assert (np.random.get_state()[1] == state[0]).all()
    assert list(tmp_path.iterdir()) == []


def test_no_error_is_claimed_where_most_of_the_work_could_not_run(shell):
    work = "def f(a):\n    return a.reshape(2**20)[1_000_000] * a * a + 1\ny = f(x)"
    shell.restart([*START, DRAW, work, "a, b = x.T, y.T"])
    assert "could not be measured" in choice_in(mx.plan(kinds=["precision"])).message


def test_loaded_data_is_measured_as_it_is_and_nothing_is_written(shell, tmp_path):
    np.save(tmp_path / "times.npy", 1.7e9 + np.arange(M) / 1000)
    cells = [*START, f"folder = {str(tmp_path)!r}\nt = np.load(folder + '/times.npy')"]
    cells += ["d = t - t[0]\nnp.save(folder + '/out.npy', d)"]
    cells += [
        "for i in range(2):\n    d = d + 0\n    if len(t) < 2 * n * 400: np.save(folder + '/no', d)"
    ]
    shell.restart([*cells, "a, b = t.T, d.T"])
    (tmp_path / "out.npy").unlink()
    plan = mx.plan()
    assert plan.taking(choice_in(plan)).verify().max_error > 0.1
    assert [path.name for path in tmp_path.iterdir()] == ["times.npy"]


def test_it_is_not_offered_where_it_fits_or_is_single_already(shell):
    shell.restart([*START, DRAW, "y = x * 2", "a, b = x.T, y.T"])
    assert mx.plan(20 * M).choices == []
    shell.restart([*START, "x = xp.ones((n, n), 'f4')", "y = x * 2", "a, b = x.T, y.T"])
    assert mx.plan(M).choices == []
