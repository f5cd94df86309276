import re

import numpy as np
import pytest
from support import HAS_GPU, M

import memexplorer as mx

pytestmark = pytest.mark.host


def test_users_text_stays_text():
    with mx.track("<script>alert(1)</script> 😀") as report:
        array = np.empty(M, "u1")  # <img src=x onerror=alert(1)>
    html = report._repr_html_()
    assert "<script" not in html
    assert "<img src=x" not in html
    assert "&lt;script&gt;alert(1)&lt;/script&gt; 😀" in html


def test_a_card_is_small_and_static_whatever_ran(tmp_path):
    lines = (f"v{i} = np.empty({20_000 + i}, 'u1')  # {'&' * 300}" for i in range(600))
    script = tmp_path / "long.py"
    script.write_text("\n".join(lines))
    with mx.track() as report:
        exec(compile(script.read_text(), script, "exec"), {"np": np})
    html = report._repr_html_()
    assert len(html.encode()) <= 30_000
    assert "more lines" in html
    assert html.count("  # &amp;") <= 10
    assert not any(word in html for word in ("<script", "<style", "<svg", "http", "var(--"))
    assert len(report.lines.query("count > 0")) == 600


def test_an_internal_fault_is_one_warning(kernel):
    kernel.run("import memexplorer.api.report as m; good = m.card; m.card = None")
    results = [kernel.attempt("%%gpumem\n6 * 7") for _ in range(2)]
    kernel.run("m.card = good")
    assert [(r.status, r.value) for r in results] == [("ok", "42")] * 2
    assert [r.stderr.count("memexplorer failed") for r in results] == [1, 0]


def test_kept_is_shown_where_it_was_made(kernel, tmp_path):
    kernel.run("old = np.empty(4 * M, 'u1')")
    kernel.run("def f():\n    a = np.empty(2 * M, 'u1')\n    return np.empty(M, 'u1')")
    shown = kernel.run("%%gpumem\nfor i in range(50):\n    s = f()\ndel old").text
    kernel.run(f"%gpumem save {tmp_path}/kept.mxr")
    (saved,) = (r for r in mx.load(tmp_path / "kept.mxr").reports if r.host.count == 100)
    for text in (shown, repr(saved)):
        assert re.findall(r"(del|a =|return).* ([+-]\d+ MiB|·)(?!.*·)", text) == [
            ("del", "-4 MiB"),
            ("a =", "·"),
            ("return", "+1 MiB"),
        ]


def test_before_and_after_a_fix_compare_like_with_like(kernel):
    kernel.run("x = np.ones(M)")
    kernel.run("def f(x):\n    return np.exp(np.sin(x))")
    kernel.run(cell := "%%gpumem\np = x + x\ny = f(x)")
    fixed = kernel.run("%gpumem apply 1").payload[0]["text"]
    assert "The fix is not in effect yet" in kernel.run(cell).text
    kernel.run(fixed)
    assert "the peak was 24 MiB; now it is 16 MiB" in kernel.run(cell).text


def test_like_items_of_a_list_are_one_row(kernel):
    kernel.run("history = [np.empty(M, 'u1') for _ in range(40)]; one = np.empty(2 * M, 'u1')")
    rows = kernel.run("%gpumem who").text.split("\n")
    assert re.match(r"40 MiB +history\[…\] 40 blocks", rows[2])
    assert re.match(r" 2 MiB +one", rows[3])


@pytest.mark.skipif(HAS_GPU, reason="the card is about the GPU where there is one")
def test_growth_outside_numpy_is_mentioned(kernel):
    shown = kernel.run("%%gpumem\nb = b'x' * (300 * M)").text
    assert 290 <= int(re.search(r"grew by about (\d+) MiB more", shown)[1]) <= 310
    kernel.run("z = np.zeros(300 * M, 'u1')")
    assert "grew" not in kernel.run("%%gpumem\nz += 1\nw = z + 1").text
