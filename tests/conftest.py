import gc
import importlib.util
import os
import shutil
import sys

import numpy as np
import pytest
from support import FREEZE, HAS_GPU, IN_FULL, PATIENCE, ROOT, UNTIMED, import_cupy
from support.kernel import Kernel

from memexplorer.core.recorder import COMPILED
from memexplorer.diagnose import roots
from memexplorer.sources import session
from memexplorer.sources.spill import switch

TESTS = f"{ROOT / 'tests'}{os.sep}"
PRELUDE = f"import numpy as np, memexplorer as mx, threading, time\nM = 2**20\n{UNTIMED}\n"
CUPY_PRELUDE = (
    "import support\ncp = xp = support.import_cupy()\npool = cp.get_default_memory_pool()\n"
)
# Its frames form a cycle, whose arrays would never be freed once it is frozen.
FORGET_THE_ERROR = (
    "from memexplorer.notebook.shell import IPythonShell\n"
    "IPythonShell(get_ipython(), bool).drop_last_error()"
)


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if "long" in marks and not (IN_FULL or HAS_GPU):
        pytest.skip("is left to `make test-long`; MEMEXPLORER_FULL=1 runs it")
    if "gpu" in marks and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if "standin" in marks and HAS_GPU:
        pytest.skip("needs the stand-in, which is used only where there is no GPU")
    if "host" in marks and not COMPILED:
        pytest.skip("the Python recorder cannot see NumPy")
    if marks & {"cupy", "standin"} and not importlib.util.find_spec("cupy"):
        _missing("CuPy is not installed")
    if "browser" in marks and not (shutil.which("chromium") or shutil.which("google-chrome")):
        _missing("needs chromium or google-chrome on the PATH")


def _missing(reason):
    (pytest.fail if os.getenv("CI") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def no_hook_is_left():
    finders = list(sys.meta_path)
    gc.collect()  # or an earlier test's arrays would be freed in the middle of this one
    if not HAS_GPU:  # there, kernels take the time
        gc.freeze()  # spares the collector and our searches what is there already
    yield
    session.stop()
    assert not switch.current() or switch.current().is_empty, "spilled blocks were left"
    assert not [
        f for f in sys.meta_path if f not in finders and "memexplorer" in type(f).__module__
    ]
    if cupy := sys.modules.get("cupy"):
        assert "memexplorer" not in type(cupy.cuda.get_allocator()).__module__
        assert not hasattr(cupy.cuda.set_allocator, "__wrapped__")


@pytest.fixture(scope="module", autouse=True)
def thawed_heap():
    """Lets the collector see again what a module's tests hid from it, if they left GPU arrays."""
    yield
    cupy = sys.modules.get("cupy")
    if cupy and cupy.get_default_memory_pool().used_bytes():
        gc.unfreeze()


@pytest.fixture
def whole_heap():
    """For a test whose searches must see older objects, such as modules."""
    gc.unfreeze()
    gc.collect()


@pytest.fixture
def cp():
    """CuPy with an empty default pool."""
    cupy = import_cupy()
    pool = cupy.get_default_memory_pool()
    if HAS_GPU and "cupy.cuda.cufft" in sys.modules:
        cupy.fft.config.get_plan_cache().clear()
    pool.free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    yield cupy
    cupy.cuda.set_allocator(pool.malloc)
    pool.set_limit(0)


@pytest.fixture
def pool(cp):
    return cp.get_default_memory_pool()


@pytest.fixture(
    params=[
        pytest.param("numpy", marks=pytest.mark.host),
        pytest.param("cupy", marks=pytest.mark.cupy),
    ]
)
def xp(request):
    return np if request.param == "numpy" else request.getfixturevalue("cp")


@pytest.fixture
def usage(xp):
    """Picks the space that `xp` allocates in from a report."""
    return lambda report: report.host if xp is np else report.gpu


def _shared_kernel(prelude):
    with Kernel() as kernel:
        kernel.prelude = prelude
        kernel.run(f"{PRELUDE}\n%load_ext memexplorer\nimport pandas\n%unload_ext memexplorer")
        kernel.run(FREEZE)
        yield kernel


def _refreshed(kernel):
    kernel.run(f"%unload_ext memexplorer\n{FORGET_THE_ERROR}\n%reset -f\nimport gc; gc.enable()")
    kernel.run("gc.collect();" if HAS_GPU else FREEZE)
    kernel.run("h = get_ipython().history_manager.input_hist_raw; h[:] = [''] * len(h); del h")
    kernel.run(kernel.prelude)
    kernel.run("%load_ext memexplorer")
    return kernel


@pytest.fixture(scope="session")
def _numpy_kernel():
    yield from _shared_kernel(PRELUDE + "xp = np")


@pytest.fixture(scope="session")
def _cupy_kernel():
    reset = "cp.cuda.set_allocator(pool.malloc); pool.set_limit(0); pool.free_all_blocks()"
    if not HAS_GPU:  # the allocator is found by a search of the heap, which is frozen here
        pinned = "cp.get_default_pinned_memory_pool()"
        reset += f"\ncp.cuda.set_pinned_memory_allocator({pinned}.malloc)"
    yield from _shared_kernel(PRELUDE + CUPY_PRELUDE + reset)


@pytest.fixture
def kernel(_numpy_kernel):
    """A real kernel with NumPy and the extension, freshly reset."""
    return _refreshed(_numpy_kernel)


@pytest.fixture
def cupy_kernel(_cupy_kernel):
    return _refreshed(_cupy_kernel)


@pytest.fixture
def xp_kernel(request, xp):
    return request.getfixturevalue("kernel" if xp is np else "cupy_kernel")


@pytest.fixture
def limited(xp, xp_kernel):
    """A kernel, and the space that its limits apply to."""
    if HAS_GPU and xp is np:
        pytest.skip("with a GPU, limits apply to it")
    return xp_kernel, "host" if xp is np else "gpu"


def _is_ours(module):
    return str(vars(sys.modules[module]).get("__file__")).startswith(TESTS)


@pytest.fixture
def shell(monkeypatch):
    """IPython in this process, where a busy machine changes no fix and no finding."""
    from support.cells import Shell

    for (module, name), value in PATIENCE.items():
        monkeypatch.setattr(f"memexplorer.{module}.{name}", value)
    # A search takes the tests' hundred modules for the user's own, and would walk them all.
    globals_of = roots.globals_of
    monkeypatch.setattr(
        roots, "globals_of", lambda name: () if _is_ours(name) else globals_of(name)
    )
    main, running = sys.modules["__main__"], Shell()
    yield running
    running.clear()
    running.run("%load_ext memexplorer\n%gpumem free outputs traceback\n%unload_ext memexplorer")
    sys.modules["__main__"] = main


@pytest.fixture
def promise(shell, tmp_path, monkeypatch):
    """For notebooks on NumPy. One on a GPU takes `Promise(promise.shell, cp)`."""
    from support.promise import Promise

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return Promise(shell)


@pytest.fixture
def editor(shell, tmp_path, monkeypatch):
    """A notebook whose buttons can be clicked, with no browser."""
    from support.editor import Editor

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shell.ipython, "starting_dir", str(tmp_path))
    return Editor(shell, monkeypatch)
