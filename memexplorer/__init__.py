"""Where GPU memory went, who holds it and what to change.

The names in `__all__` are the public interface; every submodule is private. They are imported on
first use, because pytest loads this package for its plugin in every run.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from .api.public import *

__version__ = "0.1.0"
__all__ = [
    "Diff",
    "Finding",
    "Fit",
    "Largest",
    "Plan",
    "Recording",
    "Released",
    "Report",
    "Snapshot",
    "Step",
    "Usage",
    "Verdict",
    "dashboard",
    "fit",
    "largest",
    "load",
    "plan",
    "recording",
    "release",
    "set_limit",
    "set_spill",
    "snapshot",
    "track",
    "watch",
]


def __getattr__(name: str) -> _typing.Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(".api.public", __name__), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: _typing.Any) -> None:
    _importlib.import_module(".notebook.magics", __name__).load(shell)


def unload_ipython_extension(shell: _typing.Any) -> None:
    _importlib.import_module(".notebook.magics", __name__).unload(shell)
