"""Expressions give the values that Python and NumPy give, or else an opaque node."""

import numpy as np
import pytest
from support.graphs import UNIT, N, assert_like_numpy, graph_of, ops, run, units

from memexplorer.rewrite.graph import Access, Unknown, concrete


@pytest.mark.parametrize(
    "expression",
    [
        "m * 2.5",
        "m + k",
        "k / n",
        "-k ** 2",
        "m[:, None] < m[None]",
        "m @ m.T",
        "m[k]",
        "m[..., -1]",
        "m if n > 2 else k",
        "(m, k)[n - 2]",
        "{'a': m, 'b': k}['b']",
        "np.sin(x) + np.cos(y)",
        "(x + 1) * 2 - y",  # NumPy writes into the first temporary
        "y - (x + 1)",  # but not into the second operand of a subtraction
        "np.exp(np.exp(x))",  # nor in a function
        "(x + 1) > (y + 1)",
    ],
)
def test_arrays(expression):
    assert_like_numpy(f"z = {expression}")


@pytest.mark.parametrize("expression", ["m.T", "m[1:, ::2]", "m[2]", "m[::-1]", "m.real"])
def test_a_view_shares_its_buffer(expression):
    code = f"base = m\nz = {expression}"
    results, real = graph_of(code).results, run(code)
    assert results["z"].buffer is results["base"].buffer
    assert results["z"].strides == real["z"].strides
    assert results["z"].offset == real["z"].ctypes.data - real["m"].ctypes.data


@pytest.mark.parametrize(
    "expression",
    [
        "-n * 7 // 2 + 2**n",
        "1 < n <= 3",
        "n > 5 or 7",
        "not n",
        "m.shape",
        "m.shape[::-1] + (n,)",
        "len(m) * m.ndim + m.nbytes",
        "m.dtype.kind",
        "np.pi / 2",
    ],
)
def test_python_values(expression):
    code = f"z = {expression}"
    assert concrete(graph_of(code).results["z"]) == run(code)["z"]


def test_a_number_from_an_array_is_unknown_and_remembers_its_source():
    graph = graph_of("total = x.sum()\nz = float(total) / 2")
    z, last = graph.results["z"], graph.scalars[-1]
    assert not z.is_known and type(z.value) is float
    assert graph.scalars[0].inputs == {graph.results["total"].buffer}
    assert z.data == {last.output}


def test_a_length_is_known_as_its_arrays():
    results = graph_of("a = len(m) - 1\nb = 2 * len(m)").results
    assert results["a"].length.axis == 0
    assert results["b"].length is None and len(results["b"].lengths) == 1


def test_without_a_record_a_mask_may_select_everything():
    assert graph_of("z = x[x > 1.5]").results["z"].shape == (N,)


@pytest.mark.parametrize(
    "expression", ["m + x", "m[0, 0, 0]", "{m.sum()}", "2 ** 10**9", "[0] * 10**9"]
)
def test_what_would_fail_or_take_long_is_opaque(expression):
    graph = graph_of(f"z = {expression}")
    assert ops(graph)[-1] == "opaque" and type(graph.results["z"]) is Unknown


def test_an_undefined_name_is_a_doubt():
    assert graph_of("z = x + missing").doubts == {"missing"}


def test_an_address_lets_an_array_escape():
    results = graph_of("a, b = x + 1, y + 1\na.ctypes\nb.shape").results
    assert results["a"].buffer.access == Access.ANYTHING
    assert results["b"].buffer.access == Access.READS


def test_cupy_reuses_no_temporary_and_rounds_its_blocks_up():
    assert units(graph_of("z = (x + 1) * 2", "cupy")) == (2, 1)
    assert graph_of("z = m + 1", "cupy").results["z"].buffer.size == 512


def test_a_graph_prints_one_line_for_each_node():
    graph = graph_of("z = np.sin(x) + 1")
    assert repr(graph).split("\n") == [
        f"%0 = load(input) float64[{N}]  # line 1",
        f"%1 = sin(%0) float64[{N}]  # line 1",
        f"%2 = add(%1) float64[{N}]  # line 1",
    ]
    assert [node.allocated for node in graph.nodes] == [0, UNIT, 0]
    assert graph.results["z"].dtype == np.float64
