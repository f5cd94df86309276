"""The largest size that fits: what to set a constant to, and what stands in the way of knowing."""

import difflib

from ..core.operands import Source
from ..core.sizes import counted, exact_size, format_size
from ..core.stacks import split_lines
from ..diagnose.hidden import listing
from ..rewrite.plan.whole.largest import TELLING, Answer, Answers, Doubt
from . import palette
from .parts import Code, Fold, Headline, Note, Page, Part, Size, Snippet, Table

_MOST_GAPS = 5


def diff_of(source: Source, new: str) -> list[str]:
    old, edited = split_lines(source.text), split_lines(new)
    return list(difflib.unified_diff(old, edited, source.file, source.file, n=1, lineterm=""))


def _figure(answer: Answer) -> str:
    if not answer.size:
        return "not known" if answer.doubt else "none"
    return f"at least {answer.size:,}" if answer.doubt else f"{answer.size:,}"


def _doubt(sizes: Answers, answer: Answer) -> Part:
    name = f"`{sizes.name}`"
    more = "A much larger size may fit too. " if answer.size else ""
    if answer.doubt is Doubt.UNSCALED:
        rows: list[list[Part | str]] = [
            [Code(gap.code), gap.place] for gap in answer.gaps[:_MOST_GAPS]
        ]
        rest = len(answer.gaps) - len(rows)
        rows += [[f"and {rest:,} more", ""]] if rest else []
        advice = f" A run with a larger {name} may narrow it down." if answer.size else ""
        sentence = f"{more}The needs of this code could not be scaled with {name}.{advice}"
        return Note(sentence, palette.OUTSIDE, [Table(["", ""], rows, has_headings=False)])
    if answer.doubt is Doubt.NOTHING_GROWS:
        why = f"The peak does not grow with {name}, in the code that could be followed."
    elif answer.doubt is Doubt.SMALL_RUN:
        why = (
            f"The run was too small to scale up. Raise {name} until an array has "
            f"{format_size(TELLING)}, run the cells again, and ask again."
        )
    elif answer.doubt is Doubt.UNRECORDED:
        why = f"The memory of {' and '.join(gap.code for gap in answer.gaps)} was not recorded."
    else:
        why = f"{more}That depends on which blocks are live together, or get stuck in the pool."
    return Note(why, palette.OUTSIDE)


def _advice(sizes: Answers) -> list[Part]:
    name, plain, edited = sizes.name.rpartition(".")[2], sizes.plain, sizes.edited
    parts: list[Part] = []
    if plain.size:
        parts.append(Note(f"Set `{name} = {plain.size}` on {sizes.place}.", palette.GOOD))
    elif not plain.doubt:
        parts.append(Note(f"As it is, it does not fit even where `{name}` is 1.", palette.PEAK))
    if sizes.steps:
        changes: list[Part] = []
        for source, new in sizes.edits.items():
            lines = ("…" if line.startswith("@@") else line for line in diff_of(source, new)[3:])
            whose = ", which is yours to edit" if source.cell is None else ""
            changes += [
                Note(f"{source.file}{whose}:"),
                Snippet("\n".join(lines), is_diff=True, most=120),
            ]
        if sizes.removes:
            changes.append(Note(f"These names will no longer exist: {listing(sizes.removes, 24)}."))
        command = f"%gpumem plan {exact_size(sizes.budget)} --largest {sizes.name} --insert"
        sentence = (
            f"To reach {edited.size:,}, also make {counted(len(sizes.steps), 'checked edit')}. "
            f"`{command}` puts the edited cells in a new one."
        )
        parts.append(
            Note(sentence, palette.LIVE, [Fold("the whole change", changes, in_text=True)])
        )
    elif plain.size and sizes.may_edit:
        parts.append(Note("No edit was found that lets a larger size fit."))
    return parts


def page(sizes: Answers) -> Page:
    answers = [("as it is", sizes.plain), *([("with edits", sizes.edited)] if sizes.steps else [])]
    title = f"Largest {sizes.name} in {format_size(sizes.budget)}"
    parts: list[Part] = [Headline(title, [(words, _figure(answer)) for words, answer in answers])]
    scale = max(sizes.budget, sizes.peak)
    rows: list[list[Part | str]] = [["now", f"{sizes.value:,}", "", Size(sizes.peak, scale)]]
    for words, answer in (pair for pair in answers if pair[1].size):
        times = f"{answer.size / sizes.value:,.{1 if answer.size > sizes.value else 2}f}×"
        rows.append([words, f"{answer.size:,}", times, Size(answer.peak, scale)])
    if rows[1:]:
        parts.append(Table(["", f">{sizes.name}", ">growth", ">peak"], rows))
    parts += _advice(sizes)
    if doubtful := next((answer for _, answer in answers if answer.doubt), None):
        parts.append(_doubt(sizes, doubtful))
    if rows[1:]:
        parts.append(
            Note("These sizes are worked out from the code and its run, and have not run.")
        )
    return Page(parts, max_bytes=200_000)
