"""`release`, `set_limit` and `set_spill`."""

import warnings

from ..actions import limits, spill
from ..actions import release as releasing
from ..core.recorder import own_work
from ..sources import session as sessions
from ..views.holdings import released
from ..views.parts import Page
from .shown import Shown


class Released(Shown):
    """What a release really gave back."""

    def __init__(self, outcome: releasing.ReleaseResult) -> None:
        self._outcome = outcome

    @property
    def freed_bytes(self) -> int:
        """Bytes that are no longer live."""
        return sum(freed for freed, _ in self._outcome.steps.values())

    @property
    def returned_bytes(self) -> int:
        """Bytes that the pools returned to the driver."""
        return sum(returned for _, returned in self._outcome.steps.values())

    def _page(self) -> Page:
        return released(self._outcome)


def release(*what: str) -> Released:
    """Release `cache` (the default), `pinned`, `fft`, `memo`, `garbage`, `outputs`, `traceback`
    or `all`. No variable of yours is deleted."""
    words = releasing.chosen(what)
    with sessions.get().holding() as session, own_work():
        return Released(releasing.release(session, words))


def set_limit(size: str | float | None, device: int | None = None) -> None:
    """Cap the pool in use on a device, or NumPy's arrays where there is no GPU. None clears."""
    for warning in limits.Target(sessions.for_python(), device).set(size):
        warnings.warn(warning, stacklevel=2)


def set_spill(on: bool = True) -> None:
    """Keep some of CuPy's blocks in the host's memory whenever the card or the limit is full."""
    if not isinstance(on, bool):
        raise TypeError(f"set_spill takes True or False, not {on!r}")
    for warning in spill.set_lasting(sessions.for_python(), on):
        warnings.warn(warning, stacklevel=2)
