"""Makes a trial's own versions of the user's classes, and of what wraps their functions."""

import collections
import contextlib
import functools
from collections.abc import Callable, Container
from typing import Any

from ...core.operands import Object, Role, Wrapper
from ..interpret.members import FOLLOWED, fields_of, role_of
from ..ops.pure import OWN

Real = Callable[[Any], Any]  # gives the real value for an abstract one
_MAKERS: dict[Role, Callable[..., Any]] = {
    Role.STATIC: staticmethod,
    Role.CLASS: classmethod,
    Role.PROPERTY: property,
    Role.CACHED: property,
    Role.MANAGER: contextlib.contextmanager,
    Role.PARTIAL: lambda function, args, named: functools.partial(function, *args, **named),
}


def empty_class(kind: Object, real: Real) -> type:
    """Returns a class with its bases but no members yet, since those may refer back to it."""
    bases = [real(base) for base in kind.bases if not base.is_foreign]
    if kind.is_tuple and not bases:
        fields = fields_of(kind)
        defaults = [real(x) for x in fields.values() if role_of(x) is not Role.UNSET]
        bases = [collections.namedtuple("Fields", list(fields), defaults=defaults)]
    return type(kind.name or "Private", tuple(bases), {"__module__": OWN})


def fill_class(made: type, kind: Object, real: Real, words: Container[str]) -> None:
    """Gives a class those of its own members that the code mentions, or that an operator calls."""
    for name, value in kind.attributes.items():
        is_wanted = FOLLOWED.fullmatch(name) if name.startswith("__") else name in words
        is_a_field = kind.is_tuple and (name == "__init__" or name in fields_of(kind))
        if is_wanted and not is_a_field and name not in kind.inherited:
            setattr(made, name, real(value))


def wrapper(value: Wrapper, real: Real) -> Any:
    """Returns the real thing that a wrapper stands for, or None."""
    if value.role is Role.FIELDS:
        return _filler(value, real)
    function, maker = real(value.function), _MAKERS.get(value.role)
    return maker(function, *map(real, value.given)) if maker and callable(function) else None


def _filler(maker: Wrapper, real: Real) -> Callable[..., None]:
    """Returns the `__init__` of a dataclass."""
    fields = (maker.function | maker.given[0]).items()
    factories = {k: real(v.function) for k, v in fields if role_of(v) is Role.FACTORY}
    defaults = {k: real(v) for k, v in fields if role_of(v) not in (Role.FACTORY, Role.UNSET)}

    def fill(instance: Any, /, *args: Any, **named: Any) -> None:
        given = defaults | dict(zip(maker.function, args, strict=False)) | named
        vars(instance).update(
            {k: make() for k, make in factories.items() if k not in given} | given
        )
        if hasattr(instance, "__post_init__"):
            instance.__post_init__()

    return fill
