"""What is said of spilling: the switch, a post-mortem's button, and what a cell spilled."""

from ..actions import spill
from ..core import spaces as sp
from ..core.record import Record
from ..core.sizes import MIB, exact_size, format_size, rough_time
from ..core.spans import Span
from ..core.totals import Level
from ..sources import session as sessions
from ..sources.spill import switch
from . import palette
from .lists import ListRow
from .parts import Button, Note, Page, Part

_NOTICED = 0.1  # seconds


def switched(warnings: list[str]) -> Page:
    """Says whether spilling is now on or off."""
    if switch.is_on():
        warnings = [warning for warning in warnings if warning != spill.NOT_SHAREABLE]
        sentence = (
            "Spilling is on: what does not fit on the card is kept in the host's memory, which has "
            f"room for {format_size(switch.host_room())}. Results stay the same, and take longer. "
            f"{spill.NOT_SHAREABLE}"
        )
    elif left := switch.spilled_bytes():
        sentence = f"Spilling is off. {format_size(left)} stays on the host until it is freed."
    else:
        sentence = "" if warnings else "Spilling is off."
    notes = [Note(sentence)] if sentence else []
    return Page([*notes, *(Note(warning, palette.PEAK) for warning in warnings)], framed=False)


def is_offered(record: Record, span: Span, short: int = 0) -> bool:
    """Whether a post-mortem should offer spilling. `short` is what a rerun is known to lack."""
    session = sessions.writing(record)
    return bool(session and span.failures and spill.would_help(session, span.failures[-1], short))


def offer(span: Span) -> Part:
    room = format_size(switch.host_room())
    sentence = f"The host has room for {room}. That is slower, but edits and deletes nothing"
    if not span.is_cell:
        return Note(f"{sentence}: `mx.set_spill(True)`, or `memexplorer run --spill`.")
    button = Button("Finish with host memory", f"fix spill {span.start}:", "spill on")
    return ListRow([button], f" {sentence}.", "")


def devices(span: Span) -> list[int]:
    """Returns the spaces in which a span has spilled more, or has lost noticeable time to it."""
    return [
        space
        for space, (most, seconds) in span.spills.items()
        if space in span.after
        if most > span.before.get(space, Level(0)).spilled or seconds >= _NOTICED
    ]


def summary(record: Record, span: Span, space: int) -> list[Part]:
    """Says what a span really needed on a device, how much of it spilled, and at what cost."""
    if space not in devices(span):
        return []
    spilling, level = span.spills[space], span.after[space]
    need = format_size(span.tally(space).start + span.tally(space).peak)
    room = f"the limit of {format_size(level.limit)}" if level.limit else "the card"
    what = "cell" if span.is_cell else "code"
    sentence = (
        f"This {what} needs {need} in all. To stay within {room}, up to "
        f"{format_size(spilling.most)} was spilled to the host, which cost "
        f"{rough_time(spilling.seconds)}."
    )
    session = sessions.writing(record)
    if not (session and span.is_cell and session.shell.has_magics):
        return [Note(sentence, palette.SPILLED)]
    budget = level.limit or switch.capacity(sp.device_of(space)) // MIB * MIB
    button = Button("Plan edits to fit", f"plan offered {budget}", f"plan {exact_size(budget)}")
    return [Note(sentence, palette.SPILLED, [button] if budget > 0 else [])]
