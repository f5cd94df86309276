"""How much memory the host has."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

GROUPS, GROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_GROUP_FILES = {  # by controller: versions 2 and 1
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def physical_memory() -> int:
    return int(psutil.virtual_memory().total)


def available_memory() -> int:
    """What can be had without swapping, and without passing a container's limit."""
    return min([int(psutil.virtual_memory().available), *rooms_in_containers()])


def rooms_in_containers() -> Iterator[int]:
    """What each control group above this process still allows. Unused file cache counts as room."""
    with suppress(OSError):
        for line in GROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if names := _GROUP_FILES.get(controllers):
                root, (most, used, cache) = GROUP_ROOT / controllers, names
                for part in (Path(group), *Path(group).parents):
                    folder = root / part.relative_to("/")
                    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                        room = int((folder / most).read_text()) - int((folder / used).read_text())
                        lines = (folder / "memory.stat").read_text().splitlines()
                        stats = dict(map(str.split, lines))
                        yield max(room + int(stats.get(cache, 0)), 0)


def process_memory() -> tuple[int, int]:
    """This process's resident bytes, and its bytes of data whether touched or not; 0 if unknown."""
    with suppress(OSError):
        pages = Path("/proc/self/statm").read_text().split()
        return int(pages[1]) * mmap.PAGESIZE, int(pages[5]) * mmap.PAGESIZE
    return 0, 0
