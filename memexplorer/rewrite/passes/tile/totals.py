"""Writes the lines that combine each tile's reduction into a running total."""

import ast
from typing import Any

from ...code import emit
from ...code.emit import BlockedError, piece
from ...code.liveness import mentions, reads
from ...code.text import assigned_name
from ...graph import Node, Visit
from ...ops.backends import NUMPY
from .. import guards
from ..spelling import length_of
from ..steps import arguments
from . import results
from .draft import Draft

# For each way to combine tiles: what the total starts from, its operator, and its name.
_TOTALS = {
    "sum": ("0", "+", "total"),
    "mean": ("0", "+", "total"),
    "prod": ("1", "*", "product"),
    "any": ("False", "|", "found"),
    "all": ("True", "&", "holds"),
    "max": ("", "", "highest"),
    "min": ("", "", "lowest"),
    "histogram": ("0", "+", "counts"),
    "norm": ("0", "+", "squares"),
    "var": ("0", "+", "variance"),
    "std": ("0", "+", "variance"),
}


def name_of(draft: Draft, visit: Visit, tree: ast.expr, node: Node) -> str:
    """Returns a name for a running total: the statement's own target, if that is safe."""
    statement: Any = visit.statement
    subject, is_picked = assigned_name(statement), node.inputs[0] in draft.tiling.picked
    is_final = node.combine not in ("norm", "std", "histogram", "mean")
    if subject and tree is statement.value and is_final:
        others = (mentions(t.statement) for t in draft.order.visits if t is not visit)
        is_unread = subject not in reads(statement).union(*others)
        if is_unread and draft.site.may_scribble(draft.first, subject):
            return subject
    noun = "total" if is_picked and node.combine != "histogram" else _TOTALS[node.combine][2]
    return draft.name(f"{subject}_{noun} {noun}" if subject else f"{noun} running_{noun}")


def accumulate(draft: Draft, tree: Any, node: Node, name: str, code: str) -> list[str]:
    """Returns the lines that add one tile's result, which is `code`, to the total `name`."""
    x, (zero, sign, _), room = node.inputs[0], _TOTALS[node.combine], draft.width
    if not sign:
        part = draft.name(f"{name}_part")
        draft.scraps.append(part)
        better = f"{draft.xp(x)}.{node.combine}imum({name}, {part})"
        update = f"{name} = {better} if {draft.start} else {part}"
        return [emit.statement(f"{part} = ", code, room), update]
    draft.before.append(f"{name} = {zero}")
    if node.combine in ("norm", "std"):
        draft.wholes[tree] = f"{draft.xp(x)}.sqrt({name})"
    if node.combine in ("var", "std"):
        return _variance(draft, tree, node, name)
    if node.combine == "histogram":
        part, edges = draft.name(f"{name}_part"), draft.name("bin_edges")
        draft.scraps.append(part)
        draft.spent.append(edges)
        draft.wholes[tree], draft.histograms[tree] = f"({name}, {edges})", name
        return [emit.statement(f"{part}, {edges} = ", code, room), f"{name} += {part}"]
    if node.combine == "mean":
        return _mean(draft, tree, node, name)
    if node.combine == "norm":
        code += " ** 2"
    return [emit.statement(f"{name} {sign}= ", code, room)]


def _mean(draft: Draft, tree: ast.Call, node: Node, name: str) -> list[str]:
    """Returns lines that add up and count. Dividing once at the end keeps integers exact."""
    (x,), (out,), (subject, *others) = node.inputs, node.outputs, arguments(node.visit, tree)
    if others[1:] or any(word.arg not in ("axis", "keepdims") for word in tree.keywords):
        raise BlockedError
    if out.ndim and x in draft.tiling.picked:
        raise BlockedError
    options = [draft.text.of(option) for option in (*others, *tree.keywords)]
    if x.dtype.kind in "biu":
        options.append("dtype=float")
    lines, values = _named(draft, subject, "picked" if x in draft.tiling.picked else "values")
    count = draft.name("count")
    draft.before[-1] = f"{name} = {count} = 0"
    draft.spent.append(count)
    draft.wholes[tree] = f"({name} / {count})"
    more = f"{values}.size // {name}.size" if out.ndim else f"{values}.size"
    return [*lines, f"{name} += {values}.sum({', '.join(options)})", f"{count} += {more}"]


def _named(draft: Draft, tree: Any, wishes: str) -> tuple[list[str], str]:
    """Returns the lines that put an expression's tile in a variable, and that variable."""
    lines, name = [], piece(draft.text, tree, draft.edits)
    if not name.isidentifier():
        code, name = name, draft.name(wishes)
        draft.scraps.append(name)
        lines.append(emit.statement(f"{name} = ", code, draft.room - 4))
    if results.may_be_masked(draft.order):
        draft.site.need_builtins(draft.first, "type")
        xp = draft.site.alias(draft.first, NUMPY.name)
        lines.append(draft.site.asserts.write([guards.plain(xp, name)]))
    return lines, name


def _variance(draft: Draft, tree: ast.Call, node: Node, name: str) -> list[str]:
    """Returns lines that merge each tile's mean and variance, in a way that cancels nothing."""
    subject, *others = arguments(node.visit, tree)
    if any(keyword.arg == "a" for keyword in tree.keywords):
        raise BlockedError
    options = ", ".join(draft.text.of(option) for option in (*others, *tree.keywords))
    mean, share, step, seen = map(draft.name, ("centre", "share", "shift step", "count seen"))
    draft.before[-1] = f"{name} = {mean} = {seen} = 0"
    draft.scraps += [mean, share, step, seen]
    lines, part = _named(draft, subject, "values")
    count = length_of(part, draft.tiling.axis[node.inputs[0]])
    spread = f"{part}.var({options}) + (1 - {share}) * abs({step}) ** 2"
    return [
        *lines,
        f"{seen} += {count}",
        f"{share} = {count} / {f'max({seen}, 1)' if draft.takes_empty else seen}",
        f"{step} = {part}.mean({options}) - {mean}",
        f"{mean} += {share} * {step}",
        f"{name} += {share} * ({spread} - {name})",
    ]


def is_repeated(visit: Visit, outer: ast.expr, inner: ast.expr) -> bool:
    """Whether a call reduces once more what is one number already, as in `sum(sum(x))`."""
    again, first = visit.nodes.get(outer), visit.nodes.get(inner)
    if not (again and first and again.is_direct and again.op == first.op):
        return False
    is_alike = [(x.ndim, x.dtype) for x in again.inputs] == [(0, again.outputs[0].dtype)]
    return is_alike and first.combine in ("sum", "max", "min")
