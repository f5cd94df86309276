"""Code that ran otherwise than the interpreter thinks gets no guard, which would fail there."""

import pytest
from support.promise import DATA

from memexplorer.rewrite.model.notebook import written_by
from memexplorer.rewrite.passes.tile.axis import Tiling

pytestmark = pytest.mark.host
FUNCTION = """def f(v):
    top = (np.sin(v) * np.exp(-v) + np.cos(v) * np.sqrt(v)).max(axis=-1)
    return top - top.mean()"""
USED_UP = "pairs = zip((1,), (2,))\nlist(pairs)\n"


def edits_the_function(promise, cell):
    offers = promise.kept([DATA, FUNCTION, cell], "y", routes=["cell"])
    return any(offer.cells[2] != FUNCTION for offer in offers)


@pytest.mark.parametrize(
    "cell",
    [
        USED_UP + "y = f(a), 0 if list(pairs) else f(b.ravel())",
        USED_UP + "y = [f(x) for x in (a, a if list(pairs) else b[0])]",
    ],
    ids=["a call that the graph lacks", "a small array in place of a large one"],
)
def test_the_record_overrules_the_interpreter(promise, cell):
    assert not edits_the_function(promise, cell)


def test_small_calls_that_were_followed_are_no_objection(promise):
    assert edits_the_function(promise, "y = f(a), f(b[:1, :100])")


def test_a_check_reaches_the_turn_that_takes_a_rare_branch(promise, monkeypatch):
    monkeypatch.setattr(Tiling, "_check_arms", lambda *_: None)
    cell = 'y = [(a * 9).astype("i4") if i == 19 else a for i in range(20)]'
    assert not promise.offers([DATA, cell], routes=["cell"])


def test_a_module_that_a_cell_names_may_be_written_by_it():
    cells = ['open("m.py", "w").write(code)', "%%writefile lib/n.py\nx = 1", "%run main.py"]
    assert written_by(cells) == {"m.py", "n.py"}
