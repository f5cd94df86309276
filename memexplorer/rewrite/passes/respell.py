"""Spells for one tile the calls that depend on where it lies: rolls, filters and diagonals."""

import ast
from collections.abc import Callable
from typing import Any

from ..code.emit import BlockedError, operand, piece
from ..code.text import Edit, walk
from ..graph import Node, NotUnderstoodError, concrete
from ..ops.effect import axes_of
from .site import Site

_NEIGHBOURS = ("laplace", "sobel", "prewitt")


def _arguments(node: Node, *names: str) -> dict[str, ast.expr]:
    call: Any = node.tree
    return dict(zip(names, call.args, strict=False)) | {k.arg: k.value for k in call.keywords}


def _literal(node: Node, tree: ast.expr | None, default: Any = None) -> Any:
    try:
        return default if tree is None else ast.literal_eval(tree)
    except ValueError:
        raise BlockedError(f"`{piece(node.visit.text, tree)}` is not a literal") from None  # type: ignore[arg-type]


def diagonal(site: Site, node: Node, axis: int, start: str, lengths: tuple[str, str]) -> Edit:
    """`lengths` has code for the tile's, and for the whole axis's."""
    call: Any = node.tree
    text, shift = node.visit.text, f"{'-' * axis}{start}"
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
    """A roll or a filter needs some rows from beside the tile. `once` names a number."""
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
    shifts = [piece(text, each) for each in getattr(shift, "elts", [shift])]
    if ("axis" not in given and x.ndim > 1) or axes.count(axis) != 1:
        raise BlockedError
    if len(shifts) != len(axes) or len(axes) > 2:
        raise BlockedError
    others = dict(zip(axes, shifts, strict=True))
    xp, length = (
        site.alias(node.visit, x.library),
        f"{code}.shape[{axis}]" if axis else f"len({code})",
    )
    places = f"{xp}.roll({xp}.arange({length}), {others.pop(axis)})[{rows}]"
    code = f"{code}[{':, ' * axis}{places}]"
    return next((f"{xp}.roll({code}, {n}, axis={along})" for along, n in others.items()), code)


def _reach(node: Node, axis: int) -> str:
    """Code for how far a filter looks along an axis."""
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
    code += f"[{axis}]" * (type(value) in (tuple, list))
    return f"int({truncate} * {code} + 0.5)" if option == "sigma" else f"int({code} // 2)"


def _filtered(node: Node, axis: int, start: str, step: int, reach: str) -> str:
    """The filter runs on a wider slice, whose own edges are then cut off."""
    given, text = _arguments(node, "input"), node.visit.text
    lead, first = ":, " * axis, f"max({start} - {reach}, 0)"
    end = f"{start} + {step + int(reach) if reach.isdigit() else f'{step} + {reach}'}"
    wider = f"{operand(piece(text, given['input']))}[{lead}{first} : {end}]"
    code = piece(text, node.tree, [text.replace(given["input"], wider)])  # type: ignore[arg-type]
    return f"{code}[{lead}min({start}, {reach}) :][{lead}:{step}]"
