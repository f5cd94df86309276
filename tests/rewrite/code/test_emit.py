"""The code that we write keeps the user's names, strings, comments and layout."""

import ast

import numpy as np
import pytest

from memexplorer.rewrite.code import emit
from memexplorer.rewrite.code.indents import reindented
from memexplorer.rewrite.code.text import Text

LAYOUTS = {
    "named": "s = cp.sin(x)\nc = cp.cos(x)  # keep me\ntotal = s + c\ny = total * 2",
    "loop": "for _ in range(2):\n    if a:\n        z += cp.sqrt(cp.sin(x) + 2)",
    "tabs": "for _ in range(2):\n\tz += cp.sqrt(cp.sin(x) + 2)",
    "with": "with np.errstate(all='ignore'):\n    y = cp.exp(-cp.sin(x) * (1 - a))",
    "method": "class A:\n    def f(self):\n        return cp.exp(cp.sin(self.v))\n"
    "o = A(); o.v = x\ny = o.f()",
    "multi-line": "y = cp.exp(  # keep me\n    cp.sin(x)\n    + n\n    * a\n)",
    "backslash": "y = cp.exp(cp.sin(x)) * \\\n    cp.cos(z)",
    "stored": "d = {}\nd['t'] = cp.exp(cp.sin(x))\ny = cp.exp(cp.cos(d['t']))",
    "no spaces": "t=cp.sin(x)\ny=-cp.exp(t*2)",
    "semicolons": "t = cp.sin(x); y = cp.exp(t) * z  # keep me",
    "one line": "def f(v): return cp.exp(cp.sin(v))\ny = f(x)",
    "tight return": "def f(v):\n    t=cp.sin(v)\n    return(cp.exp(t)*2)\ny=f(x)",
    "spaced call": "y = cp.max (cp.exp(cp.sin(x)))",
    "methods": "y = cp.exp(cp.sin(x" + ".reshape(-1)" * 30 + "))",
    "accents": "é = 'é'; 变量 = 1\nß = cp.exp(cp.sin(x) + 变量)",
    "windows": "t = cp.sin(x)\r\n# keep me\r\ny = cp.exp(t) * z\r\n",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gets_a_rewrite(case, xp, name):
    found = case(LAYOUTS[name]).each_pass()
    assert ("reuse" if xp is np else "fuse") in {name for name, _ in found}
    for _, text in found:
        assert text.startswith("%%gpumem")
        assert ("# keep me" in text) == ("# keep me" in LAYOUTS[name])
        assert "memexplorer" not in text


RARE_KEYS = [pytest.param(key, marks=pytest.mark.long) for key in ("<b>&amp;</b>", "a (y)", "\\1")]


@pytest.mark.parametrize("key", ['it\'s "so"', "😀 é", "a = (x)", *RARE_KEYS])
def test_the_users_strings_stay_intact(case, xp, key):
    item = f"d[{key!r}]"
    cell = f"y = cp.exp(cp.sin({item})) * cp.cos({item} + a)\n{item} = cp.exp(cp.sin(z))"
    found = case(f"{cell}\ns = cp.sum(({item} - x) ** 2)", f"d = {{{key!r}: x}}").each_pass()
    assert {"reuse" if xp is np else "fuse", "tile"} <= {name for name, _ in found}
    assert all(text.count(item) >= 3 for _, text in found)


@pytest.mark.parametrize(
    "cell",
    [
        "y = " + " + ".join(["cp.sin(x)"] * 400),
        "y = " + "cp.sin(" * 150 + "x" + ")" * 150,
        "y = " + ", ".join(["cp.sum(cp.sin(x))"] * 500),
    ],
    ids=["long", "deep", "wide"],
)
def test_a_huge_statement_does_not_stand_in_the_way(case, cell):
    made = case(f"{cell}\nv = cp.exp(cp.sin(big))", "big = make(2**20)")
    assert made.fix().peak_after < 0.7 * made.fix().peak_before


@pytest.mark.cupy
@pytest.mark.parametrize("xp", ["cupy"], indirect=True)
def test_a_stencil_names_its_neighbours(case):
    made = case(
        "u[1:-1, 1:-1] = w[1:-1, 1:-1] + a * (\n"
        "    w[:-2, 1:-1] + w[2:, 1:-1] + w[1:-1, :-2] + w[1:-1, 2:]\n)",
        "u = make(512, 512)",
    )
    made.fix()
    assert "(out, centre, up, down, left, right, a):" in made.code


@pytest.mark.cupy
@pytest.mark.parametrize("xp", ["cupy"], indirect=True)
def test_helpers_of_two_functions_have_two_names(case):
    functions = [
        f"def {name}(p, q):\n    loss = cp.{call}(p - q) * 2\n    return loss"
        for name, call in (("mse", "square"), ("mae", "abs"))
    ]
    made = case("y = mse(x, z)\ndel y\nv = mae(x, z)", *functions)
    made.fix("fuse")
    helpers = [ast.parse(text).body[0].name for text in made.edits.values()]
    assert len(set(helpers)) == 2


def test_one_assert_speaks_of_the_inputs_alone(case):
    body = "t = v - k\n    for _ in range(3):\n        t += cp.exp(cp.sin(t) * k)"
    made = case("y = f(x, z)", f"def f(v, k):\n    {body}\n    return t")
    made.fix("fuse", "reuse")
    (guard,) = (node for node in ast.walk(ast.parse(made.code)) if isinstance(node, ast.Assert))
    assert {node.id for node in ast.walk(guard) if isinstance(node, ast.Name)} <= {
        "v",
        "k",
        "type",
        "cp",
    }
    assert made.on("x, z = z, x")
    assert made.on("z = z.astype(int)") == ("fuse" not in made.code)  # `t` is as wide as `k`


@pytest.mark.parametrize("xp", ["numpy"], indirect=True)
@pytest.mark.parametrize("step", ["\t", "  "], ids=["tabs", "two spaces"])
def test_new_blocks_are_indented_like_the_users(case, step):
    made = case("y = cp.exp(cp.sin(w)) + x[:512]", f"def f():\n{step}pass")
    made.fix("tile")
    assert f"\n{step}rows = slice(" in made.code
    assert f"\n{step * 2}y = cp.empty_like(" in made.code


def test_the_users_own_blocks_and_alignment_survive_in_a_new_block():
    theirs = "# keep me\nfor i in c:\n  t = f(a,\n        b)"
    code = f"for s in r:\n{emit.indented(theirs)}\n    g(\n        t,\n    )"
    wanted = f"for s in r:\n{emit.indented(theirs, '  ')}\n  g(\n    t,\n  )"
    assert reindented(code, "  ", Text(None, theirs)) == wanted


@pytest.mark.parametrize("xp", ["numpy"], indirect=True)
def test_an_empty_input_fails_aloud_unless_the_notebook_may_bring_one(case):
    once = case("y = cp.exp(cp.sin(w)).sum(1)")
    once.fix("tile")
    assert "range(0, len(w), " in once.code
    assert not once.on("w = w[:0]")
    turns = "for i in range(4):\n    y = cp.exp(cp.sin({})).sum(1)\n    print()"
    assert case(turns.format("w")).fix("tile").diff.count("range(0, len(w), ") == 1
    shrinking = case(turns.format("w") + "\n    w = w[171:]")
    assert "max(len(w), 1)" in shrinking.fix("tile").diff


def test_a_long_statement_is_broken_at_its_loosest_operators():
    code = "alpha * (first_term - second_term) + beta * third_term / gamma - fourth_term ** 2"
    lines = emit.statement("y = ", code, 50)
    assert lines.split("\n")[1:3] == [
        "    alpha * (first_term - second_term)",
        "    + beta * third_term / gamma",
    ]
    assert ast.dump(ast.parse(lines)) == ast.dump(ast.parse(f"y = {code}"))
