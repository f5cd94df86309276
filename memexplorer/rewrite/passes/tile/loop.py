"""Writes the loop for a tiling."""

import ast
from typing import Any

from ...code import emit
from ...code.conditions import Condition, Need
from ...code.emit import BlockedError, indented, operand, piece
from ...code.liveness import mentions, reads, writes
from ...code.text import Edit, assigned_name, walk
from ...graph import Array, Node, Visit
from ...ops.backends import NUMPY, backend_of
from .. import guards
from ..change import Change
from ..spelling import length_of, part_of, starts_of
from ..steps import arguments, value_of
from . import respell
from .lengths import conditions, lifted, plus
from .order import Order, bound_by
from .words import SLICES, name_for, noun_of

_SCOPES = (ast.comprehension, ast.Lambda)
# For each way to combine tiles: what the total starts from, its operator, and its name.
_TOTALS = {
    "sum": ("0", "+", "total"),
    "mean": ("0", "+", "total"),
    "prod": ("1", "*", "product"),
    "any": ("False", "|", "found"),
    "all": ("True", "&", "holds"),
    "max": ("", "", "highest"),
    "min": ("", "", "lowest"),
    "histogram": ("0", "+", "counts"),
    "norm": ("0", "+", "squares"),
    "var": ("0", "+", "variance"),
    "std": ("0", "+", "variance"),
}


def change(order: Order, rows: int) -> Change:
    """Returns the change that runs some statements on tiles of so many rows."""
    order.site.need_builtins(order.first, "len", "range", "slice")
    tiling, may_be_empty = order.tiling, order.site.may_meet_empty(order.visits)
    writer = _Writer(order, rows, may_be_empty=may_be_empty)
    code = writer.code()
    terms = conditions(order, is_joined=writer.is_joined)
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
        loop_line=writer.loop_line,
    )


def _along(axis: int) -> str:
    return f", {axis}" if axis else ""


class _Writer:
    """Writes the code for one length of tile, collecting its lines by where they go."""

    def __init__(self, order: Order, step: int, *, may_be_empty: bool) -> None:
        self.order, self.tiling, self.text, self.step = order, order.tiling, order.text, step
        self.site, self.first = order.site, order.first
        self.name, self.room = order.site.namer(order.first), order.site.room(order.first)
        trees = sorted([*self.tiling.whole, *order.invariant], key=self.text.start)
        self.hoisted = {tree: self.name(name_for(tree)) for tree in trees}
        self.is_cut = False  # the length is an array's less a halo, and so may be negative
        self.length = self._length()
        hidden = guards.hidden_inputs(self.tiling.region.nodes, self.first.frame)
        self._may_be_masked = any(backend_of(x.library).has_lookalikes for x in hidden)
        self.is_joined = self._can_be_joined()
        # A loop that leaves anything behind needs a turn. Joining no tiles fails aloud by itself.
        leaves_something = bool(order.assigned or order.ends) or order.site.is_top_level(self.first)
        later = {*self.hoisted.values(), *order.bound} - order.carried
        is_early = later.isdisjoint(reads(ast.parse(self.length)))
        self._takes_empty = leaves_something and (may_be_empty or not is_early)
        self.rules_out_empty = leaves_something and not (self._takes_empty or self.is_joined)
        self.loop_line = 0  # as in `Change`
        self.start = ""  # the loop's variable
        self.slices: dict[int, str] = {}  # the variable for each halo
        self.edits: list[Edit] = []  # of the statements in the loop
        self.wholes: dict[ast.expr, str] = {}  # what stands for each end after the loop
        self.histograms: dict[ast.expr, str] = {}  # the variable for the counts of each histogram
        self.before: list[str] = []
        self.makers: list[str] = []  # run for the first tile
        self.fills: list[str] = []
        self.afterwards: list[str] = []
        self.scraps: list[str] = []  # deleted right after the loop
        self.spent: list[str] = []  # deleted after the statements that follow it

    def _xp(self, x: Array) -> str:
        return self.site.alias(self.first, x.library)

    def _length(self) -> str:
        """Returns code for the length of the axis."""
        tiling = self.tiling
        wholes = {(self.hoisted[tree], tiling.axis[x]): x for tree, x in tiling.whole.items()}
        for (code, axis), x in (self.order.lengths() or wholes).items():
            if not reads(ast.parse(code)) & self.order.assigned - self.order.carried:
                self.is_cut = tiling.length < x.shape[axis] and code not in self.hoisted.values()
                return length_of(code, axis) + plus(self.tiling.length - x.shape[axis])
        raise BlockedError

    def _count(self) -> str:
        """Returns code for the length of the present tile."""
        for (code, axis), x in self.order.lengths().items():
            if self.length == length_of(code, axis) and x.shape[axis] == self.tiling.length:
                return length_of(part_of(code, axis, self._rows()), axis)
        return f"len(range({self.length})[{self._rows()}])"

    def _remark(self) -> str:
        return f"# {self.step:,} {noun_of(self.order)} at a time, to save memory"

    def code(self) -> str:
        return self._comprehension() if self.is_joined else self._loop()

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
        self.loop_line = sum(line.count("\n") + 1 for line in lines)
        header, remark = f"{self._head(self.start)}:", self._remark()
        is_short = len(header + remark) + 2 <= self.room
        lines += [f"{header}  {remark}"] if is_short else [remark, header]
        return "\n".join([*lines, *map(indented, body), *self._following()])

    def _head(self, start: str) -> str:
        return f"for {start} in {starts_of(self.length, self.step, needs_a_turn=self._takes_empty)}"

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

    def _rows(self, extra: int = 0) -> str:
        """Returns the variable for a tile's slice, or for one with so many more rows."""
        if extra not in self.slices:
            wishes = f"{self._rows()}_and_{extra}" if extra else SLICES[noun_of(self.order)]
            self.slices[extra] = self.name(wishes)
        return self.slices[extra]

    def _edit_the_inputs(self) -> None:
        tiling, text, edits = self.tiling, self.text, self.edits
        self._rows()
        for tree, y in tiling.sliced.items():
            edits.append(respell.sliced(text, tree, y, tiling.axis[y], self._rows(tiling.halo(y))))
        for tree, code in self.hoisted.items():
            self.before.append(f"{code} = {piece(text, tree)}")
            self.spent.append(code)
            if x := tiling.whole.get(tree):
                code = part_of(code, tiling.axis[x], self._rows(tiling.halo(x)))
            edits.append(text.rename(tree, code))
        if fits := [fit for tree in tiling.whole if (fit := self._fits(tree))]:
            self.before.append(self.site.asserts.write(fits))
        for tree, node in tiling.reaching.items():
            axis, extra = tiling.axis[node.outputs[0]], tiling.halo(node.outputs[0])
            rows, step = self._rows(extra), self.step + extra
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
            self._collect(name, part, order.named[name])

    def _collect(self, name: str, part: str, x: Array) -> None:
        """Adds the lines that make the whole array `name` from each tile's `part`."""
        axis, whole = self.tiling.axis[x], name
        if x in self.tiling.picked:
            pieces = self.name(f"{name}_parts")
            self.before.append(f"{pieces} = []")
            self.fills.append(f"{pieces}.append({part})")
            joined = f"{self._xp(x)}.concatenate({pieces}{_along(axis)})"
            self.afterwards += [f"{name} = {joined}", f"del {pieces}"]
            return
        if name in self.order.carried or not self.site.may_scribble(self.first, name):
            whole = self.name(f"new_{name}")  # the old value stays until this one is complete
            self.afterwards += [f"{name} = {whole}", f"del {whole}"]
        others = [f"{part}.shape[{i}]" for i in range(axis)]
        shape = f"({', '.join([*others, self.length, f'*{part}.shape[{axis + 1}:]'])})"
        head = f"{whole} = {self._xp(x)}.empty_like"  # which keeps the order of the axes
        if any(node.op == "loop" for node in self.tiling.region.nodes):  # it may have no turn
            self.makers.append(self.site.asserts.write([Need.RANK.of(part, x.ndim)]))
        self.makers.append(emit.call(head, [part, f"shape={shape}"], self.room - 8))
        self.fills.append(f"{part_of(whole, axis, self._rows())} = {part}")
        if 4 * x.nbytes * self.step >= self.site.aim.tile_bytes * self.tiling.length:
            self.fills.append(f"del {part}")  # it is too large to keep while the next is made
            self.scraps.remove(part)

    def _ends(self, visit: Visit) -> list[str]:
        """Returns the lines in the loop for a statement that is finished after it."""
        order, lines, subject = self.order, [], assigned_name(visit.statement)
        for tree in order.ends_in(visit):
            code, end = piece(self.text, tree, self.edits), order.ends[tree]
            if isinstance(end, Array):
                wishes = f"{subject}_input" if subject else "result values"
                name = self.name(name_for(tree, wishes) if order.results[1:] else wishes)
                part = self.name("part" if len(order.results) == 1 else f"{name}_part")
                lines.append(emit.statement(f"{part} = ", code, self.room - 4))
                self.scraps.append(part)
                self._collect(name, part, end)
            else:
                name = self._name_the_total(visit, tree, end)
                lines += self._accumulate(tree, end, name, code)
            if name != subject:
                self.spent.append(name)
            self.wholes.setdefault(tree, name)
        return lines

    def _name_the_total(self, visit: Visit, tree: ast.expr, node: Node) -> str:
        """Returns a name for a running total: the statement's own target, if that is safe."""
        statement: Any = visit.statement
        subject, is_picked = assigned_name(statement), node.inputs[0] in self.tiling.picked
        is_final = node.combine not in ("norm", "std", "histogram", "mean")
        if subject and tree is statement.value and is_final:
            others = (mentions(t.statement) for t in self.order.visits if t is not visit)
            is_unread = subject not in reads(statement).union(*others)
            if is_unread and self.site.may_scribble(self.first, subject):
                return subject
        noun = "total" if is_picked and node.combine != "histogram" else _TOTALS[node.combine][2]
        return self.name(f"{subject}_{noun} {noun}" if subject else f"{noun} running_{noun}")

    def _accumulate(self, tree: Any, node: Node, name: str, code: str) -> list[str]:
        """Returns the lines that add one tile's result, which is `code`, to the total `name`."""
        x, (zero, sign, _), room = node.inputs[0], _TOTALS[node.combine], self.room - 4
        if not sign:
            part = self.name(f"{name}_part")
            self.scraps.append(part)
            better = f"{self._xp(x)}.{node.combine}imum({name}, {part})"
            update = f"{name} = {better} if {self.start} else {part}"
            return [emit.statement(f"{part} = ", code, room), update]
        self.before.append(f"{name} = {zero}")
        if node.combine in ("norm", "std"):
            self.wholes[tree] = f"{self._xp(x)}.sqrt({name})"
        if node.combine in ("var", "std"):
            return self._variance(tree, node, name)
        if node.combine == "histogram":
            part, edges = self.name(f"{name}_part"), self.name("bin_edges")
            self.scraps.append(part)
            self.spent.append(edges)
            self.wholes[tree], self.histograms[tree] = f"({name}, {edges})", name
            return [emit.statement(f"{part}, {edges} = ", code, room), f"{name} += {part}"]
        if node.combine == "mean":
            return self._mean(tree, node, name)
        if node.combine == "norm":
            code += " ** 2"
        return [emit.statement(f"{name} {sign}= ", code, room)]

    def _mean(self, tree: ast.Call, node: Node, name: str) -> list[str]:
        """Returns lines that add up and count. Dividing once at the end keeps integers exact."""
        (x,), (out,), (subject, *others) = node.inputs, node.outputs, arguments(node.visit, tree)
        if others[1:] or any(word.arg not in ("axis", "keepdims") for word in tree.keywords):
            raise BlockedError
        if out.ndim and x in self.tiling.picked:
            raise BlockedError
        options = [self.text.of(option) for option in (*others, *tree.keywords)]
        if x.dtype.kind in "biu":
            options.append("dtype=float")
        lines, values = self._named(subject, "picked" if x in self.tiling.picked else "values")
        count = self.name("count")
        self.before[-1] = f"{name} = {count} = 0"
        self.spent.append(count)
        self.wholes[tree] = f"({name} / {count})"
        more = f"{values}.size // {name}.size" if out.ndim else f"{values}.size"
        return [*lines, f"{name} += {values}.sum({', '.join(options)})", f"{count} += {more}"]

    def _named(self, tree: Any, wishes: str) -> tuple[list[str], str]:
        """Returns the lines that put an expression's tile in a variable, and that variable."""
        lines, name = [], piece(self.text, tree, self.edits)
        if not name.isidentifier():
            code, name = name, self.name(wishes)
            self.scraps.append(name)
            lines.append(emit.statement(f"{name} = ", code, self.room - 4))
        if self._may_be_masked:
            self.site.need_builtins(self.first, "type")
            xp = self.site.alias(self.first, NUMPY.name)
            lines.append(self.site.asserts.write([guards.plain(xp, name)]))
        return lines, name

    def _variance(self, tree: ast.Call, node: Node, name: str) -> list[str]:
        """Returns lines that merge each tile's mean and variance, in a way that cancels nothing."""
        subject, *others = arguments(node.visit, tree)
        if any(keyword.arg == "a" for keyword in tree.keywords):
            raise BlockedError
        options = ", ".join(self.text.of(option) for option in (*others, *tree.keywords))
        mean, share, step, seen = map(self.name, ("centre", "share", "shift step", "count seen"))
        self.before[-1] = f"{name} = {mean} = {seen} = 0"
        self.scraps += [mean, share, step, seen]
        lines, part = self._named(subject, "values")
        count = length_of(part, self.tiling.axis[node.inputs[0]])
        spread = f"{part}.var({options}) + (1 - {share}) * abs({step}) ** 2"
        return [
            *lines,
            f"{seen} += {count}",
            f"{share} = {count} / ({seen} or 1)",
            f"{step} = {part}.mean({options}) - {mean}",
            f"{mean} += {share} * {step}",
            f"{name} += {share} * ({spread} - {name})",
        ]

    def _after(self, visit: Visit) -> list[str]:
        """Returns a statement after the loop, with the finished totals in place of its ends."""
        statement: Any = visit.statement
        codes = {tree: self.wholes[tree] for tree in self.order.ends_in(visit)}
        for tree in walk(statement):
            match tree:
                case ast.Subscript(end, ast.Constant(0)) if end in self.histograms:
                    del codes[end]
                    codes[tree] = self.histograms[end]
        if (value := value_of(statement)) in codes:
            codes[value] = ast.unparse(ast.parse(codes[value]))
        code = self._commented(visit, [self.text.rename(*pair) for pair in codes.items()])
        if value not in codes or codes[value] != assigned_name(statement):
            return [code]
        # The loop has assigned it, so only its comments are left.
        above = [line for line in code.split("\n")[:-1] if line.startswith("#")]
        return [*above, *emit.comments_in(self.text, statement)]

    def _can_be_joined(self) -> bool:
        """Whether one statement has one small result, which can simply be joined from its tiles."""
        order, tiling, first = self.order, self.tiling, self.first
        if order.visits[1:] or order.results != [first.values.get(value_of(first.statement))]:
            return False
        if any([tiling.whole, tiling.reaching, tiling.diagonals, tiling.counts, order.invariant]):
            return False
        # Before Python 3.12, `super()` does not work inside a comprehension.
        if tiling.partial or self._may_be_masked or "super" in reads(first.statement):
            return False
        (x,) = order.results
        if x.nbytes > self.site.aim.tile_bytes / 2 and x not in tiling.picked:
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
        part = piece(text, value_of(statement), edits)
        if x.buffer.size > 2 * x.nbytes + 512:  # a view would keep all of its tile
            part = f"{operand(part)}.copy()"
        inner, tail = [part, self._head(i)], f"]{_along(axis)})"
        head = f"{text.head_of(statement)}{self._xp(x)}.concatenate(["
        if len(code := head + " ".join(inner) + tail) > self.room:
            code = "\n".join([head, *map(indented, inner), tail])
        comments = emit.comments_in(text, statement)
        self.loop_line = len(comments)
        return "\n".join([*comments, self._remark(), code])
