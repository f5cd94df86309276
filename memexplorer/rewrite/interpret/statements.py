"""Runs assignments, imports and definitions on abstract values."""

import ast
import functools
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ...core.operands import Object, Variables, Wrapper
from ..code.assertion import is_overlap_test
from ..code.liveness import declarations, reads, writes
from ..code.names import Meanings
from ..code.text import walk
from ..graph import (
    NEVER,
    SHOWN,
    Access,
    Array,
    Closure,
    NotUnderstoodError,
    Plain,
    Unknown,
    concrete,
    function_of,
    has_hooks,
)
from ..ops import indexing
from ..ops.effect import Call
from ..ops.table import ROWS
from . import escape
from .callbacks import Callbacks
from .doubts import unsteady
from .evidence import origin
from .frames import RunningFrame
from .keys import steady_key
from .loops import MOST_ITEMS
from .machine import FAILURES, buffers_in, is_on_a_gpu
from .members import as_tuple
from .objects import special
from .shifts import if_changed, variable


def _may_change_things(callee: Any) -> bool:
    function = function_of(callee)
    return type(function) in (Unknown, Wrapper) or (
        type(function) is Closure and not is_overlap_test(function.tree)
    )


def _may_be_a_property(owner: Object, name: str) -> bool:
    member = owner.kind.attributes.get(name) if owner.kind else None
    return has_hooks(owner) and type(member) in (Unknown, Wrapper)


class Statements(Callbacks):
    """Runs the statements that do not steer the flow of control."""

    def _skip(self, statement: ast.stmt) -> None:
        self.skip(statement)
        for name in writes(statement):
            self._store(name, self.unknown((origin(self.frame, statement), name)))

    def _run_pass(self, _: ast.stmt) -> None:
        pass

    _run_global = _run_nonlocal = _run_pass

    def _run_expr(self, statement: ast.Expr) -> None:
        value = self.value(statement.value)
        if statement is self.frame.text.tree.body[-1] and self.frame.text.source.cell:
            self.let_go(value, end=NEVER)  # `Out` keeps it
            if type(value) is not Plain or value.value is not None:
                self.graph.results[SHOWN] = value

    def _run_assert(self, statement: ast.Assert) -> None:
        start, self.is_asserting = len(self.graph.buffers), True
        holds = self.truth(self.value(statement.test))
        self.is_asserting = False
        called = (self.visit.values.get(getattr(n, "func", None)) for n in walk(statement.test))
        if any(map(_may_change_things, called)):  # its steps were left out
            self.skip(statement)
        if not (holds.is_known and holds.is_steady and holds.value):
            self.graph.doubts.add(ast.unparse(statement.test))
        if self.graph.buffers[start:] or self._looks_at_data(statement):
            del self.graph.buffers[start:]
            given = [self.look_up(name) for name in reads(statement)]
            self.opaque(statement.test, given, access=Access.READS)

    def _looks_at_data(self, statement: ast.Assert) -> bool:
        nodes = map(self.visit.nodes.get, walk(statement.test))
        return any(node and node.op == "opaque" and node.inputs for node in nodes)

    def _run_assign(self, statement: ast.Assign | ast.AnnAssign) -> None:
        if statement.value:
            value = self.value(statement.value)
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for target in targets:
                self.assign(target, value)

    _run_annassign = _run_assign

    def _run_augassign(self, statement: ast.AugAssign) -> None:
        target, op = statement.target, type(statement.op)
        old = self.value(target)
        value = self.value(statement.value)
        is_array = type(old) is Array and (old.ndim or is_on_a_gpu(old))  # not a NumPy scalar
        if type(old) in (list, dict):
            if op is ast.Add and type(value) in (tuple, list) and len(value) <= MOST_ITEMS:
                self._list_extend(statement, old, value)
                return
            self.opaque(statement, old, value, access=escape.HOLDS)
            self.lose_track_of(old)
            return
        options = {"out": old} if is_array else {}
        new = self.operate(statement, op, [old, value], **options)
        picking = self.visit.nodes.get(target)
        if is_array and picking and picking.op in ("view", "load"):
            return
        if isinstance(target, ast.Subscript):
            self._put(target, self.visit.values[target.value], self.visit.values[target.slice], new)
        else:
            self.assign(target, new)

    def _run_delete(self, statement: ast.Delete) -> None:
        for target in statement.targets:
            if not isinstance(target, ast.Name):
                self._delete_a_part(target)
            elif self.look_up(target.id) is None:
                self.graph.doubts.add(target.id)
            else:
                for buffer in buffers_in(self.look_up(target.id)):
                    buffer.is_read = True
                self._store(target.id, None)

    def _delete_a_part(self, target: ast.expr) -> None:
        """Follows `del owner.name` or `del table[key]`."""
        owner: Any = None
        table: Any = None
        key: Any = None
        match target:
            case ast.Attribute(base, name) if type(owner := self.value(base)) is Object:
                key, table = name, None if _may_be_a_property(owner, name) else owner.attributes
            case ast.Subscript(base, index) if type(owner := self.value(base)) is dict:
                key, table = steady_key(self.value(index)), owner
        if table and key is not None and key in table:
            if self.change(owner, target, None):
                self.let_go(table.pop(key))
            return
        self.skip(target)
        for container in (owner, *map(self.look_up, reads(target))):
            if type(container) in (list, dict):
                self.lose_track_of(container)

    def _store(self, name: str, value: Any) -> None:
        frame = self.frame
        if frame.locals is frame.globals or name not in declarations(frame.tree):
            self.bind(frame, name, value)
        elif declarations(frame.tree)[name] is ast.Nonlocal:
            self._store_outside(name, value)
        else:
            self._store_global(name, value)

    def _store_global(self, name: str, value: Any) -> None:
        table = self.frame.globals
        key = if_changed(variable(name), table.get(name), value)
        if not self.change(table, self.visit.statement, value, key):
            return
        if table is self.top.locals:
            self.bind(self.top, name, value)
        else:
            self.let_go(table.get(name))
            table[name] = Unknown() if value is None else value

    def _store_outside(self, name: str, value: Any) -> None:
        """Assigns a variable of the function around this one, which may have returned."""
        scope = next((scope for scope in self.frame.outer if name in scope), None)
        if scope is None or value is None:
            raise NotUnderstoodError
        frames = (visit.frame for visit in self.visit.outwards())
        frame: Any = next((each for each in frames if each.locals is scope), None)
        value = unsteady(value)  # other functions may share it, and calls that we skip may count
        if not self.change(scope, self.visit.statement, value):
            scope[name] = self.with_doubt(scope[name], value)
        elif frame:
            self.bind(frame, name, value)
        else:
            self.let_go(scope[name])
            self.enclosing[id(scope)], scope[name] = scope, value

    @functools.cached_property
    def enclosing(self) -> dict[int, Variables]:
        """The variables of calls that have returned, into which an inner function has stored."""
        return {}

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._store(target.id, value)
        elif isinstance(target, ast.Tuple | ast.List):
            for part, item in zip(target.elts, self._unpacked(target, value), strict=True):
                self.assign(part.value if isinstance(part, ast.Starred) else part, item)
        elif isinstance(target, ast.Subscript):
            self._put(target, self.value(target.value), self.value(target.slice), value)
        elif isinstance(target, ast.Attribute):
            self._set_attribute(target, self.value(target.value), value)

    def _set_attribute(self, target: ast.Attribute, owner: Any, value: Any) -> None:
        if type(owner) is Object:
            with suppress(*FAILURES):
                self.set_member(target, owner, value)
                return
        if type(owner) is Array and owner.dtype.kind == "c" and target.attr in ("real", "imag"):
            with suppress(*FAILURES):
                self._copy_into(
                    target,
                    self.call_row(Call(target.attr, owner.library), target, [owner], {}),
                    value,
                )
                return
        self.opaque(target, owner, value, access=escape.HOLDS)
        self.let_go(value, end=NEVER)
        if type(owner) is Array and isinstance(target.value, ast.Name):
            changed: Any = Unknown()
            if target.attr == "shape":
                with suppress(*FAILURES):
                    call = Call("reshape", owner.library)
                    changed = self.call_row(call, target, [owner, value], {})
            self._store(target.value.id, changed)

    def _unpacked(self, target: ast.Tuple | ast.List, value: Any) -> Iterable[Any]:
        count, value = len(target.elts), as_tuple(value)
        if not any(isinstance(part, ast.Starred) for part in target.elts):
            if type(value) in (tuple, list) and len(value) == count:
                return list(value)
            if type(value) is Array and value.shape[:1] == (count,):
                return [self.row(target, value, i) for i in range(count)]
        if id(value) in self.lazy:
            self.opaque(target, value)
        self.escape(value, Access.WRITES)
        items = [self.item_of(value, (origin(self.frame, target), i)) for i in range(count)]
        for item in items:
            if type(item) is Unknown:
                item.buffer = next(iter(buffers_in(value)), None)
        return items

    def _copy_into(self, target: ast.expr, view: Array, value: Any) -> None:
        self.visit.values[target], call = view, Call("copyto", view.library)
        self.add(call, self.visit.statement, ROWS["copyto"].rule(call, view, value))

    def _put(self, target: ast.Subscript, base: Any, index: Any, value: Any) -> None:
        """Follows `base[index] = value`."""
        try:
            if type(base) is Array:
                effect = self.indexed(target, base, index)
                if len(effect.inputs) > 1:
                    self.add(Call("scatter", base.library), target, indexing.scatter(effect, value))
                    return
                effect.results = [effect.results[0]._replace(base=base)]
                self._copy_into(target, self.add(Call("view", base.library), target, effect), value)
            elif type(base) in (list, dict):
                key = concrete(index)
                is_new = type(base) is dict and key not in base
                self.let_go(old := None if is_new else base[key])
                self.blur(old)
                if count := self.change(base, target, value, if_changed(key, old, value)):
                    base[key] = value
                    if is_new and not index.is_steady:  # each skipped turn has added an item
                        for buffer in buffers_in(value):
                            buffer.copies = count if buffer.born >= 0 else 1
            else:
                self.implicitly(target, special(base, "setitem"), index, value)
        except FAILURES:
            is_filled = type(base) is Array or escape.is_an_array(base)
            self.opaque(
                target, base, index, value, access=Access.WRITES if is_filled else escape.HOLDS
            )
            if not is_filled:
                self.let_go(value, end=NEVER)

    def defined_in_the_text(self, name: str) -> Any:
        """Returns a helper or import that an edit added to a top level that we do not run."""
        text, frame = self.frame.text, self.frame
        if text.source not in self.edits:
            return None
        kinds = (ast.FunctionDef, ast.Import)
        makers = (s for s in Meanings([text.tree]).assignments(name) if isinstance(s, kinds))
        if not (added := [s for s in makers if text.home[s][0] is text.tree]):
            return None
        self.frame = RunningFrame(text, text.tree, frame.globals, frame.globals, [], self.now)
        getattr(self, f"_run_{type(added[0]).__name__.lower()}")(added[0])
        self.frame = frame
        return frame.globals.get(name)
