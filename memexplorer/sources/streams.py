"""Spares the recorder from asking for the stream until the program uses one of its own."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..core.recorder import hot
from .arrays import instances
from .patches import Patches


def watch(cupy: Any, patches: Patches, *, is_fresh: bool) -> None:
    base = cupy.cuda.stream._BaseStream
    builtin = (cupy.cuda.Stream.null, cupy.cuda.Stream.ptds)
    kinds = {base, *base.__subclasses__(), *cupy.cuda.Stream.__subclasses__()}
    older = () if is_fresh else instances(*kinds)
    if any(stream is not builtin[0] and stream is not builtin[1] for stream in older):
        hot.assume_stream(-1)
        return

    def noticing(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def make_current(*args: Any) -> Any:
            hot.assume_stream(-1)
            patches.undo()
            return method(*args)

        return make_current

    hot.assume_stream(sys.modules["cupy_backends.cuda.stream"].get_default_stream_ptr())
    for name in ("__enter__", "use"):
        patches.set(base, name, noticing(getattr(base, name)))
