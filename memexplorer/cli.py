"""The `memexplorer` command."""

import argparse
import os
import runpy
import sys
import threading
import traceback
import types
from pathlib import Path

from .api.doctor import doctor
from .api.recording import load, recording
from .api.report import Measurement
from .core.faults import shielded
from .sources import session as sessions
from .views.state import comparison


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "memexplorer", description="Where GPU memory went, and what to change."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script or module, and report on it to stderr")
    run.add_argument("-o", dest="output", metavar="FILE", help="save the recording")
    run.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    run.add_argument(
        "program", nargs=argparse.REMAINDER, help="the script or module, and its arguments"
    )
    commands.add_parser("report", help="print a saved recording's reports").add_argument("file")
    export = commands.add_parser(
        "export", help="write a recording as .html, .csv or PyTorch's .pickle"
    )
    export.add_argument("file")
    export.add_argument(
        "-o", dest="output", metavar="FILE", help="by default, the same name with .html"
    )
    compare = commands.add_parser("compare", help="list the lines that need more in B than in A")
    compare.add_argument("before", metavar="A")
    compare.add_argument("after", metavar="B")
    commands.add_parser("doctor", help="versions, devices and what is tracked")
    return parser


def _execute(name: str, source: bytes | None, main: types.ModuleType) -> None:
    if source is None:
        sys.path[0] = os.getcwd()
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
    else:
        sys.path[0], main.__file__ = os.path.dirname(os.path.realpath(name)), os.path.abspath(name)
        exec(compile(source, main.__file__, "exec"), vars(main))


def _run(program: list[str], is_module: bool, output: str | None) -> int | str | None:
    if not program:
        raise ValueError("run needs a script, or -m and a module")
    # The script may change folder.
    target = Path(output).expanduser().absolute() if output else None
    if target and (
        not target.parent.is_dir() or target.is_dir() or target == Path(program[0]).absolute()
    ):
        raise ValueError(f"cannot save the recording as {output!r}")
    source = None if is_module else Path(program[0]).read_bytes()
    main, process = types.ModuleType("__main__"), os.getpid()
    sys.argv, sys.modules["__main__"] = program, main
    status: int | str | None = 0
    measurement, failed = Measurement(os.path.basename(program[0])), None
    try:
        _execute(program[0], source, main)
    except SystemExit as stop:
        status = stop.code
    except BaseException as error:
        below = error.__traceback__.tb_next.tb_next  # type: ignore[union-attr]
        traceback.print_exception(error.with_traceback(below))
        sys.last_value, failed = error, type(error)
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
    if os.getpid() == process:  # and not in a child that the script forked
        threading._shutdown()  # type: ignore[attr-defined]
        sys.stdout.flush()
        with shielded("reporting"):
            measurement.finish(vars(main), failed)
            print(measurement.report, file=sys.stderr)
        if target:
            recording().save(target)
    return status


def main(argv: list[str] | None = None) -> int | str | None:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "run":
            return _run(
                arguments.program[arguments.program[:1] == ["--"] :],
                arguments.is_module,
                arguments.output,
            )
        if arguments.command == "report":
            reports = load(arguments.file).reports
            shown = [f"== {r._span.title}\n{r}" for r in reports if not r._span.is_empty]
            print("\n\n".join(shown) or "No report in it has any allocation.")
        elif arguments.command == "export":
            load(arguments.file).export(
                arguments.output or Path(arguments.file).with_suffix(".html")
            )
        elif arguments.command == "compare":
            print(comparison(load(arguments.before)._record, load(arguments.after)._record))
        else:
            with sessions.get().holding() as session:
                print(doctor(session))
    except (OSError, ValueError) as error:
        print(f"memexplorer: {error}", file=sys.stderr)
        return 2
    return 0
