"""What the code itself proves about its variables, so that no guard has to test it."""

import ast
import builtins
import functools
from typing import Any

from ...core.operands import Library
from ..code.liveness import local_names, parameters
from ..code.names import Meanings
from ..code.text import FUNCTIONS, assigned_name, is_parted, walk
from ..graph import Array, Visit
from .ownership import gives_new
from .site import Site
from .steps import elements, is_straight, value_of, visits_above

_GIVING_NUMBERS = ("int", "float", "len")


def is_number(site: Site, visit: Visit, name: str) -> bool:
    """Whether a variable is one of Python's numbers on every run, and so no array or NumPy scalar.

    Another cell may assign a global anew. So it counts only if it is assigned above in the same
    cell.
    """
    scopes = _functions_around(visit)
    is_local = any(name in local_names(scope) for scope in scopes)
    if not (is_local or _assignment_above(site, visit, name)):
        return False
    return _Numbers(site, visit).holds(name, scopes)


def _functions_around(visit: Visit) -> list[ast.AST]:
    owners = (owner for _, owner, _ in visit.text.around(visit.statement))
    return [owner for owner in owners if isinstance(owner, FUNCTIONS)]


def _assignment_above(site: Site, visit: Visit, name: str) -> Visit | None:
    """Returns an assignment that always runs before a top-level statement, in the same cell."""
    if not site.is_top_level(visit):
        return None
    above = (each for outer in visit.outwards() for each in visits_above(outer))
    own = (each for each in above if assigned_name(each.statement) == name)
    return next((t for t in own if not is_parted(t.text, t.statement, visit.statement)), None)


@functools.lru_cache(256)
def _assigned(tree: ast.AST) -> dict[ast.AST, ast.expr]:
    """Returns the expression that each plain assignment or loop gives to its variable."""
    found: dict[ast.AST, ast.expr] = {}
    for node in walk(tree):
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                if not any(isinstance(part, ast.Starred) for part in (*targets, *values)):
                    found.update(zip(targets, values, strict=False))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                found[target] = value
            case ast.AugAssign(target, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), value):
                found[target] = value
    return found


def _is_shared(scope: ast.AST, name: str) -> bool:
    """Whether a function's variable gets values other than by that function's own statements."""
    inner = (node for node in walk(scope) if isinstance(node, ast.Nonlocal))
    is_given = isinstance(scope, FUNCTIONS) and name in parameters(scope)
    return is_given or any(name in node.names for node in inner)


class _Numbers:
    """Follows variables back through all their assignments, as far as literals and lengths."""

    def __init__(self, site: Site, visit: Visit) -> None:
        self._site, self._visit, self._seen = site, visit, set[tuple[str, int]]()
        source = visit.text.source
        others = site.notebook.other_trees(source) if source.cell is not None else []
        self._modules = [visit.text.tree, *others]

    def holds(self, name: str, scopes: list[ast.AST]) -> bool:
        """Whether a name is a number, as it is seen inside these functions, innermost first."""
        while scopes and name not in local_names(scopes[0]):
            scopes = scopes[1:]
        if (key := (name, len(scopes))) in self._seen:
            return True
        self._seen.add(key)
        trees = scopes[:1] or self._modules
        values = [_assigned(t).get(node) for t in trees for node in Meanings([t]).assignments(name)]
        if not values or _is_shared(trees[0], name):
            return False
        return all(self._gives(value, scopes) for value in values)

    def _gives(self, tree: ast.expr | None, scopes: list[ast.AST]) -> bool:
        site, visit = self._site, self._visit
        match tree:
            case ast.Constant(value):
                return type(value) in (int, float)
            case ast.Name(name):
                is_inner = bool(scopes) or tree in walk(visit.text.tree)
                if is_inner and not any(name in local_names(scope) for scope in scopes):
                    return bool(_assignment_above(site, visit, name)) and self.holds(name, [])
                return self.holds(name, scopes)
            case ast.BinOp(part, ast.Pow(), ast.Constant(int())) | ast.UnaryOp(ast.USub(), part):
                return self._gives(part, scopes)
            case ast.BinOp(a, op, b) if not isinstance(op, ast.Pow):
                return self._gives(a, scopes) and self._gives(b, scopes)
            case ast.IfExp(_, a, b):
                return self._gives(a, scopes) and self._gives(b, scopes)
            case ast.Call(ast.Name(name)):
                return name in _GIVING_NUMBERS and not site.hides(visit, name)
            case ast.Attribute(ast.Name(name), "pi"):
                return type(site.look_up(visit)(name)) is Library
        return False


def sources(site: Site, visit: Visit, inputs: dict[str, Any]) -> dict[str, Any]:
    """Returns the inputs, with each array that this code made replaced by what it was made from.

    Those decide its type and its dtype, and a guard on them can stand higher up.
    """
    found: dict[str, Any] = {}
    arrays = _Arrays(site, visit)
    for path, x in inputs.items():
        found |= arrays.origins(path, x)
    return found if _count(found) <= max(_count(inputs), 2) else inputs


def _is_array(x: Any) -> bool:
    return type(x) is Array and x.ndim > 0


def _count(inputs: dict[str, Any]) -> int:
    return sum(map(_is_array, inputs.values()))


class _Arrays:
    """Follows a statement's arrays back through all their assignments in its function or cell."""

    def __init__(self, site: Site, visit: Visit) -> None:
        self._site, self._visit = site, visit
        self._scope = visit.text.scope(visit.statement)
        self._binders = Meanings([self._scope]).assignments
        self._runs: dict[ast.AST, list[Visit]] = {}  # by the target of each assignment
        for run in site.graph.visits:
            if run.frame is visit.frame and assigned_name(run.statement):
                self._runs.setdefault(run.statement.targets[0], []).append(run)  # type: ignore[attr-defined]

    def origins(self, path: str, x: Any, ends: frozenset[str] = frozenset()) -> dict[str, Any]:
        """Returns the variables that decide an array's kind. Those in `ends` are not followed."""
        if path in ends or not (makers := self._makers(path, x)):
            return {path: x}
        found, seen = {}, {path}
        for maker, operands in makers:  # it grows as further variables are followed
            for name, value in operands.items():
                further = [] if name in ends else self._makers(name, value)
                if further and self._are_earlier(further, maker):
                    makers += further if name not in seen else []
                    seen.add(name)
                elif self._still_holds(name, value, maker):
                    found[name] = value
                else:
                    return self.origins(path, x, ends | {assigned_name(maker.statement) or ""})
        return found

    def _are_earlier(self, makers: list[tuple[Visit, Any]], reader: Visit) -> bool:
        """At the top level, a variable that is read before it is assigned has an older value."""
        return not self._site.is_top_level(reader) or makers[0][0].number < reader.number

    def _makers(self, name: str, x: Any) -> list[tuple[Visit, dict[str, Any]]]:
        """Returns every run of a variable's assignments with its operands, or none if in doubt."""
        site, visit = self._site, self._visit
        if not _is_array(x) or _is_shared(self._scope, name):
            return []
        updates = {node.target for node in walk(self._scope) if isinstance(node, ast.AugAssign)}
        binders = [node for node in self._binders(name) if node not in updates]
        if site.is_top_level(visit):
            is_own = not binders[1:] and _assignment_above(site, visit, name) is not None
        else:
            is_own = name in local_names(self._scope)
        if not is_own or not all(binder in self._runs for binder in binders):
            return []
        found = []
        for run in (run for binder in binders for run in self._runs[binder]):
            made, operands = run.after.get(name), self._operands(run)
            is_alike = _is_array(made) and (made.library, made.dtype) == (x.library, x.dtype)  # type: ignore[union-attr]
            if operands is None or not is_alike:
                return []
            found.append((run, operands))
        return found

    def _operands(self, run: Visit) -> dict[str, Any] | None:
        """Returns the variables that decide the kind of an assignment's value, if only they do."""
        site, value, nodes = self._site, value_of(run.statement), self._site.nodes([run])
        steps = (node for node in nodes if node.op != "kernel" and not node.is_fused)
        if not all(node.visit is run and node.op not in ("opaque", "loop") for node in steps):
            return None
        if not (is_straight(nodes) and (gives_new(site, run) or _is_a_view(value))):
            return None
        found = {}
        has_integers = any(x.dtype.kind in "iu" for node in nodes for x in node.inputs)
        for name in _names_of_data(value):
            x = run.values.get(name)
            if type(x) is Library or getattr(x, "is_fused", False):
                continue
            if name.id in vars(builtins) and not site.hides(run, name.id):
                continue
            if _is_array(x):
                found[name.id] = x
            elif has_integers or not is_number(site, run, name.id):
                return None  # a number may decide the dtype, or give way to a masked array
        return found

    def _still_holds(self, name: str, value: Any, maker: Visit) -> bool:
        """Whether a variable is, at the statement, what it was when an array was made from it."""
        visit, lines = self._visit, range(maker.line, self._visit.line)
        if any(node.lineno in lines for node in self._binders(name)):
            return False
        now = self._site.look_up(visit)(name)
        return type(now) is Array and (now.buffer, now.dtype) == (value.buffer, value.dtype)


def _is_a_view(tree: ast.expr) -> bool:
    """Whether an expression is a variable, or a slice of one, and so of its type and dtype."""
    match tree:
        case ast.Subscript(inner, index):
            return any(isinstance(i, ast.Slice) for i in elements(index)) and _is_a_view(inner)
        case ast.Attribute(inner, "T"):
            return _is_a_view(inner)
    return isinstance(tree, ast.Name)


def _names_of_data(tree: ast.AST) -> list[ast.Name]:
    """Returns the variables in an expression, but for those that only give a slice its ends."""
    if isinstance(tree, ast.Name):
        return [tree]
    parts = () if isinstance(tree, ast.Slice) else ast.iter_child_nodes(tree)
    return [name for part in parts for name in _names_of_data(part)]
