"""Lifts elementwise code into a function: its other operands become the arguments."""

import ast
import re
import textwrap
from collections.abc import Callable

from ..core.operands import Library, Plain
from . import calls
from .calls import NotUnderstoodError
from .infer import Facts
from .liveness import free_names, reads, writes
from .plan import Run
from .text import Edit, call, unique


def can_fuse(facts: Facts, node: ast.AST) -> bool:
    """Whether `cupy.fuse` gives this one operation the dtype and values that it has outside."""
    if node not in facts.steps or not (result := facts.tensor(node)) or not result.shape:
        return False
    name, operands = facts.steps[node]
    values = [facts.value[operand] for operand in operands[name == "where" :]]
    kinds = {value.dtype.kind for value in values if not isinstance(value, Plain)}
    scalars = [value.value for value in values if isinstance(value, Plain)]
    if isinstance(node, ast.Call) and not node.args and name == "conj":
        return False
    if name == "power" and "b" in kinds:
        return False
    if not scalars or kinds & {"f", "c"}:
        return True
    wide = all(value.dtype.itemsize >= 4 for value in values if not isinstance(value, Plain))
    return (
        kinds == {"i"}
        and wide
        and result.dtype.kind in "ib"
        and all(type(s) is int for s in scalars)
    )


def is_impure(facts: Facts, node: ast.AST) -> bool:
    for part in ast.walk(node):
        if facts.called.get(part, ("",))[0].startswith("random."):
            return True
        if (helper := facts.helpers.get(part)) and is_impure(helper.facts, helper.definition):
            return True
    return False


def _name_for(facts: Facts, node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        words = [_slice_word(part) for part in parts]
        return "_".join([_name_for(facts, node.value), *filter(None, words)])
    if isinstance(node, ast.Attribute):
        return (
            f"{_name_for(facts, node.value)}_{node.attr}"
            if facts.tensor(node.value)
            else node.attr.lstrip("_")
        )
    found = sorted(
        (n.lineno, n.col_offset, facts.read[n])
        for n in ast.walk(node)
        if n in facts.read
        and isinstance(n, ast.expr)
        and not isinstance(facts.value.get(n), Library)
    )
    names = list(dict.fromkeys(re.findall(r"\w+", path)[-1] for *_, path in found))[:2]
    if isinstance(node, ast.Name):
        return node.id
    if node in facts.called:
        names = [
            *names[:1] * (facts.called[node][0] not in calls.MAKERS),
            facts.called[node][0].rpartition(".")[2],
        ]
    elif len(names) < 2:
        names.append("term")
    return "_".join(names)


def _slice_word(part: ast.expr) -> str:
    if isinstance(part, ast.Slice):
        return {(1, 0): "next", (0, 1): "prev", (1, 1): "mid", (0, 0): ""}[
            int(bool(part.lower)), int(bool(part.upper))
        ]
    return (
        ""
        if isinstance(part, ast.Constant) and part.value in (None, ...)
        else re.sub(r"\W", "", ast.unparse(part))[:12]
    )


class Extraction:
    """One function in the making. `inside` says which operations it takes in."""

    def __init__(
        self,
        run: Run,
        statement: ast.stmt,
        inside: Callable[[Facts, ast.AST], bool],
        *,
        fused: bool = True,
    ) -> None:
        self.run, self.text, self._inside, self._fused = run, run.text, inside, fused
        self._statement = statement
        self.arguments: dict[str, str] = {}  # by parameter
        self.leaves: dict[str, ast.AST] = {}
        self.local: dict[
            str, frozenset[str]
        ] = {}  # what it assigns, with the array parameters behind each
        self.constants: set[str] = set()
        self.steps = 0
        self.nested: Callable[[ast.AST], list[Edit]] = lambda _: []
        self.reduction: ast.AST | None = None
        self.helpers: dict[ast.FunctionDef, list[Edit]] = {}
        self.modules: set[str] = set()  # local names of the library that it uses
        self._taken = {name for s in run.statements for name in reads(s) | writes(s)}
        self.alias = run.alias("cupy" if fused else self._library(), statement, is_global=True)
        at = self.text.above(statement)
        if any(
            self.alias in writes(s)
            for s in self.text.tree.body
            if self.text.end(s) > at
            and self.text.start(s) < len(self.text.text)
            and not isinstance(s, ast.FunctionDef | ast.ClassDef)
        ):
            self.alias = None  # the cell binds it only further down
        self.needs_import = self.alias is None
        self.alias = self.alias or ("cupy" if fused else self._library())

    def _library(self) -> str:
        tensors = filter(None, map(self.run.facts.tensor, ast.walk(self._statement)))
        return next(tensors).library

    def module(self) -> str:
        """A name for the library inside the function. A function may get NumPy's arrays too."""
        if self.run.liveness.is_top_level(self._statement) or not self._fused:
            return str(self.alias)
        if not self.modules:
            self.modules.add(unique("xp", self._taken))
        return min(self.modules)

    def visit(
        self, node: ast.AST, facts: Facts, own: frozenset[str] = frozenset()
    ) -> tuple[list[Edit], frozenset[str]]:
        """The edits that make a node right inside the function, and the arrays that it depends on.

        In a helper's body, `own` are the helper's names.
        """
        value = facts.value.get(node)
        if isinstance(node, ast.Name) and (node.id in own or node.id in self.local):
            return [], frozenset() if node.id in own else self.local[node.id]
        if isinstance(value, Plain) and value.literal and self._only_constants(node, facts, own):
            return [], frozenset()
        if node is self.reduction:
            return self._reduce(node, facts)
        if self._inside(facts, node):
            return self._step(node, facts, own)
        if isinstance(node, ast.Call) and node in facts.helpers and self._fused:
            return self._helper(node, facts, own)
        return self._leaf(node, facts, own)

    def _only_constants(self, node: ast.AST, facts: Facts, own: frozenset[str]) -> bool:
        return reads(node) <= self.constants | own

    def _leaf(
        self, node: ast.AST, facts: Facts, own: frozenset[str]
    ) -> tuple[list[Edit], frozenset[str]]:
        impure = is_impure(facts, node)
        if reads(node) & (own | self.local.keys() | self.constants) or (own and impure):
            raise NotUnderstoodError  # it needs a value that exists only inside
        source = self.text.of(node, [] if own else self.nested(node))
        name = next(
            (n for n, argument in self.arguments.items() if argument == source and not impure), None
        )
        if name is None:
            wanted = _name_for(facts, node)
            wanted = wanted if wanted.isidentifier() else "value"
            bare = isinstance(node, ast.Name) or (
                isinstance(node, ast.Subscript) and self._is_only_use(node.value, wanted)
            )
            name = wanted if bare and wanted not in self.arguments else unique(wanted, self._taken)
            self.arguments[name], self.leaves[name] = source, node
        start, end = self.text.start(node), self.text.end(node)
        wrapped = (
            self.text.text[start - 2 : start][-1:] == "(" and self.text.text[end : end + 1] == ")"
        )
        grouped = wrapped and not re.search(r"[\w)\]]\s*$", self.text.text[: start - 1][-40:])
        return [Edit(start - grouped, end + grouped, name)], frozenset(
            [name] if facts.tensor(node) else []
        )

    def _is_only_use(self, base: ast.AST, name: str) -> bool:
        uses = [
            n
            for s in self.run.statements
            for n in ast.walk(s)
            if isinstance(n, ast.Name) and n.id == name
        ]
        return (
            isinstance(base, ast.Name)
            and base.id == name
            and sum(n.lineno >= self._statement.lineno for n in uses) == 1
        )

    def _operands(
        self, nodes: list[ast.expr], facts: Facts, own: frozenset[str]
    ) -> tuple[list[list[Edit]], frozenset[str]]:
        visited = [self.visit(node, facts, own) for node in nodes]
        return [edits for edits, _ in visited], frozenset().union(
            *(arrays for _, arrays in visited)
        )

    def _respell(
        self,
        node: ast.AST,
        name: str,
        operands: list[ast.expr],
        edits: list[list[Edit]],
        extra: str = "",
    ) -> list[Edit]:
        def text(operand: ast.expr, own_edits: list[Edit]) -> str:
            whole = (
                len(own_edits) == 1
                and own_edits[0].start <= self.text.start(operand)
                and own_edits[0].end >= self.text.end(operand)
            )
            return own_edits[0].text if whole else self.text.of(operand, own_edits)

        arguments = ", ".join(map(text, operands, edits))
        return [self.text.replace(node, f"{self.module()}.{name}({arguments}{extra})")]

    def _step(
        self, node: ast.AST, facts: Facts, own: frozenset[str]
    ) -> tuple[list[Edit], frozenset[str]]:
        name, operands = facts.steps[node]
        edits, arrays = self._operands(operands, facts, own)
        self.steps += 1
        callee = facts.value.get(node.func) if isinstance(node, ast.Call) else None
        through = (
            node.func.value
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
            else None
        )
        if isinstance(node, ast.Call) and isinstance(callee, Library):
            is_local = isinstance(through, ast.Name) and (
                through.id in own or through.id in self.text.local_names(self._statement)
            )
            if (
                isinstance(through, ast.Name)
                and is_local
                and self._fused
                and callee.module == "cupy"
            ):
                self.modules |= {through.id} - own
            elif (
                is_local
                or not isinstance(through, ast.Name)
                or (self._fused and callee.module != "cupy")
            ):
                return self._respell(node, name, operands, edits), arrays
        elif self._fused and isinstance(node, ast.Call):
            return self._respell(node, name, operands, edits), arrays
        elif self._fused and name == "power":
            base, exponent = (facts.value[operand] for operand in operands)
            if isinstance(base, Plain):
                return self._respell(node, name, operands, edits), arrays
            is_known = isinstance(operands[1], ast.Constant) and base.dtype.kind == "f"
            if is_known and exponent.value in (
                2,
                0.5,
            ):  # fused, these would be the slow general power
                return self._respell(
                    node, "square" if exponent.value == 2 else "sqrt", operands[:1], edits[:1]
                ), arrays
        return [edit for some in edits for edit in some], arrays

    def _reduce(self, node: ast.AST, facts: Facts) -> tuple[list[Edit], frozenset[str]]:
        name, args = facts.called[node]
        edits, arrays = self._operands(args[:1], facts, frozenset())
        self.steps += 1
        return self._respell(node, name, args[:1], edits, f", axis={axis_of(facts, node)}"), arrays

    def _helper(
        self, node: ast.Call, facts: Facts, own: frozenset[str]
    ) -> tuple[list[Edit], frozenset[str]]:
        definition, inner = facts.helpers[node]
        moves = (
            definition in self.run.statements and self.text.scope(definition) is not self.text.tree
        )
        if not moves and self.text.scope(definition) is not self.text.tree:
            return self._leaf(node, facts, own)
        modules = [arg for arg in node.args if isinstance(facts.value[arg], Library)]
        edits, arrays = self._operands([arg for arg in node.args if arg not in modules], facts, own)
        edits.append([self.text.replace(arg, self.module()) for arg in modules if not own])
        names = frozenset({arg.arg for arg in definition.args.args} | writes(definition))
        if self.constants & free_names(definition) and not moves:
            raise NotUnderstoodError
        body: list[Edit] = []
        for statement in definition.body[bool(ast.get_docstring(definition)) :]:
            changes, outer = self.visit(statement.value, inner, names)  # type: ignore[attr-defined]
            body, arrays = body + changes, arrays | outer
        used = set().union(*(reads(s) for s in definition.body))
        if not all(
            facts.tensor(arg) and p.arg in used
            for arg, p in zip(node.args, definition.args.args, strict=True)
            if arg not in modules and not isinstance(facts.value[arg], Plain)
        ):
            raise NotUnderstoodError
        if moves:
            if self.helpers.setdefault(definition, body) != body:
                raise NotUnderstoodError
        elif body:
            raise NotUnderstoodError  # it reads a global, or needs respelling
        return [edit for some in edits for edit in some], arrays

    def definition(self, name: str, body: str, extra: tuple[str, ...] = ()) -> str:
        head = [f"import {self.alias}", ""] * self.needs_import + [
            f"@{self.alias}.fuse()"
        ] * self._fused
        head.append(call(f"def {name}", [*self.arguments, *extra], "", ":"))
        first = next((n for n, node in self.leaves.items() if self.run.facts.tensor(node)), "")
        head += [
            f"    {module} = {self.alias}.get_array_module({first})"
            for module in sorted(self.modules)
        ]
        return "\n".join([*head, textwrap.indent(body, "    ")])


def axis_of(facts: Facts, node: ast.AST) -> object:
    """A reduction's axis, where the source spells it out."""
    given = [
        *facts.called[node][1][1:2],
        *(k.value for k in getattr(node, "keywords", ()) if k.arg == "axis"),
    ]
    if given and (
        reads(given[0]) or (facts.called[node][0] == "linalg.norm" and facts.called[node][1][1:])
    ):
        raise NotUnderstoodError
    return facts.value[given[0]].value if given else None


def function_name(run: Run, statement: ast.stmt, verb: str, taken: set[str]) -> str:
    """`fused_y`, for a statement that assigns `y`. A kernel's name must be ASCII."""
    target = getattr(statement, "targets", [getattr(statement, "target", None)])[0]
    while isinstance(target, ast.Subscript):
        target = target.value
    word = getattr(target, "id", None) or getattr(target, "attr", None)
    word = word or getattr(run.text.scope(statement), "name", "result")
    return unique(f"{verb}_{re.sub(r'[^A-Za-z0-9_]', '', word).strip('_') or 'result'}", taken)
