"""5,000 different cells and 100 million allocations: our memory, and the cost of a cell.

It fails if the memory that we add passes its bound, or moves by 5 MiB in the second half.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from memexplorer.core.sizes import MIB
from memexplorer.sources.host import process_memory

CELLS, STEPS, BOUND = 5000, 20_000, 256 * MIB
CELL = """ring[{number} % 100] = np.empty(20_000 + {number}, "u1")
for step in range({steps}):
    a = np.empty(20_000 + step % 7, "u1")"""


def soak(is_loaded):
    """For each twentieth: resident bytes, and the medians of a silent cell and of a card."""
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.run_cell(
        "import numpy as np; ring = [None] * 100" + "\n%load_ext memexplorer" * is_loaded
    )
    parts, silent, cards = [], [], []
    for number in range(CELLS):
        has_card = number % 10 == 0
        top = "%%gpumem\n" if has_card and is_loaded else ""
        start = time.process_time()
        shell.run_cell(top + CELL.format(number=number, steps=STEPS - 1), True).raise_error()
        (cards if has_card else silent).append(time.process_time() - start)
        if (number + 1) % (CELLS // 20) == 0:
            parts.append([process_memory()[0], *map(statistics.median, (silent, cards))])
            silent, cards = [], []
    if is_loaded:
        shell.run_cell("import memexplorer as mx; last = mx.recording().reports[-1].host.count")
        assert shell.user_ns["last"] == STEPS
    return parts


if __name__ == "__main__" and sys.argv[1:]:
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        figures = soak(sys.argv[1] == "on")
    print(json.dumps(figures))
elif __name__ == "__main__":
    off, on = (
        json.loads(subprocess.check_output([sys.executable, __file__, s])) for s in ("off", "on")
    )
    added = [ours[0] - plain[0] for plain, ours in zip(off, on, strict=True)]
    for part, (size, (_, silent, card)) in enumerate(zip(added, on, strict=True), 1):
        costs = f"a silent cell {silent / on[0][1]:.2f}x the first, a card {card / on[0][2]:.2f}x"
        print(f"after {part * CELLS // 20:,} cells: +{size / MIB:.1f} MiB, {costs}")
    assert max(added) < BOUND, "the bound was passed"
    assert max(added[9:]) - min(added[9:]) < 5 * MIB, "memory has not levelled off"
