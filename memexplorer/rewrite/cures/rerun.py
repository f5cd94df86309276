"""What running a failed cell again would need, from the kernel's present state."""

import ast
import functools
from collections.abc import Iterable

import numpy as np

from ...core import events as ev
from ...core import spaces as sp
from ...core.operands import parse
from ...core.sizes import KIB
from ...diagnose import segments
from ...diagnose.hidden import RELEASABLE
from ...diagnose.holders import Held
from ...diagnose.out_of_memory import PostMortem
from ...sources import session as sessions
from ..analysis import Analysis
from ..emit import piece
from ..fix import Remedy
from ..graph import Node, Turn
from ..liveness import taken_by, writes
from ..memory import Profile
from ..pool import Layout, Pool, events_of
from ..text import FUNCTIONS, LOOPS, base_of, walk
from ..verify import sizing

FAILURE_WORK = 80_000  # in expressions
_MARGIN = 96 * KIB  # for scalars and buffers, which the model leaves out
_MOST_REPLAYED = 5000
_GROWING = ("append", "extend", "insert", "pop")
_QUIET = (
    "print",
    "display",
    "len",
    "str",
    "repr",
    "isinstance",
    "__magic__",
    "default_rng",
    "seed",
)


class Rerun:
    def __init__(self, analysis: Analysis, case: PostMortem) -> None:
        self.analysis, self.case, self.space = analysis, case, case.failure.space
        self.rows = [row for row in case.now.rows if row.space in case.spaces]
        self.capacity = self._capacity()
        self.profile = analysis.profile(FAILURE_WORK)
        session = sessions.writing(analysis.record)
        if session and not analysis.is_sized and case.failure.size <= self.capacity * 64:
            nodes, least = self._unfinished(), self.capacity // 64
            sizing.measure(session, analysis.evidence, nodes, least)
            analysis.sized()
            self.profile = analysis.profile(FAILURE_WORK)
        self.peak, self.missing = analysis.peaks(self.profile)

    def _capacity(self) -> int:
        """What the space's live blocks could come to, once every cache is released."""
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
        """Those that run again, if their variables are the notebook's."""
        entry, turns = self.analysis.span.study.entry, self.profile.graph.turns
        if entry is None or entry.locals is not None:
            return []
        if turns:
            return [turn.statement for turn in turns[0].block]
        return [] if entry.line else parse(entry.source.text).body

    def _failed_turn(self) -> Turn | None:
        """The first run of the innermost statement that was on the stack."""
        frames = self.analysis.record.stacks[self.case.failure.stack].frames
        for frame in frames:
            for turn in self.profile.graph.turns:
                statement, file = turn.statement, turn.text.source.file
                is_there = statement.lineno <= frame.line <= (statement.end_lineno or 0)
                if is_there and file == frame.file and not turn.inner:
                    return turn
        return None

    def _unfinished(self) -> list[Node]:
        turn = self._failed_turn()
        nodes = self.profile.graph.nodes[turn.start if turn else 0 :]
        return [node for node in nodes if not node.turn.is_aside]

    @functools.cached_property
    def unsized(self) -> str:
        """The first piece of code whose needs are not known, if there is one."""
        graph, turn = self.profile.graph, self._failed_turn()
        if not (graph.nodes and graph.is_whole and turn):
            return "the rest of the code"
        if self.missing * 20 > self.peak:
            return f"`{self.case.frame.expression}`"
        for node in self._unfinished():
            if node.op == "opaque" and isinstance(node.tree, ast.expr) and self._may_be_large(node):
                return f"`{piece(node.turn.text, node.tree)}`"
        return ""

    def _may_be_large(self, node: Node) -> bool:
        tree, statement = node.tree, node.turn.statement
        if isinstance(tree, ast.JoinedStr) or not isinstance(tree, ast.Call | ast.BinOp):
            return node.bulk * 64 > self.capacity and not isinstance(tree, ast.JoinedStr)
        if isinstance(tree, ast.Call) and ast.unparse(tree.func).endswith(_QUIET):
            return False
        has_run = bool(node.allocated or node.workspace) and node.turn is not self._failed_turn()
        is_dropped = isinstance(statement, ast.Expr) and node.bulk * 64 <= self.capacity
        is_ours = self.analysis.evidence.library in ast.unparse(tree)
        return not (has_run or (is_dropped and node.inputs and not is_ours))

    @functools.cached_property
    def spoilt(self) -> list[str]:
        """The inputs that the failed run has changed, so that a rerun would give other results."""
        frames = self.analysis.record.stacks[self.case.failure.stack].frames
        line, changed, turns = frames[-1].line, set[str](), self.profile.graph.turns

        def note(block: list[ast.stmt], *, is_looped: bool) -> None:
            for statement in block:
                if (statement.end_lineno or 0) < line:
                    changed.update(_changed_by(statement))
                elif statement.lineno <= line and (body := getattr(statement, "body", None)):
                    note(body, is_looped=is_looped or isinstance(statement, LOOPS))
                elif is_looped and turns and self._has_run(turns[0], block):
                    changed.update(_changed_by(statement))

        note(self.statements, is_looped=False)
        entry = self.analysis.span.study.entry
        return sorted(changed & taken_by(self.statements) & set(entry.globals if entry else ()))

    def _has_run(self, turn: Turn, block: list[ast.stmt]) -> bool:
        """Whether a loop had finished a step before the one that failed."""
        tally = self.case.span.tally(self.space)
        line = self.analysis.record.stacks[self.case.failure.stack].frames[-1].line
        later = [s for s in block if s.lineno > line]
        is_repeated = tally.count[self.case.failure.stack] > 0
        return is_repeated or self.analysis.evidence.has_allocated(turn.frame, later)

    def freed(self, remedies: Iterable[Remedy], *, for_good: bool = True) -> list[Held]:
        """The blocks whose every holder goes."""
        remedies = [remedy for remedy in remedies if not (for_good and remedy.is_remade)]
        names = {name for remedy in remedies for name in remedy.deletes}
        words = {word for remedy in remedies for word in remedy.releases}
        kept = {key for remedy in remedies for key in remedy.returning}

        def goes(path: str, kind: str, root: str) -> bool:
            is_deleted = kind == "variable" and root in names and " (local of" not in path
            return is_deleted or RELEASABLE.get(kind) in words

        rows = (row for row in self.rows if row.holders and row.key not in kept)
        return [row for row in rows if all(goes(*holder) for holder in row.holders)]

    def start(self, remedies: list[Remedy]) -> int:
        """The live bytes that the rerun would begin with."""
        gone = {row.key for row in self.freed(remedies)}
        sizes = {key: size for remedy in remedies for key, size in remedy.resized.items()}
        return sum(sizes.get(row.key, row.size) for row in self.rows if row.key not in gone)

    def room(self, remedies: list[Remedy]) -> int:
        return self.capacity - self.start(remedies)

    def short(self, remedies: list[Remedy], profile: Profile | None = None) -> int:
        """The bytes that a rerun would lack; not above 0 if it fits."""
        profile = profile or self.profile
        need = self.start(remedies) + profile.peak
        if sp.is_gpu(self.space) and len(profile.graph.buffers) + len(self.rows) < _MOST_REPLAYED:
            pool = self._pool(remedies)
            start = pool.highest
            pool.replay(events_of(profile.graph))
            need = max(need, pool.highest if profile.graph.nodes else start)
        elif sp.is_guest(self.space):  # its pool is not modelled, so what is stuck stays stuck
            gone = {row.key for row in self.freed(remedies)}
            found = segments.segments(self.rows, self.case.failure.chunks, self.space)
            need += sum(each.stuck for each in found if {row.key for row in each.live} - gone)
        return need + self.missing - self.capacity

    def fits(self, remedies: list[Remedy], profile: Profile | None = None) -> bool:
        return self.short(remedies, profile) <= -min(_MARGIN, self.capacity // 256)

    def _pool(self, remedies: list[Remedy]) -> Pool:
        gone = {row.key for row in self.freed(remedies)}
        moved = {key: size for remedy in remedies for key, size in remedy.resized.items()}
        layouts: list[Layout] = [
            [(size, None if key in gone or key in moved else key) for size, key in layout]
            for layout in self._layouts
        ]
        pool = Pool(layouts, self.capacity - self.missing)
        for key in moved.keys() - gone:
            pool.allocate(key, moved[key])
        return pool

    @functools.cached_property
    def _layouts(self) -> list[Layout]:
        """The pool's segments now. One that live blocks fill shows only in the history."""
        now = self.case.now
        found = segments.segments(self.rows, now.chunks.get(self.space, []), self.space)
        alone = {s.address: s for s in found if not s.cached}
        for address, size in self._from_the_driver() if len(alone) > 1 else ():
            parts, end = [], address
            while end in alone and end < address + size:
                parts.append(alone[end])
                end += parts[-1].size
            for part in parts[1:] if end == address + size else ():
                parts[0].live += alone.pop(part.address).live
                parts[0].size += part.size
        apart = (row for row in self.rows if not row.address or row.space != self.space)
        layouts: list[Layout] = [[(row.size, row.key)] for row in apart]
        for segment in (s for s in found if s.cached or s.address in alone):
            pieces: list[tuple[int, int, int | None]]
            pieces = [(chunk.address, chunk.size, None) for chunk in segment.cached]
            pieces += [(row.address, row.size, row.key) for row in segment.live]
            layouts.append([(size, key) for _, size, key in sorted(pieces, key=lambda p: p[0])])
        return layouts

    def _from_the_driver(self) -> list[tuple[int, int]]:
        """The latest segment that began at each live block's address."""
        addresses, found = [row.address for row in self.rows], dict[int, int]()
        with sessions.reading(self.analysis.record):
            for *_, events in self.analysis.record.history.chunks:
                fresh = events[(events["flags"] & ev.FRESH > 0) & (events["kind"] == ev.ALLOC)]
                fresh = fresh[np.isin(fresh["address"], addresses)] if len(fresh) else fresh
                found.update(fresh[["address", "size"]].tolist())
        return list(found.items())


def _changed_by(statement: ast.stmt) -> set[str]:
    """The names that it assigns or deletes, or whose value it builds on."""
    if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
        return set()
    found = set(writes(statement))
    for node in walk(statement):
        match node:
            case ast.For(target):
                found -= writes(target)
            case ast.AugAssign(target):
                found.add(getattr(base_of(target), "id", ""))
            case ast.Call(ast.Attribute(ast.Name(name), method)) if method in _GROWING:
                found.add(name)
    return found
