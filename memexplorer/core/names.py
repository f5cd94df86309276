"""What the blocks were called: the top-level arrays at the end of a span, and deeper names."""

import math
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import NamedTuple


class NamedArray(NamedTuple):
    """An array that a variable held: its block's serial, and its own shape, dtype and bytes."""

    serial: int
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    space: int | None = None  # for a tensor, whose `serial` is its address


class Deep(NamedTuple):
    """What held a block besides top-level variables, such as `model.cache["a"]` or `Out[2]`."""

    time: int  # when these holders were first seen
    holders: tuple[tuple[str, str, str], ...]  # a path, its kind and its variable
    shape: tuple[int, ...] | None
    dtype: str | None
    visible: int


MAX_DEEP = 10_000
Changes = dict[str, NamedArray | None]  # None for a name that is gone


class Names(Mapping[str, NamedArray]):
    """A span's top-level arrays, stored as a table that spans share plus a few changes."""

    def __init__(self, table: dict[str, NamedArray] | None = None, changes: Changes | None = None):
        self._table, self._changes = table or {}, changes or {}

    def updated(self, changes: Changes) -> "Names":
        changes = {name: new for name, new in changes.items() if self.get(name) != new}
        if not changes:
            return self
        names = Names(self._table, self._changes | changes)
        is_far = len(names._changes) > 2 * math.isqrt(len(self._table))
        return Names(names._whole()) if is_far else names

    def since(self, earlier: "Names") -> Changes:
        """Returns the changes that turn `earlier` into these names."""
        is_near = self._table is earlier._table
        names = (*self._changes, *earlier._changes) if is_near else (*self, *earlier)
        return {name: self.get(name) for name in names if self.get(name) != earlier.get(name)}

    def _whole(self) -> dict[str, NamedArray]:
        whole = dict(self._table)
        for name, array in self._changes.items():
            if array:
                whole[name] = array
            else:
                whole.pop(name, None)
        return whole

    def __getitem__(self, name: str) -> NamedArray:
        if array := self._changes.get(name, self._table.get(name)):
            return array
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def items(self) -> ItemsView[str, NamedArray]:
        return self._whole().items()

    def values(self) -> ValuesView[NamedArray]:
        return self._whole().values()
