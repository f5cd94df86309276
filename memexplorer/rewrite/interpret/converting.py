"""Turns the record's descriptions of values into the interpreter's abstract values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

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
    Wrapper,
)
from ..code.text import first_line_of, text_of
from ..graph import OLDER, Access, Array, Buffer, Closure, Plain, Unknown


class Converter:
    """Converts values so that what was shared, be it a container or a block, is still shared.

    Only the arrays of `library` have a size. Buffers that just one variable held are added to
    `owned`, if that is given. All the others have escaped.
    """

    def __init__(
        self, edits: Mapping[Source, str], library: str, owned: list[Buffer] | None = None
    ) -> None:
        self._edits, self._library, self._owned = edits, library, owned
        self.blocks: dict[int, Buffer] = {}
        self._done: dict[int, Any] = {}  # by the ids of the descriptions

    def fork(self) -> "Converter":
        """Returns a converter that knows the same blocks, and leaves this one as it is."""
        other = Converter(self._edits, self._library)
        other.blocks = dict(self.blocks)
        return other

    def tables(self) -> list[Variables]:
        """Returns every dict so far, which includes the variables of modules and objects."""
        return [x for x in self._done.values() if type(x) is dict]

    def convert(self, value: Any) -> Any:
        kind = type(value)
        if kind in (Library, Sparse):
            return value
        if kind is Foreign:
            return Unknown(None, None, self.convert(value.wraps), value.path)
        if kind is Constant:
            return Plain(value.value)
        if kind is Tensor:
            buffer = self._buffer(value)
            return Array(
                value.library, value.shape, value.dtype, value.strides, value.offset, buffer
            )
        if kind is Wrapper:
            return Wrapper(value.role, self.convert(value.function), self.convert(value.given))
        if kind is tuple:
            return tuple(map(self.convert, value))
        if kind not in (list, dict, Object, Function):
            return Unknown()
        if id(value) not in self._done:
            self._convert_shared(value)
        return self._done[id(value)]

    def _buffer(self, x: Tensor) -> Buffer:
        if x.block not in self.blocks:
            size = x.nbytes if x.library == self._library else 0
            buffer = self.blocks[x.block] = Buffer(x.library, size, OLDER, OLDER, serial=x.block)
            if x.is_borrowed:
                buffer.access = Access.ANYTHING
            if self._owned is not None and x.alone and x.block > 0:
                self._owned.append(buffer)
            else:
                buffer.escapes = OLDER
        return self.blocks[x.block]

    def _convert_shared(self, value: Any) -> None:
        """Enters a value in `_done`, before its parts where those may refer back to it."""
        if type(value) is list:
            self._done[id(value)] = list(map(self.convert, value))
        elif type(value) is dict:
            self._done[id(value)] = table = {}
            table.update({key: self.convert(item) for key, item in value.items()})
        elif type(value) is Object:
            self._done[id(value)] = made = dataclasses.replace(value)
            made.attributes = self.convert(value.attributes)
            made.kind = value.kind and self.convert(value.kind)
            made.bases = self.convert(value.bases)
        else:
            self._done[id(value)] = Unknown()
            self._convert_function(value)

    def _convert_function(self, function: Function) -> None:
        """Finds a function in the edited text, by its place among those of the same name."""
        trees = text_of(function.source).functions.get(function.name, [])
        lines = list(map(first_line_of, trees))
        text = text_of(function.source, self._edits.get(function.source))
        edited = text.functions.get(function.name, [])
        if lines.count(function.line) == 1 and len(edited) == len(trees):
            tree = edited[index := lines.index(function.line)]
            # The only decorator that an edit adds is `cupy.fuse`.
            is_fused = function.is_fused or _decorators(tree) > _decorators(trees[index])
            self._done[id(function)] = made = Closure(text, tree, {}, [], {}, is_fused)
            made.globals = self.convert(function.globals)
            made.outer = [self.convert(function.closure)]
            made.defaults = self.convert(function.defaults)


def _decorators(function: object) -> int:
    return len(getattr(function, "decorator_list", ()))
