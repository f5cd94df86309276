"""Why a plan goes no lower, and on which line."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...core.stacks import Stack
from ..code.places import Locator, Place, is_magic, line_of, place_in, quoted
from ..graph import NEVER, Buffer, Graph, Node, Visit, outermost
from ..interpret.escape import may_free
from ..model.memory import UNEXPLAINED, Profile
from ..passes.site import Site

_LARGE = 8  # bytes are worth naming if the peak is at most so many times as much
_MOST_ARRAYS = 4  # that are named
_CODE = re.compile(r"`([^`]+?)…?`")


class Obstacle(NamedTuple):
    """Something that keeps a peak from going lower, as the user is told of it."""

    words: str
    place: str = ""
    is_slow: bool = False  # a change could get past it, if the code may take longer

    def __str__(self) -> str:
        return f"on {self.place}, {self.words}" if self.place else self.words


class Reason(NamedTuple):
    """An obstacle at a statement of the edited text, whose line the user may not have."""

    visit: Visit
    words: str
    others: tuple[Visit, ...] = ()  # whose lines take the place of each `{}`
    is_slow: bool = False


def located(reasons: Iterable[Reason], locate: Locator = place_in) -> list[Obstacle]:
    """Returns each different reason once, at the user's line for the first place that it has."""
    found: dict[str, Obstacle] = {}
    for visit, words, others, is_slow in reasons:
        here, *places = (locate(each.text, each.line) for each in (visit, *others))
        if places:
            words = words.format(*(_seen_from(here, place) for place in places))
        edited, written = visit.text.text, visit.text.source.text
        ours = [m for m in _CODE.finditer(words) if m[1] in edited and m[1] not in written]
        if not any(m[1].isidentifier() for m in ours):  # the user has never seen such a name
            for match in ours:
                words = words.replace(match[0], f"`{here.code}`")
            found.setdefault(words, Obstacle(words, str(here), is_slow))
    return list(found.values())


def _seen_from(here: Place, place: Place) -> str:
    if place.source != here.source:
        return str(place)
    return "this line" if place == here else f"line {place.line}"


def refusals(profile: Profile, sites: Iterable[Site]) -> Iterator[Reason]:
    """Yields what the passes said of the user's code or the plan's, but not of dropped edits."""
    for site in sites:
        visit = site.node.visit
        if site.profile is profile or visit.text.of(visit.statement) in visit.text.source.text:
            for words, is_slow, is_our_fault in dict.fromkeys(site.refusals):
                if is_slow or is_our_fault or _is_telling(site.profile, site.node, words):
                    yield Reason(visit, words, is_slow=is_slow)


def _is_telling(profile: Profile, node: Node, words: str) -> bool:
    """Whether what a pass said at a high point concerns a real share of the peak."""
    live, names = profile.live_at(node), _CODE.findall(words)
    if named := [buffer for buffer in live if _name_of(buffer, node) in names]:
        return _bytes(named) * _LARGE >= profile.peak
    steps = profile.graph.nodes[node.visit.start : node.visit.end]
    sizes = (n.bulk + n.workspace for n in steps if n.allocated or n.workspace)
    piles = _bytes([x.buffer for x in node.outputs if x.buffer.born == node.time])
    return bool(words) and max([piles, *sizes]) * _LARGE >= profile.peak


def unfollowed(stack: Stack, does: str = "sets the peak") -> Obstacle:
    """Names the line that made bytes which the record has and the model lacks."""
    inner = stack.owner
    outer = next((frame for frame in stack.frames[::-1] if frame.cell is not None), inner)
    if not (inner.user and inner.line):
        return Obstacle(f"code that could not be followed {does}, and its line was not recorded")
    words = f"`{inner.expression or inner.source}` {does}, and could not be followed"
    if (outer.file, outer.line) != (inner.file, inner.line):
        words += f" from `{outer.expression or outer.source}` ({outer.where()})"
    return Obstacle(words, line_of(inner.file, inner.line))


def cut_short(graph: Graph, locate: Locator) -> Obstacle:
    """Names the last statement that was followed, in a graph that is not whole."""
    visit = next((visit for visit in reversed(graph.visits) if visit.values), graph.visits[0])
    place = locate(visit.text, visit.line)
    return Obstacle("the code has become too long to follow any further", str(place))


def at_the_peak(profile: Profile, met: list[Reason]) -> list[Reason]:
    """Returns what is in the way, the most telling first. `met` is what the passes said there."""
    node, peak = profile.summits[0], profile.peak
    if node.op == "opaque" and (node.workspace + node.allocated) * _LARGE >= peak:
        return [Reason(node.visit, f"`{quoted(node.tree)}` sets the peak, and is not understood")]
    live = [buffer for buffer in profile.live_at(node) if buffer.serial != UNEXPLAINED]
    large = [b for b in live if _bytes([b]) * _LARGE >= _bytes(live[:1])]
    readers = _readers(profile, node, large)
    others = _with_the_idle(profile, node, [b for b in large if not readers[b]], met)
    found = [*_mentioned(node, readers), *_not_followed(profile, node)]
    has_temporaries = node.workspace * _LARGE >= peak or not all(b.holds for b in large)
    if has_temporaries and not (found or others):
        others = [Reason(node.visit, f"no safe rewrite is known for `{quoted(node.tree)}`")]
    found += [*_needed(profile, node, readers), *others]
    if not found and _bytes(live) * 2 >= peak:
        return [Reason(node.visit, "its arrays are all needed at once")]
    return found


def _with_the_idle(
    profile: Profile, node: Node, idle: list[Buffer], met: list[Reason]
) -> list[Reason]:
    """Adds why the largest idle arrays stay. That comes first if they are half of the peak."""
    by_name = defaultdict(list)
    for buffer in idle:
        by_name[_name_of(buffer, node)].append(buffer)
    largest = sorted(by_name.values(), key=_bytes, reverse=True)[:_MOST_ARRAYS]
    staying = [_why_it_stays(profile, node, buffers[0]) for buffers in largest]
    return [*staying, *met] if _bytes(idle) * 2 >= profile.peak else [*met, *staying]


def _needed(profile: Profile, node: Node, readers: dict[Buffer, list[Node]]) -> Iterator[Reason]:
    """Names the variables that make up the peak, with their last uses, and other lines as high."""
    ends = {_name_of(b, node): steps[-1].visit for b, steps in readers.items() if steps}
    # The plan's own variables mean nothing to the user.
    names = [n for n in ends if n and re.search(rf"\b{n}\b", node.visit.text.source.text)]
    names, rivals, clauses = names[:_MOST_ARRAYS], _rivals(profile, node)[:2], []
    if names:
        held = ", ".join(f"`{name}` until {{}}" for name in names)
        clauses.append("holds " + " and ".join(held.rsplit(", ", 1)))
    if rivals:
        clauses.append("is as high on " + " and ".join("{}" for _ in rivals))
    if clauses:
        visits = (*map(ends.__getitem__, names), *rivals)
        yield Reason(node.visit, f"the peak {', and '.join(clauses)}", visits)


def _rivals(profile: Profile, node: Node) -> list[Visit]:
    """Returns the other top-level statements that reach about as high, with arrays of their own."""
    here, tops = set(profile.live_at(node)), []
    for other in profile.summits:
        if profile.levels[other.time] >= 0.98 * profile.peak:
            own = other.workspace + _bytes([*set(profile.live_at(other)) - here])
            if own * _LARGE >= profile.peak:
                tops.append(outermost(other.visit))
    return [visit for visit in dict.fromkeys(tops) if visit not in node.visit.outwards()]


def _bytes(buffers: list[Buffer]) -> int:
    return sum(buffer.size * buffer.copies for buffer in buffers)


def _readers(profile: Profile, node: Node, buffers: list[Buffer]) -> dict[Buffer, list[Node]]:
    """Returns the steps that use each buffer from a node on.

    For a buffer that is freed before the end, those earlier in the node's statement count too.
    """
    found: dict[Buffer, list[Node]] = {buffer: [] for buffer in buffers}
    for later in (n for n in profile.graph.nodes[node.visit.start :] if n.op != "load"):
        for x in (*later.inputs, *later.outputs):
            if x.buffer in found and (later.time >= node.time or x.buffer.last < NEVER):
                found[x.buffer].append(later)
    return found


def _name_of(buffer: Buffer, node: Node) -> str:
    names = (hold.name for hold in buffer.holds if hold.start <= node.time <= hold.end)
    return next(names, "")


def _mentioned(node: Node, readers: dict[Buffer, list[Node]]) -> Iterator[Reason]:
    """Names the arrays that stay only because a magic or a cell that is not Python has them."""
    names: dict[Visit, list[str]] = {}
    for buffer, steps in readers.items():
        if steps and all(is_magic(step.tree) for step in steps):
            names.setdefault(steps[-1].visit, []).append(f"`{_name_of(buffer, node)}`")
    for visit, own in names.items():
        listed = " and ".join(own)
        yield Reason(visit, f"code that is not Python mentions {listed}, which must stay")


def _not_followed(profile: Profile, node: Node) -> Iterator[Reason]:
    """Names the parts of the statement at the peak that no rewrite can see through."""
    for step in profile.graph.nodes[node.visit.start : node.visit.end]:
        if step.op == "opaque" and step.bulk * _LARGE >= profile.peak and step.access:
            yield Reason(step.visit, f"`{quoted(step.tree)}` is not understood")
        elif step.op == "load" and step.inputs[0].is_doubtful:
            yield Reason(step.visit, f"`{quoted(step.tree)}` is not always the same kind of array")


def _why_it_stays(profile: Profile, node: Node, buffer: Buffer) -> Reason:
    """Says why an array is live at the peak, though nothing that we follow uses it again."""
    nodes, name = profile.graph.nodes, _name_of(buffer, node)
    maker = nodes[buffer.born]
    subject = f"`{name}`" if name else f"the result of `{quoted(maker.tree)}`"
    if not name:
        return Reason(maker.visit, f"an object, a container or an output keeps {subject}")
    taker = nodes[buffer.escapes] if 0 <= buffer.escapes < len(nodes) else maker
    if taker.op == "opaque" and not may_free(buffer):
        return Reason(taker.visit, f"`{quoted(taker.tree)}` may keep {subject}")
    if buffer.last >= NEVER:
        return Reason(maker.visit, f"{subject} stays, as a result or for code that may read it")
    return Reason(maker.visit, f"{subject} is made, and no step deletes it after its last use")
