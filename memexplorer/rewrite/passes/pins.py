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
from typing import Any

from ..code.emit import code_of
from ..code.liveness import mentions, stores
from ..code.text import Edit, is_simple, root_of
from ..graph import Buffer, Node, Visit
from ..interpret.escape import may_free
from ..interpret.mutation import OTHER_STATE
from .change import Change
from .ownership import is_given_new
from .site import Site
from .steps import arguments, is_conditional, is_straight, op_of

MESSAGE = "Keep a copy of the view, so that the whole array can go."
_VIEWS = ("view", "real", "imag", "diag", "diagonal")


def changes(site: Site) -> Iterator[Change]:
    live = set(site.profile.live_at(site.node))
    for node in views_that_pin(site):
        visit = node.visit
        if node.outputs[0].buffer in live and visit.start <= site.node.time:
            code = code_of(visit.text, [visit.statement], [copy(node)])
            yield Change(
                "pins", MESSAGE, [visit], code, computes=False, prepares=visit is site.node.visit
            )


def copy(node: Node) -> Edit:
    """Returns the edit that copies a view, and keeps the order of its axes in memory."""
    end = node.visit.text.end(node.tree)
    view = node.outputs[0]
    steps = [abs(step) for step, n in zip(view.strides, view.shape, strict=True) if n > 1]
    return Edit(end, end, ".copy()" if steps == sorted(steps, reverse=True) else '.copy("K")')


def views_that_pin(site: Site) -> Iterator[Node]:
    """Yields the stored views of arrays that their own function made and nothing writes again."""
    nodes, stored = site.graph.nodes, defaultdict[Buffer, list[Node]](list)
    operands = {x for node in nodes if node.op != "load" for x in node.inputs}
    for node in nodes:
        if node.op in _VIEWS and node.outputs[0] not in operands and not node.visit.is_aside:
            stored[node.outputs[0].buffer].append(node)
    for node, *others in stored.values():
        if not others and _is_worth_copying(site, node) and _is_the_last_alias(site, node):
            yield node


def _is_worth_copying(site: Site, node: Node) -> bool:
    """Whether a view is small and lasting, and no code could tell a copy from it."""
    view, visit, notebook = node.outputs[0], node.visit, site.notebook
    is_read = isinstance(getattr(node.tree, "ctx", None), ast.Load)
    is_spelt = (is_read or (isinstance(node.tree, ast.Call) and node.is_direct)) and visit.block
    if not is_spelt or not view.ndim or not is_simple(visit.statement):
        return False
    buffer = view.buffer
    is_small = view.nbytes * 2 <= buffer.size and buffer.last > visit.end
    is_alike = not notebook.relies_on_strides or (view.is_dense and not notebook.reads_bases)
    is_own = buffer.is_new and buffer.born >= visit.frame.start and may_free(buffer)
    return is_small and is_alike and is_own


def _base_of(visit: Visit, view: ast.AST) -> ast.AST:
    """Returns the `z` of `z.real[0]`, and of `real(z)[0]` too."""
    base = root_of(view)
    if isinstance(base, ast.Call) and op_of(visit, base) in _VIEWS and not base.keywords:
        return _base_of(visit, arguments(visit, base)[0])
    return base


def _is_the_last_alias(site: Site, node: Node) -> bool:
    """Whether on any run nothing is written while both the view and its base can be read."""
    visit, base = node.visit, _base_of(node.visit, node.tree)
    if not isinstance(base, ast.Name):
        return _is_new(site, visit, base, node)
    if is_conditional(visit.statement, node.tree):  # another run may make several views
        return False
    name, index = base.id, visit.block.index(visit)
    makers = [i for i, other in enumerate(visit.block[:index]) if name in stores(other.statement)]
    if not makers:
        return False
    maker, *later = visit.block[makers[-1] :]
    users = [other for other in later if name in mentions(other.statement)]
    statement: Any = maker.statement
    if statement.targets[1:] or not _is_new(site, maker, statement.value, node):
        return False
    if not all(site.is_unshared(t, name, [base]) for t in users):
        return False
    both = visit.block[index : visit.block.index(users[-1]) + 1]
    changed, statements = site.mutated(both), [other.statement for other in (maker, *users)]
    if changed is None or changed - OTHER_STATE:
        return False
    liveness = site.liveness(visit)
    if site.is_top_level(visit) and name in site.graph.results:  # a later cell may write it
        return False
    return isinstance(statements[-1], ast.Delete) or not liveness.read_after(name, statements[-1])


def _is_new(site: Site, visit: Visit, tree: ast.AST, view: Node) -> bool:
    """Whether the expression that the view's base comes from always makes new arrays."""
    maker = site.maker(view.outputs[0].buffer)
    if maker.visit is not visit:
        return is_given_new(site, visit, tree)
    steps = site.nodes_of(visit, tree)
    is_picked = maker.op in ("gather", "select", "opaque")  # another index may give a view
    is_outermost = visit.nodes.get(tree) is not None and visit.nodes[tree].op != "opaque"
    is_computed = is_outermost and not is_picked and isinstance(tree, ast.Call | ast.BinOp)
    return is_computed and is_straight(steps)
