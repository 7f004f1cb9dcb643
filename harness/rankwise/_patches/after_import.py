"""Changes a module once it is imported, for those that are optional or slow to import."""

import functools
import importlib.machinery
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any


class AfterImport:
    """An import hook. It finds the module in the usual way, and calls `change` once it has run."""

    def __init__(self, name: str, change: Callable[[Any], None]) -> None:
        self._name, self._change = name, change

    def install(self) -> None:
        if module := sys.modules.get(self._name):
            self._change(module)
        else:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, _target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec or None

    def _execute(self, original: Callable[[Any], None], module: types.ModuleType) -> None:
        original(module)
        self._change(module)
