"""The rules of swap for random numbers that are drawn wider than they are kept."""

import ast
import builtins
from typing import Any

import numpy as np

from ....core.operands import Library
from ...code.emit import code_of, comments_in, piece, with_comments
from ...code.liveness import reads
from ...code.text import Edit, assigned_name, walk
from ...graph import Array, Node, Plain, Visit
from ...model.prices import Loss, Prices
from ...ops import arranging
from ...ops.table import ELEMENTWISE, by_name, row_of
from .. import guards
from ..change import Change
from ..site import Site
from ..spelling import with_keyword
from ..steps import parent_of

_OTHER_NUMBERS: Prices = (Loss.OTHER_NUMBERS.of(),)
_TAKING_A_DTYPE = ("random.Generator.random", "random.Generator.standard_normal")
_WITH_BOUNDS = ("normal", "uniform", "randint", "integers")


def _is_draw(node: Node) -> bool:
    return row_of(node.op).rule is arranging.random


def _size(call: ast.Call, node: Node) -> list[ast.expr]:
    """The arguments that give the shape."""
    if node.op.endswith(("rand", "randn")):
        return call.args
    named = [keyword.value for keyword in call.keywords if keyword.arg == "size"]
    return named or call.args[2 * (node.op.rpartition(".")[2] in _WITH_BOUNDS) :][:1]


def _reshaped(visit: Visit, call: ast.Call) -> Any:
    """The `reshape` that is called on a flat draw, if it spells out every length."""
    parent = parent_of(visit.statement, call)
    outer = parent_of(visit.statement, parent) if getattr(parent, "attr", "") == "reshape" else None
    is_spelt = isinstance(outer, ast.Call) and not outer.keywords and "-" not in ast.unparse(outer)
    return outer if is_spelt and outer in visit.nodes else None


def _is_a_variable(visit: Visit, tree: ast.expr) -> bool:
    owner = visit.values.get(getattr(tree, "value", None))
    return bool(reads(tree)) and type(owner) is not Library


def in_blocks(site: Site, visit: Visit, call: Any, node: Node) -> Change | None:
    """NumPy draws the same numbers in blocks of rows as it does at once, and CuPy others."""
    name, text = assigned_name(statement := visit.statement), visit.text
    if not (name and _is_draw(node)) or name in reads(statement):
        return None
    shaping = _reshaped(visit, call)
    (drawn,), out = visit.nodes[shaping or call].outputs, visit.after[name]
    others = [n for n in site.nodes([visit]) if n.tree not in (call, shaping) and n.op != "load"]
    if type(out) is not Array or out.shape != drawn.shape or not (others or node.workspace):
        return None
    if any(n.op not in ELEMENTWISE or not n.is_direct or n.writes for n in others):
        return None
    is_starred = any(isinstance(part, ast.Starred) for part in walk(statement))
    if is_starred or not guards.are_leaves_named(visit, [statement]):
        return None
    is_own = all(x.buffer.born >= visit.start for n in others for x in n.inputs)
    rows = drawn.shape[0] // site.aim.blocks(2 * drawn.nbytes + node.workspace, drawn.library)
    if not (is_own and rows and site.may_scribble(visit, name)):
        return None
    # Narrow integers are cut from words of 32 bits, and the rest of a word is dropped.
    is_same = drawn.library == "numpy" and drawn.dtype.itemsize == 8
    site.need_builtins(visit, "range", "len")
    size, namer, rows = _size(call, node), site.namer(visit), 1 << rows.bit_length() - 1
    is_spread, start, part = node.op.endswith(("rand", "randn")), namer("start"), namer("part")
    lengths = shaping.args if shaping else size
    shape = ", ".join(piece(text, tree) for tree in lengths)
    shape = f"({shape})" if lengths[1:] else shape
    edits = [Edit(text.start(size[0]), text.end(size[-1]), f"{'*' * is_spread}{part}.shape")]
    edits += [Edit(text.end(call), text.end(shaping), "")] if shaping else []
    value: Any = statement.value  # type: ignore[attr-defined]
    casts = []
    if visit.nodes[value].op == "astype":
        casts = [*value.args, *(word.value for word in value.keywords if word.arg == "dtype")][:1]
    given = [keyword.value for keyword in call.keywords if keyword.arg == "dtype"]
    given += (
        call.args[call.args.index(size[0]) + 1 :] if size[0] in call.args and not is_spread else []
    )
    if any(_is_a_variable(visit, tree) for tree in given):  # a narrow dtype draws other numbers
        return None
    typed = casts or given[: not others]
    dtype = piece(text, typed[0]) if typed else f'"{out.dtype}"'
    scalars = [x for n in others for x in n.numbers if type(x) is Plain and x.born < visit.number]
    inner = (node for node in others if node.op == "astype" and node.tree is not value)
    is_chosen = any(x.born < visit.number for node in inner for x in node.settings)
    is_sure = casts or (given and not others) or out.dtype == bool
    if (scalars or given or is_chosen) and not is_sure:  # they might give another dtype
        return None
    lines = [
        f"{name} = {site.alias(visit, out.library)}.empty({shape}, {dtype})",
        f"for {start} in range(0, len({name}) or 1, {rows}):",
        f"    {part} = {name}[{start} : {start} + {rows}]",
        f"    {part}[...] = {piece(text, value, edits)}",
        f"del {start}, {part}",
    ]
    code = with_comments("\n".join(lines), comments_in(text, statement))
    message, prices = (
        f"Draw the {'same ' * is_same}numbers in blocks.",
        () if is_same else _OTHER_NUMBERS,
    )
    numbers = [
        path for path, x in guards.inputs_of([visit]).items() if x in (*scalars, *node.numbers)
    ]
    terms = [f"{site.alias(visit, out.library)}.ndim({path}) == 0" for path in numbers]
    kinds = (piece(text, tree) for tree in casts if _is_a_variable(visit, tree))
    xp = site.alias(visit, out.library)
    terms += [f'{xp}.dtype({kind}).kind in "biufc"' for kind in kinds if kind not in vars(builtins)]
    return Change("swap", message, [visit], code, terms, prices=prices, computes=False)


def converted(site: Site, visit: Visit, call: Any, node: Node) -> Change | None:
    """CuPy's counts come out the same with a `dtype` as with `astype`."""
    if node.op not in arranging.COUNTS or node.outputs[0].library != "cupy":
        return None
    text, parent = visit.text, parent_of(visit.statement, call)
    outer = parent_of(visit.statement, parent) if getattr(parent, "attr", "") == "astype" else None
    if not isinstance(outer, ast.Call) or len(outer.args) != 1 or outer.keywords:
        return None
    is_typed = any(keyword.arg in ("dtype", None) for keyword in call.keywords)
    if is_typed or visit.nodes[outer].op != "astype" or text.start(outer) != text.start(call):
        return None
    if (dtype := visit.nodes[outer].outputs[0].dtype).kind not in "iuf" or dtype == "f2":
        return None
    typing = with_keyword(text, call, f"dtype={piece(text, outer.args[0])}")
    code = code_of(text, [visit.statement], [typing, Edit(text.end(call), text.end(outer), "")])
    return Change("swap", f"Draw the same numbers as {dtype}.", [visit], code, computes=False)


def narrower(site: Site, visit: Visit, call: Any, node: Node) -> Change | None:
    if not _is_draw(node) or any(keyword.arg == "dtype" for keyword in call.keywords):
        return None
    text, (drawn,), shaped = visit.text, node.outputs, _reshaped(visit, call) or call
    parent = parent_of(visit.statement, shaped)
    is_whole, name = drawn.dtype.kind == "i", assigned_name(visit.statement) or ""
    outer = parent_of(visit.statement, parent) if getattr(parent, "attr", "") == "astype" else None
    is_summed = getattr(parent, "attr", "") in ("sum", "mean", "std", "var")  # these widen again
    if outer and outer.args and (cast := visit.nodes[outer]).op == "astype":
        dtype, prices, name = cast.outputs[0].dtype, _OTHER_NUMBERS, ""
        takes = drawn.library == "cupy" or is_whole or node.op in _TAKING_A_DTYPE
        if not takes or not (_holds(visit, call, dtype) if is_whole else dtype == "f4"):
            return None
        edits = [with_keyword(text, call, f"dtype={piece(text, outer.args[0])}")]
        edits.append(Edit(text.end(shaped), text.end(outer), ""))
        if text.start(outer) != text.start(call):
            return None
    elif is_whole and (is_summed or (name and parent is visit.statement)):
        dtypes = map(np.dtype, ("int8", "int16", "int32"))
        if not (fitting := [each for each in dtypes if _holds(visit, call, each)]):
            return None
        dtype = fitting[0]
        name = "" if is_summed else name
        prices = (*_OTHER_NUMBERS, Loss.OVERFLOW.of(name)) if name else _OTHER_NUMBERS
        edits = [with_keyword(text, call, f'dtype="{dtype}"')]
    else:
        return None
    code = code_of(text, [visit.statement], edits)
    message = f"Draw the numbers as {dtype}."
    return Change("swap", message, [visit], code, prices=prices, overwrites=name, computes=False)


def _holds(visit: Visit, call: ast.Call, dtype: np.dtype[Any]) -> bool:
    """Whether a dtype has room for every number that a draw may give."""
    named = {str(keyword.arg): visit.values[keyword.value] for keyword in call.keywords}
    given = by_name(visit.nodes[call].op, [visit.values[tree] for tree in call.args], named)
    bounds = {name: given[name] for name in ("low", "high", "endpoint") if name in given}
    if dtype.kind not in "iu" or not all(type(x) is Plain and x.is_known for x in bounds.values()):
        return False
    low, high, endpoint = (
        getattr(bounds.get(k), "value", None) for k in ("low", "high", "endpoint")
    )
    low, high = (0, low) if high is None else (low, high)
    if low is None or high is None:
        return False
    return bool(
        np.iinfo(dtype).min <= low and (high if endpoint else high - 1) <= np.iinfo(dtype).max
    )
