"""After any history, every public figure equals that of an independent model."""

import contextlib
import io
import itertools
import os

import numpy as np
import pytest
from support import HAS_GPU
from support.histories import SETUP, History

import memexplorer as mx
from memexplorer.core import history, stacks
from memexplorer.diagnose import diffs

HISTORIES = int(os.getenv("MEMEXPLORER_HISTORIES", "6"))
PARTS = int(os.getenv("MEMEXPLORER_PARTS", "1"))
CELLS = 5
pytestmark = pytest.mark.whole_card  # CuPy keeps small arrays from other tests' calls


def figures(usage):
    return usage.start_bytes, usage.peak_bytes, usage.net_bytes, usage.allocated_bytes, usage.count


def changes(levels):
    return [level for level, _ in itertools.groupby(levels)]


def check_report(report, expected, spaces, *, is_whole):
    assert figures(report.host if spaces == ["host"] else report.gpu) == expected.usage(*spaces)
    lines, timeline = report.lines, report.timeline
    for space in spaces:
        if space != "host" and any(expected.usage(space)):
            assert figures(report.devices[int(space[-1])]) == expected.usage(space)
        rows = {
            (row.file, row.line): (row.peak_bytes, row.net_bytes, row.allocated_bytes, row.count)
            for row in lines[lines.space == space].itertuples()
        }
        assert {place: row for place, row in rows.items() if any(row)} == expected.lines(space)
        drawn = changes(timeline.live_bytes[timeline.space == space]) or [0]
        true = changes(expected.levels(space))
        assert (drawn[0], max(drawn), drawn[-1]) == (true[0], max(true), true[-1])
        if is_whole and not any(block.is_summed for block, _, _ in expected.moves):
            assert drawn == true
        else:
            remaining = iter(true)
            assert all(level in remaining for level in drawn)


def check_who(snapshot, model):
    arrays = snapshot.arrays
    for space in model.spaces:
        rows = arrays[arrays.space == space]
        assert sorted((row.bytes, sorted(row.holders)) for row in rows.itertuples()) == sorted(
            (block.size, sorted(paths))
            for block, paths in model.holders().items()
            if block.space == space
        )


def listed(blocks, others):
    return sorted((b.size, *b.place) for b in blocks - others if not b.is_summed)


def check_snapshots(difference, before, after):
    for rows, expected in ((difference.new, (after, before)), (difference.freed, (before, after))):
        found = sorted((row.bytes, row.file, row.line) for row in rows.itertuples())
        assert [row for row in found if row[0] >= 1 << 14 or row[2]] == listed(*expected)
    assert difference.net_bytes == sum(b.size for b in after) - sum(b.size for b in before)


def check_cells(recording, ends):
    record = recording._record
    for (first, before), (last, after) in itertools.combinations(ends.items(), 2):
        found = diffs.between_cells(record, record.find(first), record.find(last))
        for rows, expected in ((found.new, (after, before)), (found.freed, (before, after))):
            places = [(row.size, *record.stacks[row.stack].owner[:2]) for row in rows]
            assert sorted(places) == listed(*expected)


def check_history(shell, xp, seed, path, monkeypatch):
    spaces = ["host"] if xp is np else ["cuda:0", "cuda:1"][: 1 if HAS_GPU else 1 + seed % 2]
    is_whole = seed % 3 > 0
    monkeypatch.setattr(history, "MAX_EVENTS", 10**6 if is_whole else 10)
    monkeypatch.setattr(history, "MAX_THINNED", 10**5 if seed % 2 else 32)
    monkeypatch.setattr(stacks, "_MAX_RAW_STACKS", 8192 if seed % 5 else 12)
    model, ends = History(seed, spaces), {}
    shell.names["xp"] = xp
    shell.run(SETUP + model.older_arrays())
    shell.run("%load_ext memexplorer")
    earlier, blocks = mx.snapshot(), set(model.holders())
    for _ in range(CELLS):
        number, known = shell.ipython.execution_count, len(model.finished)
        with contextlib.suppress(KeyError):
            shell.run(model.cell(number))
        reports = mx.recording().reports
        for report, expected in list(zip(reports, model.finished, strict=True))[known:]:
            check_report(report, expected, spaces, is_whole=is_whole)
        now, ends[number] = mx.snapshot(), set(model.holders())
        check_who(now, model)
        check_snapshots(now.diff(earlier), blocks, ends[number])
        earlier, blocks = now, ends[number]
    mx.recording().save(path)
    for recording in (mx.recording(), mx.load(path)):
        check_cells(recording, ends)
        for report, expected in zip(recording.reports, model.finished, strict=True):
            check_report(report, expected, spaces, is_whole=is_whole)


@pytest.mark.parametrize("part", range(PARTS))
def test_random_histories(shell, xp, part, tmp_path, monkeypatch):
    for seed in range(part, HISTORIES, PARTS):
        try:
            with contextlib.redirect_stderr(io.StringIO()) as warned:
                check_history(shell, xp, seed, tmp_path / "a.mxr", monkeypatch)
            assert "memexplorer failed" not in warned.getvalue()
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        finally:
            shell.run("%gpumem free traceback\n%unload_ext memexplorer")
            shell.clear()


def test_a_level_after_passing_blocks(xp, usage):
    with mx.track():
        big = xp.empty(100 << 20, "u1")
        del big
        passing = xp.empty(16 << 20, "u1")
        kept = xp.empty(8 << 20, "u1")
        del passing
    with mx.track() as report:
        pass
    assert usage(report).start_bytes == 8 << 20
