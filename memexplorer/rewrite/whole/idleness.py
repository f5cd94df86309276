"""Which of the notebook's arrays nothing has read, or nothing has read for a while."""

from collections.abc import Iterable, Sequence

from ...core.operands import parse
from ..liveness import Readers, mentions, reads, writes
from .cells import is_code

_IDLE_CELLS = 3


def marks(history: Sequence[str], names: Iterable[str]) -> dict[str, str]:
    """`unused` or `idle since In[3]`, for those of the names that are."""
    cells = [(count, text) for count, text in enumerate(history) if is_code(text)]
    found = {}
    for name in names:
        own = [index for index, (_, text) in enumerate(cells) if name in text]
        own = [index for index in own if name in mentions(parse(cells[index][1]))]
        if not own or Readers(cells[index][1] for index in own).at_any_call(name):
            continue
        (count, text), since = cells[own[-1]], len(cells) - 1 - own[-1]
        last = [statement for statement in parse(text).body if name in mentions(statement)][-1]
        if since and name in writes(last) - reads(last):
            found[name] = "unused"
        elif since >= _IDLE_CELLS:
            found[name] = f"idle since In[{count}]"
    return found
