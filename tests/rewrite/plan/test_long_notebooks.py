"""The steps and the bytes that a plan takes grow in proportion to the notebook."""

import sys
import tracemalloc

import pytest
from support import IN_FULL, M, long

import memexplorer as mx

pytestmark = pytest.mark.host
CELLS = 70 if IN_FULL else 16


def lines_run(ask):
    """Lines of Python count each turn of a loop too, which calls would not."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        assert ask().edits
    finally:
        sys.settrace(before)
    return count


def bytes_taken(ask):
    tracemalloc.start()
    try:
        assert ask().edits
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def notebooks_plan():
    return mx.plan(M if mx.recording().reports[-1].host.peak_bytes < 8 * M else 20 * M)


def cells_plan():
    return mx.recording().reports[-1].plan()


@pytest.mark.parametrize(
    ("make", "count", "ask", "cost"),
    [
        (long.of_scalars, CELLS, notebooks_plan, lines_run),
        (long.of_scalars, CELLS, cells_plan, lines_run),
        (long.of_arrays, CELLS, notebooks_plan, lines_run),
        (long.of_arrays, CELLS, notebooks_plan, bytes_taken),
        (long.of_appends, 400, notebooks_plan, lines_run),
    ],
)
@pytest.mark.long
def test_four_times_the_length_costs_about_four_times_as_much(shell, make, count, ask, cost):
    costs = []
    for length in (count, 4 * count):
        shell.restart(make(length))
        costs.append(cost(ask))
    assert costs[1] < 6 * costs[0], costs  # a quadratic cost would be 16 times
