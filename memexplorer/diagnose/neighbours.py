"""Findings about libraries that share a card."""

from collections.abc import Iterator

from ..core import spaces as sp
from ..core.sizes import MIB, format_size
from ..core.spans import Finding, Span
from ..core.totals import Level
from ..sources import session as sessions
from ..sources.source import MemorySource
from .holders import Holdings

_NOTABLE = 256 * MIB


def findings(holdings: Holdings, span: Span | None) -> Iterator[Finding]:
    """Where a library knows why its cache is large, that is the only finding on it."""
    session = sessions.writing(holdings.record)
    sources = session.account.sources if session else []
    for source in sources:
        own = list(source.findings(holdings.levels, span))
        # What only a restart can cure is said once, and again when it makes a cell fail.
        is_told = span and not (source.can_release or span.failures)
        if own or not (span and is_told and any(_starving(span.before, source, sources))):
            yield from own or _starving(holdings.levels, source, sources)


def _starving(
    levels: dict[int, Level], source: MemorySource, sources: list[MemorySource]
) -> Iterator[Finding]:
    """No library can use what another has cached."""
    for space, level in levels.items():
        if not source.owns(space):
            continue
        card, is_rmm = sp.card_of(space), source.library.prefix == "rmm"
        present = {sp.library_of(s) for s in levels if sp.card_of(s) == card and any(levels[s][:2])}
        rivals = [other for other in sources if other.library in present and other is not source]
        rivals = [rival for rival in rivals if not (is_rmm and rival.draws_from_rmm())]
        if (free := levels[card].free) is None or not rivals or level.cached <= max(free, _NOTABLE):
            continue
        names = " and ".join(rival.library.name for rival in rivals)
        message = (
            f"{source.library.name} has {format_size(level.cached)} cached, which {names} cannot "
            f"use, and only {format_size(free)} is free."
        )
        sharers = [each for each in (source, *rivals) if each.sharing]
        if is_rmm:
            message += _sharing(sharers, "")
        elif source.sharing and sharers[1:]:
            message += _sharing(sharers, "import rmm; rmm.reinitialize(pool_allocator=True); ")
        command = "free" * source.can_release
        yield Finding("cache_starvation", level.cached, None, None, message, command)


def _sharing(sources: list[MemorySource], first: str) -> str:
    """RMM's pool is the one that the others can all take from."""
    lines = "; ".join(source.sharing for source in sources)
    advice = f" To share RMM's pool, restart the kernel and begin with `{first}{lines}`."
    return advice * bool(lines)
