"""The real Numba, against its memory manager's own lists."""

import pytest
from support import FREEZE, M, libraries
from support.kernel import script

pytestmark = [pytest.mark.cupy, pytest.mark.xdist_group("numba"), libraries.needs("numba_cuda")]
MANAGER = "cuda.current_context().memory_manager"
LISTED = f"sum(block.size for block in {MANAGER}.allocations.values())"
ROWS = "mx.snapshot().arrays.query('space == \"numba:0\"')[['bytes', 'holders']].values.tolist()"


@pytest.fixture(scope="module")
def started():
    with libraries.user() as user:
        user.measure("cp.ones(1);")
        assert user.kernel.get("'numba' not in sys.modules")
        user.measure("from numba import cuda")
        assert user.kernel.get("not cuda.cudadrv.driver.driver.is_initialized")
        assert user.fail("%%gpumem --limit 4MiB\ncuda.device_array(M)").bytes == 8 * M
        user.run(FREEZE)
        yield user


@pytest.fixture
def user(started):
    yield started
    started.run("%load_ext memexplorer\n%gpumem limit off\nx = y = z = None\n%gpumem free all")


def test_its_figures_are_its_managers(user):
    user.measure(
        "x = cuda.device_array(M)\n"
        "y = [cuda.to_device(np.ones(2 * M))[5:], cuda.managed_array(8)]\n"
        "cuda.device_array(4 * M)\nz = cuda.pinned_array(M)"
    )
    assert (user.peak("gpu"), user.peak("pinned")) == (56 * M + 64, 8 * M)
    assert user.ask("latest().gpu.net_bytes") == user.kernel.get(LISTED) == 24 * M + 64
    assert "live 24 MiB · cached 32 MiB" in user.shown.text
    assert "x float64 (1048576,)" in user.shown.text
    assert user.kernel.get(ROWS) == [[16 * M, ["y[0]"]], [8 * M, ["x"]], [64, ["y[1]"]]]


def test_arrays_that_two_libraries_share_count_once(user):
    user.measure("x = cp.asarray(cuda.device_array(M))\ny = cuda.as_cuda_array(cp.empty(2 * M))")
    assert user.peak("gpu") == 24 * M
    rows = user.kernel.get("mx.snapshot().arrays[['space', 'holders']].values.tolist()")
    assert rows[:2] == [["cuda:0", ["y"]], ["numba:0", ["x"]]]


def test_deferred_frees_are_told_from_a_leak_and_released(user):
    (finding,) = user.measure("x = cuda.device_array(16 * M)\ndel x")
    assert (finding.kind, finding.bytes) == ("deferred_frees", 128 * M)
    user.follow(user.plan("deferred_frees"), reruns=False)
    assert user.kernel.get(f"len({MANAGER}.deallocations)") == 0


def test_a_waiting_free_of_host_memory_is_not_the_gpus(user):
    assert user.measure("x = cuda.mapped_array(16 * M); y = cuda.device_array(M)\ndel x") == []
    assert "live 8 MiB · cached 0 B" in user.shown.text


def test_its_own_error_gets_a_post_mortem(user):
    assert "asked for 256 TiB: by itself more" in user.fail("cuda.device_array(2**45)").message
    assert user.shown.errors == ["CudaAPIError"]


def test_older_arrays_are_found_and_unloading_leaves_no_trace(user):
    user.run("%unload_ext memexplorer", "x = cuda.device_array(M)")
    assert not user.kernel.get(f"hasattr({MANAGER}.memalloc, '__wrapped__')")
    user.run("%load_ext memexplorer")
    assert user.kernel.get(ROWS) == [[8 * M, ["x"]]]
    user.measure("del x")
    assert user.ask("latest().gpu.net_bytes") == -8 * M


def test_fit_takes_its_error_for_an_answer(user):
    user.run("%gpumem limit 64MiB", "x = mx.fit(lambda n: cuda.device_array((n, 128)), '1GiB')")
    assert 0.95 * 65536 <= user.kernel.get("x.size") <= 65536


@libraries.needs("rmm")
@pytest.mark.long
def test_under_rmms_manager_the_bytes_are_rmms():
    with libraries.user(NUMBA_CUDA_MEMORY_MANAGER="rmm.allocators.numba") as user:
        user.measure("from numba import cuda\nx = cuda.device_array(M)")
        assert user.peak("gpu") == 8 * M
        rows = user.kernel.get("mx.snapshot().arrays[['space', 'holders']].values.tolist()")
        assert rows[0] == ["rmm:0", ["x"]]


PLAIN = """
import warnings, memexplorer as mx
from support import M, import_cupy, standin_card, standin_plain_numba
from memexplorer.core.faults import InternalWarning
warnings.simplefilter("error", InternalWarning)
standin_card.install()
import_cupy()
cuda = standin_plain_numba.import_cuda()
with mx.track() as report:
    x, y = cuda.device_array(M), cuda.managed_array(2 * M)
    z, w = cuda.pinned_array(4 * M), cuda.mapped_array(8 * M)
    print(mx.snapshot().arrays.query("space == 'numba:0'").holders.tolist())
print(report.gpu.peak_bytes // M, report.pinned.peak_bytes // M)
try:
    with mx.track(limit="32MiB"):
        cuda.device_array(2 * M)
except cuda.cudadrv.driver.CudaAPIError as error:
    print(error.code)
del x
print(mx.release().returned_bytes // M)
"""


@pytest.mark.standin
def test_the_cuda_target_that_is_built_into_numba():
    assert script(PLAIN)[0].splitlines() == ["[['y'], ['x']]", "24 96", "2", "8"]
