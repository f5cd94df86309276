"""What the operands of a statement were when it ran: metadata, never references."""

import ast
import functools
import keyword
import re
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .stacks import split_lines


class Tensor(NamedTuple):
    """An array of exactly NumPy's or CuPy's class."""

    library: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: tuple[int, ...] = ()  # the axes, from the largest stride to the smallest
    serial: int = -1
    alone: bool = False  # it owned its block, and had no other name, view or holder
    fresh: bool = False  # the expression that gave it also made it

    @property
    def size(self) -> int:
        return int(np.prod(self.shape, dtype=object))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Plain(NamedTuple):
    """A number, or a tuple, slice or dtype. A `literal` follows from the source alone."""

    value: Any
    literal: bool = False


class Library(NamedTuple):
    """A module that we know, or a name in it: ("cupy", "random.random")."""

    module: str
    name: str = ""


class Function(NamedTuple):
    """A function of the user's, by the place of its `def`."""

    file: str
    line: int


Operand: TypeAlias = Tensor | Plain | Library | Function | None  # None is anything else


class Source(NamedTuple):
    """A cell or a file. Cells have their execution count, and in Jupyter their id."""

    file: str
    text: str
    cell: int | None = None
    id: str | None = None


class Probe(NamedTuple):
    """One statement, at its first large allocation. Operands are keyed like `self.w`."""

    source: Source
    line: int
    column: int
    operands: dict[str, Operand]


_MAGIC = re.compile(r"(\s*(?:[\w, ]+=\s*)?)(?:[%!]|\?|[\w.]+\?+\s*$)")


@functools.lru_cache(32)
def parse(text: str) -> ast.Module:
    """A cell's tree, in which a magic's line is a call that reads every name on it."""
    lines = list(split_lines(text))
    for _ in range(50):
        try:
            return ast.parse("\n".join(lines))
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            if not (match := _MAGIC.match(lines[index])):
                break
            words = re.findall(r"[^\W\d]\w*", lines[index][len(match[1]) :])
            names = [word for word in words if word.isidentifier() and not keyword.iskeyword(word)]
            names *= not lines[index].startswith("%%")
            lines[index] = f"{match[1]}__magic__({', '.join(names)})"
        except (ValueError, RecursionError):
            break
    return ast.Module([], [])


def path_of(node: ast.AST) -> str | None:
    """`x`, `self.w` or `params['a']`: what can be looked up without running anything."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and (base := path_of(node.value)):
        return f"{base}.{node.attr}"
    constant = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
    if constant and isinstance(node, ast.Subscript) and (base := path_of(node.value)):
        return f"{base}[{ast.unparse(node.slice)}]"
    return None
