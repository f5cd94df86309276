"""Reuses temporaries, with augmented assignment and `out=`."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ..core.operands import Tensor
from . import calls
from .extract import is_impure
from .liveness import reads, writes
from .plan import Patch, Run
from .text import Edit, unique, value_of

_PRECEDES_ALL = (ast.Name, ast.Constant, ast.Call, ast.Attribute, ast.Subscript)


class _Value(NamedTuple):
    """Code for a value. `name` is set where the value is in a variable that we may overwrite."""

    code: str
    name: str | None = None
    is_atom: bool = True


class _Lowering:
    """One statement as a list of steps. `spare` are the variables whose arrays it may reuse."""

    def __init__(
        self, run: Run, statement: ast.stmt, spare: set[str], result_name: str | None
    ) -> None:
        self._run, self._facts, self._statement = run, run.facts, statement
        self._spare, self._result_name = spare, result_name
        self._taken = set(run.text.taken)
        self.lines: list[str] = []
        self.held: dict[str, int] = {}  # the temporaries that have a name now
        self.reused: set[str] = set()
        self.saved = self.peak = 0

    def _reusable(self, operand: ast.expr, result: Tensor) -> bool:
        tensor = self._facts.tensor(operand)
        ours = tensor and (tensor.fresh or getattr(operand, "id", None) in self._spare)
        return bool(
            ours and tensor and tensor[:3] == result[:3] and operand not in self._facts.helpers
        )

    def _emit(self, line: str, made: int = 0) -> None:
        self.lines.append(line)
        self.peak = max(self.peak, sum(self.held.values()) + made)

    def _drop_used(self, code: str, keep: str | None) -> None:
        if used := [
            name for name in self.held if name != keep and name in reads(ast.parse(f"({code})"))
        ]:
            self.lines.append(f"del {', '.join(used)}")
            self.held = {name: size for name, size in self.held.items() if name not in used}

    def _named(self, value: _Value, node: ast.expr, is_result: bool) -> str:
        if value.name:
            return value.name
        if isinstance(node, ast.Name):
            self.reused.add(node.id)
            self.held[node.id] = 0
            return node.id
        name = self._result_name if is_result and self._result_name else None
        name = name or unique("partial", self._taken - set(self.held) | set(self.held))
        size = self._facts.value[node].nbytes
        self._emit(f"{name} = {f'({value.code})' if chr(10) in value.code else value.code}", size)
        self._drop_used(value.code, None)
        self.held[name] = size
        return name

    def _rebuilt(self, node: ast.expr) -> _Value:
        edits = []
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr) and (
                value := self.lower(child)
            ).code != self._run.text.of(child):
                edit = self._run.text.replace(child, value.code)
                edits.append(edit)
        code = self._run.text.of(node, edits)
        for name in self.held:
            code = code.replace(f" ({name})", f" {name}")
            code = (
                code.removeprefix(f"({name})").join([name, ""])
                if code.startswith(f"({name})") and not isinstance(node, ast.Tuple)
                else code
            )
        return _Value(code, None, isinstance(node, _PRECEDES_ALL))

    def lower(self, node: ast.expr, *, is_result: bool = False) -> _Value:
        result, step = self._facts.tensor(node), self._facts.steps.get(node)
        if not (
            result
            and step
            and result.shape
            and result.dtype.kind in "fc"
            and step.name in calls.UFUNCS
        ):
            return self._rebuilt(node)
        symbol = calls.OPERATORS[type(node.op)][1] if isinstance(node, ast.BinOp) else ""
        alias = self._run.alias(result.library, self._statement)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args:
            function = self._run.text.of(node.func)
        else:
            function = f"{alias}.{step.name}" if alias else ""
        for index, operand in enumerate(step.operands):
            augments = bool(symbol) and (index == 0 or symbol in "+*")
            if self._reusable(operand, result) and (augments or function):
                break
        else:
            return self._rebuilt(node)
        target = self._named(self.lower(operand, is_result=is_result), operand, is_result)
        codes = [target if o is operand else self.lower(o).code for o in step.operands]
        extra = sum(
            self._fresh_bytes(o, code) for o, code in zip(step.operands, codes, strict=True)
        )
        codes = [f"({code})" if "\n" in code else code for code in codes]
        line = (
            f"{target} {symbol}= {codes[1 - index]}"
            if augments
            else f"{function}({', '.join(codes)}, out={target})"
        )
        self._emit(line, extra)
        self._drop_used(", ".join(codes), target)
        self.saved += 1
        return _Value(target, target)

    def _fresh_bytes(self, node: ast.expr, code: str) -> int:
        tensor = self._facts.tensor(node)
        return tensor.nbytes if tensor and tensor.fresh and code not in self.held else 0


def _dying(run: Run, index: int) -> set[str]:
    """Arrays made in this run that nothing can see after this statement, nor twice in it."""
    statement, found = run.statements[index], set()
    for at, maker in enumerate(run.statements[:index]):
        target = maker.targets[0] if isinstance(maker, ast.Assign) else None
        tensor = run.facts.tensor(maker.value) if isinstance(maker, ast.Assign) else None
        if (
            not (isinstance(target, ast.Name) and tensor and tensor.fresh)
            or getattr(maker, "value", None) in run.facts.helpers
        ):
            continue
        if target.id not in reads(statement):
            continue
        later = [s for s in run.statements[at + 1 : index + 1] if target.id in reads(s) | writes(s)]
        uses = [
            n for s in later for n in ast.walk(s) if isinstance(n, ast.Name) and n.id == target.id
        ]
        operands = {
            o
            for s in later
            for n in ast.walk(s)
            if n in run.facts.steps
            for o in run.facts.steps[n].operands
        }
        own_target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        rebound = own_target in uses
        uses = [use for use in uses if use is not own_target]
        once = sum(node in uses for node in ast.walk(statement)) == 1
        captured = run.liveness.is_captured(target.id, statement)
        if (
            once
            and set(uses) <= operands
            and not captured
            and (rebound or not run.liveness.read_after(target.id, statement))
        ):
            found.add(target.id)
    return found


def _rewrite(run: Run, statement: ast.stmt, spare: set[str]) -> tuple[Edit, _Lowering] | None:
    text, value = run.text, value_of(statement)
    target = statement.targets[0] if isinstance(statement, ast.Assign) else None
    name = target.id if isinstance(target, ast.Name) else None
    # The target may hold the partial result only if nothing reads its old value meanwhile.
    uses = sum(isinstance(node, ast.Name) and node.id == name for node in ast.walk(value))
    first_only = (
        uses == 1
        and sum(1 for node in ast.walk(value) if node in run.facts.read and run.facts.tensor(node))
        == 1
    )
    direct = name and (not uses or first_only) and not run.liveness.is_captured(name, statement)
    lowering = _Lowering(run, statement, spare, name if direct else None)
    result = lowering.lower(value, is_result=True)
    if not lowering.saved:
        return None
    lines = lowering.lines
    if result.name is None or result.name != name:
        head = text.text[text.start(statement) : text.start(value)].rstrip("( \n\\")
        lines.append(f"{head} ({result.code})" if "\n" in result.code else f"{head} {result.code}")
        lowering.peak = max(
            lowering.peak, sum(lowering.held.values()) + lowering._fresh_bytes(value, result.code)
        )
    if (left := [held for held in lowering.held if held != name]) and not isinstance(
        statement, ast.Return
    ):
        lines.append(f"del {', '.join(left)}")
    return text.replace(statement, f"\n{text.indent(statement)}".join(lines)), lowering


def patches(run: Run) -> Iterator[Patch]:
    safe: list[Edit] = []
    touched: list[ast.stmt] = []
    reused: set[str] = set()
    saving = 0
    for index, statement in enumerate(run.statements):
        if not isinstance(
            statement, ast.Assign | ast.AugAssign | ast.Return
        ) or not run.text.owns_its_lines(statement):
            continue
        makers = [n for n in ast.walk(statement) if n in run.facts.called or n in run.facts.helpers]
        if sum(is_impure(run.facts, node) for node in makers) > 1 or "#" in run.text.of(statement):
            continue  # reordering would swap random numbers, or lose a comment
        before = run.peak([statement])
        if (
            found := _rewrite(run, statement, _dying(run, index) if index < 200 else set())
        ) and found[1].peak < before:
            safe.append(found[0])
            touched.append(statement)
            reused |= found[1].reused - {
                getattr(getattr(statement, "targets", [None])[0], "id", "")
            }
            saving = (
                max(saving, before - found[1].peak)
                if not found[1].reused
                else saving + before - found[1].peak
            )
        name = getattr(getattr(statement, "targets", [None])[0], "id", None)
        old = run.before[statement].get(name or "")
        once = sum(getattr(node, "id", None) == name for node in ast.walk(statement)) == 2
        if (
            name
            and isinstance(old, Tensor)
            and old.alone
            and once
            and run.liveness.is_top_level(statement)
        ):
            found = _rewrite(run, statement, {name})
            if found and found[1].reused:
                assumes = f"Nothing else refers to the array `{name}`, since it is overwritten."
                yield Patch(
                    "inplace",
                    run,
                    [statement],
                    [found[0]],
                    before,
                    found[1].peak,
                    assumes=assumes,
                    overwrites=name,
                )
    if touched:
        sources = [
            s
            for s in run.statements
            if isinstance(s, ast.Assign) and getattr(s.targets[0], "id", None) in reused
        ]
        first = min(run.statements.index(s) for s in (*sources, touched[0]))
        statements = run.statements[first : run.statements.index(touched[-1]) + 1]
        before, removes = (
            run.peak(statements),
            tuple(sorted(reused)) * run.liveness.is_top_level(touched[0]),
        )
        yield Patch(
            "inplace", run, statements, safe, before, max(before - saving, 0), removes=removes
        )
