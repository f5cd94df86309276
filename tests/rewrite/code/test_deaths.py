"""Random functions must do just the same with a `del` at each death, on every path."""

import itertools
import random

import pytest

from memexplorer.core.operands import Source
from memexplorer.rewrite.code.deaths import Sweep
from memexplorer.rewrite.code.text import Text

SIMPLE = ["x = new()", "y = new()", "use(x)", "use(y)", "x += 1", "x, y = y, x", "risk()"]
SIMPLE += ["use(x if flip() else y)", "x: int = new()", "use(x); y = new()", "return y", "del y"]
HEADS = [
    ["if flip():"],
    ["if flip():", "else:"],
    ["if flip():", "elif flip() and x:", "else:"],
    ["while flip():"],
    ["for _ in range(flip() + flip()):", "else:"],
    ["for x in range(flip()):"],
    ["try:", "except KeyError:"],
    ["try:", "finally:"],
    ["with suppress(KeyError):"],
]


def block(rng, depth, is_in_loop):
    lines = []
    for _ in range(rng.randint(1, 3)):
        if depth and rng.random() < 0.5:
            for index, head in enumerate(rng.choice(HEADS)):
                inside = is_in_loop or (index == 0 and head.startswith(("for", "while")))
                lines += [head, *(f"    {line}" for line in block(rng, depth - 1, inside))]
        else:
            lines.append(rng.choice([*SIMPLE, "break", "continue"] if is_in_loop else SIMPLE))
    return lines


def with_deletions(code):
    text = Text(Source("", code), code)
    found = [
        (death.statement, name)
        for name in "xy"
        for death in Sweep(text, name).deaths(
            text.tree.body[0].body, is_given=name == "x", is_result=False
        )
        if not death.is_cleared
    ]
    lines = list(text.lines)
    for statement, name in sorted(found, key=lambda f: (-f[0].end_lineno, f[0].lineno)):
        lines.insert(statement.end_lineno, f"{text.indent(statement)}del {name}")
    return "\n".join(lines)


def trace(code, flips):
    seen, flips = [], iter(flips)
    names = {"new": itertools.count().__next__, "use": seen.append}
    names |= {"flip": lambda: next(flips, 0), "risk": lambda: {0: 0}[next(flips, 0)]}
    exec("from contextlib import suppress", names)
    exec(code, names)
    try:
        return seen, names["f"](-1)
    except (KeyError, NameError) as error:
        return seen, type(error)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_deletions_change_nothing():
    edited = 0
    for seed in range(150):
        body = ["y = new()", *block(rng := random.Random(seed), 3, is_in_loop=False)]
        old = "\n    ".join(["def f(x):", *body])
        edited += (new := with_deletions(old)) != old
        before, after = (compile(code, "", "exec") for code in (old, new))
        for _ in range(20):
            flips = rng.choices([0, 1], k=10)
            assert trace(after, flips) == trace(before, flips), new
    assert edited > 100


@pytest.mark.parametrize(
    "body",
    [
        "if flip():\n    y = new()\nelse:\n    y = 2\nuse(y)\ndel y\nuse(x)\ndel x\nnew()",
        "while flip():\n    y = new()\n    use(x, y)\n    del y\n    new()\ndel x\nnew()",
        "if flip():\n    use(x)\n    del x\n    new()\nnew()",
        "for _ in range(3):\n    y = x + 1\n    del x\n    x = y + 1\n    del y\nreturn x",
    ],
)
def test_each_deletion_comes_right_after_the_last_use(body):
    lines = ["def f(x):", *(f"    {line}" for line in body.split("\n"))]
    old = "\n".join(line for line in lines if "del " not in line)
    assert with_deletions(old) == "\n".join(lines)
