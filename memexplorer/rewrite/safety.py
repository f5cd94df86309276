"""The conditions that every change must meet, whichever pass proposed it."""

import ast
from collections.abc import Mapping

from ..core.operands import Source
from .emit import BlockedError, Change
from .graph import Graph
from .notebook import data_names
from .passes.guards import against_handlers
from .passes.site import Site


def admit(site: Site, change: Change, *, is_for_a_budget: bool) -> None:
    """Raise if a change is unsafe. It may add conditions to the change, or a price."""
    is_lost = change.removes & data_names(site.profile.graph)
    if is_lost and change.kind not in ("swap", "lists") and not is_for_a_budget:
        raise BlockedError
    against_handlers(site, change)


def confirm(
    site: Site, change: Change, first: Graph, edits: Mapping[Source, str], edited: Graph
) -> None:
    """Raise if the edited texts are unsafe. `first` is the graph of the code as it ran."""
    owner = change.text.scope(change.statements[0])
    if isinstance(owner, ast.FunctionDef) and (change.computes or change.guards):
        site.notebook.callers.check(first, edits, owner.name, change.text.source)
