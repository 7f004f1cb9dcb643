"""Imports on behalf of many ranks: what they depended on, and what they must not hand down."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_REMOVERS = (shutil.rmtree, os.remove, os.unlink, os.rmdir, tempfile.TemporaryDirectory.cleanup)
_FINALIZERS: dict[Any, Any] = weakref.finalize._registry  # type: ignore[attr-defined]

variables_read: set[str] = set()


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Note each environment variable that is read, and tie temporary files to this process."""
    environ: Any = type(os.environ)
    get, register = environ.__getitem__, atexit.register

    def noting_get(self: object, name: Any) -> Any:
        variables_read.add(os.fsdecode(name))
        return get(self, name)

    def owning_register(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__func__", function) in _REMOVERS:
            weakref.finalize(sys, function, *args, **kwargs)
            return function
        return register(function, *args, **kwargs)

    environ.__getitem__, atexit.register = noting_get, owning_register
    try:
        yield
    finally:
        environ.__getitem__, atexit.register = get, register


def disown() -> None:
    """After a fork: the first rank to exit must not delete a folder that all of them share."""
    _FINALIZERS.clear()


def finalize() -> None:
    """At a template's end, do the clean-up that its children were kept from."""
    for finalizer, info in list(_FINALIZERS.items()):
        # torch's finalizers only unregister operators, slowly.
        if info.atexit and not str(getattr(info.func, "__module__", "")).startswith("torch."):
            with contextlib.suppress(Exception):
                finalizer()
