"""What one run of a cell did to the kernel, and which of that a second run would repeat."""

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ....core.operands import Library, Object, Sparse
from ...code.emit import piece
from ...code.liveness import declared, free_names, local_names, reads
from ...code.reflection import own_modules
from ...code.text import FUNCTIONS, walk
from ...graph import (
    NEVER,
    OLDER,
    Access,
    Array,
    Buffer,
    Closure,
    Graph,
    Method,
    Node,
    Unknown,
    Visit,
    function_of,
    parts,
)
from ...interpret.deeds import (
    Deed,
    LibraryCall,
    call_at,
    deed_of,
    is_used_up,
    may_run_unseen_code,
    uses_an_open_figure,
)
from ...interpret.escape import has_escaped, path_of
from ...interpret.mutation import mutated
from .statements import assigned, iterated, own_parts

_FIGURE = "plt.gcf()"  # pyplot's current figure is followed as a variable is
MOVING_NO_DATA = ("load", "view", "loop")
_LAST_SHOWN = {"_", "__", "___"}


@dataclass
class Effects:
    """Its names are top-level variables; or a library's own random state, as `numpy.random`."""

    reads: set[str] = field(default_factory=set)  # as earlier cells left them
    binds: set[str] = field(default_factory=set)
    assigns: set[str] = field(default_factory=set)  # whatever its branches, if it runs to its end
    changes: set[str] = field(default_factory=set)  # in place, or perhaps
    repeats: dict[str, bool] = field(default_factory=dict)  # those it builds on; and if surely
    draws: set[str] = field(default_factory=set)  # the earlier generators that it draws from
    unseeded: set[str] = field(default_factory=set)  # the generators that it makes with no seed
    links: list[set[str]] = field(default_factory=list)  # names that may share memory at its end
    doubts: dict[str, bool] = field(default_factory=dict)  # code with other effects; and if surely
    is_random: bool = False
    saves: bool = False  # it writes a file
    is_unique: bool = False  # it uses files, displayed values, or draws that will not come again


def things_in(value: Any) -> Iterator[Any]:
    """All that can be changed through a value. An unknown one may be a view of its sources."""
    found, seen = parts(value), set[int]()
    for x in found:
        if id(x) in seen:
            continue
        seen.add(id(x))
        if type(x) is Array:
            yield from (x.buffer, *x.buffer.may_be)
        elif type(x) is Unknown:
            found += x.sources
            if x.origin or not x.path or x.path.endswith("()"):  # it is no module or function
                yield x
        elif type(x) in (list, dict, Object, Sparse) or (type(x) is Library and is_used_up(x)):
            yield x
            found += parts(getattr(x, "kind", None) or ())


def _held(value: Any) -> tuple[Any, ...]:
    """A value, with the defaults and the enclosed variables of the functions in it."""
    functions = (x for x in parts(value) if type(x) is Closure)
    return (value, *(tuple(s.values()) for x in functions for s in (x.defaults, *x.outer)))


class _Reader:
    def __init__(self, graph: Graph, end: int, first_serial: int) -> None:
        self._graph, self._end, self._first_serial = graph, end, first_serial
        self._top, self.found = graph.visits[0].frame, Effects()
        self._owners = defaultdict[int, set[str]](set)  # of what was there before, by its id
        for name, value in graph.visits[0].before.items():
            for thing in things_in(value):
                if type(thing) is not Buffer or thing.born == OLDER:
                    self._owners[id(thing)].add(name)
        self._nodes = graph.nodes[:end]
        visits = dict.fromkeys([*graph.visits, *(node.visit for node in self._nodes)])
        self._turns = [visit for visit in visits if visit.start <= end]
        self._borrowed = {id(x.buffer) for node in self._nodes for x in _borrowed(node)}
        self._unseeded: set[int] = set()
        self._has_loaded = False
        self._exposed: set[int] = set()  # the ids of what code that we do not follow was given

    def read(self) -> Effects:
        self._read_names()
        calls = (
            (visit.times[tree][1], visit, tree)
            for visit in self._turns
            for tree in visit.values
            if isinstance(tree, ast.Call) and tree in visit.times
        )
        for time, visit, tree in sorted(calls, key=lambda call: call[0]):
            if time <= self._end:
                self._read_call(visit, tree)
        for visit in self._turns:
            self._read_iterations(visit)
        stores = dict[Hashable, Node]()
        for node in self._nodes:
            if node.op == "opaque":
                self._read_opaque(node)
            elif node.op == "change" and node.reaches == OLDER:
                stores.setdefault((node.tree, id(_container(node))), node)
        self._read_arrays()
        for node in stores.values():
            self._read_store(node)
        self._read_the_text()
        self._read_links()
        return self.found

    def _read_names(self) -> None:
        binders, found = defaultdict[str, list[Visit]](list), self.found
        early = set[str]()  # the names whose old values it has read by the end
        for visit in self._graph.visits:
            hidden = set() if visit.frame is self._top else local_names(visit.frame.tree)
            if visit.frame is not self._top and visit.frame.globals is not self._top.globals:
                continue
            for name in set[str]().union(*map(reads, own_parts(visit.statement))) - hidden:
                if name not in early and not any(self._precedes(b, visit) for b in binders[name]):
                    found.reads.add(name)
                    early |= {name} if visit.start <= self._end else set()
            for name in assigned(visit) - hidden:
                if visit.frame is self._top or name in declared(visit.frame.tree):
                    binders[name] = [*binders[name][:2], visit]
                    if all(map(self._is_sure, visit.outwards())):
                        found.assigns.add(name)
                    if (visit.start if visit.inner else visit.end) <= self._end:
                        found.binds.add(name)
        by_lambdas, by_functions = self._read_by_callees()
        early |= by_lambdas
        found.reads |= by_lambdas | (by_functions - found.assigns)
        found.repeats |= dict.fromkeys(found.binds & early & {*self._graph.visits[0].before}, True)
        found.is_unique |= not found.reads.isdisjoint({*_LAST_SHOWN, "Out", "_oh"})
        if self._end == NEVER:  # whatever has been displayed since has taken their place
            found.repeats |= dict.fromkeys(found.reads & _LAST_SHOWN, False)

    def _read_by_callees(self) -> tuple[set[str], set[str]]:
        """The names that its lambdas may read, and those that its other functions may.

        A lambda has no statements, and a function may have been left before its end.
        """
        pairs = ((visit, *pair) for visit in self._turns for pair in visit.values.items())
        values = [
            x for visit, tree, x in pairs if tree is not getattr(visit.statement, "value", None)
        ]
        by_lambdas, by_functions, seen = set[str](), set[str](), set[ast.AST]()
        for function in map(function_of, values):
            if type(function) is Closure and function.tree not in seen:
                seen.add(function.tree)
                free = free_names(function.tree) if function.globals is self._top.globals else ()
                (by_lambdas if isinstance(function.tree, ast.Lambda) else by_functions).update(free)
                values += map(function.globals.get, free)
        return by_lambdas, by_functions

    def _read_iterations(self, visit: Visit) -> None:
        trees = (tree for part in own_parts(visit.statement) for tree in walk(part))
        for items in (x for tree in (visit.statement, *trees) for x in iterated(tree)):
            named = [visit.before.get(name, visit.frame.globals.get(name)) for name in reads(items)]
            things = things_in(visit.values.get(items, named))
            self._change(filter(is_used_up, things), visit, items)

    def _precedes(self, binder: Visit, reader: Visit) -> bool:
        """Whether a statement is sure to have assigned its names when another one runs."""
        around = list(reader.outwards())
        if binder in around:
            return bool(binder.inner)
        return all(map(self._is_sure, (t for t in binder.outwards() if t not in around)))

    def _is_sure(self, visit: Visit) -> bool:
        if isinstance(visit.statement, ast.For):
            return visit.statement in self._graph.turning
        return not (visit.is_aside or isinstance(visit.statement, ast.If | ast.While | ast.Try))

    def _read_arrays(self) -> None:
        """A write does no harm to a rerun, unless the run has read what was there before."""
        used, filled, written = set[Buffer](), set[Buffer](), dict[Buffer, Node]()
        targets = {node.writes.buffer for node in self._nodes if node.writes}
        for node in self._nodes:
            if node.op == "opaque":  # it may read an array by way of another holder
                used |= {buffer for buffer in targets if has_escaped(buffer, node.time)} - filled
            inputs, target = list(node.inputs), node.writes
            if target and target in inputs and node.op != "opaque":
                inputs.remove(target)
            if node.op not in MOVING_NO_DATA or (node.op == "view" and not node.outputs[0].ndim):
                used |= {thing for x in inputs for thing in things_in(x)} - filled
            if target:
                written |= dict.fromkeys(things_in(target), node)
                filled |= {target.buffer} if self._is_filling(node) else set()
        for buffer, node in written.items():
            is_sure = bool(node.writes and node.writes.buffer is buffer) and not node.visit.is_aside
            self._change([buffer], node.visit, node.tree, is_sure=is_sure, repeats=buffer in used)

    def _is_filling(self, node: Node) -> bool:
        """Whether it is sure to overwrite the whole of a variable's array."""
        target, before = node.writes, self._graph.visits[0].before
        assert target
        arrays = (before[name] for name in self._owners.get(id(target.buffer), ()))
        is_whole = all(type(x) is Array and x.size == target.size for x in arrays)
        is_plain = (
            node.op == "copyto" and isinstance(node.tree, ast.Assign) and node.visit.parent is None
        )
        return is_whole and is_plain

    def _read_call(self, visit: Visit, tree: ast.Call) -> None:
        call, node = call_at(visit, tree), visit.nodes.get(tree)
        deed = deed_of(call.path)
        is_sure = all(map(self._is_sure, visit.outwards()))
        if deed in (Deed.DRAWS, Deed.STARTS) or (deed is Deed.SEEDS and is_sure):
            self._read_random(deed, call, visit.values[tree])
        self.found.is_unique |= deed in (Deed.LOADS, Deed.SAVES)
        self.found.saves |= deed is Deed.SAVES
        if uses_an_open_figure(call):
            if call.leaves_the_figure:
                self.found.binds.add(_FIGURE)
            elif _FIGURE not in self.found.binds:
                self.found.reads.add(_FIGURE)
                self.found.changes.add(_FIGURE)
                self.found.repeats[_FIGURE] = False
        if node is None or node.op != "opaque":
            return
        given = self._expose(call.given, visit, tree)
        if call.alters:
            subject: Any = call.args[:1] or call.given
            if "()." in call.path and deed is not Deed.DRAWS:
                subject = call.owner
            is_container = subject is call.owner and type(subject) in (list, dict)
            own = [subject] if is_container else things_in(subject)
            self._change(own, visit, tree, is_sure=type(subject) is not Unknown)
        if deed is Deed.UNKNOWN or call.may_write_an_argument:
            may_write = Access.WRITES in node.access
            self._change([x for x in given if may_write or type(x) is not Buffer], visit, tree)
        if call.may_append or (deed is Deed.SAVES and self._has_loaded):  # under any of its names
            self._doubt(visit, tree, is_sure=True)
        self._has_loaded |= deed is Deed.LOADS and not call.path.startswith("time.")
        if deed is Deed.UNKNOWN or any(map(may_run_unseen_code, parts(call.given))):
            self._unseen(visit, tree, call.given)

    def _expose(self, values: list[Any], visit: Visit, tree: ast.AST) -> list[Any]:
        """Code that we do not follow reads all that it is given, and uses up what is not data."""
        given = list(things_in(values))
        self._exposed.update(map(id, given))
        self._change([x for x in given if is_used_up(x)], visit, tree)
        return given

    def _read_random(self, deed: Deed, call: LibraryCall, result: Any) -> None:
        found, own = self.found, [x for x in things_in(call.given) if _is_generator(x)]
        state = call.path.split(".")[0].replace("scipy", "numpy")
        names = {name for x in own for name in self._owners.get(id(x), ())}
        found.is_random |= deed is Deed.DRAWS
        if deed is Deed.STARTS:
            self._unseeded |= set() if call.is_seeded(self._unseeded) else {id(result)}
        elif deed is Deed.SEEDS and not own:
            found.binds.add(f"{state}.random")
            found.unseeded |= set() if call.is_seeded(self._unseeded) else {f"{state}.random"}
        elif deed is Deed.SEEDS and call.is_seeded(self._unseeded):
            found.binds |= names
            self._unseeded -= set(map(id, own))
        elif not own and f"{state}.random" in found.binds:
            found.is_unique |= f"{state}.random" in found.unseeded
        else:
            names = names if own else {f"{state}.random"}
            found.is_unique |= any(id(x) in self._unseeded for x in own)
            for each in (found.reads, found.changes, found.draws):
                each |= names
            found.repeats |= dict.fromkeys(names, True)

    def _read_opaque(self, node: Node) -> None:
        """For the constructs that are not followed, other than calls."""
        visit, tree = node.visit, node.tree
        trees = [part for part in walk(tree) if part in visit.values]
        if isinstance(tree, ast.Call | ast.ClassDef | ast.withitem) or (
            tree is visit.statement and trees and not isinstance(tree, ast.AugAssign)
        ):
            return
        scope = {**visit.frame.globals, **visit.before}
        given = [visit.values[part] for part in trees] or [scope.get(name) for name in reads(tree)]
        self._expose(given, visit, tree)
        target = getattr(tree, "target", None) if isinstance(tree, ast.AugAssign) else None
        if isinstance(getattr(tree, "ctx", None), ast.Store | ast.Del):
            target = getattr(tree, "value", None)
        if target:
            value = visit.values.get(target) or [scope.get(name) for name in reads(target)]
            self._change(things := list(things_in(value)), visit, tree)
            if all(type(x) is Unknown and x.origin and "()" not in x.path for x in things):
                self._doubt(visit, tree)  # it is a module's, as a setting is
        has_calls = not trees and any(isinstance(part, ast.Call) for part in walk(tree))
        is_operator = isinstance(tree, ast.AugAssign | ast.BinOp | ast.Subscript)
        if has_calls or (is_operator and Object in map(type, given)):
            self._doubt(visit, tree)
        if has_calls or any(type(x) is Unknown and may_run_unseen_code(x) for x in given):
            self._unseen(visit, tree, given)

    def _read_store(self, node: Node) -> None:
        """Putting a value under a key or an attribute does no harm, unless that is read too."""
        if (container := _container(node)) is None:
            return  # it assigns a global name
        store, is_read = (
            node.tree,
            isinstance(node.tree, ast.Call) or id(container) in self._exposed,
        )
        is_read |= isinstance(getattr(store, "slice", None), ast.Slice)  # it may change the length
        for visit in self._turns if not is_read else ():
            bases = _stored_into(visit.statement)
            for tree, value in visit.values.items():
                if isinstance(store, ast.Attribute):
                    is_same = getattr(tree, "attr", "") == store.attr and tree in visit.times
                    is_read |= is_same and visit.times[tree][1] <= node.time
                else:
                    is_read |= value is container and tree not in bases
        self._change([container], node.visit, store, is_sure=True, repeats=is_read)
        if id(container) not in self._owners and is_read:
            self._doubt(node.visit, store)

    def _change(
        self,
        things: Iterable[Any],
        visit: Visit,
        tree: ast.AST,
        *,
        is_sure: bool = False,
        repeats: bool = True,
    ) -> None:
        for thing in things:
            names = self._owners.get(id(thing), set())
            self.found.changes |= names
            self.found.reads |= names
            for name in names if repeats else ():
                self.found.repeats[name] = self.found.repeats.get(name) or is_sure
            is_older = type(thing) is Buffer and thing.born == OLDER
            is_hidden = is_older and not names and thing.serial < self._first_serial
            if repeats and (is_hidden or id(thing) in self._borrowed):
                self._doubt(visit, tree)

    def _unseen(self, visit: Visit, tree: ast.AST, given: list[Any]) -> None:
        """The user's own code may change whatever its words reach."""
        self._doubt(visit, tree)
        for function in (x for x in map(function_of, parts(given)) if type(x) is Closure):
            older = free_names(function.tree) & self._graph.visits[0].before.keys()
            changed = mutated([function.tree], function.globals.get) != set()
            containers = {name for name in older if type(visit.frame.globals.get(name)) is list}
            for name in (older & self.found.binds) | (containers if changed else set()):
                self.found.repeats.setdefault(name, False)
            self.found.reads |= older
        self.found.reads |= {name for names in self._owners.values() for name in names}
        if any(map(may_run_unseen_code, parts(given))):
            self.found.changes |= {name for names in self._owners.values() for name in names}

    def _doubt(self, visit: Visit, tree: Any, *, is_sure: bool = False) -> None:
        line = visit.text.lines[visit.line - 1].strip()
        is_spelt = isinstance(tree, ast.expr) and "__magic__" not in reads(tree)
        code = piece(visit.text, tree) if is_spelt else line
        code = code if len(code) <= 60 else f"{code[:59]}…"
        self.found.doubts.setdefault(code, is_sure)

    def _read_the_text(self) -> None:
        """What the skipped turns of a loop, a class's body or a test for a name may have done."""
        for buffer in things_in(list(self._graph.visits[0].before.values())):
            if type(buffer) is Buffer and buffer.born == OLDER < buffer.unseen <= self._end + 1:
                self._change([buffer], self._turns[0], self._turns[0].statement)
        for visit in self._turns:
            statement = visit.statement
            self.found.is_unique |= any(own_modules(statement))  # importing again resets nothing
            members = statement.body if isinstance(statement, ast.ClassDef) else []
            running = (n for s in members if not isinstance(s, FUNCTIONS) for n in walk(s))
            if any(map(_may_change_things, running)):
                self._unseen(visit, statement, [Unknown()])
        for name in self.found.binds & self._graph.doubts:  # it was read before it had a value
            self.found.repeats.setdefault(name, False)

    def _read_links(self) -> None:
        holders = defaultdict[int, set[str]](set)
        for name, value in self._top.locals.items():
            for thing in things_in(_held(value)):
                holders[id(thing)].add(name)
                if id(thing) in self._unseeded and thing is value:
                    self.found.unseeded.add(name)
        self.found.links = [names for names in holders.values() if len(names) > 1]


def _may_change_things(tree: ast.AST) -> bool:
    if isinstance(tree, ast.Call):
        return not ast.unparse(tree.func).endswith(("field", "auto"))
    is_part = isinstance(tree, ast.Subscript | ast.Attribute)
    return isinstance(tree, ast.AugAssign) or (is_part and not isinstance(tree.ctx, ast.Load))  # type: ignore[attr-defined]


def _borrowed(node: Node) -> list[Array]:
    """The arrays that it may have taken out of a library's object, as `matrix.data` does."""
    if node.op != "opaque":
        return []
    inside = (node.visit.values.get(part) for part in walk(node.tree) if part is not node.tree)
    holders = (x for x in things_in(list(inside)) if type(x) is Sparse or type(x) is Unknown)
    is_older = any(not getattr(x, "origin", None) and not _is_generator(x) for x in holders)
    return node.outputs if is_older else []


def _is_generator(value: Any) -> bool:
    return path_of(value).endswith(("Generator", "Generator()", "RandomState()", "Random()"))


def _stored_into(statement: ast.stmt) -> set[ast.expr]:
    """The `d` of `d[key] = …`, which does not read what was there."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return {target.value for target in targets if isinstance(target, ast.Subscript)}


def _container(node: Node) -> Any:
    """The list, dict or object that a `change` node puts something into."""
    if isinstance(node.tree, ast.Call):
        callee = node.visit.values.get(node.tree.func)
        return callee.owner if type(callee) is Method else None
    is_target = isinstance(node.tree, ast.Subscript | ast.Attribute)
    return node.visit.values.get(node.tree.value) if is_target else None  # type: ignore[attr-defined]


def effects_of(graph: Graph, first_serial: int, end: int = NEVER) -> Effects:
    """Those of a run that stopped before the node `end`. Its blocks begin at `first_serial`."""
    return _Reader(graph, end, first_serial).read() if graph.visits else Effects()
