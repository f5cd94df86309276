"""Follows a difference in rounding through a graph, to the first step that can magnify it.

Any step can, unless it is listed as gentle. A subtraction may cancel every other digit, and so it
is not. Even a gentle step can, where a loop feeds the error back, or where it adds terms whose
signs another array decides.
"""

import ast
import heapq
import re
from collections.abc import Callable, Container, Iterable
from typing import Any

from ..code.text import LOOPS
from ..graph import Access, Array, Buffer, Graph, Node, Plain, Scalar, Visit, parts
from ..interpret.deeds import is_shown
from ..ops.table import is_square

_COPYING = """float complex astype copy copyto get array asarray asnumpy ascontiguousarray real imag
    trace diag diagonal triu tril transpose swapaxes moveaxis expand_dims squeeze flip flipud fliplr
    reshape ravel flatten broadcast_to tile repeat roll concatenate stack hstack vstack column_stack
    append take take_along_axis view gather select scatter kernel change max min amax amin sort"""
_SUMMING = {"add", "sum", "mean", "nansum", "nanmean", "cumsum", "trace"}
_SUMMING |= {"matmul", "dot", "einsum", "tensordot"}
_LINEAR = {*_SUMMING, "mul", "multiply", "outer", "negative", "conj", "conjugate", ".conj"}
_LINEAR |= {"ndimage.gaussian_filter", "ndimage.uniform_filter"}
_MAGNITUDES = {"abs", "absolute", "square", "hypot", "linalg.norm"}
_POSITIVE = {*_MAGNITUDES, "exp", "sqrt", "zeros", "ones"}  # their results are never negative
# These pass an error on without making it larger than the values are, whatever those may be.
_GENTLE = {*_COPYING.split(), *_LINEAR, *_MAGNITUDES}
_GENTLE |= {"maximum", "minimum", "clip", "tanh", "median"}
# These are gentle only on values that cannot have cancelled.
_STEEP_AT_ZERO = {"sqrt", "log", "log2", "log10", "divide", "truediv", "power", "pow"}
_KEEPING_SIGNS = {"add", "multiply", "divide", "astype", "copy", "sum", "mean", "max"}
# These do not depend on the last digits.
_BLIND = {"isnan", "isinf", "isfinite", "ndim", "shape", "size", "len"}
_BLIND |= {"zeros_like", "ones_like", "empty_like", "branch", "loop"}
_CLOSE = re.compile(r"\w+\.(allclose|isfinite)\([^<=>]*(tol=[^<=>]*)*$")
# A loop may pass an error through these again and again, and only add to it.
_ACCUMULATING = {"add", "copyto", "copy", "concatenate", "stack", "append"}


def _buffers(value: Any) -> list[Buffer]:
    found = [x.buffer for x in parts(value) if type(x) is Array]
    found += [other for buffer in found for other in buffer.may_be]
    return found + [buffer for x in parts(value) if type(x) is Plain for buffer in x.data]


class Errors:
    """Finds the values of a graph that would round differently, and the step that magnifies that.

    The errors start at the nodes that `is_source` picks, and in the `given` values. With
    `is_slight`, they are at most those that a library makes for another size of batch. The
    additions in the statements `compared` are left to a comparison on the user's own values.
    """

    def __init__(
        self,
        graph: Graph,
        is_source: Callable[[Node], bool],
        given: Iterable[Any] = (),
        *,
        is_slight: bool = False,
        compared: Container[ast.stmt] = (),
    ) -> None:
        # Each inexact buffer, with the expressions inside loops that its error has been through.
        self._inexact = dict.fromkeys(_buffers(list(given)), frozenset[ast.AST]())
        self._cancelled = set(self._inexact)  # those whose errors may be as large as they are
        self._negated: set[Buffer] = set()  # adding one of these subtracts
        self._positive: set[Buffer] = set()
        # Another array decides the signs of these, so a sum of them may cancel.
        self._weighted: set[Buffer] = set()
        self._graph, self._is_source, self._is_slight = graph, is_source, is_slight
        self._compared = compared
        steps: Any = heapq.merge(graph.scalars, graph.nodes, key=lambda step: step.time)
        self.magnifier: Visit | None = next((s.visit for s in steps if self._magnifies(s)), None)

    def reach(self, value: Any) -> bool:
        """Whether a value, or a part of it, would round differently."""
        return not self._inexact.keys().isdisjoint(_buffers(value))

    def _magnifies(self, step: Node | Scalar) -> bool:
        return self._at_a_node(step) if isinstance(step, Node) else self._at_a_number(step)

    def _at_a_number(self, step: Scalar) -> bool:
        if step.op in _BLIND or not (inputs := step.inputs & self._inexact.keys()):
            return False
        self._inexact[step.output] = frozenset().union(*map(self._inexact.__getitem__, inputs))
        if has_cancelled := step.op == "add" or not self._cancelled.isdisjoint(inputs):
            self._cancelled.add(step.output)
        if step.op in ("format", "round") and is_shown(step.visit):
            return False
        if step.kind.__name__.startswith(("int", "uint", "bool", "long")):
            return True
        return has_cancelled if step.op in _STEEP_AT_ZERO else step.op not in _GENTLE

    def _at_a_node(self, node: Node) -> bool:
        is_source, given = self._is_source(node), _buffers([node.inputs, node.numbers])
        if _changes_no_error(node, given, is_source=is_source):
            return False
        is_weighted = self._is_weighted(node)
        is_negated, is_positive = self._note_the_signs(node, given)
        inputs = list(filter(self._inexact.__contains__, given))
        if not (inputs or is_source):
            return False
        passed = frozenset[ast.AST]().union(*map(self._inexact.__getitem__, inputs))
        if node.tree in passed and (is_source or node.op not in _ACCUMULATING):
            return True  # a loop feeds the error back
        if node.op == "opaque" and (inputs or not node.outputs):
            return not _only_looks(node)
        if node.op == "allclose":
            return not is_shown(node.visit)
        made = [*node.outputs, *filter(None, [node.writes])]
        floats = [x.buffer for x in made if x.dtype.kind in "fc"]
        is_steep = False
        if inputs:
            is_steep = len(floats) < len(made) or self._is_steep(node, is_negated)
            if is_weighted:
                is_compared = node.op == "add" and node.visit.statement in self._compared
                is_steep |= node.op in _SUMMING and not is_compared
                self._weighted.update(floats)
        if any(isinstance(visit.statement, LOOPS) for visit in node.visit.outwards()):
            passed |= {node.tree}
        self._inexact |= dict.fromkeys(floats, passed)
        self._note_cancelling(node, inputs, floats, is_positive)
        return is_steep

    def _note_cancelling(
        self, node: Node, inputs: list[Buffer], results: list[Buffer], is_positive: bool
    ) -> None:
        if node.op == "exp" or (is_positive and self._cancelled.isdisjoint(inputs)):
            self._cancelled.difference_update(results)
        else:
            self._cancelled.update(results)

    def _is_weighted(self, node: Node) -> bool:
        """Whether an exact array that may be negative takes part, here or in an earlier product."""
        arrays = {x.buffer for x in node.inputs if x.ndim and x.dtype.kind not in "bu"}
        is_signed = node.op in _LINEAR and bool(arrays - self._inexact.keys() - self._positive)
        return not self._is_slight and (is_signed or not self._weighted.isdisjoint(arrays))

    def _note_the_signs(self, node: Node, given: list[Buffer]) -> tuple[bool, bool]:
        """Returns whether an operand has been negated, and whether no result can be negative."""
        made, numbers = {x.buffer for x in node.outputs}, [n.value for n in node.numbers]
        is_negated = any(map(_is_negative, numbers)) or not self._negated.isdisjoint(given)
        if node.op == "negative" or (is_negated and node.op in _KEEPING_SIGNS):
            self._negated |= made
        is_self_product = node.op == "multiply" and len(given) == 2 and given[0] is given[1]
        is_positive = is_square(node) or is_self_product or node.op in _POSITIVE
        keeps_signs = node.op in _KEEPING_SIGNS and self._positive.issuperset(given)
        if is_positive := is_positive or (keeps_signs and not is_negated):
            self._positive |= made
        else:
            self._positive -= made
        return is_negated, is_positive

    def _is_steep(self, node: Node, is_negated: bool) -> bool:
        """Whether a small error in a node's operands can make a large one in its result."""
        if node.op == "subtract" or (node.op == "add" and is_negated):
            return not (self._is_slight and self._is_an_exponent(node))
        if node.op in ("exp", "special.softmax"):  # an absolute error becomes a relative one
            dtype = node.outputs[0].dtype
            return dtype.kind == "c" or not (self._is_slight or dtype == "f8")
        if node.op == "where":
            return node.inputs[0].buffer in self._inexact
        if node.op in _STEEP_AT_ZERO:
            return not self._cancelled.isdisjoint(_near_zero(node))
        return node.op not in _GENTLE and not (self._is_slight and node.op.startswith("fft."))

    def _is_an_exponent(self, node: Node) -> bool:
        """Whether `exp` is next to read a difference, as in a softmax."""
        out = node.writes or node.outputs[0]
        later = self._graph.nodes[node.time + 1 : out.buffer.last + 1]
        readers = [n for n in later if n.op != "load" and out.buffer in _buffers(n.inputs)]
        is_overwritten = bool(readers) and out.buffer in _buffers(readers[0].outputs)
        return [n.op for n in readers[: 1 if is_overwritten else None]] == ["exp"]


def _changes_no_error(node: Node, given: list[Buffer], *, is_source: bool) -> bool:
    is_alias = node.op in ("load", "view") and node.outputs[0].buffer in given
    return node.op in _BLIND or (is_alias and not is_source)


def _only_looks(node: Node) -> bool:
    """Whether an unknown call only shows its operands, or asserts that they are close."""
    if isinstance(statement := node.visit.statement, ast.Assert):
        return bool(_CLOSE.match(ast.unparse(statement.test)))
    return Access.WRITES not in node.access and is_shown(node.visit)


def _is_negative(number: Any) -> bool:
    return isinstance(number, int | float) and number < 0


def _near_zero(node: Node) -> list[Buffer]:
    """Returns the operands of a root, a power or a quotient that must not be near zero."""
    tree: Any = node.tree
    numbers = [number.value for number in node.numbers]
    if node.op == "power" and numbers and all(type(n) is int and 0 < n <= 8 for n in numbers):
        return []
    if node.op == "divide" and isinstance(tree, ast.BinOp | ast.AugAssign):
        return _buffers(node.visit.values.get(tree.right if hasattr(tree, "right") else tree.value))
    return _buffers([node.inputs, node.numbers])


def is_float(node: Node) -> bool:
    return any(x.dtype.kind in "fc" for x in node.outputs)
