"""A cell's text and tree together, and edits that leave the rest of it untouched."""

import ast
import functools
import itertools
import keyword
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..core.operands import Source, parse
from ..core.stacks import split_lines

WIDTH = 88
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def apply(text: str, edits: Iterable[Edit], start: int = 0, end: int | None = None) -> str:
    """`text[start:end]` with the edits made."""
    pieces = []
    for edit in sorted(edits, key=lambda edit: edit[:2]):
        pieces += [text[start : edit.start], edit.text]
        start = edit.end
    return "".join(pieces) + text[start:end]


def call(head: str, arguments: list[str], indent: str, tail: str = "", used: int = 0) -> str:
    """`head(arguments)`, over several lines where it would be too long."""
    whole = f"{head}({', '.join(arguments)}){tail}"
    if len(indent) + used + len(whole) <= WIDTH:
        return whole
    lines = [""]
    for argument in arguments:
        if lines[-1] and len(indent) + len(lines[-1]) + len(argument) + 6 > WIDTH:
            lines.append("")
        lines[-1] += f"{argument}, "
    return "\n".join(
        [f"{head}(", *(f"{indent}    {line.rstrip()}" for line in lines), f"{indent}){tail}"]
    )


def unique(name: str, taken: set[str]) -> str:
    """Takes `name`, or else `name_2` and so on."""
    names = (f"{name}_{number}" if number > 1 else name for number in itertools.count(1))
    taken.add(free := next(n for n in names if n not in taken and not keyword.iskeyword(n)))
    return free


def value_of(statement: Any) -> ast.expr:
    """The right-hand side of an assignment, or what a `return` or an expression gives."""
    value: ast.expr = statement.value
    return value


def blocks_of(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(part, name, None), list) and block:
                yield block


def _bound(tree: ast.AST) -> set[str]:
    names = {
        node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.arg | ast.alias | ast.FunctionDef):
            names.add(
                getattr(node, "arg", None)
                or getattr(node, "asname", None)
                or getattr(node, "name", "")
            )
    return names


class Text:
    def __init__(self, source: Source, taken: Iterable[str] = ()) -> None:
        self.source, self.tree = source, parse(source.text)
        self.lines = split_lines(source.text)
        self.text = "\n".join(self.lines)
        self._starts = [0, *itertools.accumulate(len(line) + 1 for line in self.lines)]
        self.taken = {*re.findall(r"\w+", self.text), *taken}
        self.home: dict[ast.AST, tuple[Any, list[ast.stmt]]] = {}  # a statement's owner and block
        self._locals: dict[ast.AST, set[str]] = {}
        pending: list[ast.AST] = [self.tree]
        while pending:
            for block in blocks_of(owner := pending.pop()):
                self.home |= dict.fromkeys(block, (owner, block))
                pending += block

    def _offset(self, line: int, column: int) -> int:
        return self._starts[line - 1] + len(
            self.lines[line - 1].encode()[:column].decode(errors="ignore")
        )

    def start(self, node: Any) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self._offset(node.end_lineno, node.end_col_offset)

    def line_end(self, node: Any) -> int:
        return self._starts[node.end_lineno] - 1  # type: ignore[no-any-return]

    def of(self, node: ast.AST, edits: Iterable[Edit] = ()) -> str:
        return apply(self.text, edits, self.start(node), self.end(node))

    def replace(self, node: ast.AST, text: str) -> Edit:
        return Edit(self.start(node), self.end(node), text)

    def indent(self, node: Any) -> str:
        line = self.lines[node.lineno - 1]
        return line[: len(line) - len(line.lstrip())]  # type: ignore[no-any-return]

    def owns_its_lines(self, statement: ast.stmt) -> bool:
        after = self.text[self.end(statement) : self.line_end(statement)].strip()
        return statement.col_offset == len(self.indent(statement)) and after[:1] in ("", "#")

    def around(self, statement: ast.AST) -> Iterator[tuple[ast.AST, Any, list[ast.stmt]]]:
        """The statement, its owner and its block; then the same for the owner, and outwards."""
        while statement in self.home:
            owner, block = self.home[statement]
            yield statement, owner, block
            statement = owner

    def scope(self, statement: ast.AST) -> Any:
        owners = (owner for _, owner, _ in self.around(statement))
        return next(o for o in owners if isinstance(o, (*FUNCTIONS, ast.ClassDef, ast.Module)))

    @functools.cached_property
    def assigned(self) -> set[str]:
        return _bound(self.tree)

    def local_names(self, statement: ast.AST) -> set[str]:
        """The names of the functions around a statement."""
        functions = [
            owner for _, owner, _ in self.around(statement) if isinstance(owner, FUNCTIONS)
        ]
        if functions and functions[-1] not in self._locals:
            self._locals[functions[-1]] = _bound(functions[-1]) - {functions[-1].name}
        return self._locals[functions[-1]] if functions else set()

    def above(self, statement: ast.stmt) -> int:
        """Where a definition goes: above the outermost statement here, and its comments."""
        outermost: Any = list(self.around(statement))[-1][0]
        first = next(s for s in self.tree.body if (s.end_lineno or 0) >= outermost.lineno)
        line = min(node.lineno for node in (first, *getattr(first, "decorator_list", ())))
        while line > 1 and self.lines[line - 2].startswith("#"):
            line -= 1
        return self._starts[line - 1]

    def define(self, statement: ast.stmt, definition: str) -> Edit:
        at = self.above(statement)
        previous = self.text[:at].split("\n")[-2:-1]
        gap = "\n" * bool(previous and previous[0].strip() and not previous[0].startswith("%%"))
        return Edit(at, at, f"{gap}{definition}\n\n")

    def with_edits(self, edits: Iterable[Edit]) -> str:
        new = apply(self.text, edits)
        return new.replace("\n", "\r\n") if "\r\n" in self.source.text else new
