"""Naming a test class in the parent, and finding it again in a template."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

from rankwise._events.commands import Call
from rankwise._launch.importing import imports
from rankwise._settings import UsageError

_MAIN = "__mp_main__"  # as multiprocessing names it, so that a rank's own children find it too


def address(cls: type) -> tuple[Call, list[str]]:
    """The step that imports the module of `cls`, and the attributes that lead from it to `cls`."""
    home: Any = sys.modules.get(cls.__module__)
    path = getattr(home, "__file__", None)
    aliases = ([name] for name, value in vars(home or sys).items() if value is cls)
    for names in (cls.__qualname__.split("."), *aliases):
        if path and functools.reduce(lambda at, name: getattr(at, name, None), names, home) is cls:
            return importer(cls.__module__), names
    raise UsageError(
        f"ranks cannot import {cls.__qualname__}: define it at the top level of a Python file"
    )


def importer(name: str) -> Call:
    module = sys.modules[name]
    where = {"name": name, "path": module.__file__, "package": getattr(module, "__package__", "")}
    return Call(f"{__name__}:load", where)


def load(name: str, path: str, package: str | None) -> None:
    if name != "__main__":
        try:
            imports.test_module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name is None or not f"{name}.".startswith(f"{error.name}."):
                raise
        if getattr(imports.test_module, "__file__", None) == path:
            return
    # Under another name, so that its `if __name__ == "__main__"` stays shut.
    spec: Any = importlib.util.spec_from_file_location(_MAIN if name == "__main__" else name, path)
    module = sys.modules[name] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if name == "__main__":
        module.__package__, module.__spec__ = package, None
    spec.loader.exec_module(module)
    imports.test_module = module


def find(names: list[str]) -> Any:
    try:
        return functools.reduce(getattr, names, imports.test_module)
    except AttributeError:
        raise UsageError(
            f"{'.'.join(names)} does not exist in a rank: importing its file must define it, "
            "under the same name each time"
        ) from None
