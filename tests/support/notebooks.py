"""Writes random notebooks of array code, and other inputs to run them on later."""

import random
from typing import NamedTuple

INPUTS = """import numpy as np
rng = np.random.default_rng({seed})
def make(shape, dtype): return xp.asarray((rng.random(shape) * 3).astype(dtype))
n, m = {n}, {m}
a, b, c = make((n, m), "{main}"), make((n, m), "{second}"), make((m, n), "{main}").T
row, column, w = make(m, "{main}"), make((n, 1), "{main}"), make((m, m), "{main}") / m
out, box, k, h = make((n, m), "{main}"), [make((n, m), "{main}")], {k}, 2.0
alias = a
"""
# Each is run after the inputs, and makes them other than the plan was made for.
CHANGES = [
    "b = b[:1]",
    "b = b[0]",
    "a = a[0]",
    "a, b, c = a[0], b[0], c[0]",
    "b = 0.5",
    "b = b.astype('f8'); a = a.astype('f4')",
    "a, b = (a * 40).astype('u1'), (b * 40).astype('u1')",
    "a = a.astype('i8')",
    "a = a + 1j * c",
    "k = np.float64(k)",
    "out = a",
    "out = a[::-1]",
    "b = a",
    "row = a + 1",
    "k = row",
    "a = a[None]",
    "a = np.ma.masked_less(a, 1) if xp is np else a[:, ::-1]",
    "b = np.ma.masked_less(b, 1) if xp is np else b[::-1]",
]
ARGUMENTS = "a, b, c, out"


class Notebook(NamedTuple):
    cells: list  # the first has the inputs
    measured: int
    later_inputs: list


class Writer:
    def __init__(self, rng):
        self.rng, self.arrays, self.lines, self.results = rng, ["c", "b", "a"], [], []

    def array(self):
        rng = self.rng
        name = rng.choice(self.arrays[-3:] if rng.random() < 0.75 else self.arrays)
        others = [f"{name}[::-1]", f"xp.roll({name}, 1, 0)", f"xp.roll({name}, -2, axis=1)"]
        others.append(f"xp.roll({name}, (1, -1), (0, 1))")
        return rng.choice([name] * 14 + [*others, "box[0]", "alias", f"{name}.conj()"])

    def operand(self, depth):
        small = ["2", "0.5", "k", "(1 - k)", "(k / h)", "row", "column", "len(a)", "a.mean()"]
        return self.rng.choice(small) if self.rng.random() < 0.3 else self.value(depth)

    def value(self, depth):
        rng = self.rng
        if depth <= 0:
            return self.array()
        inner, other = self.value(depth - 1), self.operand(rng.randrange(depth))
        left, right = (inner, other) if rng.random() < 0.6 else (other, inner)
        return rng.choice(
            [f"({left} {rng.choice('+-*+-')} {right})"] * 9
            + [f"xp.{rng.choice(['sin', 'cos', 'tanh'])}({inner} * 0.25)"] * 4
            + [f"abs({inner})", f"(-{inner})", f"({inner} / h)", f"(xp.tanh({inner} * 1.5) ** 2)"]
            + [f"xp.maximum({left}, {right})", f"xp.where(c > 1, {inner}, {other})"]
            + [f"(k * {inner} @ w)", f"squash({inner})", f"xp.cumsum({inner}, axis=1)"]
            + [f"xp.clip({inner}, {rng.choice(['0.5, None', 'None, 2', '0.5, 2'])})"]
            + [f"xp.sort({inner}, axis={rng.randrange(2)})", "xp.outer(column[:, 0], row)"]
        )

    def statement(self, index):
        rng, name = self.rng, f"t{index}"
        value, old = self.value(rng.randint(1, 3)), rng.choice(self.arrays)
        how = rng.choice(["sum()", "sum(-1)", "max(axis=0)", "mean(0)", "mean()", "std(axis=1)"])
        how = rng.choice([how] * 4 + ["std()", "var(axis=0)", "max(1).reshape(-1, 1)"])
        count = rng.choice(["n", "len(c)"])
        makes = [
            *[f"{name} = {value}"] * 12,
            f"{name} = {old}{rng.choice(['', '[::-1]', '.copy()'])}",
            f"{name} = {value}\n{name} = {name} / (abs({name}).sum(1, keepdims=True) + 1)",
            f"{name} = {value}\n{name} = {name} - {name}.mean()",
            f"{name} = xp.zeros_like(a)\nfor i in range(3):\n    {name} = {name} * 0.5 + {value}",
            f"{name} = u = c * 1\nfor i in (1, -1):\n    {name} = {name} + xp.roll({old}, i, 0)",
            f"{name} = c * 1\nu = 0\nfor i in range(3):\n    {name} = {name} - {value}\n"
            f"    {rng.choice(['u = u + i', f'u = u + {name}', f'if i == 1: u = {name}'])}\n"
            f"{name} = {name} + u",
            f"{name} = 0\nfor i in range(3):\n    {name} += {value} * c",
            f"s = row * k; u = {value}\n{name} = u * s[None]; {name} = {name} + 1",
            f"{name} = xp.zeros(a.shape)\n{name}[1:-1] = {old}[2:] + {old}[:-2] - 2 * {old}[1:-1]",
            f"if k > 0.3:\n    {name} = {value}\nelse:\n    {name} = {old}",
        ]
        summaries = [
            *[f"r{index} = xp.abs({value}).{how}"] * 4,
            f"d{index} = xp.abs({value})\nr{index} = (d{index}[1:] + d{index}[:-1]).sum(1)",
            f"r{index} = xp.abs({old}[c > 1]).{rng.choice(['sum', 'mean'])}()",
            f"p{index} = {old}[c > 2]\nr{index} = p{index}.mean()",
            f"r{index} = abs({value}).T @ column",
            f"r{index} = xp.linalg.norm({value}{rng.choice(['', ', axis=0'])})",
            f"e = abs({value})\nr{index} = e.max(1), e.mean(), e.sum(1)",
            f"r{index} = (column.ravel()[:, None] * row - xp.sort(c[:, 0])[:, None]).max(1)",
            f"r{index} = (abs({old}) * column).mean(0)",
            f"r{index} = xp.tanh({value})[xp.arange({count}), (c[:, 0] * 9).astype(int)]",
            f"r{index} = abs({value}).reshape(n, -1, 2).sum(1)",
            f"g = abs({old} @ c.T)\nxp.fill_diagonal(g, 0)\nr{index} = g.max(1)",
            f"r{index} = (xp.tril(abs({old} @ c.T), -1) + xp.eye(n)).sum({rng.randrange(2)})",
            f"r{index} = (abs({old})[:, :40, None] * w[None, :40, :9]).sum(axis=1)",
            f"r{index} = ((a[:, None, :5] - {old}[None, :64, :5]) ** 2).sum(-1).min(1)",
        ]
        effects = [
            f"{old} = xp.tanh({value} * 0.5)",
            f"out[...] = {value}",
            f"out += {value}",
            "out[1:] = out[:-1] * 0.5 + b[1:] * k",
            "out[1:-1, 1:-1] = 0.25 * (a[2:, 1:-1] + a[:-2, 1:-1] + b[1:-1, 2:] + b[1:-1, :-2])",
            f"mask = c > 1\nout[mask] = out[mask] * {rng.choice(['k', 'a[mask]'])} + c[mask]",
            f"box.append({old})",
        ]
        group = rng.choices([makes, summaries, effects], [5, 3, 2])[0]
        self.lines += rng.choice(group).split("\n")
        if group is not effects:
            self.results.append(name if group is makes else f"r{index}")
        self.arrays += [name] * (group is makes)


def _block(head, lines):
    return [head, *(f"    {line}" for line in lines)]


def generate(seed):
    rng = random.Random(seed)
    main = rng.choice(["f4", "f8", "f8"])
    settings = {"seed": seed, "main": main, "second": rng.choice([main, main, "f8", "i4"])}
    settings |= {"k": rng.choice([0.5, 1e-4, 1.25]), "n": 384, "m": 256}
    writer = Writer(rng)
    for index in range(rng.randint(1, 5)):
        writer.statement(index)
    lines, known = writer.lines, writer.results or ["a"]
    definitions, after = ["def squash(v):\n    return v / (1 + abs(v))"], []
    shape = rng.choice(["top"] * 4 + ["loop", "try", "shown"] + ["function"] * 4 + ["method"])
    if shape == "loop":
        lines = _block("for step in range(3):", lines)
    elif shape == "try":
        lines.insert(
            rng.choice(
                [i for i, line in enumerate([*lines, ""]) if not line.startswith((" ", "else"))]
            ),
            "int('x' * (k > 1) or 0)",
        )
        error = rng.choice(["ValueError", "ValueError", "Exception"])
        lines = [*_block("try:", lines), *_block(f"except {error}:", ["failed = True"])]
        known = ["a", "out"]
    elif shape == "shown":
        lines.append(writer.value(2))
    elif shape != "top":
        lines.append(f"return {', '.join(dict.fromkeys([known[-1], rng.choice(known)]))}")
        callee, known = "work", ["result"]
        code = _block(f"def work({'self, ' * (shape == 'method')}{ARGUMENTS}):", lines)
        if shape == "method":
            code, callee = [*_block("class Model:", code), "model = Model()"], "model.work"
        definitions.append("\n".join(code))
        lines = [f"result = {callee}({ARGUMENTS})"]
        others = [
            "a, b[:1], c, out",
            "a, b, c, a",
            "a.astype('f8'), a, c, out.copy()",
            "b, a, c, out",
        ]
        if rng.random() < 0.35:
            call = f"other = {callee}({rng.choice(others)})"
            rng.choice([definitions, after, lines]).append(call)
    if rng.random() < 0.4:
        name = rng.choice(known)
        after.append(
            rng.choice(
                [
                    f"kept = {name}",
                    f"def peek(): return {name}\nkept = peek()",
                    f"kept = eval('{name}')",
                ]
            )
        )
    cells = [INPUTS.format(**settings), *definitions, "\n".join(lines), *after]
    resized = INPUTS.format(
        **settings | {"seed": seed + 1, "n": rng.choice([1, 65, 1001]), "m": 70}
    )
    later = [resized, *(cells[0] + change for change in rng.sample(CHANGES, 4))]
    return Notebook(cells, len(definitions) + 1, later)
