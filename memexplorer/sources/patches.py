"""Reversible changes to other libraries, made when the user imports them and never before."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..core.faults import shielded


class Patches:
    """Attributes that we have replaced, so that they can be put back."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    @property
    def are_made(self) -> bool:
        return bool(self._made)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._made.append((owner, name, vars(owner).get(name), value))
        setattr(owner, name, value)

    def undo(self) -> None:
        while self._made:
            owner, name, original, value = self._made.pop()
            if vars(owner).get(name) is not value:
                continue  # somebody built on ours, which does nothing once we stop recording
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


class WhenImported:
    """Calls `then(module)` now if the module is loaded, or else straight after its import."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._is_asking = name, then, False
        if (module := sys.modules.get(name)) is not None:
            self._run(module)
        else:
            sys.meta_path.insert(0, self)

    def _run(self, module: ModuleType) -> None:
        self.cancel()
        with shielded(f"attaching to {self._name}"):
            self._then(module)

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_asking:  # numba-cuda's finder asks all the others in turn
            return None
        others = [finder for finder in sys.meta_path if not isinstance(finder, WhenImported)]
        specs = (finder.find_spec(name, path, target) for finder in others)
        self._is_asking = True
        try:
            spec = next((spec for spec in specs if spec is not None), None)
        finally:
            self._is_asking = False
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    self._run(module)

            loader.exec_module = exec_module
        return spec
