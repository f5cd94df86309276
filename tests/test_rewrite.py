"""Rewrites that must be found, and those that must not happen."""

import numpy as np
import pytest
from support import HAS_GPU, M
from support.cells import assert_same, numpy_as_cupy

import memexplorer as mx
from memexplorer.rewrite.text import Edit

pytestmark = pytest.mark.usefixtures("small_heap")

DATA = """import numpy as np
rng = np.random.default_rng(1)
def make(*shape, dtype='f4'): return cp.asarray((rng.random(shape) * 3).astype(dtype))
x, z, w = make(2**17), make(2**17), make(256, 256)
a, n = 1e-4, 100
"""


@pytest.fixture
def rewrites(shell, xp):
    """A cell's rewrites, after checking each against the original. Refused ones are left out."""
    computes = xp is np or HAS_GPU

    def find(cell, setup=""):
        if not computes and any(word in cell for word in ("@", "random")):
            pytest.skip("the stand-in has no cuBLAS or cuRAND")
        report = shell.measure(f"import {xp.__name__} as cp\n{DATA}{setup}", cell)
        found = [r for r in report.rewrites() if not computes or r.verify().ok]
        for rewrite in found:
            if not rewrite.assumes:
                assert_same(DATA + setup, cell, rewrite, xp if computes else numpy_as_cupy())
        return found

    return find


def kinds(found):
    return {rewrite.kind for rewrite in found}


FOUND = {
    "named": "s = cp.sin(x)\nc = cp.cos(x)  # keep me\ntotal = s + c\ny = total * 2",
    "loop": "for _ in range(2):\n    if a:\n        y = cp.sqrt(cp.sin(x) + 2)",
    "with": "with np.errstate(all='ignore'):\n    y = cp.exp(-cp.sin(x) * (1 - a))",
    "method": "class A:\n    def f(self):\n        return cp.exp(cp.sin(self.v))\n"
    "o = A(); o.v = x\ny = o.f()",
    "xp": "def f(xp, v):\n    return xp.exp(xp.sin(v)) * a\ny = f(cp, x)",
    "target": "z[1:] = cp.exp(cp.sin(x[1:] + x[:-1]))",
    "augmented": "z += cp.exp(cp.sin(x))",
    "around": "y = cp.exp(cp.sin(w @ w * a)) * cp.cos(cp.sin(w))",
    "multi-line": "y = cp.exp(\n    cp.sin(x)\n    + n\n    * a\n)",
    "stored": "d = {}\nd['t'] = cp.exp(cp.sin(x))\ny = cp.exp(cp.cos(d['t']))",
    "no spaces": "t=cp.sin(x)\ny=-cp.exp(t*2)",
    "tight return": "def f(v):\n    t=cp.sin(v)\n    return(cp.exp(t)*2)\ny=f(x)",
    "spaced call": "y = cp.max (cp.exp(cp.sin(x)))",
    "methods": "y = cp.exp(cp.sin(x" + ".reshape(-1)" * 30 + "))",
    "accents": "é = 'é'; ü = 1\nß = cp.exp(cp.sin(x) + ü)",
}


@pytest.mark.parametrize("name", FOUND)
def test_real_code_is_covered(rewrites, xp, name):
    found = rewrites(FOUND[name])
    assert ("inplace" if xp is np else "fuse") in kinds(found)
    for rewrite in found:
        assert rewrite.source.startswith("%%gpumem")
        assert ("# keep me" in rewrite.source) == (name == "named")
        assert "memexplorer" not in rewrite.source


@pytest.mark.parametrize(
    "cell", ["y = cp.sum((x - z) ** 2)", "y = cp.sqrt(((w[:64, None] - w[None]) ** 2).sum(-1))"]
)
def test_chunks_are_right_at_other_sizes(rewrites, xp, cell):
    (chunk,) = (rewrite for rewrite in rewrites(cell) if rewrite.kind == "chunk")
    for other in (
        "x, z, w = make(50_001), make(1), make(77, 3)",
        "x, z, w = make(0), make(0), make(1, 5)",
    ):
        assert_same(DATA + other, cell, chunk, xp if xp is np or HAS_GPU else numpy_as_cupy())


@pytest.mark.parametrize(
    "cell",
    [
        "t = cp.sin(x)\ny = (  # why\n    cp.exp(t) * 2\n)",
        "k = 3.0\nk = cp.exp(cp.sin(x)) * k",
        "z = cp.exp(cp.ones(2**17, 'f4') * 2) + z",
        "y = cp.exp(cp.sin(x)) * cp.exp(cp.sin(z.conj()))",
        "y = cp.exp(cp.sin(cp.einsum('ij->ji', w)))",
    ],
)
def test_every_candidate_is_right_before_it_is_checked(shell, xp, cell):
    if xp is not np and not HAS_GPU and "einsum" in cell:
        pytest.skip("the stand-in has no cuBLAS")
    for rewrite in shell.measure(f"import {xp.__name__} as cp\n{DATA}", cell).rewrites():
        if not rewrite.assumes:
            assert_same(DATA, cell, rewrite, xp if xp is np or HAS_GPU else numpy_as_cupy())


@pytest.mark.parametrize("key", ['it\'s "so"', "😀 é", "<b>&amp;</b>", "a (y)", "a = (x)", "\\1"])
def test_the_users_strings_stay_intact(rewrites, xp, key):
    item = f"d[{key!r}]"
    cell = f"y = cp.exp(cp.sin({item})) * cp.cos({item} + a)\n{item} = cp.exp(cp.sin(z))"
    found = rewrites(f"{cell}\ns = cp.sum(({item} - x) ** 2)", f"d = {{{key!r}: x}}")
    assert {"inplace" if xp is np else "fuse", "chunk"} <= kinds(found)
    assert all(rewrite.source.count(item) >= 3 for rewrite in found)


def test_the_users_names_stay_intact(rewrites, xp):
    found = rewrites(
        "µ = cp.exp(cp.sin(变量) * x̄)\ns = cp.sum((x - x̄) ** 2)", "x̄, 变量 = z, make(2**17)"
    )
    assert {"inplace" if xp is np else "fuse", "chunk"} <= kinds(found)


@pytest.mark.parametrize(
    "cell",
    [
        "y = " + " + ".join(["cp.sin(x)"] * 250),
        "y = " + "cp.sin(" * 150 + "x" + ")" * 150,
        "y = " + ", ".join(["cp.sum(cp.sin(x))"] * 500),
    ],
    ids=["long", "deep", "wide"],
)
def test_a_huge_statement_is_left_alone(rewrites, cell):
    found = rewrites(f"{cell}\nv = cp.exp(cp.sin(z))")
    assert {cell in rewrite.source for rewrite in found} == {True}


@pytest.mark.host
def test_a_long_chain_is_rewritten_to_its_end(shell):
    cell = "t0 = x + 1\n" + "\n".join(f"t{i + 1} = cp.sin(t{i})" for i in range(300))
    (found,) = shell.measure(f"import numpy as cp\n{DATA}x = x[:2**13]", cell).rewrites()
    assert found.removes == sorted(f"t{i}" for i in range(300))


def test_free_early(rewrites):
    helper = "def step(v): return v.copy()\n"
    (found,) = rewrites("big = step(x)\nnext_ = step(big)\ny = step(next_)", helper)
    assert ("next_ = step(big)\ndel big\n" in found.source, found.removes) == (True, ["big"])
    (found,) = rewrites("for _ in range(3):\n    y = step(x)", helper)
    assert "    y = None" in found.source
    assert (found.verify().peak_before, found.verify().peak_after) == pytest.approx(
        (M, M // 2), rel=0.6
    )


def test_fixes_on_different_lines_combine(rewrites):
    found = rewrites("y = cp.exp(cp.sin(x))\nprint()\nv = cp.exp(cp.cos(z))")
    (both,) = (rewrite for rewrite in found if rewrite.kind == "all")
    assert sum(line.startswith("-") for line in both.diff.split("\n")[2:]) == 2


def test_the_edit_goes_to_the_cell_that_defines_the_function(shell, xp):
    definition = f"import {xp.__name__} as cp\n{DATA}def f(v):\n    return cp.exp(cp.sin(v))"
    report = shell.measure(definition, "y = f(x)")
    assert {rewrite.cell for rewrite in report.rewrites()} == {report.cell - 1}


def test_a_function_in_a_file_gets_a_diff_and_its_locals_die(xp, usage):
    def work():
        first = xp.ones(M)
        second = xp.exp(xp.sin(first))
        del first, second
        return xp.ones(3 * M)

    with mx.track() as report:
        work()
    assert usage(report).peak_bytes == pytest.approx(24 * M, abs=100)
    assert {rewrite.cell for rewrite in report.rewrites()} == {None}
    assert "-        second = xp.exp(xp.sin(first))" in report.rewrites()[0].diff


TRAPS = {
    "scalar arithmetic": ("y = cp.sin(x) * (1 - a) + n * n", ""),
    "small integers": ("y = cp.sin(u * 0.1) + 1", "u = make(2**17, dtype='u1')"),
    "masks": ("y = (x > 1) * a + (z > 1) * n", ""),
    "whole reduction": ("y = cp.exp(x / cp.sum(cp.sin(x) * z))", ""),
    "a global": ("def f(v):\n    return cp.exp(cp.sin(v)) * a\ny = f(x)\na = 3.0\ny2 = f(x)", ""),
    "shapes": ("small = cp.sin(w[:1]) * 2\ny = cp.exp(w * small)\nkept = [small]", ""),
    "its input": ("def f(v):\n    t = cp.exp(cp.sin(v))\n    return v, t\np, q = f(x)", ""),
    "respelling": ("fma = 2**x + abs(z) * np.exp(x) - x.mean()", ""),
    "another name": ("t = cp.sin(x)\nother = t\ny = cp.exp(t * 2)", ""),
    "a view": ("t = cp.sin(x)\nhead = t[:9]\ny = cp.exp(t * 2)", ""),
    "a list": ("t = cp.sin(x)\nbox = [t]\ny = cp.exp(t * 2)", ""),
    "an argument": ("def f(v):\n    v = cp.exp(cp.sin(v))\n    return v\ny = f(x)", ""),
    "wider": ("y = cp.exp(cp.sin(x)) * d", "d = make(2**17, dtype='f8')"),
    "wider next time": (
        "y = cp.sin(x) * 2 + z\nz = cp.exp(cp.sin(z)) + d",
        "d = make(2**17, dtype='f8')",
    ),
    "broadcast": ("y = cp.exp(cp.sin(w[:1]) + w)", ""),
    "shifted": ("x[1:] = cp.sin(x[:-1] * 2) + 1", ""),
    "matmul": ("t = cp.sin(w)\ny = cp.tanh(t @ w)", ""),
    "read later": ("t = cp.sin(x)\ny = cp.exp(t + 1)\nprint(end='')\nlast = t[0]", ""),
    "read by a function": (
        "t = cp.sin(x)\ny = cp.exp(t + 1)\nlast = peek()",
        "def peek(): return t[0]",
    ),
    "read by a function, then assigned": (
        "t = cp.sin(x)\ny = cp.exp(t + 1)\nlast = peek()\nt = z",
        "def peek(): return t[:1].copy()",
    ),
    "read after an error": (
        "try:\n    t = cp.sin(x)\n    y = cp.exp(t + 1)\n    int('')\n    t = z\n"
        "except ValueError:\n    pass\nlast = t[:1]",
        "",
    ),
    "read next time round": (
        "t = x\nfor _ in range(2):\n    y = t.copy()\n    t = cp.sin(y)\n    v = t * 2 + 1",
        "",
    ),
    "random": (
        "cp.random.seed(1)\ny = cp.exp(cp.random.random(2**17) - cp.sin(cp.random.random(2**17)))",
        "",
    ),
    "effects": (
        "y = cp.exp(cp.sin(noisy(x))) + noisy(z)\ncount = cp.asarray(calls)",
        "calls = []\ndef noisy(v): calls.append(v.size); return v",
    ),
}


@pytest.mark.parametrize("name", TRAPS)
def test_traps_are_refused_or_rewritten_correctly(rewrites, xp, name):
    for rewrite in rewrites(*TRAPS[name]):
        fused = "".join(part.split("\n\n")[0] for part in rewrite.source.split("@cp.fuse()")[1:])
        assert not any(
            word in fused for word in ("1 - a", "n * n", "cp.sum", ".mean", "2**", "np.", "random")
        )
        assert not rewrite.assumes or name not in ("shifted", "an argument")


IMPOSTORS = """class Fake: abs = np.sort
class Duck(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, data): self.data = data
    def __getattr__(self, name): return getattr(self.data, name)
    def __array_ufunc__(self, ufunc, method, *args):
        return Duck(ufunc(*(arg.data if isinstance(arg, Duck) else arg for arg in args)))
"""


@pytest.mark.host
@pytest.mark.parametrize(
    "thing",
    [
        "pd.Series(x)",
        "np.ma.masked_less(x, 1)",
        "np.matrix(w)",
        "scipy.sparse.csr_matrix(w)",
        "Duck(x)",
        "x.view(type('Subclass', (np.ndarray,), {}))",
        "x; cp = Fake",
    ],
)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_other_types_are_left_alone(shell, thing):
    setup = f"import numpy as cp, pandas as pd, scipy.sparse\n{DATA}{IMPOSTORS}v = {thing}"
    assert shell.measure(setup, "y = cp.abs(cp.abs(v * v) * 2)").rewrites() == []


@pytest.mark.host
def test_a_column_is_not_the_array_that_was_put_in(shell):
    setup = f"import numpy as cp, pandas as pd\n{DATA}df = pd.DataFrame({{'a': x}})"
    report = shell.measure(setup, "df['b'] = x * 2\ny = cp.exp(cp.sin(df['b']))")
    assert report.rewrites() == []


@pytest.mark.host
@pytest.mark.parametrize("xp", [np])
def test_a_name_in_a_query_is_read(rewrites):
    setup = "import pandas as pd\ndf = pd.DataFrame({'a': x})"
    cell = "t = cp.sin(x)\ny = cp.exp(t + 1)\nrows = df.query('a > @t').to_numpy()"
    assert not any(rewrite.removes for rewrite in rewrites(cell, setup))


def test_overwriting_an_input_is_a_labelled_choice(rewrites):
    found = rewrites("x = cp.exp(cp.sin(x) + 1)")
    assert {bool(rewrite.assumes) for rewrite in found} == {False, True}
    assert not found[0].assumes
    assert not any(r.assumes for r in rewrites("x = cp.exp(cp.sin(x) + 1)", "other = x[:5]"))


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ("y = cp.sin(x); y *= np.float16(1 - a)", "more than rounding"),
        ("y = cp.sin(x.astype('f8')) * (1 - a)", "dtype"),
        ("y = (cp.sin(x) * (1 - a))[None]", "shape"),
        ("y = cp.sin(x, out=x); y *= 1 - a", "shares its memory"),
        ("y = cp.sin(x) * (1 - a); x[0] = 9", "the input x"),
        ("y = cp.sin(cp.abs(x)); y *= 1 - a", "more than rounding"),
        ("y = cp.sin(cp.nan_to_num(x)); y *= 1 - a", "NaN"),
        ("y = cp.sin(x); y *= 0.9999", "more than rounding"),
        ("y = cp.sin(x) * (1 - a)", "saves no memory"),
    ],
)
def test_a_planted_wrong_rewrite_is_caught(shell, xp, wrong, cause):
    if xp is not np and not HAS_GPU:
        pytest.skip("the stand-in computes nothing")
    report = shell.measure(f"import {xp.__name__} as cp\n{DATA}", "y = cp.sin(x * 1) * (1 - a)")
    rewrite = next(r for r in report.rewrites() if r.kind == "inplace")
    (patch,) = rewrite._plan.patches
    same = "y = cp.sin(x * 1) * (1 - a)"
    patch.edits[:] = [Edit(*patch.edits[0][:2], same if cause == "saves no memory" else wrong)]
    verdict = rewrite.verify()
    assert not verdict.ok
    assert cause in verdict.reason


def test_verifying_changes_and_records_nothing(shell, xp, usage):
    if xp is not np and not HAS_GPU:
        pytest.skip("the stand-in computes nothing")
    report = shell.measure(
        f"import {xp.__name__} as cp\n{DATA}", "x += cp.exp(cp.sin(cp.random.random(2**17)))"
    )
    before = shell.names["x"].copy()
    xp.random.seed(5)
    expected = float(xp.random.random(1)[0])
    xp.random.seed(5)
    with mx.track() as during:
        verdict = report.rewrites()[0].verify()
    assert (verdict.ok, usage(during).count, usage(during).net_bytes) == (True, 0, 0)
    assert float(xp.random.random(1)[0]) == expected
    assert (before == shell.names["x"]).all()


@pytest.mark.host
@pytest.mark.skipif(HAS_GPU, reason="with a GPU, limits apply to it")
def test_after_running_out_of_memory_figures_are_scaled_estimates(kernel):
    kernel.run("x = np.ones(4 * M)\n%gpumem limit 80 MiB")
    kernel.attempt("%%gpumem -o r\ny = np.exp(np.sin(x))")
    kernel.run("v = r.rewrites()[0].verify()")
    assert kernel.get("v.ok, v.estimated") == (True, True)
    assert kernel.get("v.peak_before, v.peak_after") == pytest.approx((64 * M, 32 * M), rel=0.01)


@pytest.mark.host
@pytest.mark.parametrize("top", ["", "%%gpumem\n%%time\n", "%%gpumem\r\nhere = %pwd\r\n"])
def test_fix_and_apply(kernel, top):
    kernel.run("x = np.ones(M)")
    kernel.run(top + "y = np.exp(np.sin(x))")
    assert "peak 16 MiB → 8 MiB" in kernel.run("%gpumem fix").text
    (payload,) = kernel.run("%gpumem apply 1").payload
    assert (
        payload["text"].replace("\r", "")
        == top.replace("\r", "") + "y = np.sin(x)\nnp.exp(y, out=y)"
    )
    assert "no rewrite 9" in kernel.attempt("%gpumem apply 9").stderr
