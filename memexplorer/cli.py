"""The `memexplorer` command."""

import argparse
import os
import pkgutil
import runpy
import sys
import threading
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .api.doctor import doctor
from .api.measurement import Measurement
from .api.recording import cards, check_ending, compared, load, write
from .api.scripts import Patcher
from .core import targets
from .core.faults import shielded
from .core.operands import Entry
from .sources import session as sessions
from .sources.failures import is_out_of_memory
from .sources.variables import source_of


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "memexplorer", description="Where GPU memory went, and what to change."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script or module, and report on it to stderr")
    run.add_argument("-o", dest="output", metavar="FILE", help="save or export the recording")
    run.add_argument(
        "--plan", metavar="SIZE", help="print a patch that makes the script fit in so much memory"
    )
    run.add_argument("--limit", metavar="SIZE", help="cap the pool: 2GB, 512MiB, 50%%")
    run.add_argument(
        "--spill", action="store_true", help="keep what does not fit in the host's memory"
    )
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
    for command in (run, export):
        command.add_argument(
            "--force", action="store_true", help="write over a file that memexplorer did not write"
        )
    compare = commands.add_parser("compare", help="list the lines that need more in B than in A")
    compare.add_argument("before", metavar="A")
    compare.add_argument("after", metavar="B")
    commands.add_parser("doctor", help="versions, devices and what is tracked")
    return parser


def _starter(name: str, is_module: bool, main: types.ModuleType) -> Callable[[], object]:
    """Sets the program up as Python would, and returns what runs it."""
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    if is_module:
        sys.path[0] = os.getcwd()
        return lambda: run_module(name)
    if finder := pkgutil.get_importer(path := os.path.abspath(name)):  # a folder, or a ZIP archive
        if finder.find_spec("__main__") is None:
            raise ValueError(f"{name!r} has no __main__.py to run")
        sys.path[0] = path
        return lambda: run_module("__main__", alter_argv=False)
    source = Path(name).read_bytes()
    sys.path[0], main.__file__ = os.path.dirname(os.path.realpath(name)), path
    return lambda: exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _tell(text: object) -> None:
    """Print to standard error, which the script may have replaced or closed."""
    for stream in (sys.stderr, sys.__stderr__):
        with suppress(OSError, ValueError):
            if stream:
                return print(text, file=stream, flush=True)
    return None


def _uncaught(error: BaseException) -> int | str | None:
    """Report an error as Python would, through the script's own hook, and give the exit status."""
    error.__traceback__ = error.__traceback__.tb_next.tb_next  # type: ignore[union-attr]
    sys.last_value = error
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit as stop:
        return stop.code
    except Exception as second:
        _tell("Error in sys.excepthook:")
        sys.__excepthook__(type(second), second, second.__traceback__)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _output_path(arguments: argparse.Namespace, script: str) -> Path:
    """Returns the checked path for `-o`. It is absolute, since the script may change folder."""
    output = arguments.output
    if not arguments.is_module and targets.expanded(output).resolve() == Path(script).resolve():
        raise ValueError(f"cannot save the recording as {output!r}, which is the script")
    check_ending(output)
    return targets.checked(output, overwrite=arguments.force)


def _run(arguments: argparse.Namespace) -> int | str | None:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise ValueError("run needs a script, or -m and a module")
    target = _output_path(arguments, program[0]) if arguments.output else None
    patcher = None if arguments.plan is None else Patcher(arguments.plan, program[0])
    main, process = types.ModuleType("__main__"), os.getpid()
    start = _starter(program[0], arguments.is_module, main)
    sys.argv, sys.modules["__main__"] = program, main
    status: int | str | None = 0
    ran_out = False
    name = os.path.basename(os.path.abspath(program[0]))
    measurement, failed = Measurement(name, arguments.limit, spill=arguments.spill), None
    if "__file__" in vars(main) and (
        home := source_of(measurement.session.record.stacks, main.__file__ or "")
    ):
        measurement.span.study.entry = Entry(home[0], {})
    try:
        start()
    except SystemExit as stop:
        status = stop.code
    except BaseException as error:
        with shielded("reading the script's error"):
            ran_out = is_out_of_memory(measurement.session.account, error)
        status, failed = _uncaught(error), type(error)
    if os.getpid() != process:  # a child that the script forked does not report
        return status
    threading._shutdown()  # type: ignore[attr-defined]
    with suppress(Exception):  # the script may have closed it
        sys.stdout.flush()
    with shielded("reporting"):
        measurement.finish(vars(main), failed)
        _tell(measurement.report)
    if target:
        write(target, overwrite=arguments.force)
    if patcher:
        page, has_patch = patcher.finish(measurement.span, ran_out=ran_out)
        _tell(page)
        if ran_out or not status:  # any other failure of the script's keeps its status
            status = 0 if has_patch else 1
    return status


def main(argv: list[str] | None = None) -> int | str | None:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "run":
            return _run(arguments)
        if arguments.command == "report":
            print(cards(arguments.file))
        elif arguments.command == "export":
            load(arguments.file).export(
                arguments.output or Path(arguments.file).with_suffix(".html"), arguments.force
            )
        elif arguments.command == "compare":
            print(compared(arguments.before, arguments.after))
        else:
            with sessions.get().holding() as session:
                print(doctor(session))
    except (OSError, ValueError) as error:
        cause = error.on_a_command_line if isinstance(error, targets.NotOursError) else error
        _tell(f"memexplorer: {cause}")
        return 2
    return 0
