"""Versions, allocators and systems that no test machine has, through doubles."""

import os
import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import pytest
from support import M

import memexplorer as mx
from memexplorer.core import spaces
from memexplorer.core.totals import Level
from memexplorer.sources import host
from memexplorer.sources.source import MemorySource

TOTAL = 4096 * M


@pytest.fixture
def torch(monkeypatch):
    """It has started CUDA. Like 2.4, it cannot tell its memory fraction, which the user has set."""

    def only_native(answer):
        def call(*_, **__):
            if module.backend != "native":
                raise RuntimeError(f"{module.backend} does not yet support that")
            return answer

        return call

    module, sizes = ModuleType("torch"), {"all": {"current": 0, "peak": 0}}
    module.backend, module.fractions, module.Tensor = "native", [0.5], type("Tensor", (), {})
    module._C = SimpleNamespace(
        _cuda_memoryStats=only_native({"allocated_bytes": sizes, "reserved_bytes": sizes}),
        _cuda_attach_out_of_memory_observer=only_native(None),
        _cuda_isHistoryEnabled=only_native(False),
    )
    module.cuda = SimpleNamespace(
        _initialized=True,
        device=nullcontext,
        _lazy_call=lambda function: function(),
        get_allocator_backend=lambda: module.backend,
        get_device_properties=lambda _: SimpleNamespace(total_memory=TOTAL),
        set_per_process_memory_fraction=lambda share, _: module.fractions.append(share),
        memory_snapshot=only_native([]),
        memory=SimpleNamespace(
            _record_memory_history=only_native(None), _snapshot=only_native({"segments": []})
        ),
    )
    monkeypatch.setitem(sys.modules, "torch", module)
    return module


@pytest.mark.cupy
@pytest.mark.parametrize("backend", ["cudaMallocAsync", "pluggable"])
def test_pytorch_with_another_allocator_is_left_alone(cp, torch, backend):
    torch.backend = backend
    with pytest.warns(match="PyTorch is left out"), mx.track(limit="1GiB") as report:
        array = cp.empty(M, "u1")
    assert (report.gpu.net_bytes, torch.fractions) == (M, [0.5])
    assert f"its allocator is `{backend}`" in repr(report)
    assert ["array"] in mx.snapshot().arrays.holders.tolist()


@pytest.mark.cupy
def test_an_old_pytorch_keeps_the_users_own_limit(cp, torch):
    with pytest.warns(match="could not be put back"), mx.track(limit="1GiB"):
        assert cp.get_default_memory_pool().get_limit() == 1024 * M
    mx.set_limit(None)
    assert torch.fractions == [0.5]
    mx.set_limit("1GiB")
    with mx.track(limit="512MiB"):
        pass
    mx.set_limit(None)
    assert torch.fractions == [0.5, 0.25, 0.125, 0.25, 1]


@pytest.mark.cupy
def test_a_new_library_needs_only_its_counters_and_a_line(cp, monkeypatch):
    class ToySource(MemorySource):
        def counters(self, devices):
            return {self.space(0): Level(self.module.live, 8 * M)}

    line = spaces.GpuLibrary("Toy", "toy", 208, "toy", "toy", has_blocks=False)
    monkeypatch.setattr(spaces, "LIBRARIES", (*spaces.LIBRARIES, line))
    monkeypatch.setitem(
        sys.modules, "memexplorer.sources.gpu.toy", SimpleNamespace(ToySource=ToySource)
    )
    monkeypatch.setitem(sys.modules, "toy", toy := SimpleNamespace(live=M))
    with mx.track() as report:
        array, toy.live = cp.empty(2 * M, "u1"), 5 * M
    assert (report.gpu.net_bytes, report.libraries["Toy"].net_bytes) == (6 * M, 4 * M)
    assert "CuPy 2 MiB | Toy 13 MiB" in repr(report)


@pytest.mark.host
def test_nothing_needs_what_windows_lacks(monkeypatch):
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("sysconf", "uname"):
        monkeypatch.delattr(os, name)
    assert 0 < host.available_memory() <= host.physical_memory() == total
    assert host.process_memory()[0] > 0


@pytest.mark.host
def test_a_card_says_that_numbas_arrays_are_missing(shell, monkeypatch):
    kind = type("CPUDispatcher", (), {"__call__": lambda _: None})
    monkeypatch.setitem(sys.modules, "numba.core.registry", SimpleNamespace(CPUDispatcher=kind))
    shell.restart([])
    shell.names["kernel"] = kind()
    for cell, is_said in (("y = kernel()", True), ("y = 1", False)):
        shell.run(f"%%gpumem -o report\n{cell}")
        assert ("as in `kernel`, are not recorded" in repr(shell.names["report"])) == is_said
