"""The passes that a search can use, and the kinds of step by which the manual knows them."""

from collections.abc import Callable, Iterable, Iterator

from ..passes import (
    algebra,
    fuse,
    gathering,
    history,
    inline,
    layout,
    lists,
    masks,
    members,
    ordering,
    pins,
    release,
    reuse,
    swap,
    tile,
    transforms,
)
from ..passes.change import Change
from ..passes.site import Site

Pass = Callable[[Site], Iterator[Change]]

# A search tries them in this order, so the small edits come first.
PASSES: dict[str, Pass] = {
    "layout": layout.changes,
    "join": inline.openings,
    "algebra": algebra.changes,
    "swap": swap.changes,
    "lists": lists.changes,
    "history": history.changes,
    "pins": pins.changes,
    "masks": masks.changes,
    "fuse": fuse.changes,
    "release": release.changes,
    "reuse": reuse.changes,
    "tile": tile.changes,
    "inline": inline.changes,
}
# Only a plan for the whole notebook uses these too.
NOTEBOOK_PASSES: dict[str, Pass] = {
    "order": ordering.changes,
    "gather": gathering.changes,
    "members": members.changes,
    "plans": transforms.changes,
}
# A notebook's plan adds these steps around its search.
_ADDED = ("delete", "unused", "output", "precision", "spill")
ALL = frozenset({*PASSES, *NOTEBOOK_PASSES, *_ADDED})
# These compute nothing in another way, so they are what is left when every trial fails.
WITHOUT_A_TRIAL = frozenset({"release", "members", *_ADDED})

_SHOWN_AS = {
    "release": "reuse",
    "inline": "reuse",
    "join": "reuse",
    "pins": "reuse",
    "order": "reuse",
    "gather": "tile",
    "members": "delete",
    "plans": "cache",
}


def shown_as(kind: str) -> str:
    """Returns the manual's name for a kind of change."""
    return _SHOWN_AS.get(kind, kind)


def named(names: Iterable[str] | None) -> frozenset[str]:
    """Returns the kinds of change behind some of the manual's names, or all of them for None."""
    if names is None:
        return ALL
    wanted = [names] if isinstance(names, str) else list(names)
    known = sorted(set(map(shown_as, ALL - {"layout"})))
    for name in wanted:
        if name not in known:
            raise ValueError(f"{name!r} is no kind of step; the kinds are {', '.join(known)}")
    return frozenset(kind for kind in ALL if shown_as(kind) in wanted)
