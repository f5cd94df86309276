"""Edited files as a patch for `git apply`, in the file's own encoding and line ends."""

import difflib
import io
import os
import re
import tokenize
from collections.abc import Mapping
from pathlib import Path

from ..core.operands import Source
from ..sources.loaded import text_on_disk

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def encoding_of(code: bytes) -> str:
    return tokenize.detect_encoding(io.BytesIO(code).readline)[0]


def rewritten(old: bytes, text: str) -> bytes:
    """Encodes the new text like the old. Kept lines keep their ends; a new one copies the last."""
    lines = _LINE.findall(old.decode(encoding := encoding_of(old)))
    bare = [line.rstrip("\r\n") for line in lines]
    ends = [line[len(own) :] for line, own in zip(lines, bare, strict=True)]
    new = text.removesuffix("\n").split("\n")
    matching = difflib.SequenceMatcher(None, bare, new, autojunk=False).get_matching_blocks()
    kept = {to + i: ends[start + i] for start, to, count in matching for i in range(count)}
    end = ends[0] or "\n"
    for number in range(len(new) if ends[-1] else len(new) - 1):
        end = kept.get(number) or end
        new[number] += end
    return "".join(new).encode(encoding)


def _lines(data: bytes) -> list[bytes]:
    return io.BytesIO(data).readlines()


def name_of(file: str | os.PathLike[str]) -> str:
    """Returns a file's real name, for a patch. Git does not patch through a link."""
    return Path(os.path.relpath(Path(file).resolve())).as_posix()


def of_files(edits: Mapping[Source, str]) -> bytes:
    """Returns the patch for the files among these texts. It raises if one has changed."""
    files = [source for source in edits if source.is_file]
    if changed := [source for source in files if text_on_disk(source.file) != source.text]:
        raise ValueError(f"{changed[0].title} has changed since the plan was made")
    return b"".join(patch(name_of(s.file), Path(s.file).read_bytes(), edits[s]) for s in files)


def patch(name: str, old: bytes, text: str | None) -> bytes:
    """Returns the patch from `old` to `text`.

    Git refuses an empty patch, so without a text it replaces the first line by itself.
    """
    # A tab ends a name that has spaces.
    names = [os.fsencode(f"{side}/{name}" + ("\t" if " " in name else "")) for side in "ab"]
    before = _lines(old)
    if text is not None:
        after = _lines(rewritten(old, text))
        lines = list(difflib.diff_bytes(difflib.unified_diff, before, after, names[0], names[1]))
    else:
        first, count = before[0], len(before[:2])
        lines = [b"This patch changes nothing.\n", b"--- %b\n+++ %b\n" % tuple(names)]
        lines += [b"@@ -1,%d +1,%d @@\n" % (count, count), b"-" + first, b"+" + first]
        lines += [b" " + line for line in before[1:2]]
    unended = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + unended for line in lines)
