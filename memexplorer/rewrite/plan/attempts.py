"""Tries one pass at one place, and gives the states that its safe changes lead to."""

import ast
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...core.faults import shielded
from ...core.operands import Source, parse
from ..code.assertion import Asserts
from ..code.emit import BlockedError, code_of
from ..code.text import walk
from ..graph import Array, Graph, Node, NotUnderstoodError, Visit, kinds_of
from ..interpret import audit
from ..model.memory import Profile
from ..model.prices import TIME, TIMED, Prices
from ..model.timed import is_timed
from ..passes import safety
from ..passes.change import Change
from ..passes.repeats import repeats_of, working
from ..passes.site import Aim, Refusal, Site
from .costs import Costs, is_reducing
from .goal import key_of
from .scope import Scope
from .state import State

SLOWEST = 1.18  # by the model, to leave room for its errors
_MOST_TRIED = 14  # changes of one pass at one high point


class OutOfWorkError(Exception):
    """A search has used up the work that it was allowed."""


class Attempts:
    """Each state is a set of edited texts, which the interpreter follows anew to find its peak."""

    def __init__(self, scope: Scope, costs: Costs, most_work: int) -> None:
        self._scope, self._notebook, self._costs = scope, scope.notebook, costs
        self._goal, self._start = costs.goal, costs.start
        self._is_sound = scope.soundness(costs.start.profile)
        self._profiles: dict[object, Profile | None] = {}
        self._asserts = Asserts()
        self.work, self.reserve = most_work, 0.0  # what is left, and how much of that is for later
        self.priced: dict[Prices, Change] = {}  # the choices that it met
        self.has_met_uneven = False  # a change that its parallel lines cannot get

    def site(self, state: State, node: Node) -> Site:
        goal, start = self._goal, self._start.profile
        spare, fewest_rows = math.inf, {}
        if TIME not in goal.prices:  # half of the time that other changes have saved stays saved
            spent = max(state.profile.seconds, (start.seconds + state.profile.seconds) / 2)
            spare, fewest_rows = SLOWEST * start.seconds + 1e-4 - spent, dict(goal.fewest_rows)
        budget = None if goal.has_short_tiles else goal.budget
        aim = Aim(budget, self._costs.tile_bytes, spare, fewest_rows, start.grace)
        make = self._scope.site_type
        return make(state.profile, node, self._notebook, aim, start.graph, self._asserts)

    def site_at(self, state: State, place: str) -> Site | None:
        nodes = (node for node in state.profile.summits if place_of(node) == place)
        return next((self.site(state, node) for node in nodes), None)

    def tried(self, state: State, site: Site, kind: str) -> Iterator[State]:
        """Yields the state after each safe change that a pass proposes, and after its repeats."""
        if kind not in self._goal.kinds and kind != "layout":
            return
        seen: set[object] = set()
        for change in self._proposed(kind, site):
            if change.key not in seen and len(seen) < _MOST_TRIED:
                seen.add(change.key)
                other = None
                with self._attempting(site, kind):
                    other = self._step(state, site, change)
                if other:
                    yield other

    def again(self, state: State, model: State) -> State | None:
        """Makes the step that led to `model` once more, from another state."""
        wanted, site = model.leader.change, self.site_at(state, model.leader.place)
        if not site and state.profile.summits:
            site = self.site(state, state.profile.summits[0])
        if not (wanted and site):
            return None
        changes = self._proposed(wanted.kind, site)  # a loop may hold lines that were respelt
        same = [c for c in changes if wanted.tile or key_of(c) == key_of(wanted)]
        same.sort(key=lambda change: (key_of(change) != key_of(wanted), change.code != wanted.code))
        with self._attempting(site, wanted.kind):
            return self._step(state, site, same[0]) if same else None
        return None

    def _step(self, state: State, site: Site, change: Change) -> State | None:
        """Makes a change, and the same in parallel lines and in repeats that reach as high."""
        if not (last := self._after(state, site, change)) or not change.computes:
            return last
        levels, line = site.profile.levels, site.profile.peak - self._costs.step
        for visits, is_parallel in repeats_of(site, change.visits):
            if not is_parallel and max(levels[visits[0].start : visits[-1].end]) < line:
                continue
            if further := self._repeated(last, change, _codes(visits)):
                further.is_repeat, last = True, further
            elif is_parallel and not self._goal.is_last_resort:
                self.has_met_uneven = True
                raise BlockedError("the lines that are parallel to it cannot get the same edit")
        return last

    def _repeated(self, state: State, model: Change, codes: list[str]) -> State | None:
        """Makes a change in the style of `model` to the statements that have these codes."""
        summits, owner = state.profile.summits, _owner(model.visits[0])

        def is_there(node: Node) -> bool:
            visits = [visit for visit in node.visit.outwards() if _owner(visit) == owner]
            return not set(_codes(visits)).isdisjoint(codes)

        for node in dict.fromkeys([*list(filter(is_there, summits))[:1], *summits[:1]]):
            site = self.site(state, node)
            for change in self._proposed(model.kind, site):
                is_same = _codes(change.visits) == codes and _owner(change.visits[0]) == owner
                if is_same and _style(change) == _style(model):
                    with self._attempting(site, model.kind):
                        if found := self._after(state, site, change):
                            return found
        return None

    def _proposed(self, kind: str, site: Site) -> Iterator[Change]:
        try:
            with self._attempting(site, kind):
                changes = self._scope.passes[kind](site)
                yield from (c for c in changes if self._scope.allows(site, c, self._goal))
        finally:
            self.work, site.work = self.work - site.work - 20, 0

    @contextmanager
    def _attempting(self, site: Site, kind: str) -> Iterator[None]:
        """A pass that is blocked or crashes has nothing more to propose; the others may."""
        with shielded(f"trying a rewrite ({kind})", but=(OutOfWorkError,)):
            try:
                yield
            except BlockedError as error:
                site.refuse(error)
            except (NotUnderstoodError, RecursionError):
                site.refusals.append(Refusal("the code is too intricate to rewrite"))
            except OutOfWorkError:
                raise
            except Exception as error:
                self._scope.faults.append("".join(traceback.format_exception(error)))
                words = f"memexplorer failed while trying a rewrite ({kind})"
                site.refusals.insert(0, Refusal(words, is_our_fault=True))
                raise

    def _after(self, state: State, site: Site, change: Change) -> State | None:
        """Returns the state after a wanted change. An unsafe one raises BlockedError."""
        if self._is_ruled_out(state, change):
            return None
        if not self._costs.may_pay(state, site, change):
            return None
        self._admit(site, change)
        prices = change.prices + ((TIMED,) if self._loops_in_timed_code(site, change) else ())
        if not self._goal.prices.issuperset(prices):
            self.priced.setdefault(prices, change)
            return None  # it is offered as a choice
        if change.others and (self._goal.only or not state.edits.keys().isdisjoint(change.others)):
            return None
        edits = state.edits | change.others | {change.text.source: change.applied()}
        if not (change.prices or self._costs.may_be_best(state, edits)):  # a choice moves the floor
            return None
        profile = self.profile(edits, lambda graph: safety.wrong_guards(site, change, graph))
        if profile is None or not _keeps_results(state.profile, profile, change):
            return None
        safety.confirm(site, change, edits)
        if TIMED in prices and self._goal.is_last_resort:  # the budget has made the choice
            change.message += f" {TIMED}"
        else:
            change.prices = prices
        return State(profile, edits, state, change, place_of(site.node))

    def _loops_in_timed_code(self, site: Site, change: Change) -> bool:
        if not change.tile and _loops_in(parse(change.code)) <= _loops_in(*change.statements):
            return False
        visits = site.visits_of(change.statements[0])
        homes = {outer.text for visit in visits for outer in visit.outwards()}
        trees = [*(text.tree for text in homes), *self._notebook.other_trees(change.text.source)]
        return is_timed(site.graph, visits, trees, self._scope.locate)

    def _is_ruled_out(self, state: State, change: Change) -> bool:
        goal, key = self._goal, key_of(change)
        if key in goal.banned or (key in goal.slow and TIME not in goal.prices):
            return True
        if goal.only not in (None, change.text.source):
            return True
        return is_reducing(change) and any(map(is_reducing, state.changes))

    def _admit(self, site: Site, change: Change) -> None:
        """Raises BlockedError if a change is unsafe. It may give the change a guard or a price."""
        objections = map(self._scope.evidence.objection, change.visits)
        if change.computes and (why := max(objections, default="")):
            raise BlockedError(why)
        if change.computes or change.guards:
            audit.need_agreement(self._scope.evidence.misjudged, change.visits)
        if key_of(change) in self._goal.inexact:
            change.rounds, change.is_magnified = [*change.rounds, *change.may_round], True
        safety.admit(site, change, is_for_a_budget=self._goal.budget is not None)

    def profile(
        self, edits: dict[Source, str], faults_in: Callable[[Graph], list[str]] | None = None
    ) -> Profile | None:
        """Returns the model of edited code, or None if that may fail where the user's did not."""
        goal = self._goal  # these parts of it say which deletions a graph supposes
        key = (*edits.items(), goal.kinds, goal.only, goal.banned, goal.may_drop_products)
        if key not in self._profiles:
            if self.work - self.reserve < self._start.profile.graph.work:
                raise OutOfWorkError
            if not (known := self._scope.profiles.get(key)):
                graph = self._scope.graph(edits, goal)
                is_sound = graph.is_whole and graph.visits and self._is_sound(graph)
                if faults_in and not is_sound:
                    self._scope.faults += faults_in(graph)
                known = Profile(graph) if is_sound else None, graph.work + 100
            self._profiles[key], work = self._scope.profiles[key] = known
            self.work -= work  # even if an earlier search did it, or that would change the result
        return self._profiles[key]


def _owner(visit: Visit) -> tuple[Source, str]:
    """Names the function that a statement is in, in a way that holds in an edited text."""
    return visit.text.source, getattr(visit.frame.tree, "name", "")


def _loops_in(*trees: ast.AST) -> int:
    return sum(isinstance(n, ast.For | ast.comprehension) for tree in trees for n in walk(tree))


def _codes(visits: list[Visit]) -> list[str]:
    return [visit.text.of(visit.statement) for visit in working(visits)]


def _style(change: Change) -> list[type]:
    """Returns the kinds of statement that a change writes. All loops over tiles look alike."""
    statements = () if change.tile else walk(parse(change.code))
    kinds = (type(node) for node in statements if isinstance(node, ast.stmt))
    return [kind for kind in kinds if kind not in (ast.Assert, ast.Delete)]


def _keeps_results(old: Profile, new: Profile, change: Change) -> bool:
    before, after = old.graph.results, new.graph.results
    return all(
        name in after and (type(after[name]) is not Array or kinds_of(after[name]) == kinds_of(x))
        for name, x in before.items()
        if name not in (*change.removes, *change.moves, change.overwrites)
    )


def place_of(node: Node) -> str:
    """Names a high point by its statement's code, which stays the same while other lines move."""
    visit = next(each for each in node.visit.outwards() if each.block)  # a lambda has no statement
    return code_of(visit.text, [visit.statement])
