"""Generated cells: every verified rewrite leaves all surviving variables as the original does.

MEMEXPLORER_CELLS sets how many; `make test-long` runs the full number.
"""

import os
import random

import numpy as np
import pytest
from support import HAS_GPU
from support.cells import assert_same, numpy_as_cupy

PARTS = int(os.getenv("MEMEXPLORER_PARTS", "2"))
CELLS = int(os.getenv("MEMEXPLORER_CELLS", "40")) // PARTS


def generate(seed):
    rng = random.Random(seed)
    dtypes = [rng.choice(["f4", "f4", "f8", "f8", "i4", "u1"]) for _ in range(2)]
    main = rng.choice(["f4", "f8"])
    setup = (
        f"import numpy as np\nrng = np.random.default_rng({seed})\n"
        "def make(shape, dtype): return cp.asarray((rng.random(shape) * 3).astype(dtype))\n"
        f"a, b = make((96, 128), '{main}'), make((96, 128), '{rng.choice([main, dtypes[0]])}')\n"
        f"row, column = make(128, '{rng.choice([main, dtypes[1]])}'), make((96, 1), '{main}')\n"
        f"flipped, alias, box, out = make((128, 96), '{main}').T, a, [b], make((96, 128), "
        f"'{main}')\n"
        f"k, h, n = {rng.choice([0.5, 1e-4, 1.25])}, {rng.choice([0.75, 2.0])}, "
        f"{rng.choice([2, 3])}"
    )
    arrays = ["a", "b", "flipped", "alias"]

    def operand(depth):
        if rng.random() < 0.3:
            return rng.choice(["2", "0.5", "k", "(1 - k)", "(n * n)", "(k / h)", "row", "column"])
        return expression(depth)

    def expression(depth):
        if depth <= 0:
            name = rng.choice(arrays[-3:] if rng.random() < 0.7 else arrays)
            return rng.choice([name] * 8 + [f"{name}[::-1]", f"cp.roll({name}, 1, 0)", "box[0]"])
        inner, other = expression(depth - 1), operand(rng.randrange(depth))
        left, right = (inner, other) if rng.random() < 0.6 else (other, inner)
        return rng.choice(
            [f"({left} {rng.choice('+-*+-')} {right})"] * 5
            + [f"cp.{rng.choice(['sin', 'cos', 'tanh'])}({inner} * 0.25)"] * 2
            + [f"abs({inner})", f"(-{inner})", f"({inner} / h)", f"(cp.tanh({inner} * 1.5) ** 2)"]
            + [
                f"cp.maximum({left}, {right})",
                f"cp.where(a > 1, {inner}, {other})",
                f"2 ** cp.sin({inner} * 0.5)",
            ]
        )

    lines = []
    for i in range(rng.randint(1, 5)):
        value, choice = expression(rng.randint(1, 3)), rng.random()
        if choice < 0.55:
            lines.append(f"t{i} = {value}")
            arrays.append(f"t{i}")
        elif choice < 0.63:
            lines.append(f"{rng.choice(arrays)} = cp.tanh({value} * 0.5)")
        elif choice < 0.7:
            lines.append(f"t{i} = {rng.choice(arrays)}" + rng.choice(["", "[::-1]"]))
            arrays.append(f"t{i}")
        elif choice < 0.77:
            lines.append(
                rng.choice([f"out[...] = {value}", f"out += {value}", "a[1:] = a[:-1] * 0.5 + 1"])
            )
        elif choice < 0.82:
            lines.append(f"box.append({rng.choice(arrays)})")
        else:
            how = rng.choice(
                ["sum()", "sum(-1)", "max(axis=0)", "mean(0)", "sum(axis=1, keepdims=True)"]
            )
            lines.append(f"r{i} = cp.abs({value}).{how}")
    body, shape = "".join(f"    {line}  # step\n" for line in lines), rng.random()
    if shape < 0.2:
        return setup, f"for _ in range(2):\n{body}"
    if shape < 0.45:
        results = ", ".join(rng.sample(arrays, 2))
        inputs = "a, b, flipped, alias, out"
        return setup, f"def work({inputs}):\n{body}    return {results}\nresult = work({inputs})"
    return setup, "\n".join(lines)


def check(shell, library, runner, part, *, verified):
    applied = 0
    for seed in range(part * CELLS, (part + 1) * CELLS):
        setup, cell = generate(seed)
        report = shell.measure(f"import {library} as cp\n{setup}", cell)
        for rewrite in report.rewrites():
            if verified and not (verdict := rewrite.verify()).ok:
                assert "could not run" not in verdict.reason, (seed, rewrite.source)
            elif not rewrite.assumes:
                assert_same(setup, cell, rewrite, runner)
                applied += 1
    print(f"{CELLS} cells, {applied} rewrites applied")
    assert applied >= CELLS // 2


@pytest.mark.host
@pytest.mark.parametrize("part", range(PARTS))
def test_numpy(shell, part):
    check(shell, "numpy", np, part, verified=True)


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(PARTS))
def test_gpu(shell, cp, part):
    check(shell, "cupy", cp, part, verified=True)


@pytest.mark.standin
@pytest.mark.skipif(HAS_GPU, reason="test_gpu covers it")
@pytest.mark.parametrize("part", range(PARTS))
def test_the_text_of_fused_code(shell, cp, part):
    check(shell, "cupy", numpy_as_cupy(), part, verified=False)
