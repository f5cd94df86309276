"""Lets statements of the same shape, such as those for `u` and for `v`, call one kernel.

The first kernel is written to suit its repeats too. Each of them then finds it, and calls it.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...code.liveness import local_names, updates
from ...code.text import is_parted
from ...graph import Visit
from ..repeats import repeats_of, working
from ..site import Site

_AS_HIGH = 0.95  # a repeat that reaches this share of the peak is likely to need the kernel too

Twins = dict[ast.AST, list[Any]]  # what stands in each repeat in place of some syntax


def twins_of(site: Site, visits: list[Visit]) -> Twins:
    """Pairs the syntax of some statements with that of the repeats that will share a kernel."""
    found: Twins = defaultdict(list)
    levels, own = site.profile.levels, working(visits)
    for others, is_parallel in repeats_of(site, visits):
        height = max(levels[others[0].start : others[-1].end])
        if is_parallel or height >= _AS_HIGH * site.profile.peak:
            for visit, other in zip(own, others, strict=True):
                for tree, twin in _pairs(visit.statement, other.statement):
                    found[tree].append(twin)
    return dict(found)


def _pairs(tree: ast.AST, twin: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    yield tree, twin
    parts, others = list(ast.iter_child_nodes(tree)), list(ast.iter_child_nodes(twin))
    if type(tree) is type(twin) and len(parts) == len(others):
        for pair in zip(parts, others, strict=True):
            yield from _pairs(*pair)


def first_user(visits: list[Visit], twins: Twins) -> ast.stmt:
    """Returns the highest statement of the cell that may call the kernel."""
    text, own = visits[0].text, visits[0].statement
    above = (twin for twin in twins.get(own, ()) if twin.lineno < own.lineno)
    return min((s for s in above if not is_parted(text, s, own)), key=text.start, default=own)


def existing(site: Site, visit: Visit, wanted: str) -> tuple[str, list[str]] | None:
    """Finds a kernel above a statement that does what a new definition would.

    It returns that kernel's name, and which of the new parameters to pass for each of its own.
    """
    text, new = visit.text, ast.parse(wanted).body[0]
    outermost = list(text.around(visit.statement))[-1][0]
    for old in text.tree.body[: text.position[outermost]]:
        if isinstance(old, ast.FunctionDef) and old.decorator_list:
            names = _matched(old, new)
            if names and site.names(visit).assignments(old.name) == [old]:
                return old.name, names
    return None


def _matched(old: Any, new: Any) -> list[str] | None:
    """Returns the new parameter for each old one, if the functions differ only in their names."""
    own, others = ([arg.arg for arg in function.args.args] for function in (old, new))
    mine, theirs = local_names(old), local_names(new)
    trees = [ast.Module([*f.decorator_list, *f.body], []) for f in (old, new)]
    names: dict[str, str] = {}
    for tree, twin in _pairs(*trees):
        if _outline(tree) != _outline(twin):
            return None
        if isinstance(tree, ast.Name) and isinstance(twin, ast.Name):
            is_local = tree.id in mine
            if (is_local, tree.id in own) != (twin.id in theirs, twin.id in others):
                return None
            if names.setdefault(tree.id, twin.id if is_local else tree.id) != twin.id:
                return None
    written = [
        names[name] for statement in old.body for name in updates(statement) if name in names
    ]
    is_plain = ast.unparse(old.args) == ", ".join(own) and names.keys() >= set(own)
    if not is_plain or any(list(names.values()).count(name) > 1 for name in written):
        return None
    return [names[name] for name in own]


def _outline(tree: ast.AST) -> list[object]:
    """Returns all of a node but the nodes in it, and a variable's name."""
    values = (value for field, value in ast.iter_fields(tree) if field != "id")
    return [
        type(tree),
        *(len(x) if type(x) is list else repr(x) for x in values if not isinstance(x, ast.AST)),
    ]
