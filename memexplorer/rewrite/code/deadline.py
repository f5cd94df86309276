"""A limit on the time that a card may spend on graphs, whatever the code that they are of."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline = ContextVar("deadline", default=math.inf)


class OutOfTime(BaseException):
    """It passes the handlers of ordinary errors, so that no half-built graph is remembered."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Give the block up, without an error, at the first `keep_time` after so many seconds."""
    token = _deadline.set(min(_deadline.get(), time.monotonic() + seconds))
    try:
        yield
    except OutOfTime:
        pass
    finally:
        _deadline.reset(token)


def keep_time() -> None:
    if time.monotonic() > _deadline.get():
        raise OutOfTime
