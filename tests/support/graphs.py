"""Builds the graph of a small source, and runs the same source in NumPy to compare with."""

import tracemalloc

import numpy as np

from memexplorer.core.operands import Constant, Entry, Library, Source, Tensor
from memexplorer.rewrite.interpret.evidence import Evidence
from memexplorer.rewrite.interpret.flow import build

N = 2**16
UNIT = 8 * N  # the bytes of `x` and of `y`: enough for NumPy to reuse temporaries


def inputs():
    return {
        "x": np.linspace(1, 2, N),
        "y": np.linspace(2, 3, N),
        "m": np.ones((6, 4), "f4"),
        "k": np.arange(4, dtype="i2"),
        "n": 3,
    }


def graph_of(code, library="numpy", **options):
    """The graph of `code`, in which `np` is this library and the inputs are its arrays."""
    variables = {"np": Library(library)}
    for serial, (name, x) in enumerate(inputs().items(), 1):
        if isinstance(x, np.ndarray):
            variables[name] = Tensor(library, x.shape, x.dtype, x.strides, serial, alone=True)
        else:
            variables[name] = Constant(x)
    evidence = Evidence()
    evidence.library = library
    return build(Entry(Source("In[1]", code, 1), variables), evidence, {}, **options)


def run(code):
    """The variables that NumPy leaves."""
    names = {"np": np, **inputs()}
    exec(code, names)
    return names


def ops(graph):
    return [node.op for node in graph.nodes if node.op != "load"]


def units(graph):
    """The peak and the final bytes of the buffers that a graph makes, in units."""
    made = [buffer for buffer in graph.buffers if buffer.born >= 0]
    times = range(len(graph.nodes) + 1)
    levels = [sum(b.size * b.copies for b in made if b.born <= t <= b.last) for t in times]
    return round(max(levels) / UNIT), round(levels[-1] / UNIT)


def real_units(code):
    """The same two figures, measured while NumPy runs the code."""
    names, compiled = {"np": np, **inputs()}, compile(code, "<test>", "exec")
    tracemalloc.start()
    try:
        exec(compiled, names)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return round(peak / UNIT), round(kept / UNIT)


def assert_like_numpy(code):
    """`z` has NumPy's shape and dtype, memory is as NumPy needs, and nothing is opaque."""
    graph, real = graph_of(code), run(code)["z"]
    assert "opaque" not in ops(graph)
    assert (graph.results["z"].shape, graph.results["z"].dtype) == (real.shape, real.dtype)
    assert units(graph) == real_units(code)
