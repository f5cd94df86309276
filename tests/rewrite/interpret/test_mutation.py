"""What the text of some code proves about the arrays that it changes and shares."""

import ast

import numpy as np
import pytest

from memexplorer.core.operands import Library, Object, Source
from memexplorer.rewrite.code.text import text_of
from memexplorer.rewrite.graph import Array, Buffer, Closure, Plain
from memexplorer.rewrite.interpret.mutation import CONTAINERS, RANDOM_STATE, is_unshared, mutated

FUNCTIONS = """
def doubled(v):
    w = v * 2
    w += 1
    return w
def damp(v, rate=0):
    if rate:
        v *= rate
def damp_a_view(v):
    w = v[1:]
    w *= 2
def damp_a_global():
    x[0] = 0
def apply(function, v):
    return function(v)
"""


@pytest.fixture
def names():
    found = {"np": Library("numpy"), "n": Plain(3), "kept": []}
    for name in "xy":
        found[name] = Array("numpy", (9,), np.dtype("f8"), (8,), 0, Buffer("numpy", 72, -1, -1))
    found["hooked"] = Object(kind=Object(is_class=True, has_hooks=True))
    text = text_of(Source("In[1]", FUNCTIONS, 1))
    found |= {tree.name: Closure(text, tree, found, [], {}) for tree in text.tree.body}
    return found


@pytest.mark.parametrize(
    ("code", "changed"),
    [
        ("z = np.exp(x).sum() + doubled(y)\nprint(z)", set()),
        ("if n > 5:\n    x[0] = 1", {"x"}),
        ("np.add(x, 1, out=y)", {"y"}),
        ("np.add.at(y, [0], 1)", {"y"}),
        ("np.add(n, n, y)", {"y"}),
        ("x.sort()", {"x"}),
        ("damp(v=y[1:])", {"y"}),
        ("kept.append(x)", {CONTAINERS}),
        ("z = np.random.rand(3)", {RANDOM_STATE}),
        ("np.copyto(dst=x, src=y)", None),
        ("damp_a_view(x)", None),
        ("damp_a_global()", None),
        ("apply(doubled, x)", None),
        ("print(hooked)", None),
        ("unheard_of(x)", None),
        ("with x:\n    pass", None),
    ],
)
def test_what_is_changed(names, code, changed):
    assert mutated(ast.parse(code).body, names.get) == changed


@pytest.mark.parametrize(
    ("code", "is_alone"),
    [
        ("z = np.exp(x[1:]) + x.sum() * len(x)", True),
        ("x -= x.T.mean()", True),
        ("y[:, 0] = x", True),
        ("z = x", False),
        ("z = x[1:].T", False),
        ("z = np.asarray(x, 'f4')", False),
        ("z = x.astype('f4', copy=False)", False),
        ("z = np.exp(y, out=x)", False),
        ("z = [x, y][:n]", False),
        ("kept.append(x)", False),
        ("y[0] = x", False),
        ("z = doubled(x)", False),
    ],
)
def test_whether_an_alias_may_be_made(names, code, is_alone):
    assert is_unshared("x", ast.parse(code).body[0], names.get, 0) is is_alone
