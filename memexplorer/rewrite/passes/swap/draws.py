"""The rules of swap for random numbers that are drawn wider than they are kept."""

import ast
import builtins
from typing import Any

import numpy as np

from ....core.operands import Library
from ...code.conditions import Condition, Need
from ...code.emit import code_of, comments_in, piece, with_comments
from ...code.liveness import reads
from ...code.text import Edit, assigned_name, walk
from ...graph import Array, Node, Plain, Visit
from ...model.prices import Loss, Prices
from ...ops import arranging
from ...ops.backends import CUPY, NUMPY, backend_of
from ...ops.table import ROWS, by_name, row_of
from .. import guards
from ..change import Change
from ..site import Site
from ..spelling import starts_of, tuple_of, with_keyword
from ..steps import is_plain_map, keyword_of, method_call, parent_of, takes_dtype, value_of

_OTHER_NUMBERS: Prices = (Loss.OTHER_NUMBERS.of(),)


def _is_draw(node: Node) -> bool:
    return row_of(node.op).rule is arranging.random


def _takes_lengths(node: Node) -> bool:
    """Whether a draw takes each length as an argument, as `rand` does, and not a `size`."""
    return not ROWS[node.op].parameters


def _size(call: ast.Call, node: Node) -> list[ast.expr]:
    """Returns the arguments that give a draw's shape."""
    if _takes_lengths(node):
        return call.args
    return (
        keyword_of(call, "size") or call.args[ROWS[node.op].parameters.split().index("size") :][:1]
    )


def _dtype_given(call: ast.Call, node: Node) -> list[ast.expr]:
    """Returns a draw's `dtype`, and any other arguments that follow its size."""
    size, given = _size(call, node)[0], keyword_of(call, "dtype")
    if size in call.args and not _takes_lengths(node):
        given += call.args[call.args.index(size) + 1 :]
    return given


def _reshaped(visit: Visit, call: ast.Call) -> Any:
    """Returns the `reshape` that is called on a flat draw, if it spells out every length."""
    outer = method_call(visit, call, "reshape")
    is_spelt = isinstance(outer, ast.Call) and not outer.keywords and "-" not in ast.unparse(outer)
    return outer if is_spelt and outer in visit.nodes else None


def _is_a_variable(visit: Visit, tree: ast.expr) -> bool:
    owner = visit.values.get(getattr(tree, "value", None))
    return bool(reads(tree)) and type(owner) is not Library


def in_blocks(site: Site, visit: Visit, call: Any, node: Node) -> Change | None:
    """Draws blocks of rows into the result, where only elementwise steps follow the draw."""
    name, statement = assigned_name(visit.statement), visit.statement
    if not (name and _is_draw(node)) or name in reads(statement):
        return None
    shaping = _reshaped(visit, call)
    (drawn,), out = visit.nodes[shaping or call].outputs, visit.after[name]
    others = [n for n in site.nodes([visit]) if n.tree not in (call, shaping) and n.op != "load"]
    if type(out) is not Array or out.shape != drawn.shape or not (others or node.workspace):
        return None
    if not _only_maps_the_draw(visit, others):
        return None
    rows = drawn.shape[0] // site.aim.blocks(2 * drawn.nbytes + node.workspace, drawn.library)
    if not (rows and site.may_scribble(visit, name)):
        return None
    site.need_builtins(visit, "range", "len")
    if not (dtype := _dtype_of_result(visit, node, others, out)):
        return None
    xp = site.alias(visit, out.library)
    code = _loop(site, node, shaping, xp, dtype, 1 << rows.bit_length() - 1)
    terms = _guards(visit, node, others, xp)
    # NumPy cuts narrow integers from words of 32 bits, and drops the rest of a block's last word.
    if backend_of(drawn.library) is NUMPY and drawn.dtype.itemsize == 8:
        message, prices = "Draw the same numbers in blocks.", Prices()
    else:
        message, prices = "Draw the numbers in blocks.", _OTHER_NUMBERS
    return Change("swap", message, [visit], code, terms, prices=prices, computes=False)


def _only_maps_the_draw(visit: Visit, others: list[Node]) -> bool:
    """Whether a statement's other steps are elementwise, and read no older array."""
    if not all(map(is_plain_map, others)):
        return False
    is_starred = any(isinstance(part, ast.Starred) for part in walk(visit.statement))
    if is_starred or not guards.are_leaves_named(visit, [visit.statement]):
        return False
    return all(x.buffer.born >= visit.start for node in others for x in node.inputs)


def _casts(visit: Visit) -> list[ast.expr]:
    """Returns the dtype of the `astype` in which a statement ends, as a list of one or none."""
    value = value_of(visit.statement)
    return (
        [*value.args, *keyword_of(value, "dtype")][:1] if visit.nodes[value].op == "astype" else []
    )


def _variables(visit: Visit, nodes: list[Node]) -> list[Plain]:
    """Returns the numbers that steps compute with, and that are not written in their statement."""
    return [x for n in nodes for x in n.numbers if type(x) is Plain and x.born < visit.number]


def _dtype_of_result(visit: Visit, draw: Node, others: list[Node], out: Array) -> str | None:
    """Returns code for the dtype of the statement's result, or None if a variable may change it."""
    call: Any = draw.tree
    casts, given = _casts(visit), _dtype_given(call, draw)
    if any(_is_a_variable(visit, tree) for tree in given):  # a narrow dtype draws other numbers
        return None
    if casts or (given and not others):
        return piece(visit.text, [*casts, *given][0])
    inner = (n for n in others if n.op == "astype" and n.tree is not value_of(visit.statement))
    is_chosen = any(x.born < visit.number for node in inner for x in node.settings)
    may_vary = given or is_chosen or _variables(visit, others)
    return None if may_vary and out.dtype != bool else f'"{out.dtype}"'


def _loop(site: Site, draw: Node, shaping: Any, xp: str, dtype: str, rows: int) -> str:
    call: Any = draw.tree
    visit, text, statement = draw.visit, draw.visit.text, draw.visit.statement
    name, size, namer = assigned_name(statement), _size(call, draw), site.namer(visit)
    start, part = namer("start"), namer("part")
    lengths = [piece(text, tree) for tree in (shaping.args if shaping else size)]
    shape = tuple_of(lengths) if lengths[1:] else "".join(lengths)
    new_size = f"*{part}.shape" if _takes_lengths(draw) else f"{part}.shape"
    edits = [Edit(text.start(size[0]), text.end(size[-1]), new_size)]
    if shaping:
        edits.append(Edit(text.end(call), text.end(shaping), ""))
    own, *other_cells = site.inputs_in_each_run([visit])
    has_other_runs = bool(other_cells or own.is_repeated or site.visits_of(statement)[1:])
    # The `del` below needs a turn.
    may_be_empty = has_other_runs and any(map(reads, shaping.args if shaping else size))
    starts = starts_of(f"len({name})", rows, needs_a_turn=may_be_empty)
    lines = [
        f"{name} = {xp}.empty({shape}, {dtype})",
        f"for {start} in {starts}:",
        f"    {part} = {name}[{start} : {start} + {rows}]",
        f"    {part}[...] = {piece(text, value_of(statement), edits)}",
        f"del {start}, {part}",
    ]
    return with_comments("\n".join(lines), comments_in(text, statement))


def _guards(visit: Visit, draw: Node, others: list[Node], xp: str) -> list[Condition]:
    numbers = [*_variables(visit, others), *draw.numbers]
    terms = [Need.SCALAR.of(p, xp=xp) for p, x in guards.inputs_of([visit]).items() if x in numbers]
    kinds = (piece(visit.text, tree) for tree in _casts(visit) if _is_a_variable(visit, tree))
    return terms + [Need.NAMES_NUMBERS.of(k, xp=xp) for k in kinds if k not in vars(builtins)]


def converted(site: Site, visit: Visit, call: Any, node: Node) -> Change | None:
    """Moves the dtype of `astype` into CuPy's draws of counts, which gives the same numbers."""
    if node.op not in arranging.COUNTS or backend_of(node.outputs[0].library) is not CUPY:
        return None
    text, outer = visit.text, method_call(visit, call, "astype")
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
    """Draws in the dtype that the numbers are converted to, or in the narrowest that holds them."""
    if not _is_draw(node) or keyword_of(call, "dtype"):
        return None
    shaped = _reshaped(visit, call) or call
    outer = method_call(visit, shaped, "astype")
    if outer and outer.args and visit.nodes[outer].op == "astype":
        return _drawn_as_cast(visit, call, shaped, outer)
    parent, name = parent_of(visit.statement, shaped), ""
    if getattr(parent, "attr", "") not in ("sum", "mean", "std", "var"):  # these widen them again
        name = assigned_name(visit.statement) or ""
        if not name or parent is not visit.statement:
            return None
    if node.outputs[0].dtype.kind != "i":
        return None
    for dtype in map(np.dtype, ("int8", "int16", "int32")):
        if _holds(visit, call, dtype):
            return _narrowed(
                visit, dtype, [with_keyword(visit.text, call, f'dtype="{dtype}"')], name
            )
    return None


def _drawn_as_cast(visit: Visit, call: ast.Call, shaped: ast.Call, cast: ast.Call) -> Change | None:
    text, node, dtype = visit.text, visit.nodes[call], visit.nodes[cast].outputs[0].dtype
    if node.outputs[0].dtype.kind == "i":
        is_possible = _holds(visit, call, dtype)
    else:
        is_possible = takes_dtype(node) and dtype == "f4"
    if not is_possible or text.start(cast) != text.start(call):
        return None
    typing = with_keyword(text, call, f"dtype={piece(text, cast.args[0])}")
    return _narrowed(visit, dtype, [typing, Edit(text.end(shaped), text.end(cast), "")], "")


def _narrowed(visit: Visit, dtype: np.dtype[Any], edits: list[Edit], name: str) -> Change:
    """Returns the change for a narrower draw. `name` is any variable that gets its dtype."""
    code = code_of(visit.text, [visit.statement], edits)
    prices = (*_OTHER_NUMBERS, Loss.OVERFLOW.of(name)) if name else _OTHER_NUMBERS
    message = f"Draw the numbers as {dtype}."
    return Change("swap", message, [visit], code, prices=prices, overwrites=name, computes=False)


def _holds(visit: Visit, call: ast.Call, dtype: np.dtype[Any]) -> bool:
    """Whether a dtype has room for every number that a draw may give."""
    named = {str(keyword.arg): visit.values[keyword.value] for keyword in call.keywords}
    given = by_name(visit.nodes[call].op, [visit.values[tree] for tree in call.args], named)
    bounds = {name: given[name] for name in ("low", "high", "endpoint") if name in given}
    if dtype.kind not in "iu" or not all(type(x) is Plain and x.is_known for x in bounds.values()):
        return False
    values = {name: x.value for name, x in bounds.items()}
    low, high, endpoint = values.get("low"), values.get("high"), values.get("endpoint")
    low, high = (0, low) if high is None else (low, high)
    if low is None or high is None:
        return False
    limits = np.iinfo(dtype)
    return bool(limits.min <= low and (high if endpoint else high - 1) <= limits.max)
