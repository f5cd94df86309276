import numpy as np
import pytest
from support import M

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
