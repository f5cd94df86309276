"""Python's own operators and functions, and the library's that only ask about an array."""

import ast
import builtins
import math
import operator
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from ...core.operands import Library, Object, Sparse
from ..graph import (
    OLDER,
    Access,
    Array,
    Length,
    NotUnderstoodError,
    Plain,
    Unknown,
    concrete,
    parts,
)
from ..ops.backends import BACKENDS, NUMPY
from ..ops.table import ELEMENTWISE, ROWS
from .machine import FAILURES, MOST_LISTED, Machine, backend_for, is_on_a_gpu

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
_ON_NUMBERS = {"int", "float", "complex", "bool", "abs", "min", "max", "round", "range", "sum"}
_ON_NUMBERS |= {"any", "all", "divmod", "pow", "len", "type"}
_NUMPY_ON_NUMBERS = {"prod", "sum", "max", "min", "dtype", "finfo", "iinfo", *ELEMENTWISE}
_ON_TEXTS = ("lower", "upper", "strip", "startswith", "endswith")  # the methods that we follow
_CONSTANTS = ("pi", "e", "inf", "nan", "newaxis", "euler_gamma", "tau")
# The number of arguments with which a draw gives one of Python's own numbers.
_ONE_DRAW = {"random": 0, "rand": 0, "randn": 0, "uniform": 2, "normal": 2, "randint": 2}
_ONE_DRAW |= {"standard_normal": 0, "exponential": 1, "poisson": 1}
_LONGEST = 100_000  # items of a range that we go through
_MOST_BITS = 4096  # of an integer that we compute
_EXPLODING = (math.factorial, math.comb, math.perm)
# The library's functions that only ask about their arguments.
_QUESTIONS = {"get_array_module", "may_share_memory", "shares_memory", "result_type", "isscalar"}
_QUESTIONS |= {"ndim", "shape", "size"}


def split(library: Library) -> tuple[str, str]:
    """Returns the array library that a name belongs to, and its name in the table."""
    top, _, rest = library.path.partition(".")
    if library.path == "scipy.linalg.qr":  # its default is not NumPy's
        return top, rest
    if rest == "asanyarray":  # it differs only for subclasses, which are not followed
        return top, "asarray"
    if top == "cupyx":
        return "cupy", rest.removeprefix("scipy.")
    return "numpy" if top == "scipy" else top, rest


def library_attribute(machine: Machine, base: Library, name: str) -> Any:
    if base.path in BACKENDS or base.path == "math":
        value = vars(math if base.path == "math" else np).get(name, base)
        if name in _CONSTANTS or (type(value) is type and issubclass(value, np.number | np.bool_)):
            return machine.plain(value)
    return Library(f"{base.path}.{name}")


def has_method(value: Any, name: str) -> bool:
    """Whether a value is no array and none of the user's, and we may follow this method of it."""
    if type(value) is not Plain:
        return type(value) in (list, dict) or (type(value) is Sparse and name == "dot")
    if isinstance(value.value, np.number):
        return name in ("astype", "item")
    return type(value.value) is str and name in _ON_TEXTS


def builtin(machine: Machine, name: str) -> Any:
    if name in ("int", "float", "complex", "bool"):
        return machine.plain(vars(builtins)[name])
    return Library(f"builtins.{name}") if name in vars(builtins) else None


def _length(x: Array, axis: int) -> Plain:
    return Plain(x.shape[axis], OLDER, length=Length(x, axis), lengths=frozenset([Length(x, axis)]))


def array_property(machine: Machine, x: Array, name: str) -> Any:
    if x.is_doubtful:
        raise NotUnderstoodError
    if name == "shape":
        return tuple(_length(x, axis) for axis in range(x.ndim))
    if name in ("size", "nbytes"):
        lengths = [_length(x, axis) for axis in range(x.ndim)]
        is_length = (name, x.ndim) == ("size", 1)
        return lengths[0] if is_length else machine.plain(getattr(x, name), lengths)
    if name == "strides":
        return tuple(map(Plain, x.strides))
    if name == "ndim":
        return machine.plain(x.ndim)
    return Plain({"dtype": x.dtype, "itemsize": x.dtype.itemsize}[name])


def _sample(value: Any) -> Any:
    """Returns the Python value that an abstract one stands for, or else an example of its type."""
    if type(value) in (tuple, list):
        return type(value)(map(_sample, value))
    return value.value if type(value) is Plain else concrete(value)


def evaluate(machine: Machine, function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function on plain values for real, unless that could take long."""
    samples = list(map(_sample, args))
    if _may_be_huge(function, samples):
        raise NotUnderstoodError
    is_pythons = all(type(sample) in (int, float, bool, str) for sample in samples)
    may_warn = not is_pythons or type(function) is np.ufunc
    try:
        with np.errstate(all="ignore") if may_warn else nullcontext():
            value = function(*samples)
    except (ArithmeticError, ValueError):
        if machine.plain(None, args).is_known:
            raise
        value = 1.0
    if isinstance(value, np.ndarray) or _is_long(value):
        raise NotUnderstoodError
    name = getattr(function, "__name__", "")
    if type(value) is tuple:
        return tuple(machine.derived(name, machine.plain(item, args)) for item in value)
    return machine.derived(name, machine.plain(value, args))


def _is_long(value: Any) -> bool:
    if type(value) is int:
        return value.bit_length() > _MOST_BITS
    return type(value) in (str, bytes, tuple, list) and len(value) > MOST_LISTED


def _may_be_huge(function: Callable[..., Any], samples: list[Any]) -> bool:
    """Whether a call could take more than a moment, or more than a little memory."""
    whole = [abs(int(sample)) for sample in samples if isinstance(sample, int | np.integer)]
    if function in (operator.pow, operator.lshift, pow, round) and samples[1:]:
        power = abs(samples[1]) if type(samples[1]) is int else 0
        return type(samples[0]) is int and power * max(whole[0].bit_length(), 1) > _MOST_BITS
    if function in _EXPLODING:
        return max(whole, default=0) > _MOST_BITS // 8
    if function in (operator.mul, operator.mod):  # these repeat a sequence, or pad a text
        return any(type(sample) in (str, bytes, tuple, list) for sample in samples)
    ranges = (sample for sample in samples if type(sample) is range)
    return function is not len and any(len(each) > _LONGEST for each in ranges)


def operate(machine: Machine, op: type, operands: list[Any]) -> Any:
    """Applies an operator to values that are not arrays."""
    first, last = operands[0], operands[-1]
    if op in (ast.Is, ast.IsNot):
        if Unknown in map(type, operands):
            return Plain(True, is_known=False)
        are_plain = type(first) is type(last) is Plain
        same = first.value is last.value if are_plain else _is_one(first, last)
        made = machine.plain(same == (op is ast.Is), operands if are_plain else ())
        if not all(type(x) in (Plain, Array, Library) for x in operands):  # no guard covers it
            made.born = OLDER
        return made
    if op in (ast.In, ast.NotIn) and type(last) is dict:
        has = contains(machine, last, first)
        return has if op is ast.In else machine.plain(not has.value, has)
    if op in (ast.Add, ast.Mult) and type(first) in (tuple, list):
        other = last if op is ast.Add else concrete(last)
        if (len(first) + len(other) if op is ast.Add else len(first) * other) > MOST_LISTED:
            raise NotUnderstoodError  # a long list is one unknown value
        return _OPERATORS[op](first, other)
    made = evaluate(machine, _OPERATORS[op], *operands)
    if op in (ast.Add, ast.Sub) and type(made.value) is int:
        if not last.lengths:
            made.length = first.length
        elif not first.lengths and op is ast.Add:
            made.length = last.length
    return made


def _is_one(first: Any, last: Any) -> bool:
    """Answers `is` for values other than two plain ones, or raises."""
    if type(first) is type(last) is Array and may_overlap(first, last):
        raise NotUnderstoodError
    return first is last or (type(first) is Library and first == last)


def contains(machine: Machine, table: dict[Any, Any], key: Any) -> Plain:
    """Returns whether a dict has a key. Code that we did not follow may have changed that."""
    found = machine.plain(concrete(key) in table, key)
    found.born = OLDER
    found.is_steady &= id(table) not in machine.incomplete
    return found


def may_overlap(a: Array, b: Array) -> bool:
    return a.buffer is b.buffer or b.buffer in a.buffer.may_be or a.buffer in b.buffer.may_be


def overlap_on_a_gpu(a: Any, b: Any) -> Plain:
    """Returns the result of the helper that our guards call, which takes only CuPy's arrays."""
    if not all(type(x) is Array and is_on_a_gpu(x) and not x.is_doubtful for x in (a, b)):
        raise NotUnderstoodError
    # Whoever was given one's address may have made the other from it.
    are_known = all(Access.ADDRESSES not in x.buffer.access for x in (a, b))
    return Plain(may_overlap(a, b), is_known=are_known)


def _ask(machine: Machine, library: str, name: str, args: list[Any]) -> Any:
    """Answers one of the library's questions about arrays, which move no data."""
    if any(type(x) is Unknown or getattr(x, "is_doubtful", False) for x in parts(args)):
        raise NotUnderstoodError
    arrays = [x for x in args if type(x) is Array]
    if name == "get_array_module":
        return Library(backend_for(arrays).name)
    if name in ("may_share_memory", "shares_memory"):
        return Plain(may_overlap(*arrays))
    if name == "result_type":
        return Plain(np.result_type(*(x.dtype if x in arrays else _sample(x) for x in args)))
    if name == "isscalar":
        return Plain(not arrays or (not arrays[0].ndim and library == NUMPY.name))
    if type(args[0]) is Array and args[1:]:  # `size` with an axis
        length = array_property(machine, args[0], "shape")[concrete(args[1])]
        return length if args[1].is_steady else machine.plain(length.value, length, args[1])
    if type(args[0]) is Array:
        return array_property(machine, args[0], name)
    if type(args[0]) is Plain:  # the answer is the same for any value
        return Plain(getattr(np, name)(args[0].value))
    return evaluate(machine, getattr(np, name), *args)


def call(machine: Machine, callee: Library, args: list[Any]) -> Any:
    """Returns the result of a library's call that makes no array, or None for any other call."""
    library, name = split(callee)
    if library == "builtins":
        return _builtin(machine, name, args)
    if library == "math":
        return evaluate(machine, getattr(math, name), *(number(machine, x) for x in args))
    if name == "ndim" and getattr(args[0], "may_be_plain", False):
        return Plain(0)
    if name in _QUESTIONS:
        return _ask(machine, library, name, args)
    if name == "broadcast_shapes":
        return evaluate(machine, np.broadcast_shapes, *args)
    if name == "fuse" and not args:
        return callee
    if name.startswith("random."):
        return _random(machine, library, name, args)
    gives_a_number = name in _NUMPY_ON_NUMBERS and (library == NUMPY.name or name not in ROWS)
    if gives_a_number and args and _are_plain(args):
        with suppress(*FAILURES):
            return evaluate(machine, getattr(np, name), *args)
    return None


def _are_plain(args: list[Any]) -> bool:
    return all(type(x) in (Plain, tuple, list) for x in parts(args))


def generator(machine: Machine, library: str, seed: Any) -> Library:
    """Returns the result of `default_rng`, which gives a generator back as it is."""
    made = Library(f"{library}.random.Generator")
    if type(seed) is Library and seed == made:
        return seed  # a draw from it is one from the variable that holds this very value
    machine.opaque(machine.visit.statement)
    return made


def _random(machine: Machine, library: str, name: str, args: list[Any]) -> Any:
    """Returns one drawn number, or None for a call that draws an array."""
    last = name.rpartition(".")[2]
    if library != NUMPY.name or _ONE_DRAW.get(last) != len(args):
        return None
    if not all(type(x) is Plain for x in args):  # a list of means gives an array
        return None
    machine.opaque(machine.visit.statement)
    return Plain(1 if last in ("randint", "poisson") else 0.5, is_known=False)


def number(machine: Machine, value: Any) -> Any:
    """Returns the Python number in an array of one element, and any other value as it is."""
    if type(value) is not Array:
        return value
    if value.size != 1:
        raise NotUnderstoodError
    found = read_out(machine, value)
    if constant := machine.constants.of(value, machine.visit):
        return machine.plain(constant[0].item(), constant[1], Plain(0, data=found.data))
    return found


def read_out(machine: Machine, x: Array) -> Plain:
    """Notes that an array's data is read into Python, and returns an unknown number for it."""
    machine.node("branch", machine.visit.statement, [x]).axes = [(None,) * x.ndim]
    return Plain(x.dtype.type(1).item(), is_known=False, data=frozenset([x.buffer]))


def numbers(machine: Machine, x: Array) -> Any:
    """Returns the result of `x.tolist()`."""
    if x.is_doubtful or x.size > MOST_LISTED:
        raise NotUnderstoodError
    found: Any = read_out(machine, x)
    for count in reversed(x.shape):
        found = machine.born([found] * count)
    return found


def _builtin(machine: Machine, name: str, args: list[Any]) -> Any:
    """Returns the result of one of Python's own functions, or None if we do not follow it."""
    first, found = args[0] if args else None, None
    if name == "len":
        found = _len(machine, first)
    elif name == "type":
        found = _type(first)
    elif name == "slice":
        return slice(machine.plain(None), first) if len(args) == 1 else slice(*args)
    elif name in ("tuple", "list", "reversed", "zip", "enumerate"):
        machine.graph.iterated.update(map(id, args))
        return _iterate(machine, name, args)
    elif name in ("min", "max"):
        found = _extreme(machine, args if args[1:] else first)
    if found is None and name in _ON_NUMBERS and _are_plain(args):
        return evaluate(machine, vars(builtins)[name], *args)
    return found


def _extreme(machine: Machine, items: Any) -> Plain | None:
    """Returns what Python's `min` or `max` picks from a vector, or from numbers in arrays."""
    if type(items) is Array and items.ndim == 1:
        return read_out(machine, items)
    if type(items) not in (tuple, list) or Array not in map(type, items):
        return None
    given = [number(machine, x) for x in items]
    return machine.plain(given[list(map(type, items)).index(Array)].value, given)


def _len(machine: Machine, x: Any) -> Any:
    if id(x) in machine.iterators:
        raise NotUnderstoodError
    if type(x) is Array:
        return array_property(machine, x, "shape")[0]
    if type(x) in (tuple, list, dict):
        length = Plain(len(x), is_known=len(x) <= MOST_LISTED)  # longer ones are cut
        return machine.shifts.seen(id(x), length)
    return None


def _type(x: Any) -> Any:
    if type(x) is Object:
        return x.kind
    if type(x) is Array and x.ndim and not x.is_doubtful:
        return Library(f"{x.library}.ndarray")
    return Plain(type(x.value)) if type(x) is Plain else None


def _iterate(machine: Machine, name: str, args: list[Any]) -> Any:
    """Follows a builtin that goes through its arguments' items."""
    first: Any = args[0] if args else None
    if name in ("zip", "enumerate"):
        if not all(type(x) in (tuple, list) for x in args):
            return None
        if name == "enumerate":
            args = [[machine.plain(i) for i in range(len(args[0]))], args[0]]
        return machine.iterator(list(zip(*args, strict=False)))
    if name == "reversed" and type(first) is Plain and type(first.value) is range:
        return machine.iterator(machine.plain(first.value[::-1], first))
    if type(first) not in (tuple, list):
        return None
    if name == "reversed":
        return machine.iterator(list(first)[::-1])
    return tuple(first) if name == "tuple" else machine.born(list(first))
