"""Takes the `%%gpumem` line out of a cell, so that IPython runs the rest as it always does.

A magic that ran the body itself would break top-level await, `;` and traceback lines.
"""

from collections.abc import Callable, Sequence

Transform = Callable[[list[str]], list[str]]


def blank_lines(lines: Sequence[str]) -> int:
    """Counts the blank lines at the start."""
    return next((i for i, line in enumerate(lines) if line.strip()), len(lines))


def arguments(lines: Sequence[str]) -> str | None:
    """Returns what follows `%%gpumem` on the cell's first line, or None if it is not there."""
    words = "".join(lines[blank_lines(lines) :][:1]).split(None, 1)
    return "".join(words[1:]).strip() if words[:1] == ["%%gpumem"] else None


def without_header(lines: list[str], cleanups: Sequence[Transform]) -> list[str]:
    """Returns the body, cleaned as a cell of its own would be. Every line keeps its number."""
    body = lines[blank_lines(lines) + 1 :]
    skipped = blank_lines(body)
    body = body[skipped:]
    for cleanup in cleanups:
        body = cleanup(body)
    if body and body[0].startswith("%%"):
        return body  # a cell magic must come first
    return ["# %%gpumem\n", *["\n"] * skipped, *body]
