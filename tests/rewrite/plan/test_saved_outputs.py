"""A saved plan leaves out the cells that have not run and read an output that it takes away."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from support import M

import memexplorer as mx

pytestmark = pytest.mark.host
CELLS = ["import numpy as np\nx = np.ones(2**20)", "np.exp(x)", "top = np.sort(x)[-1] + x[0]"]


@pytest.mark.parametrize("reader", ["print(_.mean())", "print(Out[2])", "print(eval(input()))"])
def test_a_reader_of_an_output_becomes_raw(shell, tmp_path, monkeypatch, reader):
    book = new_notebook(cells=list(map(new_code_cell, [*CELLS, reader, "print(x[0])"])))
    nbformat.write(book, tmp_path / "old.ipynb")
    monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / "old.ipynb"))
    shell.restart(CELLS)
    plan = mx.plan(21 * M)
    assert ([step.kind for step in plan.steps], plan._fix.removes) == (["output"], [])
    with pytest.warns(match="raw text: cell 4[.]"):
        plan.save(tmp_path / "new.ipynb")
    cells = nbformat.read(tmp_path / "new.ipynb", 4).cells
    assert [cell.cell_type for cell in cells[3:]] == ["raw", "code"]
