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
from ..code.emit import BlockedError, code_of, operand, piece
from ..code.liveness import reads
from ..code.text import assigned_name, walk
from ..graph import Array, Visit
from ..ops import maps
from ..ops.backends import backend_of
from ..ops.table import OPERATORS, ROWS, row_of
from . import guards, ordering
from .change import Change
from .definitions import Read, is_array
from .facts import Facts
from .ownership import gives_new, is_given_new, is_spent, price_of_overwriting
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
_MOST_CHECKED = 2  # steps that check their own dtypes. With more, one guard reads better


def changes(site: Site) -> Iterator[Change]:
    for visit in site.making_visits():
        for root in _roots(visit)[:_MOST_ROOTS]:
            for may_overwrite in (True, False):
                with site.trying():
                    yield _change(site, visit, root, may_overwrite)
            yield from site.each_of([ordering.ahead_of_overwriting], visit, root)


def _takes_out(visit: Visit, tree: Any) -> bool:
    node = visit.nodes.get(tree)
    if not node or node.writes or not isinstance(tree, ast.expr):
        return False
    if not (row_of(node.op).takes_out or _mask_of(visit, tree)):
        return False
    return (
        is_plainly_spelt(tree) and node.is_direct and not node.is_fused and node.outputs[0].ndim > 0
    )


def _mask_of(visit: Visit, step: Any) -> ast.expr | None:
    """Returns the `mask` of `where(mask, a, b)`, which copies one operand into the other."""
    if visit.nodes[step].op != "where" or visit.values[step].dtype == bool:
        return None
    mask: Any = visit.values.get(first := operands(visit, step)[0])
    return first if is_array(mask) and mask.dtype == bool else None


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
        is_ours = (may_overwrite and is_replaced) or is_spent(site, visit, tree.id)
        return [tree] if is_ours and not visit.is_guarded else []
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
    owned = chain[0].id if isinstance(chain[0], ast.Name) else ""
    prices = price_of_overwriting(site, visit, owned) if owned else ()
    if may_overwrite != bool(prices):
        raise BlockedError
    allowed = {*walk(chain[1]), *getattr(visit.statement, "targets", ())}
    if not allowed.issuperset(names_in(visit.statement, owned)):
        raise BlockedError  # it would be read after it has been overwritten
    name, checked = owned or _scratch(site, visit, root), _checked(site, visit, chain)
    if checked is None or backend_of(visit.values[root].library).has_lookalikes:
        guards.need_named_leaves(visit, _others(visit, chain))
    return Change(
        "reuse",
        f"Work in place, in `{name}`.",
        [visit],
        "\n".join(_lines(site, visit, chain, name, checked)),
        _guards(site, visit, chain, fixes_dtypes=checked is None),
        removes={owned} - {target, ""} if site.is_top_level(visit) else set(),
        prices=prices,
        overwrites=owned,
        clutter=len(checked or ()),
        prepares=owned == target,  # a loop over tiles can then update it where it is
    )


def _scratch(site: Site, visit: Visit, root: ast.expr) -> str:
    """Returns the variable to work in: the statement's own target, if that is safe."""
    statement, target = visit.statement, assigned_name(visit.statement)
    if root is not value_of(statement):
        return site.namer(visit)("work term")
    is_free = target and target not in reads(statement) and site.may_scribble(visit, target)
    return target if target and is_free else site.namer(visit)("result work")


def _lines(
    site: Site, visit: Visit, chain: list[ast.expr], name: str, checked: list[ast.expr] | None
) -> list[str]:
    text, statement, root = visit.text, visit.statement, chain[-1]
    first = piece(text, chain[0])
    lines = [] if first == name else [emit.statement(f"{name} = ", first, site.room(visit))]
    lines += _late_guard(site, visit, chain, name, fixes_dtypes=checked is None)
    for below, step in itertools.pairwise(chain):
        lines.append(_step(site, visit, name, below, step, is_checked=step in (checked or ())))
    is_whole, is_last = root is value_of(statement), statement is text.tree.body[-1]
    is_target = name == assigned_name(statement)
    ends_in_a_call = root in (checked or ()) or not _sign(visit, chain[-2], root)
    ends_in_a_call &= not _mask_of(visit, root)  # `copyto` returns nothing
    if is_whole and is_target:
        if is_last and ends_in_a_call:
            lines[-1] = f"{name} = {lines[-1]}"  # or the cell would display it
        return [emit.with_comments(lines[0], emit.comments_in(text, statement)), *lines[1:]]
    if is_last and isinstance(statement, ast.Expr):
        raise BlockedError  # its variable could not be deleted afterwards
    value = lines.pop() if is_whole and ends_in_a_call and "\n" not in lines[-1] else name
    lines.append(code_of(text, [statement], [text.rename(root, value)]))
    # A notebook's plan deletes the functions' dead variables itself, where that is needed.
    is_swept = site.notebook.starts_afresh and not site.is_top_level(visit)
    is_swept &= not (is_whole and assigned_name(statement))
    is_done = is_target or is_swept or _ends_the_call(visit)
    return lines if is_done else [*lines, f"del {name}"]


def _ends_the_call(visit: Visit) -> bool:
    """Whether a statement returns, or only the return of a variable follows it."""
    match [later.statement for later in visit.block[visit.block.index(visit) :]]:
        case [ast.Return(), *_] | [_, ast.Return(ast.Name())]:
            return True
    return False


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


def _step(
    site: Site, visit: Visit, name: str, below: ast.expr, step: ast.expr, *, is_checked: bool
) -> str:
    """Returns the line that does one step in the variable `name`, which holds `below`."""
    text, node, parts = visit.text, visit.nodes[step], operands(visit, step)
    if not is_checked and (sign := _sign(visit, below, step)):
        (other,) = (part for part in parts if part is not below)
        return emit.statement(f"{name} {sign}= ", piece(text, other), site.room(visit))
    codes = [name if part is below else piece(text, part) for part in parts]
    xp = site.alias(visit, node.outputs[0].library)
    if _mask_of(visit, step):
        mask, source = codes[:2] if below is parts[2] else (f"~{operand(codes[0])}", codes[2])
        return emit.call(f"{xp}.copyto", [name, source, f"where={mask}"], site.room(visit))
    options = [f"out={name}", 'casting="safe"'] if is_checked else [f"out={name}"]
    return emit.call(f"{xp}.{node.op}", [*codes, *options], site.room(visit))


def _others(visit: Visit, chain: list[ast.expr]) -> list[ast.expr]:
    return [part for step in chain[1:] for part in operands(visit, step) if part not in chain]


def _checked(site: Site, visit: Visit, chain: list[ast.expr]) -> list[ast.expr] | None:
    """Returns the steps that need `casting="safe"`, or None if a guard has to fix the dtypes.

    Without either, a step in place would silently round a wider operand's result.
    """
    is_narrowed = any(visit.nodes[step].op in _NARROWING for step in chain[1:])
    if is_narrowed or visit.values[chain[-1]].dtype == bool:
        return None
    if not any(map(reads, _others(visit, chain))):
        return []
    results = [run.values.get(chain[-1]) for run in site.visits_of(visit.statement)]
    if guards.may_differ(site, [visit]) or not all(map(is_array, results)):
        return None  # only a guard can fall back on the old code
    found = list(_maybe_rounding(site, visit, chain))
    ops = [visit.nodes[step].op for step in found]
    if any(op == "power" or ROWS[op].rule is not maps.ufunc for op in ops):  # `**` has shortcuts
        return None
    if found and site.aim.budget and backend_of(visit.values[chain[-1]].library).can_fuse:
        return None  # a kernel can take in a `+=`
    is_generic = len({getattr(x, "dtype", None) for x in results}) > 1
    return found if is_generic or len(found) <= _MOST_CHECKED else None


def _maybe_rounding(site: Site, visit: Visit, chain: list[ast.expr]) -> Iterator[ast.expr]:
    """Yields the steps whose other operand may, for some inputs, be the more precise one."""
    facts = Facts(site, visit)
    for below, step in itertools.pairwise(chain):
        idle = (below, _mask_of(visit, step))
        others = (Read(visit, part) for part in operands(visit, step) if part not in idle)
        if not all(facts.is_as_wide(Read(visit, below), part) for part in others):
            yield step


def _late_guard(
    site: Site, visit: Visit, chain: list[ast.expr], name: str, *, fixes_dtypes: bool
) -> list[str]:
    """Returns an `assert` for what a user's function gave, which can only follow its call."""
    is_theirs = is_given_new(site, visit, chain[0])  # once redefined, it may give an argument back
    has_lookalikes = backend_of(visit.values[chain[0]].library).has_lookalikes
    is_needed = fixes_dtypes or (has_lookalikes and any(map(reads, _others(visit, chain))))
    is_unchecked = is_needed and not guards.are_leaves_named(visit, chain[:1])
    if not (is_theirs or is_unchecked):
        return []
    x, nodes = visit.values[chain[0]], site.nodes_of(visit, chain[0])
    if any(node.op == "opaque" for node in nodes):
        raise BlockedError("its arrays may differ from one run to the next")
    xp = site.alias(visit, x.library)
    terms = guards.plain_types(site, visit, {name: x})
    terms += [guards.dtype(name, x)] if fixes_dtypes else []
    if is_theirs:
        call: Any = chain[0]
        given = passed_to(call)
        if isinstance(call.func, ast.Attribute) or not guards.are_leaves_named(visit, given):
            raise BlockedError
        arrays = guards.arrays_of(visit, given)
        terms += [Need.APART.of(path, name, xp=xp) for path in arrays]
    site.asserts.note(terms, "reuse")
    return [site.asserts.write(terms)] if terms else []


def _guards(
    site: Site, visit: Visit, chain: list[ast.expr], *, fixes_dtypes: bool
) -> list[Condition]:
    """Returns the guards for working in place, where an array keeps its type, dtype and order."""
    inputs = guards.inputs_of([visit], [chain[-1]])
    found = guards.plain_types(site, visit, inputs)
    # A number may give way to a masked array, whose mask a step in place would drop.
    if backend_of(visit.values[chain[-1]].library).has_lookalikes:
        found += guards.scalars(site, visit, inputs)
    others = [visit.values.get(part) for part in _others(visit, chain)]
    if any(type(x) is Array and x.ndim > 1 and x.is_contiguous for x in others):
        first = guards.arrays_of(visit, chain[:1])
        found += guards.in_c_order({p: x for p, x in first.items() if x.is_contiguous})
    copying = (step for step in chain[1:] if _mask_of(visit, step))
    sources = (part for step in copying for part in operands(visit, step)[1:] if part not in chain)
    if any(is_array(visit.values.get(part)) for part in sources):
        found += guards.ranks(inputs)  # `copyto` would drop a source's first axes of length 1
    if fixes_dtypes:
        given = [chain[0]] if is_given_new(site, visit, chain[0]) else []
        passed = guards.inputs_of([visit], given)
        found += guards.options(site, visit, {p: x for p, x in inputs.items() if p not in passed})
        found += guards.dtypes(site, visit, inputs, in_place=True)
    return found
