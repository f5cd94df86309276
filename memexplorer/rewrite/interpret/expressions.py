"""Evaluates expressions on abstract values. What fails to evaluate becomes an opaque node."""

import ast
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ...core.operands import Library, Object, Role, Sparse, Wrapper
from ..code.liveness import local_names, reached_by, reads, stores_in
from ..code.text import walk
from ..graph import (
    NEVER,
    OLDER,
    PROPERTIES,
    Access,
    Array,
    Closure,
    Method,
    NotUnderstoodError,
    Plain,
    Touch,
    Unknown,
    concrete,
    function_of,
    has_hooks,
    parts,
)
from ..ops import indexing
from ..ops.effect import Call, Effect, Result, apart
from ..ops.table import OPERATORS
from . import escape, keys, python
from .doubts import Doubts, unsteady
from .evidence import origin
from .machine import FAILURES, backend_for, buffers_in, form_of
from .members import as_tuple
from .mutation import mutated
from .shifts import variable

_LONGEST = 64  # of a list that may hold functions
_MOST_SPREAD = 8  # rows of an array that `*` makes into arguments


def _is_seen_through(value: Any) -> bool:
    """Whether we know which of the user's functions a value is or holds, if any."""
    if type(value) in (tuple, list, dict):
        return len(value) <= _LONGEST and Unknown not in map(type, parts(value))
    return type(value) is not Unknown


def is_unspread(value: Any) -> bool:
    """Whether a value stands for a `*items` whose items we do not know."""
    return type(value) is Method and value.function == "*"


class Expressions(Doubts):
    """Evaluates each kind of expression with the method of its name: `_binop` for `ast.BinOp`."""

    _methods: ClassVar[dict[type, Any]] = {}

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def defined_in_the_text(self, name: str) -> Any:
        raise NotImplementedError

    def object_attribute(self, tree: ast.AST, owner: Object, name: str) -> Any:
        raise NotImplementedError

    def member_of(self, tree: ast.AST, owner: Object, name: str, after: Object | None) -> Any:
        raise NotImplementedError

    def value(self, tree: ast.expr) -> Any:
        """Evaluates an expression, and notes its value and times in the current visit."""
        nodes, kind = self.graph.nodes, type(tree)
        start = len(nodes)
        self.graph.work += 1
        if kind not in self._methods:
            self._methods[kind] = getattr(type(self), f"_{kind.__name__.lower()}", None)
        method = self._methods[kind]
        value = method(self, tree) if method else self.skip(tree)
        self.visit.values[tree], self.visit.times[tree] = value, (start, len(nodes))
        if type(value) in (Object, dict):
            self.graph.touches.append(Touch(value, tree, self.visit, len(nodes)))
        return value

    def skip(self, tree: ast.AST, *given: Any) -> Any:
        """Adds an opaque node for a construct that we do not follow."""
        values = [self.look_up(name) for name in reads(tree)]
        path = "builtins.set()" if isinstance(tree, ast.Set) else ""
        access = escape.of_code(tree, self.look_up)
        return self.opaque(tree, values, given, access=access, path=path)

    def look_up(self, name: str) -> Any:
        """Returns a variable's value, or None if it has none."""
        frame = self.frame
        if name in frame.locals:
            return frame.locals[name]
        if frame is not self.top and name in local_names(frame.tree):
            return None
        for scope in (*frame.outer, frame.globals):
            if name in scope:
                return scope[name]
        return self.defined_in_the_text(name) or python.builtin(self, name)

    def read(self, value: Any, tree: ast.AST) -> Any:
        """Returns what reading a variable or an attribute gives, and learns from the record."""
        if id(value) in self.untracked:
            self.escape(value, Access.WRITES)
            return Unknown(None, None, tuple(parts(value)), f"builtins.{type(value).__name__}()")
        if type(value) is Unknown and value.origin:
            seen = self.evidence.observed(self.visit, tree)
            if any(seen):
                largest = max(filter(None, seen), key=lambda x: getattr(x, "nbytes", 0))
                self.evidence.resolved.setdefault(value.origin, largest)
                seen.append(self.evidence.resolved[value.origin])
                if len({x if type(x) is Library else form_of(x) for x in seen}) > 1:
                    self.evidence.doubtful.add(value.origin)
        elif id(value) in self.iterators:
            self.node("change", tree).reaches = self.births[id(value)].time
            self.lose_track_of(value)  # this use may take any number of its items
        if _is_seen_through(value):
            self.graph.met.add(tree)
        return self.load(value, tree)

    def _constant(self, tree: ast.Constant) -> Any:
        return Plain(tree.value, len(self.graph.visits))

    def _name(self, tree: ast.Name) -> Any:
        if (value := self.look_up(tree.id)) is None:
            self.graph.doubts.add(tree.id)
            return Unknown()
        return self.read(self.shifts.seen(variable(tree.id), value), tree)

    def _spread(self, trees: list[ast.expr]) -> list[Any]:
        values = []
        for tree in trees:
            if not isinstance(tree, ast.Starred):
                values.append(self.value(tree))
            elif type(inside := as_tuple(self.value(tree.value))) in (tuple, list):
                values += inside
            elif type(inside) is Array and 0 < sum(inside.shape[:1]) <= _MOST_SPREAD:
                self.node("loop", tree, [inside]).axes = [apart(inside.ndim)]
                values += (self.row(tree, inside, i) for i in range(inside.shape[0]))
            else:
                values.append(Method(inside, "*"))  # no rule or function takes this
        return values

    def _tuple(self, tree: ast.Tuple | ast.List) -> Any:
        values = self._spread(tree.elts)
        if any(map(is_unspread, values)):
            return self.opaque(tree, values, access=escape.HOLDS)
        return tuple(values) if isinstance(tree, ast.Tuple) else self.born(values)

    _list = _tuple

    def _dict(self, tree: ast.Dict) -> Any:
        names = [self.value(key) if key else Unknown() for key in tree.keys]
        values = list(map(self.value, tree.values))
        try:
            return self.born(dict(zip(map(concrete, names), values, strict=True)))
        except FAILURES:
            return self.opaque(tree, values, access=escape.HOLDS)

    def _slice(self, tree: ast.Slice) -> Any:
        bounds = (tree.lower, tree.upper, tree.step)
        return slice(*(self.value(bound) if bound else self.plain(None) for bound in bounds))

    def _joinedstr(self, tree: ast.JoinedStr) -> Any:
        shown = [
            self.value(part.value) for part in tree.values if isinstance(part, ast.FormattedValue)
        ]
        if (text := keys.spelt_out(tree, shown)) is not None:
            return self.plain(text, shown)
        self.opaque(tree, shown, access=escape.of_looking(shown))
        return Plain("", is_known=False)

    def _namedexpr(self, tree: ast.NamedExpr) -> Any:
        self.assign(tree.target, value := self.value(tree.value))
        self.opaque(tree, value)
        return self.load(value, tree.target)

    def _lambda(self, tree: ast.Lambda | ast.FunctionDef) -> Any:
        frame, args = self.frame, tree.args
        given = [*args.posonlyargs, *args.args][::-1]
        pairs = [
            *zip(given, args.defaults[::-1], strict=False),
            *zip(args.kwonlyargs, args.kw_defaults, strict=True),
        ]
        defaults = {arg.arg: self.value(default) for arg, default in pairs if default}
        for x in parts(defaults):
            if type(x) is Object:
                x.has_escaped = True
            elif type(x) in (Array, Unknown):
                self.escape(x, Access.KEEPS)
        self.let_go(defaults, end=NEVER)
        outer = [] if frame.locals is frame.globals else [frame.locals, *frame.outer]
        outer = frame.outer if isinstance(frame.tree, ast.ClassDef) else outer
        return Closure(frame.text, tree, frame.globals, outer, defaults)

    def operate(self, tree: ast.AST, op: type, operands: list[Any], **named: Any) -> Any:
        """Applies an operator, which is given as its class in `ast`."""
        try:
            arrays = [x for x in operands if type(x) is Array]
            if op is ast.Not:
                return python.operate(self, op, [self.truth(operands[0])])
            if op is ast.MatMult and arrays and Sparse in map(type, operands):
                return self._sparse_product(tree, *operands)
            if op is ast.Mod and keys.is_text(operands[0]):
                fields = list(operands[1]) if type(operands[1]) is tuple else operands[1:]
                if text := keys.formatted(keys.percent, operands[0], fields, {}):
                    return self.plain(text, operands)
            if not arrays or op not in OPERATORS:
                return python.operate(self, op, operands)
            call = Call(OPERATORS[op][0], backend_for(arrays).name)
            return self.call_row(call, tree, operands, named)
        except FAILURES:
            is_text = op is ast.Mod and keys.is_text(operands[0])
            access, path = Access.READS if is_text else None, escape.path_of_result(operands)
            return self.opaque(tree, operands, access=access, path=path)

    def _sparse_product(self, tree: ast.AST, left: Any, right: Any) -> Any:
        x = left if type(left) is Array else right
        if left.shape[-1] != right.shape[0] or x.ndim > 2 or left.library != right.library:
            raise ValueError("the operands do not fit")
        shape, dtype = (*left.shape[:-1], *right.shape[1:]), np.result_type(left.dtype, right.dtype)
        effect = Effect([(x, apart(x.ndim))], [Result(shape, dtype, apart(len(shape)))])
        return self.add(Call("sparse product", x.library), tree, effect)

    def _binop(self, tree: ast.BinOp) -> Any:
        return self.operate(tree, type(tree.op), [self.value(tree.left), self.value(tree.right)])

    def _unaryop(self, tree: ast.UnaryOp) -> Any:
        match tree:
            case ast.UnaryOp(ast.USub(), ast.Constant(number)) if type(number) is int:
                return self.plain(-number)
        return self.operate(tree, type(tree.op), [self.value(tree.operand)])

    def _compare(self, tree: ast.Compare) -> Any:
        values = [self.value(tree.left), *map(self.value, tree.comparators)]
        results = [self.operate(tree, type(op), values[i : i + 2]) for i, op in enumerate(tree.ops)]
        if isinstance(tree.ops[0], ast.Is | ast.IsNot) and not isinstance(tree.left, ast.Name):
            results[0].born = OLDER  # an attribute or an item may be None another time
        if self.is_asserting and len(set(map(self._is_guessed, values))) > 1:
            return Plain(True, is_known=False)
        if len(results) == 1:
            return results[0]
        truths = list(map(self.truth, results))
        return self.plain(all(truth.value for truth in truths), truths)

    def _is_guessed(self, value: Any) -> bool:
        lengths = (n for x in parts(value) if type(x) is Plain for n in x.lengths)
        return any(length.array.buffer in self.picked for length in lengths)

    def truth(self, value: Any) -> Plain:
        if type(value) is Plain:
            return self.derived("bool", self.plain(bool(value.value), value))
        if type(value) in (tuple, list, dict):
            return Plain(bool(value), is_steady=id(value) not in self.shifts.keys)
        if has_hooks(value) and type(value) is Object:
            self.opaque(self.visit.statement, value, access=Access.WRITES)
        if type(value) is Array:
            return self.truth(python.read_out(self, value))
        return Plain(True, is_known=type(value) in (Closure, Library))

    def _boolop(self, tree: ast.BoolOp) -> Any:
        truths = []
        for part in tree.values:
            truths.append(truth := self.truth(value := self.value(part)))
            if truth.is_known and truth.value == isinstance(tree.op, ast.Or):
                break
        if any(map(reads, tree.values[len(truths) :])):
            self.skipped(tree, truths if truth.is_steady else None)
            self.pass_by(tree.values[len(truths) :])
        if type(value) is Plain:
            return self.plain(value.value, value, truths)
        self.node("branch", tree).settings = truths
        return value if all(truth.is_known for truth in truths[:-1]) else self.opaque(tree, value)

    def _ifexp(self, tree: ast.IfExp) -> Any:
        test = self.truth(self.value(tree.test))
        self.node("branch", tree).settings = [test]
        taken, other = (tree.body, tree.orelse) if test.value else (tree.orelse, tree.body)
        is_early = any(self.look_up(name) is None for name in reads(other))  # in a first turn
        if test.is_known and (test.is_steady or is_early):
            self.graph.met.update(walk(other))
            self.pass_by([other])
            return self.value(taken)
        state, self.is_aside, self.aside_since = (self.is_aside, self.aside_since), True, self.now
        aside, (self.is_aside, self.aside_since) = self.value(other), state
        value = self.value(taken)
        if test.is_known and type(aside) is Unknown:
            return value
        return self.with_doubt(value, aside, origin(self.frame, tree))

    def _attribute(self, tree: ast.Attribute) -> Any:
        base, name = self.value(tree.value), tree.attr
        if type(base) in (Library, Array):  # it is not the user's function of the same name
            self.graph.met.add(tree)
        if type(base) is Closure and name == "__name__":
            return Plain("", is_known=False)
        try:
            return self._known_attribute(tree, base)
        except FAILURES:
            pass
        path = "builtins.str" if keys.is_text(base) else escape.path_of(base)
        if name != "data" and escape.of_attribute(name) == Access.ANYTHING:
            self.escape(base, Access.ANYTHING)
        elif name == "__dict__":
            self.shifts.hand_over(base, Access.ANYTHING)
        elif type(base) in (Closure, Method, Wrapper):  # the attribute may lead back to it
            self.escape(base)
        key = origin(self.frame, tree)
        found = self.unknown(key, base, path=path and f"{path}.{name}")
        return self.read(found if name in PROPERTIES else escape.as_a_view(found, base), tree)

    def _known_attribute(self, tree: ast.Attribute, base: Any) -> Any:
        name = tree.attr
        if type(base) is Library:
            return python.library_attribute(self, base, name)
        if type(base) is Array:
            return self._array_attribute(tree, base)
        if type(base) is Object:
            return self.shifts.seen(name, self.object_attribute(tree, base, name))
        if type(base) is Wrapper and base.role is Role.SUPER:
            self.graph.touches.append(Touch(base.given[0], tree.value, self.visit, self.now))
            return self.member_of(tree, base.given[0], name, base.function)
        if python.has_method(base, name):
            return Method(base, name)
        if type(base) is Sparse and name == "T":
            return Sparse(base.library, base.shape[::-1], base.dtype)
        if type(base) is slice:
            return getattr(base, name)
        if type(base) is Plain and not name.startswith("_"):
            found = getattr(base.value, name)
            if type(found) is type or not callable(found):
                return self.plain(found, base)
        raise NotUnderstoodError

    def _array_attribute(self, tree: ast.Attribute, x: Array) -> Any:
        name = tree.attr
        if name in ("T", "real", "imag"):
            call = Call("transpose" if name == "T" else name, x.library)
            return self.call_row(call, tree, [x], {})
        if name in PROPERTIES or (name == "strides" and self.is_asserting):
            return python.array_property(self, x, name)
        if access := escape.of_attribute(name):
            self.escape(x, access)
        return Method(x, name)

    def _subscript(self, tree: ast.Subscript) -> Any:
        return self.item(tree, self.value(tree.value), self.value(tree.slice))

    def item(self, tree: ast.Subscript, base: Any, index: Any) -> Any:
        try:
            if type(base) is Array:
                effect = self.indexed(tree, base, index)
                name = "view" if len(effect.inputs) == 1 else "gather"
                name = "select" if any(indexing.is_mask(x) for x, _ in effect.inputs[1:]) else name
                return self.add(Call(name, base.library), tree, effect)
            if type(base) is Library:
                ranges = list(index) if type(index) is tuple else [index]
                library, name = python.split(base)
                return self.call_row(Call(name, library), tree, ranges, {})
            if type(base) in (tuple, list, dict):
                if type(index) is Plain and (not index.is_steady or self._is_guessed(index)):
                    return self.any_item(tree, base, index)
                key = concrete(index) if type(base) is dict else id(base)
                return self.read(self.shifts.seen(key, base[concrete(index)]), tree)
            return python.evaluate(self, lambda a, b: a[b], base, index)
        except FAILURES:
            self.evidence.ask(self.visit, tree, Method(base, "__getitem__"), [index], {})
            access = Access.WRITES if type(base) is Array else None
            found = self.opaque(tree, base, index, access=access, path=escape.path_of_items(base))
            return escape.as_a_view(found, base)

    def any_item(self, tree: ast.AST, base: Any, index: Plain) -> Any:
        """Returns the item for an index that picks other items in the turns that we skip."""
        items = list(base.values()) if type(base) is dict else base
        self.blur(items)
        item = base[index.value] if index.is_known or type(base) is dict else base[0]
        if any(type(function_of(x)) in (Closure, Object) for x in items):
            self.escape([x for x in items if x is not item])  # we do not follow calls of those
        if len(set(map(form_of, items))) > 1:
            return self.with_doubt(self.load(item, tree), Unknown())
        if len({getattr(x, "shape", 0) for x in items}) > 1:
            self.graph.sampled.update(buffers_in(item))
        return unsteady(self.read(item, tree), is_known=index.is_known)

    def indexed(self, tree: ast.AST, base: Array, index: Any) -> Any:
        """Returns the effect of indexing an array."""
        if type(index) is tuple:
            index = tuple(self._as_an_array(item, base) for item in index)
        return indexing.index(base, self._as_an_array(index, base), partial(self.share, tree))

    def row(self, tree: ast.AST, x: Array, index: int) -> Any:
        """Adds a node for the view `x[index]`, and returns that."""
        return self.add(Call("view", x.library), tree, self.indexed(tree, x, Plain(index)))

    def _as_an_array(self, item: Any, base: Array) -> Any:
        """Converts a range or a list of integers in an index, as the library does."""
        if (effect := indexing.listed(item)) is None:
            return item
        statement, nodes = self.visit.statement, dict(self.visit.nodes)
        made = self.add(Call("listed index", base.library), statement, effect)
        self.visit.nodes = nodes  # no expression gives it
        return made

    def item_of(self, whole: Any, key: Hashable) -> Any:
        """Returns an item of a value that we do not know."""
        return self.unknown(key, whole, path=escape.path_of_items(whole))

    def pass_by(self, trees: Sequence[ast.AST]) -> None:
        """Notes what some code may change that has not run here, but may for other inputs."""
        if (time := self.may_have_run(trees)) < NEVER:
            self.node("change", trees[0]).reaches = time

    def may_have_run(self, trees: Sequence[ast.AST]) -> int:
        """Marks the arrays that skipped code may write. Returns when the oldest was made."""
        if (names := mutated(trees, self.look_up)) == set():
            return NEVER
        is_exact = names is not None and not any(names & stores_in(tree) for tree in trees)
        if names is None or not is_exact:
            names = set[str]().union(*map(reached_by, trees))
        values = list(map(self.look_up, names))
        for buffer in (buffers := buffers_in(values)):
            buffer.unseen = self.now
        if not is_exact or not all(type(x) in (Array, Plain) for x in values):
            return OLDER
        return min((each.born for b in buffers for each in (b, *b.may_be)), default=NEVER)
