"""The interpreter's frames, which can snapshot their variables without copying them all."""

import ast
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...core.operands import Variables
from ..graph import Activation, Snapshot

_MOST_CALLS = 12  # inside one another, and in one recursion
_LONGEST_LEVEL = 1000  # expressions before a function calls itself; after more, the record is used
_FEW = 128  # fewer variables than this are simply copied
_MOST_CHANGES = 48  # after more than this, snapshots share a fresh copy


class Exit(BaseException):
    """Carries a `break`, `continue`, `return` or `raise` out of the blocks around it."""

    def __init__(self, kind: type, value: Any = None) -> None:
        self.kind, self.value = kind, value


class _Layered(Mapping[str, Any]):
    """A snapshot, kept as a shared copy and the changes since. None stands for a deletion."""

    def __init__(self, shared: Variables, changes: Variables) -> None:
        self._shared, self._changes = shared, changes

    def __getitem__(self, name: str) -> Any:
        if (value := self._changes.get(name, self._shared.get(name))) is None:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return (name for name, x in (self._shared | self._changes).items() if x is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(eq=False)
class RunningFrame(Activation):
    """An activation with its bookkeeping. Whoever changes a variable adds it to `touched`."""

    since: dict[str, int] = field(default_factory=dict)  # when each variable was assigned
    touched: set[str] = field(default_factory=set)
    consumer: Callable[[Any], object] | None = None  # of a generator: the body of its loop
    yielded: list[Any] = field(default_factory=list)  # the items that wait for that body
    detours: list[Any] = field(default_factory=list)  # the exits that we take not to have happened
    is_aside: bool = False  # it began in a branch that we take not to have run
    _shared: Variables = field(default_factory=dict)

    def snapshot(self) -> Snapshot:
        if len(self.locals) < _FEW:
            self._shared = {}
            return dict(self.locals)
        if not self._shared or len(self.touched) > _MOST_CHANGES:
            self._shared, self.touched = dict(self.locals), set()
        return _Layered(self._shared, {name: self.locals.get(name) for name in self.touched})


class CallStack:
    """Bounds the calls that are followed. A recursion that branches could take for ever."""

    def __init__(self) -> None:
        self.running: list[ast.AST] = []
        self._recursing: ast.AST | None = None  # the first running function to have called itself
        self._recursions = 0  # the recursive calls since then
        self._starts: dict[ast.AST, int] = {}  # the work done when each outermost call began

    def may_enter(self, function: ast.AST, work: int) -> bool:
        """Counts a call, and returns whether to follow it."""
        if function not in self.running:
            if self._recursing not in self.running:
                self._recursing, self._recursions = None, 0
            self._starts[function] = work
            return len(self.running) < _MOST_CALLS
        if not self._recursing and work - self._starts[function] > _LONGEST_LEVEL:
            return False
        self._recursing, self._recursions = self._recursing or function, self._recursions + 1
        return max(self._recursions, len(self.running)) < _MOST_CALLS
