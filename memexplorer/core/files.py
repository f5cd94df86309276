"""Saves and loads a record. docs/file-format.md describes the file; old ones must stay readable."""

import dataclasses
import json
import os
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

from . import events as ev
from . import spaces as sp
from . import targets
from .blocks import BLOCK, Blocks
from .history import SAMPLE, joined
from .names import Deep, NamedArray, Names
from .observations import Native
from .operands import Source
from .record import MAX_SPANS, Record
from .sizes import GIB, MIB, format_size
from .spans import FindingData, Span, Worker
from .stacks import Frame, Stack, without_machinery
from .totals import Level, Spilling, Tally, with_guests

FORMAT, VERSION = "memexplorer", 2
MAX_BYTES, _MAX_HEADER = GIB, 256 * MIB  # unpacked: the whole archive, and record.json
# We pack at level 1, which gives 230 to 1 at best. Each list or object costs time and memory to
# open, and ours come to under 6 per packed byte.
_MAX_RATIO, _MAX_CONTAINERS_PER_BYTE, _MAX_VALUES_PER_BYTE = 256, 8, 40
_MAX_SAMPLES, _MAX_BATCHES, _MAX_MARKS, _MAX_DEPTH = 100_000, 50_000, 10_000, 10_000
_MANY_NAMES = 256  # beyond this, a span lists only the names that changed
_PADDED = "is padded: it holds more than any recording of its size"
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


def _levels_data(levels: dict[int, Level]) -> dict[int, dict[str, Any]]:
    data = {space: level._asdict() for space, level in levels.items()}
    for fields in data.values():
        del fields["spilled"]  # saved under the span's "spills"
        del fields["beside"]  # worked out again on loading
    return data


def _levels(data: dict[str, Any]) -> dict[int, Level]:
    # Older files have a "torch" field, which repeats the level of PyTorch's own space.
    levels = _numbered(data, lambda x: Level(**{k: v for k, v in x.items() if k != "torch"}))
    return levels | {space: with_guests(space, levels) for space in filter(sp.is_gpu, levels)}


def _names_data(current: Names, previous: Span | None) -> dict[str, Any]:
    data: dict[str, Any] = {}
    names: Mapping[str, NamedArray | None] = current
    if previous and len(names) > _MANY_NAMES:
        names, data["names_follow"] = current.since(previous.names), True
    data["names"] = {name: array._asdict() for name, array in names.items() if array}
    data["names_gone"] = [name for name, array in names.items() if not array]
    return data


def _span_data(span: Span, previous: Span | None) -> dict[str, Any]:
    def tally(t: Tally) -> dict[str, Any]:
        return {name: getattr(t, name) for name in (*_TALLY_SCALARS, *_COUNTERS)}

    native = span.observations.native
    return {name: getattr(span, name) for name in _SPAN_SCALARS} | {
        "before": _levels_data(span.before),
        "after": _levels_data(span.after),
        "tensors": {name: array._asdict() for name, array in span.tensors.items()},
        **_names_data(span.names, previous),
        "tallies": {space: tally(t) for space, t in span.tallies.items()},
        "kept": {space: t.kept for space, t in span.tallies.items()},
        "unknown_peaks": [space for space, t in span.tallies.items() if not t.is_peak_known],
        "device_peaks": span.device_peaks,
        "spills": {
            space: [*spill, *(x.get(space, Level(0)).spilled for x in (span.before, span.after))]
            for space, spill in span.spills.items()
        },
        "source": span.source and span.source._asdict(),
        "findings": [finding.saved() for finding in span.findings or ()],
        "transfers": [[*key, *totals] for key, totals in span.observations.transfers.items()],
        "native": None if native is None else [call._asdict() for call in native],
        "workers": [dataclasses.asdict(worker) for worker in span.workers.values()],
    }


def _numbered(table: dict[str, Any], make: Callable[[Any], Any] = int) -> dict[int, Any]:
    return {int(key): make(value) for key, value in table.items()}


def _span(data: dict[str, Any], previous: Span | None) -> Span:
    def tally(t: dict[str, Any]) -> Tally:
        counters: dict[str, Any] = {name: Counter(_numbered(t[name])) for name in _COUNTERS}
        return Tally(**t | counters)

    def arrays(table: dict[str, Any]) -> dict[str, NamedArray]:
        return {name: NamedArray(**a | {"shape": tuple(a["shape"])}) for name, a in table.items()}

    span = Span(**{name: data[name] for name in _SPAN_SCALARS})
    span.tallies = _numbered(data["tallies"], tally)
    kept = _numbered(data.get("kept", {}), _numbered)
    for space, t in span.tallies.items():
        t.kept = Counter(kept.get(space, t.net))
        t.is_peak_known = space not in data.get("unknown_peaks", ())
    span.device_peaks = _numbered(data["device_peaks"])
    span.before, span.after = _levels(data["before"]), _levels(data["after"])
    for space, (most, seconds, *ends) in _numbered(data.get("spills", {}), list).items():
        span.spills[space] = Spilling(int(most), float(seconds))
        for levels, spilled in zip((span.before, span.after), ends, strict=True):
            if spilled:
                levels[space] = levels[space]._replace(spilled=int(spilled))
    span.names, span.tensors = Names(arrays(data["names"])), arrays(data["tensors"])
    if previous and data.get("names_follow"):
        span.names = previous.names.updated(dict.fromkeys(data["names_gone"]) | dict(span.names))
    span.source = data["source"] and Source(**data["source"])
    span.findings = [FindingData(**finding) for finding in data["findings"]]
    span.observations.transfers = {
        (s, kind, flags): (n, size) for s, kind, flags, n, size in data["transfers"]
    }
    span.observations.native = data["native"] and [Native(**call) for call in data["native"]]
    span.workers = {worker["name"]: Worker(**worker) for worker in data["workers"]}
    return span


def _deep(data: dict[str, Any]) -> Deep:
    holders = tuple((path, kind, root) for path, kind, root in data["holders"])
    shape = None if data["shape"] is None else tuple(data["shape"])
    return Deep(data["time"], holders, shape, data["dtype"], data["visible"])


def save(record: Record, path: targets.PathLike, *, overwrite: bool) -> None:
    history, numbers = record.history, dict[Frame, int]()
    stacks = [
        [numbers.setdefault(f, len(numbers)) for f in (s.owner, *s.frames)]
        for s in record.stacks.all
    ]
    batches = [*history.thinned, *(rows for *_, rows in history.chunks)]
    header = {
        "format": FORMAT,
        "version": VERSION,
        **{name: getattr(record, name) for name in _SCALARS},
        "devices": record.devices,
        "frames": [frame._asdict() for frame in numbers],
        "stacks": stacks,
        "stacks_thinned": record.stacks.thinned,
        "spans": list(map(_span_data, record.spans, [None, *record.spans])),
        "batches": list(map(len, batches)),
        "thinned_batches": len(history.thinned),
        "whole_since": history.whole_since,
        "blocks_since": record.blocks.complete_since,
        "failures": list(record.failure_times),
        "copies": list(record.copy_times),
        "deep": {serial: deep._asdict() for serial, deep in record.deep.items()},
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

    targets.write(path, write, overwrite=overwrite)


class _RefusedError(ValueError):
    """A file that we will not open. The message follows the file's name."""


def load(path: targets.PathLike) -> Record:
    with targets.expanded(path).open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{str(path)!r} is not a memexplorer recording")
        try:
            if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES:
                raise _RefusedError(
                    f"is {format_size(size)}, over the limit of {format_size(MAX_BYTES)}"
                )
            with zipfile.ZipFile(file) as archive:
                return _read(archive, size)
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
        with archive.open(f"{table}/{name}") as file:
            data = file.read(len(rows) * dtype[name].itemsize + 1)
        column = np.frombuffer(data, dtype[name].newbyteorder("<"))
        rows[name] = (np.cumsum(column) if name in _DELTAS else column).reshape(len(rows))
    return rows


def _header(archive: zipfile.ZipFile, packed: int) -> dict[str, Any]:
    """Parses record.json, having checked that the archive is safe to unpack."""
    if "record.json" not in archive.namelist():
        raise _RefusedError("is not a memexplorer recording")
    if {entry.compress_type for entry in archive.infolist()} - {0, zipfile.ZIP_DEFLATED}:
        raise _RefusedError("is packed by another method than a recording's")
    size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_BYTES or archive.getinfo("record.json").file_size > _MAX_HEADER:
        raise _RefusedError(f"unpacks to {format_size(size)}, more than any recording")
    if size > _MAX_RATIO * packed + 4 * MIB:
        raise _RefusedError(_PADDED)
    with archive.open("record.json") as file:
        text = file.read(archive.getinfo("record.json").file_size)
    if text.count(b"[") + text.count(b"{") > _MAX_CONTAINERS_PER_BYTE * packed + 100_000:
        raise _RefusedError(_PADDED)
    if text.count(b",") > _MAX_VALUES_PER_BYTE * packed + 1_000_000:
        raise _RefusedError(_PADDED)
    header = json.loads(text)
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise _RefusedError("is not a memexplorer recording")
    if header["version"] > VERSION:
        raise _RefusedError(
            f"has format {header['version']}, and this memexplorer reads up to {VERSION}: "
            "upgrade it"
        )
    sizes_and_bounds = (
        (len(header["spans"]), MAX_SPANS),
        (len(header["batches"]), _MAX_BATCHES),
        (max(len(header["copies"]), len(header["failures"])), _MAX_MARKS),
        (max(map(len, header["stacks"]), default=0), _MAX_DEPTH),
        (archive.getinfo("samples/time").file_size, 8 * _MAX_SAMPLES),
    )
    if any(size > most for size, most in sizes_and_bounds):
        raise _RefusedError(_PADDED)
    return header


def _read(archive: zipfile.ZipFile, packed: int) -> Record:
    header, record = _header(archive, packed), Record()
    vars(record).update({name: header[name] for name in _SCALARS})
    frames = [Frame(**frame) for frame in header["frames"]]
    record.stacks.all = without_machinery(
        [Stack(tuple(frames[i] for i in rest), frames[owner]) for owner, *rest in header["stacks"]]
    )
    record.stacks.thinned = header["stacks_thinned"]
    record.devices = _numbered(header["devices"], str)
    for data in header["spans"]:
        record.spans.append(_span(data, record.spans[-1] if record.spans else None))
    record.failure_times.extend(map(tuple, header["failures"]))
    record.copy_times.extend(map(tuple, header["copies"]))
    record.deep = _numbered(header.get("deep", {}), _deep)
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
