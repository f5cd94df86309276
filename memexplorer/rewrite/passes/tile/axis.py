"""Follows one axis through some statements, to see whether they can run on tiles of it."""

import ast
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from ...code.emit import BlockedError, piece
from ...graph import Array, Node, Plain, Visit, concrete, parts
from ...model.rounding import is_float
from ...ops.backends import backend_of
from ...ops.indexing import PICKED, PICKED_ROWS
from ...ops.table import ELEMENTWISE, row_of
from ..steps import elements
from .region import Region, has_firm_edges, may_skip_an_axis, terms_of

_MOST_HALO = 64  # rows by which one array may be longer than another, as in a stencil
_OF_ANY_LENGTH = ("sum", "mean", "any", "all", "histogram")  # totals that an empty tile can add to
_PAIRWISE = 4096  # longer sums in single precision depend visibly on their order


def blocked(node: Node, why: str) -> BlockedError:
    """Returns the error which tells the user that a node's code prevents tiling, and why."""
    code = piece(node.visit.text, node.tree) if isinstance(node.tree, ast.expr) else ""
    return BlockedError(f"`{code}` {why}" if code and why else "")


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
        """Returns by how many rows an array is longer than the shortest along the axis."""
        return 0 if x in self.picked else x.shape[self.axis[x]] - self.length

    @property
    def reordered(self) -> list[Node]:
        """The reductions that add or multiply floats in another order. Whole numbers are exact."""
        nodes = (node for node in self.partial.values() if node.combine not in ("max", "min"))
        return [node for node in nodes if _adds_floats(node)]

    @property
    def may_round(self) -> list[Node]:
        """The steps in which the library may add in another order for operands of another shape."""
        nodes = (node for node in self.region.nodes if node in self.nodes and is_float(node))
        return [node for node in nodes if (node.work or node.combine) and not _is_exact(node)]

    def _add(self, x: Array, axis: int) -> None:
        """Adds one axis of an array, and queues the axes that run side by side with it."""
        if x in self.axis:
            if self.axis[x] != axis:
                raise BlockedError
            return
        region, node = self.region, x.node
        if node is None or region.is_outside(x) or x not in node.outputs:  # or branches merged it
            raise BlockedError
        self.axis[x] = axis
        tree: Any = node.tree
        slot = len(node.inputs) + node.outputs.index(x)
        if region.is_input(x):
            self.sliced[tree] = x
            self._pending += [(other, axis) for other in region.same_place[tree]]
        elif not self._link(node, self._label(node, slot, axis), axis):
            self._take_whole(node, x, axis)
        for user, slot in region.uses.get(x, ()):
            if not (self._link(user, self._label(user, slot, axis), axis) or self._flatten(user)):
                self._gather(user, x)
        for user, label in region.measures.get((x, axis), ()):
            if not region.is_input(user.outputs[0]):
                self._link(user, label, axis)

    def _label(self, node: Node, slot: int, axis: int) -> Hashable:
        has_diagonal = row_of(node.op).has_diagonal and self.region.is_own(node)
        if has_diagonal and isinstance(node.tree, ast.Call):
            is_matrix = node.inputs[0].ndim == 2 if node.inputs else len(node.numbers) == 1
            if is_matrix:
                self.diagonals[node.tree] = node
                return "diagonal"
        return node.axes[slot][axis] if node.axes else None

    def _link(self, node: Node, label: Hashable, axis: int) -> bool:
        """Adds a node's axes that have a label. Returns False if the node cannot run on tiles."""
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
                can_combine = node.combine and self.region.is_own(node)
                if not (can_combine and isinstance(node.tree, ast.expr)):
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
        """Lets a tile be flattened on its way to a histogram. Returns whether this node does so."""
        users = [user for out in node.outputs for user, _ in self.region.uses.get(out, ())]
        if not row_of(node.op).flattens or [u.combine for u in users] != ["histogram"]:
            return False
        (flat,), (user,) = node.outputs, users
        is_weighted = sum(axes == (0,) for axes in user.axes) > 1
        if is_weighted or user.inputs[0] is not flat or not self.region.is_own(user):
            return False
        self.axis[flat], self.picked[flat] = 0, node
        self._links.add((node, "flat"))
        return self._link(user, 0, 0)

    def _take_whole(self, node: Node, x: Array, axis: int) -> None:
        """Notes a result that cannot be made from tiles, so that each tile takes a part of it."""
        tree: Any = node.tree
        looks_sideways = node.is_direct and row_of(node.op).reads_neighbours
        if looks_sideways and self.region.is_own(node) and self.region.is_input(node.inputs[0]):
            self.reaching[tree] = node
            self._pending += [(other, axis) for other in self.region.same_place[tree]]
        elif self.region.is_own(node) and node.visit.values.get(tree) is x:
            self.whole[tree] = x
        else:
            raise blocked(node, "cannot be made a part at a time")

    def _gather(self, user: Node, x: Array) -> None:
        """Notes an expression whose user needs all of it, so that its tiles are joined first."""
        trees = [tree for tree, value in user.visit.values.items() if value is x]
        if not self.region.is_own(user) or not trees or isinstance(trees[0], ast.Name):
            why = "is not understood" if user.op == "opaque" else "needs its whole operand at once"
            raise blocked(user, "" if user.writes else why)
        self.gathered[trees[0]] = x

    def _check_selections(self) -> None:
        """Raises if what a mask picks from a tile meets anything but what the same mask picks."""
        versions: dict[object, int] = defaultdict(int)  # how often each buffer has been written
        for node in self.region.nodes:
            given = [x for x in node.inputs if x in self.axis]
            masks = {self.picked.get(x) for x in given}
            if node.op in ("select", "scatter") and (node, PICKED) in self._links:
                mask = node.inputs[1]
                key: Hashable = (node.visit, ast.dump(mask.tree))
                if mask.node and mask.node.op == "load":
                    contents = (mask.buffer, versions[mask.buffer])
                    key = (contents, node.visit.frame, ast.dump(mask.tree))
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

    def has_tiles(self, value: Any) -> bool:
        """Whether a value is or holds an array that has the axis."""
        return any(type(x) is Array and x in self.axis for x in parts(value))

    def is_tainted(self, value: Any) -> bool:
        """Whether a value holds a number that depends on the length of the axis."""
        lengths = (length for x in parts(value) if type(x) is Plain for length in x.lengths)
        return any(self.axis.get(x) == axis for x, axis in lengths)

    def _check_nodes(self) -> None:
        halo = max(map(self.halo, self.axis))
        if halo > min(_MOST_HALO, self.length // 4) or (self.picked and halo):
            raise BlockedError
        counters = {n.inputs[1].node for n in self.nodes if n.op == "gather" and n.extents}
        for node in self.region.nodes:
            if node not in counters:
                self._check_numbers(node)
        for node in self.partial.values():
            self._check_reduction(node)
        square = [x for n in self.diagonals.values() for x in (*n.inputs, *n.outputs)]
        if any(map(self.halo, [*self.gathered.values(), *square])) or (self.counts and halo):
            raise BlockedError

    def _check_reduction(self, node: Node) -> None:
        if any(self.halo(x) for x in node.inputs if x in self.axis):
            raise BlockedError
        if node in self.reordered and any(x.dtype == "f2" for x in (*node.inputs, *node.outputs)):
            raise blocked(node, "could overflow in tiles of half precision")
        if self._adds_in_order(node) and np.finfo(node.inputs[0].dtype).bits < 64:
            raise blocked(node, "would round differently in tiles")
        if node.combine == "histogram" and not has_firm_edges(self.region, node):
            raise blocked(node, "needs the two ends of its range written out")

    def _check_numbers(self, node: Node) -> None:
        """Raises if a number depends on the length of the axis, unless a tile's can replace it."""
        region, is_own = self.region, self.region.is_own(node)
        if is_own and node.outputs and region.is_input(node.outputs[0]):
            if self.is_tainted([node.numbers, [number for number, _ in node.extents]]):
                raise BlockedError
            return
        others = [number for number, _ in node.extents if not number.length]
        numbers = [] if node.tree in self.diagonals and not node.inputs else node.numbers
        if self.is_tainted([numbers, node.settings, others]):
            raise blocked(node, "uses the length of the axis")
        if node.op != "branch":
            if node in self.nodes:
                self._fix_the_arguments(node)
            return
        if isinstance(node.tree, ast.IfExp):
            self._check_arms(node.visit, node.tree)
        if is_own:  # where a test is not steady, both sides were followed
            for setting in (s for s in node.settings if s.is_known and s.is_steady):
                self._fix(setting, node)
        else:
            self._fix_the_arguments(node)

    def _check_arms(self, visit: Visit, tree: ast.IfExp) -> None:
        """Raises if an `a if test else b` is a tile for one outcome, and not for the other."""
        values = [visit.values[t] for t in (tree, tree.body, tree.orelse) if t in visit.values]
        if len(set(map(self.has_tiles, values))) > 1:
            raise BlockedError

    def _fix_the_arguments(self, node: Node) -> None:
        if not node.is_direct:
            raise blocked(node, "is called through a variable")
        for setting in node.settings:
            self._fix(setting, node)
        for number, label in node.extents:
            if (node, label) not in self._links or self.follows(number):
                continue
            if _is_count(node, label):
                self._count(number, node)
            else:
                self._fix(number, node)

    def follows(self, number: Plain) -> bool:
        """Whether a number is the length of an array that is read here, and so of its tile."""
        return number.length is not None and not self.region.is_outside(number.length.array)

    def _count(self, number: Plain, node: Node) -> None:
        """Notes the argument that gives the length of the axis, so that a tile's replaces it."""
        call: Any = node.inputs[1].tree if node.op == "gather" else node.tree
        if not self.region.is_own(node):
            raise blocked(node, "has the length of the axis written into it")
        given = (t for arg in call.args for t in elements(arg))
        if (tree := next((t for t in given if node.visit.values[t] is number), None)) is None:
            raise BlockedError
        self.counts.append(tree)

    def _adds_in_order(self, node: Node) -> bool:
        """Whether a long sum adds one item after another, so that tiles have a smaller error."""
        x, out = node.inputs[0], node.outputs[0]
        is_long_sum = row_of(node.op).is_sum and x.dtype.kind in "fc" and self.length > _PAIRWISE
        is_inner = out.size == 1 or (self.axis.get(x) == x.ndim - 1 and x.is_contiguous)
        return is_long_sum and backend_of(x.library).adds_in_order and not is_inner

    def _fix(self, setting: Plain, node: Node) -> None:
        """Raises unless an argument such as `axis` is a literal or a variable to assert."""
        region = self.region
        is_harmless = isinstance(setting.value, type | float) or hasattr(setting.value, "kind")
        if is_harmless and node.op != "branch" and not may_skip_an_axis(node, setting.value):
            return
        if not (setting.is_known and setting.is_steady):
            raise blocked(node, "depends on the data")
        for index in region.pickers.get(setting, ()):
            self._fix(index, node)
        if setting.born < region.visits[0].number:
            if holders := region.variables_with(setting):
                self.fixed |= {name: concrete(value) for name, value in holders.items()}
            elif terms := terms_of(node.visit, setting):
                for term in terms:
                    self._fix(term, node)
            else:
                raise blocked(node, "depends on an argument")

    def base(self, x: Array) -> tuple[Array, int | None]:
        """Returns the variable that an input is a slice of, and that variable's tiled axis.

        The axis is None unless only literal slices lie between the two.
        """
        axis: Any = self.axis[x]
        while x.node and x.node.op == "view":
            label = None if axis is None else x.node.axes[1][axis]
            bounds = [n for n, own in x.node.extents if own == label]
            is_literal = all(n.born >= self.region.visits[0].number for n in bounds)
            axis = x.node.axes[0].index(label) if label is not None and is_literal else None
            x = x.node.inputs[0]
        return x, axis

    def trees(self, visit: Visit) -> set[ast.AST]:
        """Returns the expressions of a statement whose values are tiles."""
        if visit not in self._trees:
            values = (pair for pair in visit.values.items() if type(pair[1]) is not Plain)
            own = {tree for tree, value in values if self.has_tiles(value)}
            self._trees[visit] = own.union(*map(self.trees, visit.inner))
        return self._trees[visit]


def _is_exact(node: Node) -> bool:
    row = row_of(node.op)
    return row.is_elementwise or row.only_copies or node.op == "gather"


def _adds_floats(node: Node) -> bool:
    data = node.inputs[0] if node.combine == "mean" else node.outputs[0]
    return data.dtype.kind in "fc"


def _is_count(node: Node, label: Hashable) -> bool:
    """Whether a node's number for this axis says how many rows there are, and so must change."""
    return node.op == "reshape" or label == PICKED_ROWS
