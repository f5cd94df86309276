"""One wasteful expression gets its fix however it is wrapped. The ways are in wrappings.txt."""

import re
from pathlib import Path

import numpy as np
import pytest

import memexplorer as mx

pytestmark = pytest.mark.host
DATA = "x = np.linspace(0, 1, 2**19).reshape(512, 1024)"
WASTE = r"(np.sin(\1) * np.exp(-\1) + np.cos(\1) * np.sqrt(\1 + 2)).max(axis=1)"
QUICK = ("dataclass", "generator")
_, *CASES = Path(__file__).with_name("wrappings.txt").read_text().split("=== ")


def wrappings():
    for case in CASES:
        title, _, body = re.sub(r"WASTE\((\w+)\)", WASTE, case).strip().partition("\n")
        yield pytest.param(body, id=title, marks=() if title in QUICK else pytest.mark.long)


def outcome(shell):
    """The last cell's peak, and what it left."""
    return mx.recording().reports[-1].host.peak_bytes, shell.names["y"]


@pytest.mark.parametrize("route", ["cell", "whole"])
@pytest.mark.parametrize("body", list(wrappings()))
def test_the_peak_falls_and_the_result_stays(shell, promise, body, route):
    for module in re.findall(r"from (scipy|tqdm)", body):
        pytest.importorskip(module)
    cells = [promise.first, DATA, *body.split("\n---\n")]
    counts = shell.restart(cells)
    before, wanted = outcome(shell)
    plan = mx.plan() if route == "whole" else mx.recording().reports[-1].plan()
    if "timeit" in body:  # a loop inside code that is being timed is the user's choice
        plan = plan.taking(plan.choices[0])
    assert plan.edits, str(plan)
    assert plan.verify().ok, plan.verify().reason
    shell.restart([plan.edits.get(n, cell) for n, cell in zip(counts, cells, strict=True)])
    after, got = outcome(shell)
    assert after < 0.8 * before, plan.diff
    np.testing.assert_equal(got, wanted)
