"""The largest value of a constant that fits is within a tenth of the truth, or is not known."""

import math

import pytest
from IPython.core.error import UsageError
from support import M
from support.whole import with_limit

import memexplorer as mx

on_the_host = pytest.mark.usefixtures("no_card")
pytestmark = pytest.mark.host
START = "import numpy as np\nfrom scipy import ndimage"
BUDGET = 16 * M
SQUARES = "x = np.ones(({0}, {0}))\ny = x + 1"  # 16 bytes for each of n * n
MOST = math.isqrt(BUDGET // 16)


@pytest.fixture
def no_card(monkeypatch):
    """Limits apply to the host, even once another test has imported CuPy."""
    monkeypatch.setattr("memexplorer.actions.limits._card", lambda _: None)


def inside(head, body):
    return f"{head}\n" + "\n".join(f"    {line}" for line in body.split("\n"))


def asked(shell, *cells, name="N", kinds=()):
    shell.restart([START, *cells])
    return mx.largest(name, BUDGET, kinds)


def fits(shell, cells, budget=BUDGET):
    try:
        with_limit(shell, cells, budget)
    except MemoryError:
        return False
    return True


@pytest.mark.parametrize(
    ("cells", "line"),
    [
        (["N = 256", SQUARES.format("N")], "N = {}"),
        (["N, M = 2**8, 3", SQUARES.format("N")], "N, M = {}, 3"),
        ([inside("def main():", "N = 256\n" + SQUARES.format("N")), "main()"], "    N = {}"),
        ([inside("def f(a, N=256):", SQUARES.format("N")), "f(1)"], "def f(a, N={}):"),
        (
            [
                "import dataclasses\n@dataclasses.dataclass\nclass Grid:\n    N: int = 2**8",
                SQUARES.format("Grid().N"),
            ],
            "    N: int = {}",
        ),
        (
            ["N = 256", "def f(a):\n    N = len(a)\n    return a + N", "y = f(np.ones((N, N)))\n"],
            "N = {}",
        ),
    ],
)
def test_it_finds_the_constant_and_sets_it(shell, cells, line):
    found = asked(shell, *cells)
    assert 0.95 * MOST < found.size == found.size_with_edits <= MOST
    assert f"\n+{line.format(found.size)}\n" in f"{found.diff}\n"
    assert found.unscaled == []


def test_a_size_keeps_its_factors_and_can_go_down(shell):
    assert asked(shell, "N = 257", SQUARES.format("N")).size % 16 == 1
    assert 0.95 * MOST < asked(shell, "N = 1200", SQUARES.format("N")).size <= MOST


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("n = 5", "no cell that has run assigns `N`"),
        ("N = 5\nN += 1", r"more than once, on line 1 of In\[\d+\] and line 2"),
        ("N = 5\ndef f():\n    global N\n    N = 6", "more than once"),
        ("def f(N=1): pass\ndef g():\n    N = 2", "ask for `f.N` or `g.N`"),
        ("N = 1e3", "not a whole number"),
        ("N = (3, 4)", "not a whole number"),
        ("N = True", "not a whole number"),
        ("N = len(np.ones(3))", "not a constant"),
        ("for i in (1, 2):\n    N = 2 * i", "not a constant, but changes"),
    ],
)
def test_it_says_why_a_name_will_not_do(shell, code, message):
    with pytest.raises(ValueError, match=message):
        asked(shell, code)


@on_the_host
def test_edits_let_a_larger_size_fit(shell):
    cells = [START, "N = 256", "x = np.ones((N, N))\ny = x + 1\nz = y * 2", "w = z - 1"]
    counts = shell.restart(cells)
    found = mx.largest("N", BUDGET, ["delete"])
    assert found.size == pytest.approx(math.isqrt(BUDGET // 32), rel=0.04)
    assert found.size_with_edits == pytest.approx(MOST, rel=0.04)
    assert f"Set `N = {found.size}` on line 1 of In[{counts[1]}]" in str(found)
    edited = [found.edits.get(count, cell) for count, cell in zip(counts, cells, strict=True)]
    assert edited[1] == f"N = {found.size_with_edits}"
    assert fits(shell, edited)
    assert not fits(shell, [START, edited[1], *cells[2:]])


@on_the_host
def test_it_answers_after_running_out_of_memory(shell):
    assert not fits(shell, [START, "N = 1200", SQUARES.format("N")])
    assert 0.95 * MOST < mx.largest("N", BUDGET, []).size <= MOST


def test_a_setting_from_outside_and_a_few_timings_are_not_in_the_way(shell):
    setting = "%load_ext memexplorer\nimport os, timeit\nk = int(os.environ.get('UNSET', 2))"
    timing = "times = np.array(timeit.repeat(x.sum, number=1, repeat=3))"
    found = asked(shell, setting, "N = 512", "x = np.ones((k, N, N))", timing)
    assert 0.95 * MOST < found.size <= MOST


def test_the_magic_inserts_the_text_and_needs_a_size(shell):
    shell.restart([START, "N = 256", "x = np.ones((N, N), 'f8')"])
    shell.run("%gpumem plan 8MiB --largest N --insert")
    assert 980 < int(shell.ipython.rl_next_input.removeprefix("N = ")) <= 1024
    with pytest.raises(UsageError, match="--largest needs a size"):
        shell.run("%gpumem plan --largest N")


def test_a_run_that_shows_too_little_gives_no_size(shell):
    found = asked(shell, "N = 20", SQUARES.format("N"))
    assert (found.size, found.at_least, found.edits) == (None, 0, {})
    assert "too small" in str(found)
    found = asked(shell, inside("def f(N=256):", SQUARES.format("N")), "f(300)")
    assert found.size is None
    assert "does not grow" in str(found)


# Each follows `x = np.ones((N, N))`. It has the code that must be named, if the size is not known.
MISLEADING = {
    "a branch for large sizes": ("if N > 600:\n    y = np.ones((3, N, N))", ""),
    "a library call with no rule": ("y = ndimage.rotate(x, 90, order=0)", ""),
    "a mask that picks more": ("i = np.arange(N * N)\ny = x.ravel()[i > 70_000]", "[i > 70000]"),
    "more positions": ("y = np.argwhere(np.arange(N * N).reshape(N, N) > 65_000)", "np.argwhere"),
    "a branch on the data": ("if x.sum() > 1e5:\n    y = np.ones((3, N, N))", "if x.sum()"),
    "a length from the data": ("y = np.ones((int(x.sum()) // 4096, 2048))", "np.ones"),
    "a file": ("np.save('x.npy', x)\ny = np.load('x.npy')", "np.load"),
    "an error": ("if N > 600:\n    raise ValueError", "raise ValueError"),
    "an assertion": ("assert N < 600", "N < 600"),
    "a callback": ("import timeit\ntimeit.timeit(lambda: np.ones((N // 64, N, 32)), number=1)", ""),
    "a string": ("y = eval('np.ones((N // 128, N, N))')", "eval"),
    "a thread": (
        "from threading import Thread\ndef f(): np.ones((N // 128, N, N))\n"
        "t = Thread(target=f)\nt.start()\nt.join()",
        "",
    ),
    "a history of rare turns": (
        "kept = []\nfor i in range(N):\n    if i % 200 == 100:\n        kept.append(x + i)",
        "",
    ),
    "a loop that runs longer": (
        "kept, t = [], 0.0\nwhile t < 1:\n    kept.append(x + t)\n    t += 200 / N",
        "while t < 1",
    ),
    "an array that grows": ("y = x\nfor i in range(N // 100):\n    y = np.concatenate([y, x])", ""),
    "a count of turns": (
        "k = 0\nfor i in range(N // 128):\n    k += 1\ny = np.ones((k, N, N))",
        "range(N // 128)",
    ),
    "a mask that picked nothing": ("y = np.tile(x[x > 5], 4)", "x > 5"),
    "the bytes of a file": ("x.tofile('x.bin')\ny = np.fromfile('x.bin', 'u1')", "fromfile"),
    "a list from a library": (
        "import heapq\ny = np.array(heapq.nlargest(N, range(N * 9)))[:, None] + x[0]",
        "",
    ),
    "a size in an object": (
        "import argparse\na = argparse.Namespace()\na.n = 3 * N\ny = np.ones((a.n, a.n), 'u1')",
        "",
    ),
    "a magic": ("%timeit -n1 -r1 -q np.ones((N // 128, N, N))", ""),
    "a statement that is skipped": ("class A:\n    y = np.ones((N // 128, N, N))", ""),
    "a lookup": ("y = np.ones((globals()['N'] // 128, 256, 512))", ""),
    "counts": ("y = np.repeat(np.ones(8), np.full(8, N * N // 8))", ""),
    "a number from a library": (
        "import statistics\nk = statistics.median([N, N, 1])\ny = np.ones((k, k))",
        "statistics.median",
    ),
    "a multiple": ("y = x.reshape(N // 64, 64, N) + 1", ""),
}


@on_the_host
@pytest.mark.long
@pytest.mark.parametrize(("code", "named"), MISLEADING.values(), ids=MISLEADING)
def test_it_is_never_too_high_and_says_when_it_may_be_too_low(
    shell, tmp_path, monkeypatch, code, named
):
    monkeypatch.chdir(tmp_path)
    found = asked(shell, "N = 256", cell := f"x = np.ones((N, N))\n{code}")
    print(found)
    if found.at_least:
        assert fits(shell, [START, f"N = {found.at_least}", cell])
    if found.size is None:
        assert any(named in line for line in found.unscaled)
    else:
        assert not fits(shell, [START, f"N = {found.size * 11 // 640 * 64 + 64}", cell])


@pytest.mark.cupy
def test_blocks_that_get_stuck_in_the_pool_count(shell, cp):
    """`small` is cut from the block of `a`, so `b` needs 9 parts where only 7 are live."""
    cell = "a = xp.zeros(5 * N)\ndel a\nsmall = xp.zeros(3 * N)\nb = xp.zeros(4 * N)"
    shell.restart(["import cupy as xp", "N = 2**15", cell])
    size = mx.largest("N", 72 * M, []).size
    assert 0.95 * M < size <= M
    assert fits(shell, ["import cupy as xp", f"N = {size}", cell], 72 * M)
    assert not fits(shell, ["import cupy as xp", f"N = {size * 11 // 10}", cell], 72 * M)


@pytest.mark.gpu
def test_an_fft_may_need_a_work_area_only_at_the_larger_size(shell, cp):
    """A length of 512 is transformed in one pass, and most lengths in the thousands are not."""
    cell, budget = "x = xp.ones((N, N), complex)\ny = xp.fft.fftn(x)", 400 * M
    shell.restart(["import cupy as xp", "N = 512", cell])
    size = mx.largest("N", budget, []).at_least
    assert 3 * 16 * size**2 > budget / 2
    assert fits(shell, ["import cupy as xp", f"N = {size}", cell], budget)
