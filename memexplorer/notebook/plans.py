"""`%gpumem plan`, and the answers to its boxes and buttons."""

import itertools
from dataclasses import dataclass, field, replace

from ..rewrite.model.notebook import body_of
from ..rewrite.model.prices import Accepted
from ..rewrite.model.whole import cells as whole
from ..rewrite.plan.goal import Goal, Key
from ..rewrite.plan.outcome import Progress
from ..rewrite.plan.step import Step
from ..rewrite.plan.whole import refusals, spilling
from ..rewrite.plan.whole.fix import Item, WholeFix
from ..rewrite.plan.whole.largest import find
from ..rewrite.plan.whole.planner import WholePlanner, of_cells
from ..rewrite.verify.rerun.receipt import Receipt
from ..sources.loaded import text_on_disk
from ..views import applied, claims, largest, palette, plan
from ..views.holdings import fingerprint
from ..views.lists import Unless
from ..views.parts import Live, Note, Page, Part, Snippet, bridge_key
from .cells import Cells
from .editor import Editor
from .inserting import insert
from .requests import Request

_MOST_KEPT = 3  # plans whose buttons still work


@dataclass(frozen=True)
class _View:
    """One plan on the screen. A click makes a new one, which counts only once it is drawn."""

    number: int
    planner: WholePlanner
    is_charted: bool
    refused: tuple[tuple[Item, frozenset[Key]], ...] = ()  # the steps whose boxes were cleared
    prices: Accepted = frozenset()
    is_touched: bool = False  # it differs from the output that the notebook has saved
    # Every step that it has had a box for, with its keys: clicks can wait behind one another.
    boxes: dict[str, tuple[Item | Step, frozenset[Key]]] = field(default_factory=dict)

    def plan(self, say: Progress) -> tuple[WholePlanner, WholeFix]:
        banned = frozenset[Key]().union(*(keys for _, keys in self.refused))
        own = self.planner
        planner = WholePlanner(own.scope, replace(own.goal, banned=banned), own.commands)
        return planner, planner.fix(self.prices, say)

    def command(self, verb: str) -> str:
        return f"plan {verb} {self.number}"

    @property
    def origin(self) -> str:
        return f"{bridge_key()} plan {self.number}"

    def ticked(self, box: str, *, is_wanted: bool) -> "_View":
        """Returns the view after a click on a box, which takes or refuses its step."""
        entry, keys = self.boxes[box]
        prices = set(entry.prices if isinstance(entry, Step) else entry.step.prices)
        if isinstance(entry, Step) or prices:
            return replace(self, prices=self.prices | prices if is_wanted else self.prices - prices)
        rest = tuple(pair for pair in self.refused if plan.name_of(pair[0]) != box)
        return replace(self, refused=rest if is_wanted else (*rest, (entry, keys)))


class Plans:
    """Draws the plans for the whole notebook, and keeps the latest so as to answer their clicks."""

    def __init__(self, cells: Cells, editor: Editor) -> None:
        self._shell, self._session, self._roots = cells.shell, cells.session, cells.roots
        self._editor, self._reruns = editor, cells.reruns
        self._views: dict[int, _View] = {}
        self._numbers = itertools.count(1)

    def new(self, budget: int | None) -> Page:
        """Plans the cells that have run. Once the plan is in view, it takes the editor's."""
        with self._session.holding(), self._roots.progress() as say:
            view = _View(next(self._numbers), self._planner(budget), is_charted=False)
            return self._framed(view, self._drawn(view, say))

    def asked(self, budget: int | None, request: Request, *, is_charted: bool) -> Page:
        """Plans for a click: in the dashboard, which draws the curve itself, or on a card."""
        request.say("Planning…")
        with self._session.holding():
            view = _View(next(self._numbers), self._planner(budget), is_charted)
            view = view if is_charted else self._followed(view, request)
            return self._framed(view, self._drawn(view, request.say))

    def inserted(self, budget: int | None) -> Page:
        """Answers `%gpumem plan --insert`, which is for where no button can edit the cells."""
        with self._session.holding(), self._roots.progress() as say:
            planner = self._planner(budget)
            parts = claims.head(fix := planner.fix(say=say))
            if fix.edits and planner.verify(fix, say).ok:
                parts += self._insert(fix, is_running=True)
        return Page(parts)

    def _insert(self, fix: WholeFix, *, is_running: bool) -> list[Part]:
        """Writes a plan's files, and offers the text of its cells in a new one."""
        parts = applied.written(self._reruns.inserted("plan", fix))
        if fix.cell_edits:
            parts.append(insert(self._shell, fix.cell_edits, is_running=is_running))
        return parts

    def largest(self, name: str, budget: int | None, *, inserts: bool) -> Page:
        """Answers `%gpumem plan SIZE --largest NAME`."""
        if budget is None:
            raise ValueError(f"--largest needs a size, as in `%gpumem plan 8GiB --largest {name}`")
        with self._session.holding(), self._roots.progress() as say:
            planner = self._planner(budget)
            sizes = find(planner.scope, name, planner.goal, say)
        page = largest.page(sizes)
        cells = {source: new for source, new in sizes.edits.items() if source.cell is not None}
        if inserts and cells:
            page.parts.append(insert(self._shell, cells, is_running=True))
        return page

    def _planner(self, budget: int | None) -> WholePlanner:
        record = self._session.record
        return of_cells(record, whole.of_history(record, self._roots.history()), Goal(budget))

    def _framed(self, view: _View, page: Page) -> Page:
        return replace(page, parts=[Live(view.command("state"), page.parts)])

    def _drawn(self, view: _View, say: Progress, *notes: Part, edit: str = "") -> Page:
        """Draws a view, and keeps it. `edit` is the id under which it has been applied, if any."""
        planner, fix = view.plan(say)
        parts = claims.head(fix, is_charted=view.is_charted)
        if edit:
            parts += [*plan.steps(fix), *notes, _done(planner, fix, edit, self._reruns.find(edit))]
        else:
            choices, joined = planner.choices(fix), planner.scope.joined
            for item in fix.items:
                view.boxes[plan.name_of(item)] = item, refusals.of_item(joined, item)
            view.boxes.update({plan.name_of(step): (step, frozenset()) for step in choices})
            refused = [item for item, _ in view.refused]
            parts += plan.steps(fix, view.command("tick"), refused, choices)
            parts += [*plan.whole_change(fix), *notes]
            if fix.edits and planner.verify(fix, say).ok:
                apply = plan.button("Apply", f"{view.command('apply')} {fingerprint(fix.diff)}")
                parts += [*plan.of_files(fix), apply, Unless(plan.hint(fix))]
            if not view.is_charted:
                parts.append(applied.listing())
        self._views = dict(sorted((self._views | {view.number: view}).items())[-_MOST_KEPT:])
        return Page(parts, max_bytes=plan.MOST_BYTES)

    def answer(self, request: Request) -> Page | None:
        """Answers a click, or a plan that has come into view. None leaves the output as it is."""
        _, verb, number, *rest = request.words
        if (view := self._views.get(int(number))) is None:
            gone = Note("This plan is no longer known. Run `%gpumem plan` again.")
            return None if verb == "state" else Page([gone])
        edit = next(iter(self._editor.made_by(request, view.origin)), "")
        if verb == "state" and edit in request.shown:
            return None
        request.say("Planning…")
        with self._session.holding():
            if verb == "show":
                return self._framed(view, self._drawn(view, request.say, edit=edit))
            if edit:
                return self._drawn(view, request.say, edit=edit)
            if verb == "apply":
                return self._applying(view, rest[0], request)
            if verb == "tick":
                view = view.ticked(rest[0], is_wanted=rest[1] == "on")
            elif not (view := self._followed(view, request)).is_touched:
                return None
            return self._drawn(replace(view, is_touched=True), request.say)

    def undone(self, request: Request, note: Part) -> Page | None:
        """Plans again after Undo."""
        if (view := self._views.get(int(request.within[2]))) is None:
            return None
        request.say("Undone. Planning again…")
        with self._session.holding():
            view = replace(self._followed(view, request), is_touched=True)
            return self._drawn(view, request.say, note)

    def _cells(self, request: Request) -> list[whole.Cell]:
        return whole.of_editor(self._session.record, self._roots.history(), _texts(request))

    def _followed(self, view: _View, request: Request) -> _View:
        """Returns a view of the editor's cells, which is the same one if those were planned."""
        if not request.has_editor:
            return view
        cells, planned = self._cells(request), view.planner.scope.joined.cells
        commands, old = spilling.commands_in_editor(cells, _texts(request)), view.planner
        now, then = ([body_of(cell.source.text) for cell in each] for each in (cells, planned))
        if now != then or _edited_files(view):
            planner = of_cells(self._session.record, cells, old.goal, commands=commands)
        elif commands != old.commands:
            planner = WholePlanner(old.scope, old.goal, commands=commands)
        else:
            return view
        return replace(view, planner=planner, is_touched=True)

    def _applying(self, view: _View, seen: str, request: Request) -> Page | None:
        """Applies a plan, if its diff still has the fingerprint that was `seen` at the click."""

        def drawn(view: _View, sentence: str) -> Page:
            return self._drawn(view, request.say, Note(sentence, palette.LIVE))

        if (followed := self._followed(view, request)) is not view:
            what = next(iter(_edited_files(view)), "A cell")
            why = f"{what} was edited meanwhile, so all were left alone. This is the new plan."
            return drawn(followed, why)
        planner, fix = view.plan(request.say)
        if fingerprint(fix.diff) != seen or not planner.verify(fix, request.say).ok:
            why = "Nothing was applied, since the plan has changed. This is the new one."
            return drawn(view, why)
        if fix.cell_edits and not request.has_editor:
            return self._drawn(view, request.say, *self._insert(fix, is_running=False))
        cells = self._cells(request) if fix.cell_edits else []
        pairs = zip(cells, planner.scope.joined.cells, strict=bool(cells))
        targets = {
            then.source: request.cells[now.source.id or ""]
            for now, then in pairs
            if then.source in fix.edits
        }

        def done(confirmation: Request, receipt: Receipt) -> Page:
            with self._session.holding():
                touched = replace(view, is_touched=True)
                return self._drawn(touched, confirmation.say, edit=receipt.id)

        return self._editor.apply(request, "plan", fix, targets, view.origin, done)


def _texts(request: Request) -> whole.Editor:
    return [(key, cell.text) for key, cell in request.cells.items()]


def _edited_files(view: _View) -> list[str]:
    """Returns the titles of the files that are no longer as they were planned."""
    files = view.planner.scope.model.files
    return [file.title for file in files if text_on_disk(file.file) != file.text]


def _done(planner: WholePlanner, fix: WholeFix, edit: str, receipt: Receipt | None) -> Part:
    what = applied.changed(len(fix.cell_edits), (file.title for file in fix.files))
    sentence = (
        f"Changed {what}. Restart the kernel and run all cells: "
        "a line then says whether the results are the same."
    )
    if fix.warning or (receipt and receipt.first_run is None):
        return applied.undoable(edit, "plan", sentence)
    instead = Note("To keep this kernel, run this first instead:"), Snippet(planner.before(fix))
    return applied.undoable(edit, "plan", sentence, extras=instead)
