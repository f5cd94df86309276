"""The magics' arguments. Their help text comes from these parsers."""

import argparse
import keyword
import numbers
import re
import shlex
from collections.abc import Mapping
from typing import NoReturn

from IPython.core.error import UsageError

from ..actions.release import WORDS
from ..core.sizes import parse_size

_NUMBER = re.compile(r"(^|=)[-\d.][\d.,_e]*$")
_UNIT = re.compile(r"[kmgtp]i?b?|b|bytes|%", re.IGNORECASE)


class Parser(argparse.ArgumentParser):
    """A parser for a magic's line, which raises UsageError where argparse would exit."""

    def __init__(self, prog: str, description: str | None = None, **_: object) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            prog, None, description, None, [], formatter, add_help=False, allow_abbrev=False
        )
        self.color = False  # Python 3.14 would put a terminal's codes into the help

    def error(self, message: str) -> NoReturn:
        magic = self.prog.split()[0]
        if unknown := re.match(r"argument COMMAND: invalid choice: ('.*?')", message):
            message = (
                f"{unknown[1]} is not a command; to measure code, start its cell with %%gpumem"
            )
        raise UsageError(f"{self.prog}: {message} (see {magic}?)")

    def read(self, line: str) -> argparse.Namespace:
        """Parses a line, which may end in a comment and may have sizes such as `2 GiB`."""
        lexer = shlex.shlex(line, posix=True)
        lexer.whitespace_split, lexer.escape = True, ""  # a backslash is part of a Windows path
        lexer.commenters = ""  # `run#1.mxr` is a name
        try:
            words: list[str] = []
            while not re.match(r"\s*#", line[lexer.instream.tell() :]):  # type: ignore[attr-defined]
                if (word := lexer.get_token()) is None:
                    break
                if words and _UNIT.fullmatch(word) and _NUMBER.search(words[-1]):
                    words[-1] += " " + word  # `2 GiB` is one size
                else:
                    words.append(word)
            if negative := next((word for word in words if re.match(r"-[\d.]", word)), None):
                self.error(f"{negative!r} is negative")
            return self.parse_args(words)
        except ValueError as error:
            self.error(str(error).lower())


def with_variables(line: str, variables: Mapping[str, object]) -> str:
    """Replaces `$size` or `{size}`, after a flag that takes a size, by that variable's value."""

    def value(match: re.Match[str]) -> str:
        found = variables.get(match[2] or match[3])
        is_plain = isinstance(found, str | numbers.Real)
        return match[1] + shlex.quote(str(found)) if is_plain else match[0]

    return re.sub(r"(--(?:limit|max-peak)[ =]+)(?:\$(\w+)|\{(\w+)\})", value, line)


def _variable(text: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a variable name")
    return text


def _size(text: str) -> str:
    try:
        parse_size(text, lambda: 100)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _limit_size(text: str) -> str:
    if not parse_size(_size(text), lambda: 1 << 40):
        raise argparse.ArgumentTypeError("a limit of 0 would allow nothing")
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
for flag, check, summary in (
    ("--limit", _limit_size, "cap the pool during the cell: 2GB, 512 MiB, 50%%"),
    ("--max-peak", _size, "fail the cell afterwards if its peak was higher"),
):
    CELL.add_argument(flag, metavar="SIZE", type=check, help=summary)
CELL.add_argument(
    "--spill", action="store_true", help="keep what does not fit in the host's memory"
)
CELL.add_argument(
    "--driver", action="store_true", help="also record what any library asks of the CUDA driver"
)
CELL.add_argument("--quiet", action="store_true", help="show no card")

LINE = Parser(
    "%gpumem",
    "Show the state of memory now, or run one of the commands.\n"
    "To measure a cell, make `%%gpumem` its first line; `%%gpumem?` lists its flags.",
)
_commands = LINE.add_subparsers(dest="command", title="commands", metavar="COMMAND")


def _command(name: str, summary: str) -> argparse.ArgumentParser:
    return _commands.add_parser(name, help=summary, prog=f"%gpumem {name}")


_command("report", "[N]: the card of an earlier cell, by count or name").add_argument(
    "cell", nargs="?"
)
_command("auto", "[on|off]: a line under each cell whose memory changed much").add_argument(
    "switch", nargs="?", choices=("on", "off"), default="on", type=str.lower
)
_command("dashboard", "the whole notebook's memory, live")
_command("who", "[NAME ...]: live arrays, largest first, with their holders").add_argument(
    "names", nargs="*"
)
_command("diff", "[A [B]]: what appeared and went between two cells").add_argument(
    "cells", nargs="*"
)
_command("free", f"[WHAT ...]: release {', '.join(WORDS)} or all").add_argument("what", nargs="*")
_limit = _command("limit", "[SIZE|PERCENT|off] [--device I]: show or set the pool's limit")
_limit.add_argument("size", nargs="?")
_limit.add_argument("--device", type=int)
_command("spill", "[on|off]: keep what does not fit on the card in the host's memory").add_argument(
    "switch", nargs="?", choices=("on", "off"), default="on", type=str.lower
)
_fix = _command("fix", "[N [KIND]]: a cell's checked plan, or the cure of one of its findings")
_fix.add_argument("cell", nargs="?")
_fix.add_argument("kind", nargs="?", default="")
_plan = _command(
    "plan", "[SIZE] [--largest NAME] [--insert]: the edits, or the size, to make the notebook fit"
)
_plan.add_argument("size", nargs="?", type=_limit_size)
_plan.add_argument("--largest", metavar="NAME")
_plan.add_argument("--insert", action="store_true")
_command("apply", "K: put the plan (1) or a choice into a new cell").add_argument(
    "number", type=int, metavar="K"
)
_undo = _command("undo", "[ID] [--insert]: take the latest fix or plan out of the cells again")
_undo.add_argument("id", nargs="?", default="")
_undo.add_argument("--insert", action="store_true")
_save = _command("save", "PATH [--force]: save the recording, or export .html, .csv or .pickle")
_save.add_argument("path")
_save.add_argument("--force", action="store_true")
_command("on", "resume recording")
_command("off", "pause recording")
_command("doctor", "versions, devices and what is tracked")
_command("help", "this list")
