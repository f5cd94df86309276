"""The rules of algebra that put a broadcast view in place of repeated copies of an array."""

import ast
from collections.abc import Iterable
from typing import Any

from ...code.emit import BlockedError, operand, piece
from ...code.liveness import mentions, writes
from ...code.text import is_simple, walk
from ...graph import NEVER, Node, Visit
from ...interpret.escape import has_escaped
from ...interpret.machine import buffers_in
from ...interpret.mutation import OTHER_STATE
from ...ops.table import ELEMENTWISE, ROWS
from .. import guards
from ..change import Change
from ..site import Site
from ..spelling import Spelling, deleting_below, tuple_of
from ..steps import arguments, is_straight, value_of, visits_below, with_inner

_COMPUTING = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call)
_MESSAGE = "Make the grid out of views."


def spread(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells `tile` or `repeat` of axes of length 1, if only an elementwise step reads it."""
    (x,), (out,), text = node.inputs, node.outputs, visit.text
    users = [user for user in site.nodes([visit]) if out in user.inputs]
    if (
        len(users) != 1
        or users[0].visit is not visit
        or users[0].op not in {*ELEMENTWISE, "copyto"}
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
    repeats = tuple_of(counts)
    view = f"{xp}.broadcast_to({code}, {xp}.broadcast_shapes({operand(code)}.shape, {repeats}))"
    return Spelling(view, f"Broadcast `{code}` in place of copying it.", terms)


def meshgrid(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells `meshgrid` so that it gives views of its vectors."""
    if any(keyword.arg in ("copy", None) for keyword in tree.keywords):
        return None
    _readers(site, visit, node)
    code = piece(visit.text, tree).removesuffix(")").rstrip(", ")
    return Spelling(f"{code}, copy=False)", _MESSAGE, [])


def mgrid(site: Site, visit: Visit, tree: Any, node: Node) -> Spelling | None:
    """Respells `mgrid` as broadcast views of `ogrid`."""
    _readers(site, visit, node)
    xp = site.alias(visit, node.outputs[0].library)
    code = piece(visit.text, tree, [visit.text.replace(tree.value, f"{xp}.ogrid")])
    return Spelling(f"{xp}.broadcast_arrays(*{code})", _MESSAGE, [])


def _readers(site: Site, visit: Visit, node: Node) -> list[Visit]:
    """Returns the later statements that mention a grid, and raises unless they only compute."""
    match visit.statement:
        case ast.Assign([ast.Tuple(targets)], node.tree) if all(hasattr(t, "id") for t in targets):
            names = set().union(*map(mentions, targets))
        case _:
            raise BlockedError
    later = visits_below(visit)
    users = [t for t in later if mentions(t.statement) & names]
    for name in sorted(names):
        if not users or site.liveness(visit).is_needed(
            name, [t.statement for t in (visit, *users)]
        ):
            raise BlockedError(f"`{name}` is needed afterwards")
    between = [t for t in later[: later.index(users[-1]) + 1] if not _is_seen_whole(site, t, node)]
    are_unshared = all(site.is_unshared(t, name) for name in names for t in between if t in users)
    changed = site.mutated(between)
    if not are_unshared or changed is None or changed & mentions(visit.statement):
        raise BlockedError
    near = (t for t in later if t.end <= users[-1].end and not _is_apart(site, t, names))
    steps = (step for t in near for step in site.nodes([t]))
    if not all(_suits_views(step, node) for step in steps) or _is_kept(visit, node, names, users):
        raise BlockedError
    return users


def _is_apart(site: Site, visit: Visit, names: set[str]) -> bool:
    """Whether a statement, on any path, neither reads the grid nor writes into any array."""
    changed = site.mutated([visit])
    if changed is None or changed - OTHER_STATE or mentions(visit.statement) & names:
        return False
    return not any(node.writes for node in site.nodes([visit])) and not _are_captured(
        site, visit, names
    )


def _are_captured(site: Site, visit: Visit, names: Iterable[str]) -> bool:
    return any(site.liveness(visit).is_captured(name, visit.statement) for name in names)


def _is_seen_whole(site: Site, visit: Visit, grid: Node) -> bool:
    """Whether the graph has all that a notebook's statement does, and it keeps no grid.

    Then it may pass the grid to the user's functions, for which the text alone proves nothing.
    """
    if not (site.notebook.starts_afresh and site.is_top_level(visit)) or visit.parent:
        return False
    if _are_captured(site, visit, writes(grid.visit.statement)):
        return False
    nodes, buffers = site.nodes([visit]), [x.buffer for x in grid.outputs]
    if not is_straight(nodes) or any(n.op in ("opaque", "loop") or n.weight > 1 for n in nodes):
        return False
    holds = (hold for b in buffers for hold in b.holds if hold.frame is not visit.frame)
    ends = (hold.end for hold in holds if visit.start <= hold.start <= visit.end)
    return NEVER not in (*ends, *(buffer.held for buffer in buffers))


def _suits_views(step: Node, grid: Node) -> bool:
    """Whether a later step does the same if the grid's arrays are views of its vectors."""
    buffers, sources = {x.buffer for x in grid.outputs}, {x.buffer for x in grid.inputs}
    is_a_fork = step.op == "branch" and not step.inputs  # or it only reads a number out
    if is_a_fork or (step.writes and step.writes.buffer in buffers | sources):
        return False
    is_plain = not ROWS[step.op].may_alias if step.op in ROWS else step.op in ("load", "view")
    is_plain &= not step.combine  # on a view it would add in another order
    is_plain &= not any(x.buffer.may_be & buffers for x in step.outputs)
    return is_plain or all(x.buffer not in buffers for x in step.inputs)


def _is_kept(visit: Visit, grid: Node, names: set[str], users: list[Visit]) -> bool:
    """Whether anything but the grid's own variables may get hold of its arrays."""
    buffers = {x.buffer for x in grid.outputs}
    holders = {hold.name for b in buffers for hold in b.holds if hold.frame is visit.frame}
    if holders - names or any(has_escaped(buffer, users[-1].end) for buffer in buffers):
        return True
    left = [t.values.get(value_of(t.statement)) for user in users for t in with_inner(user)]
    if not buffers.isdisjoint(buffers_in(left)):
        return True
    scope = visit.text.scope
    returns = (n for t in users for n in walk(t.statement) if isinstance(n, ast.Return))
    own = (n.value for n in returns if scope(n) is scope(visit.statement))
    return any(value and not isinstance(value, _COMPUTING) for value in own)


def delete_the_views(site: Site, visit: Visit, change: Change) -> None:
    """Deletes a grid after its last use, so that no later cell writes into the views."""
    statement: Any = visit.statement
    last, text = _readers(site, visit, visit.nodes[statement.value])[-1].statement, visit.text
    if is_simple(last) and not text.owns_its_lines(last):
        raise BlockedError
    change.removes = set(mentions(statement.targets[0]))
    change.extra = [deleting_below(text, last, change.removes)]
