"""Each cause is told apart, and following the first advice makes the cell succeed."""

import re

import pytest
from support import HAS_GPU, M

import memexplorer as mx


@pytest.fixture(
    params=[
        pytest.param("kernel", marks=pytest.mark.host),
        pytest.param("cupy_kernel", marks=pytest.mark.cupy),
    ]
)
def k(request):
    if HAS_GPU and request.param == "kernel":
        pytest.skip("with a GPU, limits apply to it")
    kernel = request.getfixturevalue(request.param)
    kernel.run("mx.release('all'); mx.set_limit('100 MiB')")
    return kernel


def fail(k, cell):
    """The post-mortem's text, and its finding's command and snippet."""
    failed = k.attempt(cell)
    assert "MemoryError" in failed.errors[0]
    assert "memexplorer failed" not in failed.stderr
    first = "[(f.kind, f.command, f.snippet) for f in mx.recording().reports[-1].findings][0]"
    kind, command, snippet = k.get(first)
    assert kind == "out_of_memory"
    return failed.text, command, snippet


@pytest.mark.cupy
def test_stuck_cache(cupy_kernel):
    k = cupy_kernel
    k.run(
        "mx.release('all'); mx.set_limit('1 GiB')\nxp.empty(768 * M, 'u1')\nkeep = "
        "xp.empty(300 * M, 'u1')"
    )
    text, _, snippet = fail(k, cell := "\nnew = xp.empty(600 * M, 'u1')")
    assert "on line 2 asked for 600 MiB and hit the limit of 1 GiB, not the card" in text
    assert "300 MiB live, 468 MiB stuck behind `keep`" in text
    k.run(snippet)
    k.run(cell)


def test_hidden_holders(k):
    k.run("xp.zeros(60 * M, 'u1')")
    text, command, _ = fail(k, cell := "a = xp.empty(60 * M, 'u1')")
    assert "held only by `Out[" in text
    k.run(f"%gpumem {command}")
    k.run(cell)


def test_full_of_live_arrays(k):
    k.run("old, used = xp.empty(50 * M, 'u1'), xp.empty(30 * M, 'u1')")
    text, _, snippet = fail(k, cell := "a = used.copy()")
    assert ("80 MiB live" in text, "10 MiB short" in text, snippet) == (True, True, "del old")
    k.run(snippet)
    k.run(cell)


def test_too_large_by_itself(k):
    k.run("n = 3000")
    text, _, _ = fail(k, cell := "%%gpumem\na = xp.empty((n, 2**17), 'u1')")
    assert "by itself more than the limit" in text
    batch = int(re.search(r"batches of at most (\d+), where `n`", text)[1])
    assert batch == 100 * M // 2**17 * 9 // 10
    k.run(f"n = {batch}")
    k.run(cell)


def test_a_batch_leaves_room_for_the_lines_that_follow(k):
    k.run("P, C = xp.ones((4000, 32)), xp.ones((500, 32))")
    k.run("def near(p, c):\n    d = p[:, None] - c[None]\n    print(d)\n    return (d**2).sum(-1)")
    text, _, _ = fail(k, "%%gpumem\nr = near(P, C)")
    assert text.startswith("Out of memory")
    assert "%gpumem fix" not in text  # no rewrite would fit
    batch = int(re.search(r"batches of at most (\d+)", text)[1])
    assert batch > 0.8 * 100 * M / (2 * 500 * 32 * 8)
    k.run(f"r = near(P[:{batch}], C)")


def test_an_absurd_request(k):
    k.run("mx.set_limit(None)")
    text, _, _ = fail(k, "xp.empty(2**50, 'u1')")
    assert re.search("asked for 1 PiB: by itself more than (the card|host memory)", text)


def test_a_rewrite_that_fits(k):
    k.run("x = xp.ones(5 * M)")
    _, command, _ = fail(k, "%%gpumem\ny = xp.exp(xp.sin(x))")
    assert command.startswith("fix")
    k.run(k.get("mx.recording().reports[-1].rewrites()[0].source"))


def test_single_precision(k):
    k.run("x = xp.ones(4 * M)")
    _, _, snippet = fail(k, cell := "%%gpumem\ny = xp.concatenate([x, x, x])")
    assert snippet == 'x = x.astype("float32")'
    k.run(snippet)
    k.run("%gpumem free all")
    k.run(cell)


@pytest.mark.standin
def test_another_pool(cupy_kernel):
    k = cupy_kernel
    k.run(
        "other = cp.cuda.MemoryPool()\nwith cp.cuda.using_allocator(other.malloc): "
        "cp.empty(3000 * M, 'u1')"
    )
    text, command, _ = fail(k, cell := "a = cp.empty(2000 * M, 'u1')")
    assert "2.93 GiB cached in other pools" in text
    k.run(f"%gpumem {command}")
    k.run(cell)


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
