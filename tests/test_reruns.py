"""When edited cells have run again, one line says how their results compare."""

import json
import re
import sys
import types

import IPython
import numpy as np
import pytest
from support import UNTIMED
from support.editor import words
from support.kernel import Kernel

from memexplorer.rewrite.plan.fix import Fix
from memexplorer.rewrite.verify.rerun import differences, fingerprints

pytestmark = pytest.mark.host
START = "import numpy as np, time\nM = 2**18"
SEEDED = "a = np.random.default_rng(1).random(M)"
REST = ("b = a + 1", "c = b * b", "level = float(c.mean())")
FIXED = "%%gpumem\nprint(end='')\ny = f(x)"


def apply(editor, monkeypatch=None, old="", new=""):
    """With `old` and `new`, the plan has a mistake that its check does not see."""
    page, texts = editor.plan(), editor.texts
    if monkeypatch:
        from memexplorer.notebook.editor import Editor

        def wrong(self, request, kind, fix, *rest, right=Editor.apply):
            assert isinstance(fix, Fix) and any(old in text for text in fix.edits.values())
            fix.edits.update({source: text.replace(old, new) for source, text in fix.edits.items()})
            right(self, request, kind, fix, *rest)

        monkeypatch.setattr(Editor, "apply", wrong)
    editor.click(page, "Apply")
    assert editor.texts != texts


def rerun(editor):
    editor.restart()
    return editor.run_all()


@pytest.mark.parametrize("restarts", [True, False])
def test_same_results(editor, restarts):
    editor.open(START, SEEDED, *REST, "print(level)")
    apply(editor)
    said = rerun(editor) if restarts else editor.run_all()
    assert said.count("results") == 1
    assert "Same results: " in said and "compared, in " in said and "`level`" in said
    if restarts:
        assert rerun(editor) == ""


def test_a_changed_variable_is_named_with_both_values_and_undo(editor, monkeypatch):
    cells = [START, "a = np.ones(M)", *REST]
    editor.open(*cells)
    apply(editor, monkeypatch, "+ 1", "+ 2")
    said = rerun(editor)
    assert "`level` changed after the plan: it was 4.0, and is 9.0." in said
    assert "Same" not in said
    editor.click(editor.output(4), "Undo all")
    assert editor.texts == cells
    assert rerun(editor) == ""


def test_nothing_is_said_until_the_edited_cells_have_run(editor):
    editor.open(START, "x = np.ones(4 * M)", "def f(v):\n    return np.exp(np.sin(v))", FIXED)
    editor.click(editor.output(3), "Fix", 3)
    assert editor.texts[3] == FIXED
    assert "Same results" not in editor.run(3) + editor.run(2)
    assert "Same results" in editor.run(3)


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    module.load = lambda size: np.random.default_rng().random(size)
    monkeypatch.setitem(sys.modules, "library", module)


@pytest.mark.parametrize(
    "made",
    [
        "a = np.random.random(M)",
        "rng = np.random.default_rng()\na = rng.random(M)",
        "np.random.seed(time.time_ns() % 2**32)\na = np.random.rand(M)",
        "def make():\n    return np.random.rand(M)\na = make()",
        "from library import load\na = load(M)",
        "import library\nz = library.load(M)\na = z * 2",
        "a = np.full(M, time.perf_counter() % 1)",
        "np.save('a.npy', np.random.rand(M))\nz = np.load('a.npy')\na = z * 2",
        "seed = None\na = np.random.default_rng(seed).random(M)",
    ],
)
def test_inputs_that_vary_raise_no_alarm(editor, library, made):
    editor.open(START, made, *REST)
    apply(editor)
    said = rerun(editor)
    assert "Cannot tell" in said
    assert "Same results" not in said and "changed after" not in said


@pytest.mark.parametrize(
    "cells",
    [
        ["np.random.seed(3)", "a = np.random.rand(M)", *REST],
        [SEEDED, "start = time.time()", *REST, "took = time.time() - start"],
        [SEEDED, *REST, "noise = np.random.rand(9)"],
        [SEEDED, *REST, "spare = np.empty(99) * level\nspare[:] = 1", "blank = np.empty_like(c)"],
        [SEEDED, *REST, "%%gpumem -o last\nz = c * 2", "used = last.host.start_bytes + level"],
        [SEEDED, "start = time.time()", *REST, "print(level, time.time() - start)"],
        [SEEDED, *REST, "def say(v):\n    print(v, time.time())", "say(level)"],
        [SEEDED, *REST, "%time c.sum()\nprint(level)"],
        ["a = np.full(M, np.nan)\na[0] = np.inf", *REST],
        [SEEDED, *REST, "seen = []", "seen.append({'level': level, 'name': 'x'})", "c[:3]"],
    ],
)
def test_the_same_results_among_other_things(editor, cells):
    editor.open(START, *cells)
    apply(editor)
    said = rerun(editor)
    assert "Same results: " in said
    assert "Cannot" not in said and "changed" not in said


def test_a_change_is_laid_on_the_plan_when_a_librarys_data_is_as_it_was(editor, monkeypatch):
    editor.open(START, "import array\na = np.array(array.array('d', range(M)))", *REST)
    apply(editor, monkeypatch, "+ 1", "+ 2")
    assert "`level` changed after the plan" in rerun(editor)


def test_a_cell_that_had_run_twice_is_not_laid_on_the_plan(editor):
    editor.open(START, SEEDED, "a += 1", *REST)
    editor.run(2, 3, 4, 5)
    apply(editor)
    assert "Cannot tell" in (said := rerun(editor))
    assert "another order" in said


def test_a_new_input_is_not_laid_on_the_fix(editor):
    editor.open(START, "x = np.ones(4 * M)", "%%gpumem\ny = np.exp(np.sin(x))")
    editor.click(editor.output(2), "Fix", 2)
    editor.cells[1]["source"] += " * 2"
    assert "Cannot tell" in editor.run(1, 2)


def test_unseeded_inputs_that_stay_in_the_kernel_are_compared(editor):
    editor.open(START, "x = np.random.rand(4 * M)", "%%gpumem\ny = np.exp(np.sin(x))")
    editor.click(editor.output(2), "Fix", 2)
    assert "Same results: 1,048,576 values compared, in `y`." in editor.run(2)


def test_a_displayed_length_counts_as_a_result(editor):
    editor.open(START, SEEDED, *REST, "len(c[c > 2])")
    apply(editor)
    assert "`len(c[c > 2])`" in rerun(editor).partition("Same results: ")[2]


@pytest.mark.parametrize(
    ("result", "said"),
    [
        ("names = ['high' if level > 5 else 'low']", "`names[0]` was 'low', and is 'high'"),
        ("word = 'high' if level > 5 else 'low'", "it was 'low', and is 'high'"),
        ("found = {'top': int(level)}", "`found['top']` was 4, and is 9"),
        ("found = set(range(int(level)))", "the shape was (4,), and is (9,)"),
        ("found = None if level > 5 else 1", "it no longer has a value"),
        ("import library\nfound = level + library.load(0).sum()", "comes from a library call"),
        ("found = level * 1e-17", "so near 0 that rounding may explain it"),
    ],
)
def test_results_that_are_no_arrays(editor, monkeypatch, library, result, said):
    last = f"level = float(c.mean())\n{result}\nsize = len(c)\ndel level, b, c"
    editor.open(START, "a = np.ones(M)", *REST[:2], last)
    apply(editor, monkeypatch, "+ 1", "+ 2")
    assert said in rerun(editor)


@pytest.mark.skipif(IPython.version_info < (9, 1), reason="it does not keep what was printed")
def test_a_result_that_is_only_printed(editor, monkeypatch):
    editor.open(START, "a = np.ones(M)", "print(f'top: {np.exp(np.sin(a) + 1).max():.2f}')", "a")
    apply(editor, monkeypatch, "np.sin", "np.cos")
    editor.restart()
    assert "was 6.31, and is 4.67" in (said := editor.run_all())
    assert "Same results" not in said


def test_an_edited_cell_that_raises_brings_undo(editor, monkeypatch):
    editor.open(START, SEEDED, *REST)
    apply(editor, monkeypatch, "+ 1", "+ one")
    assert "raised NameError. Before the plan, it ran without an error." in rerun(editor)


def test_the_extension_may_be_loaded_after_the_edited_cells(editor):
    editor.open(START, SEEDED, *REST)
    apply(editor)
    editor.restart()
    editor.type("%unload_ext memexplorer")
    editor.run_all()
    assert "Same results" in "".join(s["text/plain"] for s in editor.type("%load_ext memexplorer"))


TILED = (
    START + "\np = np.random.default_rng(0).random((300, 16))",
    "def spread(d):\n    return (d**2).sum(-1)",
    "%%gpumem\nfar = spread(p[:, None] - p[None]).max(1)",
)


@pytest.mark.parametrize("restarts", [False, True])
def test_redefining_a_function_that_a_fix_tiled_through_brings_a_notice(editor, restarts):
    editor.open(*TILED)
    editor.click(editor.output(2), "Fix", 2)
    assert "at a time" in editor.texts[2]
    assert "Same results" in (rerun(editor) if restarts else editor.run_all())
    if restarts:
        rerun(editor)
    assert editor.run(1) == ""
    (notice,) = editor.type("def spread(d):\n    return ((d - d.mean()) ** 2).sum(-1)")
    assert "`spread` has been redefined" in words(notice["text/html"])
    editor.click(notice["text/html"], "Undo")
    assert editor.texts == list(TILED)


def compare(old, new):
    """A `Difference`, or the relative error. The old fingerprint goes through JSON."""
    ((_, before),), ((_, after),) = (fingerprints.leaves("x", value) for value in (old, new))
    kept = json.loads(json.dumps(vars(fingerprints.take(before, 1))))
    allowed = differences.allowance({kept["dtype"]})
    pair = fingerprints.Fingerprint(**kept), fingerprints.take(after, 1)
    return differences.between(*pair, allowed, may_narrow=False)


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "i4"])
def test_one_wrong_value_is_seen_and_rounding_is_not(library, dtype):
    xp = pytest.importorskip(library)
    old = (np.random.default_rng(0).random((1500, 700)) * 100).astype(dtype)
    wrong, swapped = old.copy(), old.copy()
    wrong[777, 333] += 1
    swapped[[700, 701]] = old[[701, 700]]
    assert compare(xp.asarray(old), xp.asarray(old.T.copy()).T) == 0
    assert compare(xp.asarray(old[3, 3]), old[3, 3]) == 0
    for new in (wrong, swapped, old[1:]):
        assert isinstance(compare(xp.asarray(old), xp.asarray(new)), differences.Mismatch)
    if dtype != "i4":
        assert 0 < compare(xp.asarray(old), xp.asarray(old / 3 * 7 / 7 * 3)) < 1e-6


@pytest.mark.gpu
def test_a_fingerprint_takes_nothing_from_a_full_pool(cp, pool):
    array = cp.arange(2**20, dtype="f4").reshape(1024, 1024).T
    pool.set_limit(held := pool.total_bytes())
    assert compare(array, np.arange(2**20, dtype="f4").reshape(1024, 1024).T) == 0
    assert pool.total_bytes() == held


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_a_plan_applied_and_run_again_in_a_new_kernel(library, tmp_path):
    start = f"%load_ext memexplorer\nimport {library} as xp\n{UNTIMED}"
    made = "xp.random.seed(1)\na = xp.random.random(2**22)"
    cells = [
        start,
        made,
        "b = a + 1",
        "c = b * b",
        "d = c.reshape(2048, -1).T - 1\nlevel = d.max()",
    ]
    with Kernel(IPYTHONDIR=str(tmp_path)) as kernel:
        for cell in cells:
            kernel.run(cell)
        (payload,) = kernel.run("%gpumem plan 70MiB --insert").payload
    parts = [part.split("\n", 1) for part in payload["text"].split("# For In[")[1:]]
    assert parts
    for heading, text in parts:
        cells[int(heading.partition("]")[0]) - 1] = text.strip()
    with Kernel(IPYTHONDIR=str(tmp_path)) as kernel:
        said = [kernel.run(cell).text for cell in cells]
    assert re.fullmatch(r"Same results: [\d,]{9,} values compared, in .*`d` and `level`.", said[-1])
