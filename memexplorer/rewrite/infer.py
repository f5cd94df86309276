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
from .text import Text

Scope = dict[str, Any]
_BUILTINS = ("abs", "len", "min", "max", "round", "pow")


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

    def __init__(self, text: Text, outer: Scope | None = None, depth: int = 0) -> None:
        self.text, self._depth = text, depth
        self.outer: Scope = outer or {}  # the globals, for the bodies of helpers
        self.value: dict[ast.AST, Any] = {}
        self.steps: dict[ast.AST, Step] = {}
        self.called: dict[ast.AST, tuple[str, list[ast.expr]]] = {}  # other library calls
        self.helpers: dict[ast.AST, Helper] = {}
        self.read: dict[ast.AST, str] = {}  # the nodes that were looked up, with their paths

    def tensor(self, node: ast.AST) -> Tensor | None:
        return value if isinstance(value := self.value.get(node), Tensor) else None

    def understand(self, statement: ast.stmt, scope: Scope) -> bool:
        """Follow a statement, updating `scope`. False if it does more than compute and assign."""
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                self._statement(statement, scope)
        except (
            NotUnderstoodError,
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
            RecursionError,
        ):
            return False
        return True

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        if isinstance(node, ast.FunctionDef) and not node.decorator_list and not node.args.defaults:
            scope[node.name] = node
        elif isinstance(node, ast.Return | ast.Expr) and node.value:
            self._infer(node.value, scope)
        elif isinstance(node, ast.AugAssign):
            target, value = self._infer(node.target, scope), self._infer(node.value, scope)
            if isinstance(target, Plain) and isinstance(node.target, ast.Name):
                scope[node.target.id] = Plain(
                    calls.OPERATORS[type(node.op)][2](target.value, value.value)
                )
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
        elif isinstance(target, ast.Subscript) and isinstance(
            scope.get(path_of(target.value) or ""), Tensor
        ):
            self._infer(target, scope)
        elif (path := path_of(target)) and not isinstance(value, list):
            if isinstance(target, ast.Attribute) and isinstance(
                scope.get(path_of(target.value) or ""), Tensor
            ):
                raise NotUnderstoodError
            forget(scope, {path})
            scope[path] = (
                value._replace(fresh=False, alone=False) if isinstance(value, Tensor) else value
            )
            self.read[target] = path
        else:
            raise NotUnderstoodError

    def _infer(self, node: ast.expr, scope: Scope) -> Any:
        if (path := path_of(node)) and path in scope:
            value, self.read[node] = scope[path], path
        else:
            value = self._compute(node, scope)
        if value is None:
            raise NotUnderstoodError
        self.value[node] = value
        return value

    def _compute(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Constant(value):
                return Plain(value, literal=True)
            case ast.Name(name) if (
                name in (*_BUILTINS, "float", "int") and name not in self.text.assigned
            ):
                return (
                    Plain(getattr(builtins, name))
                    if name in ("float", "int")
                    else Library("builtins", name)
                )
            case ast.Tuple(items) | ast.List(items):
                values = [self._infer(item, scope) for item in items]
                plain = isinstance(node, ast.Tuple) and all(isinstance(v, Plain) for v in values)
                return (
                    Plain(tuple(v.value for v in values), all(v.literal for v in values))
                    if plain
                    else values
                )
            case ast.Slice(lower, upper, step):
                return Plain(
                    slice(*(p and self._infer(p, scope).value for p in (lower, upper, step)))
                )
            case ast.BinOp(left, ast.MatMult(), right):
                return self._library_call(node, "numpy", "matmul", [left, right], scope)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._operate(node, *calls.OPERATORS[type(op)][::2], [left, right], scope)
            case ast.UnaryOp(op, operand):
                return self._operate(node, *calls.OPERATORS[type(op)][::2], [operand], scope)
            case ast.Attribute(base, name):
                return _attribute(self._infer(base, scope), name)
            case ast.Subscript(base, index):
                return _item(self._infer(base, scope), self._infer(index, scope))
            case ast.Call():
                return self._call(node, scope)
        return None

    def _operate(
        self, node: ast.expr, name: str, function: Any, operands: list[ast.expr], scope: Scope
    ) -> Any:
        values = [self._infer(operand, scope) for operand in operands]
        if all(isinstance(value, Plain) for value in values):
            return Plain(function(*(v.value for v in values)), all(v.literal for v in values))
        self.steps[node] = Step(name, operands)
        return calls.elementwise(function, values)

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        func = node.func
        if (
            isinstance(func, ast.Attribute)
            and path_of(func) not in scope
            and isinstance(base := self._infer(func.value, scope), Tensor)
        ):
            if func.attr in ("clip", "conj") and not node.keywords and len(node.args) <= 2:
                return self._operate(
                    node, func.attr, getattr(np, func.attr), [func.value, *node.args], scope
                )
            return self._library_call(
                node, base.library, func.attr, [func.value, *node.args], scope
            )
        callee = self._infer(func, scope)
        if isinstance(callee, ast.FunctionDef | Function):
            return self._helper(node, callee, scope)
        if (
            isinstance(callee, Library)
            and callee.module in ("numpy", "cupy")
            and callee.name not in calls.ELEMENTWISE
        ):
            return self._library_call(node, callee.module, callee.name, node.args, scope)
        values = [self._infer(arg, scope) for arg in node.args]
        arrays = [value for value in values if isinstance(value, Tensor)]
        if node.keywords:
            return None
        if isinstance(callee, Plain):  # float(x), np.float32(x)
            fits = not arrays or (callee.value is float and not arrays[0].shape)
            return Plain(callee.value(1 if arrays else values[0].value)) if fits else None
        if callee.module in ("math", "builtins") and not (arrays and callee.name == "abs"):
            if callee.module == "builtins" and (
                callee.name not in _BUILTINS or (arrays and callee.name != "len")
            ):
                return None
            function = getattr(math if callee.module == "math" else builtins, callee.name)
            return Plain(
                function(
                    *(
                        calls.hollow(v) if v in arrays[:1] and callee.name == "len" else v.value
                        for v in values
                    )
                )
            )
        function = getattr(np, callee.name)
        if len(values) != getattr(function, "nin", 3):
            return None  # one more would be `out`
        value = self._operate(node, callee.name, function, node.args, scope)
        if isinstance(value, Plain) and callee.module == "cupy":
            return Tensor("cupy", (), np.asarray(value.value).dtype, fresh=True)
        return value._replace(literal=False) if isinstance(value, Plain) else value

    def _library_call(
        self, node: ast.expr, library: str, name: str, args: list[ast.expr], scope: Scope
    ) -> Any:
        values = [self._infer(arg, scope) for arg in args]
        keywords = {str(k.arg): self._infer(k.value, scope) for k in getattr(node, "keywords", ())}
        self.called[node] = (name, args)
        is_method = isinstance(node, ast.Call) and len(args) > len(node.args)
        return calls.result(library, name, values, keywords, is_method=is_method)

    def _helper(self, node: ast.Call, callee: ast.FunctionDef | Function, scope: Scope) -> Any:
        definition = callee
        if isinstance(callee, Function):
            here = callee.file == self.text.source.file
            nodes = [
                s
                for s in self.text.home
                if here and isinstance(s, ast.FunctionDef) and s.lineno == callee.line
            ]
            definition = nodes[0]
        assert isinstance(definition, ast.FunctionDef)
        signature = definition.args
        if (
            node.keywords
            or self._depth > 2
            or definition.decorator_list
            or signature.defaults
            or len(list(ast.iter_child_nodes(signature))) != len(signature.args)
        ):
            return None
        nested = self.text.scope(definition) is not self.text.tree
        inner = dict(self.outer | scope if nested else self.outer)
        forget(inner, {arg.arg for arg in signature.args})
        for parameter, arg in zip(signature.args, node.args, strict=True):
            value = self._infer(arg, scope)
            inner[parameter.arg] = (
                value._replace(fresh=False)
                if isinstance(value, Tensor)
                else value._replace(literal=False)
                if isinstance(value, Plain)
                else value
            )
        facts = Facts(self.text, self.outer, self._depth + 1)
        *body, last = definition.body[bool(ast.get_docstring(definition)) :]
        for statement in body:
            if not (
                isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
            ):
                return None
            facts._statement(statement, inner)
        if not (isinstance(last, ast.Return) and last.value):
            return None
        self.helpers[node] = Helper(definition, facts)
        return facts._infer(last.value, inner)


def forget(scope: Scope, paths: set[str]) -> None:
    """Drop these paths and those that go through them."""
    starts = tuple(path + mark for path in paths for mark in ".[")
    for known in [key for key in scope if key in paths or key.startswith(starts)]:
        del scope[known]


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
