"""Memory that counts against a budget, and that a plan cannot lower."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ...core import spaces as sp
from ...core.spans import Span

# These allocate the host's memory without NumPy, so the recorder does not see their arrays there.
_UNRECORDED = {"torch": "PyTorch", "jax": "JAX", "jaxlib": "JAX", "tensorflow": "TensorFlow"}


@dataclass
class Neighbours:
    """What other libraries and other GPUs hold beside the arrays that a plan covers."""

    guests: Counter[str] = field(default_factory=Counter)  # the peaks of a card's other libraries
    reserved: int = 0  # the most that those may hold there together, with their caches
    unrecorded: list[str] = field(default_factory=list)  # libraries whose peaks are not known
    devices: dict[int, int] = field(default_factory=dict)  # the peaks of other GPUs, by number

    def crowded(self, budget: int | None) -> dict[int, int]:
        """Returns the other GPUs whose peaks pass a budget."""
        return {n: peak for n, peak in self.devices.items() if budget and peak > budget}


def guests_in(span: Span, space: int, *, is_absolute: bool) -> Counter[str]:
    """Returns each other library's peak on a card: in all, or above what it had at the start."""
    found = Counter[str]()
    if not sp.is_gpu(space):
        return found
    for other in filter(sp.is_guest, span.spaces_on(space)):
        tally = span.tally(other)
        peak = max([tally.peak, *wanted(span, other)])
        found[sp.library_of(other).name] = peak + (tally.start if is_absolute else 0)
    return +found


def wanted(span: Span, space: int) -> list[int]:
    """Returns the peaks that a failed span would have reached, had its requests been granted."""
    failures = (f for f in span.failures if span.error and f.space == space)
    return [f.level.live - span.tally(space).start + f.size for f in failures]


def of_cell(span: Span, space: int) -> Neighbours:
    """Returns a cell's neighbours. Their figures are above the cell's start, as its plan's are."""
    guests = guests_in(span, space, is_absolute=False)
    peaks = {card: span.device_peak(card) for card in _other_cards(span, space)}
    devices = {sp.device_of(card): peak for card, peak in peaks.items() if peak}
    return Neighbours(guests, guests.total(), list(_bounds(span, space)), devices)


def _bounds(span: Span, space: int) -> dict[str, float]:
    """Returns an upper bound for each library on the card whose peak is unavailable."""
    tallies = ((s, t) for s, t in span.tallies.items() if sp.card_of(s) == sp.card_of(space))
    return {sp.library_of(s).name: t.start + t.most for s, t in tallies if not t.is_peak_known}


def of_notebook(spans: Iterable[Span], space: int) -> Neighbours:
    """Returns a notebook's neighbours. Libraries share no cache, so their holdings add up."""
    found, held, bounds = Neighbours(), Counter[str](), list[tuple[str, float]]()
    for span in spans:
        bounds += _bounds(span, space).items()
        found.guests |= guests_in(span, space, is_absolute=True)
        for other, level in span.after.items():
            if sp.is_guest(other) and sp.card_of(other) == space:
                held |= Counter({sp.library_of(other).name: level.live + level.cached})
        for card in _other_cards(span, space):
            if peak := span.device_peak(card):
                number, peak = sp.device_of(card), span.start_on(card) + peak
                found.devices[number] = max(found.devices.get(number, 0), peak)
    found.unrecorded = sorted({name for name, most in bounds if most > found.guests[name]})
    found.reserved = (held | found.guests).total()
    return found


def _other_cards(span: Span, space: int) -> set[int]:
    return {sp.card_of(other) for other in span.tallies if other >= sp.CUDA} - {sp.card_of(space)}


def on_the_host(names: Iterable[str], namespace: Mapping[str, Any]) -> list[str]:
    """Names the libraries that these variables come from, if the recorder misses their arrays."""
    homes = []
    for value in (namespace[name] for name in names if name in namespace):
        if issubclass(type(value), ModuleType):
            homes.append(vars(value).get("__name__"))
        kind = value if issubclass(type(value), type) else type(value)
        bases = vars(type)["__mro__"].__get__(kind)
        homes += (vars(type)["__module__"].__get__(base) for base in bases)
    packages = (str(home).partition(".")[0] for home in homes)
    return sorted({_UNRECORDED[package] for package in packages if package in _UNRECORDED})
