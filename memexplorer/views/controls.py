"""The dashboard's limit and release buttons."""

from typing import Any

from ..actions import limits, release
from ..core import spaces as sp
from ..core.sizes import format_size
from ..diagnose.holders import Holdings
from ..sources.session import Session
from . import palette
from .holdings import released
from .parts import Note, Part

_TIPS = {
    "outputs": "Forget cell results that hold arrays",
    "traceback": "Forget the last error; %debug then cannot inspect it",
    "memo": "Clear memoized results",
    "fft": "Clear cached FFT plans",
    "garbage": "Run the garbage collector",
    "pinned": "Return cached pinned memory",
    "cache": "Return the pool's cached blocks to the driver",
    "all": "All of these, and what several hold together; %debug then has no error to inspect",
}


def offered(session: Session, holdings: Holdings, space: int) -> dict[str, Any]:
    """Returns the controls' state, for the browser. The limit is None where none can be set."""
    sizes, level = release.preview(session, holdings), holdings.levels.get(space)
    can_limit = sp.is_gpu(space) or (space == sp.HOST and not session.record.tracks_gpu)
    return {
        "limit": (format_size(level.limit) if level and level.limit else "") if can_limit else None,
        "releases": [
            [word, f"Free {word} · {format_size(sizes[word])}", tip]
            for word, tip in _TIPS.items()
            if sizes[word]
        ],
        "plans": session.shell.has_magics,
    }


def set_limit(session: Session, space: int, size: str) -> list[Part]:
    try:
        with session.holding():
            target = limits.Target(session, sp.device_of(space) if sp.is_gpu(space) else None)
            warnings = target.set(size.strip() or None)
    except ValueError as error:
        return [Note(f"The limit is as it was: {error}.", palette.PEAK)]
    limit = format_size(target.get()) if target.get() else "off"
    return [Note(" ".join([f"The limit is {limit}.", *warnings]), palette.PEAK if warnings else "")]


def free(session: Session, word: str) -> list[Part]:
    with session.holding():
        return released(release.release(session, release.chosen((word,)))).parts
