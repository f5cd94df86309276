"""Tells the user's own code from installed packages, wherever those were installed."""

import functools
import linecache
import os
import re
import site
import sysconfig
from contextlib import suppress
from pathlib import Path

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# What runs a notebook is never the user's own, even from a checkout.
MACHINERY = re.compile(
    r"(?:^|(?<=[/\\]))(?:(?:IPython|ipykernel|tornado|traitlets)[/\\]|ipykernel_launcher\.py$)"
)


@functools.cache
def _roots() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    roots = [paths[key] for key in ("stdlib", "platstdlib", "purelib", "platlib", "scripts")]
    return tuple(os.path.join(root, "") for root in (*roots, site.getusersitepackages()))


def is_ours(file: str) -> bool:
    """Whether a file is part of memexplorer."""
    return file.startswith(_PACKAGE)


def is_library(file: str) -> bool:
    if file.startswith("<"):
        return not linecache.getlines(file) or file.startswith(("<frozen", "<string"))
    if "site-packages" in file or "dist-packages" in file or file.startswith((_PACKAGE, *_roots())):
        return True
    return _is_installed(file)


@functools.lru_cache(8192)
def _is_installed(file: str) -> bool:
    if os.path.isabs(file) and _is_listed(file):
        return True
    return bool(MACHINERY.search(file)) and Path(file).with_name("__init__.py").exists()


@functools.lru_cache(8192)
def _is_listed(path: str) -> bool:
    """Whether an installer's record, in a folder above, lists the package that the path is in."""
    folder, name = os.path.split(path)
    if name.endswith(".egg") or (folder != path and _is_listed(folder)):
        return True
    with suppress(OSError, ValueError):
        return name in _installed_in(Path(folder), os.stat(folder).st_mtime_ns)
    return False


@functools.lru_cache(256)
def _installed_in(folder: Path, changed: int) -> set[str]:
    """The packages and modules that `pip install --target`, or the like, has put in a folder."""
    names = set()
    for about in folder.glob("*.dist-info"):
        names.add(about.name.partition("-")[0])  # some systems remove the record
        with suppress(OSError):
            names.update(re.findall(r"^[^/,\n]+", (about / "RECORD").read_text("latin-1"), re.M))
    return names
