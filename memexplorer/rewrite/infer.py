"""Works out what each expression of a statement gives, from what its operands were."""

import ast
import builtins
import math
import operator
import warnings
from typing import Any, NamedTuple

import numpy as np

from ..core.operands import Function, Library, Plain, Tensor, path_of
from . import calls
from .calls import NotUnderstoodError
from .text import Text, assigned_name, body_of

Scope = dict[str, Any]
_BUILTINS = ("abs", "len", "min", "max", "round", "pow")
# Larger statements are left alone: the rewrites recurse, and try each part of one by itself.
_MOST_LEVELS, _MOST_NODES = 80, 2000
# Ill-fitting operands raise the same errors here as they would in the user's code.
_MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Step(NamedTuple):
    """An elementwise operation, by NumPy's name for it."""

    name: str
    operands: list[ast.expr]


class Helper(NamedTuple):
    """A call of a function of the user's whose body is straight arithmetic."""

    definition: ast.FunctionDef
    facts: "Facts"


class Facts:
    """What is known of the nodes of one text."""

    def __init__(self, text: Text, outer: Scope, depth: int = 0, level: int = 0) -> None:
        self.text = text
        self.outer = outer  # the globals, for the bodies of helpers
        self._depth, self._level = depth, level  # the helpers and the expressions around here
        self.value: dict[ast.AST, Any] = {}
        self.steps: dict[ast.AST, Step] = {}
        self.called: dict[ast.AST, tuple[str, list[ast.expr]]] = {}  # other library calls
        self.helpers: dict[ast.AST, Helper] = {}
        self.read: dict[ast.AST, str] = {}  # the nodes that were looked up, with their paths

    def tensor(self, node: ast.AST) -> Tensor | None:
        return value if isinstance(value := self.value.get(node), Tensor) else None

    def made(self, node: ast.AST) -> Tensor | None:
        """The node's array, if the node makes it."""
        return tensor if (tensor := self.tensor(node)) and tensor.fresh else None

    def callee(self, node: ast.AST) -> str:
        """The name of a library call that is not elementwise, or nothing."""
        return self.called[node][0] if node in self.called else ""

    def is_impure(self, node: ast.AST) -> bool:
        for part in ast.walk(node):
            if self.callee(part).startswith("random."):
                return True
            if (helper := self.helpers.get(part)) and helper.facts.is_impure(helper.definition):
                return True
        return False

    def understand(self, statement: ast.stmt, scope: Scope) -> bool:
        """Follow a statement, updating `scope`. False if it does more than compute and assign."""
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                self._statement(statement, scope)
        except (NotUnderstoodError, *_MISFITS):
            return False
        return True

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        if isinstance(node, ast.FunctionDef) and not node.decorator_list and not node.args.defaults:
            scope[node.name] = node
        elif sum(1 for _ in ast.walk(node)) > _MOST_NODES:
            raise NotUnderstoodError
        elif isinstance(node, ast.Return | ast.Expr) and node.value:
            self._infer(node.value, scope)
        elif isinstance(node, ast.AugAssign):
            target, value = self._infer(node.target, scope), self._infer(node.value, scope)
            if isinstance(target, Plain) and isinstance(node.target, ast.Name):
                *_, function = calls.OPERATORS[type(node.op)]
                scope[node.target.id] = Plain(function(target.value, value.value))
            elif not isinstance(target, Tensor):
                raise NotUnderstoodError
        elif isinstance(node, ast.Assign) and len(node.targets) == 1:
            self._assign(node.targets[0], self._infer(node.value, scope), scope)
        else:
            raise NotUnderstoodError

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if isinstance(target, ast.Tuple):
            values = value if isinstance(value, list) else map(Plain, value.value)
            for part, item in zip(target.elts, values, strict=True):
                self._assign(part, item, scope)
            return
        base = target.value if isinstance(target, ast.Subscript | ast.Attribute) else None
        in_array = base and isinstance(scope.get(path_of(base) or ""), Tensor)
        if in_array and isinstance(target, ast.Subscript):
            self._infer(target, scope)
            return
        if in_array or isinstance(value, list) or not (path := path_of(target)):
            raise NotUnderstoodError
        # A container that we have not seen into may give back something else, as a DataFrame does.
        gives_back = base is None or scope.get(path) is not None
        forget(scope, {path})
        if isinstance(value, Tensor):
            value = value._replace(fresh=False, alone=False)
        if gives_back:
            scope[path] = value
        self.read[target] = path

    def _infer(self, node: ast.expr, scope: Scope) -> Any:
        if self._level >= _MOST_LEVELS:
            raise NotUnderstoodError
        if (path := path_of(node)) and path in scope:
            value = scope[path]
            self.read[node] = path
        else:
            self._level += 1
            try:
                value = self._compute(node, scope)
            finally:
                self._level -= 1
        if value is None:
            raise NotUnderstoodError
        self.value[node] = value
        return value

    def _compute(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Constant(value):
                return Plain(value, literal=True)
            case ast.Name("float" | "int" as name) if name not in self.text.assigned:
                return Plain(getattr(builtins, name))
            case ast.Name(name) if name in _BUILTINS and name not in self.text.assigned:
                return Library("builtins", name)
            case ast.Tuple(items) | ast.List(items):
                values = [self._infer(item, scope) for item in items]
                if isinstance(node, ast.Tuple) and all(isinstance(v, Plain) for v in values):
                    return Plain(tuple(v.value for v in values), all(v.literal for v in values))
                return values
            case ast.Slice(lower, upper, step):
                bounds = (part and self._infer(part, scope).value for part in (lower, upper, step))
                return Plain(slice(*bounds))
            case ast.BinOp(left, ast.MatMult(), right):
                return self._library_call(node, "numpy", "matmul", [left, right], scope)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                name, _, function = calls.OPERATORS[type(op)]
                return self._operate(node, name, function, [left, right], scope)
            case ast.UnaryOp(op, operand):
                name, _, function = calls.OPERATORS[type(op)]
                return self._operate(node, name, function, [operand], scope)
            case ast.Attribute(base, name):
                return _attribute(self._infer(base, scope), name)
            case ast.Subscript(base, index):
                return _item(self._infer(base, scope), self._infer(index, scope))
            case ast.Call():
                return self._call(node, scope)
        return None

    def _operands(self, nodes: list[ast.expr], scope: Scope) -> list[Any]:
        """A method's array is known already; inferring it again would double the work per call."""
        return [self.value[n] if n in self.value else self._infer(n, scope) for n in nodes]

    def _operate(
        self, node: ast.expr, name: str, function: Any, operands: list[ast.expr], scope: Scope
    ) -> Any:
        values = self._operands(operands, scope)
        if all(isinstance(value, Plain) for value in values):
            return Plain(function(*(v.value for v in values)), all(v.literal for v in values))
        self.steps[node] = Step(name, operands)
        return calls.elementwise(function, values)

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        func = node.func
        if isinstance(func, ast.Attribute) and path_of(func) not in scope:
            base = self._infer(func.value, scope)
            if isinstance(base, Tensor):
                return self._method(node, base, func.attr, [func.value, *node.args], scope)
            callee = self.value[func] = _attribute(base, func.attr)
        else:
            callee = self._infer(func, scope)
        if isinstance(callee, ast.FunctionDef | Function):
            return self._helper(node, callee, scope)
        of_arrays = isinstance(callee, Library) and callee.module in ("numpy", "cupy")
        if of_arrays and callee.name not in calls.ELEMENTWISE:
            return self._library_call(node, callee.module, callee.name, node.args, scope)
        if node.keywords:
            return None
        if not of_arrays and callee != Library("builtins", "abs"):
            return _scalar_call(callee, [self._infer(arg, scope) for arg in node.args])
        function = getattr(np, callee.name)
        if len(node.args) != getattr(function, "nin", 3):
            return None  # one more would be `out`
        value = self._operate(node, callee.name, function if of_arrays else abs, node.args, scope)
        if isinstance(value, Plain) and callee.module == "cupy":
            return Tensor("cupy", (), np.asarray(value.value).dtype, fresh=True)
        return value._replace(literal=False) if isinstance(value, Plain) else value

    def _method(
        self, node: ast.Call, base: Tensor, name: str, args: list[ast.expr], scope: Scope
    ) -> Any:
        # A real array's `conj()` is that array itself, and an argument to it would be `out`.
        conjugates = name == "conj" and base.dtype.kind == "c" and not node.args
        if (conjugates or (name == "clip" and len(node.args) <= 2)) and not node.keywords:
            return self._operate(node, name, getattr(np, name), args, scope)
        return self._library_call(node, base.library, name, args, scope)

    def _library_call(
        self, node: ast.expr, library: str, name: str, args: list[ast.expr], scope: Scope
    ) -> Any:
        values = self._operands(args, scope)
        keywords = {str(k.arg): self._infer(k.value, scope) for k in getattr(node, "keywords", ())}
        self.called[node] = (name, args)
        is_method = isinstance(node, ast.Call) and len(args) > len(node.args)
        return calls.result(library, name, values, keywords, is_method=is_method)

    def _helper(self, node: ast.Call, callee: ast.FunctionDef | Function, scope: Scope) -> Any:
        if isinstance(callee, Function) and callee.file != self.text.source.file:
            return None
        definition = self.text.functions[callee.line] if isinstance(callee, Function) else callee
        parameters = definition.args.args
        # Defaults, `*args` and the like are further children of the signature.
        is_simple = len(list(ast.iter_child_nodes(definition.args))) == len(parameters)
        if node.keywords or self._depth > 2 or definition.decorator_list or not is_simple:
            return None
        nested = self.text.scope(definition) is not self.text.tree
        inner = dict(self.outer | scope if nested else self.outer)
        forget(inner, {parameter.arg for parameter in parameters})
        for parameter, arg in zip(parameters, node.args, strict=True):
            value = self._infer(arg, scope)
            if isinstance(value, Tensor):
                value = value._replace(fresh=False)
            elif isinstance(value, Plain):
                value = value._replace(literal=False)
            inner[parameter.arg] = value
        *body, last = body_of(definition)
        if not (all(map(assigned_name, body)) and isinstance(last, ast.Return) and last.value):
            return None
        facts = Facts(self.text, self.outer, self._depth + 1, self._level)
        for statement in (*body, last):
            facts._statement(statement, inner)
        self.helpers[node] = Helper(definition, facts)
        return facts.value[last.value]


def forget(scope: Scope, paths: set[str]) -> None:
    """Drop these paths and those that go through them."""
    starts = tuple(path + mark for path in paths for mark in ".[")
    for known in [key for key in scope if key in paths or key.startswith(starts)]:
        del scope[known]


def _scalar_call(callee: Plain | Library, values: list[Any]) -> Plain | None:
    """`float(x)`, `np.float32(x)`, `len(x)`, `math.sqrt(x)` and their like."""
    arrays = [value for value in values if isinstance(value, Tensor)]
    if isinstance(callee, Plain):
        if not arrays:
            return Plain(callee.value(values[0].value))
        return Plain(1.0) if callee.value is float and not arrays[0].shape else None
    if arrays:
        return Plain(arrays[0].shape[0]) if callee == Library("builtins", "len") else None
    if callee.module == "builtins" and callee.name not in _BUILTINS:
        return None
    function = getattr(math if callee.module == "math" else builtins, callee.name)
    return Plain(function(*(value.value for value in values)))


def _attribute(base: Any, name: str) -> Any:
    if isinstance(base, Library):
        module: Any = math if base.module == "math" else np
        value = None if base.name else vars(module).get(name, Library)
        if isinstance(value, float) or name == "newaxis" or value in np.sctypeDict.values():
            return Plain(value, literal=base.module == "math" or not isinstance(value, type))
        return Library(base.module, f"{base.name}.{name}".lstrip("."))
    if isinstance(base, Tensor) and name in ("T", "real", "imag"):
        return calls.view(operator.attrgetter(name), [base], {})
    if isinstance(base, Tensor) and name in ("shape", "size", "ndim", "dtype"):
        return Plain(getattr(calls.hollow(base), name))
    return None


def _item(base: Any, index: Any) -> Any:
    if isinstance(base, Plain):
        return Plain(base.value[index.value])
    parts = index.value if isinstance(index.value, tuple) else (index.value,)
    if not isinstance(base, Tensor) or any(isinstance(part, tuple | bool) for part in parts):
        return None
    return calls.view(operator.getitem, [base, index], {})
