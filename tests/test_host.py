"""NumPy's array data."""

import asyncio
import gc
import random
import threading
import tracemalloc

import numpy as np
import pytest
from support import M

import memexplorer as mx
from memexplorer.core import blocks, history, stacks
from memexplorer.sources import session

pytestmark = pytest.mark.host


def traced():
    only = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([only]).traces)


@pytest.mark.parametrize("seed", range(5))
def test_random_programs_match_numpys_own_tracing(seed):
    rng, held, levels = random.Random(seed), [], [0]
    with mx.track() as report:
        tracemalloc.start()
        try:
            for _ in range(150):
                size, choice = rng.choice([0, 7, 999, 16383, 16384, rng.randrange(M)]), rng.random()
                if choice < 0.55 or not held:
                    held.append(rng.choice([np.empty, np.zeros])(size, "u1"))
                elif choice < 0.65:
                    held[-1].resize(size + 1, refcheck=False)
                else:
                    del held[rng.randrange(len(held))]
                levels.append(sum(max(array.nbytes, 1) for array in held))
            counted = traced()
        finally:
            tracemalloc.stop()
    assert (report.host.peak_bytes, report.host.net_bytes) == (max(levels), levels[-1])
    assert report.lines.net_bytes.sum() == levels[-1] <= counted


def test_small_blocks_count_exactly():
    with mx.track() as report:
        many = [np.empty(100, "u1") for _ in range(5000)]
        del many[1000:]
    assert report.host == mx.Usage(0, 500_000, 100_000, 500_000, 5000, True)


def test_threads_and_tasks():
    made, go = [], threading.Event()

    async def task():
        made.append(np.empty(4 * M, "u1"))

    older = threading.Thread(target=lambda: (go.wait(), made.append(np.empty(M, "u1"))))
    older.start()
    with mx.track() as report:
        newer = threading.Thread(target=lambda: made.append(np.empty(2 * M, "u1")))
        newer.start()
        go.set()
        older.join()
        newer.join()
        asyncio.run(task())
    assert sorted(report.lines.net_bytes) == [M, 2 * M, 4 * M]


def test_an_older_array_counts_from_the_moment_it_is_freed():
    old = np.empty(M, "u1")
    with mx.track() as report:
        del old
    assert report.host == mx.Usage(M, 0, -M, 0, 0, True)


def test_an_old_recordings_tables_are_not_the_users():
    with mx.track() as old:
        kept = [np.empty(20_000, "u1") for _ in range(3000)]
    session.stop()
    with mx.track() as report:
        del old
        gc.collect()
    assert report.host.net_bytes == 0


def test_a_free_during_an_exception_leaves_it_alone():
    with mx.track() as report, pytest.raises(ZeroDivisionError):
        [np.empty(M, "u1"), 1 / 0]
    assert (report.host.peak_bytes, report.host.net_bytes) == (M, 0)


def test_text_parsing_reallocates_without_the_gil():
    with mx.track() as report:
        parsed = np.fromstring("1 " * 50_000, sep=" ")
    assert report.host.net_bytes == parsed.nbytes == 400_000


def test_spans_nest():
    with mx.track("outer") as outer:
        first = np.empty(4 * M, "u1")
        with mx.track("inner") as inner:
            del first
            second = np.empty(M, "u1")
    assert (outer.host.peak_bytes, outer.host.net_bytes) == (4 * M, M)
    assert inner.host == mx.Usage(4 * M, 0, -3 * M, M, 1, True)
    assert mx.recording().to_frame().query("space == 'host'").name.tolist() == ["inner", "outer"]


def test_a_lines_peak_is_what_it_held_at_the_spans_peak():
    with mx.track() as report:
        early = np.empty(3 * M, "u1")
        stays = np.empty(M, "u1")
        del early
        late = np.empty(5 * M, "u1")
    assert report.lines.peak_bytes.tolist() == [0, M, 0, 5 * M]
    assert report.lines.net_bytes.tolist() == [3 * M, M, -3 * M, 5 * M]


def test_past_the_bound_detail_thins_and_totals_stay(monkeypatch):
    monkeypatch.setattr(history, "MAX_EVENTS", 5000)
    monkeypatch.setattr(history, "MAX_THINNED", 256)
    monkeypatch.setattr(blocks, "MAX_FREED", 10)
    with mx.track() as report:
        for i in range(60_000):
            step = np.empty(M if i == 777 else 20_000, "u1")
            if i % 1000 == 0:
                assert report.host.count == i + 1
    assert report.host == mx.Usage(0, M + 20_000, 20_000, 59_999 * 20_000 + M, 60_000, True)
    assert report.lines.peak_bytes.tolist() == [M + 20_000]
    assert len(report.timeline) < 6000
    assert report.timeline.live_bytes.max() == M + 20_000
    assert "thinned" in repr(report)


def test_endless_distinct_stacks_keep_their_line(monkeypatch):
    monkeypatch.setattr(stacks, "MAX_STACKS", 100)

    def tree(depth):
        if depth:
            tree(depth - 1)
            tree(depth - 1)
        else:
            np.empty(20_000, "u1")

    with mx.track() as report:
        for _ in range(2):
            tree(13)
            assert report.host.net_bytes == 0
    assert report.lines["count"].tolist() == [2**14]
    assert len(report._record.stacks.all) < 110


def test_reading_a_report_is_not_recorded():
    with mx.track() as outer:
        with mx.track() as inner:
            for _ in range(5000):
                np.empty(20_000, "u1")
        inner.lines, inner.timeline, repr(inner)
    assert outer.host.count == 5000
    assert outer.host.net_bytes == 0
