"""Branches, handlers and loops: which code is followed, and what is noted of the rest."""

import pytest
from support.graphs import assert_like_numpy, graph_of, ops, units

from memexplorer.rewrite.graph import OLDER


@pytest.mark.parametrize(
    "code",
    [
        "if n > 5:\n    z = x + 1\nelif n > 2:\n    z = m + 1\nelse:\n    z = k",
        "def f(v):\n    if n:\n        return v + 1\n    return m\nz = f(x)",
        "try:\n    z = x + 1\nexcept MemoryError:\n    z = y + 1\nfinally:\n    a = x + y",
        "try:\n    raise ValueError\nexcept ValueError:\n    z = m",
        "z = x\nfor i in range(1000 // 50):\n    z = z + y",
        "z = k\nfor i in range(20):\n    z = z * 0.5",
        "for v in (m, k):\n    z = v\n    break\nelse:\n    z = x",
        "for v in (m, k):\n    if v.ndim == 1:\n        continue\n    z = v",
        "for z in m:\n    pass",
        "for i, row in enumerate(m):\n    z = row * i",
        "for start in range(0, len(x), 5000):\n    z = x[start : start + 5000]",
        "kept = []\nfor i in range(20):\n    kept.append(x + i)\nz = m",
        "kept = {}\nfor i in range(20):\n    kept[i] = x + i\nz = m",
        "z = np.stack([x * i for i in range(10)])",
        "z = np.array([m * i * j for i in range(4) for j in range(5)])",
        "z = m\nfor i in range(20):\n    z = np.concatenate([z, m])",
        "z = m\nsizes = [len(z) for z in (x, y)]",
        "z, i = x, 0\nwhile i < 2:\n    z = z + 1\n    i += 1",
    ],
)
def test_like_numpy(code):
    assert_like_numpy(code)


def test_a_branch_on_the_data_is_followed_both_ways_but_counted_once():
    graph = graph_of("if x.sum() > 0:\n    z = x + 1\nelse:\n    z = y + 1")
    assert ops(graph).count("add") == 2 and units(graph) == (1, 1)
    assert [visit.is_aside for visit in graph.visits] == [False, True, False]
    assert not graph.results["z"].is_doubtful


def test_a_variable_whose_type_depends_on_the_data_is_doubtful():
    assert graph_of("z = m if x.sum() > 0 else k").results["z"].is_doubtful


def test_a_branch_that_is_not_taken_may_still_write():
    results = graph_of("a, b = x + 1, y + 1\nif n > 5:\n    a[0] = b[0]").results
    assert results["a"].buffer.unseen > OLDER == results["b"].buffer.unseen


@pytest.mark.parametrize(
    ("handler", "is_hushed"),
    [
        ("except MemoryError", False),
        ("finally", False),
        ("except Exception", True),
        ("except", True),
    ],
)
def test_a_visit_knows_the_handlers_around_it(handler, is_hushed):
    outer, body, *_ = graph_of(f"try:\n    z = x + 1\n{handler}:\n    pass").visits
    assert body.is_guarded and not outer.is_guarded
    assert body.is_hushed == is_hushed


@pytest.mark.parametrize("count", [0, 1, 2, 7, 10**9])
def test_a_few_turns_stand_for_all(count):
    graph = graph_of(f"for i in range({count}):\n    for j in range(5):\n        z = x + i")
    weights = [node.weight for node in graph.nodes if node.op == "add"]
    assert sum(weights) == 5 * count and len(weights) < 20
    assert (graph.visits[0].statement in graph.turning) == (count > 0)


def test_a_number_that_a_long_loop_changes_is_unsteady():
    results = graph_of("a = b = 0\nfor i in range(100):\n    a += 1").results
    assert not results["a"].is_steady and results["b"].is_steady


def test_a_loop_over_what_we_do_not_know_is_a_guess():
    graph = graph_of("import lab\nfor batch in lab.batches():\n    z = x + 1")
    ((count, end),) = graph.guessed.values()
    assert sum(node.weight for node in graph.nodes if node.op == "add") == count
    assert end == len(graph.nodes) and not graph.turning


def test_a_while_loop_on_the_data_is_unfinished():
    graph = graph_of("z = x\nwhile z.sum() > 1:\n    z = z / 2")
    assert graph.unfinished == {graph.visits[1]} and units(graph) == (2, 1)


def test_a_few_turns_stand_for_a_sweep_over_unknown_floats():
    graph = graph_of("hs = [np.sin(t) for t in np.arange(40.0)]\nfor h in hs:\n    z = x + h")
    weights = [node.weight for node in graph.nodes if node.op == "add"]
    assert sum(weights) == 40 and len(weights) < 5
