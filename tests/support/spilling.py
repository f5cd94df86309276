"""Arrays whose contents can be checked, on a GPU and on the stand-in, whose kernels do nothing."""

import time

import numpy as np

from memexplorer.sources.spill import switch

from . import HAS_GPU, M, standin, standin_vmm


def stamp(array, value):
    """Each quarter gets another byte, so that pages in the wrong order would show."""
    for part, piece in enumerate(_quarters(array)):
        piece.data.memset_async((value + part) % 256, piece.nbytes)
    return array


def _quarters(array):
    step = -(-len(array) // 4)
    return [array[start : start + step] for start in range(0, len(array), step)]


def filled(cp, size, value):
    return stamp(cp.empty(int(size * M), "u1"), value)


def is_intact(array, value):
    pieces = enumerate(_quarters(array.get()))
    return all(np.all(piece == (value + part) % 256) for part, piece in pieces)


def on_host(array):
    """In MiB. On the stand-in the driver's own table tells."""
    start, size = array.data.ptr, array.nbytes
    if HAS_GPU:
        return switch.on_host(array.device.id, start, size) / M
    if start in standin.pinned:
        return size / M
    pages = ((at, *standin_vmm.pages[handle]) for at, handle in list(standin_vmm.mapped.items()))
    overlaps = (min(at + n, start + size) - max(at, start) for at, n, is_host in pages if is_host)
    return sum(max(overlap, 0) for overlap in overlaps) / M


def on_card(device=0):
    """The bytes that CuPy's arrays take on the card."""
    if not HAS_GPU:
        return standin.used(device)
    share = switch.current().shares[device]
    return share.ranges.on_card + share.older.total_bytes()


def host_pages():
    return switch.current().allowance.held if HAS_GPU else standin_vmm.host_bytes()


def eventually(condition, seconds=20):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.02)
    return condition()
