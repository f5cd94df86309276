"""Follows blocks, branches, loops and calls; and so builds the graph of some code."""

import ast
import dataclasses
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from ...core.operands import Entry, Library, Object, Source, Variables
from ..code.deadline import keep_time
from ..code.liveness import deferred_reads, is_generator, writes
from ..code.text import EXITS, Text, text_of, walk
from ..graph import (
    NEVER,
    OLDER,
    Access,
    Activation,
    Array,
    Buffer,
    Closure,
    Graph,
    NotUnderstoodError,
    Plain,
    Unknown,
    Visit,
    parts,
)
from ..ops.backends import NUMPY
from . import counting
from .doubts import unsteady
from .evidence import Evidence, origin
from .frames import Exit, RunningFrame
from .loops import CLOSE_TURNS, MOST_SETTLING, has_items
from .machine import FAILURES, Body, backend_for, form_of
from .managers import Managers, names_of

MOST_WORK = 60_000  # expressions that are evaluated for one graph
_WHILE_TURNS = 2  # the fewest turns of a `while` loop that we follow
_MOST_SYNTAX = 2000  # a statement with more nodes than this is opaque
_Arm: TypeAlias = tuple[Callable[[], object], list[ast.stmt]]  # what runs it, and its statements


class Interpreter(Managers):
    """Runs each kind of statement with the method of its name: `_run_if` for `ast.If`."""

    def block(self, statements: list[ast.stmt], parent: Visit | None) -> None:
        visits: list[Visit] = []
        frame, variables = self.frame, self.frame.snapshot()
        for statement in statements:
            keep_time()
            if parent is None and (corrected := self.evidence.corrections(frame, statement)):
                frame.locals.update(corrected)
                frame.touched |= corrected.keys()
                variables = frame.snapshot()
            visit = Visit(
                statement, frame, parent, visits, variables, self.visit_number + 1, self.now
            )
            self.visit = visit
            visit.handled, visit.is_aside = self._handled, self.is_aside
            visit.weight = self.weight
            visits.append(visit)
            if parent and parent.frame is frame:
                parent.inner.append(visit)
            self.graph.visits.append(visit)
            self.graph.is_whole &= self.graph.work < self.most_work
            run = getattr(self, f"_run_{type(statement).__name__.lower()}", self._skip)
            is_huge = not hasattr(statement, "body") and len(walk(statement)) > _MOST_SYNTAX
            try:
                (run if self.graph.is_whole and not is_huge else self._skip)(statement)
            except (RecursionError, *FAILURES):
                self.frame, self.visit = frame, visit
                self._skip(statement)
            except Exit:
                self.frame, self.visit = frame, visit
                self.pass_by(statements[len(visits) :])
                raise
            finally:
                visit.end, self.visit = self.now, parent or visit
                visit.after = variables = frame.snapshot()
            if frame.yielded:
                self.resume()
                variables = frame.snapshot()

    def _run_return(self, statement: ast.Return) -> None:
        raise Exit(ast.Return, self.value(statement.value) if statement.value else self.plain(None))

    def _run_break(self, statement: ast.stmt) -> None:
        raise Exit(type(statement))

    _run_continue = _run_raise = _run_break

    def aside(self, run: Callable[[], object]) -> Variables | None:
        """Follows code that we take not to have run. Returns its variables, if it carries on."""
        frame, visit = self.frame, self.visit
        before, state = dict(frame.locals), (self.is_aside, self.aside_since, self.weight)
        self.is_aside, self.aside_since = True, self.now
        try:
            run()
            return dict(frame.locals)
        except Exit as leaving:
            self.escape(leaving.value)
            self.blur(leaving.value)
            frame.detours.append(leaving.kind)
            return dict(frame.locals) if leaving.kind in (ast.Break, ast.Continue) else None
        finally:
            self.frame, self.visit = frame, visit
            self.is_aside, self.aside_since, self.weight = state
            frame.touched |= {
                n for n in frame.locals | before if frame.locals.get(n) is not before.get(n)
            }
            frame.locals.clear()
            frame.locals.update(before)

    def _merge(self, other: Variables | None, names: frozenset[str]) -> None:
        """Notes that another branch would have left other values in these variables."""
        variables = self.frame.locals
        self.frame.touched |= names
        if not other:
            return
        for name in names:
            if name not in variables and other.get(name) is self.visit.before.get(name):
                self.escape(other.get(name))  # the branch that we take has deleted it
                continue
            kept, aside = variables.get(name), other.get(name)
            is_choice = Library in (type(kept), type(aside))
            key = (origin(self.frame, self.visit.statement), name) if is_choice else None
            if (value := self.with_doubt(kept, aside, key)) is not None:
                variables[name] = value

    def _run_if(self, statement: ast.If) -> None:
        visit, test = self.visit, self.truth(self.value(statement.test))
        takes = test.value if test.is_known else self._likely(statement.test, statement)
        arms = [
            (functools.partial(self.block, b, visit), b) for b in (statement.body, statement.orelse)
        ]
        weight, runs = self.weight, counting.runs_of_a_branch(visit, statement, is_taken=takes)
        self.weight = runs or weight
        self._choose(statement, test, *(arms if takes or runs else arms[::-1]))
        self.weight = weight

    def _choose(self, statement: ast.stmt, test: Plain, taken: _Arm, other: _Arm) -> None:
        """Runs one arm of a branch. Unless the test is sure, it follows the other one aside."""
        self.node("branch", statement).settings = [test]
        if test.is_known and test.is_steady:
            self.graph.met.update(node for skipped in other[1] for node in walk(skipped))
            self.pass_by(other[1])
            taken[0]()
            return
        variables = self.aside(other[0])
        taken[0]()
        self._merge(variables, writes(statement))

    def _run_match(self, statement: ast.Match) -> None:
        visit, subject = self.visit, self.value(statement.subject)

        def try_cases(cases: list[ast.match_case]) -> None:
            if not cases:
                return
            case, *rest = cases
            test = self.try_pattern(case.pattern, subject)
            if case.guard and (test.value or not (test.is_known and test.is_steady)):
                guard = self.truth(self.value(case.guard))
                test = self.plain(test.value and guard.value, test, guard)
            later = [s for each in rest for s in each.body]
            likely = ast.If(statement.subject, case.body, later)
            arms: list[_Arm] = [(lambda: self.block(case.body, visit), case.body)]
            arms.append((lambda: try_cases(rest), later))
            takes = test.value if test.is_known else self._likely(case.pattern, likely)
            self._choose(statement, test, *(arms if takes else arms[::-1]))

        try_cases(statement.cases)

    def _likely(self, test: ast.AST, statement: ast.If) -> bool:
        """Whether to take the body: the record shows it at work, and it does not leave early."""
        key, evidence = origin(self.frame, test), self.evidence
        if evidence.is_learning:
            ran = evidence.has_allocated(self.frame, statement.body)
            leaves = isinstance(statement.body[-1], EXITS)
            is_only = not evidence.has_allocated(self.frame, statement.orelse)
            returns = isinstance(statement.body[-1], ast.Return)
            picks = is_only and self._picks_the_library(statement.body)
            evidence.branches[key] = picks or (ran and (not leaves or (returns and is_only)))
        return evidence.branches.get(key, False)

    def _picks_the_library(self, block: list[ast.stmt]) -> bool:
        """Whether a block stores or returns the module of the library that the plan is for."""
        name = self.evidence.library
        for statement in block:
            match statement:
                case ast.Import(aliases) if any(alias.name == name for alias in aliases):
                    return True
                case ast.Assign(value=ast.Name(own)) | ast.Return(ast.Name(own)):
                    if type(module := self.look_up(own)) is Library and module.path == name:
                        return True
        return False

    def _loop(self, statement: ast.For | ast.While, feed: Callable[[Body], object]) -> None:
        visit, weight, count = self.visit, self.weight, len(self.frame.detours)

        def turn(item: Any) -> None:
            self._unsettle(statement, is_skipping=self.weight > weight)
            if isinstance(statement, ast.For):
                self.assign(statement.target, item)
            try:
                self.block(statement.body, visit)
            except Exit as leaving:
                if leaving.kind is not ast.Continue:
                    raise
            self._unsettle(statement, is_skipping=self.weight > weight or is_endless)

        # A generator may have a `while` loop.
        items = visit.values.get(getattr(statement, "iter", None))
        is_endless = isinstance(statement, ast.While) or (type(items) is Unknown and items.is_lazy)
        try:
            feed(turn)
            if not visit.inner:
                self.pass_by(statement.body)
            self.block(statement.orelse, visit)
        except Exit as leaving:
            if leaving.kind is not ast.Break:
                raise
        finally:
            self.weight, left = weight, {ast.Break, ast.Continue} & {*self.frame.detours[count:]}
            self._unsettle(statement, is_skipping=bool(left))
            has_skipped = visit.inner and visit.inner[-1].weight > weight
            if has_skipped or is_endless:
                self.may_have_run([statement])  # the turns that we skip may write other arrays

    def _unsettle(self, loop: ast.stmt, *, is_skipping: bool) -> None:
        """Marks the numbers that a loop changes, which we would know only from every turn."""
        for name in writes(loop) if is_skipping else ():
            if type(value := self.frame.locals.get(name)) is Plain:
                self.frame.locals[name] = dataclasses.replace(value, is_steady=False)
                self.frame.touched.add(name)

    def _run_for(self, statement: ast.For) -> None:
        iterable, key = self.head(statement.iter), ("turns", origin(self.frame, statement.iter))
        if self.evidence.is_learning and self.evidence.has_allocated(self.frame, statement.body):
            self.evidence.branches[key] = True
        if self.evidence.branches.get(key) or has_items(statement.iter, iterable):
            self.graph.turning.add(statement)
        turns = functools.partial(self.each, statement.iter, iterable)
        if self.evidence.branches.get(key) is False and not self.evidence.is_unseen(self.visit):
            self._merge(self.aside(lambda: self._loop(statement, turns)), writes(statement))
        else:
            self._loop(statement, turns)

    def _run_while(self, statement: ast.While) -> None:
        def turns(body: Body) -> None:
            visit = self.visit
            is_close, before, distances = self.follows_closely(), None, []
            for count in range(CLOSE_TURNS if is_close else MOST_SETTLING):
                test = self.truth(self.value(statement.test))
                self.node("branch", statement).settings = [Plain(True)]
                if test.is_known and not test.value:
                    return
                kinds = {name: form_of(x) for name, x in self.frame.locals.items()}
                is_settled, before = kinds == before, kinds
                is_counting = is_close and test.is_known  # so we may reach its true end
                distances.append(counting.distance(visit, statement.test))
                if count >= _WHILE_TURNS and is_settled and not is_counting:
                    if (left := counting.turns_left(statement, distances)) > 0:
                        self.weight *= left
                        body(None)
                    break
                body(None)
                self.shifts.repeat(visit.start)
            self.graph.unfinished.add(visit)

        self._loop(statement, turns)

    def _guarded(self, body: list[ast.stmt], errors: list[ast.expr]) -> None:
        """Runs a block whose errors of these kinds are caught."""
        outer, self._handled = self._handled, self._handled | names_of(errors)
        try:
            self.block(body, self.visit)
        finally:
            self._handled = outer

    def _run_try(self, statement: ast.Try) -> None:
        visit = self.visit
        self.node("branch", statement).settings = [Plain(True)]
        try:
            try:
                kinds = [
                    handler.type or ast.Name("BaseException") for handler in statement.handlers
                ]
                self._guarded(statement.body, kinds or [ast.Name("finally")])
            except Exit as leaving:
                if leaving.kind is not ast.Raise or not statement.handlers:
                    raise
                self.block(statement.handlers[0].body, visit)
                return
            self.doubt_the_numbers(statement.body if statement.handlers else [])
            for handler in statement.handlers:
                variables = self.aside(functools.partial(self._handle, handler, visit))
                self._merge(variables, writes(handler) - {handler.name})
            self.block(statement.orelse, visit)
        finally:
            self.block(statement.finalbody, visit)

    def _handle(self, handler: ast.ExceptHandler, visit: Visit) -> None:
        if handler.name:
            self._store(handler.name, Unknown())
        self.block(handler.body, visit)

    def call_function(
        self, function: Closure, args: list[Any], named: Variables, consumer: Body | None = None
    ) -> Any:
        """Follows a call of one of the user's functions, and returns its result."""
        tree = function.tree
        if not self.calls.may_enter(tree, self.graph.work) or is_generator(tree) != bool(consumer):
            raise NotUnderstoodError
        if function.is_fused and named:  # a kernel takes no keywords
            raise NotUnderstoodError
        variables = self._arguments(function, args, named)
        frame = RunningFrame(
            function.text, tree, variables, function.globals, function.outer, self.now
        )
        frame.since = dict.fromkeys(variables, self.now)
        frame.consumer, frame.is_aside = consumer, self.is_aside
        arrays = [x for x in args if type(x) is Array]
        fuses = function.is_fused and not self.is_fusing and backend_for(arrays).can_fuse
        result = self._run_body(tree, frame, fuses=fuses)
        if enclosed := [variables.get(name) for name in deferred_reads(tree)]:
            self._enclose(parts(enclosed))
            if _leaves_a_closure(frame, args, result):
                self.let_go(enclosed, end=NEVER)
        if fuses:
            self._launch(frame, arrays, result)
        if type(result) is Array and result.buffer.born >= frame.start:
            result.is_temporary = result.buffer.escapes == NEVER and result.is_dense
        return result

    def _enclose(self, values: list[Any]) -> None:
        """Notes that an inner function may keep these values after the call that made it."""
        self.escape([x for x in values if type(x) in (Array, Unknown)], Access.KEEPS)
        for owner in (x for x in values if type(x) is Object):
            owner.has_escaped = True

    def _run_body(
        self, tree: ast.FunctionDef | ast.Lambda, frame: RunningFrame, *, fuses: bool
    ) -> Any:
        caller, visit, nothing = self.frame, self.visit, self.plain(None)
        self.frame, self.is_fusing = frame, self.is_fusing or fuses
        self.calls.running.append(tree)
        try:
            if isinstance(tree, ast.Lambda):
                self.visit = Visit(
                    visit.statement, frame, visit, [], frame.locals, self.visit_number, self.now
                )
                self.visit.is_aside = self.is_aside
                return self.value(tree.body)
            self.block(tree.body, visit)
            return nothing
        except Exit as leaving:
            if leaving.kind is not ast.Return:
                raise
            return unsteady(leaving.value) if ast.Return in frame.detours else leaving.value
        finally:
            self.frame, self.visit = caller, visit
            self.calls.running.pop()
            self.is_fusing &= not fuses
            for name, value in frame.locals.items():
                self.let_go(value, name, frame)


def _leaves_a_closure(frame: Activation, args: list[Any], result: Any) -> bool:
    """Whether a call has returned a function, or has stored one that refers to its variables."""
    stored = (x for x in parts([args, frame.globals]) if type(x) is Closure)
    is_stored = any(scope is frame.locals for x in stored for scope in x.outer)
    return is_stored or any(type(x) is Closure for x in parts(result))


def _with_at(entry: Entry, text: Text) -> ast.With | None:
    """Returns the `with` statement that was measured, in a version of its text."""
    originals = text_of(entry.source).withs
    for old, new in zip(originals, text.withs, strict=False):
        is_there = old.lineno <= entry.line < max(old.body[0].lineno, old.lineno + 1)
        if is_there and len(originals) == len(text.withs):
            return new
    return None


def build(
    entry: Entry,
    evidence: Evidence,
    edits: Mapping[Source, str],
    most_work: int = MOST_WORK,
) -> Graph:
    """Returns the graph of the entry's code with these edits."""
    run = Interpreter(edits, evidence, most_work)
    text = text_of(entry.source, edits.get(entry.source))
    variables = run.converter.convert(entry.globals)
    statements: list[ast.stmt] = text.tree.body
    scope: ast.AST = text.tree
    if entry.line:
        block = _with_at(entry, text)
        statements, scope = (block.body, text.scope(block)) if block else ([], scope)
    local = variables if entry.locals is None else run.converter.convert(entry.locals)
    for number in (x for x in parts(variables) if type(x) is Plain):
        if isinstance(number.value, float | complex | np.inexact):  # it may come from an array
            number.data = frozenset([Buffer(NUMPY.name, 0, OLDER, OLDER)])
    run.frame = run.top = RunningFrame(text, scope, local, variables, [], 0)
    with suppress(Exit):
        run.block(statements, None)
    run.leave_the_lazy()
    for name, value in local.items():
        run.let_go(value, name, run.top, NEVER)
        if evidence.is_learning and type(value) is Unknown and value.origin:
            evidence.resolved.setdefault(value.origin, (entry.final or {}).get(name))
    for table in (*run.converter.tables(), *run.modules.values(), *run.enclosing.values()):
        if table is not local:  # a module's or an object's variables outlast the run
            run.let_go(table, end=NEVER)
    run.graph.results |= {name: local[name] for name in local if name in run.top.since}
    return run.graph
