"""Each cause is told apart, and following the first advice makes the cell succeed."""

import re

import nbformat
import pytest
from support import HAS_GPU, ROOT, M
from support.advice import User

import memexplorer as mx


@pytest.fixture
def k(limited):
    limited[0].run("mx.release('all'); mx.set_limit('100 MiB')")
    return limited[0]


@pytest.fixture
def user(k):
    return User(k)


def succeeds(user, choice="", *, fits=True):
    plan = user.plan(choice=choice)
    assert (plan.fits, user.follow(plan).status) == (fits, "ok")
    return plan


@pytest.mark.cupy
def test_stuck_cache(cupy_kernel):
    user = User(cupy_kernel)
    user.run(
        "mx.release('all'); mx.set_limit('1 GiB')\nxp.empty(768 * M, 'u1')\nkeep = "
        "xp.empty(300 * M, 'u1')",
        "keep.size",
    )
    text = user.fail("\nnew = xp.empty(600 * M, 'u1')[: keep.size]").message
    assert "on line 2 asked for 600 MiB and hit the limit of 1 GiB, not the card" in text
    assert "300 MiB live, 468 MiB stuck behind `keep`" in text
    succeeds(user)


def test_hidden_holders(user):
    user.run("xp.zeros(60 * M, 'u1')")
    finding = user.fail(cell := "a = xp.empty(60 * M, 'u1')")
    assert "Forget the displayed `Out[" in user.shown.text
    user.run(f"%gpumem {finding.command}", cell)


def test_full_of_live_arrays(user):
    user.run("old, used = xp.empty(50 * M, 'u1'), xp.empty(30 * M, 'u1')")
    finding = user.fail(cell := "a = used.copy()")
    assert "80 MiB live. It was 10 MiB short" in finding.message
    assert finding.snippet.startswith("del old")
    user.run(finding.snippet, cell)


def test_a_search_that_stopped_early_does_not_rule_a_cure_out(k, user):
    user.run("from memexplorer.diagnose import findings\nxp.ones(80 * M, 'u1')")
    user.run("seconds, findings.FULL_SECONDS = findings.FULL_SECONDS, 0")
    try:
        message = user.fail("y = xp.ones(40 * M, 'u1')").message
    finally:
        k.run("findings.FULL_SECONDS = seconds")
    assert ("ran out of time" in message, "At best" in message) == (True, False)
    assert "It can fit" in user.fail("y = xp.ones(40 * M, 'u1')").message
    succeeds(user, "release")


def test_the_traceback_of_an_earlier_failure(user):
    user.run("def three(n):\n    a = xp.ones(n, 'f4')\n    b = a + 1\n    c = b + 1\n    print(c)")
    user.fail("three(10 * M)")
    assert "80 MiB held by the error before this one" in user.fail("three(6 * M)").message
    assert "unnamed" not in user.shown.text
    succeeds(user)


def test_a_failure_after_two_of_three_arrays(user):
    cell = "a = xp.ones(n, 'u1')\nb = a + 1\nresult = b + 1"
    user.run("n = 20 * M", cell, "shown = xp.ones(30 * M, 'u1')\nshown", "del shown\nn = 32 * M")
    user.fail(cell)
    assert succeeds(user, "" if user.plan().fits else "release").before.startswith(
        "del a, b, result"
    )


def test_a_view_that_frees_nothing_is_not_deleted(user):
    user.run("base = xp.ones(30 * M, 'u1'); unread = xp.ones(40 * M, 'u1')")
    user.fail("half = base[::2]\nnew = xp.empty(50 * M, 'u1')\nprint(len(half), len(base))")
    assert succeeds(user, "delete").before.split("\n")[0] == "del unread"


def test_what_a_called_function_reads_is_never_deleted(user):
    user.run("W = xp.ones(60 * M, 'u1')\ndef shifted(k):\n    print(W)\n    return W + k")
    finding = user.fail("result = shifted(1)")
    assert "del W" not in user.shown.text + finding.snippet
    assert "20 MiB short" in finding.message


def test_the_whole_shortfall(user):
    user.run("x = xp.ones(60 * M, 'u1')")
    finding = user.fail("a = x + 1\nb = xp.tile(a, 10)\nprint(a, b)")
    assert (
        "It was 20 MiB short. With the lines after it, the cell is 620 MiB short" in finding.message
    )


def test_too_large_by_itself(user):
    user.run("n = 3000")
    finding = user.fail("%%gpumem\na = xp.empty((n, 2**17), 'u1')")
    assert "by itself more than the limit" in finding.message
    batch = int(
        re.search(r"Use a smaller input: `n` is 3,000, and (\d+) would", user.shown.text)[1]
    )
    assert batch == pytest.approx(100 * M // 2**17 * 9 // 10, abs=1)
    assert "apply" not in user.shown.html
    user.run(f"n = {batch}", "a = xp.empty((n, 2**17), 'u1')")


def test_a_smaller_input_leaves_room_for_the_lines_that_follow(user):
    user.run("P, C = xp.ones((4000, 32)), xp.ones((500, 32))")
    user.run(
        "def near(p, c):\n    d = p[:, None] - c[None]\n    print(d)\n    return (d**2).sum(-1)"
    )
    user.fail("%%gpumem\nr = near(P, C)")
    batch = int(re.search(r"and (\d+) would fit", user.shown.text)[1])
    assert batch > 0.8 * 100 * M / (2 * 500 * 32 * 8)
    user.run("%gpumem free traceback", f"r = near(P[:{batch}], C)")


def test_an_absurd_request(user):
    user.run("mx.set_limit(None)")
    text = user.fail("xp.empty(2**50, 'u1')").message
    assert re.search("asked for 1 PiB: by itself more than (the card|host memory)", text)


def test_a_rewrite_that_fits(user, limited):
    user.run("x = xp.ones(5 * M)")
    finding = user.fail("%%gpumem\ny = xp.exp(xp.sin(x))")
    if limited[1] == "gpu" and not HAS_GPU:  # the check fails there, so nothing is promised
        assert (user.plan().fits, "fits" in finding.message) == (False, False)
    else:
        assert finding.command == f"fix {user.shown.count}"
        assert succeeds(user).peak_after == 40 * M


@pytest.mark.gpu
def test_tiles_need_only_a_small_fft_plan(cupy_kernel):
    user = User(cupy_kernel)
    user.run("frames = cp.ones((64, 512, 512), 'f4')", "%gpumem free all", "%gpumem limit 190MiB")
    user.fail("result = cp.fft.ifft2(cp.fft.fft2(frames) * 2).real.mean(axis=(1, 2))")
    succeeds(user)
    assert cupy_kernel.get("result.round(3).tolist()") == [2] * 64


def test_an_edited_cell_has_room_to_run_again(user, limited):
    if limited[1] == "gpu" and not HAS_GPU:
        pytest.skip("a rewrite cannot pass its check on the stand-in")
    user.run(
        "x, w = xp.ones(4 * M), xp.ones(4 * M)\n"
        "def f(v):\n    t = v * w\n    u = xp.tanh(t) + w\n    return u * t - v"
    )
    user.fail("result = f(x)")
    succeeds(user)


@pytest.mark.parametrize("other", ["", "model", "spare = model.w"])
def test_what_an_edited_cell_makes_again_is_not_there_twice(user, limited, other):
    """The traceback holds the old `model`, and so may `Out` or a variable."""
    if limited[1] == "gpu" and not HAS_GPU:
        pytest.skip("a rewrite cannot pass its check on the stand-in")
    user.run(
        "class Model:\n    def __init__(self):\n        self.w = xp.ones(3 * M)\n"
        "    def step(self):\n        g = xp.cos(self.w)\n        h = xp.sin(self.w)\n"
        "        return g * h + g\nmodel = Model()",
        other or "pass",
        "precious = xp.ones(36 * M, 'u1')",
        "print(len(precious), len(globals().get('spare', ())))",
        "xp.ones(24 * M, 'u1')",
    )
    user.fail("result = model.step()")
    if other.startswith("spare"):  # 24 MiB for each `w`, 36 and 24 for the result
        assert "It fits" not in user.findings[0].message
    else:
        assert len(succeeds(user, "release").edits) == 1


def test_a_growing_list_is_the_cause_and_has_the_first_choice(user, xp):
    user.run("u = xp.ones(M // 2)")
    cell = "seen = []\nfor _ in range(60):\n    u = u + 1\n    seen.append(u)"
    message = user.fail(cell).message
    assert "The cause: `seen` grows by 4 MiB each step" in message
    assert "The failed run has already changed `u`" in message
    cures = ["leak"] if xp.__name__ == "numpy" else ["history", "leak"]  # a move loses no frame
    assert (user.plan().choices[: len(cures)], user.shown.text.count("grows by")) == (cures, 1)
    succeeds(user, "leak")


def test_threads_that_do_not_fit_together(user):
    user.run(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def job(i):\n    work = xp.empty(30 * M, 'u1')\n    time.sleep(0.2)\n    return work.size"
    )
    finding = user.fail("with ThreadPoolExecutor(8) as e:\n    sizes = [*e.map(job, range(8))]")
    assert "The cause: 3 threads each held up to 30 MiB at once" in finding.message
    assert "ThreadPoolExecutor(3)" in succeeds(user, "threads").diff


def test_the_tour_under_a_limit(user, limited):
    if limited[1] == "gpu" and not HAS_GPU:
        pytest.skip("a rewrite cannot pass its check on the stand-in")
    cells = [cell.source for cell in nbformat.read(ROOT / "notebooks/tour.ipynb", 4).cells]
    start = next(i for i, cell in enumerate(cells) if cell.startswith("points ="))
    user.run(cells[start], "%gpumem limit 400MiB")
    user.fail(next(cell for cell in cells if cell.startswith("%%gpumem")))
    succeeds(user)
    nearest = "int(((points - points[7]) ** 2).sum(1).argsort()[1])"
    assert user.kernel.get("int(nearest[7])") == user.kernel.get(nearest)


def test_single_precision(user):
    user.run("x = xp.ones(4 * M)")
    finding = user.fail("%%gpumem\ny = xp.concatenate([x, x, x])")
    assert 'x = x.astype("float32")' in finding.snippet
    succeeds(user, "precision")


@pytest.mark.standin
def test_another_pool(cupy_kernel):
    user = User(cupy_kernel)
    user.run(
        "other = cp.cuda.MemoryPool()\nwith cp.cuda.using_allocator(other.malloc): "
        "cp.empty(3000 * M, 'u1')"
    )
    finding = user.fail(cell := "a = cp.empty(2000 * M, 'u1')")
    assert "2.93 GiB cached in other pools" in finding.message
    user.run(f"%gpumem {finding.command}", cell)


@pytest.mark.standin
@pytest.mark.parametrize("is_own", [False, True])
def test_a_failure_outside_the_pool(cupy_kernel, is_own):
    user, filling = User(cupy_kernel), "cp.empty(3000 * M, 'u1');\n"
    user.run(filling * (not is_own))
    cell = filling * is_own + "cp.cuda.runtime.free(cp.cuda.runtime.malloc(2000 * M))"
    finding = user.fail(cell)
    assert "`cudaErrorMemoryAllocation`" in finding.message
    assert "2.93 GiB cached in the pool" in finding.message
    assert bool(succeeds(user, fits=None).edits) == is_own


@pytest.mark.cupy
@pytest.mark.parametrize(
    "status", ["CUBLAS_STATUS_ALLOC_FAILED", "CUSOLVER_STATUS_ALLOC_FAILED", "CUFFT_ALLOC_FAILED"]
)
def test_the_error_of_a_library(cupy_kernel, status):
    user = User(cupy_kernel)
    user.run("%gpumem free all", "cp.empty(256 * M, 'u1');")
    finding = user.fail(f"if pool.free_bytes():\n    raise RuntimeError({status!r})")
    assert (status in finding.message, finding.command) == (True, "free cache")
    succeeds(user, fits=None)


def test_a_swallowed_failure(k):
    shown = k.run("try:\n    xp.empty(200 * M, 'u1')\nexcept MemoryError:\n    pass")
    assert "did not leave the cell" in shown.text
    assert k.get("[(f.kind, f.line) for f in mx.recording().reports[-1].findings]") == [
        ("swallowed_oom", 2)
    ]


@pytest.mark.parametrize(
    ("shape", "largest"),
    [(lambda n: (n, 1000), (64 * M - 2 * M) // 4000), (lambda n: (n, n), int((62 * M / 4) ** 0.5))],
)
def test_fit(xp, usage, shape, largest):
    def step(n):
        fixed = xp.empty(2 * M, "u1")
        return xp.empty(shape(n), "f4").size

    with mx.track() as outer:
        if (xp.__name__ == "numpy") == outer.gpu.tracked:
            pytest.skip("fit applies to the GPU where there is one")
        found = mx.fit(step, budget="64 MiB")
    assert 0.95 * largest <= found.size <= largest
    assert found.fixed_bytes == pytest.approx(2 * M, rel=0.01)
    assert found.bytes_per_item == pytest.approx(4 * shape(found.size)[1], rel=0.01)
    assert f"{found.size:,}" in found._repr_html_()


def test_fit_by_default_stays_under_the_limit_and_raises_no_alarm(k):
    shown = k.run("found = mx.fit(lambda n: xp.empty(n * 1000, 'u1'))")
    assert (shown.text.strip(), k.get("found.size")) == ("", pytest.approx(90 * M / 1000, rel=0.02))
    k.run("found = mx.fit(lambda n: xp.empty(n * 1000, 'u1'), budget='1 GiB')")
    assert 0.95 * 100 * M <= k.get("found.size") * 1000 <= 100 * M
    assert (
        "even step(1) needs 2 MiB"
        in k.attempt("mx.fit(lambda n: xp.empty(2 * M, 'u1'), '1 MiB')").traceback
    )
