"""Findings about PyTorch."""

from collections import Counter
from collections.abc import Iterator

from ..core import spaces as sp
from ..core.sizes import MIB, format_size
from ..core.spans import FindingData, Span, finding_at
from ..sources.source import GRAPH
from .holders import Held, Holdings, any_index, bytes_of


def graphs(holdings: Holdings, cell: int | None) -> Iterator[FindingData]:
    """Yields a finding for each container of tensors that still have their autograd graphs."""
    paths = Counter(
        any_index(h.path)
        for row in holdings.rows
        if row.role == "graph"
        for h in row.holders
        if h.kind == "variable" and not h.is_in_graph
    )
    for path, count in paths.items():
        if count >= 3 and "[…]" in path:
            rows = (row for row in holdings.rows if row.holders)
            held = (
                row for row in rows if all(any_index(h.path) == path + GRAPH for h in row.holders)
            )
            if (size := bytes_of(held)) >= MIB:
                message = (
                    f"`{path}` keeps {count:,} tensors that still have their autograd graph, which "
                    f"holds {format_size(size)}. Keep `.item()` or `.detach()` of each instead."
                )
                holder = path.removesuffix("[…]") if path.endswith("[…]") else ""
                yield FindingData("held_by_graph", size, cell, None, message, holder=holder)


def _role(row: Held) -> str:
    paths = [holder.path for holder in row.holders if not holder.is_in_graph]
    if row.role == "parameter":
        return "parameters"
    if any(path.endswith(".grad") for path in paths):
        return "gradients"
    if any(".state[" in path for path in paths):
        return "optimizer state"
    return "other" if paths else ""


def activations(holdings: Holdings, span: Span) -> Iterator[FindingData]:
    """Yields a finding if activations and temporaries are half of PyTorch's peak or more."""
    for space, tally in span.tallies.items():
        if sp.has_blocks(space) or not tally.is_peak_known:
            continue
        sizes: Counter[str] = Counter()
        for row in holdings.rows:
            if row.space == space:
                sizes[_role(row)] += row.size
        high = tally.start + tally.peak
        temporary = high - max(sizes.total(), tally.start)
        if sizes["parameters"] and temporary >= max(64 * MIB, high // 2):
            parts = ", ".join(
                f"{word} {format_size(sizes[word])}"
                for word in ("parameters", "gradients", "optimizer state")
            )
            cure = "Try `torch.utils.checkpoint`, `torch.autocast` or a smaller batch."
            if not (sizes["gradients"] or sizes["optimizer state"]):
                cure = "No gradient was kept: if none is needed, run it under `torch.no_grad()`."
            frame = holdings.record.stacks[tally.at_peak.most_common(1)[0][0]].owner
            message = (
                f"Activations and other temporaries take {format_size(temporary)} of PyTorch's "
                f"{format_size(high)}; {parts}. {cure}"
            )
            yield finding_at("activations", temporary, frame, message)
