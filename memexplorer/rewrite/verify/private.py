"""The memory that trials run in: metered, unrecorded, and apart from the user's."""

import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...core.recorder import METER, hot, own_work
from ...core.sizes import GIB
from ...sources import fft
from ...sources.host import available_memory
from ...sources.session import Session
from ..ops.backends import backend_of

Wait = Callable[[], None]  # returns when the GPU has finished its work
MOST_MEASURED = 24 * GIB  # that a trial plans to use
_MOST_ON_THE_HOST = 4 * GIB  # that NumPy is ever given
_one_at_a_time = threading.Lock()


class UncheckedError(Exception):
    """The check could not tell whether the change is right; the message says why."""


def metered(work: Callable[[], Any]) -> tuple[Any, int, int]:
    """Returns the result of some private work, the most bytes that it took, and those it kept."""
    hot.read_meter()  # each reading resets the peak
    base = hot.read_meter()[0]
    result = work()
    kept, high = (level - base for level in hot.read_meter())
    return result, high, kept


@contextmanager
def _limited(most: int) -> Iterator[None]:
    """Lets NumPy take `most` more bytes. A traceback out of the block keeps none of them."""
    with own_work(METER):
        try:
            hot.limit_meter(most)
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            hot.limit_meter(0)


@contextmanager
def private(session: Session, library: str, most: int = 0) -> Iterator[Wait]:
    """Runs a block in a pool of our own, which is metered but not recorded.

    The pool holds `most` bytes. The default is what the card has free, or a part of the host's
    memory.
    """
    on_the_host = min(available_memory() // 2, _MOST_ON_THE_HOST)
    with _one_at_a_time, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        if not backend_of(library).is_gpu or session.account.cupy is None:
            with _limited(most or on_the_host):
                yield lambda: None
            return
        cupy = session.account.cupy.cupy
        pool = cupy.cuda.MemoryPool()
        pool.set_limit(most)
        allocator = session.account.cupy.recording(pool.malloc, counted=False)
        try:
            # The meter counts the card's blocks too.
            with (
                _limited(on_the_host + MOST_MEASURED),
                cupy.cuda.using_allocator(allocator),
                _same_plans(cupy),
            ):
                if (cupy.asarray([3.0]) * 7).get()[0] != 21:
                    raise UncheckedError("the GPU gives wrong results for the simplest sum")

                def wait() -> None:
                    cupy.zeros(1)  # without any work, a wait would not show who else has the GPU
                    cupy.cuda.get_current_stream().synchronize()

                yield wait
        finally:
            pool.free_all_blocks()


@contextmanager
def _same_plans(cupy: Any) -> Iterator[None]:
    """A trial's FFT plans neither stay in the cache nor push the user's out of it."""
    if known := set(_plans(cupy)):
        cache = cupy.fft.config.get_plan_cache()
        count, size = cache.get_size(), cache.get_memsize()
        cache.set_size(-1)
        cache.set_memsize(-1)
    try:
        yield
    finally:
        for key in set(_plans(cupy)) - known:
            del cupy.fft.config.get_plan_cache()[key]
        if known:
            cache.set_size(count)
            cache.set_memsize(size)


def _plans(cupy: Any) -> list[Any]:
    has_plans = "cupy.cuda.cufft" in sys.modules
    return list(fft.entries(cupy.fft.config.get_plan_cache())) if has_plans else []
