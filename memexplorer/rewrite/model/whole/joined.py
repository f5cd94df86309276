"""All the cells as one Python text, and the way back from an edited one to the cells.

A comment marks where each cell begins. A magic's line stands as `parse` reads it, with a tag.
A cell's displayed value is passed to a call, so that every pass keeps it whole and in its place.
Where a branch picks a library, a tagged import after it says which one that was.
"""

import ast
import bisect
import functools
import itertools
import keyword
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

from ....core.operands import WORD, Library, Source, Variables, as_python, parse
from ....core.stacks import split_lines
from ....sources.variables import PACKAGES
from ...code.emit import BlockedError
from ...code.liveness import DEFINING, writes
from ...code.places import Place, matching, place_in
from ...code.text import MARK, Text, text_of
from .cells import Cell

Describer = Callable[[str], Variables]  # gives the present values of the names in a text
SHOW = "__shown__"
_TAG = "  # \N{SECTION SIGN}magic"  # ends each line that is ours, and not the user's
_HEADER = re.compile(r"%%(?:gpumem|time|capture)(?:\s|$)")
_AUTOMAGIC = re.compile(r"([a-z_]+)( +[-/~]\S*)*")
# These calls return None, so a cell that ends in one displays nothing.
_SILENT = re.compile(
    r"print|display|__magic__|(?:plt|pyplot|fig)\.show|.*\.get_plan_cache\(\)\.clear"
    r"|(?!textwrap).*\.(?:fill|fill_diagonal|copyto|seed|free_all_blocks)"
)
_FREEING = re.compile(r"[\w =]+ = None|[\w.()]+\.(?:free_all_blocks|get_plan_cache..\.clear)\(\)")


def _callee(statement: ast.AST) -> ast.expr | None:
    """Returns the `f` of a statement such as `f(x)` or `y = f(x)`."""
    value = getattr(statement, "value", None)
    return value.func if isinstance(value, ast.Call) else None


def _method(statement: ast.AST) -> str:
    """Returns the `m` of a statement such as `x.m()`, or nothing."""
    return callee.attr if isinstance(callee := _callee(statement), ast.Attribute) else ""


def is_shown(statement: ast.AST) -> bool:
    """Whether a statement of the joined text stands for a cell's displayed value."""
    match statement:
        case ast.Expr(ast.Call(ast.Name(callee))):
            return callee == SHOW
    return False


def _would_show(text: Text, statement: ast.stmt, assigned: Container[str] = ()) -> bool:
    """Whether it gives a value to display, if it is the last of its cell."""
    callee = _callee(statement)
    is_own = _method(statement) in assigned  # a method of the user's may give anything
    is_silent = callee and _SILENT.fullmatch(ast.unparse(callee)) and not is_own
    is_hushed = text.comment(statement).strip().startswith(";")
    return isinstance(statement, ast.Expr) and not (is_silent or is_hushed)


def _may_give_a_value(magic: ast.stmt) -> bool:
    """Whether a line magic may give a value. All may, but a `%time` that ends in a statement."""
    return isinstance(magic.body[-1] if isinstance(magic, ast.If) else magic, ast.Expr)


@dataclass
class _Part:
    """One cell in the joined text."""

    header: list[str] = field(default_factory=list)  # its cell magics
    lines: list[str] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # the cell's own number for each line, or 0
    # Our lines, and the user's if they stand for any.
    magics: list[tuple[str, str | None]] = field(default_factory=list)
    is_python: bool = True
    ends_in_a_magic: bool = False  # which may give a value to display

    def add(self, line: str, number: int = 0) -> None:
        self.lines.append(line)
        self.numbers.append(number)

    def add_magic(self, line: str, original: str, number: int = 0) -> None:
        self.add(line + _TAG, number)
        self.magics.append((line + _TAG, original))

    def insert(self, index: int, line: str) -> None:
        """Adds a line that the user never sees."""
        self.magics.insert(sum(_TAG in own for own in self.lines[:index]), (line + _TAG, None))
        self.lines.insert(index, line + _TAG)
        self.numbers.insert(index, 0)


def _is_automagic(code: str, assigned: Container[str]) -> bool:
    """Whether a cell is a magic without its sign, which it stays only while it has one line."""
    match = _AUTOMAGIC.fullmatch(code.strip())
    return bool(match and match[1] not in assigned and not keyword.iskeyword(match[1]))


def _python_lines(code: str, assigned: Container[str]) -> Sequence[str]:
    """Returns a cell's lines as Python. There are none if it cannot be joined as Python."""
    if code.startswith("%%") or _is_automagic(code, assigned) or MARK.search(code):
        return ()
    return as_python(code)[0]


def _as_one_call(code: str) -> str:
    """Returns a call that stands for a cell that is not Python, and reads each name in it."""
    words = WORD.findall(code)
    names = ", ".join(dict.fromkeys(word for word in words if as_python(f"{word} = 0")[0]))
    if DEFINING.isdisjoint(words):
        return f"__magic__({names})"
    return f"__magic__({names}, lambda: [{names}])"  # its functions read them later


def _part(source: Source, assigned: Container[str], *, is_script: bool) -> _Part:
    own, part = list(split_lines(source.text)), _Part()
    while own and (_HEADER.match(own[0]) or not own[0].strip()):
        part.header.append(own.pop(0))
    code = "\n".join(own)
    if not (lines := _python_lines(code, assigned)):
        part.add_magic(_as_one_call(code), code)
        part.is_python = False
        return part
    text = text_of(source, "\n".join(lines))
    last = text.tree.body[-1] if text.tree.body and not is_script else None
    part.ends_in_a_magic = bool(last and lines[last.lineno - 1] != own[last.lineno - 1])
    last = last if last and _would_show(text, last, assigned) else None
    for number, (line, original) in enumerate(zip(lines, own, strict=True), 1):
        place = number + len(part.header)
        if last and number == last.lineno:
            if ahead := text.ahead_of(last):
                part.add(ahead.rstrip("; "), place)
                line = original = line[len(ahead) :]
                place = 0
            part.add(f"{SHOW}(")
        if line == original:
            part.add(line, place)
        else:
            part.add_magic(line, original, place)
        if last and number == last.end_lineno:
            part.add(")")
    return part


def _settle(parts: list[_Part], describe: Describer) -> None:
    """Adds an import after each choice of a library, which says how the choice came out.

    That is for `try: import cupy as xp` or `xp = cp if gpu else np`, unless `xp` changes later.
    """
    later = set[str]()
    for part in reversed(parts):
        for statement in reversed(parse("\n".join(part.lines)).body):
            names, value = writes(statement) - later, getattr(statement, "value", None)
            later |= names
            is_chosen = isinstance(value, ast.IfExp) or _method(statement) == "get_array_module"
            if names and (is_chosen or isinstance(statement, ast.If | ast.Try)):
                for name, x in describe(" ".join(sorted(names))).items():
                    if name in names and type(x) is Library and x.path.split(".")[0] in PACKAGES:
                        part.insert(statement.end_lineno or 0, f"import {x.path} as {name}")


def starts(lines: Sequence[str]) -> list[int]:
    """Returns the number of the line that marks each cell, and of the mark after them all."""
    return [number for number, line in enumerate(lines, 1) if MARK.fullmatch(line)]


@functools.lru_cache(8)
def cells_of(text: Text) -> dict[ast.AST, tuple[int, list[ast.stmt]]]:
    """Maps each top-level statement of a joined text to its cell's index and statements."""
    marks, found = starts(text.lines), dict[ast.AST, tuple[int, list[ast.stmt]]]()
    for index, group in itertools.groupby(text.tree.body, lambda s: bisect.bisect(marks, s.lineno)):
        statements = list(group)
        found |= dict.fromkeys(statements, (index - 1, statements))
    return found


class Joined:
    """A notebook's cells, and the one text (`source`) that they make together."""

    def __init__(self, cells: list[Cell], describe: Describer, *, is_script: bool = False) -> None:
        self.cells, self.is_script = cells, is_script
        assigned = set().union(*(writes(parse(cell.source.text)) for cell in cells))
        self._parts = [_part(cell.source, assigned, is_script=is_script) for cell in cells]
        _settle(self._parts, describe)
        lines: list[str] = []
        self.places: list[dict[int, int]] = []  # for each cell: from its own lines to ours
        for index, part in enumerate([*self._parts, _Part(lines=["pass"], numbers=[0])]):
            lines += [f"# \N{SECTION SIGN}cell {index}", ""]
            self.places.append({own: len(lines) + i for i, own in enumerate(part.numbers, 1)})
            lines += part.lines
        self.source = Source("the notebook", "\n".join(lines), 0)
        self._starts = starts(lines)
        self._marks = functools.lru_cache(4)(self._cells_in)

    def cell_at(self, index: int) -> Cell:
        """Returns a cell. The `pass` that ends the text counts as a part of the last."""
        return self.cells[min(index, len(self.cells) - 1)]

    def _cells_in(self, text: Text) -> list[int]:
        return self._starts if text.text == self.source.text else starts(text.lines)

    def _old_line(self, text: Text, line: int) -> int:
        """Returns the nearest line of the unedited text, in the same cell, for an edited one."""
        marks, old = self._marks(text), split_lines(self.source.text)
        index = bisect.bisect(marks, line) - 1
        if marks is self._starts:
            return min(line, len(old))
        if index + 1 >= min(len(marks), len(self._starts)):
            return len(old)
        top = self._starts[index]
        own = text.lines[marks[index] - 1 : marks[index + 1] - 1]
        return top + matching(old[top - 1 : self._starts[index + 1] - 1], own)[line - marks[index]]

    def locate(self, text: Text, line: int) -> Place:
        """Returns the user's line for one of some version of the text, or of an imported file."""
        if text.source != self.source:
            return place_in(text, line)
        line = self._old_line(text, line)
        index = min(bisect.bisect(self._starts, line), len(self.cells)) - 1
        numbers = self._parts[index].numbers
        later = itertools.islice(numbers, max(line - self._starts[index] - 2, 0), None)
        return Place(self.cells[index].source, next(filter(None, later), 1))

    def apart(self, edits: Mapping[Source, str]) -> dict[Source, str]:
        """Returns the new text of each file and cell, given those of files and the joined text."""
        files = {source: new for source, new in edits.items() if source != self.source}
        cells = self.split(edits[self.source]) if self.source in edits else {}
        return {source: new for source, new in sorted(files.items()) if new != source.text} | cells

    def split(self, joined: str) -> dict[Source, str]:
        """Returns the new text of each edited cell. It raises if an edit cannot stand there."""
        lines = list(split_lines(joined))
        marks = starts(lines)
        old = split_lines(self.source.text)
        if [lines[n - 1] for n in marks] != [old[n - 1] for n in self._starts]:
            raise BlockedError
        edits, carried = {}, list[str]()
        for cell, part, start, end in zip(self.cells, self._parts, marks, marks[1:], strict=False):
            own = lines[start + (lines[start] == "") : end - 1]
            if own == part.lines and not (carried and part.is_python):
                continue
            if not part.is_python:
                raise BlockedError
            own, carried = self._unwrapped(cell.source, part, [*carried, *own])
            if own != self._unwrapped(cell.source, part, part.lines)[0]:
                end_of_line = "\r\n" if "\r\n" in cell.source.text else "\n"
                edits[cell.source] = _restored(part, own).replace("\n", end_of_line)
        return edits

    def _unwrapped(
        self, source: Source, part: _Part, lines: list[str]
    ) -> tuple[list[str], list[str]]:
        """Returns a cell's lines without the call around its displayed value.

        The lines after that value are returned apart, since they have to go to the next cell.
        """
        if not as_python(code := "\n".join(lines))[0] and lines:
            raise BlockedError
        text = Text(source, code)
        if not (body := text.tree.body) or self.is_script:
            return lines, []
        magics = [s for s in body if part.ends_in_a_magic and _TAG in lines[s.lineno - 1]]
        if (shown := next(filter(is_shown, body), magics[-1] if magics else None)) is None:
            return _displaying_nothing(text, lines), []
        later, end = body[body.index(shown) + 1 :], shown.end_lineno or 0
        if not all(map(_only_frees, later)):
            raise BlockedError
        value = text.span(shown.lineno, end)
        if is_shown(shown):
            value = text.of(shown)[len(SHOW) + 1 : -1].strip() + text.comment(shown)
        carried = [text.span(s.lineno, s.end_lineno or 0) for s in later]
        moved = {n for s in later for n in range(s.lineno, (s.end_lineno or 0) + 1)}
        rest = [line for n, line in enumerate(lines[end:], end + 1) if n not in moved]
        return [*lines[: shown.lineno - 1], *value.split("\n"), *rest], carried


def _displaying_nothing(text: Text, lines: list[str]) -> list[str]:
    """Keeps a cell that displayed nothing from displaying what is now its last statement."""
    last = text.tree.body[-1]
    if _TAG in lines[last.lineno - 1] and _may_give_a_value(last):
        return [*lines, "pass  # or the cell would display the magic's value"]
    if _would_show(text, last):
        code, end = "\n".join(lines), text.end(last)
        return f"{code[:end]};{code[end:]}".split("\n")
    return lines


def is_release(statement: ast.stmt) -> bool:
    """Whether a statement releases the pool's cache."""
    return _method(statement) == "free_all_blocks"


def _only_frees(statement: ast.stmt) -> bool:
    is_simple = isinstance(statement, ast.Assign | ast.Expr)
    is_freeing = is_simple and _FREEING.fullmatch(ast.unparse(statement))
    return bool(is_freeing) or isinstance(statement, ast.Delete)


def _restored(part: _Part, lines: list[str]) -> str:
    """Returns a cell's text with the user's magics again. It raises if one has been edited."""
    tagged = [index for index, line in enumerate(lines) if _TAG in line]
    if [lines[index] for index in tagged] != [ours for ours, _ in part.magics]:
        raise BlockedError
    originals = {index: theirs for index, (_, theirs) in zip(tagged, part.magics, strict=True)}
    own = [originals.get(index, line) for index, line in enumerate(lines)]
    return "\n".join([*part.header, *(line for line in own if line is not None)])
