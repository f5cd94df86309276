"""Finds the user's own modules, without importing any."""

import functools
import linecache
import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from types import ModuleType
from typing import NamedTuple

from ..core.libraries import is_library
from ..core.operands import Constant, Library, Object, Source, Variables, as_python
from ..core.stacks import Stacks
from .loaded import imported
from .variables import PACKAGES, Reader, source_of, words_in

_MOST_MODULES = 64  # a plan takes any further ones for libraries


class Module(NamedTuple):
    """A module or a package of the user's. A folder without `__init__.py` has no text."""

    source: Source
    folders: tuple[str, ...]  # where its submodules are, if it is a package
    settings: Variables  # its constants and libraries as they are now, if it is loaded


class Modules:
    """The user's modules by their dotted names. Each is read once, so it stays the same."""

    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self.found: dict[str, Module] = {}
        self.changed: list[Source] = []  # since they were imported, so they count as libraries
        self.get = functools.cache(self._get)

    @property
    def sources(self) -> list[Source]:
        return [module.source for module in self.found.values() if module.source.text]

    def _get(self, name: str) -> Module | None:
        parent = name.rpartition(".")[0]
        package = self.get(parent) if parent else None
        is_foreign = name in (*PACKAGES, "__main__") or (parent and not package)
        if is_foreign or len(self.found) >= _MOST_MODULES:
            return None
        file, folders = _place_of(name, package.folders if package else sys.path)
        if not file:
            is_own = folders and not any(is_library(os.path.join(f, "")) for f in folders)
            source = Source(folders[0], "") if is_own else None
        else:
            source = self._read(file) if _is_own(file) else None
        if source is None:
            return None
        if file and imported.has_changed(source):
            self.changed.append(source)
            return None
        self.found[name] = Module(source, folders, self._settings(name, source))
        return self.found[name]

    def _read(self, file: str) -> Source | None:
        linecache.checkcache(file)
        if home := source_of(self._stacks, file):
            return home[0] if as_python(home[0].text)[0] else None
        return Source(file, "") if os.path.isfile(file) and not os.path.getsize(file) else None

    def _settings(self, name: str, source: Source) -> Variables:
        if name not in sys.modules:
            return {}
        reader = Reader(self._stacks, words_in(source.text), follows_functions=False)
        values = reader.read(vars(sys.modules[name]))[0]
        return {key: x for key, x in values.items() if type(x) in (Constant, Library)}


def as_loaded(stacks: Stacks, name: str, importer: str) -> Object | None:
    """Describes a loaded module of the user's as it is now, as far as some text can reach it."""
    reader = Reader(stacks, [*words_in(importer), "__all__", "__package__", name])
    module = reader.read({name: sys.modules.get(name)})[0][name]
    return module if type(module) is Object else None


def _is_own(file: str) -> bool:
    return file.endswith(".py") and not (is_library(file) or is_library(os.path.realpath(file)))


def _place_of(name: str, path: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """Returns the file that an import has run or would run, and the folders of a package."""
    if name in sys.modules:
        members = vars(sys.modules[name]) if type(sys.modules[name]) is ModuleType else {}
        file, folders = members.get("__file__"), members.get("__path__", ())
    elif name not in sys.stdlib_module_names and (
        spec := PathFinder.find_spec(name.rpartition(".")[2], list(path))
    ):
        file, folders = spec.origin, spec.submodule_search_locations or ()
    else:
        return "", ()
    if type(file) is not str:
        return "", tuple(folders)
    return file, (os.path.dirname(file),) if folders else ()
