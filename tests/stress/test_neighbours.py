"""Other magics, profilers and CUDA features, used while we record."""

import cProfile
import sys
import time
import tracemalloc

import numpy as np
import pytest
from support import M
from support.kernel import Kernel, script

import memexplorer as mx


@pytest.fixture
def last(xp, xp_kernel):
    """The kept bytes of the latest cell, and its lines that kept any."""
    report, space = "mx.recording().reports[-1]", "host" if xp is np else "gpu"
    lines = f"{report}.lines.query('net_bytes > 0 and line > 0')[['line', 'source']]"
    return lambda: xp_kernel.get(f"{report}.{space}.net_bytes, {lines}.values.tolist()")


MAKE = "a = xp.empty(M, 'u1')"


@pytest.mark.parametrize("magic", ["%%time", "%%capture"])
def test_cell_magics_around_a_silent_cell(xp_kernel, last, magic):
    xp_kernel.run(f"{magic}\n{MAKE}")
    assert last() == (M, [[2, MAKE]])


def test_reset(xp_kernel, last):
    xp_kernel.run(f"import gc; gc.collect(); {MAKE}")
    xp_kernel.run("%%gpumem\n%reset -f\nimport memexplorer as mx")
    assert last() == (-M, [])
    for command in ("", "who", "diff", "report", "free all"):
        assert xp_kernel.run(f"%gpumem {command}").text


def test_run(xp_kernel, last, tmp_path):
    (path := tmp_path / "job.py").write_text(f"import sys\n{MAKE}\nsys.exit(0)")
    xp_kernel.run(f"%%gpumem\n%run -i {path}")
    assert last() == (M, [[2, MAKE]])
    (path := tmp_path / "job.ipy").write_text("%%gpumem -o inner\nb = xp.empty(2 * M, 'u1')")
    xp_kernel.run(f"%run {path}")
    assert last()[0] == 2 * M


@pytest.mark.host
@pytest.mark.parametrize("above", ["\n", "changed = True\n"])  # patched in; reloaded whole
def test_autoreload_shows_the_new_source(tmp_path, above):
    pytest.importorskip("IPython.extensions.autoreload")  # IPython 7's needs Python 3.11

    def write(above, size):
        body = f"    return np.empty({size}, 'u1')"
        (tmp_path / "job.py").write_text(f"import numpy as np\n{above}def make():\n{body}\n")

    rows = "r.lines.query('count > 0')[['line', 'source']].values.tolist()"
    with Kernel() as kernel:
        write("", "2**20")
        kernel.run("%load_ext autoreload\n%autoreload 2\n%load_ext memexplorer")
        kernel.run(f"import os, sys; sys.path.append({str(tmp_path)!r}); import job")
        kernel.run("%%gpumem -o r\na = job.make()")
        assert kernel.get(rows) == [[3, "return np.empty(2**20, 'u1')"]]
        write(above, "3 * 2**20")
        kernel.get("os.utime(job.__file__, (0, os.path.getmtime(job.__file__) + 5))")
        kernel.run("%%gpumem -o r\nb = job.make()")
        assert kernel.get(rows) == [[4, "return np.empty(3 * 2**20, 'u1')"]]


DEBUG = """
from IPython.core.interactiveshell import InteractiveShell
run = InteractiveShell.instance().run_cell
run("%load_ext memexplorer\\nimport numpy as np", True)
run("def f():\\n    t = np.ones(2**20, 'u1')\\n    1 / 0", True)
run("%%gpumem\\nf()", True)
run("%gpumem who", True)
run("%%gpumem -o r\\n%debug", True)
run("print('peak', r.host.peak_bytes >> 20)", True)
"""


@pytest.mark.host
def test_debug_still_has_the_locals():
    shown, errors = script(DEBUG, stdin="p 'sum', int(t.sum()), len(t.repeat(3))\nq\n")
    assert f"('sum', {M}, {3 * M})" in shown
    assert "peak 3\n" in shown
    assert "memexplorer failed" not in errors


def test_other_profilers(xp, usage):
    def trace(frame, event, _):
        lines.append(frame.f_code is work.__code__ and event)
        return trace

    def work():
        first = xp.ndarray(M, "u1")
        del first
        return xp.ndarray(2 * M, "u1")

    lines, profile, tracing = [], cProfile.Profile(), sys.gettrace()
    with mx.track() as report:
        tracemalloc.start()
        sys.settrace(trace)
        kept = profile.runcall(work)
        sys.settrace(tracing)
        tracemalloc.stop()
    assert (usage(report).peak_bytes, usage(report).net_bytes) == (2 * M, 2 * M)
    assert lines.count("line") == 3
    assert work.__code__ in [entry.code for entry in profile.getstats()]


def test_a_profiler_that_reads_the_variables_and_allocates_loses_none(xp):
    def work():
        mine = [1]
        return len(mine), mine

    def profile(frame, event, _):
        if frame.f_code is work.__code__ and event == "c_call":
            assert "mine" in frame.f_locals  # so Python writes them back afterwards
            xp.ndarray(M, "u1")

    with mx.track():
        sys.setprofile(profile)
        try:
            result = work()
        finally:
            sys.setprofile(None)
    assert result == (1, [1])


@pytest.mark.cupy
def test_another_memory_hook(cp):
    class Counting(cp.cuda.MemoryHook):
        name, made, freed = "counting", 0, 0

        def malloc_postprocess(self, mem_size, **_):
            self.made += mem_size

        def free_postprocess(self, mem_size, **_):
            self.freed += mem_size

    from cupy.cuda.memory_hooks import LineProfileHook

    with Counting() as outer, mx.track() as report, LineProfileHook() as inner:
        for size in range(1, 50):
            kept = cp.empty(size * 1000, "u1")
    assert (report.gpu.allocated_bytes, report.gpu.net_bytes) == (
        outer.made,
        outer.made - outer.freed,
    )
    assert inner._root.used_bytes == outer.made


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["pool", "async"])
def test_graph_capture(cp, allocator):
    if allocator == "async":
        cp.cuda.set_allocator(cp.cuda.malloc_async)
    stream, strictest = cp.cuda.Stream(non_blocking=True), cp.cuda.runtime.streamCaptureModeGlobal
    with stream:
        x, out = cp.ones(M, "f4"), cp.zeros(M, "f4")
        cp.multiply(x + x, 0, out=out)  # compiles, and leaves a block in the cache
        with mx.track() as report:
            stream.begin_capture(strictest)
            with mx.track() as inner:
                cp.multiply(x + x, 3, out=out)
                time.sleep(0.15)  # the card is sampled meanwhile
            repr(inner), repr(mx.snapshot())
            graph = stream.end_capture()
        assert float(out[0]) == 0
        graph.launch()
        assert float(out.sum()) == 6 * M
    assert (report.gpu.peak_bytes, report.gpu.net_bytes) == (4 * M, 0)


# A failed assertion is the mildest error that lasts for the rest of the process.
BREAK = """%%gpumem
b = cp.empty(M, 'u1')
cp.RawKernel('extern "C" __global__ void k() { assert(false); }', 'k')((1,), (1,), ())
cp.cuda.Device().synchronize()"""


@pytest.mark.gpu
def test_a_card_in_a_sticky_error_state(tmp_path):
    with Kernel() as kernel:
        kernel.run("%load_ext memexplorer\nimport cupy as cp\nM = 2**20")
        kernel.run("a = cp.fft.fft(cp.ones(M)); work = [1, 2]")
        broken = kernel.attempt(BREAK)
        assert broken.errors == ["CUDARuntimeError"]
        assert "cudaErrorAssert" in broken.traceback
        assert "kept +1 MiB" in broken.text
        assert "memexplorer failed" not in broken.stderr
        assert kernel.run("%%gpumem\nsum(work)").value == "3"
        assert kernel.attempt("cp.empty(64 * M)").errors == ["CUDARuntimeError"]
        for command in ("", "who", "doctor", f"save {tmp_path}/broken.mxr"):
            assert kernel.run(f"%gpumem {command}").text
        assert "restart" in kernel.attempt("%gpumem free all").stderr
        kernel.run("%unload_ext memexplorer")
