"""How long a plan takes for 100 cells and for 1,000, each of which makes a NumPy array."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import M
from support.cells import Shell

import memexplorer as mx

STEPS = ("np.sin({0}) + 1", "np.cumsum({0}) / len({0})", "np.sort({0}) * 0.5", "{0} - {0}.mean()")

if __name__ == "__main__":
    shell = Shell()
    for count in (100, 1000):
        cells = [
            f"a{i + 1} = {STEPS[i % 4].format(f'a{i}')}\nprint(a{i + 1}.max())"
            for i in range(count - 2)
        ]
        shell.restart(["import numpy as np", "a0 = np.ones(2**15)", *cells])
        start = time.process_time()
        plan = mx.plan(4 * M)
        print(
            f"{count:,} cells: {time.process_time() - start:.1f} s of CPU, "
            f"{plan.peak_before / M:.0f} -> {plan.peak_after / M:.1f} MiB, {len(plan.steps)} steps"
        )
