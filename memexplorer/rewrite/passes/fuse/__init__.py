"""Turns elementwise steps into one GPU kernel, which writes where the result belongs.

This file chooses the statements. `fusion.py` makes the change, `kernel.py` spells the kernel's
body, `naming.py` names it and its parameters, and `sharing.py` lets repeats call the same one.
Where the user's own function can be the kernel, `decorating.py` needs none of those.

Before:
    new[1:-1] = 0.5 * (u[2:] + u[:-2])

After:
    @cp.fuse()
    def stencil(out, right, left):
        out[...] = 0.5 * (right + left)

    stencil(new[1:-1], u[2:], u[:-2])
"""

import ast
from collections.abc import Iterator
from typing import Any

from ...code.emit import BlockedError
from ...code.text import FUNCTIONS, assigned_name, is_simple
from ...graph import Array, Visit
from ...ops.backends import backend_of
from ..change import Change
from ..site import Site
from ..steps import is_pure, operands, value_of
from . import decorating
from .fusion import Fusion, is_step
from .kernel import is_fusable, reduction_under

_MOST_STATEMENTS = 400  # in one kernel
_MOST_OFFERED = 3  # changes without a price, for each statement
_MOST_ROOTS = 3  # expressions to try in one statement
# What stands inside these may be evaluated later, or never.
_DEFERRING = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.ListComp, ast.GeneratorExp, ast.DictComp)


def changes(site: Site) -> Iterator[Change]:
    node = site.node
    can_fuse = any(backend_of(x.library).can_fuse for x in (*node.outputs, *node.inputs))
    if node.op != "kernel" and not can_fuse:
        return
    tried: set[object] = set()
    for visit in {visit.frame: visit for visit in site.making_visits()}.values():
        with site.trying():
            yield decorating.change(site, visit)
    for visit in site.making_visits():
        count = 0
        for visits, root in _stretches(site, visit):
            if count == _MOST_OFFERED or (key := (visits[0], visits[-1], root)) in tried:
                continue
            tried.add(key)
            for into in ("target", "input", None):
                try:
                    yield (change := Fusion(site, visits, root, into).change())
                except BlockedError as error:
                    site.refuse(error)
                    continue
                if not change.prices:
                    count += 1
                    break


def _stretches(site: Site, visit: Visit) -> Iterator[tuple[list[Visit], ast.expr | None]]:
    """Yields runs of statements, longest first, each with the expression in its last to fuse.

    That is None where the last statement is a step of the kernel like the others.
    """
    block, here = visit.block, visit.block.index(visit)
    first, last = _widest(site, block, here)
    low = high = here  # from `low` to `high` the steps follow each other with nothing between
    while low > first and is_step(block[low - 1]):
        low -= 1
    while high < last and is_step(block[high + 1]):
        high += 1
    steps = [
        i
        for i in range(first, last + 1)
        if i == here or is_step(block[i]) or isinstance(block[i].statement, FUNCTIONS)
    ]
    for start in dict.fromkeys([steps[0], low, *(max(here - i, low) for i in (2, 1, 0))]):
        for end in dict.fromkeys([last, steps[-1], high + 1, high, here]):
            if end <= last and is_simple(block[end].statement):
                roots = _endings(block[end], is_alone=start == end)
                yield from ((block[start : end + 1], root) for root in roots)


def _widest(site: Site, block: list[Visit], here: int) -> tuple[int, int]:
    """Returns the places of the first and the last statement that one kernel might replace."""

    def may_join(visit: Visit) -> bool:
        is_plain = is_simple(visit.statement) or isinstance(visit.statement, ast.FunctionDef)
        return is_plain and all(is_pure(node, block[0].start) for node in site.nodes([visit]))

    first = last = here
    while first and here - first < _MOST_STATEMENTS and may_join(block[first - 1]):
        first -= 1
    while last + 1 < len(block) and last - first < _MOST_STATEMENTS and may_join(block[last]):
        last += 1
    return first, last


def _endings(visit: Visit, *, is_alone: bool) -> Iterator[ast.expr | None]:
    """Yields the expressions of a statement in which a kernel may end, and None for all of it."""
    statement = visit.statement
    whole: Any = value_of(statement)
    if is_step(visit):
        yield None
    if is_step(visit) and assigned_name(statement):
        roots = (root for root in _roots(visit) if is_alone or root is whole)
        yield from (root for root in roots if root is not whole or reduction_under(visit, root))
        return
    if _is_several_results(visit, whole):
        yield whole
    yield from _roots(visit)
    is_variable = isinstance(whole, ast.Name) and type(visit.values[whole]) is Array
    if is_variable and not isinstance(statement, ast.Return | ast.Expr):
        yield whole


def _is_several_results(visit: Visit, tree: Any) -> bool:
    """Whether an expression is a tuple of like arrays, such as `t * 2, t + v`."""
    if not isinstance(tree, ast.Tuple) or not all(is_fusable(visit, item) for item in tree.elts):
        return False
    return len({visit.values[item].shape for item in tree.elts}) == 1


def _roots(visit: Visit) -> list[ast.expr]:
    """Returns a statement's largest fusable expressions, the bulkiest first."""
    found: list[Any] = []
    pending: list[Any] = [value_of(visit.statement)]
    for tree in filter(None, pending):
        is_reduced = reduction_under(visit, tree) is not None
        if is_reduced or is_fusable(visit, tree):
            found.append(tree)
        if is_fusable(visit, tree) and not is_reduced:
            pending += _leaves(visit, tree)
        elif not isinstance(tree, _DEFERRING):
            pending += ast.iter_child_nodes(tree)
    found.sort(key=lambda tree: -visit.nodes[reduction_under(visit, tree) or tree].bulk)
    return found[:_MOST_ROOTS]


def _leaves(visit: Visit, tree: ast.expr) -> list[ast.expr]:
    if not is_fusable(visit, tree):
        return [tree]
    return [leaf for part in operands(visit, tree) for leaf in _leaves(visit, part)]
