"""Findings about PyTorch."""

from collections import Counter
from collections.abc import Iterator

from ..core import events as ev
from ..core.sizes import MIB, format_size
from ..core.spans import Finding, Span, finding_at
from .holders import Held, Holdings, any_index


def starving(holdings: Holdings) -> Iterator[Finding]:
    """Neither library can use what the other has cached."""
    for space, torch in holdings.levels.items():
        if ev.is_torch(space) and (cupy := holdings.levels.get(ev.cuda_space(space))):
            for name, other, level, rival in (
                ("PyTorch", "CuPy", torch, cupy),
                ("CuPy", "PyTorch", cupy, torch),
            ):
                if (
                    cupy.free is not None
                    and rival.live + rival.cached
                    and level.cached > max(cupy.free, 256 * MIB)
                ):
                    message = (
                        f"{name} has {format_size(level.cached)} cached, which {other} cannot "
                        f"use, and only {format_size(cupy.free)} is free."
                    )
                    yield Finding("cache_starvation", level.cached, None, None, message, "free")


def graphs(holdings: Holdings, cell: int | None) -> Iterator[Finding]:
    rows = [row for row in holdings.rows if ev.is_torch(row.space)]
    paths = Counter(
        any_index(h.path)
        for row in rows
        if row.role == "graph"
        for h in row.holders
        if h.kind == "variable"
    )
    for path, count in paths.most_common(1):
        if count >= 3 and "[…]" in path:
            size = sum(row.size for row in rows if not row.holders or row.role == "graph")
            message = (
                f"`{path}` keeps {count:,} tensors that still have their autograd graph, "
                "which holds up to "
                f"{format_size(size)}. Keep `.item()` or `.detach()` of each instead."
            )
            yield Finding("held_by_graph", size, cell, None, message)


def _role(row: Held) -> str:
    paths = [holder.path for holder in row.holders]
    if row.role == "parameter":
        return "parameters"
    if any(path.endswith(".grad") for path in paths):
        return "gradients"
    return (
        "optimizer state" if any(".state[" in path for path in paths) else "other" if paths else ""
    )


def activations(holdings: Holdings, span: Span) -> Iterator[Finding]:
    for space, tally in span.tallies.items():
        sizes: Counter[str] = Counter()
        for row in holdings.rows if ev.is_torch(space) else ():
            sizes[_role(row)] += row.size * (row.space == space)
        high = tally.start + tally.peak
        passing = high - max(sizes.total(), tally.start)
        if sizes["parameters"] and passing >= max(64 * MIB, high // 2) and tally.count:
            parts = ", ".join(
                f"{word} {format_size(sizes[word])}"
                for word in ("parameters", "gradients", "optimizer state")
            )
            cure = "Try `torch.utils.checkpoint`, `torch.autocast` or a smaller batch."
            if not (sizes["gradients"] or sizes["optimizer state"]):
                cure = "No gradient was kept: if none is needed, run it under `torch.no_grad()`."
            frame = holdings.record.stacks[tally.at_peak.most_common(1)[0][0]].owner
            message = (
                f"Activations and other passing tensors take {format_size(passing)} of PyTorch's "
                f"{format_size(high)}; {parts}. {cure}"
            )
            yield finding_at("activations", passing, frame, message)
