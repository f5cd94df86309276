"""The rules of algebra that put a broadcast view in place of repeated copies of an array."""

import ast
from typing import Any

from ...code.emit import BlockedError, operand, piece
from ...code.liveness import mentions
from ...code.text import Lines, is_simple, walk
from ...graph import Node, Visit
from ...interpret.escape import has_escaped
from ...interpret.machine import buffers_in
from ...ops.table import ELEMENTWISE, ROWS
from .. import guards
from ..change import Change
from ..site import Site
from ..spelling import Spelling
from ..steps import arguments, is_displayed, value_of, visits_below, with_inner

_COMPUTING = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call)
_MESSAGE = "Make the grid out of views."


def spread(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """`tile` or `repeat` of an axis of length 1, if an elementwise step is all that reads it."""
    (x,), (out,), text = node.inputs, node.outputs, visit.text
    users = [user for user in site.nodes([visit]) if out in user.inputs]
    if (
        len(users) != 1
        or users[0].op not in (*ELEMENTWISE, "copyto")
        or users[0].visit is not visit
    ):
        return None
    lengths = (1,) * (out.ndim - x.ndim) + x.shape
    if any(m not in (1, n) for m, n in zip(lengths, out.shape, strict=True)):
        return None
    if users[0].writes is out or ROWS[users[0].op].may_alias:
        return None
    source, *given = arguments(visit, tree) + [keyword.value for keyword in tree.keywords]
    counts = [piece(text, part) for part in getattr(given[0], "elts", ())]
    if node.op == "repeat" and len(given) == 2 and not mentions(given[1]):
        counts = ["1"] * out.ndim
        counts[ast.literal_eval(given[1])] = piece(text, given[0])
    if len(counts) != out.ndim:
        return None
    xp, code = site.alias(visit, x.library), piece(text, source)
    terms = guards.in_c_order(guards.inputs_of([visit], [users[0].tree]))
    repeats = f"({', '.join(counts)}{',' * (out.ndim == 1)})"
    view = f"{xp}.broadcast_to({code}, {xp}.broadcast_shapes({operand(code)}.shape, {repeats}))"
    return Spelling(view, f"Broadcast `{code}` in place of copying it.", terms)


def meshgrid(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    if any(keyword.arg in ("copy", None) for keyword in tree.keywords):
        return None
    _readers(site, visit, node)
    code = piece(visit.text, tree).removesuffix(")").rstrip(", ")
    return Spelling(f"{code}, copy=False)", _MESSAGE, [])


def mgrid(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    _readers(site, visit, node)
    xp = site.alias(visit, node.outputs[0].library)
    code = piece(visit.text, tree, [visit.text.replace(tree.value, f"{xp}.ogrid")])
    return Spelling(f"{xp}.broadcast_arrays(*{code})", _MESSAGE, [])


def _readers(site: Site, visit: Visit, node: Node) -> list[Visit]:
    """The later statements that mention a grid's variables. It raises unless they only compute."""
    match visit.statement:
        case ast.Assign([ast.Tuple(targets)], node.tree) if all(hasattr(t, "id") for t in targets):
            names = set().union(*map(mentions, targets))
        case _:
            raise BlockedError
    users = [t for t in visits_below(visit) if mentions(t.statement) & names]
    statements = [each.statement for each in (visit, *users)]
    for name in sorted(names):
        if not users or site.liveness(visit).is_needed(name, statements):
            raise BlockedError(f"`{name}` is needed afterwards")
    between = visit.block[visit.block.index(visit) + 1 : visit.block.index(users[-1]) + 1]
    are_unshared = all(site.is_unshared(user, name) for name in names for user in users)
    changed = site.mutated(between)
    if not are_unshared or changed is None or changed & mentions(visit.statement):
        raise BlockedError
    buffers, sources = {x.buffer for x in node.outputs}, {x.buffer for x in node.inputs}
    for step in site.graph.nodes[visit.end : users[-1].end]:
        is_plain = not ROWS[step.op].may_alias if step.op in ROWS else step.op in ("load", "view")
        is_plain &= not step.combine  # on a view it would add in another order
        is_plain &= not any(x.buffer.may_be & buffers for x in step.outputs)
        if step.op == "branch" or (step.writes and step.writes.buffer in buffers | sources):
            raise BlockedError
        if not is_plain and any(x.buffer in buffers for x in step.inputs):
            raise BlockedError
    holders = {hold.name for b in buffers for hold in b.holds if hold.frame is visit.frame}
    if holders - names or any(has_escaped(buffer, users[-1].end) for buffer in buffers):
        raise BlockedError
    left = (t.values.get(value_of(t.statement)) for u in users for t in with_inner(u))
    if not buffers.isdisjoint(buffers_in(list(left))):
        raise BlockedError
    returns = (n.value for s in statements for n in walk(s) if isinstance(n, ast.Return))
    if any(value and not isinstance(value, _COMPUTING) for value in returns):
        raise BlockedError
    return users


def delete_the_views(site: Site, visit: Visit, change: Change) -> None:
    """Nobody may write into a broadcast view later, taking it for the array that it replaces."""
    statement: Any = visit.statement
    last, text = _readers(site, visit, visit.nodes[statement.value])[-1].statement, visit.text
    is_shown = is_displayed(text, last)
    if is_shown or (is_simple(last) and not text.owns_its_lines(last)):
        raise BlockedError
    change.removes, line = set(mentions(statement.targets[0])), (last.end_lineno or 0) + 1
    change.extra = [
        Lines(line, line, f"{text.indent(last)}del {', '.join(sorted(change.removes))}")
    ]
