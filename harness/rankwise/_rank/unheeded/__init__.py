"""Errors that are kept for somebody to look at later, and are lost if nobody ever does.

A future holds its error until it is waited for, and a soft assertion until a plugin asks. The rank
tells the supervisor of each at once, since it may not live until the end of the test. The error
fails the test unless some rank tells, sooner or later, that the test has looked at it.
"""

import contextlib
import functools
from collections.abc import Iterator

from rankwise._rank.unheeded import futures, soft_assertions

install = functools.cache(futures.install)


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Wraps each test, to settle its errors when it ends."""
    soft_assertions.install()
    try:
        yield
    finally:
        soft_assertions.end_test()
    futures.end_test()
