"""A frame's variables at one moment, without a whole copy for each of thousands of statements."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from ..core.operands import Variables

_FEW, _MOST_CHANGES = 128, 48


class _Layered(Mapping[str, Any]):
    """A copy that many share, and the changes since it was made. None stands for a deletion."""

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

    def __ror__(self, other: Variables) -> Variables:
        return {**other, **self}


Snapshot: TypeAlias = Variables | _Layered


class Snapshots:
    """Takes those of one frame. Whoever changes a variable adds its name to `touched`."""

    def __init__(self) -> None:
        self._shared: Variables = {}
        self.touched: set[str] = set()

    def take(self, variables: Variables) -> Snapshot:
        if len(variables) < _FEW:
            self._shared = {}
            return dict(variables)
        if not self._shared or len(self.touched) > _MOST_CHANGES:
            self._shared, self.touched = dict(variables), set()
        return _Layered(self._shared, {name: variables.get(name) for name in self.touched})
