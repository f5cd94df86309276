"""Turns what the user has chosen in the dashboard into what it shows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import queries
from ..core import spaces as sp
from ..core.record import Record
from ..core.sizes import format_size
from ..core.totals import Level
from ..diagnose import diffs
from ..diagnose.bands import REST
from ..diagnose.holders import Held, Holdings, look
from ..diagnose.places import copying
from ..rewrite.plan.cures.replacing import unless_escaped
from ..rewrite.plan.findings import for_holdings, proposal_of
from ..sources import session as sessions
from ..views import arrays, palette, selection, state
from ..views.diagnosis import workers
from ..views.headings import chart_title
from ..views.holdings import advice
from ..views.parts import Headline, Note, Part
from ..views.scene import key_of
from .cards import card
from .scenes import Scene, Scenes


@dataclass(frozen=True)
class Wish:
    """Times are counted from the recording's start."""

    space: int | None = None  # None follows the one that is used most
    zoom: list[int] | None = None
    time: int | None = None  # the moment that is selected; None is now
    band: str = ""
    serial: str = ""  # of a block that was picked in a table; a browser's numbers are too short
    cell: int | None = None  # by its start
    search: str = ""
    order: int = 1
    page: int = 0


class Explorer:
    """Its methods need the record to be kept still."""

    def __init__(self, record: Record) -> None:
        self.record, self.wish = record, Wish()
        self.now = diffs.at_the_end(record)
        self._lifetimes: dict[int, Scenes] = {}
        self._whole: Scene | None = None
        self._closer: tuple[object, Scene] | None = None
        self._then: Holdings | None = None
        if session := sessions.writing(record):
            self.now.levels = session.levels()
        self._spaces = state.spaces(record, self.now.levels)

    @property
    def space(self) -> int:
        return self._spaces[0] if self.wish.space not in self._spaces else int(self.wish.space or 0)

    @property
    def lifetimes(self) -> Scenes:
        if self.space not in self._lifetimes:
            self._lifetimes[self.space] = Scenes(self.record, self.space)
        return self._lifetimes[self.space]

    def look(self, session: sessions.Session, seconds: float) -> None:
        """Find the present holders. Unlike the others, it leaves the record free meanwhile."""
        self.now, self._then, self._closer = look(session, seconds), None, None

    def level(self) -> Level:
        """As the chart ends. Holders are not looked for while a cell runs, but this follows it."""
        assert self._whole
        live, cached, outside = (int(values[-1]) for values in self._whole.curve[1:])
        spans = (span.before for span in self.record.open if span.start > self.now.time)
        old = next(spans, self.now.levels).get(self.space, Level(0))
        if not self.record.open and self.now.time >= self._whole.moments[-1]:
            return old._replace(live=live)
        new = old._replace(live=live, cached=cached, outside=None if outside < 0 else outside)
        more = sum(a - b for a, b in zip(new[:3], old[:3], strict=True) if a and b is not None)
        return new._replace(free=old.free and max(old.free - more, 0))

    def whole(self) -> dict[str, Any]:
        self._spaces = state.spaces(self.record, self.now.levels)
        self._whole = self.lifetimes.whole(self.wish.search.strip())
        spaces = [
            [space, chart_title(self.record, space, self._spaces)] for space in sorted(self._spaces)
        ]
        frame = self.lifetimes.chart.frame(self.level().limit)
        return self._whole.data | frame | {"spaces": spaces}

    def _range(self) -> tuple[int, int] | None:
        if not self.wish.zoom:
            return None
        first, last = self.lifetimes.axis.start, self.record.latest
        start, end = (min(max(self.record.started + int(t), first), last) for t in self.wish.zoom)
        return (start, end) if start < end else None

    def _zoomed(self) -> Scene | None:
        if (times := self._range()) is None:
            return None
        axis, search = self.lifetimes.axis, self.wish.search.strip()
        key = (self.space, times, search, axis.place(np.array(times)).tolist())
        if self._closer is None or self._closer[0] != key:
            self._closer = (key, self.lifetimes.between(*times, search))
        return self._closer[1]

    def closer(self) -> dict[str, Any] | None:
        scene = self._zoomed()
        return scene and scene.data | {"zoom": self.wish.zoom, "space": self.space}

    def head(self) -> list[Part]:
        record, session = self.record, sessions.writing(self.record)
        parts = state.levels(record, self.now.levels | {self.space: self.level()}, self.space)
        for span in reversed(record.spans):
            if any(worker.peak or worker.kept or worker.lost for worker in span.workers.values()):
                parts += workers(span)
                break
        if sessions.is_paused(record):
            sentence = "Recording is paused, so new arrays are missing. `%gpumem on` resumes it."
            parts.append(Note(sentence, palette.PEAK))
        elif session and not session.shell.has_magics:
            parts.append(Note("After `%load_ext memexplorer`, it has cells, last uses and plans."))
        return parts

    def _held(self) -> Holdings:
        """What is live at the selected moment."""
        if self.wish.time is None:
            return self.now
        time = min(self.record.started + int(self.wish.time), self.record.latest)
        if self._then is None or self._then.time != time:
            self._then = diffs.live_at(self.record, time)
            diffs.add_the_rest(self._then, sp.HOST, queries.level_at(self.record, sp.HOST, time))
        return self._then

    def table(self) -> list[Part]:
        held, wish = self._held(), self.wish
        if held is self.now:
            is_live = sessions.writing(self.record) is not None
            parts: list[Part] = [Headline("Live now" if is_live else "Live at the end")]
            parts += advice(for_holdings(held)[:2]) if is_live else []
        else:
            live = queries.level_at(self.record, self.space, held.time)
            parts = selection.of_moment(self.lifetimes.axis, held, live)
        is_listed = sp.has_blocks(self.space) or any(row.space == self.space for row in held.rows)
        if not is_listed and (live := queries.level_at(self.record, self.space, held.time)):
            whose = f"{sp.library_of(self.space).name}'s arrays take {format_size(live)}."
            return [*parts, Note(f"{whose} A recording has only their total.")]
        return [*parts, *arrays.table(held, self.space, wish.search, wish.order, wish.page)]

    def detail(self) -> tuple[str, list[Part]]:
        """The key of the band to mark, if any, and what there is to say of the selection."""
        wish, record, zoomed = self.wish, self.record, self._zoomed()
        if wish.cell is not None:
            spans = (s for s in record.spans if s.start == record.started + wish.cell)
            return "", [part for s in spans for part in selection.of_cell(s, card(record, s))]
        if wish.band or wish.serial:
            return self._of_a_band(zoomed or self._whole)
        if zoomed and wish.time is None and (times := self._range()):
            found, peak = diffs.between_moments(record, *times, self.space), zoomed.curve.live.max()
            return "", selection.of_range(self.lifetimes.axis, found, *times, int(peak))
        return "", []

    def _of_a_band(self, scene: Scene | None) -> tuple[str, list[Part]]:
        assert scene
        held, wish, serial = self._held(), self.wish, int(self.wish.serial or 0)
        picked = (
            band
            for band in scene.bands
            if (serial in band.serials_at(held.time) if serial else key_of(band) == wish.band)
        )
        band = next(picked, None)
        key, name = (key_of(band), self.lifetimes.chart.name_of(band)) if band else ("", "unnamed")
        wanted = band.serials_at(held.time) if band and not serial else {serial}
        if rows := [row for row in held.rows if row.key and row.key in wanted]:
            name = rows[0].holders[0].path if rows[0].holders and not rows[1:] else name
            return key, self._of_blocks(name, rows)
        if band and band.key == REST:
            size = band.size[np.searchsorted(scene.moments, held.time, "right") - 1]
            return key, selection.of_the_rest(name, int(size))
        return key, []

    def _of_blocks(self, name: str, rows: list[Held]) -> list[Part]:
        """Describes a band's blocks, and in a live recording what could be done about them."""
        record, live = self.record, {row.key: row for row in self.now.rows if row.key}
        life = self._life(rows[0], live.get(rows[0].key))
        parts = selection.of_blocks(record, name, rows, life)
        if sessions.writing(record) is None:
            return parts
        if not life.present:
            proposal = proposal_of(record, life.born) if life.born and life.was_temporary else None
            return [*parts, *selection.for_the_freed(rows[0], life, proposal)]
        rows = [live[row.key] for row in rows if row.key in live]
        are_views = all(row.is_mostly_unseen for row in rows)
        copy = unless_escaped(record, copying(rows)) if are_views else ""
        return [*parts, *selection.for_the_live(rows, self.now, life.last, copy)]

    def _life(self, row: Held, present: Held | None) -> selection.Life:
        scenes, times = self.lifetimes, self.record.blocks.find([row.key])[["time", "freed"]]
        birth, freed = times[0].tolist() if len(times) else (row.born or 0, 0)
        born, last = scenes.axis.span_at(birth), scenes.last_use(row.key, birth)
        ended = scenes.axis.span_at(freed) if freed else born
        names = [name for name, _ in scenes.labels.readers(row.key) or () if name]
        return selection.Life(present, freed, born, last, ended, names)
