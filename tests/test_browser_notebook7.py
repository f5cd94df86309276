import pytest
from test_browser import FIXABLE, START, click_a_fix, jupyter

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]


@pytest.mark.long
def test_a_click_rewrites_the_right_cell(tmp_path):
    with jupyter(tmp_path, "notebook") as open_notebook:
        click_a_fix(open_notebook([START, *FIXABLE]))
