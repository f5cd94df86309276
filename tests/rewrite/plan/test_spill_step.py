"""A notebook's plan turns spilling on for what its edits cannot reach, where that helps."""

import re
import subprocess
import sys
import textwrap

import nbformat
import pytest
from support import HAS_GPU, M, libraries
from support.editor import boxes, words
from support.kernel import ENVIRONMENT
from support.whole import peak_of, with_limit

import memexplorer as mx
from memexplorer.rewrite.plan.whole import spilling
from memexplorer.sources.spill import switch

pytestmark = [pytest.mark.cupy, pytest.mark.usefixtures("card")]
LINE = "import memexplorer; memexplorer.set_spill(True)  # what does not fit goes to the host"
START = "import cupy as cp\nM = 2**20"
# The three arrays of 16 MiB have to exist at once, and `spare` need not.
MAKING = "spare = cp.zeros(2 * M)\nspare.fill(1)"
THREE = "a = cp.zeros(2 * M)\nb = cp.zeros(2 * M)\nc = cp.zeros(2 * M)"
USING = "for x in (a, b, c):\n    x.fill(2)\ncount = len(a) + len(b) + len(c)"
CELLS = [START, MAKING, THREE, USING]
SET = "cp.cuda.set_allocator(pool.malloc)"


@pytest.fixture
def planned(shell):
    """Runs cells and plans them. The plan's `cells` are the edited ones."""

    def run(cells, budget=32):
        counts = shell.restart(cells)
        plan = mx.plan(budget and budget * M)
        plan.cells = [plan.edits.get(n, cell) for n, cell in zip(counts, cells, strict=True)]
        assert not plan._planner.scope.faults
        return plan

    return run


def kinds(plan):
    return [step.kind for step in plan.steps]


def said(plan):
    return " ".join(repr(plan).split())


def spilled():
    return max(report.gpu.spilled_bytes or 0 for report in mx.recording().reports)


def unrun(editor, ran, later):
    editor.open(*ran)
    editor.cells.append({"id": "later", "source": later})
    return " ".join(words(editor.plan("32MiB")).split())


def test_edits_come_first_and_spilling_covers_the_rest(planned, shell, cp):
    plan = planned(CELLS)
    assert (plan.fits, kinds(plan), plan.verify().ok) == (True, ["delete", "spill"], True)
    assert (plan.peak_before, plan.peak_after, plan.steps[-1].saved_bytes) == (
        64 * M,
        48 * M,
        16 * M,
    )
    assert plan.cells == [START, f"{LINE}\n{MAKING}\ndel spare", THREE, USING]
    assert "It fits in 32 MiB with spilling. The edits alone reach 48 MiB, so 16 MiB" in said(plan)
    assert "which adds under 0.1 s (a rough estimate)" in said(plan)
    with_limit(shell, plan.cells, 32 * M)
    assert (shell.names["count"], peak_of(cp), spilled() >= 16 * M) == (6 * M, 48 * M, True)
    assert not HAS_GPU or all(float(shell.names[name].min()) == 2 for name in "abc")
    with pytest.raises(MemoryError):
        with_limit(shell, [cell.replace(LINE, "") for cell in plan.cells], 32 * M)


def test_it_may_be_the_only_step(planned):
    plan = planned([START, THREE, USING])
    assert (plan.fits, kinds(plan), plan.verify().ok) == (True, ["spill"], True)
    assert "It needs 48 MiB and no edit lowers that, so 16 MiB goes to the host." in said(plan)


def test_the_example_in_the_docstring(planned):
    pair = re.search(r"Before:\n(.*?)\n\nAfter:\n(.*?)\n\n", spilling.__doc__, re.S).groups()
    before, after = (textwrap.dedent(code).replace("2**30", "2**23") for code in pair)
    assert planned([before]).cells == [after]


@pytest.mark.parametrize(("budget", "steps"), [(None, ["delete"]), (56, ["delete"]), (128, [])])
def test_there_is_none_without_a_budget_or_where_the_edits_fit(planned, budget, steps):
    plan = planned(CELLS, budget)
    assert (plan.fits, kinds(plan), "pill" in said(plan) + plan.before) == (True, steps, False)


@pytest.mark.host
def test_there_is_none_for_the_hosts_memory(planned):
    plan = planned([START.replace("cupy", "numpy"), THREE, USING])
    assert (plan.fits, plan.steps, "pill" in said(plan)) == (False, [], False)


@pytest.mark.parametrize(
    ("above", "line"),
    [
        ("import memexplorer as gm", "gm.set_spill(True)  # what does not fit goes to the host"),
        ("%load_ext memexplorer", "%gpumem spill on"),
        ("import os\nprint(os.getcwd())\nos.environ['SPILL_STEP'] = '1'", LINE),
        ("import os\nos.cpu_count()\n!echo pip install cupy", LINE),
        ("import multiprocessing as mp\nmp.Process(target=print)", LINE),
        ("%gpumem spill off", LINE),
    ],
    ids=["alias", "magic", "environment", "install", "fork", "off before"],
)
def test_the_line_follows_the_settings(planned, shell, monkeypatch, above, line):
    monkeypatch.setenv("SPILL_STEP", "")
    plan = planned([f"{START}\n{above}\n# The data.\n{THREE}", USING])
    assert (plan.fits, plan.cells[0]) == (True, f"{START}\n{above}\n{line}\n# The data.\n{THREE}")
    limiting = plan.cells[0].replace("# The data.", "%gpumem limit 32MiB")
    with_limit(shell, [limiting, USING], None)
    assert spilled() >= 16 * M


@pytest.mark.parametrize(
    "cells",
    [
        [f"{START}\npool = cp.cuda.MemoryPool()\n{SET}", THREE],
        [f"{START}\npool = cp.get_default_memory_pool()\n{SET}", THREE],
        [START, "k = cp.zeros(M)", f"pool = cp.cuda.MemoryPool()\n{SET}", THREE, "len(k)"],
        [START, f"def use():\n    pool = cp.cuda.MemoryPool()\n    {SET}\nuse()", THREE],
    ],
    ids=["own", "default", "late", "function"],
)
def test_a_plain_pool_may_be_set_at_any_time(planned, shell, cells):
    plan = planned([*cells, USING])
    assert (plan.fits, kinds(plan)[-1]) == (True, "spill")
    with_limit(shell, [c.replace(THREE, f"%gpumem limit 32MiB\n{THREE}") for c in plan.cells], None)
    assert spilled() >= 16 * M
    assert planned(plan.cells).edits == {}


@pytest.mark.parametrize(
    "cells",
    [
        ["%%bash\ntrue", START, THREE, USING],
        [
            START,
            "%%timeit -n1 -r1\ncp.zeros(8 * M)",
            "import os\nos.environ.get('A')",
            THREE,
            USING,
        ],
        [f"{START}\nmemexplorer = mx = 1", THREE, f"{USING}\nassert memexplorer == mx == 1"],
        ["import memexplorer as gm", "%reset -f\n%env SPILL_STEP=1", START, THREE, USING],
        [START, THREE, f"{USING}\n%gpumem spill off"],
    ],
    ids=["bash first", "timeit above a setting", "name is taken", "reset", "off at the end"],
)
def test_the_edited_notebook_runs_within_the_limit(planned, shell, monkeypatch, cells):
    monkeypatch.setenv("SPILL_STEP", "")
    plan = planned(cells)
    assert (plan.fits, kinds(plan)) == (True, ["spill"])
    with_limit(shell, plan.cells, 32 * M)
    assert shell.names["count"] == 6 * M


@pytest.mark.parametrize("cell", ["{}", "{}\nM += 0"])
def test_a_comment_does_not_hide_that_it_is_turned_off(planned, cell):
    off = cell.format("%gpumem spill off  # for the timing")
    assert "turns it off" in said(planned([START, "k = cp.zeros(M)", off, THREE, USING, "len(k)"]))


@pytest.mark.parametrize(("form", "fits"), [("{0}\n{1}", False), ("{1}\n{0}", True)])
def test_cuda_is_not_started_ahead_of_a_fork(planned, form, fits):
    body = textwrap.indent(form.format("mp.Process(target=print)", f"{THREE}\n{USING}"), "    ")
    plan = planned([f"{START}\nimport multiprocessing as mp", f"def main():\n{body}\nmain()"])
    assert (plan.fits, "spill" in kinds(plan)) == (fits, fits)


def test_the_line_stands_above_a_module_that_allocates(planned, tmp_path, monkeypatch):
    (tmp_path / "spill_tables.py").write_text("import cupy\ntable = cupy.zeros(2**22)")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        plan = planned([f"{START}\nimport spill_tables", THREE, USING])
    finally:
        del sys.modules["spill_tables"].table, sys.modules["spill_tables"]
    assert plan.cells[0] == f"{START}\n{LINE}\nimport spill_tables"


def test_the_line_goes_above_a_cell_that_is_not_python(planned):
    plan = planned([START, "%%timeit -n1 -r1\ncp.zeros(8 * M)", THREE, USING])
    assert plan.cells[0] == f"import cupy as cp\n{LINE}\nM = 2**20"


@pytest.mark.parametrize(
    "line", [LINE, "%gpumem spill", "from memexplorer import set_spill\nset_spill(on=True)"]
)
def test_a_notebook_that_spills_is_covered(planned, line):
    plan = planned([f"{START}\n{line}", *CELLS[1:]])
    assert (plan.fits, kinds(plan), plan.cells[0]) == (True, ["delete"], f"{START}\n{line}")
    assert "with the spilling that it turns on" in said(plan)


@pytest.mark.parametrize(
    "cells", [[START, THREE, LINE], [f"{START}\nif M < 0:\n    {LINE}", THREE]]
)
def test_spilling_that_is_late_or_in_a_branch_does_not_count(planned, cells):
    plan = planned([*cells, USING])
    assert (plan.fits, plan.cells[1]) == (True, f"{LINE}\n{THREE}")


def test_the_edited_notebook_needs_nothing_more(planned, editor):
    cells = planned(CELLS).cells
    again = planned(cells)
    assert (again.fits, again.edits, again.peak_after) == (True, {}, 48 * M)
    editor.open("M = 1")
    editor.cells = [{"id": str(n), "source": cell} for n, cell in enumerate(cells)]
    text = words(editor.plan("32MiB"))
    assert "It fits in 32 MiB with the spilling that it turns on." in text
    assert "could not be sized" not in text


@pytest.mark.parametrize(
    ("cells", "why"),
    [
        ([START, "cp.cuda.set_allocator(None)", THREE, USING], "plain CuPy pool"),
        (
            [START, THREE, f"def use(pool):\n    {SET}", "pool = cp.cuda.MemoryPool()", USING],
            "plain CuPy",
        ),
        (
            [START, "def use():\n    return cp.cuda.using_allocator(None)", THREE, USING],
            "plain CuPy",
        ),
        ([START, THREE, "send = cp.cuda.runtime.ipcGetMemHandle", USING], "CUDA IPC and NCCL"),
        ([START, "def join():\n    from cupy.cuda import nccl", THREE, USING], "CUDA IPC and NCCL"),
        ([START, LINE, THREE, "memexplorer.set_spill(False)", USING], "turns it off"),
        ([START, THREE, f"%gpumem spill off\n{USING}"], "turns it off"),
        ([START, THREE, "%gpumem spill off", USING], "turns it off"),
        (["import cupy as cp, os; M = 2**20; os.environ.get('A'); a = cp.zeros(6 * M)"], "no line"),
    ],
    ids=["no pool", "argument", "local", "ipc", "nccl", "off", "magic", "own cell", "one line"],
)
def test_where_spilling_would_not_work_the_plan_does_not_fit(planned, cells, why):
    plan = planned(cells)
    assert (plan.fits, "spill" in kinds(plan), "spill" in plan.before) == (False, False, False)
    assert re.search(f"Spilling is left out, since [^.]*{why}", said(plan))


@pytest.mark.parametrize("form", ["if M:\n{}", "def main():\n{}\nmain()"])
def test_no_line_goes_above_a_setting_of_the_environment(planned, monkeypatch, form):
    monkeypatch.setenv("SPILL_STEP", "")
    body = textwrap.indent(f"os.environ['SPILL_STEP'] = '1'\n{THREE}\n{USING}", "    ")
    plan = planned([f"{START}\nimport os", form.format(body)])
    assert (plan.fits, "no line fits between" in said(plan)) == (False, True)


def test_a_pool_that_has_not_been_set_yet_has_to_be_plain(editor):
    own = "cp.cuda.set_allocator(cp.cuda.MemoryPool(cp.cuda.malloc_async).malloc)"
    assert "it needs a plain CuPy pool" in unrun(editor, [START], f"{own}\n{THREE}\n{USING}")


def test_a_short_host_is_named(planned, monkeypatch):
    monkeypatch.setattr(switch, "host_room", lambda: 8 * M)
    plan = planned(CELLS)
    assert (plan.fits, kinds(plan)) == (False, ["delete"])
    assert "Spilling is left out, since the host has room for only 8 MiB." in said(plan)


@libraries.needs("torch")
@pytest.mark.parametrize(
    ("tensor", "is_first", "fits", "has_step"),
    [(40, True, False, False), (2, True, True, True), (2, False, None, True)],
    ids=["no room", "before", "once the card is full"],
)
@pytest.mark.long
def test_only_cupys_memory_is_spilled(tensor, is_first, fits, has_step):
    making = f"import torch\nt = torch.empty({tensor} * M, dtype=torch.uint8, device='cuda')"
    with libraries.user() as user:
        kernel = user.kernel
        kernel.run("h = get_ipython().history_manager.input_hist_raw; h[:] = [''] * len(h); del h")
        for cell in (START, *([making, THREE] if is_first else [THREE, making]), USING):
            kernel.run(cell)
        found = kernel.get("[(p.fits, 'set_spill' in p.diff) for p in [mx.plan(32 * M)]][0]")
    assert found == (fits, has_step)


def test_code_that_is_not_sized_fits_as_far_as_the_host_goes(editor, monkeypatch):
    monkeypatch.setattr(switch, "host_room", lambda: 4096 * M)
    text = unrun(editor, [START, MAKING], "y = cp.load('data.npy')")
    assert "It fits in 32 MiB with spilling, as long as the host's room of 4 GiB is enough." in text
    assert "`cp.load('data.npy')`" in text


def test_after_a_failure_an_unknown_call_leaves_the_answer_open(shell):
    later = f"{THREE}\nimport operator\nd = operator.neg(a)\n{USING}"
    with pytest.raises(MemoryError):
        with_limit(shell, [START, later], 32 * M)
    plan = mx.plan(32 * M)
    assert (plan.fits, kinds(plan)[-1]) == (None, "spill")


def test_code_of_another_library_that_is_not_sized_gets_no_step(editor):
    text = unrun(editor, [START, MAKING], "import torch\nt = torch.load('weights.pt')")
    assert ("It may fit in 32 MiB." in text, "set_spill" in text) == (True, False)


def test_a_doubt_about_the_pool_is_covered(planned, shell):
    cells = [START, "x = cp.zeros(M)", "with cp.cuda.Stream():\n    y = cp.zeros(M)\nx.fill(1)"]
    plan = planned(cells, 20)
    assert (plan.fits, kinds(plan), plan.steps[0].saved_bytes) == (True, ["spill"], 0)
    with_limit(shell, plan.cells, 20 * M)
    assert len(shell.names["y"]) == M


def test_a_choice_is_still_offered(planned):
    plan = planned([START, THREE, "a += b\nb += c\nc += a"])
    assert (plan.fits, kinds(plan)[-1], len(plan.choices)) == (True, "spill", 1)
    single = plan.taking(*plan.choices)
    assert (single.fits, "spill" in kinds(single)) == (True, False)


def test_a_run_that_spilled_gives_the_same_edits_and_its_own_cost(planned, shell):
    cells = [*CELLS[:3], "d = (a + 1) * (b + 2) + c * 3", f"{USING}\nd.fill(1)"]
    free = planned(cells)
    counts = shell.restart(["%gpumem limit 32MiB\n%gpumem spill on", *cells])[1:]
    plan = mx.plan(32 * M)
    assert spilled() >= 32 * M
    assert [plan.edits.get(n, cell) for n, cell in zip(counts, cells, strict=True)] == free.cells
    assert (plan.peak_before, plan.peak_after) == (free.peak_before, free.peak_after)
    assert "going by the run that spilled" in plan.steps[-1].message


def test_every_turn_of_a_loop_costs_time(planned):
    loop = "for i in range({}):\n    a += b\n    b += c\n    c += a"
    few, many = (planned([START, THREE, loop.format(n)])._fix.spill.seconds for n in (1, 100))
    assert (few, many) == pytest.approx((0.011, 0.34), rel=0.3)


def test_the_same_kernel_spills_too(shell):
    with pytest.raises(MemoryError):
        shell.restart([START, "%gpumem limit 32MiB", f"{THREE}\n{USING}"])
    plan = mx.plan(32 * M)
    shell.run(plan.before)
    assert (plan.fits, switch.is_on()) == (True, True)
    for text in plan.edits.values():
        shell.run(text)
    assert shell.names["count"] == 6 * M


def test_the_step_can_be_unticked(editor):
    editor.open(*CELLS)
    page = editor.send(boxes(editor.plan("32MiB"))[1][0])
    assert [is_on for _, is_on in boxes(page)][:2] == [True, False]
    assert ("with spilling" in words(page), "16 MiB over" in words(page)) == (False, True)
    again = editor.send(boxes(page)[1][0])
    assert "It fits in 32 MiB with spilling" in words(again)
    editor.click(editor.send(boxes(again)[1][0]), "Apply")
    assert editor.texts == [START, f"{MAKING}\ndel spare", THREE, USING]


@pytest.mark.parametrize("start", [START, f"%load_ext memexplorer\n{START}"], ids=["call", "magic"])
def test_apply_compare_and_undo(editor, start):
    cells = [start, THREE, USING]
    editor.open(*cells)
    done = editor.click(editor.plan("32MiB"), "Apply")
    assert ("spill" in editor.texts[1], "%gpumem spill on" in words(done)) == (True, True)
    editor.restart()
    editor.type("%gpumem limit 32MiB")
    assert "Same results" in editor.run_all()
    assert spilled() >= 16 * M
    editor.click(done, "Undo all")
    assert editor.texts == cells


def test_a_cell_with_only_the_magic_counts_in_the_editor(editor):
    editor.open(START, "%gpumem spill on", THREE, USING)
    assert "with the spilling that it turns on" in words(editor.plan("32MiB"))
    editor.cells.insert(3, {"id": "off", "source": "%gpumem spill off"})
    assert "the notebook turns it off" in words(editor.plan("32MiB"))


@pytest.mark.parametrize("start", [START, f"%load_ext memexplorer\n{START}"], ids=["call", "magic"])
def test_a_saved_plan_spills(planned, shell, tmp_path, start):
    plan = planned([start, THREE, USING])
    for name in ("fit.ipynb", "fit.py"):
        plan.save(tmp_path / name)
    assert [cell.source for cell in nbformat.read(tmp_path / "fit.ipynb", 4).cells] == plan.cells
    with_limit(shell, ["pass", (tmp_path / "fit.py").read_text()], 32 * M)
    assert spilled() >= 16 * M


def test_a_script_gets_the_line_in_its_patch(tmp_path):
    (tmp_path / "job.py").write_text('"""A job."""\n' + "\n".join([START, THREE, USING, ""]))
    prelude = "" if HAS_GPU else "from support import *; from support import standin_card as c; "
    prelude += "" if HAS_GPU else "import_cupy(); c.install(); "
    main = f"{prelude}import sys; from memexplorer.cli import main; sys.exit(main())"

    def run(*arguments):
        command = [sys.executable, "-c", main, "run", *arguments, "job.py"]
        return subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True)

    done = run("--limit", "32MiB", "--plan", "32MiB")
    assert (done.returncode, f"+{LINE}\n".encode() in done.stdout) == (0, True), done.stderr
    subprocess.run(["git", "apply"], input=done.stdout, cwd=tmp_path, check=True)
    again = run("--limit", "32MiB", "--plan", "32MiB")
    assert (again.returncode, b"It fits" in again.stderr) == (0, True)
    assert again.stdout.startswith(b"This patch changes nothing.")
