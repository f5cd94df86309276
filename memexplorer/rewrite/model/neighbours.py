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
    guests: Counter[str] = field(default_factory=Counter)  # the peaks of a card's other libraries
    reserved: int = 0  # the most that those may hold there together, with their caches
    unrecorded: list[str] = field(default_factory=list)  # libraries whose peaks are not known
    devices: dict[int, int] = field(default_factory=dict)  # the peaks of other GPUs, by number

    def crowded(self, budget: int | None) -> dict[int, int]:
        """The other GPUs whose peaks pass a budget."""
        return {n: peak for n, peak in self.devices.items() if budget and peak > budget}


def guests_in(span: Span, space: int, *, is_absolute: bool) -> Counter[str]:
    """The peak of each other library on a card: in all, or above what it had at the start."""
    found = Counter[str]()
    for other in span.spaces_on(space) if sp.is_gpu(space) else ():
        if sp.is_guest(other):
            tally = span.tally(other)
            peak = max([tally.peak, *wanted(span, other)])
            found[sp.library_of(other).name] = peak + (tally.start if is_absolute else 0)
    return +found


def wanted(span: Span, space: int) -> list[int]:
    """What the request that ended a span would have made of its peak, had it been granted."""
    failures = (f for f in span.failures if span.error and f.space == space)
    return [f.level.live - span.tally(space).start + f.size for f in failures]


def of_cell(span: Span, space: int) -> Neighbours:
    """Its figures are above the cell's start, as its plan's are."""
    guests = guests_in(span, space, is_absolute=False)
    peaks = {card: span.device_peak(card) for card in _other_cards(span, space)}
    devices = {sp.device_of(card): peak for card, peak in peaks.items() if peak}
    return Neighbours(guests, guests.total(), list(_bounds(span, space)), devices)


def _bounds(span: Span, space: int) -> dict[str, float]:
    """For each library whose peak is unavailable, the most that it can have had on the card."""
    tallies = ((s, t) for s, t in span.tallies.items() if sp.card_of(s) == sp.card_of(space))
    return {sp.library_of(s).name: t.start + t.most for s, t in tallies if not t.is_peak_known}


def of_notebook(spans: Iterable[Span], space: int) -> Neighbours:
    """One library does not give its cache up to another, so their highest holdings add up."""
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
    """The libraries with unrecorded arrays that these variables are, or are from."""
    homes = []
    for value in (namespace[name] for name in names if name in namespace):
        if issubclass(type(value), ModuleType):
            homes.append(vars(value).get("__name__"))
        kind = value if issubclass(type(value), type) else type(value)
        bases = vars(type)["__mro__"].__get__(kind)
        homes += (vars(type)["__module__"].__get__(base) for base in bases)
    packages = (str(home).partition(".")[0] for home in homes)
    return sorted({_UNRECORDED[package] for package in packages if package in _UNRECORDED})
