"""The user's own modules: a plan follows and edits them, and Apply and Undo write them."""

import errno
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import HAS_GPU, M, import_cupy
from support.editor import boxes, button, words
from support.kernel import ENVIRONMENT

import memexplorer as mx
from memexplorer.notebook import files
from memexplorer.notebook.shell import IPythonShell
from memexplorer.rewrite.verify.rerun.receipt import FileEdit

pytestmark = pytest.mark.host
START = "import numpy as np\nn = 2**19"  # an array has 4 MiB
# Three arrays are live at its peak, and two once `a` is deleted in time.
WORK = """import numpy as np


def work(n):
    a = np.arange(n, dtype="f8")
    b = np.cumsum(a)
    c = np.cumsum(b)
    return c[-1]
"""
CALL = "r = work(n)"
CELLS = [START, "from own_work import work", CALL]
FILE = Path("own_work.py")


@pytest.fixture
def project(editor, tmp_path, monkeypatch):
    """Writes files. A restart forgets their modules."""
    monkeypatch.syspath_prepend(tmp_path)
    restart = editor.shell.restart

    def forget():
        for name in [name for name in sys.modules if name.startswith("own_")]:
            vars(sys.modules.pop(name)).clear()

    def afresh(cells):
        forget()
        return restart(cells)

    def write(texts):
        for name, text in texts.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if type(text) is bytes else text.encode())
        sys.path_importer_cache.clear()

    monkeypatch.setattr(editor.shell, "restart", afresh)
    yield write
    forget()


def peak():
    """Of the latest cell, in arrays."""
    return round(mx.recording().reports[-1].host.peak_bytes / (4 * M))


def edited(plan):
    return {os.path.relpath(key): new for key, new in plan.edits.items() if type(key) is str}


def rerun(shell, project, cells):
    """Plans the cells, runs them afresh with the plan, and gives the files that it edits."""
    counts = shell.restart(cells)
    plan, old = mx.plan(), shell.names["r"]
    project(edited(plan))
    shell.restart([plan.edits.get(n, cell) for n, cell in zip(counts, cells, strict=True)])
    np.testing.assert_array_equal(shell.names["r"], old)
    return list(edited(plan))


PACKAGE = {
    "own_pkg/__init__.py": "from .deep.impl import *\nfrom . import lazy",
    "own_pkg/deep/impl.py": WORK.replace("import numpy as np", "from ..base import np"),
    "own_pkg/base.py": "try:\n    import nil as np\nexcept ImportError:\n    import numpy as np",
    "own_pkg/lazy.py": "def run(n):\n    from .deep import impl\n    return impl.work(n)",
}


@pytest.mark.parametrize(
    ("imports", "call"),
    [
        ("from own_pkg import *", CALL),
        ("import own_pkg.deep.impl", "r = own_pkg.deep.impl.work(n)"),
        ("from own_pkg import lazy as other", "r = other.run(n)"),
    ],
)
def test_a_plan_follows_imports_through_a_package(shell, project, imports, call):
    project(PACKAGE)
    assert rerun(shell, project, [START, imports, call]) == ["own_pkg/deep/impl.py"]
    assert peak() <= 2


def test_a_modules_top_level_and_its_arrays_stay(shell, project):
    table = "import numpy as np\na = np.arange(2.0**19)\nb = np.cumsum(a)\nTABLE = np.cumsum(b)\n"
    project({"own_table.py": table})
    cells = [START, "from own_table import TABLE", "r = (np.sqrt(TABLE) + 1).max()"]
    assert rerun(shell, project, cells) == []
    assert sys.modules["own_table"].TABLE[3] == 10


ROWS = """import numpy as np
def scaled(d):
    return d * 2
def f(x):
    return scaled(np.exp(x[:, None] - x)).max(axis=1)
class Job:
    def scaled(self, d):
        return d * 2
    def f(self, x):
        return self.scaled(np.exp(x[:, None] - x)).max(axis=1)
"""
FIRST = "import numpy as np, importlib, own_rows\nfrom unittest import mock\nx = np.arange(900.0)"
MIXING = "lambda *d: d[-1] - d[-1].mean()"


@pytest.mark.parametrize(
    ("texts", "cell"),
    [
        ({}, f"with mock.patch('own_rows.scaled', {MIXING}):\n    r = r + own_rows.f(x / 900)"),
        ({"own_rows.py": f"{ROWS}BEST = max([np.ones((2, 2))], key=lambda v: f(v).sum())"}, ""),
        (
            {"own_other.py": "import own_rows\ndef g(x):\n    return own_rows.f(x).sum()"},
            "r = r + importlib.import_module('own_other').g(np.ones((2, 2)))",
        ),
        (
            {"own_rows.py": f"{ROWS}def peek():\n    from __main__ import big\n    return big[0]"},
            "big = np.ones(n * 4)\nr = r + big[1]\nr = r + np.ones(n * 4)[0] + own_rows.peek()",
        ),
    ],
    ids=["patched by a string", "called on import", "called by another", "reading the notebook"],
)
@pytest.mark.long
def test_what_else_reaches_a_module_keeps_working(shell, project, monkeypatch, texts, cell):
    monkeypatch.setitem(sys.modules, "__main__", shell.ipython.user_module)
    project({"own_rows.py": ROWS} | texts)
    rerun(shell, project, [START, FIRST, "r = own_rows.f(x / 900)", cell or "pass"])


@pytest.mark.long
def test_another_programs_subclass_fails_aloud(shell, project):
    project({"own_rows.py": ROWS})
    assert rerun(shell, project, [FIRST, "r = own_rows.Job().f(x / 900)"]) == ["own_rows.py"]
    with pytest.raises(AssertionError):
        shell.run(f"class Job(own_rows.Job):\n    scaled = {MIXING}\nJob().f(x / 900)")


def test_an_installed_package_is_never_edited(shell, project, tmp_path):
    project({"site-packages/own_real.py": WORK})
    (tmp_path / "own_work.py").symlink_to(tmp_path / "site-packages/own_real.py")
    assert rerun(shell, project, CELLS) == []


@pytest.mark.parametrize("new", [WORK + "LIMIT = 3\n", WORK.replace("c[-1]", "c[-20]")])
def test_a_file_that_has_changed_since_its_import_is_left_alone(shell, project, new):
    project({"own_work.py": WORK})
    shell.restart(CELLS)
    report = mx.recording().reports[-1]
    project({"own_work.py": new})
    for plan in (mx.plan(), report.plan()):
        assert not plan.edits
        assert "own_work.py has changed since it was imported" in str(plan)
    shell.run("import importlib, own_work\nwork = importlib.reload(own_work).work")
    shell.run(CALL)
    assert "own_work.py" in edited(mx.recording().reports[-1].plan())


def test_a_change_in_the_cell_that_imports_it_is_seen_too(shell, project):
    project({"own_work.py": WORK})
    change = f"open('own_work.py', 'w').write({WORK.replace('c[-1]', 'c[-2]')!r});"
    shell.restart([START, f"from own_work import work\n{change}", CALL])
    assert not mx.plan().edits


def test_apply_and_undo_keep_the_bytes_and_reach_the_live_code(editor, project):
    old = f"# coding: latin-1\n# déjà\n{WORK}".rstrip().replace("\n", "\r\n").encode("latin-1")
    project({"own_work.py": old})
    (path := Path("own_work.py")).chmod(0o640)
    editor.open(*CELLS)
    done = editor.click(editor.plan(), "Apply")
    assert "Changed own_work.py." in words(done)
    new = path.read_bytes()
    assert (new.count(b"\n"), path.stat().st_mode & 0o777) == (new.count(b"\r\n"), 0o640)
    assert (new[:27], new[-5:]) == (old[:27], b"c[-1]") and new != old
    assert "Same results" not in editor.run(0)
    assert "Same results: 1 value compared, in `r`" in editor.run(2)
    assert peak() <= 2
    assert "own_work.py is as it was" in words(editor.click(done, "Undo"))
    editor.run(2)
    assert (path.read_bytes(), peak()) == (old, 3)


def test_undo_after_a_restart_refuses_a_file_that_was_edited(editor, project):
    project({"own_work.py": WORK})
    editor.open(START, "spare = np.ones(n)\ns = spare.sum()", *CELLS[1:])
    texts, path = editor.texts, Path("own_work.py")
    assert "Changed 1 cell and own_work.py." in words(editor.click(editor.plan(), "Apply"))
    editor.restart()
    assert "Same results" in editor.run_all()
    listed, new = editor.send("undo list"), path.read_text()
    assert "A plan is applied to 1 cell and own_work.py." in words(listed)
    path.write_text(f"{new}# mine\n")
    refusal = editor.click(listed, "Undo")
    assert "Not undone: own_work.py was edited since the plan." in words(refusal)
    editor.send(f"{button(listed, 'Undo')} all")
    assert (path.read_text(), editor.texts == texts) == (f"{new}# mine\n", False)
    path.write_text(new)
    editor.click(refusal, "Try again")
    assert (path.read_text(), editor.texts, editor.send("undo list")) == (WORK, texts, "")


def test_apply_changes_nothing_if_a_file_or_the_editor_refuses(editor, project):
    project({"own_work.py": WORK})
    editor.open(START, "spare = np.ones(n)\ns = spare.sum()", *CELLS[1:])
    page, texts, path = editor.plan(), editor.texts, Path("own_work.py")
    editor.cells[1]["locked"] = True
    assert "read-only" in editor.click(page, "Apply")
    editor.cells[1]["locked"], editor.refuses = False, True
    assert "all were left alone" in editor.click(page, "Apply")
    assert (path.read_text(), editor.send("undo list")) == (WORK, "")
    path.write_text(f"{WORK}# mine\n")
    assert "own_work.py was edited meanwhile" in editor.click(page, "Apply")
    assert (path.read_text(), editor.texts) == (f"{WORK}# mine\n", texts)


@pytest.mark.parametrize(
    ("new", "is_in_use"),
    [
        (WORK.replace("def", "def last(c):\n    return -1\ndef").replace("c[-1]", "last(c)"), True),
        (WORK.replace("def", "@np.errstate(all='ignore')\ndef").replace("c[-1]", "-1"), False),
    ],
    ids=["a helper", "a decorator"],
)
def test_the_kernel_gets_all_of_the_new_code_or_none(shell, project, new, is_in_use):
    project({"own_work.py": WORK})
    shell.restart(CELLS[:2])
    edit, work = FileEdit(os.path.abspath("own_work.py"), WORK, new), shell.names["work"]
    assert (files.write([edit]), work(3)) == (is_in_use, -1 if is_in_use else 4)
    assert (files.write([edit.reversed()]), work(3)) == (True, 4)


def test_a_step_in_a_file_can_be_refused(editor, project):
    project({"own_work.py": WORK})
    editor.open(*CELLS)
    page = editor.plan()
    step = words(page).partition("own_work.py: ")[2].partition(".")[0]
    page = editor.send(boxes(page)[0][0])
    assert words(page).count(f"own_work.py: {step}") == words(page).count("left out") == 1


def test_a_cards_fix_edits_a_method_that_a_live_object_has(editor, project):
    method = WORK.partition("\n\n\n")[2].replace("(n)", "(self, n)").replace("\n", "\n    ")
    project({"own_work.py": f"import numpy as np\n\nclass Job:\n    {method}"})
    editor.open(START, "import own_work\njob = own_work.Job()", "%%gpumem\nr = job.work(n)")
    done = editor.click(editor.type("%gpumem fix")[-1]["text/html"], "Fix")
    assert "Changed own_work.py" in words(done)
    assert "Same results" in editor.run(2)
    assert peak() <= 2
    editor.type("%gpumem undo")
    editor.run(2)
    assert peak() == 3


@pytest.mark.parametrize("lead", ["from own_pkg import *", "from own_pkg.lazy import run as work"])
def test_a_cells_plan_follows_its_own_import(shell, project, lead):
    project(PACKAGE)
    shell.restart([START, f"{lead}\n{CALL}"])
    assert list(edited(mx.recording().reports[-1].plan())) == ["own_pkg/deep/impl.py"]


def test_a_saved_plan_has_a_patch_for_its_files(shell, project):
    project({"own_work.py": WORK})
    shell.restart(CELLS)
    plan = mx.plan()
    with pytest.warns(UserWarning, match="git apply fitted.patch"):
        plan.save("fitted.ipynb")
    assert Path("own_work.py").read_text() == WORK
    subprocess.run(["git", "apply", "fitted.patch"], check=True)
    assert Path("own_work.py").read_text() == edited(plan)["own_work.py"] != WORK


SMOOTH = """
def smooth(x):
    return cp.sin(x) * cp.cos(x) + cp.exp(-x) * cp.tanh(x)
"""


@pytest.mark.long
@pytest.mark.cupy
@pytest.mark.parametrize(
    ("start", "has_a_kernel"),
    [
        ("import cupy as cp", True),
        ("try:\n    import cupy as cp\nexcept ImportError:\n    import numpy as cp", False),
    ],
)
def test_a_kernel_goes_only_into_a_module_that_needs_cupy(shell, project, start, has_a_kernel):
    import_cupy()
    project({"own_work.py": start + SMOOTH})
    first = "import cupy as cp\nfrom own_work import smooth\nx = cp.linspace(0, 1, 2**22)"
    shell.restart([first, "r = smooth(x)"])
    fix, old = mx.plan(kinds=["fuse"])._fix, shell.names["r"].get()
    assert bool(fix.files) == has_a_kernel
    if not files.write(files.prepared(fix.edits)):
        shell.restart([first])
    shell.names.pop("r", None)
    shell.run("r = smooth(x)")
    if HAS_GPU:
        np.testing.assert_allclose(shell.names["r"].get(), old, rtol=1e-12)
    assert (mx.recording().reports[-1].gpu.peak_bytes <= 33 * M) == has_a_kernel


@pytest.mark.long
def test_a_scripts_patch_covers_its_modules(project):
    lines = [START, "import os; os.chdir('..')", "spare = np.ones(n)", "s = spare.sum()"]
    script = "\n".join([*lines, "from own_pkg import work", "print(s, work(n))\n"])
    project(PACKAGE | {"job.py": script})

    def run(*arguments):
        command = [sys.executable, "-m", "memexplorer", "run", *arguments, "job.py"]
        return subprocess.run(command, env=ENVIRONMENT, capture_output=True, check=True)

    first = run("--plan", "9MiB")
    assert first.stdout.count(b"+++ ") == 2
    subprocess.run(["git", "apply"], input=first.stdout, check=True)
    second = run()
    assert second.stdout in first.stderr and b"peak +8" in second.stderr


def applied(editor, cells=CELLS):
    editor.open(*cells)
    return editor.click(editor.plan(), "Apply")


def give_away(path, monkeypatch):
    if os.getuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 1234, 1234)
    monkeypatch.setattr(os, "chown", lambda *_: None)


@pytest.mark.long
@pytest.mark.parametrize(
    ("prepare", "why"),
    [
        (lambda path, _: path.chmod(0o444), "is read-only"),
        (lambda path, _: os.link(path, "twin.py"), "has a hard link"),
        (give_away, "another owner"),
        (
            lambda path, _: path.write_bytes(b"# coding: cp932\n# \x87\x90\n" + WORK.encode()),
            "would not keep its bytes",
        ),
        (
            lambda path, patch: patch.setattr(IPythonShell, "own_folder", lambda _: path / "a/b"),
            "the old text cannot be kept",
        ),
    ],
)
def test_apply_refuses_what_undo_could_not_put_back(editor, project, monkeypatch, prepare, why):
    project({"own_work.py": WORK})
    prepare(FILE, monkeypatch)
    old = FILE.read_bytes()
    assert why in words(applied(editor))
    assert (FILE.read_bytes(), editor.send("undo list")) == (old, "")


@pytest.mark.long
def test_a_file_keeps_its_extended_attributes(editor, project):
    project({"own_work.py": WORK})
    try:
        os.setxattr(FILE, "user.tag", b"mine")
    except (OSError, AttributeError):
        pytest.skip("this system has none")
    applied(editor)
    assert FILE.read_text() != WORK and os.getxattr(FILE, "user.tag") == b"mine"


@pytest.mark.long
def test_undo_mends_an_apply_that_the_disk_cut_short(editor, project, monkeypatch):
    project({"own_work.py": WORK, "own_more.py": f"{WORK}# more\n"})
    editor.open(START, "import own_work, own_more", "r = own_work.work(n)", "q = own_more.work(n)")
    page, calls = editor.plan(), []

    def fsync(number):
        if calls:
            raise OSError(errno.ENOSPC, "No space left on device")
        calls.append(number)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "Only own_" in words(editor.click(page, "Apply"))
    editor.click(editor.send("undo list"), "Undo")
    assert (FILE.read_text(), Path("own_more.py").read_text()) == (WORK, f"{WORK}# more\n")


@pytest.mark.long
def test_undo_changes_no_file_if_the_editor_refuses(editor, project):
    project({"own_work.py": WORK})
    done = applied(editor, [START, "spare = np.ones(n)\ns = spare.sum()", *CELLS[1:]])
    new, editor.refuses = FILE.read_text(), True
    assert "all were left alone" in editor.click(done, "Undo")
    assert FILE.read_text() == new != WORK


@pytest.mark.long
def test_undo_works_when_a_stashed_edit_is_back(editor, project):
    project({"own_work.py": WORK})
    done, new = applied(editor), FILE.read_text()
    FILE.write_text(WORK)
    editor.send(button(done, "Undo").replace("take", "state"))
    FILE.write_text(new)
    editor.click(done, "Undo")
    assert FILE.read_text() == WORK != new


@pytest.mark.long
def test_files_with_the_same_text_are_undone_apart(editor, project):
    project({"a/own_work.py": WORK, "b/own_work.py": WORK})
    leads = [f"import sys; sys.path.insert(0, {os.path.abspath(folder)!r})" for folder in "ab"]
    first, _ = [applied(editor, [lead, *CELLS]) for lead in leads]
    editor.click(first, "Undo")
    assert Path("a/own_work.py").read_text() == WORK != Path("b/own_work.py").read_text()


@pytest.mark.long
def test_a_bare_undo_leaves_another_notebooks_file(editor, project, monkeypatch):
    project({"own_work.py": WORK})
    applied(editor)
    editor.open(START)
    editor.type("%gpumem undo")
    monkeypatch.setattr(IPythonShell, "has_editor", True)
    typed = re.search(r'"(undo typed \w+)', editor.type("%gpumem undo")[-1]["text/html"])[1]
    answer = editor.send(typed)
    assert FILE.read_text() != WORK
    editor.click(answer, "Undo")
    assert FILE.read_text() == WORK


@pytest.mark.long
def test_a_file_that_a_cell_writes_is_left_alone(editor, project):
    editor.open(START, f"%%writefile own_work.py\n{WORK}", *CELLS[1:])
    plan = mx.recording().reports[-1].plan()
    assert not edited(plan) and not edited(mx.plan())
    assert "a cell writes own_work.py" in str(plan)


@pytest.mark.long
def test_a_function_from_an_earlier_version_keeps_its_code(editor, project):
    project({"own_work.py": WORK.replace("c[-1]", "c[-1] * 10")})
    editor.open(START, "from own_work import work as before")
    project({"own_work.py": WORK})
    editor.type("import importlib, own_work\nwork = importlib.reload(own_work).work")
    editor.type(f"%%gpumem\n{CALL}")
    editor.type("%gpumem apply 1")
    assert FILE.read_text() != WORK
    assert (editor.shell.names["before"](3), editor.shell.names["work"](3)) == (40, 4)


@pytest.mark.long
def test_a_warning_in_the_file_does_not_stop_apply_halfway(editor, project):
    project({"own_work.py": WORK + 'PATTERN = "\\d"\n'})
    with warnings.catch_warnings(action="ignore"):
        editor.open(*CELLS)
        page = editor.plan()
    with warnings.catch_warnings(action="error"):
        assert "Changed own_work.py" in words(editor.click(page, "Apply"))
