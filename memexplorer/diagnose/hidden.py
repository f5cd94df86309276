"""Findings about memory that is live although the user believes it gone."""

from collections.abc import Callable, Iterable, Iterator

from ..core import events as ev
from ..core import spaces as sp
from ..core.sizes import MIB, counted, format_size
from ..core.spans import Finding, finding_at
from .holders import Held, Holdings, any_index
from .places import copying

# What `release` calls each kind of holder that it can let go of.
RELEASABLE = {
    "output": "outputs",
    "traceback": "traceback",
    "garbage": "garbage",
    "fft": "fft",
    "memo": "memo",
}
# The releases that lose data, and so are the user's to choose.
PRICES = {
    "outputs": "Displayed arrays can then no longer be read from `Out` or `_`.",
    "memo": "Memoized results are then made again, and differ if they were drawn or loaded.",
}

_HALF = 8 * MIB  # from this size, a view that shows as much as half is worth a copy
_TRACEBACK = "the last traceback ("
_FINDINGS = {
    "output": (
        "held_by_output",
        "{size} is held only by {who}, because a cell showed it as its result. End such a "
        "cell with `;`.",
    ),
    "traceback": (
        "held_by_traceback",
        "{size} is held only by {who}. Dropping the traceback frees it, and `%debug` goes with it.",
    ),
    "garbage": ("garbage", "{size} from {where} is in {who}, waiting for the garbage collector."),
    "fft": (
        "fft_cache",
        "{size} is in cached FFT plans, with no array. They are rebuilt when next needed.",
    ),
    "fft_thread": (
        "fft_cache",
        "{size} is in another thread's FFT plans. Clearing from here frees none of it: call "
        "`cupy.fft.config.get_plan_cache().clear()` in that thread, or end the thread.",
    ),
}


def listing(paths: list[str], most: int = 3) -> str:
    """Paths as code, with those that differ only in an index as one."""
    paths = list(dict.fromkeys(paths))
    if len(paths) > most:
        paths = list(dict.fromkeys(map(any_index, paths)))
    if len(locals_ := [path for path in paths if path.startswith(_TRACEBACK)]) > 1:
        merged = ", ".join(path.removeprefix(_TRACEBACK)[:-1] for path in locals_[:most])
        paths = [*(path for path in paths if path not in locals_), f"{_TRACEBACK}{merged})"]
    spelt = [
        path if path.startswith(("the ", "an ", "another ")) else f"`{path}`" for path in paths
    ]
    return ", ".join(spelt[:most]) + (f" and {len(paths) - most:,} more" if paths[most:] else "")


def free_command(kinds: set[str], space: int) -> str:
    words = [word for kind, word in RELEASABLE.items() if kind in kinds]
    return " ".join(["free", *words, *["cache"] * (space >= sp.CUDA)]) if words else ""


def price_of(words: Iterable[str]) -> str:
    """What is lost by `%gpumem free` with these words."""
    return " ".join(PRICES[word] for word in words if word in PRICES)


def only_hidden(row: Held) -> bool:
    is_named = not row.holders or row.holders[0].kind == "variable"
    return not is_named and row.kinds <= {*RELEASABLE, "fft_thread"}


def findings(
    holdings: Holdings,
    cell: int | None = None,
    matters: Callable[[str, list[Held]], bool] | None = None,
) -> Iterator[Finding]:
    if not holdings.complete:
        return  # a holder that the search did not reach would make "only" untrue
    large = [row for row in holdings.rows if row.size >= ev.LARGE]
    groups: dict[str, list[Held]] = {kind: [] for kind in (*_FINDINGS, "view")}
    for row in filter(only_hidden, large):  # a block with two kinds of holder counts once
        if kind := next((kind for kind in _FINDINGS if kind in row.kinds), ""):
            groups[kind].append(row)
    groups["view"] = [row for row in large if row.is_mostly_unseen and "variable" in row.kinds]
    for kind, rows in groups.items():
        size = sum(row.size - row.visible * (kind == "view") for row in rows)
        if size < MIB or (matters and not matters(kind, rows)):
            continue
        frame = holdings.frame(rows[0])
        who = listing([holder.path for row in rows for holder in row.holders])
        words = {"size": format_size(size), "who": who, "where": frame.where(cell)}
        if kind != "view":
            name, message = _FINDINGS[kind]
            cure = free_command({k for row in rows for k in row.kinds}, rows[0].space)
            price = price_of(cure.split())
            message = message.format(**words) + (f" It can be freed. {price}" if price else "")
            yield finding_at(name, size, frame, message, cure)
        elif size >= _HALF or size >= 3 * sum(row.visible for row in rows):
            seen = format_size(sum(row.visible for row in rows))
            verb = (
                "show {}, but as views they keep"
                if "`, " in who
                else "shows {}, but as a view it keeps"
            )
            whole = counted(len(rows), "whole array") if rows[1:] else "the whole array"
            is_spread = len({holdings.frame(row)[:2] for row in rows}) > 1
            message = (
                f"{who} {verb.format(seen)} {whole}, {'the largest ' * is_spread}made on "
                f"{words['where']}: {words['size']} more. A `.copy()` of the view frees that."
            )
            yield finding_at("held_by_view", size, frame, message, snippet=copying(rows))
