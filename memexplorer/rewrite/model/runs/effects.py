"""What one run of a cell did to the kernel, and which of that a second run would repeat."""

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ....core.operands import Object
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
    Node,
    Plain,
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
from ...interpret.escape import has_escaped
from ...interpret.mutation import mutated
from .statements import (
    assigned,
    is_sure_to_run,
    iterated,
    may_change_things,
    own_parts,
    precedes,
    stored_into,
    written_by,
)
from .things import borrowed_by, container_of, is_generator, things_in, with_enclosed

_FIGURE = "plt.gcf()"  # pyplot's current figure is followed as a variable is
MOVING_NO_DATA = ("load", "view", "loop")
_LAST_SHOWN = {"_", "__", "___"}  # IPython's names for the last values displayed


@dataclass
class Effects:
    """What one run of a cell did. A name is a top-level variable, or is like `numpy.random`."""

    reads: set[str] = field(default_factory=set)  # the names read as earlier cells left them
    binds: set[str] = field(default_factory=set)  # those that it assigned
    assigns: set[str] = field(default_factory=set)  # those that any complete run of it assigns
    changes: set[str] = field(default_factory=set)  # those that it may have changed in place
    # The names that a rerun would change a second time, as `x += 1` does; and whether that is sure.
    repeats: dict[str, bool] = field(default_factory=dict)
    draws: set[str] = field(default_factory=set)  # the earlier generators that it draws from
    unseeded: set[str] = field(default_factory=set)  # the generators that it makes with no seed
    links: list[set[str]] = field(default_factory=list)  # names that may share memory at its end
    # Pieces of its code that may have other effects; and whether that is sure.
    doubts: dict[str, bool] = field(default_factory=dict)
    is_random: bool = False  # it draws random numbers
    saves: bool = False  # it writes a file
    is_unique: bool = False  # it uses files, displayed values, or draws that will not come again


class _Reader:
    """Reads the effects out of a graph, up to the time `end`."""

    def __init__(self, graph: Graph, end: int, first_serial: int) -> None:
        self._graph, self._end, self._first_serial = graph, end, first_serial
        self._top, self._before = graph.visits[0].frame, graph.visits[0].before
        self.found = Effects()
        self._owners = defaultdict[int, set[str]](set)  # the names of older things, by their ids
        for name, value in self._before.items():
            for thing in things_in(value):
                if type(thing) is not Buffer or thing.born == OLDER:
                    self._owners[id(thing)].add(name)
        self._nodes = graph.nodes[:end]
        visits = dict.fromkeys([*graph.visits, *(node.visit for node in self._nodes)])
        self._visits = [visit for visit in visits if visit.start <= end]
        self._borrowed = {id(x.buffer) for node in self._nodes for x in borrowed_by(node)}
        self._unseeded: set[int] = set()  # the ids of generators that were made with no seed
        self._has_loaded = False
        self._exposed: set[int] = set()  # the ids of what code that we do not follow was given

    def read(self) -> Effects:
        self._read_names()
        calls = (
            (visit.times[tree][1], visit, tree)
            for visit in self._visits
            for tree in visit.values
            if isinstance(tree, ast.Call) and tree in visit.times
        )
        for time, visit, tree in sorted(calls, key=lambda call: call[0]):
            if time <= self._end:
                self._read_call(visit, tree)
        for visit in self._visits:
            self._read_iterations(visit)
        stores = dict[Hashable, Node]()
        for node in self._nodes:
            if node.op == "opaque":
                self._read_opaque(node)
            elif node.op == "change" and node.reaches == OLDER:
                stores.setdefault((node.tree, id(container_of(node))), node)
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
                if name not in early and not any(
                    precedes(self._graph, b, visit) for b in binders[name]
                ):
                    found.reads.add(name)
                    if visit.start <= self._end:
                        early.add(name)
            for name in assigned(visit) - hidden:
                if visit.frame is self._top or name in declared(visit.frame.tree):
                    binders[name] = [*binders[name][:2], visit]
                    self._bind(name, visit)
        by_lambdas, by_functions = self._read_by_callees()
        early |= by_lambdas
        found.reads |= by_lambdas | (by_functions - found.assigns)
        found.repeats |= dict.fromkeys(found.binds & early & {*self._before}, True)
        found.is_unique |= not found.reads.isdisjoint({*_LAST_SHOWN, "Out", "_oh"})
        if self._end == NEVER:  # whatever has been displayed since has taken their place
            found.repeats |= dict.fromkeys(found.reads & _LAST_SHOWN, False)

    def _bind(self, name: str, visit: Visit) -> None:
        if is_sure_to_run(self._graph, visit.outwards()):
            self.found.assigns.add(name)
        if (visit.start if visit.inner else visit.end) <= self._end:
            self.found.binds.add(name)

    def _read_by_callees(self) -> tuple[set[str], set[str]]:
        """Returns the names that the run's lambdas may read, and those that its functions may.

        A lambda has no statements, and a function may have been left before its end.
        """
        pairs = ((visit, *pair) for visit in self._visits for pair in visit.values.items())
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
            things = things_in(visit.values.get(items, _values_read(visit, items)))
            self._change(filter(is_used_up, things), visit, items)

    def _read_arrays(self) -> None:
        """Reads the writes into arrays. One harms a rerun only if the old contents were read."""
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
                if self._is_filling(node, target):
                    filled.add(target.buffer)
        for buffer, node in written.items():
            is_sure = bool(node.writes and node.writes.buffer is buffer) and not node.visit.is_aside
            self._change([buffer], node.visit, node.tree, is_sure=is_sure, repeats=buffer in used)

    def _is_filling(self, node: Node, target: Array) -> bool:
        """Whether a node is sure to overwrite the whole of a variable's array."""
        is_store = node.op == "copyto" and isinstance(node.tree, ast.Assign)
        arrays = (self._before[name] for name in self._owners.get(id(target.buffer), ()))
        is_whole = all(type(x) is Array and x.size == target.size for x in arrays)
        return is_store and is_whole and node.visit.parent is None

    def _read_call(self, visit: Visit, tree: ast.Call) -> None:
        call, node = call_at(visit, tree), visit.nodes.get(tree)
        deed = deed_of(call.path)
        is_seeding = deed is Deed.SEEDS and is_sure_to_run(self._graph, visit.outwards())
        if is_seeding or deed in (Deed.DRAWS, Deed.STARTS):
            self._read_random(deed, call, visit.values[tree])
        self.found.is_unique |= deed in (Deed.LOADS, Deed.SAVES)
        self.found.saves |= deed is Deed.SAVES
        if uses_an_open_figure(call):
            self._read_plot(call)
        if node and node.op == "opaque":
            self._read_opaque_call(call, deed, node)

    def _read_plot(self, call: LibraryCall) -> None:
        if call.leaves_the_figure:
            self.found.binds.add(_FIGURE)
        elif _FIGURE not in self.found.binds:
            self.found.reads.add(_FIGURE)
            self.found.changes.add(_FIGURE)
            self.found.repeats[_FIGURE] = False

    def _read_opaque_call(self, call: LibraryCall, deed: Deed, node: Node) -> None:
        visit, tree = node.visit, node.tree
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
        """Notes that unknown code is given some values, and uses up those that are not data."""
        given = list(things_in(values))
        self._exposed.update(map(id, given))
        self._change([x for x in given if is_used_up(x)], visit, tree)
        return given

    def _read_random(self, deed: Deed, call: LibraryCall, result: Any) -> None:
        found, own = self.found, [x for x in things_in(call.given) if is_generator(x)]
        state = call.path.split(".")[0].replace("scipy", "numpy") + ".random"
        names = {name for x in own for name in self._owners.get(id(x), ())}
        is_seeded = call.is_seeded(self._unseeded)
        found.is_random |= deed is Deed.DRAWS
        if deed is Deed.STARTS:
            if not is_seeded:
                self._unseeded.add(id(result))
        elif deed is Deed.SEEDS and not own:
            found.binds.add(state)
            if not is_seeded:
                found.unseeded.add(state)
        elif deed is Deed.SEEDS and is_seeded:
            found.binds |= names
            self._unseeded -= set(map(id, own))
        elif not own and state in found.binds:
            found.is_unique |= state in found.unseeded
        else:
            names = names if own else {state}
            found.is_unique |= any(id(x) in self._unseeded for x in own)
            for each in (found.reads, found.changes, found.draws):
                each |= names
            found.repeats |= dict.fromkeys(names, True)

    def _read_opaque(self, node: Node) -> None:
        """Reads a construct that was not followed, unless it is a call."""
        visit, tree = node.visit, node.tree
        trees = [part for part in walk(tree) if part in visit.values]
        is_followed = tree is visit.statement and trees and not isinstance(tree, ast.AugAssign)
        if is_followed or isinstance(tree, ast.Call | ast.ClassDef | ast.withitem):
            return
        given = [visit.values[part] for part in trees] or _values_read(visit, tree)
        self._expose(given, visit, tree)
        if target := written_by(tree):
            self._read_opaque_write(visit, tree, target)
        has_calls = not trees and any(isinstance(part, ast.Call) for part in walk(tree))
        is_operator = isinstance(tree, ast.AugAssign | ast.BinOp | ast.Subscript)
        if has_calls or (is_operator and Object in map(type, given)):
            self._doubt(visit, tree)
        if has_calls or any(may_run_unseen_code(x) for x in given if type(x) is Unknown):
            self._unseen(visit, tree, given)

    def _read_opaque_write(self, visit: Visit, tree: ast.AST, target: ast.expr) -> None:
        things = list(things_in(visit.values.get(target) or _values_read(visit, target)))
        self._change(things, visit, tree)
        if all(type(x) is Unknown and x.origin and "()" not in x.path for x in things):
            self._doubt(visit, tree)  # it may change a setting of a module

    def _read_store(self, node: Node) -> None:
        """Reads a store under a key or an attribute, which harms a rerun only if it is read."""
        if (container := container_of(node)) is None:
            return  # it assigns a global name
        is_read = id(container) in self._exposed or self._builds_on(node, container)
        self._change([container], node.visit, node.tree, is_sure=True, repeats=is_read)
        if id(container) not in self._owners and is_read:
            self._doubt(node.visit, node.tree)

    def _builds_on(self, store: Node, container: Any) -> bool:
        """Whether the run may depend on what a container had before a store into it."""
        match store.tree:
            case ast.Call() | ast.Subscript(slice=ast.Slice()):  # these may change its length
                return True
            case ast.Attribute(attr=name):
                return any(
                    name in (getattr(tree, "attr", ""), _text_of(visit.values.get(tree)))
                    and end <= store.time
                    for visit in self._visits
                    for tree, (_, end) in visit.times.items()
                )
        return any(
            value is container and tree not in stored_into(visit.statement)
            for visit in self._visits
            for tree, value in visit.values.items()
        )

    def _change(
        self,
        things: Iterable[Any],
        visit: Visit,
        tree: ast.AST,
        *,
        is_sure: bool = False,
        repeats: bool = True,
    ) -> None:
        """Notes that these things may be changed in place, under all their names."""
        for thing in things:
            names = self._owners.get(id(thing), set())
            self.found.changes |= names
            self.found.reads |= names
            if not repeats:
                continue
            for name in names:
                self.found.repeats[name] = self.found.repeats.get(name) or is_sure
            is_older = type(thing) is Buffer and thing.born == OLDER
            is_hidden = is_older and not names and thing.serial < self._first_serial
            if is_hidden or id(thing) in self._borrowed:
                self._doubt(visit, tree)

    def _unseen(self, visit: Visit, tree: ast.AST, given: list[Any]) -> None:
        """Notes that some of the user's code runs unfollowed, and may change whatever it names."""
        self._doubt(visit, tree)
        for function in (x for x in map(function_of, parts(given)) if type(x) is Closure):
            older = free_names(function.tree) & self._before.keys()
            changed = mutated([function.tree], function.globals.get) != set()
            containers = {name for name in older if type(visit.frame.globals.get(name)) is list}
            for name in (older & self.found.binds) | (containers if changed else set()):
                self.found.repeats.setdefault(name, False)
            self.found.reads |= older
        owners = set[str]().union(*self._owners.values())
        self.found.reads |= owners
        if any(map(may_run_unseen_code, parts(given))):
            self.found.changes |= owners

    def _doubt(self, visit: Visit, tree: Any, *, is_sure: bool = False) -> None:
        line = visit.text.lines[visit.line - 1].strip()
        is_spelt = isinstance(tree, ast.expr) and "__magic__" not in reads(tree)
        code = piece(visit.text, tree) if is_spelt else line
        code = code if len(code) <= 60 else f"{code[:59]}…"
        self.found.doubts.setdefault(code, is_sure)

    def _read_the_text(self) -> None:
        """Reads what a loop's skipped turns, a class's body or a test for a name may have done."""
        for buffer in things_in(list(self._before.values())):
            if type(buffer) is Buffer and buffer.born == OLDER < buffer.unseen <= self._end + 1:
                self._change([buffer], self._visits[0], self._visits[0].statement)
        for visit in self._visits:
            statement = visit.statement
            self.found.is_unique |= any(own_modules(statement))  # importing again resets nothing
            members = statement.body if isinstance(statement, ast.ClassDef) else []
            running = (n for s in members if not isinstance(s, FUNCTIONS) for n in walk(s))
            if any(map(may_change_things, running)):
                self._unseen(visit, statement, [Unknown()])
        for name in self.found.binds & self._graph.doubts:  # it was read before it had a value
            self.found.repeats.setdefault(name, False)

    def _read_links(self) -> None:
        holders = defaultdict[int, set[str]](set)
        for name, value in self._top.locals.items():
            for thing in things_in(with_enclosed(value)):
                holders[id(thing)].add(name)
                if id(thing) in self._unseeded and thing is value:
                    self.found.unseeded.add(name)
        self.found.links = [names for names in holders.values() if len(names) > 1]


def _text_of(value: Any) -> str:
    """Returns the string that a value is, by which `hasattr` and its kin may name an attribute."""
    return value.value if type(value) is Plain and type(value.value) is str else ""


def _values_read(visit: Visit, tree: ast.AST) -> list[Any]:
    return [visit.before.get(name, visit.frame.globals.get(name)) for name in reads(tree)]


def effects_of(graph: Graph, first_serial: int, end: int = NEVER) -> Effects:
    """Returns the effects of a run up to the time `end`. Its blocks start at `first_serial`."""
    return _Reader(graph, end, first_serial).read() if graph.visits else Effects()
