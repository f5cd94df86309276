"""New code has no guard where the code proves it right, and is right or raises all the same."""

import textwrap

import pytest

pytestmark = pytest.mark.cupy
LONG = pytest.mark.long
WIDE = "z.astype('f8')"


@pytest.fixture
def xp(cp):
    return cp


def function(head, body):
    return f"def f({head}):\n{textwrap.indent(body, '    ')}"


@pytest.mark.parametrize(
    ("body", "is_proved"),
    [
        ("k = float(len(v))\nreturn cp.sin(u) * k", True),
        ("return cp.sin(u - v.sum(0, keepdims=True)) * v", True),
        ("return cp.sin(u) * v", False),
        *(
            pytest.param(*each, marks=LONG)
            for each in [
                ("t = u.astype('f8')\nreturn cp.sin(t) * v", True),
                ("t = u - v\nreturn cp.sin(t) * v[::-1]", True),
                ("t = cp.exp(u)\nreturn t / (t.sum() + 1)", True),
                ("t = cp.exp(u)\nreturn cp.sin(t) / (v.sum() + 1)", False),
                ("t = u - v.sum(0, keepdims=True, dtype='f4')\nreturn cp.sin(t) * v", False),
                ("t = u * (v > 1)\nreturn cp.sin(t) * v", False),
                ("t = u.copy()\nt += v\nreturn cp.sin(t) * v", False),
                ("t = u - u\nu = v\nreturn cp.sin(t) * u", False),
                ("t = u - v\nif len(u) < 9:\n    t = u + 0\nreturn cp.sin(t) * v", False),
                ("t = cp.ones(len(u), u.dtype)\nreturn cp.sin(t) * v", False),
                ("t = u\nfor _ in range(2):\n    r = cp.sin(t) * u\n    u = v\nreturn r", False),
            ]
        ),
    ],
)
def test_a_step_in_place_checks_dtypes_only_if_they_are_open(case, body, is_proved):
    made = case("y = f(x, z)", function("u, v", body))
    assert made.fix("reuse").changes
    assert "assert" not in made.code
    assert ('casting="safe"' not in made.code) == is_proved
    assert made.then(f"y = f(x.astype('f8'), {WIDE})")
    assert made.then(f"y = f(x[:8], {WIDE}[:8])") == is_proved


@LONG
def test_a_sum_of_small_integers_may_be_wider_than_what_was_made_from_them(case):
    made = case("y = f(x, z)", function("u, v", "return cp.sin(u - v) / v.sum()"))
    assert made.fix("reuse").changes
    assert not made.then("y = f(x, z.astype('i1'))")


def test_cupy_raises_where_a_checked_step_would_round(cp):
    narrow, wide = cp.empty(4, "f4"), cp.empty(4, "f8")
    cp.add(wide, narrow, out=wide, casting="safe")
    cp.add(narrow, 0.1, out=narrow, casting="safe")
    with pytest.raises(TypeError):
        cp.add(narrow, wide, out=narrow, casting="safe")


@LONG
@pytest.mark.parametrize("where", ["beside", "later"])
def test_no_checked_step_where_the_notebook_has_a_wider_operand(case, where):
    wider = f"r = f(x[:8], {WIDE}[:8])"
    cell, after = ("y = f(x, z)", [wider]) if where == "later" else (f"y = f(x, z)\n{wider}", [])
    made = case(cell, function("u, v", "return cp.sin(u) * v"), after=after)
    assert not made.fix("reuse").changes


PAIRS = "return cp.sin(p[:, None, :8] - {}[None, :, :8]).sum(axis=2)"


@pytest.mark.parametrize(
    ("body", "guard"),
    [
        ("p = u\n" + PAIRS.format("p"), ""),
        ("p = u[:, :9]\nq = u[:, 9:]\n" + PAIRS.format("q"), "assert u.ndim == 2"),
        *(
            pytest.param(*each, marks=LONG)
            for each in [
                ("p = cp.ones((512, 8))\nq = p + 1\n" + PAIRS.format("q"), ""),
                ("p = u[:, :9]\nq = u[:, 9:]\nu = u[0]\n" + PAIRS.format("q"), "assert p.ndim"),
                ("p = u\nreturn cp.sin(p[:, None, :8] - p[:, :8]).sum(axis=-2)", "assert u.ndim"),
            ]
        ),
    ],
)
def test_a_loop_guards_only_the_ranks_that_matter(case, body, guard):
    made = case("y = f(w)", function("u", body))
    assert made.fix("tile").changes
    assert ("ndim" in made.code) == bool(guard)
    assert guard in made.code
    assert made.then("y = f(make(17, 17, 17))") == (not guard)


@LONG
def test_a_guard_on_what_a_loop_makes_stands_once_above_it(case):
    loop = (
        "for _ in range(2):\n    n = cp.roll(self.u, 1)\n"
        "    self.u[...] = cp.sin(n[:, :, None] - self.k).sum(2)"
    )
    made = case(
        "model.f()",
        f"class Model:\n{textwrap.indent(function('self', loop), '    ')}",
        "model = Model()\nmodel.u, model.k = w, x[:8]",
    )
    assert made.fix("tile").changes
    assert made.code.count("assert") == 1
    assert made.code.index("assert") < made.code.index("for _")


@pytest.mark.parametrize("call", ["fold(v)", pytest.param("n = outer([v])", marks=LONG)])
def test_no_guard_goes_above_a_call_that_reshapes(case, call):
    made = case(
        "y = f(w.copy(), w, 512)",
        "def fold(t):\n    t.shape = SHAPE\ndef outer(ts):\n    fold(ts[0])\nSHAPE = (512, 512)",
        function("v, u, m", f"{call}\nreturn cp.sin(v[..., None] - u[0, :8]).sum(2)"),
    )
    made.fix("tile")
    assert "assert" not in made.code.partition(call)[0]


def test_no_kernel_for_two_cheap_steps_unless_a_budget_needs_it(case):
    made = case("y = (x - z) ** 2")
    assert not made.fix("fuse").changes
    made.fix("fuse", budget=2**20 + 2**16)
    assert "def fused_y(x, z):" in made.code
