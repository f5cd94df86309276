"""Spells the conditions of a change as an `assert`, as briefly as it can."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from .conditions import OVERLAP, Condition, Need
from .indents import OURS
from .text import WIDTH
from .wishes import asker, wishes

_ONE_LINE = 120  # a guard that is no wider stays on one line
# From so many arrays on, one need of them all is shorter as a loop.
_FOLDED_FROM = {
    **dict.fromkeys((Need.TYPE, Need.DTYPE, Need.SAME_DTYPE, Need.DTYPE_KIND, Need.RANK), 4),
    **dict.fromkeys((Need.APART, Need.APART_ON_GPU), 3),
}


class _Term(NamedTuple):
    """One operand of a guard's `and`, and the conditions that it tests."""

    code: str
    conditions: list[Condition]


class Asserts:
    """Writes the guards of one search, and remembers what each of them tests.

    Any other `assert` is the user's, even if an earlier plan wrote it.
    """

    def __init__(self) -> None:
        self._terms: dict[str, list[_Term]] = {}  # by the dump of each statement
        self._tests: set[str] = set()  # the dumps of the tests that choose new code or old
        self._kinds: dict[Condition, str] = {}  # of the change that last needed each

    def note(self, conditions: list[Condition], kind: str) -> None:
        """Takes in which kind of change needs some conditions, for their guard's message."""
        self._kinds |= dict.fromkeys(conditions, kind)

    def write(
        self,
        conditions: list[Condition],
        indent: str = "",
        step: str = OURS,
        *,
        may_fold: bool = False,
    ) -> str:
        """Returns a guard for these conditions, with its indent."""
        terms = _terms(conditions, indent, may_fold=may_fold)
        words = wishes([each for term in terms for each in term.conditions])
        who = asker({self._kinds.get(each, "") for each in conditions})
        lines = _statement("assert", terms, f', "{who} {words}"', indent, step)
        brief = _statement("assert", terms, f', "needs {words}"', indent, step)
        lines = min(lines, brief, key=len)
        self._terms[ast.dump(ast.parse("\n".join(lines)).body[0])] = terms
        return "\n".join(indent + line for line in lines)

    def conditional(self, conditions: list[Condition], indent: str) -> str:
        """Returns the head of an `if` on these conditions, without its indent."""
        terms = _terms(conditions, indent, may_fold=False)
        self._tests.add(ast.dump(ast.parse(" and ".join(t.code for t in terms), mode="eval").body))
        return "\n".join(_statement("if", terms, ":", indent, OURS))

    def is_conditional(self, tree: ast.AST) -> bool:
        """Whether a statement is an `if` that we wrote, with the old code as its fallback."""
        return isinstance(tree, ast.If) and ast.dump(tree.test) in self._tests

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


def _distinct(conditions: list[Condition]) -> list[Condition]:
    """Returns the conditions without those that another one implies."""
    exact = (each for each in conditions if each.need is Need.DTYPE)
    inexact = (each for each in exact if str(each.argument).startswith(("float", "complex")))
    implied = {Need.DTYPE_KIND.of(each.subject, str(each.argument)[0]) for each in inexact}
    found: dict[object, Condition] = {}
    for each in conditions:
        key: object = frozenset(each.sides) if each.need.sign == "==" else each.code
        if each.need in (Need.APART, Need.APART_ON_GPU):
            key = (each.need, frozenset([each.subject, each.argument]))
        found.setdefault(key, each)
    return [each for each in found.values() if each not in implied]


def _folded(conditions: list[Condition], room: int) -> Iterator[list[Condition]]:
    """Groups the conditions that one loop over their subjects can test. Others stay alone."""
    groups: dict[Condition, list[Condition]] = {}
    for each in conditions:
        key = each._replace(subject="each") if each.need in _FOLDED_FROM else each
        groups.setdefault(key, []).append(each)
    for key, group in groups.items():
        while group:
            fitting = (n for n in range(len(group), 0, -1) if len(_loop(group[:n]).code) <= room)
            count = next(fitting, 1) if group[1:] else 1
            count = count if count >= _FOLDED_FROM.get(key.need, 1) else 1
            yield group[:count]
            del group[:count]


def _loop(group: list[Condition]) -> _Term:
    each, subjects = group[0]._replace(subject="each"), ", ".join(c.subject for c in group)
    head = f"not any({each.sides[1]}" if each.need.sign == "not" else f"all({each.code}"
    return _Term(f"{head} for each in ({subjects}))", group)


def _chain(group: list[Condition]) -> _Term:
    """Joins equations that end alike, such as `a.ndim == 2` and `b.ndim == 2`."""
    *others, last = group
    return _Term(f" {last.need.sign} ".join([*(c.sides[0] for c in others), last.code]), group)


def _terms(conditions: list[Condition], indent: str, *, may_fold: bool) -> list[_Term]:
    """Returns the shortest terms that say the same as these conditions, and each fit a line."""
    conditions, room = _distinct(conditions), WIDTH - len(f"{indent}    and ")
    terms: list[_Term] = []
    chains: dict[object, int] = {}  # for each ending, the index of the last term that has it
    for group in _folded(conditions, room) if may_fold else [[each] for each in conditions]:
        if group[1:]:
            terms.append(_loop(group))
            continue
        (each,) = group
        ending = (each.need.sign, each.sides[1]) if each.need.is_equation else each
        longer = _chain([*terms[chains[ending]].conditions, each]) if ending in chains else None
        if longer and len(longer.code) <= room:
            terms[chains[ending]] = longer
        else:
            chains[ending] = len(terms)
            terms.append(_chain(group))
    return terms


def _statement(head: str, terms: list[_Term], tail: str, indent: str, step: str) -> list[str]:
    """Returns the lines of an `assert` or an `if`, which leave room for the indent."""
    first, *others = (term.code for term in terms)
    test = " and ".join([first, *others])
    if len(indent + (line := f"{head} {test}{tail}")) <= _ONE_LINE:
        return [line]
    if len(indent + step + test) <= _ONE_LINE:
        return [f"{head} (", step + test, f"){tail}"]
    lines = [first]
    for term in others:
        if len(f"{indent}{step}{lines[-1]} and {term}") > WIDTH:
            lines.append(f"and {term}")
        else:
            lines[-1] += f" and {term}"
    return [f"{head} (", *(step + line for line in lines), f"){tail}"]
