"""Asking for one plan changes no other."""

import memexplorer as mx

SUM = """%%gpumem
total = 0
for i in range(4):
    t = np.exp(np.sin(x * i) + 1) * x
    total = total + t.sum()"""


def test_a_cells_plan_is_the_same_after_the_notebooks(shell):
    def edits(*, asks_first):
        shell.restart(["import numpy as np\nx = np.ones(2**20)", SUM])
        report = mx.recording().reports[-1]
        if asks_first:
            mx.plan()
        return list(report.plan().edits.values())

    alone = edits(asks_first=False)
    assert alone and edits(asks_first=True) == alone
