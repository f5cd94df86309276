"""Spells statements as the body of a `cupy.fuse` function."""

import ast
import math
import re
import sys
from collections.abc import Set
from typing import Any, NamedTuple

from ....core.operands import Library
from ...code import emit
from ...code.emit import BlockedError, piece
from ...code.liveness import mentions, reads
from ...code.text import WIDTH, assigned_name
from ...graph import Array, Buffer, Closure, Node, Plain, Visit
from ...model.rounding import is_float
from ...ops.backends import backend_of
from ...ops.table import ELEMENTWISE, OPERATORS, ROWS, is_square, row_of
from ..site import Site
from ..steps import is_plain_map, is_plainly_spelt, is_pure, operands, value_of
from .sharing import Twins

_FEWEST_RESULTS = 4096  # a fused reduction with fewer leaves the GPU idle
_NOT_NUMBERS = (bool, str, type(None))
_EXACT_POWERS = {2: "square", 0.5: "sqrt"}  # CuPy's `**` has kernels of its own for these
ONE = "one"  # a parameter that is 1.0. Multiplying by it makes the compiler round a product
_ADDING = ("add", "subtract")
# The compiler can see through these, and still join a product before them with a sum after them.
_PASSING = ("load", "negative", "positive", "where", "astype", "abs", "absolute", "conj")
_MARK = "\0{}\0"  # stands for a parameter, by its number, until all have been named


def is_fusable(visit: Visit, tree: Any) -> bool:
    """Whether an expression is an elementwise step that gives the same inside a kernel."""
    node = visit.nodes.get(tree)
    if not node or not is_plain_map(node) or not ROWS[node.op].fuses or node.is_fused:
        return False
    (out,) = node.outputs
    if not (backend_of(out.library).can_fuse and out.ndim and is_plainly_spelt(tree)):
        return False
    if node.op == "astype":
        drops_imaginary = node.inputs[0].dtype.kind == "c" != out.dtype.kind
        if drops_imaginary or not _is_literal_dtype(visit, tree.args[-1]):
            return False
    values = [visit.values.get(part) for part in _step(visit, tree)[1]]
    if not _data(node) or sum(map(_is_number, values)) + len(node.inputs) != len(values):
        return False
    return not is_mistyped(node) or out.dtype == float


def _is_number(value: Any) -> bool:
    return type(value) is Plain and type(value.value) not in _NOT_NUMBERS


def _data(node: Node) -> list[Array]:
    """Returns the inputs that decide a step's dtype, which the condition of `where` does not."""
    return node.inputs[1:] if node.op == "where" else node.inputs


def contractible(nodes: list[Node]) -> list[Node]:
    """Returns the steps that a compiler may join with the sum after them, rounding only once."""
    makers: dict[Buffer, list[Node]] = {}
    found: list[Node] = []
    for node in (node for node in nodes if node.op in ELEMENTWISE or node.op in _PASSING):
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
    """Whether a step is a complex product, for which `ONE` would only turn an infinity into NaN."""
    is_product = node.op in ("multiply", "square") or is_square(node)
    return is_product and node.outputs[0].dtype.kind == "c"


def _doubles(node: Node) -> bool:
    """Whether a step scales by a power of two that is written out, which rounds nothing."""
    if node.op not in ("multiply", "divide") or not isinstance(node.tree, ast.BinOp):
        return False
    sides = [node.tree.right, node.tree.left] if node.op == "multiply" else [node.tree.right]
    values = (side.value for side in sides if isinstance(side, ast.Constant))
    return any(type(n) in (int, float) and abs(math.frexp(n)[0]) == 0.5 for n in values)  # type: ignore[arg-type]


def is_mistyped(node: Node) -> bool:
    """Whether a small integer or a mask meets a number, which gives another dtype in a kernel."""
    is_small = all(x.dtype.kind in "biu" and x.dtype.itemsize < 4 for x in _data(node))
    return bool(node.numbers) and is_small and node.outputs[0].dtype.kind != "b"


def hangs_on_dtypes(nodes: list[Node]) -> bool:
    """Whether, for some dtypes, a kernel may give other results than these steps do one by one.

    They differ over powers, over reductions, and in how they convert the numbers beside arrays.
    """
    steps = [node for node in nodes if node.op in ELEMENTWISE or node.combine]
    if any(node.op == "power" or node.combine for node in steps):
        return True
    given = ((node.visit, part) for node in steps if node.numbers for part in _parts(node))
    return not all(_converts_alike(visit.values.get(part), part) for visit, part in given)


def _parts(node: Node) -> list[ast.expr]:
    return (
        [node.tree.value]
        if isinstance(node.tree, ast.AugAssign)
        else operands(node.visit, node.tree)
    )


def _converts_alike(x: Any, tree: ast.expr) -> bool:
    """Whether an operand is an array, or a literal that fits every dtype. CuPy 13 has no such."""
    if type(x) is Array:
        return True
    version = getattr(sys.modules.get("cupy"), "__version__", "0")
    if type(x) is not Plain or reads(tree) or int(version.partition(".")[0]) < 14:
        return False
    return type(x.value) is float or (type(x.value) is int and 0 <= x.value < 128)


def _step(visit: Visit, tree: ast.expr) -> tuple[str, list[ast.expr]]:
    """Returns an operation and its operands. A kernel has no `clip` that is open at one end."""
    op, parts = visit.nodes[tree].op, operands(visit, tree)
    match op, parts:
        case "clip", [x, low, ast.Constant(None)]:
            return "maximum", [x, low]
        case "clip", [x, ast.Constant(None), high]:
            return "minimum", [x, high]
    return op, parts


def _is_literal_dtype(visit: Visit, tree: ast.expr) -> bool:
    """Whether an expression is like `"f4"`, `float` or `cp.float32`."""
    if isinstance(tree, ast.Attribute):
        return type(visit.values.get(tree.value)) is Library
    return isinstance(tree, ast.Constant) or getattr(tree, "id", "") in ("int", "float", "bool")


def reduction_under(visit: Visit, tree: ast.expr) -> ast.Call | None:
    """Returns the fusable reduction in an expression, if only literals meet its result."""
    while is_fusable(visit, tree):
        variables = [part for part in operands(visit, tree) if reads(part)]
        if len(variables) != 1:
            return None
        tree = variables[0]
    if not isinstance(tree, ast.Call) or not _is_fusable_reduction(visit.nodes.get(tree)):
        return None
    given = operands(visit, tree)[0]
    is_plain = is_fusable(visit, given) or isinstance(given, ast.Name)
    return tree if is_plain and _axis_of(visit, tree) else None


def _is_fusable_reduction(node: Node | None) -> bool:
    if not node or node.op in ELEMENTWISE or not row_of(node.op).fuses:
        return False
    if node.is_fused or not node.is_direct:
        return False
    (x,), (out,) = node.inputs, node.outputs
    if not backend_of(out.library).can_fuse or out.size < _FEWEST_RESULTS or out.ndim == x.ndim:
        return False
    if node.op == "linalg.norm":
        return x.dtype.kind == "f" and out.ndim == x.ndim - 1
    return node.op not in ("any", "all") or x.dtype.kind != "c"


def _axis_of(visit: Visit, call: ast.Call) -> str:
    """Returns the code of a reduction's axis, if that is a literal and its only option."""
    rest = [arg for arg in call.args if arg is not operands(visit, call)[0]]
    if visit.nodes[call].op == "linalg.norm" and rest:
        return ""
    given = [*rest, *(keyword.value for keyword in call.keywords)]
    is_axis = len(given) == 1 and all(keyword.arg == "axis" for keyword in call.keywords)
    return piece(visit.text, given[0]) if is_axis and not reads(given[0]) else ""


class _Line(NamedTuple):
    """One statement of a kernel's body, with its comments."""

    head: str  # such as `y = `; or `def`, for a whole nested function
    code: str
    above: list[str]  # comments
    beside: list[str]


class Kernel:
    """The body of a kernel, which is built up one statement after another.

    Its lines have marks in place of the parameters, whose names depend on all of them.
    """

    def __init__(
        self, site: Site, visits: list[Visit], xp: str, rounded: Set[ast.AST], twins: Twins
    ) -> None:
        """The steps in `rounded` get multiplied by `ONE`, so that they round as they did."""
        self._rounded, self.has_one, self.twins = rounded, False, twins
        self.may_split = False  # an operand is two parameters, if the repeats have two there
        self.site, self.visits, self.xp, self.text = site, visits, xp, visits[0].text
        self.trees: dict[str, ast.expr] = {}  # the parameters, by their code
        self.values: dict[str, Any] = {}
        self.computed: dict[str, Any] = {}
        self.mentioned: set[str] = set()
        self.operations = 0
        self.has_effects = False  # so its arguments must keep their order
        self.widens = False  # it converts small integers, as the numbers beside them would
        self.root: ast.expr | None = None  # the expression that it gives, unless it gives variables
        self.reduction: ast.Call | None = None
        self._lines: list[_Line] = []
        self._definitions: dict[ast.AST, int] = {}  # the place of each nested function's line
        self._is_nested = False

    def step(self, visit: Visit) -> None:
        """Adds an assignment, or a `+=` and the like, as a line of the body."""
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
        """Adds the expression that the kernel gives, as the last line of the body."""
        self.root, self.reduction = root, reduction_under(visit, root)
        results = root.elts if isinstance(root, ast.Tuple) else [root]
        self._add(visit, "", ", ".join(self._spell(visit, result) for result in results))

    def define(self, visit: Visit) -> None:
        """Keeps a place for a function that is defined among the statements. Its call fills it."""
        tree: Any = visit.statement
        if tree.decorator_list or tree.args.defaults or tree.args.kwonlyargs or tree.args.vararg:
            raise BlockedError
        self._definitions[tree], self.computed[tree.name] = len(self._lines), None
        self._add(visit, "def", "")

    def add_target(self, target: Any, written: Array) -> None:
        self.trees.setdefault(ast.unparse(target), target)
        self.values.setdefault(ast.unparse(target), written)

    def _add(self, visit: Visit, head: str, code: str, *, is_whole: bool = False) -> None:
        """Adds a line. The comments above a statement move with it, unless it is the first."""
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
        if node.op not in ELEMENTWISE:
            return self._reduced(node.op, codes[0], _axis_of(visit, tree))
        if is_mistyped(node):
            self.widens = True
            for index in range(1 if op == "where" else 0, len(parts)):
                if type(visit.values[parts[index]]) is Array:
                    codes[index] = f"{_tight(codes[index])}.astype({xp}.float64)"
        if node.op == "astype":
            dtype, subject = tree.args[-1], _tight(codes[0])
            is_named = isinstance(dtype, ast.Attribute)
            return f"{subject}.astype({f'{xp}.{dtype.attr}' if is_named else self.text.of(dtype)})"
        return self._mapped(visit, tree, op, parts, codes)

    def _reduced(self, op: str, code: str, axis: str) -> str:
        xp = self.xp
        if op != "linalg.norm":
            return f"{xp}.{op}({code}, axis={axis})"
        self.operations += 2
        return f"{xp}.sqrt({xp}.sum({xp}.square({code}), axis={axis}))"

    def _mapped(
        self, visit: Visit, tree: ast.expr, op: str, parts: list[ast.expr], codes: list[str]
    ) -> str:
        """Returns an elementwise step, with `codes` in place of its operands `parts`."""
        xp = self.xp
        if op == "power" and isinstance(tree, ast.BinOp):
            exponent: Any = tree.right.value if isinstance(tree.right, ast.Constant) else None
            if exponent in _EXACT_POWERS and visit.nodes[tree].inputs[0].dtype.kind in "fc":
                return f"{xp}.{_EXACT_POWERS[exponent]}({codes[0]})"
            if type(visit.values[tree.left]) is Plain:  # a kernel's `**` takes no number there
                return f"{xp}.power({codes[0]}, {codes[1]})"
        if isinstance(tree, ast.Call):
            return f"{xp}.{op}({', '.join(codes)})"
        edits = [
            self.text.rename(part, code) if _is_tight(code) else self.text.replace(part, code)
            for part, code in zip(parts, codes, strict=True)
        ]
        return self.text.of(tree, edits)

    def _leaf(self, visit: Visit, tree: ast.expr) -> str:
        """Returns the code for an operand that is not fused. Most become parameters."""
        value, names = visit.values.get(tree), reads(tree)
        if isinstance(tree, ast.Name) and tree.id in self.computed:
            return tree.id
        if type(value) is Plain and not names:
            return self.text.of(tree)
        is_array = type(value) is Array and (backend_of(value.library).can_fuse or not value.ndim)
        if self._is_nested or names & self.computed.keys() or not (_is_number(value) or is_array):
            raise BlockedError
        key, nodes = ast.unparse(tree), self.site.nodes_of(visit, tree)
        if not all(is_pure(node, visit.start) for node in nodes):
            key += " " * len(self.trees)  # each such call gives another value
            self.has_effects = True
        while self.may_split and self._in_repeats(self.trees.get(key, tree)) != self._in_repeats(
            tree
        ):
            key += " "
        self.trees.setdefault(key, tree)
        self.values.setdefault(key, value)
        return _MARK.format(list(self.trees).index(key))

    def _in_repeats(self, tree: ast.expr) -> list[str]:
        return list(map(ast.unparse, self.twins.get(tree, ())))

    def _nested_call(self, visit: Visit, call: ast.Call, function: Closure) -> str:
        """Returns a call of a function that is defined among the statements, and moves it in."""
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
        code = "\n".join([f"def {tree.name}({', '.join(names)}):", *body])
        place = self._definitions[tree]
        self._lines[place] = self._lines[place]._replace(code=code)
        return f"{tree.name}({', '.join(arguments)})"

    def lines(self, names: dict[str, str], head: str, outputs: list[str]) -> list[str]:
        """Returns the body. Its last line starts with `head`, and gives any variables `outputs`."""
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
                found += ["", *above, code, ""] if found else [*above, code, ""]
            else:
                code = emit.statement(head, emit.one_line(code) if "\n" in code else code, room)
                found += [*above, emit.with_comments(code, beside)]
        return found


def _is_tight(code: str) -> bool:
    plain = code.replace("\0", "_")
    return emit.operand(plain) == plain


def _tight(code: str) -> str:
    return code if _is_tight(code) else f"({code})"
