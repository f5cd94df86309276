"""Each kind of finding: provoke it, do what its cure says, and see it gone with the same result."""

import numpy as np
import pytest
from support import HAS_GPU, M
from support.advice import User, assert_alike


@pytest.fixture
def user(xp, xp_kernel):
    found = User(xp_kernel)
    found.space, found.computes = ("host", True) if xp is np else ("gpu", HAS_GPU)
    return found


@pytest.fixture
def on_gpu(cupy_kernel):
    found = User(cupy_kernel)
    found.space, found.computes = "gpu", HAS_GPU
    return found


@pytest.fixture
def computing(user):
    if not user.computes:
        pytest.skip("a rewrite cannot pass its check on the stand-in")
    return user


def cure(user, kind, cell, choice="", *, is_same=True):
    """The finding, and the rerun's peak."""
    user.measure(cell)
    finding, before = user.only(kind), user.digest()
    plan = user.plan(kind, choice)
    assert finding.command or finding.snippet
    assert user.follow(plan).status == "ok", user.shown.traceback
    assert kind not in [other.kind for other in user.findings]
    if is_same:
        assert_alike(before, user.digest(), computes=user.computes)
    return finding, user.peak(user.space)


HIDDEN = {
    "held_by_output": ["xp.ones(8 * M, 'u1')"],
    "held_by_traceback": ["def f():\n    work = xp.ones(8 * M, 'u1')\n    1 / 0\nf()"],
    "garbage": ["import gc; gc.disable()\nc = [xp.ones(8 * M, 'u1')]\nc.append(c)\ndel c"],
    "held_by_view": ["kept = dict(head=xp.ones(8 * M, 'u1')[:512])"],
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_what_should_be_gone(user, kind):
    live = user.live(user.space)
    user.attempt("%%gpumem\n" + HIDDEN[kind][0])
    finding = user.only(kind)
    assert finding.bytes == pytest.approx(8 * M, abs=512)
    user.follow(user.plan(kind, kind if kind == "held_by_output" else ""), reruns=False)
    assert user.live(user.space) - live <= 512


@pytest.mark.parametrize("kind", HIDDEN)
def test_the_command_or_the_snippet_runs_as_it_is(user, kind):
    live = user.live(user.space)
    user.attempt("%%gpumem\n" + HIDDEN[kind][0])
    finding = user.only(kind)
    user.run(finding.snippet or f"%gpumem {finding.command}")
    assert user.live(user.space) - live <= 512


def test_the_real_part_of_a_dropped_spectrum(user):
    user.run("wave = xp.ones(2 * M, 'c16')")
    cell = "spectrum = wave * 2\nresult = spectrum.real\ndel spectrum"
    assert cure(user, "held_by_view", cell)[0].bytes == 16 * M
    assert user.kernel.get("result.base is None")


@pytest.mark.gpu
def test_fft_cache(on_gpu):
    on_gpu.run("x = cp.ones(8 * M + 9, 'c8')")
    live = on_gpu.live("gpu")
    on_gpu.measure("cp.fft.fft(x);")
    on_gpu.follow(on_gpu.plan("fft_cache"), reruns=False)
    assert on_gpu.live("gpu") == live


def test_temporaries(computing):
    computing.run("x = xp.linspace(0, 1, 2 * M)")
    finding, peak = cure(computing, "temporaries", "result = xp.exp(xp.cos(xp.sin(x)))")
    assert (finding.message, peak <= 17 * M) == ("Line 2 makes 2 temporaries of 16 MiB.", True)


def test_workspace(computing):
    computing.run("X = xp.sin(xp.arange(8.0 * M)).reshape(-1, 512)")
    finding, peak = cure(computing, "workspace", "result = xp.median(X, axis=0)")
    assert finding.bytes >= 63 * M > 3 * peak


HISTORY = """%%gpumem -o report
v = u
history = []
for _ in range(40):
    v = v * 0.9 + 1
    history.append(v)"""


def test_a_history_that_a_later_cell_averages(computing):
    user = computing
    user.run("u = xp.linspace(0, 1, M // 8)", HISTORY, "result = xp.stack(history).mean(axis=0)")
    before, plan = user.digest(), user.plan("leak", report="report")
    first, second = plan.edits.values()
    user.run(plan.before, "del result", first)
    assert (user.peak(user.space) < 6 * M, user.findings) == (True, [])
    user.run(second)
    assert_alike(before, user.digest())


@pytest.mark.cupy
def test_a_history_whose_items_a_later_cell_reads(on_gpu):
    on_gpu.run("u = xp.ones(M // 8)", HISTORY, "print(history[3].shape)")
    plan = on_gpu.plan("leak", "leak", report="report")
    on_gpu.run("del history", *plan.edits.values())
    assert (on_gpu.peak("gpu") <= 3 * M, on_gpu.kernel.get("len(history)")) == (True, 40)


@pytest.mark.parametrize(
    ("start", "store", "holder"),
    [
        ("history = []", "history.append(work + 1)", "history"),
        ("log = Log(); log.rows = {}", "log.rows[step] = work + 1", "log.rows"),
    ],
)
def test_a_leak_that_nothing_reads(user, start, store, holder):
    user.run("class Log: pass\nwork = xp.ones(M, 'u1')")
    cell = f"{start}\nfor step in range(30):\n    {store}\nresult = work[:9] + step"
    finding, peak = cure(user, "leak", cell, "leak")
    assert (finding.bytes, finding.line, peak <= 2 * M + 4096) == (30 * M, 4, True)
    assert f"`{holder}` grows by 1 MiB each step" in finding.message


def test_a_leak_across_reruns(user):
    cell = "runs.append(xp.ones(2 * M, 'u1'))\nresult = runs[-1][:9].copy()"
    user.run("runs = []", cell, cell)
    finding, _ = cure(user, "leak", cell, "leak")
    assert "grows by 2 MiB each time this runs, from line 2: 6 MiB in 3 runs" in finding.message
    assert user.kernel.get("len(runs)") == 1


@pytest.mark.parametrize(
    ("setup", "wide", "source"),
    [
        (["count = np.int64(3)"], "count", None),
        (["flat = xp.full(2 * M, 3.0)", "pass", "pass"], "flat", 1),
    ],
)
def test_widening(user, setup, wide, source):
    user.run("x = xp.full(2 * M, 6, 'f4')", *setup)
    finding, _ = cure(
        user, "widening", f"a = x / {wide}\nresult = a + x", "widening", is_same=False
    )
    assert finding.bytes == 8 * M
    assert (finding.cell, finding.line) == (sorted(user.cells)[1 if source else 2], source or 2)
    assert user.kernel.get("str(result.dtype)") == "float32"
    assert not user.computes or user.kernel.get("float(result[-1])") == 8


@pytest.mark.host
def test_whole_file(kernel, tmp_path):
    user = User(kernel)
    user.space, user.computes = "host", True
    user.run(f"path = {str(tmp_path / 'x.npy')!r}\nnp.save(path, np.arange(32 * M + 1))")
    _, peak = cure(user, "whole_file", "data = np.load(path)\nresult = data[:9] + 1", "whole_file")
    assert peak < M


def test_threads(user):
    user.run(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def job(i):\n    work = xp.empty(16 * M, 'u1')\n    time.sleep(0.2)\n    return work.size"
    )
    cell = "with ThreadPoolExecutor(8) as e:\n    result = np.array([*e.map(job, range(8))])"
    user.measure(cell)
    assert "8 threads each held up to 16 MiB at once" in user.only("threads").message
    assert [finding.kind for finding in user.findings] == ["threads"]
    user.follow(user.plan("threads", "threads"))
    assert (user.peak(user.space) // M, user.kernel.get("result.tolist()")) == (64, [16 * M] * 8)


@pytest.mark.cupy
def test_fragmentation(on_gpu):
    on_gpu.run("big = cp.empty(1024 * M, 'u1'); del big\nsmall = cp.empty(2 * M, 'u1')")
    on_gpu.run("small.set(np.full(2 * M, 7, 'u1'))")
    on_gpu.measure("pool.free_all_blocks()")
    finding = on_gpu.only("fragmentation")
    assert (finding.bytes, finding.line, "`small` (2 MiB" in finding.message) == (1022 * M, 2, True)
    on_gpu.follow(on_gpu.plan("fragmentation"))
    assert on_gpu.kernel.get("pool.free_bytes(), int(small.get().sum())") == (0, 14 * M)


@pytest.mark.cupy
def test_stream_cache(on_gpu):
    on_gpu.run("streams = [cp.cuda.Stream() for _ in range(4)]")
    on_gpu.measure("for stream in streams:\n    with stream:\n        cp.empty(256 * M, 'u1')")
    assert on_gpu.only("stream_cache").bytes == 1024 * M
    on_gpu.follow(on_gpu.plan("stream_cache"), reruns=False)
    assert on_gpu.kernel.get("pool.free_bytes()") == 0


GROWING = "result = piece\nfor _ in range(60):\n    result = cp.concatenate([result, piece])"


@pytest.mark.cupy
def test_never_reused(on_gpu):
    on_gpu.run("piece = cp.ones(M, 'u1')")
    on_gpu.measure(GROWING)
    finding = on_gpu.only("never_reused")
    assert (finding.line, finding.bytes) == (4, sum(range(2, 61)) * M)
    assert finding.command == f"fix {on_gpu.shown.count} never_reused"


@pytest.mark.gpu
def test_never_reused_is_cured(on_gpu):
    on_gpu.run("piece = cp.arange(M).astype('u1')")
    assert cure(on_gpu, "never_reused", GROWING)[1] <= 62 * M


@pytest.mark.cupy
@pytest.mark.parametrize(
    ("before", "after"), [("", "; pool.free_all_blocks()"), ("cp.cuda.set_allocator(None)", "")]
)
def test_churn(on_gpu, before, after):
    on_gpu.run(f"{before}\nx = cp.ones(4 * M, 'u1')")
    cell = f"for _ in range(30):\n    y = x * 2; del y{after}\nresult = x + 1"
    assert "30 times" in cure(on_gpu, "churn", cell)[0].message


@pytest.mark.cupy
def test_allocator_changed(on_gpu):
    on_gpu.run("pool.set_limit(2**30)")
    on_gpu.measure("cp.cuda.set_allocator(cp.cuda.MemoryPool().malloc)")
    assert "old limit of 1 GiB" in on_gpu.only("allocator_changed").message
    on_gpu.follow(on_gpu.plan("allocator_changed"), reruns=False)
    assert on_gpu.attempt("cp.empty(1025 * M, 'u1')").errors == ["OutOfMemoryError"]


@pytest.mark.cupy
def test_a_limit_that_is_set_too_late(on_gpu):
    on_gpu.run("import os\ncp.empty(1);")
    try:
        on_gpu.measure("os.environ['CUPY_GPU_MEMORY_LIMIT'] = str(64 * M)")
        assert on_gpu.only("limit_ignored").command == f"limit {64 * M}"
        on_gpu.follow(on_gpu.plan("limit_ignored"))
        assert (on_gpu.kernel.get("pool.get_limit()"), on_gpu.findings) == (64 * M, [])
    finally:
        on_gpu.run("del os.environ['CUPY_GPU_MEMORY_LIMIT']")


@pytest.mark.cupy
@pytest.mark.host
def test_pageable_transfer(on_gpu):
    on_gpu.run("host = np.full(40 * M, 3, 'u1')")
    cell = "for _ in range(4):\n    result = cp.asarray(host)"
    assert cure(on_gpu, "pageable_transfer", cell, "pageable_transfer")[0].bytes == 160 * M


@pytest.mark.cupy
def test_pinned_growth(on_gpu):
    on_gpu.run("host = np.ones(129 * M, 'u1')", "%gpumem free pinned")
    kinds = [finding.kind for finding in on_gpu.measure("x = cp.asarray(host)")]
    assert (kinds, on_gpu.only("pinned_growth").bytes) == (["pinned_growth"], 256 * M)
    on_gpu.follow(on_gpu.plan("pinned_growth"), reruns=False)
    assert on_gpu.kernel.get("cp.get_default_pinned_memory_pool().n_free_blocks()") == 0


@pytest.mark.cupy
def test_pinned_rounding(on_gpu):
    on_gpu.measure("import cupyx\nstaging = cupyx.empty_pinned(275 * M, 'u1')")
    assert "275 MiB of pinned memory from line 3 takes 512 MiB" in on_gpu.shown.text
    assert (on_gpu.only("pinned_rounding").bytes, on_gpu.plan("pinned_rounding")) == (237 * M, None)


@pytest.mark.cupy
@pytest.mark.parametrize(
    "loop",
    [
        "total = cp.zeros(128)\nfor p in pieces:\n    total += cp.asarray(p)\nresult = total",
        "seen = []\nfor i in range(300):\n    seen.append(float(one * i))\nresult = np.array(seen)",
    ],
)
def test_small_transfers(on_gpu, loop):
    on_gpu.run("pieces, one = [np.full(128, i * 1.0) for i in range(300)], cp.ones(())")
    assert "300 times" in cure(on_gpu, "small_transfers", loop)[0].message


ROWS = "rows, a = [np.full(16, i * 1.0) for i in range(400)], cp.ones((400, 64))\nimport math"
GATHERING = "seen = []\nfor i in range(400):\n    seen.append({})\n    {}"
ADDING = "total = cp.zeros(16)\nfor row in rows:\n    {}"
# The copy does more in each of these than to move a value.
NEEDED_COPIES = {
    "a number for math": GATHERING.format("float(math.sqrt(a[i].mean()))", "pass"),
    "a number for Python": GATHERING.format("float(int(a[i].sum()) / 64)", "pass"),
    "a value that changes later": GATHERING.format("float(a[0, 0])", "a += 1"),
    "a list that the loop reads": GATHERING.format("float(a[i].sum())", "last = seen[-1]"),
    "a piece that changes first": ADDING.format("total += cp.asarray(row)\n    rows[-1] *= 0.5"),
    "an upload that is kept": ADDING.format("total = cp.asarray(row)"),
}


@pytest.mark.cupy
@pytest.mark.parametrize("name", NEEDED_COPIES)
def test_a_small_transfer_that_is_needed_stays(on_gpu, name):
    on_gpu.run(ROWS)
    assert "small_transfers" in [finding.kind for finding in on_gpu.measure(NEEDED_COPIES[name])]
    assert on_gpu.plan("small_transfers") is None


@pytest.mark.gpu
def test_the_cure_of_small_transfers_is_tried(on_gpu):
    on_gpu.run(ROWS, "from unittest import mock\nfrom memexplorer.rewrite.plan.cures import copies")
    on_gpu.measure(GATHERING.format("float(a[i].sum())", "pass"))
    assert on_gpu.plan("small_transfers").ok
    on_gpu.run("right = copies.piece\nwrong = lambda *args: f'2 * {right(*args)}'")
    on_gpu.run(
        "report = next(r for r in mx.recording().reports[::-1] if r.gpu.count >= 400)\n"
        "with mock.patch.object(copies, 'piece', wrong):\n"
        "    verdict = report.findings[0].plan().verify()"
    )
    assert on_gpu.kernel.get("verdict.ok, 'differs' in verdict.reason") == (False, True)


@pytest.mark.cupy
@pytest.mark.host
def test_a_buffer_that_is_refilled_is_not_pinned(on_gpu):
    """An upload from pinned memory would still be under way when the next turn fills it."""
    on_gpu.run("host = np.zeros(40 * M, 'u1')")
    on_gpu.measure("for i in range(4):\n    host[...] = i\n    frame = cp.asarray(host)")
    assert on_gpu.only("pageable_transfer").snippet == ""
    assert on_gpu.plan("pageable_transfer") is None


@pytest.mark.gpu
def test_held_by_graph(on_gpu):
    pytest.importorskip("torch")
    on_gpu.run("import torch\nw = torch.ones(4 * M, device='cuda', requires_grad=True)")
    cell = (
        "losses = []\nfor i in range(6):\n    loss = (w * i).exp().sum()\n    losses.append(loss)\n"
        "result = np.array([each.item() for each in losses])"
    )
    cure(on_gpu, "held_by_graph", cell, "held_by_graph")


@pytest.mark.gpu
@pytest.mark.whole_card
def test_cache_starvation(on_gpu):
    pytest.importorskip("torch")
    on_gpu.run("import torch\nx = cp.ones(M)\nmost = int(0.55 * torch.cuda.mem_get_info()[0])")
    on_gpu.measure("torch.empty(most, dtype=torch.uint8, device='cuda');")
    assert on_gpu.only("cache_starvation").bytes == pytest.approx(on_gpu.kernel.get("most"), 0.01)
    on_gpu.follow(on_gpu.plan("cache_starvation"), reruns=False)
    assert on_gpu.measure("y = cp.empty(most, 'u1')") == []
    on_gpu.run("del y", "%gpumem free")


def test_no_figure_exceeds_what_was_recorded(user):
    user.run("a = xp.ones(4 * M)")
    found = user.measure("y = xp.stack([a, a * 2, a * 3, a * 4, a * 5]) * 2 + 1")
    assert found
    assert sum(finding.bytes for finding in found) <= user.peak(user.space) - 160 * M
    assert not any(unit in user.shown.text for unit in ("GiB.", "TiB"))
