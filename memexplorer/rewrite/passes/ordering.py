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
from ..graph import Array
from ..ops.table import row_of
from .change import Change
from .site import Site
from .steps import is_conditional, is_magic, is_pure, is_straight

KIND = "order"


def changes(site: Site) -> Iterator[Change]:
    nodes, time = site.graph.nodes, site.node.time
    for visit in site.simple_visits():
        statement, text = visit.statement, visit.text
        if not isinstance(statement, ast.Assign) or is_magic(statement):
            continue
        live = [buffer for buffer in site.profile.live_at(site.node) if buffer.born >= visit.start]
        for tree, (start, end) in visit.times.items():  # inner expressions come first
            x, earlier, own = visit.values[tree], nodes[visit.start : start], nodes[start:end]
            is_operand = type(x) is Array and x.buffer.born >= start and start <= time < end
            if not is_operand or is_conditional(statement, tree):
                continue
            waiting = sum(buffer.size for buffer in live if buffer.born < start)
            may_pass = is_straight([*earlier, *own]) and all(
                is_pure(node, visit.start) for node in earlier
            )
            if (
                waiting > site.aim.tile_bytes
                and may_pass
                and all(is_pure(n, start, may_draw=True) for n in own)
            ):
                is_drawn = any(row_of(node.op).is_random for node in own)
                name = site.namer(visit)("drawn noise" if is_drawn else "operand term")
                first = emit.statement(f"{name} = ", piece(text, tree), site.room(visit))
                code = (
                    f"{first}\n{code_of(text, [statement], [text.rename(tree, name)])}\ndel {name}"
                )
                yield Change(KIND, f"Work out `{name}` first.", [visit], code, computes=False)
                break
