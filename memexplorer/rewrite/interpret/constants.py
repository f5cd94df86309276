"""Works out the value of an array without axes that is computed only from Python's numbers.

In code that was ported to CuPy, `int(cp.ceil(n / 2))` passes through such arrays to give a length.
"""

from typing import Any

import numpy as np

from ..code.text import LOOPS
from ..graph import NEVER, OLDER, Array, Buffer, Node, Plain, Visit
from ..ops.table import ELEMENTWISE


def _is_in_a_loop(visit: Visit) -> bool:
    """Whether turns that we skip may give a statement other arrays."""
    return any(isinstance(outer.statement, LOOPS) for outer in visit.outwards())


class Constants:
    """The values of such arrays, for as long as nothing may have written into them."""

    def __init__(self) -> None:
        self._values: dict[Buffer, tuple[Any, list[Plain]]] = {}

    def of(self, x: Array, visit: Visit) -> tuple[Any, list[Plain]] | None:
        """Returns an array's value and the numbers that it comes from, if that is known."""
        buffer = x.buffer
        is_sure = buffer.escapes == NEVER and buffer.unseen == OLDER and not x.is_doubtful
        found = self._values.get(buffer) if is_sure and not _is_in_a_loop(visit) else None
        return found if found and not x.ndim and found[0].dtype == x.dtype else None

    def forget(self, x: Array) -> None:
        self._values.pop(x.buffer, None)

    def note(self, node: Node, args: list[Any]) -> None:
        """Works out a node's result from its arguments, if all of those are known."""
        (out,), sources, values = node.outputs, list[Plain](), list[Any]()
        if node.op not in ELEMENTWISE or "." in node.op or node.writes or _is_in_a_loop(node.visit):
            return
        for x in args:
            is_plain = type(x) is Plain and x.is_known and x.is_steady
            if not (
                found := (x.value, [x]) if is_plain else type(x) is Array and self.of(x, node.visit)
            ):
                return
            values.append(found[0])
            sources += found[1]
        with np.errstate(all="ignore"):
            value = values[0] if node.op == "astype" else getattr(np, node.op)(*values)
            self._values[out.buffer] = np.asarray(value).astype(out.dtype)[()], sources
