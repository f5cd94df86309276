"""Idioms of whole programs: choosing a library, saving snapshots, and calls that have no row."""

import contextlib

import numpy as np
import pytest
from support.graphs import UNIT, assert_like_numpy, graph_of, real_units, units

import memexplorer as mx
from memexplorer.rewrite.graph import NEVER, Access
from memexplorer.rewrite.plan.whole.scope import NotebookScope

VECTOR = """class V:
    def __init__(self, a): self.a = a
    def __abs__(self): return self.a * self.a
"""
CHOICES = {
    "a failing import": "try:\n    import numpy as lib\nexcept ImportError:\n    lib = None\n"
    "def main():\n    xp = lib\n",
    "the command line": "import argparse\ndef main():\n    parser = argparse.ArgumentParser()\n"
    "    parser.add_argument('--slow', action='store_true')\n    args = parser.parse_args([])\n"
    "    if args.slow:\n        import math as xp\n    else:\n        xp = np\n",
    "a function": "import math, os\ndef module():\n    if os.getpid():\n        return np\n"
    "    return math\ndef main():\n    xp = module()\n",
    "the environment": "import math, os\ndef main():\n    xp = math if os.getenv('SLOW') else np\n",
}


@pytest.mark.parametrize(
    "code",
    [
        f"{VECTOR}z = abs(V(x))",
        "from functools import reduce\nz = reduce(np.minimum, [y, x + y])",
        "import copy\nz = copy.deepcopy(x)",
        "import numbers\nz = x if isinstance(x, numbers.Number) else y * 2",
        "z = np.asanyarray(x) * 2",
        "z = np.array((x, y))",
        "z = np.empty(len(x), complex)\nz.real = x * y\nz.imag = 0",
        "z = np.ones(np.ceil(len(x) / 2.5).astype(int) * 5)",
        "z = x / max(y)",
        "items = [x]\nitems += [y * 2]\nz = items[1]",
        "def f(a, b, c, d): return x * d\nz = f(*k)",
        f"{VECTOR}a, b = V(x), V(y)\nz = [x, y * 2][[a, b].index(b)]",
    ],
)
def test_it_is_followed(code):
    assert_like_numpy(code)


@pytest.mark.parametrize(
    "head",
    ["for i in range(40):", "i = -1\nwhile i < 39:\n    i += 1"],
)
@pytest.mark.parametrize("test", ["i % 8 == 0", "not (i + 1) % 8"])
def test_snapshots_are_counted(head, test):
    code = f"kept = []\n{head}\n    if {test}:\n        kept.append(x * i)"
    assert units(graph_of(code))[1] == pytest.approx(real_units(code)[1], abs=1)


@pytest.mark.parametrize("arms", [("0.5", "x.min()"), ("x.min()", "0.5")])
@pytest.mark.parametrize(("other", "is_doubtful"), [("y", False), ("m", True), ("k", True)])
def test_a_step_that_may_be_a_float_leaves_doubles_sure(arms, other, is_doubtful):
    code = "dt = {} if float(x[0]) > 1 else {}\nz = dt / 2 * ".format(*arms) + other
    assert graph_of(code, "cupy").results["z"].is_doubtful == is_doubtful


def test_an_object_from_either_branch_is_followed_with_its_doubts():
    code = f"{VECTOR}v = V(x)\nif float(x[0]) > 1:\n    v = V(m)\nz = v.a * 2"
    z = graph_of(code).results["z"]
    assert (z.nbytes, z.is_doubtful) == (UNIT, True)


@pytest.mark.parametrize(
    ("change", "length"),
    [
        ("", 35),
        ("c += 1", None),
        ("c[...] = k[0]", None),
        ("if float(x[0]) > 1:\n    c = np.sqrt(2.0)", None),
        ("np.put(c, 0, 1)", None),
        ("if n > 5:\n    c *= 2", None),
        ("for i in range(9):\n    c = c * 2", None),
    ],
)
def test_a_gpus_number_is_known_until_it_may_change(change, length):
    code = f"c = np.sqrt(4.0 * n) * 10\n{change}\nz = int(np.ceil(c).astype(int))"
    z = graph_of(code, "cupy").results["z"]
    assert (z.value if z.is_known else None) == length


def test_what_is_computed_from_an_unknown_array_keeps_nothing():
    graph = graph_of("t = x * 2\nz = ((np.kaiser(9, 1) + 1) * 2).clip(t, None) * t")
    assert graph.results["t"].buffer.access == Access.WRITES


@pytest.mark.parametrize(
    ("call", "escapes"),
    [("convolve(t, k)", False), ("cumsum(t, out=t)", True), ("asfortranarray(t)", True)],
)
def test_only_a_fresh_call_leaves_its_operand_free(call, escapes):
    buffer = graph_of(f"t = x * 2\nz = np.{call}").results["t"].buffer
    assert (buffer.escapes < NEVER) == escapes


@pytest.fixture
def learnt(shell, monkeypatch):
    """Runs a cell, and gives the graph that a notebook's plan starts from."""

    def graph(cell, failing=""):
        graphs = []

        def stop(scope, *_):
            graphs.append(scope.model.graph())
            raise InterruptedError

        shell.restart(["import numpy as np", cell])
        with contextlib.suppress(AttributeError):
            shell.run(failing)
        monkeypatch.setattr(NotebookScope, "search", stop)
        with pytest.raises(InterruptedError):
            mx.plan()
        return graphs[0]

    return graph


@pytest.mark.host
@pytest.mark.parametrize("head", CHOICES.values(), ids=CHOICES)
def test_the_record_shows_which_library_was_chosen(learnt, head):
    graph = learnt(f"{head}    return xp.sin(xp.ones(2**18)).sum()\ntotal = main()")
    assert [node.allocated for node in graph.nodes if node.op == "sin"] == [2**21]


@pytest.mark.host
def test_a_mask_that_ran_picks_little_though_another_cell_failed(learnt):
    graph = learnt("x = np.arange(2.0**18)\nfew = x[x < 9]", "x.no_such_thing")
    assert [node.allocated for node in graph.nodes if node.op == "select"] == [0]


@pytest.mark.host
def test_a_call_with_no_row_is_tried_at_each_size(learnt):
    graph = learnt(
        "def f(n): return np.sin(np.convolve(np.ones(n, 'f4'), np.ones(3, 'f4'))).max()\n"
        "tops = f(2**19), f(2**17)"
    )
    made = [node.outputs[0] for node in graph.nodes if node.op == "sin"]
    assert [(x.size, x.dtype) for x in made] == [(2**19 + 2, np.float32), (2**17 + 2, np.float32)]
