"""Keeps the kind of a step that the user has refused away from that step's code.

A search can reach the same lines with other bounds, or after other changes have respelt or moved
them. So a refusal names single lines, both as they stood and as the user wrote them.
"""

import difflib
import re
from collections.abc import Iterable

from ....core.stacks import split_lines
from ...code.text import Text
from ...model.whole.joined import Joined
from ...passes.change import Change
from ..goal import Key
from ..kinds import shown_as
from .fix import Item

_COMPUTES = re.compile(r"(?!#|del |assert ).*[=(]")


def _keys(joined: Joined, kind: str, text: Text, numbers: Iterable[int]) -> set[Key]:
    lines = []
    for number in numbers:
        if _COMPUTES.match(line := text.lines[number - 1].strip()):
            lines += [line, joined.locate(text, number).code]
    return {(f"refused {kind}", line) for line in lines}


def of_item(joined: Joined, item: Item) -> frozenset[Key]:
    """Returns the keys that ban a step, and any other of its kind on its lines."""
    if not item.new:
        return item.keys
    text = item.old
    blocks = difflib.SequenceMatcher(None, text.lines, split_lines(item.new), False).get_opcodes()
    numbers = (n + 1 for tag, start, end, *_ in blocks if tag != "equal" for n in range(start, end))
    return item.keys | _keys(joined, item.step.kind, text, numbers)


def is_refused(joined: Joined, change: Change, banned: frozenset[Key]) -> bool:
    """Whether the user has refused a step of this kind on one of a change's lines."""
    if not banned:
        return False
    first, last = change.statements[0].lineno, change.statements[-1].end_lineno or 0
    return not banned.isdisjoint(
        _keys(joined, shown_as(change.kind), change.text, range(first, last + 1))
    )
