"""PyTorch's bytes count against a plan's size, though its code is not rewritten."""

import pytest
from support import HAS_GPU, M, libraries
from support.kernel import Kernel

pytestmark = [pytest.mark.cupy, pytest.mark.xdist_group("pytorch plans"), libraries.needs("torch")]
START = """import memexplorer as mx, torch
M = 2**20
def new(size):
    return torch.empty(size * M, dtype=torch.uint8, device="cuda")"""
# The cells so far are forgotten, as in a kernel that has just started.
AFRESH = """%unload_ext memexplorer
%reset -f
import gc, torch
gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
h = get_ipython().history_manager.input_hist_raw; h[:] = [''] * len(h); del h"""
STEP = "new(200), new(200);"
TRAINING = """layers = [torch.nn.Linear(1024, 1024) for _ in range(8)]
model = torch.nn.Sequential(*layers).cuda()
for _ in range(3):
    model(torch.ones(2**16, 1024, device="cuda")).square().mean().backward()"""


@pytest.fixture(scope="module")
def started():
    with Kernel() as kernel:
        if not HAS_GPU:
            kernel.run("import support.standin_torch as standin; standin.install()")
        kernel.run("%load_ext memexplorer\nimport torch; torch.empty(1, device='cuda');")
        yield kernel


@pytest.fixture
def k(started):
    for cell in (AFRESH, "%load_ext memexplorer", START):
        started.run(cell)
    return started


def asked(k, plan):
    """Whether it fits, its peak, and its words."""
    return k.get(f"[(p.fits, p.peak_before, ' '.join(repr(p).split())) for p in [{plan}]][0]")


def test_a_notebook_fits_only_with_its_tensors(k):
    for cell in ("weights = new(100)", STEP, f"for _ in range(3):\n    {STEP}"):
        k.run(cell)
    fits, peak, words = asked(k, "mx.plan(256 * M)")
    assert (fits, peak, "PyTorch takes up to 500 MiB" in words) == (False, 500 * M, True)
    assert asked(k, "mx.plan(1024 * M)")[:2] == (True, 500 * M)


def test_a_cells_fix_gives_the_real_peak_or_says_that_it_is_unknown(k):
    first = k.run(STEP).count
    assert asked(k, "mx.recording().reports[-1].plan(256 * M)")[:2] == (False, 400 * M)
    again = k.run(f"for _ in range(3):\n    {STEP}").count
    assert asked(k, "mx.recording().reports[-1].plan(256 * M)")[0] is None
    real, unknown = (k.run(f"%gpumem fix {count}").text for count in (first, again))
    assert ("peak of 400 MiB" in real, "peak is not known" in unknown) == (True, True)
    assert not any(words in real + unknown for words in ("floor", "0 B"))


def test_a_peak_that_an_earlier_one_hides_from_the_counters_leaves_a_doubt(k):
    k.run("%unload_ext memexplorer")
    k.run(f"{STEP}\nh = get_ipython().history_manager.input_hist_raw; h[:] = [''] * len(h)")
    k.run("%load_ext memexplorer")
    k.run(STEP)
    assert asked(k, "mx.plan(256 * M)")[0] is None


def test_nothing_already_fits_after_running_out(k):
    k.run("%gpumem limit 700MiB")
    failed = k.attempt("a = new(400)\nb = new(400)")
    k.run("%gpumem limit off")
    assert failed.errors == ["OutOfMemoryError"]
    assert asked(k, "mx.plan(700 * M)")[:2] == (False, 800 * M)
    assert asked(k, "mx.plan(4096 * M)")[0] is None


@pytest.mark.gpu
def test_real_training_counts_with_its_activations(k):
    count = k.run(TRAINING).count
    real = k.get("torch.cuda.max_memory_allocated()")
    fits, peak, words = asked(k, "mx.plan('1GiB')")
    assert (real > 2048 * M, fits, peak) == (True, False, pytest.approx(real, rel=0.05))
    assert "PyTorch takes up to" in words and asked(k, "mx.plan('16GiB')")[0] is True
    assert "PyTorch takes up to" in k.run(f"%gpumem fix {count}").text
