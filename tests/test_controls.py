"""Release and limits."""

import numpy as np
import pytest
from support import HAS_GPU, M

import memexplorer as mx

KINDS = "[(f.kind, f.bytes) for f in %s.findings]"
no_gpu = pytest.mark.skipif(HAS_GPU, reason="with a GPU, limits apply to it")


@pytest.fixture(
    params=[
        pytest.param("kernel", marks=pytest.mark.host),
        pytest.param("cupy_kernel", marks=pytest.mark.cupy),
    ]
)
def k(request):
    kernel = request.getfixturevalue(request.param)
    kernel.run("mx.release('all'); import weakref")
    return kernel


def test_held_by_output(k):
    k.run("a = xp.zeros(4 * M, 'u1'); gone = weakref.ref(a)")
    shown, other = k.run("a").count, k.run("'text'").count
    assert "%gpumem free outputs" in k.run("%%gpumem -o r\ndel a").text
    assert k.get(KINDS % "r") == k.get(KINDS % "mx.snapshot()") == [("held_by_output", 4 * M)]
    assert f"Out[{shown}]" in k.run("%gpumem who").text
    assert "no longer live 4 MiB" in k.run("%gpumem free outputs").text
    assert k.get(f"gone() is None, Out[{other}]") == (True, "text")
    k.run("5")
    assert k.get("_") == 5


def test_reset_out_leaves_the_array_and_we_do_not(k):
    k.run("xp.zeros(4 * M, 'u1')")
    k.run("%reset -f out")
    assert k.get("mx.release('outputs').freed_bytes") == 4 * M


def test_a_variable_is_never_deleted(k):
    k.run("a = xp.zeros(4 * M, 'u1')\na")
    assert "4 MiB stays live, held by `a`" in k.run("%gpumem free outputs").text
    assert k.get("a.size") == 4 * M


@pytest.mark.parametrize("error", ["ValueError", "KeyboardInterrupt"])
def test_held_by_traceback(k, error):
    failed = k.attempt(
        f"%%gpumem -o r\ndef f():\n    t = xp.empty(4 * M, 'u1')\n    raise {error}\nf()"
    )
    assert k.get(KINDS % "r") == [("held_by_traceback", 4 * M)]
    assert "the last traceback (local t of f)" in failed.text
    released = k.run("%gpumem free traceback").text
    assert "no longer live 4 MiB" in released
    assert "%debug" in released


def test_after_free_all_only_variables_are_live(k):
    k.run("import functools\nmine = xp.empty(M, 'u1')\nxp.zeros(2 * M, 'u1')")
    k.run("f = functools.cache(lambda: xp.empty(3 * M, 'u1')); f();")
    k.run("c = [xp.empty(4 * M, 'u1')]; c.append(c); del c")
    k.attempt("(lambda t: 1 / 0)(xp.empty(5 * M, 'u1'))")
    k.run("%gpumem free all")
    assert k.get("mx.snapshot().arrays.query('bytes >= 2**14').holders.tolist()") == [["mine"]]
    assert k.get("xp is np or pool.used_bytes() == pool.total_bytes() == M")


def test_diff_of_cells(k):
    first = k.run("a, b = xp.empty(M, 'u1'), xp.empty(2 * M, 'u1')").count
    k.run("del a; box = [xp.empty(8 * M, 'u1')]")
    last = k.run("b = xp.empty(5 * M, 'u1')").count
    lines = [
        " ".join(line.split()) for line in k.run(f"%gpumem diff {first} {last}").text.split("\n")
    ]
    assert "net +10 MiB 2 new, 2 freed" in lines[0]
    assert [line.split()[:2] + line.split()[4:5] for line in lines[3:]] == [
        ["new", "+8", "box[0]"],
        ["rebound", "+3", "b"],
        ["freed", "-1", "a"],
    ]
    assert "net +3 MiB" in k.run("%gpumem diff").text


@pytest.mark.parametrize("size", ["8MiB", "8 mib", "'8 MiB'"])
def test_a_cells_limit_holds_and_is_restored(k, size):
    if HAS_GPU and k.get("xp is np"):
        pytest.skip("with a GPU, limits apply to it")
    failed = k.attempt(
        f"%%gpumem --limit {size}\na = xp.empty(4 * M, 'u1')\nb = xp.empty(6 * M, 'u1')"
    )
    assert "MemoryError" in failed.errors[0]
    k.run("b = xp.empty(60 * M, 'u1')")
    assert "limit off" in k.run("%gpumem limit").text


def test_max_peak(k):
    if HAS_GPU and k.get("xp is np"):
        pytest.skip("with a GPU, the guard applies to it")
    k.run("%%gpumem --max-peak 4MiB\nxp.empty(4 * M, 'u1');")
    failed = k.attempt("%%gpumem --max-peak 3 MiB\nxp.empty(4 * M, 'u1'); ran = True")
    assert (failed.status, k.get("ran")) == ("error", True)
    assert "the peak was 4 MiB, 1 MiB over" in failed.traceback


@pytest.mark.host
@no_gpu
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("limit 1,500 MB", "ambiguous"),
        ("limit -2GB", "negative"),
        ("limit 0", "allow nothing"),
        ("limit 1GB --device 3", "no device 3"),
        ("free everything", "cannot release 'everything'"),
        ("diff 1 2 3", "at most two"),
    ],
)
def test_bad_input_names_the_cause(kernel, line, cause):
    assert cause in kernel.attempt(f"%gpumem {line}").stderr


@pytest.mark.host
@no_gpu
def test_a_host_limit(kernel):
    kernel.run("a = np.empty(8 * M, 'u1')")
    assert "under the 8 MiB already live" in kernel.run("%gpumem limit 4 MiB").text
    assert "MemoryError" in kernel.attempt("np.empty(M, 'u1')").errors[0]
    kernel.run("%gpumem who\n%gpumem limit 50%\nb = np.empty(M, 'u1')")


@pytest.mark.cupy
@pytest.mark.whole_card
def test_cache_and_pinned_against_the_counters(cp):
    import cupyx

    mine = cp.cuda.MemoryPool()
    with mx.track():
        cp.cuda.set_allocator(mine.malloc)
        cp.empty(64 * M, "u1")
        small = cp.empty(2 * M, "u1")
        cp.empty(100 * M, "u1")
        cupyx.empty_pinned(4 * M, "u1")
        free = cp.cuda.runtime.memGetInfo()[0]
        released = mx.release()
    assert (released.freed_bytes, released.returned_bytes, mine.total_bytes()) == (
        0,
        100 * M,
        64 * M,
    )
    assert cp.cuda.runtime.memGetInfo()[0] - free == 100 * M
    assert "62 MiB of cache is stuck" in repr(released)
    assert mx.release("pinned").returned_bytes == 4 * M
    assert cp.get_default_pinned_memory_pool().n_free_blocks() == 0


@pytest.mark.gpu
@pytest.mark.whole_card
def test_a_release_shows_in_nvml(cp):
    import pynvml

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByPciBusId(cp.cuda.Device().pci_bus_id)
    cp.empty(256 * M, "u1")
    used = pynvml.nvmlDeviceGetMemoryInfo(card).used
    assert (
        mx.release().returned_bytes == 256 * M == used - pynvml.nvmlDeviceGetMemoryInfo(card).used
    )


@pytest.mark.cupy
def test_cupys_memo(cp):
    mx.snapshot()
    remembered = cp.memoize()(lambda: cp.empty(M, "u1"))
    remembered()
    assert "remembered (cached results)" in repr(mx.snapshot())
    assert mx.release("memo").freed_bytes == M


@pytest.mark.cupy
@pytest.mark.filterwarnings("ignore:Before CuPy")
def test_limits_follow_the_pool_in_use(cp, pool):
    mine = cp.cuda.MemoryPool()
    cp.cuda.set_allocator(mine.malloc)
    mx.set_limit("50%")
    assert (mine.get_limit(), pool.get_limit()) == (cp.cuda.Device().mem_info[1] // 2, 0)
    mx.set_limit("2GB")
    with pytest.raises(cp.cuda.memory.OutOfMemoryError), mx.track(limit="1 MiB"):
        cp.empty(2 * M, "u1")
    assert mine.get_limit() == 2 * 10**9
    mx.set_limit(None)
    assert mine.get_limit() == 0
    cp.cuda.set_allocator(None)
    with pytest.warns(UserWarning, match="ignores limits"):
        mx.set_limit("1GB")


@pytest.mark.cupy
def test_an_older_cupy_gets_a_warning(cp, monkeypatch):
    monkeypatch.setattr(cp, "__version__", "13.6.0")
    with pytest.warns(UserWarning, match="wrong values"):
        mx.set_limit("1GB")


@pytest.mark.standin
@pytest.mark.filterwarnings("ignore:Before CuPy")
def test_a_limit_is_per_device(cp, pool):
    mx.set_limit(np.int64(M), device=1)
    with cp.cuda.Device(1):
        limit = pool.get_limit()
        mx.set_limit(None)
    assert (limit, pool.get_limit()) == (M, 0)


@pytest.mark.cupy
def test_limits_that_end_out_of_order(pool):
    first, second = mx.track(limit="10 MiB"), mx.track(limit="20 MiB")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    between = pool.get_limit()
    second.__exit__(None, None, None)
    assert (between, pool.get_limit()) == (20 * M, 0)
