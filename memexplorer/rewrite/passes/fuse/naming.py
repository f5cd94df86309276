"""Names a kernel's parameters as a reader would: `up`, `left`, `dt_over_dx2`."""

import ast
import builtins
import statistics
from collections import defaultdict
from typing import Any

from ...code.emit import unused
from ...code.text import base_of, is_path, walk
from ...graph import Array, Plain
from ..steps import elements
from .kernel import Kernel

_SIDES = (
    [("left", "right")],
    [("up", "down"), ("left", "right")],
    [("up", "down"), ("left", "right"), ("front", "back")],
)
_WORDS = {2: "two", 3: "three", 4: "four", 0.5: "half"}
_VERBS = {"dot": "product", "matmul": "product", "roll": "rolled", "round": "rounded"}
_LONGEST = 20


def parameters(
    kernel: Kernel, target: ast.expr | None, written: Array | None
) -> tuple[dict[str, str], bool]:
    """A name for each parameter's code, and whether they are those of a stencil.

    The target comes first, then the arrays, and then the numbers.
    """
    trees, values, first = kernel.trees, kernel.values, ast.unparse(target) if target else ""
    keys = sorted(
        trees, key=lambda k: (k != first, type(values[k]) is Plain and not kernel.has_effects)
    )
    names = {key: key for key in keys if isinstance(trees[key], ast.Name)}
    taken = {*names, *kernel.computed, kernel.xp}
    sides = _sides(kernel, [key for key in keys if key not in names and key != first], written)
    nouns = [noun(tree) for tree in trees.values()]
    for key in (key for key in keys if key not in names):
        tree, value = trees[key], values[key]
        if type(value) is Plain or not value.ndim:
            wishes = f"{_phrase(kernel, tree)} factor"
        elif key == first and (sides or nouns.count(noun(tree)) > 1):
            wishes = "out target"
        else:
            wish = sides.get(key) or noun(tree) or _verb(kernel, tree)
            wish += _position(tree) * (key not in sides and nouns.count(wish) > 1)
            wishes = f"{wish} {wish}_" if wish in vars(builtins) else wish
            wishes += f" {wish}_again" * wish[-1].isdigit()
        taken.add(names.setdefault(key, unused(wishes, taken, vars(builtins))))
    return {key: names[key] for key in keys}, bool(sides)


def noun(tree: ast.expr) -> str:
    """The `w` of `self.w[1:]` or `params["w"]`."""
    match tree:
        case ast.Subscript(_, ast.Constant(str(key))) if key.isidentifier():
            return key
        case ast.Subscript(inner) | ast.Call(ast.Attribute(inner, "ravel" | "reshape")):
            return noun(inner)
        case ast.Attribute(inner, "T"):
            return f"{noun(inner)}_T"
        case ast.Attribute(_, name) | ast.Name(name):
            return name
    return ""


def _position(tree: ast.expr) -> str:
    """The `_0` of `colour[..., 0]`."""
    items = elements(tree.slice) if isinstance(tree, ast.Subscript) else []
    numbers = (item.value for item in items if isinstance(item, ast.Constant))
    return "".join(f"_{number}" for number in numbers if type(number) is int)


def _sides(kernel: Kernel, keys: list[str], written: Array | None) -> dict[str, str]:
    """`up`, `down` and so on, for slices of one array that differ in where they start."""
    groups: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for key in keys:
        if starts := _starts(kernel.values[key]):
            groups[noun(kernel.trees[key])][key] = starts
    groups = {
        array: group
        for array, group in groups.items()
        if len(group) > 1 and len(set(map(len, group.values()))) == 1
    }
    found = {}
    for array, group in groups.items():
        middle = _middle(list(zip(*group.values(), strict=True)), _starts(written))
        for key, starts in group.items():
            words = [
                pair[start > centre] + str(abs(start - centre)) * (abs(start - centre) > 1)
                for pair, start, centre in zip(_SIDES[len(middle) - 1], starts, middle, strict=True)
                if start != centre
            ]
            found[key] = "_".join([array, *words] if len(groups) > 1 else words or ["centre"])
    return found


def _middle(columns: list[tuple[int, ...]], target: list[int]) -> list[int]:
    """Along each axis: where the target starts, if that is among the others."""
    found = []
    for axis, starts in enumerate(columns):
        low, high = min(starts), max(starts)
        if len(target) == len(columns) and low <= target[axis] <= high:
            found.append(target[axis])
        else:
            found.append((low + high) // 2 if high - low > 1 else statistics.mode(starts))
    return found


def _starts(x: Any) -> list[int]:
    """Where a slice starts along each axis of its array; or nothing, if it is no such slice."""
    node = x.node if type(x) is Array else None
    if not node or node.op != "view" or not isinstance(node.tree, ast.Subscript):
        return []
    index, rank = node.visit.values.get(node.tree.slice), node.inputs[0].ndim
    items = index if type(index) is tuple else (index,)
    firsts = [item.start if type(item) is slice else None for item in items]
    starts = [first.value or 0 if type(first) is Plain else None for first in firsts]
    if not len(starts) <= rank <= len(_SIDES) or any(type(start) is not int for start in starts):
        return []
    return [start or 0 for start in starts] + [0] * (rank - len(starts))


def _verb(kernel: Kernel, tree: ast.expr) -> str:
    """A name for what a call or a product gives."""
    if not isinstance(tree, ast.Call):
        return "product" if any(isinstance(n, ast.MatMult) for n in walk(tree)) else "values"
    verb, subject = _VERBS.get(name := noun(tree.func), name), getattr(tree.func, "value", None)
    if tree.args and is_path(base_of(tree.args[0])):
        subject = base_of(tree.args[0])
    is_array = any(type(visit.values.get(subject)) is Array for visit in kernel.visits)
    if is_array and verb != "product" and isinstance(subject, ast.Name):
        return f"{subject.id}_{verb}"
    return verb or "values"


def _phrase(kernel: Kernel, tree: ast.expr) -> str:
    """`dt_over_dx2` for `dt / dx**2`, or nothing where that would be long."""
    match tree:
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))):
            words = [(base := _phrase(kernel, left)) and f"{base}{power}"]
        case ast.BinOp(ast.Constant(1), ast.Div(), right):
            words = ["inv", _phrase(kernel, right)]
        case ast.BinOp(left, ast.Div(), right):
            words = [_phrase(kernel, left), "over", _phrase(kernel, right)]
        case ast.BinOp(left, ast.Mult(), right):
            words = [_phrase(kernel, left), _phrase(kernel, right)]
        case ast.UnaryOp(ast.USub(), part):
            words = ["minus", _phrase(kernel, part)]
        case ast.Constant(int() | float() as value):
            words = [_WORDS.get(value, "")]
        case ast.Call():
            words = [_verb(kernel, tree)]
        case _:
            words = [noun(tree)]
    phrase = "_".join(words)
    return phrase if all(words) and len(phrase) <= _LONGEST else ""
