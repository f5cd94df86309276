"""Timings count only where they say something about the code."""

import pytest

from memexplorer.rewrite.verify import runs


@pytest.mark.parametrize(("is_idle", "rounds"), [(True, 3), (False, 1)])
def test_a_slowdown_on_a_shared_gpu_does_not_count(monkeypatch, is_idle, rounds):
    found = [runs.Measured(0, 0, 1, 5, 1, is_steady=False) for _ in range(3)]
    monkeypatch.setattr(runs, "_measure", lambda *_: (found.pop(), None))
    monkeypatch.setattr(runs, "_is_idle", lambda _: is_idle)
    assert (runs.measure_fairly(None, None)[0].is_steady, 3 - len(found)) == (is_idle, rounds)
