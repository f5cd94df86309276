"""Notes the variables of the code being measured: at its start, and as its statements run."""

import ast
import functools
import sys
from argparse import Namespace
from types import FrameType, ModuleType
from typing import Any

from ..core.libraries import is_library
from ..core.operands import Entry, Probe, Source, parse
from ..core.stacks import Frame, Stacks
from . import arrays
from .variables import Reader, source_of, words_in

MAX_PROBES = 400
_MAX_SILENT, _LEAST_SILENT = 40, 1 << 20  # a silent cell's probes, and the bytes that call for one
_MAX_FRAMES, _MAX_SOURCE = 4, 300_000
_SETTINGS = (bool, int, str, ModuleType, Namespace)  # a probe notes every local of these types


def at_cell(stacks: Stacks, source: Source, namespace: dict[str, Any]) -> Entry:
    return Entry(source, Reader(stacks, words_in(source.text)).read(namespace)[0])


def at_block(stacks: Stacks, frame: FrameType) -> Entry | None:
    """Returns the variables of the `with` statement that a frame is entering."""
    if (home := source_of(stacks, frame.f_code.co_filename)) is None:
        return None
    code = frame.f_code
    words = [*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars]
    scopes = [frame.f_globals]
    if arrays.is_function(frame):
        scopes.append(arrays.local_variables(frame))
    found = Reader(stacks, words).read(*scopes)
    return Entry(home[0], found[0], found[1] if found[1:] else None, frame.f_lineno + home[1])


def at_the_end(stacks: Stacks, entry: Entry, variables: dict[str, Any]) -> Entry:
    return entry._replace(final=Reader(stacks, words_in(entry.source.text)).read(variables)[0])


@functools.lru_cache(16)
def _statements(text: str) -> dict[int, list[ast.stmt]]:
    """The simple statements on each line."""
    by_line: dict[int, list[ast.stmt]] = {}
    for node in ast.walk(parse(text) if len(text) <= _MAX_SOURCE else ast.Module([], [])):
        if isinstance(node, ast.stmt) and not hasattr(node, "body"):
            for line in range(node.lineno, (node.end_lineno or 0) + 1):
                by_line.setdefault(line, []).append(node)
    return by_line


def is_wanted(size: int, count: int, *, is_silent: bool) -> bool:
    """Whether to probe at an allocation. Under a debugger, a probe may keep a variable alive."""
    if not is_silent:
        return count < MAX_PROBES
    is_watched = sys.version_info < (3, 12) and bool(sys.gettrace() or sys.getprofile())
    return size >= _LEAST_SILENT and count < _MAX_SILENT and not is_watched


def user_frames(stacks: Stacks, frame: FrameType | None) -> tuple[Frame, ...]:
    """Returns the places of a frame and its nearest callers, up to the first in a library."""
    found: list[Frame] = []
    while frame and len(found) < 2 * _MAX_FRAMES and not is_library(frame.f_code.co_filename):
        found.append(stacks.frame(frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(found)


def take(
    stacks: Stacks, frame: FrameType | None, seen: set[object], in_functions: bool
) -> list[Probe]:
    """A probe for each of the nearest user frames whose statement and caller are new."""
    users: list[tuple[FrameType, Frame]] = []
    while frame is not None and len(users) <= _MAX_FRAMES:
        if (place := stacks.frame(frame.f_code, frame.f_lasti)).user:
            users.append((frame, place))
        frame = frame.f_back
    probes = []
    for depth, (frame, place) in enumerate(users[:_MAX_FRAMES]):
        is_skipped = in_functions and not arrays.is_function(frame)
        home = None if is_skipped else source_of(stacks, frame.f_code.co_filename)
        if not home or frame.f_code.co_name.endswith(("comp>", "genexpr>", "lambda>")):
            continue
        on_line = _statements(home[0].text).get(place.line, ())
        around = [s for s in on_line if (s.lineno, s.col_offset) <= (place.line, place.column)]
        if not around:
            continue
        statement = max(around, key=lambda s: (s.lineno, s.col_offset))
        caller = (other for _, other in users[depth + 1 : depth + 2])
        if (key := (place.file, statement.lineno, statement.col_offset, *caller)) not in seen:
            seen.add(key)
            nodes = ast.walk(statement)
            words = [getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes]
            words += frame.f_code.co_varnames[: frame.f_code.co_argcount]  # a library may call it
            is_global = not arrays.is_function(frame) and frame.f_locals is frame.f_globals
            scopes = [frame.f_globals, {} if is_global else arrays.local_variables(frame)]
            words += (name for name, x in scopes[1].items() if type(x) in _SETTINGS)
            outer, inner = Reader(stacks, words, follows_functions=False).read(*scopes)
            probes.append(Probe(home[0], statement.lineno, statement.col_offset, outer | inner))
            del scopes
    return probes
