"""The dashboard and its export, under a real pointer."""

import re

import pytest
from support import HAS_GPU, ROOT, UNTIMED

pytest.importorskip("playwright")
from playwright.sync_api import expect
from support.browser import jupyter

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("dashboard")]
START = f"%load_ext memexplorer\nimport time, types, memexplorer as mx\nM = 2**20\n{UNTIMED}\n"
XP = START + f"import {'cupy' if HAS_GPU else 'numpy'} as xp"
CUPY = "import support\ncp = support.import_cupy()\n" + START


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyter(tmp_path_factory.mktemp("lab")) as open_notebook:
        yield open_notebook


@pytest.fixture
def notebook(lab):
    opened, errors = [], []

    def open_one(*cells):
        opened.append(nb := lab(list(cells), height=1400))
        nb.page.on("pageerror", errors.append)
        return nb

    yield open_one
    for each in opened:
        each.close()
    assert not errors


class Board:
    def __init__(self, place):
        self.place, self.page, self.chart = place, place.page, place.locator(".mx-chart svg").first
        self.head, self.detail, self.table, self.done, self.plan = (
            place.locator(f".mx-{name}") for name in ("head", "detail", "table", "done", "plan")
        )

    def band(self, name):
        return self.chart.locator(f"[data-name*='{name}']").first

    def middle(self, selector, **options):
        """It waits until the chart is no longer being scrolled or drawn anew."""
        box = before = None
        while box is None or box != before:
            self.chart.scroll_into_view_if_needed()
            self.page.wait_for_timeout(100)
            before, box = box, self.chart.locator(selector, **options).first.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def heights(self, *marks):
        """Above the axis and in pixels, from one drawing. A plan's is that of its top."""
        script = """(svg, marks) => marks.map((mark) => {
            const { y, height } = svg.querySelector(`[data-mark=${mark}]`).getBBox();
            return svg.querySelector(".mx-rule").getBBox().y - y - (mark !== "plan") * height / 2;
        })"""
        return self.chart.evaluate(script, marks)

    def label(self, name):
        return self.middle(".mx-label", has_text=name)

    def cell(self, title, below=0):
        x, y = self.middle(f"[data-title='{title}']")
        return x, y + below

    def click(self, point):
        self.page.mouse.click(*point)

    def drag(self, start, end):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=3)
        self.page.mouse.up()

    def type(self, label, text):
        self.place.get_by_label(label).fill(text)
        self.place.get_by_label(label).press("Enter")


def test_one_selection_drives_everything(notebook):
    nb = notebook(
        XP,
        "signal = xp.ones(4 * M)\nmodel = types.SimpleNamespace(cache={})",
        "model.cache['a'] = xp.cumsum(xp.ones(2 * M))\nprint(len(signal))",
        "time.sleep(0.2)",
        "del model\nparts = [xp.ones(M // 8) for _ in range(30)]",
        "%gpumem dashboard",
        "late = xp.ones(M)",
    )
    nb.run(*range(6))
    board = Board(nb.output(5))
    expect(board.head).to_contain_text("live 62 MiB")
    expect(board.place.get_by_text("still summary")).to_be_hidden()
    expect(board.band("signal").locator(".mx-idle")).to_be_attached()

    board.page.mouse.move(*board.label("signal"))
    expect(board.place.locator(".mx-tip")).to_contain_text("signal · 32 MiB")
    board.click(board.label("signal"))
    for words in ("float64 (4194304,)", "signal = xp.ones(4 * M)", "since In[3]", "del signal"):
        expect(board.detail).to_contain_text(words)
    board.click(board.label("model.cache"))
    expect(board.detail).to_contain_text('was held bymodel.cache["a"]')
    expect(board.detail).to_contain_text("freeddel model In[5]")
    board.click(board.cell("In[4]", 40))  # above a flat stretch
    expect(board.table).to_contain_text("At that moment, in In[4]live 48 MiB")
    expect(board.table).to_contain_text('model.cache["a"]')
    expect(board.detail).to_be_hidden()
    board.click(board.cell("In[3]"))
    expect(board.detail).to_contain_text("peak +32 MiB")

    board.drag(board.cell("In[4]", 99), board.cell("In[6]", 99))
    expect(board.detail).to_contain_text("From In[4] to In[6]net +14 MiB")
    expect(board.detail.get_by_role("row").filter(has_text="freed")).to_contain_text("model.cache")
    nb.run(6)
    expect(board.head).to_contain_text("live 70 MiB")
    expect(board.band("parts")).to_be_visible()
    expect(board.chart.locator("[data-title]")).to_have_count(3)
    board.page.mouse.dblclick(*board.cell("In[5]", 40))
    expect(board.chart.locator("[data-title]")).to_have_count(6)

    expect(board.table).to_contain_text("1 to 12 of")
    board.table.get_by_text("held by").click()
    board.table.get_by_text("next", exact=True).click()
    expect(board.table.get_by_role("row").nth(1)).to_contain_text("parts[11]")
    board.place.get_by_label("Search").press_sequentially("lat")
    expect(board.table.get_by_role("row")).to_have_count(2)
    expect(board.band("signal")).to_have_class("mx-faded")
    board.table.get_by_role("row").nth(1).click()
    expect(board.detail).to_contain_text("late = xp.ones(M)")


@pytest.mark.long
def test_it_follows_a_running_cell_and_stops_when_it_is_gone(notebook):
    loop = "kept = []\nfor _ in range(900):\n    kept.append(xp.empty(M, 'u1')); time.sleep(0.1)"
    threads = "import threading\nwhile any('dashb' in t.name for t in threading.enumerate()):\n"
    nb = notebook(XP, "%gpumem dashboard", loop, threads + "    time.sleep(0.1)\nprint('gone')")
    nb.run(0, 1)
    board = Board(nb.output(1))
    expect(board.chart).to_be_visible()
    nb.run(2, wait=False)
    expect(board.head).to_contain_text(re.compile(r"live [2-9]\d MiB"))
    expect(board.chart).to_contain_text(re.compile(r"peak [2-9]\d MiB"))
    expect(nb.cell(2).locator(".jp-InputPrompt")).to_contain_text("*")
    nb.command("notebook:interrupt-kernel")
    expect(board.band("kept[…]")).to_be_visible()
    nb.page.evaluate("() => panel.content.widgets[1].model.outputs.clear()")
    nb.run(3)
    expect(nb.output(3)).to_contain_text("gone")


@pytest.mark.standin
@pytest.mark.long
def test_two_gpus_with_a_limit_a_release_and_the_export(notebook, tmp_path):
    nb = notebook(
        CUPY,
        "%gpumem dashboard",
        "big = cp.empty(96 * M, 'u1')\ndel big\npin = cp.empty(M, 'u1')\n"
        "x = cp.empty(120 * M, 'u1')",
        "with cp.cuda.Device(1):\n    second = cp.empty(40 * M, 'u1')\ndel x",
        "cp.empty(400 * M, 'u1')",
        f"%gpumem save {tmp_path / 'run.html'}",
    )
    nb.run(0, 1)
    board = Board(nb.output(1))
    expect(board.head).to_contain_text("Host")
    nb.run(2, 3)
    expect(board.head).to_contain_text("GPU 0live 1 MiB")
    board.click(board.middle("[data-name='x']"))  # made by the first cell to use the GPU
    expect(board.detail).to_contain_text("x = cp.empty(120 * M, 'u1')")
    board.place.get_by_text("Pool map").click()
    expect(board.place.locator(".mx-pool").get_by_role("row").nth(1)).to_contain_text("95 MiBpin")

    board.place.get_by_role("button", name="Free cache · 120 MiB").dblclick(delay=60)
    expect(board.done).to_contain_text("back to the driver 120 MiB")
    expect(board.head).to_contain_text("cached 95 MiB")
    expect(board.done).to_contain_text("back to the driver 120 MiB")
    board.type("Limit", "300mib")
    expect(board.done).to_contain_text("The limit is 300 MiB")
    board.type("Limit", "lots")
    expect(board.done).to_contain_text("'lots' is not a size")
    expect(board.place.get_by_label("Limit")).to_have_value("300 MiB")
    nb.run(4)
    expect(nb.output(4)).to_contain_text("limit set to: 314,572,800")
    expect(board.chart).to_contain_text("out of memory: 400 MiB more")
    failure, limit, peak = board.heights("failure", "limit", "peak")
    assert [300 * failure / limit, 300 * peak / limit] == pytest.approx([401, 121], abs=1)

    board.place.get_by_label("Space").select_option(label="GPU 1")
    expect(board.band("second")).to_be_visible()
    expect(board.place.get_by_label("Limit")).to_have_value("")

    nb.run(5)
    page = nb.page.context.browser.new_context(offline=True).new_page()
    page.goto((tmp_path / "run.html").as_uri())
    first, second = (Board(page.locator(".mx-chart").nth(i).locator("..")) for i in (0, 1))
    second.chart = page.locator(".mx-chart svg").nth(1)
    expect(first.chart).to_contain_text("limit 300 MiB")
    page.mouse.move(*second.label("second"))
    expect(page.locator(".mx-tip").nth(1)).to_contain_text("second · 40 MiB")
    first.drag(first.cell("In[4]", 99), first.cell("In[5]", 99))
    expect(first.chart.locator("[data-title]")).to_have_count(2)
    expect(first.chart).to_contain_text("peak here")
    page.close()


@pytest.mark.long
def test_a_recording_from_a_gpu_docked_and_loaded_again(notebook):
    nb = notebook(START, f"mx.dashboard({str(ROOT / 'notebooks' / 'h100.mxr')!r})")
    nb.run(0, 1)
    board = Board(nb.output(1))
    expect(board.head).to_contain_text("H100")
    board.click(board.middle("[data-mark=peak]"))
    expect(board.table).to_contain_text("At that moment, in sortlive 2.01 GiB")
    expect(board.detail).to_contain_text("cp.argsort(y)")

    nb.command("notebook:create-output-view")
    docked = Board(nb.page.locator(".jp-LinkedOutputView"))
    expect(docked.table).to_contain_text("At that moment, in sort")
    nb.command("docmanager:save")
    layout = "async () => JSON.stringify(await jupyterapp.serviceManager.workspaces.list())"
    while nb.page.evaluate(layout).count("cloned-outputs:") < 2:  # its state, and its place
        nb.page.wait_for_timeout(200)
    nb.page.reload()
    expect(board.table).to_contain_text("At that moment, in sort")
    hint = docked.place.get_by_text("run the cell again")
    expect(hint.or_(docked.chart).filter(visible=True)).to_be_visible()
    nb.page.evaluate("() => { window.panel = jupyterapp.shell.widgets('main').next().value; }")
    nb.cell(1).locator(".cm-content").click()
    nb.run(1)
    expect(docked.band("top")).to_be_visible()


CELLS = ["a = xp.ones(4 * M)", "b = a + 1", "c = b * b", "d = c - 1\nprint(float(d[0]))"]
PLANNED = [CELLS[0], "b = a + 1\ndel a", "c = b * b\ndel b", CELLS[3]]


@pytest.mark.long
def test_a_plan_from_the_chart(notebook):
    nb = notebook(XP, *CELLS, "%gpumem dashboard")
    nb.run(*range(6))
    board = Board(nb.output(5))
    board.type("Fit in", "70 megs")
    expect(board.plan).to_contain_text("'70 megs' is not a size")
    board.type("Fit in", "70MiB")
    expect(board.plan).to_contain_text("peak 128 → 64 MiB")

    def planned_peak():
        plan, peak = board.heights("plan", "peak")
        return round(128 * plan / peak)

    expect(board.chart).to_contain_text("budget 70 MiB")
    assert planned_peak() == 64
    board.plan.get_by_role("checkbox").first.click()
    expect(board.plan).to_contain_text("peak 128 → 65 MiB")  # it finds another way
    assert planned_peak() == 65
    board.plan.get_by_role("checkbox", checked=False).first.click()
    expect(board.plan).to_contain_text("peak 128 → 64 MiB")
    board.plan.get_by_role("button", name="Apply").click()
    expect(board.plan).to_contain_text("Changed 2 cells")
    assert [nb.source(i) for i in range(1, 5)] == PLANNED
    board.plan.get_by_role("button", name="Undo all").click()
    expect(board.plan).to_contain_text("The cells are as they were")
    assert [nb.source(i) for i in range(1, 5)] == CELLS
    board.plan.get_by_role("button", name="Apply").click()
    expect(board.plan).to_contain_text("Changed 2 cells")
    nb.restart()
    expect(board.done).to_contain_text("The kernel has stopped")
    expect(board.place.get_by_label("Limit")).to_be_hidden()
    nb.run(0, 5)
    board.place.get_by_role("button", name="Undo all").click()
    expect(board.place).to_contain_text("The cells are as they were")
    assert [nb.source(i) for i in range(1, 5)] == CELLS


@pytest.mark.long
def test_without_the_bridge_a_plan_goes_into_a_new_cell(notebook):
    """As in Colab: only a displayed widget reaches the kernel, and none can reach the editor."""
    cut = "from memexplorer.notebook.bridge import Bridge\nBridge._esm = 'export default {}'\n"
    cut += "from memexplorer.views.dashboard import Widget\n"
    cut += "Widget._esm = Widget._esm.replace('model.widget_manager', 'model.nothing')\n"
    nb = notebook(cut + XP, *CELLS, "%gpumem dashboard", "pass", "%gpumem plan 70MiB --insert")
    nb.run(*range(6))
    board = Board(nb.output(5))
    board.type("Fit in", "70MiB")
    board.plan.get_by_role("button", name="Apply").click()
    expect(board.plan).to_contain_text("Run any cell")
    nb.run(6, 8)
    text = "# For In[3], which begins: b = a + 1\n{1}\n\n# For In[4], which begins: c = b * b\n{2}"
    assert [nb.source(i) for i in (7, 9)] == [text.format(*PLANNED)] * 2
    assert [nb.source(i) for i in (1, 2, 3, 4, 6)] == [*CELLS, "pass"]
