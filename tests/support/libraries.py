"""A kernel in which every library can be imported: on the GPU, or else on the stand-in."""

import importlib.util
from contextlib import contextmanager

import pytest

from . import HAS_GPU, UNTIMED, import_cupy
from .advice import User
from .kernel import Kernel


def needs(*packages):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def prepare():
    """Runs in the kernel. It imports CuPy, and none of the other libraries."""
    if not HAS_GPU:
        from . import standin_card, standin_numba, standin_rmm, standin_torch

        for part in (standin_card, standin_torch, standin_rmm, standin_numba):
            part.install()
    import numpy

    numpy.row_stack = numpy.vstack  # numba-cuda 0.30 asks NumPy 2.5 for it
    return import_cupy()


def start_jax():
    """JAX's device 0."""
    import jax

    from . import standin_jax

    return jax.devices()[0] if HAS_GPU else standin_jax.start()


@contextmanager
def user(*, before="", **environment):
    """`before` runs ahead of `%load_ext`."""
    with Kernel(**{"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment) as kernel:
        kernel.run("from support.libraries import prepare, start_jax\ncp = prepare()")
        kernel.run(f"import sys, numpy as np, memexplorer as mx\nM = 2**20\n{UNTIMED}\n{before}")
        kernel.run("%load_ext memexplorer")
        yield User(kernel)
