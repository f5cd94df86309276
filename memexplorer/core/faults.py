"""Turns our own errors into one warning each, so that they never break the user's code."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

Errors: TypeAlias = tuple[type[Exception], ...]
_reported: set[tuple[str, type]] = set()


class InternalWarning(RuntimeWarning):
    """memexplorer itself went wrong; the user's code and data are unaffected."""


@contextmanager
def shielded(doing: str, *, but: Errors = ()) -> Iterator[None]:
    """Turns an error in the block into a warning, once. The errors in `but` are raised as usual."""
    try:
        yield
    except but:
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they may refer to the user's arrays
        if (doing, type(error)) not in _reported:
            _reported.add((doing, type(error)))
            with suppress(RecursionError):  # the user's code left no room for the warning either
                warn(doing, error)


def warn(doing: str, error: Exception) -> None:
    where = traceback.extract_tb(error.__traceback__)[-1]
    message = (
        f"memexplorer failed while {doing}; your code is unaffected "
        f"({type(error).__name__}: {error}, at {where.filename}:{where.lineno})"
    )
    try:
        warnings.warn(message, InternalWarning, stacklevel=2)
    except InternalWarning:  # the user turned warnings into errors
        print(message, file=sys.stderr)


def has_room(calls: int = 60) -> bool:
    """Whether `calls` more nested calls fit under Python's recursion limit."""
    try:
        sys._getframe(max(sys.getrecursionlimit() - calls, 0))
    except ValueError:
        return True
    return False
