"""The magics' arguments. Their help text comes from these parsers."""

import argparse
import keyword
import shlex
from typing import NoReturn

from IPython.core.error import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, **_: object) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            prog, None, description, None, [], formatter, add_help=False, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        magic = self.prog.split()[0]
        raise UsageError(f"{self.prog}: {message} (see {magic}?)")

    def read(self, line: str) -> argparse.Namespace:
        lexer = shlex.shlex(line, posix=True)
        lexer.whitespace_split, lexer.escape = True, ""  # a backslash is part of a Windows path
        try:
            return self.parse_args(list(lexer))
        except ValueError as error:
            self.error(str(error).lower())


def _variable(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a variable name")
    return text


CELL = Parser(
    "%%gpumem",
    "Run the cell and show how much memory it needed, where, and what it kept.\n"
    "The cell means exactly what it would without this line.",
)
CELL.add_argument("--name", metavar="N", help="name the report, for `%%gpumem report N`")
CELL.add_argument(
    "-o", dest="output", metavar="VAR", type=_variable, help="store the Report in VAR"
)
CELL.add_argument("--quiet", action="store_true", help="show no card")

LINE = Parser("%gpumem", "Show the state of memory now, or run one of the commands.")
_commands = LINE.add_subparsers(dest="command", title="commands", metavar="COMMAND")


def _command(name: str, summary: str) -> argparse.ArgumentParser:
    return _commands.add_parser(name, help=summary, prog=f"%gpumem {name}")


_command("report", "[N]: the card of an earlier cell, by count or name").add_argument(
    "cell", nargs="?"
)
_command("auto", "[on|off]: a line under each cell whose memory changed much").add_argument(
    "switch", nargs="?", choices=("on", "off"), default="on", type=str.lower
)
_command("on", "resume recording")
_command("off", "pause recording")
_command("doctor", "versions, devices and what is tracked")
