"""What the planner needs to know about each array library.

Code that depends on a property of a library reads it from here. Only a quirk of one call in one
library is tested as `backend is CUPY`. A new library, such as PyTorch, starts with a record here.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Speed:
    """Rough rates of a library on a typical machine."""

    launch: float  # seconds for the smallest operation
    view: float  # seconds to make a view
    bytes: float  # read or written per second
    flops: float  # per second
    costly: float  # elements per second, of `sin` and the like
    run: float  # seconds for each stretch of memory that does not follow the one before


@dataclass(frozen=True)
class Backend:
    """The properties of one array library."""

    name: str  # of its module, as in `Array.library`
    speed: Speed
    block_unit: int = 1  # its allocator rounds each block up to a multiple of this many bytes
    is_gpu: bool = False  # its arrays are on a GPU, and its calls launch kernels there
    can_fuse: bool = False  # `fuse` compiles a function of elementwise steps into one kernel
    has_scalars: bool = False  # an element or a total is an immutable number, not an array
    has_lookalikes: bool = False  # it accepts masked arrays and Series, which behave differently
    has_long_doubles: bool = False  # it has floats that are wider than float64
    keeps_layout: bool = False  # a result's memory order follows its operands', and is not always C
    warns: bool = False  # it warns of overflow, division by zero and invalid values
    adds_in_order: bool = False  # except along the last axis, a sum adds one item after another

    def block_size(self, nbytes: int) -> int:
        """Returns the size of the block that is allocated for so many bytes."""
        return -(-nbytes // self.block_unit) * self.block_unit


NUMPY = Backend(
    "numpy",
    Speed(launch=1.5e-6, view=0.3e-6, bytes=1e10, flops=4e10, costly=2e8, run=3e-8),
    has_scalars=True,
    has_lookalikes=True,
    has_long_doubles=True,
    keeps_layout=True,
    warns=True,
    adds_in_order=True,
)
CUPY = Backend(
    "cupy",
    Speed(launch=14e-6, view=2e-6, bytes=2.5e12, flops=4e13, costly=2e11, run=3e-11),
    block_unit=512,
    is_gpu=True,
    can_fuse=True,
)
BACKENDS = {backend.name: backend for backend in (NUMPY, CUPY)}


def backend_of(library: str) -> Backend:
    """Returns the record for an `Array.library`. It raises `KeyError` for any other name."""
    return BACKENDS[library]
