"""Lifts elementwise code into a function: its other operands become the arguments."""

import ast
import re
import textwrap
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from ..core.operands import Library, Plain
from . import calls
from .calls import NotUnderstoodError
from .infer import Facts
from .liveness import free_names, reads, writes
from .plan import Run, cost
from .text import Edit, body_of, call, target_of, unique, uses, value_of

_SLICE_WORDS = {(True, False): "next", (False, True): "prev", (True, True): "mid"}
# Fused, these would be the slow general power.
_FAST_POWERS: dict[object, str] = {2: "square", 0.5: "sqrt"}


class Lifted(NamedTuple):
    """The edits that make a node right inside the function, and the arrays that it depends on."""

    edits: list[Edit]
    arrays: frozenset[str] = frozenset()


def _joined(parts: list[Lifted]) -> Lifted:
    arrays = frozenset[str]().union(*(part.arrays for part in parts))
    return Lifted([edit for part in parts for edit in part.edits], arrays)


def can_fuse(facts: Facts, node: ast.AST) -> bool:
    """Whether `cupy.fuse` gives this one operation the dtype and values that it has outside."""
    if node not in facts.steps or not (result := facts.tensor(node)) or not result.shape:
        return False
    name, operands = facts.steps[node]
    if name == "where":
        operands = operands[1:]
    values = [facts.value[operand] for operand in operands]
    dtypes = [value.dtype for value in values if not isinstance(value, Plain)]
    scalars = [value.value for value in values if isinstance(value, Plain)]
    kinds = {dtype.kind for dtype in dtypes}
    if isinstance(node, ast.Call) and not node.args and name == "conj":
        return False
    if name == "power" and "b" in kinds:
        return False
    if not scalars or kinds & {"f", "c"}:
        return True
    wide_integers = kinds == {"i"} and all(dtype.itemsize >= 4 for dtype in dtypes)
    return wide_integers and result.dtype.kind in "ib" and all(type(s) is int for s in scalars)


def _name_for(facts: Facts, node: ast.AST) -> str:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Subscript):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        return "_".join([_name_for(facts, node.value), *filter(None, map(_slice_word, parts))])
    if isinstance(node, ast.Attribute):
        if facts.tensor(node.value):
            return f"{_name_for(facts, node.value)}_{node.attr}"
        return node.attr.lstrip("_")
    read = [n for n in ast.walk(node) if isinstance(n, ast.expr) and n in facts.read]
    read.sort(key=lambda n: (n.lineno, n.col_offset))
    paths = [facts.read[n] for n in read if not isinstance(facts.value.get(n), Library)]
    names = list(dict.fromkeys(word for p in paths for word in re.findall(r"\w+", p)[-1:]))
    if callee := facts.callee(node):
        subject = [] if callee in calls.MAKERS else names[:1]
        return "_".join([*subject, callee.rpartition(".")[2]])
    return "_".join([*names, "term"][:2])


def _slice_word(part: ast.expr) -> str:
    if isinstance(part, ast.Slice):
        return _SLICE_WORDS.get((bool(part.lower), bool(part.upper)), "")
    if isinstance(part, ast.Constant) and part.value in (None, ...):
        return ""
    return re.sub(r"\W", "", ast.unparse(part))[:12]


class Extraction:
    """One function in the making. `inside` says which operations it takes in."""

    def __init__(
        self,
        run: Run,
        statement: ast.stmt,
        inside: Callable[[Facts, ast.AST], bool] = can_fuse,
        library: str = "cupy",
        *,
        fused: bool = True,
    ) -> None:
        self.run, self.text, self._inside, self._fused = run, run.text, inside, fused
        self._statement = statement
        self.arguments: dict[str, str] = {}  # by parameter
        self.leaves: dict[str, ast.AST] = {}
        self.arrays: set[str] = set()  # the parameters that are arrays
        self.local: dict[str, frozenset[str]] = {}  # what it assigns, and the arrays behind each
        self.constants: set[str] = set()
        self.steps = 0
        self.nested: Callable[[ast.AST], list[Edit]] = lambda _: []
        self.reduction: ast.AST | None = None
        self.helpers: dict[ast.FunctionDef, list[Edit]] = {}
        self._modules: set[str] = set()  # local names of the library that it uses
        self._taken = set(run.users)
        alias = run.alias(library, statement, is_global=True)
        if alias and run.liveness.last_bound.get(alias, 0) >= self.text.line_above(statement):
            alias = None  # the cell binds it only further down
        self.needs_import = alias is None
        self.alias = alias or library

    def _module(self) -> str:
        """A name for the library inside the function. A function may get NumPy's arrays too."""
        if self.run.liveness.is_top_level(self._statement) or not self._fused:
            return self.alias
        if not self._modules:
            self._modules.add(unique("xp", self._taken))
        return min(self._modules)

    def has_any(self, names: set[str]) -> bool:
        """Whether one of these names exists only inside the function."""
        return any(name in self.local or name in self.constants for name in names)

    def leaf_bytes(self) -> int:
        """What the arguments of a call hold."""
        return sum(cost(self.run.facts, leaf)[1] for leaf in self.leaves.values())

    def lift(self, node: ast.AST) -> Lifted:
        """Takes in a value that the function computes, rather than one that it would be given."""
        lifted = self._visit(node, self.run.facts, frozenset())
        if lifted.edits and self.leaves.get(lifted.edits[0].text) is node:
            raise NotUnderstoodError
        return lifted

    def _visit(self, node: ast.AST, facts: Facts, own: frozenset[str]) -> Lifted:
        """In a helper's body, `own` are the helper's names."""
        value = facts.value.get(node)
        if isinstance(node, ast.Name) and node.id in own:
            return Lifted([])
        if isinstance(node, ast.Name) and node.id in self.local:
            return Lifted([], self.local[node.id])
        if isinstance(value, Plain) and value.literal and reads(node) - own <= self.constants:
            return Lifted([])
        if node is self.reduction:
            name, (mapped, *_) = facts.called[node]
            part = self._visit(mapped, facts, own)
            self.steps += 1
            return self._respell(node, name, {mapped: part}, f", axis={axis_of(facts, node)}")
        if self._inside(facts, node):
            return self._step(node, facts, own)
        if isinstance(node, ast.Call) and node in facts.helpers and self._fused:
            return self._helper(node, facts, own)
        return self._leaf(node, facts, own)

    def _leaf(self, node: ast.AST, facts: Facts, own: frozenset[str]) -> Lifted:
        impure = facts.is_impure(node)
        if reads(node) & own or self.has_any(reads(node)) or (own and impure):
            raise NotUnderstoodError  # it needs a value that exists only inside
        source = self.text.of(node, [] if own else self.nested(node))
        name = next((n for n, argument in self.arguments.items() if argument == source), None)
        if name is None or impure:
            name = _name_for(facts, node)
            name = name if name.isidentifier() else "value"
            if name in self.arguments or not self._may_keep(node, name):
                name = unique(name, self._taken)
            self.arguments[name] = source
            self.leaves[name] = node
        arrays = frozenset([name] if facts.tensor(node) else [])
        self.arrays |= arrays
        return Lifted([self.text.rename(node, name)], arrays)

    def _may_keep(self, node: ast.AST, name: str) -> bool:
        """A parameter keeps its variable's name, and so does `x[None]` if it is the only use."""
        if not (isinstance(node, ast.Subscript) and getattr(node.value, "id", None) == name):
            return isinstance(node, ast.Name)
        later = (s for s in self.run.users.get(name, ()) if s.lineno >= self._statement.lineno)
        return sum(len(uses(name, statement)) for statement in islice(later, 2)) == 1

    def _respell(
        self, node: ast.AST, name: str, operands: dict[ast.expr, Lifted], extra: str = ""
    ) -> Lifted:
        arguments = ", ".join(self.text.of(o, part.edits) for o, part in operands.items())
        edit = self.text.replace(node, f"{self._module()}.{name}({arguments}{extra})")
        return Lifted([edit], _joined(list(operands.values())).arrays)

    def _step(self, node: ast.AST, facts: Facts, own: frozenset[str]) -> Lifted:
        name, operands = facts.steps[node]
        parts = {operand: self._visit(operand, facts, own) for operand in operands}
        self.steps += 1
        if isinstance(node, ast.Call):
            if not self._keeps_spelling(node.func, facts, own):
                return self._respell(node, name, parts)
        elif self._fused and name == "power":
            base, exponent = operands
            if not (tensor := facts.tensor(base)):
                return self._respell(node, name, parts)
            fast = isinstance(exponent, ast.Constant) and _FAST_POWERS.get(exponent.value)
            if fast and tensor.dtype.kind == "f":
                return self._respell(node, fast, {base: parts[base]})
        return _joined(list(parts.values()))

    def _keeps_spelling(self, func: ast.expr, facts: Facts, own: frozenset[str]) -> bool:
        """Whether a call works as it is inside. A local name for CuPy is then defined there."""
        if not isinstance(callee := facts.value.get(func), Library):
            return not self._fused  # a method
        if not (isinstance(func, ast.Attribute) and isinstance(func.value, ast.Name)):
            return False
        module = func.value.id
        is_local = module in own or module in self.text.local_names(self._statement)
        if not self._fused:
            return not is_local
        if is_local and callee.module == "cupy":
            self._modules |= {module} - own
        return callee.module == "cupy"

    def _helper(self, node: ast.Call, facts: Facts, own: frozenset[str]) -> Lifted:
        definition, inner = facts.helpers[node]
        moves = not self.run.liveness.is_top_level(definition)
        if moves and definition not in self.run.before:
            return self._leaf(node, facts, own)
        modules = [arg for arg in node.args if isinstance(facts.value[arg], Library)]
        parts = [self._visit(arg, facts, own) for arg in node.args if arg not in modules]
        if not own:
            parts += [Lifted([self.text.replace(arg, self._module())]) for arg in modules]
        if self.constants & free_names(definition) and not moves:
            raise NotUnderstoodError
        names = frozenset({arg.arg for arg in definition.args.args} | writes(definition))
        body = _joined([self._visit(value_of(s), inner, names) for s in body_of(definition)])
        used = set().union(*map(reads, definition.body))
        for arg, parameter in zip(node.args, definition.args.args, strict=True):
            is_used_array = facts.tensor(arg) and parameter.arg in used
            if not (is_used_array or isinstance(facts.value[arg], Plain | Library)):
                raise NotUnderstoodError
        if moves and self.helpers.setdefault(definition, body.edits) != body.edits:
            raise NotUnderstoodError  # two calls need different bodies
        if body.edits and not moves:
            raise NotUnderstoodError  # it reads a global, or needs respelling
        return _joined([*parts, Lifted([], body.arrays)])

    def definition(self, name: str, body: str) -> str:
        lines = [f"import {self.alias}", ""] if self.needs_import else []
        lines += [f"@{self.alias}.fuse()", call(f"def {name}", list(self.arguments), "", ":")]
        first = next((n for n, node in self.leaves.items() if self.run.facts.tensor(node)), "")
        for module in sorted(self._modules):
            lines.append(f"    {module} = {self.alias}.get_array_module({first})")
        return "\n".join([*lines, textwrap.indent(body, "    ")])

    def use(self, name: str, statement: ast.stmt, used: int = 0) -> str:
        """A call of the function, after `used` columns beyond the statement's indent."""
        return call(name, list(self.arguments.values()), self.text.indent(statement), used=used)


def axis_of(facts: Facts, node: ast.AST) -> object:
    """A reduction's axis, where the source spells it out."""
    name, args = facts.called[node]
    given = [*args[1:2], *(k.value for k in getattr(node, "keywords", ()) if k.arg == "axis")]
    if not given:
        return None
    if reads(given[0]) or (name == "linalg.norm" and args[1:]):  # its second argument is `ord`
        raise NotUnderstoodError
    return facts.value[given[0]].value


def function_name(run: Run, statement: ast.stmt, verb: str) -> str:
    """`fused_y`, for a statement that assigns `y`. A kernel's name must be ASCII."""
    target = target_of(statement)
    while isinstance(target, ast.Subscript):
        target = target.value
    word = getattr(target, "id", None) or getattr(target, "attr", None)
    word = word or getattr(run.text.scope(statement), "name", "result")
    word = re.sub(r"[^A-Za-z0-9_]", "", word).strip("_") or "result"
    return unique(f"{verb}_{word}", run.text.taken)
