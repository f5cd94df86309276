"""Turns our own errors into one warning each, so that they never break the user's code."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_reported: set[tuple[str, type]] = set()


class InternalWarning(RuntimeWarning):
    """memexplorer itself went wrong; the user's code and data are unaffected."""


@contextmanager
def shielded(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (doing, type(error)) in _reported:
            return
        _reported.add((doing, type(error)))
        where = traceback.extract_tb(error.__traceback__)[-1]
        message = (
            f"memexplorer failed while {doing}; your code is unaffected "
            f"({type(error).__name__}: {error}, at {where.filename}:{where.lineno})"
        )
        try:
            warnings.warn(message, InternalWarning, stacklevel=3)
        except InternalWarning:  # the user turned warnings into errors
            print(message, file=sys.stderr)
