"""Follows one axis through some statements, to see whether they can run on tiles of it."""

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from ..code.emit import BlockedError, piece
from ..code.liveness import reads
from ..code.text import base_of, walk
from ..graph import Array, Node, Plain, Visit, concrete, parts
from ..ops.table import ELEMENTWISE, ROWS
from .region import Region, has_firm_edges, may_skip_an_axis, terms_of
from .site import is_pure

_MOST_HALO, FLATTENING = 64, ("ravel", "flatten")
_DIAGONAL = ("triu", "tril", "fill_diagonal", "eye", "identity")
_OF_ANY_LENGTH = ("sum", "mean", "any", "all", "histogram")  # a mask may pick none of a tile
_SUMS = ("sum", "mean", "nansum", "einsum", "std", "var", "linalg.norm")
_PAIRWISE = 4096  # longer sums in single precision depend visibly on their order


class Tiling:
    """Everything that runs along with one axis of one array. It raises if that cannot be tiled."""

    def __init__(self, region: Region, seed: Array, axis: int) -> None:
        self.region = region
        self.axis: dict[Array, int] = {}
        self.sliced: dict[ast.expr, Array] = {}  # inputs, of which each tile takes a part
        self.whole: dict[ast.expr, Array] = {}  # expressions to compute once, and then slice
        self.reaching: dict[ast.expr, Node] = {}  # rolls and filters of inputs, which look sideways
        self.diagonals: dict[ast.Call, Node] = {}  # calls whose diagonal moves with the tile
        self.counts: list[ast.expr] = []  # numbers that have to be the tile's length
        self.partial: dict[ast.expr, Node] = {}  # reductions over the axis
        self.gathered: dict[ast.expr, Array] = {}  # expressions that are needed whole
        self.picked: dict[Array, Hashable] = {}  # selections, with their masks
        self.fixed: dict[str, Any] = {}  # variables that must keep their values
        self._trees: dict[Visit, set[ast.AST]] = {}
        self._links: set[tuple[Node, Hashable]] = set()
        self._pending = [(seed, axis)]
        while self._pending:
            self._add(*self._pending.pop())
        self.nodes = {node for node, _ in self._links}
        self._check_selections()
        self.length = min(x.shape[a] for x, a in self.axis.items() if x not in self.picked)
        self._check_nodes()

    def halo(self, x: Array) -> int:
        return 0 if x in self.picked else x.shape[self.axis[x]] - self.length

    @property
    def reordered(self) -> list[Node]:
        """The reductions that add or multiply floats in another order. Whole numbers are exact."""
        nodes = (node for node in self.partial.values() if node.combine not in ("max", "min"))
        return [node for node in nodes if _adds_floats(node)]

    def _blocked(self, node: Node, why: str = "") -> BlockedError:
        code = piece(node.visit.text, node.tree) if isinstance(node.tree, ast.expr) else ""
        return BlockedError(f"`{code}` {why}" * bool(code and why))

    def _add(self, x: Array, axis: int) -> None:
        if x in self.axis:
            if self.axis[x] != axis:
                raise BlockedError
            return
        region, node = self.region, x.node
        if node is None or region.is_outside(x) or x not in node.outputs:  # or branches merged it
            raise BlockedError
        self.axis[x] = axis
        tree: Any = node.tree
        if region.is_input(x):
            self.sliced[tree] = x
            self._pending += [(other, axis) for other in region.same_place[tree]]
        elif not self._link(
            node, self._label(node, len(node.inputs) + node.outputs.index(x), axis), axis
        ):
            self._take_whole(node, x, axis)
        for user, slot in region.uses.get(x, ()):
            if not (self._link(user, self._label(user, slot, axis), axis) or self._flatten(user)):
                self._gather(user, x)
        for user, label in region.measures.get((x, axis), ()):
            if not region.is_input(user.outputs[0]):
                self._link(user, label, axis)

    def _label(self, node: Node, slot: int, axis: int) -> Hashable:
        if node.op in _DIAGONAL and isinstance(node.tree, ast.Call) and self.region.is_own(node):
            is_square = len(node.numbers) == 1
            if node.inputs[0].ndim == 2 if node.inputs else is_square:
                self.diagonals[node.tree] = node
                return "diagonal"
        return node.axes[slot][axis] if node.axes else None

    def _link(self, node: Node, label: Hashable, axis: int) -> bool:
        """Add a node's axes that have a label. False if its results do not share it."""
        if label is None:
            return False
        arrays, count = [*node.inputs, *node.outputs], len(node.inputs)
        if label == "diagonal":
            found = [(x, axis) for x in arrays]
        else:
            found = [
                (x, axes.index(label))
                for x, axes in zip(arrays, node.axes, strict=True)
                if label in axes
            ]
            is_made = any(label in axes for axes in node.axes[count:]) or bool(node.writes)
            if not is_made:
                if not (
                    node.combine and self.region.is_own(node) and isinstance(node.tree, ast.expr)
                ):
                    return False
                self.partial[node.tree] = node
        if (node, label) not in self._links:
            self._links.add((node, label))
            self._pending += found
            numbers = (n for n, own in node.extents if own == label)
            lengths = (n for n in numbers if self.follows(n) or not _is_count(node, label))
            self._pending += [n.length for n in lengths if n.length]
        return True

    def _flatten(self, node: Node) -> bool:
        """A histogram takes no notice of the shape, so a tile may be flattened on its way there."""
        users = [user for out in node.outputs for user, _ in self.region.uses.get(out, ())]
        if node.op not in FLATTENING or [u.combine for u in users] != ["histogram"]:
            return False
        (flat,), (user,) = node.outputs, users
        is_weighted = sum(axes == (0,) for axes in user.axes) > 1
        if is_weighted or user.inputs[0] is not flat or not self.region.is_own(user):
            return False
        self.axis[flat], self.picked[flat] = 0, node
        self._links.add((node, "flat"))
        return self._link(user, 0, 0)

    def _take_whole(self, node: Node, x: Array, axis: int) -> None:
        tree: Any = node.tree
        looks_sideways = node.is_direct and (node.op == "roll" or node.op.startswith("ndimage."))
        if looks_sideways and self.region.is_own(node) and self.region.is_input(node.inputs[0]):
            self.reaching[tree] = node
            self._pending += [(other, axis) for other in self.region.same_place[tree]]
        elif self.region.is_own(node) and node.visit.values.get(tree) is x:
            self.whole[tree] = x
        else:
            raise self._blocked(node, "cannot be made a part at a time")

    def _gather(self, user: Node, x: Array) -> None:
        trees = [tree for tree, value in user.visit.values.items() if value is x]
        if not self.region.is_own(user) or not trees or isinstance(trees[0], ast.Name):
            why = "is not understood" if user.op == "opaque" else "needs its whole operand at once"
            raise self._blocked(user, "" if user.writes else why)
        self.gathered[trees[0]] = x

    def _check_selections(self) -> None:
        """What masks pick from a tile lines up only with what the same mask picks."""
        versions: dict[object, int] = defaultdict(int)  # how often each buffer has been written
        for node in self.region.nodes:
            given = [x for x in node.inputs if x in self.axis]
            masks = {self.picked.get(x) for x in given}
            if node.op in ("select", "scatter") and (node, "picked") in self._links:
                mask = node.inputs[1]
                key: Hashable = (node.visit, ast.dump(mask.tree))
                if mask.node and mask.node.op == "load":
                    key = (
                        mask.buffer,
                        versions[mask.buffer],
                        node.visit.frame,
                        ast.dump(mask.tree),
                    )
                if [self.picked.get(x) for x in given] != [None, None, key][: len(given)]:
                    raise BlockedError
                self.picked |= dict.fromkeys(node.outputs, key)
            elif masks - {None}:
                is_fine = node.op in ("load", *ELEMENTWISE) or node.combine in _OF_ANY_LENGTH
                if (len(masks) > 1 or not is_fine) and node in self.nodes:
                    raise BlockedError
                self.picked |= {x: masks.pop() for x in node.outputs[:1] if x in self.axis}
            if node.writes:
                versions[node.writes.buffer] += 1

    def is_tainted(self, value: Any) -> bool:
        """Whether a number in it would be another for a tile."""
        lengths = (length for x in parts(value) if type(x) is Plain for length in x.lengths)
        return any(self.axis.get(x) == axis for x, axis in lengths)

    def _check_nodes(self) -> None:
        halos = {self.halo(x) for x in self.axis}
        if max(halos) > min(_MOST_HALO, self.length // 4) or (self.picked and max(halos)):
            raise BlockedError
        counters = {n.inputs[1].node for n in self.nodes if n.op == "gather" and n.extents}
        for node in self.region.nodes:
            if node not in counters:
                self._check_numbers(node)
        for node in self.partial.values():
            if any(self.halo(x) for x in node.inputs if x in self.axis):
                raise BlockedError
            if node in self.reordered and any(
                x.dtype == "f2" for x in (*node.inputs, *node.outputs)
            ):
                raise self._blocked(node, "could overflow in tiles of half precision")
            if self.adds_in_a_row(node) and np.finfo(node.inputs[0].dtype).bits < 64:
                raise self._blocked(node, "would round differently in tiles")
            if node.combine == "histogram" and not has_firm_edges(self.region, node):
                raise self._blocked(node, "needs the two ends of its range written out")
        square = [x for n in self.diagonals.values() for x in (*n.inputs, *n.outputs)]
        if any(map(self.halo, [*self.gathered.values(), *square])) or (self.counts and max(halos)):
            raise BlockedError

    def _check_numbers(self, node: Node) -> None:
        """No number may depend on the length of the axis, unless it gives a tile that length."""
        region, is_own = self.region, self.region.is_own(node)
        if is_own and node.outputs and region.is_input(node.outputs[0]):
            if self.is_tainted([node.numbers, [number for number, _ in node.extents]]):
                raise BlockedError
            return
        others = [number for number, _ in node.extents if not number.length]
        numbers = [] if node.tree in self.diagonals and not node.inputs else node.numbers
        if self.is_tainted([numbers, node.settings, others]):
            raise self._blocked(node, "uses the length of the axis")
        if node.op == "branch" and is_own:  # where a test is not steady, both sides were followed
            for setting in (s for s in node.settings if s.is_known and s.is_steady):
                self._fix(setting, node)
            return
        if node not in self.nodes and node.op != "branch":
            return
        if not node.is_direct:
            raise self._blocked(node, "is called through a variable")
        for setting in node.settings:
            self._fix(setting, node)
        for number, label in node.extents:
            if (node, label) in self._links and not self.follows(number):
                (self._count if _is_count(node, label) else self._fix)(number, node)

    def follows(self, number: Plain) -> bool:
        """Whether it is the length of an array that these statements read, and so of its tile."""
        return number.length is not None and not self.region.is_outside(number.length.array)

    def _count(self, number: Plain, node: Node) -> None:
        """A length that is written out, or is in a variable, is replaced where it is used."""
        call: Any = node.inputs[1].tree if node.op == "gather" else node.tree
        if not self.region.is_own(node):
            raise self._blocked(node, "has the length of the axis written into it")
        given = (t for arg in call.args for t in getattr(arg, "elts", [arg]))
        if (tree := next((t for t in given if node.visit.values[t] is number), None)) is None:
            raise BlockedError
        self.counts.append(tree)

    def adds_in_a_row(self, node: Node) -> bool:
        """NumPy sums pairwise only along the last axis. Its other sums drift, and tiles less so."""
        x, out = node.inputs[0], node.outputs[0]
        is_sum = node.op in _SUMS and x.dtype.kind in "fc"
        is_inner = out.size == 1 or (self.axis.get(x) == x.ndim - 1 and x.is_contiguous)
        return x.library == "numpy" and is_sum and not is_inner and self.length > _PAIRWISE

    def _fix(self, setting: Plain, node: Node) -> None:
        """An argument such as `axis` must be a literal here, or a variable that we can assert."""
        region = self.region
        is_harmless = isinstance(setting.value, type | float) or hasattr(setting.value, "kind")
        if is_harmless and node.op != "branch" and not may_skip_an_axis(node, setting.value):
            return
        if not (setting.is_known and setting.is_steady):
            raise self._blocked(node, "depends on the data")
        for index in region.pickers.get(setting, ()):
            self._fix(index, node)
        if setting.born < region.visits[0].number:
            variables = {**region.frame.globals, **region.visits[0].before}
            plain = (name for name, value in variables.items() if type(value) in (Plain, tuple))
            holders = [name for name in plain if setting in parts(variables[name])]
            visits = {*region.visits, *(each.visit for each in region.nodes)}
            read = set().union(*(reads(visit.statement) for visit in visits))
            if names := [name for name in holders if name in read]:
                self.fixed |= {name: concrete(variables[name]) for name in names}
            elif terms := terms_of(node.visit, setting):
                for term in terms:
                    self._fix(term, node)
            else:
                raise self._blocked(node, "depends on an argument")

    def check_effects(self, after: set[Node], once: set[Node]) -> None:
        """Nodes run on each tile, but those `after` the loop and those run `once` before it."""
        region = self.region
        times = {node.time for node in once}
        written: dict[Any, list[Array]] = defaultdict(list)
        for node in region.nodes:
            if node in after:
                continue
            if node.writes in self.axis:
                written[node.writes.buffer].append(node.writes)
            elif node.writes and node.writes.buffer.born < region.visit_of(node).start:
                raise self._blocked(node, "changes an array that is not tiled")
            elif node not in once and node.reaches in times:
                raise self._blocked(node, "would be changed by each tile")
            elif not is_pure(node, region.start, may_draw=node in once):
                is_random = node.op in ROWS and ROWS[node.op].is_random
                raise self._blocked(
                    node, "would draw other numbers" if is_random else "is not understood"
                )
        for buffer in written:
            self._check_writes(buffer, after)

    def _check_writes(self, buffer: Any, after: set[Node]) -> None:
        """A tile may write only what no other tile reads or writes."""
        region = self.region
        if any(x.buffer is buffer and self.halo(x) for x in self.axis):
            raise BlockedError("a tile would overwrite what the next one reads")
        if buffer.born >= region.start:
            return
        if region.visits[0].is_guarded:
            raise BlockedError("a handled error would leave its target half written")
        for node in (n for n in region.nodes if n.op not in ("load", "view") and n not in after):
            if any(x.buffer is buffer and x not in self.axis for x in node.inputs):
                raise BlockedError("a tile would overwrite what the next one reads")
        last = max(
            n.time
            for n in region.nodes
            if n not in after and n.writes and n.writes.buffer is buffer
        )
        if any(x.buffer is buffer for node in after if node.time < last for x in node.inputs):
            raise BlockedError("a tile would overwrite what is read after the loop")
        if len(set(self._rows_of(buffer))) > 1:
            raise BlockedError("a tile would overwrite what the next one reads")

    def _rows_of(self, buffer: Any) -> Iterator[Hashable]:
        for tree, x in self.sliced.items():
            if x.buffer is buffer:
                base, axis = self.base(x)
                is_whole = axis is not None and base.shape[axis] == x.shape[self.axis[x]]
                yield (
                    (ast.unparse(base_of(tree)), axis)
                    if is_whole
                    else (ast.unparse(tree), self.axis[x])
                )

    def base(self, x: Array) -> tuple[Array, int | None]:
        """The variable that an input is a slice of; and its axis, if literal slices lead there."""
        axis: Any = self.axis[x]
        while x.node and x.node.op == "view":
            label = None if axis is None else x.node.axes[1][axis]
            bounds = [n for n, own in x.node.extents if own == label]
            is_literal = all(n.born >= self.region.visits[0].number for n in bounds)
            axis = x.node.axes[0].index(label) if label is not None and is_literal else None
            x = x.node.inputs[0]
        return x, axis

    def trees(self, visit: Visit) -> set[ast.AST]:
        """The expressions of a statement whose values are tiles."""
        if visit not in self._trees:
            values = (pair for pair in visit.values.items() if type(pair[1]) is not Plain)
            own = {
                tree
                for tree, value in values
                if any(type(x) is Array and x in self.axis for x in parts(value))
            }
            self._trees[visit] = own.union(*map(self.trees, visit.inner))
        return self._trees[visit]


def _adds_floats(node: Node) -> bool:
    data = node.inputs[0] if node.combine == "mean" else node.outputs[0]
    return data.dtype.kind in "fc"


def _is_count(node: Node, label: Hashable) -> bool:
    return node.op == "reshape" or label == ("picked", 0)


def is_conditional(statement: ast.stmt, tree: ast.AST) -> bool:
    """Whether an expression in a statement may be evaluated never, or more than once."""
    kinds: tuple[type, ...] = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.For)
    kinds += (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
    return any(isinstance(n, kinds) and tree in walk(n) for n in walk(statement))
