"""Who holds each live block."""

import functools
import gc
import itertools
import re
import sys
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core import events as ev
from ..core import spaces as sp
from ..core.names import MAX_DEEP, Deep, Names
from ..core.observations import Chunk
from ..core.record import Record
from ..core.sizes import MIB, format_size
from ..core.spans import Span
from ..core.stacks import Frame
from ..core.totals import Level
from ..sources import arrays, fft
from ..sources.session import Session, guests
from ..sources.source import Look
from ..sources.spill import switch
from . import heap, roots
from .roots import ERROR
from .search import Holder, HolderSearch

_MODULE_PART = re.compile(r'\._(?:modules|parameters|buffers)\["(\w+)"\]')
FULL_SECONDS = 5.0  # for `who` and for a cure, which depend on knowing every holder
MOST_REMEMBERED = 1000  # blocks, from one search
NO_LINE = "(line not recorded)"
_switching = threading.RLock()  # or two searches could leave the collector off


@dataclass(slots=True)
class Held:
    """A live block with its holders. `key` is the block's serial, where it has one."""

    key: int
    space: int
    size: int
    stack: int
    born: int | None = None
    address: int = 0
    stream: int = 0
    holders: list[Holder] = field(default_factory=list)
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    visible: int = 0  # the bytes that its holders can see
    note: str = ""
    role: str = ""  # for a tensor: parameter, or graph if it has an autograd graph
    is_temporary: bool = False  # in a post-mortem: the failed span made it, and it is gone now
    spilled: int = 0  # the bytes of it that are in the host's memory

    @property
    def kinds(self) -> set[str]:
        return {holder.kind for holder in self.holders}

    @property
    def is_mostly_unseen(self) -> bool:
        """Whether views show half of it or less. Pools round small and pinned blocks up."""
        is_rounded = self.size < ev.LARGE or self.space == sp.PINNED
        return self.shape is not None and self.visible * 2 <= self.size and not is_rounded


@dataclass
class Holdings:
    """The blocks that are live at one moment. It refers to none of the user's objects."""

    record: Record
    time: int
    rows: list[Held]
    levels: dict[int, Level]
    complete: bool = True
    chunks: dict[int, list[Chunk]] = field(default_factory=dict)  # the cached ones, by space
    bounded: set[str] = field(default_factory=set)  # roots whose arrays are in a bounded deque

    def frame(self, row: Held) -> Frame:
        return self.record.stacks[row.stack].owner


def bytes_of(rows: Iterable[Held]) -> int:
    return sum(row.size for row in rows)


def any_index(path: str) -> str:
    """Returns a path with its indices left out: `results[…]` for `results[3]`."""
    start, _, index = path.rpartition("[")
    if index[:-1].isdigit() and index[-1] == "]" and start != "Out":
        return _any_index(f"{start}[0]")  # a long list's items share one entry in the cache
    return _any_index(path)


@functools.lru_cache(1024)
def _any_index(path: str) -> str:
    return re.sub(r"(?<!^Out)\[\d+\]", "[…]", path)


def rows_of(blocks: ev.Rows) -> dict[int, Held]:
    """Returns a row without holders for each block, by serial."""
    columns = (
        blocks[name].tolist()
        for name in ("serial", "space", "size", "stack", "time", "address", "stream")
    )
    rows = {values[0]: Held(*values) for values in zip(*columns, strict=True)}
    for serial in blocks["serial"][blocks["stack"] == ev.OLDER_STACK].tolist():
        rows[serial].born, rows[serial].note = None, "older than the recording"
    return rows


def named_rows(blocks: ev.Rows, *spans: Span | None) -> dict[int, Held]:
    """Returns rows for blocks, with the top-level names that they had when these spans ended."""
    rows = rows_of(blocks)
    for names in (span.names for span in spans if span):
        for name, array in names.items():
            if (row := rows.get(array.serial)) and Holder(name, "variable") not in row.holders:
                row.holders.append(Holder(name, "variable"))
                row.shape, row.dtype = row.shape or array.shape, row.dtype or array.dtype
                row.visible = max(row.visible, min(array.nbytes, row.size))
    return rows


def remember(record: Record, ranked: list[Held]) -> None:
    """Stores paths such as `model.w` for the largest blocks, to name them once they are freed."""
    names = record.spans[-1].names if record.spans else Names()
    for row in itertools.islice((row for row in ranked if row.holders), MOST_REMEMBERED):
        deep = [h for h in row.holders[:8] if getattr(names.get(h.path), "serial", 0) != row.key]
        is_large_block = row.key > 0 and row.size >= ev.LARGE
        if deep and is_large_block:
            path, kind, root = old.holders[0] if (old := record.deep.get(row.key)) else ("",) * 3
            was_inside_variable = kind == "variable" and path != root
            if was_inside_variable and deep[0].kind != "variable":
                continue  # such as `model.w`, which says more than the `Out[3]` that is left
            time = old.time if old and path == deep[0].path else record.latest
            saved = tuple(holder[:3] for holder in deep[:3])
            record.deep[row.key] = Deep(time, saved, row.shape, row.dtype, row.visible)
    for serial in list(itertools.islice(record.deep, max(len(record.deep) - MAX_DEEP, 0))):
        del record.deep[serial]


def with_deep_names(record: Record, rows: dict[int, Held]) -> list[Held]:
    """Gives each row without holders those that `remember` has stored, and returns the rows."""
    for serial in rows.keys() & record.deep.keys():
        if not (row := rows[serial]).holders:
            _, holders, row.shape, row.dtype, row.visible = record.deep[serial]
            row.holders = [Holder(*holder) for holder in holders]
    return list(rows.values())


def serial_of(thing: Any) -> int:
    """Returns the serial of the block behind an array, a tensor or a memory pointer."""
    if type(thing) is np.ndarray or arrays.array_base(type(thing)):
        return arrays.serial_of(thing)
    if (looks := _looks(thing)) is None:
        return arrays.tagged_serial(getattr(thing, "mem", thing))
    return max((s.serial_at(look.address) for look in looks for s in guests()), default=-1)


def _looks(thing: Any) -> list[Look] | None:
    """Describes an array of a library other than NumPy and CuPy. Returns None for anything else."""
    if arrays.array_base(kind := type(thing)):
        return None
    return next((s.look(thing) for s in guests() if issubclass(kind, s.array_types())), None)


def _search_the_heap(session: Session, search: HolderSearch, lost: set[int]) -> None:
    """Adds the holders of blocks that no root leads to: FFT plans, garbage and library modules."""
    # Other threads' FFT plans come first, or they would pass for globals of CuPy's.
    if "cupy.cuda.cufft" in sys.modules:
        own = set(map(id, fft.own_caches(session)))
        areas = fft.work_areas([c for c in arrays.instances(fft.cache_type()) if id(c) not in own])
        holder = Holder("another thread's FFT plan cache", "fft_thread", is_phrase=True)
        search.explore((holder, area) for area in areas)
        lost -= set(map(serial_of, areas))
    garbage, example, modules, between = heap.look_up(lambda x: serial_of(x) in lost, search)
    cycle = "an unreachable cycle"
    if example == "ExecutionResult":
        cycle += " (left by an earlier error)"
    elif example:
        cycle += f" (through a {example})"
    search.explore((Holder(cycle, "garbage", is_phrase=True), array) for array in garbage)
    others = [name for name in modules if sys.modules[name] is not sys.modules["__main__"]]
    search.explore((root for name in others for root in roots.globals_of(name)), between)


def look(
    session: Session,
    seconds: float = FULL_SECONDS,
    memos: list[Any] | None = None,
    *,
    afresh: bool = True,
) -> Holdings:
    """Returns every live block with its holders.

    `memos` receives the caching functions that hold some. Unless `afresh` is set, a block for which
    the heap was searched before keeps the answer that it got.
    """
    with collector_off():
        return _look(session, seconds, memos, afresh)


@contextmanager
def collector_off() -> Iterator[None]:
    """Pauses the garbage collector, which is slow and would take the garbage that we look for."""
    was_on = False
    try:
        with _switching:
            was_on = gc.isenabled()
            gc.disable()
        yield
    finally:
        with _switching:
            if was_on:
                gc.enable()


def _look(session: Session, seconds: float, memos: list[Any] | None, afresh: bool) -> Holdings:
    with session.books() as record:
        search = HolderSearch(seconds, [session.shell.namespace(), session.shell.hidden()])
    search.explore([*roots.variables(session), *roots.hidden(session)])
    serials = {key: serial_of(thing) for key, thing in search.found.items()}
    lost = _sizes_of_other_blocks(session, list(serials.values()))
    known = {} if afresh else {s: row for s, row in session.heap_answers.items() if s in lost}
    searches_heap = search.complete and sum(lost[s] for s in lost.keys() - known.keys()) >= MIB
    if searches_heap:
        _search_the_heap(session, search, set(lost))
        serials |= {key: serial_of(x) for key, x in search.found.items() if key not in serials}
    with session.books():
        levels, rows = session.levels(), rows_of(record.blocks.live())
        if not searches_heap:
            rows |= {serial: row for serial, row in known.items() if serial in rows}
        rows |= {row.key: row for row in _guest_rows(record)}
        _attach_holders(rows, search, serials)
        if searches_heap and search.complete:
            session.heap_answers = {serial: rows[serial] for serial in lost if serial in rows}
        if memos is not None:
            memos += search.memos
        ranked = _finished_rows(record, rows, levels, is_complete=search.complete)
        chunks = cached_chunks(session)
        return Holdings(
            record, record.latest, ranked, levels, search.complete, chunks, search.bounded
        )


def cached_chunks(session: Session) -> dict[int, list[Chunk]]:
    return session.account.cupy.chunks() if session.account.cupy else {}


def _sizes_of_other_blocks(session: Session, serials: list[int]) -> dict[int, int]:
    with session.books() as record:
        blocks = record.blocks.live()
    return dict(blocks[~np.isin(blocks["serial"], serials)][["serial", "size"]].tolist())


def _guest_rows(record: Record) -> Iterator[Held]:
    """Yields the live blocks that other libraries, such as PyTorch, list themselves."""
    for source in guests():
        for space, address, size, stack in source.blocks():
            stack = stack or record.stacks.cause(NO_LINE)
            yield Held(tensor_key(address), space, size, stack, None, address)


def _attach_holders(rows: dict[int, Held], search: HolderSearch, serials: dict[int, int]) -> None:
    """Adds each found array's holders to its block's row. `serials` is keyed by the arrays' ids."""
    on_devices = sorted(
        (row for row in rows.values() if row.space >= sp.CUDA), key=lambda row: row.address
    )
    for key, holders in search.holders().items():
        thing, serial = search.found[key], serials[key]
        if type(thing) is not np.ndarray and (looks := _looks(thing)) is not None:
            for each in looks:
                _add_guest(_block_at(on_devices, each.address), each, holders)
            continue
        row = rows.get(serial) or _borrowed(on_devices, thing) or _unrecorded(thing, serial, rows)
        if row:
            add_holders(row, thing, holders)


def _finished_rows(
    record: Record, rows: dict[int, Held], levels: dict[int, Level], *, is_complete: bool
) -> list[Held]:
    """Ranks the rows, remembers their names, and adds what is spilled, unlisted or guessed."""
    ranked = sorted(rows.values(), key=lambda row: -row.size)
    remember(record, ranked)
    if switch.spilled_bytes():
        for row in ranked:
            if sp.is_gpu(row.space):
                row.spilled = switch.on_host(sp.device_of(row.space), row.address, row.size)
    ranked += _rest(record, ranked, levels)
    if is_complete:
        for source, row in itertools.product(guests(), ranked):
            if source.owns(row.space) and not row.holders:
                row.note = row.note or source.guess(row.size, is_block=bool(row.key))
    return ranked


def tensor_key(address: int) -> int:
    """Returns a row's key for another library's block. It is negative, unlike any serial."""
    return -address


def _block_at(rows: list[Held], address: int) -> Held | None:
    """Returns the row whose block contains an address. `rows` must be in order of address."""
    row = rows[at - 1] if (at := bisect_right(rows, address, key=lambda row: row.address)) else None
    return row if row and address < row.address + row.size else None


def _borrowed(rows: list[Held], thing: Any) -> Held | None:
    """Returns the row of another library's block that a CuPy array uses, as through DLPack."""
    if issubclass(type(thing), arrays.cupy_array_type()) and (
        row := _block_at(rows, arrays.owner(thing).ptr)
    ):
        how = "through DLPack" if "DLPack" in type(arrays.owner(thing)).__name__ else "by CuPy"
        row.note = f"borrowed {how}, and counted once"
        return row
    return None


def _add_guest(row: Held | None, look: Look, holders: list[Holder]) -> None:
    """Adds the holders of another library's array, with direct ones before autograd graphs."""

    def rank(holder: Holder) -> tuple[bool, bool, int]:
        return holder.kind != "variable", holder.is_in_graph, len(holder.path)

    if row:
        spelt = (h._replace(path=_MODULE_PART.sub(r".\1", h.path)) for h in holders)
        row.holders = sorted(dict.fromkeys([*row.holders, *spelt]), key=rank)[:16]
        row.shape, row.dtype = row.shape or look.shape, row.dtype or look.dtype
        row.visible = row.size
        if look.role == "parameter" or not row.role:
            row.role = look.role


def _unrecorded(thing: Any, serial: int, rows: dict[int, Held]) -> Held | None:
    """Returns a row for a small host array, or for a device array on another library's memory."""
    if not arrays.array_base(type(thing)):
        return None
    owner = arrays.owner(thing)
    if serial == 0 and arrays.array_base(type(owner)):
        size = max(arrays.field(owner, "nbytes"), 1)
        key = -hash((id(owner), size)) % -(1 << 62)
        return rows.setdefault(key, Held(key, sp.HOST, size, ev.SMALL_STACK))
    if issubclass(type(thing), arrays.cupy_array_type()) and owner.size:
        how = "borrowed through DLPack" if "DLPack" in type(owner).__name__ else "not recorded"
        note = f"{how}: its {format_size(owner.size)} are not counted as live here"
        key = -owner.ptr
        return rows.setdefault(key, Held(key, sp.CUDA + owner.device_id, 0, ev.NO_STACK, note=note))
    return None


def add_holders(row: Held, thing: Any, holders: list[Holder]) -> None:
    """Adds an array's holders to its block's row, with its shape and the bytes that it shows."""
    if sp.is_guest(row.space) and (looks := _looks(thing)):
        _add_guest(row, looks[0], holders)
        return
    if row.holders or len(holders) > 1:
        holders = row.holders + [h for h in dict.fromkeys(holders) if h not in row.holders[:16]]
        # An error can hold an array itself, as well as through a frame, which says more.
        if any(holder.kind == ERROR.kind and holder.local for holder in holders):
            holders = [holder for holder in holders if holder != ERROR]
    row.holders = holders
    if type(thing) is np.ndarray:
        shape, dtype, size = thing.shape, thing.dtype, thing.nbytes
    elif arrays.array_base(type(thing)):
        shape, dtype, size = (arrays.field(thing, name) for name in ("shape", "dtype", "nbytes"))
    else:
        row.visible = row.size
        return
    if row.shape is None or size >= row.visible:
        row.shape, row.dtype = shape, arrays.dtype_name(dtype)
    row.visible = min(row.visible + size, row.size)


def _rest(record: Record, rows: list[Held], levels: dict[int, Level]) -> list[Held]:
    """Returns a row per space for the live bytes that have none yet, so that the rows add up."""
    missing = {space: level.live for space, level in levels.items()}
    for row in rows:
        missing[row.space] = missing.get(row.space, 0) - row.size
    causes = {s: record.stacks.cause(NO_LINE) for s in missing if missing[s] and sp.is_guest(s)}
    causes[sp.HOST] = ev.SMALL_STACK
    return [Held(0, s, size, causes.get(s, ev.UNSEEN_STACK)) for s, size in missing.items() if size]
