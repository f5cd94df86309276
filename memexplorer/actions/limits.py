"""Caps the pool in use, or NumPy's arrays where there is no GPU."""

import contextlib
import importlib
import numbers
from collections.abc import Iterator
from typing import Any

from ..core import events as ev
from ..core.recorder import hot
from ..core.sizes import format_size, parse_size
from ..sources import pytorch
from ..sources.host import physical_memory
from ..sources.session import Session

Size = str | float | None


class Target:
    """The space that limits and budgets apply to, with the pool now in use there."""

    def __init__(self, session: Session, device: int | None = None) -> None:
        self.session, self.space = session, ev.HOST
        self.is_passing = False  # the limit is to be put back afterwards
        self._pool: Any = None
        self._device: Any = contextlib.nullcontext()
        if session.record.tracks_gpu and session.has_cupy:
            importlib.import_module("cupy")
        if session.record.tracks_gpu and session.cupy:
            cuda = session.cupy.cupy.cuda
            count = cuda.runtime.getDeviceCount()
            if device is not None and not (
                isinstance(device, numbers.Integral) and 0 <= device < count
            ):
                raise ValueError(f"there is no device {device!r}; the devices are 0 to {count - 1}")
            self._device, self._pool = cuda.Device(device), session.cupy.pool_in_use()
            self.space = ev.CUDA + self._device.id
        elif torch := pytorch.running():
            self.space = ev.CUDA + (torch.cuda.current_device() if device is None else device)
        elif device:
            raise ValueError(
                f"there is no device {device!r}; without a GPU, limits apply to the host"
            )
        elif not session.record.tracks_host:
            raise ValueError("there is no GPU, and host tracking is off")

    def capacity(self) -> int:
        if self.space == ev.HOST:
            return physical_memory()
        return self._free_and_total()[1]

    def free(self) -> int:
        return self._free_and_total()[0]

    def _free_and_total(self) -> tuple[int, int]:
        if self.session.cupy:
            free, total = self._device.mem_info
        else:
            free, total = pytorch.running().cuda.mem_get_info(ev.device_of(self.space))
        return int(free), int(total)

    def covers_torch(self) -> bool:
        if self.space == ev.HOST or not pytorch.counting():
            return False
        return not self.is_passing or pytorch.tells_its_limit() or bool(self._ours())

    def _ours(self) -> int | None:
        return pytorch.limit(ev.device_of(self.space))

    def torch_limit(self) -> int | None:
        if self.covers_torch():
            return pytorch.limit(ev.device_of(self.space))
        return None

    def put_torch(self, limit: int | None) -> None:
        if self.covers_torch():
            pytorch.set_limit(ev.device_of(self.space), limit)

    def synchronize(self) -> None:
        if self.space != ev.HOST and self.session.cupy:
            self._device.synchronize()
        elif self.space != ev.HOST:
            pytorch.running().cuda.synchronize(ev.device_of(self.space))

    def size(self, text: str | float) -> int:
        return parse_size(text, self.capacity)

    def get(self) -> int | None:
        if self.space == ev.HOST:
            return self.session.host_limit
        if not self._pool:
            return self.torch_limit()
        with self._device:
            limit = self._pool.get_limit()
        return int(limit) if 0 < limit < 1 << 63 else None

    def put(self, limit: int | None) -> None:
        if self.space == ev.HOST:
            self.session.host_limit = limit
            hot.limit_host(limit or 0)
        elif self._pool:
            with self._device:
                self._pool.set_limit(limit or 0)

    def set(self, size: Size) -> list[str]:
        """Set or clear the limit, and return what the user should be warned of."""
        if size is None or str(size).strip().lower() in ("off", "none"):
            self.put(None)
            self.put_torch(None)
            return []
        if not (limit := self.size(size)):
            raise ValueError("a limit of 0 would allow nothing; to lift the limit, use off or None")
        self.put(limit)
        self.put_torch(limit)
        with self.session.books() as record:
            live, cupy, warnings = record.live[self.space], self.session.cupy, []
        if limit < 1024:
            warnings.append(f"A number without a unit is bytes. Did you mean {limit}GiB?")
        elif limit < live:
            warnings.append(
                f"The limit of {format_size(limit)} is under the {format_size(live)} already live."
            )
        if self.space != ev.HOST and pytorch.running() and not self.covers_torch():
            warnings.append(
                "PyTorch is left out of this limit: its own could not be put back afterwards."
                if pytorch.counting()
                else "PyTorch is left out of this limit, since it does not use its own allocator."
            )
        if cupy and self.space != ev.HOST:
            if not self._pool:
                warnings.append(
                    f"The allocator in use, {cupy.describe_allocator()}, ignores limits."
                )
            if tuple(map(int, cupy.cupy.__version__.split(".")[:2])) < (14, 1):
                warnings.append(
                    "Before CuPy 14.1, a sort that hits the limit can return wrong values."
                )
        return warnings


@contextlib.contextmanager
def during(session: Session, size: Size) -> Iterator[list[str]]:
    """Set a limit for a while, and give any warnings.

    Blocks in two threads can end in any order. One that ends first leaves the later one's limit
    in force, and hands on what is to be restored.
    """
    target = Target(session)
    target.is_passing = True
    pending = session.earlier_limits.setdefault((target.space, id(target._pool)), [])
    pending.append(earlier := [target.get(), target.torch_limit()])
    try:
        yield target.set(size)
    finally:
        place = [entry is earlier for entry in pending].index(True)
        del pending[place]
        if pending[place:]:
            pending[place][:] = earlier
        else:
            target.put(earlier[0])
            target.put_torch(earlier[1])
