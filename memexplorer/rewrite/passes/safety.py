"""The conditions that every change must meet, whichever pass proposed it."""

import ast
import builtins
import re
from collections.abc import Mapping
from typing import Any

from ...core.operands import Library, Object, Source, Wrapper, parse
from ..code.assertion import is_overlap_test, overlap_test
from ..code.conditions import OVERLAP, Need, Topic
from ..code.emit import BlockedError, piece
from ..code.indents import step_at
from ..code.liveness import free_names, local_names, mentions, parameters, reads, updates, writes
from ..code.names import Meanings, is_patched
from ..code.text import LOOPS, Text, is_path, is_simple, last_name, walk
from ..graph import Activation, Graph, Plain, Visit
from ..interpret import unsteady
from ..model import rounding
from ..model.notebook import data_names
from ..model.prices import ROUNDING, Loss, Price
from ..ops.backends import CUPY
from . import files, guards, lifting, proofs
from .change import Change
from .site import Site
from .steps import value_of

# What these kinds of change do is right only for the functions that they saw being called.
_RELYING = ("tile", "reuse", "inline", "pins", "order")
_CATCHING = re.compile(r"except .*(FloatingPointError|RuntimeWarning)|record=True")


def admit(site: Site, change: Change, *, is_for_a_budget: bool) -> None:
    """Raises if a change is unsafe. It may add guards or a price to the change."""
    change.need_whole_lines()
    _keep_the_pauses(change)
    change.asserts = site.asserts
    change.step = step_at(change.text, change.statements[0], site.notebook.cells)
    _keep_data(site, change, is_for_a_budget=is_for_a_budget)
    _hide_old_values(site, change)
    if change.kind in _RELYING or (change.kind == "release" and change.extra):
        _fix_the_callees(site, change)
    _weigh_the_rounding(site, change)
    guards.against_handlers(site, change)
    if change.guards and not change.decorator:
        change.guards = proofs.unproved(site, change.visits, change.guards)
    _keep_the_errors(site, change)
    _keep_the_guards_true(site, change)
    _read_no_property(site, change)
    _cover_every_run(site, change, is_for_a_budget=is_for_a_budget)
    _define_the_helper(site, change)
    _need_builtins(site, change)
    change.passable = lifting.passable(site, change)
    files.admit(site, change)


def confirm(site: Site, change: Change, edits: Mapping[Source, str]) -> None:
    """Raises if the edited texts are unsafe."""
    first = site.first
    _keep_results(change, first.visits[0].text)
    printed = _printed_code(change.text.tree)
    if printed and printed - _printed_code(parse(edits[change.text.source])):
        raise BlockedError("an f-string there prints its own code")
    is_added = change.code.startswith(change.old_code) and not change.guards
    only_deletes = change.kind in ("release", "members") and is_added
    owner = change.text.scope(change.statements[0])
    if isinstance(owner, ast.FunctionDef) and not only_deletes:
        callers, home = site.notebook.callers, change.text.source
        callers.check(first, edits, owner.name, home)
        graphs = [first, *callers.graphs(first, owner.name, home)]
        if _is_guarded(graphs, owner.name) and _writes_in_parts(site, change):
            raise BlockedError("a handled error would leave its target half written")


def wrong_guards(site: Site, change: Change, graph: Graph) -> list[str]:
    """Returns the new terms that fail on the very inputs they were made from, by our own fault.

    `graph` is that of the edited code. A term that fails in only some runs is no fault, nor is
    one on a variable that `+=` may have turned from a number into an array.
    """
    older = set(site.asserts.conditions_in(*change.text.home))
    scope = walk(change.text.scope(change.statements[0]))
    updated = {assigned for n in scope if isinstance(n, ast.AugAssign) for assigned in writes(n)}
    undefined, runs = graph.doubts - site.graph.doubts, dict[ast.stmt, list[Visit]]()
    for visit in graph.visits:
        if visit.text.source is change.text.source:
            runs.setdefault(visit.statement, []).append(visit)
    found = []
    for statement, visits in runs.items():
        for term, conditions in site.asserts.terms_of(statement):
            values = (visit.values.get(term) for visit in visits)
            is_false = all(type(x) is Plain and x.is_known and not x.value for x in values)
            is_seen = conditions[0].need.is_equation and updated.isdisjoint(reads(term))
            is_wrong = (is_false and is_seen) or reads(term) & undefined
            if is_wrong and older.isdisjoint(conditions):
                found.append(f"A guard of `{change.kind}` is wrong: {ast.unparse(term)}")
    return found


def _printed_code(tree: ast.AST) -> set[str]:
    """Returns the texts in f-strings that end with `=`, such as the one which `f"{x=}"` prints."""
    parts = (part for node in walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values)
    texts = (str(part.value) for part in parts if isinstance(part, ast.Constant))
    return {text for text in texts if text.rstrip().endswith("=")}


def _keep_the_pauses(change: Change) -> None:
    """Raises if a change reaches across a `yield`, where any other code may run."""
    last = change.statements[-1]
    pauses = (
        n for s in change.statements for n in walk(s) if isinstance(n, ast.Yield | ast.YieldFrom)
    )
    is_added = change.code.startswith(change.old_code)
    if not is_added and any(not isinstance(last, ast.Expr) or n is not last.value for n in pauses):
        raise BlockedError("other code runs at its `yield`")


def _keep_the_errors(site: Site, change: Change) -> None:
    """Raises if the code catches floating-point warnings, which new code gives differently."""
    texts = (change.text.text, *site.notebook.texts)
    is_respelt = change.reorders or change.tile
    if is_respelt and (found := next(filter(None, map(_CATCHING.search, texts)), None)):
        raise BlockedError(f"the code has `{found[0]}`, and a rewrite may warn differently")


def _is_guarded(graphs: list[Graph], function: str) -> bool:
    frames = (visit.frame for graph in graphs for visit in graph.visits if visit.is_guarded)
    return any(getattr(frame.tree, "name", "") == function for frame in frames)


def _writes_in_parts(site: Site, change: Change) -> bool:
    written = (node.writes for node in site.nodes(change.visits) if node.writes)
    return bool(change.tile) and any(x.buffer.born < change.visits[0].frame.start for x in written)


def _keep_results(change: Change, original: Text) -> None:
    """Raises if the change removes a variable that the user's code writes last.

    Such a variable is a result, even where an earlier edit has made that write look like a read.
    """
    for name in () if change.prices or change.others else sorted(change.removes):
        found = (s for s in original.home if is_simple(s) and name in mentions(s))
        uses: list[Any] = [s for s in found if original.scope(s) is original.tree]
        last = max(uses, key=lambda s: (s.lineno, s.col_offset), default=None)
        if last and name in updates(last):
            raise BlockedError(f"`{name}` is one of the results, so it has to stay")


def _add_price(change: Change, price: Price) -> None:
    if price not in change.prices:
        change.prices += (price,)


def _keep_data(site: Site, change: Change, *, is_for_a_budget: bool) -> None:
    """Raises, or adds a price, if the change drops an array that was loaded or drawn."""
    lost = change.removes & data_names(site.graph) if change.removes else set()
    if not lost or (change.kind in ("swap", "lists") and site.notebook.starts_afresh):
        return
    if site.notebook.starts_afresh and not is_for_a_budget:
        raise BlockedError(f"`{min(lost)}` was loaded or drawn, and is kept")
    if live := sorted(filter(site.notebook.is_live, lost)):
        _add_price(change, Loss.DATA.of(live[0]))


def _hide_old_values(site: Site, change: Change) -> None:
    """Raises if a name that is no longer assigned would keep another assignment's value."""
    if not change.removes:
        return
    codes = (change.code, *(lines.code.strip() for lines in change.extra))
    assigned = set().union(*(writes(parse(code)) for code in codes))
    for name in sorted(change.removes - assigned):
        if site.would_show_through(change.visits, name):
            raise BlockedError(f"a rewrite would leave `{name}` with an older value")


def _fix_the_callees(site: Site, change: Change) -> None:
    """Raises unless each called function has one meaning. It guards the class of each method."""
    first = change.visits[0]
    inside = set() if site.is_top_level(first) else set(walk(first.frame.tree))
    for visit in _visits_in_callees(site, change):
        function = visit.frame.tree
        if isinstance(function, ast.Lambda) and function not in inside:
            _fix_the_lambda(site, visit)
        if not isinstance(function, ast.FunctionDef) or function.name in change.callees:
            continue
        if isinstance(visit.text.home[function][0], ast.ClassDef):
            _fix_the_class(site, change, visit.frame)
        elif function not in inside and not site.names(visit).has_one_meaning(function.name):
            raise BlockedError(f"`{function.name}` is defined in more than one way")
        if function not in inside and not any(map(_is_kernel, function.decorator_list)):
            change.callees |= {function.name}


def _visits_in_callees(site: Site, change: Change) -> list[Visit]:
    nodes = (node for node in site.nodes(change.visits) if node.outputs or node.writes)
    visits = {visit for node in nodes for visit in node.visit.outwards()}
    visits |= {visit for each in change.visits for visit in site.under(each)}  # a hook may be empty
    own = {visit.frame for visit in change.visits[0].outwards()}
    return sorted((visit for visit in visits if visit.frame not in own), key=lambda t: t.number)


def _fix_the_lambda(site: Site, visit: Visit) -> None:
    text = visit.text
    namings = (s for s in text.tree.body if value_of(s) is visit.frame.tree)
    for name in (name for statement in namings for name in sorted(writes(statement))):
        if Meanings([text.tree, *site.notebook.other_trees(text.source)]).assignments(name)[1:]:
            raise BlockedError(f"`{name}` is defined in more than one way")


def _is_kernel(decorator: ast.expr) -> bool:
    match decorator:
        case ast.Attribute(attr="fuse") | ast.Call(ast.Attribute(attr="fuse")):
            return True
    return False


def _spellings(change: Change, owner: Object) -> list[str]:
    """Returns the ways in which a guard above a change can refer to an object."""
    first = change.visits[0]
    bound = set().union(*map(writes, change.statements))
    paths = (
        tree
        for visit in change.visits
        for tree, value in visit.values.items()
        if value is owner and is_path(tree) and not reads(tree) & bound
    )
    spellings = [piece(first.text, path) for path in paths]
    if not spellings and isinstance(first.frame.tree, ast.FunctionDef):  # as with `super()`
        names = parameters(first.frame.tree) - bound
        spellings = sorted(each for each in names if first.before.get(each) is owner)
    return spellings


def _fix_the_class(site: Site, change: Change, frame: Activation) -> None:
    """Guards the class of an object whose method is called, since another may do other things."""
    first = change.visits[0]
    starts = (t for t in site.graph.visits if t.frame is frame)
    given = [arg.arg for arg in walk(frame.tree.args) if isinstance(arg, ast.arg)]  # type: ignore[attr-defined]
    owner = next(starts).before.get(given[0]) if given else None
    if type(owner) is not Object or owner.kind is None:
        raise BlockedError(f"`{getattr(frame.tree, 'name', '')}` is called on an unknown object")
    name, method = owner.kind.name, getattr(frame.tree, "name", "")
    trees = [first.text.tree, *map(parse, site.notebook.texts)]
    base: Any = frame.text.home[frame.tree][0]
    if is_patched(trees, method) or not site.names(first).has_one_meaning(base.name):
        raise BlockedError(f"the method `{method}` is defined in more than one way")
    spellings = _spellings(change, owner)
    if not spellings or not site.names(first).has_one_meaning(name):
        raise BlockedError(f"the object whose method it calls may not always be a `{name}`")
    # A cell may define its class again. Another program may give a module's class an heir.
    is_fixed = first.text.source.is_file and not site.is_top_level(first)
    is_fixed &= type(site.look_up(first)(name)) is Object
    need = Need.TYPE if is_fixed else Need.CLASS_NAME
    change.guards = [*change.guards, need.of(spellings[0], name)]


def _weigh_the_rounding(site: Site, change: Change) -> None:
    """Makes the change a choice, or demands exact results, where rounding can be magnified."""
    rounds = [node for node in change.rounds if rounding.is_float(node) or not node.outputs]
    why = site.magnifier(rounds) if rounds else ""
    if why and _runs_once(site, change) and not change.is_magnified:
        why = site.magnifier(rounds, compared=tuple(change.statements))
        change.needs_real_values = not why
    if why:
        _add_price(change, ROUNDING)
        change.message += f" Its result reaches {why}."
    elif change.is_magnified:
        _add_price(change, ROUNDING)
        change.message += " The terms of its sum cancel."
    elif change.may_round:
        change.must_be_exact = site.magnifier(change.may_round, is_slight=True)


def _runs_once(site: Site, change: Change) -> bool:
    """Whether the one run that a check repeats is the only run of a change's statements."""
    first = change.visits[0]
    is_in_a_loop = any(isinstance(visit.statement, LOOPS) for visit in first.outwards())
    if is_in_a_loop or first.weight > 1 or site.visits_of(first.statement) != [first]:
        return False
    names = [getattr(visit.frame.tree, "name", "") for visit in first.outwards()]
    return not site.notebook.callers.cells_that_call(filter(None, names))


def _cover_every_run(site: Site, change: Change, *, is_for_a_budget: bool) -> None:
    """Keeps the old code as a fallback, where the guards may not hold on every run."""
    has_inner_guards = not change.tile and _adds_inner_guards(site, change)
    if not ((is_tested := bool(change.guards) or change.needs_lengths) or has_inner_guards):
        return
    is_about_lengths = any(guard.need.topic is Topic.LENGTHS for guard in change.guards)
    tests_items = has_inner_guards and change.kind == "lists"
    is_about_lengths |= change.needs_lengths or tests_items
    find = unsteady.in_length if is_about_lengths else unsteady.in_kind
    if is_tested:
        is_unsure = guards.may_differ(site, change.visits, find)
    else:
        is_unsure = guards.may_differ_in_callers(site, change.visits[0], find)
    if tests_items or any(guard.need is Need.C_ORDER for guard in change.guards):
        is_unsure |= guards.may_differ(site, change.visits, unsteady.in_layout)
    if tests_items:
        made = (x.buffer for node in site.nodes(change.visits) for x in node.outputs)
        is_unsure |= not unsteady.transposed(site.graph).isdisjoint(made)
    if not is_unsure:
        return
    is_long = "\n" in change.old_code and not is_for_a_budget
    if has_inner_guards or change.needs_lengths or is_long or not _can_fall_back(site, change):
        raise BlockedError("its arrays may differ from one run to the next")
    change.falls_back = True


def _can_fall_back(site: Site, change: Change) -> bool:
    """Whether a change edits only its own statements, and they have no fallback yet."""
    owners = (owner for _, owner, _ in change.text.around(change.statements[0]))
    is_wider = change.extra or change.others or change.heading
    return not (is_wider or any(map(site.asserts.is_conditional, owners)))


def _adds_inner_guards(site: Site, change: Change) -> bool:
    """Whether the new code itself asserts something, as it must of what it has just computed."""
    old = site.asserts.conditions_in(*(n for s in change.statements for n in walk(s)))
    return not set(site.asserts.conditions_in(*walk(parse(change.code)))) <= set(old)


def _keep_the_guards_true(site: Site, change: Change) -> None:
    """Raises if another function may assign a variable between its guard and its use."""
    first = change.visits[0]
    names = set[str]().union(*(reads(guard.tree) for guard in change.guards))
    own = set(walk(first.frame.tree)) if not site.is_top_level(first) else set()
    if shared := names & {n for node in own if isinstance(node, ast.Nonlocal) for n in node.names}:
        raise BlockedError(f"a function may assign `{min(shared)}` meanwhile")
    for name in sorted(names - local_names(first.frame.tree)):
        binders = (node for node in site.names(first).assignments(name) if node not in own)
        is_global = any(isinstance(node, ast.Global) for node in binders)
        is_library = type(site.look_up(first)(name)) is Library  # either one's test would do
        if is_global and not is_library and site.mutated(first.block) is None:
            raise BlockedError(f"a function may assign `{name}` meanwhile")


def _read_no_property(site: Site, change: Change) -> None:
    """Raises if a loop or a guard reads an attribute again that another class works out anew."""
    if not (change.tile or change.guards):
        return
    names = {
        tree.attr
        for visit in (each for outer in change.visits for each in (outer, *site.under(outer)))
        for tree in visit.values
        if isinstance(tree, ast.Attribute) and _is_stored(visit.values.get(tree.value), tree.attr)
    }
    trees = [change.text.tree, *map(parse, site.notebook.texts)] if names else []
    for function in (n for tree in trees for n in walk(tree) if isinstance(n, ast.FunctionDef)):
        is_read = function.name in names and "property" in map(last_name, function.decorator_list)
        if is_read and any(isinstance(n, ast.Call | ast.Store) for n in walk(function)):
            raise BlockedError(f"`{function.name}` may be a property, which would run again")


def _is_stored(owner: Any, name: str) -> bool:
    """Whether reading an attribute of one of the user's objects runs no code in this run."""
    return type(owner) is Object and type((owner.kind or owner).attributes.get(name)) is not Wrapper


def _define_the_helper(site: Site, change: Change) -> None:
    """Adds the definition of the overlap test, if a guard calls it and the text has none."""
    if not any(guard.need is Need.APART_ON_GPU for guard in change.guards):
        return
    first, text = change.visits[0], change.text
    outermost = list(text.around(first.statement))[-1][0]
    if any(map(is_overlap_test, text.tree.body[: text.position[outermost]])):
        return
    if not all(map(is_overlap_test, site.names(first).assignments(OVERLAP))):
        raise BlockedError(f"the name `{OVERLAP}` is taken")
    imported = (s for s in ast.parse(change.helper).body if isinstance(s, ast.Import))
    names = [name for statement in imported for name in writes(statement)]
    xp = names[0] if names else site.alias(first, CUPY.name, is_global=True)
    change.helper = "\n\n".join(filter(None, [change.helper, overlap_test(xp)]))


def _need_builtins(site: Site, change: Change) -> None:
    """Raises unless each builtin that the new code brings in is still Python's own."""
    new = parse("\n".join([change.code, *(guard.code for guard in change.guards)]))
    old = set().union(*map(mentions, change.statements))
    site.need_builtins(change.visits[0], *sorted((free_names(new) - old) & vars(builtins).keys()))
    change.may_fold = not any(site.hides(change.visits[0], name) for name in ("all", "any"))
