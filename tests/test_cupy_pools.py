"""The recorder against CuPy's real pools."""

import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import M

import memexplorer as mx
from memexplorer.core import spaces as sp

pytestmark = pytest.mark.cupy


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_match_the_pools_counter(cp, pool, seed):
    rng = random.Random(seed)
    held = [cp.empty(rng.randrange(1, M), "u1") for _ in range(5)]
    levels, sizes = [pool.used_bytes()], []

    def step():
        choice = rng.random()
        if choice < 0.45 or not held:
            held.append(cp.empty(rng.choice([1, 512, 513, rng.randrange(1, 2 * M)]), "u1"))
            sizes.append(held[-1].data.mem.size)
        elif choice < 0.55:
            held.append(rng.choice(held)[:1])
        elif choice < 0.98:
            del held[rng.randrange(len(held))]
        else:
            pool.free_all_blocks()
        levels.append(pool.used_bytes())

    with ThreadPoolExecutor(3) as threads, mx.track() as report:
        for _ in range(300):
            threads.submit(step).result() if rng.random() < 0.4 else step()
            if rng.random() < 0.05:
                assert report.gpu.net_bytes == levels[-1] - levels[0]
    start, peak = levels[0], max(levels) - levels[0]
    assert report.gpu == mx.Usage(start, peak, levels[-1] - start, sum(sizes), len(sizes), True)
    assert report.lines.query("space == 'cuda:0'").net_bytes.sum() == levels[-1] - start
    assert report.timeline.query("space == 'cuda:0'").live_bytes.max() == max(levels)


@pytest.mark.parametrize("is_older", [False, True])
def test_events_carry_stream_and_thread(cp, is_older):
    streams, made = [cp.cuda.Stream()] if is_older else [], []

    def work():
        streams.append(cp.cuda.Stream())
        with streams[0]:
            made.append(cp.empty(M, "u1"))

    with mx.track() as report:
        worker = threading.Thread(target=work)
        worker.start()
        worker.join()
    events = report._record.history.between(report._span.start, report._span.end)
    (event,) = events[events["space"] == sp.CUDA]
    assert (event["stream"], event["thread"]) == (streams[0].ptr, worker.native_id)
    assert event["address"] == made[0].data.ptr


def test_the_stack_leads_through_library_frames_to_the_expression(cp):
    with mx.track() as report:
        pair = (1, cp.full(1024, 3, "u1"))
    (row,) = report.lines.query("space == 'cuda:0'").itertuples()
    assert (row.file, row.expression) == (__file__, 'cp.full(1024, 3, "u1")')


def test_a_direct_malloc_is_counted_and_labelled(cp, pool):
    with mx.track() as report:
        pointer = pool.malloc(M)
    assert report.gpu.net_bytes == M
    assert report.lines.source.tolist() == ["(taken from the pool directly)"]
    assert "direct pool.malloc" in repr(report)


def test_a_pool_installed_before_recording(cp):
    mine = cp.cuda.MemoryPool()
    cp.cuda.set_allocator(mine.malloc)
    old = cp.empty(M, "u1")
    with mx.track() as report:
        assert cp.cuda.get_allocator() == mine.malloc
        new = cp.empty(2 * M, "u1")
        del old
    assert (report.gpu.peak_bytes, report.gpu.net_bytes) == (2 * M, M)
    assert cp.cuda.get_allocator() == mine.malloc


def test_a_dropped_pool_dies_and_its_blocks_still_count(cp):
    with mx.track() as report:
        with cp.cuda.using_allocator(cp.cuda.MemoryPool().malloc):
            kept = cp.empty(M, "u1")
        assert kept.data.mem.pool() is None
    assert (report.gpu.net_bytes, len(report.lines)) == (M, 1)
    with mx.track() as report:
        del kept
    assert (report.gpu.net_bytes, len(report.lines)) == (-M, 1)


@pytest.mark.parametrize("kind", ["none", "function", "chained", "managed", "async"])
def test_other_allocators(cp, kind):
    with mx.track() as report:
        before, mine = cp.cuda.get_allocator(), cp.cuda.MemoryPool()
        allocator = {
            "none": None,
            "function": lambda size: mine.malloc(size),
            "chained": lambda size: before(size),
            "managed": cp.cuda.malloc_managed,
            "async": cp.cuda.malloc_async,
        }[kind]
        cp.cuda.set_allocator(allocator)
        first, second = cp.asarray(np.arange(512)), cp.empty(1024, "u1")
        assert first.get().tolist() == list(range(512))
        assert isinstance(second.data.mem, cp.cuda.ManagedMemory) == (kind == "managed")
        del first
    assert (report.gpu.peak_bytes, report.gpu.net_bytes, report.gpu.count) == (5120, 1024, 2)


@pytest.mark.parametrize("kind", ["Memory", "ManagedMemory"])
def test_pieces_of_an_arena_count_once_and_leave_it_whole(cp, kind):
    arena, offsets = cp.cuda.MemoryPointer(getattr(cp.cuda, kind)(M), 0), iter(range(0, M, 4096))
    address = arena.ptr
    with mx.track() as report:
        cp.cuda.set_allocator(lambda size: arena + next(offsets))
        first, second, third = (cp.empty(size, "u1") for size in (1000, 2000, 4000))
        assert [x.data.ptr - address for x in (first, second, third)] == [0, 4096, 8192]
        del first, second
    assert (report.gpu.peak_bytes, report.gpu.net_bytes, report.gpu.count) == (7000, 4000, 3)
    assert (arena.mem.ptr, hasattr(third.data.mem, "prefetch")) == (address, kind != "Memory")


def test_an_arena_from_the_pool_counts_as_one_block(cp):
    with mx.track() as report:
        arena, offsets = cp.cuda.alloc(M), iter(range(0, M, 4096))
        cp.cuda.set_allocator(lambda size: arena + next(offsets))
        first, second = cp.empty(1000, "u1"), cp.empty(2000, "u1")
        del first
    assert (report.gpu.peak_bytes, report.gpu.net_bytes, report.gpu.count) == (M, M, 1)


def test_a_block_that_an_allocator_hands_out_again_counts_each_time(cp):
    kept = cp.cuda.MemoryPointer(cp.cuda.ManagedMemory(1024), 0)
    with mx.track() as report:
        cp.cuda.set_allocator(lambda size: kept + 0)
        for _ in range(3):
            cp.empty(1024, "u1")
    assert (report.gpu.peak_bytes, report.gpu.net_bytes, report.gpu.count) == (1024, 0, 3)
    assert kept.mem.ptr


def test_a_blocks_memory_keeps_its_own_attributes(cp):
    with mx.track() as report, cp.cuda.Stream() as stream:
        cp.cuda.set_allocator(cp.cuda.malloc_async)
        array = cp.empty(1024, "u1")
        assert array.data.mem.stream_ref() is stream
        assert not hasattr(array.data.mem, "prefetch")
    assert report.gpu.net_bytes == 1024


def test_pinned_blocks_are_rounded_and_cached(cp):
    import cupyx

    with mx.track() as report:
        first = cupyx.empty_pinned(5 * M + 1, "u1")
        del first
        again = cupyx.empty_pinned(5 * M + 1, "u1")
        small = cupyx.empty_pinned(M, "u1")
        del small
    assert (report.pinned.peak_bytes, report.pinned.net_bytes, report.pinned.count) == (
        9 * M,
        8 * M,
        3,
    )
    assert report._span.after[sp.PINNED].cached == M


def test_a_failed_request_reaches_the_user_and_counts_nothing(cp, pool):
    pool.set_limit(pool.total_bytes() + M)
    with mx.track() as report, pytest.raises(cp.cuda.memory.OutOfMemoryError):
        cp.empty(64 * M, "u1")
    assert (report.gpu.peak_bytes, report.gpu.count) == (0, 0)


def test_recording_keeps_nothing_alive_and_collects_nothing(cp):
    class Cycle:
        pass

    gc.disable()
    try:
        garbage = Cycle()
        garbage.me = garbage
        waiting, garbage = weakref.ref(garbage), None
        with mx.track():
            array = cp.empty(M, "u1")
        gone = weakref.ref(array)
        del array
        assert gone() is None
        assert waiting() is not None
    finally:
        gc.enable()


@pytest.mark.standin
def test_two_devices(cp):
    with mx.track() as report:
        first = cp.empty(4 * M, "u1")
        with cp.cuda.Device(1):
            second = cp.empty(M, "u1")
            del first
            third = cp.empty(2 * M, "u1")
    assert {i: (u.peak_bytes, u.net_bytes) for i, u in report.devices.items()} == {
        0: (4 * M, 0),
        1: (3 * M, 3 * M),
    }
    assert report.gpu.peak_bytes == 5 * M
    assert "GPU 0" in repr(report)
    assert "GPU 1" in repr(report)
    del second, third
    mx.release()
