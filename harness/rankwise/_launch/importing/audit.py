"""Listens to Python's audit events for the length of a block."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def hooked(hear: Callable[[str, tuple[Any, ...]], None]) -> Iterator[None]:
    hook = functools.partial(hear)
    sys.addaudithook(hook)
    try:
        yield
    finally:
        # An audit hook cannot be removed, and would slow every rank. So we turn the partial into
        # a call of a builtin that does nothing.
        hook.__setstate__(({}.get, (), None, None))  # type: ignore[attr-defined]
