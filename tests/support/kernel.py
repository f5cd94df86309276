"""Drives a real Jupyter kernel."""

import ast
import atexit
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel

from . import ROOT

# IPython's profile has the receipts of applied fixes, which no other run of the tests should meet.
os.environ["IPYTHONDIR"] = tempfile.mkdtemp(prefix="ipython-")
atexit.register(shutil.rmtree, os.environ["IPYTHONDIR"], ignore_errors=True)
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.getenv("PYTHONPATH", "")]),
}


@dataclass
class Result:
    status: str = ""
    count: int = 0
    value: str | None = None
    stdout: str = ""
    stderr: str = ""
    traceback: str = ""
    errors: list = field(default_factory=list)
    displays: list = field(default_factory=list)
    payload: list = field(default_factory=list)

    @property
    def text(self):
        return "\n".join(bundle.get("text/plain", "") for bundle in self.displays)

    @property
    def html(self):
        return "\n".join(bundle.get("text/html", "") for bundle in self.displays)


class Kernel:
    def __init__(self, **environment):
        self.manager, self.client = start_new_kernel(env=ENVIRONMENT | environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def attempt(self, code, *, on_print=None):
        request, result = self.client.execute(code, stop_on_error=False), Result()
        shown = {}
        while True:
            message = self.client.get_iopub_msg(timeout=200)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "stream":
                setattr(result, content["name"], getattr(result, content["name"]) + content["text"])
                if on_print:
                    on_print = on_print()
            elif kind == "execute_result":
                result.value = content["data"]["text/plain"]
            elif kind == "display_data":
                result.displays.append(content["data"])
                shown[content["transient"].get("display_id")] = content["data"]
            elif kind == "update_display_data":
                shown.get(content["transient"]["display_id"], {}).update(content["data"])
            elif kind == "error":
                result.errors.append(content["ename"])
                result.traceback += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif kind == "status" and content["execution_state"] == "idle":
                break
        reply = self.client.get_shell_msg(timeout=60)
        while reply["parent_header"].get("msg_id") != request:
            reply = self.client.get_shell_msg(timeout=60)
        result.status, result.count = (
            reply["content"]["status"],
            reply["content"].get("execution_count"),
        )
        result.payload = reply["content"].get("payload", [])
        return result

    def run(self, code):
        result = self.attempt(code)
        assert result.status == "ok", result.traceback or result.stderr
        assert "memexplorer failed" not in result.stderr, result.stderr
        return result

    def get(self, expression):
        """An expression's value, without running a cell."""
        asked = {"it": f"repr(({expression}))"}
        reply = self.client.execute(
            "", silent=True, user_expressions=asked, reply=True, timeout=200
        )
        answer = reply["content"]["user_expressions"]["it"]
        assert answer["status"] == "ok", "\n".join(answer["traceback"])
        return ast.literal_eval(ast.literal_eval(answer["data"]["text/plain"]))


def script(code, *arguments, stdin=None, **environment):
    """Runs Python in a process of its own, which must end well. Gives its output and errors."""
    command = [sys.executable, *(arguments or ["-c"]), code]
    done = subprocess.run(
        command, env=ENVIRONMENT | environment, input=stdin, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr
