"""Edits for a list or a dict that grows, where no running total can take its place."""

import ast
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....core.operands import WORD
from ....core.spans import FindingData
from ....diagnose.places import value_at
from ....sources.arrays import cupy_array_type
from ...code.emit import above, below, operand, piece
from ...code.liveness import local_names
from ...code.text import LOOPS, Text, is_path
from ...model.prices import Loss
from ..cell import CellScope
from ..step import Remedy
from .edits import Remedies, remedy, text_of_cell

_INDEX = re.compile(r"\[.*\]$")


class _Store(NamedTuple):
    """A statement that adds an item."""

    text: Text
    statement: ast.stmt
    item: ast.expr


def _stores(scope: CellScope, finding: FindingData, path: str) -> Iterator[_Store]:
    texts = (text_of_cell(scope, cell) for cell in (scope.span.cell, finding.cell))
    for text in dict.fromkeys(filter(None, texts)):
        for statement in text.home:
            match statement:
                case ast.Expr(ast.Call(ast.Attribute(owner, "append"), [item])) | ast.Assign(
                    [ast.Subscript(owner)], item
                ) if is_path(owner) and ast.unparse(owner) == path:
                    is_local = WORD.findall(path)[0] in local_names(text.scope(statement))
                    if text.owns_its_lines(statement) and not is_local:
                        yield _Store(text, statement, item)


def leak(scope: CellScope, finding: FindingData) -> Remedies:
    """Yields the ways to keep a finding's list or dict from growing, each with its price."""
    path, span = _INDEX.sub("", finding.holder), scope.span
    if not (path and span.study.entry) or type(value_at(path)) not in (list, dict):
        return
    readers, root = scope.notebook.readers(span.study.entry.source), WORD.findall(path)[0]
    is_read = readers.cell_that_reads(root) is not None
    for store in _stores(scope, finding, path):
        around = list(store.text.around(store.statement))
        is_here = store.text.source.cell == span.cell
        if finding.grows_each_run and is_here:
            edit = above(store.text, around[-1][0], f"{path}.clear()")
            price = Loss.EARLIER_RUNS.of()
            yield remedy(finding, store.text, [edit], f"Empty `{path}` on each run.", price)
        elif is_here and not any(isinstance(owner, LOOPS) for _, owner, _ in around):
            continue
        else:
            if not is_read:
                yield _latest_only(finding, store, path)
            yield from _to_the_host(scope, finding, store, path)
        return


def _latest_only(finding: FindingData, store: _Store, path: str) -> Remedy:
    text, statement, item = store
    code = f"del {path}[:-1]"
    if isinstance(statement, ast.Assign):
        code = f"for older in list({path})[:-1]:\n    del {path}[older]"
    message = f"Keep only the latest item of `{path}`."
    price = Loss.EARLIER_ITEMS.of()
    found = remedy(finding, text, [below(text, statement, code)], message, price)
    like = remedy(finding, text, [text.replace(statement, f"latest_ = {piece(text, item)}")], "")
    return dataclasses.replace(found, likeness=like.edits)


def _to_the_host(scope: CellScope, finding: FindingData, store: _Store, path: str) -> Remedies:
    items: Any = value_at(path)
    kinds = set(map(type, items.values() if type(items) is dict else items))
    root = WORD.findall(path)[0]
    if kinds == {cupy_array_type()} and not scope.notebook.has_escaped(root):
        edit = store.text.replace(store.item, f"{operand(piece(store.text, store.item))}.get()")
        price = Loss.HOST_COPIES.of()
        yield remedy(finding, store.text, [edit], f"Keep the items of `{path}` on the host.", price)


def held_by_graph(scope: CellScope, finding: FindingData) -> Remedies:
    """Yields an edit that stores tensors without their autograd graphs."""
    for text, _, item in _stores(scope, finding, finding.holder):
        edit = text.replace(item, f"{operand(piece(text, item))}.detach()")
        price = Loss.GRADIENTS.of()
        yield remedy(finding, text, [edit], "Keep the values without their graphs.", price)
        return
