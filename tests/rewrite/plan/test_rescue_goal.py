"""After a failure, a plan keeps to the budget and the kinds that it is given."""

import pytest
from support import M

import memexplorer as mx

pytestmark = pytest.mark.cupy


@pytest.fixture
def failed(shell, cp):
    def run(setup, limit, cell):
        shell.restart([f"import cupy as cp\nM = {M}", setup, f"%gpumem limit {limit}MiB"])
        with pytest.raises(MemoryError):
            shell.run(cell)
        return mx.recording().reports[-1]

    yield run
    mx.set_limit(None)
    mx.release("traceback")
    shell.clear()


def test_a_peak_of_exactly_the_budget_fits(failed):
    report = failed("x = cp.ones(2 * M)\nresult = cp.ones(2 * M)", 40, "result = x * 2")
    assert [report.plan(size).fits for size in (16 * M, 16 * M - 1)] == [True, False]


def test_single_precision_is_offered_only_among_the_kinds(failed):
    report = failed("x = cp.ones(2 * M)", 30, "z = x * 2")
    offers = [[step.kind for step in report.plan(kinds=k).choices] for k in (None, ["fuse"])]
    assert offers == [["precision"], []]
