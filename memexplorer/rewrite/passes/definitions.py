"""Finds the statement that last may have changed a variable, and the value that it gave."""

import ast
import itertools
from typing import Any, NamedTuple

from ...core.operands import Object
from ..code.emit import piece
from ..code.liveness import local_names, stores_in, writes
from ..code.text import assigned_name, is_parted, root_name, walk
from ..graph import Array, Visit
from ..ops.table import ROWS
from . import lifting, origins
from .site import Site
from .steps import is_magic, op_of, value_of, visits_above


class Variable(NamedTuple):
    """A variable or an attribute. Two that are equal have the same value."""

    code: str
    since: Visit | None  # the latest statement that may have changed it; None for an input


class Read(NamedTuple):
    """An expression, and the run of the statement that evaluates it."""

    visit: Visit
    tree: Any

    @property
    def value(self) -> Any:
        return self.visit.values.get(self.tree)

    @property
    def op(self) -> str:
        """The library call that it is, or "" for anything else."""
        return op if (op := op_of(self.visit, self.tree)) in ROWS else ""

    def of(self, tree: ast.AST | None) -> "Read":
        return Read(self.visit, tree)


def is_array(x: Any) -> bool:
    return type(x) is Array and x.ndim > 0


def variable_of(site: Site, read: Read, *, may_update: bool = True) -> Variable | None:
    """Returns the variable that an expression is, or None if it is anything else."""
    tree = read.tree
    while isinstance(tree, ast.Attribute) and type(read.of(tree.value).value) is Object:
        tree = tree.value
    if not isinstance(tree, ast.Name):
        return None
    latest = since(site, read.visit, read, may_update=may_update)
    return Variable(piece(read.visit.text, read.tree), latest)


def since(site: Site, visit: Visit, read: Read, *, may_update: bool) -> Visit | None:
    """Returns the latest statement, up to the start of `visit`, that may change a variable.

    With `may_update`, an array stays the same through `+=`.
    """
    name, frame = root_name(read.tree), visit.frame
    is_attribute = isinstance(read.tree, ast.Attribute)
    may_update = may_update and is_array(read.value) and not is_attribute
    binders = site.names(visit).assignments(name)
    is_foreign = name not in local_names(frame.tree)
    if origins.is_nonlocal(visit, name) or (
        is_foreign and not all(isinstance(node, ast.Name) for node in binders)
    ):
        return visit

    def changes(other: Visit) -> bool:
        statement = other.statement
        if is_attribute and not lifting.keeps_attributes(site, other, read.tree):
            return True
        is_updated = may_update and name in _only_updated(statement)
        is_bound = name in writes(statement) and not is_updated
        return is_bound or is_magic(statement) or lifting.may_reshape(site, statement)

    if _assigns_inside(visit.statement):
        return visit
    for outer in (each for each in visit.outwards() if each.frame is frame):
        is_branch = isinstance(outer.statement, ast.If) and not is_attribute
        if outer is not visit and changes(outer) and (not is_branch or _has_effects(outer)):
            return outer
        for later, earlier in itertools.pairwise([outer, *reversed(visits_above(outer))]):
            if is_parted(visit.text, earlier.statement, later.statement):
                return None  # a cell may run alone
            if changes(earlier):
                return earlier
    return None


def _only_updated(statement: ast.stmt) -> set[str]:
    """Returns the variables that a statement assigns with `+=` and the like, and no other way."""
    targets = (node.target for node in walk(statement) if isinstance(node, ast.AugAssign))
    return {getattr(target, "id", "") for target in targets} - stores_in(statement)


def _assigns_inside(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.NamedExpr) for node in walk(statement))


def _has_effects(branch: Visit) -> bool:
    """Whether the test of an `if` may change a variable."""
    test = walk(branch.statement.test)  # type: ignore[attr-defined]
    return any(isinstance(node, ast.NamedExpr | ast.Call) for node in test)


def made_by(read: Read, variable: Variable) -> Read | None:
    """Returns the expression that gave a variable its value, if only one can have."""
    maker = variable.since
    if maker is None or maker is read.visit or assigned_name(maker.statement) != variable.code:
        return None
    if _assigns_inside(maker.statement):
        return None
    made = Read(maker, value_of(maker.statement))
    return made if made.value is read.value or are_alike(made.value, read.value) else None


def are_alike(x: Any, y: Any) -> bool:
    if type(x) is not Array or type(y) is not Array:
        return False
    return (x.library, x.dtype, x.ndim) == (y.library, y.dtype, y.ndim)
