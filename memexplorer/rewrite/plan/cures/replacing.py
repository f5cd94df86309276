"""Keeps code that copies or moves an array away from one that has escaped."""

from ....core.operands import Entry, Source, parse
from ....core.record import Record
from ....sources import session as sessions
from ...code.liveness import mentions
from ...graph import Access
from ...model.notebook import Notebook, other_cells


def unless_escaped(record: Record, code: str) -> str:
    """Returns the code, or nothing if unknown code may have the address of one of its arrays.

    Such code is written only for arrays that have no other reference (`places.sole_path`).
    """
    if not code or (session := sessions.writing(record)) is None:
        return code
    with sessions.reading(record):
        cells = other_cells(record, session.shell.history(), ())
    notebook = Notebook(record, Entry(Source("", code), {}), cells, session.shell.namespace)
    names = mentions(parse(code)) & session.shell.namespace().keys()
    return "" if any(notebook.has_escaped(name, Access.ADDRESSES) for name in names) else code
