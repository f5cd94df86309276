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
