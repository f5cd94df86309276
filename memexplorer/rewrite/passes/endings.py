"""Writes the edits that let go of arrays after their last uses.

Before:
    spare = np.cumsum(x)
    big = np.cumsum(x)
    y = big.sum()

After:
    # `spare` is left out, since nothing reads it.
    big = np.cumsum(x)
    y = big.sum()
    del big
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ...core.operands import Source
from ..code.emit import indented, operand, piece, with_one_deletion
from ..code.placing import with_edits
from ..code.text import Lines, Text, assigned_name
from ..graph import Graph, Visit
from ..model.lifetimes import Ending
from ..model.whole.lifetimes import is_small_view, shown_values
from .change import Change
from .spelling import deleting
from .steps import is_idle, is_magic, value_of

_MOST_NAMED = 4


def edits(
    graph: Graph, endings: list[Ending], *, may_leave_out: bool = True
) -> Iterator[tuple[Change, list[Ending]]]:
    """Yields a change for each place, with its lines in `extra`, and the endings that it makes.

    Of two places that end on one line, the inner comes first.
    """
    for visit, group in itertools.groupby(sorted(endings, key=_order), lambda each: each.visit):
        own = list(group)
        if not own[0].name:
            yield _showing(visit), [own.pop(0)]
        if own:
            left_out = leaving_out(graph, visit, own) if may_leave_out else None
            yield left_out or _deleting(visit, own), own


def _order(ending: Ending) -> tuple[str, int, int, str]:
    statement, file = ending.visit.statement, ending.visit.text.source.file
    return file, statement.end_lineno or 0, -statement.lineno, ending.name


def of_locals(graph: Graph, endings: list[Ending]) -> list[Change]:
    """Returns the changes that delete functions' variables, which are one step with one message."""
    changes = [change for change, _ in edits(graph, endings, may_leave_out=False)]
    functions = dict.fromkeys(f"`{getattr(e.visit.frame.tree, 'name', '')}`" for e in endings)
    where = ", ".join(functions) if len(functions) <= _MOST_NAMED else "the functions"
    message = message_for(list(dict.fromkeys(e.name for e in endings)), f"arrays in {where}")
    return [dataclasses.replace(change, message=message, removes=set()) for change in changes]


def message_for(names: list[str], many: str = "arrays") -> str:
    """Returns a step's message, which counts what it deletes if that is too much to list."""
    if len(names) > _MOST_NAMED:
        return f"Delete {len(names)} {many} after their last uses."
    return f"Delete {', '.join(f'`{name}`' for name in names)} after the last use."


def _change(
    kind: str, message: str, visit: Visit, edits: list[Lines], removes: Iterable[str]
) -> Change:
    return Change(kind, message, [visit], "", extra=edits, removes=set(removes), computes=False)


def _below(visit: Visit, code: str) -> Lines:
    line = (visit.statement.end_lineno or 0) + 1
    return Lines(line, line, indented(code, visit.text.indent(visit.statement)))


def _in_place_of(visit: Visit, code: str) -> Lines:
    return Lines(visit.statement.lineno, (visit.statement.end_lineno or 0) + 1, code)


def _deleting(visit: Visit, endings: list[Ending]) -> Change:
    names = [ending.name for ending in endings if not ending.is_cleared]
    edits = [with_one_deletion(visit.text, _below(visit, deleting(*names)))] if names else []
    if cleared := [ending.name for ending in endings if ending.is_cleared]:
        edits.insert(0, _below(visit, f"{' = '.join(cleared)} = None"))
    return _change("delete", message_for([ending.name for ending in endings]), visit, edits, names)


def leaving_out(graph: Graph, visit: Visit, endings: list[Ending]) -> Change | None:
    """Returns the change that drops a statement, if nothing reads the one array that it makes."""
    name, text = assigned_name(visit.statement), visit.text
    is_alone = [(ending.name, ending.is_cleared) for ending in endings] == [(name, False)]
    if not (name and is_alone) or name in visit.before or visit.parent:
        return None
    is_plain = is_idle(graph.nodes[visit.start : visit.end], visit.start)
    if not (is_plain and text.owns_its_lines(visit.statement)) or is_magic(visit.statement):
        return None
    remark = _in_place_of(visit, f"# `{name}` is left out, since nothing reads it.")
    return _change("unused", f"Leave out `{name}`, which nothing reads.", visit, [remark], [name])


def _showing(visit: Visit) -> Change:
    """Returns the change that stops `Out` from keeping a cell's large displayed value."""
    text, statement = visit.text, visit.statement
    trees = value_of(statement).args
    code = ", ".join(piece(text, tree) for tree in trees)
    if len(trees) == 1 and is_small_view(shown_values(visit)[0]):
        end = text.end(trees[0])
        is_tight = operand(code) == code
        new = text.replace(trees[0], f"{text.of(trees[0]) if is_tight else operand(code)}.copy()")
        lines = text.span(statement.lineno, statement.end_lineno or 0, [new._replace(end=end)])
        message = f"Show a copy of `{code}`, or `Out` keeps its whole array."
    else:
        lines = f"display({code if len(trees) == 1 else f'({code})'})  # `Out` would keep it"
        message = f"Show `{code}` with `display`, or `Out` keeps it."
    return _change("output", message, visit, [_in_place_of(visit, lines)], ())


def applied_to_each(changes: Iterable[Change]) -> dict[Source, str]:
    """Returns the texts with these changes made. Of edits at one line, the earlier lands higher."""
    groups = defaultdict[Text, list[Lines]](list)
    for change in changes:
        groups[change.text] += change.extra
    return {
        text.source: with_edits(text, sorted(own, key=lambda edit: edit.end)[::-1])
        for text, own in groups.items()
    }
