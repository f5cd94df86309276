"""Places the conditions of a change in as few and as short `assert` statements as it can."""

import ast
import re
from typing import NamedTuple

from .conditions import OVERLAP, Condition, Need, Topic
from .liveness import reads, stores_in, writes
from .text import LOOPS, WIDTH, Lines, Text, is_parted, is_simple, last_name, walk

# The attributes that a condition may ask about without reading an array's data.
_QUESTIONS = {"shape", "ndim", "dtype", "kind", "strides"}
_QUESTIONS |= {"ndarray", "may_share_memory", "result_type"}
_OF_ARRAYS = ("type", "len", "may_share_memory", OVERLAP)
_LEAVING = (ast.Return, ast.Raise, ast.Break, ast.Continue)
_SYMMETRIC = (Need.SAME_DTYPE, Need.SAME_SHAPE, Need.APART, Need.APART_ON_GPU)
# From so many arrays on, one need of them all is shorter as a loop.
_FOLDED_FROM = {
    **dict.fromkeys((Need.TYPE, Need.DTYPE, Need.SAME_DTYPE, Need.DTYPE_KIND, Need.RANK), 4),
    **dict.fromkeys((Need.APART, Need.APART_ON_GPU), 3),
}


class _Term(NamedTuple):
    """One operand of a guard's `and`, and the conditions that it tests."""

    code: str
    conditions: list[Condition]


class _Place(NamedTuple):
    """Where a condition is to be asserted."""

    statement: ast.stmt
    is_ours: bool  # it is an `assert` that we wrote; otherwise a new one goes above it


class Asserts:
    """Writes the guards of one search, and remembers what each of them tests.

    Any other `assert` is the user's, even if an earlier plan wrote it.
    """

    def __init__(self) -> None:
        self._terms: dict[str, list[_Term]] = {}  # by the dump of each statement

    def write(
        self, conditions: list[Condition], indent: str = "", *, may_fold: bool = False
    ) -> str:
        """Returns a guard for these conditions, with its indent."""
        terms = _terms(conditions, may_fold=may_fold)
        lines = _statement("assert", terms, f', "{_message(conditions)}"', indent)
        self._terms[ast.dump(ast.parse("\n".join(lines)).body[0])] = terms
        return "\n".join(indent + line for line in lines)

    def terms_of(self, tree: ast.AST) -> list[tuple[ast.expr, list[Condition]]]:
        """Returns each term of one of our guards with its conditions, and none for other code."""
        if not (isinstance(tree, ast.Assert) and (terms := self._terms.get(ast.dump(tree)))):
            return []
        parts = tree.test.values if isinstance(tree.test, ast.BoolOp) else [tree.test]
        return [(part, term.conditions) for part, term in zip(parts, terms, strict=True)]

    def conditions_in(self, *trees: ast.AST) -> list[Condition]:
        """Returns the conditions of those statements that are our guards."""
        return [each for tree in trees for _, term in self.terms_of(tree) for each in term]


def overlap_test(xp: str) -> str:
    """Returns a helper's code. CuPy's `may_share_memory` misses a view from another library."""
    return (
        f"def {OVERLAP}(a, b):\n"
        f"    (a_start, a_end), (b_start, b_end) = {xp}.byte_bounds(a), {xp}.byte_bounds(b)\n"
        "    return a_start < b_end and b_start < a_end"
    )


def is_overlap_test(tree: ast.AST) -> bool:
    if getattr(tree, "name", "") != OVERLAP:
        return False
    xp = re.search(r"(\w+)\.byte_bounds", code := ast.unparse(tree))
    return bool(xp and code == ast.unparse(ast.parse(overlap_test(xp[1]))))


def guarding(
    asserts: Asserts, text: Text, first: ast.stmt, conditions: list[Condition], *, may_fold: bool
) -> list[Lines]:
    """Returns the edits that assert conditions before `first`. They may join older guards."""
    groups: dict[_Place, list[Condition]] = {}
    for condition in conditions:
        place = _highest(asserts, text, first, [condition])
        groups.setdefault(place if place.is_ours else _Place(first, False), []).append(condition)
    found = []
    for (statement, is_ours), terms in groups.items():
        if is_ours:
            terms = [*asserts.conditions_in(statement), *terms]
            start, end = statement.lineno, (statement.end_lineno or 0) + 1
        else:
            statement = _highest(asserts, text, first, terms).statement
            start = end = text.first_line(statement)
        code = asserts.write(terms, text.indent(statement), may_fold=may_fold)
        found.append(Lines(start, end, code))
    return found


def _highest(asserts: Asserts, text: Text, first: ast.stmt, conditions: list[Condition]) -> _Place:
    """Returns the nearest guard for conditions to join, or the outermost loop to precede."""
    trees = [condition.tree for condition in conditions]
    names = set().union(*map(reads, trees))
    numbers = set().union(*map(_numbers_in, trees))
    is_movable = not any(_is_data(node) for tree in trees for node in walk(tree))
    for inner, owner, block in text.around(first):
        for earlier in reversed(block[: text.position[inner]]):
            if is_parted(text, earlier, block[text.position[earlier] + 1]):  # a cell may run alone
                break
            if asserts.terms_of(earlier):
                return _Place(earlier, True)
            is_plain = is_simple(earlier) or isinstance(earlier, LOOPS)
            is_plain &= not (OVERLAP in names and owner is text.tree)  # its helper stands here
            if not (is_movable and is_plain and _keeps(earlier, names, numbers)):
                break
        is_in_loop = isinstance(owner, LOOPS) and block is owner.body
        if not (is_movable and is_in_loop and _keeps(owner, names, numbers)):
            break
    return _Place(inner, False)


def _keeps(statement: ast.stmt, names: set[str], numbers: set[str]) -> bool:
    """Whether a statement leaves these variables as they were, and never leaves its block."""
    is_changed = names & stores_in(statement) or numbers & writes(statement)
    return not (is_changed or any(isinstance(n, _LEAVING) for n in walk(statement)))


def _numbers_in(tree: ast.AST) -> set[str]:
    """Returns the variables that a condition reads as numbers, which even `+=` changes."""
    nodes = walk(tree)
    asked = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    calls = (n for n in nodes if isinstance(n, ast.Call) and last_name(n.func) in _OF_ARRAYS)
    asked |= {argument for call in calls for argument in call.args}
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in asked}


def _is_data(tree: ast.AST) -> bool:
    """Whether it is a path such as `self.u`, which a call may point at another array."""
    if isinstance(tree, ast.Subscript):
        return getattr(tree.value, "attr", "") not in ("shape", "strides")
    return isinstance(tree, ast.Attribute) and tree.attr not in _QUESTIONS


def _distinct(conditions: list[Condition]) -> list[Condition]:
    """Returns the conditions without those that another one implies."""
    exact = (each for each in conditions if each.need is Need.DTYPE)
    inexact = (each for each in exact if str(each.argument).startswith(("float", "complex")))
    implied = {Need.DTYPE_KIND.of(each.subject, str(each.argument)[0]) for each in inexact}
    found: dict[object, Condition] = {}
    for each in conditions:
        pair = (each.need, frozenset([each.subject, each.argument]))
        found.setdefault(pair if each.need in _SYMMETRIC else each.code, each)
    return [each for each in found.values() if each not in implied]


def _folded(conditions: list[Condition]) -> list[list[Condition]]:
    """Groups the conditions that one loop over their subjects can test. Others stay alone."""
    groups: dict[Condition, list[Condition]] = {}
    for each in conditions:
        may_fold = each.need in _FOLDED_FROM and each.subject.replace(".", "").isidentifier()
        key = each._replace(subject="each") if may_fold else each
        groups.setdefault(key, []).append(each)
    found = []
    for key, group in groups.items():
        found += [group] if len(group) >= _FOLDED_FROM.get(key.need, 1) else [[c] for c in group]
    return found


def _loop(group: list[Condition]) -> _Term:
    each, subjects = group[0]._replace(subject="each"), ", ".join(c.subject for c in group)
    head = f"not any({each.sides[1]}" if each.need.sign == "not" else f"all({each.code}"
    return _Term(f"{head} for each in ({subjects}))", group)


def _chain(group: list[Condition]) -> _Term:
    """Joins equations that end alike, such as `a.ndim == 2` and `b.ndim == 2`."""
    *others, last = group
    return _Term(f" {last.need.sign} ".join([*(c.sides[0] for c in others), last.code]), group)


def _terms(conditions: list[Condition], *, may_fold: bool) -> list[_Term]:
    """Returns the shortest terms that say the same as these conditions."""
    conditions = _distinct(conditions)
    terms: dict[object, _Term] = {}
    for group in _folded(conditions) if may_fold else [[each] for each in conditions]:
        first = group[0]
        if group[1:]:
            terms[first] = _loop(group)
        else:
            key = (first.need.sign, first.sides[1]) if first.need.is_equation else first
            terms[key] = _chain([*terms[key].conditions, first] if key in terms else group)
    return list(terms.values())


def _statement(head: str, terms: list[_Term], tail: str, indent: str) -> list[str]:
    """Returns the lines of an `assert` or an `if`, which leave room for the indent."""
    first, *others = (term.code for term in terms)
    if len(indent + (line := f"{head} {' and '.join([first, *others])}{tail}")) <= WIDTH:
        return [line]
    lines = [first]
    for term in others:
        if len(f"{indent}    {lines[-1]} and {term}") > WIDTH:
            lines.append(f"and {term}")
        else:
            lines[-1] += f" and {term}"
    return [f"{head} (", *(f"    {line}" for line in lines), f"){tail}"]


def _message(conditions: list[Condition]) -> str:
    """Says what a guard needs, such as "the steps below need these dtypes and shapes"."""
    topics = {each.need.topic for each in conditions}
    topics = {Topic.SHAPES if topic is Topic.LENGTHS else topic for topic in topics}
    words = ", ".join(topic.name.lower() for topic in Topic if topic in topics)
    return f"the steps below need these {' and '.join(words.rsplit(', ', 1))}"


def conditional(conditions: list[Condition], indent: str) -> str:
    """Returns the head of an `if` on these conditions, without its indent."""
    return "\n".join(_statement("if", _terms(conditions, may_fold=False), ":", indent))
