"""Where GPU memory went, who holds it and what to change.

The names in `__all__` are the public interface; every submodule is private.
"""

from typing import Any as _Any

from .api.controls import Released, release, set_limit
from .api.fit import Fit, fit
from .api.recording import Recording, dashboard, recording
from .api.report import Report, Usage, track
from .api.rewrite import Rewrite, Verdict
from .api.snapshot import Diff, Snapshot, snapshot
from .core.spans import Finding

__version__ = "0.1.0"
__all__ = [
    "Diff",
    "Finding",
    "Fit",
    "Recording",
    "Released",
    "Report",
    "Rewrite",
    "Snapshot",
    "Usage",
    "Verdict",
    "dashboard",
    "fit",
    "recording",
    "release",
    "set_limit",
    "snapshot",
    "track",
]


def load_ipython_extension(shell: _Any) -> None:
    from .notebook import magics

    magics.load(shell)


def unload_ipython_extension(shell: _Any) -> None:
    from .notebook import magics

    magics.unload(shell)
