"""Spells for one tile what depends on where it lies: inputs, rolls, filters and diagonals."""

import ast
from collections.abc import Callable
from typing import Any

from ...code.emit import BlockedError, operand, piece
from ...code.text import Edit, Text, walk
from ...graph import Array, Node, NotUnderstoodError, Plain, concrete
from ...ops.effect import axes_of
from ..site import Site
from ..spelling import length_of, part_of
from ..steps import elements

_NEIGHBOURS = ("laplace", "sobel", "prewitt")  # these filters reach one element each way


def _arguments(node: Node, *names: str) -> dict[str, ast.expr]:
    call: Any = node.tree
    return dict(zip(names, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}


def _literal(node: Node, tree: ast.expr | None, default: Any = None) -> Any:
    try:
        return default if tree is None else ast.literal_eval(tree)
    except ValueError:
        raise BlockedError(f"`{piece(node.visit.text, tree)}` is not a literal") from None  # type: ignore[arg-type]


def sliced(text: Text, tree: Any, x: Array, axis: int, rows: str) -> Edit:
    """Returns the edit that slices an input, as in `a[rows, None]` or else `a[1:][rows]`."""
    if x.node and x.node.op == "view":
        if getattr(tree.slice, "value", None) is ...:
            return text.replace(tree.slice, f"{':, ' * axis}{rows}")
        items = elements(tree.slice)
        values = [x.node.visit.values.get(item) for item in items]
        kinds = [type(v.value if type(v) is Plain else v) for v in values]
        axes = [item for item, kind in zip(items, kinds, strict=True) if kind is not int]
        is_spelt = set(kinds) <= {slice, type(None), int} and len(axes) > axis
        if is_spelt and text.of(axes[axis]).strip() == ":":
            return text.replace(axes[axis], rows)
    return Edit(text.end(tree), text.end(tree), f"[{':, ' * axis}{rows}]")


def diagonal(site: Site, node: Node, axis: int, start: str, lengths: tuple[str, str]) -> Edit:
    """Returns the edit that moves a call's diagonal with the tile.

    `lengths` has code for the length of the tile, and for that of the whole axis.
    """
    call: Any = node.tree
    text, shift = node.visit.text, f"-{start}" if axis else start
    if not node.inputs:
        xp, sides = site.alias(node.visit, node.outputs[0].library), lengths[:: -1 if axis else 1]
        options = "".join(f", {text.of(keyword)}" for keyword in call.keywords)
        return text.replace(call, f"{xp}.eye({', '.join(sides)}, {shift}{options})")
    if node.writes:
        end = text.end(call.args[0])
        return Edit(end, end, f"[{start}:]" if axis else f"[:, {start}:]")
    if given := [*call.args[1:], *(keyword.value for keyword in call.keywords)]:
        return text.replace(given[0], f"{operand(text.of(given[0]))} {'+-'[axis]} {start}")
    return Edit(text.end(call) - 1, text.end(call) - 1, f", {shift}")


def sideways(
    site: Site, node: Node, axis: int, rows: str, start: str, step: int, once: Callable[..., str]
) -> str:
    """Returns code for one tile of a roll or a filter, which needs rows from beside the tile.

    `once` gives a variable that is set to a number before the loop.
    """
    try:
        if node.op == "roll":
            return _rolled(site, node, axis, rows)
        site.need_builtins(node.visit, "max", "min", "int")
        reach = _reach(node, axis)
        return _filtered(node, axis, start, step, once("halo", reach) if "(" in reach else reach)
    except (NotUnderstoodError, KeyError, ValueError):
        raise BlockedError from None


def _rolled(site: Site, node: Node, axis: int, rows: str) -> str:
    given, text = _arguments(node, "a", "shift", "axis"), node.visit.text
    x, code = node.inputs[0], operand(piece(text, given["a"]))
    axes, shift = axes_of(_literal(node, given.get("axis")), x.ndim), given["shift"]
    shifts = [piece(text, each) for each in elements(shift)]
    if ("axis" not in given and x.ndim > 1) or axes.count(axis) != 1:
        raise BlockedError
    if len(shifts) != len(axes) or len(axes) > 2:
        raise BlockedError
    others = dict(zip(axes, shifts, strict=True))
    xp, length = site.alias(node.visit, x.library), length_of(code, axis)
    places = f"{xp}.roll({xp}.arange({length}), {others.pop(axis)})[{rows}]"
    code = part_of(code, axis, places)
    return next((f"{xp}.roll({code}, {n}, axis={along})" for along, n in others.items()), code)


def _reach(node: Node, axis: int) -> str:
    """Returns code for how far a filter looks along an axis."""
    name, text = node.op.removeprefix("ndimage."), node.visit.text
    option = "sigma" if "gaussian" in name else "size" if "filter" in name else "weights"
    given = _arguments(node, "input", option)
    if "axes" in given or any(isinstance(part, ast.Starred) for part in walk(node.tree)):
        raise BlockedError
    if "wrap" in str(_literal(node, given.get("mode"))):
        raise BlockedError("a filter that wraps round needs the whole axis")
    if name in _NEIGHBOURS:
        return "1"
    tree: Any = given[option]
    if option == "weights":
        code = piece(text, tree)
        return f"len({code})" if name.endswith("1d") else f"{operand(code)}.shape[{axis}]"
    tree = tree.elts[axis] if isinstance(tree, ast.Tuple | ast.List) else tree
    code, value = operand(piece(text, tree)), node.visit.values[tree]
    truncate = _literal(node, given.get("truncate"), 4.0)
    if isinstance(tree, ast.Constant):
        size = concrete(value)
        return str(int(truncate * size + 0.5) if option == "sigma" else size // 2)
    if any(isinstance(part, ast.Call | ast.NamedExpr) for part in walk(tree)):
        raise BlockedError(f"`{code}` is not a plain number")
    if type(value) in (tuple, list):
        code += f"[{axis}]"
    return f"int({truncate} * {code} + 0.5)" if option == "sigma" else f"int({code} // 2)"


def _filtered(node: Node, axis: int, start: str, step: int, reach: str) -> str:
    """Returns code that runs a filter on a wider slice, and then cuts that slice's edges off."""
    given, text = _arguments(node, "input"), node.visit.text
    lead, first = ":, " * axis, f"max({start} - {reach}, 0)"
    end = f"{start} + {step + int(reach) if reach.isdigit() else f'{step} + {reach}'}"
    wider = f"{operand(piece(text, given['input']))}[{lead}{first} : {end}]"
    code = piece(text, node.tree, [text.replace(given["input"], wider)])  # type: ignore[arg-type]
    return f"{code}[{lead}min({start}, {reach}) :][{lead}:{step}]"
