"""Where memory stands now."""

from ..core import events as ev
from ..core.record import Record
from ..core.sizes import format_size
from ..core.spans import Level
from .card import level_bar, space_title
from .parts import Headline, Part


def levels(record: Record, now: dict[int, Level]) -> list[Part]:
    parts: list[Part] = []
    for space, level in sorted(now.items(), key=lambda item: (not ev.is_gpu(item[0]), item[0])):
        figures = [("live", format_size(level.live))]
        if ev.is_gpu(space):
            whole = f"of {format_size(level.total)}" if level.total else ""
            parts += [Headline(space_title(record, space), figures, whole), level_bar(space, level)]
        elif space == ev.HOST or level.live or level.cached:
            extras = (("cached", level.cached), ("limit", level.limit))
            figures += [(word, format_size(size)) for word, size in extras if size]
            parts.append(Headline(space_title(record, space), figures))
    return parts
