"""A cell's text and tree together, and edits that leave the rest of it untouched."""

import ast
import functools
import itertools
import keyword
import re
from collections.abc import Container, Iterable, Iterator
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
    rows = "".join(f"{indent}    {line.rstrip()}\n" for line in lines)
    return f"{head}(\n{rows}{indent}){tail}"


def unused(name: str, *taken: Container[str]) -> str:
    """`name`, or else `name_2` and so on."""
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(n for n in names if not (keyword.iskeyword(n) or any(n in t for t in taken)))


def unique(name: str, taken: set[str]) -> str:
    """Takes an unused name."""
    taken.add(free := unused(name, taken))
    return free


def value_of(statement: Any) -> ast.expr:
    """The right-hand side of an assignment, or what a `return` or an expression gives."""
    value: ast.expr = statement.value
    return value


def target_of(statement: ast.AST) -> ast.expr | None:
    if isinstance(statement, ast.Assign):
        return statement.targets[0]
    return statement.target if isinstance(statement, ast.AugAssign) else None


def assigned_name(statement: ast.AST) -> str | None:
    """The `y` of `y = ...`."""
    match statement:
        case ast.Assign([ast.Name(name)]):
            return name
    return None


def uses(name: str | None, tree: ast.AST) -> list[ast.Name]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name]


def lines_of(first: ast.stmt, last: ast.stmt) -> range:
    return range(first.lineno, (last.end_lineno or 0) + 1)


def body_of(definition: ast.FunctionDef) -> list[ast.stmt]:
    return definition.body[1:] if ast.get_docstring(definition) else definition.body


def blocks_of(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(part, name, None), list) and block:
                yield block


def _bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name):
                names.add(name)
            case ast.alias(name, other):
                names.add(other or name)
    return names


class Text:
    def __init__(self, source: Source, taken: Iterable[str] = ()) -> None:
        self.source, self.tree = source, parse(source.text)
        self.lines = split_lines(source.text)
        self.text = "\n".join(self.lines)
        self._starts = [0, *itertools.accumulate(len(line) + 1 for line in self.lines)]
        self.taken = {*re.findall(r"\w+", self.text), *taken}
        self.home: dict[ast.AST, tuple[Any, list[ast.stmt]]] = {}  # a statement's owner and block
        self.position: dict[ast.AST, int] = {}  # in that block
        self.at: dict[tuple[int, int], ast.stmt] = {}  # by line and column
        self._locals: dict[ast.AST, set[str]] = {}
        pending: list[ast.AST] = [self.tree]
        while pending:
            for block in blocks_of(owner := pending.pop()):
                for position, statement in enumerate(block):
                    self.home[statement] = (owner, block)
                    self.position[statement] = position
                    self.at[statement.lineno, statement.col_offset] = statement
                pending += block

    def _offset(self, line: int, column: int) -> int:
        """A node's columns count the bytes of UTF-8."""
        before = self.lines[line - 1].encode()[:column].decode(errors="ignore")
        return self._starts[line - 1] + len(before)

    def start(self, node: Any) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self._offset(node.end_lineno, node.end_col_offset)

    def line_end(self, node: Any) -> int:
        return self._starts[node.end_lineno] - 1  # type: ignore[no-any-return]

    def of(self, node: ast.AST, edits: Iterable[Edit] = ()) -> str:
        """A node's code, with the edits made. A lone edit may take in its parentheses too."""
        return apply(self.text, edits, self.start(node), self.end(node))

    def replace(self, node: ast.AST, text: str) -> Edit:
        return Edit(self.start(node), self.end(node), text)

    def rename(self, node: Any, name: str) -> Edit:
        """Puts a name in place of an operand, and of parentheses that only group it."""
        start, end = self.start(node), self.end(node)
        wrapped = self.text.endswith("(", 0, start) and self.text.startswith(")", end)
        needed = (node.end_lineno, node.end_col_offset + 1) in self._call_ends
        if wrapped and not needed and not self.text.endswith("return(", 0, start):
            return Edit(start - 1, end + 1, name)
        return Edit(start, end, name)

    @functools.cached_property
    def _call_ends(self) -> set[object]:
        calls = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        return {(node.end_lineno, node.end_col_offset) for node in calls}

    def head(self, statement: ast.stmt) -> str:
        """What stands before a statement's value: `y =`, `x[0] +=`, `return` or nothing."""
        if target := target_of(statement):
            return self.text[self.start(statement) : self.text.index("=", self.end(target)) + 1]
        return "return" if isinstance(statement, ast.Return) else ""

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

    @functools.cached_property
    def functions(self) -> dict[int, ast.FunctionDef]:
        return {s.lineno: s for s in self.home if isinstance(s, ast.FunctionDef)}

    def local_names(self, statement: ast.AST) -> set[str]:
        """The names of the functions around a statement."""
        functions = [o for _, o, _ in self.around(statement) if isinstance(o, FUNCTIONS)]
        if not functions:
            return set()
        if (outermost := functions[-1]) not in self._locals:
            self._locals[outermost] = _bound(outermost) - {outermost.name}
        return self._locals[outermost]

    def line_above(self, statement: ast.stmt) -> int:
        """Where a definition goes: above the outermost statement here, and its comments."""
        body, index = self.tree.body, self.position[list(self.around(statement))[-1][0]]
        while index and body[index - 1].end_lineno == body[index].lineno:  # joined by semicolons
            index -= 1
        decorators = getattr(body[index], "decorator_list", ())
        line = min(node.lineno for node in (body[index], *decorators))
        while line > 1 and self.lines[line - 2].startswith("#"):
            line -= 1
        return line

    def define(self, statement: ast.stmt, definition: str) -> Edit:
        line = self.line_above(statement)
        previous = self.lines[line - 2] if line > 1 else ""
        gap = "\n" if previous.strip() and not previous.startswith("%%") else ""
        return Edit(self._starts[line - 1], self._starts[line - 1], f"{gap}{definition}\n\n")

    def with_edits(self, edits: Iterable[Edit]) -> str:
        new = apply(self.text, edits)
        return new.replace("\n", "\r\n") if "\r\n" in self.source.text else new
