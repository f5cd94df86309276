"""Writes the loop for a tiling."""

import ast
from typing import Any

from ...code import emit
from ...code.conditions import Condition, Need
from ...code.emit import indented, piece
from ...code.liveness import mentions, reads, writes
from ...code.text import Edit, assigned_name, walk
from ...graph import Array, Visit
from .. import guards
from ..change import Change
from ..spelling import length_of, part_of, starts_of
from ..steps import value_of
from . import respell, results, totals
from .draft import Draft, along, detached
from .lengths import conditions, lifted, plus
from .order import Order, bound_by
from .results import NoTurn
from .words import noun_of

_SCOPES = (ast.comprehension, ast.Lambda)


def change(order: Order, rows: int) -> Change:
    """Returns the change that runs some statements on tiles of so many rows."""
    order.site.need_builtins(order.first, "len", "range", "slice")
    tiling, may_be_empty = order.tiling, order.site.may_meet_empty(order.visits)
    writer = _Writer(order, rows, may_be_empty=may_be_empty)
    code = writer.code()
    is_joined = any(x not in writer.allocations and x not in tiling.picked for x in order.results)
    terms = conditions(order, is_joined=is_joined)
    terms += [term for each in writer.allocations.values() if each for term in each.guards]
    if writer.rules_out_empty:
        terms.append(Need.MORE_THAN.of(writer.length, 0))
    elif writer.is_cut:
        terms.append(Need.AT_LEAST.of(writer.length, 0))
    return Change(
        "tile",
        f"Work on {rows:,} of {tiling.length:,} {noun_of(order)} at a time.",
        order.visits,
        code,
        terms,
        removes=order.scraps if order.site.is_top_level(order.first) else set(),
        reorders=bool(tiling.partial),
        rounds=tiling.reordered,
        may_round=tiling.may_round,
        tile=(rows, tiling.length),
        retiled=lambda other: _Writer(order, other, may_be_empty=may_be_empty).code(),
    )


class _Writer(Draft):
    """Writes the code for one length of tile."""

    def __init__(self, order: Order, step: int, *, may_be_empty: bool) -> None:
        super().__init__(order, step)
        self.is_one_line = self._fits_a_comprehension()
        later = {*self.hoisted.values(), *order.bound} - order.carried
        is_early = later.isdisjoint(reads(ast.parse(self.length)))  # so that a guard can test it
        outcome = results.without_turns(order, self.allocations)
        is_wrong, is_silent = outcome is not NoTurn.RIGHT, outcome is NoTurn.UNNOTICED
        self.takes_empty = (is_wrong and may_be_empty) or (is_silent and not is_early)
        self.rules_out_empty = is_silent and not self.takes_empty

    def _count(self) -> str:
        """Returns code for the length of the present tile."""
        for (code, axis), x in self.order.lengths().items():
            if self.length == length_of(code, axis) and x.shape[axis] == self.tiling.length:
                return length_of(part_of(code, axis, self.rows()), axis)
        return f"len(range({self.length})[{self.rows()}])"

    def _remark(self) -> str:
        return f"# {self.step:,} {noun_of(self.order)} at a time, to save memory"

    def code(self) -> str:
        return self._comprehension() if self.is_one_line else self._loop()

    def _loop(self) -> str:
        order = self.order
        self.start = self.name("start first begin offset")
        body = self._body()
        lines = []
        for visit in (visit for visit in order.ahead if visit not in lifted(order)):
            lines.append(self._commented(visit, []))
            if isinstance(visit.statement, ast.FunctionDef):
                lines.append("")
        lines += self.before
        if self.lists:
            lines.append(f"{', '.join(self.lists)} = {', '.join('[]' for _ in self.lists)}")
        header, remark = f"{self._head(self.start)}:", self._remark()
        is_short = len(header + remark) + 2 <= self.room
        lines += [f"{header}  {remark}"] if is_short else [remark, header]
        return "\n".join([*lines, *map(indented, body), *self._following()])

    def _head(self, start: str) -> str:
        return f"for {start} in {starts_of(self.length, self.step, needs_a_turn=self.takes_empty)}"

    def _body(self) -> list[str]:
        order, start = self.order, self.start
        self._edit_the_inputs()
        for name in sorted({*order.named, *order.carried}):
            self._rename_the_tiles(name)
        slices = self.slices.items()
        body = [f"{name} = slice({start}, {start} + {self.step + more})" for more, name in slices]
        for visit in order.inside:
            if visit in order.after:
                body += self._ends(visit)
            elif visit in self.stores:
                x = order.named[assigned_name(visit.statement) or ""]
                code = self.appending(
                    self.stores[visit], self.tile_of(value_of(visit.statement)), x
                )
                code = indented(code, self.text.indent(visit.statement)).lstrip()
                body.append(self._commented(visit, [self.text.replace(visit.statement, code)]))
            else:
                body.append(self._commented(visit, self.edits))
        if self.makers:
            body += [f"if {start} == 0:", *map(indented, self.makers)]
        return body + self.fills

    def _following(self) -> list[str]:
        """Returns the lines after the loop. At the top level they delete our variables too."""
        order, last = self.order, self.order.last_inside
        lines = [*self.afterwards, *(line for t in order.after for line in self._after(t))]
        if not self.site.is_top_level(self.first):
            return lines
        left = [name for name in sorted(order.scraps) if last and name in last.after]
        lines.insert(
            0, f"del {', '.join([*left, *self.scraps, *self.slices.values(), self.start])}"
        )
        if self.spent and not (order.leaves and isinstance(order.visits[-1].statement, ast.Expr)):
            lines.append(f"del {', '.join(self.spent)}")
        return lines

    def _commented(self, visit: Visit, edits: list[Edit]) -> str:
        """Returns a statement's edited code, with the comments and blank lines above it."""
        statement, index = visit.statement, self.order.visits.index(visit)
        previous = self.order.visits[index - 1].statement
        first = (previous.end_lineno or 0) + 1 if index else statement.lineno
        code = self.text.span(first, statement.end_lineno or 0, edits)
        return emit.dedented(code, self.text.indent(statement))

    def _edit_the_inputs(self) -> None:
        tiling, text, edits = self.tiling, self.text, self.edits
        self.rows()
        for tree, y in tiling.sliced.items():
            edits.append(respell.sliced(text, tree, y, tiling.axis[y], self.rows(tiling.halo(y))))
        for tree, code in self.hoisted.items():
            self.before.append(f"{code} = {piece(text, tree)}")
            self.spent.append(code)
            if x := tiling.whole.get(tree):
                code = part_of(code, tiling.axis[x], self.rows(tiling.halo(x)))
            edits.append(text.rename(tree, code))
        if fits := [fit for tree in tiling.whole if (fit := self._fits(tree))]:
            self.before.append(self.site.asserts.write(fits))
        for tree, node in tiling.reaching.items():
            axis, extra = tiling.axis[node.outputs[0]], tiling.halo(node.outputs[0])
            rows, step = self.rows(extra), self.step + extra
            code = respell.sideways(self.site, node, axis, rows, self.start, step, self._once)
            edits.append(text.replace(tree, code))
        count = self._count()
        edits += [text.replace(tree, count) for tree in tiling.counts]
        for node in tiling.diagonals.values():
            axis = tiling.axis[[*node.inputs, *node.outputs][0]]
            edits.append(respell.diagonal(self.site, node, axis, self.start, (count, self.length)))

    def _once(self, wishes: str, code: str) -> str:
        """Names a number before the loop. Returns the name, or the code if it may change."""
        bound = set().union(*(writes(visit.statement) for visit in self.order.inside))
        trees = (tree for visit in self.order.inside for tree in walk(visit.statement))
        if reads(ast.parse(code)) & bound or any(isinstance(tree, _SCOPES) for tree in trees):
            return code
        self.scraps.append(name := self.name(wishes))
        self.before.append(f"{name} = {code}")
        return name

    def _fits(self, tree: ast.expr) -> Condition | None:
        """Returns a guard that an array made before the loop is long enough, if one is needed."""
        x, lengths = self.tiling.whole[tree], self.order.lengths()
        axis, given = self.tiling.axis[x], guards.inputs_of(self.order.visits, [tree])
        alike = {
            path for (path, along), y in lengths.items() if (along, y.shape) == (axis, x.shape)
        }
        if given and given.keys() <= alike:
            return None
        own = length_of(self.hoisted[tree], axis) + plus(-self.tiling.halo(x))
        return None if own == self.length else Need.SAME_LENGTH.of(own, self.length)

    def _rename_the_tiles(self, name: str) -> None:
        """Gives a variable's tiles a name of their own, since its own must stand for the whole."""
        order, has_begun = self.order, False
        maker = results.sole_maker(order, name) if name in order.named else None
        if maker and self.store_at_once(name, maker):
            return
        is_only = len(order.results) == 1 and name in order.named
        part = self.name(f"part {name}_part" if is_only else f"{name}_part")
        self.scraps.append(part)
        for visit in order.inside:
            trees = order.ends_in(visit) if visit in order.after else [visit.statement]
            stores = visit not in order.after and name in bound_by(visit)
            for node in (node for tree in trees for node in walk(tree)):
                if isinstance(node, ast.Name) and node.id == name:
                    is_new = name not in order.carried or isinstance(node.ctx, ast.Store)
                    if has_begun or (stores and is_new):
                        self.edits.append(self.text.replace(node, part))
            has_begun |= stores
        if name in order.named:
            self.collect(name, part, order.named[name])

    def _ends(self, visit: Visit) -> list[str]:
        """Returns the lines in the loop for a statement that is finished after it."""
        order, lines = self.order, []
        for tree in order.ends_in(visit):
            if isinstance(end := order.ends[tree], Array):
                line, name = self.gathered(visit, tree, end)
                lines.append(line)
            else:
                name = totals.name_of(self, visit, tree, end)
                lines += totals.accumulate(
                    self, tree, end, name, piece(self.text, tree, self.edits)
                )
            if name != assigned_name(visit.statement):
                self.spent.append(name)
            self.wholes.setdefault(tree, name)
        return lines

    def _after(self, visit: Visit) -> list[str]:
        """Returns a statement after the loop, with the finished totals in place of its ends."""
        statement: Any = visit.statement
        codes = {tree: self.wholes[tree] for tree in self.order.ends_in(visit)}
        for tree in walk(statement):
            match tree:
                case ast.Subscript(end, ast.Constant(0)) if end in self.histograms:
                    del codes[end]
                    codes[tree] = self.histograms[end]
                case ast.Call(args=[end], keywords=[]) if end in codes and totals.is_repeated(
                    visit, tree, end
                ):
                    codes[tree] = codes.pop(end)
        if (value := value_of(statement)) in codes:
            codes[value] = ast.unparse(ast.parse(codes[value]))
        code = self._commented(visit, [self.text.rename(*pair) for pair in codes.items()])
        if value not in codes or codes[value] != assigned_name(statement):
            return [code]
        # The loop has assigned it, so only its comments are left.
        above = [line for line in code.split("\n")[:-1] if line.startswith("#")]
        return [*above, *emit.comments_in(self.text, statement)]

    def _fits_a_comprehension(self) -> bool:
        """Whether one statement has one small result, whose tile takes one short line."""
        order, tiling, first = self.order, self.tiling, self.first
        if order.visits[1:] or order.results != [first.values.get(value_of(first.statement))]:
            return False
        if any([tiling.whole, tiling.reaching, tiling.diagonals, tiling.counts, order.invariant]):
            return False
        # Before Python 3.12, `super()` does not work inside a comprehension.
        if tiling.partial or results.may_be_masked(order) or "super" in reads(first.statement):
            return False
        (x,), code = order.results, piece(self.text, value_of(first.statement))
        is_short = len(code) + len(tiling.sliced) * len(f"[i : i + {tiling.length}]") <= self.width
        if not (results.can_be_joined(order, x) and is_short and len(tiling.sliced) <= 2):
            return False
        return not any(n.writes and n.writes.buffer.born < first.start for n in tiling.nodes)

    def _comprehension(self) -> str:
        tiling, text, statement, (x,) = (
            self.tiling,
            self.text,
            self.first.statement,
            self.order.results,
        )
        i, axis = emit.unused("i j k", mentions(statement)), tiling.axis[x]
        edits = []
        for tree, y in tiling.sliced.items():
            rows = f"{i} : {i} + {self.step + tiling.halo(y)}"
            edits.append(respell.sliced(text, tree, y, tiling.axis[y], rows))
        part = detached(piece(text, value_of(statement), edits), x)
        inner, tail = [part, self._head(i)], f"]{along(axis)})"
        head = f"{text.head_of(statement)}{self.xp(x)}.concatenate(["
        if len(code := head + " ".join(inner) + tail) > self.room:
            code = "\n".join([head, *map(indented, inner), tail])
        comments = emit.comments_in(text, statement)
        return "\n".join([*comments, self._remark(), code])
