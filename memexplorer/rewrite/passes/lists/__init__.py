"""Fills one array, or keeps one total, where a list of arrays was only going to be joined.

Before:
    y = np.stack([x * i for i in range(12)])

After:
    y = np.empty((12, *x.shape), x.dtype)
    for i in range(12):
        y[i] = x * i
    del i
"""

import ast
from collections.abc import Iterator
from typing import Any

from ...code.conditions import Need
from ...code.emit import below, code_of, indented, operand, piece
from ...code.liveness import mentions, reads, writes
from ...code.text import Edit, assigned_name, is_simple, walk
from ...graph import Array, Visit
from ...interpret.growth import growth, rows_in
from ...interpret.machine import buffers_in
from ...ops.table import row_of
from .. import guards
from ..change import Change
from ..ownership import gives_new, owns
from ..site import Site
from ..spelling import deleting
from ..steps import COMPREHENSIONS, is_displayed, names_in, value_of
from . import totals
from .filling import (
    FILL,
    Appending,
    Layout,
    appendings,
    counted,
    finished,
    first_array,
    has_exit,
    in_place_of,
    is_plain_comprehension,
    is_uniform,
    joining,
    length_in,
    target_of,
    times,
    uniform_guards,
)


def changes(site: Site) -> Iterator[Change]:
    visits = dict.fromkeys(outer for visit in site.making_visits() for outer in visit.outwards())
    for visit in (visit for visit in visits if visit.block):
        if is_simple(visit.statement):
            for tree in [tree for tree in visit.nodes if isinstance(tree, ast.Call)]:
                yield from site.each_of(
                    (totals.of_comprehension, _comprehension, _display), visit, tree
                )
        elif isinstance(visit.statement, ast.For | ast.While):
            for found in appendings(site, visit):
                yield from site.each_of((totals.of_loop, _appended), found)
            for inner in dict.fromkeys(t.statement for t in visit.inner):
                yield from site.each_of((_grown_in_place, _joined_once), visit, inner)


def _comprehension(site: Site, visit: Visit, call: ast.Call) -> Change | None:
    """Turns `stack([… for …])` into a loop that fills one array."""
    items, way = joining(visit, call) or (None, "")
    if not is_plain_comprehension(items) or not _can_be_a_loop(items):
        return None
    text, loop, namer = visit.text, items.generators[0], site.namer(visit)
    if way == "concatenate" and getattr(loop.iter, "args", [])[2:]:  # the last block may be shorter
        return None
    names = {old: _unshadowing(site, visit, old, namer) for old in sorted(mentions(loop.target))}
    variable, code = (
        piece(text, tree, [text.replace(n, names[n.id]) for n in names_in(tree, *names)])
        for tree in (loop.target, items.elt)
    )
    name, rest = target_of(site, visit, call, namer)
    count, head, index = counted(site, visit, loop.iter, variable, namer)
    layout = Layout(site, visit, name, visit.values[items], way, count)
    if is_uniform(site, visit, [items.elt], layout.item) and index == variable:
        like = first_array(visit, [items.elt])
        lines = [
            layout.allocation(like),
            head,
            indented(layout.store(index, code, like)),
            deleting(index),
        ]
        return finished(visit, lines, rest, uniform_guards(site, visit, [items.elt]))
    body = indented(layout.checked_store(index, code, namer("item piece")))
    older = [] if site.look_up(visit)(name) is None else [f"{name} = None"]  # which frees it
    lines = [*older, head, body, deleting(index, *names.values())]
    return finished(visit, lines, rest, [])


def _can_be_a_loop(items: ast.ListComp) -> bool:
    """Whether a comprehension binds only names, and has no other scope inside it."""
    target = walk(items.generators[0].target)
    bound = (n for n in target if isinstance(n, ast.expr) and type(n) is not ast.Tuple)
    has_scopes = any(isinstance(n, (ast.Lambda, *COMPREHENSIONS)) for n in walk(items.elt))
    return all(isinstance(n, ast.Name) for n in bound) and not has_scopes


def _unshadowing(site: Site, visit: Visit, name: str, namer: Any) -> str:
    """Returns a name for a comprehension's variable that a loop can use without harm."""
    is_taken = name in visit.before or name in visit.frame.globals
    if is_taken or site.liveness(visit).read_after(name, visit.statement):
        return str(namer(f"{name} each"))
    return name


def _display(site: Site, visit: Visit, call: ast.Call) -> Change | None:
    """Turns `stack([a, b, …])` into assignments that fill one array."""
    items, way = joining(visit, call) or (None, "")
    if not isinstance(items, ast.List | ast.Tuple) or len(items.elts) < 2:
        return None
    name, rest = target_of(site, visit, call, site.namer(visit))
    layout = Layout(site, visit, name, visit.values[items], way, str(len(items.elts)))
    if not is_uniform(site, visit, items.elts, layout.item):
        return None
    like = first_array(visit, items.elts)
    stores = (layout.store(str(i), piece(visit.text, x), like) for i, x in enumerate(items.elts))
    lines = [layout.allocation(like), *stores]
    return finished(visit, lines, rest, uniform_guards(site, visit, items.elts))


def _appended(site: Site, found: Appending) -> Change | None:
    """Fills an array, under the list's own name, in place of appending and then joining."""
    loop, text = found.loop.statement, found.loop.text
    if not (found.is_regular and isinstance(loop, ast.For) and (call := _only_join(site, found))):
        return None
    (last,), namer = found.later, site.namer(found.loop)
    items, way = joining(last, call) or (None, "")
    count, head, index = counted(site, found.loop, loop.iter, piece(text, loop.target), namer)
    layout = Layout(site, found.start, found.name, last.values[items], way, count)
    between = found.visits[1 : found.visits.index(found.loop)]
    touched = (mentions(t.statement) for t in between if not site.is_pure([t]))
    if reads(loop.iter) & found.changing.union(*touched):
        return None
    item, is_own = namer("item piece"), index == piece(text, loop.target)
    if is_own and any(index in writes(s) for s in loop.body):
        return None
    store = layout.checked_store(index, piece(text, found.item), item)
    edits = [
        in_place_of(text, found.start.statement, f"{found.name} = None"),
        in_place_of(text, found.adding.statement, store),
        Edit(text.start(loop), text.end(loop.iter), head.removesuffix(":")),
    ]
    if not is_own:
        edits.append(below(text, loop, deleting(index)))
    edits.append(text.replace(call, found.name))
    code = code_of(text, [t.statement for t in found.visits], edits)
    if assigned_name(last.statement) == found.name:
        code = code.removesuffix(f"\n{found.name} = {found.name}")
    elif not isinstance(last.statement, ast.Return):
        if is_displayed(text, last.statement):
            return None
        code += f"\ndel {found.name}"
    return Change(
        "lists", FILL, found.visits, code, removes={found.name} - {assigned_name(last.statement)}
    )


def _only_join(site: Site, found: Appending) -> ast.Call | None:
    """Returns the call that joins a list, if nothing else reads the list after its loop."""
    if len(found.later) != 1:
        return None
    (last,), name = found.later, found.name
    if sum(isinstance(use.ctx, ast.Load) for use in names_in(last.statement, name)) > 1:
        return None
    is_replaced = assigned_name(last.statement) == name
    if not is_replaced and site.liveness(last).read_after(name, last.statement):
        return None
    calls = (tree for tree in last.nodes if isinstance(tree, ast.Call))
    return next(
        (c for c in calls if (pair := joining(last, c)) and ast.unparse(pair[0]) == name), None
    )


def _growing(site: Site, loop: Visit, statement: ast.stmt) -> tuple[Visit, str, ast.expr] | None:
    """Returns the first visit, the variable and the new piece of `x = concatenate([x, piece])`.

    It returns None if anything else in the loop may read or write that array.
    """
    visit, name = next(t for t in loop.inner if t.statement is statement), assigned_name(statement)
    if not (name and (found := growth(visit, value_of(statement)))):
        return None
    count = len(names_in(loop.statement, name))
    if count > 2 or name not in loop.before or site.liveness(visit).is_captured(name, statement):
        return None
    x = loop.before[name]  # with no turn, the old code leaves this very array, and ours a copy
    is_own = type(x) is not Array or not x.size or owns(site, loop, name) or site.is_top_level(loop)
    written = {node.writes.buffer for node in site.nodes([loop]) if node.writes}
    is_own &= all(b not in written and b.unseen < loop.start for b in buffers_in(x))
    is_plain = is_own and not visit.is_guarded and visit.text.owns_its_lines(statement)
    return (visit, name, found[1]) if is_plain else None


def _grown_in_place(site: Site, loop: Visit, statement: ast.stmt) -> Change | None:
    """Allocates once the array that a loop grows by pieces of one shape."""
    tree: Any = loop.statement
    if (
        not isinstance(tree, ast.For)
        or has_exit(tree)
        or not (found := _growing(site, loop, statement))
    ):
        return None
    (visit, name, more), text, namer = found, loop.text, site.namer(loop)
    pieces = [t.values[more] for t in loop.inner if t.statement is statement]
    x, new, out = loop.before[name], pieces[0], visit.after[name]
    is_varying = any(row_of(n.op).picks_by_value for n in site.nodes([loop]))
    if is_varying or type(x) is not Array:
        return None
    if {(p.shape, p.dtype) for p in pieces[1:]} != {(new.shape, new.dtype)}:
        return None
    count = counted(site, loop, tree.iter, "", namer)[0]
    rows, xp = length_in(site, loop, rows_in(x, new)), site.alias(loop, x.library)
    whole, end, item = namer("grown whole"), namer("end filled"), namer("item piece")
    total = f"len({name}) + {times(count, rows)}"
    dtype = f"{name}.dtype" if x.dtype == out.dtype else f'"{out.dtype}"'
    shape = f"{whole}.shape[1:]" if new.ndim < x.ndim else f"({rows}, *{whole}.shape[1:])"
    wanted = Need.SAME_DTYPE.of(item, whole) if new.dtype == out.dtype else guards.dtype(item, new)
    alike = [guards.plain(xp, item), Need.SHAPE.of(item, shape), wanted]
    body = [
        f"{item} = {piece(text, more)}",
        site.asserts.write([*alike, *guards.in_c_order({item: new})]),
        f"{whole}[{end} : {end} + {rows}] = {item}",
        f"{end} += {rows}",
        f"{name} = {whole}[:{end}]",
        deleting(item),
    ]
    lines = [
        f"{whole} = {xp}.empty(({total}, *{name}.shape[1:]), {dtype})",
        f"{end} = len({name})",
        f"{whole}[:{end}] = {name}",
        code_of(text, [tree], [in_place_of(text, statement, "\n".join(body))]),
        f"{name} = {whole}",
        deleting(whole, end),
    ]
    terms = [*guards.plain_types(site, loop, {name: x}), Need.RANK.of(name, x.ndim)]
    if "-" in count:
        terms.append(Need.AT_LEAST.of(count, 0))
    if x.dtype != new.dtype:
        terms.append(guards.dtype(name, x))
    return Change("lists", FILL, [loop], "\n".join(lines), terms)


def _joined_once(site: Site, loop: Visit, statement: ast.stmt) -> Change | None:
    """Collects pieces of any length and joins them once, so that no block is outgrown."""
    if not (found := _growing(site, loop, statement)):
        return None
    (visit, name, more), text = found, loop.text
    op, parts = visit.nodes[value_of(statement)].op, site.namer(loop)("pieces parts")
    kept = piece(text, more)
    if not gives_new(site, visit, more):
        kept = f"{operand(kept)}.copy()"
    xp, is_stacked = site.alias(loop, visit.after[name].library), op == "vstack"
    lines = [
        f"{parts} = [{name}]",
        code_of(text, [loop.statement], [text.replace(statement, f"{parts}.append({kept})")]),
        f"{name} = {xp}.{'vstack' if is_stacked else 'concatenate'}({parts})",
        f"del {parts}",
    ]
    if is_stacked and getattr(loop.before[name], "ndim", 0) < 2:  # with no turn it stays a vector
        return None
    needs_a_vector = op in ("hstack", "append") and visit.after[name].ndim == 1
    terms = [Need.RANK.of(name, 1)] if needs_a_vector else []
    message = "Collect the pieces, and join them once."
    return Change("lists", message, [loop], "\n".join(lines), terms)
