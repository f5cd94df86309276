"""The command line and the pytest plugin."""

import subprocess
import sys

import pytest
from support.kernel import ENVIRONMENT

pytestmark = pytest.mark.host
SCRIPT = (
    "import sys, numpy as np\né = np.empty(int(sys.argv[1]) * 2**20, 'u1')  # déjà\n"
    "print(sys.argv[1:], __name__)\nsys.exit(3)\n"
)


@pytest.fixture
def python(tmp_path):
    def run(*args):
        command = [sys.executable, "-m", *map(str, args)]
        return subprocess.run(
            command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True
        )

    return run


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (SCRIPT.replace("\n", "\r\n").encode(), 2),
        (SCRIPT.encode("utf-8-sig"), 2),
        (f"# coding: latin-1\n{SCRIPT}".encode("latin-1"), 3),
    ],
)
def test_run(python, tmp_path, source, line):
    (tmp_path / "mon été.py").write_bytes(source)
    done = python("memexplorer", "run", "mon été.py", 4, "-o", "a b")
    assert (done.returncode, done.stdout) == (3, "['4', '-o', 'a b'] __main__\n")
    assert f"mon été.py:{line}  é = np.empty(int(sys.argv[1])" in done.stderr
    assert "peak +4 MiB" in done.stderr


def test_save_report_compare_and_export(python, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    assert python("memexplorer", "run", "-o", "a.mxr", "job.py", 4).returncode == 3
    assert python("memexplorer", "run", "-o", "b.mxr", "-m", "job", 6).stdout == "['6'] __main__\n"
    assert "peak +4 MiB" in python("memexplorer", "report", "a.mxr").stdout
    assert python("memexplorer", "compare", "a.mxr", "b.mxr").stdout.split()[-6:] == [
        "4",
        "MiB",
        "6",
        "MiB",
        "+2",
        "MiB",
    ]
    assert "No line needs more" in python("memexplorer", "compare", "b.mxr", "a.mxr").stdout
    python("memexplorer", "export", "a.mxr", "-o", "a.csv")
    assert "4194304" in (tmp_path / "a.csv").read_text()
    assert "recorder" in python("memexplorer", "doctor").stdout
    for args, cause in (
        (("report", "job.py"), "not a memexplorer recording"),
        (("run", "-o", "job.py", "job.py"), "cannot save"),
        (("run", "no.py"), "no.py"),
    ):
        refused = python("memexplorer", *args)
        assert (refused.returncode, cause in refused.stderr, refused.stderr.count("\n")) == (
            2,
            True,
            1,
        )


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("train.py", "'train.py' exists, and memexplorer did not write it; choose another name"),
        ("nowhere/a.mxr", "nowhere' does not exist"),
        ("~nouser/a.mxr", "'~nouser' is no user's home folder"),
    ],
)
def test_run_refuses_before_it_starts(python, tmp_path, output, cause):
    (tmp_path / "job.py").write_text(SCRIPT)
    (tmp_path / "train.py").write_text("mine")
    done = python("memexplorer", "run", "-o", output, "job.py", 1)
    assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True)
    assert (tmp_path / "train.py").read_text() == "mine"


def test_run_exports_by_the_ending_and_overwrites_by_force(python, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    (page := tmp_path / "out.HTML").write_text("mine")
    assert python("memexplorer", "run", "--force", "-o", page, "job.py", 1).returncode == 3
    assert page.read_text().startswith("<!doctype html>")


@pytest.mark.parametrize(
    ("program", "source"),
    [
        ("job/__main__.py", "print('out'); sys.stdout.close()"),
        ("job/__main__.py", "sys.stdout = None; sys.stderr.close(); sys.exit(4)"),
        ("job/__main__.py", "sys.excepthook = lambda kind, *_: print(kind.__name__); 1 / 0"),
        ("job", "sys.excepthook = lambda *_: sys.exit(7); 1 / 0"),
        ("job", "import near; print(sys.argv, __name__, near.x)"),
    ],
)
def test_run_ends_as_python_does(python, tmp_path, source, program):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "near.py").write_text("x = 1")
    (tmp_path / "job" / "__main__.py").write_text(f"import sys\n{source}")
    plain = subprocess.run([sys.executable, program], cwd=tmp_path, capture_output=True, text=True)
    ours = python("memexplorer", "run", "-o", "a.mxr", program)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert (tmp_path / "a.mxr").exists()


def test_a_post_mortem_follows_the_traceback(python, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = python("memexplorer", "run", "job.py", 2**30)
    traceback, _, report = done.stderr.partition("MemoryError")
    assert (done.returncode, "cli.py" in traceback) == (1, False)
    assert "job.py line 2 asked for 1 PiB" in report


MARKED = """
import sys, numpy as np, pytest
kept = []

def test_unmarked():
    assert "memexplorer.core" not in sys.modules

@pytest.mark.gpumem(peak="2 MiB", kept=0, space="host")
def test_within():
    np.ones(2**20, "u1").sum()

@pytest.mark.gpumem(peak="1 MiB", space="host")
def test_peak():
    guilty = np.empty(2**21, "u1")

@pytest.mark.gpumem(kept=0, space="host")
def test_kept():
    kept.append(np.empty(2**20, "u1"))

@pytest.mark.gpumem(peek=1)
def test_typo():
    pass
"""


def test_the_pytest_mark(python, tmp_path):
    (tmp_path / "test_it.py").write_text(MARKED)
    shown = python("pytest", "--strict-markers", "-p", "no:nbmake", "test_it.py").stdout
    assert "3 failed, 2 passed" in shown
    for words in (
        "peak 2 MiB is over 1 MiB",
        "test_it.py:14  guilty = np.empty",
        "kept 1 MiB is over 0",
        "write the mark as",
    ):
        assert words in shown
