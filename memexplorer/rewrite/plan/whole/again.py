"""How a notebook's plan takes effect without a restart: what runs again, and what may go first."""

from collections.abc import Iterator
from typing import NamedTuple

from ....core.operands import Source, parse
from ....core.spans import Span
from ...code.liveness import writes
from ...graph import Access
from ...interpret.machine import buffers_in
from ...model.runs.data import irreplaceable
from ...model.runs.history import RunHistory
from ..start import can_run_again
from .fix import WholeFix

_RESTART = (
    "Restart the kernel after applying this. Running only the edited cells again would repeat "
    "or undo a change, use data that may have changed since, or lack the room."
)


class Again(NamedTuple):
    """What the user has to do for a plan to take effect in this kernel."""

    cells: list[Source]  # those that are not edited, but must run again too
    remade: list[str]  # the arrays that are made again before anything reads them
    warning: str


def again_for(fix: WholeFix) -> Again:
    """Returns the cells that have to run again after a plan, or else a warning to restart."""
    history = RunHistory(fix.model.record)
    cells = [cell for cell in fix.model.joined.cells if cell.span in history.index]
    texts = {source: source.text for source in fix.callers} | fix.edits
    edited = {cell.span: texts.get(cell.source) for cell in cells if cell.span}
    own = [span for span, text in edited.items() if text is not None or span.error]
    deleted = {
        span: set(writes(parse(text))) - history.runs[history.index[span]].effects.binds
        for span, text in edited.items()
        if text is not None
    }

    failed = [span for span in own if span.error]
    changed = {*failed, *(cell.span for cell in cells if cell.source in fix.edits)}
    if any(history.runs[history.index[span]].effects.doubts for span in failed):
        return Again([], [], _RESTART)

    def with_room(others: list[Span]) -> Again | None:
        """Finds cells to run again, such that they and these others stay within the budget."""
        wanted = own
        while (runs := history.closure(wanted, deleted)) is not None and can_run_again(runs, ()):
            if not all(run.span in edited and run.is_repeatable for run in runs):
                break
            spans = [*(run.span for run in runs), *failed]
            first = min((history.index[span] for span in spans), default=len(history.runs))
            if any(run.effects.doubts for run in history.runs[first:]):
                break  # a later cell did something unknown, which a rerun may undo or trip over
            remade = _remade(history, fix, spans)
            makers = set(_in_the_way(history, fix, [*spans, *others], set(remade)))
            if not makers:
                plain = (s.source for s in spans if s.source and s not in changed)
                return Again(list(plain), remade, "")
            if makers <= set(wanted):
                break
            wanted = [*wanted, *makers]
        return None

    return with_room(list(edited)) or with_room([]) or Again([], [], _RESTART)


def _remade(history: RunHistory, fix: WholeFix, spans: list[Span]) -> list[str]:
    """Returns the arrays that the cells make again, even small ones, which may pin blocks."""
    made, read = set[str](), set[str]()
    for span in spans:
        effects = history.runs[history.index[span]].effects
        read |= effects.reads - made
        made |= effects.assigns - read
    graph = fix.first.graph
    kept = irreplaceable(graph, fix.removes) if fix.removes else set()
    found = []
    for name in (name for name in graph.results if name in made - kept):
        buffers, maker = buffers_in(graph.results[name]), history.maker_of(name)
        is_theirs = maker is not None and (maker.span in spans or bool(maker.span.error))
        is_addressed = any(Access.ADDRESSES in buffer.access for buffer in buffers)
        if is_theirs and any(buffer.size for buffer in buffers) and not is_addressed:
            found.append(name)
    return found


def _in_the_way(
    history: RunHistory, fix: WholeFix, spans: list[Span], remade: set[str]
) -> Iterator[Span]:
    """Yields the cells whose old results would take one of these, or a new cell, over budget."""
    if (budget := fix.goal.budget) is None or fix.peak_after > budget:
        return
    stale: dict[Span, int] = {}
    for name, value in fix.first.graph.results.items():
        maker = history.maker_of(name)
        if maker and name not in remade:
            size = sum(buffer.size * buffer.copies for buffer in set(buffers_in(value)))
            stale[maker.span] = stale.get(maker.span, 0) + size
    waiting: dict[Span, int] = {}
    total = 0
    peaks = list(zip(fix.model.joined.cells, fix.peaks(), strict=False))
    for cell, (_, _, peak) in reversed(peaks):
        if cell.span and (size := stale.get(cell.span, 0)):
            waiting[cell.span], total = size, total + size
        while waiting and cell.span in (None, *spans) and peak + total > budget:
            largest = max(waiting, key=waiting.__getitem__)
            total -= waiting.pop(largest)
            yield largest
