"""Makes the plan for a notebook: searches, adds the fewest deletions, and allows for the pool."""

import ast
import dataclasses
import operator
from collections.abc import Hashable

from ....core.faults import shielded
from ....core.recorder import own_work
from ....diagnose.holders import collector_off
from ...code.emit import BlockedError
from ...code.liveness import writes
from ...code.text import Text, text_of
from ...graph import NEVER, Graph, top_visits
from ...model.memory import Profile
from ...model.neighbours import Neighbours
from ...model.notebook import Notebook, data_names
from ...model.whole.lifetimes import Lifetimes
from ...model.whole.model import Model
from ...model.whole.recorded import cell_peaks, cell_times
from ...passes import endings
from ...passes.change import Change
from ..fix import Step, kind_of
from ..obstacles import cut_short, in_words
from ..search import Options
from ..state import State
from . import pooling, splitting
from .fix import Item, Key, WholeFix, holders
from .search import KEPT, WholeSearch, at_best, kept_by

_TIGHTER, _MOST_TRIES = 0.88, 4
_SPLIT = 8  # a draw is worth a line of its own from this share of the peak
_CACHE = "the cache"


def plan(
    model: Model, notebook: Notebook, options: Options, faults: list[str], choice: Item | None
) -> WholeFix:
    """`choice` is its first step."""
    total, first = options.budget, Profile(model.graph())
    options = dataclasses.replace(options, budget=total and _left_of(total, model.neighbours))
    fix, budget = _lowest(model, notebook, options, faults, choice, first), options.budget
    fix.lowest = _floor(at_best(model.graph(choice.new if choice else None), options))
    fix.neighbours, fix.gaps = model.neighbours, model.unsized(first.graph)
    _note_the_peak(fix)
    if budget is not None and fix.held > budget:
        fix.masks = model.masks(fix.last.graph)
    elif budget is not None:
        fix.gaps += [] if fix.is_empty else model.unexplained(first, fix.last, budget)
        later = list(model.not_run(fix.last.graph))
        is_tight = pooling.is_tight(fix.last.graph, budget, later)
        fix.is_tight = is_tight or fix.held + _slack(fix) > budget
    return fix


def _left_of(budget: int, others: Neighbours) -> int:
    """What other libraries leave of a budget. Where they leave nothing, edits have no new aim."""
    rests = (budget - others.reserved, budget - others.guests.total(), budget)
    return next((rest for rest in rests if rest > 0), budget)


def _slack(fix: WholeFix) -> int:
    """Each stream has a cache of its own, which the model of the pool has not."""
    sizes = (buffer.size for buffer in fix.last.graph.buffers if buffer.library == "cupy")
    return max(sizes, default=0) if _has_streams(fix) else 0


def _has_streams(fix: WholeFix) -> bool:
    is_switched = any(buffer.stream and buffer.size for buffer in fix.first.graph.buffers)
    return is_switched or len(fix.model.evidence.streams) > 1


def _lowest(
    model: Model,
    notebook: Notebook,
    options: Options,
    faults: list[str],
    choice: Item | None,
    first: Profile,
) -> WholeFix:
    """Where stuck blocks would or might pass the budget, it tries again with a lower aim."""
    budget, found = options.budget, list[tuple[WholeFix, WholeSearch]]()
    stuck, share = dict[Hashable, int](), pooling.MARGIN
    text, peak = choice.new if choice else None, max(model.own_peaks(first, first))
    for attempt in range(_MOST_TRIES):
        is_within = budget is not None and not attempt and peak <= budget
        aim = budget and (max(budget, first.peak) if is_within else int(budget * share))
        prices = options.prices - {choice.step.price} if choice else options.prices
        own = dataclasses.replace(options, budget=aim, prices=prices)
        search = WholeSearch(model, notebook, own, text, stuck)
        state = search.start
        if state.profile.summits and (aim is None or state.peak > aim):
            with own_work(), collector_off(), shielded("looking for a plan"):
                state = search.resume(found[-1][0].state) if found else search.run()
        fix = _within(model, search, state, notebook, options, first, choice)
        found.append((fix, search))
        faults += search.faults
        if budget is None or fix.held + _slack(fix) <= budget or fix.last.peak > (aim or 0):
            break
        if fix.held <= budget:
            share = min(share, (budget - _slack(fix) - fix.held + fix.last.peak) / budget) * 0.99
            continue
        more = pooling.stuck(fix.last.graph, budget)
        share *= _TIGHTER if more.keys() <= stuck.keys() else 1
        stuck = more | stuck

    def rank(pair: tuple[WholeFix, WholeSearch]) -> tuple[int, bool]:
        held = pair[0].held
        return max(held, budget or 0), budget is not None and held + _slack(pair[0]) > budget

    fix, search = min(found, key=rank)
    if budget is not None and fix.held > budget and any(i.step.kind == "cache" for i in fix.items):
        plain = dataclasses.replace(options, banned=options.banned | {(KEPT, _CACHE)})
        state = fix.state
        while state.previous and state.change and state.change.kind == "cache":
            state = state.previous
        return _within(model, search, state, notebook, plain, first, choice)
    return fix


def _note_the_peak(fix: WholeFix) -> None:
    """Where the planned peak is, what is live there, and what the model lacks of it."""
    model, profile = fix.model, fix.last if fix.is_empty else fix.state.profile
    peaks = model.own_peaks(fix.first, fix.last)
    times = cell_times(profile.graph)[index := peaks.index(max(peaks))]
    fix.highest = model.joined.cells[index].source.file
    if times:
        fix.at_peak = holders(profile.graph, max(times, key=profile.levels.__getitem__))
    if not fix.first.graph.is_whole:
        fix.obstacles = in_words([cut_short(fix.first.graph)], model.joined.locate)
    else:
        fix.obstacles = [*model.unfollowed_at(index, peaks[index]), *fix.obstacles]


def _within(
    model: Model,
    search: WholeSearch,
    state: State,
    notebook: Notebook,
    options: Options,
    first: Profile,
    choice: Item | None,
) -> WholeFix:
    aim, budget, before = search.options.budget, options.budget, max(model.peaks(first, first))
    why = in_words(search.obstacles(state), model.joined.locate)
    given = (search.start, options, notebook, before, 0, why, search.priced)

    def finished(state: State) -> WholeFix:
        fix = WholeFix(state, *given, model=model, first=first, last=first)
        fix.items = [*filter(None, [choice]), *_searched(model, state)]
        # Where it cannot fit, the last few percent are not worth further edits.
        height = aim if aim is not None and state.peak <= aim else int(state.peak * 1.02)
        _let_go(fix, search.burdened(state.edits.get(model.joined.source)), height)
        return fix

    fix = finished(state)
    is_stuck = budget and fix.last.peak <= budget < fix.held and _may_use_the_cache(fix)
    if is_stuck and (split := _split(model, state, options)) is not state:
        fix = min(fix, finished(split), key=lambda fix: fix.held)
    old, new = (max(model.own_peaks(first, each)) for each in (first, fix.last))
    if (old - new) * 100 < old and not (budget and fix.held <= budget):
        fix = WholeFix(search.start, *given, model=model, first=first, last=first)
        fix.obstacles = in_words(search.obstacles(search.start), model.joined.locate)
        fix.held = _held(fix)
    return fix


def _held(fix: WholeFix) -> int:
    """The most that the pool holds, less what the model has above the record."""
    excess = fix.last.peak - max(fix.model.own_peaks(fix.first, fix.last))
    return pooling.held(fix.last.graph, fix.options.budget) - excess


def _may_use_the_cache(fix: WholeFix) -> bool:
    """The model of the pool has one stream and one device."""
    is_in_doubt = _has_streams(fix) or fix.model.neighbours.devices
    return _CACHE not in kept_by(fix.options) and not is_in_doubt


def _split(model: Model, state: State, options: Options) -> State:
    least = state.peak // _SPLIT
    while True:
        found = splitting.changes(state.profile.graph, least)
        if not (change := next((c for c in found if c.key[:2] not in options.banned), None)):
            return state
        try:
            text = change.applied()
        except BlockedError:
            return state
        profile = Profile(at_best(model.graph(text), options))
        state = State(profile, {model.joined.source: text}, state, change)


def chosen(model: Model, text: str, kind: str, message: str, price: str) -> Item:
    """The step that edits the joined text to this one."""
    old, new = (text_of(model.joined.source, each) for each in (None, text))
    line = next(n for n, (a, b) in enumerate(zip(old.lines, new.lines, strict=False), 1) if a != b)
    cell, line = model.joined.place_of(old, line)
    saved = Profile(model.graph()).peak - Profile(model.graph(text)).peak
    step = Step(kind, cell.source.cell, line, message, max(saved, 0), price)
    return Item(step, cell.source.file, frozenset(), old.text, text)


def _item(model: Model, change: Change, saved: int, keys: set[Key], old: str) -> Item:
    cell, line = model.joined.place_of(change.text, change.statements[0].lineno)
    step = Step(kind_of(change), cell.source.cell, line, change.message, saved, change.price)
    return Item(step, cell.source.file, frozenset(keys), old)


def _searched(model: Model, state: State) -> list[Item]:
    """A change that only opens the way is one step with that which follows it."""
    items, waiting, source = [], list[State](), model.joined.source
    for each in state.path:
        waiting.append(each)
        before = waiting[0].previous
        assert before and each.change
        if each.change.prepares and each is not state:
            continue
        changes = [s.change for s in waiting if s.change]
        saved = max(0, *map(operator.sub, cell_peaks(before.profile), cell_peaks(each.profile)))
        old, keys = before.edits.get(source, source.text), {c.key[:2] for c in changes}
        items.append(_item(model, each.change, saved, keys, old)._replace(new=each.edits[source]))
        waiting = []
    return items


def _let_go(fix: WholeFix, graph: Graph, height: int) -> None:
    """Add the fewest deletions for that peak, and then the fewest releases for the budget."""
    model, budget, kept = fix.model, fix.options.budget, kept_by(fix.options)
    lifetimes, text = Lifetimes(graph, kept), top_visits(graph)[0].text
    fewest = lifetimes.fewest(height)
    lifetimes.suppose(set(fewest))
    for change, own in endings.edits(graph, fewest):
        keys = {(KEPT, ending.name or ast.unparse(ending.visit.statement)) for ending in own}
        item = _item(model, change, lifetimes.freed_by(own), keys, text.text)
        fix.items.append(item._replace(changes=[change]))
    if fix.items:
        _edit(fix, text, fix.items)
    if budget and _may_use_the_cache(fix):
        _care_for_the_pool(fix, budget)
    fix.held = _held(fix)
    fix.items.sort(key=lambda item: model.joined.position(item.title))


def _edit(fix: WholeFix, text: Text, items: list[Item]) -> None:
    fix.text = endings.applied(text, (change for item in items for change in item.changes))
    fix.last = Profile(fix.model.graph(fix.text))


def _care_for_the_pool(fix: WholeFix, budget: int) -> None:
    graph, items = fix.last.graph, list[Item]()
    visits, reserve = pooling.care(graph, budget, list(fix.model.not_run(graph)))
    text = top_visits(graph)[0].text
    reserving = [endings.reserving(graph, reserve)] if reserve else []
    for found in (reserving, map(endings.releasing, visits)):
        if changes := list(filter(None, found)):
            item = _item(fix.model, changes[0], 0, {(KEPT, _CACHE)}, text.text)
            items.append(item._replace(changes=changes))
    if items:
        fix.items += items
        _edit(fix, text, items)


def _floor(graph: Graph) -> list[tuple[str, int]]:
    """The most that has to exist at once: data that is still to be read, and the results.

    An array that stays only because no plan can delete it is neither.
    """
    visits, data = top_visits(graph), data_names(graph)
    start = cell_times(graph)[-1].start
    results = set().union(*(writes(visit.statement) for visit in visits if visit.start >= start))
    last_uses = {x.buffer: node.time for node in graph.nodes for x in node.inputs}
    needed = []
    for buffer in graph.buffers:
        holds = [hold for hold in buffer.holds if hold.frame is visits[0].frame]
        if any(hold.name in results and hold.end >= NEVER for hold in holds):
            needed.append(buffer)
        elif any(hold.name in data for hold in holds):
            buffer.last = min(buffer.last, last_uses.get(buffer, buffer.born))
            needed.append(buffer)
        buffer.holds = [hold._replace(start=buffer.born) for hold in holds]
    graph.buffers = needed
    for node in graph.nodes:
        node.workspace = node.plan = 0
    levels = Profile(graph).levels
    return holders(graph, levels.index(max(levels))) if levels else []
