"""CuPy cells in a real kernel, against arithmetic and the pool's own counters."""

import pytest
from support import M
from support.kernel import Kernel

pytestmark = pytest.mark.cupy
FIGURES = "r.gpu.peak_bytes, r.gpu.net_bytes, r.gpu.allocated_bytes, r.gpu.count"
LINES = "r.lines.query('space == \"cuda:0\"')[['line', 'peak_bytes', 'net_bytes']].values.tolist()"
COUNTER = """
class Counter(cp.cuda.MemoryHook):
    high = 0
    def malloc_postprocess(self, **_):
        self.high = max(self.high, pool.used_bytes())
"""


def test_an_expression_cold_and_warm(cupy_kernel):
    k = cupy_kernel
    k.run("x = cp.ones(64 * M, 'f4')")
    shown = k.run("%%gpumem -o r\ny = 2 * (cp.sin(x) + 1)")
    assert k.get(FIGURES) == (512 * M, 256 * M, 768 * M, 3)
    assert k.get(LINES) == [[2, 512 * M, 256 * M]]
    assert "peak +512 MiB   kept +256 MiB   3 allocations" in shown.text
    assert "y float32 (67108864,)" in shown.text
    k.run("%%gpumem -o r\ny = 2 * (cp.sin(x) + 1)")
    assert k.get(FIGURES) == (512 * M, 0, 768 * M, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["cp.argsort(x)", "cp.median(x)", "x[x > 0.5]", "cp.fft.rfft(x)"])
def test_library_calls_match_the_pool_to_the_byte(cupy_kernel, call):
    k = cupy_kernel
    k.run(COUNTER + "x = cp.random.random(4 * M + 3, 'f4'); start = pool.used_bytes()")
    k.run(f"%%gpumem -o r\nwith Counter() as counter:\n    y = {call}")
    assert k.get("r.gpu.peak_bytes") == k.get("counter.high - start") > 0
    assert k.get("r.gpu.net_bytes") == k.get("pool.used_bytes() - start")
    assert [row[0] for row in k.get(LINES)] == [3]


def test_threads(cupy_kernel):
    k = cupy_kernel
    k.run(
        "%%gpumem -o r\n"
        "box = [cp.empty(8 * M, 'u1')]\n"
        "def work():\n"
        "    box.clear()\n"
        "    box.append(cp.empty(2 * M, 'u1'))\n"
        "worker = threading.Thread(target=work); worker.start(); worker.join()"
    )
    assert k.get(LINES) == [[2, 8 * M, 8 * M], [4, 0, -8 * M], [5, 0, 2 * M]]


def test_a_pool_of_the_users(cupy_kernel):
    k = cupy_kernel
    k.run(
        "%%gpumem -o r\n"
        "mine, other = cp.cuda.MemoryPool(), cp.cuda.MemoryPool()\n"
        "cp.cuda.set_allocator(mine.malloc)\n"
        "a = cp.empty(M, 'u1')\n"
        "with cp.cuda.using_allocator(other.malloc):\n"
        "    b = cp.empty(2 * M, 'u1')"
    )
    assert k.get(LINES) == [[4, M, M], [6, 2 * M, 2 * M]]
    assert k.get("mine.used_bytes(), other.used_bytes()") == (M, 2 * M)
    assert k.get("cp.cuda.get_allocator().__self__ is mine")


def test_an_older_array_counts_and_its_free_is_seen(cupy_kernel):
    k = cupy_kernel
    k.run("%unload_ext memexplorer\nold = cp.empty(4 * M, 'u1'); start = pool.used_bytes()")
    k.run("%load_ext memexplorer")
    k.run("%%gpumem -o r\ndel old")
    assert k.get(FIGURES) == (0, -4 * M, 0, 0)
    assert k.get("r.gpu.start_bytes") == k.get("start")
    assert k.get(LINES) == [[2, 0, -4 * M]]


def test_a_view_keeps_its_whole_block_once(cupy_kernel):
    cupy_kernel.run("%%gpumem -o r\na = cp.empty(M, 'u1')\nb = a[:10]; del a")
    assert cupy_kernel.get(FIGURES) == (M, M, M, 1)


def test_errors_and_interrupts_keep_the_report(cupy_kernel):
    k = cupy_kernel
    failed = k.attempt("%%gpumem -o r\na = cp.empty(M, 'u1')\n1 / 0")
    assert (failed.errors, k.get(FIGURES)) == (["ZeroDivisionError"], (M, M, M, 1))
    code = "%%gpumem -o r\nb = cp.empty(2 * M, 'u1')\nprint(flush=True); time.sleep(60)"
    stopped = k.attempt(code, on_print=k.manager.interrupt_kernel)
    assert (stopped.errors, k.get("r.gpu.net_bytes")) == (["KeyboardInterrupt"], 2 * M)


def test_cupy_imported_inside_the_measured_cell():
    with Kernel() as k:
        k.run("%load_ext memexplorer")
        assert k.get("'cupy' not in __import__('sys').modules")
        k.run("%%gpumem -o r\nimport support; cp = support.import_cupy()\na = cp.empty(1024, 'u1')")
        assert k.get(LINES) == [[3, 1024, 1024]]


@pytest.mark.gpu
@pytest.mark.whole_card
def test_the_parts_add_up_to_the_card(cupy_kernel):
    k = cupy_kernel
    k.run("cp.ones(1)")
    k.run("%%gpumem -o r\na = cp.empty(1024 * M, 'u1')")
    before, after = k.get("tuple(r._span.before[2]), tuple(r._span.after[2])")
    assert abs(after[2] - before[2]) <= 2 * M  # the driver hands out pages of 2 MiB
    assert sum(after[:6]) == after[6]
    shown = k.run(
        "%%gpumem -o r\nraw = cp.cuda.runtime.malloc(64 * M); time.sleep(0.3)\n"
        "cp.cuda.runtime.free(raw)"
    )
    outside = k.get("r.timeline.query('space == \"cuda:0\"').outside_bytes.tolist()")
    assert (max(outside) - outside[0], outside[-1] - outside[0]) == (64 * M, 0)
    assert "outside pool" in shown.text


@pytest.mark.gpu
def test_loading_and_recording_start_no_cuda():
    with Kernel() as k:
        k.run("%load_ext memexplorer")
        k.run("%%gpumem -o r\nimport cupy, ctypes")
        k.run("%gpumem\n%gpumem doctor")
        not_initialised = 3
        assert (
            k.get("ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(ctypes.byref(ctypes.c_int()))")
            == not_initialised
        )
        assert k.get("r.gpu.tracked, r.gpu.peak_bytes") == (True, 0)
