"""Edited cells as a notebook, as a script, or as a patch."""

import difflib
import json
import re
import tokenize
from pathlib import Path

from ...core import targets
from ...core.operands import as_python, parse
from ...core.stacks import split_lines
from ..liveness import reads

_TIMER = re.compile(r"(\s*)if 1:\s+")


def save(path: targets.PathLike, texts: list[str], *, is_script: bool, overwrite: bool) -> None:
    ending = targets.expanded(path).suffix.lower()
    if ending not in (".ipynb", ".py"):
        raise ValueError(f"a plan is saved as .ipynb or .py, and {str(path)!r} is neither")
    content = _notebook(texts) if ending == ".ipynb" else texts[0] if is_script else _script(texts)
    targets.write(path, lambda file: file.write(content.encode()), overwrite=overwrite)


def _notebook(texts: list[str]) -> str:
    blank: dict[str, object] = {
        "cell_type": "code",
        "execution_count": None,
        "metadata": {},
        "outputs": [],
    }
    cells = [blank | {"id": f"cell-{i}", "source": text} for i, text in enumerate(texts, 1)]
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    top = {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(top, indent=1, ensure_ascii=False) + "\n"


def _script(texts: list[str]) -> str:
    shows = any("display" in reads(parse(text)) for text in texts)
    cells = [*["from IPython.display import display"] * shows, *map(_without_magics, texts)]
    return "\n\n".join(f"# %%\n{cell}" for cell in cells) + "\n"


def _without_magics(text: str) -> str:
    """A timed statement stays. Other magics, and cells in other languages, become comments."""
    lines, own = as_python(text)[0], split_lines(text)
    is_foreign = not lines or (
        text.startswith("%%") and not re.match("%%(gpumem|time|capture)\\b", text)
    )
    found = []
    for ours, theirs in zip(own if is_foreign else lines, own, strict=True):
        indent = theirs[: len(theirs) - len(theirs.lstrip())]
        if ours == theirs and not is_foreign:
            found.append(theirs)
        elif _TIMER.match(ours) and not is_foreign:
            found.append(_TIMER.sub(r"\1", ours, count=1))
        else:
            found.append(f"{indent}{'pass  ' * bool(indent and not is_foreign)}# {theirs.strip()}")
    return "\n".join(found).strip()


def patch(path: Path, name: str, new: str) -> bytes:
    """From a file as it is on disk to a new text, in the file's own encoding and line ends."""
    old = path.read_bytes()
    encoding = tokenize.detect_encoding(iter(old.splitlines(keepends=True)).__next__)[0]
    new = new if old.endswith((b"\n", b"\r")) else new.removesuffix("\n")
    data = new.replace("\n", "\r\n" if b"\r\n" in old else "\n").encode(encoding)
    before, after = (re.findall(rb"[^\n]*\n|[^\n]+", each) for each in (old, data))
    names = tuple(f"{side}/{name}".encode() for side in "ab")
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, names[0], names[1])
    return b"".join(
        line + b"\n\\ No newline at end of file\n" * (line[-1:] != b"\n") for line in lines
    )
