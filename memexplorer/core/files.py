"""A record as a file. docs/file-format.md describes it; every version must stay readable."""

import dataclasses
import json
import os
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from . import events as ev
from .blocks import BLOCK, Blocks
from .history import SAMPLE, joined
from .operands import Source
from .record import Record
from .sizes import GIB, MIB, format_size
from .spans import Array, Finding, Level, Native, Span, Tally, Worker
from .stacks import Frame, Stack

FORMAT, VERSION = "memexplorer", 1
MAX_BYTES, _MAX_HEADER = GIB, 256 * MIB  # unpacked
_TABLES = {"events": ev.EVENT, "blocks": BLOCK, "samples": SAMPLE}
_DELTAS = ("time", "serial")  # stored as differences, which compress far better
_SCALARS = ("started", "latest", "next_serial", "tracks_host", "tracks_gpu")
_SPAN_SCALARS = (
    "name",
    "cell",
    "start",
    "first_serial",
    "is_cell",
    "end",
    "gpu_peak",
    "error",
    "notes",
)
_TALLY_SCALARS = ("start", "peak", "peak_time", "peak_stack")
_COUNTERS = ("net", "at_peak", "allocated", "count")


def write_atomically(path: str | os.PathLike[str], write: Callable[[IO[bytes]], object]) -> None:
    """A failure leaves any earlier file as it was."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder {str(target.parent)!r} does not exist")
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"{str(path)!r} is not a file")
    partial = target.with_name(f".memexplorer-{os.urandom(6).hex()}")
    try:
        with partial.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _span_data(span: Span) -> dict[str, Any]:
    def tally(t: Tally) -> dict[str, Any]:
        return {name: getattr(t, name) for name in (*_TALLY_SCALARS, *_COUNTERS)}

    data = {name: getattr(span, name) for name in _SPAN_SCALARS}
    for name in ("before", "after", "names", "tensors"):
        data[name] = {key: value._asdict() for key, value in getattr(span, name).items()}
    return data | {
        "tallies": {space: tally(t) for space, t in span.tallies.items()},
        "kept": {space: t.kept for space, t in span.tallies.items()},
        "device_peaks": span.device_peaks,
        "source": span.source and span.source._asdict(),
        "findings": [dataclasses.asdict(finding) for finding in span.findings or ()],
        "transfers": [[*key, *totals] for key, totals in span.transfers.items()],
        "native": None if span.native is None else [call._asdict() for call in span.native],
        "workers": [dataclasses.asdict(worker) for worker in span.workers.values()],
    }


def _numbered(table: dict[str, Any], make: Callable[[Any], Any] = int) -> dict[int, Any]:
    return {int(key): make(value) for key, value in table.items()}


def _span(data: dict[str, Any]) -> Span:
    def tally(t: dict[str, Any]) -> Tally:
        counters: dict[str, Any] = {name: Counter(_numbered(t[name])) for name in _COUNTERS}
        return Tally(**t | counters)

    def arrays(table: dict[str, Any]) -> dict[str, Array]:
        return {name: Array(**a | {"shape": tuple(a["shape"])}) for name, a in table.items()}

    span = Span(**{name: data[name] for name in _SPAN_SCALARS})
    span.tallies = _numbered(data["tallies"], tally)
    kept = _numbered(data.get("kept", {}), _numbered)
    for space, t in span.tallies.items():
        t.kept = Counter(kept.get(space, t.net))
    span.device_peaks = _numbered(data["device_peaks"])
    span.before = _numbered(data["before"], lambda level: Level(**level))
    span.after = _numbered(data["after"], lambda level: Level(**level))
    span.names, span.tensors = arrays(data["names"]), arrays(data["tensors"])
    span.source = data["source"] and Source(**data["source"])
    span.findings = [Finding(**finding) for finding in data["findings"]]
    span.transfers = {(s, kind, flags): (n, size) for s, kind, flags, n, size in data["transfers"]}
    span.native = data["native"] and [Native(**call) for call in data["native"]]
    span.workers = {worker["name"]: Worker(**worker) for worker in data["workers"]}
    return span


def save(record: Record, path: str | os.PathLike[str]) -> None:
    history, numbers = record.history, dict[Frame, int]()
    stacks = [
        [numbers.setdefault(f, len(numbers)) for f in (s.owner, *s.frames)]
        for s in record.stacks.all
    ]
    batches = [*history.thinned, *(rows for *_, rows in history.chunks)]
    header = {"format": FORMAT, "version": VERSION} | {
        name: getattr(record, name) for name in _SCALARS
    }
    header |= {
        "devices": record.devices,
        "frames": [frame._asdict() for frame in numbers],
        "stacks": stacks,
        "stacks_thinned": record.stacks.thinned,
        "spans": [_span_data(span) for span in record.spans],
        "batches": list(map(len, batches)),
        "thinned_batches": len(history.thinned),
        "whole_since": history.whole_since,
        "blocks_since": record.blocks.complete_since,
        "failures": list(record.failure_times),
        "copies": list(record.copy_times),
    }
    tables = {
        "events": joined(batches),
        "blocks": record.blocks.rows,
        "samples": np.array(history.samples, SAMPLE),
    }

    def write(file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("record.json", json.dumps(header, default=int))
            for table, rows in tables.items():
                for name in rows.dtype.names or ():
                    column = np.diff(rows[name], prepend=0) if name in _DELTAS else rows[name]
                    archive.writestr(
                        f"{table}/{name}", column.astype(column.dtype.newbyteorder("<")).tobytes()
                    )

    write_atomically(path, write)


class _RefusedError(ValueError):
    pass


def load(path: str | os.PathLike[str]) -> Record:
    with Path(path).expanduser().open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{str(path)!r} is not a memexplorer recording")
        try:
            if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES:
                raise _RefusedError(
                    f"is {format_size(size)}, over the limit of {format_size(MAX_BYTES)}"
                )
            with zipfile.ZipFile(file) as archive:
                return _read(archive)
        except _RefusedError as error:
            raise ValueError(f"{str(path)!r} {error}") from None
        except Exception as error:  # zipfile, zlib and json each have several of their own
            raise ValueError(
                f"{str(path)!r} is damaged or cut short ({type(error).__name__}: {error})"
            ) from None


def _table(archive: zipfile.ZipFile, table: str) -> ev.Rows:
    dtype = _TABLES[table]
    rows = np.zeros(min(archive.getinfo(f"{table}/time").file_size // 8, MAX_BYTES // 64), dtype)
    for name in dtype.names or ():
        column = np.frombuffer(archive.read(f"{table}/{name}"), dtype[name].newbyteorder("<"))
        rows[name] = (np.cumsum(column) if name in _DELTAS else column).reshape(len(rows))
    return rows


def _read(archive: zipfile.ZipFile) -> Record:
    if "record.json" not in archive.namelist():
        raise _RefusedError("is not a memexplorer recording")
    size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_BYTES or archive.getinfo("record.json").file_size > _MAX_HEADER:
        raise _RefusedError(f"unpacks to {format_size(size)}, more than any recording")
    header = json.loads(archive.read("record.json"))
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise _RefusedError("is not a memexplorer recording")
    if header["version"] > VERSION:
        raise _RefusedError(
            f"has format {header['version']}, and this memexplorer reads up to {VERSION}: "
            "upgrade it"
        )
    record = Record()
    vars(record).update({name: header[name] for name in _SCALARS})
    frames = [Frame(**frame) for frame in header["frames"]]
    record.stacks.all = [
        Stack(tuple(frames[i] for i in rest), frames[owner]) for owner, *rest in header["stacks"]
    ]
    record.stacks.thinned = header["stacks_thinned"]
    record.devices = _numbered(header["devices"], str)
    record.spans.extend(map(_span, header["spans"]))
    record.failure_times.extend(map(tuple, header["failures"]))
    record.copy_times.extend(map(tuple, header["copies"]))
    events, blocks, samples = (_table(archive, table) for table in _TABLES)
    used = [int(rows["stack"].max(initial=0)) for rows in (events, blocks)]
    used += [stack for span in record.spans for stack in span.stacks()]
    if max(used) >= len(record.stacks.all) or sum(header["batches"]) != len(events):
        raise _RefusedError("is damaged: its tables do not agree")
    batches = np.split(events, np.cumsum(header["batches"], dtype=int))[:-1]
    history, thinned = record.history, header["thinned_batches"]
    history.thinned, whole = batches[:thinned], batches[thinned:]
    history.chunks.extend((int(rows["time"][0]), int(rows["time"][-1]), rows) for rows in whole)
    history.whole_since, history.samples = header["whole_since"], samples.tolist()
    record.blocks = Blocks(blocks, header["blocks_since"])
    return record
