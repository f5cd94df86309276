"""A block moves only when that is certainly safe, and is whole whatever goes wrong."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import HAS_GPU, M, standin, standin_vmm
from support.spilling import eventually, filled, host_pages, is_intact, on_card, on_host, stamp

import memexplorer as mx
from memexplorer.sources import host, session
from memexplorer.sources.spill import company, stock, switch, vmm

pytestmark = pytest.mark.cupy


@pytest.fixture
def full(cp):
    """Two arrays that fill a limit of 16 MiB. The first is the one to move."""
    mx.set_spill(True)
    mx.set_limit(16 * M)
    arrays = [filled(cp, 8, 1), filled(cp, 8, 2)]
    for _ in range(4):
        switch.current().shares[0].heat.begin(None)  # time passes
    yield arrays
    arrays.clear()


def sides(*arrays):
    return [on_host(array) for array in arrays]


def test_the_oldest_moves_where_nothing_is_in_the_way(cp, full):
    assert sides(*full, filled(cp, 8, 3)) == [8, 0, 0]
    assert is_intact(full[0], 1)


def test_nothing_moves_while_another_thread_is_at_work(cp, full):
    done = []

    def work():
        while not done:
            time.sleep(0.001)

    with mx.track() as report, ThreadPoolExecutor(1) as threads:
        threads.submit(work)
        time.sleep(0.05)
        found = sides(*full, filled(cp, 8, 3))
        done.append(True)
    assert found == [0, 0, 8]
    assert "Another thread was at work" in str(report)


@pytest.mark.parametrize("method", ["add_callback", "launch_host_func"])
def test_no_callback_is_queued_in_the_middle_of_a_move(cp, monkeypatch, method):
    queued = []
    monkeypatch.setattr(cp.cuda.stream._BaseStream, method, lambda *_: queued.append(method))
    with mx.track(spill=True), ThreadPoolExecutor(1) as threads:
        filled(cp, 8, 1)
        with switch.current()._lock:
            future = threads.submit(getattr(cp.cuda.Stream.null, method), print, None)
            time.sleep(0.05)
            assert queued == []
        future.result()
    assert queued == [method]


@pytest.mark.standin
def test_a_large_page_is_whole_after_its_move_has_failed_halfway(cp):
    with mx.track(limit=160 * M, spill=True):
        large, copies = filled(cp, 160, 1), iter([0, 0, 999])
        share = switch.current().shares[0]
        standin_vmm.before["cuMemcpyAsync"] = lambda: next(copies, 0)
        with switch.current()._working(share), pytest.raises(vmm.DriverError):
            share.ranges.move_out(share.ledger.find(large.data.ptr), 2)
        assert (on_host(large), standin_vmm.faults) == (0, [])
        assert is_intact(large, 1)


def test_an_idle_pool_of_threads_is_not_in_the_way(cp, full):
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(abs, [-1, -2])) == [1, 2]
        assert eventually(company.is_alone)
        assert sides(*full, filled(cp, 8, 3)) == [8, 0, 0]


def test_a_thread_that_wakes_after_the_look_stops_the_move(cp):
    go, is_up, done = threading.Event(), [], []

    def work():
        go.wait()
        is_up.append(True)
        while not done:
            time.sleep(0.001)

    (thread := threading.Thread(target=work)).start()
    assert eventually(company.is_alone)
    unchanged, check = company.still_alone(), company.still_alone()
    vmm.run([unchanged])
    go.set()
    assert eventually(lambda: is_up)
    with pytest.raises(vmm.DriverError):
        vmm.run([check])
    done.append(True)
    thread.join()


def test_nothing_moves_during_a_capture_and_the_graph_keeps_its_temporaries(cp, full):
    stream = cp.cuda.Stream(non_blocking=True)
    cp.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        result, temporary = cp.empty(8 * M, "u1"), filled(cp, 8, 9)
        result.data.copy_from_device_async(temporary.data, 8 * M)
        address = temporary.data.ptr
        del temporary
        graph = stream.end_capture()
    assert sides(*full, result) == [0, 0, 8]
    others = [filled(cp, size, 0) for size in (6, 10, 8)]
    mx.set_limit(8 * M)
    assert HAS_GPU or address in standin_vmm.mapped
    graph.launch(stream)
    stream.synchronize()
    assert is_intact(result, 9)


@pytest.mark.parametrize("how", ["x.__dlpack__()", "x[5:].__cuda_array_interface__"])
def test_a_block_that_another_library_has_does_not_move(cp, full, how):
    shared = eval(how, {"x": full[0]})
    assert sides(*full, filled(cp, 8, 3)) == [0, 8, 0]


def test_a_move_waits_for_non_blocking_streams(cp, full):
    with cp.cuda.Stream(non_blocking=True) as stream:
        for value in range(300 if HAS_GPU else 1, 0, -1):
            stamp(full[0], value + 4)
    assert sides(*full, filled(cp, 8, 3)) == [8, 0, 0]
    assert stream.done or not HAS_GPU
    assert is_intact(full[0], 5)


def test_a_freed_block_is_reused_only_on_its_own_stream(cp):
    with mx.track(limit=64 * M, spill=True):
        with cp.cuda.Stream(non_blocking=True) as stream:
            address = filled(cp, 8, 1).data.ptr
        other = filled(cp, 8, 2)
        with stream:
            assert filled(cp, 8, 1).data.ptr == address != other.data.ptr


def test_older_blocks_stay_and_count_against_the_limit(cp):
    older = filled(cp, 12, 1)
    with mx.track(limit=16 * M, spill=True) as report:
        new = filled(cp, 12, 2)
        assert (sides(older, new), on_card()) == ([0, 8], 16 * M)
    assert (report.gpu.start_bytes, report.gpu.peak_bytes) == (12 * M, 12 * M)


def test_bytes_that_are_stuck_in_the_older_pool_are_used(cp):
    filled(cp, 16, 0)
    pin = filled(cp, 1, 1)  # it is cut from the cached block
    with mx.track(limit=16 * M, spill=True) as report:
        new = filled(cp, 12, 2)
        assert (on_host(new), on_card()) == (0, 16 * M)
    assert (report.gpu.peak_bytes, report.gpu.spilled_bytes) == (12 * M, 0)


def test_a_short_host_gets_the_usual_error_and_loses_nothing(cp, monkeypatch):
    monkeypatch.setattr(stock, "available_memory", lambda: 64 * M - switch.current().allowance.held)
    arrays = []
    with mx.track(limit=16 * M, spill=True) as report:
        with pytest.raises(cp.cuda.memory.OutOfMemoryError):
            for value in range(20):
                arrays.append(filled(cp, 8, value))
        assert host_pages() <= 32 * M
    assert len(arrays) == 6
    assert all(is_intact(array, value) for value, array in enumerate(arrays))
    assert "the host has room for only 0 B more" in str(report)


def test_an_absurd_request_fails_without_taking_a_page(cp):
    with mx.track(spill=True), pytest.raises(cp.cuda.memory.OutOfMemoryError):
        cp.empty(2**50, "u1")
    assert host_pages() == 0


@pytest.mark.parametrize(
    ("groups", "folder", "names"),
    [
        ("0::/jobs/one", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "3:cpu:/\n2:memory:/jobs/one",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, groups, folder, names):
    (tmp_path / "groups").write_text(groups)
    for group, most in (("jobs", 100 * M), ("jobs/one", "max")):
        (place := tmp_path / folder / group).mkdir(parents=True)
        (place / names[0]).write_text(f"{most}\n")
        (place / names[1]).write_text(f"{70 * M}\n")
        (place / "memory.stat").write_text(f"anon 5\n{names[2]} {10 * M}\n")
    monkeypatch.setattr(host, "GROUPS", tmp_path / "groups")
    monkeypatch.setattr(host, "GROUP_ROOT", tmp_path)
    assert stock.Allowance().room() == 20 * M


@pytest.mark.standin
@pytest.mark.parametrize("coming_back", [False, True])
@pytest.mark.parametrize(
    ("call", "nth"),
    [
        *(
            (name, 0)
            for name in ("cuMemCreate", "cuMemAddressReserve", "cuMemUnmap", "cuMemcpyAsync")
        ),
        *((name, nth) for name in ("cuMemMap", "cuMemSetAccess") for nth in (0, 1)),
        *(("cuCtxSynchronize", nth) for nth in (0, 1, 2)),
    ],
)
def test_a_block_is_whole_after_an_error_in_a_move(cp, full, monkeypatch, call, nth, coming_back):
    monkeypatch.setattr(stock.Stock, "expect", lambda *_: None)
    if coming_back:
        filled(cp, 8, 3)
    mx.release()
    time.sleep(0.02)  # for a page that was on its way
    mx.release()
    statuses = [0] * nth + [999]
    standin_vmm.before[call] = lambda: statuses.pop(0) if statuses else 0
    is_waiting = call == "cuCtxSynchronize"  # the stand-in's copy has ended, whatever it is told
    standin_vmm.before |= {"cuMemUnmap": standin.in_use.clear} if is_waiting else {}
    share = switch.current().shares[0]
    moved, before = share.ledger.find(full[0].data.ptr), (on_host(full[0]), on_card())
    with pytest.raises(vmm.DriverError), switch.current()._working(share):
        (share.ranges.move_in if coming_back else share.ranges.move_out)(moved, 1)
    assert (on_host(full[0]), on_card()) == before
    assert is_intact(full[0], 1)
    assert len(standin_vmm.mapped) >= 2 == len(share.ledger.live)


@pytest.mark.standin
def test_the_new_block_goes_to_the_host_if_the_move_fails(cp, full):
    standin_vmm.before["cuMemcpyAsync"] = lambda: 999
    assert sides(*full, filled(cp, 8, 3)) == [0, 0, 8]
    assert is_intact(full[0], 1)


@pytest.mark.standin
@pytest.mark.parametrize("call", ["cuMemAddressReserve", "cuMemUnmap", "cuMemMap", "cuMemcpyAsync"])
def test_an_interrupt_waits_for_the_end_of_a_move(cp, full, call):
    def interrupt():
        if threading.current_thread() is threading.main_thread():
            del standin_vmm.before[call]
            os.kill(os.getpid(), signal.SIGINT)

    standin_vmm.before[call] = interrupt
    with pytest.raises(KeyboardInterrupt):
        filled(cp, 8, 3)
    assert is_intact(full[0], 1) and is_intact(full[1], 2)
    assert is_intact(filled(cp, 8, 4), 4)
    assert on_card() <= 16 * M


def test_without_host_pages_new_blocks_go_to_pinned_memory(cp, shell, monkeypatch, capsys):
    monkeypatch.setattr(vmm.Vmm, "_offers_host_pages", lambda _: False)
    with mx.track(limit=16 * M, spill=True) as report:
        arrays = [filled(cp, 8, value) for value in range(4)]
        assert sides(*arrays) == [0, 0, 8, 8]
        assert all(is_intact(array, value) for value, array in enumerate(arrays))
        del arrays
    assert (report.gpu.spilled_bytes, switch.current().allowance.held) == (16 * M, 0)
    shell.ipython.run_cell("%load_ext memexplorer\n%gpumem doctor")
    assert "this driver lacks host pages" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["none", "function", "pool on a function"])
def test_an_allocator_of_the_users_own_is_left_alone(cp, kind):
    def own(size):
        return cp.cuda.memory._malloc(size)

    allocator = {"none": None, "function": own}.get(kind, cp.cuda.MemoryPool(own).malloc)
    cp.cuda.set_allocator(allocator)
    with pytest.warns(UserWarning, match="Spilling stays off"):
        mx.set_spill(True)
    assert not switch.is_on()
    assert allocator is None or cp.cuda.get_allocator() == allocator


def test_a_plain_pool_of_the_users_own_gives_its_limit(cp):
    pool = cp.cuda.MemoryPool()
    cp.cuda.set_allocator(pool.malloc)
    pool.set_limit(8 * M)
    with mx.track(spill=True):
        assert on_host(filled(cp, 12, 0)) == 4
    assert cp.cuda.get_allocator() == pool.malloc


@pytest.mark.parametrize("end", [lambda: mx.set_spill(False), session.stop])
def test_blocks_outlive_spilling_and_give_their_pages_back(cp, full, end):
    full += [filled(cp, 8, 3), filled(cp, 1 / 8, 4)]
    end()
    assert sum(sides(*full)) >= 8
    assert all(is_intact(array, value) for value, array in enumerate(full, 1))
    full.clear()
    gc.collect()
    assert eventually(lambda: host_pages() == on_card() == 0)


def test_after_it_is_off_its_blocks_still_count_against_the_limit(cp, full):
    del full[1]
    mx.set_spill(False)
    fitting = filled(cp, 8, 3)
    with pytest.raises(cp.cuda.memory.OutOfMemoryError):
        filled(cp, 4, 4)
    assert on_card() == 16 * M


def test_idle_pages_go_back_to_the_host(cp, monkeypatch):
    monkeypatch.setattr(stock, "IDLE_SECONDS", 0.3)
    mx.set_spill(True)
    mx.set_limit(16 * M)
    with mx.track():
        filled(cp, 40, 0)
        assert host_pages() >= 24 * M
    assert eventually(lambda: host_pages() == 0)


def test_pages_are_fetched_before_they_are_needed(cp):
    with mx.track(limit=32 * M, spill=True) as report:
        array = filled(cp, 8, 0)
        assert eventually(lambda: host_pages() == 32 * M)
    assert report.gpu.spilled_bytes == 0


def test_a_finalizer_in_a_cycle_still_has_its_array(cp):
    class Holder:
        def __del__(self):
            kept.append(self.array)
            filled(cp, 8, 2)

    kept = []
    with mx.track(limit=64 * M, spill=True):
        holder = Holder()
        holder.array, holder.itself = filled(cp, 8, 1), holder
        del holder
        gc.collect()
        mx.release()
        assert is_intact(kept.pop(), 1)


def test_a_graph_keeps_its_temporaries_when_spilling_ends_and_no_longer_than_it_lives(cp):
    with mx.track(spill=True, limit=64 * M), cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        result, temporary = cp.empty(8 * M, "u1"), filled(cp, 8, 9)
        result.data.copy_from_device_async(temporary.data, 8 * M)
        del temporary
        graph = stream.end_capture()
    assert on_card() == 16 * M
    graph.launch(stream)
    stream.synchronize()
    assert is_intact(result, 9)
    del graph
    assert eventually(lambda: on_card() == 8 * M)


def test_a_new_thread_sees_the_cards_room(cp):
    with mx.track(spill=True) as report, ThreadPoolExecutor(1) as threads:
        first = filled(cp, 40, 1)
        time.sleep(0.05)
        assert is_intact(threads.submit(filled, cp, 40, 2).result(), 2)
    assert report.gpu.spilled_bytes == 0


def test_tiny_results_do_not_pin_a_slab_each(cp):
    with mx.track(limit=16 * M, spill=True):
        results = []
        for _ in range(60):
            temporaries = [cp.empty(1_500_000, "u1"), cp.empty(16 * M, "u1")]
            results.append(cp.empty(1))
            del temporaries
        mx.release()
        assert on_card() + host_pages() <= 24 * M


def test_it_follows_a_new_plain_pool_and_stops_for_another_allocator(cp, capsys):
    mx.set_spill(True)
    pool = cp.cuda.MemoryPool()
    cp.cuda.set_allocator(pool.malloc)
    pool.set_limit(8 * M)
    assert on_host(filled(cp, 12, 0)) == 4
    cp.cuda.set_allocator(None)
    assert not switch.current().is_on
    assert "spilling is off" in capsys.readouterr().err
    cp.cuda.set_allocator(pool.malloc)
    assert on_host(filled(cp, 12, 0)) == 4


def test_the_default_pool_counts_and_releases_its_blocks(cp):
    with mx.track(limit=16 * M, spill=True):
        pool, array = cp.get_default_memory_pool(), filled(cp, 24, 0)
        assert (pool.used_bytes(), pool.get_limit()) == (24 * M, 16 * M)
        del array
        pool.free_all_blocks()
        assert on_card() == pool.total_bytes() == 0
    assert type(cp.get_default_memory_pool()) is cp.cuda.MemoryPool


def test_the_hosts_room_comes_back_after_a_dip(monkeypatch):
    allowance, sizes = stock.Allowance(), [100 * M, 10 * M, 100 * M]
    allowance.held = 20 * M
    monkeypatch.setattr(stock, "available_memory", sizes.pop)
    assert [allowance.room() for _ in range(3)] == [40 * M, 0, 40 * M]


@pytest.mark.standin
def test_one_devices_spare_pages_serve_another(cp, monkeypatch):
    monkeypatch.setattr(stock, "available_memory", lambda: 96 * M - switch.current().allowance.held)
    mx.set_spill(True)
    for device in (0, 1):
        mx.set_limit(8 * M, device=device)
        with cp.cuda.Device(device):
            assert on_host(filled(cp, 48, 0)) == 40
    mx.set_limit(None, device=1)


def test_after_a_reload_its_blocks_still_count_against_the_limit(cp, full):
    session.stop()
    with mx.track(), pytest.raises(cp.cuda.memory.OutOfMemoryError):
        filled(cp, 8, 3)


def test_after_it_is_off_garbage_makes_room(cp, full):
    mx.set_spill(False)
    (cycle := [full.pop()]).append(cycle)
    del cycle
    assert is_intact(filled(cp, 8, 3), 3)


def test_a_device_without_virtual_memory_keeps_its_pool(cp, monkeypatch):
    monkeypatch.setattr(cp.cuda.runtime, "deviceGetAttribute", lambda *_: 0)
    with pytest.warns(UserWarning, match="no virtual memory calls"):
        mx.set_spill(True)
    assert not switch.is_on()


def test_a_graph_does_not_keep_what_was_freed_before_its_capture(cp):
    with mx.track(limit=64 * M, spill=True), cp.cuda.Stream(non_blocking=True) as stream:
        filled(cp, 60, 1)
        stream.begin_capture()
        graph = stream.end_capture()
        assert on_host(filled(cp, 40, 2)) == 0
        del graph


@pytest.mark.standin
def test_an_error_after_a_good_move_loses_nothing(cp, full):
    statuses = [999]
    standin_vmm.before["cuMemAddressFree"] = lambda: statuses.pop() if statuses else 0
    new = filled(cp, 8, 3)
    assert sides(*full, new) == [8, 0, 0]
    assert is_intact(full[0], 1) and is_intact(new, 3)


def test_turning_it_on_under_a_limit_fetches_pages_at_once(cp):
    mx.set_limit(20 * M)
    mx.set_spill(True)
    assert eventually(lambda: host_pages() == 40 * M)
