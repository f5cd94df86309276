"""Keeps a long history on the host, and brings to the GPU only the frames that are computed with.

The history is an array that is filled a part at a time, or a list that is appended to. Every use of
its variable is respelt, so that all the computing stays on the GPU and gives the same bits.

Before:
    frames = cp.empty((64, *u.shape))
    for i in range(64):
        frames[i] = u * i
    y = frames[-1] - frames[0]

After:
    frames = np.empty((64, *u.shape))
    for i in range(64):
        frames[i] = (u * i).get()
    y = cp.asarray(frames[-1]) - cp.asarray(frames[0])
"""

import ast
from collections.abc import Iterator
from typing import Any

from ...core.operands import Library
from ..code.emit import BlockedError, code_of, operand, piece, unused
from ..code.liveness import mentions, stores_in
from ..code.text import FUNCTIONS, LOOPS, Edit, assigned_name, walk
from ..graph import PROPERTIES, Array, Buffer, Node, Plain, Visit, parts
from ..interpret import mutation
from ..interpret.escape import may_be_changed, may_free
from ..interpret.machine import buffers_in, is_on_a_gpu
from ..model.prices import ROUNDING, TIME, Loss
from ..ops import timing
from ..ops.backends import CUPY, NUMPY
from ..ops.table import ADDING
from .change import Change
from .ownership import gives_new, is_given_new
from .site import Site
from .steps import arguments, names_in, op_of, passed_to, value_of, visits_above, visits_below
from .uses import Occurrences

KIND = "history"
_FILLED = ("empty", "zeros", "ones", "full")
_JOINING = ("stack", "concatenate", "vstack", "hstack")
_LEAST_SHARE = 8  # a history must take more than the peak divided by this,
_FEWEST_FRAMES = 8  # and so many times as much as any part of it that is moved
_UNNOTICED = 0.18  # the share of the time that transfers may add without being a choice


def changes(site: Site) -> Iterator[Change]:
    live = {buffer for buffer in site.profile.live_at(site.node) if buffer.library == CUPY.name}
    if not live or site.graph.devices:  # an upload would go to whichever GPU is current
        return
    for visit in site.graph.visits:
        name, value = assigned_name(visit.statement), value_of(visit.statement)
        if name and (isinstance(value, ast.List) or op_of(visit, value) in _FILLED):
            buffers = set(buffers_in(visit.after.get(name)))
            size = sum(buffer.size * buffer.copies for buffer in buffers & live)
            if size * _LEAST_SHARE > site.profile.peak:
                with site.trying():
                    yield _History(site, visit, name, buffers).change()


class _History:
    """One attempt to move a history. It raises at any use that it cannot respell."""

    def __init__(self, site: Site, maker: Visit, name: str, buffers: set[Buffer]) -> None:
        self.site, self.maker, self.name, self.buffers = site, maker, name, buffers
        self.text, self.uses = maker.text, Occurrences(site, maker, [name])
        self.is_a_list = type(maker.after[name]) is list
        self.size = sum(buffer.size * buffer.copies for buffer in buffers)
        self.cp, self.imports = site.alias(maker, CUPY.name), ""
        try:
            self.np = site.alias(maker, NUMPY.name)
        except BlockedError:
            self.np = unused("np numpy", site.notebook.taken, mentions(self.text.tree))
            self.imports = "import numpy" + ("" if self.np == "numpy" else f" as {self.np}")
        self.edits: list[tuple[Any, Any, str]] = []  # an expression, the part kept, and its form
        self.stores: set[ast.AST] = set()  # the statements that fill the array
        self.moved = {name}  # with the variables of loops over it
        self.seconds, self.may_round = 0.0, False

    def change(self) -> Change:
        site, name = self.site, self.name
        contexts = (getattr(self.uses.parent(use), "ctx", None) for use in self.uses.found)
        if not (self.is_a_list or ast.Store in map(type, contexts)):  # nothing fills it
            raise BlockedError
        if any(may_be_changed(b) or not may_free(b) for b in self.buffers):
            raise BlockedError(f"code that is not understood gets a part of `{name}`")
        self._make(value_of(self.maker.statement))
        for use in sorted(self.uses.found, key=lambda use: (use.lineno, use.col_offset)):
            self._respell(use)
        writers = (n for n in site.graph.nodes if n.writes and n.writes.buffer in self.buffers)
        if not self.is_a_list and any(n.visit.statement not in self.stores for n in writers):
            raise BlockedError(f"`{name}` is changed in place")
        edits = self._edits()
        code = code_of(self.text, [self.maker.statement], edits)
        change = Change(KIND, f"Keep `{name}` on the host.", [self.maker], code)
        change.helper, change.extra = self.imports, [self.uses.below_the_maker(edits)]
        change.computes, change.moves = False, self.moved
        if self.seconds > _UNNOTICED * site.profile.seconds:
            change.prices += (TIME,)
        if self.uses.is_a_result:
            change.prices += (Loss.ON_THE_HOST.of(name),)
        if self.may_round:
            change.prices += (ROUNDING,)
        return change

    def _edits(self) -> list[Edit]:
        """Returns the edits of the text. An outer one includes those that lie inside it."""
        text, done = self.text, dict[ast.AST, Edit]()
        for tree, kept, form in sorted(self.edits, key=lambda edit: len(walk(edit[0]))):
            code = text.of(kept, done.values())
            code = operand(code) if form.startswith("{}") else code
            done[tree] = text.replace(tree, form.replace("{}", code))
        return list(done.values())

    def _make(self, value: Any) -> None:
        if self.is_a_list:
            for item in value.elts:
                self._append(item, [self.maker])
        else:
            self._call_numpy(value, passed_to(value), [self.maker])

    def _call_numpy(self, call: Any, options: list[ast.expr], visits: list[Visit]) -> None:
        """Calls NumPy's function in place of CuPy's, which must be given only plain options."""
        given = [visit.values.get(tree) for visit in visits for tree in options]
        if not (isinstance(call.func, ast.Attribute) and _are_plain(given)):
            raise BlockedError
        self.edits.append((call.func.value, call.func.value, self.np))

    def _respell(self, use: ast.Name) -> None:
        if isinstance(use.ctx, ast.Del):
            return
        parent, visits = self.uses.parent(use), self.uses.visits_of(use)
        user = self.uses.parent(parent) if isinstance(parent, ast.expr) else None
        match parent, user:
            case ast.Attribute(attr="append"), ast.Call(args=[item]) if self.is_a_list:
                self._append(item, visits)
            case ast.Subscript(ctx=ast.Store()), ast.Assign([_]) if not self.is_a_list:
                self._store(user, use)
            case ast.Call(_, [first, *_]), _ if first is use and self._is_joined(parent):
                self._call_numpy(parent, passed_to(parent)[1:], visits)
                self.edits.append((self._download_of(parent), parent, "{}"))
            case _:
                self._read(use)

    def _is_joined(self, call: ast.Call) -> bool:
        """Whether a call joins the list's frames, only for them to be downloaded."""
        ops = {op_of(visit, call) for visit in self.uses.visits_of(call)}
        return self.is_a_list and ops.issubset(_JOINING) and self._download_of(call) is not None

    def _store(self, statement: Any, use: ast.Name) -> None:
        """Respells `frames[i] = value`."""
        (target,), value = statement.targets, statement.value
        if target.value is not use or not _are_plain(self.uses.values(target.slice)):
            raise BlockedError
        self.stores.add(statement)
        given, dtype = self.uses.values(value), self.maker.after[self.name].dtype
        if all(type(x) is Plain for x in given):
            return
        # The libraries may convert between other kinds of number differently.
        if not all(_is_on_the_gpu(x) and x.dtype.kind == dtype.kind for x in given):
            raise BlockedError
        self._count(value, self.uses.visits_of(value))
        self.edits.append((value, value, "{}.get()"))

    def _append(self, item: Any, visits: list[Visit]) -> None:
        """Respells a new item of the list. A download is a copy, so it replaces the user's own."""
        for visit in visits:
            x: Any = visit.values.get(item)
            if not (_is_on_the_gpu(x) and x.is_contiguous and self._is_left_alone(visit, item)):
                raise BlockedError(f"an item of `{self.name}` may change after it is put there")
        self._count(item, visits)
        is_a_copy = all(op_of(visit, item) == "copy" for visit in visits) and not item.keywords
        self.edits.append((item, arguments(visits[0], item)[0] if is_a_copy else item, "{}.get()"))

    def _is_left_alone(self, visit: Visit, item: ast.expr) -> bool:
        """Whether nothing writes into an array once it is in the list, in any turn of a loop."""
        site, buffer = self.site, visit.values[item].buffer
        later = site.graph.nodes[visit.times[item][1] :]
        if any(node.writes and node.writes.buffer is buffer for node in later):
            return False
        if gives_new(site, visit, item) or is_given_new(site, visit, item):
            return True
        outer = next(each for each in visit.outwards() if each in self.uses.visits)
        if buffer.may_be or buffer.unseen > outer.end:
            return False
        # A turn that we skip may write it under another name, unless each name keeps its array.
        loops = [each for each in self.uses.visits if _has_a_loop(each.statement)]
        rebound = set[str]().union(*map(stores_in, self.uses.statements))
        if visit.parent is outer and loops == [outer] and self._is_made_in_its_turn(visit, item):
            rebound.discard(piece(self.text, item))
        return (changed := site.mutated(loops)) is not None and changed.isdisjoint(rebound)

    def _is_made_in_its_turn(self, visit: Visit, item: ast.expr) -> bool:
        """Whether a loop writes a variable's array only between making it and appending it."""
        site, name, above = self.site, piece(self.text, item), visits_above(visit)
        makers = [i for i, each in enumerate(above) if name in stores_in(each.statement)]
        if not makers or assigned_name((maker := above[makers[-1]]).statement) != name:
            return False
        changed = site.mutated([*above[: makers[-1] + 1], visit, *visits_below(visit)])
        is_new = gives_new(site, maker) or is_given_new(site, maker, value_of(maker.statement))
        return is_new and changed is not None and name not in changed

    def _read(self, use: ast.Name) -> None:
        """Respells a use of the history, or of the variable of a loop over it."""
        part: Any = use
        while isinstance(outer := self.uses.parent(part), ast.Subscript) and outer.value is part:
            if not isinstance(outer.ctx, ast.Load) or not _are_plain(self.uses.values(outer.slice)):
                raise BlockedError(f"`{self.name}` is changed in place, or indexed by an array")
            part = outer
        if getattr(outer, "attr", "") in PROPERTIES or self._is_given_to(part, "builtins.len"):
            return
        if item := self._item_of(part):
            self.moved.add(item.id)
            for each in self._uses_of(item):
                self._read(each)
        elif not all(map(_is_on_the_gpu, given := self.uses.values(part))):
            raise BlockedError(f"`{self.name}` is used as a whole")
        elif download := self._download_of(part):
            form = "{}.copy()" if given[0].ndim else f"{self.np}.array({{}})"
            self.edits.append((download, part, form))
        else:
            self._upload(use, part)

    def _is_given_to(self, tree: ast.expr, path: str) -> bool:
        """Whether an expression is the only argument of a certain library's function."""
        match call := self.uses.parent(tree):
            case ast.Call(callee, [only], []) if only is tree:
                visits = self.uses.visits_of(call)
                return all(visit.values[callee] == Library(path) for visit in visits)
        return False

    def _download_of(self, tree: ast.expr) -> Any:
        """Returns the `x.get()` or `asnumpy(x)` around an expression, or None."""
        parent = self.uses.parent(tree)
        if getattr(parent, "attr", "") == "get":
            match call := self.uses.parent(parent):
                case ast.Call(callee, [], []) if callee is parent:
                    return call
        return parent if self._is_given_to(tree, "cupy.asnumpy") else None

    def _item_of(self, frames: ast.expr) -> ast.Name | None:
        """Returns the `x` of `for x in frames` or of `for i, x in enumerate(frames)`, or None."""
        is_counted = self._is_given_to(frames, "builtins.enumerate")
        loop = self.uses.parent(self.uses.parent(frames) if is_counted else frames)
        if not isinstance(loop, ast.For | ast.comprehension):
            return None
        match loop.target:
            case ast.Tuple([_, ast.Name() as item]) if is_counted:
                return item
            case ast.Name() as item if not is_counted:
                return item
        return None

    def _uses_of(self, item: ast.Name) -> list[ast.Name]:
        """Returns the uses of a loop's variable, and raises if any other code may read it."""
        loop: Any = item
        while not (isinstance(loop, ast.For) or hasattr(loop, "generators")):
            loop = self.uses.parent(loop)
        if isinstance(loop, ast.For) and self._outlasts(item.id, loop):
            raise BlockedError(f"other code may read `{item.id}`")
        return [use for use in names_in(loop, item.id) if use is not item]

    def _outlasts(self, name: str, loop: ast.For) -> bool:
        """Whether any code but the loops that assign a variable may read it."""
        site, scope = self.site, self.text.scope(loop)
        own = {tree for tree in walk(scope) if name in _counters(tree)}
        is_nested = any(loop in walk(other) for other in own - {loop})
        inside = {tree for other in own for part in _inside(other) for tree in walk(part)}
        functions = (tree for tree in walk(scope)[1:] if isinstance(tree, (*FUNCTIONS, ast.Lambda)))
        inside.update(*map(walk, functions))  # `is_captured` judges those
        readers = site.notebook.readers(self.text.source)
        is_read = site.is_top_level(self.maker) and readers.cell_that_reads(name) is not None
        is_read |= site.liveness(self.maker).is_captured(name, loop)
        return is_nested or is_read or not inside.issuperset(names_in(scope, name))

    def _upload(self, use: ast.Name, part: ast.expr) -> None:
        """Computes with a copy of a part, which is the same only if no alias of it remains."""
        visits = self.uses.visits_of(part)
        if {ast.Is, ast.IsNot} & set(map(type, getattr(self.uses.parent(part), "ops", ()))):
            raise BlockedError
        for visit in visits:
            x, others = visit.values[part], set(names_in(visit.statement, use.id)) - {use}
            if not (self.site.is_unshared(visit, use.id, others) or self._is_lent(visit, part)):
                raise BlockedError(f"a part of `{self.name}` gets a name of its own")
            steps = (n for n in self.site.nodes([visit]) if n.op in ADDING)
            sums = [n for n in steps if x.buffer in [each.buffer for each in n.inputs]]
            self.may_round |= bool(sums) and not x.is_contiguous  # the copy has other strides
        self._count(part, visits)
        self.edits.insert(0, (part, part, f"{self.cp}.asarray({{}})"))

    def _is_lent(self, visit: Visit, part: ast.expr) -> bool:
        """Whether a part goes to a function that changes nothing, and whose result is copied."""
        call = self.uses.parent(part)
        if not isinstance(call, ast.Call):
            return False
        changed = mutation.mutated([call], self.site.look_up(visit))
        is_copied = self.uses.parent(call) in self.stores or is_given_new(self.site, visit, call)
        return is_copied and changed in (set(), {mutation.RANDOM_STATE})

    def _count(self, tree: ast.expr, visits: list[Visit]) -> None:
        """Adds the time that it takes to move an expression's value, which has to be small."""
        for visit in visits:
            if any(map(_may_pick_another, self.site.nodes_of(visit, tree))):
                raise BlockedError(f"not every item of `{self.name}` may be an array")
            if (size := visit.values[tree].nbytes) * _FEWEST_FRAMES > self.size:
                raise BlockedError(f"too much of `{self.name}` is used at once")
            end = max(visit.times[tree][1] - 1, 0)
            self.seconds += self.site.graph.nodes[end].weight * timing.of_transfer(size)


def _is_on_the_gpu(x: Any) -> bool:
    return type(x) is Array and is_on_a_gpu(x) and not x.is_doubtful


def _may_pick_another(node: Node) -> bool:
    """Whether it is a branch that may give another value in a turn that we skip."""
    if node.op != "branch" or all(getattr(test, "is_steady", False) for test in node.settings):
        return False
    return isinstance(node.tree, ast.expr) or any(type(x) is ast.Return for x in walk(node.tree))


def _are_plain(values: list[Any]) -> bool:
    return all(type(x) in (Plain, slice, tuple, list) for x in parts(values))


def _counters(tree: Any) -> set[str]:
    """Returns the variables of a `for` loop or a comprehension."""
    loops = [tree] if isinstance(tree, ast.For) else getattr(tree, "generators", [])
    return set().union(*(stores_in(loop.target) for loop in loops))


def _inside(loop: Any) -> list[ast.AST]:
    """Returns the parts of a `for` loop or a comprehension that see its own variables."""
    if isinstance(loop, ast.For):
        return [loop.target, *loop.body]
    first, *others = loop.generators
    results = (part for part in ast.iter_child_nodes(loop) if part not in loop.generators)
    return [first.target, *first.ifs, *others, *results]


def _has_a_loop(statement: ast.stmt) -> bool:
    return any(isinstance(tree, LOOPS) for tree in walk(statement))
