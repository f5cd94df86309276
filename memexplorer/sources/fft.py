"""CuPy's cached FFT plans, whose work areas are live blocks without an array."""

import gc
import sys
from typing import Any

from ..core import spaces as sp
from .session import Session


def cache_type() -> Any:
    return getattr(sys.modules.get("cupy.fft._cache"), "PlanCache", None)


def own_caches(session: Session) -> list[Any]:
    """This thread's caches, one per device in use. Each other thread has its own."""
    if session.account.cupy is None or "cupy.cuda.cufft" not in sys.modules:
        return []
    cupy, caches = session.account.cupy.cupy, []
    for space in list(session.record.devices):
        with cupy.cuda.Device(sp.device_of(space)):
            caches.append(cupy.fft.config.get_plan_cache())
    return caches


def work_areas(caches: list[Any]) -> list[Any]:
    """Reads the caches' dictionaries. Iterating over one that is being cleared would crash."""
    tables = (part for part in gc.get_referents(*caches) if type(part) is dict)
    return [node.plan.work_area for table in tables for node in list(table.values())]
