"""Lists verified rewrites, and puts them into cells."""

from typing import Any

from ..core.spans import Span
from ..rewrite.find import plans
from ..rewrite.plan import Plan
from ..rewrite.verify import verify
from ..views import fixes, palette
from ..views.parts import Button, Note, Page
from .cells import Cells

_MOST_CHECKED = 8
_NOT_EDITED = {
    "stale": "The cell was edited since it ran, so it was left alone. Run it again first.",
    "missing": "The cell is no longer in this notebook.",
    "unsupported": "Cells cannot be edited from here: use `%gpumem fix` and `%gpumem apply`.",
}


def _note(sentence: str, *extras: Any, colour: str = "") -> Page:
    return Page([Note(sentence, colour, extras)], framed=False)


class Fixes:
    def __init__(self, cells: Cells) -> None:
        self._shell, self._record = cells.shell, cells.session.record
        self._roots = cells.roots
        self._listed: Span | None = None

    def listing(self, span: Span) -> Page:
        """`%gpumem fix`: check each candidate and list them."""
        found, self._listed = plans(self._record, span), span
        if not found:
            hint = "Only arithmetic on plain NumPy and CuPy arrays is rewritten."
            if span.probes is None:
                hint = "Run it under `%%gpumem`, so that its operands are noted."
            return _note(f"No rewrite was found for {span.title}. {hint}")
        with self._roots.progress() as say:
            for number, plan in enumerate(found[:_MOST_CHECKED], 1):
                say(f"Checking {number} of {len(found[:_MOST_CHECKED])}…")
                verify(plan)
        # What failed goes last, and what is much slower never first.
        found.sort(
            key=lambda p: (
                not (p.outcome and p.outcome.ok),
                bool(p.outcome and p.outcome.is_trade),
                bool(p.assumes),
            )
        )
        return Page(
            [
                fixes.entry(number, span, plan)
                for number, plan in enumerate(found[:_MOST_CHECKED], 1)
            ],
            framed=False,
        )

    def insert(self, number: int, latest: Span) -> Page:
        """`%gpumem apply K`. Only a running cell may call `set_next_input`."""
        span = self._listed or latest
        found = plans(self._record, span)
        if not 1 <= number <= len(found):
            raise ValueError(f"{span.title} has no rewrite {number}; `%gpumem fix` lists them")
        plan = found[number - 1]
        if not (outcome := verify(plan)).ok:
            raise ValueError(f"rewrite {number} was refused: {outcome.reason}")
        if plan.source.cell is None:
            return _note(f"{plan.source.file} is a file, which is yours to edit.", fixes.diff(plan))
        self._shell.set_next_input(plan.new_text, replace=False)
        self._remember(span, plan)
        where = f"The new version of {plan.source.file} is in the next cell"
        return _note(
            f"{where}: {fixes.verdict(outcome)}{fixes.conditions(plan)}", colour=palette.GOOD
        )

    def _remember(self, span: Span, plan: Plan) -> None:
        if span.source:
            text = plan.new_text if plan.source.cell == span.cell else span.source.text
            self._record.fixed[text.strip()] = (span, plan.source._replace(text=plan.new_text))

    def clicked(self, bridge: Any, message: dict[str, Any]) -> Page | None:
        """A click on Apply or Undo, or the editor's answer to one. None while that is awaited."""
        verb, key, start = message["command"].split()
        span = next((span for span in self._record.spans if span.start == int(start)), None)
        found = plans(self._record, span) if span else []
        plan = next((plan for plan in found if plan.key == key), None)
        if span is None or plan is None:
            return _note("This rewrite is no longer known. Run the cell again.")
        if "result" not in message:

            def say(text: str) -> None:
                bridge.send(
                    {"click": message["click"], "html": _note(text).html(), "progress": True}
                )

            if not (outcome := verify(plan, say)).ok:
                return _note(fixes.verdict(outcome))
            if outcome.is_trade and verb == "apply":
                return _note(
                    fixes.verdict(outcome), Button("Apply anyway", f"trade {key} {start}", "-")
                )
            before, after = (plan.source.text, plan.new_text)[:: -1 if verb == "undo" else 1]
            edit = {"id": plan.source.id, "before": before, "after": after}
            bridge.send({"click": message["click"], "edit": edit, "then": message})
            return None
        if message["result"] != "done":
            return _note(_NOT_EDITED[message["result"]], fixes.diff(plan))
        if verb == "undo":
            fixed = self._record.fixed.items()
            self._record.fixed = {text: entry for text, entry in fixed if entry[0] is not span}
            return _note(f"{plan.source.file} is as it was.")
        self._remember(span, plan)
        sentence = (
            f"Changed {plan.source.file}: {fixes.verdict(verify(plan))}{fixes.conditions(plan)}"
        )
        undo = Button("Undo", f"undo {key} {start}", "-")
        then = "Run it to see." if plan.source.cell == span.cell else "Run it, and then this cell."
        return _note(f"{sentence} {then}", undo, fixes.diff(plan), colour=palette.GOOD)
