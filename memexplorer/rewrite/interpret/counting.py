"""Estimates how often code runs in the turns of a loop that we skip.

The counts decide only how many arrays pile up in a list, and how long the code takes.
"""

import ast
import math
from typing import Any

from ..code.text import EXITS, LOOPS, last_name, walk
from ..graph import Plain, Visit


def _number(visit: Visit, tree: ast.expr) -> Any:
    x = visit.values.get(tree)
    return x.value if type(x) is Plain and x.is_known and isinstance(x.value, int | float) else None


def _appends(block: list[ast.stmt]) -> bool:
    calls = (node for statement in block for node in walk(statement) if isinstance(node, ast.Call))
    return any(last_name(call.func) == "append" for call in calls)


def _period(visit: Visit, test: ast.expr) -> int:
    """Returns the `k` of a test such as `step % k == 0`, or 0 for any other test."""
    match test:
        case ast.Compare(ast.BinOp(step, ast.Mod(), k), [ast.Eq()]) | ast.UnaryOp(
            ast.Not(), ast.BinOp(step, ast.Mod(), k)
        ):
            is_counted = _number(visit, step) is not None and not visit.values[step].is_steady
            return int(_number(visit, k) or 0) if is_counted else 0
        case ast.BoolOp(ast.Or(), tests):
            return max(_period(visit, each) for each in tests)
        case ast.BoolOp(ast.And(), tests):  # a false one would have ended the evaluation
            return _period(visit, tests[-1])
    return 0


def runs_of_a_branch(visit: Visit, statement: ast.If, *, is_taken: bool) -> int:
    """Returns the weight of a branch that saves something every so many turns, or else 0."""
    loop = next((v for v in visit.outwards() if isinstance(v.statement, LOOPS)), visit)
    if (turns := visit.weight // loop.weight) < 2 or statement.orelse:
        return 0
    period = _period(visit, statement.test)
    if period < 2 or not _appends(statement.body) or isinstance(statement.body[-1], EXITS):
        return 0
    count = round(turns / period)
    # A weight of one would say that no turn is left out.
    return loop.weight * max(count, 2) if count > 1 or is_taken else 0


def distance(visit: Visit, test: ast.expr) -> float:
    """Returns how far a counter is from the bound that a test compares it with, or NaN."""
    match test:
        case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
            if None not in (ends := [_number(visit, left), _number(visit, right)]):
                return math.fabs(ends[0] - ends[1])
    return math.nan


def turns_left(loop: ast.While, distances: list[float]) -> int:
    """Returns how many more turns a loop that fills a list has, if its counter moves evenly."""
    first, second, last = distances[-3:]
    is_even = second > last and math.isclose(first - second, second - last)
    return math.ceil(last / (second - last)) if is_even and _appends(loop.body) else 0
