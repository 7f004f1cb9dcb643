"""Watches the imports that a template does on behalf of many ranks.

It notes the variables that they read, since a rank with other values needs another template. It
also keeps their clean-up from the ranks, or the first rank to exit would delete what all share.
"""

import atexit
import contextlib
import gc
import importlib
import io
import itertools
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

_REMOVERS = (shutil.rmtree, os.remove, os.unlink, os.rmdir, tempfile.TemporaryDirectory.cleanup)
_FINALIZERS: dict[Any, Any] = weakref.finalize._registry  # type: ignore[attr-defined]

_aside: dict[int, dict[Any, Any]] = {}  # finalizers, by the process that is to run them
_frozen: list[weakref.ref[Any]] = []  # what the test's imports made that has a `__del__`
_of_the_run: dict[int, object] = {}  # such objects that no rank may finalize, by id

# Two names that no real variable can have. They stand for other things that an import depends on.
EVERY_VARIABLE = "="  # it searched the whole environment
NODE = "=node"  # it asked about its node, which differs for each node of each world

readers: dict[str, set[str]] = {}  # for each variable that was read, the files that read it
test_module: ModuleType | None = None  # in a template and its ranks


def variables_read() -> tuple[str, ...]:
    return tuple(name for name, files in readers.items() if files)


def heavy_since(count: int) -> tuple[str, ...]:
    """Of the modules imported after the first `count`, those that a template may import for all."""
    # From the end: touching every name would make a forked rank copy each page that holds one.
    names = list(itertools.islice(reversed(sys.modules), max(0, len(sys.modules) - count)))[::-1]
    return tuple(n for n in names if n.startswith(("torch.", "sympy")) and "._internal" not in n)


def attempt(names: Iterable[str]) -> None:
    """Import modules ahead of need. One that fails here will fail again for whoever needs it."""
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def finalizable() -> list[Any]:
    """The objects with a `__del__`, such as files, that the test or its imports have made."""
    young = gc.get_objects()
    kinds = {kind for kind in set(map(type, young)) if hasattr(kind, "__del__")}
    found = itertools.compress(young, map(kinds.__contains__, map(type, young)))
    imported = (each for ref in _frozen if (each := ref()) is not None)
    return [each for each in (*imported, *found) if id(each) not in _of_the_run]


@contextlib.contextmanager
def never_finalized() -> Iterator[None]:
    """Ranks will not finalize what the block makes, as they share it. Files are still flushed."""
    before = {id(each): each for each in finalizable()}
    yield
    made = (each for each in finalizable() if id(each) not in before)
    _of_the_run.update({id(each): each for each in made if not issubclass(type(each), io.IOBase)})


def note_finalizable() -> None:
    """Remembers the objects with a `__del__`. After `gc.freeze` the collector hides them."""
    found, _frozen[:] = finalizable(), []
    for each in found:
        with contextlib.suppress(TypeError):  # its class allows no weak reference
            _frozen.append(weakref.ref(each))


def _reader() -> tuple[str, bool]:
    """The file that is reading the environment, and whether it is reading all of it."""
    frame, whole = sys._getframe(2), False
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        whole = whole or frame.f_code.co_name in ("copy", "__iter__")
        frame = frame.f_back
    return frame.f_code.co_filename, whole


def _is_library(file: str) -> bool:
    """Packages may lie outside this Python, and torch in a checkout of its own."""
    torch = getattr(sys.modules.get("torch"), "__path__", ())
    homes = (sys.prefix, sys.base_prefix, "<", *(f"{folder}/" for folder in torch))
    return file.startswith(homes) or "-packages/" in file or "rankwise_pypi" in file


@contextlib.contextmanager
def watched(on_first_read: Callable[[str], None] | None = None) -> Iterator[None]:
    """Note each environment variable that is read, and tie temporary files to this process."""
    environ: Any = type(os.environ)
    get, walk, register = environ.__getitem__, environ.__iter__, atexit.register

    def noting_get(self: object, name: Any) -> Any:
        file, whole = _reader()
        if not whole:
            if on_first_read and os.fsdecode(name) not in readers:
                on_first_read(os.fsdecode(name))
            readers.setdefault(os.fsdecode(name), set()).add(file)
        return get(self, name)

    def noting_walk(self: object) -> Any:
        # Libraries copy the environment for their subprocesses. A test file may be searching it.
        if not _is_library(file := _reader()[0]):
            readers.setdefault(EVERY_VARIABLE, set()).add(file)
        return walk(self)

    def owning_register(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__func__", function) in _REMOVERS:
            weakref.finalize(sys, function, *args, **kwargs)
            return function
        return register(function, *args, **kwargs)

    environ.__getitem__, environ.__iter__ = noting_get, noting_walk
    atexit.register = owning_register
    try:
        yield
    finally:
        environ.__getitem__, environ.__iter__, atexit.register = get, walk, register


def disown() -> None:
    """In a fork: drops the inherited finalizers, which could delete a folder that others use."""
    _FINALIZERS.clear()


def set_aside() -> None:
    """Like `disown`, but once before many forks. In each fork it would copy hundreds of pages."""
    _aside.setdefault(os.getpid(), {}).update(_FINALIZERS)
    _FINALIZERS.clear()


def finalize() -> None:
    """At a template's end, do the clean-up that its children were kept from."""
    _FINALIZERS.update(_aside.pop(os.getpid(), {}))
    for finalizer, info in list(_FINALIZERS.items()):
        # torch's finalizers only unregister operators, slowly.
        if info.atexit and not str(getattr(info.func, "__module__", "")).startswith("torch."):
            with contextlib.suppress(Exception):
                finalizer()
