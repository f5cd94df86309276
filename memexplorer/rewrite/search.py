"""Tries the passes at the peak, again and again, until the floor or the budget is reached."""

import ast
import difflib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from ..core.operands import Entry, Source
from ..core.stacks import split_lines
from .build.evidence import Evidence
from .build.statements import build
from .emit import BlockedError, Change, code_of, piece
from .graph import Node
from .memory import Profile
from .notebook import Notebook, problems
from .passes import algebra, fuse, inline, masks, release, reuse, tile
from .passes.site import Aim, Site

Pass = Callable[[Site], Iterator[Change]]
PASSES: dict[str, Pass] = {
    "algebra": algebra.changes,
    "masks": masks.changes,
    "fuse": fuse.changes,
    "release": release.changes,
    "reuse": reuse.changes,
    "inline": inline.changes,
    "tile": tile.changes,
}
# Small edits first, with a loop only where they end; or a loop first, which may be all it takes.
_ORDERS = ([PASSES.keys() - {"tile"}, {"tile"}], [{"tile"}, PASSES.keys() - {"tile"}])
TIME = "It takes longer."
MOST_WORK = 150_000  # nodes, over all the graphs of one search
_MOST_PLACES = 6
_MOST_STEPS, _MOST_TRIED, _LOOKING_AHEAD, _LEAST = 24, 14, 3, 1 << 13
_SLOWEST = 1.18  # by the model, to leave room for its errors


class OutOfWorkError(Exception):
    """A search has used up what it was allowed."""


@dataclass(frozen=True)
class Options:
    budget: int | None = None
    kinds: frozenset[str] = frozenset(PASSES)
    prices: frozenset[str] = frozenset()  # those that the user accepts
    only: Source | None = None  # the one text that may be edited
    banned: frozenset[tuple[str, str]] = (
        frozenset()
    )  # a kind of change, and the code that it replaces
    caution: tuple[tuple[str, int], ...] = ()  # the fewest rows for a tile, where fewer proved slow
    is_thorough: bool = False  # it also lowers the high points that are not the peak


@dataclass(eq=False)
class State:
    """The texts after some changes."""

    profile: Profile
    edits: dict[Source, str] = field(default_factory=dict)
    previous: "State | None" = None
    change: Change | None = None
    place: str = ""  # the statement at the high point that the change was made for

    @property
    def peak(self) -> int:
        return self.profile.peak

    @property
    def path(self) -> list["State"]:
        """The state after each change."""
        return [*self.previous.path, self] if self.previous else []

    @property
    def changes(self) -> list[Change]:
        return [state.change for state in self.path if state.change]

    @functools.cached_property
    def size(self) -> int:
        """The number of lines that differ."""
        pairs = ((split_lines(old.text), new.split("\n")) for old, new in self.edits.items())
        blocks = (op for pair in pairs for op in difflib.SequenceMatcher(None, *pair).get_opcodes())
        return sum(max(b - a, d - c) for tag, a, b, c, d in blocks if tag != "equal")


class Search:
    def __init__(
        self,
        entry: Entry,
        evidence: Evidence,
        notebook: Notebook,
        start: Profile,
        options: Options,
        most_work: int = MOST_WORK,
    ) -> None:
        self._entry, self._evidence, self._notebook = entry, evidence, notebook
        self.options, self.start, self._work = options, State(start), most_work
        self._profiles: dict[object, Profile | None] = {}
        self._problems = problems(start.graph)
        self._avoidable = max(start.peak - start.kept, start.peak // 2)
        self._step = max(self._avoidable // 64, _LEAST)  # less than this is not worth an edit
        self._reasons: dict[int, list[str]] = {}  # by the peak that they were met at
        self.priced: dict[str, Change] = {}  # the choices that it met
        self.is_finished = True

    def run(self) -> State:
        found = [self.start]
        try:
            if self.options.is_thorough:
                return self._everywhere(found)
            for order in _ORDERS[
                : 1 + ("tile" in self.options.kinds and len(self.options.kinds) > 1)
            ]:
                found.append(self._descend(self.start, order, found))
                found.append(self._pruned(found[-1]))
                if (
                    self._is_enough(found[-1])
                    and len(found[-1].path) == 1
                    and self.options.budget is None
                ):
                    break
        except OutOfWorkError:
            self.is_finished = False
        return found[-1] if self.options.is_thorough else self._best(found)

    def obstacles(self, state: State) -> list[str]:
        """What stands in the way at a state's peak."""
        found = [reason for reason in self._reasons.get(state.peak, ()) if reason]
        node = next(iter(state.profile.summits), None)
        if node and node.op == "opaque" and isinstance(node.tree, ast.expr):
            found = [
                f"`{piece(node.turn.text, node.tree)[:60]}` sets the peak, and is not understood"
            ]
        return list(dict.fromkeys(sorted(found, key=lambda reason: "`" not in reason)))

    def _everywhere(self, found: list[State]) -> State:
        state = self._descend(self.start, _ORDERS[0], found)
        for place in list(map(_place, state.profile.summits))[:_MOST_PLACES]:
            for node in [node for node in state.profile.summits if _place(node) == place][:1]:
                tried = self._tried(state, self._site(state, node), PASSES)
                lower = [
                    s
                    for s in tried
                    if s.peak <= state.peak and _mass(s) < _mass(state) - self._step
                ]
                found.append(state := min(lower, key=self._rank, default=state))
        return state

    def _best(self, states: list[State]) -> State:
        lowest = min(state.peak for state in states)
        height = max(lowest + 2 * self._step, self.options.budget or 0)
        if lowest <= (self.options.budget or 0):
            height = self.options.budget or 0
        if self.start.peak <= min(height, lowest + self._step):
            return self.start
        low = [
            s
            for s in states
            if s.peak <= min(height, self.start.peak - self._step) or s.peak == lowest
        ]
        quickest = min(state.profile.seconds for state in low)
        return min(
            low,
            key=lambda s: (
                s.profile.seconds > 1.3 * quickest and self.options.budget is None,
                s.size,
                s.peak,
            ),
        )

    def _is_enough(self, state: State) -> bool:
        if self.options.budget is not None:
            return state.peak <= self.options.budget
        return state.peak - state.profile.kept <= self._step

    def _descend(self, state: State, order: list[set[str]], found: list[State]) -> State:
        while not self._is_enough(state) and len(state.path) < _MOST_STEPS:
            if (better := self._improve(state, state, order, _LOOKING_AHEAD)) is None:
                break
            found.append(state := better)
        return state

    def _improve(
        self, state: State, mark: State, order: list[set[str]], depth: int
    ) -> State | None:
        """A state below `mark`, one change on from `state`; or more, where one only opens the way."""
        if not state.profile.summits:
            return None
        site = self._site(state, state.profile.summits[0])
        site.reasons = self._reasons.setdefault(state.peak, [])
        for kinds in order:
            tried = list(self._tried(state, site, kinds))
            if lower := [other for other in tried if self._is_lower(other, mark)]:
                return min(lower, key=self._rank)
            for other in (t for t in tried if depth and t.change and t.change.prepares):
                if found := self._improve(other, mark, order, depth - 1):
                    return found
            if (
                state is not mark
            ):  # two sweeps are two loops, of which the first may leave the peak as it is
                for other in sorted((t for t in tried if self._is_lower(t, state)), key=self._rank)[
                    : bool(depth)
                ]:
                    if found := self._improve(other, mark, order, depth - 1):
                        return found
        return None

    def _is_lower(self, state: State, other: State) -> bool:
        """Peaks of nearly equal height must fall together, so it is progress when one of them does."""
        budget = self.options.budget
        if budget is not None and state.peak <= budget:
            return True
        line = other.peak - self._step
        return state.peak <= other.peak + self._step // 4 and state.profile.above(
            line
        ) < other.profile.above(line)

    def _rank(self, state: State) -> tuple[object, ...]:
        if self.options.budget is not None and state.peak <= self.options.budget:
            return -1, state.size, state.profile.seconds
        return (
            round(_mass(state) / self._step),
            round(math.log(state.profile.seconds + 1e-9, 1.2)),
            state.size,
        )

    def _site(self, state: State, node: Node) -> Site:
        spare = _SLOWEST * self.start.profile.seconds + 1e-4 - state.profile.seconds
        spare = math.inf if TIME in self.options.prices else spare
        aim = Aim(
            self.options.budget,
            max(self._avoidable // 24, _LEAST),
            spare,
            dict(self.options.caution),
        )
        return Site(state.profile, node, self._notebook, aim)

    def _tried(self, state: State, site: Site, kinds: Iterable[str]) -> Iterator[State]:
        for kind in (
            k for k in PASSES if k in kinds and (k in self.options.kinds or k == "inline")
        ):
            seen: set[object] = set()
            for change in PASSES[kind](site):
                if kind not in self.options.kinds and change.kind != "layout":
                    continue
                if len(seen) >= _MOST_TRIED:
                    break
                if change.key not in seen:
                    seen.add(change.key)
                    if other := self._after(state, site, change):
                        yield other

    def _after(self, state: State, site: Site, change: Change) -> State | None:
        options, source = self.options, change.text.source
        if change.key[:2] in options.banned or options.only not in (None, source):
            return None
        if change.price and change.price not in options.prices:
            self.priced.setdefault(change.price, change)
            return None
        try:
            edits = state.edits | {source: change.applied()}
            if (profile := self._profile(edits)) is None:
                return None
            function = change.text.scope(change.statements[0])
            if (
                isinstance(function, ast.FunctionDef)
                and change.computes | bool(change.guards)
                and profile.peak <= max(state.peak, self.start.peak) * 3
            ):
                if objection := self._notebook.objection(
                    self.start.profile.graph, edits, function.name
                ):
                    raise BlockedError(objection)
        except BlockedError as error:
            site.reasons.append(str(error))
            return None
        return State(profile, edits, state, change, _place(site.node))

    def _profile(self, edits: dict[Source, str]) -> Profile | None:
        """None if the edited code may fail where the user's did not."""
        if (key := tuple(edits.items())) not in self._profiles:
            if self._work < len(self.start.profile.graph.nodes):
                raise OutOfWorkError
            graph = build(self._entry, self._evidence, edits)
            self._work -= len(graph.nodes) + 50
            is_sound = graph.is_whole and graph.turns and problems(graph) <= self._problems
            self._profiles[key] = Profile(graph) if is_sound else None
        return self._profiles[key]

    def _pruned(self, state: State) -> State:
        """Without the changes that its peak does not need. Those after one are made anew without it."""
        budget = self.options.budget
        height = budget if budget is not None and state.peak <= budget else state.peak + self._step
        slowest = max(_SLOWEST * self.start.profile.seconds, state.profile.seconds)
        for index in reversed(range(len(state.path))):
            path = state.path
            shorter: State | None = path[index].previous
            for later in path[index + 1 :]:
                shorter = shorter and self._again(shorter, later)
            if shorter and shorter.peak <= height and shorter.profile.seconds <= slowest:
                state = shorter
        return state

    def _again(self, state: State, model: State) -> State | None:
        assert model.change
        nodes = (node for node in state.profile.summits if _place(node) == model.place)
        if (node := next(nodes, None)) is None:
            return None
        site, kind = self._site(state, node), model.change.kind.replace("layout", "inline")
        same = [change for change in PASSES[kind](site) if change.key[:2] == model.change.key[:2]]
        same.sort(key=lambda change: change.code != model.change.code)  # type: ignore[union-attr]
        return self._after(state, site, same[0]) if same else None


def _mass(state: State) -> float:
    """A measure of all the high points, in which the highest count most."""
    return float(sum(height**3 for height in state.profile.heights()) ** (1 / 3))


def _place(node: Node) -> str:
    return code_of(node.turn.text, [node.turn.statement])
