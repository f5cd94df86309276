"""The whole card as `nvidia-smi` sees it, split into the parts that add up to it."""

import functools
import os
from contextlib import suppress
from typing import Any

from ..core.sizes import MIB
from ..core.totals import Level
from .driver import Driver

# NVML's `used` exceeds the sum over processes by some MiB of the driver's own. A larger gap is
# processes that we may not see, such as those of another container.
_DRIVER_SLACK = 64 * MIB


class Cards:
    """Asks NVML about the cards, starting it on first use."""

    def __init__(self) -> None:
        self.driver = Driver()
        self.problems: dict[int, str] = {}  # by device: why its figures are incomplete
        self._handles: dict[int, Any] = {}
        self._nvml: Any = None

    @functools.cached_property
    def missing(self) -> str:
        """Why there is no NVML. Asking starts it, which can take a third of a second."""
        if not self.driver.present:
            return "no NVIDIA driver was found"
        try:
            import pynvml

            pynvml.nvmlInit()
        except Exception as error:
            return f"NVML did not start ({error})"
        self._nvml = pynvml
        return ""

    def describe(self) -> str:
        if self.missing:
            return self.missing
        try:
            count = self._nvml.nvmlDeviceGetCount()
            handles = map(self._nvml.nvmlDeviceGetHandleByIndex, range(count))
            models = ", ".join(short_name(self._nvml.nvmlDeviceGetName(card)) for card in handles)
            return f"{self._nvml.nvmlSystemGetDriverVersion()}, with {models or 'no card'}"
        except self._nvml.NVMLError as error:
            return f"NVML answered '{error}'"

    def close(self) -> None:
        if self._nvml is not None:
            with suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()
            self._nvml = None

    def name(self, device: int) -> str:
        identity = self.driver.identify(device)
        return short_name(identity.name) if identity else ""

    def _handle(self, device: int) -> Any:
        """NVML numbers cards in its own way, whatever CUDA_VISIBLE_DEVICES says."""
        if device not in self._handles:
            if (identity := self.driver.identify(device)) is None:
                raise self._nvml.NVMLError(self._nvml.NVML_ERROR_NOT_FOUND)
            for prefix in ("GPU-", "MIG-"):
                with suppress(self._nvml.NVMLError):
                    handle = self._nvml.nvmlDeviceGetHandleByUUID(prefix + identity.uuid)
                    return self._handles.setdefault(device, handle)
            self._handles[device] = self._nvml.nvmlDeviceGetHandleByPciBusId(identity.bus)
        return self._handles[device]

    def _memory(self, handle: Any) -> tuple[Any, int | None]:
        try:
            memory = self._nvml.nvmlDeviceGetMemoryInfo(handle, version=self._nvml.nvmlMemory_v2)
        except self._nvml.NVMLError:
            return self._nvml.nvmlDeviceGetMemoryInfo(handle), None
        return memory, memory.reserved

    def complete(self, device: int, level: Level) -> Level:
        """Returns `level` with the card's own figures added, as far as they are available."""
        problem, processes = self.missing, None
        if self._nvml is not None:
            try:
                handle = self._handle(device)
                # A card that shares the host's memory lists its processes, but gives no totals.
                with suppress(self._nvml.NVMLError_NotSupported):
                    memory, reserved = self._memory(handle)
                    level = level._replace(free=memory.free, total=memory.total, driver=reserved)
                processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)
            except self._nvml.NVMLError as error:
                problem = f"NVML answered '{error}'"
        is_unified = level.total is None
        if is_unified and (answer := self.driver.free_and_total(device)):
            level = level._replace(free=answer[0], total=answer[1])
        if processes is not None:
            level, problem = _share_out(level, {p.pid: p.usedGpuMemory for p in processes})
            if is_unified and level.driver is not None:  # the rest is the host's programs'
                rest = (level.others or 0) + level.driver
                level = level._replace(others=rest if level.total else None, driver=None)
        self.problems[device] = problem
        return level


def _share_out(level: Level, processes: dict[int, int | None]) -> tuple[Level, str]:
    """Splits the used bytes among this process, others and the driver, or says why it cannot."""
    if os.getpid() not in processes:
        return level, "NVML does not list this process, as happens in containers"
    if (ours := processes.pop(os.getpid())) is None:
        return level, "NVML gives no figures per process here"
    if ours < level.on_card + level.guests:
        return level, "the card holds less than the pools do, as happens with managed memory"
    rest = (level.total or 0) - (level.free or 0) - ours
    others = sum(used or 0 for used in processes.values())
    if level.driver is not None and rest - level.driver - others > _DRIVER_SLACK:
        others = rest - level.driver
    outside, others = ours - level.on_card - level.guests, min(others, max(rest, 0))
    return level._replace(outside=outside, others=others, driver=rest - others), ""


def short_name(name: str) -> str:
    return name.removeprefix("NVIDIA ").removeprefix("GeForce ")
