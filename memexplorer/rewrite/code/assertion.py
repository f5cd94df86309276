"""Places the conditions of a change in as few and as short `assert` statements as it can."""

import ast
import re
from typing import Any, NamedTuple

from .liveness import reads, stores_in, writes
from .text import LOOPS, WIDTH, Lines, Text, is_parted, is_simple, walk

# A guard's message names what its conditions are about, and we know our own guards by it.
_TOPICS = {
    "types": re.compile(r"\btype\("),
    "dtypes": re.compile(r"dtype|result_type"),
    "shapes": re.compile(r"\.(ndim|shape|size)\b|\blen\("),
    "layouts": re.compile(r"\.(strides|flags)\b|may_(overlap|share_memory)"),
}
NEEDS = "the steps below need these "
_MESSAGE = re.compile(rf"{NEEDS}(({'|'.join(_TOPICS)}|values)(, | and |$))+")
OVERLAP = "may_overlap"  # the name of the helper that `overlap_test` writes
# The attributes that a condition may ask about without reading an array's data.
_QUESTIONS = {"shape", "ndim", "dtype", "kind", "strides"}
_QUESTIONS |= {"ndarray", "may_share_memory", "result_type"}
_FOLDED = re.compile(r"(all|not any)\((.*) for each in \((.*)\)\)")
# Where the array stands in a condition that may be asked of many.
_SUBJECT = re.compile(
    r"(?<=^type\()[\w.]+(?=\) is )|^[\w.]+?(?=\.(?:dtype|ndim)[ .])|(?<=, )[\w.]+(?=\)$)"
)
_SYMMETRIC = re.compile(r"([\w.]+) == ([\w.]+)|(not [\w.]*may_\w+)\(([\w.]+), ([\w.]+)\)")
_OF_ARRAYS = re.compile(r"type|len|[\w.]*may_\w+")
_LEAVING = (ast.Return, ast.Raise, ast.Break, ast.Continue)
_EXACT = re.compile(r'(.*)\.dtype == "([fc])(?:loat|omplex)\d+"')


class _Place(NamedTuple):
    """Where a condition is to be asserted."""

    statement: ast.stmt
    is_ours: bool  # it is an `assert` that we wrote; otherwise a new one goes above it


def is_guard(statement: ast.stmt) -> bool:
    """Whether a statement is an `assert` that we wrote."""
    match statement:
        case ast.Assert(msg=ast.Constant(str() as message)):
            return bool(_MESSAGE.fullmatch(message))
    return False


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


def conditions_of(text: Text, guard: Any) -> list[str]:
    """Returns the single conditions that a guard of ours tests."""
    terms = getattr(guard.test, "values", [guard.test])
    return [each for term in terms for each in _unchained(term, text.of(term))]


def guarding(text: Text, first: ast.stmt, conditions: list[str], *, may_fold: bool) -> list[Lines]:
    """Returns the edits that assert conditions before `first`. They may join older guards."""
    groups: dict[_Place, list[str]] = {}
    for condition in conditions:
        place = _highest(text, first, [condition])
        groups.setdefault(place if place.is_ours else _Place(first, False), []).append(condition)
    found = []
    for (statement, is_ours), terms in groups.items():
        if isinstance(statement, ast.Assert) and is_ours:
            terms = [*conditions_of(text, statement), *terms]
            start, end = statement.lineno, (statement.end_lineno or 0) + 1
        else:
            statement = _highest(text, first, terms).statement
            start = end = text.first_line(statement)
        found.append(Lines(start, end, assertion(terms, text.indent(statement), may_fold=may_fold)))
    return found


def _highest(text: Text, first: ast.stmt, conditions: list[str]) -> _Place:
    """Returns the nearest guard for conditions to join, or the outermost loop to precede."""
    trees = [ast.parse(condition, mode="eval").body for condition in conditions]
    names = set().union(*map(reads, trees))
    numbers = set().union(*map(_numbers_in, trees))
    is_movable = not any(_is_data(node) for tree in trees for node in walk(tree))
    for inner, owner, block in text.around(first):
        for earlier in reversed(block[: text.position[inner]]):
            if is_parted(text, earlier, block[text.position[earlier] + 1]):  # a cell may run alone
                break
            if is_guard(earlier):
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


def _numbers_in(tree: ast.expr) -> set[str]:
    """Returns the variables that a condition reads as numbers, which even `+=` changes."""
    nodes = walk(tree)
    asked = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    calls = (
        n for n in nodes if isinstance(n, ast.Call) and _OF_ARRAYS.fullmatch(ast.unparse(n.func))
    )
    asked |= {argument for call in calls for argument in call.args}
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in asked}


def _is_data(tree: ast.AST) -> bool:
    """Whether it is a path such as `self.u`, which a call may point at another array."""
    if isinstance(tree, ast.Subscript):
        return getattr(tree.value, "attr", "") not in ("shape", "strides")
    return isinstance(tree, ast.Attribute) and tree.attr not in _QUESTIONS


def _unchained(term: ast.expr, code: str) -> list[str]:
    """Returns the single conditions in one term of a guard of ours."""
    if isinstance(term, ast.Compare) and len(term.ops) > 1:
        sign = " is " if isinstance(term.ops[0], ast.Is) else " == "
        *others, last = code.split(sign)
        return [sign.join([other, last]) for other in others]
    if match := _FOLDED.fullmatch(code):
        test = match[2] if match[1] == "all" else f"not {match[2]}"
        return [re.sub(r"\beach\b", name, test) for name in match[3].split(", ")]
    return [code]


def _folded(conditions: list[str]) -> list[str]:
    """Turns one condition on many arrays into a loop over them."""
    groups: dict[str, list[str]] = {}
    for condition in conditions:
        match = None if "result_type" in condition else _SUBJECT.search(condition)
        key = f"{condition[: match.start()]}each{condition[match.end() :]}" if match else condition
        groups.setdefault(key, []).append(match[0] if match else "each")
    terms = []
    for key, names in groups.items():
        is_denied = key.startswith("not ")
        if len(names) < (3 if is_denied else 4):
            terms += [re.sub(r"\beach\b", name, key) for name in names]
        else:
            head = f"not any({key.removeprefix('not ')}" if is_denied else f"all({key}"
            terms.append(f"{head} for each in ({', '.join(names)}))")
    return terms


def _chained(conditions: list[str]) -> list[str]:
    """Joins comparisons that end alike, such as `a.ndim == 2` and `b.ndim == 2`."""
    chains: dict[tuple[str, str], list[str]] = {}
    for condition in conditions:
        tree, sign = ast.parse(condition, mode="eval").body, ""
        if isinstance(tree, ast.Compare):
            sign = {ast.Eq: " == ", ast.Is: " is "}.get(type(tree.ops[0]), "")
        *terms, last = condition.rsplit(sign, 1) if sign else [condition]
        chains.setdefault((sign, last), []).extend(terms)
    return [sign.join([*others, last]) for (sign, last), others in chains.items()]


def _terms(conditions: list[str], *, may_fold: bool) -> list[str]:
    """Returns the shortest terms that say the same as these conditions."""
    exact = filter(None, map(_EXACT.fullmatch, conditions))
    implied = {f'{match[1]}.dtype.kind == "{match[2]}"' for match in exact}
    distinct: dict[object, str] = {}
    for condition in conditions:
        match = _SYMMETRIC.fullmatch(condition)
        distinct.setdefault(frozenset(match.groups()) if match else condition, condition)
    conditions = [condition for condition in distinct.values() if condition not in implied]
    return _chained(_folded(conditions) if may_fold else conditions)


def _statement(head: str, terms: list[str], tail: str, indent: str) -> list[str]:
    """Returns the lines of an `assert` or an `if`, which leave room for the indent."""
    if len(indent + (line := f"{head} {' and '.join(terms)}{tail}")) <= WIDTH:
        return [line]
    first, *terms = terms
    lines = [first]
    for term in terms:
        if len(f"{indent}    {lines[-1]} and {term}") > WIDTH:
            lines.append(f"and {term}")
        else:
            lines[-1] += f" and {term}"
    return [f"{head} (", *(f"    {line}" for line in lines), f"){tail}"]


def _message(conditions: list[str]) -> str:
    """Says what a guard needs, such as "the steps below need these dtypes and shapes"."""
    topics = [topic for topic, words in _TOPICS.items() if any(map(words.search, conditions))]
    if not all(any(words.search(each) for words in _TOPICS.values()) for each in conditions):
        topics.append("values")
    return NEEDS + " and ".join(", ".join(topics).rsplit(", ", 1))


def assertion(conditions: list[str], indent: str, *, may_fold: bool) -> str:
    """Returns a guard for these conditions, with its indent."""
    terms = _terms(conditions, may_fold=may_fold)
    lines = _statement("assert", terms, f', "{_message(conditions)}"', indent)
    return "\n".join(indent + line for line in lines)


def conditional(conditions: list[str], indent: str) -> str:
    """Returns the head of an `if` on these conditions, without its indent."""
    return "\n".join(_statement("if", _terms(conditions, may_fold=False), ":", indent))
