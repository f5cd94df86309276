"""Shows the real JAX's CPU arrays as a GPU's, with the counters of a pool on the stand-in.

The arrays, their addresses, stacks and errors are JAX's own. The counters are worked out from the
live arrays whenever they are asked for, so the peak misses what came and went in between.
"""

import os

from . import standin

SHARE = 0.75


class _Device:
    id = local_hardware_id = 0

    def __init__(self, client):
        self._client, self._peak, self._pool = client, 0, 0
        self._limit = int(SHARE * standin.free_and_total()[0])
        self._reserves = os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE") != "false"

    def memory_stats(self):
        arrays = self._client.live_arrays()
        live = sum({a.unsafe_buffer_pointer(): a.nbytes for a in arrays}.values())
        self._peak = max(self._peak, live)
        self._pool = self._limit if self._reserves and self._peak else self._peak
        standin.on_device["JAX's pool"] = (0, self._pool)
        names = ("bytes_in_use", "peak_bytes_in_use", "pool_bytes", "bytes_limit")
        return dict(zip(names, (live, self._peak, self._pool, self._limit), strict=True))


class _Client:
    def __init__(self, cpu):
        self._cpu, self._devices = cpu, [_Device(cpu)]

    def __getattr__(self, name):
        return getattr(self._cpu, name)

    def local_devices(self):
        return self._devices


def start():
    """What a first array does where there is a GPU. Returns the device."""
    from jax._src import xla_bridge

    client = xla_bridge._backends["cuda"] = _Client(xla_bridge.get_backend("cpu"))
    return client.local_devices()[0]
