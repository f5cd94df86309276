"""How long the card of a post-mortem takes, for failing cells that are hard on the planner."""

import contextlib
import io
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.cells import Shell

import memexplorer as mx

START = "import numpy as np\nfrom scipy import ndimage\na = np.linspace(0, 1, 2**21)\nz = a.copy()"
STEP = "z = z + 0.1 * (a - z) * np.exp(-a)"
CALLS = "\n".join(
    f"def f{i}(x):\n    return f{i + 1}(x) + f{i + 1}(x[:9]).sum()" for i in range(40)
)
# The earlier cells, and the one that fails with 20 MiB to spare.
CASES = {
    "100,000 turns": ([], f"for _ in range(100_000):\n    {STEP}"),
    "nested loops": ([], f"for i in range(300):\n    for j in range(300):\n        {STEP}"),
    "2,000 lines": (
        [],
        "\n".join(f"s{i} = float(a[{i}]) + {i}" for i in range(2000)) + f"\n{STEP}",
    ),
    "300 large lines": ([], "\n".join([STEP] * 300)),
    "40 calls deep": ([f"{CALLS}\ndef f40(x):\n    return np.sin(x) * np.cos(x)"], "y = f0(a)"),
    "a full card": ([], f"%%gpumem\nfor _ in range(100_000):\n    {STEP}"),
    "300 cells that change it": (["z += 1"] * 300, f"z += 1\n{STEP}"),
    "a long list": ([], f"seen = [0] * 10**7\nfor _ in seen:\n    {STEP}"),
    "20,000 arrays": (["rows = [np.ones(2**11) for _ in range(20_000)]"], STEP),
    "2,000 variables": (["globals().update({f'v{i}': np.ones(2**13) for i in range(2000)})"], STEP),
    "500 earlier cells": ([f"v{i} = a[:2**15] * {i}" for i in range(500)], f"z += 1\n{STEP}"),
    "a heap of 2,000,000 lists": (["heap = [[i] for i in range(2_000_000)]"], STEP),
    "slow library calls": (
        ["m = a.reshape(2048, 1024)"],
        "b = ndimage.median_filter(m + 1, size=31)\nu, s, v = np.linalg.svd(b)",
    ),
}


def seconds_for_the_card(shell, earlier, cell):
    """Those of the card, and of the whole run with IPython's own traceback."""
    shell.restart([START, *earlier, "pass"])
    mx.set_limit(mx.recording().reports[-1].host.start_bytes + 20 * 2**20)
    ends, events = [], shell.ipython.events.callbacks["post_run_cell"]
    events.insert(0, lambda _: ends.append(time.perf_counter()))
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        shell.ipython.run_cell(cell, store_history=True)
    now = time.perf_counter()
    del events[0]
    mx.set_limit(None)
    assert "Out of memory" in shown.getvalue()
    return now - ends[0], now - start


if __name__ == "__main__":
    shell = Shell()
    for name in sys.argv[1:] or CASES:
        card, whole = seconds_for_the_card(shell, *CASES[name])
        print(f"{name}: {card:.2f} s, of {whole:.2f} s for the whole run", flush=True)
