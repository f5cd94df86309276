"""Findings about memory that is live although the user believes it gone."""

from collections.abc import Callable, Iterable, Iterator

from ..core import events as ev
from ..core import spaces as sp
from ..core.sizes import MIB, counted, format_size
from ..core.spans import FindingData, finding_at
from .holders import Held, Holdings, any_index, bytes_of
from .places import copying
from .roots import ERROR
from .search import Holder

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

_WORTH_A_COPY = 8 * MIB  # a smaller saving counts only if the view shows a quarter or less
_FINDINGS = {
    "output": (
        "held_by_output",
        "{size} is held only by {who}, because a cell showed it as its result. End such a "
        "cell with `;`.",
    ),
    "traceback": (
        "held_by_traceback",
        "{size} is held only by {who}. Dropping the traceback frees it, but `%debug` needs it.",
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


def _spelt(holders: list[Holder], most: int) -> list[str]:
    """Merges the traceback's locals, and above `most` paths those that differ only in an index."""
    found = {holder.path: holder for holder in holders}
    if len(found) > most:
        found = {any_index(path): holder for path, holder in found.items()}
    locals_ = {path: h.local for path, h in found.items() if h.kind == ERROR.kind and h.local}
    if len(locals_) > 1:
        merged = ", ".join(list(dict.fromkeys(locals_.values()))[:most])
        found = {path: holder for path, holder in found.items() if path not in locals_}
        found[f"{ERROR.path} ({merged})"] = ERROR
    return [path if holder.is_phrase else f"`{path}`" for path, holder in found.items()]


def who(holders: list[Holder], most: int = 3) -> str:
    """Returns holders as a list for a sentence, such as "`a`, `b[…]`, `c` and 2 more"."""
    spelt = _spelt(holders, most)
    return ", ".join(spelt[:most]) + (f" and {len(spelt) - most:,} more" if spelt[most:] else "")


def listing(names: list[str], most: int = 3) -> str:
    """Returns variables as a list for a sentence."""
    return who([Holder(name, "variable") for name in names], most)


def free_command(kinds: set[str], space: int) -> str:
    """Returns the `%gpumem` command that releases these kinds of holder, or "" if none does."""
    words = [word for kind, word in RELEASABLE.items() if kind in kinds]
    if not words:
        return ""
    return f"free {' '.join(words)}" + (" cache" if space >= sp.CUDA else "")


def price_of(words: Iterable[str]) -> str:
    """Returns the sentences that say what is lost by `%gpumem free` with these words."""
    return " ".join(PRICES[word] for word in words if word in PRICES)


def only_hidden(row: Held) -> bool:
    """Whether only outputs, tracebacks, caches or garbage hold a block."""
    return bool(row.holders) and row.kinds <= {*RELEASABLE, "fft_thread"}


def findings(
    holdings: Holdings,
    cell: int | None = None,
    matters: Callable[[str, list[Held]], bool] = lambda *_: True,
) -> Iterator[FindingData]:
    """Yields a finding for each kind of hidden holder, and one for small views of large arrays."""
    if not holdings.complete:
        return  # a holder that the search did not reach would make "only" untrue
    large = [row for row in holdings.rows if row.size >= ev.LARGE]
    groups: dict[str, list[Held]] = {kind: [] for kind in _FINDINGS}
    for row in filter(only_hidden, large):  # a block with two kinds of holder counts once
        if kind := next((kind for kind in _FINDINGS if kind in row.kinds), ""):
            groups[kind].append(row)
    for kind, rows in groups.items():
        if bytes_of(rows) >= MIB and matters(kind, rows):
            yield _held_by(kind, holdings, rows, cell)
    views = [row for row in large if row.is_mostly_unseen and "variable" in row.kinds]
    seen = sum(row.visible for row in views)
    is_worth_a_copy = bytes_of(views) - seen >= max(MIB, min(_WORTH_A_COPY, 3 * seen))
    if is_worth_a_copy and matters("view", views):
        yield _held_by_views(holdings, views, seen, cell)


def _holders(rows: list[Held]) -> list[Holder]:
    return [holder for row in rows for holder in row.holders]


def _held_by(kind: str, holdings: Holdings, rows: list[Held], cell: int | None) -> FindingData:
    name, template = _FINDINGS[kind]
    size, frame, names = bytes_of(rows), holdings.frame(rows[0]), who(_holders(rows))
    message = template.format(size=format_size(size), who=names, where=frame.where(cell))
    kinds = {k for row in rows for k in row.kinds}
    if price := price_of(word for k, word in RELEASABLE.items() if k in kinds):
        message += f" It can be freed. {price}"
    return finding_at(name, size, frame, message, free_command(kinds, rows[0].space))


def _held_by_views(
    holdings: Holdings, rows: list[Held], seen: int, cell: int | None
) -> FindingData:
    size, frame, holders = bytes_of(rows) - seen, holdings.frame(rows[0]), _holders(rows)
    if len(_spelt(holders, 3)) > 1:
        verb = f"show {format_size(seen)}, but as views they keep"
    else:
        verb = f"shows {format_size(seen)}, but as a view it keeps"
    whole = counted(len(rows), "whole array") if rows[1:] else "the whole array"
    has_many_lines = len({holdings.frame(row)[:2] for row in rows}) > 1
    made = "the largest made" if has_many_lines else "made"
    cause = (
        f"{who(holders)} {verb} {whole}, {made} on {frame.where(cell)}: {format_size(size)} more."
    )
    message = f"{cause} A `.copy()` of the view frees that."
    return finding_at("held_by_view", size, frame, message, snippet=copying(rows), cause=cause)
