"""The rules of lists for arrays that are kept only to be summed or averaged."""

import ast
from collections.abc import Iterator
from typing import Any

from ....core.operands import Library, Source
from ....diagnose.places import value_at
from ...code.emit import BlockedError, code_of, indented, operand, piece
from ...code.text import Edit, Text, text_of
from ...graph import Array, Visit
from ...model import downstream
from ...model.prices import ROUNDING
from ...ops.backends import BACKENDS, backend_of
from .. import guards
from ..change import Change
from ..site import Site
from ..spelling import Spelling, spelt
from ..steps import is_displayed, names_in, parent_of
from .filling import Appending, counted, finished, in_place_of, is_plain_comprehension, target_of

_MESSAGE = "Keep a running total in place of the list."
_FIRST_AXIS = (["0"], ["axis=0"])


def _is_library(tree: ast.expr, visit: Visit) -> bool:
    name = getattr(tree, "id", "")
    if (known := visit.before.get(name, visit.frame.globals.get(name))) is not None:
        return known in map(Library, BACKENDS)
    return getattr(value_at(name), "__name__", "") in BACKENDS


def _reduction(
    site: Site, root: ast.AST, items: ast.expr, visit: Visit
) -> tuple[ast.expr, str] | None:
    """Returns the expression that takes a list's `sum`, `mean` or `len`, and which it is."""
    stacked: ast.expr = items
    match call := parent_of(root, items):
        case ast.Call(ast.Name("len" | "sum" as builtin), [_], []):
            return None if site.hides(visit, builtin) else (call, builtin)
        case ast.Call(ast.Attribute(xp, "stack" | "array" | "asarray"), [_, *rest], named):
            options = [ast.unparse(option) for option in (*rest, *named)]
            if not _is_library(xp, visit) or options not in ([], *_FIRST_AXIS):
                return None
            stacked, call = call, parent_of(root, call)
    call = parent_of(root, call) if isinstance(call, ast.Attribute) else call
    match call:
        case ast.Call(ast.Attribute(owner, "sum" | "mean" as name), given, named):
            is_function = _is_library(owner, visit) and given[:1] == [stacked]
            given = given[1:] if is_function else given
            options = [ast.unparse(option) for option in (*given, *named)]
            if (is_function or owner is stacked is not items) and options in _FIRST_AXIS:
                return call, name
    return None


def _is_summable(x: Any) -> bool:
    return type(x) is Array and x.dtype.kind in "fc" and x.dtype.itemsize >= 4


def _adds_in_order(item: Array) -> bool:
    """Whether the library adds such items one after another, as a running total does."""
    return backend_of(item.library).adds_in_order and item.size > 1 and item.dtype.kind == "f"


def of_comprehension(site: Site, visit: Visit, call: ast.Call) -> Change | None:
    """Respells the sum or the mean of a list comprehension so that no list is made."""
    items: Any = call.args[0] if call.args else None
    if not is_plain_comprehension(items):
        return None
    found, values = _reduction(site, visit.statement, items, visit), visit.values[items]
    if not found or found[1] == "len" or not values or not all(map(_is_summable, values)):
        return None
    site.need_builtins(visit, "sum")
    each = piece(visit.text, items)[1:-1]
    code, divisor = f"sum({each})", ""
    if found[1] == "mean":
        divisor = operand(counted(site, visit, items.generators[0].iter, "", str)[0])
    if ast.unparse(call.func) == "sum" or guards.are_leaves_named(visit, [items.elt]):
        terms = guards.dtypes_of(site, visit, items)
        spelling = Spelling(f"{code} / {divisor}" if divisor else code, _MESSAGE, terms)
        change = spelt("lists", site, visit, found[0], spelling)
    else:  # the library would widen narrow items, so each is looked at
        name, rest = target_of(site, visit, found[0], namer := site.namer(visit))
        item, xp = namer("item piece"), site.alias(visit, values[0].library)
        in_order = guards.in_c_order({item: values[0]})
        body = [
            site.asserts.write([guards.plain(xp, item), guards.dtype(item, values[0]), *in_order])
        ]
        body += [f"{name} = {name} + {item}", f"del {item}"]
        lines = [f"{name} = 0", f"for {item} in ({each}):", *map(indented, body)]
        if divisor:
            lines.append(f"{name} /= {divisor}")
        change = finished(visit, lines, rest, [], _MESSAGE)
        change.reorders = True
    if not _adds_in_order(values[0]) and found[0] in visit.nodes:
        change.rounds = [visit.nodes[found[0]]]
    return change


def _edits(
    site: Site, text: Text, root: ast.AST, found: Appending, words: dict[str, str]
) -> Iterator[Edit]:
    """Yields an edit for each use of the list, and raises if one needs the items themselves."""
    for use in names_in(root, found.name):
        each = _reduction(site, root, use, found.loop) if isinstance(use.ctx, ast.Load) else None
        if not each:
            raise BlockedError(f"the items of `{found.name}` are read later")
        tree, code = each[0], words[each[1]]
        is_loose = isinstance(parent_of(root, tree), ast.stmt | ast.keyword | ast.Call | ast.Tuple)
        yield text.replace(tree, code if is_loose else operand(code))


def _other_cells(site: Site, found: Appending, words: dict[str, str]) -> dict[Source, str]:
    """Returns the new texts of the other cells that read the list."""
    name, texts = found.name, {}
    if site.names(found.loop).assignments(name)[1:]:
        raise BlockedError(f"`{name}` is also the name of another list")
    for source in site.notebook.sources_that_read(name, found.loop.text.source):
        if not site.notebook.has_run_after(source):
            raise BlockedError(f"{source.file} reads an earlier `{name}`")
        text = text_of(source)
        texts[source] = text.between(0, len(text.text), _edits(site, text, text.tree, found, words))
    return texts


def _adding(site: Site, found: Appending, total: str, count: str) -> str:
    """Returns the lines that take the place of `append`."""
    x = found.adding.values[found.item]
    terms = [guards.dtype(total, x)]  # a narrower total would overflow sooner than a mean
    if backend_of(x.library).has_lookalikes:  # stacking drops a mask, and adding does not
        terms.insert(0, guards.plain(site.alias(found.loop, x.library), total))
    guard = site.asserts.write([*terms, *guards.in_c_order({total: x})])
    return (
        f"{total} = {total} + {operand(piece(found.loop.text, found.item))}\n{count} += 1\n{guard}"
    )


def _note_the_rounding(site: Site, found: Appending, change: Change) -> None:
    change.rounds = [node for visit in found.later for node in site.nodes([visit]) if node.combine]
    if change.others and (why := downstream.of_variable(site.notebook, site.graph, found.name)):
        change.prices, change.message = (ROUNDING,), f"{_MESSAGE} Its result reaches {why}."


def of_loop(site: Site, found: Appending) -> Change | None:
    """Keeps a total and a count in place of a list that a loop appends to."""
    loop, name, text = found.loop, found.name, found.loop.text
    if not _is_summable(x := found.adding.values[found.item]):
        return None
    namer = site.namer(loop)
    total, count = namer(f"{name}_total"), namer(f"{name}_count")
    words = {"len": count, "sum": f"{total}.copy()", "mean": f"{total} / {count}"}
    edits = [
        edit for visit in found.later for edit in _edits(site, text, visit.statement, found, words)
    ]
    change = Change("lists", _MESSAGE, found.visits, "", removes={name}, reorders=True)
    if site.liveness(loop).read_after(name, found.visits[-1].statement):
        if loop.parent or not site.is_top_level(loop):
            return None
        change.others = _other_cells(site, found, words)
        xp = site.alias(loop, x.library)
        change.afterwards = (f"{xp}.stack({name}).mean(axis=0)", words["mean"])
    if not (edits or change.others):
        return None
    edits.append(in_place_of(text, found.start.statement, f"{total}, {count} = 0, 0"))
    edits.append(in_place_of(text, found.adding.statement, _adding(site, found, total, count)))
    if not _adds_in_order(x):
        _note_the_rounding(site, found, change)
    change.code, last = code_of(text, change.statements, edits), change.statements[-1]
    is_shown = is_displayed(text, last)
    if site.is_top_level(loop) and not (change.others or is_shown):
        change.code += f"\ndel {total}, {count}"
    return change
