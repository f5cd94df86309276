"""The formats that a recording can be exported in, and what its web page is made of."""

from ..core.record import Record
from ..core.sizes import MIB
from ..core.totals import Level
from ..diagnose import diffs
from ..diagnose.holders import look
from ..sources.session import writing
from ..views import exports, state
from .cards import card
from .scenes import Scenes

_MOST_CARDS = 200
_COLUMNS = 6000  # of the chart: enough to zoom in without a kernel


def page(record: Record) -> bytes:
    """Returns a web page with the charts and each span's card."""
    session = writing(record)
    held = look(session) if session else diffs.at_the_end(record)
    drawn = []
    for number, space in enumerate(state.spaces(record, held.levels)):
        level, scenes = held.levels.get(space), Scenes(record, space, _COLUMNS)
        scene = scenes.whole()
        if not number or scene.curve.live.max() >= MIB:
            data = scene.data | scenes.chart.frame(level.limit if level else None)
            drawn.append(exports.Drawn(space, level or Level(int(scene.curve.live[-1])), data))
    spans = [span for span in record.spans if not span.is_empty]
    cards = {span: card(record, span) for span in spans[-_MOST_CARDS:]}
    return exports.page(held, drawn, cards, len(spans))


FORMATS = {".html": page, ".htm": page, ".csv": exports.table, ".pickle": exports.torch_snapshot}
