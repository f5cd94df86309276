"""A limit on the time that is spent on graphs, so that showing a card never takes long."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline = ContextVar("deadline", default=math.inf)


class OutOfTime(BaseException):
    """Time is up. No handler of ordinary errors catches it, so no half-built graph is kept."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Abandons its block, without an error, at the first `keep_time` after so many seconds."""
    token = _deadline.set(min(_deadline.get(), time.monotonic() + seconds))
    try:
        yield
    except OutOfTime:
        pass
    finally:
        _deadline.reset(token)


def keep_time() -> None:
    """Raises `OutOfTime` if the deadline has passed."""
    if time.monotonic() > _deadline.get():
        raise OutOfTime
