"""`watch`: a Dask cluster's workers record themselves, and send summaries at each span's ends."""

import os
import platform
import weakref
from contextlib import suppress
from typing import Any

from ..core import queries
from ..core.faults import shielded
from ..core.recorder import own_work
from ..core.spaces import space_name
from ..core.spans import Span, Worker
from ..sources import session as sessions
from .cards import for_span

_NAME = "memexplorer"  # of the plugin
_PATIENCE = 1.0  # seconds to wait for the scheduler, and for each worker
_MOST_PREFIXES = 200  # tasks with further prefixes are counted together


class _Recorder:
    """The plugin that runs on a worker's event loop. It starts a new span at each `collect`."""

    name, idempotent = _NAME, True

    def setup(self, worker: Any) -> None:
        self._session = sessions.get()
        self._session.hold(_NAME)
        self._running: dict[object, Span] = {}
        self._roll()

    def _roll(self) -> None:
        self._span = self._session.open(None, None, is_cell=False, probed=False)
        self._tasks: dict[str, Span] = {}
        self._failure, self._overlapped = "", False

    def transition(self, key: object, start: str, finish: str, **_: object) -> None:
        from dask.utils import key_split

        with shielded("recording a task"), own_work():
            if finish == "executing":
                self._overlapped |= bool(self._running)
                self._running[key] = self._session.open(None, None, is_cell=False, probed=False)
            elif finish != "long-running" and (span := self._running.pop(key, None)):
                span.error = "MemoryError" if finish == "error" else None
                self._session.close(span, {}, keep=False)
                prefix = key_split(key) if len(self._tasks) < _MOST_PREFIXES else "other"
                if span.failures:
                    self._failure = (
                        f"In a `{prefix}` task, {for_span(self._session.record, span)[0].message}"
                    )
                self._tasks[prefix] = _merged(self._tasks.get(prefix), span)

    def collect(self) -> dict[str, Any]:
        span, tasks, failure, overlapped = self._span, self._tasks, self._failure, self._overlapped
        self._session.close(span, {}, keep=False)
        self._roll()
        space = max(queries.main_spaces(span), key=lambda s: span.tally(s).peak)
        tally = span.tally(space)
        by_prefix = {
            p: [t.peak, t.net.total()] for p, merged in tasks.items() for t in [merged.tally(space)]
        }
        return {
            "space": space_name(space),
            "peak": tally.peak,
            "kept": tally.net.total(),
            "tasks": by_prefix,
            "failure": failure,
            "overlapped": overlapped,
            "process": (platform.node(), os.getpid()),
        }

    def teardown(self, worker: Any) -> None:
        for span in (self._span, *self._running.values()):
            self._session.close(span, {}, keep=False)
        self._session.drop(_NAME)


def _merged(earlier: Span | None, span: Span) -> Span:
    """Adds a prefix's earlier tasks to a span: the highest peak, and the sum of what was kept."""
    if earlier is None:
        return span
    for space, old in earlier.tallies.items():
        tally = span.tallies.setdefault(space, span.tally(space))
        tally.peak = max(tally.peak, old.peak)
        tally.net.update(old.net)
    return span


def _collect(dask_worker: Any) -> dict[str, Any]:
    return dask_worker.plugins[_NAME].collect() | {"name": str(dask_worker.name)}  # type: ignore[no-any-return]


class _Watcher:
    """Collects the workers' figures on the client, whenever a span starts or ends."""

    def __init__(self, client: Any) -> None:
        self.client = weakref.ref(client)
        self._names: dict[str, str] = {}  # of the workers that answered last time, by address

    async def _ask(self, client: Any) -> dict[str, Any]:
        import asyncio

        async def one(address: str) -> Any:
            with suppress(Exception):
                asking = client.run(_collect, workers=[address])
                return (await asyncio.wait_for(asking, _PATIENCE))[address]
            return None

        addresses = list(await asyncio.wait_for(client.nthreads(), _PATIENCE))
        return dict(zip(addresses, await asyncio.gather(*map(one, addresses)), strict=True))

    def __call__(self, spans: list[Span]) -> None:
        """Add what the workers did since the last call to the spans that are open."""
        if (client := self.client()) is None or client.status != "running":
            return
        if client.asynchronous:
            return  # a worker in this process is opening a span, on the client's own event loop
        answers: dict[str, Any] = {}
        with suppress(OSError):  # the scheduler is gone or too slow: every worker is marked
            answers = client.sync(self._ask, client)
        for address in sorted(self._names.keys() | answers.keys()):
            answer = answers.get(address)
            if answer and tuple(answer["process"]) == (platform.node(), os.getpid()):
                continue  # a worker in this process is in the report itself
            name = self._names.pop(address, address)
            if answer:
                name = self._names[address] = answer["name"]
            for span in spans:
                _add(span.workers.setdefault(name, Worker(name)), answer)


def _add(worker: Worker, answer: dict[str, Any] | None) -> None:
    worker.lost |= answer is None
    if answer is None:
        return
    if answer["space"] != worker.space and answer["peak"] > worker.peak:
        worker.space, worker.peak, worker.kept, worker.tasks = answer["space"], 0, 0, {}
    worker.failure = answer["failure"] or worker.failure
    worker.overlapped |= answer["overlapped"]
    worker.space = worker.space or answer["space"]
    if answer["space"] == worker.space:
        worker.peak = max(worker.peak, worker.kept + answer["peak"])
        worker.kept += answer["kept"]
        for prefix, (peak, kept) in answer["tasks"].items():
            old_peak, old_kept = worker.tasks.get(prefix, (0, 0))
            worker.tasks[prefix] = [max(peak, old_peak), kept + old_kept]


def watch(client: Any) -> None:
    """Also record a Dask cluster's workers, later ones included. They need memexplorer too."""
    if not hasattr(client, "register_plugin"):
        raise TypeError(f"watch needs a distributed.Client, not {type(client).__name__}")
    if client.asynchronous:
        raise ValueError("watch needs a synchronous Client")
    from distributed import WorkerPlugin

    session = sessions.for_python()
    if not any(getattr(other, "client", lambda: None)() is client for other in session.listeners):
        client.register_plugin(type("Memexplorer", (_Recorder, WorkerPlugin), {})(), name=_NAME)
        session.listeners.append(watcher := _Watcher(client))
        watcher([])
