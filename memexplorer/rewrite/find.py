"""From a span's probes and events to the plans that a click can apply."""

import ast
import builtins
import weakref
from collections.abc import Iterator
from contextlib import suppress

from ..core import events as ev
from ..core import queries
from ..core.operands import Library, Plain, Probe, Source, Tensor
from ..core.record import Record
from ..core.spans import Span
from ..sources import probes as probing
from ..sources import session as sessions
from ..sources.arrays import dtype_name
from . import chunk, free_early, fuse, inplace
from .infer import Facts, Scope, forget
from .liveness import Liveness, mentions, reads, writes
from .plan import Patch, Plan, Run
from .text import Text, lines_of
from .trials import room

_found: "weakref.WeakKeyDictionary[Span, tuple[list[Plan], list[Run]]]" = (
    weakref.WeakKeyDictionary()
)
_MAX_CELLS = 300
# These keep the work linear: the statements on arrays in one text, and the names known at a time.
_MAX_STATEMENTS, _MAX_NAMES = 1000, 400
Seen = dict[ast.stmt, list[Scope]]  # the operands of each probe of a statement


def plans(record: Record, span: Span) -> list[Plan]:
    """Best estimate first. Those that assume something come after those that are always safe."""
    return _analysis(record, span)[0]


def runs(record: Record, span: Span) -> list[Run]:
    return _analysis(record, span)[1]


def _analysis(record: Record, span: Span) -> tuple[list[Plan], list[Run]]:
    if span not in _found or span.end is None:
        found: list[Plan] = []
        understood: list[Run] = []
        # Code that nests too deeply to follow, such as hundreds of `elif`, is left alone.
        with sessions.reading(record), suppress(RecursionError):
            if sessions.writing(record) or span.probes:
                found += _find(record, span, understood)
        found.sort(
            key=lambda p: (bool(p.assumes), -_rounded(p.saving), p.kind != "all", p.kind != "fuse")
        )
        for old in list(_found)[:-50]:
            del _found[old]
        _found[span] = (found, understood)
    return _found[span]


def _rounded(size: int) -> int:
    """Savings within a few percent count as equal, so that the faster kind comes first."""
    shift = max(size.bit_length() - 4, 0)
    return (size + (1 << shift >> 1)) >> shift << shift


def _inferred(record: Record, span: Span, namespace: dict[str, object]) -> list[Probe]:
    """For a silently recorded cell: its top-level operands as they are now."""
    if span.source is None:
        return []
    stacks = (record.stacks[stack] for tally in span.tallies.values() for stack in tally.count)
    ran = {f.line for stack in stacks for f in stack.frames if f.file == span.source.file}
    text, found = Text(span.source), list[Probe]()
    for place, statement in text.at.items():
        is_simple = not hasattr(statement, "body") and text.scope(statement) is text.tree
        if is_simple and not ran.isdisjoint(lines_of(statement, statement)):
            nodes = list(ast.walk(statement))
            operands = probing.operands(record, nodes, [namespace, vars(builtins)])
            found.append(Probe(span.source, *place, operands))
            if len(found) == probing.MAX_PROBES:
                break
    return found


def _find(record: Record, span: Span, understood: list[Run]) -> Iterator[Plan]:
    session = sessions.writing(record)
    namespace = session.shell.namespace() if session else {}
    probes = span.probes if span.probes is not None else _inferred(record, span, namespace)
    space = max(queries.main_spaces(span), key=lambda s: span.tally(s).peak)
    library = "cupy" if ev.is_gpu(space) else "numpy"
    at_hand = room(session, library) if session and probes else 0
    replay = free_early.Replay(record, span, space)
    sources = [*(probe.source for probe in probes), span.source]
    for source in dict.fromkeys(filter(None, sources)):
        own = [replay.settled(probe) for probe in probes if probe.source == source]
        text = Text(source, namespace)
        liveness = Liveness(text, _other_cells(session, record, source))
        found = _runs(text, liveness, own, trust=span.probes is not None)
        understood += found
        changing = _changing(found, span)
        groups: list[list[Patch]] = []
        for run in found:
            fused = list(fuse.patches(run))
            groups.append(list(chunk.patches(run, at_hand)))
            # An array written in place keeps its dtype and shape, even if next time round the
            # operands are wider.
            if liveness.carries(changing, run.statements[0]):
                groups.append([patch for patch in fused if not patch.overwrites])
            else:
                groups += [fused, list(inplace.patches(run))]
        groups.append(list(free_early.patches(text, liveness, own, replay)))
        worthy = [[p for p in g if p.saving >= max(ev.LARGE, p.before // 20)] for g in groups]
        yield from _combine(text, worthy)


def _other_cells(session: sessions.Session | None, record: Record, source: Source) -> list[str]:
    """What else the notebook has run, but for earlier versions of this cell."""
    sources = filter(None, (span.source for span in record.spans))
    versions = {other.text.strip() for other in sources if source.id and other.id == source.id}
    versions.add(source.text.strip())
    cells = session.shell.history()[-_MAX_CELLS:] if session else []
    return [cell for cell in dict.fromkeys(cells) if cell.strip() not in versions]


def _changing(found: list[Run], span: Span) -> set[str]:
    """The names that were seen with more than one dtype, or more than one way to broadcast."""
    forms: dict[str, set[object]] = {}
    for name, array in span.names.items():
        forms[name] = {(array.dtype, tuple(n == 1 for n in array.shape))}
    previous: Scope = {}
    for scope in (scope for run in found for scope in (*run.before.values(), run.after)):
        for name, value in scope.items():
            if name in previous and previous[name] is value:
                continue
            if isinstance(value, Tensor):
                form: object = (dtype_name(value.dtype), tuple(n == 1 for n in value.shape))
            else:  # Python's own numbers never widen an array
                form = str(getattr(getattr(value, "value", None), "dtype", None))
            forms.setdefault(name, set()).add(form)
        previous = scope
    return {name for name, seen in forms.items() if len(seen) > 1}


def _are_alike(variants: list[Scope], names: set[str]) -> bool:
    """Whether these names held the same kinds of things each time that a statement was probed."""

    def kind(value: object) -> object:
        if isinstance(value, Tensor):
            return value.library, len(value.shape), value.dtype
        return type(value)

    kinds = [{name: kind(v[name]) for name in names & v.keys()} for v in variants]
    return all(other == kinds[0] for other in kinds)


def _runs(text: Text, liveness: Liveness, probes: list[Probe], *, trust: bool) -> list[Run]:
    seen: Seen = {}
    outer: Scope = {}
    for probe in probes:
        statement = text.at[probe.line, probe.column]
        seen.setdefault(statement, []).append(probe.operands)
        local = text.local_names(statement)
        for path, value in probe.operands.items():
            if isinstance(value, Library | Plain) and path.isidentifier() and path not in local:
                outer[path] = value
    homes = (text.home[s] for s in seen if not isinstance(text.scope(s), ast.ClassDef))
    found: list[Run] = []
    budget = _MAX_STATEMENTS
    for block in {id(block): block for _, block in homes}.values():
        found.append(run := Run(text, Facts(text, outer), liveness))
        scope: Scope = {}
        for index, statement in enumerate(block):
            if not budget:
                break
            variants = seen.get(statement, [])
            scope = _ahead(block[index : index + 12], seen) | scope
            scope |= _observed(scope, variants, trust=trust)
            before = dict(scope)
            if _are_alike(variants, reads(statement)) and run.facts.understand(statement, scope):
                run.statements.append(statement)
                run.before[statement] = before
                run.after = dict(scope)
                if any(map(run.facts.made, ast.walk(statement))):
                    budget -= 1
            else:
                forget(scope, writes(statement) | {p for p in scope if not p.isidentifier()})
                found.append(run := Run(text, Facts(text, outer), liveness))
            for path in list(scope)[:-_MAX_NAMES]:
                del scope[path]
    return [run for run in found if run.statements]


def _observed(scope: Scope, variants: list[Scope], *, trust: bool) -> Scope:
    """What a statement's largest probe adds to what we have inferred.

    Without `trust`, probes show how things ended up, so what we infer ourselves goes first.
    """

    def size(operands: Scope) -> int:
        return sum(value.nbytes for value in operands.values() if isinstance(value, Tensor))

    def is_settled(value: object) -> bool:
        is_literal = isinstance(value, Plain) and value.literal
        return not trust or is_literal or isinstance(value, ast.FunctionDef)

    largest = variants[0] if len(variants) == 1 else max(variants, key=size, default={})
    return {p: v for p, v in largest.items() if not (p in scope and is_settled(scope[p]))}


def _ahead(statements: list[ast.stmt], seen: Seen) -> Scope:
    """A statement that allocates nothing has no probe, but a later one may show its operands."""
    found: Scope = {}
    written: set[str] = set()
    for statement in statements:
        for path, value in seen.get(statement, [{}])[0].items():
            if path not in found and path.partition(".")[0].partition("[")[0] not in written:
                found[path] = value
        written |= writes(statement)
    return found


def _apart(patches: list[Patch]) -> list[Patch]:
    """The best patches that do not get in each other's way."""
    chosen: list[Patch] = []
    taken: set[int] = set()
    touched: set[str] = set()
    near_deletion: set[str] = set()
    for patch in sorted(patches, key=lambda p: (-_rounded(p.saving), p.kind != "fuse")):
        lines = {line for s in patch.statements for line in lines_of(s, s)}
        names = set().union(*map(mentions, patch.statements))
        # An early `del` could remove a name that another change has moved or merged away.
        if lines & taken or names & (near_deletion if patch.run else touched):
            continue
        chosen.append(patch)
        taken |= lines
        touched |= names
        if not patch.run:
            near_deletion |= names
    return sorted(chosen, key=lambda patch: patch.statements[0].lineno)


def _combine(text: Text, groups: list[list[Patch]]) -> Iterator[Plan]:
    safe = [[patch for patch in group if not patch.assumes] for group in groups]
    singles = [Plan(group[0].kind, text, _apart(group)) for group in safe if group]
    yield from singles
    yield from (Plan(p.kind, text, [p]) for group in groups for p in group if p.assumes)
    every = _apart([patch for group in safe for patch in group])
    if len(every) > 1 and not any(plan.patches == every for plan in singles):
        yield Plan("all", text, every)
