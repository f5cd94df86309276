"""A plan's cells, with its edits, as a notebook."""

import ast
import difflib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ....core.operands import WORD, Source, parse
from ....core.stacks import split_lines
from ...code.liveness import bound, deferred_reads, taken_by, writes
from ...code.reflection import reflected
from ...model.notebook import body_of, is_code
from ...model.whole.lifetimes import OUTPUTS

Json = dict[str, Any]
_KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}


class Edited(NamedTuple):
    """A cell as it ran, and its text with the plan's edits."""

    source: Source
    text: str


def edited(sources: Sequence[Source], edits: Mapping[Source, str]) -> list[Edited]:
    """Gives each edit to the one cell that it was made for, though that may have run again."""
    texts = [source.text for source in sources]
    for own, text in edits.items():
        alike = [i for i, s in enumerate(sources) if body_of(s.text) == body_of(own.text)]
        same = [i for i in alike if (sources[i].file, sources[i].cell) == (own.file, own.cell)]
        same = same or [i for i in alike if own.cell and own.id in (None, sources[i].id)]
        if len(same) != 1:
            raise ValueError(f"the plan cannot be saved as one file, since {own.file} has changed")
        texts[same[0]] = text
    return list(map(Edited, sources, texts))


def _opened(namespace: Mapping[str, Any]) -> Json | None:
    """Reads the notebook of this kernel, if VS Code or Jupyter's server has told its path."""
    paths = [namespace.get("__vsc_ipynb_file__"), namespace.get("__session__")]
    for path in (*paths, os.getenv("JPY_SESSION_NAME")):
        if type(path) is str and path.lower().endswith(".ipynb"):
            # Some servers give it from their own root, while the kernel starts in its folder.
            for file in (Path(path), Path(Path(path).name)):
                with suppress(OSError, ValueError, LookupError, TypeError):
                    found = json.loads(file.read_bytes())
                    cells = [
                        cell | {"cell_type": cell["cell_type"], "source": "".join(cell["source"])}
                        for cell in found["cells"]
                    ]
                    return {"cells": cells, "metadata": dict(found["metadata"])}
    return None


def _places(cells: list[Edited], theirs: list[Json]) -> dict[int, int]:
    """Maps the file's cells to their indices in `cells`, by their ids or else by their code."""
    free = {place: cell for place, cell in enumerate(theirs) if cell["cell_type"] == "code"}
    by_id = {cell["id"]: place for place, cell in free.items() if "id" in cell}
    found = {by_id[c.source.id]: i for i, c in enumerate(cells) if c.source.id in by_id}
    by_code: dict[str, list[int]] = {}
    for place in sorted(free.keys() - found.keys()):
        by_code.setdefault(body_of(free[place]["source"]), []).append(place)
    for index in sorted(set(range(len(cells))) - set(found.values())):
        if alike := by_code.get(body_of(cells[index].source.text)):
            found[alike.pop(0)] = index
    return found


def _touched(cells: list[Edited]) -> set[str]:
    """Returns the variables that are mentioned on a line which the plan changes."""
    words, variables = set[str](), set[str]()
    for old, new in ((cell.source.text, cell.text) for cell in cells):
        changes = difflib.unified_diff(split_lines(old), split_lines(new), n=0)
        words.update(WORD.findall(" ".join(list(changes)[2:])))
        body = (s for s in parse(old).body if not isinstance(s, ast.Import | ast.ImportFrom))
        variables.update(*map(writes, body))
    return words & variables


def _last_value(code: str) -> list[str]:
    """Returns the expression that a cell leaves in `_` and `Out`, if it ends in one."""
    return [ast.dump(s) for s in parse(code).body[-1:] if isinstance(s, ast.Expr)]


def _may_read(code: str, names: set[str], cells: list[Edited]) -> bool:
    """Whether some code may read one of the names, itself or by the planned cells' functions."""
    words = set(WORD.findall(code))
    if reflected(parse(code)) is None or any(map(OUTPUTS.fullmatch, taken_by(parse(code).body))):
        return True
    statements = [statement for cell in cells for statement in parse(cell.source.text).body]
    lasting = [(bound(s), deferred_reads(ast.Module([s], []))) for s in statements]
    while more := {name for own, read in lasting if own & words for name in read} - words:
        words |= more
    return bool(words & names)


def notebook(
    cells: list[Edited], removes: Sequence[str], namespace: Mapping[str, Any]
) -> tuple[str, list[int]]:
    """Returns the file's text, with the planned cells in their planned order.

    Where the notebook can be found, its other cells stay in front of the planned cell that they
    preceded. Code that the plan has not seen, and may break, becomes a raw cell. The numbers of
    those cells are returned too.
    """
    opened = _opened(namespace)
    if opened is None or not (places := _places(cells, opened["cells"])):
        opened, places = {"cells": [], "metadata": {}}, {}
    groups: list[list[Json]] = [[{"cell_type": "code", "source": cell.text}] for cell in cells]
    waiting: list[Json] = []
    for place, cell in enumerate(opened["cells"]):
        if (index := places.get(place)) is None:
            waiting.append(cell | {"unseen": True})
        else:
            groups[index], waiting = [*waiting, cell | groups[index][0]], []
    merged, raw = [cell for group in groups for cell in group], []
    at_stake, planned = _touched(cells) | set(removes), len(merged)
    merged += waiting
    changes_outputs = any(_last_value(c.source.text) != _last_value(c.text) for c in cells)
    for number, cell in enumerate(merged, 1):
        is_unseen = cell.pop("unseen", False) and cell["cell_type"] == "code"
        if is_unseen and is_code(cell["source"]):
            names = at_stake if number <= planned else set(removes)
            if (names or changes_outputs) and _may_read(cell["source"], names, cells):
                cell["cell_type"] = "raw"
                raw.append(number)
    metadata = {"kernelspec": _KERNEL} | opened["metadata"]
    metadata.pop("widgets", None)  # the state of outputs that are gone
    top = {"cells": _unrun(merged), "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(top, indent=1, ensure_ascii=False) + "\n", raw


def _unrun(cells: list[Json]) -> list[Json]:
    """Clears the cells' outputs, and gives each cell an id of its own."""
    ids = set[str]()
    for cell in cells:
        cell.setdefault("metadata", {})
        for key in ("execution_count", "outputs"):
            cell.pop(key, None)
        if cell["cell_type"] == "code":
            cell.update(execution_count=None, outputs=[])
        if "id" not in cell or cell["id"] in ids:
            cell["id"] = os.urandom(4).hex()
        ids.add(cell["id"])
    return cells
