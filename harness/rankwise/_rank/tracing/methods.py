"""Wraps methods of torch's C++ classes."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from rankwise import _patches
from rankwise._backends.opaque import opaque

C10D = "torch._C._distributed_c10d"

Method = Callable[..., Any]


def _wrapped(name: str, wrap: Callable[[Method], Method], original: Method) -> Method:
    traced = functools.wraps(original)(wrap(original))
    # pybind11 takes any Python function for a subclass's override and calls it from C++,
    # unless the calling frame has the method's name. Without this, it would recurse for ever.
    traced.__code__ = traced.__code__.replace(co_name=name)  # type: ignore[attr-defined]
    return opaque(traced)


def patch(target: str, wrap: Callable[[Method], Method]) -> None:
    """The wrapper must itself call the original, with `self` as its first parameter."""
    name = target.rpartition(":")[2].rpartition(".")[2]
    _patches.wrap(target, functools.partial(_wrapped, name, wrap))


def patch_class(owner: type, name: str, wrap: Callable[[Method], Method]) -> None:
    """The same for a class that is found at run time, and so cannot be named in the table."""
    setattr(owner, name, _wrapped(name, wrap, vars(owner)[name]))


def seconds(timeout: object) -> float | None:
    """None for any of torch's ways to leave a timeout unset."""
    if isinstance(timeout, timedelta) and timeout > timedelta(0):
        return timeout.total_seconds()
    return None
