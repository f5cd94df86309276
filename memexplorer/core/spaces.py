"""A space is where bytes are counted: the host, pinned memory, or one library on one GPU."""

from typing import NamedTuple

HOST, PINNED, CUDA = 0, 1, 2
MOST_DEVICES = 16  # for the libraries beside CuPy, whose first spaces are multiples of it


class GpuLibrary(NamedTuple):
    """A library that allocates on GPUs. Its numbers are in saved files, so they never change."""

    name: str
    prefix: str  # of its spaces' names
    first: int  # its space on device 0; on device i it has `first + i`
    module: str  # it is watched from this import on
    source: str  # the file in sources/gpu that watches it
    has_blocks: bool  # whether the record has each of its blocks, or only its totals


LIBRARIES = (
    GpuLibrary("CuPy", "cuda", CUDA, "cupy", "cupy", has_blocks=True),
    GpuLibrary("PyTorch", "torch", 128, "torch", "pytorch", has_blocks=False),
    GpuLibrary("RMM", "rmm", 160, "rmm", "rmm", has_blocks=True),
    GpuLibrary("Numba", "numba", 176, "numba.cuda", "numba", has_blocks=True),
    GpuLibrary("JAX", "jax", 192, "jax", "jax", has_blocks=False),
)
_FIRST_GUEST = LIBRARIES[1].first


def library_of(space: int) -> GpuLibrary:
    return next(library for library in reversed(LIBRARIES) if library.first <= space)


def space_name(space: int) -> str:
    if space < CUDA:
        return ("host", "pinned")[space]
    return f"{library_of(space).prefix}:{device_of(space)}"


def is_gpu(space: int) -> bool:
    """Whether it is a device's own space, which has CuPy's blocks and the card's figures."""
    return CUDA <= space < _FIRST_GUEST


def is_guest(space: int) -> bool:
    """Whether it belongs to a library beside CuPy."""
    return space >= _FIRST_GUEST


def has_blocks(space: int) -> bool:
    """Whether the record has each block of this space, and not only its totals."""
    return space < _FIRST_GUEST or library_of(space).has_blocks


def device_of(space: int) -> int:
    return space - (library_of(space).first if is_guest(space) else CUDA)


def card_of(space: int) -> int:
    """Returns the own space of the device that a space is on. A host space maps to itself."""
    return CUDA + device_of(space)
