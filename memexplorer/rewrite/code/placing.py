"""Moves each condition of our guards as far up as it holds, so that it is tested only once."""

import ast
import functools
import itertools
from collections.abc import Container, Iterator
from typing import NamedTuple

from .assertion import Asserts
from .conditions import OVERLAP, Condition
from .liveness import bound, reads, stores_in, writes
from .text import EXITS, LOOPS, Lines, Text, is_parted, is_simple, last_name, walk

# The attributes that a condition may ask about without reading an array's data.
_QUESTIONS = {"shape", "ndim", "dtype", "kind", "strides"}
_QUESTIONS |= {"ndarray", "may_share_memory", "result_type"}
_OF_ARRAYS = ("type", "len", "may_share_memory", OVERLAP)
_IN_A_LOOP = 3  # lines that a guard costs for each loop around it
_DEFINING = (ast.FunctionDef, ast.Import, ast.ImportFrom)

Homes = dict[ast.stmt, list[Condition]]  # what to assert above a statement, or in place of a guard


class Passable(NamedTuple):
    """The code of the statements that a guard may go above."""

    quiet: Container[str] = ()  # even if there is no other guard to join
    inert: Container[str] = ()  # even if it is about an attribute, unless they name and set that
    calls_reshape: bool = False  # some function reshapes an array in place, so any call may

    def is_harmless(self, code: str) -> bool:
        return code in self.quiet or code in self.inert


def with_edits(text: Text, edits: list[Lines]) -> str:
    """Returns an edited text. Of edits at one line, the later in the list lands higher."""
    lines = list(text.lines)
    for edit in sorted(edits, key=lambda edit: -edit.first):
        lines[edit.first - 1 : edit.end - 1] = edit.code.split("\n") if edit.code else []
    return "\n".join(lines)


def gathered(
    asserts: Asserts, text: Text, function: str, passable: Passable, step: str, *, may_fold: bool
) -> list[Lines]:
    """Returns the edits that gather the guards in a function, or with "" those at the top level.

    `step` indents a guard's further lines.
    """
    guards = _guards_in(asserts, text, function)
    homes: Homes = {}
    for guard, conditions in guards.items():
        routes = {c: list(_places(text, guards, guard, c, passable)) for c in conditions}
        for places, group in _settle(routes, homes):
            quiet = {s for s in places if s in guards or passable.is_harmless(text.of(s))}
            passed = itertools.takewhile(quiet.__contains__, places[1:])
            highest = [places[0], *passed][-1]
            homes[highest if _is_a_head(text, highest, guards) else places[0]] = group
    edits = []
    for statement in guards | homes:
        if (conditions := homes.get(statement, [])) == guards.get(statement):
            continue
        indent = text.indent(statement)
        code = asserts.write(conditions, indent, step, may_fold=may_fold) if conditions else ""
        if statement in guards:
            edits.append(Lines(statement.lineno, (statement.end_lineno or 0) + 1, code))
        else:
            edits.append(Lines(line := text.first_line(statement), line, code))
    return edits


def _is_a_head(text: Text, statement: ast.stmt, guards: Homes) -> bool:
    """Whether a guard reads well above it. Amid the user's lines, it would seem a stray."""
    _, owner, block = next(text.around(statement))
    if statement in guards or not isinstance(owner, ast.Module):
        return True
    above = block[: text.position[statement]][-1:]
    return not above or isinstance(above[0], _DEFINING) or is_parted(text, above[0], statement)


def _settle(
    routes: dict[Condition, list[list[ast.stmt]]], homes: Homes
) -> list[tuple[list[ast.stmt], list[Condition]]]:
    """Adds a guard's conditions to the `homes` above it, unless one of those has them already.

    It returns the others in a group for each block, with the places that suit all of the group.
    """
    left: dict[ast.stmt, tuple[list[ast.stmt], list[Condition]]] = {}
    for condition, (*inner, places) in routes.items():
        if any(condition in homes.get(s, ()) for s in itertools.chain(places, *inner)):
            continue
        if taken := [statement for statement in places if statement in homes]:
            homes[taken[-1]].append(condition)
        else:
            common, group = left.get(places[0], (places, []))
            left[places[0]] = min(common, places, key=len), [*group, condition]
    return list(left.values())


def _places(
    text: Text, guards: Homes, guard: ast.stmt, condition: Condition, passable: Passable
) -> Iterator[list[ast.stmt]]:
    """Yields the statements above which a condition means the same, from the lowest up.

    There is a list for the guard's own block, and one more for each loop that it can leave.
    """
    names, numbers = reads(condition.tree), _numbers_in(condition.tree)
    is_movable = not any(map(_is_an_item, walk(condition.tree)))
    attributes, inert = attributes_in(condition), passable.inert

    def keeps(statement: ast.stmt) -> bool:
        if attributes and not _keeps_attributes(text, statement, attributes, inert, guards):
            return False
        if isinstance(statement, _DEFINING):
            return is_movable and names.isdisjoint(bound(statement))
        is_steady = not reshapes(statement, calls=passable.calls_reshape)
        return is_movable and is_steady and _keeps(statement, names, numbers)

    for inner, owner, block in text.around(guard):
        places = [inner]
        for earlier in reversed(block[: text.position[inner]]):
            may_pass = earlier in guards or keeps(earlier)
            if not may_pass or is_parted(text, earlier, places[-1]):  # a cell may run alone
                break
            places.append(earlier)
        yield places
        if not (isinstance(owner, LOOPS) and block is owner.body and keeps(owner)):
            return


def _keeps(statement: ast.stmt, names: frozenset[str], numbers: set[str]) -> bool:
    """Whether a statement leaves these variables as they were, and never leaves its block."""
    is_plain = is_simple(statement) or isinstance(statement, LOOPS)
    if not is_plain or names & stores_in(statement) or numbers & writes(statement):
        return False
    return not any(isinstance(node, EXITS) for node in walk(statement))


@functools.lru_cache(4096)
def reshapes(tree: ast.AST, *, calls: bool = False) -> bool:
    """Whether code may give an array another shape or dtype in place, under any of its names.

    With `calls`, any call may.
    """
    for node in walk(tree):
        match node:
            case ast.Attribute(owner, name, ast.Store()) if name in _QUESTIONS:
                if last_name(owner) != "self":  # we follow no class that is derived from an array
                    return True
            case ast.Attribute(attr="resize") | ast.Constant("resize"):
                return True
            case ast.Call(ast.Name("setattr"), [_, ast.Constant(name), _]) if name in _QUESTIONS:
                return True
            case ast.Call() if calls:
                return True
    return False


def clutter(asserts: Asserts, text: Text, function: str) -> int:
    """Returns how many lines a function's guards should cost, besides those that they take.

    An author keeps one guard of one line. Any further line counts double, and more in a loop.
    """
    guards = _guards_in(asserts, text, function)
    lines = sum((guard.end_lineno or 0) + 1 - guard.lineno for guard in guards)
    owners = (owner for guard in guards for _, owner, _ in text.around(guard))
    return max(lines - 1, 0) + _IN_A_LOOP * sum(isinstance(owner, LOOPS) for owner in owners)


def _guards_in(asserts: Asserts, text: Text, function: str) -> Homes:
    every = sorted((s for s in text.home if isinstance(s, ast.Assert)), key=text.start)
    own = (s for s in every if getattr(text.scope(s), "name", "") == function)
    return {
        statement: conditions
        for statement in own
        if text.owns_its_lines(statement) and (conditions := asserts.conditions_in(statement))
    }


def _numbers_in(tree: ast.AST) -> set[str]:
    """Returns the variables that a condition reads as numbers, which even `+=` changes."""
    nodes = walk(tree)
    asked = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    calls = (n for n in nodes if isinstance(n, ast.Call) and last_name(n.func) in _OF_ARRAYS)
    asked |= {argument for call in calls for argument in call.args}
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in asked}


def _is_an_item(tree: ast.AST) -> bool:
    """Whether it is like `layers[0]`, which many a statement may point at another array."""
    if isinstance(tree, ast.Subscript):
        return getattr(tree.value, "attr", "") not in ("shape", "strides")
    return False


def attributes_in(condition: Condition) -> set[str]:
    """Returns the attributes of the user's objects that a condition reads, as in `self.u`."""
    return {n.attr for n in walk(condition.tree) if isinstance(n, ast.Attribute)} - _QUESTIONS


def _keeps_attributes(
    text: Text, statement: ast.stmt, attributes: set[str], inert: Container[str], guards: Homes
) -> bool:
    """Whether a statement leaves the attributes of these names as they were, in every object."""
    nodes = walk(statement)
    changed = (n for n in nodes if isinstance(n, ast.Attribute) and not isinstance(n.ctx, ast.Load))
    if any(node.attr in attributes | _QUESTIONS for node in changed):
        return False
    inside = (node for node in nodes if isinstance(node, ast.stmt) and node not in guards)
    return all(_counts(s) or text.of(s) in inert for s in inside)


def _counts(statement: ast.stmt) -> bool:
    """Whether it is a loop over a range, with no other call in its head."""
    head = walk(statement.iter) if isinstance(statement, ast.For) else ()
    callees = {last_name(node.func) for node in head if isinstance(node, ast.Call)}
    return "range" in callees and callees <= {"range", "len", "max"}
