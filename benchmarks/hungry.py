"""Each hungry call's peak as written, after one click, and with the cure written by hand.

A workspace is the peak less the result. Without a GPU the calls run on NumPy, at a smaller size.
"""

import sys
import timeit
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import HAS_GPU, M
from support.cells import Shell
from support.hungry import CALLS, click

WAIT = "\nxp.cuda.Device().synchronize()" * HAS_GPU
HEADS = ("peak", "result", "clicked", "promised", "by hand", "ms before", "ms after")


def milliseconds(cell, names):
    code = compile(cell + WAIT, "<cell>", "exec")
    return 1000 * min(timeit.repeat(lambda: exec(code, dict(names)), number=1, repeat=4))


if __name__ == "__main__":
    shell, (library, n) = Shell(), ("cupy", 2**26) if HAS_GPU else ("numpy", 2**23)
    print(f"{'MiB':22}", *(f"{head:>9}" for head in HEADS))
    for name in sys.argv[1:] or [name for name, c in CALLS.items() if HAS_GPU or c.on_numpy]:
        found = click(shell, CALLS[name], library, n)
        sizes = (found.before, found.old.nbytes, found.after, found.plan.peak_after, found.by_hand)
        print(
            f"{name:22}",
            *(f"{size / M:9.0f}" for size in sizes),
            *(f"{milliseconds(cell, shell.names):9.1f}" for cell in found.cells),
            *dict.fromkeys(step.kind for step in found.plan.steps),
            flush=True,
        )
        if sys.argv[1:]:
            print(found.plan)
