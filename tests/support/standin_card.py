"""Shows the stand-in's devices to memexplorer as two cards, through the driver and NVML."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml

from memexplorer.sources.driver import Driver, Identity

from . import standin, standin_vmm

CONTEXT_BYTES = 300 << 20
_NAME = "NVIDIA Stand-in"


def _memory(device, version=None):
    free, total = standin.free_bytes(device), standin.CARD_BYTES
    return SimpleNamespace(total=total, free=free, used=total - free, reserved=0)


def _processes(device):
    ours = SimpleNamespace(pid=os.getpid(), usedGpuMemory=_memory(device).used)
    return [ours] if device in standin.started else []


def _free_and_total(_, device):
    return standin.free_and_total() if standin.contexts()[-1:] == [device] else None


_DRIVER = {
    "__init__": lambda self: setattr(self, "present", True),
    "has_card": lambda _: True,
    "devices_in_use": lambda _: sorted(standin.started),
    "device_count": lambda _: 2,
    "current_device": lambda _: standin.device(),
    "synchronize": lambda *_: None,
    "beside_a_capture": lambda _: nullcontext(),
    "identify": lambda _, device: Identity(_NAME, f"standin-{device}", f"bus-{device}"),
    "free_and_total": _free_and_total,
    "async_pool": lambda *_: (0, 0, 0),
    "trim_async_pool": lambda *_: None,
}
_NVML = {
    "nvmlInit": lambda: None,
    "nvmlShutdown": lambda: None,
    "nvmlSystemGetDriverVersion": lambda: "1.0",
    "nvmlDeviceGetCount": lambda: 2,
    "nvmlDeviceGetName": lambda _: _NAME,
    "nvmlDeviceGetHandleByIndex": int,
    "nvmlDeviceGetHandleByUUID": lambda uuid: int(uuid[-1]),
    "nvmlDeviceGetMemoryInfo": _memory,
    "nvmlDeviceGetComputeRunningProcesses": _processes,
}


def install(setattr=setattr):
    """Call it before memexplorer starts. Given `monkeypatch.setattr`, it ends with the test."""
    setattr(standin, "CONTEXT_BYTES", CONTEXT_BYTES)
    standin_vmm.install()
    for owner, doubles in ((Driver, _DRIVER), (pynvml, _NVML)):
        for name, double in doubles.items():
            setattr(owner, name, double)
