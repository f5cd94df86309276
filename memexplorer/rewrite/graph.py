"""What a run of some code does, as plain data. The interpreter builds it, and the rest reads it.

A `Graph` lists the run's operations in order, each as a `Node`. A node's index is its *time*. Its
inputs and outputs are `Array`s, and the memory of each is a `Buffer`, which is live from one time
to another. Each node belongs to a `Visit`, which is one run of one statement. This is `repr` of
the graph of `y = np.sin(x) + 1`:

    %0 = load(input) float64[1000]  # line 1
    %1 = sin(%0) float64[1000]  # line 1
    %2 = add(%1) float64[1000]  # line 1

A variable holds an abstract value: an `Array`, a `Plain`, a `Closure`, a `Method` or an `Unknown`;
a `Library`, `Sparse`, `Object` or `Wrapper` of operands.py; or a tuple, list, dict or slice.
"""

import ast
import enum
import functools
import math
import re
from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..core.operands import Object, Variables, Wrapper
from .code.text import Text

OLDER = -1  # the time before the run
NEVER = 1 << 40  # a time after the run
SHOWN = "the displayed value"  # its key in `Graph.results`
PROPERTIES = ("shape", "size", "nbytes", "ndim", "dtype", "itemsize")  # these share no memory

# One label per axis. Axes with the same label are indexed together, so a loop can take the same
# slice of each. An axis labelled None cannot be split.
Axes: TypeAlias = tuple[Hashable, ...]
Shape: TypeAlias = tuple[int, ...]
# A call's allocations and frees in order, as (block's serial, size). A free has the size 0.
Steps: TypeAlias = tuple[tuple[int, int], ...]
Snapshot: TypeAlias = Mapping[str, Any]  # a frame's variables at one moment

_LAZY = re.compile(r"builtins\.(generator|map|filter|zip|enumerate)\(|_?functools\.")
_SPECIFIC = ("Error", "Interrupt", "Iteration", "finally")  # how a narrow handler's name ends


class NotUnderstoodError(Exception):
    """The code does something that we cannot follow."""


class Access(enum.Flag):
    """What code that we do not follow may do with an array. interpret/escape.py decides."""

    READS = 0
    WRITES = 1  # it may write into the array while it runs, or return a view of it
    KEEPS = 2  # it may keep a reference
    ADDRESSES = 4  # it may go on using the memory without a reference, as another stream does
    ANYTHING = 7
    SHOWS = 8  # it displays the array, so `Out` keeps it unless a plan prevents that


class Hold(NamedTuple):
    """A variable that kept a buffer alive from one time to another."""

    name: str
    frame: "Activation"
    start: int
    end: int


@dataclass(eq=False, slots=True)
class Buffer:
    """One block of memory, which an array shares with its views."""

    library: str
    size: int  # in bytes; 0 if it does not count towards the peak that is being planned
    born: int  # the time of its allocation, or OLDER
    last: int  # the last time at which it is live, or NEVER
    is_new: bool = False  # its operation gives new memory whatever the inputs, never an alias
    is_read: bool = False  # the run uses or deletes it, and does not just replace it
    serial: int = 0  # the recorder's number for it, if it is older than the run
    copies: int = 1  # how many blocks it stands for, where they pile up in a loop's skipped turns
    escapes: int = NEVER  # the first time at which more than our variables may refer to it
    access: Access = Access.READS  # all that code which we do not follow may ever do with it
    stream: Hashable = None  # the syntax that chose its stream, or None for the default one
    holds: list[Hold] = field(default_factory=list)  # the variables that kept it alive
    held: int = OLDER  # the last time at which something other than a variable keeps it alive
    unseen: int = OLDER  # the last time at which a skipped branch or turn may have written it
    may_be: set["Buffer"] = field(default_factory=set)  # what it may alias, given other inputs


@dataclass(eq=False, slots=True)
class Array:
    """An array without its data. Each read of a variable gives a new one, to tell uses apart."""

    library: str
    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape  # in bytes
    offset: int  # of its first element in the buffer, in bytes
    buffer: Buffer
    node: "Node | None" = None  # the operation that gave it; None if it is older than the run
    is_temporary: bool = False  # no variable refers to it, so NumPy may write a result into it
    is_doubtful: bool = False  # on another path through the code it has another type or rank
    may_be_plain: bool = False  # all the doubt is that it may be a Python number there

    @property
    def tree(self) -> Any:
        """The expression that gave it."""
        assert self.node
        return self.node.tree

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        dense = contiguous(self.shape, self.dtype)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )

    @property
    def is_dense(self) -> bool:
        """Whether it has no gaps and no repeats, in some order of its axes."""
        axes = sorted((step, n) for step, n in zip(self.strides, self.shape, strict=True) if n > 1)
        dense = contiguous(tuple(n for _, n in reversed(axes)), self.dtype)
        return dense[::-1] == tuple(step for step, _ in axes)


class Length(NamedTuple):
    """The length of one axis of an array."""

    array: Array
    axis: int


@dataclass(eq=False, slots=True)
class Plain:
    """A Python number, string, dtype or range, with what it depends on."""

    value: Any
    born: int = OLDER  # the `Visit.number` of the oldest literal that it was computed from
    is_known: bool = True  # if not, `value` is only an example of the right type
    is_steady: bool = True  # if not, it differs in branches or turns that we skip
    length: Length | None = None  # set if it equals this length plus a constant
    lengths: frozenset[Length] = frozenset()  # every length that it depends on
    data: frozenset[Buffer] = frozenset()  # the arrays, or `Scalar.output`s, that it comes from


class Scalar(NamedTuple):
    """An operation on Python numbers that come from arrays, such as the `/` in `x.item() / 2`."""

    op: str
    time: int  # of the next node
    visit: "Visit"
    inputs: frozenset[Buffer]
    output: Buffer  # an empty one, which stands for the result in `Plain.data`
    kind: type  # of the result


@dataclass(eq=False)
class Unknown:
    """A value that we cannot describe, such as a library's object."""

    origin: Hashable = None  # names the expression that gave it, wherever an edit moves that
    buffer: Buffer | None = None  # the memory that it keeps, if the record shows any
    sources: tuple[Any, ...] = ()  # the values that it was made from
    path: str = ""  # where in a library it is from, such as `pandas.DataFrame()`, if known

    @property
    def is_lazy(self) -> bool:
        """Whether it is a generator or a wrapper, which runs other code when it is used."""
        return bool(_LAZY.match(self.path))

    @functools.cached_property
    def has_hooks(self) -> bool:
        """Whether it may be the user's own code, or be made from some."""
        if self.is_lazy or not (self.path or self.sources):
            return True
        return any(type(x) in (Closure, Object) or has_hooks(x) for x in self.sources)


@dataclass(eq=False)
class Closure:
    """A function of the user's."""

    text: Text
    tree: ast.FunctionDef | ast.Lambda
    globals: Variables
    outer: list[Variables]  # the scopes around it, innermost first
    defaults: Variables  # the default values of its parameters
    is_fused: bool = False  # `cupy.fuse` wraps it

    def look_up(self, name: str) -> Any:
        """Returns the value of a name that the function does not assign, or None."""
        return ChainMap(*self.outer, self.globals).get(name)


class Method(NamedTuple):
    """A bound method. `function` is only a name where the owner is an array, a list or a dict."""

    owner: Any
    function: Closure | str


@dataclass(eq=False)
class Activation:
    """One call of a function, or the run of the cell's top level."""

    text: Text
    tree: ast.AST  # the function or the module
    locals: Variables
    globals: Variables
    outer: list[Variables]  # the scopes around it, innermost first
    start: int  # the time at which it began


@dataclass(eq=False)
class Visit:
    """One run of one statement. A statement in a loop has a visit for each turn that we follow."""

    statement: ast.stmt
    frame: Activation
    parent: "Visit | None"  # that of the statement around it, or of the one that made the call
    block: list["Visit"]  # the visits of this run of its block, itself among them
    before: Snapshot  # the frame's variables as it starts
    number: int  # its place among the graph's visits, from 1
    start: int  # the time of its first node
    end: int = 0  # the time after its last node
    after: Snapshot = field(default_factory=dict)  # the frame's variables as it ends
    handled: frozenset[str] = frozenset()  # the names of the errors that code around it catches
    is_aside: bool = False  # it is in a branch that we follow, but take not to have run
    weight: int = 1  # how many runs it stands for, since we skip most turns of a long loop
    inner: list["Visit"] = field(default_factory=list)  # the visits of the statements inside it
    # For each of its expressions: the start and end of its nodes, its value, and its own node.
    times: dict[Any, tuple[int, int]] = field(default_factory=dict)
    values: dict[Any, Any] = field(default_factory=dict)
    nodes: dict[Any, "Node"] = field(default_factory=dict)

    @property
    def text(self) -> Text:
        return self.frame.text

    @property
    def line(self) -> int:
        """Its line in `text`. In a lambda that is the line of the lambda, not of the call."""
        tree = self.frame.tree
        return (tree if isinstance(tree, ast.Lambda) else self.statement).lineno

    @property
    def is_guarded(self) -> bool:
        """Whether the program may go on after an error in it."""
        return bool(self.handled)

    @property
    def is_hushed(self) -> bool:
        """Whether a failed `assert` in it might pass unnoticed."""
        broad = ("AssertionError", "Exception")
        return any(name in broad or not name.endswith(_SPECIFIC) for name in self.handled)

    def outwards(self) -> Iterator["Visit"]:
        """Yields this visit, then its parent, and so on to the top level."""
        visit: Visit | None = self
        while visit:
            yield visit
            visit = visit.parent


@dataclass(eq=False, slots=True)
class Node:
    """One operation. `op` names a row of ops/table.py, a kind of indexing, or one of these:

    - `load` reads a variable.
    - `branch` and `loop` mark where the flow of control depends on a value.
    - `change` alters a container, an object or some other state.
    - `kernel` launches fused code.
    - `opaque` is anything that we do not understand.
    """

    op: str
    time: int  # its index in `Graph.nodes`
    tree: ast.AST  # the syntax that it comes from
    visit: Visit
    inputs: list[Array] = field(default_factory=list)
    outputs: list[Array] = field(default_factory=list)
    weight: int = 1  # how many runs it stands for, since we skip most turns of a long loop

    # What it computes, and so how it can be split.
    axes: list[Axes] = field(default_factory=list)  # of the inputs, and then of the outputs
    numbers: list[Plain] = field(default_factory=list)  # operands, such as the 2 of `2 * x`
    settings: list[Plain] = field(default_factory=list)  # such as `axis`; or a branch's tests
    extents: list[tuple[Plain, Hashable]] = field(default_factory=list)  # (length, axis's label)
    combine: str = ""  # how the results for parts of a reduced axis make the whole result
    is_direct: bool = True  # the text says what is called; if not, a variable decides
    is_fused: bool = False  # it is inside a fused function, and so allocates nothing

    # What it changes.
    writes: Array | None = None  # the array that it writes into
    reaches: int = NEVER  # when the oldest thing that it may change, besides `writes`, was made
    access: Access = Access.READS  # what an opaque node may do with its inputs

    # What it costs in bytes.
    allocated: int = 0  # for its results
    workspace: int = 0  # besides, while it runs
    steps: Steps = ()  # what a call of its kind was seen to allocate and free
    is_hungry: bool = False  # the table expects a workspace, whatever the record shows
    makes_plan: bool = False  # it is the first FFT of its shape on a GPU
    plan: int = 0  # the part of `workspace` that then stays in the cache of FFT plans
    plan_end: int = NEVER  # the time at which that cache is cleared

    # What one run costs in seconds. The two overlap, so the longer counts.
    launch: float = 0  # in Python and the driver
    work: float = 0  # on the data

    @property
    def bulk(self) -> int:
        """The bytes of its largest input or output."""
        return max((x.nbytes for x in (*self.inputs, *self.outputs)), default=0)

    @property
    def seconds(self) -> float:
        return max(self.launch, self.work) * self.weight

    def __repr__(self) -> str:
        made = ", ".join(f"{out.dtype}{list(out.shape)}" for out in self.outputs)
        operands = ", ".join(f"%{x.node.time}" if x.node else "input" for x in self.inputs)
        return f"%{self.time} = {self.op}({operands}) {made}  # line {self.visit.line}"


class Touch(NamedTuple):
    """A use of one of the user's objects, or of a dict."""

    owner: Any
    tree: ast.AST | None  # the expression that gave it; None where unknown code is given it
    visit: Visit
    time: int  # NEVER if it may be used at any time, under another name


@dataclass(eq=False)
class Graph:
    """One run of a cell, a `with` block or a whole notebook."""

    nodes: list[Node] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)  # in the order in which they start
    buffers: list[Buffer] = field(default_factory=list)  # those that it makes, or could free
    scalars: list[Scalar] = field(default_factory=list)
    touches: list[Touch] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)  # what it assigns, by name; and SHOWN
    devices: set[int | None] = field(default_factory=set)  # GPUs it switches to; None if unknown
    work: int = 0  # how many expressions were evaluated to build it
    is_whole: bool = True  # if not, the work ran out, and the last statements are opaque
    doubts: set[str] = field(default_factory=set)  # assertions that may fail, and undefined names

    # What is known of its loops.
    iterated: set[int] = field(default_factory=set)  # the ids of the values that were looped over
    turning: set[ast.AST] = field(default_factory=set)  # `for` loops that surely run at least once
    unfinished: set[Visit] = field(default_factory=set)  # `while` loops not followed to their end
    # For each loop of unknown length: the number of turns that we assume, and the time of its end.
    guessed: dict[Node, tuple[int, int]] = field(default_factory=dict)
    # Items of a list that stand for other items, although their shapes or types differ.
    sampled: set[Buffer] = field(default_factory=set)

    # These show whether we have seen every call of a function.
    met: set[ast.AST] = field(default_factory=set)  # the mentions of functions that we followed
    loose: set[str] = field(default_factory=set)  # what unknown code may call; "." is any method

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.nodes))


def has_hooks(value: Any) -> bool:
    """Whether any use of a value may run the user's code, as a generator's or a property's does."""
    if type(value) is Object:
        return (value.kind or value).has_hooks
    return type(value) is Unknown and value.has_hooks


def function_of(callee: Any) -> Any:
    """Returns a method's function, or any other callee as it is."""
    return callee.function if type(callee) is Method else callee


def contiguous(shape: Shape, dtype: np.dtype[Any]) -> Shape:
    """Returns the strides of an array in C order."""
    strides, step = [], dtype.itemsize
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


def kinds_of(value: Any) -> list[Hashable]:
    """Returns the library, dtype and rank of each array in a value, which an edit must keep."""
    return [(x.library, x.dtype, x.ndim) for x in parts(value) if type(x) is Array and x.ndim]


def parts(value: Any) -> list[Any]:
    """Returns a value and everything in it, at any depth."""
    found, seen = [value], set()
    for item in found:
        if (kind := type(item)) in _CONTAINERS:
            if kind is slice:
                found += (item.start, item.stop, item.step)
            elif kind is tuple or kind is Method or kind is Wrapper:
                found += item
            elif id(item) not in seen:
                seen.add(id(item))
                found += (
                    item if kind is list else (item if kind is dict else item.attributes).values()
                )
    return found


_CONTAINERS = {tuple, list, dict, slice, Method, Object, Wrapper}


def concrete(value: Any) -> Any:
    """Returns the Python value that an abstract one stands for. Raises if that is not known."""
    kind = type(value)
    if kind is Plain and value.is_known:
        return value.value
    if kind in (tuple, list):
        return kind(map(concrete, value))
    if kind is slice:
        return slice(*map(concrete, (value.start, value.stop, value.step)))
    if value is None or kind in (int, float, bool, str, type):
        return value
    raise NotUnderstoodError


def top_visits(graph: Graph) -> list[Visit]:
    """Returns the visits of the top-level statements."""
    return graph.visits[0].block if graph.visits else []


def outermost(visit: Visit) -> Visit:
    """Returns the visit of the top-level statement during which this one ran."""
    return list(visit.outwards())[-1]
