"""Writes random notebooks of many cells, and runs cells while noting all that they show."""

import copy
import random

import numpy as np

import memexplorer as mx

from .cells import execute
from .notebooks import CHANGES, INPUTS, Notebook, Writer


def peak_of(xp):
    """The most that was live since the restart."""
    usages = [r.host if xp is np else r.gpu for r in mx.recording().reports]
    return max(u.start_bytes + u.peak_bytes for u in usages) - usages[0].start_bytes


def with_limit(shell, cells, limit):
    """Runs cells afresh, and all but the first under a limit."""
    try:
        shell.restart([cells[0], f"%gpumem limit {limit}" if limit else "", *cells[1:]])
    finally:
        mx.set_limit(None)


def _looking(rng, name):
    return rng.choice(
        [
            f"print({name}.shape, {name}.max())",
            f"print(f'{{{name}.nbytes / 1e6:.1f}} MB', len({name}), {name}.dtype)",
            f"print({name}[:2, :3], abs({name}).mean(axis=1))",
            f"%time print({name}.ndim)",
            *(
                f"{name}{end}"
                for end in ("", "[:2]", ".shape", ".sum();", "[0], k", ".max()  # top")
            ),
            f"j = 1; {name}[j]",
        ]
    )


def _across_cells(rng, writer, index):
    """Lines that make something, and lines for a later cell that use it."""
    value, old, name = writer.value(rng.randint(1, 2)), rng.choice(writer.arrays), f"s{index}"
    distances = f"{name} = abs({old}[:, None, :6] - c[None, :128, :6]).sum(-1)"
    growing = f"{name} = []\nfor i in range(5):\n    {name}.append({value} * c + i)"
    return rng.choice(
        [
            (distances, f"top = 3\nr{index} = xp.sort({name}, axis=1)[:, :top].sum(1)"),
            (f"{distances}\n{_looking(rng, name)}", f"e = {name} * k\nr{index} = e.min(1)"),
            (f"{distances}\nh = 3.0", f"r{index} = ({name} / h).max(1)"),
            (f"{distances}\nrow = row * 2", f"r{index} = ({name} * row[0]).max(1)"),
            (f"{name} = {value}\nrow[0] = 5", f"r{index} = abs({name} * row).max(1)"),
            (f"{name} = {value} * c", f"{name} += 1\nr{index} = abs({name}).max(1)"),
            (growing, f"r{index} = xp.stack({name}).mean(axis=0)[0].copy()"),
            (growing, f"r{index} = xp.stack({name}).max(axis=0)[0].copy()"),
            (f"{name} = xp.cumsum({value}, axis=0)[:4]", f"r{index} = {name} * 2"),
            (f"{name} = {value}", "pass"),
            (f"{name} = {value}", f"del {name}"),
            (f"{name} = {value}", f"{name} = 0"),
            (f"{name} = {value}", f"if k > 1:\n    {name} = c\nr{index} = abs({name}).max()"),
            (f"{name} = {value}\ndef f{index}(): return {name}[0] * 1", f"r{index} = f{index}()"),
            (f"{name} = {value}\nfs = [lambda: {name}[0] * 1]", f"r{index} = fs[0]()"),
            (f"{name} = {value}", f"r{index} = eval('{name}')[0] * 1"),
        ]
    )


def of_many_sizes(seed):
    """CuPy cells that make and use arrays from bytes to tens of MiB, whatever they hold."""
    rng, cells = random.Random(seed), ["import cupy as xp"]
    for index in range(rng.randint(5, 10)):
        size = rng.choice([rng.randint(1, 2000), *(rng.randint(2**18, 2**22) for _ in range(3))])
        old = f"a{rng.randrange(index)}" if index else "xp.zeros(9)"
        values = [f"xp.zeros({size})", f"xp.zeros({size}).astype('f4') * 2", f"{old} * 2 + 1"]
        values += [f"xp.zeros({size}) + {old}[0]", f"{old}[:{size // 8 + 1}].copy()"]
        cells.append(f"a{index} = {rng.choice(values)}\n{old}.fill(1)")
    return cells


def generate(seed):
    rng = random.Random(seed)
    main = rng.choice(["f4", "f8", "f8"])
    settings = {"seed": seed, "main": main, "second": main, "n": 384, "m": 256}
    settings["k"] = rng.choice([0.5, 1.25])
    writer, cells, later = Writer(rng), ["def squash(v):\n    return v / (1 + abs(v))"], []
    for index in range(rng.randint(3, 6)):
        if rng.random() < 0.5:
            now, then = _across_cells(rng, writer, index)
            cells.append(now)
            later.append(then)
        else:
            writer.lines = []
            writer.statement(index)
            looks = [_looking(rng, writer.arrays[-1])] * (rng.random() < 0.5)
            header = rng.choice(["", "", "", "%%time\n", "# A remark.\n"])
            cells.append(header + "\n".join([*writer.lines, *looks]))
        while later and rng.random() < 0.5:
            cells.append(later.pop())
    first = INPUTS.format(**settings)
    sizes = f"n, m = {rng.choice([65, 1001])}, 70"
    others = [
        ("n, m = 384, 256", sizes),
        *(("alias = a", f"alias = a; {c}") for c in rng.sample(CHANGES, 3)),
    ]
    return Notebook([first, *cells, *later[::-1], "total = abs(out).sum()"], 0, others)


def outcome(cells, xp):
    """The variables that the cells leave; and in `seen`, what they printed and displayed."""
    seen, texts = [], []

    def note(*values):
        seen.append(copy.deepcopy(values))
        texts.extend(str(v) for v in values if isinstance(v, str) or not hasattr(v, "real"))

    names = {"xp": xp, "print": note, "display": note}
    for cell in cells:
        execute([cell.replace("%time ", "")], names)
        shown = names.pop("shown 0", None)
        if shown is not None and not cell.rstrip().endswith(";"):
            note(shown)
    return names | {"seen": seen}, [text for text in texts if "array" not in text]
