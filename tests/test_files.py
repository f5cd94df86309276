"""Saving, loading, comparing and exporting."""

import csv
import json
import pickle
import random
import zipfile

import numpy as np
import pandas as pd
import pytest
from support import ROOT, M

import memexplorer as mx
from memexplorer.core import files, history
from memexplorer.diagnose import diffs
from memexplorer.views import holdings

FIXTURE = ROOT / "notebooks" / "h100.mxr"


def record(xp, seed, names=("first", "=1+1 <b>😀", None)):
    rng, held = random.Random(seed), []
    for name in names:
        with mx.track(name):
            for _ in range(rng.randrange(1, 60)):
                held.append(xp.empty(rng.randrange(1, M), "u1"))
                if rng.random() < 0.6:
                    del held[rng.randrange(len(held))]
            last = xp.empty((2, M), "u1")
    return mx.recording(), held


def everything(recording):
    spans = list(recording._record.spans)
    parts = [repr(holdings.diff(diffs.between_cells(recording._record, spans[0], spans[-1])))]
    for r in recording.reports:
        parts += [
            r.name,
            r.gpu,
            r.host,
            r.pinned,
            r.devices,
            r.findings,
            r.lines.to_csv(),
            r.timeline.to_csv(),
        ]
        parts += [] if r.findings else [r._repr_html_()]
    return parts


@pytest.mark.parametrize("seed", range(6))
def test_round_trips(xp, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_EVENTS", 100 if seed % 2 else 10**6)
    recording, held = record(xp, seed)
    recording.save(tmp_path / "a.mxr")
    loaded = mx.load(tmp_path / "a.mxr")
    assert everything(loaded) == everything(recording)
    pd.testing.assert_frame_equal(loaded.to_frame(), recording.to_frame())
    assert loaded.compare(recording).empty
    loaded.save(tmp_path / "b.mxr")
    assert everything(mx.load(tmp_path / "b.mxr")) == everything(recording)
    board = mx.dashboard(loaded)
    assert max(json.loads(board._widget.whole)["live"]) >= 2 * M
    board.close()


def test_the_format_1_fixture_opens_whole():
    report = next(r for r in mx.load(FIXTURE).reports if r.name == "waves")
    assert (report.gpu.peak_bytes, report.gpu.net_bytes, report.gpu.count) == (512 * M, 256 * M, 3)
    assert report.lines.query("space == 'cuda:0'").source.tolist() == ["y = 2 * (cp.sin(x) + 1)"]
    assert [finding.kind for finding in report.findings] == ["temporaries"]
    assert "outside pool" in repr(report)


def test_a_format_1_file_is_saved_again_as_format_2(tmp_path):
    def version(path):
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("record.json"))["version"]

    mx.load(FIXTURE).save(path := tmp_path / "a.mxr")
    assert (version(FIXTURE), version(path)) == (1, 2)
    assert everything(mx.load(path)) == everything(mx.load(FIXTURE))


@pytest.mark.host
def test_a_thousand_damaged_files(tmp_path):
    record(np, 0)[0].save(path := tmp_path / "a.mxr")
    good, rng = path.read_bytes(), random.Random(0)
    whole, refused = everything(mx.load(path)), 0
    for _ in range(1000):
        at, length = rng.randrange(len(good)), rng.choice([1, 1, 4, 100])
        noise = rng.randbytes(length)
        path.write_bytes(
            rng.choice(
                [good[:at], good[:at] + noise + good[at + length :], good[:at] + noise + good[at:]]
            )
        )
        try:
            loaded = mx.load(path)
        except ValueError as error:
            assert "a.mxr" in str(error)
            refused += 1
        else:
            assert everything(loaded) == whole
    assert refused > 800


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"other": ""}, "not a memexplorer recording"),
        ({"record.json": '{"format": "memexplorer", "version": 3}'}, "format 3.*upgrade"),
        ({"record.json": "{}", "big": "0" * 2 * M}, "unpacks to 2 MiB"),
    ],
)
def test_refusals(tmp_path, monkeypatch, entries, cause):
    monkeypatch.setattr(files, "MAX_BYTES", M)
    with zipfile.ZipFile(tmp_path / "a", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in entries.items():
            archive.writestr(name, text)
    with pytest.raises(ValueError, match=cause):
        mx.load(tmp_path / "a")


@pytest.mark.parametrize("level", [1, 9])
@pytest.mark.parametrize(("key", "item"), [("frames", "{}"), ("stacks", "[0]"), ("batches", "0")])
def test_padding_is_refused_before_it_is_parsed(tmp_path, monkeypatch, key, item, level):
    with zipfile.ZipFile(FIXTURE) as good:
        entries = {name: good.read(name) for name in good.namelist()}
    padding = f', "{key}": [' + f"{item}," * 6_000_000 + item + "]}"
    entries["record.json"] = entries["record.json"][:-1] + padding.encode()
    with zipfile.ZipFile(tmp_path / "a", "w", zipfile.ZIP_DEFLATED, compresslevel=level) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    monkeypatch.setattr(files.json, "loads", None)
    with pytest.raises(ValueError, match="is padded"):
        mx.load(tmp_path / "a")


def test_many_names_are_saved_once(xp, tmp_path):
    scope = {f"v{i}": xp.empty(20_000, "u1") for i in range(400)} | {"mx": mx, "xp": xp}
    for i in range(60):
        exec(f"with mx.track(): del v{i}; v{i + 1} = xp.empty(({i + 1}, 20_000), 'u1')", scope)
    mx.recording().save(tmp_path / "a.mxr")
    for recording in (mx.recording(), mx.load(tmp_path / "a.mxr")):
        for i, span in enumerate(recording._record.spans):
            shapes = {f"v{n}": (20_000,) for n in range(i + 2, 400)}
            shapes[f"v{i + 1}"] = (i + 1, 20_000)
            assert {name: array.shape for name, array in span.names.items()} == shapes
    with zipfile.ZipFile(tmp_path / "a.mxr") as archive:
        assert archive.read("record.json").count(b'"v399"') == 1


THEIRS = {
    "data.csv": b"cell,name\r\n1,2\r\n",
    "weights.npy": b"\x93NUMPY",
    "index.html": b"<!doctype html><html>",
    "model.pickle": pickle.dumps({"segments": [], "allocator_settings": {"a": 1}}, protocol=4),
    "arrays.npz": b"PK\x05\x06" + bytes(18),
}


@pytest.mark.parametrize("name", THEIRS)
def test_only_our_own_files_are_written_over(kernel, tmp_path, name):
    (path := tmp_path / name).write_bytes(THEIRS[name])
    refusal = kernel.attempt(f"%gpumem save {path}").stderr
    assert f"{name}' exists, and memexplorer did not write it" in refusal
    assert "--force" in refusal
    for call in (mx.recording().save, mx.recording().export)[: 1 + (".np" not in name)]:
        with pytest.raises(FileExistsError, match=f"{name}.*overwrite=True"):
            call(path)
    assert path.read_bytes() == THEIRS[name]
    kernel.run(f"%gpumem save {path} --force")
    assert path.read_bytes() != THEIRS[name]
    kernel.run(f"%gpumem save {path}")
    mx.recording().save(path)
    path.write_bytes(b"")
    mx.recording().save(path)
    assert mx.load(path).reports == []


@pytest.mark.parametrize(
    ("name", "start"),
    [("run#1.mxr", b"PK"), ("page.htm", b"<!doc"), ("A.CSV", b"\xef\xbb\xbfcell")],
)
def test_names_and_endings(kernel, tmp_path, name, start):
    kernel.run(f"%gpumem save {tmp_path / name}  # it's a comment")
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_path_stands_for_its_recording():
    mx.dashboard(str(FIXTURE)).close()
    assert mx.load(FIXTURE).compare(FIXTURE).empty
    for call in (mx.dashboard, mx.recording().compare, mx.load, mx.recording().save):
        with pytest.raises(TypeError, match=r"path.*not int"):
            call(1)
        with pytest.raises(FileNotFoundError, match="'~nouser' is no user's home folder"):
            call("~nouser/x.mxr")


def test_an_old_file_shows_the_users_frames_first():
    stacks = mx.load(FIXTURE)._record.stacks.all[4:]
    assert len(stacks) > 10
    assert {stack.frames[-1].file[:3] for stack in stacks} == {"In["}


@pytest.mark.host
def test_packages_installed_anywhere_are_libraries(tmp_path, monkeypatch):
    for name in ("theirs/__init__.py", "mine/__init__.py", "theirs_dist-1.dist-info/RECORD"):
        (path := tmp_path / name).parent.mkdir()
        path.write_text("import numpy\nmake = lambda: numpy.empty(2**20, 'u1')")
    path.write_text("theirs/__init__.py,sha256=0,1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with mx.track() as report:
        kept = [__import__(name).make() for name in ("theirs", "mine")]
    files = report.lines.query("net_bytes == 2**20").file
    assert sorted(files) == sorted([__file__, str(tmp_path / "mine" / "__init__.py")])


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    mx.recording().save(path := tmp_path / "a.mxr")
    before = path.read_bytes()
    monkeypatch.setattr(files.json, "dumps", None)
    with pytest.raises(TypeError):
        mx.recording().save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes(), mx.load(path).reports) == (
        [path],
        before,
        [],
    )


@pytest.mark.host
def test_csv(tmp_path):
    recording, _ = record(np, 1)
    recording.export(tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["name"] == "'=1+1 <b>😀"]
    assert sum(int(row["net_bytes"]) for row in rows) == recording.reports[1].host.net_bytes > 0


def test_the_torch_snapshot_keeps_its_rules(xp, tmp_path):
    recording, held = record(xp, 2)
    recording.export(tmp_path / "a.pickle")
    snapshot = pickle.loads((tmp_path / "a.pickle").read_bytes())
    live = {}
    for segment in snapshot["segments"]:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
        live |= {b["address"]: b["size"] for b in segment["blocks"] if b["state"] != "inactive"}
    assert len(live) >= sum(array.nbytes >= 2**14 for array in held) > 0
    for event in reversed(snapshot["device_traces"][0]):
        assert any(
            s["address"] <= event["addr"] <= s["address"] + s["total_size"] - event["size"]
            for s in snapshot["segments"]
        )
        if event["action"] == "alloc":
            assert live.pop(event["addr"]) == event["size"]
        elif event["action"] == "free_completed":
            live[event["addr"]] = event["size"]


@pytest.mark.gpu
def test_pytorchs_tools_read_the_snapshot(tmp_path):
    viz = pytest.importorskip("torch.cuda._memory_viz")
    mx.load(FIXTURE).export(tmp_path / "a.pickle")
    snapshot = pickle.loads((tmp_path / "a.pickle").read_bytes())
    assert "total_allocated" in viz.segsum(snapshot)
    assert "256.0MiB" in viz.trace(snapshot)
    assert "<html" in viz.trace_plot(snapshot)


@pytest.mark.browser
@pytest.mark.host
def test_the_page_renders_offline(tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    from support.browser import chromium

    def render():
        with chromium() as browser:
            page, problems = browser.new_context(offline=True).new_page(), []
            page.on(
                "request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url)
            )
            page.on("pageerror", problems.append)
            page.goto((tmp_path / "a.html").as_uri())
            page.wait_for_selector(".mx-chart svg [data-name] path")
            return page.inner_text("body"), problems

    record(np, 3, ["</script><img src=x onerror=oops()>"])[0].export(tmp_path / "a.html")
    with ThreadPoolExecutor(1) as thread:  # Playwright allows one instance per thread
        text, problems = thread.submit(render).result()
    assert ("</script><img src=x" in text, problems) == (True, [])
