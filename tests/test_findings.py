"""What findings count, and healthy programs, which must raise no alarm."""

import importlib.util
import random
import shutil
import subprocess

import numpy as np
import pytest
from support import HAS_GPU, M
from support.cells import plans_by_pass
from support.kernel import Kernel

import memexplorer as mx
from memexplorer.diagnose import segments, transfers


@pytest.fixture
def measure(shell, xp):
    return lambda cell, setup="": shell.measure(
        f"import {xp.__name__} as cp, numpy as np\nM = 2**20\n{setup}", cell
    )


@pytest.fixture
def on_gpu(shell, cp):
    top = "import cupy as cp, numpy as np\nM = 2**20\npool = cp.get_default_memory_pool()\n"
    return lambda cell, setup="": shell.measure(top + setup, cell)


def only(report, kind):
    (finding,) = (finding for finding in report.findings if finding.kind == kind)
    return finding


def test_widening(measure):
    finding = only(
        measure("a = x * 2\nb = a * w\nc = b + x", "x, w = cp.ones(M, 'f4'), cp.ones(1)"),
        "widening",
    )
    assert (finding.line, finding.bytes) == (3, 4 * M)
    assert "`w` is float64 and widens `a` from float32" in finding.message


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["cp.argsort(x)", "cp.median(x)", "x[x > 0.5]"])
def test_workspace(on_gpu, shell, call):
    report = on_gpu(f"y = {call}", "x = cp.random.random(64 * M, 'f4')")
    mask = 64 * M * call.startswith("x[")
    finding = only(report, "workspace")
    assert finding.bytes == pytest.approx(
        report.gpu.peak_bytes - mask - shell.names["y"].data.mem.size, abs=2048
    )
    assert f"`{call}` on line 2" in finding.message


@pytest.mark.cupy
@pytest.mark.usefixtures("whole_heap")
def test_transfers_are_counted_by_line(on_gpu):
    cell = (
        "x = cp.asarray(h)\nx.get(out=p)\ny = cp.asarray(p)\nx.set(h)\nfloat(x[0]); bool(x[1])\n"
        "q = cupyx.empty_pinned(9)"
    )
    report = on_gpu(cell, "import cupyx; h = np.ones(1000); p = cupyx.empty_like_pinned(h)")
    found = {
        (c.frame.line, c.up, c.pinned, c.count, c.bytes)
        for c in transfers.by_line(report._record, report._span)
    }
    assert found == {
        (2, True, False, 1, 8000),
        (3, False, True, 1, 8000),
        (4, True, True, 1, 8000),
        (5, True, False, 1, 8000),
        (6, False, False, 2, 16),
    }


LEAKY = """#include <cuda_runtime.h>
extern "C" int op(int early) {
    void *p; cudaMalloc(&p, 24 << 20);
    if (early) return 1;
    return cudaFree(p);
}"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_native_leak(cupy_kernel, tmp_path):
    (tmp_path / "op.cu").write_text(LEAKY)
    subprocess.run(
        ["nvcc", "-shared", "-Xcompiler", "-fPIC", "-o", "op.so", "op.cu"], cwd=tmp_path, check=True
    )
    k, leaks = (
        cupy_kernel,
        "[(f.bytes, f.line) for f in r.findings if f.kind == 'outside_pool_leak']",
    )
    k.run(f"import ctypes; op = ctypes.CDLL({str(tmp_path / 'op.so')!r}).op; cp.ones(1); op(0)")
    k.run("%%gpumem -o r\nfor _ in range(10): op(0)")
    assert k.get(leaks) == []
    k.run("%%gpumem -o r\nfor _ in range(10): op(1)")
    assert k.get(leaks) == [(240 * M, None)]
    shown = k.run(
        "%%gpumem -o r --driver\nop(0); a = cp.asarray(np.ones(M))\nfor _ in range(4): op(1)"
    )
    assert k.get(leaks) == [(96 * M, 3)]
    assert "4 × 24 MiB" in shown.text
    assert k.get("sorted((c.what, c.bytes) for c in r._span.observations.native)") == [
        ("device", 24 * M),
        ("device", 96 * M),
        ("upload", 8 * M),
    ]
    k.run("from memexplorer.sources.cupti import DriverWatch; other = DriverWatch(True)")
    assert "another profiler" in k.run("%%gpumem --driver\npass").text
    k.run("other.finish(r._record, r._span)")


FIRST_USES = {
    "jax": "for i in range(3):\n    y = (jax.numpy.ones((512, 512)) * i).sum().item()",
    "torch": "x = torch.ones(4, 8, 64, 64, device='cuda')\nfor _ in range(3):\n"
    "    y = torch.nn.functional.conv2d(x @ x, x[:, :, :3, :3]).sum().item()",
}


@pytest.mark.gpu
@pytest.mark.parametrize("library", FIRST_USES)
def test_the_first_use_of_a_library_is_no_leak(library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    with Kernel(XLA_PYTHON_CLIENT_MEM_FRACTION="0.02") as k:
        k.run(f"%load_ext memexplorer\nimport cupy, {library}\ncupy.ones(1);")
        k.run(f"%%gpumem -o r\n{FIRST_USES[library]}")
        assert k.get("r._span.after[2].outside > r._span.before[2].outside")
        assert k.get("[f.message for f in r.findings]") == []


@pytest.mark.host
@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a driver")
def test_the_driver_flag_without_a_driver(kernel):
    assert "--driver sees nothing" in kernel.run("%%gpumem --driver\npass").text


@pytest.mark.gpu
def test_the_async_pool(cp):
    with mx.track() as report:
        pool = cp.cuda.MemoryAsyncPool()
        pool.set_limit(0)
        cp.cuda.set_allocator(pool.malloc)
        kept = cp.empty(32 * M, "u1")
        cp.empty(256 * M, "u1")
        cp.cuda.Device().synchronize()
    assert (report.gpu.peak_bytes, report.gpu.net_bytes) == (288 * M, pool.used_bytes())
    reserved = pool.total_bytes()
    assert report._span.after[2].cached == reserved - pool.used_bytes() > 0
    assert mx.release().returned_bytes == reserved - pool.total_bytes() > 0


@pytest.mark.cupy
@pytest.mark.parametrize("seed", range(10))
def test_releasable_bytes_are_what_comes_back(cp, pool, seed):
    rng, held, streams = random.Random(seed), [], [cp.cuda.Stream.null, cp.cuda.Stream()]
    for _ in range(6):
        for _ in range(40):
            with rng.choice(streams):
                held.append(cp.empty(rng.randrange(1, 4 * M), "u1"))
            if rng.random() < 0.8:
                del held[rng.randrange(len(held))]
        holdings = mx.snapshot()._holdings
        found = segments.segments(holdings.rows, holdings.chunks[2], 2)
        total = pool.total_bytes()
        assert sum(segment.size for segment in found) == total
        pool.free_all_blocks()
        assert total - pool.total_bytes() == sum(s.size for s in found if not s.live)
        assert pool.free_bytes() == sum(segment.stuck for segment in found)


X = "x = cp.ones((512, 512))\nb = cp.ones(512)\n"
HEALTHY = {
    "gradient descent": "w = cp.zeros_like(x)\nfor _ in range(40):\n"
    "    grad = 2 * (w - x)\n    w -= 0.1 * grad",
    "momentum": "w = v = cp.zeros_like(x)\nfor _ in range(40):\n"
    "    v = 0.9 * v + (w - x)\n    w = w - 0.1 * v",
    "loss log": "losses = []\nfor i in range(40):\n"
    "    x = x * 0.9\n    losses.append(float(x.sum()))",
    "jacobi": "for _ in range(40):\n    x[1:-1] = 0.5 * (x[2:] + x[:-2])",
    "power iteration": "for _ in range(40):\n    b = x @ b\n    b /= cp.linalg.norm(b)",
    "solver": "for _ in range(12):\n    y = cp.linalg.solve(x + cp.eye(512), b)",
    "svd": "for _ in range(3):\n    u, s, vt = cp.linalg.svd(x[:64, :64])",
    "fft filter": "for _ in range(20):\n    y = cp.fft.ifft2(cp.fft.fft2(x) * 0.5).real",
    "fft sizes": "for n in range(500, 512):\n    y = cp.fft.rfft(x[:, :n])",
    "random walk": "for _ in range(40):\n    x += cp.random.standard_normal(x.shape)",
    "sorting": "for _ in range(12):\n    y = cp.sort(x, axis=1)",
    "deque": "import collections\nring = collections.deque(maxlen=50)\n"
    "for _ in range(30):\n    ring.append(x * 2)",
    "ring": "ring = [None] * 12\nfor i in range(60):\n    x = x + 1\n    ring[i % 12] = x",
    "window": "last = []\nfor _ in range(60):\n    last.append(x * 2)\n    last = last[-10:]",
    "comprehension": "data = [x * i for i in range(30)]",
    "dataset": "data = []\nfor i in range(30):\n    data.append(x * i)",
    "stacked": "parts = []\nfor _ in range(30):\n    parts.append(x * 2)\nwhole = cp.stack(parts)",
    "warm-up": "cache = {}\nfor i in range(100):\n"
    "    if i % 10 not in cache:\n        cache[i % 10] = x * 2\n    x = x + 1",
    "preallocated": "out = cp.empty((30, 512, 512))\nfor i in range(30):\n    out[i] = x * i",
    "ragged batches": "for i in range(60):\n    y = cp.ones((300 + i * 37 % 200, 1024)) * 2",
    "large then small": "big = cp.ones(32 * M)\ndel big\nsmall = b * 2",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_programs(measure, shell, xp, name):
    cell = HEALTHY[name]
    if (
        xp is not np
        and not HAS_GPU
        and any(word in cell for word in ("linalg", "fft", "random", "sort"))
    ):
        pytest.skip("the stand-in has no CUDA libraries")
    alarms = {"leak", "fragmentation", "churn", "outside_pool_leak", "never_reused"}
    found = measure(cell, X).findings
    for _ in range(3):
        shell.run(f"%%gpumem -o r --quiet\n{cell}")
        found += shell.names["r"].findings
    assert [finding.message for finding in found if finding.kind in alarms] == []


@pytest.mark.host
def test_no_button_where_another_line_sets_the_same_peak(shell):
    cell = "a = x + 1\nb = x + 2\nc = np.sqrt(a**2 + b**2)\nd = a + b + c"
    report = shell.measure("import numpy as np; x = np.ones(2**20)", cell)
    verdicts = [plan.verify() for _, plan in plans_by_pass(report)]
    assert verdicts
    assert [verdict.reason for verdict in verdicts if not verdict.ok] == []


QUIET = {
    "display": "x[:5]",
    "upload": "y = cp.asarray(host)",
    "download": "y = np.asarray(x.get() if hasattr(x, 'get') else x)",
    "one step": "y = x + 1",
    "in place": "x *= 0.5\nx += 1",
    "reduction": "total = x.sum(axis=0)",
    "copy": "y = x.copy()",
    "narrowing": "y = x.astype('f4')",
    "meant widening": "y = single.astype('f8')",
    "python scalar": "y = single * 0.5",
    "views": "a, b = x[:1024], x.T",
    "buffers": "out = cp.empty_like(x)\nfor _ in range(20):\n    cp.multiply(x, 2, out=out)",
    "swap": "u, v = x.copy(), x.copy()\nfor _ in range(20):\n    u, v = v, u\n    u += v",
    "small temporaries": "y = x.copy()\nedge = (x[0] * 2 + 1) / (x[1] + 3)",
    "log of numbers": "log = []\nfor i in range(50):\n    log.append(float(x[i].sum()))",
    "dataset": "data = [cp.full((256, 512), i * 1.0) for i in range(20)]",
    "class": "class Grid:\n    def __init__(self):\n        self.u = cp.zeros_like(x)\ng = Grid()",
    "mask": "keep = x > 0.5",
    "join": "y = cp.concatenate([x, x])",
    "function": "def scaled(a, k):\n    return a * k\ny = scaled(x, 3)",
    "deleting": "y = x + 1\ndel single",
    "small beside large": "y = cp.zeros((8, *x.shape))\nz = cp.exp(cp.sin(single[:512]))",
}


@pytest.mark.parametrize("name", QUIET)
def test_nothing_is_said_of_a_cell_that_wastes_nothing(measure, name):
    setup = "x, single = cp.ones((2048, 1024)), cp.ones((2048, 1024), 'f4'); host = np.ones(4 * M)"
    assert [finding.message for finding in measure(QUIET[name], setup).findings] == []
