"""Copies a small view that would keep a large array alive.

Before:
    heads = []
    for i in range(8):
        heads.append(np.cumsum(x + i)[:50])

After:
    heads = []
    for i in range(8):
        heads.append(np.cumsum(x + i)[:50].copy())
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from ..emit import Change, code_of
from ..escape import has_escaped, may_be_changed, may_free
from ..graph import NEVER, Array, Buffer, Node, parts
from ..memory import Profile
from ..notebook import Notebook
from ..text import Edit, is_simple
from .site import Site

MESSAGE = "Keep a copy of the view, so that the whole array can go."
_VIEWS = ("view", "real", "imag")


def changes(site: Site) -> Iterator[Change]:
    live = set(site.profile.live_at(site.node))
    for node in views_that_pin(site.profile, site.notebook):
        turn = node.turn
        if node.outputs[0].buffer in live and turn.start <= site.node.time:
            code = code_of(turn.text, [turn.statement], [copy(node)])
            yield Change(
                "pins", MESSAGE, [turn], code, computes=False, prepares=turn is site.node.turn
            )


def copy(node: Node) -> Edit:
    end = node.turn.text.end(node.tree)
    view = node.outputs[0]
    steps = [abs(step) for step, n in zip(view.strides, view.shape, strict=True) if n > 1]
    return Edit(end, end, ".copy()" if steps == sorted(steps, reverse=True) else '.copy("K")')


def views_that_pin(profile: Profile, notebook: Notebook) -> Iterator[Node]:
    """Views that are stored, of an array that their own function made and nothing writes again."""
    nodes, stored = profile.graph.nodes, defaultdict[Buffer, list[Node]](list)
    operands = {x for node in nodes if node.op != "load" for x in node.inputs}
    last_write = {node.writes.buffer: node.time for node in nodes if node.writes}
    for node in nodes:
        if node.op in _VIEWS and node.outputs[0] not in operands and not node.turn.is_aside:
            stored[node.outputs[0].buffer].append(node)
    for buffer, (node, *others) in stored.items():
        view, turn = node.outputs[0], node.turn
        is_spelt = isinstance(node.tree, ast.Subscript | ast.Attribute) and turn.block
        if others or not is_spelt or not view.ndim or not is_simple(turn.statement):
            continue
        is_own = (
            buffer.is_new
            and buffer.born >= turn.frame.start
            and not has_escaped(buffer, node.time - 1)
        )
        is_settled = last_write.get(buffer, -1) < node.time and buffer.last > turn.end
        is_small = view.nbytes * 2 <= buffer.size and isinstance(node.tree.ctx, ast.Load)  # type: ignore[attr-defined]
        is_settled &= not may_be_changed(buffer) and may_free(buffer) and buffer.unseen <= node.time
        is_settled &= not notebook.relies_on_strides or (view.is_dense and not notebook.reads_bases)
        if is_own and is_settled and is_small and not _stays_whole(profile, node):
            yield node


def _stays_whole(profile: Profile, node: Node) -> bool:
    """Whether the whole array outlasts the run, so that a later cell may write through the view."""
    view, results = node.outputs[0], profile.graph.results
    returns = (t for t in profile.graph.turns if isinstance(t.statement, ast.Return))
    given = [t.values.get(t.statement.value) for t in returns if t.frame is node.turn.frame]  # type: ignore[attr-defined]
    if any(
        type(x) is Array and x.buffer is view.buffer and x.nbytes > view.nbytes
        for x in parts(given)
    ):
        return True  # another caller may keep it
    names = {hold.name for hold in view.buffer.holds if hold.end == NEVER}
    others = (x for name in names for x in parts(results.get(name)) if type(x) is Array)
    is_named = any(x.buffer is view.buffer and x.nbytes > view.nbytes for x in others)
    return is_named and view.buffer.last == NEVER
