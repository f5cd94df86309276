"""The best offered rewrite of each program on a GPU, run as a cell beside the original."""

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
        rewrites = shell.measure(setup, cell).rewrites()
        peak, seconds, names = run(setup, cell)
        unit = names["y"].nbytes if "y" in names and names["y"].ndim else names["x"].nbytes
        print(f"{name}: {peak / unit:.2f} arrays; best known {best_peak}, {best_speed}x faster")
        for rewrite in rewrites:
            start = time.perf_counter()
            verdict, took = rewrite.verify(), time.perf_counter() - start
            label = f"  {rewrite.kind + '*' * bool(rewrite.assumes):11}checked in {took:.1f} s: "
            if verdict.ok:
                new_peak, new_seconds, _ = run(setup, rewrite.source)
                print(f"{label}{new_peak / unit:.2f} arrays, {seconds / new_seconds:.2f}x faster")
            else:
                print(label + verdict.reason)
        mx.release()
