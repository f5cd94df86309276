"""The magics, the post-mortem's button and the command line."""

import subprocess
import sys

import pytest
from support import HAS_GPU, ROOT, M
from support.editor import button, words

import memexplorer as mx
from memexplorer.sources.spill import stock, switch

START = "import support\ncp = support.import_cupy()\nM = 2**20\n%gpumem limit 32MiB"
FINISH = "Finish with host memory"
HOPELESS = "a = cp.zeros(24 * M, 'u1')\nb = cp.zeros(40 * M, 'u1')\nprint(a.size + b.size)"
cupy = pytest.mark.cupy


def shown(editor, code):
    return "\n".join(words(each["text/html"]) for each in editor.type(code))


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_without_a_gpu_one_line_says_so(kernel):
    line = "There is no GPU, so there is nothing to spill from."
    assert kernel.run("%gpumem spill on").text.strip() == line
    assert line in kernel.run("%%gpumem --spill\nx = 1").text
    assert line in kernel.run("mx.set_spill(True)").stderr


@pytest.mark.parametrize("call", [lambda: mx.set_spill("off"), lambda: mx.track(spill="off")])
def test_a_word_is_not_taken_for_true(call):
    with pytest.raises(TypeError, match="True or False, not 'off'"):
        call()


@cupy
def test_the_switch_who_and_the_line_under_a_cell(cp, editor):
    editor.open(START)
    answer = shown(editor, "%gpumem spill")
    assert "Spilling is on" in answer and "CUDA IPC and NCCL" in answer
    assert shown(editor, "small = cp.zeros(4 * M, 'u1')\ndel small") == ""
    line = shown(editor, "big = cp.zeros(48 * M, 'u1')")
    assert "needs 48 MiB in all. To stay within the limit of 32 MiB, up to 16 MiB was" in line
    assert "`big` 16 MiB spilled" in shown(editor, "%gpumem who")
    assert "spilled 16 MiB" in shown(editor, "%gpumem")
    assert "16 MiB stays on the host" in shown(editor, "%gpumem spill OFF")


@cupy
def test_the_flag_lasts_for_its_cell(cp, editor):
    editor.open(START)
    card = shown(editor, "%%gpumem --spill -o report\ncp.zeros(48 * M, 'u1');")
    assert "up to 16 MiB was spilled" in card
    assert editor.shell.names["report"].gpu.spilled_bytes == 16 * M
    editor.type("cp.zeros(48 * M, 'u1');")
    assert isinstance(editor.error, MemoryError)


@cupy
def test_a_post_mortem_finishes_with_host_memory_and_then_offers_the_plan(cp, editor):
    editor.open(START, "kept = cp.zeros(4 * M, 'u1')", HOPELESS, "a.size + b.size + kept.size")
    page = editor.send(button(editor.output(2), FINISH).replace("spill", "find"), 2)
    assert page.index("<button") == page.rindex("<button", 0, page.index(FINISH))  # it is first
    assert "Spilling is on" in editor.click(page, FINISH, 2)
    assert editor.has_run_its_cell and {"kept", "a"} <= editor.shell.names.keys()
    assert "needs 68 MiB in all" in editor.run(2)
    assert editor.error is None
    assert "budget 32 MiB" in words(editor.click(editor.output(2), "Plan edits to fit", 2))


@cupy
def test_it_is_second_where_an_edit_fits(cp, editor):
    cell = "a = cp.zeros(20 * M, 'u1')\nn = a.size\nb = cp.zeros(20 * M, 'u1')\nn + b.size"
    editor.open(START, cell)
    page = editor.output(1)
    assert page.index("Make it fit") < page.index(FINISH)


@cupy
def test_the_button_does_not_run_a_cell_that_would_repeat_a_change(cp, editor):
    editor.open(START, "x = cp.zeros(4 * M, 'u1')", "x += 1\ny = cp.zeros(40 * M, 'u1')")
    answer = words(editor.click(editor.output(2), FINISH, 2))
    assert "already changed `x`" in answer
    assert switch.is_on() and not editor.has_run_its_cell


@cupy
@pytest.mark.parametrize("header", ["", "%%gpumem --spill\n"])
def test_a_short_host_gets_a_post_mortem_without_the_button(cp, editor, monkeypatch, header):
    monkeypatch.setattr(stock, "available_memory", lambda: 16 * M)
    text = editor.open(START, header + "big = cp.zeros(64 * M, 'u1')")
    assert isinstance(editor.error, cp.cuda.memory.OutOfMemoryError)
    assert "Out of memory" in text and FINISH not in editor.output(1)
    assert ("the host has room for only 8 MiB" in text) == bool(header)


@cupy
def test_the_command_line(tmp_path):
    (script := tmp_path / "job.py").write_text("import cupy\nx = cupy.zeros(48 * 2**20, 'u1')\n")
    prepare = (
        "" if HAS_GPU else "s.import_cupy(); from support import standin_card as c; c.install()"
    )
    code = f"import support as s\n{prepare}\nfrom memexplorer import cli\nexit(cli.main())"

    def run(*flags):
        command = [sys.executable, "-c", code, "run", "--limit", "32MiB", *flags, script]
        return subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)

    failed, spilt = run(), run("--spill")
    assert (failed.returncode, spilt.returncode) == (1, 0)
    assert "memexplorer run --spill" in failed.stderr
    assert "up to 16 MiB was spilled" in spilt.stderr
