"""Keeps a receipt of each fix and plan, and says how it went when its cells have run again."""

import secrets
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from IPython.display import display

from ..core.operands import Source
from ..core.record import Record
from ..core.recorder import uninterrupted
from ..rewrite.model.notebook import other_cells
from ..rewrite.plan.fix import Fix
from ..rewrite.verify.rerun import keeping
from ..rewrite.verify.rerun.comparing import Comparison, Kind, RerunVerdict
from ..rewrite.verify.rerun.receipt import WITH_FILES, Receipt, Rewritten
from ..rewrite.verify.rerun.receipt import Kind as EditKind
from ..rewrite.verify.rerun.versions import Versions, code_of
from ..views import applied, verdicts
from ..views.parts import Page
from . import files, store
from .requests import marks_in
from .shell import IPythonShell

_KERNEL = secrets.token_hex(8)
_FINAL = (Kind.SAME, Kind.UNSEEDED, Kind.CLOCKED, Kind.NOTHING)
_DOUBTS = (Kind.OTHER_HISTORY, Kind.OTHER_INPUT, Kind.OPAQUE, Kind.NEAR_ZERO, Kind.PRINTED)
_MOST_DOUBTS = 2  # after so many, we take it that the user has gone on to other inputs


class _Watch:
    """A receipt whose cells are in this kernel's notebook, and the line that it has on show."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.receipt = comparison, comparison.receipt
        self.is_done = self.receipt.is_settled
        self.said: Counter[Kind] = Counter()
        self._line: tuple[Any, RerunVerdict] | None = None

    def show(self, verdict: RerunVerdict, *, is_edited: bool) -> bool:
        """Shows or updates the receipt's one line. Returns whether it is under the running cell."""
        handle, last = self._line or (None, None)
        if verdict == last and not is_edited:
            return False
        bundle = _page(self.receipt, verdict)._repr_mimebundle_()
        if handle and last and last.kind is verdict.kind is Kind.SO_FAR and not is_edited:
            handle.update(bundle, raw=True)
            return False
        if handle:
            handle.update({"text/html": '<div class="mx-gone"> </div>', "text/plain": ""}, raw=True)
        self._line = display(bundle, raw=True, display_id=True), verdict  # type: ignore[no-untyped-call]
        self.said[verdict.kind] += 1
        return True


def _page(receipt: Receipt, verdict: RerunVerdict) -> Page:
    return Page([verdicts.line(receipt, verdict)], framed=False)


def _show(page: Page) -> None:
    display(page._repr_mimebundle_(), raw=True)  # type: ignore[no-untyped-call]


class Reruns:
    """Keeps the receipts of a notebook's folder, and compares results as its cells run."""

    def __init__(self, roots: IPythonShell, record: Record) -> None:
        self._roots, self._record, self._folder = roots, record, roots.own_folder()
        self._receipts = store.load(self._folder)
        self._watches: dict[str, _Watch] = {}
        self._failed: set[int] = set()

    def _kernel(self) -> keeping.KernelView:
        roots = self._roots
        return keeping.KernelView(
            _KERNEL, roots.history(), self._failed, roots.namespace, roots.shown, roots.printed
        )

    def receipt(
        self, kind: EditKind, fix: Fix, measured: Source | None, editor: list[str] | None = None
    ) -> Receipt:
        """Takes the fingerprints for a fix. Call it before anything is deleted for the fix."""
        own = {source: source.text for source in fix.callers} | fix.cell_edits
        cells = [Rewritten(source.file, source.text, new) for source, new in own.items()]
        edit = (WITH_FILES if fix.files else "") + secrets.token_hex(3)
        receipt = Receipt(edit, kind, cells, _KERNEL, time.time(), files=files.prepared(fix.edits))
        receipt.measured = code_of(measured.text) if measured else ""
        receipt.is_priced = bool(fix.prices)
        overwritten = (change.overwrites for change in fix.changes if change.overwrites)
        receipt.gone = [*fix.removes, *fix.losses, *overwritten]
        kernel = self._kernel()
        texts = editor or other_cells(self._record, kernel.history, ())
        others = (r for r in self._receipts.values() if _codes(r, "new") != _codes(receipt, "new"))
        keeping.keep_results(receipt, kernel, Versions(others), texts)
        keeping.keep_callees(receipt, kernel, fix.callees, texts if kind == "plan" else ())
        return receipt

    def add(self, receipt: Receipt) -> None:
        """Saves and watches the receipt of an edit, in place of any other for the same code."""
        for other in list(self._receipts.values()):
            if _codes(other, "new") == _codes(receipt, "new"):
                self._watches.pop(other.id, None)
                store.remove(self._folder, self._receipts.pop(other.id))
            elif _codes(other, "old") == _codes(receipt, "old"):
                self.undone(other.id)
        self._receipts[receipt.id] = receipt
        store.save(self._folder, receipt)
        self._watches[receipt.id] = _Watch(Comparison(receipt, self._kernel()))

    def write(self, receipt: Receipt) -> None:
        """Makes a receipt's edits of files, and adds it, so that they can be undone at once."""
        with uninterrupted():
            if not receipt.files:
                self.add(receipt)
                return
            receipt.first_run = None
            if not store.save(self._folder, receipt):
                raise files.NotEditedError(
                    f"Nothing was changed, since the old text cannot be kept in {self._folder}."
                )
            try:
                if files.write(receipt.files):
                    receipt.first_run = len(self._roots.history())
            finally:
                if _has_written(receipt):
                    self.add(receipt)
                else:
                    store.remove(self._folder, receipt)

    def in_files(self) -> dict[str, Receipt]:
        """Returns the edits whose files are not yet as they were before, oldest first.

        One that was undone counts again if its text is back, as after `git stash pop`.
        """
        own = sorted(self._receipts.values(), key=lambda receipt: receipt.time)
        standing = {r.id for r in own if not r.is_undone and _is_in_a_file(r)}
        taken = {file for r in own if r.id in standing for file in r.files}
        standing |= {r.id for r in own if taken.isdisjoint(r.files) and _has_written(r)}
        return {r.id: r for r in own if r.id in standing}

    def inserted(self, kind: EditKind, fix: Fix, measured: Source | None = None) -> Receipt:
        """Makes and adds the receipt of a fix whose cells' text goes into a new cell."""
        receipt = self.receipt(kind, fix, measured)
        receipt.is_inserted = bool(fix.cell_edits)
        self.write(receipt)
        return receipt

    def undone(self, edit: str) -> None:
        """Marks an edit as undone. Its texts stay known, since later edits may build on them."""
        self._watches.pop(edit, None)
        self._record.fixed = {text: a for text, a in self._record.fixed.items() if a.id != edit}
        if (receipt := self._receipts.get(edit)) and not receipt.is_undone:
            receipt.is_undone, receipt.kept = True, {}
            store.save(self._folder, receipt)

    def is_met(self, receipt: Receipt) -> bool:
        """Whether this kernel has applied a receipt's edit, or has run one of its cells."""
        return receipt.id in self._watches

    def find(self, edit: str) -> Receipt | None:
        """Returns an edit's receipt; without an id, the latest in effect, this notebook's first."""
        if edit:
            return self._receipts.get(edit)
        standing = (receipt for receipt in self._receipts.values() if not receipt.is_undone)
        return max(standing, key=lambda r: (self.is_met(r), r.time), default=None)

    def _meet(self, text: str, versions: Versions) -> set[str]:
        """Returns the ids of the edits that a cell has, and watches them from now on."""
        own = {edit for version in versions.of(text) for edit, _ in version.edits}
        for receipt in map(self._receipts.__getitem__, own - self._watches.keys()):
            if not receipt.is_undone and (_is_in_a_file(receipt) or not receipt.files):
                self._watches[receipt.id] = _Watch(Comparison(receipt, self._kernel()))
        return own

    def catch_up(self) -> None:
        """Watches the edits whose cells ran before the extension was loaded."""
        if self._receipts:
            versions = Versions(self._receipts.values())
            for text in self._roots.history():
                self._meet(text, versions)

    def before(self, text: str) -> None:
        """Compares the inputs of edited code, before a cell can change them."""
        if not self._receipts:
            return
        versions = Versions(self._receipts.values())
        own = self._meet(text, versions)
        for watch in self._watches.values():
            if not watch.is_done and (watch.receipt.id in own or watch.comparison.has_begun):
                watch.comparison.follow(kernel := self._kernel(), versions)
                watch.comparison.look_at_inputs(kernel)

    def after(self, text: str, error: BaseException | None, *, has_card: bool) -> None:
        """Compares the results after a cell, and shows any news under it."""
        if error is not None:
            self._failed.add(len(self._roots.history()) - 1)
        versions, lines = Versions(self._receipts.values()), 0
        own = self._meet(text, versions) if self._watches else set()
        for watch in list(self._watches.values()):
            if watch.is_done and not watch.receipt.callees:
                continue
            comparison = watch.comparison
            comparison.follow(kernel := self._kernel(), versions)
            if notice := comparison.redefinition():
                _show(_page(watch.receipt, notice))
                lines += 1
            if watch.is_done or isinstance(error, KeyboardInterrupt):
                continue
            if error is not None:
                verdict = comparison.failure(text, type(error).__name__, versions)
            else:
                verdict = comparison.verdict(kernel, versions)
            if verdict:
                lines += watch.show(verdict, is_edited=watch.receipt.id in own or bool(error))
                self._conclude(watch, verdict)
        if has_card and not lines:
            self._offer_undo(text, own)

    def _conclude(self, watch: _Watch, verdict: RerunVerdict) -> None:
        """Ends a watch whose verdict is final. After a restart, that settles its receipt too."""
        doubts = sum(watch.said[kind] for kind in _DOUBTS)
        watch.is_done = verdict.kind in _FINAL or doubts >= _MOST_DOUBTS
        if watch.is_done and watch.comparison.is_restarted:
            watch.receipt.is_settled, watch.receipt.kept = True, {}
            store.save(self._folder, watch.receipt)

    def _offer_undo(self, text: str, own: Iterable[str]) -> None:
        """Offers Undo under the card of a cell that has a fix, or calls a function that has."""
        marks = marks_in(self._roots.request().get("memexplorer"))
        found = [(mark.id, mark.kind) for mark in marks if code_of(mark.after) == code_of(text)]
        for receipt in (watch.receipt for watch in self._watches.values()):
            if not receipt.is_inserted and (receipt.id in own or receipt.measured == code_of(text)):
                found.append((receipt.id, receipt.kind))
        if found:
            edit, kind = found[-1]
            note = applied.undoable(edit, kind, f"This run is with memexplorer's {kind}.", "")
            _show(Page([note], framed=False))


def _codes(receipt: Receipt, side: str) -> set[str]:
    codes = {code_of(getattr(cell, side)) for cell in receipt.cells}
    return codes | {f"{file.path}\n{getattr(file, side)}" for file in receipt.files}


def _has_written(receipt: Receipt) -> bool:
    return any(files.content(file.path) == file.new for file in receipt.files)


def _is_in_a_file(receipt: Receipt) -> bool:
    return any(files.content(file.path) != file.old for file in receipt.files)
