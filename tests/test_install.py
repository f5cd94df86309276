"""Installing outside the checkout, with and without a compiler."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest
from packaging.requirements import Requirement
from support import ROOT
from support.kernel import script

CHECK = """
import numpy, memexplorer as mx
with mx.track() as report:
    array = numpy.empty(2**20, "u1")
print(mx.__file__, report.host.peak_bytes)
"""


@pytest.mark.parametrize(("compiler", "peak"), [("cc", "1048576"), ("no-such-compiler", "None")])
def test_a_wheel_built_from_the_sdist(tmp_path, compiler, peak):
    def python(*args, **environment):
        done = subprocess.run(
            [sys.executable, *args],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    shutil.copytree(
        ROOT / "memexplorer", tmp_path / "memexplorer", ignore=shutil.ignore_patterns("*.so")
    )
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    python("-c", "from setuptools import build_meta; build_meta.build_sdist('dist')")
    shutil.rmtree(tmp_path / "memexplorer")
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile")
    python(
        "-m", "pip", "install", *offline, "--target", "site", *tmp_path.glob("dist/*"), CC=compiler
    )
    # -S keeps the checkout's editable install out of sight.
    path = os.pathsep.join([str(tmp_path / "site"), *(p for p in sys.path if "site-packages" in p)])
    where, figure = python("-S", "-c", CHECK, PYTHONPATH=path).split()
    assert (where.startswith(str(tmp_path)), figure) == (True, peak)


def test_without_the_gil_it_declines_in_one_line():
    """A build that has a GIL is only told that it has none."""
    is_free = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    shown, _ = script(
        "import sys; sys._is_gil_enabled = lambda: False\n"
        * (not is_free)
        + "import numpy as np, memexplorer as mx\n"
        "with mx.track() as report: a = np.ones(2**20)\nprint(report.host.tracked, report)",
        **{"PYTHON_GIL": "0"} if is_free else {},
    )
    assert shown.startswith("False Nothing is tracked, because Python is running without the GIL")
    assert shown.count("\n") == 1


def test_the_oldest_numpy_that_installs_has_the_planners_dtype_rules_and_is_in_the_matrix():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (numpy,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "numpy")
    assert "1.26.4" not in numpy.specifier
    (tested,) = re.findall(r"numpy==(2\.0\.\d+)", (ROOT / "tests/matrix/stacks.sh").read_text())
    assert tested in numpy.specifier


def test_the_pins_are_for_one_cuda():
    """`make test-pins` asks the index too, which also knows what PyTorch's wheel needs."""
    pins = "".join(path.read_text() for path in ROOT.glob("requirements-*.txt"))
    assert set(re.findall(r"^(?:\w+-cu(?:da)?|cuda-bindings==)(\d+)", pins, re.M)) == {"13"}
