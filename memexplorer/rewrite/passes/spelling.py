"""Pieces of new code, and the change that puts one expression in place of another."""

import ast
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..code import emit
from ..code.conditions import Condition
from ..code.emit import BlockedError, code_of, operand
from ..code.text import Edit, Lines, Text
from ..graph import Visit
from ..model.prices import Prices
from . import guards
from .change import Change
from .site import Site
from .steps import is_displayed, parent_of


class Spelling(NamedTuple):
    """What a rule puts in place of an expression."""

    code: str
    message: str
    guards: list[Condition]
    prepares: bool = False
    prices: Prices = ()
    rounds: bool = False  # it may round differently


def spelt(kind: str, site: Site, visit: Visit, tree: Any, found: Spelling) -> Change:
    """Returns the change that respells an expression, with the guards that any respelling needs."""
    code = _with_expression(visit, tree, found.code, site.room(visit))
    if kind != "lists":
        guards.need_named_leaves(visit, [tree])
    terms = [*guards.of_respelling(site, visit, tree, found.code), *found.guards]
    terms += guards.options(site, visit, guards.inputs_of([visit], [tree]))
    change = Change(kind, found.message, [visit], code, terms, reorders=True)
    if found.rounds:
        change.rounds = [visit.nodes[tree]]
    change.prepares, change.prices = found.prepares, found.prices
    return change


def _with_expression(visit: Visit, tree: ast.expr, new: str, room: int) -> str:
    """Returns a statement's code with `new` in place of one expression."""
    text, statement = visit.text, visit.statement
    new_tree, parent = ast.parse(new, mode="eval").body, parent_of(statement, tree)
    is_term = _is_sum(parent) and not _is_sum(new_tree)
    is_item = isinstance(parent, ast.stmt | ast.keyword | ast.Tuple)
    is_loose = is_term or is_item or tree in getattr(parent, "args", ())
    code = code_of(text, [statement], [text.rename(tree, new if is_loose else operand(new))])
    is_assigned = parent is statement and hasattr(parent, "targets")
    if is_assigned and isinstance(new_tree, ast.Call) and max(map(len, code.split("\n"))) > room:
        code = emit.statement(text.head_of(statement), new, room)
        return emit.with_comments(code, emit.comments_in(text, statement))
    return code


def _is_sum(tree: ast.AST) -> bool:
    return isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Add | ast.Sub)


def length_of(code: str, axis: int) -> str:
    """Returns code for the length of an array along one axis."""
    return f"{operand(code)}.shape[{axis}]" if axis else f"len({code})"


def part_of(code: str, axis: int, rows: str) -> str:
    """Returns code that indexes an array along one axis."""
    return f"{operand(code)}[{':, ' * axis}{rows}]"


def starts_of(length: str, step: int, *, needs_a_turn: bool) -> str:
    """Returns code for where each block starts. With `needs_a_turn`, an empty axis has one too."""
    return f"range(0, max({length}, 1), {step})" if needs_a_turn else f"range(0, {length}, {step})"


def tuple_of(codes: list[str]) -> str:
    return f"({codes[0]},)" if len(codes) == 1 else f"({', '.join(codes)})"


def deleting(*names: str) -> str:
    return f"del {', '.join(dict.fromkeys(names))}"


def deleting_below(text: Text, statement: ast.stmt, names: Iterable[str]) -> Lines:
    """Returns the edit that deletes some variables after a statement, and raises if none can."""
    if is_displayed(text, statement):
        raise BlockedError
    line = (statement.end_lineno or 0) + 1
    return Lines(line, line, text.indent(statement) + deleting(*sorted(names)))


def with_keyword(text: Text, call: ast.Call, keyword: str) -> Edit:
    """Returns the edit that adds a keyword argument to a call that has some arguments."""
    end = text.end(max([*call.args, *call.keywords], key=text.end))
    inside = text.text[end : text.end(call) - 1]
    end += inside.rfind(")") + 1  # the last argument may stand in parentheses
    return Edit(end, end, f", {keyword}")
