"""What the variables of some code were when it ran: metadata, never references."""

import ast
import enum
import functools
import keyword
import math
import os
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .stacks import split_lines

# A value is one of the classes below; a tuple, list or dict of values; or None, for anything else.
Variables: TypeAlias = dict[str, Any]


class Source(NamedTuple):
    """A cell or a file. Cells have their execution count, and in Jupyter their id."""

    file: str
    text: str
    cell: int | None = None
    id: str | None = None

    @property
    def is_file(self) -> bool:
        """Whether it is a file that may be imported. Not every cell has an execution count."""
        return self.cell is None and self.file.endswith(".py")

    @property
    def title(self) -> str:
        """Its name in a sentence. For a file in the working folder, that is its path from there."""
        with suppress(OSError):
            return self.file.removeprefix(os.path.join(os.getcwd(), ""))
        return self.file

    @property
    def first_line(self) -> str:
        """The first line that is neither a comment nor a cell magic. It labels the cell."""
        lines = [line.strip() for line in self.text.split("\n", 40)]
        code = (line for line in lines if line and not line.startswith(("#", "%%")))
        return next(code, next(filter(None, lines), ""))


@dataclass(frozen=True, slots=True)
class Tensor:
    """An array of exactly NumPy's or CuPy's class."""

    library: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    block: int  # the same for arrays that share memory; the serial, if it is positive
    offset: int = 0
    alone: bool = False  # it owned its block, and had no other name, view or holder
    is_borrowed: bool = False  # another library gave the address of its memory

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Sparse:
    """One of SciPy's or CuPy's sparse matrices."""

    library: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True, slots=True)
class Constant:
    """A number, a short string, a slice or a dtype."""

    value: Any


@dataclass(frozen=True, slots=True)
class Library:
    """A module that we know, or a name in it, such as `cupy.linalg.norm`."""

    path: str


@dataclass(frozen=True, slots=True)
class Foreign:
    """Any other object of a library, by its dotted path. An instance's path ends in `()`."""

    path: str
    wraps: tuple[Any, ...] = ()  # the user's function, if it is a decorator's result


@dataclass(eq=False)
class Function:
    """A function of the user's, by the place of its `def` or `lambda`."""

    source: Source
    name: str
    line: int
    globals: Variables
    closure: Variables = field(default_factory=dict)
    defaults: Variables = field(default_factory=dict)
    is_fused: bool = False


@dataclass(eq=False)
class Object:
    """An instance of one of the user's classes, or with `is_class` the class itself."""

    attributes: Variables = field(default_factory=dict)
    kind: "Object | None" = None  # its class, which has the inherited attributes too
    is_class: bool = False
    name: str = ""  # of a class
    has_hooks: bool = False  # its class has code that an operator, `print` or a dot can run
    has_escaped: bool = False  # unknown code may have it, or a weak reference to it
    # Of a class:
    bases: tuple["Object", ...] = ()  # all those above it, in the order in which Python looks
    inherited: frozenset[str] = frozenset()  # those of its attributes that it has from them
    is_foreign: bool = False  # it is a library's, and known only by its path in `name`
    is_tuple: bool = False
    is_enum: bool = False
    is_abstract: bool = False  # `register` may give it heirs that do not have it among their bases


# These bases give an instance nothing that matters.
PLAIN_BASES = ("builtins.object", "abc.ABC", "typing.Generic", "typing.NamedTuple")


class Role(enum.Enum):
    """What a `Wrapper` is. A comment says what it has as `function`, and then as `given`."""

    STATIC = enum.auto()
    CLASS = enum.auto()
    PROPERTY = enum.auto()  # the getter; the setter, if any
    CACHED = enum.auto()  # the getter of a `cached_property`
    PARTIAL = enum.auto()  # a callee; a tuple of arguments, and a dict of keywords
    MANAGER = enum.auto()  # what `contextmanager` wraps; once it is called, its arguments
    SUPER = enum.auto()  # a class; an instance
    UNCHANGED = enum.auto()  # it is a decorator that returns the function as it is
    FIELDS = enum.auto()  # a generated `__init__`: the defaults by position; the others
    FIELD = enum.auto()  # a default; whether the field has no position
    FACTORY = enum.auto()  # what makes a default
    UNSET = enum.auto()  # it stands for no default


class Wrapper(NamedTuple):
    """Something that Python's own library makes out of the user's functions or values."""

    role: Role
    function: Any
    given: tuple[Any, ...] = ()


class Entry(NamedTuple):
    """The code that a span measured, with the variables that it mentions."""

    source: Source
    globals: Variables
    locals: Variables | None = None  # inside a function
    line: int = 0  # of the `with` statement, unless the whole text was measured
    final: Variables | None = None  # the variables at the end


class Probe(NamedTuple):
    """One statement's variables, at its first large allocation."""

    source: Source
    line: int
    column: int
    operands: Variables


_MAGIC = re.compile(r"(\s*(?:[\w, ]+=\s*)?)(?:[%!]|\?|[\w.]+\?+\s*$)")
# `%timeit` runs its statement in a function of its own, so what that assigns is lost.
_TIMER = re.compile(
    r"(\s*)(?:%time\s+|%timeit(?:\s+-[nrp]\s*\d+|\s+-[tcqo])*\s+"
    r"(?:\w+(?:\s*,\s*\w+)*\s*=\s*)?(?!.*;|[\w\s,]+[-+*/@%&|^<>]*=[^=]))(?=\w)"
)
WORD = re.compile(r"[^\W\d]\w*")


def parse(text: str) -> ast.Module:
    """A cell's tree, in which a magic's line is a call that reads every name on it."""
    return as_python(text)[1]


@functools.lru_cache(128)
def as_python(text: str) -> tuple[tuple[str, ...], ast.Module]:
    """Returns a cell's lines with magics replaced, and their tree; empty if it is not Python."""
    lines = list(split_lines(text))
    for _ in range(50):
        try:
            with warnings.catch_warnings(action="ignore"):  # Python has given them already
                return tuple(lines), ast.parse("\n".join(lines))
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            line = lines[index]
            if timer := _TIMER.match(line):  # the statement keeps its columns
                lines[index] = f"{timer[1]}if 1:".ljust(timer.end()) + line[timer.end() :]
                continue
            if not (match := _MAGIC.match(line)):
                break
            words = WORD.findall(line[len(match[1]) :])
            names = [word for word in words if word.isidentifier() and not keyword.iskeyword(word)]
            if line.startswith(("%%gpumem", "%%time ")) or line.strip() == "%%time":
                lines[index] = ""
            else:
                lines[index] = f"{match[1]}__magic__({', '.join(names)})"
        except (ValueError, RecursionError, MemoryError):
            break
    return (), ast.Module([], [])
