"""Writes each step's result over a temporary that nothing reads again.

Before:
    y = np.exp(np.sin(x) + 1)

After:
    y = np.sin(x)
    y += 1
    y = np.exp(y, out=y)
"""

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from ..code import emit
from ..code.conditions import Condition, Need
from ..code.emit import BlockedError, code_of, piece
from ..code.liveness import reads
from ..code.text import assigned_name, walk
from ..graph import Array, Visit
from ..ops.backends import backend_of
from ..ops.table import OPERATORS, ROWS, row_of
from . import guards, ordering
from .change import Change
from .ownership import gives_new, is_given_new, owns, price_of_overwriting
from .site import Site
from .steps import (
    is_conditional,
    is_plainly_spelt,
    is_pure,
    names_in,
    operands,
    passed_to,
    value_of,
)

_MOST_ROOTS = 3
_NARROWING = ("abs", "absolute")  # of a complex array
_ARITHMETIC = (ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Name, ast.Load, ast.Constant)


def changes(site: Site) -> Iterator[Change]:
    for visit in site.making_visits():
        for root in _roots(visit)[:_MOST_ROOTS]:
            for may_overwrite in (True, False):
                with site.trying():
                    yield _change(site, visit, root, may_overwrite)
            yield from site.each_of([ordering.ahead_of_overwriting], visit, root)


def _takes_out(visit: Visit, tree: Any) -> bool:
    node = visit.nodes.get(tree)
    if not node or not row_of(node.op).takes_out or node.writes or not isinstance(tree, ast.expr):
        return False
    return (
        is_plainly_spelt(tree) and node.is_direct and not node.is_fused and node.outputs[0].ndim > 0
    )


def _roots(visit: Visit) -> list[ast.expr]:
    """Returns the steps in which a chain of steps in place may end, the largest first."""
    steps = [tree for tree in walk(visit.statement) if _takes_out(visit, tree)]
    inner = {
        part for step in steps for part in operands(visit, step)[:1] if _is_like(visit, part, step)
    }
    found: list[Any] = [
        s for s in steps if s not in inner and not is_conditional(visit.statement, s)
    ]
    return sorted(found, key=lambda tree: -visit.values[tree].nbytes)


def _is_like(visit: Visit, tree: ast.expr, step: ast.AST) -> bool:
    x, y = visit.values.get(tree), visit.values[step]
    return type(x) is Array and (x.shape, x.dtype, x.library) == (y.shape, y.dtype, y.library)


def _chain(site: Site, visit: Visit, tree: ast.expr, may_overwrite: bool) -> list[ast.expr]:
    """Returns the expressions from an array that can be written over up to `tree`, or none.

    Each is an operand of the next.
    """
    if isinstance(tree, ast.Name):
        is_replaced = assigned_name(visit.statement) == tree.id
        is_last = is_replaced or not site.liveness(visit).read_after(tree.id, visit.statement)
        is_ours = owns(site, visit, tree.id) or (may_overwrite and is_replaced)
        return [tree] if is_last and is_ours and not visit.is_guarded else []
    parts = operands(visit, tree) if _takes_out(visit, tree) else []
    below = (
        _chain(site, visit, part, may_overwrite) for part in parts if _is_like(visit, part, tree)
    )
    chains = [[*chain, tree] for chain in below if chain]
    # One that starts from a variable needs no new array at all.
    best = max(chains, key=lambda c: (isinstance(c[0], ast.Name), len(c)), default=None)
    is_new = gives_new(site, visit, tree) or is_given_new(site, visit, tree)
    return best or ([tree] if is_new else [])


def _change(site: Site, visit: Visit, root: ast.expr, may_overwrite: bool) -> Change:
    chain, target = _chain(site, visit, root, may_overwrite), assigned_name(visit.statement)
    if len(chain) < 2 or not all(is_pure(n, visit.start) for n in _before(site, visit, chain)):
        raise BlockedError
    guards.need_named_leaves(visit, _others(visit, chain))
    owned = chain[0].id if isinstance(chain[0], ast.Name) else ""
    prices = price_of_overwriting(site, visit, owned) if owned else ()
    if may_overwrite != bool(prices):
        raise BlockedError
    allowed = {*walk(chain[1]), *getattr(visit.statement, "targets", ())}
    if not allowed.issuperset(names_in(visit.statement, owned)):
        raise BlockedError  # it would be read after it has been overwritten
    name = owned or _scratch(site, visit, root)
    return Change(
        "reuse",
        f"Work in place, in `{name}`.",
        [visit],
        "\n".join(_lines(site, visit, chain, name)),
        _guards(site, visit, chain),
        removes={owned} - {target, ""} if site.is_top_level(visit) else set(),
        prices=prices,
        overwrites=owned,
        prepares=owned == target,  # a loop over tiles can then update it where it is
    )


def _scratch(site: Site, visit: Visit, root: ast.expr) -> str:
    """Returns the variable to work in: the statement's own target, if that is safe."""
    statement, target = visit.statement, assigned_name(visit.statement)
    if root is not value_of(statement):
        return site.namer(visit)("work term")
    is_free = target and target not in reads(statement) and site.may_scribble(visit, target)
    return target if target and is_free else site.namer(visit)("result work")


def _lines(site: Site, visit: Visit, chain: list[ast.expr], name: str) -> list[str]:
    text, statement, root = visit.text, visit.statement, chain[-1]
    first = piece(text, chain[0])
    lines = [] if first == name else [emit.statement(f"{name} = ", first, site.room(visit))]
    lines += _late_guard(site, visit, chain, name)
    lines += [_step(site, visit, name, below, step) for below, step in itertools.pairwise(chain)]
    is_whole, is_last = root is value_of(statement), statement is text.tree.body[-1]
    is_target = name == assigned_name(statement)
    ends_in_a_call = not _sign(visit, chain[-2], root)
    if is_whole and is_target:
        if is_last and ends_in_a_call:
            lines[-1] = f"{name} = {lines[-1]}"  # or the cell would display it
        return [emit.with_comments(lines[0], emit.comments_in(text, statement)), *lines[1:]]
    if is_last and isinstance(statement, ast.Expr):
        raise BlockedError  # its variable could not be deleted afterwards
    value = lines.pop() if is_whole and ends_in_a_call and "\n" not in lines[-1] else name
    lines.append(code_of(text, [statement], [text.rename(root, value)]))
    return lines if is_target or isinstance(statement, ast.Return) else [*lines, f"del {name}"]


def _before(site: Site, visit: Visit, chain: list[ast.expr]) -> Iterator[Any]:
    """Yields the nodes whose order changes: all up to the chain's end, but a leading start."""
    first, last = visit.times[chain[0]], visit.times[chain[-1]][1]
    nodes = site.graph.nodes[visit.start : last]
    is_first = all(node.op == "load" for node in nodes[: first[0] - visit.start])
    return (node for node in nodes if not (is_first and first[0] <= node.time < first[1]))


def _sign(visit: Visit, below: ast.expr, step: ast.expr) -> str:
    """Returns the `+` of a step that can be spelt `below += …`, or "" if it needs `out=`."""
    if isinstance(step, ast.BinOp) and (step.left is below or ROWS[visit.nodes[step].op].commutes):
        return OPERATORS[type(step.op)][1]
    return ""


def _step(site: Site, visit: Visit, name: str, below: ast.expr, step: ast.expr) -> str:
    """Returns the line that does one step in the variable `name`, which holds `below`."""
    text, node, parts = visit.text, visit.nodes[step], operands(visit, step)
    if sign := _sign(visit, below, step):
        (other,) = (part for part in parts if part is not below)
        return emit.statement(f"{name} {sign}= ", piece(text, other), site.room(visit))
    codes = [name if part is below else piece(text, part) for part in parts]
    function = f"{site.alias(visit, node.outputs[0].library)}.{node.op}"
    return emit.call(function, [*codes, f"out={name}"], site.room(visit))


def _others(visit: Visit, chain: list[ast.expr]) -> list[ast.expr]:
    return [part for step in chain[1:] for part in operands(visit, step) if part not in chain]


def _hangs_on_dtypes(visit: Visit, chain: list[ast.expr]) -> bool:
    """Whether other dtypes could silently give other results, and so need a guard."""
    is_narrowed = any(visit.nodes[step].op in _NARROWING for step in chain[1:])
    is_mask = visit.values[chain[-1]].dtype == bool
    return is_narrowed or is_mask or any(map(reads, _others(visit, chain)))


def _late_guard(site: Site, visit: Visit, chain: list[ast.expr], name: str) -> list[str]:
    """Returns an `assert` for what a user's function gave, which can only follow its call."""
    is_theirs = is_given_new(site, visit, chain[0])  # once redefined, it may give an argument back
    is_unchecked = _hangs_on_dtypes(visit, chain) and not guards.are_leaves_named(visit, chain[:1])
    if not (is_theirs or is_unchecked):
        return []
    x, nodes = visit.values[chain[0]], site.nodes_of(visit, chain[0])
    if any(node.op == "opaque" for node in nodes):
        raise BlockedError("its arrays may differ from one run to the next")
    xp = site.alias(visit, x.library)
    terms = [guards.plain(xp, name), guards.dtype(name, x)]
    if is_theirs:
        call: Any = chain[0]
        given = passed_to(call)
        if isinstance(call.func, ast.Attribute) or not guards.are_leaves_named(visit, given):
            raise BlockedError
        arrays = guards.arrays_of(visit, given)
        terms += [Need.APART.of(path, name, xp=xp) for path in arrays]
    return [site.asserts.write(terms)]


def _guards(site: Site, visit: Visit, chain: list[ast.expr]) -> list[Condition]:
    """Returns the guards for working in place, where an array keeps its type, dtype and order."""
    inputs = guards.inputs_of([visit], [chain[-1]])
    found = guards.plain_types(site, visit, inputs)
    # A number may give way to a masked array, whose mask a step in place would drop.
    if backend_of(visit.values[chain[-1]].library).has_lookalikes:
        found += guards.scalars(site, visit, inputs)
    given = [chain[0]] if is_given_new(site, visit, chain[0]) else []
    passed = guards.inputs_of([visit], given)
    found += guards.options(site, visit, {p: x for p, x in inputs.items() if p not in passed})
    others = [visit.values.get(part) for part in _others(visit, chain)]
    if any(type(x) is Array and x.ndim > 1 and x.is_contiguous for x in others):
        first = guards.arrays_of(visit, chain[:1])
        found += guards.in_c_order({p: x for p, x in first.items() if x.is_contiguous})
    if _hangs_on_dtypes(visit, chain):
        for_any = _for_any_floats(site, visit, chain, inputs)
        found += for_any or guards.dtypes(site, visit, inputs, in_place=True)
    return found


def _for_any_floats(
    site: Site, visit: Visit, chain: list[ast.expr], inputs: dict[str, Any]
) -> list[Condition]:
    """Returns guards that suit every precision, for plain arithmetic that runs in more than one."""
    root, arrays = chain[-1], guards.arrays_in(inputs)
    results = (run.values.get(root) for run in site.visits_of(visit.statement))
    if len({x.dtype for x in results if type(x) is Array}) < 2:
        return []
    steps = [tree for tree in walk(root) if isinstance(tree, ast.BinOp)]
    is_plain = all(isinstance(tree, _ARITHMETIC) for tree in walk(root))
    # A step on numbers alone may widen, as a division of two small integers does.
    is_plain &= all(getattr(visit.values.get(step), "ndim", 0) for step in steps)
    first = next(iter(guards.arrays_of(visit, chain[:1])), "")
    if not (is_plain and first and all(x.dtype.kind == "f" for x in arrays.values())):
        return []
    found = [Need.DTYPE_KIND.of(path, "f") for path in arrays]
    if others := ", ".join(path for path in inputs if path != first):
        xp = site.alias(visit, arrays[first].library)
        found.append(Need.NOT_WIDENED.of(first, others, xp=xp))
    return found
