"""Makes the statements of one change runnable, apart from the user's variables."""

import ast
import copy
import importlib
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ...core.operands import Library, Object, Sparse, Variables, Wrapper
from ..code.liveness import (
    Liveness,
    declarations,
    free_names,
    mentions,
    own_nodes,
    parameters,
    writes,
)
from ..code.text import last_name, walk
from ..graph import Activation, Array, Closure, Method, Node, Plain, Visit, function_of, parts
from ..interpret.escape import callee_path
from ..interpret.members import as_tuple
from ..ops.backends import CUPY, NUMPY, Backend
from ..ops.pure import OWN, ImpureError
from ..passes.change import Change
from ..passes.steps import is_pure, with_inner
from . import objects, tables
from .bounds import Bounds
from .compare import Outputs, gather
from .confine import Confinement, Guard, LoopOrigins, Unrun, compiled
from .data import Scale, key_of, sparse

Maker = Callable[[Array], Any]
INPUT = "the input "  # begins the name of each input array among a run's outputs
_MODEST = 256.0  # any call may be given a number up to this
# These are variables that the user's code cannot spell. Messages may quote the first two.
_RESULT, _LATER = "result of the statement", "what a later cell computes"
_STAND_IN, _FUNCTION = "stand-in", "the function"


class _Detach(Guard, ast.NodeTransformer):
    """Sends calls that have effects, or are unknown, to a stand-in with a made-up result.

    That lets a trial go on past them. It is the confinement, not this, that keeps it harmless.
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
        return _assignment(_RESULT, node.value or ast.Constant(None))

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if isinstance(node.value, ast.Yield):  # only a change's last statement can be one
            return self.visit_Return(ast.Return(node.value.value))
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return Guard(self._unseen, self._limits).generic_visit(node)


class _Uproot(ast.NodeTransformer):
    """Makes a function's code work outside the class and the functions around it."""

    def __init__(self, function: Any) -> None:
        self._own = set(own_nodes(function))
        self._first = [arg.arg for arg in getattr(getattr(function, "args", 0), "args", ())][:1]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if getattr(node.func, "id", "") == "super" and not node.args:
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", *self._first)]
        return self.generic_visit(node)

    def visit(self, node: ast.AST) -> Any:
        """Leaves `super()` to fail in a comprehension, as it does before Python 3.12."""
        return node if hasattr(node, "generators") else super().visit(node)

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.stmt:
        return ast.Global(node.names) if node in self._own else node


def _calls_among(trees: Iterable[ast.AST]) -> set[str]:
    return {ast.unparse(tree) for tree in trees if isinstance(tree, ast.Call)}


def _limits_of(nodes: list[Any]) -> dict[str, float]:
    """Returns the largest number that each SciPy callee may get: a huge one could stall it."""
    limits: dict[str, float] = {}
    for node in (node for node in nodes if callee_path(node).startswith(("scipy", "cupyx"))):
        given = parts([node.visit.values.get(tree) for tree in walk(node.tree)])
        known = (x.value for x in given if type(x) is Plain and x.is_known)
        sizes = [16 * abs(float(x)) for x in known if isinstance(x, numbers.Real)]
        callee = ast.unparse(node.tree.func)
        limits[callee] = max([limits.get(callee, _MODEST), *sizes])
    return limits


def _called_by(visits: list[Visit], nodes: list[Node]) -> Iterator[ast.AST]:
    """Yields the code that may run inside some statements, such as a property that has no node."""
    for visit in {*visits, *(node.visit for node in nodes)}:
        yield visit.statement
        for value in visit.values.values():
            kind = value.kind if type(value) is Object else None
            members = kind.attributes.values() if kind and kind.has_hooks else ()
            found = (function_of(value), *parts(list(members)))
            yield from (x.tree for x in found if type(x) is Closure)


def _visible(owner: Activation | Closure) -> Variables:
    """Returns the variables of the scopes around a function. An inner one hides an outer one."""
    return owner.globals | {k: v for scope in reversed(owner.outer) for k, v in scope.items()}


def _assignment(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _calls_with_effects(visits: list[Visit], nodes: list[Node]) -> dict[str, list[Any]]:
    """Returns the callees that need a stand-in, each with the values that its calls gave."""
    impure = {n.time for n in nodes if n.op != "change" and not n.writes and not is_pure(n, 0)}
    found: dict[str, list[Any]] = {}
    for visit in visits:
        for tree, value in visit.values.items():
            if isinstance(tree, ast.Call):
                operands = (t for t in walk(tree) if t is not tree and t in visit.times)
                inner = (range(*visit.times[t]) for t in operands)
                if impure.intersection(range(*visit.times[tree])).difference(*inner):
                    found.setdefault(ast.unparse(tree.func), []).append(value)
    return found


class Program(NamedTuple):
    """The old or the new code of a change, compiled so that it is confined."""

    definitions: CodeType
    statements: CodeType
    is_new: bool


class Trial:
    """All that the runs of one change share: what they read, may call and must leave the same."""

    def __init__(
        self, change: Change, nodes: list[Node], liveness: Liveness, bounds: Bounds
    ) -> None:
        self.confinement = Confinement(bounds)
        self.change, self.first, last = change, change.visits[0], change.visits[-1]
        self.arrays = [x for node in nodes for x in (*node.inputs, *node.outputs)]
        self.menders = tables.menders(nodes)
        self.backend = backend_for(nodes)
        self.words = {  # the variables and attributes that the code mentions, even in a string
            str(tree.value) if isinstance(tree, ast.Constant) else last_name(tree)
            for statement in {*change.statements, *_called_by(change.visits, nodes)}
            for tree in walk(statement)
        }
        visits = [each for outer in change.visits for each in with_inner(outer)]
        self.stand_ins = _calls_with_effects(visits, nodes)
        followed = {tree for visit in {*visits, *(n.visit for n in nodes)} for tree in visit.values}
        self._seen, self._limits = _calls_among(followed), _limits_of(nodes)
        statement = last.statement
        self._is_shown = isinstance(statement, ast.Expr) and statement is last.text.tree.body[-1]
        kept = {*last.after, *declarations(last.frame.tree)}
        written = set().union(*map(writes, change.statements)) & kept
        needed = {name for name in written if liveness.is_needed(name, change.statements)}
        self.results = [*(needed - change.removes), _RESULT, _LATER]
        self.variables = self._variables()
        self.functions: dict[object, Any] = {}  # shared by the runs, so fused code is traced once
        self._compiled: dict[ast.AST, CodeType] = {}

    def _variables(self) -> Variables:
        """Returns the abstract values of the variables that the statements start with."""
        frame = self.first.frame
        known = _visible(frame)
        if frame.locals is frame.globals:  # it has gone on since, and may have lost or gained names
            known = {k: v for k, v in known.items() if type(v) in (Library, Closure)}
        known.update(self.first.before)
        wanted = self.words | mentions(ast.parse(self.change.code))
        if "super" in wanted and isinstance(frame.tree, ast.FunctionDef):
            wanted |= {"__class__", *parameters(frame.tree)}
        return {k: v for k, v in known.items() if k in wanted or type(v) is Library}

    @cached_property
    def inputs(self) -> list[Array]:
        """The arrays that a scope will make, roughly."""
        values = parts([self.variables, list(self.stand_ins.values())])
        return list({(x.buffer, x.shape, x.offset): x for x in values if type(x) is Array}.values())

    def _unseen(self, *code: ast.AST) -> set[str]:
        """Returns the calls that the interpreter has not followed, as in a branch not taken."""
        return _calls_among(tree for each in code for tree in ast.walk(each)) - self._seen

    def program(self, text: str, *, is_new: bool) -> Program:
        """Compiles the change's old code, or a version of its new code."""
        versions = (text, self.change.old_code if is_new else text, self.change.code)
        detach = _Detach(set(self.stand_ins), self._unseen(*self.change.statements), self._limits)
        uproot = _Uproot(self.first.frame.tree)
        tree, old, new = (uproot.visit(detach.visit(ast.parse(each))) for each in versions)
        body, loops = tree.body, LoopOrigins(old, new, is_tiled=bool(self.change.tile))
        if self._is_shown and isinstance(body[-1], ast.Expr):
            body[-1] = _assignment(_RESULT, body[-1].value)
        if later := self.change.afterwards:
            value = ast.parse(later[1] if is_new else later[0], mode="eval").body
            body.append(_assignment(_LATER, value))
        helpers = ast.parse(self.change.helper).body if is_new else []
        names = set().union(*map(mentions, body)) - self.first.frame.globals.keys()
        helpers += [
            copy.deepcopy(s)
            for s in self.first.text.tree.body
            if isinstance(s, ast.FunctionDef) and s.name in names and s.decorator_list
        ]
        return Program(compiled(helpers), compiled(body, loops), is_new)

    def copy_of(self, tree: Any) -> Any:
        """Returns the code to run in place of one of the user's functions."""
        return copy.deepcopy(tree)

    def definition(self, function: ast.FunctionDef | ast.Lambda) -> CodeType:
        """Returns code that binds a function to `_FUNCTION`, without its defaults or decorators."""
        if function not in self._compiled:
            tree: Any = Guard(self._unseen(function), self._limits).visit(self.copy_of(function))
            tree = _Uproot(tree).visit(tree)
            tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
            tree.decorator_list = []
            if isinstance(tree, ast.Lambda):
                body = [_assignment(_FUNCTION, tree)]
            else:
                body = [tree, _assignment(_FUNCTION, ast.Name(tree.name, ast.Load()))]
            self._compiled[function] = compiled(body)
        return self._compiled[function]


class TrialScope:
    """The private variables that one program runs on: a real value for each abstract one.

    `make` gives the arrays. With `vary`, Python floats get other values than they really had.
    """

    def __init__(
        self, trial: Trial, program: Program, make: Maker, scale: Scale, *, vary: bool = False
    ) -> None:
        self._trial, self._program, self._confinement = trial, program, trial.confinement
        self._make, self._scale, self._vary = make, scale, vary
        self._made: dict[object, Any] = {}
        self._inputs: list[tuple[Array, Any]] = []
        self._holders: list[tuple[str, Any]] = []  # the lists, dicts and objects that it may change
        self.variables = {k: self._real(v) for k, v in sorted(trial.variables.items())}
        self._names = {id(value): name for name, value in self.variables.items()}
        self._results = {k: list(map(self._real, v)) for k, v in trial.stand_ins.items()}
        self._calls = Counter[str]()
        if program.definitions not in trial.functions:
            own = {k: v for k, v in self.variables.items() if type(trial.variables[k]) is Library}
            own |= self._confinement.globals()
            self._confinement.bounds.start(is_counted=True)
            exec(program.definitions, own)
            trial.functions[program.definitions] = own
        self.variables[_STAND_IN] = self._stand_in
        self.variables = trial.functions[program.definitions] | self.variables

    def _stand_in(self, callee: str, /, *args: Any, **named: Any) -> Any:
        self._confinement.note((*args, *named.values()))
        results = self._results[callee]
        result = results[self._calls[callee] % len(results)]
        self._calls[callee] += 1
        return result.copy() if hasattr(result, "dtype") else result

    def run(self) -> Variables:
        """Runs the program, and returns the variables that it ends with."""
        variables = dict(self.variables)
        self._calls.clear()
        self._confinement.passed.clear()
        self._confinement.bounds.start(is_counted=not self._program.is_new)
        try:
            exec(self._program.statements, variables)
        except BaseException:
            variables.clear()  # a traceback would keep them
            raise
        return variables

    def outputs(self, after: Variables, sample: int | None = None) -> Outputs:
        """Returns all that a change must keep: a run's results, inputs and what it passed on."""
        trial = self._trial
        things = {name: after[name] for name in trial.results if name in after}
        for result in things.values():
            if type(result) is Unrun:
                raise ImpureError(result.why)
        spoilt = trial.first.before.get(trial.change.overwrites)
        for index, (x, array) in enumerate(self._inputs):
            if not (type(spoilt) is Array and x.buffer is spoilt.buffer):
                things[f"{INPUT}{self._names.get(id(array), index)}"] = array
        passed = enumerate(self._confinement.passed)
        things |= {f"argument {i} of an unknown call": thing for i, thing in passed}
        for name, holder in self._holders:
            items = holder.items() if type(holder) is dict else enumerate(holder)
            things |= {f"{name} {key}": thing for key, thing in items}
        return gather(things, sample)

    def clear(self) -> None:
        """Frees the arrays now, though the scope is in a cycle with its functions."""
        for made in self._made.values():
            if type(made) is FunctionType and made.__globals__.get("__name__") == OWN:
                made.__globals__.clear()
        own: list[Any] = [self._made, self._inputs, self.variables, self._results]
        for holder in [*own, self._confinement.passed, *(each for _, each in self._holders)]:
            holder.clear()

    def real(self, value: Any) -> Any:
        """Returns the value that stands for an abstract one in this scope."""
        return self._real(value)

    def _real(self, value: Any) -> Any:
        kind = type(value)
        if kind is Plain:
            is_float = self._vary and type(value.value) is float
            return value.value * 0.73 + 1e-4 if is_float else self._scale.of(value.value)
        if kind is Library:
            return self._confinement.library(value.path)
        if kind is tuple:
            return tuple(map(self._real, value))
        if kind is slice:
            return slice(*map(self._real, (value.start, value.stop, value.step)))
        if kind is Method and type(value.function) is Closure:
            return partial(self._real(value.function), self._real(value.owner))
        key = key_of(value) if kind is Array else id(value)
        if kind is Object and value.kind and id(value.kind) not in self._made:
            self._real(value.kind)  # it may have this very instance as a member, as an enum does
        if key not in self._made:
            self._made[key] = None  # a value may contain itself
            self._made[key] = self._compound(value)
        return self._made[key]

    def _compound(self, value: Any) -> Any:
        """Makes a value whose identity matters. What cannot be made becomes None."""
        kind = type(value)
        if kind is Array:
            self._inputs.append((value, array := self._make(value)))
            is_a_scalar = not value.ndim and value.library != self._trial.backend.name
            return array[()] if is_a_scalar else array  # CuPy takes NumPy's numbers, not its arrays
        if kind is Sparse:
            return sparse(value, self._scale)
        if kind is list:
            return self._held(list(map(self._real, value)))
        if kind is dict:
            return self._held({k: self._real(v) for k, v in value.items()})
        if kind is Object:
            return self._class(value) if value.is_class else self._object(value)
        if kind is Wrapper:
            return objects.wrapper(value, self._real)
        return self._function(value) if kind is Closure else None

    def _held(self, holder: Any) -> Any:
        self._holders.append((f"item of {type(holder).__name__} {len(self._holders)}", holder))
        return holder

    def _class(self, kind: Object) -> type:
        made = self._made[id(kind)] = objects.empty_class(kind, self._real)
        objects.fill_class(made, kind, self._real, self._trial.words)
        return made

    def _object(self, value: Object) -> Any:
        """Makes an instance, with only the attributes that the code mentions."""
        kind = self._real(value.kind) if value.kind else objects.empty_class(value, self._real)
        if type(items := as_tuple(value)) is tuple:
            return tuple.__new__(kind, map(self._real, items))
        made: Any = object.__new__(kind)
        self._made[id(value)], words = made, self._trial.words
        wanted = {k: v for k, v in value.attributes.items() if k in words or type(v) is Library}
        vars(made).update({k: self._real(v) for k, v in wanted.items()})
        self._holders.append(("attribute", vars(made)))
        return made

    def _function(self, function: Closure) -> Any:
        trial, tree, scope = self._trial, function.tree, self._confinement.globals()
        if function.is_fused and tree in trial.functions:
            return trial.functions[tree]
        exec(trial.definition(tree), scope)
        made = self._made[id(function)] = scope.pop(_FUNCTION)
        defaults = {arg: self._real(value) for arg, value in function.defaults.items()}
        positional = (arg.arg for arg in (*tree.args.posonlyargs, *tree.args.args))
        made.__defaults__ = tuple(defaults[name] for name in positional if name in defaults)
        made.__kwdefaults__ = defaults
        known = _visible(function)
        if function.globals is trial.first.frame.locals:
            known |= trial.first.before
        names = free_names(tree) | ({"__class__"} if "super" in free_names(tree) else set())
        scope |= {name: self._real(known[name]) for name in sorted(names & known.keys())}
        if function.is_fused:
            self._made[id(function)] = None
            made = trial.functions[tree] = importlib.import_module("cupy").fuse()(made)
        return made


def backend_for(nodes: list[Node]) -> Backend:
    """Returns the back end in whose memory some nodes are tried: the GPU's, if any array is."""
    arrays = (x for node in nodes for x in (*node.inputs, *node.outputs))
    return CUPY if any(x.library == CUPY.name for x in arrays) else NUMPY
