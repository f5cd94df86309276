"""Where blocks go, and what is recorded of that."""

import pytest
from support import HAS_GPU, M, standin, standin_vmm
from support.spilling import filled, host_pages, is_intact, on_card, on_host

import memexplorer as mx
from memexplorer.sources.spill import switch

pytestmark = pytest.mark.cupy


def test_three_times_the_limit_is_live_and_recorded(cp):
    with mx.track(limit=32 * M, spill=True) as report:
        arrays = []
        for value in range(12):
            arrays.append(filled(cp, 8, value))
            assert on_card() <= 32 * M
        assert sum(map(on_host, arrays)) == 64
        assert all(is_intact(array, value) for value, array in enumerate(arrays))
        del arrays
    usage = report.gpu
    assert (usage.peak_bytes, usage.spilled_bytes, usage.net_bytes) == (96 * M, 64 * M, 0)
    assert (usage.count, report.host.spilled_bytes) == (12, 0)
    assert report.devices[0].spilled_bytes == 64 * M


def test_it_is_off_until_asked_for(cp):
    with mx.track(limit=8 * M), pytest.raises(cp.cuda.memory.OutOfMemoryError):
        filled(cp, 16, 0)
    assert switch.current() is None


def test_what_fits_is_not_spilled(cp):
    with mx.track(limit=64 * M, spill=True) as report:
        for size in (8, 40, 6, 62, 0.5, 30):  # the cache gives way each time
            assert is_intact(filled(cp, size, 1), 1)
    assert (report.gpu.peak_bytes, report.gpu.spilled_bytes) == (62 * M, 0)


def test_a_block_larger_than_the_limit_lies_on_both_sides(cp):
    with mx.track(limit=20 * M, spill=True):
        array = filled(cp, 90, 7)
        assert (on_host(array), on_card()) == (70, 20 * M)
        assert is_intact(array, 7)


def test_a_large_block_gives_way_in_small_steps_first(cp):
    with mx.track(limit=160 * M, spill=True):
        large = filled(cp, 160, 1)
        for _ in range(4):
            switch.current().shares[0].heat.begin(None)  # time passes
        first = filled(cp, 32, 2)
        assert on_host(large) == 32
        second = filled(cp, 32, 3)
        assert (on_host(large), on_host(first), on_host(second)) == (160, 0, 0)
        assert is_intact(large, 1)


def test_small_blocks_count_against_the_limit(cp):
    with mx.track(limit=8 * M, spill=True) as report:
        arrays = [filled(cp, 1 / 16, value) for value in range(400)]
        assert on_card() <= 8 * M
        spilled = sum(map(on_host, arrays))
        assert all(is_intact(array, value) for value, array in enumerate(arrays))
    assert report.gpu.peak_bytes == 25 * M
    assert report.gpu.spilled_bytes == spilled * M >= 17 * M


def test_the_array_in_use_stays_and_the_idle_one_goes(cp):
    with mx.track(limit=32 * M, spill=True):
        filled(cp, 40, 0)  # from here on, uses are watched
        busy, idle, other = (filled(cp, 8, value) for value in range(3))
        for _ in range(6):
            cp.add(busy, 0, out=busy)
            cp.add(other, 0, out=other)
        new = filled(cp, 16, 3)
        assert [on_host(x) for x in (busy, idle, other, new)] == [0, 8, 0, 0]


def test_an_array_that_is_used_again_and_again_comes_back(cp):
    with mx.track(limit=16 * M, spill=True):
        first, *others = (filled(cp, 4, value) for value in range(8))
        cp.add(first, 0, out=first)
        assert on_host(first) == 4  # one use is cheaper than a move
        for _ in range(24):
            cp.add(first, 0, out=first)
        assert (on_host(first), on_card()) == (0, 16 * M)
        assert is_intact(first, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call", ["a @ a", "a.dot(a)", "cp.linalg.inv(a)", "cp.fft.fft2(a)", "cp.sort(a)"]
)
def test_an_operand_of_a_heavy_routine_comes_back_at_once(cp, call):
    data = cp.random.default_rng(0).random((1024, 1024)).get()
    expected = eval(call, {"cp": cp, "a": cp.asarray(data)}).get()
    cp.fft.config.get_plan_cache().clear()
    with mx.track(limit=128 * M, spill=True):
        a, others = cp.asarray(data), [filled(cp, 8, 0) for _ in range(24)]
        assert on_host(a) == 8
        assert eval(call).get().tobytes() == expected.tobytes()
        assert on_host(a) == 0
        cp.fft.config.get_plan_cache().clear()


def test_a_transposed_array_comes_back_at_its_second_use(cp):
    with mx.track(limit=32 * M, spill=True):
        square = filled(cp, 8, 1).view("f8").reshape(1024, 1024)
        others, sides = [filled(cp, 8, 0) for _ in range(8)], []
        for _ in range(2):
            square.T + 1
            sides.append(on_host(square))
    assert sides == [8, 0]


def test_a_loop_learns_to_start_its_idle_arrays_on_the_host(cp):
    def turn():
        kept = [filled(cp, 8, 1)]
        kept.append(filled(cp, 8, 2))
        sides = [on_host(array) for array in kept]
        work = cp.empty(16 * M, "u1")
        for _ in range(8):
            cp.add(work, 1, out=work)
        return sides, on_host(work)

    with mx.track(limit=16 * M, spill=True):
        turns = [turn() for _ in range(6)]
    assert turns[0][0] == [0, 0]
    assert turns[-1] == ([8, 8], 0)


def test_what_the_cell_does_not_mention_goes_first(cp, shell):
    shell.restart(["import support.spilling as s"])
    shell.names["cp"] = cp
    shell.run(f"%gpumem limit {24 * M}\n%gpumem spill on")
    shell.run("old = s.filled(cp, 8, 0)\nunneeded = s.filled(cp, 8, 1)\nthird = s.filled(cp, 8, 2)")
    shell.run("new = s.filled(cp, 8, 3)\nsides = s.on_host(old), s.on_host(third)")
    assert shell.names["sides"] == (0, 0)
    assert on_host(shell.names["unneeded"]) == 8


def test_a_lower_limit_moves_blocks_out_and_a_higher_one_brings_them_back(cp):
    mx.set_spill(True)
    mx.set_limit(64 * M)
    arrays = [filled(cp, 8, value) for value in range(6)]
    mx.set_limit(16 * M)
    assert (sum(map(on_host, arrays)), on_card()) == (32, 16 * M)
    mx.set_limit(None)
    assert sum(map(on_host, arrays)) == 0
    assert all(is_intact(array, value) for value, array in enumerate(arrays))


def test_a_release_gives_back_both_sides(cp):
    mx.set_spill(True)
    mx.set_limit(16 * M)
    filled(cp, 40, 0)
    assert host_pages() >= 24 * M
    assert mx.release().returned_bytes == 16 * M
    assert on_card() == 0
    assert host_pages() <= 8 * M  # a page may be on its way


def test_a_saved_recording_keeps_what_was_spilled(cp, tmp_path):
    mx.set_spill(True)
    mx.set_limit(16 * M)
    with mx.track("job"):
        array = filled(cp, 40, 0)
    mx.recording().save(tmp_path / "job.mxr")
    (report,) = mx.load(tmp_path / "job.mxr").reports
    assert (report.gpu.peak_bytes, report.gpu.spilled_bytes) == (40 * M, 24 * M)
    assert "spilled 24 MiB" in str(report)


@pytest.mark.standin
def test_the_parts_of_the_card_still_add_up(cp):
    mx.set_spill(True)
    mx.set_limit(16 * M)
    with mx.track() as report:
        array = filled(cp, 40, 0)
    assert "live 16 MiB | cached 0 B | outside pool 300 MiB" in str(report)


@pytest.mark.standin
def test_without_a_limit_it_leaves_room_for_libraries(cp, monkeypatch):
    monkeypatch.setattr(standin, "CARD_BYTES", (300 + 512 + 64) * M)
    with mx.track(spill=True) as report:
        arrays = [cp.empty(32 * M, "u1") for _ in range(4)]
        assert standin.free_bytes(0) == 512 * M
    assert report.gpu.spilled_bytes == 64 * M


@pytest.mark.standin
def test_each_device_has_its_own_share(cp):
    mx.set_spill(True)
    mx.set_limit(8 * M, device=1)
    with mx.track() as report:
        here = filled(cp, 24, 1)
        with cp.cuda.Device(1):
            there = filled(cp, 24, 2)
    assert (here.device.id, there.device.id) == (0, 1)
    assert (on_card(0), on_card(1)) == (24 * M, 8 * M)
    assert [usage.spilled_bytes for usage in report.devices.values()] == [0, 16 * M]
    mx.set_limit(None, device=1)


@pytest.mark.skipif(HAS_GPU, reason="it counts the stand-in's calls")
def test_a_steady_loop_that_fits_makes_no_call_to_the_driver(cp):
    with mx.track(limit=64 * M, spill=True):
        for turn in range(20):
            if turn == 2:
                standin_vmm.calls.clear()
            arrays = [cp.empty(size, "u1") for size in (100, M, 4 * M)]
            del arrays
        assert standin_vmm.calls == []
