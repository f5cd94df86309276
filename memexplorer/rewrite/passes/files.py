"""What an edit needs where files are concerned. Programs that we cannot see may import them."""

import ast

from ...core.operands import parse
from ..code.emit import BlockedError
from ..code.liveness import bound, free_names, reads
from ..code.names import is_patched
from ..code.text import walk
from ..graph import Visit
from .change import Change
from .site import Site


def admit(site: Site, change: Change) -> None:
    """Raises if a change is not right for the files that it edits, or whose functions it calls."""
    visits = [visit for each in change.visits for visit in (each, *site.under(each))]
    files = [source for source in dict.fromkeys(v.text.source for v in visits) if source.is_file]
    running = site.first.visits[0].text.source  # a script's plan is for the text that ran
    for source in files:
        if source != running and site.notebook.has_changed(source):
            raise BlockedError(f"{source.title} has changed since it was imported")
    if site.notebook.is_written(change.text.source):
        raise BlockedError(f"a cell writes {change.text.source.title}, and would undo an edit")
    for name in sorted(change.callees) if files else ():
        if _may_be_replaced(site, visits, name):
            raise BlockedError(f"`{name}` is defined in more than one way")
    if change.helper and change.text.source in files and change.text.source != running:
        _keep_it_importable(site, change)


def _may_be_replaced(site: Site, visits: list[Visit], name: str) -> bool:
    """Whether a function's name may come to mean another, in its module or where it is called."""
    callers = (visit for visit in visits if name in reads(visit.statement))
    if not all(site.names(visit).has_one_meaning(name) for visit in callers):
        return True
    trees = list(map(parse, site.notebook.texts))
    calls = (node for tree in trees for node in walk(tree) if isinstance(node, ast.Call))
    texts = (x.value for call in calls for x in call.args if isinstance(x, ast.Constant))
    is_named = any(type(text) is str and text.rpartition(".")[2] == name for text in texts)
    return is_named or is_patched(trees, name)


def _keep_it_importable(site: Site, change: Change) -> None:
    """Raises unless a helper needs only libraries that its module imports on every machine."""
    text, helper = change.text, parse(change.helper)
    names = site.names(change.visits[0])
    own = {name for statement in helper.body for name in bound(statement)}
    needed = {name for statement in helper.body for name in free_names(statement)} - own
    binders = (node for name in needed for node in names.assignments(name))
    is_plain = all(text.home.get(node, [None])[0] is text.tree for node in binders)
    if not is_plain or _packages(helper) - _packages(text.tree):
        raise BlockedError(f"the edit would keep {text.source.title} from loading without CuPy")


def _packages(module: ast.Module) -> set[str]:
    """Returns the packages that a module always imports. `cupyx` comes with CuPy."""
    paths = (a.name for s in module.body if isinstance(s, ast.Import) for a in s.names)
    return {path.partition(".")[0].replace("cupyx", "cupy") for path in paths}
