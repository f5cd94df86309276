"""Clears CuPy's cache of FFT plans, whose work areas outlast their transforms.

Before:
    spectrum = cp.fft.fft(x)
    y = cp.sort(z)

After:
    spectrum = cp.fft.fft(x)
    cp.fft.config.get_plan_cache().clear()
    y = cp.sort(z)
"""

from collections.abc import Iterator

from ...core.sizes import format_size
from ..code.emit import code_of
from ..graph import outermost
from ..ops.backends import CUPY
from .change import Change
from .site import Site

KIND = "plans"


def changes(site: Site) -> Iterator[Change]:
    start = outermost(site.node.visit).start
    earlier = site.graph.nodes[:start]
    if size := sum(node.plan for node in earlier if node.plan_end >= start):
        transform = next(n for n in reversed(earlier) if n.plan or n.op.startswith("fft."))
        visit = outermost(transform.visit)
        clearing = f"{site.alias(visit, CUPY.name)}.fft.config.get_plan_cache().clear()"
        code = f"{code_of(visit.text, [visit.statement])}\n{clearing}"
        message = f"Clear the FFT plans, which keep {format_size(size)}."
        yield Change(KIND, message, [visit], code, computes=False)
