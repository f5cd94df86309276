"""Lets go of what the user did not ask to keep, and measures what really came back."""

import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..core import spaces as sp
from ..core.sizes import MIB, format_size
from ..core.totals import Level
from ..diagnose import edges, hidden
from ..diagnose.holders import Holdings, bytes_of, look
from ..sources import fft
from ..sources.session import Session
from ..sources.spill import switch

# In the order of release: holders go before the pools that their blocks return to.
WORDS = ("outputs", "traceback", "memo", "fft", "garbage", "pinned", "cache")


@dataclass
class ReleaseResult:
    """What each step of a release gave back, and why it was not more."""

    steps: dict[str, tuple[int, int]] = field(default_factory=dict)  # freed and returned bytes
    reasons: list[str] = field(default_factory=list)


def chosen(words: tuple[str, ...]) -> list[str]:
    """Returns the words of `WORDS` that the user asked for, in the order of release."""
    asked = {part for word in words for part in str(word).lower().replace(",", " ").split()}
    asked = {"outputs" if word in ("output", "out") else word for word in asked} or {"cache"}
    if unknown := asked - {*WORDS, "all"}:
        raise ValueError(
            f"cannot release {min(unknown)!r}; choose from {', '.join(WORDS)} or all. A "
            "variable goes with `del`"
        )
    return [word for word in WORDS if word in asked or "all" in asked]


def _releasable(session: Session, levels: dict[int, Level]) -> Iterator[tuple[int, Level]]:
    for space, level in levels.items():
        if (source := session.account.source_of(space)) and source.can_release:
            yield space, level


def preview(session: Session, holdings: Holdings) -> dict[str, int]:
    """Returns the bytes that each word alone would give back."""
    sizes = dict.fromkeys(WORDS, 0)
    for row in holdings.rows:
        if len(row.kinds) == 1 and (word := hidden.RELEASABLE.get(row.holders[0].kind)):
            sizes[word] += row.size
    sizes["pinned"] = holdings.levels[sp.PINNED].cached if sp.PINNED in holdings.levels else 0
    sizes["cache"] = session.account.cupy.releasable() if session.account.cupy else 0
    guests = (level for space, level in _releasable(session, holdings.levels) if sp.is_guest(space))
    sizes["cache"] += sum(level.cached for level in guests)
    loose = (row for row in holdings.rows if row.holders and row.kinds <= hidden.RELEASABLE.keys())
    everything = bytes_of(loose) + sizes["pinned"] + sizes["cache"]
    return sizes | {"all": everything if everything > max(sizes.values()) else 0}


def release(session: Session, words: list[str]) -> ReleaseResult:
    outcome, had_error = ReleaseResult(), bool(session.shell.last_error())
    memos: list[Any] = []
    holdings = look(session, memos=memos) if {*words} - {"cache", "pinned"} else None
    for word in words:
        with session.books() as record:
            start, reserved, tensors = record.latest, _reserved(session), _tensors(session)
        _let_go(session, word, holdings, memos)
        with session.books():
            blocks = record.blocks.rows
            freed = blocks["size"][(blocks["freed"] > start) & (blocks["freed"] <= record.latest)]
            outcome.steps[word] = (
                int(freed.sum()) + max(tensors - _tensors(session), 0),
                max(reserved - _reserved(session), 0),
            )
    if "traceback" in words and had_error:
        outcome.reasons.append("The last traceback is gone, and `%debug` with it.")
    outcome.reasons += _why_not_more(session, words, holdings)
    return outcome


def _reserved(session: Session) -> int:
    levels = session.levels()
    return sum(level.live + level.cached for space, level in levels.items() if space != sp.HOST)


def _tensors(session: Session) -> int:
    return sum(level.live for space, level in session.levels().items() if not sp.has_blocks(space))


def _let_go(session: Session, word: str, holdings: Holdings | None, memos: list[Any]) -> None:
    if word == "outputs" and holdings:
        holders = (holder for row in holdings.rows for holder in row.holders)
        session.shell.drop_outputs({holder.root for holder in holders if holder.kind == "output"})
    elif word == "traceback":
        session.shell.drop_last_error()
        gc.collect()  # an exception, its frames and their variables form a cycle
    elif word == "memo":
        _clear_memos(memos)
    elif word == "fft":
        for cache in fft.own_caches(session):
            cache.clear()
    elif word == "garbage":
        gc.collect()
    elif word == "pinned":
        _release_pinned(session)
    elif word == "cache":
        _release_caches(session)


def _clear_memos(memos: list[Any]) -> None:
    for memo in memos:
        if type(memo) is edges.LRU_CACHE:
            memo.cache_clear()
    if cupy := sys.modules.get("cupy"):
        cupy.clear_memo()


def _release_pinned(session: Session) -> None:
    if own := session.account.own:
        for space in session.record.devices:
            # Staging buffers wait for their copies.
            own.module.cuda.Device(sp.device_of(space)).synchronize()
        for pool in list(own.pinned.pools):
            pool.free_all_blocks()


def _release_caches(session: Session) -> None:
    for source in session.account.sources:
        source.release()
    session.account.share()
    for span in session.record.open:
        span.observations.released = True


def _why_not_more(session: Session, words: list[str], before: Holdings | None) -> Iterator[str]:
    """Yields a sentence for each part of the memory that did not come back."""
    with session.books() as record:
        on_gpus = {space: level for space, level in session.levels().items() if space >= sp.CUDA}
        alive = set(record.blocks.live()["serial"].tolist())
    if before:
        yield from _still_held(words, before, alive)
    releasable = dict(_releasable(session, on_gpus))
    cached = sum(level.cached for level in releasable.values())
    if "cache" in words:
        yield from _left_on_gpus(on_gpus, releasable, cached)
    elif cached >= MIB:
        yield f"{format_size(cached)} is cached; `%gpumem free` returns it to the driver."
    if words == ["cache"] and not session.record.tracks_gpu:
        yield "NumPy keeps no cache. `%gpumem free all` also drops outputs and garbage."


def _still_held(words: list[str], before: Holdings, alive: set[int]) -> Iterator[str]:
    """Says what else holds the blocks that the words should have freed, and that are `alive`."""
    released = {kind for kind, word in hidden.RELEASABLE.items() if word in words}
    asked = released | {"fft_thread"} if "fft" in words else released
    stayed = [row for row in before.rows if row.kinds & asked and row.key in alive]
    if size := bytes_of(stayed):
        others = [h for row in stayed for h in row.holders if h.kind not in released]
        who = hidden.who(others) or "something that could not be named"
        yield f"{format_size(size)} stays live, held by {who}."


def _left_on_gpus(
    levels: dict[int, Level], releasable: dict[int, Level], stuck: int
) -> Iterator[str]:
    """Says what the GPUs still hold after their caches have been released."""
    for space, level in levels.items():
        if space not in releasable and level.cached >= MIB:
            name, kept = sp.library_of(space).name, format_size(level.cached)
            yield f"{kept} stays in {name}'s pool, which never gives memory back."
    if stuck and switch.is_on():
        yield f"{format_size(stuck)} of cache is stuck: it shares pages with live blocks."
    elif stuck:
        yield f"{format_size(stuck)} of cache is stuck: live blocks split its segments."
    if (live := sum(level.live for level in levels.values())) >= MIB:
        yield f"{format_size(live)} is still live; `%gpumem who` shows its holders."
    if outside := sum(level.outside or 0 for level in levels.values()):
        yield f"{format_size(outside)} is outside the pool: the CUDA context and libraries."
