"""The state of a run: its variables, and the nodes and buffers so far."""

import ast
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ...core.operands import (
    Constant,
    Foreign,
    Function,
    Library,
    Object,
    Source,
    Sparse,
    Tensor,
    Variables,
)
from ..code.liveness import mentions
from ..code.text import text_of
from ..graph import (
    NEVER,
    OLDER,
    Access,
    Activation,
    Array,
    Buffer,
    Closure,
    Graph,
    Hold,
    Node,
    NotUnderstoodError,
    Plain,
    Scalar,
    Unknown,
    Visit,
    contiguous,
    parts,
)
from ..ops import timing
from ..ops.effect import Call, Effect
from ..ops.table import COMMUTING, ROWS, effect_of
from . import escape
from .evidence import Evidence, origin

_ELIDED = 1 << 18  # from this size, NumPy's operators write into a temporary operand
_NOT_ELIDED = ("matmul", "less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
MOST_LISTED = 10_000
_PICKING = ("select", "unique")
FAILURES = (NotUnderstoodError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


def buffers_in(value: Any) -> list[Buffer]:
    if type(value) is Array:
        return [value.buffer]
    return [x.buffer for x in parts(value) if type(x) in (Array, Unknown) and x.buffer]


class Machine:
    frame: Activation
    top: Activation
    visit: Visit

    def __init__(self, edits: Mapping[Source, str], evidence: Evidence, most_work: int) -> None:
        self.graph, self.evidence, self.edits = Graph(), evidence, edits
        self.most_work = most_work
        self.weight = 1  # how many turns of the loops around it the present one stands for
        self.is_aside = self.is_fusing = self.is_asserting = False
        self.stream: Hashable = None  # the statement that may have made another one current
        self.device, self.is_capturing = evidence.device, False
        self.births: dict[int, tuple[int, int, Any]] = {}  # of containers: time, weight and itself
        self.untracked: dict[int, Any] = {}  # containers, by their ids
        self.shares: dict[Hashable, float] = {}  # of each mask that is true
        self._converted: dict[int, Any] = {}
        self._blocks: dict[int, Buffer] = {}
        self._plans: set[Hashable] = set()

    @property
    def now(self) -> int:
        return len(self.graph.nodes)

    @property
    def visit_number(self) -> int:
        return len(self.graph.visits)

    def plain(self, value: Any, *sources: Any) -> Plain:
        """A Python value, which is no more certain than those that it was worked out from."""
        made = Plain(value, len(self.graph.visits))
        for source in parts(sources) if sources else ():
            if type(source) is Plain:
                made.born = min(made.born, source.born)
                made.is_known &= source.is_known
                made.is_steady &= source.is_steady
                if source.lengths:
                    made.lengths |= source.lengths
                if source.data:
                    made.data |= source.data
        return made

    def derived(self, op: str, number: Plain) -> Plain:
        """Note the step that gave a number, if that number comes from an array."""
        if number.data:
            output = Buffer("", 0, self.now, self.now)
            step = Scalar(op, self.now, self.visit, number.data, output, type(number.value))
            self.graph.scalars.append(step)
            number.data = frozenset([output])
        return number

    def node(self, op: str, tree: ast.AST, inputs: list[Array] | None = None) -> Node:
        node = Node(op, self.now, tree, self.visit, inputs or [], weight=self.weight)
        node.is_fused = self.is_fusing
        if not self.is_asserting:
            for x in node.inputs:
                x.buffer.last = max(x.buffer.last, node.time)
                # The pool hands a block out again without waiting for other streams, or a replay.
                if x.library == "cupy" and (x.buffer.stream != self.stream or self.is_capturing):
                    self.escape(x, Access.ANYTHING)
            self.graph.nodes.append(node)
        if op not in ("branch", "loop", "change"):
            self.visit.nodes[tree] = node
        return node

    def buffer(self, library: str, size: int, node: Node, *, is_new: bool = False) -> Buffer:
        size = -(-size // 512) * 512 if library == "cupy" else size
        counts = library == self.evidence.library and not (self.is_aside or self.is_fusing)
        counts &= library != "cupy" or self.device == self.evidence.device
        buffer = Buffer(library, size * counts, node.time, node.time, is_new, stream=self.stream)
        if self.is_capturing:
            buffer.escapes, buffer.access = node.time, Access.ANYTHING
        node.allocated += buffer.size
        self.graph.buffers.append(buffer)
        return buffer

    def load(self, value: Any, tree: ast.AST) -> Any:
        if type(value) is not Array:
            return value
        node, value.buffer.is_read = self.node("load", tree, [value]), True
        loaded = Array(
            value.library, value.shape, value.dtype, value.strides, value.offset, value.buffer, node
        )
        loaded.is_doubtful, node.outputs = value.is_doubtful, [loaded]
        node.axes = [tuple(range(value.ndim))] * 2
        return loaded

    def call_row(self, call: Call, tree: ast.AST, args: list[Any], named: Variables) -> Any:
        given = parts((*args, *named.values()))
        libraries = {x.library for x in given if type(x) is Array and x.ndim}
        moves = call.name in ("asarray", "array", "get", "asnumpy")
        if len(libraries) > 1:
            raise NotUnderstoodError
        call = call._replace(library=libraries.pop()) if libraries and not moves else call
        if call.name == "unique":
            named = {"distinct": self.evidence.distinct or NEVER, **named}
        effect = effect_of(call, args, named)
        return self.add(call, tree, effect, given)

    def add(self, call: Call, tree: ast.AST, effect: Effect, arguments: Any = ()) -> Any:
        """Add a node with this effect, and return its result."""
        row, library = ROWS.get(call.name), effect.library or call.library
        node = self.node(call.name, tree, [x for x, _ in effect.inputs])
        node.axes = [axes for _, axes in effect.inputs] + [r.axes for r in effect.results]
        node.numbers, node.extents = effect.numbers, effect.extents
        node.combine, node.writes = effect.combine, effect.writes
        used = {*effect.numbers, *(n for n, _ in effect.extents)}
        node.settings = [x for x in arguments if type(x) is Plain and x not in used]
        for shape, dtype, _, base, strides, offset in effect.results:
            if base:
                out = Array(library, shape, dtype, strides or (), offset, base.buffer, node)
            else:
                strides = strides or contiguous(shape, dtype)
                out = Array(library, shape, dtype, strides, 0, None, node, True)  # type: ignore[arg-type]
                is_new = not (effect.may_alias or (row and row.may_alias))
                out.buffer = self._elided(node, out) or self.buffer(
                    library, out.nbytes, node, is_new=is_new
                )
                out.buffer.is_picked = call.name in _PICKING or any(
                    x.buffer.is_picked for x in node.inputs
                )
                for x in () if is_new else node.inputs:
                    out.buffer.may_be.add(x.buffer)
                    x.buffer.escapes = min(x.buffer.escapes, node.time)
            out.is_doubtful = True in [x.is_doubtful for x in node.inputs]
            node.outputs.append(out)
        if not self.is_aside:
            timing.estimate(node, effect, library)
        if node.work and library == self.evidence.library:
            if library == "cupy" and (call.name.startswith("fft.") or effect.plan) and node.inputs:
                key = (node.outputs[0].shape, node.outputs[0].dtype, node.axes[0])
                node.makes_plan = "shift" not in call.name and key not in self._plans
                self._plans |= {key} if node.makes_plan else set()
            node.plan = effect.plan * node.makes_plan
            node.workspace, node.is_hungry = effect.workspace + node.plan, effect.workspace > 0
            self.evidence.correct(node)
        if effect.is_tuple:
            return tuple(node.outputs)
        return node.outputs[0] if node.outputs else self.plain(None)

    def clear_plans(self, tree: ast.AST) -> Plain:
        if not self.is_aside:
            self._plans.clear()
            for node in (node for node in self.graph.nodes if node.makes_plan):
                node.plan_end = min(node.plan_end, self.now)
        self.node("change", tree)
        return self.plain(None)

    def _elided(self, node: Node, out: Array) -> Buffer | None:
        is_abs = node.op == "abs" and isinstance(getattr(node.tree, "func", None), ast.Name)
        is_operator = is_abs or isinstance(node.tree, ast.BinOp | ast.UnaryOp)
        if out.library != "numpy" or not is_operator or node.op in _NOT_ELIDED:
            return None
        if out.nbytes < _ELIDED or any(x.shape not in (out.shape, ()) for x in node.inputs):
            return None
        if node.op == "power" and [n.value for n in node.numbers] not in ([2], [0.5], [-1]):
            return None
        numbers = [] if node.op == "power" else node.numbers
        if not all(np.can_cast(np.asarray(n.value).dtype, out.dtype) for n in numbers):
            return None
        left = self.visit.values.get(getattr(node.tree, "left", node.tree))
        for x in node.inputs:
            may = left is None or x is left or node.op in COMMUTING
            if may and x.is_temporary and (x.shape, x.dtype) == (out.shape, out.dtype):
                out.strides = x.strides
                return x.buffer
        return None

    def opaque(
        self, tree: ast.AST, *given: Any, access: Access | None = None, path: str = ""
    ) -> Any:
        """Add a node for something that we cannot follow. With no `access`, it is an operator."""
        node = self.node("opaque", tree, [x for x in parts(given) if type(x) is Array])
        node.reaches, node.access = OLDER, escape.of_operation(given) if access is None else access
        node.numbers = [x for x in parts(given) if type(x) is Plain and x.data]
        self.let_go(given)
        if node.access:
            self.escape(given, node.access)
        key = origin(self.frame, tree)
        value = self.unknown(key, given, node, path)
        if (cost := self.evidence.costs.get(key)) and not self.is_aside:
            if type(value) is Unknown:
                value.buffer = self.buffer(self.evidence.library, cost.kept - cost.lasting, node)
                self.buffer(self.evidence.library, cost.lasting, node).last = NEVER
            node.workspace, node.steps = max(cost.high - node.allocated, 0), cost.steps
        if Access.KEEPS in node.access and not getattr(self.evidence.resolved.get(key), "alone", 0):
            for buffer in (b for b in buffers_in(value) if b.born == node.time):
                buffer.escapes, buffer.access = node.time, node.access  # a cache may have it too
        return value

    def unknown(
        self, key: Hashable, sources: Any = (), node: Node | None = None, path: str = ""
    ) -> Any:
        """The value that the record showed for this origin, if it did."""
        if (seen := self.evidence.resolved.get(key)) is None or type(seen) is Foreign:
            return Unknown(key, None, tuple(parts(sources)), seen.path if seen else path)
        cost = self.evidence.costs.get(key)
        if node is None:  # it is a part of another unknown value, which holds the memory
            node = self.node("opaque", self.visit.statement)
            cost = None
        blocks, self._blocks = self._blocks, dict(self._blocks)
        known = {id(buffer) for buffer in blocks.values()}
        value = self.convert(seen, {})
        self._blocks, near = blocks, buffers_in(sources)
        for x in parts(value):
            if type(x) is Plain:
                x.is_steady = False
            elif type(x) is Array:
                x.node, x.is_doubtful = node, key in self.evidence.doubtful
                node.outputs.append(x)
                if cost and cost.kept >= x.nbytes // 2:
                    x.buffer = self.buffer(x.library, x.nbytes, node)
                    x.is_temporary = x is value
                elif near and id(x.buffer) not in known:
                    x.buffer = max(near, key=lambda buffer: buffer.size)
        return value

    def escape(self, value: Any, access: Access = Access.READS) -> None:
        """Note that more than our variables may refer to a value: a container, or unknown code."""
        if Access.ADDRESSES in access:
            for buffer in escape.buffers_behind(value):
                buffer.escapes, buffer.access = min(buffer.escapes, self.now), access
        for x in parts(value):
            if type(x) is Closure:
                self.graph.loose.add(getattr(x.tree, "name", ""))
                self.graph.met -= set(ast.walk(x.tree))
            elif type(x) is Object and x.kind:
                self.graph.loose |= {"__call__", "."} if access else {"__call__"}
                x.has_escaped |= Access.KEEPS in access
            elif type(x) in (Array, Unknown) and x.buffer:
                x.buffer.escapes = min(x.buffer.escapes, self.now)
                is_given_back = Access.KEEPS in access and self._was_left_alone(x.buffer)
                x.buffer.access |= access & ~Access.KEEPS if is_given_back else access

    def _was_left_alone(self, buffer: Buffer) -> bool:
        """Whether the record shows that only a variable had a buffer when this cell ended."""
        statement = list(self.visit.outwards())[-1].statement
        names = (n for n in mentions(statement) if buffer in buffers_in(self.top.locals.get(n)))
        is_addressed = Access.ADDRESSES in buffer.access
        return not is_addressed and any(self.evidence.was_alone(self.visit, n) for n in names)

    def let_go(
        self, value: Any, name: str = "", frame: Activation | None = None, end: int = 0
    ) -> None:
        """Note that something held a value up to now. A buffer dies with its last holder."""
        if self.is_aside or type(value) in (Plain, Library, Closure):
            return
        end = end or self.now - 1
        for buffer in buffers_in(value):
            buffer.last = max(buffer.last, end)
            if frame:
                buffer.holds.append(Hold(name, frame, frame.since.get(name, OLDER), end))
            else:
                buffer.held = max(buffer.held, end)

    def bind(self, frame: Activation, name: str, value: Any) -> None:
        """Assign a variable of a frame; or with None, delete it."""
        self.let_go(frame.locals.pop(name, None), name, frame)
        if value is not None:
            frame.locals[name] = value
        frame.snapshots.touched.add(name)
        if not self.is_aside:
            frame.since[name] = self.now

    def born(self, container: Any) -> Any:
        self.births[id(container)] = (self.now, self.weight, container)
        self.node("change", self.visit.statement)  # so that it is older than the next statement
        return container

    def lose_track_of(self, container: Any) -> None:
        """Note that a list or a dict has been changed in a way that we did not follow."""
        self.untracked[id(container)] = container

    def iterator(self, items: Any) -> Any:
        """Note that these items can be gone through only once, so reading them changes them."""
        self.graph.iterators.add(id(items))
        return self.born(items)

    def skipped(self, tree: ast.AST, because: Any = None) -> None:
        """Note that on other inputs, code may run here that we have not followed."""
        self.node("branch", tree).settings = because or [Plain(True)]

    def change(self, container: Any, tree: ast.AST, value: Any) -> int:
        """Note that a value is put into a container. Returns how many that stands for."""
        time, weight, _ = self.births.get(id(container), (OLDER, 1, None))
        self.node("change", tree).reaches = time
        self.escape(value if type(value) is not Closure else None)
        return 0 if self.is_aside else max(self.weight // weight, 1)

    def convert(self, value: Any, done: dict[int, Any] | None = None) -> Any:
        """An abstract value for a described one."""
        kind, done = type(value), self._converted if done is None else done
        if kind in (Library, Sparse):
            return value
        if kind is Foreign:
            return Unknown(path=value.path)
        if kind is Constant:
            return Plain(value.value)
        if kind is Tensor:
            if (buffer := self._blocks.get(value.block)) is None:
                size = value.nbytes * (value.library == self.evidence.library)
                buffer = self._blocks[value.block] = Buffer(value.library, size, OLDER, OLDER)
                buffer.serial = value.block
                if value.is_borrowed:
                    buffer.access = Access.ANYTHING
                if done is self._converted and value.alone and value.block > 0:
                    self.graph.buffers.append(buffer)
                else:
                    buffer.escapes = OLDER
            return Array(
                value.library, value.shape, value.dtype, value.strides, value.offset, buffer
            )
        if kind is tuple:
            return tuple(self.convert(item, done) for item in value)
        if kind not in (list, dict, Object, Function):
            return Unknown()
        if id(value) not in done:
            if kind is list:
                done[id(value)] = [self.convert(item, done) for item in value]
            elif kind is dict:
                done[id(value)] = table = {}
                table.update({key: self.convert(item, done) for key, item in value.items()})
            elif kind is Object:
                done[id(value)] = made = dataclasses.replace(value)
                made.attributes = self.convert(value.attributes, done)
                made.kind = value.kind and self.convert(value.kind, done)
            else:
                done[id(value)] = Unknown()
                self._convert_function(value, done)
        return done[id(value)]

    def tables(self) -> list[Variables]:
        """The variables of the modules and objects that were there before, and outlast the run."""
        return [x for x in self._converted.values() if type(x) is dict and x is not self.top.locals]

    def _convert_function(self, function: Function, done: dict[int, Any]) -> None:
        trees = text_of(function.source).functions.get(function.name, [])
        lines = [min(n.lineno for n in (t, *getattr(t, "decorator_list", ()))) for t in trees]
        text = text_of(function.source, self.edits.get(function.source))
        now = text.functions.get(function.name, [])
        if lines.count(function.line) == 1 and len(now) == len(trees):
            tree = now[lines.index(function.line)]
            done[id(function)] = made = Closure(text, tree, {}, [], {}, function.is_fused)
            made.globals = self.convert(function.globals, done)
            made.outer = [self.convert(function.closure, done)]
            made.defaults = self.convert(function.defaults, done)

    def with_doubt(self, kept: Any, other: Any) -> Any:
        """A variable's value, given that another branch would have left `other` in it."""
        if other is None or other is kept or kept is None:
            return other if kept is None else kept
        if type(kept) is Array:
            kept.buffer.may_be.update(buffers_in(other))
            self.escape((kept, other))
            is_alike = type(other) is Array and form_of(other) == form_of(kept)
            is_unset = type(other) is Plain and other.value is None
            return kept if is_alike or is_unset else dataclasses.replace(kept, is_doubtful=True)
        if type(kept) is Plain and type(other) is Plain and type(kept.value) is type(other.value):
            data = kept.data | other.data
            return dataclasses.replace(kept, is_steady=False, born=OLDER, data=data)
        if type(kept) is Plain and kept.value is None:
            return dataclasses.replace(kept, is_steady=False, born=OLDER)
        self.escape(other)
        return kept if kept == other or type(kept) in (list, tuple, dict) else Unknown()


def form_of(x: Any) -> Any:
    """What code that suits one array needs of another: its type, and how it broadcasts."""
    if type(x) not in (Array, Tensor):
        return type(x)
    return x.library, x.dtype, tuple(n == 1 for n in x.shape)
