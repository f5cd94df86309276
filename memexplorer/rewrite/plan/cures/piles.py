"""Edits for a list or a dict that grows, where no running total can take its place."""

import ast
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....core.operands import WORD
from ....core.spans import Finding
from ....diagnose.places import value_at
from ....sources.arrays import cupy_array_type
from ...code.emit import above, below, operand, piece
from ...code.liveness import local_names
from ...code.text import LOOPS, Text, is_path
from ..analysis import Analysis
from ..fix import Remedy
from .edits import Remedies, remedy, text_of_cell


class _Store(NamedTuple):
    """A statement that adds an item."""

    text: Text
    statement: ast.stmt
    item: ast.expr


def _stores(analysis: Analysis, finding: Finding, path: str) -> Iterator[_Store]:
    texts = (text_of_cell(analysis, cell) for cell in (analysis.span.cell, finding.cell))
    for text in dict.fromkeys(filter(None, texts)):
        for statement in text.home:
            match statement:
                case ast.Expr(ast.Call(ast.Attribute(owner, "append"), [item])) | ast.Assign(
                    [ast.Subscript(owner)], item
                ) if is_path(owner) and ast.unparse(owner) == path:
                    is_local = WORD.findall(path)[0] in local_names(text.scope(statement))
                    if text.owns_its_lines(statement) and not is_local:
                        yield _Store(text, statement, item)


def leak(analysis: Analysis, finding: Finding) -> Remedies:
    named, span = re.match(r"`([^`]+?)(\[[^`]*\])?`", finding.message), analysis.span
    if not (named and span.study.entry) or type(value_at(path := named[1])) not in (list, dict):
        return
    readers, root = analysis.notebook.readers(span.study.entry.source), WORD.findall(path)[0]
    is_read = readers.cell_that_reads(root) is not None
    for store in _stores(analysis, finding, path):
        around, is_here = (
            list(store.text.around(store.statement)),
            store.text.source.cell == span.cell,
        )
        if "each time this runs" in finding.message and is_here:
            edit = above(store.text, around[-1][0], f"{path}.clear()")
            price = "What earlier runs put there is lost."
            yield remedy(finding, store.text, [edit], f"Empty `{path}` on each run.", price)
        elif is_here and not any(isinstance(owner, LOOPS) for _, owner, _ in around):
            continue
        else:
            yield from [] if is_read else [_latest_only(finding, store, path)]
            yield from _to_the_host(analysis, finding, store, path)
        return


def _latest_only(finding: Finding, store: _Store, path: str) -> Remedy:
    text, statement, item = store
    code = f"del {path}[:-1]"
    if isinstance(statement, ast.Assign):
        code = f"for older in list({path})[:-1]:\n    del {path}[older]"
    message = f"Keep only the latest item of `{path}`."
    price = "The earlier ones are lost, and code that reads them gives other results."
    found = remedy(finding, text, [below(text, statement, code)], message, price)
    like = remedy(finding, text, [text.replace(statement, f"latest_ = {piece(text, item)}")], "")
    return dataclasses.replace(found, likeness=like.edits)


def _to_the_host(analysis: Analysis, finding: Finding, store: _Store, path: str) -> Remedies:
    items: Any = value_at(path)
    kinds = set(map(type, items.values() if type(items) is dict else items))
    root = WORD.findall(path)[0]
    if kinds == {cupy_array_type()} and not analysis.notebook.has_escaped(root):
        edit = store.text.replace(store.item, f"{operand(piece(store.text, store.item))}.get()")
        price = "Code that reads them then gets NumPy copies, which later changes do not reach."
        yield remedy(finding, store.text, [edit], f"Keep the items of `{path}` on the host.", price)


def held_by_graph(analysis: Analysis, finding: Finding) -> Remedies:
    named = re.match(r"`([^`]+)\[…\]`", finding.message)
    for text, _, item in _stores(analysis, finding, named[1]) if named else ():
        edit = text.replace(item, f"{operand(piece(text, item))}.detach()")
        price = "No gradient can be taken through what is kept."
        yield remedy(finding, text, [edit], "Keep the values without their graphs.", price)
        return
