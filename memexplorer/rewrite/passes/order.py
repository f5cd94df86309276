"""Sorts the statements of a tiling: those before its loop, those in it, and those after it."""

import ast
from typing import Any

from ..code.emit import BlockedError, piece
from ..code.liveness import mentions, reads, writes
from ..code.text import assigned_name, walk
from ..graph import Array, Node, Plain, Visit, parts
from .axis import Tiling, is_conditional
from .site import Site, is_pure, with_inner

_PACKS = (ast.Tuple, ast.List, ast.Dict)


def bound_by(visit: Visit) -> set[str]:
    """The names that a statement assigns. `+=` on an array leaves the name as it is."""
    if isinstance(visit.statement, ast.FunctionDef):
        return {visit.statement.name}
    is_array: dict[ast.AST, bool] = {}  # each time: a total may start as a number
    for each in with_inner(visit):
        if isinstance(update := each.statement, ast.AugAssign):
            is_now = type(each.values.get(update.target)) is Array
            is_array[update.target] = is_now and is_array.get(update.target, True)
    others = {target for target, always in is_array.items() if always}
    for loop in (node for node in walk(visit.statement) if isinstance(node, ast.comprehension)):
        others.update(walk(loop.target))
    names = (node for node in walk(visit.statement) if isinstance(node, ast.Name))
    return set().union(*(writes(name) for name in names if name not in others))


class Order:
    """It raises if the statements cannot be put in such an order."""

    def __init__(self, site: Site, tiling: Tiling) -> None:
        self.site, self.tiling, self.visits = site, tiling, tiling.region.visits
        self.text, self.first = tiling.region.text, self.visits[0]
        self.ahead: list[Visit] = []
        self.inside: list[Visit] = []  # with those that have only some expressions inside
        self.after: list[Visit] = []
        self.assigned: set[str] = set()  # in the loop
        self.named: dict[str, Array] = {}  # of those, the ones that must be whole afterwards
        self.scraps: set[str] = set()  # and the ones that are left with the last tile
        self.invariant: list[ast.expr] = []  # costly expressions that are the same for each tile
        self.leaves = self._gather_the_result()
        # The expressions in which the tiles end: gathered into an array, or reduced.
        self.ends: dict[ast.expr, Array | Node] = {**tiling.gathered, **tiling.partial}
        self._find_results(self._sort())
        self.results = [*self.named.values(), *tiling.gathered.values()]
        self.result_bytes = sum(x.nbytes * (1 + (x in tiling.picked)) for x in self.results)
        self.carried = self._read_before_assigned()
        self._check()
        self.repeated = self._check_effects()

    def ends_in(self, visit: Visit) -> list[ast.expr]:
        found = (tree for tree in self.ends if tree in walk(visit.statement))
        return sorted(found, key=self.text.start)

    def _gather_the_result(self) -> bool:
        """Whether the last statement returns, displays or stores a value, which must be whole."""
        visit, tiling = self.visits[-1], self.tiling
        statement: Any = visit.statement
        nodes, value = self.site.nodes([visit]), getattr(statement, "value", None)
        is_shown = isinstance(statement, ast.Expr) and statement is self.text.tree.body[-1]
        if is_shown and type(shown := visit.values[statement.value]) is Plain:
            is_shown = shown.value is not None
        is_stored = any(
            n.op == "change" and n.visit is visit and n.reaches < n.visit.start for n in nodes
        )
        is_packed = bool(assigned_name(statement)) and isinstance(value, _PACKS)
        if isinstance(statement, ast.Return):
            if any(n.writes and n.writes.buffer.born < self.first.start for n in nodes):
                raise BlockedError
        elif not (is_shown or is_stored or is_packed):
            return False
        trees: Any = list(ast.iter_child_nodes(value)) if isinstance(value, _PACKS) else [value]
        if is_stored and isinstance(statement, ast.Expr):
            trees = getattr(value, "args", [])
        for tree in trees:
            x = visit.values.get(tree)
            if type(x) is Array and x in tiling.axis and not isinstance(tree, ast.Name):
                tiling.gathered[tree] = x
        return True

    def _sort(self) -> set[str]:
        """Returns the names that the statements after the loop mention."""
        met: set[str] = set()  # the names that the loop mentions
        later: set[str] = set()  # and those that are assigned after it
        read_later: set[str] = set()
        loops = (t for t in self.visits if t.inner and self.tiling.trees(t) and not self.ends_in(t))
        totals = set().union(*map(bound_by, loops))  # each tile starts these anew
        for visit in self.visits:
            statement, ends = visit.statement, self.ends_in(visit)
            bound, read = bound_by(visit), self.site.reads(visit)
            is_leaving = visit is self.visits[-1] and self.leaves
            frees_an_input = isinstance(statement, ast.Delete) and read & met - self.assigned
            if ends or is_leaving or read & later or frees_an_input:
                within = {node for tree in ends for node in walk(tree)}
                methods = (t for t in walk(statement) if isinstance(t, ast.Attribute))
                loose = self.tiling.trees(visit) - within - {t for t in methods if t.value in ends}
                if is_leaving:
                    loose = {tree for tree in loose if not isinstance(tree, (ast.Name, *_PACKS))}
                is_nested = any(a is not b and a in walk(b) for a in ends for b in ends)
                is_late = any(reads(end) & later or is_conditional(statement, end) for end in ends)
                if loose or is_nested or is_late:
                    raise BlockedError("a statistic of the whole array is needed half way")
                self.after.append(visit)
                if ends:
                    self.inside.append(visit)
                later |= bound
                outside = (node for node in walk(statement) if node not in within)
                read_later |= {node.id for node in outside if isinstance(node, ast.Name)}
                met |= set().union(*map(reads, ends)) | (read - reads(statement))
                read_later |= read - reads(statement)
            elif (
                self.tiling.trees(visit)
                or read & self.assigned
                or bound & (met | read_later | totals)
            ):
                if bound & read_later:
                    raise BlockedError
                self.inside.append(visit)
                self.assigned |= bound
                met |= mentions(statement) | read
            else:
                self.ahead.append(visit)
        return read_later

    @property
    def last_inside(self) -> Visit | None:
        """The last statement that is wholly in the loop."""
        return next((visit for visit in reversed(self.inside) if visit not in self.after), None)

    def _find_results(self, read_later: set[str]) -> None:
        tiling, last = self.tiling, self.last_inside
        liveness, statements = self.site.liveness(self.first), [t.statement for t in self.visits]
        later = set().union(*map(bound_by, self.after))
        calls_out = not all(map(tiling.region.is_own, tiling.region.nodes))
        for name in sorted(self.assigned):
            value = last.after.get(name) if last else None
            has_tiles = any(type(x) is Array and x in tiling.axis for x in parts(value))
            if not has_tiles and not tiling.is_tainted(value):
                continue
            if calls_out and liveness.is_captured(name, statements[-1]):
                raise BlockedError(f"a function reads `{name}`")
            is_needed = name not in later and liveness.is_needed(name, statements)
            if not is_needed and name not in read_later:
                self.scraps.add(name)
            elif type(value) is Array and not tiling.halo(value):
                self.named[name] = value
            else:
                raise BlockedError(f"`{name}` is needed afterwards")

    def _read_before_assigned(self) -> set[str]:
        """The variables that each tile reads as they were before the loop, and then assigns."""
        found: set[str] = set()
        written: set[str] = set()
        for visit in (each for outer in self.inside for each in with_inner(outer)):
            if not isinstance(visit.statement, ast.FunctionDef):
                read = set().union(*map(reads, visit.values))
                read |= set() if visit.inner else self.site.reads(visit) - reads(visit.statement)
                if isinstance(visit.statement, ast.AugAssign):
                    read |= mentions(visit.statement.target)
                found |= (read & self.assigned) - written
            header = getattr(visit.statement, "target", visit.statement)
            written |= writes(header) if visit.inner else bound_by(visit)
        return found

    def _check(self) -> None:
        tiling = self.tiling
        if not self.inside or not (tiling.sliced or tiling.whole or tiling.reaching):
            raise BlockedError
        buffers = {x.buffer for x in self.results if x.buffer.born >= self.first.start}
        if len(buffers) < len(self.results):
            raise BlockedError
        are_whole = all(x.is_dense and 2 * x.nbytes > x.buffer.size for x in self.results)
        if not are_whole and self.site.notebook.relies_on_strides:
            raise BlockedError("a strided result would become dense, which a later write can tell")
        has_blocks = any(t.inner or isinstance(t.statement, ast.FunctionDef) for t in self.inside)
        if self.carried and (has_blocks or not self.carried <= {*self.named, *self.scraps}):
            raise BlockedError
        if any(reads(node.inputs[0].tree) & self.assigned for node in tiling.reaching.values()):
            raise BlockedError
        for tree in tiling.whole:
            statement = next(t.statement for t in self.visits if tree in walk(t.statement))
            if reads(tree) & self.assigned or is_conditional(statement, tree):
                raise BlockedError
            if tree is getattr(statement, "value", None):
                raise BlockedError

    def _check_effects(self) -> list[Node]:
        """Returns the nodes that run for each tile."""
        site, tiling = self.site, self.tiling
        for visit in self.inside:
            self._find_invariants(visit, getattr(visit.statement, "value", None))
        once = {node for visit in self.ahead for node in site.nodes([visit])}
        once |= self._under([*tiling.whole, *self.invariant])
        after = {node for visit in self.after for node in site.nodes([visit])}
        after -= self._under(list(self.ends)) | once
        effects = [node.time for node in after if not is_pure(node, self.first.start)]
        if effects and min(effects) < max([self.visits[-1].start, *(n.time for n in tiling.nodes)]):
            raise BlockedError
        tiling.check_effects(after, once)
        return [node for node in tiling.region.nodes if node not in once and node not in after]

    def _under(self, trees: list[ast.expr]) -> set[Node]:
        """The nodes of some expressions, with those of the functions that they call."""
        times = (
            visit.times[tree] for visit in self.visits for tree in trees if tree in visit.times
        )
        return {node for start, end in times for node in self.site.profile.graph.nodes[start:end]}

    def _find_invariants(self, visit: Visit, tree: Any) -> None:
        tiling = self.tiling
        if tree not in visit.times or tree in (*tiling.whole, *tiling.reaching, *tiling.diagonals):
            return
        nodes = self._under([tree])
        varies = nodes & tiling.nodes or {*tiling.trees(visit), *tiling.counts} & set(walk(tree))
        is_inside = visit not in self.after or any(tree in walk(end) for end in self.ends)
        if varies or reads(tree) & self.assigned or not is_inside:
            for child in ast.iter_child_nodes(tree):
                self._find_invariants(
                    visit, child.value if isinstance(child, ast.keyword) else child
                )
        elif not is_conditional(visit.statement, tree) and any(
            node.work > node.launch or not is_pure(node, 0) for node in nodes
        ):
            self.invariant.append(tree)

    def lengths(self) -> dict[tuple[str, int], Array]:
        """Each array that is sliced, by its code and its axis."""
        tiling, found = self.tiling, dict[tuple[str, int], Array]()
        inputs = list(tiling.sliced.items())
        inputs += [(node.inputs[0].tree, node.outputs[0]) for node in tiling.reaching.values()]
        for tree, x in sorted(inputs, key=lambda p: (tiling.halo(p[1]), self.text.start(p[0]))):
            base, axis = tiling.base(x)
            if axis is None:
                base, axis = x, tiling.axis[x]
            found.setdefault((piece(self.text, tree if base is x else base.tree), axis), base)
        return found
