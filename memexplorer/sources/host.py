"""How much memory the host has."""

import mmap
from contextlib import suppress
from pathlib import Path

import psutil


def physical_memory() -> int:
    return int(psutil.virtual_memory().total)


def available_memory() -> int:
    """What can be had without swapping."""
    return int(psutil.virtual_memory().available)


def process_memory() -> tuple[int, int]:
    """This process's resident bytes, and its bytes of data whether touched or not; 0 if unknown."""
    with suppress(OSError):
        pages = Path("/proc/self/statm").read_text().split()
        return int(pages[1]) * mmap.PAGESIZE, int(pages[5]) * mmap.PAGESIZE
    return 0, 0
