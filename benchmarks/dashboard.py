"""The dashboard in JupyterLab and Chromium, and the search for holders."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import memexplorer as mx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.browser import jupyter

HISTORY = """%load_ext memexplorer
import numpy as np, memexplorer as mx, time
for cell in range(200):
    with mx.track(f"cell {cell}"):
        for step in range(2500):
            a = np.empty(20_000 + cell * step, "u1")"""
# The share of the time in which the loop was not running: this leaves out the machine's drift.
LOOP = """x, start, own = np.ones(20_000), time.perf_counter(), time.thread_time()
while time.perf_counter() < start + 4:
    z = x + x
print("ratio", (time.perf_counter() - start) / (time.thread_time() - own))"""


def who():
    class Thing:
        def __init__(self, number):
            self.number = number

    mx.snapshot()
    arrays = [np.empty(20_000, "u1") for _ in range(10_000)]
    objects = [Thing(i) if i % 2 else [i] for i in range(1_000_000)]
    times = []
    for _ in range(5):
        start = time.perf_counter()
        snapshot = mx.snapshot()
        repr(snapshot)
        times.append(time.perf_counter() - start)
    assert snapshot.complete
    assert (snapshot.arrays.holders.map(len) > 0).sum() >= len(arrays)
    return statistics.median(times)


def loop(notebook):
    notebook.run(2)
    notebook.output(2).get_by_text("ratio").wait_for()
    return float(notebook.output(2).inner_text().split()[-1])


# Milliseconds from a click to the answer on the page.
CLICKED = """board => new Promise((resolve) => {
    let start;
    board.addEventListener("pointerup", () => (start = performance.now()), true);
    const seen = new MutationObserver(() => start && resolve(performance.now() - start));
    seen.observe(board.querySelector(".mx-below"), { childList: true, subtree: true });
})"""


def answered(notebook, left, right, height):
    """Clicks, or drags, at these shares of the chart's width."""
    board, mouse = notebook.output(1).locator(".mx-dashboard"), notebook.page.mouse
    box = board.locator("svg").first.bounding_box()
    board.evaluate(f"board => {{ window.answer = ({CLICKED})(board); }}")
    mouse.move(box["x"] + left * box["width"], box["y"] + height)
    mouse.down()
    mouse.move(box["x"] + right * box["width"], box["y"] + height)
    mouse.up()
    milliseconds = notebook.page.evaluate("() => window.answer")
    time.sleep(0.5)
    return milliseconds


def clicks(notebook):
    places = np.linspace(0.2, 0.9, 7).tolist()
    for name, height in (("a band", 330), ("a moment", 50), ("a cell", 10)):
        times = [answered(notebook, x, x, height) for x in places]
        print(f"a click on {name}: median {np.median(times):.0f} ms, most {max(times):.0f} ms")
    print(f"a drag over half of the chart: {answered(notebook, 0.3, 0.8, 99):.0f} ms")
    notebook.output(1).get_by_text("Zoom out").click()


if __name__ == "__main__":
    print(f"who, 10,000 arrays among a million objects: {who():.2f} s")
    with tempfile.TemporaryDirectory() as folder, jupyter(Path(folder)) as open_notebook:
        notebook = open_notebook([HISTORY, "%gpumem dashboard", LOOP])
        notebook.run(0)
        ratios = []
        for attempt in range(5):
            closed, start = loop(notebook), time.perf_counter()
            notebook.run(1, wait=False)
            notebook.output(1).locator(".memexplorer").first.wait_for(state="attached")
            first = time.perf_counter() - start
            notebook.output(1).locator(".mx-chart [data-name] path").first.wait_for()
            if not attempt:
                print(f"first paint {first:.2f} s, live chart {time.perf_counter() - start:.2f} s")
                time.sleep(2)
                clicks(notebook)
            time.sleep(2)
            ratios.append(loop(notebook) / closed)
            notebook.page.evaluate("() => panel.content.widgets[1].model.outputs.clear()")
            time.sleep(1)
        print("a running cell with the dashboard open:", *(f"{r:.3f}x" for r in sorted(ratios)))
