"""Keeps receipts across restarts, as small files in a folder of our own."""

import dataclasses
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from ..rewrite.verify.rerun.receipt import Receipt, from_json

_MOST = 30  # receipts for one folder of notebooks
_SECONDS = 90 * 24 * 3600  # older ones are deleted


def load(folder: Path) -> dict[str, Receipt]:
    """Returns the receipts by id, skipping files that are damaged or from another version."""
    found = {}
    with suppress(OSError):
        for path in folder.glob("*.json"):
            with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
                found[path.stem] = from_json(json.loads(path.read_bytes()))
    return found


def save(folder: Path, receipt: Receipt) -> bool:
    """Writes a receipt, and returns whether it will outlast the kernel."""
    partial = folder / f"{receipt.id}.{os.getpid()}"
    with suppress(OSError):
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)  # it has some of the user's values
        folder.mkdir(exist_ok=True)
        partial.write_text(json.dumps(dataclasses.asdict(receipt)))
        partial.replace(partial.with_suffix(".json"))
        _prune(folder)
    return os.path.exists(partial.with_suffix(".json"))


def remove(folder: Path, receipt: Receipt) -> None:
    with suppress(OSError):
        (folder / f"{receipt.id}.json").unlink()


def _prune(folder: Path) -> None:
    own = sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime)
    old = (p for p in folder.parent.glob("*/*") if p.stat().st_mtime < time.time() - _SECONDS)
    for path in {*own[_MOST:], *old}:
        path.unlink()
