"""Brings the uses of a large array up to where it is made, so that one loop can tile them all.

What is printed, plotted or shown stays in its place, and gets a name for its small value.

Before:
    d = np.abs(a[:, None] - b)
    print(d.shape, d.max())
    nearest = d.argmin(axis=1)

After:
    d_shape = (len(a), len(b))
    d = np.abs(a[:, None] - b)
    d_max = d.max()
    nearest = d.argmin(axis=1)
    print(d_shape, d_max)
"""

import ast
import re
from collections.abc import Iterator, Set
from typing import Any

from ...core.operands import Object
from ..code.assertion import is_guard
from ..code.emit import BlockedError, code_of, operand, piece
from ..code.liveness import bound, mentions, reads
from ..code.reflection import own_modules
from ..code.text import MARK, Edit, is_simple, walk
from ..graph import Access, Array, Closure, Node, Plain, Turn, parts, top_turns
from ..interpret import escape
from ..interpret.deeds import is_shown
from ..interpret.machine import buffers_in
from ..interpret.mutation import RANDOM_STATE
from ..model.whole.lifetimes import Uses
from .axis import is_conditional
from .change import Change
from .questions import answer
from .site import Site, is_pure, is_straight

KIND, _MOST_STARTS, _MOST_STATEMENTS = "gather", 3, 200
_MAPPED = re.compile(r"m(em)?map")


class _WholeError(Exception):
    """A use of this name cannot be brought up, so its array has to exist whole."""


def changes(site: Site) -> Iterator[Change]:
    uses = Uses(top_turns(site.profile.graph)[0].text)
    for first in _starts(site):
        for takes_views in (True, False):
            whole: set[str] = set()
            with site.trying():
                while True:
                    try:
                        yield _Gathering(site, uses, first, whole, takes_views).change()
                        break
                    except _WholeError as error:
                        whole.update(error.args)


def _top(node: Node) -> Turn:
    return list(node.turn.outwards())[-1]


def _is_a_change(node: Node, since: int) -> bool:
    """Whether it may change what is older than a time, or reads a clock that times the work."""
    if node.writes and node.writes.buffer.born < since:
        return True
    is_looking = node.op == "opaque" and Access.WRITES not in node.access
    is_looking &= not escape.callee_path(node).startswith("time.")
    return node.reaches < since and not is_looking


def _is_large(site: Site, x: Any) -> bool:
    return type(x) is Array and x.nbytes * 2 >= site.aim.tile_bytes and bool(x.buffer.size)


def _starts(site: Site) -> list[Turn]:
    """The statements that compute what is live at the high point, and what that is made from."""
    nodes = site.profile.graph.nodes
    live = (b for b in site.profile.live_at(site.node) if b.size * 2 >= site.aim.tile_bytes)
    found = list(dict.fromkeys(_top(nodes[buffer.born]) for buffer in live))[:_MOST_STARTS]
    for turn in found:
        inputs = (x for node in site.nodes([turn]) for x in node.inputs if _is_large(site, x))
        makers = (_top(nodes[x.buffer.born]) for x in inputs) if site.is_pure([turn]) else ()
        found += [maker for maker in dict.fromkeys(makers) if maker not in found]
    pure = (turn for turn in found if is_simple(turn.statement) and site.is_pure([turn]))
    return sorted(pure, key=lambda turn: turn.number)[:_MOST_STARTS]


class _Gathering:
    def __init__(
        self, site: Site, uses: Uses, first: Turn, whole: set[str], takes_views: bool
    ) -> None:
        self.site, self.uses, self.first, self.text = site, uses, first, first.text
        self.whole, self.takes_views, self.name = whole, takes_views, site.namer(first)
        self.chain: set[str] = set()  # the large arrays that are to be tiled together
        self.moved: list[Turn] = [first]
        self.staying: dict[Turn, Set[str]] = {}  # with the names that each still mentions
        self.lines: list[tuple[int, str]] = []  # what comes up, each with its turn's number
        self.ahead: list[str] = []
        self.named: dict[str, str] = {}  # by the code of the expression
        self.edits: list[Edit] = []
        self.guards: list[str] = []

    def change(self) -> Change:
        block, first = self.first.block, self.first
        self._note(first)
        last = start = block.index(first)
        for index, turn in enumerate(block[start + 1 : start + _MOST_STATEMENTS], start + 1):
            if not self.chain:
                break
            self.staying[turn] = self.uses.mentions(turn.statement)
            if used := self.staying[turn] & self.chain:
                try:
                    self._bring_up(turn) if self._can_move(turn) else self._take_from(turn)
                except BlockedError:
                    raise _WholeError(*used) from None
                last = index
            if turn in self.staying and (bound(turn.statement) or self._disturbs(turn, set())):
                self.named.clear()
        turns = block[start : last + 1]
        if all(turn in self.moved for turn in turns):
            raise BlockedError
        head = code_of(self.text, [first.statement])
        rest = self.text.between(self._end(first), self._end(turns[-1]), self._all_edits())
        lines = [*self.ahead, head, *(line for _, line in sorted(self.lines, key=lambda p: p[0]))]
        code = "\n".join(lines) + rest
        message = f"Compute all that is needed from `{min(bound(first.statement))}` in one place."
        return Change(KIND, message, turns, code, self.guards, prepares=True, computes=False)

    def _all_edits(self) -> list[Edit]:
        """They also take out the statements that have moved."""
        text, edits = self.text, list(self.edits)
        for turn in self.moved[1:]:
            start = self._end(turn) - len(self._whole_code(turn)) - 1
            is_cell = bool(MARK.fullmatch(text.lines[text.first_line(turn.statement) - 3]))
            remark = "\n# What stood here has moved up, to save memory."
            edits.append(Edit(start, self._end(turn), remark * is_cell))
        return edits

    def _end(self, turn: Turn) -> int:
        line = turn.statement.end_lineno or 0
        return len(self.text.span(1, line))

    def _whole_code(self, turn: Turn) -> str:
        return self.text.span(self.text.first_line(turn.statement), turn.statement.end_lineno or 0)

    def _note(self, turn: Turn) -> None:
        own = bound(turn.statement)
        large = {name for name in own if _is_large(self.site, turn.after.get(name))}
        self.chain = (self.chain - own) | (large - self.whole)
        self.named.clear()

    def _can_move(self, turn: Turn) -> bool:
        statement = turn.statement
        kinds = (ast.Assign, ast.AugAssign, ast.Expr, ast.Delete, ast.For, ast.FunctionDef)
        is_plain = isinstance(statement, kinds) and "__magic__" not in mentions(statement)
        is_plain |= is_guard(statement)
        nodes = self.site.nodes([turn])
        is_own = all(self._is_ours(node.writes) for node in nodes if node.writes)
        is_quiet = all(node.writes or is_pure(node, turn.start) for node in nodes)
        made = bound(statement).union(*(bound(other.statement) for other in self.moved))
        is_quiet &= isinstance(statement, ast.FunctionDef) or self._changes_only(turn, made)
        return is_plain and is_own and is_quiet and self.text.owns_its_lines(statement)

    def _is_ours(self, x: Array) -> bool:
        maker = _top(self.site.profile.graph.nodes[x.buffer.born])
        return x.buffer.is_new and (maker in self.moved or maker is list(self.staying)[-1])

    def _bring_up(self, turn: Turn) -> None:
        statement, nodes = turn.statement, self.site.nodes([turn])
        written = {node.writes.buffer for node in nodes if node.writes}
        holders = (name for name, x in turn.before.items() if written & {*buffers_in(x)})
        self._pass_over(
            turn, self.staying[turn], bound(statement).union(holders if written else ())
        )
        del self.staying[turn]
        self.moved.append(turn)
        self.lines.append((turn.number, self._whole_code(turn)))
        self._note(turn)

    def _pass_over(self, turn: Turn, read: Set[str], changed: Set[str]) -> None:
        """Raise unless some code can pass the statements that stay. Bring up what it needs."""
        if (read | changed) & self.uses.captured & self.chain or changed & self.uses.captured:
            raise BlockedError
        values = [turn.before.get(name) for name in read]
        calls = any(type(x) in (Closure, Object) for x in parts(values))
        for other in [other for other in self.staying if other.number < turn.number]:
            if other not in self.staying:
                continue
            own = bound(other.statement)
            if own & read or (calls and own & self.uses.captured):
                if not self._can_move(other) or self.staying[other] != self.uses.mentions(
                    other.statement
                ):
                    raise BlockedError
                self._bring_up(other)
            elif self.staying[other] & changed or self._disturbs(other, read):
                raise BlockedError

    def _disturbs(self, other: Turn, read: Set[str]) -> bool:
        """Whether a statement may change what some later code reads."""
        statement = other.statement
        steers = any(
            isinstance(n, ast.If | ast.While | ast.Try | ast.Match) for n in walk(statement)
        )
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return any(alias.name == "*" for alias in statement.names) or any(
                own_modules(statement)
            )
        if _MAPPED.search(self.text.text) and not is_shown(other):
            return True  # writing a file may change an array
        if not isinstance(statement, ast.FunctionDef) and not self._changes_only(other, set()):
            return True
        steers |= not is_straight(self.site.nodes([other]))
        if steers and not isinstance(statement, ast.FunctionDef) and self.staying[other] & read:
            return True
        return any(_is_a_change(node, other.start) for node in self.site.nodes([other]))

    def _changes_only(self, turn: Turn, names: Set[str]) -> bool:
        """Whether it changes at most these arrays, some numbers and the random state."""
        if (changed := self.site.mutated([turn])) is None:
            return False
        others = changed - names - {RANDOM_STATE}
        return all(type(turn.before.get(name)) is Plain for name in others)

    def _take_from(self, turn: Turn) -> None:
        """Name the small values that a statement works out from the chain."""
        statement = turn.statement
        if not is_simple(statement) or "__magic__" in mentions(statement):
            raise BlockedError
        if (self.uses.mentions(statement) - mentions(statement)) & self.chain:
            raise BlockedError
        parents = {child: n for n in walk(statement) for child in ast.iter_child_nodes(n)}
        names = (n for n in walk(statement) if isinstance(n, ast.Name) and n.id in self.chain)
        found = list(dict.fromkeys(self._small(turn, name, parents) for name in names))
        for tree in found:
            if not any(tree is not other and tree in walk(other) for other in found):
                self.edits.append(self.text.replace(tree, self._name_for(turn, tree)))
        self.staying[turn] = self.staying[turn] - self.chain

    def _small(self, turn: Turn, tree: Any, parents: dict[ast.AST, ast.AST]) -> ast.expr:
        """The innermost expression around a use whose value is small."""
        while isinstance(tree, ast.expr | ast.keyword):
            value = turn.values.get(tree)
            is_plain = all(type(x) in (Plain, tuple) for x in parts(value))
            if is_plain or (type(value) is Array and value.nbytes * 2 < self.site.aim.tile_bytes):
                break
            tree = parents[tree]
        if not isinstance(tree, ast.expr) or is_conditional(turn.statement, tree):
            raise BlockedError
        after = self.text.text[self.text.end(tree) :][:8].lstrip()
        is_spelt = ast.dump(ast.parse(f"({self.text.of(tree)})", mode="eval").body) == ast.dump(
            tree
        )
        if not is_spelt or re.match("=[^=]", after):  # `f"{x=}"` prints its own code
            raise BlockedError
        return tree

    def _name_for(self, turn: Turn, tree: ast.expr) -> str:
        if (code := piece(self.text, tree)) in self.named:
            return self.named[code]
        nodes, value = self.site.profile.graph.nodes[slice(*turn.times[tree])], turn.values[tree]
        if not all(is_pure(node, nodes[0].time) and node.turn is turn for node in nodes):
            raise BlockedError
        earlier = self.site.profile.graph.nodes[turn.start : turn.times[tree][0]]
        if any(_is_a_change(node, turn.start) for node in earlier):
            raise BlockedError
        subject = min(reads(tree) & self.chain)
        verb = getattr(getattr(tree, "func", tree), "attr", None) or getattr(
            getattr(tree, "func", 0), "id", "part"
        )
        name = self.name(f"{subject}_{verb}")
        if not getattr(value, "ndim", 0):  # two arrays must stay two
            self.named[code] = name
        if type(value) is not Array and (found := answer(self.site, self.first, turn, tree)):
            self.ahead.append(f"{name} = {found[0]}")
            self.guards += found[1]
            return name
        if type(value) is Array and value.buffer.born < nodes[0].time:
            is_kept = not is_shown(turn) or self.site.mutated([turn]) != set()
            if is_kept or not self.takes_views:
                raise BlockedError
            code = f"{operand(code)}.copy()"
        self._pass_over(turn, reads(tree), set())
        self.lines.append((turn.number, f"{name} = {code}"))
        return name
