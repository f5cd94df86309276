"""Moves an idle array from the GPU to the host, and back for its next use.

Before:
    first = x.sum()
    y = cp.sort(z)[:5].copy()
    last = x.max()

After:
    first = x.sum()
    import cupyx
    x = x.get(out=cupyx.empty_like_pinned(x))  # on the host while it is idle
    y = cp.sort(z)[:5].copy()
    x = cp.asarray(x)
    last = x.max()

The way back needs pinned memory in any case. Waiting in it spares two copies by the host.
"""

import ast
import bisect
import itertools
from collections.abc import Iterator
from typing import Any

from ....core.operands import Library
from ....core.sizes import format_size
from ....sources.host import available_memory
from ...code.emit import code_of
from ...code.text import Lines
from ...graph import NEVER, Access, Array, Buffer, Graph, top_visits
from ...interpret import escape
from ...model.whole.joined import is_shown
from ...model.whole.lifetimes import Uses
from ...passes.change import Change
from ...passes.site import Site

KIND, _FEW, _CUPYX = "park", 4, Library("cupyx")
_BYTES_PER_SECOND = 1.5e9  # pinning the memory, and going there and back: the slowest on an H100


def seconds(size: int) -> float:
    return size / _BYTES_PER_SECOND


def moved(graph: Graph) -> int:
    return sum(n.outputs[0].nbytes for n in graph.nodes if n.op == "get" and n.outputs)


def changes(site: Site) -> Iterator[Change]:
    """For the largest few arrays; or else for the next few. A small one would leave no room."""
    live = [b for b in site.profile.live_at(site.node) if b.size >= site.aim.tile_bytes // 8]
    groups = (live[start : start + _FEW] for start in range(0, len(live), _FEW))
    yield from next(filter(None, (list(_changes_for(site, few)) for few in groups)), ())


def among_all(site: Site) -> Iterator[Change]:
    """Where blocks are stuck, a small array may be what pins them."""
    return itertools.islice(_changes_for(site, site.profile.live_at(site.node)), _FEW)


def _changes_for(site: Site, buffers: list[Buffer]) -> Iterator[Change]:
    graph, time = site.profile.graph, site.node.time
    visits = top_visits(graph)
    uses, here = Uses(visits[0].text), visits.index(list(site.node.visit.outwards())[-1])
    parked = moved(graph)
    if any(visit.after.get("cupyx", _CUPYX) != _CUPYX for visit in visits):
        return
    if graph.devices - {0}:  # an array comes back on whichever device is the current one
        return
    for buffer in buffers:
        holds = [hold for hold in buffer.holds if hold.start <= time <= hold.end]
        if buffer.library != "cupy" or len(holds) != 1 or buffer.held == NEVER:
            continue
        if holds[0].frame is not visits[0].frame or buffer.size < site.aim.tile_bytes // 8:
            continue
        name, positions = holds[0].name, uses.positions[holds[0].name]
        index = bisect.bisect_left(positions, here)
        if (
            name in uses.captured
            or uses.is_reflected
            or not 0 < index < len(positions)
            or positions[index] == here
        ):
            continue
        last, following = visits[positions[index - 1]], visits[positions[index]]
        # Nothing may follow the value that a cell displays, so then the next cell begins with it.
        is_late = is_shown(last.statement)
        place = visits[positions[index - 1] + is_late]
        x: Any = last.after.get(name)
        is_plain = type(x) is Array and x.buffer is buffer and x.is_contiguous
        is_apart = all(t.text.owns_its_lines(t.statement) for t in (place, following))
        # Pinned blocks are rounded up to a power of two, which can double them.
        has_room = 4 * (parked + buffer.size) < available_memory()
        if is_plain and is_apart and has_room and _is_alone(site, buffer, last.end):
            line, xp = following.text.first_line(following.statement), site.alias(last, "cupy")
            leaving = "import cupyx\n" * ("cupyx" not in last.after)
            leaving += f"{name} = {name}.get(out=cupyx.empty_like_pinned({name}))"
            leaving += "  # on the host while it is idle"
            own = code_of(place.text, [place.statement])
            yield Change(
                KIND,
                f"Keep `{name}` ({format_size(x.nbytes)}) on the host while it is idle, "
                f"which takes up to {seconds(x.nbytes):.2g} s.",
                [place],
                f"{leaving}\n{own}" if is_late else f"{own}\n{leaving}",
                extra=[Lines(line, line, f"{name} = {xp}.asarray({name})")],
                computes=False,
            )


def _is_alone(site: Site, buffer: Buffer, since: int) -> bool:
    """Whether no other name can have the array, and expect to see what is written to it."""
    writing = (node.writes for node in site.profile.graph.nodes[since:] if node.writes)
    unknown = (node for node in site.profile.graph.nodes if Access.WRITES in node.access)
    kept = (node for node in unknown if not isinstance(node.visit.statement, ast.Expr))
    may_have_views = any(x.buffer is buffer for node in kept for x in node.inputs)
    is_own = buffer.is_new and escape.may_free(buffer) and not may_have_views
    return (
        is_own
        and buffer.stream is None
        and not any(x.buffer is buffer or buffer in x.buffer.may_be for x in writing)
    )
