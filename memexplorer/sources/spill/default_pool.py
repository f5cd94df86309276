"""What `cupy.get_default_memory_pool()` gives while spilling is on."""

from typing import Any

from .allocator import Spill


class DefaultPool:
    """CuPy's default pool, whose counters and release take in the blocks that can be spilled."""

    def __init__(self, pool: Any, spill: Spill) -> None:
        self.pool, self._spill = pool, spill

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pool, name)

    def _parts(self) -> list[Any]:
        share = self._spill.shares.get(self._spill.cupy.cuda.runtime.getDevice())
        is_in_use = self._spill.__self__ is self.pool
        return [self.pool, share, share.smaller] if share and is_in_use else [self.pool]

    def used_bytes(self) -> int:
        return sum(part.used_bytes() for part in self._parts())

    def total_bytes(self) -> int:
        return sum(part.total_bytes() for part in self._parts())

    def free_bytes(self) -> int:
        return self.total_bytes() - self.used_bytes()

    def free_all_blocks(self, stream: Any = None) -> None:
        """Programs call it in loops, so the host's spare pages stay until they are idle."""
        self.pool.free_all_blocks(stream)
        if stream is None:
            self._spill.tidy(is_asked=True, keeps_stock=True)
