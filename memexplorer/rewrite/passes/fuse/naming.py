"""Names a kernel and its parameters as a reader would: `stencil`, `up`, `dt_over_dx2`."""

import ast
import builtins
import functools
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ...code.emit import unused
from ...code.liveness import mentions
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
_LETTERS = "a b c d e f g h"
_LONGEST = 20


def function(
    kernel: Kernel, target: ast.expr | None, outputs: list[str], *, is_stencil: bool
) -> str:
    """Returns a name for a kernel, from what it computes or else the function that it stands in.

    `outputs` are the variables that it gives. It is never named after one of several.
    """
    first, last = kernel.visits[0], kernel.visits[-1]
    place = getattr(kernel.text.scope(first.statement), "name", "").strip("_")
    written = target or next(iter(getattr(last.statement, "targets", ())), None)
    is_whole = kernel.root is None or kernel.root is getattr(last.statement, "value", None)
    subject = _shared(kernel, written, noun) if written and is_whole and not outputs[1:] else ""
    verb = "stencil" if is_stencil else "update" if target else "fused"
    wishes = [[verb], [verb, subject]] if is_stencil else [[verb, subject or place]]
    wishes += [[verb, place, subject], [place, "kernel"]]
    spelt = (re.sub(r"[^A-Za-z0-9_]|^\d", "", "_".join(filter(None, words))) for words in wishes)
    taken = (kernel.site.notebook.taken, mentions(kernel.text.tree), first.frame.globals)
    return unused(" ".join(word.strip("_") for word in spelt), *taken)


def _shared(kernel: Kernel, tree: ast.expr, word_for: Callable[[ast.expr], str]) -> str:
    """Returns what an operand's name has in common with those in its repeats.

    That is `prev` for `u_prev` and `v_prev`, `Mom` for `Momx` and `Momy`, or perhaps nothing.
    """
    names = [word_for(each) for each in (tree, *kernel.twins.get(tree, ()))]
    if len(set(names)) == 1:
        return names[0]
    first, *others = (list(filter(None, name.split("_"))) for name in names)
    words = [word for word in first if all(word in other for other in others)]
    stems = {name[:-1] for name in names}
    common = "_".join(words) or (stems.pop() if len(stems) == 1 else "")
    return common if common.isidentifier() else ""


def parameters(
    kernel: Kernel, target: ast.expr | None, written: Array | None
) -> tuple[dict[str, str], bool]:
    """Returns a name for each parameter's code, and whether they are those of a stencil.

    The target comes first, then the arrays, and then the numbers.
    """
    trees, first = kernel.trees, ast.unparse(target) if target else ""
    keys = _in_order(kernel, first)
    variables = {key: tree.id for key, tree in trees.items() if isinstance(tree, ast.Name)}
    names = {
        key: name
        for key, name in variables.items()
        if name in kernel.computed or (key == name and _shared(kernel, trees[key], noun) == name)
    }
    taken = {*names, *kernel.computed, kernel.xp}
    sides = _sides(kernel, [key for key in keys if key not in names and key != first], written)
    for key in (key for key in keys if key not in names):
        wishes = _wishes_for(kernel, key, sides, is_target=key == first)
        taken.add(names.setdefault(key, unused(wishes, taken, vars(builtins))))
    return {key: names[key] for key in keys}, bool(sides)


def _wishes_for(kernel: Kernel, key: str, sides: dict[str, str], *, is_target: bool) -> str:
    """Returns the names that would suit a parameter, the best first."""
    tree, value = kernel.trees[key], kernel.values[key]
    nouns = list(map(noun, kernel.trees.values()))
    if type(value) is Plain or not value.ndim:
        return f"{_shared(kernel, tree, functools.partial(_phrase, kernel))} factor"
    if key not in sides and (common := _shared(kernel, tree, noun)) != noun(tree):
        return "out target" if is_target else f"{common} {_LETTERS}"
    if is_target and (sides or nouns.count(noun(tree)) > 1):
        return "out target"
    wish = sides.get(key) or noun(tree) or _verb(kernel, tree)
    is_ambiguous = key not in sides and nouns.count(wish) > 1
    if is_ambiguous and not _position(tree):
        return " ".join(f"{wish}_{letter}" for letter in _LETTERS.split())
    return _with_alternatives(wish + _position(tree) if is_ambiguous else wish)


def _in_order(kernel: Kernel, target: str) -> list[str]:
    def place(key: str) -> tuple[bool, bool]:
        return key != target, type(kernel.values[key]) is Plain and not kernel.has_effects

    return sorted(kernel.trees, key=place)


def _with_alternatives(wish: str) -> str:
    """Returns a wish, with others for where adding a number to it would read badly."""
    wishes = f"{wish} {wish}_" if wish in vars(builtins) else wish
    return f"{wishes} {wish}_again" if wish[-1].isdigit() else wishes


def noun(tree: ast.expr) -> str:
    """Returns the `w` of `self.w[1:]` or `params["w"]`."""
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
    """Returns the `_0` of `colour[..., 0]`."""
    items = elements(tree.slice) if isinstance(tree, ast.Subscript) else []
    numbers = (item.value for item in items if isinstance(item, ast.Constant))
    return "".join(f"_{number}" for number in numbers if type(number) is int)


def _sides(kernel: Kernel, keys: list[str], written: Array | None) -> dict[str, str]:
    """Returns `up`, `down` and so on, for slices of one array that differ in where they start."""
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
                _side(pair, start - centre)
                for pair, start, centre in zip(_SIDES[len(middle) - 1], starts, middle, strict=True)
                if start != centre
            ]
            found[key] = "_".join([array, *words] if len(groups) > 1 else words or ["centre"])
    return found


def _side(pair: tuple[str, str], distance: int) -> str:
    word = pair[1] if distance > 0 else pair[0]
    return f"{word}{abs(distance)}" if abs(distance) > 1 else word


def _middle(columns: list[tuple[int, ...]], target: list[int]) -> list[int]:
    """Returns a stencil's centre along each axis: by preference, where the target starts."""
    found = []
    for axis, starts in enumerate(columns):
        low, high = min(starts), max(starts)
        if len(target) == len(columns) and low <= target[axis] <= high:
            found.append(target[axis])
        else:
            found.append((low + high) // 2 if high - low > 1 else statistics.mode(starts))
    return found


def _starts(x: Any) -> list[int]:
    """Returns where a slice starts along each axis of its array, or nothing for another value."""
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
    """Returns a name for what a call or a product gives."""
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
    """Returns a name such as `dt_over_dx2` for `dt / dx**2`, or nothing if it would be long."""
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
