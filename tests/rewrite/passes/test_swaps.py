"""Cells that come close to a rule of swap or of lists. Whatever is made of them must be right."""

import numpy as np
import pytest

from memexplorer.rewrite.plan.goal import Goal

THOROUGH = Goal(
    kinds=frozenset({"swap", "lists", "pins", "algebra", "join", "reuse"}), is_thorough=True
)

LOOP = "items = []\nfor i in range(12):\n"
CELLS = {
    "an item changed later": LOOP
    + "    t = x * i\n    items.append(t)\n    t += 1\ny = cp.stack(items)",
    "one array appended": "t = x * 2\n"
    + LOOP
    + "    t += 1\n    items.append(t)\ny = cp.stack(items)",
    "a skipped turn": LOOP + "    if i % 3:\n        items.append(x * i)\ny = cp.stack(items)",
    "a break": LOOP + "    items.append(x * i)\n    if i == 7: break\ny = cp.stack(items)",
    "a list read in the loop": LOOP + "    items.append(x * len(items))\ny = cp.stack(items)",
    "a list read later": (
        LOOP + "    items.append(x * i)\ny = cp.stack(items)",
        "q = items[3] + 0",
    ),
    "an alias of the list": "items = []\nsame = items\nfor i in range(12):\n"
    "    items.append(x * i)\n"
    "y = cp.stack(items)\nq = len(same)",
    "a loop's else": LOOP + "    items.append(x * i)\nelse:\n    q = i\ny = cp.stack(items)",
    "the counter afterwards": (LOOP + "    items.append(x * i)\ny = cp.stack(items)", "q = i"),
    "a changing dtype": "y = cp.stack([x * s for s in (1, 2, np.float64(3), 4, 5, 6)])",
    "a changing dtype in a loop": "s = [2] * 7 + [np.float64(3)]\nitems = []\nfor k in s:\n"
    "    items.append(x * k)\ny = cp.stack(items)",
    "a late wider item": "y = cp.stack([x * (i if i < 11 else np.float64(i)) for i in range(12)])",
    "ragged pieces": "y = cp.concatenate([x[: 2**18 - i] * 2 for i in range(12)])",
    "an outer variable": ("i = 99\ny = cp.stack([x * i for i in range(12)])", "q = i"),
    "pairs": (
        "j = 9\nboth = [(1, (2, 3)), (4, (5, 6))] * 6\n"
        "y = cp.stack([x * i + j * k for i, (j, k) in both])",
        "q = j",
    ),
    "a step": "y = cp.stack([x * i for i in range(3, 30, 2)])",
    "another axis": "y = cp.stack([x * i for i in range(12)], axis=1)",
    "its own target": "y = x\ny = cp.stack([y * i for i in range(12)])",
    "a comment": LOOP + "    items.append(x * i)  # the next one\ny = cp.stack(items)  # all",
    "a mean of integers": "u = x.astype('u1')\n"
    "y = cp.stack([u * i for i in range(40)]).sum(axis=0)",
    "a mean of halves": "u = x.astype('f2')\ny = cp.stack([u * i for i in range(40)]).mean(axis=0)",
    "a mean over all": "y = cp.stack([x * i for i in range(12)]).mean()",
    "a kept axis": "y = cp.stack([x * i for i in range(12)]).mean(axis=0, keepdims=True)",
    "a sum and a spread": LOOP + "    items.append(x * i)\ny = cp.stack(items).mean(axis=0)\n"
    "q = cp.stack(items).std(axis=0)",
    "a total changed later": LOOP
    + "    items.append(x * i)\ny = sum(items)\ny += 1\nq = sum(items)",
    "replaced by its sum": "y = cp.stack([x * i for i in range(12)])\ny = y.sum(axis=0) + y[0]",
    "growing, and read": "y = x\nfor i in range(9):\n"
    "    y = cp.concatenate([y, y[-(2**18) :] + 1])",
    "growing from an input": "y = x\nfor i in range(9):\n    y = cp.concatenate([y, z * i])",
    "growing wider": "y = cp.zeros(0, 'i4')\nfor i in range(9):\n    y = cp.append(y, z * i)",
    "growing at the front": "y = x\nfor i in range(9):\n    y = cp.concatenate([z * i, y])",
    "growing flat": "y = cp.zeros(0)\nfor i in range(9):\n    y = cp.append(y, w * i)",
    "past the thin factor": "y = abs(cp.linalg.svd(x.reshape(-1, 8)[:1500])[0][:, :9]).shape",
    "the factor's shape": "u, s, vt = cp.linalg.svd(x.reshape(-1, 8)[:1500])\ny = abs(u[:, :4])\n"
    "q = u.shape",
    "the upper half": "y = abs(cp.fft.fft(w)[:, :300]).sum(axis=0)",
    "a half of the other axis": "y = abs(cp.fft.fft(w)[:200]).sum(axis=0)",
    "a spectrum's length": "f = cp.fft.fft(x)\ny = abs(f[: len(f) // 2])",
    "membership with NaN": "p = x[:2000].copy(); p[3] = np.nan\n"
    "y = (p[:, None] == p[:900]).any(axis=1)",
    "membership, the other way": "p = x[:2000]\ny = (p[:, None] == p[500:1400]).any(axis=0)",
    "membership across dtypes": "p = cp.arange(2000)\n"
    "y = (p[:, None] == x[:900].round()).any(axis=1)",
    "distinct, with counts": "y, q = cp.unique(x.round(), return_counts=True)",
    "distinct, with NaN": "p = x.round(); p[::999] = np.nan\ny = cp.unique(p)",
    "the ends, with NaN": "p = x.copy(); p[::99999] = np.nan\ny = cp.sort(p)[-n:] + 0",
    "all but the ends": "y = cp.sort(x)[:-n].sum() + cp.sort(x)[n:].sum()",
    "no end": "k = 0\ny = cp.sort(x)[-k:].sum()",
    "a negative end": "k = -(2**18) + 5\ny = cp.sort(x)[:k] + 0",
    "a draw": "np.random.seed(0)\ny = cp.random.normal(1, 2, (2**9, 2**11)).astype('f4')\n"
    "q = cp.random.rand()",
    "a draw with bounds": "np.random.seed(0)\ny = cp.random.uniform(x, 4, len(x)).astype('f2')",
    "a draw by columns": "np.random.seed(0)\ny = (cp.random.rand(512, 512) + w).astype('f2')",
    "a draw in another order": "np.random.seed(0)\n"
    "y = cp.random.rand(2**20).reshape(2**10, 2**10, order='F').astype('f4')",
    "two draws": "np.random.seed(0)\ny = (cp.random.rand(2**20) < cp.random.rand(2**20))",
    "a diagonal above": "y = w @ cp.diag(x[:511], 1)",
    "a diagonal on the left": "y = cp.diag(x[:512]) @ w[:, :3]",
    "a view that writes through": "t = x * 2\nhead = t[:9]\nhead += 1\nq = t.sum()\ndel t",
    "two views": ("t = x * 2\nhead, more = t[:9], t[:20]\ndel t", "head += 1\nq = more.sum()"),
}
# Here the waste elsewhere is too small beside the peak, so nothing at all is changed.
LEFT_ALONE = {
    "a sum and a spread", "growing at the front", "growing flat", "past the thin factor",
    "the factor's shape", "the upper half", "a half of the other axis", "two draws",
}  # fmt: skip


@pytest.mark.parametrize("name", CELLS)
def test_whatever_is_made_is_right(case, xp, name):
    if xp is not np:
        pytest.skip("the rules are the same for both libraries")
    cell, *after = CELLS[name] if isinstance(CELLS[name], tuple) else [CELLS[name]]
    made = case(cell + "\nprint()\nother = cp.exp(cp.sin(w))", after=after)
    fix = made.scope.best(THOROUGH)
    assert bool(fix.changes) == (name not in LEFT_ALONE)
    made.assert_right({source.cell: text for source, text in fix.edits.items()}, fix.removes)
    made.fix()


def test_comments_stay_with_their_lines(case, xp):
    made = case(CELLS["a comment"])
    made.fix("lists")
    assert "item = x * i  # the next one\n" in made.code
    assert "y = items  # all" in made.code


def test_a_comprehension_over_pairs_fills_its_result(case, xp):
    made = case(CELLS["pairs"][0])
    made.fix("lists")
    assert "in enumerate(both):" in made.code
