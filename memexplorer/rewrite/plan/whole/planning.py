"""Makes the plan for a notebook: it searches, and then adds the fewest deletions."""

import ast
import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator

from ...code.text import text_of
from ...graph import Graph, top_visits
from ...model import pool
from ...model.lifetimes import Ending, Lifetimes
from ...model.memory import Profile
from ...model.neighbours import Neighbours
from ...model.prices import UNREAD, Price
from ...model.whole import floor
from ...model.whole.joined import is_release
from ...model.whole.lifetimes import NotebookLifetimes
from ...model.whole.model import Model
from ...model.whole.recorded import cell_peaks, cell_times
from ...passes import endings
from ...passes.change import Change
from .. import obstacles
from ..goal import Goal, Key, key_of
from ..scope import LEAST_CHOICE, MOST_WORK, Scope
from ..search import Search
from ..state import State
from ..step import Step, step_of
from .fix import Item, WholeFix

_KEPT = "kept"  # in a banned key, it stands before a name or a displayed value that must stay
_LOCALS = ("delete", "")  # the key of the step that deletes the functions' own variables
_MARGIN = 0.98  # of a budget is planned for; the rest is for what the model overlooks


def kept_by(goal: Goal) -> frozenset[str]:
    """Returns the names, and the code of the displayed values, that the user wants to keep."""
    return frozenset(name for kind, name in goal.banned if kind == _KEPT)


def _lifetimes(scope: Scope, graph: Graph, goal: Goal, *, with_products: bool) -> Lifetimes:
    def allows(ending: Ending) -> bool:
        if ending.is_a_product and not with_products:
            return False
        if goal.banned and _key(ending) in goal.banned:
            return False
        if not ending.name:
            return "output" in goal.kinds
        if "delete" in goal.kinds:
            return scope.may_edit(ending.visit)
        return "unused" in goal.kinds and bool(endings.leaving_out(graph, ending.visit, [ending]))

    return NotebookLifetimes(graph, scope.notebook, scope.results, allows)


def at_best(scope: Scope, graph: Graph, goal: Goal) -> Graph:
    """Lets each array of a graph go after its last use, as far as the goal allows."""
    return _lifetimes(scope, graph, goal, with_products=goal.may_drop_products).suppose()


def plan(scope: Scope, model: Model, goal: Goal, choice: Item | None) -> WholeFix:
    """`choice` is a step that the user has chosen, and that comes before all others."""
    first, source = Profile(model.graph()), model.joined.source
    budget = goal.budget and _left_of(goal.budget, model.neighbours)
    aim, edits = budget and _aim(model, first, budget), {source: choice.new} if choice else {}
    prices = goal.prices.difference(choice.step.prices if choice else ())
    state = start = State(Profile(at_best(scope, model.graph(edits), goal)), edits)
    own = dataclasses.replace(goal, budget=aim, prices=prices)
    work = MOST_WORK if goal.budget is None else 2 * MOST_WORK
    search = Search(scope, own, start, work, first.peak)
    if start.profile.summits and not own.is_met_by(start.peak):
        state = search.run()
    peak = max(model.peaks(first, first))
    fix = WholeFix(state, goal, scope.notebook, peak, model=model, first=first, last=first)
    fix.items = [*filter(None, [choice]), *_searched(model, state)]
    _let_go(scope, fix, own.height_for(state.peak, first.peak))
    if not _is_worth_it(fix, budget):
        fix.state, fix.items, fix.texts, fix.last = start, [], {}, first
    fix.obstacles, fix.priced = search.obstacles(fix.state), search.priced
    fix.has_held_back = search.has_held_back
    fix.neighbours = model.neighbours
    # An edit in place can lower the floor, and one that allocates a result early can raise it.
    texts = [edits] if edits == fix.state.edits else [edits, fix.state.edits]
    fix.lowest = min(
        (floor.of(at_best(scope, model.graph(t), goal)) for t in texts), key=floor.total
    )
    _note_the_peak(fix)
    _note_the_doubts(fix, budget)
    return fix


def _left_of(budget: int, others: Neighbours) -> int:
    """Returns what other libraries leave of a budget, or all of it if they leave nothing."""
    rests = (budget - others.reserved, budget - others.guests.total(), budget)
    return next((rest for rest in rests if rest > 0), budget)


def _aim(model: Model, first: Profile, budget: int) -> int:
    """Returns the peak for the search to reach. A notebook that fits as it is gets no edit."""
    peak = max(model.own_peaks(first, first))
    if peak <= budget and _held(model, first, first, budget).most <= budget:
        return max(budget, first.peak)
    return int(budget * _MARGIN)


def _held(model: Model, first: Profile, last: Profile, budget: int | None) -> pool.Holding:
    """Returns what the pool would hold, less what the model has above the record."""
    releases = [visit.start - 1 for visit in top_visits(last.graph) if is_release(visit.statement)]
    found = pool.holding(last, budget, releases)
    excess = last.peak - max(model.own_peaks(first, last))
    return found._replace(most=found.most - excess)


def _is_worth_it(fix: WholeFix, budget: int | None) -> bool:
    """Whether the steps save 1% of the peak, or else just make it fit."""
    old, new = (max(fix.model.own_peaks(fix.first, each)) for each in (fix.first, fix.last))
    if (old - new) * 100 >= old:
        return True
    return bool(budget and _held(fix.model, fix.first, fix.last, budget).most <= budget)


def _note_the_peak(fix: WholeFix) -> None:
    """Notes where the planned peak is, what is live there, and what the model lacks of it."""
    model, profile = fix.model, fix.last if fix.is_empty else fix.state.profile
    peaks = model.own_peaks(fix.first, fix.last)
    times = cell_times(profile.graph)[index := peaks.index(max(peaks))]
    fix.highest = model.joined.cells[index].source.file
    if times:
        fix.at_peak = floor.holders(profile.graph, max(times, key=profile.levels.__getitem__))
    if not fix.first.graph.is_whole:
        fix.obstacles = [obstacles.cut_short(fix.first.graph, model.joined.locate)]
    elif found := model.unfollowed_at(index, peaks[index]):
        fix.obstacles.insert(0, obstacles.unfollowed(*found))


def _note_the_doubts(fix: WholeFix, budget: int | None) -> None:
    """Notes what could take the notebook over the budget, though its live bytes are within it."""
    model, graph = fix.model, fix.last.graph
    holding = _held(model, fix.first, fix.last, budget)
    fix.held, fix.gaps = holding.most, model.unsized(fix.first.graph)
    if budget is None:
        return
    if fix.held > budget:
        fix.masks = model.masks(graph)
        return
    if not fix.is_empty:
        fix.gaps += model.unexplained(fix.first, fix.last, budget)
    is_foreseen = holding.is_certain and model.uses_the_pool_as_modelled(graph)
    fix.is_tight = not is_foreseen and fix.held + holding.largest > budget


def chosen(model: Model, text: str, kind: str, message: str, price: Price) -> Item:
    """Returns the step that edits the joined text to this one."""
    old, new = (text_of(model.joined.source, each) for each in (None, text))
    line = next(n for n, (a, b) in enumerate(zip(old.lines, new.lines, strict=False), 1) if a != b)
    source, line = model.joined.locate(old, line)
    saved = Profile(model.graph()).peak - Profile(model.graph({old.source: text})).peak
    step = Step(kind, source.cell, line, message, max(saved, 0), (price,))
    return Item(step, source, frozenset(), old, text)


def _item(model: Model, change: Change, saved: int, keys: Iterable[Key]) -> Item:
    locate = model.joined.locate
    source = locate(change.text, change.statements[0].lineno).source
    return Item(step_of(change, saved, locate), source, frozenset(keys), change.text)


def _searched(model: Model, state: State) -> Iterator[Item]:
    """Yields the search's steps. A change that only opens the way is one step with the next."""
    before, changes = state.first, list[Change]()
    sources = [change.text.source for change in state.changes]
    ends = state.steps
    for each, following in itertools.zip_longest(state.path, sources[1:]):
        assert each.change
        changes.append(each.change)
        is_last = following != each.change.text.source  # of those in a row in this text
        if (each in ends and not each.change.prepares) or is_last:
            saved = max(map(operator.sub, cell_peaks(before.profile), cell_peaks(each.profile)))
            saved = max(saved, _peak_in(before, changes[0]) - _peak_in(each, changes[0]))
            item = _item(model, each.leader.change or each.change, saved, map(key_of, changes))
            yield item._replace(old=changes[0].text, new=each.edits[changes[0].text.source])
            before, changes = each, []


def _peak_in(state: State, change: Change) -> int:
    """Returns the peak in the function that a change edits. Another one may be just as high."""
    name, profile = getattr(change.visits[0].frame.tree, "name", None), state.profile
    visits = (v for v in profile.graph.visits if name and getattr(v.frame.tree, "name", "") == name)
    return max((max(profile.levels[v.start : v.end], default=0) for v in visits), default=0)


def _let_go(scope: Scope, fix: WholeFix, height: int) -> None:
    """Adds the fewest deletions that keep the live bytes within `height`."""
    model, goal = fix.model, fix.goal
    graph = model.graph(fix.state.edits)
    lifetimes = _lifetimes(scope, graph, goal, with_products=False)
    if goal.may_drop_products and Profile(lifetimes.suppose()).peak > height:
        lifetimes = _lifetimes(scope, graph, goal, with_products=True)
    fewest = goal.endings(lifetimes, height, fix.state.changes)
    local, top = [e for e in fewest if e.is_local], [e for e in fewest if not e.is_local]
    found = endings.edits(graph, top, may_leave_out="unused" in fix.goal.kinds)
    steps = [([change], own) for change, own in found]
    if local:
        steps.insert(0, (endings.of_locals(graph, local), local))
    for changes, own in steps:
        saved = min(lifetimes.freed_by(own), fix.first.peak - fix.state.peak)
        if goal.budget is None and any(ending.is_a_product for ending in own):
            changes[0].prices = (UNREAD,)
        item = _item(model, changes[0], saved, map(_key, own))
        fix.items.insert(0 if own is local else len(fix.items), item._replace(changes=changes))
    if fix.items:
        deletions = (change for changes, _ in steps for change in changes)
        fix.texts = fix.state.edits | endings.applied_to_each(deletions)
        fix.last = Profile(model.graph(fix.texts))
    if "delete" in goal.kinds and not goal.may_drop_products:
        fix.unread = _unread(scope, fix, graph)
    positions = {cell.source: index for index, cell in enumerate(model.joined.cells)}
    fix.items.sort(key=lambda item: positions.get(item.source, -1))


def _unread(scope: Scope, fix: WholeFix, graph: Graph) -> Step | None:
    """Returns the choice to delete the arrays that nothing has read, if that saves enough."""
    lifetimes = _lifetimes(scope, graph, fix.goal, with_products=True)
    peak, before = Profile(lifetimes.suppose()).peak, fix.first.peak
    if (saved := fix.state.peak - peak) * LEAST_CHOICE < before:
        return None
    fewest = lifetimes.fewest(fix.goal.height_for(peak, before))
    if not (own := [ending for ending in fewest if ending.is_a_product]):
        return None
    place = fix.model.joined.locate(own[0].visit.text, own[0].visit.statement.lineno)
    message = endings.message_for(list(dict.fromkeys(ending.name for ending in own)))
    return Step("delete", place.source.cell, place.line, message, saved, (UNREAD,)).as_a_choice()


def _key(ending: Ending) -> Key:
    if ending.is_local:
        return _LOCALS
    return _KEPT, ending.name or ast.unparse(ending.visit.statement)
