"""Takes the fingerprints of what the old code left, as a fix is applied."""

import re
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from . import fingerprints
from .effects import Varies
from .fingerprints import Fingerprint, Leaf
from .lineage import PRINTED, SHOWN, Lineage, Origin, definitions, writers
from .receipt import Kept, Receipt
from .versions import Versions, code_of, parts_of

_MOST_LEAVES = 400  # that one receipt has fingerprints of
_MOST_PASSED = 2000  # cells that it remembers to have run without an error
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)(?!\w)")


class KernelView(NamedTuple):
    """A view of the running kernel."""

    token: str  # another one after a restart
    history: Sequence[str]  # by execution count
    failed: Container[int]
    variables: Callable[[], dict[str, Any]]
    shown: Callable[[int], Any]  # gives the value that a run displayed
    printed: Callable[[int], str]  # gives the text that a run printed

    def leaves(self, name: str, origin: Origin) -> dict[str, Leaf]:
        """Returns the parts of a variable, a displayed value or a cell's printed numbers."""
        if name.startswith(PRINTED):
            is_plain = origin.varies is not Varies.CLOCK and _is_plain(self.history[origin.run])
            numbers = _NUMBER.findall(self.printed(origin.run)) if is_plain else []
            return dict(fingerprints.leaves(name, list(map(float, numbers)), depth=0))
        value = self.shown(origin.run) if name[0] == SHOWN else self.variables().get(name)
        with suppress(Exception):  # a library's object in a state that we do not know
            return dict(fingerprints.leaves(name.removeprefix(SHOWN), value))
        return {}


def _is_plain(cell: str) -> bool:
    """Whether all that a cell prints comes from its Python code, and it joins no other cells."""
    return not re.search(r"(?m)^\s*[%!](?!%gpumem)", cell) and len(parts_of(cell)) == 1


def read(leaf: Leaf, stride: int) -> Fingerprint | None:
    """Takes a fingerprint. Returns None if that fails, as on a GPU that is full or broken."""
    with suppress(Exception):
        return fingerprints.take(leaf, stride)
    return None


def _lineage(receipt: Receipt, kernel: KernelView, versions: Versions) -> Lineage:
    places: dict[str, set[int]] = {}
    for index, cell in enumerate(receipt.cells):
        for version in versions.of(cell.old):
            places.setdefault(code_of(version.text), set()).add(index)
    lineage = Lineage(kernel.token)
    for count, text in enumerate(kernel.history):
        for version in versions.of(text):
            edits = frozenset(places.get(code_of(version.text), ()))
            lineage.run(version.text, count, edits, has_failed=count in kernel.failed)
    return lineage


def keep_results(
    receipt: Receipt, kernel: KernelView, versions: Versions, cells: Iterable[str]
) -> None:
    """Fills in a receipt with the results that `cells` or the edited cells have written."""
    lineage = _lineage(receipt, kernel, versions)
    texts = [*cells, *(cell.old for cell in receipt.cells)]
    present = set[str]().union(*(writers(v.text) for text in texts for v in versions.of(text)))
    origins = {
        name: origin
        for name, origin in lineage.origins.items()
        if origin.writer in present and origin.varies is not Varies.TIMING
    }
    receipt.kept |= _fingerprints(kernel, origins, receipt.gone)
    receipt.is_partial = any(o.edits and o.run in kernel.failed for o in lineage.origins.values())
    has_passed = {code_of(t): count not in kernel.failed for count, t in enumerate(kernel.history)}
    receipt.passed = [code for code, is_good in has_passed.items() if is_good][-_MOST_PASSED:]


def _fingerprints(
    kernel: KernelView, origins: dict[str, Origin], gone: list[str]
) -> dict[str, Kept]:
    """Fingerprints the edited code's results, the latest by preference, and their inputs."""
    results = [name for name, origin in origins.items() if origin.edits and name not in gone]
    read_names = {name for result in results for name, _ in origins[result].inputs}
    inputs = sorted(name for name in read_names & origins.keys() if not origins[name].edits)
    found: dict[str, dict[str, Leaf]] = {}
    room, kept = _MOST_LEAVES, {}
    for name in [*reversed(results), *inputs]:
        own = {
            path: x for path, x in kernel.leaves(name, origins[name]).items() if path not in gone
        }
        if 0 < len(own) <= room:
            found[name], room = own, room - len(own)
    strides = fingerprints.strides({p: leaf for own in found.values() for p, leaf in own.items()})
    for name in filter(found.__contains__, [*results, *inputs]):
        taken = {path: read(leaf, strides[path]) for path, leaf in found[name].items()}
        if prints := {path: each for path, each in taken.items() if each}:
            origin = origins[name]
            kept[name] = Kept(origin.history, origin.writer, sorted(origin.edits), prints)
    return kept


def keep_callees(
    receipt: Receipt, kernel: KernelView, callees: Collection[str], planned: Iterable[str]
) -> None:
    """Notes the code that each callee may have: its present one, or one in a planned cell."""
    if not callees:
        return
    present: dict[str, str] = {}
    for text in kernel.history:
        present |= definitions(text)
    known = [present, *map(definitions, [*planned, *(cell.new for cell in receipt.cells)])]
    for callee in callees:
        method = "." + callee.rpartition(".")[2]
        names = [callee] if callee in present else [n for n in present if n.endswith(method)]
        for name in names or [callee]:
            receipt.callees[name] = sorted({each[name] for each in known if name in each})
