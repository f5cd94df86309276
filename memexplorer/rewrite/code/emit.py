"""From a change to the smallest edit of the user's text: with its names and layout."""

import ast
import functools
import io
import itertools
import keyword
import re
import textwrap
import tokenize
from collections.abc import Container, Iterable

from ...core.operands import parse
from .text import WIDTH, Edit, Lines, Text

_DELETION = re.compile(r"(\s*)del (\w+(?:, \w+)*)")


class BlockedError(Exception):
    """A pass cannot make its change. The message, if there is one, tells the user why."""


class TooSlowError(BlockedError):
    """A pass could make its change, but the code would then take too long."""


def indented(code: str, indent: str = "    ") -> str:
    return "\n".join(indent + line if line.strip() else line for line in code.split("\n"))


def dedented(code: str, indent: str) -> str:
    return "\n".join(line.removeprefix(indent) for line in code.split("\n"))


def code_of(text: Text, statements: list[ast.stmt], edits: Iterable[Edit] = ()) -> str:
    """Returns the code of some statements, with their comments and without their indent."""
    lines = text.span(statements[0].lineno, statements[-1].end_lineno or 0, edits)
    return dedented(lines, text.indent(statements[0]))


def piece(text: Text, tree: ast.expr, edits: Iterable[Edit] = ()) -> str:
    """Returns an expression's code on one line."""
    code = text.of(tree, edits)
    return one_line(code) if "\n" in code else code


def one_line(code: str) -> str:
    if "#" in code:
        return ast.unparse(ast.parse(f"({code}\n)", mode="eval"))
    code = re.sub(r"(?<=[(\[])\s*\n\s*|\s*\n\s*(?=[)\]])", "", code.replace("\\\n", "\n"))
    return re.sub(r"\s*\n\s*", " ", code)


def operand(code: str) -> str:
    """Returns code in parentheses, unless it binds as tightly as a name."""
    tree = ast.parse(f"({code})", mode="eval").body
    is_tight = isinstance(tree, ast.Name | ast.Call | ast.Subscript | ast.Attribute | ast.Constant)
    has_its_own = (tree.lineno, tree.col_offset) > (1, 1)
    return code if is_tight or has_its_own else f"({code})"


def comments_in(text: Text, statement: ast.stmt) -> list[str]:
    lines = text.span(statement.lineno, statement.end_lineno or 0)
    if "#" not in lines:
        return []
    tokens = tokenize.generate_tokens(io.StringIO(lines.lstrip()).readline)
    return [token.string for token in tokens if token.type == tokenize.COMMENT]


def with_comments(code: str, comments: list[str]) -> str:
    """Returns code with one comment after it, if that fits, or else with comments above it."""
    if len(comments) == 1 and "\n" not in code and len(code + comments[0]) < WIDTH:
        return f"{code}  {comments[0]}"
    return "\n".join([*comments, code])


def call(head: str, arguments: list[str], room: int, tail: str = "") -> str:
    """Returns `head(arguments)`, over several lines if it would take more than `room` columns."""
    if len(whole := f"{head}({', '.join(arguments)}){tail}") <= room:
        return whole
    lines = [""]
    for argument in arguments:
        if lines[-1] and len(lines[-1]) + len(argument) + 5 > room:
            lines.append("")
        lines[-1] += f"{argument}, "
    return "\n".join([f"{head}(", *(f"    {line.rstrip()}" for line in lines), f"){tail}"])


def statement(head: str, code: str, room: int) -> str:
    """Returns `head` and an expression, broken at its loosest operators if it is too long."""
    if "\n" in code:  # it has the user's own line breaks
        is_closed = code.split("\n")[-1].startswith((")", "]")) and len(parse(code).body) == 1
        return head + code if is_closed else enclosed(head, code, room)
    if len(head) + len(code) <= room:
        return head + code
    tree = ast.parse(f"({code})", mode="eval").body
    if chained := _chained(head, tree, room):
        return "\n".join(chained)
    if isinstance(tree, ast.Call):
        function = head + ast.unparse(tree.func)
        if len(function) < room:
            return call(function, _arguments(tree), room)
    if opened := _opened(head, tree, room):
        return "\n".join(opened)
    return "\n".join(_bracketed(head, tree, room))


def enclosed(head: str, code: str, room: int) -> str:
    """Returns `head(code)`, with the code on lines of its own if it is too long."""
    if "\n" not in code and len(head + code) + 2 <= room:
        return f"{head}({code})"
    if "\n" not in code and len(code) + 4 > room:
        code = "\n".join(_broken(ast.parse(f"({code})", mode="eval").body, room - 4))
    return f"{head}(\n{indented(code)}\n)"


def laid_out(text: Text, tree: ast.expr, edits: Iterable[Edit], room: int) -> str:
    """Returns an expression's code on one line if that fits, or else with its own line breaks."""
    first, *rest = text.of(tree, edits).split("\n")
    if len(line := piece(text, tree, edits)) <= room and not any("#" in x for x in (first, *rest)):
        return line
    indents = (len(each) - len(each.lstrip()) for each in rest if each.strip())
    margin = min([tree.col_offset, *indents])
    return "\n".join([first, *(each[margin:] for each in rest)])


def _chained(head: str, tree: ast.expr, room: int) -> list[str]:
    """Returns the lines of a method's call on a long sum or product, broken only in that."""
    match tree:
        case ast.Call(ast.Attribute(ast.BinOp() as owner, method)):
            *lines, last = _bracketed(head, owner, room)
            return [*lines, f"{last}.{method}({', '.join(_arguments(tree))})"]
    return []


def _arguments(tree: ast.Call) -> list[str]:
    return [ast.unparse(argument) for argument in (*tree.args, *tree.keywords)]


def _bracketed(head: str, tree: ast.expr, room: int) -> list[str]:
    return [f"{head}(", *(f"    {line}" for line in _broken(tree, room - 4)), ")"]


# The operators at which we break lines, with their signs and how tightly they bind.
_LEVELS = {
    ast.Add: ("+", 0),
    ast.Sub: ("-", 0),
    ast.Mult: ("*", 1),
    ast.Div: ("/", 1),
    ast.MatMult: ("@", 1),
}


def _opened(head: str, tree: ast.expr, room: int) -> list[str]:
    """Returns the lines of a product whose last factor is a long sum, broken only in that sum."""
    match tree:
        case ast.BinOp(
            left, ast.Mult() | ast.Div() as op, ast.BinOp(op=ast.Add() | ast.Sub()) as last
        ):
            first = ast.unparse(ast.BinOp(left, op, ast.Name("_"))).removesuffix("_")
            if len(head + first) < room:
                return _bracketed(head + first, last, room)
    return []


def _broken(tree: ast.expr, room: int) -> list[str]:
    if len(whole := ast.unparse(tree)) <= room:
        return [whole]
    if isinstance(tree, ast.Call):
        lines = call(ast.unparse(tree.func), _arguments(tree), room).split("\n")
        return _chained("", tree, room) or lines
    if not (isinstance(tree, ast.BinOp) and type(tree.op) in _LEVELS):
        return [whole]
    level, terms = _LEVELS[type(tree.op)][1], list[tuple[str, ast.expr]]()
    while isinstance(tree, ast.BinOp) and _LEVELS.get(type(tree.op), ("", -1))[1] == level:
        terms.insert(0, (f"{_LEVELS[type(tree.op)][0]} ", tree.right))
        tree = tree.left
    lines = []
    for sign, term in [("", tree), *terms]:
        is_tighter = isinstance(term, ast.BinOp) and (
            isinstance(term.op, ast.Pow) or _LEVELS.get(type(term.op), ("", -1))[1] > level
        )
        code = ast.unparse(term) if is_tighter else operand(ast.unparse(term))
        if len(sign + code) <= room:
            lines.append(sign + code)
        elif is_tighter and (opened := _opened(sign, term, room)):
            lines += opened
        else:
            lines += _bracketed(sign, term, room)
    return lines


def deletions(names: list[str], indent: str) -> list[str]:
    """Returns the lines that delete some variables: as few as fit, and about equally long."""
    room, listed = max(WIDTH - len(f"{indent}del "), 1), ", ".join(dict.fromkeys(names))
    wrap = functools.partial(textwrap.wrap, listed, break_long_words=False)
    count = len(wrap(room))
    ways = map(wrap, range(min(len(listed) // count, room), room + 1))
    return [f"{indent}del {row.rstrip(',')}" for row in next(w for w in ways if not w[count:])]


def with_one_deletion(text: Text, edit: Lines) -> Lines:
    """Returns an edit in which the `del` lines at its end, and one just below it, are joined."""
    lines, end = edit.code.split("\n"), edit.end
    if not (last := _DELETION.fullmatch(lines[-1])):
        return edit
    below = _DELETION.fullmatch(text.lines[end - 1]) if end <= len(text.lines) else None
    names = below[2].split(", ") if below and below[1] == last[1] else []
    end += 1 if names else 0
    while lines and (found := _DELETION.fullmatch(lines[-1])) and found[1] == last[1]:
        lines, names = lines[:-1], [*found[2].split(", "), *names]
    return Lines(edit.first, end, "\n".join([*lines, *deletions(names, last[1])]))


def unused(names: str, *taken: Container[str]) -> str:
    """Returns the first of some names that is free, or else the first with a number after it."""
    choices = names.split()
    numbered = (f"{choices[0]}{number}" for number in itertools.count(2))
    allowed = itertools.filterfalse(keyword.iskeyword, itertools.chain(choices, numbered))
    return next(name for name in allowed if not any(name in each for each in taken))


def definition(text: Text, first: ast.stmt, helper: str) -> Lines:
    """Returns the edit that puts a helper above the outermost statement that uses it."""
    body, index = text.tree.body, text.position[list(text.around(first))[-1][0]]
    while index and _belongs_to_the_next(body[index - 1], body[index]):
        index -= 1
    line = text.first_line(body[index])
    previous = text.lines[line - 2] if line > 1 else ""
    gap = "\n" if previous.strip() and not previous.startswith("%%") else ""
    is_spaced = line > 2 and not previous and not text.lines[line - 3]
    return Lines(line, line, f"{gap}{helper}\n\n" if is_spaced else f"{gap}{helper}\n")


def _belongs_to_the_next(statement: ast.stmt, following: ast.stmt) -> bool:
    starts_a_total = isinstance(following, ast.For) and ast.unparse(statement).endswith(" = 0")
    is_guard = isinstance(statement, ast.Assert)
    return is_guard or starts_a_total or statement.end_lineno == following.lineno


def above(text: Text, statement: ast.stmt, code: str) -> Edit:
    """Returns the edit that puts some code on lines of its own above a statement."""
    start = text.start(statement) - len(text.indent(statement))
    return Edit(start, start, indented(code, text.indent(statement)) + "\n")


def below(text: Text, statement: ast.stmt, code: str) -> Edit:
    """Returns the edit that puts some code on lines of its own below a statement."""
    end = text.end(statement) + len(text.comment(statement))
    return Edit(end, end, "\n" + indented(code, text.indent(statement)))
