"""Writes each step's result over a temporary that nothing reads again.

Before:
    y = np.exp(np.sin(x) + 1)

After:
    y = np.sin(x)
    y += 1
    np.exp(y, out=y)
"""

import ast
from collections.abc import Iterator
from typing import Any

from .. import emit
from ..emit import BlockedError, Change, code_of, piece
from ..graph import Array, Turn
from ..liveness import reads
from ..ops.table import COMMUTING, OPERATORS, ROWS
from ..text import assigned_name, walk
from . import site as asking
from .axis import is_conditional
from .kernel import operands
from .site import Site

_MOST_ROOTS = 3
_NARROWING = ("abs", "absolute")  # of a complex array


def changes(site: Site) -> Iterator[Change]:
    for turn in site.making_turns():
        for root in _roots(turn)[:_MOST_ROOTS]:
            for may_overwrite in (True, False):
                try:
                    yield _change(site, turn, root, may_overwrite)
                except BlockedError as error:
                    site.reasons.append(str(error))


def _takes_out(turn: Turn, tree: Any) -> bool:
    node = turn.nodes.get(tree)
    if not node or node.op not in ROWS or not ROWS[node.op].takes_out:
        return False
    if node.writes or not isinstance(tree, ast.expr):
        return False
    is_plain = not getattr(tree, "keywords", None) and len(getattr(tree, "ops", "1")) == 1
    return is_plain and node.is_direct and not node.is_fused and node.outputs[0].ndim > 0


def _roots(turn: Turn) -> list[ast.expr]:
    """The steps that can take `out=` and are no such step's operand of the same size."""
    steps = [tree for tree in walk(turn.statement) if _takes_out(turn, tree)]
    inner = {
        part for step in steps for part in operands(turn, step)[:1] if _is_like(turn, part, step)
    }
    found: list[Any] = [
        s for s in steps if s not in inner and not is_conditional(turn.statement, s)
    ]
    return sorted(found, key=lambda tree: -turn.values[tree].nbytes)


def _is_like(turn: Turn, tree: ast.expr, step: ast.AST) -> bool:
    x, result = turn.values.get(tree), turn.values[step]
    return type(x) is Array and (x.shape, x.dtype, x.library) == (
        result.shape,
        result.dtype,
        result.library,
    )


def _chain(site: Site, turn: Turn, tree: ast.expr, may_overwrite: bool) -> list[ast.expr]:
    """From what can be written over up to `tree`, each an operand of the next; or nothing."""
    if isinstance(tree, ast.Name):
        statement = turn.statement
        is_last = assigned_name(statement) == tree.id or not site.liveness(turn).read_after(
            tree.id, statement
        )
        is_ours = site.owns(turn, tree.id) or (
            may_overwrite and assigned_name(statement) == tree.id
        )
        return [tree] if is_last and is_ours and not turn.is_guarded else []
    best = [tree] if site.gives_new(turn, tree) else []
    for part in operands(turn, tree) if _takes_out(turn, tree) else ():
        below = _chain(site, turn, part, may_overwrite) if _is_like(turn, part, tree) else []
        if below and (
            len(below) >= len(best)
            or (isinstance(below[0], ast.Name) and not isinstance(best[0], ast.Name))
        ):
            if not (best[1:] and isinstance(best[0], ast.Name)):
                best = [*below, tree]
    return best


def _change(site: Site, turn: Turn, root: ast.expr, may_overwrite: bool) -> Change:
    text, statement = turn.text, turn.statement
    chain, target = _chain(site, turn, root, may_overwrite), assigned_name(statement)
    if len(chain) < 2 or not all(asking.is_pure(n, turn.start) for n in _before(site, turn, chain)):
        raise BlockedError
    start, is_whole = chain[0], root is getattr(statement, "value", None)
    owned = start.id if isinstance(start, ast.Name) else ""
    price = asking.price_of_overwriting(site, turn, owned) if owned else ""
    if may_overwrite != bool(price):
        raise BlockedError
    others = set(walk(statement)) - {*walk(chain[1]), *getattr(statement, "targets", ())}
    if any(isinstance(other, ast.Name) and other.id == owned for other in others):
        raise BlockedError  # it would be read after it has been overwritten
    is_direct = is_whole and target and target not in reads(statement) and not turn.is_guarded
    is_direct = is_direct and not site.liveness(turn).is_captured(target or "", statement)
    is_top_level = site.is_top_level(turn)
    name = owned or (
        target
        if is_direct and target
        else site.namer(turn)("result work" if is_whole else "work term")
    )
    room = site.room(turn)
    lines = [] if owned else [emit.statement(f"{name} = ", piece(text, start), room)]
    lines += [
        _step(site, turn, name, below, step) for below, step in zip(chain, chain[1:], strict=False)
    ]
    is_last = statement is text.tree.body[-1]
    if is_whole and name == target:
        if is_last and not lines[-1].startswith(f"{name} "):
            lines[-1] = f"{name} = {lines[-1]}"  # or the cell would display it
        lines = [emit.with_comments(lines[0], emit.comments_in(text, statement)), *lines[1:]]
    else:
        if is_last and isinstance(statement, ast.Expr):
            raise BlockedError  # its variable could not be deleted afterwards
        is_call = is_whole and not lines[-1].startswith(f"{name} ") and "\n" not in lines[-1]
        value = lines.pop() if is_call else name
        lines.append(code_of(text, [statement], [text.rename(root, value)]))
        if not isinstance(statement, ast.Return) and name != target:
            lines.append(f"del {name}")
    removes = {owned} - {target, ""} if is_top_level else set()
    return Change(
        "reuse",
        f"Work in place, in `{name}`.",
        [turn],
        "\n".join(lines),
        _guards(site, turn, chain),
        removes=removes,
        price=price,
        overwrites=owned,
    )


def _before(site: Site, turn: Turn, chain: list[ast.expr]) -> Iterator[Any]:
    """The nodes whose order changes: all up to the chain's end, but for its start if that is first."""
    first, last = turn.times[chain[0]], turn.times[chain[-1]][1]
    nodes = site.profile.graph.nodes[turn.start : last]
    is_first = all(node.op == "load" for node in nodes[: first[0] - turn.start])
    return (node for node in nodes if not (is_first and first[0] <= node.time < first[1]))


def _step(site: Site, turn: Turn, name: str, below: ast.expr, step: ast.expr) -> str:
    text, node, parts = turn.text, turn.nodes[step], operands(turn, step)
    sign = OPERATORS[type(step.op)][1] if isinstance(step, ast.BinOp) else ""
    if sign and (parts[0] is below or node.op in COMMUTING):
        return emit.statement(
            f"{name} {sign}= ", piece(text, parts[parts[0] is below]), site.room(turn)
        )
    codes = [name if part is below else piece(text, part) for part in parts]
    function = f"{site.alias(turn, node.outputs[0].library)}.{node.op}"
    return emit.call(function, [*codes, f"out={name}"], site.room(turn))


def _guards(site: Site, turn: Turn, chain: list[ast.expr]) -> list[str]:
    """An array that is written in place keeps its dtype, whatever the other operand's."""
    others = [part for step in chain[1:] for part in operands(turn, step) if part not in chain]
    inputs = asking.inputs_of([turn], [chain[-1]])
    may_narrow = turn.values[chain[-1]].dtype == bool or any(
        turn.nodes[step].op in _NARROWING for step in chain[1:]
    )
    if not may_narrow and not any(map(reads, others)):
        return []  # on other arrays it gives the same, or the library refuses the cast
    return [*asking.plain_types(site, turn, inputs), *asking.dtypes(site, turn, inputs)]
