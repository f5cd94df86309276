"""The one line that says how the rerun of edited cells compared with the old run."""

from ..core.sizes import counted
from ..rewrite.verify.rerun.comparing import Kind, RerunVerdict
from ..rewrite.verify.rerun.differences import MISSING
from ..rewrite.verify.rerun.lineage import PRINTED, SHOWN
from ..rewrite.verify.rerun.receipt import Receipt
from . import palette
from .applied import in_a_row, undoable
from .parts import Note, Part, clip

_CANNOT = "Cannot tell whether the results are the same"
_ALARMS = (Kind.CHANGED, Kind.RAISED, Kind.REDEFINED)
_MOST_NAMED = 5
_OTHER_CAUSES = {
    Kind.CLOCKED: "it depends on the clock or on the memory in use",
    Kind.OTHER_HISTORY: "other code has computed it, or the cells have run in another order",
    Kind.OTHER_INPUT: "its input {} has changed too",
    Kind.OPAQUE: "it comes from a library call that may give other values each time",
    Kind.NEAR_ZERO: "both are so near 0 that rounding may explain it",
    Kind.PRINTED: "no variable has changed, and rounding or a library's message may explain it",
}


def line(receipt: Receipt, verdict: RerunVerdict) -> Part:
    """Returns the line for a verdict, in its colour and with a way to undo the edit."""
    sentence = _sentence(receipt, verdict)
    colour = palette.GOOD if verdict.kind is Kind.SAME or verdict.is_sure else palette.GREY
    colour = palette.PEAK if verdict.kind in _ALARMS else colour
    if not receipt.is_inserted:
        return undoable(receipt.id, receipt.kind, sentence, colour)
    if verdict.kind in (*_ALARMS, *_OTHER_CAUSES):
        sentence += f" Undo: `%gpumem undo {receipt.id}`."
    return Note(sentence, colour)


def _code(name: str) -> str:
    return f"`{clip(name.lstrip(SHOWN), 50)}`"


def _names(names: list[str]) -> str:
    return in_a_row(list(map(_code, names)), _MOST_NAMED)


def _sentence(receipt: Receipt, verdict: RerunVerdict) -> str:
    edit, names = f"the {receipt.kind}", verdict.names
    match verdict.kind:
        case Kind.SAME | Kind.SO_FAR:
            return _agreement(receipt, verdict)
        case Kind.CHANGED:
            others = f" So did {_names(names[1:])}." if names[1:] else ""
            start = f"{_code(names[0])} changed after {edit}: {_values(verdict, 'it')}."
            if receipt.is_priced:
                others += " The choice that you took may explain that."
            elif verdict.is_altered:
                others += " An edited cell was changed again since, which may be the cause."
            return start + others
        case Kind.RAISED:
            return f"This cell raised {verdict.exception}. Before {edit}, it ran without an error."
        case Kind.REDEFINED:
            return (
                f"{_names(names)} {'have' if names[1:] else 'has'} been redefined since {edit} was "
                f"checked, so the edited cells may give wrong results."
            )
        case Kind.UNSEEDED:
            return f"{_CANNOT}: unseeded random numbers go into {_names(names)}."
    if cause := _OTHER_CAUSES.get(verdict.kind):
        cause = cause.format(*map(_code, verdict.inputs))
        return f"Cannot tell whether {edit} changed a result: {_values(verdict)}, but {cause}."
    if receipt.is_partial:
        return f"{_CANNOT}: before {edit}, the code failed and left no result to compare with."
    return f"{_CANNOT}: the old code had left no value to compare with."


def _agreement(receipt: Receipt, verdict: RerunVerdict) -> str:
    start = "Same results"
    if verdict.kind is Kind.SO_FAR:
        start = "Same results so far" if verdict.is_sure else "No difference so far"
    elif receipt.is_partial:
        start += ", as far as the old code got"
    if verdict.error:
        size = f"about {verdict.error:.0e}" if verdict.error >= 1e-15 else "under 1e-15"
        start += f", but for rounding ({size} of their size)"
    count = counted(verdict.count, "value")
    if verdict.count < verdict.total:
        count = f"{verdict.count:,} of {verdict.total:,} values"
    names = verdict.names[::-1] if verdict.names[_MOST_NAMED:] else verdict.names  # the final ones
    sentence = f"{start}: {count} compared, in {_names(names)}."
    if verdict.waiting:
        sentence += f" Still to be run again and compared: {_names(verdict.waiting)}."
    return sentence


def _values(verdict: RerunVerdict, pronoun: str = "") -> str:
    """Says what differs, such as "`z[3]` was 1, and is 2"."""
    place, aspect, before, after, _ = verdict.difference
    path = verdict.path + place
    subject = pronoun if path == verdict.names[0].removeprefix(SHOWN) else ""
    if verdict.path.startswith(PRINTED):
        subject = f"the output of {_code(verdict.path)}"
        if aspect or not before:
            return f"{subject} has other numbers than before"
        return f"a number in {subject} was {before}, and is {after}"
    if verdict.difference == MISSING:
        return f"{subject or _code(path)} no longer has a value"
    if not before:
        return f"{subject or _code(path)} has other values than before"
    if aspect:
        subject = f"its {aspect}" if subject else f"for {_code(path)}, the {aspect}"
    return f"{subject or _code(path)} was {clip(before, 40)}, and is {clip(after, 40)}"
