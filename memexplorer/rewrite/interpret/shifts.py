"""Keeps track of the flags and counters that code which we skip may have changed.

Such a value may be in an attribute, an item or a shared variable. Reading it then gives an
unsteady number, so that both arms of a branch on it are followed.
"""

import ast
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from ...core.operands import Object
from ..code.liveness import free_names
from ..code.text import walk
from ..graph import OLDER, Access, Closure, Plain, parts

_MAKING = ("__init__", "__post_init__")  # what these set belongs to a new object


class Birth(NamedTuple):
    """When a container was made. It keeps the container alive, so that its id is not reused."""

    time: int = OLDER
    weight: int = 1
    container: Any = None


def variable(name: str) -> Hashable:
    """Returns a variable's key. A member's key is its name, and a list's key is its id."""
    return (name,)


def if_changed(key: Hashable, old: Any, new: Any) -> Hashable:
    """Returns a key if a store there replaces a number with anything else, and otherwise None."""
    if type(old) is not Plain:
        return None
    is_sure = type(new) is Plain and new.is_known and new.is_steady
    return None if is_sure and repr(old.value) == repr(new.value) else key


def _stored_by(function: Closure) -> Iterator[Hashable]:
    is_making = getattr(function.tree, "name", "") in _MAKING
    for node in walk(function.tree):
        match node:
            case ast.Attribute(_, key, ast.Store()) if not is_making:
                yield key
            case ast.Subscript(_, ast.Constant(str(key)), ast.Store()):
                yield key
            case ast.Global(names) | ast.Nonlocal(names):
                yield from map(variable, names)
            case ast.Attribute(ast.Name(name)) | ast.Subscript(ast.Name(name), ctx=ast.Store()):
                if type(items := function.look_up(name)) is list:
                    yield id(items)


class Shifts:
    """The keys under which a value may differ from ours, whichever object has them."""

    def __init__(self) -> None:
        self.keys: set[Hashable] = set()
        self._stores: dict[Hashable, tuple[int, int]] = {}  # when its owner was made, and when set
        self._read: set[Closure] = set()

    def seen(self, key: Hashable, value: Any) -> Any:
        """Returns what reading a value under a key gives."""
        is_stale = type(value) is Plain and value.is_steady and key in self.keys
        return dataclasses.replace(value, is_steady=False) if is_stale else value

    def store(self, key: Hashable, born: int, now: int, count: int) -> None:
        """Notes a store that stands for `count` of them. One in a skipped branch stands for 0."""
        if key is not None:
            self._stores[key] = (born, now)
            self.keys |= {key} if count != 1 else set()

    def repeat(self, start: int) -> None:
        """Notes that turns which we skip go on with what their loop has done since a time."""
        self.keys.update(key for key, (born, time) in self._stores.items() if born < start <= time)

    def hand_over(self, value: Any, access: Access) -> None:
        """Notes that unknown code has an object or a dict. It may call methods, or `setattr`."""
        if access and type(value) is Object and value.kind:
            self.may_run(list(value.kind.attributes.values()))
        if Access.ADDRESSES in access and type(value) is Object:
            self.keys.update(value.attributes, (value.kind or value).attributes)
        elif Access.ADDRESSES in access and type(value) is dict:
            self.keys.update(value)

    def may_run(self, values: list[Any]) -> None:
        """Notes that these functions, and all that they mention, may run unseen."""
        for x in (pending := parts(values)):
            if type(x) is Closure and x not in self._read:
                self._read.add(x)
                self.keys.update(_stored_by(x))
                found = parts(list(map(x.look_up, free_names(x.tree))))
                pending += parts([*found, *(each.kind for each in found if type(each) is Object)])
