"""What the dashboard draws, without a browser."""

import json

import numpy as np
import plotly.graph_objects as go
import pytest
from support import M

import memexplorer as mx
from memexplorer.diagnose import diffs
from memexplorer.views import figures

pytestmark = pytest.mark.host


@pytest.fixture
def record():
    mx.snapshot()
    for cell in range(1, 21):
        with mx.track(f"<b>{cell}"):
            for step in range(30_000 if cell == 7 else 3):
                np.empty(cell * M if step == 1 else 20_000, "u1")
    return mx.recording()._record


def test_thinning_keeps_every_cells_peak_and_zooming_adds_detail(record):
    axis, trace = figures.Axis(record), figures.Trace(record, 0)
    whole = trace.whole(axis)
    assert len(whole.time) < 3000
    assert {cell * M for cell in range(1, 21)} <= set((whole.live - whole.live[0]).tolist())
    busy = record.history.between(record.spans[6].start, record.spans[6].end)["time"]
    close = trace.between(axis, *axis.place(busy[[30_000, 30_400]]))
    assert (
        len(close.time)
        > np.count_nonzero((whole.time >= close.time[0]) & (whole.time <= close.time[-1])) + 2
    )


def test_a_moment_lists_short_lived_blocks(record):
    peak = record.spans[4].tally(0).peak_time
    assert [row.size for row in diffs.live_at(record, peak).rows if row.born] == [5 * M]


def test_figures_are_valid_plotly_and_names_stay_text(record):
    board = mx.dashboard()
    drawn = [
        json.loads(board._chart.figure),
        figures.cell_bars(list(record.spans), 0),
        figures.icicle(record, record.spans[3], 0),
    ]
    board.close()
    for figure in drawn:
        figure["layout"].get("xaxis", {}).pop("unifiedhovertitle", None)  # plotly 5 ignores it
        assert go.Figure(figure, skip_invalid=False).data
        assert "<b>" not in json.dumps(figure)
