"""Writes the loop for a tiling: what goes before it, what is in it, and what comes after."""

import ast
from typing import Any

from .. import emit
from ..emit import BlockedError, Change, code_of, indented, piece
from ..graph import Array, Node, Turn, parts
from ..liveness import mentions, reads, writes
from ..ops.table import ELEMENTWISE
from ..text import Edit, assigned_name, base_of, walk
from . import halo
from . import site as asking
from .axis import Tiling, is_conditional
from .site import Site

_STARTS = {"sum": "0", "mean": "0", "prod": "1", "any": "False", "all": "True"}
_SIGNS = {"sum": "+", "mean": "+", "prod": "*", "any": "|", "all": "&"}
_TOTALS = {"sum": "total", "mean": "mean", "prod": "product", "max": "highest", "min": "lowest"}


class Loop:
    """Sorts the statements, and raises if they cannot be put in such an order."""

    def __init__(self, site: Site, tiling: Tiling) -> None:
        self.site, self.tiling, self.turns = site, tiling, tiling.region.turns
        self.text, self.first = tiling.region.text, self.turns[0]
        self.key = code_of(self.text, [site_turn.statement for site_turn in self.turns])
        self.ahead: list[Turn] = []
        self.inside: list[Turn] = []  # with those that have only some expressions inside
        self.after: list[Turn] = []
        self.invariant: list[ast.expr] = []  # costly expressions that are the same for each tile
        self._gather_the_result()
        self.ends: dict[ast.expr, Any] = {**tiling.gathered, **tiling.partial}
        self._sort()
        self._find_results()
        self._check()

    def _gather_the_result(self) -> None:
        """A tile that is returned, displayed or put into an object has to be made whole."""
        turn, tiling = self.turns[-1], self.tiling
        statement: Any = turn.statement
        is_shown = isinstance(statement, ast.Expr) and statement is self.text.tree.body[-1]
        is_shown = is_shown and getattr(turn.values[statement.value], "value", True) is not None
        is_stored = any(
            n.op == "change" and n.turn is turn and n.reaches < turn.start
            for n in self.site.nodes([turn])
        )
        self.leaves = isinstance(statement, ast.Return) or is_shown or is_stored
        if not self.leaves:
            return
        value = statement.value
        if is_stored and isinstance(statement, ast.Expr):
            value = ast.Tuple(getattr(value, "args", []))
        for tree in value.elts if isinstance(value, ast.Tuple) else [value]:
            x = turn.values.get(tree)
            if type(x) is Array and x in tiling.axis and not isinstance(tree, ast.Name):
                tiling.gathered[tree] = x
        if isinstance(statement, ast.Return) and any(
            n.writes and n.writes.buffer.born < self.first.start for n in self.site.nodes([turn])
        ):
            raise BlockedError

    def _bound(self, turn: Turn) -> set[str]:
        """The names that a statement assigns. `+=` on an array leaves the name as it is."""
        updates = (t for t in _inner(turn) if isinstance(t.statement, ast.AugAssign))
        kept = {
            t.statement.target for t in updates if type(t.values.get(t.statement.target)) is Array
        }  # type: ignore[attr-defined]
        if isinstance(turn.statement, ast.FunctionDef):
            return {turn.statement.name}
        hidden = {
            n
            for tree in walk(turn.statement)
            for loop in getattr(tree, "generators", ())
            for n in walk(loop.target)
        }
        names = (
            n for n in walk(turn.statement) if isinstance(n, ast.Name) and n not in kept | hidden
        )
        return set().union(*map(writes, names))

    def _sort(self) -> None:
        inside: set[str] = set()  # the names that the loop assigns
        met: set[str] = set()  # and those that it mentions
        later: set[str] = set()
        read_later: set[str] = set()
        for turn in self.turns:
            statement, tiles = turn.statement, self.tiling.trees(turn)
            ends = [tree for tree in self.ends if tree in walk(statement)]
            within = {node for tree in ends for node in walk(tree)}
            bound, read = self._bound(turn), reads(statement)
            is_leaving = turn is self.turns[-1] and self.leaves
            if (
                ends
                or is_leaving
                or read & later
                or (isinstance(statement, ast.Delete) and read & met and not read <= inside)
            ):
                is_nested = any(a is not b and a in walk(b) for a in ends for b in ends)
                loose = {
                    t
                    for t in tiles - within
                    if not (is_leaving and isinstance(t, ast.Name | ast.Tuple))
                }
                if (
                    is_nested
                    or loose
                    or any(reads(t) & later or is_conditional(statement, t) for t in ends)
                ):
                    raise BlockedError("a statistic of the whole array is needed half way")
                self.after.append(turn)
                self.inside += [turn] * bool(ends)
                later |= bound
                outer = (n for n in walk(statement) if isinstance(n, ast.Name) and n not in within)
                read_later |= {name.id for name in outer}
                met |= set().union(*map(reads, ends))
            elif tiles or read & inside or bound & (met | read_later):
                if bound & read_later:
                    raise BlockedError
                self.inside.append(turn)
                inside |= bound
                met |= mentions(statement)
            else:
                self.ahead.append(turn)
        self.assigned, self.read_later = inside, read_later

    def _find_results(self) -> None:
        """The variables that must be whole afterwards, and those that each tile reads from before."""
        tiling, last = self.tiling, self.turns[-1]
        liveness = self.site.liveness(last)
        statements = [turn.statement for turn in self.turns]
        later = set().union(*map(self._bound, self.after))
        self.named: dict[str, Array] = {}
        self.scraps: set[str] = set()
        for name in sorted(self.assigned):
            value = next(
                (t.after.get(name) for t in reversed(self.inside) if t not in self.after), None
            )
            is_needed = name in self.read_later or (
                name not in later and liveness.is_needed(name, statements)
            )
            has_tiles = tiling.is_tainted(value) or any(
                x in tiling.axis for x in parts(value) if type(x) is Array
            )
            if has_tiles and liveness.is_captured(name, last.statement) and self._calls_out():
                raise BlockedError(f"a function reads `{name}`")
            if not has_tiles:
                continue
            if not is_needed:
                self.scraps.add(name)
            elif (
                type(value) is not Array
                or tiling.halo(value)
                or value.buffer.born < self.first.start
            ):
                raise BlockedError(f"`{name}` is needed afterwards")
            else:
                self.named[name] = value
        self.results = [*self.named.values(), *tiling.gathered.values()]
        if len({x.buffer for x in self.results}) < len(self.results):
            raise BlockedError("two results share their memory")
        if any(x.buffer.born < self.first.start for x in self.results):
            raise BlockedError
        self.result_bytes = sum(x.nbytes * (1 + (x in tiling.picked)) for x in self.results)
        self.carried: set[str] = set()
        written: set[str] = set()
        for turn in self.inside:
            for each in _inner(turn):
                own = {
                    n
                    for tree in each.values
                    if not isinstance(each.statement, ast.FunctionDef)
                    for n in reads(tree)
                }
                self.carried |= (own & self.assigned) - written
                written |= (
                    self._bound(each)
                    if each is not turn or not turn.inner
                    else writes(getattr(each.statement, "target", each.statement))
                )

    def _calls_out(self) -> bool:
        return any(not self.tiling.region.is_own(node) for node in self.tiling.region.nodes)

    def _check(self) -> None:
        tiling, site = self.tiling, self.site
        if not self.inside or not (tiling.sliced or tiling.whole or tiling.reaching):
            raise BlockedError
        has_blocks = any(
            turn.inner or isinstance(turn.statement, ast.FunctionDef) for turn in self.inside
        )
        if self.carried and (has_blocks or not self.carried <= {*self.named, *self.scraps}):
            raise BlockedError
        for tree in (*tiling.whole, *tiling.reaching):
            turn = next(turn for turn in self.turns if tree in walk(turn.statement))
            if reads(tree) & self.assigned or is_conditional(turn.statement, tree):
                raise BlockedError
            if tree in tiling.whole and tree is getattr(turn.statement, "value", None):
                raise BlockedError
        for turn in self.inside:
            self._find_invariants(turn, getattr(turn.statement, "value", None))
        once = {n for t in self.ahead for n in site.nodes([t])} | self._under(
            [*tiling.whole, *self.invariant]
        )
        after = (
            {n for t in self.after for n in site.nodes([t])} - self._under(list(self.ends)) - once
        )
        if not all(
            asking.is_pure(n, self.first.start) for n in after if n.time < self.turns[-1].start
        ):
            raise BlockedError
        moved = [n.time for n in after if not asking.is_pure(n, self.first.start)]
        if moved and min(moved) < max(n.time for n in tiling.nodes):
            raise BlockedError
        tiling.check_effects(after, once)
        self.kept_whole = {x.buffer for x in tiling.whole.values()}
        self.repeated = [n for n in tiling.region.nodes if n not in once and n not in after]

    def _under(self, trees: list[ast.expr]) -> set[Node]:
        """The nodes of some expressions, with those of the functions that they call."""
        found: set[Node] = set()
        for turn in self.turns:
            for tree in trees:
                if tree in turn.times:
                    found.update(self.site.profile.graph.nodes[slice(*turn.times[tree])])
        return found

    def _find_invariants(self, turn: Turn, tree: Any) -> None:
        tiling = self.tiling
        if (
            not isinstance(tree, ast.expr)
            or tree in (*tiling.whole, *tiling.reaching)
            or tree not in turn.times
        ):
            return
        nodes = self._under([tree])
        is_same = not (
            nodes & tiling.nodes
            or tiling.trees(turn) & set(walk(tree))
            or reads(tree) & self.assigned
        )
        is_inside = turn not in self.after or any(tree in walk(end) for end in self.ends)
        if is_same and is_inside and not is_conditional(turn.statement, tree):
            if any(n.work > n.launch or not asking.is_pure(n, 0) for n in nodes):
                self.invariant.append(tree)
            return
        for child in ast.iter_child_nodes(tree):
            self._find_invariants(turn, child.value if isinstance(child, ast.keyword) else child)

    def change(self, rows: int) -> Change:
        self.site.need_builtins(self.first, "len", "range", "slice")
        code, removes = _Writer(self, rows).code()
        what = f"{rows:,} of {self.tiling.length:,}"
        return Change(
            "tile",
            f"Work on {what} rows at a time.",
            self.turns,
            code,
            self._guards(),
            removes=removes,
            reorders=bool(self.tiling.partial),
            tile=(rows, self.tiling.length),
            retiled=lambda other: _Writer(self, other).code()[0],
        )

    def _guards(self) -> list[str]:
        site, tiling = self.site, self.tiling
        within = [t.statement for t in self.turns if t not in self.after]
        inputs = asking.inputs_of(self.turns, [*within, *self.ends])
        arrays, lengths = asking.arrays_in(inputs), self.lengths()
        shapes = {x.shape for x, _, _ in lengths.values()}
        (main, (_, axis, length)), *others = lengths.items()
        if len(shapes) == 1 and len({a for _, a, _ in lengths.values()}) == 1:
            guards = [f"{path}.shape == {main}.shape" for path, _ in others]
            is_mapped = all(
                n.op in ("load", "kernel", "copyto", *ELEMENTWISE) for n in tiling.nodes
            )
            ranked = {} if is_mapped and not axis and arrays.keys() == lengths.keys() else arrays
            ranked = {path: x for path, x in ranked.items() if path not in dict(others)}
        else:
            guards, ranked = [], arrays
            for path, (_, along, extent) in others:
                more = f" {'+' if extent > length else '-'} {abs(extent - length)}" * (
                    extent != length
                )
                guards.append(f"{length_of(path, along)} == {length_of(main, axis)}{more}")
        guards = [
            g
            for g in guards
            if not reads(ast.parse(g)) & set().union(*map(self._bound, self.turns)) - self.carried
        ]
        written = {
            x.buffer for n in tiling.nodes if (x := n.writes) and x.buffer.born < self.first.start
        }
        targets = {path: x for path, x in arrays.items() if x.buffer in written}
        guards += asking.apart(site, self.first, targets, arrays)
        if any(map(tiling.adds_in_a_row, tiling.partial.values())):
            guards += asking.dtypes(site, self.first, arrays)
        for name, value in tiling.fixed.items():
            guards.append(f"{name} {'is' if value is None else '=='} {value!r}")
        return [*asking.plain_types(site, self.first, inputs), *asking.ranks(ranked), *guards]

    def lengths(self) -> dict[str, tuple[Array, int, int]]:
        """For each array that is sliced: its code, and its axis with that axis's length."""
        tiling, found = self.tiling, {}
        inputs = [
            *tiling.sliced.items(),
            *((n.inputs[0].node.tree, n.outputs[0]) for n in tiling.reaching.values()),
        ]  # type: ignore[union-attr]
        for tree, x in sorted(inputs, key=lambda pair: tiling.halo(pair[1])):
            base, axis = tiling.base(x)
            if axis is None:
                base, axis = x, tiling.axis[x]
            elif base is not x:
                tree = base.node.tree  # type: ignore[union-attr]
            found.setdefault(piece(self.text, tree), (base, axis, base.shape[axis]))  # type: ignore[arg-type]
        if not found:
            raise BlockedError
        return found


def _inner(turn: Turn) -> list[Turn]:
    return [turn, *(each for inner in turn.inner for each in _inner(inner))]


def length_of(code: str, axis: int) -> str:
    return f"{emit.operand(code)}.shape[{axis}]" if axis else f"len({code})"


def part_of(code: str, axis: int, rows: str) -> str:
    return f"{emit.operand(code)}[{':, ' * axis}{rows}]"


class _Writer:
    def __init__(self, loop: Loop, rows: int) -> None:
        self.loop, self.tiling, self.text, self.step = loop, loop.tiling, loop.text, rows
        self.site, self.first = loop.site, loop.first
        self.name = loop.site.namer(loop.first)
        self.is_top_level = loop.site.is_top_level(loop.first)
        self.before: list[str] = []
        self.makers: list[str] = []  # run for the first tile
        self.fills: list[str] = []
        self.afterwards: list[str] = []
        self.scraps: list[str] = []  # deleted right after the loop
        self.spent: list[str] = []  # deleted after the statements that follow it
        self.edits: list[Edit] = []
        self.slices: dict[int, str] = {}  # the variable for each halo
        self.start = ""

    def _xp(self, x: Array) -> str:
        return self.site.alias(self.first, x.library)

    def _extent(self) -> tuple[str, str]:
        """Code for the length of the axis, and for that of the present tile."""
        tiling = self.tiling
        for code, (_, axis, length) in self.loop.lengths().items():
            if reads(ast.parse(code)) & self.loop.assigned - self.loop.carried:
                continue
            less = f" - {length - tiling.length}" * (length > tiling.length)
            return length_of(code, axis) + less, code
        raise BlockedError

    def _slice(self, tree: Any, x: Array, rows: str) -> Edit:
        """`a[rows, None]` for `a[:, None]`, and otherwise `a[1:][rows]`."""
        axis = self.tiling.axis[x]
        if x.node and x.node.op == "view":
            items = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
            values = [x.node.turn.values.get(item) for item in items]
            made = [
                i
                for i, v in zip(items, values, strict=True)
                if type(v) is slice or getattr(v, "value", 0) is None
            ]
            is_spelt = len(made) > axis and not any(
                getattr(v, "value", 0) is ...
                or type(v) is tuple
                or type(getattr(v, "value", 0)) is slice
                for v in values
            )
            if is_spelt and self.text.of(made[axis]).strip() == ":":
                return self.text.replace(made[axis], rows)
        end = self.text.end(tree)
        return Edit(end, end, f"[{':, ' * axis}{rows}]")

    def code(self) -> tuple[str, set[str]]:
        loop, tiling = self.loop, self.tiling
        self.length = self._extent()[0]
        if (short := self._in_one_statement()) is not None:
            return short, set()
        self.start = self.name("start first begin offset")
        self._edit_the_inputs()
        self._collect_the_names()
        body = [
            f"{name} = slice({self.start}, {self.start} + {self.step + extra})"
            for extra, name in self.slices.items()
        ]
        for turn in loop.inside:
            body += self._ends(turn) if turn in loop.after else [self._commented(turn)]
        body += [f"if {self.start} == 0:", *map(indented, self.makers)] if self.makers else []
        count = f"{self.length} or 1"
        noun = "rows" if set(tiling.axis[x] for x in tiling.sliced.values()) <= {0} else "slices"
        lines = [*map(self._commented, loop.ahead), *self.before]
        header, remark = (
            f"for {self.start} in range(0, {count}, {self.step}):",
            f"# {self.step:,} {noun} at a time, to save memory",
        )
        lines += (
            [f"{header}  {remark}"]
            if len(header + remark) + 2 <= self.site.room(self.first)
            else [remark, header]
        )
        lines += map(indented, body + self.fills)
        last = next((t for t in reversed(loop.inside) if t not in loop.after), None)
        left = [name for name in sorted(loop.scraps - loop.carried) if last and name in last.after]
        if self.is_top_level:
            lines.append(
                f"del {', '.join([*left, *self.scraps, *self.slices.values(), self.start])}"
            )
        lines += [*self.afterwards, *self._after()]
        if (
            self.is_top_level
            and self.spent
            and not (loop.leaves and isinstance(loop.turns[-1].statement, ast.Expr))
        ):
            lines.append(f"del {', '.join(self.spent)}")
        return "\n".join(lines), loop.scraps if self.is_top_level else set()

    def _commented(self, turn: Turn, edits: list[Edit] | None = None) -> str:
        """A statement, with the comments and blank lines that stood above it."""
        statement, turns = turn.statement, self.loop.turns
        first = (
            statement.lineno
            if turn is turns[0]
            else (turns[turns.index(turn) - 1].statement.end_lineno or 0) + 1
        )
        if edits is None:
            edits = [] if turn in self.loop.ahead else self.edits
        code = self.text.span(first, statement.end_lineno or 0, edits)
        return emit.dedented(code, self.text.indent(statement))

    def _rows(self, extra: int = 0) -> str:
        if extra not in self.slices:
            if extra and 0 not in self.slices:
                self._rows()
            self.slices[extra] = self.name(
                f"{self.slices[0]}_and_{extra}" if extra else "rows block piece"
            )
        return self.slices[extra]

    def _edit_the_inputs(self) -> None:
        tiling, text = self.tiling, self.text
        self._rows()
        self.edits += [
            self._slice(tree, x, self._rows(tiling.halo(x))) for tree, x in tiling.sliced.items()
        ]
        for tree in sorted([*tiling.whole, *self.loop.invariant], key=text.start):
            name = self.name(_name_for(tree))
            self.before.append(f"{name} = {piece(text, tree)}")
            self.spent.append(name)
            x = tiling.whole.get(tree)
            self.edits.append(
                text.rename(
                    tree, part_of(name, tiling.axis[x], self._rows(tiling.halo(x))) if x else name
                )
            )
        for tree, node in tiling.reaching.items():
            x = node.outputs[0]
            code = halo.on_a_tile(
                self.site,
                node,
                tiling.axis[x],
                self._rows(tiling.halo(x)),
                self.start,
                self.step + tiling.halo(x),
            )
            self.edits.append(text.replace(tree, code))
        for call, node in tiling.triangles.items():
            shift = f"{'-' if tiling.axis[node.inputs[0]] else '+'} {self.start}"
            given = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
            if given:
                self.edits.append(
                    text.replace(given[0], f"{emit.operand(text.of(given[0]))} {shift}")
                )
            else:
                self.edits.append(
                    Edit(
                        text.end(call) - 1,
                        text.end(call) - 1,
                        f", {shift.replace('+ ', '').replace('- ', '-')}",
                    )
                )

    def _collect_the_names(self) -> None:
        """A result's tiles get another name in the loop, and so do names that it reads from before."""
        loop, text = self.loop, self.text
        for name in sorted({*loop.named, *loop.carried}):
            is_only = len(loop.results) == 1 and name in loop.named
            part = self.name(f"part {name}_part" if is_only else f"{name}_part")
            self.scraps.append(part)
            has_begun = False
            for turn in loop.inside:
                names = [
                    n for n in walk(turn.statement) if isinstance(n, ast.Name) and n.id == name
                ]
                if turn in loop.after:
                    names = [n for n in names if any(n in walk(end) for end in loop.ends)]
                stores = name in loop._bound(turn) and turn not in loop.after
                own = [
                    n
                    for n in names
                    if has_begun
                    or (stores and (name not in loop.carried or isinstance(n.ctx, ast.Store)))
                ]
                self.edits += [text.replace(n, part) for n in own]
                has_begun |= stores
            if name in loop.named:
                self._collect(name, part, loop.named[name], is_read=name in loop.carried)

    def _collect(self, name: str, part: str, x: Array, *, is_read: bool = False) -> None:
        axis = self.tiling.axis[x]
        if x in self.tiling.picked:
            pieces = self.name(f"{name}_parts")
            self.before.append(f"{pieces} = []")
            self.fills.append(f"{pieces}.append({part})")
            self.afterwards += [
                f"{name} = {self._xp(x)}.concatenate({pieces}{f', {axis}' * bool(axis)})",
                f"del {pieces}",
            ]
            return
        whole = name
        if (
            is_read or self.first.is_guarded
        ):  # the old value must stay until the new one is complete
            whole = self.name(f"new_{name}")
            self.afterwards += [f"{name} = {whole}", f"del {whole}"]
        others = [f"{part}.shape[{i}]" for i in range(axis)]
        shape = f"({', '.join([*others, self.length, f'*{part}.shape[{axis + 1}:]'])})"
        head = f"{whole} = {self._xp(x)}.empty"
        self.makers.append(
            emit.call(head, [shape, f"{part}.dtype"], self.site.room(self.first) - 8)
        )
        self.fills.append(f"{part_of(whole, axis, self._rows())} = {part}")

    def _ends(self, turn: Turn) -> list[str]:
        """The lines in the loop for a statement that ends after it."""
        text, lines, room = self.text, [], self.site.room(turn) - 4
        self.replaced = getattr(self, "replaced", {})
        for tree in sorted(
            (t for t in self.loop.ends if t in walk(turn.statement)), key=text.start
        ):
            code, end = piece(text, tree, self.edits), self.loop.ends[tree]
            target = (
                assigned_name(turn.statement)
                if tree is getattr(turn.statement, "value", None)
                else None
            )
            is_free = not self.first.is_guarded and not any(
                target in mentions(t.statement) for t in self.loop.turns if t is not turn
            )
            is_direct = bool(target) and is_free and target not in reads(turn.statement)
            if type(end) is Array:
                subject = assigned_name(turn.statement)
                name = self.name(f"{subject}_input" if subject else "result values")
                part = self.name("part" if len(self.loop.results) == 1 else f"{name}_part")
                lines.append(emit.statement(f"{part} = ", code, room))
                self.scraps.append(part)
                self._collect(name, part, end)
            else:
                is_direct &= not (end.combine == "mean" and end.inputs[0] in self.tiling.picked)
                name = target if target and is_direct else self.name(self._total_for(turn, end))
                lines += self._accumulate(tree, end, name, code, room)
            if name != target:
                self.spent.append(name)
            self.replaced.setdefault(tree, name)
        return lines

    def _total_for(self, turn: Turn, node: Node) -> str:
        noun = (
            "total" if node.inputs[0] in self.tiling.picked else _TOTALS.get(node.combine, "found")
        )
        subject = assigned_name(turn.statement)
        return f"{subject}_{noun} {noun}" if subject else f"{noun} running_{noun}"

    def _accumulate(self, tree: Any, node: Node, name: str, code: str, room: int) -> list[str]:
        x = node.inputs[0]
        if node.combine in ("max", "min"):
            part = self.name(f"{name}_part")
            self.scraps.append(part)
            better = f"{self._xp(x)}.{node.combine}imum({name}, {part})"
            return [
                emit.statement(f"{part} = ", code, room),
                f"{name} = {better} if {self.start} else {part}",
            ]
        self.before.append(f"{name} = {_STARTS[node.combine]}")
        head = f"{name} {_SIGNS[node.combine]}= "
        if node.combine != "mean":
            return [emit.statement(head, code, room)]
        if x not in self.tiling.picked:
            share = f"len(range({self.length})[{self._rows()}]) / {emit.operand(self.length)}"
            return [emit.statement(head, f"{code} * ({share})", room)]
        if node.outputs[0].ndim or x.dtype.itemsize < 4:
            raise BlockedError
        given = (
            tree.func.value
            if node.turn.values.get(getattr(tree.func, "value", None)) is x
            else tree.args[0]
        )
        values, count = piece(self.text, given, self.edits), self.name("count")
        lines = []
        if not values.isidentifier():
            lines.append(emit.statement(f"{(part := self.name('picked'))} = ", values, room))
            self.scraps.append(values := part)
        self.before.append(f"{count} = 0")
        self.spent.append(count)
        self.replaced[tree] = f"({name} / {count})"
        return [*lines, f"{head}{values}.sum()", f"{count} += {values}.size"]

    def _after(self) -> list[str]:
        lines = []
        for turn in self.loop.after:
            ends = [tree for tree in self.loop.ends if tree in walk(turn.statement)]
            value = getattr(turn.statement, "value", None)
            codes = {
                t: self.replaced[t].strip("()") if t is value else self.replaced[t] for t in ends
            }
            code = self._commented(
                turn, [self.text.rename(tree, code) for tree, code in codes.items()]
            )
            if value in codes and codes[value] == assigned_name(turn.statement):
                comments = [line for line in code.split("\n")[:-1] if line.startswith("#")]
                self.before[:0] = [*comments, *emit.comments_in(self.text, turn.statement)]
                lines += [*comments, *emit.comments_in(self.text, turn.statement)]
            else:
                lines.append(code)
        return lines

    def _in_one_statement(self) -> str | None:
        """A small result is simply joined from its tiles."""
        loop, tiling, text = self.loop, self.tiling, self.text
        statement: Any = self.first.statement
        value = getattr(statement, "value", None)
        x = self.first.values.get(value)
        is_plain = not (
            tiling.whole or tiling.reaching or tiling.triangles or tiling.partial or loop.invariant
        )
        if (
            len(loop.turns) > 1
            or not is_plain
            or loop.results != [x]
            or any(n.writes and n.writes.buffer.born < self.first.start for n in tiling.nodes)
        ):
            return None
        assert type(x) is Array
        if x.nbytes > self.site.aim.tile_bytes / 2 and x not in tiling.picked:
            return None
        i = emit.unused("i j k", mentions(statement))
        edits = [
            self._slice(t, y, f"{i} : {i} + {self.step + tiling.halo(y)}")
            for t, y in tiling.sliced.items()
        ]
        count = f"{self.length} or 1"
        inner = [piece(text, value, edits), f"for {i} in range(0, {count}, {self.step})"]
        room, axis = self.site.room(self.first), f", {tiling.axis[x]}" * bool(tiling.axis[x])
        head = text.between(text.start(statement), text.start(value)).rstrip("( \n") + " "
        head = f"{head.lstrip()}{self._xp(x)}.concatenate(["
        code = f"{head}{' '.join(inner)}]{axis})"
        if len(code) > room:
            code = "\n".join([head, *map(indented, inner), f"]{axis})"])
        remark = f"# {self.step:,} {'slices' if axis else 'rows'} at a time, to save memory"
        return "\n".join([*emit.comments_in(text, statement), remark, code])


def _name_for(tree: ast.expr) -> str:
    """`x_mean` for `x.mean()` or `np.mean(x)`."""
    if isinstance(tree, ast.Call) and (verb := getattr(tree.func, "attr", None)):
        owners = [base_of(part) for part in (*tree.args[:1], getattr(tree.func, "value", tree))]
        noun = next((f"{part.id}_" for part in owners[:1] if isinstance(part, ast.Name)), "")
        return f"{noun}{verb}"
    return "common shared"
