"""Plans for a whole notebook: each kind of step, and which cells count."""

import importlib
import re
import subprocess
import sys
import textwrap

import nbformat
import numpy as np
import pytest
from support import HAS_GPU, M
from support.cells import assert_same
from support.kernel import ENVIRONMENT
from support.whole import outcome, peak_of, with_limit

import memexplorer as mx
from memexplorer.core.record import Record
from memexplorer.rewrite.model.whole import cells as whole

pytestmark = pytest.mark.host
START = "M = 2**20\nx = xp.arange(M) / M"  # 8 MiB
SUMS = ["a = xp.cumsum(x)", "b = xp.cumsum(a)", "c = xp.cumsum(b)", "r = float(c[-1] + x[0])"]


@pytest.fixture
def fitted(shell):
    """Plans some cells, and sees that the edited ones give the same, with the promised peak."""

    def run(cells, budget, xp=np):
        cells = [f"import {xp.__name__} as xp", START, *cells]
        counts = shell.restart(cells)
        before, plan = peak_of(xp), mx.plan(budget and budget * M)
        assert plan.verify().ok, plan
        new = [plan.edits.get(count, cell) for count, cell in zip(counts, cells, strict=True)]
        if xp is np or HAS_GPU:
            (old_names, old_texts), (new_names, new_texts) = outcome(cells, xp), outcome(new, xp)
            assert old_texts == new_texts
            assert_same(old_names, new_names, plan.removes, may_add=True)
            assert old_names.keys() - new_names.keys() == set(plan.removes)
            del old_names, new_names
        with_limit(shell, new, budget * M if budget and plan.fits else None)
        assert plan.peak_before == pytest.approx(before, rel=0.02)
        assert plan.peak_after == pytest.approx(peak_of(xp), rel=0.1)
        assert not plan._planner.scope.faults, plan._planner.scope.faults[0]
        plan.cells = new[2:]
        return plan

    return run


def kinds(plan):
    return [step.kind for step in plan.steps]


def test_a_tenth_less_takes_one_del(fitted):
    plan = fitted(SUMS, 29)
    assert plan.cells == [SUMS[0], f"{SUMS[1]}\ndel a", *SUMS[2:]]
    assert [(s.kind, s.line, s.saved_bytes) for s in plan.steps] == [("delete", 1, 8 * M)]
    assert (plan.fits, plan.removes, plan.peak_after // M) == (True, ["a"], 24)


def test_what_fits_is_left_alone(shell):
    shell.restart(["import numpy as xp", START, *SUMS])
    plan = mx.plan("1 gb")
    assert (plan.edits, plan.fits, plan.before) == ({}, True, "")
    assert "already fits" in repr(plan)


def test_the_unused_is_left_out_but_a_draw_is_not(fitted):
    cells = [
        "xp.random.seed(1)\nspare = x + 1\nnoise = xp.random.rand(M)",
        "r = (x * xp.random.rand()).max()",
    ]
    plan = fitted(cells, 17)
    assert plan.cells[0].split("\n")[1:] == [
        "# `spare` is left out, since nothing reads it.",
        "noise = xp.random.rand(M)",
        "del noise",
    ]


@pytest.mark.parametrize(
    ("shown", "new"),
    [
        ("a[:3]  # the start", "a[:3].copy()  # the start"),
        ("a", "display(a)  # `Out` would keep it\ndel a"),
        ("k = 1; a, k", "k = 1\ndisplay((a, k))  # `Out` would keep it\ndel a"),
    ],
)
def test_a_displayed_array(fitted, shown, new):
    plan = fitted([f"a = xp.cumsum(x)\n{shown}", "%%time\nr = xp.sort(x)[5] + x[0]"], 17)
    assert plan.cells[0] == f"a = xp.cumsum(x)\n{new}"
    assert plan.cells[1].startswith("%%time\ndel a\n") == ("copy" in new)


@pytest.mark.parametrize(
    "reader",
    [
        "r = _[0]",
        "def f(): return a[0]\nfs = [f]\nr = fs[0]()",
        "r = globals()['ab'[0]][0]",
        "%timeit -n1 -r1 a[0]",
        "%%timeit -n1 -r1\na[0]",
        "class C:\n    def f(self): return a[0]",
    ],
)
def test_what_may_be_read_stays(shell, reader):
    making = "a = xp.cumsum(x)" + "\na" * ("_[" in reader)
    shell.restart(["import numpy as xp", START, making, "s = xp.sort(x)[5]; x[0];", reader])
    plan = mx.plan(17 * M)
    assert plan.peak_after >= 16 * M
    assert "display" not in plan.diff
    assert "a" not in plan.removes


def test_a_magic_that_ends_a_cell_stays_last(fitted):
    plan = fitted(["a = xp.cumsum(x)\n%time print(a[0])", "s = xp.sort(x)[5] + x[0]"], 17)
    assert plan.cells == ["a = xp.cumsum(x)\n%time print(a[0])", "del a\ns = xp.sort(x)[5] + x[0]"]


@pytest.mark.parametrize(
    "making", ["display = 3\na", "import pandas as pd\nframe = pd.DataFrame({'a': a}, copy=False)"]
)
def test_no_promise_for_an_array_that_stays(shell, making):
    shell.restart(["import numpy as xp", START, f"a = x + 1\n{making}", "s = xp.sort(x)[5] + x[0]"])
    plan = mx.plan(17 * M)
    assert (plan.fits, plan.edits) == (False, {})


def test_a_function_reads_only_when_it_is_called(fitted):
    plan = fitted(
        ["a = xp.cumsum(x)\ndef f(): return a[0]", "r = f()", "s = xp.sort(x)[5] + x[0]"], 17
    )
    assert plan.cells[1] == "r = f()\ndel a"


def test_a_name_that_only_an_empty_loop_assigns_is_not_deleted(shell):
    loop = "bad = [i for i in range(3) if x[i] > 2]\nfor i in bad:\n    y = x * i\n    y[0] = 1"
    counts = shell.restart(["import numpy as xp", START, loop, *SUMS])
    plan = mx.plan(20 * M)
    assert "a" in plan.removes
    assert counts[2] not in plan.edits


def test_a_loop_over_distinct_values_has_its_real_turns(fitted):
    cells = ["labels = xp.arange(999) % 2", "out = [x * k for k in xp.unique(labels)]", *SUMS]
    assert fitted(cells, 45).fits


def test_a_late_del_of_the_users_still_works(fitted):
    plan = fitted(["a = xp.cumsum(x)\nr = a[0]", "s = xp.sort(x)[5] + x[0]", "del a"], 17)
    assert plan.cells[0].endswith("\na = None")


def test_a_chain_is_tiled_across_cells_and_past_what_they_print(fitted):
    cells = [
        "p = x[:4000].reshape(2000, 2) ** 2",
        "d = ((p[:, None] - p) ** 2).sum(-1)\nprint(f'{d.nbytes / M} MiB', d.max())\nd.shape",
        "order = xp.argsort(d, axis=1)",
        "k = 4\nnearest = order[:, :k].copy()\nnearest[:2]",
    ]
    plan = fitted(cells, 18)
    assert (plan.fits, "tile" in kinds(plan), {"d", "order"} <= set(plan.removes)) == (True,) * 3
    assert plan.cells[1].endswith("print(f'{d_nbytes / M} MiB', d_max)\nd_shape")


def test_a_chain_that_goes_on_in_the_next_line_moves_up(fitted):
    first = "p = xp.convolve(x[:2000], x[1:2])\nd = abs(p[:, None] - p)\nfor i in (1, 2):"
    cells = [f"{first}\n    d = d + i", "for i in range(5):\n    print(i)", "e = d\nr = e.min(1)"]
    plan = fitted(cells, 18)
    assert (plan.fits, "print(i)" in plan.cells[1], "e.min(1)" in plan.cells[0]) == (True,) * 3


@pytest.mark.parametrize(
    "picking",
    [
        "try:\n    import no_cupy as lib\nexcept Exception:\n    import numpy as lib",
        "import os\nif os.getenv('NO_SUCH'):\n    import cupy as lib\nelse:\n    lib = xp\n%pwd",
        "import os\nlib = None if os.getenv('NO_SUCH') else xp",
    ],
)
def test_a_library_that_a_branch_picks(fitted, picking):
    cells = ["d = lib.abs(x[:2048, None] - x[:2048])", "r = lib.sort(d, axis=1)[:, 1].sum() + x[0]"]
    plan = fitted([picking, *cells], 17)
    assert (plan.fits, plan.cells[0]) == (True, picking)
    assert "tile" in kinds(plan)


def test_a_history_that_a_late_cell_reduces(fitted):
    loop = "u = x\nstates = []\nfor i in range(9):\n    u = u * 0.5\n    states.append(u)"
    plan = fitted([loop, "print(u[-1])", "mean = xp.stack(states).mean(axis=0)\nmean[-1]"], 48)
    assert (plan.fits, "lists" in kinds(plan)) == (True, True)


def test_a_view_that_pins_its_base(fitted):
    plan = fitted(["head = xp.cumsum(x)[:9]", "s = xp.sort(x)[5] + x[0]", "r = head * s"], 17)
    assert plan.cells[0] == "head = xp.cumsum(x)[:9].copy()"


@pytest.mark.parametrize("items", ["sorted(range(24))", "xp.arange(24).tolist()"])
@pytest.mark.parametrize("piece", ["x[: M // 8] * 2", "xp.convolve(x[: M // 8], x[:1])"])
def test_a_loop_over_what_is_unknown_has_its_real_turns(shell, items, piece):
    """Its 24 pieces of 1 MiB are in the graph, and not just added to the cell's peak."""
    shell.restart(["import numpy as xp", START, f"y = xp.stack([{piece} for i in {items}])"])
    fix = mx.plan(2**40)._fix
    assert (fix.peak_before // M, fix.model.recorded.lacking) == (8 + 24 + 24, {})
    assert fix.first.graph.results["y"].shape == (24, M // 8)


def test_an_unknown_call_is_sized_from_the_record(fitted):
    plan = fitted(["a = xp.convolve(x, x[:2])", "b = xp.cumsum(a)", "r = xp.sort(b)[0] + x[0]"], 25)
    assert plan.removes == ["a"]


@pytest.mark.gpu
def test_fft_plans_are_cleared(fitted, cp):
    """The transform's plan keeps a work area of 64 MiB."""
    cells = ["top = float(xp.fft.fft(xp.ones(4 * M, complex))[0].real)", "b = xp.zeros(23 * M)"]
    plan = fitted([*cells, "b.fill(top)\nprint(len(b), len(x))"], 220, cp)
    assert plan.fits
    assert plan.cells[0].startswith(f"{cells[0]}\nxp.fft.config.get_plan_cache().clear()")


def test_what_a_loop_over_tiles_fills_is_deleted_too(fitted):
    cells = ["t = xp.sort(xp.cumsum(x.reshape(64, -1), 1), 1)", "s = float(xp.cumsum(t[0])[-1])"]
    plan = fitted([*cells, "b = xp.ones(M)\nprint(b[0] + x[0] + s)"], 19)
    assert (plan.fits, "tile" in kinds(plan), "t" in plan.removes) == (True, True, True)


@pytest.mark.cupy
def test_a_kernels_operands_last_until_it_has_run(fitted, cp):
    kernel = "@xp.fuse()\ndef twice(v):\n    return v * 2"
    making = "def make():\n    t = xp.ones(M)\n    t.fill(2)\n    return twice(xp.ones(2 * M))"
    plan = fitted([kernel, making, "y = make()", "print(len(y), x.sum().shape)"], 42, cp)
    assert (plan.fits, plan.peak_before // M, plan.peak_after // M) == (True, 48, 40)


@pytest.mark.cupy
def test_an_unknown_call_cuts_its_result_from_its_own_workspace(shell, cp):
    """8 MiB pin a block of 40, whose rest is too short for `b`: the pool needs 88 MiB."""
    making = "def make():\n    xp.zeros(5 * M)\n    return xp.zeros(M)"
    cells = ["import cupy as xp, functools\nM = 2**20", making, "a = functools.partial(make)()"]
    shell.restart([*cells, "b = xp.zeros(6 * M)\nb[:M] = a"])
    assert mx.plan(87 * M)._fix.held == 88 * M


def test_numpys_buffers_are_allowed_for(shell):
    shell.restart(["import numpy as xp", START])  # which converts 8 MiB of integers in pieces
    assert peak_of(np) > 16 * M
    assert "already fits" not in repr(mx.plan(16 * M))


def test_below_the_floor(shell):
    shell.restart(
        [
            "import numpy as xp",
            "a = xp.random.rand(2**20)",
            "b = xp.random.rand(2**20)",
            "r = a @ b",
        ]
    )
    plan = mx.plan("10 MiB")
    assert (plan.fits, plan.floor // M) == (False, 16)
    assert "The floor is 16 MiB, which has to exist at once: `a` 8 MiB, `b` 8 MiB." in repr(plan)


def test_after_a_failure_and_in_the_same_kernel(limited):
    k, cells = limited[0], [START, "a = x + 1", "b = a * a", "c = b - x\nh = getter(c)"]
    k.run("%gpumem free all\n%gpumem limit 30MiB\nimport operator\ngetter = operator.itemgetter(0)")
    first = k.run("import numpy as xp" if limited[1] == "host" else "import cupy as xp").count
    assert [k.attempt(cell).status for cell in cells] == ["ok", "ok", "ok", "error"]
    shown = k.run("%gpumem plan 30 MiB").text
    # Only the first few are listed, and the kernel's prelude, which ran unseen, has some too.
    assert re.search(r"could not be sized: .*(`getter\(c\)`|and \d+ more)", shown)
    assert k.get("mx.plan('30 MiB')._fix.gaps[-1].code") == "getter(c)"
    assert re.search(r"peak 32\S* → 2\S+ MiB", shown)
    before, edits = k.get("(lambda plan: (plan.before, plan.edits))(mx.plan('30 MiB'))")
    k.run(before)
    statuses = [k.attempt(edits.get(n, cell)).status for n, cell in enumerate(cells, first + 1)]
    assert statuses == ["ok"] * 4


def test_cells_that_ran_before_the_extension(shell):
    shell.restart(
        ["%unload_ext memexplorer", "import numpy as xp", START, "a = xp.convolve(x, x[:2])"]
    )
    for cell in ("%load_ext memexplorer", *SUMS[1:]):
        shell.run(cell)
    plan = mx.plan(29 * M)
    assert (plan.peak_before // M, plan.removes) == (32, ["a"])


def test_reruns_and_cells_out_of_order(shell):
    shell.restart([])
    runs = [("1", "a = 1"), ("3", "c = a"), ("2", "b = 2"), ("3", "c = a + b"), ("1", "a = 1")]
    for key, text in runs:
        shell.ipython.run_cell(text, store_history=True, cell_id=key)
    record, history = mx.recording()._record, shell.ipython.history_manager.input_hist_raw
    texts = [cell.source.text for cell in whole.of_history(record, history)]
    assert texts == ["a = 1", "b = 2", "c = a + b"]
    cells = whole.of_editor(record, history, [("3", "c = a + b"), ("4", "%gpumem"), ("5", "d = c")])
    assert [cell.source.file for cell in cells] == [f"In[{len(history) - 2}]", "code cell 3"]


@pytest.mark.parametrize("name", ["endings", "ordering", "gathering", "members"])
def test_the_example_in_a_docstring(shell, name):
    from memexplorer.rewrite.model.whole.lifetimes import NotebookLifetimes
    from memexplorer.rewrite.passes import endings
    from memexplorer.rewrite.passes.site import Aim, Site

    module = importlib.import_module(f"memexplorer.rewrite.passes.{name}")
    pair = re.search(r"Before:\n(.*?)\n\nAfter:\n(.*)", module.__doc__, re.S).groups()
    before, after = (textwrap.dedent(code).strip() for code in pair)
    inputs = (
        "import numpy as np\nrng = np.random.default_rng(0)\nx = np.ones(2**19)\na = b = x[:900]"
    )
    shell.restart([inputs, before, "z = np.ones(2**20) + x[0]" * (name == "endings") or "pass"])
    fix = mx.plan(2**40)._fix
    first = fix.first
    if name == "endings":
        chosen = NotebookLifetimes(first.graph, fix.notebook, {"z"}).fewest(0)
        changes = [change for change, _ in endings.edits(first.graph, chosen)]
        (text,) = endings.applied_to_each(changes).values()
    else:
        site = Site(
            first, first.summits[0], fix.notebook, Aim(None, first.peak // 24, 1), first.graph
        )
        text = next(module.changes(site)).applied()
    new = fix.model.joined.split(text)[fix.model.joined.cells[1].source]
    assert re.sub(r"assert .*\n", "", new).strip() == after


def test_save(shell, tmp_path):
    cells = ["import numpy as xp", START, "%time a = xp.cumsum(x)\n%gpumem who", *SUMS[1:]]
    shell.restart(cells)
    plan = mx.plan(29 * M)
    plan.save(tmp_path / "new.ipynb")
    nbformat.validate(saved := nbformat.read(tmp_path / "new.ipynb", 4))
    assert [cell.source for cell in saved.cells] == [*cells[:3], f"{SUMS[1]}\ndel a", *SUMS[2:]]
    plan.save(tmp_path / "new.PY")
    exec((tmp_path / "new.PY").read_text(), names := {})
    assert (names["r"], "a" in names) == (shell.names["r"], False)
    with pytest.raises(FileExistsError, match=r"new\.PY"):
        plan.save(tmp_path / "new.PY")
    with pytest.raises(ValueError, match="neither"):
        plan.save(tmp_path / "new.txt")


@pytest.mark.skipif(HAS_GPU, reason="it takes a second process, and has nothing for a GPU")
@pytest.mark.parametrize(("end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_the_patch_for_a_script(tmp_path, end, encoding):
    lines = ["import numpy as xp  # déjà", *START.split("\n"), *SUMS, "print(r)"]
    (tmp_path / "job.py").write_bytes(end.join(lines).encode(encoding))
    command = [sys.executable, "-m", "memexplorer", "run", "--plan", "29 MiB", "job.py"]
    done = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, check=True)
    assert (done.stdout[:12], b"It fits in 29 MiB" in done.stderr) == (b"--- a/job.py", True)
    subprocess.run(["git", "apply"], input=done.stdout, cwd=tmp_path, check=True)
    lines.insert(5, "del a")
    assert (tmp_path / "job.py").read_bytes() == end.join(lines).encode(encoding)


def test_cards_and_who_show_the_absolute_peak_and_what_is_idle(kernel):
    kernel.run("old = np.ones(M)\nspare = np.ones(2 * M)")
    used = kernel.run("old.sum();").count
    card = kernel.run("%%gpumem\nnew = np.ones(4 * M)")
    assert ("peak +32 MiB" in card.text, "56 MiB in all at the peak" in card.text) == (True, True)
    for _ in range(2):
        kernel.run("new[0];")
    assert f"peak, in In[{card.count}] 56 MiB" in kernel.run("%gpumem").text
    text = kernel.run("%gpumem who").text
    assert re.findall(r"MiB +(\w+[\w \[\]]*?) +float", text) == [
        "new",
        "spare unused",
        f"old idle since In[{used}]",
    ]


def test_without_any_cell():
    assert whole.of_history(Record(), []) == []
    with pytest.raises(ValueError, match="not a size"):
        mx.plan("much")


@pytest.mark.parametrize(("typed", "shown"), [("30 MiB", "30MiB"), ("31.4MB", "31400000")])
def test_what_to_type_has_the_same_size(kernel, typed, shown):
    for cell in (START, *SUMS):
        kernel.run(cell)
    text = kernel.run(f"%gpumem plan {typed}").text
    assert f"`%gpumem plan {shown} --insert`" in text
    assert f'`mx.plan("{shown}").save(' in text
    assert kernel.get(f'mx.plan("{shown}").diff') == kernel.get(f'mx.plan("{typed}").diff') != ""


@pytest.mark.parametrize(
    ("cell", "count"),
    [("y = np.sin(x)", 1), ("x[1:] += 1", 2), ("np.add.at(x, [0], 1)", 2), ("k = next(steps)", 2)],
)
def test_without_ids_a_repeated_cell_is_a_rerun_only_if_that_changes_nothing(cell, count):
    history = ["", "x = np.ones(9)", cell, cell]
    assert [each.source.text for each in whole.of_history(Record(), history)].count(cell) == count


@pytest.mark.host
def test_the_parts_of_the_floor_add_up_where_an_edit_overwrites_an_input(shell):
    shell.restart(["import numpy as np", "x = np.ones(2**20)\ny = np.exp(np.sin(x) + 1)"])
    plan = mx.plan(M)
    assert plan.peak_after == pytest.approx(8 * M, rel=0.01)
    assert sum(size for _, size in plan._fix.lowest) == pytest.approx(8 * M, rel=0.01)
