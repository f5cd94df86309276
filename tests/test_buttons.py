"""What the kernel does for Fix, Apply, Undo and the boxes of a plan."""

import json
import os
import re
import signal

import pytest
from support import ROOT
from support.editor import boxes, button, words

from memexplorer.notebook.shell import IPythonShell

pytestmark = pytest.mark.host
START = "import numpy as np\nM = 2**20"
FIXABLE = (START, "x = np.ones(M)", "%%gpumem\ny = np.exp(np.sin(x))")
CHAIN = (START, "a = np.ones(M)", "b = a + 1", "c = b * b", "d = c - 1\nprint(d[0])")


def fixed(editor):
    editor.open(*FIXABLE)
    page = editor.click(editor.output(2), "Fix", 2)
    assert editor.texts[2] != FIXABLE[2]
    return page


def planned(editor):
    editor.open(*CHAIN)
    page = editor.click(editor.plan("17MiB"), "Apply")
    assert editor.texts[2:4] == ["b = a + 1\ndel a", "c = b * b\ndel b"]
    return page


def test_undo_all_needs_only_the_notebook(editor, tmp_path, monkeypatch):
    page = planned(editor)
    monkeypatch.setattr(editor.shell.ipython, "starting_dir", str(tmp_path / "another machine"))
    editor.cells = json.loads(json.dumps(editor.cells))
    editor.restart()
    editor.run_all()
    assert button(editor.send("undo list"), "Undo all") == button(page, "Undo all")
    assert "The cells are as they were" in editor.click(page, "Undo all")
    assert editor.texts == list(CHAIN)
    assert editor.send("undo list") == ""


def test_a_card_has_its_undo_after_a_restart(editor):
    fixed(editor)
    editor.restart()
    editor.run_all()
    editor.click(editor.output(2), "Undo", 2)
    assert editor.texts == list(FIXABLE)


@pytest.mark.parametrize("is_last", [True, False])
def test_the_magic_undoes_unless_run_all_has_gone_on(editor, monkeypatch, is_last):
    planned(editor)
    editor.restart()
    monkeypatch.setattr(IPythonShell, "has_editor", True)
    (shown,) = editor.type("%gpumem undo")
    if not is_last:
        editor.run(0)
    editor.send(re.search(r'"(undo typed .*?)"', shown["text/html"])[1])
    assert (editor.texts == list(CHAIN)) is is_last


def test_undo_on_a_copy_leaves_the_original(editor):
    page = fixed(editor)
    new = editor.texts[2]
    editor.copy(2)
    editor.click(page, "Undo", 3)
    assert editor.texts[2:] == [new, FIXABLE[2]]
    editor.click(editor.output(3), "Fix", 3)
    editor.click(page, "Undo", 2)
    assert editor.texts[2:] == [FIXABLE[2], new]


def test_fix_on_an_edited_copy_leaves_the_original(editor):
    editor.open(*FIXABLE)
    editor.copy(2)
    editor.cells[3]["source"] += " * 2"
    texts = editor.texts
    assert "nothing was changed" in editor.click(editor.output(3), "Fix", 3)
    assert editor.texts == texts


def test_the_button_of_a_listed_fix_edits_the_cell_that_it_names(editor):
    editor.open(*FIXABLE, "%gpumem fix")
    editor.click(editor.output(3), "Fix", 3)
    assert editor.texts[2].endswith("\ny = np.sin(x)\ny = np.exp(y, out=y)")
    assert editor.texts[3:] == ["%gpumem fix"]


@pytest.mark.parametrize(("way", "last"), [("Undo the others", "\ndel b  # mine"), ("Undo, ", "")])
def test_undo_all_names_a_cell_that_was_edited(editor, way, last):
    page = planned(editor)
    editor.cells[3]["source"] += "  # mine"
    texts, page = editor.texts, editor.click(page, "Undo all")
    assert f"In[{editor.cells[3]['count']}] (`c = b * b`) was edited since the plan" in words(page)
    assert editor.texts == texts
    editor.click(page, way)
    assert editor.texts[2:4] == [CHAIN[2], CHAIN[3] + last]


def test_a_read_only_cell_is_not_edited(editor):
    editor.open(*CHAIN)
    editor.cells[3]["locked"] = True
    assert "(`c = b * b`) is read-only" in words(editor.click(editor.plan("17MiB"), "Apply"))
    assert editor.texts == list(CHAIN)

    page = fixed(editor)
    editor.cells[2]["locked"] = True
    assert "is read-only" in editor.click(page, "Undo", 2)
    assert editor.texts != list(FIXABLE)


def test_edits_on_top_of_each_other_come_out_in_turn(editor):
    editor.open(*FIXABLE, "z = y + 1", "w = z * z\nprint(w[0])")
    texts, fix = editor.texts, editor.click(editor.output(2), "Fix", 2)
    editor.restart()
    editor.run_all()
    plan = editor.click(editor.plan(), "Apply")
    assert len(editor.cells[2]["metadata"]["undo"]) == 2
    assert "Not undone" in editor.click(fix, "Undo", 2)
    editor.click(plan, "Undo all")
    editor.click(fix, "Undo", 2)
    assert editor.texts == texts


@pytest.mark.parametrize("metadata", [3, {"undo": 3}, {"undo": [3, {"id": "<b>"}]}])
def test_damaged_metadata_is_passed_over(editor, metadata):
    editor.open(*FIXABLE)
    editor.cells[2]["metadata"] = metadata
    assert editor.send("undo list") == ""
    editor.click(editor.click(editor.output(2), "Fix", 2), "Undo", 2)
    assert editor.texts == list(FIXABLE)


PAIRS = "{0} = ((p[:, None] - p[None]) ** {1}).sum(-1).max(1)"


def test_an_unticked_step_stays_out(editor):
    cells = [START, "p = np.ones((300, 16))", PAIRS.format("u", 2), PAIRS.format("v", 4)]
    editor.open(*cells, "print(u[0], v[0])")
    page = editor.plan()
    assert words(page).count("at a time, to save memory") >= 2
    ticked = [command for command, is_ticked in boxes(page) if is_ticked]
    for command in ticked:  # all from the first page, as when the kernel is busy
        page = editor.send(command)
    assert words(page).count("left out") >= 2
    assert "at a time, to save memory" not in words(page)
    for command in ticked:
        page = editor.send(command.replace(" off", " on"))
    assert "left out" not in words(page)
    assert "at a time, to save memory" in words(page)


def test_the_interrupt_stops_a_plan_that_a_button_started(editor):
    editor.open(*CHAIN)
    editor.on_progress = lambda _: os.kill(os.getpid(), signal.SIGINT)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as a kernel has it between cells
    try:
        assert "Stopped. No cell was changed." in editor.send("plan new")
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGINT, handler)
    editor.on_progress = editor.progress.append
    assert button(editor.plan(), "Apply")
    assert editor.progress


def test_with_no_editor_undo_gives_the_old_text_in_a_new_cell(kernel):
    kernel.run("x = np.ones(M)")
    kernel.run("y = np.tanh(np.sin(x))")
    kernel.run(kernel.run("%gpumem apply 1").payload[0]["text"])
    assert kernel.run("%gpumem undo").payload[0]["text"] == "y = np.tanh(np.sin(x))"
    assert "No edit 'abc' is known" in kernel.attempt("%gpumem undo abc").stderr


def test_the_tour_is_true_after_its_fix(editor, capsys):
    cells = json.loads((ROOT / "notebooks/tour.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    editor.open("import numpy as xp", *code[1:6])
    first = capsys.readouterr().out
    editor.click(editor.output(2), "Fix", 2)
    assert editor.texts[2] != code[2]
    editor.run(2, 3, 4, 5)
    assert editor.error is None
    for said in (first, capsys.readouterr().out):
        obvious, lean = (float(word) for word in said.split() if word[0].isdigit())
        assert min(obvious, lean) > 0
    assert obvious == pytest.approx(editor.shell.names["obvious"].host.peak_bytes / 2**20, abs=1)
