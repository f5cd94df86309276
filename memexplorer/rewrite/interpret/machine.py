"""The state of a run: its variables, and the nodes and buffers so far."""

import ast
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

from ...core.operands import (
    Foreign,
    Library,
    Object,
    Source,
    Tensor,
    Variables,
)
from ..code.liveness import mentions
from ..code.text import walk
from ..graph import (
    NEVER,
    OLDER,
    Access,
    Array,
    Buffer,
    Closure,
    Graph,
    Hold,
    Node,
    NotUnderstoodError,
    Plain,
    Scalar,
    Touch,
    Unknown,
    Visit,
    contiguous,
    outermost,
    parts,
)
from ..ops import timing
from ..ops.backends import BACKENDS, CUPY, NUMPY, Backend, backend_of
from ..ops.effect import Call, Effect, Result, array
from ..ops.table import ELEMENTWISE, FINDING, PICKING, ROWS, effect_of
from . import escape
from .constants import Constants
from .converting import Converter
from .deeds import only_reads
from .elision import elided
from .evidence import Evidence, maker, origin
from .frames import CallStack, RunningFrame
from .shifts import Birth, Shifts

_MOVING = ("asarray", "array", "get", "asnumpy")  # these may copy to or from a GPU
MOST_LISTED = 10_000  # items of a list that we keep track of
# Any of these, raised while we follow some code, makes that code opaque.
FAILURES = (NotUnderstoodError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


Body: TypeAlias = Callable[[Any], object]  # of a loop, which is given each item


def is_on_a_gpu(x: Array) -> bool:
    return backend_of(x.library).is_gpu


def backend_for(arrays: list[Array]) -> Backend:
    """Returns the library that computes with these operands."""
    return CUPY if any(x.library == CUPY.name for x in arrays) else NUMPY


def buffers_in(value: Any) -> list[Buffer]:
    if type(value) is Array:
        return [value.buffer]
    return [x.buffer for x in parts(value) if type(x) in (Array, Unknown) and x.buffer]


def _pass_on_the_doubt(node: Node, out: Array) -> None:
    """Marks a result whose kind may differ on another path, since an operand's may."""
    if not (unsure := [x for x in node.inputs if x.is_doubtful]):
        return
    are_numbers = node.op in ELEMENTWISE and all(x.may_be_plain for x in unsure)
    sure = [x for x in node.inputs if not x.is_doubtful]
    out.is_doubtful = not (are_numbers and any(x.dtype in ("f8", "c16") for x in sure))
    out.may_be_plain = are_numbers and not sure and out.dtype in ("f8", bool)


class Machine:
    """The interpreter's state, with the methods that add nodes and buffers to the graph."""

    frame: RunningFrame  # the current one
    top: RunningFrame  # that of the code that was measured
    visit: Visit  # the current one

    def __init__(self, edits: Mapping[Source, str], evidence: Evidence, most_work: int) -> None:
        self.graph, self.evidence, self.edits = Graph(), evidence, edits
        self.most_work = most_work
        self.converter = Converter(edits, evidence.library, self.graph.buffers)
        self.weight = 1  # how many turns of the loops around it the current one stands for
        self.is_aside = False  # in a branch that we take not to have run
        self.aside_since = NEVER  # when the innermost such branch began
        self.is_fusing = False  # in a function that `cupy.fuse` wraps
        self.is_asserting = False  # in the test of an `assert`, whose nodes are left out
        self.is_capturing = False  # a stream is capturing a CUDA graph
        self.stream: Hashable = None  # the syntax that may have made another stream current
        self.device, self.calls = evidence.device, CallStack()
        self.births: dict[int, Birth] = {}  # of containers, by their ids
        self.untracked: dict[int, Any] = {}  # containers that changed in unknown ways, by their ids
        self.iterators: set[int] = set()  # the ids of the values that one loop uses up
        self.incomplete: dict[int, Any] = {}  # those that may have more members than we know
        self.shifts, self.constants = Shifts(), Constants()
        # For each value that makes its items on demand: itself, its sources, and what feeds a loop.
        self.lazy: dict[int, tuple[Unknown, Any, Callable[[Body], Any]]] = {}
        self.heads: set[ast.AST] = set()  # the expressions whose items are used up at once
        self.picked: set[Buffer] = set()  # the data decides their lengths, so ours are a guess
        self.shares: dict[Hashable, float] = {}  # the fraction of each mask that is true
        self._plans: set[Hashable] = set()  # the kinds of FFT whose plans are in the cache

    @property
    def now(self) -> int:
        return len(self.graph.nodes)

    @property
    def visit_number(self) -> int:
        return len(self.graph.visits)

    def plain(self, value: Any, *sources: Any) -> Plain:
        """Returns a Python value that is no more certain than those it was computed from."""
        made = Plain(value, len(self.graph.visits))
        if not sources:
            return made
        for source in parts(sources):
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
        """Notes the operation that gave a number, if that number comes from an array."""
        if number.data:
            output = Buffer(NUMPY.name, 0, self.now, self.now)
            step = Scalar(op, self.now, self.visit, number.data, output, type(number.value))
            self.graph.scalars.append(step)
            number.data = frozenset([output])
        return number

    def node(self, op: str, tree: ast.AST, inputs: list[Array] | None = None) -> Node:
        """Adds a node, up to which its inputs stay live."""
        node = Node(op, self.now, tree, self.visit, inputs or [], weight=self.weight)
        node.is_fused = self.is_fusing
        if not self.is_asserting:
            for x in node.inputs:
                x.buffer.last = max(x.buffer.last, node.time)
                # The pool hands a block out again without waiting for other streams, or a replay.
                if (x.buffer.stream != self.stream or self.is_capturing) and is_on_a_gpu(x):
                    self.escape(x, Access.ANYTHING)
            self.graph.nodes.append(node)
        if op not in ("branch", "loop", "change"):
            self.visit.nodes[tree] = node
        return node

    def buffer(self, library: str, size: int, node: Node, *, is_new: bool = False) -> Buffer:
        """Adds a buffer that a node allocates."""
        backend = self.evidence.backend
        is_on_another_gpu = backend.is_gpu and self.device != self.evidence.device
        counts = library == backend.name and not is_on_another_gpu
        size = backend.block_size(size) if counts and not (self.is_aside or self.is_fusing) else 0
        buffer = Buffer(library, size, node.time, node.time, is_new, stream=self.stream)
        if self.is_capturing:
            buffer.escapes, buffer.access = node.time, Access.ANYTHING
        node.allocated += size
        self.graph.buffers.append(buffer)
        return buffer

    def load(self, value: Any, tree: ast.AST) -> Any:
        """Adds a node for reading a variable, if that holds an array, and returns what is read."""
        if type(value) is not Array:
            return value
        node, value.buffer.is_read = self.node("load", tree, [value]), True
        loaded = Array(
            value.library, value.shape, value.dtype, value.strides, value.offset, value.buffer, node
        )
        loaded.is_doubtful, loaded.may_be_plain = value.is_doubtful, value.may_be_plain
        node.outputs = [loaded]
        node.axes = [tuple(range(value.ndim))] * 2
        return loaded

    def call_row(self, call: Call, tree: ast.AST, args: list[Any], named: Variables) -> Any:
        """Adds a node for a call that the table has a row for, and returns its result."""
        given = parts((*args, *named.values()))
        libraries = {x.library for x in given if type(x) is Array and x.ndim}
        if len(libraries) > 1:
            raise NotUnderstoodError
        if libraries and call.name not in _MOVING:
            call = call._replace(library=libraries.pop())
        if call.library not in BACKENDS:
            raise NotUnderstoodError
        if call.name == "unique":
            named = {"distinct": self.evidence.distinct or NEVER, **named}
        if call.name == "where" and len(args) == 1:
            call = call._replace(name="nonzero")
        if call.name in FINDING:
            named = {"share": self.share(tree, array(args[0])), **named}
        made = self.add(call, tree, effect_of(call, args, named), given)
        if type(made) is Array and made.node and not (made.ndim or named):
            self.constants.note(made.node, args)
        return made

    def share(self, tree: ast.AST, mask: Array) -> float:
        """Returns the fraction of a mask that is true, which is the same for each use of it."""
        known = self.evidence.shares
        here = known.get(maker(self.graph, mask.buffer), max(known.values(), default=1))
        here = known.get(origin(self.frame, tree), here)
        here = self.shares.setdefault((self.visit, mask.shape), self.shares.get(mask.buffer, here))
        return self.shares.setdefault(mask.buffer, here)

    def add(self, call: Call, tree: ast.AST, effect: Effect, arguments: Any = ()) -> Any:
        """Adds a node with this effect, and returns its result."""
        library = effect.library or call.library
        node = self.node(call.name, tree, [x for x, _ in effect.inputs])
        node.axes = [axes for _, axes in effect.inputs] + [r.axes for r in effect.results]
        node.numbers, node.extents = effect.numbers, effect.extents
        node.combine, node.writes = effect.combine, effect.writes
        if effect.writes:
            self.constants.forget(effect.writes)
        used = {*effect.numbers, *(n for n, _ in effect.extents)}
        node.settings = [x for x in arguments if type(x) is Plain and x not in used]
        for result in effect.results:
            node.outputs.append(out := self._output(node, effect, result, library))
            _pass_on_the_doubt(node, out)
        if not self.is_aside:
            timing.estimate(node, effect, library)
        if node.work and library == self.evidence.library:
            self._add_workspace(node, effect)
        if effect.is_list:
            return self.born(list(node.outputs))
        if effect.is_tuple:
            return tuple(node.outputs)
        return node.outputs[0] if node.outputs else self.plain(None)

    def _output(self, node: Node, effect: Effect, result: Result, library: str) -> Array:
        shape, dtype, _, base, strides, offset = result
        if base:
            is_new = base.is_temporary and base is effect.writes
            return Array(library, shape, dtype, strides or (), offset, base.buffer, node, is_new)
        may_alias = effect.may_alias or (node.op in ROWS and ROWS[node.op].may_alias)
        if reused := elided(node, result, library):
            strides, buffer = reused.strides, reused.buffer
        elif effect.block:
            strides, first = strides or contiguous(shape, dtype), node.outputs[:1]
            buffer = first[0].buffer if first else self.buffer(library, effect.block, node)
            offset = len(node.outputs) * dtype.itemsize
        else:
            strides, size = strides or contiguous(shape, dtype), math.prod(shape) * dtype.itemsize
            buffer = self.buffer(library, size, node, is_new=not may_alias)
        if node.op in PICKING or any(x.buffer in self.picked for x in node.inputs):
            self.picked.add(buffer)
        if may_alias:
            for x in node.inputs:
                buffer.may_be.add(x.buffer)
                x.buffer.escapes = min(x.buffer.escapes, node.time)
        return Array(library, shape, dtype, strides, offset, buffer, node, not effect.block)

    def _add_workspace(self, node: Node, effect: Effect) -> None:
        is_transform = node.op.startswith("fft.") or effect.plan
        if is_transform and self.evidence.backend.is_gpu and node.inputs:
            key = (node.outputs[0].shape, node.outputs[0].dtype, node.axes[0])
            if "shift" not in node.op and key not in self._plans:
                self._plans.add(key)
                node.makes_plan, node.plan = True, effect.plan
        node.workspace, node.is_hungry = effect.workspace + node.plan, effect.workspace > 0
        self.evidence.correct(node)

    def opaque(
        self, tree: ast.AST, *given: Any, access: Access | None = None, path: str = ""
    ) -> Any:
        """Adds a node for code that we cannot follow. With no `access`, it is an operator."""
        given += escape.behind(given, self.lazy)
        node = self.node("opaque", tree, [x for x in parts(given) if type(x) is Array])
        node.reaches, node.access = OLDER, escape.of_operation(given) if access is None else access
        node.numbers = [x for x in parts(given) if type(x) is Plain and x.data]
        owners = [x for x in parts(given) if type(x) in (Object, dict)]
        self.graph.touches += (Touch(x, None, self.visit, node.time) for x in owners)
        self.let_go(given)
        if node.access and not only_reads(self.visit, tree, given):
            self.incomplete |= {id(x): x for x in owners}
            self.escape(given, node.access)
        key = self.evidence.key_of_a_run(origin(self.frame, tree), given)
        value = self.unknown(key, given, node, path)
        if key in self.evidence.costs and not self.is_aside:
            self._charge(node, key, value)
        if Access.KEEPS in node.access and not getattr(self.evidence.resolved.get(key), "alone", 0):
            for buffer in (b for b in buffers_in(value) if b.born == node.time):
                buffer.escapes, buffer.access = node.time, node.access  # a cache may have it too
        return value

    def _charge(self, node: Node, key: Hashable, value: Any) -> None:
        """Gives an opaque node the memory that the record shows, less that of its callback."""
        cost, is_entered = self.evidence.costs[key], key in self.evidence.callbacks
        if type(value) is Unknown:
            value.buffer = self.buffer(self.evidence.library, cost.kept - cost.lasting, node)
            self.buffer(self.evidence.library, cost.lasting, node).last = NEVER
        high, node.steps = (cost.bare, ()) if is_entered else (cost.high, cost.steps)
        node.workspace = max(high - node.allocated, 0)

    def touch(self, owner: Any) -> None:
        """Notes that any member of an object or a dict may be read here."""
        self.graph.touches.append(Touch(owner, None, self.visit, self.now))

    def unknown(
        self, key: Hashable, sources: Any = (), node: Node | None = None, path: str = ""
    ) -> Any:
        """Returns the value that the record showed for an origin, or else an `Unknown`."""
        if (seen := self.evidence.resolved.get(key)) is None or type(seen) is Foreign:
            return Unknown(key, None, tuple(parts(sources)), seen.path if seen else path)
        if type(seen) is Library and key in self.evidence.doubtful:
            return Unknown(key, None, tuple(parts(sources)), path)
        cost = self.evidence.costs.get(key)
        if node is None:  # it is a part of another unknown value, which holds the memory
            node = self.node("opaque", self.visit.statement)
            cost = None
        value = self.converter.fork().convert(seen)
        known, near = set(self.converter.blocks.values()), buffers_in(sources)
        for x in parts(value):
            if type(x) is Plain:
                x.is_steady = escape.is_a_setting(path, sources)
            elif type(x) is Array:
                x.node, x.is_doubtful = node, key in self.evidence.doubtful
                node.outputs.append(x)
                if cost and cost.kept >= x.nbytes // 2:
                    x.buffer = self.buffer(x.library, x.nbytes, node)
                    x.is_temporary = x is value
                elif near and x.buffer not in known:
                    x.buffer = max(near, key=lambda buffer: buffer.size)
        return value

    def escape(self, value: Any, access: Access = Access.READS) -> None:
        """Notes that more than our variables may refer to a value: a container or unknown code."""
        if Access.ADDRESSES in access:
            for buffer in escape.buffers_behind(value):
                buffer.escapes, buffer.access = min(buffer.escapes, self.now), access
        for x in parts(value):
            for function in escape.functions_of(x):
                self.graph.loose.add(getattr(function.tree, "name", ""))
                self.graph.met -= set(walk(function.tree))
                self.shifts.may_run([function])
            self.shifts.hand_over(x, access)
            if type(x) is Object and x.kind:
                self.graph.loose |= {"__call__", "."} if access else {"__call__"}
                x.has_escaped |= Access.KEEPS in access
            elif type(x) in (Array, Unknown) and x.buffer:
                x.buffer.escapes = min(x.buffer.escapes, self.now)
                is_given_back = Access.KEEPS in access and self._was_left_alone(x.buffer)
                x.buffer.access |= access & ~Access.KEEPS if is_given_back else access

    def hold(self, value: Any) -> None:
        """Notes that a container has a value. We still see what becomes of its functions."""
        self.escape([x for x in parts(value) if type(x) in (Array, Unknown) and x.buffer])

    def _was_left_alone(self, buffer: Buffer) -> bool:
        """Whether the record shows that only a variable had a buffer when this cell ended."""
        statement = outermost(self.visit).statement
        names = (n for n in mentions(statement) if buffer in buffers_in(self.top.locals.get(n)))
        is_addressed = Access.ADDRESSES in buffer.access
        return not is_addressed and any(self.evidence.was_alone(self.visit, n) for n in names)

    def let_go(
        self, value: Any, name: str = "", frame: RunningFrame | None = None, end: int = 0
    ) -> None:
        """Notes that something held a value up to now. A buffer dies with its last holder."""
        if self.is_aside or type(value) in (Plain, Library, Closure):
            return
        end = end or self.now - 1
        for buffer in buffers_in(value):
            buffer.last = max(buffer.last, end)
            if frame:
                buffer.holds.append(Hold(name, frame, frame.since.get(name, OLDER), end))
            else:
                buffer.held = max(buffer.held, end)

    def bind(self, frame: RunningFrame, name: str, value: Any) -> None:
        """Assigns a variable of a frame, or deletes it if the value is None."""
        self.let_go(frame.locals.pop(name, None), name, frame)
        if value is not None:
            frame.locals[name] = value
        frame.touched.add(name)
        if not self.is_aside:
            frame.since[name] = self.now

    def born(self, container: Any) -> Any:
        """Notes that a container is made now, and returns it."""
        self.births[id(container)] = Birth(self.now, self.weight, container)
        self.node("change", self.visit.statement)  # so that it is older than the next statement
        return container

    def lose_track_of(self, container: Any) -> None:
        """Notes that a list or a dict has been changed in a way that we did not follow."""
        self.untracked[id(container)] = container

    def iterator(self, items: Any) -> Any:
        """Notes that these items can be gone through only once, so reading them changes them."""
        self.iterators.add(id(items))
        return self.born(items)

    def skipped(self, tree: ast.AST, because: Any = None) -> None:
        """Notes that on other inputs, code may run here that we have not followed."""
        self.node("branch", tree).settings = because or [Plain(True)]

    def called_indirectly(self, tree: ast.AST) -> None:
        """Notes that the text alone does not say which function has just run here."""
        branch = self.node("branch", tree)
        branch.settings, branch.is_direct = [Plain(True)], False
        self.node("change", tree).reaches = OLDER  # the next callee may do anything

    def change(self, container: Any, tree: ast.AST, value: Any, key: Hashable = None) -> int:
        """Notes that a value is put into a container. Returns how many values it stands for."""
        time, weight, _ = self.births.get(id(container), Birth())
        self.node("change", tree).reaches = time
        is_skipped = self.is_aside and time < self.aside_since
        count = 0 if is_skipped else max(self.weight // weight, 1)
        key = id(container) if type(container) is list else key
        may_be_skipped = self.frame.detours or self.visit.handled - {"finally"}
        self.shifts.store(key, time, self.now, 0 if may_be_skipped else count)
        is_lost = not count or id(container) in self.untracked
        (self.escape if is_lost else self.hold)(value)
        if is_skipped and not escape.may_drop(value):
            self.escape(container, Access.KEEPS)
        if count != 1:
            self.blur(value)
            self.incomplete[id(container)] = container
        return count

    def blur(self, value: Any) -> None:
        """Notes that the graph may take the objects and dicts in a value for others."""
        owners = (x for x in parts(value) if type(x) in (Object, dict))
        self.graph.touches += (Touch(x, None, self.visit, NEVER) for x in owners)


def form_of(x: Any) -> Any:
    """Returns what code that suits one value needs of another: its type and how it broadcasts."""
    if type(x) not in (Array, Tensor):
        return type(x)
    return x.library, x.dtype, tuple(n == 1 for n in x.shape)
