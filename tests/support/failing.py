"""Generates notebooks whose last cell runs out of memory, and which are built to have a cure."""

import random
from typing import NamedTuple

# The inputs, the cell, and what a rewrite can bring it to, in arrays of `n` doubles. A cell with
# None can only be made room for.
WORK = {
    "chain": ("x = ramp(n)", "result = xp.sqrt(xp.sin(x) ** 2 + xp.cos(x) * x) + xp.exp(-x)", 1),
    "named steps": (
        "x, z = ramp(n), ramp(n) + 1",
        "a = x * z\nb = a + xp.sin(x)\nc = b * b - a\nresult = c / z",
        1,
    ),
    "total": ("x = ramp(n)", "result = (xp.exp(-x * x) * xp.cos(3 * x) + x).sum()", 0),
    "three arrays": (
        "",
        "a = xp.ones(n)\nb = xp.full(n, 2.0)\nc = xp.full(n, 3.0)\nresult = a[:9] + b[:9] + c[:9]",
        None,
    ),
    "function": (
        "x, W = ramp(n), ramp(n) + 2\n"
        "def apply(v):\n    t = v * W\n    u = xp.tanh(t) + W\n    return u * t - v",
        "result = apply(x)",
        1,
    ),
    "method": (
        "class Model:\n    def __init__(self):\n        self.w = ramp(n)\n"
        "    def step(self):\n        g = xp.cos(self.w)\n        h = xp.sin(self.w)\n"
        "        return g * h + g\nmodel = Model()",
        "result = model.step()",
        None,
    ),
    "distances": (
        "p, q = ramp(n // 64).reshape(-1, 8), ramp(8 * 256).reshape(-1, 8)",
        "d = p[:, None] - q[None]\nresult = (d * d).sum(axis=2).min(axis=1)",
        0,
    ),
    "stack": ("v = ramp(n // 4)", "result = xp.stack([v * i for i in range(8)])", 2.25),
    "loop": (
        "x = ramp(n)",
        "u = x.copy()\nfor _ in range(4):\n    u = 0.5 * (u + x / (1 + u * u))\nresult = u",
        None,
    ),
    "later lines": (
        "x = ramp(n)",
        "a = x + 1\nb = xp.concatenate([a, x])\nresult = xp.concatenate([b, a])",
        None,
    ),
    "rows": (
        "X = ramp(n).reshape(-1, 256)",
        "e = xp.exp(X - X.max(axis=1, keepdims=True))\n"
        "result = (e / e.sum(axis=1, keepdims=True) * X).sum(axis=1)",
        0,
    ),
    "comprehension": (
        "x = ramp(n // 2)",
        "parts = [x + i for i in range(5)]\nresult = parts[-1][:9] + len(parts)",
        None,
    ),
}

# Cells that leave `size` bytes behind, which the notebook has no more use for.
LEFTOVERS = {
    "displayed": ["xp.ones({size}, 'u1')"],
    "displayed and deleted": ["shown = xp.ones({size}, 'u1')\nshown", "del shown"],
    "traceback": ["def broken():\n    work = xp.ones({size}, 'u1')\n    return 1 / 0\nbroken()"],
    "cycle": [
        "import gc; gc.disable()\nring = [xp.ones({size}, 'u1')]\nring.append(ring)",
        "del ring",
    ],
    "forgotten": ["forgotten = xp.ones({size}, 'u1')"],
    "in a dict": ["old_runs = dict(a=xp.ones({size} // 2, 'u1'), b=xp.ones({size} // 2, 'u1'))"],
    "view": ["head = xp.ones({size}, 'u1')[:100]", "print(len(head))"],
    "old result": ["result = xp.ones({size}, 'u1')"],
    "memo": [
        "import functools\n@functools.cache\ndef table(k):\n    return xp.ones(k, 'u1')",
        "print(len(table({size})))",
    ],
}
RAMP = "def ramp(count):\n    return xp.asarray(np.arange(count) % 1009 / 1009)"


class Failing(NamedTuple):
    name: str
    n: int
    setup: list[str]
    cell: str
    rewritten: float | None  # the bytes that a rewrite needs, where the limit is to ask for one
    leftovers: list[str]
    kept: int  # the bytes of `precious`, which a function of the notebook reads


def generate(seed, *, unit, may_rewrite, on_host):
    rng = random.Random(seed)
    name = list(WORK)[seed % len(WORK)]
    inputs, cell, floor = WORK[name]
    n, kept = unit // 8 * rng.choice([4, 6, 8]) // 4, unit * rng.choice([0, 1, 3])
    needs_rewrite = may_rewrite and floor is not None and rng.random() < 0.6
    kinds = [kind for kind in LEFTOVERS if on_host or kind != "cycle"]  # CuPy collects by itself
    leftovers = rng.sample(kinds, rng.randint(not needs_rewrite, 3))
    setup = [RAMP, f"n = {n}\n{inputs}", f"precious = xp.ones({kept}, 'u1')"]
    setup.append("def later():\n    return len(precious)")
    cell = "%%gpumem\n" * (rng.random() < 0.5) + cell
    rewritten = floor * 8 * n if needs_rewrite else None
    return Failing(name, n, setup, cell, rewritten, leftovers, kept)
