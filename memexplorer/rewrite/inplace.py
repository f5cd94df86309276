"""Reuses temporaries, with augmented assignment and `out=`."""

import ast
import bisect
from collections.abc import Iterator
from typing import NamedTuple

from ..core.operands import Tensor
from . import calls
from .liveness import reads
from .plan import Patch, Run, overwriting
from .text import Edit, assigned_name, unused, uses, value_of

_MOST_USERS = 50  # how far back among the users of a name we look for the one that made it


def _grouped(code: str) -> str:
    return f"({code})" if "\n" in code else code


class _Value(NamedTuple):
    """Code for a value. `is_ours` if it is a variable that we may overwrite."""

    code: str
    is_ours: bool = False


class _Lowering:
    """One statement as a list of steps. `spare` are the variables whose arrays it may reuse."""

    def __init__(self, run: Run, statement: ast.stmt, spare: set[str]) -> None:
        self._run, self._facts, self._statement = run, run.facts, statement
        self._spare = spare
        self._lines: list[str] = []
        self._held: dict[str, int] = {}  # the temporaries that have a name now
        self.reused: set[str] = set()
        self.peak = 0

    def edit(self) -> Edit | None:
        text, statement = self._run.text, self._statement
        name, value = assigned_name(statement), value_of(statement)
        result = self._lower(value, is_result=True)
        if not self._lines:
            return None
        if result.code != name:
            line = f"{text.head(statement)} {_grouped(result.code)}"
            self._emit(line, self._fresh_bytes(value, result.code))
        left = [held for held in self._held if held != name]
        if left and not isinstance(statement, ast.Return):
            self._lines.append(f"del {', '.join(left)}")
        return text.replace(statement, f"\n{text.indent(statement)}".join(self._lines))

    def _reusable(self, operand: ast.expr, result: Tensor) -> bool:
        tensor = self._facts.tensor(operand)
        if tensor is None or tensor[:3] != result[:3] or operand in self._facts.helpers:
            return False
        return tensor.fresh or getattr(operand, "id", None) in self._spare

    def _emit(self, line: str, made: int) -> None:
        self._lines.append(line)
        self.peak = max(self.peak, sum(self._held.values()) + made)

    def _drop_used(self, code: str, keep: str | None = None) -> None:
        others = [name for name in self._held if name != keep]
        read = reads(ast.parse(f"({code})")) if others else set()
        if used := [name for name in others if name in read]:
            self._lines.append(f"del {', '.join(used)}")
            self._held = {name: size for name, size in self._held.items() if name not in used}

    def _result_name(self, first: ast.expr) -> str | None:
        """The target, if it may hold the first partial result: its old value is not read later."""
        name, value = assigned_name(self._statement), value_of(self._statement)
        if name is None or self._run.liveness.is_captured(name, self._statement):
            return None
        if not (old := uses(name, value)):
            return name
        arrays = [n for n in ast.walk(value) if n in self._facts.read and self._facts.tensor(n)]
        return name if len(old) == len(arrays) == len(uses(name, first)) == 1 else None

    def _named(self, node: ast.expr, *, is_result: bool) -> str:
        if isinstance(node, ast.Name):
            self.reused.add(node.id)
            self._held[node.id] = 0
            return node.id
        code, is_ours = self._lower(node, is_result=is_result)
        if is_ours:
            return code
        name = self._result_name(node) if is_result else None
        name = name or unused("partial", self._run.text.taken, self._held)
        size = self._facts.value[node].nbytes
        self._emit(f"{name} = {_grouped(code)}", size)
        self._drop_used(code)
        self._held[name] = size
        return name

    def _rebuilt(self, node: ast.expr) -> _Value:
        text, edits = self._run.text, []
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                code, is_ours = self._lower(child)
                edits.append(text.rename(child, code) if is_ours else text.replace(child, code))
        return _Value(text.of(node, edits))

    def _function(self, node: ast.expr, name: str, library: str) -> str | None:
        """How to spell a step as a call that takes `out=`."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args:
            return self._run.text.of(node.func)
        alias = self._run.alias(library, self._statement)
        return alias and f"{alias}.{name}"

    def _lower(self, node: ast.expr, *, is_result: bool = False) -> _Value:
        result, step = self._facts.tensor(node), self._facts.steps.get(node)
        is_ufunc = step and step.name in calls.UFUNCS
        if not (step and is_ufunc and result and result.shape and result.dtype.kind in "fc"):
            return self._rebuilt(node)
        symbol = calls.OPERATORS[type(node.op)][1] if isinstance(node, ast.BinOp) else ""
        for index, operand in enumerate(step.operands):
            if self._reusable(operand, result):
                augments = symbol and (index == 0 or symbol in ("+", "*"))
                function = None if augments else self._function(node, step.name, result.library)
                if augments or function:
                    break
        else:
            return self._rebuilt(node)
        target = self._named(operand, is_result=is_result)
        codes = [target if o is operand else _grouped(self._lower(o).code) for o in step.operands]
        made = sum(map(self._fresh_bytes, step.operands, codes))
        if augments:
            self._emit(f"{target} {symbol}= {codes[1 - index]}", made)
        else:
            self._emit(f"{function}({', '.join(codes)}, out={target})", made)
        self._drop_used(", ".join(codes), keep=target)
        return _Value(target, is_ours=True)

    def _fresh_bytes(self, node: ast.expr, code: str) -> int:
        tensor = self._facts.made(node)
        return tensor.nbytes if tensor and code not in self._held else 0


def _is_dying(run: Run, name: str, statement: ast.stmt) -> bool:
    """Whether this run made the array, and nothing can see it later, nor twice in the statement."""
    facts, users = run.facts, run.users[name]
    end = bisect.bisect_left(users, statement.lineno, key=lambda user: user.lineno)
    recent = users[max(end - _MOST_USERS, 0) : end]
    maker = next((user for user in reversed(recent) if assigned_name(user) == name), None)
    if maker is None or not facts.made(value_of(maker)) or value_of(maker) in facts.helpers:
        return False
    rebound = assigned_name(statement) == name
    last = value_of(statement) if rebound else statement
    # Any use but as an operand of an elementwise step could keep the array, or a view of it.
    for user in (*recent[recent.index(maker) + 1 :], last):
        steps = (facts.steps[node] for node in ast.walk(user) if node in facts.steps)
        if not set(uses(name, user)) <= {operand for step in steps for operand in step.operands}:
            return False
    is_visible = run.liveness.is_captured if rebound else run.liveness.read_after
    return len(uses(name, last)) == 1 and not is_visible(name, statement)


def _overwrite(run: Run, statement: ast.stmt) -> Patch | None:
    """`x = f(x)` at a cell's top level, computed in the array that `x` was."""
    name = assigned_name(statement)
    old = run.before[statement].get(name or "")
    if not (name and isinstance(old, Tensor) and old.alone and len(uses(name, statement)) == 2):
        return None
    lowering = _Lowering(run, statement, {name})
    edit = lowering.edit() if run.liveness.is_top_level(statement) else None
    if edit is None or not lowering.reused:
        return None
    patch = Patch("inplace", run, [statement], [edit], run.peak([statement]), lowering.peak)
    return patch._replace(assumes=overwriting(name), overwrites=name)


def _may_split(run: Run, statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return):
        return False
    facts = run.facts
    makers = [node for node in ast.walk(statement) if node in facts.called or node in facts.helpers]
    # Reordering would swap random numbers, or lose a comment.
    reorders = sum(map(facts.is_impure, makers)) > 1 or "#" in run.text.of(statement)
    return run.text.owns_its_lines(statement) and not reorders


def patches(run: Run) -> Iterator[Patch]:
    edits: dict[ast.stmt, Edit] = {}
    reused: set[str] = set()
    savings: dict[ast.stmt, tuple[int, bool]] = {}  # and whether it outlasts the statement
    for statement in (s for s in run.statements if _may_split(run, s)):
        spare = {name for name in reads(statement) if _is_dying(run, name, statement)}
        lowering = _Lowering(run, statement, spare)
        edit = lowering.edit()
        if edit and (saved := run.peak([statement]) - lowering.peak) > 0:
            edits[statement] = edit
            reused |= lowering.reused - {assigned_name(statement)}
            savings[statement] = (saved, bool(lowering.reused))
        if patch := _overwrite(run, statement):
            yield patch
    if edits:
        first = next(s for s in run.statements if s in edits or assigned_name(s) in reused)
        statements = run.between(first, list(edits)[-1])
        before = after = carried = 0
        for statement, high in run.highs(statements).items():
            saved, lasts = savings.get(statement, (0, False))
            before, after = max(before, high), max(after, high - carried - saved)
            carried += saved if lasts else 0
        removes = tuple(sorted(reused)) if run.liveness.is_top_level(first) else ()
        yield Patch("inplace", run, statements, [*edits.values()], before, after, removes=removes)
