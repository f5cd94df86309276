"""What a run of some code does, as plain data: operations, their values and their buffers."""

import ast
import enum
import functools
import math
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..core.operands import Object, Variables
from .code.text import Text
from .snapshots import Snapshot, Snapshots

OLDER, NEVER = -1, 1 << 40  # times before and after the run; the others count its nodes
# One label per axis. Axes with the same label run side by side; None runs with no other.
Axes: TypeAlias = tuple[Hashable, ...]
Shape: TypeAlias = tuple[int, ...]
Steps: TypeAlias = tuple[tuple[int, int], ...]  # blocks' serials and sizes, with 0 for a free
SHOWN = "the displayed value"
PROPERTIES = ("shape", "size", "nbytes", "ndim", "dtype", "itemsize")  # these share no memory
_LAZY = re.compile(r"builtins\.(generator|map|filter)\(|_?functools\.")
_SPECIFIC = ("Error", "Interrupt", "Iteration", "finally")  # endings of what a handler may name


class NotUnderstoodError(Exception):
    """The code does something that we cannot follow."""


class Access(enum.Flag):
    """What code that we do not follow may do with an array. escape.py decides."""

    READS = 0
    WRITES = 1  # while it runs; or it gives a view
    KEEPS = 2  # a reference
    ADDRESSES = 4  # it goes on using the memory without a reference, as another stream does
    ANYTHING = 7
    SHOWS = 8  # `Out` keeps it, which a plan can prevent


class Hold(NamedTuple):
    """A variable that kept a buffer alive from one time to another."""

    name: str
    frame: "Activation"
    start: int
    end: int


@dataclass(eq=False, slots=True)
class Buffer:
    """One block of memory, live from the node `born` to the node `last`."""

    library: str
    size: int
    born: int
    last: int
    is_new: bool = False  # its maker gives new memory whatever the inputs
    is_read: bool = False  # the run uses or deletes it, and does not just replace it
    serial: int = 0  # the recorder's, for an older one
    copies: int = 1  # more than one where it piles up in a loop
    escapes: int = NEVER  # when something that we do not follow may first refer to it
    access: Access = Access.READS  # all that such code may ever do with it
    stream: Hashable = None  # what chose the stream that it was made on
    holds: list[Hold] = field(default_factory=list)
    held: int = OLDER  # up to when something other than a variable has it
    is_picked: bool = False  # its lengths may depend on the data, so ours are a guess
    unseen: int = OLDER  # the last time at which code that we did not follow may have written it
    may_be: set["Buffer"] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Array:
    """A value. Each reading of a variable gives another, so that uses can be told apart."""

    library: str
    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape
    offset: int
    buffer: Buffer
    node: "Node | None" = None
    is_temporary: bool = False
    is_doubtful: bool = False  # on another path through the code it is of another kind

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
    array: Array
    axis: int


@dataclass(eq=False, slots=True)
class Plain:
    """A Python number, string, dtype or range."""

    value: Any
    born: int = OLDER  # the number of the turn that met the oldest literal that it comes from
    is_known: bool = True  # or `value` only shows its type
    is_steady: bool = True  # or it differs in the turns of a loop that we skip
    length: Length | None = None  # it is this length plus a constant
    lengths: frozenset[Length] = frozenset()  # every length that it depends on
    data: frozenset[Buffer] = frozenset()  # what it was read from or worked out as; see `Scalar`


class Scalar(NamedTuple):
    """A step on Python numbers that come from arrays. An empty buffer stands for its result."""

    op: str
    time: int
    visit: "Visit"
    inputs: frozenset[Buffer]
    output: Buffer
    kind: type


@dataclass(eq=False)
class Unknown:
    """Anything else. `origin` names the expression that gave it, wherever that moves."""

    origin: Hashable = None
    buffer: Buffer | None = None
    sources: tuple[Any, ...] = ()  # what it was made from
    path: str = ""  # in its library, if that is known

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
    defaults: Variables
    is_fused: bool = False


class Method(NamedTuple):
    owner: Any
    function: Closure | str


@dataclass(eq=False)
class Activation:
    """One call of a function, or the cell itself."""

    text: Text
    tree: ast.AST
    locals: Variables
    globals: Variables
    outer: list[Variables]
    start: int
    since: dict[str, int] = field(default_factory=dict)  # when each variable was assigned
    snapshots: Snapshots = field(default_factory=Snapshots)


@dataclass(eq=False)
class Visit:
    """One run of one statement, which gave the nodes from `start` up to `end`."""

    statement: ast.stmt
    frame: Activation
    parent: "Visit | None"  # the statement around it, or the one that called its function
    block: list["Visit"]  # the turns of the statements beside it, this time round
    before: Snapshot  # the frame's variables
    number: int
    start: int
    end: int = 0
    after: Snapshot = field(default_factory=dict)
    handled: frozenset[str] = frozenset()  # the names of the errors that code around it catches
    is_aside: bool = False  # it is in a branch that we follow, but take not to have run
    weight: int = 1  # how many runs it stands for
    inner: list["Visit"] = field(default_factory=list)  # of the statements inside it
    # For each of its expressions: the times of its nodes, its value, and its own node.
    times: dict[Any, tuple[int, int]] = field(default_factory=dict)
    values: dict[Any, Any] = field(default_factory=dict)
    nodes: dict[Any, "Node"] = field(default_factory=dict)

    @property
    def text(self) -> Text:
        return self.frame.text

    @property
    def line(self) -> int:
        """Its place in `text`. A lambda has its caller's statement, which may be in another."""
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
        visit: Visit | None = self
        while visit:
            yield visit
            visit = visit.parent


@dataclass(eq=False, slots=True)
class Node:
    """One operation. Besides the rows of the table there are these, which compute nothing.

    `load` reads a variable, `branch` and `loop` steer, `change` alters a container or an object,
    `kernel` launches fused code, and `opaque` is anything that we do not understand.
    """

    op: str
    time: int
    tree: ast.AST
    visit: Visit
    inputs: list[Array] = field(default_factory=list)
    outputs: list[Array] = field(default_factory=list)
    axes: list[Axes] = field(default_factory=list)  # of the inputs, and then of the outputs
    numbers: list[Plain] = field(default_factory=list)  # that it computes with
    settings: list[Plain] = field(default_factory=list)  # that decide what it does with axes
    extents: list[tuple[Plain, Hashable]] = field(default_factory=list)  # lengths, with labels
    combine: str = ""  # how results for parts of a reduced axis make the whole one
    writes: Array | None = None
    reaches: int = NEVER  # the time of birth of the oldest thing besides arrays that it changes
    access: Access = Access.READS  # what an opaque one may do with its inputs
    is_direct: bool = True  # or a variable decides what is called
    is_fused: bool = False
    allocated: int = 0
    workspace: int = 0
    steps: Steps = ()  # what a call of its kind was seen to allocate and free
    is_hungry: bool = False  # the table expects a workspace, whatever the record shows
    makes_plan: bool = False  # it is the first transform of its shape on a GPU,
    plan: int = 0  # and this much of its workspace stays in the cache of plans,
    plan_end: int = NEVER  # up to this time
    launch: float = 0  # seconds of Python and driver,
    work: float = 0  # and seconds that grow with the data
    weight: int = 1  # how many runs it stands for

    @property
    def bulk(self) -> int:
        return max((x.nbytes for x in (*self.inputs, *self.outputs)), default=0)

    @property
    def seconds(self) -> float:
        return max(self.launch, self.work) * self.weight

    def __repr__(self) -> str:
        made = ", ".join(f"{out.dtype}{list(out.shape)}" for out in self.outputs)
        operands = ", ".join(f"%{x.node.time}" if x.node else "input" for x in self.inputs)
        return f"%{self.time} = {self.op}({operands}) {made}  # line {self.visit.line}"


@dataclass(eq=False)
class Graph:
    nodes: list[Node] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    scalars: list[Scalar] = field(default_factory=list)
    doubts: set[str] = field(default_factory=set)  # assertions and names that may fail
    met: set[ast.AST] = field(default_factory=set)  # the mentions of functions that we followed
    iterators: set[int] = field(default_factory=set)  # ids of values that one loop uses up
    iterated: set[int] = field(default_factory=set)  # ids of values that were looped over
    unfinished: set[Visit] = field(default_factory=set)  # `while` loops not followed to their end
    # For each loop over what we do not know: the turns that it is taken to have, and its end.
    guessed: dict[Node, tuple[int, int]] = field(default_factory=dict)
    sampled: set[Buffer] = field(default_factory=set)  # unlike items of a list that is too long
    turning: set[ast.AST] = field(default_factory=set)  # `for` loops that surely have a turn
    loose: set[str] = field(default_factory=set)  # what unknown code may call; `.` is any method
    results: dict[str, Any] = field(default_factory=dict)  # what it assigns, and what it displays
    work: int = 0  # the expressions that were evaluated for it
    is_whole: bool = True
    devices: set[int | None] = field(default_factory=set)  # that it switches to; None if unknown

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.nodes))


def has_hooks(value: Any) -> bool:
    """Whether any use of a value may run the user's code, as a generator's or a property's does."""
    if type(value) is Object:
        return (value.kind or value).has_hooks
    return type(value) is Unknown and value.has_hooks


def function_of(callee: Any) -> Any:
    """What a call runs: a method's function, or else the callee itself."""
    return callee.function if type(callee) is Method else callee


def contiguous(shape: Shape, dtype: np.dtype[Any]) -> Shape:
    strides, step = [], dtype.itemsize
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


def kinds_of(value: Any) -> list[Hashable]:
    """What an edit must keep of a result: the library, dtype and number of axes of its arrays."""
    return [(x.library, x.dtype, x.ndim) for x in parts(value) if type(x) is Array and x.ndim]


def parts(value: Any) -> list[Any]:
    """A value and everything in it."""
    found, seen = [value], set()
    for item in found:
        if (kind := type(item)) in _CONTAINERS:
            if kind is slice:
                found += (item.start, item.stop, item.step)
            elif kind is tuple or kind is Method:
                found += item
            elif id(item) not in seen:
                seen.add(id(item))
                found += (
                    item if kind is list else (item if kind is dict else item.attributes).values()
                )
    return found


_CONTAINERS = {tuple, list, dict, slice, Method, Object}


def concrete(value: Any) -> Any:
    """The Python value that an abstract one stands for. A Python value stands for itself."""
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
    return graph.visits[0].block if graph.visits else []
