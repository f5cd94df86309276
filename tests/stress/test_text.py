"""Whatever the user wrote stays text, in every view and export."""

import base64
import csv
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import memexplorer as mx
from memexplorer.views import holdings

pytestmark = pytest.mark.host

TEXTS = [
    "<marquee onstart=alert(1)>",
    "</script><marquee>",
    "\"'><marquee a='",
    "`<marquee>`&amp;",
    "😀é漢\u202e",
    "=1+2",
    "{figure}%{x}$a$",
]


class Reader(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.words = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}
        if tag == "img":
            picture = ElementTree.fromstring(
                base64.b64decode(dict(attributes)["src"].split(",")[1])
            )
            self.tags |= {element.tag.rpartition("}")[2] for element in picture.iter()}

    def handle_data(self, data):
        self.words += data


@pytest.mark.parametrize("text", TEXTS)
def test_source_names_and_keys(shell, tmp_path, text):
    name = "".join('"\'"' if char == "'" else f"'{char}'" for char in text)
    shell.run("%load_ext memexplorer\nimport numpy as np, memexplorer as mx\nstart = mx.snapshot()")
    shell.run(
        f"%%gpumem -o r --name {name}\nd = {{{text!r}: np.ones(2**21)}}  # {text}\n"
        f"größe = np.exp(np.sin(d[{text!r}]))\nglobals()[{text!r}] = np.ones(2**20)"
    )
    report, recording, snapshot = shell.names["r"], mx.recording(), mx.snapshot()
    assert report.name == text
    assert [text] in snapshot.arrays.holders.tolist()
    recording.export(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    board = mx.dashboard()
    views = [report, snapshot, snapshot.diff(shell.names["start"]), recording, report.plan()]
    pages = [view._repr_html_() for view in views] + [page, board._static().html()]
    pages.append(holdings.who(snapshot._holdings, [], [text + "?"]).html())
    for html in pages:
        assert not Reader(html).tags & {"marquee", "onstart", "a"}
    assert all(text.strip("\u202e") in Reader(pages[i]).words for i in (0, 1, 3))
    assert len(re.findall("</script>", page)) == 1
    scene, widget = json.loads(board._widget.whole), board._widget
    wishes = [{"cell": cell["t"]} for cell in scene["cells"]] + [{"zoom": [0, scene["t"][-1]]}]
    wishes += [{"band": band["key"], "time": scene["t"][-1]} for band in scene["bands"]]
    for widget.wish in wishes:
        shown = Reader(widget.head + widget.detail + widget.table)
        assert widget.shown == widget.wish
        assert not shown.tags & {"marquee", "onstart", "a"}
    board.close()
    recording.export(tmp_path / "lines.csv")
    with (tmp_path / "lines.csv").open(encoding="utf-8-sig", newline="") as file:
        names = {row["name"] for row in csv.DictReader(file)} - {""}
    assert names == {"'" + text if text.startswith("=") else text}
    del shell.names[text]
