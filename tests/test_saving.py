"""A plan as a notebook, a script or a patch; and what `save` refuses."""

import json
import linecache
import os
import stat
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from support import HAS_GPU, M
from support.kernel import ENVIRONMENT

import memexplorer as mx
from memexplorer.core.operands import Source
from memexplorer.views.patches import patch
from memexplorer.views.scripts import script

pytestmark = pytest.mark.host
SUMS = [
    "import numpy as np\nx = np.arange(2**20) / 2**20",  # each array has 8 MiB
    "a = np.cumsum(x)",
    "b = np.cumsum(a)",
    "c = np.cumsum(b)",
    "r = float(c[-1] + x[0])",
]
FITTED = [*SUMS[:2], f"{SUMS[2]}\ndel a", *SUMS[3:]]


@pytest.fixture
def planned(shell, tmp_path, monkeypatch):
    """Runs cells, with ids as in JupyterLab, and plans them."""

    def run(cells, budget=29):
        shell.restart([])
        for index, cell in enumerate(cells):
            shell.ipython.run_cell(cell, store_history=True, cell_id=f"id{index}").raise_error()
        return mx.plan(budget * M)

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JPY_SESSION_NAME", raising=False)
    return run


def saved(plan):
    plan.save("new.ipynb", overwrite=True)
    nbformat.validate(book := nbformat.read("new.ipynb", 4))
    return book


def test_an_edit_goes_into_its_own_cell_and_not_its_twin(planned):
    cells = [*SUMS[:2], "print(a.sum())", "a -= x", "print(a.sum())", "b = np.cumsum(x)"]
    cells += ["c = np.cumsum(b)", "r = float(c[-1] + x[0] + b[0])"]
    sources = [cell.source for cell in saved(planned(cells)).cells]
    assert sources == [*cells[:4], "print(a.sum())\ndel a", *cells[5:]]


def test_a_cells_plan_follows_it_through_a_rerun_and_not_through_an_edit(planned, shell):
    cell = "%%gpumem --quiet -o report\ny = np.exp(x * 2 + 1) + np.sin(x) * np.cos(x)"
    planned([SUMS[0], cell, "x += 1", cell])
    plan = shell.names["report"].plan()
    (new,) = plan.edits.values()
    shell.ipython.run_cell(cell, store_history=True, cell_id="id3")
    assert [cell.source for cell in saved(plan).cells] == [SUMS[0], cell, "x += 1", new]
    shell.ipython.run_cell("y = 0", store_history=True, cell_id="id3")
    with pytest.raises(ValueError, match=r"In\[\d+\] has changed"):
        saved(plan)


def write_notebook(code, *, with_ids=True):
    cells = [new_markdown_cell("# Sums")]
    for index, text in enumerate(code):
        cells += [new_code_cell(text, metadata={"tags": [f"tag{index}"]})]
        cells[-1].update({"id": f"id{index}"} if with_ids else {})
        cells[-1].outputs = [new_output("stream", text="old")]
    cells.insert(3, new_markdown_cell("Twice more:"))
    kernel = {"name": "rapids", "display_name": "RAPIDS", "language": "python"}
    nbformat.write(book := new_notebook(cells=cells, metadata={"kernelspec": kernel}), "old.ipynb")
    return book


@pytest.mark.parametrize("told", ["absolute", "from the server's root", "by VS Code"])
def test_a_notebook_keeps_its_markdown_and_its_kernel(planned, shell, monkeypatch, told):
    old = write_notebook([*SUMS, "print(r)"], with_ids=told != "by VS Code")
    plan, path = planned(SUMS), os.path.abspath("old.ipynb")
    if told == "by VS Code":
        monkeypatch.setitem(shell.names, "__vsc_ipynb_file__", path)
    else:
        monkeypatch.setenv("JPY_SESSION_NAME", path if told == "absolute" else "work/old.ipynb")
    new = saved(plan)
    old.cells[4].source += "\ndel a"
    for cell in (cell for cell in old.cells if cell.cell_type == "code"):
        cell.outputs = []
    assert new == old


@pytest.mark.parametrize("reader", ["print(a[0])", "print(sorted(globals()))", "print(_)"])
def test_code_that_has_not_run_and_that_the_plan_breaks_becomes_raw(planned, monkeypatch, reader):
    write_notebook([*SUMS, reader, "print(c[0])"])
    monkeypatch.setenv("JPY_SESSION_NAME", "old.ipynb")
    with pytest.warns(match="raw text: cell 8[.]"):
        cells = saved(planned(SUMS)).cells
    assert [(c.cell_type, c.source) for c in cells[7:]] == [
        ("raw", reader),
        ("code", "print(c[0])"),
    ]


@pytest.mark.parametrize("content", [None, "{", "[]", '{"cells": [1], "metadata": {}}'])
def test_another_notebook_or_a_damaged_one_is_not_used(planned, tmp_path, monkeypatch, content):
    write_notebook(["other = 1"], with_ids=False)
    if content:
        (tmp_path / "old.ipynb").write_text(content)
    monkeypatch.setenv("JPY_SESSION_NAME", "old.ipynb")
    assert [cell.source for cell in saved(planned(SUMS)).cells] == FITTED


def test_saving_again_says_what_is_true_and_keeps_the_mode(planned, tmp_path):
    plan, path = planned(SUMS), tmp_path / "new.ipynb"
    plan.save(path)
    with pytest.raises(FileExistsError, match="exists already; choose another name"):
        plan.save(path)
    for mode in (0o600, 0o775):
        path.write_text("mine")
        path.chmod(mode)
        plan.save(path, overwrite=True)
        assert stat.S_IMODE(path.stat().st_mode) == mode
        assert len(json.loads(path.read_text())["cells"]) == len(SUMS)


def test_a_script_gives_the_notebooks_results(planned, shell, tmp_path):
    cells = [
        "    k = 1\n    k += 1",
        ">>> for i in range(3):\n...     k += i",
        "In [1]: k *= 2",
        "!true one \\\n  two\nk += 1",
        "if k:\n    !true\nelse:\n    %precision\nk += 1",
        "%%gpumem --quiet\n%%time\n  k *= 3",
        "%%capture\nj = %time k + 1\n%time k += j",
        "%%html\n<b>k = 0</b>",
        "text = '''\n%who\n!ls\n'''",
        "from __future__ import annotations\ndef f(v: Unknown): return v\ndisplay(f(k))",
        *SUMS,
    ]
    planned(cells).save("new.py")
    exec(code := (tmp_path / "new.py").read_text(), names := {})
    wanted = {"k": 73, "text": shell.names["text"], "r": shell.names["r"]}
    assert ({name: names[name] for name in wanted}, "a" in names) == (wanted, False)
    assert "get_ipython" not in code


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("import asyncio\nawait asyncio.sleep(0)", "'await' outside function"),
        ("async with lock: pass", "'async with' outside"),
        ("files = !ls", "`!ls` needs IPython"),
        ("%cd data", "`%cd` needs IPython"),
        ("%%time\n%run setup.py", "`%run` needs IPython"),
        ("%%cython\ndef f(): pass", "`%cython` needs IPython"),
        ("y = Out[1] + 1", "reads `Out`"),
        ("y = _ + 1", "reads `_`"),
        ("from __future__ import annotations", "would change earlier cells"),
    ],
)
def test_what_no_script_can_do_is_refused_by_its_cell(cell, cause):
    with pytest.raises(ValueError, match=rf"^In\[2\] cannot .*{cause}.*\.ipynb$"):
        script([Source("In[1]", "x: int = 1"), Source("In[2]", cell)])


def test_a_cell_that_never_ran_is_a_comment():
    assert script([Source("In[1]", "x = (1,\ny")]) == "# %%\n# x = (1,\n# y\n"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("chart.png", "'chart.html', which has the chart"),
        ("chart.SVG --force", "'chart.html', which has the chart"),
        ("run.json", "end the name in .mxr"),
    ],
)
def test_an_ending_that_promises_another_format_is_refused(kernel, tmp_path, name, cause):
    shown = kernel.attempt(f"%gpumem save {tmp_path}/{name}")
    assert (shown.status, cause in shown.stderr + shown.traceback) == ("error", True)
    for write in (mx.recording().save, mx.recording().export):
        with pytest.raises(ValueError, match=cause):
            write(tmp_path / name.split()[0])
    assert not list(tmp_path.iterdir())


def git(folder, *arguments, **options):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, **options)


@pytest.mark.parametrize("name", ["job.py", "mon été.py"])
@pytest.mark.parametrize(
    ("old", "text", "new"),
    [
        (b"a\r\nb\nc\r\nd", "a\nb\nB\nc\nC\nd\n", b"a\r\nb\nB\nc\r\nC\r\nd"),
        (b"a\nb", "a\nb\nc\n", b"a\nb\nc"),
        (b"a\rb\r", "a\nA\nb\n", b"a\rA\rb\r"),
        (b"\xef\xbb\xbfa\n\x0c\nb\n", "A\n\x0c\nb\n", b"\xef\xbb\xbfA\n\x0c\nb\n"),
        (b"#coding:latin-1\n\xe9\n", "#coding:latin-1\né\nè\n", b"#coding:latin-1\n\xe9\n\xe8\n"),
        *((old, None, old) for old in (b"a", b"a\r\nb", b"a\nb\nc\n")),
    ],
)
def test_git_takes_the_patch_and_other_lines_keep_their_bytes(tmp_path, name, old, text, new):
    (tmp_path / name).write_bytes(old)
    git(tmp_path, "apply", input=patch(name, old, text))
    assert (tmp_path / name).read_bytes() == new


RUNS_OUT = "import memexplorer as mx; mx.set_limit('30MiB')"


@pytest.mark.skipif(HAS_GPU, reason="it takes a second process, and has nothing for a GPU")
@pytest.mark.parametrize(
    ("path", "first", "size", "status", "is_edited"),
    [
        ("link.py", RUNS_OUT, 29, 0, True),
        ("../job.py", "", 29, 0, True),
        ("job.py", "", 64, 0, False),
        pytest.param("job.py", "import sys; sys.exit(3)", 64, 3, False, marks=pytest.mark.long),
        pytest.param("job.py", "np = None; x = __import__('numpy').ones(2**45)", 64, 1, False),
    ],
)
def test_the_documented_line(tmp_path, path, first, size, status, is_edited):
    (here := tmp_path / "here").mkdir()
    git(tmp_path, "init", "--quiet")
    (here / "link.py").symlink_to("job.py")
    (job := (here / path).resolve()).write_text("\n".join([first, *SUMS, "print(r)\n"]))
    old, unsafe = job.read_text(), "--unsafe-paths" if path.startswith("..") else ""
    line = f"-m memexplorer run --plan {size}MiB {path} > fit.patch && git apply {unsafe} fit.patch"
    done = subprocess.run(
        ["sh", "-c", f'"$0" {line}', sys.executable],
        cwd=here,
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "MemoryError" in done.stderr) == (
        status,
        first == RUNS_OUT or status == 1,
    ), done.stderr
    assert job.read_text() == (old.replace(SUMS[2], FITTED[2]) if is_edited else old)
    assert unsafe in done.stderr


def test_a_function_from_before_loading_is_its_cells_on_ipython_7(shell, monkeypatch):
    """That version keeps its cells in `linecache`, and has no table of their counts."""
    shell.run("%load_ext memexplorer\n%unload_ext memexplorer")
    compiler, cell = (
        shell.ipython.compile,
        "\nimport numpy\ndef f():\n    return numpy.ones(2**20)\n",
    )
    for name in ("<ipython-input-{}-abc>", "/ipykernel_1/{}.py"):
        monkeypatch.setattr(compiler, "get_code_name", lambda _, __, n, name=name: name.format(n))
        count = shell.run(cell)
        file = name.format(count)
        monkeypatch.setattr(linecache, "_ipython_cache", {file: linecache.cache[file]}, False)
        getattr(compiler, "_filename_map", {}).pop(file, None)
        shell.run("%load_ext memexplorer")
        shell.run("%%gpumem --quiet -o report\ny = f()")
        lines = shell.names["report"].lines.query("peak_bytes >= 2**23")
        assert lines[["file", "line"]].values.tolist() == [[f"In[{count}]", 4]]
        shell.run("%unload_ext memexplorer")
