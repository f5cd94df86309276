"""What is said of spilling: the switch, a post-mortem's button, and what a cell spilled."""

from ..actions import spill
from ..core import spaces as sp
from ..core.record import Record
from ..core.sizes import format_size
from ..core.spans import Span
from ..sources import session as sessions
from ..sources.spill import switch
from . import palette
from .parts import Button, Live, Note, Page, Part


def switched(warnings: list[str]) -> Page:
    if switch.is_on():
        sentence = (
            "Spilling is on: what does not fit on the card is kept in the host's memory, which has "
            f"room for {format_size(switch.host_room())}. Results stay the same, and take longer."
        )
    elif left := switch.spilled_bytes():
        sentence = f"Spilling is off. {format_size(left)} stays on the host until it is freed."
    else:
        sentence = "" if warnings else "Spilling is off."
    notes = [Note(sentence)] if sentence else []
    return Page([*notes, *(Note(warning, palette.PEAK) for warning in warnings)], framed=False)


def offer(record: Record, span: Span) -> list[Part]:
    """For a post-mortem."""
    session = sessions.writing(record)
    if not (session and span.failures and spill.would_help(session, span.failures[-1])):
        return []
    sentence = (
        f"The host has room for {format_size(switch.host_room())} of what does not fit. "
        "That takes longer, and needs no edit and no deletion."
    )
    if not (span.is_cell and session.shell.has_magics):
        return [
            Note(
                f"{sentence} Use `mx.set_spill(True)`, or `memexplorer run --spill`.", palette.LIVE
            )
        ]
    button = Button("Finish with host memory", f"fix spill {span.start}:", "spill on")
    return [Note(sentence, palette.LIVE, [Live(f"fix spilt {span.start}:", [button])])]


def _about(seconds: float) -> str:
    return f"about {seconds:.1f} s" if seconds >= 0.1 else "under 0.1 s"


def summary(record: Record, span: Span, space: int) -> list[Part]:
    """What a span really needed on a device, how much of it was spilled, and at what cost."""
    spilling, level = span.spills.get(space), span.after.get(space)
    if not (spilling and spilling.seconds and level):
        return []
    need = format_size(span.tally(space).start + span.tally(space).peak)
    room = f"the limit of {format_size(level.limit)}" if level.limit else "the card"
    what = "cell" if span.is_cell else "code"
    sentence = (
        f"This {what} needs {need} in all. To stay within {room}, up to "
        f"{format_size(spilling.most)} was spilled to the host, which cost "
        f"{_about(spilling.seconds)}."
    )
    session = sessions.writing(record)
    if not (session and span.is_cell and session.shell.has_magics):
        return [Note(sentence, palette.SPILLED)]
    budget = level.limit or switch.capacity(sp.device_of(space))
    button = Button(
        "Plan edits to fit",
        f"plan offered {budget}",
        f"plan {format_size(budget).replace(' ', '')}",
    )
    return [Note(sentence, palette.SPILLED, [button])]
