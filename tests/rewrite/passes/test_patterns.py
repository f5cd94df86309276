"""Other spellings of a view, a mask and a diagonal matrix."""

import re

import numpy as np
import pytest
from support import HAS_GPU
from support.cells import unchecked

from memexplorer.rewrite.model.prices import Loss

N = 512 * 512 * 8  # the bytes of `q`
SETUP = "q, r, v = make(512, 512, dtype='f8'), make(512, 512, dtype='f8'), make(512, dtype='f8')"


@pytest.fixture(autouse=True)
def _computes(xp):
    if xp is not np and not HAS_GPU:
        pytest.skip("the stand-in computes nothing")


@pytest.mark.parametrize(
    ("cell", "wanted"),
    [
        ("i, j = cp.where(q > 0.1)\nr[i, j] = 0", "mask = q > 0.1\nr[mask] = 0"),
        ("k = (q > 0.1).nonzero()\nr[k] = 0", "k = q > 0.1\nr[k] = 0"),
        ("r[cp.nonzero(q)] = 0", "r[q.astype(bool)] = 0"),
        ("m = x > 0.1\nk = cp.flatnonzero(m)  # some\nz[k] = 0", "# some\nz[m] = 0"),
    ],
)
def test_positions_give_way_to_their_mask(case, xp, cell, wanted):
    made = case(cell, SETUP)
    made.fix("masks")
    if xp is not np:  # CuPy turns a mask into positions too, so the pass goes on to `copyto`
        wanted = re.sub(r"(?s).*(\w)\[(.*)\] = 0", r"cp.copyto(\1, 0, where=\2)", wanted)
    assert wanted in made.code


def test_a_named_diagonal_beside_an_inverse_takes_three_matrices(case, xp):
    cell = """def build(n):
    cp.random.seed(0)
    p = cp.random.rand(n, n)
    d = cp.diag(cp.random.permutation(n) + 1.0)
    return (p @ d) @ cp.linalg.inv(p)
y = build(512)"""
    made = case(cell)
    assert made.fix("algebra", "reuse").peak_after == pytest.approx(3 * N, rel=0.15)
    # Nothing fixes the dtype of `d`, and only NumPy has floats that are wider than those of `p`.
    scaling = 'cp.multiply(p, d, out=p, casting="safe")' if xp is np else "p *= d"
    assert f"{scaling}\n    return p @ p_inv" in made.code


def test_a_scale_that_could_keep_a_nan_from_spreading_is_a_choice(case):
    made = case("y = cp.diag(v) @ q", SETUP)
    assert not made.fix("algebra").changes
    plan = unchecked(made.report, "algebra", prices=[Loss.NOT_SPREAD.of("q")])
    assert "y = v[:, None] * q" in plan.diff
    assert plan.verify().ok


@pytest.mark.parametrize(
    "value", ["q @ r - 0.5 * cp.eye(512)", "cp.diag(v) - q", "q - cp.identity(512)"]
)
def test_a_sum_with_a_diagonal_matrix_takes_one_matrix(case, value):
    made = case(f"y = {value}" if "diag(" not in value else "d = cp.diag(v)\ny = d - q", SETUP)
    assert made.fix("algebra", "join").peak_after == pytest.approx(N, rel=0.05)


@pytest.mark.parametrize("part", ["cp.real", "cp.imag"])
def test_a_part_of_a_complex_array_is_copied(case, part):
    made = case(f"y = []\nfor i in range(6):\n    y.append({part}(cp.exp(q * 1j + i)))", SETUP)
    assert made.fix("pins").peak_after <= 9.1 * N
