"""Findings about libraries that share a card."""

from collections.abc import Iterator

from ..core import spaces as sp
from ..core.sizes import MIB, format_size
from ..core.spans import FindingData, Span
from ..core.totals import Level
from ..sources import session as sessions
from ..sources.source import MemorySource
from .holders import Holdings

_NOTABLE = 256 * MIB


def findings(holdings: Holdings, span: Span | None) -> Iterator[FindingData]:
    """Yields each library's own findings about its cache, or else whether it starves the others."""
    session = sessions.writing(holdings.record)
    sources = session.account.sources if session else []
    for source in sources:
        if own := list(source.findings(holdings.levels, span)):
            yield from own
        elif not (span and _is_old_news(span, source, sources)):
            yield from _starving(holdings.levels, source, sources)


def _is_old_news(span: Span, source: MemorySource, sources: list[MemorySource]) -> bool:
    """What only a restart can cure is said once, and again when it makes a cell fail."""
    if source.can_release or span.failures:
        return False
    return any(_starving(span.before, source, sources))


def _starving(
    levels: dict[int, Level], source: MemorySource, sources: list[MemorySource]
) -> Iterator[FindingData]:
    """Yields a finding where a library caches more than is left free for the others on its card."""
    for space, level in levels.items():
        if not source.owns(space):
            continue
        card = sp.card_of(space)
        present = {sp.library_of(s) for s in levels if sp.card_of(s) == card and any(levels[s][:2])}
        rivals = [other for other in sources if other.library in present and other is not source]
        if source.library.prefix == "rmm":
            rivals = [rival for rival in rivals if not rival.draws_from_rmm()]
        free = levels[card].free
        is_hoarding = free is not None and level.cached > max(free, _NOTABLE)
        if rivals and is_hoarding:
            names = " and ".join(rival.library.name for rival in rivals)
            message = (
                f"{source.library.name} has {format_size(level.cached)} cached, which {names} "
                f"cannot use, and only {format_size(free)} is free.{_sharing(source, rivals)}"
            )
            command = "free" if source.can_release else ""
            yield FindingData("cache_starvation", level.cached, None, None, message, command)


def _sharing(source: MemorySource, rivals: list[MemorySource]) -> str:
    """Returns advice on making the libraries allocate from RMM's pool, if they can."""
    lines = [each.sharing for each in (source, *rivals) if each.sharing]
    if source.library.prefix != "rmm":
        if not source.sharing or len(lines) < 2:
            return ""
        lines.insert(0, "import rmm; rmm.reinitialize(pool_allocator=True)")
    code = "; ".join(lines)
    return f" To share RMM's pool, restart the kernel and begin with `{code}`." if code else ""
