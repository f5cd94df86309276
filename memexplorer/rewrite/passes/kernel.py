"""Spells statements as the body of a `cupy.fuse` function, and names its parameters."""

import ast
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ...core.operands import Library
from .. import emit
from ..emit import BlockedError, piece
from ..graph import Array, Closure, Plain, Turn
from ..liveness import mentions, reads
from ..ops.table import ELEMENTWISE, OPERATORS, ROWS
from ..text import assigned_name, base_of, is_path, walk
from .site import Site, is_pure

_FEWEST_RESULTS = 4096  # a fused reduction with fewer leaves the GPU idle
_SIDES = (
    [("left", "right")],
    [("up", "down"), ("left", "right")],
    [("up", "down"), ("left", "right"), ("front", "back")],
)
_WORDS = {"2": "two", "3": "three", "4": "four", "0.5": "half"}
_MARK = "\0{}\0"


def operands(turn: Turn, tree: Any) -> list[ast.expr]:
    if isinstance(tree, ast.Call):
        is_method = type(turn.values.get(getattr(tree.func, "value", None))) is Array  # type: ignore[arg-type]
        given = [tree.func.value, *tree.args] if is_method else tree.args  # type: ignore[attr-defined]
        return given if turn.nodes[tree].op in ELEMENTWISE - {"astype"} else given[:1]
    return [part for part in ast.iter_child_nodes(tree) if isinstance(part, ast.expr)]


def is_fusable(turn: Turn, tree: Any) -> bool:
    node = turn.nodes.get(tree)
    if not node or node.op not in ELEMENTWISE or not ROWS[node.op].fuses or node.writes:
        return False
    if (
        node.is_fused
        or not node.is_direct
        or node.outputs[0].library != "cupy"
        or not node.outputs[0].ndim
    ):
        return False
    if getattr(tree, "keywords", None) or len(getattr(tree, "ops", "1")) > 1:
        return False
    if node.op == "astype" and not _is_constant(turn, tree.args[-1]):
        return False
    values = [turn.values.get(part) for part in operands(turn, tree)]
    numbers = [x.value for x in values if type(x) is Plain]
    if len(numbers) + len(node.inputs) != len(values) or any(
        type(n) in (bool, str, type(None)) for n in numbers
    ):
        return False
    # A small integer or a mask beside a number gets another dtype inside a kernel.
    data = node.inputs[node.op == "where" :]
    return bool(data) and not (
        numbers
        and all(x.dtype.kind in "biu" and x.dtype.itemsize < 4 for x in data)
        and node.outputs[0].dtype.kind != "b"
    )


def _is_constant(turn: Turn, tree: ast.expr) -> bool:
    """A literal dtype, such as `"f4"`, `float` or `cp.float32`."""
    is_named = type(turn.values.get(getattr(tree, "value", None))) is Library  # type: ignore[arg-type]
    return (
        isinstance(tree, ast.Constant)
        or is_named
        or getattr(tree, "id", "") in ("int", "float", "bool")
    )


def reduction_under(turn: Turn, tree: Any) -> ast.expr | None:
    """A reduction along literal axes, if all that follows it takes only its result and literals."""
    while is_fusable(turn, tree):
        variables = [part for part in operands(turn, tree) if reads(part)]
        if len(variables) != 1:
            return None
        tree = variables[0]
    node = turn.nodes.get(tree)
    if (
        not node
        or node.op in ELEMENTWISE
        or node.op not in ROWS
        or not ROWS[node.op].fuses
        or node.is_fused
    ):
        return None
    (x,), (out,) = node.inputs, node.outputs
    if (
        out.library != "cupy"
        or out.size < _FEWEST_RESULTS
        or out.ndim == x.ndim
        or not node.is_direct
    ):
        return None
    is_norm = node.op == "linalg.norm"
    if _axis_of(turn, tree) is None or (
        is_norm and (x.dtype.kind != "f" or out.ndim != x.ndim - 1)
    ):
        return None
    return (
        tree
        if is_fusable(turn, operands(turn, tree)[0])
        or isinstance(operands(turn, tree)[0], ast.Name)
        else None
    )  # type: ignore[no-any-return]


def _axis_of(turn: Turn, call: ast.Call) -> ast.expr | None:
    rest = [arg for arg in call.args if arg is not operands(turn, call)[0]]
    if turn.nodes[call].op == "linalg.norm" and rest:
        return None
    given = [*rest, *(keyword.value for keyword in call.keywords)]
    is_axis = len(given) == 1 and all(keyword.arg == "axis" for keyword in call.keywords)
    return given[0] if is_axis and not reads(given[0]) else None


class Kernel:
    """Its lines have marks in place of parameters, whose names depend on all of them."""

    def __init__(self, site: Site, turns: list[Turn], xp: str) -> None:
        self.site, self.turns, self.xp, self.text = site, turns, xp, turns[0].text
        self.trees: dict[str, ast.expr] = {}  # the parameters, by their code
        self.values: dict[str, Any] = {}
        self.computed: dict[str, Any] = {}
        self.mentioned: set[str] = set()
        self.operations, self.is_stencil = 0, False
        self.reduction: ast.expr | None = None
        self._lines: list[tuple[str, str, list[str]]] = []  # each with its head and comments
        self._definitions: dict[ast.AST, int] = {}  # the place of each nested function's line
        self._is_nested = False

    def step(self, turn: Turn) -> None:
        statement: Any = turn.statement
        if name := assigned_name(statement):
            head = f"{name} = "
        elif sign := OPERATORS[type(statement.op)][1]:
            head, name, self.operations = (
                f"{statement.target.id} {sign}= ",
                statement.target.id,
                self.operations + 1,
            )
        else:
            raise BlockedError
        self._lines.append((head, self._spell(turn, statement.value), self._comments(turn)))
        self.computed[name] = turn.after[name]
        self.mentioned |= mentions(statement)

    def finish(self, turn: Turn, root: ast.expr) -> None:
        self.reduction = reduction_under(turn, root)
        self._lines.append(("", self._spell(turn, root), self._comments(turn, inside=False)))

    def define(self, turn: Turn) -> None:
        tree: Any = turn.statement
        if tree.decorator_list or tree.args.defaults or tree.args.kwonlyargs or tree.args.vararg:
            raise BlockedError
        self._definitions[tree], self.computed[tree.name] = len(self._lines), None
        self._lines.append(("def", "", self._comments(turn, inside=False)))

    def _comments(self, turn: Turn, *, inside: bool = True) -> list[str]:
        index, statement = turn.block.index(turn), turn.statement
        is_first = turn is self.turns[0] or not index
        start = (
            statement.lineno
            if is_first and not self._is_nested
            else self.text.first_line(statement)
        )
        if not is_first:
            start = turn.block[index - 1].statement.end_lineno + 1  # type: ignore[operator]
        above = (line.strip() for line in self.text.lines[start - 1 : statement.lineno - 1])
        beside = emit.comments_in(self.text, statement) if inside else []
        return [*(f"{line}\n" for line in above if line), *beside]

    def _spell(self, turn: Turn, tree: Any) -> str:
        function = turn.values.get(getattr(tree, "func", None))  # type: ignore[arg-type]
        if type(function) is Closure and function.tree in self._definitions:
            return self._nested_call(turn, tree, function)
        if tree is not self.reduction and not is_fusable(turn, tree):
            return self._leaf(turn, tree)
        self.operations += 1
        node, parts, xp = turn.nodes[tree], operands(turn, tree), self.xp
        codes = [self._spell(turn, part) for part in parts]
        if tree is self.reduction:
            axis = f"axis={piece(self.text, _axis_of(turn, tree))}"  # type: ignore[arg-type]
            if node.op == "linalg.norm":
                self.operations += 2
                return f"{xp}.sqrt({xp}.sum({xp}.square({codes[0]}), {axis}))"
            return f"{xp}.{node.op}({codes[0]}, {axis})"
        if node.op == "astype":
            dtype = tree.args[-1]
            spelt = (
                f"{xp}.{dtype.attr}" if isinstance(dtype, ast.Attribute) else self.text.of(dtype)
            )
            return f"{_tight(codes[0])}.astype({spelt})"
        if node.op == "power" and isinstance(tree, ast.BinOp):
            # CuPy has exact kernels for these two, and a kernel's `**` takes no number on its left.
            if short := {2: "square", 0.5: "sqrt"}.get(
                getattr(tree.right, "value", None) if isinstance(tree.right, ast.Constant) else None
            ):  # type: ignore[arg-type]
                if node.inputs[0].dtype.kind in "fc":
                    return f"{xp}.{short}({codes[0]})"
            if type(turn.values[tree.left]) is Plain:
                return f"{xp}.power({codes[0]}, {codes[1]})"
        if isinstance(tree, ast.Call):
            return f"{xp}.{node.op}({', '.join(codes)})"
        edits = [
            self.text.replace(part, code)
            if isinstance(part, ast.BinOp | ast.UnaryOp | ast.Compare) and not _is_tight(code)
            else self.text.rename(part, code)
            for part, code in zip(parts, codes, strict=True)
        ]
        return self.text.of(tree, edits)

    def _leaf(self, turn: Turn, tree: ast.expr) -> str:
        value, names = turn.values.get(tree), reads(tree)
        if isinstance(tree, ast.Name) and tree.id in self.computed:
            return tree.id
        if type(value) is Plain and not names:
            return self.text.of(tree)
        is_number = type(value) is Plain and not isinstance(value.value, str | bool | type(None))
        is_array = type(value) is Array and (value.library == "cupy" or not value.ndim)
        if self._is_nested or names & self.computed.keys() or not (is_number or is_array):
            raise BlockedError
        key = ast.unparse(tree)
        if not all(
            is_pure(node, turn.start)
            for node in self.site.profile.graph.nodes[slice(*turn.times[tree])]
        ):
            key += " " * sum(
                other.strip() == key for other in self.trees
            )  # each call gives another value
            self.is_drawn = True
        self.trees.setdefault(key, tree)
        self.values.setdefault(key, value)
        return _MARK.format(list(self.trees).index(key))

    def _nested_call(self, turn: Turn, call: ast.Call, function: Closure) -> str:
        """A function that is defined among the statements moves into the kernel with them."""
        tree: Any = function.tree
        start, end = turn.times[call]
        turns = [
            t
            for t in self.site.profile.graph.turns
            if t.frame.tree is tree and t.parent is turn and start <= t.start <= end
        ]
        if (
            call.keywords
            or self._is_nested
            or not turns
            or any(type(turn.values[arg]) is not Array for arg in call.args)
        ):
            raise BlockedError
        arguments = [self._spell(turn, arg) for arg in call.args]
        outer = (self._lines, self.computed)
        self._lines, self.computed, self._is_nested = (
            [],
            dict.fromkeys(arg.arg for arg in tree.args.args),
            True,
        )
        *steps, last = turns[-1].block
        for step in steps:
            if not assigned_name(step.statement) or not is_fusable(step, step.statement.value):  # type: ignore[attr-defined]
                raise BlockedError
            self.step(step)
        if not isinstance(last.statement, ast.Return) or not last.statement.value:
            raise BlockedError
        self._lines.append(
            ("return ", self._spell(last, last.statement.value), self._comments(last))
        )
        body = self._spelt(self._lines, {}, emit.WIDTH - 8)
        (self._lines, self.computed), self._is_nested = outer, False
        head = f"def {tree.name}({', '.join(arg.arg for arg in tree.args.args)}):"
        place = self._definitions[tree]
        self._lines[place] = (
            "def",
            "\n".join([head, *map(emit.indented, body)]),
            self._lines[place][2],
        )
        return f"{tree.name}({', '.join(arguments)})"

    def lines(self, names: dict[str, str], ending: tuple[str, list[str]]) -> list[str]:
        """The body. `ending` is the head of its last line, and the variables that it gives."""
        lines, (head, outputs) = list(self._lines), ending
        if not outputs or (lines[-1][0] == f"{outputs[0]} = " and not outputs[1:]):
            lines[-1] = (head, *lines[-1][1:])
        elif head == "return ":
            lines.append((head, ", ".join(outputs), []))
        else:
            raise BlockedError
        if any(line[:2] == ("def", "") for line in lines):
            raise BlockedError
        return self._spelt(lines, names, emit.WIDTH - 4)

    def _spelt(
        self, lines: list[tuple[str, str, list[str]]], names: dict[str, str], room: int
    ) -> list[str]:
        found, keys = [], list(self.trees)
        for head, code, comments in lines:
            code = re.sub(_MARK.format(r"(\d+)"), lambda mark: names[keys[int(mark[1])]], code)
            above = [comment.strip() for comment in comments if comment.endswith("\n")]
            if head == "def":
                found += ["", *above, code, ""][not found :]
            else:
                code = emit.one_line(code) if "\n" in code else code
                found += [
                    *above,
                    emit.with_comments(emit.statement(head, code, room), comments[len(above) :]),
                ]
        return found

    def noun(self, tree: ast.expr) -> str:
        """The `w` of `self.w[1:]` or `params["w"]`."""
        if isinstance(tree, ast.Subscript) and isinstance(
            key := getattr(tree.slice, "value", 0), str
        ):
            return key if key.isidentifier() else self.noun(tree.value)
        if isinstance(tree, ast.Subscript) or getattr(tree, "attr", "") == "T":
            return self.noun(tree.value) + "_T" * isinstance(tree, ast.Attribute)  # type: ignore[attr-defined]
        return getattr(tree, "id", None) or getattr(tree, "attr", "")  # type: ignore[return-value]

    def name_parameters(self, target: ast.expr | None, written: Array | None) -> dict[str, str]:
        """A name for each parameter's code: the target first, then arrays, then numbers."""
        if target is not None:
            self.trees.setdefault(ast.unparse(target), target)
            self.values.setdefault(ast.unparse(target), written)
        first = ast.unparse(target) if target else ""
        keys = sorted(
            self.trees,
            key=lambda key: (
                key != first,
                type(self.values[key]) is Plain and not key.endswith(" ") and not self.is_drawn,
            ),
        )
        names = {key: key for key in keys if isinstance(self.trees[key], ast.Name)}
        taken = {*names, *self.computed, self.xp}
        sides = self._sides([key for key in keys if key not in names and key != first], written)
        for key in (key for key in keys if key not in names):
            tree, value = self.trees[key], self.values[key]
            is_shared = key == first and (
                sides or any(self.noun(self.trees[k]) == self.noun(tree) for k in keys if k != key)
            )
            if type(value) is Plain or not value.ndim:
                wish = f"{_phrase(tree, self)} factor".strip()
            else:
                wish = (
                    "out target"
                    if is_shared
                    else sides.get(key) or self.noun(tree) or _verb(self.turns, tree)
                )
            taken.add(names.setdefault(key, emit.unused(wish, taken)))
        return {key: names[key] for key in keys}

    is_drawn = False

    def _sides(self, keys: list[str], written: Array | None) -> dict[str, str]:
        """`up`, `down` and so on, for slices of one array that differ in where they start."""
        groups: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for key in keys:
            if starts := _starts(self.values[key]):
                groups[self.noun(self.trees[key])][key] = starts
        groups = {
            noun: group
            for noun, group in groups.items()
            if len(group) > 1 and len({len(s) for s in group.values()}) == 1
        }
        found = {}
        for noun, group in groups.items():
            columns = list(zip(*group.values(), strict=True))
            middle = [
                (min(c) + max(c)) // 2 if max(c) - min(c) > 1 else statistics.mode(c)
                for c in columns
            ]
            if written and len(own := _starts(written)) == len(middle):
                middle = [
                    o if min(c) <= o <= max(c) else m
                    for o, m, c in zip(own, middle, columns, strict=True)
                ]
            for key, starts in group.items():
                words = [
                    pair[start > centre] + str(abs(start - centre)) * (abs(start - centre) > 1)
                    for pair, start, centre in zip(
                        _SIDES[len(middle) - 1], starts, middle, strict=True
                    )
                    if start != centre
                ]
                found[key] = "_".join(
                    [noun] * (len(groups) > 1) + (words or ["centre"][: len(groups) == 1])
                )
        self.is_stencil = bool(found)
        return found


def _starts(x: Any) -> list[int]:
    """Where a slice with all of its array's axes starts along each."""
    if (
        type(x) is not Array
        or not x.node
        or x.node.op != "view"
        or not isinstance(x.node.tree, ast.Subscript)
    ):
        return []
    index = x.node.turn.values.get(x.node.tree.slice)
    items = list(index) if type(index) is tuple else [index]
    base = x.node.inputs[0]
    if (
        not 0 < base.ndim <= 3
        or len(items) > base.ndim
        or not all(type(i) in (slice, Plain) for i in items)
    ):
        return []
    firsts = [(item.start if type(item) is slice else item).value or 0 for item in items]
    if not all(type(first) is int for first in firsts):
        return []
    return [*firsts, *[0] * (base.ndim - len(firsts))]


def _is_tight(code: str) -> bool:
    return emit.operand(plain := re.sub("\0", "_", code)) == plain


def _tight(code: str) -> str:
    return code if _is_tight(code) else f"({code})"


def _verb(turns: Iterable[Turn], tree: ast.expr) -> str:
    """A name for what a call or a product gives."""
    if isinstance(tree, ast.Call):
        name = getattr(tree.func, "attr", None) or getattr(tree.func, "id", "")
        subject = (
            base_of(tree.args[0])
            if tree.args and is_path(base_of(tree.args[0]))
            else getattr(tree.func, "value", None)
        )
        is_array = any(type(turn.values.get(subject)) is Array for turn in turns)  # type: ignore[arg-type]
        name = {"dot": "product", "matmul": "product", "roll": "rolled"}.get(name, name)
        return (
            f"{getattr(subject, 'id', '')}_{name}".lstrip("_")
            if is_array and name != "product"
            else name or "values"
        )
    return "product" if any(isinstance(node, ast.MatMult) for node in walk(tree)) else "values"


def _phrase(tree: ast.expr, kernel: Kernel) -> str:
    """`dt_over_dx2` for `dt / dx**2`, or nothing where that would be long."""
    match tree:
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))):
            words = [f"{_phrase(left, kernel)}{power}" * bool(_phrase(left, kernel))]
        case ast.BinOp(ast.Constant(1), ast.Div(), right):
            words = ["inv", _phrase(right, kernel)]
        case ast.BinOp(left, ast.Mult() | ast.Div() as op, right):
            words = [
                _phrase(left, kernel),
                *["over"] * isinstance(op, ast.Div),
                _phrase(right, kernel),
            ]
        case ast.UnaryOp(ast.USub(), part):
            words = ["minus", _phrase(part, kernel)]
        case ast.Constant(value):
            words = [_WORDS.get(f"{value:g}", "")]
        case ast.Call():
            words = [_verb(kernel.turns, tree)]
        case _:
            words = [kernel.noun(tree)]
    phrase = "_".join(words)
    return phrase if all(words) and len(phrase) <= 20 else ""
