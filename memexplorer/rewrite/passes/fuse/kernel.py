"""Spells statements as the body of a `cupy.fuse` function."""

import ast
import math
import re
from collections.abc import Set
from typing import Any, NamedTuple

from ....core.operands import Library
from ...code import emit
from ...code.emit import BlockedError, piece
from ...code.liveness import mentions, reads
from ...code.text import WIDTH, assigned_name
from ...graph import Array, Buffer, Closure, Node, Plain, Visit
from ...model.rounding import is_float
from ...ops.table import ELEMENTWISE, OPERATORS, ROWS
from ..site import Site
from ..steps import is_pure, operands, value_of

_FEWEST_RESULTS = 4096  # a fused reduction with fewer leaves the GPU idle
_NOT_NUMBERS = (bool, str, type(None))
_EXACT_POWERS = {2: "square", 0.5: "sqrt"}  # CuPy's `**` has kernels of its own for these
ONE = "one"
_ADDING = ("add", "subtract")
_PASSING = ("load", "negative", "positive", "where", "astype", "abs", "absolute", "conj")
_MARK = "\0{}\0"


def is_fusable(visit: Visit, tree: Any) -> bool:
    node = visit.nodes.get(tree)
    if not node or node.op not in ELEMENTWISE or not ROWS[node.op].fuses or node.writes:
        return False
    (out,) = node.outputs
    if node.is_fused or not node.is_direct or out.library != "cupy" or not out.ndim:
        return False
    if getattr(tree, "keywords", None) or len(getattr(tree, "ops", "1")) > 1:
        return False
    if node.op == "astype" and not _is_literal_dtype(visit, tree.args[-1]):
        return False
    if node.op == "astype" and node.inputs[0].dtype.kind == "c" != out.dtype.kind:
        return False
    values = [visit.values.get(part) for part in _step(visit, tree)[1]]
    numbers = [x.value for x in values if type(x) is Plain and type(x.value) not in _NOT_NUMBERS]
    data = node.inputs[node.op == "where" :]
    if not data or len(numbers) + len(node.inputs) != len(values):
        return False
    return not _is_mistyped(node) or out.dtype == float


def contractible(nodes: list[Node]) -> list[Node]:
    """The steps that a compiler may join with the sum after them, and round once for both."""
    makers: dict[Buffer, list[Node]] = {}
    found: list[Node] = []
    for node in (node for node in nodes if node.op in (*ELEMENTWISE, *_PASSING)):
        earlier = [maker for x in node.inputs for maker in makers.get(x.buffer, ())]
        if node.op in _ADDING:
            found += earlier
        if node.op != "load" and is_float(node):
            is_exact = node.op in (*_ADDING, "maximum", "minimum", "clip") or _doubles(node)
            is_exact = is_exact or _ends_in_a_sum(node)
            own = earlier if node.op in _PASSING else [] if is_exact else [node]
            makers[node.outputs[0].buffer] = own
    return list(dict.fromkeys(found))


def _ends_in_a_sum(node: Node) -> bool:
    """A complex product does. Multiplying it by `ONE` would only turn an infinity into a NaN."""
    is_square = node.op == "power" and [number.value for number in node.numbers] == [2]
    return node.outputs[0].dtype.kind == "c" and (node.op in ("multiply", "square") or is_square)


def _doubles(node: Node) -> bool:
    """Whether it scales by a power of two that is written out, which rounds nothing."""
    if node.op not in ("multiply", "divide") or not isinstance(node.tree, ast.BinOp):
        return False
    sides = (node.tree.right, node.tree.left)[: 1 + (node.op == "multiply")]
    values = (side.value for side in sides if isinstance(side, ast.Constant))
    return any(type(n) in (int, float) and abs(math.frexp(n)[0]) == 0.5 for n in values)  # type: ignore[arg-type]


def _is_mistyped(node: Node) -> bool:
    """A small integer or a mask beside a number gets another dtype inside a kernel."""
    data = node.inputs[node.op == "where" :]
    is_small = all(x.dtype.kind in "biu" and x.dtype.itemsize < 4 for x in data)
    return bool(node.numbers) and is_small and node.outputs[0].dtype.kind != "b"


def _step(visit: Visit, tree: ast.expr) -> tuple[str, list[ast.expr]]:
    """An operation and its operands. A kernel has no `clip` that is open at one end."""
    op, parts = visit.nodes[tree].op, operands(visit, tree)
    match op, parts:
        case "clip", [x, low, ast.Constant(None)]:
            return "maximum", [x, low]
        case "clip", [x, ast.Constant(None), high]:
            return "minimum", [x, high]
    return op, parts


def _is_literal_dtype(visit: Visit, tree: ast.expr) -> bool:
    """Such as `"f4"`, `float` or `cp.float32`."""
    if isinstance(tree, ast.Attribute):
        return type(visit.values.get(tree.value)) is Library
    return isinstance(tree, ast.Constant) or getattr(tree, "id", "") in ("int", "float", "bool")


def reduction_under(visit: Visit, tree: ast.expr) -> ast.Call | None:
    """A reduction along literal axes, if all that follows it takes only its result and literals."""
    while is_fusable(visit, tree):
        variables = [part for part in operands(visit, tree) if reads(part)]
        if len(variables) != 1:
            return None
        tree = variables[0]
    node = visit.nodes.get(tree)
    if not isinstance(tree, ast.Call) or not node or node.op in ELEMENTWISE or node.op not in ROWS:
        return None
    if not ROWS[node.op].fuses or node.is_fused or not node.is_direct:
        return None
    (x,), (out,), given = node.inputs, node.outputs, operands(visit, tree)[0]
    if out.library != "cupy" or out.size < _FEWEST_RESULTS or out.ndim == x.ndim:
        return None
    if node.op == "linalg.norm" and (x.dtype.kind != "f" or out.ndim != x.ndim - 1):
        return None
    if node.op in ("any", "all") and x.dtype.kind == "c":
        return None
    is_plain = is_fusable(visit, given) or isinstance(given, ast.Name)
    return tree if is_plain and _axis_of(visit, tree) else None


def _axis_of(visit: Visit, call: ast.Call) -> str:
    """The code of a reduction's axis, if that is a literal and its only option."""
    rest = [arg for arg in call.args if arg is not operands(visit, call)[0]]
    if visit.nodes[call].op == "linalg.norm" and rest:
        return ""
    given = [*rest, *(keyword.value for keyword in call.keywords)]
    is_axis = len(given) == 1 and all(keyword.arg == "axis" for keyword in call.keywords)
    return piece(visit.text, given[0]) if is_axis and not reads(given[0]) else ""


class _Line(NamedTuple):
    head: str  # such as `y = `; or `def`, for a whole nested function
    code: str
    above: list[str]  # comments
    beside: list[str]


class Kernel:
    """Its lines have marks in place of parameters, whose names depend on all of them."""

    def __init__(self, site: Site, visits: list[Visit], xp: str, rounded: Set[ast.AST]) -> None:
        """Each of the steps `rounded` is multiplied by a parameter, `ONE`, which is 1.0."""
        self._rounded, self.has_one = rounded, False
        self.site, self.visits, self.xp, self.text = site, visits, xp, visits[0].text
        self.trees: dict[str, ast.expr] = {}  # the parameters, by their code
        self.values: dict[str, Any] = {}
        self.computed: dict[str, Any] = {}
        self.mentioned: set[str] = set()
        self.operations = 0
        self.has_effects = False  # so its arguments must keep their order
        self.widens = False  # it converts small integers, as the numbers beside them would
        self.reduction: ast.Call | None = None
        self._lines: list[_Line] = []
        self._definitions: dict[ast.AST, int] = {}  # the place of each nested function's line
        self._is_nested = False

    def step(self, visit: Visit) -> None:
        statement: Any = visit.statement
        name, sign = assigned_name(statement), ""
        if name is None:
            name, sign = statement.target.id, OPERATORS[type(statement.op)][1]
            self.operations += 1
            if not sign:
                raise BlockedError
        self._add(visit, f"{name} {sign}= ", self._spell(visit, statement.value), is_whole=True)
        if statement in self._rounded:
            self._lines.append(_Line(f"{name} *= ", ONE, [], []))
            self.has_one = True
        self.computed[name] = visit.after[name]
        self.mentioned |= mentions(statement)

    def finish(self, visit: Visit, root: ast.expr) -> None:
        self.reduction = reduction_under(visit, root)
        results = root.elts if isinstance(root, ast.Tuple) else [root]
        self._add(visit, "", ", ".join(self._spell(visit, result) for result in results))

    def define(self, visit: Visit) -> None:
        tree: Any = visit.statement
        if tree.decorator_list or tree.args.defaults or tree.args.kwonlyargs or tree.args.vararg:
            raise BlockedError
        self._definitions[tree], self.computed[tree.name] = len(self._lines), None
        self._add(visit, "def", "")

    def add_target(self, target: Any, written: Array) -> None:
        self.trees.setdefault(ast.unparse(target), target)
        self.values.setdefault(ast.unparse(target), written)

    def _add(self, visit: Visit, head: str, code: str, *, is_whole: bool = False) -> None:
        """The comments above a statement move with it, unless it is the first."""
        index, statement = visit.block.index(visit), visit.statement
        start = self.text.first_line(statement) if self._is_nested else statement.lineno
        if index and visit is not self.visits[0]:
            start = (visit.block[index - 1].statement.end_lineno or 0) + 1
        above = [line.strip() for line in self.text.lines[start - 1 : statement.lineno - 1]]
        beside = emit.comments_in(self.text, statement) if is_whole else []
        self._lines.append(_Line(head, code, list(filter(None, above)), beside))

    def _spell(self, visit: Visit, tree: Any) -> str:
        code = self._spell_the_step(visit, tree)
        if tree not in self._rounded or not is_fusable(visit, tree):
            return code
        self.has_one = True
        return f"{code} * {ONE}"

    def _spell_the_step(self, visit: Visit, tree: Any) -> str:
        function = visit.values.get(getattr(tree, "func", None))
        if type(function) is Closure and function.tree in self._definitions:
            return self._nested_call(visit, tree, function)
        if tree is not self.reduction and not is_fusable(visit, tree):
            return self._leaf(visit, tree)
        self.operations += 1
        node, (op, parts), xp = visit.nodes[tree], _step(visit, tree), self.xp
        codes = [self._spell(visit, part) for part in parts]
        if node.op == "linalg.norm":
            self.operations += 2
            return f"{xp}.sqrt({xp}.sum({xp}.square({codes[0]}), axis={_axis_of(visit, tree)}))"
        if node.op not in ELEMENTWISE:
            return f"{xp}.{node.op}({codes[0]}, axis={_axis_of(visit, tree)})"
        if _is_mistyped(node):
            self.widens = True
            for index, part in list(enumerate(parts))[op == "where" :]:
                if type(visit.values[part]) is Array:
                    codes[index] = f"{_tight(codes[index])}.astype({xp}.float64)"
        if node.op == "astype":
            dtype, subject = tree.args[-1], _tight(codes[0])
            is_named = isinstance(dtype, ast.Attribute)
            return f"{subject}.astype({f'{xp}.{dtype.attr}' if is_named else self.text.of(dtype)})"
        if node.op == "power" and isinstance(tree, ast.BinOp):
            exponent: Any = tree.right.value if isinstance(tree.right, ast.Constant) else None
            if exponent in _EXACT_POWERS and node.inputs[0].dtype.kind in "fc":
                return f"{xp}.{_EXACT_POWERS[exponent]}({codes[0]})"
            if (
                type(visit.values[tree.left]) is Plain
            ):  # a kernel's `**` takes no number on its left
                return f"{xp}.power({codes[0]}, {codes[1]})"
        if isinstance(tree, ast.Call):
            return f"{xp}.{op}({', '.join(codes)})"
        edits = [
            self.text.rename(part, code) if _is_tight(code) else self.text.replace(part, code)
            for part, code in zip(parts, codes, strict=True)
        ]
        return self.text.of(tree, edits)

    def _leaf(self, visit: Visit, tree: ast.expr) -> str:
        value, names = visit.values.get(tree), reads(tree)
        if isinstance(tree, ast.Name) and tree.id in self.computed:
            return tree.id
        if type(value) is Plain and not names:
            return self.text.of(tree)
        is_number = type(value) is Plain and type(value.value) not in _NOT_NUMBERS
        is_array = type(value) is Array and (value.library == "cupy" or not value.ndim)
        if self._is_nested or names & self.computed.keys() or not (is_number or is_array):
            raise BlockedError
        key, nodes = ast.unparse(tree), self.site.nodes_of(visit, tree)
        if not all(is_pure(node, visit.start) for node in nodes):
            key += " " * len(self.trees)  # each such call gives another value
            self.has_effects = True
        self.trees.setdefault(key, tree)
        self.values.setdefault(key, value)
        return _MARK.format(list(self.trees).index(key))

    def _nested_call(self, visit: Visit, call: ast.Call, function: Closure) -> str:
        """A function that is defined among the statements moves into the kernel with them."""
        tree: Any = function.tree
        start, end = visit.times[call]
        inner = (t for t in self.site.graph.visits if t.parent is visit)
        blocks = [t.block for t in inner if t.frame.tree is tree and start <= t.start <= end]
        takes_arrays = all(type(visit.values[arg]) is Array for arg in call.args)
        if call.keywords or self._is_nested or not blocks or not takes_arrays:
            raise BlockedError
        arguments = [self._spell(visit, arg) for arg in call.args]
        names, outer = [arg.arg for arg in tree.args.args], (self._lines, self.computed)
        self._lines, self.computed, self._is_nested = [], dict.fromkeys(names), True
        *steps, last = blocks[-1]
        for step in steps:
            value = value_of(step.statement)
            if not assigned_name(step.statement) or not is_fusable(step, value):
                raise BlockedError
            self.step(step)
        if not isinstance(last.statement, ast.Return) or not last.statement.value:
            raise BlockedError
        self._add(last, "return ", self._spell(last, last.statement.value), is_whole=True)
        body = map(emit.indented, self._spelt(self._lines, {}, WIDTH - 8))
        (self._lines, self.computed), self._is_nested = outer, False
        code, place = (
            "\n".join([f"def {tree.name}({', '.join(names)}):", *body]),
            self._definitions[tree],
        )
        self._lines[place] = self._lines[place]._replace(code=code)
        return f"{tree.name}({', '.join(arguments)})"

    def lines(self, names: dict[str, str], head: str, outputs: list[str]) -> list[str]:
        """The body. Its last line starts with `head`, and gives the variables `outputs`, if any."""
        *lines, last = self._lines
        if not outputs or last.head == f"{', '.join(outputs)} = ":
            lines.append(last._replace(head=head))
        elif head == "return ":
            lines += [last, _Line(head, ", ".join(outputs), [], [])]
        else:
            raise BlockedError
        if any(line.head == "def" and not line.code for line in lines):
            raise BlockedError
        return self._spelt(lines, names, WIDTH - 4)

    def _spelt(self, lines: list[_Line], names: dict[str, str], room: int) -> list[str]:
        found, keys = list[str](), list(self.trees)
        for head, marked, above, beside in lines:
            code = re.sub(_MARK.format(r"(\d+)"), lambda mark: names[keys[int(mark[1])]], marked)
            if head == "def":
                found += [*[""] * bool(found), *above, code, ""]
            else:
                code = emit.statement(head, emit.one_line(code) if "\n" in code else code, room)
                found += [*above, emit.with_comments(code, beside)]
        return found


def _is_tight(code: str) -> bool:
    plain = code.replace("\0", "_")
    return emit.operand(plain) == plain


def _tight(code: str) -> str:
    return code if _is_tight(code) else f"({code})"
