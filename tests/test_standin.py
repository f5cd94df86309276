"""RMM, Numba and the card's figures share the stand-in's ledger with CuPy."""

import importlib.util
import os
import subprocess
import sys
import textwrap

import pytest
from support import ROOT

INSTALLED = all(map(importlib.util.find_spec, ["rmm", "numba_cuda"]))
pytestmark = [pytest.mark.standin, pytest.mark.skipif(not INSTALLED, reason="needs RMM and Numba")]

PRELUDE = """
import sys, numpy as np, pytest
from support import M, import_cupy, standin
from support.standin import used
"""


def run(parts, code):
    """In a process of its own, since the libraries keep their state."""
    setup = "".join(f"from support import standin_{p}; standin_{p}.install()\n" for p in parts)
    command = [sys.executable, "-c", PRELUDE + setup + textwrap.dedent(code)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


def test_rmm_allocates_from_the_ledger():
    code = """
    assert "rmm" not in sys.modules and not sys.modules["support"]._has_driver()
    import rmm
    buffer = rmm.DeviceBuffer(size=8 * M)
    assert rmm.DeviceBuffer.to_device(b"bytes").copy().tobytes() == b"bytes"
    assert rmm.mr.available_device_memory() == (4088 * M, 4096 * M)
    with pytest.raises(MemoryError, match="cudaErrorMemoryAllocation"):
        rmm.DeviceBuffer(size=4090 * M)
    del buffer
    assert used(0) == 0
    rmm.reinitialize(pool_allocator=True, initial_pool_size=16 * M, maximum_pool_size=64 * M)
    buffer = rmm.DeviceBuffer(size=8 * M)
    assert used(0) == 16 * M
    with pytest.raises(MemoryError, match="Maximum pool size exceeded"):
        rmm.DeviceBuffer(size=60 * M)
    """
    run(["rmm"], code)


def test_numba_frees_late_and_closes_its_contexts():
    code = """
    assert "numba.cuda" not in sys.modules
    from numba import cuda
    assert list(cuda.to_device(np.arange(4))[2:].copy_to_host()) == [2, 3]
    cuda.device_array(M)
    assert used(0) == 8 * M + 32
    with pytest.raises(cuda.cudadrv.driver.CudaAPIError, match="OUT_OF_MEMORY"):
        cuda.device_array(513 * M)
    with cuda.gpus[1]:
        kept = cuda.managed_array(M), cuda.pinned_array(M)
    assert (used(0), used(1), sum(standin.pinned.values())) == (0, 8 * M, 8 * M)
    cuda.close()
    assert not standin.on_device and not standin.started
    """
    run(["numba"], code)


def test_three_libraries_share_a_device_and_add_up_on_its_card():
    code = """
    cp = import_cupy()
    from numba import cuda
    from rmm.allocators.cupy import rmm_cupy_allocator
    from memexplorer.core.totals import Level
    from memexplorer.sources.nvml import Cards
    cards = Cards()
    assert cards.driver.devices_in_use() == []
    cp.cuda.set_allocator(rmm_cupy_allocator)
    cp.cuda.Device(1).use()
    first, second = cp.asarray(np.ones(M)), cuda.device_array(2 * M)
    assert first.device.id == 1 and cuda.as_cuda_array(first)[5] == 1
    assert (used(0), used(1), cards.driver.devices_in_use()) == (0, 24 * M, [1])
    level = cards.complete(1, Level(live=24 * M))
    assert (level.outside, level.free) == (300 * M, 3772 * M)
    assert cp.cuda.runtime.memGetInfo() == (level.free, level.total)
    """
    run(["rmm", "numba", "card"], code)
