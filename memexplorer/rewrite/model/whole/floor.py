"""What a notebook's peak is made of, and the least that has to exist at once."""

from ...code.liveness import writes
from ...graph import NEVER, Graph, top_visits
from ..members import BufferNames
from ..memory import UNEXPLAINED, Profile
from ..notebook import data_names
from .recorded import cell_times

Parts = list[tuple[str, int]]  # names with their bytes, the largest first


def total(parts: Parts) -> int:
    return sum(size for _, size in parts)


def holders(graph: Graph, time: int) -> Parts:
    """Returns the bytes that are live at a time, by what holds them."""
    sizes, names = dict[str, int](), BufferNames(graph)
    for buffer in (b for b in graph.buffers if b.size and b.born <= time <= b.last):
        is_passing = buffer.last < len(graph.nodes) and buffer.serial != UNEXPLAINED
        unnamed = "temporaries" if is_passing else "other arrays"
        name = f"`{own}`" if (own := names.at(buffer, time)) else unnamed
        sizes[name] = sizes.get(name, 0) + buffer.size * buffer.copies
    node = graph.nodes[time]
    sizes["FFT plans"] = sum(n.plan for n in graph.nodes[: time + 1] if n.plan_end >= time)
    sizes["a library's workspace"] = node.workspace - node.plan
    return sorted(((name, size) for name, size in sizes.items() if size), key=lambda p: -p[1])


def of(graph: Graph) -> Parts:
    """Returns the most that has to exist at once: data that is still to be read, and the results.

    An array that stays only because no plan can delete it is neither. This alters the graph.
    """
    _keep_only_what_is_needed(graph)
    for node in graph.nodes:
        node.workspace = node.plan = 0
    levels = Profile(graph).levels
    return holders(graph, levels.index(max(levels))) if levels else []


def _keep_only_what_is_needed(graph: Graph) -> None:
    visits, data = top_visits(graph), data_names(graph)
    start = cell_times(graph)[-1].start
    results = set().union(*(writes(visit.statement) for visit in visits if visit.start >= start))
    last_uses = {x.buffer: node.time for node in graph.nodes for x in node.inputs}
    needed = []
    for buffer in graph.buffers:
        holds = [hold for hold in buffer.holds if hold.frame is visits[0].frame]
        if any(hold.name in results and hold.end >= NEVER for hold in holds):
            needed.append(buffer)
        elif any(hold.name in data for hold in holds):
            buffer.last = min(buffer.last, last_uses.get(buffer, buffer.born))
            needed.append(buffer)
        holds.sort(key=lambda hold: hold.name not in results and hold.name not in data)
        buffer.holds = [hold._replace(start=buffer.born) for hold in holds]
    graph.buffers = needed
