"""A real cluster of processes, on loopback."""

import os
import time

import numpy as np
import pytest
from support import HAS_GPU, M

import memexplorer as mx

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.cupy if HAS_GPU else pytest.mark.host


def test_workers():
    library = "cupy" if HAS_GPU else "numpy"

    def work(size):
        xp = __import__(library)
        passing = xp.empty(2 * size, "u1")
        return xp.empty(size, "u1")

    def on(worker, key, size):
        return client.submit(work, size, workers=[worker], key=key)

    def rows(report):
        return {
            (r.worker, r.tasks): (r.peak_bytes, r.net_bytes) for r in report.workers.itertuples()
        }

    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with (
        distributed.LocalCluster(
            **options,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        mx.watch(client)
        mx.watch(client)
        with mx.track() as report:
            distributed.wait(
                kept := [on(0, "load-1", 4 * M), on(0, "load-2", 4 * M), on(1, "fit-1", 16 * M)]
            )
        expected = {
            ("0", ""): (16 * M, 8 * M),
            ("0", "load"): (12 * M, 8 * M),
            ("1", ""): (48 * M, 16 * M),
            ("1", "fit"): (48 * M, 16 * M),
        }
        assert rows(report) == {
            key: pytest.approx(sizes, abs=0 if HAS_GPU else 1000) for key, sizes in expected.items()
        }
        assert "48 MiB" in repr(report)

        cluster.scale(3)
        client.wait_for_workers(3)
        with mx.track() as report:
            distributed.wait([on(2, "late-1", M), on(0, "huge-1", 2**49)])
        assert rows(report)["2", "late"][0] == pytest.approx(3 * M, abs=1000)
        assert "In a `huge` task" in repr(report)
        assert "asked for 1 PiB" in repr(report)

        with mx.track() as report:
            address = next(
                a for a, w in client.scheduler_info()["workers"].items() if w["name"] == 1
            )
            os.kill(client.run(os.getpid, workers=[address])[address], 9)
            time.sleep(0.2)
        assert report.workers.query("lost").worker.tolist() == ["1"]


@pytest.mark.host
def test_workers_in_this_process_are_in_the_report_itself(recwarn):
    options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None}
    options |= {
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with distributed.Client(processes=False, n_workers=1, **options) as client:
        mx.watch(client)
        with mx.track() as report:
            distributed.wait(kept := client.submit(np.empty, M))
    assert report.host.net_bytes == pytest.approx(8 * M, abs=16384)
    assert report.workers.empty
    assert [str(w.message) for w in recwarn if "memexplorer" in w.filename] == []
