"""What an edit needs where files are concerned. Programs that we cannot see may import them."""

import ast

from ...core.operands import parse
from ..code.emit import BlockedError
from ..code.liveness import free_names, writes
from ..code.names import is_patched
from .change import Change
from .site import Site


def admit(site: Site, change: Change) -> None:
    """Raises if a change is not right for the files that it edits, or whose functions it calls."""
    own = (visit.text.source for each in change.visits for visit in (each, *site.under(each)))
    files = [source for source in dict.fromkeys(own) if source.is_file]
    running = site.first.visits[0].text.source  # a script's plan is for the text that ran
    for source in files:
        if source != running and site.notebook.has_changed(source):
            raise BlockedError(f"{source.title} has changed since it was imported")
    for name in sorted(change.callees) if files else ():
        if is_patched(map(parse, site.notebook.texts), name):
            raise BlockedError(f"`{name}` is defined in more than one way")
    if change.helper and change.text.source in files and change.text.source != running:
        _keep_it_importable(site, change)


def _keep_it_importable(site: Site, change: Change) -> None:
    """Raises unless a helper needs only libraries that its module imports on every machine."""
    text, helper = change.text, parse(change.helper)
    names = site.names(change.visits[0])
    needed = free_names(helper) - writes(helper)
    binders = (node for name in needed for node in names.assignments(name))
    is_plain = all(text.home.get(node, [None])[0] is text.tree for node in binders)
    if not is_plain or any(isinstance(statement, ast.Import) for statement in helper.body):
        raise BlockedError(f"a kernel would keep {text.source.title} from loading without CuPy")
