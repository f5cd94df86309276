"""Joins the values that two paths through the code leave, where either may be taken."""

import ast
import dataclasses
from collections.abc import Hashable
from typing import Any

from ...core.operands import Library, Object
from ..code.liveness import writes
from ..graph import OLDER, Array, Plain, Unknown
from . import escape
from .machine import Machine, buffers_in, form_of


def unsteady(value: Any, *, is_known: bool = True) -> Any:
    """Returns a value marked as differing in the turns of a loop that we skip."""
    if type(value) is tuple:
        return tuple(unsteady(item, is_known=is_known) for item in value)
    if type(value) is not Plain:
        return value
    return dataclasses.replace(value, is_steady=False, is_known=value.is_known and is_known)


def _is_a_real_number(x: Any) -> bool:
    """Whether arithmetic with doubles treats a value as it does a Python float."""
    if type(x) is Plain:
        return isinstance(x.value, int | float)
    return type(x) is Array and (x.may_be_plain or not (x.ndim or x.is_doubtful or x.dtype != "f8"))


def _are_records(a: Any, b: Any) -> bool:
    """Whether two objects are of one class, and have only numbers and arrays, by the same names."""
    if not (type(a) is type(b) is Object and a.kind and a.kind is b.kind and not a.kind.is_enum):
        return False
    values = (*a.attributes.values(), *b.attributes.values())
    return a.attributes.keys() == b.attributes.keys() and bool(escape.path_of_result(list(values)))


class Doubts(Machine):
    """Keeps the value of the path that we follow, and marks what is no longer sure of it."""

    def with_doubt(self, kept: Any, other: Any, key: Hashable = None) -> Any:
        """Returns a variable's value, given that another branch would have left `other` there.

        If the branch chooses a library, the record may show under `key` which one it was.
        """
        if other is None or other is kept or kept is None:
            return other if kept is None else kept
        self.blur((kept, other))
        if type(kept) is Plain and type(other) is Plain:
            if type(kept.value) is type(other.value):
                data = kept.data | other.data
                return dataclasses.replace(kept, is_steady=False, born=OLDER, data=data)
        elif type(kept) is Plain and _is_a_real_number(kept) and _is_a_real_number(other):
            return self._either_array(other, kept)
        if type(kept) is Array:
            return self._either_array(kept, other)
        if key and Library in (type(kept), type(other)) and kept != other:
            self.escape((kept, other))
            chosen = self.unknown(key)
            return chosen if type(chosen) in (Library, Unknown) else self._either(kept, other)
        return self._either(kept, other)

    def doubt_the_numbers(self, block: list[ast.stmt]) -> None:
        """Marks the numbers that a block has replaced, since an error may have ended it sooner."""
        variables = self.frame.locals
        for name in set[str]().union(*map(writes, block)) & variables.keys():
            if type(self.visit.before.get(name)) is Plain:
                variables[name] = unsteady(variables[name])
                self.frame.touched.add(name)

    def _either_array(self, kept: Array, other: Any) -> Array:
        kept.buffer.may_be.update(buffers_in(other))
        self.escape((kept, other))
        is_alike = type(other) is Array and form_of(other) == form_of(kept)
        if (is_alike and not other.is_doubtful) or (type(other) is Plain and other.value is None):
            return kept
        are_numbers = _is_a_real_number(kept) and _is_a_real_number(other)
        return dataclasses.replace(kept, is_doubtful=True, may_be_plain=are_numbers)

    def _either(self, kept: Any, other: Any) -> Any:
        if type(kept) is Plain and kept.value is None:
            return dataclasses.replace(kept, is_steady=False, born=OLDER)
        are_other_shapes = type(kept) is type(other) is tuple and len(kept) != len(other)
        if _are_records(kept, other):
            for name, x in kept.attributes.items():
                kept.attributes[name] = self.with_doubt(x, other.attributes[name])
        elif kept != other and (type(kept) not in (list, tuple, dict) or are_other_shapes):
            self.escape((kept, other))
            if path := escape.path_of_result([kept, other]):
                return Unknown(None, next(iter(buffers_in(kept)), None), (kept, other), path)
            return Unknown()
        self.escape(other)
        return kept
