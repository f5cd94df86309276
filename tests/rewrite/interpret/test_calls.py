"""Calls of the libraries, of Python's own functions, and of the user's."""

import pytest
from support.graphs import UNIT, assert_like_numpy, graph_of, ops, run, units

from memexplorer.rewrite.graph import NEVER, Access, concrete

SCALE = "def scale(v, by=2, *, plus=0):\n    w = np.exp(v)\n    return w * by + plus\n"
MODEL = """
class Base:
    def __call__(self, v):
        return v * self.weights
class Model(Base):
    def __init__(self, v):
        self.weights = v + 1
"""


@pytest.mark.parametrize(
    "code",
    [
        "z = m.sum(axis=0, keepdims=True)",
        "z = np.zeros((n, len(m)), dtype=np.int8)",
        "z = np.add(*[m, k], **{})",
        "z = np.array([x, y])",
        "z = abs(k).astype('f4')",
        "z = sum(m * i for i in range(3))",
        SCALE + "z = scale(x)",
        SCALE + "z = scale(scale(x, 3), plus=y)",
        "def add(*vs, **options):\n    return vs[0] + vs[1] * options['by']\nz = add(m, k, by=2)",
        "z = (lambda v: v[:, 0])(m)",
        "def outer(a):\n    return lambda v: v + a\nf = outer(x + 1)\nz = f(y)",
        "def store():\n    global z\n    z = x + 1\nstore()",
        MODEL + "model = Model(x)\nz = model(y)",
    ],
)
def test_arrays(code):
    assert_like_numpy(code)


@pytest.mark.parametrize(
    "expression",
    [
        "max(n, 2) + min(m.shape) + round(2.6)",
        "int(np.prod(m.shape)) + np.ndim(m)",
        "list(zip((1, 2), (3, 4)))",
        "list(enumerate(reversed([n, 5])))",
        "list({'a': n}.items())",
        "tuple({'a': n}.values())",
        "slice(n)",
        "type(n) is int",
        "np.result_type(m, k)",
        "np.may_share_memory(m, m[1:])",
    ],
)
def test_python_values(expression):
    code = f"z = {expression}"
    assert concrete(graph_of(code).results["z"]) == run(code)["z"]


@pytest.mark.parametrize(
    ("call", "access"),
    [
        ("print(a)", Access.READS),
        ("np.save('file', a)", Access.READS),
        ("np.linalg.matrix_power(a, no_such_option=1)", Access.WRITES),
        ("pandas.Series(a)", Access.WRITES | Access.KEEPS),
        ("lab.upload(a)", Access.ANYTHING),
    ],
)
def test_an_unknown_call_is_judged_by_its_callee(call, access):
    graph = graph_of(f"import lab, pandas\na = x + 1\n{call}")
    buffer = graph.results["a"].buffer
    assert ops(graph)[-1] == "opaque" and buffer.access == access
    assert (buffer.escapes == NEVER) == (access == Access.READS)


@pytest.mark.parametrize(
    "code",
    [
        "def f(v):\n    yield v\nf(x)",
        "def f(v):\n    return f(v)\nf(x)",
        "def f(v):\n    return v\nf(x, y)",
        "import lab\nnp.sum(x, **lab.options)",
        "out = None\nnp.exp(x, out=out)",  # it may be an array next time
    ],
)
def test_calls_that_are_not_followed(code):
    assert "opaque" in ops(graph_of(code))


def test_a_callback_is_judged_by_its_innermost_variables():
    code = """
import lab
def outer(send):
    def middle(send):
        def inner(v):
            return send(v)
        return inner
    return middle(lab.upload)
a = x + 1
np.apply_along_axis(outer(print), 0, a)
"""
    assert graph_of(code).results["a"].buffer.access == Access.ANYTHING


def test_a_callee_in_a_variable_is_not_direct():
    graph = graph_of("f = np.sin\na = np.cos(x)\nb = f(x)")
    assert graph.results["a"].node.is_direct and not graph.results["b"].node.is_direct


def test_a_function_given_to_unknown_code_is_loose():
    assert graph_of(SCALE + "import lab\nlab.each(scale)").loose == {"scale"}


def test_a_fused_function_allocates_only_its_result():
    graph = graph_of("@np.fuse()\n" + SCALE + "z = scale(x)", "cupy")
    assert [(node.op, node.allocated) for node in graph.nodes if node.allocated] == [
        ("kernel", UNIT)
    ]


@pytest.mark.parametrize("code", ["z = x.sum().imag", "z = x.sum()\nz.shape = (1,)"])
def test_what_is_made_from_a_total_has_its_library(code):
    assert graph_of(code, "cupy").results["z"].library == "cupy"


def test_only_the_first_transform_of_a_shape_makes_a_plan():
    code = "a = np.fft.fft(x)\nb = np.fft.fft(y)\nnp.fft.config.get_plan_cache().clear()"
    first, second = (node for node in graph_of(code, "cupy").nodes if node.op == "fft.fft")
    assert first.makes_plan and not second.makes_plan
    assert second.time < first.plan_end < NEVER


def test_arrays_on_another_gpu_do_not_count():
    graph = graph_of("with np.cuda.Device(1):\n    a = np.ones(len(x))\nz = x + 1", "cupy")
    assert graph.devices == {1} and units(graph) == (1, 1)


def test_an_array_that_meets_another_stream_escapes():
    graph = graph_of("a, b = x + 1, y + 1\nwith np.cuda.Stream():\n    z = a + 1", "cupy")
    assert graph.results["a"].buffer.access == Access.ANYTHING
    assert graph.results["b"].buffer.access == Access.READS


def test_a_recursion_that_branches_is_followed_only_so_far():
    function = "def f(v, k):\n    return f(v, k - 1) + f(v, k - 1) if k else np.exp(v)\n"
    assert ops(graph_of(function + "z = f(x, 2)\nz = f(x, 2)")).count("exp") == 2 * 2**2
    assert ops(graph_of(function + "z = f(x, 10)")).count("exp") < 12


def test_the_arrays_unpacked_from_a_generator_are_each_its_own():
    results = graph_of("p, q, r, s = (np.ones(n) for _ in range(4))").results
    assert len({results[name].buffer for name in "pqrs"}) == 4
