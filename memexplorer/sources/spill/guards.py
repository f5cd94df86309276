"""What CuPy must tell us while any range exists: captures, callbacks and shared arrays."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ...core.recorder import uninterrupted
from ..patches import Patches
from .ranges import CapturedGraph


class Guards:
    """Patches CuPy to call `share` for each exported array, and `reap` at a capture's two ends."""

    def __init__(
        self,
        cupy: Any,
        lock: AbstractContextManager[Any],
        share: Callable[[Any], None],
        reap: Callable[[], None],
    ) -> None:
        self._cupy, self._lock, self._share, self._reap = cupy, lock, share, reap
        self.patches = Patches()
        self._open: dict[int, CapturedGraph] = {}  # by the stream that is being captured
        self._unknown: CapturedGraph | None = None  # stands for those whose end we cannot see
        self.graphs = weakref.WeakSet[CapturedGraph]()

    def capture(self) -> CapturedGraph | None:
        """The graph that is being captured now, if any."""
        for graph in list(self._open.values()):
            return graph
        stream = self._cupy.cuda.get_current_stream()
        return self._lasting() if stream.ptr > 1 and stream.is_capturing() else None

    def _lasting(self) -> CapturedGraph:
        self._unknown = self._unknown or CapturedGraph()
        self.graphs.add(self._unknown)
        return self._unknown

    def _sharing(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def export(array: Any, *args: Any, **kwargs: Any) -> Any:
            self._share(array)
            return method(array, *args, **kwargs)

        return export

    def _outside_a_move(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Makes a callback wait to be queued: during a move, which holds the GIL, it would hang."""

        @functools.wraps(method)
        def queue(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                return method(*args, **kwargs)

        return queue

    def install(self) -> None:
        if self.patches.are_made:
            return
        array, streams = self._cupy.ndarray, self._cupy.cuda.stream._BaseStream
        begin, end = streams.begin_capture, streams.end_capture

        @functools.wraps(begin)
        def begin_capture(stream: Any, *args: Any, **kwargs: Any) -> None:
            with uninterrupted(), self._lock:
                self._reap()
                begin(stream, *args, **kwargs)
                # CuPy's graph will keep this list for as long as it lives.
                if (kept := getattr(stream, "_graph_host_funcargs", None)) is not None:
                    kept.append(graph := CapturedGraph())
                    self.graphs.add(graph)
                self._open[stream.ptr] = self._lasting() if kept is None else graph

        @functools.wraps(end)
        def end_capture(stream: Any) -> Any:
            with uninterrupted(), self._lock:
                self._reap()
                self._open.pop(stream.ptr, None)
                return end(stream)

        interface = self._sharing(array.__cuda_array_interface__.__get__)
        self.patches.set(array, "__cuda_array_interface__", property(interface))
        for name in ("__dlpack__", "toDlpack"):
            self.patches.set(array, name, self._sharing(getattr(array, name)))
        for name in ("add_callback", "launch_host_func"):
            self.patches.set(streams, name, self._outside_a_move(getattr(streams, name)))
        self.patches.set(streams, "begin_capture", begin_capture)
        self.patches.set(streams, "end_capture", end_capture)
