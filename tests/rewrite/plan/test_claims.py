"""A plan says that it fits only where it knows, and each refusal has its own reason and line."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from support import HAS_GPU, M
from support.cells import unchecked
from support.whole import peak_of

import memexplorer as mx
from memexplorer.api.plan import Plan
from memexplorer.core import faults
from memexplorer.core.operands import Source
from memexplorer.rewrite.code.text import text_of
from memexplorer.rewrite.model.prices import ROUNDING
from memexplorer.rewrite.model.whole.cells import of_editor
from memexplorer.rewrite.plan import kinds, outcome
from memexplorer.rewrite.plan.goal import Goal
from memexplorer.rewrite.plan.obstacles import Obstacle, Why, located, refused
from memexplorer.rewrite.plan.whole.planner import of_cells
from memexplorer.rewrite.verify.compare import RoundingError
from memexplorer.views import claims, obstacles

pytestmark = pytest.mark.host
START = "import numpy as np\nM = 2**20\nx = np.linspace(0, 1, M)"  # 8 MiB
SUMS = [START, "a = np.cumsum(x)", "b = np.cumsum(a)", "c = np.cumsum(b)", "r = c[-1] + x[0]"]
WIDE = "y = np.abs(x[:1500, None] - x[None, :1500]).sum(axis=1)"


def said(plan):
    return " ".join(repr(plan).split())


def from_the_editor(shell, ran, editor, budget):
    """The plan for the cells in the editor, after those of `ran` have run."""
    shell.restart(ran)
    record, history = mx.recording()._record, shell.ipython.history_manager.input_hist_raw
    cells = of_editor(record, history, [(f"id{i}", text) for i, text in enumerate(editor)])
    planner = of_cells(record, cells, Goal(budget * M))
    return Plan(planner, planner.fix(), budget * M)


def latest():
    return mx.recording().reports[-1]


def test_a_gpu_notebook_that_has_not_run_has_its_real_size(shell, cp):
    editor = [
        "import cupy as cp",
        "a = cp.ones((2**14, 2**14))",
        "b = a.T.copy()\nc = b[:8192] + 1",
    ]
    plan = from_the_editor(shell, [], editor, 1024)
    edits_fit = plan._fix.edits_fit(1024 * M)
    assert (edits_fit, plan.peak_before, "GPU" in said(plan)) == (False, 5120 * M, True)
    assert from_the_editor(shell, [], editor, 8192).fits is True


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("import solver\nu = solver.run(4096)", "`solver.run(4096)` (line 2 of code cell 1)"),
        ("%run job.py", "`%run job.py` (line 1 of code cell 1)"),
        ("n = 3", "No array was found"),
    ],
)
def test_nothing_is_claimed_of_a_notebook_whose_arrays_are_unknown(shell, cell, words):
    plan = from_the_editor(shell, [], [cell], 2048)
    assert (plan.fits, words in said(plan), "0 B" in said(plan)) == (None, True, False)


SIZED = {
    "in a dataclass": [
        "import dataclasses\n@dataclasses.dataclass\nclass Settings:\n    n: int = {n}",
        "def table(s=Settings()):\n    a = np.ones((s.n, s.n))\n    return (a @ a + a).sum()\n"
        "r = float(table())",
    ],
    "for a sort": ["n = {n}", "a = np.random.rand(n, n)", "order = np.argsort(a, axis=1)"],
    "for an unknown call": [
        "import pandas as pd\nn = {n}",
        "a = pd.DataFrame(np.ones((n, n)))",
        "b = (a - a.mean()) ** 2",
    ],
}


@pytest.mark.parametrize("cells", SIZED.values(), ids=SIZED)
def test_a_small_run_says_nothing_of_a_size_raised_in_the_editor(shell, cells):
    small, large = (["import numpy as np", *(c.format(n=n) for c in cells)] for n in (500, 9000))
    assert from_the_editor(shell, small, large, 64).fits is not True
    assert from_the_editor(shell, small, small, 64).fits is True


@pytest.mark.gpu
def test_a_sort_at_a_raised_size_needs_what_it_really_does(shell):
    cells = ["import cupy as cp\nn = {}", "x = cp.random.rand(n, n)", "order = cp.argsort(x, 1)"]
    small, large = ([cell.format(n) for cell in cells] for n in (256, 4096))
    promised = from_the_editor(shell, small, large, 4096).peak_before
    shell.restart(large)
    assert promised == pytest.approx(latest().gpu.start_bytes + latest().gpu.peak_bytes, rel=0.1)


def test_a_size_raised_in_a_dataclass_is_known(shell):
    cells = ["import numpy as np", *SIZED["in a dataclass"]]
    small, large = ([cell.format(n=n) for cell in cells] for n in (128, 1024))
    assert from_the_editor(shell, small, large, 64).peak_before == pytest.approx(16 * M, rel=0.02)


def test_a_raised_size_that_can_be_followed_is_known(shell):
    cells = ["import numpy as np", "n = 500", "a = np.ones((n, n))", "b = a + 1\nr = b.max()"]
    plan = from_the_editor(shell, cells, [cells[0], "n = 1024", *cells[2:]], 64)
    assert (plan.fits, plan.peak_before) == (True, pytest.approx(16 * M, rel=0.02))


@pytest.mark.parametrize(
    ("later", "fits"),
    [
        ("import matplotlib.pyplot as plt\nplt.imshow(x.reshape(1024, -1))", None),
        ("import matplotlib.pyplot as plt\nplt.plot(x)", None),
        ("y = np.load('data.npy')", None),
        ("r = []\nwhile x[len(r)] < 1e-4:\n    r.append(x * 2)", None),
        ("class Table:\n    w = np.ones((9000, 9000))", False),
        ("class Table(dict):\n    w = np.ones((9000, 9000))", None),
        ("try:\n    f = open('cache')\nexcept OSError:\n    y = np.ones(99 * M)", None),
        ("import operator\ny = operator.mul(x[:4000, None], x[:4000])", None),
        ("class Table:\n    n = 9000\n    def make(self): return np.ones(self.n)", True),
        ("try:\n    y = x * 2\nexcept ValueError:\n    print('no')\nnp.save('y', y)", True),
        ("import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.title('start')", True),
        ("import time\nt = time.time()\nprint(f'{x.max():.2f}', time.time() - t)", True),
        ("y = np.sort(x)[::2] + 1", True),
    ],
)
def test_code_that_has_not_run_leaves_a_doubt_only_if_it_may_be_large(shell, later, fits):
    plan = from_the_editor(shell, [START], [START, later], 256)
    assert (plan.fits, "of code cell 2)" in said(plan)) == (fits, fits is None)


def test_a_refusal_that_a_cell_caught_does_not_decide_which_memory_is_planned(shell, cp):
    shell.run("%load_ext memexplorer")
    shell.run("import cupy as cp\ntry:\n    cp.empty(2**45)\nexcept MemoryError:\n    pass")
    shell.run("import numpy as np\nkept = np.ones(2**22)")
    plan = mx.plan(16 * M)
    assert (plan.fits, plan.peak_before) == (False, pytest.approx(32 * M, rel=0.02))


def test_work_on_another_stream_that_has_not_run_leaves_a_doubt(shell, cp):
    ran = ["import cupy as cp\nx = cp.zeros(2**20)"]
    plan = from_the_editor(shell, ran, [*ran, "with cp.cuda.Stream():\n    y = x + 1"], 64)
    assert (plan.fits, "cp.cuda.Stream()" in said(plan)) == (None, True)
    assert from_the_editor(shell, ran, [*ran, "y = x + 1"], 64).fits is True


@pytest.mark.parametrize(("is_default", "fits"), [(True, True), (False, None)])
def test_only_a_stream_with_its_own_cache_leaves_a_doubt(shell, cp, is_default, fits):
    """Two arrays of 8 MiB fit in 20, unless another cache may keep a third block."""
    shell.run("%load_ext memexplorer")
    shell.run("import cupy as cp\nx = cp.zeros(2**20)")
    with cp.cuda.Stream.null if is_default else cp.cuda.Stream():
        shell.run("y = x + 1")
    shell.run("results = [x, y]")
    plan = mx.plan(20 * M)
    assert plan._fix.edits_fit(20 * M) is fits
    spills = HAS_GPU and fits is None  # without a card, the stand-in has no virtual memory
    assert (plan.fits, "with spilling" in said(plan)) == (spills or fits, spills)


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("k = 1\ny = np.lexsort([x, x, x])[-1] + np.lexsort([x, x])[0]", "np.lexsort([x, x"),
        ("k = 1\ny = eval('(x * 2 + x * 3).sum()')", "eval("),
        ("k = 1\ny = list(map(lambda v: (x * v + x * 2).sum(), [1]))", "x * "),
        (
            "match 1:\n    case 1: y = (np.ones(3 * M) + np.ones(3 * M)).sum() + x[0]",
            "np.ones(3 * M)",
        ),
    ],
)
def test_a_refusal_names_the_construct_and_its_line(shell, cell, words):
    count = shell.restart([START, f"%%gpumem --quiet\n{cell}"])[-1]
    for plan in (latest().plan(), mx.plan(9 * M)):
        assert not plan.edits
        assert words in said(plan) and f"line 3 of In[{count}]" in said(plan)
        assert "all needed at once" not in said(plan)


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        (
            "class Table:\n    if M: w = np.ones(4 * M)",
            "`np.ones(4 * M)` makes arrays that stay (32 MiB)",
        ),
        (
            "def g(): yield from (x * i for i in range(6))\nr = [*g()]\ns = r[1].sum()",
            "`[*g()]` may keep `r`",
        ),
    ],
)
def test_a_refusal_names_the_earlier_line_whose_arrays_stay(shell, cell, words):
    counts = shell.restart([START, cell, "top = np.ones(5 * M).max()"])
    assert f"on line 2 of In[{counts[1]}], {words}" in said(mx.plan(64 * M))


def test_a_pass_that_crashes_is_a_warning_and_the_others_go_on(shell, monkeypatch):
    def crashing(site):
        raise KeyError("ours")

    shell.restart([START, WIDE])
    monkeypatch.setattr(faults, "_reported", set())
    monkeypatch.setitem(kinds.PASSES, "layout", crashing)
    with pytest.warns(faults.InternalWarning, match=r"trying a rewrite \(layout\).*KeyError"):
        assert latest().plan().edits
    shell.restart([START, WIDE])
    for kind in kinds.PASSES:
        monkeypatch.setitem(kinds.PASSES, kind, crashing)
    with pytest.warns(faults.InternalWarning):
        assert "memexplorer failed while trying a rewrite" in said(latest().plan())


def test_a_peak_in_an_imported_file_is_blamed_on_that_file(shell, tmp_path, monkeypatch):
    code = (
        "import numpy as np\n\ndef work(x):\n    return (np.exp(x) + np.sin(x) * np.cos(x)).sum()"
    )
    (tmp_path / "imported_work.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    shell.restart([START, "import imported_work", "a = x + 1", "r = imported_work.work(x) + a[0]"])
    plan = mx.plan(20 * M, kinds=["delete"])
    assert (plan.fits, "line 4 of imported_work.py" in said(plan)) == (False, True)


def test_a_scratch_cell_that_keeps_arrays_is_named(shell):
    assert from_the_editor(shell, SUMS, SUMS, 29).fits is True
    plan = from_the_editor(shell, SUMS, [*SUMS, "plot(a, b"], 29)
    assert plan.fits is False
    assert "line 1 of code cell 6, code that is not Python mentions `a` and `b`" in said(plan)


@pytest.mark.parametrize(
    "cell",
    [
        "y = np.exp(x * 2 + 1).sum()",
        "y = np.where(x > 0.9, x, 0)[x > 0.9] * 2",
        "import pandas as pd\ny = pd.Series(x).rolling(3).mean().sum()",
        "r = []\nfor i in range(40):\n    if i % 10 == 0:\n        r.append(x * i)",
    ],
)
def test_the_peak_before_is_the_recorded_one(shell, cell):
    shell.restart([START, cell])
    assert mx.plan(4 * M).peak_before == pytest.approx(peak_of(np), rel=0.005)


def test_the_same_notebook_gets_the_same_plan(shell):
    shell.restart([*SUMS, WIDE])
    first, second = mx.plan(), mx.plan()
    assert first.edits and (first.edits, first.peak_after) == (second.edits, second.peak_after)


def test_a_plan_that_timing_decided_says_so(shell, monkeypatch):
    shell.restart([START, WIDE])
    assert "Timing" not in said(mx.plan())
    monkeypatch.setattr(outcome, "_time_ratio", lambda state, _: 9e3 if state.change.tile else 1)
    assert "Timing decided this plan" in said(mx.plan())


def test_a_loop_of_calls_that_are_all_unknown_gets_a_reason(shell):
    matrix = "from scipy import sparse\nfrom scipy.sparse.linalg import splu\nn = 2**18\n"
    matrix += "A = sparse.diags([1.0, 4.0, 1.0], [-1, 0, 1], (n, n), 'csc')\nb = x[:n]"
    loop = "for i in range(6):\n    u = splu(A).solve(b)"
    count = shell.restart([START, matrix, loop])[-1]
    plan = latest().plan(M)
    assert (plan.fits, plan.choices) == (False, [])
    assert f"line 2 of In[{count}], `splu(A).solve(b)` sets the peak" in said(plan)
    shell.run(f"%gpumem fix {count}")


@pytest.mark.standin
def test_two_devices_have_a_peak_each(shell, cp):
    cells = ["import cupy as cp", "a = cp.zeros(3 * 2**20)"]
    shell.restart([*cells, "with cp.cuda.Device(1):\n    b = cp.zeros(2 * 2**20)"])
    plan = mx.plan(32 * M)
    assert (plan.peak_before, plan.fits, plan.edits) == (24 * M, True, {})
    assert "GPU 1 peaked at 16" in said(plan)
    assert mx.plan(12 * M).fits is False


@pytest.mark.parametrize("route", ["cell", "whole"])
def test_a_change_whose_trial_is_not_exact_comes_back_as_a_choice(shell, monkeypatch, route):
    def inexact(session, change, *rest):
        if change.must_be_exact:
            raise RoundingError("its rounding differs")
        return check(session, change, *rest)

    def plan():
        data = "p, w = x[:64_000].reshape(-1, 16), x[:16_000].reshape(16, -1)"
        shell.restart([START, data, "best = (p @ w).argmax(axis=1)"])
        return latest().plan() if route == "cell" else mx.plan(16 * M)

    check = outcome.check
    assert [step.kind for step in plan().steps] == ["tile"]
    monkeypatch.setattr(outcome, "check", inexact)
    refused = plan()
    (choice,) = (step for step in refused.choices if step.prices == (ROUNDING,))
    assert (choice.kind, choice.saved_bytes > 20 * M, refused.steps) == ("tile", True, [])
    assert (choice.cell, choice.line) == (latest().cell, 1)
    assert "left out, because its rounding" in said(refused) and "a price" not in said(refused)
    taken = refused.taking(choice)
    if route == "cell":  # a trial that was allowed to round is no proof for another plan
        assert latest().plan(16 * M).steps == []
    assert "but for rounding" in said(taken.verify())
    assert taken.verify().ok
    assert taken.peak_after == pytest.approx(refused.peak_after - choice.saved_bytes, rel=0.01)


EYES = "L = np.linalg.cholesky(K + {} * np.eye(700))\nf{} = L.sum()"
REASONS = {
    "a use at the peak, and a tie": (
        ["K = np.eye(700)", EYES.format(1, 1), EYES.format(2, 2), "print(f1, f2)"],
        r"holds `K` until (this line|line 1 of In\[\d+\]), and is as high on line 1 of In",
        "no step deletes|`f1 = |work\\)",
    ),
    "a small store": (
        [
            "S = np.zeros((51, 20_000))",
            "for t in range(1, 51):\n    z = np.full(20_000, 0.5)\n    S[t] = S[t - 1] * z",
            "k = 1\nC = S[-1].sum()",
        ],
        r"holds `S` until line 2 of In",
        "whole operand",
    ),
    "a near miss": (
        [
            "im = np.random.rand(700, 700)",
            "sx = np.sin(im)\nsy = np.cos(im)\nsob = np.hypot(sx, sy)",
            "m = im.sum() + sob[0, 0]",
        ],
        r"holds `im` until line 1 of In\[\d+\] and `sob` until",
        "all needed at once",
    ),
}


@pytest.mark.parametrize(("cells", "wanted", "unwanted"), REASONS.values(), ids=REASONS)
def test_a_refusal_says_what_the_peak_holds_and_until_when(shell, cells, wanted, unwanted):
    shell.restart(["import numpy as np", *cells])
    words = said(mx.plan(int(7.4 * M)))
    assert re.search(wanted, words) and not re.search(unwanted, words), words


def test_a_reason_quotes_the_users_code_and_names_a_line_once():
    text = text_of(
        Source("In[2]", "k = 1\ny = solve(a + b)", 2), "k = 1\nwork = a + b\ny = solve(work)"
    )
    visit = SimpleNamespace(text=text, statement=text.tree.body[2], line=3)
    words = ["`work` is read later", "`solve(work)` is not understood", "`a` stays"]
    fix = SimpleNamespace(obstacles=located(refused(visit, each) for each in words))
    assert claims._why(fix) == "on line 2 of In[2], `y = solve(a + b)` is not understood; `a` stays"


def test_every_kind_of_obstacle_has_words():
    facts = {Why.REFUSED: ("", " is ", ""), Why.UNFOLLOWED: (0, None)}
    each = [Obstacle(why, ("a", "b"), facts.get(why, (1, 2))) for why in Why]
    assert len({obstacles.told([obstacle]) for obstacle in each}) == len(Why)


def test_the_peak_after_has_the_small_arrays_that_the_code_does_not_show(shell):
    cells = ["class Table:\n    w = np.ones(9000)", "a = np.ones(M)\ns = a.sum()", "b = np.ones(M)"]
    shell.restart(["import numpy as np\nM = 2**20", *cells])
    assert mx.plan(9 * M).peak_after == pytest.approx(8 * M + 72_000, abs=1000)
    assert "NumPy's buffers may need" in said(mx.plan(8 * M + 80_000))


def test_the_last_cell_keeps_its_names_except_in_a_loop(shell):
    loop = "for t in range(3):\n    h = np.sort(x + t)\n    s = h[5]\n    g = np.sort(x - t)"
    shell.restart([START, f"{loop}\n    u = g[5]"])
    assert mx.plan(25 * M).removes == ["g", "h"]


def test_a_lambda_may_be_called_from_a_longer_cell(shell):
    caller = "def apply(f):\n" + "    # a note\n" * 5 + "    return f(3)"
    cells = [caller, "import queue\nq = queue.Queue()", "apply(lambda n: q.put(n))"]
    shell.restart([START, *cells, "a = x.cumsum()", "b = a.cumsum()", "c = b.cumsum()"])
    assert "delete" in [step.kind for step in mx.plan().steps]


def test_picking_numbers_in_tiles_is_not_taken_to_round_them(shell):
    data = "p = x.reshape(1024, -1) + 1\nq, keep = p * p, p[0] > 1.0001"
    shell.restart([START, data, "y = (p[:, keep] / q[:, keep]).sum(axis=1)"])
    changes = unchecked(latest(), "tile")._fix.changes
    assert [change.must_be_exact for change in changes] == [""]
