"""Frees from wherever they can come: other threads, the collector, an exception on its way out."""

import collections
import contextlib
import gc
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import IN_FULL, M

import memexplorer as mx
from memexplorer.core.recorder import COMPILED

SIZE = 20_480


@pytest.fixture
def restless():
    """Threads take turns a hundred times as often."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(5e-5)
    yield
    sys.setswitchinterval(interval)


def test_eight_threads_free_each_others_arrays_while_reports_are_taken(xp, usage, restless):
    shared, rounds, enough = collections.deque(), [], 20 if IN_FULL else 2

    def work(seed):
        rng, count, total = random.Random(seed), 0, 0
        while len(rounds) < enough:
            for _ in range(50):
                count, total = count + 1, total + (size := SIZE * rng.randrange(1, 9))
                shared.append(xp.empty(size, "u1"))
                with contextlib.suppress(IndexError):
                    while len(shared) > 64:
                        shared.popleft()
            time.sleep(0.005)  # or the reports would starve
        return count, total

    with mx.track() as report, ThreadPoolExecutor(8) as threads:
        futures = [threads.submit(work, seed) for seed in range(8)]
        try:
            while len(rounds) < enough:
                with mx.track() as inner:
                    repr(report), report.lines, mx.snapshot().arrays
                repr(inner)
                rounds.append(inner)
        finally:
            enough = 0
    assert all(inner.lines.net_bytes.sum() == usage(inner).net_bytes for inner in rounds)
    figures = usage(report)
    counts, totals = zip(*(future.result() for future in futures), strict=True)
    assert (figures.count, figures.allocated_bytes) == (sum(counts), sum(totals))
    assert min(counts) > 0
    assert figures.net_bytes == sum(array.nbytes for array in shared)
    # While a search for holders lasts, each of its two passes can keep a ringful alive.
    assert figures.net_bytes <= figures.peak_bytes <= 3 * (64 + 2 * 8) * 8 * SIZE
    assert gc.isenabled()
    print(f"{figures.count} allocations, {len(rounds)} rounds of reports")


@pytest.mark.skipif(not COMPILED, reason="only C can list the heap without a pause")
def test_a_search_of_the_heap_spares_a_tuple_that_another_thread_is_building(monkeypatch):
    from memexplorer.diagnose import heap
    from memexplorer.diagnose.search import HolderSearch

    halfway, searching, scan = threading.Event(), threading.Event(), heap._slots

    def items():
        yield 1
        halfway.set()
        searching.wait()
        yield 2

    def slow_scan(*args):
        searching.set()
        built.exception()
        return scan(*args)

    monkeypatch.setattr(heap, "_slots", slow_scan)
    with ThreadPoolExecutor(1) as thread:
        built = thread.submit(tuple, items())
        halfway.wait()
        heap.look_up(lambda _: False, HolderSearch(60, []))
    assert built.result() == (1, 2)


def test_frees_from_the_collector(xp, usage):
    class Node:
        def __init__(self):
            self.me, self.array = self, xp.empty(SIZE, "u1")

    steps, thresholds = 100_000 if IN_FULL else 5000, gc.get_threshold()
    gc.set_threshold(7, 3, 10_000)  # so that it also starts in the middle of our own work
    try:
        with mx.track() as report:
            for step in range(steps):
                Node()
                if step % 100 == 0:
                    assert usage(report).count == step + 1
            gc.collect()
    finally:
        gc.set_threshold(*thresholds)
    assert (usage(report).count, usage(report).net_bytes) == (steps, 0)


def test_frees_while_an_exception_propagates(xp, usage):
    def nested(depth):
        return [xp.empty(M, "u1"), nested(depth - 1) if depth else {}["mine"]]

    steps, seen = 10_000 if IN_FULL else 300, 0
    with mx.track() as report:
        for _ in range(steps):
            try:
                nested(4)
            except KeyError as error:
                seen += error.args == ("mine",) and error.__context__ is None
    assert seen == steps
    assert (usage(report).peak_bytes, usage(report).net_bytes) == (5 * M, 0)
