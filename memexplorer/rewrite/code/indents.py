"""Gives new code, which we write with four spaces, the indentation of the user's text."""

import ast
import io
import re
import tokenize
from collections.abc import Iterable

from .text import Text

OURS = "    "
_BLOCK = re.compile(r"^(?:def|class|for|while|if|with|try)\b.*:\n+([ \t]+)\S", re.MULTILINE)
_LAYOUT = (tokenize.NL, tokenize.COMMENT, tokenize.ENDMARKER)


def step_at(text: Text, statement: ast.stmt, cells: Iterable[str]) -> str:
    """Returns what indents the block around a statement, or else one in its text or any cell."""
    homes = [(owner, block) for _, owner, block in text.around(statement)]
    for owner, block in (*homes, *text.home.values()):
        if owner is not text.tree and (
            step := text.indent(block[0]).removeprefix(text.indent(owner))
        ):
            return step
    return next((found[1] for found in map(_BLOCK.search, cells) if found), OURS)


def reindented(code: str, step: str, text: Text) -> str:
    """Returns code in which `step` indents each block, and each of our own continuation lines."""
    if step == OURS or not (depths := _depths(code)):
        return code
    old, theirs = code.split("\n"), {line.strip() for line in text.lines}
    lines = old.copy()
    for index, (first, depth) in depths.items():
        words, head = old[index].lstrip(), old[first]
        extra = old[index].removesuffix(words).removeprefix(head.removesuffix(head.lstrip()))
        if words.rstrip() not in theirs or words.startswith((")", "]")):
            extra = extra.replace(OURS, step)
        if words:
            lines[index] = step * depth + extra + words
    return "\n".join(lines)


def _depths(code: str) -> dict[int, tuple[int, int]]:
    """Returns, for each line's index, where its statement starts and in how many blocks.

    A comment between statements counts with the next one. It returns nothing for a magic's syntax.
    """
    found: dict[int, tuple[int, int]] = {}
    depth, first = 0, None
    try:
        for token in tokenize.generate_tokens(io.StringIO(f"{code}\n").readline):
            if token.type in (tokenize.INDENT, tokenize.DEDENT):
                depth += 1 if token.type == tokenize.INDENT else -1
            elif token.type == tokenize.NEWLINE and first is not None:
                found |= dict.fromkeys(range(len(found), token.end[0]), (first, depth))
                first = None
            elif first is None and token.type not in _LAYOUT:
                first = token.start[0] - 1
    except (tokenize.TokenError, SyntaxError):
        return {}
    return found
