"""Why a plan goes no lower, and on which line."""

import enum
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...core.operands import WORD, Source
from ...core.stacks import Stack
from ..code.places import Locator, Place, is_magic, place_in, quoted
from ..graph import NEVER, Buffer, Graph, Node, Visit, outermost
from ..interpret.escape import may_free
from ..model.memory import UNEXPLAINED, Profile
from ..passes.site import Site

_LARGE = 8  # bytes are worth naming if the peak is at most so many times as much
_MOST_ARRAYS = 4  # that are named
_CODE = re.compile(r"`([^`]+)`")  # how a pass marks the code in its refusal


class Why(enum.Enum):
    """A kind of obstacle. A comment lists its `code`, and after a semicolon its `facts`."""

    # Of the code at the peak.
    OPAQUE_PEAK = enum.auto()  # the call that sets it
    OPAQUE = enum.auto()  # another call in its statement
    VARYING = enum.auto()  # an expression
    NO_REWRITE = enum.auto()  # an expression
    REFUSED = enum.auto()  # what a pass quoted; its words around that

    # Of the arrays at the peak.
    ALL_NEEDED = enum.auto()
    NEEDED = enum.auto()  # variables. `others` has their last uses, and then lines that are as high
    MENTIONED = enum.auto()  # variables
    CONTAINED = enum.auto()  # the expression that made an array which has no name
    MAY_BE_KEPT = enum.auto()  # a call, and a variable
    RESULT = enum.auto()  # a variable
    NOT_DELETED = enum.auto()  # a variable
    LARGE_RESULTS = enum.auto()  # variables; their bytes

    # Of the model and the search.
    UNSEEN = enum.auto()
    CUT_SHORT = enum.auto()
    UNFOLLOWED = enum.auto()  # an expression, if known; the bytes it left, and the cell's frame
    NOT_EDITABLE = enum.auto()
    CHANGED_FILE = enum.auto()  # ; its title
    WRITTEN = enum.auto()  # ; the title of a file that a cell makes
    UNFINISHED = enum.auto()
    TOO_MANY_STEPS = enum.auto()  # ; how many
    TOO_LONG = enum.auto()
    TOO_SLOW = enum.auto()
    FAILED = enum.auto()  # ; why a check failed
    FAILED_TO_FIT = enum.auto()  # ; the rewrite's peak, and why its check failed


class Obstacle(NamedTuple):
    """Something that keeps a peak from going lower."""

    why: Why
    code: tuple[str, ...] = ()
    facts: tuple[Any, ...] = ()
    place: Place | None = None
    others: tuple[Place, ...] = ()
    is_slow: bool = False  # a change could get past it, if the code may take longer


class Reason(NamedTuple):
    """An obstacle at a statement of the edited text, whose line the user may not have."""

    visit: Visit
    why: Why
    code: tuple[str, ...] = ()
    facts: tuple[Any, ...] = ()
    others: tuple[Visit, ...] = ()
    is_slow: bool = False


def located(reasons: Iterable[Reason], locate: Locator = place_in) -> list[Obstacle]:
    """Returns the reasons at the user's lines, and with the user's code in the place of ours."""
    found = []
    for visit, why, code, facts, others, is_slow in reasons:
        here, *places = (locate(each.text, each.line) for each in (visit, *others))
        edited, written = visit.text.text, visit.text.source.text
        ours = {c for c in code if (start := c.removesuffix("…")) in edited if start not in written}
        if not any(map(str.isidentifier, ours)):  # the user has never seen such a name
            code = tuple(here.code if each in ours else each for each in code)
            found.append(Obstacle(why, code, facts, here, tuple(places), is_slow))
    return found


def refused(visit: Visit, words: str, *, is_slow: bool = False) -> Reason:
    """Returns the reason that a pass gave in its own words."""
    parts = _CODE.split(words)
    return Reason(visit, Why.REFUSED, tuple(parts[1::2]), tuple(parts[::2]), is_slow=is_slow)


def refusals(profile: Profile, sites: Iterable[Site]) -> Iterator[Reason]:
    """Yields what the passes said of the user's code or the plan's, but not of dropped edits."""
    for site in sites:
        visit = site.node.visit
        if site.profile is profile or visit.text.of(visit.statement) in visit.text.source.text:
            for words, is_slow, is_our_fault in dict.fromkeys(site.refusals):
                reason = refused(visit, words, is_slow=is_slow)
                if is_slow or is_our_fault or (words and _is_telling(site, reason.code)):
                    yield reason


def _is_telling(site: Site, names: tuple[str, ...]) -> bool:
    """Whether what a pass said at a high point concerns a real share of the peak."""
    profile, node = site.profile, site.node
    if named := [
        buffer for buffer in profile.live_at(node) if profile.names.at(buffer, node.time) in names
    ]:
        return _bytes(named) * _LARGE >= profile.peak
    steps = profile.graph.nodes[node.visit.start : node.visit.end]
    sizes = (n.bulk + n.workspace for n in steps if n.allocated or n.workspace)
    piles = _bytes([x.buffer for x in node.outputs if x.buffer.born == node.time])
    return max([piles, *sizes]) * _LARGE >= profile.peak


def unfollowed(stack: Stack, left: int = 0) -> Obstacle:
    """Names the line that made bytes which the record has and the model lacks.

    If it ran in an earlier cell, it `left` so many of them.
    """
    inner = stack.owner
    outer = next((frame for frame in stack.frames[::-1] if frame.cell is not None), inner)
    if not (inner.user and inner.line):
        return Obstacle(Why.UNFOLLOWED, (), (left, None))
    caller = outer if (outer.file, outer.line) != (inner.file, inner.line) else None
    place = Place(Source(inner.file, ""), inner.line)
    return Obstacle(Why.UNFOLLOWED, (inner.expression or inner.source,), (left, caller), place)


def cut_short(graph: Graph, locate: Locator) -> Obstacle:
    """Names the last statement that was followed, in a graph that is not whole."""
    visit = next((visit for visit in reversed(graph.visits) if visit.values), graph.visits[0])
    return Obstacle(Why.CUT_SHORT, place=locate(visit.text, visit.line))


def at_the_peak(profile: Profile, met: list[Reason]) -> list[Reason]:
    """Returns what is in the way, the most telling first. `met` is what the passes said there."""
    node, peak = profile.summits[0], profile.peak
    if node.op == "opaque" and (node.workspace + node.allocated) * _LARGE >= peak:
        return [_at(node, Why.OPAQUE_PEAK)]
    live = [buffer for buffer in profile.live_at(node) if buffer.serial != UNEXPLAINED]
    large = [b for b in live if _bytes([b]) * _LARGE >= _bytes(live[:1])]
    readers = _readers(profile, node, large)
    others = _with_the_idle(profile, node, [b for b in large if not readers[b]], met)
    found = [*_mentioned(profile, node, readers), *_not_followed(profile, node)]
    has_temporaries = node.workspace * _LARGE >= peak or not all(b.holds for b in large)
    if has_temporaries and not (found or others):
        others = [_at(node, Why.NO_REWRITE)]
    found += [*_needed(profile, node, readers), *others]
    if not found and _bytes(live) * 2 >= peak:
        return [Reason(node.visit, Why.ALL_NEEDED)]
    return found


def _with_the_idle(
    profile: Profile, node: Node, idle: list[Buffer], met: list[Reason]
) -> list[Reason]:
    """Adds why the largest idle arrays stay. That comes first if they are half of the peak."""
    by_name = defaultdict(list)
    for buffer in idle:
        by_name[profile.names.at(buffer, node.time)].append(buffer)
    largest = sorted(by_name.values(), key=_bytes, reverse=True)[:_MOST_ARRAYS]
    staying = [_why_it_stays(profile, node, buffers[0]) for buffers in largest]
    return [*staying, *met] if _bytes(idle) * 2 >= profile.peak else [*met, *staying]


def _needed(profile: Profile, node: Node, readers: dict[Buffer, list[Node]]) -> Iterator[Reason]:
    """Names the variables that make up the peak, with their last uses, and other lines as high."""
    ends = {
        profile.names.at(b, node.time): steps[-1].visit for b, steps in readers.items() if steps
    }
    # The plan's own variables mean nothing to the user.
    words = set(WORD.findall(node.visit.text.source.text))
    names = [name for name in ends if name.rpartition(".")[2] in words]
    names, rivals = names[:_MOST_ARRAYS], _rivals(profile, node)[:2]
    if visits := (*map(ends.__getitem__, names), *rivals):
        yield Reason(node.visit, Why.NEEDED, tuple(names), others=visits)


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


def _mentioned(profile: Profile, node: Node, readers: dict[Buffer, list[Node]]) -> Iterator[Reason]:
    """Names the arrays that stay only because a magic or a cell that is not Python has them."""
    names: dict[Visit, list[str]] = {}
    for buffer, steps in readers.items():
        if steps and all(is_magic(step.tree) for step in steps):
            names.setdefault(steps[-1].visit, []).append(profile.names.at(buffer, node.time))
    for visit, own in names.items():
        yield Reason(visit, Why.MENTIONED, tuple(own))


def _not_followed(profile: Profile, node: Node) -> Iterator[Reason]:
    """Names the parts of the statement at the peak that no rewrite can see through."""
    for step in profile.graph.nodes[node.visit.start : node.visit.end]:
        if step.op == "opaque" and step.bulk * _LARGE >= profile.peak and step.access:
            yield _at(step, Why.OPAQUE)
        elif step.op == "load" and step.inputs[0].is_doubtful:
            yield _at(step, Why.VARYING)


def _why_it_stays(profile: Profile, node: Node, buffer: Buffer) -> Reason:
    """Returns why an array is live at the peak, though nothing that we follow uses it again."""
    nodes, name = profile.graph.nodes, profile.names.at(buffer, node.time)
    maker = nodes[buffer.born]
    if not name:
        return _at(maker, Why.CONTAINED)
    taker = nodes[buffer.escapes] if 0 <= buffer.escapes < len(nodes) else maker
    if taker.op == "opaque" and not may_free(buffer):
        return _at(taker, Why.MAY_BE_KEPT, name)
    return Reason(maker.visit, Why.RESULT if buffer.last >= NEVER else Why.NOT_DELETED, (name,))


def _at(node: Node, why: Why, *names: str) -> Reason:
    """Returns a reason that quotes a step's code."""
    return Reason(node.visit, why, (quoted(node.tree), *names))
