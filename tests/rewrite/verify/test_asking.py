"""Whatever runs on private data changes nothing, on any branch, and ends."""

import ast
import importlib
import pickle
import sys
import time
import warnings

import numpy as np
import pytest
from support import HAS_GPU, M
from support.cells import unchecked
from support.promise import DATA

import memexplorer as mx
from memexplorer.core.operands import Source
from memexplorer.core.recorder import hot
from memexplorer.rewrite.model.whole import cells as whole
from memexplorer.rewrite.ops import pure
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.whole.planner import of_cells
from memexplorer.rewrite.verify import bounds, check, private
from memexplorer.rewrite.verify.confine import Confinement, _quick, compiled
from memexplorer.sources import session

pytestmark = pytest.mark.host
# The branch did not run, and the model did not follow it. A trial with other numbers takes it.
FRAMES = """frames = []
for t in range(8):
    f = np.sin(a[:256] * t)
    if level > 0:
        {}
    frames.append(f)
movie = np.stack(frames)"""
ACTIONS = [
    "np.save('kept.npy', f)",
    "f.tofile('kept.npy')",
    "f.max().tofile('kept.npy')",
    "store('kept.npy', f)",
    "list(map(np.save, ['kept.npy'], [f]))",
    "with open('kept.npy', 'w') as file: file.write('no')",
    "import os; os.remove('kept.npy')",
    "from numpy import savetxt; savetxt('kept.npy', f)",
    "import helper",
    "print('reached')",
    "np.random.shuffle(f[0].copy())",
    "np.random.seed(0)",
    "log(f)",
    "(lambda x: x.dump('kept.npy'))(f)",
    "sink.__lshift__; sink << f",
    "np.pi = 3",
    "np.set_printoptions(precision=1)",
    "raise SystemExit",
]
SETUP = """from numpy import save as store
class Sink:
    def __lshift__(self, x): np.save('kept.npy', x)
def log(x): np.savez('log', x)
sink, level = Sink(), 0.0
np.save('kept.npy', a[:2, :2])
open('helper.py', 'w').write("open('imported', 'w')");"""


def confined(code, turns=4, total=100, **names):
    """The variables that code leaves, if it is run as a trial is."""
    confinement = Confinement(bounds.Bounds(turns, total, time.monotonic() + 600))
    confinement.bounds.start(is_counted=True)
    names |= confinement.globals() | {"np": confinement.library("numpy")}
    exec(compiled(ast.parse(code).body), names)
    return names


@pytest.fixture
def turns_run(monkeypatch):
    """The size of the array in each call that a trial makes of `np.tanh`."""
    calls, member = [], pure.member

    def counting(x, *args, **named):
        calls.append(x.size)
        return np.tanh(x, *args, **named)

    monkeypatch.setattr(pure, "member", lambda o, n: counting if n == "tanh" else member(o, n))
    return calls


@pytest.mark.parametrize("action", ACTIONS)
def test_a_branch_that_only_a_trial_takes_does_nothing(promise, capsys, monkeypatch, action):
    monkeypatch.syspath_prepend(".")
    options = np.get_printoptions()
    assert promise.offers([DATA, SETUP, FRAMES.format(action)], routes=["cell"])
    assert (np.pi, np.get_printoptions()) == (3.141592653589793, options)
    assert "reached" not in capsys.readouterr().out
    assert "helper" not in sys.modules


def test_a_function_that_saves_only_small_arrays_saves_none_of_a_trials(promise):
    saving = "def keep(x):\n    if x.nbytes < 2**20:\n        np.save('state.npy', x)\n    return x"
    loop = "states = []\nfor t in range(8):\n    states.append(keep(np.cos(a[:256] * t)))"
    cells = [DATA, f"{saving}\nkeep(a[:2]);", f"{loop}\nhistory = np.stack(states)"]
    assert promise.kept(cells, "history", routes=["cell"])


def test_a_library_function_that_the_user_has_replaced_is_not_run(monkeypatch):
    calls = []
    monkeypatch.setattr(np, "cumsum", calls.append)
    confined("np.cumsum(1)")
    assert calls == []
    assert confined("y = np.cumprod([2, 3])")["y"].tolist() == [2, 6]


@pytest.mark.long
def test_every_name_that_is_known_to_be_pure_can_be_reached(xp):
    warnings.simplefilter("ignore")
    homes = {home: home for home in pure._MEMBERS if home != "cupyx"}
    if xp is not np:
        homes = {home: home.replace("numpy", "cupy") for home in homes if "numpy" in home}
        homes |= {f"scipy.{part}": f"cupyx.scipy.{part}" for part in ("ndimage", "special")}
    found = [
        pure.library_object(f"{module}.{name}")
        for home, module in homes.items()
        for name in pure._MEMBERS[home]
        if hasattr(importlib.import_module(module), name)
    ]
    assert len(found) > 400


@pytest.mark.long
def test_no_function_that_is_known_to_be_pure_draws_prints_or_writes(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    warnings.simplefilter("ignore")
    square, state, ran = np.arange(25.0).reshape(5, 5) % 7 + np.eye(5), np.random.get_state(), 0
    for home in (home for home in pure._MEMBERS if home not in ("cupyx", "math")):
        module = importlib.import_module(home)
        for function in (getattr(module, name, None) for name in pure._MEMBERS[home]):
            for args in ([square], [square[0]], [square, square], [square[0], square[1]], ["name"]):
                try:
                    function(*(x if type(x) is str else x.copy() for x in args))
                    ran += 1
                except Exception:
                    continue
    assert ran > 900
    assert pickle.dumps(np.random.get_state()) == pickle.dumps(state)
    assert (list(tmp_path.iterdir()), capfd.readouterr().out) == ([], "")


@pytest.mark.parametrize(
    "code",
    [
        "n = 0\nfor _ in range(10**9):\n    n += 1",
        "n = 0\nwhile True:\n    n += 1",
        "n = len([i for i in range(10**9)])",
        "n = sum(1 for _ in enumerate(range(10**9)))",
        "n = 0\nfor _ in range(0, 10**9, 2):\n    n += 1",
        "def f(k=0):\n    while k >= 0:\n        k += 1\n    return k - 1\nn = f(1)",
    ],
)
def test_each_kind_of_loop_runs_few_turns(code):
    assert confined(code)["n"] == 4


def test_a_loop_over_tiles_is_not_cut_short():
    code = "n = 0\nfor start in range(0, len(x), 2):\n    n += len(x[start : start + 2])"
    assert confined(code, x=np.ones(99))["n"] == 99


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("f = lambda n: n < 2 or f(n - 1) + f(n - 2)\nf(90)", RecursionError),
        ("sum(range(10**12))", OverflowError),
        ("r = range(10**6)\nsum(r)", OverflowError),
        ("row = [0]\nrow * 10**6", OverflowError),
        ("[0] * 10**10", OverflowError),
        ("7 ** 10**9", OverflowError),
        ("from math import factorial\nfactorial(10**8)", OverflowError),
        ("r = range(4)\n[0 for a in r for b in r for c in r for d in r]", bounds.StoppedError),
    ],
)
def test_what_cannot_be_cut_short_is_given_up(code, error):
    with pytest.raises(error):
        confined(code)


@pytest.mark.parametrize(
    "handler", ["except:", "except BaseException:", "except KeyboardInterrupt:"]
)
def test_the_code_of_a_trial_cannot_swallow_an_interrupt(handler):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        confined(f"try:\n    interrupt()\n{handler}\n    pass", interrupt=interrupt)


def test_an_interrupted_check_keeps_nothing_and_can_be_made_again(shell, monkeypatch):
    report = shell.measure(f"import numpy as np, numpy as xp\n{DATA}", "y = np.tanh(np.sin(a) * b)")
    plan, member, live = unchecked(report, "reuse"), pure.member, hot.read_meter()[0]

    def interrupt(x, **_):
        if x.size > 2**16:
            raise KeyboardInterrupt
        return np.tanh(x, **_)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(pure, "member", lambda o, n: interrupt if n == "tanh" else member(o, n))
        plan.verify()
    assert caught.value.__traceback__
    assert hot.read_meter()[0] - live < 4 * M  # one input
    assert plan.verify().ok


@pytest.mark.skipif(HAS_GPU, reason="with a GPU, limits apply to it")
def test_the_check_of_a_long_loop_that_ran_out_runs_few_turns(kernel):
    kernel.run("a = np.ones((512, 1024))\nz = a * 0\n%gpumem limit 14MiB")
    loop = "for u in range(100_000): z = z + 0.1 * (a - z) * np.tanh(a)"
    assert kernel.attempt(f"%%gpumem -o r\n{loop}").status == "error"
    kernel.run("plan = r.plan()")
    assert kernel.get("bool(plan.edits), plan.verify().ok") == (True, True)


@pytest.mark.parametrize(
    "code",
    [
        "ys = []\nfor t in range(n):\n    ys.append(np.tanh(row * t))\ny = np.stack(ys)",
        "y = np.stack([np.tanh(row * t) for t in range(3000)])",
        "y = np.stack([np.tanh(row * t) for t in times])",
        "y = np.stack([np.tanh(row * t) for t in range(1, n + 1)])",
        "y = np.mean([np.tanh(row * t) for t in range(n)], axis=0)",
    ],
)
def test_a_result_that_hangs_on_the_count_of_turns_is_checked_on_few(promise, turns_run, code):
    setup = "n, row, times = 3000, np.linspace(0, 1, 400), np.arange(3000.0)"
    assert promise.kept([setup, code], "y", routes=["cell"])
    assert 0 < len(turns_run) < 3000


def test_code_that_needs_every_turn_of_a_short_loop_gets_them(promise):
    code = "y = np.stack([np.tanh(a[:64] * t) for t in range(20)]).reshape(4, 5, -1)"
    assert promise.kept([DATA, code], "y", routes=["cell"])


def test_a_loop_that_never_converges_on_made_up_values_ends(promise):
    solve = """def solve(M):
    E, done = M.copy(), False
    while not done:
        step = (E - 0.3 * np.sin(E) - M) / (1 - 0.3 * np.cos(E))
        E, done = E - step, np.abs(step).max() < 1e-9
    return E"""
    loop = "ys = []\nfor k in range(1, 13):\n    ys.append(solve(a[:32] * k))\ny = np.stack(ys)"
    assert promise.kept([DATA, solve, loop], "y", routes=["cell"])


def test_a_check_that_runs_out_of_time_says_so(shell, monkeypatch):
    report = shell.measure(f"import numpy as np, numpy as xp\n{DATA}", "y = np.tanh(np.sin(a) * b)")
    monkeypatch.setattr(check, "_MOST_SECONDS", {"numpy": -1})
    verdict = unchecked(report, "reuse").verify()
    assert (verdict.ok, "took too long" in verdict.reason) == (False, True)


def not_run(shell, later):
    """The plan for a notebook whose last cell has not run."""
    start = "import numpy as np\nfrom scipy import linalg, ndimage, signal, stats"
    shell.restart([start, "x = np.linspace(0, 1, 2**20)\nimage = x.reshape(1024, 1024)"])
    record = mx.recording()._record
    cells = whole.of_history(record, shell.ipython.history_manager.input_hist_raw)
    return of_cells(record, [*cells, whole.Cell(Source("code cell 3", later))], Goal(2**40)).fix()


@pytest.mark.parametrize(
    ("call", "huge", "mild"),
    [
        ("ndimage.gaussian_filter(image, sigma={})", 1e7, 20),
        ("ndimage.gaussian_filter(image, 2, truncate={})", 1e8, 6),
        ("ndimage.gaussian_laplace(image, {})", 1e7, 20),
        ("ndimage.median_filter(image, size={})", 201, 5),
        ("signal.medfilt2d(image, {})", 201, 5),
        ("ndimage.zoom(image, {}, order=1)", 1e4, 2),
        ("np.histogramdd(x[: 2**16 * {0}].reshape(-1, {0}))[0]", 10, 2),
    ],
)
def test_an_argument_that_makes_a_small_trial_huge_or_slow_is_not_sized(shell, call, huge, mild):
    assert not_run(shell, f"y = {call.format(mild)}").first.graph.results["y"].size
    (gap,) = not_run(shell, f"y = {call.format(huge)}").gaps
    assert call.partition("(")[0] in gap.code


def test_numpy_cannot_take_more_than_a_trials_room(shell):
    shell.restart([])
    with private.private(session.get(), "numpy", 4 * M):
        assert np.empty(3 * M, "u1").size
        with pytest.raises(MemoryError):
            np.empty(5 * M, "u1")
    assert np.empty(5 * M, "u1").size


@pytest.mark.parametrize(
    "call",
    [
        "np.kron(image[:, :40], image[:30, :4])",
        "np.random.permutation(x)",
        "linalg.clarkson_woodruff_transform(image, 10)",
        "linalg.logm(image)",
    ],
)
def test_sizing_neither_reads_nor_writes_the_global_random_state(shell, monkeypatch, call):
    """Putting it back would rewind the stream of a thread that draws meanwhile."""
    np.random.seed(3)
    touched = []
    for name in ("get_state", "set_state", "seed"):
        monkeypatch.setattr(np.random, name, lambda *_, name=name, **__: touched.append(name))
    fix = not_run(shell, f"y = {call}")
    assert bool(fix.gaps) == call.startswith("linalg")
    assert (touched, np.random.random()) == ([], np.random.RandomState(3).random())


@pytest.mark.parametrize("code", ["k = 3\nk **= n", "k = 1\nk <<= n", "n * [0]", "(9**99) ** 99"])
def test_no_operator_works_on_huge_integers(code):
    with pytest.raises(OverflowError):
        confined(code, n=10**6)


def test_a_trial_makes_no_library_call_that_was_not_seen_to_run(shell, monkeypatch):
    fetched, called = pure.member, []
    slow = type("Slow", (), {"__call__": lambda _, *args: called.append(args)})()
    monkeypatch.setattr(pure, "member", lambda x, n: slow if n == "kron" else fetched(x, n))
    start = "import numpy as np\na, level = np.ones((256, 1024)), 0.0"
    shell.restart([start, FRAMES.format("np.kron(f, f)")])
    plan = mx.plan()
    assert any("movie" in text for text in plan.edits.values())
    assert plan.verify().ok and not called


def test_a_number_far_above_the_real_runs_is_refused():
    assert bounds.modest((2.0, 3), 256) == (2.0, 3)
    with pytest.raises(OverflowError, match="far larger"):
        bounds.modest((2.0, np.float32(1e6)), 256)


def test_an_unseen_ufunc_runs_only_if_the_table_has_it():
    special = pytest.importorskip("scipy.special")
    assert _quick(np.sin) is np.sin
    with pytest.raises(pure.ImpureError, match="may take long"):
        _quick(special.eval_legendre)
