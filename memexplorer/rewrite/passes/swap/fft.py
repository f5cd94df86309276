"""The rule of swap that lets an FFT on a GPU write over an operand which nothing reads again."""

import ast
from typing import Any

from ....core.operands import Library
from ...code.conditions import Condition
from ...code.emit import BlockedError, code_of, operand, piece
from ...code.liveness import local_names
from ...code.text import assigned_name, root_name
from ...graph import Node, Visit
from ...ops.backends import CUPY
from .. import guards
from ..change import Change
from ..ownership import gives_new, is_spent
from ..site import Site
from ..spelling import deleting
from ..steps import is_conditional, is_displayed, names_in

_TRANSFORMS = {f"fft.{way}fft{rank}" for way in ("", "i") for rank in ("", "2", "n")}
_HOME = "cupyx.scipy.fft"


def in_place(site: Site, visit: Visit, call: Any, node: Node) -> Change | None:
    """Respells `cp.fft.fft(x)` as `cupyx.scipy.fft.fft(x, overwrite_x=True)`."""
    if node.op not in _TRANSFORMS or node.writes or not call.args or call.args[4:]:
        return None
    text, statement, given = visit.text, visit.statement, call.args[0]
    (x,), (out,) = node.inputs, node.outputs
    is_spelt = not any(isinstance(n, ast.Starred) for n in call.args)
    is_spelt &= all(keyword.arg in ("axis", "axes", "norm") for keyword in call.keywords)
    if (
        x.library != CUPY.name
        or x.shape != out.shape
        or set(node.axes[0]) != {None}
        or not is_spelt
    ):
        return None
    first, terms, spent = piece(text, given), list[Condition](), ""
    is_new = gives_new(site, visit, given)
    if not is_new and x.dtype.kind != "c":  # CuPy would make this copy, and its result besides
        guards.need_named_leaves(visit, [given])
        terms = guards.dtypes_of(site, visit, given)
        terms += guards.options(site, visit, guards.inputs_of([visit], [given]))
        first = f'{operand(first)}.astype("{out.dtype}")'
    elif not (is_new or (spent := _spent(site, visit, given))):
        return None
    callee, imports = _callee(site, visit, call, node)
    rest = [piece(text, part) for part in call.args[1:]]
    rest += [f"{keyword.arg}={piece(text, keyword.value)}" for keyword in call.keywords]
    new = f"{callee}({', '.join([first, *rest, 'overwrite_x=True'])})"
    code = code_of(text, [statement], [text.replace(call, new)])
    change = Change("swap", "Transform in place.", [visit], code, terms, imports, may_round=[node])
    change.overwrites = spent
    if spent and site.is_top_level(visit) and spent != assigned_name(statement):
        if is_displayed(text, statement):
            raise BlockedError
        change.code, change.removes = f"{code}\n{deleting(spent)}", {spent}
    return change


def _spent(site: Site, visit: Visit, given: ast.expr) -> str:
    """Returns the variable that an operand is, if this is the last read of its array."""
    statement = visit.statement
    if not isinstance(given, ast.Name) or visit.is_guarded or is_conditional(statement, given):
        return ""
    is_alone = {given, *getattr(statement, "targets", ())}.issuperset(names_in(statement, given.id))
    return given.id if is_alone and is_spent(site, visit, given.id) else ""


def _callee(site: Site, visit: Visit, call: ast.Call, node: Node) -> tuple[str, str]:
    """Returns the code for the transform that can overwrite, and any import that it needs."""
    root, names = root_name(call.func), site.names(visit)
    if (
        root not in visit.frame.globals
        or root in local_names(visit.frame.tree)
        or not names.has_one_meaning(root)
    ):
        raise BlockedError(f"`{root}` may not always be CuPy")
    if visit.values[call.func].path.startswith(f"{_HOME}."):
        return piece(visit.text, call.func), ""
    is_free = all(isinstance(binder, ast.Import) for binder in names.assignments("cupyx"))
    if not is_free or site.look_up(visit)("cupyx") not in (None, Library("cupyx")):
        raise BlockedError("the name `cupyx` is taken")
    line, outermost = f"import {_HOME}", list(visit.text.around(visit.statement))[-1][0]
    above = visit.text.tree.body[: visit.text.position[outermost]]
    return f"cupyx.scipy.{node.op}", "" if line in map(ast.unparse, above) else line
