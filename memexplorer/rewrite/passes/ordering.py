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
from ..graph import Array, Visit
from ..ops.table import row_of
from .change import Change
from .site import Site
from .steps import is_conditional, is_magic, is_pure, is_straight

KIND = "order"


def changes(site: Site) -> Iterator[Change]:
    for visit in site.simple_visits():
        statement, text = visit.statement, visit.text
        if not isinstance(statement, ast.Assign) or is_magic(statement):
            continue
        # Inner expressions come first.
        if tree := next((tree for tree in visit.times if _can_go_first(site, visit, tree)), None):
            is_drawn = any(row_of(node.op).is_random for node in site.nodes_of(visit, tree))
            name = site.namer(visit)("drawn noise" if is_drawn else "operand term")
            first = emit.statement(f"{name} = ", piece(text, tree), site.room(visit))
            code = f"{first}\n{code_of(text, [statement], [text.rename(tree, name)])}\ndel {name}"
            yield Change(KIND, f"Work out `{name}` first.", [visit], code, computes=False)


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
