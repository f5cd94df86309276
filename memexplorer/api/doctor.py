"""What is installed, and what of it is tracked."""

import platform
from collections.abc import Iterator

from ..core import spaces as sp
from ..core.recorder import COMPILED, HAS_GIL
from ..core.sizes import format_size
from ..sources.session import NO_GIL, Session
from ..sources.spill import switch
from ..views.parts import Headline, Note, Page, Table

_PACKAGES = (
    "memexplorer",
    "numpy",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "ipython",
    "ipykernel",
    "ipywidgets",
    "anywidget",
    "pandas",
    "nvidia-ml-py",
)
_NO_HOST = "host tracking is off, because " + (
    "memexplorer was installed without a C compiler" if HAS_GIL else NO_GIL
)


def summary(session: Session) -> str:
    """Returns one line that says what is recorded, and why the rest is not."""
    if not HAS_GIL:
        return f"nothing is recorded, because {NO_GIL}"
    if session.record.tracks_gpu:
        host = ", and NumPy on the host" if COMPILED else f"; {_NO_HOST}"
        return f"recording CuPy on the GPU{host}"
    driver = session.account.cards.driver
    lacking = "card" if driver.present else "driver"
    why = "CuPy is not installed" if driver.has_card() else f"no NVIDIA {lacking} was found"
    if COMPILED:
        return f"recording NumPy's host memory; no GPU is tracked, because {why}"
    return f"no GPU is tracked, because {why}; {_NO_HOST}"


def doctor(session: Session) -> Page:
    """Returns the page of `%gpumem doctor`: versions, devices and what is tracked."""
    from importlib import metadata

    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    with session.books() as record:
        spaces = sorted(filter(sp.is_gpu, session.levels()))
    rows = [
        ["recorder", ("C" if COMPILED else "Python") + ("" if session.holds else ", paused")],
        ["host", "NumPy's array data, from every thread" if COMPILED else _NO_HOST],
        ["driver", session.account.cards.describe()],
        *([sp.space_name(space), record.devices[space] or "in use"] for space in spaces),
        ["CuPy", _cupy(session)],
        *_details(session, spaces),
    ]
    notes = [
        ", ".join(f"{name} {number}" for name, number in versions.items()),
        *session.problems(),
    ]
    if sum(name.startswith("cupy") for name in versions) > 1:
        notes.append("Several CuPy builds overwrite each other: uninstall all, then install one.")
    return Page(
        [Headline("memexplorer", aside=summary(session)), Table(["", ""], rows), *map(Note, notes)]
    )


def _cupy(session: Session) -> str:
    if session.account.cupy is None:
        return "tracked as soon as it is imported" if session.account.has_cupy else "not installed"
    allocator = session.account.cupy.describe_allocator()
    return f"every allocation and free of {allocator}, and pinned memory"


def _details(session: Session, spaces: list[int]) -> Iterator[list[str]]:
    account = session.account
    if account.own and account.own.transfers:
        if account.own.transfers.is_staging:
            yield ["transfers", "all through CuPy"]
        else:
            yield ["transfers", "get and set only: the pinned allocator is not a pool's"]
    if account.cupy and account.cupy.uses_async:
        for space in spaces:
            used, reserved, threshold = account.cards.driver.async_pool(sp.device_of(space))
            keeps = "everything" if threshold >= 1 << 63 else format_size(threshold)
            sizes = f"{format_size(used)} used, {format_size(reserved)} reserved"
            yield ["async pool", f"from its counters: {sizes}; it keeps {keeps}"]
    if account.cupy and spaces:
        yield ["spilling", _spilling()]
    yield from ([source.library.name, source.seen] for source in account.guests)


def _spilling() -> str:
    state = "on" if switch.is_on() else "off"
    if switch.lacks_host_pages():
        return f"{state}; this driver lacks host pages, so no block moves"
    return f"{state}, with room for {format_size(switch.host_room())} on the host"
