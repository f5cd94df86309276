"""Puts into words what the planner has found: a lost precision, temporaries and a failure."""

from ..core import spaces as sp
from ..core.sizes import counted, format_size
from ..core.spans import FindingData, Span, finding_at
from ..core.stacks import Frame
from ..rewrite.code.places import Place
from ..rewrite.plan.findings import LostPrecision, Temporaries
from ..rewrite.plan.rescue.prognosis import Prognosis
from ..rewrite.plan.step import RESTART
from .obstacles import told


def _line(place: Place, span: Span) -> str:
    """Returns "2 of In[3]", or only the line's number if it is in the span's own cell."""
    is_own = span.cell and place.source.cell == span.cell
    return str(place.line) if is_own else f"{place.line} of {place.source.file.rpartition('/')[2]}"


def widening(found: LostPrecision, span: Span) -> FindingData:
    """Returns the finding for a lost precision. It points at where the wide operand was made."""
    (small, large), (narrow, wide), origin = found.codes, found.dtypes, found.origin
    cell, line = found.place.source.cell, found.place.line
    message = (
        f"On line {_line(found.place, span)}, `{large}` is {wide} and widens `{small}` from "
        f"{narrow}: {format_size(found.cost)} more, here and in every result made from it."
    )
    if isinstance(origin, Place):
        cell, line = origin.source.cell, origin.line
        message += f" It has been {wide} since line {_line(origin, span)}."
    elif isinstance(origin, Frame):
        cell, line = origin.cell, origin.line
        message += f" It has been {wide} since {origin.where(span.cell)}, `{origin.expression}`."
    return FindingData("widening", found.at_stake, cell, line, message)


def temporaries(found: Temporaries, span: Span) -> FindingData:
    """Returns the finding for a peak that a rewrite may lower."""
    saving, place, sizes, total = found
    command = f"fix {span.cell or ''}".strip() if span.is_cell else ""
    if place is None:
        message = "Most of the peak is gone by the end, so the code may be able to do with less."
        return FindingData("temporaries", saving, span.cell, None, message, command)
    where = _line(place, span)
    if sizes:
        each = format_size(max(sizes))
        each = each if min(sizes) > 0.99 * max(sizes) else f"up to {each}"
        count = counted(len(sizes), "temporary", "temporaries")
        message = f"Line {where} makes {count} of {each}."
    else:
        message = f"At the peak, on line {where}, {format_size(total)} is in intermediate arrays."
    if any(map(sp.is_guest, span.tallies)):
        message += " These figures are CuPy's alone."
    return FindingData("temporaries", saving, place.source.cell, place.line, message, command)


def failure(rerun: Prognosis) -> FindingData:
    """Returns the finding for a failure: what happened, its cause, and whether it can fit."""
    case, fix = rerun.case, rerun.fix
    words = [case.summary(is_whole=rerun.is_last_request or not rerun.is_inside)]
    if rerun.cause:
        words.append(f"The cause: {rerun.cause.cause}")
    words += [*_shortfall(rerun), fix.warning, *_outlook(rerun)]
    if rerun.prices:
        words.append(f"It {'may' if rerun.unsized else 'can'} fit at a price.")
        words += map(str, rerun.prices)
    if not case.now.complete:
        words.append("The search for holders ran out of time, so this may overlook some.")
    message, size = " ".join(filter(None, [*words, fix.advice])), case.failure.size
    return finding_at(
        "out_of_memory", size, case.frame, message, rerun.command, snippet=rerun.snippet
    )


def _shortfall(rerun: Prognosis) -> list[str]:
    """Says how many bytes the whole cell lacks, or that this is not known."""
    case, failure = rerun.case, rerun.case.failure
    if failure.status:
        return []
    if not rerun.is_followed:
        return ["The whole shortfall is not known yet."]
    if rerun.is_inside:
        is_absurd = failure.size > case.capacity
        unknown = f"The whole shortfall is unknown, since {rerun.unsized} could not be sized."
        return [] if is_absurd or rerun.is_last_request else [unknown]
    own = failure.level.live - case.span.tally(failure.space).start + failure.size
    words = []
    if (more := rerun.peak - own) * 20 > rerun.peak:
        whole = format_size(max(case.short + more, rerun.fix.short))
        least = "at least " if rerun.unsized else ""
        words.append(f"With the lines after it, the cell is {least}{whole} short.")
    if rerun.unsized:
        words.append(f"What {rerun.unsized} needs is not known yet.")
    return words


def _outlook(rerun: Prognosis) -> list[str]:
    """Returns what can be said of the plan that has no price."""
    fix = rerun.fix
    if not fix.is_finished:
        return ["Finding a way to make it fit takes a little longer."]
    if rerun.choice == "threads":
        return ["It fits with fewer at a time."]
    if rerun.choice == RESTART:
        return []
    if fix.short:
        return _hopeless(rerun)
    if fix.is_empty:
        return ["What was in the way has gone, so it may fit now."]
    if rerun.case.failure.status and not fix.edits:
        return ["Release the cache, and run it again."]
    if fix.changes:
        return ["A rewrite should make it fit. It is checked before it is applied."]
    sure = "may fit" if fix.unsized else "fits"
    return [f"It {sure} after {'these steps' if fix.steps[1:] else 'this step'}."]


def _hopeless(rerun: Prognosis) -> list[str]:
    case, fix, words = rerun.case, rerun.fix, []
    others, could_fit = case.failure.level.others or 0, case.failure.size <= case.capacity
    if case.failure.status:
        words.append("The pool has nothing to give back; `%gpumem who` shows what is live.")
    elif rerun.is_inside:
        if could_fit:
            words.append("Freeing all that is safe to free is not enough.")
    elif case.now.complete and (could_fit or fix.short < case.short):
        why = f": {told(fix.obstacles)}" if fix.obstacles else ""
        words.append(f"With safe changes, it stays {format_size(fix.short)} short at best{why}.")
    if case.hit == "the card" and others >= fix.short and could_fit:
        words.append(
            f"Other processes hold {format_size(others)}: end one, or use another card. "
            "`nvidia-smi` lists them."
        )
    room = min(fix.peak_before - fix.short, fix.free)
    if room > 0 and not (rerun.choice or fix.advice or case.failure.status):
        words.append(f"There is room for work that needs {format_size(0.9 * room)} at a time.")
    return words
