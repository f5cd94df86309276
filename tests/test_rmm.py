"""The real RMM, against its own counters."""

import pytest
from support import FREEZE, M, libraries

pytestmark = [pytest.mark.cupy, pytest.mark.xdist_group("rmm"), libraries.needs("rmm")]
BORROWING = "from rmm.allocators.cupy import rmm_cupy_allocator as a; cp.cuda.set_allocator(a)"
POOL = "rmm.reinitialize(True, initial_pool_size=128 * M, maximum_pool_size=256 * M)"
LIVE = "[int(x) for x in mx.snapshot().arrays.query('space == \"rmm:0\"').bytes]"


@pytest.fixture(scope="module")
def started():
    with libraries.user() as user:
        user.measure("cp.ones(1);")
        assert user.kernel.get("'rmm' not in sys.modules")
        user.measure("import rmm\nBuffer = lambda size: rmm.DeviceBuffer(size=size)\nBuffer(M);")
        assert user.peak("gpu") == M
        user.run(FREEZE)
        yield user


@pytest.fixture
def user(started):
    yield started
    started.run(
        "%load_ext memexplorer\n%gpumem limit off\nx = y = z = None\n%gpumem free all\n"
        "cp.cuda.set_allocator(cp.get_default_memory_pool().malloc); rmm.reinitialize()"
    )


def test_its_figures_are_its_own_statistics(user):
    user.run("rmm.statistics.enable_statistics()")
    user.measure("x = Buffer(8 * M + 1)\nBuffer(32 * M)\ny = {'a': [Buffer(M)]}\nx.resize(9 * M)")
    theirs = user.kernel.get("vars(rmm.statistics.get_statistics())")
    user.kernel.run("r = mx.recording().reports[-1]; ours = r.libraries['RMM']")
    ours = user.kernel.get("ours.peak_bytes, ours.net_bytes, ours.allocated_bytes, ours.count")
    names = ("peak_bytes", "current_bytes", "total_bytes", "total_count")
    assert ours == tuple(theirs[name] for name in names) == (40 * M + 1, 10 * M, 50 * M + 1, 4)
    holders = user.kernel.get("mx.snapshot().arrays.query('space == \"rmm:0\"').holders.tolist()")
    assert holders == [["x"], ['y["a"][0]']]


def test_a_pool_is_live_and_cached_and_cannot_be_released(user):
    user.measure(f"{POOL}\nx = Buffer(8 * M)")
    assert "live 8 MiB · cached 120 MiB" in user.shown.text
    assert "120 MiB stays in RMM's pool" in user.attempt("%gpumem free").text


def test_what_cupy_takes_from_it_counts_once(user):
    user.measure(f"{POOL}\n{BORROWING}\nx = cp.empty(16 * M, 'u1'); y = Buffer(8 * M)")
    assert user.peak("gpu") == 24 * M
    assert "CuPy 16 MiB | RMM 112 MiB" in user.shown.text


@pytest.mark.standin
def test_a_devices_peak_is_kept_where_it_is_no_other_peak(user):
    """Each library alone, and both devices together, are higher at other moments."""
    user.measure(
        "cp.empty(50 * M, 'u1'); Buffer(50 * M)\n"
        "(cp.empty(30 * M, 'u1'), Buffer(30 * M))\n"
        "with cp.cuda.Device(1):\n    cp.empty(90 * M, 'u1')"
    )
    assert user.peak("gpu") == 90 * M
    assert user.ask("latest().devices[0].peak_bytes") == 60 * M


def test_the_user_sees_only_their_own_resource(user):
    user.run("own = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 8 * M)")
    assert user.kernel.get("type(rmm.mr.get_current_device_resource()).__name__") == (
        "CudaMemoryResource"  # or cudf.pandas would make no pool
    )
    user.run("rmm.mr.set_current_device_resource(own)")
    user.measure("with rmm.statistics.statistics():\n    x = Buffer(M)\ny = Buffer(2 * M)")
    assert user.peak("gpu") == 3 * M
    assert user.kernel.get("rmm.mr.get_per_device_resource(0) is own")
    inside = "sys.modules[type(own).__module__].get_per_device_resource(0) is own"
    assert not user.kernel.get(inside)
    user.run("%unload_ext memexplorer", "del x, y, own", "own = rmm.mr.get_per_device_resource(0)")
    assert user.kernel.get(inside)
    assert not user.kernel.get("hasattr(rmm.mr.get_per_device_resource, '__wrapped__')")


def test_its_functions_can_be_sent_to_a_worker(user):
    user.run("import pickle; sent = [rmm.enable_logging, rmm.mr.set_current_device_resource]")
    assert user.kernel.get("pickle.loads(pickle.dumps(sent)) == sent")


def test_a_limit_leaves_a_resource_that_spills_alone(user):
    adaptor = "rmm.mr.FailureCallbackResourceAdaptor(rmm.mr.CudaMemoryResource(), lambda _: False)"
    user.run(f"rmm.mr.set_current_device_resource({adaptor})")
    assert "RMM is left out of this limit" in user.attempt("%gpumem limit 8MiB").text
    user.measure("x = Buffer(16 * M)")
    assert "RMM took the process to 16 MiB" in user.shown.text


def test_a_resource_set_behind_our_back_is_owned_up_to(user):
    setter = "rmm.mr.set_current_device_resource.__wrapped__"
    user.measure(f"{setter}(rmm.mr.CudaMemoryResource()); x = Buffer(M)")
    assert "Blocks are missing" in user.shown.text
    user.measure("y = Buffer(M)")
    assert (user.peak("gpu"), "Blocks are missing" in user.shown.text) == (M, False)


def test_a_pool_goes_with_its_last_buffer(user):
    free = "cp.cuda.runtime.memGetInfo()[0]"
    user.run(f"{POOL}\nx = Buffer(M)\nrmm.reinitialize()\nbefore = {free}\ndel x\nafter = {free}")
    assert user.kernel.get("after - before") == 128 * M


def test_its_errors_read_as_without_us(user):
    cell = "try:\n    Buffer(2**45)\nexcept MemoryError as error:\n    text = str(error)"
    user.run(cell, "%unload_ext memexplorer", "ours = text", cell)
    assert user.kernel.get("ours") == user.kernel.get("text")


@pytest.mark.parametrize("array", ["Buffer(64 * M)", "cp.empty(64 * M, 'u1')"])
def test_a_limiting_resource_is_named_and_the_cure_works(user, array):
    limited = "rmm.mr.LimitingResourceAdaptor(rmm.mr.CudaMemoryResource(), 100 * M)"
    user.run(f"rmm.mr.set_current_device_resource({limited})\n{BORROWING}")
    user.run(f"unread_{array[:2]} = {array}")
    message = user.fail(f"x = {array}").message
    assert "asked for 64 MiB and hit the limit of 100 MiB" in message
    assert user.follow(user.plan(choice="delete")).status == "ok"


def test_a_request_that_its_pool_can_never_serve_gets_no_promise(user):
    user.run(POOL, "z = Buffer(100 * M)")
    message = user.fail("x = Buffer(200 * M)").message
    assert "The limit is the maximum of RMM's pool" in message
    assert " fit" not in message


def test_a_cap_that_cannot_be_read_is_not_a_byte_short(user):
    user.run("def refuse(size):\n    raise MemoryError\ncp.cuda.set_allocator(refuse)")
    message = user.fail("x = cp.empty(64 * M, 'u1')").message
    assert "its allocator has a cap of its own" in message
    assert "1 B" not in message


def test_a_frames_buffers_are_named_by_column(user):
    """The classes have cuDF's names and attributes, since cuDF itself needs a GPU's libraries."""
    user.run(
        "import types; cudf = sys.modules['cudf'] = types.ModuleType('cudf')\n"
        "def kind(name): return type(name, (types.SimpleNamespace,), {'__module__': 'cudf.core'})\n"
        "cudf.DataFrame, Part = type('DataFrame', (), {'__module__': 'cudf.core'}), kind('Part')\n"
        "x = cudf.DataFrame(); x._index = Part(data=Buffer(M))\n"
        "x._data = Part(_data={'price': Part(data=Part(owner=Buffer(2 * M)))})"
    )
    holders = user.kernel.get("mx.snapshot().arrays.query('space == \"rmm:0\"').holders.tolist()")
    user.run("del sys.modules['cudf']")
    assert holders == [['x["price"]'], ["x.index"]]


@pytest.mark.host
def test_ctrl_c_in_a_loop_of_allocations_stays_ctrl_c(user):
    timer = "threading.Timer(0.02, os.kill, (os.getpid(), 2)).start()"
    loop = f"{timer}\nfor _ in range(2_000_000):\n    Buffer(M)"
    user.run(f"import os, threading; {POOL}")
    for _ in range(20):
        assert user.kernel.attempt(loop).errors == ["KeyboardInterrupt"]
    user.run("%gpumem free traceback")
    assert user.kernel.get(LIVE) == []


def test_older_buffers_are_owned_up_to():
    with libraries.user(before="import rmm; x = rmm.DeviceBuffer(size=8 * M)") as user:
        user.measure("y = rmm.DeviceBuffer(size=M)\ndel x")
        assert user.ask("latest().gpu.net_bytes") == M
        assert "RMM held 8 MiB before recording began" in user.shown.text
