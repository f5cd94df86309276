"""Ordinary Python is followed to the shapes and the memory that NumPy really has."""

import pytest
from support.graphs import assert_like_numpy, graph_of

CASES = {
    "the order of bases": """
class Root:
    def f(self, v): return v[:8]
class Left(Root):
    def f(self, v): return super().f(v)[::2]
class Right(Root):
    def f(self, v): return np.outer(super().f(v), k)
class Both(Left, Right): pass
z = Both().f(x)""",
    "inherited fields": """
from dataclasses import dataclass, field, replace
@dataclass
class A:
    rows: int = 2
@dataclass
class B(A):
    columns: int = field(default_factory=lambda: 5)
b = replace(B(), rows=7)
z = np.ones((b.rows, b.columns))""",
    "a reflected operator": """
class A:
    def __rmul__(self, count): return np.ones(count)
z = 6 * A()""",
    "a generator holds one item": """
def items():
    for i in range(20):
        yield x * i
for item in items():
    z = item + y""",
    "a loop leaves a generator": """
def items():
    size = 1
    while True:
        yield np.ones(size)
        size += 1
for z in items():
    break""",
    "zip ends with the shortest": "z = np.stack([row for row, _ in zip(m, range(4))])",
    "keys are spelt out": """
sizes, weights = [4, 5, 6, 7, 8], {}
for i in range(1, len(sizes)):
    weights["W" + str(i)] = np.ones((sizes[i - 1], sizes[i]))
z = m @ weights["W1"] @ weights[f"W{n - 1}"]""",
    "keys are formatted": """
table = {"a07": x, "b-3": y, "c2": x[:5]}
parts = table[f"a{7:02d}"], table["%s-%d" % ("b", 3)], table["{}{i}".format("c", i=2)]
z = np.concatenate(parts)""",
    "a key has a name, in a long loop": """
layers = {}
for i in range(12):
    key = "W%d" % i
    layers[key] = np.ones((i + 4, i + 5))
z = m @ layers["W0"] @ layers["W1"] @ layers["W2"]""",
    "a callee picks by the counter": """
class Net:
    def __init__(self): self.parts = {"W": [np.ones((i, i + 1)) for i in (4, 5, 6, 7, 8)]}
    def layer(self, v, i): return v @ self.parts["W"][i]
net, z = Net(), m
for i in range(5):
    z = net.layer(z, i)""",
    "a size along an axis": "z = np.ones((np.size(m, 1), np.size(m, -2), np.size(m)))",
    "a pattern of a class": """
from typing import NamedTuple
class Box(NamedTuple):
    rows: int
    columns: int = 3
match Box(5):
    case Box(4, _): z = x
    case Box(rows, columns=3): z = np.ones(rows)""",
    "nonlocal": """
def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
        return count
    return step
step = counter()
z = np.ones((step(), step()))""",
}


@pytest.mark.parametrize("code", CASES.values(), ids=CASES)
def test_it_is_followed(code):
    assert_like_numpy(code)


def test_a_generator_with_a_named_seed_draws_known_shapes():
    graph = graph_of("z = np.random.default_rng(seed=1).random((3, 2)) * np.random.poisson(2)")
    assert graph.results["z"].shape == (3, 2)


def test_costly_turns_are_sampled_though_they_pick_items():
    work = " + ".join(["x"] * 40)
    step = "def step():\n" + f"    v = {work}\n" * 8
    graph = graph_of(f"{step}d = {{}}\nfor i in range(30):\n    step()\n    d[i] = x[:i]")
    stores = [visit for visit in graph.visits if visit.statement.lineno == 13]
    assert len(stores) < 10
    assert sum(visit.weight for visit in stores) == 30


@pytest.mark.parametrize(
    "use",
    [
        "lab.run(wrap(f))",
        "lab.run(lambda g=f: g())",
        "lab.run(map(f, [x]))",
        "later = map(f, [x])",
        "for i in range(99):\n    [f, abs][i % 2](x)",
    ],
)
def test_a_function_that_unknown_code_may_call_is_loose(use):
    start = "import lab\ndef f(v=x): return v + 1\ndef wrap(g): return lambda: g()\n"
    assert "f" not in graph_of(f"{start}wrap(f)()").loose
    assert "f" in graph_of(start + use).loose
