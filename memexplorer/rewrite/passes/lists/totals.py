"""The rules of lists for arrays that are kept only to be summed or averaged."""

import ast
from collections.abc import Iterator
from typing import Any

from ....core.operands import Library
from ....diagnose.places import value_at
from ...code.assertion import assertion
from ...code.emit import BlockedError, code_of, indented, operand, piece
from ...code.text import Edit, Text, text_of, walk
from ...graph import Array, Visit
from ...model import downstream
from ...model.prices import ROUNDING
from .. import guards
from ..change import Change
from ..site import Site
from ..spelling import Spelling, spelt
from ..steps import is_displayed, parent_of
from .filling import Appending, counted, finished, in_place_of, target_of

_MESSAGE = "Keep a running total in place of the list."
_FIRST_AXIS = (["0"], ["axis=0"])


def _is_library(tree: ast.expr, visit: Visit) -> bool:
    name = getattr(tree, "id", "")
    if (known := visit.before.get(name, visit.frame.globals.get(name))) is not None:
        return known in (Library("numpy"), Library("cupy"))
    return getattr(value_at(name), "__name__", "") in ("numpy", "cupy")


def _reduction(
    site: Site, root: ast.AST, items: ast.expr, visit: Visit
) -> tuple[ast.expr, str] | None:
    """The expression that takes the `sum`, the `mean` or the `len` of a list, and which it is."""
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
            options = [ast.unparse(option) for option in (*given[is_function:], *named)]
            if (is_function or owner is stacked is not items) and options in _FIRST_AXIS:
                return call, name
    return None


def _is_summable(x: Any) -> bool:
    return type(x) is Array and x.dtype.kind in "fc" and x.dtype.itemsize >= 4


def _adds_in_order(item: Array) -> bool:
    """Whether the library adds such items one after another, as a running total does."""
    return item.library == "numpy" and item.size > 1 and item.dtype.kind == "f"


def of_comprehension(site: Site, visit: Visit, call: ast.Call) -> Change | None:
    items: Any = call.args[0] if call.args else None
    if not isinstance(items, ast.ListComp) or items.generators[1:] or items.generators[0].ifs:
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
        spelling = Spelling(code + f" / {divisor}" * bool(divisor), _MESSAGE, terms)
        change = spelt("lists", site, visit, found[0], spelling)
    else:  # the library would widen narrow items, so each is looked at
        name, rest = target_of(site, visit, found[0], namer := site.namer(visit))
        item, xp = namer("item piece"), site.alias(visit, values[0].library)
        in_order = guards.in_c_order({item: values[0]})
        body = [guards.assert_plain(xp, item, [f'{item}.dtype == "{values[0].dtype}"', *in_order])]
        body += [f"{name} = {name} + {item}", f"del {item}"]
        lines = [f"{name} = 0", f"for {item} in ({each}):", *map(indented, body)]
        lines += [f"{name} /= {divisor}"] * bool(divisor)
        change = finished(visit, lines, rest, [], _MESSAGE)
        change.reorders = True
    if not _adds_in_order(values[0]) and found[0] in visit.nodes:
        change.rounds = [visit.nodes[found[0]]]
    return change


def _edits(
    site: Site, text: Text, root: ast.AST, found: Appending, words: dict[str, str]
) -> Iterator[Edit]:
    """In place of each use of the list. It raises if one needs the items themselves."""
    for use in (node for node in walk(root) if getattr(node, "id", "") == found.name):
        assert isinstance(use, ast.Name)
        if not isinstance(use.ctx, ast.Load) or not (
            each := _reduction(site, root, use, found.loop)
        ):
            raise BlockedError(f"the items of `{found.name}` are read later")
        is_whole = isinstance(
            parent_of(root, each[0]), ast.stmt | ast.keyword | ast.Call | ast.Tuple
        )
        yield text.replace(each[0], words[each[1]] if is_whole else operand(words[each[1]]))


def of_loop(site: Site, found: Appending) -> Change | None:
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
        if site.names(loop).assignments(name)[1:]:
            raise BlockedError(f"`{name}` is also the name of another list")
        for source in site.notebook.sources_that_read(name, text.source):
            other = text_of(source)
            if not site.notebook.has_run_after(source):
                raise BlockedError(f"{source.file} reads an earlier `{name}`")
            change.others[source] = other.between(
                0, len(other.text), list(_edits(site, other, other.tree, found, words))
            )
        xp = site.alias(loop, x.library)
        change.afterwards = (f"{xp}.stack({name}).mean(axis=0)", words["mean"])
    if not (edits or change.others):
        return None
    edits.append(in_place_of(text, found.start.statement, f"{total}, {count} = 0, 0"))
    terms = [f'{total}.dtype == "{x.dtype}"']  # a narrower total would overflow sooner than a mean
    if x.library == "numpy":  # stacking drops a mask, and adding does not
        terms.insert(0, f"type({total}) is {site.alias(loop, 'numpy')}.ndarray")
    terms += guards.in_c_order({total: x})
    adding = [f"{total} = {total} + {operand(piece(text, found.item))}", f"{count} += 1"]
    adding.append(assertion(terms, "", may_fold=False))
    edits.append(in_place_of(text, found.adding.statement, "\n".join(adding)))
    if not _adds_in_order(x):
        change.rounds = [
            node for visit in found.later for node in site.nodes([visit]) if node.combine
        ]
        if change.others and (why := downstream.of_variable(site.notebook, site.graph, name)):
            change.prices, change.message = (ROUNDING,), f"{_MESSAGE} Its result reaches {why}."
    change.code, last = code_of(text, change.statements, edits), change.statements[-1]
    is_shown = is_displayed(text, last)
    if site.is_top_level(loop) and not (change.others or is_shown):
        change.code += f"\ndel {total}, {count}"
    return change
