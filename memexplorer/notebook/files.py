"""Writes a fix into the user's own files, and gives this kernel's functions the new code.

A module is not reloaded: that would repeat its top level, and leave the old code in objects and
in names that were imported from it.
"""

import ast
import importlib.util
import linecache
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import IO

from ..core import targets
from ..core.libraries import is_library
from ..core.operands import Source, parse
from ..core.recorder import uninterrupted
from ..rewrite.code.liveness import bound
from ..rewrite.code.text import FUNCTIONS
from ..rewrite.verify.rerun.receipt import FileEdit
from ..sources.loaded import compiled, functions_of, imported, text_on_disk
from ..views import patches


class NotEditedError(ValueError):
    """The cells or the files are not as a click needs them; the message says how."""


def content(path: str) -> str | None:
    """Returns a file's bytes as a `FileEdit` has them, or None if it cannot be read."""
    with suppress(OSError):
        return Path(path).read_bytes().decode("latin-1")
    return None


def prepared(edits: Mapping[Source, str]) -> list[FileEdit]:
    """Returns the edits of the files among these texts. It raises if one has changed."""
    found = []
    for source in (source for source in edits if source.is_file):
        if (old := content(source.file)) is None or imported.has_changed(source):
            raise NotEditedError(
                f"Nothing was changed, since {source.title} was edited after it was imported. "
                "Restart the kernel, and run the cells again."
            )
        if patches.rewritten(old.encode("latin-1"), source.text).decode("latin-1") != old:
            raise NotEditedError(f"Nothing was changed: {source.title} would not keep its bytes.")
        new = patches.rewritten(old.encode("latin-1"), edits[source])
        found.append(FileEdit(source.file, old, new.decode("latin-1")))
    return found


def write(edits: Iterable[FileEdit]) -> bool:
    """Changes all the files, or none. Returns whether this kernel now runs their new code."""
    edits, done = list(edits), list[FileEdit]()
    texts = {edit.path: Source(edit.path, text_on_disk(edit.path) or "") for edit in edits}
    with uninterrupted(), warnings.catch_warnings(action="ignore"):
        try:
            for edit in edits:
                _put(edit)
                done.append(edit)
        except OSError as error:
            for each in done:
                with suppress(OSError):
                    _put(each.reversed())
            left = " and ".join(each.title for each in done if content(each.path) != each.old)
            what = f"Only {left} changed, which `%gpumem undo` mends" if left else ""
            why = f"{edit.title} {error.strerror or error}"
            raise NotEditedError(f"{what or 'Nothing was changed'}: {why}.") from None
        in_use = [_take_over(old, text_on_disk(path) or "") for path, old in texts.items()]
    return all(in_use)


def _put(edit: FileEdit) -> None:
    if is_library(os.path.realpath(edit.path)):
        raise PermissionError("is part of an installed package")
    if content(edit.path) != edit.old:
        raise OSError("was edited meanwhile")
    old = os.stat(edit.path)
    if not (os.access(edit.path, os.W_OK) and old.st_mode & 0o222):  # root may write any file
        raise PermissionError("is read-only")
    if old.st_nlink > 1:
        raise OSError("has a hard link, which would keep the old text")

    def fill(file: IO[bytes]) -> None:
        new = os.fstat(file.fileno())
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            raise PermissionError("it would get another owner")
        file.write(edit.new.encode("latin-1"))

    try:
        targets.write(edit.path, fill, overwrite=True)
    except OSError as error:
        raise OSError(f"cannot be written ({error.strerror or error})") from None
    linecache.cache.pop(edit.path, None)
    with suppress(OSError):  # Python would trust it for a file of the same size and second
        os.unlink(importlib.util.cache_from_source(edit.path))


def _take_over(old: Source, text: str) -> bool:
    """Gives a file's live functions the code of its new text. Returns whether all have it.

    A function from an earlier version of the file keeps its own code.
    """
    new, live = old._replace(text=text), functions_of(old.file)
    if not live or not imported.runs(old):
        return not live or imported.runs(new)
    olds = compiled(old.text, old.file)
    functions = [function for function in live if function.__code__ in olds]
    before, after = parse(old.text).body, parse(text).body
    added, gone = _only_in(after, before), _only_in(before, after)
    if _outline(s for s in before if s not in gone) != _outline(s for s in after if s not in added):
        return False
    codes = _counterparts(olds, compiled(text, old.file))
    found = {f: codes.get((f.__code__.co_qualname, f.__code__.co_firstlineno)) for f in functions}
    retired = set[str]().union(*map(bound, gone))
    if not all(_may_take(function, code, retired) for function, code in found.items()):
        return False
    try:
        for scope in {id(f.__globals__): f.__globals__ for f in functions}.values():
            exec(compile(ast.Module(added, []), old.file, "exec", dont_inherit=True), scope)
            for name in retired:
                scope.pop(name, None)
    except Exception:
        return False
    for function, code in found.items():
        function.__code__ = code or function.__code__
    imported.patched(new)
    return functions == live


def _may_take(function: FunctionType, code: CodeType | None, retired: set[str]) -> bool:
    """Whether new code suits a live function's closure. Only a retired one may have none."""
    if code is None:
        return function.__qualname__.partition(".")[0] in retired
    return code.co_freevars == function.__code__.co_freevars


def _only_in(body: list[ast.stmt], other: list[ast.stmt]) -> list[ast.stmt]:
    """Returns the top-level statements that define only names which another text has not."""
    known = set[str]().union(*map(bound, other))
    return [s for s in body if bound(s) and known.isdisjoint(bound(s))]


def _outline(statements: Iterable[ast.stmt]) -> str:
    """Returns all of some code but the bodies of its functions."""
    tree = ast.parse(ast.unparse(ast.Module(list(statements), [])))
    for node in ast.walk(tree):
        if isinstance(node, FUNCTIONS):
            node.body = []
    return ast.dump(tree)


def _counterparts(old: list[CodeType], new: list[CodeType]) -> dict[tuple[str, int], CodeType]:
    """Returns the new code for the name and the line of each old function that has any."""
    named = defaultdict[str, tuple[list[CodeType], list[CodeType]]](lambda: ([], []))
    for side, codes in enumerate((old, new)):
        for code in codes:
            named[code.co_qualname][side].append(code)
    return {
        (name, code.co_firstlineno): other
        for name, (olds, news) in named.items()
        if len({code.co_firstlineno for code in olds}) == len(olds) == len(news)
        for code, other in zip(olds, news, strict=True)
    }
