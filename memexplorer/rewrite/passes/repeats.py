"""Finds the statements that repeat others, as the lines for y and z repeat the one for x.

They have the same *shape*: the same operations, on arrays of about the same size.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ..code.text import is_parted
from ..graph import Visit
from .site import Site

_MOST_BETWEEN = 2  # statements between parallel ones, besides those that repeat as well
_MOST_APART = 60  # statements between any that repeat


class Repeat(NamedTuple):
    """Consecutive statements of the same shape as some others in their block."""

    visits: list[Visit]
    is_parallel: bool  # a reader sees them as one with the others, so all get an edit or none


def shape_of(site: Site, visit: Visit) -> object:
    nodes = (node for node in site.nodes([visit]) if node.op not in ("load", "view"))
    return type(visit.statement), [(n.op, len(n.inputs), n.allocated.bit_length()) for n in nodes]


def working(visits: list[Visit]) -> list[Visit]:
    """Returns the statements other than guards and deletions, which earlier edits have added."""
    return [visit for visit in visits if not isinstance(visit.statement, ast.Assert | ast.Delete)]


def repeats_of(site: Site, visits: list[Visit]) -> Iterator[Repeat]:
    """Yields the repeats of some consecutive statements: those below, and then those above."""
    block, own = working(visits[0].block), working(visits)
    if not (own and own[0] in block and any(node.allocated for node in site.nodes(own))):
        return
    here, count = block.index(own[0]), len(own)
    block = block[max(here - _MOST_APART, 0) : here + count + _MOST_APART]
    here, shapes = block.index(own[0]), [shape_of(site, visit) for visit in block]
    for places in (range(here + count, len(block)), range(here - count, -1, -1)):
        last, is_parallel = here, True
        for place in places:
            is_same = shapes[place : place + count] == shapes[here : here + count]
            if is_same and abs(place - last) >= count:
                upper, lower = sorted((last, place))
                pair = block[upper : upper + count], block[lower : lower + count]
                is_parallel &= _is_near(shapes, upper, lower) and _is_independent(site, *pair)
                yield Repeat(block[place : place + count], is_parallel)
                last = place


def _is_near(shapes: list[object], upper: int, lower: int) -> bool:
    """Whether nearly all the statements between two places belong to what repeats."""
    period, start, end = lower - upper, upper, upper
    while start and shapes[start - 1] == shapes[start - 1 + period]:
        start -= 1
    while end + period < len(shapes) and shapes[end] == shapes[end + period]:
        end += 1
    return period - (end - start) <= min(_MOST_BETWEEN, end - start - 1)


def _is_independent(site: Site, upper: list[Visit], lower: list[Visit]) -> bool:
    """Whether they are in one cell, and the lower statements use nothing made since the upper."""
    made = range(upper[0].start, lower[0].start)
    is_chained = any(x.buffer.born in made for node in site.nodes(lower) for x in node.inputs)
    return not (is_chained or is_parted(upper[0].text, upper[-1].statement, lower[0].statement))


def with_parallels(site: Site, block: list[Visit], place: int, limit: int) -> int:
    """Moves a place in a block towards a limit, over the lines that are parallel to its own."""
    step, shape = 1 if limit > place else -1, shape_of(site, block[place])
    while place != limit and shape_of(site, block[place + step]) == shape:
        upper, lower = sorted((place, place + step))
        if not _is_independent(site, [block[upper]], [block[lower]]):
            break
        place += step
    return place
