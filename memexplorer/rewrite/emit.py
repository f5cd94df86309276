"""From a change to the smallest edit of the user's text: its names, layout and one `assert`."""

import ast
import io
import itertools
import keyword
import re
import tokenize
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .graph import Turn
from .liveness import reads, writes
from .text import LOOPS, Edit, Text, is_simple, walk

WIDTH = 88
EXCUSE = "written for other arrays"


class BlockedError(Exception):
    """A pass cannot make its change. The message, if there is one, tells the user why."""


class Lines(NamedTuple):
    """Puts `code` in place of the lines from `first` up to `end`, which may be none."""

    first: int
    end: int
    code: str


@dataclass(eq=False)
class Change:
    """What a pass proposes: `code`, which has no indent, in place of the statements of `turns`."""

    kind: str
    message: str
    turns: list[Turn]
    code: str
    guards: list[str] = field(default_factory=list)  # what must hold for it to be right
    helper: str = ""  # a definition for the top level
    extra: list[Lines] = field(default_factory=list)
    removes: set[str] = field(default_factory=set)  # top-level names that it leaves undefined
    price: str = ""  # a sentence, if it is a choice
    overwrites: str = ""  # the input that it writes into, as its price says
    prepares: bool = False  # it saves nothing itself, but opens the way for another change
    computes: bool = True  # or it only moves and deletes, and needs no trial
    reorders: bool = False  # it adds or multiplies in another order
    tile: tuple[int, int] | None = None  # the length of a tile, and of the axis
    retiled: Callable[[int], str] | None = None  # gives its code for another length of tile

    @property
    def text(self) -> Text:
        return self.turns[0].text

    @property
    def statements(self) -> list[ast.stmt]:
        return [turn.statement for turn in self.turns]

    @property
    def old_code(self) -> str:
        return code_of(self.text, self.statements)

    @property
    def key(self) -> tuple[str, str, str]:
        """Names it, wherever other changes have moved its statements."""
        return self.kind, self.old_code, self.code

    def applied(self) -> str:
        text, statements = self.text, self.statements
        if not all(map(text.owns_its_lines, statements)) and self.kind != "layout":
            raise BlockedError
        if any(_has_long_string(statement) for statement in statements):
            raise BlockedError("a string there has several lines")
        first, end = statements[0].lineno, (statements[-1].end_lineno or 0) + 1
        edits = [Lines(first, end, indented(self.code, text.indent(statements[0]))), *self.extra]
        frame = self.turns[0].frame
        may_fold = {"all", "any"}.isdisjoint([*frame.globals, *frame.locals, *writes(text.tree)])
        may_fold &= "each" not in frame.locals
        edits += _guard(text, statements[0], self.guards, may_fold) if self.guards else []
        edits += [_definition(text, statements[0], self.helper)] if self.helper else []
        lines = list(text.lines)
        # Of edits at one line, the later in the list lands higher.
        for edit in sorted(edits, key=lambda edit: -edit.first):
            lines[edit.first - 1 : edit.end - 1] = edit.code.split("\n") if edit.code else []
        return "\n".join(lines)


def _has_long_string(statement: ast.stmt) -> bool:
    strings = (n for n in walk(statement) if isinstance(n, ast.Constant | ast.JoinedStr))
    return any(n.lineno != n.end_lineno for n in strings)


def indented(code: str, indent: str = "    ") -> str:
    return "\n".join(indent + line if line.strip() else line for line in code.split("\n"))


def dedented(code: str, indent: str) -> str:
    return "\n".join(line.removeprefix(indent) for line in code.split("\n"))


def code_of(text: Text, statements: list[ast.stmt], edits: Iterable[Edit] = ()) -> str:
    """Statements with their comments and without their indent."""
    lines = text.span(statements[0].lineno, statements[-1].end_lineno or 0, edits)
    return dedented(lines, text.indent(statements[0]))


def piece(text: Text, tree: ast.expr, edits: Iterable[Edit] = ()) -> str:
    """An expression's code, fit to stand by itself."""
    code = text.of(tree, edits)
    return one_line(code) if "\n" in code else code


def one_line(code: str) -> str:
    if "#" in code:
        return ast.unparse(ast.parse(f"({code}\n)", mode="eval"))
    code = re.sub(r"(?<=[(\[])\s*\n\s*|\s*\n\s*(?=[)\]])", "", code.replace("\\\n", "\n"))
    return re.sub(r"\s*\n\s*", " ", code)


def operand(code: str) -> str:
    """With parentheses, unless it binds as tightly as a name."""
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
    if len(comments) == 1 and "\n" not in code and len(code + comments[0]) < WIDTH:
        return f"{code}  {comments[0]}"
    return "\n".join([*comments, code])


def call(head: str, arguments: list[str], room: int, tail: str = "") -> str:
    """`head(arguments)`, over several lines where it would take more than `room` columns."""
    if len(whole := f"{head}({', '.join(arguments)}){tail}") <= room:
        return whole
    lines = [""]
    for argument in arguments:
        if lines[-1] and len(lines[-1]) + len(argument) + 5 > room:
            lines.append("")
        lines[-1] += f"{argument}, "
    return "\n".join([f"{head}(", *(f"    {line.rstrip()}" for line in lines), f"){tail}"])


def statement(head: str, code: str, room: int) -> str:
    """`head` and an expression, broken at its loosest operators where it is too long."""
    if len(head) + len(code) <= room:
        return head + code
    tree = ast.parse(f"({code})", mode="eval").body
    if isinstance(tree, ast.Call):
        arguments = [ast.unparse(argument) for argument in (*tree.args, *tree.keywords)]
        if len(function := head + ast.unparse(tree.func)) < room:
            return call(function, arguments, room)
    if opened := _opened(head, tree, room):
        return "\n".join(opened)
    lines = _broken(tree, room - 4)
    return "\n".join([f"{head}(", *(f"    {line}" for line in lines), ")"])


_LEVELS = {
    ast.Add: ("+", 0),
    ast.Sub: ("-", 0),
    ast.Mult: ("*", 1),
    ast.Div: ("/", 1),
    ast.MatMult: ("@", 1),
}


def _opened(head: str, tree: ast.expr, room: int) -> list[str]:
    """A product whose last factor is a long sum, with only that sum on lines of its own."""
    match tree:
        case ast.BinOp(
            left, ast.Mult() | ast.Div() as op, ast.BinOp(op=ast.Add() | ast.Sub()) as last
        ):
            first = ast.unparse(ast.BinOp(left, op, ast.Name("_"))).removesuffix("_")
            if len(head + first) < room:
                return [
                    f"{head}{first}(",
                    *(f"    {line}" for line in _broken(last, room - 4)),
                    ")",
                ]
    return []


def _broken(tree: ast.expr, room: int) -> list[str]:
    if len(whole := ast.unparse(tree)) <= room:
        return [whole]
    if isinstance(tree, ast.Call):
        arguments = [ast.unparse(argument) for argument in (*tree.args, *tree.keywords)]
        return call(ast.unparse(tree.func), arguments, room).split("\n")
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
            lines += [f"{sign}(", *(f"    {line}" for line in _broken(term, room - 4)), ")"]
    return lines


def unused(names: str, *taken: Container[str]) -> str:
    """The first of some names that is free; failing that, the first with a number."""
    choices = names.split()
    numbered = (f"{choices[0]}{number}" for number in itertools.count(2))
    is_free = lambda name: not keyword.iskeyword(name) and not any(name in t for t in taken)  # noqa: E731
    return next(filter(is_free, itertools.chain(choices, numbered)))


def _definition(text: Text, first: ast.stmt, helper: str) -> Lines:
    """A helper goes above the outermost statement that uses it."""
    body, index = text.tree.body, text.position[list(text.around(first))[-1][0]]
    while index and _belongs_to_the_next(body[index - 1], body[index]):
        index -= 1
    line = text.first_line(body[index])
    previous = text.lines[line - 2] if line > 1 else ""
    gap = "\n" if previous.strip() and not previous.startswith("%%") else ""
    is_spaced = line > 2 and not previous and not text.lines[line - 3]
    return Lines(line, line, f"{gap}{helper}\n" + "\n" * is_spaced)


def _belongs_to_the_next(statement: ast.stmt, following: ast.stmt) -> bool:
    starts_a_total = isinstance(following, ast.For) and ast.unparse(statement).endswith(" = 0")
    return is_guard(statement) or starts_a_total or statement.end_lineno == following.lineno


def is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assert) and getattr(statement.msg, "value", None) == EXCUSE


def _keeps(statement: ast.stmt, names: set[str]) -> bool:
    """Whether the names are the same arrays after a statement, and all that reaches it goes on."""
    nodes = walk(statement)
    updated = {n.target for n in nodes if isinstance(n, ast.AugAssign)}
    bound = set().union(*(writes(n) for n in nodes if isinstance(n, ast.Name) and n not in updated))
    return not (names & bound or any(isinstance(n, ast.Return | ast.Raise) for n in nodes))


def _guard(text: Text, first: ast.stmt, conditions: list[str], may_fold: bool) -> list[Lines]:
    """An `assert` ahead of the loops around a statement; or more terms for one that is there."""
    trees = [ast.parse(condition, mode="eval").body for condition in conditions]
    names = set().union(*map(reads, trees))
    is_movable = not any(
        isinstance(n, ast.Subscript | ast.Attribute) and _is_data(n) for t in trees for n in walk(t)
    )
    place: ast.stmt = first
    for inner, owner, block in text.around(first):
        place = inner
        for earlier in reversed(block[: text.position[inner]]):
            if isinstance(earlier, ast.Assert) and is_guard(earlier):
                known = getattr(earlier.test, "values", [earlier.test])
                old = [each for term in known for each in _unchained(term, piece(text, term))]
                code = _assertion([*old, *conditions], text.indent(earlier), may_fold)
                return [Lines(earlier.lineno, (earlier.end_lineno or 0) + 1, code)]
            if not (
                is_movable
                and _keeps(earlier, names)
                and (is_simple(earlier) or isinstance(earlier, LOOPS))
            ):
                break
        if not (is_movable and isinstance(owner, LOOPS) and block is owner.body):
            break
        if not (_keeps(owner, names) and place.col_offset == len(text.indent(place))):
            break
    if place.col_offset != len(text.indent(place)):
        raise BlockedError
    line = text.first_line(place)
    return [Lines(line, line, _assertion(conditions, text.indent(place), may_fold))]


def _is_data(tree: ast.Attribute | ast.Subscript) -> bool:
    """Whether it is a path such as `self.u`, which a call may point at another array."""
    if isinstance(tree, ast.Subscript):
        return getattr(tree.value, "attr", "") != "shape"
    asked = ("shape", "ndim", "dtype", "kind", "ndarray", "may_share_memory", "result_type")
    return tree.attr not in asked


_FOLDED = re.compile(r"(all|not any)\((.*) for (each) in \((.*)\)\)")
_SUBJECTS = (
    r"(?<=^type\()[\w.]+(?=\) is )",
    r"^[\w.]+?(?=\.(?:dtype|ndim)[ .])",
    r"(?<=, )[\w.]+(?=\)$)",
)


def _unfolded(term: str) -> list[str]:
    if not (match := _FOLDED.fullmatch(term)):
        return [term]
    test = match[2] if match[1] == "all" else f"not {match[2]}"
    return [re.sub(r"\beach\b", name, test) for name in match[4].split(", ")]


def _folded(conditions: list[str]) -> list[str]:
    """One condition on many arrays becomes a loop over them."""
    groups: dict[str, list[str]] = {}
    for condition in dict.fromkeys(conditions):
        found = (re.search(pattern, condition) for pattern in _SUBJECTS)
        match = (
            next(filter(None, found), None)
            if condition.count(" == ") < 2 and "result_type" not in condition
            else None
        )
        key = f"{condition[: match.start()]}each{condition[match.end() :]}" if match else condition
        groups.setdefault(key, []).append(match[0] if match else "")
    terms = []
    for key, names in groups.items():
        if len(names) < (3 if key.startswith("not ") else 4):
            terms += [re.sub(r"\beach\b", name, key) if name else key for name in names]
        else:
            head = f"not any({key.removeprefix('not ')}" if key.startswith("not ") else f"all({key}"
            terms.append(f"{head} for each in ({', '.join(names)}))")
    return terms


def _unchained(term: ast.expr, code: str) -> list[str]:
    if not isinstance(term, ast.Compare) or len(term.ops) < 2:
        return _unfolded(code)
    sign = " is " if isinstance(term.ops[0], ast.Is) else " == "
    *others, last = code.split(sign)
    return [sign.join([other, last]) for other in others]


def _assertion(conditions: list[str], indent: str, may_fold: bool) -> str:
    """Chains that end alike, such as `a.ndim == 2` and `b.ndim == 2`, become one."""
    chains: dict[tuple[str, str], dict[str, None]] = {}
    for condition in _folded(conditions) if may_fold else conditions:
        tree, sign = ast.parse(condition, mode="eval").body, ""
        if isinstance(tree, ast.Compare) and len(tree.ops) == 1:
            sign = {ast.Eq: " == ", ast.Is: " is "}.get(type(tree.ops[0]), "")
        *terms, last = condition.split(sign) if sign else [condition]
        chains.setdefault((sign, last), {}).update(dict.fromkeys(terms))
    terms = [sign.join([*others, last]) for (sign, last), others in chains.items()]
    code = f'assert {" and ".join(terms)}, "{EXCUSE}"'
    if len(indent + code) > WIDTH:
        lines = [terms[0]]
        for term in terms[1:]:
            if len(indent + lines[-1] + term) + 9 > WIDTH:
                lines.append(f"and {term}")
            else:
                lines[-1] += f" and {term}"
        code = "\n".join(["assert (", *(f"    {line}" for line in lines), f'), "{EXCUSE}"'])
    return indented(code, indent)
