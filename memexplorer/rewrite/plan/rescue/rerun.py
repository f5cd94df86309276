"""What running a failed cell again would need, from the kernel's present state."""

import ast
import functools
import re
from collections.abc import Iterable

import numpy as np

from ....core import events as ev
from ....core import spaces as sp
from ....core.operands import parse
from ....core.sizes import KIB
from ....diagnose import segments
from ....diagnose.hidden import RELEASABLE
from ....diagnose.holders import Held
from ....diagnose.out_of_memory import PostMortem
from ....diagnose.search import Holder
from ....sources import session as sessions
from ...code.places import place_in
from ...graph import Access, Node
from ...interpret.escape import callee_path
from ...model.memory import Profile
from ...model.neighbours import Neighbours, of_cell
from ...model.pool import Layout, Pool, events_of
from ...model.runs.failing import place_of
from ...model.unsized import gap_at, not_run
from ...verify import sizing
from ..cell import CellScope
from ..step import Remedy

FAILURE_WORK = 80_000  # in expressions
_MARGIN = 96 * KIB  # for scalars and buffers, which the model leaves out
_MOST_REPLAYED = 5000  # blocks; with more, the pool is not modelled
# Calls that ask for one block, and do nothing else.
_ALLOCATING = re.compile(
    r"(cupy|torch)\.(\w+\.)*(empty|zeros|ones)|rmm\..*DeviceBuffer|numba.*\.device_array"
)


def released_by(remedies: Iterable[Remedy]) -> set[str]:
    """Returns the words that the remedies give to `%gpumem free`."""
    return {word for remedy in remedies for word in remedy.releases}


def _new_sizes(remedies: list[Remedy]) -> dict[int, int]:
    return {key: size for remedy in remedies for key, size in remedy.resized.items()}


class Rerun:
    """Tells whether a failed cell would fit if it ran again after some remedies.

    With `may_try`, the workspaces of calls that have not run are measured on private arrays.
    """

    def __init__(
        self,
        scope: CellScope,
        case: PostMortem,
        profile: Profile,
        budget: int | None,
        *,
        may_try: bool,
    ) -> None:
        self.scope, self.case, self.space = scope, case, case.failure.space
        self.budget = budget  # that the cell is to stay within, however much room there is
        # Other libraries' memory counts against that. The capacity has allowed for it already.
        self.neighbours = Neighbours() if budget is None else of_cell(case.span, self.space)
        self.rows = [row for row in case.now.rows if row.space in case.spaces]
        self.capacity, self.profile = self._capacity(), profile
        self.place = place_of(scope.record, case.span, profile.graph)
        session = sessions.writing(scope.record)
        is_absurd = case.failure.size > self.capacity * 64
        if session and may_try and not (scope.is_sized or is_absurd):
            sizing.measure(session, scope.evidence, self._unfinished(), self.capacity // 64)
            scope.sized()
            self.profile = scope.profile(FAILURE_WORK)
        self.peak, self.missing = scope.peaks(self.profile)
        self._escaped: dict[str, bool] = {}
        self.regained = 0  # the bytes of inputs that the failed run let go of, and that come back

    def has_escaped(self, name: str) -> bool:
        """Whether unknown code may have an array's address, which no search for holders finds."""
        if name not in self._escaped:
            self._escaped[name] = self.scope.notebook.has_escaped(name, Access.ADDRESSES)
        return self._escaped[name]

    def _capacity(self) -> int:
        """Returns what the space's live blocks could come to, once every cache is released."""
        failure, level = self.case.failure, self.case.failure.level
        if self.case.hit == "a cap":
            return self.case.capacity
        fellows = sum(size for space, size in level.beside if space in self.case.spaces)
        if self.case.hit != "the limit":
            return (level.free or 0) + level.cached + level.live + fellows
        stuck = sum(chunk.size for chunk in failure.chunks if not chunk.whole)
        in_other_pools = level.live + stuck - failure.pool_bytes
        return self.case.capacity - failure.withheld + max(in_other_pools, 0)

    @functools.cached_property
    def statements(self) -> list[ast.stmt]:
        """The statements that run again, or none if their variables are a function's."""
        entry, visits = self.scope.span.study.entry, self.profile.graph.visits
        if entry is None or entry.locals is not None:
            return []
        if visits:
            return [visit.statement for visit in visits[0].block]
        return [] if entry.line else parse(entry.source.text).body

    def _unfinished(self) -> list[Node]:
        visit = self.place.visit
        nodes = self.profile.graph.nodes[visit.start if visit else 0 :]
        return [node for node in nodes if not node.visit.is_aside]

    @functools.cached_property
    def is_inside(self) -> bool:
        """Whether it failed in the middle of a library's call, whose whole need is not known."""
        node, failure = self.place.node, self.case.failure
        if failure.status or sp.is_guest(self.space) or self.missing * 20 > self.peak:
            return True
        return node is None or node.op == "opaque" or self._is_guessed(node)

    @property
    def is_last_request(self) -> bool:
        """Whether the request that failed was all that the cell still needed."""
        if (node := self.place.node) is None or node.weight > 1:
            return False
        later = self.profile.graph.nodes[node.time + 1 :]
        has_more = any(each.allocated or each.op == "opaque" for each in later)
        return not has_more and bool(_ALLOCATING.fullmatch(callee_path(node)))

    @functools.cached_property
    def unsized(self) -> str:
        """The first piece of code whose needs are not known, if there is one."""
        graph, case = self.profile.graph, self.case
        if self.is_inside and case.frame.expression:
            return f"`{case.frame.expression}`"
        nodes = graph.nodes[self.place.visit.start if self.place.visit else 0 :]
        gaps = [gap_at(node, place_in) for node in self._unfinished() if self._is_guessed(node)]
        if gaps := gaps or not_run(graph, self.scope.evidence, nodes, place_in):
            return f"`{gaps[0].code}`"
        is_foreign = self.is_inside or case.failure.hint or case.spaces[1:]
        is_sure = graph.is_whole and case.now.complete and not is_foreign
        return "" if is_sure else "the rest of the code"

    def _is_guessed(self, node: Node) -> bool:
        """Whether a call has a workspace that matters, and that has not been measured yet."""
        return node.is_hungry and not self.scope.is_sized and node.bulk * 64 > self.capacity

    def freed(self, remedies: Iterable[Remedy], *, for_good: bool = True) -> list[Held]:
        """Returns the blocks whose every holder goes; with `for_good`, not to be made again."""
        remedies = [remedy for remedy in remedies if not (for_good and remedy.is_remade)]
        names = {name for remedy in remedies for name in remedy.deletes}
        words = released_by(remedies)
        kept = {key for remedy in remedies for key in remedy.returning}

        def goes(holder: Holder) -> bool:
            is_global = holder.kind == "variable" and not holder.is_in_thread
            return (is_global and holder.root in names) or RELEASABLE.get(holder.kind) in words

        rows = (row for row in self.rows if row.holders and row.key not in kept)
        return [row for row in rows if all(map(goes, row.holders))]

    def gone(self, remedies: list[Remedy]) -> set[int]:
        """Returns the keys of the blocks that are freed for good."""
        return {row.key for row in self.freed(remedies)}

    def start(self, remedies: list[Remedy]) -> int:
        """Returns the live bytes that the rerun would begin with."""
        gone, sizes = self.gone(remedies), _new_sizes(remedies)
        kept = (sizes.get(row.key, row.size) for row in self.rows if row.key not in gone)
        return sum(kept) + self.regained

    def room(self, remedies: list[Remedy]) -> int:
        """Returns the bytes that would be free at the start of the rerun."""
        return self.capacity - self.start(remedies)

    def short(self, remedies: list[Remedy], profile: Profile | None = None) -> int:
        """Returns the bytes that a rerun would lack, which are 0 or less if it fits."""
        profile = profile or self.profile
        lack = self._lack(remedies, profile)
        return lack if self.budget is None else max(lack, self._need(profile) - self.budget)

    def fits(self, remedies: list[Remedy], profile: Profile | None = None) -> bool:
        profile = profile or self.profile
        if self.budget is not None and self._need(profile) > self.budget:
            return False
        return self._lack(remedies, profile) <= -min(_MARGIN, self.capacity // 256)

    def _need(self, profile: Profile) -> int:
        return profile.peak + self.missing + self.neighbours.guests.total()

    def _lack(self, remedies: list[Remedy], profile: Profile) -> int:
        need = self.start(remedies) + profile.peak
        if sp.is_gpu(self.space) and len(profile.graph.buffers) + len(self.rows) < _MOST_REPLAYED:
            pool = self._pool(remedies)
            start = pool.highest
            pool.replay(events_of(profile.graph))
            need = max(need, pool.highest if profile.graph.nodes else start)
        elif sp.is_guest(self.space):  # its pool is not modelled, so what is stuck stays stuck
            gone = self.gone(remedies)
            found = segments.segments(self.rows, self.case.failure.chunks, self.space)
            need += sum(each.stuck for each in found if {row.key for row in each.live} - gone)
        return need + self.missing - self.capacity

    def _pool(self, remedies: list[Remedy]) -> Pool:
        """Returns a model of the pool as the remedies would leave it."""
        gone, moved = self.gone(remedies), _new_sizes(remedies)
        layouts: list[Layout] = [
            [(size, None if key in gone or key in moved else key) for size, key in layout]
            for layout in self._layouts
        ]
        pool = Pool(layouts, self.capacity - self.missing)
        if self.regained:
            moved[-1] = self.regained  # as one block, with a key that no other has
        for key in moved.keys() - gone:
            pool.allocate(key, moved[key])
        return pool

    @functools.cached_property
    def _layouts(self) -> list[Layout]:
        """The pool's segments now. One that live blocks fill shows only in the history."""
        found = segments.segments(self.rows, self.case.now.chunks.get(self.space, []), self.space)
        alone = {s.address: s for s in found if not s.cached}
        if len(alone) > 1:
            self._join(alone)
        apart = (row for row in self.rows if not row.address or row.space != self.space)
        layouts: list[Layout] = [[(row.size, row.key)] for row in apart]
        for segment in (s for s in found if s.cached or s.address in alone):
            pieces: list[tuple[int, int, int | None]]
            pieces = [(chunk.address, chunk.size, None) for chunk in segment.cached]
            pieces += [(row.address, row.size, row.key) for row in segment.live]
            layouts.append([(size, key) for _, size, key in sorted(pieces, key=lambda p: p[0])])
        return layouts

    def _join(self, alone: dict[int, segments.Segment]) -> None:
        """Joins the live blocks that lie side by side and fill one segment from the driver."""
        for address, size in self._from_the_driver():
            parts, end = [], address
            while end in alone and end < address + size:
                parts.append(alone[end])
                end += parts[-1].size
            if end == address + size:
                for part in parts[1:]:
                    parts[0].live += alone.pop(part.address).live
                    parts[0].size += part.size

    def _from_the_driver(self) -> list[tuple[int, int]]:
        """Returns the address and size of the latest segment that began at each live block."""
        addresses, found = [row.address for row in self.rows], dict[int, int]()
        with sessions.reading(self.scope.record):
            for *_, events in self.scope.record.history.chunks:
                fresh = events[(events["flags"] & ev.FRESH > 0) & (events["kind"] == ev.ALLOC)]
                fresh = fresh[np.isin(fresh["address"], addresses)] if len(fresh) else fresh
                found.update(fresh[["address", "size"]].tolist())
        return list(found.items())
