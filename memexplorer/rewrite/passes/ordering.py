"""Works out a statement's hungriest operand first, while the others take no memory yet.

Before:
    y = np.sin(x) + rng.random(x.shape).astype("float32")

After:
    drawn = rng.random(x.shape).astype("float32")
    y = np.sin(x) + drawn
    del drawn
"""

import ast
from collections.abc import Iterator

from ..code import emit
from ..code.emit import code_of, piece
from ..code.text import last_name, walk
from ..graph import Array, Visit
from ..ops.table import row_of
from .change import Change
from .ownership import gives_new, is_spent
from .site import Site
from .spelling import deleting
from .steps import is_conditional, is_magic, is_pure, is_straight, names_in, operands, value_of

KIND = "order"


def changes(site: Site) -> Iterator[Change]:
    for visit in site.simple_visits():
        # Inner expressions come first.
        if _may_be_split(visit) and (
            tree := next((tree for tree in visit.times if _can_go_first(site, visit, tree)), None)
        ):
            is_drawn = any(row_of(node.op).is_random for node in site.nodes_of(visit, tree))
            yield _first(site, visit, tree, "drawn noise" if is_drawn else "operand term")


def _may_be_split(visit: Visit) -> bool:
    return isinstance(visit.statement, ast.Assign | ast.Return) and not is_magic(visit.statement)


def _first(site: Site, visit: Visit, tree: ast.expr, names: str) -> Change:
    """Returns the change that gives an operand a line of its own, and one of some names."""
    statement, text, name = visit.statement, visit.text, site.namer(visit)(names)
    lines = [emit.statement(f"{name} = ", piece(text, tree), site.room(visit))]
    lines.append(code_of(text, [statement], [text.rename(tree, name)]))
    lines += [] if isinstance(statement, ast.Return) else [deleting(name)]
    return Change(KIND, f"Work out `{name}` first.", [visit], "\n".join(lines), computes=False)


def ahead_of_overwriting(site: Site, visit: Visit, step: ast.expr) -> Change | None:
    """Works out the `inv(p)` of `(p * d) @ inv(p)` first, so that the step can overwrite `p`."""
    statement, made = visit.statement, visit.values[step]
    if not (_may_be_split(visit) and site.is_pure([visit]) and is_straight(site.nodes([visit]))):
        return None
    for part in (part for part in operands(visit, step) if isinstance(part, ast.Name)):
        name, x = part.id, visit.values[part]
        uses = {use for use in names_in(value_of(statement), name) if use not in walk(step)}
        if not (uses and getattr(x, "shape", None) == made.shape and is_spent(site, visit, name)):
            continue
        calls = (t for t in visit.nodes if isinstance(t, ast.Call) and uses <= set(walk(t)))
        call = next((t for t in calls if step not in walk(t) and gives_new(site, visit, t)), None)
        if call and not is_conditional(statement, call):
            change = _first(site, visit, call, f"{name}_{last_name(call.func)}")
            change.kind, change.prepares = "reuse", True
            return change
    return None


def _can_go_first(site: Site, visit: Visit, tree: ast.expr) -> bool:
    """Whether an operand has the high point, and can be computed before large ones that wait."""
    x, (start, end) = visit.values[tree], visit.times[tree]
    is_operand = type(x) is Array and x.buffer.born >= start and start <= site.node.time < end
    if not is_operand or is_conditional(visit.statement, tree):
        return False
    waiting = sum(b.size for b in site.profile.live_at(site.node) if visit.start <= b.born < start)
    earlier, own = site.graph.nodes[visit.start : start], site.nodes_of(visit, tree)
    if waiting <= site.aim.tile_bytes or not is_straight([*earlier, *own]):
        return False
    is_earlier_pure = all(is_pure(node, visit.start) for node in earlier)
    return is_earlier_pure and all(is_pure(node, start, may_draw=True) for node in own)
