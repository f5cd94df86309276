"""Follows a difference in rounding through a graph, to the first step that can magnify it.

Any step can, unless it is listed as gentle. Even those can where they cancel two values, take a
root, a logarithm or a quotient of a difference, or feed the error back in a loop.
"""

import ast
import heapq
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from .graph import Access, Array, Buffer, Graph, Node, Plain, Scalar, Turn, parts
from .ops.table import ROWS
from .text import LOOPS, walk

PRICE = "It rounds differently, and a later step can magnify that."
_SUBTRACTING = {"subtract", "sub", "subtract.outer"}
_DIVIDING, _POWERS = {"divide", "true_divide", "truediv"}, {"power", "pow"}
_STEEP_AT_ZERO = {
    "sqrt",
    "cbrt",
    "log",
    "log2",
    "log10",
    "log1p",
    "reciprocal",
    *_DIVIDING,
    *_POWERS,
}
# A large argument's last digits are a phase, or a large factor.
_OF_A_PHASE = {"exp", "sin", "cos", "cosh", "sinh", "special.softmax", "special.logsumexp"}
# The only steps that pass an error on without making it much larger.
_GENTLE = {
    *[
        "add",
        "mul",
        "multiply",
        "neg",
        "negative",
        "pos",
        "positive",
        "abs",
        "absolute",
        "fabs",
        "square",
        "hypot",
        "tanh",
        "arctan",
        "maximum",
        "minimum",
        "fmax",
        "fmin",
        "clip",
        "where",
        "real",
        "imag",
        "conj",
        "conjugate",
        ".conj",
        "float",
        "complex",
        "float64",
        "complex128",
        "deg2rad",
        "rad2deg",
        "radians",
        "degrees",
        "special.expit",
        "special.erf",
        "nan_to_num",
        "astype",
        "copy",
        "copyto",
        "get",
        "array",
        "asarray",
        "asnumpy",
        "ascontiguousarray",
        "sum",
        "mean",
        "average",
        "nansum",
        "nanmean",
        "max",
        "min",
        "amax",
        "amin",
        "nanmax",
        "nanmin",
        "median",
        "percentile",
        "quantile",
        "sort",
        "cumsum",
        "trapezoid",
        "linalg.norm",
        "matmul",
        "dot",
        "einsum",
        "tensordot",
        "outer",
        "add.outer",
        "multiply.outer",
        "trace",
        "diag",
        "diagonal",
        "triu",
        "tril",
        "fill_diagonal",
        "full",
        "full_like",
        "transpose",
        "swapaxes",
        "moveaxis",
        "expand_dims",
        "squeeze",
        "flip",
        "flipud",
        "fliplr",
        "reshape",
        "ravel",
        "flatten",
        "broadcast_to",
        "tile",
        "repeat",
        "roll",
        "pad",
        "concatenate",
        "stack",
        "hstack",
        "vstack",
        "column_stack",
        "append",
        "take",
        "take_along_axis",
        "load",
        "view",
        "gather",
        "select",
        "scatter",
        "kernel",
        "change",
        "ndimage.gaussian_filter",
        "ndimage.uniform_filter",
    ],
    *(op for op in ROWS if op.startswith("fft.")),
    *(*_SUBTRACTING, *_STEEP_AT_ZERO, *_OF_A_PHASE),
}
# These do not depend on the last digits.
_BLIND = {"isnan", "isinf", "isfinite", "isclose", "allclose", "ndim", "shape", "size", "len"}
_BLIND |= {"zeros_like", "ones_like", "empty_like", "branch", "loop", "format"}
_ADDING = {"add", "subtract", "copyto", "copy", "concatenate", "stack", "append"}
_SHOWING = re.compile(r"print|display|(plt|pyplot|ax\w*|fig)\b.*")
_FEW_TURNS, _FEW_VALUES = 8, 32


def _buffers(value: Any) -> list[Buffer]:
    found = [x.buffer for x in parts(value) if type(x) is Array]
    found += [other for buffer in found for other in buffer.may_be]
    return found + [buffer for x in parts(value) if type(x) is Plain for buffer in x.data]


class Errors:
    """The values of a graph that would round differently, and the step that magnifies that."""

    def __init__(
        self, graph: Graph, is_source: Callable[[Node], bool], given: Iterable[Any] = ()
    ) -> None:
        # For each: whether it is a difference, which may be nothing but its error.
        self._inexact = dict.fromkeys(_buffers(list(given)), True)
        self._graph, self._is_source = graph, is_source
        self._passed: dict[
            Buffer, frozenset[ast.AST]
        ] = {}  # the steps of loops that it has been through
        steps: Any = heapq.merge(graph.scalars, graph.nodes, key=lambda step: step.time)
        self.magnifier: Turn | None = next((s.turn for s in steps if self._magnifies(s)), None)

    def reach(self, value: Any) -> bool:
        return not self._inexact.keys().isdisjoint(_buffers(value))

    def _magnifies(self, step: Node | Scalar) -> bool:
        return self._at_a_node(step) if isinstance(step, Node) else self._at_a_number(step)

    def _pass_on(self, op: str, inputs: Iterable[Buffer], outputs: Iterable[Buffer]) -> None:
        is_difference = op in _SUBTRACTING or (
            op != "exp" and any(self._inexact.get(buffer) for buffer in inputs)
        )
        self._inexact |= dict.fromkeys(outputs, is_difference)

    def _at_a_number(self, step: Scalar) -> bool:
        if step.op in _BLIND or not (inputs := step.inputs & self._inexact.keys()):
            return False
        is_difference = any(map(self._inexact.get, inputs))
        self._pass_on(step.op, inputs, [step.output])
        is_whole = step.kind.__name__.startswith(("int", "uint", "bool", "long"))
        if is_whole or step.op not in _GENTLE - _SUBTRACTING - _OF_A_PHASE:
            return True
        self._passed[step.output] = frozenset().union(*(self._passed.get(b, ()) for b in inputs))
        return is_difference and step.op in _STEEP_AT_ZERO

    def _at_a_node(self, node: Node) -> bool:
        is_source = self._is_source(node)
        if node.op in _BLIND or (node.op in ("load", "view") and not is_source):
            return False
        inputs = [b for b in _buffers([node.inputs, node.numbers]) if b in self._inexact]
        if not (inputs or is_source):
            return False
        passed = frozenset[ast.AST]().union(*(self._passed.get(b, ()) for b in inputs))
        if node.tree in passed and (is_source or node.op not in _ADDING) and self._is_long(node):
            return True
        if node.op == "opaque" and (inputs or not node.outputs):
            statement = node.turn.statement
            if isinstance(statement, ast.Assert):
                return any(isinstance(tree, ast.Compare) for tree in walk(statement))
            return Access.WRITES in node.access or not is_shown(statement)
        made = [*node.outputs, *filter(None, [node.writes])]
        is_steep = self._is_steep(node, inputs)
        floats = [x.buffer for x in made if x.dtype.kind in "fc"]
        self._pass_on(node.op, inputs, floats)
        is_repeated = any(isinstance(turn.statement, LOOPS) for turn in node.turn.outwards())
        self._passed |= dict.fromkeys(floats, passed | {node.tree} if is_repeated else passed)
        is_negated = node.op == "negative" or any(_is_negative(n.value) for n in node.numbers)
        if is_negated and node.op not in _POWERS:  # adding it subtracts
            self._inexact |= dict.fromkeys(floats, True)
        return bool(inputs) and (is_steep or any(x.dtype.kind in "biu" for x in made))

    def _is_steep(self, node: Node, inputs: list[Buffer]) -> bool:
        op = node.op
        if op not in _GENTLE:
            return True
        if op in _SUBTRACTING or op in _OF_A_PHASE:
            return self._may_lose_digits(node)
        if op in _DIVIDING:
            inputs = _buffers(_denominator(node))
        elif op in _POWERS:
            exponents = [number.value for number in node.numbers]
            if exponents and all(type(n) is int and n > 0 for n in exponents):
                return False
        elif op not in _STEEP_AT_ZERO:
            return False
        return any(self._inexact.get(buffer) for buffer in inputs)

    def _may_lose_digits(self, node: Node) -> bool:
        """Totals, and arrays of one shape, may cancel. A phase needs digits to spare."""
        out = node.writes or node.outputs[0]
        if out.size <= _FEW_VALUES:
            return True
        if node.op in _SUBTRACTING:
            return sum(x.size == out.size for x in node.inputs) > 1
        is_periodic = node.op in ("sin", "cos") or out.dtype.kind == "c"
        return is_periodic and out.dtype.name not in ("float64", "complex128")

    def _is_long(self, node: Node) -> bool:
        """Whether a step runs often enough for an error that it gets back to grow."""
        runs = Counter[str]()
        for other in (other for other in self._graph.nodes if other.tree is node.tree):
            runs[other.op] += other.weight
        around = set(node.turn.outwards())
        is_endless = not around.isdisjoint(self._graph.unfinished)
        is_guessed = any(loop.turn in around for loop in self._graph.guessed)
        return is_endless or is_guessed or runs[node.op] > _FEW_TURNS


def is_shown(statement: ast.stmt) -> bool:
    """Whether all that a statement does with a value is to print, plot or display it."""
    if not isinstance(statement, ast.Expr):
        return False
    value: Any = statement.value
    if isinstance(value, ast.Call) and ast.unparse(value.func) == "__shown__":
        value = value.args[0]
    return not isinstance(value, ast.Call) or bool(_SHOWING.fullmatch(ast.unparse(value.func)))


def _is_negative(number: Any) -> bool:
    return isinstance(number, int | float) and number < 0


def _denominator(node: Node) -> Any:
    tree: Any = node.tree
    if isinstance(tree, ast.Call):
        return [node.inputs, node.numbers]
    return node.turn.values.get(tree.right if isinstance(tree, ast.BinOp) else tree.value)


def is_float(node: Node) -> bool:
    return any(x.dtype.kind in "fc" for x in node.outputs)
