"""One click brings each hungry call close to the cure that was written by hand."""

import numpy as np
import pytest
from support import HAS_GPU, M
from support.cells import assert_same
from support.hungry import CALLS, click


@pytest.mark.parametrize("name", CALLS)
def test_one_click(shell, xp, name):
    call = CALLS[name]
    if not (call.on_numpy if xp is np else HAS_GPU):
        pytest.skip("only CuPy on a GPU is hungry in this way")
    n, allowance = (2**22, M) if xp is np else (2**26, 16 * M)
    found = click(shell, call, xp.__name__, n)
    # A plan leaves out lines that would save only a few hundredths of the peak.
    assert found.after <= 1.5 * found.by_hand + max(allowance, found.before // 20)
    assert found.after < 0.7 * found.before
    assert found.plan.peak_after == pytest.approx(found.after, rel=0.1, abs=8 * M)
    if not any(step.price for step in found.plan.steps):
        assert_same({"result": found.old}, {"result": found.new})
    else:
        assert (call.choice, found.new.shape) == (True, found.old.shape)
        assert float(found.new.mean()) == pytest.approx(float(found.old.mean()), rel=0.01)
