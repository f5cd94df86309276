"""Runs the old and the new statements on private data, compares them and measures both."""

import ast
import importlib
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from ..core.operands import Library, Plain, Tensor, path_of
from ..core.recorder import METER, hot, own_work
from ..core.sizes import GIB
from ..sources import probes
from ..sources import session as sessions
from . import calls, trials
from .compare import Left, MismatchError, compare, gather
from .infer import Facts
from .liveness import reads, writes
from .plan import Outcome, Patch, Plan, Run
from .text import apply

_TRIAL_ITEMS, _MOST_COMPARED, _MOST_MEASURED = 1 << 15, 1 << 25, 24 * GIB
_one_at_a_time = threading.Lock()
Progress = Callable[[str], None]


class Code(NamedTuple):
    definitions: CodeType
    statements: CodeType


class _Detach(ast.NodeTransformer):
    """Puts plain variables in place of `self.w`, of `return`, and of calls that make new data."""

    def __init__(self, names: dict[str, str], makers: dict[str, list[str]]) -> None:
        self._names, self._makers, self.made = names, makers, Counter[str]()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Call) and (key := ast.dump(node)) in self._makers:
            self.made[key] += 1
            name = self._makers[key][min(self.made[key], len(self._makers[key])) - 1]
            return ast.parse(f"{name}.copy()", mode="eval").body
        if not isinstance(node, ast.Name) and (path := path_of(node)) in self._names:
            return ast.Name(self._names[path], node.ctx)  # type: ignore[attr-defined]
        return self.generic_visit(node)


class _Trial:
    """The statements of one run, as they are and as they would be."""

    def __init__(self, run: Run, patches: list[Patch]) -> None:
        first, last = patches[0].statements[0], patches[-1].statements[-1]
        self.run, self._patches = run, patches
        self.statements = run.between(first, last)
        self._known = run.facts.outer | run.before[first]
        self._written: dict[str, int] = {}  # the line that first assigns each name
        for statement in reversed(self.statements):
            self._written |= dict.fromkeys(writes(statement), statement.lineno)
        self.inputs: dict[str, Any] = {}
        self._paths: dict[str, ast.AST] = {}
        self._names: dict[str, str] = {}
        self._makers: dict[str, list[str]] = {}
        self.tensors: list[Tensor] = []
        helpers: dict[ast.FunctionDef, None] = {}
        pending = [(run.facts, statement) for statement in self.statements]
        for known, statement in pending:
            for node in ast.walk(statement):
                self._note(known, node)
                if helper := known.helpers.get(node):
                    helpers[helper.definition] = None
                    pending.append((helper.facts, helper.definition))
        self.library = "cupy" if any(t.library == "cupy" for t in self.tensors) else "numpy"
        self.inputs = {p: v for p, v in self._known.items() if isinstance(v, Library)} | self.inputs
        shared = [ast.unparse(helper) for helper in helpers if helper not in self.statements]
        added = [patch.definition.text for patch in patches if patch.definition]
        text, edits = run.text, [edit for patch in patches for edit in patch.edits]
        start, end = text.start(first), text.end(last)
        new = apply(text.text, edits, start, max(end, *(edit.end for edit in edits)))
        self.old, made = self._compile(shared, text.text[start:end])
        self.new, made_now = self._compile(shared + added, new)
        if made != made_now:
            raise MismatchError("a call that makes new data would be repeated or dropped")

    def _note(self, facts: Facts, node: ast.AST) -> None:
        value, path = facts.value.get(node), facts.read.get(node)
        if isinstance(value, Tensor):
            self.tensors.append(value)
        if facts.callee(node) in calls.MAKERS:
            self.inputs[name := f"made_{len(self.inputs)}_"] = value
            self._makers.setdefault(ast.dump(node), []).append(name)
        if path is None:
            return
        if not path.isidentifier():
            self._names.setdefault(path, f"path_{len(self._names)}_")
        name = self._names.get(path, path)
        known, line = self._known.get(path), getattr(node, "lineno", 0)
        if known is None and facts is self.run.facts and self._written.get(path, line) >= line:
            known = value
        is_input = isinstance(known, Tensor | Plain | Library) and value is not None
        if is_input and name not in self.inputs:
            self.inputs[name] = known
            self._paths[name] = node

    def _compile(self, definitions: list[str], statements: str) -> tuple[Code, Counter[str]]:
        indent = self.run.text.indent(self.statements[0])
        tree: Any = ast.parse(f"if 1:\n{indent}{statements}" if indent else statements)
        body = tree.body[0].body if indent else tree.body
        if isinstance(self.statements[-1], ast.Return | ast.Expr):
            body[-1] = ast.Assign([ast.Name("result_", ast.Store())], body[-1].value)
        detach = _Detach(self._names, self._makers)

        def compiled(module: ast.Module) -> CodeType:
            detached = ast.fix_missing_locations(detach.visit(module))
            return compile(detached, "<verification>", "exec")

        code = Code(compiled(ast.parse("\n".join(definitions))), compiled(ast.Module(body, [])))
        return code, detach.made

    def prepare(self, code: Code, scale: trials.Scale, chunk_items: int = 0) -> dict[str, Any]:
        """A namespace with the libraries and definitions, which later runs copy values into."""
        scope: dict[str, Any] = {}
        for name, value in self.inputs.items():
            if isinstance(value, Library) and name.isidentifier():
                scope[name] = importlib.import_module(value.module)
                for part in filter(None, value.name.split(".")):
                    scope[name] = getattr(scope[name], part)
        exec(code.definitions, scope)
        for name, function in scope.items():
            if name.startswith("chunked_") and getattr(function, "__defaults__", None):
                scaled = max(int(function.__defaults__[0] * scale.share), 1)
                function.__defaults__ = (chunk_items or scaled,)
        return scope

    def scalars(self, scale: trials.Scale, *, other: bool = False) -> dict[str, Any]:
        """With `other`, numbers that are neither indexes nor lengths get new values."""
        nodes = (node for statement in self.statements for node in ast.walk(statement))
        indexes = set().union(*(reads(n.slice) for n in nodes if isinstance(n, ast.Subscript)))
        lengths = {n for tensor in self.tensors for n in tensor.shape}

        def chosen(name: str, value: Any) -> Any:
            if other and name not in indexes:
                if isinstance(value, float | np.floating):
                    return type(value)(float(value) * 0.73 + 1e-4)
                if type(value) is int and value == scale.of(value) and value not in lengths:
                    return value * 37 + 1
            return scale.of(value)

        return {n: chosen(n, v.value) for n, v in self.inputs.items() if isinstance(v, Plain)}

    def arrays(self, make: Callable[[str, Tensor], Any]) -> dict[str, Any]:
        """Names that were one array stay one array."""
        made: dict[object, Any] = {}
        found = {}
        for name, tensor in self.inputs.items():
            if isinstance(tensor, Tensor):
                key = tensor[:5] if tensor.serial > 0 else name
                if key not in made:
                    made[key] = make(name, tensor)
                found[name] = made[key]
        return found

    def real_values(self, name: str, shape: tuple[int, ...], namespace: dict[str, Any]) -> Any:
        array = probes.look_up(self._paths[name], [namespace]) if name in self._paths else None
        now = probes.describe(array)
        if isinstance(now, Tensor) and now[:3] == self.inputs[name][:3]:
            return np.array(trials.to_host(array[(*map(slice, shape), ...)]))  # type: ignore[index]
        return None

    def outcome(
        self, code: Code, prepared: dict[str, Any], data: dict[str, Any], scalars: dict[str, Any]
    ) -> dict[str, Left]:
        arrays = self.arrays(lambda name, tensor: trials.place(data[name], tensor))
        with _using(prepared, scalars | arrays) as scope:
            exec(code.statements, scope)
            liveness, last = self.run.liveness, self.statements[-1]
            if liveness.is_top_level(last):
                kept = self._written.keys() - {n for patch in self._patches for n in patch.removes}
            else:
                kept = {name for name in self._written if liveness.read_after(name, last)}
            kept |= {"result_", *self._names.values()}
            spoilt = {patch.overwrites for patch in self._patches}
            inputs = {f"the input {n}": array for n, array in arrays.items() if n not in spoilt}
            return gather({name: scope[name] for name in kept if name in scope} | inputs)


@contextmanager
def _using(scope: dict[str, Any], values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    clean = dict(scope)
    scope.update(values)
    values.clear()
    try:
        yield scope
    finally:
        scope.clear()
        scope.update(clean)


def _check(trial: _Trial, scale: trials.Scale, namespace: dict[str, Any]) -> tuple[float, float]:
    rng, worst = np.random.default_rng(0), (0.0, 0.0)
    items = max(int(max(tensor.size for tensor in trial.tensors) * scale.share) // 7, 1)
    old, new = trial.prepare(trial.old, scale), trial.prepare(trial.new, scale, items)
    dtypes = [t.dtype for t in trial.inputs.values() if isinstance(t, Tensor)]
    eps = max((float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind in "fc"), default=0)
    for style, other in (("real", False), ("signed", False), ("edge", False), ("positive", True)):

        def make(name: str, tensor: Tensor, style: str = style) -> Any:
            shape = scale.of(tensor.shape)
            if style == "real" and (real := trial.real_values(name, shape, namespace)) is not None:
                return real
            return trials.values(rng, shape, tensor.dtype, style.replace("real", "positive"))

        data, scalars = trial.arrays(make), trial.scalars(scale, other=other)
        try:
            before = trial.outcome(trial.old, old, data, scalars)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            if style == "real":
                raise
            continue  # the original does not take these values either
        try:
            after = trial.outcome(trial.new, new, data, scalars)
        except MemoryError:
            raise
        except Exception as error:
            reason = f"the new code raises {type(error).__name__}: {str(error)[:150]}"
            raise MismatchError(reason) from None
        exact = all(
            n in after
            and np.array_equal(x.data, after[n].data, equal_nan=x.data.dtype.kind in "fc")
            for n, x in before.items()
        )
        nearby = []
        for _ in range(0 if exact else 3):
            nudged = {name: trials.nudged(rng, array) for name, array in data.items()}
            nearby.append(trial.outcome(trial.old, old, nudged, scalars))
        worst = max(worst, compare(before, after, nearby, eps))
    return worst


def _measure(
    trial: _Trial, code: Code, scale: trials.Scale, wait: Callable[[], None]
) -> tuple[int, float]:
    """The peak, and the best time after a first run that compiles."""
    rng, prepared = np.random.default_rng(0), trial.prepare(code, scale)
    peak, times = 0, list[float]()
    while len(times) < 2 or (len(times) < 7 and sum(times[1:]) < 0.1):
        arrays = trial.arrays(lambda _, tensor: trials.large(rng, tensor, scale.of(tensor.shape)))
        # An input with another holder is not freed when its name is rebound.
        held = [array for name, array in arrays.items() if not trial.inputs[name].alone]
        arrays.update(trial.scalars(scale))
        with _using(prepared, arrays) as scope:
            wait()
            hot.read_meter()
            base, start = hot.read_meter()[0], time.perf_counter()
            exec(code.statements, scope)
            wait()
            times.append(time.perf_counter() - start)
            peak = hot.read_meter()[1] - base
        del held
    return round(peak / scale.share), min(times[1:])


@contextmanager
def _private(session: sessions.Session, library: str) -> Iterator[Callable[[], None]]:
    """A pool of our own, metered and unrecorded. Gives the function that waits for the GPU."""
    with _one_at_a_time, own_work(METER), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if library == "numpy" or session.cupy is None:
            yield lambda: None
            return
        cuda = session.cupy.cupy.cuda
        pool = cuda.MemoryPool()
        pool.set_limit(0)
        try:
            with cuda.using_allocator(session.cupy.recording(pool.malloc, counted=False)):
                yield cuda.get_current_stream().synchronize
        finally:
            pool.free_all_blocks()


def _verify_run(
    session: sessions.Session, run: Run, patches: list[Patch], say: Progress
) -> tuple[Outcome, float]:
    trial = _Trial(run, patches)
    with session.books():
        room = min(trials.room(session, trial.library), _MOST_MEASURED)
    largest = max(tensor.size for tensor in trial.tensors)
    input_bytes = sum(t.nbytes for t in trial.inputs.values() if isinstance(t, Tensor))
    need = input_bytes + 1.5 * run.peak(trial.statements)
    fitting = trials.Scale(trial.tensors, largest * min(room / max(need, 1), 1))
    with _private(session, trial.library) as wait:
        say("Comparing the results…")
        namespace = session.shell.namespace()
        try:
            error, ulps = _check(trial, trials.Scale(trial.tensors, _TRIAL_ITEMS), namespace)
        except (LookupError, ValueError):  # the code has its sizes written into it
            if need > room or largest > _MOST_COMPARED:
                reason = "the statements are too large to check, and run at no other size"
                raise MismatchError(reason) from None
            error, ulps = _check(trial, fitting, namespace)
        say("Measuring memory and time…")
        before, old = _measure(trial, trial.old, fitting, wait)
        after, new = _measure(trial, trial.new, fitting, wait)
    return Outcome(True, "", before, after, new / old, error, fitting.share < 1, ulps), old


def verify(plan: Plan, say: Progress = lambda _: None) -> Outcome:
    if plan.outcome is None:
        try:
            with sessions.get().holding() as session, own_work():
                plan.outcome = _verify(session, plan, say)
        except MismatchError as error:
            plan.outcome = Outcome(False, str(error))
        except MemoryError:
            reason = "there is too little memory to check it; `%gpumem free all` may help"
            return Outcome(False, reason)
        except Exception as error:
            reason = f"the check could not run ({type(error).__name__}: {error})"
            plan.outcome = Outcome(False, reason)
    return plan.outcome


def _verify(session: sessions.Session, plan: Plan, say: Progress) -> Outcome:
    parts: list[tuple[Outcome, float]] = []
    for run in dict.fromkeys(patch.run for patch in plan.patches):
        patches = [patch for patch in plan.patches if patch.run is run]
        if run is None:  # a `del` computes nothing; its peak is the recording's, replayed
            replayed = Outcome(True, "", patches[0].before, patches[0].after, 1.0, 0.0, True)
            parts.append((replayed, 1e-9))
        else:
            parts.append(_verify_run(session, run, patches, say))
    before = max(o.peak_before or 0 for o, _ in parts)
    after = max(o.peak_after or 0 for o, _ in parts)
    new_seconds = sum((o.time_ratio or 1) * seconds for o, seconds in parts)
    ratio = new_seconds / sum(seconds for _, seconds in parts)
    error, ulps = max((o.max_error or 0, o.ulps) for o, _ in parts)
    saves = any((o.peak_after or 0) <= 0.97 * (o.peak_before or 0) for o, _ in parts)
    estimated = len(parts) > 1 or parts[0][0].estimated
    reason = "the results agree" if saves else "it saves no memory"
    return Outcome(saves, reason, before, after, ratio, error, estimated, ulps)
