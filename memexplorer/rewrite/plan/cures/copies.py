"""Cures for slow copies between host and GPU. Each rests on a proof from the graph.

Those that edit a loop are also tried on private arrays, as a rewrite is.
"""

import ast
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ....core.sizes import MIB
from ....core.spans import FindingData
from ....diagnose.places import is_unshared, value_at
from ....sources import session as sessions
from ....sources.variables import tensor
from ...code.emit import below, piece, unused
from ...code.liveness import mentions
from ...code.text import LOOPS, Edit, Text, assigned_name, walk
from ...graph import NEVER, OLDER, Access, Array, Buffer, Graph, Method, Node, Plain, Visit, parts
from ...interpret.escape import callee_path
from ...model.memory import Profile
from ...model.prices import Loss
from ...ops.backends import CUPY, NUMPY
from ...passes.change import Change
from ..cell import CellScope
from ..planner import CARD_WORK
from ..step import Remedy
from .edits import Remedies, remedy, statement_at, step_for

_MOST_STACKED = 64 * MIB  # that may be uploaded at once in place of one piece at a time


class _Loop(NamedTuple):
    """A loop's new version: the edits inside it, and a line to follow it."""

    edits: list[Edit]
    after: str
    message: str
    profile: Profile
    first: ast.stmt  # where its trial starts


def small_transfers(scope: CellScope, finding: FindingData) -> Remedies:
    """Yields an edit that replaces a loop's many small copies by one."""
    text, statement = statement_at(scope, finding) or (None, None)
    if text is None or statement is None or text.source != scope.span.source:
        return
    loop = list(text.around(statement))[-1][0]
    profile = scope.profile(4 * CARD_WORK)
    if not (isinstance(loop, LOOPS) and profile.graph.visits and profile.graph.is_whole):
        return
    new = _one_download(scope, profile, text, statement, loop)
    if new := new or _one_upload(scope, text, loop):
        statements = text.tree.body[text.position[new.first] : text.position[loop] + 1]
        visits = [visit for visit in new.profile.graph.visits if visit.statement in statements]
        code = f"{text.between(text.start(new.first), text.end(loop), new.edits)}\n{new.after}"
        # It gives up a little memory for time, which the check allows only with `prepares`.
        change = Change(finding.kind, new.message, visits, code, prepares=True)
        found = remedy(finding, text, [*new.edits, below(text, loop, new.after)], new.message)
        yield dataclasses.replace(found, trial=(change, new.profile))


def _inside(graph: Graph, loop: ast.stmt) -> tuple[Visit, list[Visit], list[Node]] | None:
    """Returns a top-level loop's visit, and the visits and nodes in it, if copies may move.

    Each copy also made the host wait, or took a snapshot of a host array. Unknown code, another
    stream, a handler or a write into host memory could all depend on that.
    """
    top = next((visit for visit in graph.visits if visit.statement is loop), None)
    if top is None:
        return None
    visits = [visit for visit in graph.visits if top in visit.outwards()]
    nodes = graph.nodes[top.start : top.end]
    if any(isinstance(visit.statement, ast.With | ast.Try | ast.TryStar) for visit in visits):
        return None
    if any(node.op == "opaque" and node.access != Access.READS for node in nodes):
        return None
    if any(node.writes and node.writes.library == NUMPY.name for node in nodes):
        return None
    return top, visits, nodes


def _alias(scope: CellScope, library: str) -> str | None:
    """Returns the notebook's name for a module, if it has one."""
    session, module = sessions.writing(scope.record), sys.modules.get(library)
    variables = list(session.shell.namespace().items()) if session and module else []
    names = {name for name, value in variables if value is module and not name.startswith("_")}
    return min(names, key=lambda name: (len(name), name), default=None)


def _downloaded(visit: Visit, call: ast.expr) -> tuple[ast.expr, Array, bool] | None:
    """Returns the `x` of `float(x)` or `x.item()`, its value, and whether the call is `float`."""
    if not isinstance(call, ast.Call) or call.keywords:
        return None
    callee = visit.values.get(call.func)
    if is_float := type(callee) is Plain and callee.value is float and len(call.args) == 1:
        inner = call.args[0]
    elif type(callee) is Method and callee.function == "item" and not call.args:
        inner = getattr(call.func, "value", call)
    else:
        return None
    x = visit.values.get(inner)
    kinds = "biuf" if is_float else "biufc"
    if type(x) is Array and _is_own_scalar(visit, x) and x.dtype.kind in kinds:
        return inner, x, is_float
    return None


def _is_own_scalar(visit: Visit, x: Array) -> bool:
    """Whether it is a new number on the GPU that only this statement sees, so none can change."""
    if x.library != CUPY.name or x.ndim or x.is_doubtful:
        return False
    is_own = x.buffer.is_new and x.buffer.born >= visit.start and x.buffer.escapes == NEVER
    is_unnamed = all(hold.frame is not visit.frame for hold in x.buffer.holds)
    return is_own and is_unnamed and x.buffer.size <= CUPY.block_unit


def _one_download(
    scope: CellScope, profile: Profile, text: Text, statement: ast.stmt, loop: Any
) -> _Loop | None:
    """Rewrites a loop that appends downloaded numbers to a list, to download them after it."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [call])):
            inside = _inside(profile.graph, loop)
        case _:
            return None
    if inside is None or text.scope(statement) is not text.tree:
        return None
    _, visits, _ = inside
    found = [_downloaded(visit, call) for visit in visits if visit.statement is statement]
    known = [each for each in found if each]
    if not found or len(known) < len(found) or len({x.dtype for _, x, _ in known}) > 1:
        return None
    first = _start_of_the_list(text, loop, name)
    is_captured = scope.notebook.liveness(text).is_captured(name, statement)
    if first is None or is_captured or not (cupy := _alias(scope, CUPY.name)):
        return None
    inner, _, is_float = known[0]
    # Items of several dtypes would be given a common one, which only `float` does anyway.
    joined = f"{cupy}.stack({name}).get().astype(float)"
    if not is_float:
        joined = f'{cupy}.stack({name}, dtype={name}[0].dtype, casting="no").get()'
    after = f"{name}[:] = {joined}.tolist() if {name} else []"
    message = "Keep the values on the GPU, and download them at once."
    return _Loop([text.replace(call, piece(text, inner))], after, message, profile, first)


def _start_of_the_list(text: Text, loop: ast.stmt, name: str) -> ast.stmt | None:
    """Returns the `name = []` above a loop, if the list's only use since is one in the loop."""
    is_alone = sum(getattr(node, "id", "") == name for node in walk(loop)) == 1
    match [s for s in text.tree.body[: text.position[loop]] if name in mentions(s)]:
        case [*_, ast.Assign(value=ast.List([])) as last] if assigned_name(last) == name:
            return last if is_alone else None
    return None


def _with_pieces(scope: CellScope, name: str) -> Profile | None:
    """Returns the cell's profile with a few of a list's host arrays, if all are alike."""
    pieces, entry = value_at(name), scope.span.study.entry
    if type(pieces) is not list or set(map(type, pieces)) != {np.ndarray} or entry is None:
        return None
    forms = {(x.shape, x.dtype, x.flags.c_contiguous) for x in pieces}
    if forms != {(pieces[0].shape, pieces[0].dtype, True)} or not pieces[0].ndim:
        return None
    if pieces[0].nbytes * len(pieces) > _MOST_STACKED:
        return None
    given = {name: list(map(tensor, pieces[:3]))} if name in entry.globals else {}
    return scope.supposing({}, given)


def _one_upload(scope: CellScope, text: Text, loop: Any) -> _Loop | None:
    """Rewrites a loop that uploads like host arrays and only reads them, to upload once."""
    match loop:
        case ast.For(ast.Name(item), ast.Name(name)) if profile := _with_pieces(scope, name):
            inside = _inside(profile.graph, loop)
        case _:
            return None
    if inside is None or (call := _only_use(loop, item, name)) is None:
        return None
    top, _, nodes = inside
    uploads = [node for node in nodes if node.tree is call]
    if not uploads or not all(_is_only_read(node, nodes) for node in uploads):
        return None
    if any(n.op == "change" and n.reaches < top.start for n in _of_lists(nodes, top, name)):
        return None
    liveness, numpy = scope.notebook.liveness(text), _alias(scope, NUMPY.name)
    may_stop = any(isinstance(node, ast.Break) for node in walk(loop))
    if not numpy or may_stop or any(liveness.is_captured(each, loop) for each in (item, name)):
        return None
    stacked = f'{numpy}.stack({name}, dtype={name}[0].dtype, casting="no")'
    whole = f"{piece(text, call.func)}({stacked})"
    edits = [text.replace(loop.iter, whole), text.replace(call, item)]
    # The last row would keep them all on the GPU, under a name that had a host array.
    return _Loop(edits, f"{item} = {name}[-1]", "Upload all the pieces at once.", profile, loop)


def _only_use(loop: ast.For, item: str, name: str) -> ast.Call | None:
    """Returns the `f(item)` in `for item in name`, if the body has no other use of either."""
    uses = [node for node in walk(loop) if getattr(node, "id", "") in (item, name)]
    if len(uses) != 3:
        return None
    calls = (node for node in walk(loop) if isinstance(node, ast.Call))
    return next((call for call in calls if call.args == uses[2:] and not call.keywords), None)


def _of_lists(nodes: list[Node], loop: Visit, name: str) -> Iterator[Node]:
    """Yields the nodes of the statements in a loop that reach its list, under whatever name."""
    pieces = loop.before.get(name)
    for node in (node for node in nodes if node.visit is not loop):
        if any(x is pieces for x in parts([*node.visit.values.values()])):
            yield node


def _is_only_read(upload: Node, nodes: list[Node]) -> bool:
    """Whether a row of one large array would do as well as the array that an upload makes."""
    if callee_path(upload) not in ("cupy.asarray", "cupy.array") or upload.op == "opaque":
        return False
    buffer = upload.outputs[0].buffer
    is_temporary = buffer.escapes == NEVER and buffer.last < upload.visit.end
    return is_temporary and not _is_written(buffer, nodes)


def _uploaded_by(graph: Graph, statement: ast.stmt) -> set[Buffer]:
    there = (n for n in graph.nodes if n.visit.statement is statement and n.op != "load")
    moves = (node for node in there if any(out.library == CUPY.name for out in node.outputs))
    return {x.buffer for node in moves for x in node.inputs if x.library == NUMPY.name}


def _name_if_only_read(graph: Graph, buffer: Buffer) -> str:
    """Returns the one name of an array that is older than the cell, if the cell only reads it."""
    before = graph.visits[0].before
    names = [name for name, x in before.items() if type(x) is Array and x.buffer is buffer]
    is_only_read = buffer.access == Access.READS and not _is_written(buffer, graph.nodes)
    return names[0] if len(names) == 1 and buffer.born == OLDER and is_only_read else ""


def _is_written(buffer: Buffer, nodes: list[Node]) -> bool:
    return any(node.writes and node.writes.buffer is buffer for node in nodes)


def pageable_transfer(scope: CellScope, finding: FindingData) -> Remedies:
    """Pins the host array that a line uploads, if that is from before and the cell only reads it.

    It is a choice, because any later cell may write into the array while an upload is under way.
    """
    _, statement = statement_at(scope, finding) or (None, None)
    graph = scope.profile(4 * CARD_WORK).graph
    if statement is None or not graph.is_whole:
        return
    sources = _uploaded_by(graph, statement)
    if len(sources) != 1 or not (name := _name_if_only_read(graph, *sources)):
        return
    notebook = scope.notebook
    is_plain = type(value_at(name)) is np.ndarray and value_at(name).base is None
    if name in graph.results or not (is_plain and is_unshared(name)) or notebook.has_escaped(name):
        return
    spare, price = unused(f"pinned_{name}", notebook.taken), Loss.EARLY_UPLOAD.of(name)
    lines = [f"{spare} = cupyx.empty_like_pinned({name})", f"{spare}[...] = {name}"]
    code = "\n".join(["import cupyx", *lines, f"{name} = {spare}", f"del {spare}"])
    message = f"Move `{name}` to pinned memory."
    yield Remedy(step_for(finding, message, 0, price), code=code)
