"""Drops the conditions that the code proves, and restates others on what their arrays come from.

Those are a function's parameters or a cell's inputs, so that one guard at the top can test them.
"""

import ast
from collections.abc import Iterator
from typing import Any

from ..code.conditions import Condition, Need
from ..code.emit import piece
from ..code.liveness import writes
from ..code.text import is_path
from ..graph import Visit
from ..ops.backends import backend_of
from . import guards
from .definitions import Read, is_array
from .facts import Aspect, Deciders, Facts
from .site import Site
from .steps import with_inner

_ASPECTS = {
    Need.TYPE: Aspect.TYPE,
    Need.DTYPE: Aspect.DTYPE,
    Need.DTYPE_KIND: Aspect.DTYPE,
    Need.RANK: Aspect.RANK,
    Need.SCALAR: Aspect.RANK,
}


def reads_of(visits: list[Visit]) -> dict[str, Read]:
    """Returns where some statements first read each of their inputs, by its code."""
    inputs, found, changed = guards.inputs_of(visits), dict[str, Read](), set[str]()
    for visit in (each for outer in visits for each in with_inner(outer)):
        for tree in filter(is_path, visit.values):
            if (code := piece(visit.text, tree)) in inputs and code not in changed:
                found.setdefault(code, Read(visit, tree))
        changed |= writes(visit.statement)
    return {code: read for code, read in found.items() if read.value is inputs[code]}


def unproved(site: Site, visits: list[Visit], conditions: list[Condition]) -> list[Condition]:
    """Returns conditions that imply these above some statements, and are fewer where possible."""
    reads = reads_of(visits)
    facts, restated = Facts(site, visits[0], reads), dict[Condition, list[Condition]]()
    for each in conditions:
        if (read := reads.get(each.subject)) and isinstance(read.tree, ast.Name | ast.Attribute):
            restated[each] = _restated(site, facts, each, reads)
    for aspect in Aspect:
        old = [each for each in restated if _ASPECTS.get(each.need) is aspect]
        if len({new for each in old for new in restated[each]}) > max(len(old), 2):
            restated |= {each: [each] for each in old if restated[each]}
    for each in restated:
        if each.need is Need.NOT_WIDENED:  # it moves to an array that has the same dtype
            pins = restated.get(guards.dtype(each.subject, x := reads[each.subject].value), [])
            alike = (pin.subject for pin in pins if pin == guards.dtype(pin.subject, x))
            restated[each] = [each._replace(subject=next(alike, each.subject))]
    return list(dict.fromkeys(new for each in conditions for new in restated.get(each, [each])))


def _restated(
    site: Site, facts: Facts, condition: Condition, reads: dict[str, Read]
) -> list[Condition]:
    read, need = reads[condition.subject], condition.need
    if need is Need.SAME_SHAPE and (other := reads.get(str(condition.argument))):
        first, second = facts.twin(read), facts.twin(other)
        if first and second:
            return [] if first == second else [need.of(first.code, second.code)]
    deciders = facts.deciders(read, _ASPECTS[need]) if _is_as_seen(condition, read.value) else None
    if deciders is None or condition.subject in deciders or _vary(site, read, deciders):
        return [condition]
    return _pins(site, read, condition, deciders)


def _vary(site: Site, read: Read, deciders: Deciders) -> bool:
    """Whether the calls differ in these variables, though what is made of them may be alike."""
    runs = list(site.visits_of(read.visit.statement))
    values: Iterator[list[Any]] = ([run.before.get(path) for run in runs] for path in deciders)
    return any(len({(x.ndim, x.dtype) if is_array(x) else 0 for x in xs}) > 1 for xs in values)


def _is_as_seen(condition: Condition, x: Any) -> bool:
    """Whether a condition says that a value keeps its type, dtype or rank."""
    if condition.need is Need.SCALAR:
        return not is_array(x)
    if condition.need is Need.TYPE:
        return is_array(x) and backend_of(x.library).has_lookalikes
    seen = (x.ndim, str(x.dtype), x.dtype.kind) if is_array(x) else ()
    return condition.need in _ASPECTS and condition.argument in seen


def _pins(site: Site, read: Read, condition: Condition, deciders: Deciders) -> list[Condition]:
    """Returns conditions that keep these variables as they are, in what a condition is about."""
    found = []
    for path, x in deciders.items():
        if not is_array(x):
            xp = condition.xp or site.alias(read.visit, read.value.library)
            found.append(Need.SCALAR.of(path, xp=xp))
        elif condition.need is Need.TYPE:
            found += guards.plain_types(site, read.visit, {path: x})
        elif condition.need is Need.DTYPE_KIND and x.dtype.kind in "fc":
            found.append(Need.DTYPE_KIND.of(path, x.dtype.kind))
        elif _ASPECTS[condition.need] is Aspect.DTYPE:
            found.append(guards.dtype(path, x))
        else:
            found.append(Need.RANK.of(path, x.ndim))
    return found
