"""The card's figures, with doubles for NVML and the driver."""

import os
import time
from types import SimpleNamespace

import pynvml
import pytest
from support import M

import memexplorer as mx
from memexplorer.api.doctor import doctor
from memexplorer.core.recorder import RECORD, own_work
from memexplorer.core.totals import Level
from memexplorer.sources import nvml, session
from memexplorer.sources.driver import Identity

POOLS = Level(live=100 * M, cached=50 * M)


def fail(code):
    def call(*_, **__):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def machine(monkeypatch):
    """Two cards, which CUDA numbers the other way round. Card "b" has 8,000 MiB."""
    state = SimpleNamespace(processes={os.getpid(): 680 * M}, hidden=9 * M, calls=0, total=8000 * M)

    def memory(handle, version=None):
        state.calls += 1
        total = {"a": 4000 * M, "b": state.total}[handle]
        used = sum(size or 0 for size in state.processes.values()) + state.hidden
        return SimpleNamespace(total=total, reserved=480 * M, free=total - used - 480 * M)

    def by_uuid(text):
        return text[4:] if text.startswith("GPU-") else fail(pynvml.NVML_ERROR_NOT_FOUND)()

    driver = SimpleNamespace(
        present=True,
        has_card=lambda: True,
        devices_in_use=lambda: [0],
        identify=lambda device: Identity("NVIDIA Double", "ba"[device], "bus " + "ba"[device]),
        free_and_total=lambda device: (7000 * M, 7520 * M),
    )
    monkeypatch.setattr(nvml, "Driver", lambda: driver)
    for name, double in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "1.0",
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetName": lambda handle: "NVIDIA Double",
        "nvmlDeviceGetHandleByIndex": "ab".__getitem__,
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetHandleByPciBusId": lambda bus: bus[-1],
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: [
            SimpleNamespace(pid=pid, usedGpuMemory=size)
            for pid, size in (state.processes if handle == "b" else {os.getpid(): 680 * M}).items()
        ],
    }.items():
        monkeypatch.setattr(pynvml, name, double)
    return state


def in_mib(level):
    return [part and part // M for part in level[:7]]


def test_an_idle_card_has_no_other_processes(machine):
    assert in_mib(nvml.Cards().complete(0, POOLS)) == [100, 50, 530, 489, 0, 6831, 8000]


def test_a_card_that_shares_the_hosts_memory_keeps_this_processs_figure(machine, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", fail(pynvml.NVML_ERROR_NOT_SUPPORTED))
    machine.processes[os.getpid()], cards = 400 * M, nvml.Cards()
    assert in_mib(cards.complete(0, POOLS)) == [100, 50, 250, None, 120, 7000, 7520]
    assert cards.problems == {0: ""}


def test_other_processes_listed_or_not(machine):
    machine.processes[1] = 1000 * M
    assert in_mib(nvml.Cards().complete(0, POOLS))[3:5] == [489, 1000]
    machine.hidden = 2000 * M
    assert in_mib(nvml.Cards().complete(0, POOLS))[3:5] == [480, 3000]


@pytest.mark.parametrize("by_bus", [False, True])
def test_cards_are_matched_by_identity(machine, monkeypatch, by_bus):
    if by_bus:
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", fail(pynvml.NVML_ERROR_NOT_FOUND))
    cards = nvml.Cards()
    assert [cards.complete(device, POOLS).total for device in (0, 1)] == [8000 * M, 4000 * M]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({1: 680 * M}, "does not list this process"),
        ({os.getpid(): None}, "no figures per process"),
        (("nvmlDeviceGetComputeRunningProcesses", pynvml.NVML_ERROR_NO_PERMISSION), "Permissions"),
        (("nvmlDeviceGetMemoryInfo", pynvml.NVML_ERROR_UNKNOWN), "Unknown Error"),
        (("nvmlInit", pynvml.NVML_ERROR_LIBRARY_NOT_FOUND), "NVML did not start"),
    ],
)
@pytest.mark.cupy
def test_a_fault_leaves_pool_figures_and_one_line(machine, monkeypatch, cp, fault, reason):
    if isinstance(fault, dict):
        machine.processes = fault
    else:
        monkeypatch.setattr(pynvml, fault[0], fail(fault[1]))
    with mx.track() as report:
        array = cp.empty(M, "u1")
    text = repr(report)
    assert "kept +1 MiB" in text
    assert "outside pool unavailable" in text
    assert "free unavailable" not in text
    assert text.count(reason) == 1


def test_nvml_is_sampled_during_a_span_and_never_when_idle(machine):
    with mx.track() as report:
        machine.processes[os.getpid()] += 64 * M
        seen = machine.calls
        while machine.calls < seen + 2:
            time.sleep(0.01)
        machine.processes[os.getpid()] -= 64 * M
    outside = report.timeline.query("space == 'cuda:0'").outside_bytes
    assert outside.max() - outside.iloc[0] == 64 * M
    seen = machine.calls
    time.sleep(0.3)
    assert machine.calls == seen


@pytest.mark.cupy
def test_a_busy_loop_is_sampled_again_only_when_its_pool_has_grown(machine, cp, monkeypatch):
    monkeypatch.setattr("memexplorer.sources.account._STEADY", float("inf"))
    monkeypatch.setattr("memexplorer.sources.account.Account.guests", [])
    monkeypatch.setattr("memexplorer.sources.account.Account.has_only_counted_pools", True)
    cp.empty(1)
    with mx.track(), (live := session.get()).books():
        counts = []
        for size in (1, cp.get_default_memory_pool().total_bytes() + M):
            with own_work(RECORD):
                for _ in range(200):
                    cp.empty(size, "u1")
            seen = machine.calls
            live._in_the_background(False, True)
            counts.append(machine.calls > seen)
    assert counts == [False, True]


@pytest.mark.cupy
@pytest.mark.whole_card
def test_a_post_mortem_names_other_processes(machine, cp):
    free = cp.cuda.runtime.memGetInfo()[0]
    machine.processes[1], machine.total = 2000 * M, 2 * free
    with pytest.raises(MemoryError), mx.track() as report:
        cp.empty(free + 1000 * M, "u1")
    assert "Other processes hold 1.95 GiB" in report.findings[0].message


@pytest.mark.host
def test_growth_outside_the_pool_on_every_rerun(machine, shell):
    shell.measure("import os", "pass")
    shell.names["machine"], found = machine, []
    for _ in range(3):
        shell.run("%%gpumem -o r\nmachine.processes[os.getpid()] += 8 * 2**20")
        found.append([(f.kind, f.bytes) for f in shell.names["r"].findings])
    assert found == [[], [], [("outside_pool_leak", 24 * M)]]


@pytest.mark.cupy
@pytest.mark.parametrize(
    "call",
    ["nvmlDeviceGetMemoryInfo", "nvmlDeviceGetComputeRunningProcesses", "nvmlDeviceGetCount"],
)
def test_nvml_fails_halfway_and_comes_back(machine, monkeypatch, cp, call):
    with monkeypatch.context() as patch, mx.track() as report:
        first = cp.empty(M, "u1")
        patch.setattr(pynvml, call, fail(pynvml.NVML_ERROR_GPU_IS_LOST))
        time.sleep(0.12)  # the sampler meets it too
        second = cp.empty(M, "u1")
        described = repr(doctor(session.get()))
    assert report.gpu.net_bytes == 2 * M
    assert "GPU is lost" in described
    assert ("outside pool unavailable" in repr(report)) == (call != "nvmlDeviceGetCount")
    with mx.track() as report:
        del first, second
    assert "unavailable" not in repr(report)
