"""`%%gpumem` in a real kernel: the cell means what it would without it."""

import subprocess
import sys

import pytest
from support import HAS_GPU, M
from support.kernel import ENVIRONMENT, Kernel

pytestmark = pytest.mark.host
ROWS = "r.lines.query('line > 0')[['file', 'line', 'net_bytes']].values.tolist()"


@pytest.mark.parametrize(
    "body",
    [
        "1 + 1",
        "1 + 1;",
        "s = '''a\n\n%%gpumem\n  b'''\ns",
        "import asyncio\nawait asyncio.sleep(0, 7)",
        "%%capture c\nprint(1)",
        "\n%%bash\necho hi",
        "v = %pwd\nv",
        "pwd",
        "    x = 5\n    x",
        ">>> x = 6\n>>> x",
        "x = 7\r\nx\r\n",
        "def broken(:",
        "raise KeyError('no')",
    ],
)
def test_same_meaning(kernel, body):
    plain, measured = kernel.attempt(body), kernel.attempt("%%gpumem\n" + body)
    for part in ("status", "value", "stdout", "errors"):
        assert getattr(measured, part) == getattr(plain, part)
    assert len(measured.displays) == 1
    assert not plain.displays


def test_out_and_traceback_lines(kernel):
    shown = kernel.run("%%gpumem\n6 * 7")
    assert kernel.get(f"Out[{shown.count}], _") == (42, 42)
    failed = kernel.attempt("%%gpumem\n\nx = 1\n1 / 0")
    assert "----> 4 1 / 0" in failed.traceback
    assert "memexplorer" not in failed.traceback
    assert "until ZeroDivisionError" in failed.text


@pytest.mark.parametrize(
    ("top", "line"),
    [
        ("%%gpumem -o r\n", 2),
        ("\n\n%%gpumem -o r\n\n", 5),
        ("%%gpumem -o r  # why\r\n", 2),
        ("%%gpumem -o r\n%%time\n", 3),
        ("%%gpumem -o r\n\n%%time\n\n", 5),
        ("%%gpumem -o r\n%%capture\n", 3),
        ("%%gpumem -o r\n%time ", 2),
        ("%%time\n%%gpumem -o r\n", 3),
        ("%%capture\n%%gpumem -o r\n", 3),
    ],
)
def test_line_numbers_are_the_editors(kernel, top, line):
    count = kernel.run(top + "a = np.empty(M, 'u1')").count
    assert kernel.get(ROWS) == [[f"In[{count}]", line, M]]
    assert kernel.get("r.lines.source[0]").endswith("a = np.empty(M, 'u1')")


def test_a_function_from_an_earlier_cell(kernel):
    defined = kernel.run("\ndef make():\n    return [np.empty(M, 'u1'), 0]").count
    kernel.run("%%gpumem -o r\na = make()")
    assert kernel.get(ROWS) == [[f"In[{defined}]", 3, M]]
    assert kernel.get("r.lines.expression[0]") == "np.empty(M, 'u1')"


@pytest.mark.parametrize("flags", ["--nmae x", "-o 1x", "--name", "--name 'open", "stray"])
def test_a_mistyped_flag_stops_the_cell(kernel, flags):
    refused = kernel.attempt(f"%%gpumem {flags}\nprint('ran')")
    assert (refused.status, refused.stdout, refused.displays) == ("error", "", [])
    assert refused.stderr.startswith("UsageError: %%gpumem: ")
    assert refused.stderr.count("\n") == 1


def test_help(kernel):
    assert "--name N" in kernel.run("%%gpumem?").payload[0]["data"]["text/plain"]
    assert "doctor" in kernel.run("%gpumem?").payload[0]["data"]["text/plain"]


def test_reports_of_earlier_cells(kernel):
    count = kernel.run("a = np.empty(3 * M, 'u1')").count
    assert not kernel.run("%%gpumem --quiet --name 'my cell'\nb = np.empty(M, 'u1')").displays
    assert "kept +1 MiB" in kernel.run("%gpumem report").text
    assert "kept +3 MiB" in kernel.run(f"%gpumem report {count}").text
    assert "kept +1 MiB" in kernel.run("%gpumem report 'my cell'").text
    assert "no recorded cell" in kernel.attempt("%gpumem report 99999").stderr
    assert "live 4 MiB" in kernel.run("%gpumem").text


def test_auto_speaks_only_when_much_changed(kernel):
    kernel.run("%gpumem auto on")
    assert not kernel.run("a = np.empty(M, 'u1')").displays
    assert "kept +32 MiB" in kernel.run("b = np.empty(32 * M, 'u1')").text
    kernel.run("%gpumem auto off")
    assert not kernel.run("del b").displays


def test_off_and_on(kernel):
    kernel.run("%gpumem off")
    before = kernel.get("len(mx.recording().reports)")
    kernel.run("a = np.empty(M, 'u1')")
    assert kernel.get("len(mx.recording().reports)") == before
    assert "kept +2 MiB" in kernel.run("%%gpumem\nb = np.empty(2 * M, 'u1')").text
    kernel.run("%gpumem on")
    kernel.run("del a")
    assert kernel.get("mx.recording().reports[-1].host.net_bytes") == -M


def test_loading_twice_and_unloading_are_clean():
    state = (
        "[len(c) for c in ip.events.callbacks.values()], len(ip.input_transformers_cleanup), "
        "len(sys.meta_path), 'cache' in vars(ip.compile), "
        "[t.name for t in threading.enumerate() if 'mem' in t.name]"
    )
    with Kernel() as k:
        k.run("import sys, threading; ip = get_ipython()")
        clean = k.get(state)
        assert k.run("%load_ext memexplorer").stdout.count("\n") == 1
        assert k.get("[m for m in ('pandas', 'ipywidgets') if m in sys.modules]") == []
        k.run("%load_ext memexplorer\n%reload_ext memexplorer")
        assert len(k.run("%%gpumem -o r\npass").displays) == 1
        assert k.get("r.gpu.tracked, r.gpu.peak_bytes") == ((True, 0) if HAS_GPU else (False, None))
        k.run("%unload_ext memexplorer")
        assert k.get(state) == clean
        assert "not found" in k.attempt("%%gpumem\npass").stderr


def test_without_a_compiler_host_tracking_is_said_to_be_off():
    with Kernel(MEMEXPLORER_RECORDER="python") as k:
        assert "host tracking is off" in k.run("%load_ext memexplorer").stdout
        k.run("%%gpumem -o r\npass")
        assert k.get("r.host.tracked, r.host.peak_bytes") == (False, None)


def test_terminal_ipython_gets_a_table(tmp_path):
    cell = "%%gpumem\nimport numpy as np\nbig = np.empty(2**20, 'u1')\n\n"
    command = [sys.executable, "-m", "IPython", "--ext", "memexplorer", "--no-banner", "-c", cell]
    shown = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert "big = np.empty(2**20, 'u1')    1 MiB  +1 MiB" in shown.stdout


@pytest.mark.parametrize(
    ("typed", "answer"),
    [
        ("# a comment\n%%gpumem\npass", "must be the very first line"),
        ("%gpumem help", "doctor"),
        ("%gpumem --help", "doctor"),
        ("%gpumem who -h", "doctor"),
        ("%gpumem z = 1", "start its cell with %%gpumem"),
        ("%gpumem who a b", "Held by a, b   host 3 MiB"),
        ("%gpumem who nope", "or is not defined"),
        ("%gpumem free a", "`del`"),
        ("%gpumem limit 8\n%gpumem limit off", "Did you mean 8GiB?"),
        ("%%gpumem\n", "Put the code to measure below"),
        ("%%gpumem --max-peak $size\nc = np.empty(3 * M, 'u1')", "1 MiB over --max-peak 2 MiB"),
        ("%%gpumem --max-peak={size}\nc = np.empty(3 * M, 'u1')", "1 MiB over --max-peak 2 MiB"),
    ],
)
def test_what_people_really_type(kernel, typed, answer):
    kernel.run("a, b, size = np.empty(M, 'u1'), np.empty(2 * M, 'u1'), '2 MiB'")
    result = kernel.attempt(typed)
    assert answer in result.text + result.stderr + result.traceback


@pytest.mark.host
@pytest.mark.parametrize("request_", ["1 + 1", "%%gpumem --limit 1GiB\nz = np.empty(M, 'u1')"])
def test_a_subshell_leaves_the_running_cell_alone(kernel, request_):
    client = kernel.client
    if not client.kernel_info(reply=True)["content"].get("supported_features"):
        pytest.skip("this ipykernel has no subshells")
    client.control_channel.send(client.session.msg("create_subshell_request", {}))
    subshell = client.get_control_msg(timeout=30)["content"]["subshell_id"]

    def ask():
        for code in (request_, "asked.set()"):
            content = {"code": code, "silent": False, "store_history": True}
            message = client.session.msg("execute_request", content)
            message["header"]["subshell_id"] = subshell
            client.shell_channel.send(message)

    kernel.run("asked = threading.Event()")
    result = kernel.attempt(
        "%%gpumem --limit 50MiB -o r\nprint(flush=True); assert asked.wait(30); time.sleep(0.2)\n"
        "a = np.empty(30 * M, 'u1')\nb = np.empty(30 * M, 'u1')",
        on_print=ask,
    )
    assert result.errors == ["MemoryError"]
    assert "hit the limit of 50 MiB" in result.text
    assert kernel.get("r.lines.query('net_bytes == 30 * 2**20').line.tolist()") == [3]
    kernel.run("c = np.empty(60 * M, 'u1')")
