"""Each program's plan on a GPU, and the plan with its choices, run beside the original."""

import ast
import sys
import time
from pathlib import Path

import cupy as cp
from programs import PROGRAMS

import memexplorer as mx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.cells import Shell


def run(setup, cell, repeats=5):
    """A cell's names, peak and best time. Definitions run once, as a function's would."""
    names, body = {"cp": cp}, ast.parse(cell.removeprefix("%%gpumem -o report_ --quiet")).body
    definitions = [node for node in body if isinstance(node, ast.FunctionDef | ast.Import)]
    rest = compile(ast.Module([n for n in body if n not in definitions], []), "<cell>", "exec")
    exec(setup, names)
    exec(compile(ast.Module(definitions, []), "<cell>", "exec"), names)
    with mx.track() as report:
        exec(rest, names)
    times = []
    for _ in range(repeats):
        cp.cuda.Device().synchronize()
        start = time.perf_counter()
        exec(rest, names)
        cp.cuda.Device().synchronize()
        times.append(time.perf_counter() - start)
    return report.gpu.peak_bytes, min(times), names


if __name__ == "__main__":
    shell = Shell()
    for name, (setup, cell, best_peak, best_speed) in PROGRAMS.items():
        setup = f"import cupy as cp\nn = 2**{24 if 'state' in name else 26}\n{setup}"
        report, start = shell.measure(setup, cell), time.perf_counter()
        plan, took = report.plan(), time.perf_counter() - start
        plans = {"plan": plan} | {choice.price: plan.taking(choice) for choice in plan.choices}
        peak, seconds, names = run(setup, cell)
        unit = names["y"].nbytes if "y" in names and names["y"].ndim else names["x"].nbytes
        print(
            f"{name}: {peak / unit:.2f} arrays; best known {best_peak}, {best_speed}x faster; "
            f"found and checked in {took:.1f} s"
        )
        for label, each in plans.items():
            new_peak, new_seconds, _ = run(setup, each.edits.get(report.cell, cell))
            kinds = " ".join(step.kind for step in each.steps)
            print(f"  {new_peak / unit:.2f} arrays, {seconds / new_seconds:.2f}x: {kinds}; {label}")
        mx.release()
