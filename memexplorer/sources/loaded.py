"""The code that this process has loaded from the user's files, which may have changed since."""

import gc
import linecache
import sys
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..core.libraries import is_library
from ..core.operands import Source


class _Import(NamedTuple):
    """A file as it was when its module had just been imported."""

    module: str
    spec: object  # a reload gives the module another
    text: str | None
    is_patched: bool = False  # we have given the module's functions this text's code


def text_on_disk(file: str) -> str | None:
    """Returns a file's text as `linecache` would, or None if it cannot be read."""
    with suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as opened:
        text = opened.read()
        return f"{text}\n" if text and not text.endswith("\n") else text
    return None


def compiled(text: str, file: str) -> list[CodeType]:
    """Returns the code of a text, and of all the functions and classes in it."""
    with warnings.catch_warnings(action="ignore"):
        found = [compile(text, file, "exec", dont_inherit=True)]
    for code in found:
        found += (inner for inner in code.co_consts if type(inner) is CodeType)
    return found


def functions_of(file: str) -> list[FunctionType]:
    """Returns every live function whose code is from a file, whatever holds it."""
    functions = (each for each in gc.get_objects() if type(each) is FunctionType)
    return [function for function in functions if function.__code__.co_filename == file]


def _members(name: str) -> dict[str, Any]:
    module = sys.modules.get(name)
    return vars(module) if type(module) is ModuleType else {}


def _codes_in(members: dict[str, Any], file: str) -> Iterator[CodeType]:
    """Yields the code of a module's own functions and methods."""
    classes = (x for x in list(members.values()) if issubclass(type(x), type))
    methods = [x for kind in classes for x in vars(type)["__dict__"].__get__(kind).values()]
    for value in (*members.values(), *methods):
        function = value.__func__ if type(value) in (staticmethod, classmethod) else value
        if type(function) is FunctionType and function.__code__.co_filename == file:
            yield function.__code__


class Imported:
    """Remembers the text of each of the user's modules, from the end of the cell that loaded it."""

    def __init__(self) -> None:
        self._files: dict[str, _Import] = {}
        self.is_kept_current = False  # `%autoreload` takes each change in, before the next cell
        self._count = 0  # of all the modules, when we last looked

    def note(self) -> None:
        """Reads the files of the modules that have been imported or reloaded since last time."""
        is_reloaded = (
            _members(x.module).get("__spec__") is not x.spec for x in self._files.values()
        )
        if len(sys.modules) == self._count and not any(is_reloaded):
            return
        self._count, known, self._files = len(sys.modules), self._files, {}
        for name, file in self._own():
            spec, old = _members(name).get("__spec__"), known.get(file)
            if old is None or old.spec is not spec:
                old = _Import(name, spec, text_on_disk(file))
                linecache.checkcache(file)
            self._files[file] = old

    def _own(self) -> Iterator[tuple[str, str]]:
        for name in list(sys.modules):
            file = _members(name).get("__file__")
            if type(file) is str and file.endswith(".py") and not is_library(file):
                yield name, file

    def sources(self) -> list[Source]:
        """Returns the user's loaded modules."""
        self.note()
        return [Source(file, each.text) for file, each in self._files.items() if each.text]

    def _import_of(self, file: str) -> _Import | None:
        found = self._files.get(file)
        return found if found and _members(found.module).get("__spec__") is found.spec else None

    def patched(self, source: Source) -> None:
        """Notes that a module's functions now have the code of this text."""
        self.note()
        if found := self._import_of(source.file):
            self._files[source.file] = found._replace(text=source.text, is_patched=True)

    def runs(self, source: Source) -> bool:
        """Whether this text is what the process has loaded from its file, if it has loaded any.

        A file may have changed before we could read it, so its functions are compared too.
        """
        if self.is_kept_current:
            return True
        found = self._import_of(source.file)
        if found and (found.is_patched or found.text != source.text):
            return found.text == source.text
        names = [found.module] if found else [n for n, file in self._own() if file == source.file]
        live = {code for name in names for code in _codes_in(_members(name), source.file)}
        with suppress(SyntaxError, ValueError):
            return not live or live.issubset(compiled(source.text, source.file))
        return False

    def is_current(self, file: str) -> bool:
        """Whether a file is that of a loaded module, and is as that was loaded."""
        text = text_on_disk(file) if self._import_of(file) else None
        return text is not None and self.runs(Source(file, text))

    def has_changed(self, source: Source) -> bool:
        """Whether a text differs from its file, or from what was imported from that file."""
        return text_on_disk(source.file) != source.text or not self.runs(source)


imported = Imported()
