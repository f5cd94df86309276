"""A plan for the whole notebook: its peak by cell, its steps, and what is in the way."""

from collections.abc import Sequence

from ..core.sizes import exact_size, format_size
from ..diagnose.hidden import listing
from ..rewrite.plan.step import Step
from ..rewrite.plan.whole.fix import SPILL, Item, WholeFix
from . import fixes
from .applied import changed, diff, in_a_row
from .holdings import fingerprint
from .lists import ListRow, Tick
from .parts import Button, Fold, Note, Part, clip

MOST_BYTES, _MOST_STEPS = 200_000, 30


def _row(fix: WholeFix, item: Item, tick: list[Part]) -> Part:
    step, texts, change = item.step, fix.texts_of(item), list[Part]()
    for source, (old, new) in texts.items():
        is_titled = list(texts) == [item.source] and source.is_file
        change += [diff(old, new)] if is_titled else [Note(f"{source.title}:"), diff(old, new)]
    title, where = (
        item.source.title,
        f", in the cell that begins: {clip(item.source.first_line, 60)}",
    )
    if any(source.is_file for source in texts):
        title = in_a_row([source.title for source in texts], 3)
        where = f", at line {step.line}" if len(texts) == 1 else ""
    saved = format_size(step.saved_bytes) if step.saved_bytes else ""
    folds: list[Part] = [Fold(f"the change{where}", change)] if change else []
    return ListRow(tick, f"{title}: {step.message}", saved, folds)


def name_of(entry: Item | Step) -> str:
    """Returns the name that a box sends for its step, which stays the same in later plans."""
    if isinstance(entry, Step):
        return fingerprint(entry.price)
    return fingerprint(repr((entry.step.price, sorted(entry.keys))))


def steps(
    fix: WholeFix, command: str = "", refused: Sequence[Item] = (), choices: Sequence[Step] = ()
) -> list[Part]:
    """Lists a plan's steps. With a command, each has a box that sends it when it is clicked."""

    def tick(entry: Item | Step, *, is_on: bool) -> list[Part]:
        wish = "off" if is_on else "on"
        return [Tick(f"{command} {name_of(entry)} {wish}", is_on)] if command else []

    later = (item for item in fix.items[_MOST_STEPS:] if item.step.kind == SPILL)
    shown = [*fix.items[:_MOST_STEPS], *later]
    parts = [_row(fix, item, tick(item, is_on=True)) for item in shown]
    if rest := len(fix.items) - len(shown):
        parts.append(Note(f"There are {rest:,} more steps, which are in the whole change."))
    for item in refused:
        label = f"{item.source.title}: {item.step.message}"
        parts.append(ListRow(tick(item, is_on=False), label, "left out"))
    for step in choices:
        saved = format_size(step.saved_bytes)
        parts.append(ListRow(tick(step, is_on=False), f"A choice: {step.message}", saved))
    if fix.removes:
        parts.append(Note(f"These names will no longer exist: {listing(fix.removes, 24)}."))
    return parts


def whole_change(fix: WholeFix) -> list[Part]:
    return [Fold("the whole change", fixes.diffs(fix), in_text=True)] if fix.edits else []


def button(label: str, command: str) -> Part:
    return ListRow([Button(label, command, "-")], "", "")


def of_files(fix: WholeFix) -> list[Part]:
    """Says which files Apply would write, if any."""
    if not fix.files:
        return []
    files = changed(0, (file.title for file in fix.files))
    return [Note(f"Apply edits {files} on disk, for every program that imports the code.")]


def hint(fix: WholeFix) -> Part:
    """Says what to type where no button works. The size is exact, lest the plan differ."""
    size = "" if fix.goal.budget is None else exact_size(fix.goal.budget)
    word, argument = (f" {size}", f'"{size}"') if size else ("", "")
    deeds = [f"edits {changed(0, (file.title for file in fix.files))}"] if fix.files else []
    deeds += ["puts the new text in a new cell"] if fix.cell_edits else []
    return Note(
        f"`%gpumem plan{word} --insert` {' and '.join(deeds)}, and "
        f'`mx.plan({argument}).save("fitted.ipynb")` writes the edited notebook.'
    )
