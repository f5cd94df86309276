"""PyTorch's peak is the true one or unavailable, whatever its history and its settings."""

import pytest
from support import HAS_GPU, M, libraries
from support.kernel import Kernel

import memexplorer as mx

pytestmark = [pytest.mark.cupy, pytest.mark.xdist_group("pytorch peaks"), libraries.needs("torch")]
START = """
import memexplorer as mx, torch, time
from memexplorer.sources.gpu import pytorch_history as history
M = 2**20
def new(size):
    return torch.empty(int(size * M), dtype=torch.uint8, device="cuda")
def steps(count, size):
    for _ in range(count):
        new(size), new(19.5), new(1 / 1024)
def configure(max_split=0, divisions=0):
    torch.cuda.empty_cache()
    if standin:
        standin.state.max_split, standin.state.divisions = max_split * M or -1, divisions
    else:
        chosen = {"max_split_size_mb": max_split, "roundup_power2_divisions": divisions}
        text = ",".join(f"{name}:{value}" for name, value in chosen.items() if value)
        torch.cuda.memory._set_allocator_settings(text)  # what it omits goes back to its default
"""
STAND_IN = "import support.standin_torch as standin; standin.install()"
STEP = (200 + 20) * M + 1024  # 19.5 MiB keep the rest of their segment
LATEST = "mx.recording().reports[-1]"


@pytest.fixture(scope="module")
def started():
    with Kernel() as kernel:
        kernel.run("standin = None" if HAS_GPU else STAND_IN)
        kernel.run(f"%load_ext memexplorer\n{START}")
        kernel.run("new(1);")
        yield kernel


@pytest.fixture
def k(started):
    started.run("x = None; configure(); history.MAX_EVENTS = 200_000")
    started.run("torch.cuda.reset_peak_memory_stats()")
    return started


def test_a_silent_rerun_never_reads_zero(k, tmp_path):
    k.run("steps(2, 200)")
    assert k.get(f"{LATEST}.gpu.peak_bytes, {LATEST}.torch.count") == (STEP, 6)
    k.run("steps(3, 100)")
    usages = f"({LATEST}.gpu, {LATEST}.torch, {LATEST}.devices[0])"
    assert k.get(f"[(u.peak_bytes, u.count) for u in {usages}]") == [(None, 9)] * 3
    card = k.get(f"' '.join(repr({LATEST}).split())")
    assert ("peak unavailable" in card, "and at most 220 MiB" in card) == (True, True)
    assert "0 allocations" not in card
    k.run(f"%gpumem save {tmp_path}/a.mxr")
    loaded = mx.load(tmp_path / "a.mxr")
    assert [report.torch.peak_bytes for report in loaded.reports[-2:]] == [STEP, None]
    assert loaded.to_frame().query("space == 'torch:0'").peak_bytes.isna().iloc[-1]


@pytest.mark.parametrize(
    ("cell", "peak"),
    [
        ("pass", 0),
        ("x = new(50)", 50 * M),  # all that was allocated is still there
        ("x = new(200)\nwith mx.track(): x = None", 200 * M),  # a sample saw it as high as ever
    ],
)
def test_the_counters_alone_give_the_peak_where_they_leave_no_doubt(k, cell, peak):
    k.run("new(200); torch.cuda.empty_cache()")
    k.run(cell)
    assert k.get(f"{LATEST}.torch.peak_bytes") == peak


def test_a_reset_by_the_user_is_no_proof_of_a_low_peak(k):
    k.run("steps(1, 200)")
    k.run("new(100); torch.cuda.reset_peak_memory_stats(); new(2);")
    assert k.get(f"{LATEST}.torch.peak_bytes") is None
    k.run("new(100); torch.cuda.reset_accumulated_memory_stats(); x = new(2)")
    assert k.get(f"{LATEST}.torch.peak_bytes") == 100 * M


def test_a_rerun_that_outruns_the_history_has_its_true_peak(k):
    k.run("history.MAX_EVENTS = 50; steps(1, 200)")
    shown = k.run("%%gpumem -o r\nsteps(20, 200)")
    assert k.get("r.gpu.peak_bytes, r.gpu.count") == (STEP, 60)
    assert "peak +220 MiB" in shown.text
    k.run("%%gpumem -o r\nsteps(1, 200); steps(20, 100)")  # the highest has left the history
    assert k.get("r.gpu.peak_bytes") in (None, STEP)


@pytest.mark.parametrize(
    ("settings", "size", "taken"),
    [
        ("", 128.5, 128.5),
        ("max_split=128", 128.5, 130),
        ("max_split=128", 126.5, 126.5),
        ("divisions=4", 130, 160),
    ],
)
def test_a_block_has_the_size_that_the_allocators_settings_give_it(k, settings, size, taken):
    k.run(f"configure({settings}); start = torch.cuda.memory_allocated()")
    k.run(f"%%gpumem -o r\nnew({size});")
    assert k.get("torch.cuda.max_memory_allocated() - start") == taken * M
    assert k.get("r.torch.peak_bytes, r.lines.line[0].item()") == (taken * M, 2)


def test_a_replay_that_disagrees_with_the_counters_is_not_believed(k):
    k.run("history._SMALLEST_LARGE_SPLIT = 0")
    k.run("%%gpumem -o r\nnew(19.5);")
    k.run("history._SMALLEST_LARGE_SPLIT = M")
    assert k.get("r.torch.peak_bytes") == 20 * M
