"""What the dashboard draws and says, without a browser."""

import json
import random
import re
import types
from collections import Counter

import numpy as np
import pytest
from support import M

import memexplorer as mx
from memexplorer.api.explorer import Explorer, Wish
from memexplorer.api.scenes import Scenes
from memexplorer.core import history
from memexplorer.diagnose import bands, diffs
from memexplorer.sources import session as sessions
from memexplorer.views import arrays
from memexplorer.views.parts import Page


def run(shell, xp, *cells):
    shell.restart([f"import {xp.__name__} as xp, types\nM = 2**20", *cells])
    return mx.recording()._record


def space_of(xp):
    return 0 if xp is np else 2


def lifetimes_of(record, space):
    with sessions.reading(record):
        return Scenes(record, space)


def whole(record, space, lifetimes=None):
    with sessions.reading(record):
        return (lifetimes or lifetimes_of(record, space)).whole()


def at(scene, time, column="size"):
    """The bytes of each holder's band."""
    index = np.searchsorted(scene.moments, time, "right") - 1
    sizes = {b.key.name: getattr(b, column)[index] for b in scene.bands if b.key.kind == "named"}
    return {name: size for name, size in sizes.items() if size}


def drawn(data):
    """The sum of the bands at each point, from the numbers that the browser gets."""
    total = np.zeros(len(data["x"]), int)
    for band in data["bands"]:
        size = np.zeros_like(total)
        for index, value in zip(band["size"][::2], band["size"][1::2], strict=True):
            size[index:] = value
        assert size.min() >= 0
        total += size
    return total.tolist()


def random_cell(rng, held):
    """A cell's text, with `held` brought up to date; and how far it rises above its start."""
    lines, start, high = [], sum(held.values()), 0
    for _ in range(rng.randint(1, 4)):
        name, size = rng.choice(["a", "b", "c", 'box["p"]', "model.w"]), rng.randint(1, 9)
        high = max(high, sum(held.values()))
        if name in held and rng.random() < 0.4:
            lines.append(f"del {name}")
            del held[name]
            continue
        high = max(high, sum(held.values()) + size * M)
        if rng.random() < 0.5:
            turns = rng.choice([1, 50, 3000])
            passing = f"xp.empty({size} * M if i == {turns // 2} else 20480, 'u1')"
            lines.append(f"for i in range({turns}):\n    {passing}")
        else:
            lines.append(f"{name} = xp.empty({size} * M, 'u1')")
            held[name] = size * M
    return "\n".join(lines), high - start


@pytest.mark.parametrize("seed", range(4))
def test_bands_are_the_holders_and_add_up_at_any_zoom(shell, xp, seed):
    rng, held, space = random.Random(seed), {}, space_of(xp)
    record = run(shell, xp, "box, model = {}, types.SimpleNamespace()")
    following, ends, base = lifetimes_of(record, space), [], record.live[space]
    for _ in range(14):
        start = sum(held.values())
        text, rise = random_cell(rng, held)
        shell.run(text)
        ends.append((record.spans[-1], dict(held), start + rise))
        scene = whole(record, space, following)
    for each in (scene, whole(record, space)):
        assert drawn(each.data) == each.data["live"]
        for span, names, peak in ends:
            assert at(each, span.end) == names
            first, last = np.searchsorted(each.curve.time, [span.start, span.end], "right")
            assert each.curve.live[first - 1 : last].max() - base == pytest.approx(peak, abs=4096)
        rest = sum(band.size for band in each.bands if band.key == bands.REST) - base
        assert np.max(rest) < 4096  # so every large block is in a band of its own
    events = record.history.between(0, record.latest)
    events = events[events["space"] == space]
    for _ in range(20):
        first, last = sorted(rng.sample(range(len(events)), 2))
        with sessions.reading(record):
            close = following.between(*events["time"][[first, last]].tolist())
        assert close.curve.live.max() == events["level"][first : last + 1].max()
        assert drawn(close.data) == close.data["live"]
        assert max(b.size.max() * (b.key == bands.REST) for b in close.bands) < base + 4096


@pytest.mark.host
def test_a_thinned_history_keeps_its_peaks_and_long_lived_bands(shell, monkeypatch):
    monkeypatch.setattr(history, "MAX_EVENTS", 5000)
    loop = "for i in range(4000):\n    xp.empty({} * M if i == 777 else 20480, 'u1')"
    record = run(shell, np, "a = xp.empty(8 * M, 'u1')", *map(loop.format, (5, 9, 3)))
    scene, spans = whole(record, 0), list(record.spans)[-3:]
    assert record.is_thinned(spans[0])
    assert drawn(scene.data) == scene.data["live"]
    for span, size in zip(spans, (13, 17, 11), strict=True):
        inside = (scene.curve.time >= span.start) & (scene.curve.time <= span.end)
        assert (scene.curve.live[inside].max() // M, at(scene, span.end)) == (size, {"a": 8 * M})


@pytest.mark.host
def test_zooming_adds_detail(shell):
    record = run(shell, np, "for i in range(20000):\n    xp.empty(20480 + i, 'u1')")
    lifetimes = lifetimes_of(record, 0)
    times = whole(record, 0, lifetimes).moments
    start, end = record.history.between(record.spans[-1].start, record.latest)["time"][[9000, 9100]]
    assert len(times) < 1500
    assert len(lifetimes.between(int(start), int(end)).moments) > 50
    assert np.count_nonzero((start <= times) & (times <= end)) < 50


def test_a_band_follows_its_holder_and_is_hatched_after_its_last_use(shell, xp):
    cells = [
        "a, b, c, d = (xp.empty(n * M, 'u1') for n in (8, 4, 2, 1))\na",
        "def f():\n    return len(b)\ng = lambda: d\nprint(len(c))",
        "del a\nprint(f())",
        "print(1)",
    ]
    record = run(shell, xp, *cells)
    scene, spans = whole(record, space_of(xp)), list(record.spans)[-4:]
    out = f"Out[{spans[0].cell}]"
    assert at(scene, spans[1].end) == {"a": 8 * M, "b": 4 * M, "c": 2 * M, "d": M}
    assert at(scene, spans[3].end) == {out: 8 * M, "b": 4 * M, "c": 2 * M, "d": M}
    idle = [set(at(scene, span.end, "idle")) for span in spans]
    assert idle == [{"a"}, {"a", "c"}, {out, "b", "c"}, {out, "b", "c"}]


@pytest.mark.host
@pytest.mark.parametrize(
    "cells",
    [
        ["def f(): return a.sum()\nsteps = [f]", "print(steps[0]())"],
        ["def f(): yield len(a)\ng = f()", "print(list(g))"],
        ["%gpumem off", "print(len(a))", "%gpumem on"],
        ["%gpumem off", "print(len(a))"],
        ["print(eval('a' + '').size)"],
    ],
    ids=" ".join,
)
def test_nothing_is_hatched_before_a_hidden_use(shell, cells):
    record = run(shell, np, "a = xp.ones(M)", "b = 1", "b = 2")
    time = record.spans[-2].end
    assert at(whole(record, 0), time, "idle") == {"a": 8 * M}
    for cell in cells:
        shell.run(cell)
    assert at(whole(record, 0), time, "idle") == {}


@pytest.mark.host
@pytest.mark.parametrize(
    ("making", "band", "size"),
    [
        ("a = xp.ones(M)\nb = a[1:]", "a", 8),
        ("a = [xp.ones(M) for _ in range(5)]\nother = a[4]", "a[…]", 32),
        ("a = types.SimpleNamespace(w=xp.ones(M), v=xp.ones(M))\na.me = a", "a.w", 8),
        ("class C:\n    w, v = xp.ones(M), xp.ones(M)", "C.w", 16),
        ("import pandas as pd\ndf = pd.DataFrame({'p': xp.ones(M)})", "df", 8),
    ],
)
def test_the_advice_for_an_idle_band_frees_what_it_says(shell, making, band, size):
    record = run(shell, np, making, "print(1)", "print(2)")
    board = mx.dashboard()
    board._widget.wish = {"time": record.latest - record.started, "band": f"named:{band}:0"}
    with sessions.reading(record):
        sentence, *code = board._explorer.detail()[1][-1].text().split("\n")
    board.close()
    assert f"this frees {size} MiB" in sentence
    shell.run("\n".join(map(str.strip, code)))
    assert record.spans[-1].tally(0).net.total() == pytest.approx(-size * M, abs=4096)


@pytest.mark.host
def test_without_an_editor_a_fix_comes_with_the_next_cell(shell):
    from memexplorer.notebook import magics

    record, answers = run(shell, np, "x = xp.ones(M)", "y = xp.exp(xp.sin(x))"), []
    widget = types.SimpleNamespace(send=answers.append)
    magics._loaded.clicked(
        widget, {"click": 1, "command": f"fix apply {record.spans[-1].start}: -"}
    )
    assert "Run any cell" in answers[-1]["html"]
    assert "xp.exp(y, out=y)" in shell.ipython.rl_next_input


def test_small_ones_are_grouped_unless_searched_and_temporaries_go_by_line(shell, xp):
    cells = [
        "big = xp.empty(64 * M, 'u1')\ntiny = xp.empty(M // 16, 'u1')",
        "xs = [xp.empty(M // 32, 'u1') for _ in range(1500)]\nxp.empty(9 * M, 'u1');",
    ]
    record, space = run(shell, xp, *cells), space_of(xp)
    lifetimes = lifetimes_of(record, space)
    scene = whole(record, space, lifetimes)
    sizes = {lifetimes.chart.name_of(b): b.size.max() for b in scene.bands if b.key != bands.REST}
    line = f"In[{record.spans[-1].cell}]:2 xp.empty(9 * M, 'u1')"
    assert sizes == {"small arrays": M // 16, "big": 64 * M, "xs[…]": 1500 * M // 32, line: 9 * M}
    assert at(lifetimes.whole("TIN"), record.latest)["tiny"] == M // 16


def test_deep_names_outlive_their_arrays(shell, xp, tmp_path):
    making = "model = types.SimpleNamespace(cache={})\nmodel.cache['a'] = xp.empty(4 * M, 'u1')"
    live = run(shell, xp, making, "del model")
    mx.recording().save(tmp_path / "a.mxr")
    for record in (live, mx.load(tmp_path / "a.mxr")._record):
        made, gone = list(record.spans)[-2:]
        (row,) = diffs.between_cells(record, made, gone).freed
        assert (row.holders[0].path, row.shape) == ('model.cache["a"]', (4 * M,))
        assert diffs.live_at(record, made.end).rows[0].holders == row.holders
        assert at(whole(record, space_of(xp)), made.end) == {'model.cache["a"]': 4 * M}


@pytest.mark.host
def test_a_moment_lists_short_lived_blocks(shell):
    record = run(shell, np, "for i in range(99):\n    xp.empty(5 * M if i == 9 else 20480, 'u1')")
    peak = record.spans[-1].tally(0).peak_time
    assert [row.size for row in diffs.live_at(record, peak).rows if row.born] == [5 * M]


@pytest.mark.host
def test_the_table_sorts_filters_and_pages_over_all_rows(shell):
    cells = [f"v{n} = xp.empty(M + {n % 7 * 100 + n}, 'u1')" for n in range(110)]
    record = run(shell, np, *cells)
    held = diffs.at_the_end(record)

    def names(search="", order=1, page=0):
        text = Page(arrays.table(held, 0, search, order, page)).text()
        return [int(n) for n in re.findall(r"MiB +v(\d+)", text)]

    pages = range(-(-110 // arrays.PAGE))
    for order in (2, 4, 6):  # by name, by line and by age
        assert [n for page in pages for n in names(order=order, page=page)] == list(range(110))
    assert names(order=-2)[:2] == [109, 108]
    assert (names()[0], names(order=-1)[0]) == (104, 0)
    assert sorted(names("V10")) == [10, *range(100, 110)]


@pytest.mark.cupy
def test_the_pool_map_names_what_pins_a_segment(shell, cp):
    run(shell, cp, "big = xp.empty(64 * M, 'u1')\ndel big", "pin = xp.empty(M, 'u1')")
    shell.run("other = xp.empty(80 * M, 'u1')")
    board = mx.dashboard()
    words = re.sub("<.*?>", " ", board._widget.pool)
    board.close()
    assert re.search(r"64 MiB +63 MiB +pin +1 MiB +In\[\d+\]:1 +xp.empty\(M, 'u1'\)", words)
    assert "0x" not in words


@pytest.mark.cupy
def test_the_cache_grows_with_each_block_from_the_driver(shell, cp):
    cell = "xp.empty(8 * M, 'u1')\na = xp.empty(16 * M, 'u1')\nb = xp.empty(32 * M, 'u1')"
    curve = whole(run(shell, cp, cell), 2).curve
    assert dict(zip(curve.live // M, curve.cached // M, strict=True))[16] == 8


def test_a_recording_from_a_real_gpu():
    from test_files import FIXTURE

    explorer = Explorer(mx.load(FIXTURE)._record)
    data = json.loads(json.dumps(explorer.whole()))
    assert drawn(data) == data["live"]
    assert Counter(band["kind"] for band in data["bands"]).keys() == {
        "named",
        "unnamed",
        "temporary",
    }
    assert (max(data["live"]), data["limit"]) == (536_870_912 + 1_623_405_056, 2048 * M)
    assert [failure[1:] for failure in data["failures"]] == [[973_091_328, 8 * 4 * 2**26]]
    time = data["t"][data["live"].index(max(data["live"]))]
    explorer.wish = Wish(time=time, band="named:top:0")
    assert re.search(
        r"top +512 MiB.*cp.argsort.*freed +del top", Page(explorer.detail()[1]).text(), re.S
    )
