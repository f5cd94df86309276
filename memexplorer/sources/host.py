"""How much memory the host has."""

import os
import re
from contextlib import suppress
from pathlib import Path


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory() -> int:
    """What can be had without swapping, where the system says; else half of all."""
    with suppress(OSError):
        if match := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            return int(match[1]) * 1024
    return physical_memory() // 2


def process_memory() -> tuple[int, int]:
    """This process's resident bytes, and its bytes of data whether touched or not; 0 if unknown."""
    with suppress(OSError):
        pages = Path("/proc/self/statm").read_text().split()
        return int(pages[1]) * os.sysconf("SC_PAGE_SIZE"), int(pages[5]) * os.sysconf(
            "SC_PAGE_SIZE"
        )
    return 0, 0
