"""What a space is called, and the bar that shows who has how much of a card."""

from collections.abc import Iterable

from ..core import spaces as sp
from ..core.record import Record
from ..core.sizes import format_size
from ..core.totals import Level
from . import palette
from .parts import Bar, Label


def space_title(record: Record, space: int) -> str:
    if sp.is_guest(space):
        return _library_title(space)
    if not sp.is_gpu(space):
        return ("Host · NumPy", "Pinned")[space]
    return " · ".join(filter(None, [f"GPU {sp.device_of(space)}", record.devices.get(space)]))


def chart_title(record: Record, space: int, spaces: Iterable[int]) -> str:
    """Returns a space's title, which names CuPy if other libraries use the same card."""
    has_guests = any(sp.is_guest(other) and sp.card_of(other) == space for other in spaces)
    return _library_title(space) if has_guests else space_title(record, space)


def _library_title(space: int) -> str:
    return f"{sp.library_of(space).name} on GPU {sp.device_of(space)}"


def _share(space: int, size: int) -> tuple[str, int, str]:
    colours = [palette.LIVE, *palette.GUESTS * len(sp.LIBRARIES)]
    return (library := sp.library_of(space)).name, size, colours[sp.LIBRARIES.index(library)]


def level_bar(space: int, level: Level) -> Bar:
    """Returns the bar of a space's bytes. Libraries that share a card get one band each."""
    shares: list[tuple[str, int | None, str]] = [("live", level.live - level.spilled, palette.LIVE)]
    if space != sp.HOST:
        shares.append(("cached", level.cached, palette.CACHED))
    if level.beside:
        bands = [(space, level.on_card), *level.beside]
        shares = [_share(*band) for band in bands if band[1]]
    if sp.is_gpu(space):
        shares.append(("outside pool", level.outside, palette.OUTSIDE))
        shares.append(("driver", level.driver, palette.DRIVER))
        if level.others != 0:
            shares.append(("other processes", level.others, palette.OTHERS))
        shares.append(("free", level.free, palette.FREE))
    if level.spilled:  # it is no share of the card, so it is only listed
        shares.append(("spilled", level.spilled, ""))
    if level.limit:
        shares.append(("limit", level.limit, ""))
    return Bar(shares)


def library_label(space: int, level: Level, *first: str) -> Label:
    """Returns the label of one library's band. `first` are figures to put before its own."""
    now = (f"live {format_size(level.live)}", f"cached {format_size(level.cached)}")
    return Label(_library_title(space), " · ".join((*first, *now)), _share(space, 0)[2])
