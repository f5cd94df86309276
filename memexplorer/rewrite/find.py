"""From a span's probes and events to the plans that a click can apply."""

import ast
import builtins
import weakref
from collections.abc import Iterator

from ..core import events as ev
from ..core import queries
from ..core.operands import Library, Plain, Probe, Source, Tensor, parse
from ..core.record import Record
from ..core.spans import Span
from ..sources import probes as probing
from ..sources import session as sessions
from ..sources.arrays import dtype_name
from . import chunk, free_early, fuse, inplace
from .infer import Facts, Scope, forget
from .liveness import Liveness, deferred_reads, needed_by_cells, reads, writes
from .plan import Patch, Plan, Run
from .text import Text
from .trials import room

_found: "weakref.WeakKeyDictionary[Span, tuple[list[Plan], list[Run]]]" = (
    weakref.WeakKeyDictionary()
)
_MAX_CELLS = 300


def plans(record: Record, span: Span) -> list[Plan]:
    """Best estimate first. Those that assume something come after those that are always safe."""
    return _analysis(record, span)[0]


def runs(record: Record, span: Span) -> list[Run]:
    return _analysis(record, span)[1]


def _analysis(record: Record, span: Span) -> tuple[list[Plan], list[Run]]:
    if span not in _found or span.end is None:
        understood: list[Run] = []
        with sessions.reading(record):
            found = (
                list(_find(record, span, understood))
                if sessions.writing(record) or span.probes
                else []
            )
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
    tree, scopes = parse(span.source.text), [namespace, vars(builtins)]
    ran = {
        f.line
        for tally in span.tallies.values()
        for s in tally.count
        for f in record.stacks[s].frames
        if f.file == span.source.file
    }
    text, found = Text(span.source), []
    for statement in text.home:
        if (
            isinstance(statement, ast.stmt)
            and not hasattr(statement, "body")
            and text.scope(statement) is tree
            and ran & set(range(statement.lineno, (statement.end_lineno or 0) + 1))
        ):
            operands = probing.operands(record, list(ast.walk(statement)), scopes)
            found.append(Probe(span.source, statement.lineno, statement.col_offset, operands))
    return found


def _find(record: Record, span: Span, understood: list[Run]) -> Iterator[Plan]:
    session = sessions.writing(record)
    namespace = session.shell.namespace() if session else {}
    probes = span.probes if span.probes is not None else _inferred(record, span, namespace)
    space = max(queries.main_spaces(span), key=lambda s: span.tally(s).peak)
    at_hand = room(session, "cupy" if ev.is_gpu(space) else "numpy") if session and probes else 0
    replay = free_early.Replay(record, span, space)
    for source in dict.fromkeys(
        [*(probe.source for probe in probes), *filter(None, [span.source])]
    ):
        own = [replay.settled(probe) for probe in probes if probe.source == source]
        others = _other_cells(session, record, source)
        text = Text(source, namespace)
        # Other modules may import any top-level name of a file.
        liveness = Liveness(text, None if source.cell is None else needed_by_cells(others))
        groups: list[list[Patch]] = []
        found = list(_runs(text, liveness, own, trust=span.probes is not None))
        changing = _changing(found, span)
        for run in found:
            understood.append(run)
            fused = list(fuse.patches(run))
            groups.append(list(chunk.patches(run, at_hand)))
            # An array written in place keeps its dtype and shape, even if next time round the
            # operands are wider.
            if changing & liveness.carried(run.statements[0]):
                groups.append([patch for patch in fused if not patch.overwrites])
            else:
                groups += [fused, list(inplace.patches(run))]
        called = set().union(*(deferred_reads(parse(cell)) for cell in others))
        groups.append(list(free_early.patches(text, liveness, own, replay, called)))
        yield from _combine(
            text,
            [[p for p in group if p.saving >= max(ev.LARGE, p.before // 20)] for group in groups],
        )


def _other_cells(session: sessions.Session | None, record: Record, source: Source) -> list[str]:
    """What else the notebook has run, but for earlier versions of this cell."""
    versions = {
        span.source.text
        for span in record.spans
        if span.source and source.id and span.source.id == source.id
    }
    cells = session.shell.history()[-_MAX_CELLS:] if session else []
    return [
        cell
        for cell in dict.fromkeys(cells)
        if cell.strip() not in {text.strip() for text in (*versions, source.text)}
    ]


def _changing(found: list[Run], span: Span) -> set[str]:
    """The names that were seen with more than one dtype, or more than one way to broadcast."""
    forms: dict[str, set[object]] = {}
    for name, array in span.names.items():
        forms[name] = {str((array.dtype, tuple(n == 1 for n in array.shape)))}
    for scope in (scope for run in found for scope in (*run.before.values(), run.after)):
        for name, value in scope.items():
            if isinstance(value, Tensor):
                form: object = (dtype_name(value.dtype), tuple(n == 1 for n in value.shape))
            else:  # Python's own numbers never widen an array
                form = getattr(getattr(value, "value", None), "dtype", None)
            forms.setdefault(name, set()).add(str(form))
    return {name for name, seen in forms.items() if len(seen) > 1}


def _signature(operands: Scope, names: set[str]) -> dict[str, object]:
    def kind(value: object) -> object:
        return (
            (value.library, len(value.shape), value.dtype)
            if isinstance(value, Tensor)
            else type(value)
        )

    return {name: kind(value) for name, value in operands.items() if name in names}


def _runs(text: Text, liveness: Liveness, probes: list[Probe], *, trust: bool) -> Iterator[Run]:
    """Without `trust`, probes show how things ended up, so what we infer ourselves goes first."""
    seen: dict[tuple[int, int], list[Scope]] = {}
    outer: Scope = {}
    places = {(s.lineno, s.col_offset): s for s in text.home if isinstance(s, ast.stmt)}
    for probe in probes:
        seen.setdefault((probe.line, probe.column), []).append(probe.operands)
        local = text.local_names(places[probe.line, probe.column])
        outer |= {
            p: v
            for p, v in probe.operands.items()
            if isinstance(v, Library | Plain) and p.isidentifier() and p not in local
        }
    for block in {id(b): b for place in seen for b in [text.home[places[place]][1]]}.values():
        run = Run(text, Facts(text, outer), liveness)
        scope: Scope = {}
        for index, statement in enumerate(block):
            variants = seen.get((statement.lineno, statement.col_offset), [])
            scope = _ahead(block[index:], seen) | scope
            if variants:
                largest = max(
                    variants,
                    key=lambda v: sum(t.nbytes for t in v.values() if isinstance(t, Tensor)),
                )
                kept = {
                    p: v
                    for p, v in scope.items()
                    if not trust
                    or isinstance(v, ast.FunctionDef)
                    or (isinstance(v, Plain) and v.literal)
                }
                scope = scope | largest | kept
            before, names = dict(scope), reads(statement)
            alike = all(_signature(v, names) == _signature(variants[0], names) for v in variants)
            if (
                alike
                and not isinstance(text.scope(statement), ast.ClassDef)
                and run.facts.understand(statement, scope)
            ):
                run.statements.append(statement)
                run.before[statement], run.after = before, dict(scope)
            else:
                forget(scope, writes(statement) | {p for p in scope if not p.isidentifier()})
                if run.statements:
                    yield run
                run = Run(text, Facts(text, outer), liveness)
        if run.statements:
            yield run


def _ahead(rest: list[ast.stmt], seen: dict[tuple[int, int], list[Scope]]) -> Scope:
    """A statement that allocates nothing has no probe, but a later one may show its operands."""
    found: Scope = {}
    written: set[str] = set()
    for statement in rest[:12]:
        for operands in seen.get((statement.lineno, statement.col_offset), [])[:1]:
            found = {
                p: v
                for p, v in operands.items()
                if p.partition(".")[0].partition("[")[0] not in written
            } | found
        written |= writes(statement)
    return found


def _clash(one: Patch, other: Patch) -> bool:
    def lines(patch: Patch) -> set[int]:
        ends = (
            [(patch.statements[0], patch.statements[-1])]
            if patch.run
            else [(s, s) for s in patch.statements]
        )
        return {n for first, last in ends for n in range(first.lineno, (last.end_lineno or 0) + 1)}

    # An early `del` could remove a name that the other change has moved or merged away.
    touched = [set().union(*(reads(s) | writes(s) for s in p.statements)) for p in (one, other)]
    return bool(lines(one) & lines(other)) or (
        None in (one.run, other.run) and bool(touched[0] & touched[1])
    )


def _apart(patches: list[Patch]) -> list[Patch]:
    chosen: list[Patch] = []
    for patch in sorted(patches, key=lambda p: (-_rounded(p.saving), p.kind != "fuse")):
        if not any(_clash(patch, other) for other in chosen):
            chosen.append(patch)
    return sorted(chosen, key=lambda patch: patch.statements[0].lineno)


def _combine(text: Text, groups: list[list[Patch]]) -> Iterator[Plan]:
    safe = [[patch for patch in group if not patch.assumes] for group in groups]
    singles = [Plan(group[0].kind, text, _apart(group)) for group in safe if group]
    yield from singles
    yield from (
        Plan(patch.kind, text, [patch]) for group in groups for patch in group if patch.assumes
    )
    every = _apart([patch for group in safe for patch in group])
    if len(every) > 1 and not any(plan.patches == every for plan in singles):
        yield Plan("all", text, every)
