"""Follows a difference in rounding through a graph, to the first step that can magnify it.

Any step can, unless it is listed as gentle. A subtraction may cancel every other digit, and so it
is not. Even a gentle step can, where a loop feeds the error back.
"""

import ast
import heapq
import re
from collections.abc import Callable, Iterable
from typing import Any

from .graph import NEVER, Access, Array, Buffer, Graph, Node, Plain, Scalar, Turn, parts
from .ops.table import ROWS
from .text import LOOPS, walk

PRICE = "It rounds differently, and a later step can magnify that."
_SUBTRACTING = {"subtract", "sub"}
# The only steps that pass an error on without making it much larger, whatever the magnitudes.
_SMOOTH = """add mul multiply pos positive abs absolute fabs square hypot tanh arctan maximum
    minimum fmax fmin clip real imag conj conjugate .conj float complex float64 complex128 deg2rad
    rad2deg radians degrees special.expit special.erf nan_to_num astype copy copyto get array
    asarray asnumpy ascontiguousarray sum mean average nansum nanmean max min amax amin nanmax
    nanmin median sort percentile quantile cumsum trapezoid linalg.norm matmul dot einsum tensordot
    outer add.outer multiply.outer trace diag diagonal triu tril fill_diagonal full full_like
    transpose swapaxes moveaxis expand_dims squeeze flip flipud fliplr reshape ravel flatten
    broadcast_to tile repeat roll pad concatenate stack hstack vstack column_stack append take
    take_along_axis load view gather select scatter kernel change ndimage.gaussian_filter
    ndimage.uniform_filter negative neg sqrt cbrt log log2 log10 log1p reciprocal divide
    truediv power pow where exp special.softmax special.logsumexp"""
_GENTLE = {*_SMOOTH.split(), *(op for op in ROWS if op.startswith("fft."))}
# These lose a value's digits near zero, unless it cannot have cancelled.
_STEEP_AT_ZERO = {"sqrt", "cbrt", "log", "log2", "log10", "reciprocal", "divide", "power"}
_POSITIVE = {"exp", "abs", "absolute", "square", "hypot", "sqrt", "linalg.norm", "special.softmax"}
_SUMMING = {"sum", "mean", "nansum", "nanmean", "max", "linalg.norm", "exp", "special.softmax"}
_KEEPING_SIGNS = {"add", "multiply", "divide", "power", "astype", "copy", *_SUMMING}
# These do not depend on the last digits.
_BLIND = {"isnan", "isinf", "isfinite", "allclose", "ndim", "shape", "size", "len"}
_BLIND |= {"zeros_like", "ones_like", "empty_like", "branch", "loop"}
_ADDING = {"add", "copyto", "copy", "concatenate", "stack", "append"}
_SHOWING = re.compile(r"print|display|(plt|pyplot|ax\w*|fig)\b.*")


def _buffers(value: Any) -> list[Buffer]:
    found = [x.buffer for x in parts(value) if type(x) is Array]
    found += [other for buffer in found for other in buffer.may_be]
    return found + [buffer for x in parts(value) if type(x) is Plain for buffer in x.data]


class Errors:
    """The values of a graph that would round differently, and the step that magnifies that."""

    def __init__(
        self, graph: Graph, is_source: Callable[[Node], bool], given: Iterable[Any] = ()
    ) -> None:
        # For each: the steps of loops that it has been through.
        self._inexact = dict.fromkeys(_buffers(list(given)), frozenset[ast.AST]())
        self._negated: set[Buffer] = set()  # adding one of these subtracts
        self._positive: set[Buffer] = set()
        self._accurate: set[Buffer] = set()  # each of its values has a small error for its size
        self._graph, self._is_source = graph, is_source
        steps: Any = heapq.merge(graph.scalars, graph.nodes, key=lambda step: step.time)
        self.magnifier: Turn | None = next((s.turn for s in steps if self._magnifies(s)), None)

    def reach(self, value: Any) -> bool:
        return not self._inexact.keys().isdisjoint(_buffers(value))

    def _magnifies(self, step: Node | Scalar) -> bool:
        return self._at_a_node(step) if isinstance(step, Node) else self._at_a_number(step)

    def _at_a_number(self, step: Scalar) -> bool:
        if step.op in _BLIND or not (inputs := step.inputs & self._inexact.keys()):
            return False
        self._inexact[step.output] = frozenset().union(*map(self._inexact.__getitem__, inputs))
        if step.op in ("format", "round") and is_shown(step.turn.statement):
            return False
        is_whole = step.kind.__name__.startswith(("int", "uint", "bool", "long"))
        return is_whole or step.op not in _GENTLE - {"exp", "neg"}

    def _at_a_node(self, node: Node) -> bool:
        is_source, given = self._is_source(node), _buffers([node.inputs, node.numbers])
        is_negated = self._note_the_signs(node, given)
        is_alias = node.op in ("load", "view") and node.outputs[0].buffer in given
        if node.op in _BLIND or (is_alias and not is_source):
            return False
        if not ((inputs := [b for b in given if b in self._inexact]) or is_source):
            return False
        passed = frozenset[ast.AST]().union(*map(self._inexact.__getitem__, inputs))
        if node.tree in passed and (is_source or node.op not in _ADDING):
            return True  # a loop feeds the error back
        if node.op == "opaque" and (inputs or not node.outputs):
            statement = node.turn.statement
            if isinstance(statement, ast.Assert):
                return any(isinstance(tree, ast.Compare) for tree in walk(statement))
            return Access.WRITES in node.access or not is_shown(statement)
        made = [*node.outputs, *filter(None, [node.writes])]
        is_repeated = any(isinstance(turn.statement, LOOPS) for turn in node.turn.outwards())
        floats = [x.buffer for x in made if x.dtype.kind in "fc"]
        is_steep = bool(inputs) and (len(floats) < len(made) or self._is_steep(node, is_negated))
        self._inexact |= dict.fromkeys(floats, passed | {node.tree} if is_repeated else passed)
        return is_steep

    def _note_the_signs(self, node: Node, given: list[Buffer]) -> bool:
        """Returns whether one of its operands has been negated."""
        made, numbers = {x.buffer for x in node.outputs}, [n.value for n in node.numbers]
        is_negated = any(map(_is_negative, numbers)) or not self._negated.isdisjoint(given)
        if node.op == "negative" or (is_negated and node.op in ("multiply", "divide")):
            self._negated |= made
        is_square = (node.op, numbers) == ("power", [2]) or (
            node.op == "multiply" and len(given) == 2 and given[0] is given[1]
        )
        keeps_signs = node.op in _KEEPING_SIGNS and self._positive.issuperset(given)
        if is_square or node.op in _POSITIVE or (keeps_signs and not is_negated):
            self._positive |= made
            is_fresh = node.op in _SUMMING
            if is_fresh or all(b in self._accurate or b not in self._inexact for b in given):
                self._accurate |= made
        elif node.op not in ("load", "view"):
            self._positive -= made
            self._accurate -= made
        return is_negated

    def _is_steep(self, node: Node, is_negated: bool) -> bool:
        if node.op in _SUBTRACTING or (node.op == "add" and is_negated):
            return not self._is_an_exponent(node)
        if node.op == "where":
            return node.inputs[0].buffer in self._inexact
        if node.op in _STEEP_AT_ZERO:
            return any(b in self._inexact and b not in self._accurate for b in _near_zero(node))
        is_a_phase = node.op == "exp" and node.outputs[0].dtype.kind == "c"
        return is_a_phase or node.op not in _GENTLE

    def _is_an_exponent(self, node: Node) -> bool:
        """Whether only `exp` reads a difference, as in a softmax. It cares for no lost digits."""
        out = node.writes or node.outputs[0]
        later = self._graph.nodes[node.time + 1 : min(out.buffer.last + 1, NEVER)]
        readers = (n for n in later if n.op != "load" and out.buffer in _buffers(n.inputs))
        return next((reader.op for reader in readers), "") == "exp"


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


def _near_zero(node: Node) -> list[Buffer]:
    """The operands of a root, a power or a quotient that must not be near zero."""
    tree, numbers = node.tree, [number.value for number in node.numbers]
    if node.op == "power" and numbers and all(type(n) is int and n > 0 for n in numbers):
        return []
    if node.op == "divide" and isinstance(tree, ast.BinOp | ast.AugAssign):
        return _buffers(node.turn.values.get(getattr(tree, "right", None) or tree.value))  # type: ignore[union-attr]
    return _buffers([node.inputs, node.numbers])


def is_float(node: Node) -> bool:
    return any(x.dtype.kind in "fc" for x in node.outputs)
