"""JAX, which has counters and a list of live arrays, but no hook: its figures are sampled."""

import re
import sys
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

from ...core import spaces as sp
from ...core.observations import Failure
from ...core.record import Record
from ...core.sizes import GIB, format_size, parse_size
from ...core.spans import FindingData, Span
from ...core.totals import Level
from ..source import Block, FailedRequest, Look, MemorySource
from ..watching import Lifetime, Watch

_FAILED = re.compile(r"RESOURCE_EXHAUSTED.*?allocat\w+ ([\d.]+ ?(?:[KMGT]iB|B\b|bytes))", re.S)
_OTHER = "(JAX's other arrays, and rounding)"
_AS_NEEDED = 'os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"'


def gpu_client() -> Any:
    """Returns JAX's CUDA client, if it has started. Asking JAX for its devices would start CUDA."""
    return getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {}).get("cuda")


def _has_company(space: int, levels: dict[int, Level]) -> bool:
    card = sp.card_of(space)
    others = (x for s, x in levels.items() if s != space and sp.card_of(s) == card)
    return space in levels and any(level.live + level.cached for level in others)


class JaxSource(MemorySource):
    """Reads JAX's counters and live arrays."""

    seen = "its counters, sampled; and the lines of its live arrays"
    can_release = False

    def _devices(self) -> dict[int, Any]:
        devices = client.local_devices() if (client := gpu_client()) else ()
        return {self.space(d.local_hardware_id): d for d in devices[: sp.MOST_DEVICES]}

    def _stats(self, space: int) -> dict[str, int]:
        """Returns JAX's counters. Its `platform` allocator keeps none."""
        return dict(device.memory_stats() or {}) if (device := self._devices().get(space)) else {}

    def lifetime(self, space: int) -> Lifetime:
        stats = self._stats(space)
        return Lifetime(stats.get("peak_bytes_in_use", 0), stats.get("num_allocs"))

    def counters(self, devices: list[int]) -> dict[int, Level]:
        found = {}
        for space in self._devices():
            if (stats := self._stats(space)).get("peak_bytes_in_use"):
                live = stats["bytes_in_use"]
                found[space] = Level(live, max(stats.get("pool_bytes", 0) - live, 0))
        return found

    def first_uses(self) -> int:
        """Counts the compiled functions, each of which takes memory outside the pool."""
        return 1 + (1 + len(client.live_executables()) if (client := gpu_client()) else 0)

    def problems(self, span: Span | None) -> list[str]:
        note = "JAX's memory counts as outside the pool, since its allocator keeps no counters."
        return [] if all(map(self._stats, self._devices())) else [note]

    def watch(self, span: Span, *, with_lines: bool) -> Watch:
        return _Sampled(self.desk.record, span, self, with_lines=with_lines)

    def live(self) -> dict[tuple[int, int], tuple[Look, Any]]:
        """An array for each block, by its address and size."""
        arrays = client.live_arrays() if (client := gpu_client()) else ()
        return {(x.address, x.nbytes): (x, array) for array in arrays for x in self.look(array)}

    def blocks(self, but: Container[tuple[int, int]] = ()) -> Iterator[Block]:
        self.desk.record.stacks.forget_lines()
        for look, array in (found for key, found in self.live().items() if key not in but):
            frames = array.traceback.frames if array.traceback else ()
            calls = tuple((f.file_name, f.line_num, f.function_name) for f in frames)
            stack = self.desk.record.stacks.from_lines(calls)
            yield Block(look.space, look.address, look.nbytes, stack)

    def guess(self, size: int, *, is_block: bool) -> str:
        """Blames rounding: JAX gives a whole free block to an array that fills over half of it."""
        return "" if is_block else "rounding, or buffers of JAX's own"

    def left_out(self, *, is_passing: bool) -> str:
        return "it takes a limit only as it starts, from `XLA_CLIENT_MEM_FRACTION`"

    def failed_request(self, error: BaseException) -> FailedRequest | None:
        text = error.args[0] if error.args and type(error.args[0]) is str else ""
        if not ((match := _FAILED.search(text)) and (spaces := list(self._devices()))):
            return None
        fullest = max(spaces, key=lambda space: self._stats(space).get("bytes_in_use", 0))
        return FailedRequest(fullest, parse_size(match[1].replace("bytes", "B")))

    def explain(self, failure: Failure) -> Failure:
        stats = self._stats(failure.space)
        limit = stats.get("bytes_limit")
        if not limit or stats["bytes_in_use"] + failure.size <= limit:
            return failure
        hint = "The limit is JAX's share of the card, which `XLA_CLIENT_MEM_FRACTION` sets."
        level = failure.level._replace(limit=limit)
        return failure._replace(level=level, pool_bytes=stats["bytes_in_use"], hint=hint)

    def findings(self, levels: dict[int, Level], span: Span | None) -> Iterator[FindingData]:
        """Reports JAX's unused reservation, where another library wants the card too."""
        for space in self._devices().keys() & levels.keys():
            level, card = levels[space], levels[sp.card_of(space)]
            unused = level.live + level.cached - (self.lifetime(space).highest or 0)
            has_failed = bool(span and span.failures and span.failures[-1].space != space)
            is_new = _has_company(space, levels) and not (span and _has_company(space, span.before))
            if (is_new or has_failed) and unused >= max(GIB, (card.total or 0) // 4):
                message = (
                    f"JAX reserved {format_size(level.live + level.cached)} when it started, and "
                    f"has never used {format_size(unused)} of that. No other library can. Restart "
                    f"the kernel, and run `{_AS_NEEDED}` before JAX's first use."
                )
                yield FindingData(
                    "jax_reservation", unused, span.cell if span else None, None, message
                )

    def array_types(self) -> tuple[type, ...]:
        kind = getattr(sys.modules.get("jax._src.array"), "ArrayImpl", None)
        return (kind,) if kind and gpu_client() else ()

    def look(self, array: Any) -> list[Look]:
        spaces = {device.id: space for space, device in self._devices().items()}
        platform, found = gpu_client().platform, []
        if array.is_deleted():
            return []
        for part in array._arrays or ():
            (device,) = part.sharding.device_set
            if device.platform == platform and (space := spaces.get(device.id)):
                try:
                    address, size = part.unsafe_buffer_pointer(), part.on_device_size_in_bytes()
                except RuntimeError:  # the work that was to make it has failed
                    continue
                found.append(Look(address, tuple(array.shape), str(array.dtype), size, space))
        return found


class _Sampled(Watch):
    """Watches JAX. Kept bytes are exact. A peak is sampled, unless it is JAX's highest yet."""

    def __init__(self, record: Record, span: Span, source: JaxSource, *, with_lines: bool) -> None:
        super().__init__(record, span, source.library, source.lifetime)
        self._source = source
        self._older = set(source.live()) if with_lines else None

    def read(self) -> None:
        span = self.span
        new = [] if self._older is None else list(self._source.blocks(self._older))
        for space, start, net in self.changes():
            notes = self.from_counters(space, start, net)
            if (tally := span.tallies.get(space)) is None:
                continue
            is_exact, other = tally.is_peak_known, self.record.stacks.cause(_OTHER)
            if not (tally.peak or net):  # no sample saw anything of its work
                span.notes += notes
                continue
            tally.is_peak_known = True  # a sampled figure stands, with its label
            made = Counter[int]()
            for block in (block for block in new if block.space == space):
                made[block.stack] += block.size
                tally.count[block.stack] += 1
            tally.allocated = made
            tally.net = Counter({**made, other: net - made.total()})
            tally.kept = tally.net.copy()
            fitting = made if made.total() <= tally.peak else Counter()
            tally.at_peak = +Counter({**fitting, other: tally.peak - fitting.total()})
            tally.peak_stack = max(tally.at_peak, key=tally.at_peak.__getitem__, default=other)
            how = "its own counter's" if is_exact else "sampled, and may have been higher"
            if not is_exact or tally.peak > made.total():
                span.notes.append(f"JAX has lines only for what is kept. Its peak is {how}.")
