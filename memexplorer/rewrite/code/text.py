"""One version of a cell or file: its lines and its tree together."""

import ast
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...core.operands import Source, parse
from ...core.stacks import split_lines

WIDTH = 88  # of the lines that we write
MARK = re.compile(r"\s*# \N{SECTION SIGN}cell (\d+)")  # starts a cell, where cells are joined
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
EXITS = (ast.Break, ast.Continue, ast.Return, ast.Raise)
_GROUPING = re.compile(r"(?:[-+*/%@&|^~<>=,(]\s*|return +)(\(\s*)\Z")
_CLOSING = re.compile(r"\s*\)")


class Edit(NamedTuple):
    """Puts `text` in place of the characters from `start` up to `end`."""

    start: int
    end: int
    text: str


class Lines(NamedTuple):
    """Puts `code` in place of the lines from `first` up to `end`, which may be none."""

    first: int
    end: int
    code: str


@functools.lru_cache(8192)
def walk(tree: ast.AST) -> tuple[ast.AST, ...]:
    """Returns what `ast.walk` yields, from a cache."""
    return tuple(ast.walk(tree))


def assigned_name(statement: ast.AST) -> str | None:
    """Returns the `y` of `y = ...`, and None for any other statement."""
    match statement:
        case ast.Assign([ast.Name(name)]):
            return name
    return None


def base_of(tree: ast.expr) -> ast.expr:
    """Returns the `a` of `a[1:][:, None]`."""
    return base_of(tree.value) if isinstance(tree, ast.Subscript) else tree


def root_of(tree: ast.AST) -> ast.AST:
    """Returns the `a` of `a.rows[0].T`. Unlike `base_of`, it goes through attributes too."""
    return root_of(tree.value) if isinstance(tree, ast.Subscript | ast.Attribute) else tree


def root_name(tree: ast.AST) -> str:
    """Returns the variable that an expression is a part of, or "" if there is none."""
    return root.id if isinstance(root := root_of(tree), ast.Name) else ""


def is_parted(text: "Text", earlier: ast.stmt, later: ast.stmt) -> bool:
    """Whether a cell ends between two statements, where a text is a whole notebook."""
    return any(map(MARK.fullmatch, text.lines[earlier.end_lineno : later.lineno - 1]))


def is_path(tree: ast.AST) -> bool:
    """Whether it is a name, or an attribute or a constant item of such a path."""
    if isinstance(tree, ast.Subscript):
        return isinstance(tree.slice, ast.Constant) and is_path(tree.value)
    return is_path(tree.value) if isinstance(tree, ast.Attribute) else isinstance(tree, ast.Name)


def first_line_of(tree: Any) -> int:
    """Returns the line on which a node starts, counting its decorators."""
    return int(min(node.lineno for node in (tree, *getattr(tree, "decorator_list", ()))))


def last_name(tree: ast.AST | None) -> str:
    """Returns the `f` of `f` or of `a.b.f`, and "" for any other expression."""
    if isinstance(tree, ast.Attribute):
        return tree.attr
    return tree.id if isinstance(tree, ast.Name) else ""


def is_simple(statement: ast.AST) -> bool:
    """Whether a statement has no block inside it."""
    return not hasattr(statement, "body") and not isinstance(statement, ast.Match)


def blocks_of(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(part, name, None), list) and block:
                yield block


class Text:
    """A text with its tree. `source` is the cell or file as it ran, and `text` may be edited."""

    def __init__(self, source: Source, text: str) -> None:
        self.source, self.lines = source, split_lines(text)
        self.text = "\n".join(self.lines)
        self.tree = parse(self.text)
        self._starts = [0, *itertools.accumulate(len(line) + 1 for line in self.lines)]
        self.home: dict[ast.AST, tuple[Any, list[ast.stmt]]] = {}  # a statement's owner and block
        self.position: dict[ast.AST, int] = {}  # in that block
        pending: list[ast.AST] = [self.tree]
        for owner in pending:
            for block in blocks_of(owner):
                for position, statement in enumerate(block):
                    self.home[statement], self.position[statement] = (owner, block), position
                pending += block

    def _offset(self, line: int, column: int) -> int:
        """Returns the index in the text of a node's column, which counts bytes of UTF-8."""
        if not (text := self.lines[line - 1]).isascii():
            column = len(text.encode(errors="replace")[:column].decode(errors="ignore"))
        return self._starts[line - 1] + column

    def start(self, node: Any) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self._offset(node.end_lineno, node.end_col_offset)

    def between(self, start: int, end: int, edits: Iterable[Edit] = ()) -> str:
        """Returns a stretch of the text, with the outermost of the edits that lie in it made."""
        pieces = []
        for edit in sorted(edits, key=lambda edit: (edit.start, -edit.end)):
            if start <= edit.start and edit.end <= end:
                pieces += [self.text[start : edit.start], edit.text]
                start = edit.end
        return "".join(pieces) + self.text[start:end]

    def of(self, node: ast.AST, edits: Iterable[Edit] = ()) -> str:
        """Returns a node's code, with the edits that lie in it made."""
        return self.between(self.start(node), self.end(node), edits)

    def span(self, first: int, last: int, edits: Iterable[Edit] = ()) -> str:
        """Returns the lines from `first` to `last`, both included, with these edits made."""
        return self.between(self._starts[first - 1], self._starts[last] - 1, edits)

    def replace(self, node: ast.AST, code: str) -> Edit:
        return Edit(self.start(node), self.end(node), code)

    def rename(self, node: Any, code: str) -> Edit:
        """Returns an edit that replaces an operand, and any parentheses that only group it."""
        start, end = self.start(node), self.end(node)
        opening = _GROUPING.search(self.text, max(start - 80, 0), start)
        if opening and (closing := _CLOSING.match(self.text, end)):
            return Edit(opening.start(1), closing.end(), code)
        return Edit(start, end, code)

    def indent(self, node: Any) -> str:
        line: str = self.lines[node.lineno - 1]
        return line[: len(line) - len(line.lstrip())]

    def ahead_of(self, statement: ast.stmt) -> str:
        """Returns what stands before a statement on its first line."""
        return self.text[self._starts[statement.lineno - 1] : self.start(statement)]

    def head_of(self, statement: Any) -> str:
        """Returns what stands before a statement's value, such as `y = ` or `return `."""
        head = self.between(self.start(statement), self.start(statement.value)).rstrip("( \n")
        is_tight = head.endswith("=") and " " not in head  # as in `y=`
        return head if is_tight else f"{head} ".lstrip()

    def comment(self, statement: Any) -> str:
        """Returns what follows a statement on its last line."""
        return self.text[self.end(statement) : self._starts[statement.end_lineno] - 1].rstrip()

    def owns_its_lines(self, statement: ast.stmt) -> bool:
        """Whether a statement shares its lines with nothing but a comment."""
        is_first = statement.col_offset == len(self.indent(statement))
        return is_first and self.comment(statement).strip()[:1] in ("", "#")

    def first_line(self, statement: ast.stmt) -> int:
        """Returns a statement's first line, counting decorators and comments right above it."""
        line = first_line_of(statement)
        block, position = self.home[statement][1], self.position[statement]
        floor = block[position - 1].end_lineno or 0 if position else 0
        while line - 1 > floor and self.lines[line - 2].lstrip().startswith("#"):
            if self.lines[line - 2].startswith(("#!", "# -*-", "# coding")):
                break
            line -= 1
        return line

    def around(self, statement: ast.AST) -> Iterator[tuple[Any, Any, list[ast.stmt]]]:
        """Yields a statement, its owner and its block; then the same for the owner, and so on."""
        while statement in self.home:
            owner, block = self.home[statement]
            yield statement, owner, block
            statement = owner

    def scope(self, statement: ast.AST) -> Any:
        """Returns the innermost function, class or module around a statement."""
        owners = (owner for _, owner, _ in self.around(statement))
        return next(o for o in owners if isinstance(o, (*FUNCTIONS, ast.ClassDef, ast.Module)))

    @functools.cached_property
    def functions(self) -> dict[str, list[ast.FunctionDef | ast.Lambda]]:
        """The functions of each name, in the order of the text."""
        found: dict[str, list[Any]] = {}
        trees = (node for node in walk(self.tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
        for tree in sorted(trees, key=lambda tree: (tree.lineno, tree.col_offset)):
            found.setdefault(getattr(tree, "name", "<lambda>"), []).append(tree)
        return found

    @functools.cached_property
    def withs(self) -> list[ast.With]:
        return sorted((s for s in self.home if isinstance(s, ast.With)), key=lambda s: s.lineno)


@functools.lru_cache(128)
def text_of(source: Source, text: str | None = None) -> Text:
    return Text(source, source.text if text is None else text)
