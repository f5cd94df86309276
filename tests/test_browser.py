"""Real JupyterLab in Chromium."""

import pytest
from support import HAS_GPU, UNTIMED

pytest.importorskip("playwright")
from playwright.sync_api import expect
from support.browser import jupyter

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]
START = (
    "%load_ext memexplorer\nimport time\nM = 2**20\n"
    + f"import {'cupy' if HAS_GPU else 'numpy'} as xp"
)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyter(tmp_path_factory.mktemp("lab")) as open_notebook:
        yield open_notebook


@pytest.fixture
def notebook(lab):
    opened = []
    yield lambda *cells: opened.append(lab([START, *cells])) or opened[-1]
    for each in opened:
        each.close()


@pytest.mark.long
def test_a_click_frees_a_displayed_and_deleted_array(notebook):
    nb = notebook(
        "a = xp.zeros(64 * M, 'u1')\nimport weakref; gone = weakref.ref(a)\na",
        "%%gpumem\ndel a",
        "print('gone:', gone() is None)",
    )
    nb.run(0, 1, 2)
    card = nb.output(2)
    expect(card).to_contain_text("held only by Out[2]")
    expect(card.get_by_text("%gpumem free outputs")).to_be_hidden()
    card.get_by_role("button", name="Free 64 MiB").click()
    expect(card).to_contain_text("no longer live 64 MiB")
    nb.run(3)
    expect(nb.output(3)).to_contain_text("gone: True")
    nb.restart()
    expect(card.get_by_text("%gpumem free outputs")).to_be_visible()
    expect(card.get_by_role("button")).to_be_hidden()


def click(nb, index, name, answer):
    nb.output(index).get_by_role("button", name=name).click()
    expect(nb.output(index)).to_contain_text(answer)


def click_a_fix(nb):
    original = nb.source(2)
    nb.run(0, 1, 2, 2)
    nb.select(3)
    click(nb, 2, "Fix: 64 → 32 MiB", "Changed In[4]: peak 64 MiB → 32 MiB")
    assert "# 😀" in nb.source(2) != original
    assert nb.source(3) == "other = 1"
    click(nb, 2, "Undo", "is as it was")
    assert nb.source(2) == original

    click(nb, 2, "Fix", "Changed In[4]")
    nb.run(2)
    expect(nb.output(2)).to_contain_text("was 64 MiB; now it is 32 MiB, against 32 MiB promised")
    nb.cell(2).locator(".cm-content").click()
    nb.page.keyboard.press("Control+z")
    assert nb.source(2) == original

    nb.run(2)
    nb.page.evaluate("() => panel.model.sharedModel.cells[2].updateSource(0, 0, '#')")
    click(nb, 2, "Fix", "edited since it ran")
    assert nb.source(2) == "#" + original


STEADY = UNTIMED + "\nx = xp.ones(4 * M)"
FIXABLE = (STEADY, "%%gpumem\n# 😀\ny = xp.exp(xp.sin(x))", "other = 1")


@pytest.mark.long
def test_a_click_rewrites_the_right_cell(notebook):
    click_a_fix(notebook(*FIXABLE))


@pytest.mark.long
def test_copies_moves_and_reruns(notebook):
    nb = notebook(*FIXABLE)
    original = nb.source(2)
    nb.run(0, 1, 2)
    expect(nb.output(2).get_by_role("button", name="Fix")).to_be_visible()
    nb.command("notebook:duplicate-below")
    click(nb, 3, "Fix", "Changed")
    assert nb.source(2) == original != nb.source(3)

    nb.select(3)
    nb.command("notebook:move-cell-down")
    click(nb, 4, "Undo", "is as it was")
    assert (nb.source(3), nb.source(4)) == ("other = 1", original)

    nb.output(4).get_by_role("button", name="Fix").dblclick()
    expect(nb.output(4)).to_contain_text("Changed")
    nb.run(4, 4)
    click(nb, 4, "Undo", "is as it was")
    assert nb.source(2) == nb.source(4) == original

    click(nb, 2, "Fix", "Changed")
    fixed = nb.source(2)
    nb.select(2)
    nb.command("notebook:duplicate-below")
    click(nb, 3, "Undo", "is as it was")
    assert (nb.source(2), nb.source(3)) == (fixed, original)
    click(nb, 2, "Undo", "is as it was")
    nb.write(3, original + " * 2")
    click(nb, 3, "Fix", "edited since it ran")
    assert nb.source(2) == original

    nb.select(2)
    nb.command("notebook:copy-cell")
    first = nb.open_another()
    nb.command("notebook:paste-cell-below")
    nb.page.evaluate("() => { panel.model.cells.get(1).trusted = true; }")
    click(nb, 1, "Fix", "made in another notebook")
    assert nb.source(1) == original
    nb.page.evaluate("() => panel.sessionContext.shutdown()")
    nb.go_to(first)
    assert nb.source(2) == original
    click(nb, 2, "Fix", "Changed")


@pytest.mark.long
def test_one_click_edits_several_cells_and_a_choice_takes_another(notebook):
    function = "def {0}(v):\n    print(end='')\n    return xp.exp(xp.{0}(v))"
    cells = [*map(function.format, ("sin", "cos")), "%%gpumem\nx += sin(x)\nx += cos(x)"]
    nb = notebook(STEADY, *cells, "%%gpumem\nx = xp.exp(xp.sin(x))")
    nb.run(0, 1, 2, 3, 4)
    click(nb, 4, "Fix: 64 → 32 MiB", "Run In[3] and In[4], and then this cell")
    assert [nb.source(i) == cell for i, cell in enumerate(cells, 2)] == [False, False, True]
    click(nb, 4, "Undo", "In[3] and In[4] are as they were")
    assert [nb.source(i) for i in (2, 3, 4)] == cells

    nb.run(5)
    click(nb, 5, "Fix: 64 → 32 MiB", "A choice, for 32 MiB less")
    click(nb, 5, "Apply anyway", "peak 64 MiB → 0 B")
    nb.run(5)
    expect(nb.output(5)).to_contain_text("was 64 MiB; now it is 0 B")
    click(nb, 5, "Undo", "is as it was")
    assert nb.source(5) == "%%gpumem\nx = xp.exp(xp.sin(x))"


@pytest.mark.long
def test_where_buttons_cannot_work_the_magic_shows(notebook):
    nb = notebook(*FIXABLE, "time.sleep(60)")
    nb.run(0, 1, 2)
    card, magic = nb.output(2), nb.output(2).get_by_text("%gpumem fix 3")
    expect(magic).to_be_hidden()
    trust = "trusted => { panel.content.widgets[2].model.trusted = trusted; }"
    nb.page.evaluate(trust, False)
    expect(magic).to_be_visible()
    expect(card.get_by_role("button")).to_be_hidden()
    nb.page.evaluate(trust, True)

    nb.run(4, wait=False)
    click(nb, 2, "Fix", "Waiting for the kernel")
    nb.restart()
    expect(card).to_contain_text("The kernel has stopped")
    expect(magic).to_be_visible()


def test_one_click_makes_a_failed_cell_fit(notebook):
    nb = notebook(
        STEADY + "\nold = xp.ones(4 * M)\n%gpumem limit 120MiB",
        "xp.ones(2 * M)",
        "a = xp.sin(x)\nb = xp.cos(x)\ny = xp.exp(a * b) + a",
        "print(float(y[0]))",
    )
    nb.run(0, 1, 2, 3)
    expect(nb.output(3)).to_contain_text("A rewrite should make it fit")
    click(nb, 3, "Make it fit", "Run it to see")
    nb.run(3, 4)
    expect(nb.output(3)).not_to_contain_text("MemoryError")
    expect(nb.output(4)).to_contain_text("2.417")  # exp(sin 1 cos 1) + sin 1


@pytest.mark.long
def test_a_click_runs_a_cure_that_edits_nothing(notebook):
    nb = notebook(
        "%%gpumem\nhead = xp.ones(8 * M)[:9]",
        "tail = xp.ones(8 * M)[-9:]\n%gpumem who",
        "print(head.base, tail.base)",
    )
    nb.run(0, 1)
    click(nb, 1, "Fix", "That freed 64 MiB")
    nb.run(2)
    click(nb, 2, "Run this", "That freed 64 MiB")
    nb.run(3)
    expect(nb.output(3)).to_contain_text("None None")


@pytest.mark.long
def test_a_plan_for_the_notebook(notebook):
    cells = ["a = xp.ones(4 * M)", "b = a + 1", "c = b * b", "d = c - 1\nprint(float(d[0]))"]
    nb = notebook(*cells, "%gpumem plan 70MiB", "print(len(c))")
    nb.run(*range(6))
    plan, apply = nb.output(5), nb.output(5).get_by_role("button", name="Apply")
    expect(plan).to_contain_text("6 cells")  # with the last, which has not run
    expect(plan).to_contain_text("peak 128 → 64 MiB")
    plan.get_by_role("checkbox").first.click()
    expect(plan).to_contain_text("A choice: Work in single precision")  # as it no longer fits
    expect(plan.get_by_role("checkbox", checked=False)).to_have_count(2)
    expect(plan).not_to_contain_text("no longer exist: a")
    plan.get_by_role("checkbox", checked=False).first.click()
    expect(plan).to_contain_text("no longer exist: a, b.")
    expect(plan).not_to_contain_text("A choice")
    cells[3] += "  # edited"
    nb.write(4, cells[3])
    apply.click()
    expect(plan).to_contain_text("edited meanwhile, so all were left alone")
    assert [nb.source(i) for i in range(1, 5)] == cells
    apply.click()
    expect(plan).to_contain_text("Changed 2 cells")
    assert [nb.source(i) for i in (2, 3)] == ["b = a + 1\ndel a", "c = b * b\ndel b"]
    plan.get_by_role("button", name="Undo all").click()
    expect(plan).to_contain_text("The cells are as they were")
    assert [nb.source(i) for i in range(1, 5)] == cells


def test_undo_all_outlasts_a_restart_run_all_and_a_reload(notebook):
    cells = ["a = xp.full(4 * M, 3.0)", "b = a + 1", "c = b * b", "d = c - 1\nprint(float(d[0]))"]
    nb = notebook(*cells, "%gpumem plan 70MiB")
    plan, sources = nb.output(5), lambda: [nb.source(i) for i in range(1, 5)]
    nb.run(*range(6))
    click(nb, 5, "Apply", "Changed 2 cells")
    nb.restart()
    nb.reload()
    expect(plan).to_contain_text("Changed 2 cells")
    expect(plan.get_by_text("--insert")).to_have_count(0)

    nb.command("notebook:run-all-cells")
    expect(nb.output(4)).to_contain_text(
        "Same results: 8,388,609 values compared, in c, d and print("
    )
    expect(nb.cell(3).locator(".jp-OutputArea-child")).to_be_hidden()  # it had "so far"
    expect(plan.get_by_role("button", name="Undo all")).to_be_visible()
    nb.reload()
    nb.write(3, nb.source(3) + "  # mine")
    click(nb, 5, "Undo all", "(c = b * b) was edited since the plan")
    nb.write(3, nb.source(3).removesuffix("  # mine"))
    click(nb, 4, "Undo all", "The cells are as they were")
    assert sources() == cells
    expect(nb.page.get_by_role("button", name="Undo all")).to_have_count(0)


@pytest.mark.long
def test_undo_by_its_magic_and_with_no_kernel(notebook):
    nb = notebook(*FIXABLE[:2], "%gpumem undo")
    nb.run(0, 1, 2)
    click(nb, 2, "Fix", "Changed")
    nb.restart()
    click(nb, 2, "Undo", "as they were")
    assert nb.source(2) == FIXABLE[1]

    nb.run(0, 1, 2)
    click(nb, 2, "Fix", "Changed")
    nb.restart()
    nb.reload()
    nb.run(0, 3)
    expect(nb.output(3)).to_contain_text("is as it was")
    assert nb.source(2) == FIXABLE[1]

    nb.run(1, 2)
    nb.page.evaluate("() => panel.model.cells.get(2).setMetadata('editable', false)")
    click(nb, 2, "Fix", "is read-only")
    assert nb.source(2) == FIXABLE[1]


@pytest.mark.long
def test_two_boxes_are_cleared_while_the_kernel_is_busy_and_stop_ends_a_plan(notebook):
    pairs = "{} = ((p[:, None] - p[None]) ** {}).sum(-1).max(1)".format
    stall = "import memexplorer.rewrite.plan.whole.planner as planner\n"
    stall += "planner.WholePlanner.fix = lambda *_, **__: time.sleep(600)"
    made = f"{UNTIMED}\np = xp.ones((512, 16))"
    nb = notebook(made, pairs("u", 2), pairs("v", 4), "print(u[0], v[0])", "%gpumem plan", "")
    nb.run(*range(6))
    plan = nb.output(5)
    ticked = plan.locator(".mx-note", has_text="at a time.").get_by_role("checkbox", checked=True)
    expect(ticked).to_have_count(2)
    nb.write(6, "time.sleep(600)")
    nb.run(6, wait=False)
    for box in ticked.all():
        box.click()
    nb.command("notebook:interrupt-kernel")
    expect(plan.get_by_text("left out")).to_have_count(2)
    expect(plan).not_to_contain_text("at a time, to save memory")

    nb.write(6, stall)
    nb.run(6)
    plan.get_by_role("checkbox", checked=False).first.click()
    click(nb, 5, "Stop", "Stopped. No cell was changed.")
    nb.write(6, "print(6 * 7)")
    nb.run(6)
    expect(nb.output(6)).to_contain_text("42")


@pytest.mark.cupy
def test_one_click_finishes_with_host_memory(lab):
    nb = lab(
        [
            "from support.libraries import prepare\ncp, M = prepare(), 2**20",
            "%load_ext memexplorer\n%gpumem limit 32MiB",
            "a = cp.zeros(24 * M, 'u1')\nb = cp.zeros(24 * M, 'u1')\nprint(a.size + b.size)",
            "a.size, b.size",
            "%gpumem dashboard",
        ]
    )
    nb.run(0, 1, 2)
    nb.select(4)
    nb.output(2).get_by_role("button", name="Finish with host memory").click()
    expect(nb.output(2)).to_contain_text(str(48 * 2**20))
    expect(nb.output(2)).to_contain_text("was spilled to the host")
    expect(nb.output(2)).not_to_contain_text("Another thread")
    click(nb, 2, "Plan edits to fit", "budget 32 MiB")
    nb.run(4)
    expect(nb.output(4).locator('[data-mark="spilled"]')).to_have_count(1)
    nb.close()
