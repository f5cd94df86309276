"""What the code itself fixes about its arrays, on any input, so that no guard has to test it.

Each question follows a variable back through its assignments, in its own function or cell.
"""

import ast
import builtins
import enum
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...core.operands import Library
from ..code.liveness import free_names, local_names, reads
from ..code.names import Meanings
from ..code.text import assigned_name, last_name, root_name, walk
from ..graph import Array, Closure, NotUnderstoodError, Plain, Visit
from ..ops import arranging, computing, joining, linear, maps, signals
from ..ops.backends import backend_of
from ..ops.table import ELEMENTWISE, by_name, row_of
from . import lifting, origins
from .definitions import Read, Variable, are_alike, is_array, made_by, since, variable_of
from .site import Site
from .steps import arguments, elements, operands, value_of

_MOST_STEPS = 40  # assignments to follow for one question
_CREATING = (arranging.filled, arranging.random)
_SHAPE_KEEPING = (signals.shift, signals.filtered, computing.roll, arranging.flip, maps.convert)
_RANK_KEEPING = (*_SHAPE_KEEPING, signals.fft, signals.fftn, arranging.swapaxes, maps.part)
_COMPUTING = (computing.reduce, computing.scan, computing.sort, arranging.permutation)
_FOLLOWED = (*_CREATING, *_RANK_KEEPING, *_COMPUTING, arranging.like, joining.join)
_INEXACT = ("divide", "mean", "sqrt", "exp", "log", "sin", "cos", "tanh", "fft.fft", "fft.fft2")
_NARROWING = ("abs", "absolute", "fabs")
_WIDENING = ("sum", "mean", "max", "min", "cumsum", "fft.fft", "fft.ifft", "fft.fft2", "fft.ifft2")


class Aspect(enum.Enum):
    """Something about an array that a guard may fix."""

    TYPE = enum.auto()
    DTYPE = enum.auto()
    RANK = enum.auto()


Deciders = dict[str, Any]  # variables' values, by their code


class Facts:
    """Answers questions about the variables as they are when one statement begins.

    Answers name only the inputs of its function or cell, and the variables in `own`.
    """

    def __init__(self, site: Site, visit: Visit, own: Iterable[str] = ()) -> None:
        self._site, self._visit, self._own = site, visit, set(own)
        self._scope = visit.text.scope(visit.statement)
        self._open: list[tuple[ast.AST, ...]] = []  # the assignments that are being followed
        self._steps = 0

    def deciders(self, read: Read, aspect: Aspect) -> Deciders | None:
        """Returns the variables whose own type, dtype or rank decides that of an expression.

        It is empty if the code alone decides, and None if we cannot tell. A number among them
        must stay a single one.
        """
        self._steps = 0
        return self._deciders(read, aspect)

    def twin(self, read: Read, axis: int | None = None) -> Variable | None:
        """Returns the earliest variable that always has an expression's shape, or one length."""
        variable = self._variable(read, may_update=False)
        if variable is None:
            parts = _of_the_shape(read, axis)
            twins = {self.twin(part, axis) for part in parts if not self._is_number(part)}
            return twins.pop() if len(twins) == 1 else None
        made = made_by(read, variable) if self._take_a_step(read) else None
        earlier = made and self.twin(made, axis)
        return earlier or (variable if self._may_name(read, variable, may_update=False) else None)

    def is_as_wide(self, target: Read, operand: Read) -> bool:
        """Whether a step in place on an array keeps all of an operand's precision, or raises.

        The libraries raise for a wider kind, but round to a narrower dtype of the same kind.
        """
        if self._is_number(operand):
            return True
        self._steps, absorbed = 0, self._absorbed(target)
        if any(_is_widest(read.value) and self._is_fixed(read) for read in absorbed):
            return True
        if self._is_fixed(target) and self._is_fixed(operand):
            return True
        return self._is_within(operand, set(map(self._variable, absorbed)), is_computed=False)

    def _is_within(self, read: Read, bounds: set[Variable | None], *, is_computed: bool) -> bool:
        """Whether an expression is no wider than some variables are together.

        Computing keeps the precision of floats, but may turn integers into wider ones.
        """
        if self._is_number(read) or (isinstance(read.tree, ast.Compare) and not is_computed):
            return True
        if variable := self._variable(read):
            return variable in bounds and (not is_computed or self._is_inexact(read))
        if base := _viewed(read):
            return self._is_within(base, bounds, is_computed=is_computed)
        parts = _promoted(read)
        return bool(parts) and all(self._is_within(p, bounds, is_computed=True) for p in parts)

    def _is_inexact(self, read: Read) -> bool:
        """Whether an array always holds floats or complex numbers."""
        self._steps = 0
        return any(each.op in _INEXACT for each in self._absorbed(read))

    def _is_fixed(self, read: Read) -> bool:
        return self.deciders(read, Aspect.DTYPE) == {}

    def _is_number(self, read: Read) -> bool:
        return type(read.value) is Plain and origins.gives_number(self._site, *read)

    def _take_a_step(self, read: Read) -> bool:
        self._steps += isinstance(read.tree, ast.Name)
        return self._steps <= _MOST_STEPS

    def _absorbed(self, read: Read) -> list[Read]:
        """Returns an array's expression, and those that it is at least as wide as."""
        if not is_array(read.value):
            return []
        if variable := self._variable(read):
            parts = [made_by(read, variable)] if self._take_a_step(read) else []
        else:
            parts = [_viewed(read), *_promoted(read)]
        return [read, *(each for part in parts if part for each in self._absorbed(part))]

    def _deciders(self, read: Read, aspect: Aspect) -> Deciders | None:
        x = read.value
        if self._is_constant(read) or (aspect is not Aspect.DTYPE and self._is_number(read)):
            return {}
        if not (variable := self._variable(read)):
            return self._of_all(self._parts(read, aspect), aspect)
        if (found := self._of_makers(read, variable, aspect)) is not None:
            return found
        is_single = type(x) is Array or isinstance(
            getattr(x, "value", None), float | int | np.number
        )
        is_testable = is_array(x) or (is_single and aspect is not Aspect.DTYPE)
        return {variable.code: x} if is_testable and self._may_name(read, variable) else None

    def _of_all(self, reads_: list[Read] | None, aspect: Aspect) -> Deciders | None:
        found: Deciders = {}
        for read in reads_ or ():
            if (own := self._deciders(read, aspect)) is None:
                return None
            found |= own
        return None if reads_ is None else found

    def _of_makers(self, read: Read, variable: Variable, aspect: Aspect) -> Deciders | None:
        """Returns the deciders of every assignment that may have given a variable its value."""
        if not self._take_a_step(read):
            return None
        if made := made_by(read, variable):
            return self._deciders(made, aspect)
        if not (makers := self._all_makers(read)):
            return None
        if (trees := tuple(maker.tree for maker in makers)) in self._open:
            return {}  # a loop hands it on from turn to turn
        self._open.append(trees)
        found = self._of_all(makers, aspect)
        self._open.pop()
        return found

    def _all_makers(self, read: Read) -> list[Read]:
        """Returns a run of each assignment of a function's array, if all give the same kind."""
        name, x = getattr(read.tree, "id", ""), read.value
        if name not in local_names(self._scope) or origins.is_shared(self._scope, name):
            return []
        if lifting.may_reshape(self._site, self._scope):
            return []
        own = (t for t in self._site.graph.visits if t.frame is read.visit.frame)
        runs = [Read(t, value_of(t.statement)) for t in own if assigned_name(t.statement) == name]
        makers = {run.visit.statement: run for run in runs}
        updates = {node.target for node in walk(self._scope) if isinstance(node, ast.AugAssign)}
        binders = set(Meanings([self._scope]).assignments(name)) - updates
        is_alike = is_array(x) and all(are_alike(run.value, x) for run in runs)
        return list(makers.values()) if is_alike and len(makers) == len(binders) else []

    def _may_name(self, read: Read, variable: Variable, *, may_update: bool = True) -> bool:
        """Whether a guard above the statement can test a variable that was read earlier."""
        if self._open and Meanings([self._scope]).assignments(root_name(read.tree)):
            return False  # it may have had another value in an earlier turn
        is_attribute = isinstance(read.tree, ast.Attribute)
        if (self._open and is_attribute) or not (
            variable.code in self._own or is_attribute or variable.since is None
        ):
            return False
        return since(self._site, self._visit, read, may_update=may_update) is variable.since

    def _is_constant(self, read: Read) -> bool:
        """Whether an expression is made of literals, or is like `np.pi` or `float`."""
        tree = read.tree
        if isinstance(tree, ast.Attribute):
            return type(read.of(tree.value).value) is Library
        if isinstance(tree, ast.Name):
            return tree.id in vars(builtins) and not self._site.hides(read.visit, tree.id)
        return not reads(tree)

    def _variable(self, read: Read, *, may_update: bool = True) -> Variable | None:
        return variable_of(self._site, read, may_update=may_update)

    def _parts(self, read: Read, aspect: Aspect) -> list[Read] | None:
        """Returns the parts of an expression that decide one aspect of it, or None if in doubt."""
        tree, op = read.tree, read.op
        if any(isinstance(node, ast.Starred) for node in walk(tree)):
            return None
        if base := _viewed(read):
            return [base] if aspect is not Aspect.RANK or self._has_a_plain_index(read) else None
        if isinstance(tree, ast.Attribute) and (tree.attr, aspect) == ("dtype", Aspect.DTYPE):
            return [read.of(tree.value)]
        if (op in ELEMENTWISE and op != "astype") or self._is_a_kernel(read):
            return self._of_a_map(read, aspect)
        if isinstance(tree, ast.BinOp | ast.UnaryOp) and (op or type(read.value) is Plain):
            return list(map(read.of, operands(*read)))
        return self._of_a_call(read, aspect) if isinstance(tree, ast.Call) and op else None

    def _of_a_map(self, read: Read, aspect: Aspect) -> list[Read] | None:
        if getattr(read.tree, "keywords", ()):
            return None
        if isinstance(read.tree, ast.Compare) and aspect is Aspect.DTYPE:
            return []
        parts = list(map(read.of, operands(*read) if read.op else read.tree.args))
        has_floats = any(is_array(p.value) and p.value.dtype.kind in "fc" for p in parts)
        return [part for part in parts if not (has_floats and self._is_number(part))]

    def _is_a_kernel(self, read: Read) -> bool:
        """Whether an expression calls a fused function that reads only its arguments."""
        callee = read.of(getattr(read.tree, "func", None)).value
        if type(callee) is not Closure or not callee.is_fused:
            return False
        name = getattr(read.tree.func, "id", "")
        is_closed = all(type(callee.look_up(n)) is Library for n in free_names(callee.tree))
        return is_closed and self._site.names(read.visit).assignments(name) == [callee.tree]

    def _has_a_plain_index(self, read: Read) -> bool:
        items = elements(read.tree.slice) if isinstance(read.tree, ast.Subscript) else []
        others = (read.of(item) for item in items if not isinstance(item, ast.Slice))
        return all(self._is_constant(item) or self._is_number(item) for item in others)

    def _of_a_call(self, read: Read, aspect: Aspect) -> list[Read] | None:
        op, given = read.op, _by_name(read)
        rule, first = row_of(op).rule, [read.of(arg) for arg in arguments(*read)[:1]]
        if (
            rule in (arranging.reshape, arranging.transpose, linear.matmul)
            and not read.tree.keywords
        ):
            if rule is linear.matmul:
                return list(map(read.of, arguments(*read)))
            return None if aspect is Aspect.RANK else first
        if op in ("random.rand", "random.randn"):
            return []
        if rule not in _FOLLOWED or given is None or not (first or rule in _CREATING):
            return None
        if rule is joining.join:
            first = list(map(read.of, elements(first[0].tree)))
        if aspect is Aspect.RANK:
            return self._of_the_rank(read, given, first)
        if aspect is Aspect.DTYPE and "dtype" in given:
            is_given = getattr(given["dtype"].value, "value", None) is not None
            return [given["dtype"]] if is_given else None
        is_converted = aspect is Aspect.TYPE and last_name(read.tree.func) in ("array", "asarray")
        if rule in _CREATING or is_converted:
            return []
        return first if "output" not in given else None

    def _of_the_rank(
        self, read: Read, given: dict[str, Read], first: list[Read]
    ) -> list[Read] | None:
        rule = row_of(op := read.op).rule
        if rule in _RANK_KEEPING:
            return first
        if shape := given.get("shape") or given.get("size"):
            if isinstance(shape.tree, ast.Attribute) and shape.tree.attr == "shape":
                return [shape.of(shape.tree.value)]
            is_spelt = isinstance(shape.tree, ast.Tuple | ast.List)
            return [] if is_spelt or self._is_number(shape) else None
        options = (given[name] for name in ("axis", "keepdims") if name in given)
        if rule in _CREATING or not all(map(self._is_constant, options)):
            return None
        return first[:1] if op == "concatenate" else first  # it raises for mixed ranks


def _is_widest(x: Array) -> bool:
    return x.dtype in (float, complex) and not backend_of(x.library).has_long_doubles


def _viewed(read: Read) -> Read | None:
    """Returns the array that an expression indexes or transposes."""
    match read.tree:
        case ast.Subscript(base) | ast.Attribute(base, "T") if is_array(read.of(base).value):
            return read.of(base)
    return None


def _by_name(read: Read) -> dict[str, Read] | None:
    named = {str(keyword.arg): keyword.value for keyword in read.tree.keywords}
    try:
        given = by_name(read.op, arguments(*read), named)
    except NotUnderstoodError:
        return None
    return {name: read.of(tree) for name, tree in given.items()}


def _promoted(read: Read) -> list[Read]:
    """Returns the operands of a step whose result is never narrower than any of them."""
    op, keywords = read.op, {k.arg for k in getattr(read.tree, "keywords", ())}
    if op in _WIDENING and "dtype" not in (_by_name(read) or ["dtype"]):
        return [read.of(arguments(*read)[0])] if arguments(*read) else []
    is_ufunc = row_of(op).takes_out and row_of(op).rule is maps.ufunc and op not in _NARROWING
    if keywords or not (is_ufunc or op == "matmul") or read.value.dtype == bool:
        return []
    return list(map(read.of, operands(*read)))


def _of_the_shape(read: Read, axis: int | None) -> list[Read]:
    """Returns the operands that have an expression's shape or length, if they have one alike."""
    tree, op = read.tree, read.op
    if isinstance(tree, ast.Subscript) and axis is not None and (base := _viewed(read)):
        items = elements(tree.slice)
        is_whole = len(items) <= axis or not list(ast.iter_child_nodes(items[axis]))
        return [base] if is_whole and all(isinstance(i, ast.Slice) for i in items) else []
    if op in ELEMENTWISE and op != "astype" and axis is None and not getattr(tree, "keywords", ()):
        return list(map(read.of, operands(*read)))
    if not (op and isinstance(tree, ast.Call) and arguments(*read)):
        return []
    rule, first = row_of(op).rule, read.of(arguments(*read)[0])
    is_like = rule is arranging.like and "shape" not in (_by_name(read) or ["shape"])
    return [first] if (is_like or rule in _SHAPE_KEEPING) and is_array(first.value) else []
