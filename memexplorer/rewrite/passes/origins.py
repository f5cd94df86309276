"""Which variables are Python's own numbers on every run, so that no guard has to test them."""

import ast
import functools

from ...core.operands import Library
from ..code.liveness import local_names, parameters
from ..code.names import Meanings
from ..code.text import FUNCTIONS, assigned_name, is_parted, walk
from ..graph import Visit
from .site import Site
from .steps import visits_above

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


def gives_number(site: Site, visit: Visit, tree: ast.expr) -> bool:
    """Whether an expression of a statement is one of Python's numbers on every run."""
    if isinstance(tree, ast.Name):
        return is_number(site, visit, tree.id)
    return _Numbers(site, visit).gives(tree, _functions_around(visit))


def is_nonlocal(visit: Visit, name: str) -> bool:
    """Whether a function around a statement shares a variable with one that may assign it."""
    nodes = (node for scope in _functions_around(visit)[-1:] for node in walk(scope))
    return any(isinstance(node, ast.Nonlocal) and name in node.names for node in nodes)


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
            case ast.Assign([ast.Tuple(targets)], ast.Attribute(attr="shape") as shape):
                found.update(dict.fromkeys(targets, ast.Subscript(shape, ast.Constant(0))))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                found[target] = value
            case ast.AugAssign(target, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), value):
                found[target] = value
    return found


def is_shared(scope: ast.AST, name: str) -> bool:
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
        if not values or is_shared(trees[0], name):
            return False
        return all(self.gives(value, scopes) for value in values)

    def gives(self, tree: ast.expr | None, scopes: list[ast.AST]) -> bool:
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
                return self.gives(part, scopes)
            case ast.BinOp(a, op, b) if not isinstance(op, ast.Pow):
                return self.gives(a, scopes) and self.gives(b, scopes)
            case ast.IfExp(_, a, b):
                return self.gives(a, scopes) and self.gives(b, scopes)
        return self._is_given(tree)

    def _is_given(self, tree: ast.expr | None) -> bool:
        """Whether Python or a library always gives a number there."""
        site, visit = self._site, self._visit
        match tree:
            case ast.Call(ast.Name(name)):
                return name in _GIVING_NUMBERS and not site.hides(visit, name)
            case ast.Subscript(ast.Attribute(attr="shape"), ast.Constant() | ast.UnaryOp()):
                return True
            case ast.Attribute(ast.Name(name), "pi"):
                return type(site.look_up(visit)(name)) is Library
            case ast.Call(ast.Attribute(ast.Name(name), "sqrt" | "exp" | "log")):
                return bool(site.look_up(visit)(name) == Library("math"))
        return False
