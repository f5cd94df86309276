"""Kernels that an author would keep: one for each shape, or their own function."""

import pytest

pytestmark = pytest.mark.cupy

EASE = "def ease(t):\n    return cp.sin(t) * cp.cos(t) / cp.exp(t)"
MIX = "def mix(p, q):\n    return cp.sin(p) * cp.cos(p) / cp.exp(q * q)"


@pytest.fixture
def xp(cp):
    return cp


def test_an_elementwise_function_gets_only_the_decorator(case):
    made = case("y = ease(x)", EASE)
    made.fix("fuse")
    assert made.code == f"@cp.fuse()\n{EASE}"
    assert made.on("x = make(64, dtype='i1')")
    assert made.then("y = ease(make(8, 8, dtype='f8'))")


def test_a_decorated_function_of_two_arrays_guards_their_dtypes(case):
    made = case("y = mix(x, z)", MIX)
    made.fix("fuse")
    assert made.code.startswith("@cp.fuse()\ndef mix(p, q):\n    assert p.dtype == q.dtype")
    assert not made.then("y = mix(x, np.float64(0.5))")


@pytest.mark.long
@pytest.mark.parametrize(
    ("function", "call", "other"),
    [
        (EASE, "ease(x)", "ease(t=z[:9])"),
        (MIX, "mix(x, z)", "mix(x[:9], 0.5)"),
        (MIX, "mix(x, z)", "mix(0.5, 0.5)"),
        (MIX.replace("q * q", "p * q"), "mix(x, np.float64(0.5))", "0"),
        (MIX.replace("q * q", "p"), "mix(x, z)", "0"),
        (f"{MIX}, cp.sin(p)", "mix(x, z)", "0"),
        (f"{EASE}, t", "ease(x)", "0"),
        (f"{EASE} * a", "ease(x)", "0"),
        (EASE.replace("cp.exp", "np.exp"), "ease(x)", "0"),
        (EASE.replace("cp.exp", "abs"), "ease(x)", "0"),
        (EASE.replace("return", "t *= 2\n    return"), "ease(x)", "0"),
        (f"{EASE} + t", "ease(x) > 0.5", "0"),
    ],
    ids=[
        "a keyword",
        "a number for an array",
        "only numbers",
        "a wide scalar",
        "an unused parameter",
        "a result of one parameter",
        "its argument as a result",
        "a global",
        "NumPy's function",
        "a builtin",
        "a write to its argument",
        "magnified rounding",
    ],
)
def test_no_decorator_where_a_kernel_would_differ(case, function, call, other):
    made = case(f"y = {call}", function, after=[f"v = {other}"])
    made.fix("fuse")
    assert f"@cp.fuse()\n{function.partition(':')[0]}" not in made.code


def test_lines_of_one_shape_share_a_kernel(case):
    lines = (f"f{c} = cp.exp(d{c} * x) * cp.sin(d{c}) / cp.cos(x)" for c in "xyz")
    made = case("\n".join(lines), "dx, dy, dz = (make(2**18) for _ in range(3))")
    made.fix("fuse")
    assert made.code.count("@cp.fuse()") == 1
    assert "def fused_f(d, x):" in made.code
    assert [line for line in made.code.split("\n") if line.startswith("f")] == [
        f"f{c} = fused_f(d{c}, x)" for c in "xyz"
    ]


def test_an_operand_that_a_repeat_splits_is_passed_twice(case):
    made = case(
        "u_new = u * cp.sin(u * x) / cp.cos(v * x)\nv_new = v * cp.sin(u * z) / cp.cos(v * z)",
        "u, v = make(2**18), make(2**18)",
    )
    made.fix("fuse")
    assert made.code.count("@cp.fuse()") == 1
    assert "u_new = fused_new(u, u, x, v)\nv_new = fused_new(v, u, z, v)" in made.code


@pytest.mark.long
def test_kernels_that_differ_in_a_literal_or_an_order_are_not_shared(case):
    made = case(
        "p = cp.exp(x / z) * cp.sin(x) * 2\nq = cp.exp(z / x) * cp.sin(x) * 2\n"
        "r = cp.exp(x / z) * cp.sin(x) * 3"
    )
    made.fix("fuse")
    assert "@cp.fuse()" in made.code


@pytest.mark.long
def test_only_a_budget_gets_a_kernel_with_a_dozen_arguments(case):
    names = [f"v{number}" for number in range(12)]
    product = " * ".join(f"cp.sin({name})" for name in names)
    made = case(f"y = {product}", f"{', '.join(names)} = (make(2**18) for _ in range(12))")
    made.fix("fuse")
    assert ", ".join(names) not in made.code
    made.fix("fuse", budget=2**20 + 2**16)
    assert ", ".join(names) in made.code


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "i1", "u1", "i8", "?", "c8"])
def test_a_decorated_function_with_literals_is_right_for_any_dtype(case, dtype):
    function = "def ease(t):\n    return t * t * (3 + 2 * t) * (0.5 + t / 7)"
    made = case("y = ease(x)", function)
    made.fix("fuse")
    assert made.code.startswith("@cp.fuse()\ndef ease(t):")
    assert made.report.plan(kinds=["fuse"]).verify().ok
    made.then(f"y = ease(make(999, dtype='{dtype}'))")


@pytest.mark.gpu
def test_the_check_gives_cupy_a_numpy_scalar_as_a_scalar(shell, cp):
    setup = "import cupy as cp, numpy as np\nx = cp.ones(2**22)"
    plan = shell.measure(setup, "k = np.arange(3.0)[1]\ny = cp.exp(cp.sin(x) * k + x) * x").plan()
    assert plan.edits
    assert plan.verify().ok
