"""CuPy, PyTorch, RMM, Numba and JAX in one kernel: one account, and one limit."""

import json
import zipfile

import pytest
from support import FREEZE, HAS_GPU, M, libraries

import memexplorer as mx
from memexplorer.api.explorer import Explorer, Wish
from memexplorer.views.parts import Page

pytestmark = [
    pytest.mark.cupy,
    pytest.mark.xdist_group("libraries"),
    libraries.needs("torch", "rmm", "numba_cuda", "jax"),
]
IMPORTS = "import rmm, torch, jax.numpy as jnp\nfrom numba import cuda\nchip = start_jax()"
MAKERS = {
    "CuPy": "cp.empty({} * M, 'u1')",
    "PyTorch": "torch.empty({} * M, dtype=torch.uint8, device='cuda')",
    "RMM": "rmm.DeviceBuffer(size={} * M)",
    "Numba": "cuda.device_array({} * M, 'u1')",
    "JAX": "jnp.zeros({} * M, 'uint8').block_until_ready()",
}
CAPPED = list(MAKERS)[:4]
OWN_COUNTERS = {
    "CuPy": "cp.get_default_memory_pool().used_bytes()",
    "PyTorch": "torch.cuda.memory_allocated()",
    "RMM": "rmm.statistics.get_statistics().current_bytes",
    "Numba": "sum(b.size for b in cuda.current_context().memory_manager.allocations.values())",
    "JAX": "chip.memory_stats()['bytes_in_use']",
}
ALL_FIVE = "\n".join(
    f"x[{i}] = {make.format(32 + 2 * i)}" for i, make in enumerate(MAKERS.values())
)


@pytest.fixture(scope="module")
def started():
    with libraries.user() as user:
        user.run(IMPORTS, "rmm.statistics.enable_statistics(); x = {}")
        user.run(FREEZE)
        yield user


@pytest.fixture
def user(started):
    yield started
    started.run("%gpumem limit off\nx = {}; y = None\n%gpumem free all")


@pytest.mark.parametrize("name", MAKERS)
def test_the_first_line_is_the_whole_gpus(user, name):
    """JAX's pool grows by powers of two, and would round another size up."""
    assert user.measure(f"y = {MAKERS[name].format(256)}") == []
    assert "peak +256 MiB   kept +256 MiB" in user.shown.text.splitlines()[0]
    assert user.peak("gpu") == user.ask("latest().devices[0].peak_bytes")
    assert user.peak("gpu") - 256 * M in (0, 256 * (name == "JAX"))  # it uploads the zero
    assert "y" in user.attempt("%gpumem diff").text.split()


def test_five_libraries_add_up(user):
    user.measure(ALL_FIVE)
    user.run("r = mx.recording().reports[-1]; arrays = mx.snapshot().arrays")
    ours = user.kernel.get("{n: u.start_bytes + u.net_bytes for n, u in r.libraries.items()}")
    assert ours == {name: user.kernel.get(code) for name, code in OWN_COUNTERS.items()}
    assert user.kernel.get("r.gpu.peak_bytes, r.gpu.net_bytes") == (180 * M, 180 * M)
    assert user.kernel.get("arrays.holders[:5].tolist()") == [[f"x[{4 - i}]"] for i in range(5)]
    assert user.kernel.get("sorted(r.lines.query('net_bytes >= @M').line)") == [2, 3, 4, 5, 6]
    bands, outside = user.kernel.get("(x0 := r._span.after[2]).guests + sum(x0[:2]), x0.outside")
    if HAS_GPU:
        assert 0 < outside < 2048 * M
    else:
        assert (bands, outside) == (
            user.kernel.get("sys.modules['support.standin'].used(0)"),
            300 * M,
        )


def test_the_peak_is_that_of_the_sum(user):
    cupy, torch, rmm, numba = (MAKERS[name].format for name in CAPPED)
    steps = [f"{cupy(50)}; {rmm(40)}", f"({rmm(30)}, {numba(30)})", f"{numba(45)}; {cupy(10)}"]
    user.measure("for _ in range(30):\n    " + "\n    ".join(steps) + "\npass")
    assert user.peak("gpu") == user.ask("latest().devices[0].peak_bytes") == 60 * M
    user.measure(f"{torch(50)}; {rmm(40)}\ny = ({torch(32)}, {numba(32)})\ndel y\n{cupy(50)};")
    assert user.peak("gpu") == user.ask("latest().devices[0].peak_bytes") == 64 * M


@pytest.mark.parametrize("second", CAPPED)
@pytest.mark.parametrize("first", CAPPED)
def test_one_limit_covers_any_two(user, first, second):
    assert "JAX is left out" in user.attempt("%gpumem limit 100MiB").text
    cell = f"unread_{first}_{second} = {MAKERS[first].format(60)}\ny = {MAKERS[second].format(30)}"
    assert user.attempt(cell).status == "ok"
    user.run("del y\n%gpumem free")
    message = user.fail(f"y = {MAKERS[second].format(60)}").message
    assert "the limit of 100 MiB" in message
    assert "It was 20 MiB short" in message
    assert "0 B" not in message
    assert user.follow(user.plan(choice="delete")).status == "ok"


@pytest.mark.parametrize(("first", "second"), [CAPPED[:2], CAPPED[1::-1], CAPPED[2:0:-1]])
def test_the_shares_follow_within_a_cell(user, first, second):
    arrays = f"x[0] = {MAKERS[first].format(60)}\nx[1] = {MAKERS[second].format(60)}"
    assert "on line 3" in user.fail(f"%%gpumem --limit 100MiB\n{arrays}").message
    limits = (
        "cp.get_default_memory_pool().get_limit(), torch.cuda.get_per_process_memory_fraction()"
    )
    assert user.kernel.get(limits) == (0, 1)


def test_a_pools_own_limit_is_left_to_the_user(user):
    user.run("%gpumem limit 100MiB", "cp.get_default_memory_pool().set_limit(300 * M)")
    user.run(f"y = {MAKERS['CuPy'].format(200)}", "%%gpumem --limit 1GiB\npass")
    assert user.kernel.get("cp.get_default_memory_pool().get_limit()") == 300 * M
    assert "It does not cover CuPy or JAX." in user.attempt("%gpumem limit").text
    user.fail(f"x[0] = {MAKERS['RMM'].format(10)}")


def test_a_new_pool_gets_its_share_before_its_first_block(user):
    user.run("%gpumem limit 64MiB")
    small, large = (MAKERS["CuPy"].format(size) for size in (1, 200))
    switch = "cp.cuda.set_allocator(cp.cuda.MemoryPool().malloc)"
    try:
        assert user.attempt(f"{small};\n{small};\n{switch}\ny = {large}").errors == [
            "OutOfMemoryError"
        ]
    finally:
        user.run("cp.cuda.set_allocator(cp.get_default_memory_pool().malloc)")


def test_a_post_mortems_budget_counts_the_other_libraries(user):
    user.run(f"y = {MAKERS['CuPy'].format(32)}", "%gpumem limit 160MiB")
    user.fail(f"x[0] = {MAKERS['PyTorch'].format(100)}\ny = {MAKERS['CuPy'].format(32)}")
    plan = "[r for r in mx.recording().reports if r.gpu.peak_bytes][-1].plan(50 * M)"
    assert user.kernel.get(f"(p := {plan}).fits, p.peak_before // M") == (False, 132)


def test_pytorchs_share_is_exact_and_stays_ours(user):
    allowed = "round(torch.cuda.get_per_process_memory_fraction() * {}.total_memory)"
    for size in range(100, 120):
        user.run(f"%gpumem limit {size}MiB", "%%gpumem --limit 1GiB\npass")
        assert "It does not cover JAX." in user.attempt("%gpumem limit").text
        ours = user.kernel.get(allowed.format("torch.cuda.get_device_properties(0)"))
        assert ours == size * M


def test_an_old_output_is_weighed_against_the_whole_gpu(user):
    user.run(f"x[0] = {MAKERS['RMM'].format(600)}", f"{MAKERS['CuPy'].format(64)}")
    user.run("pass")
    assert user.measure(f"y = {MAKERS['Numba'].format(8)}") == []
    assert [f.kind for f in user.measure("x.clear()")] == ["held_by_output"]


def test_threads_do_not_lift_the_limit(user):
    user.run(
        "%gpumem limit 500MiB",
        f"def work():\n    for i in range(300):\n        {MAKERS['RMM'].format('(1 + i % 3)')}\n"
        f"        {MAKERS['CuPy'].format(1)}\n"
        "import threading; threads = [threading.Thread(target=work) for _ in range(4)]\n"
        "usual = sys.getswitchinterval(); sys.setswitchinterval(1e-5)\n"
        "[t.start() for t in threads]; [t.join() for t in threads]; sys.setswitchinterval(usual)",
    )
    for name in CAPPED:
        assert "the limit, 500 MiB" in user.fail(f"y = {MAKERS[name].format(800)}").message


def test_a_share_that_is_out_of_date_is_owned_up_to(user):
    cell = f"%%gpumem --limit 200MiB\n{MAKERS['CuPy'].format(150)}\nRELEASE\n"
    cell += f"y = {MAKERS['PyTorch'].format(150)}"
    failure = user.fail(cell.replace("RELEASE", "cp.get_default_memory_pool().free_all_blocks()"))
    assert "Release with `%gpumem free`" in failure.message
    assert user.attempt(cell.replace("RELEASE", "%gpumem free")).status == "ok"


def test_a_notebooks_plan_is_cupys_after_another_librarys_failure(user):
    user.measure(f"y = {MAKERS['CuPy'].format(64)}; x[0] = {MAKERS['RMM'].format(32)}")
    user.fail(MAKERS["Numba"].format(2**30))
    text = user.attempt("%gpumem plan").text
    assert "Plan · GPU 0" in text
    assert "which cannot be planned yet" in text


def test_jax_past_the_limit_is_told(user):
    user.run("%gpumem limit 100MiB")
    user.measure(f"y = {MAKERS['JAX'].format(128)}")
    assert "JAX took the process to 128 MiB, past the limit of 100 MiB" in user.shown.text


def test_a_failure_in_the_backward_pass_names_its_line(user):
    """On a GPU, that pass runs in a thread without Python frames."""
    user.run("%gpumem limit 100MiB\ny = torch.ones(15 * M, device='cuda', requires_grad=True)")
    message = user.fail("x[0] = y.sum()\nx[0].backward()").message
    assert message.startswith("`x[0].backward()` on line 2 asked for 60 MiB")


def test_jaxs_own_error_gets_a_post_mortem(user):
    failure = user.fail("y = jnp.zeros(2**45, 'uint8').block_until_ready()")
    assert failure.bytes == 2**45
    assert "JAX's share of the card" in failure.message


@pytest.mark.standin
def test_a_cache_that_starves_the_others(user):
    user.run(f"y = {MAKERS['RMM'].format(8)}")
    (finding,) = user.measure(f"{MAKERS['PyTorch'].format(2000)};")
    assert finding.message.startswith("PyTorch has 1.95 GiB cached, which RMM")
    user.follow(user.plan("cache_starvation"), reruns=False)
    assert user.kernel.get("torch.cuda.memory_reserved()") == 0


def test_a_saved_file_has_them_all(user, tmp_path):
    user.measure(ALL_FIVE)
    user.run(f"%gpumem save {tmp_path}/a.mxr", f"%gpumem save {tmp_path}/a.html")
    assert json.loads(zipfile.ZipFile(tmp_path / "a.mxr").read("record.json"))["version"] == 2
    report = mx.load(tmp_path / "a.mxr").reports[-1]
    assert [u.net_bytes // M for u in report.libraries.values()] == [32, 34, 36, 38, 40]
    assert repr(report).splitlines()[:2] == user.shown.text.splitlines()[:2]
    assert all(f"{name} on GPU 0" in (tmp_path / "a.html").read_text() for name in list(MAKERS)[1:])


def test_the_chart_of_a_library_without_blocks_has_its_peak(user, tmp_path):
    """The cell is silent, so only PyTorch's counters know of the larger tensor."""
    make, path = MAKERS["PyTorch"].format, tmp_path / "a.mxr"
    user.run("torch.cuda.reset_peak_memory_stats()", f"{make(96)}\nx[0] = {make(32)}")
    peak, live = user.kernel.get("torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()")
    user.run(f"%gpumem save {path}")
    timeline = next(r for r in reversed(mx.load(path).reports) if r.torch.peak_bytes).timeline
    assert timeline[timeline.space == "torch:0"].live_bytes.max() == peak
    explorer = Explorer(record := mx.load(path)._record)
    span = next(span for span in reversed(record.spans) if span.tally(128).peak)
    explorer.wish = Wish(128, [span.start - record.started, record.latest - record.started])
    explorer.whole()
    assert (max(explorer.closer()["live"]), peak - live) == (peak, 64 * M)
    assert f"PyTorch's arrays take {live // M} MiB." in Page(explorer.table()).text()


@pytest.mark.whole_card
@pytest.mark.long
def test_jaxs_reservation_and_its_cure():
    cells = ["import jax.numpy as jnp; start_jax()", "%%gpumem\nx = cp.ones(M); y = jnp.ones(M)"]
    with libraries.user(XLA_PYTHON_CLIENT_PREALLOCATE="true") as user:
        user.run(*cells)
        cure = user.only("jax_reservation").message.split("`")[1]
        assert user.measure("z = cp.ones(M)") == []
    with libraries.user(XLA_PYTHON_CLIENT_PREALLOCATE="true") as user:
        user.run(f"import os; {cure}", *cells)
        assert user.findings == []


@pytest.mark.standin
@pytest.mark.long
def test_the_lines_that_share_rmms_pool_work():
    arrays = f"x = {MAKERS['CuPy'].format(64)}; y = {MAKERS['Numba'].format(64)}"
    start = "import rmm; rmm.reinitialize(True, initial_pool_size=3000 * M)\nfrom numba import cuda"
    with libraries.user() as user:
        (finding,) = user.measure(f"{start}\n{arrays}")
    with libraries.user() as user:
        user.run(finding.message.split("`")[1])
        user.measure(f"{start}\n{arrays}")
        assert "CuPy 64 MiB | RMM 2.87 GiB | outside pool 300 MiB" in user.shown.text
        assert user.findings == []
