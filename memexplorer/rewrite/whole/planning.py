"""Makes the plan for a notebook: searches, adds the fewest deletions, and allows for the pool."""

import ast
import dataclasses
import operator
from collections.abc import Hashable

from ...core.recorder import own_work
from ...diagnose.holders import collector_off
from ..emit import BlockedError, Change
from ..fix import Step, kind_of
from ..graph import NEVER, Graph
from ..memory import Profile
from ..notebook import Notebook, data_names
from ..search import Options, State
from ..text import Text, text_of
from . import endings, pooling, splitting
from .fix import Item, Key, WholeFix, holders
from .lifetimes import Lifetimes, top_turns
from .model import Model, cell_peaks
from .search import KEPT, WholeSearch, at_best, kept_by

_TIGHTER, _MOST_TRIES = 0.88, 4
_SPLIT = 8  # a draw is worth a line of its own from this share of the peak
_CACHE = "the cache"


def plan(
    model: Model, notebook: Notebook, options: Options, faults: list[str], choice: Item | None
) -> WholeFix:
    """`choice` is its first step. Where stuck blocks would pass the budget, it tries again."""
    budget, found = options.budget, list[WholeFix]()
    first, text = Profile(model.graph()), choice.new if choice else None
    stuck, share = dict[Hashable, int](), pooling.MARGIN
    for attempt in range(_MOST_TRIES):
        aim = budget
        if budget is not None and (attempt or first.peak > budget):
            aim = int(budget * share)
        prices = options.prices - {choice.step.price} if choice else options.prices
        own = dataclasses.replace(options, budget=aim, prices=prices)
        search = WholeSearch(model, notebook, own, text, stuck)
        state = search.start
        if state.profile.summits and (aim is None or state.peak > aim):
            with own_work(), collector_off():
                state = search.resume(found[-1].state) if found else search.run()
        found.append(fix := _within(model, search, state, notebook, options, first, choice))
        faults += search.faults
        if budget is None or fix.fits(budget) or fix.peak_after > (aim or 0):
            break
        more = pooling.stuck(fix.last.graph, budget)
        share *= _TIGHTER if more.keys() <= stuck.keys() else 1
        stuck = more | stuck
    fix = min(found, key=lambda fix: max(fix.held, budget or 0))
    fix.lowest = _floor(at_best(model.graph(text), options))
    for node in fix.state.profile.summits[:1]:  # which is what the obstacles are about
        top = list(node.turn.outwards())[-1]
        cell, _ = model.joined.place_of(top.text, top.statement.lineno)
        fix.highest, fix.at_peak = cell.source.file, holders(fix.state.profile.graph, node.time)
    fix.unknown, last = model.unsized(first.graph), fix.last.graph
    if budget is not None and fix.fits(budget):
        fix.is_tight = pooling.is_tight(last, budget, list(model.not_run(last)))
    return fix


def _within(
    model: Model,
    search: WholeSearch,
    state: State,
    notebook: Notebook,
    options: Options,
    first: Profile,
    choice: Item | None,
) -> WholeFix:
    aim = search.options.budget
    given = (search.start, options, notebook, first.peak, 0, search.obstacles(state), search.priced)

    def finished(state: State) -> WholeFix:
        fix = WholeFix(state, *given, model=model, first=first, last=first)
        fix.items = [*filter(None, [choice]), *_searched(model, state)]
        # Where it cannot fit, the last few percent are not worth further edits.
        height = aim if aim is not None and state.peak <= aim else int(state.peak * 1.02)
        _let_go(fix, search.burdened(state.edits.get(model.joined.source)), height)
        return fix

    fix = finished(state)
    is_stuck = options.budget and fix.peak_after <= options.budget < fix.held
    if is_stuck and (split := _split(model, state, options)) is not state:
        fix = min(fix, finished(split), key=lambda fix: fix.held)
    if fix.saving * 100 < first.peak and not (options.budget and fix.fits(options.budget)):
        fix = WholeFix(search.start, *given, model=model, first=first, last=first)
        fix.held = pooling.held(first.graph, options.budget)
    return fix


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
    lifetimes, text = Lifetimes(graph, kept), top_turns(graph)[0].text
    fewest = lifetimes.fewest(height)
    lifetimes.suppose(set(fewest))
    for change, own in endings.edits(graph, fewest):
        keys = {(KEPT, ending.name or ast.unparse(ending.turn.statement)) for ending in own}
        item = _item(model, change, lifetimes.freed_by(own), keys, text.text)
        fix.items.append(item._replace(changes=[change]))
    if fix.items:
        _edit(fix, text, fix.items)
    if budget and _CACHE not in kept:
        _care_for_the_pool(fix, budget)
    fix.held = pooling.held(fix.last.graph, budget)
    fix.items.sort(key=lambda item: model.joined.position(item.title))


def _edit(fix: WholeFix, text: Text, items: list[Item]) -> None:
    fix.text = endings.applied(text, (change for item in items for change in item.changes))
    fix.last = Profile(fix.model.graph(fix.text))


def _care_for_the_pool(fix: WholeFix, budget: int) -> None:
    graph, items = fix.last.graph, list[Item]()
    turns, reserve = pooling.care(graph, budget, list(fix.model.not_run(graph)))
    text = top_turns(graph)[0].text
    reserving = [endings.reserving(graph, reserve)] if reserve else []
    for found in (reserving, map(endings.releasing, turns)):
        if changes := list(filter(None, found)):
            item = _item(fix.model, changes[0], 0, {(KEPT, _CACHE)}, text.text)
            items.append(item._replace(changes=changes))
    if items:
        fix.items += items
        _edit(fix, text, items)


def _floor(graph: Graph) -> list[tuple[str, int]]:
    """The most that has to exist at once: data that is still to be read, and the results."""
    data, top = data_names(graph), top_turns(graph)[0].frame
    graph.buffers = [
        buffer
        for buffer in graph.buffers
        if buffer.last >= NEVER or any(h.name in data and h.frame is top for h in buffer.holds)
    ]
    for node in graph.nodes:
        node.workspace = node.plan = 0
    levels = Profile(graph).levels
    return holders(graph, levels.index(max(levels))) if levels else []
