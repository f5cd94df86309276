"""The lines of a loop over tiles while they are written, and those that collect its results."""

import ast

from ...code import emit
from ...code.conditions import Need
from ...code.emit import BlockedError, operand
from ...code.liveness import reads
from ...code.text import Edit, assigned_name
from ...graph import Array, Visit
from ..spelling import length_of, part_of, tuple_of
from ..steps import names_in
from . import results
from .lengths import plus
from .order import Order
from .words import SLICES, hoisted_name, leftovers, name_for, noun_of


def along(axis: int) -> str:
    return f", {axis}" if axis else ""


def detached(code: str, x: Array) -> str:
    """Returns code for a tile that can be kept. A view would keep all that it is a part of."""
    return f"{operand(code)}.copy()" if x.buffer.size > 2 * x.nbytes + 512 else code


class Draft:
    """Keeps the new lines by where they go."""

    def __init__(self, order: Order, step: int) -> None:
        self.order, self.tiling, self.text, self.step = order, order.tiling, order.text, step
        self.site, self.first = site, first = order.site, order.first
        self.name, self.room = site.namer(first, leftovers(order)), site.room(first)
        own = emit.code_of(self.text, [visit.statement for visit in order.visits]).split("\n")
        self.width = max(
            self.room - 4, *map(len, own)
        )  # in the loop; the user's lines may be longer
        trees = sorted([*self.tiling.whole, *order.invariant], key=self.text.start)
        self.hoisted = {tree: self.name(hoisted_name(order, tree)) for tree in trees}
        self.is_cut = False  # the length is an array's less a halo, and so may be negative
        self.length = self._length()
        large = (x for x in order.results if not results.can_be_joined(order, x))
        self.allocations = {x: results.allocation(order, x, self.length) for x in large}
        self.start = ""  # the loop's variable
        self.takes_empty = False  # the loop has a turn even for an empty axis
        self.slices: dict[int, str] = {}  # the variable for each halo
        self.edits: list[Edit] = []  # of the statements in the loop
        self.wholes: dict[ast.expr, str] = {}  # what stands for each end after the loop
        self.histograms: dict[ast.expr, str] = {}  # the variable for the counts of each histogram
        self.stores: dict[Visit, str] = {}  # the lists to which statements append their tiles
        self.lists: list[str] = []  # made before the loop
        self.before: list[str] = []
        self.makers: list[str] = []  # run for the first tile
        self.fills: list[str] = []
        self.afterwards: list[str] = []
        self.scraps: list[str] = []  # deleted right after the loop
        self.spent: list[str] = []  # deleted after the statements that follow it

    def xp(self, x: Array) -> str:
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

    def rows(self, extra: int = 0) -> str:
        """Returns the variable for a tile's slice, or for one with so many more rows."""
        if extra not in self.slices:
            wishes = f"{self.rows()}_and_{extra}" if extra else SLICES[noun_of(self.order)]
            self.slices[extra] = self.name(wishes)
        return self.slices[extra]

    def tile_of(self, tree: ast.expr) -> str:
        return emit.laid_out(self.text, tree, self.edits, self.width - 4)

    def store_at_once(self, name: str, maker: Visit) -> bool:
        """Lets the statement that makes a result's tile put it in its place, if it can."""
        x, statement = self.order.named[name], maker.statement
        if self.allocations.get(x):
            (target,) = (tree for tree in names_in(statement, name) if type(tree.ctx) is ast.Store)
            self.edits.append(self.text.replace(target, self._filled(name, x)))
        elif x not in self.allocations and "#" not in self.text.of(statement):
            self.stores[maker] = self._joined(name, x)
        else:
            return False
        return True

    def _is_free(self, name: str) -> bool:
        """Whether a result's own variable may hold unfinished work while the loop runs."""
        return name not in self.order.carried and self.site.may_scribble(self.first, name)

    def _joined(self, name: str, x: Array) -> str:
        """Adds the lines that make the array `name` from a list of tiles, and returns the list."""
        parts = name if self._is_free(name) else self.name(f"{name}_parts")
        self.lists.append(parts)
        self.afterwards.append(f"{name} = {self._concatenation(parts, x)}")
        self.afterwards += [f"del {parts}"] if parts != name else []
        return parts

    def _concatenation(self, parts: str, x: Array) -> str:
        return f"{self.xp(x)}.concatenate({parts}{along(self.tiling.axis[x])})"

    def appending(self, parts: str, code: str, x: Array) -> str:
        return emit.enclosed(f"{parts}.append", detached(code, x), self.width)

    def _filled(self, name: str, x: Array, part: str = "") -> str:
        """Adds the lines that make the array `name`, and returns the place of a tile in it.

        Where the inputs do not give its shape and dtype, those of the first `part` do.
        """
        axis, whole = self.tiling.axis[x], name
        if not self._is_free(name):
            whole = self.name(f"new_{name}")  # the old value stays until this one is complete
            self.afterwards += [f"{name} = {whole}", f"del {whole}"]
        if allocation := self.allocations[x]:
            self.before.append(emit.statement(f"{whole} = ", allocation.code, self.room))
            return part_of(whole, axis, self.rows())
        lengths = [*(f"{part}.shape[{i}]" for i in range(axis)), self.length]
        lengths += [] if 0 < axis == x.ndim - 1 else [f"*{part}.shape[{axis + 1}:]"]
        head = f"{whole} = {self.xp(x)}.empty_like"  # which keeps the order of the axes
        if results.has_loop(self.order):
            self.makers.append(self.site.asserts.write([Need.RANK.of(part, x.ndim)]))
        self.makers.append(emit.call(head, [part, f"shape={tuple_of(lengths)}"], self.room - 8))
        return part_of(whole, axis, self.rows())

    def collect(self, name: str, part: str, x: Array) -> None:
        """Adds the lines that make the whole array `name` from each tile's `part`."""
        if x in self.allocations:
            self.fills.append(f"{self._filled(name, x, part)} = {part}")
            is_large = 4 * x.nbytes * self.step >= self.site.aim.tile_bytes * self.tiling.length
            if is_large and self.site.is_top_level(self.first):
                self.fills.append(f"del {part}")  # it is too large to keep while the next is made
                self.scraps.remove(part)
        else:
            self.fills.append(self.appending(self._joined(name, x), part, x))

    def gathered(self, visit: Visit, tree: ast.expr, x: Array) -> tuple[str, str]:
        """Returns the line in the loop for an expression that is needed whole, and its variable."""
        order, subject, code = self.order, assigned_name(visit.statement), self.tile_of(tree)
        is_final = results.is_final(order, visit, x)
        if is_final and x not in self.allocations and x not in self.tiling.picked:
            self.lists.append(
                parts := self.name(f"{name_for(tree, 'more')}_parts" if self.lists else "parts")
            )
            self.wholes[tree] = self._concatenation(parts, x)
            return self.appending(parts, code, x), parts
        wishes = f"{subject}_input" if subject else "result values"
        name = self.name(name_for(tree, wishes) if order.results[1:] else wishes)
        if is_final and x not in self.allocations:
            return self.appending(self._joined(name, x), code, x), name
        if is_final and self.allocations[x]:
            return emit.statement(f"{self._filled(name, x)} = ", code, self.width), name
        part = self.name("part" if len(order.results) == 1 else f"{name}_part")
        self.scraps.append(part)
        self.collect(name, part, x)
        return emit.statement(f"{part} = ", code, self.width), name
