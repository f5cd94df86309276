"""Puts one expression in place of another."""

import ast
from typing import Any, NamedTuple

from ..code import emit
from ..code.emit import BlockedError, code_of, operand
from ..code.text import Edit, Text, walk
from ..graph import Visit
from ..model.prices import Prices
from . import guards
from .change import Change
from .site import Site


class Spelling(NamedTuple):
    """What a rule puts in place of an expression."""

    code: str
    message: str
    guards: list[str]
    prepares: bool = False
    prices: Prices = ()
    rounds: bool = False  # it may round differently


def parent_of(root: ast.AST, tree: ast.AST) -> Any:
    return next(node for node in walk(root) if tree in ast.iter_child_nodes(node))


def spelt(kind: str, site: Site, visit: Visit, tree: Any, found: Spelling) -> Change:
    text, statement, room = visit.text, visit.statement, site.room(visit)
    new = ast.parse(found.code, mode="eval").body
    parent = parent_of(statement, tree)
    is_term = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add | ast.Sub)
    is_term &= not isinstance(getattr(new, "op", None), ast.Add | ast.Sub)
    is_item = isinstance(parent, ast.stmt | ast.keyword | ast.Tuple)
    is_loose = is_term or is_item or tree in getattr(parent, "args", ())
    edit = text.rename(tree, found.code if is_loose else operand(found.code))
    code = code_of(text, [statement], [edit])
    is_long = max(map(len, code.split("\n"))) > room
    if is_long and parent is statement and isinstance(new, ast.Call) and hasattr(parent, "targets"):
        code = emit.statement(text.head_of(statement), found.code, room)
        code = emit.with_comments(code, emit.comments_in(text, statement))
    if kind != "lists" and not guards.are_leaves_named(visit, [tree]):
        raise BlockedError("an operand there comes from a call, and may be of another kind")
    terms = [*guards.of_respelling(site, visit, tree, found.code), *found.guards]
    inputs = guards.inputs_of([visit], [tree])
    terms += guards.options(site, visit, inputs)
    change = Change(kind, found.message, [visit], code, terms, reorders=True)
    if found.rounds:
        change.rounds = [visit.nodes[tree]]
    change.prepares, change.prices = found.prepares, found.prices
    return change


def with_keyword(text: Text, call: ast.Call, keyword: str) -> Edit:
    end = text.end(max([*call.args, *call.keywords], key=text.end))
    inside = text.text[end : text.end(call) - 1]
    end += inside.rfind(")") + 1  # the last argument may stand in parentheses
    return Edit(end, end, f", {keyword}")
