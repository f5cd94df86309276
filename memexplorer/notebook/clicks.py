"""Answers the buttons of a cell's fix. A click brings the text of every cell."""

from ..core.operands import Source
from ..core.spans import Span
from ..rewrite.plan.fix import Fix
from ..rewrite.plan.planner import CellPlanner
from ..rewrite.verify.rerun.receipt import WITH_FILES, Receipt
from ..views import claims, fixes
from ..views.parts import Note, Page, Part, bridge_key
from .editor import CellEdit, Editor, in_effect, without
from .files import NotEditedError
from .fixes import Fixes
from .requests import EditorCell, Mark, Request

_FRESH = 3  # a card among so many latest cells has its fix looked for as soon as it is seen


class Clicks:
    """Finds, checks and applies a cell's fix when one of its buttons is clicked."""

    def __init__(self, fixes: Fixes, editor: Editor) -> None:
        self._fixes, self._editor = fixes, editor

    def _span(self, address: str) -> tuple[Span | None, str]:
        (start, _, key), record = address.partition(":"), self._fixes.record
        spans = (*(applied.span for applied in record.fixed.values()), *record.spans)
        return next((span for span in spans if span.start == int(start)), None), key

    def answer(self, request: Request) -> Page | None:
        """Answers a click, or a note that has come into view. None leaves the output as it is."""
        _, verb, address, *rest = request.words
        span, key = self._span(address)
        if verb in ("state", "listed"):
            return self._seen(span, key, request) if span else None
        if span is None:
            return fixes.page(Note("This fix is no longer known. Run the cell again."))
        if verb == "spill":
            return self._fixes.spill(span, request)
        planner = self._fixes.planner(span, key)
        if verb == "find":
            return self._found(planner, request)
        try:
            return self._applying(planner, rest[0], request)
        except NotEditedError as error:
            return fixes.page(Note(str(error)), *self._buttons(planner, request))

    def undone(self, request: Request, note: Part) -> Page | None:
        """Offers the fix again after Undo."""
        span, key = self._span(request.within[2])
        return self._found(self._fixes.planner(span, key), request, note) if span else None

    def _buttons(self, planner: CellPlanner, request: Request) -> list[Part]:
        if done := self._done(planner.span, planner.key, request):
            return done
        plan = planner.proposal(planner.preview())
        parts = fixes.buttons(plan) or [Note(f"No fix was found. {claims.nothing(plan.fix)}")]
        return fixes.with_spilling(plan, parts)

    def _done(self, span: Span, key: str, request: Request) -> list[Part]:
        edits = {mark.id for _, mark in _applied(span, key, request)}
        made = self._editor.made_by(request, _origin(span, key))
        edits.update(edit for edit in made if edit.startswith(WITH_FILES))
        return [fixes.done(a) for a in self._fixes.record.fixed.values() if a.id in edits]

    def _seen(self, span: Span, key: str, request: Request) -> Page | None:
        if request.shown:
            return None
        if done := self._done(span, key, request):
            return fixes.page(*done)
        if span in list(self._fixes.record.spans)[-_FRESH:] and request.searches:
            return self._found(self._fixes.planner(span, key), request)
        return None

    def _found(self, planner: CellPlanner, request: Request, *notes: Part) -> Page:
        request.say("Looking for a fix…")
        planner.see(cell.text for cell in request.cells.values())
        return fixes.page(*notes, *self._buttons(planner, request))

    def _applying(self, planner: CellPlanner, choice: str, request: Request) -> Page | None:
        span, is_plain = planner.span, choice == fixes.NO_CHOICE
        if is_plain and (done := self._done(span, planner.key, request)):
            return fixes.page(*done)
        earlier = _applied(span, planner.key, request)  # a choice replaces the fix
        replaced = [without(cell, mark) for cell, mark in earlier if cell.has(mark.after)]
        texts = _originals(request, replaced)
        request.say("Planning…")
        planner.see(texts.values())
        if (fix := self._fixes.chosen(planner, choice, request.say)) is None:
            raise NotEditedError("Nothing was done, since that choice is no longer on offer.")
        if fix.is_empty:
            return _without_a_fix(planner, fix)
        if not (outcome := planner.verify(fix, request.say)).ok:
            raise NotEditedError(claims.verdict(outcome, None, None))
        if not fix.edits:
            return self._fixes.run_alone(planner, fix)
        if not fixes.is_clickable(span, fix):
            return fixes.page(*fixes.summary(fix, planner.before(fix)))
        if fix.cell_edits and not request.has_editor:
            return self._fixes.put_aside(planner, fix)
        return self._edit(planner, fix, request, replaced)

    def _edit(
        self, planner: CellPlanner, fix: Fix, request: Request, replaced: list[CellEdit]
    ) -> Page | None:
        span, texts = planner.span, _originals(request, replaced)
        host = request.host
        clicked = host.id if host and span.source and host.title == span.source.file else None
        cells = fix.cell_edits
        keys = {s: _cell_of(s, texts, clicked if s == span.source else None) for s in cells}
        targets = {source: request.cells[key] for source, key in keys.items()}
        choices = [] if fix.prices or fix.files else planner.choices(fix)
        offers = fixes.offered_choices(planner.proposal(fix, choices))

        def done(_: Request, receipt: Receipt) -> Page:
            applied = self._fixes.remember(planner, fix, receipt)
            return fixes.page(fixes.done(applied), fixes.change(fix), *offers)

        origin = _origin(span, planner.key)
        return self._editor.apply(
            request, "fix", fix, targets, origin, done, replaced=replaced, measured=span.source
        )


def _without_a_fix(planner: CellPlanner, fix: Fix) -> Page:
    if fix.notebook is None:
        sentence = claims.nothing(fix)
    else:
        sentence = f"No fix passed its check. {claims.limit(fix)}"
    plan = planner.proposal(fix, planner.choices(fix))
    return fixes.page(Note(sentence), *fixes.with_spilling(plan, fixes.offered_choices(plan)))


def _origin(span: Span, key: str) -> str:
    return f"{bridge_key()} {span.start}:{key}"


def _originals(request: Request, replaced: list[CellEdit]) -> dict[str, str]:
    """Returns each cell's text by its id, without the fix that a choice replaces."""
    texts = {key: cell.text for key, cell in request.cells.items()}
    return texts | {edit.cell.id: edit.text for edit in replaced}


def _applied(span: Span, key: str, request: Request) -> list[tuple[EditorCell, Mark]]:
    """Returns the cells that have this card's fix. A copy of the cell goes by its own text."""
    host = request.host
    for held in reversed(in_effect(request).values()):
        if held[0][1].origin != _origin(span, key):
            continue
        clicked = {mark.cell for cell, mark in held if cell == host}
        if clicked or not (host and any(host.has(m.before) or host.has(m.after) for _, m in held)):
            return [(c, m) for c, m in held if c == host or (c.id == m.cell not in clicked)]
    return []


def _cell_of(source: Source, texts: dict[str, str], clicked: str | None) -> str:
    """Returns a text's cell in the editor: the clicked one, the one that ran, or the only one."""
    same = [key for key, text in texts.items() if text.strip() == source.text.strip()]
    if (key := clicked or source.id) in texts:
        if key in same:
            return key
        raise NotEditedError(
            f"{source.file} was edited since it ran, so nothing was changed. Run it again first."
        )
    if len(same) != 1:
        raise NotEditedError(f"{source.file} is no longer in this notebook, or stands in it twice.")
    return same[0]
