"""Makes the statements of one change runnable, apart from the user's variables."""

import ast
import copy
import importlib
import numbers
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType
from typing import Any

from ...core.operands import Library, Object, Sparse
from ..code.liveness import Liveness, free_names, mentions, writes
from ..code.text import walk
from ..graph import Array, Closure, Method, Plain, Visit, parts
from ..interpret.escape import callee_path
from ..ops.pure import OWN, ImpureError
from ..passes.change import Change
from ..passes.site import is_pure, with_inner
from . import tables
from .bounds import Bounds
from .compare import Left, gather
from .confine import Confinement, Guard, LoopOrigins, Unrun, compiled
from .data import Scale, sparse

Maker = Callable[[Array], Any]
_RESULT, _STAND_IN = "result of the statement", "stand-in"
_MODEST = 256.0  # any call may be given a number up to this
_LATER, _FUNCTION = "what a later cell computes", "the function"


class _Detach(Guard, ast.NodeTransformer):
    """Calls that have effects, or that we do not know, go to a stand-in with a made-up result.

    That lets a trial go on past them. What keeps it harmless is its confinement.
    """

    def __init__(self, callees: set[str], unseen: set[str], limits: dict[str, float]) -> None:
        super().__init__(unseen, limits)
        self._callees = callees

    def visit_Call(self, node: ast.Call) -> ast.Call:
        if (callee := ast.unparse(node.func)) in self._callees:
            node = ast.Call(
                ast.Name(_STAND_IN, ast.Load()), [ast.Constant(callee), *node.args], node.keywords
            )
        return super().visit_Call(node)

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        self.generic_visit(node)
        return ast.Assign([ast.Name(_RESULT, ast.Store())], node.value or ast.Constant(None))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return Guard(self._unseen, self._limits).generic_visit(node)


def _calls_among(trees: Iterable[ast.AST]) -> set[str]:
    return {ast.unparse(tree) for tree in trees if isinstance(tree, ast.Call)}


def _limits_of(nodes: list[Any]) -> dict[str, float]:
    """The time of SciPy's functions may grow with a number, which made-up data may make huge."""
    limits: dict[str, float] = {}
    for node in (node for node in nodes if callee_path(node).startswith(("scipy", "cupyx"))):
        given = parts([node.visit.values.get(tree) for tree in walk(node.tree)])
        known = (x.value for x in given if type(x) is Plain and x.is_known)
        sizes = [16 * abs(float(x)) for x in known if isinstance(x, numbers.Real)]
        callee = ast.unparse(node.tree.func)
        limits[callee] = max([limits.get(callee, _MODEST), *sizes])
    return limits


class Trial:
    def __init__(
        self, change: Change, nodes: list[Any], liveness: Liveness, bounds: Bounds
    ) -> None:
        self.confinement = Confinement(bounds)
        self.change, self._first, last = change, change.visits[0], change.visits[-1]
        self.arrays = [x for node in nodes for x in (*node.inputs, *node.outputs)]
        self.menders = tables.menders(nodes)
        self.library = library_of(nodes)
        self._words = {
            getattr(tree, "id", None) or getattr(tree, "attr", "")
            for statement in {*change.statements, *(node.visit.statement for node in nodes)}
            for tree in walk(statement)
        }
        self._given: dict[str, list[Any]] = {}  # what each call with a stand-in gave
        visits = [each for outer in change.visits for each in with_inner(outer)]
        for visit in visits:
            self._find_effects(visit, nodes)
        followed = {tree for visit in {*visits, *(n.visit for n in nodes)} for tree in visit.values}
        self._seen, self._limits = _calls_among(followed), _limits_of(nodes)
        statement = last.statement
        self._is_shown = isinstance(statement, ast.Expr) and statement is last.text.tree.body[-1]
        written = set().union(*map(writes, change.statements)) & last.after.keys()
        self._kept = {name for name in written if liveness.is_needed(name, change.statements)}
        self._kept -= change.removes
        self._functions: dict[object, Any] = {}
        self._compiled: dict[ast.AST, CodeType] = {}

    def _find_effects(self, visit: Visit, nodes: list[Any]) -> None:
        impure = {n.time for n in nodes if n.op != "change" and not n.writes and not is_pure(n, 0)}
        for tree, value in visit.values.items():
            if isinstance(tree, ast.Call):
                inner = (
                    range(*visit.times[t]) for t in walk(tree) if t is not tree and t in visit.times
                )
                if impure.intersection(range(*visit.times[tree])).difference(*inner):
                    self._given.setdefault(ast.unparse(tree.func), []).append(value)

    def _unseen(self, *code: ast.AST) -> set[str]:
        """The calls that the model has not followed, as in a branch that is never taken."""
        return _calls_among(tree for each in code for tree in ast.walk(each)) - self._seen

    def code(self, text: str, *, with_helper: bool) -> tuple[CodeType, CodeType]:
        """Its definitions, and its statements."""
        versions = (text, self.change.old_code if with_helper else text, self.change.code)
        detach = _Detach(set(self._given), self._unseen(*self.change.statements), self._limits)
        tree, old, new = (detach.visit(ast.parse(each)) for each in versions)
        body, loops = tree.body, LoopOrigins(old, new, is_tiled=bool(self.change.tile))
        if self._is_shown and isinstance(body[-1], ast.Expr):
            body[-1] = ast.Assign([ast.Name(_RESULT, ast.Store())], body[-1].value)
        if later := self.change.afterwards:
            value = ast.parse(later[with_helper], mode="eval").body
            body.append(ast.Assign([ast.Name(_LATER, ast.Store())], value))
        helpers = ast.parse(self.change.helper).body if with_helper else []
        names = set().union(*map(mentions, body)) - self._first.frame.globals.keys()
        helpers += [
            copy.deepcopy(s)
            for s in self._first.text.tree.body
            if isinstance(s, ast.FunctionDef) and s.name in names and s.decorator_list
        ]
        return compiled(helpers), compiled(body, loops)

    def definition(self, function: ast.FunctionDef | ast.Lambda) -> CodeType:
        """Code that gives a function the name `_FUNCTION`, without its defaults or decorators."""
        if function not in self._compiled:
            tree: Any = Guard(self._unseen(function), self._limits).visit(copy.deepcopy(function))
            tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
            tree.decorator_list = []
            is_lambda = isinstance(tree, ast.Lambda)
            value = tree if is_lambda else ast.Name(tree.name, ast.Load())
            naming = ast.Assign([ast.Name(_FUNCTION, ast.Store())], value)
            self._compiled[function] = compiled([naming] if is_lambda else [tree, naming])
        return self._compiled[function]

    def scope(
        self, definitions: CodeType, make: Maker, scale: Scale, *, vary: bool = False
    ) -> "Scope":
        return Scope(self, definitions, make, scale, vary)

    def variables(self, text: str) -> dict[str, Any]:
        frame = self._first.frame
        known = frame.globals | {k: v for scope in reversed(frame.outer) for k, v in scope.items()}
        if frame.locals is frame.globals:  # it has gone on since, and may have lost or gained names
            known = {
                name: value for name, value in known.items() if type(value) in (Library, Closure)
            }
        wanted = self._words | mentions(ast.parse(text))
        return {
            k: v
            for k, v in {**known, **self._first.before}.items()
            if k in wanted or type(v) is Library
        }

    def left(
        self, scope: "Scope", after: dict[str, Any], sample: int | None = None
    ) -> dict[str, Left]:
        """What a run must leave the same: its results, its inputs, and what it passed on."""
        things = {name: after[name] for name in (*self._kept, _RESULT, _LATER) if name in after}
        spoilt = self._first.before.get(self.change.overwrites)
        for index, (x, array) in enumerate(scope.inputs):
            if not (type(spoilt) is Array and x.buffer is spoilt.buffer):
                things[f"the input {scope.names.get(id(array), index)}"] = array
        passed = enumerate(self.confinement.passed)
        things |= {f"argument {i} of an unknown call": thing for i, thing in passed}
        for name, holder in scope.holders:
            things |= {
                f"{name} {key}": thing
                for key, thing in (holder.items() if type(holder) is dict else enumerate(holder))
            }
        for name in (*self._kept, _RESULT, _LATER):
            if type(unrun := things.get(name)) is Unrun:
                raise ImpureError(unrun.why)
        return gather(things, sample)


class Scope:
    """Real values for a trial's abstract ones."""

    def __init__(
        self, trial: Trial, definitions: CodeType, make: Maker, scale: Scale, vary: bool
    ) -> None:
        self._trial, self._make, self._scale, self._vary = trial, make, scale, vary
        self._made: dict[object, Any] = {}
        self.inputs: list[tuple[Array, Any]] = []
        self.holders: list[tuple[str, Any]] = []  # the lists, dicts and objects that it may change
        self._confinement = trial.confinement
        variables = trial.variables(trial.change.code)
        self.variables = {name: self.real(value) for name, value in sorted(variables.items())}
        self.names = {id(value): name for name, value in self.variables.items()}
        self._results = {
            callee: list(map(self.real, values)) for callee, values in trial._given.items()
        }
        self._calls: dict[str, int] = {}
        self.variables[_STAND_IN] = self._stand_in
        if definitions not in trial._functions:  # fused code is traced once
            own = {k: v for k, v in self.variables.items() if type(variables.get(k)) is Library}
            own |= self._confinement.globals()
            self._confinement.bounds.start(is_counted=True)
            exec(definitions, own)
            trial._functions[definitions] = own
        self.variables = trial._functions[definitions] | self.variables

    def _stand_in(self, callee: str, /, *args: Any, **named: Any) -> Any:
        self._confinement.note((*args, *named.values()))
        results, count = self._results[callee], self._calls.get(callee, 0)
        self._calls[callee] = count + 1
        result = results[count % len(results)]
        return result.copy() if hasattr(result, "dtype") else result

    def run(self, statements: CodeType, *, is_new: bool = False) -> dict[str, Any]:
        variables, self._calls = dict(self.variables), {}
        self._confinement.passed.clear()
        self._confinement.bounds.start(is_counted=not is_new)
        try:
            exec(statements, variables)
        except BaseException:
            variables.clear()  # a traceback would keep them
            raise
        return variables

    def clear(self) -> None:
        """Free the arrays now, though the scope is in a cycle with its functions."""
        for made in self._made.values():
            getattr(made, "__globals__", {}).clear()
        holders: list[Any] = [self._made, self.inputs, self.variables, self._results]
        holders.append(self._confinement.passed)
        for holder in holders + [holder for _, holder in self.holders]:
            holder.clear()

    def real(self, value: Any) -> Any:
        kind = type(value)
        if kind is Plain:
            is_float = self._vary and type(value.value) is float
            return value.value * 0.73 + 1e-4 if is_float else self._scale.of(value.value)
        if kind is Library:
            return self._confinement.library(value.path)
        if kind is tuple:
            return tuple(map(self.real, value))
        if kind is slice:
            return slice(*map(self.real, (value.start, value.stop, value.step)))
        if kind is Method and type(value.function) is Closure:
            return partial(self.real(value.function), self.real(value.owner))
        key = (
            (value.buffer, value.shape, value.strides, value.offset) if kind is Array else id(value)
        )
        if key not in self._made:
            self._made[key] = None
            self._made[key] = self._compound(value, key)
        return self._made[key]

    def _compound(self, value: Any, key: object) -> Any:
        kind, words = type(value), self._trial._words
        if kind is Array:
            self.inputs.append((value, array := self._make(value)))
            return array
        if kind is Sparse:
            return sparse(value, self._scale)
        if kind in (list, dict):
            made: Any = (
                list(map(self.real, value))
                if kind is list
                else {k: self.real(v) for k, v in value.items()}
            )
            self.holders.append((f"item of {kind.__name__} {len(self.holders)}", made))
            return made
        if kind is Object:
            members = (
                value.attributes if value.is_class else value.kind.attributes if value.kind else {}
            )
            wanted = words | {"__call__", "__init__"}
            kept = {k: self.real(v) for k, v in members.items() if k in wanted}
            made = type("Private", (), kept | {"__module__": OWN})
            if not value.is_class:
                made = self._made[key] = object.__new__(made)
                vars(made).update(
                    {k: self.real(v) for k, v in value.attributes.items() if k in words}
                )
                self.holders.append(("attribute", vars(made)))
            return made
        return self._function(value, key) if kind is Closure else None

    def _function(self, function: Closure, key: object) -> Any:
        if function.is_fused and function.tree in self._trial._functions:
            return self._trial._functions[function.tree]
        tree, scope = function.tree, self._confinement.globals()
        exec(self._trial.definition(tree), scope)
        made = self._made[key] = scope.pop(_FUNCTION)
        defaults = {arg: self.real(value) for arg, value in function.defaults.items()}
        made.__defaults__ = tuple(
            defaults[a.arg] for a in (*tree.args.posonlyargs, *tree.args.args) if a.arg in defaults
        )
        made.__kwdefaults__ = defaults
        known = function.globals | {
            k: v for outer in reversed(function.outer) for k, v in outer.items()
        }
        if function.globals is self._trial._first.frame.locals:
            known |= self._trial._first.before
        scope |= {n: self.real(known[n]) for n in sorted(free_names(function.tree) & known.keys())}
        if function.is_fused:
            self._made[key] = None
            made = self._trial._functions[function.tree] = importlib.import_module("cupy").fuse()(
                made
            )
        return made


def library_of(nodes: list[Any]) -> str:
    arrays = (x for node in nodes for x in (*node.inputs, *node.outputs))
    return "cupy" if any(x.library == "cupy" for x in arrays) else "numpy"


def inputs_of(trial: Trial) -> list[Array]:
    """Roughly the arrays that a scope will make."""
    values = [trial.variables(trial.change.code), list(trial._given.values())]
    found = {(x.buffer, x.shape, x.offset): x for x in parts(values) if type(x) is Array}
    return list(found.values())
