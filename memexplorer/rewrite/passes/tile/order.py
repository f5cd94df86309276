"""Sorts the statements of a tiling: those before its loop, those in it, and those after it."""

import ast
from typing import Any

from ...code.emit import BlockedError, piece
from ...code.liveness import local_names, mentions, reads, writes
from ...code.text import assigned_name, walk
from ...graph import Array, Node, Plain, Visit
from ..site import Site
from ..steps import is_conditional, is_displayed, is_pure, value_of, with_inner
from .axis import Tiling
from .effects import check_effects

_PACKS = (ast.Tuple, ast.List, ast.Dict)


def bound_by(visit: Visit) -> set[str]:
    """Returns the names that a statement assigns. `+=` on an array does not count."""
    if isinstance(visit.statement, ast.FunctionDef):
        return {visit.statement.name}
    is_array: dict[ast.AST, bool] = {}  # on every turn, since a total may start as a number
    for each in with_inner(visit):
        if isinstance(update := each.statement, ast.AugAssign):
            is_now = type(each.values.get(update.target)) is Array
            is_array[update.target] = is_now and is_array.get(update.target, True)
    others = {target for target, always in is_array.items() if always}
    for loop in (node for node in walk(visit.statement) if isinstance(node, ast.comprehension)):
        others.update(walk(loop.target))
    names = (node for node in walk(visit.statement) if isinstance(node, ast.Name))
    return set().union(*(writes(name) for name in names if name not in others))


def _shows_a_value(visit: Visit) -> bool:
    if not is_displayed(visit.text, visit.statement):
        return False
    shown = visit.values[value_of(visit.statement)]
    return type(shown) is not Plain or shown.value is not None


def _handed_on(statement: ast.stmt, *, is_stored: bool) -> list[Any]:
    """Returns the expressions whose values a statement returns, displays or stores."""
    value = value_of(statement)
    if is_stored and isinstance(statement, ast.Expr):  # such as `found.append(x)`
        return value.args if isinstance(value, ast.Call) else []
    return list(ast.iter_child_nodes(value)) if isinstance(value, _PACKS) else [value]


def _own_names(statement: ast.stmt) -> set[str]:
    """Returns a definition's own variables, which have nothing to do with the loop's."""
    if not isinstance(statement, ast.FunctionDef):
        return set()
    head = (statement.args, *statement.decorator_list, *filter(None, [statement.returns]))
    return set(local_names(statement)).difference(*map(reads, head))


class Order:
    """The statements of a tiling, sorted into `ahead`, `inside` and `after` its loop.

    It raises if they cannot be put in such an order.
    """

    def __init__(self, site: Site, tiling: Tiling) -> None:
        self.site, self.tiling, self.visits = site, tiling, tiling.region.visits
        self.text, self.first = tiling.region.text, self.visits[0]
        self.bound: set[str] = set().union(*map(bound_by, self.visits))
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
        self.result_bytes = sum(x.nbytes for x in self.results)
        # What a mask picks is there twice, as pieces and joined.
        self.result_bytes += sum(x.nbytes for x in self.results if x in tiling.picked)
        self.carried = self._read_before_assigned()
        self._check_results()
        self._check_inputs()
        self.repeated = self._check_effects()

    def ends_in(self, visit: Visit) -> list[ast.expr]:
        """Returns the `ends` that stand in one statement, from left to right."""
        found = (tree for tree in self.ends if tree in walk(visit.statement))
        return sorted(found, key=self.text.start)

    def _gather_the_result(self) -> bool:
        """Whether the last statement returns, displays or stores a value, which it then gathers."""
        visit, tiling = self.visits[-1], self.tiling
        statement, nodes = visit.statement, self.site.nodes([visit])
        value = value_of(statement)
        changes = (node for node in nodes if node.op == "change" and node.visit is visit)
        is_stored = any(node.reaches < visit.start for node in changes)
        is_packed = bool(assigned_name(statement)) and isinstance(value, _PACKS)
        if isinstance(statement, ast.Return):
            if any(n.writes and n.writes.buffer.born < self.first.start for n in nodes):
                raise BlockedError
        elif not (_shows_a_value(visit) or is_stored or is_packed):
            return False
        for tree in _handed_on(statement, is_stored=is_stored):
            x = visit.values.get(tree)
            if type(x) is Array and x in tiling.axis and not isinstance(tree, ast.Name):
                tiling.gathered[tree] = x
        return True

    def _sort(self) -> set[str]:
        """Sorts the statements, and returns the names that those after the loop mention."""
        met: set[str] = set()  # the names that the loop mentions
        later: set[str] = set()  # and those that are assigned after it
        read_later: set[str] = set()
        loops = (t for t in self.visits if t.inner and self.tiling.trees(t) and not self.ends_in(t))
        totals = set().union(*map(bound_by, loops))  # each tile starts these anew
        for visit in self.visits:
            statement, ends = visit.statement, self.ends_in(visit)
            bound, read = bound_by(visit), self.site.reads(visit) - _own_names(statement)
            frees_an_input = isinstance(statement, ast.Delete) and read & met - self.assigned
            depends_on_a_tile = self.tiling.trees(visit) or read & self.assigned
            if ends or self._is_leaving(visit) or read & later or frees_an_input:
                read_by_callees = read - reads(statement)
                read_later |= self._put_after(visit, ends, later) | read_by_callees
                met |= read_by_callees.union(*map(reads, ends))
                later |= bound
            elif depends_on_a_tile or bound & (met | read_later | totals):
                if bound & read_later:
                    raise BlockedError
                self.inside.append(visit)
                self.assigned |= bound
                met |= mentions(statement) | read
            else:
                self.ahead.append(visit)
        return read_later

    def _is_leaving(self, visit: Visit) -> bool:
        return visit is self.visits[-1] and self.leaves

    def _put_after(self, visit: Visit, ends: list[ast.expr], later: set[str]) -> set[str]:
        """Puts a statement after the loop and its ends inside. Returns the other names in it."""
        statement, within = visit.statement, {node for tree in ends for node in walk(tree)}
        is_nested = any(a is not b and a in walk(b) for a in ends for b in ends)
        is_late = any(reads(end) & later or is_conditional(statement, end) for end in ends)
        if is_nested or is_late or self._has_loose_tiles(visit, ends, within):
            raise BlockedError("a statistic of the whole array is needed half way")
        self.after.append(visit)
        if ends:
            self.inside.append(visit)
        outside = (node for node in walk(statement) if node not in within)
        return {node.id for node in outside if isinstance(node, ast.Name)}

    def _has_loose_tiles(self, visit: Visit, ends: list[ast.expr], within: set[ast.AST]) -> bool:
        """Whether a statement after the loop would compute with tiles outside of its ends."""
        attributes = (t for t in walk(visit.statement) if isinstance(t, ast.Attribute))
        loose = self.tiling.trees(visit) - within - {t for t in attributes if t.value in ends}
        if self._is_leaving(visit):
            return not all(isinstance(tree, (ast.Name, *_PACKS)) for tree in loose)
        return bool(loose)

    @property
    def last_inside(self) -> Visit | None:
        """The last statement that is wholly in the loop."""
        return next((visit for visit in reversed(self.inside) if visit not in self.after), None)

    def _find_results(self, read_later: set[str]) -> None:
        """Sorts the variables that hold tiles into `named` and `scraps`."""
        tiling, last = self.tiling, self.last_inside
        liveness, statements = self.site.liveness(self.first), [t.statement for t in self.visits]
        later = set().union(*map(bound_by, self.after))
        calls_out = not all(map(tiling.region.is_own, tiling.region.nodes))
        picked = self._picked_beside_tiles()
        for name in sorted(self.assigned):
            value = last.after.get(name) if last else None
            if not tiling.has_tiles(value) and not tiling.is_tainted(value):
                if name in picked and (name in read_later or liveness.is_needed(name, statements)):
                    raise BlockedError(f"`{name}` is needed afterwards")
                continue
            if calls_out and liveness.is_captured(name, statements[-1]):
                raise BlockedError(f"a function reads `{name}`, and would see only one tile of it")
            is_needed = name not in later and liveness.is_needed(name, statements)
            if not is_needed and name not in read_later:
                self.scraps.add(name)
            elif type(value) is Array and not tiling.halo(value):
                self.named[name] = value
            else:
                raise BlockedError(f"`{name}` is needed afterwards")

    def _picked_beside_tiles(self) -> set[str]:
        """Returns the variables taken from a list with tiles. Another run may give them one."""
        found: set[str] = set()
        for visit in (each for outer in self.inside for each in with_inner(outer)):
            owners = (visit.values.get(t.value) for t in visit.values if type(t) is ast.Subscript)
            if any(type(x) in (list, tuple, dict) and self.tiling.has_tiles(x) for x in owners):
                found |= bound_by(visit)
        return found

    def _read_before_assigned(self) -> set[str]:
        """Returns the variables that each tile reads from before the loop, and then assigns."""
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

    def _check_results(self) -> None:
        tiling = self.tiling
        if not self.inside or not (tiling.sliced or tiling.whole or tiling.reaching):
            raise BlockedError
        buffers = {x.buffer for x in self.results if x.buffer.born >= self.first.start}
        if len(buffers) < len(self.results):
            raise BlockedError
        are_whole = all(x.is_dense and 2 * x.nbytes > x.buffer.size for x in self.results)
        if not are_whole and self.site.notebook.relies_on_strides:
            raise BlockedError("a view would become a copy, and other code may rely on its layout")

    def _check_inputs(self) -> None:
        """Raises if a value that is taken from before the loop may be changed in it."""
        tiling = self.tiling
        has_blocks = any(t.inner or isinstance(t.statement, ast.FunctionDef) for t in self.inside)
        if self.carried and (has_blocks or not self.carried <= {*self.named, *self.scraps}):
            raise BlockedError
        if any(reads(node.inputs[0].tree) & self.assigned for node in tiling.reaching.values()):
            raise BlockedError
        for tree in tiling.whole:
            statement = next(t.statement for t in self.visits if tree in walk(t.statement))
            if reads(tree) & self.assigned or is_conditional(statement, tree):
                raise BlockedError
            if tree is value_of(statement):
                raise BlockedError

    def _check_effects(self) -> list[Node]:
        """Raises if the new order changes a side effect. Returns the nodes that each tile runs."""
        site, tiling = self.site, self.tiling
        for visit in self.inside:
            self._find_invariants(visit, value_of(visit.statement))
        once = {node for visit in self.ahead for node in site.nodes([visit])}
        once |= self._under([*tiling.whole, *self.invariant])
        after = {node for visit in self.after for node in site.nodes([visit])}
        after -= self._under(list(self.ends)) | once
        effects = [node.time for node in after if not is_pure(node, self.first.start)]
        if effects and min(effects) < max([self.visits[-1].start, *(n.time for n in tiling.nodes)]):
            raise BlockedError
        check_effects(tiling, after, once)
        return [node for node in tiling.region.nodes if node not in once and node not in after]

    def _under(self, trees: list[ast.expr]) -> set[Node]:
        """Returns the nodes of some expressions, with those of the functions that they call."""
        places = ((visit, tree) for visit in self.visits for tree in trees if tree in visit.times)
        return {node for place in places for node in self.site.nodes_of(*place)}

    def _find_invariants(self, visit: Visit, tree: Any) -> None:
        """Notes the costly or impure parts of an expression that are the same for each tile."""
        tiling = self.tiling
        if tree not in visit.times or tree in (*tiling.whole, *tiling.reaching, *tiling.diagonals):
            return
        nodes = self._under([tree])
        varies = nodes & tiling.nodes or {*tiling.trees(visit), *tiling.counts} & set(walk(tree))
        is_inside = visit not in self.after or any(tree in walk(end) for end in self.ends)
        if varies or reads(tree) & self.assigned or not is_inside:
            for child in ast.iter_child_nodes(tree):
                part = child.value if isinstance(child, ast.keyword) else child
                self._find_invariants(visit, part)
        elif not is_conditional(visit.statement, tree) and any(
            node.work > node.launch or not is_pure(node, 0) for node in nodes
        ):
            self.invariant.append(tree)

    def lengths(self) -> dict[tuple[str, int], Array]:
        """Returns each array that is sliced, by its code and its axis. The shortest is first."""
        tiling, found = self.tiling, dict[tuple[str, int], Array]()
        inputs = list(tiling.sliced.items())
        inputs += [(node.inputs[0].tree, node.outputs[0]) for node in tiling.reaching.values()]
        for tree, x in sorted(inputs, key=lambda p: (tiling.halo(p[1]), self.text.start(p[0]))):
            base, axis = tiling.base(x)
            if axis is None:
                base, axis = x, tiling.axis[x]
            found.setdefault((piece(self.text, tree if base is x else base.tree), axis), base)
        return found
