"""Small edits that cure a finding. One that changes a result has a price, which says how."""

import ast
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from ....core.spans import FindingData
from ....core.stacks import Frame
from ....diagnose import segments, threads
from ....diagnose.places import value_at
from ...code.emit import above, piece
from ...code.liveness import local_names
from ...code.text import Edit, Text, is_simple, text_of, walk
from ...graph import Access
from ...model.prices import Loss, Price, Prices
from ...passes import pins, precision
from ...passes.site import Aim, Site
from ...passes.spelling import with_keyword
from ..cell import CellScope
from ..planner import CARD_WORK
from ..step import Remedy, Step

Remedies = Iterator[Remedy]
_THREAD_POOLS = {
    ("concurrent.futures.thread", "ThreadPoolExecutor"),
    ("multiprocessing.pool", "ThreadPool"),
}


def text_of_cell(scope: CellScope, cell: int | None) -> Text | None:
    """Returns the text of the cell with this execution count, if it is on record."""
    spans = (scope.span, *reversed(scope.record.spans))
    source = next((s.source for s in spans if s.source and s.source.cell == cell), None)
    return text_of(source) if source and cell else None


def statement_at(scope: CellScope, place: FindingData | Frame) -> tuple[Text, ast.stmt] | None:
    """Returns the simple statement on a cell's line, if it has its lines to itself."""
    if text := text_of_cell(scope, place.cell):
        for statement in filter(is_simple, text.home):
            assert isinstance(statement, ast.stmt)
            is_there = statement.lineno <= (place.line or 0) <= (statement.end_lineno or 0)
            if is_there and text.owns_its_lines(statement):
                return text, statement
    return None


def step_for(finding: FindingData, message: str, saved: int, *prices: Price) -> Step:
    """Returns a step at the finding's own line."""
    return Step(finding.kind, finding.cell, finding.line or 0, message, saved, prices)


def remedy(
    finding: FindingData, text: Text, edits: list[Edit], message: str, *prices: Price
) -> Remedy:
    """Returns a remedy that makes these edits, with a step at the first of them."""
    line = text.text.count("\n", 0, min(edit.start for edit in edits)) + 1
    step = Step(finding.kind, text.source.cell, line, message, finding.bytes, prices)
    return Remedy(step, edits={text.source: text.between(0, len(text.text), edits)})


def _release_of_the_cache(text: Text, statement: ast.stmt) -> Edit:
    return above(text, statement, segments.in_the_users_words(segments.FREE_ALL))


def releasing_before(scope: CellScope, stack: int, size: int) -> Remedies:
    """Yields an edit that releases the cache above the cell's line of a recorded stack."""
    frame = next((f for f in scope.record.stacks[stack].frames if f.cell), None)
    if frame and (found := statement_at(scope, frame)):
        finding = FindingData("release", size, frame.cell, frame.line, "")
        message = f"Release the cache just before line {frame.line}."
        yield remedy(finding, found[0], [_release_of_the_cache(*found)], message)


def _fragmentation(scope: CellScope, finding: FindingData) -> Remedies:
    """Yields an edit that keeps a rerun from cutting the small array from the large block."""
    if finding.cell == scope.span.cell and (found := statement_at(scope, finding)):
        message = f"Release the cache before line {finding.line} makes the small array."
        yield remedy(finding, found[0], [_release_of_the_cache(*found)], message)


def callee_at(text: Text, statement: ast.stmt, tree: ast.expr) -> Any:
    """Returns the present value of a top-level name, or of a dotted name in a module."""
    if isinstance(tree, ast.Attribute):
        owner = callee_at(text, statement, tree.value)
        return vars(owner).get(tree.attr) if type(owner) is ModuleType else None
    scopes = (owner for _, owner, _ in text.around(statement))
    is_global = isinstance(tree, ast.Name) and all(tree.id not in local_names(s) for s in scopes)
    return value_at(ast.unparse(tree)) if is_global else None


def _churns(text: Text, statement: Any, cupy: Any) -> bool:
    """Whether a statement turns CuPy's pool off, or empties its cache again and again."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(pool, "free_all_blocks"), [], [])):
            asked = callee_at(text, statement, getattr(pool, "func", pool))
            is_pool = asked is cupy.get_default_memory_pool or type(asked) is cupy.cuda.MemoryPool
            return is_pool and text.home[statement][0] is not text.tree
        case ast.Expr(ast.Call(function, [] | [ast.Constant(None)], [])):
            return callee_at(text, statement, function) is cupy.cuda.set_allocator
    return False


def _churn(scope: CellScope, finding: FindingData) -> Remedies:
    """Yields an edit that drops the statements which empty the cache or turn the pool off."""
    for cell in dict.fromkeys([finding.cell, scope.span.cell]):
        if (text := text_of_cell(scope, cell)) is None:
            continue
        churning = (s for s in text.home if _churns(text, s, sys.modules["cupy"]))
        if edits := [_without(text, s, text.home[s][1]) for s in churning]:
            message = "Leave the freed blocks in the pool's cache."
            yield remedy(finding, text, edits, message, *price_of_pooling(scope))
            return


def price_of_pooling(scope: CellScope) -> Prices:
    """Returns the price of caching freed blocks, which no longer waits for other streams."""
    graph = scope.profile(4 * CARD_WORK).graph
    buffers = (x.buffer for node in graph.nodes for x in (*node.inputs, *node.outputs))
    is_plain = graph.is_whole and not any(b.stream or Access.ADDRESSES in b.access for b in buffers)
    return () if is_plain else (Loss.STREAM_ORDER.of(),)


def _without(text: Text, statement: Any, block: list[ast.stmt]) -> Edit:
    """Returns the edit that takes a statement out of its block."""
    start, end, index = text.start(statement), text.end(statement), text.position[statement]
    if len(block) == 1:
        return text.replace(statement, "pass")
    if text.owns_its_lines(statement):
        first = start - len(text.indent(statement))
        end += len(text.comment(statement))
        return Edit(first - 1, end, "") if first else Edit(0, end + 1, "")
    if index and block[index - 1].end_lineno == statement.lineno:
        return Edit(text.end(block[index - 1]), end, "")
    return Edit(start, text.start(block[index + 1]), "")


def _whole_file(scope: CellScope, finding: FindingData) -> Remedies:
    """Yields an edit that makes `np.load` map its file."""
    if not (found := statement_at(scope, finding)):
        return
    text, statement = found
    for call in walk(statement):
        match call:
            case ast.Call(function, [file], []) if callee_at(text, statement, function) is np.load:
                if not piece(text, file).rstrip("'\"").endswith(".npz"):
                    edit = with_keyword(text, call, 'mmap_mode="c"')
                    message = "Map the file in place of reading it."
                    yield remedy(finding, text, [edit], message, Loss.MAPPED_FILE.of())
                    return


def _is_thread_pool(callee: Any) -> bool:
    return type(callee) is type and (callee.__module__, callee.__name__) in _THREAD_POOLS


def fewer_threads(scope: CellScope, finding: FindingData) -> Remedies:
    """Yields an edit that gives the cell's thread pool as few workers as will fit."""
    found = threads.room_for(scope.record, scope.span, scope.space)
    if not found or (text := text_of_cell(scope, scope.span.cell)) is None:
        return
    running, _, fitting = found
    count = max(min(fitting, running if scope.span.failures else running // 2), 1)
    homes = {node: s for s in text.home if isinstance(s, ast.stmt) for node in walk(s)}
    for call in (node for node in walk(text.tree) if isinstance(node, ast.Call)):
        is_spread = any(isinstance(part, ast.Starred) for part in call.args)
        if _is_thread_pool(callee_at(text, homes[call], call.func)) and not is_spread:
            named = (k.value for k in call.keywords if k.arg in ("max_workers", "processes"))
            given, inside = [*call.args[:1], *named], text.end(call.func) + 1
            edit = Edit(inside, inside, f"{count}, " if call.keywords else str(count))
            edit = text.replace(given[0], str(count)) if given else edit
            message = f"Run {count} at a time." if count > 1 else "Run one at a time."
            yield remedy(finding, text, [edit], message, Loss.FEWER_THREADS.of())
            return


def _held_by_view(scope: CellScope, finding: FindingData) -> Remedies:
    """Yields edits that copy the small views, which a rerun would otherwise make again."""
    edits = defaultdict[Text, set[Edit]](set)
    profile, notebook = scope.profile(CARD_WORK * 4), scope.notebook
    if not profile.graph.nodes:
        return
    site = Site(profile, profile.graph.nodes[0], notebook, Aim(None, 1, 0), profile.graph)
    for node in pins.views_that_pin(site):
        buffer = node.outputs[0].buffer
        names = (hold.name for hold in buffer.holds if hold.name in profile.graph.results)
        if node.visit.text.source.cell is not None and not any(map(notebook.has_escaped, names)):
            edits[node.visit.text].add(pins.copy(node))
    if edits:
        yield Remedy(step_for(finding, pins.MESSAGE, 0), edits=precision.edited(edits))


def _widening(scope: CellScope, finding: FindingData) -> Remedies:
    """Yields edits that narrow a wide operand where the cell makes it, or else at each use."""
    graph = scope.profile(CARD_WORK // 2).graph
    found = [each for each in precision.widenings(graph) if each.cost * 16 >= finding.bytes]
    made, edits = [], defaultdict[Text, set[Edit]](set)
    sources = [precision.source_of(each.node.visit, each.wide) for each in found]
    for each, source in zip(found, sources, strict=True):
        if source and source.node and precision.narrowed([source.node]):
            made.append(source.node)
        elif each.node.visit.text.source.cell is not None:
            edit = precision.at_the_use(each.node.visit, each.wide, each.dtypes[0])
            edits[each.node.visit.text].add(edit)
    if texts := precision.edited(edits) if edits else precision.narrowed(made):
        price = Loss.NARROWER_RESULTS.of(str(found[0].dtypes[0]))
        message = f"Stay in {found[0].dtypes[0]}."
        yield Remedy(step_for(finding, message, finding.bytes, price), edits=texts)


EDITS: dict[str, Callable[[CellScope, FindingData], Remedies]] = {
    "churn": _churn,
    "fragmentation": _fragmentation,
    "held_by_view": _held_by_view,
    "threads": fewer_threads,
    "whole_file": _whole_file,
    "widening": _widening,
}
