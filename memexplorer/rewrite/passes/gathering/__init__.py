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

from ....core.operands import Object
from ...code.conditions import Condition
from ...code.emit import BlockedError, code_of, operand, piece
from ...code.liveness import bound, mentions, reads
from ...code.reflection import own_modules
from ...code.text import MARK, Edit, is_simple, walk
from ...graph import Access, Array, Closure, Node, Plain, Visit, outermost, parts, top_visits
from ...interpret import escape
from ...interpret.deeds import is_shown
from ...interpret.machine import buffers_in
from ...interpret.mutation import RANDOM_STATE
from ...model.whole.lifetimes import Uses
from ..change import Change
from ..site import Site
from ..steps import is_conditional, is_magic, is_pure, is_straight, names_in
from .questions import answer

KIND = "gather"
_MOST_STARTS = 3  # statements to try as the first
_MOST_STATEMENTS = 200  # below the first
_STEERING = (ast.If, ast.While, ast.Try, ast.Match)
_MAPPED = re.compile(r"m(em)?map")


class _WholeError(Exception):
    """A use of this name cannot be brought up, so its array has to exist whole."""


def changes(site: Site) -> Iterator[Change]:
    uses = Uses(top_visits(site.graph)[0].text)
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


def _is_a_change(node: Node, since: int) -> bool:
    """Whether a node may change what is older than a time, or reads a clock."""
    if node.writes and node.writes.buffer.born < since:
        return True
    is_looking = node.op == "opaque" and Access.WRITES not in node.access
    is_looking &= not escape.callee_path(node).startswith("time.")
    return node.reaches < since and not is_looking


def _is_large(site: Site, x: Any) -> bool:
    return type(x) is Array and x.nbytes * 2 >= site.aim.tile_bytes and bool(x.buffer.size)


def _starts(site: Site) -> list[Visit]:
    """Returns the statements that make what is live at the high point, and their inputs."""
    live = (b for b in site.profile.live_at(site.node) if b.size * 2 >= site.aim.tile_bytes)
    found = list(dict.fromkeys(outermost(site.maker(b).visit) for b in live))[:_MOST_STARTS]
    for visit in filter(lambda visit: site.is_pure([visit]), found):  # the list grows meanwhile
        inputs = (x for node in site.nodes([visit]) for x in node.inputs if _is_large(site, x))
        makers = (outermost(site.maker(x.buffer).visit) for x in inputs)
        found += [maker for maker in dict.fromkeys(makers) if maker not in found]
    pure = (visit for visit in found if is_simple(visit.statement) and site.is_pure([visit]))
    return sorted(pure, key=lambda visit: visit.number)[:_MOST_STARTS]


def _verb(tree: ast.expr) -> str:
    match tree:
        case ast.Attribute(attr=name) | ast.Call(ast.Attribute(attr=name) | ast.Name(name)):
            return name
    return "part"


class _Gathering:
    """One attempt to bring up the uses of the large arrays that `first` makes.

    The arrays named in `whole` are left alone. With `takes_views`, a small view that is only shown
    may be copied.
    """

    def __init__(
        self, site: Site, uses: Uses, first: Visit, whole: set[str], takes_views: bool
    ) -> None:
        self.site, self.uses, self.first, self.text = site, uses, first, first.text
        self.whole, self.takes_views, self.name = whole, takes_views, site.namer(first)
        self.chain: set[str] = set()  # the large arrays that are to be tiled together
        self.moved: list[Visit] = [first]
        self.staying: dict[Visit, Set[str]] = {}  # with the names that each still mentions
        self.lines: list[tuple[int, str]] = []  # what comes up, each with its visit's number
        self.ahead: list[str] = []
        self.named: dict[str, str] = {}  # by the code of the expression
        self.edits: list[Edit] = []
        self.guards: list[Condition] = []

    def change(self) -> Change:
        block, first = self.first.block, self.first
        self._note(first)
        last = start = block.index(first)
        for index, visit in enumerate(block[start + 1 : start + _MOST_STATEMENTS], start + 1):
            if not self.chain:
                break
            self.staying[visit] = self.uses.mentions(visit.statement)
            if used := self.staying[visit] & self.chain:
                try:
                    if self._can_move(visit):
                        self._bring_up(visit)
                    else:
                        self._take_from(visit)
                except BlockedError:
                    raise _WholeError(*used) from None
                last = index
            if visit in self.staying and (bound(visit.statement) or self._disturbs(visit, set())):
                self.named.clear()
        visits = block[start : last + 1]
        if all(visit in self.moved for visit in visits):
            raise BlockedError
        head = code_of(self.text, [first.statement])
        rest = self.text.between(self._end(first), self._end(visits[-1]), self._all_edits())
        lines = [*self.ahead, head, *(line for _, line in sorted(self.lines, key=lambda p: p[0]))]
        code = "\n".join(lines) + rest
        message = f"Compute all that is needed from `{min(bound(first.statement))}` in one place."
        return Change(KIND, message, visits, code, self.guards, prepares=True, computes=False)

    def _all_edits(self) -> list[Edit]:
        """Returns the edits so far, and those that take out the statements which have moved."""
        text, edits = self.text, list(self.edits)
        for visit in self.moved[1:]:
            start = self._end(visit) - len(self._whole_code(visit)) - 1
            is_cell = bool(MARK.fullmatch(text.lines[text.first_line(visit.statement) - 3]))
            remark = "\n# What stood here has moved up, to save memory."
            edits.append(Edit(start, self._end(visit), remark if is_cell else ""))
        return edits

    def _end(self, visit: Visit) -> int:
        line = visit.statement.end_lineno or 0
        return len(self.text.span(1, line))

    def _whole_code(self, visit: Visit) -> str:
        return self.text.span(
            self.text.first_line(visit.statement), visit.statement.end_lineno or 0
        )

    def _note(self, visit: Visit) -> None:
        """Updates the chain with the variables that a statement assigns."""
        own = bound(visit.statement)
        large = {name for name in own if _is_large(self.site, visit.after.get(name))}
        self.chain = (self.chain - own) | (large - self.whole)
        self.named.clear()

    def _can_move(self, visit: Visit) -> bool:
        statement = visit.statement
        kinds = (ast.Assign, ast.AugAssign, ast.Expr, ast.Delete, ast.For, ast.FunctionDef)
        is_plain = isinstance(statement, kinds) and not is_magic(statement)
        is_plain |= bool(self.site.asserts.terms_of(statement))
        nodes = self.site.nodes([visit])
        is_own = all(self._is_ours(node.writes) for node in nodes if node.writes)
        is_quiet = all(node.writes or is_pure(node, visit.start) for node in nodes)
        made = bound(statement).union(*(bound(other.statement) for other in self.moved))
        is_quiet &= isinstance(statement, ast.FunctionDef) or self._changes_only(visit, made)
        return is_plain and is_own and is_quiet and self.text.owns_its_lines(statement)

    def _is_ours(self, x: Array) -> bool:
        """Whether an array was made by a statement that moves, or by the present one."""
        maker = outermost(self.site.maker(x.buffer).visit)
        return x.buffer.is_new and (maker in self.moved or maker is list(self.staying)[-1])

    def _bring_up(self, visit: Visit) -> None:
        statement, nodes = visit.statement, self.site.nodes([visit])
        written = {node.writes.buffer for node in nodes if node.writes}
        holders = (name for name, x in visit.before.items() if written & {*buffers_in(x)})
        self._pass_over(
            visit, self.staying[visit], bound(statement).union(holders if written else ())
        )
        del self.staying[visit]
        self.moved.append(visit)
        self.lines.append((visit.number, self._whole_code(visit)))
        self._note(visit)

    def _pass_over(self, visit: Visit, read: Set[str], changed: Set[str]) -> None:
        """Raises unless some code can pass the statements that stay. Brings up what it needs."""
        if (read | changed) & self.uses.captured & self.chain or changed & self.uses.captured:
            raise BlockedError
        values = [visit.before.get(name) for name in read]
        calls = any(type(x) in (Closure, Object) for x in parts(values))
        for other in [other for other in self.staying if other.number < visit.number]:
            if other not in self.staying:
                continue
            own = bound(other.statement)
            if own & read or (calls and own & self.uses.captured):
                is_edited = self.staying[other] != self.uses.mentions(other.statement)
                if not self._can_move(other) or is_edited:
                    raise BlockedError
                self._bring_up(other)
            elif self.staying[other] & changed or self._disturbs(other, read):
                raise BlockedError

    def _disturbs(self, other: Visit, read: Set[str]) -> bool:
        """Whether a statement may change what some later code reads."""
        statement = other.statement
        if isinstance(statement, ast.Import | ast.ImportFrom):
            is_starred = any(alias.name == "*" for alias in statement.names)
            return is_starred or any(own_modules(statement))
        if _MAPPED.search(self.text.text) and not is_shown(other):
            return True  # writing a file may change an array
        if not isinstance(statement, ast.FunctionDef) and not self._changes_only(other, set()):
            return True
        steers = any(isinstance(n, _STEERING) for n in walk(statement))
        steers |= not is_straight(self.site.nodes([other]))
        if steers and not isinstance(statement, ast.FunctionDef) and self.staying[other] & read:
            return True
        return any(_is_a_change(node, other.start) for node in self.site.nodes([other]))

    def _changes_only(self, visit: Visit, names: Set[str]) -> bool:
        """Whether a statement changes at most these arrays, numbers and the random state."""
        if (changed := self.site.mutated([visit])) is None:
            return False
        others = changed - names - {RANDOM_STATE}
        return all(type(visit.before.get(name)) is Plain for name in others)

    def _take_from(self, visit: Visit) -> None:
        """Names the small values that a statement works out from the chain, and brings them up."""
        statement = visit.statement
        if not is_simple(statement) or is_magic(statement):
            raise BlockedError
        if (self.uses.mentions(statement) - mentions(statement)) & self.chain:
            raise BlockedError
        parents = {child: n for n in walk(statement) for child in ast.iter_child_nodes(n)}
        names = names_in(statement, *self.chain)
        found = list(dict.fromkeys(self._small(visit, name, parents) for name in names))
        for tree in found:
            if not any(tree is not other and tree in walk(other) for other in found):
                self.edits.append(self.text.replace(tree, self._name_for(visit, tree)))
        self.staying[visit] = self.staying[visit] - self.chain

    def _small(self, visit: Visit, tree: Any, parents: dict[ast.AST, ast.AST]) -> ast.expr:
        """Returns the innermost expression around a use whose value is small."""
        while isinstance(tree, ast.expr | ast.keyword):
            value = visit.values.get(tree)
            is_plain = all(type(x) in (Plain, tuple) for x in parts(value))
            if is_plain or (type(value) is Array and value.nbytes * 2 < self.site.aim.tile_bytes):
                break
            tree = parents[tree]
        if not isinstance(tree, ast.expr) or is_conditional(visit.statement, tree):
            raise BlockedError
        after = self.text.text[self.text.end(tree) :][:8].lstrip()
        again = ast.parse(f"({self.text.of(tree)})", mode="eval").body
        is_spelt = ast.dump(again) == ast.dump(tree)
        if not is_spelt or re.match("=[^=]", after):  # `f"{x=}"` prints its own code
            raise BlockedError
        return tree

    def _name_for(self, visit: Visit, tree: ast.expr) -> str:
        """Returns a variable for a small value, and adds the line that computes it higher up."""
        if (code := piece(self.text, tree)) in self.named:
            return self.named[code]
        nodes, value = self.site.nodes_of(visit, tree), visit.values[tree]
        if not all(is_pure(node, nodes[0].time) and node.visit is visit for node in nodes):
            raise BlockedError
        earlier = self.site.graph.nodes[visit.start : visit.times[tree][0]]
        if any(_is_a_change(node, visit.start) for node in earlier):
            raise BlockedError
        name = self.name(f"{min(reads(tree) & self.chain)}_{_verb(tree)}")
        if not getattr(value, "ndim", 0):  # two arrays must stay two
            self.named[code] = name
        if type(value) is not Array and (found := answer(self.site, self.first, visit, tree)):
            self.ahead.append(f"{name} = {found[0]}")
            self.guards += found[1]
            return name
        if type(value) is Array and value.buffer.born < nodes[0].time:
            is_kept = not is_shown(visit) or self.site.mutated([visit]) != set()
            if is_kept or not self.takes_views:
                raise BlockedError
            code = f"{operand(code)}.copy()"
        self._pass_over(visit, reads(tree), set())
        self.lines.append((visit.number, f"{name} = {code}"))
        return name
