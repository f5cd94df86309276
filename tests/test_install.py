"""Installing outside the checkout, with and without a compiler."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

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
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    python(
        "-m", "pip", "install", *offline, "--target", "site", *tmp_path.glob("dist/*"), CC=compiler
    )
    # -S keeps the checkout's editable install out of sight.
    path = os.pathsep.join([str(tmp_path / "site"), *(p for p in sys.path if "site-packages" in p)])
    where, figure = python("-S", "-c", CHECK, PYTHONPATH=path).split()
    assert (where.startswith(str(tmp_path)), figure) == (True, peak)
