"""Each hungry call's peak as written, after one click, and with the cure written by hand.

A workspace is the peak less the result. Without a GPU the calls run on NumPy, at a smaller size.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import HAS_GPU, M
from support.cells import Shell
from support.hungry import CALLS, click

if __name__ == "__main__":
    shell, (library, n) = Shell(), ("cupy", 2**26) if HAS_GPU else ("numpy", 2**23)
    print(f"{'MiB':22}{'peak':>7}{'result':>8}{'clicked':>9}{'by hand':>9}")
    for name in sys.argv[1:] or [name for name, c in CALLS.items() if HAS_GPU or c.on_numpy]:
        found = click(shell, CALLS[name], library, n)
        figures = (found.before, found.old.nbytes, found.after, found.by_hand)
        print("{:22}{:7.0f}{:8.0f}{:9.0f}{:9.0f}".format(name, *(x / M for x in figures)), end="  ")
        print(*dict.fromkeys(step.kind for step in found.plan.steps), flush=True)
        if sys.argv[1:]:
            print(found.plan)
